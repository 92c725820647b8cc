//! Merges a snapshot's chunks into the stream of changes, so that no key goes back to an older state. No I/O.
//!
//! Each chunk is a separate short read, taken while the table's changes are still being sent. Its rows wait until the
//! stream has sent every change that they reflect. The overlay then corrects the rows that have changed since.

use std::sync::Arc;

use super::overlay::Overlay;
use super::queue::{Snapshot, SnapshotKind, SnapshotProgress};
use crate::event::{Audience, Event, EventOp, LogDetails, Lsn, Position};
use crate::source::log::checkpoint::SnapshotStatus;
use crate::source::log::protocol::{KeyPosition, Visibility};
use crate::source::log::stream_position::StreamPosition;
use crate::source::log::table_state::{ChangeFlow, TableState, Transition};

pub struct RunningSnapshot {
    pub table: String,
    pub overlay: Overlay,
    pub is_backfill: bool,
}

/// Some rows of a chunk.
pub struct Batch {
    /// The `resync-end` marker, on the last batch of a resync.
    pub end: Option<Event>,
    pub reads: Vec<Event>,
    /// Every change that the rows reflect committed before this position.
    pub high_watermark: Lsn,
    pub visibility: Arc<Visibility>,
    /// Where the snapshot would resume after these rows, if it can resume.
    pub after: Option<KeyPosition>,
    pub is_last: bool,
    pub estimated_rows: u64,
}

pub fn now_micros() -> u64 {
    jiff::Timestamp::now().as_microsecond().cast_unsigned()
}

impl StreamPosition {
    /// Returns the table whose own snapshot is running.
    pub fn snapshotting(&self) -> Option<&str> {
        self.snapshot.as_ref().filter(|snapshot| !snapshot.is_backfill).map(|snapshot| &*snapshot.table)
    }

    /// Like `snapshotting`, but also for a backfill.
    pub fn table_being_read(&self) -> Option<&str> {
        self.snapshot.as_ref().map(|snapshot| &*snapshot.table)
    }

    /// Queues a snapshot, unless a pending one covers it. Returns whether it was queued.
    pub fn request_snapshot(&mut self, table: &str, kind: SnapshotKind) -> bool {
        let is_running = self.snapshotting() == Some(table);
        let is_needed = self
            .checkpoint
            .tables
            .get(table)
            .is_some_and(|it| !it.lacks_events && !it.snapshots.covers(&kind, is_running));
        if is_needed && let Some(record) = self.checkpoint.record_mut(table) {
            record.snapshots.request(kind, is_running);
            self.apply(table, Transition::SnapshotRequested);
        }
        is_needed
    }

    /// Replaces the table's snapshots with one resync, because what they read is obsolete or is requested again.
    pub fn restart_as_resync(&mut self, table: &str) {
        self.interrupt_snapshot(table);
        if let Some(record) = self.checkpoint.record_mut(table) {
            record.snapshots.clear();
        }
        self.request_snapshot(table, SnapshotKind::RESYNC);
    }

    /// Starts and returns the first snapshot of a table that is `NeedsSnapshot`. No other may be running.
    pub fn start_snapshot(&mut self, table: &str, overlay_bytes: usize) -> Snapshot {
        assert!(self.snapshot.is_none(), "one table is read at a time");
        assert!(!self.checkpoint.is_starting, "a snapshot would miss the changes that are left to it");
        self.apply(table, Transition::SnapshotStarted);
        self.snapshot =
            Some(RunningSnapshot { table: table.to_owned(), overlay: Overlay::new(overlay_bytes), is_backfill: false });
        let snapshot = self.checkpoint.tables[table].snapshots.first().expect("the state says so").clone();
        let rows = snapshot.progress.as_ref().map_or(0, |progress| progress.rows);
        self.checkpoint.running_snapshot =
            Some(SnapshotStatus { table: table.to_owned(), rows, estimated_rows: None, waits_for: None });
        snapshot
    }

    /// Returns the `marker` if the snapshot that has just started is a resync that has not sent one. It must be sent
    /// before any chunk is read, or a row inserted in between would be in neither the chunks nor the later changes.
    /// `next_id` is the id that the marker will get, and `now` is in microseconds.
    pub fn begin_resync(&mut self, marker: Option<Event>, next_id: i64, now: u64) -> Vec<Event> {
        let Some(table) = self.snapshotting().map(str::to_owned) else { return Vec::new() };
        let snapshots = &mut self.checkpoint.record_mut(&table).expect("a table that is read is captured").snapshots;
        let Some(&Snapshot { kind: SnapshotKind::Resync(audience), progress: None, .. }) = snapshots.first() else {
            return Vec::new();
        };
        snapshots.record_progress(SnapshotProgress { first_id: next_id, ..SnapshotProgress::default() });
        let mut events = Vec::from_iter(marker);
        self.assign_positions(&table, &mut events, audience, now);
        events
    }

