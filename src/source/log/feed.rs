//! One sink's interface to the log capture. Reads its new events from the buffer or the journal, loads its parked
//! events from the retry store, and records the outcomes.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use tokio::sync::{Mutex, Notify, watch};

use super::LogCapture;
use super::barriers::{self, Barriers};
use super::duplicates::DuplicateFilter;
use super::retraction::is_for_row_readers;
use super::session::Session;
use crate::error::{Error, Result};
use crate::event::{Event, OrderKey};
use crate::model::subscription::Subscription;
use crate::source::parking::ParkedLoader;
use crate::source::{Feed, NewEvents, Parked, Remainder, SinkChecks};
use crate::store::{BatchLimit, Delivery, DeliveryState, DueQuery, EventsToPark, IdRanges, SinkOutcomes, SinkScope};

const VISIBILITY_TIMEOUT: Duration = Duration::from_secs(5);

pub struct LogFeed {
    session: Arc<Session>,
    /// The sink's index in the buffer.
    sink: usize,
    /// The sink's `SinkConfig::digest` when the feed was opened.
    digest: i64,
    loader: ParkedLoader,
    duplicates: DuplicateFilter,
    /// No event from this id on was discarded. A discard needs a pause, so it cannot happen while the feed is open.
    discarded_end: Option<i64>,
    park_request: Arc<Notify>,
    barriers: Mutex<Barriers>,
    /// The block of journal events that the sink is reading, cached between reads.
    block: Mutex<Vec<Arc<Event>>>,
}

impl LogFeed {
    pub fn new(
        session: Arc<Session>,
        scope: SinkScope,
        digest: i64,
        sink: usize,
        duplicates: DuplicateFilter,
        discarded_end: Option<i64>,
    ) -> Self {
        let park_request = Arc::<Notify>::default();
        session.park_requests.lock().insert(sink, park_request.clone());
        let loader = ParkedLoader::new(session.capture.table.clone(), scope);
        let barriers = Mutex::new(Barriers::new());
        Self {
            session,
            sink,
            digest,
            loader,
            duplicates,
            discarded_end,
            park_request,
            barriers,
            block: Mutex::default(),
        }
    }

    /// Returns the subscription under the current schema, or `None` once a reload has changed or removed the sink. The
    /// old destination must not receive events that the new subscription selects.
    fn subscription(&self) -> Option<Arc<Subscription>> {
        let settings = self.session.settings();
        let name = &self.loader.sink.name;
        let is_current = settings.config.sinks.iter().any(|sink| sink.digest == self.digest && sink.name == *name);
        settings.subscriptions.get(name).filter(|_| is_current).cloned()
    }

    /// Returns the sink's next unread events: from the buffer, or from the journal if the sink is further behind.
    async fn unread(&self, limit: BatchLimit) -> Result<Vec<Arc<Event>>> {
        let mut block = self.block.lock().await;
        let next = {
            let buffer = self.session.buffer.lock();
            if let Some(events) = buffer.unread(self.sink) {
                block.clear();
                return Ok(take_batch(events, limit));
            }
            buffer.progress(self.sink).next_id()
        };
        if block.last().is_none_or(|last| last.id < next) {
            block.clear();
            let stored = self.session.capture.stores.journal.read_journal(next).await?;
            let origin = self.session.settings().config.name.as_deref().map(Arc::from);
            block.extend(stored.into_iter().map(|event| Arc::new(super::complete_stored(event, &origin))));
        }
        let buffer = self.session.buffer.lock();
        Ok(take_batch(block.iter().filter(|event| buffer.progress(self.sink).is_unread(event.id)), limit))
    }

    /// Returns the ids of those of the events that an operator has discarded.
    async fn discarded(&self, events: &[Arc<Event>]) -> Result<IdRanges> {
        match events.first().zip(events.last()).filter(|(first, _)| Some(first.id) < self.discarded_end) {
            Some((first, last)) => {
                self.session.capture.stores.journal.discarded(self.sink_id(), first.id..last.id + 1).await
            }
            None => Ok(IdRanges::default()),
        }
    }

