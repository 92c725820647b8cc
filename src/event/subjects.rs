//! An event's subject: its row's key as one text.

use std::borrow::Cow;
use std::fmt::Write;

use percent_encoding::percent_decode_str;

/// Joins a key's values into an event's subject. Ambiguous characters are percent-encoded, so that this is reversible.
pub fn subject(key: &[Cow<str>]) -> String {
    let is_composite = key.len() > 1;
    let mut subject = String::with_capacity(key.iter().map(|value| value.len() + 1).sum());
    for (index, value) in key.iter().enumerate() {
        if index > 0 {
            subject.push(':');
        }
        for (at, character) in value.char_indices() {
            let is_ambiguous = match character {
                ':' => is_composite,
                '%' => is_composite || looks_like_escape(&value[at + 1..]),
                _ => character.is_control(),
            };
            if is_ambiguous {
                for byte in character.encode_utf8(&mut [0; 4]).bytes() {
                    _ = write!(subject, "%{byte:02X}");
                }
            } else {
                subject.push(character);
            }
        }
    }
    subject
}

/// Returns whether a `%` before `text` would look like an encoded control character, or like the escaped form of one.
fn looks_like_escape(text: &str) -> bool {
    matches!(
        text.trim_start_matches("25").as_bytes(),
        [b'0' | b'1', b'0'..=b'9' | b'A'..=b'F', ..] | [b'7', b'F', ..] | [b'C', b'2', b'%', b'8' | b'9', ..]
    )
}

/// Reverses `subject`, for a key of `count` columns. Returns `None` if the text has another number of values.
pub fn split_subject(text: &str, count: usize) -> Option<Vec<String>> {
    let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    if count != 1 {
        return Some(Vec::from_iter(text.split(':').map(decode))).filter(|values| values.len() == count);
    }
    // In a single value, a `%` stands for itself unless it looks like an escape.
    let mut value = String::new();
    let mut rest = text;
    while let Some((before, after)) = rest.split_once('%') {
        let length = if after.starts_with("C2") { "C2%80".len() } else { 2 };
        let escape = after.get(..length).filter(|_| looks_like_escape(after)).unwrap_or_default();
        value.extend([before, &decode(&format!("%{escape}"))]);
        rest = &after[escape.len()..];
    }
    Some(vec![value + rest])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn subjects_escape_only_what_would_be_ambiguous() {
        assert_eq!(subject(&["a:b%é\n".into()]), "a:b%é%0A");
        assert_eq!(subject(&["%0A %250A %20 %25".into()]), "%250A %25250A %20 %25");
        assert_eq!(subject(&["a:b".into(), "5%\u{85}".into()]), "a%3Ab:5%25%C2%85");
    }

    #[test]
    fn a_subject_splits_into_its_values() {
        for key in [&["a:b%é\n"][..], &["%0A %250A %20 %25"], &["%C2\u{85}%C2%8é%"], &["a:b", "5%\u{85}"]] {
            let text = subject(&Vec::from_iter(key.iter().copied().map(Cow::from)));
            assert_eq!(split_subject(&text, key.len()).unwrap(), key);
        }
        assert_eq!(split_subject("a:b:c", 2), None);
    }
}
