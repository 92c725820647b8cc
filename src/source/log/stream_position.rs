//! Where the stream is, and which of its changes are sent now. It keeps the checkpoint and the tables' states. No I/O.
//!
//! It also notices a database that has gone back in time. Such a log has other commits at positions that were already
//! read, so a stream is trusted only once it has shown the last commit again, or the slot proves that it has it.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::checkpoint::{Checkpoint, LastCommit, TableRecord};
use super::protocol::BinlogPosition;
use super::snapshot::merge::RunningSnapshot;
use super::table_state::{TableFacts, TableState, Transition};
use crate::event::{Lsn, Position};

#[derive(Default)]
pub struct StreamPosition {
    /// Its tables' `behind` follows their states.
    pub checkpoint: Checkpoint,
    /// Of each table that is not `Streaming`.
    states: BTreeMap<String, TableState>,
    relayed: Vec<String>,
    /// Where the stream is. It is before the checkpoint's position while a table catches up.
    cursor: Position,
    /// The transaction that the stream is in, until it is known to have changed a table that matters.
    transaction: Option<LastCommit>,
    /// A commit that was read before, and that the stream has yet to show.
    expected: Option<LastCommit>,
    /// Of the table that is `Snapshotting`.
    pub(super) snapshot: Option<RunningSnapshot>,
}

impl StreamPosition {
    /// `relayed` are the tables that are an application's outbox.
    pub fn new(checkpoint: Checkpoint, relayed: Vec<String>) -> Self {
        let mut position = Self { checkpoint, ..Self::default() };
        position.follow_tables(relayed, &[]);
        if position.checkpoint.is_fresh && position.checkpoint.sent.may_have_rows {
            // The checkpoint is older than what consumers have, and a first snapshot would delete none of their rows.
            for table in position.checkpoint.tables.clone().keys() {
                if position.is_left_to_snapshot(table) && position.index_id(table).is_none() {
                    position.restart_as_resync(table);
                }
            }
        }
        position
    }

    /// For after the checkpoint has gained tables. `renamed` has their old and new names.
    pub fn follow_tables(&mut self, relayed: Vec<String>, renamed: &[(String, String)]) {
        self.relayed = relayed;
        for (former, _) in renamed {
            self.states.remove(former);
            self.snapshot.take_if(|snapshot| snapshot.table == *former);
        }
        for (table, record) in self.checkpoint.tables.clone().iter() {
            if !self.states.contains_key(table) {
                self.set_state(table, TableState::at_rest(record.behind, self.facts(table)));
            }
        }
    }

    pub fn add_table(&mut self, table: String, record: TableRecord) {
        Arc::make_mut(&mut self.checkpoint.tables).insert(table.clone(), Arc::new(record));
        self.set_state(&table, TableState::at_rest(None, self.facts(&table)));
    }

    pub fn remove_table(&mut self, table: &str) {
        Arc::make_mut(&mut self.checkpoint.tables).remove(table);
        self.set_state(table, TableState::Streaming);
    }

    pub fn state(&self, table: &str) -> &TableState {
        self.states.get(table).unwrap_or(&TableState::Streaming)
    }

    /// The tables that are not `Streaming`, by name.
    pub fn states(&self) -> impl Iterator<Item = (&str, &TableState)> {
        self.states.iter().map(|(table, state)| (&**table, state))
    }

    fn facts(&self, table: &str) -> TableFacts {
        TableFacts {
            has_pending_snapshot: self.checkpoint.tables.get(table).is_some_and(|it| !it.snapshots.is_empty()),
            is_relayed: self.is_relayed(table),
        }
    }

    pub(super) fn is_relayed(&self, table: &str) -> bool {
        self.relayed.iter().any(|it| it == table)
    }

    pub(super) fn apply(&mut self, table: &str, transition: Transition) {
        self.set_state(table, self.state(table).clone().after(transition, self.facts(table)));
    }

    fn apply_to_all(&mut self, transition: impl Fn() -> Transition, concerns: impl Fn(&TableState) -> bool) {
        for table in Vec::from_iter(self.states().filter(|(_, state)| concerns(state)).map(|it| it.0.to_owned())) {
            self.apply(&table, transition());
        }
    }

