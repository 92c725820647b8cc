//! The outbox and relayed tables after a failover or restore that loses committed transactions.

mod table_changes;

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;

use serde_json::{Value, json};

use crate::conformance::undo::{DEFERRABLE, write};
use crate::support::{
    Answer, App, Cluster, Database, Engine, Nats, Project, Proxy, Recovery, assert_contains, eventually,
};

const SCHEMA: &str = "CREATE TABLE counters (id {key}, n integer); CREATE TABLE orders (id {key}, version integer);
    CREATE TABLE outbox (id {key}, aggregate_id text, type text, payload text)";
const EACH: usize = 100;

fn rules() -> String {
    format!("counters {{ emit-events: insert, update }} outbox {{ relay: poll }} orders {{ {DEFERRABLE} }}")
}

/// Adds uniquely numbered events for one key to the outbox and the relayed table, as another program would.
async fn add_events(app: &App, numbers: std::ops::Range<usize>) {
    let rows = |start: &str| Vec::from_iter(numbers.clone().map(|n| format!(r#"({start}, '{{"id": 1, "n": {n}}}')"#)));
    let (own, relayed) = (rows("'{schema}.counters', 'update'").join(", "), rows("'1', 'Counted'").join(", "));
    app.db.run(&format!("INSERT INTO __outbox (aggregate, op, payload) VALUES {own}")).await;
    app.db.run(&format!("INSERT INTO outbox (aggregate_id, type, payload) VALUES {relayed}")).await;
}

async fn await_delivery(app: &App) {
    app.await_delivery().await;
    app.db.await_count("outbox WHERE published_at IS NULL", 0).await;
}

fn number(event: &Value) -> usize {
    event["data"]["n"].as_u64().unwrap() as usize
}

/// Asserts that a consumer that drops duplicates gets `0..count` from each source, once and in order.
#[track_caller]
fn assert_delivered(app: &App, count: usize) {
    let (mut by_message_id, mut by_id) = (HashMap::new(), HashMap::new());
    let mut firsts: HashMap<String, Vec<Value>> = HashMap::new();
    for request in app.receiver.requests() {
        let event = &request.events[0];
        if event["type"] != "Counted" {
            assert!(event["id"].as_str().unwrap().parse::<u64>().unwrap() < 1 << 53);
            assert_eq!(*by_id.entry(event["id"].clone()).or_insert(number(event)), number(event), "{event}");
        }
        match by_message_id.insert(request.header("webhook-id").to_owned(), number(event)) {
            Some(earlier) => assert_eq!(earlier, number(event), "{event}"),
            None => firsts.entry(event["source"].to_string()).or_default().push(event.clone()),
        }
    }
    assert_eq!(firsts.len(), 2);
    for (source, events) in firsts {
        assert_eq!(Vec::from_iter(events.iter().map(number)), Vec::from_iter(0..count), "{source}");
        assert!(events.is_sorted_by(|a, b| a["sequence"].as_str() < b["sequence"].as_str()), "{source}");
    }
}

fn divergences(app: &App) -> Vec<Value> {
    app.json("status")["divergences"].as_array().unwrap().clone()
}

/// The number of events that a round loses, and the number written afterwards, whose ids go past the lost ones.
const LOST: usize = 3;
const NEW: usize = 5;

/// The process is frozen or dead while another program writes to the restored database. One event of each table is
/// pending in each backup, and so is sent twice.
async fn restore_in_every_way(mut cluster: Cluster, is_restarted: bool) {
    let mut app = Project::on(&cluster, SCHEMA, &rules()).await.with("dispatch.lease = '1s'").serve().await;
    let (mut sent, mut sets) = (0, HashSet::new());
    // MySQL's own server comes without MariaDB's tools.
    let has_tools = app.db.engine == Engine::Postgres || app.db.is_mariadb().await;
    let is_possible = |recovery: &Recovery| has_tools || matches!(recovery, Recovery::Standby | Recovery::DiskCopy);
    for (round, recovery) in Recovery::ALL.into_iter().filter(is_possible).enumerate() {
        app.receiver.answer(|_| Answer::Status(503));
        add_events(&app, sent..sent + 1).await;
        let backup = cluster.back_up(recovery).await;
        app.receiver.accept_all();
        add_events(&app, sent + 1..sent + 1 + LOST).await;
        assert!(sets.insert(write(&app, "orders(insert: {})").await), "{recovery:?}");
        await_delivery(&app).await;
        sent += 1 + LOST;

        if is_restarted {
            app.process.kill();
        } else if recovery != Recovery::DumpInPlace {
            // A frozen process could hold a lock that loading a dump needs.
            app.process.signal("STOP");
        }
        cluster.restore(backup).await;
        app.db = cluster.connect().await;
        add_events(&app, sent..sent + NEW).await;
        sent += NEW;
        if is_restarted {
            app.restart().await
        } else {
            app.process.signal("CONT")
        }
        await_delivery(&app).await;
        assert_delivered(&app, sent);
        let reported = divergences(&app);
        assert_eq!(reported.iter().filter(|it| it["last_lost_id"].is_i64()).count(), 2 * (round + 1), "{recovery:?}");
    }
    assert!(sets.insert(write(&app, "orders(insert: {})").await));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn postgres_is_restored_under_a_running_process() {
    restore_in_every_way(Cluster::create().await, false).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn postgres_is_restored_between_two_runs() {
    restore_in_every_way(Cluster::create().await, true).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn mariadb_is_restored_under_a_running_process() {
    restore_in_every_way(Cluster::mysql("").await, false).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn mariadb_is_restored_between_two_runs() {
    restore_in_every_way(Cluster::mysql("").await, true).await;
}

/// Returns the files in which the process keeps state outside the database.
fn checkpoints(app: &App) -> impl Iterator<Item = PathBuf> {
    let paths = app.directory.path().read_dir().unwrap().map(|entry| entry.unwrap().path());
    paths.filter(|path| path.extension().is_some_and(|it| it.len() == 16))
}

fn forget_checkpoints(app: &App) {
    for path in checkpoints(app) {
        std::fs::remove_file(path).unwrap();
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn ids_stay_unique_on_a_machine_that_knows_nothing_of_the_lost_commits() {
    for mut cluster in [Cluster::create().await, Cluster::mysql("").await] {
        let mut app = Project::on(&cluster, SCHEMA, &rules()).await.serve().await;
        for (round, recovery) in [Recovery::DiskCopy, Recovery::Standby].into_iter().enumerate() {
            let (backup, sent) = (cluster.back_up(recovery).await, round * (LOST + NEW));
            add_events(&app, sent..sent + LOST).await;
            await_delivery(&app).await;
            app.process.kill();
            forget_checkpoints(&app);
            cluster.restore(backup).await;
            app.db = cluster.connect().await;
            add_events(&app, sent + LOST..sent + LOST + NEW).await;
            app.restart().await;
            await_delivery(&app).await;
        }
        assert_delivered(&app, 2 * (LOST + NEW));
        assert_contains(&app.succeed(&["status"]), &["diverged: The database was replaced", "may have lost events"]);
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_machine_that_stopped_before_the_dump_does_not_vouch_for_what_others_sent() {
    for mut cluster in [Cluster::create().await, Cluster::mysql("").await] {
        let mut app = Project::on(&cluster, SCHEMA, &rules()).await.serve().await;
        if app.db.engine == Engine::Mysql && !app.db.is_mariadb().await {
            continue;
        }
        add_events(&app, 0..1).await;
        let mut sets = HashSet::from([write(&app, "orders(insert: {})").await]);
        await_delivery(&app).await;
        app.process.stop("TERM");
        let files = Vec::from_iter(checkpoints(&app).map(|path| (std::fs::read(&path).unwrap(), path)));
        let backup = cluster.back_up(Recovery::DumpInPlace).await;

        app.restart().await;
        add_events(&app, 1..1 + LOST).await;
        assert!(sets.insert(write(&app, "orders(insert: {})").await));
        await_delivery(&app).await;
        app.process.stop("TERM");
        cluster.restore(backup).await;
        for (content, path) in files {
            std::fs::write(path, content).unwrap();
        }

        app.db = cluster.connect().await;
        app.restart().await;
        add_events(&app, 1 + LOST..1 + LOST + NEW).await;
        assert!(sets.insert(write(&app, "orders(insert: {})").await));
        await_delivery(&app).await;
        assert_delivered(&app, 1 + LOST + NEW);
        assert_eq!(divergences(&app).len(), 2);
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn delivery_waits_while_a_dump_has_replaced_the_system_tables_and_not_yet_the_relay() {
    let schema = "CREATE TABLE outbox (id {key}, aggregate_id text, type text, payload text)";
    let project = Project::new(Engine::Mysql, schema, "outbox { relay: poll }").await;
    project.receiver.refuse(400, |request| request.events[0]["data"] == 1);
    let mut app = project.serve().await;
    let add = "INSERT INTO outbox (aggregate_id, payload) VALUES";
    app.db.run(&format!("{add} ('k', '1'), ('k', '2')")).await;
    app.db.await_count("outbox WHERE published_at IS NULL", 1).await;
    app.db.await_later_second_than_creation().await;
    let columns = "id, aggregate_id, payload, published_at";
    app.db.run("CREATE TABLE dumped_epochs LIKE __afterword_epochs; CREATE TABLE dumped LIKE outbox").await;
    app.db.run("INSERT INTO dumped_epochs SELECT * FROM __afterword_epochs").await;
    app.db.run(&format!("INSERT INTO dumped ({columns}) SELECT {columns} FROM outbox")).await;
    app.db.run(&format!("{add} ('k', '3'), ('k', '4')")).await;
    app.db.await_count("outbox WHERE published_at IS NULL", 1).await;

    app.db.run("RENAME TABLE __afterword_epochs TO lost_epochs, dumped_epochs TO __afterword_epochs").await;
    app.process.await_log("the system tables have been restored").await;
    app.receiver.accept_all();
    app.db.run(&format!("RENAME TABLE outbox TO lost, dumped TO outbox; {add} ('k', '5')")).await;
    let events = app.receiver.await_accepted(4).await;
    assert_eq!(Vec::from_iter(events.iter().map(|event| event["data"].clone())), [2, 3, 4, 5]);
    assert!(events.is_sorted_by(|a, b| a["sequence"].as_str() < b["sequence"].as_str()));
    assert_eq!(app.db.count("__afterword_deliveries WHERE state = 'dead'").await, 1);
    assert_eq!(divergences(&app)[0]["last_lost_id"], 4);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_sqlite_file_is_restored() {
    let mut app = Project::new(Engine::Sqlite, SCHEMA, &rules()).await.with("dispatch.lease = '1s'").serve().await;
    let (file, backup, mut sets) = (app.path("test.db"), app.path("backup.db"), HashSet::new());
    for (round, is_overwritten) in [true, false].into_iter().enumerate() {
        let sent = round * (LOST + NEW);
        _ = std::fs::remove_file(&backup);
        app.db.run(&format!("VACUUM INTO '{}'", backup.display())).await;
        add_events(&app, sent..sent + LOST).await;
        assert!(sets.insert(write(&app, "orders(insert: {})").await));
        await_delivery(&app).await;
        app.process.kill();
        let url = app.db.url.clone();
        app.db = Database::connect(Engine::Sqlite, "sqlite::memory:".into()).await;
        if is_overwritten {
            std::fs::copy(&backup, &file).unwrap();
        } else {
            std::fs::rename(&backup, &file).unwrap();
            forget_checkpoints(&app);
        }
        app.db = Database::connect(Engine::Sqlite, url).await;
        add_events(&app, sent + LOST..sent + LOST + NEW).await;
        app.restart().await;
        await_delivery(&app).await;
        assert_eq!(divergences(&app).len(), 2 * (round + 1));
    }
    assert!(sets.insert(write(&app, "orders(insert: {})").await));
    assert_delivered(&app, 2 * (LOST + NEW));
}

#[tokio::test]
async fn a_sqlite_file_is_overwritten_before_what_was_sent_is_recorded() {
    let mut app = Project::new(Engine::Sqlite, SCHEMA, &rules()).await.with("dispatch.lease = '1s'").serve().await;
    let (backup, url) = (app.path("backup.db"), app.db.url.clone());
    app.db.run(&format!("VACUUM INTO '{}'", backup.display())).await;
    app.receiver.answer(|_| Answer::Hang);
    add_events(&app, 0..1).await;
    app.receiver.await_requests(2, |_| true).await;
    // A crash without a restore is not a divergence.
    app.restart().await;
    app.receiver.await_requests(4, |_| true).await;
    assert_eq!(divergences(&app).len(), 0);

    app.process.kill();
    app.db = Database::connect(Engine::Sqlite, "sqlite::memory:".into()).await;
    std::fs::copy(&backup, app.path("test.db")).unwrap();
    app.db = Database::connect(Engine::Sqlite, url).await;
    add_events(&app, 1..1 + NEW).await;
    app.receiver.accept_all();
    app.restart().await;
    await_delivery(&app).await;
    assert_eq!(divergences(&app).len(), 2);
    assert_delivered(&app, 1 + NEW);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn jetstream_stores_every_event_after_a_failover() {
    let (mut cluster, nats) = (Cluster::create().await, Nats::create("").await);
    let project = Project::on(&cluster, SCHEMA, &rules()).await;
    let mut app = project.with(&nats.sink("stream = 'EVENTS'")).serve().await;
    let backup = cluster.back_up(Recovery::Standby).await;
    add_events(&app, 0..EACH).await;
    await_delivery(&app).await;
    cluster.restore(backup).await;
    app.db = cluster.connect().await;
    add_events(&app, EACH..2 * EACH).await;
    await_delivery(&app).await;

    assert_delivered(&app, 2 * EACH);
    let stored = nats.events("EVENTS").await;
    assert_eq!((stored.iter().filter(|event| number(event) >= EACH).count(), stored.len()), (2 * EACH, 4 * EACH));
    let mut relayed = stored.iter().filter(|event| event["type"] == "Counted");
    assert!(relayed.all(|event| event["id"].as_str().unwrap().parse() == Ok(number(event) % EACH + 1)));
    assert_contains(&app.succeed(&["status"]), &["went back in time", "lost the events of __outbox up to 100"]);
    let overview =
        app.console(&json!({"sub": "operator", "roles": ["operator"]}), "delivery.overview", json!({})).await.ok_json();
    assert_eq!(overview["findings"][0]["health"], "diverged", "{overview}");

    let last = app.receiver.requests().into_iter().rfind(|request| request.events[0]["type"] == "Counted").unwrap();
    app.receiver.take_accepted();
    app.succeed(&["events", "replay", "--id", "100", "--table", "outbox", "--sink", "hook"]);
    assert_eq!(app.receiver.await_accepted(1).await, last.events);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_restart_is_no_divergence_and_events_in_flight_keep_their_ids() {
    for mut cluster in [Cluster::create().await, Cluster::mysql("").await] {
        let mut app = Project::on(&cluster, SCHEMA, &rules()).await.serve().await;
        app.receiver.answer(|_| Answer::Hang);
        add_events(&app, 0..3).await;
        app.receiver.await_requests(2, |_| true).await;
        cluster.server.crash();
        app.receiver.accept_all();
        cluster.start().await;
        app.db = cluster.connect().await;
        add_events(&app, 3..6).await;
        await_delivery(&app).await;
        assert_delivered(&app, 6);
        assert_eq!(divergences(&app), [] as [Value; 0]);
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn an_outbox_whose_ids_cannot_be_moved_stops_until_it_is_fixed() {
    let mut cluster = Cluster::create().await;
    let project = Project::on(&cluster, SCHEMA, &rules()).await.migrated();
    let identity = "ALTER TABLE __outbox ALTER id DROP DEFAULT, ALTER id TYPE integer; DROP SEQUENCE __outbox_id_seq;
        ALTER TABLE __outbox ALTER id ADD GENERATED ALWAYS AS IDENTITY";
    project.db.run(identity).await;
    let mut app = project.serve().await;
    let backup = cluster.back_up(Recovery::BaseBackup).await;
    add_events(&app, 0..LOST).await;
    await_delivery(&app).await;
    cluster.restore(backup).await;
    app.db = cluster.connect().await;
    add_events(&app, LOST..LOST + NEW).await;

    let error =
        eventually("the stop", async || divergences(&app).iter().find_map(|it| it["error"].as_str().map(String::from)))
            .await;
    assert_eq!(app.db.count("__outbox WHERE dispatched_at IS NULL").await, NEW);
    app.db.run(error.rsplit('`').nth(1).unwrap()).await;
    await_delivery(&app).await;
    assert_delivered(&app, LOST + NEW);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_write_that_is_open_while_the_ids_move_keeps_its_place() {
    for mut cluster in [Cluster::create().await, Cluster::mysql("").await] {
        let mut app = Project::on(&cluster, SCHEMA, &rules()).await.serve().await;
        let backup = cluster.back_up(Recovery::DiskCopy).await;
        add_events(&app, 0..2).await;
        await_delivery(&app).await;
        app.process.kill();
        cluster.restore(backup).await;
        app.db = cluster.connect().await;
        app.db.run("BEGIN").await;
        add_events(&app, 2..3).await;
        app.restart().await;
        let moved = app.db.engine.pick(
            "",
            "__outbox_id_seq WHERE last_value > 1e15",
            "information_schema.tables WHERE table_name = '__outbox' AND auto_increment > 1e15",
            "",
        );
        let other = cluster.connect().await;
        other.run(other.engine.pick("", "", "SET @a = 1 /*!80000 , information_schema_stats_expiry = 0 */", "")).await;
        other.await_count(moved, 1).await;
        add_events(&app, 3..4).await;
        app.db.run("COMMIT").await;
        await_delivery(&app).await;
        assert_delivered(&app, 4);
    }
}

/// Restarts Afterword, and adds events just before the statement with `parts` reaches the database.
async fn add_events_before(app: &mut App, parts: &'static [&'static str], numbers: std::ops::Range<usize>) -> Proxy {
    let proxy = Proxy::pausing(&app.db, parts).await;
    app.configure(&format!("database.url = '{}'", proxy.url));
    app.restart().await;
    proxy.await_statement().await;
    add_events(app, numbers).await;
    proxy.release();
    proxy
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_write_that_commits_while_a_restore_is_examined_gets_a_new_id() {
    let mut cluster = Cluster::create().await;
    let mut app = Project::on(&cluster, SCHEMA, &rules()).await.serve().await;
    let backup = cluster.back_up(Recovery::DiskCopy).await;
    add_events(&app, 0..2).await;
    await_delivery(&app).await;
    app.process.kill();
    cluster.restore(backup).await;
    app.db = cluster.connect().await;

    // This statement finds the last row of the old epoch, after an earlier statement found no new row.
    let _proxy = add_events_before(&mut app, &[r#""__outbox" t"#, r#"ORDER BY t."id" DESC"#], 2..4).await;
    await_delivery(&app).await;
    assert_delivered(&app, 4);
}
