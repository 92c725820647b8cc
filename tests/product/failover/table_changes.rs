//! The outbox and relayed tables when they are truncated, rebuilt or given another order on the same server.

use super::{LOST, NEW, SCHEMA, add_events, add_events_before, assert_delivered, await_delivery, number, rules};
use crate::postgres::as_role;
use crate::support::{App, Cluster, Engine, Project, assert_contains};

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_write_that_commits_while_a_truncation_is_examined_gets_a_new_id() {
    let cluster = Cluster::create().await;
    let mut app = Project::on(&cluster, SCHEMA, &rules()).await.serve().await;
    add_events(&app, 0..5).await;
    await_delivery(&app).await;
    app.process.stop("TERM");
    app.db.run("TRUNCATE __outbox RESTART IDENTITY").await;
    add_events(&app, 5..6).await;

    // The rows to move are counted just before the sequence jumps.
    let _proxy = add_events_before(&mut app, &[r#"SELECT count(*) FROM "public"."__outbox" AS t"#], 6..8).await;
    await_delivery(&app).await;
    assert_delivered(&app, 8);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_row_that_commits_while_a_truncation_is_examined_is_not_taken_for_a_dead_letter() {
    let cluster = Cluster::create().await;
    let project = Project::on(&cluster, SCHEMA, &rules()).await.with("dispatch.max-attempts = 1");
    project.receiver.refuse(400, |request| request.events[0]["data"]["n"] == 1);
    let mut app = project.serve().await;
    add_events(&app, 0..5).await;
    app.await_delivery().await;
    app.db.await_count("outbox WHERE published_at IS NULL", 1).await;
    app.process.stop("TERM");
    app.db.run("TRUNCATE outbox RESTART IDENTITY").await;
    add_events(&app, 5..6).await;

    // This statement drops the deliveries of the old rows.
    let _proxy = add_events_before(&mut app, &["DELETE", "(d.event_id <= "], 6..8).await;
    await_delivery(&app).await;
    assert_delivered(&app, 8);
}

on!(tables_that_count_from_one_again_lose_nothing, sqlite Sqlite, postgres Postgres, mysql Mysql);

/// The new rows' ids stay below the old ones in one round, and pass them in the other. One old row is dead.
async fn tables_that_count_from_one_again_lose_nothing(engine: Engine) {
    for count in [LOST, NEW + 1] {
        let mut app = Project::new(engine, SCHEMA, &rules()).await.serve().await;
        app.receiver.refuse(400, |request| number(&request.events[0]) == 1);
        add_events(&app, 0..NEW).await;
        app.await_delivery().await;
        app.db.await_count("outbox WHERE published_at IS NULL", 1).await;
        app.process.stop("TERM");
        let sqlite = "DELETE FROM __outbox; DELETE FROM outbox; DELETE FROM sqlite_sequence";
        let mysql = "TRUNCATE __outbox; TRUNCATE outbox";
        app.db.run(engine.pick(sqlite, "TRUNCATE __outbox, outbox RESTART IDENTITY", mysql, "")).await;
        add_events(&app, NEW..NEW + count).await;
        app.restart().await;
        await_delivery(&app).await;
        assert_delivered(&app, NEW + count);
    }
}

#[tokio::test]
async fn a_restarted_sequence_is_noticed_by_a_role_that_may_not_read_it() {
    let schema = "CREATE TABLE outbox (id {key}, aggregate_id text, type text, payload text)";
    let project = Project::new(Engine::Postgres, schema, ":root { outbox-table: __outbox } outbox { relay: poll }")
        .await
        .migrated();
    let grants = "GRANT ALL ON outbox, __afterword_relays TO {role}";
    let mut app = App::launch(as_role(project, grants).await.0).await;
    let mut events = Vec::new();
    for count in [3, 2, 4] {
        app.process.stop("TERM");
        let rows = format!("INSERT INTO outbox (payload) SELECT {count} FROM generate_series(1, {count})");
        app.db.run(&format!("TRUNCATE outbox RESTART IDENTITY; {rows}")).await;
        app.restart().await;
        app.db.await_count("outbox WHERE published_at IS NULL", 0).await;
        events.extend(app.receiver.take_accepted());
    }
    assert_eq!(events.len(), 9);
    assert!(events.is_sorted_by(|a, b| a["sequence"].as_str() < b["sequence"].as_str()));
}

#[tokio::test]
async fn a_dead_row_whose_payload_was_corrected_is_still_the_same_row() {
    let schema = "CREATE TABLE outbox (id {key}, aggregate_id text, type text, payload text)";
    let app = Project::new(Engine::Postgres, schema, "outbox { relay: poll }").await.serve().await;
    app.receiver.refuse(400, |request| request.events[0]["data"] == 2);
    app.db.run("INSERT INTO outbox (payload) VALUES ('1'), ('2')").await;
    app.db.await_count("__afterword_deliveries WHERE state = 'dead'", 1).await;
    app.db.run("UPDATE outbox SET payload = '3' WHERE id = 2; INSERT INTO outbox (payload) VALUES ('4')").await;
    assert_eq!(app.receiver.await_accepted(2).await[1]["data"], 4);
    assert_eq!(app.db.count("__afterword_epochs WHERE epoch > 1").await, 0);
}

on!(a_migration_may_rebuild_the_tables_without_their_indexes, sqlite Sqlite, mysql Mysql);

async fn a_migration_may_rebuild_the_tables_without_their_indexes(engine: Engine) {
    let app = Project::new(engine, SCHEMA, &rules()).await.with("dispatch.lease = '1s'").serve().await;
    add_events(&app, 0..3).await;
    await_delivery(&app).await;
    for table in ["__outbox", "outbox"] {
        let (definition, columns) = if engine == Engine::Mysql {
            let shown = app.db.rows(&format!("SHOW CREATE TABLE {table}")).await.remove(0);
            let lines = shown.split_once('|').unwrap().1.lines().filter(|line| !line.starts_with("  KEY"));
            let columns =
                format!("information_schema.columns WHERE table_schema = database() AND table_name = '{table}'");
            (Vec::from_iter(lines).join("\n").replace(",\n)", ")"), format!("SELECT column_name FROM {columns}"))
        } else {
            let definition =
                app.db.rows(&format!("SELECT sql FROM sqlite_schema WHERE name = '{table}'")).await.remove(0);
            (definition, format!("SELECT name FROM pragma_table_info('{table}')"))
        };
        let columns = app.db.rows(&columns).await.join(", ");
        app.db.run(&definition.replacen(table, "rebuilt", 1)).await;
        app.db.run(&format!("INSERT INTO rebuilt ({columns}) SELECT {columns} FROM {table}; DROP TABLE {table}")).await;
        app.db.rename_table("rebuilt", table).await;
    }
    add_events(&app, 3..6).await;
    await_delivery(&app).await;
    assert_delivered(&app, 6);
    assert_eq!(app.db.rows("SELECT max(id) FROM __outbox").await, ["6"]);
    assert_contains(&app.run(&["check"]).stderr, &["the database lacks the index"]);
}

#[tokio::test]
async fn a_change_of_the_order_waits_for_the_rows_that_are_parked() {
    let schema = "CREATE TABLE outbox (id {key}, place bigserial, aggregate_id text, type text, payload text)";
    let mut app = Project::new(Engine::Postgres, schema, "outbox { relay: poll }").await.serve().await;
    app.receiver.refuse(400, |_| true);
    app.db.run("INSERT INTO outbox (id, aggregate_id) VALUES (9, 'a'), (1, 'a')").await;
    app.db.await_count("__afterword_deliveries WHERE state = 'dead'", 2).await;
    app.receiver.accept_all();
    app.set_rules("outbox { relay: poll; relay-order: place }");
    app.succeed(&["migrate"]);
    assert!(app.reload().await);
    app.process.await_log("was changed while rows wait or are dead").await;
    app.set_rules("outbox { relay: poll }");
    assert!(app.reload().await);
    app.succeed(&["events", "replay", "--dead"]);
    let earlier = app.receiver.await_accepted(2).await;
    app.db.await_count("__afterword_deliveries", 0).await;

    app.set_rules("outbox { relay: poll; relay-order: place }");
    assert!(app.reload().await);
    app.db.await_count("__afterword_epochs WHERE id_column = 'place'", 1).await;
    app.db.run("INSERT INTO outbox (id, aggregate_id) VALUES (2, 'a')").await;
    assert!(app.receiver.await_accepted(1).await[0]["sequence"].as_str() > earlier[1]["sequence"].as_str());
}
