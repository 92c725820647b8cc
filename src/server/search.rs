//! Runs the search sinks under the latest deployment, and has their indexes created and backfilled.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tokio::sync::watch;

use super::{Generation, ServerState};
use crate::documents::{self, Indexer};
use crate::event::Event;
use crate::problem::without_controls;
use crate::runtime::instance::Instance;
use crate::sink::{Capacity, Failure, Outcome, Sink};

/// How soon an index that has been deleted is noticed.
const INTERVAL: Duration = Duration::from_secs(3);

/// A dispatcher can outlive a schema change, whereas documents must follow the current schema.
pub struct LatestIndexer {
    pub name: String,
    pub generations: watch::Receiver<Generation>,
    pub instance: Arc<Instance>,
}

impl Generation {
    fn indexer(&self, name: &str) -> Result<&Indexer, Failure> {
        // The log's capture keeps an earlier model while a secret column may be exposed under another name.
        if !Arc::ptr_eq(&self.for_log, &self.deployment)
            && let Some(column) = self.for_log.sources.settings.secret_lost_in(&self.deployment.sources.settings)
        {
            return Err(Failure::down(column.stop_reason()));
        }
        self.deployment.indexers.get(name).ok_or_else(|| Failure::down("the sink is being replaced"))
    }

    async fn prepare_indexes(&self, name: &str) -> Result<(), Failure> {
        let tables = self.indexer(name)?.prepare().await?;
        let tables = Vec::from_iter(tables.iter().map(|(table, fingerprint)| (&*table.aggregate, *fingerprint)));
        Ok(self.deployment.sources.ensure_backfills(name, &tables).await?)
    }
}

#[async_trait]
impl Sink for LatestIndexer {
    fn capacity(&self) -> Capacity {
        documents::CAPACITY
    }

    async fn send(&self, events: Vec<Arc<Event>>) -> Outcome {
        let generation = self.generations.borrow().clone();
        match generation.indexer(&self.name) {
            Ok(indexer) => indexer.send(&events, &self.instance).await,
            Err(failure) => Outcome::All(Err(failure)),
        }
    }
}

/// Runs forever.
pub async fn maintain_indexes(running: &ServerState) {
    let mut generations = running.current.subscribe();
    let mut causes = HashMap::new();
    loop {
        let generation = generations.borrow_and_update().clone();
        for name in generation.deployment.indexers.keys() {
            let cause = generation.prepare_indexes(name).await.err().map(|failure| without_controls(&failure.cause));
            if causes.insert(name.clone(), cause.clone()).flatten() != cause
                && let Some(cause) = cause
            {
                tracing::warn!(sink = name, cause, "cannot prepare the sink's indexes, and will try again");
            }
        }
        drop(generation);
        _ = tokio::time::timeout(INTERVAL, generations.changed()).await;
    }
}
