//! The `relay` rule, which says how to read an application's own outbox table.

mod builder;
mod conventions;
mod done;
mod row_checks;

pub(super) use builder::rule;
pub use done::{DoneMarker, Status};
pub use row_checks::{Refusal, RowCheck};

use super::catalog::{Column, GeneratedIds, Table};
use crate::event::stable_hash;
use crate::problem::Span;

/// The column that `migrate` adds to number the rows of a table that has no suitable integer column.
const ADDED_NUMBER: &str = "afterword_order";
/// The column that `migrate` adds to record the order of insertion, where the database keeps no trace of it.
pub const ARRIVAL_COLUMN: &str = "afterword_arrival";
const INDEX_PREFIX: &str = "afterword_";
const DEFAULT_DONE: &str = "published_at";

#[derive(Clone)]
pub struct Relay {
    pub span: Span,
    pub id: usize,
    pub key: Option<Attribute>,
    pub event_type: Option<Attribute>,
    /// The keys among `relay-key` and `relay-type` that are not set, and whose default column the table lacks.
    pub unmatched_keys: Vec<&'static str>,
    pub payload: usize,
    /// The payload column may contain bytes whatever its declared type, so it is read as bytes.
    pub is_payload_untyped: bool,
    pub aggregate: Option<Attribute>,
    pub tenant: Option<usize>,
    pub time: Option<usize>,
    pub headers: Vec<usize>,
    pub order: Option<usize>,
    /// Without an `order`, the column that orders the rows whose insertion Afterword has not seen.
    pub creation_order: Option<usize>,
    pub done: DoneMarker,
    /// The columns in which the application seems to mark its sent rows, if the relay has no marker to tell them by.
    pub unnamed_markers: Vec<DoneMarker>,
    /// The marker that `migrate` last prepared the table for, if that is another. `require_relays` sets it.
    pub former_marker: Option<DoneMarker>,
    pub starts_now: bool,
    /// `None` for `relay: log`.
    pub numbering: Option<Numbering>,
}

/// Where a row has one of its event's attributes.
#[derive(Clone)]
pub struct Attribute {
    pub column: usize,
    /// The path to a member of the column's JSON. It is empty for the column's whole value.
    pub members: Vec<String>,
}

/// The unique integer column by which polling and the system tables identify a row.
#[derive(Clone)]
pub struct Numbering {
    pub column: String,
    pub assigner: Assigner,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Assigner {
    /// The database gives each row a higher number than all earlier rows.
    Sequence,
    /// Afterword numbers the rows as it finds them, in the relay's sort order.
    Afterword,
}

/// The rows that an index of a polled table covers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RelayIndex {
    Pending,
    Numbered,
    Unnumbered,
}

impl Relay {
    /// Returns the columns that an event is built from.
    pub fn columns(&self) -> Vec<usize> {
        let [key, event_type, aggregate] = self.attribute_columns();
        let parts = [Some(self.id), key, event_type, Some(self.payload), aggregate, self.tenant, self.time];
        parts.into_iter().flatten().chain(self.headers.clone()).collect()
    }

    /// Returns the columns of the key, the type and the aggregate.
    pub fn attribute_columns(&self) -> [Option<usize>; 3] {
        [&self.key, &self.event_type, &self.aggregate].map(|part| part.as_ref().map(|it| it.column))
    }

    /// Returns whether events show the column's value. The tenant and the time do not count.
    pub fn sends(&self, column: usize) -> bool {
        [self.id, self.payload].contains(&column)
            || self.attribute_columns().contains(&Some(column))
            || self.headers.contains(&column)
    }

    /// Returns a polled relay of a table's first three columns, for which `migrate` adds everything that it can.
    #[cfg(test)]
    pub fn example(span: Span) -> Self {
        Self {
            span,
            id: 0,
            key: Some(Attribute { column: 1, members: Vec::new() }),
            event_type: Some(Attribute { column: 1, members: Vec::new() }),
            unmatched_keys: Vec::new(),
            payload: 2,
            is_payload_untyped: false,
            aggregate: None,
            tenant: None,
            time: None,
            headers: Vec::new(),
            order: None,
            creation_order: None,
            done: DoneMarker::Time(DEFAULT_DONE.into()),
            unnamed_markers: Vec::new(),
            former_marker: None,
            starts_now: true,
            numbering: Some(Numbering { column: ADDED_NUMBER.into(), assigner: Assigner::Afterword }),
        }
    }

    /// Returns the columns by which rows are ordered. An integer id breaks ties.
    pub fn sort_columns<'t>(&self, table: &'t Table) -> Vec<&'t Column> {
        let id = Some(self.id).filter(|&id| self.order != Some(id) && table.columns[id].kind.is_integer());
        self.order.into_iter().chain(id).map(|column| &table.columns[column]).collect()
    }

    /// Returns whether the id is an integer that the application, or SQLite, may give to a later row once it is free.
    pub fn reuses_ids(&self, table: &Table) -> bool {
        table.columns[self.id].kind.is_integer() && !never_repeats(table, self.id)
    }

    pub fn indexes(&self, table: &Table) -> Vec<RelayIndex> {
        let Some(Numbering { column, assigner }) = &self.numbering else { return Vec::new() };
        let is_key = matches!(table.key[..], [only] if table.columns[only].name == *column);
        let needs = [
            (RelayIndex::Pending, self.done.column().is_some()),
            (RelayIndex::Numbered, !is_key),
            (RelayIndex::Unnumbered, *assigner == Assigner::Afterword),
        ];
        needs.into_iter().filter_map(|(index, is_needed)| is_needed.then_some(index)).collect()
    }

    /// Returns the index's name if it exists. A migration may have dropped it, and an index hint would then fail.
    pub fn existing_index(&self, table: &Table, index: RelayIndex) -> Option<String> {
        Some(self.index_name(table, index)).filter(|name| table.indexes.iter().any(|it| it.name == *name))
    }

    /// Returns a name that is short enough for any table, and that changes when the rules name other columns or
    /// statuses.
    pub fn index_name(&self, table: &Table, index: RelayIndex) -> String {
        let number = self.numbering.as_ref().map(|it| &*it.column);
        let order = self.order.map(|column| &*table.columns[column].name);
        let names = [Some(&*table.name), number, order, self.done.column()].map(Option::unwrap_or_default);
        let created = self.creation_order.filter(|_| index == RelayIndex::Unnumbered && table.is_clustered);
        let created = created.map(|column| &*table.columns[column].name);
        let hash = stable_hash(names.into_iter().chain(self.done.fingerprint().as_deref()).chain(created));
        let suffix = match index {
            RelayIndex::Pending => "pending",
            RelayIndex::Numbered => "numbered",
            RelayIndex::Unnumbered => "unnumbered",
        };
        format!("{INDEX_PREFIX}{:08x}_{suffix}", hash as u32)
    }
}

fn never_repeats(table: &Table, column: usize) -> bool {
    let Column { kind, is_serial, .. } = &table.columns[column];
    kind.is_integer() && *is_serial && table.generated_ids != GeneratedIds::Reused
}

/// Returns whether the table has relay indexes, which shows that it was relayed before, possibly under another name.
pub fn was_relayed(table: &Table) -> bool {
    table.indexes.iter().any(|index| index.name.starts_with(INDEX_PREFIX))
}
