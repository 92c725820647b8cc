//! A copy built from the events equals its table, whatever happens to the table and the process.

use std::collections::{BTreeMap, HashMap};

use serde_json::{Map, Value};

use super::{LOG_ALL, op};
use crate::conformance::delivery::first_deliveries;
use crate::support::{Answer, App, Engine, Process, Project, Request};

on!(a_copy_equals_its_table_under_random_sql_schema_changes_and_kills, postgres Postgres, mysql Mysql);

const TABLES: [&str; 2] = ["wide", "narrow"];
const ROWS: usize = 1500;

/// Every write gives its rows a higher `version`. `wide` has values that are stored apart from their rows.
const SCHEMA: &str = "CREATE SEQUENCE versions;
    CREATE TABLE wide (id integer PRIMARY KEY, version bigint DEFAULT nextval('versions'), doc text);
    CREATE TABLE narrow (LIKE wide INCLUDING ALL); ALTER TABLE wide ALTER doc SET STORAGE EXTERNAL, REPLICA IDENTITY FULL";

const MYSQL_SCHEMA: &str = "CREATE TABLE wide (id integer PRIMARY KEY, version bigint DEFAULT 0, doc text);
    CREATE TABLE narrow LIKE wide; CREATE TABLE numbers (id integer PRIMARY KEY); INSERT INTO numbers
    WITH RECURSIVE n(id) AS (SELECT 0 UNION ALL SELECT id + 1 FROM n WHERE id < 2000) SELECT id FROM n";

/// The same in MySQL's words, with the number of the step for a version.
fn for_mysql(statement: &str, step: usize) -> String {
    let series = regex::Regex::new(r"\(id\) SELECT generate_series\((\d+), (\d+)[^)]*\)").unwrap();
    let numbers = format!("(id, version) SELECT id, {step} FROM numbers WHERE id BETWEEN $1 AND $2");
    let words = [
        ("nextval('versions')", &*step.to_string()),
        ("ON CONFLICT (id) DO UPDATE SET", "ON DUPLICATE KEY UPDATE"),
        ("md5(version::text)", "hex(version)"),
        (" RENAME ", " RENAME COLUMN "),
        (" ALTER c", " MODIFY c"),
        (" TYPE ", " "),
    ];
    words
        .iter()
        .fold(series.replace(statement, numbers).into(), |text: String, (theirs, own)| text.replace(theirs, own))
}

/// Gives a statement, and keeps `extra` as the name of the column that comes and goes.
fn statement(random: &mut fastrand::Rng, table: &str, extra: &mut Option<String>) -> String {
    let (from, fresh) = (random.usize(..ROWS), format!("c{}", random.u32(..)));
    let (to, bump) = (from + [0, 3, 60][random.usize(..3)], "version = nextval('versions')");
    let among = format!("WHERE id BETWEEN {from} AND {to}");
    match (random.u8(..40), extra.clone()) {
        (0..10, _) => format!(
            "INSERT INTO {table} (id) SELECT generate_series({from}, {to}) ON CONFLICT (id) DO UPDATE SET {bump}"
        ),
        (10..16, Some(column)) => format!("UPDATE {table} SET {bump}, {column} = id {among}"),
        (10..22, _) => format!("UPDATE {table} SET {bump} {among}"),
        (22..26, _) => format!(
            "UPDATE {table} SET {bump}, doc = repeat(md5(version::text), {}) WHERE id = {from}",
            if table == "wide" { 100 } else { 1 }
        ),
        (26..30, _) => format!("DELETE FROM {table} {among}"),
        (30..33, _) => format!(
            "DELETE FROM {table} WHERE id = {to} + 1; UPDATE {table} SET {bump}, id = {to} + 1 WHERE id = {from}"
        ),
        (33..35, _) => format!("SAVEPOINT s; DELETE FROM {table}; ROLLBACK TO s"),
        (35, _) => format!("TRUNCATE {table}; INSERT INTO {table} (id) SELECT generate_series(1, {ROWS}, 2)"),
        (_, None) => format!("ALTER TABLE {table} ADD {} integer", extra.insert(fresh)),
        (36, Some(column)) => format!("ALTER TABLE {table} ALTER {column} TYPE numeric"),
        // The log has nothing on a renaming, so the rows are written again.
        (37, Some(column)) => format!(
            "ALTER TABLE {table} RENAME {column} TO {}; UPDATE {table} SET {bump} WHERE {fresh} IS NOT NULL",
            extra.insert(fresh.clone())
        ),
        (_, Some(_)) => format!("ALTER TABLE {table} DROP {}", extra.take().unwrap()),
    }
}

