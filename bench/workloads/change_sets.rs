//! The cost of deferrable writes, of an undo, and of having a million settled change sets.

use anyhow::{Context, Result, ensure};

use super::load::{RUN_TIME, WARM_UP, connect, repeat};
use crate::harness::{CONNECTIONS, Client, Engine, Meter, NO_SINK, Sample, Setup};
use crate::report::{Baseline, Round, compare};

const ROWS: usize = 10_000;
const OPEN_SETS: usize = 1000;
const SETTLED_SETS: usize = 1_000_000;

pub const SCHEMA: &str =
    "CREATE TABLE plain (id integer PRIMARY KEY, status text, total numeric(12, 2), version integer);
    CREATE TABLE orders (LIKE plain INCLUDING ALL); CREATE TABLE refunds (LIKE plain INCLUDING ALL)";
pub const RULES: &str = ":root { outbox-table: __outbox } * { emit-events: update }
    orders, refunds { deferrable: enabled; undo-window: 1d; concurrency-token: version; history: enabled }
    refunds { hold-events: until-approved; approver-role: finance }";

pub async fn measure() -> Result<()> {
    let setup = &Setup::new(Engine::Postgres, "change_sets", SCHEMA, RULES).await?;
    compare("Deferrable updates", async || {
        Ok((vec![Baseline::new("Plain updates", updates(setup, "plain").await?, 0.4)], updates(setup, "orders").await?))
    })
    .await?;
    compare("Undoing 10,000 rows", async || write_and_undo(setup).await).await?;
    for (workload, is_release) in
        [("The review queue, after a million sets", false), ("A release pass, after a million sets", true)]
    {
        let run = async |settled| if is_release { release(setup, settled).await } else { queue(setup, settled).await };
        compare(workload, async || {
            Ok((vec![Baseline::new("None settled", run(0).await?, None)], run(SETTLED_SETS).await?))
        })
        .await?;
    }
    Ok(())
}

async fn reset(setup: &Setup, more: &str) -> Result<()> {
    let system_tables = "change_sets, change_set_deltas, __history, __afterword_terms, __afterword_reversals";
    let fill = format!(
        "TRUNCATE plain, {system_tables} RESTART IDENTITY; INSERT INTO plain SELECT n, 'placed', 19.99, 1 FROM generate_series(1, {ROWS}) n;
             INSERT INTO orders SELECT * FROM plain; {more}; ANALYZE plain, orders, change_sets"
    );
    setup.reset(&fill).await
}

/// Each connection updates its own range of rows, so it always knows their concurrency tokens.
async fn updates(setup: &Setup, table: &str) -> Result<Sample> {
    const EACH: usize = ROWS / CONNECTIONS;
    reset(setup, "").await?;
    let server = setup.serve(NO_SINK)?;
    let query = &format!(
        "mutation($id: Int, $version: Int) {{ {table}(update: {{id: $id, total: $version, version: $version}}) }}"
    );
    let clients = connect(&server).await?;
    let mut connections = Vec::from_iter(clients.into_iter().enumerate().map(|(number, client)| (number, client, 0)));
    let update = async |(number, client, count): &mut (usize, Client, usize)| {
        let (id, version) = (1 + *number * EACH + *count % EACH, 1 + *count / EACH);
        *count += 1;
        client.send(query, &format!(r#"{{"id":{id},"version":{version}}}"#)).await.map(drop)
    };
    let warm_up_writes = repeat(&mut connections, WARM_UP, update).await?;
    let meter = Meter::start_on(&server.process)?;
    let written = repeat(&mut connections, RUN_TIME, update).await?;
    let sample = meter.sample_of(&server.process, written)?;
    ensure!(setup.sql.count("__outbox").await? == warm_up_writes + written, "events are missing");
    Ok(sample)
}

async fn write_and_undo(setup: &Setup) -> Result<Round> {
    reset(setup, "").await?;
    let server = setup.serve(NO_SINK)?;
    let mut client = Client::connect(&server).await?;
    let actions =
        Vec::from_iter((1..=ROWS).map(|id| serde_json::json!({"update": {"id": id, "total": 1, "version": 1}})));
    let variables = serde_json::json!({ "actions": actions }).to_string();
    let meter = Meter::start_on(&server.process)?;
    client.send("mutation($actions: [batch_orders!]!) { orders_batch(actions: $actions) }", &variables).await?;
    let writing = meter.sample_of(&server.process, ROWS)?;
    let meter = Meter::start_on(&server.process)?;
    client.send("mutation { undo(changeSetId: 1) { undoneRows } }", "{}").await?;
    let sample = meter.sample_of(&server.process, ROWS)?;
    ensure!(setup.sql.count("orders WHERE total = 19.99").await? == ROWS, "rows were not restored");
    Ok((vec![Baseline::new("Writing them", writing, 0.5)], sample))
}

/// Creates `settled` released change sets, then `OPEN_SETS` held ones on `table` whose undo window has closed.
async fn fill_sets(setup: &Setup, settled: usize, table: &str) -> Result<()> {
    let sets = format!(
        r#"INSERT INTO change_sets (state, undo_window_expires_at, tables, created_at, applied_at)
           SELECT CASE WHEN n > {settled} THEN 'held' ELSE 'released' END, now(), '["public.{table}"]', now(), now()
           FROM generate_series(1, {settled} + {OPEN_SETS}) n"#
    );
    reset(setup, &sets).await
}

async fn queue(setup: &Setup, settled: usize) -> Result<Sample> {
    const READS: usize = 200;
    fill_sets(setup, settled, "refunds").await?;
    let server = setup.serve(NO_SINK)?;
    let mut client = Client::connect(&server).await?;
    let meter = Meter::start_on(&server.process)?;
    for _ in 0..READS {
        let listed = client.send("{ deferredReviewQueue { id } }", "{}").await?;
        ensure!(listed.matches("\"id\"").count() == OPEN_SETS, "sets are missing from the queue");
    }
    meter.sample_of(&server.process, READS)
}

/// Measures the first release pass, using the duration that the server logs for it.
async fn release(setup: &Setup, settled: usize) -> Result<Sample> {
    fill_sets(setup, settled, "orders").await?;
    let meter = Meter::start()?;
    let mut server = setup.serve(NO_SINK)?;
    let micros: f64 =
        server.process.await_log(&format!("sets={OPEN_SETS} micros="))?.parse().context("the log gives no time")?;
    Ok(Sample { per_second: OPEN_SETS as f64 * 1e6 / micros, ..meter.sample_of(&server.process, OPEN_SETS)? })
}
