//! `afterword events`: lists, shows, replays and discards events.

use anyhow::ensure;
use clap::{Args, Subcommand};
use jiff::Timestamp;

use super::table::{self, or_dash};
use super::{ConfigFile, Operating, confirm, loading, say, until_interrupted};
use crate::admin::{Counts, EventView, Operator, Selector, count_events};
use crate::api::change_sets::SetSelector;
use crate::config::parse_duration;
use crate::problem::without_controls;
use crate::store::DeliveryStatus;

#[derive(Args)]
pub struct Events {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    file: ConfigFile,
}

#[derive(Subcommand)]
enum Action {
    /// List events, newest first
    List(Listing),
    /// Show events with their payloads, and where each sink stands with them
    Show(Listing),
    /// Send dead or finished events again
    #[command(mut_group("Selection", |group| group.required(true)))]
    Replay {
        #[command(flatten)]
        selection: Selection,
        /// Also send the dead letters that later events have superseded, though that puts back an older state
        #[arg(long)]
        superseded: bool,
        /// Print how many events it would send, and change nothing
        #[arg(long)]
        dry_run: bool,
    },
    /// Give up on dead events, or with --pending on events that have not been sent
    #[command(mut_group("Selection", |group| group.required(true)))]
    Discard {
        #[command(flatten)]
        selection: Selection,
        /// Discard pending events without asking
        #[arg(long)]
        yes: bool,
        #[command(flatten)]
        by: Operating,
    },
}

#[derive(Args)]
struct Listing {
    #[command(flatten)]
    selection: Selection,
    /// The most events to print
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u32).range(1..=100_000))]
    limit: u32,
    /// Print one JSON document
    #[arg(long)]
    json: bool,
}

#[derive(Args)]
struct Selection {
    /// An event's id; repeat it, or use commas, for more
    #[arg(long, value_delimiter = ',', allow_negative_numbers = true)]
    id: Vec<String>,
    /// Only dead letters
    #[arg(long)]
    dead: bool,
    /// Only events that wait to be sent or tried again, and are not held
    #[arg(long, conflicts_with = "dead")]
    pending: bool,
    /// Only in this state: pending, retrying, held, dead, delivered, filtered, discarded, before-sink or suppressed
    #[arg(long, value_parser = parse_state)]
    state: Option<DeliveryStatus>,
    /// Only for this sink
    #[arg(long, value_name = "NAME")]
    sink: Option<String>,
    /// Only of this `table` or `schema.table`
    #[arg(long)]
    table: Option<String>,
    /// Only with this subject
    #[arg(long, allow_negative_numbers = true)]
    key: Option<String>,
    /// Only those written since a time, such as 2026-07-11T22:00:00Z, or within a duration, such as 2h
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    since: Option<Timestamp>,
    /// Only those written before a time, given in the same ways
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    until: Option<Timestamp>,
    /// Only those of this transaction in the log
    #[arg(long)]
    txid: Option<String>,
}

pub fn parse_time(text: &str) -> Result<Timestamp, &'static str> {
    let time = || SetSelector::parse_time(text).ok();
    (parse_duration(text).map(|ago| Timestamp::now() - ago).or_else(time))
        .ok_or("write a duration such as 2h, or a date or time such as 2026-07-11T22:00:00Z")
}

fn parse_state(text: &str) -> Result<DeliveryStatus, serde_json::Error> {
    serde_json::from_value(text.trim().to_lowercase().into())
}

impl From<Selection> for Selector {
    fn from(Selection { id, dead, pending, state, sink, table, key, since, until, txid }: Selection) -> Self {
        Self {
            ids: id,
            is_dead: dead,
            is_pending: pending,
            state,
            sink,
            table,
            key,
            since,
            until,
            txid,
            ..Self::default()
        }
    }
}

