//! JSON that is parsed lazily, one level at a time. A tree of tiny values takes fifty times the memory of its text, so
//! a caller's input is never parsed into a tree.

use std::borrow::Cow;
use std::fmt;

use serde_json::value::RawValue;

use super::json::{self, ParseError};

/// The outermost level of a JSON value. The text of a list or an object has passed `LazyJson::check`.
#[derive(Clone, Debug, PartialEq)]
pub enum LazyJson<'a> {
    Null,
    Bool(bool),
    Number(&'a str),
    String(Cow<'a, str>),
    List(Items<'a>),
    Object(Members<'a>),
}

/// An iterator over the items of a list. Contains the unread text between the brackets.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Items<'a>(&'a str);

#[derive(Clone, Debug, PartialEq)]
pub struct Members<'a>(Items<'a>);

/// An iterator over the strings, numbers, keywords and punctuation of valid JSON. Contains the unread text.
struct Tokens<'a>(&'a str);

impl<'a> LazyJson<'a> {
    pub fn parse(text: &'a str, depth: usize) -> Result<Self, ParseError> {
        let raw = serde_json::from_str(text)?;
        Self::check(raw, depth).map(|()| Self::from_checked(raw.get()))
    }

    /// Rejects two things that `RawValue` accepts: nesting deeper than `depth`, and unpaired surrogate escapes.
    pub fn check(raw: &RawValue, mut depth: usize) -> Result<(), ParseError> {
        for token in Tokens(raw.get()) {
            match token.as_bytes() {
                [b'[' | b'{'] => depth = depth.checked_sub(1).ok_or(ParseError::TooDeep)?,
                [b']' | b'}'] => depth += 1,
                [b'"', ..] if token.contains('\\') => _ = serde_json::from_str::<String>(token)?,
                _ => {}
            }
        }
        Ok(())
    }

    /// `text` must be a single value that would pass `check`, with no surrounding whitespace.
    pub fn from_checked(text: &'a str) -> Self {
        let inside = || &text[1..text.len() - 1];
        match text.as_bytes().first() {
            Some(b'[') => Self::List(Items(inside())),
            Some(b'{') => Self::Object(Members(Items(inside()))),
            Some(b'"') if text.contains('\\') => {
                Self::String(serde_json::from_str::<String>(text).unwrap_or_default().into())
            }
            Some(b'"') => Self::String(inside().into()),
            Some(b't' | b'f') => Self::Bool(text == "true"),
            Some(b'n') | None => Self::Null,
            _ => Self::Number(text),
        }
    }

    fn tokens_inside(&self) -> Tokens<'a> {
        match self {
            Self::List(Items(text)) | Self::Object(Members(Items(text))) => Tokens(text),
            _ => Tokens(""),
        }
    }

    /// Returns every number in the value, at any depth.
    pub fn numbers(&self) -> impl Iterator<Item = &'a str> {
        let own = if let Self::Number(digits) = self { Some(*digits) } else { None };
        own.into_iter().chain(self.tokens_inside().filter(|token| matches!(token.as_bytes()[0], b'-' | b'0'..=b'9')))
    }

    /// Returns the value as JSON without whitespace or unnecessary escapes.
    pub fn to_json(&self) -> String {
        let mut out = String::with_capacity(self.tokens_inside().0.len() + 2);
        let mut enclose = |open, close| {
            out.push(open);
            for token in self.tokens_inside() {
                if token.starts_with('"') && token.contains('\\') {
                    out.push_str(&LazyJson::from_checked(token).to_json());
                } else {
                    out.push_str(token);
                }
            }
            out.push(close);
        };
        match self {
            Self::List(_) => enclose('[', ']'),
            Self::Object(_) => enclose('{', '}'),
            Self::Null => out.push_str("null"),
            Self::Bool(value) => out.push_str(if *value { "true" } else { "false" }),
            Self::Number(digits) => out.push_str(digits),
            Self::String(text) => json::write_string(&mut out, text),
        }
        out
    }
}

impl fmt::Display for LazyJson<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.to_json())
    }
}

