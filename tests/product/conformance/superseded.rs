//! A replayed dead letter never puts an older state over a newer one.

use serde_json::{Value, json};

use super::delivery::{counters, ids, second_sink};
use super::operating::replay;
use crate::support::Engine::Sqlite;
use crate::support::{Answer, COUNTERS, EMIT_ALL, Engine, Project, Receiver, Request, assert_contains};

on_every_database!(
    a_superseded_dead_letter_is_sent_only_on_request,
    the_columns_that_no_later_event_covered_are_still_sent,
    a_replay_waits_for_later_events_whose_answer_was_lost,
);
on!(a_later_event_from_the_log_supersedes_though_it_is_never_stored, postgres Postgres, mysql Mysql);

const PAIRS: &str = "CREATE TABLE pairs (id integer PRIMARY KEY, a integer, b integer)";
const DIE_AT_ONCE: &str = "dispatch.max-attempts = 1";

async fn a_superseded_dead_letter_is_sent_only_on_request(engine: Engine) {
    let second = Receiver::start();
    let mut app =
        counters(engine, &format!("{DIE_AT_ONCE}\ndispatch.retention = '0s'\n{}", second_sink(&second))).await;
    app.receiver.refuse(400, |_| true);
    second.refuse(400, |request| request.has_id("1"));
    app.db.add_events(3, "n", 0).await;
    app.await_dead(4).await;
    app.receiver.accept_all();
    second.refuse(400, |request| request.has_subject("1"));
    // Restart, so that the dispatcher that gets the later events has not seen the earlier ones die.
    app.restart().await;
    app.db.add_events(1, "1", 0).await;
    app.db
        .run(r#"INSERT INTO __outbox (aggregate, op, payload) VALUES ('{schema}.counters', 'delete', '{"id": 2}')"#)
        .await;
    assert_eq!(ids(&app.events().await), [4, 5]);
    app.db.await_count("__outbox WHERE id = 5", 0).await;

    let operator = json!({"sub": "olga", "roles": ["operator"]});
    let target = json!({"capture": "__outbox", "sink": "hook", "rows": [1, 2]});
    assert_eq!(app.console(&operator, "delivery.replay", target).await.ok_json()["applied"], 0);
    second.accept_all();
    second.take_accepted();
    assert_contains(&replay(&app, "--dead"), &["replayed 3 events\n", "2 superseded", "--superseded"]);
    assert_eq!((ids(&app.events().await), ids(&second.take_accepted())), (vec![3], vec![1, 4]));

    // A dead letter that is force-replayed and dies again is still superseded.
    app.receiver.refuse(400, |request| request.has_id("2"));
    assert_eq!(replay(&app, "--dead --superseded"), "replayed 2 events\n");
    assert_eq!(ids(&app.events().await), [1]);
    assert_contains(
        &app.fail(&["events", "replay", "--id", "2", "--sink", "hook"]),
        &["nothing was replayed: 1 superseded"],
    );
}

async fn the_columns_that_no_later_event_covered_are_still_sent(engine: Engine) {
    let rules = format!("{EMIT_ALL} pairs {{ event-payload: changed }}");
    let app = Project::new(engine, PAIRS, &rules).await.with(DIE_AT_ONCE).serve().await;
    app.receiver.refuse(400, |request| request.events[0]["data"]["a"] == 1);
    for (id, later) in [(1, &["a: 2"][..]), (2, &["a: 2", "b: 2"])] {
        app.write_one(&format!("pairs(insert: {{id: {id}}})")).await;
        for change in ["a: 1, b: 1"].iter().chain(later) {
            app.write_one(&format!("pairs(update: {{id: {id}, {change}}})")).await;
        }
    }
    assert_eq!(app.events().await.len(), 5);
    assert_contains(&replay(&app, "--dead"), &["replayed 1 event\n", "1 superseded"]);
    assert_eq!(app.payloads().await, json!([{"id": 1, "b": 1}]));
}

async fn a_replay_waits_for_later_events_whose_answer_was_lost(engine: Engine) {
    let rules = format!("{EMIT_ALL} pairs {{ event-payload: changed }}");
    let app = Project::new(engine, PAIRS, &rules).await.with(DIE_AT_ONCE).serve().await;
    app.receiver.refuse(400, |_| true);
    app.mutate("a: pairs(insert: {id: 1, a: 1, b: 1}) b: pairs(insert: {id: 2, a: 1, b: 1})").await.data();
    app.await_dead(2).await;
    let is_replay = |request: &Request| request.has_id("1") || request.has_id("2");
    app.receiver.refuse(504, move |request| !is_replay(request));
    for change in ["delete: {id: 1}", "update: {id: 2, a: 2}", "update: {id: 2, a: 3}"] {
        app.write_one(&format!("pairs({change})")).await;
    }
    app.db.await_count("__afterword_deliveries WHERE state = 'waiting' AND failures > 0", 2).await;
    assert_eq!(replay(&app, "--dead"), "replayed 2 events\n");
    let retries = app.receiver.count(|request| request.has_id("3"));
    app.receiver.await_requests(retries + 1, |request| request.has_id("3")).await;
    app.receiver.accept_all();
    app.await_delivery().await;
    let events = app.receiver.take_accepted();
    let of_row = |id| json!(Vec::from_iter(events.iter().map(|it| &it["data"]).filter(|it| it["id"] == id)));
    assert_eq!(of_row(2), json!([{"id": 2, "a": 2}, {"id": 2, "a": 3}, {"id": 2, "b": 1}]));
    assert_eq!((events.len(), app.receiver.count(|request| request.has_id("1"))), (4, 1));
    assert_contains(&app.succeed(&["events", "list", "--dead"]), &["superseded"]);
}

#[tokio::test]
async fn a_replay_is_not_sent_behind_a_later_event_that_was_in_flight() {
    let app = counters(Sqlite, DIE_AT_ONCE).await;
    app.receiver.answer(|request| if request.has_id("1") { Answer::Status(400) } else { Answer::Hang });
    app.db.add_events(1, "1", 0).await;
    app.await_dead(1).await;
    app.db.add_events(1, "1", 0).await;
    app.receiver.await_requests(1, |request| request.has_id("2")).await;
    assert_eq!(replay(&app, "--dead"), "replayed 1 event\n");
    app.receiver.accept_all();
    assert_eq!(ids(&app.events().await), [2]);
    assert_contains(&app.succeed(&["events", "list", "--dead"]), &["superseded"]);
}

#[tokio::test]
async fn only_what_the_sink_has_accepted_supersedes_and_only_dead_letters() {
    let app = counters(Sqlite, &format!("{DIE_AT_ONCE}\nsinks.hook.filter = 'data.n == 1'")).await;
    app.receiver.refuse(400, |request| request.has_id("1"));
    app.db.add_events(2, "1", 0).await;
    app.db.add_events(1, "2", 0).await;
    app.db.add_events(1, "2", 0).await;
    assert_eq!(ids(&app.events().await), [3, 4]);
    app.receiver.accept_all();
    assert_eq!(replay(&app, "--id 1,3"), "replayed 2 events\n");
    assert_eq!(ids(&app.events().await), [1, 3]);
}

#[tokio::test]
async fn a_dead_letter_from_format_1_is_checked_against_the_outbox() {
    let app = counters(Sqlite, DIE_AT_ONCE).await;
    app.receiver.refuse(400, |request| !request.has_id("3"));
    app.db.add_events(3, "n % 2", 0).await;
    assert_eq!(ids(&app.events().await), [3]);
    app.db.run("UPDATE __afterword_deliveries SET uncovered = NULL, tracked = false").await;
    app.receiver.accept_all();
    assert_contains(&replay(&app, "--dead"), &["replayed 1 event\n", "1 superseded"]);
    assert_eq!(ids(&app.events().await), [2]);
}

async fn a_later_event_from_the_log_supersedes_though_it_is_never_stored(engine: Engine) {
    let schema = format!("{PAIRS}; {}; {}", PAIRS.replace("pairs", "emptied"), PAIRS.replace("pairs", "refilled"));
    let rules = "* { capture: log; emit-events: insert, update, delete; event-payload: changed }";
    let project = if engine == Engine::Mysql {
        Project::binlogged(&schema, rules).await
    } else {
        Project::logged(&schema, rules).await
    };
    let app = project.with(DIE_AT_ONCE).serve().await;
    app.await_log_read().await;
    let is_doomed =
        |event: &Value| event["data"]["a"] == 1 || event["type"].as_str().unwrap().ends_with("refilled.truncate");
    app.receiver.refuse(400, move |request| is_doomed(&request.events[0]));
    app.db.run("INSERT INTO pairs VALUES (1, 1, 1), (2, 1, 1), (3, 1, 1); INSERT INTO emptied VALUES (1, 1, 1)").await;
    app.db.run("TRUNCATE refilled").await;
    app.await_dead(5).await;
    app.db.run("UPDATE pairs SET a = 2 WHERE id = 1; DELETE FROM pairs WHERE id = 2").await;
    app.db.run("TRUNCATE emptied; INSERT INTO refilled VALUES (1, 2, 2)").await;
    app.receiver.await_accepted(4).await;
    app.db.await_count("__afterword_deliveries WHERE uncovered IS NOT NULL", 4).await;

    app.receiver.accept_all();
    assert_contains(&replay(&app, "--dead"), &["replayed 2 events\n", "3 superseded"]);
    let mut payloads = Vec::from_iter(app.receiver.await_accepted(2).await.iter().map(|event| event["data"].clone()));
    payloads.sort_by_key(|payload| payload["id"].as_i64());
    assert_eq!(payloads, [json!({"id": 1, "b": 1}), json!({"id": 3, "a": 1, "b": 1})]);
    app.db.await_count("__afterword_deliveries", 3).await;
}

#[tokio::test]
async fn a_replayed_truncate_is_not_sent_behind_a_later_row_that_was_in_flight() {
    let rules = "* { capture: log; emit-events: insert, update, delete }";
    let app = Project::logged(&format!("{PAIRS}; {COUNTERS}"), rules).await.with(DIE_AT_ONCE).serve().await;
    app.await_log_read().await;
    let is_of = |request: &Request, kind: &str| request.events[0]["type"].as_str().unwrap().ends_with(kind);
    app.receiver.refuse(400, |_| true);
    app.db.run("TRUNCATE pairs; INSERT INTO counters VALUES (1, 1)").await;
    app.await_dead(2).await;
    app.receiver.answer(move |request| if is_of(request, "pairs.insert") { Answer::Hang } else { Answer::Status(200) });
    app.db.run("INSERT INTO pairs VALUES (1, 1, 1)").await;
    app.receiver.await_requests(1, |request| is_of(request, "pairs.insert")).await;
    assert_eq!(replay(&app, "--dead"), "replayed 2 events\n");
    // The other table's replay shows that both replayed events have been loaded.
    app.receiver.await_requests(2, |request| is_of(request, "counters.insert")).await;
    app.receiver.accept_all();
    app.db.await_count("__afterword_deliveries WHERE state <> 'dead'", 0).await;
    assert_eq!(app.receiver.count(|request| is_of(request, "truncate")), 1);
    assert_contains(&app.succeed(&["events", "list", "--dead"]), &["truncate", "superseded"]);
}
