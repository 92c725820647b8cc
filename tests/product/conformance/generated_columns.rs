//! A generated column is as guarded as the columns from which it is computed.

use serde_json::json;

use crate::support::{App, EMIT_ALL, Engine, Project, eventually};

on_every_database!(it_follows_its_source_unless_a_rule_shows_it);
on!(it_follows_a_chain, sqlite Sqlite, mysql Mysql);
on!(the_log_sends_none_over_a_hidden_column, mysql Mysql);

const SCHEMA: &str = "CREATE TABLE t (id {key}, pin integer, n integer,
    echo integer GENERATED ALWAYS AS (pin + 0) STORED, twice integer GENERATED ALWAYS AS (2 * n) STORED)";
const INSERT: &str = "t(insert: {id: 1, n: 2})";

async fn it_follows_its_source_unless_a_rule_shows_it(engine: Engine) {
    let is_served = async |app: &App, column: &str| {
        let queries =
            [format!("{{ t {{ data {{ {column} }} }} }}"), format!("{{ t(sort: [{column}_asc]) {{ total }} }}")];
        let [select, sort] = [app.query(&queries[0]).await, app.query(&queries[1]).await];
        assert_eq!(select.json["data"].is_null(), sort.json["data"].is_null());
        !select.json["data"].is_null()
    };
    // The two flags say whether the source column is hidden in the API, and in the sink's events.
    for (guard, redact, in_api, in_events) in [
        ("*.t.pin { visibility: hidden }", "[]", true, true),
        ("t { policy-actions: read, create; policy-read-deny: pin }", "[]", true, false),
        ("", "['pin']", false, true),
    ] {
        for (shown, is_shown) in [("*.t.* { visibility: visible }", false), ("*.t.echo { visibility: visible }", true)]
        {
            let project = Project::new(engine, SCHEMA, &format!("{EMIT_ALL} {shown} {guard}")).await;
            let app = project.with(&format!("sinks.hook.redact = {redact}")).serve().await;
            app.write_one(INSERT).await;
            assert_eq!(is_served(&app, "echo").await, is_shown || !in_api, "{guard} {shown}");
            assert!(is_served(&app, "twice").await);
            let payload = app.payloads().await[0].take();
            assert_eq!(payload.get("echo").is_some(), is_shown || !in_events, "{guard} {shown}");
            assert_eq!(payload["twice"], 4);
        }
    }
}

async fn it_follows_a_chain(engine: Engine) {
    let schema = format!("{SCHEMA}; ALTER TABLE t ADD again integer GENERATED ALWAYS AS (echo IS NULL) VIRTUAL");
    let app = App::start(engine, &schema, &format!("{EMIT_ALL} *.t.pin {{ visibility: hidden }}")).await;
    app.write_one(INSERT).await;
    assert_eq!(app.payloads().await, json!([{"id": 1, "n": 2, "twice": 4}]));
}

async fn the_log_sends_none_over_a_hidden_column(_: Engine) {
    let rules = "t { capture: log; emit-events: insert } *.t.pin { visibility: hidden }";
    let app = Project::binlogged(SCHEMA, rules).await.serve().await;
    app.logged_events().await;
    app.db.run("INSERT INTO t (id, pin, n) VALUES (1, 7, 2)").await;
    let event = eventually("the insert", async || app.receiver.take_accepted().pop()).await;
    assert_eq!(event["data"], json!({"id": 1, "n": 2, "twice": 4}));

    app.db.run("ALTER TABLE t ADD late integer GENERATED ALWAYS AS (pin) STORED").await;
    app.db.run("INSERT INTO t (id, pin, n) VALUES (2, 7, 2)").await;
    let event = eventually("the next insert", async || app.receiver.take_accepted().pop()).await;
    assert_eq!(event["data"], json!({"id": 2, "n": 2, "twice": 4}));
}
