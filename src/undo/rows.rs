//! Loads the deltas of one or more change sets, and groups them by row.

use std::collections::{BTreeMap, HashSet};

use super::parser::{Parsed, Parser};
use super::sets::{self, ChangeSet, equal};
use crate::api::write::conflict::Conflict;
use crate::api::write::image::{Cause, Image, NativeCells};
use crate::api::write::inheritance::stored_in;
use crate::db::{Filter, Lock, Matching, RowSource, SchemaCheck, Select, Sort, Transaction};
use crate::error::{Error, Result};
use crate::event::{self, Op, OrderKey};
use crate::model::schema_history::ResolvedTable;
use crate::model::system_tables::change_sets::deltas;
use crate::model::{Model, Table, TableId};
use crate::value::{Row, Value, pick};

pub struct Delta {
    pub id: i64,
    pub set: i64,
    /// An index into `Contents::rows`.
    pub row: usize,
    /// A soft delete counts as a delete.
    pub op: Op,
    /// The columns that differ between the two images, if there are two.
    pub changed: Vec<usize>,
    pub cause: Cause,
    /// Another program made the change, with its own authority.
    pub is_external: bool,
    pub before: Option<Image>,
    pub after: Option<Image>,
    /// The cells of `before` that are also stored in the database's own format.
    pub native: NativeCells,
}

pub struct ChangedRow<'a> {
    pub table: &'a Table,
    pub key: Row,
    /// Indexes into `Contents::deltas`, oldest first.
    pub deltas: Vec<usize>,
    /// Set if the row's images are erased, or a column in them can no longer be identified or converted to its type.
    pub image_conflict: Option<Conflict>,
    pub state: RowState,
    /// The row in the database, as `compare` read it.
    pub stored: Option<Row>,
    /// The row now stored under this key belongs to another tenant.
    pub is_other_tenant: bool,
    /// The time columns that differ only because the database sets them again at every update.
    pub restamped: Vec<usize>,
    /// Later changes of other columns are in the row, and stay.
    pub has_later_changes: bool,
    /// For a conflict, the later change set that caused it, if that is known.
    pub later_set: Option<i64>,
}

pub enum RowState {
    /// The row is as the set left it.
    Intact,
    Conflicting(Conflict),
    /// An earlier undo restored the row.
    Reversed,
    /// The undo is to leave the row alone.
    Skipped,
    /// Another program's unfinished undo restored the row, but did not retract its events.
    FoundReversed,
}

/// A row that cannot be looked up, because its table or its key has changed beyond recognition. It always conflicts.
pub struct UnlocatedRow<'a> {
    pub set: i64,
    /// The table as the delta names it.
    pub name: String,
    pub then: ResolvedTable<'a>,
    pub conflict: Conflict,
}

#[derive(Default)]
pub struct Contents<'a> {
    pub deltas: Vec<Delta>,
    pub rows: Vec<ChangedRow<'a>>,
    pub unlocated: Vec<UnlocatedRow<'a>>,
    /// The deltas are from the journal. The rows are then in the order in which to restore them.
    pub is_from_log: bool,
    /// The rows from the log were locked and read after the undo's last write, so their `stored` is current.
    pub is_freshly_read: bool,
    /// The caller has been found entitled to the sets as a whole, whoever owns their rows.
    pub spans_tenants: bool,
    /// By table and key, an index into `rows`.
    indexes: foldhash::HashMap<(TableId, Row), usize>,
}

/// A set's further changes of one row are merged, so that the memory for a row has a bound.
const MAX_SEPARATE_DELTAS: usize = 64;

impl Delta {
    /// Makes this the combined change of itself and of the row's next.
    fn absorb(&mut self, next: Self) {
        self.after = next.after;
        (self.op, self.changed) = match (&self.before, &self.after) {
            (Some(before), Some(after)) => {
                (Op::Update, (0..before.len()).filter(|&at| before[at] != after[at]).collect())
            }
            (Some(_), None) => (Op::Delete, Vec::new()),
            (None, _) => (Op::Insert, Vec::new()),
        };
    }
}

