//! Keeps a search sink's indexes equal to their tables.
//!
//! An event only says that a row may have changed. The sink finds the documents that this makes stale (`affected`),
//! builds them from the current rows (`build`), and writes them (`write`). So it depends on no payload, and a duplicate
//! or a replay of an event merely writes the current state again.
//!
//! # Invariants
//!
//! - One process at a time reads rows and writes their documents, under the index's `lease`. So a later write always has
//!   a later state, although different keys and captures can be delivered by different instances.
//! - A row is read only once the event's transaction is visible, and an event is accepted only once every document that
//!   it affects has been written.
//! - The include index lists at least the rows that each document embeds. Events do not say which parent a row has
//!   left, so that is how the document is found.

mod affected;
mod build;
mod checks;
mod holds;
mod ids;
mod lease;
mod load;
mod paging;
mod plan;
mod stale;
mod verify;
mod write;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use crate::error::Error;
use crate::event::{Event, stable_hash};
use crate::model::subscription::Subscription;
use crate::model::{Model, Table, TableId};
use crate::runtime::instance::Instance;
use crate::sink::search::{Contents, SearchSink};
use crate::sink::{Capacity, Failure, Outcome};
use crate::source::log::LogCapture;
use crate::store::Store;
use crate::undo::Undo;
use crate::value::Row;
use affected::Changed;
use lease::Lease;
use plan::IndexPlan;
use stale::Stale;

pub use load::{RowSources, SinkPlan};
pub use plan::Planner;
pub use verify::{Difference, Finding, Verified};

/// The most documents that are built and written together.
const MAX_BATCH: usize = 4096;
/// Requests take turns at the lease. With two, an event that affects many documents does not delay all others.
pub const CAPACITY: Capacity = Capacity { concurrency: 2, batch: MAX_BATCH, is_one_per_key: false };

/// One search sink, under one model.
pub struct Indexer {
    sink: Arc<SearchSink>,
    /// Fails with the reason if the sink no longer fits the schema. Its events then wait.
    indexes: Result<Vec<IndexPlan>, String>,
    /// Decides which rows of an indexed table have documents.
    selection: Subscription,
    model: Arc<Model>,
    store: Arc<dyn Store>,
    log: Option<Arc<LogCapture>>,
    undo: Arc<Undo>,
    /// By indexed table.
    leases: HashMap<TableId, Lease>,
    /// The indexes existed when they were last used.
    is_prepared: AtomicBool,
    /// How many documents are likely to fit in memory together.
    batch_size: AtomicUsize,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::down(format!("cannot read the rows: {error}"))
    }
}

impl Indexer {
    fn indexes(&self) -> Result<&[IndexPlan], Failure> {
        self.indexes.as_deref().map_err(Failure::down)
    }

    fn lease(&self, index: &IndexPlan) -> &Lease {
        &self.leases[&index.root.table]
    }

    /// Creates the indexes that are missing. Returns each indexed table, with a hash that changes whenever its index
    /// needs a backfill.
    pub async fn prepare(&self) -> Result<Vec<(&Table, i64)>, Failure> {
        let mut fingerprints = Vec::new();
        for index @ IndexPlan { name, include_index, root } in self.indexes()? {
            let mut parts = vec![self.lease(index).generation().await?.to_string()];
            parts.push(self.prepare_index(name, Contents::Documents(&root.field_kinds(&self.model))).await?);
            if let Some(name) = include_index {
                parts.push(self.prepare_index(name, Contents::Includes).await?);
            }
            fingerprints.push((&self.model.tables[root.table], stable_hash(parts.iter().map(String::as_str))));
        }
        self.is_prepared.store(true, Ordering::Relaxed);
        Ok(fingerprints)
    }

    async fn prepare_index(&self, name: &str, contents: Contents<'_>) -> Result<String, Failure> {
        let prepared = self.sink.engine.prepare(name, contents).await;
        prepared.map_err(|failure| Failure::down(format!("cannot open the index `{name}`: {}", failure.cause)))
    }

    pub async fn send(&self, events: &[Arc<Event>], instance: &Instance) -> Outcome {
        let outcome = self.update(events, instance).await;
        // An index may have been deleted.
        self.is_prepared.fetch_and(outcome.is_ok(), Ordering::Relaxed);
        outcome.unwrap_or_else(|failure| Outcome::All(Err(failure)))
    }

    async fn update(&self, events: &[Arc<Event>], instance: &Instance) -> Result<Outcome, Failure> {
        if !self.is_prepared.load(Ordering::Relaxed) {
            self.prepare().await?;
        }
        if let Some(log) = &self.log {
            log.await_visible(events).await?;
        }
        let changed = Changed::new(&self.model, events);
        let mut causes = HashMap::new();
        for index in self.indexes()? {
            let stale = self.affected_documents(index, &changed, instance).await?;
            let mut is_explained = true;
            let mut last_cause = None;
            self.rewrite(index, &stale, instance, |refused| {
                let cause = refused.cause(index);
                let blamed = changed.events_behind(&self.model, index, refused);
                is_explained &= !blamed.is_empty();
                for position in blamed {
                    causes.entry(position).or_insert_with(|| cause.clone());
                }
                last_cause = Some(cause);
            })
            .await?;
            // The scheduler splits the batch until it has found the event.
            if let Some(cause) = last_cause.filter(|_| !is_explained) {
                return Ok(Outcome::All(Err(Failure::permanent(cause))));
            }
        }
        causes.extend(changed.keyless.iter().map(|&position| (position, "the event does not name a row".to_owned())));
        if causes.is_empty() {
            return Ok(Outcome::All(Ok(())));
        }
        let result = |position| causes.remove(&position).map_or(Ok(()), |cause| Err(Failure::permanent(cause)));
        Ok(Outcome::Each((0..events.len()).map(result).collect()))
    }

    fn keys_of(&self, table: &Table, subject: &str) -> Vec<Row> {
        ids::keys_of(table, subject, self.model.engine == "sqlite")
    }
}
