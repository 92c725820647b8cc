//! The binlog position across rotation, purging and failover.

use super::items_on;
use crate::log::{after, restart_unready, resynced, summaries};
use crate::support::{App, Cluster, Database, assert_contains, eventually};

/// MariaDB keeps a file until its transactions are on disk.
async fn purge_all_but_the_last(db: &Database) {
    db.run("FLUSH BINARY LOGS").await;
    eventually("the purge", async || {
        let position = db.binlog_position().await;
        db.run(&format!("FLUSH ENGINE LOGS; PURGE BINARY LOGS TO '{}'", position.split(':').next().unwrap())).await;
        (db.rows("SHOW BINARY LOGS").await.len() == 1).then_some(())
    })
    .await;
}

#[tokio::test]
async fn a_position_outlasts_rotation_and_crashes_but_not_a_purge() {
    let mut server = Cluster::mysql("").await;
    let project = items_on(&server).await.with("log.state-url = 'sqlite:state.db'");
    let mut app = project.serve().await;
    app.await_log_read().await;
    let script =
        "INSERT INTO items VALUES (1, 1); FLUSH BINARY LOGS; FLUSH BINARY LOGS; INSERT INTO items VALUES (2, 2)";
    assert_eq!(after(&app, script, 2).await.len(), 2);
    server.server.crash();
    server.start().await;
    app.db = server.connect().await;
    assert_eq!(after(&app, "INSERT INTO items VALUES (3, 3)", 1).await, ["insert 3 {id:3,n:3}"]);

    // Files that contain no unread transaction can be purged safely.
    app.await_log_read().await;
    app.process.stop("TERM");
    purge_all_but_the_last(&app.db).await;
    app.db.run("INSERT INTO items VALUES (4, 4)").await;
    app.restart().await;
    assert_eq!(summaries(app.logged_events().await), ["insert 4 {id:4,n:4}"]);

    app.process.stop("TERM");
    app.db.run("DELETE FROM items WHERE id > 1").await;
    purge_all_but_the_last(&app.db).await;
    restart_unready(&mut app).await;
    app.await_unready("afterword log reset").await;
    assert_contains(&app.succeed(&["status"]), &["changes were missed", "purged"]);
    app.succeed(&["log", "reset"]);
    assert_eq!(summaries(app.logged_events().await), resynced(&["read 1 {id:1,n:1}"], true));
    assert_eq!(app.db.rows("SHOW TABLES").await, ["items", "others"]);

    app.process.stop("TERM");
    let reset = if app.db.is_mariadb().await { "RESET MASTER" } else { "RESET BINARY LOGS AND GTIDS" };
    let ended = "information_schema.processlist WHERE command LIKE 'Binlog Dump%'";
    app.db.await_count(ended, 0).await;
    app.db.run(&format!("{reset}; {}", "UPDATE items SET n = n + 1;".repeat(50))).await;
    assert_contains(&app.succeed(&["status"]), &["changes were missed", "has been reset"]);
}

#[tokio::test]
async fn a_purge_of_nothing_but_afterwords_own_writes_misses_nothing() {
    let server = Cluster::mysql("").await;
    let mut app = items_on(&server).await.serve().await;
    assert_eq!(after(&app, "INSERT INTO items VALUES (1, 1)", 1).await.len(), 1);
    app.await_log_read().await;
    app.process.stop("TERM");
    purge_all_but_the_last(&app.db).await;
    app.db.run("INSERT INTO items VALUES (2, 2)").await;
    assert_eq!(app.json("status")["log"]["is_lost"], false);
    app.restart().await;
    assert_eq!(summaries(app.logged_events().await), ["insert 2 {id:2,n:2}"]);

    // The only purged transaction is the application's, and the write of the checkpoint comes after it.
    app.process.stop("TERM");
    let stored = app.db.rows("SELECT bookmark FROM __afterword_logs").await.concat();
    let mut checkpoint: serde_json::Value = serde_json::from_str(&stored).unwrap();
    let executed = if app.db.is_mariadb().await { "SELECT @@gtid_binlog_pos" } else { "SELECT @@gtid_executed" };
    checkpoint["anchor"]["gtids"] = app.db.rows(executed).await.concat().into();
    app.db.run("DELETE FROM items").await;
    purge_all_but_the_last(&app.db).await;
    app.db.run(&format!("UPDATE __afterword_logs SET bookmark = '{checkpoint}'")).await;
    assert_contains(&app.succeed(&["status"]), &["changes were missed", "purged"]);
}

