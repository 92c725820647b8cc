//! Undos, approvals and rejections with an `Idempotency-Key`.

use super::*;
use crate::conformance::undo::{REVIEWED, UNDO_RESULT};

on_every_database!(each_decision_of_a_request_commits_once);
on_every_log!(a_set_from_the_log_is_opened_and_undone_once);

async fn each_decision_of_a_request_commits_once(engine: Engine) {
    let app = App::start(engine, SCHEMA, &format!("{EMIT_ALL} notes {{ {DEFERRABLE}; {REVIEWED} }}")).await;
    for _ in 1..=5 {
        app.write_one("notes(insert: {})").await;
    }
    let reviewer = user("rev", &["finance"]);
    let decide = async |key, fields: &str| twice_as(&app, &reviewer, key, fields).await;
    let reject = |id: usize, more: &str| format!("rejectDeferredChangeSet(changeSetId: {id} {more}) {UNDO_RESULT}");
    let undone = json!({"undoneRows": 1, "conflictRows": 0, "alreadyUndone": false});

    assert_eq!(decide("a", &format!("r: {}", reject(1, "dryRun: true"))).await.data()["r"], undone);
    assert_eq!((app.db.count(ANSWERS).await, app.db.count("notes").await), (0, 5));
    assert_eq!(decide("a", &format!("r: {}", reject(1, ""))).await.data()["r"], undone);
    send_as(&app, &reviewer, "a", &reject(2, "")).await.error("CONFLICT");

    let approve = |id: usize| format!("a{id}: approveDeferredChangeSet(changeSetId: {id})");
    let several =
        format!("dry: {} {} {} __typename r: {}", reject(2, "dryRun: true"), approve(2), approve(6), reject(3, ""));
    let first = decide("several", &several).await;
    assert_eq!(
        first.json["data"],
        json!({"dry": undone, "a2": true, "a6": null, "__typename": "Mutation", "r": undone})
    );
    assert_eq!(first.json["errors"][0]["path"], json!(["a6"]));
    assert_eq!(app.db.count(ANSWERS).await, 3);

    // A repeat goes on after the last decision that committed.
    let cut_short = [approve(4), approve(6)].join(" ");
    assert_eq!(decide("cut short", &cut_short).await.json["data"], json!({"a4": true, "a6": null}));
    app.write_one("notes(insert: {})").await;
    assert_eq!(decide("cut short", &cut_short).await.data(), json!({"a4": true, "a6": true}));

    app.write_one(r#"notes(update: {id: 5, version: 1, body: "later"})"#).await;
    let conflicting = decide("conflict", "rejectDeferredChangeSet(changeSetId: 5) { conflicts { current } }").await;
    assert_contains(&conflicting.text, &["later"]);
    let shown = app.db.rows(&format!("SELECT shown_rows FROM {ANSWERS} WHERE answer LIKE '%later%'")).await;
    assert_eq!(shown, [app.db.expand_schema(r#"{"{schema}.notes":null}"#)]);
}

async fn a_set_from_the_log_is_opened_and_undone_once(engine: Engine) {
    let rules = "counters { capture: log; emit-events: insert, delete; deferrable: enabled; undo-window: 1h }";
    let app = crate::log::logged(engine, COUNTERS, rules).await.with("log.snapshot = 'never'").serve().await;
    let set = twice(&app, "write", "counters(insert: {}) changeSetId").await.data()["changeSetId"].take();
    assert_eq!(app.db.count("counters").await, 1);
    let undone = twice(&app, "undo", &format!("undo(changeSetId: {set}) {UNDO_RESULT}")).await.data();
    assert_eq!(undone["undo"], json!({"undoneRows": 1, "conflictRows": 0, "alreadyUndone": false}));
    assert_eq!(app.db.count("counters").await, 0);
}
