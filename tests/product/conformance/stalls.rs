//! Delivery that the database blocks is reported in `/readyz`, `status`, the console and the metrics.

use serde_json::{Value, json};

use super::delivery::ids;
use crate::postgres::as_role;
use crate::support::triggers::trigger;
use crate::support::{App, COUNTERS, Engine, Project, assert_contains, eventually};

on_every_database!(a_statement_that_keeps_failing_shows_as_a_stall);
on!(a_statement_that_waits_for_a_lock_shows_as_a_stall, postgres Postgres, mysql Mysql);

const METRIC: &str = r#"afterword_stalled{capture="__outbox",sink="hook"}"#;

async fn serve(engine: Engine) -> App {
    let schema = format!("{COUNTERS}; CREATE TABLE traps (id integer PRIMARY KEY)");
    Project::new(engine, &schema, "").await.with("dispatch.stall-after = '1s'").serve().await
}

/// Waits until the stall is reported everywhere, and returns its entry in `status`.
async fn await_stall(app: &App) -> Value {
    eventually("a 503", async || (app.get("/readyz").await.status == 503).then_some(())).await;
    let ask_status = async || app.json("status")["stalls"].as_array()?.first().cloned();
    let stall = eventually("a stall", ask_status).await;
    let (ready, metrics, overview) = tokio::join!(app.get("/readyz"), app.get("/metrics"), async {
        app.console(&json!({"sub": "olga", "roles": ["operator"]}), "delivery.overview", json!({})).await.ok_json()
    });
    assert_eq!((ready.status, &*ready.text), (503, "delivery from __outbox to hook is stalled\n"));
    assert_contains(&metrics.text, &[&format!("{METRIC} 1")]);
    assert_eq!(overview["findings"][0]["health"], "stalled");
    assert_eq!([&stall["capture"], &stall["sink"]], ["__outbox", "hook"]);
    stall
}

async fn await_recovery(app: &App) {
    app.await_delivery().await;
    eventually("a 200", async || (app.get("/readyz").await.status == 200).then_some(())).await;
    app.db.await_count("__afterword_stalls", 0).await;
    assert_contains(&app.get("/metrics").await.text, &[&format!("{METRIC} 0")]);
}

async fn a_statement_that_keeps_failing_shows_as_a_stall(engine: Engine) {
    let app = serve(engine).await;
    app.db.run("INSERT INTO traps VALUES (1)").await;
    app.db.run(&trigger(engine, "AFTER UPDATE ON __outbox", "INSERT INTO traps VALUES (1)")).await;
    app.db.add_events(1, "1", 0).await;
    let stall = await_stall(&app).await;
    assert_eq!([&stall["action"], &stall["permanent"]], [&json!("record deliveries"), &json!(true)]);
    assert_contains(
        &app.succeed(&["status"]),
        &["BACKLOG", "stalled: delivery from __outbox to hook", "an operator has to remove the cause"],
    );
    app.db.run("DELETE FROM traps").await;
    await_recovery(&app).await;
}

async fn a_statement_that_waits_for_a_lock_shows_as_a_stall(engine: Engine) {
    let app = serve(engine).await;
    let other = app.db.second_connection().await;
    other.run(engine.pick("", "BEGIN; LOCK TABLE __outbox", "LOCK TABLES __outbox WRITE", "")).await;
    other.add_events(1, "1", 0).await;
    assert_eq!(await_stall(&app).await["permanent"], false);
    other.run(engine.pick("", "COMMIT", "UNLOCK TABLES", "")).await;
    await_recovery(&app).await;
    assert_eq!(ids(&app.receiver.take_accepted()), [1]);
}

#[tokio::test]
async fn row_security_that_hides_the_outbox_shows_as_a_stall() {
    let project = Project::new(Engine::Postgres, COUNTERS, "").await.with("dispatch.stall-after = '1s'").migrated();
    let app = App::launch(as_role(project, "GRANT ALL ON counters TO {role}").await.0).await;
    app.db.run("ALTER TABLE __outbox ENABLE ROW LEVEL SECURITY").await;
    app.db.add_events(1, "1", 0).await;
    app.db.await_count("__afterword_stalls", 1).await;
    assert_eq!(app.get("/readyz").await.status, 503);
    assert_contains(&app.fail(&["check"]), &["row security may hide rows of", "BYPASSRLS"]);
    app.db.run("CREATE POLICY everything ON __outbox USING (true)").await;
    await_recovery(&app).await;
    app.succeed(&["check"]);
}

#[tokio::test]
async fn a_relayed_row_that_cannot_be_marked_shows_as_a_stall() {
    let schema = "CREATE TABLE outbox (id {key}, aggregate_id text, type text, payload text)";
    let project = Project::new(Engine::Sqlite, schema, "outbox { relay: poll }").await;
    let app = project.with("dispatch.stall-after = '1s'").serve().await;
    app.db.run("CREATE TRIGGER ignoring BEFORE UPDATE ON outbox BEGIN SELECT raise(IGNORE); END").await;
    app.db.run("INSERT INTO outbox (payload) VALUES ('1')").await;
    app.db.await_count("__afterword_stalls", 1).await;
    assert_contains(&app.succeed(&["status"]), &["stalled", "keeps delivered rows pending"]);
    app.db.run("DROP TRIGGER ignoring").await;
    app.db.await_count("outbox WHERE published_at IS NULL", 0).await;
}
