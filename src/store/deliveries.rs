//! The traits by which delivery reads events from an event table, and records what each sink has done with them.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::RangeInclusive;

use async_trait::async_trait;

use super::SinkSet;
use crate::db::HighWaterMark;
use crate::error::Result;
use crate::event::{Compensated, Event, OrderKey, Shards, Supersession, UncoveredFields};
use crate::model::catalog::Table;
use crate::model::system_tables::PolledTable;
use crate::value::Row;

/// Milliseconds since 1970.
pub type Millis = i64;

/// The due time of a key's first waiting event if it has not failed, which sorts it ahead of all retries.
pub const UNTRIED: Millis = 0;
/// The due time of a key's first waiting event if it is held, or behind a barrier: never, until it is released.
pub const HELD: Millis = Millis::MAX;

/// A polled table whose rows are events.
#[derive(Clone, Copy)]
pub enum SourceTable<'a> {
    Outbox(&'a Table),
    Relay(&'a PolledTable),
}

/// A row of any event table. Only the outbox fills in all the fields up to `compensates`.
#[derive(Default)]
pub struct OutboxRow {
    pub id: i64,
    pub aggregate: String,
    pub op: String,
    /// Other programs write to the outbox too, so this may not be valid JSON.
    pub payload: Option<String>,
    pub tenant: Option<String>,
    pub created_at: Option<String>,
    /// The JSON of `OutboxDetails`.
    pub details: Option<String>,
    pub is_held: bool,
    pub change_set: Option<i64>,
    /// The id and the operation of the event that this one compensates.
    pub compensates: Option<Compensated>,
    /// A relay's cells, in the order of `Relay::columns`.
    pub cells: Row,
    /// The decoded event of a row of the retry store, unless it cannot be decoded.
    pub stored: Option<Box<Event>>,
}

/// The state of one event at one sink.
#[derive(Clone, Debug)]
pub struct Delivery {
    pub event: i64,
    pub key: OrderKey,
    pub state: DeliveryState,
    pub tries: Tries,
    /// When the event may be sent. Set only on the first waiting event of a key.
    pub due: Option<Millis>,
    pub error: Option<String>,
    /// The sink has just accepted the event. Otherwise `DeliveryState::Accepted` stands for one that it must not get.
    pub was_sent: bool,
}

impl Delivery {
    pub fn new(event: i64, key: OrderKey, state: DeliveryState) -> Self {
        Self { event, key, state, tries: Tries::default(), due: None, error: None, was_sent: false }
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
    /// The sum of the delays after the attempts, which counts towards `retry-for`. An outage or a pause adds nothing.
    pub backoff: Millis,
}

/// The outcomes of some events at one sink. No event appears twice.
#[derive(Debug, Default)]
pub struct SinkOutcomes {
    /// The events that the sink accepted without ever parking them.
    pub accepted: Vec<i64>,
    pub deliveries: Vec<Delivery>,
    /// The effect of accepted events on earlier dead letters. These must be stored no later than the events.
    pub supersessions: Vec<Supersession>,
}

/// The outcomes of some events at several sinks, to be stored in one transaction.
#[derive(Default)]
pub struct Acknowledgements {
    /// Includes every sink that `finished` names, so that each one's lease fences the write.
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
    /// Those of `events` that any of `sinks` has filtered out, each with the sinks that have accepted it.
    pub filtered: Vec<(i64, Vec<i64>)>,
}

/// What the periodic check finds out about a sink that other processes may have changed.
#[derive(Clone, Copy, Default)]
pub struct SinkCheck {
    /// When the first parked key is due, if there is one. That is `HELD` if none ever is.
    pub earliest_due: Option<Millis>,
    /// When an operator last ended the sink's backoff.
    pub retried_at: Option<Millis>,
    pub paused_at: Option<Millis>,
}

/// One of the sinks that share an event table.
#[derive(Clone, PartialEq)]
pub struct SinkScope {
    pub id: i64,
    /// The deployment's `name`, or empty.
    pub deployment: String,
    pub name: String,
    /// Whether a dead letter blocks the later events of its key.
    pub dead_blocks: bool,
    /// See `SinkFilter::reads_rows`.
    pub reads_rows: bool,
}

/// A read stops at whichever limit it reaches first, but the byte limit never cuts off the first row.
#[derive(Clone, Copy, Debug)]
pub struct BatchLimit {
    pub events: usize,
    pub bytes: usize,
}

pub struct RowBatch {
    pub rows: Vec<OutboxRow>,
    /// The byte limit was reached, so more rows may follow these.
    pub is_truncated: bool,
}

pub struct UnreadRows {
    pub batch: RowBatch,
    /// For the events that some of the sinks have already finished or parked, those sinks.
    pub recorded: HashMap<i64, SinkSet>,
}

/// The ids that a read is to visit.
pub struct UnreadIds {
    /// Ascending and disjoint.
    pub gaps: Vec<RangeInclusive<i64>>,
    /// The start of the open range above the gaps.
    pub from: i64,
    pub except: Vec<i64>,
}

#[derive(Clone, Debug)]
pub struct DueQuery {
    pub now: Millis,
    /// How many events to fetch from keys whose first event has not failed.
    pub untried: usize,
    /// How many failed events to fetch, each of which is first in its key's queue.
    pub retries: usize,
    pub bytes: usize,
    pub shards: Shards,
    pub except: Vec<OrderKey>,
    /// How many keys with dead letters to fetch, if any.
    pub dead_keys: Option<usize>,
}

pub struct WaitingEvent {
    pub event: i64,
    pub key: OrderKey,
    pub tries: Tries,
    pub replayed_at: Option<Millis>,
    pub due: Option<Millis>,
}

pub struct DueEvents {
    /// Sorted by id. Each key's events start from its first waiting one.
    pub events: Vec<WaitingEvent>,
    pub next: Option<Millis>,
}

/// Reads the new events of a polled table, and records what the sinks have done with them.
#[async_trait]
pub trait PendingEvents: Send + Sync {
    /// Returns `None` while it is unknown which lower ids may still commit.
    async fn high_water_mark(&self) -> Result<Option<HighWaterMark>>;
    /// Reads, in id order and from one MVCC snapshot, the pending rows that any of `sinks` has neither finished nor
    /// parked. Each sink comes with its index in a `SinkSet`, and must be registered.
    async fn unread(&self, sinks: &[(usize, i64)], unread: &UnreadIds, limit: BatchLimit) -> Result<UnreadRows>;
    /// Commits the claims that let each event of a change set go to its sinks. Returns the events that were claimed,
    /// which are those that no undo suppressed first.
    async fn claim(&self, sinks_by_event: &BTreeMap<i64, Vec<i64>>) -> Result<HashSet<i64>>;
    /// Returns, for each of these `compensate` events, the sinks that have claimed its original.
    async fn claimants(&self, compensations: &[i64]) -> Result<HashMap<i64, Vec<i64>>>;
    /// Stores all but the supersessions in one transaction, which is safe to repeat. Returns `false` and stores nothing
    /// if a lease has been taken away, or if the epoch in which the events were read is over.
    async fn record(&self, epoch: Option<i64>, acknowledgements: &Acknowledgements) -> Result<bool>;
    /// Numbers a relay's new rows, which gives them their ids. Each read does that by itself.
    async fn number_new_rows(&self) -> Result<()>;
    /// Deletes the summary rows and the dispositions of events that have been deleted. It scans all delivery rows.
    async fn forget_deleted_events(&self) -> Result<()>;
}

/// Finds the events that wait in a sink's delivery rows.
#[async_trait]
pub trait ParkedEvents: Send + Sync {
    /// Returns the sink id and key of those pairs for which a new event has to wait behind a parked one.
    async fn parked_keys(&self, keys: &[(&SinkScope, OrderKey)]) -> Result<Vec<(i64, OrderKey)>>;
    /// Checks all registered sinks in one statement.
    async fn check_sinks(&self) -> Result<HashMap<i64, SinkCheck>>;
    /// Returns the sink's parked events that may be sent now.
    async fn due(&self, sink: &SinkScope, query: &DueQuery) -> Result<DueEvents>;
    /// Returns the first `each` waiting events of each key, sorted by id, without the untried replays.
    async fn queued_behind_replays(
        &self,
        sink: &SinkScope,
        keys: &[OrderKey],
        each: usize,
    ) -> Result<Vec<WaitingEvent>>;
    /// Returns the rows with these ids that are still pending, sorted by id.
    async fn rows(&self, ids: &[i64], bytes: usize) -> Result<RowBatch>;
}

/// Whether a sink has accepted anything newer than an event for which it has a delivery row.
pub struct LaterEvents {
    /// The fields that no later event has covered, or `None` while there is no later event.
    pub uncovered: Option<UncoveredFields>,
    /// `false` for a delivery row from format 1, which did not track later events.
    pub is_tracked: bool,
    /// The event's last replay sends it unchanged, even if it is superseded.
    pub replays_whole: bool,
}

/// A later event may never be stored, or be deleted long before a replay. So when a sink accepts it, its effect is
/// recorded in the delivery rows of the earlier dead letters.
#[async_trait]
pub trait Supersessions: Send + Sync {
    /// Returns at most `limit` keys that have a dead letter, or a replay that may be of a dead letter.
    async fn keys_with_dead_letters(&self, sink: i64, limit: usize) -> Result<Vec<OrderKey>>;
    /// Records the supersessions on the earlier dead letters and replays. Needs no lease, and is safe to repeat.
    async fn supersede(&self, sink: i64, supersessions: &[Supersession]) -> Result<()>;
    async fn later_events(&self, sink: i64, events: &[i64]) -> Result<HashMap<i64, LaterEvents>>;
}
