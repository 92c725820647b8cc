//! `afterword erase`, for what the log capture stores.

use super::*;
use crate::conformance::captures::await_sink;
use crate::conformance::delivery::second_sink;
use crate::conformance::erasure::{PEOPLE, erase, tables_containing};
use crate::support::{Database, Receiver, assert_contains};

on_every_log!(
    the_journal_and_the_retry_store_keep_no_erased_value,
    an_erasure_waits_for_the_log_but_not_for_a_slow_sink,
    a_relayed_event_is_erased_by_its_key,
    an_erased_compensation_goes_only_where_its_original_went,
    an_event_keeps_the_primary_key_of_its_time,
);
on!(a_change_between_a_swap_of_names_and_its_detection_is_not_taken_for_another_rows, postgres Postgres);
on!(an_event_keeps_the_event_key_of_its_time, postgres Postgres);
on!(a_cascaded_delete_of_an_erased_row_is_not_filtered_out_unnoticed, mysql Mysql);

async fn the_journal_and_the_retry_store_keep_no_erased_value(engine: Engine) {
    let lagging = Receiver::start();
    let rules = format!("{UNDOABLE} * {{ event-previous: enabled; history: enabled }} notes {{ hold-over: 1 }}");
    let project = project(engine, PEOPLE, &rules).await.with(&second_sink(&lagging));
    let app = project.with("log.retain = '1h'\ndispatch.max-attempts = 1").serve().await;
    app.await_log_read().await;
    commit(&app, "INSERT INTO customers (id, name) VALUES (7, 'Secret One'), (8, 'Public')").await;
    commit(&app, "INSERT INTO orders (id, customer_id, address) VALUES (1, 7, 'Secret Street'), (2, 8, 'Old Lane')")
        .await;
    commit(&app, "INSERT INTO notes (id, order_id, body) VALUES (1, 1, 'Secret'), (2, 2, 'Public')").await;
    let renaming = commit(&app, "UPDATE customers SET name = 'Secret Two' WHERE id = 7").await;
    app.logged_events().await;
    assert_eq!(undo(&app, &renaming).await["undoneRows"], 1);
    app.logged_events().await;
    lagging.take_accepted();

    // One event is dead, one is too large for the retry store and for one part of a block, and two are held.
    app.succeed(&["sinks", "pause", "second"]);
    app.receiver.refuse(400, |request| request.body.contains("Secret"));
    let large = String::from_iter(std::iter::repeat_with(fastrand::alphanumeric).take(1 << 20));
    commit(&app, "UPDATE customers SET name = 'Secret Three' WHERE id = 7").await;
    commit(&app, &format!("UPDATE orders SET address = 'Secret {large}' WHERE id = 1")).await;
    let held = commit(&app, "UPDATE notes SET body = body || ' again'").await;
    app.await_dead(2).await;
    let holders = tables_containing(&app.db, "Secret").await.join(" ");
    assert_contains(&holders, &["__afterword_journal", "__afterword_spool", "__history"]);
    assert_contains(&app.fail(&["erase", "--table", "customers", "--key", "7", "--cascade"]), &["3 events"]);

    // A cascade index has the values of rows that exist.
    let report = erase(&app, "--table orders --key 2");
    assert_eq!(report["stores"]["cascade-indexes"].is_number(), holders.contains("cascades"), "{report}");
    assert_eq!(tables_containing(&app.db, "Old Lane").await, [""; 0]);
    erase(&app, "--table orders --key 1 --force");
    assert_eq!(tables_containing(&app.db, &large[..40]).await, [""; 0]);

    app.receiver.accept_all();
    let deletion = commit(
        &app,
        "DELETE FROM notes WHERE id = 1; DELETE FROM orders WHERE id = 1; DELETE FROM customers WHERE id = 7",
    )
    .await;
    let report = erase(&app, "--table customers --key 7 --cascade");
    assert_eq!((report["rows"].as_object().unwrap().len(), &report["discarded"]), (3, &json!(2)), "{report}");
    assert_eq!(tables_containing(&app.db, "Secret").await, [""; 0]);

    app.succeed(&["sinks", "resume", "second"]);
    changes(&app, &format!("approve {held}"));
    let expected = [
        "delete 7 {id:7}",
        "delete 1 {id:1}",
        "update 2 {body:Public again,id:2,order_id:2,version:1}",
        "delete 1 {id:1}",
    ];
    assert_eq!(summaries(lagging.await_accepted(4).await), expected);
    app.logged_events().await;
    assert_eq!(await_sink(&app, "hook", |_| true).await["dead"], 0);

    assert_eq!(app.db.count("customers").await, 1);
    let mut undone = call(&app, "undo", json!({ "id": deletion })).await.json;
    // A binlog omits the cascades that a delete might have had, which can rule the undo out as a whole.
    if engine != Engine::Mysql || undone["code"] != "CONSTRAINT" {
        assert_eq!((undone["undoneRows"].take(), &undone["conflicts"][0]["reason"]), (json!(0), &json!("ERASED")));
    }
    assert_contains(&app.succeed(&["events", "replay", "--since", "1h"]), &["erased"]);
    assert!(app.logged_events().await.iter().all(|event| !event.to_string().contains("Secret")));
    assert_eq!((tables_containing(&app.db, "Secret").await, app.db.count("customers").await), (vec![], 1));
}

