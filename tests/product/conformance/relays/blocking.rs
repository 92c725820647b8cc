//! `on-dead = "block"` for relays, and for changes from the log.

use serde_json::Value;

use crate::conformance::delivery::first_deliveries;
use crate::log::{LOG_ALL, logged};
use crate::support::{Engine, Project, eventually};

on_every_database!(a_dead_row_blocks_its_key);
on_every_log!(a_dead_row_from_the_log_blocks_its_key, a_dead_change_blocks_its_key);

const OUTBOX: &str = "CREATE TABLE outbox (id {key}, aggregate_id text, payload text)";

fn insert(key: u64, number: u64) -> String {
    format!(r#"INSERT INTO outbox (aggregate_id, payload) VALUES ('{key}', '{{"n": {number}}}')"#)
}

async fn a_dead_row_blocks_its_key(engine: Engine) {
    assert_blocks(Project::new(engine, OUTBOX, "outbox { relay: poll }").await, insert).await;
}

async fn a_dead_row_from_the_log_blocks_its_key(engine: Engine) {
    assert_blocks(logged(engine, OUTBOX, "outbox { relay: log; relay-start: now }").await, insert).await;
}

async fn a_dead_change_blocks_its_key(engine: Engine) {
    let schema =
        "CREATE TABLE items (id integer PRIMARY KEY, n integer); INSERT INTO items VALUES (1, 0), (2, 0), (3, 0)";
    let project = logged(engine, schema, LOG_ALL).await.with("log.snapshot = 'never'");
    assert_blocks(project, |key, number| format!("UPDATE items SET n = {number} WHERE id = {key}")).await;
}

fn numbers(events: Vec<Value>) -> Vec<u64> {
    first_deliveries(events).iter().map(|event| event["data"]["n"].as_u64().unwrap()).collect()
}

/// `write` returns the SQL that makes an event with a key, and with a number as its `n`.
async fn assert_blocks(project: Project, write: fn(u64, u64) -> String) {
    let mut app = project.with("sinks.hook = { on-dead = 'block', max-attempts = 1 }").serve().await;
    let await_parked = async |project: &Project, dead: usize, blocked: usize| {
        project.db.await_count("__afterword_deliveries WHERE state = 'dead'", dead).await;
        project.db.await_count("__afterword_deliveries WHERE state = 'waiting' AND due_ms IS NULL", blocked).await;
    };
    app.receiver.refuse(400, |request| [10, 20].map(Value::from).contains(&request.events[0]["data"]["n"]));
    app.db.run(&[write(1, 10), write(1, 11), write(2, 20)].join(";")).await;
    await_parked(&app, 2, 1).await;
    app.process.stop("TERM");
    app.restart().await;
    app.db.run(&[write(1, 12), write(2, 21), write(3, 30)].join(";")).await;
    await_parked(&app, 2, 3).await;
    assert_eq!(numbers(app.receiver.await_accepted(1).await), [30]);

    app.receiver.accept_all();
    let second = app.receiver.requests().into_iter().find(|request| request.events[0]["data"]["n"] == 20).unwrap();
    app.succeed(&["events", "discard", "--id", second.events[0]["id"].as_str().unwrap()]);
    assert_eq!(numbers(app.receiver.await_accepted(1).await), [21]);
    app.succeed(&["events", "replay", "--dead"]);
    assert_eq!(numbers(app.receiver.await_accepted(3).await), [10, 11, 12]);
    eventually("an empty backlog", async || (app.json("status")["sinks"][0]["backlog"] == 0).then_some(())).await;
}
