//! An in-memory model of the outbox and the system tables. A sink's id is its index in `Database::wants`.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use super::checker::Checker;
use crate::db::HighWaterMark;
use crate::event::{Event, OrderKey, Shards, SupersededScope};
use crate::source::{NewEvents, Parked, Read, Routed};
use crate::store::{
    Acknowledgements, Delivery, DeliveryState, DueQuery, LeaseRequest, Millis, ShardAssignment, SinkCheck, SinkSet,
    UnreadIds,
};

#[derive(Default)]
pub struct Database {
    /// For each sink, whether it wants the event with this id.
    pub wants: Vec<Box<dyn Fn(i64) -> bool>>,
    /// The key of each event that is committed and not dispatched.
    pub pending: BTreeMap<i64, i64>,
    /// The key of each event whose transaction is open.
    pub open: BTreeMap<i64, i64>,
    pub newest_committed: i64,
    /// Keyed by sink and event id, as is `finished`.
    pub parked: BTreeMap<(i64, i64), Delivery>,
    finished: HashSet<(i64, i64)>,
    /// The dead letters that are marked as superseded, by sink.
    superseded: HashMap<i64, HashSet<i64>>,
    /// By lease id: the assignment, its expiry time and its sink.
    pub leases: BTreeMap<i64, (ShardAssignment, Millis, i64)>,
    /// The leases that must give up their shards to an instance with a wider subscription.
    pub yielding: HashSet<i64>,
    /// The events that were ever stored as finished by only some of the sinks.
    pub partly_finished: BTreeSet<i64>,
    pub paused: HashSet<i64>,
    /// By sink, in microseconds.
    reserved_until: HashMap<i64, i64>,
    pub rows_read: usize,
    /// Whether reads periodically rescan the table. That would hide a gap in the ids that the cursor closed too soon,
    /// so not every run does.
    pub has_sweeps: bool,
}

fn event(id: i64, key: i64) -> Arc<Event> {
    let subject = Some(String::new());
    Event { id, key: OrderKey(key), op: "update".into(), subject, payload: "{}".into(), ..Event::default() }.into()
}

impl Database {
    fn deliveries(&self, sink: i64) -> impl Iterator<Item = &Delivery> {
        self.parked.range((sink, i64::MIN)..=(sink, i64::MAX)).map(|(_, delivery)| delivery)
    }

    fn waiting(&self, sink: i64, key: OrderKey) -> impl Iterator<Item = &Delivery> {
        self.deliveries(sink).filter(move |it| it.key == key && it.state == DeliveryState::Waiting)
    }

    pub fn dead(&self, sink: i64) -> impl Iterator<Item = &Delivery> {
        self.deliveries(sink).filter(|it| it.state == DeliveryState::Dead)
    }

    fn sinks(&self) -> impl Iterator<Item = i64> + use<> {
        0..self.wants.len() as i64
    }

    fn is_recorded(&self, sink: i64, id: i64) -> bool {
        self.parked.contains_key(&(sink, id)) || self.finished.contains(&(sink, id))
    }

    /// Returns whether, at every sink, every event is finished or is a dead letter.
    pub fn is_settled(&self) -> bool {
        self.open.is_empty()
            && self.parked.values().all(|it| it.state == DeliveryState::Dead)
            && self.pending.keys().all(|&id| self.sinks().all(|sink| self.is_recorded(sink, id)))
    }

