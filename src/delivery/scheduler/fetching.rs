//! Decides when new events are read and parked ones loaded, and takes them into the window.

use std::collections::HashSet;

use super::window::Origin;
use super::{Class, Command, Fetch, Scheduler, dead_keys};
use crate::event::Event;
use crate::source::{Fresh, Parked};
use crate::store::{Delivery, DeliveryState, DueQuery, Millis, Tries};

/// The shortest time between two loads.
const LOAD_SPACING: Millis = 2;
const NEVER: Millis = Millis::MAX;

impl Scheduler {
    fn may_fetch(&self) -> bool {
        self.shards != 0 && self.pending_acks.len() < 4 * self.settings.chunk.events
    }

    fn begin_fetch(&mut self) -> Option<Fetch> {
        let stored = self.pending_acks.stored();
        let under_way = self.reading.iter().chain(&self.loading).map(|fetch| fetch.records_seen);
        self.pending_acks.forget_through(under_way.fold(stored, u64::min));
        Some(Fetch { shards: self.shards, records_seen: stored })
    }

    /// Returns whether it can take a chunk of new events. If those in memory are all stuck, it parks them first.
    pub fn make_room_for_read(&mut self, now: Millis) -> bool {
        if !self.may_fetch() || !self.may_park(now) {
            return false;
        }
        self.spill_if_stuck(now);
        self.window.room(Origin::Fresh).is_some()
    }

    /// Returns whether the sink is about to run out of new events.
    pub fn is_starved(&self) -> bool {
        self.queues[Class::FirstTry as usize].keys.is_empty()
            || self.window.len(Origin::Fresh) <= self.settings.chunk.events / 4
    }

    /// Returns whether the read has to look up its keys among the parked events.
    pub fn begin_read(&mut self) -> bool {
        debug_assert!(self.reading.is_none(), "a sink has one read at a time");
        self.reading = self.begin_fetch();
        self.may_have_parked
    }

    pub fn on_read(&mut self, now: Millis, fresh: Fresh) {
        self.reading = None;
        if self.queues[Class::FirstTry as usize].keys.is_empty() {
            self.reserve.on_backlog_cleared();
        }
        for event in fresh.events {
            let key = event.key;
            let is_behind_parked = self.window.origin_of(key).is_some_and(|origin| origin != Origin::Fresh);
            if !key.is_in(self.shards) {
                self.dropped.push(event.id);
            } else if is_behind_parked || fresh.parked_keys.contains(&key) || self.pending_acks.has_parked(key) {
                self.spill(now, key);
                self.outage.iter_mut().for_each(|outage| outage.note_parked(1));
                self.pending_acks.park(now, Delivery::new(event.id, key, DeliveryState::Waiting));
            } else if let Some(lane) =
                self.window.push(event, Origin::Fresh, Tries::default(), self.settings.capacity.batch)
            {
                lane.ready_at = now;
                self.enqueue(key);
            }
        }
    }

    /// Takes the result of a check that began at `checked_at`: when the sink's first parked key is due, if it has any.
    pub fn on_parked_check(&mut self, now: Millis, checked_at: Millis, earliest_due: Option<Millis>) {
        self.may_have_parked = earliest_due.is_some() || self.is_storing_parked || self.last_parked_at >= checked_at;
        let dead_keys_due = self.dead_keys.is_refresh_due(now).then_some(now);
        self.load_at = earliest_due.into_iter().chain(dead_keys_due).fold(self.load_at, Millis::min);
    }

    pub(super) fn load(&mut self, now: Millis) -> Option<Command> {
        if now < self.load_at || self.loading.is_some() || !self.may_fetch() {
            return None;
        }
        let rooms = [Origin::Untried, Origin::Retry].map(|origin| self.window.room(origin));
        let bytes = rooms.iter().flatten().map(|room| room.bytes).min()?;
        let [untried, retries] = rooms.map(|room| room.map_or(0, |room| room.events));
        self.loading = self.begin_fetch();
        let mut except = self.window.keys(|lane| lane.origin != Origin::Fresh);
        except.extend(self.pending_acks.advanced_keys());
        self.load_at = NEVER;
        let dead_keys = self.dead_keys.begin_refresh(now).then_some(dead_keys::MOST_KEYS);
        Some(Command::Load(DueQuery { now, untried, retries, bytes, shards: self.shards, except, dead_keys }))
    }

    pub fn on_loaded(&mut self, now: Millis, parked: Parked) {
        self.loading = None;
        self.load_at = self.load_at.min(parked.next_due.unwrap_or(NEVER).max(now + LOAD_SPACING));
        if let Some(stored) = parked.dead_keys {
            self.dead_keys.on_refreshed(stored, |key| self.pending_acks.has_parked(key));
        }
        let mut opened = HashSet::new();
        let mut put_off = HashSet::new();
        let shards = self.shards;
        for (event, tries) in parked.events.into_iter().filter(|(event, _)| event.key.is_in(shards)) {
            let key = event.key;
            if !opened.contains(&key) && (self.window.origin_of(key).is_some() || self.pending_acks.has_advanced(key)) {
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
            if self.window.push(event, origin, tries, batch).is_some() {
                opened.insert(key);
                self.resets.on_loaded(key);
                self.queues[class as usize].keys.push_back(key);
            }
        }
        for delivery in parked.unsendable.into_iter().filter(|delivery| delivery.key.is_in(shards)) {
            self.resets.forget_event(delivery.key, delivery.event);
            self.pending_acks.update(now, delivery);
        }
    }

    /// Whether it is a replay, and an event of another key that would supersede it is under way or unrecorded. That
    /// is a table-wide event for the replay of a row, and any row's for the replay of a table-wide event.
    fn may_become_superseded(&self, event: &Event) -> bool {
        let Some(table_key) = event.replay.and_then(|_| event.table_key()) else { return false };
        if event.key == table_key {
            self.window.has_later_row(event) || self.pending_acks.has_superseded(table_key)
        } else {
            self.window.is_in_flight(table_key) || self.pending_acks.has_advanced(table_key)
        }
    }
}
