//! The simulated leader. It drives the real state machines as `reader` and the snapshot task do, one step at a time.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use super::database::{Change, Database, TABLES};
use super::world::PlantedFault;
use crate::event::{Event, EventOp, LogDetails, Lsn, Position};
use crate::source::log::buffer::{Buffer, Capacity};
use crate::source::log::checkpoint::{Checkpoint, LastCommit};
use crate::source::log::protocol::{CommitId, KeyPosition};
use crate::source::log::snapshot::{Batch, SnapshotKind};
use crate::source::log::stream_position::StreamPosition;
use crate::source::log::table_state::TableState;
use crate::store::JournalCursors;

const CAPACITY: Capacity = Capacity { events: 16, bytes: usize::MAX / 8, snapshot_rows: 4 };
/// Room for only a few rows, so that the overlay sometimes overflows.
const OVERLAY_BYTES: usize = 2000;

pub struct Leader {
    pub position: StreamPosition,
    pub buffer: Buffer<Checkpoint>,
    pub stream: Option<Stream>,
    /// The position that the leader confirms to the slot.
    pub confirmed: Lsn,
    task: Option<SnapshotTask>,
    planted: Option<PlantedFault>,
}

/// The index of the next commit in the log, and of its next change once the commit has begun.
pub struct Stream(usize, Option<usize>);

struct SnapshotTask {
    table: usize,
    awaited_writers: Vec<u32>,
    after: Option<u8>,
    is_resync: bool,
    has_ended: bool,
    batches: VecDeque<Batch>,
}

fn event(table: usize, op: EventOp, row: Option<(u8, u64)>) -> Event {
    Event {
        aggregate: TABLES[table].into(),
        op,
        subject: row.map(|(key, _)| key.to_string()),
        payload: row.map_or("null".into(), |(_, version)| version.to_string()),
        ..Event::default()
    }
}

impl Leader {
    pub fn new(
        checkpoint: Checkpoint,
        sinks: &[i64],
        stored: (JournalCursors, i64),
        planted: Option<PlantedFault>,
        now: Instant,
    ) -> Self {
        Self {
            position: StreamPosition::new(checkpoint, Vec::new()),
            buffer: Buffer::new(CAPACITY, sinks, stored.0, stored.1, now),
            stream: None,
            confirmed: Lsn(0),
            task: None,
            planted,
        }
    }

    pub fn push(&mut self, events: Vec<Event>, now: Instant) {
        self.buffer.push(events, self.position.current_checkpoint(), now);
    }

    /// Returns whether the checkpoint must be stored before the stream is opened.
    pub fn resume_slot(&mut self, database: &Database) -> bool {
        let is_starting = self.position.checkpoint.is_starting;
        let has_moved_back =
            self.planted != Some(PlantedFault::SlotIsTrusted) && self.position.resume_slot(database.confirmed);
        if is_starting {
            self.position.set_fresh_until(Lsn(database.end));
        }
        has_moved_back || is_starting
    }

    pub fn open_stream(&mut self, database: &Database) {
        let from = self.position.start_stream().max(database.confirmed);
        self.stream = Some(Stream(database.log.partition_point(|commit| commit.lsn < from), None));
    }

    pub fn lose_stream(&mut self) {
        self.stream = None;
        if let Some(task) = self.task.take() {
            self.position.interrupt_snapshot(TABLES[task.table]);
        }
    }

