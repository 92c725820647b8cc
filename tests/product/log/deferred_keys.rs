//! Tables in which two rows can share a key until their transaction ends.

use serde_json::Value;

use super::consumer::Consumer;
use super::leaks::{sent_to, sink};
use super::{LOG_ALL, logged, summaries};
use crate::support::{App, Engine, Project};

const DEFERRED: &str = "PRIMARY KEY DEFERRABLE INITIALLY DEFERRED";

/// Returns the rows that a consumer has after these events, as `id|org|n`.
fn copy(events: Vec<Value>) -> Vec<String> {
    let mut consumer = Consumer::default();
    consumer.apply(events);
    let mut rows = consumer.rows("t", &["id", "org", "n"]);
    rows.sort_by_key(|row| row.split('|').next().unwrap().parse::<i64>().unwrap());
    rows
}

async fn start(constraint: &str, rules: &str) -> App {
    let schema = format!(
        "CREATE TABLE t (id integer {constraint}, org text, n integer); INSERT INTO t VALUES (1, 'a', 1), (2, 'b', 2), (3, 'a', 3)"
    );
    let project = Project::logged(&schema, &format!("{LOG_ALL} t {{ tenant-filter: org; {rules} }}")).await;
    let of_a = sink(&project.receiver.url, "a", "tenant = 'a'");
    let app = project.with(&of_a).serve().await;
    app.logged_events().await;
    app
}

async fn assert_copied(app: &App) {
    app.logged_events().await;
    assert_eq!(copy(sent_to(app, "events")), app.db.rows("SELECT * FROM t ORDER BY id").await);
    assert_eq!(copy(sent_to(app, "a")), app.db.rows("SELECT * FROM t WHERE org = 'a' ORDER BY id").await);
}

#[tokio::test]
async fn a_shift_of_keys_loses_no_row() {
    for (constraint, rules) in [("PRIMARY KEY DEFERRABLE", ""), ("", "event-key: id")] {
        let app = start(constraint, rules).await;
        app.db.run("UPDATE t SET id = id + 1").await;
        assert_copied(&app).await;
        assert_eq!(copy(sent_to(&app, "events")), ["2|a|1", "3|b|2", "4|a|3"]);
    }
}

#[tokio::test]
async fn a_shift_of_an_event_key_in_the_binlog_loses_no_row() {
    let schema =
        "CREATE TABLE t (id integer, org text, n integer); INSERT INTO t VALUES (1, 'a', 1), (2, 'b', 2), (3, 'a', 3)";
    let app = logged(Engine::Mysql, schema, &format!("{LOG_ALL} t {{ event-key: id }}")).await.serve().await;
    app.logged_events().await;
    app.db.run("UPDATE t SET id = id + 1").await;
    app.logged_events().await;
    assert_eq!(copy(sent_to(&app, "events")), ["2|a|1", "3|b|2", "4|a|3"]);
}

#[tokio::test]
async fn a_row_that_passes_through_anothers_key_leaves_it_alone() {
    let app = start(DEFERRED, "").await;
    let script = "INSERT INTO t VALUES (2, 'a', 9); UPDATE t SET id = 4 WHERE n = 9; UPDATE t SET n = 10 WHERE id = 4";
    app.db.run(script).await;
    app.logged_events().await;
    assert_eq!(
        summaries(sent_to(&app, "events").split_off(3)),
        ["insert 4 {id:4,n:9,org:a}", "update 4 {id:4,n:10,org:a}"]
    );
    app.db.run("INSERT INTO t VALUES (5, 'a', 5); ALTER TABLE t ADD note text; DELETE FROM t WHERE id = 5; ALTER TABLE t DROP note").await;
    assert_copied(&app).await;
}

#[tokio::test]
async fn copies_equal_the_table_after_random_transactions_and_kills() {
    let (mut app, mut random) = (start(DEFERRED, "").await, fastrand::Rng::with_seed(1));
    for round in 0..120 {
        let statement = |_| {
            let (id, other, n, org) = (random.u8(..6), random.u8(..6), random.u8(..3), ["a", "b"][random.usize(..2)]);
            let one = format!("ctid = (SELECT {}(ctid) FROM t WHERE id = {id})", ["min", "max"][random.usize(..2)]);
            match random.u8(..7) {
                0 | 1 => format!("INSERT INTO t VALUES ({id}, '{org}', {n});"),
                2 => format!("UPDATE t SET id = (id + {other}) % 6;"),
                3 => format!("UPDATE t SET id = {other} WHERE {one};"),
                4 => format!("UPDATE t SET n = {n} WHERE {one};"),
                5 => format!("UPDATE t SET org = '{org}' WHERE {one};"),
                _ => format!("DELETE FROM t WHERE {one};"),
            }
        };
        let statements = String::from_iter((0..6).map(statement));
        let duplicates =
            format!("DELETE FROM t USING t u WHERE t.id = u.id AND t.ctid {} u.ctid", ["<", ">"][round % 2]);
        app.db.run(&format!("{statements} {duplicates}")).await;
        if round % 30 == 20 {
            app.restart().await;
        } else if round % 15 == 14 {
            assert_copied(&app).await;
        }
    }
}

#[tokio::test]
async fn a_shift_too_large_to_buffer_is_followed_by_a_resync() {
    let schema = "CREATE TABLE t (id integer PRIMARY KEY DEFERRABLE, org text, n integer, pad text);
        INSERT INTO t SELECT id, 'a', id, repeat('x', 1000000) FROM generate_series(1, 40) id";
    let app = Project::logged(schema, &format!("{LOG_ALL} *.t.pad {{ visibility: hidden }}")).await.serve().await;
    app.logged_events().await;
    app.db.run("UPDATE t SET id = id + 1").await;
    app.logged_events().await;
    assert!(app.log().contains("the table is read again"));
    assert_eq!(copy(sent_to(&app, "events")), app.db.rows("SELECT id, org, n FROM t ORDER BY id").await);
}
