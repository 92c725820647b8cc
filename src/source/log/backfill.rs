//! The log capture's part in a backfill, which runs on the leader. The reader sends the markers and merges the rows
//! into the stream (`snapshot/backfill.rs`). The progress is stored only once a checkpoint covers those events.

use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{sleep, timeout};

use super::LogCapture;
use super::markers::marker;
use super::session::Session;
use super::snapshot::task::CHUNK;
use super::snapshot::{BackfillRead, BackfillReport, WAITS_FOR_CAPTURE};
use crate::error::{Error, Result};
use crate::event::{Event, EventOp, LogDetails};
use crate::model::Table;
use crate::source::backfill::{self, BackfillSource, Job, Outcome, Undelivered, WAITS_FOR_SINK};
use crate::source::{CaptureSettings, EventTable};
use crate::store::{
    BackfillPhase as Phase, Backfills, BatchLimit, Bitmap, DeadLetters, DeliveryStatus, EventFilter, IdCursor, Member,
};

/// No more rows are read while the sink's backlog has this many events.
const MAX_BACKLOG: u64 = CHUNK.events as u64;
/// How many batches the reader may send ahead of the stored progress.
const UNSAVED_BATCHES: usize = 8;
/// While no row comes, the backfill is stored this often to find out whether it has been cancelled.
const SAVE_INTERVAL: Duration = Duration::from_secs(1);
/// How long a backfill reads before others get a turn.
const TURN: Duration = Duration::from_secs(5);
const FLUSH_POLL: Duration = Duration::from_millis(5);
const DEAD_LETTER_PAGE: BatchLimit = BatchLimit { events: 1000, bytes: 4 << 20 };

/// What a backfill asks of the reader, which drops a request that has to wait.
pub enum BackfillRequest {
    /// The answer is the marker's id.
    Marker(Box<Event>, oneshot::Sender<i64>),
    Read(BackfillRead),
}

struct LogBackfills {
    session: Arc<Session>,
    reader: mpsc::Sender<BackfillRequest>,
}

pub async fn run(session: Arc<Session>, reader: mpsc::Sender<BackfillRequest>) {
    backfill::run(&LogBackfills { session, reader }).await;
}

impl Session {
    /// Returns whether a hold with an id up to `last` has the member among its keys.
    async fn is_held(&self, member: Member, last: i64) -> bool {
        if !self.capture.has_sets {
            return false;
        }
        self.bitmap_words(Bitmap::HeldKeys, &[member], i64::MIN..=last).await.contains(Bitmap::HeldKeys, member)
    }

    /// Returns whether a truncate or a resync of the table waits in a hold.
    pub(super) async fn holds_barrier(&self, table: &str) -> bool {
        let [_, has_barrier] = Member::of_table(self.settings().model.hash_name_of(table));
        self.is_held(has_barrier, i64::MAX).await
    }
}

impl LogBackfills {
    async fn ask(&self, request: BackfillRequest) -> Result<()> {
        self.reader.send(request).await.map_err(|_| Error::unavailable("the log is no longer read"))
    }

    /// Waits until the events below the id would survive a crash.
    async fn await_checkpoint(&self, end_id: i64) {
        while self.session.buffer.lock().first_id() < end_id {
            sleep(FLUSH_POLL).await;
        }
    }

    async fn is_sink_behind(&self, job: &Job<'_>) -> Result<bool> {
        Ok(job.events.stores.admin.backlog(job.sink.id, None).await?.events >= MAX_BACKLOG)
    }

    /// Returns the dead letters among the backfill's events. A `resync-end` also waits for those of the table's changes.
    async fn dead_letters(&self, job: &Job<'_>) -> Result<DeadLetters> {
        let backfill = &job.backfill;
        let filter = EventFilter { is_dead: true, aggregate: Some(backfill.table.clone()), ..EventFilter::default() };
        let mut dead = DeadLetters::default();
        let mut cursor = IdCursor::Above(backfill.first_id - 1);
        loop {
            let page = job.events.stores.admin.next_rows(&filter, cursor, DEAD_LETTER_PAGE).await?;
            let Some((last, _)) = page.last() else { return Ok(dead) };
            cursor.advance_to(last.id);
            for (row, progress) in page {
                let event = job.events.mapper.to_event(row);
                let is_own = event.recipient == Some(backfill.recipient());
                let counts = event.id < backfill.end_id && (is_own || backfill.is_enclosed);
                if counts && progress.status(job.sink.id) == DeliveryStatus::Dead {
                    dead.add(event.public_id(), is_own && event.is_barrier());
                }
            }
        }
    }
}

#[async_trait]
impl BackfillSource for LogBackfills {
    fn settings(&self) -> Arc<CaptureSettings> {
        self.session.settings()
    }

    fn stores(&self, settings: &CaptureSettings) -> Option<(Arc<EventTable>, Backfills)> {
        Some((self.session.capture.table.clone(), settings.backfills.log.clone()?))
    }

    fn captures(&self, table: &Table) -> bool {
        table.logged().is_some()
    }

    fn log(&self) -> Option<&LogCapture> {
        Some(&self.session.capture)
    }

    async fn next_id(&self, _: &Job<'_>) -> Result<i64> {
        Ok(self.session.buffer.lock().first_id())
    }

