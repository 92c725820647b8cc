//! Wires the log's leader election to delivery, and follows reloads.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::Running;
use crate::delivery::log::LogDispatcher;
use crate::deployment::Deployment;
use crate::runtime::instance::Instance;
use crate::source::log::{Candidate, Health, Session};

const SKIP_TIMEOUT: Duration = Duration::from_secs(2);

/// New files take a new candidate. A new schema does not, so that it interrupts no snapshot.
pub async fn run(running: &Running, instance: &Instance, stop: &CancellationToken) -> anyhow::Result<()> {
    let mut generations = running.current.subscribe();
    let commits = &Arc::default();
    while !stop.is_cancelled() {
        let first = generations.borrow_and_update().for_log.clone();
        let settings = watch::Sender::new(first.sources.settings.clone());
        let leave = &stop.child_token();
        let follow = async {
            while leave.run_until_cancelled(generations.changed()).await.is_some() {
                let new = generations.borrow().for_log.clone();
                if !Arc::ptr_eq(&new.files, &first.files)
                    || new.sources.log().is_some() != first.sources.log().is_some()
                {
                    leave.cancel();
                } else if !Arc::ptr_eq(&new.sources.settings, &settings.borrow()) {
                    settings.send_replace(new.sources.settings.clone());
                }
            }
            Ok(())
        };
        // Without a sink, events wait in the log.
        let Some(capture) = first.sources.log().filter(|_| !first.sinks.is_empty()) else {
            Health::Well.publish(&running.log);
            follow.await?;
            continue;
        };
        let name = &capture.table.name;
        let task = running.metrics.tasks.task(name, None);
        let candidate =
            Candidate { capture, instance, commits, settings: settings.subscribe(), health: &running.log, task, leave };
        tokio::try_join!(candidate.run(|session| deliver(running, &first, name, session, leave)), follow)?;
    }
    Ok(())
}

async fn deliver(
    running: &Running,
    deployment: &Deployment,
    capture: &str,
    session: Arc<Session>,
    leave: &CancellationToken,
) -> anyhow::Result<()> {
    let mut dispatchers = JoinSet::new();
    for (position, config) in deployment.config.sinks.iter().enumerate() {
        let sink = running.instrumented(deployment, capture, config);
        dispatchers.spawn(
            LogDispatcher::new(session.feed(position), sink, deployment.config.dispatch.poll).run(leave.clone()),
        );
    }
    while let Some(ended) = dispatchers.join_next().await {
        ended??;
    }
    Ok(())
}

/// For after the process's last write. Without it, the next start only needs more of the binlog.
pub async fn skip_own_writes(running: &Running) {
    let deployment = running.current.borrow().for_log.clone();
    if let Some(capture) = deployment.sources.log() {
        _ = timeout(SKIP_TIMEOUT, capture.skip_own_writes(&deployment.sources.settings)).await;
    }
}
