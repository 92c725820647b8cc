//! Backfills of rows whose changes are held, or are undone later.

use serde_json::json;

use super::*;

on_outbox_and_log!(a_backfill_waits_for_held_changes_and_never_shows_one_that_is_rejected);
on_every_database!(
    an_undo_reaches_a_sink_that_got_the_change_only_from_a_backfill,
    a_row_that_a_forced_rejection_leaves_is_sent
);

const SCHEMA: &str = "CREATE TABLE items (id integer PRIMARY KEY, n integer, m integer, version integer);
    INSERT INTO items VALUES (1, 0, 0, 1), (2, 0, 0, 1), (3, 0, 0, 1), (4, 0, 0, 1), (5, 0, 0, 1)";
const UNDOABLE: &str = "deferrable: enabled; undo-window: 1h; concurrency-token: version; history: enabled";

fn changes(app: &App, command: &str) -> String {
    app.succeed(&Vec::from_iter(["changes"].into_iter().chain(command.split(' ')).chain(["--role", "operator"])))
}

/// Makes a change with SQL or through the API, and returns the id of its change set.
async fn change(app: &App, is_logged: bool, sql: &str, mutation: &str) -> String {
    let operator = json!({ "sub": "olga", "roles": ["operator"] });
    let newest = async || app.console(&operator, "sets.list", json!({})).await.ok_json()["sets"][0]["id"].clone();
    let earlier = newest().await;
    if is_logged {
        app.db.run(sql).await;
    } else {
        app.mutate(&format!("items({mutation})")).await.data();
    }
    let id = eventually("the change set", async || Some(newest().await).filter(|id| *id != earlier)).await;
    id.as_str().unwrap().to_owned()
}

async fn a_backfill_waits_for_held_changes_and_never_shows_one_that_is_rejected(engine: Engine, is_logged: bool) {
    let rules = format!("items {{ {EMIT}; {UNDOABLE}; hold-events: until-approved; approver-role: operator }}");
    let (project, copy) = project(engine, is_logged, SCHEMA, &rules).await;
    // In the outbox, this sink does not queue a key's events behind a held update.
    let app = project.with("sinks.copy.filter = \"op != 'update' || data.id == 4\"").serve().await;
    let mut rejected = Vec::new();
    for (sql, mutation) in [
        ("UPDATE items SET n = 666 WHERE id = 1", "update: {id: 1, n: 666, version: 1}"),
        ("INSERT INTO items VALUES (666, 0, 0, 1)", "insert: {id: 666, n: 0}"),
        ("DELETE FROM items WHERE id = 2", "delete: {id: 2, version: 1}"),
    ] {
        rejected.push(change(&app, is_logged, sql, mutation).await);
    }
    let approved =
        change(&app, is_logged, "UPDATE items SET n = 7 WHERE id = 4", "update: {id: 4, n: 7, version: 1}").await;

    let mut consumer = Consumer::default();
    let known = json!({ "id": 2, "n": 0 }).as_object().unwrap().clone();
    consumer.tables.entry("items".into()).or_default().insert("2".into(), known);
    let mut command = start_backfill(&app, &["copy"]);
    await_waiting(&app, "held changes").await;
    consumer.apply(copy.await_accepted(3).await);
    assert_eq!(consumer.rows("items", &["id", "n"]), ["2|0", "3|0", "5|0"]);

    // A later hold does not delay the end.
    change(&app, is_logged, "UPDATE items SET n = 666 WHERE id = 3", "update: {id: 3, n: 666, version: 1}").await;
    changes(&app, &format!("approve {approved}"));
    for set in rejected {
        command.assert_running();
        changes(&app, &format!("reject {set}"));
    }
    finish(command).await.unwrap();
    for event in copy.take_accepted() {
        consumer.apply(vec![event]);
        assert!(consumer.tables["items"].contains_key("2"), "the held delete was shown");
    }
    assert_eq!(consumer.rows("items", &["id", "n"]), ["1|0", "2|0", "3|0", "4|7", "5|0"]);
    assert_eq!(copy.count(|request| request.body.contains("resync-end")), 1);
    let shows_held = |event: &Value| event["subject"] == "666" || event["data"]["n"] == 666;
    assert_eq!(copy.count(|request| request.events.iter().any(shows_held)), 0);
    assert_eq!(app.receiver.count(|request| request.events.iter().any(is_of_backfill)), 0);
}

async fn a_row_that_a_forced_rejection_leaves_is_sent(engine: Engine) {
    let rules = format!("items {{ {EMIT}; {UNDOABLE}; hold-events: until-approved; approver-role: operator }}");
    let (project, copy) = project(engine, false, SCHEMA, &rules).await;
    let app = project.serve().await;
    let set = crate::conformance::undo::write(&app, "items(update: {id: 1, n: 1, version: 1})").await;
    app.db.run("UPDATE items SET n = 2, version = 9 WHERE id = 1").await;
    let command = start_backfill(&app, &["copy"]);
    app.db.await_count("__outbox WHERE state = 'pending_hold'", 2).await;
    let reject = format!("mutation {{ rejectDeferredChangeSet(changeSetId: {set}, force: true) {{ conflictRows }} }}");
    let token = App::sign(&json!({ "sub": "olga", "roles": ["operator"] }));
    assert_eq!(app.with_token(&token, &reject).await.data()["rejectDeferredChangeSet"]["conflictRows"], 1);
    finish(command).await.unwrap();
    let mut consumer = Consumer::default();
    consumer.apply(copy.take_accepted());
    assert_eq!(consumer.rows("items", &["id", "n"]), ["1|2", "2|0", "3|0", "4|0", "5|0"]);
}

async fn an_undo_reaches_a_sink_that_got_the_change_only_from_a_backfill(engine: Engine) {
    let mut app = App::start(engine, SCHEMA, &format!("items {{ {EMIT}; {UNDOABLE} }}")).await;
    let fields = "a: items(update: {id: 1, n: 9, version: 1}) b: items(delete: {id: 2, version: 1}) \
        c: items(insert: {id: 9, n: 9})";
    let set = crate::conformance::undo::write(&app, fields).await;
    app.await_delivery().await;
    let copy = Receiver::start();
    app.configure(&format!("sinks.copy = {{ type = 'webhook', url = '{}' }}", copy.url));
    assert!(app.reload().await);
    crate::conformance::captures::await_sink(&app, "copy", |sink| sink["instances"] == 1).await;
    backfill(&app, &["copy"]).await.unwrap();
    let mut consumer = Consumer::default();
    consumer.apply(copy.take_accepted());
    assert_eq!(consumer.rows("items", &["id", "n"]), ["1|9", "3|0", "4|0", "5|0", "9|9"]);

    assert_eq!(crate::conformance::undo::undo(&app, &set).await, [3, 0]);
    app.await_delivery().await;
    consumer.apply(copy.take_accepted());
    assert_eq!(consumer.rows("items", &["id", "n"]), ["1|0", "2|0", "3|0", "4|0", "5|0"]);

    // A later change is only compensated.
    let set = crate::conformance::undo::write(&app, "items(update: {id: 3, n: 9, version: 1})").await;
    app.await_delivery().await;
    crate::conformance::undo::undo(&app, &set).await;
    app.await_delivery().await;
    assert_eq!(Vec::from_iter(copy.take_accepted().iter().map(op)), ["update", "compensate"]);
}
