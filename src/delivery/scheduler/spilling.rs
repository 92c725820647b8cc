//! Spills events: parks ones that are in memory, to free memory for others or to let the log capture advance.

use std::sync::Arc;

use super::key_queues::Origin;
use super::{Scheduler, TryKind};
use crate::delivery::clock::millis;
use crate::event::{Event, OrderKey};
use crate::sink::Failure;
use crate::store::{Delivery, DeliveryState, Millis};

/// Limits how many events are parked while the whole sink is down. Parking gets a sink past a run of failing events,
/// but a parked event takes far more disk than one left in the log's journal. So the budget grows by only one step each
/// time that the downtime doubles.
pub struct ParkingBudget {
    pub down_since: Millis,
    pub parked: usize,
}

impl Scheduler {
    pub(super) fn may_park(&self, now: Millis) -> bool {
        let Some(budget) = &self.parking_budget else { return true };
        let doublings = (1 + (now - budget.down_since).max(0) / millis(self.settings.retries.floor).max(1)).ilog2();
        budget.parked < 2 * self.settings.read_limit.events * (1 + doublings as usize)
    }

    pub(super) fn park<'a>(&mut self, now: Millis, events: impl IntoIterator<Item = &'a Arc<Event>>) {
        for event in events {
            if let Some(budget) = &mut self.parking_budget {
                budget.parked += 1;
            }
            self.pending_acks.park(now, Delivery::new(event.id, event.key, DeliveryState::Waiting));
        }
    }

    /// Parks the key's queue if it is not parked yet, and keeps only its events in flight in memory.
    pub(super) fn spill(&mut self, now: Millis, key: OrderKey) {
        if self.queues.origin_of(key) == Some(Origin::Fresh)
            && let Some(queue) = self.queues.remove(key)
        {
            self.park(now, &queue.events);
            self.queues.keep_in_flight(key, queue);
        }
    }

    /// Spills if memory is full and the sink has free slots, but every event waits behind its key's request in flight.
    pub(super) fn spill_if_stuck(&mut self, now: Millis) {
        if self.queues.free_capacity(Origin::Fresh).is_none()
            && self.ready[TryKind::First as usize].keys.is_empty()
            && self.requests.len() < self.settings.capacity.concurrency
        {
            self.spill_all(now);
        }
    }

    /// Parks all events that are not parked yet, so that their source no longer has to buffer them.
    pub fn spill_all(&mut self, now: Millis) {
        for key in self.queues.keys(|queue| queue.origin == Origin::Fresh) {
            self.spill(now, key);
        }
        self.prune_ready_keys();
    }

    fn prune_ready_keys(&mut self) {
        self.ready[TryKind::First as usize].keys.retain(|&key| self.queues.origin_of(key).is_some());
    }

    /// Parks the unsent new events as failed, without counting an attempt. Used when memory is full and even the newest
    /// event has failed: these events may be at fault rather than the sink, and the unread ones may succeed.
    pub(super) fn park_unsent(&mut self, now: Millis) {
        if !self.may_park(now) {
            return;
        }
        let unsent = Failure::unavailable("postponed because all requests to the sink were failing");
        for key in self.queues.keys(|queue| queue.origin == Origin::Fresh && queue.in_flight == 0) {
            self.fail(now, key, &unsent, false);
        }
        self.prune_ready_keys();
    }
}
