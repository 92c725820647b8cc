//! Reverses the updates of unique columns one by one, newest first, for a set of several chunks.
//!
//! Rows that exchanged unique values cannot go straight back to their old ones, and may be in different chunks. The
//! order of the log is valid in reverse, though, if deferrable constraints are checked only at the end.

use std::borrow::Cow;

use super::Run;
use crate::api::write::{RestoreTarget, Restorer, RowSet, Strategy};
use crate::db::{Savepoint, Transaction};
use crate::error::{Code, Result};
use crate::event::Op;
use crate::model::Table;
use crate::undo::log::work_file::Step;
use crate::undo::rows::Contents;
use crate::value::Value;

impl Run<'_> {
    pub(super) fn updates_unique_columns(&self) -> bool {
        self.sets.iter().flat_map(|set| &set.changes).any(|changes| {
            let is_unique =
                |table: &Table, name| table.column_position(name).is_some_and(|at| table.columns[at].is_in_unique_key);
            let table = self.context.model.table_by_any_name(&changes.name);
            table.is_some_and(|table| changes.columns.iter().any(|name| is_unique(table, name)))
        })
    }

    /// Saves a step for each delta of the intact rows that were only updated, if an update was of a unique column.
    pub(super) fn save_steps(&self, contents: &Contents) -> Result<()> {
        for row in contents.rows.iter().filter(|row| row.is_intact()) {
            let deltas = contents.deltas_of(row);
            let mut changed = deltas.clone().flat_map(|delta| &delta.changed);
            if deltas.clone().all(|delta| delta.op == Op::Update)
                && changed.any(|&column| row.table.columns[column].is_in_unique_key)
            {
                for (delta, image) in deltas.filter_map(|delta| Some((delta, delta.before.clone()?))) {
                    let step = Step { table: row.table.id, key: row.key.clone(), image, native: delta.native.clone() };
                    self.file.add_step(delta.id, &step)?;
                }
            }
        }
        Ok(())
    }

    /// Writes all saved steps or none, and returns whether it did.
    pub(super) async fn try_steps(&self, transaction: &mut dyn Transaction) -> Result<bool> {
        transaction.savepoint(Savepoint::Set).await?;
        let has_succeeded = match self.write_steps(transaction).await {
            Err(error) if error.code == Code::Constraint => false,
            outcome => outcome?,
        };
        transaction.savepoint(if has_succeeded { Savepoint::Release } else { Savepoint::RollBack }).await?;
        self.file.clear_steps()?;
        Ok(has_succeeded)
    }

    async fn write_steps(&self, transaction: &mut dyn Transaction) -> Result<bool> {
        // This also defers every constraint that can be, until the next check.
        transaction.check_deferred().await?;
        let mut below = i64::MAX;
        let mut done = 0;
        loop {
            self.report("reversing updates of unique columns", done.min(self.rows as u64), self.rows as u64);
            // One statement can write a row only once.
            let mut rows = RowSet::new();
            let steps = self.file.steps_below(below, |step| rows.insert((step.table, step.key.clone())))?;
            let Some((last, _)) = steps.last() else { return transaction.check_deferred().await.map(|()| true) };
            (below, done) = (*last, done + steps.len() as u64);

            let targets = Vec::from_iter(steps.iter().map(|(_, step)| RestoreTarget {
                table: &self.context.model.tables[step.table],
                key: &step.key,
                image: Some(Cow::Borrowed(&step.image)),
                native: &step.native,
                token: &Value::Null,
                is_correction: false,
                is_cascaded: false,
            }));
            let strategy = Strategy { prefers_batches: true, ..Strategy::default() };
            if !Restorer::new(self.writing, transaction, rows, strategy).restore(&targets).await?.is_empty() {
                return Ok(false);
            }
        }
    }
}