    /// Reads one message, and returns its event, if any.
    pub fn read_stream(&mut self, database: &Database) -> Option<Event> {
        let Stream(next, change) = self.stream.as_mut()?;
        let Some(commit) = database.log.get(*next) else {
            self.position.advance(Lsn(database.end).into());
            return None;
        };
        let Some(place) = change.replace(change.map_or(0, |place| place + 1)) else {
            self.position.begin(LastCommit { lsn: commit.lsn, micros: Some(commit.micros), binlog_position: None });
            return None;
        };
        let Some(&(table, what)) = commit.changes.get(place) else {
            (*next, *change) = (*next + 1, None);
            self.position.advance(Lsn(commit.lsn.0 + 1).into());
            return None;
        };
        let position = Position { lsn: commit.lsn, ordinal: 2 * place as u64 };
        let is_sent = self.position.admits(TABLES[table], position);
        let (op, row, read) = match what {
            Change::Write { key, version } => {
                (EventOp::Update, Some((key, version)), Some(event(table, EventOp::Read, Some((key, version)))))
            }
            Change::Delete { key, version } => (EventOp::Delete, Some((key, version)), None),
            Change::Truncate => (EventOp::Truncate, None, None),
        };
        let id = CommitId { lsn: commit.lsn, txid: commit.txid.into() };
        match row {
            _ if !is_sent => {}
            None => self.position.interrupt_snapshot(TABLES[table]),
            Some(_) if self.planted == Some(PlantedFault::NoOverlay) => {}
            Some((key, _)) => self.position.update_overlay(TABLES[table], |overlay| {
                if overlay.needs(id) {
                    overlay.record(key.to_string(), id, read, true);
                }
            }),
        }
        self.position.advance(Position { ordinal: position.ordinal + 2, ..position });
        let epoch = self.position.checkpoint.sent.epoch;
        let logged = LogDetails { position, commit_micros: Some(commit.micros), epoch, ..LogDetails::default() };
        is_sent.then(|| Event { logged: Some(logged), ..event(table, op, row) })
    }

    /// Reads the next chunk.
    pub fn read_chunk(&mut self, database: &Database, random: &mut fastrand::Rng) {
        self.task.take_if(|task| self.position.snapshotting() != Some(TABLES[task.table]));
        let Some(task) = &mut self.task else { return };
        task.awaited_writers.retain(|writer| database.locks(task.table).any(|(txid, _)| txid == *writer));
        let is_locked = database.locks(task.table).any(|(_, change)| matches!(change, Change::Truncate));
        let visibility = Arc::new(database.visibility());
        if !task.awaited_writers.is_empty() {
            return self.position.expect_chunk(&visibility, Lsn(0));
        }
        if is_locked || task.has_ended || task.batches.len() > 2 {
            return;
        }
        let limit = random.usize(1..4);
        let rest = database.rows[task.table].range(task.after.map_or(0, |key| key + 1)..);
        let rows = Vec::from_iter(rest.take(limit));
        (task.after, task.has_ended) = (rows.last().map(|(key, _)| **key).or(task.after), rows.len() < limit);
        let has_end = task.has_ended && task.is_resync;
        task.batches.push_back(Batch {
            end: has_end.then(|| event(task.table, EventOp::ResyncEnd, None)),
            reads: rows
                .iter()
                .map(|(key, version)| event(task.table, EventOp::Read, Some((**key, **version))))
                .collect(),
            high_watermark: Lsn(database.end),
            visibility,
            after: task.after.map(|key| KeyPosition { order: String::new(), values: vec![key.to_string()] }),
            is_last: task.has_ended,
            estimated_rows: 0,
        });
    }

    /// Starts the table's snapshot if one is due, and returns the events to send next.
    pub fn start_snapshot(&mut self, database: &Database, table: usize, clock: u64) -> Vec<Event> {
        let is_due = self.position.snapshotting().is_none()
            && matches!(self.position.state(TABLES[table]), TableState::NeedsSnapshot(_));
        if is_due && self.stream.is_some() && self.position.is_verified() && !self.position.checkpoint.is_starting {
            let snapshot = self.position.start_snapshot(TABLES[table], OVERLAY_BYTES);
            let is_resync = matches!(snapshot.kind, SnapshotKind::Resync(_));
            self.task = Some(SnapshotTask {
                table,
                awaited_writers: database.locks(table).map(|(txid, _)| txid).collect(),
                after: snapshot.progress.and_then(|progress| progress.after?.values[0].parse().ok()),
                is_resync,
                has_ended: false,
                batches: VecDeque::new(),
            });
            return self.position.begin_resync(
                Some(event(table, EventOp::ResyncBegin, None)),
                self.buffer.end_id(),
                clock,
            );
        }
        Vec::new()
    }

    /// Returns the events of the next batch, if it is ready.
    pub fn merge_batch(&mut self, clock: u64) -> Option<Vec<Event>> {
        let task = self.task.as_mut().filter(|task| self.position.snapshotting() == Some(TABLES[task.table]))?;
        let batch = task.batches.front()?;
        self.position.expect_chunk(&batch.visibility, batch.high_watermark);
        let batch = task
            .batches
            .pop_front_if(|batch| self.buffer.has_room_for_snapshot() && self.position.has_reached(batch))?;
        self.task.take_if(|_| batch.is_last);
        Some(self.position.merge(batch, clock))
    }
}
