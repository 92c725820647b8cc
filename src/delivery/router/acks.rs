//! Merges what the sinks have done with each event, so that it is stored once. No I/O.
//!
//! An acknowledgement waits while another sink still has the event in memory. If that sink finishes in time, the event
//! is only marked as dispatched. Otherwise the sinks that have finished it are stored in a summary row.

use std::collections::BTreeMap;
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
    id: i64,
    key: OrderKey,
    /// The sinks that have it in memory, and those whose outcome for it is not stored yet.
    sinks: SinkSet,
    in_memory: SinkSet,
    /// The sinks that have finished it, and are in no record yet. The next two fields apply while there are any.
    unstored: SinkSet,
    /// Those of them that have accepted it. The others have filtered it out.
    accepted: SinkSet,
    due: Millis,
}

/// Like `store::Finished`, with the router's indexes for sinks.
pub struct FinishedGroup {
    pub sinks: SinkSet,
    pub events: Vec<i64>,
    pub filtered: Vec<(i64, SinkSet)>,
}

#[derive(Default)]
pub struct Acks {
    /// Sorted by id. Events come and go in batches of nearly consecutive ids, which suits a vector better than a tree.
    events: Vec<Tracked>,
    /// Where the last lookup ended.
    last_found: usize,
    /// How many of the events have `unstored` sinks.
    unstored_count: usize,
    /// No later than the earliest `Tracked::due`.
    due: Option<Millis>,
    /// The events in the record that is being stored, with the sinks that have finished them or with one that parks them.
    storing: Vec<FinishedGroup>,
    parking: Vec<(i64, usize)>,
}

impl Tracked {
    fn new(id: i64, key: OrderKey) -> Self {
        let [sinks, in_memory, unstored, accepted] = Default::default();
        Self { id, key, sinks, in_memory, unstored, accepted, due: Millis::MAX }
    }

    fn is_due(&self, time: Millis) -> bool {
        self.due <= time && !self.unstored.is_empty()
    }
}

impl Acks {
    /// How many events have acknowledgements that are not stored yet.
    pub fn len(&self) -> usize {
        self.unstored_count + self.storing.iter().map(|group| group.events.len()).sum::<usize>()
    }

    pub fn has_unstored(&self) -> bool {
        self.unstored_count > 0
    }

    pub fn due(&self) -> Option<Millis> {
        self.due
    }

    /// Returns the position of the first event whose id is at least `id`.
    fn lower_bound(&self, id: i64) -> usize {
        self.events.partition_point(|event| event.id < id)
    }

    /// Tries first where the event would be if the ids since the last lookup were consecutive.
    fn find(&mut self, id: i64) -> Option<usize> {
        let has_id = |at: &usize| self.events.get(*at).is_some_and(|event| event.id == id);
        let distance = self.events.get(self.last_found).map_or(0, |last| id.wrapping_sub(last.id));
        let guess = self.last_found.wrapping_add_signed(distance as isize);
        self.last_found = Some(guess).filter(has_id).or_else(|| Some(self.lower_bound(id)).filter(has_id))?;
        Some(self.last_found)
    }

    /// The events in `ranges` that any of `sinks` has had, although the database may not say so.
    pub fn had_by(&self, sinks: &SinkSet, ranges: Vec<RangeInclusive<i64>>) -> BTreeMap<i64, SinkSet> {
        let events = ranges.into_iter().flat_map(|range| {
            self.events[self.lower_bound(*range.start())..].iter().take_while(move |it| range.contains(&it.id))
        });
        events.filter(|it| !it.sinks.is_disjoint(sinks)).map(|it| (it.id, it.sinks.clone())).collect()
    }

    /// Takes the events of one read, in id order.
    pub fn on_routed(&mut self, now: Millis, events: Vec<RoutedEvent>) {
        let Some(first) = events.first().map(|event| self.lower_bound(event.id)) else { return };
        let known = first..self.events.len();
        for RoutedEvent { id, key, mut offered, wanted } in events {
            let found = self.events[known.clone()].binary_search_by_key(&id, |it| it.id);
            let at = found.map_or(self.events.len(), |offset| first + offset);
            if found.is_err() {
                self.events.push(Tracked::new(id, key));
            }
            let event = &mut self.events[at];
            debug_assert!(event.sinks.is_disjoint(&offered), "event {id} was offered to a sink twice");
            event.sinks.insert_all(&offered);
            event.in_memory.insert_all(&wanted);
            offered.remove_all(&wanted);
            if !offered.is_empty() {
                let waits = if event.in_memory.is_empty() { ACK_DELAY } else { MAX_FILTERED_DELAY };
                self.store_by(at, now + waits).insert_all(&offered);
            }
        }
        if !known.is_empty() {
            self.events[first..].sort_by_key(|event| event.id);
        }
    }

