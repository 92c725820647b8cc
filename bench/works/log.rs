//! From PostgreSQL's log to a file on disk.

use std::fs::File;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use crate::report::{self, Rival, compare, compare_over};
use crate::rig::{EVENTS_FILE, Engine, Meter, NO_SNAPSHOT, Process, Receiver, Sample, Setup, Sql, output_of, peers};

/// Each with its rows, in all and in a transaction.
pub const BACKLOGS: [(&str, usize, usize); 2] =
    [("A log backlog, 100 rows a transaction", 1_000_000, 100), ("A log backlog, one row a transaction", 200_000, 1)];
pub const HUGE: usize = 5_000_000;
/// The JVM takes about so many to reach its pace.
const WARM_UP: usize = 400_000;

pub async fn measure() -> Result<()> {
    let setup = &Setup::logging(Engine::Postgres, "log").await?;
    // Debezium is frozen during the others' turns. At 0, the server would poll its socket after every message.
    setup.sql.run("ALTER DATABASE log SET wal_sender_timeout = '1h'").await?;
    let debezium = peers::debezium(setup, "file")?;
    for size in [100, 1] {
        File::create(setup.path(EVENTS_FILE))?;
        insert(setup, WARM_UP / 2, size).await?;
        setup.await_lines(WARM_UP / 2)?;
    }
    for (work, rows, size) in BACKLOGS {
        compare(work, async || beside_both(setup, &debezium, rows, size).await).await?;
    }
    drop(debezium);
    setup.drop_slots().await
}

/// The cases that the tests have at a smaller size.
pub async fn measure_large() -> Result<()> {
    let setup = &Setup::logging(Engine::Postgres, "large").await?;
    setup.sql.run("ALTER DATABASE large SET wal_sender_timeout = '5s'").await?;
    compare_over(1, "A transaction of five million rows", async || {
        let (plain, own) = beside_the_tool(setup, HUGE, HUGE).await?;
        Ok((vec![Rival::new("`pg_recvlogical`", plain, None)], own))
    })
    .await?;

    setup.reset("").await?;
    restart(setup, NO_SNAPSHOT).await?;
    let receiver = Receiver::answering_after(Duration::from_millis(20))?;
    let server = setup.serve(&format!("{NO_SNAPSHOT}\n{}", receiver.sink("slow", "batch = 1000\nconcurrency = 1")))?;
    let (reading, connection) = ("pg_replication_slots WHERE active", "SELECT active_pid FROM pg_replication_slots");
    setup.await_count(reading, 1).await?;
    let first = setup.sql.text(connection).await?;
    insert(setup, HUGE, HUGE).await?;
    let meter = Meter::start_on(&server)?;
    receiver.await_events(HUGE).await?;
    let Sample { per_second, process, .. } = meter.sample_of(&server, HUGE)?;
    ensure!(setup.sql.text(connection).await? == first, "it has reconnected");
    report::note(format!(
        "To a slow sink, five million rows came once, on one connection, at {per_second:.0} a second, in {:.0} MiB.",
        process.map_or(0.0, |process| process.peak_mebibytes)
    ));

    let filler = "CREATE TABLE filler (pad text); ALTER TABLE filler ALTER pad SET STORAGE PLAIN;
        INSERT INTO filler SELECT repeat('x', 7000) FROM generate_series(1, 300000); DROP TABLE filler";
    for database in ["large", "postgres"] {
        Sql::connect(&format!("{}/{database}", Setup::server(Engine::Postgres)?)).await?.run(filler).await?;
        let (end, started) = (end_of_log(setup).await?, Instant::now());
        setup.await_count(&format!("{reading} AND confirmed_flush_lsn >= '{end}'"), 1).await?;
        let took = started.elapsed();
        report::note(format!(
            "The slot had passed 2 GB of other writes, in the database `{database}`, after {took:.1?}."
        ));
    }
    drop(server);
    setup.drop_slots().await
}

/// Has the capture begin at the end of the log, as if for the first time. With an earlier checkpoint, a snapshot would
/// be a resync, and have two events more than rows.
pub async fn restart(setup: &Setup, settings: &str) -> Result<()> {
    setup.sql.run("TRUNCATE __afterword_logs; TRUNCATE __afterword_spool; TRUNCATE __afterword_journal").await?;
    setup.reset_log(settings)
}

/// In transactions of `size` rows.
pub async fn insert(setup: &Setup, rows: usize, size: usize) -> Result<()> {
    let (batches, insert) = (rows / size, setup.orders(size));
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

/// Both read the same rows, each from a slot of its own.
async fn beside_the_tool(setup: &Setup, rows: usize, size: usize) -> Result<(Sample, Sample)> {
    setup.reset("").await?;
    restart(setup, NO_SNAPSHOT).await?;
    setup.sql.run("SELECT pg_create_logical_replication_slot('reference', 'pgoutput')").await?;
    insert(setup, rows, size).await?;
    let (path, end) = (setup.path("reference.bin"), end_of_log(setup).await?);
    let options = "--slot reference --start --no-loop --option proto_version=1 --option publication_names=afterword";
    let (mut tool, meter) = (Command::new("pg_recvlogical"), Meter::start()?);
    output_of(tool.args(options.split(' ')).args(["--endpos", &end, "--dbname", &setup.url, "--file"]).arg(&path))?;
    let plain = meter.sample(rows)?;
    ensure!(path.metadata()?.len() > 50 * rows as u64, "rows are missing");
    std::fs::remove_file(path)?;
    setup.await_count("pg_replication_slots WHERE slot_name = 'reference' AND active", 0).await?;
    setup.sql.run("SELECT pg_drop_replication_slot('reference')").await?;
    Ok((plain, setup.capture_to_the_file(NO_SNAPSHOT, rows)?))
}

/// Debezium is timed from when it wakes, warm. Its socket is by then full of the first rows.
async fn beside_both(setup: &Setup, debezium: &Process, rows: usize, size: usize) -> Result<(Vec<Rival>, Sample)> {
    let others = async {
        let samples = beside_the_tool(setup, rows, size).await?;
        File::create(setup.path(EVENTS_FILE))?;
        Ok((samples, Meter::start_on(debezium)?))
    };
    let ((plain, own), meter) = debezium.frozen_during(others).await?;
    setup.await_lines(rows)?;
    let peer = meter.sample_of(debezium, rows)?;
    setup.check_delivered(rows, "/after/id")?;
    Ok((vec![Rival::new("`pg_recvlogical`", plain, 1.0), Rival::new("Debezium", peer, 4.0)], own))
}
