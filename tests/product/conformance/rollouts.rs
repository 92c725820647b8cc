//! Rolling updates while events flow: sinks that go missing, and subscriptions that differ between instances.

use serde_json::{Value, json};

use super::delivery::{assert_ordered, counters, ids, second_sink};
use crate::support::Engine::Sqlite;
use crate::support::{
    App, COUNTERS, Engine, Instance, Project, Receiver, assert_contains, client, eventually, try_mutation,
};

on_every_database!(
    a_missing_sink_keeps_its_events_until_it_is_retired,
    a_table_that_an_update_adds_reaches_the_sink_also_in_a_rollback,
);

async fn await_second_sink(app: &App, is_wanted: impl Fn(&Value) -> bool) {
    eventually("the sink's status", async || is_wanted(&app.json("status")["sinks"][1]).then_some(())).await;
}

async fn a_missing_sink_keeps_its_events_until_it_is_retired(engine: Engine) {
    let second = Receiver::start();
    let mut app = counters(engine, &format!("dispatch.lease = '1s'\n{}", second_sink(&second))).await;
    await_second_sink(&app, |sink| sink["instances"] == 1).await;
    assert_contains(&app.fail(&["sinks", "retire", "second"]), &["still serves"]);
    assert_contains(&app.fail(&["sinks", "retire", "secnd"]), &["no sink `secnd`", "second"]);

    app.configure("sinks.second = {}");
    assert!(app.reload().await);
    await_second_sink(&app, |sink| sink["unserved"] == true).await;
    app.db.add_events(3, "1", 0).await;
    // Wait until three lease periods have passed.
    await_second_sink(&app, |sink| sink["retires_in_seconds"].as_u64().is_some_and(|left| left < 86_400 - 3)).await;
    assert_contains(&app.succeed(&["status"]), &["second (unserved)  3", "retired in 23h"]);
    let overview = app.console(&json!({"sub": "olga", "roles": ["operator"]}), "delivery.overview", json!({})).await;
    assert_eq!(overview.ok_json()["sinks"][1]["health"], "unserved");
    app.configure(&second_sink(&second));
    assert!(app.reload().await);
    assert_eq!(ids(&second.await_accepted(3).await), [1, 2, 3]);
    app.await_delivery().await;
    app.db.await_count("__afterword_sinks WHERE unserved_ms IS NOT NULL", 0).await;

    app.configure("sinks.second = {}");
    assert!(app.reload().await);
    await_second_sink(&app, |sink| sink["unserved"] == true).await;
    app.db.add_events(2, "1", 0).await;
    assert_eq!(app.succeed(&["sinks", "retire", "second"]), "retired second, with 2 events unsent\n");
    app.await_delivery().await;
}

#[tokio::test]
async fn another_deployment_clears_up_after_one_that_is_gone() {
    let mut app = counters(Sqlite, "name = 'old'\ndispatch.max-attempts = 1").await;
    app.receiver.refuse(400, |request| request.header("webhook-id") == "old:1");
    app.db.add_events(1, "1", 0).await;
    app.await_delivery().await;
    app.process.stop("TERM");
    app.configure("name = 'new'");
    app.restart().await;
    app.db.add_events(1, "1", 0).await;
    assert_contains(&app.fail(&["events", "discard", "--sink", "old/hook"]), &["another deployment's"]);
    app.succeed(&["sinks", "retire", "old/hook"]);
    assert_eq!(app.succeed(&["events", "discard", "--sink", "old/hook"]), "discarded 1 event\n");
    app.db.await_count("__outbox WHERE dispatched_at IS NULL", 0).await;
    app.db.await_count("__afterword_sinks", 1).await;
}

/// Serves the files from before the update, in which `extras` emits nothing and no sink subscribes to it.
async fn before_update(engine: Engine) -> App {
    let mut project = Project::new(engine, &format!("{COUNTERS}; CREATE TABLE extras (id {{key}})"), "").await;
    use_tables(&mut project, &["counters"]);
    project.serve().await
}

fn use_tables(project: &mut Project, tables: &[&str]) {
    project.set_rules(&format!("{} {{ emit-events: insert }}", tables.join(", ")));
    project.configure(&format!("sinks.hook.tables = {tables:?}"));
}

async fn add_extras(instance: &Instance) {
    let inserts = String::from_iter((0..40).map(|at| format!("e{at}: extras(insert: {{}}) ")));
    assert!(try_mutation(&client(), &instance.url, &inserts).await);
}

