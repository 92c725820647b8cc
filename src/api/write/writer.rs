//! Runs one step of a write plan inside a transaction: lock, write, read back, follow cascades, record.

use std::borrow::Cow;
use std::collections::HashSet;

use super::cascade::Effect;
use super::deltas::OpenSet;
use super::guard::{self, Batch};
use super::inheritance::Route;
use super::plan::{Step, Verb};
use super::records::RecordBuffer;
use super::restore::RowSet;
use super::trigger_effects::TriggerWatch;
use crate::api::caller::Context;
use crate::db::{Filter, Lock, Matching, Select, Transaction, Write};
use crate::error::{Error, Result, Retry};
use crate::event::Op;
use crate::model::Table;
use crate::value::{Row, pick};

/// The state of one write transaction. The stored rows that its methods take and return have all of their columns.
pub struct Writer<'a> {
    pub context: Context<'a>,
    pub transaction: &'a mut dyn Transaction,
    pub(super) buffers: Vec<RecordBuffer<'a>>,
    pub(super) set: OpenSet,
    /// The deferrable table whose `sync` is in progress. Every row below it joins the change set.
    pub(super) tree_root: Option<&'a Table>,
    /// Set while writing rows that are stored in a descendant of the table that the caller named.
    pub(super) route: Option<Route<'a>>,
    pub(super) watch: TriggerWatch,
    /// Set during an undo, to the rows that it may change. An undo opens no change set and emits no ordinary events.
    pub(super) undoing: Option<RowSet>,
    /// Whether the undo has changed a row outside `undoing`, and so must roll back to its savepoint.
    pub(super) has_changed_other_rows: bool,
    /// Whether a table has changed whose change sets come from the log.
    pub(super) has_changed_log_set: bool,
    /// The remaining `cascade-rows` allowance: how many more rows may change that the caller did not name.
    pub cascade_rows: usize,
    goes_row_by_row: bool,
}

impl<'a> Writer<'a> {
    pub fn new(context: Context<'a>, transaction: &'a mut dyn Transaction, goes_row_by_row: bool) -> Self {
        Self {
            context,
            transaction,
            buffers: Vec::new(),
            set: OpenSet::default(),
            tree_root: None,
            route: None,
            watch: TriggerWatch::default(),
            undoing: None,
            has_changed_other_rows: false,
            has_changed_log_set: false,
            cascade_rows: context.limits.cascade_rows,
            goes_row_by_row,
        }
    }

    /// Runs a step. Returns for each input the written or deleted row, or `None` if no row was affected.
    pub(super) async fn apply(&mut self, table: &'a Table, step: &Step) -> Result<Vec<Option<Row>>> {
        let Step { verb, columns, rows, .. } = step;
        let written = if *verb == Verb::Insert {
            self.insert(table, columns, rows).await?
        } else {
            let stored = self.lock(table, step, rows).await?;
            if self.goes_row_by_row || rows.len() > 1 && is_order_sensitive(table, step, &stored) {
                let mut written = Vec::new();
                for row in rows.chunks(1) {
                    let stored = self.lock(table, step, row).await?;
                    written.extend(self.route_change(table, step, row, stored).await?);
                }
                written
            } else {
                self.route_change(table, step, rows, stored).await?
            }
        };
        self.flush_if_many().await?;
        Ok(written)
    }

    /// Locks and returns the caller's row for each input. Each input begins with a key.
    async fn lock(&mut self, table: &'a Table, step: &Step, inputs: &[Row]) -> Result<Vec<Option<Row>>> {
        let effect = if step.verb == Verb::Delete { Effect::Delete } else { Effect::Update(&step.columns) };
        let has_cascades = !self.fks_to_follow(table, effect, self.joins_set(table)).is_empty();
        let lock = if has_cascades || step.verb == Verb::Delete { Lock::RowAndKey } else { Lock::Row };
        let keys: Vec<_> = inputs.iter().map(|row| row[..table.key.len()].to_vec()).collect();
        self.read_by_key(table, &keys, &self.write_scope(table)?, Some(lock)).await
    }

