//! Tracks the position of the replication stream, and decides for each change whether it is sent now. It owns the
//! working copy of the checkpoint and each table's state (see `table_state` for the states). No I/O.
//!
//! It also detects a database that has lost commits, as after a restore or a failover, and whose log has other commits
//! at positions already read. A stream is verified only once it repeats the last commit read, or the slot proves that
//! the log contains that commit.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::checkpoint::{Checkpoint, LastCommit, TableRecord};
use super::open_sets::PendingSets;
use super::protocol::BinlogPosition;
use super::snapshot::RunningSnapshot;
use super::table_state::{TableContext, TableState, Transition};
use crate::event::{Lsn, Position};

#[derive(Default)]
pub struct StreamPosition {
    /// `set_state` keeps each table's `behind` in step with its state.
    pub checkpoint: Checkpoint,
    /// The state of each table that is not `Streaming`.
    states: BTreeMap<String, TableState>,
    relayed: Vec<String>,
    /// The position of the open stream. It is before the checkpoint's position while a table catches up.
    cursor: Position,
    /// The current transaction, until `record_commit` moves it into the checkpoint.
    transaction: Option<LastCommit>,
    /// A commit that was read earlier, and that the stream must repeat in order to be verified.
    expected_commit: Option<LastCommit>,
    /// The snapshot of the table that is `Snapshotting`.
    pub(super) snapshot: Option<RunningSnapshot>,
    pub sets: PendingSets,
}

impl StreamPosition {
    /// `relayed` names the tables that are an application's own outbox.
    pub fn new(checkpoint: Checkpoint, relayed: Vec<String>) -> Self {
        let mut position = Self { checkpoint, ..Self::default() };
        position.sync_tables(relayed, &[]);
        if position.checkpoint.is_starting && position.checkpoint.sent.may_have_rows {
            // Consumers are ahead of the checkpoint, and only a resync makes them delete rows that are gone.
            for table in position.checkpoint.tables.clone().keys() {
                if position.is_covered_by_snapshot(table) && position.index_id(table).is_none() {
                    position.restart_as_resync(table);
                }
            }
        }
        position
    }

    /// Gives a state to each table that is new in the checkpoint. `renamed` contains pairs of old and new names.
    pub fn sync_tables(&mut self, relayed: Vec<String>, renamed: &[(String, String)]) {
        self.relayed = relayed;
        for (former, _) in renamed {
            self.states.remove(former);
            self.snapshot.take_if(|snapshot| snapshot.table == *former);
        }
        for (table, record) in self.checkpoint.tables.clone().iter() {
            if !self.states.contains_key(table) {
                self.set_state(table, TableState::idle(record.behind, self.context(table)));
            }
        }
    }

    pub fn add_table(&mut self, table: String, record: TableRecord) {
        Arc::make_mut(&mut self.checkpoint.tables).insert(table.clone(), Arc::new(record));
        self.set_state(&table, TableState::idle(None, self.context(&table)));
    }

    pub fn remove_table(&mut self, table: &str) {
        Arc::make_mut(&mut self.checkpoint.tables).remove(table);
        self.set_state(table, TableState::Streaming);
    }

    pub fn state(&self, table: &str) -> &TableState {
        self.states.get(table).unwrap_or(&TableState::Streaming)
    }

    /// Returns the tables that are not `Streaming`, ordered by name.
    pub fn states(&self) -> impl Iterator<Item = (&str, &TableState)> {
        self.states.iter().map(|(table, state)| (&**table, state))
    }

    fn context(&self, table: &str) -> TableContext {
        TableContext {
            has_pending_snapshot: self.checkpoint.tables.get(table).is_some_and(|it| !it.snapshots.is_empty()),
            is_relayed: self.is_relayed(table),
        }
    }

    pub(super) fn is_relayed(&self, table: &str) -> bool {
        self.relayed.iter().any(|it| it == table)
    }

    pub(super) fn apply(&mut self, table: &str, transition: Transition) {
        self.set_state(table, self.state(table).clone().after(transition, self.context(table)));
    }

    fn apply_to_all(&mut self, transition: impl Fn() -> Transition, applies_to: impl Fn(&TableState) -> bool) {
        for table in Vec::from_iter(self.states().filter(|(_, state)| applies_to(state)).map(|it| it.0.to_owned())) {
            self.apply(&table, transition());
        }
    }