impl UnlocatedRow<'_> {
    /// Returns whether foreign keys or triggers might tie other rows of the set to this one.
    pub fn may_have_related_rows(&self) -> bool {
        match self.then {
            ResolvedTable::Exists(table, _) => !table.children.is_empty() || !table.triggered_by.is_empty(),
            // Only a database with object ids can tell a dropped table from a renamed one.
            ResolvedTable::Dropped(then) => then.object_id.is_none(),
            ResolvedTable::Replaced(_) | ResolvedTable::Unknown => true,
        }
    }
}

impl ChangedRow<'_> {
    pub fn subject(&self) -> String {
        event::subject(&self.key.iter().filter_map(Value::as_text).collect::<Vec<_>>())
    }

    pub fn hash(&self) -> Value {
        Value::Int(OrderKey::new(self.table.hash_name(), Some(&self.subject())).0)
    }

    pub fn is_intact(&self) -> bool {
        matches!(self.state, RowState::Intact)
    }

    /// Returns whether the current undo records this row as reversed, and retracts its events.
    pub fn is_being_undone(&self) -> bool {
        matches!(self.state, RowState::Intact | RowState::FoundReversed)
    }

    pub fn conflict(&self) -> Option<&Conflict> {
        if let RowState::Conflicting(conflict) = &self.state { Some(conflict) } else { None }
    }
}

impl<'a> Contents<'a> {
    pub fn from_log(spans_tenants: bool) -> Self {
        Self { is_from_log: true, spans_tenants, ..Self::default() }
    }

    pub async fn load(model: &'a Model, transaction: &mut dyn Transaction, set: &ChangeSet) -> Result<Self> {
        set.check_tables_are_known(model)?;
        let filter = &equal(deltas::SET, Value::Int(set.id));
        let select = Select {
            source: RowSource { table: &sets::system_tables(model)?.deltas, matching: None, filter },
            columns: &Vec::from_iter(0..=deltas::AFTER),
            sort: &[Sort { column: deltas::ID, is_descending: false }],
            page: None,
            max_rows: None,
            max_bytes: usize::MAX,
            lock: None,
        };
        let mut parser = Parser::new(model, set.terms.revision);
        let mut contents = Self::default();
        let mut unlocated = HashSet::new();
        for (_, stored) in transaction.select(&select).await? {
            let name = stored[deltas::TABLE].as_text().unwrap_or_default();
            match parser.parse_row(&stored) {
                Ok(parsed) => _ = contents.add(parsed),
                Err(conflict) => {
                    if unlocated.insert((name.to_string(), stored[deltas::KEY].clone())) {
                        let then = model.resolve_table(&name, set.terms.revision);
                        contents.unlocated.push(UnlocatedRow { set: set.id, name: name.into_owned(), then, conflict });
                    }
                }
            }
        }
        Ok(contents)
    }

    /// Merges the contents of several sets, given oldest first, leaving out the rows that are already reversed.
    pub fn merged(parts: Vec<Self>) -> Self {
        let mut all = Self::default();
        for Self { deltas, rows, unlocated, .. } in parts {
            for delta in deltas.into_iter().filter(|delta| !matches!(rows[delta.row].state, RowState::Reversed)) {
                let ChangedRow { table, key, image_conflict, .. } = &rows[delta.row];
                let parsed = Parsed { table, key: key.clone(), delta, image_conflict: image_conflict.clone() };
                all.add(parsed);
            }
            all.unlocated.extend(unlocated);
        }
        all
    }

    /// Returns the index of the delta's row.
    pub fn add(&mut self, parsed: Parsed<'a>) -> usize {
        let Parsed { table, key, delta, image_conflict } = parsed;
        let index = *self.indexes.entry((table.id, key.clone())).or_insert(self.rows.len());
        if index == self.rows.len() {
            self.rows.push(ChangedRow {
                table,
                key,
                deltas: Vec::new(),
                image_conflict: None,
                state: RowState::Intact,
                stored: None,
                is_other_tenant: false,
                restamped: Vec::new(),
                has_later_changes: false,
                later_set: None,
            });
        }
        let row = &mut self.rows[index];
        row.image_conflict = row.image_conflict.take().or(image_conflict);
        match row.deltas.last().map(|&at| &mut self.deltas[at]) {
            Some(last) if self.is_from_log && row.deltas.len() >= MAX_SEPARATE_DELTAS && last.set == delta.set => {
                last.absorb(delta)
            }
            _ => {
                row.deltas.push(self.deltas.len());
                self.deltas.push(Delta { row: index, ..delta });
            }
        }
        index
    }

