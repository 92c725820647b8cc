//! Handles the console's `sets.*` calls, for the pages of change sets and review.

use serde::Deserialize;
use serde_json::json;

use super::{Call, Files, access};
use crate::api::caller::Context;
use crate::api::change_sets::{Detail, QueuePage, Request, SetSelector, UndoOptions};
use crate::db::Page;
use crate::error::{Error, Result};
use crate::rules::OnConflict;

pub const FILES: Files =
    files!["sets.css", "set-model.js", "set.js", "sets.js", "undo.js", "diff.js", "decide.js", "review.js"];

const SHOWN_DELTAS: usize = 1000;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Input {
    id: Option<String>,
    /// For undoing or rejecting several sets as one.
    #[serde(default)]
    ids: Vec<String>,
    state: Option<String>,
    table: Option<String>,
    key: Option<String>,
    op: Option<String>,
    actor: Option<String>,
    since: Option<String>,
    until: Option<String>,
    txid: Option<String>,
    min_rows: Option<u64>,
    before: Option<String>,
    after: Option<String>,
    #[serde(default)]
    decidable: bool,
    limit: Option<usize>,
    reason: Option<String>,
    #[serde(default)]
    force: bool,
    on_conflict: Option<String>,
    #[serde(default)]
    dry_run: bool,
}

fn parse_id(text: Option<String>) -> Result<i64> {
    text.and_then(|text| text.parse().ok()).ok_or_else(|| Error::bad_input("a change set's id is a whole number"))
}

/// Returns what the pages offer in their filters, or `None` if no table has change sets.
pub fn choices(call: &Call) -> Option<serde_json::Value> {
    let model = call.context.model;
    let tables =
        model.tables.iter().filter(|it| it.undo_rule().is_some() && !it.is_hidden && call.context.may_read(it).is_ok());
    let has_log = call.deployment.undo.log.is_some();
    let has_sets = has_log || model.change_sets.is_some();
    has_sets.then(|| json!({ "tables": Vec::from_iter(tables.map(|table| &table.aggregate)), "has_log": has_log }))
}

pub async fn answer(call: &Call<'_>, verb: &str) -> Result<String> {
    let Input {
        id,
        ids,
        state,
        table,
        key,
        op,
        actor,
        since,
        until,
        txid,
        min_rows,
        before,
        after,
        decidable,
        limit,
        reason,
        force,
        on_conflict,
        dry_run,
    } = call.input()?;
    let op = op.as_deref().map(SetSelector::parse_op).transpose()?;
    let [since, until] = [since, until].map(|time| time.as_deref().map(SetSelector::parse_time).transpose());
    let row = table.clone().zip(key.clone());
    let selector = SetSelector { state, table, key, op, actor, since: since?, until: until?, txid, min_rows };
    let ids = id.iter().chain(&ids).map(|id| parse_id(Some(id.clone()))).collect::<Result<Vec<_>>>()?;
    let unknown = || Error::bad_input("`on_conflict` is `skip` or `refuse`");
    let on_conflict = on_conflict.map(|word| OnConflict::named(&word).ok_or_else(unknown)).transpose()?;
    let options = UndoOptions { on_conflict, is_dry_run: dry_run };
    let id_list = Vec::from_iter(ids.iter().map(i64::to_string)).join(", ");
    let limit = limit.unwrap_or(usize::MAX).min(call.context.limits.page_rows).max(1);
    let request = match verb {
        "approve" if dry_run => return Err(Error::bad_input("an approval has no dry run")),
        "list" => Request::Browse { selector, before, limit },
        "queue" => Request::ReviewQueue(QueuePage { page: Page { limit, offset: 0 }, after, is_decidable: decidable }),
        "show" => Request::Show { id: parse_id(id)?, detail: Detail::Conflicts, max_deltas: Some(SHOWN_DELTAS) },
        "undo" => Request::Undo { ids, row, options },
        "approve" => Request::Approve { id: parse_id(id)?, reason },
        "reject" => Request::Reject { ids, options, reason, is_forced: force },
        _ => return Err(call.unknown()),
    };
    let caller = access::with_implied_role(call.deployment, call.context.caller);
    let answer = request.run_within(Context { caller: &caller, ..call.context }, call.memory).await?;
    if request.writes() && !dry_run {
        call.record_action(format_args!("change set {id_list}"));
    }
    Ok(answer.to_string())
}
