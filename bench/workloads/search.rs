//! Draining a backlog from the outbox to a search index, without and with related rows.

use std::future::ready;

use anyhow::Result;

use super::drain::{drain, into_the_file};
use crate::harness::{Engine, Meter, Sample, SearchEngine, Setup};
use crate::report::{Baseline, compare, note};

const DOCUMENTS: usize = 100_000;
/// The bare client sends as many documents in a request as the sink does.
const BATCH: usize = 4096;
const RULES: &str = ":root { outbox-table: __outbox } * { emit-events: insert, update, delete }";
const RELATED: &str = "
    CREATE TABLE customers (id integer PRIMARY KEY, name text);
    CREATE TABLE order_lines (id bigint PRIMARY KEY, order_id bigint REFERENCES orders, product text);
    ALTER TABLE orders ADD FOREIGN KEY (customer_id) REFERENCES customers;
    CREATE INDEX ON orders (customer_id); CREATE INDEX ON order_lines (order_id);
    INSERT INTO customers VALUES (1, 'First')";

pub async fn measure(kind: &'static str) -> Result<()> {
    let engine = SearchEngine::start(kind).await?;
    let orders = Setup::table(Engine::Postgres, "orders");
    let setup = &Setup::new(Engine::Postgres, kind, &orders, RULES).await?;
    let events = &setup.events(DOCUMENTS, "n");
    compare(&format!("Draining to {kind}"), async || {
        let file = into_the_file(setup, events, DOCUMENTS).await?;
        setup.reset("").await?;
        let (index, sink) = start_sink(setup, &engine, "").await?;
        setup.sql.run(&format!("{}; {events}; ANALYZE", setup.orders(DOCUMENTS))).await?;
        let client = send_from_memory(setup, &engine).await?;
        setup.settle().await?;
        let own = drain(setup, &sink, DOCUMENTS, ready(Ok(()))).await?;
        engine.check_count(&index, DOCUMENTS).await?;
        let target = |is_slower: bool| is_slower.then_some(0.6);
        let baselines = vec![
            Baseline::new("Bulk requests", client, target(client.per_second <= file.per_second)),
            Baseline::new("Afterword to a file", file, target(client.per_second > file.per_second)),
        ];
        Ok((baselines, own))
    })
    .await?;
    with_related_rows(&engine, &format!("{orders} {RELATED}")).await
}

/// Lets a new sink backfill its empty index, so that the run which follows only drains. Returns the index, and the
/// sink's configuration.
async fn start_sink(setup: &Setup, engine: &SearchEngine, more: &str) -> Result<(String, String)> {
    let index = format!("orders-{}", fastrand::u32(..));
    let SearchEngine { kind, url, .. } = engine;
    let sink =
        format!("sinks.search = {{ type = '{kind}', url = '{url}', index = '{index}', tables = ['orders']{more} }}");
    setup.configure(&sink)?;
    setup.migrate()?;
    let mut server = setup.serve(&sink)?;
    setup.await_count("__outbox WHERE op = 'resync-end' AND dispatched_at IS NOT NULL", 1).await?;
    server.process.stop_with("TERM")?;
    Ok((index, sink))
}

async fn send_from_memory(setup: &Setup, engine: &SearchEngine) -> Result<Sample> {
    let documents = setup.sql.texts("SELECT id || ' ' || row_to_json(orders) FROM orders ORDER BY id").await?;
    let bodies = Vec::from_iter(documents.chunks(BATCH).map(|batch| engine.bulk_body(batch)));
    let index = format!("bare-{}", fastrand::u32(..));
    let meter = Meter::start()?;
    for body in bodies {
        engine.write(&index, body).await?;
    }
    let sample = meter.sample(DOCUMENTS)?;
    engine.check_count(&index, DOCUMENTS).await.map(|()| sample)
}

/// Every order has two lines, and all belong to one customer.
async fn with_related_rows(engine: &SearchEngine, tables: &str) -> Result<()> {
    let database = format!("{}_related", engine.kind);
    let setup = &Setup::new(Engine::Postgres, &database, tables, RULES).await?;
    let (index, sink) = start_sink(setup, engine, ", include.orders = ['customers', 'order_lines']").await?;
    let fill = format!(
        "CREATE EXTENSION pg_stat_statements; ALTER DATABASE {database} SET compute_query_id = on;
         INSERT INTO orders (customer_id, status, total) SELECT 1, 'placed', 19.99 FROM generate_series(1, {DOCUMENTS});
         INSERT INTO order_lines SELECT 2 * id + n, id, 'teapot' FROM orders, generate_series(0, 1) n; {}; ANALYZE",
        setup.events(DOCUMENTS, "n")
    );
    let rename = format!("UPDATE customers SET name = 'Renamed'; {}", setup.events_of("'customers'", 1, "n"));
    for (what, statements) in [("the orders' own events", fill), ("one event of their customer", rename)] {
        setup.sql.run(&statements).await?;
        setup.sql.run("SELECT pg_stat_statements_reset()").await?;
        let Sample { per_second, process, .. } = drain(setup, &sink, DOCUMENTS, ready(Ok(()))).await?;
        let on_tables =
            r#"SELECT sum(calls)::text FROM pg_stat_statements WHERE query ~ '"(orders|order_lines|customers)" t'"#;
        note(format!(
            "{}, {DOCUMENTS} orders with their customer and two lines, for {what}: {per_second:.0} documents a second, \
             {:.0} MiB, {} statements on the three tables.",
            engine.kind,
            process.map_or(0.0, |usage| usage.peak_mebibytes),
            setup.sql.text(on_tables).await?,
        ));
    }
    engine.check_count(&index, DOCUMENTS).await
}
