//! Rows with random ids keep their key's order, also if Afterword has not seen them arrive, or else are refused.

use super::{COLUMNS, numbers};
use crate::log::logged;
use crate::support::{Engine, Project, assert_contains};

on_every_database!(rows_from_before_migrate_keep_their_order);
on_every_log!(a_snapshot_keeps_the_order_of_creation);
on!(rows_from_before_migrate_are_refused_if_their_order_is_unknown, mysql Mysql; true);

const UNKNOWN: &str = "among the others of its key is unknown";

fn table(name: &str, more_columns: &str) -> String {
    format!("CREATE TABLE {name} (id varchar(9) PRIMARY KEY, {COLUMNS}{more_columns});")
}

/// Rows 1 to 3 of one key, in the opposite order of their ids. Row 1 is updated last, which moves it on PostgreSQL.
fn timed_backlog() -> String {
    table("outbox", ", created_at timestamp")
        + "INSERT INTO outbox VALUES ('z', 'k', 'T', '1', '2024-01-01'), ('y', 'k', 'T', '2', '2024-01-02'),
             ('x', 'k', 'T', '3', '2024-01-03');
           UPDATE outbox SET type = 'U' WHERE id = 'z'"
}

async fn rows_from_before_migrate_keep_their_order(engine: Engine) {
    let project = Project::new(engine, &timed_backlog(), "outbox { relay: poll }").await.migrated();
    // The order of insertion counts from now on, whatever the time says.
    let insert = "INSERT INTO outbox (id, aggregate_id, payload, created_at) VALUES";
    project.db.run(&format!("{insert} ('b', 'k', '4', '2023-01-02'); {insert} ('a', 'k', '5', '2023-01-01')")).await;
    assert_eq!(numbers(&project.serve().await.receiver.await_accepted(5).await), [1, 2, 3, 4, 5]);
}

async fn a_snapshot_keeps_the_order_of_creation(engine: Engine) {
    let app = logged(engine, &timed_backlog(), "outbox { relay: log }").await.serve().await;
    assert_eq!(numbers(&app.receiver.await_accepted(3).await), [1, 2, 3]);
}

#[tokio::test]
async fn postgres_rows_that_fill_the_room_of_deleted_ones_keep_their_order() {
    let project = Project::new(Engine::Postgres, &table("outbox", ""), "outbox { relay: poll }").await;
    let insert = |id: &str, n: u64| format!("INSERT INTO outbox VALUES ('{id}', 'k', 'T', '{n}')");
    for step in
        [&insert("a", 0), &insert("z", 1), "DELETE FROM outbox WHERE id = 'a'", "VACUUM outbox", &insert("y", 2)]
    {
        project.db.run(step).await;
    }
    // Another test's transaction may have kept the vacuum from freeing the room, so the first row also moves this way.
    project.db.run("CLUSTER outbox USING outbox_pkey").await;
    assert_eq!(project.db.rows("SELECT payload FROM outbox").await, ["2", "1"]);
    assert_eq!(numbers(&project.serve().await.receiver.await_accepted(2).await), [1, 2]);
}

