//! The envelope, signature and payload of outbox events.

use cloudevents::AttributesReader;
use serde_json::{Value, json};
use standardwebhooks::Webhook;

use crate::support::{App, COUNTERS, EMIT_ALL, Engine, Project, SHOP, WEBHOOK_SECRET};

on_every_database!(
    outside_libraries_accept_the_signature_and_the_envelope,
    payload_modes_agree_on_every_write_path,
    types_and_fields_can_be_renamed,
    rows_of_other_programs_are_delivered,
    a_wide_table_emits_all_of_its_columns,
);

async fn outside_libraries_accept_the_signature_and_the_envelope(engine: Engine) {
    let app = App::start(engine, COUNTERS, EMIT_ALL).await;
    app.as_tenant("acme", "mutation { counters(insert: {n: 7}) }").await.data();
    app.await_delivery().await;
    app.write_one("counters(delete: {id: 1})").await;
    app.await_delivery().await;
    let requests = app.receiver.requests();
    for (request, id) in requests.iter().zip(["1", "2"]) {
        Webhook::new(WEBHOOK_SECRET).unwrap().verify(request.body.as_bytes(), &request.headers).unwrap();
        assert_eq!([request.header("webhook-id"), request.header("idempotency-key")], [id, id]);
        assert_eq!(request.header("content-type"), "application/cloudevents+json");
        let event: cloudevents::Event = serde_json::from_str(&request.body).unwrap();
        assert!((event.time().unwrap().timestamp() - jiff::Timestamp::now().as_second()).abs() < 600);
    }
    let mut event = requests[0].events[0].clone();
    assert!(event["time"].take().as_str().unwrap().ends_with('Z'));
    let expected = json!({"specversion": "1.0", "id": "1", "source": app.db.expand_schema("{schema}.counters"),
        "type": app.db.expand_schema("afterword.{schema}.counters.insert"), "subject": "1", "time": null,
        "datacontenttype": "application/json", "tenant": "acme", "sequence": "0000000000000001",
        "data": {"id": 1, "n": 7}});
    assert_eq!(event, expected);
    assert_eq!(requests[1].events[0].get("tenant"), None);
    assert_eq!(
        app.db.rows("SELECT op, tenant, attempts FROM __outbox ORDER BY id").await,
        ["insert|acme|0", "delete|null|0"]
    );
}

async fn payload_modes_agree_on_every_write_path(engine: Engine) {
    let modes = ["full", "changed", "keys"];
    let schema =
        modes.map(|mode| format!("CREATE TABLE in_{mode} (id {{key}}, a text, b text, c text DEFAULT 'c');")).concat();
    let rules = modes.map(|mode| format!("in_{mode} {{ event-payload: {mode} }}")).concat();
    let app = App::start(engine, &schema, &[EMIT_ALL, &rules].concat()).await;
    let (key, inserted, updated) = (
        json!({"id": 1}),
        json!({"id": 1, "a": "a", "b": "b", "c": "c"}),
        json!({"id": 1, "a": "a", "b": null, "c": "c"}),
    );
    let expected =
        [json!([inserted, updated, updated]), json!([inserted, {"id": 1, "b": null}, key]), json!([key, key, key])];
    let actions = [r#"insert: {id: 1, a: "a", b: "b"}"#, r#"update: {id: 1, a: "a", b: null}"#, "delete: {id: 1}"];
    for (mode, expected) in modes.iter().zip(expected) {
        for action in actions {
            app.write_one(&format!("in_{mode}({action})")).await;
        }
        assert_eq!(app.payloads().await, expected, "single writes, {mode}");
        app.write_one(&format!(
            "in_{mode}_batch(actions: [{}])",
            actions.map(|action| format!("{{{action}}}")).concat()
        ))
        .await;
        assert_eq!(app.payloads().await, expected, "a batch, {mode}");
    }
}

async fn types_and_fields_can_be_renamed(engine: Engine) {
    let rules =
        "orders { emit-events: insert, update; event-type: insert = OrderPlaced; event-fields: order_id = id, STATUS }";
    let app = Project::new(engine, SHOP, rules).await.with(r#"dispatch.type-prefix = "shop""#).serve().await;
    app.write_one(r#"orders(insert: {note: "private"})"#).await;
    app.mutate(r#"a: orders(update: {id: 1, status: "paid"}) b: orders(delete: {id: 1})"#).await.data();
    let seen: Value =
        app.events().await.iter().map(|event| json!([event["type"], event["subject"], event["data"]])).collect();
    let updated = app.db.expand_schema("shop.{schema}.orders.update");
    assert_eq!(
        seen,
        json!([["OrderPlaced", "1", {"order_id": 1, "status": "placed"}], [updated, "1", {"order_id": 1, "status": "paid"}]])
    );
}

async fn rows_of_other_programs_are_delivered(engine: Engine) {
    let app = App::start(engine, COUNTERS, "").await;
    app.receiver.refuse(503, |request| request.has_id("2"));
    let rows = r#"('{schema}.counters', 'update', '{"id": 5}'), ('legacy', 'ping', '{"id": 1}'), ('legacy', 'ping', '[2]'), ('other', 'ping', '3')"#;
    app.db.run(&format!("INSERT INTO __outbox (aggregate, op, payload) VALUES {rows}")).await;
    app.receiver.await_requests(3, |request| request.has_id("2")).await;
    assert_eq!(app.receiver.await_accepted(2).await.iter().filter(|event| event["subject"] == "5").count(), 1);
    assert!(
        !app.receiver.requests().iter().any(|request| request.has_id("3")),
        "rows without a key are ordered by aggregate"
    );
    app.receiver.accept_all();
    assert_eq!(app.changes().await, ["afterword.legacy.ping -", "afterword.legacy.ping -"]);
}

async fn a_wide_table_emits_all_of_its_columns(engine: Engine) {
    let columns: String = (0..300).map(|n| format!(", c{n} integer DEFAULT {n}")).collect();
    let app = App::start(engine, &format!("CREATE TABLE wide (id {{key}}{columns})"), EMIT_ALL).await;
    app.write_one("wide(insert: {})").await;
    let payload = &app.payloads().await[0];
    assert_eq!((payload.as_object().unwrap().len(), &payload["c299"]), (301, &json!(299)));
}
