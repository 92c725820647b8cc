//! The subscription of a sink that reads rows for itself, and uses events only to learn which rows have changed.

use super::Subscription;
use super::names::TablePattern;
use crate::model::Table;
use crate::problem::Span;

impl Subscription {
    /// Returns the subscription to every event of these tables. A row that no longer passes the sink's `tenant` or
    /// `filter` has to leave its index, so those apply to rows instead. Call it after `follow_renames`.
    pub fn for_documents(&self, tables: &[&Table], indexed: &[&Table], span: Span) -> Self {
        let indexed = Some(indexed.iter().map(|table| table.aggregate.clone()).collect());
        let lists =
            vec![tables.iter().map(|table| TablePattern::exactly((&table.schema, &table.name), span)).collect()];
        let mut widened = Self { lists, indexed, tenants: Vec::new(), filter: None, ..self.clone() };
        for (name, table_filter) in &mut widened.known {
            table_filter.is_listed =
                tables.iter().any(|it| it.aggregate == *name || it.identity.former_names.contains(name));
        }
        widened
    }

    /// Returns whether this is a search sink that has no index of the table, and so needs no backfill of it.
    pub fn only_includes(&self, table: &Table) -> bool {
        self.indexed.as_ref().is_some_and(|indexed| !indexed.contains(&table.aggregate))
    }

    /// Returns the tenants and the filter.
    pub fn row_conditions(&self) -> impl Iterator<Item = &str> {
        self.tenants.iter().chain(self.filter.iter().map(|filter| &filter.source)).map(String::as_str)
    }

    pub fn selects_rows(&self) -> bool {
        self.row_conditions().next().is_some()
    }
}
