//! The events that each kind of transaction produces.

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::json;

use super::items;
use crate::log::{ITEMS, LOG_ALL, after, op, resynced, summaries, summary};
use crate::support::{Process, Project, assert_contains, eventually};

#[tokio::test]
async fn each_change_is_an_event_with_its_position() {
    let app = items("").await;
    app.db
        .run(
            "BEGIN; INSERT INTO items VALUES (1, 1), (2, 2); UPDATE items SET n = 3 WHERE id = 1; COMMIT;
             UPDATE items SET id = 4 WHERE id = 2; REPLACE INTO items VALUES (1, 5); DELETE FROM items WHERE id = 4;
             BEGIN; INSERT INTO items VALUES (9, 9); ROLLBACK; /* all */ truncate `items`",
        )
        .await;
    let mut events = app.logged_events().await;
    assert_eq!(summary(&events.pop().unwrap()), "truncate - null");
    assert_eq!(HashSet::<&str>::from_iter(events.iter().map(|event| event["id"].as_str().unwrap())).len(), 7);
    assert_eq!(HashSet::<&str>::from_iter(events.iter().map(|event| event["txid"].as_str().unwrap())).len(), 4);
    assert!(events.iter().all(|event| event["lsn"].as_str().unwrap().starts_with("binlog.")));
    let expected = [
        "insert 1 {id:1,n:1}",
        "update 1 {id:1,n:3}",
        "update 1 {id:1,n:5}",
        "insert 2 {id:2,n:2}",
        "delete 2 {id:2,n:2}",
        "insert 4 {id:4,n:2}",
        "delete 4 {id:4,n:2}",
    ];
    assert_eq!(summaries(events), expected);
}

/// A write to a non-transactional table makes the server log changes that it then rolls back.
#[tokio::test]
async fn what_was_rolled_back_is_not_sent() {
    let app = items("CREATE TABLE loose (n integer) ENGINE = MyISAM; CREATE TABLE unread (n integer)").await;
    let script = "BEGIN; INSERT INTO items VALUES (1, 1); SAVEPOINT \"a b\"; INSERT INTO items VALUES (2, 2); INSERT INTO loose VALUES (1);
             ROLLBACK TO \"A B\"; INSERT INTO items VALUES (3, 3); COMMIT;
             BEGIN; SAVEPOINT s; INSERT INTO items VALUES (4, 4); INSERT INTO loose VALUES (1); ROLLBACK TO s; INSERT INTO items VALUES (5, 5); COMMIT;
             BEGIN; INSERT INTO items VALUES (6, 6); CREATE TEMPORARY TABLE passing (n integer); INSERT INTO loose VALUES (1); ROLLBACK";
    // With GTIDs, MySQL rejects a transaction that mixes transactional and non-transactional tables.
    let loose = if app.db.is_mariadb().await { "INTO loose" } else { "INTO unread" };
    app.db.run(&script.replace("INTO loose", loose)).await;
    assert_eq!(
        summaries(app.logged_events().await),
        ["insert 1 {id:1,n:1}", "insert 3 {id:3,n:3}", "insert 5 {id:5,n:5}"]
    );
}

#[tokio::test]
async fn an_xa_transaction_is_sent_at_its_commit_even_after_a_restart() {
    let (mut app, mut prepared) = (items("").await, Vec::new());
    for id in [1, 2] {
        let (connection, name) = (app.db.second_connection().await, format!("'{}', '{id}'", app.db.name()));
        connection
            .run(&format!("XA START {name}; INSERT INTO items VALUES ({id}, 0); XA END {name}; XA PREPARE {name}"))
            .await;
        prepared.push((connection, name));
    }
    assert_eq!(after(&app, "INSERT INTO others VALUES (3, 0)", 1).await, ["insert 3 {id:3,n:0}"]);
    app.process.stop("TERM");
    app.restart().await;
    for ((connection, name), outcome) in prepared.iter().zip(["ROLLBACK", "COMMIT"]) {
        connection.run(&format!("XA {outcome} {name}")).await;
    }
    app.db
        .run("XA START '{schema}'; INSERT INTO items VALUES (4, 0); XA END '{schema}'; XA COMMIT '{schema}' ONE PHASE")
        .await;
    assert_eq!(summaries(app.logged_events().await), ["insert 2 {id:2,n:0}", "insert 4 {id:4,n:0}"]);
}

#[tokio::test]
async fn an_xa_transaction_that_was_prepared_before_the_capture_began_is_sent() {
    let project = Project::binlogged(crate::log::ITEMS, "items { capture: log; emit-events: insert }").await;
    let (connection, name) = (project.db.second_connection().await, format!("'{}'", project.db.name()));
    connection
        .run(&format!("XA START {name}; INSERT INTO items VALUES (1, 0); XA END {name}; XA PREPARE {name}"))
        .await;
    project.db.run("FLUSH BINARY LOGS").await;
    let app = project.serve().await;
    assert_eq!(app.logged_events().await.len(), 0);
    connection.run(&format!("XA COMMIT {name}")).await;
    assert_eq!(summaries(app.logged_events().await), ["insert 1 {id:1,n:0}"]);
}

