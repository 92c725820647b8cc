//! Converts between Unicode and another character set exactly as a database server does. Servers differ from each other
//! and from the web's encoding tables in rare characters, so the mapping is queried from each server.

use std::borrow::Cow;

use foldhash::{HashMap, HashMapExt};

const MAX_CODE_BYTES: usize = 4;

pub struct CharacterMap {
    /// The text of each code (byte sequence). It is a string because a few codes mean a letter plus a combining mark.
    texts: HashMap<Box<[u8]>, Box<str>>,
    /// The code of each text. If several codes have the same text, the first one is used.
    codes: HashMap<Box<str>, Box<[u8]>>,
    is_ascii_superset: bool,
}

impl CharacterMap {
    /// Builds the map from `(code, text)` pairs. No code may be a prefix of another.
    pub fn new(pairs: impl IntoIterator<Item = (Vec<u8>, String)>) -> Self {
        let mut texts = HashMap::<Box<[u8]>, Box<str>>::new();
        let mut codes = HashMap::new();
        for (code, text) in pairs {
            codes.entry(text.as_str().into()).or_insert_with(|| code.as_slice().into());
            texts.insert(code.into(), text.into());
        }
        let is_ascii_superset =
            (0..=127).all(|byte| texts.get(&[byte][..]).is_some_and(|text| text.as_bytes() == [byte]));
        Self { texts, codes, is_ascii_superset }
    }

    /// Where no code matches, calls `unknown` with the remaining bytes to get a character and the bytes it consumes.
    pub fn decode<'a>(&self, mut bytes: &'a [u8], unknown: impl Fn(&[u8]) -> (char, usize)) -> Cow<'a, str> {
        if self.is_ascii_superset && bytes.is_ascii() {
            return String::from_utf8_lossy(bytes);
        }
        let mut out = String::with_capacity(bytes.len());
        while let Some(&first) = bytes.first() {
            let lookup = |length| Some((self.texts.get(bytes.get(..length)?)?, length));
            let length = if self.is_ascii_superset && first.is_ascii() {
                out.push(first.into());
                1
            } else if let Some((text, length)) = (1..=MAX_CODE_BYTES).find_map(lookup) {
                out.push_str(text);
                length
            } else {
                let (character, length) = unknown(bytes);
                out.push(character);
                length
            };
            bytes = &bytes[length..];
        }
        out.into()
    }

    /// Splits `text` into pieces that map to one code each. A character without a code is returned with `None`.
    pub fn encode<'a>(&'a self, mut text: &'a str) -> impl Iterator<Item = (&'a str, Option<&'a [u8]>)> {
        std::iter::from_fn(move || {
            let mut prefixes = text.char_indices().map(|(at, character)| &text[..at + character.len_utf8()]);
            let single = prefixes.next()?;
            let piece = prefixes.next().filter(|pair| self.codes.contains_key(*pair)).unwrap_or(single);
            text = &text[piece.len()..];
            Some((piece, self.codes.get(piece).map(|code| &**code)))
        })
    }
}