#[tokio::test]
async fn a_reset_starts_at_a_position_or_after_gtids() {
    // Compression is on, so that compressed binlog events are covered too.
    let server = Cluster::mysql(
        "--loose-log-bin-compress --loose-log-bin-compress-min-len=10 --loose-binlog-transaction-compression",
    )
    .await;
    let project = items_on(&server).await.with("log.snapshot = 'never'");
    project.db.run("INSERT INTO items VALUES (1, 1)").await;
    let executed = if project.db.is_mariadb().await { "SELECT @@gtid_binlog_pos" } else { "SELECT @@gtid_executed" };
    let (position, gtids) = (project.db.binlog_position().await, project.db.rows(executed).await.concat());
    project.db.run("INSERT INTO items VALUES (2, 2), (3, 3); FLUSH BINARY LOGS; DELETE FROM items WHERE id = 2; TRUNCATE TABLE others").await;
    let app: App = project.serve().await;
    assert_eq!(app.logged_events().await.len(), 0);

    let mut ids = Vec::new();
    for at in [&position, &gtids] {
        app.succeed(&["log", "reset", "--at", at]);
        let events = app.receiver.await_accepted(4).await;
        ids.push(std::collections::BTreeSet::from_iter(events.iter().map(|event| event["id"].to_string())));
        assert!(events.iter().any(|event| event["lsn"] == *position));
        assert_eq!(
            summaries(events),
            ["insert 2 {id:2,n:2}", "delete 2 {id:2,n:2}", "insert 3 {id:3,n:3}", "truncate - null"]
        );
        app.await_log_read().await;
    }
    assert_eq!(ids[0], ids[1]);
    for (at, words) in [
        (&*format!("{position}1"), "no transaction of the binlog begins"),
        ("binlog.000001:700", "no transaction of the binlog begins"),
        ("binlog.000099:4", "its oldest is binlog.000001"),
        ("yesterday", "neither a position"),
        (",", "neither a position"),
        (&format!("{gtids}000"), "lacks some of these"),
    ] {
        assert_contains(&app.fail(&["log", "reset", "--at", at]), &[words]);
    }
    assert_eq!(after(&app, "INSERT INTO items VALUES (4, 4)", 1).await, ["insert 4 {id:4,n:4}"]);
}

#[tokio::test]
async fn after_a_failover_the_position_is_found_by_its_gtids() {
    let (mut first, second) = tokio::join!(Cluster::mysql(""), Cluster::mysql(""));
    let replica = second.connect().await;
    let follow = if replica.is_mariadb().await {
        "CHANGE MASTER TO master_host = '127.0.0.1', master_user = 'root', master_use_gtid = slave_pos, master_port"
    } else {
        "CHANGE REPLICATION SOURCE TO source_host = '127.0.0.1', source_user = 'root', source_ssl = 1, source_auto_position = 1, source_port"
    };
    replica.run(&format!("{follow} = {}; START REPLICA", first.server.port)).await;
    // Rotate, so that the replica's files have lower numbers than the primary's.
    first.connect().await.run("FLUSH BINARY LOGS; FLUSH BINARY LOGS").await;
    let mut app = items_on(&first).await.serve().await;
    app.await_log_read().await;
    app.db.run("INSERT INTO items VALUES (1, 1)").await;
    let earlier = app.logged_events().await;
    app.process.stop("TERM");
    app.db.run("UPDATE items SET n = 2").await;
    eventually("the replica", async || replica.rows("SHOW TABLES LIKE 'items'").await.pop()).await;
    replica.await_count("items WHERE n = 2", 1).await;
    first.server.crash();
    replica.run("STOP REPLICA; UPDATE items SET n = 3").await;

    app.configure(&format!("database.url = '{}'", replica.url));
    app.db = replica;
    app.restart().await;
    let later = app.logged_events().await;
    assert!(later[0]["id"].as_str() > earlier[0]["id"].as_str());
    assert_eq!(summaries(later), ["update 1 {id:1,n:2}", "update 1 {id:1,n:3}"]);
    app.succeed(&["log", "snapshot", "items"]);
    assert_eq!(summaries(app.logged_events().await), resynced(&["read 1 {id:1,n:3}"], false));
}