    fn set_state(&mut self, table: &str, state: TableState) {
        if self.checkpoint.tables.get(table).is_some_and(|record| record.behind != state.unsent())
            && let Some(record) = self.checkpoint.record(table)
        {
            record.behind = state.unsent();
        }
        if !matches!(state, TableState::Snapshotting(_)) && self.snapshot.take_if(|it| it.table == table).is_some() {
            self.checkpoint.reading = None;
        }
        if state == TableState::Streaming {
            self.states.remove(table);
        } else {
            self.states.insert(table.to_owned(), state);
        }
    }

    pub fn stop(&mut self, table: &str, cause: String) {
        self.note_catching_up();
        self.apply(table, Transition::Stop(cause));
    }

    /// A table that is stopped, with the cause.
    pub fn first_stopped(&self) -> Option<(&str, &str)> {
        self.states().find_map(|(table, state)| match state {
            TableState::Stopped { cause, .. } => Some((table, &**cause)),
            _ => None,
        })
    }

    pub fn resume_stopped(&mut self) {
        self.apply_to_all(|| Transition::Resume, |state| matches!(state, TableState::Stopped { .. }));
    }

    /// Whether the change at the cursor is to be sent.
    pub fn admits(&mut self, table: &str, at: Position) -> bool {
        if self.checkpoint.has_diverged {
            return false;
        }
        self.note_change();
        if self.is_left_to_snapshot(table) {
            return false;
        }
        let state = self.state(table);
        let is_new = at >= self.table_position(table);
        let is_first_unsent = state.unsent().is_none();
        if state.sends_changes() {
            return is_new;
        }
        if is_new && is_first_unsent {
            self.apply(table, Transition::ChangePassedOver(at));
        }
        false
    }

    /// Whether the table's first snapshot stands for its changes at the cursor. That holds for a stopped table too: if
    /// it caught up on some of them, consumers would have rows whose deletes are left out.
    pub fn is_left_to_snapshot(&self, table: &str) -> bool {
        self.checkpoint.is_fresh && self.facts(table).has_pending_snapshot && !self.is_relayed(table)
    }

    /// Whether no stream has passed this position.
    pub fn is_new(&self, at: Position) -> bool {
        !self.checkpoint.has_diverged && at >= self.checkpoint.position
    }

    /// The transaction has changed a table that is captured, or may come to be.
    pub fn note_change(&mut self) {
        let Checkpoint { sent, has_diverged, .. } = &mut self.checkpoint;
        if let Some(commit) = self.transaction.take().filter(|commit| !*has_diverged && commit.lsn >= sent.commit.lsn) {
            sent.commit = commit;
        }
    }

    /// Every change of the table before it has been sent.
    pub fn table_position(&self, table: &str) -> Position {
        match self.state(table) {
            TableState::CatchingUp { from, is_in_stream: true } => self.cursor.max(*from),
            state => state.unsent().unwrap_or(self.checkpoint.position),
        }
    }

    /// The stream begins a transaction.
    pub fn begin(&mut self, commit: LastCommit) {
        self.expected.take_if(|expected| (expected.lsn, expected.micros) == (commit.lsn, commit.micros));
        self.checkpoint.has_diverged |= self.expected.as_ref().is_some_and(|expected| expected.lsn == commit.lsn);
        self.advance(commit.lsn.into());
        self.transaction = Some(commit);
    }

    /// All before `to` has been sent or passed over.
    pub fn advance(&mut self, to: Position) {
        self.checkpoint.has_diverged |= self.expected.as_ref().is_some_and(|expected| expected.lsn < to.lsn);
        if !self.checkpoint.has_diverged {
            self.cursor = self.cursor.max(to);
            self.checkpoint.position = self.checkpoint.position.max(to);
            if self.checkpoint.fresh_until.is_some_and(|end| to.lsn >= end) {
                self.end_freshness();
            }
        }
    }

    /// Whether the log is known to have every commit that was read.
    pub fn is_verified(&self) -> bool {
        self.expected.is_none() && !self.checkpoint.has_diverged
    }

