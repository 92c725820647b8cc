//! The rows that an erasure covers. No I/O.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::cascade::References;
use super::images::Image;
use super::keys::{Key, comparable_key, key_columns};
use super::layouts::{Layout, Layouts, Origin, is_recorded};
use super::matching::{ErasedRecord, Match};
use crate::error::{Error, Result};
use crate::model::{Model, Table, TableId};

/// The rows are kept in memory.
pub const MAX_ROWS: usize = 250_000;

pub struct ErasedRows<'a> {
    pub model: &'a Model,
    pub cascades: bool,
    /// Every table that can have such rows.
    tables: BTreeMap<TableId, TableRows>,
    pub layouts: Layouts<'a>,
    /// In the order in which they were found, beginning with the row that the operator named.
    pub list: Vec<(&'a Table, Key)>,
    pub references: References<'a>,
    /// The tables with an `ErasedRecord` that is ambiguous.
    ambiguous: BTreeSet<&'a str>,
}

/// One table's erased rows. All keys are in the form of `comparable_key`.
#[derive(Default)]
struct TableRows {
    keys: foldhash::HashSet<Key>,
    /// For each primary key that the table has had, the rows' values in its columns, with their present keys.
    former_keys: BTreeMap<Vec<usize>, HashMap<Key, Key>>,
}

/// Returns the table, and those above and below it by inheritance under whose names its rows can be recorded.
fn family<'a>(model: &'a Model, table: &'a Table) -> impl Iterator<Item = &'a Table> {
    let key_names = |table: &'a Table| key_columns(table).iter().map(|&at| &table.columns[at].name);
    let relatives = table.ancestors.iter().chain(&table.descendants).map(|&id| &model.tables[id]);
    std::iter::once(table).chain(relatives.filter(move |it| key_names(it).eq(key_names(table))))
}

impl<'a> ErasedRows<'a> {
    pub fn new(model: &'a Model, table: &'a Table, cascades: bool) -> Self {
        let mut ids = BTreeSet::new();
        let mut pending = vec![table];
        while let Some(table) = pending.pop() {
            for member in family(model, table).filter(|member| ids.insert(member.id)) {
                let children = member.children.iter().map(|&fk| &model.tables[model.foreign_keys[fk].child]);
                pending.extend(children.filter(|it| cascades && it.relay.is_none() && !key_columns(it).is_empty()));
            }
        }
        let layouts = Layouts::new(model, |table| ids.contains(&table.id));
        let mut tables = BTreeMap::from_iter(ids.iter().map(|&id| (id, TableRows::default())));
        for layout in layouts.all() {
            let former = layout.former_key.clone().map(|columns| (columns, HashMap::new()));
            tables.entry(layout.table.id).or_default().former_keys.extend(former);
        }
        let (list, references, ambiguous) = Default::default();
        Self { model, cascades, tables, layouts, list, references, ambiguous }
    }

