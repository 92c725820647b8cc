//! A row's key as text: how it is written in a subject, and which spellings mean the same. No I/O.

use std::borrow::Cow;

use percent_encoding::percent_decode_str;

use crate::event;
use crate::model::Table;
use crate::model::catalog::Column;
use crate::value::{Json, Kind, json, temporal};

/// The values of some columns, each as text.
pub type Key = Vec<String>;

/// Returns the form that all spellings of one value share.
fn comparable(column: &Column, text: &str) -> String {
    let is_caseless = column.collation.as_ref().is_some_and(|name| name.ends_with("_ci") || name.contains("_CI_"));
    let parsed = match column.kind {
        Kind::Timestamp | Kind::TimestampTz => temporal::unix_micros(text).map(|micros| micros.to_string()),
        Kind::Float => text.parse::<f64>().ok().map(|number| number.to_string()),
        Kind::Array(_) | Kind::Json => Json::parse(text, json::MAX_DEPTH).ok().map(|value| {
            let mut compact = String::new();
            value.write(&mut compact);
            compact
        }),
        _ => is_caseless.then(|| column.equality.canonical(text).to_lowercase()),
    };
    parsed.unwrap_or_else(|| column.equality.canonical(text).into_owned())
}

pub fn comparable_key(table: &Table, columns: &[usize], key: &[impl AsRef<str>]) -> Key {
    if table.relay.is_some() {
        return key.iter().map(|text| text.as_ref().to_owned()).collect();
    }
    columns.iter().zip(key).map(|(&at, text)| comparable(&table.columns[at], text.as_ref())).collect()
}

/// Returns the columns by which the table's records name their row.
pub fn key_columns(table: &Table) -> &[usize] {
    table.events.as_ref().map_or(&table.key, |rule| &rule.key)
}

pub fn subject(key: &Key) -> String {
    event::subject(&Vec::from_iter(key.iter().map(Cow::from)))
}

/// Reverses `subject`. Returns `None` if the text has another number of values than there are columns.
pub fn parse_subject(table: &Table, columns: &[usize], text: &str) -> Option<Key> {
    let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let count = if table.relay.is_some() { 1 } else { columns.len() };
    if count == 1 {
        let decoded = vec![decode(text)];
        return Some(if subject(&decoded) == text { decoded } else { vec![text.to_owned()] });
    }
    Some(Key::from_iter(text.split(':').map(decode))).filter(|key| key.len() == count)
}
