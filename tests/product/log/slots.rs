//! The replication slot: advancing it, reporting its loss, and adopting an existing one.

use super::{ITEMS, LOG_ALL, after, items, restart_unready, resynced, summaries};
use crate::support::{App, Cluster, Database, Engine, Project, assert_contains, eventually};

/// Kills the process and drops its slot, so that the next process will not become ready.
async fn drop_slot(app: &mut App) {
    app.process.kill();
    app.db.await_count(&format!("{} AND active", app.slot_row()), 0).await;
    app.db.run(&format!("SELECT pg_drop_replication_slot('{}')", app.slot())).await;
}

#[tokio::test]
async fn the_slot_advances_while_only_other_tables_and_databases_write() {
    let app = Project::logged(ITEMS, "items { capture: log; emit-events: insert }").await.serve().await;
    let elsewhere = Database::create(Engine::Postgres, app.directory.path()).await;
    for database in [&app.db, &elsewhere] {
        database.run("CREATE TABLE filler AS SELECT n, repeat('x', 500) FROM generate_series(1, 40000) n").await;
        app.await_log_read().await;
    }
    assert_eq!(app.receiver.requests().len(), 0);
    assert_contains(
        &app.get("/metrics").await.text,
        &["afterword_log_up 1", "afterword_log_retained_bytes ", "afterword_log_lag_bytes "],
    );
}

#[tokio::test]
async fn lag_shows_in_status_and_past_the_limit_in_a_warning() {
    let project = Project::logged(ITEMS, LOG_ALL).await.with("log.warn-lag = '100kB'").migrated();
    project.db.run("CREATE SCHEMA apart; CREATE TABLE apart.filler AS SELECT generate_series(1, 20000)").await;
    assert!(project.json("status")["log"]["lag_bytes"].as_u64().unwrap() > 500_000);
    assert_contains(
        &project.succeed(&["status"]),
        &["read by no instance", "retains more than `warn-lag`", "snapshots pending: public.items"],
    );
    project.serve().await.process.await_log("retains more log than `warn-lag`").await;
}

#[tokio::test]
async fn a_slot_that_was_dropped_is_reported_until_a_reset() {
    let mut app = items("").await;
    app.await_log_read().await;
    drop_slot(&mut app).await;
    app.db.run("INSERT INTO items VALUES (1, 1)").await;
    assert_eq!(app.succeed(&["migrate"]), "nothing to add\n");
    restart_unready(&mut app).await;
    app.await_unready("changes were missed").await;
    for text in [app.log(), app.fail(&["check"]), app.succeed(&["status"])] {
        assert_contains(&text, &["changes were missed, since the slot is gone", "afterword log reset"]);
    }
    assert_eq!(app.db.count(&app.slot_row()).await, 0);

    app.db.run(&format!("SELECT pg_create_logical_replication_slot('{}', 'pgoutput')", app.slot())).await;
    app.process.await_log("dropped and created again").await;
    assert_contains(&app.fail(&["log", "reset", "--at", "0/1"]), &["chosen position"]);
    app.succeed(&["log", "reset"]);
    assert_eq!(summaries(app.logged_events().await), resynced(&["read 1 {id:1,n:1}"], true));
    assert_eq!(app.get("/readyz").await.status, 200);
}

#[tokio::test]
async fn a_slot_that_the_server_invalidated_is_reported() {
    let cluster = Cluster::create().await;
    let mut app = Project::on(&cluster, ITEMS, LOG_ALL).await.with_own_slot().serve().await;
    app.process.kill();
    app.db.run("ALTER SYSTEM SET max_slot_wal_keep_size = '1MB'").await;
    eventually("the loss", async || {
        app.db.run("SELECT pg_reload_conf(); UPDATE __afterword_format SET version = version; SELECT pg_switch_wal(); CHECKPOINT").await;
        (app.db.count("pg_replication_slots WHERE wal_status = 'lost'").await == 1).then_some(())
    })
    .await;
    restart_unready(&mut app).await;
    app.await_unready("changes were missed").await;
}

#[tokio::test]
async fn the_capture_outlives_its_server_and_does_not_hold_up_its_shutdown() {
    let mut cluster = Cluster::create().await;
    let mut app = Project::on(&cluster, ITEMS, LOG_ALL).await.with_own_slot().serve().await;
    app.await_log_read().await;
    for (id, signal) in [(1, "QUIT"), (2, "INT")] {
        app.db.run(&format!("INSERT INTO items VALUES ({id}, 1)")).await;
        cluster.server.stop(signal);
        cluster.start().await;
        app.db = cluster.connect().await;
        app.db.run(&format!("UPDATE items SET n = 2 WHERE id = {id}")).await;
        let events = crate::conformance::delivery::first_deliveries(app.logged_events().await);
        assert!(
            summaries(events)
                .ends_with(&[format!("insert {id} {{id:{id},n:1}}"), format!("update {id} {{id:{id},n:2}}")])
        );
    }
}

