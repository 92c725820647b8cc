//! Snapshots: reading a table's existing rows, in chunks, and sending them as `read` events while the stream continues.
//! A resync is a snapshot between `resync-begin` and `resync-end` events, so that consumers can drop all other rows.
//!
//! `SnapshotCoordinator`, in this file, runs one snapshot at a time. `queue` lists a table's pending snapshots, `task`
//! reads the chunks, `merge` orders them against the stream, and `overlay` corrects rows that changed meanwhile.
//! `backfill` uses them to read a table for one sink.

mod backfill;
mod merge;
mod overlay;
mod progress_bar;
mod queue;
pub mod task;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::cascades::{CascadeGraph, Node};
use super::markers::marker;
use super::protocol::TableReader;
use super::session::Session;
use super::stream_position::StreamPosition;
use super::table_state::TableState;
use crate::error::Error;
use crate::event::{Event, EventOp, Lsn};
use crate::source::CaptureSettings;
use progress_bar::ProgressReporter;
use queue::Snapshot;
use task::{CHUNK, SnapshotTask, TaskReport};

pub use backfill::{BackfillRead, BackfillReport, WAITS_FOR_CAPTURE};
pub use merge::{Batch, RunningSnapshot, now_micros};
pub use overlay::Overlay;
pub use progress_bar::show_progress;
pub use queue::{SnapshotKind, SnapshotQueue};

/// The delay before a failed snapshot is retried. A snapshot that is blocked this long yields to other tables.
const RETRY_DELAY: Duration = Duration::from_secs(2);
const OVERLAY_BYTES: usize = 32 << 20;
/// About one chunk, so that the next is read while this one is sent.
const QUEUED_BATCHES: usize = 8;

#[derive(Default)]
pub struct SnapshotCoordinator {
    running: Option<RunningTask>,
    idle_reader: Arc<Mutex<Option<Box<dyn TableReader>>>>,
    /// The tables whose last snapshot attempt failed or was postponed.
    failed_attempts: HashMap<String, FailedAttempt>,
    /// When each table's last snapshot started. Tables take turns, so that frequent requests for one starve no other.
    started_at: HashMap<String, Instant>,
    rows_sent: usize,
}

struct RunningTask {
    table: String,
    reports: mpsc::Receiver<TaskReport>,
    /// The next batch, until the stream has reached it and the buffer has room.
    batch: Option<Batch>,
    waiting_since: Option<Instant>,
    progress: ProgressReporter,
    backfill: Option<BackfillRead>,
    _task: JoinSet<()>,
}

struct FailedAttempt {
    retry_at: Instant,
    error: Option<String>,
}

impl SnapshotCoordinator {
    pub fn failure(&self, position: &StreamPosition) -> Option<&str> {
        let is_pending =
            |table: &str| matches!(position.state(table), TableState::NeedsSnapshot(_) | TableState::Snapshotting(_));
        self.failed_attempts.iter().filter(|(table, _)| is_pending(table)).find_map(|(_, it)| it.error.as_deref())
    }

    /// Returns whether the snapshots of all small, readable tables are sent. A client that waits for `/readyz` then
    /// gets their snapshot rows before its own changes.
    pub fn has_finished_startup(&self) -> bool {
        self.rows_sent >= CHUNK.events / 2
            || self.running.as_ref().is_none_or(|running| running.waiting_since.is_some() || running.backfill.is_some())
    }

    /// Ends the task of an interrupted snapshot, and starts the next if one is due. Only a `published` table can be
    /// read without missing changes. Returns the events to send next.
    pub fn start_if_due(
        &mut self,
        position: &mut StreamPosition,
        published: &BTreeSet<String>,
        graph: Option<&CascadeGraph>,
        settings: &Arc<CaptureSettings>,
        session: &Arc<Session>,
    ) -> Vec<Event> {
        self.end_obsolete_task(position);
        let is_progressing = |it: &RunningTask| it.waiting_since.is_none_or(|since| since.elapsed() < RETRY_DELAY);
        if self.running.as_ref().is_some_and(|it| it.backfill.is_none() && is_progressing(it))
            || !position.is_verified()
        {
            return Vec::new();
        }
        let retry_at = |table: &str| self.failed_attempts.get(table).map(|attempt| attempt.retry_at);
        let indexed = |name: &str| graph?.nodes.get(&position.checkpoint.tables.get(name)?.index.as_ref()?.table);
        // An instance without sinks reads the log only for change sets and history. The first sink is to get the rows.
        let has_sinks = !settings.config.sinks.is_empty();
        let pending = position.states().filter(|(table, state)| {
            matches!(state, TableState::NeedsSnapshot(_))
                && (has_sinks && published.contains(*table) || indexed(table).is_some())
                && retry_at(table).is_none_or(|time| time <= Instant::now())
        });
        // Cascade indexes win ties: until one is built, each delete of a parent row costs a resync.
        let priority = |table: &str| (retry_at(table), self.started_at.get(table), indexed(table).is_none());
        let Some(table) = pending.min_by_key(|(table, _)| priority(table)).map(|(table, _)| table.to_owned()) else {
            *self.idle_reader.lock() = None;
            self.started_at.clear();
            return Vec::new();
        };
        let index = indexed(&table).map(|node| (node.clone(), settings.clone()));
        self.started_at.insert(table.clone(), Instant::now());
        self.postpone(position, None);
        let snapshot = position.start_snapshot(&table, OVERLAY_BYTES);
        let begin = marker(&session.settings(), &table, EventOp::ResyncBegin);
        self.spawn(table, snapshot, index, None, position, session);
        position.begin_resync(begin, session.buffer.lock().end_id(), now_micros())
    }