    /// Discards the chunks that are read but unsent. The snapshot stays pending, and keeps its progress.
    pub fn interrupt_snapshot(&mut self, table: &str) {
        self.apply(table, Transition::SnapshotEnded);
    }

    /// If the table is snapshotting, calls `record` to add a change that was just sent to the overlay.
    pub fn update_overlay(&mut self, table: &str, record: impl FnOnce(&mut Overlay)) {
        let Some(snapshot) = self.snapshot.as_mut().filter(|snapshot| snapshot.table == table) else { return };
        record(&mut snapshot.overlay);
        if snapshot.overlay.is_full() {
            // The other sinks do not wait for a backfill.
            let transition =
                if snapshot.is_backfill { Transition::SnapshotEnded } else { Transition::SnapshotOverflowed };
            self.apply(table, transition);
        }
    }

    /// Tells the overlay which commits the next unsent chunk sees. If the table's changes are deferred, interrupts the
    /// snapshot so that they can catch up, when the overlay has room again or the chunk is waiting for one of them.
    pub fn expect_chunk(&mut self, visibility: &Arc<Visibility>, high_watermark: Lsn) {
        let Some(snapshot) = &mut self.snapshot else { return };
        snapshot.overlay.set_visibility(visibility);
        let table = snapshot.table.clone();
        let has_room = !snapshot.overlay.is_full();
        if let TableState::Snapshotting(ChangeFlow::Waiting(unsent)) = *self.state(&table)
            && !self.is_relayed(&table)
            && (has_room || unsent.is_some_and(|unsent| unsent.lsn < high_watermark))
        {
            self.interrupt_snapshot(&table);
        }
    }

    /// Returns whether the stream has sent every change that the batch reflects.
    pub fn has_reached(&self, batch: &Batch) -> bool {
        self.is_verified()
            && self.table_being_read().is_some_and(|it| self.table_position(it).lsn >= batch.high_watermark)
    }

    /// Records the batch's progress and returns its events, which must be sent next.
    pub fn merge(&mut self, batch: Batch, now: u64) -> Vec<Event> {
        assert!(self.has_reached(&batch), "a read would come before a change that it shows");
        let Batch { end, mut reads, after, is_last, estimated_rows, .. } = batch;
        let Some(RunningSnapshot { table, overlay, .. }) = &self.snapshot else { return Vec::new() };
        overlay.apply(&mut reads);
        let table = table.clone();
        let snapshots = &mut self.checkpoint.record_mut(&table).expect("a table that is read is captured").snapshots;
        let Snapshot { kind, progress, .. } = snapshots.first().expect("a table that is read has a snapshot").clone();
        let (earlier_rows, first_id) = progress.map_or((0, 0), |progress| (progress.rows, progress.first_id));
        let rows = earlier_rows + reads.len() as u64;
        if is_last {
            snapshots.complete_first();
        } else {
            snapshots.record_progress(SnapshotProgress { after, rows, first_id });
        }
        let estimated_rows = Some(estimated_rows).filter(|estimate| *estimate >= rows.max(1));
        self.checkpoint.running_snapshot =
            Some(SnapshotStatus { table: table.clone(), rows, estimated_rows, waits_for: None });
        reads.extend(end.map(|end| Event {
            logged: Some(LogDetails { resync_start: Some(first_id), ..end.logged.unwrap_or_default() }),
            ..end
        }));
        self.assign_positions(&table, &mut reads, kind.audience(), now);
        if is_last {
            self.apply(&table, Transition::SnapshotEnded);
        }
        reads
    }

    /// Gives snapshot rows and markers their ids, and a `sequence` between the table's last sent change and its next.
    pub fn assign_positions(&mut self, table: &str, events: &mut [Event], audience: Audience, now: u64) {
        let at = self.table_position(table);
        // `resume_slot` may rewind the position as far as the last commit's highest place, which no change has.
        let next = at.min(self.checkpoint.sent.commit.end().into());
        let sorts_after = Some(if next.ordinal == u64::MAX { next } else { next.previous() });
        let first = now.max(self.checkpoint.last_number + 1);
        for (event, number) in events.iter_mut().zip(first..) {
            let LogDetails { extras, coordinates, resync_start, .. } = event.logged.take().unwrap_or_default();
            event.logged = Some(LogDetails {
                position: Position { lsn: at.lsn, ordinal: number },
                is_snapshot: true,
                written_at: at.lsn,
                epoch: self.checkpoint.sent.epoch,
                sorts_after,
                audience,
                resync_start,
                extras,
                coordinates,
                ..LogDetails::default()
            });
            self.checkpoint.last_number = number;
            if event.op == EventOp::ResyncBegin {
                self.checkpoint.sent.resync = number;
            }
        }
    }
}
