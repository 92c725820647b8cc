//! Reads of one row by its key, from many connections.

use std::future::ready;

use anyhow::{Result, ensure};

use super::load::{self, Request};
use crate::harness::{Engine, NO_SINK, Setup, Sql};
use crate::report::{Baseline, compare};

const ROWS: u32 = 100_000;
const SELECT: &str = "SELECT id, customer_id, status, total, created_at FROM orders WHERE id =";

const READ: Request = Request {
    query: "query($id: BigInt) { orders(filter: {id: {_eq: $id}}) { data { id customer_id status total created_at } } }",
    variables: || format!(r#"{{"id":"{}"}}"#, fastrand::u32(1..=ROWS)),
    expected: "placed",
};

const PEER_READ: Request = Request {
    query: "query($id: BigInt!) { orderByRowId(rowId: $id) { rowId customerId status total createdAt } }",
    ..READ
};

pub async fn measure(setup: &Setup) -> Result<()> {
    setup.reset(&setup.orders(ROWS as usize)).await?;
    setup.sql.run(setup.engine.pick("VACUUM ANALYZE orders", "ANALYZE TABLE orders", "")).await?;
    let statement = format!("{SELECT} ?");
    let select = async |sql: &mut Sql| {
        ensure!(sql.run_prepared(&statement, Some(fastrand::u32(1..=ROWS))).await? == 1, "a row is missing");
        Ok(())
    };
    let peer = match setup.engine {
        Engine::Postgres => Some(load::warm_postgraphile(setup, &PEER_READ).await?),
        _ => None,
    };
    compare("Reads by key", async || {
        let (own, _) = load::over_http(&setup.serve(NO_SINK)?, &READ, ready(Ok(()))).await?;
        let Some(peer) = &peer else {
            return Ok((vec![Baseline::new("A plain client", load::plain_client(setup, select).await?.0, None)], own));
        };
        let (plain, _) = load::pgbench(setup, &format!("\\set id random(1, {ROWS})\n{SELECT} :id;"))?;
        let (peer, _) = load::over_http(peer, &PEER_READ, ready(Ok(()))).await?;
        Ok((vec![Baseline::new("`pgbench`", plain, 0.5), Baseline::new("PostGraphile", peer, 5.0)], own))
    })
    .await
}
