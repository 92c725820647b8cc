//! Undoes change sets from the log in one transaction, a chunk of rows at a time.
//!
//! Each chunk goes through the same steps as a set of the API: `compare`, `related` and `inverses`. What crosses chunks
//! is handled here:
//!
//! - A row that a constraint blocks is tried again once the other chunks are done.
//! - A trigger can change the rows of any chunk. So if there are triggers, all rows are compared before the first
//!   write, and are checked again after the last.
//! - Rows of different chunks may have exchanged unique values, so `steps` reverses such updates first.
//! - If a conflict spreads to rows of other chunks, everything is rolled back and done again without those.

mod conflicts;
mod steps;
mod triggers;

use std::collections::{BTreeMap, HashSet};

use parking_lot::Mutex;
use tokio::task::yield_now;

use super::entries::{EntryParser, EntryReader};
use super::order::{depths, self_link};
use super::work_file::{Chunk, NewEntry, Stage, WorkFile};
use super::{LogUndo, PreparedUndo, Progress};
use crate::api::caller::Context;
use crate::api::write::conflict::Reason;
use crate::db::{Lock, Savepoint, Transaction};
use crate::error::{Code, Error, Result};
use crate::event::Op;
use crate::model::{Table, TableId};
use crate::store::{ContextMessage, HoldOutcome, KeyHasher, MarkToken, Purpose, Settlement};
use crate::undo::compare::compare;
use crate::undo::inverses::{self, Restored};
use crate::undo::permissions::{check_all_permissions, writing_caller};
use crate::undo::related::dependencies_to;
use crate::undo::revert::{Outcome, UndoMode};
use crate::undo::rows::{Contents, RowState};
use crate::undo::sets::{self, ChangeSet};
use crate::undo::summary;

/// The rows of a chunk. `ranks` and `subjects` are indexed like `Contents::rows`.
pub struct Loaded<'a> {
    pub chunk: Chunk,
    pub contents: Contents<'a>,
    pub ranks: Vec<i64>,
    pub subjects: Vec<String>,
    unlocated_ranks: Vec<i64>,
}

struct Run<'a> {
    log: &'a LogUndo,
    context: Context<'a>,
    writing: Context<'a>,
    sets: &'a [&'a ChangeSet],
    mode: UndoMode<'a>,
    file: WorkFile,
    parser: Mutex<EntryParser<'a>>,
    /// The tables' names as the entries have them.
    names: Vec<std::sync::Arc<str>>,
    tables: BTreeMap<TableId, &'a Table>,
    rows: usize,
    is_chunked: bool,
    /// A trigger may change the rows of another chunk.
    has_triggers: bool,
    /// Rows of different chunks may have exchanged unique values.
    needs_steps: bool,
    has_dependencies: bool,
    /// The id of the next block of restored rows. `None` in a dry run.
    next_block: Option<i64>,
}

impl LogUndo {
    /// The caller must have locked the sets, which are newest first.
    pub(in crate::undo) async fn undo(
        &self,
        context: Context<'_>,
        transaction: &mut dyn Transaction,
        all: &[&ChangeSet],
        mode: UndoMode<'_>,
    ) -> Result<Outcome> {
        let mut outcome = Outcome::default();
        let mut sets = Vec::new();
        for &set in all {
            set.check_tables_are_known(context.model)?;
            match set.log.as_ref().and_then(|it| it.details.refusal.as_ref()) {
                None => sets.push(set),
                Some(_) if mode.rejection.is_some_and(|it| it.is_forced) => {
                    outcome.conflicts += set.row_count.unwrap_or(0) as usize;
                    outcome.partial.insert(set.id);
                }
                Some(reason) => {
                    let reason = summary::visible_refusal(context, set, reason);
                    return Err(Error::new(
                        Code::Constraint,
                        format!("change set {} cannot be undone: {reason}", set.id),
                    ));
                }
            }
        }
        let mut mark = None;
        if !mode.is_dry_run {
            let token = MarkToken::for_undo()?;
            if !self.stores.marks.insert_mark(&token, &Purpose::Undo { blocks: 0, settlements: Vec::new() }).await? {
                return Err(Error::unavailable("the clock has gone back").with_retry(crate::error::Retry::Always));
            }
            mark = Some(token.id);
            let context_of_undo = context.write_context(mode.rejection.and_then(|it| it.reason));
            context.send_to_log(transaction, &ContextMessage { context: context_of_undo, mark: Some(token) }).await?;
        }

        let privileged = writing_caller(context.caller, &sets);
        let mut run = Run::new(self, [context, Context { caller: &privileged, ..context }], &sets, mode)?;
        outcome.unfinished = run.read_journal().await?;
        outcome.add(run.restore_all(transaction, mark).await?, context.limits.response_rows);
        if let Some((id, next_block)) = mark.zip(run.next_block) {
            let settlements = settlements(context, all, mode, &outcome);
            self.stores
                .marks
                .update_mark(id, &Purpose::Undo { blocks: next_block - id, settlements: settlements.clone() })
                .await?;
            outcome.log_undo = Some(PreparedUndo { id, settlements });
        }
        Ok(outcome)
    }
}

