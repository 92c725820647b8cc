//! A row's key as text: how it is written in a subject, and which spellings mean the same. No I/O.

use std::borrow::Cow;

use crate::event;
use crate::model::Table;
use crate::model::catalog::Column;
use crate::value::{Json, Kind, json, temporal};

/// The values of some columns, each as text.
pub type Key = Vec<String>;

/// Returns the form that all spellings of one value share.
fn comparable(column: &Column, text: &str) -> String {
    let collation = column.collation.as_deref().unwrap_or_default();
    let is_caseless = collation.ends_with("_ci") || collation.contains("_CI_") || collation == "case_insensitive";
    let parsed = match column.kind {
        Kind::Timestamp | Kind::TimestampTz => temporal::unix_micros(text).map(|micros| micros.to_string()),
        Kind::Float => text.parse::<f64>().ok().map(|number| number.to_string()),
        Kind::Array(_) | Kind::Json => Json::parse(text, json::MAX_DEPTH).ok().map(|value| {
            let mut compact = String::new();
            value.write(&mut compact);
            compact
        }),
        _ if collation == "NOCASE" => Some(text.to_ascii_lowercase()),
        _ if collation == "RTRIM" => Some(text.trim_end_matches(' ').to_owned()),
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

/// A relayed event's subject is one value, whatever the key of its table.
pub fn parse_subject(table: &Table, columns: &[usize], text: &str) -> Option<Key> {
    event::split_subject(text, if table.relay.is_some() { 1 } else { columns.len() })
}
