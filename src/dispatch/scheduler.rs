//! Decides what one sink is sent, and what is read and recorded for it. No I/O.
//!
//! Each key has at most one request in flight. A key's unfinished events are either all parked in
//! the database or none is, so their order holds whenever the process dies.

use std::collections::HashSet;
use std::sync::Arc;

use foldhash::HashMap;

use super::backoff::{Backoff, FIRST_TRIES_PER_FLOOR, millis};
use super::dead_keys::{self, DeadKeys};
use super::journal::Journal;
use super::outage::Outage;
use super::queue::Queue;
use super::reserve::Reserve;
use super::resets::{Blame, Resets, Unanswered};
use super::window::{Lane, Origin, Window};
use crate::capture::{Delivery, DeliveryState, DueQuery, Fresh, Millis, Parked, Reading, Record, Room, Tries};
use crate::config::{OnOutage, Retries};
use crate::event::{Event, OrderKey, Shards};
use crate::sink::{Capacity, Failure, FailureKind};

/// While reads find at least so many events each, commits that come this close together share one.
const BUSY_READ: usize = 3;
const READ_SPACING: Millis = 2;
/// How soon changes that others make to the parked events are noticed.
const LOAD_INTERVAL: Millis = 1000;
const NEVER: Millis = Millis::MAX;

