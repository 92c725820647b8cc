//! Parks events that are in memory, to make room for others or to let their capture advance.

use super::window::{KeyQueue, Origin};
use super::{Class, Scheduler, Settings};
use crate::delivery::clock::millis;
use crate::event::OrderKey;
use crate::sink::Failure;
use crate::store::{Delivery, DeliveryState, Millis};

impl Scheduler {
    pub(super) fn may_park(&self, now: Millis) -> bool {
        let Settings { retries, chunk, .. } = self.settings;
        self.outage.as_ref().is_none_or(|outage| outage.allows_parking(now, millis(retries.floor), 2 * chunk.events))
    }

    pub(super) fn park(&mut self, now: Millis, lane: &KeyQueue) {
        self.outage.iter_mut().for_each(|outage| outage.note_parked(lane.events.len()));
        for event in &lane.events {
            self.pending_acks.park(now, Delivery::new(event.id, event.key, DeliveryState::Waiting));
        }
    }

    /// Moves a fresh lane to the database, and keeps in memory only what is in flight.
    pub(super) fn spill(&mut self, now: Millis, key: OrderKey) {
        if self.window.origin_of(key) == Some(Origin::Fresh)
            && let Some(lane) = self.window.remove(key)
        {
            self.park(now, &lane);
            self.window.keep_in_flight(key, lane);
        }
    }

    /// When the sink could take more, and all that fills the window waits behind requests in flight.
    pub(super) fn spill_if_stuck(&mut self, now: Millis) {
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
    pub(super) fn shed(&mut self, now: Millis) {
        if !self.may_park(now) {
            return;
        }
        let unsent = Failure::outage("not sent while the sink was failing everything");
        for key in self.window.keys(|lane| lane.origin == Origin::Fresh && lane.in_flight == 0) {
            self.fail(now, key, &unsent, false);
        }
        self.drop_keys_without_lanes();
    }
}
