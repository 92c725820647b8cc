//! From MariaDB's binlog to a file on disk.

use std::process::Command;

use anyhow::{Result, ensure};
use mysql_async::Opts;

use super::log::{BACKLOGS, HUGE, insert, restart};
use crate::report::{Rival, compare, compare_over};
use crate::rig::{Engine, Meter, NO_SNAPSHOT, Sample, Setup, output_of};

pub async fn measure() -> Result<()> {
    let setup = Setup::logging(Engine::Mariadb, "log").await?;
    for (work, rows, size) in BACKLOGS {
        compare(work, async || beside_the_tool(&setup, rows, size).await).await?;
    }
    Ok(())
}

pub async fn measure_large() -> Result<()> {
    let setup = Setup::logging(Engine::Mariadb, "large").await?;
    compare_over(1, "A transaction of five million rows", async || beside_the_tool(&setup, HUGE, HUGE).await).await
}

/// Both read the same rows from the server.
async fn beside_the_tool(setup: &Setup, rows: usize, size: usize) -> Result<(Vec<Rival>, Sample)> {
    setup.reset("FLUSH BINARY LOGS").await?;
    restart(setup, NO_SNAPSHOT).await?;
    let file = setup.sql.text("SHOW MASTER STATUS").await?;
    insert(setup, rows, size).await?;

    let (path, mut tool) = (setup.path("reference.sql"), client("mariadb-binlog", setup)?);
    let options = "--read-from-remote-server --to-last-log --verbose --base64-output=decode-rows -r";
    let meter = Meter::start()?;
    output_of(tool.args(options.split(' ')).arg(&path).arg(file))?;
    let plain = Rival::new("`mariadb-binlog`", meter.sample(rows)?, 0.5);
    ensure!(path.metadata()?.len() > 100 * rows as u64, "rows are missing");
    std::fs::remove_file(path)?;
    Ok((vec![plain], setup.capture_to_the_file(NO_SNAPSHOT, rows)?))
}

/// One of MariaDB's programs, with the options that connect it to the server.
pub fn client(program: &str, setup: &Setup) -> Result<Command> {
    let (address, mut command) = (Opts::from_url(&setup.url)?, Command::new(program));
    let (host, port, user) = (address.ip_or_hostname(), address.tcp_port(), address.user().unwrap_or_default());
    command.args(format!("--no-defaults --host={host} --port={port} --user={user}").split(' '));
    command.env("MYSQL_PWD", address.pass().unwrap_or_default());
    Ok(command)
}
