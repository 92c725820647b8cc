//! Feeds one sink from the outbox or a relayed table, under one lease.
//!
//! The table has no column for the key's hash, so each instance reads every pending row and keeps its own.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use parking_lot::Mutex;

use super::{Cursor, Rollout};
use crate::error::Result;
use crate::event::{Event, Shards};
use crate::model::relay::Assigner;
use crate::model::subscription::Subscription;
use crate::source::parking::Parking;
use crate::source::{
    BatchLimit, Delivery, DeliveryState, DueQuery, EventTable, Feed, Fresh, LeaseRequest, Parked, Reading, Record,
    ShardAssignment, SourceKind,
};
use crate::store::{Outbox, SinkScope};

/// How often to ask which writers are open, while there are gaps to close.
const HIGH_WATER_MARK_INTERVAL: Duration = Duration::from_millis(250);
const SHORTEST_SWEEP_INTERVAL: Duration = Duration::from_secs(2);
const LONGEST_SWEEP_INTERVAL: Duration = Duration::from_mins(10);
/// A sweep of the closed ids gets one part in this many of the time.
const SWEEP_SHARE: u32 = 1000;

pub struct OutboxFeed {
    outbox: Arc<dyn Outbox>,
    parking: Parking,
    sink: SinkScope,
    subscription: Arc<Subscription>,
    rollout: Arc<Rollout>,
    lease: i64,
    state: Mutex<State>,
    /// For a table where a new row can get any id, even one that was just deleted. A read then does not
    /// overlap a record, and starts from the first row once the last has reached the end.
    turns: Option<tokio::sync::Mutex<()>>,
}

struct State {
    cursor: Cursor,
    has_reached_end: bool,
    next_mark_at: Instant,
    sweep: Sweep,
}

#[derive(Clone, Copy)]
enum Sweep {
    DueAt(Instant),
    Running { through: i64, spent: Duration },
}

impl State {
    /// `reached` is how far the read got.
    fn note_read(&mut self, reached: i64, took: Duration) {
        if let Sweep::Running { through, spent } = self.sweep {
            self.sweep = match reached < through {
                true => Sweep::Running { through, spent: spent + took },
                false => Sweep::DueAt(
                    Instant::now()
                        + ((spent + took) * SWEEP_SHARE).clamp(SHORTEST_SWEEP_INTERVAL, LONGEST_SWEEP_INTERVAL),
                ),
            };
        }
    }
}

impl OutboxFeed {
    pub fn new(
        table: &Arc<EventTable>,
        sink: usize,
        subscription: Arc<Subscription>,
        rollout: Arc<Rollout>,
        lease: i64,
    ) -> Self {
        let now = Instant::now();
        let state =
            State { cursor: Cursor::new(), has_reached_end: false, next_mark_at: now, sweep: Sweep::DueAt(now) };
        Self {
            outbox: table.outbox.clone(),
            parking: Parking::new(table, sink).during(rollout.clone()),
            sink: table.sinks[sink].clone(),
            subscription,
            rollout,
            lease,
            state: Mutex::new(state),
            turns: (table.holding == SourceKind::Relay(Assigner::Anyone)).then(Default::default),
        }
    }

    async fn prepare_cursor(&self, reading: &Reading) -> Result<()> {
        let now = Instant::now();
        let (starts_sweep, wants_high_water_mark) = {
            let mut state = self.state.lock();
            state.cursor.release(reading.dropped.iter().copied());
            if reading.has_gained {
                state.cursor.rewind();
                self.parking.expect_keys();
            }
            if self.turns.is_some() {
                if state.has_reached_end {
                    state.cursor.rewind();
                }
                return Ok(());
            }
            (
                matches!(state.sweep, Sweep::DueAt(due) if due <= now),
                state.cursor.has_gaps() && now >= state.next_mark_at,
            )
        };
        if starts_sweep || wants_high_water_mark {
            let high_water_mark = self.outbox.high_water_mark().await?;
            let mut state = self.state.lock();
            state.next_mark_at = now + HIGH_WATER_MARK_INTERVAL;
            high_water_mark.into_iter().for_each(|high_water_mark| state.cursor.observe(high_water_mark));
            if starts_sweep {
                state.sweep =
                    Sweep::Running { through: state.cursor.reopen().unwrap_or(i64::MIN), spent: Duration::ZERO };
            }
        }
        Ok(())
    }

