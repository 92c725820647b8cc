//! The stalls that instances have published.
//!
//! What stalls delivery, such as a lock on the outbox, often keeps its figures from being read too.
//! The stalls are then shown without them.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use crate::runtime::stall::Stall;
use crate::store::StallStore;

/// How long the figures may take while something is stalled.
const FIGURES_TIME: Duration = Duration::from_secs(3);

pub enum Figures<T> {
    Read(T),
    /// With why the figures are missing.
    OnlyStalls(Vec<Stall>, String),
}

/// Awaits `figures`, unless they fail or are slow while `stalls` gives any.
pub async fn unless_stalled<T, E: std::fmt::Display, S: Future<Output = Vec<Stall>>>(
    figures: impl Future<Output = Result<T, E>>,
    stalls: impl Fn() -> S,
) -> Result<Figures<T>, E> {
    let found = async {
        loop {
            sleep(FIGURES_TIME).await;
            let found = stalls().await;
            if !found.is_empty() {
                return found;
            }
        }
    };
    let error = tokio::select! {
        outcome = figures => match outcome {
            Ok(figures) => return Ok(Figures::Read(figures)),
            Err(error) => error,
        },
        found = found => return Ok(Figures::OnlyStalls(found, "the database did not answer in time".into())),
    };
    let found = stalls().await;
    if found.is_empty() { Err(error) } else { Ok(Figures::OnlyStalls(found, error.to_string())) }
}

/// Passes over a store that is missing or cannot be read.
pub async fn published(system_tables: &[Arc<dyn StallStore>]) -> Vec<Stall> {
    let mut stalls = Vec::new();
    for store in system_tables {
        stalls.extend(store.stalls().await.unwrap_or_default());
    }
    stalls
}
