//! Begins the first epochs, so that even a backup from before the first `serve` is known when it is restored.

use super::{Deployment, Occasion};
use crate::error::Result;
use crate::model::system_tables::MissingTables;

impl Deployment {
    /// For `migrate`, once it has added what this deployment found missing.
    pub async fn begin_first_epochs(&self) -> Result<()> {
        let files = self.files.clone();
        let occasion = Occasion::Command(MissingTables::Allow);
        let (migrated, _) =
            Self::inspect(files, self.connections.clone(), occasion, None, &mut self.texts.clone()).await?;
        migrated.follow_former_outboxes().await?;
        let of_sets =
            migrated.model.change_sets.as_ref().map(|changes| self.store.clone().epochs_of_sets(&changes.sets));
        for epochs in migrated.sources.polled.iter().filter_map(|table| table.epochs.clone()).chain(of_sets) {
            epochs.begin_first().await?;
        }
        Ok(())
    }
}
