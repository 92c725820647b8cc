//! Chooses the keys that get a sink's free request slots, and assembles their requests.

use super::{Class, Command, Request, Scheduler};
use crate::event::OrderKey;
use crate::store::Millis;

impl Scheduler {
    /// Queues a key that has just become ready, and is not known to fail.
    pub(super) fn enqueue(&mut self, key: OrderKey) {
        self.queues[Class::FirstTry as usize].keys.push_back(key);
        self.reserve.on_ready(key);
    }

    pub(super) fn send(&mut self, now: Millis) -> Option<Command> {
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
        let mut events = Vec::new();
        let mut keys = Vec::new();
        let mut bytes = 0;
        let mut ready_at = 0;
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
}