    /// Stores nothing if the `epoch` is over.
    pub(super) async fn record_in(&self, epoch: Option<i64>, record: &Record) -> Result<bool> {
        let _turn = self.take_turn().await;
        self.parking.supersede(record).await?;
        let is_stored = self.outbox.record(&self.sink, self.lease, epoch, record).await?;
        if !record.deliveries.is_empty() {
            self.parking.expect_keys();
        }
        if is_stored {
            let parked = record.deliveries.iter().map(|delivery| delivery.event);
            self.state.lock().cursor.release(record.passed.iter().copied().chain(parked));
        }
        Ok(is_stored)
    }

    async fn take_turn(&self) -> Option<tokio::sync::MutexGuard<'_, ()>> {
        Some(self.turns.as_ref()?.lock().await)
    }

    /// Claims those of the events that belong to change sets. Gives the ids that are not to be sent after
    /// all: those that were suppressed first, and compensations of what this sink never got.
    async fn claim(&self, events: impl Iterator<Item = &Arc<Event>>) -> Result<HashSet<i64>> {
        let mut originals = Vec::new();
        let mut compensations = Vec::new();
        for event in events.filter(|event| event.change_set.is_some()) {
            if event.compensates.is_some() { &mut compensations } else { &mut originals }.push(event.id);
        }
        let mut allowed = HashSet::new();
        if !originals.is_empty() {
            allowed.extend(self.outbox.claim(&self.sink, &originals).await?);
        }
        if !compensations.is_empty() {
            allowed.extend(self.outbox.owed(&self.sink, &compensations).await?);
        }
        Ok(originals.into_iter().chain(compensations).filter(|id| !allowed.contains(id)).collect())
    }
}

#[async_trait]
impl Feed for OutboxFeed {
    async fn read(&self, reading: &Reading) -> Result<Fresh> {
        let _turn = self.take_turn().await;
        self.prepare_cursor(reading).await?;
        let unread = self.state.lock().cursor.unread();
        let room = BatchLimit { events: reading.room.events.min(self.parking.rows_per_read()), ..reading.room };
        let started = Instant::now();
        let found = self.outbox.unread(&self.sink, &unread, room).await?;
        let took = started.elapsed();
        let has_more = found.is_cut || found.rows.len() == room.events;
        let ids: Vec<_> = found.rows.iter().map(|row| row.id).collect();
        let (mut events, held) = self.parking.describe(found);
        if !self.rollout.understands(&events, &self.subscription).await? {
            return Ok(Fresh::default());
        }
        let foreign: Vec<_> = events.extract_if(.., |it| !it.key.is_in(reading.shards)).map(|it| it.id).collect();
        let name = |event: Arc<Event>| (event.id, event.key);
        let admission = self.parking.admit(&mut events, &self.subscription).await?;
        let mut unwanted: Vec<_> = events.extract_if(.., |it| admission.unwanted.contains(&it.id)).map(name).collect();

        // A held or postponed event is parked, with all that follows it. Parked events are claimed when they are loaded.
        let waits = |event: &&Arc<Event>| held.contains(&event.id) || admission.postponed.contains_key(&event.id);
        let mut parked_keys: HashSet<_> = events.iter().filter(waits).map(|it| it.key).collect();
        parked_keys.extend(self.parking.keys_among(&events).await?);
        let barred = self.claim(events.iter().filter(|event| !parked_keys.contains(&event.key))).await?;
        unwanted.extend(events.extract_if(.., |event| barred.contains(&event.id)).map(name));

        let mut state = self.state.lock();
        state.cursor.advance(&ids, !has_more);
        state.has_reached_end = !has_more;
        state.cursor.release(foreign.into_iter());
        state.note_read(ids.last().copied().filter(|_| has_more).unwrap_or(i64::MAX), took);
        Ok(Fresh { events, parked_keys, unwanted, has_more })
    }

    async fn load(&self, query: &DueQuery) -> Result<Parked> {
        let mut parked = self.parking.load(query, &self.subscription).await?;
        let barred = self.claim(parked.events.iter().map(|(event, _)| event)).await?;
        let dropped = parked.events.extract_if(.., |(event, _)| barred.contains(&event.id));
        parked.unsendable.extend(dropped.map(|(event, _)| Delivery::new(event.id, event.key, DeliveryState::Accepted)));
        Ok(parked)
    }

    async fn record(&self, record: &Record) -> Result<bool> {
        self.record_in(None, record).await
    }

    async fn shares(&self) -> Result<Vec<ShardAssignment>> {
        self.rollout.shares().await
    }

    async fn request_lease(&self, request_lease: LeaseRequest) -> Result<Option<Shards>> {
        self.outbox.bid_with(&self.sink, &self.rollout.instance.owner(), Some(&self.rollout.own), request_lease).await
    }
}
