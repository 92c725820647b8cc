//! The chores that every instance does, none of which minds being done twice: releasing change
//! sets, retiring sinks, and retention.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use tokio::time::sleep;

use super::Running;
use crate::config::DispatchConfig;
use crate::deployment::Deployment;
use crate::error::Result;
use crate::source::EventTable;
use crate::store::{Prunable, SinkPresence};
use crate::undo::release;

const SECOND: Duration = Duration::from_secs(1);
/// Looking at old rows that have to stay gets one part in this many of the time.
const FRUITLESS_SHARE: u32 = 1000;

pub async fn run(running: &Running) {
    tokio::join!(release_sets(running), retire_sinks(running), retain(running));
}

fn warn(chore: &str, error: impl ToString) {
    tracing::warn!(cause = error.to_string(), "{chore} failed, and will be tried again");
}

/// Held events wait for this, so it counts as the work of the outbox's capture.
async fn release_sets(running: &Running) {
    let pass = || async {
        let deployment = running.deployment();
        if deployment.model.change_sets.is_none() {
            Ok(0)
        } else {
            release::release_expired(&deployment.model, deployment.store.database()).await
        }
    };
    loop {
        let deployment = running.deployment();
        let started = Instant::now();
        if let Some(system_tables) = &deployment.model.change_sets {
            let capture = deployment.model.outbox.as_ref().map_or(&system_tables.sets.name, |outbox| &outbox.name);
            let task = running.metrics.tasks.task(capture, None);
            let sets = task.retry_forever("release change sets", pass).await;
            if sets > 0 {
                tracing::info!(sets, micros = started.elapsed().as_micros(), "released change sets");
                running.commits.send_replace(());
            }
        }
        sleep(SECOND).await;
    }
}

/// Since when this instance has seen each sink of one capture without an instance.
#[derive(Default)]
struct UnservedSinks {
    since: HashMap<i64, Instant>,
    last_look: Option<Instant>,
}

async fn retire_sinks(running: &Running) {
    let mut by_capture = HashMap::<String, UnservedSinks>::new();
    loop {
        let deployment = running.deployment();
        let mut earlier = std::mem::take(&mut by_capture);
        // An instance that only serves the API has no say in which sinks there are.
        for table in deployment.sources.event_tables().filter(|table| !table.sinks.is_empty()) {
            let mut unserved = earlier.remove(&table.name).unwrap_or_default();
            match unserved.look(table, &deployment.config.dispatch).await {
                Ok(()) => _ = by_capture.insert(table.name.clone(), unserved),
                Err(error) => warn("looking for removed sinks", error),
            }
        }
        sleep(SECOND.min(deployment.config.dispatch.lease / 4)).await;
    }
}

impl UnservedSinks {
    /// The database keeps the time for `retire-after`, which outlasts restarts. After an outage every lease has
    /// lapsed, so this instance must also have watched the sink for a whole lease before it retires it.
    async fn look(&mut self, capture: &EventTable, dispatch: &DispatchConfig) -> Result<()> {
        let stores = &capture.stores;
        let sink_presence = capture.stores.registry.sink_presence().await?;
        let now = Instant::now();
        let has_watched = self.last_look.replace(now).is_some_and(|last| now - last < dispatch.lease);
        let mut earlier = std::mem::take(&mut self.since);
        for SinkPresence { sink: id, deployment, is_served, unserved_for } in sink_presence {
            if deployment != capture.sinks[0].deployment {
                continue;
            }
            let name = async || -> Result<_> {
                Ok(stores.admin.sinks().await?.into_iter().find(|sink| sink.id == id).map(|sink| sink.name))
            };
            if is_served || capture.sinks.iter().any(|own| own.id == id) {
                if unserved_for.is_some() {
                    stores.registry.mark_unserved(id, false).await?;
                }
                continue;
            }
            let since = earlier.remove(&id).filter(|_| has_watched).unwrap_or(now);
            self.since.insert(id, since);
            if unserved_for.is_none() {
                stores.registry.mark_unserved(id, true).await?;
                let sink = name().await?;
                let time = humantime::format_duration(dispatch.retire_after);
                tracing::warn!(sink, "no instance has this sink; its events wait for {time}, or until it is retired");
            } else if unserved_for >= Some(dispatch.retire_after) && now - since >= dispatch.lease {
                let sink = name().await?;
                let unsent = stores.admin.backlog(id, None).await?.events;
                if stores.registry.retire(id).await? {
                    tracing::warn!(sink, unsent, "no instance has this sink any more, so events no longer wait for it");
                }
            }
        }
        stores.registry.clear_retired().await
    }
}

async fn retain(running: &Running) {
    let mut generations = running.current.subscribe();
    loop {
        let deployment = generations.borrow_and_update().deployment.clone();
        let mut pause = Duration::MAX;
        if let Some(retention) = deployment.config.dispatch.retention {
            let fruitless = prune(running, &deployment, retention).await.map_err(|error| warn("retention", error));
            let rest = (fruitless.unwrap_or_default() * FRUITLESS_SHARE).min(Duration::from_hours(1));
            pause = (retention / 10).clamp(SECOND, 60 * SECOND).max(rest);
        }
        _ = tokio::time::timeout(pause, generations.changed()).await;
    }
}

/// Gives the time spent on whole stretches of old rows that had to stay. A set goes after its events.
async fn prune(running: &Running, deployment: &Deployment, retention: Duration) -> Result<Duration> {
    let cutoff = Timestamp::now().checked_sub(retention).unwrap_or(Timestamp::MIN);
    let mut fruitless = Duration::ZERO;
    let metrics = &running.metrics;
    for (store, counter) in [(Prunable::Events, &metrics.pruned_events), (Prunable::ChangeSets, &metrics.pruned_sets)] {
        let mut next = Some(i64::MIN);
        while let Some(from) = next {
            let started = Instant::now();
            let pruned = deployment.store.prune(&deployment.system_tables, store, cutoff, from).await?;
            counter.inc_by(pruned.deleted as u64);
            next = pruned.next;
            match pruned.deleted {
                0 if next.is_some() => fruitless += started.elapsed(),
                0 => {}
                // Writers and dispatchers get their turns.
                _ => sleep(started.elapsed()).await,
            }
        }
    }
    Ok(fruitless)
}
