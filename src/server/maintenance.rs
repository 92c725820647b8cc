//! Idempotent background jobs that every instance runs: releasing change sets, retiring sinks, forgetting deleted
//! events, dating relayed rows, emptying the context table, expiring idempotency keys, backfills, and retention.

mod history;

use std::collections::HashMap;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use tokio::time::sleep;

use super::ServerState;
use crate::admin::OutboxBackfills;
use crate::config::DispatchConfig;
use crate::db::sql::MAX_ROW_LOCKS;
use crate::db::{Access, Comparison, Database, Deadline, Filter, Page, Select, Write};
use crate::deployment::Deployment;
use crate::error::Result;
use crate::event::Op;
use crate::model::catalog;
use crate::model::system_tables::answers;
use crate::source::{EventTable, SourceKind, backfill};
use crate::store::{Prunable, SinkPresence};
use crate::undo::release;
use crate::value::{Row, Value};

const SECOND: Duration = Duration::from_secs(1);
/// A job pauses for this many times as long as it spent scanning rows that it could not delete.
const WASTED_SCAN_BACKOFF: u32 = 1000;

pub async fn run(running: &ServerState) {
    tokio::join!(
        release_sets(running),
        release_log_sets(running),
        empty_context_table(running),
        expire_idempotency_keys(running),
        retire_sinks(running),
        forget_deleted_events(running),
        note_arrivals(running),
        backfill_from_api(running),
        apply_retention(running),
        history::apply_retention(running)
    );
}

fn warn(job: &str, error: impl ToString) {
    tracing::warn!(cause = error.to_string(), "{job} failed, and will be tried again");
}

/// The log's leader runs the backfills of its own tables.
async fn backfill_from_api(running: &ServerState) {
    let current = || OutboxBackfills::parts_of(&running.deployment().sources);
    backfill::run(&OutboxBackfills { current: &current, commits: &running.commits }).await;
}

async fn forget_deleted_events(running: &ServerState) {
    loop {
        let started = Instant::now();
        for table in running.deployment().sources.polled.iter().filter(|table| !table.sinks.is_empty()) {
            if let Err(error) = table.stores.pending.forget_deleted_events().await {
                warn("looking for deleted events", error);
            }
        }
        sleep((started.elapsed() * WASTED_SCAN_BACKOFF).clamp(2 * SECOND, 600 * SECOND)).await;
    }
}

async fn note_arrivals(running: &ServerState) {
    loop {
        let deployment = running.deployment();
        for table in deployment.sources.polled.iter().filter(|table| table.kind == SourceKind::Relay) {
            if let Err(error) = table.stores.admin.note_arrivals().await {
                warn("dating a relay's rows", error);
            }
        }
        let pause = (deployment.config.dispatch.behind_after / 6).clamp(SECOND, 10 * SECOND);
        drop(deployment);
        sleep(pause).await;
    }
}

