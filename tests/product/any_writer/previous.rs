//! Old values in filters and payloads.

use super::*;
use crate::support::{EMIT_ALL, Receiver, assert_contains};

on_every_log!(the_log_has_old_values, a_row_takes_no_old_values_to_another_tenant, a_correction_changes_no_field);
on_every_database!(the_outbox_has_old_values);

async fn check_old_values(project: Project) {
    let [diffs, shipped] = [Receiver::start(), Receiver::start()];
    let filter = "op == 'update' && old.status != 'shipped' && data.status == 'shipped' && 'status' in changed";
    let sinks = format!(
        r#"sinks.diffs = {{ type = "webhook", url = "{}", previous = true, redact = "note" }}
        sinks.shipped = {{ type = "webhook", url = "{}", filter = "{filter}" }}"#,
        diffs.url, shipped.url
    );
    let app = project.with(&sinks).serve().await;
    for write in [
        r#"insert: {id: 7, status: "placed", note: "é"}"#,
        r#"update: {id: 7, status: "shipped", note: "b"}"#,
        r#"update: {id: 7, note: "c"}"#,
        "delete: {id: 7}",
    ] {
        app.write_one(&format!("orders({write})")).await;
    }
    let data = |events: Vec<Value>| Value::from_iter(events.into_iter().map(|mut event| event["data"].take()));
    let mut got = data(diffs.await_accepted(4).await);
    for change in got.as_array_mut().unwrap() {
        change["changed"].as_array_mut().unwrap().sort_by_key(Value::to_string);
    }
    let [placed, sent] = ["placed", "shipped"].map(|status| json!({ "id": 7, "status": status }));
    let expected = json!([
        { "before": null, "after": placed, "changed": ["id", "status"] },
        { "before": placed, "after": sent, "changed": ["status"] },
        { "before": sent, "after": sent, "changed": [] },
        { "before": sent, "after": null, "changed": ["id", "status"] },
    ]);
    assert_eq!(got, expected);
    let plain = json!({ "id": 7, "status": "shipped", "note": "b" });
    assert_eq!(data(app.receiver.await_accepted(4).await)[1], plain);
    let is_idle =
        |status: Value| status["sinks"].as_array().unwrap().iter().all(|it| it["backlog"] == 0 && it["dead"] == 0);
    eventually("all sinks", async || is_idle(app.json("status")).then_some(())).await;
    assert_eq!(data(shipped.await_accepted(1).await), json!([plain]));
}

const SCHEMA: &str = "CREATE TABLE orders (id integer PRIMARY KEY, status text, note text, pin integer DEFAULT 1234)";
const RULES: &str = "orders { event-previous: enabled } {schema}.orders.pin { visibility: hidden }";

async fn the_log_has_old_values(engine: Engine) {
    check_old_values(project(engine, SCHEMA, &format!("{} {RULES}", crate::log::LOG_ALL)).await).await;
}

async fn the_outbox_has_old_values(engine: Engine) {
    check_old_values(Project::new(engine, SCHEMA, &format!("{EMIT_ALL} {RULES}")).await).await;
}

async fn a_row_takes_no_old_values_to_another_tenant(engine: Engine) {
    let rules = format!("{} orders {{ event-previous: enabled; tenant-filter: note }}", crate::log::LOG_ALL);
    let app =
        project(engine, ORDERS, &rules).await.with("sinks.hook = { tenant = 'z', previous = true }").serve().await;
    app.db.run("UPDATE orders SET note = 'z', status = 'moved' WHERE id = 1").await;
    let events = app.logged_events().await;
    assert_eq!((events.len(), &events[0]["data"]["before"]), (1, &Value::Null));
}

async fn a_correction_changes_no_field(engine: Engine) {
    let rules = format!("{UNDOABLE} orders {{ event-previous: enabled }}");
    let sink = r#"sinks.hook = { previous = true, filter = "op == 'update' && old.note != 'x'" }"#;
    let app = project(engine, ORDERS, &rules).await.with(sink).serve().await;
    let id = commit(&app, "UPDATE orders SET status = 'lost' WHERE id = 1").await;
    commit(&app, "UPDATE orders SET note = 'later' WHERE id = 1").await;
    undo(&app, &id).await;
    let events = app.receiver.await_accepted(4).await;
    let row = json!({ "id": 1, "status": "placed", "note": "later" });
    assert_eq!(events[3]["data"], json!({ "before": row, "after": row, "changed": [] }));
}

#[tokio::test]
async fn using_old_values_without_the_rule_is_an_error() {
    let schema = format!("{ORDERS}; CREATE TABLE others (id integer PRIMARY KEY)");
    let rules = format!("{EMIT_ALL} orders {{ event-previous: enabled }}");
    for (sink, is_valid) in [
        ("previous = true", false),
        ("filter = \"'status' in changed\"", false),
        ("previous = true, tables = 'orders'", true),
        ("filter = \"table != 'main.orders' || old == null\"", true),
    ] {
        let project = Project::new(Engine::Sqlite, &schema, &rules).await.with(&format!("sinks.hook = {{ {sink} }}"));
        let outcome = project.run(&["migrate"]);
        assert_eq!(outcome.status == Some(0), is_valid, "{sink}: {}", outcome.stderr);
        if !is_valid {
            assert_contains(&outcome.stderr, &["not kept for `main.others`", "event-previous"]);
        }
    }
}
