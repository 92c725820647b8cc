//! A JSON tree whose numbers keep every digit, and helpers that read and write JSON text directly.

use std::borrow::Cow;
use std::fmt;

use serde::Deserialize;
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

/// The deepest nesting that is ever parsed. It limits the stack that recursion uses.
pub const MAX_DEPTH: usize = 128;

#[derive(Clone, Debug, PartialEq)]
pub enum Json {
    Null,
    Bool(bool),
    Number(String),
    String(String),
    List(Vec<Json>),
    Object(Vec<(String, Json)>),
}

#[derive(Debug)]
pub enum ParseError {
    TooDeep,
    Invalid(serde_json::Error),
}

impl From<serde_json::Error> for ParseError {
    fn from(error: serde_json::Error) -> Self {
        Self::Invalid(error)
    }
}

impl Json {
    pub fn parse(text: &str, depth: usize) -> Result<Self, ParseError> {
        Self::from_raw(serde_json::from_str(text)?, depth)
    }

    pub fn from_raw(raw: &RawValue, depth: usize) -> Result<Self, ParseError> {
        let text = raw.get();
        let inner_depth = || depth.checked_sub(1).ok_or(ParseError::TooDeep);
        Ok(match text.as_bytes().first() {
            Some(b'{') => {
                let depth = inner_depth()?;
                let member = |(name, raw): (Cow<str>, _)| Ok((name.into_owned(), Self::from_raw(raw, depth)?));
                Self::Object(members(text)?.into_iter().map(member).collect::<Result<_, ParseError>>()?)
            }
            Some(b'[') => {
                let depth = inner_depth()?;
                let items: Vec<&RawValue> = serde_json::from_str(text)?;
                Self::List(items.iter().map(|raw| Self::from_raw(raw, depth)).collect::<Result<_, _>>()?)
            }
            Some(b'"') => Self::String(serde_json::from_str(text)?),
            Some(b't' | b'f') => Self::Bool(text == "true"),
            Some(b'n') => Self::Null,
            _ => Self::Number(text.to_owned()),
        })
    }

    pub fn write(&self, out: &mut String) {
        match self {
            Self::Null => out.push_str("null"),
            Self::Bool(value) => out.push_str(if *value { "true" } else { "false" }),
            Self::Number(digits) => out.push_str(digits),
            Self::String(text) => write_string(out, text),
            Self::List(items) => write_list(out, items, |out, item| item.write(out)),
            Self::Object(members) => {
                let mut object = ObjectWriter::open(out);
                for (name, value) in members {
                    value.write(object.member(name));
                }
                object.close();
            }
        }
    }
}

impl fmt::Display for Json {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = String::new();
        self.write(&mut text);
        f.write_str(&text)
    }
}

pub fn is_valid(text: &str) -> bool {
    serde_json::from_str::<&RawValue>(text).is_ok()
}

/// Returns the JSON without line breaks, or `None` if it is invalid. A database's own check may accept invalid JSON.
pub fn to_single_line(text: &str) -> Option<String> {
    is_valid(text).then(|| text.trim().replace(['\n', '\r'], " "))
}

/// Returns the members of a JSON object in order, with the values left unparsed.
pub fn members(text: &str) -> serde_json::Result<Vec<(Cow<'_, str>, &RawValue)>> {
    let mut members = Vec::with_capacity(8);
    visit_members(text, |name, value| members.push((name, value))).map(|()| members)
}

/// Calls `visit` for each member of a JSON object, without collecting them as `members` does.
pub fn visit_members<'a>(text: &'a str, visit: impl FnMut(Cow<'a, str>, &'a RawValue)) -> serde_json::Result<()> {
    #[derive(Deserialize)]
    struct Name<'a>(#[serde(borrow)] Cow<'a, str>);

    struct Members<F>(F);

    impl<'de, F: FnMut(Cow<'de, str>, &'de RawValue)> Visitor<'de> for Members<F> {
        type Value = ();

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("an object")
        }

        fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<(), A::Error> {
            while let Some((Name(name), value)) = map.next_entry()? {
                (self.0)(name, value);
            }
            Ok(())
        }
    }

    let mut parser = serde_json::Deserializer::from_str(text);
    parser.deserialize_map(Members(visit))?;
    parser.end()
}

/// Returns the text of a JSON value, without the quotes and escapes of a string, or `None` for `null`.
pub fn scalar_text(json: &str) -> Option<Cow<'_, str>> {
    match json {
        "null" => None,
        _ if json.starts_with('"') => serde_json::from_str::<String>(json).ok().map(Cow::Owned),
        _ => Some(json.into()),
    }
}

pub fn write_string(out: &mut String, text: &str) {
    // `fold` rather than `any`: without an early exit, the compiler can vectorize the loop.
    if text.bytes().fold(false, |found, byte| found | (byte < b' ') | (byte == b'"') | (byte == b'\\')) {
        out.push_str(&serde_json::to_string(text).unwrap_or_default());
    } else {
        out.push('"');
        out.push_str(text);
        out.push('"');
    }
}

pub fn write_list<T>(out: &mut String, items: impl IntoIterator<Item = T>, mut write: impl FnMut(&mut String, T)) {
    out.push('[');
    for (index, item) in items.into_iter().enumerate() {
        if index > 0 {
            out.push(',');
        }
        write(out, item);
    }
    out.push(']');
}

/// Writes an object around values that are already JSON text.
pub struct ObjectWriter<'a> {
    out: &'a mut String,
    is_empty: bool,
}

impl<'a> ObjectWriter<'a> {
    pub fn open(out: &'a mut String) -> Self {
        out.push('{');
        Self { out, is_empty: true }
    }

    /// Starts a member; the caller appends its value.
    pub fn member(&mut self, name: &str) -> &mut String {
        if !std::mem::take(&mut self.is_empty) {
            self.out.push(',');
        }
        write_string(self.out, name);
        self.out.push(':');
        self.out
    }

    /// A faster `member` for a constant name that needs no escaping.
    #[inline]
    pub fn const_member(&mut self, name: &'static str) -> &mut String {
        debug_assert!(!name.contains(['"', '\\']), "`{name}` needs escaping");
        self.out.push_str(if std::mem::take(&mut self.is_empty) { "\"" } else { ",\"" });
        self.out.push_str(name);
        self.out.push_str("\":");
        self.out
    }

    pub fn string(&mut self, name: &str, text: &str) {
        write_string(self.member(name), text);
    }

    pub fn close(self) {
        self.out.push('}');
    }
}