#[tokio::test]
async fn a_large_transaction_takes_little_memory() {
    let schema = "CREATE TABLE docs (id integer PRIMARY KEY, body text)";
    let project = Project::binlogged(schema, "docs { capture: log; emit-events: insert; event-payload: keys }").await;
    let app = project.with("sinks.hook.batch = 500").serve().await;
    app.await_log_read().await;
    let numbers = "WITH RECURSIVE n(id) AS (SELECT 1 UNION ALL SELECT id + 1 FROM n WHERE id < 15000)";
    app.db.run(&format!("INSERT INTO docs {numbers} SELECT id, repeat('x', 10000) FROM n")).await;
    assert_eq!(app.logged_events().await.len(), 15_000);
    app.process.assert_peak_memory_below(15_000 * 10_000);
}

#[tokio::test]
async fn a_value_that_a_session_left_out_is_not_shown_as_null() {
    let app = items("INSERT INTO items VALUES (1, 1)").await;
    app.logged_events().await;
    let script = "SET binlog_row_image = MINIMAL; UPDATE items SET n = 2; DELETE FROM items";
    assert_eq!(after(&app, script, 2).await, ["update 1 {id:1,n:2}", "delete 1 {id:1}"]);
}

#[tokio::test]
async fn a_change_that_was_logged_as_a_statement_stops_its_table() {
    let mut app = items("CREATE TABLE sums (n integer)").await;
    let script =
        "SET binlog_format = STATEMENT; INSERT INTO sums SELECT count(*) FROM others; INSERT INTO items VALUES (1, 1);
        SET binlog_format = ROW; INSERT INTO items VALUES (2, 2); INSERT INTO others VALUES (3, 3)";
    assert_eq!(after(&app, script, 1).await, ["insert 3 {id:3,n:3}"]);
    app.await_unready("has stopped").await;
    assert_contains(&app.log(), &[".items` has stopped", "logged as a statement"]);
    for tables in ["others", "items, others"] {
        app.set_rules_without_outbox(&LOG_ALL.replace('*', tables));
        assert!(app.reload().await);
        app.await_log_read().await;
    }
    assert_eq!(summaries(app.logged_events().await), resynced(&["read 1 {id:1,n:1}", "read 2 {id:2,n:2}"], false));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn snapshots_fit_the_stream_while_writers_go_on() {
    let project =
        Project::binlogged(&format!("{ITEMS}; INSERT INTO items VALUES (0, 0), (1, 0), (2, 0)"), LOG_ALL).await;
    let app = project.with("sinks.hook.batch = 1000").serve().await;
    app.await_log_read().await;
    let is_over = AtomicBool::new(false);
    let write = async |id: usize| {
        let connection = app.db.second_connection().await;
        while !is_over.load(Ordering::Relaxed) {
            connection.run(&format!("UPDATE items SET n = n + 1 WHERE id = {id}; DO sleep(0.002)")).await;
        }
    };
    let read = async {
        for round in 2..6 {
            app.succeed(&["log", "snapshot", "items"]);
            let reads =
                || app.receiver.requests().iter().flat_map(|it| &it.events).filter(|it| op(it) == "read").count();
            eventually("the snapshot", async || (reads() >= 3 * round).then_some(())).await;
        }
        is_over.store(true, Ordering::Relaxed);
    };
    tokio::join!(write(0), write(1), write(2), read);
    let mut counts = [0; 3];
    for event in app.logged_events().await.into_iter().filter(|event| event["subject"].is_string()) {
        let count = &mut counts[event["data"]["id"].as_u64().unwrap() as usize];
        *count += u64::from(op(&event) == "update");
        assert_eq!(event["data"]["n"], *count, "{event}");
    }
    assert_eq!(app.db.rows("SELECT n FROM items ORDER BY id").await, counts.map(|count| count.to_string()));
}

#[tokio::test]
async fn an_outbox_is_relayed_from_the_binlog() {
    let schema = r#"CREATE TABLE outbox (id {key}, aggregate_id text, type text, payload json);
        INSERT INTO outbox VALUES (1, 'k', 'Made', '{"n": 1}')"#;
    let app = Project::binlogged(schema, "outbox { relay: log }").await.serve().await;
    app.db
        .run(
            r#"BEGIN; INSERT INTO outbox VALUES (2, 'k', 'Paid', '{"n": 2}'); DELETE FROM outbox WHERE id = 2; COMMIT"#,
        )
        .await;
    let events =
        app.logged_events().await.into_iter().map(|it| json!([it["id"], it["type"], it["subject"], it["data"]]));
    assert_eq!(Vec::from_iter(events), [json!(["1", "Made", "k", {"n": 1}]), json!(["2", "Paid", "k", {"n": 2}])]);
}

#[tokio::test]
async fn tail_shows_changes_without_a_reader() {
    let project = Project::binlogged(ITEMS, LOG_ALL).await.migrated();
    let mut tail = Process::spawn(&mut project.command(&["tail"]), project.path("tail.log"));
    tail.await_log("Waiting for new events").await;
    project.db.run("INSERT INTO items VALUES (7, 7)").await;
    eventually("the event", async || tail.output().contains(".items").then_some(())).await;
}