impl<'a> Iterator for Tokens<'a> {
    type Item = &'a str;

    fn next(&mut self) -> Option<&'a str> {
        let text = self.0.trim_ascii_start();
        let bytes = text.as_bytes();
        let mut end = 1;
        match *bytes.first()? {
            b'[' | b']' | b'{' | b'}' | b',' | b':' => {}
            b'"' => {
                while bytes[end] != b'"' {
                    end += if bytes[end] == b'\\' { 2 } else { 1 };
                }
                end += 1;
            }
            _ => {
                while end < bytes.len() && !matches!(bytes[end], b']' | b'}' | b',' | ..=b' ') {
                    end += 1;
                }
            }
        }
        self.0 = &text[end..];
        Some(&text[..end])
    }
}

impl<'a> Iterator for Items<'a> {
    type Item = LazyJson<'a>;

    fn next(&mut self) -> Option<LazyJson<'a>> {
        let text = self.0.trim_ascii_start();
        let mut tokens = Tokens(text);
        let mut depth = 0_usize;
        loop {
            match tokens.next()?.as_bytes()[0] {
                b'[' | b'{' => depth += 1,
                b']' | b'}' => depth -= 1,
                _ => {}
            }
            if depth == 0 {
                break;
            }
        }
        let item = &text[..text.len() - tokens.0.len()];
        // Skip the comma, or the colon after a member's name.
        tokens.next();
        self.0 = tokens.0;
        Some(LazyJson::from_checked(item))
    }
}

impl<'a> Iterator for Members<'a> {
    type Item = (Cow<'a, str>, LazyJson<'a>);

    fn next(&mut self) -> Option<Self::Item> {
        let LazyJson::String(name) = self.0.next()? else { return None };
        Some((name, self.0.next()?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::value::Json;

    fn tree(lazy: LazyJson) -> Json {
        match lazy {
            LazyJson::Null => Json::Null,
            LazyJson::Bool(value) => Json::Bool(value),
            LazyJson::Number(digits) => Json::Number(digits.into()),
            LazyJson::String(text) => Json::String(text.into()),
            LazyJson::List(items) => Json::List(items.map(tree).collect()),
            LazyJson::Object(members) => {
                Json::Object(members.map(|(name, value)| (name.into(), tree(value))).collect())
            }
        }
    }

    fn random_json(random: &mut fastrand::Rng, depth: usize) -> String {
        const STRINGS: [&str; 7] =
            [r#""""#, r#""é]""#, r#""\\""#, r#""\",{""#, r#""\u00e9\/""#, r#""\ud83d\ude80""#, r#""\ud800""#];
        let space = random.choice(["", "", " ", "\r\n\t"]).unwrap();
        let kind = random.u8(..if depth == 0 { 2 } else { 5 });
        let count = random.u8(..4);
        let mut inner = |name: &str| {
            Vec::from_iter((0..count).map(|_| format!("{name}{}", random_json(random, depth - 1)))).join(",")
        };
        let value = match kind {
            0 => random.choice(["null", "true", "false", "0", "-1.50e+3"]).unwrap().to_owned(),
            1 => random.choice(STRINGS).unwrap().to_owned(),
            2 => format!("{{{}{space}}}", inner(&format!("{}{space}:", STRINGS[count as usize]))),
            _ => format!("[{space}{}]", inner("")),
        };
        format!("{space}{value}{space}")
    }

    #[test]
    fn it_reads_and_refuses_what_the_tree_does() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut accepted = 0;
        for _ in 0..5000 {
            let text = random_json(&mut random, 4);
            let lazy = LazyJson::parse(&text, 3).ok();
            let expected = Json::parse(&text, 3).ok();
            assert_eq!(lazy.as_ref().map(LazyJson::to_json), expected.as_ref().map(Json::to_string), "{text}");
            assert_eq!(lazy.map(tree), expected, "{text}");
            accepted += usize::from(expected.is_some());
        }
        assert!((2000..4900).contains(&accepted), "{accepted}");
    }
}
