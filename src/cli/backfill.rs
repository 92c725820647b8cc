//! `afterword sinks backfill`: requests backfills, and follows them until the sink has accepted everything.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{bail, ensure};
use clap::Args;
use indicatif::{ProgressBar, ProgressFinish};

use super::{loading, say};
use crate::admin::{BackfillStatus, SinkBackfills};
use crate::problem::without_controls;
use crate::source::backfill::WAITS_FOR_SINK;
use crate::source::log::show_progress;
use crate::store::{Backfill, BackfillPhase, DeadLetters};

const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// Without a terminal, how often the progress is printed.
const REPORT_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Args)]
pub struct BackfillArgs {
    /// As `sinks list` shows it
    sink: String,
    /// `table` or `schema.table`. Without it, all that the sink subscribes to
    table: Option<String>,
    /// Send only the rows that meet this SQL condition, in which the table's alias is `t`, and no `resync-begin` or `resync-end`
    #[arg(long = "where", value_name = "SQL", allow_hyphen_values = true)]
    condition: Option<String>,
    /// End the backfill that is running, instead of starting one
    #[arg(long, conflicts_with = "condition")]
    cancel: bool,
}

pub async fn run(path: &Path, BackfillArgs { sink, table, condition, cancel }: BackfillArgs) -> anyhow::Result<()> {
    let deployment = loading::load_quietly(path).await?;
    if cancel {
        let ended = SinkBackfills::cancel(&deployment.sources, &sink, table.as_deref()).await?;
        if let Some(Backfill { sink, .. }) = ended.first() {
            let tables = Vec::from_iter(ended.iter().map(|it| &*it.table)).join(", ");
            return say(without_controls(&format!("cancelled the backfill of {tables} to {sink}")));
        }
    }
    let backfills = SinkBackfills::find(&deployment.sources, &sink, table.as_deref())?;
    ensure!(!cancel, "no such backfill is running");
    let sink = backfills.sink;
    let requested = backfills.request(condition.as_deref()).await?;
    let (is_served, _) = backfills.presence().await?;
    ensure!(
        is_served,
        "no running instance serves `{sink}`: the backfill is stored, and begins with `afterword serve`, or after SIGHUP \
         if the sink is new"
    );
    let mut failures = Vec::new();
    for request in &requested {
        let table = &request.table;
        match follow(&backfills, request).await {
            Ok(rows) => {
                let noun = if rows == 1 { "row" } else { "rows" };
                // The failures must be reported even if nobody reads this.
                _ = say(without_controls(&format!("backfilled {table} to {sink}: {rows} {noun} read")));
            }
            Err(error) => failures.push(format!("the backfill of {table} {error}")),
        }
    }
    ensure!(failures.is_empty(), "{}", failures.join("; "));
    Ok(())
}

pub fn describe(status: &BackfillStatus) -> String {
    let estimate = status.estimated_rows.map(|rows| format!(" of about {rows}")).unwrap_or_default();
    let remark = remark(status).map(|remark| format!("; {remark}")).unwrap_or_default();
    let noun = if status.estimated_rows.unwrap_or(status.rows) == 1 { "row" } else { "rows" };
    format!("backfill of {} to {}: {}{estimate} {noun}{remark}", status.table, status.sink, status.rows)
}

fn remark(status: &BackfillStatus) -> Option<String> {
    match &status.error {
        Some(error) if status.phase == BackfillPhase::Failed => Some(format!("failed: {error}")),
        Some(error) => Some(format!("retrying after: {error}")),
        None => status.waits_for.as_ref().map(|what| format!("waits for {what}")),
    }
}

fn name_dead_letters(DeadLetters { count, ids, .. }: &DeadLetters) -> String {
    let noun = if *count == 1 { "dead letter" } else { "dead letters" };
    let more = if *count > ids.len() as u64 { ", …" } else { "" };
    format!("{count} {noun} ({}{more})", ids.join(", "))
}

/// Returns a cause of delay that the stored backfill does not show.
async fn explain_wait(backfills: &SinkBackfills<'_>, status: &BackfillStatus) -> Option<String> {
    match backfills.presence().await.ok()? {
        (false, _) => Some("no running instance serves the sink".into()),
        (_, true) => Some("the sink is paused".into()),
        _ if status.phase == BackfillPhase::Requested => {
            Some("it has not begun: if the configuration or the rules have changed, send the servers SIGHUP".into())
        }
        _ if status.waits_for.as_deref() == Some(WAITS_FOR_SINK) => {
            Some(format!("the sink's last error: {}", backfills.sink_error().await.ok()??))
        }
        _ => None,
    }
}

/// Returns the number of rows. An error completes the sentence "the backfill …".
async fn follow(backfills: &SinkBackfills<'_>, request: &Backfill) -> anyhow::Result<u64> {
    let bar = ProgressBar::no_length().with_finish(ProgressFinish::AndClear);
    let mut reported_at = Instant::now();
    let mut reported = String::new();
    let mut notice = String::new();
    loop {
        let backfill = match backfills.latest(request).await {
            Ok(Some(backfill)) if backfill.request == request.request => backfill,
            Ok(_) => bail!("was replaced by another"),
            Err(error) => bail!("can no longer be followed, though it goes on: {error}"),
        };
        let dead = name_dead_letters(&backfill.dead);
        let error = backfill.error.as_deref().unwrap_or_default();
        match backfill.phase {
            BackfillPhase::Done => return Ok(backfill.rows),
            BackfillPhase::Cancelled => bail!("was cancelled"),
            BackfillPhase::Failed if backfill.dead.count > 0 => bail!("has failed with {dead}: {error}"),
            BackfillPhase::Failed => bail!("has failed: {error}"),
            _ if backfill.dead.count > 0 => {
                bail!("has {dead}, and ends once those are replayed or discarded: see `afterword events list --dead`")
            }
            _ => {}
        }
        let status = BackfillStatus::from(backfill);
        if reported_at.elapsed() >= REPORT_INTERVAL {
            reported_at = Instant::now();
            notice = explain_wait(backfills, &status).await.map(|cause| format!("; {cause}")).unwrap_or_default();
            let line = without_controls(&(describe(&status) + &notice));
            if bar.is_hidden() && line != reported {
                eprintln!("{line}");
                reported = line;
            }
        }
        let remark = remark(&status).map(|remark| format!("; {remark}")).unwrap_or_default();
        bar.set_message(without_controls(&format!("{}{remark}{notice}", status.table)));
        show_progress(&bar, status.rows, status.estimated_rows);
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}
