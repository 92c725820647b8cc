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
mod decode;
mod duplicates;
mod election;
mod feed;
mod health;
mod markers;
mod mysql;
mod partitions;
mod postgres;
mod preflight;
mod preview;
pub mod protocol;
mod publication_status;
mod publishing;
mod reader;
mod rename_history;
mod replica_identity;
mod sent_tracker;
mod session;
#[cfg(test)]
mod simulation;
mod sink_progress;
mod snapshot;
mod stream_position;
mod table_state;
mod watcher;

use std::path::Path;
use std::sync::Arc;

use super::table::{Describe, EventTable, SourceKind};
use crate::config::Config;
use crate::db::{MYSQL_SCHEMES, POSTGRES_SCHEMES, strip_scheme};
use crate::error::Result;
use crate::event::{Event, OrderKey};
use crate::model::catalog::Catalog;
use crate::model::system_tables::{LOG_PREFIX, LOGS, retry_store_name};
use crate::store::{LogStores, OutboxRow, Store};
use checkpoint::Checkpoint;
use checkpointer::Checkpointer;
use protocol::{Log, PositionTracking, Slot, Slots};

pub use admin::{Begun, LogStatus};
pub use election::Candidate;
pub use health::{CaptureError, CaptureErrorKind, Health};
pub use preview::Preview;
pub use publishing::{PublishOutcome, publish};
pub use sent_tracker::SentTracker;
pub use session::Session;

/// What a reader of the log is known by on the server.
pub struct LogNames<'a> {
    pub slot: &'a str,
    pub publication: &'a str,
    pub server_id: Option<u32>,
}

/// Checks the URL, and connects only on first use. `None` if this kind of database has no log to read.
pub fn open(
    url: &str,
    LogNames { slot, publication, server_id }: LogNames,
    directory: &Path,
) -> anyhow::Result<Option<Arc<dyn Log>>> {
    if let Some(address) = strip_scheme(url, MYSQL_SCHEMES) {
        return Ok(Some(Arc::new(mysql::Binlog::open(address, server_id, directory)?)));
    }
    let Some(address) = strip_scheme(url, POSTGRES_SCHEMES) else { return Ok(None) };
    Ok(Some(Arc::new(postgres::PostgresLog::open(address, slot, publication, directory)?)))
}

pub struct LogCapture {
    pub source: Arc<dyn Log>,
    pub stores: LogStores,
    /// The spool, as the operator and the sinks know it.
    pub table: Arc<EventTable>,
    slot: String,
    /// Its `name`, or empty.
    pub deployment: String,
    pub has_system_tables: bool,
    /// The table with its checkpoint as `schema.table`, unless that is in another database than the log.
    logged_bookkeeping: Option<String>,
}

impl LogCapture {
    /// `catalog` is that of the `home` of its bookkeeping.
    pub fn new(config: &Config, source: Arc<dyn Log>, home: &Arc<dyn Store>, catalog: &Catalog) -> Self {
        let slot = &config.log.slot;
        let schema = &catalog.default_schema;
        let (event_stores, stores) = home.clone().log_store(schema, slot, config.dispatch.lease);
        let describer = Unspooler { origin: config.name.as_deref().map(Arc::from) };
        Self {
            source,
            table: Arc::new(EventTable::new(
                config,
                SourceKind::Log,
                &format!("{LOG_PREFIX}{slot}"),
                event_stores,
                describer,
            )),
            stores,
            slot: slot.clone(),
            deployment: config.name.clone().unwrap_or_default(),
            logged_bookkeeping: config.log.state_url.is_none().then(|| format!("{schema}.{}", LOGS.name)),
            has_system_tables: [LOGS.name, &retry_store_name(slot)]
                .iter()
                .all(|name| catalog.table(schema, name).is_some()),
        }
    }

    pub fn slots(&self) -> Option<&dyn Slots> {
        match self.source.position_tracking() {
            PositionTracking::Slots(slots) => Some(slots),
            PositionTracking::BinlogPositions(_) => None,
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
        self.stores
            .leadership
            .lead()
            .await?
            .and_then(|lead| lead.checkpoint)
            .as_deref()
            .map(Checkpoint::parse)
            .transpose()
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
            op: op.as_str().into(),
            payload: "null".into(),
            send_error: Some("its row in the spool cannot be read".into()),
            ..Event::default()
        };
        revive(stored.map_or_else(unreadable, |event| *event), &self.origin)
    }
}

/// Gives a stored event what is not stored with it.
fn revive(event: Event, origin: &Option<Arc<str>>) -> Event {
    Event { key: OrderKey::new(&event.aggregate, event.subject.as_deref()), origin: origin.clone(), ..event }
}
