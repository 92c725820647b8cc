//! One simulation run: a database, the system tables, a leader and its sinks, driven by random steps and faults. At the
//! end, each consumer's copy must equal the database.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::consumer::Consumer;
use super::database::{Database, TABLES};
use super::leader::Leader;
use crate::event::{Event, Lsn};
use crate::source::log::barriers::may_hand_out;
use crate::source::log::buffer::Flush;
use crate::source::log::checkpoint::{Checkpoint, LastCommit, SentProgress, TableRecord};
use crate::source::log::snapshot::SnapshotKind;
use crate::store::JournalCursors;

const SINKS: [i64; 2] = [10, 20];
const STEPS_WITH_FAULTS: usize = 1500;
const STEPS_TO_SETTLE: usize = 100_000;

/// Bugs planted in the capture on purpose, to prove that the simulation detects them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PlantedFault {
    /// Chunks are sent as they were read.
    NoOverlay,
    /// The stream resumes at its position, without verifying that the log still has the last commit.
    SlotIsTrusted,
    /// The journal keeps only what the first sink needs.
    JournalIsPrunedEarly,
}

#[derive(Clone, Default)]
struct SystemTables {
    checkpoint: Checkpoint,
    cursors: JournalCursors,
    journal: BTreeMap<i64, Arc<Event>>,
    parked: [BTreeMap<i64, Arc<Event>>; 2],
}

#[derive(Default)]
struct Sink {
    consumer: Consumer,
    /// The ids that the sink has accepted, until the buffer is told.
    accepted: Vec<i64>,
    is_down: bool,
}

pub struct World {
    random: fastrand::Rng,
    clock: u64,
    now: Instant,
    database: Database,
    stored: SystemTables,
    /// The system tables are in a separate state database, which a restore of this one does not affect.
    has_state_url: bool,
    backup: Option<(Database, SystemTables)>,
    remembered: SentProgress,
    leader: Option<Leader>,
    /// A flush that is stored, but that the buffer has not released yet.
    flush: Option<Flush<Checkpoint>>,
    sinks: [Sink; 2],
    planted: Option<PlantedFault>,
    pub faults: u64,
}

/// Returns whether a sink must receive the two events in order.
fn are_ordered(a: &Event, b: &Event) -> bool {
    a.aggregate == b.aggregate && (a.subject == b.subject || a.is_barrier() || b.is_barrier())
}

