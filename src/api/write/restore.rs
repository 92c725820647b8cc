//! Restores rows to an earlier state for an undo, through the same `Writer` as any other write.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::collections::{BTreeSet, HashMap, HashSet};

use super::cascade::{Effect, has_action};
use super::conflict::{Conflict, Failure, Reason};
use super::guard::{self, Batch};
use super::image::{self, Image, NativeCells};
use super::inheritance::stored_in;
use super::restore_triggers::is_restamped;
use super::writer::Writer;
use crate::api::caller::Context;
use crate::db::{Filter, Lock, Matching, Savepoint, Select, Transaction, Write};
use crate::error::{Code, Result};
use crate::event::Op;
use crate::model::catalog::{KeyAction, UnseenCascade};
use crate::model::{Table, TableId};
use crate::value::{Kind, Row, Value, pick};

/// A row and the state to restore it to: `image`, or deleted if that is `None`.
#[derive(Clone)]
pub struct RestoreTarget<'a> {
    pub table: &'a Table,
    pub key: &'a Row,
    pub image: Option<Cow<'a, Image>>,
    pub native: &'a NativeCells,
    /// The row's latest concurrency token. A reinserted row gets a greater one.
    pub token: &'a Value,
    /// Whether the row was already restored once, and is now written only where it still differs from its image.
    pub is_correction: bool,
    /// Whether a foreign key action made the original change. On some databases that fires no trigger.
    pub is_cascaded: bool,
}

pub type RowSet = HashSet<(TableId, Row)>;

/// The statement that restores a row, with its columns. Adjacent rows with equal inverses share one statement.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Inverse {
    Nothing,
    Remove,
    Insert(Vec<usize>),
    Update(Vec<usize>),
}

fn inverse(target: &RestoreTarget, stored: Option<&Row>) -> Inverse {
    let table = target.table;
    let known = |image: &Image, keep: &dyn Fn(usize, &Value) -> bool| -> Vec<usize> {
        let is_kept = |&column: &usize| image[column].as_ref().is_some_and(|value| keep(column, value));
        (0..image.len()).filter(is_kept).collect()
    };
    match (stored, target.image.as_deref()) {
        (Some(row), None) if !table.guards.is_soft_deleted(row) => Inverse::Remove,
        (_, None) => Inverse::Nothing,
        (None, Some(image)) => Inverse::Insert(known(image, &|column, _| {
            !table.columns[column].is_computed && !table.guards.advances_on_undo(column)
        })),
        (Some(row), Some(image)) => {
            let columns = known(image, &|column, value| {
                let is_exact = value.as_text() == row[column].as_text()
                    && (target.is_correction || !target.native.contains_key(&column));
                // The log and a query spell the JSON of an array differently.
                let has_spellings = table.guards.encrypted.contains_key(&column)
                    || target.is_correction && matches!(table.columns[column].kind, Kind::Array(_) | Kind::Json);
                let is_same = is_exact || has_spellings && image::same_value(table, column, value, &row[column]);
                table.columns[column].is_writable
                    && !table.key.contains(&column)
                    && !table.guards.advances_on_undo(column)
                    && !is_same
            });
            if columns.is_empty() && target.is_correction { Inverse::Nothing } else { Inverse::Update(columns) }
        }
    }
}

impl RestoreTarget<'_> {
    fn has_key_of(&self, row: &Row) -> bool {
        self.table
            .key
            .iter()
            .zip(self.key)
            .all(|(&column, value)| image::same_value(self.table, column, value, &row[column]))
    }

    /// Returns the image's values for these columns, ready for storing.
    fn values(&self, columns: &[usize]) -> Result<Row> {
        let known = columns.iter().filter_map(|&column| Some((column, self.image.as_ref()?[column].as_ref()?)));
        let storable = |(column, value): (usize, &Value)| match self.native.get(&column) {
            Some(native) if !value.is_null() => Ok(native.clone()),
            _ => image::storable(self.table, column, value),
        };
        known.map(storable).collect()
    }
}

#[derive(Clone, Copy, Default)]
pub struct Strategy {
    /// Whether to check deferred constraints after each run of rows, so that a violation becomes a row's conflict.
    pub is_strict: bool,
    /// Whether rows share a statement even where triggers or a cycle of foreign keys could make their order matter. If
    /// it does, the statement fails and is split, or the verification finds a row to correct.
    pub prefers_batches: bool,
}

pub struct Restorer<'a> {
    pub(super) writer: Writer<'a>,
    strategy: Strategy,
    /// For each row, the timestamp columns that the database overwrote when they were restored.
    restamped: HashMap<(TableId, Row), BTreeSet<usize>>,
}

