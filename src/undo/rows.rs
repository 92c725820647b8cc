//! The deltas of one or more sets, gathered by row.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::parser::{Parsed, Parser};
use super::sets::{self, ChangeSet, equal};
use crate::api::write::conflict::Conflict;
use crate::api::write::image::{Cause, Image, NativeCells};
use crate::api::write::inheritance::stored_in;
use crate::db::{Filter, Lock, Matching, SchemaCheck, Select, Sort, Source, Transaction};
use crate::error::{Error, Result};
use crate::event::{self, OrderKey};
use crate::model::schema_history::TableThen;
use crate::model::system_tables::change_sets::deltas;
use crate::model::{Model, Table, TableId};
use crate::value::{Row, Value, pick};

pub struct Delta {
    pub id: i64,
    pub set: i64,
    /// Its place among the set's rows.
    pub row: usize,
    pub op: String,
    pub cause: Cause,
    pub before: Option<Image>,
    pub after: Option<Image>,
    /// Of `before`.
    pub native: NativeCells,
}

pub struct Changed<'a> {
    pub table: &'a Table,
    pub key: Row,
    /// Places among the set's deltas, oldest first.
    pub deltas: Vec<usize>,
    /// Set if its images have a column that cannot be found again.
    pub misfit: Option<Conflict>,
    pub state: RowState,
    /// As of the comparison.
    pub stored: Option<Row>,
    /// What is stored under its key now belongs to another tenant.
    pub is_foreign: bool,
}

pub enum RowState {
    /// It is what the set left.
    Intact,
    Conflicting(Conflict),
    /// An earlier undo took it back.
    Reversed,
    /// Another program's unfinished undo took it back, and left its events as they were.
    FoundReversed,
}

/// A row that cannot be looked for, because its table or its key has changed beyond recognition. It always conflicts.
pub struct Unlocated<'a> {
    pub set: i64,
    /// The table as the delta names it.
    pub name: String,
    pub then: TableThen<'a>,
    pub conflict: Conflict,
}

#[derive(Default)]
pub struct Contents<'a> {
    pub deltas: Vec<Delta>,
    pub rows: Vec<Changed<'a>>,
    pub unlocated: Vec<Unlocated<'a>>,
}

impl Unlocated<'_> {
    /// Whether other rows of the set could belong with it.
    pub fn may_have_related_rows(&self) -> bool {
        match self.then {
            TableThen::Exists(table, _) => !table.children.is_empty() || !table.triggered_by.is_empty(),
            // Only a database with object ids can tell a dropped table from a renamed one.
            TableThen::Dropped(then) => then.object_id.is_none(),
            TableThen::Replaced(_) | TableThen::Unknown => true,
        }
    }
}

impl Changed<'_> {
    pub fn subject(&self) -> String {
        event::subject(&self.key.iter().filter_map(Value::as_text).collect::<Vec<_>>())
    }

    pub fn hash(&self) -> Value {
        Value::Int(OrderKey::of(self.table.hash_name(), Some(&self.subject())).0)
    }

    pub fn is_intact(&self) -> bool {
        matches!(self.state, RowState::Intact)
    }

    /// Whether the undo in progress ends its part in the set.
    pub fn goes_back(&self) -> bool {
        matches!(self.state, RowState::Intact | RowState::FoundReversed)
    }

    pub fn conflict(&self) -> Option<&Conflict> {
        if let RowState::Conflicting(conflict) = &self.state { Some(conflict) } else { None }
    }
}

impl<'a> Contents<'a> {
    pub async fn load(model: &'a Model, transaction: &mut dyn Transaction, set: &ChangeSet) -> Result<Self> {
        set.check_is_known_to(model)?;
        let select = Select {
            source: Source {
                table: &sets::system_tables(model)?.deltas,
                matching: None,
                filter: &equal(deltas::SET, Value::Int(set.id)),
            },
            columns: &Vec::from_iter(0..=deltas::AFTER),
            sort: &[Sort { column: deltas::ID, is_descending: false }],
            page: None,
            max_rows: None,
            max_bytes: usize::MAX,
            lock: None,
        };
        let mut parser = Parser::new(model, set);
        let mut contents = Self::default();
        let mut places = HashMap::new();
        let mut unlocated = HashSet::new();
        for (_, stored) in transaction.select(&select).await? {
            let name = stored[deltas::TABLE].as_text().unwrap_or_default();
            match parser.parse(&name, &stored) {
                Ok(parsed) => contents.add(parsed, &mut places),
                Err(conflict) => {
                    if unlocated.insert((name.to_string(), stored[deltas::KEY].clone())) {
                        let then = model.table_then(&name, set.terms.revision);
                        contents.unlocated.push(Unlocated { set: set.id, name: name.into_owned(), then, conflict });
                    }
                }
            }
        }
        Ok(contents)
    }

