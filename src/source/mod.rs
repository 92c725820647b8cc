//! Where events come from. A capture gives each sink a feed of its own, so no sink waits for another.

mod announcements;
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
use crate::store::{BatchLimit, Delivery, DueQuery, Millis, Record, StallStore, Tries};
use log::LogCapture;

pub use outbox::{PolledSink, PolledSource, Read, ReadPosition, ReadingSink, Routed, RoutedEvent};
pub use settings::{CaptureSettings, Guarded};
pub use table::{EventTable, SourceKind};

/// How soon a change that another process makes to the parked events, such as a replay, is noticed.
pub const PARKED_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// The sources of one deployment.
pub struct Sources {
    pub settings: Arc<CaptureSettings>,
    /// The outbox, and the tables with `relay: poll`.
    pub polled: Vec<Arc<EventTable>>,
    /// Set if the database has a log, whether or not a rule reads it.
    pub any_log: Option<Arc<LogCapture>>,
    /// `None` if there is no source. It does not use delivery's connections, which a stall may have used up.
    pub stalls: Option<Arc<dyn StallStore>>,
}

impl Sources {
    /// `None` unless a rule reads the log.
    pub fn log(&self) -> Option<&Arc<LogCapture>> {
        self.any_log.as_ref().filter(|_| self.settings.model.logged_tables().next().is_some())
    }

    /// Also if no table matches its rules any more, when its slot needs watching most.
    pub fn watched_log(&self) -> Option<&Arc<LogCapture>> {
        self.log().or(self.any_log.as_ref().filter(|log| log.has_system_tables && self.settings.rules.uses_log()))
    }

    pub fn event_tables(&self) -> impl Iterator<Item = &Arc<EventTable>> {
        self.polled.iter().chain(self.watched_log().map(|log| &log.table))
    }
}

/// One sink's events from the log. After an error, each method may be called again.
#[async_trait]
pub trait Feed: Send + Sync {
    fn sink_id(&self) -> i64;
    /// Hands out the sink's next events, each key's in their order. Only one read runs at a time.
    async fn read(&self, limit: BatchLimit, may_have_parked: bool) -> Result<(Fresh, Remainder)>;
    /// Loads the parked events that are due. Only one load runs at a time.
    async fn load(&self, query: &DueQuery) -> Result<Parked>;
    /// Acknowledges and parks events, durably and all at once.
    async fn record(&self, record: &Record) -> Result<()>;

    /// Returns when the events that were handed out have to be parked, however the sink is doing.
    async fn spill_requested(&self);
    /// Changes whenever there may be new events.
    fn news(&self) -> watch::Receiver<()>;
    /// The latest answer to which sinks have parked keys.
    fn parked_sinks(&self) -> watch::Receiver<Option<Arc<ParkedSinks>>>;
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

pub struct ParkedSinks {
    /// When the query began.
    pub checked_at: Instant,
    pub earliest_due: HashMap<i64, Millis>,
}

/// New events for one sink.
#[derive(Default)]
pub struct Fresh {
    pub events: Vec<Arc<Event>>,
    /// The keys among them that have parked events, behind which these must wait.
    pub parked_keys: HashSet<OrderKey>,
    /// How many other events the sink's subscription has filtered out.
    pub filtered: usize,
}

#[derive(Default)]
pub struct Parked {
    /// For each key, from its first waiting event on.
    pub events: Vec<(Arc<Event>, Tries)>,
    /// What to record of events that are not to be sent: they are held, suppressed, unwanted or gone.
    pub unsendable: Vec<Delivery>,
    /// The keys that have dead letters, if the query asked for them.
    pub dead_keys: Option<Vec<OrderKey>>,
    /// When to look again.
    pub next_due: Option<Millis>,
}
