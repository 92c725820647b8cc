//! Holding the log's events: for a window, for a reviewer, and over a limit.

use super::*;
use crate::log::consumer::Consumer;
use crate::support::assert_contains;

on_every_log!(
    a_mass_change_is_held_and_its_rejection_tells_nobody,
    an_approval_sends_the_held_events_in_order,
    held_events_go_when_the_window_closes,
    a_held_truncate_blocks_its_table_until_it_is_decided,
    a_resync_behind_a_rejected_delete_removes_no_row,
    a_new_key_waits_behind_the_held_events_of_the_old,
    a_later_value_of_the_same_column_is_not_rewritten,
    a_row_that_is_put_back_follows_a_later_insert_and_delete,
    a_corrected_event_is_compensated_where_it_went,
    a_held_delete_outlasts_the_undo_of_a_row_that_is_gone,
    an_emptied_partition_is_held_like_a_truncate,
);

fn statuses(mut events: Vec<Value>) -> Vec<String> {
    events.sort_by_key(|event| event["subject"].to_string());
    let text = |it: &Value| {
        format!("{} {} {} {}", crate::log::op(it), it["subject"], it["data"]["status"], it["data"]["note"])
    };
    events.iter().map(|event| text(event).replace('"', "")).collect()
}

async fn a_mass_change_is_held_and_its_rejection_tells_nobody(engine: Engine) {
    let app = orders(engine, "orders { hold-over: 2 }").await;
    let id = commit(&app, "UPDATE orders SET status = 'cancelled'").await;
    commit(&app, "UPDATE orders SET note = 'later' WHERE id = 1").await;
    commit(&app, "INSERT INTO orders VALUES (4, 'placed', 'd'), (5, 'placed', 'e'), (6, 'placed', 'f')").await;
    assert_eq!(statuses(app.logged_events().await), ["insert 4 placed d", "insert 5 placed e", "insert 6 placed f"]);
    let status = app.json("status");
    assert_eq!((&status["held"], &status["awaiting_review"]), (&json!(4), &json!(1)));
    assert_contains(&app.get("/metrics").await.text, &["afterword_sets_awaiting_review 1", "afterword_held_events 4"]);
    assert_contains(&changes(&app, "list --min-rows 3"), &["updated 3 orders (status); awaits review"]);
    assert_eq!(app.succeed(&["events", "list"]).matches(" held ").count(), 4);

    assert_eq!(changes(&app, &format!("reject {id}")), "undone 3 rows; no subscriber was told\n");
    assert_eq!(all_orders(&app).await[..3], ["1|placed|later", "2|placed|b", "3|placed|c"]);
    assert_eq!(statuses(app.receiver.await_accepted(1).await), ["update 1 placed later"]);
    assert_eq!((sent(&app).await.len(), &app.json("status")["held"]), (0, &json!(0)));
    assert_eq!(app.receiver.count(|request| request.body.contains("cancelled")), 0);
}

async fn an_approval_sends_the_held_events_in_order(engine: Engine) {
    let app = orders(engine, "orders { hold-events: until-approved; approver-role: operator }").await;
    let first = commit(&app, "UPDATE orders SET status = 'paid' WHERE id < 3").await;
    let second = commit(&app, "UPDATE orders SET status = 'shipped' WHERE id > 1").await;
    changes(&app, &format!("approve {second}"));
    assert_eq!(statuses(app.receiver.await_accepted(1).await), ["update 3 shipped c"]);
    changes(&app, &format!("approve {first}"));
    let expected = ["update 1 paid a", "update 2 paid b", "update 2 shipped b"];
    assert_eq!(statuses(app.receiver.await_accepted(3).await), expected);
    assert_eq!(call(&app, "undo", json!({ "id": first })).await.json["code"], "EXPIRED");
}

async fn held_events_go_when_the_window_closes(engine: Engine) {
    let app = orders(engine, "orders { hold-events: enabled; undo-window: 2s }").await;
    let id = commit(&app, "UPDATE orders SET status = 'paid' WHERE id = 1").await;
    assert_eq!(statuses(app.receiver.await_accepted(1).await), ["update 1 paid a"]);
    let set = show(&app, &id).await;
    assert_eq!(set["state"], "released");
    assert!(set["expiresAt"].as_str().unwrap().parse::<jiff::Timestamp>().unwrap() <= jiff::Timestamp::now());
}

async fn a_held_truncate_blocks_its_table_until_it_is_decided(engine: Engine) {
    let app = orders(engine, "orders { hold-over: 100 }").await;
    app.db.run("TRUNCATE orders; INSERT INTO orders VALUES (9, 'placed', 'z')").await;
    assert!(sent(&app).await.is_empty());
    let id = call(&app, "queue", json!({})).await.ok_json()[0]["id"].take();
    assert_contains(&call(&app, "reject", json!({ "id": id })).await.text, &["TRUNCATE"]);
    call(&app, "approve", json!({ "id": id })).await.ok_json();
    let events = app.receiver.await_accepted(2).await;
    assert_eq!(Vec::from_iter(events.iter().map(crate::log::op)), ["truncate", "insert"]);
}

