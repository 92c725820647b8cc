//! The calls of the delivery pages.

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
}

fn moment(text: Option<String>) -> Result<Option<Timestamp>> {
    let parse =
        |text: String| text.parse().map_err(|_| Error::bad_input(format!("`{}` is not a time", excerpt(&text))));
    text.map(parse).transpose()
}

pub async fn answer(call: &Call<'_>, verb: &str) -> Result<String> {
    access::check_operator(call.deployment, call.context.caller)?;
    let Input { capture, id, rows, seen, before, sink, error, state, table, key, since, until } = call.input()?;
    let ids = Vec::from_iter(id);
    let since = moment(since)?;
    let until = moment(until)?;
    let is_dead = error.is_some();
    let selector =
        Selector { ids, capture, rows, is_dead, error, seen, state, sink, table, key, since, until, superseded: false };
    let deadline = call.context.deadline;
    match verb {
        "replay" | "discard" => remedy(call, verb, &selector).await,
        _ => timeout_at(deadline.at, look(call, verb, &selector, before)).await.map_err(|_| deadline.passed())?,
    }
}

async fn look(call: &Call<'_>, verb: &str, selector: &Selector, before: Option<i64>) -> Result<String> {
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

/// It commits a page at a time, for as long as it takes.
async fn remedy(call: &Call<'_>, verb: &str, selector: &Selector) -> Result<String> {
    if selector.capture.is_none() || selector.sink.is_none() || selector.rows.is_none() && selector.error.is_none() {
        return Err(Error::bad_input("name a `capture`, a `sink`, and `rows` or an `error`"));
    }
    let operator = Operator::as_viewer(&call.deployment.sources, Some(call.context)).await?;
    let counts = if verb == "replay" { operator.replay(selector).await } else { operator.discard(selector).await };
    call.note_done(counts.as_ref().map_or("not completed".into(), |counts| format!("{} events", counts.applied)));
    reply(counts?.applied)
}
