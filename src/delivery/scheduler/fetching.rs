//! Decides when to read new events from the source and when to load parked ones, and adds both to the per-key queues.

use std::collections::HashSet;

use super::key_queues::Origin;
use super::{Command, Fetch, Scheduler, TryKind, dead_keys};
use crate::event::Event;
use crate::source::{NewEvents, Parked};
use crate::store::{DueQuery, Millis, SinkCheck, Tries};

const MIN_LOAD_INTERVAL: Millis = 2;

impl Scheduler {
    fn may_fetch(&self) -> bool {
        self.shards != 0 && self.pending_acks.len() < 4 * self.settings.read_limit.events
    }

    fn begin_fetch(&mut self) -> Option<Fetch> {
        let stored = self.pending_acks.stored();
        let in_progress = self.reading.iter().chain(&self.loading).map(|fetch| fetch.records_seen);
        self.pending_acks.forget_through(in_progress.fold(stored, u64::min));
        Some(Fetch { shards: self.shards, records_seen: stored })
    }

    /// Returns whether there is memory for a read of new events. If all those in memory are blocked, spills them first.
    pub fn prepare_read(&mut self, now: Millis) -> bool {
        if !self.may_fetch() || !self.may_park(now) {
            return false;
        }
        self.spill_if_stuck(now);
        self.queues.free_capacity(Origin::Fresh).is_some()
    }

    /// Returns whether the sink is about to run out of new events.
    pub fn is_starved(&self) -> bool {
        self.ready[TryKind::First as usize].keys.is_empty()
            || self.queues.len(Origin::Fresh) <= self.settings.read_limit.events / 4
    }

    /// Returns whether the read has to look up its keys among the parked events.
    pub fn begin_read(&mut self) -> bool {
        debug_assert!(self.reading.is_none(), "a sink has one read at a time");
        self.reading = self.begin_fetch();
        self.may_have_parked
    }

    pub fn on_read(&mut self, now: Millis, fresh: NewEvents) {
        self.reading = None;
        if self.ready[TryKind::First as usize].keys.is_empty() {
            self.priority.on_backlog_cleared();
        }
        for event in fresh.events {
            let key = event.key;
            let is_behind_parked = self.queues.origin_of(key).is_some_and(|origin| origin != Origin::Fresh);
            if !key.is_in(self.shards) {
                self.dropped.push(event.id);
            } else if is_behind_parked || fresh.parked_keys.contains(&key) || self.pending_acks.has_parked(key) {
                self.spill(now, key);
                self.park(now, [&event]);
            } else if let Some(queue) =
                self.queues.push(event, Origin::Fresh, Tries::default(), self.settings.capacity.batch)
            {
                queue.ready_at = now;
                self.enqueue(key);
            }
        }
    }

    /// Handles the result of a check of the sink that began at `checked_at`.
    pub fn on_check(&mut self, now: Millis, checked_at: Millis, SinkCheck { earliest_due, retried_at, .. }: SinkCheck) {
        if std::mem::replace(&mut self.retried_at, retried_at) != retried_at {
            for ready in &mut self.ready {
                ready.probe_now(now);
            }
        }
        self.may_have_parked = earliest_due.is_some() || self.is_storing_parked || self.last_parked_at >= checked_at;
        let dead_keys_due = self.dead_keys.is_refresh_due(now).then_some(now);
        self.load_at = earliest_due.into_iter().chain(dead_keys_due).fold(self.load_at, Millis::min);
    }

    pub(super) fn load(&mut self, now: Millis) -> Option<Command> {
        if now < self.load_at || self.loading.is_some() || !self.may_fetch() {
            return None;
        }
        let free = [Origin::Untried, Origin::Retry].map(|origin| self.queues.free_capacity(origin));
        let bytes = free.iter().flatten().map(|free| free.bytes).min()?;
        let [untried, retries] = free.map(|free| free.map_or(0, |free| free.events));
        self.loading = self.begin_fetch();
        let mut except = self.queues.keys(|queue| queue.origin != Origin::Fresh);
        except.extend(self.pending_acks.advanced_keys());
        self.load_at = Millis::MAX;
        let dead_keys = self.dead_keys.begin_refresh(now).then_some(dead_keys::MAX_KEYS);
        Some(Command::Load(DueQuery { now, untried, retries, bytes, shards: self.shards, except, dead_keys }))
    }

    pub fn on_loaded(&mut self, now: Millis, parked: Parked) {
        self.loading = None;
        self.load_at = self.load_at.min(parked.next_due.unwrap_or(Millis::MAX).max(now + MIN_LOAD_INTERVAL));
        if let Some(stored) = parked.dead_keys {
            self.dead_keys.on_refreshed(stored, |key| self.pending_acks.has_parked(key));
        }
        let mut queued = HashSet::new();
        let mut deferred = HashSet::new();
        let shards = self.shards;
        for (event, tries) in parked.events.into_iter().filter(|(event, _)| event.key.is_in(shards)) {
            let key = event.key;
            if !queued.contains(&key) && (self.queues.origin_of(key).is_some() || self.pending_acks.has_advanced(key)) {
                continue;
            }
            if deferred.contains(&key) || self.may_become_superseded(&event) {
                deferred.insert(key);
                continue;
            }
            let (origin, kind) =
                if tries.failures > 0 { (Origin::Retry, TryKind::Retry) } else { (Origin::Untried, TryKind::First) };
            // An event that keeps failing must end up in a batch of its own, so that it fails no others.
            let batch =
                if tries.attempts > 0 { 1 } else { self.settings.capacity.batch.unbounded_shr(tries.failures).max(1) };
            if self.queues.push(event, origin, tries, batch).is_some() {
                queued.insert(key);
                self.attribution.on_loaded(key);
                self.ready[kind as usize].keys.push_back(key);
            }
        }
        for delivery in parked.unsendable.into_iter().filter(|delivery| delivery.key.is_in(shards)) {
            self.attribution.forget_event(delivery.key, delivery.event);
            self.pending_acks.update(now, delivery);
        }
    }

    /// Returns whether the event is a replay that an unfinished or unrecorded event of another key would supersede. A
    /// table-wide event supersedes the replay of a row, and any row's event supersedes the replay of a table-wide one.
    fn may_become_superseded(&self, event: &Event) -> bool {
        let Some(table_key) = event.replay.and_then(|_| event.table_key()) else { return false };
        if event.key == table_key {
            self.queues.has_later_row(event) || self.pending_acks.has_superseded(table_key)
        } else {
            self.queues.is_in_flight(table_key) || self.pending_acks.has_advanced(table_key)
        }
    }
}
