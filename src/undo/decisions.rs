//! Records who approved, rejected or undid a change set. A decision is appended, and never replaces another.

use bytesize::ByteSize;

use super::sets::{self, ChangeSet};
use crate::api::caller::Context;
use crate::db::Transaction;
use crate::error::{Code, Error, Result};
use crate::model::system_tables::change_sets::terms;
use crate::store::Decision;
use crate::value::Value;

/// Only decisions that leave a set open can add up, so only those are refused past this size.
const MAX_BYTES: ByteSize = ByteSize::mib(1);

/// Returns the decision that the caller is making now.
pub fn new(context: Context, name: &str, reason: Option<&str>) -> Decision {
    Decision {
        name: name.into(),
        by: context.caller.user.clone(),
        reason: reason.map(str::to_owned),
        at: Some(context.now.as_microsecond()),
        is_partial: false,
    }
}

pub fn check_has_room(set: &ChangeSet) -> Result<()> {
    let bytes = set.decisions.0.iter().map(|decision| Ok(decision.to_line()?.len())).sum::<Result<usize>>()?;
    if bytes as u64 <= MAX_BYTES.as_u64() {
        return Ok(());
    }
    let message = format!("change set {} has over {MAX_BYTES} of decisions, and takes only a final one", set.id);
    Err(Error::new(Code::TooLarge, message))
}

/// Appends a decision to each of the API's sets, which the transaction has locked.
pub async fn record(
    context: Context<'_>,
    transaction: &mut dyn Transaction,
    decided: &[(&ChangeSet, Decision)],
) -> Result<()> {
    let table = &sets::system_tables(context.model)?.terms;
    let mut missing = Vec::new();
    let mut lists = Vec::new();
    let mut reviews = Vec::new();
    for (set, decision) in decided {
        let id = Value::Int(set.id);
        if !set.terms.is_stored {
            let roles = set.terms.approver_roles.clone().map(|roles| serde_json::Value::from_iter(roles).to_string());
            missing.push(vec![
                Value::optional_text(roles),
                Value::Bool(set.terms.bars_requester),
                Value::optional_text(set.terms.refuses_conflicts.then_some("refuse")),
                Value::Null,
                Value::Null,
                Value::Null,
                Value::Bool(false),
                id.clone(),
            ]);
        }
        let lines = set.decisions.0.iter().chain([decision]).map(Decision::to_line).collect::<Result<String>>()?;
        lists.push(vec![id.clone(), Value::text(lines)]);
        if decision.is_review() {
            let [by, reason] = [&decision.by, &decision.reason].map(|it| Value::optional_text(it.as_deref()));
            reviews.push(vec![id, Value::text(&*decision.name), by, reason, Value::timestamp(context.now)]);
        }
    }
    transaction.insert(table, &terms::AGREED, &missing, &[]).await?;
    transaction.update(table, &[terms::DECISIONS], &lists).await?;
    transaction.update(table, &[terms::DECISION, terms::DECIDED_BY, terms::REASON, terms::DECIDED_AT], &reviews).await
}
