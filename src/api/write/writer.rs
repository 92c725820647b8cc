//! Takes one step inside a transaction: lock, write, read back, follow cascades, record.

use std::borrow::Cow;
use std::collections::HashSet;

use super::cascade::Effect;
use super::deltas::OpenSet;
use super::guard::{self, Block};
use super::inheritance::Route;
use super::plan::{Step, Verb};
use super::records::Buffer;
use super::restore::RowSet;
use super::trigger_effects::TriggerWatch;
use crate::api::caller::Context;
use crate::db::{Filter, Lock, Matching, Select, Transaction, Write};
use crate::error::{Error, Result, Retry};
use crate::event::Op;
use crate::model::Table;
use crate::value::{Row, pick};

/// Its rows hold all of their table's columns, as stored.
pub struct Writer<'a> {
    pub context: Context<'a>,
    pub transaction: &'a mut dyn Transaction,
    pub(super) buffers: Vec<Buffer<'a>>,
    pub(super) set: OpenSet,
    /// The deferrable table whose `sync` is in progress. Every row below it joins the set.
    pub(super) tree_root: Option<&'a Table>,
    /// Set while it writes rows that are stored in a descendant of the table that the caller named.
    pub(super) route: Option<Route<'a>>,
    pub(super) watch: TriggerWatch,
    /// In an undo, the rows that it may change. It opens no set and emits no ordinary events.
    pub(super) undoing: Option<RowSet>,
    /// The undo has changed a row that it may not, and has to be rolled back to its savepoint.
    pub(super) has_changed_other_rows: bool,
    /// How many more rows that the caller did not name may be changed.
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
            cascade_rows: context.limits.cascade_rows,
            goes_row_by_row,
        }
    }

    /// For each input, the row that was written, or for a delete the one that is gone.
    pub(super) async fn apply(&mut self, table: &'a Table, step: &Step) -> Result<Vec<Option<Row>>> {
        let Step { verb, columns, rows, .. } = step;
        let written = if *verb == Verb::Insert {
            self.insert(table, columns, rows).await?
        } else {
            let stored = self.lock(table, step, rows).await?;
            if self.goes_row_by_row || rows.len() > 1 && depends_on_order(table, step, &stored) {
                let mut written = Vec::new();
                for row in rows.chunks(1) {
                    let stored = self.lock(table, step, row).await?;
                    written.extend(self.change_anywhere(table, step, row, stored).await?);
                }
                written
            } else {
                self.change_anywhere(table, step, rows, stored).await?
            }
        };
        self.flush_if_many().await?;
        Ok(written)
    }

    /// The caller's row for each input, which begins with a key.
    async fn lock(&mut self, table: &'a Table, step: &Step, inputs: &[Row]) -> Result<Vec<Option<Row>>> {
        let effect = if step.verb == Verb::Delete { Effect::Delete } else { Effect::Update(&step.columns) };
        let has_cascades = !self.links_to_follow(table, effect, self.joins_set(table)).is_empty();
        let lock = if has_cascades || step.verb == Verb::Delete { Lock::RowAndKey } else { Lock::Row };
        let keys: Vec<_> = inputs.iter().map(|row| row[..table.key.len()].to_vec()).collect();
        self.by_key(table, &keys, &self.write_scope(table)?, Some(lock)).await
    }

    pub async fn by_key(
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

    /// The row that the table itself stores for each key, whether or not the caller may see it.
    pub async fn stored(&mut self, table: &Table, keys: &[Row], lock: Option<Lock>) -> Result<Vec<Option<Row>>> {
        self.by_key(table, keys, &self.rows_in_reach(table), lock).await
    }

    async fn change_anywhere(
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

    /// Updates, upserts or deletes, given what is stored for each input.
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
                Verb::Delete => self.delete(table, Block::new(&step.columns, &inputs), &before).await?,
                _ if before.is_empty() => self.insert_missing(table, &step.columns, &inputs).await?,
                _ => match guard::update(self.context, table, Block::new(&step.columns, &inputs), &before)? {
                    Some(block) => self.update(table, &block, &before, step.emits_if_unchanged).await?,
                    None => before.into_iter().cloned().map(Some).collect(),
                },
            };
            run.iter().zip(rows).for_each(|(&position, row)| written[position] = row);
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
        if self.finds_others_key(table, &keys).await? {
            return Err(Error::denied(format!("that key of `{}` is not the caller's to write", table.aggregate)));
        }
        // Another transaction may have inserted the key since it was looked for.
        let raced = |error: Error| if error.retry == Retry::IfUpsert { error.retried(Retry::Always) } else { error };
        self.insert(table, &[&table.key, columns].concat(), inputs).await.map_err(raced)
    }

    async fn insert(&mut self, table: &'a Table, columns: &[usize], inputs: &[Row]) -> Result<Vec<Option<Row>>> {
        self.insert_block(table, &guard::insert(self.context, table, Block::new(columns, inputs))?).await
    }

    pub(super) async fn insert_block(&mut self, table: &'a Table, block: &Block<'_>) -> Result<Vec<Option<Row>>> {
        let mut marks = Vec::new();
        if table.has_trigger(Op::Insert) && self.joins_set(table) {
            marks = self.mark_children(table).await?;
        }
        let awaited = self.check_before_insert(table, block).await?;
        let mut rows = if table.hides_inserts && self.undoing.is_some() {
            self.insert_and_look_up(table, block).await?
        } else {
            self.write(table, Op::Insert, block).await?
        };
        if rows.iter().any(Option::is_none) {
            return Err(Error::constraint(format!(
                "a trigger on `{}` kept a row from being inserted",
                table.aggregate
            )));
        }
        // SQLite stores a NULL key, by which no event could name the row.
        if rows.iter().flatten().any(|row| table.key.iter().any(|&column| row[column].is_null())) {
            return Err(Error::constraint(format!("the key of `{}` is NOT NULL: give it a value", table.aggregate)));
        }
        if table.has_trigger(Op::Insert) {
            self.read_back(table, &mut rows).await?;
        }
        guard::check_row_scope(self.context, table, &rows)?;
        self.check_tenants(table, Op::Insert, &block.columns, &rows).await?;
        self.check_parents_are_live(table, &[], &rows).await?;
        self.check_after_insert(awaited, &rows).await?;
        rows.iter().flatten().try_for_each(|row| self.record(table, None, Some(row)))?;
        if !marks.is_empty() {
            self.record_generated_children(marks, table, rows.iter().flatten().cloned().collect()).await?;
        }
        Ok(rows)
    }

    /// For a table that does not return what it inserts. The block has each row's key, as an undo's does.
    async fn insert_and_look_up(&mut self, table: &Table, block: &Block<'_>) -> Result<Vec<Option<Row>>> {
        self.transaction.add(table, &block.columns, &block.rows, &[]).await?;
        let places = Vec::from_iter(table.key.iter().filter_map(|key| block.columns.iter().position(|it| it == key)));
        if places.len() < table.key.len() {
            return Ok(vec![None; block.rows.len()]);
        }
        self.stored(table, &Vec::from_iter(block.rows.iter().map(|row| pick(row, &places))), None).await
    }

    pub(super) async fn update(
        &mut self,
        table: &'a Table,
        block: &Block<'_>,
        before: &[&Row],
        records_no_change: bool,
    ) -> Result<Vec<Option<Row>>> {
        // Children follow only a value that changes.
        let is_referenced = |column: &usize| {
            table.children.iter().any(|&link| self.context.model.links[link].referenced.contains(column))
        };
        let moving: Vec<_> =
            block.columns.iter().copied().filter(|it| is_referenced(it) && block.changes(table, *it, before)).collect();
        let reach = self.reach(table, before, Effect::Update(&moving)).await?;
        self.check_update_adopts_none(table, block, before, &moving).await?;

        let mut after = self.write(table, Op::Update, block).await?;
        if table.has_trigger(Op::Update) || table.is_in_cycle && !moving.is_empty() {
            self.read_back(table, &mut after).await?;
        }
        guard::check_row_scope(self.context, table, &after)?;
        self.check_tenants(table, Op::Update, &block.columns, &after).await?;
        self.check_parents_are_live(table, before, &after).await?;
        for (&before, after) in before.iter().zip(&after) {
            match after {
                Some(after) if records_no_change || after != before => self.record(table, Some(before), Some(after))?,
                Some(_) => {}
                None => self.record_what_a_trigger_did(table, before).await?,
            }
        }
        if !moving.is_empty() {
            self.check_leaves_no_orphans(table, before, &reach).await?;
        }
        self.record_cascades(reach, &after).await?;
        Ok(after)
    }

    pub(super) async fn delete(
        &mut self,
        table: &'a Table,
        block: Block<'_>,
        before: &[&Row],
    ) -> Result<Vec<Option<Row>>> {
        let block = guard::delete(self.context, table, block, before)?;
        if table.guards.soft_delete.is_some() {
            let reach = self.reach(table, before, Effect::SoftDelete).await?;
            let after = self.update(table, &block, before, true).await?;
            return self.record_cascades(reach, &after).await.map(|()| after);
        }
        let reach = self.reach(table, before, Effect::Delete).await?;
        let gone = self.write(table, Op::Delete, &block).await?;
        self.check_leaves_no_orphans(table, before, &reach).await?;
        self.record_cascades(reach, &[]).await?;
        for (before, gone) in before.iter().zip(&gone) {
            match gone {
                Some(_) => self.record(table, Some(before), None)?,
                None => self.record_what_a_trigger_did(table, before).await?,
            }
        }
        Ok(gone)
    }

    /// A trigger that stops a write may change the row in its place, as a home-made soft delete does.
    async fn record_what_a_trigger_did(&mut self, table: &'a Table, before: &Row) -> Result<()> {
        let now = self.stored(table, &[pick(before, &table.key)], None).await?.pop().flatten();
        if now.as_ref() == Some(before) { Ok(()) } else { self.record(table, Some(before), now.as_ref()) }
    }

    /// The rows are locked and within the caller's scope by now.
    async fn write(&mut self, table: &Table, op: Op, Block { columns, rows }: &Block<'_>) -> Result<Vec<Option<Row>>> {
        self.attribute_next_triggers(table, op).await?;
        let mut scope = self.rows_in_reach(table);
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

    /// Replaces each row by what is stored now.
    async fn read_back(&mut self, table: &Table, rows: &mut [Option<Row>]) -> Result<()> {
        if table.key.is_empty() {
            return Ok(());
        }
        let keys: Vec<_> = rows.iter().flatten().map(|row| pick(row, &table.key)).collect();
        for (row, stored) in rows.iter_mut().flatten().zip(self.stored(table, &keys, None).await?) {
            if let Some(stored) = stored {
                *row = stored;
            }
        }
        Ok(())
    }
}

/// Whether one statement for all rows could end otherwise than one for each in turn: two keys that
/// are spelled differently name one row, or a unique value passes from row to row.
fn depends_on_order(table: &Table, step: &Step, stored: &[Option<Row>]) -> bool {
    let mut keys = HashSet::new();
    let contested: Vec<_> = step.columns.iter().filter(|&&column| table.columns[column].is_contested).collect();
    step.rows.chunks(1).zip(stored).any(|(input, stored)| {
        stored.as_ref().is_some_and(|row| {
            let block = Block::new(&step.columns, input);
            !keys.insert(pick(row, &table.key)) || contested.iter().any(|&&column| block.changes(table, column, &[row]))
        })
    })
}