    pub fn deltas_of<'s>(&'s self, row: &'s ChangedRow) -> impl Iterator<Item = &'s Delta> + Clone {
        row.deltas.iter().map(|&at| &self.deltas[at])
    }

    /// Returns every before-image and after-image of the row.
    pub fn images_of<'s>(&'s self, row: &'s ChangedRow) -> impl Iterator<Item = &'s Image> {
        self.deltas_of(row).flat_map(|delta| [&delta.before, &delta.after]).flatten()
    }

    pub fn first(&self, row: &ChangedRow) -> &Delta {
        &self.deltas[row.deltas[0]]
    }

    pub fn last(&self, row: &ChangedRow) -> &Delta {
        &self.deltas[row.deltas[row.deltas.len() - 1]]
    }

    /// Returns each table with the indexes of its rows.
    pub fn by_table(&self) -> Vec<(&'a Table, Vec<usize>)> {
        let mut indexes: BTreeMap<TableId, Vec<usize>> = BTreeMap::new();
        for (index, row) in self.rows.iter().enumerate() {
            indexes.entry(row.table.id).or_default().push(index);
        }
        indexes.into_values().map(|indexes| (self.rows[indexes[0]].table, indexes)).collect()
    }

    /// Reads the rows at `indexes`, all of one table, and returns those that exist and match `filter`.
    pub async fn select(
        &self,
        transaction: &mut dyn Transaction,
        indexes: &[usize],
        filter: Filter,
        columns: &[usize],
        lock: Option<Lock>,
    ) -> Result<Vec<(usize, Row)>> {
        let Some(table) = indexes.first().map(|&index| self.rows[index].table) else { return Ok(Vec::new()) };
        debug_assert!(indexes.iter().all(|&index| self.rows[index].table.id == table.id));
        let keys = Vec::from_iter(indexes.iter().map(|&index| self.rows[index].key.clone()));
        let filter = Filter::All(vec![stored_in(table), filter]);
        let select = Select { lock, ..Select::matching(table, Matching::on(&table.key, &keys), &filter, columns) };
        Ok(transaction.select(&select).await?.into_iter().map(|(at, row)| (indexes[at], row)).collect())
    }

    /// Reads the current version of each row, or `None` if it does not exist.
    pub async fn read_stored(&self, transaction: &mut dyn Transaction, lock: Option<Lock>) -> Result<Vec<Option<Row>>> {
        let mut stored = vec![None; self.rows.len()];
        for (table, indexes) in self.by_table() {
            let found =
                self.select(transaction, &indexes, Filter::EVERYTHING.clone(), &table.all_columns, lock).await?;
            // A collation can treat two of the set's keys as equal. The stored row then belongs to the exact spelling.
            let keys = HashSet::<_>::from_iter(indexes.iter().map(|&index| &self.rows[index].key));
            for (index, row) in found {
                let key = pick(&row, &table.key);
                if key == self.rows[index].key || !keys.contains(&key) {
                    stored[index] = Some(row);
                }
            }
        }
        Ok(stored)
    }

    /// Fails if a table's schema has changed. A success lasts until the commit only if the writes hold their locks.
    pub async fn check_model_is_current(&self, transaction: &mut dyn Transaction) -> Result<()> {
        let unlocated = self.unlocated.iter().filter_map(|row| match row.then {
            ResolvedTable::Exists(table, _) => Some(table),
            _ => None,
        });
        let tables = Vec::from_iter(self.rows.iter().map(|row| row.table).chain(unlocated));
        check_model_is_current(transaction, &tables).await
    }
}

pub async fn check_model_is_current(transaction: &mut dyn Transaction, tables: &[&Table]) -> Result<()> {
    let tables = Vec::from_iter(BTreeMap::from_iter(tables.iter().map(|table| (table.id, &***table))).into_values());
    let is_current = transaction.is_schema_current(&tables, SchemaCheck::ColumnsAndDependents).await?;
    if is_current { Ok(()) } else { Err(Error::stale_model()) }
}