    pub fn read(&mut self, read: &Read<i64>) -> Routed {
        let mut position = read.position.clone();
        let writers = self.open.keys().map(i64::to_string).collect();
        position.cursor.observe(HighWaterMark { max_id: self.newest_committed, writers });
        if self.has_sweeps {
            position.start_sweep_if_due(read.now);
        }
        let UnreadIds { gaps, from, except } = read.unread(&position);
        let recorded_by =
            |id| SinkSet::from_iter(read.sinks.iter().filter(|it| self.is_recorded(it.sink, id)).map(|it| it.index));
        let is_unread = |id: &i64| {
            (*id >= from || gaps.iter().any(|gap| gap.contains(id)) && !except.contains(id))
                && read.sinks.iter().any(|it| !self.is_recorded(it.sink, *id))
        };
        let unread = self.pending.iter().filter(|(id, _)| is_unread(id)).take(read.limit.events);
        let events = Vec::from_iter(unread.map(|(&id, &key)| event(id, key)));
        let ids = Vec::from_iter(events.iter().map(|event| event.id));
        let has_more = events.len() == read.limit.events;
        position.advance(read.now, &ids, has_more, 0);

        let mut routed = read.offer(&events, &ids.iter().map(|&id| (id, recorded_by(id))).collect());
        let mut new_events = Vec::new();
        for reading in &read.sinks {
            let mut own = NewEvents::default();
            for (event, route) in events.iter().zip(&mut routed).filter(|(_, it)| it.offered.contains(reading.index)) {
                if !self.wants[reading.sink as usize](event.id) {
                    own.filtered += 1;
                    continue;
                }
                route.wanted.insert(reading.index);
                own.events.push(event.clone());
                if reading.may_have_parked && self.waiting(reading.sink, event.key).next().is_some() {
                    own.parked_keys.insert(event.key);
                }
            }
            new_events.push(own);
        }
        routed.retain(|route| !route.offered.is_empty());
        self.rows_read += ids.len();
        Routed { position, has_more, events: routed, new_events, blocked_by_rollout: SinkSet::default() }
    }

    pub fn load(&self, sink: i64, query: &DueQuery) -> Parked {
        let is_wanted = |key: OrderKey| key.is_in(query.shards) && !query.except.contains(&key);
        let is_due = |it: &&Delivery| it.due.is_some_and(|due| due <= query.now) && is_wanted(it.key);
        let (untried, retries): (Vec<_>, Vec<_>) =
            self.deliveries(sink).filter(is_due).partition(|it| it.due == Some(0));
        let untried = untried.iter().flat_map(|first| self.waiting(sink, first.key).take(3)).take(query.untried);
        let found = untried.chain(retries.into_iter().take(query.retries));
        let events: Vec<_> = found.map(|it| (event(it.event, it.key.0), it.tries)).collect();
        let later = self.deliveries(sink).filter_map(|it| it.due).filter(|&due| due > query.now).min();
        let dead_keys = query.dead_keys.map(|limit| self.dead(sink).map(|it| it.key).take(limit).collect());
        let next_due = if events.is_empty() { later } else { Some(query.now) };
        Parked { next_due, events, unsendable: Vec::new(), dead_keys }
    }

    pub fn check_sinks(&self) -> HashMap<i64, SinkCheck> {
        let earliest_due = |sink| self.deliveries(sink).filter_map(|it| it.due).min();
        self.sinks()
            .map(|sink| (sink, SinkCheck { earliest_due: earliest_due(sink), ..SinkCheck::default() }))
            .collect()
    }

    /// Returns in how many milliseconds the span begins.
    pub fn reserve(&mut self, now: Millis, sink: i64, span: Duration) -> Millis {
        let reserved_until = self.reserved_until.entry(sink).or_default();
        let start = (*reserved_until).max(now * 1000);
        *reserved_until = start + span.as_micros() as i64;
        start / 1000 - now
    }

