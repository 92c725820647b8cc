//! After any sequence of writes, a copy built from the delivered events equals the tables.

use std::cell::Cell;
use std::collections::BTreeMap;

use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use serde_json::{Map, Value};
use tokio::runtime::Handle;

use crate::support::{App, Engine, Project};

on_every_database!(replaying_the_events_rebuilds_the_tables);

const SCHEMA: &str = "
    CREATE TABLE teams (id integer PRIMARY KEY, code integer UNIQUE, size integer CHECK (size < 4));
    CREATE TABLE players (id integer PRIMARY KEY, team integer REFERENCES teams ON DELETE CASCADE,
        coach integer REFERENCES players ON DELETE SET NULL, score integer DEFAULT 7,
        twice integer GENERATED ALWAYS AS (2 * score) STORED);
    CREATE TABLE awards (player integer REFERENCES players ON DELETE CASCADE, year integer,
        sponsor integer REFERENCES teams (code) ON DELETE SET NULL ON UPDATE CASCADE, PRIMARY KEY (player, year));";
const RULES: &str = "* { emit-events: insert, update, delete } players { event-payload: changed }";

struct Table {
    name: &'static str,
    key: &'static [&'static str],
    written: &'static [&'static str],
    generated: &'static [&'static str],
}

const TABLES: [Table; 3] = [
    Table { name: "teams", key: &["id"], written: &["code", "size"], generated: &[] },
    Table { name: "players", key: &["id"], written: &["team", "coach", "score"], generated: &["twice"] },
    Table { name: "awards", key: &["player", "year"], written: &["sponsor"], generated: &[] },
];

/// Generates a row's fields from few values, so that writes collide with each other and with the constraints.
fn members(key: &'static [&str], written: &'static [&str]) -> impl Strategy<Value = String> + use<> {
    let value = prop_oneof![2 => Just("null".to_owned()), 6 => (1..4).prop_map(|n: i32| n.to_string()), 1 => Just("4".to_owned())];
    (vec(1..4, key.len()), vec(option::weighted(0.4, value), written.len())).prop_map(move |(keys, values)| {
        let keys = key.iter().zip(keys).map(|(name, value)| format!("{name}: {value} "));
        keys.chain(written.iter().zip(values).filter_map(|(name, value)| Some(format!("{name}: {} ", value?))))
            .collect()
    })
}

fn action(table: &'static Table) -> impl Strategy<Value = String> {
    let verb = prop_oneof![1 => Just("insert"), 3 => Just("update"), 5 => Just("upsert")];
    prop_oneof![
        6 => (verb, members(table.key, table.written)).prop_map(|(verb, row)| format!("{verb}: {{{row}}}")),
        1 => members(table.key, &[]).prop_map(|key| format!("delete: {{{key}}}")),
    ]
}

fn children(relationship: &'static str, row: impl Strategy<Value = String>) -> impl Strategy<Value = String> {
    option::weighted(0.7, vec(row, 0..3)).prop_map(move |rows| {
        rows.map_or(String::new(), |rows| {
            format!("{relationship}: [{}]", rows.iter().map(|row| format!("{{{row}}}")).collect::<String>())
        })
    })
}

fn field() -> impl Strategy<Value = String> {
    let on_table = (0..TABLES.len()).prop_flat_map(|at| {
        let (table, name) = (&TABLES[at], TABLES[at].name);
        let batch = move |actions: Vec<String>| format!("{name}_batch(actions: [{{{}}}])", actions.join("}, {"));
        prop_oneof![
            action(table).prop_map(move |action| format!("{name}({action})")),
            vec(action(table), 1..5).prop_map(batch)
        ]
    });
    let player = (members(&["id"], &["coach", "score"]), children("awards", members(&["year"], &["sponsor"])));
    let players = children("players", player.prop_map(|(own, awards)| own + &awards));
    let sync = (members(&["id"], &["code", "size"]), players)
        .prop_map(|(own, players)| format!("teams(sync: {{{own}{players}}})"));
    prop_oneof![3 => on_table, 1 => sync]
}

