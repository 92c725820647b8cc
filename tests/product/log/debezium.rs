//! `format = "debezium"`. The expected encodings are those that Debezium 3.6 gives on PostgreSQL 15.

use rdkafka::Message;
use rdkafka::message::Headers;
use rdkafka::mocking::MockCluster;
use serde_json::{Value, json};

use super::LOG_ALL;
use crate::kafka::{PARTITIONS, records};
use crate::support::{App, Engine, Project};

const DEBEZIUM: &str = "sinks.hook.format = 'debezium'\ndispatch.type-prefix = 'shop'";
const UNAVAILABLE: &str = "__debezium_unavailable_value";

/// Each case is a column type, a value, and its encoding.
fn encodings() -> Vec<(&'static str, &'static str, Value)> {
    vec![
        ("bigint", "9007199254740993", json!(9_007_199_254_740_993_i64)),
        ("numeric(12,2)", "1234.56", json!("AeJA")),
        ("numeric(12,2)", "1300", json!("AfvQ")),
        ("numeric(12,2)", "-0.01", json!("/w==")),
        ("numeric(12,2)", "0", json!("AA==")),
        ("numeric", "-100.500", json!({"scale": 1, "value": "/BM="})),
        ("numeric", "3.14159265358979323846", json!({"scale": 20, "value": "EQfV61tbpNfG"})),
        ("float8", "0.1", json!(0.1)),
        ("float8", "NaN", json!("NaN")),
        ("boolean", "t", json!(true)),
        ("bit(1)", "1", json!(true)),
        ("bit(12)", "101000000011", json!("Awo=")),
        ("text", "\"日本\" 🚀", json!("\"日本\" 🚀")),
        ("date", "2024-02-29", json!(19_782)),
        ("date", "1969-12-31", json!(-1)),
        ("time", "13:45:30.123456", json!(49_530_123_456_i64)),
        ("time", "24:00", json!(86_400_000_000_i64)),
        ("timestamp", "2024-02-29 13:45:30.123456", json!(1_709_214_330_123_456_i64)),
        ("timestamp", "infinity", json!(9_223_372_036_825_200_000_i64)),
        ("timestamp(3)", "1969-12-31 23:59:59.999", json!(-1)),
        ("timestamptz", "2024-02-29 13:45:30.123456+02", json!("2024-02-29T11:45:30.123456Z")),
        ("timestamptz", "1969-12-31 23:59:59+00", json!("1969-12-31T23:59:59.000000Z")),
        ("timestamptz", "infinity", json!("infinity")),
        ("interval", "1 year 2 months 3 days 04:05:06.789", json!(37_091_106_789_000_i64)),
        ("interval", "-1 month", json!(-2_629_800_000_000_i64)),
        ("jsonb", r#"{"b":[2.50,null],"a":1}"#, json!(r#"{"a": 1, "b": [2.50, null]}"#)),
        ("bytea", r"\xdeadbeef00", json!("3q2+7wA=")),
        ("integer[]", "{1,NULL}", json!([1, null])),
        ("text[]", r#"{"a b",NULL}"#, json!(["a b", null])),
        // Debezium loses this value.
        ("numeric", "NaN", json!("NaN")),
    ]
}

#[tokio::test]
async fn each_type_has_debeziums_encoding_from_every_capture() {
    let cases = encodings();
    let columns: String =
        cases.iter().enumerate().map(|(at, (kind, value, _))| format!(", c{at} {kind} DEFAULT '{value}'")).collect();
    let schema = format!(
        "CREATE TABLE logged (id integer PRIMARY KEY{columns}); CREATE TABLE written (LIKE logged INCLUDING ALL); INSERT INTO logged VALUES (1)"
    );
    let project = Project::new(Engine::Postgres, &schema, "* { emit-events: insert } logged { capture: log }").await;
    let app = project.with_own_slot().with(DEBEZIUM).serve().await;
    app.mutate("logged(insert: {id: 2}) written(insert: {id: 3})").await.data();
    let mut events = app.receiver.await_accepted(3).await;
    events.sort_by_key(|event| event["after"]["id"].as_i64());
    for (event, (op, table)) in events.iter().zip([("r", "logged"), ("c", "logged"), ("c", "written")]) {
        for (at, (kind, value, expected)) in cases.iter().enumerate() {
            assert_eq!(event["after"][format!("c{at}")], *expected, "{kind} {value} in {table}");
        }
        let source = &event["source"];
        assert_eq!(
            json!([
                event["op"],
                event["before"],
                source["connector"],
                source["name"],
                source["db"],
                source["schema"],
                source["table"]
            ]),
            json!([op, null, "postgresql", "shop", app.slot(), "public", table])
        );
        assert!(event["ts_ms"].as_i64() >= source["ts_ms"].as_i64() && source["lsn"].is_u64() == (table == "logged"));
        assert_eq!(source["snapshot"], (op == "r").to_string());
    }
}

/// Returns each record's key, its headers except the content type, and its value, in order within each key.
async fn kafka_records(app: &App, brokers: &str, topic: &str) -> Vec<(String, String, Value)> {
    app.logged_events().await;
    let text = |bytes: Option<&[u8]>| String::from_utf8(bytes.unwrap_or(b"none").to_vec()).unwrap();
    let mut found = Vec::from_iter(records(brokers, topic).await.iter().map(|record| {
        let headers =
            record.headers().unwrap().iter().skip(1).map(|header| format!("{}={}", header.key, text(header.value)));
        let value = record.payload().map_or(json!("tombstone"), |it| serde_json::from_slice(it).unwrap());
        (text(record.key()), headers.collect(), value)
    }));
    found.sort_by(|a, b| a.0.cmp(&b.0));
    found
}

fn kafka(brokers: &str, more: &str) -> String {
    format!(
        "dispatch.type-prefix = 'shop'\nsinks.hook = {{}}\n[sinks.bus]\ntype = 'kafka'\nbrokers = '{brokers}'\nformat = 'debezium'\n{more}"
    )
}

#[tokio::test]
async fn kafka_gets_debeziums_keys_headers_and_tombstones() {
    let cluster = MockCluster::new(1).unwrap();
    cluster.create_topic("shop.public.lines", PARTITIONS, 1).unwrap();
    let schema = "CREATE TABLE lines (line smallint, cart text, price numeric(6, 2), doc text, attrs jsonb, PRIMARY KEY (cart, line));
        ALTER TABLE lines ALTER doc SET STORAGE EXTERNAL; INSERT INTO lines VALUES (1, '🚀', 1, repeat('x', 3000), 'null')";
    let (project, brokers) =
        (Project::logged(schema, LOG_ALL).await.with("log.snapshot = 'never'"), cluster.bootstrap_servers());
    let app = project.with(&kafka(&brokers, "decimals = 'string'")).serve().await;
    app.db
        .run("ALTER TABLE lines REPLICA IDENTITY DEFAULT; UPDATE lines SET price = 2; UPDATE lines SET line = 2, doc = NULL; ALTER TABLE lines REPLICA IDENTITY FULL;
              UPDATE lines SET attrs = NULL; DELETE FROM lines; TRUNCATE lines")
        .await;
    let found = kafka_records(&app, &brokers, "shop.public.lines").await.into_iter().map(|(key, headers, value)| {
        if value.is_object() {
            json!([key, headers, value["op"], value["before"], value["after"]])
        } else {
            json!([key, headers, value])
        }
    });
    let [first, second] = [1, 2].map(|line| format!(r#"{{"cart":"\uD83D\uDE80","line":{line}}}"#));
    let row = |line, price: Option<&str>, doc: Option<&str>, attrs: Option<&str>| json!({"line": line, "cart": "🚀", "price": price, "doc": doc, "attrs": attrs});
    let (moved, price) = (format!("__debezium.newkey={second}"), Some("2.00"));
    let expected = [
        json!(["none", "", "t", null, null]),
        json!([first, "", "u", null, row(1, price, Some(UNAVAILABLE), Some("null"))]),
        json!([first, moved, "d", row(1, None, None, None), null]),
        json!([first, moved, "tombstone"]),
        json!([second, format!("__debezium.oldkey={first}"), "c", null, row(2, price, None, Some("null"))]),
        json!([second, "", "u", row(2, price, None, Some("null")), row(2, price, None, None)]),
        json!([second, "", "d", row(2, price, None, None), null]),
        json!([second, "", "tombstone"]),
    ];
    assert_eq!(Vec::from_iter(found), expected);
}

#[tokio::test]
async fn relayed_events_are_what_the_event_router_gives() {
    const ID: &str = "11111111-1111-4111-8111-111111111111";
    for (mode, setting, value) in [
        ("log", "", json!(r#"{"id": 3, "total": 1300.50}"#)),
        ("poll", "expand-payload = true", json!({"id": 3, "total": 1300.5})),
    ] {
        let cluster = MockCluster::new(1).unwrap();
        cluster.create_topic("outbox.event.order", PARTITIONS, 1).unwrap();
        let schema = "CREATE TABLE outbox (id uuid PRIMARY KEY, aggregatetype varchar(255), aggregateid varchar(255), type text, payload jsonb);
            CREATE TABLE items (id integer PRIMARY KEY)";
        let (project, brokers) = (
            Project::logged(schema, &format!("{LOG_ALL} outbox {{ relay: {mode} }}")).await,
            cluster.bootstrap_servers(),
        );
        let app = project.with(&kafka(&brokers, setting)).serve().await;
        app.db
            .run(&format!(
                r#"INSERT INTO outbox VALUES ('{ID}', 'order', '3', 'OrderPaid', '{{"total":1300.50,"id":3}}')"#
            ))
            .await;
        assert_eq!(
            kafka_records(&app, &brokers, "outbox.event.order").await,
            [("\"3\"".into(), format!("id={ID}"), value)]
        );
    }
}

#[tokio::test]
async fn a_compensation_is_the_change_that_the_undo_made() {
    let rules = "items { emit-events: insert, update; deferrable: enabled; undo-window: 1h; concurrency-token: version; history: enabled }";
    let project =
        Project::new(Engine::Sqlite, "CREATE TABLE items (id {key}, n integer, version integer DEFAULT 1)", rules)
            .await;
    let app = project.with(DEBEZIUM).serve().await;
    app.mutate("a: items(insert: {}) b: items(update: {id: 1, n: 1, version: 1})").await.data();
    assert_eq!(Vec::from_iter(app.receiver.await_accepted(2).await.iter().map(|it| it["op"].clone())), ["c", "u"]);
    app.mutate("undo(changeSetId: 1) { undoneRows }").await.data();
    for event in app.receiver.await_accepted(2).await {
        assert_eq!(json!([event["op"], event["before"], event["after"]]), json!(["d", {"id": 1}, null]));
    }
}
