//! Relaying an application's own outbox table by polling it (`relay: poll`).

mod blocking;
mod columns;
mod libraries;
mod markers;
mod order;
mod sent_rows;

use std::collections::{HashMap, HashSet};

use serde_json::{Value, json};
use standardwebhooks::Webhook;

use super::delivery::{first_deliveries, second_sink};
use crate::support::{
    Answer, Engine, Instance, Project, Receiver, Request, WEBHOOK_SECRET, assert_contains, eventually,
};

on_every_database!(
    a_row_is_relayed_as_it_is_and_marked_dispatched,
    every_column_can_be_named_and_bytes_pass_through,
    random_ids_keep_their_order_among_instances_that_die,
    rows_go_in_the_order_of_a_named_column,
    ids_that_the_application_chooses_are_found_wherever_they_fall,
    starting_now_skips_only_the_rows_that_exist,
    a_dead_row_stays_until_it_is_replayed,
    a_table_that_cannot_serve_is_refused,
    a_row_is_deleted_only_once_every_sink_has_it,
    an_integer_id_settles_ties,
    a_new_row_is_not_taken_for_a_dead_or_skipped_one_that_had_its_number,
    a_row_that_replaces_a_partly_delivered_one_reaches_every_sink,
    a_renamed_table_keeps_its_pending_rows,
    redaction_reaches_the_fields_of_a_payload,
);

const COLUMNS: &str = "aggregate_id text, type text, payload text";

pub fn uuid(engine: Engine) -> &'static str {
    engine.pick(
        "text PRIMARY KEY DEFAULT (lower(hex(randomblob(16))))",
        "uuid PRIMARY KEY DEFAULT gen_random_uuid()",
        "char(32) PRIMARY KEY DEFAULT (hex(floor(rand() * 1e18)))",
        "uniqueidentifier PRIMARY KEY DEFAULT newid()",
    )
}

/// Adds rows whose payloads count through `numbers`, in ten keys.
async fn add(project: &Project, numbers: std::ops::RangeInclusive<usize>) {
    let rows = Vec::from_iter(numbers.map(|n| format!("('k{}', 'Counted', '{n}')", n % 10))).join(", ");
    project.db.run(&format!("INSERT INTO outbox (aggregate_id, type, payload) VALUES {rows}")).await;
}

pub fn numbers(events: &[Value]) -> Vec<u64> {
    events.iter().map(|event| event["data"].as_u64().unwrap()).collect()
}

/// Asserts that, without duplicates, the payloads are 1 to `count` and increase for each key.
#[track_caller]
pub fn assert_counted(events: Vec<Value>, count: u64) {
    let (events, mut last) = (first_deliveries(events), HashMap::new());
    for (event, number) in events.iter().zip(numbers(&events)) {
        let before = last.insert(event["subject"].to_string(), number);
        assert!(before < Some(number), "{number} came after {before:?}");
    }
    assert_eq!(HashSet::<u64>::from_iter(numbers(&events)), HashSet::from_iter(1..=count));
}

