//! `/metrics`, and the log as JSON.

mod kubernetes;

use serde_json::{Value, json};

use crate::conformance::delivery::counters;
use crate::support::Engine::Sqlite;
use crate::support::{COUNTERS, EMIT_ALL, Engine, Instance, Process, Project, assert_contains, eventually};

on_every_database!(metrics_count_each_outcome);

async fn metrics_count_each_outcome(engine: Engine) {
    let settings = r#"sinks.hook = { max-attempts = 2, filter = 'data.n != 4' }
        sinks."a \"b\\\nc" = { type = 'file', path = 'out' }"#;
    let app = counters(engine, settings).await;
    app.receiver.refuse(400, |request| request.has_id("2"));
    app.db.add_events(5, "1", 3).await;
    app.await_delivery().await;
    let text = eventually("the dead letter", async || {
        Some(app.get("/metrics").await.text).filter(|text| text.contains("afterword_dead_events{sink=\"hook\"} 1"))
    })
    .await;
    for (name, value) in [
        ("delivered_events_total", 3),
        ("filtered_events_total", 1),
        ("refused_requests_total", 2),
        ("outage_requests_total", 0),
        ("died_events_total", 1),
        ("request_seconds_count", 5),
        ("backlog_events", 0),
        ("sink_instances", 1),
    ] {
        assert_contains(&text, &[&format!("\nafterword_{name}{{sink=\"hook\"}} {value}\n")]);
    }
    assert_contains(&text, &["afterword_database_up 1", r#"afterword_delivered_events_total{sink="a \"b\\\nc"} 5"#]);
    assert!(!text.contains("xxx"), "{text}");
}

#[tokio::test]
async fn the_alerts_of_the_manual_name_metrics_that_exist() {
    let app = Project::logged(COUNTERS, "* { capture: log; emit-events: insert }").await.serve().await;
    let text = app.get("/metrics").await.text;
    let words = include_str!("../../docs/alerts.yml").split(|it: char| !it.is_ascii_alphanumeric() && it != '_');
    let alerted = Vec::from_iter(words.filter(|word| word.starts_with("afterword_")));
    assert!(!alerted.is_empty());
    for name in alerted {
        assert!(text.lines().any(|line| line.split([' ', '{']).next() == Some(name)), "{name} is not in:\n{text}");
    }
}

#[test]
fn each_alert_of_the_manual_passes_its_unit_tests() {
    let tests = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/alerts.yml");
    let output = std::process::Command::new("promtool").args(["test", "rules", tests]).output();
    let output = output.expect("promtool is missing: run the tests with scripts/test");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&[output.stdout, output.stderr].concat()));
    let tests = std::fs::read_to_string(tests).unwrap();
    for alert in include_str!("../../docs/alerts.yml").lines().filter_map(|line| line.trim().strip_prefix("- alert: "))
    {
        assert_contains(&tests, &[&format!("- alertname: {alert}\n")]);
    }
}

#[tokio::test]
async fn the_log_can_be_json_and_holds_no_payload() {
    let project = Project::new(Sqlite, COUNTERS, EMIT_ALL).await.with("dispatch.max-attempts = 1").migrated();
    project.receiver.refuse(400, |_| true);
    let mut command = project.command(&["serve"]);
    let mut server =
        Instance::ready(Process::spawn(command.env("AFTERWORD_LOG_FORMAT", "JSON"), project.path("log"))).await;
    project.db.add_events(1, "1", 5).await;
    server.process.await_log("the event is dead").await;
    let log = server.process.log();
    let lines = Vec::from_iter(log.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()));
    let death = lines.iter().find(|line| line["message"] == "the event is dead").unwrap();
    assert_eq!(
        json!(["level", "sink", "table", "op", "id", "attempts", "cause"].map(|name| &death[name])),
        json!(["ERROR", "hook", "main.counters", "update", "1", 1, "HTTP 400 Bad Request"])
    );
    assert!(!log.contains("xxxxx"), "{log}");
}
