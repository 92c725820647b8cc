//! The disk space and throughput that log events cost while they wait for a sink that is down.

use std::collections::HashSet;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::log::{end_of_log, start_empty};
use crate::harness::{Engine, Meter, NO_SNAPSHOT, Receiver, Sample, Setup};
use crate::report::{self, Baseline, compare};

const EVENTS: usize = 1_000_000;
const OUTAGE: Duration = Duration::from_mins(1);
const WIDE_ROWS: usize = 20;
const WIDE_BYTES: usize = 50_000_000;

const SYSTEM_TABLES_BYTES: &str =
    r"SELECT sum(pg_total_relation_size(oid)) FROM pg_class WHERE relkind = 'r' AND relname LIKE '\_\_%'";
const PAYLOAD_BYTES: &str = "SELECT sum(octet_length(row_to_json(orders)::text)) FROM orders";

pub async fn disk() -> Result<()> {
    let setup = &Setup::logging(Engine::Postgres, "outage").await?;
    disk_during_outage(setup, "refused connections", Receiver::down()?).await?;
    disk_during_outage(setup, "answered 503", Receiver::unavailable()?).await?;
    setup.drop_slots().await
}

/// Measures the disk used during an outage. The rows have random values, so they compress no better than real ones.
async fn disk_during_outage(setup: &Setup, fault: &str, mut receiver: Receiver) -> Result<()> {
    start_empty(setup).await?;
    let rows = format!(
        "INSERT INTO orders (customer_id, status, total, created_at)
         SELECT n, md5(n::text), random() * 1000, now() - random() * interval '1 year' FROM generate_series(1, {EVENTS}) AS n"
    );
    setup.sql.run(&rows).await?;
    let end = end_of_log(setup).await?;

    let server = setup.serve(&format!("{NO_SNAPSHOT}\n{}", receiver.sink("hook", "")))?;
    tokio::time::sleep(OUTAGE).await;
    setup.await_count(&format!("pg_replication_slots WHERE confirmed_flush_lsn >= '{end}'"), 1).await?;
    let stored = setup.sql.text(SYSTEM_TABLES_BYTES).await?.parse::<f64>()? / 1e6;
    let payloads = setup.sql.text(PAYLOAD_BYTES).await?.parse::<f64>()? / 1e6;
    let parked = setup.sql.count("__afterword_spool").await?;

    receiver.recover()?;
    let meter = Meter::start_on(&server.process)?;
    let arrived = receiver.await_events(EVENTS).await?;
    let took = meter.elapsed();
    let Sample { process, .. } = meter.sample_of(&server.process, EVENTS)?;
    let customers = HashSet::<_>::from_iter(arrived.into_iter().map(|(customer, _)| customer));
    ensure!(customers.len() == EVENTS, "some events came twice, and others never");
    report::note(format!(
        "For a sink that {fault} for a minute, a million events with {payloads:.0} MB of payloads took {stored:.0} MB \
         on disk, or {:.2} times as much, with {parked} parked. All then came once, in {took:.0?} and {:.0} MiB.",
        stored / payloads,
        process.map_or(0.0, |process| process.peak_mebibytes),
    ));
    Ok(())
}

pub async fn wide_rows() -> Result<()> {
    let setup = &Setup::logging(Engine::Postgres, "wide").await?;
    let repetitive = format!("SELECT repeat('x', {WIDE_BYTES})");
    let random = format!("SELECT string_agg(md5(n::text), '') FROM generate_series(1, {WIDE_BYTES} / 32) AS n");
    for (kind, text) in [("one letter", repetitive), ("random digits", random)] {
        setup.sql.run(&format!("CREATE TABLE source (text) AS {text}")).await?;
        compare(&format!("Twenty 50 MB rows of {kind}, while a second sink is down"), async || {
            let baseline = Baseline::new("No second sink", deliver_wide_rows(setup, "").await?, 0.7);
            let down = Receiver::down()?;
            Ok((vec![baseline], deliver_wide_rows(setup, &down.sink("second", "")).await?))
        })
        .await?;
        setup.sql.run("DROP TABLE source").await?;
    }
    setup.drop_slots().await
}

/// Measures from before the process starts until the healthy sink has received the last row.
async fn deliver_wide_rows(setup: &Setup, second_sink: &str) -> Result<Sample> {
    start_empty(setup).await?;
    for customer in 0..WIDE_ROWS {
        let row = format!("INSERT INTO orders (customer_id, status, total) SELECT {customer}, text, 0 FROM source");
        setup.sql.run(&row).await?;
    }
    setup.settle().await?;
    let receiver = Receiver::answering_after(Duration::ZERO)?;
    let meter = Meter::start()?;
    let server = setup.serve(&format!("{NO_SNAPSHOT}\n{}{second_sink}", receiver.sink("first", "")))?;
    receiver.await_events(WIDE_ROWS).await?;
    meter.sample_of(&server.process, WIDE_ROWS)
}
