//! Merges what the sinks have done with each event, so that it is stored once. No I/O.
//!
//! An acknowledgement waits while another sink still has the event in memory. If that sink finishes in time, the event
//! is only marked as dispatched. Otherwise the sinks that have finished it are stored in a summary row.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::RangeInclusive;

use foldhash::{HashMap, HashSet};

use crate::delivery::scheduler::ACK_DELAY;
use crate::event::OrderKey;
use crate::source::RoutedEvent;
use crate::store::{Millis, SinkSet};

/// How long a sink's acceptance of an event waits for the other sinks. After a crash, the event is sent to it again.
const MAX_ACCEPTANCE_DELAY: Millis = 2000;
/// How long to put off storing that a sink has filtered an event out. A crash then repeats no request.
const MAX_FILTERED_DELAY: Millis = 5000;

/// An event about which the database is out of date.
struct Tracked {
    key: OrderKey,
    /// The sinks that have it in memory, and those whose outcome for it is not stored yet.
    sinks: SinkSet,
    in_memory: SinkSet,
}

struct Unstored {
    key: OrderKey,
    finished: SinkSet,
    has_acceptance: bool,
    due: Millis,
}

#[derive(Default)]
pub struct Acks {
    tracked: BTreeMap<i64, Tracked>,
    unstored: BTreeMap<i64, Unstored>,
    /// No later than the earliest `Unstored::due`.
    due: Option<Millis>,
    /// The events in the record that is being stored, each with the sinks that have finished it or with one that parks it.
    storing: Vec<(i64, SinkSet)>,
    parking: Vec<(i64, usize)>,
}

impl Acks {
    /// How many events have acknowledgements that are not stored yet.
    pub fn len(&self) -> usize {
        self.unstored.len() + self.storing.len()
    }

    pub fn has_unstored(&self) -> bool {
        !self.unstored.is_empty()
    }

    pub fn due(&self) -> Option<Millis> {
        self.due
    }

    /// The events in `ranges` that any of `sinks` has had, although the database may not say so.
    pub fn had_by(&self, sinks: &SinkSet, ranges: Vec<RangeInclusive<i64>>) -> BTreeMap<i64, SinkSet> {
        let events = ranges.into_iter().flat_map(|range| self.tracked.range(range));
        events.filter(|(_, it)| !it.sinks.is_disjoint(sinks)).map(|(id, it)| (*id, it.sinks.clone())).collect()
    }

    pub fn on_routed(&mut self, now: Millis, RoutedEvent { id, key, offered, wanted }: RoutedEvent) {
        let mut filtered = offered.clone();
        filtered.remove_all(&wanted);
        let tracked = match self.tracked.entry(id) {
            Entry::Vacant(entry) => entry.insert(Tracked { key, sinks: offered, in_memory: wanted }),
            Entry::Occupied(entry) => {
                let tracked = entry.into_mut();
                debug_assert!(tracked.sinks.is_disjoint(&offered), "event {id} was offered to a sink twice");
                tracked.sinks.insert_all(&offered);
                tracked.in_memory.insert_all(&wanted);
                tracked
            }
        };
        if !filtered.is_empty() {
            let waits = if tracked.in_memory.is_empty() { ACK_DELAY } else { MAX_FILTERED_DELAY };
            self.unstored(id, key, now + waits).finished.insert_all(&filtered);
        }
    }

    fn unstored(&mut self, id: i64, key: OrderKey, due: Millis) -> &mut Unstored {
        self.due = Some(self.due.map_or(due, |earlier| earlier.min(due)));
        let new = || Unstored { key, finished: SinkSet::default(), has_acceptance: false, due };
        let unstored = self.unstored.entry(id).or_insert_with(new);
        unstored.due = unstored.due.min(due);
        unstored
    }

    /// Notes that the sink no longer has the event in memory. Returns whether it had.
    fn release(&mut self, now: Millis, sink: usize, id: i64) -> bool {
        let Some(tracked) = self.tracked.get_mut(&id).filter(|it| it.in_memory.contains(sink)) else { return false };
        tracked.in_memory.remove(sink);
        if tracked.in_memory.is_empty()
            && let Some(unstored) = self.unstored.get_mut(&id)
        {
            unstored.due = now;
            self.due = self.due.min(Some(now));
        }
        true
    }

    pub fn on_accepted(&mut self, now: Millis, sink: usize, id: i64) {
        let Some(tracked) = self.tracked.get_mut(&id) else {
            return debug_assert!(false, "event {id} was never routed");
        };
        tracked.in_memory.remove(sink);
        let due = if tracked.in_memory.is_empty() { now } else { now + MAX_ACCEPTANCE_DELAY };
        let key = tracked.key;
        let unstored = self.unstored(id, key, due);
        unstored.finished.insert(sink);
        unstored.has_acceptance = true;
    }

    /// The next record has a delivery row of the sink for this event, which may have been parked before.
    pub fn on_parked(&mut self, now: Millis, sink: usize, id: i64) {
        if self.release(now, sink, id) {
            self.parking.push((id, sink));
        }
    }

    /// The sink has let go of the event with its shard, so a later read may offer it again.
    pub fn on_dropped(&mut self, now: Millis, sink: usize, id: i64) {
        if self.release(now, sink, id) {
            self.forget(id, |sinks| sinks.remove(sink));
        }
    }

    fn forget(&mut self, id: i64, remove: impl FnOnce(&mut SinkSet)) {
        if let Entry::Occupied(mut tracked) = self.tracked.entry(id) {
            remove(&mut tracked.get_mut().sinks);
            if tracked.get().sinks.is_empty() {
                tracked.remove();
            }
        }
    }

    /// Takes the acknowledgements that are due by `time`, as ascending events for each set of sinks.
    ///
    /// With any event goes each earlier acceptance of its key, and `parked_keys` are those of the delivery rows in the
    /// same record. Otherwise a crash could have a sink get the earlier event again, and not the later one after it.
    pub fn take(&mut self, time: Millis, mut parked_keys: HashSet<OrderKey>) -> Vec<(SinkSet, Vec<i64>)> {
        debug_assert!(self.storing.is_empty(), "one record is stored at a time");
        if self.unstored.values().any(|it| it.due > time && it.has_acceptance) {
            for unstored in self.unstored.values_mut().rev() {
                if unstored.due <= time {
                    parked_keys.insert(unstored.key);
                } else if unstored.has_acceptance && parked_keys.contains(&unstored.key) {
                    unstored.due = time;
                }
            }
        }
        self.storing.extend(self.unstored.extract_if(.., |_, it| it.due <= time).map(|(id, it)| (id, it.finished)));
        self.due = self.unstored.values().map(|it| it.due).min();

        let mut groups = Vec::<(SinkSet, Vec<i64>)>::new();
        let mut positions = HashMap::default();
        for run in self.storing.chunk_by(|(_, a), (_, b)| a == b) {
            let (_, sinks) = &run[0];
            let position = *positions.entry(sinks).or_insert_with(|| {
                groups.push((sinks.clone(), Vec::new()));
                groups.len() - 1
            });
            groups[position].1.extend(run.iter().map(|(id, _)| id));
        }
        groups
    }

    pub fn on_stored(&mut self) {
        for (id, finished) in std::mem::take(&mut self.storing) {
            self.forget(id, |sinks| sinks.remove_all(&finished));
        }
        for (id, sink) in std::mem::take(&mut self.parking) {
            self.forget(id, |sinks| sinks.remove(sink));
        }
    }
}
