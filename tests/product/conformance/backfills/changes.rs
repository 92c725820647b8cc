//! Changes of the schema or the configuration while a backfill runs.

use super::*;

#[tokio::test]
async fn a_hidden_column_that_takes_anothers_name_is_not_sent() {
    let schema =
        "CREATE TABLE items (id integer PRIMARY KEY, v text, s text); INSERT INTO items VALUES (1, 'v', 'hush')";
    let rules = format!("items {{ {EMIT} }} {{schema}}.items.s {{ visibility: hidden }}");
    let (project, copy) = project(Engine::Postgres, false, schema, &rules).await;
    let app = project.serve().await;
    copy.refuse(503, |_| true);
    let _command = start_backfill(&app, &["copy"]);
    await_waiting(&app, "the sink").await;
    let other = app.db.second_connection().await;
    other.run("BEGIN; ALTER TABLE items RENAME v TO old_v; ALTER TABLE items RENAME s TO v").await;
    copy.accept_all();
    let blocked = "pg_stat_activity WHERE datname = current_database() AND wait_event = 'relation'";
    eventually("the read to block", async || (app.db.count(blocked).await > 0).then_some(())).await;
    other.run("COMMIT").await;
    // No command works while the rules name a missing column.
    let stored = &app.db.rows("SELECT oid::regclass::text FROM pg_class WHERE relname LIKE '%backfills'").await[0];
    app.db.await_count(&format!("{stored} b WHERE b::text ~ 'changed schema|denied|done'"), 1).await;
    assert_eq!(app.db.count("__outbox WHERE payload::text LIKE '%hush%'").await, 0);
    assert_eq!(copy.count(|request| request.body.contains("hush")), 0);
}

#[tokio::test]
async fn a_backfill_starts_over_if_its_progress_no_longer_holds() {
    let schema =
        format!("{ITEMS}; CREATE TABLE others (id integer PRIMARY KEY); INSERT INTO items VALUES (1, 2), (2, 1)");
    let (project, copy) = project(Engine::Postgres, false, &schema, &format!("* {{ {EMIT} }}")).await;
    let mut app = project.serve().await;
    let await_reads = async |app: &App| {
        let is_read = || app.json("status")["backfills"][0]["phase"] == "delivering";
        eventually("the rows to be read", async || is_read().then_some(())).await;
    };
    copy.refuse(503, |request| request.body.contains(".read"));
    let mut command = start_backfill(&app, &["copy", "items"]);
    await_reads(&app).await;
    command.await_log("the sink's last error").await;
    let stored =
        app.db.rows("SELECT oid::regclass::text FROM pg_class WHERE relname LIKE '%backfills'").await.remove(0);
    let await_restart = async |app: &App, count: usize| {
        app.db.await_count("__outbox WHERE op = 'resync-begin'", count).await;
        assert_eq!(app.db.count("__outbox WHERE op = 'resync-end'").await, 0);
    };

    app.configure("sinks.copy.filter = 'op != \"update\"'");
    assert!(app.reload().await);
    await_restart(&app, 2).await;

    app.configure("sinks.copy.tables = ['others']");
    assert!(app.reload().await);
    app.db.await_count(&format!("{stored} b WHERE b::text LIKE '%events again%'"), 1).await;
    app.configure("sinks.copy.tables = ['items']");
    assert!(app.reload().await);
    await_restart(&app, 3).await;

    app.db.run("ALTER TABLE items DROP CONSTRAINT items_pkey, ADD PRIMARY KEY (n)").await;
    await_restart(&app, 4).await;

    app.configure("sinks.copy.tables = ['others']");
    assert_contains(&app.succeed(&["sinks", "backfill", "copy", "items", "--cancel"]), &["cancelled"]);
    assert_contains(&finish(command).await.unwrap_err(), &["was cancelled"]);
}
