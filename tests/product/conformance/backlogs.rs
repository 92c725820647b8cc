//! Delivery with a large backlog, or with many rows that are already dispatched.

use futures_util::future::join_all;

use super::delivery::{assert_ordered, counters, ids};
use crate::support::{Answer, App, COUNTERS, EMIT_ALL, Engine, Project, eventually};

on_every_database!(
    fifty_thousand_events_behind_a_failing_key_cost_disk_and_hold_up_no_other,
    a_key_whose_receiver_hangs_does_not_fill_the_window,
    large_rows_are_read_a_few_at_a_time,
    stale_statistics_do_not_stall_an_outage_or_its_end,
    concurrent_writers_keep_each_key_in_commit_order,
);
on!(
    delivered_rows_are_not_read_again, sqlite Sqlite, postgres Postgres, mysql Mysql,
    #[ignore = "it has no way to count the rows that SQL Server reads"] sqlserver SqlServer
);

async fn fifty_thousand_events_behind_a_failing_key_cost_disk_and_hold_up_no_other(engine: Engine) {
    let app = counters(engine, "sinks.hook.batch = 200").await;
    app.receiver.refuse(503, |request| request.has_subject("0"));
    app.db.add_events(50_000, "0", 2400).await;
    app.db.add_events(100, "n", 0).await;
    assert_eq!(app.receiver.await_accepted(100).await.len(), 100);
    app.process.assert_peak_memory_below(50_000 * 2400);
    app.receiver.accept_all();
    assert_eq!(ids(&app.receiver.await_accepted(50_000).await), Vec::from_iter(1..=50_000));
    app.process.assert_peak_memory_below(50_000 * 2400);
}

async fn a_key_whose_receiver_hangs_does_not_fill_the_window(engine: Engine) {
    let app = counters(engine, "").await;
    app.receiver.answer(|request| if request.has_subject("0") { Answer::Hang } else { Answer::Status(200) });
    app.db.add_events(20_000, "0", 0).await;
    app.db.add_events(3, "n", 0).await;
    assert_eq!(app.receiver.await_accepted(3).await.len(), 3);
    app.receiver.accept_all();
    assert_eq!(ids(&app.receiver.await_accepted(600).await)[..600], Vec::from_iter(1..=600));
}

async fn large_rows_are_read_a_few_at_a_time(engine: Engine) {
    let settings = r#"sinks = { hook = {}, file = { type = "file", path = "events.jsonl" } }"#;
    let app = counters(engine, settings).await;
    app.db.add_events(150, "n", 1 << 20).await;
    app.await_delivery().await;
    assert_eq!(app.read("events.jsonl").lines().count(), 150);
    app.process.assert_peak_memory_below(150 << 20);
}

async fn delivered_rows_are_not_read_again(engine: Engine) {
    let project = Project::new(engine, COUNTERS, EMIT_ALL).await.migrated();
    project.db.add_events(2, "n", 0).await;
    project.db.run(engine.pick("ANALYZE", "ANALYZE", "ANALYZE TABLE __outbox, __afterword_deliveries", "")).await;
    project.db.add_events(99_998, "n", 100).await;
    project.db.run("UPDATE __outbox SET dispatched_at = created_at").await;
    project.db.run(engine.pick("", "VACUUM __outbox", "", "")).await;
    let read_before = if engine == Engine::Mysql { project.db.mysql_rows_read("__outbox").await } else { 0 };
    let mut app = App::launch(project).await;
    for _ in 0..5 {
        app.write_one("counters(insert: {})").await;
        app.receiver.await_accepted(1).await;
    }
    app.db.await_count("__outbox WHERE id = 100005 AND dispatched_at IS NOT NULL", 1).await;
    if engine == Engine::Sqlite {
        let bytes_read = app.process.statistic("io", "rchar:");
        return assert!(bytes_read.is_none_or(|bytes| bytes < 2 << 20), "{bytes_read:?} bytes");
    }
    if engine == Engine::Mysql {
        let rows_read = app.db.mysql_rows_read("__outbox").await - read_before;
        return assert!(rows_read < 1000, "{rows_read} rows");
    }
    // A connection reports its read counts when it closes. Filling the table read each row once.
    app.process.kill();
    app.db
        .await_count("pg_stat_activity WHERE datname = current_database() AND application_name = 'afterword'", 0)
        .await;
    let read =
        "SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_user_tables WHERE relname = '__outbox' AND idx_scan > 5";
    let rows_read: usize = eventually("statistics", async || app.db.rows(read).await.pop()).await.parse().unwrap();
    assert!(rows_read < 101_000, "{rows_read} rows");
}

