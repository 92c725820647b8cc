//! Starts the peer products under `bench/peers`. Each function returns once its program is ready.

use std::process::Command;

use anyhow::Result;

use super::workspace::{JWT_SECRET, token};
use super::{Process, Server, Workspace};

fn command(name: &str, workspace: &Workspace) -> Command {
    let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/bench/peers/start"));
    command.arg(name).current_dir(workspace.path(".")).env("DATABASE_URL", &workspace.url);
    command
}

pub fn postgraphile(workspace: &Workspace) -> Result<Server> {
    Server::start(command("postgraphile", workspace).env("JWT_SECRET", JWT_SECRET), token()?)
}

/// `sink` is `file`, or a URL.
pub fn graphile_worker(workspace: &Workspace, sink: &str) -> Result<Process> {
    launch(command("worker", workspace).env("SINK", sink))
}

/// Starts Debezium at the end of the log. When `sink` is a URL, Debezium polls every millisecond.
pub fn debezium(workspace: &Workspace, sink: &str) -> Result<Process> {
    std::fs::write(workspace.path("offsets"), "")?;
    launch(command("debezium", workspace).env("SINK", sink).envs((sink != "file").then_some(("POLL_MS", "1"))))
}

fn launch(command: &mut Command) -> Result<Process> {
    let mut process = Process::start(command)?;
    process.await_log("ready").map(|_| process)
}
