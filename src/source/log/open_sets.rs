//! Builds the change set of each transaction that changes deferrable tables. No I/O.
//!
//! A set is open from the transaction's first such change until its commit, and checkpoints in between store it. More
//! than one is open only while the stream reads earlier transactions again, for a table that was behind.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::checkpoint::Checkpoint;
use super::decode::ChangeContext;
use super::stream_position::StreamPosition;
use crate::event::{Event, LogDetails};
use crate::model::system_tables::change_sets::sets::HELD;
use crate::model::{Deferral, Table, TableChanges, catalog};
use crate::rules::{HoldRule, OnConflict};
use crate::store::{AFTER_REVIEW, LogSet, SetWrites, log_set_id};
use crate::value::{Row, Value, row_size};

#[derive(Clone, Serialize, Deserialize)]
pub struct OpenSet {
    pub set: LogSet,
    /// The rule of each table that has changed, with the table's position in `SetDetails::tables`.
    rules: Vec<(usize, Arc<Deferral>)>,
    /// The hold in which the set's events wait. While the set is open, it is not yet known whether they have to.
    pub hold: Option<i64>,
    /// The rest of the transaction will not be read, since the log has started again elsewhere.
    pub is_abandoned: bool,
}

/// What the reader has gathered for change sets and history since it last pushed a checkpoint.
#[derive(Default)]
pub struct PendingSets {
    pub finished: Vec<OpenSet>,
    pub writes: SetWrites,
    /// The size of the history entries in `writes`.
    pub history_bytes: usize,
}

impl PendingSets {
    pub fn add_history(&mut self, table: &Arc<catalog::Table>, entries: Vec<Row>, set: Option<i64>) {
        for mut entry in entries {
            entry.push(set.map_or(Value::Null, Value::Int));
            self.history_bytes += row_size(&entry) + size_of_val(&entry[..]);
            self.writes.history.push((table.clone(), entry));
        }
    }

    pub fn is_empty(&self) -> bool {
        self.finished.is_empty() && self.writes.is_empty()
    }
}

impl OpenSet {
    pub fn changes_of(&mut self, table: &str, rule: &Arc<Deferral>) -> &mut TableChanges {
        let tables = &mut self.set.details.tables;
        let at = tables.iter().position(|it| it.name == table).unwrap_or(tables.len());
        if at == tables.len() {
            // Thousands of sets wait in memory, and most have one table.
            tables.reserve_exact(1);
            tables.push(TableChanges::new(table));
        }
        if self.rules.iter().all(|(known, _)| *known != at) {
            self.rules.push((at, rule.clone()));
        }
        &mut tables[at]
    }

    /// Records why the set cannot be undone, unless there is a reason already.
    pub fn refuse(&mut self, reason: impl FnOnce() -> String) {
        self.set.details.refusal.get_or_insert_with(reason);
    }

    pub fn may_be_held(&self) -> bool {
        self.rules.iter().any(|(_, rule)| rule.may_hold())
    }

    fn apply_rules(&mut self) {
        let set = &mut self.set;
        let on_conflict = if set.details.is_owned { OnConflict::Skip } else { OnConflict::Refuse };
        for (at, rule) in &self.rules {
            set.details.rules.add(rule, &set.details.tables[*at], on_conflict);
        }
        let window = set.details.rules.window.map_or(0, |window| window.as_micros() as i64);
        set.expires_at = set.expires_at.min(set.created_at.saturating_add(window));
        match set.details.rules.hold {
            HoldRule::None => {}
            HoldRule::Window => set.release_at = Some(set.expires_at),
            HoldRule::UntilApproved => (set.release_at, set.state) = (Some(AFTER_REVIEW), HELD.into()),
        }
    }
}

impl Checkpoint {
    pub fn abandon_open_sets(&mut self) {
        for set in Arc::make_mut(&mut self.open_sets) {
            set.is_abandoned = true;
        }
    }

    fn open_set_at(&self, context: &ChangeContext) -> Option<usize> {
        self.open_sets.iter().position(|it| it.set.commit == context.logged.position.lsn && !it.is_abandoned)
    }

