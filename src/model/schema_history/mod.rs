//! The schema history: every name that each table and column has had, and which guards each has had.
//!
//! Rules, row images and events refer to tables and columns by name. The history gives each a stable id, so that an
//! undo finds a renamed column, a stored event stays redacted, and a reload notices that a rename has removed a guard.
//!
//! The history is a numbered list of revisions, each containing only what changed. This module does no I/O.

mod copies;
mod identity;
mod matching;
mod similarity;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub use copies::CopiedColumn;
pub use identity::{FormerName, ResolvedColumn, ResolvedTable, TableIdentity, VersionPeriod};

/// One version of a table. This type and the other serializable types below are stored as JSON.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct TableSchema {
    pub id: usize,
    /// `schema.table`
    pub name: String,
    /// The table name that goes into key hashes. It survives a rename, which preserves the order of each key's events.
    pub hash_name: String,
    pub object_id: Option<i64>,
    pub root_page: Option<i64>,
    pub columns: Vec<ColumnSchema>,
    /// The primary key, as positions in `columns`.
    pub key: Vec<usize>,
    /// The ids of the columns that have disappeared, but may still exist under another name.
    pub maybe_renamed: BTreeSet<usize>,
    /// The table is hidden or has a policy. This still restricts its change sets after the table is dropped.
    pub is_restricted: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub has_partitions: bool,
    /// How many tables this one inherits from, directly or indirectly.
    pub ancestor_count: usize,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ColumnSchema {
    /// Unique within the table, and never reused.
    pub id: usize,
    pub name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub number: Option<i16>,
    pub sql_type: String,
    /// The constant default that the column had when it was first seen.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub initial_sql: Option<String>,
    /// The column's other names in events, from `event-fields`.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub fields: BTreeSet<String>,
    /// The sinks that have ever redacted the column. The empty name stands for the subscription of `:root`.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub redacted_for: BTreeSet<String>,
    /// The column has at some time been hidden, encrypted or denied to readers.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_secret: bool,
    /// `event-fields` or `event-payload` has at some time omitted the column from events.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_unsent: bool,
}

/// A rule that is in force on a table, in a form that compares equal before and after a rename.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct GuardRecord {
    pub rule: String,
    /// The rule's other parameters, such as roles.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub detail: String,
    /// The id of the guarded column.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub column: Option<usize>,
    /// Set if this is another table's guard that this table is expected to have too. `column` is then an id there.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub origin: Option<Origin>,
}

pub type GuardRecords = BTreeSet<GuardRecord>;

/// The table that a guard comes from, and whose rows the table with the `GuardRecord` may contain.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Origin {
    pub table: usize,
    /// True if the table with the record is a copy of this one, and false if it has replaced this one.
    pub is_copy: bool,
}

/// The guards that a table has lost. Unlike the records of guards in force, a denial outlasts a change of the rules.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Denial {
    pub lost: GuardRecords,
    /// The guards that the table still had when it was denied, which therefore cannot replace a lost one.
    pub kept: GuardRecords,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Revision {
    /// When the change was detected, in microseconds since the Unix epoch.
    pub noticed_at: i64,
    /// When the instance that detected the change last saw the schema without it. `None` if it was only starting.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unchanged_at: Option<i64>,
    /// The object id of the table that stores the history. Restoring a dump changes it, along with all other ids.
    #[serde(rename = "store_id")]
    pub history_oid: Option<i64>,
    /// The tables that are new or have changed.
    pub tables: Vec<TableSchema>,
    pub dropped: Vec<usize>,
    /// A digest of the rules that produced `guards`. Instances that run other rules have separate guard records.
    pub rules: i64,
    /// By table id, for each table whose schema or guards have changed. Lost guards remain included.
    pub guards: BTreeMap<usize, GuardRecords>,
    /// The denials that have changed, by table id. An entry without lost guards ends the denial.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub denials: BTreeMap<usize, Denial>,
}

#[derive(Clone)]
struct TableVersion {
    revision: i64,
    noticed_at: i64,
    unchanged_at: Option<i64>,
    /// When the revision before this one was detected.
    previous_noticed_at: i64,
    schema: Arc<TableSchema>,
}

/// One table through all of its renames.
#[derive(Clone)]
struct TableHistory {
    /// Oldest first, and never empty.
    versions: Vec<TableVersion>,
    dropped_in: Option<i64>,
}

#[derive(Clone, Default)]
pub struct SchemaHistory {
    /// The number of the latest revision, counting from 1.
    revision: i64,
    noticed_at: i64,
    history_oid: Option<i64>,
    /// Indexed by `TableSchema::id`.
    tables: Vec<TableHistory>,
    /// The ids of the tables that have had each name, in the order in which they took it.
    ids_by_name: HashMap<String, Vec<usize>>,
    /// By digest of the rules, then by table id.
    guards: HashMap<i64, BTreeMap<usize, GuardRecords>>,
    /// By table id, the revision that last recorded its guards, and the digest of that revision's rules.
    last_guarded: HashMap<usize, (i64, i64)>,
    /// By digest of the rules, the revision that first used them.
    first_uses: HashMap<i64, i64>,
    /// The latest denial of each table, by table id.
    denials: HashMap<usize, Denial>,
}

