//! The state machine that decides, for one sink, which events are sent, retried, parked or made dead letters.
//!
//! A `Scheduler` does no I/O and reads no clock. Its caller asks it what to do next, does that, and reports the result
//! to an `on_*` method. Events with the same key (`OrderKey`, usually one row) are delivered in order. The keys are
//! divided into shards, and a scheduler handles only the shards that its caller assigns to it.
//!
//! # The cycle of a key
//!
//! 1. `fetching` *reads* new events from the source, and *loads* parked events: those that were stored in the database
//!    to wait for this sink. Both go into the key's queue in `key_queues`, and the key joins a `ready_queue`.
//! 2. `sending` puts ready keys into requests. `priority_slots` saves some concurrency for new events.
//! 3. `outcomes` acknowledges the accepted events. After a failure it parks the key for a `backoff` delay, or makes the
//!    event a dead letter. `attribution` decides whether a reset or a timeout counts against the event.
//! 4. `pending_acks` collects these results until the caller *records* them, which means writes them to the database.
//!
//! `spilling` parks events to free memory, `dead_keys` tracks which keys have dead letters, and `permits` applies the
//! sink's `rate`.
//!
//! # Invariants
//!
//! - A key has at most one request in flight.
//! - A key's unfinished events are either all parked or none is, so their order survives a crash.
//! - At most one read, one load and one record are in progress at a time.

mod attribution;
mod backoff;
mod dead_keys;
mod fetching;
mod key_queues;
mod outcomes;
mod pending_acks;
mod permits;
mod priority_slots;
pub mod ready_queue;
mod sending;
mod spilling;

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;

use crate::config::{OnOutage, Retries};
use crate::event::{Event, OrderKey, Shards};
use crate::sink::Capacity;
use crate::store::{BatchLimit, DueQuery, Millis, SinkOutcomes};
use attribution::Attribution;
use backoff::Backoff;
use dead_keys::DeadKeys;
use key_queues::KeyQueues;
use pending_acks::PendingAcks;
use permits::Permits;
use priority_slots::PrioritySlots;
use ready_queue::ReadyQueue;
use spilling::ParkingBudget;

pub use pending_acks::ACK_DELAY;
pub use permits::Reservation;

#[derive(Clone, Copy)]
pub struct Settings {
    pub capacity: Capacity,
    pub retries: Retries,
    pub on_outage: OnOutage,
    pub request_interval: Option<Duration>,
    /// The most that is read or recorded at once. The events in memory are limited to a fixed multiple of this.
    pub read_limit: BatchLimit,
    /// Whether unread events wait in the journal, where they take far less disk than parked ones.
    pub has_journal: bool,
}

pub const READ_LIMIT: BatchLimit = BatchLimit { events: 4096, bytes: 4 << 20 };

pub type RequestId = u64;

pub enum Command {
    Send(RequestId, Vec<Arc<Event>>),
    Load(DueQuery),
    Reserve(Reservation),
}

/// A failed attempt to deliver an event, for the caller to log.
pub struct FailedAttempt {
    pub event: Arc<Event>,
    pub attempts: u32,
    pub is_dead: bool,
    pub cause: String,
}

/// Each kind has its own ready queue and circuit breaker, so that keys that keep failing do not slow down other keys.
#[derive(Clone, Copy, PartialEq, Eq)]
enum TryKind {
    First,
    Retry,
}

struct Request {
    id: RequestId,
    kind: TryKind,
    is_probe: bool,
    /// Whether the request uses one of the `PrioritySlots`.
    is_priority: bool,
    /// The latest `KeyQueue::ready_at` of its keys.
    ready_at: Millis,
    keys: Vec<OrderKey>,
    event_count: usize,
    largest_bytes: usize,
    sent_at: Millis,
}

/// A read or a load that is under way.
#[derive(Clone, Copy)]
struct Fetch {
    shards: Shards,
    /// How many records had been stored when the fetch began. Its result may not reflect later ones.
    records_seen: u64,
}

pub struct Scheduler {
    settings: Settings,
    backoff: Backoff,
    queues: KeyQueues,
    pending_acks: PendingAcks,
    attribution: Attribution,
    priority: PrioritySlots,
    /// Set while the whole sink is down, if the source has a journal.
    parking_budget: Option<ParkingBudget>,
    dead_keys: DeadKeys,
    /// Set if the sink has a `rate`.
    permits: Option<Permits>,
    /// `SinkCheck::retried_at`, as of the last check.
    retried_at: Option<Millis>,
    /// Indexed by `TryKind`.
    ready: [ReadyQueue; 2],
    requests: HashMap<RequestId, Request>,
    last_request: RequestId,
    load_at: Millis,
    /// Until this time a small batch of new events is not sent, because more are about to be read.
    lingers_until: Option<Millis>,
    shards: Shards,
    /// The ids of new events that were dropped unsent because their shard was unassigned. See `take_dropped`.
    dropped: Vec<i64>,
    reading: Option<Fetch>,
    loading: Option<Fetch>,
    /// `false` once a check has found no parked key, and nothing can have been parked since it began.
    may_have_parked: bool,
    /// When parked events were last recorded, or shards were gained that may have some.
    last_parked_at: Millis,
    /// Makes first tries and retries take turns.
    sent_retry_last: bool,
    /// Whether the record in progress changes parked events, which may make some of them due.
    is_storing_parked: bool,
}