/// Checks on the way that no key goes back to an older version.
fn copy(events: &[Value], table: &str) -> BTreeMap<i64, Map<String, Value>> {
    let (mut rows, mut versions) = (BTreeMap::new(), HashMap::new());
    for event in events.iter().filter(|event| event["source"].as_str().unwrap().ends_with(table)) {
        let Some(id) = event["data"]["id"].as_i64() else {
            rows.clear();
            continue;
        };
        if op(event) == "delete" {
            rows.remove(&id);
            continue;
        }
        let version = event["data"]["version"].as_i64();
        assert!(versions.insert(id, version).flatten() <= version, "{table} went back at {event}");
        rows.insert(id, event["data"].as_object().unwrap().clone());
    }
    rows
}

async fn run(engine: Engine, seed: u64) {
    let mut random = fastrand::Rng::with_seed(seed);
    let spelled =
        |statement: String, step| if engine == Engine::Mysql { for_mysql(&statement, step) } else { statement };
    let fill =
        TABLES.map(|table| spelled(format!("INSERT INTO {table} (id) SELECT generate_series(1, {ROWS})"), 0)).join(";");
    let project = match engine {
        Engine::Mysql => {
            Project::binlogged(&format!("{MYSQL_SCHEMA}; {fill}"), &LOG_ALL.replace('*', "wide, narrow")).await
        }
        _ => Project::logged(&format!("{SCHEMA}; {fill}"), LOG_ALL).await,
    };
    let mut app = project.with("sinks.hook = { batch = 20, concurrency = 4, max-attempts = 100000 }").serve().await;
    let (mut extras, mut snapshots_killed) = ([None, None], 0);
    for step in 0..150 {
        let table = random.usize(..2);
        let statement = spelled(statement(&mut random, TABLES[table], &mut extras[table]), step);
        app.db.run(&format!("BEGIN; {statement}; COMMIT")).await;
        let stuck = random.usize(..ROWS).to_string();
        match if step == 0 { 0 } else { random.u8(..30) } {
            0..3 => {
                let is_read = |request: &Request| request.events.iter().any(|event| op(event) == "read");
                let before = app.receiver.count(is_read);
                app.succeed(&["log", "snapshot", TABLES[table]]);
                app.receiver.accept_all();
                app.receiver.await_requests(before + 1, is_read).await;
                if step == 0 || random.bool() {
                    snapshots_killed += 1;
                    respawn(&mut app, "KILL");
                }
            }
            3 => respawn(&mut app, "KILL"),
            4 => respawn(&mut app, "TERM"),
            5 => app.receiver.answer(|_| Answer::Status(503)),
            6 => app.receiver.refuse(500, move |request| request.has_subject(&stuck)),
            7..10 => app.receiver.accept_all(),
            10 if engine == Engine::Mysql => app.db.run("FLUSH BINARY LOGS").await,
            10 => app.db.run(&format!("SELECT pg_terminate_backend(active_pid) FROM {}", app.slot_row())).await,
            _ => {}
        }
    }
    app.receiver.accept_all();
    let events = app.logged_events().await;
    println!("seed {seed}: {} events, {snapshots_killed} snapshots killed", events.len());
    let events = first_deliveries(events);
    for (table, extra) in TABLES.into_iter().zip(extras) {
        let mut copy = copy(&events, table);
        for row in copy.values_mut() {
            row.retain(|name, value| !value.is_null() && (!name.starts_with('c') || Some(name) == extra.as_ref()));
        }
        let members = String::from_iter(extra.iter().map(|name| format!(", '{name}', {name}")));
        let object =
            format!("json_merge_patch('{{}}', json_object('id', id, 'version', version, 'doc', doc{members}))");
        let object = engine.pick("", "jsonb_strip_nulls(to_jsonb(t))", &object, "");
        let stored = app.db.rows(&format!("SELECT {object} FROM {table} t ORDER BY id")).await;
        assert_eq!(copy.len(), stored.len(), "seed {seed}, {table}");
        for (copied, stored) in copy.into_values().zip(stored) {
            assert_eq!(copied, serde_json::from_str(&stored).unwrap(), "seed {seed}, {table}");
        }
    }
}

/// Does not wait for the new process, so that writes and faults meet its start too.
fn respawn(app: &mut App, signal: &str) {
    app.process.stop(signal);
    app.process = Process::spawn(&mut app.command(&["serve"]), app.path("serve.log"));
}

async fn a_copy_equals_its_table_under_random_sql_schema_changes_and_kills(engine: Engine) {
    let seeds = std::env::var("AFTERWORD_TEST_SEEDS").map_or(1, |count| count.parse().unwrap());
    for seed in 0..seeds {
        run(engine, seed).await;
    }
}