/// A plan that visits all parked rows for each key would take hours here.
async fn stale_statistics_do_not_stall_an_outage_or_its_end(engine: Engine) {
    let app = counters(engine, "sinks = { hook.batch = 500, file = { type = 'file', path = 'events.jsonl' } }").await;
    let unanalyzed = ["__outbox", "__afterword_deliveries"]
        .map(|table| format!("ALTER TABLE {table} SET (autovacuum_enabled = off);"));
    app.db.run(engine.pick("", &unanalyzed.concat(), "", "")).await;
    app.receiver.refuse(503, |_| true);
    app.db.add_events(20, "n", 0).await;
    app.db.await_count("__afterword_deliveries", 40).await;
    app.db.run(engine.pick("ANALYZE", "ANALYZE", "ANALYZE TABLE __outbox, __afterword_deliveries", "")).await;
    app.db.add_events(40_000, "n % 8000", 0).await;
    eventually("events to be parked", async || {
        (app.db.count("__afterword_deliveries WHERE state = 'waiting'").await > 24_000).then_some(())
    })
    .await;
    app.receiver.accept_all();
    assert_ordered(&app.receiver.await_accepted(40_020).await);
    app.db.await_count("__afterword_deliveries", 0).await;
}

async fn concurrent_writers_keep_each_key_in_commit_order(engine: Engine) {
    let schema = "CREATE TABLE counters (id {key}, n integer, version integer NOT NULL DEFAULT 0); INSERT INTO counters (n) VALUES (0), (0), (0);";
    let count = engine.pick(
        "CREATE TRIGGER bump AFTER UPDATE OF n ON counters BEGIN UPDATE counters SET version = version + 1 WHERE id = NEW.id; END",
        "CREATE FUNCTION bump() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.version = OLD.version + 1; RETURN NEW; END';
         CREATE TRIGGER bump BEFORE UPDATE ON counters FOR EACH ROW EXECUTE FUNCTION bump()", "CREATE TRIGGER bump BEFORE UPDATE ON counters FOR EACH ROW SET NEW.version = OLD.version + 1",
        "CREATE TRIGGER bump ON counters AFTER UPDATE AS IF TRIGGER_NESTLEVEL() = 1
           UPDATE counters SET version = version + 1 WHERE id IN (SELECT id FROM inserted)",
    );
    let app = Project::new(engine, &[schema, count].concat(), EMIT_ALL)
        .await
        .with("dispatch.max-attempts = 100")
        .serve()
        .await;
    app.receiver.refuse(500, |_| fastrand::u8(..10) == 0);
    join_all((0..8).map(async |writer| {
        for turn in 0..30 {
            app.write_one(&format!("counters(update: {{id: {}, n: {writer}}})", 1 + turn % 3)).await;
        }
    }))
    .await;
    let events = app.receiver.await_accepted(240).await;
    assert_ordered(&events);
    for key in ["1", "2", "3"] {
        let versions =
            events.iter().filter(|event| event["subject"] == key).map(|event| event["data"]["version"].clone());
        assert_eq!(Vec::from_iter(versions), Vec::from_iter(1..=80));
    }
}
