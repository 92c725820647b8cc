//! Where events come from. A capture gives each sink a feed of its own, so no sink waits for another.

mod announcements;
mod event_schema;
pub mod log;
pub mod outbox;
mod parking;
mod relay;
mod settings;
mod table;

use std::collections::HashSet;
use std::sync::Arc;

use async_trait::async_trait;

use crate::error::Result;
use crate::event::{Event, OrderKey, Shards};
use crate::store::StallStore;
use log::LogCapture;

pub use crate::store::{
    BatchLimit, Delivery, DeliveryState, DueQuery, LeaseRequest, Millis, Record, ShardAssignment, Tries,
};
pub use settings::{CaptureSettings, Guarded};
pub use table::{EventTable, SourceKind};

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
        self.log().or(self.any_log.as_ref().filter(|log| log.has_system_tables && self.settings.rules.reads_the_log()))
    }

    pub fn event_tables(&self) -> impl Iterator<Item = &Arc<EventTable>> {
        self.polled.iter().chain(self.watched_log().map(|log| &log.table))
    }
}

/// Opens one sink's feed under the id of a new lease.
pub type FeedOpener = Box<dyn Fn(i64) -> Arc<dyn Feed> + Send + Sync>;

/// `read` and `load` are called one at a time, as are `shares` and `request_lease`; `record` may overlap any.
/// After an error each may be called again.
#[async_trait]
pub trait Feed: Send + Sync {
    /// Events that have not been handed out, each key's in their order.
    async fn read(&self, reading: &Reading) -> Result<Fresh>;
    /// Parked events whose time has come.
    async fn load(&self, query: &DueQuery) -> Result<Parked>;
    /// Acknowledges and parks events, durably and all at once. `false` if the lease was taken away.
    async fn record(&self, record: &Record) -> Result<bool>;

    /// Whether events that have not been read wait in a form that takes far less room than parked ones.
    fn has_journal(&self) -> bool {
        false
    }

    /// Ends when the events that were handed out have to be parked, however the sink is doing.
    async fn pressed(&self) {
        std::future::pending().await
    }

    async fn shares(&self) -> Result<Vec<ShardAssignment>>;
    /// The shards now held, or `None` if the lease was taken away.
    async fn request_lease(&self, request_lease: LeaseRequest) -> Result<Option<Shards>>;
}

pub struct Reading {
    pub room: BatchLimit,
    pub shards: Shards,
    /// Some of the shards are new, so events that were passed over are wanted now.
    pub has_gained: bool,
    /// Handed out before, and let go unrecorded with their shards.
    pub dropped: Vec<i64>,
}

#[derive(Default)]
pub struct Fresh {
    pub events: Vec<Arc<Event>>,
    /// The keys among them that have parked events, behind which these must wait.
    pub parked_keys: HashSet<OrderKey>,
    /// Outside the sink's subscription, and so to be acknowledged unsent.
    pub unwanted: Vec<(i64, OrderKey)>,
    pub has_more: bool,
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
