//! `afterword log`: requests a snapshot, resets the log capture, or drops its slot.

use std::time::Duration;

use anyhow::{Context, bail, ensure};
use clap::{Args, Subcommand};

use super::{ConfigFile, loading, say};
use crate::deployment::Deployment;
use crate::model::Table;
use crate::model::system_tables::MissingTables;
use crate::problem::{suggest, without_controls};
use crate::source::log::LogCapture;

const NO_LOG_CAPTURE: &str = "no rule has `capture: log` or `relay: log`";

#[derive(Args)]
pub struct Log {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    file: ConfigFile,
}

#[derive(Subcommand)]
enum Action {
    /// Have a table's rows read and sent again, while the others keep streaming
    Snapshot {
        /// `table` or `schema.table`
        table: String,
    },
    /// Give up what has not been read, and start again from now
    Reset {
        /// Where in a binlog to start instead: FILE:OFFSET, or the GTIDs of what has been read
        #[arg(long, value_name = "POSITION")]
        at: Option<String>,
    },
    /// Remove the slot and the publication, or forget the binlog position
    Drop,
}

pub async fn run(Log { action, file }: Log) -> anyhow::Result<()> {
    match action {
        Action::Snapshot { table } => snapshot(&file.load().await?, &table).await,
        Action::Reset { at } => {
            let deployment = loading::load(&file.config, MissingTables::Allow).await?;
            let is_migrated = deployment.all_system_tables().all(|(tables, _)| tables.is_complete());
            ensure!(is_migrated, "run `afterword migrate` first");
            let log = deployment.sources.log().context(NO_LOG_CAPTURE)?;
            with_slot_notice(log, log.reset(&deployment.sources.settings, at.as_deref())).await?;
            say(match (at, deployment.config.log.initial_snapshot) {
                (None, true) => "the capture starts again, with a snapshot of each table",
                (None, false) => "the capture starts again, from now",
                (Some(_), true) => {
                    "the capture starts again at that position, and takes a snapshot of each table once it has caught up"
                }
                (Some(_), false) => "the capture starts again at that position",
            })
        }
        Action::Drop => {
            let deployment = loading::load_despite_problems(&file.config).await?;
            let log = deployment.sources.any_log.as_ref().context("this database has no log")?;
            let had_slot = log.remove().await?;
            let Some(slots) = log.slots() else {
                return say("forgot the position; the server keeps nothing for a reader");
            };
            say(if had_slot { "dropped the slot" } else { "there is no slot" })?;
            if slots.published_ops().await?.is_none() {
                say("there is no publication")
            } else if !slots.other_slots().await?.is_empty() {
                say("kept the publication, since another slot of this database may need it")
            } else {
                let advice =
                    || format!("have the owner of the publication `{}` drop it", deployment.config.log.publication);
                slots.drop_publication().await.with_context(advice)?;
                say("dropped the publication")
            }
        }
    }
}

/// Awaits `work`, which may create a replication slot. If that is slow, tells the user what it is waiting for.
pub async fn with_slot_notice<T>(log: &LogCapture, work: impl Future<Output = T>) -> T {
    let mut work = std::pin::pin!(work);
    if let Ok(done) = tokio::time::timeout(Duration::from_secs(3), &mut work).await {
        return done;
    }
    if log.slots().is_some() {
        eprintln!("a new slot waits until the transactions that are open on the server have ended");
    }
    work.await
}

async fn snapshot(deployment: &Deployment, name: &str) -> anyhow::Result<()> {
    let log = deployment.sources.log().context(NO_LOG_CAPTURE)?;
    let model = &deployment.model;
    let Some(Table { aggregate, .. }) = model.find_table(name).filter(|table| table.logged().is_some()) else {
        let hint = suggest(&format!("{}.{name}", model.default_schema), model.logged_tables().map(|it| &*it.aggregate));
        bail!("`{name}` is not a table that is read from the log: {hint}");
    };
    ensure!(
        log.stores.checkpoints.request_snapshot(aggregate).await?,
        "the capture has not begun: run `afterword serve`"
    );
    say(without_controls(&format!(
        "the instance that reads the log will read {aggregate}; `afterword status` shows how far it is"
    )))
}
