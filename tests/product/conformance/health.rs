//! The verdict on delivery, which `status`, the console and the metrics must agree on.

use serde_json::{Value, json};

use super::captures::Capture;
use crate::console::{await_element, operator, sign_in, signed_in};
use crate::support::{Answer, App, Engine, Instance, Project, assert_contains, eventually};

on_every_database!(
    a_failed_reload_is_in_every_verdict,
    a_large_backlog_without_times_is_behind,
    a_small_backlog_without_times_is_behind_once_it_is_old
);
on_every_log!(a_slow_receiver_of_the_log_is_behind);

/// Waits until all three report this health, with a finding that contains `words`. Returns the overview.
async fn await_verdict(app: &App, health: &str, words: &str) -> Value {
    let has_finding = |answer: &Value| {
        let mut findings = answer["findings"].as_array().unwrap().iter();
        findings.any(|it| it["health"] == health && it["what"].as_str().unwrap().contains(words))
    };
    eventually(&format!("{health}: {words}"), async || {
        let status = app.json("status");
        let overview = app.console(&json!({"roles": ["operator"]}), "delivery.overview", json!({})).await.ok_json();
        let is_in_metrics =
            app.get("/metrics").await.text.contains(&format!("sink_health{{sink=\"hook\",state=\"{health}\"}} 1"));
        let healths = [&status["health"], &status["sinks"][0]["health"], &overview["sinks"][0]["health"]];
        let is_agreed = healths.iter().all(|it| *it == health) && has_finding(&status) && has_finding(&overview);
        (is_agreed && is_in_metrics).then_some(overview)
    })
    .await
}

/// Waits until the instance's metrics report this overall health, and returns the findings of its console.
async fn await_overall_health(app: &App, health: &str) -> Value {
    let gauge = format!("afterword_health{{state=\"{health}\"}} 1");
    eventually(&gauge, async || app.get("/metrics").await.text.contains(&gauge).then_some(())).await;
    app.console(&operator(None), "delivery.overview", json!({})).await.ok_json()["findings"].take()
}

async fn a_failed_reload_is_in_every_verdict(engine: Engine) {
    let app = Capture::Outbox.project(engine).await.serve().await;
    let mut other = Instance::start(&app, "other").await;
    let rules = app.read("afterword.rules");
    app.set_rules("missing { emit-events: insert }");
    other.process.signal("HUP");
    other.process.await_log("could not reload").await;
    // The files are in order again, so only the other instance knows.
    app.write("afterword.rules", &rules);
    let findings = await_overall_health(&app, "outdated").await;
    let what = format!(":{} could not load the files or the schema", other.process.id());
    assert_contains(&app.succeed(&["status"]), &["outdated: ", &what]);
    let status = app.json("status");
    assert_eq!((&status["health"], &status["findings"]), (&json!("outdated"), &findings));
    assert_eq!(
        app.console(&operator(Some("acme")), "delivery.overview", json!({})).await.ok_json()["findings"],
        json!([])
    );

    other.process.signal("HUP");
    assert_eq!(await_overall_health(&app, "healthy").await, json!([]));
    assert_eq!(app.json("status")["health"], "healthy");
}

/// Without a capture there is no table in which to publish it.
#[tokio::test]
async fn a_failed_reload_is_in_the_verdict_where_nothing_emits_events() {
    let project = Project::new(Engine::Sqlite, "CREATE TABLE items (id {key})", "").await.with("sinks = {}");
    project.write("afterword.rules", "");
    let mut app = project.serve().await;
    app.write("afterword.rules", "missing { policy-actions: read }");
    assert!(!app.reload().await);
    assert_eq!(await_overall_health(&app, "outdated").await[0]["health"], "outdated");
    assert_eq!(
        app.console(&operator(Some("acme")), "delivery.overview", json!({})).await.ok_json()["findings"],
        json!([])
    );
    signed_in(&app, &operator(None)).await.await_text(&["could not load the files or the schema"]).await;
}

async fn a_large_backlog_without_times_is_behind(engine: Engine) {
    let app = Capture::Relay.project(engine).await.serve().await;
    app.receiver.answer(|_| Answer::Hang);
    let rows = ["('1', 'Counted', '{}')"; 600].join(", ");
    app.db.run(&format!("INSERT INTO items (aggregate_id, type, payload) VALUES {rows};").repeat(2)).await;
    await_verdict(&app, "behind", "hook is behind by 1200 events").await;
}

