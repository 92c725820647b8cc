//! The events that are in memory, one lane for each key, and the bounds on them.

use std::collections::VecDeque;
use std::sync::Arc;

use foldhash::HashMap;

use crate::event::{Event, OrderKey};
use crate::store::{BatchLimit, Millis, Tries};

/// Why a lane is in memory. Each origin has its own room, so that none can crowd out another.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    /// Read from the capture, and parked nowhere.
    Fresh,
    /// Parked, but never tried.
    Untried,
    /// Parked after a failure.
    Retry,
}

pub struct KeyQueue {
    pub origin: Origin,
    pub events: VecDeque<Arc<Event>>,
    /// Of the first event.
    pub tries: Tries,
    /// How many of the first events are being sent.
    pub in_flight: usize,
    /// The largest batch that its events may join.
    pub batch_limit: usize,
    /// When it was read, or its last request accepted. 0 if it was loaded, and so is part of a backlog.
    pub ready_at: Millis,
}

pub struct Window {
    lanes: HashMap<OrderKey, KeyQueue>,
    capacity: [BatchLimit; 3],
    used: [BatchLimit; 3],
}

impl Window {
    /// `capacity` is in the order of `Origin`.
    pub fn new(capacity: [BatchLimit; 3]) -> Self {
        Self { lanes: HashMap::default(), capacity, used: [BatchLimit { events: 0, bytes: 0 }; 3] }
    }

    /// `None` while there is too little to be worth a query.
    pub fn room(&self, origin: Origin) -> Option<BatchLimit> {
        let capacity = self.capacity[origin as usize];
        let used = self.used[origin as usize];
        let free = BatchLimit {
            events: capacity.events.saturating_sub(used.events),
            bytes: capacity.bytes.saturating_sub(used.bytes),
        };
        (free.events >= capacity.events.div_ceil(4) && free.bytes >= capacity.bytes.div_ceil(4)).then_some(free)
    }

    pub fn len(&self, origin: Origin) -> usize {
        self.used[origin as usize].events
    }

    pub fn lane(&mut self, key: OrderKey) -> Option<&mut KeyQueue> {
        self.lanes.get_mut(&key)
    }

    pub fn origin_of(&self, key: OrderKey) -> Option<Origin> {
        self.lanes.get(&key).map(|lane| lane.origin)
    }

    pub fn is_in_flight(&self, key: OrderKey) -> bool {
        self.lanes.get(&key).is_some_and(|lane| lane.in_flight > 0)
    }

    /// Whether it has a later event of one of the rows of this event's table.
    pub fn has_later_row(&self, event: &Event) -> bool {
        let last_events = self.lanes.values().filter_map(|lane| lane.events.back());
        last_events.filter(|it| it.key != event.key).any(|it| it.id > event.id && it.aggregate == event.aggregate)
    }

    /// Sorted, so that a run depends only on its inputs.
    pub fn keys(&self, is_wanted: impl Fn(&KeyQueue) -> bool) -> Vec<OrderKey> {
        let mut keys: Vec<_> = self.lanes.iter().filter(|(_, lane)| is_wanted(lane)).map(|(key, _)| *key).collect();
        keys.sort_unstable();
        keys
    }

    /// Gives the lane if the event opened it. It then has the given origin, tries and limit.
    pub fn push(
        &mut self,
        event: Arc<Event>,
        origin: Origin,
        tries: Tries,
        batch_limit: usize,
    ) -> Option<&mut KeyQueue> {
        let lane = self.lanes.entry(event.key).or_insert_with(|| KeyQueue {
            origin,
            events: VecDeque::with_capacity(1),
            tries,
            in_flight: 0,
            batch_limit,
            ready_at: 0,
        });
        add(&mut self.used[lane.origin as usize], &event);
        lane.events.push_back(event);
        (lane.events.len() == 1).then_some(lane)
    }

    /// Removes the events in flight, showing each to `each`. Says whether the lane has more.
    pub fn finish(&mut self, key: OrderKey, mut each: impl FnMut(&Event, Origin, Tries)) -> bool {
        let Some(lane) = self.lanes.get_mut(&key) else { return false };
        for event in lane.events.drain(..std::mem::take(&mut lane.in_flight)) {
            subtract(&mut self.used[lane.origin as usize], &event);
            each(&event, lane.origin, std::mem::take(&mut lane.tries));
        }
        let has_more = !lane.events.is_empty();
        if !has_more {
            self.lanes.remove(&key);
        }
        has_more
    }

    pub fn remove(&mut self, key: OrderKey) -> Option<KeyQueue> {
        let lane = self.lanes.remove(&key)?;
        lane.events.iter().for_each(|event| subtract(&mut self.used[lane.origin as usize], event));
        Some(lane)
    }

    /// Puts back what was in flight of a removed lane, which is parked now.
    pub fn keep_in_flight(&mut self, key: OrderKey, mut lane: KeyQueue) {
        if lane.in_flight > 0 {
            lane.events = lane.events.drain(..lane.in_flight).collect();
            lane.origin = Origin::Untried;
            lane.events.iter().for_each(|event| add(&mut self.used[Origin::Untried as usize], event));
            self.lanes.insert(key, lane);
        }
    }
}

fn add(used: &mut BatchLimit, event: &Event) {
    used.events += 1;
    used.bytes += event.size();
}

fn subtract(used: &mut BatchLimit, event: &Event) {
    used.events -= 1;
    used.bytes -= event.size();
}