impl TableSchema {
    /// Returns whether the table or one of its columns may have been renamed since the version `then`.
    pub fn is_renamed_since(&self, then: &Self) -> bool {
        let is_renamed = |old: &ColumnSchema| {
            self.maybe_renamed.contains(&old.id) || self.columns.iter().any(|it| it.id == old.id && it.name != old.name)
        };
        self.name != then.name || then.columns.iter().any(is_renamed)
    }
}

impl TableHistory {
    fn latest(&self) -> &TableSchema {
        &self.versions[self.versions.len() - 1].schema
    }

    fn at(&self, revision: i64) -> Option<&TableSchema> {
        let version = self.versions.iter().rfind(|version| version.revision <= revision)?;
        self.dropped_in.is_none_or(|dropped| dropped > revision).then_some(&version.schema)
    }

    /// Returns the columns of every version, oldest first, so a column appears once for each version that has it.
    fn all_columns(&self) -> impl DoubleEndedIterator<Item = &ColumnSchema> {
        self.versions.iter().flat_map(|version| &version.schema.columns)
    }
}

impl SchemaHistory {
    pub fn revision(&self) -> i64 {
        self.revision
    }

    /// Returns whether a server has run with the rules of this digest before.
    pub fn knows_rules(&self, rules: i64) -> bool {
        self.guards.contains_key(&rules)
    }

    pub fn guards(&self, rules: i64, table: usize) -> Option<&GuardRecords> {
        self.guards.get(&rules)?.get(&table)
    }

    /// Returns the guards that were last recorded for the table under any rules, and the table's version at that time.
    pub fn last_guards(&self, table: usize) -> Option<(&GuardRecords, &TableSchema)> {
        let &(revision, rules) = self.last_guarded.get(&table)?;
        self.guards(rules, table).zip(self.tables.get(table)?.at(revision))
    }

    pub fn denial(&self, table: usize) -> Option<&Denial> {
        self.denials.get(&table).filter(|denial| !denial.lost.is_empty())
    }

    /// Returns the table whose name `table` is just taking over, unless the name was free before these rules were used.
    pub fn predecessor(&self, table: &TableSchema, rules: i64) -> Option<&TableSchema> {
        if self.table(table.id).is_some_and(|before| before.name == table.name) {
            return None;
        }
        let previous = &self.tables[*self.ids_by_name.get(&table.name)?.last().filter(|&&id| id != table.id)?];
        let renamed = previous.versions.iter().rev().take_while(|version| version.schema.name != table.name).last();
        let freed_in = renamed.map(|version| version.revision).or(previous.dropped_in);
        let was_freed_later = |freed_in: i64| self.first_uses.get(&rules).is_some_and(|&first| first < freed_in);
        (freed_in.is_none_or(was_freed_later) || self.denial(previous.latest().id).is_some()).then(|| previous.latest())
    }

    /// Returns the table as of the latest revision, or as it was when it was dropped.
    pub fn table(&self, id: usize) -> Option<&TableSchema> {
        self.tables.get(id).map(TableHistory::latest)
    }

    /// Returns the latest version of each table that has not been dropped.
    pub fn current_tables(&self) -> impl Iterator<Item = &TableSchema> {
        self.tables.iter().filter(|table| table.dropped_in.is_none()).map(TableHistory::latest)
    }

    /// Returns every name that any table has had.
    pub fn table_names(&self) -> impl Iterator<Item = &str> {
        self.ids_by_name.keys().map(String::as_str)
    }

    /// Returns each name that a column has had, latest first, even if the column has been dropped.
    pub fn column_names(&self, table: usize, column: usize) -> impl Iterator<Item = &str> {
        let all = self.tables.get(table).into_iter().flat_map(|table| table.all_columns().rev());
        all.filter(move |it| it.id == column).map(|it| &*it.name)
    }

    /// Returns whether the revision adds nothing to this history.
    pub fn is_redundant(&self, revision: &Revision) -> bool {
        let is_empty = revision.tables.is_empty() && revision.dropped.is_empty() && revision.guards.is_empty();
        is_empty
            && revision.denials.is_empty()
            && revision.history_oid == self.history_oid
            && self.knows_rules(revision.rules)
    }

    /// Appends a revision. Returns `None` if it does not fit this history, which only corrupt stored data can cause.
    pub fn push(&mut self, revision: Revision) -> Option<()> {
        self.revision += 1;
        self.history_oid = revision.history_oid;
        let Revision { noticed_at, unchanged_at, .. } = revision;
        let previous_noticed_at = std::mem::replace(&mut self.noticed_at, noticed_at);
        for schema in revision.tables {
            if schema.key.iter().any(|&column| column >= schema.columns.len()) {
                return None;
            }
            let id = schema.id;
            if self.table(id).is_none_or(|earlier| earlier.name != schema.name) {
                self.ids_by_name.entry(schema.name.clone()).or_default().push(id);
            }
            if id == self.tables.len() {
                self.tables.push(TableHistory { versions: Vec::new(), dropped_in: None });
            }
            let version = TableVersion {
                revision: self.revision,
                noticed_at,
                unchanged_at,
                previous_noticed_at,
                schema: schema.into(),
            };
            self.tables.get_mut(id)?.versions.push(version);
        }
        for id in revision.dropped {
            self.tables.get_mut(id)?.dropped_in = Some(self.revision);
        }
        self.last_guarded.extend(revision.guards.keys().map(|&id| (id, (self.revision, revision.rules))));
        self.guards.entry(revision.rules).or_default().extend(revision.guards);
        self.first_uses.entry(revision.rules).or_insert(self.revision);
        self.denials.extend(revision.denials);
        Some(())
    }
}
