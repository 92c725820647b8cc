//! Decides what one sink is sent, and what is read and recorded for it. No I/O.
//!
//! Each key has at most one request in flight. A key's unfinished events are either all parked in
//! the database or none is, so their order holds whenever the process dies.

mod fetching;
mod outcomes;
mod sending;
mod spilling;

use std::sync::Arc;

use foldhash::HashMap;

use super::backoff::Backoff;
use super::dead_keys::DeadKeys;
use super::outage::Outage;
use super::pending_acks::PendingAcks;
use super::queue::Queue;
use super::reserve::Reserve;
use super::resets::Resets;
use super::window::Window;
use crate::config::{OnOutage, Retries};
use crate::event::{Event, OrderKey, Shards};
use crate::sink::Capacity;
use crate::source::{BatchLimit, DueQuery, Millis, Reading, Record};

#[derive(Clone, Copy)]
pub struct Settings {
    pub capacity: Capacity,
    pub retries: Retries,
    pub on_outage: OnOutage,
    pub poll: Millis,
    /// The most that is read or recorded at once. Memory holds a fixed multiple of it.
    pub chunk: BatchLimit,
    /// As `Feed::has_journal`.
    pub has_journal: bool,
}

pub type Ticket = u64;

pub enum Command {
    Send(Ticket, Vec<Arc<Event>>),
    Read(Reading),
    Load(DueQuery),
    Record(Record),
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
    read_at: Millis,
    last_read: Millis,
    read_spacing: Millis,
    load_at: Millis,
    shards: Shards,
    /// Since the last read: whether shards were gained, and the events let go with lost ones.
    has_gained: bool,
    dropped: Vec<i64>,
    /// The shards of the read or load that is under way.
    fetching: Option<Shards>,
    /// Reads and loads take turns, as do the two classes.
    fetched_parked_last: bool,
    sent_retry_last: bool,
    /// The record being stored may make parked events due.
    is_storing_parked: bool,
    is_draining: bool,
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
            read_at: 0,
            last_read: 0,
            read_spacing: 0,
            load_at: 0,
            shards: 0,
            has_gained: false,
            dropped: Vec::new(),
            fetching: None,
            fetched_parked_last: false,
            sent_retry_last: false,
            is_storing_parked: false,
            is_draining: false,
        }
    }

    pub fn next(&mut self, now: Millis) -> Option<Command> {
        self.send(now).or_else(|| self.fetch(now)).or_else(|| self.record(now))
    }

    /// When it may have something to do.
    pub fn times(&self) -> impl Iterator<Item = Millis> {
        let probes = self.queues.iter().map(Queue::next_probe);
        probes.chain([self.pending_acks.due(), Some(self.read_at), Some(self.load_at)]).flatten()
    }

    /// From now on only these shards' events are read and sent. Requests in flight still count.
    pub fn serve(&mut self, shards: Shards) {
        let before = std::mem::replace(&mut self.shards, shards);
        if shards & !before != 0 {
            (self.has_gained, self.read_at, self.load_at) = (true, 0, 0);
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

    /// The shards of which something is in flight, unrecorded, or about to be handed to it.
    pub fn busy_shards(&self) -> Shards {
        let in_flight = self.requests.values().flat_map(|request| &request.keys).fold(0, |all, key| all | key.shard());
        in_flight | self.pending_acks.shards() | self.fetching.filter(|_| !self.is_draining).unwrap_or(0)
    }

    pub fn is_sending(&self) -> bool {
        !self.requests.is_empty()
    }

    /// It will never serve a shard again, so what it has to record does not wait for company.
    pub fn drain(&mut self) {
        self.is_draining = true;
        self.serve(0);
    }

    /// Whether `on_commit` would change anything.
    pub fn awaits_commit(&self) -> bool {
        self.read_at > self.last_read + self.read_spacing
    }

    pub fn on_commit(&mut self) {
        self.read_at = self.read_at.min(self.last_read + self.read_spacing);
    }

    pub fn on_recorded(&mut self, now: Millis) {
        self.pending_acks.confirm();
        if self.is_storing_parked {
            self.load_at = self.load_at.min(now);
        }
    }

    pub fn record(&mut self, now: Millis) -> Option<Command> {
        let is_due = self.pending_acks.due()? <= now
            || self.is_draining
            || self.pending_acks.len() >= self.settings.chunk.events;
        if !is_due || self.pending_acks.is_storing() {
            return None;
        }
        let record = self.pending_acks.take();
        self.is_storing_parked = !record.deliveries.is_empty();
        Some(Command::Record(record))
    }
}
