//! What a released format stored. A fixture is never changed: a new format adds its own.
//!
//! In each, order 1 was inserted and then updated by change set 2, and both events were delivered. The event of order 2
//! is dead, that of order 3 is retrying, that of order 4 is pending, and that of change set 5, a refund, is held.

use serde_json::json;

use crate::conformance::undo::undo;
use crate::support::{App, Cluster, Engine, Project, assert_contains, eventually};

fn fixture(name: &str) -> String {
    std::fs::read_to_string(format!("{}/tests/fixtures/format-1/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

async fn load(project: &Project, dump: &str) {
    project.db.second_connection().await.run(&fixture(dump)).await;
    let config = fixture("afterword.toml").replace("${DATABASE_URL}", &project.db.url);
    project.write("afterword.toml", &config.replace("${RECEIVER_URL}", &project.receiver.url));
    project.write("afterword.rules", &fixture("afterword.rules"));
}

/// `from_the_log` lists the log events that are parked or not yet read.
async fn finish(project: Project, from_the_log: &[&str]) -> App {
    for command in ["check", "serve"] {
        assert_contains(&project.fail(&[command]), &["__afterword_schemas", "format version 2", "afterword migrate"]);
    }
    let app = project.serve().await;
    assert_eq!(app.db.rows("SELECT max(version) FROM __afterword_format").await, ["2"]);
    let next = async |count| {
        let events = app.receiver.await_accepted(count).await;
        let name = |event: &serde_json::Value| {
            let kind = event["type"].as_str().unwrap().splitn(3, '.').last().unwrap();
            format!("{kind} {}", event["subject"].as_str().unwrap())
        };
        let mut names = Vec::from_iter(events.iter().map(name));
        names.sort();
        names
    };
    assert_eq!(next(2 + from_the_log.len()).await, [from_the_log, &["orders.insert 3", "orders.insert 4"]].concat());
    app.succeed(&["events", "replay", "--dead"]);
    assert_eq!(next(1).await, ["orders.insert 2"]);
    app.succeed(&["changes", "approve", "5", "--sub", "reviewer", "--role", "finance"]);
    assert_eq!(next(1).await, ["refunds.insert 1"]);
    assert_eq!(undo(&app, &json!(2)).await, [1, 0]);
    assert_eq!(next(1).await, ["orders.compensate 1"]);

    let reader = App::sign(&json!({"sub": "reviewer", "roles": "finance"}));
    let read = app.with_token(&reader, "{ orders(limit: 1) { data { card status } } ordersHistory { total } }").await;
    let first = json!({"card": "4111 1111", "status": "placed"});
    assert_eq!(read.data(), json!({"orders": {"data": [first]}, "ordersHistory": {"total": 6}}));
    app.await_delivery().await;
    app
}

#[tokio::test]
async fn format_1_opens_on_sqlite() {
    let project = Project::without_files(Engine::Sqlite, "").await;
    load(&project, "sqlite.sql").await;
    finish(project, &[]).await;
}

/// Format 1 identified such rows by their ids. Row 7 is dead, and so was row 9 until the application deleted it.
async fn keeps_dead_letters_of_ids_that_the_application_chose(engine: Engine) {
    // Format 1 had no epochs.
    for forget_epochs in ["; DELETE FROM __afterword_epochs", ""] {
        let schema = "CREATE TABLE outbox (id {key}, aggregate_id text, type text, payload text)";
        let insert = |id, n| format!("INSERT INTO outbox (id, aggregate_id, payload) VALUES ({id}, 'k{n}', '{n}')");
        let project = Project::new(engine, schema, "outbox { relay: poll }").await.with("sinks.hook.max-attempts = 1");
        project.receiver.refuse(400, |request| request.events[0]["data"] == 0);
        project.db.run(&format!("{}; {}", insert(7, 0), insert(9, 0))).await;
        let mut app = project.serve().await;
        app.db.await_count("__afterword_deliveries WHERE state = 'dead'", 2).await;
        app.process.stop("TERM");
        let drop_generator = match engine {
            Engine::Postgres => "ALTER id DROP IDENTITY IF EXISTS, ALTER id DROP DEFAULT",
            _ => "MODIFY id bigint NOT NULL",
        };
        app.db.run(&format!("ALTER TABLE outbox {drop_generator}{forget_epochs}")).await;
        app.db.run(&format!("DELETE FROM outbox WHERE id = 9; {}", insert(3, 1))).await;

        app.succeed(&["migrate"]);
        app.restart().await;
        app.db.run(&format!("{}; {}", insert(8, 2), insert(9, 3))).await;
        app.db.await_count("outbox WHERE published_at IS NULL", 1).await;
        assert_eq!(app.receiver.take_accepted().len(), 3);
        app.receiver.accept_all();
        app.succeed(&["events", "replay", "--dead"]);
        assert_eq!(app.receiver.await_accepted(1).await[0]["id"], "7");
    }
}

on!(keeps_dead_letters_of_ids_that_the_application_chose, postgres Postgres, mysql Mysql);

/// Format 1 may already have sent such a row, and a broker must recognize the duplicate.
#[tokio::test]
async fn a_relayed_row_that_was_pending_in_format_1_keeps_its_message_id() {
    for key in ["{key}", "integer PRIMARY KEY"] {
        let project = Project::without_files(Engine::Sqlite, "").await;
        load(&project, "sqlite.sql").await;
        let insert = "INSERT INTO relayed (aggregate_id, type, payload) VALUES ('k', 'Relayed', '1')";
        let tables = "CREATE TABLE relayed (id {key}, aggregate_id text, type text, payload text, published_at timestamp);
        CREATE TABLE __afterword_relays (name TEXT NOT NULL, skipped INTEGER, numbered INTEGER NOT NULL, PRIMARY KEY (name));
        INSERT INTO __afterword_relays VALUES ('main.relayed', NULL, 0)";
        let first = "INSERT INTO relayed (id, aggregate_id, type, payload) VALUES (7, 'k', 'Relayed', '1')";
        project.db.run(&format!("{}; {first}", tables.replace("{key}", key))).await;
        project.write("afterword.rules", &(fixture("afterword.rules") + "relayed { relay: poll }"));
        let app = project.serve().await;
        app.db.run(insert).await;
        app.db.await_count("relayed WHERE published_at IS NULL", 0).await;
        let relayed = app.receiver.requests().into_iter().filter(|request| request.events[0]["type"] == "Relayed");
        let ids = Vec::from_iter(relayed.map(|request| request.header("idempotency-key").to_owned()));
        assert!(ids[0] == "main.relayed:7" && ids[1].starts_with("main.relayed:8:"), "{ids:?}");
    }
}

/// The tables get the same OIDs as in the fixture, because both servers were newly initialized.
#[tokio::test]
async fn format_1_opens_on_postgres_and_its_log_goes_on_from_its_position() {
    let cluster = Cluster::create().await;
    let project = Project::on(&cluster, "", "").await;
    load(&project, "postgres.sql").await;
    // Since PostgreSQL 18, a key uses one more OID before the publication's entry gets its own.
    project.db.run("UPDATE __afterword_logs SET bookmark = replace(bookmark, ':16390,', ':' || oid || ',') FROM pg_publication_rel").await;
    project.db.run("SELECT pg_create_logical_replication_slot('afterword', 'pgoutput')").await;
    project.db.run("INSERT INTO logged_items VALUES (8)").await;
    eventually("the log to pass the stored position", async || {
        project.db.run("SELECT pg_logical_emit_message(false, 'test', ''); SELECT pg_switch_wal()").await;
        (project.db.rows("SELECT pg_current_wal_lsn() > '0/6000000'").await == ["t"]).then_some(())
    })
    .await;

    let app = finish(project, &["logged_items.insert 3"]).await;
    app.db.run("INSERT INTO logged_items VALUES (9)").await;
    assert_eq!(crate::log::summaries(app.receiver.await_accepted(1).await), ["insert 9 {id:9}"]);
}

/// The server replaces the fixture's server, as a restored backup would, so the capture resumes by GTID.
#[test_with::no_env(AFTERWORD_TEST_MYSQLD)]
#[tokio::test]
async fn format_1_opens_on_mariadb_and_its_binlog_goes_on_from_its_position() {
    let server = Cluster::mysql("").await;
    let project = Project::on(&server, "", "").await;
    load(&project, "mariadb.sql").await;
    project.db.run("RESET MASTER; SET GLOBAL gtid_binlog_state = '0-1-72'").await;
    project.db.run("INSERT INTO logged_items VALUES (8)").await;

    let app = finish(project, &["logged_items.insert 3", "logged_items.insert 8"]).await;
    app.db.run("INSERT INTO logged_items VALUES (9)").await;
    assert_eq!(crate::log::summaries(app.receiver.await_accepted(1).await), ["insert 9 {id:9}"]);
}
