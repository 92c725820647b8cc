//! Applies a table's column guards to its copies, such as backups. A table that a rule names is never treated as one.

use std::collections::BTreeSet;

use wildmatch::WildMatch;

use super::schema_history::{ColumnSchema, CopiedColumn, SchemaHistory, TableSchema};
use super::{Model, Table, catalog};
use crate::problem::Problems;
use crate::rules::{PayloadMode, Rules, TableSelector};

/// The working tables of gh-ost, pt-online-schema-change, Spirit, LHM, Facebook's OSC, Vitess and pg-osc.
const SCHEMA_TOOL_TABLES: [&str; 12] = [
    "_*_gho",
    "_*_ghc",
    "_*_del",
    "_*_new",
    "_*_old",
    "_*_chkpnt",
    "lhmn_*",
    "lhma_*",
    "__osc_*",
    "_vt_*",
    "_*_vrepl",
    "pgosc_*",
];

/// Returns a selector that names the table without a wildcard.
fn selector_for<'a>(
    rules: &'a Rules,
    default_schema: &str,
    (schema, table): (&str, &str),
) -> Option<&'a TableSelector> {
    let mut selectors = rules.table_selectors();
    selectors.find(|it| it.matches_schema(default_schema, schema) && !it.table.is_wildcard() && it.table.matches(table))
}

/// Returns whether this is an online schema tool's working table. Wildcard rules skip such a table, because it may
/// contain another table's columns under new names, and is dropped when the tool finishes.
pub(super) fn is_schema_tool_table(table: &catalog::Table, rules: &Rules, default_schema: &str) -> bool {
    table.name.contains('_')
        && SCHEMA_TOOL_TABLES.iter().any(|pattern| WildMatch::new(pattern).matches(&table.name))
        && selector_for(rules, default_schema, (&table.schema, &table.name)).is_none()
}

impl Table {
    /// Returns whether the column is hidden, encrypted or denied to some readers.
    pub fn is_secret(&self, column: usize) -> bool {
        self.hidden_columns[column]
            || self.guards.encrypted.contains_key(&column)
            || self.guards.policy.as_ref().is_some_and(|policy| policy.read_deny.contains(&column))
    }

    /// Returns whether `event-fields` or `event-payload` omits the column from all events.
    pub fn is_unsent(&self, column: usize) -> bool {
        self.events.as_ref().is_some_and(|rule| {
            let is_left_out = rule.are_fields_named && rule.fields.iter().all(|field| field.column != column);
            !rule.key.contains(&column) && (is_left_out || matches!(rule.mode, PayloadMode::Keys))
        })
    }
}

impl Model {
    /// Hides in each copy the columns that its original hides, encrypts or denies, and omits from its events the
    /// columns that the original's events omit. Returns the copied columns, so that sinks can redact them.
    pub fn guard_copies<'a>(
        &mut self,
        history: &'a SchemaHistory,
        rules: &Rules,
        problems: &mut Problems,
    ) -> Vec<CopiedColumn<'a>> {
        let selector_of = |table: &TableSchema| selector_for(rules, &self.default_schema, table.name.split_once('.')?);
        let mut copies = history.copied_columns();
        copies.retain(|copied| selector_of(copied.copy).is_none());
        let mut hidden = Vec::new();
        let mut unsent = Vec::new();
        for copied in &copies {
            let is_secret = copied.original_column.is_secret && self.is_still_guarded(copied, Table::is_secret);
            let is_unsent = copied.original_column.is_unsent && self.is_still_guarded(copied, Table::is_unsent);
            let Some(table) = self.table_named(&copied.copy.name).filter(|it| it.identity.id == Some(copied.copy.id))
            else {
                continue;
            };
            for column in copied.names.iter().filter_map(|name| table.column_position(name)) {
                let is_key = table.key.contains(&column) || table.events.iter().any(|it| it.key.contains(&column));
                if is_key || table.hidden_columns[column] || hidden.contains(&(table.id, column)) {
                    continue;
                }
                if is_unsent {
                    unsent.push((table.id, column));
                }
                if !is_secret {
                    continue;
                }
                hidden.push((table.id, column));
                let selector = selector_of(copied.original).or(rules.table_selectors().next());
                if let Some(selector) = selector.filter(|_| !table.is_hidden || table.has_events()) {
                    let name = &table.aggregate;
                    let column = &table.columns[column].name;
                    let original = &copied.original.name;
                    let message = format!("`{name}` looks like a copy of `{original}`, so its `{column}` is hidden");
                    problems.warn(selector.span, message, "if it is no copy, name it in a rule without a wildcard");
                }
            }
        }
        for &(id, column) in &hidden {
            let table = &mut self.tables[id];
            table.hidden_columns[column] = true;
            table.is_hidden |= !table.hidden_columns.contains(&false);
        }
        for (id, column) in hidden.into_iter().chain(unsent) {
            let table = &mut self.tables[id];
            table.unsent_columns.push(column);
            if let Some(rule) = &mut table.events {
                rule.fields.retain(|field| field.column != column);
            }
        }
        copies
    }

    /// Returns whether the original column still has `guard`. Trusts the schema history if it is gone or denied.
    fn is_still_guarded(&self, copied: &CopiedColumn, guard: fn(&Table, usize) -> bool) -> bool {
        let CopiedColumn { original, original_column, .. } = copied;
        let table =
            self.table_named(&original.name).filter(|it| it.identity.id == Some(original.id) && it.denial.is_none());
        let current = table.and_then(|table| Some((table, table.column_position(&original_column.name)?)));
        current.is_none_or(|(table, column)| guard(table, column))
    }

    /// Returns the columns to withhold from the events of a relation that is in the log but not in this model.
    pub fn secrets_copied_to(&self, table: &catalog::Table, rules: &Rules) -> BTreeSet<String> {
        if selector_for(rules, &self.default_schema, (&table.schema, &table.name)).is_some() {
            return BTreeSet::new();
        }
        let columns =
            table.column_names().map(|name| ColumnSchema { name: name.to_owned(), ..ColumnSchema::default() });
        let schema = TableSchema { name: table.full_name(), columns: columns.collect(), ..TableSchema::default() };
        self.schema_history.columns_copied_to(&schema)
    }
}