async fn a_resync_behind_a_rejected_delete_removes_no_row(engine: Engine) {
    let app = logged(engine, ORDERS, &format!("{UNDOABLE} orders {{ hold-over: 1 }}")).await.serve().await;
    let mut consumer = Consumer::default();
    consumer.apply(app.logged_events().await);
    let id = commit(&app, "DELETE FROM orders").await;
    app.succeed(&["log", "snapshot", "orders"]);
    eventually("the resync", async || (app.json("status")["held"] == 5).then_some(())).await;
    changes(&app, &format!("reject {id}"));
    app.db.await_count("__afterword_holds", 0).await;
    let events = app.logged_events().await;
    assert_eq!(events.last().map(crate::log::op), Some("resync-end"));
    for event in events {
        consumer.apply(vec![event]);
        assert_eq!(consumer.rows("orders", &["id", "status", "note"]), PLACED);
    }
}

async fn a_new_key_waits_behind_the_held_events_of_the_old(engine: Engine) {
    let app = orders(engine, "orders { hold-over: 2 }").await;
    let id = commit(&app, "UPDATE orders SET status = 'paid'").await;
    commit(&app, "UPDATE orders SET id = 9 WHERE id = 3").await;
    commit(&app, "UPDATE orders SET note = 'later' WHERE id = 9").await;
    assert!(sent(&app).await.is_empty());
    changes(&app, &format!("approve {id}"));
    let expected = ["update 3 paid c", "delete 3 paid c", "insert 9 paid c", "update 9 paid later"];
    assert_eq!(statuses(app.receiver.await_accepted(6).await)[2..], expected);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_new_deferrable_key_waits_behind_the_held_events_of_the_old() {
    let schema = ORDERS.replace("PRIMARY KEY", "PRIMARY KEY DEFERRABLE");
    let app = project(Engine::Postgres, &schema, &format!("{UNDOABLE} orders {{ hold-over: 2 }}")).await.serve().await;
    let id = commit(&app, "UPDATE orders SET status = 'paid'").await;
    commit(&app, "UPDATE orders SET id = 8 WHERE id = 3; UPDATE orders SET id = 9 WHERE id = 8").await;
    assert!(sent(&app).await.is_empty());
    changes(&app, &format!("approve {id}"));
    let expected = ["update 3 paid c", "delete 3 paid c", "insert 9 paid c"];
    assert_eq!(statuses(app.receiver.await_accepted(5).await)[2..], expected);
}

async fn a_later_value_of_the_same_column_is_not_rewritten(engine: Engine) {
    let app = orders(engine, "orders { hold-over: 2 }").await;
    let id = commit(&app, "UPDATE orders SET status = 'cancelled'").await;
    commit(&app, "UPDATE orders SET status = 'shipped', note = 'x' WHERE id = 1").await;
    commit(&app, "UPDATE orders SET status = 'cancelled' WHERE id = 1").await;
    changes(&app, &format!("reject {id}"));
    assert_eq!(statuses(app.receiver.await_accepted(2).await), ["update 1 shipped x", "update 1 placed x"]);
}

async fn a_row_that_is_put_back_follows_a_later_insert_and_delete(engine: Engine) {
    let app = orders(engine, "orders { hold-over: 2 }").await;
    let id = commit(&app, "DELETE FROM orders").await;
    commit(&app, "INSERT INTO orders VALUES (1, 'again', 'z')").await;
    commit(&app, "DELETE FROM orders").await;
    changes(&app, &format!("reject {id}"));
    let expected = ["insert 1 again z", "delete 1 again z", "insert 1 placed a"];
    assert_eq!(statuses(app.receiver.await_accepted(3).await), expected);
}

async fn a_corrected_event_is_compensated_where_it_went(engine: Engine) {
    let rules = format!("{UNDOABLE} orders {{ hold-over: 2 }}");
    let filter = r#"sinks.hook.filter = "data.status == 'placed'""#;
    let app = project(engine, ORDERS, &rules).await.with(filter).serve().await;
    let mistake = commit(&app, "UPDATE orders SET status = 'cancelled'").await;
    let later = commit(&app, "UPDATE orders SET note = 'later' WHERE id = 1").await;
    changes(&app, &format!("reject {mistake}"));
    assert_eq!(statuses(app.receiver.await_accepted(1).await), ["update 1 placed later"]);
    undo(&app, &later).await;
    assert_eq!(statuses(app.receiver.await_accepted(2).await), ["compensate 1 placed a", "update 1 placed a"]);
}

async fn a_held_delete_outlasts_the_undo_of_a_row_that_is_gone(engine: Engine) {
    let app = orders(engine, "orders { hold-over: 2 }").await;
    let fleeting = commit(&app, "INSERT INTO orders VALUES (4, 'new', 'd'); DELETE FROM orders WHERE id = 4").await;
    commit(&app, "INSERT INTO orders VALUES (4, 'again', 'd')").await;
    let mass = commit(&app, "DELETE FROM orders").await;
    sent(&app).await;
    assert_eq!(undo(&app, &fleeting).await["undoneRows"], 1);
    changes(&app, &format!("approve {mass}"));
    let expected = ["delete 4 again d", "compensate 4 null null", "compensate 4 null null"];
    assert_eq!(statuses(app.receiver.await_accepted(6).await)[3..], expected);
}

async fn an_emptied_partition_is_held_like_a_truncate(engine: Engine) {
    let (partitions, truncate) = match engine {
        Engine::Mysql => ("(PARTITION early VALUES LESS THAN (10))", "ALTER TABLE sales TRUNCATE PARTITION early"),
        _ => ("; CREATE TABLE early PARTITION OF sales FOR VALUES FROM (0) TO (10)", "TRUNCATE early"),
    };
    let schema = format!("CREATE TABLE sales (id integer PRIMARY KEY) PARTITION BY RANGE (id) {partitions}");
    let app = logged(engine, &schema, &format!("{} sales {{ hold-over: 5 }}", UNDOABLE.replace('*', "sales")))
        .await
        .serve()
        .await;
    app.await_log_read().await;
    commit(&app, "INSERT INTO sales VALUES (1)").await;
    sent(&app).await;
    app.db.run(truncate).await;
    let set = eventually("the set", async || call(&app, "queue", json!({})).await.ok_json().get(0).cloned()).await;
    assert!(set["refusal"].is_string() && sent(&app).await.is_empty(), "{set}");
    call(&app, "approve", json!({ "id": set["id"] })).await.ok_json();
    assert_eq!(crate::log::op(&app.receiver.await_accepted(1).await[0]), "purge");
}

#[tokio::test]
async fn a_declared_actor_cannot_bar_an_approval() {
    let rules = format!("{UNDOABLE} orders {{ hold-events: until-approved; approver-role: x; self-approve: false }}");
    assert_contains(&project(Engine::Postgres, ORDERS, &rules).await.fail(&["migrate"]), &["proves nothing"]);
}

on_every_database!(a_mass_change_through_the_api_is_held, a_later_event_in_the_outbox_gets_the_restored_values);

async fn through_the_api(engine: Engine, more: &str) -> App {
    let schema =
        "CREATE TABLE orders (id integer PRIMARY KEY, status text, note text, version integer NOT NULL DEFAULT 1);
        INSERT INTO orders (id, status, note) VALUES (1, 'placed', 'a'), (2, 'placed', 'b')";
    let rules =
        "emit-events: update; deferrable: enabled; undo-window: 1h; concurrency-token: version; history: enabled";
    App::start(engine, schema, &format!("orders {{ {rules}; hold-over: 1; {more} }}")).await
}

const CANCEL_BOTH: &str = r#"a: orders(update: {id: 1, version: 1, status: "cancelled"})
    b: orders(update: {id: 2, version: 1, status: "cancelled"}) changeSetId"#;

async fn a_mass_change_through_the_api_is_held(engine: Engine) {
    let app = through_the_api(engine, "").await;
    let id = app.as_user("ann", &[], &format!("mutation {{ {CANCEL_BOTH} }}")).await.data()["changeSetId"].take();
    let status = app.json("status");
    assert_eq!((&status["held"], &status["awaiting_review"]), (&json!(2), &json!(1)));
    assert_contains(&app.fail(&["changes", "approve", id.as_str().unwrap(), "--tenant", "acme"]), &["ACCESS_DENIED"]);
    assert_eq!(changes(&app, &format!("reject {}", id.as_str().unwrap())), "undone 2 rows; no subscriber was told\n");
    assert_eq!(app.db.count("orders WHERE status = 'placed'").await, 2);
    assert!(app.receiver.requests().is_empty());
}

async fn a_later_event_in_the_outbox_gets_the_restored_values(engine: Engine) {
    let app = through_the_api(engine, "undo-compare: columns").await;
    let id = app.mutate(CANCEL_BOTH).await.data()["changeSetId"].take();
    app.write_one(r#"orders(update: {id: 1, version: 2, note: "later"})"#).await;
    changes(&app, &format!("reject {}", id.as_str().unwrap()));
    assert_eq!(statuses(app.receiver.await_accepted(2).await), ["update 1 placed later"; 2]);
}