fn operation() -> impl Strategy<Value = String> {
    let aliased =
        |fields: Vec<String>| fields.iter().enumerate().map(|(at, field)| format!("f{at}: {field} ")).collect();
    prop_oneof![3 => field(), 1 => vec(field(), 2..4).prop_map(aliased)]
}

/// Rebuilds a table from events. It is strict, so that it detects a spurious or repeated event as well as a lost one.
fn replay(events: &[Value], table: &Table) -> Vec<String> {
    let mut rows: BTreeMap<String, Map<String, Value>> = BTreeMap::new();
    for event in events.iter().filter(|event| event["source"].as_str().unwrap().ends_with(table.name)) {
        let (key, data) = (event["subject"].as_str().unwrap(), event["data"].as_object().unwrap().clone());
        match event["type"].as_str().unwrap().rsplit('.').next().unwrap() {
            "insert" => assert!(rows.insert(key.into(), data).is_none(), "inserted twice: {event}"),
            "update" => rows.get_mut(key).unwrap_or_else(|| panic!("updates nothing: {event}")).extend(data),
            _ => assert!(rows.remove(key).is_some(), "deletes nothing: {event}"),
        }
    }
    let line = |row: &Map<_, _>| Vec::from_iter(columns(table).iter().map(|name| row[*name].to_string())).join("|");
    rows.values().map(line).collect()
}

fn columns(table: &Table) -> Vec<&str> {
    [table.key, table.written, table.generated].concat()
}

/// Runs the operations, checks the copy, and returns how many operations succeeded.
async fn check(app: &App, operations: &[String]) -> usize {
    app.await_delivery().await;
    app.receiver.take_accepted();
    app.db.run("DELETE FROM awards; DELETE FROM players; DELETE FROM teams").await;
    let mut succeeded = 0;
    for operation in operations {
        let reply = app.mutate(operation).await;
        match reply.json["errors"][0]["extensions"]["code"].as_str() {
            None => succeeded += 1,
            Some("BAD_INPUT") => assert!(reply.text.contains("another parent"), "{}", reply.text),
            Some(code) => assert_eq!(code, "CONSTRAINT", "{}", reply.text),
        }
    }
    app.await_delivery().await;
    let events = app.receiver.take_accepted();
    for table in &TABLES {
        let stored = app
            .db
            .rows(&format!(
                "SELECT {} FROM {} ORDER BY {}",
                columns(table).join(", "),
                table.name,
                table.key.join(", ")
            ))
            .await;
        assert_eq!(replay(&events, table), stored, "{}", table.name);
    }
    succeeded
}

async fn replaying_the_events_rebuilds_the_tables(engine: Engine) {
    let app = Project::new(engine, &engine.simplify_cascades(SCHEMA).await, RULES)
        .await
        .with("dispatch.max-attempts = 100")
        .serve()
        .await;
    let luck = std::sync::Mutex::new(fastrand::Rng::with_seed(1));
    app.receiver.refuse(500, move |_| luck.lock().unwrap().u8(..15) == 0);
    let config = Config {
        rng_seed: RngSeed::Fixed(1),
        cases: 30,
        max_shrink_iters: 300,
        failure_persistence: None,
        ..Config::default()
    };
    let (sent, succeeded) = (Cell::new(0), Cell::new(0));
    tokio::task::block_in_place(|| {
        let outcome = TestRunner::new(config).run(&vec(operation(), 1..80), |operations| {
            let count = Handle::current().block_on(check(&app, &operations));
            sent.update(|so_far| so_far + operations.len());
            succeeded.update(|so_far| so_far + count);
            Ok(())
        });
        outcome.unwrap();
    });
    let share = 100 * succeeded.get() / sent.get();
    assert!((30..90).contains(&share), "{share}% of the operations succeeded, which leaves one path barely tried");
}
