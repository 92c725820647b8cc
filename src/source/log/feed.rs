//! Feeds one sink: with new events from the buffer or the journal, and with those that it has parked.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Instant;

use async_trait::async_trait;
use tokio::sync::Mutex;

use super::barriers::{self, Barriers};
use super::session::Session;
use crate::error::Result;
use crate::event::{Event, Shards};
use crate::source::parking::Parking;
use crate::source::{
    BatchLimit, DeliveryState, DueQuery, Feed, Fresh, LeaseRequest, Parked, Reading, Record, ShardAssignment,
};
use crate::store::Parkable;

pub struct LogFeed {
    session: Arc<Session>,
    sink: usize,
    /// The dispatcher's. It has every shard for as long as the session has the slot.
    lease: i64,
    parking: Parking,
    barriers: Mutex<Barriers>,
    /// The block of the journal that is being handed out.
    block: Mutex<Vec<Arc<Event>>>,
}

impl LogFeed {
    pub fn new(session: Arc<Session>, sink: usize, lease: i64) -> Self {
        let parking = Parking::new(&session.capture.table, sink);
        let barriers = Mutex::new(Barriers::new());
        Self { session, sink, lease, parking, barriers, block: Mutex::default() }
    }

    /// The next events that the sink has not been handed.
    async fn unread(&self, room: BatchLimit) -> Result<Vec<Arc<Event>>> {
        let mut block = self.block.lock().await;
        let next = {
            let buffer = self.session.buffer.lock();
            if let Some(events) = buffer.unread(self.sink) {
                block.clear();
                return Ok(fitting(events, room));
            }
            buffer.progress(self.sink).next()
        };
        if block.last().is_none_or(|last| last.id < next) {
            block.clear();
            let stored = self.session.capture.log_store.read_journal(next).await?;
            let origin = self.session.settings().config.name.as_deref().map(Arc::from);
            block.extend(stored.into_iter().map(|event| Arc::new(super::revive(event, &origin))));
        }
        let buffer = self.session.buffer.lock();
        Ok(fitting(block.iter().filter(|event| buffer.progress(self.sink).awaits(event.id)), room))
    }
}

/// As many of the events as fit, and at least one.
fn fitting<'a>(events: impl Iterator<Item = &'a Arc<Event>>, room: BatchLimit) -> Vec<Arc<Event>> {
    let mut bytes = 0;
    let fits = |event: &&Arc<Event>| {
        let earlier = bytes;
        bytes += event.size();
        earlier < room.bytes
    };
    events.take(room.events).take_while(fits).cloned().collect()
}

#[async_trait]
impl Feed for LogFeed {
    async fn read(&self, reading: &Reading) -> Result<Fresh> {
        let Session { buffer, capture, .. } = &*self.session;
        let unread = self.unread(reading.room).await?;
        let settings = self.session.settings();
        // The originals are what gets parked, since other sinks share the stored event.
        let mut originals = Vec::new();
        let mut events = Vec::new();
        let mut unwanted = Vec::new();
        let mut last = None;
        for original in unread {
            let mut event = original.clone();
            let is_repeat = self.session.repeats[self.sink].contains(&event);
            let is_wanted = !is_repeat && settings.subscriptions[self.sink].admit(&mut event);
            if (last.is_none() || event.is_barrier())
                && !barriers::may_hand_out(&buffer.lock(), self.sink, is_wanted.then_some(&event), last.is_some())
            {
                if last.is_none() && buffer.lock().is_stalled(self.sink) {
                    self.session.park_requests[self.sink].notify_one();
                }
                break;
            }
            last = Some(event.id);
            if is_wanted {
                let is_barrier = event.is_barrier();
                originals.push(original);
                events.push(event);
                if is_barrier {
                    break;
                }
            } else if !is_repeat {
                unwanted.push((event.id, event.key));
            }
        }
        let Some(last) = last else { return Ok(Fresh::default()) };
        let mut parked_keys = HashSet::from_iter(self.parking.keys_among(&events).await?);
        let blocked = self.barriers.lock().await.blocked(&*capture.log_store, &self.parking.sink, &events).await?;
        parked_keys.extend(blocked.into_iter().map(|event| event.key));

        let mut buffer = buffer.lock();
        buffer.hand_out(self.sink, originals, last, Instant::now());
        self.session.buffer_changed.notify_one();
        let has_more = buffer.progress(self.sink).next() < buffer.end_id();
        Ok(Fresh { events, parked_keys, unwanted, has_more })
    }

    async fn load(&self, query: &DueQuery) -> Result<Parked> {
        let mut parked = self.parking.load(query, &self.session.settings().subscriptions[self.sink]).await?;
        if self.parking.may_have_keys() {
            let log_store = &*self.session.capture.log_store;
            self.barriers.lock().await.sift(log_store, &self.parking.sink, query.now, &mut parked).await?;
        }
        Ok(parked)
    }

    async fn record(&self, record: &Record) -> Result<bool> {
        let Session { buffer, capture, lease, .. } = &*self.session;
        let Record { passed, deliveries, .. } = record;
        self.parking.supersede(record).await?;
        let (accepted, parked): (Vec<_>, Vec<_>) =
            deliveries.iter().partition(|it| it.state == DeliveryState::Accepted);
        if !deliveries.is_empty() {
            let (events, journal_end) = {
                let buffer = buffer.lock();
                let in_hand = parked.iter().filter_map(|it| buffer.progress(self.sink).event_in_hand(it.event));
                (Vec::from_iter(in_hand.cloned()), buffer.first_id())
            };
            let parkable = Parkable { events: &events, journal_end };
            let is_stored = capture.log_store.park(&self.parking.sink, *lease, parkable, deliveries).await;
            self.parking.expect_keys();
            if !is_stored? {
                return self.session.lose_leadership().await;
            }
            self.barriers.lock().await.note_recorded(&events, deliveries);
        }
        let mut buffer = buffer.lock();
        let now = Instant::now();
        buffer.finish(self.sink, parked.iter().map(|it| it.event), false, now);
        buffer.finish(self.sink, passed.iter().copied().chain(accepted.iter().map(|it| it.event)), true, now);
        if !accepted.is_empty() {
            buffer.note_recovery(self.sink);
        }
        self.session.buffer_changed.notify_one();
        // A barrier may have been waiting for these.
        self.session.news.send_if_modified(|()| buffer.progress(self.sink).next() < buffer.end_id());
        Ok(true)
    }

    fn has_journal(&self) -> bool {
        true
    }

    async fn pressed(&self) {
        self.session.park_requests[self.sink].notified().await;
    }

    async fn shares(&self) -> Result<Vec<ShardAssignment>> {
        Ok(vec![ShardAssignment {
            lease: self.lease,
            instance: 0,
            shards: Shards::MAX,
            is_leaving: false,
            is_live: true,
        }])
    }

    async fn request_lease(&self, request_lease: LeaseRequest) -> Result<Option<Shards>> {
        if self.session.capture.log_store.renew(self.session.lease).await? {
            Ok(Some(request_lease.keep | request_lease.take))
        } else {
            self.session.lose_leadership().await
        }
    }
}
