//! Delivery guarantees for log events, which have no outbox row.

use serde_json::Value;

use super::{ITEMS, LOG_ALL, after, items, op, summaries, summary};
use crate::conformance::delivery::{first_deliveries, second_sink};
use crate::support::{Answer, App, Engine, Instance, Project, Receiver, eventually};

/// Returns SQL that inserts `keys` rows, and counts each up from 0 to `last`.
fn counting(keys: usize, last: usize) -> String {
    format!(
        "INSERT INTO items SELECT id, 0 FROM generate_series(1, {keys}) id;
         DO $$ BEGIN FOR step IN 1..{last} LOOP UPDATE items SET n = step; END LOOP; END $$"
    )
}

#[track_caller]
fn assert_counted(events: &[Value], keys: usize, last: u64) {
    let mut next = vec![0; keys];
    for event in events {
        let next = &mut next[event["data"]["id"].as_u64().unwrap() as usize - 1];
        assert_eq!(event["data"]["n"], *next, "{event}");
        *next += 1;
    }
    assert_eq!(next, vec![last + 1; keys]);
}

async fn await_backlog(project: &Project, sink: &str, backlog: usize) {
    let has_it = |status: Value| {
        status["sinks"].as_array().unwrap().iter().any(|it| it["name"] == sink && it["backlog"] == backlog)
    };
    eventually("the backlog", async || has_it(project.json("status")).then_some(())).await;
}

#[tokio::test]
async fn the_slot_advances_while_a_sink_is_down_and_the_other_does_not_wait() {
    let down = Receiver::unreachable();
    let mut app = Project::logged(ITEMS, LOG_ALL)
        .await
        .with(&second_sink(&down))
        .with("sinks = { hook.batch = 1000, second.batch = 1000 }")
        .serve()
        .await;
    app.db.run(&counting(10_000, 2)).await;
    assert_counted(&app.receiver.await_accepted(30_000).await, 10_000, 2);
    app.await_log_read().await;
    await_backlog(&app, "second", 30_000).await;
    app.restart().await;
    down.listen();
    assert_counted(&down.await_accepted(30_000).await, 10_000, 2);
    assert_eq!(app.logged_events().await.len(), 0);
    assert_eq!(app.db.count(&retry_store(&app).await).await, 0);
    app.db.await_count("__afterword_journal", 0).await;
}

on!(wide_and_large_events_wait_for_one_sink_and_reach_the_other, postgres Postgres, mysql Mysql);

/// Neither the wide table's events together nor the large one alone fit MariaDB's `max_allowed_packet`.
async fn wide_and_large_events_wait_for_one_sink_and_reach_the_other(engine: Engine) {
    let columns = String::from_iter((0..120).map(|at| format!(", a_column_with_a_long_name_{at} integer")));
    let schema = format!(
        "CREATE TABLE wide (id integer PRIMARY KEY{columns}); CREATE TABLE docs (id integer PRIMARY KEY, a text, b text)"
    );
    let rules = "wide, docs { capture: log; emit-events: insert } wide { event-payload: keys }";
    let settings = "sinks = { hook.batch = 1000, file = { type = 'file', path = 'events.jsonl' } }";
    let mut app = super::logged(engine, &schema, rules).await.with(settings).serve().await;
    app.await_log_read().await;
    app.receiver.refuse(503, |_| true);
    app.db.run("INSERT INTO docs VALUES (1, repeat('a', 9000000), repeat('b', 9000000))").await;
    app.db.await_count("__afterword_deliveries WHERE failures > 0", 1).await;
    let numbers = "WITH RECURSIVE n(id) AS (SELECT 1 UNION ALL SELECT id + 1 FROM n WHERE id < 40000) SELECT id FROM n";
    app.db.run(&format!("INSERT INTO wide (id) {numbers}")).await;
    app.await_log_read().await;
    assert_eq!(app.read("events.jsonl").lines().count(), 40_001);
    assert_eq!(app.db.count("__afterword_event_schemas").await, 2);

    app.restart().await;
    app.receiver.accept_all();
    let events = first_deliveries(app.logged_events().await);
    let large = events.iter().find(|event| event["data"]["b"].is_string()).unwrap();
    assert_eq!((events.len(), large["data"]["b"].as_str().unwrap().len()), (40_001, 9_000_000));
}

