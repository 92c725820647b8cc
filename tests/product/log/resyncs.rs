//! Resyncs: the begin and end markers around a table that is read again, and which sinks get them.

use serde_json::Value;

use super::{ITEMS, LOG_ALL, logged, op, summary};
use crate::support::{App, Engine, Project, Receiver, assert_contains, eventually};

on!(a_table_that_is_read_again_is_enclosed_in_markers, postgres Postgres, mysql Mysql);
on!(two_snapshots_at_one_position_have_distinct_ids, postgres Postgres, mysql Mysql);

fn in_order(events: &[Value]) -> Vec<String> {
    events.iter().map(summary).collect()
}

async fn a_table_that_is_read_again_is_enclosed_in_markers(engine: Engine) {
    let schema = format!("{ITEMS}; INSERT INTO items VALUES (1, 1); INSERT INTO others VALUES (1, 1)");
    let rules = "items, others { capture: log; emit-events: insert, update, delete } others { emit-events: insert }";
    let app = logged(engine, &schema, rules).await.serve().await;
    assert_eq!(in_order(&app.logged_events().await), ["read 1 {id:1,n:1}"; 2]);
    let enclosed =
        |row: &str| ["resync-begin - null".to_owned(), format!("read {row}"), "resync-end - null".to_owned()];

    app.succeed(&["log", "snapshot", "items"]);
    assert_eq!(in_order(&app.logged_events().await), enclosed("1 {id:1,n:1}"));
    app.succeed(&["log", "snapshot", "others"]);
    assert_eq!(in_order(&app.logged_events().await), ["read 1 {id:1,n:1}"]);

    app.db.run("CREATE TABLE fresh (id integer PRIMARY KEY, n integer); INSERT INTO fresh VALUES (2, 2)").await;
    let renames = "BEGIN; ALTER TABLE items RENAME TO former; ALTER TABLE fresh RENAME TO items; COMMIT";
    app.db.run(engine.pick("", renames, "RENAME TABLE items TO former, fresh TO items", "")).await;
    assert_eq!(in_order(&app.receiver.await_accepted(3).await), enclosed("2 {id:2,n:2}"));

    app.succeed(&["log", "reset"]);
    let mut events = app.logged_events().await;
    events.retain(|event| event["source"].as_str().unwrap().ends_with("items"));
    assert_eq!(in_order(&events), enclosed("2 {id:2,n:2}"));
}

async fn two_snapshots_at_one_position_have_distinct_ids(engine: Engine) {
    let schema = format!("{ITEMS}; INSERT INTO items VALUES (1, 1); INSERT INTO others VALUES (1, 1)");
    let project = logged(engine, &schema, "items, others { capture: log; emit-events: insert }").await;
    let mut app = project.with("log.state-url = 'sqlite:state.db'").serve().await;
    let mut events = app.logged_events().await;
    for table in ["items", "others"] {
        app.restart().await;
        app.succeed(&["log", "snapshot", table]);
        events.extend(app.logged_events().await);
    }
    assert_eq!(std::collections::HashSet::<_>::from_iter(events.iter().map(|event| event["id"].to_string())).len(), 4);
}

/// Adds a webhook for each of the settings.
pub fn add_sinks<const N: usize>(project: &mut Project, settings: [&str; N]) -> [Receiver; N] {
    let mut names = 0..;
    settings.map(|setting| {
        let (receiver, name) = (Receiver::start(), names.next().unwrap());
        project.configure(&format!("sinks.s{name} = {{ type = 'webhook', url = '{}', {setting} }}", receiver.url));
        receiver
    })
}

#[tokio::test]
async fn markers_go_only_to_sinks_that_get_deletes_and_carry_a_bound_sinks_tenant() {
    let schema =
        "CREATE TABLE notes (id integer PRIMARY KEY, org text); INSERT INTO notes VALUES (1, 'acme'), (2, 'rival')";
    let mut project = Project::logged(schema, &format!("{LOG_ALL} notes {{ tenant-filter: org }}")).await;
    let settings = ["tenant = 'acme'", "filter = 'data.id > 1'", r#"filter = "op != 'delete'""#, "format = 'debezium'"];
    let [acme, by_data, without_deletes, debezium] = add_sinks(&mut project, settings);
    let app = project.serve().await;
    app.await_log_read().await;
    app.succeed(&["log", "snapshot", "notes"]);
    app.await_log_read().await;
    app.db.run("TRUNCATE notes").await;
    let ops = |events: Vec<Value>| {
        Vec::from_iter(events.iter().map(|it| it["op"].as_str().unwrap_or_else(|| op(it)))).join(" ")
    };
    assert_eq!(ops(app.logged_events().await), "read read resync-begin read read resync-end truncate");

    let events = acme.take_accepted();
    assert!(events.iter().all(|event| event["tenant"] == "acme"));
    assert_eq!(ops(events), "read resync-begin read resync-end resync-begin resync-end");
    assert_eq!(ops(by_data.take_accepted()), "read resync-begin read resync-end truncate");
    assert_eq!(ops(without_deletes.take_accepted()), "read read read read truncate");
    assert_eq!(ops(debezium.take_accepted()), "r r r r t");
}

async fn with_a_dead_letter(refused: &'static str) -> App {
    let project = Project::logged(&format!("{ITEMS}; INSERT INTO items VALUES (1, 1), (2, 2)"), LOG_ALL).await;
    let app = project.with("sinks.hook.max-attempts = 1").serve().await;
    app.logged_events().await;
    app.receiver.refuse(400, move |request| summary(&request.events[0]).starts_with(refused));
    app.succeed(&["log", "snapshot", "items"]);
    app.await_log_read().await;
    eventually("the dead letter", async || (app.json("status")["sinks"][0]["dead"] != 0).then_some(())).await;
    app
}

#[tokio::test]
async fn the_end_waits_for_a_dead_read_and_holds_up_no_change() {
    let app = with_a_dead_letter("read 1").await;
    app.db.run("UPDATE items SET n = 3 WHERE id = 2").await;
    let events = app.receiver.await_accepted(3).await;
    assert_eq!(in_order(&events), ["resync-begin - null", "read 2 {id:2,n:2}", "update 2 {id:2,n:3}"]);
    app.receiver.accept_all();
    app.succeed(&["events", "replay", "--dead", "--key", "1"]);
    assert_eq!(in_order(&app.logged_events().await), ["read 1 {id:1,n:1}", "resync-end - null"]);
}

/// If the begin marker arrived after the reads, the end marker would make a consumer delete all of those rows.
#[tokio::test]
async fn a_resync_whose_begin_died_never_ends() {
    let app = with_a_dead_letter("resync-begin").await;
    assert_eq!(app.logged_events().await.len(), 2);
    app.receiver.accept_all();
    app.succeed(&["events", "replay", "--dead", "--superseded"]);
    assert_eq!(app.logged_events().await.len(), 0);
    assert_contains(&app.succeed(&["events", "list", "--dead"]), &["resync-end", "afterword log snapshot"]);
}
