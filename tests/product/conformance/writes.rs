//! GraphQL mutations: their results, atomicity and constraint errors.

mod idempotency;

use futures_util::future::join_all;
use serde_json::json;

use crate::support::{App, COUNTERS, EMIT_ALL, Engine, SHOP, assert_contains};

on_every_database!(
    each_write_answers_as_documented,
    omitted_leaves_a_column_and_null_clears_it,
    update_and_delete_need_the_whole_key,
    composite_and_text_keys_work,
    generated_columns_are_in_events_and_not_in_inputs,
    a_failure_anywhere_leaves_nothing,
    a_failure_leaves_no_history_and_no_change_set,
    constraints_are_named,
    returning_gives_the_stored_row_and_its_relationships,
    racing_upserts_insert_once,
    opposed_operations_are_retried,
    a_table_without_a_key_takes_only_inserts,
);
wherever_cascades_may_meet!(actions_take_effect_in_the_order_written);
// MySQL and SQL Server have no deferred constraints.
on_sqlite_and_postgres!(a_deferred_constraint_fails_only_its_own_operation);

async fn each_write_answers_as_documented(engine: Engine) {
    let app = App::start(engine, COUNTERS, EMIT_ALL).await;
    for (field, answer) in [
        ("counters(insert: {n: 1})", json!(1)),
        ("counters(insert: {})", json!(2)),
        ("counters(insert: {id: 50, n: 1})", json!(50)),
        ("counters(update: {id: 1, n: 2})", json!(1)),
        (r#"counters(update: {n: 3}, _primaryKey: ["1"])"#, json!(1)),
        ("counters(update: {id: 1})", json!(1)),
        ("counters(update: {id: 99, n: 2})", json!(null)),
        ("counters(upsert: {id: 2, n: 2})", json!(2)),
        ("counters(upsert: {id: 60, n: 2})", json!(60)),
        ("counters(delete: {id: 50})", json!(1)),
        (r#"counters(delete: {}, _primaryKey: ["50"])"#, json!(0)),
        ("counters_batch(actions: [{update: {id: 2, n: 5}}, {delete: {id: 99}}, {delete: {id: 60}}])", json!(2)),
        ("counters_batch(actions: [])", json!(0)),
    ] {
        assert_eq!(app.write_one(field).await, answer, "{field}");
    }
    assert_eq!(app.db.rows("SELECT id, n FROM counters ORDER BY id").await, ["1|3", "2|5"]);
    let expected = [
        "insert 1",
        "insert 2",
        "insert 50",
        "update 1",
        "update 1",
        "update 2",
        "insert 60",
        "delete 50",
        "update 2",
        "delete 60",
    ];
    assert_eq!(app.changes().await, expected.map(|change| format!("counters.{change}")));
}

async fn omitted_leaves_a_column_and_null_clears_it(engine: Engine) {
    let app = App::start(engine, SHOP, "").await;
    app.write_one(r#"orders(insert: {note: "kept"})"#).await;
    let update = r#"mutation($note: String) { orders(update: {id: 1, status: "paid", note: $note}) }"#;
    for (variables, row) in [("{}", "paid|kept"), (r#"{"note": null}"#, "paid|null")] {
        app.with_variables(update, variables).await.data();
        assert_eq!(app.db.rows("SELECT status, note FROM orders").await, [row]);
    }
}

async fn update_and_delete_need_the_whole_key(engine: Engine) {
    let app = App::start(engine, &[COUNTERS, "; INSERT INTO counters (n) VALUES (1), (2)"].concat(), EMIT_ALL).await;
    for variables in ["{}", r#"{"id": null}"#] {
        let reply = app.with_variables("mutation($id: Int) { counters(delete: {id: $id}) }", variables).await;
        assert_contains(&reply.error("BAD_INPUT"), &["whole key", "`id`"]);
    }
    for field in [
        "counters(update: {n: 9})",
        "counters(delete: {})",
        "counters",
        "counters(insert: {n: 9}, delete: {id: 1})",
        r#"counters(delete: {}, _primaryKey: ["1", "2"])"#,
        r#"counters(update: {id: 2, n: 9}, _primaryKey: ["1"])"#,
        "counters_batch(actions: [{delete: {id: 1}}, {delete: {}}])",
        "counters_batch(actions: [{}])",
    ] {
        app.mutate(field).await.error("BAD_INPUT");
    }
    let second_has_no_key = app.mutate("counters_batch(actions: [{delete: {id: 1}}, {update: {n: 1}}])").await;
    assert_contains(&second_has_no_key.error("BAD_INPUT"), &["actions[1]"]);
    assert_eq!(app.db.rows("SELECT id, n FROM counters ORDER BY id").await, ["1|1", "2|2"]);
    assert_eq!(app.db.count("__outbox").await, 0);
}

async fn composite_and_text_keys_work(engine: Engine) {
    let schema = "CREATE TABLE lines (line integer, doc text, body text, PRIMARY KEY (doc, line)); CREATE TABLE tags (name text PRIMARY KEY)";
    let app = App::start(engine, schema, EMIT_ALL).await;
    assert_eq!(app.write_one(r#"lines(insert: {doc: "a:b%\n", line: 7})"#).await, 1);
    assert_eq!(app.write_one(r#"lines(update: {body: "x"}, _primaryKey: ["a:b%\n", "7"])"#).await, 1);
    assert_eq!(app.write_one(r#"lines(update: {doc: "none", line: 7, body: "x"})"#).await, 0);
    app.mutate("lines(delete: {line: 7})").await.error("BAD_INPUT");
    assert_eq!(app.write_one(r#"tags(insert: {name: "a:b%"})"#).await, "a:b%");
    assert_eq!(app.write_one(r#"tags(upsert: {name: "a:b%"})"#).await, "a:b%");
    assert_eq!(app.write_one(r#"tags(delete: {name: "a:b%"})"#).await, 1);
    app.mutate("tags(insert: {})").await.error("CONSTRAINT");
    assert_eq!(
        app.changes().await,
        ["lines.insert a%3Ab%25%0A:7", "lines.update a%3Ab%25%0A:7", "tags.insert a:b%", "tags.delete a:b%"]
    );
}

async fn generated_columns_are_in_events_and_not_in_inputs(engine: Engine) {
    let always = "bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY";
    let key = engine.pick("{key}", always, "{key}", always);
    let schema = format!(
        "CREATE TABLE lines (id {key}, qty integer, price integer, total integer GENERATED ALWAYS AS (qty * price) STORED)"
    );
    let app = App::start(engine, &schema, EMIT_ALL).await;
    app.write_one("lines(insert: {qty: 2, price: 3})").await;
    app.write_one("lines(update: {id: 1, qty: 3})").await;
    app.write_one("lines(upsert: {id: 1, qty: 4})").await;
    app.write_one("lines(sync: {id: 1, qty: 5})").await;
    assert_eq!(Vec::from_iter(app.events().await.iter().map(|event| event["data"]["total"].clone())), [6, 9, 12, 15]);
    for input in ["Insert_lines", "Update_lines", "Upsert_lines", "lines_sync_insert"] {
        let fields = app.query(&format!(r#"{{ __type(name: "{input}") {{ inputFields {{ name }} }} }}"#)).await.text;
        assert!(fields.contains("price") && !fields.contains("total"), "{fields}");
    }
    app.with_variables("mutation($row: Insert_lines) { lines(insert: $row) }", r#"{"row": {"total": 1}}"#)
        .await
        .error("BAD_INPUT");
    if key == always {
        assert_contains(&app.mutate("lines(upsert: {id: 9, qty: 1})").await.error("BAD_INPUT"), &["generates `id`"]);
    }
}

async fn a_failure_leaves_no_history_and_no_change_set(engine: Engine) {
    let rules = format!("{EMIT_ALL} notes {{ {} }}", super::undo::DEFERRABLE);
    let app = App::start(engine, "CREATE TABLE notes (id {key}, version integer)", &rules).await;
    let actions = String::from_iter((1..=600).map(|id| format!("{{insert: {{id: {}}}}}", id % 499)));
    app.mutate(&format!("notes(insert: {{id: 999}}) notes_batch(actions: [{actions}])")).await.error("CONSTRAINT");
    for table in ["notes", "__outbox", "__history", "change_sets", "change_set_deltas"] {
        assert_eq!(app.db.count(table).await, 0, "{table}");
    }
}

async fn a_failure_anywhere_leaves_nothing(engine: Engine) {
    let app = App::start(engine, SHOP, EMIT_ALL).await;
    let action = |number: i32| json!({"insert": {"name": "n", "email": format!("{}@example.com", if number == 500 { 1 } else { number })}});
    let actions = json!({"actions": Vec::from_iter((1..=600).map(action))}).to_string();
    for first in ["", "orders(insert: {})"] {
        let query = format!("mutation($actions: [batch_customers!]!) {{ {first} customers_batch(actions: $actions) }}");
        let reply = app.with_variables(&query, &actions).await;
        assert_eq!(reply.json.get("data"), Some(&json!(null)));
        assert_contains(&reply.error("CONSTRAINT"), &["email"]);
    }
    for table in ["customers", "orders", "__outbox"] {
        assert_eq!(app.db.count(table).await, 0, "{table}");
    }

    app.db.run("DROP TABLE __outbox").await;
    for fields in ["orders(insert: {})", "orders(sync: {})"] {
        assert!(!app.mutate(fields).await.error("INTERNAL").contains("outbox"));
    }
    assert_eq!(app.db.count("orders").await, 0);
}

async fn constraints_are_named(engine: Engine) {
    let app = App::start(engine, SHOP, "").await;
    app.mutate(r#"customers(insert: {name: "a", email: "taken"}) orders(insert: {})"#).await.data();
    let unique = if engine == Engine::Sqlite { "customers.email" } else { "unique_email" };
    for (field, name) in [
        (r#"customers(insert: {name: "b", email: "taken"})"#, unique),
        (r#"customers(upsert: {id: 5, name: "b", email: "taken"})"#, unique),
        ("customers(update: {id: 1, name: null})", "name"),
        ("order_items(insert: {order_id: 1, qty: 0})", "positive_qty"),
        (
            "orders(insert: {customer_id: 9})",
            engine.pick("FOREIGN KEY", "orders_customer_id_fkey", "orders_ibfk_1", "orders_"),
        ),
    ] {
        let message = app.mutate(field).await.error("CONSTRAINT");
        assert!(message.contains(name) && !message.contains("taken") && !message.contains("INSERT"), "{message}");
    }
}

async fn a_deferred_constraint_fails_only_its_own_operation(engine: Engine) {
    let schema = "CREATE TABLE parents (id {key});
        CREATE TABLE children (id {key}, parent integer REFERENCES parents DEFERRABLE INITIALLY DEFERRED)";
    let app = App::start(engine, schema, EMIT_ALL).await;
    let operations = (0..40).map(|id| match id % 2 {
        0 => format!("children(insert: {{parent: {id}}}) parents(insert: {{id: {id}}})"),
        _ => format!("children(insert: {{parent: {id}}})"),
    });
    for (id, reply) in join_all(operations.map(async |fields| app.mutate(&fields).await)).await.into_iter().enumerate()
    {
        if id % 2 == 0 { drop(reply.data()) } else { drop(reply.error("CONSTRAINT")) }
    }
    assert_eq!((app.db.count("children").await, app.db.count("__outbox").await), (20, 40));
}

async fn actions_take_effect_in_the_order_written(engine: Engine) {
    let schema = "CREATE TABLE seats (id {key}, place integer UNIQUE, n integer, boss integer REFERENCES seats ON DELETE CASCADE)";
    let app = App::start(engine, schema, EMIT_ALL).await;
    let batch = async |actions: &str| app.mutate(&format!("seats_batch(actions: [{actions}])")).await;

    let one_row = "{upsert: {id: 1, n: 1}} {upsert: {id: 1, n: 2}} {update: {id: 1, n: 3}} {update: {id: 1, n: 4}}
        {delete: {id: 1}} {delete: {id: 1}} {insert: {id: 1, n: 5, place: 1}}";
    assert_eq!(batch(one_row).await.data()["seats_batch"], 6);
    assert_eq!(Vec::from_iter(app.events().await.iter().map(|event| event["data"]["n"].clone())), [1, 2, 3, 4, 4, 5]);

    batch("{insert: {id: 2, place: 2}} {insert: {id: 3, place: 3}}").await.data();
    batch("{update: {id: 1, place: 2}} {update: {id: 2, place: 9}}").await.error("CONSTRAINT");
    batch("{update: {id: 3, place: 4}} {update: {id: 2, place: 3}} {update: {id: 1, place: 2}}").await.data();

    let [child, parent] = ["{insert: {id: 10, place: 10, boss: 11}}", "{insert: {id: 11, place: 11, boss: null}}"];
    batch(&[child, parent].concat()).await.error("CONSTRAINT");
    batch(&[parent, child].concat()).await.data();
    app.events().await;
    assert_eq!(batch("{delete: {id: 11}} {delete: {id: 10}}").await.data()["seats_batch"], 1);
    assert_eq!(app.changes().await, ["seats.delete 10", "seats.delete 11"]);
}

async fn returning_gives_the_stored_row_and_its_relationships(engine: Engine) {
    let app = App::start(engine, SHOP, EMIT_ALL).await;
    assert_eq!(
        app.write_one("orders_returning(insert: {}) { status __typename id }").await,
        json!({"status": "placed", "__typename": "orders", "id": 1})
    );
    let linked = r#"customers(insert: {name: "a"})
        orders_returning(sync: {id: 1, customer_id: 1, order_items: [{sku: "x"}]}) { customers { name } order_items { data { qty } } }"#;
    assert_eq!(
        app.mutate(linked).await.data()["orders_returning"],
        json!({"customers": {"name": "a"}, "order_items": {"data": [{"qty": 1}]}})
    );
    assert_eq!(
        app.write_one("order_items_returning(update: {id: 1, qty: 2}) { sku qty }").await,
        json!({"sku": "x", "qty": 2})
    );
    assert_eq!(app.write_one("orders_returning(delete: {id: 1}) { customer_id }").await, json!({"customer_id": 1}));
    assert_eq!(app.write_one(r#"orders_returning(update: {id: 1, note: "x"}) { id }"#).await, json!(null));
}

async fn racing_upserts_insert_once(engine: Engine) {
    let app = App::start(engine, COUNTERS, EMIT_ALL).await;
    for id in 1..=5 {
        join_all((0..12).map(async |n| app.write_one(&format!("counters(upsert: {{id: {id}, n: {n}}})")).await)).await;
        let events = app.events().await;
        let inserts: Vec<_> = events.iter().map(|event| event["type"].as_str().unwrap().ends_with("insert")).collect();
        assert_eq!(inserts, Vec::from_iter((0..12).map(|place| place == 0)));
        assert_eq!(
            app.db.rows(&format!("SELECT n FROM counters WHERE id = {id}")).await,
            [events[11]["data"]["n"].to_string()]
        );
    }
}

async fn opposed_operations_are_retried(engine: Engine) {
    let app = App::start(engine, &[COUNTERS, "; INSERT INTO counters (n) VALUES (0), (0)"].concat(), EMIT_ALL).await;
    let both = async |first: i32, n: i32| {
        app.mutate(&format!(
            "a: counters(update: {{id: {first}, n: {n}}}) b: counters(update: {{id: {}, n: {n}}})",
            3 - first
        ))
        .await
        .data()
    };
    for round in 0..10 {
        tokio::join!(both(1, 2 * round), both(2, 2 * round + 1));
        assert_eq!(app.db.count("(SELECT DISTINCT n FROM counters) AS d").await, 1);
    }
    assert_eq!(app.events().await.len(), 40);
}

async fn a_table_without_a_key_takes_only_inserts(engine: Engine) {
    let app = App::start(engine, "CREATE TABLE notes (body text)", "").await;
    assert_eq!(app.write_one(r#"notes_batch(actions: [{insert: {body: "a"}}, {insert: {}}, {insert: {}}])"#).await, 3);
    app.mutate(r#"notes(update: {body: "b"})"#).await.error("BAD_INPUT");
    app.with_variables("mutation($a: [batch_notes!]!) { notes_batch(actions: $a) }", r#"{"a": [{"delete": {}}]}"#)
        .await
        .error("BAD_INPUT");
    assert_eq!(app.db.count("notes").await, 3);
}