async fn a_small_backlog_without_times_is_behind_once_it_is_old(engine: Engine) {
    let app = Capture::Relay.project(engine).await.with("dispatch.behind-after = '1s'").serve().await;
    app.receiver.answer(|_| Answer::Hang);
    Capture::Relay.write(&app, 1..=2).await;
    await_verdict(&app, "behind", "hook is behind by 2 events, and its oldest unsent change is").await;
}

#[tokio::test]
async fn a_relayed_row_whose_time_is_in_the_future_is_behind_once_it_has_waited() {
    let schema = "CREATE TABLE items (id {key}, aggregate_id text, payload text, created_at timestamptz)";
    let project = Project::new(Engine::Sqlite, schema, "items { relay: poll }").await;
    let app = project.with("dispatch.behind-after = '1s'").serve().await;
    app.receiver.answer(|_| Answer::Hang);
    app.db.run("INSERT INTO items (payload, created_at) VALUES ('{}', '2999-01-01T00:00:00Z')").await;
    await_verdict(&app, "behind", "hook is behind by 1 event").await;
}

/// The receiver takes an event every few seconds, so nothing fails, and the rest waits in the leader's memory.
async fn a_slow_receiver_of_the_log_is_behind(engine: Engine) {
    let app =
        Capture::Log.project(engine).await.with("dispatch.behind-after = '2s'\nsinks.hook.rate = '4/s'").serve().await;
    Capture::Log.write(&app, 1..=600).await;
    let overview = await_verdict(&app, "behind", "oldest unsent change is").await;
    assert!(
        overview["sinks"][0]["backlog"].as_u64() > Some(0)
            && overview["sinks"][0]["oldest_age_seconds"].as_u64() >= Some(2)
    );
    assert_contains(&app.succeed(&["status"]), &["behind: hook is behind by", "`rate`"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_table_that_waits_for_its_snapshot_is_behind_and_a_lost_slot_has_no_lag() {
    let schema = "CREATE TABLE items (id integer PRIMARY KEY) WITH (autovacuum_enabled = false);
        INSERT INTO items SELECT generate_series(1, 20000)";
    let project = Project::logged(schema, "items { capture: log; emit-events: insert }").await;
    let mut app =
        project.with("dispatch.behind-after = '1s'\nsinks.hook = { rate = '100/s', concurrency = 1 }").serve().await;
    let overview = await_verdict(&app, "behind", "public.items is behind: it has waited").await;
    assert!(overview["sinks"][0]["oldest_age_seconds"].as_u64() >= Some(1), "{overview}");
    let snapshot = eventually("the first rows", async || {
        Some(app.json("status")["log"]["snapshot"].take()).filter(|it| it["rows"].as_u64() > Some(0))
    });
    assert!(snapshot.await["estimated_rows"].is_null());
    let browser = signed_in(&app, &operator(None)).await;
    browser.await_text(&["public.items is behind: it has waited", "for its snapshot"]).await;
    let card = await_element(&browser, "article", &["Database log", "Behind", "Lag", "public.items: ", " rows"]).await;
    assert!(!card.contains("of about"), "{card}");

    app.process.stop("TERM");
    app.db.await_count(&format!("{} AND NOT active", app.slot_row()), 1).await;
    app.db.run(&format!("SELECT pg_drop_replication_slot('{}')", app.slot())).await;
    crate::log::restart_unready(&mut app).await;
    let overview = await_verdict(&app, "stopped", "slot or position is lost").await;
    assert!(overview["log"]["lag_bytes"].is_null());
    let metrics = app.get("/metrics").await.text;
    assert!(!metrics.contains("log_lag_bytes") && !metrics.contains("log_retained_bytes"), "{metrics}");
    let status = app.succeed(&["status"]);
    assert!(!status.contains(", lag") && !status.contains(", retained"), "{status}");
    sign_in(&browser, &app, &operator(None)).await;
    let shown = browser.await_text(&["slot or position is lost", "Database log", "Stopped"]).await;
    assert!(["Lag", "Retained", "Healthy"].iter().all(|word| !shown.contains(word)), "{shown}");
    assert_eq!(browser.page_errors().await, [""; 0]);
    app.await_unready("slot is lost").await;
    let statuses = [app.get("/readyz?for=api").await.status, app.get("/readyz?for=apl").await.status];
    assert_eq!(statuses, [200, 400]);
}
