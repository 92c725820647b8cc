//! The log capture: turns the database's transaction log (PostgreSQL's WAL, or the MySQL binlog) into events.
//!
//! One instance, the *leader*, reads the log and passes events to its sinks in memory. It stores a *checkpoint*, from
//! which the next leader resumes. Events that a lagging sink has yet to get go to a table, the *journal*. Events that
//! must wait, as after a failed send, are *parked* in another table, the *retry store*. A *snapshot* sends a table's
//! existing rows, and a *resync* is a snapshot that tells consumers to drop all other rows.
//!
//! # The path of a change
//!
//! 1. `postgres/` and `mysql/` read the log, and return the database-independent messages defined in `protocol/`.
//! 2. `reader`, the leader's main loop, receives them. `stream_position` decides whether a change is sent now or
//!    skipped and reread later, according to its table's state in `table_state`.
//! 3. `decode/` applies the rules and builds the event. `rename_history` remembers former table and column names.
//! 4. Events that the log lacks are added: existing rows (`snapshot/`), rows changed by MySQL's foreign key actions
//!    (`cascades/`), and the effects of DDL (`partitions`, `column_changes`). `markers` builds the table-wide events.
//! 5. `buffer` queues the events in memory, and `sink_progress` tracks which of them each sink has handled.
//! 6. `feed` passes them to one sink's scheduler in the `delivery` module. `barriers` keeps table-wide events such as a
//!    truncate in order with row events, and `duplicates` drops repeats, after a crash, of events already parked.
//! 7. `checkpointer` stores the `checkpoint` and writes the journal. `binlog_resume` keeps MySQL's stored position
//!    usable after a binlog purge, and `sent_tracker` records what was sent, to detect a database that lost commits.
//!
//! # Change sets
//!
//! `open_sets` makes a change set of each transaction that changes deferrable tables, and `decode/recorder` puts its
//! rows' images into the journal. `holds` keeps held events from the sinks, until `release` lets them go. `marks`
//! recognises Afterword's own transactions, and `retraction` suppresses or compensates the events of an undo,
//! according to `claims`. `corrections` gives later held events the restored values.
//!
//! # Supporting modules
//!
//! - `election` chooses the leader, `session` is the state that its tasks share, and `health` reports their errors.
//! - `preflight` checks the database's setup. `watcher` polls the catalog for later changes. On PostgreSQL it adds
//!   tables to the publication (`publishing`, `publication_status`) and has their old rows logged (`replica_identity`).
//! - `backfill` sends a table's rows to one sink, through `snapshot/`.
//! - `admin` and `erasure` have the operator's commands, `preview` serves `afterword tail`, and `simulation/` is a fault test.
//!
//! # States and invariants
//!
//! A captured table is `NeedsSnapshot`, `Snapshotting`, `CatchingUp`, `Streaming` or `Stopped`. See `table_state`.
//!
//! - Storing a checkpoint or parking an event requires the leader's lease, so a former leader can do neither.
//! - A checkpoint is stored only if each earlier event is journaled, or accepted, filtered or parked by every sink.
//! - A replication slot is never confirmed past what the stored checkpoint needs, so a crash loses no change.

mod admin;
mod backfill;
mod barriers;
mod binlog_resume;
mod buffer;
mod cascades;
mod checkpoint;
mod checkpointer;
mod claims;
mod column_changes;
mod corrections;
mod decode;
mod duplicates;
mod election;
mod erasure;
mod feed;
mod health;
mod holds;
mod markers;
mod marks;
mod mysql;
mod open_sets;
mod partitions;
mod postgres;
mod preflight;
mod preview;
pub mod protocol;
mod publication_status;
mod publishing;
mod reader;
mod release;
mod rename_history;
mod replica_identity;
mod retraction;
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

use super::table::{EventTable, RowMapper, SourceKind};
use crate::config::{Config, LogConfig};
use crate::db::url::DatabaseUrl;
use crate::error::Result;
use crate::event::{Event, OrderKey};
use crate::model::catalog::Catalog;
use crate::model::system_tables::{BITMAPS, HOLDS, LOG_PREFIX, LOG_SETS, LOGS, MARKS, retry_store_name};
use crate::store::{LogStores, OutboxRow, Store};
use checkpoint::Checkpoint;
use checkpointer::Checkpointer;
use protocol::{Log, PositionTracking, Slot, Slots};

