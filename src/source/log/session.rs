//! The state that the leader's tasks (reader, watcher, checkpointer and feeds) share, for as long as it has the lease.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Instant;

use parking_lot::Mutex;
use tokio::sync::{Notify, SetOnce, mpsc, watch};
use tokio::task::JoinSet;

use super::buffer::{Buffer, Capacity};
use super::cascades::PendingWrites;
use super::checkpoint::Checkpoint;
use super::claims::Claims;
use super::duplicates::DuplicateFilter;
use super::feed::LogFeed;
use super::health::Health;
use super::holds::UnstoredWrites;
use super::snapshot::task::CHUNK;
use super::stream_position::StreamPosition;
use super::{Candidate, LogCapture, SentTracker, backfill, reader, watcher};
use crate::error::{Error, Result};
use crate::event::{Event, Lsn};
use crate::runtime::stall::Task;
use crate::source::{CaptureSettings, Feed, PARKED_CHECK_INTERVAL, SinkChecks};
use crate::store::{JournalCursors, Millis, SinkScope, SnapshotRequests};

/// The same as a scheduler's limit for new events in memory.
const BUFFER_CAPACITY: Capacity = Capacity { events: 16_384, bytes: 16 << 20, snapshot_rows: CHUNK.events };

pub struct Session {
    pub(super) capture: Arc<LogCapture>,
    pub(super) lease: i64,
    pub(super) sent_tracker: Arc<SentTracker>,
    /// Tracks the operation in progress, so that a stall can be reported.
    pub(super) task: Arc<Task>,
    /// The current settings. The schema and the sinks may change during a session, but the rules may not.
    pub(super) reloads: watch::Receiver<Arc<CaptureSettings>>,
    pub(super) health: watch::Sender<Health>,
    pub(super) buffer: Mutex<Buffer<Checkpoint>>,
    pub(super) index_writes: Mutex<PendingWrites>,
    pub(super) set_writes: Mutex<UnstoredWrites>,
    pub(super) claims: Claims,
    /// Some hold may exist, so an event may have to wait behind it.
    pub(super) has_holds: AtomicBool,
    /// A hold may have ended. Otherwise the reader checks for that only now and then.
    pub(super) has_ended_holds: AtomicBool,
    /// Tells the sinks that there may be events for them.
    pub(super) events_available: watch::Sender<()>,
    /// Tells the checkpointer that there may be something to store.
    pub(super) buffer_changed: Notify,
    /// Tells the reader that a checkpoint has been stored.
    pub(super) flushed: Notify,
    /// Asks a sink to park the events that it has in memory. Keyed by the sink's index in the buffer.
    pub(super) park_requests: Mutex<HashMap<usize, Arc<Notify>>>,
    /// Locked while a checkpoint is being stored. No sink may attach meanwhile, as its events would not be journaled.
    pub(super) flushing: tokio::sync::Mutex<()>,
    /// The stored positions when the session began. The log and the journal may repeat events from there on.
    initial_lsn: Lsn,
    initial_cursors: JournalCursors,
    /// The last checkpoint that the reader pushed, which may not be stored yet.
    pub(super) checkpoint: watch::Sender<Option<Checkpoint>>,
    /// The position before which the server may discard its log.
    pub(super) confirmed: watch::Sender<Lsn>,
    pub(super) requests: watch::Sender<SnapshotRequests>,
    pub checks: watch::Sender<Option<Arc<SinkChecks>>>,
    /// When the lease expires, measured from just before its last renewal was sent.
    pub(super) leader_until: watch::Sender<tokio::time::Instant>,
    /// The error that ends the session.
    pub(super) fatal_error: SetOnce<Error>,
}

impl Session {
    /// Starts reading the log, for an instance that has just taken the lease. Dropping the returned tasks stops that.
    pub(super) async fn start(candidate: &Candidate<'_>, lease: i64) -> Result<(Arc<Self>, JoinSet<()>)> {
        let capture = candidate.capture;
        let mut checkpoint = capture.checkpoint().await?;
        let cursors = capture.stores.checkpoints.cursors().await?;
        if let Some((checkpoint, json)) = checkpoint.as_mut().zip(capture.stores.checkpoints.partitions().await?) {
            checkpoint.partitions =
                serde_json::from_str(&json).map_err(|_| Error::internal("the stored partitions cannot be read"))?;
        }
        let config = candidate.settings.borrow().config.clone();
        let sinks = Vec::from_iter(config.sinks.iter().map(|sink| capture.table.scope(&config, sink).id));
        let newest_stored = capture.table.stores.admin.newest_id().await?;
        let buffer = Buffer::new(BUFFER_CAPACITY, &sinks, cursors.clone(), newest_stored, Instant::now());
        let has_holds = capture.has_sets && capture.stores.sets.has_holds().await?;
        let session = Arc::new(Self {
            capture: capture.clone(),
            lease,
            sent_tracker: candidate.sent_tracker.clone(),
            task: candidate.task.clone(),
            reloads: candidate.settings.clone(),
            health: candidate.health.clone(),
            claims: Claims::new(buffer.first_id()),
            buffer: Mutex::new(buffer),
            index_writes: Mutex::default(),
            set_writes: Mutex::default(),
            has_holds: has_holds.into(),
            has_ended_holds: has_holds.into(),
            events_available: watch::Sender::new(()),
            buffer_changed: Notify::new(),
            flushed: Notify::new(),
            park_requests: Mutex::default(),
            flushing: tokio::sync::Mutex::default(),
            initial_lsn: checkpoint.as_ref().map(Checkpoint::min_needed_lsn).unwrap_or_default(),
            initial_cursors: cursors,
            checkpoint: watch::Sender::default(),
            confirmed: watch::Sender::default(),
            requests: watch::Sender::default(),
            checks: watch::Sender::default(),
            leader_until: watch::Sender::new(tokio::time::Instant::now()),
            fatal_error: SetOnce::new(),
        });
        let mut tasks = JoinSet::new();
        let (reports, report_receiver) = mpsc::channel(1);
        tasks.spawn(session.clone().check_sinks());
        tasks.spawn(watcher::run(session.clone(), reports));
        let (backfills, backfill_receiver) = mpsc::channel(1);
        tasks.spawn(backfill::run(session.clone(), backfills));
        tasks.spawn(reader::run(session.clone(), checkpoint, report_receiver, backfill_receiver));
        Ok((session, tasks))
    }

