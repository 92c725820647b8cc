//! What the schema history says of the model's tables: their former names, and what an old name refers to now.

use std::sync::Arc;

use jiff::Timestamp;

use super::{ColumnSchema, Lifetime, SchemaHistory, TableSchema};
use crate::model::{Model, Table};

#[derive(Default)]
pub struct Past {
    /// The table's id in the history.
    pub id: Option<usize>,
    hash_name: Option<String>,
    /// The table's former names, but for those that another table has taken since.
    pub names: Vec<String>,
    pub columns: Vec<FormerName>,
}

/// A name that a column or its field no longer has, and that stored events and history entries may still use.
pub struct FormerName {
    pub name: String,
    /// The column's position now. `None` if it is dropped or cannot be told.
    pub position: Option<usize>,
    /// The column as it was last known.
    pub column: ColumnSchema,
    /// When the name was found to be gone.
    pub until: Timestamp,
}

/// What became of the table that had some name at some revision.
pub enum TableThen<'a> {
    /// With what it was then, if the history goes back that far.
    Exists(&'a Table, Option<&'a TableSchema>),
    /// It has been renamed, and another table has its name. Either may be the one that the application uses.
    Replaced(&'a TableSchema),
    Dropped(&'a TableSchema),
    Unknown,
}

/// What became of a column.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Fate {
    /// Its position now.
    Kept(usize),
    Dropped,
    Unknown,
}

impl Table {
    /// The name from which the hashes of its keys are made.
    pub fn hash_name(&self) -> &str {
        self.past.hash_name.as_deref().unwrap_or(&self.aggregate)
    }

    /// Its name, and then those that it had before.
    pub fn all_names(&self) -> impl Iterator<Item = &str> {
        [&self.aggregate].into_iter().chain(&self.past.names).map(String::as_str)
    }
}

impl SchemaHistory {
    fn last_holder(&self, name: &str) -> Option<&Lifetime> {
        let holders = self.holders.get(name)?.iter().rev().map(|&id| &self.tables[id]);
        holders.min_by_key(|table| table.dropped_in.is_some() || table.latest().name != name)
    }

    fn past(&self, lifetime: &Lifetime) -> Past {
        let now = lifetime.latest();
        let mut past = Past { id: Some(now.id), hash_name: Some(now.hash_name.clone()), ..Past::default() };
        for pair in lifetime.versions.windows(2).rev() {
            let (then, until) = (&pair[0].schema, Timestamp::from_microsecond(pair[1].noticed_at));
            let is_last_holder = self.last_holder(&then.name).is_some_and(|it| it.latest().id == now.id);
            if then.name != now.name && is_last_holder && !past.names.contains(&then.name) {
                past.names.push(then.name.clone());
            }
            for column in &then.columns {
                let position = now.columns.iter().position(|it| it.id == column.id);
                let latest = position.map_or(column, |at| &now.columns[at]);
                for name in column.fields.iter().chain([&column.name]) {
                    let is_present = position.is_some() && (latest.name == *name || latest.fields.contains(name));
                    if !is_present && !past.columns.iter().any(|it| it.name == *name && it.column.id == column.id) {
                        let until = until.as_ref().copied().unwrap_or(Timestamp::MAX);
                        past.columns.push(FormerName { name: name.clone(), position, column: latest.clone(), until });
                    }
                }
            }
        }
        past
    }
}

impl Model {
    /// The history's latest revision must describe this model's tables.
    pub fn attach(&mut self, history: SchemaHistory) {
        for table in self.tables.iter_mut().filter(|table| table.history_of.is_none()) {
            if let Some(lifetime) = history.last_holder(&table.aggregate) {
                table.past = history.past(lifetime);
            }
        }
        self.schema_history = Arc::new(history);
    }

    /// The table that has this `schema.table`, or else the last one that had it.
    pub fn table_ever_named(&self, name: &str) -> Option<&Table> {
        let renamed = || self.schema_history.last_holder(name).filter(|table| table.dropped_in.is_none());
        self.table_named(name).or_else(|| self.table_named(&renamed()?.latest().name))
    }

    /// Without a revision, the name is from before the history began, or from another program.
    pub fn table_then(&self, name: &str, revision: Option<i64>) -> TableThen<'_> {
        let history = &self.schema_history;
        let holders = history.holders.get(name).into_iter().flatten().map(|&id| &history.tables[id]);
        let mut versions = holders.filter_map(|lifetime| {
            let then = match revision {
                Some(revision) => lifetime.at(revision).filter(|then| then.name == name)?,
                None => &*lifetime.versions.iter().find(|it| it.schema.name == name)?.schema,
            };
            Some((lifetime, then))
        });
        let namesake = self.table_named(name);
        let Some((lifetime, then)) = versions.next() else {
            return self.table_ever_named(name).map_or(TableThen::Unknown, |table| TableThen::Exists(table, None));
        };
        let same = self.table_named(&lifetime.latest().name).filter(|table| table.past.id == Some(then.id));
        match (same, namesake) {
            (Some(same), Some(namesake)) if same.id != namesake.id => TableThen::Replaced(then),
            (Some(table), _) | (None, Some(table)) => TableThen::Exists(table, Some(then)),
            (None, None) => TableThen::Dropped(then),
        }
    }

    /// What became of the column that had this name when `table` was as `then`.
    pub fn fate(&self, table: &Table, then: Option<&TableSchema>, name: &str) -> Fate {
        let namesake = table.column_position(name);
        // A table that was dropped and made again shares only names with its predecessor.
        let then = then.filter(|then| table.past.id == Some(then.id));
        let column = then.and_then(|then| then.columns.iter().find(|column| column.name == name));
        let Some((column, now)) = column.zip(table.past.id.and_then(|id| self.schema_history.table(id))) else {
            return namesake.map_or(Fate::Unknown, Fate::Kept);
        };
        let is_new = |at: usize| then.is_some_and(|then| then.columns.iter().all(|it| it.id != now.columns[at].id));
        match now.columns.iter().position(|it| it.id == column.id) {
            Some(position) => Fate::Kept(position),
            // A migration often copies a column into a new one, and then gives that its name.
            None if now.maybe_renamed.contains(&column.id) || namesake.is_some_and(is_new) => Fate::Unknown,
            None => Fate::Dropped,
        }
    }
}
