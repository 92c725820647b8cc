//! The log capture after a failover or restore that loses committed transactions.

use super::consumer::Consumer;
use super::{ITEMS, LOG_ALL, op, restart_unready};
use crate::support::{App, Cluster, Engine, Project, Recovery, assert_contains, eventually};

on!(commits_that_were_sent_and_are_lost_stop_the_capture_until_a_reset, postgres Postgres, mysql Mysql);

async fn serve(cluster: &Cluster, has_state_url: bool) -> App {
    let project =
        Project::on(cluster, ITEMS, "").await.with_own_slot().with("sinks.hook.batch = 100\ndispatch.lease = '1s'");
    project.set_rules_without_outbox(&LOG_ALL.replace('*', "items"));
    project.with(if has_state_url { "log.state-url = 'sqlite:state.db'" } else { "" }).serve().await
}

/// One commit for each row.
async fn insert(app: &App, ids: std::ops::Range<usize>) {
    for id in ids {
        app.db.run(&format!("INSERT INTO items VALUES ({id}, {id})")).await;
    }
}

/// Runs four combinations of recovery method and settings, or all of them if `AFTERWORD_TEST_SEEDS` is set.
async fn commits_that_were_sent_and_are_lost_stop_the_capture_until_a_reset(engine: Engine) {
    use Recovery::*;
    let mut cases =
        vec![(DiskCopy, true, true), (DiskCopy, false, true), (Standby, false, false), (DumpInPlace, true, false)];
    if std::env::var("AFTERWORD_TEST_SEEDS").is_ok() {
        let settings = [(false, false), (false, true), (true, false), (true, true)];
        cases = Recovery::ALL.iter().flat_map(|&way| settings.map(|(a, b)| (way, a, b))).collect();
    }
    for (recovery, has_state_url, is_restarted) in cases {
        println!("{recovery:?}, state-url: {has_state_url}, restarted: {is_restarted}");
        let mut cluster = if engine == Engine::Mysql { Cluster::mysql("").await } else { Cluster::create().await };
        let (mut app, mut consumer) = (serve(&cluster, has_state_url).await, Consumer::default());
        insert(&app, 0..5).await;
        consumer.apply(app.logged_events().await);
        let backup = cluster.back_up(recovery).await;
        insert(&app, 100..110).await;
        assert_eq!(consumer.apply(app.logged_events().await).len(), 10);
        if is_restarted {
            app.process.stop("TERM");
        }
        cluster.restore(backup).await;
        app.db = cluster.connect().await;
        // The new history grows past the stored position.
        insert(&app, 200..230).await;
        app.db
            .run(&format!(
                "CREATE TABLE filler (pad text); {}",
                "INSERT INTO filler VALUES (repeat('x', 1500));".repeat(200)
            ))
            .await;
        if is_restarted {
            restart_unready(&mut app).await;
        }
        // A dump that is loaded in place is itself in the log, which shows that the table was replaced.
        let is_replaced = recovery == DumpInPlace && (has_state_url || !is_restarted || engine == Engine::Mysql);
        let is_stopped = async || app.get("/readyz").await.text.contains("afterword log reset");
        let mut events = Vec::new();
        let is_stopped = eventually("the stop or the resync", async || {
            events.extend(app.receiver.take_accepted());
            let has_resync = is_replaced && events.iter().any(|event| op(event) == "resync-end");
            Some(is_stopped().await).filter(|is_stopped| *is_stopped || has_resync)
        })
        .await;
        if is_stopped {
            restart_unready(&mut app).await;
            app.await_unready("afterword log reset").await;
            eventually("the status", async || app.succeed(&["status"]).contains("changes were missed").then_some(()))
                .await;
            app.succeed(&["log", "reset"]);
        }
        consumer.apply(events);
        consumer.apply(app.logged_events().await);
        app.db.run("UPDATE items SET n = -1 WHERE id = 200").await;
        consumer.apply(app.logged_events().await);
        let mut stored = app.db.rows("SELECT id, n FROM items").await;
        stored.sort();
        assert_eq!(consumer.rows("items", &["id", "n"]), stored);
    }
}

/// The stored position is far beyond the copy's end, but only over writes that made no event.
#[tokio::test]
async fn a_restored_server_that_has_all_that_was_sent_needs_no_reset_and_skips_nothing() {
    let mut cluster = Cluster::create().await;
    let (mut app, mut consumer) = (serve(&cluster, true).await, Consumer::default());
    insert(&app, 0..5).await;
    consumer.apply(app.logged_events().await);
    let backup = cluster.back_up(Recovery::DiskCopy).await;
    app.db.run("CREATE TABLE filler AS SELECT generate_series(1, 20000)").await;
    app.await_log_read().await;
    cluster.restore(backup).await;
    app.db = cluster.connect().await;
    insert(&app, 5..10).await;
    assert_eq!(consumer.apply(app.logged_events().await).len(), 5);
    assert_eq!(app.get("/readyz").await.status, 200);
}

#[tokio::test]
#[ignore = "takes PostgreSQL 17 or later"]
async fn a_slot_follows_a_failover_to_a_standby_that_synchronises_it() {
    let mut primary = Cluster::create().await;
    let (mut app, mut consumer) = (serve(&primary, false).await, Consumer::default());
    assert_eq!(app.db.count("pg_replication_slots WHERE failover").await, 1);
    app.db.run("SELECT pg_create_physical_replication_slot('standby', true)").await;
    let standby = primary.standby().await;
    let replica = standby.connect().await;
    let source = format!("host=127.0.0.1 port={} user=postgres dbname=postgres", primary.server.port);
    for setting in
        [&*format!("primary_conninfo = '{source}'"), "primary_slot_name = standby", "hot_standby_feedback = on"]
    {
        replica.run(&format!("ALTER SYSTEM SET {setting}")).await;
    }
    replica.run("ALTER SYSTEM SET sync_replication_slots = on").await;
    replica.run("SELECT pg_reload_conf()").await;
    eventually("the slot's copy", async || {
        app.db.run("SELECT pg_log_standby_snapshot()").await;
        (replica.count("pg_replication_slots WHERE synced AND NOT temporary").await == 1).then_some(())
    })
    .await;
    insert(&app, 0..5).await;
    assert_eq!(consumer.apply(app.logged_events().await).len(), 5);
    standby.catch_up_with(&primary).await;
    primary.fail_over_to(standby).await;
    app.db = primary.connect().await;
    insert(&app, 5..10).await;
    assert_eq!(consumer.apply(app.logged_events().await).len(), 5);
}

#[tokio::test]
async fn a_slot_that_sends_prepared_transactions_is_refused() {
    let project = Project::logged(ITEMS, LOG_ALL).await;
    project.db.run("CREATE PUBLICATION afterword FOR ALL TABLES").await;
    project
        .db
        .run(&format!("SELECT pg_create_logical_replication_slot('{}', 'pgoutput', false, true)", project.slot()))
        .await;
    for command in ["migrate", "check", "serve"] {
        assert_contains(&project.fail(&[command]), &["has `two_phase`", "name a new slot"]);
    }
}
