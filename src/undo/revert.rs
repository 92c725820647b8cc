//! Undoes change sets: restores the rows that nobody has changed since.
//!
//! Each row of a set is intact, conflicting or already reversed. An undo locks the rows and compares them with their
//! last after-images (`compare`), spreads conflicts to related rows (`related`), then restores and verifies the intact
//! rows (`inverses`). A row reported as undone equals its first before-image, except in the columns that every write
//! changes. The events of all other rows are left unchanged.

use std::collections::HashSet;

use super::compare::{compare, mark_reversed};
use super::inverses::{self, Restored};
use super::log::PreparedUndo;
use super::rows::{Contents, RowState};
use super::sets::{self, ChangeSet};
use super::{Answer, Undo, decisions, events, permissions, search, view};
use crate::api::caller::Context;
use crate::api::change_sets::UndoOptions;
use crate::api::write::Writer;
use crate::api::write::image::Cause;
use crate::db::{Lock, Transaction};
use crate::error::{Code, Error, Result};
use crate::event::Op;
use crate::model::system_tables::change_sets::{reversals, sets::REVERSED_AT, sets::STATE};
use crate::model::{Model, Table, TableId};
use crate::rules::OnConflict;
use crate::store::Decision;
use crate::value::{Json, Value};

/// The result of undoing one or more sets. A row that is in several of them counts once.
#[derive(Default)]
pub struct Outcome {
    pub undone: usize,
    pub conflicts: usize,
    /// The conflicts that the caller may see.
    pub visible: Vec<Json>,
    /// The sets that still have conflicting rows.
    pub partial: HashSet<i64>,
    /// The sets with rows that the undo was to leave alone.
    pub unfinished: HashSet<i64>,
    /// What is to happen to the sets from the log once the transaction has committed.
    pub log_undo: Option<PreparedUndo>,
}

/// How to undo.
#[derive(Clone, Copy)]
pub struct UndoMode<'a> {
    /// A table and the subject of the only row to restore.
    pub row: Option<(&'a Table, &'a str)>,
    pub refuses_conflicts: bool,
    pub is_dry_run: bool,
    /// For a rejection, which skips policy checks since the reviewer's role suffices.
    pub rejection: Option<Rejection<'a>>,
}

#[derive(Clone, Copy)]
pub struct Rejection<'a> {
    pub reason: Option<&'a str>,
    pub is_forced: bool,
}

impl UndoMode<'_> {
    pub fn new(sets: &[ChangeSet], UndoOptions { on_conflict, is_dry_run }: UndoOptions) -> Self {
        let by_rule = sets.iter().any(|set| set.terms.refuses_conflicts);
        let refuses_conflicts = on_conflict.map_or(by_rule, |choice| choice == OnConflict::Refuse);
        Self { row: None, refuses_conflicts, is_dry_run, rejection: None }
    }

    /// Returns the decision to record for a set that the undo leaves in `state`.
    pub fn decision(&self, context: Context, state: &str) -> Decision {
        let is_partial = state == sets::PARTIAL;
        let name = match self.rejection {
            None => sets::UNDONE,
            Some(rejection) if rejection.is_forced && is_partial => sets::FORCED,
            Some(_) => sets::REJECTED,
        };
        Decision { is_partial, ..decisions::new(context, name, self.rejection.and_then(|it| it.reason)) }
    }
}

impl Outcome {
    pub fn new(context: Context, contents: &Contents) -> Self {
        let conflicting = || contents.rows.iter().filter(|row| row.conflict().is_some());
        let visible = conflicting().filter_map(|row| view::conflict(context, contents, row));
        let unlocated = contents.unlocated.iter().filter_map(|row| view::unlocated_conflict(context, contents, row));
        let sets = conflicting().flat_map(|row| contents.deltas_of(row)).map(|delta| delta.set);
        Self {
            undone: contents.rows.iter().filter(|row| row.is_intact()).count(),
            conflicts: conflicting().count() + contents.unlocated.len(),
            visible: visible.chain(unlocated).take(context.limits.response_rows).collect(),
            partial: sets.chain(contents.unlocated.iter().map(|row| row.set)).collect(),
            ..Self::default()
        }
    }

    /// Adds the outcome for other rows.
    pub fn add(&mut self, other: Self, max_visible: usize) {
        self.undone += other.undone;
        self.conflicts += other.conflicts;
        self.visible.extend(other.visible.into_iter().take(max_visible.saturating_sub(self.visible.len())));
        self.partial.extend(other.partial);
        self.unfinished.extend(other.unfinished);
        self.log_undo = self.log_undo.take().or(other.log_undo);
    }