    pub async fn read_by_key(
        &mut self,
        table: &Table,
        keys: &[Row],
        filter: &Filter,
        lock: Option<Lock>,
    ) -> Result<Vec<Option<Row>>> {
        let select =
            Select { lock, ..Select::matching(table, Matching::on(&table.key, keys), filter, &table.all_columns) };
        let mut rows = vec![None; keys.len()];
        for (position, row) in self.transaction.select(&select).await? {
            if rows[position].replace(row).is_some() {
                return Err(Error::constraint(format!("more than one row of `{}` has that key", table.aggregate)));
            }
        }
        Ok(rows)
    }

    /// Returns the row that the table itself stores for each key, even if it is outside the caller's read scope.
    pub async fn read_stored(&mut self, table: &Table, keys: &[Row], lock: Option<Lock>) -> Result<Vec<Option<Row>>> {
        self.read_by_key(table, keys, &self.target_rows(table), lock).await
    }

    async fn route_change(
        &mut self,
        table: &'a Table,
        step: &Step,
        inputs: &[Row],
        stored: Vec<Option<Row>>,
    ) -> Result<Vec<Option<Row>>> {
        if table.descendants.is_empty() {
            self.change(table, step, inputs, stored).await
        } else {
            Box::pin(self.change_where_stored(table, step, inputs, stored)).await
        }
    }

    /// Updates, upserts or deletes. `stored` contains the locked row for each input, if one exists.
    pub(super) async fn change(
        &mut self,
        table: &'a Table,
        step: &Step,
        inputs: &[Row],
        stored: Vec<Option<Row>>,
    ) -> Result<Vec<Option<Row>>> {
        let mut written = vec![None; inputs.len()];
        let mut positions: Vec<_> = (0..inputs.len()).collect();
        positions.retain(|&position| step.verb == Verb::Upsert || stored[position].is_some());
        for run in positions.chunk_by(|&a, &b| stored[a].is_some() == stored[b].is_some()) {
            let inputs: Cow<[Row]> = match &inputs[run[0]..=run[run.len() - 1]] {
                adjacent if adjacent.len() == run.len() => adjacent.into(),
                _ => run.iter().map(|&position| inputs[position].clone()).collect(),
            };
            let before: Vec<_> = run.iter().filter_map(|&position| stored[position].as_ref()).collect();
            let rows = match step.verb {
                Verb::Delete => self.delete(table, Batch::new(&step.columns, &inputs), &before).await?,
                _ if before.is_empty() => self.insert_missing(table, &step.columns, &inputs).await?,
                _ => match guard::update(self.context, table, Batch::new(&step.columns, &inputs), &before)? {
                    Some(batch) => self.update(table, &batch, &before, step.emits_if_unchanged).await?,
                    None => before.into_iter().cloned().map(Some).collect(),
                },
            };
            for (&position, row) in run.iter().zip(rows) {
                written[position] = row;
            }
        }
        Ok(written)
    }

    async fn insert_missing(
        &mut self,
        table: &'a Table,
        columns: &[usize],
        inputs: &[Row],
    ) -> Result<Vec<Option<Row>>> {
        let keys: Vec<_> = inputs.iter().map(|row| row[..table.key.len()].to_vec()).collect();
        if self.has_others_key(table, &keys).await? {
            return Err(Error::denied(format!("that key of `{}` is not the caller's to write", table.aggregate)));
        }
        // Another transaction may have inserted the key since the lookup. A retry then takes the update path.
        let raced = |error: Error| if error.retry == Retry::IfUpsert { error.with_retry(Retry::Always) } else { error };
        self.insert(table, &[&table.key, columns].concat(), inputs).await.map_err(raced)
    }

    async fn insert(&mut self, table: &'a Table, columns: &[usize], inputs: &[Row]) -> Result<Vec<Option<Row>>> {
        self.insert_batch(table, &guard::insert(self.context, table, Batch::new(columns, inputs))?).await
    }

