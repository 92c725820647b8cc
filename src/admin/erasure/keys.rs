//! A row's key as text: how it is written in a subject, and which spellings mean the same. No I/O.

use std::borrow::Cow;

use crate::event;
use crate::model::catalog::Column;
use crate::model::{ForeignKeyId, Model, Table};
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

/// A relayed event's subject is one value, whatever the key of its table.
pub fn parse_subject(table: &Table, columns: &[usize], text: &str) -> Option<Key> {
    event::split_subject(text, if table.relay.is_some() { 1 } else { columns.len() })
}

/// Hashes a row's reference to its parent, given in the form of `comparable_key`. Erasures store the result, so it
/// depends on no name that a rename changes, and may itself change only with the format version.
pub fn reference_hash(model: &Model, id: ForeignKeyId, values: &Key) -> i64 {
    let fk = &model.foreign_keys[id];
    let (child, parent) = (&model.tables[fk.child], &model.tables[fk.parent]);
    let schema = parent.identity.id.and_then(|id| model.schema_history.table(id));
    // A migration can replace the primary key's column with a wider one, which has another id.
    let other_columns = fk.referenced.iter().filter(|at| !parent.key.contains(at));
    let ids = format!("{:?}", Vec::from_iter(other_columns.filter_map(|&at| Some(schema?.columns.get(at)?.id))));
    event::stable_hash(
        [child.hash_name(), parent.hash_name(), &ids].into_iter().chain(values.iter().map(String::as_str)),
    )
}