    pub fn state_of(&self, set: i64) -> &'static str {
        if self.partial.contains(&set) || self.unfinished.contains(&set) { sets::PARTIAL } else { sets::UNDONE }
    }

    /// Decides whether the undo commits, and renders its result. `sets` are as they were before the undo.
    pub fn into_answer(mut self, sets: &[ChangeSet], mode: UndoMode) -> Answer {
        let is_refused = mode.refuses_conflicts && self.conflicts > 0;
        let log_undo = self.log_undo.take();
        Answer {
            json: view::undo_result(sets, self, is_refused),
            should_commit: !is_refused && !mode.is_dry_run,
            log_undo,
        }
    }
}

pub async fn undo(
    undo: &Undo,
    context: Context<'_>,
    transaction: &mut dyn Transaction,
    (ids, row): (&[i64], Option<&(String, String)>),
    options: UndoOptions,
) -> Result<Answer> {
    let sets = sets::lock_all(undo, context, transaction, ids).await?;
    for set in &sets {
        permissions::check_may_undo(context, set)?;
    }
    let row = row.map(|(table, key)| search::find_table(context, table).map(|table| (table, &**key))).transpose()?;
    let mode = UndoMode { row, ..UndoMode::new(&sets, options) };
    Ok(undo_locked(undo, context, transaction, &sets, mode).await?.into_answer(&sets, mode))
}

/// Undoes `sets`, which are locked and newest first.
pub async fn undo_locked(
    undo: &Undo,
    context: Context<'_>,
    transaction: &mut dyn Transaction,
    sets: &[ChangeSet],
    mode: UndoMode<'_>,
) -> Result<Outcome> {
    let sets = Vec::from_iter(sets.iter().filter(|set| set.state != sets::UNDONE));
    if let Some(set) = sets.iter().find(|set| ![sets::HELD, sets::PARTIAL, sets::UNDOING].contains(&&*set.state)) {
        return Err(Error::new(Code::Conflict, format!("change set {} cannot be undone in its state", set.id)));
    }
    if !mode.rejection.is_some_and(|it| it.is_forced) {
        sets.iter().try_for_each(|set| decisions::check_has_room(set))?;
    }
    let (of_log, of_api): (Vec<_>, Vec<_>) = sets.into_iter().partition(|set| set.log.is_some());
    let mut outcome = Outcome::default();
    if !of_api.is_empty() {
        outcome = undo_api_sets(context, transaction, &of_api, mode).await?;
    }
    if let Some(log) = undo.log.as_ref().filter(|_| !of_log.is_empty()) {
        outcome.add(log.undo(context, transaction, &of_log, mode).await?, context.limits.response_rows);
    }
    Ok(outcome)
}

async fn undo_api_sets(
    context: Context<'_>,
    transaction: &mut dyn Transaction,
    sets: &[&ChangeSet],
    mode: UndoMode<'_>,
) -> Result<Outcome> {
    debug_assert!(sets.is_sorted_by(|newer, older| newer.id >= older.id));
    let privileged = permissions::writing_caller(context.caller, sets);
    let writing = Context { caller: &privileged, ..context };
    let mut contents = load(context.model, transaction, sets).await?;
    contents.spans_tenants = privileged.is_unguarded;
    contents.check_model_is_current(transaction).await?;
    for row in &contents.rows {
        row.table.check_not_denied()?;
    }
    compare(context, transaction, sets, &mut contents, Some(Lock::RowAndKey)).await?;
    let unfinished = mode.row.map(|row| skip_other_rows(&mut contents, row)).unwrap_or_default();
    permissions::check_all_permissions(context, writing, sets, &contents, mode)?;
    let restored = inverses::apply(writing, transaction, &mut contents).await?;
    contents.check_model_is_current(transaction).await?;

    let outcome = Outcome { unfinished, ..Outcome::new(context, &contents) };
    record_history(writing, transaction, sets, &contents, &restored).await?;
    record_reversals(context.model, transaction, &contents, &restored).await?;
    events::retract(context, transaction, sets, &contents, &restored.stored).await?;
    let state = |set: &&ChangeSet| {
        vec![Value::Int(set.id), Value::text(outcome.state_of(set.id)), Value::timestamp(context.now)]
    };
    let table = &sets::system_tables(context.model)?.sets;
    transaction.update(table, &[STATE, REVERSED_AT], &Vec::from_iter(sets.iter().map(state))).await?;
    let decided = Vec::from_iter(sets.iter().map(|&set| (set, mode.decision(context, outcome.state_of(set.id)))));
    decisions::record(context, transaction, &decided).await?;
    Ok(outcome)
}