    /// Ends the task if its read was interrupted. A backfill also ends if it is no longer wanted, or if its table has a
    /// snapshot of its own to send.
    fn end_obsolete_task(&mut self, position: &mut StreamPosition) {
        self.running.take_if(|running| position.table_being_read() != Some(&running.table));
        let is_obsolete = |read: &BackfillRead| {
            read.reports.is_closed()
                || position.checkpoint.tables.get(&read.table).is_none_or(|it| !it.snapshots.is_empty())
        };
        if self.running.as_ref().and_then(|running| running.backfill.as_ref()).is_some_and(is_obsolete) {
            self.postpone(position, None);
        }
    }

    fn spawn(
        &mut self,
        table: String,
        snapshot: Snapshot,
        index: Option<(Arc<Node>, Arc<CaptureSettings>)>,
        backfill: Option<BackfillRead>,
        position: &StreamPosition,
        session: &Arc<Session>,
    ) {
        let (sender, reports) = mpsc::channel(QUEUED_BATCHES);
        let mut tasks = JoinSet::new();
        let task = SnapshotTask {
            session: session.clone(),
            snapshot,
            is_backfill: backfill.is_some(),
            rename_history: position.checkpoint.tables[&table].rename_history.clone(),
            binlog_position: position.checkpoint.binlog_position.clone(),
            sent_before: position.table_position(&table).lsn,
            table: table.clone(),
            index,
            idle_reader: self.idle_reader.clone(),
            reports: sender,
        };
        tasks.spawn(task.run());
        let progress = ProgressReporter::new(&table);
        self.running =
            Some(RunningTask { table, reports, batch: None, waiting_since: None, progress, backfill, _task: tasks });
    }

    fn postpone(&mut self, position: &mut StreamPosition, error: Option<String>) {
        if let Some(RunningTask { table, backfill, .. }) = self.running.take() {
            position.interrupt_snapshot(&table);
            if backfill.is_none() {
                self.failed_attempts.insert(table, FailedAttempt { retry_at: Instant::now() + RETRY_DELAY, error });
            }
        }
    }

    /// Discards unsent chunks and the connection. The next server may be another, whose rows do not match them.
    pub fn interrupt(&mut self, position: &mut StreamPosition) {
        if let Some(running) = self.running.take() {
            position.interrupt_snapshot(&running.table);
        }
        *self.idle_reader.lock() = None;
    }

    /// Cancel safe.
    pub async fn next_report(&mut self) -> TaskReport {
        match self.running.as_mut().filter(|running| running.batch.is_none()) {
            Some(running) => {
                running.reports.recv().await.unwrap_or_else(|| TaskReport::Failed(Error::internal("its task ended")))
            }
            None => std::future::pending().await,
        }
    }

    pub fn handle_report(&mut self, report: TaskReport, position: &mut StreamPosition) {
        let Some(running) = &mut self.running else { return };
        // A backfill's failure is none of the capture's.
        if running.backfill.as_ref().is_some_and(|read| read.forward(&report)) {
            return self.postpone(position, None);
        }
        match report {
            TaskReport::Batch(batch) => (running.batch, running.waiting_since) = (Some(*batch), None),
            TaskReport::Waiting(cause, visibility) => {
                running.waiting_since.get_or_insert_with(Instant::now);
                if let Some(status) = &mut position.checkpoint.running_snapshot {
                    status.waits_for = Some(cause);
                }
                if let Some(visibility) = visibility {
                    position.expect_chunk(&visibility, Lsn(0));
                }
            }
            TaskReport::Postponed => self.postpone(position, None),
            TaskReport::Stopped(cause) => position.stop(&running.table, cause),
            TaskReport::Failed(error) => self.postpone(position, Some(error.to_string())),
        }
    }

    /// Returns the next batch, once the stream has reached it and the buffer has room.
    fn take_due_batch(&mut self, position: &mut StreamPosition, session: &Session) -> Option<Batch> {
        let running = self.running.as_mut().filter(|running| position.table_being_read() == Some(&running.table))?;
        let batch = running.batch.as_ref()?;
        position.expect_chunk(&batch.visibility, batch.high_watermark);
        let has_room = session.buffer.lock().has_room_for_snapshot();
        running.batch.take_if(|batch| has_room && position.has_reached(batch))
    }

    pub fn has_backfill_batch(&self) -> bool {
        self.running.as_ref().is_some_and(|running| running.backfill.is_some() && running.batch.is_some())
    }

    /// Returns the events of the next batch of a table's own snapshot, if that is due.
    pub fn next_events(&mut self, position: &mut StreamPosition, session: &Session) -> Option<Vec<Event>> {
        position.snapshotting()?;
        let batch = self.take_due_batch(position, session)?;
        let running = self.running.as_mut()?;
        let earlier_rows = position.checkpoint.running_snapshot.as_ref().map_or(0, |status| status.rows);
        let rows = batch.reads.len();
        let estimated_rows = batch.estimated_rows;
        let is_last = batch.is_last;
        running.progress.advance(earlier_rows + rows as u64, estimated_rows, is_last);
        self.rows_sent += rows;
        self.failed_attempts.remove(&running.table);
        self.running.take_if(|_| is_last);
        Some(position.merge(batch, now_micros()))
    }

    /// Returns whether a batch is waiting for the stream to catch up.
    pub fn awaits_stream(&self, position: &StreamPosition) -> bool {
        let batch = self.running.as_ref().and_then(|running| running.batch.as_ref());
        batch.is_some_and(|batch| !position.has_reached(batch))
    }
}
