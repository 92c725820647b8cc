//! A row whose parent is gone does not pass to the tenant who next uses the parent's key.

use serde_json::json;

use super::child_tables::write;
use super::undo::DEFERRABLE;
use crate::support::{App, Engine, assert_contains};

on_every_database!(no_write_adopts_orphans);
on!(a_trigger_may_add_children_and_adopts_none, sqlite Sqlite, postgres Postgres, mysql Mysql);
on!(no_write_leaves_orphans_where_a_key_is_missing, postgres Postgres);

const RULES: &str = "orders { tenant-filter: org }";

/// `items` and `tags` each have an orphan of order 2, whose code was 20.
fn schema(engine: Engine) -> String {
    let key = engine.pick("INTEGER PRIMARY KEY", "{key}", "{key}", "{key}");
    let keys = [("items", "id"), ("tags", "code")].map(|(table, column)| {
        let key = format!("FOREIGN KEY (parent) REFERENCES orders ({column}) ON DELETE CASCADE");
        let columns = format!("CREATE TABLE {table} (id {{key}}, parent integer NOT NULL");
        let orphan = format!("INSERT INTO {table} (parent) VALUES ({})", if column == "id" { 2 } else { 20 });
        engine.pick(
            format!("{columns}, {key}); PRAGMA foreign_keys = 0; {orphan}"),
            format!("{columns}); {orphan}; ALTER TABLE {table} ADD {key} NOT VALID"),
            format!("{columns}, {key}); SET foreign_key_checks = 0; {orphan}"),
            format!("{columns}); {orphan}; ALTER TABLE {table} WITH NOCHECK ADD {key}"),
        )
    });
    format!(
        "CREATE TABLE orders (id {key}, org text, code integer UNIQUE, version integer);
        INSERT INTO orders (org, code, version) VALUES ('a', 10, 1); {}",
        keys.join(";")
    )
}

async fn no_write_adopts_orphans(engine: Engine) {
    for deferrable in ["", DEFERRABLE] {
        let app = App::start(engine, &schema(engine), &format!("{RULES} orders {{ {deferrable} }}")).await;
        let mut fields = vec![
            "orders(insert: {id: 2})",
            "orders(upsert: {id: 2})",
            "orders(sync: {id: 2, items: []})",
            "orders(insert: {id: 3, code: 20})",
            "orders(update: {id: 1, code: 20, version: 1})",
            "orders_batch(actions: [{insert: {id: 3, code: 30}}, {insert: {id: 2, code: 40}}])",
        ];
        if matches!(engine, Engine::Sqlite | Engine::Postgres) {
            fields.push("orders(insert: {})");
        }
        for field in fields {
            assert_contains(&write(&app, "a", field).await.error("CONSTRAINT"), &["still point at a former"]);
        }
        assert_eq!(app.db.rows("SELECT id, code FROM orders").await, ["1|10"]);

        write(&app, "a", "orders(sync: {id: 5, code: 50, items: [{id: 5}], tags: [{id: 5}]})").await.data();
        if !deferrable.is_empty() {
            let deleted = write(&app, "a", "orders(delete: {id: 5}) changeSetId").await.data();
            let undo = format!("undo(changeSetId: {}) {{ undoneRows }}", deleted["changeSetId"]);
            assert_eq!(write(&app, "a", &undo).await.data()["it"]["undoneRows"], 3);
        }
        let totals = app.as_tenant("a", "{ items { total } tags { total } }").await.data();
        assert_eq!(totals, json!({"items": {"total": 1}, "tags": {"total": 1}}));
    }
}

async fn a_trigger_may_add_children_and_adopts_none(engine: Engine) {
    let (head, add) =
        ("CREATE TRIGGER fill AFTER INSERT ON orders FOR EACH ROW", "INSERT INTO items (parent) VALUES (NEW.id)");
    let trigger = match engine {
        Engine::Postgres => format!(
            "CREATE FUNCTION fill() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN {add}; RETURN NEW; END $$;
            {head} EXECUTE FUNCTION fill()"
        ),
        Engine::Mysql => format!("{head} {add}"),
        _ => format!("{head} BEGIN {add}; END"),
    };
    let app = App::start(engine, &format!("{}; {trigger}", schema(engine)), RULES).await;
    write(&app, "a", "orders(insert: {id: 2})").await.error("CONSTRAINT");
    if engine != Engine::Mysql {
        write(&app, "a", "orders(insert: {})").await.error("CONSTRAINT");
    }
    write(&app, "a", "orders(insert: {id: 7})").await.data();
    write(&app, "a", "orders(insert: {})").await.data();
    assert_eq!(app.as_tenant("a", "{ items { total } }").await.data()["items"]["total"], 2);
}

async fn no_write_leaves_orphans_where_a_key_is_missing(engine: Engine) {
    let key = "FOREIGN KEY (parent) REFERENCES orders ON DELETE CASCADE";
    for (table, tables) in [
        ("gifts", format!("CREATE TABLE items ($, {key}); CREATE TABLE gifts () INHERITS (items)")),
        (
            "items",
            format!(
                "CREATE TABLE items ($) PARTITION BY LIST (id); CREATE TABLE rest PARTITION OF items DEFAULT;
                CREATE TABLE first PARTITION OF items FOR VALUES IN (1); ALTER TABLE first ADD {key}"
            ),
        ),
    ] {
        let schema = format!(
            "CREATE TABLE shops (id {{key}}, org text); INSERT INTO shops VALUES (1, 'a'), (2, 'b');
            CREATE TABLE orders (id {{key}}, shop integer NOT NULL REFERENCES shops ON DELETE CASCADE); {}",
            tables.replace('$', "id integer PRIMARY KEY, parent integer NOT NULL")
        );
        let app = App::start(engine, &schema, "shops { tenant-filter: org }").await;
        write(&app, "b", &format!("orders(insert: {{id: 7, shop: 2}}) {table}(insert: {{id: 2, parent: 7}})"))
            .await
            .data();
        for field in ["orders(delete: {id: 7})", "shops(delete: {id: 2})"] {
            assert_contains(&write(&app, "b", field).await.error("CONSTRAINT"), &["delete or move them first"]);
        }
        app.db.run("DELETE FROM orders").await;
        write(&app, "a", "orders(insert: {id: 7, shop: 1})").await.error("CONSTRAINT");

        write(&app, "a", "orders(insert: {id: 8, shop: 1}) items(insert: {id: 1, parent: 8})").await.data();
        assert_eq!(write(&app, "a", "shops(delete: {id: 1})").await.data()["it"], 1);
    }
}
