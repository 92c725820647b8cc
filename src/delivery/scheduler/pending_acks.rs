//! Collects delivery results (accepted, parked, dead) until they are written to the database as one `SinkOutcomes`.
//!
//! A read or a load can miss the results that are pending or that were recorded while it ran. So this module also
//! tracks the keys for which what was fetched may be out of date.

use std::collections::{BTreeMap, HashMap};

use crate::event::{OrderKey, Shards, SupersededScope, Supersession};
use crate::store::{Delivery, Millis, SinkOutcomes};

/// How long acknowledgements wait, to be recorded in batches. After a crash, unrecorded events are sent again.
pub const ACK_DELAY: Millis = 25;
/// Shorter than `ACK_DELAY`, because a key is blocked until its parked events are recorded.
const PARK_DELAY: Millis = 2;

#[derive(Default)]
pub struct PendingAcks {
    /// Events that were accepted without ever being parked.
    accepted: Vec<i64>,
    /// The new states of parked events, by event id. A later state replaces an earlier one.
    deliveries: BTreeMap<i64, Delivery>,
    supersessions: Vec<Supersession>,
    due: Option<Millis>,
    /// The shards of the pending results, and those of the record that is being stored.
    shards: Shards,
    storing_shards: Shards,
    /// How many records have been taken, and how many of those are stored.
    taken: u64,
    stored: u64,
    /// Keys with parked events that are new or changed. These maps give the number of the record with the change.
    parked_keys: HashMap<OrderKey, u64>,
    /// Keys with an attempt at a parked event, or with an accepted event that supersedes dead letters.
    advanced: HashMap<OrderKey, u64>,
    /// Keys whose dead letters have been superseded.
    superseded: HashMap<OrderKey, u64>,
}

impl PendingAcks {
    pub fn len(&self) -> usize {
        self.accepted.len() + self.deliveries.len()
    }

    pub fn stored(&self) -> u64 {
        self.stored
    }

    pub fn due(&self) -> Option<Millis> {
        self.due
    }

    pub fn shards(&self) -> Shards {
        self.shards | self.storing_shards
    }

    pub fn store_by(&mut self, key: OrderKey, time: Millis) {
        self.shards |= key.shard();
        self.due = Some(self.due.map_or(time, |due| due.min(time)));
    }

    pub fn acknowledge(&mut self, now: Millis, event: i64, key: OrderKey) {
        self.accepted.push(event);
        self.store_by(key, now + ACK_DELAY);
    }

    /// Parks an event that was not parked before.
    pub fn park(&mut self, now: Millis, delivery: Delivery) {
        self.parked_keys.insert(delivery.key, self.taken + 1);
        self.store_by(delivery.key, now + PARK_DELAY);
        self.deliveries.insert(delivery.event, delivery);
    }

    /// Changes the state of an event that is already parked.
    pub fn update(&mut self, now: Millis, delivery: Delivery) {
        self.advanced.insert(delivery.key, self.taken + 1);
        self.park(now, delivery);
    }

    /// Adds the effect that an accepted event of `key` has on dead letters. Until that is stored, a load cannot tell
    /// whether a replay of the key is superseded.
    pub fn supersede(&mut self, key: OrderKey, supersession: Supersession) {
        self.advanced.insert(key, self.taken + 1);
        if let SupersededScope::Key(superseded, _) = supersession.scope {
            self.superseded.insert(superseded, self.taken + 1);
        }
        self.supersessions.push(supersession);
    }

    /// Returns whether a load may return a replay of the key that has since been superseded.
    pub fn has_superseded(&self, key: OrderKey) -> bool {
        self.superseded.contains_key(&key)
    }

    /// Returns whether the key may have parked events that a read did not see.
    pub fn has_parked(&self, key: OrderKey) -> bool {
        self.parked_keys.contains_key(&key)
    }

    /// Returns whether a load may return events of the key that have since been tried.
    pub fn has_advanced(&self, key: OrderKey) -> bool {
        self.advanced.contains_key(&key)
    }

    pub fn advanced_keys(&self) -> impl Iterator<Item = OrderKey> {
        self.advanced.keys().copied()
    }

    /// Forgets the keys of the first `stored` records, which all reads and loads in progress have seen.
    pub fn forget_through(&mut self, stored: u64) {
        self.parked_keys.retain(|_, record| *record > stored);
        self.advanced.retain(|_, record| *record > stored);
        self.superseded.retain(|_, record| *record > stored);
    }

    pub fn take(&mut self) -> SinkOutcomes {
        debug_assert_eq!(self.stored, self.taken, "one record is stored at a time");
        (self.due, self.taken) = (None, self.taken + 1);
        self.storing_shards = std::mem::take(&mut self.shards);
        // In id order, the database visits each page once.
        self.accepted.sort_unstable();
        SinkOutcomes {
            accepted: std::mem::take(&mut self.accepted),
            deliveries: std::mem::take(&mut self.deliveries).into_values().collect(),
            supersessions: std::mem::take(&mut self.supersessions),
        }
    }

    pub fn confirm(&mut self) {
        (self.stored, self.storing_shards) = (self.taken, 0);
    }
}
