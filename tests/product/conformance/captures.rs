//! One scenario for the outbox, a polled relay and the log: numbered events in three keys, however they are captured.

use std::collections::HashMap;
use std::ops::RangeInclusive;

use serde_json::Value;

use super::delivery::first_deliveries;
use crate::support::{Engine, Project, eventually};

/// Defines a test for each capture on each database that has it.
macro_rules! on_every_capture {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            use crate::conformance::captures::Capture;
            use crate::support::Engine;

            async fn outbox(engine: Engine) {
                super::$test(engine, Capture::Outbox).await;
            }

            async fn relay(engine: Engine) {
                super::$test(engine, Capture::Relay).await;
            }

            async fn log(engine: Engine) {
                super::$test(engine, Capture::Log).await;
            }

            on_every_database!(outbox, relay);
            on_every_log!(log);
        }
    )*};
}

#[derive(Clone, Copy, PartialEq)]
pub enum Capture {
    Outbox,
    Relay,
    Log,
}

impl Capture {
    /// The events are of the table `items`.
    pub async fn project(self, engine: Engine) -> Project {
        let items =
            "CREATE TABLE items (id integer PRIMARY KEY, n integer); INSERT INTO items VALUES (0, 0), (1, 0), (2, 0)";
        match self {
            Self::Outbox => Project::new(engine, items, "items { emit-events: update }").await,
            Self::Relay => {
                let schema = "CREATE TABLE items (id {key}, aggregate_id text, type text, payload text)";
                let project = Project::new(engine, schema, "").await;
                project.set_rules_without_outbox("items { relay: poll }");
                project
            }
            Self::Log => {
                let project = crate::log::logged(engine, items, "items { capture: log; emit-events: update }").await;
                project.with("log.snapshot = 'never'")
            }
        }
    }

    /// Writes an event for each number, with the key `number % 3` and the number as `data.n`.
    pub async fn write(self, project: &Project, numbers: RangeInclusive<u64>) {
        let statement = |n: u64| {
            let id = n % 3;
            let payload = format!(r#"'{{"id": {id}, "n": {n}}}'"#);
            match self {
                Self::Outbox => format!(
                    "INSERT INTO __outbox (aggregate, op, payload) VALUES ('{{schema}}.items', 'update', {payload})"
                ),
                Self::Relay => {
                    format!("INSERT INTO items (aggregate_id, type, payload) VALUES ('{id}', 'Counted', {payload})")
                }
                Self::Log => format!("UPDATE items SET n = {n} WHERE id = {id}"),
            }
        };
        project.db.run(&project.db.expand_schema(&Vec::from_iter(numbers.map(statement)).join("; "))).await;
    }
}

/// Returns the events' numbers without duplicates, sorted. Asserts that each key's came in order.
#[track_caller]
pub fn ordered_numbers(events: Vec<Value>) -> Vec<u64> {
    let mut numbers = Vec::from_iter(first_deliveries(events).iter().map(|event| event["data"]["n"].as_u64().unwrap()));
    let mut last = HashMap::new();
    assert!(numbers.iter().all(|&n| last.insert(n % 3, n) < Some(n)), "{numbers:?} is out of order");
    numbers.sort_unstable();
    numbers
}

/// Waits until the sink's entry in `sinks list` passes the test, and returns it.
pub async fn await_sink(project: &Project, name: &str, test: impl Fn(&Value) -> bool) -> Value {
    eventually(&format!("a state of {name}"), async || {
        project.json("sinks list").as_array().unwrap().iter().find(|sink| sink["name"] == name && test(sink)).cloned()
    })
    .await
}
