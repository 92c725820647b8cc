//! Applies the schema history to the model: lists each table's former names, and resolves old table and column names.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};

use super::{ColumnSchema, SchemaHistory, TableHistory, TableSchema, TableVersion};
use crate::model::{Model, Table};

#[derive(Default)]
pub struct TableIdentity {
    /// The table's id in the schema history.
    pub id: Option<usize>,
    hash_name: Option<String>,
    /// The table's former names, except those that another table has taken since.
    pub former_names: Vec<String>,
    pub former_columns: Vec<FormerName>,
}

/// A name that a column or its field no longer has, and that stored events and history entries may still use.
pub struct FormerName {
    pub name: String,
    /// The column's current position. `None` if it was dropped or the position is unknown.
    pub position: Option<usize>,
    /// If `position` is unknown, the positions of the columns that it may have been renamed to.
    pub candidates: Vec<usize>,
    /// The last known version of the column.
    pub column: ColumnSchema,
    /// When an instance detected that the name was gone.
    pub until: Timestamp,
}

/// After one instance has detected a rename, how long another may still write records under the old name.
const RENAME_GRACE: SignedDuration = SignedDuration::from_secs(10);

impl FormerName {
    /// Returns the positions at which the column may be now.
    pub fn possible_positions(&self) -> impl Iterator<Item = usize> {
        self.position.into_iter().chain(self.candidates.iter().copied())
    }

    /// Returns the latest time at which a record can have used this name for this column.
    pub fn last_use(&self) -> Timestamp {
        self.until.checked_add(RENAME_GRACE).unwrap_or(Timestamp::MAX)
    }
}

/// When records may have been written for one version of a table, in microseconds since the Unix epoch. Periods overlap,
/// since a change is detected only some time after it is made.
pub struct VersionPeriod<'a> {
    pub schema: &'a TableSchema,
    pub since: i64,
    pub until: i64,
}

/// What a table name from an earlier revision refers to now.
pub enum ResolvedTable<'a> {
    /// The current table, and its version at that revision if the history goes back that far.
    Exists(&'a Table, Option<&'a TableSchema>),
    /// The table was renamed, and another table has taken its name. The application may be using either.
    Replaced(&'a TableSchema),
    Dropped(&'a TableSchema),
    Unknown,
}

/// What a column name from an earlier revision refers to now.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ResolvedColumn {
    /// The column's current position.
    Kept(usize),
    Dropped,
    Unknown,
}

impl Table {
    /// Returns the table name that goes into key hashes. See `TableSchema::hash_name`.
    pub fn hash_name(&self) -> &str {
        self.identity.hash_name.as_deref().unwrap_or(&self.aggregate)
    }

    /// Returns the table's current name, then its former names.
    pub fn all_names(&self) -> impl Iterator<Item = &str> {
        [&self.aggregate].into_iter().chain(&self.identity.former_names).map(String::as_str)
    }
}

impl TableVersion {
    fn time(&self) -> Timestamp {
        Timestamp::from_microsecond(self.noticed_at).unwrap_or(Timestamp::MAX)
    }

    /// While no instance runs, only the log records changes. Any instance that did run would have detected the version.
    fn earliest_use(&self, table: &Table) -> i64 {
        let when_started = table.logged().is_none().then(|| self.noticed_at - RENAME_GRACE.as_micros() as i64);
        self.unchanged_at.or(when_started).unwrap_or_default().max(self.previous_noticed_at)
    }
}

impl SchemaHistory {
    fn last_named(&self, name: &str) -> Option<&TableHistory> {
        let named = self.ids_by_name.get(name)?.iter().rev().map(|&id| &self.tables[id]);
        named.min_by_key(|table| table.dropped_in.is_some() || table.latest().name != name)
    }

    fn identity(&self, table_history: &TableHistory) -> TableIdentity {
        let now = table_history.latest();
        let mut identity =
            TableIdentity { id: Some(now.id), hash_name: Some(now.hash_name.clone()), ..TableIdentity::default() };
        for pair in table_history.versions.windows(2).rev() {
            let then = &pair[0].schema;
            let until = pair[1].time();
            let is_last_named = self.last_named(&then.name).is_some_and(|it| it.latest().id == now.id);
            if then.name != now.name && is_last_named && !identity.former_names.contains(&then.name) {
                identity.former_names.push(then.name.clone());
            }
            for column in &then.columns {
                let position = now.columns.iter().position(|it| it.id == column.id);
                let latest = position.map_or(column, |at| &now.columns[at]);
                let is_candidate = |at: &usize| {
                    now.maybe_renamed.contains(&column.id) && then.columns.iter().all(|it| it.id != now.columns[*at].id)
                };
                for name in column.fields.iter().chain([&column.name]) {
                    let is_current = position.is_some() && (latest.name == *name || latest.fields.contains(name));
                    if !is_current
                        && !identity.former_columns.iter().any(|it| it.name == *name && it.column.id == column.id)
                    {
                        let name = name.clone();
                        let candidates = (0..now.columns.len()).filter(is_candidate).collect();
                        identity.former_columns.push(FormerName {
                            name,
                            position,
                            candidates,
                            column: latest.clone(),
                            until,
                        });
                    }
                }
            }
        }
        identity.former_columns.extend(self.secrets_of_predecessors(table_history));
        identity
    }

