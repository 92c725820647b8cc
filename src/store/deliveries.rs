//! What delivery asks of a table of events and of its bookkeeping.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::RangeInclusive;

use async_trait::async_trait;
use fixedbitset::FixedBitSet;

use crate::db::HighWaterMark;
use crate::error::Result;
use crate::event::{Compensated, Event, OrderKey, Shards, Supersession, UncoveredFields};
use crate::model::catalog::Table;
use crate::model::system_tables::PolledTable;
use crate::value::Row;

/// Milliseconds since 1970.
pub type Millis = i64;

/// The due time of a first event that has not failed, which sorts it ahead of all retries.
pub const UNTRIED: Millis = 0;
/// That of a first event which is held: never, until its change set says otherwise.
pub const HELD: Millis = Millis::MAX;

/// A table whose rows are events that wait to be read.
#[derive(Clone, Copy)]
pub enum Queue<'a> {
    Outbox(&'a Table),
    Relay(&'a PolledTable),
}

/// Only the outbox itself gives all of these.
pub struct OutboxRow {
    pub id: i64,
    pub aggregate: String,
    pub op: String,
    /// Other programs write it too, so it need not be JSON.
    pub payload: Option<String>,
    pub tenant: Option<String>,
    pub created_at: Option<String>,
    pub is_held: bool,
    pub change_set: Option<i64>,
    /// The id and the operation of the event that this one takes back.
    pub compensates: Option<Compensated>,
    /// Of a relayed table, in the order of `Relay::columns`.
    pub cells: Row,
    /// Of the spool, unless the row cannot be read.
    pub stored: Option<Box<Event>>,
}

/// Where one sink stands with one event.
#[derive(Clone, Debug)]
pub struct Delivery {
    pub event: i64,
    pub key: OrderKey,
    pub state: DeliveryState,
    pub tries: Tries,
    /// Set on the first waiting event of a key: when it may be sent.
    pub due: Option<Millis>,
    pub error: Option<String>,
}

impl Delivery {
    pub fn new(event: i64, key: OrderKey, state: DeliveryState) -> Self {
        Self { event, key, state, tries: Tries::default(), due: None, error: None }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeliveryState {
    Waiting,
    Accepted,
    Dead,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tries {
    /// Failures that count towards `max-attempts`.
    pub attempts: u32,
    /// All failures, which set the backoff.
    pub failures: u32,
}

/// What became of some events at one sink. No event is in it twice.
#[derive(Debug, Default)]
pub struct Record {
    /// The events that the sink accepted without ever parking them.
    pub passed: Vec<i64>,
    pub deliveries: Vec<Delivery>,
    /// The effect of accepted events on earlier dead letters. These must be stored no later than the events.
    pub supersessions: Vec<Supersession>,
}

/// What became of some events at several sinks, to be stored in one transaction.
#[derive(Default)]
pub struct Acknowledgements {
    /// Every sink that `finished` names is among these, so that its lease fences the write.
    pub sinks: Vec<SinkRecord>,
    pub finished: Vec<Finished>,
}

pub struct SinkRecord {
    pub sink: i64,
    pub lease: i64,
    pub deliveries: Vec<Delivery>,
    pub supersessions: Vec<Supersession>,
}

/// Each of `sinks` has accepted or filtered out each of `events`, without parking it.
pub struct Finished {
    pub sinks: Vec<i64>,
    pub events: Vec<i64>,
}

/// A set of sinks, each by an index that the caller has given it.
pub type SinkSet = FixedBitSet;

/// One sink among those that share the outbox.
#[derive(Clone, PartialEq)]
pub struct SinkScope {
    pub id: i64,
    /// The deployment's `name`, or empty.
    pub deployment: String,
    pub name: String,
    /// Whether a dead event holds up its key.
    pub dead_blocks: bool,
}

/// A read ends at whichever is reached first, but never before its first row.
#[derive(Clone, Copy, Debug)]
pub struct BatchLimit {
    pub events: usize,
    pub bytes: usize,
}

pub struct Rows {
    pub rows: Vec<OutboxRow>,
    /// The bytes ran out, so more rows may follow these.
    pub is_cut: bool,
}

pub struct UnreadRows {
    pub found: Rows,
    /// For the events that some of the sinks have already finished or parked, those sinks.
    pub recorded: HashMap<i64, SinkSet>,
}

/// The ids that a read is to visit.
pub struct Unread {
    /// Ascending and apart.
    pub gaps: Vec<RangeInclusive<i64>>,
    /// Above the gaps.
    pub from: i64,
    pub except: Vec<i64>,
}

#[derive(Clone, Debug)]
pub struct DueQuery {
    pub now: Millis,
    /// How many events to fetch of keys whose first has not failed.
    pub untried: usize,
    /// How many first events to fetch that have failed before.
    pub retries: usize,
    pub bytes: usize,
    pub shards: Shards,
    pub except: Vec<OrderKey>,
    /// How many keys with dead letters to fetch, if any.
    pub dead_keys: Option<usize>,
}

pub struct Queued {
    pub event: i64,
    pub key: OrderKey,
    pub tries: Tries,
    pub replayed_at: Option<Millis>,
    pub due: Option<Millis>,
}

pub struct Due {
    /// By id, and for each key from its first waiting event on.
    pub events: Vec<Queued>,
    pub next: Option<Millis>,
}

/// Reads the new events of a polled table, and records what the sinks have done with them.
#[async_trait]
pub trait PendingEvents: Send + Sync {
    /// `None` while the open writers cannot be followed.
    async fn high_water_mark(&self) -> Result<Option<HighWaterMark>>;
    /// Reads, in id order and from one MVCC snapshot, the pending rows that any of `sinks` has neither finished nor
    /// parked. Each sink comes with its index in a `SinkSet`, and must be registered.
    async fn unread(&self, sinks: &[(usize, i64)], unread: &Unread, limit: BatchLimit) -> Result<UnreadRows>;
    /// Commits that each event of a change set may go to its sinks. Returns the events that no undo suppressed first.
    async fn claim(&self, sinks_by_event: &BTreeMap<i64, Vec<i64>>) -> Result<HashSet<i64>>;
    /// Returns, for each of these `compensate` events, the sinks that have claimed its original.
    async fn claimants(&self, compensations: &[i64]) -> Result<HashMap<i64, Vec<i64>>>;
    /// Stores all but the supersessions in one transaction, which is safe to repeat. Returns `false` and stores nothing
    /// if a lease has been taken away, or if the epoch in which the events were read is over.
    async fn record(&self, epoch: Option<i64>, acknowledgements: &Acknowledgements) -> Result<bool>;
}

/// Finds the events that wait in a sink's delivery rows.
#[async_trait]
pub trait ParkedEvents: Send + Sync {
    /// Returns the sink id and key of those pairs for which a new event has to wait behind a parked one.
    async fn parked_keys(&self, keys: &[(&SinkScope, OrderKey)]) -> Result<Vec<(i64, OrderKey)>>;
    /// Returns, for each sink that has a parked key, when the first is due. That is `HELD` if none ever is.
    async fn earliest_due(&self) -> Result<HashMap<i64, Millis>>;
    async fn due(&self, sink: &SinkScope, query: &DueQuery) -> Result<Due>;
    /// The first `each` waiting events of each key, by id, but for the replays that have not been tried.
    async fn queued_behind_replays(&self, sink: &SinkScope, keys: &[OrderKey], each: usize) -> Result<Vec<Queued>>;
    /// The rows with these ids that are still pending, by id.
    async fn rows(&self, ids: &[i64], bytes: usize) -> Result<Rows>;
}

/// Whether a sink has got anything newer than an event that it has a record of.
pub struct LaterEvents {
    /// `None` while it has not.
    pub uncovered: Option<UncoveredFields>,
    /// `false` for a record from format 1, which did not note later events.
    pub is_tracked: bool,
    /// The event's last replay sends it as it is, superseded or not.
    pub replays_whole: bool,
}

/// A later event may never be stored, or be deleted long before a replay. So its effect is noted on the dead
/// letter's own record when the sink accepts it.
#[async_trait]
pub trait Supersessions: Send + Sync {
    /// At most `limit` keys that have a dead letter, or a replay that may be of one.
    async fn keys_with_dead_letters(&self, sink: i64, limit: usize) -> Result<Vec<OrderKey>>;
    /// Notes them on the earlier dead letters and replays. It needs no lease, and is safe to repeat.
    async fn supersede(&self, sink: i64, supersessions: &[Supersession]) -> Result<()>;
    async fn later_events(&self, sink: i64, events: &[i64]) -> Result<HashMap<i64, LaterEvents>>;
}
