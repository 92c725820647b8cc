//! Snapshots: reading a table's existing rows.

use std::collections::HashMap;

use serde_json::Value;

use super::consumer::Consumer;
use super::{ITEMS, LOG_ALL, logged, op, resynced, summaries};
use crate::support::{Answer, App, Cluster, Engine, Project, assert_contains, eventually};

const ROWS: usize = 40_000;

#[tokio::test]
async fn existing_rows_come_first_and_only_once() {
    let project =
        Project::logged(&format!("{ITEMS}; INSERT INTO items VALUES (1, 1), (2, 1)"), LOG_ALL).await.migrated();
    project.db.run("UPDATE items SET n = 2; DELETE FROM items WHERE id = 2").await;
    let mut app = project.serve().await;
    app.db.run("UPDATE items SET n = 3").await;
    assert_eq!(summaries(app.logged_events().await), ["read 1 {id:1,n:2}", "update 1 {id:1,n:3}"]);
    app.restart().await;
    assert_eq!(app.logged_events().await.len(), 0);
    assert_contains(&app.succeed(&["log", "snapshot", "ITEMS"]), &["public.items"]);
    assert_eq!(summaries(app.logged_events().await), resynced(&["read 1 {id:1,n:3}"], false));
    assert_contains(&app.fail(&["log", "snapshot", "itmes"]), &["did you mean `public.items`?"]);
}

/// Makes every write to the journal but the first wait for an advisory lock.
const BLOCK_THE_JOURNAL: &str = "
    CREATE FUNCTION block() RETURNS trigger LANGUAGE plpgsql AS
      'BEGIN PERFORM pg_advisory_xact_lock(1) FROM __afterword_journal WHERE age(xmin) > 0; RETURN NULL; END';
    CREATE TRIGGER block BEFORE INSERT ON __afterword_journal EXECUTE FUNCTION block();
    SELECT pg_advisory_lock(1)";

/// `items` joins the rules with more rows than the buffer has room for, and `zones` after it. Until `resume`, the sink
/// hangs and the journal is blocked, so the snapshot cannot end.
async fn in_the_middle_of_a_snapshot() -> App {
    let schema = format!(
        "{ITEMS}; INSERT INTO items SELECT id, 0 FROM generate_series(1, {ROWS}) id; ANALYZE items;
         CREATE TABLE zones (id integer PRIMARY KEY); INSERT INTO zones VALUES (1)"
    );
    let project = Project::logged(&schema, "others { capture: log; emit-events: insert }").await;
    let project = project.with("sinks.hook = { batch = 500, concurrency = 1 }\ndispatch.lease = '10m'").migrated();
    project.db.run(BLOCK_THE_JOURNAL).await;
    let mut app = project.serve().await;
    app.receiver.answer(|_| Answer::Hang);
    app.set_rules_without_outbox(LOG_ALL);
    assert!(app.reload().await);
    app.receiver.await_requests(1, |_| true).await;
    app
}

async fn resume(app: &App) {
    app.db.run("SELECT pg_advisory_unlock(1)").await;
    app.receiver.accept_all();
}

#[tokio::test]
async fn a_table_that_joins_is_read_while_the_others_stream_and_its_writers_go_on() {
    let app = in_the_middle_of_a_snapshot().await;
    app.db.run(&format!("UPDATE items SET n = 1 WHERE id = {ROWS}; INSERT INTO others VALUES (1, 1)")).await;
    let reading = eventually("progress", async || {
        Some(app.json("status")["log"]["snapshot"].take()).filter(|it| it["rows"].as_u64() > Some(0))
    })
    .await;
    assert_eq!((&reading["table"], &reading["estimated_rows"]), (&"public.items".into(), &ROWS.into()));
    resume(&app).await;
    let events = app.logged_events().await;
    assert_eq!(events.iter().filter(|event| op(event) == "read").count(), ROWS + 1);
    let last_place = |of: &str| events.iter().rposition(|event| op(event) == of).unwrap();
    assert!(last_place("insert") < last_place("read"));
    let last = events.into_iter().filter(|event| event["data"]["id"] == ROWS).collect();
    assert_eq!(summaries(last), ["update", "read"].map(|op| format!("{op} {ROWS} {{id:{ROWS},n:1}}")));
}

on!(a_snapshot_resumes_and_no_key_goes_back, postgres Postgres, mysql Mysql);