    fn set_state(&mut self, table: &str, state: TableState) {
        let last_commit = self.checkpoint.sent.commit.micros;
        if self.checkpoint.tables.get(table).is_some_and(|record| record.behind != state.unsent())
            && let Some(record) = self.checkpoint.record_mut(table)
        {
            record.behind = state.unsent();
            record.behind_since = record.behind.and(record.behind_since.or(last_commit));
        }
        if !matches!(state, TableState::Snapshotting(_)) && self.snapshot.take_if(|it| it.table == table).is_some() {
            self.checkpoint.running_snapshot = None;
        }
        if state == TableState::Streaming {
            self.states.remove(table);
        } else {
            self.states.insert(table.to_owned(), state);
        }
    }

    pub fn stop(&mut self, table: &str, cause: String) {
        self.update_catch_up();
        self.apply(table, Transition::Stop(cause));
    }

    /// Returns the first stopped table and the cause.
    pub fn first_stopped(&self) -> Option<(&str, &str)> {
        self.states().find_map(|(table, state)| match state {
            TableState::Stopped { cause, .. } => Some((table, &**cause)),
            _ => None,
        })
    }

    pub fn resume_stopped(&mut self) {
        self.apply_to_all(|| Transition::Resume, |state| matches!(state, TableState::Stopped { .. }));
    }

    /// Returns whether the table's change at `at` is to be sent now. If it has to wait, the table falls behind there.
    pub fn admits(&mut self, table: &str, at: Position) -> bool {
        if self.checkpoint.has_diverged {
            return false;
        }
        self.record_commit();
        if self.is_covered_by_snapshot(table) {
            return false;
        }
        let state = self.state(table);
        let is_new = at >= self.table_position(table);
        let is_first_unsent = state.unsent().is_none();
        if state.sends_changes() {
            return is_new;
        }
        if is_new && is_first_unsent {
            self.apply(table, Transition::ChangeSkipped(at));
        }
        false
    }

    /// Returns whether the table's changes are skipped because its first snapshot will include them. That applies to a
    /// stopped table too: if it caught up on some, consumers would have rows whose deletes were skipped.
    pub fn is_covered_by_snapshot(&self, table: &str) -> bool {
        let needs_changes =
            || self.is_relayed(table) || self.checkpoint.tables.get(table).is_some_and(|it| it.is_recorded);
        self.checkpoint.is_starting && self.context(table).has_pending_snapshot && !needs_changes()
    }

    /// Returns whether no stream has passed this position before.
    pub fn is_new(&self, at: Position) -> bool {
        !self.checkpoint.has_diverged && at >= self.checkpoint.position
    }

    /// Records the current transaction as the last commit, because it changed a table that is or may be captured.
    pub fn record_commit(&mut self) {
        let Checkpoint { sent, has_diverged, .. } = &mut self.checkpoint;
        if let Some(commit) = self.transaction.take().filter(|commit| !*has_diverged && commit.lsn >= sent.commit.lsn) {
            sent.commit = commit;
        }
    }

    /// Returns the position before which every change of the table has been sent.
    pub fn table_position(&self, table: &str) -> Position {
        match self.state(table) {
            TableState::CatchingUp { from, is_in_stream: true } => self.cursor.max(*from),
            state => state.unsent().unwrap_or(self.checkpoint.position),
        }
    }

    /// Handles the start of a transaction in the stream.
    pub fn begin(&mut self, commit: LastCommit) {
        self.expected_commit.take_if(|expected| (expected.lsn, expected.micros) == (commit.lsn, commit.micros));
        self.checkpoint.has_diverged |= self.expected_commit.as_ref().is_some_and(|it| it.lsn == commit.lsn);
        self.advance(commit.lsn.into());
        self.transaction = Some(commit);
    }

    /// Records that every change before `to` has been sent or skipped.
    pub fn advance(&mut self, to: Position) {
        self.checkpoint.has_diverged |= self.expected_commit.as_ref().is_some_and(|expected| expected.lsn < to.lsn);
        if !self.checkpoint.has_diverged {
            self.cursor = self.cursor.max(to);
            self.checkpoint.position = self.checkpoint.position.max(to);
            if self.checkpoint.skip_until.is_some_and(|end| to.lsn >= end) {
                self.end_fresh_phase();
            }
        }
    }

    /// Returns whether the log is known to contain every commit that was read.
    pub fn is_verified(&self) -> bool {
        self.expected_commit.is_none() && !self.checkpoint.has_diverged
    }

