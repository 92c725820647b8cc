//! Approves or rejects the change sets that await review, and checks who may.

use super::revert::{Rejection, UndoMode};
use super::sets::{self, ChangeSet};
use super::{Answer, Undo, decisions, events, revert};
use crate::api::caller::Context;
use crate::api::change_sets::UndoOptions;
use crate::db::Transaction;
use crate::error::{Code, Error, Result};
use crate::model::Table;
use crate::model::schema_history::ResolvedTable;
use crate::rules::{OnConflict, Permission};
use crate::value::Json;

/// Returns whether the caller may read all of the set's tables. A dropped or denied table has no rules to apply, so it
/// counts as readable if it never had a policy.
pub fn may_read_all(context: Context, set: &ChangeSet) -> bool {
    let caller = context.caller;
    set.spans_tenants_for(caller)
        || set.resolve_tables(context.model).all(|then| match then {
            ResolvedTable::Exists(table, _) if table.denial.is_none() => caller.may(table, Permission::Read).is_ok(),
            ResolvedTable::Exists(_, Some(then)) | ResolvedTable::Replaced(then) | ResolvedTable::Dropped(then) => {
                !then.is_restricted || caller.bypasses_policies()
            }
            ResolvedTable::Exists(_, None) | ResolvedTable::Unknown => caller.bypasses_policies(),
        })
}

/// How many of a set's rows are within the caller's row scopes.
#[derive(Clone, Copy, PartialEq)]
pub enum InScope {
    All,
    Some,
    None,
}

/// Counts only the tables in which the caller has a row scope, or cascaded rows elsewhere would put any set in scope.
pub async fn in_scope(
    undo: &Undo,
    context: Context<'_>,
    transaction: &mut dyn Transaction,
    set: &ChangeSet,
) -> Result<InScope> {
    let is_scoped = |table: &Table| !matches!(context.caller.row_scope_in(table), Ok(None));
    if set.spans_tenants_for(context.caller) || !set.existing_tables(context.model).any(is_scoped) {
        return Ok(InScope::All);
    }
    let contents = undo.load(context, transaction, set, context.limits.response_rows + 1).await?;
    if contents.deltas.len() > context.limits.response_rows && set.log.is_some() {
        return Ok(InScope::Some);
    }
    let scoped = contents.rows.iter().filter(|row| is_scoped(row.table));
    let owned = Vec::from_iter(scoped.map(|row| contents.images_of(row).all(|it| context.caller.owns(row.table, it))));
    Ok(if contents.unlocated.is_empty() && !owned.contains(&false) {
        InScope::All
    } else if owned.contains(&true) {
        InScope::Some
    } else {
        InScope::None
    })
}

async fn check_may_decide(
    undo: &Undo,
    context: Context<'_>,
    transaction: &mut dyn Transaction,
    set: &ChangeSet,
) -> Result<()> {
    set.check_tables_are_known(context.model)?;
    check_reviewer(context, set, in_scope(undo, context, transaction, set).await?)
}

pub fn check_reviewer(context: Context, set: &ChangeSet, in_scope: InScope) -> Result<()> {
    let caller = context.caller;
    if in_scope == InScope::None {
        return Err(sets::not_found(set.id));
    }
    let Some(roles) = &set.terms.approver_roles else {
        return Err(Error::new(Code::Conflict, format!("change set {} does not wait for a reviewer", set.id)));
    };
    if roles.is_empty() || !roles.iter().all(|role| caller.has_role(role)) || !may_read_all(context, set) {
        let message = "deciding on this set takes each approver role of its tables, and the right to read them all";
        return Err(Error::denied(message));
    }
    if in_scope == InScope::Some {
        return Err(Error::denied("this set also holds rows outside the caller's row scope"));
    }
    if set.terms.bars_requester && (caller.user.is_none() || set.requester.is_none() || caller.user == set.requester) {
        return Err(Error::denied("this set must be decided by a known user other than its known requester"));
    }
    Ok(())
}

fn already_decided(set: &ChangeSet) -> Error {
    Error::new(Code::Conflict, format!("change set {} is `{}`, and no longer waits for a decision", set.id, set.state))
}

pub async fn approve(
    undo: &Undo,
    context: Context<'_>,
    transaction: &mut dyn Transaction,
    id: i64,
    reason: Option<&str>,
) -> Result<Json> {
    let set = sets::lock_all(undo, context, transaction, &[id]).await?.remove(0);
    check_may_decide(undo, context, transaction, &set).await?;
    if !set.is_open() {
        return Err(already_decided(&set));
    }
    let decision = decisions::new(context, sets::APPROVED, reason);
    if let Some(log) = undo.log_of(id) {
        return log.approve(context, id, decision).await.map(|()| Json::Bool(true));
    }
    super::release::release_locked(context.model, transaction, &[id]).await?;
    decisions::record(context, transaction, &[(&set, decision)]).await.map(|()| Json::Bool(true))
}

pub async fn reject(
    undo: &Undo,
    context: Context<'_>,
    transaction: &mut dyn Transaction,
    ids: &[i64],
    mut options: UndoOptions,
    rejection: Rejection<'_>,
) -> Result<Answer> {
    let is_forced = rejection.is_forced;
    if is_forced && options.on_conflict.replace(OnConflict::Skip) == Some(OnConflict::Refuse) {
        let message = "a forced rejection leaves conflicting rows behind, so it cannot also refuse them";
        return Err(Error::bad_input(message));
    }
    let sets = sets::lock_all(undo, context, transaction, ids).await?;
    for set in &sets {
        check_may_decide(undo, context, transaction, set).await?;
        if !set.is_open() && ![sets::UNDONE, sets::UNDOING].contains(&&*set.state) {
            return Err(already_decided(set));
        }
    }
    let mode = UndoMode { rejection: Some(rejection), ..UndoMode::new(&sets, options) };
    let outcome = revert::undo_locked(undo, context, transaction, &sets, mode).await?;
    if is_forced {
        let of_api = sets.iter().filter(|set| set.log.is_none()).map(|set| set.id);
        let left = Vec::from_iter(of_api.filter(|id| outcome.partial.contains(id)));
        if !left.is_empty() {
            events::suppress_held(context, transaction, &left).await?;
        }
    }
    Ok(outcome.into_answer(&sets, mode))
}
