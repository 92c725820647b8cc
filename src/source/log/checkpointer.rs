//! Stores checkpoints, and with each one journals the events that sinks still need. Each write also renews the lease.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::time::{sleep_until, timeout};
use tokio_util::sync::CancellationToken;

use super::LogCapture;
use super::checkpoint::Checkpoint;
use super::partitions::KnownPartitions;
use super::session::{Session, leadership_lost};
use crate::error::{Error, Result};
use crate::event::Lsn;
use crate::store::{BufferedEvents, CheckpointOutcome, CheckpointWrite, JournalCursors, Millis};

/// How often the sinks' progress is checked while they have unfinished events.
const POLL_INTERVAL: Duration = Duration::from_millis(50);
const MAX_RENEWAL_INTERVAL: Duration = Duration::from_millis(1500);
/// How often a sink's progress through the journal is stored, and the blocks behind it are deleted.
const CURSOR_INTERVAL: Duration = Duration::from_millis(100);
/// How often to prune the journal of large events, which stay in it for as long as they are parked.
const PRUNE_INTERVAL: Duration = Duration::from_secs(10);
/// How often to look for such events among blocks that are kept, of which there can be millions.
const FULL_PRUNE_INTERVAL: Duration = Duration::from_mins(10);
/// A mark that has not come by after this much more of the log belongs to a transaction that failed.
const MARK_LIFETIME: Duration = Duration::from_hours(24);

/// The reader counts as late if it has just read a commit that is this old.
const LATE_COMMIT: jiff::SignedDuration = jiff::SignedDuration::from_secs(10);

pub struct Checkpointer {
    session: Arc<Session>,
    stored_at: Option<Instant>,
    stored_cursors: JournalCursors,
    stored_partitions: Arc<KnownPartitions>,
    /// The parts of the stored checkpoint that pruning must respect.
    stored_progress: StoredProgress,
    prune_at: Instant,
    /// The id below which only kept blocks and those of parked events are left, and when the scan to there began.
    pruned: (i64, Instant),
    prune_kept_at: Instant,
    prune_dispositions_at: Instant,
    /// The ids of the stored checkpoint's cascade indexes, and of former indexes whose entries are yet to be deleted.
    stored_indexes: Option<Vec<i64>>,
    former_indexes: Vec<RangeInclusive<i64>>,
}

#[derive(Clone, Copy, Default)]
struct StoredProgress {
    position: Lsn,
    /// The position of the last commit.
    commit: Option<Lsn>,
    /// The time of the last commit, if no table is behind.
    time: Millis,
    /// The first journal entry of a change set that is still open.
    first_open: Option<i64>,
}

impl StoredProgress {
    fn new(checkpoint: &Checkpoint) -> Self {
        let position = checkpoint.min_needed_lsn();
        let micros = checkpoint.sent.commit.micros.filter(|_| position == checkpoint.position.lsn);
        let first_open = checkpoint.open_sets.iter().map(|open| open.set.first_event).min();
        Self { position, commit: Some(checkpoint.sent.commit.lsn), time: micros.unwrap_or(0) / 1000, first_open }
    }
}

/// Returns the time of the checkpoint's last commit, if that is later than `stored` and the reader is late with it. The
/// changes after it then wait in the database's log, however quickly the sinks take what they get.
fn late_commit(checkpoint: &Checkpoint, stored: StoredProgress) -> Option<Arc<str>> {
    let commit = Some(&checkpoint.sent.commit).filter(|commit| stored.commit.is_some_and(|lsn| commit.lsn > lsn))?;
    let time = jiff::Timestamp::from_microsecond(commit.micros?).ok()?;
    (jiff::Timestamp::now().duration_since(time) >= LATE_COMMIT).then(|| time.to_string().into())
}

impl Checkpointer {
    pub fn new(session: Arc<Session>) -> Self {
        Self {
            session,
            stored_at: None,
            stored_cursors: JournalCursors::default(),
            stored_partitions: Arc::default(),
            stored_progress: StoredProgress::default(),
            prune_at: Instant::now(),
            pruned: (0, Instant::now()),
            prune_kept_at: Instant::now(),
            prune_dispositions_at: Instant::now() + PRUNE_INTERVAL,
            stored_indexes: None,
            former_indexes: Vec::new(),
        }
    }

