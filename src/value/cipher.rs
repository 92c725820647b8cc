//! Column encryption. A stored value is `aw1:` followed by the base64 of a random 12-byte nonce, the AES-256-GCM
//! ciphertext and its 16-byte tag. Users' databases contain values in this format, so it must never change.

use aws_lc_rs::aead::{AES_256_GCM, Aad, NONCE_LEN, Nonce, RandomizedNonceKey};
use base64::prelude::{BASE64_STANDARD, Engine};

use crate::error::{Error, Result};

const PREFIX: &str = "aw1:";
/// The base64 length of a nonce and a tag, which is that of an encrypted empty string.
const MIN_BASE64_LEN: usize = 40;

pub struct Key(RandomizedNonceKey);

/// A named set of keys. The current key encrypts, and every key is tried for decryption.
pub struct Keyring {
    name: String,
    current: Key,
    older: Vec<Key>,
}

impl Key {
    /// Returns `None` unless the text is 32 bytes in base64.
    pub fn from_base64(text: &str) -> Option<Self> {
        RandomizedNonceKey::new(&AES_256_GCM, &BASE64_STANDARD.decode(text.trim()).ok()?).ok().map(Self)
    }

    fn open(&self, stored: &str) -> Option<String> {
        let mut bytes = BASE64_STANDARD.decode(encoded_part(stored)?).ok()?;
        let (nonce, sealed) = bytes.split_at_mut_checked(NONCE_LEN)?;
        let plain = self.0.open_in_place(Nonce::try_assume_unique_for_key(nonce).ok()?, Aad::empty(), sealed).ok()?;
        String::from_utf8(plain.to_vec()).ok()
    }
}

/// Returns the base64 after the prefix, without the spaces that a `char(n)` column pads it with.
fn encoded_part(stored: &str) -> Option<&str> {
    stored.strip_prefix(PREFIX).map(|rest| rest.trim_end_matches(' '))
}

/// Returns whether `stored` has the encrypted format. Other values predate the rule or come from another program.
pub fn is_ciphertext(stored: &str) -> bool {
    let is_base64 = |text: &str| text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"+/=".contains(&byte));
    encoded_part(stored).is_some_and(|rest| rest.len() >= MIN_BASE64_LEN && rest.len() % 4 == 0 && is_base64(rest))
}

impl Keyring {
    pub fn new(name: &str, keys: Vec<Key>) -> Option<Self> {
        let mut keys = keys.into_iter();
        Some(Self { name: name.to_owned(), current: keys.next()?, older: keys.collect() })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn seal(&self, plaintext: &str) -> Result<String> {
        let mut sealed = plaintext.as_bytes().to_vec();
        let nonce = self.current.0.seal_in_place_append_tag(Aad::empty(), &mut sealed).map_err(Error::internal)?;
        Ok(format!("{PREFIX}{}", BASE64_STANDARD.encode([&nonce.as_ref()[..], &sealed].concat())))
    }

    pub fn open(&self, stored: &str) -> Result<String> {
        if !is_ciphertext(stored) {
            return Ok(stored.to_owned());
        }
        let opened = [&self.current].into_iter().chain(&self.older).find_map(|key| key.open(stored));
        opened.ok_or_else(|| Error::internal(format!("none of the keys `{}` decrypts a stored value", self.name)))
    }

    /// Returns whether `stored` is `plaintext` encrypted with the current key, so that re-encrypting it is unnecessary.
    pub fn is_current(&self, stored: &str, plaintext: &str) -> bool {
        self.current.open(stored).is_some_and(|opened| opened == plaintext)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The value was sealed by another implementation of AES-GCM.
    #[test]
    fn the_stored_form_opens_and_tampering_is_noticed() {
        let keys = Keyring::new("main", vec![Key::from_base64(&BASE64_STANDARD.encode([7; 32])).unwrap()]).unwrap();
        assert_eq!(keys.open("aw1:AQEBAQEBAQEBAQEBLI5KHGnlU3O+kPYduy0sugFCWXs=").unwrap(), "Zoë");
        assert!(keys.open("aw1:AQEBAQEBAQEBAQEBLY5KHGnlU3O+kPYduy0sugFCWXs=").is_err());
        assert_eq!(keys.open("aw1: a note").unwrap(), "aw1: a note");
        assert_ne!(keys.seal("same").unwrap(), keys.seal("same").unwrap());
    }
}
