//! Converts between a row's key, its event subject, and the id of its document. No I/O.

use aws_lc_rs::digest;
use base64::Engine as _;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;

use crate::event;
use crate::model::Table;
use crate::value::{Kind, LazyJson, Row, Value};

/// Both engines take ids of twice this length, but Meilisearch cannot filter by the longest of them.
const MAX_ID_BYTES: usize = 250;
/// Begins an id that is the base64 of a subject.
const ENCODED: &str = "_";
/// Begins an id that is the hash of a subject. The base64 of UTF-8 never begins with `_`.
const HASHED: &str = "__";

/// Returns the columns by which events name the table's rows.
pub fn key_columns(table: &Table) -> &[usize] {
    table.events.as_ref().map_or(&[], |rule| &rule.key)
}

/// Returns `None` if a value of the key is NULL, which `event-key` allows.
pub fn subject<'a>(key: impl IntoIterator<Item = &'a Value>) -> Option<String> {
    Some(event::subject(&key.into_iter().map(Value::as_text).collect::<Option<Vec<_>>>()?))
}

pub fn subject_of(table: &Table, row: &[Value]) -> Option<String> {
    subject(key_columns(table).iter().map(|&column| &row[column]))
}

/// Returns the keys that a subject can stand for. SQLite may store a number or a text that are written alike.
pub fn keys_of(table: &Table, subject: &str, is_loosely_typed: bool) -> Vec<Row> {
    let columns = key_columns(table);
    let Some(texts) = event::split_subject(subject, columns.len()) else { return Vec::new() };
    let mut keys = vec![Row::new()];
    for (&column, text) in columns.iter().zip(&texts) {
        let kind = &table.columns[column].kind;
        let input = match kind {
            Kind::Untyped => LazyJson::parse(text, 0).ok(),
            _ => Some(LazyJson::String(text.into())),
        };
        let typed = input.and_then(|input| Value::from_input(&input, kind).ok());
        // MySQL can store dates that do not exist.
        let is_temporal = matches!(kind, Kind::Date | Kind::Time | Kind::Timestamp | Kind::TimestampTz);
        let may_be_text = *kind == Kind::Untyped || typed.is_none() && (is_loosely_typed || is_temporal);
        let values = Vec::from_iter(typed.into_iter().chain(may_be_text.then(|| Value::text(&**text))));
        let extended =
            keys.iter().flat_map(|key| values.iter().map(|value| [key, std::slice::from_ref(value)].concat()));
        keys = extended.collect();
    }
    keys
}

/// Returns whether the subject's values are readable in an id, where `_` separates them.
fn is_plain(subject: &str, is_composite: bool) -> bool {
    let other = if is_composite { b':' } else { b'_' };
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'-' || byte == other;
    subject.bytes().next().is_some_and(|first| first != other) && subject.bytes().all(is_allowed)
}

pub fn document_id(table: &Table, subject: &str) -> String {
    encode(subject, key_columns(table).len() > 1)
}

fn encode(subject: &str, is_composite: bool) -> String {
    let id = if is_plain(subject, is_composite) {
        subject.replace(':', "_")
    } else {
        ENCODED.to_owned() + &BASE64_URL_SAFE_NO_PAD.encode(subject)
    };
    if id.len() <= MAX_ID_BYTES {
        return id;
    }
    HASHED.to_owned() + &hex::encode(digest::digest(&digest::SHA256, subject.as_bytes()))
}

pub fn is_hashed(id: &str) -> bool {
    id.starts_with(HASHED)
}

/// Reverses `document_id`. Returns `None` for a hashed id, and for one that no row can have.
pub fn subject_in(table: &Table, id: &str) -> Option<String> {
    decode(id, key_columns(table).len() > 1)
}

fn decode(id: &str, is_composite: bool) -> Option<String> {
    let subject = match id.strip_prefix(ENCODED) {
        Some(encoded) => String::from_utf8(BASE64_URL_SAFE_NO_PAD.decode(encoded).ok()?).ok()?,
        None if is_composite => id.replace('_', ":"),
        None => id.to_owned(),
    };
    (encode(&subject, is_composite) == id).then_some(subject)
}

/// Returns the name under which an include index lists a row.
pub fn row_hash(table: &Table, subject: &str) -> String {
    format!("{:016x}", event::stable_hash([&*table.aggregate, subject]))
}

#[test]
fn an_id_is_legal_in_both_engines_and_gives_its_subject_back() {
    let single = ["42", "-1", "a_b", "_a", "", "a:b", "a b", "é", "\u{10ffff}", "__"].map(|subject| (subject, false));
    for (subject, is_composite) in
        single.into_iter().chain(["1:2", "a_b:c", "a:b_c", ":a", "a:", ":"].map(|it| (it, true)))
    {
        let id = encode(subject, is_composite);
        assert!(!id.is_empty() && id.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte)));
        assert_eq!((decode(&id, is_composite).as_deref(), is_hashed(&id)), (Some(subject), false));
    }
    assert_eq!([encode("42", false), encode("7:a", true)], ["42", "7_a"]);
    let long = encode(&"x".repeat(251), false);
    assert!(is_hashed(&long) && decode(&long, false).is_none() && decode("a b", false).is_none());
}