async fn retry_store(app: &App) -> String {
    app.db.rows("SELECT tablename FROM pg_tables WHERE tablename LIKE '__afterword_spool%'").await.remove(0)
}

#[tokio::test]
async fn a_key_that_hangs_holds_up_neither_the_others_nor_the_slot() {
    let app = items("").await;
    app.receiver.answer(|request| if request.has_subject("1") { Answer::Hang } else { Answer::Status(200) });
    app.db.run(&counting(3, 4)).await;
    assert_eq!(app.await_log_read().await["sinks"][0]["backlog"], 5);
    app.receiver.accept_all();
    assert_counted(&app.logged_events().await, 3, 4);
}

#[tokio::test]
async fn an_event_has_the_same_id_after_a_kill() {
    let mut app = items("").await;
    app.receiver.answer(|_| Answer::Hang);
    app.db.run("INSERT INTO items VALUES (1, 1)").await;
    app.receiver.await_requests(1, |_| true).await;
    app.restart().await;
    app.receiver.await_requests(2, |_| true).await;
    let requests = app.receiver.requests();
    assert_eq!(requests[0].body, requests[1].body);
}

#[tokio::test]
async fn a_dead_event_is_kept_once_and_can_be_replayed_or_discarded() {
    let mut app = items("sinks.hook.max-attempts = 1").await;
    // The hanging event keeps the checkpoint behind the dead events, so they are read from the log again.
    app.receiver.answer(|request| if request.has_subject("1") { Answer::Hang } else { Answer::Status(400) });
    app.db.run("INSERT INTO items VALUES (1, 1), (2, 2), (3, 3)").await;
    app.db.await_count("__afterword_deliveries WHERE state = 'dead'", 2).await;
    app.process.kill();
    app.receiver.accept_all();
    app.restart().await;
    assert!(app.logged_events().await.iter().all(|event| event["subject"] == "1"));

    let dead = app.json("events show --dead --key 2");
    assert_eq!((dead.as_array().unwrap().len(), &dead[0]["payload"]["n"]), (1, &2.into()));
    app.succeed(&["events", "replay", "--id", dead[0]["id"].as_str().unwrap()]);
    assert_eq!(app.receiver.await_accepted(1).await[0]["id"], dead[0]["id"]);
    assert_eq!(app.succeed(&["events", "discard", "--dead"]), "discarded 1 event\n");
    app.db.await_count(&retry_store(&app).await, 0).await;
}

#[tokio::test]
async fn a_discard_says_when_a_snapshot_has_rows_left() {
    let mut app = Project::logged(ITEMS, &format!("{LOG_ALL} items {{ history: enabled }}")).await.serve().await;
    app.logged_events().await;
    // An instance without sinks reads the log for the history, but takes no snapshot.
    let with_sink = app.read("afterword.toml");
    app.configure("sinks = {}");
    assert!(app.reload().await);
    app.write("afterword.toml", &with_sink);
    app.succeed(&["log", "snapshot", "items"]);
    let discard = |table| app.succeed(&["events", "discard", "--pending", "--yes", "--table", table]);
    assert!(discard("items").contains("has rows left to read"));
    assert_eq!(discard("others"), "discarded 0 events\n");
}

