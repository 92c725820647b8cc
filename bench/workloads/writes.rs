//! Single-row writes: one row and its event in each transaction, from many connections.

use std::future::ready;

use anyhow::Result;

use super::load::{self, Request};
use crate::harness::{Engine, FILE_SINK, NO_SINK, Sample, Server, Setup, Sql};
use crate::report::{Baseline, compare};

const BOTH_INSERTS: &str = r"\set customer random(1, 100000)
WITH written AS (INSERT INTO orders (customer_id, status, total) VALUES (:customer, 'placed', 19.99) RETURNING *),
emitted AS (INSERT INTO __outbox (aggregate, op, payload) SELECT 'public.orders', 'insert', to_jsonb(written) FROM written)
SELECT id FROM written;";

const OUTBOX_TRIGGER: &str = "CREATE FUNCTION emit() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
      INSERT INTO __outbox (aggregate, op, payload) VALUES ('public.orders', 'insert', to_jsonb(NEW)); RETURN NULL;
    END $$; CREATE TRIGGER emit AFTER INSERT ON orders FOR EACH ROW EXECUTE FUNCTION emit()";

/// An order's columns, as a JSON object on MariaDB and SQLite.
pub const PAYLOAD: &str =
    "json_object('id', id, 'customer_id', customer_id, 'status', status, 'total', total, 'created_at', created_at)";

pub const INSERT: Request = Request {
    query: "mutation($customer: Int, $status: String, $total: Decimal) \
            { orders(insert: {customer_id: $customer, status: $status, total: $total}) }",
    variables: || order(fastrand::u32(1..=100_000)),
    expected: "orders",
};

const PEER_INSERT: Request = Request {
    query: "mutation($customer: Int!, $status: String!, $total: BigFloat!) \
            { createOrder(input: {order: {customerId: $customer, status: $status, total: $total}}) { order { rowId } } }",
    expected: "rowId",
    ..INSERT
};

pub fn order(customer: u32) -> String {
    format!(r#"{{"customer":{customer},"status":"placed","total":"19.99"}}"#)
}

pub async fn measure(setup: &Setup) -> Result<()> {
    let mut peer = None;
    if setup.engine == Engine::Postgres {
        let triggered = Setup::emitting(Engine::Postgres, "triggered").await?;
        triggered.sql.run(OUTBOX_TRIGGER).await?;
        peer = Some((load::warm_postgraphile(&triggered, &PEER_INSERT).await?, triggered));
    }
    let name = setup.engine.pick("`pgbench`", "A plain client", "A plain client");
    compare("One-row writes with an event", async || {
        let target = setup.engine.pick(Some(0.5), Some(0.5), None);
        let mut baselines = vec![Baseline::new(name, plain(setup).await?, target)];
        let own = through_api(setup, &setup.serve(NO_SINK)?, &INSERT).await?;
        if let Some((server, setup)) = &peer {
            baselines.push(Baseline::new("PostGraphile", through_api(setup, server, &PEER_INSERT).await?, 3.0));
        }
        Ok((baselines, own))
    })
    .await?;
    compare("The same, while delivering to a file", async || {
        Ok((vec![Baseline::new(name, plain(setup).await?, None)], while_delivering(setup).await?))
    })
    .await
}

async fn plain(setup: &Setup) -> Result<Sample> {
    setup.reset("").await?;
    let emit = format!(
        "INSERT INTO __outbox (aggregate, op, payload) SELECT '{}.orders', 'insert', {PAYLOAD} FROM orders WHERE id = {}",
        setup.schema,
        setup.engine.pick("", "last_insert_id()", "last_insert_rowid()"),
    );
    let transaction = async |sql: &mut Sql| {
        let insert = "INSERT INTO orders (customer_id, status, total) VALUES (?, 'placed', 19.99)";
        sql.run("BEGIN").await?;
        sql.run_prepared(insert, Some(fastrand::u32(1..=100_000))).await?;
        sql.run_prepared(&emit, None).await?;
        sql.run("COMMIT").await
    };
    let (sample, written) = match setup.engine {
        Engine::Postgres => load::pgbench(setup, BOTH_INSERTS)?,
        _ => load::plain_client(setup, transaction).await?,
    };
    setup.check_written(written).await.map(|()| sample)
}

async fn through_api(setup: &Setup, server: &Server, insert: &Request) -> Result<Sample> {
    setup.reset("").await?;
    let (sample, written) = load::over_http(server, insert, ready(Ok(()))).await?;
    setup.check_written(written).await.map(|()| sample)
}

async fn while_delivering(setup: &Setup) -> Result<Sample> {
    setup.reset("").await?;
    let (sample, written) = load::over_http(&setup.serve(FILE_SINK)?, &INSERT, setup.await_delivery()).await?;
    setup.check_written(written).await?;
    setup.check_delivered(written, "/id").map(|()| sample)
}