impl<'a> Restorer<'a> {
    /// The restorer changes only `rows`. Changing any other row is a conflict.
    pub fn new(context: Context<'a>, transaction: &'a mut dyn Transaction, rows: RowSet, strategy: Strategy) -> Self {
        let mut writer = Writer::new(context, transaction, false);
        writer.undoing = Some(rows);
        Self { writer, strategy, restamped: HashMap::new() }
    }

    pub fn transaction(&mut self) -> &mut dyn Transaction {
        self.writer.transaction
    }

    /// Returns whether the database was seen to overwrite this timestamp column on every update of the row.
    pub fn restamps(&self, table: &Table, key: &Row, column: usize) -> bool {
        self.restamped.get(&(table.id, key.clone())).is_some_and(|columns| columns.contains(&column))
    }

    /// Restores the targets in order, and returns those that conflict, by position. A failed run is bisected to find
    /// its conflicts. These are retried while any succeeds, since a row may depend on a later one, such as its parent.
    pub async fn restore(&mut self, targets: &[RestoreTarget<'a>]) -> Result<Vec<(usize, Conflict)>> {
        let mut remaining: Vec<_> = (0..targets.len()).collect();
        loop {
            let mut conflicts = Vec::new();
            let mut runs: Vec<_> =
                remaining.chunk_by(|&a, &b| targets[a].table.id == targets[b].table.id).rev().collect();
            while let Some(run) = runs.pop() {
                match (self.try_restore_run(&run.iter().map(|&at| &targets[at]).collect::<Vec<_>>()).await?, run) {
                    (None, _) => {}
                    (Some(conflict), [only]) => conflicts.push((*only, conflict)),
                    (Some(_), _) => runs.extend(run.chunks(run.len().div_ceil(2)).rev()),
                }
            }
            if conflicts.is_empty() || conflicts.len() == remaining.len() {
                return Ok(conflicts);
            }
            remaining = conflicts.into_iter().map(|(position, _)| position).collect();
        }
    }

    /// Restores rows that the caller has locked and read, and returns them as the statements did. That saves reading
    /// them before and after. Returns `None` if one write could affect another row, or if one fails; the caller must
    /// then roll back. The tables must have no triggers.
    pub async fn restore_independent(
        &mut self,
        rows: &[(&RestoreTarget<'a>, &Row)],
    ) -> Result<Option<Vec<Option<Row>>>> {
        let model = self.writer.context.model;
        let mut groups = BTreeMap::<_, Vec<usize>>::new();
        for (at, (target, stored)) in rows.iter().enumerate() {
            let table = target.table;
            let Inverse::Update(columns) = inverse(target, Some(stored)) else { return Ok(None) };
            let is_shared = |column: &usize| {
                table.columns[*column].is_in_unique_key
                    || table.children.iter().any(|&id| model.foreign_keys[id].referenced.contains(column))
            };
            if !target.has_key_of(stored) || columns.iter().any(is_shared) {
                return Ok(None);
            }
            groups.entry((table.id, columns)).or_default().push(at);
        }
        let mut written = vec![None; rows.len()];
        for ((_, columns), positions) in groups {
            let (targets, before): (Vec<_>, Vec<_>) = positions.iter().map(|&at| rows[at]).unzip();
            let after = match self.update(targets[0].table, &columns, &targets, &before).await {
                Ok(after) => after,
                Err(Failure::Conflict(_)) => return Ok(None),
                Err(Failure::Error(error)) => return Err(error),
            };
            for (at, row) in positions.into_iter().zip(after) {
                written[at] = row;
            }
        }
        Ok(Some(written))
    }

    /// Changes a row's key in one statement, so that ON UPDATE CASCADE takes its children along, and its unique values
    /// are never in two rows. Returns `false` if that fails or reaches another row; the caller must then roll back.
    pub async fn change_key(&mut self, table: &'a Table, from: &Row, to: &Row) -> Result<bool> {
        let cascade_rows = self.writer.cascade_rows;
        let change = async {
            let keys = std::slice::from_ref(from);
            // The cascade of an earlier call may have changed it already.
            let Some(row) = self.writer.read_stored(table, keys, Some(Lock::RowAndKey)).await?.pop().flatten() else {
                return Ok(());
            };
            self.check_cascades_are_seen(table, Effect::Update(&table.key))?;
            let closure = self.writer.lock_closure(table, &[&row], Effect::Update(&table.key)).await?;
            if !closure.cascaded_rows().all(|(child, row)| self.owns(child, row)) {
                return Err(Conflict::with_dependents().into());
            }
            let (rows, scope) = (&[[&from[..], to].concat()], &stored_in(table));
            self.transaction()
                .write(&Write { table, op: Op::Update, columns: &table.key, rows, scope, returning: &[] })
                .await?;
            Ok(())
        };
        let outcome = change.await;
        self.writer.cascade_rows = cascade_rows;
        match outcome {
            Err(Failure::Error(error)) if error.code != Code::TooLarge => Err(error),
            outcome => Ok(outcome.is_ok()),
        }
    }

    /// Restores the whole run under a savepoint. If a row conflicts, rolls back and returns that conflict.
    async fn try_restore_run(&mut self, run: &[&RestoreTarget<'a>]) -> Result<Option<Conflict>> {
        self.transaction().savepoint(Savepoint::Set).await?;
        let cascade_rows = self.writer.cascade_rows;
        let conflict = match self.restore_run(run).await {
            Ok(()) => None,
            Err(Failure::Conflict(conflict)) => Some(conflict),
            Err(Failure::Error(error)) => return Err(error),
        };
        self.writer.cascade_rows = cascade_rows;
        self.writer.has_changed_other_rows = false;
        let end = if conflict.is_none() { Savepoint::Release } else { Savepoint::RollBack };
        self.transaction().savepoint(end).await.map(|()| conflict)
    }

    async fn restore_run(&mut self, run: &[&RestoreTarget<'a>]) -> Result<(), Failure> {
        let table = run[0].table;
        // A single statement would not apply these rows in order.
        let is_order_sensitive = (table.is_in_cycle || !table.triggered_by.is_empty())
            && !self.strategy.prefers_batches
            || HashSet::<&Row>::from_iter(run.iter().map(|target| target.key)).len() < run.len();
        for targets in run.chunks(if is_order_sensitive { 1 } else { run.len() }) {
            self.restore_together(table, targets).await?;
            if self.writer.has_changed_other_rows {
                return Err(Conflict::with_dependents().into());
            }
        }
        if self.strategy.is_strict {
            self.transaction().check_deferred().await?;
        }
        Ok(())
    }

    async fn restore_together(&mut self, table: &'a Table, targets: &[&RestoreTarget<'a>]) -> Result<(), Failure> {
        let keys: Vec<_> = targets.iter().map(|target| target.key.clone()).collect();
        let stored = self.writer.read_stored(table, &keys, Some(Lock::RowAndKey)).await?;
        // Under a collation, the lookup can match another row whose key is spelled differently.
        if stored.iter().zip(targets).any(|(row, target)| row.as_ref().is_some_and(|row| !target.has_key_of(row))) {
            return Err(Conflict::new(Reason::Changed, "another row has its key now").into());
        }
        let mut planned: Vec<_> =
            targets.iter().zip(&stored).map(|(target, row)| (inverse(target, row.as_ref()), *target, row)).collect();
        if self.strategy.prefers_batches {
            for updates in planned.chunk_by_mut(|a, b| matches!((&a.0, &b.0), (Inverse::Update(_), Inverse::Update(_))))
            {
                updates.sort_by(|a, b| a.0.cmp(&b.0));
            }
        }
        for alike in planned.chunk_by(|a, b| a.0 == b.0) {
            let targets = Vec::from_iter(alike.iter().map(|(_, target, _)| *target));
            let before = Vec::from_iter(alike.iter().filter_map(|(.., row)| row.as_ref()));
            let audit = self.begin_trigger_audit(targets[0], stored[0].as_ref()).await?;
            match &alike[0].0 {
                Inverse::Nothing => {}
                Inverse::Remove => self.remove(table, &before).await?,
                Inverse::Insert(columns) => self.insert(table, columns, &targets).await?,
                Inverse::Update(columns) => _ = self.update(table, columns, &targets, &before).await?,
            }
            if let Some(audit) = audit {
                self.finish_trigger_audit(audit).await?;
            }
        }
        Ok(())
    }

    async fn remove(&mut self, table: &'a Table, rows: &[&Row]) -> Result<(), Failure> {
        let effect = if table.guards.soft_delete.is_some() { Effect::SoftDelete } else { Effect::Delete };
        self.check_cascades_are_seen(table, effect)?;
        self.check_childless(table, rows).await?;
        let keys = Vec::from_iter(rows.iter().map(|row| pick(row, &table.key)));
        self.writer.delete(table, Batch::new(&[], &keys), rows).await?;
        Ok(())
    }

    async fn insert(
        &mut self,
        table: &'a Table,
        columns: &[usize],
        targets: &[&RestoreTarget<'a>],
    ) -> Result<(), Failure> {
        let rows = targets.iter().map(|target| target.values(columns)).collect::<Result<Vec<_>>>()?;
        let tokens = targets.iter().map(|target| target.token);
        let batch = guard::restore(self.writer.context, table, Batch::new(columns, &rows), tokens)?;
        let inserted = self.insert_without_generated_children(table, &batch).await?;
        if inserted.iter().zip(targets).all(|(row, target)| target.has_key_of(row)) {
            return Ok(());
        }
        let reason = if table.triggered_by.is_empty() { Reason::Schema } else { Reason::Trigger };
        Err(Conflict::new(reason, "the row would come back under another key").in_columns(table.key.clone()).into())
    }

    async fn update(
        &mut self,
        table: &'a Table,
        columns: &[usize],
        targets: &[&RestoreTarget<'a>],
        before: &[&Row],
    ) -> Result<Vec<Option<Row>>, Failure> {
        if columns.iter().any(|&column| table.columns[column].is_in_unique_key) {
            self.check_cascades_are_seen(table, Effect::Update(columns))?;
        }
        let context = self.writer.context;
        let keyed = |target: &&RestoreTarget| Ok([&target.key[..], &target.values(columns)?].concat());
        let rows = targets.iter().map(keyed).collect::<Result<Vec<_>>>()?;
        let batch = guard::restore(context, table, Batch::new(columns, &rows), guard::tokens(table, before))?;
        if batch.columns.is_empty() {
            return Ok(before.iter().map(|&row| Some(row.clone())).collect());
        }
        let written = self.writer.update(table, &batch, before, true).await?;
        for ((target, before), after) in targets.iter().zip(before).zip(&written) {
            let (Some(image), Some(after)) = (&target.image, after) else {
                return Err(Conflict::new(Reason::Trigger, "a trigger keeps the row from being updated").into());
            };
            // Only an update of timestamps alone proves that every update overwrites them, not just a status change.
            let is_restamped = |&column: &usize| {
                image[column].as_ref().is_some_and(|old| !image::same_value(table, column, old, &after[column]))
                    && is_restamped(table, column, before, after, context.now)
            };
            if !table.triggered_by.is_empty() && columns.iter().all(is_restamped) {
                self.restamped.entry((table.id, target.key.clone())).or_default().extend(columns);
            }
        }
        Ok(written)
    }

    /// Children in the change set are undone before their parent, so any that remains would be deleted or orphaned.
    async fn check_childless(&mut self, table: &Table, parents: &[&Row]) -> Result<(), Failure> {
        let Context { model, limits, .. } = self.writer.context;
        for fk in table.children.iter().map(|&id| &model.foreign_keys[id]) {
            let child = &model.tables[fk.child];
            // Afterword's role cannot read the child table, but the database itself rejects the delete if it has to.
            if child.is_inaccessible && fk.on_delete == KeyAction::Restrict && table.guards.soft_delete.is_none() {
                continue;
            }
            let values = Vec::from_iter(parents.iter().map(|row| pick(row, &fk.referenced)));
            let matching = Matching::children(model, fk, &values);
            let select = Select {
                max_rows: Some(limits.cascade_rows + 1),
                ..Select::matching(child, matching, Filter::EVERYTHING, &child.all_columns)
            };
            let found = self.transaction().select(&select).await?;
            let is_harmless = |(parent, row): &(usize, Row)| {
                child.id == table.id && row == parents[*parent]
                    || child.guards.is_soft_deleted(row)
                        && (table.guards.soft_delete.is_some() || self.owns(child, row))
            };
            if found.len() > limits.cascade_rows || !found.iter().all(is_harmless) {
                return Err(Conflict::with_dependents().into());
            }
        }
        Ok(())
    }

    pub(super) fn owns(&self, table: &Table, row: &Row) -> bool {
        self.writer.undoing.as_ref().is_some_and(|set_rows| set_rows.contains(&(table.id, pick(row, &table.key))))
    }

    /// Fails if the write could cascade to rows that Afterword's role cannot see, and so cannot check.
    fn check_cascades_are_seen(&self, table: &'a Table, effect: Effect) -> Result<(), Conflict> {
        let model = self.writer.context.model;
        let mut acting = table.children.iter().map(|&id| &model.foreign_keys[id]).filter(|fk| has_action(fk, effect));
        if matches!(table.unseen_cascade, Some(UnseenCascade::To(_)))
            || acting.any(|fk| model.tables[fk.child].lacks_row_access.is_some())
        {
            return Err(Conflict::new(
                Reason::Dependents,
                "going back could cascade to a table that Afterword's role cannot see in full",
            ));
        }
        Ok(())
    }
}
