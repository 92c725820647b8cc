//! The chores that every instance does, none of which minds being done twice: releasing change
//! sets, retiring sinks, and retention.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use tokio::time::sleep;

use super::Running;
use crate::capture::EventTable;
use crate::changeset::release;
use crate::db::Prunable;
use crate::deployment::Deployment;
use crate::error::Result;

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
        if deployment.model.changes.is_none() {
            Ok(0)
        } else {
            release::pass(&deployment.model, &*deployment.database).await
        }
    };
    loop {
        let (deployment, started) = (running.deployment(), Instant::now());
        if let Some(stores) = &deployment.model.changes {
            let capture = deployment.model.outbox.as_ref().map_or(&stores.sets.name, |outbox| &outbox.name);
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

/// For how long each sink has been seen without an instance.
#[derive(Default)]
struct Vigil {
    unserved_since: HashMap<i64, Instant>,
    last_look: Option<Instant>,
}

async fn retire_sinks(running: &Running) {
    let mut vigils = HashMap::<i64, Vigil>::new();
    loop {
        let (deployment, mut earlier) = (running.deployment(), std::mem::take(&mut vigils));
        // An instance that only serves the API has no say in which sinks there are.
        for (table, sink) in deployment.event_tables().filter_map(|table| Some((table, table.sinks.first()?.id))) {
            let mut vigil = earlier.remove(&sink).unwrap_or_default();
            match vigil.keep(table, deployment.config.dispatch.lease).await {
                Ok(()) => _ = vigils.insert(sink, vigil),
                Err(error) => warn("looking for removed sinks", error),
            }
        }
        sleep(SECOND.min(deployment.config.dispatch.lease / 4)).await;
    }
}

impl Vigil {
    /// A sink is retired only after a whole lease without an instance, through all of which this
    /// one could reach the database: after an outage, every lease has lapsed.
    async fn keep(&mut self, capture: &EventTable, lease: Duration) -> Result<()> {
        let mut unserved = capture.outbox.unserved(&capture.sinks[0].deployment).await?;
        unserved.retain(|id| !capture.sinks.iter().any(|own| own.id == *id));
        let now = Instant::now();
        let has_watched = self.last_look.replace(now).is_some_and(|last| now - last < lease);
        self.unserved_since.retain(|id, _| has_watched && unserved.contains(id));
        for id in unserved {
            if now - *self.unserved_since.entry(id).or_insert(now) >= lease && capture.outbox.retire(id).await? {
                let sink = capture.outbox.sinks().await?.into_iter().find(|sink| sink.id == id).map(|sink| sink.name);
                tracing::warn!(sink, "no instance has this sink any more, so events no longer wait for it");
            }
        }
        capture.outbox.clear_retired().await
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
    let (cutoff, mut fruitless) = (Timestamp::now().checked_sub(retention).unwrap_or(Timestamp::MIN), Duration::ZERO);
    let metrics = &running.metrics;
    for (store, counter) in [(Prunable::Events, &metrics.pruned_events), (Prunable::ChangeSets, &metrics.pruned_sets)] {
        let mut next = Some(i64::MIN);
        while let Some(from) = next {
            let started = Instant::now();
            let pruned = deployment.database.prune(&deployment.stores, store, cutoff, from).await?;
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