    /// Joins the contents of sets, oldest first, without the rows that are reversed already.
    pub fn merged(parts: Vec<Self>) -> Self {
        let mut all = Self::default();
        let mut places = HashMap::new();
        for Self { deltas, rows, unlocated } in parts {
            for delta in deltas.into_iter().filter(|delta| !matches!(rows[delta.row].state, RowState::Reversed)) {
                let Changed { table, key, misfit, .. } = &rows[delta.row];
                all.add(Parsed { table, key: key.clone(), delta, misfit: misfit.clone() }, &mut places);
            }
            all.unlocated.extend(unlocated);
        }
        all
    }

    fn add(&mut self, Parsed { table, key, delta, misfit }: Parsed<'a>, places: &mut HashMap<(TableId, Row), usize>) {
        let place = *places.entry((table.id, key.clone())).or_insert(self.rows.len());
        if place == self.rows.len() {
            let deltas = Vec::new();
            let state = RowState::Intact;
            self.rows.push(Changed { table, key, deltas, misfit: None, state, stored: None, is_foreign: false });
        }
        let row = &mut self.rows[place];
        row.misfit = row.misfit.take().or(misfit);
        row.deltas.push(self.deltas.len());
        self.deltas.push(Delta { row: place, ..delta });
    }

    pub fn deltas_of<'s>(&'s self, row: &'s Changed) -> impl Iterator<Item = &'s Delta> + Clone {
        row.deltas.iter().map(|&at| &self.deltas[at])
    }

    /// Every state of the row that the set has recorded.
    pub fn images_of<'s>(&'s self, row: &'s Changed) -> impl Iterator<Item = &'s Image> {
        self.deltas_of(row).flat_map(|delta| [&delta.before, &delta.after]).flatten()
    }

    pub fn first(&self, row: &Changed) -> &Delta {
        &self.deltas[row.deltas[0]]
    }

    pub fn last(&self, row: &Changed) -> &Delta {
        &self.deltas[row.deltas[row.deltas.len() - 1]]
    }

    /// Each table, with the places of its rows.
    pub fn by_table(&self) -> Vec<(&'a Table, Vec<usize>)> {
        let mut places: BTreeMap<TableId, Vec<usize>> = BTreeMap::new();
        for (place, row) in self.rows.iter().enumerate() {
            places.entry(row.table.id).or_default().push(place);
        }
        places.into_values().map(|places| (self.rows[places[0]].table, places)).collect()
    }

    /// Of the rows at `places`, which are of one table, those that are stored and pass the filter.
    pub async fn select(
        &self,
        transaction: &mut dyn Transaction,
        places: &[usize],
        filter: Filter,
        columns: &[usize],
        lock: Option<Lock>,
    ) -> Result<Vec<(usize, Row)>> {
        let Some(table) = places.first().map(|&place| self.rows[place].table) else { return Ok(Vec::new()) };
        let keys = Vec::from_iter(places.iter().map(|&place| self.rows[place].key.clone()));
        let filter = Filter::All(vec![stored_in(table), filter]);
        let select = Select { lock, ..Select::matching(table, Matching::on(&table.key, &keys), &filter, columns) };
        Ok(transaction.select(&select).await?.into_iter().map(|(at, row)| (places[at], row)).collect())
    }

    /// Each row as it is stored now.
    pub async fn read_stored(&self, transaction: &mut dyn Transaction, lock: Option<Lock>) -> Result<Vec<Option<Row>>> {
        let mut stored = vec![None; self.rows.len()];
        for (table, places) in self.by_table() {
            let found = self.select(transaction, &places, Filter::EVERYTHING.clone(), &table.all_columns, lock).await?;
            // A collation can take two keys of the set for one. The stored row is that of the key with its spelling.
            let keys = HashSet::<_>::from_iter(places.iter().map(|&place| &self.rows[place].key));
            for (place, row) in found {
                let key = pick(&row, &table.key);
                if key == self.rows[place].key || !keys.contains(&key) {
                    stored[place] = Some(row);
                }
            }
        }
        Ok(stored)
    }

    /// The answer holds until the commit only once the writes have taken their locks.
    pub async fn check_model_is_current(&self, transaction: &mut dyn Transaction) -> Result<()> {
        let unlocated = self.unlocated.iter().filter_map(|row| match row.then {
            TableThen::Exists(table, _) => Some(table),
            _ => None,
        });
        let tables = self.rows.iter().map(|row| row.table).chain(unlocated).map(|table| (table.id, &**table));
        let tables = Vec::from_iter(BTreeMap::from_iter(tables).into_values());
        let is_current = transaction.is_current(&tables, SchemaCheck::ColumnsAndDependents).await?;
        if is_current { Ok(()) } else { Err(Error::stale_model()) }
    }
}