    /// Runs until `end` is cancelled or an error occurs. It must not retry while the database is unavailable, or a
    /// database server that is shutting down would wait for this capture.
    pub async fn run(&mut self, end: &CancellationToken) -> Result<()> {
        let session = self.session.clone();
        let renewal_interval = MAX_RENEWAL_INTERVAL.min(session.settings().config.dispatch.lease / 4);
        while !end.is_cancelled() {
            self.ask_stalled_sinks_to_park();
            let storing = session.task.begin("store the log's checkpoint");
            let has_stored = self.store(renewal_interval).await?;
            self.prune().await?;
            drop(storing);
            let needs_polling = session.buffer.lock().needs_polling()
                || !self.stored_cursors.sinks.is_empty()
                || !self.former_indexes.is_empty();
            let pause = if needs_polling { POLL_INTERVAL.min(renewal_interval) } else { renewal_interval };
            let now = Instant::now();
            let wake_at = if has_stored { now } else { self.stored_at.unwrap_or(now) + renewal_interval };
            tokio::select! {
                () = session.buffer_changed.notified() => {}
                () = sleep_until(wake_at.min(now + pause).into()) => {}
                () = end.cancelled() => {}
                why = session.fatal_error.wait() => return Err(why.clone()),
            }
        }
        Ok(())
    }

    /// Stores a last checkpoint, so the next leader repeats nothing, and resigns. Reads and sends must have stopped.
    pub async fn hand_over(&mut self) -> Result<()> {
        self.session.buffer.lock().expedite_flush();
        self.store(Duration::ZERO).await?;
        self.session.capture.stores.leadership.resign(self.session.lease).await
    }

    fn ask_stalled_sinks_to_park(&self) {
        let mut buffer = self.session.buffer.lock();
        buffer.detect_lack_of_progress(Instant::now());
        for (_, request) in self.session.park_requests.lock().iter().filter(|(sink, _)| buffer.should_park(**sink)) {
            request.notify_one();
        }
    }

    /// Stores whatever is due, and renews the lease at least every `renewal_interval`. Only afterwards is the
    /// checkpoint's position confirmed to the server. Returns whether anything was stored.
    async fn store(&mut self, renewal_interval: Duration) -> Result<bool> {
        let session = &*self.session;
        let _flushing = session.flushing.lock().await;
        let settings = self.session.settings();
        let waited = self.stored_at.map_or(Duration::MAX, |time| time.elapsed());
        let mut dispositions = Vec::new();
        loop {
            let (flush, cursors, buffered, sinks) = {
                let mut buffer = session.buffer.lock();
                let flush = buffer.next_flush(Instant::now());
                if flush.is_none() && waited < renewal_interval.min(CURSOR_INTERVAL) {
                    return Ok(false);
                }
                let cursors = buffer.cursors(flush.as_ref().map_or(buffer.first_id(), |flush| flush.end));
                if flush.is_none() && waited < renewal_interval && cursors == self.stored_cursors {
                    return Ok(false);
                }
                dispositions.extend(buffer.take_filtered(flush.as_ref()));
                let mut buffered = buffer.unhandled(cursors.end, Instant::now());
                if let Some(oldest) =
                    flush.as_ref().and_then(|flush| late_commit(&flush.checkpoint, self.stored_progress))
                {
                    for sink in buffer.sink_ids() {
                        buffered.entry(sink).or_insert(BufferedEvents { events: 0, oldest: Some(oldest.clone()) });
                    }
                }
                (flush, cursors, buffered, buffer.sink_ids())
            };
            let index_writes =
                session.index_writes.lock().unstored(flush.as_ref().map_or(0, |it| it.checkpoint.index_writes));
            let set_writes = session.set_writes.lock().up_to(flush.as_ref().map_or(0, |it| it.checkpoint.set_writes));
            let depends_on_sinks = flush.as_ref().is_some_and(|flush| flush.events > 0)
                || !cursors.sinks.is_empty()
                || !dispositions.is_empty()
                || !index_writes.is_empty()
                || !set_writes.is_empty();
            let partitions = flush.as_ref().map(|flush| &flush.checkpoint.partitions);
            let partitions = partitions.filter(|partitions| !Arc::ptr_eq(partitions, &self.stored_partitions));
            let write = CheckpointWrite {
                partitions: partitions.and_then(|partitions| serde_json::to_string(partitions).ok()),
                deployment: settings.config.name.as_deref().unwrap_or_default(),
                checkpoint: flush.as_ref().map(|flush| flush.checkpoint.to_json()),
                error: session.health.borrow().error().and_then(|it| serde_json::to_string(it).ok()),
                spilled: flush.as_ref().map_or(&[], |flush| &flush.spilled),
                cursors: &cursors,
                buffered: &buffered,
                dispositions: &dispositions,
                index_writes: &index_writes,
                set_writes: &set_writes,
                sinks: depends_on_sinks.then_some(&sinks),
            };
            let time_limit = settings.config.dispatch.lease.max(Duration::from_secs(30));
            let renewed_at = tokio::time::Instant::now();
            let outcome =
                timeout(time_limit, session.capture.stores.checkpoints.checkpoint(session.lease, &write)).await;
            match outcome.map_err(|_| Error::unavailable("the database did not answer in time"))?? {
                CheckpointOutcome::LeaseLost => return Err(leadership_lost()),
                CheckpointOutcome::OtherSinks(active) => {
                    session.buffer.lock().set_active_sinks(&active, Instant::now());
                    if session.buffer.lock().sink_ids() == sinks {
                        return Err(Error::unavailable("a sink of this instance has been retired"));
                    }
                    continue;
                }
                CheckpointOutcome::Stored(requests) => {
                    session.leader_until.send_replace(renewed_at + settings.config.dispatch.lease);
                    session.requests.send_if_modified(|known| std::mem::replace(known, requests) != *known);
                }
            }
            if let Some(flush) = &flush {
                self.stored_partitions = flush.checkpoint.partitions.clone();
                let indexes = flush.checkpoint.binlog_position.as_ref().map(|_| flush.checkpoint.index_ids());
                if indexes != self.stored_indexes {
                    (self.stored_indexes, self.former_indexes) = (indexes, flush.checkpoint.former_index_ids());
                }
                session.index_writes.lock().mark_stored(flush.checkpoint.index_writes);
                session.set_writes.lock().mark_stored(flush.checkpoint.set_writes);
                self.stored_progress = StoredProgress::new(&flush.checkpoint);
                session.buffer.lock().release(flush);
                session.confirmed.send_replace(flush.checkpoint.min_needed_lsn());
                session.flushed.notify_one();
                // A barrier may have been waiting for its checkpoint.
                session.events_available.send_if_modified(|()| !flush.spilled.is_empty());
            }
            if cursors.first_needed() > self.stored_cursors.first_needed() && !self.stored_cursors.sinks.is_empty() {
                self.prune_at = Instant::now();
            }
            (self.stored_at, self.stored_cursors) = (Some(Instant::now()), cursors);
            return Ok(true);
        }
    }

