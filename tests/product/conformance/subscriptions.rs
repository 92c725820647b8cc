//! Which events and fields each sink gets: subscriptions, filters and redaction.

use serde_json::json;

use super::delivery::{ids, second_sink};
use super::undo::{CLOSE_WINDOWS, DEFERRABLE, undo, write};
use crate::support::{App, EMIT_ALL, Engine, Project, Receiver, assert_contains};

on_every_database!(
    the_root_binds_every_sink_and_each_narrows_it,
    a_subscription_without_tables_delivers_nothing,
    redaction_follows_a_renamed_field_and_spares_the_key,
    what_cannot_be_redacted_is_not_sent,
    a_filter_that_fails_makes_a_dead_letter,
    a_compensation_goes_only_where_its_original_went,
    a_held_event_that_a_sink_does_not_want_holds_up_nothing_there,
);

const SCHEMA: &str = "
    CREATE TABLE orders (id {key}, tenant_id text, total integer, card text DEFAULT 'card number', note text, version integer);
    CREATE TABLE notes (id {key}, tenant_id text, note text); CREATE TABLE secrets (id {key}, tenant_id text)";

/// Serves with a second sink, and also returns that sink's receiver.
async fn serve(engine: Engine, rules: &str, settings: &str) -> (App, Receiver) {
    let (project, second) = (Project::new(engine, SCHEMA, &format!("{EMIT_ALL} {rules}")).await, Receiver::start());
    (project.with(&second_sink(&second)).with(settings).serve().await, second)
}

async fn the_root_binds_every_sink_and_each_narrows_it(engine: Engine) {
    let rules =
        ":root { subscription-tables: orders, {schema}.NOTES; subscription-tenant: acme; subscription-redact: card }";
    let narrower =
        "sinks.second = { tables = ['orders', 'secrets'], redact = ['{schema}.orders.note'], format = 'plain' }
        sinks.third = { type = 'file', path = 'third', tenant = 'globex' }";
    let (app, second) = serve(engine, rules, narrower).await;
    let writes = "mutation { orders(insert: {note: \"a\"}) notes(insert: {note: \"b\"}) secrets(insert: {}) }";
    app.as_tenant("acme", writes).await.data();
    app.as_tenant("globex", writes).await.data();
    app.query(writes).await.data();
    assert_eq!(
        app.payloads().await,
        json!([
            {"id": 1, "tenant_id": null, "total": null, "note": "a", "version": null},
            {"id": 1, "tenant_id": null, "note": "b"},
        ])
    );
    let [only] = &second.requests()[..] else { panic!("not one request") };
    assert!(only.body.contains("total") && !only.body.contains("card") && !only.body.contains("note"), "{}", only.body);
    assert_eq!((app.read("third"), app.db.count("__outbox WHERE dispatched_at IS NOT NULL").await), (String::new(), 9));
}

async fn a_subscription_without_tables_delivers_nothing(engine: Engine) {
    let (app, _second) = serve(engine, ":root { subscription-redact: card }", "").await;
    assert_contains(&app.run(&["check"]).stderr, &["warning: the subscription has no tables"]);
    app.write_one("orders(insert: {})").await;
    assert!(app.events().await.is_empty());
}

async fn redaction_follows_a_renamed_field_and_spares_the_key(engine: Engine) {
    let rules = "orders { event-fields: id, pan = card, total }";
    let (app, second) = serve(engine, rules, "sinks.hook.redact = ['ID', 'Card']").await;
    assert_contains(&app.run(&["check"]).stderr, &["warning: `ID` is in the key of"]);
    app.mutate("a: orders(insert: {total: 5}) b: orders(delete: {id: 1})").await.data();
    assert_eq!(app.payloads().await, json!([{"id": 1, "total": 5}, {"id": 1, "total": 5}]));
    assert_eq!(second.take_accepted()[0]["data"], json!({"id": 1, "pan": "card number", "total": 5}));
}

async fn what_cannot_be_redacted_is_not_sent(engine: Engine) {
    let (mut app, _second) = serve(engine, "", "sinks.hook.redact = ['{schema}.orders.card', 'note']").await;
    app.db
        .run(
            r#"INSERT INTO __outbox (aggregate, op, payload) VALUES ('{schema}.orders', 'insert', '[{"card": 1}]'),
               ('{schema}.Orders', 'insert', '{"card": 1}'), ('orders', 'insert', '{"card": 1}')"#,
        )
        .await;
    assert_eq!(app.payloads().await, json!([{}, {}]));
    assert_eq!(app.db.count("__afterword_deliveries WHERE error LIKE '%cannot be redacted'").await, 1);

    // The other table keeps the rule valid.
    app.db.run("ALTER TABLE notes RENAME COLUMN note TO remark").await;
    assert_contains(&app.process.await_log(".notes` is denied").await, &["`redact`", "the column that was `note`"]);
}

async fn a_filter_that_fails_makes_a_dead_letter(engine: Engine) {
    let filter = r#"sinks.hook = { filter = "table.endsWith('.orders') && op != 'delete' && data.total > 100", redact = 'total' }"#;
    let (mut app, second) = serve(engine, "", filter).await;
    app.mutate(
        "a: orders(insert: {total: 101}) b: orders(insert: {total: 100}) c: orders(insert: {})
         d: orders(delete: {id: 1}) notes(insert: {})",
    )
    .await
    .data();
    assert_eq!((ids(&app.events().await), second.take_accepted().len()), (vec![1], 5));
    let dead = app.json("events list --dead");
    assert_eq!((dead.as_array().unwrap().len(), &dead[0]["id"]), (1, &json!(3)));
    assert_contains(&dead.to_string(), &["the filter failed"]);

    app.configure("sinks.hook.filter = 'data.total == null'");
    assert!(app.reload().await);
    app.succeed(&["events", "replay", "--dead"]);
    assert_eq!((ids(&app.events().await), second.take_accepted().len()), (vec![3], 0));
}

async fn a_compensation_goes_only_where_its_original_went(engine: Engine) {
    let filters = r#"sinks.hook = { filter = "op == 'insert' && data.total > 100", redact = 'card' }
        sinks.second.filter = 'data.total <= 100'"#;
    let (app, second) = serve(engine, &format!("orders {{ {DEFERRABLE} }}"), filters).await;
    let set = write(&app, "a: orders(insert: {total: 500}) b: orders(insert: {total: 5})").await;
    app.await_delivery().await;
    assert_eq!(undo(&app, &set).await, [2, 0]);
    assert_eq!(app.changes().await, ["orders.insert 1", "orders.compensate 1"]);
    assert_eq!(Vec::from_iter(second.take_accepted().iter().map(|event| event["subject"].clone())), ["2", "2"]);
    assert!(app.receiver.requests().iter().all(|request| !request.body.contains("card number")));
}

async fn a_held_event_that_a_sink_does_not_want_holds_up_nothing_there(engine: Engine) {
    let rules = format!("orders {{ {DEFERRABLE}; hold-events: enabled }}");
    let (app, second) = serve(engine, &rules, "sinks.second.tables = 'notes'").await;
    write(&app, "orders(insert: {})").await;
    app.write_one("notes(insert: {})").await;
    assert_eq!(ids(&second.await_accepted(1).await), [2]);
    app.db.await_count("__outbox WHERE dispatched_at IS NOT NULL", 1).await;
    assert_eq!(ids(&app.receiver.take_accepted()), [2]);
    app.db.run(CLOSE_WINDOWS).await;
    assert_eq!((ids(&app.events().await), second.take_accepted().len()), (vec![1], 0));
}
