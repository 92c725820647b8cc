//! The system tables of a log capture: who reads the slot, how far it has read, and the events that wait for sinks.

use std::collections::BTreeMap;
use std::ops::{Range, RangeInclusive};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use super::{Delivery, DispositionWrite, IdRanges, SetWrites, SinkScope};
use crate::error::Result;
use crate::event::{Event, EventOp, Lsn, OrderKey, Position};
use crate::runtime::instance::LeaseOwner;

/// How many snapshots of each table have been requested.
pub type SnapshotRequests = BTreeMap<String, u64>;

/// A slot's row. The checkpoint and the error are JSON that only the capture interprets.
pub struct LeaderRow {
    pub deployment: String,
    pub instance: i64,
    pub label: String,
    pub is_live: bool,
    pub checkpoint: Option<String>,
    pub error: Option<String>,
    pub requests: SnapshotRequests,
}

/// What the sinks still need from the journal. Its JSON may change only with the format version.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct JournalCursors {
    /// The id that follows the stored checkpoint.
    pub end: i64,
    /// By sink id. A sink that is not listed needs nothing.
    pub sinks: BTreeMap<i64, JournalCursor>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct JournalCursor {
    /// The first event that the sink needs.
    pub next: i64,
    /// Later ids that the sink does not need, ascending.
    pub finished: Vec<Range<i64>>,
}

impl JournalCursors {
    /// Returns whether the sink has yet to handle the event.
    pub fn needs(&self, sink: i64, id: i64) -> bool {
        id >= self.end || self.sinks.get(&sink).is_some_and(|cursor| cursor.needs(id))
    }

    pub fn first_needed(&self) -> i64 {
        self.sinks.values().map(|cursor| cursor.next).fold(self.end, i64::min)
    }
}

impl JournalCursor {
    pub fn at(next: i64) -> Self {
        Self { next, finished: Vec::new() }
    }

    pub fn needs(&self, id: i64) -> bool {
        let at = self.finished.partition_point(|range| range.end <= id);
        id >= self.next && self.finished.get(at).is_none_or(|range| id < range.start)
    }
}

/// The events that a sink has yet to get, and that are only in the leader's memory.
#[derive(Default, Serialize, Deserialize)]
pub struct BufferedEvents {
    pub events: u64,
    /// The time of the first of them. With no events, it is set while the reader itself is late.
    pub oldest: Option<Arc<str>>,
}

/// One row of a table in its cascade index.
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct IndexKey {
    pub index: i64,
    pub row: String,
}

#[derive(Serialize, Deserialize)]
pub struct IndexEntry {
    /// A hash for each foreign key by which the row has a parent.
    pub parents: Vec<i64>,
    /// The row's values, in a text that only the capture interprets.
    pub row: String,
}

pub struct IndexWrite {
    pub key: IndexKey,
    /// `None` deletes the entry.
    pub entry: Option<IndexEntry>,
}

pub struct CheckpointWrite<'a> {
    pub deployment: &'a str,
    /// For this and `partitions`, `None` keeps the stored value.
    pub checkpoint: Option<String>,
    pub partitions: Option<String>,
    pub error: Option<String>,
    /// Events for the journal, with consecutive ids. They are written only if `sinks` is set.
    pub spilled: &'a [Arc<Event>],
    pub cursors: &'a JournalCursors,
    /// By sink id.
    pub buffered: &'a BTreeMap<i64, BufferedEvents>,
    /// For the stored events that sinks have filtered out. They are written only if `sinks` is set.
    pub dispositions: &'a [DispositionWrite],
    /// Sorted by key, without duplicates. They are written only if `sinks` is set.
    pub index_writes: &'a [Arc<IndexWrite>],
    /// Oldest first. They are written only if `sinks` is set.
    pub set_writes: &'a [Arc<SetWrites>],
    /// If set, nothing is written unless these are exactly the deployment's active sinks.
    pub sinks: Option<&'a [i64]>,
}

pub enum CheckpointOutcome {
    Stored(SnapshotRequests),
    LeaseLost,
    /// Nothing was stored, because the active sinks are these instead.
    OtherSinks(Vec<i64>),
}

/// Events that a sink parks for the first time.
#[derive(Clone, Copy)]
pub struct EventsToPark<'a> {
    pub events: &'a [Arc<Event>],
    /// The events below this id are in the journal, and the log will not send them again.
    pub journal_end: i64,
}

/// The lease of the one instance that reads the log. A write under a lease that has been taken away does nothing.
#[async_trait]
pub trait Leadership: Send + Sync {
    async fn leader(&self) -> Result<Option<LeaderRow>>;
    /// Returns whether the lease was acquired. Without `force`, another instance's live lease is left alone.
    async fn acquire_leadership(&self, lease: i64, owner: &LeaseOwner, deployment: &str, force: bool) -> Result<bool>;
    async fn renew_leadership(&self, lease: i64) -> Result<bool>;
    async fn resign(&self, lease: i64) -> Result<()>;
}

