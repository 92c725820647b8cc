//! Handles the console's `delivery.*` calls, for the overview and the pages of events and dead letters.

use jiff::Timestamp;
use serde::Deserialize;
use tokio::time::timeout_at;

use super::{Call, access, reply};
use crate::admin::{Operator, Overview, Seen, Selector};
use crate::error::{Error, Result, excerpt};
use crate::store::DeliveryStatus;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Input {
    capture: Option<String>,
    id: Option<String>,
    rows: Option<Vec<i64>>,
    seen: Option<Seen>,
    before: Option<i64>,
    sink: Option<String>,
    error: Option<String>,
    state: Option<DeliveryStatus>,
    table: Option<String>,
    key: Option<String>,
    since: Option<String>,
    until: Option<String>,
    txid: Option<String>,
}

fn parse_time(text: Option<String>) -> Result<Option<Timestamp>> {
    let parse =
        |text: String| text.parse().map_err(|_| Error::bad_input(format!("`{}` is not a time", excerpt(&text))));
    text.map(parse).transpose()
}

pub async fn answer(call: &Call<'_>, verb: &str) -> Result<String> {
    access::check_operator(call.deployment, call.context.caller)?;
    let Input { capture, id, rows, seen, before, sink, error, state, table, key, since, until, txid } = call.input()?;
    let ids = Vec::from_iter(id);
    let since = parse_time(since)?;
    let until = parse_time(until)?;
    let is_dead = error.is_some();
    let selector = Selector {
        ids,
        capture,
        rows,
        is_dead,
        error,
        seen,
        state,
        sink,
        table,
        key,
        since,
        until,
        txid,
        ..Selector::default()
    };
    let deadline = call.context.deadline;
    match verb {
        "replay" | "discard" => replay_or_discard(call, verb, &selector).await,
        _ => {
            timeout_at(deadline.at, query(call, verb, &selector, before)).await.map_err(|_| deadline.timeout_error())?
        }
    }
}

async fn query(call: &Call<'_>, verb: &str, selector: &Selector, before: Option<i64>) -> Result<String> {
    if verb == "overview" {
        return reply(Overview::gather(&call.deployment.sources, call.context, &call.running.metrics).await?);
    }
    let operator = Operator::as_viewer(&call.deployment.sources, Some(call.context)).await?;
    match verb {
        "events" => reply(operator.browse(selector, before).await?),
        "timeline" => reply(operator.timeline(selector, before).await?),
        "event" => reply(operator.event(selector).await?),
        "causes" => reply(operator.dead_causes().await?),
        _ => Err(call.unknown()),
    }
}

/// Commits one page of events at a time, and is not bound by the request's deadline.
async fn replay_or_discard(call: &Call<'_>, verb: &str, selector: &Selector) -> Result<String> {
    if selector.capture.is_none() || selector.sink.is_none() || selector.rows.is_none() && selector.error.is_none() {
        return Err(Error::bad_input("name a `capture`, a `sink`, and `rows` or an `error`"));
    }
    let operator = Operator::as_viewer(&call.deployment.sources, Some(call.context)).await?;
    let counts = if verb == "replay" { operator.replay(selector).await } else { operator.discard(selector).await };
    call.record_action(counts.as_ref().map_or("not completed".into(), |counts| format!("{} events", counts.applied)));
    reply(counts?.applied)
}
