//! Handles the console's `delivery.*` calls, for the overview and the pages of events and dead letters.

use jiff::Timestamp;
use serde::Deserialize;
use serde_json::json;
use tokio::time::timeout_at;

use super::{Call, access, reply};
use crate::admin::{Cursors, Operator, Overview, Seen, Selector};
use crate::error::{Error, Result, excerpt};
use crate::problem::without_controls;
use crate::store::DeliveryStatus;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Input {
    capture: Option<String>,
    id: Option<String>,
    rows: Option<Vec<i64>>,
    seen: Option<Seen>,
    before: Option<Cursors>,
    #[serde(default)]
    newest: Cursors,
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
    let Input { capture, id, rows, seen, before, newest, sink, error, state, table, key, since, until, txid } =
        call.input()?;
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
        "pause" | "resume" | "retry" => control(call, verb, &selector).await,
        _ => timeout_at(deadline.at, query(call, verb, &selector, before.as_ref(), &newest))
            .await
            .map_err(|_| deadline.timeout_error())?,
    }
}

async fn query(
    call: &Call<'_>,
    verb: &str,
    selector: &Selector,
    before: Option<&Cursors>,
    newest: &Cursors,
) -> Result<String> {
    if verb == "overview" {
        let faults = call.running.faults();
        return reply(Overview::gather(&call.deployment.sources, call.context, &call.running.metrics, &faults).await?);
    }
    let operator = Operator::as_viewer(&call.deployment.sources, Some(call.context)).await?;
    match verb {
        "events" => reply(operator.browse(selector, before, newest).await?),
        "timeline" => reply(operator.timeline(selector, before, newest).await?),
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
    let counts =
        if verb == "replay" { operator.replay(selector).await } else { operator.discard(selector, user(call)).await };
    call.record_action(counts.as_ref().map_or("not completed".into(), |counts| format!("{} events", counts.applied)));
    let counts = counts?;
    reply(json!({ "applied": counts.applied, "reasons": counts.reasons() }))
}

/// With `[auth]` disabled, nobody is signed in.
fn user<'a>(call: &Call<'a>) -> &'a str {
    call.context.caller.user.as_deref().unwrap_or("a user of the console")
}

/// Answers with how many events a retry has made due.
async fn control(call: &Call<'_>, verb: &str, selector: &Selector) -> Result<String> {
    let sink = selector.sink.as_deref().ok_or_else(|| Error::bad_input("name a `sink`"))?;
    let operator = Operator::as_viewer(&call.deployment.sources, Some(call.context)).await?;
    let events = match verb {
        "pause" => operator.pause(sink, user(call)).await.map(|()| 0),
        "resume" => operator.resume(sink).await.map(|_| 0),
        _ => operator.retry(sink).await,
    };
    let outcome = if events.is_ok() { "" } else { ", not completed" };
    call.record_action(format_args!("sink {}{outcome}", without_controls(&excerpt(sink))));
    reply(events?)
}
