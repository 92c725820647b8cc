//! The queries behind an operator's status, search, replay and discard commands.

use async_trait::async_trait;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{BatchLimit, Delivery, DeliveryState, Disposition, EventDispositions, Millis, OutboxRow, Pause, UnreadIds};
use crate::error::Result;
use crate::event::{Event, OrderKey};

/// An event must match every part that is set.
#[derive(Clone, Default)]
pub struct EventFilter {
    pub ids: Option<Vec<i64>>,
    /// Ids as consumers see them.
    pub names: Option<Vec<String>>,
    /// Dead for some sink.
    pub is_dead: bool,
    pub aggregate: Option<String>,
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
    pub tenant: Option<String>,
    /// The log's delivered events match too, for this long.
    pub retain: Option<std::time::Duration>,
}

/// A set of events whose ids an index provides, so that a search can page through them.
#[derive(Clone)]
pub enum IdSet {
    All,
    Pending,
    /// The events of one key that wait at a sink, or are dead there.
    Queue {
        sink: i64,
        key: OrderKey,
        is_dead: bool,
    },
    DeadWithError {
        sink: i64,
        error: String,
    },
}

/// A position in a scan by id, and its direction.
#[derive(Clone, Copy)]
pub enum IdCursor {
    Above(i64),
    Below(i64),
}

impl IdCursor {
    pub fn position(self) -> i64 {
        let (Self::Above(at) | Self::Below(at)) = self;
        at
    }

    pub fn ascends(self) -> bool {
        matches!(self, Self::Above(_))
    }

    pub fn at(mut self, id: i64) -> Self {
        self.advance_to(id);
        self
    }

    pub fn advance_to(&mut self, id: i64) {
        let (Self::Above(at) | Self::Below(at)) = self;
        *at = id;
    }
}

/// How far the delivery of an event has got.
#[derive(Default)]
pub struct EventProgress {
    pub dispatched_at: Option<String>,
    /// No sink needs the event, except those that have a delivery row for it and the `lagging_sinks`.
    pub is_done: bool,
    /// The sinks whose journal cursor has not passed the event.
    pub lagging_sinks: Vec<i64>,
    pub attempts: u32,
    pub is_dead: bool,
    pub is_held: bool,
    pub is_suppressed: bool,
    pub is_compensated: bool,
    /// Each delivery with its sink's id.
    pub deliveries: Vec<(i64, Delivery)>,
    pub dispositions: EventDispositions,
}

/// The state of an event at one sink. Of an event's states at several sinks, the greatest stands for all.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum DeliveryStatus {
    /// The other sinks had finished the event before this one was added.
    BeforeSink,
    Filtered,
    Delivered,
    Discarded,
    Suppressed,
    Pending,
    Held,
    Retrying,
    Dead,
}

impl DeliveryStatus {
    /// Returns whether the sink is done with the event, which only a replay can change.
    pub fn is_finished(self) -> bool {
        matches!(self, Self::BeforeSink | Self::Filtered | Self::Delivered | Self::Discarded)
    }
}

impl std::fmt::Display for DeliveryStatus {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

impl EventProgress {
    pub fn delivery(&self, sink: i64) -> Option<&Delivery> {
        self.deliveries.iter().find(|(id, _)| *id == sink).map(|(_, delivery)| delivery)
    }

    pub fn is_finished(&self) -> bool {
        self.is_dead || self.is_done
    }

