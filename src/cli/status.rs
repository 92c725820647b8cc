//! `afterword status`.

use std::path::Path;
use std::time::Duration;

use bytesize::ByteSize;

use super::table::{self, or_dash};
use super::{backfill, loading, say};
use crate::admin::{Finding, Health, Operator, SinkStatus, StatsOrStalls, Status, published_stalls, stats_or_stalls};
use crate::deployment::Deployment;
use crate::problem::without_controls;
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
        StatsOrStalls::Stats(status) => print_stats(&status),
        StatsOrStalls::Stalls(stalls, reason) => {
            eprintln!("warning: only the stalls are shown: {}", without_controls(&reason));
            let findings = Vec::from_iter(stalls.iter().map(|stall| Finding::of_stall(stall, true)));
            if is_json {
                return say(serde_json::json!({ "health": Health::Stalled, "findings": findings, "stalls": stalls }));
            }
            print_findings(&findings)
        }
    }
}

fn print_findings(findings: &[Finding]) -> anyhow::Result<()> {
    for Finding { health, what, error, advice, .. } in findings {
        say(without_controls(&format!("{health}: {what}")))?;
        if let Some(error) = error {
            say(without_controls(&format!("  {error}")))?;
        }
        say(format!("  {advice}"))?;
    }
    Ok(())
}

pub fn print_sinks(sinks: &[SinkStatus]) -> anyhow::Result<()> {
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
            sink.health.to_string(),
        ]
    };
    table::print(["SINK", "BACKLOG", "OLDEST", "RETRYING", "DEAD", "INSTANCES", "STATE"], sinks.iter().map(row))
}

fn print_stats(status: &Status) -> anyhow::Result<()> {
    print_sinks(&status.sinks)?;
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
    for line in status.log.iter().flat_map(log_lines).chain(status.backfills.iter().map(backfill::describe)) {
        say(without_controls(&line))?;
    }
    say(if status.findings.is_empty() { "\nhealthy" } else { "" })?;
    print_findings(&status.findings)
}

fn log_lines(log: &LogStatus) -> Vec<String> {
    let size = |name, bytes: Option<u64>| bytes.map(|it| format!(", {name} {}", ByteSize(it))).unwrap_or_default();
    let lag = size("lag", log.lag_bytes);
    let retained = size("retained", log.retained_bytes);
    let position = or_dash(log.position.as_ref());
    let lines = [
        Some(format!("log: slot {}, position {position}{lag}{retained}", log.slot)),
        Some(format!("  read by {}", log.reader.as_deref().unwrap_or("no instance"))),
        log.snapshot.as_ref().map(|it| {
            let estimate = it.estimated_rows.map(|rows| format!(" of about {rows}")).unwrap_or_default();
            format!("  snapshot of {}: {}{estimate} rows", it.table, it.rows)
        }),
        log.snapshot.as_ref().and_then(|it| Some(format!("    waits for {}", it.waits_for.as_ref()?))),
        (!log.snapshots_owed.is_empty()).then(|| format!("  snapshots pending: {}", log.snapshots_owed.join(", "))),
    ];
    let undoable = log.undoable_since.iter().map(|(table, since)| match since {
        Some(time) => format!("  {table} can be undone since {time}"),
        None => format!("  {table} cannot be undone: the log lacks its old rows"),
    });
    lines.into_iter().flatten().chain(undoable).collect()
}
