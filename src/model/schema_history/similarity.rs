//! Heuristics that compare the names and columns of two tables, to guess whether one contains the other's rows.

use super::{ColumnSchema, TableSchema};

/// Column names and suffixes that are so common that sharing them does not suggest that two tables are related.
const COMMON_NAMES: [&str; 11] =
    ["id", "uuid", "name", "title", "description", "type", "status", "version", "created", "updated", "modified"];
const COMMON_ENDINGS: [&str; 4] = ["_id", "_at", "_on", "_by"];

impl ColumnSchema {
    fn is_distinctive(&self) -> bool {
        let name = self.name.to_lowercase();
        !COMMON_NAMES.contains(&&*name) && !COMMON_ENDINGS.iter().any(|ending| name.ends_with(ending))
    }
}

impl TableSchema {
    pub fn position(&self, name: &str) -> Option<usize> {
        self.columns.iter().position(|column| column.name == name)
    }

    /// Returns the table's name in lower case, without its schema.
    pub(super) fn bare_name(&self) -> String {
        self.name.split_once('.').unwrap_or_default().1.to_lowercase()
    }

    /// Returns this table's columns whose names the other table has too.
    fn shared_with<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = &'a ColumnSchema> {
        self.columns.iter().filter(|column| other.position(&column.name).is_some())
    }

    fn distinctive_count_in(&self, other: &Self) -> usize {
        self.shared_with(other).filter(|column| column.is_distinctive()).count()
    }

    fn is_subset_of(&self, other: &Self) -> bool {
        self.shared_with(other).count() == self.columns.len()
    }

    /// Returns whether both tables have the same column names, in any order.
    pub fn has_same_columns(&self, other: &Self) -> bool {
        self.columns.len() == other.columns.len() && self.is_subset_of(other)
    }

    /// Returns whether both tables have the same column types in the same order, under any names.
    pub fn has_same_types(&self, other: &Self) -> bool {
        self.columns.iter().map(|it| &it.sql_type).eq(other.columns.iter().map(|it| &it.sql_type))
    }

    /// Returns whether the other table has most of this table's columns.
    pub fn resembles(&self, other: &Self) -> bool {
        2 * self.shared_with(other).count() > self.columns.len()
    }

    /// Returns whether the other table has most of this table's columns, and the match goes beyond common names.
    pub fn closely_resembles(&self, other: &Self) -> bool {
        self.resembles(other)
            && (self.distinctive_count_in(other) > 0 || self.is_subset_of(other) || self.has_same_types(other))
    }

    /// Returns whether this table's name contains the original's, as in `orders_old`, and its columns match. A child
    /// table (one with a foreign key to the original) is often named like that too, so it must share a distinctive
    /// column.
    pub fn is_named_as_copy_of(&self, original: &Self, is_child: bool) -> bool {
        let name = self.bare_name();
        let original_name = original.bare_name();
        let distinctive = original.distinctive_count_in(self);
        if !name.contains(&original_name) || is_child && distinctive == 0 {
            return false;
        }
        let has_most = original.resembles(self)
            && (self.is_subset_of(original) || 2 * distinctive > original.distinctive_count_in(original));
        let has_renamed_some = distinctive > 0
            && original.has_same_types(self)
            && 2 * original.shared_with(self).count() >= original.columns.len();
        original.is_subset_of(self) || has_word(&name, &original_name) && (has_most || has_renamed_some)
    }

    /// Returns whether the columns alone suggest a copy or a detached partition. It may lack one column and add one.
    pub fn has_columns_of_copy(&self, original: &Self) -> bool {
        let shared = original.shared_with(self).count();
        let distinctive = original.distinctive_count_in(self);
        if original.has_same_columns(self) {
            return distinctive > 0 || original.has_partitions;
        }
        distinctive > 1 && shared + 1 >= original.columns.len().max(self.columns.len())
    }

    /// Returns the positions in `now` of the new columns that are where this table's column `at` was, between the same
    /// neighbours. If equally many columns were added and removed there, returns only the corresponding one.
    pub(super) fn new_columns_at(
        &self,
        at: usize,
        now: &Self,
        is_same: impl Fn(&ColumnSchema, &ColumnSchema) -> bool,
    ) -> Vec<usize> {
        let position_now = |was: usize| now.columns.iter().position(|it| is_same(&self.columns[was], it));
        let before = (0..at).rev().find_map(|was| Some((was + 1, position_now(was)? + 1)));
        let (first_gone, first_new) = before.unwrap_or((0, 0));
        let is_new = |&place: &usize| !self.columns.iter().any(|it| is_same(it, &now.columns[place]));
        let added = Vec::from_iter((first_new..now.columns.len()).take_while(is_new));
        let gone = (first_gone..self.columns.len()).take_while(|&was| position_now(was).is_none()).count();
        match added.get(at - first_gone) {
            Some(&only) if gone == added.len() => vec![only],
            _ => added,
        }
    }
}

pub(super) fn has_word(text: &str, word: &str) -> bool {
    text.match_indices(word).any(|(at, _)| {
        !text[..at].ends_with(char::is_alphabetic) && !text[at + word.len()..].starts_with(char::is_alphabetic)
    })
}
