//! Reads the stalls that instances have published.
//!
//! Whatever stalls delivery, such as a lock on the outbox, often blocks the status queries too. The stalls are then
//! reported without the statistics.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use crate::runtime::stall::Stall;
use crate::store::StallStore;

/// How long to wait for the statistics before each check for stalls.
const STATS_TIMEOUT: Duration = Duration::from_secs(3);

pub enum StatsOrStalls<T> {
    Stats(T),
    /// The stalls, and the reason why the statistics are missing.
    Stalls(Vec<Stall>, String),
}

/// Awaits `stats`. If that fails or is slow while something is stalled, returns only the stalls.
pub async fn stats_or_stalls<T, E: std::fmt::Display, S: Future<Output = Vec<Stall>>>(
    stats: impl Future<Output = Result<T, E>>,
    stalls: impl Fn() -> S,
) -> Result<StatsOrStalls<T>, E> {
    let stalled = async {
        loop {
            sleep(STATS_TIMEOUT).await;
            let found = stalls().await;
            if !found.is_empty() {
                return found;
            }
        }
    };
    let error = tokio::select! {
        outcome = stats => match outcome {
            Ok(stats) => return Ok(StatsOrStalls::Stats(stats)),
            Err(error) => error,
        },
        found = stalled => return Ok(StatsOrStalls::Stalls(found, "the database did not answer in time".into())),
    };
    let found = stalls().await;
    if found.is_empty() { Err(error) } else { Ok(StatsOrStalls::Stalls(found, error.to_string())) }
}

/// Collects the published stalls, skipping any store whose table is missing or unreadable.
pub async fn published_stalls(stores: &[Arc<dyn StallStore>]) -> Vec<Stall> {
    let mut stalls = Vec::new();
    for store in stores {
        stalls.extend(store.faults().await.unwrap_or_default().stalls);
    }
    stalls
}
