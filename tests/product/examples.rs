//! Runs the scripts in `examples/` as a reader would.

use std::path::Path;

use rdkafka::Message;
use rdkafka::mocking::MockCluster;
use serde_json::{Value, json};

use crate::kafka::{PARTITIONS, records};
use crate::support::{Engine, Project, SEARCH_KEY, SearchEngine, assert_contains};

/// Runs an example, and returns its standard output.
async fn run(example: &str, variables: &[(&str, &str)]) -> String {
    let project = Project::without_files(Engine::Postgres, "").await;
    let binaries = Path::new(env!("CARGO_BIN_EXE_afterword")).parent().unwrap();
    let output = std::process::Command::new(format!("{}/examples/{example}/run", env!("CARGO_MANIFEST_DIR")))
        .env("PATH", format!("{}:{}", binaries.display(), std::env::var("PATH").unwrap()))
        .envs([("DATABASE_URL", &*project.db.url), ("no_proxy", "127.0.0.1")])
        .envs(variables.iter().copied())
        .env("AFTERWORD_CONFIG", "another deployment's")
        .output()
        .unwrap();
    assert_eq!(project.db.count("pg_replication_slots WHERE database = current_database()").await, 0);
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(output.status.success(), "{stdout}{stderr}");
    stdout
}

#[tokio::test]
async fn a_mass_update_by_plain_sql_is_held_and_rejected() {
    let shown = run("undo", &[]).await;
    let steps = ["updated 2,000 orders (status); awaits review", "undone 2,000 rows; no subscriber was told"];
    assert_contains(&shown, &[steps[0], steps[1], "paid|1\nplaced|1999\n"]);
    let events = Vec::from_iter(shown.lines().filter_map(|line| line.strip_prefix(r#""data":"#)));
    assert_eq!(
        events,
        [r#"{"id":1,"status":"paid","note":null}}"#, r#"{"id":2,"status":"placed","note":"ring twice"}}"#]
    );
}

#[tokio::test]
async fn orders_with_their_lines_are_searchable() {
    let engine = SearchEngine::meilisearch("").await;
    let shown = run("search", &[("SEARCH_URL", &engine.url()), ("SEARCH_KEY", SEARCH_KEY)]).await;
    let hits =
        shown.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok()).map(|mut it| it["hits"].take());
    let [before, after] = &Vec::from_iter(hits)[..] else { panic!("{shown}") };
    assert_eq!(before[0]["order_lines"].as_array().unwrap().len(), 2);
    let line = json!({ "id": 1, "order_id": 2, "product": "teapot" });
    assert_eq!(*after, json!([{ "_id": "2", "id": 2, "customer": "Second", "order_lines": [line] }]));
    assert_contains(&shown, &["ok: documents 2, differences 0"]);
    assert!(include_str!("../../examples/search/afterword.toml").lines().count() <= 10);
}

#[tokio::test]
async fn webhooks_with_an_undo_and_a_review() {
    let shown = run("webhooks", &[]).await;
    let types = shown.lines().filter_map(|line| line.strip_prefix("verified afterword.public.")?.split(' ').next());
    assert_eq!(Vec::from_iter(types), ["orders.insert", "orders.update", "orders.compensate", "refunds.insert"]);
    assert_contains(&shown, &[r#"{"total":0}"#, r#""amount":9,"#]);
    assert!(!shown.contains("errors"), "{shown}");
}

#[tokio::test]
async fn a_database_that_is_only_read_streams_to_kafka() {
    let (cluster, topic) = (MockCluster::new(1).unwrap(), "afterword.public.customers");
    cluster.create_topic(topic, PARTITIONS, 1).unwrap();
    run("kafka", &[("KAFKA_BROKERS", &cluster.bootstrap_servers())]).await;
    let records = records(&cluster.bootstrap_servers(), topic).await;
    let events = records.iter().map(|record| serde_json::from_slice::<Value>(record.payload().unwrap()).unwrap());
    assert_eq!(
        crate::log::summaries(events.collect()),
        [
            "read 1 {id:1,name:First}",
            "update 1 {id:1,name:Renamed}",
            "read 2 {id:2,name:Second}",
            "delete 2 {id:2,name:Second}"
        ]
    );
}

#[tokio::test]
async fn an_outbox_is_relayed_through_a_rolling_update() {
    let shown = run("relay", &[]).await;
    let counts = shown.lines().last().unwrap().split([' ', ',']).filter_map(|word| word.parse::<usize>().ok());
    let [written, relayed, out_of_place, audited] = Vec::from_iter(counts)[..] else { panic!("{shown}") };
    assert!(relayed == written && out_of_place == 0 && (10..written).contains(&audited), "{shown}");
}
