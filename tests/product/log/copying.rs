//! A copy built from the events equals its table, whatever happens to the table and the process.

use std::collections::HashMap;

use serde_json::Value;

use super::consumer::Consumer;
use super::{LOG_ALL, op};
use crate::support::{Answer, App, Engine, Project, Request, eventually};

on!(a_copy_equals_its_table_under_random_sql_schema_changes_cascades_and_kills, postgres Postgres, mysql Mysql);

const TABLES: [&str; 2] = ["wide", "narrow"];
/// `leaves` has foreign keys to `wide`, both directly and through a table that is not captured.
const LEAVES: &str = "CREATE TABLE twigs (id integer PRIMARY KEY, wide integer,
        FOREIGN KEY (wide) REFERENCES wide (id) ON DELETE CASCADE ON UPDATE CASCADE);
    CREATE TABLE leaves (id integer PRIMARY KEY, version bigint, twig integer, wide integer,
        FOREIGN KEY (twig) REFERENCES twigs (id) ON DELETE CASCADE,
        FOREIGN KEY (wide) REFERENCES wide (id) ON DELETE SET NULL ON UPDATE CASCADE)";
const ROWS: usize = 1500;

/// Every write raises its rows' `version`. `wide` has values that are stored out of line (TOAST).
const SCHEMA: &str = "CREATE SEQUENCE versions;
    CREATE TABLE wide (id integer PRIMARY KEY, version bigint DEFAULT nextval('versions'), doc text);
    CREATE TABLE narrow (LIKE wide INCLUDING ALL) PARTITION BY RANGE (id);
    CREATE TABLE narrow_0 PARTITION OF narrow FOR VALUES FROM (MINVALUE) TO (500);
    CREATE TABLE narrow_1 PARTITION OF narrow FOR VALUES FROM (500) TO (1000);
    CREATE TABLE narrow_2 PARTITION OF narrow FOR VALUES FROM (1000) TO (MAXVALUE);
    ALTER TABLE wide ALTER doc SET STORAGE EXTERNAL, REPLICA IDENTITY FULL";

const MYSQL_SCHEMA: &str = "CREATE TABLE wide (id integer PRIMARY KEY, version bigint DEFAULT 0, doc text);
    CREATE TABLE narrow LIKE wide; ALTER TABLE narrow PARTITION BY RANGE (id) (PARTITION p0 VALUES LESS THAN (500),
        PARTITION p1 VALUES LESS THAN (1000), PARTITION p2 VALUES LESS THAN MAXVALUE);
    CREATE TABLE numbers (id integer PRIMARY KEY); INSERT INTO numbers
    WITH RECURSIVE n(id) AS (SELECT 0 UNION ALL SELECT id + 1 FROM n WHERE id < 2000) SELECT id FROM n";

/// Translates a statement for MySQL, using the step number as the version.
fn for_mysql(statement: &str, step: usize) -> String {
    let series = regex::Regex::new(r"\(id\) SELECT generate_series\((\d+), (\d+)[^)]*\)").unwrap();
    let numbers = format!("(id, version) SELECT id, {step} FROM numbers WHERE id BETWEEN $1 AND $2");
    let words = [
        ("nextval('versions')", &*step.to_string()),
        ("ON CONFLICT (id) DO UPDATE SET", "ON DUPLICATE KEY UPDATE"),
        ("md5(version::text)", "hex(version)"),
        (" RENAME ", " RENAME COLUMN "),
        (" ALTER c", " MODIFY c"),
        (" TYPE numeric(9, 1)", " numeric(9, 1) DEFAULT 0"),
    ];
    let statement = series.replace(statement, numbers).into_owned();
    words.iter().fold(statement, |text, (from, to)| text.replace(from, to))
}

/// Returns a random statement. `extra` tracks the name of the column that is added and dropped.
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
        (35, _) if table == "wide" => "DELETE FROM wide WHERE id % 3 = 0; TRUNCATE leaves".into(),
        (35, _) => format!("TRUNCATE {table}; INSERT INTO {table} (id) SELECT generate_series(1, {ROWS}, 2)"),
        (_, None) => format!("ALTER TABLE {table} ADD {} integer DEFAULT {from}", extra.insert(fresh)),
        (36, Some(column)) => format!("ALTER TABLE {table} ALTER {column} TYPE numeric(9, 1)"),
        (37, Some(column)) => format!("ALTER TABLE {table} RENAME {column} TO {}", extra.insert(fresh)),
        (_, Some(_)) => format!("ALTER TABLE {table} DROP {}", extra.take().unwrap()),
    }
}

/// Gives some rows of `wide` a twig and a leaf, and moves some leaves to another twig.
fn leaves_statement(from: usize, step: usize) -> String {
    let among = format!("BETWEEN {from} AND {from} + 400");
    format!(
        "INSERT INTO twigs SELECT id, id FROM wide WHERE id {among} AND id NOT IN (SELECT id FROM twigs);
         INSERT INTO leaves SELECT {step} * 10000 + id, {step}, id, (SELECT min(w.id) FROM wide w WHERE w.id > t.id + 30)
             FROM twigs t WHERE id {among} AND id % 2 = {step} % 2;
         UPDATE leaves SET version = {step}, twig = (SELECT min(id) FROM twigs WHERE id > {from}) WHERE id % 50 = {step} % 50"
    )
}