    /// Returns `false` if a lease is gone.
    pub fn record(&mut self, acks: &Acknowledgements, checkers: &mut [Checker]) -> bool {
        let Acknowledgements { sinks, finished } = acks;
        if !sinks.iter().all(|record| self.leases.contains_key(&record.lease)) {
            return false;
        }
        let mut delivered = Vec::new();
        for record in sinks {
            let sink = record.sink;
            for later in &record.supersessions {
                let SupersededScope::Key(key, _) = later.scope else { continue };
                let earlier = self.dead(sink).filter(|it| it.key == key && it.event < later.event).map(|it| it.event);
                let earlier = Vec::from_iter(earlier);
                self.superseded.entry(sink).or_default().extend(earlier);
            }
            for delivery in &record.deliveries {
                self.parked.insert((sink, delivery.event), delivery.clone());
                match delivery.state {
                    DeliveryState::Dead => checkers[sink as usize].marked_dead(delivery.event),
                    DeliveryState::Accepted => delivered.push((sink, delivery.event)),
                    DeliveryState::Waiting => {}
                }
            }
        }
        for group in finished {
            assert!(group.sinks.iter().all(|sink| sinks.iter().any(|it| it.sink == *sink)), "a sink is not fenced");
            for (&sink, &event) in group.sinks.iter().flat_map(|sink| group.events.iter().map(move |it| (sink, it))) {
                let is_filtered = group.filtered.iter().any(|(id, accepted)| *id == event && !accepted.contains(&sink));
                assert_eq!(is_filtered, !self.wants[sink as usize](event), "the disposition of {event} is wrong");
            }
            delivered.extend(group.sinks.iter().flat_map(|&sink| group.events.iter().map(move |&id| (sink, id))));
        }
        for &(sink, id) in &delivered {
            if self.wants[sink as usize](id) {
                checkers[sink as usize].marked_delivered(id, self.superseded.entry(sink).or_default());
            }
            self.parked.remove(&(sink, id));
            self.finished.insert((sink, id));
        }
        for (_, id) in delivered {
            if self.sinks().all(|sink| self.finished.contains(&(sink, id))) {
                self.pending.remove(&id);
            } else {
                self.partly_finished.insert(id);
            }
        }
        for record in sinks {
            for delivery in &record.deliveries {
                let first = self.waiting(record.sink, delivery.key).next().map(|first| (record.sink, first.event));
                first.and_then(|first| self.parked.get_mut(&first)).map(|first| first.due.get_or_insert(0));
            }
        }
        true
    }

    pub fn assignments(&self, now: Millis) -> HashMap<i64, Vec<ShardAssignment>> {
        let mut by_sink = HashMap::<_, Vec<_>>::new();
        for (lease, expiry, sink) in self.leases.values() {
            let is_leaving = lease.is_leaving || self.yielding.contains(&lease.lease) || self.paused.contains(sink);
            let assignment = ShardAssignment { is_live: *expiry > now, is_leaving, ..lease.clone() };
            by_sink.entry(*sink).or_default().push(assignment);
        }
        by_sink
    }

    /// Returns the shards granted for each request, or `None` if a lease is gone. The leases last until `expiry`.
    pub fn request_leases(
        &mut self,
        instance: i64,
        [now, expiry]: [Millis; 2],
        requests: &[(i64, LeaseRequest)],
    ) -> Option<Vec<Shards>> {
        if requests.iter().any(|(_, it)| !it.is_new && !it.ends_lease() && !self.leases.contains_key(&it.lease)) {
            return None;
        }
        let mut granted = Vec::new();
        for &(sink, request @ LeaseRequest { lease, is_leaving, .. }) in requests {
            let is_evicted = |(other, expiry, of_sink): &(ShardAssignment, Millis, i64)| {
                request.evicts && *of_sink == sink && *expiry <= now && other.instance != instance
            };
            self.leases.retain(|id, other| *id != lease && !is_evicted(other));
            let others = self.leases.values().filter(|(.., of_sink)| *of_sink == sink);
            let take = if self.paused.contains(&sink) { 0 } else { request.take };
            let shards = request.keep | others.fold(take, |free, (other, ..)| free & !other.shards);
            if !request.ends_lease() {
                let assignment = ShardAssignment { lease, instance, shards, is_leaving, is_live: true };
                self.leases.insert(lease, (assignment, expiry, sink));
            }
            granted.push(shards);
        }
        Some(granted)
    }
}
