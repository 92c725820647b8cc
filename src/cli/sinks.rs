//! `afterword sinks`: retires a sink.

use clap::{Args, Subcommand};

use super::{ConfigFile, loading, say};
use crate::admin::Operator;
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
    /// Stop keeping events for a sink that no instance serves
    Retire {
        /// As `status` shows it
        name: String,
    },
}

pub async fn run(Sinks { action: Action::Retire { name }, file }: Sinks) -> anyhow::Result<()> {
    let deployment = loading::load_despite_problems(&file.config).await?;
    let events = Operator::new(&deployment.sources).await?.retire(&name).await?;
    say(without_controls(&format!("retired {name}, with {events} event{} unsent", if events == 1 { "" } else { "s" })))
}