fn settlements(context: Context, all: &[&ChangeSet], mode: UndoMode, outcome: &Outcome) -> Vec<Settlement> {
    let settlement = |state: &str| {
        let is_forced = state == sets::PARTIAL && mode.rejection.is_some_and(|it| it.is_forced);
        Settlement {
            sets: all.iter().map(|set| set.id).filter(|id| outcome.state_of(*id) == state).collect(),
            state: state.into(),
            decision: Some(mode.decision(context, state)),
            outcome: (is_forced || state == sets::UNDONE).then_some(HoldOutcome::Suppressed),
        }
    };
    [sets::UNDONE, sets::PARTIAL].map(settlement).into_iter().filter(|it| !it.sets.is_empty()).collect()
}

impl<'a> Run<'a> {
    fn new(
        log: &'a LogUndo,
        [context, writing]: [Context<'a>; 2],
        sets: &'a [&'a ChangeSet],
        mode: UndoMode<'a>,
    ) -> Result<Self> {
        let tables =
            BTreeMap::from_iter(sets.iter().flat_map(|set| set.existing_tables(context.model)).map(|it| (it.id, it)));
        Ok(Self {
            log,
            context,
            writing,
            sets,
            mode,
            file: WorkFile::new()?,
            parser: EntryParser::new(context.model, sets).into(),
            names: Vec::new(),
            tables,
            rows: 0,
            is_chunked: false,
            has_triggers: false,
            needs_steps: false,
            has_dependencies: false,
            next_block: None,
        })
    }

    fn report(&self, step: &'static str, done: u64, total: u64) {
        self.log.progress.send_replace(Progress { step, done, total });
    }

    /// Fills the work file. Returns the sets that have other rows than the one to restore.
    async fn read_journal(&mut self) -> Result<HashSet<i64>> {
        let model = self.context.model;
        let depths = depths(model, &self.tables);
        let total = self.sets.iter().filter_map(|set| set.row_count).sum();
        let mut reader = EntryReader::new(self.log, self.sets);
        let mut hasher = KeyHasher::default();
        let mut known = Vec::<(String, Option<TableId>)>::new();
        let mut unfinished = HashSet::new();
        let has_only_updates =
            self.sets.iter().flat_map(|set| &set.changes).all(|it| it.rows() == it.count(Op::Update));
        let mut done = 0;
        let mut added = Vec::new();
        // The next block is read and decoded while the last is written to the file.
        while let ((), Some(entries)) = tokio::try_join!(self.file.add(std::mem::take(&mut added)), reader.next())? {
            done += entries.len() as u64;
            self.report("reading the journal", done.min(total), total);
            for (entry, _) in entries.into_iter().filter(|(_, is_reversed)| !is_reversed) {
                let index = self.names.iter().position(|name| *name == entry.aggregate).unwrap_or_else(|| {
                    let id = model.table_by_any_name(&entry.aggregate).map(|table| table.id);
                    known.push((model.hash_name_of(&entry.aggregate).to_owned(), id));
                    self.names.push(entry.aggregate.clone());
                    known.len() - 1
                });
                let (hash_name, id) = &known[index];
                let subject = entry.subject.as_deref().unwrap_or_default();
                if self.mode.row.is_some_and(|(table, key)| *id != Some(table.id) || subject != key) {
                    unfinished.extend(entry.change_set);
                    continue;
                }
                let key = hasher.member(hash_name, subject);
                let depth = id.and_then(|id| depths.get(&id).copied()).unwrap_or(0);
                let link =
                    id.filter(|_| !has_only_updates).and_then(|id| self_link(model, &model.tables[id], entry.delta()?));
                added.push(NewEntry { entry, table: index, depth, key, link });
            }
        }
        // Rows that replaced others may have taken their unique values.
        let changes = || self.sets.iter().flat_map(|set| &set.changes);
        let with_deletes = HashSet::<_>::from_iter(changes().filter(|it| it.count(Op::Delete) > 0).map(|it| &it.name));
        self.rows = self
            .file
            .order_rows(changes().any(|it| it.count(Op::Insert) > 0 && with_deletes.contains(&it.name)))
            .await?;
        self.is_chunked = self.file.next_chunk(Stage::Intact, 0)?.is_some_and(|chunk| chunk.last < self.rows as i64);
        self.has_triggers = self.is_chunked && self.tables.values().any(|table| !table.triggered_by.is_empty());
        self.needs_steps = self.is_chunked && self.updates_unique_columns();
        Ok(unfinished)
    }

