//! `afterword erase`: removes a row's values from everything that Afterword stores.

use clap::Args;

use super::table::{self, or_dash};
use super::{ConfigFile, Operating, say, until_interrupted};
use crate::admin::{ErasureReport, ErasureRequest, count_events};
use crate::problem::without_controls;
use crate::undo::count_rows;

const MAX_LISTED: usize = 10_000;

#[derive(Args)]
pub struct Erase {
    /// The row's `table` or `schema.table`
    #[arg(long, required_unless_present = "list", requires = "key")]
    table: Option<String>,
    /// The row's key, as in its events' subject
    #[arg(long, allow_hyphen_values = true, requires = "table")]
    key: Option<String>,
    /// Also erase the rows that point at it, or once did, and those that point at them
    #[arg(long)]
    cascade: bool,
    /// Also give up the unsent events of a row that still exists or of another deployment's sinks, and erase the records
    /// that may be another row's
    #[arg(long)]
    force: bool,
    /// Print what it would erase, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// List the latest erasures instead
    #[arg(long, conflicts_with_all = ["table", "key", "cascade", "force", "dry_run"])]
    list: bool,
    /// Print one JSON document
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    by: Operating,
    #[command(flatten)]
    file: ConfigFile,
}

pub async fn run(args: Erase) -> anyhow::Result<()> {
    let deployment = args.file.load().await?;
    let eraser = deployment.eraser()?;
    let Some((table, key)) = args.table.as_deref().zip(args.key.as_deref()) else {
        let records = eraser.records.list(MAX_LISTED).await?;
        if args.json {
            return say(serde_json::to_string(&records)?);
        }
        let rows =
            records.into_iter().map(|it| [or_dash(it.started_at), or_dash(it.finished_at), it.table, it.key, it.by]);
        return table::print(["STARTED", "FINISHED", "TABLE", "KEY", "BY"], rows);
    };
    let user = &args.by.user;
    let request =
        ErasureRequest { table, key, cascades: args.cascade, is_forced: args.force, is_dry_run: args.dry_run, user };
    let report = until_interrupted(&deployment, user, eraser.erase(&request)).await?;
    if args.json { say(serde_json::to_string(&report)?) } else { print(&report, &request) }
}

fn print(report: &ErasureReport, request: &ErasureRequest) -> anyhow::Result<()> {
    let rows = Vec::from_iter(report.rows.iter().map(|(table, count)| format!("{} of {table}", count_rows(*count))));
    let rows = without_controls(&rows.join(", "));
    let [erased, discarded] =
        if request.is_dry_run { ["would erase", "would discard"] } else { ["erased", "discarded"] };
    if report.stores.0.is_empty() {
        say(format!("no values are stored for {rows}"))?;
    } else {
        say(format!("{erased} the values of {rows}"))?;
        let counts = report.stores.0.iter().map(|(store, count)| [store.to_string(), count.to_string()]);
        table::print(["STORE", "RECORDS"], counts)?;
    }
    if report.discarded > 0 {
        say(format!("{discarded} {} that had not been sent", count_events(report.discarded)))?;
    }
    if let Some(reason) = report.reason_to_force().filter(|_| !request.is_forced) {
        say(format!("this needs `--force`, because {reason}"))?;
    }
    say("it cannot reach:")?;
    report.unreachable.iter().try_for_each(|place| say(without_controls(&format!("  {place}"))))
}
