//! Detects tables that are copies of another, and so contain its guarded columns under a name that its rules miss.
//!
//! A copy either appeared after its original with all or nearly all of its columns, or has a name that contains the
//! original's and most of its columns. That covers backups, tables that are swapped in or out, and detached partitions.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::similarity::has_word;
use super::{ColumnSchema, SchemaHistory, TableHistory, TableSchema};

/// A column of a copy that lacks a guard which the original column has, or once had, against callers or a sink.
pub struct CopiedColumn<'a> {
    /// The last known version of the copy. The next two fields are last known versions too.
    pub copy: &'a TableSchema,
    pub original: &'a TableSchema,
    pub original_column: &'a ColumnSchema,
    /// Each name that the copy's column has had.
    pub names: BTreeSet<&'a str>,
}

/// The guarded columns and their tables, indexed by every name that each column has had.
type GuardedColumns<'a> = HashMap<&'a str, Vec<(&'a TableHistory, &'a ColumnSchema)>>;

impl SchemaHistory {
    /// Returns the copied columns of all tables, including dropped ones.
    pub fn copied_columns(&self) -> Vec<CopiedColumn<'_>> {
        let guarded = self.guarded_columns();
        let mut found = Vec::new();
        for copy in self.tables.iter().filter(|_| !guarded.is_empty()) {
            let first = &copy.versions[0];
            let latest = copy.latest();
            let is_copy_of = |original: &TableHistory| {
                original.latest().id != latest.id
                    && (original.are_columns_copied_by(&first.schema, first.revision)
                        || original.is_name_copied_by(latest, first.revision))
            };
            for (column, names) in copy.columns_with_names() {
                let originals = names.iter().filter_map(|name| guarded.get(name)).flatten();
                for (original, original_column) in
                    originals.filter(|(it, theirs)| column.lacks_guard_of(theirs) && is_copy_of(it))
                {
                    let mut names = names.clone();
                    if latest.maybe_renamed.contains(&column.id) {
                        let added = latest.columns.iter().filter(|it| it.id >= first.schema.columns.len());
                        names.extend(added.map(|it| &*it.name));
                    }
                    found.push(CopiedColumn { copy: latest, original: original.latest(), original_column, names });
                }
            }
        }
        found
    }

    /// Returns the columns that would count as copies of guarded columns if `table` were created now.
    pub fn columns_copied_to(&self, table: &TableSchema) -> BTreeSet<String> {
        let guarded = self.guarded_columns();
        let revision = self.revision + 1;
        let is_copied = |column: &&ColumnSchema| {
            let mut originals = guarded.get(&*column.name).into_iter().flatten();
            originals.any(|(it, _)| it.are_columns_copied_by(table, revision) || it.is_name_copied_by(table, revision))
        };
        table.columns.iter().filter(is_copied).map(|column| column.name.clone()).collect()
    }

    fn guarded_columns(&self) -> GuardedColumns<'_> {
        let mut guarded = GuardedColumns::new();
        for table in &self.tables {
            for (column, names) in table.columns_with_names() {
                for name in names
                    .into_iter()
                    .filter(|_| column.is_secret || column.is_unsent || !column.redacted_for.is_empty())
                {
                    guarded.entry(name).or_default().push((table, column));
                }
            }
        }
        guarded
    }
}

impl TableHistory {
    /// Returns the last known version of each column that the table has ever had, with all of that column's names.
    fn columns_with_names(&self) -> Vec<(&ColumnSchema, BTreeSet<&str>)> {
        let mut columns = BTreeMap::<usize, (&ColumnSchema, BTreeSet<&str>)>::new();
        for column in self.all_columns().rev() {
            columns.entry(column.id).or_insert((column, BTreeSet::new())).1.insert(&column.name);
        }
        columns.into_values().collect()
    }

    /// Returns whether `copy`, which first appeared in `revision`, has this table's columns. A table that takes over
    /// this table's name is not a copy, because this table's rules apply to it.
    fn are_columns_copied_by(&self, copy: &TableSchema, revision: i64) -> bool {
        self.at(revision - 1).is_some_and(|then| {
            let has_all = then.columns.iter().all(|column| copy.position(&column.name).is_some());
            then.name != copy.name && (has_all || copy.has_columns_of_copy(then))
        })
    }

    fn is_name_copied_by(&self, copy: &TableSchema, revision: i64) -> bool {
        let original = self.latest();
        self.dropped_in.is_none_or(|dropped| dropped >= revision)
            && original.name != copy.name
            && original.resembles(copy)
            && has_word(&copy.bare_name(), &original.bare_name())
    }
}

impl ColumnSchema {
    fn lacks_guard_of(&self, original: &Self) -> bool {
        original.is_secret && !self.is_secret
            || original.is_unsent && !self.is_unsent
            || !original.redacted_for.is_subset(&self.redacted_for)
    }
}
