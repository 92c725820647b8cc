//! Events for rows that a foreign key cascade deletes or updates.

use serde_json::json;

use crate::support::{App, EMIT_ALL, Engine, SHOP};

on_every_database!(an_update_of_a_referenced_value_is_followed,);
wherever_cascades_may_meet!(a_delete_emits_for_each_table_by_its_own_rules, a_row_reached_twice_gets_one_event);

async fn a_delete_emits_for_each_table_by_its_own_rules(engine: Engine) {
    let more = "CREATE TABLE reviews (id {key}, order_id integer REFERENCES orders ON DELETE SET NULL, body text,
            customer_id integer DEFAULT 2 REFERENCES customers ON DELETE SET DEFAULT);
        INSERT INTO customers (name) VALUES ('a'), ('b');
        INSERT INTO orders (customer_id) VALUES (1), (2);
        INSERT INTO order_items (order_id, sku) VALUES (1, 'x'), (2, 'y');
        INSERT INTO reviews (order_id, customer_id, body) VALUES (1, 1, 'good'), (2, 2, 'fine');";
    let rules = "order_items { emit-events: delete; visibility: hidden } reviews { emit-events: update; event-payload: changed }";
    // InnoDB has no SET DEFAULT.
    let (more, customer) =
        if engine == Engine::Mysql { (more.replace("SET DEFAULT", "SET NULL"), None) } else { (more.into(), Some(2)) };
    let app = App::start(engine, &[SHOP, &more].concat(), rules).await;
    assert_eq!(app.write_one("customers(delete: {id: 1})").await, 1);
    assert_eq!(
        app.payloads().await,
        json!([{"id": 1, "order_id": 1, "sku": "x", "qty": 1}, {"id": 1, "order_id": null, "customer_id": customer}])
    );
    assert_eq!(app.db.count("order_items").await, 1);
}

async fn a_row_reached_twice_gets_one_event(engine: Engine) {
    let schema = "CREATE TABLE people (id {key});
        CREATE TABLE pairs (id {key}, a integer REFERENCES people ON DELETE SET NULL, b integer REFERENCES people ON DELETE CASCADE);
        CREATE TABLE notes (id {key}, pair integer REFERENCES pairs ON DELETE CASCADE);
        INSERT INTO people (id) VALUES (1), (2), (3);
        INSERT INTO pairs (a, b) VALUES (1, 2), (1, 3);
        INSERT INTO notes (pair) VALUES (1), (2);";
    let app = App::start(engine, schema, EMIT_ALL).await;
    app.write_one("people_batch(actions: [{delete: {id: 1}}, {delete: {id: 2}}])").await;
    let mut changes = app.changes().await;
    changes.sort();
    assert_eq!(changes, ["notes.delete 1", "pairs.delete 1", "pairs.update 2", "people.delete 1", "people.delete 2"]);
}

async fn an_update_of_a_referenced_value_is_followed(engine: Engine) {
    let schema = "CREATE TABLE products (id {key}, code text NOT NULL UNIQUE, name text);
        CREATE TABLE stock (code text, site integer, PRIMARY KEY (code, site),
            FOREIGN KEY (code) REFERENCES products (code) ON UPDATE CASCADE);
        CREATE TABLE counts (id {key}, code text, site integer, FOREIGN KEY (code, site) REFERENCES stock (code, site) ON UPDATE CASCADE);
        INSERT INTO products (code) VALUES ('old'); INSERT INTO stock VALUES ('old', 1); INSERT INTO counts (code, site) VALUES ('old', 1);";
    let app = App::start(engine, schema, EMIT_ALL).await;
    app.write_one(r#"products(update: {id: 1, code: "old", name: "n"})"#).await;
    assert_eq!(app.changes().await, ["products.update 1"]);
    app.write_one(r#"products(update: {id: 1, code: "new"})"#).await;
    assert_eq!(
        app.changes().await,
        ["products.update 1", "stock.delete old:1", "stock.insert new:1", "counts.update 1"]
    );
}
