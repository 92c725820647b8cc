//! Matches the current tables and columns to those in the schema history, in order to detect renames.
//!
//! PostgreSQL and SQL Server have ids for both. Elsewhere, names, types and positions decide, or leave a match unknown.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::similarity::has_word;
use super::{ColumnSchema, SchemaHistory, TableHistory, TableSchema};

impl SchemaHistory {
    /// Assigns stable ids to the current tables and their columns. Returns the ids of the tables that were dropped.
    pub fn assign_ids(&self, current: &mut [TableSchema], history_oid: Option<i64>) -> Vec<usize> {
        let trusts_object_ids = history_oid == self.history_oid;
        let mut missing = Vec::from_iter(self.tables.iter().filter(|table| table.dropped_in.is_none()));
        let mut earlier = vec![None; current.len()];
        if trusts_object_ids {
            pair_by(current, &mut earlier, &mut missing, |table| table.object_id);
        }
        pair_by(current, &mut earlier, &mut missing, |table| Some(table.name.clone()));
        missing.retain(|table| {
            let has_object_id = trusts_object_ids && table.latest().object_id.is_some();
            let successor = if has_object_id { None } else { renamed_to(table.latest(), current, &earlier) };
            successor.inspect(|&at| earlier[at] = Some(*table)).is_none()
        });

        let mut next_id = self.tables.len();
        for (table, earlier) in current.iter_mut().zip(earlier) {
            let known = earlier.map(TableHistory::latest);
            // A table that takes over a name keeps its key hashes, so its events stay ordered after earlier ones.
            let last_named = self.ids_by_name.get(&table.name).and_then(|ids| self.table(*ids.last()?));
            let predecessor = known.filter(|known| known.name == table.name).or(last_named).or(known);
            table.hash_name = predecessor.map_or(&table.name, |it| &it.hash_name).clone();
            if let Some(earlier) = earlier {
                table.id = earlier.latest().id;
                assign_column_ids(table, earlier, trusts_object_ids);
            } else {
                table.id = next_id;
                next_id += 1;
                for (id, column) in table.columns.iter_mut().enumerate() {
                    column.id = id;
                }
            }
        }
        missing.iter().map(|table| table.latest().id).collect()
    }

    /// Returns the positions in `now` that may contain the values of `table`'s `column`. `now` can be another table.
    pub fn successors(&self, table: usize, column: usize, now: &TableSchema) -> Vec<usize> {
        let mut versions = self.tables.get(table).into_iter().flat_map(|it| it.versions.iter().rev());
        let last_seen =
            versions.find_map(|it| Some((&it.schema, it.schema.columns.iter().position(|it| it.id == column)?)));
        let Some((then, was)) = last_seen else { return Vec::new() };
        let is_own = table == now.id;
        let is_same = |a: &ColumnSchema, b: &ColumnSchema| if is_own { a.id == b.id } else { a.name == b.name };
        if let Some(at) = now.columns.iter().position(|it| is_same(&then.columns[was], it)) {
            return vec![at];
        }
        if is_own && !now.maybe_renamed.contains(&column) {
            return Vec::new();
        }
        let in_place = then.new_columns_at(was, now, is_same);
        let is_new = |&at: &usize| !then.columns.iter().any(|it| is_same(it, &now.columns[at]));
        if in_place.is_empty() { (0..now.columns.len()).filter(is_new).collect() } else { in_place }
    }
}

/// Pairs the still unpaired tables for which `key_of` returns the same value.
fn pair_by<'a, T: Eq + std::hash::Hash>(
    current: &[TableSchema],
    earlier: &mut [Option<&'a TableHistory>],
    missing: &mut Vec<&'a TableHistory>,
    key_of: impl Fn(&TableSchema) -> Option<T>,
) {
    let unpaired = (0..current.len()).filter(|&at| earlier[at].is_none());
    let mut positions: HashMap<_, _> = unpaired.filter_map(|at| Some((key_of(&current[at])?, at))).collect();
    missing.retain(|table| {
        let position = key_of(table.latest()).and_then(|it| positions.remove(&it));
        position.inspect(|&at| earlier[at] = Some(*table)).is_none()
    });
}

/// Returns the new table with the missing table's root page and most of its columns, or else the only one with all.
fn renamed_to(missing: &TableSchema, current: &[TableSchema], earlier: &[Option<&TableHistory>]) -> Option<usize> {
    let new = || (0..current.len()).filter(|&at| earlier[at].is_none());
    let has_storage = |&at: &usize| missing.root_page.is_some() && current[at].root_page == missing.root_page;
    if let Some(at) = new().filter(has_storage).find(|&at| missing.closely_resembles(&current[at])) {
        return Some(at);
    }
    let has_columns = |&at: &usize| {
        let table = &current[at];
        let is_kept = |(place, column): (usize, &ColumnSchema)| {
            table.position(&column.name).is_some() || missing.key.contains(&place) && table.key == missing.key
        };
        missing.resembles(table) && missing.columns.iter().enumerate().all(is_kept)
    };
    match Vec::from_iter(new().filter(has_columns))[..] {
        [only] => Some(only),
        _ => None,
    }
}

