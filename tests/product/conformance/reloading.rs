//! Reloading on SIGHUP and on schema changes.

use serde_json::json;

use super::delivery::{assert_ordered, counters, ids, second_sink};
use crate::support::{
    Answer, App, COUNTERS, EMIT_ALL, Engine, Instance, Process, Project, Receiver, assert_contains, eventually,
};

on_every_database!(
    sighup_takes_new_rules_and_sinks,
    reloads_under_load_repeat_and_reorder_nothing,
    a_bad_reload_keeps_the_old_model_and_says_why,
    a_change_of_the_schema_is_noticed,
);

async fn sighup_takes_new_rules_and_sinks(engine: Engine) {
    let mut app = counters(engine, "").await;
    app.receiver.answer(|_| Answer::Hang);
    app.write_one("counters(insert: {n: 1})").await;
    app.receiver.await_requests(1, |_| true).await;

    let second = Receiver::start();
    app.configure(&second_sink(&second));
    app.set_rules("counters { emit-events: insert, update; event-payload: keys }");
    assert!(app.reload().await);
    app.write_one("counters(update: {id: 1, n: 2})").await;
    assert_eq!(ids(&second.await_accepted(2).await), [1, 2]);
    app.receiver.accept_all();
    assert_eq!(app.payloads().await, json!([{"id": 1, "n": 1}, {"id": 1}]));
}

#[tokio::test]
async fn a_secret_file_is_read_again_at_each_reload() {
    let project = Project::new(Engine::Sqlite, COUNTERS, EMIT_ALL).await;
    let project = project.with("sinks.hook.headers.Authorization = 'Bearer ${file:a token}'");
    assert_contains(&project.fail(&["check"]), &["cannot read `a token`", "afterword.toml:"]);
    project.write("a token", "\u{feff}first-secret\r\n");
    let mut app = project.serve().await;
    app.write_one("counters(insert: {})").await;
    app.receiver.await_requests(1, |request| request.header("authorization") == "Bearer first-secret").await;

    app.write("a token", "second-secret\n");
    assert!(app.reload().await);
    app.write_one("counters(insert: {})").await;
    app.receiver.await_requests(1, |request| request.header("authorization") == "Bearer second-secret").await;
    app.write("a token", &"x".repeat(2 << 20));
    assert!(!app.reload().await);
    assert_contains(&app.log(), &["larger than 1 MiB"]);
    assert!(["first-secret", "second-secret"].iter().all(|secret| !app.log().contains(secret)));
}

async fn reloads_under_load_repeat_and_reorder_nothing(engine: Engine) {
    let mut app = counters(engine, "").await;
    for _ in 0..5 {
        app.db.add_events(400, "n % 20", 0).await;
        assert!(app.reload().await);
    }
    app.await_delivery().await;
    let events = app.receiver.take_accepted();
    assert_ordered(&events);
    assert_eq!(events.len(), 2000);
}

async fn a_bad_reload_keeps_the_old_model_and_says_why(engine: Engine) {
    let mut app = counters(engine, "").await;
    app.set_rules("counters { emit-event: insert }");
    assert!(!app.reload().await);
    assert_contains(&app.log(), &["afterword.rules:2", "did you mean `emit-events`?", "the old model stays"]);
    app.set_rules(&format!("{EMIT_ALL} counters {{ history: enabled }}"));
    assert!(!app.reload().await);
    assert_contains(&app.log(), &["afterword migrate"]);
    app.set_rules(&format!("{EMIT_ALL} :root {{ outbox-table: other }}"));
    app.succeed(&["migrate"]);
    assert!(!app.reload().await);
    assert_contains(&app.log(), &["`outbox-table` takes a restart"]);
    app.set_rules(EMIT_ALL);
    app.configure("database.pool = 3");
    assert!(!app.reload().await);
    assert_contains(&app.log(), &["[database]", "takes a restart"]);
    app.write_one("counters(insert: {})").await;
    assert_eq!(ids(&app.events().await), [1]);
    await_metric(&app, "afterword_reload_failed 1").await;
    await_metric(&app, "afterword_reload_failures_total 4").await;

    app.configure("database.pool = {}");
    assert!(app.reload().await);
    await_metric(&app, "afterword_reload_failed 0").await;
}

async fn await_metric(app: &App, line: &str) {
    eventually(line, async || app.get("/metrics").await.text.contains(line).then_some(())).await;
}

