//! Decides what one sink is sent, and what is read and recorded for it. No I/O.
//!
//! Each key has at most one request in flight. A key's unfinished events are either all parked in
//! the database or none is, so their order holds whenever the process dies.

mod backoff;
mod dead_keys;
mod fetching;
mod outage;
mod outcomes;
mod pending_acks;
pub mod queue;
mod reserve;
mod resets;
mod sending;
mod spilling;
mod window;

use std::sync::Arc;

use foldhash::HashMap;

use crate::config::{OnOutage, Retries};
use crate::event::{Event, OrderKey, Shards};
use crate::sink::Capacity;
use crate::store::{BatchLimit, DueQuery, Millis, Record};
use backoff::Backoff;
use dead_keys::DeadKeys;
use outage::Outage;
use pending_acks::PendingAcks;
use queue::Queue;
use reserve::Reserve;
use resets::Resets;
use window::Window;

pub use pending_acks::ACKNOWLEDGE_AFTER;

#[derive(Clone, Copy)]
pub struct Settings {
    pub capacity: Capacity,
    pub retries: Retries,
    pub on_outage: OnOutage,
    /// The most that is read or recorded at once. Memory holds a fixed multiple of it.
    pub chunk: BatchLimit,
    /// Whether unread events wait in the journal, where they take far less disk than parked ones.
    pub has_journal: bool,
}

pub const CHUNK: BatchLimit = BatchLimit { events: 4096, bytes: 4 << 20 };

/// Identifies a request.
pub type Ticket = u64;

pub enum Command {
    Send(Ticket, Vec<Arc<Event>>),
    Load(DueQuery),
}

/// An event that failed, for the log.
pub struct FailedAttempt {
    pub event: Arc<Event>,
    pub attempts: u32,
    pub is_dead: bool,
    pub cause: String,
}

/// Each has its own breaker, so that keys which keep failing do not slow the first tries of others.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Class {
    FirstTry,
    Retry,
}

struct Request {
    class: Class,
    is_probe: bool,
    is_reserved: bool,
    /// The latest `KeyQueue::ready_at` of its keys.
    ready_at: Millis,
    keys: Vec<OrderKey>,
    size: usize,
    /// The size of its largest event.
    largest: usize,
    sent_at: Millis,
}

/// A read or a load that is under way.
#[derive(Clone, Copy)]
struct Fetch {
    shards: Shards,
    /// How many records were stored when it began. It may not see later ones.
    records_seen: u64,
}

pub struct Scheduler {
    settings: Settings,
    backoff: Backoff,
    window: Window,
    pending_acks: PendingAcks,
    resets: Resets,
    reserve: Reserve,
    /// Only where the feed has a journal.
    outage: Option<Outage>,
    dead_keys: DeadKeys,
    queues: [Queue; 2],
    requests: HashMap<Ticket, Request>,
    tickets: Ticket,
    load_at: Millis,
    shards: Shards,
    /// New events that were let go unsent with their shards, and that the caller has not taken yet.
    dropped: Vec<i64>,
    reading: Option<Fetch>,
    loading: Option<Fetch>,
    /// `false` once a check has found no parked key, and nothing can have been parked since it began.
    may_have_parked: bool,
    /// When it last stored a delivery row, or gained shards that may have some.
    last_parked_at: Millis,
    /// The two classes take turns.
    sent_retry_last: bool,
    /// The record being stored may make parked events due.
    is_storing_parked: bool,
}

impl Scheduler {
    pub fn new(settings: Settings, seed: u64) -> Self {
        let BatchLimit { events, bytes } = settings.chunk;
        let window = Window::new([
            BatchLimit { events: 4 * events, bytes: 4 * bytes },
            BatchLimit { events: 2 * events, bytes: 2 * bytes },
            BatchLimit { events: events.div_ceil(2), bytes },
        ]);
        Self {
            settings,
            backoff: Backoff::new(&settings.retries, seed),
            window,
            pending_acks: PendingAcks::default(),
            resets: Resets::default(),
            reserve: Reserve::new(settings.capacity.concurrency),
            outage: None,
            dead_keys: DeadKeys::default(),
            queues: Default::default(),
            requests: HashMap::default(),
            tickets: 0,
            load_at: Millis::MAX,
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

    pub fn next(&mut self, now: Millis) -> Option<Command> {
        self.send(now).or_else(|| self.load(now))
    }

    /// The next time after `now` at which `next` may have a command.
    pub fn wake_at(&self, now: Millis) -> Option<Millis> {
        let probes = self.queues.iter().filter_map(Queue::next_probe);
        probes.chain([self.load_at]).filter(|&time| now < time && time < Millis::MAX).min()
    }

    pub fn shards(&self) -> Shards {
        self.shards
    }

    /// From now on only these shards' events are read and sent. Requests in flight go on.
    pub fn serve(&mut self, now: Millis, shards: Shards) {
        let before = std::mem::replace(&mut self.shards, shards);
        if shards & !before != 0 {
            self.load_at = 0;
            self.may_have_parked = true;
            self.last_parked_at = now;
            self.dead_keys.on_shards_gained();
        }
        if before & !shards != 0 {
            self.window.keys(|lane| lane.in_flight == 0).into_iter().for_each(|key| _ = self.drop_if_foreign(key));
            self.queues.iter_mut().for_each(|queue| queue.keys.retain(|key| key.is_in(shards)));
            self.resets.keep_only(shards);
        }
    }

    /// Says whether the key's shard is no longer served. Its unsent events stay pending for the next holder.
    fn drop_if_foreign(&mut self, key: OrderKey) -> bool {
        let is_foreign = !key.is_in(self.shards);
        if is_foreign && let Some(lane) = self.window.remove(key) {
            self.dropped.extend(lane.events.iter().map(|event| event.id));
        }
        is_foreign
    }

    pub fn take_dropped(&mut self) -> Vec<i64> {
        std::mem::take(&mut self.dropped)
    }

    /// The shards of which something is in flight or unrecorded.
    pub fn busy_shards(&self) -> Shards {
        let in_flight = self.requests.values().flat_map(|request| &request.keys).fold(0, |all, key| all | key.shard());
        in_flight | self.unrecorded_shards()
    }

    pub fn unrecorded_shards(&self) -> Shards {
        self.pending_acks.shards()
    }

    /// The shards of which a read or a load may be about to give events.
    pub fn fetched_shards(&self) -> Shards {
        self.reading.iter().chain(&self.loading).fold(0, |all, fetch| all | fetch.shards)
    }

    pub fn is_sending(&self) -> bool {
        !self.requests.is_empty()
    }

    /// When its pending acknowledgements should be recorded. With no shard to serve, they wait for no others.
    pub fn record_at(&self) -> Option<Millis> {
        let is_urgent = self.shards == 0 || self.pending_acks.len() >= self.settings.chunk.events;
        self.pending_acks.due().map(|due| if is_urgent { 0 } else { due })
    }

    /// `on_recorded` must follow before the next call.
    pub fn take_record(&mut self) -> Record {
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
