//! The events that a scheduler has in memory, in one FIFO queue per key, and the limits on their number and size.

use std::collections::VecDeque;
use std::sync::Arc;

use foldhash::HashMap;

use crate::event::{Event, OrderKey};
use crate::store::{BatchLimit, Millis, Tries};

/// Where a queue's events came from. Each origin has its own memory limit, so that none can starve another.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    /// Read from the source, and not parked.
    Fresh,
    /// Parked, but never tried.
    Untried,
    /// Parked after a failure.
    Retry,
}

pub struct KeyQueue {
    pub origin: Origin,
    pub events: VecDeque<Arc<Event>>,
    /// The failures of the first event.
    pub tries: Tries,
    /// How many of the first events are being sent.
    pub in_flight: usize,
    /// The largest batch that its events may join.
    pub max_batch: usize,
    /// When the key was read or its last request was accepted. 0 if it was loaded, and so is part of a backlog.
    pub ready_at: Millis,
}

pub struct KeyQueues {
    by_key: HashMap<OrderKey, KeyQueue>,
    /// Indexed by `Origin`, as is `used`.
    capacity: [BatchLimit; 3],
    used: [BatchLimit; 3],
}

impl KeyQueues {
    pub fn new(BatchLimit { events, bytes }: BatchLimit) -> Self {
        let capacity = [(4 * events, 4 * bytes), (2 * events, 2 * bytes), (events.div_ceil(2), bytes)];
        let capacity = capacity.map(|(events, bytes)| BatchLimit { events, bytes });
        Self { by_key: HashMap::default(), capacity, used: [BatchLimit { events: 0, bytes: 0 }; 3] }
    }

    /// Returns the origin's free capacity, or `None` if less than a quarter is free, which is not worth a query.
    pub fn free_capacity(&self, origin: Origin) -> Option<BatchLimit> {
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

    pub fn get_mut(&mut self, key: OrderKey) -> Option<&mut KeyQueue> {
        self.by_key.get_mut(&key)
    }

    pub fn origin_of(&self, key: OrderKey) -> Option<Origin> {
        self.by_key.get(&key).map(|queue| queue.origin)
    }

    pub fn is_in_flight(&self, key: OrderKey) -> bool {
        self.by_key.get(&key).is_some_and(|queue| queue.in_flight > 0)
    }

    /// Returns whether another key of this event's table has a later event in memory.
    pub fn has_later_row(&self, event: &Event) -> bool {
        let last_events = self.by_key.values().filter_map(|queue| queue.events.back());
        last_events.filter(|it| it.key != event.key).any(|it| it.id > event.id && it.aggregate == event.aggregate)
    }

    /// Returns the matching keys in sorted order, which keeps the simulation deterministic.
    pub fn keys(&self, is_wanted: impl Fn(&KeyQueue) -> bool) -> Vec<OrderKey> {
        let mut keys: Vec<_> = self.by_key.iter().filter(|(_, queue)| is_wanted(queue)).map(|(key, _)| *key).collect();
        keys.sort_unstable();
        keys
    }

    /// Appends the event to its key's queue. Returns the queue if it is new. Only then are the other arguments used.
    pub fn push(&mut self, event: Arc<Event>, origin: Origin, tries: Tries, max_batch: usize) -> Option<&mut KeyQueue> {
        let queue = self.by_key.entry(event.key).or_insert_with(|| KeyQueue {
            origin,
            events: VecDeque::with_capacity(1),
            tries,
            in_flight: 0,
            max_batch,
            ready_at: 0,
        });
        add(&mut self.used[queue.origin as usize], &event);
        queue.events.push_back(event);
        (queue.events.len() == 1).then_some(queue)
    }

    /// Removes the key's events in flight, calling `each` on them. Returns whether the queue has more events.
    pub fn remove_in_flight(&mut self, key: OrderKey, mut each: impl FnMut(&Event, Origin, Tries)) -> bool {
        let Some(queue) = self.by_key.get_mut(&key) else { return false };
        for event in queue.events.drain(..std::mem::take(&mut queue.in_flight)) {
            subtract(&mut self.used[queue.origin as usize], &event);
            each(&event, queue.origin, std::mem::take(&mut queue.tries));
        }
        let has_more = !queue.events.is_empty();
        if !has_more {
            self.by_key.remove(&key);
        }
        has_more
    }

    pub fn remove(&mut self, key: OrderKey) -> Option<KeyQueue> {
        let queue = self.by_key.remove(&key)?;
        for event in &queue.events {
            subtract(&mut self.used[queue.origin as usize], event);
        }
        Some(queue)
    }

    /// Reinserts only the events in flight of a queue that was removed and parked.
    pub fn keep_in_flight(&mut self, key: OrderKey, mut queue: KeyQueue) {
        if queue.in_flight > 0 {
            queue.events = queue.events.drain(..queue.in_flight).collect();
            queue.origin = Origin::Untried;
            for event in &queue.events {
                add(&mut self.used[Origin::Untried as usize], event);
            }
            self.by_key.insert(key, queue);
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
