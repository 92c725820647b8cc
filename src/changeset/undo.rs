//! Takes back the rows of sets that nobody has changed since.
//!
//! Each row of a set is intact, conflicting or already reversed. An undo locks the rows and compares them with what
//! the set left (`compare`), keeps related rows together (`related`), then restores and verifies the intact ones
//! (`inverses`). A row that it reports as undone equals its first image, but for the columns that move on at every
//! write. The events of any other row stay as they were.

use std::collections::HashSet;

use super::compare::compare;
use super::inverses::{self, Restored};
use super::rows::{Changed, Contents, RowState};
use super::sets::{self, ChangeSet};
use super::{Answer, UndoOptions, events, view};
use crate::caller::Context;
use crate::db::{Lock, Transaction};
use crate::error::{Code, Error, Result};
use crate::model::stores::change_sets::{reversals, sets::REVERSED_AT, sets::STATE};
use crate::model::{Model, Table, TableId};
use crate::rules::{OnConflict, Permission};
use crate::value::{Json, Row, Value};
use crate::write::Writer;
use crate::write::image::{self, Cause};

/// What undoing one or more sets comes to. A row that several of them hold counts once.
#[derive(Default)]
pub struct Outcome {
    pub undone: HashSet<(TableId, Row)>,
    conflicting: HashSet<(TableId, Row)>,
    unlocated: usize,
    /// The conflicts that the caller may see.
    pub listed: Vec<Json>,
    /// The sets that still have conflicting rows.
    pub partial: HashSet<i64>,
}

impl Outcome {
    pub fn conflict_count(&self) -> usize {
        self.conflicting.len() + self.unlocated
    }

    fn add(&mut self, context: Context, set: &ChangeSet, contents: &Contents) {
        for row in &contents.rows {
            let name = (row.table.id, row.key.clone());
            if row.conflict().is_some() {
                self.partial.insert(set.id);
                self.undone.remove(&name);
                if self.conflicting.insert(name) && self.listed.len() < context.limits.response_rows {
                    self.listed.extend(view::conflict(context, set, contents, row));
                }
            } else if row.is_intact() && !self.conflicting.contains(&name) {
                self.undone.insert(name);
            }
        }
        for row in &contents.unlocated {
            self.partial.insert(set.id);
            self.unlocated += 1;
            if self.listed.len() < context.limits.response_rows {
                self.listed.extend(view::unlocated_conflict(context, set, row));
            }
        }
    }

    /// `sets` are as they were before the undo.
    pub fn into_answer(self, sets: &[ChangeSet], options: UndoOptions) -> Answer {
        let by_rule = sets.iter().any(|set| set.terms.refuses_conflicts);
        let refuses = options.on_conflict.map_or(by_rule, |choice| choice == OnConflict::Refuse);
        let is_refused = refuses && self.conflict_count() > 0;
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
    let unbound = context.caller.passing_policies();
    let writing = Context { caller: &unbound, ..context };
    let mut outcome = Outcome::default();
    for set in sets.iter().filter(|set| set.state != sets::UNDONE) {
        if ![sets::HELD, sets::PARTIAL, sets::UNDOING].contains(&&*set.state) {
            return Err(Error::new(Code::Conflict, format!("change set {} cannot be undone in its state", set.id)));
        }
        let mut contents = Contents::load(context.model, transaction, set).await?;
        contents.rows.iter().try_for_each(|row| row.table.check_not_denied())?;
        compare(context, transaction, set, &mut contents, Some(Lock::RowAndKey), sets.len() > 1).await?;
        for row in contents.rows.iter().filter(|row| !matches!(row.state, RowState::Reversed)) {
            check_allowed(if checks_policies { context } else { writing }, &contents, row)?;
        }
        let restored = inverses::apply(writing, transaction, &mut contents).await?;
        contents.check_model_is_current(transaction).await?;
        record(writing, transaction, set, &contents, &restored).await?;
        outcome.add(context, set, &contents);
    }
    Ok(outcome)
}

/// Writes the history, the events' fate, the reversals and the set's new state.
async fn record(
    context: Context<'_>,
    transaction: &mut dyn Transaction,
    set: &ChangeSet,
    contents: &Contents<'_>,
    restored: &Restored,
) -> Result<()> {
    let (model, stores) = (context.model, sets::stores(context.model)?);
    let mut reversed = Vec::from_iter(0..contents.rows.len());
    reversed.retain(|&place| matches!(contents.rows[place].state, RowState::Intact | RowState::FoundReversed));

    let named = HashSet::from_iter(set.existing_tables(model).map(|table| table.id));
    let mut writer = Writer::new(context, transaction, false);
    for (row, now) in contents.rows.iter().zip(&restored.stored).rev() {
        // A row that a trigger inserted has no history entry, so its removal gets none.
        if row.is_intact() && contents.deltas_of(row).any(|delta| delta.cause != Cause::Trigger || delta.op == "update")
        {
            let through = written_through(model, row.table, &named);
            writer.record_undone(through, row.table, row.stored.as_ref(), now.as_ref()).await?;
        }
    }
    writer.flush().await?;
    events::retract(model, transaction, set, contents, &reversed, &restored.stored).await?;

    let reversal = |&place: &usize| {
        let (row, now) = (&contents.rows[place], restored.stored[place].as_ref());
        let (first, token) = (contents.first(row), row.table.guards.token);
        let first_token = token.and_then(|column| first.before.as_ref()?[column].as_ref()?.as_text());
        let left_token = token.filter(|_| first.before.is_some()).and_then(|column| now?[column].as_text());
        let times = Vec::from_iter(restored.restamped[place].iter().filter_map(|&column| now?[column].as_text()));
        vec![
            row.hash(),
            Value::Int(first.id),
            Value::optional_text(first_token),
            Value::optional_text(left_token),
            Value::optional_text((!times.is_empty()).then(|| serde_json::Value::from(times).to_string())),
        ]
    };
    transaction.add(&stores.reversals, &reversals::ALL, &Vec::from_iter(reversed.iter().map(reversal)), &[]).await?;
    let is_whole = contents.unlocated.is_empty() && contents.rows.iter().all(|row| row.conflict().is_none());
    let state = Value::text(if is_whole { sets::UNDONE } else { sets::PARTIAL });
    let row = vec![Value::Int(set.id), state, Value::moment(context.now)];
    transaction.change(&stores.sets, &[STATE, REVERSED_AT], &[row]).await
}

/// The table whose history has the set's writes of `table`: an ancestor if the set names one, or else the table itself.
fn written_through<'a>(model: &'a Model, table: &'a Table, named: &HashSet<TableId>) -> &'a Table {
    table.ancestors.iter().find(|id| named.contains(id)).map_or(table, |&id| &model.tables[id])
}

/// The caller needs what the inverse would need as an ordinary write. What triggers did took no permission.
fn check_allowed(context: Context, contents: &Contents, row: &Changed) -> Result<()> {
    let (table, caller) = (row.table, context.caller);
    let written = || contents.deltas_of(row).filter(|delta| delta.cause != Cause::Trigger);
    if written().next().is_none() {
        return Ok(());
    }
    let (first, left) = (contents.first(row).before.as_ref(), contents.last(row).after.as_ref());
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
