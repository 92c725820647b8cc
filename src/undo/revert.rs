//! Takes back the rows of sets that nobody has changed since.
//!
//! Each row of a set is intact, conflicting or already reversed. An undo locks the rows and compares them with what
//! the set left (`compare`), keeps related rows together (`related`), then restores and verifies the intact ones
//! (`inverses`). A row that it reports as undone equals its first image, but for the columns that move on at every
//! write. The events of any other row stay as they were.

use std::collections::HashSet;

use super::compare::{compare, mark_reversed};
use super::inverses::{self, Restored};
use super::rows::{Changed, Contents, RowState};
use super::sets::{self, ChangeSet};
use super::{Answer, events, view};
use crate::api::caller::Context;
use crate::api::change_sets::UndoOptions;
use crate::api::write::Writer;
use crate::api::write::image::{self, Cause};
use crate::db::{Lock, Transaction};
use crate::error::{Code, Error, Result};
use crate::model::system_tables::change_sets::{reversals, sets::REVERSED_AT, sets::STATE};
use crate::model::{Model, Table, TableId};
use crate::rules::{OnConflict, Permission};
use crate::value::{Json, Value};

/// What undoing one or more sets comes to. A row that several of them hold counts once.
#[derive(Default)]
pub struct Outcome {
    pub undone: usize,
    pub conflicts: usize,
    /// The conflicts that the caller may see.
    pub listed: Vec<Json>,
    /// The sets that still have conflicting rows.
    pub partial: HashSet<i64>,
}

impl Outcome {
    fn of(context: Context, contents: &Contents) -> Self {
        let conflicting = || contents.rows.iter().filter(|row| row.conflict().is_some());
        let listed = conflicting().filter_map(|row| view::conflict(context, contents, row));
        let unlocated = contents.unlocated.iter().filter_map(|row| view::unlocated_conflict(context, row));
        let sets = conflicting().flat_map(|row| contents.deltas_of(row)).map(|delta| delta.set);
        Self {
            undone: contents.rows.iter().filter(|row| row.is_intact()).count(),
            conflicts: conflicting().count() + contents.unlocated.len(),
            listed: listed.chain(unlocated).take(context.limits.response_rows).collect(),
            partial: sets.chain(contents.unlocated.iter().map(|row| row.set)).collect(),
        }
    }

    /// `sets` are as they were before the undo.
    pub fn into_answer(self, sets: &[ChangeSet], options: UndoOptions) -> Answer {
        let by_rule = sets.iter().any(|set| set.terms.refuses_conflicts);
        let refuses = options.on_conflict.map_or(by_rule, |choice| choice == OnConflict::Refuse);
        let is_refused = refuses && self.conflicts > 0;
        Answer { json: view::undo_result(sets, self, is_refused), commits: !is_refused && !options.is_dry_run }
    }
}

pub async fn undo(
    context: Context<'_>,
    transaction: &mut dyn Transaction,
    ids: &[i64],
    options: UndoOptions,
) -> Result<Answer> {
    let sets = sets::lock_all(context, transaction, ids).await?;
    for set in &sets {
        check_may_undo(context, set)?;
    }
    Ok(reverse_all(context, transaction, &sets, true).await?.into_answer(&sets, options))
}

fn check_may_undo(context: Context, set: &ChangeSet) -> Result<()> {
    if set.terms.approver_roles.is_some() && (set.requester.is_none() || set.requester != context.caller.user) {
        return Err(Error::denied("only its requester can undo a set that awaits review: a reviewer can reject it"));
    }
    if set.requester != context.caller.user && set.existing_tables(context.model).all(|table| table.is_hidden) {
        return Err(Error::denied("only its requester can undo a set whose tables are all hidden"));
    }
    let is_in_time = set.expires_at.is_some_and(|end| context.now < end);
    if set.state == sets::RELEASED || !is_in_time && ![sets::UNDONE, sets::UNDOING].contains(&&*set.state) {
        return Err(Error::new(Code::Expired, format!("change set {} can no longer be undone", set.id)));
    }
    Ok(())
}

