//! What has happened and is not yet in the database, and the keys about which the database is
//! therefore out of date.

use std::collections::{BTreeMap, HashMap};

use crate::event::{OrderKey, Shards, SupersededScope, Supersession};
use crate::store::{Delivery, Millis, Record};

/// Acknowledgements wait this long for company. After a crash they are sent again.
pub const ACKNOWLEDGE_AFTER: Millis = 25;
/// A key stands still until its parked events are recorded, so those wait less.
const PARK_AFTER: Millis = 2;

#[derive(Default)]
pub struct PendingAcks {
    passed: Vec<i64>,
    /// By event; a later word on one replaces the earlier.
    deliveries: BTreeMap<i64, Delivery>,
    supersessions: Vec<Supersession>,
    due: Option<Millis>,
    /// Those that its entries are of, and those of the record being stored.
    shards: Shards,
    storing_shards: Shards,
    /// How many records have been taken, and how many of those are stored.
    taken: u64,
    stored: u64,
    /// Keys that have gained parked events, each with the number of the record that says so.
    extended: HashMap<OrderKey, u64>,
    /// Likewise, keys whose parked events have been tried.
    advanced: HashMap<OrderKey, u64>,
    /// Likewise, keys whose dead letters have been superseded.
    superseded: HashMap<OrderKey, u64>,
}

impl PendingAcks {
    pub fn len(&self) -> usize {
        self.passed.len() + self.deliveries.len()
    }

    /// How many records have been stored.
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

    pub fn pass(&mut self, now: Millis, event: i64, key: OrderKey) {
        self.passed.push(event);
        self.store_by(key, now + ACKNOWLEDGE_AFTER);
    }

    /// For an event that was not parked before.
    pub fn park(&mut self, now: Millis, delivery: Delivery) {
        self.extended.insert(delivery.key, self.taken + 1);
        self.store_by(delivery.key, now + PARK_AFTER);
        self.deliveries.insert(delivery.event, delivery);
    }

    /// For an event that is parked.
    pub fn update(&mut self, now: Millis, delivery: Delivery) {
        self.advanced.insert(delivery.key, self.taken + 1);
        self.park(now, delivery);
    }

    /// For an accepted event of `key`. Until it is stored, a load cannot tell whether a replay of the key is superseded.
    pub fn supersede(&mut self, key: OrderKey, supersession: Supersession) {
        self.advanced.insert(key, self.taken + 1);
        if let SupersededScope::Key(superseded, _) = supersession.scope {
            self.superseded.insert(superseded, self.taken + 1);
        }
        self.supersessions.push(supersession);
    }

    /// Whether a load may give a replay of the key that has been superseded since.
    pub fn has_superseded(&self, key: OrderKey) -> bool {
        self.superseded.contains_key(&key)
    }

    /// Whether the key may have parked events that a read did not see.
    pub fn has_parked(&self, key: OrderKey) -> bool {
        self.extended.contains_key(&key)
    }

    /// Whether a load may give events of the key that have been tried since.
    pub fn has_advanced(&self, key: OrderKey) -> bool {
        self.advanced.contains_key(&key)
    }

    pub fn advanced_keys(&self) -> impl Iterator<Item = OrderKey> {
        self.advanced.keys().copied()
    }

    /// Forgets the keys of the first `stored` records, which every read and load that is under way has seen.
    pub fn forget_through(&mut self, stored: u64) {
        self.extended.retain(|_, record| *record > stored);
        self.advanced.retain(|_, record| *record > stored);
        self.superseded.retain(|_, record| *record > stored);
    }

    pub fn take(&mut self) -> Record {
        debug_assert_eq!(self.stored, self.taken, "one record is stored at a time");
        (self.due, self.taken) = (None, self.taken + 1);
        self.storing_shards = std::mem::take(&mut self.shards);
        // In id order, the database visits each page once.
        self.passed.sort_unstable();
        Record {
            passed: std::mem::take(&mut self.passed),
            deliveries: std::mem::take(&mut self.deliveries).into_values().collect(),
            supersessions: std::mem::take(&mut self.supersessions),
        }
    }

    pub fn confirm(&mut self) {
        (self.stored, self.storing_shards) = (self.taken, 0);
    }
}
