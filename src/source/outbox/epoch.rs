//! Ties a polled source to the epoch in which it began. After a restore or failover, an id may denote another row.

use super::PolledSource;
use crate::error::Result;
use crate::event::{Event, RelayDetails};
use crate::store::Epoch;

#[derive(Default)]
pub struct EnteredEpoch {
    pub number: i64,
    /// The epochs up to this one, oldest first.
    pub all: Vec<Epoch>,
}

impl PolledSource {
    pub(super) async fn enter_epoch(&self) -> Result<&EnteredEpoch> {
        let enter = || async {
            let Some(epochs) = &self.table.epochs else { return Ok(EnteredEpoch::default()) };
            Ok(EnteredEpoch { number: epochs.enter().await?, all: epochs.list().await? })
        };
        self.epoch.get_or_try_init(enter).await
    }

    /// Returns whether the epoch is still current, and thus was current when the ids up to `read_through` were read.
    pub(super) async fn confirm_epoch(&self, read_through: Option<i64>) -> Result<bool> {
        match self.table.epochs.as_ref().zip(self.epoch.get()) {
            Some((epochs, entered)) => epochs.confirm(entered.number, read_through).await,
            None => Ok(true),
        }
    }
}

/// Sets the epoch number and salt of a polled relay's event, which go into its `sequence` and its message id. The
/// salt keeps an id that is reused after a restore from being dropped as a duplicate.
pub fn apply_epoch(event: &mut Event, epochs: &[Epoch]) {
    let id = event.id;
    let Some(RelayDetails { salt, epoch, .. }) = event.relayed.as_deref_mut() else { return };
    let latest = |is_in: &dyn Fn(&Epoch) -> bool| epochs.iter().rfind(|it| is_in(it)).map(|it| it.number);
    // A row that may predate an epoch can take that epoch's higher `sequence`, but must keep its message id.
    let by_sequence = latest(&|it| it.after_id < id);
    let by_message_id = latest(&|it| it.max_id < id);
    *epoch = by_sequence.unwrap_or(0);
    *salt = salt.filter(|_| *epoch > 0).map(|salt| salt ^ by_message_id.unwrap_or(0));
}