/// `sets` are locked, and the newest comes first. A reviewer's role stands in for the policies.
pub async fn reverse_all(
    context: Context<'_>,
    transaction: &mut dyn Transaction,
    sets: &[ChangeSet],
    checks_policies: bool,
) -> Result<Outcome> {
    let sets = Vec::from_iter(sets.iter().filter(|set| set.state != sets::UNDONE));
    if let Some(set) = sets.iter().find(|set| ![sets::HELD, sets::PARTIAL, sets::UNDOING].contains(&&*set.state)) {
        return Err(Error::new(Code::Conflict, format!("change set {} cannot be undone in its state", set.id)));
    }
    if sets.is_empty() {
        return Ok(Outcome::default());
    }
    let unbound = context.caller.passing_policies();
    let writing = Context { caller: &unbound, ..context };
    let mut contents = load(context.model, transaction, &sets).await?;
    contents.check_model_is_current(transaction).await?;
    contents.rows.iter().try_for_each(|row| row.table.check_not_denied())?;
    compare(context, transaction, &sets, &mut contents, Some(Lock::RowAndKey)).await?;
    for row in contents.rows.iter().filter(|row| !matches!(row.state, RowState::Reversed)) {
        check_allowed(if checks_policies { context } else { writing }, &contents, row)?;
    }
    let restored = inverses::apply(writing, transaction, &mut contents).await?;
    contents.check_model_is_current(transaction).await?;

    let outcome = Outcome::of(context, &contents);
    record_history(writing, transaction, &sets, &contents, &restored).await?;
    record_reversals(context.model, transaction, &contents, &restored).await?;
    events::retract(context.model, transaction, &sets, &contents, &restored.stored).await?;
    let state = |set: &&ChangeSet| {
        let state = if outcome.partial.contains(&set.id) { sets::PARTIAL } else { sets::UNDONE };
        vec![Value::Int(set.id), Value::text(state), Value::moment(context.now)]
    };
    let store = &sets::system_tables(context.model)?.sets;
    transaction.change(store, &[STATE, REVERSED_AT], &Vec::from_iter(sets.iter().map(state))).await?;
    Ok(outcome)
}

/// Several sets go back as if they were one, so that each row conflicts or goes back as a whole.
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
        if contents.deltas_of(row).any(|delta| delta.cause != Cause::Trigger || delta.op == "update") {
            let through = written_through(model, row.table, &named);
            writer.record_undone(through, row.table, row.stored.as_ref(), now.as_ref()).await?;
        }
    }
    writer.flush().await.map(drop)
}

/// Stores one reversal for each row and set. That of the oldest set says which token the new one stands for.
async fn record_reversals(
    model: &Model,
    transaction: &mut dyn Transaction,
    contents: &Contents<'_>,
    restored: &Restored,
) -> Result<()> {
    let mut rows = Vec::new();
    for (place, row) in contents.rows.iter().enumerate().filter(|(_, row)| row.goes_back()) {
        let first = contents.first(row);
        let now = restored.stored[place].as_ref();
        let token = row.table.guards.token;
        let first_token = token.and_then(|column| first.before.as_ref()?[column].as_ref()?.as_text());
        let left_token = token.filter(|_| first.before.is_some()).and_then(|column| now?[column].as_text());
        let times = Vec::from_iter(restored.restamped[place].iter().filter_map(|&column| now?[column].as_text()));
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
    transaction.add(&sets::system_tables(model)?.reversals, &reversals::ALL, &rows, &[]).await.map(drop)
}

/// The table whose history has the set's writes of `table`: an ancestor if the set names one, or else the table itself.
fn written_through<'a>(model: &'a Model, table: &'a Table, named: &HashSet<TableId>) -> &'a Table {
    table.ancestors.iter().find(|id| named.contains(id)).map_or(table, |&id| &model.tables[id])
}

/// The caller needs what the inverse would need as an ordinary write. What triggers did took no permission.
fn check_allowed(context: Context, contents: &Contents, row: &Changed) -> Result<()> {
    let table = row.table;
    let caller = context.caller;
    let written = || contents.deltas_of(row).filter(|delta| delta.cause != Cause::Trigger);
    if written().next().is_none() {
        return Ok(());
    }
    let first = contents.first(row).before.as_ref();
    let left = contents.last(row).after.as_ref();
    // A row whose owner's column cannot be found again conflicts, and stays as it is.
    if row.misfit.is_none() && ![first, left].into_iter().flatten().all(|image| caller.owns(table, image)) {
        return Err(Error::denied(format!("the set holds rows of `{}` that are not the caller's", table.aggregate)));
    }
    let (Some(first), Some(left)) = (first, left) else {
        return caller.may(table, if first.is_some() { Permission::Create } else { Permission::Delete });
    };
    caller.may(table, Permission::Update)?;
    let differs = |column: usize, a: &image::Image, b: &image::Image| {
        a[column].as_ref().zip(b[column].as_ref()).is_some_and(|(a, b)| !image::same(table, column, a, b))
    };
    let is_written = |&column: &usize| {
        let images = || written().map(|delta| delta.before.as_ref().zip(delta.after.as_ref()));
        differs(column, first, left) && images().any(|images| images.is_none_or(|(a, b)| differs(column, a, b)))
    };
    let is_ours = |column: &usize| image::moves_on(table, *column) || table.guards.stamps.contains_key(column);
    (0..first.len())
        .filter(|column| is_written(column) && !is_ours(column))
        .try_for_each(|column| caller.may_write_column(table, column))
}
