//! Decides when new events are read and parked ones loaded, and takes them into the window.

use std::collections::HashSet;

use super::{Class, Command, Scheduler};
use crate::delivery::dead_keys;
use crate::delivery::window::Origin;
use crate::event::Event;
use crate::source::{Delivery, DeliveryState, DueQuery, Fresh, Millis, Parked, Reading, Tries};

/// While reads find at least so many events each, commits that come this close together share one.
const BUSY_READ: usize = 3;
const READ_SPACING: Millis = 2;
/// How soon changes that others make to the parked events are noticed.
const LOAD_INTERVAL: Millis = 1000;
const NEVER: Millis = Millis::MAX;

impl Scheduler {
    pub(super) fn fetch(&mut self, now: Millis) -> Option<Command> {
        if self.fetching.is_some() || self.shards == 0 || self.pending_acks.len() >= 4 * self.settings.chunk.events {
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
        self.pending_acks.forget_stored();
        (self.read_at, self.last_read) = (NEVER, now);
        let has_gained = std::mem::take(&mut self.has_gained);
        let dropped = std::mem::take(&mut self.dropped);
        Some(Command::Read(Reading { room: self.settings.chunk, shards: self.shards, has_gained, dropped }))
    }

    pub fn on_read(&mut self, now: Millis, fresh: Fresh) {
        self.fetching = None;
        self.read_at = self.read_at.min(if fresh.has_more { now } else { now + self.settings.poll });
        self.read_spacing = if fresh.events.len() + fresh.unwanted.len() >= BUSY_READ { READ_SPACING } else { 0 };
        if self.queues[Class::FirstTry as usize].keys.is_empty() {
            self.reserve.on_backlog_cleared();
        }
        for (id, key) in fresh.unwanted {
            if key.is_in(self.shards) { self.pending_acks.pass(now, id, key) } else { self.dropped.push(id) }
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

    fn load(&mut self, now: Millis) -> Option<Command> {
        let rooms = [Origin::Untried, Origin::Retry].map(|origin| self.window.room(origin));
        let bytes = rooms.iter().flatten().map(|room| room.bytes).min().filter(|_| now >= self.load_at)?;
        let [untried, retries] = rooms.map(|room| room.map_or(0, |room| room.events));
        self.pending_acks.forget_stored();
        let mut except = self.window.keys(|lane| lane.origin != Origin::Fresh);
        except.extend(self.pending_acks.advanced_keys());
        self.load_at = NEVER;
        let dead_keys = self.dead_keys.begin_refresh(now).then_some(dead_keys::MOST_KEYS);
        Some(Command::Load(DueQuery { now, untried, retries, bytes, shards: self.shards, except, dead_keys }))
    }

    pub fn on_loaded(&mut self, now: Millis, parked: Parked) {
        self.fetching = None;
        self.load_at =
            self.load_at.min(parked.next_due.unwrap_or(NEVER).clamp(now + READ_SPACING, now + LOAD_INTERVAL));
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
