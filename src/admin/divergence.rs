//! Reports the failovers and restores after which consumers may have events of commits that no longer exist.

use std::time::Duration;

use jiff::Timestamp;
use serde::Serialize;

use super::TableAdmin;
use crate::error::Result;
use crate::store::{Divergence, Epoch, NO_ID};

const REPORT_DURATION: Duration = Duration::from_hours(7 * 24);

#[derive(Serialize)]
pub struct DivergenceStatus {
    pub capture: String,
    /// `None` while delivery is stopped.
    pub detected_at: Option<String>,
    /// The database still has the events up to this id.
    pub last_kept_id: Option<i64>,
    /// The last event id that the database lost. `None` if it is unknown whether it lost any.
    pub last_lost_id: Option<i64>,
    /// Why delivery is stopped, with the suggested fix.
    pub error: Option<String>,
}

impl DivergenceStatus {
    pub fn summary(&self) -> String {
        let Self { capture, detected_at, last_kept_id, last_lost_id, .. } = self;
        let Some(time) = detected_at else { return format!("Delivery from {capture} has stopped") };
        let after = last_kept_id.map(|id| format!(" after {id}")).unwrap_or_default();
        match last_lost_id {
            Some(id) => format!(
                "The database went back in time before {time}, and lost the events of {capture}{after} up to {id}"
            ),
            None => format!("The database was replaced before {time}, and may have lost events of {capture}{after}"),
        }
    }
}

impl TableAdmin<'_> {
    pub(super) async fn divergences(&self) -> Result<Vec<DivergenceStatus>> {
        let Some(epochs) = &self.capture.epochs else { return Ok(Vec::new()) };
        let epochs = epochs.list().await?;
        let capture = &self.capture.name;
        let since = Timestamp::now() - REPORT_DURATION;
        let diverged = |epoch: &Epoch| {
            let time = Timestamp::from_millisecond(epoch.began_at).ok().filter(|time| *time > since)?;
            Some(DivergenceStatus {
                capture: capture.clone(),
                detected_at: Some(format!("{time:.0}")),
                last_kept_id: Some(epoch.after_id).filter(|id| *id != NO_ID),
                last_lost_id: if let Divergence::LostThrough(id) = epoch.divergence? { Some(id) } else { None },
                error: None,
            })
        };
        let stopped = epochs.last().filter(|epoch| epoch.error.is_some()).map(|epoch| DivergenceStatus {
            capture: capture.clone(),
            detected_at: None,
            last_kept_id: None,
            last_lost_id: None,
            error: epoch.error.clone(),
        });
        Ok(epochs.iter().filter_map(diverged).chain(stopped).collect())
    }
}