impl World {
    pub fn new(seed: u64, planted: Option<PlantedFault>) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut world = Self {
            has_state_url: random.bool(),
            random,
            clock: 1,
            now: Instant::now(),
            database: Database::default(),
            stored: SystemTables::default(),
            backup: None,
            remembered: SentProgress::default(),
            leader: None,
            flush: None,
            sinks: Default::default(),
            planted,
            faults: 0,
        };
        for _ in 0..10 {
            world.database.commit(&mut world.random, &mut world.clock);
            world.database.make_one_visible(&mut world.random);
        }
        world.reset(SnapshotKind::WHOLE_TABLE);
        world
    }

    pub fn deliveries(&self) -> u64 {
        self.sinks.iter().map(|sink| sink.consumer.count()).sum()
    }

    pub fn run(&mut self) -> Result<(), String> {
        for _ in 0..STEPS_WITH_FAULTS {
            match self.random.u8(..100) {
                0..3 => self.inject_fault(),
                3..8 => self.database.commit(&mut self.random, &mut self.clock),
                8..10 => self.database.end += self.random.u64(..4),
                10..16 => self.database.make_one_visible(&mut self.random),
                _ => self.step()?,
            }
        }
        self.database.make_all_visible(&mut self.random);
        for sink in &mut self.sinks {
            sink.is_down = false;
        }
        if let Some(leader) = &mut self.leader {
            leader.position.resume_stopped();
        }
        for _ in 0..STEPS_TO_SETTLE {
            self.step()?;
            if self.has_settled() {
                return self.compare_copies();
            }
        }
        Err("it does not settle".into())
    }

    fn has_settled(&self) -> bool {
        let is_idle = |leader: &Leader| {
            let has_read_all = leader.position.checkpoint.position.lsn == Lsn(self.database.end);
            let has_sent_all =
                (0..SINKS.len()).all(|sink| leader.buffer.progress(sink).first_unhandled() == leader.buffer.end_id());
            leader.stream.is_some() && leader.position.is_verified() && has_read_all && has_sent_all
        };
        self.leader.as_ref().is_some_and(|leader| is_idle(leader) && leader.position.states().next().is_none())
            && self.stored.parked.iter().all(BTreeMap::is_empty)
    }

    fn compare_copies(&self) -> Result<(), String> {
        for (table, rows) in self.database.rows.iter().enumerate() {
            if let Some(sink) = self.sinks.iter().find(|sink| sink.consumer.rows[table] != *rows) {
                return Err(format!("{} is {rows:?}, and its copy is {:?}", TABLES[table], sink.consumer.rows[table]));
            }
        }
        Ok(())
    }

    fn inject_fault(&mut self) {
        self.faults += 1;
        let table = TABLES[self.random.usize(..TABLES.len())];
        let sink = self.random.usize(..SINKS.len());
        match (self.random.u8(..16), &mut self.leader) {
            (0 | 1, _) => self.crash(),
            (2, Some(_)) => {
                self.flush_all();
                self.crash();
            }
            (3, Some(leader)) => leader.lose_stream(),
            (4, Some(leader)) => {
                leader.lose_stream();
                self.database.make_all_visible(&mut self.random);
                self.database.confirmed = self.database.confirmed_on_disk;
            }
            (5, Some(leader)) => leader.position.stop(table, String::new()),
            (6 | 7, Some(leader)) => leader.position.resume_stopped(),
            (8, Some(leader)) => leader.position.restart_as_resync(table),
            (9, Some(leader)) => _ = leader.position.request_snapshot(table, SnapshotKind::WHOLE_TABLE),
            (10, Some(leader)) => leader.position.interrupt_snapshot(table),
            (11 | 12, _) => self.sinks[sink].is_down = self.random.u8(..3) == 0,
            (13, _) => self.restore_backup(),
            _ => {
                self.backup = Some((self.database.clone(), self.stored.clone()));
                self.database.confirmed_on_disk = self.database.confirmed;
            }
        }
    }

    fn crash(&mut self) {
        (self.leader, self.flush) = (None, None);
        for sink in &mut self.sinks {
            sink.accepted.clear();
        }
    }

    /// Also commits new transactions, so the new log may pass the old log's end before the leader reconnects.
    fn restore_backup(&mut self) {
        let Some((database, stored)) = self.backup.take() else { return };
        if self.remembered.commit.lsn >= Lsn(database.end) {
            for sink in &mut self.sinks {
                sink.consumer.broken_epochs.insert(self.remembered.epoch);
            }
        }
        self.database = database;
        self.database.make_all_visible(&mut self.random);
        if let Some(leader) = &mut self.leader {
            leader.lose_stream();
        }
        if !self.has_state_url {
            self.stored = stored;
            self.crash();
        }
        for _ in 0..self.random.usize(..12) {
            self.database.commit(&mut self.random, &mut self.clock);
            self.database.make_one_visible(&mut self.random);
        }
    }

    /// Simulates `afterword log reset`.
    fn reset(&mut self, kind: SnapshotKind) {
        self.crash();
        self.database.make_all_visible(&mut self.random);
        let start = Lsn(self.database.end);
        let mut record = TableRecord::default();
        (self.database.confirmed, self.database.confirmed_on_disk) = (start, start);
        record.snapshots.request(kind, false);
        self.stored.checkpoint = Checkpoint {
            id: 1,
            position: start.into(),
            sent: SentProgress {
                epoch: self.clock,
                commit: LastCommit::unknown_before(start),
                may_have_rows: false,
                ..self.stored.checkpoint.sent
            },
            slot_start: start,
            is_starting: true,
            tables: Arc::new(TABLES.map(|table| (table.to_owned(), Arc::new(record.clone()))).into()),
            ..Checkpoint::default()
        };
    }

    fn step(&mut self) -> Result<(), String> {
        self.clock += 8;
        self.now += Duration::from_millis(self.random.u64(..20));
        let Some(leader) = &mut self.leader else {
            self.start_leader();
            return Ok(());
        };
        let sink = self.random.usize(..SINKS.len());
        let has_room = !leader.buffer.is_full();
        if leader.position.needs_new_stream() {
            leader.stream = None;
        }
        match self.random.u8(..20) {
            0..6 if leader.stream.is_none() => self.connect(),
            0..6 if has_room => {
                let event = leader.read_stream(&self.database);
                if leader.position.checkpoint.has_diverged {
                    leader.lose_stream();
                }
                if event.is_some() || self.random.u8(..4) == 0 {
                    self.push(Vec::from_iter(event));
                }
            }
            6 | 7 if leader.position.snapshotting().is_some() => leader.read_chunk(&self.database, &mut self.random),
            6 | 7 => {
                let begin = leader.start_snapshot(&self.database, self.random.usize(..TABLES.len()), self.clock);
                self.push(begin);
            }
            8 | 9 if has_room => {
                if let Some(events) = leader.merge_batch(self.clock) {
                    self.push(events);
                }
            }
            10 | 11 => self.flush_one_step(),
            12 if leader.stream.is_some() => self.database.confirmed = self.database.confirmed.max(leader.confirmed),
            13 | 14 => self.hand_out(sink)?,
            15..18 => self.send(sink)?,
            18 => leader.buffer.mark_handled(sink, self.sinks[sink].accepted.drain(..), true, self.now),
            _ => self.send_parked(sink)?,
        }
        Ok(())
    }

    fn start_leader(&mut self) {
        let mut checkpoint = Checkpoint::parse(&self.stored.checkpoint.to_json()).unwrap();
        checkpoint.restore_sent(self.remembered.merged_with(&checkpoint.sent));
        let newest = self.stored.parked.iter().filter_map(|parked| parked.keys().last()).max().copied().unwrap_or(0);
        self.leader =
            Some(Leader::new(checkpoint, &SINKS, (self.stored.cursors.clone(), newest), self.planted, self.now));
        self.push(Vec::new());
        self.flush_all();
    }

    fn connect(&mut self) {
        let Some(leader) = &mut self.leader else { return };
        if leader.position.checkpoint.gap_reason(Some(&self.database.slot())).is_some() {
            return self.reset(SnapshotKind::RESYNC);
        }
        if leader.resume_slot(&self.database) {
            self.push(Vec::new());
            self.flush_all();
        }
        if let Some(leader) = &mut self.leader {
            leader.open_stream(&self.database);
        }
    }

    fn push(&mut self, events: Vec<Event>) {
        let Some(leader) = &mut self.leader else { return };
        self.remembered = self.remembered.merged_with(&leader.position.checkpoint.sent);
        leader.push(events, self.now);
    }

    fn flush_all(&mut self) {
        let Some(leader) = &mut self.leader else { return };
        leader.buffer.expedite_flush();
        while self.leader.as_ref().is_some_and(|leader| !leader.buffer.is_flushed()) {
            self.flush_one_step();
        }
    }

    fn flush_one_step(&mut self) {
        let Some(Leader { buffer, confirmed, .. }) = &mut self.leader else { return };
        if let Some(flush) = self.flush.take() {
            buffer.release(&flush);
            *confirmed = flush.checkpoint.min_needed_lsn();
            return;
        }
        buffer.detect_lack_of_progress(self.now);
        self.flush = buffer.next_flush(self.now);
        self.stored.cursors = buffer.cursors(self.flush.as_ref().map_or(buffer.first_id(), |flush| flush.end));
        if let Some(flush) = &self.flush {
            self.stored.checkpoint = flush.checkpoint.clone();
            self.stored.journal.extend(flush.spilled.iter().map(|event| (event.id, event.clone())));
        }
        let is_planted = self.planted == Some(PlantedFault::JournalIsPrunedEarly);
        let needed = if is_planted { buffer.progress(0).first_unhandled() } else { self.stored.cursors.first_needed() };
        self.stored.journal = self.stored.journal.split_off(&needed);
    }

    fn hand_out(&mut self, sink: usize) -> Result<(), String> {
        let Some(Leader { buffer, .. }) = &mut self.leader else { return Ok(()) };
        for _ in 0..self.random.u8(1..6) {
            let next = buffer.progress(sink).next_id();
            let in_buffer = buffer.unread(sink).map(|mut it| it.next().cloned());
            let event = match in_buffer {
                Some(event) => event,
                None => Some(self.stored.journal.get(&next).ok_or(format!("the journal lacks {next}"))?.clone()),
            };
            let Some(event) = event.filter(|event| may_hand_out(buffer, sink, Some(event), false)) else { break };
            buffer.hand_out(sink, vec![event], next, self.now);
        }
        Ok(())
    }

    /// Sends one in-flight event, or parks the events of its key.
    fn send(&mut self, sink: usize) -> Result<(), String> {
        let Some(Leader { buffer, .. }) = &mut self.leader else { return Ok(()) };
        let Sink { consumer, accepted, is_down } = &mut self.sinks[sink];
        let parked = &mut self.stored.parked[sink];
        let unsent =
            Vec::from_iter(buffer.progress(sink).handed_out().filter(|it| !accepted.contains(&it.id)).cloned());
        let Some(chosen) = self.random.choice(&unsent) else { return Ok(()) };
        let of_key = Vec::from_iter(unsent.iter().filter(|event| are_ordered(event, chosen)));
        let must_wait = chosen.is_barrier() || parked.values().any(|earlier| are_ordered(earlier, chosen));
        if must_wait || buffer.should_park(sink) || self.random.u8(..10) == 0 {
            parked.extend(of_key.iter().map(|&event| (event.id, event.clone())));
            buffer.mark_handled(sink, accepted.drain(..), true, self.now);
            buffer.mark_handled(sink, of_key.iter().map(|event| event.id), false, self.now);
        } else if !*is_down {
            accepted.push(of_key[0].id);
            consumer.receive(of_key[0])?;
        }
        Ok(())
    }

    fn send_parked(&mut self, sink: usize) -> Result<(), String> {
        let Sink { consumer, is_down, .. } = &mut self.sinks[sink];
        let parked = &mut self.stored.parked[sink];
        for _ in 0..self.random.u8(..4) {
            let Some(chosen) = self.random.choice(parked.values()).filter(|_| !*is_down) else { break };
            let mut first = chosen;
            while let Some(earlier) = parked.range(..first.id).map(|(_, it)| it).find(|it| are_ordered(it, first)) {
                first = earlier;
            }
            consumer.receive(first)?;
            // Occasionally the acknowledgement is lost, and the event stays parked.
            if self.random.u8(..20) > 0 {
                parked.remove(&{ first.id });
            }
        }
        Ok(())
    }
}