    pub(super) async fn insert_batch(&mut self, table: &'a Table, batch: &Batch<'_>) -> Result<Vec<Option<Row>>> {
        let mut bounds = Vec::new();
        if table.has_trigger(Op::Insert) && self.joins_set(table) {
            bounds = self.child_key_bounds(table).await?;
        }
        let orphan_checks = self.check_before_insert(table, batch).await?;
        let mut rows = if table.intercepts_inserts && self.undoing.is_some() {
            self.insert_and_look_up(table, batch).await?
        } else {
            self.write(table, Op::Insert, batch).await?
        };
        if rows.iter().any(Option::is_none) {
            let message = format!("a trigger on `{}` kept a row from being inserted", table.aggregate);
            return Err(Error::constraint(message));
        }
        // SQLite allows a NULL primary key, but no event could identify such a row.
        if rows.iter().flatten().any(|row| table.key.iter().any(|&column| row[column].is_null())) {
            return Err(Error::constraint(format!("the key of `{}` is NOT NULL: give it a value", table.aggregate)));
        }
        if table.has_trigger(Op::Insert) {
            self.read_back(table, &mut rows).await?;
        }
        guard::check_row_scope(self.context, table, &rows)?;
        self.check_tenants(table, Op::Insert, &batch.columns, &rows).await?;
        self.check_parents_are_live(table, &[], &rows).await?;
        self.check_after_insert(orphan_checks, &rows).await?;
        if table.intercepts_inserts && !table.descendants.is_empty() && self.undoing.is_none() {
            Box::pin(self.record_inserts_where_stored(table, &rows)).await?;
        } else {
            rows.iter().flatten().try_for_each(|row| self.record(table, None, Some(row)))?;
        }
        if !bounds.is_empty() {
            self.record_generated_children(bounds, table, rows.iter().flatten().cloned().collect()).await?;
        }
        Ok(rows)
    }

    /// Inserts into a table that cannot return its inserted rows. The batch must contain the keys, as an undo's does.
    async fn insert_and_look_up(&mut self, table: &Table, batch: &Batch<'_>) -> Result<Vec<Option<Row>>> {
        self.transaction.insert(table, &batch.columns, &batch.rows, &[]).await?;
        let key_positions =
            Vec::from_iter(table.key.iter().filter_map(|key| batch.columns.iter().position(|it| it == key)));
        if key_positions.len() < table.key.len() {
            return Ok(vec![None; batch.rows.len()]);
        }
        self.read_stored(table, &Vec::from_iter(batch.rows.iter().map(|row| pick(row, &key_positions))), None).await
    }

    pub(super) async fn update(
        &mut self,
        table: &'a Table,
        batch: &Batch<'_>,
        before: &[&Row],
        emits_if_unchanged: bool,
    ) -> Result<Vec<Option<Row>>> {
        // ON UPDATE actions fire only for a referenced column whose value really changes.
        let is_referenced = |column: &usize| {
            table.children.iter().any(|&id| self.context.model.foreign_keys[id].referenced.contains(column))
        };
        let changed: Vec<_> =
            batch.columns.iter().copied().filter(|it| is_referenced(it) && batch.changes(table, *it, before)).collect();
        let closure = self.lock_closure(table, before, Effect::Update(&changed)).await?;
        self.check_update_adopts_none(table, batch, before, &changed).await?;

        let mut after = self.write(table, Op::Update, batch).await?;
        if table.has_trigger(Op::Update) || table.is_in_cycle && !changed.is_empty() {
            self.read_back(table, &mut after).await?;
        }
        guard::check_row_scope(self.context, table, &after)?;
        self.check_tenants(table, Op::Update, &batch.columns, &after).await?;
        self.check_parents_are_live(table, before, &after).await?;
        for (&before, after) in before.iter().zip(&after) {
            match after {
                Some(after) if emits_if_unchanged || after != before => {
                    self.record(table, Some(before), Some(after))?
                }
                Some(_) => {}
                None => self.record_cancelled_write(table, before).await?,
            }
        }
        if !changed.is_empty() {
            self.check_leaves_no_orphans(table, before, &closure).await?;
        }
        self.record_cascades(closure, &after).await?;
        Ok(after)
    }