    /// Returns the event's unstored sinks, to which the caller must add some if there are none.
    fn store_by(&mut self, at: usize, due: Millis) -> &mut SinkSet {
        let event = &mut self.events[at];
        self.due = Some(self.due.map_or(due, |earlier| earlier.min(due)));
        self.unstored_count += usize::from(event.unstored.is_empty());
        event.due = event.due.min(due);
        &mut event.unstored
    }

    /// Notes that the sink no longer has the event in memory. Returns the event's position if it had.
    fn release(&mut self, now: Millis, sink: usize, id: i64) -> Option<usize> {
        let at = self.find(id).filter(|&at| self.events[at].in_memory.contains(sink))?;
        let event = &mut self.events[at];
        event.in_memory.remove(sink);
        if event.in_memory.is_empty() && !event.unstored.is_empty() {
            self.store_by(at, now);
        }
        Some(at)
    }

    pub fn on_accepted(&mut self, now: Millis, sink: usize, id: i64) {
        let Some(at) = self.find(id) else { return debug_assert!(false, "event {id} was never routed") };
        let event = &mut self.events[at];
        event.in_memory.remove(sink);
        event.accepted.insert(sink);
        let due = if event.in_memory.is_empty() { now } else { now + MAX_ACCEPTANCE_DELAY };
        self.store_by(at, due).insert(sink);
    }

    /// The next record has a delivery row of the sink for this event, which may have been parked before.
    pub fn on_parked(&mut self, now: Millis, sink: usize, id: i64) {
        if self.release(now, sink, id).is_some() {
            self.parking.push((id, sink));
        }
    }

    /// The sink has let go of the event with its shard, so a later read may offer it again.
    pub fn on_dropped(&mut self, now: Millis, sink: usize, id: i64) {
        if let Some(at) = self.release(now, sink, id) {
            self.events[at].sinks.remove(sink);
            // Its entry is removed when a record ends, even an empty one.
            self.due.get_or_insert(now + ACK_DELAY);
        }
    }

    /// Takes the acknowledgements that are due by `time`, as ascending events for each set of sinks.
    ///
    /// With any event goes each earlier acceptance of its key, and `parked_keys` are those of the delivery rows in the
    /// same record. Otherwise a crash could have a sink get the earlier event again, and not the later one after it.
    pub fn take(&mut self, time: Millis, mut parked_keys: HashSet<OrderKey>) -> &[FinishedGroup] {
        debug_assert!(self.storing.is_empty(), "one record is stored at a time");
        if self.events.iter().any(|event| !event.accepted.is_empty() && event.due > time) {
            for event in self.events.iter_mut().rev() {
                if event.is_due(time) {
                    parked_keys.insert(event.key);
                } else if !event.accepted.is_empty() && parked_keys.contains(&event.key) {
                    event.due = time;
                }
            }
        }
        self.due = None;
        let mut groups = HashMap::default();
        for event in self.events.iter_mut().filter(|event| !event.unstored.is_empty()) {
            if event.due > time {
                self.due = Some(self.due.map_or(event.due, |earlier| earlier.min(event.due)));
                continue;
            }
            let accepted = std::mem::take(&mut event.accepted);
            let is_filtered = accepted != event.unstored;
            let group = *groups.entry(std::mem::take(&mut event.unstored)).or_insert_with_key(|sinks| {
                self.storing.push(FinishedGroup { sinks: sinks.clone(), events: Vec::new(), filtered: Vec::new() });
                self.storing.len() - 1
            });
            self.storing[group].events.push(event.id);
            self.storing[group].filtered.extend(is_filtered.then_some((event.id, accepted)));
            self.unstored_count -= 1;
            event.due = Millis::MAX;
        }
        &self.storing
    }

    pub fn on_stored(&mut self) {
        for FinishedGroup { sinks, events, .. } in std::mem::take(&mut self.storing) {
            for id in events {
                let at = self.find(id).expect("an event is tracked until it is stored");
                self.events[at].sinks.remove_all(&sinks);
            }
        }
        for (id, sink) in std::mem::take(&mut self.parking) {
            let at = self.find(id).expect("an event is tracked until it is stored");
            self.events[at].sinks.remove(sink);
        }
        self.events.retain(|event| !event.sinks.is_empty());
    }
}
