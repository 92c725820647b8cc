//! Merges the chunks of a snapshot into the stream, so that no key goes back to an older state. No I/O.
//!
//! Each chunk is a short read of its own, taken while the table's changes go on being sent. Its rows wait until the
//! stream has sent every change that they show. The overlay then corrects those that the stream has changed since.

use std::sync::Arc;

use super::overlay::Overlay;
use super::queue::{Snapshot, SnapshotKind, SnapshotProgress};
use crate::event::{Audience, Event, Logged, Lsn, Position, RESYNC_BEGIN};
use crate::source::log::checkpoint::SnapshotStatus;
use crate::source::log::protocol::{KeyPosition, Visibility};
use crate::source::log::stream_position::StreamPosition;
use crate::source::log::table_state::{ChangeFlow, TableState, Transition};

pub struct RunningSnapshot {
    pub table: String,
    pub overlay: Overlay,
}

/// Some rows of a chunk.
pub struct Batch {
    /// The marker that follows the last batch of a resync.
    pub end: Option<Event>,
    pub reads: Vec<Event>,
    /// Each change that the rows show commits before it.
    pub high_watermark: Lsn,
    pub visibility: Arc<Visibility>,
    /// Where the snapshot would go on after these rows, if it can.
    pub after: Option<KeyPosition>,
    pub is_last: bool,
    pub estimated_rows: u64,
}

pub fn now_micros() -> u64 {
    jiff::Timestamp::now().as_microsecond().cast_unsigned()
}

impl StreamPosition {
    pub fn snapshotting(&self) -> Option<&str> {
        self.snapshot.as_ref().map(|snapshot| &*snapshot.table)
    }

    /// Queues a snapshot. Says whether none that is pending would have done.
    pub fn request_snapshot(&mut self, table: &str, kind: SnapshotKind) -> bool {
        let is_running = self.snapshotting() == Some(table);
        let is_needed = self.checkpoint.tables.get(table).is_some_and(|it| !it.snapshots.covers(&kind, is_running));
        if is_needed && let Some(record) = self.checkpoint.record(table) {
            record.snapshots.request(kind, is_running);
            self.apply(table, Transition::SnapshotRequested);
        }
        is_needed
    }

    /// Gives up the table's snapshots for a resync, since what they have read is void or is asked for again.
    pub fn restart_as_resync(&mut self, table: &str) {
        self.interrupt_snapshot(table);
        self.checkpoint.record(table).into_iter().for_each(|record| record.snapshots.clear());
        self.request_snapshot(table, SnapshotKind::RESYNC);
    }

    /// For a table that is `NeedsSnapshot`, while no other is being read. Gives the snapshot to take.
    pub fn start_snapshot(&mut self, table: &str, overlay_bytes: usize) -> Snapshot {
        assert!(self.snapshot.is_none(), "one table is read at a time");
        assert!(!self.checkpoint.is_fresh, "a snapshot would miss the changes that are left to it");
        self.apply(table, Transition::SnapshotStarted);
        self.snapshot = Some(RunningSnapshot { table: table.to_owned(), overlay: Overlay::new(overlay_bytes) });
        let snapshot = self.checkpoint.tables[table].snapshots.first().expect("the state says so").clone();
        let rows = snapshot.progress.as_ref().map_or(0, |progress| progress.rows);
        self.checkpoint.reading =
            Some(SnapshotStatus { table: table.to_owned(), rows, estimated_rows: rows, waits_for: None });
        snapshot
    }

    /// Gives the `marker` if the snapshot that has just started is a resync that has not sent one. It must be sent
    /// before any chunk is read, or a row that is inserted in between would be neither read nor changed since.
    /// `next_id` is the id that it will get, and `now` is in microseconds.
    pub fn begin_resync(&mut self, marker: Option<Event>, next_id: i64, now: u64) -> Vec<Event> {
        let Some(table) = self.snapshotting().map(str::to_owned) else { return Vec::new() };
        let snapshots = &mut self.checkpoint.record(&table).expect("a table that is read is captured").snapshots;
        let Some(&Snapshot { kind: SnapshotKind::Resync(audience), progress: None }) = snapshots.first() else {
            return Vec::new();
        };
        snapshots.record_progress(SnapshotProgress { first_id: next_id, ..SnapshotProgress::default() });
        let mut events = Vec::from_iter(marker);
        self.place(&table, &mut events, audience, now);
        events
    }

