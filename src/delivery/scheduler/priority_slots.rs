//! Saves a fraction of a sink's concurrent requests (slots) for new events, so that they still get through while the
//! requests for a backlog of older events hang.
//!
//! The saved slots are called priority slots. A request that hangs occupies its slot until it times out, and there is no
//! way to predict which ones will. So each accepted backlog request lends one priority slot to the backlog, and a
//! timeout takes them all back. The rest serve only keys that became ready after those that may be hanging.

use std::collections::VecDeque;

use crate::event::OrderKey;
use crate::store::Millis;

const SLOTS_PER_PRIORITY_SLOT: usize = 8;
/// Keys that become ready this close together are assumed to hang for the same reason.
const BURST: Millis = 100;
/// After a timeout, the backlog gets no priority slot for this many times the duration of the timeout.
const COOLDOWN_FACTOR: Millis = 3;
/// Only this many of the newest keys are candidates for a priority slot.
const MAX_RECENT_KEYS: usize = 1024;

#[derive(Default)]
pub struct PrioritySlots {
    size: usize,
    /// How many priority slots the backlog may use.
    backlog_quota: usize,
    cooldown_until: Millis,
    pub in_flight: usize,
    /// The keys that became ready most recently, newest at the back. Some may have been sent since.
    pub recent: VecDeque<OrderKey>,
    /// The latest `ready_at` of any request that has timed out.
    timed_out_ready_at: Millis,
    is_last_failure_a_timeout: bool,
}

impl PrioritySlots {
    pub fn new(concurrency: usize) -> Self {
        Self { size: concurrency / SLOTS_PER_PRIORITY_SLOT, ..Self::default() }
    }

    /// Returns how many idle slots the backlog must leave free.
    pub fn kept_free(&self) -> usize {
        (self.size - self.backlog_quota).saturating_sub(self.in_flight)
    }

    /// Returns whether a priority slot may be used. A circuit breaker that is open because of timeouts does not prevent
    /// that, since its probe may hang too.
    pub fn has_slot(&self, is_probing: bool) -> bool {
        self.in_flight < self.size && (!is_probing || self.is_last_failure_a_timeout)
    }

    /// Returns the time after which a key must have become ready to get a priority slot. `backlog` is the latest
    /// `ready_at` of the requests in ordinary slots.
    pub fn admits_after(&self, backlog: Millis) -> Millis {
        backlog.max(self.timed_out_ready_at) + BURST
    }

    pub fn on_ready(&mut self, key: OrderKey) {
        if self.recent.len() == MAX_RECENT_KEYS {
            self.recent.pop_front();
        }
        self.recent.push_back(key);
    }

    pub fn on_backlog_cleared(&mut self) {
        self.backlog_quota = 0;
    }

    pub fn on_backlog_accepted(&mut self, now: Millis) {
        if now >= self.cooldown_until {
            self.backlog_quota = self.size.min(self.backlog_quota + 1);
        }
    }

    pub fn on_timeout(&mut self, now: Millis, sent_at: Millis, ready_at: Millis) {
        self.backlog_quota = 0;
        self.cooldown_until = now + COOLDOWN_FACTOR * (now - sent_at);
        self.timed_out_ready_at = self.timed_out_ready_at.max(ready_at);
        self.is_last_failure_a_timeout = true;
    }

    pub fn on_other_failure(&mut self) {
        self.is_last_failure_a_timeout = false;
    }
}