async fn a_change_of_the_schema_is_noticed(engine: Engine) {
    let schema = format!("{COUNTERS}; CREATE TABLE guarded (id {{key}}, owner text)");
    let rules = format!("{EMIT_ALL} * {{ tenant-filter: none }} guarded {{ tenant-filter: owner }}");
    let mut app = App::start(engine, &schema, &rules).await;
    app.write_one("counters(insert: {n: 1})").await;
    app.db.run("BEGIN; ALTER TABLE counters ADD label text; CREATE TABLE later (id {key}); COMMIT").await;
    app.process.await_log("reloaded the schema").await;
    app.mutate(r#"counters(insert: {label: "new"}) later(insert: {})"#).await.data();
    assert_eq!(app.payloads().await, json!([{"id": 1, "n": 1}, {"id": 2, "n": null, "label": "new"}, {"id": 1}]));

    app.db
        .run("INSERT INTO guarded (owner) VALUES ('globex'); ALTER TABLE guarded RENAME COLUMN owner TO tenant")
        .await;
    app.process.await_log("could not reload the schema").await;
    assert_contains(&app.log(), &["has no column `owner`"]);
    app.as_tenant("acme", "{ guarded { data { id } } }").await.error("ACCESS_DENIED");
    app.write_one("counters(insert: {})").await;
    await_metric(&app, "afterword_reload_failed 1").await;
    assert!(!app.get("/metrics").await.text.contains("afterword_reload_failures_total 0"));
    app.db.run("ALTER TABLE guarded RENAME COLUMN tenant TO owner").await;
    await_metric(&app, "afterword_reload_failed 0").await;
    assert_eq!(app.as_tenant("acme", "{ guarded { data { id } } }").await.data(), json!({"guarded": {"data": []}}));
}

#[tokio::test]
async fn a_schema_that_cannot_be_read_is_logged_and_counted() {
    let mut project = Project::new(Engine::Postgres, COUNTERS, "").await;
    let role = project.db.name().to_owned();
    project.db.run(&format!("CREATE ROLE {role} LOGIN PASSWORD 'secret'; GRANT ALL ON SCHEMA public TO {role}")).await;
    let address = project.db.url.split_once('@').unwrap().1;
    project.configure(&format!("database.url = 'postgres://{role}:secret@{address}'"));
    let mut app = project.serve().await;
    app.db.run("REVOKE SELECT ON pg_rewrite FROM PUBLIC").await;
    assert_contains(&app.process.await_log("cannot read the schema").await, &["pg_rewrite"]);
    let metrics = app.get("/metrics").await.text;
    assert_contains(&metrics, &["afterword_reload_failed 1", "afterword_reload_failures_total "]);
    assert!(!metrics.contains("afterword_reload_failures_total 0"));
    app.db.run("GRANT SELECT ON pg_rewrite TO PUBLIC").await;
    await_metric(&app, "afterword_reload_failed 0").await;
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn sighup_while_the_process_starts_is_a_reload() {
    let project = Project::new(Engine::Sqlite, COUNTERS, EMIT_ALL).await.migrated();
    let mut process = Process::spawn(&mut project.command(&["serve"]), project.path("serve.log"));
    let status = |name: &str| {
        let text = std::fs::read_to_string(format!("/proc/{}/status", process.id())).unwrap();
        text.split_once(name).unwrap().1.split_whitespace().next().unwrap().to_owned()
    };
    let catches_sighup = || u64::from_str_radix(&status("SigCgt:"), 16).unwrap() & 1 == 1;
    // The SIGHUP handler is installed before the runtime's threads start, and so before anything slow.
    loop {
        let has_threads = status("Threads:") != "1";
        if catches_sighup() {
            break;
        }
        assert!(!has_threads && status("State:") != "Z", "the runtime started before SIGHUP was handled");
    }
    process.signal("HUP");
    process.await_log("reloaded the configuration and the rules").await;
}

#[tokio::test]
async fn a_write_past_the_limit_on_file_sizes_fails_and_is_tried_again() {
    let sink = "sinks = { hook = {}, lines = { type = 'file', path = 'out' } }";
    let project = Project::new(Engine::Postgres, COUNTERS, EMIT_ALL).await.with(sink).migrated();
    project.write("out", &"\n".repeat((1 << 20) - 10));
    let mut server = Instance::start_after(&project, "ulimit -f 1024").await;
    project.db.add_events(1, "1", 0).await;
    server.process.await_log("File too large").await;
    std::fs::remove_file(project.path("out")).unwrap();
    eventually("the event", async || project.read("out").ends_with("}\n").then_some(())).await;
    server.process.assert_running();
}
