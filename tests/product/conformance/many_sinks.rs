//! Several sinks behind one reader of the outbox.

use serde_json::Value;

use super::delivery::{assert_complete, assert_ordered, counters, ids, second_sink};
use crate::support::{Answer, App, Engine, Receiver, eventually};

on_every_database!(
    each_sink_gets_what_its_filter_selects_however_the_value_is_written,
    a_sink_that_hangs_delays_no_other_and_costs_one_row_for_each_event,
    a_reload_restarts_only_the_sinks_that_changed,
    a_new_sink_does_not_inherit_what_a_retired_one_finished,
    a_deleted_event_leaves_nothing_that_would_hide_another_with_its_id,
);

fn file_sink(name: &str, more: &str) -> String {
    format!("[sinks.{name}]\ntype = 'file'\npath = '{name}.jsonl'\n{more}\n")
}

fn written(app: &App, sink: &str) -> Vec<Value> {
    let text = std::fs::read_to_string(app.path(&format!("{sink}.jsonl"))).unwrap_or_default();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

async fn await_backlogs(app: &App, expected: impl Fn(&str) -> usize) {
    let is_right = |sink: &Value| sink["backlog"] == expected(sink["name"].as_str().unwrap());
    let are_right = |status: Value| status["sinks"].as_array().unwrap().iter().all(is_right);
    eventually("the backlogs", async || are_right(app.json("status")).then_some(())).await;
}

async fn each_sink_gets_what_its_filter_selects_however_the_value_is_written(engine: Engine) {
    let by_number =
        (0..4).map(|n| file_sink(&format!("n{n}"), &format!("filter = 'data.n == {n} && op == \"update\"'")));
    let by_text = (0..4).map(|n| file_sink(&format!("s{n}"), &format!("filter = 'data.n == \"{n}\"'")));
    let by_tenant = (0..4).map(|n| file_sink(&format!("t{n}"), &format!("tenant = 't{n}'")));
    let app = counters(engine, &String::from_iter(by_number.chain(by_text).chain(by_tenant))).await;
    let events = [
        ("update", r#""n":1"#),
        ("update", r#""n":2.0"#),
        ("update", r#""n":"3""#),
        ("insert", r#""n":1"#),
        ("insert", r#""m":1"#),
    ];
    for (id, (op, field)) in events.iter().enumerate() {
        let row = format!(r#"'{{schema}}.counters', '{op}', '{{"id":{id},{field}}}', 't{id}'"#);
        app.db.run(&format!("INSERT INTO __outbox (aggregate, op, payload, tenant) VALUES ({row})")).await;
    }
    app.db.await_count("__outbox WHERE dispatched_at IS NOT NULL", 4).await;
    app.db.await_count("__outbox WHERE dead", 1).await;
    let sinks = ["n0", "n1", "n2", "n3", "s0", "s1", "s3", "t0", "t3"];
    let expected: [&[i64]; 9] = [&[], &[1], &[2], &[], &[], &[], &[3], &[1], &[4]];
    assert_eq!(sinks.map(|sink| ids(&written(&app, sink))), expected);
    // The last event lacks the field. That fails the filters which have no other term to decide by.
    assert_eq!(app.db.count("__afterword_deliveries WHERE state = 'dead'").await, 4);
    assert_eq!(app.db.count("__afterword_deliveries WHERE state <> 'dead'").await, 1);
}

/// The events are twice as large as what a sink keeps in memory.
async fn a_sink_that_hangs_delays_no_other_and_costs_one_row_for_each_event(engine: Engine) {
    let files = (0..5).map(|n| file_sink(&format!("f{n}"), &format!("filter = 'data.id % 5 == {n}'")));
    let settings = format!("sinks.hook = {{ timeout = '1h', concurrency = 2 }}\n{}", String::from_iter(files));
    let mut app = counters(engine, &settings).await;
    app.receiver.answer(|_| Answer::Hang);
    app.db.add_events(200, "n % 50", 160_000).await;
    await_backlogs(&app, |sink| if sink == "hook" { 200 } else { 0 }).await;
    assert_eq!(app.db.count("__afterword_deliveries").await, 200);

    app.process.kill();
    app.restart().await;
    app.receiver.accept_all();
    app.await_delivery().await;
    assert_complete(app.receiver.take_accepted(), 200);
    for sink in 0..5 {
        let events = written(&app, &format!("f{sink}"));
        assert_ordered(&events);
        assert_eq!(events.len(), 40);
    }
    assert_eq!(app.db.count("__afterword_deliveries").await, 0);
}

async fn a_reload_restarts_only_the_sinks_that_changed(engine: Engine) {
    let second = Receiver::start();
    let mut app = counters(engine, &second_sink(&second)).await;
    let leases = async |app: &App, count| {
        app.db.await_count("__afterword_leases WHERE shards = -1", count).await;
        let from = "__afterword_leases l JOIN __afterword_sinks s ON s.sink_id = l.sink_id";
        app.db.rows(&format!("SELECT s.name, l.lease_id FROM {from} WHERE shards = -1 ORDER BY s.name")).await
    };
    let before = leases(&app, 2).await;
    if matches!(engine, Engine::Postgres | Engine::Mysql) {
        app.db.run("CREATE SCHEMA IF NOT EXISTS unrelated_to_any_sink").await;
    }
    app.db.add_events(100, "n % 10", 0).await;
    app.configure(&format!("sinks.second.headers.Version = '2'\n{}", file_sink("third", "")));
    assert!(app.reload().await);
    let after =
        eventually("new leases", async || Some(leases(&app, 3).await).filter(|it| !it.contains(&before[1]))).await;
    assert!(after.contains(&before[0]), "{before:?} became {after:?}");

    app.db.add_events(100, "n % 10", 0).await;
    app.await_delivery().await;
    for events in [app.receiver.take_accepted(), second.take_accepted()] {
        assert_ordered(&events);
        assert_eq!(events.len(), 200);
    }
    assert!(second.count(|request| request.header("version") == "2") >= 100);
    assert!(written(&app, "third").len() >= 100);
}

async fn a_new_sink_does_not_inherit_what_a_retired_one_finished(engine: Engine) {
    let mut app = counters(engine, &file_sink("old", "")).await;
    app.receiver.refuse(503, |_| true);
    app.db.add_events(20, "n % 5", 0).await;
    await_backlogs(&app, |sink| if sink == "hook" { 20 } else { 0 }).await;
    app.configure("sinks.old = {}");
    assert!(app.reload().await);
    app.db.await_count("__afterword_leases", 1).await;
    app.succeed(&["sinks", "retire", "old"]);

    app.configure(&file_sink("new", ""));
    assert!(app.reload().await);
    eventually("the new sink's events", async || (written(&app, "new").len() == 20).then_some(())).await;
    app.receiver.accept_all();
    app.await_delivery().await;
    app.db.await_count("__afterword_sinks", 2).await;
}

async fn a_deleted_event_leaves_nothing_that_would_hide_another_with_its_id(engine: Engine) {
    let mut app = counters(engine, &format!("sinks.hook.max-attempts = 1\n{}", file_sink("file", ""))).await;
    app.receiver.refuse(400, |_| true);
    app.db.add_events(1, "1", 0).await;
    app.db.await_count("__outbox WHERE dead", 1).await;
    app.process.stop("TERM");
    app.db.run("DELETE FROM __outbox").await;
    app.succeed(&["events", "discard", "--dead"]);
    assert_eq!(app.db.count("__afterword_deliveries").await, 0);

    // This one waits for a sink that no instance serves.
    app.configure("sinks.hook = {}");
    app.restart().await;
    app.db.add_events(1, "1", 0).await;
    app.db.await_count("__afterword_deliveries", 1).await;
    app.db.run("DELETE FROM __outbox").await;
    app.restart().await;
    app.db.await_count("__afterword_deliveries", 0).await;
}
