//! Where a relayed event's key, type and aggregate come from: a column, a member of a JSON column, or nowhere.

use rdkafka::Message;
use rdkafka::mocking::MockCluster;
use serde_json::{Value, json};

use super::numbers;
use crate::kafka::{PARTITIONS, records};
use crate::log::logged;
use crate::support::{App, Engine, Project, assert_contains};

on_every_database!(
    polling_finds_attributes_in_json_or_goes_without,
    a_renamed_default_column_stops_a_relay_until_the_rules_say_what_to_use,
);
on_every_log!(the_log_finds_attributes_in_json_or_goes_without);

const SCHEMA: &str = "CREATE TABLE bare (id {key}, payload text);
    CREATE TABLE nested (id {key}, aggregate_id text, headers text, payload text)";

fn rules(mode: &str) -> String {
    format!(
        r#"bare, nested {{ relay: {mode} }}
           nested {{ relay-key: payload.order.id; relay-type: headers."event.type" }}"#
    )
}

async fn assert_attributes(app: &App) {
    app.db.run("INSERT INTO bare (payload) VALUES ('1'), ('2'), ('3')").await;
    let events = app.receiver.await_accepted(3).await;
    assert_eq!(numbers(&events), [1, 2, 3]);
    assert_eq!(events[0].get("subject"), None);
    assert_eq!(events[0]["type"], app.db.expand_schema("afterword.{schema}.bare.insert"));

    let default_type = app.db.expand_schema("afterword.{schema}.nested.insert");
    for (headers, payload, expected) in [
        (r#"'{"event.type": "Pa\u0069d"}'"#, r#"'{"order": {"id": 7}}'"#, json!(["Paid", "7"])),
        (r#"'{"event.type": null}'"#, r#"'{"order": {"id": "a"}}'"#, json!([default_type, "a"])),
        ("'not JSON'", r#"'{"order": [1]}'"#, json!([default_type, null])),
        ("NULL", "NULL", json!([default_type, null])),
    ] {
        app.db
            .run(&format!("INSERT INTO nested (aggregate_id, headers, payload) VALUES ('k', {headers}, {payload})"))
            .await;
        let event = app.receiver.await_accepted(1).await.remove(0);
        assert_eq!(json!([event["type"], event["subject"]]), expected);
    }
}

async fn polling_finds_attributes_in_json_or_goes_without(engine: Engine) {
    let app = Project::new(engine, SCHEMA, &rules("poll")).await.serve().await;
    assert_attributes(&app).await;
    assert_contains(&app.log(), &["bare` has no column called `aggregate_id`", "`relay-key: none`"]);
}

async fn the_log_finds_attributes_in_json_or_goes_without(engine: Engine) {
    let app = logged(engine, SCHEMA, &rules("log")).await.serve().await;
    app.await_log_read().await;
    assert_attributes(&app).await;
}

async fn a_renamed_default_column_stops_a_relay_until_the_rules_say_what_to_use(engine: Engine) {
    let schema = "CREATE TABLE outbox (id {key}, aggregate_id text, type text, payload text)";
    let mut app = Project::new(engine, schema, "outbox { relay: poll }").await.serve().await;
    app.process.kill();
    app.db.rename_column("outbox", "aggregate_id", "account").await;
    app.db.run("INSERT INTO outbox (account, type, payload) VALUES ('k', 'T', '1')").await;
    let mut refused = app.spawn();
    assert_eq!(refused.exit_status().await, Some(1));
    assert_contains(&refused.log(), &["no longer has a column for `relay-key`"]);
    app.set_rules("outbox { relay: poll; relay-key: account }");
    app.restart().await;
    assert_eq!(app.receiver.await_accepted(1).await[0]["subject"], "k");
}

#[tokio::test]
async fn a_member_needs_a_column_that_can_hold_json_and_outlives_its_redaction() {
    let rules = "nested { relay: poll; relay-key: payload.email; relay-type: id.name }";
    let project =
        Project::new(Engine::Postgres, SCHEMA, rules).await.with("sinks.hook.redact = ['public.nested.email']");
    assert_contains(&project.fail(&["migrate"]), &["`id` of `public.nested` has no members", "stays in its events"]);
}

#[tokio::test]
async fn the_aggregate_or_else_the_type_names_the_kafka_topic() {
    let cluster = MockCluster::new(1).unwrap();
    let topics = ["outbox.event.order", "outbox.event.App_Paid", "outbox.event.a_b", "outbox.event.invoice", "all"];
    for topic in topics {
        cluster.create_topic(topic, PARTITIONS, 1).unwrap();
    }
    let schema = r#"CREATE TABLE outbox (id {key}, aggregate_type text, aggregate_id text, type text, payload text);
        INSERT INTO outbox VALUES (1, 'order', 'k', 'T', '1'), (2, NULL, 'k', 'App\Paid', '2'), (3, 'a b', 'k', 'T', '3'),
          (4, '', 'k', 'App\Paid', '4');
        CREATE TABLE named (id {key}, aggregate_type text, destination text, payload text);
        INSERT INTO named VALUES (1, 'order', 'invoice', '5')"#;
    let rules = "outbox, named { relay: poll } named { relay-aggregate: destination }";
    let brokers = cluster.bootstrap_servers();
    let sinks = format!(
        "sinks.routed = {{ type = 'kafka', brokers = '{brokers}' }}
         sinks.fixed = {{ type = 'kafka', brokers = '{brokers}', topic = 'all' }}"
    );
    let app = Project::new(Engine::Sqlite, schema, rules).await.with(&sinks).serve().await;
    for table in ["outbox", "named"] {
        app.db.await_count(&format!("{table} WHERE published_at IS NULL"), 0).await;
    }
    let expected: [&[u64]; 5] = [&[1], &[2, 4], &[3], &[5], &[1, 2, 3, 4, 5]];
    for (topic, expected) in topics.into_iter().zip(expected) {
        let records = records(&brokers, topic).await;
        let events = records.iter().map(|record| serde_json::from_slice::<Value>(record.payload().unwrap()).unwrap());
        let mut sent = numbers(&Vec::from_iter(events));
        sent.sort_unstable();
        assert_eq!(sent, expected, "{topic}");
    }
}

#[tokio::test]
async fn the_index_that_is_the_replica_identity_serves_as_the_key_of_a_polled_table() {
    let schema = "CREATE TABLE outbox (id uuid NOT NULL DEFAULT gen_random_uuid(), payload text, made integer);
        CREATE UNIQUE INDEX ids ON outbox (id); ALTER TABLE outbox REPLICA IDENTITY USING INDEX ids;
        INSERT INTO outbox (payload, made) VALUES ('2', 2), ('1', 1)";
    let app = App::start(Engine::Postgres, schema, "outbox { relay: poll; relay-order: made }").await;
    assert_eq!(numbers(&app.receiver.await_accepted(2).await), [1, 2]);
}
