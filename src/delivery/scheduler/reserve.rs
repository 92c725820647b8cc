//! Keeps some of a sink's request slots for new events while a backlog hangs. No I/O.
//!
//! Only a try shows that a key hangs, and that try takes a slot until its timeout. So a backlog gets the reserved slots
//! one by one as its requests are accepted, and loses them all with a timeout. Otherwise they are for the keys that
//! became ready after those that hang.

use std::collections::VecDeque;

use crate::event::OrderKey;
use crate::store::Millis;

/// One slot in this many is reserved.
const SHARE: usize = 8;
/// Keys that become ready this close together are taken to share a fault.
const BURST: Millis = 100;
/// After a timeout, no slot is lent for this many times its length.
const TIMEOUTS_REMEMBERED: Millis = 3;
/// Older keys wait for their turn in the backlog.
const MOST_RECENT_KEYS: usize = 1024;

#[derive(Default)]
pub struct Reserve {
    size: usize,
    /// How many of the slots the backlog may use.
    lent: usize,
    lends_from: Millis,
    /// The requests that use a reserved slot.
    pub in_flight: usize,
    /// The keys that became ready last, newest at the back. Some have been sent since.
    pub recent: VecDeque<OrderKey>,
    /// When the newest key that has timed out became ready.
    timed_out: Millis,
    is_last_failure_a_timeout: bool,
}

impl Reserve {
    pub fn new(concurrency: usize) -> Self {
        Self { size: concurrency / SHARE, ..Self::default() }
    }

    /// How many slots the backlog has to leave alone, beside those in use.
    pub fn kept_free(&self) -> usize {
        (self.size - self.lent).saturating_sub(self.in_flight)
    }

    /// A breaker that timeouts have opened holds up no new key, since its probe may hang as well.
    pub fn has_slot(&self, is_probing: bool) -> bool {
        self.in_flight < self.size && (!is_probing || self.is_last_failure_a_timeout)
    }

    /// The time after which a key must have become ready, given that of the backlog's newest key in flight.
    pub fn admits_after(&self, backlog: Millis) -> Millis {
        backlog.max(self.timed_out) + BURST
    }

    pub fn on_ready(&mut self, key: OrderKey) {
        if self.recent.len() == MOST_RECENT_KEYS {
            self.recent.pop_front();
        }
        self.recent.push_back(key);
    }

    pub fn on_backlog_cleared(&mut self) {
        self.lent = 0;
    }

    pub fn on_backlog_accepted(&mut self, now: Millis) {
        if now >= self.lends_from {
            self.lent = self.size.min(self.lent + 1);
        }
    }

    pub fn on_timeout(&mut self, now: Millis, sent_at: Millis, ready_at: Millis) {
        (self.lent, self.lends_from) = (0, now + TIMEOUTS_REMEMBERED * (now - sent_at));
        (self.timed_out, self.is_last_failure_a_timeout) = (self.timed_out.max(ready_at), true);
    }

    pub fn on_other_failure(&mut self) {
        self.is_last_failure_a_timeout = false;
    }
}
