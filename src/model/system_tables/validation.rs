//! Validates the columns, keys and indexes of existing system tables, which the user may have created by hand.

use super::change_sets::OUTBOX_WITH_SETS;
use super::definitions::{ColumnType, PENDING, SystemIndex, TableDefinition, full_index_columns, with_numeric_flags};
use super::looks_like;
use crate::model::catalog::{Catalog, Column, GeneratedIds, Table};
use crate::problem::{Problems, Span};
use crate::value::Kind;

pub fn check(catalog: &Catalog, table: &Table, definition: &TableDefinition, span: Span, problems: &mut Problems) {
    let name = table.full_name();
    table.require_transactions(span, problems);
    for (wanted, column) in definition.columns.iter().zip(&table.columns) {
        if let Some(objection) = column_problem(wanted.column_type, column, catalog.is_loosely_typed) {
            let hint = "alter it, or name a new table for `afterword migrate` to create";
            problems.error(span, format!("the column `{}` of `{name}` {objection}", column.name), hint);
        }
    }
    if !table.key.iter().map(|&column| definition.columns[column].name).eq(definition.key.split(", ")) {
        let message = format!("the primary key of `{name}` is not `{}`", definition.key);
        problems.error(span, message, "make that its primary key");
    }
}

pub fn check_outbox(catalog: &Catalog, outbox: &Table, span: Span, problems: &mut Problems) {
    let name = outbox.full_name();
    if let Some(fix) = outbox.hides_rows {
        problems.error(span, format!("row security may hide rows of `{name}`"), fix);
    }
    match outbox.generated_ids {
        GeneratedIds::Increasing => {}
        GeneratedIds::Cached => problems.error(
            span,
            format!("the sequence of `{name}` caches ids, which would deliver a key's events out of order"),
            "run `ALTER SEQUENCE … CACHE 1` on it",
        ),
        GeneratedIds::Reused => problems.warn(
            span,
            format!("`{name}` reuses an id once its newest row is deleted"),
            "consumers would drop such an event as a duplicate: declare `id INTEGER PRIMARY KEY AUTOINCREMENT`",
        ),
    }
    if !outbox.indexes.iter().any(|index| index.predicate.to_lowercase().contains("dispatched_at")) {
        let index = PENDING.name(&outbox.name);
        let SystemIndex { columns, predicate, .. } = PENDING;
        let table = if outbox.schema == catalog.default_schema { &outbox.name } else { &name };
        let filter = if catalog.has_booleans {
            format!("WHERE {predicate}")
        } else {
            format!("INCLUDE (dispatched_at, dead) WHERE {}", with_numeric_flags(predicate))
        };
        let hint = if catalog.has_partial_indexes {
            format!("CREATE INDEX {index} ON {table} ({columns}) {filter};")
        } else {
            format!("CREATE INDEX {index} ON {table} ({});", full_index_columns(columns, predicate).join(", "))
        };
        problems.warn(span, format!("`{name}` has no index of its pending rows, so each start reads all of it"), hint);
    }
}

/// Warns of a second outbox: a schema has one change set table, which does not record which outbox a set used.
pub fn check_sole_outbox_of_sets(catalog: &Catalog, outbox: &Table, span: Span, problems: &mut Problems) {
    let mut others = catalog.tables.iter().filter(|it| it.schema == outbox.schema && it.name != outbox.name);
    if let Some(other) = others.find(|table| looks_like(catalog, table, &OUTBOX_WITH_SETS)) {
        let message = format!("`{}` is a second outbox for this schema's change sets", other.full_name());
        problems.warn(span, message, "if a deployment uses it, move one of the two to a schema of its own");
    }
}

/// Returns the reason, if any, why an existing column cannot serve as this type.
fn column_problem(wanted: ColumnType, column: &Column, is_loosely_typed: bool) -> Option<&'static str> {
    let kind = &column.kind;
    match wanted {
        ColumnType::Serial | ColumnType::Counter if !kind.is_integer() => Some("must be an integer"),
        ColumnType::Serial | ColumnType::Counter | ColumnType::Flag | ColumnType::CreationTime
            if !column.has_default =>
        {
            Some("needs a default")
        }
        ColumnType::OptionalText | ColumnType::OptionalJson | ColumnType::OptionalTime if !column.is_nullable => {
            Some("must allow NULL")
        }
        ColumnType::OptionalTime if column.has_default => {
            Some("must have no default, or new events would look delivered")
        }
        _ if is_loosely_typed => None,
        ColumnType::Flag if *kind != Kind::Bool => Some("must be a boolean"),
        ColumnType::Json | ColumnType::OptionalJson if !matches!(kind, Kind::Json | Kind::Text) => {
            Some("must hold JSON or text")
        }
        ColumnType::Time | ColumnType::CreationTime | ColumnType::OptionalTime
            if !matches!(kind, Kind::Timestamp | Kind::TimestampTz) =>
        {
            Some("must be a timestamp")
        }
        _ => None,
    }
}
