//! Undoing changes whose events a stuck sink has not read yet.

use super::*;
use crate::log::op;
use crate::support::Answer;

on_every_log!(
    unread_events_are_suppressed_unless_their_row_has_later_ones,
    events_from_before_a_restart_are_compensated
);

/// Returns a deployment whose sink hangs, behind more events than it reads ahead.
async fn stuck(engine: Engine) -> App {
    let schema = format!("{ORDERS}; CREATE TABLE filler (id integer PRIMARY KEY, pad text)");
    let rules = format!("{} {}", crate::log::LOG_ALL, UNDOABLE.replace('*', "orders"));
    let app = project(engine, &schema, &rules)
        .await
        .with("log.retain = '1h'\nsinks.hook.batch = 500\nsinks.hook.concurrency = 1")
        .serve()
        .await;
    app.await_log_read().await;
    app.receiver.answer(|_| Answer::Hang);
    let fill =
        "INSERT INTO filler WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < 180)
        SELECT a.n * 1000 + b.n, '' FROM numbers a, numbers b";
    app.db.run(fill).await;
    app
}

/// Lets the sink recover, and returns what it gets about the orders.
async fn recover(app: &App) -> Vec<String> {
    app.receiver.accept_all();
    let mut events = app.logged_events().await;
    events.retain(|event| event["data"].get("pad").is_none());
    events.sort_by_key(|event| event["subject"].to_string());
    let text = |it: &Value| format!("{} {} {} {}", op(it), it["subject"], it["data"]["status"], it["data"]["note"]);
    events.iter().map(|event| text(event).replace('"', "")).collect()
}

async fn unread_events_are_suppressed_unless_their_row_has_later_ones(engine: Engine) {
    let mut app = stuck(engine).await;
    let writes = "UPDATE orders SET status = 'lost' WHERE id < 3; DELETE FROM orders WHERE id = 3; \
        INSERT INTO orders VALUES (4, 'lost', 'd')";
    let id = commit(&app, writes).await;
    commit(&app, "UPDATE orders SET note = 'later' WHERE id = 1").await;
    assert_eq!(undo(&app, &id).await["undoneRows"], 4);
    commit(&app, "UPDATE orders SET note = 'last' WHERE id = 2").await;
    assert_eq!(app.json("events list --table orders --key 3")[0]["state"], "suppressed");

    app.process.kill();
    app.restart().await;
    let events = recover(&app).await;
    let of_first = ["update 1 lost a", "update 1 lost later", "compensate 1 placed later", "update 1 placed later"];
    assert_eq!(events[..4], of_first);
    assert_eq!(events[4..], ["update 2 placed last"]);
}

/// The leader that was killed may have sent them.
async fn events_from_before_a_restart_are_compensated(engine: Engine) {
    let mut app = stuck(engine).await;
    commit(&app, "UPDATE orders SET status = 'lost' WHERE id = 1").await;
    app.process.kill();
    app.db.run("UPDATE orders SET status = 'lost' WHERE id = 2").await;
    app.restart().await;
    assert_eq!(changes(&app, "undo --table orders --yes").lines().last(), Some("undone 2 rows"));
    let expected = ["update 1 lost a", "compensate 1 placed a", "update 2 lost b", "compensate 2 placed b"];
    assert_eq!(recover(&app).await, expected);
}
