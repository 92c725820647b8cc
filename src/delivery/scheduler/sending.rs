//! Chooses which ready keys to send while the sink has free slots for concurrent requests, and builds the requests.

use super::key_queues::Origin;
use super::{Command, Request, Scheduler, TryKind};
use crate::event::OrderKey;
use crate::store::Millis;

/// How long a small batch waits for further reads of a backlog.
const MAX_LINGER: Millis = 120;
/// A batch of this many events is sent without lingering.
const SMALL_BATCH: usize = 128;

impl Scheduler {
    /// Call this after a read. While the source `has_more`, a sink that wants few of its events lingers: it collects
    /// those of several reads, so that a hundred such sinks do not each make a request for every read.
    /// Returns whether the sink has been lingering.
    pub fn linger_while(&mut self, now: Millis, has_more: bool) -> bool {
        let earlier = self.lingers_until;
        self.lingers_until = has_more.then(|| earlier.unwrap_or(now + MAX_LINGER));
        earlier.is_some()
    }

    fn is_lingering(&self, now: Millis) -> bool {
        self.lingers_until.is_some_and(|time| now < time)
            && (1..self.settings.capacity.batch.min(SMALL_BATCH)).contains(&self.queues.len(Origin::Fresh))
            && self.queues.free_capacity(Origin::Fresh).is_some()
    }

    /// Adds a key that has just become ready, and whose first event has not failed, to the ready queue.
    pub(super) fn enqueue(&mut self, key: OrderKey) {
        self.ready[TryKind::First as usize].keys.push_back(key);
        self.priority.on_ready(key);
    }

    pub(super) fn send(&mut self, now: Millis) -> Option<Command> {
        let concurrency = self.settings.capacity.concurrency;
        if self.requests.len() >= concurrency || self.is_lingering(now) {
            return None;
        }
        let turns =
            if self.sent_retry_last { [TryKind::First, TryKind::Retry] } else { [TryKind::Retry, TryKind::First] };
        let has_ordinary_slot = self.requests.len() + self.priority.kept_free() < concurrency;
        let in_turn = turns.into_iter().filter(|_| has_ordinary_slot).find_map(|kind| {
            let ready = &self.ready[kind as usize];
            // Retries may hang until their timeout, so they get at most half of the slots.
            let has_slot = kind == TryKind::First || ready.in_flight < concurrency.div_ceil(2);
            if has_slot && ready.may_send(now) { self.build_request(now, kind, None) } else { None }
        });
        in_turn.or_else(|| self.send_in_priority_slot(now))
    }

    fn send_in_priority_slot(&mut self, now: Millis) -> Option<Command> {
        let ready = &self.ready[TryKind::First as usize];
        if ready.keys.is_empty() || !self.priority.has_slot(ready.is_probing()) {
            return None;
        }
        let backlog = self.requests.values().filter(|request| !request.is_priority).map(|request| request.ready_at);
        self.build_request(now, TryKind::First, Some(self.priority.admits_after(backlog.max().unwrap_or(0))))
    }

    /// Removes and returns the newest ready key, if it became ready later than `after`.
    fn pop_recent(&mut self, after: Millis) -> Option<OrderKey> {
        loop {
            let key = *self.priority.recent.back()?;
            let queue = self.queues.get_mut(key).filter(|queue| queue.in_flight == 0 && queue.ready_at > 0);
            if queue.as_ref().is_some_and(|queue| queue.ready_at <= after) {
                return None;
            }
            self.priority.recent.pop_back();
            if queue.is_some() {
                self.ready[TryKind::First as usize].remove(key);
                return Some(key);
            }
        }
    }

    /// Builds a request of up to one batch, without waiting for more events. With `ready_after` it uses a priority
    /// slot, and includes only keys that became ready after that time.
    fn build_request(&mut self, now: Millis, kind: TryKind, ready_after: Option<Millis>) -> Option<Command> {
        let is_priority = ready_after.is_some();
        let is_probe = self.ready[kind as usize].is_probing() && !is_priority;
        let mut limit = if is_probe { 1 } else { self.settings.capacity.batch };
        let mut events = Vec::new();
        let mut keys = Vec::new();
        let mut bytes = 0;
        let mut ready_at = 0;
        while events.len() < limit
            && bytes < self.settings.read_limit.bytes
            && let Some(key) = match ready_after {
                Some(time) => self.pop_recent(time),
                None => self.ready[kind as usize].pop(),
            }
        {
            // A key can remain in the ready queue after its events were spilled.
            let Some(queue) = self.queues.get_mut(key).filter(|queue| queue.in_flight == 0) else { continue };
            if queue.max_batch <= events.len() {
                self.ready[kind as usize].keys.push_front(key);
                break;
            }
            limit = limit.min(queue.max_batch);
            ready_at = ready_at.max(queue.ready_at);
            let room = if self.settings.capacity.is_one_per_key { 1 } else { limit - events.len() };
            for event in queue.events.iter().take(room) {
                events.push(event.clone());
                queue.in_flight += 1;
                bytes += event.size();
                if bytes >= self.settings.read_limit.bytes {
                    break;
                }
            }
            keys.push(key);
        }
        if events.is_empty() {
            return None;
        }
        self.ready[kind as usize].on_sent(is_probe);
        self.priority.in_flight += usize::from(is_priority);
        self.sent_retry_last = kind == TryKind::Retry;
        self.lingers_until = None;
        self.last_request += 1;
        let largest_bytes = events.iter().map(|event| event.size()).max().unwrap_or(0);
        let id = self.last_request;
        let event_count = events.len();
        let request =
            Request { id, kind, is_probe, is_priority, ready_at, keys, event_count, largest_bytes, sent_at: now };
        self.requests.insert(id, request);
        Some(Command::Send(id, events))
    }
}