async fn rows_from_before_migrate_are_refused_if_their_order_is_unknown(engine: Engine) {
    let two =
        |name: &str, [first, second]: [&str; 2]| format!("INSERT INTO {name} VALUES ('b', {first}), ('a', {second});");
    let timed = ", created_at timestamp";
    let cases = [
        ("untimed", "", ["'k', 'T', '1'", "'k', 'T', '2'"], true),
        ("keyless", "", ["NULL, 'T', '1'", "NULL, 'T', '2'"], true),
        ("tied", timed, ["'k', 'T', '1', '2024-01-01'", "'k', 'T', '2', '2024-01-01'"], true),
        ("partly_timed", timed, ["'k', 'T', '1', '2024-01-01'", "'k', 'T', '2', NULL"], true),
        ("member", "", [r#"'k', 'T', '{"n": 1}'"#, r#"'l', 'T', '{"n": 1}'"#], true),
        ("two_members", "", [r#"'k', 'T', '{"n": 1}'"#, r#"'k', 'T', '{"n": 2}'"#], engine == Engine::SqlServer),
        ("two_keys", "", ["'k', 'T', '1'", "'l', 'T', '2'"], false),
        ("one_sent", ", published_at timestamp", ["'k', 'T', '1', '2024-01-01'", "'k', 'T', '2', NULL"], false),
        ("skipped", "", ["'k', 'T', '1'", "'k', 'T', '2'"], false),
        ("declared", "", ["'k', 'T', '1'", "'k', 'T', '2'"], false),
    ];
    let schema = String::from_iter(cases.map(|(name, columns, rows, _)| table(name, columns) + &two(name, rows)));
    let rules = cases.map(|case| case.0).join(", ")
        + " { relay: poll } member, two_members { relay-key: payload.n }
           skipped { relay-start: now } declared { relay-order: id }";
    let report = Project::new(engine, &schema, &rules).await.fail(&["migrate"]);
    assert_contains(&report, &["`relay-order`"]);
    for (name, _, _, is_refused) in cases {
        assert_eq!(report.contains(&format!(".{name}` {UNKNOWN}")), is_refused, "{name}: {report}");
    }
}

#[tokio::test]
async fn a_binlog_relay_is_refused_only_if_a_snapshot_that_nobody_asked_for_has_no_order() {
    let rows = "INSERT INTO outbox VALUES ('b', 'k', 'T', '1'), ('a', 'k', 'T', '2')";
    let project = logged(Engine::Mysql, &(table("outbox", "") + rows), "outbox { relay: log }").await;
    assert_contains(&project.fail(&["migrate"]), &[UNKNOWN]);

    project.db.run("DELETE FROM outbox").await;
    let project = project.migrated();
    project.db.run(rows).await;
    assert_contains(&project.fail(&["check"]), &[UNKNOWN]);
    let mut stopped = project.spawn();
    stopped.await_log(UNKNOWN).await;
    stopped.stop("TERM");
    assert_eq!(project.receiver.requests().len(), 0);

    // The binlog still has the rows, in order.
    project.db.run("DELETE FROM outbox").await;
    let mut app = project.serve().await;
    assert_eq!(numbers(&app.receiver.await_accepted(2).await), [1, 2]);
    app.db.run("INSERT INTO outbox VALUES ('z', 'k', 'T', '3'), ('y', 'k', 'T', '4')").await;
    assert_eq!(numbers(&app.receiver.await_accepted(2).await), [3, 4]);
    app.succeed(&["log", "snapshot", "outbox"]);
    app.receiver.await_accepted(2).await;
    app.succeed(&["check"]);

    // The snapshot after a reset may have rows that were never sent.
    app.process.stop("TERM");
    app.receiver.take_accepted();
    app.succeed(&["log", "reset"]);
    assert_contains(&app.fail(&["check"]), &[UNKNOWN]);
    app.spawn().await_log(UNKNOWN).await;
    assert_eq!(app.receiver.take_accepted().len(), 0);
}

/// MariaDB numbers such rows, so there the test erases their numbers to match what MySQL stores.
#[tokio::test]
async fn mysql_rows_without_a_column_list_go_by_their_time_or_stall_delivery() {
    let schema = table("outbox", ", created_at timestamp");
    let project = Project::new(Engine::Mysql, &schema, "outbox { relay: poll }").await.migrated();
    let is_mariadb = project.db.is_mariadb().await;
    let unlisted = |id: &str, n: u64, day: u8| {
        let erase = format!("UPDATE outbox SET afterword_arrival = NULL WHERE id = '{id}';");
        format!(
            "INSERT INTO outbox VALUES ('{id}', 'k', 'T', '{n}', '2024-01-0{day}'); {}",
            if is_mariadb { &erase } else { "" }
        )
    };
    let listed = |id: &str, key: &str, n: u64, day: u8| {
        format!(
            "INSERT INTO outbox (id, aggregate_id, payload, created_at) VALUES ('{id}', '{key}', '{n}', '2024-01-0{day}');"
        )
    };
    let of_other_key = listed("o", "other", 11, 9) + &listed("n", "other", 12, 8);
    project.db.run(&(unlisted("z", 1, 1) + &listed("y", "k", 2, 2) + &unlisted("x", 3, 3) + &of_other_key)).await;
    let mut app = project.serve().await;
    let sent = numbers(&app.receiver.await_accepted(5).await);
    assert_eq!(sent.iter().partition::<Vec<u64>, _>(|n| **n < 10), (vec![1, 2, 3], vec![11, 12]));

    app.db.run(&format!("BEGIN; {}{} COMMIT", unlisted("w", 4, 4), unlisted("v", 5, 4))).await;
    app.process.await_log(UNKNOWN).await;
    assert_contains(&app.fail(&["check"]), &[UNKNOWN, "`afterword_arrival`"]);
    assert_eq!(app.receiver.take_accepted().len(), 0);
    app.db.run("UPDATE outbox SET afterword_arrival = payload WHERE id IN ('v', 'w')").await;
    assert_eq!(numbers(&app.receiver.await_accepted(2).await), [4, 5]);

    app.db.await_count("outbox WHERE published_at IS NULL", 0).await;
    let page = include_str!("../../../../docs/relays.md");
    app.db.run(page.lines().find(|line| line.starts_with("CREATE TRIGGER")).unwrap()).await;
    app.db.run("INSERT INTO outbox VALUES ('u', 'k', 'T', '6', NULL), ('t', 'k', 'T', '7', NULL)").await;
    assert_eq!(numbers(&app.receiver.await_accepted(2).await), [6, 7]);
}