    /// Returns the secret columns of earlier tables with this name, except those that are secret in this table too.
    /// Records of such a table cannot be distinguished from this table's, so those columns must stay guarded.
    fn secrets_of_predecessors(&self, table_history: &TableHistory) -> Vec<FormerName> {
        let now = table_history.latest();
        let named_since = table_history.versions.iter().rev().take_while(|it| it.schema.name == now.name).last();
        let until = named_since.map_or(Timestamp::MAX, TableVersion::time);
        let predecessors = self.ids_by_name.get(&now.name).into_iter().flatten().filter(|&&id| id != now.id);
        let is_exposed = |column: &&ColumnSchema| {
            column.is_secret && !now.columns.iter().any(|it| it.name == column.name && it.is_secret)
        };
        let former = |column: &ColumnSchema| FormerName {
            name: column.name.clone(),
            position: None,
            candidates: Vec::new(),
            column: column.clone(),
            until,
        };
        predecessors.flat_map(|&id| self.tables[id].all_columns()).filter(is_exposed).map(former).collect()
    }
}

impl Model {
    /// Attaches the schema history, whose latest revision must describe this model's tables.
    pub fn attach_history(&mut self, history: SchemaHistory) {
        for table in self.tables.iter_mut().filter(|table| table.history_of.is_none()) {
            if let Some(table_history) = history.last_named(&table.aggregate) {
                table.identity = history.identity(table_history);
            }
        }
        self.schema_history = Arc::new(history);
    }

    /// Returns the table's versions, oldest first.
    pub fn versions_of(&self, table: &Table) -> Vec<VersionPeriod<'_>> {
        let versions = table.identity.id.map_or(&[][..], |id| &self.schema_history.tables[id].versions);
        let ends = versions.iter().skip(1).map(|next| next.noticed_at).chain([i64::MAX]);
        let versions = versions.iter().zip(ends);
        versions.map(|(it, until)| VersionPeriod { schema: &it.schema, since: it.earliest_use(table), until }).collect()
    }

    /// Returns the table that has this `schema.table`, or else the last one that had it.
    pub fn table_by_any_name(&self, name: &str) -> Option<&Table> {
        let renamed = || self.schema_history.last_named(name).filter(|table| table.dropped_in.is_none());
        self.table_named(name).or_else(|| self.table_named(&renamed()?.latest().name))
    }

    /// Resolves a table name as of `revision`. `None` is for a name that predates the history or another program wrote.
    pub fn resolve_table(&self, name: &str, revision: Option<i64>) -> ResolvedTable<'_> {
        let history = &self.schema_history;
        let named = history.ids_by_name.get(name).into_iter().flatten().map(|&id| &history.tables[id]);
        let mut versions = named.filter_map(|table_history| {
            let then = match revision {
                Some(revision) => table_history.at(revision).filter(|then| then.name == name)?,
                None => &*table_history.versions.iter().find(|it| it.schema.name == name)?.schema,
            };
            Some((table_history, then))
        });
        let same_name = self.table_named(name);
        let Some((table_history, then)) = versions.next() else {
            return self
                .table_by_any_name(name)
                .map_or(ResolvedTable::Unknown, |table| ResolvedTable::Exists(table, None));
        };
        let same_id = self.table_named(&table_history.latest().name).filter(|table| table.identity.id == Some(then.id));
        match (same_id, same_name) {
            (Some(same_id), Some(same_name)) if same_id.id != same_name.id => ResolvedTable::Replaced(then),
            (Some(table), _) | (None, Some(table)) => ResolvedTable::Exists(table, Some(then)),
            (None, None) => ResolvedTable::Dropped(then),
        }
    }

    /// Resolves a column name from `then`, an earlier version of `table`.
    pub fn resolve_column(&self, table: &Table, then: Option<&TableSchema>, name: &str) -> ResolvedColumn {
        let same_name = table.column_position(name);
        // A table that was dropped and recreated shares only names with its predecessor, not column ids.
        let then = then.filter(|then| table.identity.id == Some(then.id));
        let column = then.and_then(|then| then.columns.iter().find(|column| column.name == name));
        let Some((column, now)) = column.zip(table.identity.id.and_then(|id| self.schema_history.table(id))) else {
            return same_name.map_or(ResolvedColumn::Unknown, ResolvedColumn::Kept);
        };
        let is_new = |at: usize| then.is_some_and(|then| then.columns.iter().all(|it| it.id != now.columns[at].id));
        match now.columns.iter().position(|it| it.id == column.id) {
            Some(position) => ResolvedColumn::Kept(position),
            // A new column with the same name may contain the old values: migrations often copy, drop and rename.
            None if now.maybe_renamed.contains(&column.id) || same_name.is_some_and(is_new) => ResolvedColumn::Unknown,
            None => ResolvedColumn::Dropped,
        }
    }
}
