//! A set's deltas, gathered by row and laid out for the tables as they are now.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::sets::{self, ChangeSet, equal};
use crate::db::{Filter, Lock, Matching, SchemaCheck, Select, Sort, Source, Transaction};
use crate::error::{Error, Result};
use crate::event::{self, OrderKey};
use crate::model::schema_history::{Fate, TableSchema, TableThen};
use crate::model::stores::change_sets::deltas;
use crate::model::{Model, Table, TableId};
use crate::value::{Row, Value};
use crate::write::conflict::{Conflict, Reason};
use crate::write::image::{self, Cause, Image, NativeCells};
use crate::write::inheritance::stored_in;

pub struct Delta {
    pub id: i64,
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
    /// Only a database with object ids can tell a dropped table from a renamed one.
    pub fn is_dropped(&self) -> bool {
        matches!(self.then, TableThen::Dropped(then) if then.object_id.is_some())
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

    pub fn conflict(&self) -> Option<&Conflict> {
        if let RowState::Conflicting(conflict) = &self.state { Some(conflict) } else { None }
    }
}

/// A stored delta whose row has been identified.
struct Parsed<'a> {
    table: &'a Table,
    key: Row,
    delta: Delta,
    misfit: Option<Conflict>,
}

/// Turns the stored deltas of one set into images.
struct Parser<'a> {
    model: &'a Model,
    revision: Option<i64>,
    /// By table, then by a column's name in the images.
    fates: HashMap<TableId, foldhash::HashMap<String, Fate>>,
}

impl<'a> Parser<'a> {
    fn parse(&mut self, name: &str, stored: &Row) -> Result<Parsed<'a>, Conflict> {
        let misfit = |message: &str| Conflict::new(Reason::Schema, message);
        let (table, then) = match self.model.table_then(name, self.revision) {
            TableThen::Exists(table, then) => (table, then),
            TableThen::Replaced(_) => {
                return Err(misfit("its table was renamed, and another table has taken the name"));
            }
            TableThen::Dropped(_) | TableThen::Unknown => {
                return Err(misfit("its table is gone, or was renamed in a way that cannot be followed"));
            }
        };
        let (model, fates) = (self.model, self.fates.entry(table.id).or_default());
        let mut fate = |column: &str| match fates.get(column) {
            Some(fate) => *fate,
            None => *fates.entry(column.to_owned()).or_insert(model.fate(table, then, column)),
        };
        let malformed = || misfit("its delta is malformed");
        let mut decoded = |column: usize| {
            stored[column]
                .as_text()
                .map(|text| image::decode(table, &text, &mut fate).ok_or_else(malformed))
                .transpose()
        };
        let named = decoded(deltas::KEY)?.ok_or_else(malformed)?;
        let (mut before, after) = (decoded(deltas::BEFORE)?, decoded(deltas::AFTER)?);
        let key = table.key.iter().map(|&column| named.image[column].clone()).collect::<Option<Row>>();
        let Some(key) = key.filter(|key| !key.is_empty() && key.len() == named.image.iter().flatten().count()) else {
            let renamed = unresolved_conflict(model, table, then, &named.unresolved);
            return Err(renamed.unwrap_or_else(|| misfit("its table has another primary key now")));
        };
        let op = stored[deltas::OP].clone().into_text().unwrap_or_default();
        // Without its first image, the inverse of an update would be taken for a delete.
        let either = before.as_ref().or(after.as_ref()).filter(|_| before.is_none() == (op == "insert"));
        let either = either.ok_or_else(malformed)?;
        let misfit = unresolved_conflict(model, table, then, &either.unresolved);
        // Format 1 has no causes, and only cascades brought other tables into its sets.
        let cause = if self.revision.is_none() && table.deferral.is_none() { Cause::Cascade } else { either.cause };
        let delta = Delta {
            id: stored[deltas::ID].as_int().unwrap_or(0),
            row: 0,
            op,
            cause,
            native: before.as_mut().map(|it| std::mem::take(&mut it.native)).unwrap_or_default(),
            before: before.map(|it| it.image),
            after: after.map(|it| it.image),
        };
        Ok(Parsed { table, key, delta, misfit })
    }
}

/// `None` if there are no `names`. The message leaves out those of columns that were hidden or denied.
fn unresolved_conflict(model: &Model, table: &Table, then: Option<&TableSchema>, names: &[String]) -> Option<Conflict> {
    let now = table.past.id.and_then(|id| model.schema_history.table(id));
    let is_secret = |name: &&String| {
        let former = table.past.columns.iter().filter(|it| it.name == **name).map(|it| &it.column);
        let known = then.into_iter().chain(now).flat_map(|it| &it.columns).filter(|it| it.name == **name);
        former.chain(known).any(|column| column.is_secret)
    };
    let shown = Vec::from_iter(names.iter().filter(|name| !is_secret(name)));
    let what = if shown.is_empty() { "a column".to_owned() } else { crate::problem::quoted(shown) };
    let message = format!("it cannot be told whether {what} was renamed or dropped");
    (!names.is_empty()).then(|| Conflict::new(Reason::Schema, message))
}

impl<'a> Contents<'a> {
    pub async fn load(model: &'a Model, transaction: &mut dyn Transaction, set: &ChangeSet) -> Result<Self> {
        set.check_is_known_to(model)?;
        let select = Select {
            source: Source {
                table: &sets::stores(model)?.deltas,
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
        let mut parser = Parser { model, revision: set.terms.revision, fates: HashMap::new() };
        let (mut contents, mut places, mut unlocated) = (Self::default(), HashMap::new(), HashSet::new());
        for (_, stored) in transaction.select(&select).await? {
            let name = stored[deltas::TABLE].as_text().unwrap_or_default();
            match parser.parse(&name, &stored) {
                Ok(parsed) => contents.add(parsed, &mut places),
                Err(conflict) => {
                    if unlocated.insert((name.to_string(), stored[deltas::KEY].clone())) {
                        let then = model.table_then(&name, set.terms.revision);
                        contents.unlocated.push(Unlocated { name: name.into_owned(), then, conflict });
                    }
                }
            }
        }
        Ok(contents)
    }

    fn add(&mut self, Parsed { table, key, delta, misfit }: Parsed<'a>, places: &mut HashMap<(TableId, Row), usize>) {
        let place = *places.entry((table.id, key.clone())).or_insert(self.rows.len());
        if place == self.rows.len() {
            let (deltas, state) = (Vec::new(), RowState::Intact);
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
            for (place, row) in found {
                stored[place] = Some(row);
            }
        }
        Ok(stored)
    }

    /// Ask after the last write, whose locks keep the answer true until the commit.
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