    pub fn status(&self, sink: i64) -> DeliveryStatus {
        let is_dead = |delivery: &Delivery| delivery.state == DeliveryState::Dead;
        let disposition = self.dispositions.latest(sink).map(|record| record.disposition);
        let finished = match disposition {
            Some(Disposition::Filtered) => DeliveryStatus::Filtered,
            Some(Disposition::Discarded) => DeliveryStatus::Discarded,
            None if self.dispositions.predates(sink) => DeliveryStatus::BeforeSink,
            Some(Disposition::Delivered) | None => DeliveryStatus::Delivered,
        };
        match self.delivery(sink) {
            Some(delivery) if is_dead(delivery) => DeliveryStatus::Dead,
            _ if self.is_suppressed => DeliveryStatus::Suppressed,
            _ if self.is_held => DeliveryStatus::Held,
            Some(delivery) if delivery.state == DeliveryState::Accepted => finished,
            Some(delivery) if delivery.tries.failures > 0 => DeliveryStatus::Retrying,
            // Another program marked the event as dead, without saying for which sink.
            None if self.is_dead && !self.deliveries.iter().any(|(_, it)| is_dead(it)) => DeliveryStatus::Dead,
            // A journal cursor passes a discarded event only when the sink next reads.
            None if disposition == Some(Disposition::Discarded) => finished,
            None if self.is_finished() && !self.lagging_sinks.contains(&sink) => finished,
            _ => DeliveryStatus::Pending,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum AdminAction {
    ReplayDead,
    ReplayDeadOrFinished,
    DiscardDead,
    /// The sinks must have stopped for a pause, or they could still send what they have in memory.
    DiscardPending,
}

impl AdminAction {
    pub fn is_discard(self) -> bool {
        matches!(self, Self::DiscardDead | Self::DiscardPending)
    }

    pub fn applies(self, progress: &EventProgress, sink: i64) -> bool {
        let may_send = !(progress.is_held || progress.is_suppressed || progress.is_compensated);
        let status = progress.status(sink);
        match self {
            Self::DiscardDead => status == DeliveryStatus::Dead,
            Self::DiscardPending => matches!(status, DeliveryStatus::Pending | DeliveryStatus::Retrying),
            _ if status == DeliveryStatus::Dead => may_send,
            // A replay ahead of the sink's cursor could overtake earlier events of its key.
            Self::ReplayDeadOrFinished => may_send && status.is_finished() && !progress.lagging_sinks.contains(&sink),
            Self::ReplayDead => false,
        }
    }
}

/// A replay or a discard of some events.
pub struct AdminRequest<'a> {
    pub action: AdminAction,
    /// In id order, each with the sinks at which to act.
    pub targets: &'a [(Event, Vec<i64>)],
    /// A replayed dead letter is sent even if later events have superseded it.
    pub sends_superseded: bool,
    /// The operator, whom a discard records.
    pub user: &'a str,
}

#[derive(Clone)]
pub struct RegisteredSink {
    pub id: i64,
    pub deployment: String,
    pub name: String,
    pub is_active: bool,
    pub dead_blocks: bool,
    pub reads_rows: bool,
    /// The sink's position in the bitmaps of summary rows. `None` until an instance of this version has registered it.
    pub slot: Option<usize>,
    /// `None` for a sink from format 1.
    pub added_at: Option<Millis>,
    /// See `dispositions`. It is set along with `slot`.
    pub first_id: Option<i64>,
    pub pause: Option<Pause>,
}

impl RegisteredSink {
    pub fn is_before_first(&self, event: i64) -> bool {
        self.first_id.is_none_or(|first| event < first)
    }
}

#[derive(Default)]
pub struct Backlog {
    /// Excludes the events that are held, or wait behind a held one.
    pub events: u64,
    pub oldest: Option<String>,
    pub oldest_row: Option<i64>,
    /// When that row was first seen, if it is a relay's.
    pub first_seen: Option<Timestamp>,
    pub retrying: u64,
    pub dead: u64,
    /// The error of the retrying event that has failed most often.
    pub error: Option<String>,
}

#[derive(Default)]
pub struct HeldTotals {
    pub events: u64,
    /// How many change sets await review, and when the oldest of them was made.
    pub awaiting_review: u64,
    pub oldest: Option<Timestamp>,
}

/// The dead letters of one sink that have the same last error.
pub struct DeadGroup {
    pub sink: i64,
    /// Empty if none was recorded.
    pub error: String,
    pub events: u64,
    pub newest: i64,
}

pub struct LiveLease {
    pub sink: i64,
    pub instance: i64,
    pub label: String,
    pub shards: u32,
}

#[async_trait]
pub trait AdminQueries: Send + Sync {
    async fn sinks(&self) -> Result<Vec<RegisteredSink>>;
    async fn live_leases(&self) -> Result<Vec<LiveLease>>;
    async fn backlog(&self, sink: i64, tenant: Option<&str>) -> Result<Backlog>;
    /// Notes that a relay's present rows exist by now, which is where `Backlog::first_seen` comes from.
    async fn note_arrivals(&self) -> Result<()>;
    /// Returns how many events wait behind a dead letter of their key, at a sink whose dead letters block.
    async fn blocked_by_dead(&self, sink: i64, tenant: Option<&str>) -> Result<u64>;
    async fn held_totals(&self, tenant: Option<&str>) -> Result<HeldTotals>;
    /// Groups the dead letters up to the id `through`, and returns the largest groups first.
    async fn dead_groups(&self, tenant: Option<&str>, through: i64, limit: usize) -> Result<Vec<DeadGroup>>;

    /// Returns 0 if no event is stored.
    async fn newest_id(&self) -> Result<i64>;
    /// Returns the set's next ids beyond the cursor, or none at the end.
    async fn next_ids(&self, set: &IdSet, cursor: IdCursor, limit: usize) -> Result<Vec<i64>>;
    /// Returns the next matching rows beyond the cursor, or none at the end.
    async fn next_rows(
        &self,
        filter: &EventFilter,
        cursor: IdCursor,
        limit: BatchLimit,
    ) -> Result<Vec<(OutboxRow, EventProgress)>>;
    /// Returns the progress of those of the events that exist, sorted by id, and without dispositions.
    async fn progress(&self, ids: &[i64]) -> Result<Vec<(i64, EventProgress)>>;
    /// Returns the ids of events in any state, ascending and from one consistent read.
    async fn ids(&self, unread: &UnreadIds, limit: usize) -> Result<Vec<i64>>;

    /// Discards the dead letters whose event rows have been deleted, or only those with this error. Returns how many.
    async fn discard_orphans(&self, sinks: &[i64], error: Option<&str>) -> Result<usize>;
    /// Returns the number of events to which the action applied at any of the sinks.
    async fn apply(&self, request: &AdminRequest<'_>) -> Result<usize>;
}