    /// Prepares to read a slot that is confirmed up to `confirmed`. No stream may be open. The position also advances
    /// over log without captured changes, where a new primary may have written other commits. So this rewinds it to
    /// just after the last commit, and returns whether it moved.
    pub fn resume_slot(&mut self, confirmed: Lsn) -> bool {
        self.update_catch_up();
        let last = &self.checkpoint.sent.commit;
        self.expected_commit = Some(last.clone()).filter(|last| last.micros.is_some() && last.lsn >= confirmed);
        let to = match &self.expected_commit {
            Some(expected) => Position { lsn: expected.lsn, ordinal: u64::MAX },
            None if last.lsn == self.checkpoint.position.lsn => return false,
            None => last.lsn.max(confirmed).into(),
        };
        if to >= self.checkpoint.position {
            return false;
        }
        (self.checkpoint.position, self.cursor) = (to, Position::default());
        self.apply_to_all(|| Transition::Rewound(to), |state| state.unsent().is_some());
        true
    }

    /// Advances to a binlog position, and makes it the restart point unless a table has unsent changes before it.
    pub fn advance_binlog(&mut self, to: BinlogPosition, has_pending_xa: bool) {
        self.advance(to.lsn.into());
        self.update_catch_up();
        self.checkpoint.latest.take_if(|latest| latest.lsn <= to.lsn);
        if !has_pending_xa && self.states.values().filter_map(TableState::unsent).all(|unsent| unsent.lsn >= to.lsn) {
            self.checkpoint.binlog_position = Some(to);
        } else {
            self.checkpoint.latest.get_or_insert(to);
        }
    }

    /// Continues at `to`, where this server's binlog has what followed the stored position. No stream may be open.
    pub fn relocate(&mut self, to: BinlogPosition) {
        if self.checkpoint.skip_until.is_some() {
            self.end_fresh_phase();
        }
        let checkpoint = &mut self.checkpoint;
        checkpoint.abandon_open_sets();
        checkpoint.position = to.lsn.into();
        checkpoint.sent.commit = LastCommit::unknown_before(to.lsn);
        (checkpoint.binlog_position, checkpoint.latest) = (Some(to), None);
        for (table, state) in self.states.clone() {
            let state = match state {
                TableState::Stopped { cause, .. } => TableState::Stopped { unsent: None, cause },
                _ => TableState::idle(None, self.context(&table)),
            };
            self.set_state(&table, state);
        }
    }

    fn update_catch_up(&mut self) {
        let cursor = self.cursor;
        let position = self.checkpoint.position;
        let is_catching_up = |state: &TableState| matches!(state, TableState::CatchingUp { is_in_stream: true, .. });
        self.apply_to_all(|| Transition::StreamAdvanced { cursor, position }, is_catching_up);
    }

    /// Returns the checkpoint, including the progress of the tables that are catching up.
    pub fn current_checkpoint(&mut self) -> Checkpoint {
        self.update_catch_up();
        self.checkpoint.clone()
    }

    /// Returns whether the stream must restart, because a table is ready for changes that were skipped.
    pub fn needs_new_stream(&self) -> bool {
        self.states.values().any(|state| matches!(state, TableState::CatchingUp { is_in_stream: false, .. }))
    }

    /// Prepares for a new stream, and returns where that has to start.
    pub fn start_stream(&mut self) -> Lsn {
        self.update_catch_up();
        let is_catching_up = |state: &TableState| matches!(state, TableState::CatchingUp { .. });
        self.apply_to_all(|| Transition::StreamStarted, is_catching_up);
        let unsent = self.states.values().filter(|state| is_catching_up(state)).filter_map(TableState::unsent);
        self.cursor = unsent.fold(self.checkpoint.position, Position::min).lsn.into();
        self.transaction = None;
        self.cursor.lsn
    }

    /// Makes a fresh capture skip the changes before `end_of_log`, or before an earlier known end, since the pending
    /// snapshots will include them. The checkpoint must be stored before the stream is opened.
    pub fn set_fresh_until(&mut self, end_of_log: Lsn) {
        self.checkpoint.skip_until = Some(self.checkpoint.skip_until.map_or(end_of_log, |end| end.min(end_of_log)));
        if !self.states.keys().any(|table| self.is_covered_by_snapshot(table)) {
            self.end_fresh_phase();
        }
    }

    fn end_fresh_phase(&mut self) {
        let Checkpoint { is_starting, skip_until, sent, .. } = &mut self.checkpoint;
        (*is_starting, *skip_until, sent.may_have_rows) = (false, None, true);
    }
}
