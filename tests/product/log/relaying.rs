//! Relaying an application's own outbox table from the log (`relay: log`).

use serde_json::json;

use crate::conformance::delivery::first_deliveries;
use crate::conformance::relays::{assert_counted, numbers};
use crate::support::{Nats, Project, assert_contains};

const OUTBOX: &str =
    "CREATE TABLE outbox (id uuid PRIMARY KEY DEFAULT gen_random_uuid(), aggregate_id text DEFAULT 'k',
    type text DEFAULT 'Counted', payload jsonb, published_at timestamptz, traceparent text);
    INSERT INTO outbox (payload, published_at) VALUES ('0', now()), ('1', NULL)";

fn add(number: u64) -> String {
    format!("INSERT INTO outbox (payload) VALUES ('{number}');")
}

#[tokio::test]
async fn inserts_are_relayed_in_commit_order_even_if_they_are_deleted_at_once() {
    let project = Project::logged(OUTBOX, "outbox { relay: log }").await.migrated();
    project.db.run(&format!("{} DELETE FROM outbox WHERE payload = '2'", add(2))).await;
    let app = project.serve().await;
    let slow = app.db.second_connection().await;
    slow.run(&format!("BEGIN; {}", add(4))).await;
    app.db.run(&add(3)).await;
    slow.run("UPDATE outbox SET type = 'Changed'; COMMIT").await;
    let events = first_deliveries(app.logged_events().await);
    assert_eq!(numbers(&events), [1, 2, 3, 4]);
    assert_eq!([&events[3]["type"], &events[3]["subject"], &events[3]["source"]], ["Counted", "k", "public.outbox"]);
    assert_eq!([events[3]["id"].as_str().unwrap()], *app.db.rows("SELECT id FROM outbox WHERE payload = '4'").await);
    assert_eq!(app.db.count("outbox WHERE published_at IS NULL").await, 3);
    app.db.run("TRUNCATE outbox").await;
    assert_eq!(app.logged_events().await.len(), 0);
}

#[tokio::test]
async fn starting_now_is_starting_at_migrate() {
    let schema = format!("{OUTBOX}; CREATE TABLE items (id integer PRIMARY KEY)");
    let project = Project::logged(&schema, &format!("{} outbox {{ relay: log; relay-start: now }}", super::LOG_ALL))
        .await
        .migrated();
    project.db.run(&add(2)).await;
    assert_eq!(numbers(&project.serve().await.logged_events().await), [2]);
}

#[tokio::test]
async fn a_stream_that_the_sink_made_gains_the_relayed_types() {
    let nats = Nats::create("").await;
    let project = Project::logged(OUTBOX, "outbox { relay: log; relay-headers: traceparent }").await;
    let app = project.with(&nats.sink("stream = 'events'")).serve().await;
    app.db.run("INSERT INTO outbox (type, payload, traceparent) VALUES ('Traced', '{}', '00-ab-01')").await;
    app.logged_events().await;
    let messages = nats.messages("events").await;
    assert_eq!(Vec::from_iter(messages.iter().map(|message| message.subject.as_str())), ["Counted", "Traced"]);
    assert_eq!(messages[1].headers.get("traceparent").unwrap().as_str(), "00-ab-01");
    assert_eq!(nats.events("events").await[1]["data"], json!({}));
}

#[tokio::test]
async fn existing_rows_that_tie_go_as_they_were_inserted() {
    let schema = "CREATE TABLE outbox (id uuid PRIMARY KEY DEFAULT gen_random_uuid(), aggregate_id text, type text,
          payload jsonb, made integer);
        INSERT INTO outbox (aggregate_id, payload, made) SELECT n % 20, to_jsonb(n), n % 20 FROM generate_series(1, 60) n";
    let app = Project::logged(schema, "outbox { relay: log; relay-order: made }").await.serve().await;
    assert_counted(app.logged_events().await, 60);
}

#[tokio::test]
async fn a_column_that_the_log_does_not_carry_is_refused() {
    let schema = format!(
        "{OUTBOX}; ALTER TABLE outbox ADD org text GENERATED ALWAYS AS (payload ->> 'org') STORED; CREATE PUBLICATION afterword"
    );
    let project = Project::logged(&schema, "outbox { relay: log; relay-tenant: org }").await;
    assert_contains(&project.fail(&["migrate"]), &["does not carry the generated `org`"]);
}