/// `keyless` has no index to read it by, and the order of `named`'s key depends on a collation.
async fn a_snapshot_resumes_and_no_key_goes_back(engine: Engine) {
    const ROWS: usize = 20_000;
    const CHUNK: usize = 8000;
    let numbers = format!("WITH RECURSIVE s(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM s WHERE n < {ROWS})");
    let name = "CASE WHEN n % 2 = 0 THEN 'é' ELSE 'Z' END || (n % 7)";
    let schema = format!(
        "CREATE TABLE keyless (name varchar(9), id integer, n integer, m integer);
         CREATE TABLE named (name varchar(9), id integer, n integer, m integer, PRIMARY KEY (name, id));
         INSERT INTO named {numbers} SELECT {name}, n, 0, n FROM s; INSERT INTO keyless SELECT * FROM named"
    );
    let rules = "keyless, named { capture: log; emit-events: insert, update, delete; event-payload: changed }
        keyless { event-key: name, id }";
    let mut app =
        logged(engine, &schema, rules).await.with("sinks.hook = { batch = 500, concurrency = 1 }").serve().await;
    let (mut events, mut version) = (Vec::new(), 0);
    for table in ["keyless", "named"] {
        for signal in ["HUP", "TERM", "KILL"] {
            let is_read = |event: &&Value| op(event) == "read" && event["source"].as_str().unwrap().ends_with(table);
            let wanted = (events.iter().filter(is_read).count() + 2000).min(ROWS);
            while events.iter().filter(is_read).count() < wanted {
                version += 1;
                app.db.run(&format!("UPDATE {table} SET n = {version} WHERE id % 200 = {}", version % 3)).await;
                events.extend(app.receiver.await_accepted(1).await);
            }
            if signal == "HUP" {
                assert!(app.reload().await);
            } else {
                app.process.stop(signal);
                app.restart().await;
            }
        }
    }
    events.extend(app.logged_events().await);
    let (mut consumer, mut versions) = (Consumer::default(), HashMap::new());
    let events = consumer.apply(events);
    for event in &events {
        let version = event["data"]["n"].as_u64();
        assert!(versions.insert((&event["source"], &event["subject"]), version).flatten() <= version, "{event}");
    }
    assert!(events.iter().filter(|event| op(event) == "read").count() <= 2 * (ROWS + CHUNK));
    for table in ["keyless", "named"] {
        let mut stored = app.db.rows(&format!("SELECT id, n, m FROM {table}")).await;
        stored.sort();
        assert!(consumer.rows(table, &["id", "n", "m"]) == stored, "{table}");
    }
}

#[tokio::test]
async fn a_snapshot_waits_only_for_its_tables_writers_and_says_so() {
    let mut app = Project::logged(ITEMS, "others { capture: log; emit-events: insert }").await.serve().await;
    app.db.run("CREATE TABLE apart (n integer); INSERT INTO others VALUES (1, 1)").await;
    app.logged_events().await;
    let (unrelated, writer) = (app.db.second_connection().await, app.db.second_connection().await);
    unrelated.run("BEGIN; INSERT INTO apart VALUES (1)").await;
    // The log leaves this row out, since it is written before its table is published.
    writer.run("BEGIN; INSERT INTO items VALUES (1, 1)").await;
    app.set_rules_without_outbox("items, others { capture: log; emit-events: insert; event-payload: keys }");
    assert!(app.reload().await);
    let process = format!("waits for the transaction of process {}", writer.rows("SELECT pg_backend_pid()").await[0]);
    eventually("the wait", async || app.succeed(&["status"]).contains(&process).then_some(())).await;

    app.succeed(&["log", "snapshot", "others"]);
    assert_eq!(app.receiver.await_accepted(1).await[0]["type"], "afterword.public.others.read");
    writer.run("COMMIT").await;
    assert_eq!(summaries(app.logged_events().await), ["read 1 {id:1}"]);
}

/// The commit is already in the stream, but is not yet visible to other sessions.
#[tokio::test]
async fn a_read_never_follows_a_newer_change_that_waits_for_a_standby() {
    let cluster = Cluster::with_synchronous_standbys("absent").await;
    let schema = format!("{ITEMS}; INSERT INTO items SELECT id, 0 FROM generate_series(1, {ROWS}) id");
    let project = Project::on(&cluster, &schema, LOG_ALL)
        .await
        .with_own_slot()
        .with("sinks.hook = { batch = 500, concurrency = 1 }");
    project.receiver.answer(|_| Answer::Hang);
    let project = project.migrated();
    let holder = project.db.second_connection().await;
    holder.run("BEGIN; LOCK TABLE __afterword_journal IN EXCLUSIVE MODE").await;
    let app = App::launch(project).await;
    let writer = app.db.second_connection().await;
    let update = format!("SET synchronous_commit = on; UPDATE items SET n = 1 WHERE id = {ROWS}");
    let read = async {
        app.db.await_count("pg_stat_activity WHERE wait_event = 'SyncRep'", 1).await;
        holder.run("COMMIT").await;
        app.receiver.accept_all();
        let events = app.logged_events().await;
        app.db.run("SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep'").await;
        events
    };
    let (_, mut events) = tokio::join!(writer.run(&update), read);
    events.retain(|event| event["data"]["id"] == ROWS);
    assert_eq!(summaries(events), ["update", "read"].map(|op| format!("{op} {ROWS} {{id:{ROWS},n:1}}")));
}

#[tokio::test]
async fn a_table_that_is_rewritten_under_a_snapshot_is_not_taken_for_empty() {
    let app = in_the_middle_of_a_snapshot().await;
    app.db.run("ALTER TABLE zones ALTER id TYPE bigint").await;
    resume(&app).await;
    let zones = app.logged_events().await.into_iter().filter(|event| event["source"] == "public.zones");
    // The new type also causes a resync, whenever it is noticed.
    let mut consumer = Consumer::default();
    consumer.apply(zones.collect());
    assert_eq!(consumer.rows("zones", &["id"]), ["1"]);
}
