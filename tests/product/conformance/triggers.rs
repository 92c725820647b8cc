//! Writes to tables that have triggers.

use serde_json::json;

use crate::support::triggers::trigger;
use crate::support::{App, EMIT_ALL, Engine, assert_contains};

on_every_database!(
    the_work_of_triggers_is_in_the_event,
    a_total_that_children_keep_is_in_the_result_of_a_sync,
    a_refusal_keeps_its_words,
    a_trigger_cannot_cross_tenants,
);
// On MySQL a trigger cannot change its own table's rows.
on!(a_batch_fires_them_in_the_order_written, sqlite Sqlite, postgres Postgres; true);
on!(a_delete_that_is_turned_into_an_update_emits_one, sqlite Sqlite, postgres Postgres; true);

async fn the_work_of_triggers_is_in_the_event(engine: Engine) {
    let work = "UPDATE doubles SET twice = 2 * NEW.n WHERE id = NEW.id";
    let triggers = ["AFTER INSERT ON doubles", "AFTER UPDATE OF n ON doubles"].map(|when| trigger(engine, when, work));
    let before = ["INSERT", "UPDATE"]
        .map(|op| format!("CREATE TRIGGER on_{op} BEFORE {op} ON doubles FOR EACH ROW SET NEW.twice = 2 * NEW.n;"));
    let triggers = if engine == Engine::Mysql { before } else { triggers };
    let schema = format!("CREATE TABLE doubles (id {{key}}, n integer, twice integer); {}", triggers.concat());
    let app = App::start(engine, &schema, EMIT_ALL).await;
    assert_eq!(app.write_one("doubles_returning(insert: {n: 1}) { twice }").await, json!({"twice": 2}));
    app.write_one("doubles(update: {id: 1, n: 4})").await;
    assert_eq!(app.payloads().await, json!([{"id": 1, "n": 1, "twice": 2}, {"id": 1, "n": 4, "twice": 8}]));
}

async fn a_batch_fires_them_in_the_order_written(engine: Engine) {
    let only_one =
        trigger(engine, "AFTER INSERT ON addresses", "UPDATE addresses SET preferred = 0 WHERE id <> NEW.id");
    let app =
        App::start(engine, &format!("CREATE TABLE addresses (id {{key}}, preferred integer); {only_one}"), "").await;
    app.write_one("addresses_batch(actions: [{insert: {preferred: 1}}, {insert: {preferred: 1}}])").await;
    assert_eq!(app.db.rows("SELECT preferred FROM addresses ORDER BY id").await, ["0", "1"]);
}

async fn a_total_that_children_keep_is_in_the_result_of_a_sync(engine: Engine) {
    let tables = "CREATE TABLE carts (id {key}, total integer DEFAULT 0); CREATE TABLE items (id {key}, cart integer REFERENCES carts, n integer);";
    let sum = trigger(engine, "AFTER INSERT ON items", "UPDATE carts SET total = total + NEW.n WHERE id = NEW.cart");
    let app = App::start(engine, &[tables, &sum].concat(), "carts { emit-events: insert, update }").await;
    assert_eq!(app.write_one("carts_returning(sync: {items: [{n: 2}, {n: 3}]}) { total }").await, json!({"total": 5}));
    assert_eq!(app.payloads().await, json!([{"id": 1, "total": 0}, {"id": 1, "total": 5}]));
}

async fn a_delete_that_is_turned_into_an_update_emits_one(engine: Engine) {
    let keep = trigger(engine, "BEFORE DELETE ON notes", "UPDATE notes SET gone = 1 WHERE id = OLD.id");
    let schema = format!("CREATE TABLE notes (id {{key}}, gone integer); INSERT INTO notes (gone) VALUES (0); {keep}");
    let app = App::start(engine, &schema, EMIT_ALL).await;
    assert_eq!(app.write_one("notes(delete: {id: 1})").await, 0);
    assert_eq!(app.changes().await, ["notes.update 1"]);
}

async fn a_refusal_keeps_its_words(engine: Engine) {
    let raise = engine.pick(
        "SELECT RAISE(ABORT, 'over the limit')",
        "RAISE 'over the limit' USING errcode = '55000'",
        "SIGNAL SQLSTATE '55000' SET MESSAGE_TEXT = 'over the limit'",
        "THROW 55000, 'over the limit', 1",
    );
    let schema = format!("CREATE TABLE loans (id {{key}}); {}", trigger(engine, "AFTER INSERT ON loans", raise));
    let app = App::start(engine, &schema, "").await;
    assert_contains(&app.mutate("loans(insert: {})").await.error("CONSTRAINT"), &["over the limit"]);
}

async fn a_trigger_cannot_cross_tenants(engine: Engine) {
    let tables = "CREATE TABLE tasks (id {key}, org text, parent integer REFERENCES tasks, wish integer, move text);
        INSERT INTO tasks (org) VALUES ('a'), ('b');";
    let point =
        trigger(engine, "AFTER UPDATE OF wish ON tasks", "UPDATE tasks SET parent = NEW.wish WHERE id = NEW.id");
    let give = trigger(engine, "AFTER UPDATE OF move ON tasks", "UPDATE tasks SET org = NEW.move WHERE id = NEW.id");
    let both = "CREATE TRIGGER own BEFORE UPDATE ON tasks FOR EACH ROW SET NEW.parent = NEW.wish, NEW.org = coalesce(NEW.move, NEW.org)";
    let triggers = if engine == Engine::Mysql { both.to_owned() } else { point + &give };
    let app = App::start(engine, &[tables, &triggers].concat(), "tasks { tenant-filter: org }").await;
    app.as_tenant("a", "mutation { tasks(update: {id: 1, wish: 1}) }").await.data();
    for change in ["wish: 2", r#"move: "b""#] {
        app.as_tenant("a", &format!("mutation {{ tasks(update: {{id: 1, {change}}}) }}")).await.error("ACCESS_DENIED");
    }
}