impl Scheduler {
    pub fn new(settings: Settings, seed: u64) -> Self {
        Self {
            settings,
            backoff: Backoff::new(&settings.retries, seed),
            queues: KeyQueues::new(settings.read_limit),
            pending_acks: PendingAcks::default(),
            attribution: Attribution::default(),
            priority: PrioritySlots::new(settings.capacity.concurrency),
            parking_budget: None,
            dead_keys: DeadKeys::default(),
            permits: settings.request_interval.map(Permits::new),
            retried_at: None,
            ready: Default::default(),
            requests: HashMap::default(),
            last_request: 0,
            load_at: Millis::MAX,
            lingers_until: None,
            shards: 0,
            dropped: Vec::new(),
            reading: None,
            loading: None,
            may_have_parked: true,
            last_parked_at: 0,
            sent_retry_last: false,
            is_storing_parked: false,
        }
    }

    pub fn next_command(&mut self, now: Millis) -> Option<Command> {
        if self.permits.as_mut().is_none_or(|permits| permits.has_valid(now))
            && let Some(command) = self.send(now)
        {
            if let Some(permits) = &mut self.permits {
                permits.take();
            }
            return Some(command);
        }
        self.reserve(now).or_else(|| self.load(now))
    }

    /// Returns the first time after `now` at which `next_command` may return a command.
    pub fn wake_at(&self, now: Millis) -> Option<Millis> {
        let probes = self.ready.iter().filter_map(ReadyQueue::next_probe);
        let others = [Some(self.load_at), self.lingers_until, self.permits.as_ref().and_then(Permits::next_at)];
        probes.chain(others.into_iter().flatten()).filter(|&time| now < time && time < Millis::MAX).min()
    }

    pub fn shards(&self) -> Shards {
        self.shards
    }

    /// Restricts reading and sending to `shards`. Requests that are already in flight continue.
    pub fn set_shards(&mut self, now: Millis, shards: Shards) {
        let before = std::mem::replace(&mut self.shards, shards);
        if shards & !before != 0 {
            self.load_at = 0;
            self.may_have_parked = true;
            self.last_parked_at = now;
            self.dead_keys.on_shards_gained();
        }
        if before & !shards != 0 {
            for key in self.queues.keys(|queue| queue.in_flight == 0) {
                self.drop_if_unassigned(key);
            }
            for ready in &mut self.ready {
                ready.keys.retain(|key| key.is_in(shards));
            }
            self.attribution.retain_shards(shards);
        }
    }

    /// Drops the key's queue if its shard is no longer assigned, and returns whether that is so. The unsent events
    /// remain in the database for the shard's next owner.
    fn drop_if_unassigned(&mut self, key: OrderKey) -> bool {
        let is_unassigned = !key.is_in(self.shards);
        if is_unassigned && let Some(queue) = self.queues.remove(key) {
            self.dropped.extend(queue.events.iter().map(|event| event.id));
        }
        is_unassigned
    }

    pub fn take_dropped(&mut self) -> Vec<i64> {
        std::mem::take(&mut self.dropped)
    }

    /// Returns the shards that have a request in flight or a result that is not yet recorded.
    pub fn busy_shards(&self) -> Shards {
        let in_flight = self.requests.values().flat_map(|request| &request.keys).fold(0, |all, key| all | key.shard());
        in_flight | self.unrecorded_shards()
    }

    pub fn unrecorded_shards(&self) -> Shards {
        self.pending_acks.shards()
    }

    /// Returns the shards for which a read or a load is in progress.
    pub fn fetching_shards(&self) -> Shards {
        self.reading.iter().chain(&self.loading).fold(0, |all, fetch| all | fetch.shards)
    }

    pub fn is_sending(&self) -> bool {
        !self.requests.is_empty()
    }

    /// Returns when the pending results should be recorded: at once if they fill a batch, or if no shard is assigned.
    pub fn record_at(&self) -> Option<Millis> {
        let is_urgent = self.shards == 0 || self.pending_acks.len() >= self.settings.read_limit.events;
        self.pending_acks.due().map(|due| if is_urgent { 0 } else { due })
    }

    /// Returns the results to write to the database. `on_recorded` must be called before the next call.
    pub fn take_record(&mut self) -> SinkOutcomes {
        let record = self.pending_acks.take();
        self.is_storing_parked = !record.deliveries.is_empty();
        self.may_have_parked |= self.is_storing_parked;
        record
    }

    pub fn on_recorded(&mut self, now: Millis) {
        self.pending_acks.confirm();
        if std::mem::take(&mut self.is_storing_parked) {
            self.load_at = self.load_at.min(now);
            self.last_parked_at = now;
        }
    }
}
