//! Kills `serve` and the deciding command at each step of recording, holding, deciding and undoing.
//!
//! A step is a write to one table. The test locks the table, and kills both programs once one of them waits for it.

use super::*;
use crate::log::consumer::Consumer;
use crate::support::{Database, Process};

on_every_log!(with_one_database, with_a_state_database);

async fn with_one_database(engine: Engine) {
    let project = project(engine, ORDERS, &format!("{UNDOABLE} orders {{ hold-over: 2 }}")).await;
    let state = project.db.second_connection().await;
    kill_at_each_step(project, state).await;
}

async fn with_a_state_database(engine: Engine) {
    let project = project(engine, ORDERS, &format!("{UNDOABLE} orders {{ hold-over: 2 }}")).await;
    let state = Database::create(engine, project.directory.path()).await;
    kill_at_each_step(project.with(&format!("log.state-url = '{}'", state.url)), state).await;
}

/// Runs the SQL, or else the `changes` command, until it has to wait for the table. Then kills, and starts again.
async fn kill_at(app: &mut App, state: &Database, table: &str, (sql, command): (&str, &str)) {
    let engine = app.db.engine;
    let watcher = if table == "orders" { &app.db } else { state }.second_connection().await;
    let locker = watcher.second_connection().await;
    let is_mysql = engine == Engine::Mysql;
    locker
        .run(&if is_mysql {
            format!("LOCK TABLES {table} READ")
        } else {
            format!("BEGIN; LOCK {table} IN EXCLUSIVE MODE")
        })
        .await;
    app.db.run(sql).await;
    let spawn = || Process::spawn(&mut app.command(&as_operator(command)), app.path("changes.log"));
    let process = (!command.is_empty()).then(spawn);
    let waiting = if is_mysql {
        "information_schema.processlist WHERE db = database() AND state LIKE 'Waiting for table%'"
    } else {
        "pg_stat_activity WHERE datname = current_database() AND wait_event = 'relation'"
    };
    eventually(&format!("{sql}{command} to wait for {table}"), async || {
        (watcher.count(waiting).await > 0).then_some(())
    })
    .await;
    drop(process);
    app.process.kill();
    locker.run(if is_mysql { "UNLOCK TABLES" } else { "ROLLBACK" }).await;
    app.restart().await;
}

async fn kill_at_each_step(project: Project, state: Database) {
    let mut app = project.serve().await;
    let mut expected = Vec::new();
    let mut status = "placed".to_owned();
    for (round, (recording, verb, deciding)) in [
        ("__afterword_journal", "undo", "__afterword_marks"),
        ("__afterword_log_sets", "undo", "orders"),
        ("__afterword_bitmaps", "undo", "__afterword_journal"),
        ("__afterword_logs", "undo", "__afterword_log_sets"),
        ("__afterword_holds", "reject", "__afterword_bitmaps"),
        ("__afterword_journal", "reject", "__afterword_log_sets"),
        ("__afterword_log_sets", "reject", "__afterword_holds"),
        ("__afterword_bitmaps", "approve", "__afterword_holds"),
        ("__afterword_holds", "approve", "__afterword_journal"),
        ("__afterword_logs", "approve", "__afterword_bitmaps"),
    ]
    .into_iter()
    .enumerate()
    {
        app.await_log_read().await;
        let rows = if verb == "undo" { 2 } else { 3 };
        let write = format!("UPDATE orders SET status = '{verb}{round}' WHERE id <= {rows}");
        kill_at(&mut app, &state, recording, (&write, "")).await;
        let count = round + 1;
        let all =
            eventually("the set", async || Some(sets(&app, json!({})).await).filter(|all| all.len() >= count)).await;
        assert_eq!((all.len(), &all[0]["rowCount"]), (count, &json!(rows)));
        let id = all[0]["id"].as_str().unwrap();

        let command = format!("{verb} {id}");
        kill_at(&mut app, &state, deciding, ("", &command)).await;
        // The command may have taken effect, and is then refused.
        app.run(&as_operator(&command));
        assert_eq!(show(&app, id).await["state"], if verb == "approve" { "released" } else { "undone" }, "{round}");
        for key in (1..=rows).filter(|_| verb != "reject") {
            expected.push(format!("update {key} {verb}{round}"));
            expected.extend((verb == "undo").then(|| format!("compensate {key} {status}")));
        }
        if verb == "approve" {
            status = format!("{verb}{round}");
        }
        assert_eq!(app.db.count(&format!("orders WHERE status = '{status}'")).await, 3);
        state.await_count("__afterword_holds", 0).await;
    }

    let events = Consumer::default().apply(app.logged_events().await);
    let line =
        |it: &Value| format!("{} {} {}", crate::log::op(it), it["subject"], it["data"]["status"]).replace('"', "");
    let mut got = Vec::from_iter(events.iter().map(line));
    for lines in [&mut got, &mut expected] {
        lines.sort_by_key(|line| line.split(' ').nth(1).map(str::to_owned));
    }
    assert_eq!(got, expected);
    assert_eq!(sets(&app, json!({})).await.len(), 10);
}
