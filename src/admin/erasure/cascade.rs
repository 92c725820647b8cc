//! Follows foreign keys from an erasure's rows to those that reference them, or once did. No I/O.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use super::images::Image;
use super::keys::{Key, comparable_key, key_columns, parse_subject};
use super::layouts::{Layout, Origin};
use super::matching::Match;
use super::rows::ErasedRows;
use crate::error::Result;
use crate::event::stable_hash;
use crate::model::{ForeignKeyId, Model, Table};
use crate::problem::quoted;

/// All keys and values are in the form of `comparable_key`, except `unvisited`.
#[derive(Default)]
pub struct References<'a> {
    /// The values by which each foreign key would reference one of the rows.
    values: HashMap<ForeignKeyId, HashSet<Key>>,
    /// The same values as they were found, until `live` has looked for the rows that have them.
    pub unvisited: BTreeMap<ForeignKeyId, Vec<Key>>,
    /// For a foreign key to other columns than the key, the erased parents whose values in those are known.
    known_parents: HashSet<(ForeignKeyId, Key)>,
    /// For the same, every parent that has had one of `values`. A unique value can pass from one row to another.
    owners: HashSet<(ForeignKeyId, Key)>,
    /// Without `--cascade`, the `reference_hash` of each parent that the row's records name.
    pub parent_hashes: BTreeSet<i64>,
    /// The tables with a referencing row that an earlier erasure has recorded under a former primary key.
    lost_children: BTreeSet<&'a str>,
}

impl References<'_> {
    pub fn count(&self) -> usize {
        self.values.values().map(HashSet::len).sum()
    }
}

/// Hashes a row's reference to its parent, given in the form of `comparable_key`. Erasures store the result, so it
/// depends on no name that a rename changes, and may itself change only with the format version.
fn reference_hash(model: &Model, id: ForeignKeyId, values: &Key) -> i64 {
    let fk = &model.foreign_keys[id];
    let (child, parent) = (&model.tables[fk.child], &model.tables[fk.parent]);
    let schema = parent.identity.id.and_then(|id| model.schema_history.table(id));
    // A migration can replace the primary key's column with a wider one, which has another id.
    let other_columns = fk.referenced.iter().filter(|at| !parent.key.contains(at));
    let ids = format!("{:?}", Vec::from_iter(other_columns.filter_map(|&at| Some(schema?.columns.get(at)?.id))));
    stable_hash([child.hash_name(), parent.hash_name(), &ids].into_iter().chain(values.iter().map(String::as_str)))
}

impl<'a> ErasedRows<'a> {
    /// `values` returns an erased row's values in the given columns, if it knows them.
    pub fn add_references(&mut self, table: &Table, values: impl Fn(&[usize]) -> Option<Key>) {
        for &id in table.children.iter().filter(|_| self.cascades) {
            let fk = &self.model.foreign_keys[id];
            if let Some(values) = values(&fk.referenced).filter(|_| self.covers(&self.model.tables[fk.child]))
                && self.references.values.entry(id).or_default().insert(comparable_key(table, &fk.referenced, &values))
            {
                self.references.unvisited.entry(id).or_default().push(values);
            }
        }
    }

    /// Returns whether a parent's key does not say by which values the foreign key references it.
    pub fn references_other_columns(&self, id: ForeignKeyId) -> bool {
        let fk = &self.model.foreign_keys[id];
        let key = key_columns(&self.model.tables[fk.parent]);
        self.covers(&self.model.tables[fk.child]) && fk.referenced.iter().any(|column| !key.contains(column))
    }

    /// Adds a record's row if that references an erased one, and learns what may reference it in turn.
    pub fn follow_references(&mut self, origin: Origin, images: &[Image]) -> Result<()> {
        if let Match::Erased(child) = self.match_layouts(origin, images, |layout| self.child_key(layout, images))
            && self.add(child.layout.table, child.key.clone())?
        {
            self.note_ambiguity(&child);
        }
        let has_others = |it: &&Arc<Layout>| it.table.children.iter().any(|&id| self.references_other_columns(id));
        let Some(layout) = self.layouts.of(origin, images).flatten().find(has_others).cloned() else { return Ok(()) };
        let erased = self.identify(origin, images).erased();
        let layout = erased.as_ref().map_or(&layout, |it| &it.layout);
        let table = layout.table;
        let ids = Vec::from_iter(table.children.iter().copied().filter(|&id| self.references_other_columns(id)));
        for &image in images.iter().filter(|_| !ids.is_empty()) {
            if erased.is_some() {
                self.add_references(table, |columns| layout.values(image, columns));
            }
            for &id in &ids {
                let columns = &self.model.foreign_keys[id].referenced;
                if let Some(erased) = &erased {
                    let parent = layout.has_columns(image, columns).then(|| (id, erased.key.clone()));
                    self.references.known_parents.extend(parent);
                } else if layout.values(image, columns).is_some_and(|values| self.is_referenced(id, &values))
                    && let Some(key) = layout.values(image, key_columns(table))
                {
                    self.add_owner(id, &key);
                }
            }
        }
        Ok(())
    }

