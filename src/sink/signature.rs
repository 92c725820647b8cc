//! Signs a webhook's body once with each secret, so that secrets can be rotated without downtime.

use aws_lc_rs::hmac;
use base64::Engine;
use base64::engine::general_purpose::{STANDARD, STANDARD_PAD_INDIFFERENT};
use secrecy::{ExposeSecret, SecretString};

use crate::problem::{Problems, Spanned};

/// A command that converts a plain secret. The warning does not show the result, because warnings end up in logs.
const TO_WHSEC: &str = r#"echo "whsec_$(printf %s "$SECRET" | base64 | tr -d '\n')""#;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Signature {
    Standard,
    Bifrost,
    None,
}

pub struct Signer {
    scheme: Signature,
    keys: Vec<hmac::Key>,
}

impl Signer {
    pub fn new(scheme: Signature, secrets: &[Spanned<SecretString>], problems: &mut Problems) -> Self {
        let key = |secret: &Spanned<SecretString>| {
            let text = secret.value.expose_secret();
            let bytes = match text.strip_prefix("whsec_").filter(|_| scheme == Signature::Standard) {
                Some(encoded) => STANDARD_PAD_INDIFFERENT.decode(encoded).ok().filter(|bytes| !bytes.is_empty()),
                None => Some(text.as_bytes().to_vec()),
            };
            if scheme == Signature::Standard && !text.starts_with("whsec_") {
                let message = "Standard Webhooks libraries need this secret as `whsec_` followed by its base64";
                problems.warn(secret.span, message, format!("use that form here and in the receiver: `{TO_WHSEC}`"));
            }
            if bytes.is_none() {
                problems.error(secret.span, "a `whsec_` secret is not base64 after its prefix", "copy it again, whole");
            }
            bytes.map(|bytes| hmac::Key::new(hmac::HMAC_SHA256, &bytes))
        };
        Self { scheme, keys: secrets.iter().filter_map(key).collect() }
    }

    /// Returns the name and value of the signature header, or `None` if signing is off.
    pub fn sign(&self, id: &str, timestamp: &str, body: &str) -> Option<(&'static str, String)> {
        let tags = |parts: &[&str], encode: fn(hmac::Tag) -> String| {
            let tag = |key| {
                let mut context = hmac::Context::with_key(key);
                for part in parts {
                    context.update(part.as_bytes());
                }
                encode(context.sign())
            };
            self.keys.iter().map(tag).collect::<Vec<_>>()
        };
        match self.scheme {
            Signature::Standard => {
                let entries = tags(&[id, ".", timestamp, ".", body], |tag| format!("v1,{}", STANDARD.encode(tag)));
                Some(("webhook-signature", entries.join(" ")))
            }
            Signature::Bifrost => {
                Some(("x-bifrost-signature", tags(&[body], |tag| format!("sha256={}", hex::encode(tag))).join(",")))
            }
            Signature::None => None,
        }
    }
}