    /// Deletes some of the blocks and marks that no sink, change set or replay needs. Returns whether more may be left.
    async fn prune_kept(&self) -> Result<bool> {
        let LogCapture { stores, has_sets, .. } = &*self.session.capture;
        let StoredProgress { position, time, first_open, .. } = self.stored_progress;
        let mut first_needed = self.stored_cursors.first_needed();
        let mut has_more = false;
        if *has_sets {
            first_needed =
                stores.sets.first_needed_event().await?.into_iter().chain(first_open).fold(first_needed, i64::min);
            // A replay needs an undo's record of the events that it compensated.
            let first_kept = stores.journal.first_kept_id().await?.map_or(first_needed, |id| id.min(first_needed));
            has_more = stores.marks.prune_marks(position, time - MARK_LIFETIME.as_millis() as i64, first_kept).await?;
        }
        let retain = self.session.settings().config.log.retain.unwrap_or_default();
        Ok(stores.journal.prune_kept(first_needed, retain).await? || has_more)
    }

    async fn prune(&mut self) -> Result<()> {
        let stores = &self.session.capture.stores;
        if self.prune_at <= Instant::now() {
            let keeps_blocks = self.session.capture.has_sets || self.session.settings().config.log.retain.is_some();
            if !keeps_blocks || self.pruned.1.elapsed() >= FULL_PRUNE_INTERVAL {
                self.pruned = (0, Instant::now());
            }
            let below = self.stored_cursors.first_needed();
            let next = stores.journal.prune_journal(self.pruned.0..below).await?;
            self.pruned.0 = next.unwrap_or(below);
            self.prune_at = Instant::now() + if next.is_some() { Duration::ZERO } else { PRUNE_INTERVAL };
        }
        if self.prune_dispositions_at <= Instant::now() {
            let started = Instant::now();
            stores.journal.prune_dispositions().await?;
            self.prune_dispositions_at =
                started + (started.elapsed() * 1000).clamp(PRUNE_INTERVAL, FULL_PRUNE_INTERVAL);
        }
        if self.prune_kept_at <= Instant::now() && self.stored_progress.position > Lsn(0) {
            let has_more = self.prune_kept().await?;
            self.prune_kept_at = Instant::now() + if has_more { Duration::ZERO } else { PRUNE_INTERVAL };
        }
        if let Some(ids) = self.former_indexes.last()
            && !stores.cascade_indexes.prune_indexes(ids.clone()).await?
        {
            self.former_indexes.pop();
        }
        Ok(())
    }
}
