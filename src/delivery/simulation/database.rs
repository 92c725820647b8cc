//! The outbox and its bookkeeping, in memory.

use std::collections::{BTreeMap, HashSet};

use super::checker::Checker;
use crate::db::HighWaterMark;
use crate::event::{Event, OrderKey, Scope, Shards};
use crate::source::outbox::Cursor;
use crate::source::{
    Delivery, DeliveryState, DueQuery, Fresh, LeaseRequest, Millis, Parked, Reading, Record, ShardAssignment,
};
use crate::store::Unread;

#[derive(Default)]
pub struct Database {
    /// The key of each event that is committed and not dispatched.
    pub pending: BTreeMap<i64, i64>,
    /// Likewise, of those whose transactions are open.
    pub open: BTreeMap<i64, i64>,
    pub newest_committed: i64,
    pub parked: BTreeMap<i64, Delivery>,
    /// The dead letters that are noted as superseded.
    pub superseded: HashSet<i64>,
    /// Each with its expiry.
    pub leases: BTreeMap<i64, (ShardAssignment, Millis)>,
    /// The leases that have to yield to one with a wider subscription.
    pub overtaken: HashSet<i64>,
}

fn event(id: i64, key: i64) -> std::sync::Arc<Event> {
    Event {
        id,
        key: OrderKey(key),
        op: "update".into(),
        subject: Some(String::new()),
        payload: "{}".into(),
        ..Event::default()
    }
    .into()
}

impl Database {
    fn waiting(&self, key: OrderKey) -> impl Iterator<Item = &Delivery> {
        self.parked.values().filter(move |it| it.key == key && it.state == DeliveryState::Waiting)
    }

    fn dead(&self) -> impl Iterator<Item = &Delivery> {
        self.parked.values().filter(|it| it.state == DeliveryState::Dead)
    }

    pub fn read(&self, cursor: &mut Cursor, reading: &Reading) -> Fresh {
        cursor.release(reading.dropped.iter().copied());
        if reading.has_gained {
            cursor.rewind();
        }
        cursor.observe(HighWaterMark {
            max_id: self.newest_committed,
            writers: self.open.keys().map(i64::to_string).collect(),
        });
        let Unread { gaps, from, except } = cursor.unread();
        let is_unread = |id: &i64| {
            (*id >= from || gaps.iter().any(|gap| gap.contains(id)))
                && !except.contains(id)
                && !self.parked.contains_key(id)
        };
        let unread = self.pending.iter().filter(|(id, _)| is_unread(id)).take(reading.room.events);
        let mut events: Vec<_> = unread.map(|(&id, &key)| event(id, key)).collect();
        let has_more = events.len() == reading.room.events;
        cursor.advance(&Vec::from_iter(events.iter().map(|event| event.id)), !has_more);
        cursor.release(events.extract_if(.., |event| !event.key.is_in(reading.shards)).map(|event| event.id));
        let parked_keys: HashSet<_> =
            events.iter().map(|it| it.key).filter(|&key| self.waiting(key).next().is_some()).collect();
        Fresh { events, parked_keys, unwanted: Vec::new(), has_more }
    }

    pub fn load(&self, query: &DueQuery) -> Parked {
        let is_wanted = |key: OrderKey| key.is_in(query.shards) && !query.except.contains(&key);
        let is_due = |it: &&Delivery| it.due.is_some_and(|due| due <= query.now) && is_wanted(it.key);
        let (untried, retries): (Vec<_>, Vec<_>) =
            self.parked.values().filter(is_due).partition(|it| it.due == Some(0));
        let untried = untried.iter().flat_map(|first| self.waiting(first.key).take(3)).take(query.untried);
        let found = untried.chain(retries.into_iter().take(query.retries));
        let events: Vec<_> = found.map(|it| (event(it.event, it.key.0), it.tries)).collect();
        let later = self.parked.values().filter_map(|it| it.due).filter(|&due| due > query.now).min();
        let dead_keys = query.dead_keys.map(|limit| self.dead().map(|it| it.key).take(limit).collect());
        let next_due = if events.is_empty() { later } else { Some(query.now) };
        Parked { next_due, events, unsendable: Vec::new(), dead_keys }
    }

    pub fn record(&mut self, record: &Record, checker: &mut Checker) {
        let in_state = |state| record.deliveries.iter().filter(move |it| it.state == state).map(|it| it.event);
        for later in &record.supersessions {
            let Scope::Key(key, _) = later.scope else { continue };
            let earlier =
                Vec::from_iter(self.dead().filter(|it| it.key == key && it.event < later.event).map(|it| it.event));
            self.superseded.extend(earlier);
        }
        self.parked.extend(record.deliveries.iter().map(|it| (it.event, it.clone())));
        in_state(DeliveryState::Dead).for_each(|id| checker.marked_dead(id));
        for id in in_state(DeliveryState::Accepted).chain(record.passed.iter().copied()) {
            checker.marked_delivered(id, &self.superseded);
            self.pending.remove(&id);
            self.parked.remove(&id);
        }
        for delivery in &record.deliveries {
            let first = self.waiting(delivery.key).next().map(|first| first.event);
            first.and_then(|id| self.parked.get_mut(&id)).map(|first| first.due.get_or_insert(0));
        }
    }

    pub fn shares(&self, now: Millis) -> Vec<ShardAssignment> {
        let share = |(share, expiry): &(ShardAssignment, Millis)| ShardAssignment {
            is_live: *expiry > now,
            is_leaving: share.is_leaving || self.overtaken.contains(&share.lease),
            ..share.clone()
        };
        self.leases.values().map(share).collect()
    }

    pub fn request_lease(&mut self, now: Millis, term: Millis, request_lease: LeaseRequest) -> Option<Shards> {
        if self.leases.remove(&request_lease.lease).is_none() && !request_lease.is_new {
            return None;
        }
        self.leases.retain(|_, (_, expiry)| !request_lease.evicts || *expiry > now);
        let shards =
            request_lease.keep | self.leases.values().fold(request_lease.take, |free, (other, _)| free & !other.shards);
        let share = ShardAssignment {
            lease: request_lease.lease,
            instance: 0,
            shards,
            is_leaving: request_lease.is_leaving,
            is_live: true,
        };
        self.leases.extend((!request_lease.ends_lease()).then_some((request_lease.lease, (share, now + term))));
        Some(shards)
    }
}