async fn a_table_that_an_update_adds_reaches_the_sink_also_in_a_rollback(engine: Engine) {
    let mut app = before_update(engine).await;
    use_tables(&mut app, &["counters", "extras"]);
    let mut new = Instance::start(&app, "new").await;
    add_extras(&new).await;
    assert_eq!(app.events().await.len(), 40);

    use_tables(&mut app, &["counters"]);
    app.restart().await;
    add_extras(&new).await;
    assert_eq!(app.events().await.len(), 40);

    new.process.stop("TERM");
    app.db.run("INSERT INTO __outbox (aggregate, op, payload) VALUES ('{schema}.extras', 'insert', '{}')").await;
    app.write_one("counters(insert: {})").await;
    assert_eq!(app.changes().await, ["counters.insert 1"]);
}

#[tokio::test]
async fn events_of_an_added_table_wait_while_no_instance_that_delivers_has_it() {
    for is_api_only in [false, true] {
        let mut app = before_update(Sqlite).await;
        use_tables(&mut app, &["counters", "extras"]);
        let with_sink = app.settings.clone();
        app.configure(if is_api_only { "sinks = {}" } else { "" });
        app.receiver.refuse(503, |_| true);
        let mut new = Instance::start(&app, "new").await;
        add_extras(&new).await;
        new.process.signal("TERM");
        new.process.exit_status().await;
        app.db.run("UPDATE __afterword_sinks SET announced_ms = announced_ms - 60000").await;
        app.receiver.accept_all();
        // Wait until the old instance has read each event, and postponed it by some seconds.
        let later = "__afterword_deliveries WHERE due_ms > 1000 * (unixepoch() + 1)";
        app.db.await_count(later, 40).await;

        app.settings = with_sink;
        app.configure("");
        assert!(app.reload().await);
        assert_eq!(app.events().await.len(), 40);
    }
}

#[tokio::test]
async fn a_new_filter_holds_for_all_keys_once_its_instance_is_ready() {
    let mut app = counters(Sqlite, "sinks.hook.filter = 'data.n > 150'").await;
    app.configure("sinks.hook.filter = 'data.n > 50'");
    let _new = Instance::start(&app, "new").await;
    app.db.add_events(200, "n % 50", 0).await;
    app.await_delivery().await;
    let events = app.receiver.take_accepted();
    assert_ordered(&events);
    assert_eq!(events.len(), 150);
}

#[tokio::test]
async fn fields_that_an_update_renames_keep_their_order_and_their_redaction() {
    let rules = |fields: &str| format!("counters {{ emit-events: insert, update; event-fields: {fields} }}");
    let project = Project::new(Sqlite, COUNTERS, &rules("id, n")).await.with("sinks.hook.redact = ['n']");
    let app = project.serve().await;
    app.set_rules(&rules("counter_id = id, count = n"));
    let new = Instance::start(&app, "new").await;
    for url in [&new.url, &app.url] {
        let inserts = String::from_iter((0..20).map(|at| format!("c{at}: counters(insert: {{n: 7}}) ")));
        assert!(try_mutation(&client(), url, &inserts).await);
    }
    let events = app.events().await;
    assert_eq!(events.len(), 40);
    for event in events {
        assert!(event["subject"].is_string() && event["data"].as_object().unwrap().len() == 1, "{event}");
    }
}

#[tokio::test]
async fn a_missing_sink_keeps_its_place_in_the_log() {
    let second = Receiver::start();
    let project = Project::logged(COUNTERS, "* { capture: log; emit-events: insert }").await;
    let mut app = project.with(&format!("dispatch.lease = '1s'\n{}", second_sink(&second))).serve().await;
    app.await_log_read().await;
    app.configure("sinks.second = {}");
    assert!(app.reload().await);
    await_second_sink(&app, |sink| sink["unserved"] == true).await;
    app.db.run("INSERT INTO counters (n) VALUES (1), (2)").await;
    await_second_sink(&app, |sink| sink["retires_in_seconds"].as_u64().is_some_and(|left| left < 86_400 - 3)).await;
    app.await_log_read().await;
    app.configure(&second_sink(&second));
    assert!(app.reload().await);
    assert_eq!(second.await_accepted(2).await.len(), 2);
}

#[tokio::test]
async fn an_instance_without_sinks_starts_on_a_database_that_it_cannot_write() {
    let mut app = before_update(Engine::Postgres).await;
    let url = format!("{}?options=-c%20default_transaction_read_only%3Don", app.db.url);
    // The first start writes the schema history. Clearing `emitting` then mimics a copy from before any announcement.
    app.configure("sinks = {}");
    app.restart().await;
    app.db.run("UPDATE __afterword_sinks SET emitting = NULL").await;
    app.configure(&format!("database.url = '{url}'"));
    app.restart().await;
    assert_eq!(app.query("{ counters { total } }").await.data()["counters"]["total"], 0);
}