    pub(super) fn settings(&self) -> Arc<CaptureSettings> {
        self.reloads.borrow().clone()
    }

    /// Opens the feed of a registered sink. Any earlier feed of the same sink must have been dropped.
    pub async fn open_feed(self: &Arc<Self>, sink: &SinkScope, digest: i64) -> Result<Arc<dyn Feed>> {
        let duplicates =
            DuplicateFilter::load(&*self.capture.stores.retry_store, sink, self.initial_lsn, &self.initial_cursors)
                .await?;
        let first_needed = self.capture.stores.checkpoints.cursors().await?.first_needed();
        let discarded_end = self.capture.stores.journal.discarded_end(first_needed).await?;
        let _no_flush = self.flushing.lock().await;
        let position = self.buffer.lock().attach(sink.id, Instant::now());
        Ok(Arc::new(LogFeed::new(self.clone(), sink.clone(), digest, position, duplicates, discarded_end)))
    }

    /// Call this after dropping a sink's feed. The sink's events go to the journal until another feed is opened.
    pub fn close_feed(&self, sink: i64) {
        self.buffer.lock().detach(sink);
        self.buffer_changed.notify_one();
    }

    /// Tells whoever has paused the sink that it has stopped, once its progress is stored. It must have no feed.
    pub async fn confirm_pause(&self, sink: i64, paused_at: Millis) {
        let end = self.buffer.lock().end_id();
        let renewed_after = tokio::time::Instant::now() + self.settings().config.dispatch.lease;
        self.expedite_flush();
        // Each checkpoint renews the lease, from a time just after it has taken the sinks' cursors.
        let mut renewals = self.leader_until.subscribe();
        while *renewals.borrow_and_update() < renewed_after || self.buffer.lock().first_id() < end {
            _ = renewals.changed().await;
        }
        let controls = &self.capture.table.stores.controls;
        self.task.retry_forever("confirm a pause", || controls.confirm_pause(sink, paused_at)).await;
    }

    /// Polls all sinks in one query, so that those without parked events need no queries of their own.
    async fn check_sinks(self: Arc<Self>) {
        loop {
            let checked_at = tokio::time::Instant::now();
            let query = || self.capture.table.stores.parked.check_sinks();
            let sinks = self.task.retry_forever("load parked events", query).await;
            self.checks.send_replace(Some(Arc::new(SinkChecks { checked_at, sinks })));
            tokio::time::sleep(PARKED_CHECK_INTERVAL).await;
        }
    }

    /// Appends events and the checkpoint that follows them to the buffer, waiting for room if necessary.
    pub(super) async fn push(&self, events: Vec<Event>, mut checkpoint: Checkpoint) {
        checkpoint.index_writes = self.index_writes.lock().count();
        checkpoint.set_writes = self.set_writes.lock().count();
        let has_events = !events.is_empty();
        while has_events && self.buffer.lock().is_full() {
            self.flushed.notified().await;
        }
        self.checkpoint.send_replace(Some(checkpoint.clone()));
        self.buffer.lock().push(events, checkpoint, Instant::now());
        self.events_available.send_if_modified(|()| has_events);
        self.buffer_changed.notify_one();
    }

    /// Pushes `events` with the stream's current checkpoint, so they must include every event not yet pushed.
    pub(super) async fn push_position(&self, mut events: Vec<Event>, position: &mut StreamPosition) {
        self.admit(&mut events, position).await;
        self.push_admitted(events, position).await;
        if self.set_writes.lock().history_bytes() > BUFFER_CAPACITY.bytes {
            self.flush().await;
        }
    }

    /// Like `push_position`, for events that need not wait behind any hold.
    pub(super) async fn push_admitted(&self, events: Vec<Event>, position: &mut StreamPosition) {
        self.queue_set_writes(position);
        let checkpoint = position.current_checkpoint();
        self.sent_tracker.merge(checkpoint.id, &checkpoint.sent);
        self.push(events, checkpoint).await;
    }

    /// Calls `push_position`, and then waits until the checkpoint and all pending writes are stored.
    pub(super) async fn store_position(&self, events: Vec<Event>, position: &mut StreamPosition) {
        self.push_position(events, position).await;
        self.flush().await;
        self.index_writes.lock().release_stored();
    }

    /// Waits until the last checkpoint is stored, so that nothing before it will be read again.
    pub(super) async fn flush(&self) {
        self.expedite_flush();
        while !self.buffer.lock().is_flushed() {
            self.flushed.notified().await;
        }
    }

    /// Has the last checkpoint stored without waiting for any sink.
    pub(super) fn expedite_flush(&self) {
        self.buffer.lock().expedite_flush();
        self.buffer_changed.notify_one();
    }

    pub(super) fn end(&self, why: Error) {
        _ = self.fatal_error.set(why);
    }

    /// Ends the session because a feed found the lease lost. Never returns, since the session's state is now invalid.
    pub(super) async fn lose_leadership<T>(&self) -> T {
        self.end(leadership_lost());
        std::future::pending().await
    }
}

pub(super) fn leadership_lost() -> Error {
    Error::unavailable("another instance has taken the slot over")
}
