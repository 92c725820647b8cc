//! Rows that are added or removed with a whole partition.

use serde_json::{Value, json};

use super::consumer::Consumer;
use super::resyncs::add_sinks;
use super::{logged, op, summaries};
use crate::support::{App, Engine, assert_contains, eventually};

on!(a_partition_that_is_emptied_or_removed_is_one_purge, postgres Postgres, mysql Mysql);
on!(bounds_that_cannot_be_stated_and_tenants_get_a_resync, postgres Postgres, mysql Mysql);
on!(a_purge_supersedes_only_the_dead_letters_within_its_bounds, postgres Postgres, mysql Mysql);

const RULES: &str = "sales { capture: log; emit-events: insert, update, delete }";
const COLUMNS: &str = "sales (id integer, day date, org varchar(9), PRIMARY KEY (id, day))";
const ROWS: &str =
    "INSERT INTO sales VALUES (1, '2023-05-05', 'acme'), (2, '2024-05-05', 'acme'), (3, '2025-05-05', 'rival')";

fn by_year(engine: Engine) -> String {
    let postgres = "RANGE (day);
        CREATE TABLE y23 PARTITION OF sales FOR VALUES FROM (MINVALUE) TO ('2024-01-01');
        CREATE TABLE y24 PARTITION OF sales FOR VALUES FROM ('2024-01-01') TO ('2025-01-01');
        CREATE TABLE y25 PARTITION OF sales FOR VALUES FROM ('2025-01-01') TO ('2026-01-01')";
    let mysql = "RANGE COLUMNS (day) (PARTITION y23 VALUES LESS THAN ('2024-01-01'),
        PARTITION y24 VALUES LESS THAN ('2025-01-01'), PARTITION y25 VALUES LESS THAN ('2026-01-01'))";
    format!("CREATE TABLE {COLUMNS} PARTITION BY {}; {ROWS}", engine.pick("", postgres, mysql, ""))
}

fn on_partition(engine: Engine, verb: &str, name: &str) -> String {
    let mysql = format!("ALTER TABLE sales {verb} PARTITION {name}");
    engine.pick(String::new(), format!("{verb} TABLE {name}"), mysql, String::new())
}

/// Runs the script, waits for an event with the operation `last`, and returns all events so far.
async fn until(app: &App, script: &str, last: &str) -> Vec<Value> {
    app.db.run(script).await;
    let mut events = Vec::new();
    eventually(last, async || {
        events.extend(app.receiver.take_accepted());
        events.iter().any(|event| op(event) == last).then_some(())
    })
    .await;
    events.extend(app.logged_events().await);
    events
}

async fn assert_copied(consumer: &Consumer, app: &App) {
    let stored = app.db.rows("SELECT id, day || '' FROM sales ORDER BY id").await;
    assert_eq!(consumer.rows("sales", &["id", "day"]), stored);
}

async fn serve(engine: Engine, schema: &str) -> (App, Consumer) {
    let (app, mut consumer) = (logged(engine, schema, RULES).await.serve().await, Consumer::default());
    app.db.run(engine.pick("", "SET datestyle = ISO", "", "")).await;
    consumer.apply(app.logged_events().await);
    (app, consumer)
}

async fn a_partition_that_is_emptied_or_removed_is_one_purge(engine: Engine) {
    let (mut app, mut consumer) = serve(engine, &by_year(engine)).await;
    let purge = |name: &str, from: Value, to: &str| {
        let name = engine.pick("", "public.", "", "").to_owned() + name;
        json!({"partition": name, "bounds": [{"columns": ["day"], "from": from, "to": [to]}]})
    };
    let data = |events: Vec<Value>| Vec::from_iter(events.into_iter().map(|mut event| event["data"].take()));
    let events = consumer.apply(until(&app, &on_partition(engine, "TRUNCATE", "y24"), "purge").await);
    assert_eq!(data(events), [purge("y24", json!(["2024-01-01"]), "2025-01-01")]);

    app.process.stop("TERM");
    app.db.run(&on_partition(engine, "DROP", "y23")).await;
    app.restart().await;
    assert_eq!(data(consumer.apply(until(&app, "", "purge").await)), [purge("y23", Value::Null, "2024-01-01")]);

    // Rows that follow at once must outlast the purge.
    let script =
        format!("{}; INSERT INTO sales VALUES (4, '2025-06-06', 'acme')", on_partition(engine, "TRUNCATE", "y25"));
    consumer.apply(until(&app, &script, "purge").await);
    assert_copied(&consumer, &app).await;
}