    /// The chunks that have been read and not sent are void. The snapshot stays pending, with its progress.
    pub fn interrupt_snapshot(&mut self, table: &str) {
        self.apply(table, Transition::SnapshotEnded);
    }

    /// Lets `record` add a change of the table that has just been sent, if the table is being read.
    pub fn update_overlay(&mut self, table: &str, record: impl FnOnce(&mut Overlay)) {
        let Some(snapshot) = self.snapshot.as_mut().filter(|snapshot| snapshot.table == table) else { return };
        record(&mut snapshot.overlay);
        if snapshot.overlay.is_full() {
            self.apply(table, Transition::SnapshotOverflowed);
        }
    }

    /// For the oldest chunk that is not sent, or for one that is yet to be read. The snapshot is interrupted if the
    /// table's changes are deferred and can no longer reach the chunk.
    pub fn expect_chunk(&mut self, visibility: &Arc<Visibility>, high_watermark: Lsn) {
        let Some(snapshot) = &mut self.snapshot else { return };
        snapshot.overlay.set_visibility(visibility);
        let table = snapshot.table.clone();
        let has_room = !snapshot.overlay.is_full();
        if let TableState::Snapshotting(ChangeFlow::Deferred(unsent)) = *self.state(&table)
            && !self.is_relayed(&table)
            && (has_room || unsent.is_some_and(|unsent| unsent.lsn < high_watermark))
        {
            self.interrupt_snapshot(&table);
        }
    }

    /// Whether the stream has sent every change that the batch shows.
    pub fn has_reached(&self, batch: &Batch) -> bool {
        self.is_verified() && self.snapshotting().is_some_and(|it| self.table_position(it).lsn >= batch.high_watermark)
    }

    /// Gives the batch's events, which are to be sent next.
    pub fn merge(&mut self, batch: Batch, now: u64) -> Vec<Event> {
        assert!(self.has_reached(&batch), "a read would come before a change that it shows");
        let Batch { end, mut reads, after, is_last, estimated_rows, .. } = batch;
        let Some(RunningSnapshot { table, overlay }) = &self.snapshot else { return Vec::new() };
        overlay.apply(&mut reads);
        let table = table.clone();
        let snapshots = &mut self.checkpoint.record(&table).expect("a table that is read is captured").snapshots;
        let Snapshot { kind, progress } = snapshots.first().expect("a table that is read has a snapshot").clone();
        let (earlier_rows, first_id) = progress.map_or((0, 0), |progress| (progress.rows, progress.first_id));
        let rows = earlier_rows + reads.len() as u64;
        if is_last {
            snapshots.complete_first();
        } else {
            snapshots.record_progress(SnapshotProgress { after, rows, first_id });
        }
        let estimated_rows = estimated_rows.max(rows);
        self.checkpoint.reading = Some(SnapshotStatus { table: table.clone(), rows, estimated_rows, waits_for: None });
        reads.extend(end.map(|end| Event {
            logged: Some(Logged { resync_start: Some(first_id), ..end.logged.unwrap_or_default() }),
            ..end
        }));
        self.place(&table, &mut reads, kind.audience(), now);
        if is_last {
            self.apply(&table, Transition::SnapshotEnded);
        }
        reads
    }

    /// Gives events that are not changes their ids, and a `sequence` between the table's sent changes and its next.
    pub fn place(&mut self, table: &str, events: &mut [Event], audience: Audience, now: u64) {
        let at = self.table_position(table);
        // The position itself may move back as far as the last commit's highest place, which no change has.
        let next = at.min(self.checkpoint.sent.commit.end().into());
        let follows = Some(if next.place == u64::MAX { next } else { next.previous() });
        let first = now.max(self.checkpoint.last_number + 1);
        for (event, number) in events.iter_mut().zip(first..) {
            let Logged { extras, coordinates, resync_start, .. } = event.logged.take().unwrap_or_default();
            event.logged = Some(Logged {
                position: Position { lsn: at.lsn, place: number },
                is_snapshot: true,
                written_at: at.lsn,
                epoch: self.checkpoint.sent.epoch,
                follows,
                audience,
                resync_start,
                extras,
                coordinates,
                ..Logged::default()
            });
            self.checkpoint.last_number = number;
            if *event.op == *RESYNC_BEGIN {
                self.checkpoint.sent.resync = number;
            }
        }
    }
}
