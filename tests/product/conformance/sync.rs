//! The `sync` mutation, which writes a tree of rows.

use serde_json::json;

use crate::support::{App, EMIT_ALL, Engine, SHOP};

on_every_database!(
    a_new_tree_passes_its_keys_down,
    only_what_differs_is_written,
    a_child_of_another_parent_is_refused,
    children_with_composite_keys_and_unique_values,
    a_denied_foreign_key_is_not_followed,
);
wherever_cascades_may_meet!(a_table_that_points_at_itself_syncs_to_any_depth);

async fn shop(engine: Engine) -> App {
    let app = App::start(engine, SHOP, EMIT_ALL).await;
    let orders = r#"[{order_items: [{sku: "a"}, {sku: "b", qty: 2}]}, {note: "second", order_items: [{sku: "c"}]}]"#;
    assert_eq!(app.write_one(&format!(r#"customers(sync: {{name: "x", orders: {orders}}})"#)).await, 1);
    app
}

async fn a_new_tree_passes_its_keys_down(engine: Engine) {
    let app = shop(engine).await;
    let rows =
        "SELECT customer_id, order_id, sku, qty FROM orders o JOIN order_items i ON i.order_id = o.id ORDER BY i.id";
    assert_eq!(app.db.rows(rows).await, ["1|1|a|1", "1|1|b|2", "1|2|c|1"]);
    let inserted = [
        "customers.insert 1",
        "orders.insert 1",
        "orders.insert 2",
        "order_items.insert 1",
        "order_items.insert 2",
        "order_items.insert 3",
    ];
    assert_eq!(app.changes().await, inserted);
}

async fn only_what_differs_is_written(engine: Engine) {
    let app = shop(engine).await;
    app.events().await;
    let cases: &[(&str, &[&str])] = &[
        (
            r#"name: "x", orders: [{id: 2, note: "second", order_items: null}, {id: "1", order_items: [{id: 1}, {id: 2, qty: 2.0}]}]"#,
            &[],
        ),
        (r#"name: "y""#, &["customers.update 1"]),
        (
            r#"orders: [{id: 1, order_items: [{id: 2, qty: 3}, {id: null, sku: "d"}]}, {id: 2}]"#,
            &["order_items.delete 1", "order_items.update 2", "order_items.insert 4"],
        ),
        ("orders: [{id: 1}]", &["order_items.delete 3", "orders.delete 2"]),
        ("orders: [{id: 1, order_items: []}]", &["order_items.delete 2", "order_items.delete 4"]),
    ];
    for (tree, changes) in cases {
        assert_eq!(app.write_one(&format!("customers(sync: {{id: 1, {tree}}})")).await, 1);
        assert_eq!(app.changes().await, *changes, "{tree}");
    }
}

async fn a_child_of_another_parent_is_refused(engine: Engine) {
    let app = shop(engine).await;
    app.events().await;
    for field in [
        r#"orders(sync: {id: 1, note: "changed", order_items: [{id: 3}]})"#,
        "orders(sync: {id: 1, order_items: [{id: 1}, {id: 1}]})",
        "orders(sync: {id: 1, order_items: [{order_id: 2}]})",
        "orders(sync: {order_items: [{id: 1}]})",
        "customers(sync: {id: 1, orders: [{id: 1, order_items: [{id: 3}]}, {id: 2, order_items: []}]})",
    ] {
        app.mutate(field).await.error("BAD_INPUT");
    }
    assert!(app.changes().await.is_empty());
    assert_eq!((app.db.count("order_items").await, app.db.count("orders WHERE note = 'changed'").await), (3, 0));
}

async fn children_with_composite_keys_and_unique_values(engine: Engine) {
    let schema = "CREATE TABLE docs (name text PRIMARY KEY);
        CREATE TABLE lines (doc text REFERENCES docs (name), line integer, tag text UNIQUE, price numeric(6, 2), PRIMARY KEY (doc, line))";
    let app = App::start(engine, schema, EMIT_ALL).await;
    let sync = async |lines: &str| app.write_one(&format!(r#"docs(sync: {{name: "d", lines: [{lines}]}})"#)).await;
    assert_eq!(sync(r#"{line: 1, tag: "t"} {line: 2, price: 1.5}"#).await, "d");
    app.events().await;
    sync(r#"{line: 3, tag: "t"} {line: 2, price: "1.500"}"#).await;
    assert_eq!(app.changes().await, ["lines.delete d:1", "lines.insert d:3"]);
}

async fn a_table_that_points_at_itself_syncs_to_any_depth(engine: Engine) {
    let app = App::start(
        engine,
        "CREATE TABLE nodes (id {key}, parent integer REFERENCES nodes ON DELETE CASCADE)",
        EMIT_ALL,
    )
    .await;
    let chain = (0..10).fold("{}".to_owned(), |inner, _| format!("{{nodes_children: [{inner}]}}"));
    app.write_one(&format!("nodes(sync: {chain})")).await;
    assert_eq!(app.payloads().await[10], json!({"id": 11, "parent": 10}));
    app.write_one("nodes(sync: {id: 1, nodes_children: [{id: 2, nodes_children: []}]})").await;
    assert_eq!(app.changes().await, Vec::from_iter((3..=11).rev().map(|id| format!("nodes.delete {id}"))));
}

async fn a_denied_foreign_key_is_not_followed(engine: Engine) {
    let schema = "CREATE TABLE users (id {key}); CREATE TABLE claims (id {key}, rater integer REFERENCES users);
        INSERT INTO users (id) VALUES (1), (2); INSERT INTO claims (rater) VALUES (1)";
    let rules = "claims { policy-actions: read, create, update, delete; policy-read-deny: rater }";
    let app = App::start(engine, schema, rules).await;
    for tree in ["{id: 1, claims: [{id: 1}]}", "{id: 2, claims: [{id: 1}]}", "{id: 1, claims: []}"] {
        app.mutate(&format!("users(sync: {tree})")).await.error("ACCESS_DENIED");
    }
    app.write_one("users(sync: {id: 1})").await;
    assert_eq!(app.db.count("claims").await, 1);
}
