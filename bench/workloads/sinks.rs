//! What many sinks cost beside one: when idle, when each wants its own part of a backlog, and when all want all of it.

use std::future::ready;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::drain::{EVENTS, drain};
use crate::harness::{Engine, Sample, Setup, processor_time};
use crate::report::{self, Baseline, ROUNDS, compare};

const IDLE_TIME: Duration = Duration::from_secs(20);
const SELECTIVE_SINKS: usize = 100;

/// The tables of `count` file sinks. `keys` gives the further keys of each.
fn file_sinks(count: usize, keys: impl Fn(usize) -> String) -> String {
    (0..count).map(|n| format!("[sinks.s{n}]\ntype = 'file'\npath = 's{n}.jsonl'\n{}\n", keys(n))).collect()
}

fn unfiltered(count: usize) -> String {
    file_sinks(count, |_| String::new())
}

pub async fn measure() -> Result<()> {
    let setup = &Setup::emitting(Engine::Postgres, "sinks").await?;
    selective(setup, "each a tenant", |n| format!("tenant = 't{n}'")).await?;
    selective(setup, "each a `filter`", |n| format!("filter = 'data.customer_id % {SELECTIVE_SINKS} == {n}'")).await?;
    database_work(setup).await?;
    idle(setup).await
}

async fn fill(setup: &Setup) -> Result<()> {
    let events = setup.events(EVENTS, "n").replace("payload)", "payload, tenant)");
    setup.backlog(&events.replace(" FROM ", &format!(", 't' || n % {SELECTIVE_SINKS} FROM "))).await
}

/// Checks that each of the sinks got `expected` lines, and removes their files.
fn check_files(setup: &Setup, sinks: usize, expected: usize) -> Result<()> {
    for path in (0..sinks).map(|n| setup.path(&format!("s{n}.jsonl"))) {
        let lines = std::fs::read_to_string(&path)?.lines().count();
        ensure!(lines == expected, "a sink got {lines} events for {expected}");
        std::fs::remove_file(path)?;
    }
    Ok(())
}

async fn drain_to(setup: &Setup, sinks: &str, count: usize) -> Result<Sample> {
    fill(setup).await?;
    let sample = drain(setup, sinks, EVENTS, ready(Ok(()))).await?;
    check_files(setup, count, EVENTS / count).map(|()| sample)
}

async fn selective(setup: &Setup, how: &str, keys: fn(usize) -> String) -> Result<()> {
    compare(&format!("Draining to {SELECTIVE_SINKS} files, {how}"), async || {
        let one = drain_to(setup, &unfiltered(1), 1).await?;
        let many = drain_to(setup, &file_sinks(SELECTIVE_SINKS, keys), SELECTIVE_SINKS).await?;
        let size = setup.sql.texts("SELECT pg_relation_size('__afterword_deliveries')::text").await?;
        ensure!(size == ["0"], "delivery rows were written");
        Ok((vec![Baseline::new("One file for all", one, 0.7)], many))
    })
    .await
}

/// The processor time that the connections of a running instance have taken in PostgreSQL.
async fn database_time(setup: &Setup) -> Result<Duration> {
    let backends =
        "SELECT pid::text FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'afterword'";
    setup.sql.texts(backends).await?.iter().map(|process| processor_time(process.parse()?)).sum()
}

async fn database_work(setup: &Setup) -> Result<()> {
    let mut rounds = Vec::new();
    for _ in 0..ROUNDS {
        let mut micros = Vec::new();
        for sinks in [1, 10] {
            fill(setup).await?;
            let server = setup.serve(&unfiltered(sinks))?;
            setup.await_delivery().await?;
            micros.push(database_time(setup).await?.as_micros() as f64 / EVENTS as f64);
            drop(server);
            check_files(setup, sinks, EVENTS)?;
        }
        rounds.push((micros[1] / micros[0], micros[0], micros[1]));
    }
    rounds.sort_by(|a, b| a.0.total_cmp(&b.0));
    let (ratio, one, ten) = rounds[ROUNDS / 2];
    report::note(format!(
        "With ten sinks that want every event, PostgreSQL takes {ten:.1} µs for each, and with one sink {one:.1} µs: \
         {ratio:.2} times as much ({:.2}–{:.2}), for a target of 1.5.",
        rounds[0].0,
        rounds[ROUNDS - 1].0,
    ));
    Ok(())
}

async fn idle(setup: &Setup) -> Result<()> {
    let count_statements = "CREATE EXTENSION pg_stat_statements; ALTER DATABASE sinks SET compute_query_id = on";
    setup.sql.run(count_statements).await?;
    let mut notes = Vec::new();
    for sinks in [1, 300] {
        setup.reset("SELECT").await?;
        let server = setup.serve(&unfiltered(sinks))?;
        setup.await_count("__afterword_leases WHERE shards = -1", sinks).await?;
        // Each sink looks once for parked events when it gains its shards.
        tokio::time::sleep(IDLE_TIME / 4).await;
        setup.sql.run("SELECT pg_stat_statements_reset()").await?;
        let before = [processor_time(server.id())?, database_time(setup).await?];
        tokio::time::sleep(IDLE_TIME).await;
        let after = [processor_time(server.id())?, database_time(setup).await?];
        let statements: f64 = setup.sql.texts("SELECT sum(calls)::text FROM pg_stat_statements").await?[0].parse()?;
        let [own, database] = [0, 1].map(|at| 100.0 * after[at].saturating_sub(before[at]).div_duration_f64(IDLE_TIME));
        notes.push(format!(
            "with {sinks}, {:.0} statements a second, {own:.2}% of a core in Afterword and {database:.2}% in PostgreSQL",
            statements / IDLE_TIME.as_secs_f64(),
        ));
    }
    report::note(format!("Idle sinks cost, {}.", notes.join("; ")));
    Ok(())
}