pub use admin::{LogStatus, StartOutcome};
pub use election::Candidate;
pub use erasure::IndexedValues;
pub use health::{CaptureError, CaptureErrorKind, Health};
pub use preview::Preview;
pub use publishing::{PublishOutcome, publish};
pub use sent_tracker::SentTracker;
pub use session::Session;
pub use snapshot::show_progress;

/// Validates the URL, but connects only on first use. Returns `None` if this kind of database has no log to read.
pub fn open(url: &str, config: &LogConfig, directory: &Path) -> anyhow::Result<Option<Arc<dyn Log>>> {
    Ok(match DatabaseUrl::parse(url, directory)? {
        DatabaseUrl::Mysql(url) => Some(Arc::new(mysql::Binlog::open(url, config.server_id)?)),
        DatabaseUrl::Postgres(url) => {
            Some(Arc::new(postgres::PostgresLog::open(url, &config.slot, &config.publication)?))
        }
        DatabaseUrl::Sqlite(_) | DatabaseUrl::SqlServer(_) => None,
    })
}

pub struct LogCapture {
    pub source: Arc<dyn Log>,
    pub stores: LogStores,
    /// The retry store.
    pub table: Arc<EventTable>,
    slot: String,
    /// The deployment's `name`, or empty if it has none.
    pub deployment: String,
    pub has_system_tables: bool,
    /// The system tables of change sets exist. They are used even if no table is deferrable any more.
    pub has_sets: bool,
    /// The checkpoint's table as `schema.table`. `None` with `state-url`, whose writes are not in this log.
    checkpoint_table: Option<String>,
}

impl LogCapture {
    /// `store` and `catalog` are those of the database that contains the capture's system tables.
    pub fn new(config: &Config, source: Arc<dyn Log>, store: &Arc<dyn Store>, catalog: &Catalog) -> Self {
        let slot = &config.log.slot;
        let schema = &catalog.default_schema;
        let exists = |name| catalog.table(schema, name).is_some();
        let has_sets = [&LOG_SETS, &BITMAPS, &HOLDS, &MARKS].iter().all(|it| exists(it.name));
        let (event_stores, stores) = store.clone().log_stores(schema, slot, has_sets, config.dispatch.lease);
        let mapper = Box::new(RetryStoreMapper { origin: config.name.as_deref().map(Arc::from) });
        let table = EventTable::new(config, SourceKind::Log, &format!("{LOG_PREFIX}{slot}"), event_stores, mapper);
        Self {
            has_sets,
            source,
            table: Arc::new(table),
            stores,
            slot: slot.clone(),
            deployment: config.name.clone().unwrap_or_default(),
            checkpoint_table: config.log.state_url.is_none().then(|| format!("{schema}.{}", LOGS.name)),
            has_system_tables: exists(LOGS.name) && exists(&retry_store_name(slot)),
        }
    }

    pub fn slots(&self) -> Option<&dyn Slots> {
        match self.source.position_tracking() {
            PositionTracking::Slots(slots) => Some(slots),
            PositionTracking::BinlogPositions(_) => None,
        }
    }

    /// Returns the replication slot, or `None` if it does not exist or this kind of log has no slots.
    async fn slot(&self) -> Result<Option<Slot>> {
        let Some(slots) = self.slots() else { return Ok(None) };
        slots.slot().await
    }

    /// Returns the number that each reset raises, once the capture has begun.
    pub async fn epoch(&self) -> Result<Option<u64>> {
        Ok(self.checkpoint().await?.map(|checkpoint| checkpoint.sent.epoch))
    }

    async fn checkpoint(&self) -> Result<Option<Checkpoint>> {
        let leader = self.stores.leadership.leader().await?;
        leader.and_then(|leader| leader.checkpoint).as_deref().map(Checkpoint::parse).transpose()
    }
}

struct RetryStoreMapper {
    origin: Option<Arc<str>>,
}

impl RowMapper for RetryStoreMapper {
    fn to_event(&self, OutboxRow { id, aggregate, op, stored, .. }: OutboxRow) -> Event {
        let unreadable = || Event {
            id,
            aggregate: aggregate.into(),
            op: op.as_str().into(),
            payload: "null".into(),
            send_error: Some("its row in the retry store cannot be read".into()),
            ..Event::default()
        };
        complete_stored(stored.map_or_else(unreadable, |event| *event), &self.origin)
    }
}

/// Fills in the fields that are not stored with an event in the journal or the retry store.
fn complete_stored(event: Event, origin: &Option<Arc<str>>) -> Event {
    Event { key: OrderKey::new(&event.aggregate, event.subject.as_deref()), origin: origin.clone(), ..event }
}