async fn an_erasure_waits_for_the_log_but_not_for_a_slow_sink(engine: Engine) {
    let project = project(engine, PEOPLE, "customers { capture: log; emit-events: insert, update, delete }").await;
    let mut app = project.with("log.state-url = 'sqlite:state.db'\nsinks.hook.rate = '5/s'").serve().await;
    app.await_log_read().await;
    app.process.kill();
    let others = Vec::from_iter((100..3000).map(|id| format!("({id})"))).join(", ");
    app.db.run(&format!("INSERT INTO customers (id) VALUES {others}")).await;
    app.db.run("INSERT INTO customers (id, name) VALUES (7, 'Secret'); DELETE FROM customers WHERE id = 7").await;
    app.configure("dispatch.lease = '4s'");
    app.restart().await;

    // The row's events are behind ten minutes of others.
    assert_eq!(erase(&app, "--table customers --key 7")["discarded"], 1);
    let state = Database::connect(Engine::Sqlite, format!("sqlite:{}", app.path("state.db").display())).await;
    assert_eq!(tables_containing(&state, "Secret").await, [""; 0]);
    app.configure("sinks.hook = { rate = {}, batch = 500 }");
    assert!(app.reload().await);
    let mut events = app.logged_events().await;
    events.retain(|event| event["subject"] == "7");
    assert_eq!(summaries(events), ["delete 7 {id:7}"]);

    app.process.signal("TERM");
    app.process.exit_status().await;
    app.db.run("INSERT INTO customers (id, name) VALUES (9, 'Unread')").await;
    assert_contains(&app.fail(&["erase", "--table", "customers", "--key", "9"]), &["no instance reads the log"]);
}

async fn a_relayed_event_is_erased_by_its_key(engine: Engine) {
    let schema = "CREATE TABLE messages (id {key}, aggregate_id text, type text, payload text)";
    let schema = format!("{schema}; {}", schema.replace("messages", "polled"));
    let project = project(engine, &schema, "messages { relay: log } polled { relay: poll }").await;
    let app = project.with("dispatch.max-attempts = 1").serve().await;
    assert_contains(&app.fail(&["erase", "--table", "polled", "--key", "7"]), &["no copy of its rows is stored"]);
    app.receiver.refuse(400, |_| true);
    app.db.run("INSERT INTO messages (aggregate_id, type, payload) VALUES ('7', 'Paid', 'Secret'), ('8', 'Paid', 'Public')").await;
    app.await_dead(2).await;
    assert_contains(&app.fail(&["erase", "--table", "messages", "--key", "7"]), &["--force"]);
    assert_eq!(erase(&app, "--table messages --key 7 --force")["discarded"], 1);
    assert_eq!(tables_containing(&app.db, "Secret").await, [""; 0]);
    assert_eq!(app.json("events show --dead")[0]["payload"], "Public");
}

