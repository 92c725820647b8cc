//! The keys that are ready to send, and the circuit breaker that controls when they may be sent.
//!
//! The breaker is closed (keys are sent freely) until many keys fail in a row. While it is open, only probes are sent:
//! one event at a time, with a delay between them. It closes as soon as the sink accepts a request.

use std::collections::{HashSet, VecDeque};

use crate::event::OrderKey;
use crate::store::Millis;

/// The breaker opens when this many different keys fail in a row, which points to the sink rather than to bad events.
pub const FAILURES_BEFORE_PROBING: usize = 16;

#[derive(Default)]
pub struct ReadyQueue {
    pub keys: VecDeque<OrderKey>,
    pub in_flight: usize,
    failed_in_a_row: HashSet<OrderKey>,
    open_breaker: Option<OpenBreaker>,
}

struct OpenBreaker {
    /// `None` while a probe is in flight.
    next_probe: Option<Millis>,
    failed_probes: u32,
}

impl ReadyQueue {
    pub fn is_probing(&self) -> bool {
        self.open_breaker.is_some()
    }

    pub fn next_probe(&self) -> Option<Millis> {
        self.open_breaker.as_ref()?.next_probe
    }

    pub fn may_send(&self, now: Millis) -> bool {
        !self.is_probing() || self.next_probe().is_some_and(|at| at <= now)
    }

    /// Returns the oldest key or, for a probe, the newest, which is the least likely to fail like the earlier ones.
    pub fn pop(&mut self) -> Option<OrderKey> {
        if self.is_probing() { self.keys.pop_back() } else { self.keys.pop_front() }
    }

    pub fn remove(&mut self, key: OrderKey) {
        if let Some(index) = self.keys.iter().rposition(|queued| *queued == key) {
            self.keys.remove(index);
        }
    }

    pub fn on_sent(&mut self, is_probe: bool) {
        self.in_flight += 1;
        if let Some(breaker) = self.open_breaker.as_mut().filter(|_| is_probe) {
            breaker.next_probe = None;
        }
    }

    /// Call this when the sink has accepted a request, from this queue or the other.
    pub fn close_breaker(&mut self) {
        self.failed_in_a_row.clear();
        if self.open_breaker.take().is_some() {
            // The keys at the front may be what opened the breaker, so the newer ones go first.
            self.keys.make_contiguous().reverse();
        }
    }

    /// Opens the breaker without waiting for more keys to fail. `time` is that of the first probe.
    pub fn open_breaker(&mut self, time: Millis) {
        self.open_breaker.get_or_insert(OpenBreaker { next_probe: Some(time), failed_probes: 0 });
    }

    /// Ends the delay before the next probe, unless one is in flight.
    pub fn probe_now(&mut self, now: Millis) {
        if let Some(OpenBreaker { next_probe: Some(time), failed_probes }) = &mut self.open_breaker {
            (*time, *failed_probes) = (now, 0);
        }
    }

    /// Handles a failure that says nothing about the sink's health. If a probe failed, the next may be sent at once.
    pub fn on_inconclusive(&mut self, now: Millis, was_probe: bool) {
        if let Some(breaker) = self.open_breaker.as_mut().filter(|_| was_probe) {
            breaker.next_probe = Some(now);
        }
    }

    /// Counts a failure, which may open the breaker. `delay` maps the number of failed probes to the wait before the
    /// next one. Returns that number if the request was a probe.
    pub fn on_failure(
        &mut self,
        now: Millis,
        key: OrderKey,
        was_probe: bool,
        delay: impl FnOnce(u32) -> Millis,
    ) -> Option<u32> {
        let failed = match &self.open_breaker {
            Some(breaker) if was_probe => breaker.failed_probes.saturating_add(1),
            None if self.failed_in_a_row.insert(key) && self.failed_in_a_row.len() >= FAILURES_BEFORE_PROBING => 0,
            _ => return None,
        };
        self.open_breaker = Some(OpenBreaker { next_probe: Some(now + delay(failed)), failed_probes: failed });
        (failed > 0).then_some(failed)
    }
}
