//! Recognizes an outbox table's columns by the names that applications commonly give them.

use super::{DoneMarker, Status, done};
use crate::model::catalog::{Column, Table};
use crate::rules::RelayMode;
use crate::value::{Kind, Value};

const CREATED: [&str; 7] = ["created", "creation", "create", "inserted", "added", "occurred", "timestamp"];
const SENT: [&str; 8] =
    ["sent", "published", "processed", "dispatched", "delivered", "relayed", "completed", "succeeded"];

/// Returns whether the name is `word` in any naming style, as `is_sent`, `sent_at` and `SentOnUtc` are `sent`.
fn is_named(column: &Column, word: &str) -> bool {
    let name = column.name.replace('_', "").to_lowercase();
    let suffix = name.strip_prefix("is").unwrap_or(&name).strip_prefix(word).map(|it| it.trim_end_matches("utc"));
    suffix.is_some_and(|suffix| ["", "at", "on", "date", "time", "timestamp", "name"].contains(&suffix))
}

/// Returns the column that best shows in which order the rows were inserted: a serial one, or else their creation time.
pub(super) fn creation_order(table: &Table) -> Option<usize> {
    let usable = || table.columns.iter().enumerate().filter(|(_, it)| it.is_readable && !it.has_update_default);
    let is_time = |it: &Column| matches!(it.kind, Kind::Timestamp | Kind::TimestampTz) || it.kind.is_integer();
    let time = || CREATED.iter().find_map(|word| usable().find(|(_, it)| is_time(it) && is_named(it, word)));
    let is_own_serial = |it: &Column| it.is_serial && it.kind.is_integer() && it.name != super::ADDED_NUMBER;
    usable().find(|(_, it)| is_own_serial(it)).or_else(time).map(|(position, _)| position)
}

/// Returns the columns in which the application seems to mark the rows that it has sent.
pub(super) fn markers(table: &Table, is_loosely_typed: bool) -> Vec<DoneMarker> {
    let marker = |column: &Column| {
        if SENT.iter().any(|word| is_named(column, word)) {
            done::marker(column, None, RelayMode::Log, is_loosely_typed).ok()
        } else if is_named(column, "status") || is_named(column, "state") {
            sent_statuses(column)
        } else {
            None
        }
    };
    table.columns.iter().filter(|column| column.is_readable).filter_map(marker).collect()
}

fn sent_statuses(column: &Column) -> Option<DoneMarker> {
    let spellings = |word: &str| [word.to_owned(), word.to_uppercase(), word[..1].to_uppercase() + &word[1..]];
    let is_possible = |word: &String| column.labels.as_ref().map_or(column.kind == Kind::Text, |it| it.contains(word));
    let done = Vec::from_iter(SENT.into_iter().flat_map(spellings).filter(is_possible).map(Value::text));
    let status = Status { column: column.name.clone(), is_nullable: column.is_nullable, pending: Value::Null, done };
    (!status.done.is_empty()).then_some(DoneMarker::Status(status))
}