async fn an_erased_compensation_goes_only_where_its_original_went(engine: Engine) {
    let updates = Receiver::start();
    let project = project(engine, ORDERS, UNDOABLE).await.with(&second_sink(&updates));
    let app = project.with(r#"sinks.second.filter = 'op == "update"'"#).serve().await;
    app.await_log_read().await;
    let set = commit(&app, "INSERT INTO orders VALUES (7, 'placed', 'Secret')").await;
    app.logged_events().await;
    app.succeed(&["sinks", "pause", "hook"]);
    app.succeed(&["sinks", "pause", "second"]);
    assert_eq!(undo(&app, &set).await["undoneRows"], 1);

    erase(&app, "--table orders --key 7");
    assert_eq!(tables_containing(&app.db, "Secret").await, [""; 0]);
    app.succeed(&["sinks", "resume", "hook"]);
    app.succeed(&["sinks", "resume", "second"]);
    assert_eq!(sent(&app).await, ["compensate 7 {id:7}"]);
    assert!(updates.requests().is_empty());
}

async fn an_event_keeps_the_primary_key_of_its_time(engine: Engine) {
    let schema = "CREATE TABLE seats (id integer PRIMARY KEY, code integer NOT NULL, name text)";
    let rules = "seats { capture: log; emit-events: insert, update, delete }";
    let mut app = project(engine, schema, rules).await.with("log.retain = '1h'").serve().await;
    app.await_log_read().await;
    app.db.run("INSERT INTO seats VALUES (1, 2, 'Secret'), (2, 1, 'Public')").await;
    app.logged_events().await;
    let dropped = if engine == Engine::Mysql { "PRIMARY KEY" } else { "CONSTRAINT seats_pkey" };
    app.db.run(&format!("ALTER TABLE seats DROP {dropped}, ADD PRIMARY KEY (code)")).await;
    assert!(app.reload().await);

    erase(&app, "--table seats --key 2");
    assert_eq!(tables_containing(&app.db, "Secret").await, [""; 0]);
    assert_eq!(tables_containing(&app.db, "Public").await, ["__afterword_journal"]);
    assert_eq!(tables_containing(&app.db, r#"{"id":1,"code":2}"#).await, ["__afterword_journal"]);
}

async fn a_change_between_a_swap_of_names_and_its_detection_is_not_taken_for_another_rows(engine: Engine) {
    let tables = [("cats", "name"), ("cars", "plate"), ("people", "name"), ("firms", "name")];
    let schema = tables.map(|(table, column)| format!("CREATE TABLE {table} (id integer PRIMARY KEY, {column} text)"));
    let rules = "* { capture: log; emit-events: insert, update, delete; history: enabled }";
    let mut app = project(engine, &schema.join("; "), rules).await.with("log.retain = '1h'").serve().await;
    app.await_log_read().await;
    app.db.run("INSERT INTO cats VALUES (1, 'Cat One'); INSERT INTO people VALUES (1, 'Person One')").await;
    app.logged_events().await;
    let swap = |a: &str, b: &str| {
        format!("ALTER TABLE {a} RENAME TO x; ALTER TABLE {b} RENAME TO {a}; ALTER TABLE x RENAME TO {b}")
    };

    // No instance runs, so the names change at an unknown time.
    app.process.kill();
    app.db.run(&format!("{}; {}", swap("cats", "cars"), swap("people", "firms"))).await;
    app.db.run("INSERT INTO cats VALUES (1, 'Car One'); INSERT INTO people VALUES (1, 'Firm One')").await;
    app.restart().await;
    app.logged_events().await;
    let is_stored = async |text| !tables_containing(&app.db, text).await.is_empty();

    // These tables' columns tell their records apart.
    erase(&app, "--table cars --key 1");
    assert_eq!((is_stored("Cat One").await, is_stored("Car One").await), (false, true));
    erase(&app, "--table cats --key 1");
    assert!(!is_stored("Car One").await);

    for table in ["people", "firms"] {
        let refusal = app.fail(&["erase", "--table", table, "--key", "1"]);
        assert_contains(&refusal, &["nothing was erased", "may be another row's", "--force"]);
    }
    assert!(is_stored("Person One").await && is_stored("Firm One").await);
    erase(&app, "--table people --key 1 --force");
    assert!(!is_stored("Firm One").await);

    // A running instance knows when it last saw the old names.
    app.db.run("INSERT INTO people VALUES (2, 'Firm Two'); INSERT INTO firms VALUES (2, 'Person Two')").await;
    app.logged_events().await;
    assert!(app.reload().await);
    app.db.run(&swap("people", "firms")).await;
    assert!(app.reload().await);
    app.logged_events().await;
    erase(&app, "--table people --key 2");
    assert_eq!(tables_containing(&app.db, "Person Two").await, [""; 0]);
    assert_ne!(tables_containing(&app.db, "Firm Two").await, [""; 0]);
}

async fn a_cascaded_delete_of_an_erased_row_is_not_filtered_out_unnoticed(engine: Engine) {
    let by_key = Receiver::start();
    let project = project(engine, PEOPLE, "orders { capture: log; emit-events: insert, delete }").await;
    let filters = "sinks.hook.filter = 'has(data.address)'\nsinks.second.filter = 'data.id == 1'";
    let app = project.with(&second_sink(&by_key)).with(filters).serve().await;
    app.await_log_read().await;
    app.db.run("INSERT INTO customers (id) VALUES (7); INSERT INTO orders VALUES (1, 7, 'Secret', 1)").await;
    app.logged_events().await;
    assert_eq!(erase(&app, "--table orders --key 1")["stores"]["cascade-indexes"], 1);

    app.db.run("DELETE FROM customers").await;
    assert_eq!(crate::log::op(&by_key.await_accepted(2).await[1]), "delete");
    await_sink(&app, "hook", |sink| sink["dead"] == 1).await;
    assert_contains(&app.json("events show --dead").to_string(), &["the filter cannot decide"]);
}

async fn an_event_keeps_the_event_key_of_its_time(engine: Engine) {
    let schema = "CREATE TABLE seats (a integer, b integer, name text); ALTER TABLE seats REPLICA IDENTITY FULL;
        CREATE TABLE gone (id integer PRIMARY KEY)";
    let rules = |key| format!("* {{ capture: log; emit-events: insert }} seats {{ event-key: {key} }}");
    let mut app = project(engine, schema, &rules("a")).await.with("log.retain = '1h'").serve().await;
    app.await_log_read().await;
    app.db.run("INSERT INTO seats VALUES (1, 2, 'Secret'), (2, 1, 'Public'); INSERT INTO gone VALUES (1)").await;
    app.logged_events().await;
    app.db.run("DROP TABLE gone; DELETE FROM seats").await;
    app.set_rules_without_outbox(&rules("b"));
    assert!(app.reload().await);

    let unreachable = erase(&app, "--table seats --key 2")["unreachable"].to_string();
    assert_contains(&unreachable, &["gone`, which is no present table"]);
    assert_eq!(tables_containing(&app.db, "Secret").await, [""; 0]);
    assert_eq!(tables_containing(&app.db, "Public").await, ["__afterword_journal"]);

    app.db.run("ALTER TABLE seats ADD c integer").await;
    app.set_rules_without_outbox(&rules("c"));
    assert!(app.reload().await);
    assert_contains(&erase(&app, "--table seats --key 1")["unreachable"].to_string(), &["only a former key"]);
}
