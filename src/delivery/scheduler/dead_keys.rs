//! Tracks which keys may have dead letters at one sink.
//!
//! When the sink accepts an event, the earlier dead letters of its key are marked as superseded, so that a replay
//! cannot overwrite newer data. This set saves that query for all other keys. It may contain too many keys but never
//! too few, because only the scheduler that owns a shard creates dead letters in it.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use crate::event::{Event, OrderKey, SupersededScope, Supersession, UncoveredFields};
use crate::store::Millis;

/// Once there are this many keys, every key is assumed to have a dead letter.
pub const MAX_KEYS: usize = 100_000;
/// How often the set is reloaded, to drop the keys whose dead letters were replayed or discarded.
const REFRESH_INTERVAL: Millis = 60_000;

#[derive(Default)]
pub struct DeadKeys {
    keys: HashSet<OrderKey>,
    /// Whether `keys` contains every key that has a dead letter.
    is_complete: bool,
    /// Shards have been gained since the last refresh began.
    is_stale: bool,
    refresh_at: Millis,
    /// Caches `Event::table_key` by table, which saves computing a hash for each event from the log.
    table_keys: HashMap<Arc<str>, OrderKey>,
}

impl DeadKeys {
    pub fn on_shards_gained(&mut self) {
        (self.is_complete, self.is_stale) = (false, true);
    }

    pub fn on_dead_letter(&mut self, key: OrderKey) {
        if self.keys.len() < MAX_KEYS {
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

    /// Returns whether the load that is about to start should also fetch the keys with dead letters.
    pub fn begin_refresh(&mut self, now: Millis) -> bool {
        let is_due = self.is_refresh_due(now);
        self.is_stale = false;
        if is_due {
            self.refresh_at = now + REFRESH_INTERVAL;
        }
        is_due
    }

    /// Replaces the set with `stored`, but keeps the keys whose dead letters the load may not have seen.
    pub fn on_refreshed(&mut self, stored: Vec<OrderKey>, may_be_unrecorded: impl Fn(OrderKey) -> bool) {
        // A full set may have missed the latest dead letters. The next refresh finds them.
        let was_full = self.keys.len() >= MAX_KEYS;
        self.is_complete = !self.is_stale && !was_full && stored.len() < MAX_KEYS;
        self.keys.retain(|&key| may_be_unrecorded(key));
        self.keys.extend(stored);
        self.table_keys.clear();
    }

    /// Returns what an accepted event supersedes: dead letters in its own scope, and its table's table-wide ones.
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
        let table_key = table_key.filter(|&key| key != event.key && self.may_have(key));
        let scope = table_key.map(|key| SupersededScope::Key(key, UncoveredFields::new()));
        [own, scope.map(|scope| Supersession { event: event.id, scope })]
    }
}
