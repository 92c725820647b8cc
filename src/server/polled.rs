//! Keeps a dispatcher running for each polled table, and applies reloads.
//!
//! A reload that changes only sinks restarts only those sinks. Any other reload is a rolling update within the process:
//! the old dispatchers stop, and new ones take over each shard as it is released.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::ServerState;
use crate::config::SinkConfig;
use crate::delivery::polled::{Destination, Dispatcher, Registry};
use crate::deployment::Deployment;
use crate::runtime::instance::Instance;
use crate::source::outbox::Rollout;
use crate::source::{EventTable, PolledSink};
use crate::store::SinkScope;

/// The dispatchers of the latest deployment. Earlier ones may still be finishing their work.
struct Dispatchers {
    deployment: Arc<Deployment>,
    tables: Vec<(Arc<EventTable>, watch::Sender<Registry>)>,
    leave: CancellationToken,
}

pub async fn run(running: &ServerState, instance: &Arc<Instance>, stop: &CancellationToken) -> anyhow::Result<()> {
    let mut generations = running.current.subscribe();
    let mut dispatchers = JoinSet::new();
    let mut current = None::<Dispatchers>;
    generations.mark_changed();
    while !stop.is_cancelled() {
        tokio::select! {
            _ = generations.changed() => {
                let deployment = generations.borrow_and_update().deployment.clone();
                let reload = async {
                    match current.as_mut().filter(|it| it.deployment.differs_only_in_sinks(&deployment)) {
                        Some(current) => current.update_sinks(running, deployment).await,
                        None => {
                            let new = Dispatchers::start(running, instance, deployment, stop, &mut dispatchers).await;
                            current.replace(new).inspect(|old| old.leave.cancel());
                        }
                    }
                    running.has_started.store(true, Ordering::Relaxed);
                };
                stop.run_until_cancelled(reload).await;
            }
            // A failed dispatcher ends the process, rather than leaving a sink silently unserved.
            Some(finished) = dispatchers.join_next() => finished??,
            () = stop.cancelled() => {}
        }
    }
    while let Some(finished) = dispatchers.join_next().await {
        finished??;
    }
    Ok(())
}

impl Dispatchers {
    async fn start(
        running: &ServerState,
        instance: &Arc<Instance>,
        deployment: Arc<Deployment>,
        stop: &CancellationToken,
        dispatchers: &mut JoinSet<anyhow::Result<()>>,
    ) -> Self {
        let mut tables = Vec::new();
        for table in &deployment.sources.polled {
            tables.push((table.clone(), watch::Sender::new(register(running, &deployment, table, |_, _| None).await)));
        }
        let leave = stop.child_token();
        let config = &deployment.config.dispatch;
        let known_fields = Arc::new(deployment.sources.settings.known_fields());
        for (table, registry) in &tables {
            let rollout = Arc::new(Rollout {
                leases: table.stores.leases.clone(),
                instance: instance.clone(),
                known_fields: known_fields.clone(),
                default_schema: deployment.model.default_schema.clone(),
                lease: config.lease,
                retire_after: config.retire_after,
            });
            let dispatcher = Dispatcher {
                table: table.clone(),
                rollout,
                config: config.clone(),
                registry: registry.subscribe(),
                commits: running.commits.subscribe(),
            };
            dispatchers.spawn(dispatcher.run(leave.clone()));
        }
        Self { deployment, tables, leave }
    }

    async fn update_sinks(&mut self, running: &ServerState, deployment: Arc<Deployment>) {
        for (table, registry) in &self.tables {
            let unchanged = |sink: &SinkConfig, id| {
                registry.borrow().get(&id).filter(|_| deployment.shares_sink_with(&self.deployment, sink)).cloned()
            };
            let sinks = register(running, &deployment, table, unchanged).await;
            registry.send_replace(sinks);
        }
        self.deployment = deployment;
    }
}

/// Registers all sinks before any is served. Otherwise an event could be marked as dispatched without the others.
/// `unchanged` returns the running destination of a sink, given with its id, that needs no restart.
async fn register(
    running: &ServerState,
    deployment: &Deployment,
    table: &Arc<EventTable>,
    unchanged: impl Fn(&SinkConfig, i64) -> Option<Arc<Destination>>,
) -> Registry {
    let config = &deployment.config;
    let settings = &deployment.sources.settings;
    let scopes: Vec<SinkScope> = config.sinks.iter().map(|sink| table.scope(config, sink)).collect();
    let task = running.metrics.tasks.task(&table.name, None);
    task.retry_forever("register the sinks", || table.stores.registry.register(&scopes)).await;
    let renamed_fields = settings.renamed_fields();
    let mut registry = Registry::new();
    for (sink, scope) in config.sinks.iter().zip(scopes) {
        let id = scope.id;
        let new = || {
            let source =
                PolledSink::new(table, scope, settings.subscriptions[&sink.name].clone(), renamed_fields.clone());
            Arc::new(Destination { sink: running.instrumented(deployment, table, sink), source })
        };
        registry.insert(id, unchanged(sink, id).unwrap_or_else(new));
    }
    registry
}
