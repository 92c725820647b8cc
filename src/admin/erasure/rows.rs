//! The rows that an erasure covers. With `--cascade` it adds each row that references one of them. No I/O.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use super::images::Image;
use super::keys::{Key, comparable_key, key_columns, parse_subject, reference_hash};
use super::layouts::{Layout, Layouts, Origin};
use super::matching::{ErasedRecord, Match};
use crate::error::{Error, Result};
use crate::model::{ForeignKeyId, Model, Table, TableId};
use crate::problem::quoted;

/// The rows are kept in memory.
pub const MAX_ROWS: usize = 250_000;

pub struct ErasedRows<'a> {
    model: &'a Model,
    cascades: bool,
    /// Every table that can have such rows.
    tables: BTreeMap<TableId, TableRows>,
    pub layouts: Layouts<'a>,
    /// In the order in which they were found, beginning with the row that the operator named.
    pub list: Vec<(&'a Table, Key)>,
    /// The values by which each foreign key would reference one of the rows, in the form of `comparable_key`.
    references: HashMap<ForeignKeyId, HashSet<Key>>,
    /// The same values as they were found, until `live` has looked for the rows that have them.
    pub new_references: BTreeMap<ForeignKeyId, Vec<Key>>,
    /// Without `--cascade`, the `reference_hash` of each parent that the row's records name.
    pub parent_hashes: BTreeSet<i64>,
    /// The tables with a record that is to be erased, but may be another row's.
    pub ambiguous_tables: BTreeSet<String>,
    /// The tables with a referencing row that an earlier erasure has recorded under a former primary key.
    lost_children: BTreeSet<&'a str>,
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
        let (list, references, new_references, parent_hashes, ambiguous_tables, lost_children) = Default::default();
        Self {
            model,
            cascades,
            tables,
            layouts,
            list,
            references,
            new_references,
            parent_hashes,
            ambiguous_tables,
            lost_children,
        }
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
        self.list.len() + self.references.values().map(HashSet::len).chain(former_keys).sum::<usize>()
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

    /// `values` returns an erased row's values in the given columns, if it knows them.
    fn add_references(&mut self, table: &Table, values: impl Fn(&[usize]) -> Option<Key>) {
        for &id in table.children.iter().filter(|_| self.cascades) {
            let fk = &self.model.foreign_keys[id];
            if let Some(values) = values(&fk.referenced).filter(|_| self.tables.contains_key(&fk.child))
                && self.references.entry(id).or_default().insert(comparable_key(table, &fk.referenced, &values))
            {
                self.new_references.entry(id).or_default().push(values);
            }
        }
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

    pub fn has_former_keys(&self, table: &Table) -> bool {
        !self.tables[&table.id].former_keys.is_empty()
    }

    /// Learns an erased row's former keys from one of its records. With `--cascade`, it also adds a record's row if
    /// that references an erased one, and learns what may reference it in turn.
    pub fn follow(&mut self, origin: Origin, images: &[Image]) -> Result<()> {
        if self.cascades
            && let Match::Erased(child) = self.match_layouts(origin, images, |layout| self.child_key(layout, images))
            && self.add(child.layout.table, child.key.clone())?
        {
            self.note_ambiguity(&child);
        }
        // A foreign key can reference other columns than the primary key.
        let has_more = |table: &'a Table| {
            self.has_former_keys(table)
                || self.cascades && self.telling_columns(table).any(|column| !key_columns(table).contains(column))
        };
        let has_more = self.layouts.named(origin.table).any(|layout| has_more(layout.table));
        let Some(ErasedRecord { layout, key, .. }) = has_more.then(|| self.identify(origin, images).erased()).flatten()
        else {
            return Ok(());
        };
        for image in images {
            self.add_references(layout.table, |columns| layout.values(*image, columns));
            for (columns, known) in &mut self.tables.entry(layout.table.id).or_default().former_keys {
                let values = layout.values(*image, columns);
                known.extend(values.map(|values| (comparable_key(layout.table, columns, &values), key.clone())));
            }
        }
        Ok(())
    }

    /// Returns the key of a record's row, if that references an erased one.
    fn child_key(&self, layout: &Layout, images: &[Image]) -> Match<Key> {
        let references_erased = |id: &ForeignKeyId| {
            let (fk, Some(known)) = (&self.model.foreign_keys[*id], self.references.get(id)) else { return false };
            let parent = &self.model.tables[fk.parent];
            let mut values = images.iter().filter_map(|image| layout.values(*image, &fk.columns));
            values.any(|values| known.contains(&comparable_key(parent, &fk.referenced, &values)))
        };
        if !layout.table.parents.iter().any(references_erased) {
            return Match::Other;
        }
        let key = images.iter().find_map(|image| layout.values(*image, key_columns(layout.table)));
        key.map_or(Match::Keyless, Match::Erased)
    }

    /// Call this for each record whose values are to be erased.
    pub fn note_erased(&mut self, record: &ErasedRecord, images: &[Image]) {
        self.note_ambiguity(record);
        let table = record.layout.table;
        // After a cascade, no values are left below the row for another cascade to find.
        for &id in table.parents.iter().filter(|_| !self.cascades && !table.children.is_empty()) {
            let fk = &self.model.foreign_keys[id];
            for values in images.iter().filter_map(|image| record.layout.values(*image, &fk.columns)) {
                let values = comparable_key(&self.model.tables[fk.parent], &fk.referenced, &values);
                self.parent_hashes.insert(reference_hash(self.model, id, &values));
            }
        }
    }

    fn note_ambiguity(&mut self, record: &ErasedRecord) {
        self.ambiguous_tables.extend(record.is_ambiguous.then(|| record.layout.table.aggregate.clone()));
    }

    /// Returns the foreign key that each possible reference to one of the rows belongs to, by `reference_hash`.
    pub fn reference_hashes(&self) -> HashMap<i64, ForeignKeyId> {
        let all = self.references.iter().flat_map(|(&id, keys)| keys.iter().map(move |key| (id, key)));
        all.map(|(id, key)| (reference_hash(self.model, id, key), id)).collect()
    }

    /// Adds the row that an earlier erasure has recorded, and that referenced one of these rows by this foreign key.
    pub fn add_erased_child(&mut self, id: ForeignKeyId, origin: Origin, subject: &str) -> Result<()> {
        let child = &self.model.tables[self.model.foreign_keys[id].child];
        let has_same_key = |layout: &Arc<Layout>| layout.table.id == child.id && layout.former_key.is_none();
        let is_comparable = self.layouts.of(origin, &[]).flatten().any(has_same_key);
        match parse_subject(child, key_columns(child), subject).filter(|_| is_comparable) {
            Some(key) => _ = self.add(child, key)?,
            None => _ = self.lost_children.insert(&child.aggregate),
        }
        Ok(())
    }

    /// Describes the records that may be about an erased row, although nothing that is stored says so.
    pub fn unmatched_records(&self) -> BTreeSet<String> {
        let lost =
            |name| format!("the rows that point at a row of `{name}` which was erased under a former primary key");
        let mut records = BTreeSet::from_iter(self.lost_children.iter().map(lost));
        for table in self.tables().filter(|table| self.list.iter().any(|(it, _)| it.id == table.id)) {
            let name = &table.aggregate;
            if self.tables[&table.id].former_keys.values().any(HashMap::is_empty) {
                records.insert(format!("the records of `{name}` that have only its former primary key"));
            }
            for other in self.layouts.predecessors(table).map(|it| &it.aggregate) {
                records.insert(format!("the records of `{other}`, which was once `{name}`: erase the row there too"));
            }
            for id in table.children.iter().filter(|id| self.cascades && !self.references.contains_key(id)) {
                let fk = &self.model.foreign_keys[*id];
                let (child, columns) = (&self.model.tables[fk.child], table.columns_at(&fk.referenced));
                let columns = quoted(columns.iter().map(|column| &column.name));
                let unknown = format!("the rows of `{}` that pointed at a value of {columns}", child.aggregate);
                records.extend(self.covers(child).then(|| format!("{unknown} which is not stored")));
            }
        }
        records
    }
}
