//! The queue of sets that wait for a reviewer, and the decisions on them.

use super::sets::{self, ChangeSet};
use super::{events, undo, view};
use crate::caller::Context;
use crate::db::Transaction;
use crate::error::{Code, Error, Result};
use crate::model::stores::change_sets::{outbox, terms};
use crate::rules::Permission;
use crate::value::{Json, Value};

/// A set whose tables cannot be told is nobody's to review.
fn may_read_all(context: Context, set: &ChangeSet) -> bool {
    let may_read = |table| context.caller.may(table, Permission::Read).is_ok();
    set.known_tables(context.model).is_some_and(|tables| tables.into_iter().all(may_read))
}

/// Oldest first. Of more than `limit`, those whose windows close soonest.
pub async fn queue(context: Context<'_>, transaction: &mut dyn Transaction, limit: usize) -> Result<Json> {
    let (mut waiting, own) = (Vec::new(), sets::of_callers_tenant(context));
    for state in [sets::HELD, sets::PARTIAL] {
        let (mut last, enough) = (None, waiting.len() + limit);
        while waiting.len() < enough {
            let found = sets::after(context.model, transaction, state, &own, last.as_ref()).await?;
            let Some(set) = found.last() else { break };
            last = Some(set.clone());
            waiting.extend(found.into_iter().filter(|set| set.awaits_review() && may_read_all(context, set)));
        }
    }
    waiting.sort_by_key(|set| set.id);
    Ok(Json::List(waiting.iter().take(limit).map(|set| view::summary(context, set, None)).collect()))
}

/// The set, locked, if the caller may decide on it.
async fn for_decision(context: Context<'_>, transaction: &mut dyn Transaction, id: i64) -> Result<ChangeSet> {
    let (set, caller) = (sets::lock(context, transaction, id).await?, context.caller);
    let Some(roles) = &set.terms.approver_roles else {
        return Err(Error::new(Code::Conflict, format!("change set {id} does not wait for a reviewer")));
    };
    if roles.is_empty() || !roles.iter().all(|role| caller.has_role(role)) || !may_read_all(context, &set) {
        return Err(Error::denied(
            "deciding on this set takes each approver role of its tables, and the right to read them all",
        ));
    }
    if set.terms.bars_requester && (caller.user.is_none() || set.requester.is_none() || caller.user == set.requester) {
        return Err(Error::denied("this set must be decided by a known user other than its known requester"));
    }
    Ok(set)
}

fn decided(set: &ChangeSet) -> Error {
    Error::new(Code::Conflict, format!("change set {} is `{}`, and no longer waits for a decision", set.id, set.state))
}

pub async fn approve(
    context: Context<'_>,
    transaction: &mut dyn Transaction,
    id: i64,
    reason: Option<&str>,
) -> Result<Json> {
    let set = for_decision(context, transaction, id).await?;
    if !set.is_open() {
        return Err(decided(&set));
    }
    super::release::locked(context.model, transaction, &[id]).await?;
    note_decision(context, transaction, &set, "approved", reason).await.map(|()| Json::Bool(true))
}

pub async fn reject(
    context: Context<'_>,
    transaction: &mut dyn Transaction,
    id: i64,
    reason: Option<&str>,
    is_forced: bool,
) -> Result<Json> {
    let set = for_decision(context, transaction, id).await?;
    if !set.is_open() && ![sets::UNDONE, sets::UNDOING].contains(&&*set.state) {
        return Err(decided(&set));
    }
    let (result, has_standing_rows) = undo::reverse(context, transaction, &set, false).await?;
    if has_standing_rows && is_forced {
        events::end_hold(context.model, transaction, &[id], outbox::SUPPRESSED).await?;
        note_decision(context, transaction, &set, sets::FORCED, reason).await?;
    } else if set.state != sets::UNDONE {
        note_decision(context, transaction, &set, "rejected", reason).await?;
    }
    Ok(result)
}

async fn note_decision(
    context: Context<'_>,
    transaction: &mut dyn Transaction,
    set: &ChangeSet,
    decision: &str,
    reason: Option<&str>,
) -> Result<()> {
    let store = &sets::stores(context.model)?.terms;
    if !set.terms.is_stored {
        let roles = set.terms.approver_roles.clone().map(|roles| serde_json::Value::from_iter(roles).to_string());
        let row = vec![
            Value::optional_text(roles),
            Value::Bool(set.terms.bars_requester),
            Value::Null,
            Value::Null,
            Value::Int(set.id),
        ];
        transaction.add(store, &terms::AGREED, &[row], &[]).await?;
    }
    let reviewer = Value::optional_text(context.caller.user.as_deref());
    let row = vec![
        Value::Int(set.id),
        Value::text(decision),
        reviewer,
        Value::optional_text(reason),
        Value::moment(context.now),
    ];
    transaction.change(store, &[terms::DECISION, terms::DECIDED_BY, terms::REASON, terms::DECIDED_AT], &[row]).await
}
