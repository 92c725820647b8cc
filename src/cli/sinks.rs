//! `afterword sinks`: lists, pauses, resumes, retries, retires, backfills and verifies sinks.

use std::path::Path;

use clap::{Args, Subcommand};

use super::backfill::{self, BackfillArgs};
use super::verify::{self, Verify};
use super::{ConfigFile, Operating, loading, say, status};
use crate::admin::{Operator, count_events};
use crate::problem::without_controls;

#[derive(Args)]
pub struct Sinks {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    file: ConfigFile,
}

#[derive(Subcommand)]
enum Action {
    /// Send a table's existing rows to one sink, and wait until it has accepted them
    Backfill(BackfillArgs),
    /// Compare a search sink's indexes with their tables, and exit with 1 if they differ
    Verify(Verify),
    #[command(flatten)]
    Control(Control),
}

#[derive(Subcommand)]
enum Control {
    /// Show each sink's state and backlog
    List {
        /// Print one JSON document
        #[arg(long)]
        json: bool,
    },
    /// Stop sending to a sink on all instances, and keep its events in order
    Pause {
        #[command(flatten)]
        sink: Sink,
        #[command(flatten)]
        by: Operating,
    },
    /// End a pause
    Resume(Sink),
    /// Try a sink's failed events again now, without waiting for their backoff
    Retry(Sink),
    /// Stop keeping events for a sink that no instance serves
    Retire(Sink),
}

#[derive(Args)]
struct Sink {
    /// As `sinks list` shows it
    name: String,
}

pub async fn run(Sinks { action, file }: Sinks) -> anyhow::Result<()> {
    match action {
        Action::Backfill(args) => backfill::run(&file.config, args).await,
        Action::Verify(args) => verify::run(args, &file.config).await,
        Action::Control(action) => control(&file.config, action).await,
    }
}

async fn control(path: &Path, action: Control) -> anyhow::Result<()> {
    let deployment = loading::load_despite_problems(path).await?;
    let operator = Operator::new(&deployment.sources).await?;
    let result = match action {
        Control::List { json } => {
            let sinks = operator.status().await?.sinks;
            return if json { say(serde_json::to_string(&sinks)?) } else { status::print_sinks(&sinks) };
        }
        Control::Pause { sink: Sink { name }, by } => {
            operator.pause(&name, &by.user).await?;
            format!("paused {name}")
        }
        Control::Resume(Sink { name }) if operator.resume(&name).await? => format!("resumed {name}"),
        Control::Resume(Sink { name }) => format!("{name} was not paused"),
        Control::Retry(Sink { name }) => {
            format!("ended the backoff of {name}, for {}", count_events(operator.retry(&name).await?))
        }
        Control::Retire(Sink { name }) => {
            format!("retired {name}, with {} unsent", count_events(operator.retire(&name).await?))
        }
    };
    say(without_controls(&result))
}
