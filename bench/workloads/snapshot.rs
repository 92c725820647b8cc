//! A snapshot of a table to a file, both uninterrupted and across restarts.

use std::fs::File;
use std::process::Command;

use anyhow::{Result, ensure};

use super::binlog;
use super::log::restart;
use crate::harness::{EVENTS_FILE, Engine, FILE_SINK, Meter, Sample, Setup, output_of};
use crate::report::{self, Baseline, compare};

const ROWS: usize = 1_000_000;
const RESTARTS: usize = 6;

pub async fn measure(engine: Engine) -> Result<()> {
    let setup = &Setup::logging(engine, "snapshot").await?;
    setup.reset(&setup.orders(ROWS)).await?;
    setup.sql.run(engine.pick("VACUUM orders", "", "")).await?;
    compare("A snapshot of a million rows", async || {
        let plain = Baseline::new(engine.pick("`COPY`", "`mariadb`", ""), export(setup)?, engine.target(0.3));
        restart(setup, "").await?;
        Ok((vec![plain], setup.capture_to_the_file("", ROWS)?))
    })
    .await?;
    for signal in ["KILL", "TERM"] {
        across_restarts(setup, signal).await?;
    }
    setup.drop_slots().await
}

fn export(setup: &Setup) -> Result<Sample> {
    let mut tool;
    if setup.engine == Engine::Postgres {
        tool = Command::new("psql");
        tool.args(["--no-psqlrc", "--quiet", "--command", "COPY orders TO STDOUT", &setup.url]);
    } else {
        tool = binlog::client("mariadb", setup)?;
        tool.args(["--batch", "--quick", "--skip-column-names", "--execute=SELECT * FROM orders", &setup.schema]);
    }
    let file = File::create(setup.path(EVENTS_FILE))?;
    let meter = Meter::start()?;
    output_of(tool.stdout(file.try_clone()?))?;
    file.sync_data()?;
    let sample = meter.sample(ROWS)?;
    ensure!(std::fs::read_to_string(setup.path(EVENTS_FILE))?.lines().count() == ROWS, "rows are missing");
    Ok(sample)
}

/// Counts the events that are repeated when `signal` stops the process at even intervals during the snapshot.
async fn across_restarts(setup: &Setup, signal: &str) -> Result<()> {
    restart(setup, "").await?;
    for part in 1..=RESTARTS {
        let mut server = setup.serve(FILE_SINK)?;
        setup.await_lines(ROWS * part / (RESTARTS + 1))?;
        server.process.stop_with(signal)?;
        setup.sql.run("UPDATE __afterword_logs SET expires_ms = 0").await?;
    }
    let mut server = setup.serve(FILE_SINK)?;
    // The checkpoint moves past an event only once that event is in the file.
    setup.await_count("__afterword_logs WHERE bookmark LIKE '%\"snapshots\":[{%'", 0).await?;
    server.process.stop_with("TERM")?;

    let (lines, rows) = setup.count_delivered("/data/id")?;
    let (_, ids) = setup.count_delivered("/id")?;
    ensure!(rows == ROWS, "{rows} of {ROWS} rows arrived");
    let repeated = 100.0 * (lines - ROWS) as f64 / ROWS as f64;
    report::note(format!(
        "With six restarts by SIG{signal}, a snapshot of a million rows gave {lines} events with {ids} ids: \
         {repeated:.1}% were repeated."
    ));
    Ok(())
}
