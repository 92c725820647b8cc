//! Keys that are ready to send, behind a breaker that turns a flood of failures into probes.

use std::collections::{HashSet, VecDeque};

use crate::event::OrderKey;
use crate::store::Millis;

/// Failures of so many keys in a row mean that the sink is at fault, not a few bad events.
pub const FAILURES_BEFORE_PROBING: usize = 16;

#[derive(Default)]
pub struct Queue {
    pub keys: VecDeque<OrderKey>,
    pub in_flight: usize,
    failed_in_a_row: HashSet<OrderKey>,
    probing: Option<Probing>,
}

struct Probing {
    /// `None` while a probe is out.
    next: Option<Millis>,
    failed: u32,
}

impl Queue {
    pub fn is_probing(&self) -> bool {
        self.probing.is_some()
    }

    pub fn next_probe(&self) -> Option<Millis> {
        self.probing.as_ref()?.next
    }

    pub fn may_send(&self, now: Millis) -> bool {
        !self.is_probing() || self.next_probe().is_some_and(|at| at <= now)
    }

    /// A probe takes the newest key, which is the least likely to share a fault with those that failed.
    pub fn pop(&mut self) -> Option<OrderKey> {
        if self.is_probing() { self.keys.pop_back() } else { self.keys.pop_front() }
    }

    /// Takes out a key that is sent out of turn.
    pub fn remove(&mut self, key: OrderKey) {
        if let Some(place) = self.keys.iter().rposition(|queued| *queued == key) {
            self.keys.remove(place);
        }
    }

    pub fn sent(&mut self, is_probe: bool) {
        self.in_flight += 1;
        if let Some(probing) = self.probing.as_mut().filter(|_| is_probe) {
            probing.next = None;
        }
    }

    /// The sink has accepted something, from this queue or another.
    pub fn recover(&mut self) {
        self.failed_in_a_row.clear();
        if self.probing.take().is_some() {
            // What failed was at the front, and what came after it has waited for no fault of its own.
            self.keys.make_contiguous().reverse();
        }
    }

    /// Opens the breaker without waiting for more keys to fail.
    pub fn probe_from(&mut self, time: Millis) {
        self.probing.get_or_insert(Probing { next: Some(time), failed: 0 });
    }

    /// A request has ended in a way that says nothing of the sink.
    pub fn passed_over(&mut self, now: Millis, was_probe: bool) {
        if let Some(probing) = self.probing.as_mut().filter(|_| was_probe) {
            probing.next = Some(now);
        }
    }

    /// `gap` gives the time to the next probe, from how many have failed. Gives that number if the
    /// request was one of them.
    pub fn failed(
        &mut self,
        now: Millis,
        key: OrderKey,
        was_probe: bool,
        gap: impl FnOnce(u32) -> Millis,
    ) -> Option<u32> {
        let failed = match &self.probing {
            Some(probing) if was_probe => probing.failed.saturating_add(1),
            None if self.failed_in_a_row.insert(key) && self.failed_in_a_row.len() >= FAILURES_BEFORE_PROBING => 0,
            _ => return None,
        };
        self.probing = Some(Probing { next: Some(now + gap(failed)), failed });
        (failed > 0).then_some(failed)
    }
}