/// Empties the table's second partition in one of the ways that write no row changes to the log.
fn partition_statement(engine: Engine, random: &mut fastrand::Rng, step: usize) -> String {
    let rows = format!(
        "(id, version) VALUES (500, {0}), (777, {0})",
        engine.pick("", "nextval('versions')", &step.to_string(), "")
    );
    let (bounds, fresh) = ("FOR VALUES FROM (500) TO (1000)", "CREATE TABLE narrow_1 (LIKE narrow INCLUDING ALL)");
    match (engine, random.u8(..3)) {
        (Engine::Mysql, 0) => format!("ALTER TABLE narrow TRUNCATE PARTITION p1; INSERT INTO narrow {rows}"),
        (Engine::Mysql, 1) => "ALTER TABLE narrow DROP PARTITION p1; ALTER TABLE narrow REORGANIZE PARTITION p2 INTO \
            (PARTITION p1 VALUES LESS THAN (1000), PARTITION p2 VALUES LESS THAN MAXVALUE)"
            .into(),
        // MySQL cannot exchange a partition after a column has been added in place.
        (Engine::Mysql, _) => format!(
            "ALTER TABLE narrow /*!80000 FORCE */; CREATE TABLE spare LIKE narrow;
             ALTER TABLE spare REMOVE PARTITIONING; INSERT INTO spare {rows};
             ALTER TABLE narrow EXCHANGE PARTITION p1 WITH TABLE spare; DROP TABLE spare"
        ),
        (_, 0) => format!("TRUNCATE narrow_1; INSERT INTO narrow {rows}"),
        (_, 1) => format!("DROP TABLE narrow_1; CREATE TABLE narrow_1 PARTITION OF narrow {bounds}"),
        _ => format!(
            "ALTER TABLE narrow DETACH PARTITION narrow_1; DROP TABLE narrow_1; {fresh}; INSERT INTO narrow_1 {rows};
             ALTER TABLE narrow ATTACH PARTITION narrow_1 {bounds}"
        ),
    }
}

#[track_caller]
fn assert_no_key_went_back(events: &[Value]) {
    let mut versions = HashMap::new();
    for event in events.iter().filter(|event| event["subject"].is_string() && op(event) != "delete") {
        let version = event["data"]["version"].as_i64();
        assert!(versions.insert((&event["source"], &event["subject"]), version).flatten() <= version, "{event}");
    }
}

async fn run(engine: Engine, seed: u64) {
    let mut random = fastrand::Rng::with_seed(seed);
    let spelled =
        |statement: String, step| if engine == Engine::Mysql { for_mysql(&statement, step) } else { statement };
    let fill =
        TABLES.map(|table| spelled(format!("INSERT INTO {table} (id) SELECT generate_series(1, {ROWS})"), 0)).join(";");
    let fill = format!("{fill}; {LEAVES}; {}", leaves_statement(500, 0));
    let rules = LOG_ALL.replace('*', "wide, narrow, leaves");
    let project = match engine {
        Engine::Mysql => Project::binlogged(&format!("{MYSQL_SCHEMA}; {fill}"), &rules).await,
        _ => Project::logged(&format!("{SCHEMA}; {fill}"), &rules).await,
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
            11 | 12 => app.db.run(&format!("BEGIN; {}; COMMIT", partition_statement(engine, &mut random, step))).await,
            13 => {
                app.process.await_log("listening on ").await;
                app.process.signal("HUP");
            }
            14..18 if step > 0 => app.db.run(&leaves_statement(random.usize(..ROWS), step)).await,
            _ => {}
        }
    }
    app.receiver.accept_all();
    let (mut consumer, mut events) = (Consumer::default(), Vec::new());
    let columns = extras.iter().map(|extra| ["id", "version", "doc"].into_iter().chain(extra.as_deref()).collect());
    for (table, columns) in TABLES.into_iter().zip(columns).chain([("leaves", vec!["id", "version", "twig", "wide"])]) {
        let mut stored = app.db.rows(&format!("SELECT {} FROM {table}", columns.join(", "))).await;
        stored.sort();
        // On PostgreSQL, partitions are only polled periodically.
        eventually(&format!("the copy of {table}, with seed {seed}"), async || {
            events.extend(consumer.apply(app.logged_events().await));
            (consumer.rows(table, &columns) == stored).then_some(())
        })
        .await;
    }
    println!("seed {seed}: {} events, {snapshots_killed} snapshots killed", events.len());
    assert_no_key_went_back(&events);
}

/// Does not wait for the new process, so that writes and faults also hit its startup.
fn respawn(app: &mut App, signal: &str) {
    app.process.stop(signal);
    app.process = app.spawn();
}

async fn a_copy_equals_its_table_under_random_sql_schema_changes_cascades_and_kills(engine: Engine) {
    let seeds = std::env::var("AFTERWORD_TEST_SEEDS").map_or(1, |count| count.parse().unwrap());
    for seed in 0..seeds {
        run(engine, seed).await;
    }
}
