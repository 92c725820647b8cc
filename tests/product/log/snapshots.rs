//! Reading the rows that exist.

use super::{ITEMS, LOG_ALL, op, summaries};
use crate::support::{Answer, App, Project, assert_contains, eventually};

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
    assert_eq!(summaries(app.logged_events().await), ["read 1 {id:1,n:3}"]);
    assert_contains(&app.fail(&["log", "snapshot", "itmes"]), &["did you mean `public.items`?"]);
}

/// `items` joins the rules with more rows than the buffer has room for, and `zones` after it. The sink hangs.
async fn in_the_middle_of_a_snapshot() -> App {
    let schema = format!(
        "{ITEMS}; INSERT INTO items SELECT id, 0 FROM generate_series(1, {ROWS}) id; ANALYZE items;
         CREATE TABLE zones (id integer PRIMARY KEY); INSERT INTO zones VALUES (1)"
    );
    let project = Project::logged(&schema, "others { capture: log; emit-events: insert }").await;
    let mut app = project.with("sinks.hook = { batch = 500, concurrency = 1 }").serve().await;
    app.receiver.answer(|_| Answer::Hang);
    app.set_rules_without_outbox(LOG_ALL);
    assert!(app.reload().await);
    app.receiver.await_requests(1, |_| true).await;
    app
}

#[tokio::test]
async fn a_table_that_joins_is_read_while_the_others_stream_and_its_writers_go_on() {
    let app = in_the_middle_of_a_snapshot().await;
    app.db.run(&format!("UPDATE items SET n = 1 WHERE id = {ROWS}; INSERT INTO others VALUES (1, 1)")).await;
    let reading = eventually("progress", async || {
        Some(app.json("status")["log"]["snapshot"].take()).filter(|it| it["rows"].is_u64())
    })
    .await;
    assert_eq!((&reading["table"], &reading["estimated_rows"]), (&"public.items".into(), &ROWS.into()));
    app.receiver.accept_all();
    let events = app.logged_events().await;
    assert_eq!(events.iter().filter(|event| op(event) == "read").count(), ROWS + 1);
    let last_place = |of: &str| events.iter().rposition(|event| op(event) == of).unwrap();
    assert!(last_place("insert") < last_place("read"));
    let last = events.into_iter().filter(|event| event["data"]["id"] == ROWS).collect();
    assert_eq!(summaries(last), [format!("read {ROWS} {{id:{ROWS},n:0}}"), format!("update {ROWS} {{id:{ROWS},n:1}}")]);
}

#[tokio::test]
async fn a_snapshot_that_is_killed_starts_again_and_misses_no_change() {
    let mut app = in_the_middle_of_a_snapshot().await;
    app.process.kill();
    app.db.run("DELETE FROM items WHERE id = 1; UPDATE items SET n = 1 WHERE id = 2").await;
    app.receiver.accept_all();
    app.restart().await;
    let events = app.logged_events().await;
    let of_key = |id: usize| {
        summaries(
            events.iter().filter(|it| it["source"] == "public.items" && it["data"]["id"] == id).cloned().collect(),
        )
    };
    assert_eq!(of_key(1).last().unwrap(), "delete 1 {id:1,n:0}");
    assert!(of_key(2).ends_with(&["update 2 {id:2,n:1}".into(), "read 2 {id:2,n:1}".into()]), "{:?}", of_key(2));
    assert_eq!(of_key(ROWS).len(), 1);
}

#[tokio::test]
async fn a_table_that_is_rewritten_under_a_snapshot_is_not_taken_for_empty() {
    let app = in_the_middle_of_a_snapshot().await;
    app.db.run("ALTER TABLE zones ALTER id TYPE bigint").await;
    app.receiver.accept_all();
    let zones = app.logged_events().await.into_iter().filter(|event| event["source"] == "public.zones");
    assert_eq!(summaries(zones.collect()), ["read 1 {id:1}"]);
}
