//! Batch writes: many rows and their events in one transaction.

use anyhow::Result;
use serde_json::json;

use super::writes::PAYLOAD;
use crate::harness::{Client, Engine, Meter, NO_SINK, Sample, Setup};
use crate::report::{Baseline, compare};

const ROWS: usize = 10_000;
const BATCHES: usize = 10;

pub async fn measure(setup: &Setup) -> Result<()> {
    compare("Batches of 10,000 rows with events", async || {
        let plain = Baseline::new("Set-based SQL", set_based(setup).await?, setup.engine.target(0.5));
        Ok((vec![plain], through_the_api(setup).await?))
    })
    .await
}

/// The baseline. The database generates the rows itself, so nothing is sent or parsed.
async fn set_based(setup: &Setup) -> Result<Sample> {
    setup.reset("").await?;
    let insert = setup.orders(ROWS);
    let emit = format!("INSERT INTO __outbox (aggregate, op, payload) SELECT '{}.orders', 'insert',", setup.schema);
    let transaction = match setup.engine {
        Engine::Postgres => format!("WITH written AS ({insert} RETURNING *) {emit} to_jsonb(written) FROM written"),
        Engine::Mariadb => {
            format!("BEGIN; {insert}; {emit} {PAYLOAD} FROM orders WHERE id >= last_insert_id(); COMMIT")
        }
        Engine::Sqlite => {
            format!("BEGIN; {insert}; {emit} {PAYLOAD} FROM orders ORDER BY id DESC LIMIT {ROWS}; COMMIT")
        }
    };
    let meter = Meter::start()?;
    for _ in 0..BATCHES {
        setup.sql.run(&transaction).await?;
    }
    let sample = meter.sample(BATCHES * ROWS)?;
    setup.check_written(BATCHES * ROWS).await.map(|()| sample)
}

async fn through_the_api(setup: &Setup) -> Result<Sample> {
    setup.reset("").await?;
    let server = setup.serve(NO_SINK)?;
    let action = |customer| json!({"insert": {"customer_id": customer, "status": "placed", "total": 19.99}});
    let variables = json!({ "actions": Vec::from_iter((1..=ROWS).map(action)) }).to_string();
    let mut client = Client::connect(&server).await?;
    let meter = Meter::start_on(&server.process)?;
    for _ in 0..BATCHES {
        client.send("mutation($actions: [batch_orders!]!) { orders_batch(actions: $actions) }", &variables).await?;
    }
    let sample = meter.sample_of(&server.process, BATCHES * ROWS)?;
    setup.check_written(BATCHES * ROWS).await.map(|()| sample)
}
