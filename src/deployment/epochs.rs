//! Begins the first epochs at migration, so that restoring a backup from before the first `serve` is detected too.

use super::{Deployment, LoadReason};
use crate::error::Result;
use crate::model::system_tables::MissingTables;

impl Deployment {
    /// Called by `migrate`, after it has created the missing system tables.
    pub async fn begin_first_epochs(&self) -> Result<()> {
        let reason = LoadReason::Command(MissingTables::Allow);
        let problems = &mut self.file_problems.clone();
        let (migrated, _) = Self::inspect(self.files.clone(), self.connections.clone(), reason, None, problems).await?;
        migrated.succeed_former_outboxes().await?;
        let of_sets =
            migrated.model.change_sets.as_ref().map(|changes| self.store.clone().change_set_epochs(&changes.sets));
        for epochs in migrated.sources.polled.iter().filter_map(|table| table.epochs.clone()).chain(of_sets) {
            epochs.begin_first().await?;
        }
        Ok(())
    }
}