    async fn send_marker(&self, job: &mut Job<'_>, op: EventOp, next: Phase) -> Result<Outcome> {
        let backfill = &mut job.backfill;
        let is_begin = op == EventOp::ResyncBegin;
        // The rules may no longer emit deletes.
        if let Some(event) = marker(job.settings, &backfill.table, op) {
            let logged = LogDetails { resync_start: (!is_begin).then_some(backfill.first_id), ..LogDetails::default() };
            let event = Event { recipient: Some(backfill.recipient()), logged: Some(logged), ..event };
            let (sender, answer) = oneshot::channel();
            self.ask(BackfillRequest::Marker(Box::new(event), sender)).await?;
            let Ok(id) = answer.await else { return Ok(Outcome::waits_for(WAITS_FOR_CAPTURE)) };
            backfill.end_id = id + 1;
            if is_begin {
                backfill.first_id = id;
            }
            self.await_checkpoint(backfill.end_id).await;
        }
        backfill.phase = next;
        Ok(Outcome::Advanced)
    }

    async fn send_rows(&self, job: &mut Job<'_>) -> Result<Outcome> {
        if self.is_sink_behind(job).await? {
            return Ok(Outcome::waits_for(WAITS_FOR_SINK));
        }
        let (sender, mut receiver) = mpsc::channel(UNSAVED_BATCHES);
        let read = BackfillRead {
            table: job.backfill.table.clone(),
            recipient: job.backfill.recipient(),
            condition: job.condition()?,
            after: job.backfill.cursor.clone().and_then(|cursor| serde_json::from_value(cursor).ok()),
            reports: sender,
        };
        self.ask(BackfillRequest::Read(read)).await?;
        let started = Instant::now();
        // A table without a usable key is sorted again for each turn, so a slow start makes the turn longer.
        let mut turn = None;
        let mut outcome = Outcome::waits_for(WAITS_FOR_CAPTURE);
        loop {
            let mut reports = Vec::new();
            if timeout(SAVE_INTERVAL, receiver.recv_many(&mut reports, UNSAVED_BATCHES)).await == Ok(0) {
                return Ok(outcome);
            }
            let backfill = &mut job.backfill;
            let mut failure = None;
            for report in reports {
                match report {
                    BackfillReport::Sent(sent) => {
                        backfill.rows += sent.rows;
                        backfill.estimated_rows = Some(sent.estimated_rows).filter(|_| backfill.condition.is_none());
                        backfill.cursor = sent.after.and_then(|after| serde_json::to_value(after).ok());
                        backfill.has_held_rows |= sent.has_held_rows;
                        (backfill.end_id, backfill.waits_for) = (sent.end_id, None);
                        if sent.is_last {
                            backfill.phase = Phase::AwaitingHolds;
                        }
                        turn.get_or_insert(TURN.max(10 * started.elapsed()));
                        outcome = Outcome::Advanced;
                    }
                    BackfillReport::Waiting(cause) => {
                        backfill.waits_for = Some(cause);
                        turn.get_or_insert(TURN);
                    }
                    BackfillReport::Failed(cause) => failure = Some(cause),
                }
            }
            self.await_checkpoint(backfill.end_id).await;
            if let Some(cause) = failure {
                if matches!(outcome, Outcome::Advanced) {
                    job.save().await?;
                }
                let has_condition = job.backfill.condition.is_some();
                return Err(if has_condition { Error::bad_input(cause) } else { Error::unavailable(cause) });
            }
            job.save().await?;
            let is_turn_over = turn.is_some_and(|turn| started.elapsed() >= turn);
            let is_reloaded = !std::ptr::eq(job.settings, &*self.session.settings());
            if is_reloaded || self.is_sink_behind(job).await? || is_turn_over && job.store.running().await?.len() > 1 {
                // The reports of the batches that have been sent can still be received.
                receiver.close();
            }
        }
    }

    async fn has_holds(&self, job: &mut Job<'_>) -> Result<bool> {
        let backfill = &mut job.backfill;
        if !self.session.capture.has_sets || !backfill.is_enclosed && !backfill.has_held_rows {
            return Ok(false);
        }
        for member in Member::of_table(job.settings.model.hash_name_of(&backfill.table)) {
            if self.session.is_held(member, backfill.end_id - 1).await {
                return Ok(true);
            }
        }
        // The released events have been copied to the end of the stream.
        backfill.end_id = self.session.buffer.lock().end_id();
        self.await_checkpoint(backfill.end_id).await;
        Ok(false)
    }

    async fn undelivered(&self, job: &mut Job<'_>) -> Result<Undelivered> {
        let end_id = job.backfill.end_id;
        if self.session.buffer.lock().cursors(end_id).sinks.contains_key(&job.sink.id) {
            return Ok(Undelivered::Waiting);
        }
        // An event can die, or be replayed, between two queries. So the waiting ones are queried before and after.
        let retry_store = &self.session.capture.stores.retry_store;
        let is_waiting = || retry_store.has_earlier_blocker(&job.sink, &job.backfill.table, end_id);
        let was_waiting = is_waiting().await?;
        let dead = self.dead_letters(job).await?;
        let is_stuck = dead.count > 0 && (job.sink.dead_blocks || job.backfill.phase == Phase::Ending);
        Ok(if !is_stuck && (was_waiting || is_waiting().await?) {
            Undelivered::Waiting
        } else {
            Undelivered::Dead(dead)
        })
    }
}
