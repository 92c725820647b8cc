//! The sources of events: the outbox and polled relays (`outbox`), and the database's transaction log (`log`).

mod announcements;
pub mod backfill;
mod controls;
mod event_schema;
pub mod log;
pub mod outbox;
mod parking;
mod relay;
mod settings;
mod table;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tokio::sync::watch;
use tokio::time::Instant;

use crate::error::Result;
use crate::event::{Event, OrderKey};
use crate::store::{BatchLimit, Delivery, DueQuery, Millis, SinkCheck, SinkOutcomes, StallStore, Tries};
use log::LogCapture;

pub use outbox::{PolledSink, PolledSource, Read, ReadPosition, ReadingSink, Routed, RoutedEvent};
pub use settings::{CaptureSettings, GuardedColumn};
pub use table::{EventTable, SourceKind};

/// How often to check whether another process has changed the parked events, for example by a replay.
pub const PARKED_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// The sources of one deployment.
pub struct Sources {
    pub settings: Arc<CaptureSettings>,
    /// The outbox, and the tables with `relay: poll`.
    pub polled: Vec<Arc<EventTable>>,
    /// Set if the database has a log, whether or not a rule reads it.
    pub any_log: Option<Arc<LogCapture>>,
    /// `None` if there is no source. Avoids delivery's connection pool, which a stall may have exhausted.
    pub stalls: Option<Arc<dyn StallStore>>,
}

impl Sources {
    /// Returns the log capture, if any table is captured from the log.
    pub fn log(&self) -> Option<&Arc<LogCapture>> {
        self.any_log.as_ref().filter(|_| self.settings.model.logged_tables().next().is_some())
    }

    /// Like `log`, but also when the log's rules no longer match any table, since an unread slot keeps retaining WAL.
    pub fn monitored_log(&self) -> Option<&Arc<LogCapture>> {
        self.log().or(self.any_log.as_ref().filter(|log| log.has_system_tables && self.settings.rules.uses_log()))
    }

    pub fn event_tables(&self) -> impl Iterator<Item = &Arc<EventTable>> {
        self.polled.iter().chain(self.monitored_log().map(|log| &log.table))
    }
}

/// One sink's events from the log. After an error, each method may be called again.
#[async_trait]
pub trait Feed: Send + Sync {
    fn sink_id(&self) -> i64;
    /// Returns the sink's next events, in order for each key. Only one read runs at a time.
    async fn read(&self, limit: BatchLimit, may_have_parked: bool) -> Result<(NewEvents, Remainder)>;
    /// Loads the parked events that are due. Only one load runs at a time.
    async fn load(&self, query: &DueQuery) -> Result<Parked>;
    /// Acknowledges and parks events, durably and atomically.
    async fn record(&self, record: &SinkOutcomes) -> Result<()>;

    /// Completes when the sink must park the events that it has in memory, even if they have not failed.
    async fn spill_requested(&self);
    /// Changes whenever there may be new events.
    fn events_available(&self) -> watch::Receiver<()>;
    /// The latest result of the periodic check of all sinks.
    fn checks(&self) -> watch::Receiver<Option<Arc<SinkChecks>>>;
    /// The time until which this instance is sure to be the leader, and so may send.
    fn leader_until(&self) -> watch::Receiver<Instant>;
}

/// What is left after a read of a `Feed`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Remainder {
    Nothing,
    Ready,
    /// The next event is a barrier, or is behind one.
    Blocked,
}

pub struct SinkChecks {
    /// When the query began.
    pub checked_at: Instant,
    pub sinks: HashMap<i64, SinkCheck>,
}

/// New events for one sink.
#[derive(Default)]
pub struct NewEvents {
    pub events: Vec<Arc<Event>>,
    /// The keys of `events` that already have parked events. New events of these keys must be parked behind them.
    pub parked_keys: HashSet<OrderKey>,
    /// How many other events the sink's subscription has filtered out.
    pub filtered: usize,
}

#[derive(Default)]
pub struct Parked {
    /// The events to send. Each key's events start at its oldest waiting one.
    pub events: Vec<(Arc<Event>, Tries)>,
    /// The outcomes to record for events that must not be sent: held, suppressed, filtered out or deleted.
    pub unsendable: Vec<Delivery>,
    /// The keys that have dead letters, if the query asked for them.
    pub dead_keys: Option<Vec<OrderKey>>,
    /// When to load parked events again.
    pub next_due: Option<Millis>,
}
