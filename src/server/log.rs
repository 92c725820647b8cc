//! Runs the log capture: takes part in the leader election, delivers while this instance leads, and applies reloads.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::TryFutureExt;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::ServerState;
use crate::delivery;
use crate::deployment::{Deployment, Files};
use crate::runtime::instance::Instance;
use crate::source::EventTable;
use crate::source::log::{Candidate, Health, LogCapture, Session};
use crate::store::{Millis, SinkCheck};

const SKIP_TIMEOUT: Duration = Duration::from_secs(2);

/// A schema change keeps the session, so that no snapshot is interrupted, and so does a reload that changes only sinks.
/// After any other reload, this instance resigns and enters the election again.
pub async fn run(running: &ServerState, instance: &Instance, stop: &CancellationToken) -> anyhow::Result<()> {
    let mut generations = running.current.subscribe();
    let sent_tracker = &Arc::default();
    while !stop.is_cancelled() {
        let first = generations.borrow_and_update().for_log.clone();
        let deployments = watch::Sender::new(first.clone());
        let settings = watch::Sender::new(first.sources.settings.clone());
        let leave = &stop.child_token();
        let follow_reloads = async {
            while leave.run_until_cancelled(generations.changed()).await.is_some() {
                let new = generations.borrow().for_log.clone();
                let current = deployments.borrow().clone();
                if !keeps_session(&current, &new) {
                    leave.cancel();
                } else if !Arc::ptr_eq(&current, &new) {
                    settings.send_replace(new.sources.settings.clone());
                    deployments.send_replace(new);
                }
            }
            Ok(())
        };
        let Some(capture) = capture_of(&first) else {
            Health::Healthy.publish(&running.log_health);
            follow_reloads.await?;
            continue;
        };
        let task = running.metrics.tasks.task(&capture.table.name, None);
        let health = &running.log_health;
        let candidate =
            Candidate { capture, instance, sent_tracker, settings: settings.subscribe(), health, task, leave };
        let deliver = |session| deliver(running, deployments.subscribe(), &capture.table, session, leave);
        tokio::try_join!(candidate.run(deliver), follow_reloads)?;
    }
    Ok(())
}

/// Returns `None` if there is no sink, change set or history to read them for, so that the changes wait in the log.
fn capture_of(deployment: &Deployment) -> Option<&Arc<LogCapture>> {
    deployment.sources.log().filter(|_| deployment.model.records_from_log || !deployment.sinks.is_empty())
}

fn keeps_session(old: &Deployment, new: &Deployment) -> bool {
    // A reload without changes must restart the session: that is how an operator retries stopped tables.
    let changes_sinks =
        old.sinks.len() != new.sinks.len() || !new.config.sinks.iter().all(|it| new.shares_sink_with(old, it));
    let changes_only_sinks =
        changes_sinks && old.differs_only_in_sinks(new) && old.sources.settings.decodes_like(&new.sources.settings);
    capture_of(old).is_some() == capture_of(new).is_some()
        && (Arc::ptr_eq(&old.files, &new.files) || changes_only_sinks)
}

/// Returns when each paused sink was paused.
fn pauses(checks: &HashMap<i64, SinkCheck>) -> HashMap<i64, Millis> {
    checks.iter().filter_map(|(id, check)| Some((*id, check.paused_at?))).collect()
}

/// Keeps a dispatcher running for each sink of the latest deployment that is not paused, until `leave`.
async fn deliver(
    running: &ServerState,
    mut deployments: watch::Receiver<Arc<Deployment>>,
    table: &EventTable,
    session: Arc<Session>,
    leave: &CancellationToken,
) -> anyhow::Result<()> {
    let task = running.metrics.tasks.task(&table.name, None);
    // For each sink id: the files with which its dispatcher was started, and the token that stops it.
    let mut registry = HashMap::<i64, (Arc<Files>, CancellationToken)>::new();
    let mut dispatchers = JoinSet::new();
    let mut checks = session.checks.subscribe();
    // The pauses that this leader has confirmed, by sink id.
    let mut confirmed = HashMap::new();
    while !leave.is_cancelled() {
        let deployment = deployments.borrow_and_update().clone();
        let config = &deployment.config;
        let sinks = Vec::from_iter(config.sinks.iter().map(|sink| (sink, table.scope(config, sink))));
        let by_id: HashMap<_, _> = sinks.iter().map(|(sink, scope)| (scope.id, *sink)).collect();
        let (new, scopes): (Vec<_>, Vec<_>) =
            sinks.into_iter().filter(|(_, scope)| !registry.contains_key(&scope.id)).unzip();
        // A reload may have added sinks since this instance entered the election.
        let check = task.retry_forever("register the sinks", || async {
            if !scopes.is_empty() {
                table.stores.registry.register(&scopes).await?;
            }
            table.stores.parked.check_sinks().await
        });
        let Some(paused) = leave.run_until_cancelled(check).await.as_ref().map(pauses) else { break };
        for (id, (files, stop)) in &registry {
            let is_unchanged = |sink| Arc::ptr_eq(files, &deployment.files) || deployment.shares_sink_with(files, sink);
            if paused.contains_key(id) || !by_id.get(id).copied().is_some_and(is_unchanged) {
                stop.cancel();
            }
        }
        for (sink, scope) in new.into_iter().zip(scopes).filter(|(_, scope)| !paused.contains_key(&scope.id)) {
            let stop = leave.child_token();
            registry.insert(scope.id, (deployment.files.clone(), stop.clone()));
            let instrumented = running.instrumented(&deployment, table, sink);
            let digest = sink.digest;
            let id = scope.id;
            let session = session.clone();
            let open_feed = move || {
                let (session, scope) = (session.clone(), scope.clone());
                async move { session.open_feed(&scope, digest).await }
            };
            let dispatcher = delivery::log::run(open_feed, instrumented, config.dispatch.poll, stop);
            dispatchers.spawn(dispatcher.map_ok(move |()| id));
        }
        for (&id, &paused_at) in paused.iter().filter(|(id, _)| !registry.contains_key(id)) {
            if confirmed.insert(id, paused_at) != Some(paused_at) {
                session.close_feed(id);
                leave.run_until_cancelled(session.confirm_pause(id, paused_at)).await;
            }
        }
        let pauses_changed = async {
            while checks.changed().await.is_ok()
                && checks.borrow().as_ref().is_none_or(|it| pauses(&it.sinks) == paused)
            {}
        };
        tokio::select! {
            () = pauses_changed => {}
            Ok(()) = deployments.changed() => {}
            Some(ended) = dispatchers.join_next() => {
                let id = ended??;
                registry.remove(&id);
                if !leave.is_cancelled() {
                    session.close_feed(id);
                }
            }
            () = leave.cancelled() => {}
        }
    }
    while let Some(ended) = dispatchers.join_next().await {
        ended??;
    }
    Ok(())
}

/// Call this after the process's last write. If it fails, the next start merely needs more of the binlog.
pub async fn skip_own_writes(running: &ServerState) {
    let deployment = running.current.borrow().for_log.clone();
    if let Some(capture) = deployment.sources.log() {
        _ = timeout(SKIP_TIMEOUT, capture.skip_own_writes(&deployment.sources.settings)).await;
    }
}
