//! The schema history: what each table and column has been called, and which guards each has had.
//!
//! Rules, images and events know tables and columns by name. The history gives each a lasting id, so that an undo
//! finds a renamed column, a stored event stays redacted, and a reload notices a guard that a rename has lifted.
//!
//! It is a numbered list of revisions, each with only what changed. Everything here is free of I/O.

mod copies;
mod likeness;
mod matching;
mod past;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub use copies::Copied;
pub use past::{Fate, FormerName, Past, TableThen};

/// A table as it was during some revisions. This and the types below are stored as JSON.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct TableSchema {
    pub id: usize,
    /// `schema.table`
    pub name: String,
    /// The name from which the hashes of its keys are made. A rename keeps it, and so keeps each key's order.
    pub hash_name: String,
    pub object_id: Option<i64>,
    pub root_page: Option<i64>,
    pub columns: Vec<ColumnSchema>,
    /// Positions in `columns`.
    pub key: Vec<usize>,
    /// The ids of the columns that are gone, and that may live on under another name.
    pub maybe_renamed: BTreeSet<usize>,
    /// It is hidden or has a policy, which still counts for its change sets once it is dropped.
    pub is_restricted: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub has_partitions: bool,
    /// How many tables it inherits from, directly or not.
    pub ancestor_count: usize,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ColumnSchema {
    /// Unique within its table, and never used again.
    pub id: usize,
    pub name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub number: Option<i16>,
    pub sql_type: String,
    /// The constant default that it had when it was first seen.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub initial_sql: Option<String>,
    /// Its other names in events, from `event-fields`.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub fields: BTreeSet<String>,
    /// The sinks that have redacted it. The empty name stands for the subscription of `:root`.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub redacted_for: BTreeSet<String>,
    /// It has been hidden, encrypted or denied to readers.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_secret: bool,
    /// `event-fields` or `event-payload` has kept it out of events.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_unsent: bool,
}

/// A rule that is in force on a table, in a form that a rename leaves equal.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct GuardRecord {
    pub rule: String,
    /// Whatever else decides what it allows, such as roles.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub detail: String,
    /// A column's id.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub column: Option<usize>,
    /// Set if it is another table's guard, which this one is expected to have too. `column` is then that table's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub origin: Option<Origin>,
}

pub type GuardRecords = BTreeSet<GuardRecord>;

/// A table whose rows another may hold.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Origin {
    pub table: usize,
    /// Otherwise the other table has taken its place.
    pub is_copy: bool,
}

/// The guards that a table has lost. Unlike those in force, they count under new rules too.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Denial {
    pub lost: GuardRecords,
    /// Those that it has all the same, and that therefore cannot make up for the loss.
    pub kept: GuardRecords,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Revision {
    /// In microseconds since 1970.
    pub noticed_at: i64,
    /// The object id of the table that stores the history. Restoring a dump changes it, along with all other ids.
    pub store_id: Option<i64>,
    /// The tables that are new or have changed.
    pub tables: Vec<TableSchema>,
    pub dropped: Vec<usize>,
    /// A digest of the rules that gave `guards`. Instances with other rules keep theirs apart.
    pub rules: i64,
    /// By table id, for the tables that have changed, or whose guards have. Lost guards stay among them.
    pub guards: BTreeMap<usize, GuardRecords>,
    /// By table id, those that have changed. One without lost guards ends the denial.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub denials: BTreeMap<usize, Denial>,
}

#[derive(Clone)]
struct TableVersion {
    revision: i64,
    noticed_at: i64,
    schema: Arc<TableSchema>,
}

/// One table through all of its renames.
#[derive(Clone)]
struct Lifetime {
    /// Oldest first, and never empty.
    versions: Vec<TableVersion>,
    dropped_in: Option<i64>,
}

#[derive(Clone, Default)]
pub struct SchemaHistory {
    /// The number of the latest revision, counting from 1.
    revision: i64,
    store_id: Option<i64>,
    /// By id.
    tables: Vec<Lifetime>,
    /// The ids of the tables that have had each name. The latest to take it comes last.
    holders: HashMap<String, Vec<usize>>,
    /// By digest of the rules, then by table id.
    guards: HashMap<i64, BTreeMap<usize, GuardRecords>>,
    /// By table id, the revision that last recorded its guards, and the digest of that revision's rules.
    last_guarded: HashMap<usize, (i64, i64)>,
    /// By digest of the rules, the revision that first used them.
    first_uses: HashMap<i64, i64>,
    /// By table id.
    denials: HashMap<usize, Denial>,
}