    pub fn current_set(&self, context: &ChangeContext) -> Option<&OpenSet> {
        self.open_set_at(context).map(|at| &self.open_sets[at])
    }

    fn new_set(&mut self, context: &ChangeContext) -> LogSet {
        let known = context.known_set.as_deref().cloned().unwrap_or_default();
        if !known.details.tables.is_empty() {
            return known;
        }
        let created_at = context.logged.commit_micros.unwrap_or(0);
        if !known.details.is_owned {
            self.last_set_id = log_set_id(created_at).max(self.last_set_id + 2);
        }
        LogSet {
            id: if known.details.is_owned { known.id } else { self.last_set_id },
            commit: context.logged.position.lsn,
            created_at,
            expires_at: i64::MAX,
            state: HELD.into(),
            txid: context.logged.transaction_id(),
            ..known
        }
    }
}

impl StreamPosition {
    /// Returns the change set of the current transaction, which is opened if necessary.
    pub fn open_set(&mut self, context: &ChangeContext) -> &mut OpenSet {
        let checkpoint = &mut self.checkpoint;
        let at = checkpoint.open_set_at(context).unwrap_or_else(|| {
            let set = checkpoint.new_set(context);
            Arc::make_mut(&mut checkpoint.open_sets).push(OpenSet {
                set,
                rules: Vec::new(),
                hold: None,
                is_abandoned: false,
            });
            checkpoint.open_sets.len() - 1
        });
        let open = &mut Arc::make_mut(&mut checkpoint.open_sets)[at];
        let set = &mut open.set;
        if let Some(writer) = context.writer.as_ref().filter(|_| set.requester.is_none() && !set.details.is_owned) {
            set.requester.clone_from(&writer.actor);
            set.details.reason = set.details.reason.take().or_else(|| writer.reason.clone());
        }
        open
    }

    /// Finishes the set of the transaction that has just committed, and any that were abandoned.
    pub fn finish_set(&mut self, context: &ChangeContext) {
        if self.checkpoint.open_sets.is_empty() {
            return;
        }
        let is_over = |it: &mut OpenSet| it.is_abandoned || it.set.commit == context.logged.position.lsn;
        for mut open in Arc::make_mut(&mut self.checkpoint.open_sets).extract_if(.., is_over) {
            open.apply_rules();
            self.sets.finished.push(open);
        }
    }

    /// Makes a set of the `purge` events of emptied partitions, so that they are held as a truncate would be.
    pub fn record_purges(&mut self, table: &Table, purges: &mut [Event]) {
        let (Some(rule), Some(logged)) = (&table.log_deferral, purges.first().and_then(|it| it.logged.clone())) else {
            return;
        };
        let logged = LogDetails { commit_micros: Some(jiff::Timestamp::now().as_microsecond()), ..logged };
        let set = self.checkpoint.new_set(&ChangeContext { logged, ..ChangeContext::default() });
        let mut open = OpenSet { set, rules: Vec::new(), hold: None, is_abandoned: false };
        open.changes_of(&table.aggregate, rule).is_truncated = true;
        open.refuse(|| format!("the log does not contain the rows of the partitions that left `{}`", table.aggregate));
        open.apply_rules();
        for event in purges {
            event.change_set = Some(open.set.id);
        }
        self.sets.finished.push(open);
    }

    /// Tracks since when the log has had whole rows of a deferrable table.
    pub fn record_completeness(&mut self, table: &str, is_complete: bool, context: &ChangeContext) {
        if self.checkpoint.tables.get(table).is_some_and(|it| it.undoable_since.is_some() != is_complete)
            && let Some(record) = self.checkpoint.record_mut(table)
        {
            record.undoable_since = context.logged.commit_micros.filter(|_| is_complete);
        }
    }

    /// Returns whether a deferrable table has changes that were skipped, so that earlier sets may still grow.
    pub fn has_skipped_recorded_changes(&mut self) -> bool {
        self.current_checkpoint().tables.values().any(|record| record.is_recorded && record.behind.is_some())
    }
}