/// Returns the sets that have such rows.
fn skip_other_rows(contents: &mut Contents, (table, subject): (&Table, &str)) -> HashSet<i64> {
    let mut unfinished = HashSet::from_iter(contents.unlocated.drain(..).map(|row| row.set));
    for row in contents.rows.iter_mut().filter(|row| !matches!(row.state, RowState::Reversed)) {
        if row.table.id != table.id || row.subject() != subject {
            row.state = RowState::Skipped;
            unfinished.extend(row.deltas.iter().map(|&at| contents.deltas[at].set));
        }
    }
    unfinished
}

/// Loads several sets as if they were one, so that each row either conflicts or is restored as a whole.
async fn load<'a>(model: &'a Model, transaction: &mut dyn Transaction, sets: &[&ChangeSet]) -> Result<Contents<'a>> {
    if let [only] = sets {
        return Contents::load(model, transaction, only).await;
    }
    let mut parts = Vec::new();
    for set in sets.iter().rev() {
        let mut part = Contents::load(model, transaction, set).await?;
        mark_reversed(model, transaction, &mut part).await?;
        parts.push(part);
    }
    Ok(Contents::merged(parts))
}

async fn record_history(
    context: Context<'_>,
    transaction: &mut dyn Transaction,
    sets: &[&ChangeSet],
    contents: &Contents<'_>,
    restored: &Restored,
) -> Result<()> {
    let model = context.model;
    let named = HashSet::from_iter(sets.iter().flat_map(|set| set.existing_tables(model)).map(|table| table.id));
    let mut writer = Writer::new(context, transaction, false);
    for (row, now) in contents.rows.iter().zip(&restored.stored).rev().filter(|(row, _)| row.is_intact()) {
        // A row that a trigger inserted has no history entry, so its removal gets none.
        if contents.deltas_of(row).any(|delta| delta.cause != Cause::Trigger || delta.op == Op::Update) {
            let owner = history_owner(model, row.table, &named);
            writer.record_undone(owner, row.table, row.stored.as_ref(), now.as_ref()).await?;
        }
    }
    writer.flush().await.map(drop)
}

/// Stores a reversal for each undone row and set. The oldest set's maps the new concurrency token to the original one.
async fn record_reversals(
    model: &Model,
    transaction: &mut dyn Transaction,
    contents: &Contents<'_>,
    restored: &Restored,
) -> Result<()> {
    let mut rows = Vec::new();
    for (index, row) in contents.rows.iter().enumerate().filter(|(_, row)| row.is_being_undone()) {
        let first = contents.first(row);
        let now = restored.stored[index].as_ref();
        let token = row.table.guards.token;
        let first_token = token.and_then(|column| first.before.as_ref()?[column].as_ref()?.as_text());
        let left_token = token.filter(|_| first.before.is_some()).and_then(|column| now?[column].as_text());
        let times = Vec::from_iter(restored.restamped[index].iter().filter_map(|&column| now?[column].as_text()));
        rows.push(vec![
            row.hash(),
            Value::Int(first.id),
            Value::optional_text(first_token),
            Value::optional_text(left_token),
            Value::optional_text((!times.is_empty()).then(|| serde_json::Value::from(times).to_string())),
        ]);
        let deltas = contents.deltas_of(row);
        for (_, next) in deltas.clone().zip(deltas.skip(1)).filter(|(delta, next)| delta.set != next.set) {
            rows.push(vec![row.hash(), Value::Int(next.id), Value::Null, Value::Null, Value::Null]);
        }
    }
    transaction.insert(&sets::system_tables(model)?.reversals, &reversals::ALL, &rows, &[]).await.map(drop)
}

/// Returns the table whose history recorded the set's writes to `table`: an ancestor that the set names, or `table`.
fn history_owner<'a>(model: &'a Model, table: &'a Table, named: &HashSet<TableId>) -> &'a Table {
    table.ancestors.iter().find(|id| named.contains(id)).map_or(table, |&id| &model.tables[id])
}
