//! `afterword sinks`: lists, pauses, resumes, retries and retires sinks.

use clap::{Args, Subcommand};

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
    let deployment = loading::load_despite_problems(&file.config).await?;
    let operator = Operator::new(&deployment.sources).await?;
    let result = match action {
        Action::List { json } => {
            let sinks = operator.status().await?.sinks;
            return if json { say(serde_json::to_string(&sinks)?) } else { status::print_sinks(&sinks) };
        }
        Action::Pause { sink: Sink { name }, by } => {
            operator.pause(&name, &by.user).await?;
            format!("paused {name}")
        }
        Action::Resume(Sink { name }) if operator.resume(&name).await? => format!("resumed {name}"),
        Action::Resume(Sink { name }) => format!("{name} was not paused"),
        Action::Retry(Sink { name }) => {
            format!("ended the backoff of {name}, for {}", count_events(operator.retry(&name).await?))
        }
        Action::Retire(Sink { name }) => {
            format!("retired {name}, with {} unsent", count_events(operator.retire(&name).await?))
        }
    };
    say(without_controls(&result))
}