#[tokio::test]
async fn a_truncate_waits_for_every_key_of_its_table_and_they_for_it() {
    let mut app = items("sinks.hook.max-attempts = 100000").await;
    app.receiver.refuse(500, |request| request.has_subject("1") || op(&request.events[0]) == "truncate");
    let script = "INSERT INTO items VALUES (1, 1), (2, 1); TRUNCATE items; INSERT INTO items VALUES (2, 2), (3, 2); INSERT INTO others VALUES (9, 9)";
    assert_eq!(after(&app, script, 2).await, ["insert 2 {id:2,n:1}", "insert 9 {id:9,n:9}"]);
    app.await_log_read().await;
    app.restart().await;
    app.db.run("INSERT INTO items VALUES (4, 2)").await;
    await_backlog(&app, "hook", 5).await;
    assert!(app.receiver.requests().iter().all(|request| op(&request.events[0]) != "truncate"));

    app.receiver.refuse(500, |request| op(&request.events[0]) == "truncate");
    app.receiver.await_requests(3, |request| op(&request.events[0]) == "truncate").await;
    assert_eq!(summaries(app.receiver.take_accepted()), ["insert 1 {id:1,n:1}"]);
    app.receiver.accept_all();
    let events = app.logged_events().await;
    assert_eq!((summary(&events[0]), events.len()), ("truncate - null".into(), 4));
}

#[tokio::test]
async fn a_huge_transaction_reaches_a_slow_sink_once_in_flat_memory() {
    const ROWS: usize = 250_000;
    let project = Project::logged("CREATE TABLE items (id integer PRIMARY KEY, pad text)", LOG_ALL).await;
    let url =
        format!("database.url = '{}?options=-c%20wal_sender_timeout%3D2s'\nsinks.hook.batch = 2000", project.db.url);
    let app = project.with(&url).serve().await;
    let (connection, mut count) = (format!("SELECT active_pid FROM {}", app.slot_row()), 0);
    app.await_log_read().await;
    let first = app.db.rows(&connection).await;
    // The lock stops the reader from spilling events, so it has to pause for longer than the server's timeout.
    let holder = app.db.second_connection().await;
    holder.run(&format!("BEGIN; LOCK TABLE {}, __afterword_journal IN EXCLUSIVE MODE", retry_store(&app).await)).await;
    app.receiver.answer(|_| Answer::Hang);
    app.db.run(&format!("INSERT INTO items SELECT id, repeat('x', 900) FROM generate_series(1, {ROWS}) id")).await;
    let waiting = "pg_stat_activity WHERE datname = current_database() AND wait_event = 'relation' AND now() - query_start > '3s'";
    eventually("the wait", async || (app.db.count(waiting).await > 0).then_some(())).await;
    holder.run("COMMIT").await;
    app.receiver.accept_all();
    let mut ids = std::collections::HashSet::new();
    while count < ROWS {
        let events = app.receiver.await_accepted(1).await;
        count += events.len();
        ids.extend(events.iter().map(|event| event["data"]["id"].as_u64()));
    }
    assert_eq!((ids.len(), app.logged_events().await.len()), (ROWS, 0));
    assert_eq!(app.db.rows(&connection).await, first);
    // The process peaks near 200 MiB whatever the size. Buffering these rows would add 215 MiB to its idle 60.
    let peak = app.process.statistic("status", "VmHWM:");
    assert!(peak.is_none_or(|kibibytes| kibibytes < 250 << 10), "{peak:?}");
}

#[tokio::test]
async fn a_standby_takes_over_from_one_that_stops_dies_or_freezes() {
    let project =
        Project::logged(ITEMS, LOG_ALL).await.with("dispatch.lease = '2s'\nlog.snapshot = 'never'").migrated();
    project.db.run(&counting(20, 0)).await;
    let (mut reader, mut events) = (Instance::start(&project, "first").await, Vec::new());
    for (round, signal) in ["TERM", "KILL", "STOP"].into_iter().enumerate() {
        let standby = Instance::start(&project, signal).await;
        let is_reader = |it: &Instance| {
            project.json("status")["log"]["reader"]
                .as_str()
                .is_some_and(|name| name.ends_with(&format!(":{}", it.process.id())))
        };
        assert!(is_reader(&reader));
        for step in 1..=20 {
            project.db.run("UPDATE items SET n = n + 1").await;
            if step == 10 {
                reader.process.signal(signal);
            }
        }
        eventually("the takeover", async || is_reader(&standby).then_some(())).await;
        events.extend(project.logged_events().await);
        assert!(round > 0 || events.len() == 20 * 21, "a handover repeated events");
        if signal == "STOP" {
            reader.process.signal("CONT");
            // The old leader finds that its lease is gone, or that the transaction in which it froze was ended.
            reader.process.await_log("the log capture has an error").await;
            assert!(is_reader(&standby));
        }
        reader = standby;
    }
    assert_counted(&first_deliveries(events), 20, 60);
}