async fn a_row_is_relayed_as_it_is_and_marked_dispatched(engine: Engine) {
    let schema = format!("CREATE TABLE outbox (id {{key}}, {COLUMNS}); CREATE TABLE orders (id {{key}})");
    let project = Project::new(engine, &schema, "* { emit-events: insert } outbox { relay: poll }").await;
    assert_contains(&project.fail(&["check"]), &["the column `published_at`", "afterword migrate"]);
    let app = project.serve().await;
    assert_eq!(app.succeed(&["migrate"]), "nothing to add\n");
    app.db
        .run(r#"INSERT INTO outbox (aggregate_id, type, payload) VALUES ('7', 'OrderPaid', '{"total": 1.50}')"#)
        .await;
    let source = app.db.expand_schema("{schema}.outbox");
    let events = app.receiver.await_accepted(1).await;
    let expected = json!({"specversion": "1.0", "id": "1", "source": source, "type": "OrderPaid", "subject": "7",
        "datacontenttype": "application/json", "sequence": events[0]["sequence"], "data": {"total": 1.5}});
    assert_eq!(events, [expected]);
    app.db.await_count("outbox WHERE published_at IS NOT NULL", 1).await;

    app.write_one("orders(insert: {})").await;
    assert_eq!(app.events().await.len(), 1);
    let requests = app.receiver.requests();
    assert_contains(&requests[0].body, &[r#""data":{"total": 1.50}"#]);
    let message_id = requests[0].header("idempotency-key");
    assert!(message_id.starts_with(&format!("{source}:1:")));
    assert_eq!(requests[0].header("webhook-id"), message_id.replace('.', "%2E"));
    Webhook::new(WEBHOOK_SECRET).unwrap().verify(requests[0].body.as_bytes(), &requests[0].headers).unwrap();
    assert_eq!(requests[1].header("webhook-id"), "1");
    app.query("{ outbox { data { id } } }").await.error("BAD_INPUT");
    assert_contains(&app.fail(&["events", "replay", "--id", "1"]), &["more than one capture"]);
    assert_eq!(app.succeed(&["events", "replay", "--id", "1", "--table", "outbox"]), "replayed 1 event\n");
    assert_eq!(app.receiver.await_accepted(1).await, events);
    assert_eq!(app.receiver.requests()[2].header("webhook-id"), requests[0].header("webhook-id"));
}

async fn every_column_can_be_named_and_bytes_pass_through(engine: Engine) {
    let (bytes, literal) = (engine.bytes(), |hex| engine.bytes_literal(hex));
    let schema = format!(
        "CREATE TABLE messages (code text PRIMARY KEY, account integer, kind text, body {bytes}, org text,
           traceparent text, correlation_id text, sent boolean NOT NULL DEFAULT false)"
    );
    let rules = "messages { relay: poll; relay-id: code; relay-key: account; relay-type: kind; relay-payload: body
        relay-tenant: org; relay-headers: traceparent, correlation_id; relay-done: sent }";
    let app = Project::new(engine, &schema, rules).await.serve().await;
    let insert = format!(
        "INSERT INTO messages (code, account, kind, body, org, traceparent, correlation_id)
         VALUES ('é\n1', 5, 'Opened', {}, 'acme', '00-ab-01', 'a\nb'), ('2', 5, NULL, {}, NULL, NULL, NULL), ('3', 5, 'Nothing', NULL, NULL, NULL, NULL)",
        literal("00ff"),
        literal("7b7d"),
    );
    app.db.run(&insert).await;
    let events = app.receiver.await_accepted(3).await;
    let expected = json!({"specversion": "1.0", "id": "é%0A1", "source": app.db.expand_schema("{schema}.messages"), "type": "Opened",
        "subject": "5", "tenant": "acme", "datacontenttype": "application/octet-stream", "data_base64": "AP8=",
        "traceparent": "00-ab-01", "correlationid": "a%0Ab", "sequence": events[0]["sequence"]});
    assert_eq!(events[0], expected);
    assert_eq!([&events[1]["data"], &events[2]["data"]], [&json!({}), &Value::Null]);
    assert_eq!(events[1]["type"], app.db.expand_schema("afterword.{schema}.messages.insert"));
    let first = &app.receiver.requests()[0];
    assert_eq!([first.header("traceparent"), first.header("correlation_id")], ["00-ab-01", ""]);
    app.db.await_count("messages WHERE sent", 3).await;
}

async fn random_ids_keep_their_order_among_instances_that_die(engine: Engine) {
    let schema = format!("CREATE TABLE outbox (id {}, {COLUMNS})", uuid(engine));
    let project = Project::new(engine, &schema, "outbox { relay: poll }").await.with("dispatch.lease = '1s'");
    let project = project.migrated();
    add(&project, 1..=100).await;
    let mut instances = Vec::new();
    for name in ["a", "b", "c"] {
        instances.push(Instance::start(&project, name).await);
    }
    project.await_instances(3).await;
    for round in 1..10 {
        add(&project, 100 * round + 1..=100 * round + 100).await;
        project.receiver.await_requests(100 * round + 30, |_| true).await;
        if round % 4 == 0 {
            instances.pop();
        }
    }
    project.db.await_count("outbox WHERE published_at IS NULL", 0).await;
    assert_counted(project.receiver.take_accepted(), 1000);
}

async fn rows_go_in_the_order_of_a_named_column(engine: Engine) {
    let schema = format!("CREATE TABLE outbox (id {}, {COLUMNS}, made timestamp)", uuid(engine));
    let project = Project::new(engine, &schema, "outbox { relay: poll; relay-order: made }").await.migrated();
    let rows = |rows| format!("INSERT INTO outbox (aggregate_id, payload, made) VALUES {rows}");
    project.db.run(&rows("('k', '2', '2024-01-02'), ('k', '3', '2024-01-02'), ('k', '1', '2024-01-01')")).await;
    let app = project.serve().await;
    assert_eq!(numbers(&app.receiver.await_accepted(3).await), [1, 2, 3]);
    app.db.run(&rows("('k', '5', '2024-01-03'), ('k', '4', '2023-01-01')")).await;
    assert_eq!(numbers(&app.receiver.await_accepted(2).await), [4, 5]);
}

async fn ids_that_the_application_chooses_are_found_wherever_they_fall(engine: Engine) {
    let schema = format!("CREATE TABLE outbox (id bigint NOT NULL PRIMARY KEY, {COLUMNS})");
    let app = Project::new(engine, &schema, "outbox { relay: poll; relay-done: delete }").await.serve().await;
    for ids in [[50, 60], [10, 70], [60, 80]] {
        let rows = ids.map(|id| format!("({id}, 'k', 'T', '{id}')")).join(", ");
        app.db.run(&format!("INSERT INTO outbox (id, aggregate_id, type, payload) VALUES {rows}")).await;
        assert_eq!(numbers(&app.receiver.await_accepted(2).await), ids);
        app.db.await_count("outbox", 0).await;
    }
}

async fn starting_now_skips_only_the_rows_that_exist(engine: Engine) {
    for (id, done) in [("{key}", "published_at"), ("{key}", "delete"), (uuid(engine), "delete")] {
        let schema = format!("CREATE TABLE outbox (id {id}, {COLUMNS}, published_at timestamp)");
        let project =
            Project::new(engine, &schema, &format!("outbox {{ relay: poll; relay-start: now; relay-done: {done} }}"))
                .await;
        add(&project, 1..=2).await;
        let project = project.migrated();
        add(&project, 3..=3).await;
        let app = project.serve().await;
        app.db.await_count("outbox WHERE payload = '3' AND published_at IS NULL", 0).await;
        assert_eq!(numbers(&app.receiver.take_accepted()), [3]);
        assert_eq!(app.db.count("outbox WHERE payload < '3'").await, 2);
    }
}

async fn a_dead_row_stays_until_it_is_replayed(engine: Engine) {
    let schema = format!("CREATE TABLE outbox (id {}, {COLUMNS})", uuid(engine));
    let mut app =
        Project::new(engine, &schema, "outbox { relay: poll }").await.with("sinks.hook.max-attempts = 2").serve().await;
    app.receiver.refuse(500, |request| request.events[0]["data"] == 1);
    add(&app, 1..=11).await;
    app.db.await_count("outbox WHERE published_at IS NULL", 1).await;
    app.restart().await;
    app.receiver.accept_all();
    add(&app, 21..=21).await;
    app.db.await_count("outbox WHERE published_at IS NULL", 1).await;
    assert!(!numbers(&app.receiver.take_accepted()).contains(&1));
    assert_eq!([&app.json("status")["sinks"][0]["dead"], &app.json("status")["sinks"][0]["backlog"]], [1, 0]);

    let (dead, id) =
        (app.json("events show --dead"), app.db.rows("SELECT id FROM outbox WHERE payload = '1'").await.remove(0));
    assert_eq!([&dead[0]["id"], &dead[0]["payload"], &dead[0]["attempts"]], [&json!(id), &json!(1), &json!(2)]);
    app.succeed(&["events", "replay", "--id", &id]);
    assert_eq!(numbers(&app.receiver.await_accepted(1).await), [1]);
    app.db.await_count("outbox WHERE published_at IS NULL", 0).await;
    assert_eq!(app.db.count("__afterword_deliveries").await, 0);
}

async fn a_row_is_deleted_only_once_every_sink_has_it(engine: Engine) {
    let (schema, second) = (format!("CREATE TABLE outbox (id {}, {COLUMNS})", uuid(engine)), Receiver::start());
    second.answer(|_| Answer::Status(503));
    let app = Project::new(engine, &schema, "outbox { relay: poll; relay-done: delete }")
        .await
        .with(&second_sink(&second))
        .serve()
        .await;
    add(&app, 1..=30).await;
    assert_counted(app.receiver.await_accepted(30).await, 30);
    let backlogs = || {
        Vec::from_iter(app.json("status")["sinks"].as_array().unwrap().iter().map(|it| it["backlog"].as_u64().unwrap()))
    };
    eventually("the record", async || backlogs().contains(&0).then_some(())).await;
    assert_eq!((app.db.count("outbox").await, backlogs().iter().sum::<u64>()), (30, 30));
    second.accept_all();
    assert_counted(second.await_accepted(30).await, 30);
    app.db.await_count("outbox", 0).await;
}

async fn a_table_that_cannot_serve_is_refused(engine: Engine) {
    let schema = "CREATE TABLE outbox (id {key}, type text, sent timestamp DEFAULT CURRENT_TIMESTAMP)";
    let project = Project::new(engine, schema, "outbox { relay: poll; relay-done: sent; relay-headers: type }").await;
    let words =
        ["no column called `payload`", "`relay-payload`", "cannot be passed on as a header", "cannot mark a row"];
    assert_contains(&project.fail(&["migrate"]), &words);
}

async fn an_integer_id_settles_ties(engine: Engine) {
    let schema = format!(
        "CREATE TABLE outbox (id bigint PRIMARY KEY, {COLUMNS}, made integer);
         INSERT INTO outbox VALUES (3, 'k', 'T', '3', 0), (1, 'k', 'T', '1', 0), (2, 'k', 'T', '2', 0)"
    );
    let app = Project::new(engine, &schema, "outbox { relay: poll; relay-order: made }").await.serve().await;
    assert_eq!(numbers(&app.receiver.await_accepted(3).await), [1, 2, 3]);
}

async fn a_new_row_is_not_taken_for_a_dead_or_skipped_one_that_had_its_number(engine: Engine) {
    let schema = format!("CREATE TABLE outbox (id integer PRIMARY KEY, code text, {COLUMNS})");
    let row = |n| format!("DELETE FROM outbox; INSERT INTO outbox (id, code, payload) VALUES (1, 'e{n}', '{n}')");
    for rule in ["relay-id: code; relay-order: id", "relay-start: now; relay-done: delete"] {
        let rules = format!("outbox {{ relay: poll; {rule} }}");
        let project = Project::new(engine, &format!("{schema}; {}", row(1)), &rules).await;
        project.receiver.refuse(500, |request| request.events[0]["data"] == 1);
        let app = project.with("sinks.hook.max-attempts = 1").serve().await;
        app.db.await_count("__afterword_deliveries WHERE state = 'dead'", rule.contains("code").into()).await;
        app.db.run(&format!("BEGIN; {}; COMMIT", row(2))).await;
        assert_eq!(numbers(&app.receiver.await_accepted(1).await), [2]);
    }
}

async fn a_row_that_replaces_a_partly_delivered_one_reaches_every_sink(engine: Engine) {
    let schema = format!("CREATE TABLE outbox (id bigint NOT NULL PRIMARY KEY, {COLUMNS})");
    let other = Receiver::start();
    let project = Project::new(engine, &schema, "outbox { relay: poll }").await;
    let app = project.with(&second_sink(&other)).serve().await;
    let replace = |n| format!("BEGIN; DELETE FROM outbox; INSERT INTO outbox (id, payload) VALUES (1, '{n}'); COMMIT");
    app.receiver.answer(|_| Answer::Hang);
    app.db.run(&replace(1)).await;
    app.receiver.await_requests(1, |_| true).await;
    app.db.await_count("__afterword_deliveries WHERE finished IS NOT NULL", 1).await;
    app.db.run(&replace(2)).await;
    assert_eq!(numbers(&other.await_accepted(2).await), [1, 2]);
    app.receiver.accept_all();
    assert_eq!(numbers(&app.receiver.await_accepted(2).await), [1, 2]);
    app.db.await_count("outbox WHERE published_at IS NULL", 0).await;
    app.db.await_count("__afterword_deliveries", 0).await;
}

async fn a_renamed_table_keeps_its_pending_rows(engine: Engine) {
    let rules = "outbox*, events* { relay: poll; relay-start: now }";
    let project = Project::new(engine, &format!("CREATE TABLE outbox (id {{key}}, {COLUMNS})"), rules).await.migrated();
    add(&project, 1..=1).await;
    project.db.run("ALTER TABLE outbox RENAME TO events").await;
    assert_eq!(numbers(&project.serve().await.receiver.await_accepted(1).await), [1]);
}

async fn redaction_reaches_the_fields_of_a_payload(engine: Engine) {
    let schema = format!(
        r#"CREATE TABLE outbox (id {{key}}, {COLUMNS}); INSERT INTO outbox (payload) VALUES ('{{"id": 7, "n": 1}}')"#
    );
    let redact = "sinks.hook.redact = ['{schema}.outbox.id', 'payload']";
    let app = Project::new(engine, &schema, "outbox { relay: poll }").await.with(redact).serve().await;
    assert_eq!(app.receiver.await_accepted(1).await[0]["data"], json!({"n": 1}));
    assert_contains(&app.run(&["check"]).stderr, &["`payload` of", "stays in its events"]);
}

#[tokio::test]
async fn marking_rows_gives_way_to_the_application() {
    let schema = format!("CREATE TABLE outbox (id {{key}}, {COLUMNS})");
    let project = Project::new(Engine::Postgres, &schema, "outbox { relay: poll }").await.migrated();
    add(&project, 1..=2).await;
    let application = project.db.second_connection().await;
    application.run("BEGIN; DELETE FROM outbox WHERE id = 2").await;
    let mut app = project.with("sinks.hook.batch = 2").serve().await;
    app.process.await_log("lock timeout").await;
    application.run("DELETE FROM outbox WHERE id = 1; ROLLBACK").await;
    app.db.await_count("outbox WHERE published_at IS NULL", 0).await;
}

#[tokio::test]
async fn rows_that_sqlite_gives_one_id_have_rising_sequences_and_their_own_message_ids() {
    let schema = format!("CREATE TABLE outbox (id integer PRIMARY KEY, {COLUMNS})");
    let project = Project::new(Engine::Sqlite, &schema, "outbox { relay: poll; relay-done: delete }").await;
    project.receiver.refuse(400, |request| request.events[0]["data"] == 11);
    add(&project, 1..=1).await;
    let app = project.with("sinks.hook.max-attempts = 1").serve().await;
    app.db.await_count("outbox", 0).await;
    // The dead row stays, and those after it share the next id.
    for (number, left) in [(1, 0), (1, 0), (11, 1), (1, 1), (1, 1)] {
        add(&app, number..=number).await;
        app.db.await_count("__afterword_deliveries WHERE state = 'dead'", left).await;
        app.db.await_count("outbox", left).await;
    }
    app.receiver.accept_all();
    app.succeed(&["events", "replay", "--dead"]);
    app.db.await_count("outbox", 0).await;
    let names = |it: &Request| (it.events[0]["sequence"].to_string(), it.header("webhook-id").to_owned());
    let mut sent = Vec::from_iter(app.receiver.requests().iter().map(names));
    assert_eq!(sent.pop().unwrap(), sent[3]);
    assert!(sent.is_sorted_by(|one, other| one.0 < other.0), "{sent:?}");
    assert_eq!(HashSet::<&String>::from_iter(sent.iter().map(|(_, id)| id)).len(), 6);
}

#[tokio::test]
async fn a_sqlite_row_inherits_nothing_from_one_that_the_application_deleted() {
    let schema = format!("CREATE TABLE outbox (id integer PRIMARY KEY, {COLUMNS})");
    let app = Project::new(Engine::Sqlite, &schema, "outbox { relay: poll }").await.serve().await;
    app.receiver.refuse(400, |request| request.events[0]["data"] == 11);
    for (number, dead) in [(1, 0), (1, 0), (11, 1), (1, 1)] {
        app.db.run("DELETE FROM outbox").await;
        add(&app, number..=number).await;
        app.db.await_count("__afterword_deliveries WHERE state = 'dead'", dead).await;
        app.db.await_count("outbox WHERE published_at IS NULL AND payload = '1'", 0).await;
    }
    let mut sent = app.receiver.requests();
    // The refused row was tried several times.
    sent.dedup_by(|one, other| one.events[0]["data"] == 11 && one.events == other.events);
    assert!(sent.is_sorted_by(|one, other| one.events[0]["sequence"].as_str() < other.events[0]["sequence"].as_str()));
    assert_eq!(HashSet::<&str>::from_iter(sent.iter().map(|it| it.header("webhook-id"))).len(), 4);
}