    /// A replay can bring this sink an event that no sink has read from the log's stream.
    async fn claim_replays(&self, parked: &mut Parked) -> Result<()> {
        let events = parked.events.iter().map(|(event, _)| event);
        let replays = Vec::from_iter(events.filter(|event| event.replay.is_some()).cloned());
        if replays.is_empty() {
            return Ok(());
        }
        let claiming = self.session.claims.begin().await;
        let suppressed = claiming.suppressed(&self.session.capture, &replays).await?;
        for event in &replays {
            claiming.claim(event);
        }
        let skipped = parked.events.extract_if(.., |(event, _)| suppressed.contains(&event.id));
        parked.unsendable.extend(skipped.map(|(event, _)| Delivery::new(event.id, event.key, DeliveryState::Accepted)));
        Ok(())
    }
}

impl LogCapture {
    /// Waits until a new read of the database sees the events' changes. The log can be ahead of that, for long under
    /// synchronous replication, and a sink that reads rows would then get no event for the new state.
    pub async fn await_visible(&self, events: &[Arc<Event>]) -> Result<()> {
        let logged = events.iter().filter_map(|event| event.logged.as_ref());
        let mut commits = Vec::from_iter(logged.filter(|logged| !logged.is_snapshot));
        commits.dedup_by_key(|logged| logged.position.lsn);
        if commits.is_empty() {
            return Ok(());
        }
        let late = |_| Error::unavailable("a commit that is in the log is not visible yet: it may wait for a standby");
        tokio::time::timeout(VISIBILITY_TIMEOUT, self.source.await_visible(&commits)).await.map_err(late)?
    }
}

impl Drop for LogFeed {
    fn drop(&mut self) {
        self.session.park_requests.lock().retain(|_, request| !Arc::ptr_eq(request, &self.park_request));
    }
}

/// Returns the first events, up to the one that reaches the limit.
fn take_batch<'a>(events: impl Iterator<Item = &'a Arc<Event>>, limit: BatchLimit) -> Vec<Arc<Event>> {
    let mut bytes = 0;
    let fits = |event: &&Arc<Event>| {
        let earlier = bytes;
        bytes += event.size();
        earlier < limit.bytes
    };
    events.take(limit.events).take_while(fits).cloned().collect()
}

#[async_trait]
impl Feed for LogFeed {
    fn sink_id(&self) -> i64 {
        self.loader.sink.id
    }