    /// Returns whether rows can be written before their chunk's turn, so that all must be compared beforehand.
    fn compares_first(&self) -> bool {
        self.has_triggers || self.needs_steps
    }

    /// Loads the next chunk of the rows in `state`, and moves `rank` past it.
    fn next_chunk(&self, state: Stage, rank: &mut i64, step: &'static str) -> Result<Option<Loaded<'a>>> {
        self.report(step, *rank as u64, self.rows as u64);
        let Some(chunk) = self.file.next_chunk(state, *rank)? else { return Ok(None) };
        *rank = chunk.last;
        let contents = Contents::from_log(self.writing.caller.is_unguarded);
        let mut loaded =
            Loaded { chunk, contents, ranks: Vec::new(), subjects: Vec::new(), unlocated_ranks: Vec::new() };
        let mut parser = self.parser.lock();
        self.file.for_each_delta(chunk, |entry| {
            match parser.add(&mut loaded.contents, (entry.id, entry.set), &self.names[entry.table], entry.delta) {
                Ok(index) if index == loaded.ranks.len() => {
                    loaded.ranks.push(entry.rank);
                    loaded.subjects.push(entry.subject.to_owned());
                }
                Err(row) if loaded.unlocated_ranks.last() != Some(&entry.rank) => {
                    loaded.unlocated_ranks.push(entry.rank);
                    loaded.contents.unlocated.push(row);
                }
                _ => {}
            }
        })?;
        // A row is restored through all of its deltas or not at all.
        for (row, rank) in loaded.contents.rows.iter_mut().zip(&loaded.ranks) {
            if let Ok(at) = loaded.unlocated_ranks.binary_search(rank) {
                row.image_conflict = Some(loaded.contents.unlocated[at].conflict.clone());
            }
        }
        Ok(Some(loaded))
    }

    async fn restore_all(&mut self, transaction: &mut dyn Transaction, mark: Option<i64>) -> Result<Outcome> {
        for table in self.tables.values() {
            table.check_not_denied()?;
        }
        self.check_model_is_current(transaction).await?;
        loop {
            self.next_block = mark;
            transaction.savepoint(Savepoint::Set).await?;
            if self.compares_first() {
                self.compare_all(transaction).await?;
            }
            let mut conflicts_after_steps = None;
            if self.needs_steps && self.try_steps(transaction).await? {
                conflicts_after_steps = Some(self.file.count_conflicts()?);
            }
            let mut state = Stage::Intact;
            while self.restore_pass(transaction, state).await? {
                state = Stage::Blocked;
            }
            self.file.give_up_blocked_rows().await?;
            let mut is_exact = !self.has_triggers || self.correct_all(transaction).await?;
            if let Some(conflicts) = conflicts_after_steps {
                // A row that has conflicted since must be left as it was, but a step may have written it.
                is_exact &= self.file.count_conflicts()? == conflicts;
            }
            let (mut outcome, has_new_dependencies) = self.collect_conflicts(transaction).await?;
            let is_refused = self.mode.refuses_conflicts && outcome.conflicts > 0;
            if is_refused || is_exact && !has_new_dependencies {
                if self.compares_first() && !is_refused {
                    self.store_all().await?;
                }
                transaction.savepoint(Savepoint::Release).await?;
                self.check_model_is_current(transaction).await?;
                outcome.undone = self.rows.saturating_sub(outcome.conflicts);
                return Ok(outcome);
            }
            transaction.savepoint(Savepoint::RollBack).await?;
            self.has_dependencies = true;
            if let Some(mark) = mark {
                self.log.stores.marks.delete_restored_rows(mark).await?;
            }
        }
    }

    async fn check_model_is_current(&self, transaction: &mut dyn Transaction) -> Result<()> {
        crate::undo::rows::check_model_is_current(transaction, &Vec::from_iter(self.tables.values().copied())).await
    }

    /// Locks and compares the rows, and marks those that are tied to a conflict of an earlier attempt.
    async fn compare(&self, transaction: &mut dyn Transaction, contents: &mut Contents<'_>) -> Result<()> {
        compare(self.context, transaction, self.sets, contents, Some(Lock::RowAndKey)).await?;
        check_all_permissions(self.context, self.writing, self.sets, contents, self.mode)?;
        for index in (0..contents.rows.len()).filter(|_| self.has_dependencies) {
            for dependency in dependencies_to(self.context.model, contents, &contents.rows[index]) {
                if contents.rows[index].is_intact() && self.file.has_dependency(&dependency)? {
                    contents.rows[index].state = RowState::Conflicting(dependency.conflict());
                }
            }
        }
        Ok(())
    }

    /// Returns whether any row is blocked.
    fn save_conflicts(&self, loaded: &Loaded, may_retry: bool) -> Result<bool> {
        let mut is_any_blocked = false;
        for (conflict, &rank) in
            loaded.contents.rows.iter().zip(&loaded.ranks).filter_map(|(row, rank)| Some((row.conflict()?, rank)))
        {
            let is_blocked =
                may_retry && matches!(conflict.reason, Reason::Constraint | Reason::Dependents | Reason::RelatedRow);
            self.file.set_state(rank, if is_blocked { Stage::Blocked } else { Stage::Conflicting }, Some(conflict))?;
            is_any_blocked |= is_blocked;
        }
        for &rank in &loaded.unlocated_ranks {
            self.file.set_state(rank, Stage::Conflicting, None)?;
        }
        Ok(is_any_blocked)
    }

    async fn restore_chunk(&self, transaction: &mut dyn Transaction, loaded: &mut Loaded<'_>) -> Result<Restored> {
        if self.compares_first() {
            self.recall(loaded)?;
        } else {
            self.compare(transaction, &mut loaded.contents).await?;
            loaded.contents.is_freshly_read = true;
        }
        inverses::apply(self.writing, transaction, &mut loaded.contents).await
    }

    /// Restores the rows in `state`. Returns whether some are blocked, and another pass could help them.
    async fn restore_pass(&mut self, transaction: &mut dyn Transaction, state: Stage) -> Result<bool> {
        let (mut is_any_blocked, mut is_any_restored) = (false, false);
        let (mut rank, mut next_block) = (0, self.next_block.filter(|_| !self.compares_first()));
        let mut next = self.next_chunk(state, &mut rank, "restoring rows")?;
        let mut last: Option<(Loaded, Restored)> = None;
        while let Some(mut loaded) = next {
            // While the database works on this chunk, the last is recorded and the next is loaded.
            let meanwhile = async {
                yield_now().await;
                if let Some(((loaded, restored), block)) = last.take().zip(next_block.as_mut()) {
                    self.log.store_restored(&self.file, &loaded, &restored.stored, block).await?;
                }
                yield_now().await;
                self.next_chunk(state, &mut rank, "restoring rows")
            };
            let (restored, following) = tokio::join!(biased; self.restore_chunk(transaction, &mut loaded), meanwhile);
            let restored = restored?;
            next = following?;
            is_any_blocked |= self.save_conflicts(&loaded, self.is_chunked)?;
            for (index, &rank) in
                loaded.ranks.iter().enumerate().filter(|(index, _)| loaded.contents.rows[*index].is_intact())
            {
                is_any_restored = true;
                if state == Stage::Blocked {
                    self.file.set_state(rank, Stage::Intact, None)?;
                }
                if self.compares_first() {
                    self.file.save_restored(rank, restored.stored[index].as_ref())?;
                }
            }
            last = Some((loaded, restored));
        }
        if let Some(((loaded, restored), block)) = last.zip(next_block.as_mut()) {
            self.log.store_restored(&self.file, &loaded, &restored.stored, block).await?;
        }
        self.next_block = next_block.or(self.next_block);
        Ok(is_any_blocked && is_any_restored)
    }
}