#[tokio::test]
async fn a_stopped_table_does_not_hold_up_the_shutdown_of_a_server_that_is_only_read() {
    let mut cluster = Cluster::create().await;
    let project = Project::on(&cluster, ITEMS, "").await.with("log.state-url = 'sqlite:state.db'");
    project.set_rules_without_outbox("items { capture: log; emit-events: insert }");
    let mut app = project.serve().await;
    app.db.run("INSERT INTO items VALUES (1, 1)").await;
    app.receiver.await_accepted(1).await;
    app.db.run("ALTER TABLE items RENAME TO away; INSERT INTO away VALUES (2, 2)").await;
    app.await_unready("has stopped").await;
    cluster.server.signal("INT");
    eventually("the shutdown", async || (!cluster.server.path("data/postmaster.pid").exists()).then_some(())).await;

    cluster.start_with("-c wal_level=logical -c synchronous_standby_names=* -c synchronous_commit=local").await;
    app.db = cluster.connect().await;
    app.db.run("ALTER TABLE away RENAME TO items").await;
    app.receiver.await_requests(1, |request| request.has_subject("2")).await;
    assert_contains(&app.run(&["check"]).stderr, &["may take Afterword for a standby"]);
}

#[tokio::test]
async fn another_readers_slot_is_adopted_as_it_stands() {
    let project = Project::logged(ITEMS, LOG_ALL).await.with("log.snapshot = 'never'");
    project.db.run("CREATE PUBLICATION dbz_publication FOR ALL TABLES").await;
    project.db.run(&format!("SELECT pg_create_logical_replication_slot('{}', 'pgoutput')", project.slot())).await;
    assert_contains(&project.fail(&["migrate"]), &["older than its publication", "dbz_publication"]);
    let project = project.with("log.publication = 'dbz_publication'").migrated();
    project.db.run("INSERT INTO items VALUES (1, 1)").await;
    project.db.run(&format!("SELECT pg_replication_slot_advance('{}', pg_current_wal_lsn())", project.slot())).await;
    project.db.run("INSERT INTO items VALUES (2, 2)").await;
    assert_eq!(summaries(project.serve().await.logged_events().await), ["insert 2 {id:2,n:2}"]);
}

#[tokio::test]
async fn a_slot_that_no_rule_uses_is_reported_and_can_be_dropped() {
    let mut app = items("").await;
    assert_contains(&app.fail(&["log", "drop"]), &["stop it first"]);
    app.process.stop("TERM");
    app.db.await_count(&format!("{} AND active", app.slot_row()), 0).await;
    app.set_rules("");
    app.succeed(&["migrate"]);
    assert_contains(&app.run(&["check"]).stderr, &["no rule uses the slot", "afterword log drop"]);
    let slot = app.slot();
    app.configure(&format!("log.slot = '{slot}_next'"));
    assert_contains(&app.run(&["check"]).stderr, &[&format!("nothing reads the slot `{slot}`")]);
    app.configure(&format!("log.slot = '{slot}'"));
    assert_eq!(app.succeed(&["log", "drop"]), "dropped the slot\ndropped the publication\n");
    assert_eq!(app.run(&["check"]).stderr, "");

    app.set_rules(LOG_ALL);
    app.succeed(&["migrate"]);
    app.restart().await;
    assert_eq!(after(&app, "INSERT INTO items VALUES (1, 1)", 1).await, ["insert 1 {id:1,n:1}"]);
}

#[tokio::test]
async fn a_second_deployment_may_not_share_the_slot() {
    let mut app = items("").await;
    app.configure("name = 'other'");
    restart_unready(&mut app).await;
    app.process.await_log("give this one its own `slot`").await;
    app.await_unready("cannot be read").await;
    assert_contains(&app.run(&["check"]).stderr, &["is that of the deployment"]);
    assert_contains(&app.fail(&["log", "reset"]), &["is that of the deployment"]);
}

#[tokio::test]
async fn dropping_one_slot_keeps_the_publication_for_another() {
    let project = Project::logged(ITEMS, LOG_ALL).await.migrated();
    project.db.run(&format!("SELECT pg_create_logical_replication_slot('{}_2', 'pgoutput')", project.slot())).await;
    assert_contains(&project.succeed(&["log", "drop"]), &["dropped the slot", "kept the publication"]);
    assert_eq!(project.db.count("pg_publication").await, 1);
}