#[derive(Clone, Copy)]
pub struct Settings {
    pub capacity: Capacity,
    pub retries: Retries,
    pub on_outage: OnOutage,
    pub poll: Millis,
    /// The most that is read or recorded at once. Memory holds a fixed multiple of it.
    pub chunk: Room,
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
pub struct Setback {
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
    /// The latest `Lane::ready_at` of its keys.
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
    journal: Journal,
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
        let Room { events, bytes } = settings.chunk;
        let window = Window::new([
            Room { events: 4 * events, bytes: 4 * bytes },
            Room { events: 2 * events, bytes: 2 * bytes },
            Room { events: events.div_ceil(2), bytes },
        ]);
        Self {
            settings,
            backoff: Backoff::new(&settings.retries, seed),
            window,
            journal: Journal::default(),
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
        probes.chain([self.journal.due(), Some(self.read_at), Some(self.load_at)]).flatten()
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
        in_flight | self.journal.shards() | self.fetching.filter(|_| !self.is_draining).unwrap_or(0)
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

    pub fn on_read(&mut self, now: Millis, fresh: Fresh) {
        self.fetching = None;
        self.read_at = self.read_at.min(if fresh.has_more { now } else { now + self.settings.poll });
        self.read_spacing = if fresh.events.len() + fresh.unwanted.len() >= BUSY_READ { READ_SPACING } else { 0 };
        if self.queues[Class::FirstTry as usize].keys.is_empty() {
            self.reserve.on_backlog_cleared();
        }
        for (id, key) in fresh.unwanted {
            if key.is_in(self.shards) { self.journal.pass(now, id, key) } else { self.dropped.push(id) }
        }
        for event in fresh.events {
            let key = event.key;
            let is_behind_parked = self.window.origin_of(key).is_some_and(|origin| origin != Origin::Fresh);
            if !key.is_in(self.shards) {
                self.dropped.push(event.id);
            } else if is_behind_parked || fresh.parked_keys.contains(&key) || self.journal.has_parked(key) {
                self.spill(now, key);
                self.outage.iter_mut().for_each(|outage| outage.note_parked(1));
                self.journal.park(now, Delivery::new(event.id, key, DeliveryState::Waiting));
            } else if self.window.push(event, Origin::Fresh, Tries::default(), self.settings.capacity.batch) {
                self.enqueue(now, key);
            }
        }
    }

    /// For a key that is not known to fail.
    fn enqueue(&mut self, now: Millis, key: OrderKey) {
        if let Some(lane) = self.window.lane(key) {
            lane.ready_at = now;
            self.queues[Class::FirstTry as usize].keys.push_back(key);
            self.reserve.on_ready(key);
        }
    }

    pub fn on_loaded(&mut self, now: Millis, parked: Parked) {
        self.fetching = None;
        self.load_at =
            self.load_at.min(parked.next_due.unwrap_or(NEVER).clamp(now + READ_SPACING, now + LOAD_INTERVAL));
        if let Some(stored) = parked.dead_keys {
            self.dead_keys.on_refreshed(stored, |key| self.journal.has_parked(key));
        }
        let (mut opened, mut put_off) = (HashSet::new(), HashSet::new());
        let shards = self.shards;
        for (event, tries) in parked.events.into_iter().filter(|(event, _)| event.key.is_in(shards)) {
            let key = event.key;
            if !opened.contains(&key) && (self.window.origin_of(key).is_some() || self.journal.has_advanced(key)) {
                continue;
            }
            if put_off.contains(&key) || self.may_become_superseded(&event) {
                put_off.insert(key);
                continue;
            }
            let (origin, class) =
                if tries.failures > 0 { (Origin::Retry, Class::Retry) } else { (Origin::Untried, Class::FirstTry) };
            // An event that keeps failing must end up alone, so that it takes no others with it.
            let batch =
                if tries.attempts > 0 { 1 } else { self.settings.capacity.batch.unbounded_shr(tries.failures).max(1) };
            if self.window.push(event, origin, tries, batch) {
                opened.insert(key);
                self.resets.on_loaded(key);
                self.queues[class as usize].keys.push_back(key);
            }
        }
        for delivery in parked.unsendable.into_iter().filter(|delivery| delivery.key.is_in(shards)) {
            self.resets.forget_event(delivery.key, delivery.event);
            self.journal.update(now, delivery);
        }
    }

    /// Whether it is a replay, and an event of another key that would supersede it is under way or unrecorded. That
    /// is a table-wide event for the replay of a row, and any row's for the replay of a table-wide event.
    fn may_become_superseded(&self, event: &Event) -> bool {
        let Some(table_key) = event.replay.and_then(|_| event.table_key()) else { return false };
        if event.key == table_key {
            self.window.has_later_row(event) || self.journal.has_superseded(table_key)
        } else {
            self.window.is_in_flight(table_key) || self.journal.has_advanced(table_key)
        }
    }

    pub fn on_recorded(&mut self, now: Millis) {
        self.journal.confirm();
        if self.is_storing_parked {
            self.load_at = self.load_at.min(now);
        }
    }

    pub fn on_sent(&mut self, now: Millis, ticket: Ticket, outcome: Result<(), &Failure>) -> Vec<Setback> {
        let Some(request) = self.requests.remove(&ticket) else { return Vec::new() };
        self.queues[request.class as usize].in_flight -= 1;
        self.reserve.in_flight -= usize::from(request.is_reserved);
        match outcome.map_err(|failure| failure.kind) {
            Ok(()) if request.is_reserved => {}
            Ok(()) => self.reserve.on_backlog_accepted(now),
            Err(FailureKind::Timeout) => self.reserve.on_timeout(now, request.sent_at, request.ready_at),
            Err(_) => self.reserve.on_other_failure(),
        }
        let is_down = self.settings.has_journal && outcome.is_err_and(|failure| failure.is_of_whole_sink);
        self.outage = is_down.then(|| self.outage.take().unwrap_or(Outage::starting(now)));
        let Err(failure) = outcome else {
            self.queues.iter_mut().for_each(Queue::recover);
            for suspect in self.resets.on_accepted(now, ticket, &request.keys, request.largest) {
                self.journal.update(now, Delivery { due: Some(now), ..suspect });
            }
            request.keys.into_iter().for_each(|key| self.accept(now, key));
            return Vec::new();
        };
        let blame = self.blame(now, ticket, &request, failure);
        if failure.kind == FailureKind::Hopeless || blame == Blame::Undecided {
            self.queues[request.class as usize].passed_over(now, request.is_probe);
        } else {
            self.note_failure(now, &request, failure);
        }
        let spends = blame == Blame::Event;
        if blame == Blame::Undecided || spends && request.size > 1 && failure.retry_after.is_none() {
            self.split(&request);
            return Vec::new();
        }
        let spends = spends && request.size == 1;
        request.keys.into_iter().filter_map(|key| self.fail(now, key, failure, spends)).collect()
    }

    fn blame(&mut self, now: Millis, ticket: Ticket, request: &Request, failure: &Failure) -> Blame {
        let first = self.window.lane(request.keys[0]).and_then(|lane| lane.events.front());
        match (failure.kind, first) {
            _ if self.settings.on_outage == OnOutage::Spend => Blame::Event,
            (FailureKind::Refused | FailureKind::Hopeless, _) => Blame::Event,
            (FailureKind::Reset | FailureKind::Timeout, Some(event)) => {
                let (sent_at, is_alone, is_timeout) =
                    (request.sent_at, request.size == 1, failure.kind == FailureKind::Timeout);
                self.resets.on_reset(now, Unanswered { ticket, sent_at, event, is_alone, is_timeout }, self.tickets)
            }
            (FailureKind::Outage | FailureKind::Reset | FailureKind::Timeout, _) => {
                self.resets.on_outage();
                Blame::Sink
            }
        }
    }

    /// Tells the breaker.
    fn note_failure(&mut self, now: Millis, request: &Request, failure: &Failure) {
        let trickles =
            request.class == Class::FirstTry && failure.kind == FailureKind::Refused && failure.retry_after.is_none();
        let queue = &mut self.queues[request.class as usize];
        let failed_probes = queue.failed(now, request.keys[0], request.is_probe, |failed| match trickles {
            true => self.backoff.before_first_try(),
            false => self.backoff.before_probe(failed, failure.retry_after),
        });
        // Each retry of a very large event reads it from the database again, which would slow the other sinks.
        if request.class == Class::Retry && failure.is_of_whole_sink && request.largest >= self.settings.chunk.bytes {
            queue.probe_from(now + self.backoff.before_probe(0, failure.retry_after));
        }
        let has_probed_enough = failed_probes.is_some_and(|failed| !trickles || failed % FIRST_TRIES_PER_FLOOR == 0);
        if has_probed_enough && request.class == Class::FirstTry && self.window.room(Origin::Fresh).is_none() {
            self.shed(now);
        }
    }

    fn accept(&mut self, now: Millis, key: OrderKey) {
        let has_more = self.window.finish(key, |event, origin, tries| {
            for supersession in self.dead_keys.supersessions(event).into_iter().flatten() {
                self.journal.supersede(key, supersession);
            }
            if origin == Origin::Fresh {
                self.journal.pass(now, event.id, key);
                // A snapshot goes on only as its rows are acknowledged.
                if event.is_of_snapshot() {
                    self.journal.store_by(key, now);
                }
            } else {
                self.journal.update(now, Delivery { tries, ..Delivery::new(event.id, key, DeliveryState::Accepted) });
            }
        });
        if has_more
            && !self.drop_if_foreign(key)
            && let Some(lane) = self.window.lane(key)
        {
            lane.batch_limit = (2 * lane.batch_limit).min(self.settings.capacity.batch);
            self.enqueue(now, key);
        }
    }

    /// Tries a request again at once, a batch in halves, at no cost to its events.
    fn split(&mut self, request: &Request) {
        for &key in request.keys.iter().rev() {
            if !self.drop_if_foreign(key)
                && let Some(lane) = self.window.lane(key)
            {
                (lane.in_flight, lane.batch_limit) = (0, (request.size / 2).max(1));
                self.queues[request.class as usize].keys.push_front(key);
            }
        }
    }

    /// Parks the key. Even past a dead event it goes on only once that death is recorded.
    fn fail(&mut self, now: Millis, key: OrderKey, failure: &Failure, spends: bool) -> Option<Setback> {
        let lane = self.window.remove(key)?;
        let event = lane.events.front()?.clone();
        let tries = Tries {
            attempts: lane.tries.attempts + u32::from(spends),
            failures: lane.tries.failures.saturating_add(1),
        };
        let is_dead =
            spends && (failure.kind == FailureKind::Hopeless || tries.attempts >= self.settings.retries.max_attempts);
        let is_reset = matches!(failure.kind, FailureKind::Reset | FailureKind::Timeout);
        // The resets that it took to blame the event do not lengthen its waits.
        let steps = if is_reset && spends { tries.attempts } else { tries.failures };
        let first = Delivery {
            tries,
            due: (!is_dead).then(|| now + self.backoff.after(steps, failure.retry_after)),
            error: Some(failure.cause.clone()),
            ..Delivery::new(event.id, key, if is_dead { DeliveryState::Dead } else { DeliveryState::Waiting })
        };
        if is_dead {
            self.dead_keys.on_death(key);
        }
        if is_dead || !key.is_in(self.shards) {
            self.resets.forget(key);
        } else if is_reset && !spends {
            self.resets.await_proof(now, &first);
        }
        if lane.origin == Origin::Fresh {
            self.park(now, &lane);
            self.journal.park(now, first);
        } else {
            self.journal.update(now, first);
        }
        Some(Setback { event, attempts: tries.attempts, is_dead, cause: failure.cause.clone() })
    }

    fn may_park(&self, now: Millis) -> bool {
        let Settings { retries, chunk, .. } = self.settings;
        self.outage.as_ref().is_none_or(|outage| outage.allows_parking(now, millis(retries.floor), 2 * chunk.events))
    }

    fn park(&mut self, now: Millis, lane: &Lane) {
        self.outage.iter_mut().for_each(|outage| outage.note_parked(lane.events.len()));
        for event in &lane.events {
            self.journal.park(now, Delivery::new(event.id, event.key, DeliveryState::Waiting));
        }
    }

    /// Moves a fresh lane to the database, and keeps in memory only what is in flight.
    fn spill(&mut self, now: Millis, key: OrderKey) {
        if self.window.origin_of(key) == Some(Origin::Fresh)
            && let Some(lane) = self.window.remove(key)
        {
            self.park(now, &lane);
            self.window.keep_in_flight(key, lane);
        }
    }

    /// When the sink could take more, and all that fills the window waits behind requests in flight.
    fn spill_if_stuck(&mut self, now: Millis) {
        if self.window.room(Origin::Fresh).is_none()
            && self.queues[Class::FirstTry as usize].keys.is_empty()
            && self.requests.len() < self.settings.capacity.concurrency
        {
            self.spill_all(now);
        }
    }

    /// Parks every event that is not, so that its capture can let go of it.
    pub fn spill_all(&mut self, now: Millis) {
        self.window.keys(|lane| lane.origin == Origin::Fresh).into_iter().for_each(|key| self.spill(now, key));
        self.drop_keys_without_lanes();
    }

    fn drop_keys_without_lanes(&mut self) {
        self.queues[Class::FirstTry as usize].keys.retain(|&key| self.window.origin_of(key).is_some());
    }

    /// Even the newest event of a full window has failed. The fault may lie with this run of events
    /// rather than the sink, so they make way for those behind them, at no cost in attempts.
    fn shed(&mut self, now: Millis) {
        if !self.may_park(now) {
            return;
        }
        let unsent = Failure::outage("not sent while the sink was failing everything");
        for key in self.window.keys(|lane| lane.origin == Origin::Fresh && lane.in_flight == 0) {
            self.fail(now, key, &unsent, false);
        }
        self.drop_keys_without_lanes();
    }

    fn send(&mut self, now: Millis) -> Option<Command> {
        let concurrency = self.settings.capacity.concurrency;
        if self.requests.len() >= concurrency {
            return None;
        }
        let turns =
            if self.sent_retry_last { [Class::FirstTry, Class::Retry] } else { [Class::Retry, Class::FirstTry] };
        let has_ordinary_slot = self.requests.len() + self.reserve.kept_free() < concurrency;
        let in_turn = turns.into_iter().filter(|_| has_ordinary_slot).find_map(|class| {
            let queue = &self.queues[class as usize];
            // Retries that hang until their timeout must leave room for the rest.
            let has_slot = class == Class::FirstTry || queue.in_flight < concurrency.div_ceil(2);
            if has_slot && queue.may_send(now) { self.request(now, class, None) } else { None }
        });
        in_turn.or_else(|| self.send_in_reserved_slot(now))
    }

    fn send_in_reserved_slot(&mut self, now: Millis) -> Option<Command> {
        let queue = &self.queues[Class::FirstTry as usize];
        if queue.keys.is_empty() || !self.reserve.has_slot(queue.is_probing()) {
            return None;
        }
        let backlog = self.requests.values().filter(|request| !request.is_reserved).map(|request| request.ready_at);
        self.request(now, Class::FirstTry, Some(self.reserve.admits_after(backlog.max().unwrap_or(0))))
    }

    /// Takes the newest key out of the queue, if it became ready after a time.
    fn pop_recent(&mut self, after: Millis) -> Option<OrderKey> {
        loop {
            let key = *self.reserve.recent.back()?;
            let lane = self.window.lane(key).filter(|lane| lane.in_flight == 0 && lane.ready_at > 0);
            if lane.as_ref().is_some_and(|lane| lane.ready_at <= after) {
                return None;
            }
            self.reserve.recent.pop_back();
            if lane.is_some() {
                self.queues[Class::FirstTry as usize].remove(key);
                return Some(key);
            }
        }
    }

    /// Takes what is ready, up to a batch, and never waits for more. With `ready_after` it uses a reserved slot.
    fn request(&mut self, now: Millis, class: Class, ready_after: Option<Millis>) -> Option<Command> {
        let is_reserved = ready_after.is_some();
        let is_probe = self.queues[class as usize].is_probing() && !is_reserved;
        let mut limit = if is_probe { 1 } else { self.settings.capacity.batch };
        let (mut events, mut keys, mut bytes, mut ready_at) = (Vec::new(), Vec::new(), 0, 0);
        while events.len() < limit
            && bytes < self.settings.chunk.bytes
            && let Some(key) = match ready_after {
                Some(time) => self.pop_recent(time),
                None => self.queues[class as usize].pop(),
            }
        {
            // A key stays in the queue when its lane is spilled.
            let Some(lane) = self.window.lane(key).filter(|lane| lane.in_flight == 0) else { continue };
            if lane.batch_limit <= events.len() {
                self.queues[class as usize].keys.push_front(key);
                break;
            }
            limit = limit.min(lane.batch_limit);
            ready_at = ready_at.max(lane.ready_at);
            for event in lane.events.iter().take(limit - events.len()) {
                events.push(event.clone());
                lane.in_flight += 1;
                bytes += event.size();
                if bytes >= self.settings.chunk.bytes {
                    break;
                }
            }
            keys.push(key);
        }
        if events.is_empty() {
            return None;
        }
        self.queues[class as usize].sent(is_probe);
        self.reserve.in_flight += usize::from(is_reserved);
        self.sent_retry_last = class == Class::Retry;
        self.tickets += 1;
        let largest = events.iter().map(|event| event.size()).max().unwrap_or(0);
        let request =
            Request { class, is_probe, is_reserved, ready_at, keys, size: events.len(), largest, sent_at: now };
        self.requests.insert(self.tickets, request);
        Some(Command::Send(self.tickets, events))
    }

    fn fetch(&mut self, now: Millis) -> Option<Command> {
        if self.fetching.is_some() || self.shards == 0 || self.journal.len() >= 4 * self.settings.chunk.events {
            return None;
        }
        let command = match self.fetched_parked_last {
            true => self.read(now).or_else(|| self.load(now)),
            false => self.load(now).or_else(|| self.read(now)),
        }?;
        self.fetching = Some(self.shards);
        self.fetched_parked_last = matches!(command, Command::Load(_));
        Some(command)
    }

    fn read(&mut self, now: Millis) -> Option<Command> {
        if now < self.read_at || !self.may_park(now) {
            return None;
        }
        self.spill_if_stuck(now);
        self.window.room(Origin::Fresh)?;
        self.journal.forget_stored();
        (self.read_at, self.last_read) = (NEVER, now);
        let (has_gained, dropped) = (std::mem::take(&mut self.has_gained), std::mem::take(&mut self.dropped));
        Some(Command::Read(Reading { room: self.settings.chunk, shards: self.shards, has_gained, dropped }))
    }

    fn load(&mut self, now: Millis) -> Option<Command> {
        let rooms = [Origin::Untried, Origin::Retry].map(|origin| self.window.room(origin));
        let bytes = rooms.iter().flatten().map(|room| room.bytes).min().filter(|_| now >= self.load_at)?;
        let [untried, retries] = rooms.map(|room| room.map_or(0, |room| room.events));
        self.journal.forget_stored();
        let mut except = self.window.keys(|lane| lane.origin != Origin::Fresh);
        except.extend(self.journal.advanced_keys());
        self.load_at = NEVER;
        let dead_keys = self.dead_keys.begin_refresh(now).then_some(dead_keys::MOST_KEYS);
        Some(Command::Load(DueQuery { now, untried, retries, bytes, shards: self.shards, except, dead_keys }))
    }

    pub fn record(&mut self, now: Millis) -> Option<Command> {
        let is_due = self.journal.due()? <= now || self.is_draining || self.journal.len() >= self.settings.chunk.events;
        if !is_due || self.journal.is_storing() {
            return None;
        }
        let record = self.journal.take();
        self.is_storing_parked = !record.deliveries.is_empty();
        Some(Command::Record(record))
    }
}
