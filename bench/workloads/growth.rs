//! Scaling: Afterword compared with itself, with ten times the backlog, keys, tables or transaction size.

use anyhow::Result;

use super::drain::{EVENTS, into_the_file};
use super::log::{insert, start_empty};
use crate::harness::{Engine, NO_SNAPSHOT, Sample, Setup};
use crate::report::{Baseline, compare};

const TABLES: usize = 50;
const BACKLOG: usize = 100_000;
const TRANSACTION: usize = 30_000;

pub async fn measure(setup: &Setup) -> Result<()> {
    let engine = setup.engine;
    tenfold(engine, "A backlog of a million events", async |times| {
        into_the_file(setup, &setup.events(times * BACKLOG, "n"), times * BACKLOG).await
    })
    .await?;
    tenfold(engine, "200,000 keys", async |times| {
        into_the_file(setup, &setup.events(EVENTS, &format!("n % {}", times * EVENTS / 10)), EVENTS).await
    })
    .await?;

    let few = with_tables(engine, TABLES).await?;
    let many = with_tables(engine, 10 * TABLES).await?;
    tenfold(engine, "500 tables", async |times| {
        let setup = if times == 1 { &few } else { &many };
        let table = format!("concat('orders', n % {})", times * TABLES);
        into_the_file(setup, &setup.events_of(&table, EVENTS, "n"), EVENTS).await
    })
    .await?;

    if engine == Engine::Sqlite {
        return Ok(());
    }
    let setup = Setup::logging(engine, "growth").await?;
    tenfold(engine, "A transaction of 300,000 rows in the log", async |times| {
        start_empty(&setup).await?;
        insert(&setup, 10 * TRANSACTION, times * TRANSACTION).await?;
        setup.capture_to_the_file(NO_SNAPSHOT, 10 * TRANSACTION)
    })
    .await?;
    setup.drop_slots().await
}

async fn tenfold(engine: Engine, workload: &str, run: impl AsyncFn(usize) -> Result<Sample>) -> Result<()> {
    let round =
        async || Ok((vec![Baseline::new("A tenth of that", run(1).await?, engine.target(0.8))], run(10).await?));
    compare(workload, round).await
}

async fn with_tables(engine: Engine, count: usize) -> Result<Setup> {
    let names = (0..count).map(|number| format!("orders{number}")).chain(["orders".to_owned()]);
    let tables = String::from_iter(names.map(|name| Setup::table(engine, &name)));
    let rules = ":root { outbox-table: __outbox } * { emit-events: insert }";
    Setup::new(engine, &format!("tables{count}"), &tables, rules).await
}