impl TableSchema {
    /// Whether the table or one of its columns may have had another name when it was as `then`.
    pub fn is_renamed_since(&self, then: &Self) -> bool {
        let is_renamed = |old: &ColumnSchema| {
            self.maybe_renamed.contains(&old.id) || self.columns.iter().any(|it| it.id == old.id && it.name != old.name)
        };
        self.name != then.name || then.columns.iter().any(is_renamed)
    }
}

impl Lifetime {
    fn latest(&self) -> &TableSchema {
        &self.versions[self.versions.len() - 1].schema
    }

    fn at(&self, revision: i64) -> Option<&TableSchema> {
        let version = self.versions.iter().rfind(|version| version.revision <= revision)?;
        self.dropped_in.is_none_or(|dropped| dropped > revision).then_some(&version.schema)
    }

    /// Oldest first, with a column once for each version that has it.
    fn all_columns(&self) -> impl DoubleEndedIterator<Item = &ColumnSchema> {
        self.versions.iter().flat_map(|version| &version.schema.columns)
    }
}

impl SchemaHistory {
    pub fn revision(&self) -> i64 {
        self.revision
    }

    /// Whether a server has run with these rules before.
    pub fn knows_rules(&self, rules: i64) -> bool {
        self.guards.contains_key(&rules)
    }

    pub fn guards(&self, rules: i64, table: usize) -> Option<&GuardRecords> {
        self.guards.get(&rules)?.get(&table)
    }

    /// The guards that were last recorded for the table under any rules, with the table as it was then.
    pub fn last_guards(&self, table: usize) -> Option<(&GuardRecords, &TableSchema)> {
        let &(revision, rules) = self.last_guarded.get(&table)?;
        self.guards(rules, table).zip(self.tables.get(table)?.at(revision))
    }

    pub fn denial(&self, table: usize) -> Option<&Denial> {
        self.denials.get(&table).filter(|denial| !denial.lost.is_empty())
    }

    /// The table whose name this one is just taking over, unless the name was free before these rules came into use.
    pub fn predecessor(&self, table: &TableSchema, rules: i64) -> Option<&TableSchema> {
        if self.table(table.id).is_some_and(|before| before.name == table.name) {
            return None;
        }
        let holder = &self.tables[*self.holders.get(&table.name)?.last().filter(|&&id| id != table.id)?];
        let renamed = holder.versions.iter().rev().take_while(|version| version.schema.name != table.name).last();
        let freed_in = renamed.map(|version| version.revision).or(holder.dropped_in);
        let is_meant = |freed_in: i64| self.first_uses.get(&rules).is_some_and(|&first| first < freed_in);
        (freed_in.is_none_or(is_meant) || self.denial(holder.latest().id).is_some()).then(|| holder.latest())
    }

    /// The table as of the latest revision, or as it was when it was dropped.
    pub fn table(&self, id: usize) -> Option<&TableSchema> {
        self.tables.get(id).map(Lifetime::latest)
    }

    /// Those that are not dropped, as of the latest revision.
    pub fn present_tables(&self) -> impl Iterator<Item = &TableSchema> {
        self.tables.iter().filter(|table| table.dropped_in.is_none()).map(Lifetime::latest)
    }

    /// Each name that a column has had, the latest first. The column may be gone.
    pub fn column_names(&self, table: usize, column: usize) -> impl Iterator<Item = &str> {
        let all = self.tables.get(table).into_iter().flat_map(|table| table.all_columns().rev());
        all.filter(move |it| it.id == column).map(|it| &*it.name)
    }

    /// Whether the revision says nothing new.
    pub fn covers(&self, revision: &Revision) -> bool {
        let is_empty = revision.tables.is_empty() && revision.dropped.is_empty() && revision.guards.is_empty();
        is_empty
            && revision.denials.is_empty()
            && revision.store_id == self.store_id
            && self.knows_rules(revision.rules)
    }

    /// `None` if the revision does not follow from this history, which only a damaged store can cause.
    pub fn push(&mut self, revision: Revision) -> Option<()> {
        self.revision += 1;
        self.store_id = revision.store_id;
        for schema in revision.tables {
            if schema.key.iter().any(|&column| column >= schema.columns.len()) {
                return None;
            }
            let id = schema.id;
            if self.table(id).is_none_or(|earlier| earlier.name != schema.name) {
                self.holders.entry(schema.name.clone()).or_default().push(id);
            }
            if id == self.tables.len() {
                self.tables.push(Lifetime { versions: Vec::new(), dropped_in: None });
            }
            let version =
                TableVersion { revision: self.revision, noticed_at: revision.noticed_at, schema: schema.into() };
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
