//! Limits on rows, time and connections, and fairness between callers.

use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::timeout;

use super::undo::{DEFERRABLE, write};
use crate::support::{App, COUNTERS, EMIT_ALL, Engine, Project, SHOP, assert_contains, eventually};

on_every_database!(
    each_limit_on_rows_is_named,
    a_slow_read_is_stopped,
    a_write_that_waits_too_long_is_undone,
    a_full_size_batch_works,
    requests_that_fill_the_pool_stop_neither_delivery_nor_readyz
);
on!(mutations_that_wait_for_locks_leave_connections_to_other_callers, postgres Postgres, mysql Mysql);
on!(no_lock_stops_other_callers_and_each_waiter_runs_once, postgres Postgres, mysql Mysql);

async fn each_limit_on_rows_is_named(engine: Engine) {
    let rows = "INSERT INTO customers (name) VALUES ('a'); INSERT INTO orders (customer_id) VALUES (1), (1), (1), (1);";
    let limits = r#"limits = { page-rows = 4, response-rows = 10, cascade-rows = 3, response-size = "2KiB" }"#;
    let rules = [EMIT_ALL, ":root { batch-max-size: 2 } order_items { batch-max-size: 3 }"].concat();
    let app = Project::new(engine, &[SHOP, rows].concat(), &rules).await.with(limits).serve().await;
    let long = "x".repeat(600);
    app.write_one(&format!(r#"customers(update: {{id: 1, name: "{long}"}})"#)).await;
    app.query("{ orders(limit: 4) { data { customers { id } } } }").await.data();
    app.write_one(&format!("order_items_batch(actions: [{}])", "{insert: {order_id: 1}}".repeat(3))).await;
    for (query, limit) in [
        ("{ orders(limit: 5) { total } }", "page-rows"),
        ("{ orders { data { customers { orders { data { id } } } } } }", "response-rows"),
        ("{ orders { data { customers { name } } } }", "response-size"),
        ("mutation { orders_batch(actions: [{insert: {}}, {insert: {}}, {insert: {}}]) }", "batch-max-size"),
        ("mutation { orders(sync: {order_items: [{}, {}]}) }", "batch-max-size"),
        ("mutation { customers(delete: {id: 1}) }", "cascade-rows"),
        ("mutation { customers(sync: {id: 1, orders: []}) }", "cascade-rows"),
    ] {
        assert_contains(&app.query(query).await.error("TOO_LARGE"), &[limit]);
    }
    assert_eq!(app.db.count("orders").await, 4);
}

async fn a_slow_read_is_stopped(engine: Engine) {
    let endless =
        "CREATE VIEW endless AS WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT i FROM n; ";
    // MySQL limits recursion, so its view sleeps instead.
    let sleepy = "CREATE VIEW endless AS SELECT 1 AS i WHERE sleep(100) + sleep(100) = 0; ";
    // SQL Server limits recursion too, so its view is a huge cross join.
    let digits = Vec::from_iter(
        (0..12).map(|at| format!("(VALUES (0), (1), (2), (3), (4), (5), (6), (7), (8), (9)) d{at} (i{at})")),
    );
    let sum = Vec::from_iter((0..12).map(|at| format!("i{at}"))).join(" + ");
    let vast = format!("CREATE VIEW endless AS SELECT i0 AS i FROM {} WHERE ({sum}) % 200 = 199; ", digits.join(", "));
    let endless = engine.pick(endless, endless, sleepy, &vast);
    let settings = r#"limits.request-time = "1s"
                      database.pool = 1"#;
    let app = Project::new(engine, &[endless, COUNTERS].concat(), "").await.with(settings).serve().await;
    assert_contains(&app.query("{ endless { total } }").await.error("TOO_LARGE"), &["request-time"]);
    app.query("{ counters { total } }").await.data();
}

async fn a_write_that_waits_too_long_is_undone(engine: Engine) {
    let schema = [COUNTERS, "; INSERT INTO counters (n) VALUES (0)"].concat();
    // Babelfish can take seconds over a connection's first statements.
    let limit = format!("limits.request-time = '{}s'", engine.pick(1, 1, 1, 10));
    let app = Project::new(engine, &schema, EMIT_ALL).await.with(&limit).serve().await;
    let other = app.db.second_connection().await;
    other.run("BEGIN; UPDATE counters SET n = 1").await;
    for fields in ["counters(update: {id: 1, n: 2})", "a: counters(insert: {}) b: counters(update: {id: 1, n: 2})"] {
        app.mutate(fields).await.error(engine.pick("UNAVAILABLE", "TOO_LARGE", "TOO_LARGE", "TOO_LARGE"));
    }
    other.run("COMMIT").await;
    app.write_one("counters(insert: {id: 9, n: 9})").await;
    assert_eq!(app.db.rows("SELECT n FROM counters ORDER BY id").await, ["1", "9"]);
    assert_eq!(app.changes().await, ["counters.insert 9"]);
}

async fn a_full_size_batch_works(engine: Engine) {
    let app: App = Project::new(engine, COUNTERS, EMIT_ALL).await.with("sinks.hook.batch = 1000").serve().await;
    for (verb, rest) in [("insert", ", n: 1"), ("upsert", ", n: 2"), ("delete", "")] {
        let actions: String = (1..=10_000).map(|id| format!("{{{verb}: {{id: {id}{rest}}}}}")).collect();
        assert_eq!(app.write_one(&format!("counters_batch(actions: [{actions}])")).await, 10_000);
    }
    assert_eq!(app.events().await.len(), 30_000);
}

async fn requests_that_fill_the_pool_stop_neither_delivery_nor_readyz(engine: Engine) {
    let schema = [COUNTERS, "; INSERT INTO counters (n) VALUES (0)"].concat();
    // SQLite has no row locks, so endless reads fill its pool instead.
    let endless =
        "; CREATE VIEW endless AS WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT i FROM n";
    let (pool, update) = (1, "mutation { counters(update: {id: 1, n: 2}) }");
    let project = Project::new(engine, &(schema + engine.pick(endless, "", "", "")), EMIT_ALL).await;
    let app = project.with(&format!("database.pool = {pool}\nlimits.request-time = '10m'")).serve().await;
    let other = app.db.second_connection().await;
    if engine != Engine::Sqlite {
        other.run("BEGIN; UPDATE counters SET n = 1").await;
    }
    let stuck = join_all((0..pool).map(|_| app.query(engine.pick("{ endless { total } }", update, update, update))));
    let meanwhile = async {
        let probe = || timeout(Duration::from_millis(500), app.query("{ counters { total } }"));
        eventually("the pool to fill", async || probe().await.err()).await;
        app.db.add_events(1, "7", 0).await;
        app.receiver.await_accepted(1).await;
        assert_eq!(app.get("/readyz").await.status, 200);
        assert_contains(&app.get("/metrics").await.text, &["afterword_database_up 1"]);
    };
    tokio::select! {
        _ = stuck => panic!("the requests did not wait"),
        () = meanwhile => {}
    }
}

async fn mutations_that_wait_for_locks_leave_connections_to_other_callers(engine: Engine) {
    let rows = Vec::from_iter((1..=21).map(|id| format!("({id}, 0)"))).join(", ");
    let schema = format!("{SHOP} {COUNTERS}; INSERT INTO counters VALUES {rows}");
    let app = Project::new(engine, &schema, EMIT_ALL).await.with("limits.request-time = '40s'").serve().await;
    let update = async |id| app.write_one(&format!("counters(update: {{id: {id}, n: 2}})")).await;
    let waiting = engine.pick(
        "",
        "pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'",
        "information_schema.processlist WHERE db = database() AND id <> connection_id() AND info LIKE '%counters%'",
        "",
    );
    let other = app.db.second_connection().await;
    // In the first case all mutations wait for one row, and in the second each waits for its own.
    for (locked, waiters, unrelated) in
        [(1, 4, "counters(update: {id: 21, n: 1})"), (20, 12, r#"customers(insert: {name: "Ann"})"#)]
    {
        other.run("BEGIN").await;
        for id in 1..=locked {
            other.run(&format!("UPDATE counters SET n = 1 WHERE id = {id}")).await;
        }
        let meanwhile = async {
            app.db.await_count(waiting, waiters).await;
            app.query("{ counters { total } }").await.data();
            app.write_one(unrelated).await;
            other.run("COMMIT").await;
        };
        tokio::join!(join_all((0..40).map(|n| update(1 + n % locked))), meanwhile);
    }
}

async fn no_lock_stops_other_callers_and_each_waiter_runs_once(engine: Engine) {
    let child = |name| format!("CREATE TABLE {name} (id {{key}}, p integer, FOREIGN KEY (p) REFERENCES parents (id))");
    let schema = format!(
        "CREATE TABLE parents (id integer PRIMARY KEY, n integer, version integer); {}; {}; {COUNTERS};
         CREATE TABLE closed (id integer PRIMARY KEY); INSERT INTO parents VALUES (1, 0, 1), (2, 0, 1)",
        child("sons"),
        child("daughters"),
    );
    let waiting = engine.pick(
        "",
        "pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'",
        "information_schema.processlist WHERE db = database() AND command = 'Query' AND time >= 1",
        "",
    );
    let row = ["BEGIN; UPDATE parents SET n = n WHERE id = 1; SELECT n FROM parents WHERE id = 1 FOR UPDATE", "COMMIT"];
    let table = engine.pick(
        ["", ""],
        ["BEGIN; LOCK closed", "COMMIT"],
        ["LOCK TABLES closed WRITE", "UNLOCK TABLES"],
        ["", ""],
    );
    for pool in [16, 4] {
        let project = Project::new(engine, &schema, &format!("{EMIT_ALL} parents {{ {DEFERRABLE} }}")).await;
        let app = project.with(&format!("database.pool = {pool}\nlimits.request-time = '10m'")).serve().await;
        let mut undos = Vec::new();
        for version in 1..=20 {
            let set = write(&app, &format!("parents(update: {{id: 1, n: {version}, version: {version}}})")).await;
            undos.push(format!("mutation {{ undo(changeSetId: {set}, dryRun: true) {{ undoneRows }} }}"));
        }
        let inserts = ["sons", "daughters"].map(|child| format!("mutation {{ {child}(insert: {{p: 1}}) }}"));
        let reads =
            ["{ closed { data { id } } }", "{ closed(filter: {id: {_eq: 1}}) { data { id } } }"].map(str::to_owned);
        let other = app.db.second_connection().await;
        for ([lock, unlock], queries) in [(row, &undos[..]), (row, &inserts), (row, &inserts[..1]), (table, &reads)] {
            other.run(lock).await;
            let meanwhile = async {
                eventually("requests to wait", async || (app.db.count(waiting).await >= pool / 2).then_some(())).await;
                app.query("{ counters { total } }").await.data();
                app.write_one("sons(insert: {p: 2})").await;
                other.run(unlock).await;
            };
            let (replies, ()) =
                tokio::join!(join_all(queries.iter().cycle().take(20).map(|it| app.query(it))), meanwhile);
            for reply in replies {
                reply.data();
            }
        }
        assert_eq!((app.db.count("sons").await, app.db.count("daughters").await), (34, 10));
        assert_eq!(app.events().await.len(), 64);
    }
}
