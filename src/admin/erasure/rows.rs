//! The rows that an erasure covers. It recognises their stored records, and with `--cascade` it adds each row that
//! references one of them. No I/O.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use percent_encoding::percent_decode_str;

use super::images::{Image, Layout};
use crate::error::{Error, Result};
use crate::event::{self, Event};
use crate::model::catalog::Column;
use crate::model::{ForeignKeyId, Model, Table, TableId};
use crate::value::{Kind, temporal};

/// The rows are kept in memory.
pub const MAX_ROWS: usize = 250_000;

/// The values of some columns, each as text.
pub type Key = Vec<String>;

pub struct ErasedRows<'a> {
    model: &'a Model,
    cascades: bool,
    /// Every table that can have such rows.
    tables: BTreeMap<TableId, TableRows<'a>>,
    /// By present and former name.
    ids: foldhash::HashMap<&'a str, TableId>,
    /// In the order in which they were found, beginning with the row that the operator named.
    pub list: Vec<(&'a Table, Key)>,
    /// The values by which each foreign key would reference one of the rows, in the form of `comparable`.
    references: HashMap<ForeignKeyId, HashSet<Key>>,
    /// The same values as they were found, until `live` has looked for the rows that have them.
    pub new_references: BTreeMap<ForeignKeyId, Vec<Key>>,
}

struct TableRows<'a> {
    layout: Layout<'a>,
    /// In the form of `comparable`.
    keys: foldhash::HashSet<Key>,
}

/// Returns the form that all spellings of one value share.
fn comparable(column: &Column, text: &str) -> String {
    let is_time = matches!(column.kind, Kind::Timestamp | Kind::TimestampTz);
    if let Some(micros) = is_time.then(|| temporal::unix_micros(text)).flatten() {
        micros.to_string()
    } else if column.collation.as_ref().is_some_and(|name| name.ends_with("_ci")) {
        text.to_lowercase()
    } else {
        column.equality.canonical(text).into_owned()
    }
}

fn comparable_key(table: &Table, columns: &[usize], key: &[impl AsRef<str>]) -> Key {
    if table.relay.is_some() {
        return key.iter().map(|text| text.as_ref().to_owned()).collect();
    }
    columns.iter().zip(key).map(|(&at, text)| comparable(&table.columns[at], text.as_ref())).collect()
}

/// Returns the columns by which the table's records name their row.
pub fn key_columns(table: &Table) -> &[usize] {
    table.events.as_ref().map_or(&table.key, |rule| &rule.key)
}

pub fn subject(key: &Key) -> String {
    event::subject(&Vec::from_iter(key.iter().map(Cow::from)))
}

/// Reverses `subject`. Returns `None` if the text has another number of values than the table's key.
pub fn parse_subject(table: &Table, text: &str) -> Option<Key> {
    let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let count = if table.relay.is_some() { 1 } else { key_columns(table).len() };
    if count == 1 {
        let decoded = vec![decode(text)];
        return Some(if subject(&decoded) == text { decoded } else { vec![text.to_owned()] });
    }
    Some(Key::from_iter(text.split(':').map(decode))).filter(|key| key.len() == count)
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
        let tables = ids.iter().map(|&id| &model.tables[id]);
        let empty = |table: &'a Table| (table.id, TableRows { layout: Layout::new(table), keys: Default::default() });
        Self {
            model,
            cascades,
            ids: tables.clone().flat_map(|table| table.all_names().map(|name| (name, table.id))).collect(),
            tables: tables.map(empty).collect(),
            list: Vec::new(),
            references: HashMap::new(),
            new_references: BTreeMap::new(),
        }
    }

    pub fn tables(&self) -> impl Iterator<Item = &'a Table> {
        self.tables.values().map(|rows| rows.layout.table)
    }

    pub fn covers(&self, table: &Table) -> bool {
        self.tables.contains_key(&table.id)
    }

    /// Returns every name under which the tables' records may be stored.
    pub fn table_names(&self) -> Vec<String> {
        self.ids.keys().map(|name| name.to_string()).collect()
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
        self.list.len() + self.references.values().map(HashSet::len).sum::<usize>()
    }

    pub fn add(&mut self, table: &'a Table, key: Key) -> Result<()> {
        let comparable = comparable_key(table, key_columns(table), &key);
        if self.tables.get(&table.id).is_none_or(|rows| rows.keys.contains(&comparable)) {
            return Ok(());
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
        Ok(())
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

    fn table_rows(&self, name: &str) -> Option<&TableRows<'a>> {
        self.tables.get(self.ids.get(name)?)
    }

    /// Returns the layout of a record's table and the comparable key of its row, if that row is erased.
    pub fn identify(&self, table: &str, images: &[Image]) -> Option<(&Layout<'a>, Key)> {
        let TableRows { layout, keys } = self.table_rows(table)?;
        let columns = key_columns(layout.table);
        let key = images.iter().find_map(|image| layout.values(*image, columns))?;
        Some((layout, comparable_key(layout.table, columns, &key))).filter(|(_, key)| keys.contains(key))
    }

    /// Like `identify`, for a record that has its row's subject.
    pub fn identify_subject(&self, table: &str, subject: &str) -> Option<(&Layout<'a>, Key)> {
        let TableRows { layout, keys } = self.table_rows(table)?;
        let key = comparable_key(layout.table, key_columns(layout.table), &parse_subject(layout.table, subject)?);
        keys.contains(&key).then_some((layout, key))
    }

    pub fn identify_event(&self, event: &Event) -> Option<(&Layout<'a>, Key)> {
        self.identify_subject(&event.aggregate, event.subject.as_deref()?)
    }

    pub fn has_rows_in(&self, table: &str) -> bool {
        self.table_rows(table).is_some_and(|rows| !rows.keys.is_empty())
    }

    /// With `--cascade`, adds a record's row if it references an erased one, and learns what may reference it in turn.
    pub fn follow(&mut self, table: &str, images: &[Image]) -> Result<()> {
        let Some(TableRows { layout, .. }) = self.table_rows(table).filter(|_| self.cascades) else { return Ok(()) };
        let (model, table) = (self.model, layout.table);
        let references_erased = |id: &ForeignKeyId| {
            let (fk, Some(known)) = (&model.foreign_keys[*id], self.references.get(id)) else { return false };
            let mut values = images.iter().filter_map(|image| layout.values(*image, &fk.columns));
            values.any(|values| known.contains(&comparable_key(&model.tables[fk.parent], &fk.referenced, &values)))
        };
        if table.parents.iter().any(references_erased)
            && let Some(key) = images.iter().find_map(|image| layout.values(*image, key_columns(table)))
        {
            self.add(table, key)?;
        }
        // A foreign key can reference other columns than the primary key.
        let referenced = table.children.iter().map(|&id| &model.foreign_keys[id].referenced[..]);
        let referenced = Vec::from_iter(referenced.filter(|columns| *columns != key_columns(table)));
        if let Some((layout, _)) = (!referenced.is_empty()).then(|| self.identify(&table.aggregate, images)).flatten() {
            let of_image = |image: &Image| Vec::from_iter(referenced.iter().map(|it| layout.values(*image, it)));
            for values in Vec::from_iter(images.iter().map(of_image)) {
                self.add_references(table, |columns| values[referenced.iter().position(|it| *it == columns)?].clone());
            }
        }
        Ok(())
    }
}