/// Releases expired change sets. Held events wait for this, so a stall here is reported under the outbox's capture.
async fn release_sets(running: &ServerState) {
    let pass = || async {
        let deployment = running.deployment();
        if deployment.model.change_sets.is_none() {
            return Ok(0);
        }
        release::release_expired(&deployment.model, deployment.store.database()).await
    };
    loop {
        let deployment = running.deployment();
        let started = Instant::now();
        if let Some(tables) = &deployment.model.change_sets {
            let capture = deployment.model.outbox.as_ref().map_or(&tables.sets.name, |outbox| &outbox.name);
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

async fn release_log_sets(running: &ServerState) {
    let pass = || async {
        let deployment = running.deployment();
        let Some(log) = &deployment.undo.log else { return Ok(0) };
        log.release_expired(&deployment.model).await
    };
    loop {
        if let Some(capture) = running.deployment().sources.log().filter(|it| it.has_sets) {
            let sets =
                running.metrics.tasks.task(&capture.table.name, None).retry_forever("release change sets", pass).await;
            if sets > 0 {
                tracing::info!(sets, "released change sets");
            }
        }
        sleep(SECOND).await;
    }
}

/// On MySQL, deletes the rows that applications have inserted to declare their context. The binlog has them by then.
async fn empty_context_table(running: &ServerState) {
    loop {
        let deployment = running.deployment();
        let mut pause = 2 * SECOND;
        if let Some(table) = deployment.model.context_table.as_ref().filter(|_| deployment.sources.log().is_some()) {
            match delete_some_rows(deployment.store.database(), table, Filter::EVERYTHING).await {
                Ok(MAX_ROW_LOCKS) => pause = Duration::ZERO,
                Ok(_) => {}
                Err(error) => {
                    warn("emptying the context table", error);
                    pause = 60 * SECOND;
                }
            }
        }
        sleep(pause).await;
    }
}

async fn expire_idempotency_keys(running: &ServerState) {
    loop {
        let deployment = running.deployment();
        let started = Instant::now();
        let mut pause = 60 * SECOND;
        if let Some(table) = deployment.system_tables.answers.as_ref().filter(|table| !table.is_inaccessible) {
            let now = Value::Int(Timestamp::now().as_millisecond());
            let is_expired = Filter::Compare(answers::EXPIRES_MS, Comparison::Less, now);
            match delete_some_rows(deployment.store.database(), table, &is_expired).await {
                Ok(MAX_ROW_LOCKS) => pause = started.elapsed(),
                Ok(_) => {}
                Err(error) => warn("deleting expired idempotency keys", error),
            }
        }
        drop(deployment);
        sleep(pause).await;
    }
}

/// Reads the keys first, since a DELETE of the whole table would wait for every open transaction that has a row in it.
async fn delete_some_rows(database: &dyn Database, table: &catalog::Table, filter: &Filter) -> Result<usize> {
    let page = Some(Page { limit: MAX_ROW_LOCKS, offset: 0 });
    let keys = database.read(&Select { page, ..Select::filtered(table, filter, &table.key) }).await?;
    delete_rows(database, table, &keys, filter).await.map(|()| keys.len())
}

/// Deletes those of the rows that still pass `scope`.
async fn delete_rows(database: &dyn Database, table: &catalog::Table, keys: &[Row], scope: &Filter) -> Result<()> {
    if keys.is_empty() {
        return Ok(());
    }
    let mut writing = database.begin(Access::Write, Deadline::distant()).await?;
    let deleted =
        writing.write(&Write { table, op: Op::Delete, columns: &[], rows: keys, scope, returning: &[] }).await;
    writing.finish(deleted).await.map(drop)
}

/// For one capture, when this instance first saw each sink that no instance serves.
#[derive(Default)]
struct UnservedSinks {
    since: HashMap<i64, Instant>,
    last_check: Option<Instant>,
}

async fn retire_sinks(running: &ServerState) {
    let mut by_capture = HashMap::<String, UnservedSinks>::new();
    loop {
        let deployment = running.deployment();
        let mut earlier = std::mem::take(&mut by_capture);
        // An instance without sinks only serves the API, and must not retire the sinks of others.
        for table in deployment.sources.event_tables().filter(|table| !table.sinks.is_empty()) {
            let mut unserved = earlier.remove(&table.name).unwrap_or_default();
            match unserved.check(table, &deployment.config.dispatch).await {
                Ok(()) => _ = by_capture.insert(table.name.clone(), unserved),
                Err(error) => warn("looking for removed sinks", error),
            }
        }
        sleep(SECOND.min(deployment.config.dispatch.lease / 4)).await;
    }
}

impl UnservedSinks {
    /// Retires the sinks that have been unserved for `retire-after`, as timed by the database so that restarts do not
    /// matter. An outage expires every lease, so this instance must also have seen the sink unserved for a whole lease.
    async fn check(&mut self, capture: &EventTable, dispatch: &DispatchConfig) -> Result<()> {
        let stores = &capture.stores;
        let sink_presence = stores.registry.sink_presence().await?;
        let now = Instant::now();
        let has_watched = self.last_check.replace(now).is_some_and(|last| now - last < dispatch.lease);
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

async fn apply_retention(running: &ServerState) {
    let mut generations = running.current.subscribe();
    loop {
        let deployment = generations.borrow_and_update().deployment.clone();
        let mut pause = Duration::MAX;
        if let Some(retention) = deployment.config.dispatch.retention {
            let wasted = prune(running, &deployment, retention).await.map_err(|error| warn("retention", error));
            let backoff = (wasted.unwrap_or_default() * WASTED_SCAN_BACKOFF).min(Duration::from_hours(1));
            pause = (retention / 10).clamp(SECOND, 60 * SECOND).max(backoff);
        }
        _ = tokio::time::timeout(pause, generations.changed()).await;
    }
}

/// Deletes old events, then old change sets. Returns the time spent on batches in which no row could be deleted.
async fn prune(running: &ServerState, deployment: &Deployment, retention: Duration) -> Result<Duration> {
    let cutoff = Timestamp::now().checked_sub(retention).unwrap_or(Timestamp::MIN);
    let mut wasted = Duration::ZERO;
    let metrics = &running.metrics;
    let log = deployment.sources.any_log.as_ref().filter(|log| log.has_sets);
    let kinds = [(Prunable::Events, None, &metrics.pruned_events), (Prunable::ChangeSets, None, &metrics.pruned_sets)];
    for (kind, log, counter) in kinds.into_iter().chain(log.map(|_| (Prunable::ChangeSets, log, &metrics.pruned_sets)))
    {
        let mut next = Some(i64::MIN);
        while let Some(from) = next {
            let started = Instant::now();
            let pruned = match log {
                Some(log) => log.stores.sets.prune_sets(cutoff.as_microsecond(), from).await?,
                None => deployment.store.prune(&deployment.system_tables, kind, cutoff, from).await?,
            };
            counter.inc_by(pruned.deleted as u64);
            next = pruned.next;
            match pruned.deleted {
                0 if next.is_some() => wasted += started.elapsed(),
                0 => {}
                // Pause, so that writers and dispatchers get their turn.
                _ => sleep(started.elapsed()).await,
            }
        }
    }
    Ok(wasted)
}