    /// Notes that the parent with this key has, or had, values by which the foreign key would reference an erased row.
    pub fn add_owner(&mut self, id: ForeignKeyId, key: &Key) {
        let parent = &self.model.tables[self.model.foreign_keys[id].parent];
        self.references.owners.insert((id, comparable_key(parent, key_columns(parent), key)));
    }

    fn is_referenced(&self, id: ForeignKeyId, values: &Key) -> bool {
        let fk = &self.model.foreign_keys[id];
        let comparable = || comparable_key(&self.model.tables[fk.parent], &fk.referenced, values);
        self.references.values.get(&id).is_some_and(|known| known.contains(&comparable()))
    }

    /// Returns the key of a record's row, if that references an erased one.
    fn child_key(&self, layout: &Layout, images: &[Image]) -> Match<Key> {
        let references_erased = |&id: &ForeignKeyId| {
            let mut values = images.iter().filter_map(|it| layout.values(*it, &self.model.foreign_keys[id].columns));
            self.references.values.contains_key(&id) && values.any(|values| self.is_referenced(id, &values))
        };
        if !layout.table.parents.iter().any(references_erased) {
            return Match::Other;
        }
        let key = images.iter().find_map(|image| layout.values(*image, key_columns(layout.table)));
        key.map_or(Match::Keyless, Match::Erased)
    }

    /// Keeps a hash of each reference in a record, for a later `--cascade` of the parent. None is needed after a cascade,
    /// which leaves no values below the row.
    pub fn note_parents(&mut self, layout: &Layout, images: &[Image]) {
        for &id in layout.table.parents.iter().filter(|_| !self.cascades && !layout.table.children.is_empty()) {
            let fk = &self.model.foreign_keys[id];
            for values in images.iter().filter_map(|image| layout.values(*image, &fk.columns)) {
                let values = comparable_key(&self.model.tables[fk.parent], &fk.referenced, &values);
                self.references.parent_hashes.insert(reference_hash(self.model, id, &values));
            }
        }
    }

    /// Returns the foreign key that each possible reference to one of the rows belongs to, by `reference_hash`.
    pub fn reference_hashes(&self) -> HashMap<i64, ForeignKeyId> {
        let all = self.references.values.iter().flat_map(|(&id, keys)| keys.iter().map(move |key| (id, key)));
        all.map(|(id, key)| (reference_hash(self.model, id, key), id)).collect()
    }

    /// Adds the row that an earlier erasure has recorded, and that referenced one of these rows by this foreign key.
    pub fn add_erased_child(&mut self, id: ForeignKeyId, origin: Origin, subject: &str) -> Result<()> {
        let child = &self.model.tables[self.model.foreign_keys[id].child];
        let has_same_key = |layout: &Arc<Layout>| layout.table.id == child.id && layout.former_key.is_none();
        let is_comparable = self.layouts.of(origin, &[]).flatten().any(has_same_key);
        match parse_subject(child, key_columns(child), subject).filter(|_| is_comparable) {
            Some(key) => _ = self.add(child, key)?,
            None => _ = self.references.lost_children.insert(&child.aggregate),
        }
        Ok(())
    }

    /// Returns the tables whose rows may have been added for a value that another parent had at the time.
    pub fn children_by_reused_values(&self) -> impl Iterator<Item = &'a str> {
        let owners = self.references.owners.iter().map(|(id, key)| (&self.model.foreign_keys[*id], key));
        let children =
            owners.filter(|(fk, key)| !self.has_row(fk.parent, key)).map(|(fk, _)| &self.model.tables[fk.child]);
        children.filter(|child| self.has_rows_in(child)).map(|child| &*child.aggregate)
    }

    /// Describes the rows that may have referenced an erased one, although nothing that is stored says so.
    pub fn unmatched_children(&self) -> BTreeSet<String> {
        let lost =
            |name| format!("the rows that point at a row of `{name}` which was erased under a former primary key");
        let mut places = BTreeSet::from_iter(self.references.lost_children.iter().map(lost));
        for table in self.tables().filter(|table| self.cascades && self.has_rows_in(table)) {
            for &id in &table.children {
                let fk = &self.model.foreign_keys[id];
                let child = &self.model.tables[fk.child];
                let names = |table: &Table, columns| quoted(table.columns_at(columns).iter().map(|it| &it.name));
                let is_unknown = |(of, key): &(&Table, Key)| {
                    let parent = || (id, comparable_key(table, key_columns(table), key));
                    of.id == table.id && !self.references.known_parents.contains(&parent())
                };
                if self.references_other_columns(id) && self.list.iter().any(is_unknown) {
                    let (name, columns) = (&child.aggregate, names(table, &fk.referenced));
                    places.insert(format!(
                        "the rows of `{name}` that pointed at a value of {columns} which is not stored"
                    ));
                }
                // A column has no name in a layout in which another column had its name.
                let mut layouts = self.layouts.all().filter(|layout| layout.table.id == child.id);
                if layouts.any(|layout| fk.columns.iter().any(|&column| layout.columns[column].is_empty())) {
                    let (name, columns) = (&child.aggregate, names(child, &fk.columns));
                    places.insert(format!("the rows of `{name}` that pointed at it only by a former {columns}"));
                }
            }
        }
        places
    }
}