/// How far the log has been read, and which snapshots have been requested.
#[async_trait]
pub trait Checkpoints: Send + Sync {
    /// Renews the lease too.
    async fn checkpoint(&self, lease: i64, write: &CheckpointWrite<'_>) -> Result<CheckpointOutcome>;
    /// Returns the part of the checkpoint that is stored separately from the rest.
    async fn partitions(&self) -> Result<Option<String>>;
    async fn cursors(&self) -> Result<JournalCursors>;
    /// Stores the first checkpoint, unless there is one.
    async fn store_first(&self, deployment: &str, checkpoint: &str) -> Result<()>;
    /// Replaces the checkpoint, but only if it is still `earlier` and no instance has the lease.
    async fn amend(&self, earlier: &str, checkpoint: &str) -> Result<()>;
    /// Discards the checkpoint, and stores this one instead, if any. Stored events are kept.
    async fn replace(&self, checkpoint: Option<&str>) -> Result<()>;
    /// Returns `false` if the capture has no checkpoint yet.
    async fn request_snapshot(&self, table: &str) -> Result<bool>;
    /// Asks the leader to store its checkpoint without waiting for the slowest sink.
    async fn request_checkpoint(&self) -> Result<()>;
}

/// The events that lagging sinks have yet to get, and those that are kept for replays, holds and undos.
/// `Checkpoints::checkpoint` writes them.
#[async_trait]
pub trait Journal: Send + Sync {
    async fn first_kept_id(&self) -> Result<Option<i64>>;
    /// Returns the events of the block that contains this id, without their keys.
    async fn read_journal(&self, id: i64) -> Result<Vec<Event>>;
    /// Returns the events of the first kept block that ends at the id or later, without their keys.
    async fn read_kept(&self, from: i64) -> Result<Vec<Event>>;
    /// Returns an id from which on no event has been discarded, if any has been from `from` on.
    async fn discarded_end(&self, from: i64) -> Result<Option<i64>>;
    /// Returns those of the ids whose events an operator has discarded for the sink.
    async fn discarded(&self, sink: i64, ids: Range<i64>) -> Result<IdRanges>;

    /// Deletes the dispositions of events that are no longer stored.
    async fn prune_dispositions(&self) -> Result<()>;
    /// Deletes some of the blocks that end among `ids` and are not kept, except those of parked events. Returns the id
    /// to continue from, if more may be left.
    async fn prune_journal(&self, ids: Range<i64>) -> Result<Option<i64>>;

    /// Like `prune_journal`, for the oldest kept blocks below the id, if they were stored at least `age` ago. Returns
    /// whether more may be left.
    async fn prune_kept(&self, below: i64, age: Duration) -> Result<bool>;
}

/// The child rows of each parent, for a binlog that omits cascades. `Checkpoints::checkpoint` writes them.
#[async_trait]
pub trait CascadeIndexes: Send + Sync {
    /// Returns the row ids and values of at most `limit` entries of a cascade index that have this parent.
    async fn indexed_children(&self, index: i64, parent: i64, limit: usize) -> Result<Vec<(String, String)>>;
    /// Deletes some entries of the cascade indexes with these ids. Returns whether more may be left.
    async fn prune_indexes(&self, ids: RangeInclusive<i64>) -> Result<bool>;
}

/// The log's events that sinks have parked, and the barriers among them.
#[async_trait]
pub trait RetryStore: Send + Sync {
    /// Stores the events and the deliveries, which may also be of events that were stored before. Returns `false` if
    /// the lease is lost or the sink is retired.
    async fn park(
        &self,
        sink: &SinkScope,
        lease: i64,
        events: EventsToPark<'_>,
        deliveries: &[Delivery],
    ) -> Result<bool>;
    /// Returns some or all of the events that the sink has parked and that commit at `from` or later, except replays.
    async fn parked_since(&self, sink: &SinkScope, from: Lsn) -> Result<Vec<(OrderKey, Position)>>;
    /// Like `parked_since`, for the events whose id is `first` or higher.
    async fn parked_from_id(&self, sink: &SinkScope, first: i64) -> Result<Vec<(OrderKey, i64)>>;
    /// Returns the table and id of each barrier that blocks the sink.
    async fn barriers(&self, sink: &SinkScope) -> Result<Vec<(String, i64)>>;
    /// Returns whether an event of the table before `id` blocks the sink.
    async fn has_earlier_blocker(&self, sink: &SinkScope, table: &str, id: i64) -> Result<bool>;
    /// Returns the operation of the table's first event among these ids that is dead for the sink.
    async fn first_dead(&self, sink: &SinkScope, table: &str, ids: Range<i64>) -> Result<Option<EventOp>>;
    /// Makes due the events that were parked behind a barrier, and have none ahead of them any more.
    async fn release_unblocked(&self, sink: &SinkScope) -> Result<()>;
}
