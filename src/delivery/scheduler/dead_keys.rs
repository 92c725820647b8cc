//! The keys of one sink that may have dead letters. No I/O.
//!
//! Only an accepted event of such a key has anything to supersede, so the others cost no query. The set
//! may hold too many keys, and never too few: a dead letter arises only where its shard is served.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use crate::event::{Event, OrderKey, SupersededScope, Supersession, UncoveredFields};
use crate::store::Millis;

/// From this many on, every key is taken to have a dead letter.
pub const MOST_KEYS: usize = 100_000;
/// How soon keys whose dead letters have been replayed or discarded are forgotten.
const REFRESH_INTERVAL: Millis = 60_000;

#[derive(Default)]
pub struct DeadKeys {
    keys: HashSet<OrderKey>,
    /// `keys` has all of them.
    is_complete: bool,
    /// Shards have been gained since the last refresh began.
    is_stale: bool,
    refresh_at: Millis,
    /// Spares each event from the log a hash.
    table_keys: HashMap<Arc<str>, OrderKey>,
}

impl DeadKeys {
    pub fn on_shards_gained(&mut self) {
        (self.is_complete, self.is_stale) = (false, true);
    }

    pub fn on_death(&mut self, key: OrderKey) {
        if self.keys.len() < MOST_KEYS {
            self.keys.insert(key);
        } else {
            self.is_complete = false;
        }
    }

    fn is_empty(&self) -> bool {
        self.is_complete && self.keys.is_empty()
    }

    fn may_have(&self, key: OrderKey) -> bool {
        !self.is_complete || self.keys.contains(&key)
    }

    pub fn is_refresh_due(&self, now: Millis) -> bool {
        self.is_stale || !self.is_empty() && now >= self.refresh_at
    }

    /// Says whether the load that begins now is to fetch the keys.
    pub fn begin_refresh(&mut self, now: Millis) -> bool {
        let is_due = self.is_refresh_due(now);
        self.is_stale = false;
        if is_due {
            self.refresh_at = now + REFRESH_INTERVAL;
        }
        is_due
    }

    /// `may_be_unrecorded` tells the keys whose deaths the load may not have seen.
    pub fn on_refreshed(&mut self, stored: Vec<OrderKey>, may_be_unrecorded: impl Fn(OrderKey) -> bool) {
        // A full set has not taken the latest deaths. The next refresh sees those.
        let was_full = self.keys.len() >= MOST_KEYS;
        self.is_complete = !self.is_stale && !was_full && stored.len() < MOST_KEYS;
        self.keys.retain(|&key| may_be_unrecorded(key));
        self.keys.extend(stored);
        self.table_keys.clear();
    }

    /// What is to be noted on dead letters now that the sink has accepted the event.
    pub fn supersessions(&mut self, event: &Event) -> [Option<Supersession>; 2] {
        if self.is_empty() {
            return [None, None];
        }
        let own = (self.may_have(event.key) || event.is_barrier()).then(|| event.supersession()).flatten();
        let table_key = self
            .table_keys
            .get(&event.aggregate)
            .copied()
            .or_else(|| event.table_key().inspect(|&key| _ = self.table_keys.insert(event.aggregate.clone(), key)));
        let over_table_wide = table_key.filter(|&key| key != event.key && self.may_have(key));
        [
            own,
            over_table_wide
                .map(|key| Supersession { event: event.id, scope: SupersededScope::Key(key, UncoveredFields::new()) }),
        ]
    }
}