    /// Prepares to read a slot that is confirmed up to there. No stream may be open.
    ///
    /// The position also advances over log that has nothing of the captured tables, and a new primary may have written
    /// other commits there. So it goes back to just after the last commit. Says whether it did.
    pub fn resume_slot(&mut self, confirmed: Lsn) -> bool {
        self.note_catching_up();
        let last = &self.checkpoint.sent.commit;
        self.expected = Some(last.clone()).filter(|last| last.micros.is_some() && last.lsn >= confirmed);
        let to = match &self.expected {
            Some(expected) => Position { lsn: expected.lsn, place: u64::MAX },
            None if last.lsn == self.checkpoint.position.lsn => return false,
            None => last.lsn.max(confirmed).into(),
        };
        if to >= self.checkpoint.position {
            return false;
        }
        (self.checkpoint.position, self.cursor) = (to, Position::default());
        self.apply_to_all(|| Transition::MovedBack(to), |state| state.unsent().is_some());
        true
    }

    /// The stream has reached the anchor, which is kept unless a table has changes before it that are still to be sent.
    pub fn binlog_position(&mut self, binlog_position: BinlogPosition, is_passing: bool) {
        self.advance(binlog_position.lsn.into());
        self.note_catching_up();
        self.checkpoint.latest.take_if(|latest| latest.lsn <= binlog_position.lsn);
        if !is_passing
            && self.states.values().filter_map(TableState::unsent).all(|unsent| unsent.lsn >= binlog_position.lsn)
        {
            self.checkpoint.binlog_position = Some(binlog_position);
        } else {
            self.checkpoint.latest.get_or_insert(binlog_position);
        }
    }

    /// Goes on from where the log has, under other positions, what followed the last anchor. No stream may be open.
    pub fn move_to(&mut self, binlog_position: BinlogPosition) {
        if self.checkpoint.fresh_until.is_some() {
            self.end_freshness();
        }
        let checkpoint = &mut self.checkpoint;
        (checkpoint.position, checkpoint.sent.commit) =
            (binlog_position.lsn.into(), LastCommit::unknown_before(binlog_position.lsn));
        (checkpoint.binlog_position, checkpoint.latest) = (Some(binlog_position), None);
        for (table, state) in self.states.clone() {
            let state = match state {
                TableState::Stopped { cause, .. } => TableState::Stopped { unsent: None, cause },
                _ => TableState::at_rest(None, self.facts(&table)),
            };
            self.set_state(&table, state);
        }
    }

    fn note_catching_up(&mut self) {
        let cursor = self.cursor;
        let position = self.checkpoint.position;
        let is_catching_up = |state: &TableState| matches!(state, TableState::CatchingUp { is_in_stream: true, .. });
        self.apply_to_all(|| Transition::StreamAdvanced { cursor, position }, is_catching_up);
    }

    /// The checkpoint, with the progress of the tables that are catching up.
    pub fn current_checkpoint(&mut self) -> Checkpoint {
        self.note_catching_up();
        self.checkpoint.clone()
    }

    /// Whether a change that was passed over may be sent now.
    pub fn needs_new_stream(&self) -> bool {
        self.states.values().any(|state| matches!(state, TableState::CatchingUp { is_in_stream: false, .. }))
    }

    /// Gives where the new stream has to start.
    pub fn start_stream(&mut self) -> Lsn {
        self.note_catching_up();
        let is_catching_up = |state: &TableState| matches!(state, TableState::CatchingUp { .. });
        self.apply_to_all(|| Transition::StreamStarted, is_catching_up);
        let unsent = self.states.values().filter(|state| is_catching_up(state)).filter_map(TableState::unsent);
        self.cursor = unsent.fold(self.checkpoint.position, Position::min).lsn.into();
        self.transaction = None;
        self.cursor.lsn
    }

    /// For a fresh capture. The changes before `end_of_log` are left to the snapshots that are pending, unless an earlier
    /// end is known. The checkpoint must be stored before the stream is opened.
    pub fn leave_to_snapshots(&mut self, end_of_log: Lsn) {
        self.checkpoint.fresh_until = Some(self.checkpoint.fresh_until.map_or(end_of_log, |end| end.min(end_of_log)));
        if !self.states.keys().any(|table| self.is_left_to_snapshot(table)) {
            self.end_freshness();
        }
    }

    fn end_freshness(&mut self) {
        let Checkpoint { is_fresh, fresh_until, sent, .. } = &mut self.checkpoint;
        (*is_fresh, *fresh_until, sent.may_have_rows) = (false, None, true);
    }
}