    async fn read(&self, limit: BatchLimit, may_have_parked: bool) -> Result<(NewEvents, Remainder)> {
        let Session { buffer, capture, .. } = &*self.session;
        let unread = self.unread(limit).await?;
        let discarded = self.discarded(&unread).await?;
        let claiming = self.session.claims.begin().await;
        let suppressed = claiming.suppressed(capture, &unread).await?;

        let Some(subscription) = self.subscription() else { return Ok((NewEvents::default(), Remainder::Blocked)) };
        // The unredacted originals are what gets parked, since all sinks share the stored event.
        let mut originals = Vec::new();
        let mut events = Vec::new();
        let mut filtered_ids = IdRanges::default();
        let mut filtered = 0;
        let mut last = None;
        for original in unread {
            // A released event waits for its checkpoint, since `DuplicateFilter` would not recognise a second copy.
            if original.logged.as_ref().is_some_and(|it| it.copy_of.is_some())
                && original.id >= buffer.lock().first_id()
            {
                break;
            }
            let mut event = original.clone();
            let is_skipped = !(event.is_for_sinks() || self.loader.sink.reads_rows && is_for_row_readers(&event))
                || suppressed.contains(&event.id)
                || discarded.contains(event.id)
                || self.duplicates.is_duplicate(&event);
            let is_wanted = !is_skipped && subscription.admit(&mut event);
            if (last.is_none() || event.is_barrier())
                && !barriers::may_hand_out(&buffer.lock(), self.sink, is_wanted.then_some(&event), last.is_some())
            {
                if last.is_none() && buffer.lock().makes_no_progress(self.sink) {
                    self.park_request.notify_one();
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
            } else if !is_skipped {
                filtered_ids.push(event.id..event.id + 1);
                filtered += 1;
            }
        }
        if let Some(event) = events.last() {
            claiming.claim(event);
        }
        drop(claiming);
        let Some(last) = last else {
            let buffer = buffer.lock();
            let is_behind = buffer.progress(self.sink).next_id() < buffer.end_id();
            return Ok((NewEvents::default(), if is_behind { Remainder::Blocked } else { Remainder::Nothing }));
        };
        let keys = HashSet::<OrderKey>::from_iter(events.iter().filter(|_| may_have_parked).map(|event| event.key));
        let keys = Vec::from_iter(keys.into_iter().map(|key| (&self.loader.sink, key)));
        let mut parked_keys =
            HashSet::from_iter(capture.table.stores.parked.parked_keys(&keys).await?.into_iter().map(|(_, key)| key));
        let blocked =
            self.barriers.lock().await.blocked(&*capture.stores.retry_store, &self.loader.sink, &events).await?;
        parked_keys.extend(blocked.into_iter().map(|event| event.key));

        let mut buffer = buffer.lock();
        buffer.hand_out(self.sink, originals, last, Instant::now());
        buffer.mark_filtered(self.sink, &filtered_ids);
        self.session.buffer_changed.notify_one();
        let has_more = buffer.progress(self.sink).next_id() < buffer.end_id();
        Ok((NewEvents { events, parked_keys, filtered }, if has_more { Remainder::Ready } else { Remainder::Nothing }))
    }

    async fn load(&self, query: &DueQuery) -> Result<Parked> {
        let Some(subscription) = self.subscription() else { return Ok(Parked::default()) };
        let mut parked = self.loader.load(query, &subscription, None).await?;
        self.claim_replays(&mut parked).await?;
        let retry_store = &*self.session.capture.stores.retry_store;
        self.barriers.lock().await.retain_sendable(retry_store, &self.loader.sink, query.now, &mut parked).await?;
        Ok(parked)
    }

    async fn record(&self, record: &SinkOutcomes) -> Result<()> {
        let Session { buffer, capture, lease, .. } = &*self.session;
        let deliveries = &record.deliveries;
        // Store supersessions first: a recorded event is not sent again, so a crash in between would lose them.
        capture.table.stores.supersessions.supersede(self.loader.sink.id, &record.supersessions).await?;
        let (accepted, parked): (Vec<_>, Vec<_>) =
            deliveries.iter().partition(|it| it.state == DeliveryState::Accepted);
        if !deliveries.is_empty() {
            let (events, journal_end) = {
                let buffer = buffer.lock();
                let handed_out = parked.iter().filter_map(|it| buffer.progress(self.sink).handed_out_event(it.event));
                (Vec::from_iter(handed_out.cloned()), buffer.first_id())
            };
            let parkable = EventsToPark { events: &events, journal_end };
            if !capture.stores.retry_store.park(&self.loader.sink, *lease, parkable, deliveries).await? {
                return self.session.lose_leadership().await;
            }
            self.barriers.lock().await.mark_recorded(&events, deliveries);
        }
        let mut buffer = buffer.lock();
        let now = Instant::now();
        buffer.mark_handled(self.sink, parked.iter().map(|it| it.event), false, now);
        buffer.mark_handled(
            self.sink,
            record.accepted.iter().copied().chain(accepted.iter().map(|it| it.event)),
            true,
            now,
        );
        if !accepted.is_empty() {
            buffer.mark_progressing(self.sink);
        }
        self.session.buffer_changed.notify_one();
        // A barrier may have been waiting for these.
        self.session.events_available.send_if_modified(|()| buffer.progress(self.sink).next_id() < buffer.end_id());
        Ok(())
    }

    async fn spill_requested(&self) {
        self.park_request.notified().await;
    }

    fn events_available(&self) -> watch::Receiver<()> {
        self.session.events_available.subscribe()
    }

    fn checks(&self) -> watch::Receiver<Option<Arc<SinkChecks>>> {
        self.session.checks.subscribe()
    }

    fn leader_until(&self) -> watch::Receiver<tokio::time::Instant> {
        self.session.leader_until.subscribe()
    }
}
