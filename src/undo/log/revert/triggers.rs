//! The extra passes for a set whose rows a trigger or `steps` can write before their chunk's turn.

use super::{Loaded, Run};
use crate::api::write::conflict::{Conflict, Reason};
use crate::db::Transaction;
use crate::error::{Error, Result};
use crate::undo::columns;
use crate::undo::inverses::{self, CORRECTION_ROUNDS};
use crate::undo::log::work_file::{Compared, Stage};
use crate::undo::rows::RowState;

impl Run<'_> {
    pub(super) async fn compare_all(&mut self, transaction: &mut dyn Transaction) -> Result<()> {
        let mut rank = 0;
        while let Some(mut loaded) = self.next_chunk(Stage::Intact, &mut rank, "comparing rows")? {
            self.compare(transaction, &mut loaded.contents).await?;
            self.save_conflicts(&loaded, false)?;
            if self.needs_steps {
                self.save_steps(&loaded.contents)?;
            }
            for (row, rank) in loaded.contents.rows.into_iter().zip(loaded.ranks) {
                self.file.save_compared(rank, &Compared { stored: row.stored, restamped: row.restamped })?;
            }
        }
        Ok(())
    }

    /// Rebases the rows as `compare_all` found them. Returns each as the undo left it, if it has been restored.
    pub(super) fn recall(&self, Loaded { contents, ranks, .. }: &mut Loaded) -> Result<Vec<Option<crate::value::Row>>> {
        let mut restored = Vec::new();
        for (index, &rank) in ranks.iter().enumerate() {
            let saved = self.file.saved(rank)?;
            let row = &mut contents.rows[index];
            (row.stored, row.restamped) = saved.compared.map(|it| (it.stored, it.restamped)).unwrap_or_default();
            columns::rebase(contents, index, self.sets.len() > 1)
                .map_err(|_| Error::internal("a row compares differently the second time"))?;
            restored.push(saved.restored);
        }
        Ok(restored)
    }

    /// Restores again the rows that the triggers of later chunks have changed. Returns `false` if some stay wrong,
    /// which are then conflicts.
    pub(super) async fn correct_all(&mut self, transaction: &mut dyn Transaction) -> Result<bool> {
        for round in 0..=CORRECTION_ROUNDS {
            let (mut is_any_wrong, mut has_conflicts) = (false, false);
            let mut rank = 0;
            while let Some(mut loaded) = self.next_chunk(Stage::Intact, &mut rank, "verifying rows")? {
                let left = self.recall(&mut loaded)?;
                let now = loaded.contents.read_stored(transaction, None).await?;
                for (row, (left, now)) in loaded.contents.rows.iter_mut().zip(left.iter().zip(&now)) {
                    if left == now {
                        row.state = RowState::Skipped;
                    } else if round == CORRECTION_ROUNDS {
                        row.state = RowState::Conflicting(Conflict::new(
                            Reason::Trigger,
                            "a trigger keeps changing the restored row",
                        ));
                    }
                }
                if left == now {
                    continue;
                }
                is_any_wrong = true;
                let restored = inverses::apply(self.writing, transaction, &mut loaded.contents).await?;
                has_conflicts |= loaded.contents.rows.iter().any(|row| row.conflict().is_some());
                self.save_conflicts(&loaded, false)?;
                for (index, &rank) in
                    loaded.ranks.iter().enumerate().filter(|(index, _)| loaded.contents.rows[*index].is_intact())
                {
                    self.file.save_restored(rank, restored.stored[index].as_ref())?;
                }
            }
            if has_conflicts || !is_any_wrong {
                return Ok(!has_conflicts);
            }
        }
        Ok(false)
    }

    pub(super) async fn store_all(&mut self) -> Result<()> {
        let Some(mut next_block) = self.next_block else { return Ok(()) };
        let mut rank = 0;
        while let Some(mut loaded) = self.next_chunk(Stage::Intact, &mut rank, "recording the undo")? {
            let restored = self.recall(&mut loaded)?;
            self.log.store_restored(&self.file, &loaded, &restored, &mut next_block).await?;
        }
        self.next_block = Some(next_block);
        Ok(())
    }
}
