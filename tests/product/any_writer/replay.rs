//! `log.retain`: searching and replaying the log's delivered events.

use super::*;
use crate::log::LOG_ALL;
use crate::support::assert_contains;

on_every_log!(
    delivered_events_are_found_and_replayed,
    nothing_is_kept_by_default_or_past_the_retention,
    a_replay_leaves_out_what_was_held_back_or_compensated,
);

fn listed(app: &App, flags: &str) -> Vec<String> {
    let events = app.json(format!("events list {flags}").trim());
    let line = |it: &Value| format!("{} {} {}", it["op"], it["key"], it["state"]).replace('"', "");
    events.as_array().unwrap().iter().map(line).collect()
}

async fn delivered_events_are_found_and_replayed(engine: Engine) {
    let app = project(engine, ORDERS, LOG_ALL).await.with("log.retain = '7d'").serve().await;
    app.db.run("UPDATE orders SET status = 'paid' WHERE id < 3").await;
    let mut first = app.logged_events().await;
    app.db.run("UPDATE orders SET note = repeat('x', 200000) WHERE id = 1; DELETE FROM orders WHERE id = 1").await;
    let second = app.logged_events().await;
    first.sort_by_key(|event| event["subject"].to_string());

    assert_eq!(
        listed(&app, "--table orders --key 1"),
        ["delete 1 delivered", "update 1 delivered", "update 1 delivered"]
    );
    assert_eq!(listed(&app, "--limit 1"), ["delete 1 delivered"]);
    assert!(listed(&app, "--until 1h").is_empty());
    let [id, txid] = ["id", "txid"].map(|name| first[1][name].as_str().unwrap());
    assert_eq!(app.json(&format!("events show --id {id}"))[0]["payload"], first[1]["data"]);
    let timeline =
        app.console(&operator(), "delivery.timeline", json!({ "table": "orders", "key": "1" })).await.ok_json();
    assert_eq!(timeline["events"].as_array().unwrap().len(), 3);

    assert_eq!(app.succeed(&["events", "replay", "--txid", txid, "--dry-run"]), "would replay 2 events\n");
    assert!(sent(&app).await.is_empty());
    assert_eq!(app.succeed(&["events", "replay", "--table", "orders", "--key", "1"]), "replayed 3 events\n");
    assert_eq!(app.logged_events().await, [&first[..1], &second].concat());
    assert_eq!(listed(&app, "").len(), 4);
}

async fn nothing_is_kept_by_default_or_past_the_retention(engine: Engine) {
    let mut app = project(engine, ORDERS, LOG_ALL).await.serve().await;
    app.db.run("DELETE FROM orders WHERE id = 1").await;
    assert_eq!((sent(&app).await.len(), listed(&app, "").len()), (1, 0));
    app.configure("log.retain = '1s'");
    app.restart().await;
    app.db.run("DELETE FROM orders WHERE id = 2").await;
    sent(&app).await;
    app.db.await_count("__afterword_journal", 0).await;
    assert!(listed(&app, "").is_empty());
}

async fn a_replay_leaves_out_what_was_held_back_or_compensated(engine: Engine) {
    let rules = format!("{UNDOABLE} orders {{ hold-over: 1 }}");
    let app = project(engine, ORDERS, &rules).await.with("log.retain = '7d'").serve().await;
    let undone = commit(&app, "UPDATE orders SET status = 'lost' WHERE id = 1").await;
    undo(&app, &undone).await;
    let rejected = commit(&app, "UPDATE orders SET status = 'cancelled' WHERE id < 3").await;
    changes(&app, &format!("reject {rejected}"));
    let approved = commit(&app, "UPDATE orders SET status = 'paid' WHERE id < 3").await;
    changes(&app, &format!("approve {approved}"));
    app.receiver.await_accepted(4).await;
    commit(&app, "UPDATE orders SET status = 'waiting' WHERE id < 3").await;
    sent(&app).await;

    let states =
        ["update 1 held", "update 1 delivered", "update 1 suppressed", "compensate 1 delivered", "update 1 delivered"];
    assert_eq!(listed(&app, "--key 1"), states);
    assert_contains(&app.succeed(&["events", "replay", "--key", "1"]), &["replayed 2 events"]);
    let replayed = Vec::from_iter(app.logged_events().await.iter().map(|it| it["data"]["status"].clone()));
    assert_eq!(replayed, ["placed", "paid"]);
}
