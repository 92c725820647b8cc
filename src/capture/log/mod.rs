//! Events from the database's log.
//!
//! One instance reads the slot, and hands the events to its sinks in memory. Those that a slow sink has yet to get are
//! stored in the journal. Those that it parks are stored in the spool, and are retried and replayed as the outbox's are.

mod admin;
mod barriers;
mod binlog_position;
mod buffer;
mod cascades;
mod checkpoint;
mod checkpointer;
mod column_changes;
mod commit_memory;
mod condition;
mod deferred_keys;
mod feed;
mod fitness;
mod identity;
mod layout;
mod lineage;
mod markers;
mod overlay;
mod partitions;
mod preview;
mod progress_bar;
mod publication_status;
mod publishing;
mod reader;
mod recent_tenants;
mod repeats;
mod rows;
mod running_snapshot;
mod session;
#[cfg(test)]
mod simulation;
mod sink_progress;
mod snapshot_coordinator;
mod snapshot_queue;
mod snapshot_task;
mod stream_position;
mod table_state;
mod transcriber;
mod watcher;

use std::sync::Arc;

pub use admin::LogStatus;
use checkpoint::Checkpoint;
pub use checkpointer::Checkpointer;
pub use commit_memory::CommitMemory;
pub use condition::{Condition, Trouble, TroubleKind};
pub use preview::Preview;
pub use publishing::{Published, publish};
pub use session::Session;

use super::table::{Describe, EventTable, Holding};
use crate::config::Config;
use crate::db::{Database, Log, OutboxRow, PlaceKeeping, Slot, Slots, Spool};
use crate::error::Result;
use crate::event::{Event, OrderKey};
use crate::model::catalog::Catalog;
use crate::model::stores::{LOG_PREFIX, LOGS, spool_name};

pub struct LogCapture {
    pub source: Arc<dyn Log>,
    pub spool: Arc<dyn Spool>,
    /// The spool, as the operator and the sinks know it.
    pub table: Arc<EventTable>,
    slot: String,
    /// Its `name`, or empty.
    pub deployment: String,
    pub has_stores: bool,
    /// The table with its checkpoint as `schema.table`, unless that is in another database than the log.
    logged_bookkeeping: Option<String>,
}

impl LogCapture {
    /// `catalog` is that of the `home` of its bookkeeping.
    pub fn new(config: &Config, source: Arc<dyn Log>, home: &Arc<dyn Database>, catalog: &Catalog) -> Self {
        let (slot, schema) = (&config.log.slot, &catalog.default_schema);
        let spool = home.clone().spool(schema, slot, config.dispatch.lease);
        let describer = Unspooler { origin: config.name.as_deref().map(Arc::from) };
        Self {
            source,
            table: EventTable::new(config, (Holding::Spool, &format!("{LOG_PREFIX}{slot}")), spool.clone(), describer),
            spool,
            slot: slot.clone(),
            deployment: config.name.clone().unwrap_or_default(),
            logged_bookkeeping: config.log.state_url.is_none().then(|| format!("{schema}.{}", LOGS.name)),
            has_stores: [LOGS.name, &spool_name(slot)].iter().all(|name| catalog.table(schema, name).is_some()),
        }
    }

    pub fn slots(&self) -> Option<&dyn Slots> {
        match self.source.place_keeping() {
            PlaceKeeping::Slots(slots) => Some(slots),
            PlaceKeeping::Anchors(_) => None,
        }
    }

    /// `None` also for a log that has no slots.
    async fn slot(&self) -> Result<Option<Slot>> {
        match self.slots() {
            Some(slots) => slots.slot().await,
            None => Ok(None),
        }
    }

    async fn checkpoint(&self) -> Result<Option<Checkpoint>> {
        self.spool.lead().await?.and_then(|lead| lead.checkpoint).as_deref().map(Checkpoint::parse).transpose()
    }
}

struct Unspooler {
    origin: Option<Arc<str>>,
}

impl Describe for Unspooler {
    fn event(&self, OutboxRow { id, aggregate, op, stored, .. }: OutboxRow) -> Event {
        let unreadable = || Event {
            id,
            aggregate: aggregate.into(),
            op: op.into(),
            payload: "null".into(),
            fault: Some("its row in the spool cannot be read".into()),
            ..Event::default()
        };
        revive(stored.map_or_else(unreadable, |event| *event), &self.origin)
    }
}

/// Gives a stored event what is not stored with it.
fn revive(event: Event, origin: &Option<Arc<str>>) -> Event {
    Event { key: OrderKey::of(&event.aggregate, event.subject.as_deref()), origin: origin.clone(), ..event }
}
