//! Keeps a table's secrets out of its copies, which only wildcards reach. A rule that names a table settles what it is.

use std::collections::BTreeSet;

use wildmatch::WildMatch;

use super::schema_history::{ColumnSchema, Copied, SchemaHistory, TableSchema};
use super::{Model, catalog};
use crate::problem::Problems;
use crate::rules::{Rules, Selector, TableSelector};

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

fn selectors(rules: &Rules) -> impl Iterator<Item = &TableSelector> {
    rules.0.iter().flat_map(|rule| &rule.selectors).filter_map(|selector| match selector {
        Selector::Tables(selector) => Some(&**selector),
        Selector::Root => None,
    })
}

/// A selector that has the table's own name.
fn naming<'a>(rules: &'a Rules, default_schema: &str, (schema, table): (&str, &str)) -> Option<&'a TableSelector> {
    selectors(rules).find(|it| {
        let is_in_schema = it.schema.as_ref().map_or(schema == default_schema, |name| name.matches(schema));
        is_in_schema && !it.table.is_wildcard() && it.table.matches(table)
    })
}

/// Such a table may hold another's columns under new names, and is gone when the tool ends. No wildcard applies to it.
pub(super) fn is_of_schema_tool(table: &catalog::Table, rules: &Rules, default_schema: &str) -> bool {
    table.name.contains('_')
        && SCHEMA_TOOL_TABLES.iter().any(|pattern| WildMatch::new(pattern).matches(&table.name))
        && naming(rules, default_schema, (&table.schema, &table.name)).is_none()
}

impl Model {
    /// Hides in each copy what its original hides, encrypts or denies. Gives the copied columns, for sinks to redact.
    pub fn guard_copies<'a>(
        &mut self,
        history: &'a SchemaHistory,
        rules: &Rules,
        problems: &mut Problems,
    ) -> Vec<Copied<'a>> {
        let naming = |table: &TableSchema| naming(rules, &self.default_schema, table.name.split_once('.')?);
        let mut all = history.copied_columns();
        all.retain(|copied| naming(copied.copy).is_none());
        let mut hidden = Vec::new();
        for copied in all.iter().filter(|copied| self.is_still_secret(copied)) {
            let Some(table) = self.table_named(&copied.copy.name).filter(|it| it.past.id == Some(copied.copy.id))
            else {
                continue;
            };
            for column in copied.names.iter().filter_map(|name| table.column_position(name)) {
                let is_key = table.key.contains(&column) || table.events.iter().any(|it| it.key.contains(&column));
                if is_key || table.hidden_columns[column] || hidden.contains(&(table.id, column)) {
                    continue;
                }
                hidden.push((table.id, column));
                let selector = naming(copied.original).or(selectors(rules).next());
                if let Some(selector) = selector.filter(|_| !table.is_hidden || table.gives_events()) {
                    let (name, column, original) =
                        (&table.aggregate, &table.columns[column].name, &copied.original.name);
                    let message = format!("`{name}` looks like a copy of `{original}`, so its `{column}` is hidden");
                    problems.warn(selector.span, message, "if it is no copy, name it in a rule without a wildcard");
                }
            }
        }
        for (id, column) in hidden {
            let table = &mut self.tables[id];
            table.hidden_columns[column] = true;
            table.is_hidden |= !table.hidden_columns.contains(&false);
            if let Some(rule) = &mut table.events {
                rule.fields.retain(|field| field.column != column);
            }
        }
        all
    }

    /// The history's word stands for an original that is gone, or has slipped out from under its rules.
    fn is_still_secret(&self, Copied { original, original_column, .. }: &Copied) -> bool {
        let table =
            self.table_named(&original.name).filter(|it| it.past.id == Some(original.id) && it.denial.is_none());
        let present = table.and_then(|table| Some((table, table.column_position(&original_column.name)?)));
        original_column.is_secret
            && present.is_none_or(|(table, column)| {
                table.hidden_columns[column]
                    || table.guards.encrypted.contains_key(&column)
                    || table.guards.policy.as_ref().is_some_and(|policy| policy.read_deny.contains(&column))
            })
    }

    /// The columns to withhold of a table that the log has shown and this model lacks.
    pub fn secrets_copied_to(&self, table: &catalog::Table, rules: &Rules) -> BTreeSet<String> {
        if naming(rules, &self.default_schema, (&table.schema, &table.name)).is_some() {
            return BTreeSet::new();
        }
        let columns =
            table.column_names().map(|name| ColumnSchema { name: name.to_owned(), ..ColumnSchema::default() });
        let schema = TableSchema { name: table.full_name(), columns: columns.collect(), ..TableSchema::default() };
        self.schema_history.columns_copied_to(&schema)
    }
}