    pub(super) async fn delete(
        &mut self,
        table: &'a Table,
        batch: Batch<'_>,
        before: &[&Row],
    ) -> Result<Vec<Option<Row>>> {
        let batch = guard::delete(self.context, table, batch, before)?;
        if table.guards.soft_delete.is_some() {
            let closure = self.lock_closure(table, before, Effect::SoftDelete).await?;
            let after = self.update(table, &batch, before, true).await?;
            return self.record_cascades(closure, &after).await.map(|()| after);
        }
        let closure = self.lock_closure(table, before, Effect::Delete).await?;
        let deleted = self.write(table, Op::Delete, &batch).await?;
        self.check_leaves_no_orphans(table, before, &closure).await?;
        self.record_cascades(closure, &[]).await?;
        for (before, deleted) in before.iter().zip(&deleted) {
            match deleted {
                Some(_) => self.record(table, Some(before), None)?,
                None => self.record_cancelled_write(table, before).await?,
            }
        }
        Ok(deleted)
    }

    /// A trigger that cancels a write may change the row instead, as a hand-written soft delete does.
    async fn record_cancelled_write(&mut self, table: &'a Table, before: &Row) -> Result<()> {
        let now = self.read_stored(table, &[pick(before, &table.key)], None).await?.pop().flatten();
        if now.as_ref() == Some(before) { Ok(()) } else { self.record(table, Some(before), now.as_ref()) }
    }

    /// Runs the statement. The rows must already be locked and checked against the caller's scope.
    async fn write(&mut self, table: &Table, op: Op, Batch { columns, rows }: &Batch<'_>) -> Result<Vec<Option<Row>>> {
        self.attribute_next_triggers(table, op).await?;
        let mut scope = self.target_rows(table);
        // A soft-deleted row may share its key with the one that was locked.
        if table.may_repeat_keys() && self.undoing.is_none() {
            scope = Filter::All(vec![scope, self.write_scope(table)?]);
        }
        let write = Write { table, op, columns, rows, scope: &scope, returning: &table.all_columns };
        let mut written = vec![None; rows.len()];
        for (position, row) in self.transaction.write(&write).await? {
            if let Some(slot) = written.get_mut(position) {
                *slot = Some(row);
            }
        }
        Ok(written)
    }

    /// Replaces each row with its current stored state, which a trigger or a cascade may have changed.
    async fn read_back(&mut self, table: &Table, rows: &mut [Option<Row>]) -> Result<()> {
        if table.key.is_empty() {
            return Ok(());
        }
        let keys: Vec<_> = rows.iter().flatten().map(|row| pick(row, &table.key)).collect();
        for (row, stored) in rows.iter_mut().flatten().zip(self.read_stored(table, &keys, None).await?) {
            if let Some(stored) = stored {
                *row = stored;
            }
        }
        Ok(())
    }
}

/// Returns whether one statement for all rows could give another result than one statement for each: if two differently
/// spelled keys match the same row, or a unique value may pass from one row to another.
fn is_order_sensitive(table: &Table, step: &Step, stored: &[Option<Row>]) -> bool {
    let mut keys = HashSet::new();
    let contested: Vec<_> = step.columns.iter().filter(|&&column| table.columns[column].is_in_unique_key).collect();
    step.rows.chunks(1).zip(stored).any(|(input, stored)| {
        stored.as_ref().is_some_and(|row| {
            let batch = Batch::new(&step.columns, input);
            !keys.insert(pick(row, &table.key)) || contested.iter().any(|&&column| batch.changes(table, column, &[row]))
        })
    })
}