async fn bounds_that_cannot_be_stated_and_tenants_get_a_resync(engine: Engine) {
    let mut project = logged(engine, &by_year(engine), &format!("{RULES} sales {{ tenant-filter: org }}")).await;
    let [acme] = add_sinks(&mut project, ["tenant = 'acme'"]);
    let app = project.serve().await;
    app.logged_events().await;
    acme.take_accepted();
    let ops = |events: Vec<Value>| Vec::from_iter(events.iter().map(op)).join(" ");
    assert_eq!(ops(until(&app, &on_partition(engine, "DROP", "y23"), "purge").await), "purge");
    assert_eq!(ops(acme.take_accepted()), "resync-begin read resync-end");

    let by_hash = engine.pick(
        "",
        "HASH (id); CREATE TABLE p0 PARTITION OF sales FOR VALUES WITH (modulus 2, remainder 0);
         CREATE TABLE p1 PARTITION OF sales FOR VALUES WITH (modulus 2, remainder 1)",
        "HASH (id) PARTITIONS 2",
        "",
    );
    let (app, mut consumer) = serve(engine, &format!("CREATE TABLE {COLUMNS} PARTITION BY {by_hash}; {ROWS}")).await;
    let events = consumer.apply(until(&app, &on_partition(engine, "TRUNCATE", "p1"), "resync-end").await);
    assert!(!ops(events).contains("purge") && app.db.count("sales").await < 3);
    assert_copied(&consumer, &app).await;
}

#[tokio::test]
async fn an_attached_partition_is_read_and_a_rewritten_or_new_one_is_not() {
    let (mut app, mut consumer) = serve(Engine::Postgres, &by_year(Engine::Postgres)).await;
    app.db.run("VACUUM FULL y23").await;
    let script = "CREATE TABLE y26 PARTITION OF sales FOR VALUES FROM ('2026-01-01') TO ('2027-01-01');
        INSERT INTO sales VALUES (6, '2026-06-06', 'acme');
        CREATE TABLE y27 (LIKE sales); INSERT INTO y27 VALUES (7, '2027-07-07', 'acme');
        ALTER TABLE sales ATTACH PARTITION y27 FOR VALUES FROM ('2027-01-01') TO (MAXVALUE)";
    let events = summaries(consumer.apply(until(&app, script, "read").await));
    assert_eq!(
        events,
        ["insert 6:2026-06-06 {day:2026-06-06,id:6,org:acme}", "read 7:2027-07-07 {day:2027-07-07,id:7,org:acme}"]
    );

    // The whole table's truncate has an event of its own.
    let script = format!("TRUNCATE sales; {ROWS}; ALTER TABLE sales DETACH PARTITION y24");
    let events = consumer.apply(until(&app, &script, "purge").await);
    assert_eq!(events.iter().filter(|event| op(event) == "purge").count(), 1);
    assert_copied(&consumer, &app).await;

    // This partition exists too briefly for any catalog poll to see it.
    app.process.stop("TERM");
    app.db.run("CREATE TABLE brief PARTITION OF sales FOR VALUES FROM ('2024-01-01') TO ('2025-01-01')").await;
    app.db.run("INSERT INTO sales VALUES (8, '2024-08-08', 'acme'); DROP TABLE brief").await;
    app.restart().await;
    consumer.apply(until(&app, "", "resync-end").await);
    assert_copied(&consumer, &app).await;
}

async fn a_purge_supersedes_only_the_dead_letters_within_its_bounds(engine: Engine) {
    let (app, mut consumer) = serve(engine, &by_year(engine)).await;
    app.receiver.refuse(400, |request| op(&request.events[0]) == "insert");
    app.db.run("INSERT INTO sales VALUES (4, '2024-01-01', 'acme'), (5, '2025-01-01', 'acme')").await;
    app.db.await_count("__afterword_deliveries WHERE state = 'dead'", 2).await;
    app.db.run(&on_partition(engine, "TRUNCATE", "y24")).await;
    consumer.apply(app.receiver.await_accepted(1).await);
    app.db.await_count("__afterword_deliveries WHERE uncovered IS NOT NULL", 1).await;
    app.receiver.accept_all();
    assert_contains(&app.succeed(&["events", "replay", "--dead"]), &["replayed 1 event\n", "1 superseded"]);
    consumer.apply(app.receiver.await_accepted(1).await);
    assert_copied(&consumer, &app).await;
}

#[tokio::test]
async fn an_unlogged_partition_is_reported_and_read_once_it_is_logged() {
    let (app, mut consumer) = serve(Engine::Postgres, &by_year(Engine::Postgres)).await;
    let partition = "CREATE UNLOGGED TABLE y26 PARTITION OF sales FOR VALUES FROM ('2026-01-01') TO ('2027-01-01')";
    app.db.run(&format!("{partition}; INSERT INTO sales VALUES (4, '2026-05-05', 'acme')")).await;
    app.await_unready("has stopped").await;
    assert_contains(&app.log(), &["`public.sales` is not written to the log"]);
    consumer.apply(until(&app, "ALTER TABLE y26 SET LOGGED", "resync-end").await);
    assert_copied(&consumer, &app).await;
}
