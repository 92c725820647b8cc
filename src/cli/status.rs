//! `afterword status`.

use std::path::Path;
use std::time::Duration;

use bytesize::ByteSize;

use super::table::{self, or_dash};
use super::{loading, say};
use crate::admin::{Operator, SinkStatus, StatsOrStalls, Status, published_stalls, stats_or_stalls};
use crate::deployment::Deployment;
use crate::problem::without_controls;
use crate::runtime::stall::Stall;
use crate::source::log::LogStatus;

pub async fn run(path: &Path, is_json: bool) -> anyhow::Result<()> {
    let stats = async {
        let deployment = loading::load_despite_problems(path).await?;
        for warning in &deployment.former_outboxes.warnings {
            eprintln!("warning: {}", without_controls(warning));
        }
        anyhow::Ok(Operator::new(&deployment.sources).await?.status().await?)
    };
    let stalls = || async { published_stalls(&Deployment::possible_stall_stores(path)).await };
    match stats_or_stalls(stats, stalls).await? {
        StatsOrStalls::Stats(status) if is_json => say(serde_json::to_string(&status)?),
        StatsOrStalls::Stats(status) => print_stats(&status).and_then(|()| print_stalls(&status.stalls)),
        StatsOrStalls::Stalls(stalls, reason) => {
            eprintln!("warning: only the stalls are shown: {}", without_controls(&reason));
            if is_json { say(serde_json::json!({ "stalls": stalls })) } else { print_stalls(&stalls) }
        }
    }
}

fn print_stalls(stalls: &[Stall]) -> anyhow::Result<()> {
    for stall in stalls {
        say(without_controls(&format!("stalled: {stall}")))?;
        say(without_controls(&format!("  {}", stall.cause())))?;
        if stall.permanent {
            say("  an operator has to remove the cause")?;
        }
    }
    Ok(())
}

fn print_stats(status: &Status) -> anyhow::Result<()> {
    let row = |sink: &SinkStatus| {
        let remark = match sink {
            SinkStatus { removed: true, .. } => " (removed)",
            SinkStatus { unserved: true, .. } => " (unserved)",
            _ => "",
        };
        [
            format!("{}{remark}", sink.name),
            sink.backlog.to_string(),
            or_dash(sink.oldest_age_seconds.map(|age| humantime::format_duration(Duration::from_secs(age)))),
            sink.retrying.to_string(),
            sink.dead.to_string(),
            sink.instances.to_string(),
        ]
    };
    table::print(["SINK", "BACKLOG", "OLDEST", "RETRYING", "DEAD", "INSTANCES"], status.sinks.iter().map(row))?;
    for SinkStatus { name, retires_in_seconds, .. } in &status.sinks {
        if let Some(time) = retires_in_seconds.map(|it| humantime::format_duration(Duration::from_secs(it))) {
            say(without_controls(&format!("{name} is in no instance's files, and will be retired in {time}")))?;
        }
    }
    say(format!("\nheld events: {}", status.held))?;
    if status.awaiting_review > 0 {
        let age = humantime::format_duration(Duration::from_secs(status.oldest_review_seconds.unwrap_or(0)));
        say(format!("change sets that await review: {}, the oldest for {age}", status.awaiting_review))?;
    }
    say(format!("live instances: {}", status.instances.len()))?;
    for instance in &status.instances {
        let shards: Vec<_> = instance.shards.iter().map(|(sink, count)| format!("{sink} {count}/64")).collect();
        say(without_controls(&format!("  {}  {}", instance.name, shards.join(", "))))?;
    }
    for divergence in &status.divergences {
        say(without_controls(&format!("diverged: {}", divergence.summary())))?;
        if let Some(error) = &divergence.error {
            say(without_controls(&format!("  {error}")))?;
        }
    }
    status.log.iter().flat_map(log_lines).try_for_each(|line| say(without_controls(&line)))
}

fn log_lines(log: &LogStatus) -> Vec<String> {
    let lag = ByteSize(log.lag_bytes);
    let retained = ByteSize(log.retained_bytes);
    let position = or_dash(log.position.as_ref());
    let lines = [
        Some(format!("log: slot {}, position {position}, lag {lag}, retained {retained}", log.slot)),
        Some(format!("  read by {}", log.reader.as_deref().unwrap_or("no instance"))),
        log.is_past_warn_lag.then(|| "  warning: the slot retains more than `warn-lag`".into()),
        log.snapshot
            .as_ref()
            .map(|it| format!("  snapshot of {}: {} of about {} rows", it.table, it.rows, it.estimated_rows)),
        log.snapshot.as_ref().and_then(|it| Some(format!("    waits for {}", it.waits_for.as_ref()?))),
        (!log.snapshots_owed.is_empty()).then(|| format!("  snapshots pending: {}", log.snapshots_owed.join(", "))),
        log.problem.as_ref().map(|problem| format!("  error: {problem}")),
    ];
    let undoable = log.undoable_since.iter().map(|(table, since)| match since {
        Some(time) => format!("  {table} can be undone since {time}"),
        None => format!("  {table} cannot be undone: the log lacks its old rows"),
    });
    lines.into_iter().flatten().chain(undoable).collect()
}
