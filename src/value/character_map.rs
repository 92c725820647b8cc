//! A character set other than Unicode, as a database server converts it. Servers differ from each other and from the
//! web's tables in rare characters, so each is asked for its own mapping.

use std::borrow::Cow;

use foldhash::{HashMap, HashMapExt};

/// In bytes.
const LONGEST_CODE: usize = 4;

pub struct CharacterMap {
    /// A few codes stand for a letter and a combining mark.
    texts: HashMap<Box<[u8]>, Box<str>>,
    /// The first code of each text.
    codes: HashMap<Box<str>, Box<[u8]>>,
    keeps_ascii: bool,
}

impl CharacterMap {
    /// Takes each code with its text. No code may be the start of another.
    pub fn new(pairs: impl IntoIterator<Item = (Vec<u8>, String)>) -> Self {
        let (mut texts, mut codes) = (HashMap::<Box<[u8]>, Box<str>>::new(), HashMap::new());
        for (code, text) in pairs {
            codes.entry(text.as_str().into()).or_insert_with(|| code.as_slice().into());
            texts.insert(code.into(), text.into());
        }
        let keeps_ascii = (0..=127).all(|byte| texts.get(&[byte][..]).is_some_and(|text| text.as_bytes() == [byte]));
        Self { texts, codes, keeps_ascii }
    }

    /// `unknown` gets the rest of the bytes where no code begins. It gives a character, and how many bytes that takes.
    pub fn decode<'a>(&self, mut bytes: &'a [u8], unknown: impl Fn(&[u8]) -> (char, usize)) -> Cow<'a, str> {
        if self.keeps_ascii && bytes.is_ascii() {
            return String::from_utf8_lossy(bytes);
        }
        let mut out = String::with_capacity(bytes.len());
        while let Some(&first) = bytes.first() {
            let known = |length| Some((self.texts.get(bytes.get(..length)?)?, length));
            let length = if self.keeps_ascii && first.is_ascii() {
                out.push(first.into());
                1
            } else if let Some((text, length)) = (1..=LONGEST_CODE).find_map(known) {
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

    /// Each piece of `text` that is one code, with that code; or one character that has none.
    pub fn encode<'a>(&'a self, mut text: &'a str) -> impl Iterator<Item = (&'a str, Option<&'a [u8]>)> {
        std::iter::from_fn(move || {
            let mut starts = text.char_indices().map(|(at, character)| &text[..at + character.len_utf8()]);
            let single = starts.next()?;
            let piece = starts.next().filter(|pair| self.codes.contains_key(*pair)).unwrap_or(single);
            text = &text[piece.len()..];
            Some((piece, self.codes.get(piece).map(|code| &**code)))
        })
    }
}
