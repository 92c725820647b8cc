//! Keeps a dispatcher running for each sink of each table that is polled.
//!
//! A reload is a rolling update within the process: the old dispatchers leave, and new ones take
//! over each shard as it comes free.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::Running;
use crate::config::SinkConfig;
use crate::delivery::Dispatcher;
use crate::deployment::Deployment;
use crate::runtime::instance::Instance;
use crate::source::outbox::Rollout;
use crate::source::{EventTable, FeedOpener};

pub async fn run(running: &Running, instance: &Arc<Instance>, stop: &CancellationToken) -> anyhow::Result<()> {
    let mut generations = running.current.subscribe();
    let mut dispatchers = JoinSet::new();
    let mut leave = stop.child_token();
    generations.mark_changed();
    while !stop.is_cancelled() {
        tokio::select! {
            _ = generations.changed() => {
                let deployment = generations.borrow_and_update().deployment.clone();
                let Some(prepared) = stop.run_until_cancelled(prepare(&deployment, running, instance)).await else { break };
                std::mem::replace(&mut leave, stop.child_token()).cancel();
                for dispatcher in prepared {
                    dispatchers.spawn(dispatcher.run(running.commits.subscribe(), leave.clone()));
                }
                running.has_started.store(true, Ordering::Relaxed);
            }
            // One that fails takes the process with it, rather than leave a sink silently unserved.
            Some(finished) = dispatchers.join_next() => finished??,
            () = stop.cancelled() => {}
        }
    }
    while let Some(finished) = dispatchers.join_next().await {
        finished??;
    }
    Ok(())
}

/// All sinks are registered before any is served, or the first could finish events without the others.
async fn prepare(deployment: &Deployment, running: &Running, instance: &Arc<Instance>) -> Vec<Dispatcher> {
    let mut dispatchers = Vec::new();
    let known_fields = Arc::new(deployment.sources.settings.known_fields());
    for table in &deployment.sources.polled {
        register_sinks(running, table).await;
        let source = |sink: usize| {
            let subscription = &deployment.sources.settings.subscriptions[sink];
            let dispatch = &deployment.config.dispatch;
            let rollout = Rollout {
                outbox: table.outbox.clone(),
                sink: table.sinks[sink].clone(),
                instance: instance.clone(),
                own: subscription.coverage(deployment.sources.settings.renamed_fields()),
                known_fields: known_fields.clone(),
                default_schema: deployment.model.default_schema.clone(),
                lease: dispatch.lease,
                retire_after: dispatch.retire_after,
            };
            table.source(sink, subscription.clone(), Arc::new(rollout))
        };
        dispatchers.extend(for_each_sink(deployment, running, &table.name, source));
    }
    dispatchers
}

pub async fn register_sinks(running: &Running, table: &EventTable) {
    let task = running.metrics.tasks.task(&table.name, None);
    task.retry_forever("register the sinks", || table.outbox.register(&table.sinks)).await;
}

pub fn for_each_sink(
    deployment: &Deployment,
    running: &Running,
    capture: &str,
    source: impl Fn(usize) -> FeedOpener,
) -> Vec<Dispatcher> {
    let config = &deployment.config;
    let dispatcher = |(at, sink): (usize, &SinkConfig)| {
        Dispatcher::new(
            sink,
            &config.dispatch,
            source(at),
            deployment.sinks[at].clone(),
            running.metrics.sink(capture, &sink.name),
        )
    };
    config.sinks.iter().enumerate().map(dispatcher).collect()
}