    pub fn tables(&self) -> impl Iterator<Item = &'a Table> {
        self.tables.keys().map(|&id| &self.model.tables[id])
    }

    pub fn covers(&self, table: &Table) -> bool {
        self.tables.contains_key(&table.id)
    }

    /// Returns every name under which the tables' records may be stored.
    pub fn table_names(&self) -> Vec<String> {
        self.layouts.names().map(String::from).collect()
    }

    /// Returns the names under which the records of any table that still exists may be stored.
    pub fn present_table_names(&self) -> BTreeSet<&'a str> {
        self.model.tables.iter().flat_map(Table::all_names).chain(self.layouts.names()).collect()
    }

    pub fn count_by_table(&self) -> BTreeMap<String, u64> {
        let mut counts = BTreeMap::new();
        for (table, _) in &self.list {
            *counts.entry(table.aggregate.clone()).or_default() += 1;
        }
        counts
    }

    /// Returns a number that grows whenever a search may have missed records, because of what it has learnt since.
    pub fn discoveries(&self) -> usize {
        let former_keys = self.tables.values().flat_map(|rows| rows.former_keys.values()).map(HashMap::len);
        self.list.len() + self.references.count() + former_keys.sum::<usize>()
    }

    /// Returns whether the row is new.
    pub fn add(&mut self, table: &'a Table, key: Key) -> Result<bool> {
        let comparable = comparable_key(table, key_columns(table), &key);
        if self.tables.get(&table.id).is_none_or(|rows| rows.keys.contains(&comparable)) {
            return Ok(false);
        }
        if self.list.len() == MAX_ROWS {
            let advice = "erase the rows that reference it first, or leave out `--cascade`";
            return Err(Error::bad_input(format!("an erasure covers at most {MAX_ROWS} rows: {advice}")));
        }
        for member in family(self.model, table) {
            self.tables.entry(member.id).and_modify(|rows| _ = rows.keys.insert(comparable.clone()));
            let value =
                |column: &usize| key_columns(member).iter().position(|it| it == column).map(|at| key[at].clone());
            self.add_references(member, |columns| columns.iter().map(value).collect());
        }
        self.list.push((table, key));
        Ok(true)
    }

    /// Returns the columns of a row's own record from which `follow` can learn more.
    pub fn telling_columns(&self, table: &'a Table) -> impl Iterator<Item = &usize> {
        let referenced = table.children.iter().flat_map(|&fk| &self.model.foreign_keys[fk].referenced);
        referenced.chain(self.tables[&table.id].former_keys.keys().flatten())
    }

    /// `values` returns a record's values in the given columns, if it has them.
    pub fn key_of(&self, layout: &Layout, values: impl Fn(&[usize]) -> Option<Key>) -> Match<Key> {
        let rows = &self.tables[&layout.table.id];
        let comparable = |columns: &[usize]| Some(comparable_key(layout.table, columns, &values(columns)?));
        let key = comparable(key_columns(layout.table));
        let former = layout.former_key.as_ref().and_then(|columns| Some((columns, comparable(columns)?)));
        if key.is_none() && former.is_none() {
            return Match::Keyless;
        }
        let by_former_key = || former.and_then(|(columns, key)| rows.former_keys[columns].get(&key).cloned());
        key.filter(|key| rows.keys.contains(key)).or_else(by_former_key).map_or(Match::Other, Match::Erased)
    }

    pub fn has_rows_in(&self, table: &Table) -> bool {
        !self.tables[&table.id].keys.is_empty()
    }

    /// `key` is in the form of `comparable_key`.
    pub fn has_row(&self, table: TableId, key: &Key) -> bool {
        self.tables[&table].keys.contains(key)
    }

    /// Learns an erased row's former keys from one of its records. With `--cascade`, it also adds a record's row if
    /// that references an erased one, and learns what may reference it in turn.
    pub fn follow(&mut self, origin: Origin, images: &[Image]) -> Result<()> {
        if self.cascades {
            self.follow_references(origin, images)?;
        }
        let has_former_keys =
            self.layouts.named(origin.table).any(|it| !self.tables[&it.table.id].former_keys.is_empty());
        let Some(ErasedRecord { layout, key, .. }) =
            has_former_keys.then(|| self.identify(origin, images).erased()).flatten()
        else {
            return Ok(());
        };
        for (columns, known) in &mut self.tables.entry(layout.table.id).or_default().former_keys {
            let values = images.iter().filter_map(|image| layout.values(*image, columns));
            known.extend(values.map(|values| (comparable_key(layout.table, columns, &values), key.clone())));
        }
        Ok(())
    }

    /// Call this for each record whose values are to be erased.
    pub fn note_erased(&mut self, record: &ErasedRecord<'a>, images: &[Image]) {
        self.note_ambiguity(record);
        self.note_parents(&record.layout, images);
    }

    pub fn note_ambiguity(&mut self, record: &ErasedRecord<'a>) {
        self.ambiguous.extend(record.is_ambiguous.then_some(&*record.layout.table.aggregate));
    }

    /// Returns the tables with a record that is to be erased, but may be another row's.
    pub fn ambiguous_tables(&self) -> BTreeSet<String> {
        self.ambiguous.iter().copied().chain(self.children_by_reused_values()).map(String::from).collect()
    }

    /// Describes the records that may be about an erased row, although nothing that is stored says so.
    pub fn unmatched_records(&self) -> BTreeSet<String> {
        let mut records = BTreeSet::new();
        for table in self.tables().filter(|table| self.list.iter().any(|(it, _)| it.id == table.id)) {
            let name = &table.aggregate;
            if self.tables[&table.id].former_keys.values().any(HashMap::is_empty) {
                records.insert(format!("the records of `{name}` that have only its former primary key"));
            }
            // Foreign keys stay with a table that a migration has swapped out.
            let matters = |it: &&Table| is_recorded(it) || self.cascades && !it.children.is_empty();
            let had_name = |it: &&Table| self.model.versions_of(it).iter().any(|then| then.schema.name == *name);
            for other in self.model.tables.iter().filter(|it| !self.covers(it)).filter(matters).filter(had_name) {
                let other = &other.aggregate;
                records.insert(format!("the records of `{other}`, which was once `{name}`: erase the row there too"));
            }
        }
        records
    }
}