fn assign_column_ids(table: &mut TableSchema, history: &TableHistory, trusts_object_ids: bool) {
    let before = history.latest();
    let has_numbers = trusts_object_ids && table.object_id.is_some() && table.object_id == before.object_id;
    let earlier = if has_numbers {
        let numbered = |column: &ColumnSchema| before.columns.iter().find(|it| it.number == column.number);
        table.columns.iter().map(numbered).collect()
    } else {
        by_name_and_position(table, history)
    };

    let kept: HashSet<_> = earlier.iter().flatten().map(|column| column.id).collect();
    let is_uncertain = !has_numbers && earlier.iter().any(Option::is_none);
    let vanished = before.columns.iter().map(|column| column.id).filter(|_| is_uncertain);
    let maybe_renamed = before.maybe_renamed.iter().copied().chain(vanished);
    table.maybe_renamed = BTreeSet::from_iter(maybe_renamed.filter(|id| !kept.contains(id)));

    let mut next_id = history.all_columns().map(|column| column.id + 1).max().unwrap_or(0);
    for (column, earlier) in table.columns.iter_mut().zip(earlier) {
        if let Some(earlier) = earlier {
            column.id = earlier.id;
            column.initial_sql.clone_from(&earlier.initial_sql);
            // Keep past guards, because stored events and history entries outlast a change of the rules.
            column.redacted_for.extend(earlier.redacted_for.iter().cloned());
            column.is_secret |= earlier.is_secret;
            column.is_unsent |= earlier.is_unsent;
        } else {
            column.id = next_id;
            next_id += 1;
        }
    }
}

/// Returns the earlier column that matches each current one, on a database whose columns have no ids.
fn by_name_and_position<'a>(table: &TableSchema, history: &'a TableHistory) -> Vec<Option<&'a ColumnSchema>> {
    let before = history.latest();
    let is_append_only = table.root_page.is_some() && table.root_page == before.root_page;
    let keeps_position = |at: usize| table.columns.get(at).is_some_and(|now| now.name == before.columns[at].name);
    // A new name has taken this column's position, and a later column has not moved.
    let is_replaced = |at: usize| {
        table.columns.get(at).is_some_and(|now| before.position(&now.name).is_none())
            && (at + 1..before.columns.len()).any(keeps_position)
    };
    let is_key_renamed = |at: usize| {
        before.key == table.key
            && table.key.contains(&at)
            && table.position(&before.columns[at].name).is_none()
            && before.position(&table.columns[at].name).is_none()
    };
    // If columns have moved while every position kept its type, they may have swapped names instead.
    let keeps_types = before.has_same_types(table);
    let is_last_displaced = |at: usize| {
        let is_added =
            |now: &ColumnSchema| before.position(&now.name).is_none() && now.sql_type == before.columns[at].sql_type;
        at + 1 == before.columns.len() && table.columns.get(at).is_some_and(is_added)
    };
    // Renaming a secret column and reusing its name can look like adding a column. A new column is suspected of
    // containing the secret if it is in the old column's position, or if its name contains the old column's name.
    let may_have_moved = |was: usize, now: &ColumnSchema| {
        let old = &before.columns[was];
        let fits = |new: &ColumnSchema| new.sql_type == old.sql_type || now.sql_type != old.sql_type;
        let is_named_after =
            |new: &&ColumnSchema| before.position(&new.name).is_none() && has_word(&new.name, &old.name);
        let in_place = || before.new_columns_at(was, table, |a, b| a.name == b.name);
        (old.is_secret || !old.redacted_for.is_empty())
            && !is_append_only
            && in_place()
                .iter()
                .map(|&at| &table.columns[at])
                .chain(table.columns.iter().filter(is_named_after))
                .any(fits)
    };
    let mut taken = HashSet::new();
    let mut earlier = Vec::new();
    for (at, column) in table.columns.iter().enumerate() {
        let in_place = before.columns.get(at).filter(|it| it.sql_type == column.sql_type);
        let renamed = in_place.filter(|_| is_key_renamed(at) || is_append_only && is_replaced(at));
        let same_name = match before.position(&column.name) {
            // This could equally be a new column that has taken the name of a renamed one.
            Some(was) if is_replaced(was) || at > was && (is_append_only || is_last_displaced(was)) => None,
            Some(was) if at != was && keeps_types || may_have_moved(was, column) => None,
            Some(was) => Some(&before.columns[was]),
            // Reverting a rename restores the column's id. The old name in another position is a different column.
            None => {
                let mut in_position = history.versions.iter().filter_map(|version| version.schema.columns.get(at));
                in_position.rfind(|it| it.name == column.name && before.maybe_renamed.contains(&it.id))
            }
        };
        earlier.push(renamed.or(same_name).filter(|it| taken.insert(it.id)));
    }
    earlier
}
