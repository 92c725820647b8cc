//! What a backfill from the outbox leaves out, and the keys that it can follow.

use super::*;

on_every_database!(a_backfill_obeys_the_guards_and_the_subscription, every_row_is_read_once_whatever_its_key);

async fn a_backfill_obeys_the_guards_and_the_subscription(engine: Engine) {
    let schema = "CREATE TABLE orders (id integer PRIMARY KEY, tenant_id varchar(20) NOT NULL, secret text, note text,
            deleted_at timestamp);
        CREATE TABLE parts (id integer PRIMARY KEY, order_id integer NOT NULL, FOREIGN KEY (order_id) REFERENCES orders (id));
        INSERT INTO orders VALUES (1, 'acme', 's', 'n', NULL), (2, 'other', 's', 'n', NULL),
            (3, 'acme', 's', 'n', '2026-01-01 00:00:00');
        INSERT INTO parts VALUES (10, 1), (20, 2)";
    let rules = format!(
        "* {{ {EMIT} }} orders {{ tenant-filter: tenant_id; soft-delete: deleted_at }} {{schema}}.orders.secret {{ visibility: hidden }}"
    );
    let (project, copy) = project(engine, false, schema, &rules).await;
    let app = project.with("sinks.copy = { tenant = 'acme', redact = ['note'] }").serve().await;
    assert_eq!(backfill(&app, &["copy"]).await.unwrap().lines().count(), 2);
    let mut events = copy.take_accepted();
    assert!(events.iter().all(|event| event["tenant"] == "acme"));
    events.sort_by_key(|event| event["source"].to_string());
    let expected = [
        ("resync-begin", Value::Null),
        ("read", serde_json::json!({ "id": 1, "tenant_id": "acme", "deleted_at": null })),
        ("resync-end", Value::Null),
        ("resync-begin", Value::Null),
        ("read", serde_json::json!({ "id": 10, "order_id": 1 })),
        ("resync-end", Value::Null),
    ];
    assert_eq!(Vec::from_iter(events.iter().map(|event| (op(event), event["data"].clone()))), expected);
}

async fn every_row_is_read_once_whatever_its_key(engine: Engine) {
    const ROWS: usize = 1500;
    let kind = engine.pick("text", "kind", "enum('z', 'm', 'a')", "varchar(1)");
    let schema = format!(
        "{} CREATE TABLE items (kind {kind} NOT NULL, at timestamp NOT NULL, PRIMARY KEY (kind, at))",
        engine.pick("", "CREATE TYPE kind AS ENUM ('z', 'm', 'a');", "", "")
    );
    let (project, copy) = project(engine, false, &schema, &format!("items {{ {EMIT} }}")).await;
    // SQLite keeps each spelling of a time, and sorts them as text.
    let values = |n: usize| {
        let separator = if n.is_multiple_of(2) { 'T' } else { ' ' };
        format!("'{}', '2026-01-01{separator}00:{:02}:{:02}'", ["z", "m", "a"][n * 2 / 900 % 3], n / 60, n % 60)
    };
    fill(&project, "items", 1..=ROWS, values).await;
    let app = project.serve().await;
    backfill(&app, &["copy"]).await.unwrap();
    let mut consumer = Consumer::default();
    assert_eq!(consumer.apply(copy.take_accepted()).len(), ROWS + 2);
    assert_eq!(consumer.tables["items"].len(), ROWS);
}