pub async fn run(args: Events) -> anyhow::Result<()> {
    let deployment = match args.action {
        Action::List(_) => loading::load_despite_problems(&args.file.config).await?,
        _ => args.file.load().await?,
    };
    let operator = Operator::new(&deployment.sources).await?;
    let is_show = matches!(args.action, Action::Show(_));
    match args.action {
        Action::List(Listing { selection, limit, json }) | Action::Show(Listing { selection, limit, json }) => {
            let events = operator.list(&selection.into(), limit as usize, is_show).await?;
            ensure!(!is_show || !events.is_empty(), "no event matches");
            if json {
                say(serde_json::to_string(&events)?)
            } else if is_show {
                events.iter().try_for_each(show)
            } else {
                list(&events)
            }
        }
        Action::Replay { selection, superseded, dry_run } => {
            let selector = Selector { superseded, is_dry_run: dry_run, ..selection.into() };
            let counts = operator.replay(&selector).await?;
            ensure_applied(&counts, "nothing was replayed")?;
            report(&counts, if dry_run { "would replay" } else { "replayed" })
        }
        Action::Discard { selection, yes, by } => {
            let mut selector = Selector::from(selection);
            let is_waiting = matches!(selector.state, Some(DeliveryStatus::Pending | DeliveryStatus::Retrying));
            ensure!(selector.is_pending || !is_waiting, "these are no dead letters: add `--pending` to give them up");
            if selector.is_pending {
                let counts = operator.discard(&Selector { is_dry_run: true, ..selector.clone() }, &by.user).await?;
                if counts.applied == 0 {
                    return report(&counts, "discarded");
                }
                report(&counts, "this gives up")?;
                if !yes {
                    confirm("Discard them?", "nothing was discarded", "to go ahead").await?;
                }
                selector.through = counts.through;
            }
            let counts = until_interrupted(&deployment, &by.user, operator.discard(&selector, &by.user)).await?;
            if !selector.ids.is_empty() || !counts.reasons().is_empty() {
                ensure_applied(&counts, "nothing was discarded")?;
            }
            report(&counts, "discarded")
        }
    }
}

fn ensure_applied(counts: &Counts, failure: &str) -> anyhow::Result<()> {
    let reasons = counts.reasons();
    let cause = if reasons.is_empty() { "no event matches".into() } else { reasons.join("; ") };
    ensure!(counts.applied > 0, "{failure}: {cause}");
    Ok(())
}

fn report(counts: &Counts, verb: &str) -> anyhow::Result<()> {
    say(format!("{verb} {}", count_events(counts.applied as u64)))?;
    counts.reasons().iter().try_for_each(say)
}

fn id(event: &EventView) -> String {
    event.id.as_str().map_or_else(|| event.id.to_string(), str::to_owned)
}

fn list(events: &[EventView]) -> anyhow::Result<()> {
    let row = |event: &EventView| {
        let error = event.sinks.iter().find_map(|sink| Some(format!("{}: {}", sink.name, sink.error.as_ref()?)));
        [
            id(event),
            or_dash(event.created_at.as_ref()),
            event.table.clone(),
            event.op.clone(),
            or_dash(event.key.as_ref()),
            event.state.to_string(),
            event.attempts.to_string(),
            error.unwrap_or_default(),
        ]
    };
    table::print(["ID", "TIME", "TABLE", "OP", "KEY", "STATE", "ATTEMPTS", "ERROR"], events.iter().map(row))
}

fn show(event: &EventView) -> anyhow::Result<()> {
    let line =
        |name: &str, value: Option<String>| value.map_or(Ok(()), |it| say(without_controls(&format!("{name:12}{it}"))));
    line("id", Some(id(event)))?;
    line("event", Some(format!("{} {} {}", event.table, event.op, or_dash(event.key.as_ref()))))?;
    line("tenant", event.tenant.clone())?;
    line("change set", event.change_set.map(|id| id.to_string()))?;
    line("txid", event.txid.clone())?;
    line("written", event.created_at.clone())?;
    line("dispatched", event.dispatched_at.clone())?;
    line("state", Some(event.state.to_string()))?;
    for sink in &event.sinks {
        let details = [
            sink.attempts.map(|count| format!(", attempts {count}")),
            sink.next_try.as_ref().map(|time| format!(", next try {time}")),
            sink.error.as_ref().map(|error| format!(", {error}")),
            sink.discarded_by.as_ref().map(|user| format!(" by {user}")),
            sink.discarded_at.as_ref().map(|time| format!(" at {time}")),
        ];
        let details = String::from_iter(details.into_iter().flatten());
        line("sink", Some(format!("{}: {}{details}", sink.name, sink.state)))?;
    }
    line("erased", event.is_erased.then(|| "only the key is left".into()))?;
    line("payload", event.payload.as_ref().map(ToString::to_string))?;
    say("")
}
