//! Capturing MariaDB's binlog to a file.

use std::process::Command;

use anyhow::{Result, ensure};
use mysql_async::Opts;

use super::log::{BACKLOGS, HUGE, insert, restart};
use crate::harness::{Engine, Meter, NO_SNAPSHOT, Setup, output_of};
use crate::report::{Baseline, Round, compare, compare_over};

pub async fn measure() -> Result<()> {
    let setup = Setup::logging(Engine::Mariadb, "log").await?;
    for (workload, rows, size) in BACKLOGS {
        compare(workload, async || against_the_tool(&setup, rows, size).await).await?;
    }
    Ok(())
}

pub async fn measure_large() -> Result<()> {
    let setup = Setup::logging(Engine::Mariadb, "large").await?;
    compare_over(1, "A transaction of five million rows", async || against_the_tool(&setup, HUGE, HUGE).await).await
}

/// Runs `mariadb-binlog` and Afterword, which both read the same rows from the server.
async fn against_the_tool(setup: &Setup, rows: usize, size: usize) -> Result<Round> {
    setup.reset("FLUSH BINARY LOGS").await?;
    restart(setup, NO_SNAPSHOT).await?;
    let file = setup.sql.text("SHOW MASTER STATUS").await?;
    insert(setup, rows, size).await?;

    let path = setup.path("reference.sql");
    let mut tool = client("mariadb-binlog", setup)?;
    let options = "--read-from-remote-server --to-last-log --verbose --base64-output=decode-rows -r";
    let meter = Meter::start()?;
    output_of(tool.args(options.split(' ')).arg(&path).arg(file))?;
    let plain = Baseline::new("`mariadb-binlog`", meter.sample(rows)?, 0.5);
    ensure!(path.metadata()?.len() > 100 * rows as u64, "rows are missing");
    std::fs::remove_file(path)?;
    Ok((vec![plain], setup.capture_to_the_file(NO_SNAPSHOT, rows)?))
}

/// Returns a command for a MariaDB client program, with the options that connect it to the server.
pub fn client(program: &str, setup: &Setup) -> Result<Command> {
    let address = Opts::from_url(&setup.url)?;
    let mut command = Command::new(program);
    let (host, port, user) = (address.ip_or_hostname(), address.tcp_port(), address.user().unwrap_or_default());
    command.args(format!("--no-defaults --host={host} --port={port} --user={user}").split(' '));
    command.env("MYSQL_PWD", address.pass().unwrap_or_default());
    Ok(command)
}
