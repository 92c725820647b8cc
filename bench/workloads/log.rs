//! Capturing PostgreSQL's WAL to a file.

use std::fs::File;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use crate::harness::{
    EVENTS_FILE, Engine, Meter, NO_SNAPSHOT, Process, Receiver, Sample, Setup, Sql, output_of, peers,
};
use crate::report::{self, Baseline, Round, compare, compare_over};

/// Each workload's name, its total rows, and its rows per transaction.
pub const BACKLOGS: [(&str, usize, usize); 2] =
    [("A log backlog, 100 rows a transaction", 1_000_000, 100), ("A log backlog, one row a transaction", 200_000, 1)];
pub const HUGE: usize = 5_000_000;
/// Debezium's warm-up: the JVM needs about this many rows to reach full speed.
const WARM_UP: usize = 400_000;

pub async fn measure() -> Result<()> {
    let setup = &Setup::logging(Engine::Postgres, "log").await?;
    // Debezium is suspended during the other runs. With a timeout of 0, the server would poll after every message.
    setup.sql.run("ALTER DATABASE log SET wal_sender_timeout = '1h'").await?;
    let debezium = peers::debezium(setup, "file")?;
    for size in [100, 1] {
        File::create(setup.path(EVENTS_FILE))?;
        insert(setup, WARM_UP / 2, size).await?;
        setup.await_lines(WARM_UP / 2)?;
    }
    for (workload, rows, size) in BACKLOGS {
        compare(workload, async || against_both(setup, &debezium, rows, size).await).await?;
    }
    drop(debezium);
    setup.drop_slots().await
}

/// Runs at full size the cases that the tests cover at a smaller size.
pub async fn measure_large() -> Result<()> {
    let setup = &Setup::logging(Engine::Postgres, "large").await?;
    setup.sql.run("ALTER DATABASE large SET wal_sender_timeout = '5s'").await?;
    compare_over(1, "A transaction of five million rows", async || {
        let (plain, own) = against_the_tool(setup, HUGE, HUGE).await?;
        Ok((vec![Baseline::new("`pg_recvlogical`", plain, None)], own))
    })
    .await?;

    start_empty(setup).await?;
    let receiver = Receiver::answering_after(Duration::from_millis(20))?;
    let server = setup.serve(&format!("{NO_SNAPSHOT}\n{}", receiver.sink("slow", "batch = 1000\nconcurrency = 1")))?;
    let reading = "pg_replication_slots WHERE active";
    let connection = "SELECT active_pid FROM pg_replication_slots";
    setup.await_count(reading, 1).await?;
    let first = setup.sql.text(connection).await?;
    insert(setup, HUGE, HUGE).await?;
    let meter = Meter::start_on(&server.process)?;
    receiver.await_events(HUGE).await?;
    let Sample { per_second, process, .. } = meter.sample_of(&server.process, HUGE)?;
    ensure!(setup.sql.text(connection).await? == first, "it has reconnected");
    report::note(format!(
        "To a slow sink, five million rows came once, on one connection, at {per_second:.0} a second, in {:.0} MiB.",
        process.map_or(0.0, |process| process.peak_mebibytes)
    ));

    let filler = "CREATE TABLE filler (pad text); ALTER TABLE filler ALTER pad SET STORAGE PLAIN;
        INSERT INTO filler SELECT repeat('x', 7000) FROM generate_series(1, 300000); DROP TABLE filler";
    for database in ["large", "postgres"] {
        Sql::connect(&format!("{}/{database}", Setup::server(Engine::Postgres)?)).await?.run(filler).await?;
        let end = end_of_log(setup).await?;
        let started = Instant::now();
        setup.await_count(&format!("{reading} AND confirmed_flush_lsn >= '{end}'"), 1).await?;
        let took = started.elapsed();
        let note = format!("The slot had passed 2 GB of other writes, in the database `{database}`, after {took:.1?}.");
        report::note(note);
    }
    drop(server);
    setup.drop_slots().await
}

/// Resets the capture to the end of the log, as on a first start. If an earlier checkpoint remained, a snapshot would
/// be a resync, which adds two marker events.
pub async fn restart(setup: &Setup, settings: &str) -> Result<()> {
    setup.sql.run("TRUNCATE __afterword_logs; TRUNCATE __afterword_spool; TRUNCATE __afterword_journal").await?;
    setup.reset_log(settings)
}

pub async fn start_empty(setup: &Setup) -> Result<()> {
    setup.reset("").await?;
    restart(setup, NO_SNAPSHOT).await
}

/// Inserts `rows` orders, in transactions of `size` rows.
pub async fn insert(setup: &Setup, rows: usize, size: usize) -> Result<()> {
    let batches = rows / size;
    let insert = setup.orders(size);
    let syncing =
        |is_on: u8| format!("SET GLOBAL sync_binlog = {is_on}, GLOBAL innodb_flush_log_at_trx_commit = {is_on}");
    let script = match setup.engine {
        Engine::Postgres => format!(
            "DO $$ BEGIN FOR batch IN 1..{batches} LOOP SET LOCAL synchronous_commit = off; {insert}; COMMIT; END LOOP; END $$"
        ),
        _ => {
            format!("{}; FOR batch IN 1..{batches} DO {insert}; END FOR; {}; FLUSH BINARY LOGS", syncing(0), syncing(1))
        }
    };
    setup.sql.run(&script).await?;
    setup.settle().await
}

pub async fn end_of_log(setup: &Setup) -> Result<String> {
    setup.sql.text("SELECT pg_current_wal_lsn()").await
}

/// Returns the samples of `pg_recvlogical` and Afterword, which read the same rows, each from its own slot.
async fn against_the_tool(setup: &Setup, rows: usize, size: usize) -> Result<(Sample, Sample)> {
    start_empty(setup).await?;
    setup.sql.run("SELECT pg_create_logical_replication_slot('reference', 'pgoutput')").await?;
    insert(setup, rows, size).await?;
    let path = setup.path("reference.bin");
    let end = end_of_log(setup).await?;
    let options = "--slot reference --start --no-loop --option proto_version=1 --option publication_names=afterword";
    let mut tool = Command::new("pg_recvlogical");
    let meter = Meter::start()?;
    output_of(tool.args(options.split(' ')).args(["--endpos", &end, "--dbname", &setup.url, "--file"]).arg(&path))?;
    let plain = meter.sample(rows)?;
    ensure!(path.metadata()?.len() > 50 * rows as u64, "rows are missing");
    std::fs::remove_file(path)?;
    setup.await_count("pg_replication_slots WHERE slot_name = 'reference' AND active", 0).await?;
    setup.sql.run("SELECT pg_drop_replication_slot('reference')").await?;
    Ok((plain, setup.capture_to_the_file(NO_SNAPSHOT, rows)?))
}

/// Adds Debezium, warmed up and timed from when it is resumed. By then the first rows have filled its socket buffer.
async fn against_both(setup: &Setup, debezium: &Process, rows: usize, size: usize) -> Result<Round> {
    let others = async {
        let samples = against_the_tool(setup, rows, size).await?;
        File::create(setup.path(EVENTS_FILE))?;
        Ok((samples, Meter::start_on(debezium)?))
    };
    let ((plain, own), meter) = debezium.frozen_during(others).await?;
    setup.await_lines(rows)?;
    let peer = meter.sample_of(debezium, rows)?;
    setup.check_delivered(rows, "/after/id")?;
    Ok((vec![Baseline::new("`pg_recvlogical`", plain, 1.0), Baseline::new("Debezium", peer, 4.0)], own))
}
