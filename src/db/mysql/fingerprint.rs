//! Computes a table's fingerprint, either from a whole `Listing` or by querying that table alone. The two must agree.

use super::listing::{self, COLUMNS, KEY_COLUMNS, Schema, TRIGGERS, text};
use super::session::Session;
use super::values::quoted;
use crate::db::SchemaCheck;
use crate::error::Result;
use crate::model::catalog::{Fingerprint, Table, UnseenCascade, digest};

type Row = Vec<Option<String>>;

/// Returns the rows whose first cell is `table`. `rows` must be sorted.
fn rows_for<'a>(rows: &'a [Row], table: &str) -> &'a [Row] {
    &rows[rows.partition_point(|row| text(&row[0]) < table)..rows.partition_point(|row| text(&row[0]) <= table)]
}

/// Hashes a table's triggers and incoming foreign keys. Without InnoDB's `cascades`, only its own schema's keys count.
fn dependents(table: &Table, triggers: &[Row], cascades: Option<&[Row]>, key_columns: &[Row]) -> i64 {
    let references_table = |row: &&Row| text(&row[4]) == table.schema && text(&row[5]) == table.name;
    let keys = match cascades {
        Some(cascades) => digest(rows_for(cascades, &table.name)),
        None => digest(key_columns.iter().filter(references_table)),
    };
    keys.wrapping_add(digest(rows_for(triggers, &table.name)))
}

pub fn from_listing(schema: &Schema, table: &Table) -> Fingerprint {
    Fingerprint {
        columns: digest(rows_for(&schema.columns, &table.name)),
        dependents: dependents(table, &schema.triggers, schema.cascades.as_deref(), &schema.key_columns),
    }
}

pub async fn is_current(session: &mut Session, tables: &[&Table], check: SchemaCheck) -> Result<bool> {
    let columns =
        |table: &&Table| format!("{COLUMNS}{} AND TABLE_NAME = {}", quoted(&table.schema), quoted(&table.name));
    let replies = listing::query_sorted(session, &Vec::from_iter(tables.iter().map(columns))).await?;
    if tables.iter().zip(replies).any(|(table, rows)| table.fingerprint.columns != digest(rows)) {
        return Ok(false);
    }
    if check == SchemaCheck::Columns {
        return Ok(true);
    }
    for tables in tables.chunk_by(|a, b| a.schema == b.schema) {
        let schema = &tables[0].schema;
        let sees_cascades = !matches!(tables[0].unseen_cascade, Some(UnseenCascade::Possible(_)));
        let keys = if sees_cascades {
            listing::cascades(session.flavour, schema)
        } else {
            [KEY_COLUMNS, &quoted(schema)].concat()
        };
        let triggers =
            |table: &&Table| format!("{TRIGGERS}{} AND EVENT_OBJECT_TABLE = {}", quoted(schema), quoted(&table.name));
        let mut replies =
            listing::query_sorted(session, &Vec::from_iter(tables.iter().map(triggers).chain([keys]))).await?;
        let keys = replies.pop().unwrap_or_default();
        for (table, triggers) in tables.iter().zip(replies) {
            if table.fingerprint.dependents != dependents(table, &triggers, sees_cascades.then_some(&keys), &keys) {
                return Ok(false);
            }
        }
    }
    Ok(true)
}