#[tokio::test]
async fn a_reader_stores_the_events_of_a_sink_that_only_a_newer_instance_has() {
    let (mut app, second) = (items("").await, Receiver::start());
    app.configure(&second_sink(&second));
    let _newer = Instance::start(&app, "newer").await;
    app.db.run(&counting(5, 3)).await;
    assert_counted(&app.receiver.await_accepted(20).await, 5, 3);
    await_backlog(&app, "second", 20).await;
    app.process.stop("TERM");
    assert_counted(&second.await_accepted(20).await, 5, 3);
    assert_eq!(app.logged_events().await.len(), 0);
}

on!(the_journal_does_not_repeat_what_was_parked_just_before_a_crash, postgres Postgres, mysql Mysql);

async fn the_journal_does_not_repeat_what_was_parked_just_before_a_crash(engine: Engine) {
    let rules = "items { capture: log; emit-events: insert, update }";
    let (mut app, second) = (super::logged(engine, ITEMS, rules).await.serve().await, Receiver::start());
    app.await_log_read().await;
    app.configure(&second_sink(&second));
    let mut newer = Instance::start(&app, "newer").await;
    app.db.run("INSERT INTO items VALUES (1, 0); UPDATE items SET n = 1").await;
    await_backlog(&app, "second", 2).await;
    let keep = "CREATE TABLE kept_cursors AS SELECT cursors FROM __afterword_logs;
        CREATE TABLE kept_journal AS SELECT * FROM __afterword_journal";
    app.db.run(keep).await;
    second.refuse(400, |request| op(&request.events[0]) == "update");
    app.process.stop("TERM");
    app.db.await_count("__afterword_deliveries WHERE state = 'dead'", 1).await;
    newer.process.stop("TERM");

    // A crash leaves this state if it comes before the sink's cursor is stored.
    let rewind = "UPDATE __afterword_logs SET cursors = (SELECT cursors FROM kept_cursors);
        DELETE FROM __afterword_journal; INSERT INTO __afterword_journal SELECT * FROM kept_journal";
    app.db.run(rewind).await;
    second.accept_all();
    app.restart().await;
    app.db.run("UPDATE items SET n = 2").await;
    app.await_log_read().await;
    await_backlog(&app, "second", 0).await;
    assert_eq!(summaries(second.take_accepted()), ["insert 1 {id:1,n:0}", "update 1 {id:1,n:2}"]);
    assert_eq!(app.db.count("__afterword_deliveries WHERE state = 'dead'").await, 1);
}

#[tokio::test]
async fn a_replay_leaves_alone_a_sink_that_has_yet_to_get_the_event() {
    let (mut app, second) = (items("sinks.hook.max-attempts = 1").await, Receiver::start());
    app.configure(&second_sink(&second));
    let _newer = Instance::start(&app, "newer").await;
    app.receiver.refuse(400, |request| op(&request.events[0]) == "update");
    app.db.run(&counting(1, 1)).await;
    app.db.await_count("__afterword_deliveries WHERE state = 'dead'", 1).await;
    await_backlog(&app, "second", 2).await;

    app.succeed(&["events", "replay", "--key", "1"]);
    assert_eq!(app.db.rows("SELECT count(DISTINCT sink_id)::text FROM __afterword_deliveries").await, ["1"]);
    app.process.stop("TERM");
    assert_counted(&second.await_accepted(2).await, 1, 1);
}
