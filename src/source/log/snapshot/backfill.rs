//! Runs the read of a backfill as a snapshot whose rows go to one sink.
//!
//! It is in no table's queue, and the checkpoint does not know of it: whoever has requested it gets a report for each
//! batch, and requests the rest if it ends early. It ends as soon as a table's own snapshot is due, or the changes of
//! its table would have to wait for it.

use std::collections::BTreeSet;
use std::sync::Arc;

use tokio::sync::mpsc;

use super::merge::{RunningSnapshot, now_micros};
use super::overlay::Overlay;
use super::queue::{Snapshot, SnapshotKind, SnapshotProgress};
use super::task::TaskReport;
use super::{OVERLAY_BYTES, SnapshotCoordinator};
use crate::db::SqlCondition;
use crate::event::{Audience, Event, Recipient};
use crate::source::log::protocol::{KeyPosition, RowScope};
use crate::source::log::session::Session;
use crate::source::log::stream_position::StreamPosition;
use crate::source::log::table_state::{TableState, Transition};

pub const WAITS_FOR_CAPTURE: &str = "the log capture, which has a snapshot, a held change or a problem to deal with";

pub struct BackfillRead {
    pub table: String,
    pub recipient: Recipient,
    pub condition: Option<SqlCondition>,
    pub after: Option<KeyPosition>,
    /// No batch is sent while this is full. Closing it ends the read.
    pub reports: mpsc::Sender<BackfillReport>,
}

pub enum BackfillReport {
    Sent(SentBatch),
    Waiting(String),
    Failed(String),
}

pub struct SentBatch {
    pub rows: u64,
    pub estimated_rows: u64,
    pub after: Option<KeyPosition>,
    /// The id after the batch's last event.
    pub end_id: i64,
    pub has_held_rows: bool,
    pub is_last: bool,
}

impl BackfillRead {
    /// Passes on a report that concerns only this read. Returns whether the read has ended.
    pub(super) fn forward(&self, report: &TaskReport) -> bool {
        let (forwarded, has_ended) = match report {
            TaskReport::Batch(_) => return false,
            TaskReport::Postponed => return true,
            TaskReport::Waiting(cause, _) => (BackfillReport::Waiting(cause.clone()), false),
            TaskReport::Stopped(cause) => (BackfillReport::Failed(cause.clone()), true),
            TaskReport::Failed(error) => (BackfillReport::Failed(error.to_string()), true),
        };
        _ = self.reports.try_send(forwarded);
        has_ended
    }
}

impl StreamPosition {
    /// Returns whether the table's changes are being sent, with no snapshot of its own pending. A consumer would confuse
    /// the markers of a resync that is under way with those of a backfill.
    pub fn may_backfill(&self, table: &str, published: &BTreeSet<String>) -> bool {
        let is_streaming = *self.state(table) == TableState::Streaming && self.checkpoint.tables.contains_key(table);
        is_streaming && published.contains(table) && self.is_verified() && !self.checkpoint.is_starting
    }

    /// Records that a backfill may show the changes below this event id, or lack the rows that they delete. An undo of
    /// one of them is then followed by an event with the restored row.
    pub fn note_backfilled(&mut self, end_id: i64) {
        let table = self.snapshot.as_ref().filter(|it| it.is_backfill).map(|it| it.table.clone());
        let is_recorded = |table: &String| self.checkpoint.tables.get(table).is_some_and(|it| it.is_recorded);
        if let Some(record) = table.filter(is_recorded).and_then(|table| self.checkpoint.record_mut(&table)) {
            record.last_read = Some(end_id);
        }
    }
}

impl SnapshotCoordinator {
    /// Drops the request if it cannot start now.
    pub fn start_backfill(
        &mut self,
        read: BackfillRead,
        position: &mut StreamPosition,
        published: &BTreeSet<String>,
        session: &Arc<Session>,
    ) {
        self.end_obsolete_task(position);
        if self.running.is_some() || !position.may_backfill(&read.table, published) {
            return;
        }
        let table = read.table.clone();
        position.apply(&table, Transition::BackfillStarted);
        let overlay = Overlay::new(OVERLAY_BYTES);
        position.snapshot = Some(RunningSnapshot { table: table.clone(), overlay, is_backfill: true });
        position.note_backfilled(session.buffer.lock().end_id());
        let snapshot = Snapshot {
            kind: SnapshotKind::Read(read.condition.clone().map_or(RowScope::Table, RowScope::Where)),
            progress: Some(SnapshotProgress { after: read.after.clone(), ..SnapshotProgress::default() }),
            requested_at: None,
            is_by_operator: true,
        };
        self.spawn(table, snapshot, None, Some(read), position, session);
    }

    /// Pushes the next batch of a backfill, once the stream has reached it and the buffer has room. Every event that has
    /// been decoded must have been pushed.
    pub async fn push_backfill_batch(&mut self, position: &mut StreamPosition, session: &Session) {
        let Some(read) = self.running.as_ref().and_then(|running| running.backfill.as_ref()) else { return };
        let (table, recipient) = (read.table.clone(), read.recipient);
        let Ok(permit) = read.reports.clone().try_reserve_owned() else { return };
        let Some(mut batch) = self.take_due_batch(position, session) else { return };
        let mut reads = std::mem::take(&mut batch.reads);
        if let Some(snapshot) = &position.snapshot {
            snapshot.overlay.apply(&mut reads);
        }
        position.assign_positions(&table, &mut reads, Audience::All, now_micros());
        for read in &mut reads {
            read.recipient = Some(recipient);
        }
        session.admit(&mut reads, position).await;
        let end_id = session.buffer.lock().end_id() + reads.len() as i64;
        position.note_backfilled(end_id);
        let sent = SentBatch {
            rows: reads.len() as u64,
            estimated_rows: batch.estimated_rows,
            after: batch.after,
            end_id,
            has_held_rows: !reads.iter().all(Event::is_for_sinks),
            is_last: batch.is_last,
        };
        if batch.is_last {
            self.postpone(position, None);
        }
        session.push_admitted(reads, position).await;
        permit.send(BackfillReport::Sent(sent));
    }
}
