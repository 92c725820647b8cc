//! The review queue, and the approval or rejection of the change sets in it.

use super::revert::{Rejection, UndoMode};
use super::sets::{self, ChangeSet};
use super::{Answer, Undo, events, revert, view};
use crate::api::caller::Context;
use crate::api::change_sets::UndoOptions;
use crate::db::{Page, Transaction};
use crate::error::{Code, Error, Result};
use crate::model::Table;
use crate::model::schema_history::ResolvedTable;
use crate::model::system_tables::change_sets::{outbox, terms};
use crate::rules::{OnConflict, Permission};
use crate::store::{LogSetQuery, Visibility};
use crate::value::{Json, Value};

/// Returns whether the caller may read all of the set's tables. A dropped or denied table has no rules to apply, so it
/// counts as readable if it never had a policy.
fn may_read_all(context: Context, set: &ChangeSet) -> bool {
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
#[derive(PartialEq)]
enum InScope {
    All,
    Some,
    None,
}

/// Counts only the tables in which the caller has a row scope, or cascaded rows elsewhere would put any set in scope.
async fn in_scope(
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

/// Lists the sets that await the caller's review, oldest first. If over `limit`, prefers those that expire soonest.
pub async fn queue(undo: &Undo, context: Context<'_>, transaction: &mut dyn Transaction, limit: usize) -> Result<Json> {
    let mut waiting = Vec::new();
    if undo.has_api_sets(context) {
        let reviewable = sets::reviewable_filter(context)?;
        for state in [sets::HELD, sets::PARTIAL] {
            let mut last = None;
            let enough = waiting.len() + limit;
            while waiting.len() < enough {
                let found = sets::next_page(context.model, transaction, state, &reviewable, last.as_ref()).await?;
                let Some(set) = found.last() else { break };
                last = Some(set.clone());
                add_reviewable(undo, context, transaction, found, (&mut waiting, enough)).await?;
            }
        }
        waiting.sort_by_key(|set| set.id);
    }
    if let Some(log) = &undo.log {
        let query = LogSetQuery { visible: vec![Visibility::All], awaits_review: true, ..LogSetQuery::default() };
        let enough = waiting.len() + limit;
        let mut page = Page { limit: 1000, offset: 0 };
        while waiting.len() < enough {
            let found = log.find(context, &query, page).await?;
            if found.is_empty() {
                break;
            }
            page.offset += found.len();
            add_reviewable(undo, context, transaction, found, (&mut waiting, enough)).await?;
        }
        waiting.sort_by_key(|set| set.created_at);
    }
    Ok(Json::List(waiting.iter().take(limit).map(|set| view::summary(context, set, None)).collect()))
}

async fn add_reviewable(
    undo: &Undo,
    context: Context<'_>,
    transaction: &mut dyn Transaction,
    found: Vec<ChangeSet>,
    (waiting, enough): (&mut Vec<ChangeSet>, usize),
) -> Result<()> {
    for set in
        found.into_iter().filter(|set| set.awaits_review() && set.is_visible(context) && may_read_all(context, set))
    {
        if waiting.len() < enough && in_scope(undo, context, transaction, &set).await? != InScope::None {
            waiting.push(set);
        }
    }
    Ok(())
}

async fn check_may_decide(
    undo: &Undo,
    context: Context<'_>,
    transaction: &mut dyn Transaction,
    set: &ChangeSet,
) -> Result<()> {
    set.check_tables_are_known(context.model)?;
    let caller = context.caller;
    let in_scope = in_scope(undo, context, transaction, set).await?;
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
    if let Some(log) = undo.log_of(id) {
        return log.approve(context, id, reason).await.map(|()| Json::Bool(true));
    }
    super::release::release_locked(context.model, transaction, &[id]).await?;
    record_decision(context, transaction, &set, sets::APPROVED, reason).await.map(|()| Json::Bool(true))
}

pub async fn reject(
    undo: &Undo,
    context: Context<'_>,
    transaction: &mut dyn Transaction,
    ids: &[i64],
    mut options: UndoOptions,
    rejection: Rejection<'_>,
) -> Result<Answer> {
    let Rejection { reason, is_forced } = rejection;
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
    for set in sets.iter().filter(|set| set.state != sets::UNDONE && set.log.is_none()) {
        if is_forced && outcome.partial.contains(&set.id) {
            events::end_hold(context.model, transaction, &[set.id], outbox::SUPPRESSED).await?;
            record_decision(context, transaction, set, sets::FORCED, reason).await?;
        } else {
            record_decision(context, transaction, set, sets::REJECTED, reason).await?;
        }
    }
    Ok(outcome.into_answer(&sets, mode))
}

async fn record_decision(
    context: Context<'_>,
    transaction: &mut dyn Transaction,
    set: &ChangeSet,
    decision: &str,
    reason: Option<&str>,
) -> Result<()> {
    let table = &sets::system_tables(context.model)?.terms;
    if !set.terms.is_stored {
        let roles = set.terms.approver_roles.clone().map(|roles| serde_json::Value::from_iter(roles).to_string());
        let row = vec![
            Value::optional_text(roles),
            Value::Bool(set.terms.bars_requester),
            Value::optional_text(set.terms.refuses_conflicts.then_some("refuse")),
            Value::Null,
            Value::Null,
            Value::Null,
            Value::Bool(false),
            Value::Int(set.id),
        ];
        transaction.insert(table, &terms::AGREED, &[row], &[]).await?;
    }
    let reviewer = Value::optional_text(context.caller.user.as_deref());
    let reason = Value::optional_text(reason);
    let row = vec![Value::Int(set.id), Value::text(decision), reviewer, reason, Value::timestamp(context.now)];
    transaction.update(table, &[terms::DECISION, terms::DECIDED_BY, terms::REASON, terms::DECIDED_AT], &[row]).await
}
