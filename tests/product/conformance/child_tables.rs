//! Tables that take their tenant from a parent, and tables that nothing ties to a tenant.

use serde_json::{Value, json};

use super::undo::DEFERRABLE;
use crate::support::{App, EMIT_ALL, Engine, Project, Reply, assert_contains, eventually};

on_every_database!(
    reads_and_relationships_follow_a_chain_of_keys,
    writes_stay_with_the_parents_tenant,
    events_and_history_have_the_parents_tenant_after_it_is_gone,
    an_undo_restores_children_for_their_tenant_alone,
    a_composite_key_to_a_hidden_soft_deleting_parent_decides,
    a_choice_between_keys_is_left_to_the_rules,
    a_cascade_from_a_shared_table_stops_at_other_tenants,
    a_cascade_from_a_shared_table_stops_at_rows_of_no_known_tenant,
    duplicate_keys_count_as_one,
    a_new_table_is_left_out_until_a_rule_decides,
    a_via_that_leads_to_no_tenant_is_refused,
    an_undo_leaves_a_child_whose_parent_has_changed_tenant,
    a_table_that_loses_its_filter_takes_no_new_pointers_and_shows_no_children,
);
on!(logged_children_reach_no_tenants_sink, postgres Postgres, mysql Mysql);

/// In each table, row 1 belongs to tenant `a`, row 2 to `b`, and row 3 to no tenant.
const SCHEMA: &str = "
    CREATE TABLE orders (id {key}, org text, version integer);
    CREATE TABLE items (id {key}, order_id integer NOT NULL REFERENCES orders ON DELETE CASCADE, sku text);
    CREATE TABLE serials (id {key}, item_id integer NOT NULL REFERENCES items ON DELETE CASCADE, code text);
    INSERT INTO orders (org, version) VALUES ('a', 1), ('b', 1), (NULL, 1);
    INSERT INTO items (order_id, sku) VALUES (1, 'of a'), (2, 'of b'), (3, 'of none');
    INSERT INTO serials (item_id, code) VALUES (1, 'of a'), (2, 'of b'), (3, 'of none');";
const ORDERS: &str = "orders { tenant-filter: org }";
const EXPLICIT: &str = "items { tenant-filter: via order_id } serials { tenant-filter: VIA \"item_id\" }";

pub async fn write(app: &App, tenant: &str, field: &str) -> Reply {
    app.as_tenant(tenant, &format!("mutation {{ it: {field} }}")).await
}

async fn total(app: &App, tenant: &str, table: &str) -> Value {
    app.as_tenant(tenant, &format!("{{ {table} {{ total }} }}")).await.data()[table]["total"].take()
}

pub async fn is_served(app: &App, table: &str) -> bool {
    let schema = app.query("{ __schema { queryType { fields { name } } } }").await.data();
    schema["__schema"]["queryType"]["fields"].as_array().unwrap().contains(&json!({"name": table}))
}

async fn reads_and_relationships_follow_a_chain_of_keys(engine: Engine) {
    for rules in ["", EXPLICIT] {
        let app = App::start(engine, SCHEMA, &[ORDERS, rules].concat()).await;
        let query = r#"{ serials { total data { code items { sku orders { org } } } }
            items(filter: {or: [{id: {_gt: 0}}]}) { data { serials { total data { code } } } }
            keyed: serials(_primaryKey: ["1"]) { total } }"#;
        let expected = json!({
            "serials": {"total": 1, "data": [{"code": "of b", "items": {"sku": "of b", "orders": {"org": "b"}}}]},
            "items": {"data": [{"serials": {"total": 1, "data": [{"code": "of b"}]}}]},
            "keyed": {"total": 0},
        });
        assert_eq!(app.as_tenant("b", query).await.data(), expected);
        app.query("{ serials { total } }").await.error("ACCESS_DENIED");
        app.mutate("items(insert: {order_id: 3})").await.error("ACCESS_DENIED");
        assert!(!app.run(&["check"]).stderr.contains("left out"));
    }
}

async fn writes_stay_with_the_parents_tenant(engine: Engine) {
    let app = App::start(engine, SCHEMA, &[EMIT_ALL, ORDERS].concat()).await;
    for (field, nothing) in [
        (r#"items(update: {id: 2, sku: "x"})"#, json!(null)),
        ("items(update: {id: 2, order_id: 1})", json!(null)),
        ("serials_returning(update: {id: 2}) { code }", json!(null)),
        ("items(delete: {id: 2})", json!(0)),
        ("serials(delete: {id: 3})", json!(0)),
        (r#"serials_batch(actions: [{update: {id: 2, code: "x"}}, {delete: {id: 2}}])"#, json!(0)),
    ] {
        assert_eq!(write(&app, "a", field).await.data()["it"], nothing, "{field}");
    }
    for field in [
        "items(insert: {order_id: 2})",
        "items(insert: {order_id: 3})",
        "serials(insert: {item_id: 2})",
        "items(update: {id: 1, order_id: 2})",
        "serials(update: {id: 1, item_id: 2})",
        "items(upsert: {id: 2, order_id: 1})",
        "items(upsert: {id: 9, order_id: 2})",
        "items(sync: {id: 2, order_id: 1, serials: []})",
        "items_batch(actions: [{insert: {order_id: 1}}, {insert: {order_id: 2}}])",
    ] {
        write(&app, "a", field).await.error("ACCESS_DENIED");
    }
    write(&app, "a", "orders(sync: {id: 1, items: [{id: 1}, {id: 2}]})").await.error("BAD_INPUT");
    assert_eq!(app.db.count("__outbox").await, 0);

    write(&app, "a", "orders(sync: {id: 10, items: [{id: 10, serials: [{id: 10}]}]})").await.data();
    write(&app, "a", "items(update: {id: 1, order_id: 10})").await.data();
    write(&app, "a", r#"serials(update: {id: 1, code: "x"})"#).await.data();
    assert_eq!(write(&app, "a", "serials(delete: {id: 10})").await.data()["it"], 1);
    assert_eq!(app.db.rows("SELECT id, order_id FROM items ORDER BY id").await, ["1|10", "2|2", "3|3", "10|10"]);
    assert_eq!(Vec::from_iter(app.events().await.iter().map(|event| event["tenant"].clone())), ["a"; 6]);
}

async fn events_and_history_have_the_parents_tenant_after_it_is_gone(engine: Engine) {
    let rules = format!("{EMIT_ALL} {ORDERS} * {{ history: enabled }}");
    let app = Project::new(engine, SCHEMA, &rules).await.with("sinks.hook.tenant = 'a'").serve().await;
    for (tenant, id) in [("a", 1), ("b", 2)] {
        write(&app, tenant, &format!("orders(delete: {{id: {id}}})")).await.data();
    }
    assert_eq!(app.changes().await, ["serials.delete 1", "items.delete 1", "orders.delete 1"]);
    let history = app.as_tenant("b", "{ serialsHistory { data { tenant entity_id } } }").await.data();
    assert_eq!(history["serialsHistory"]["data"], json!([{"tenant": "b", "entity_id": {"id": 2}}]));
    app.query("{ itemsHistory { total } }").await.error("ACCESS_DENIED");
}

async fn an_undo_restores_children_for_their_tenant_alone(engine: Engine) {
    let schema = format!(
        "{SCHEMA} CREATE TABLE notes (id {{key}}, order_id integer REFERENCES orders ON DELETE SET NULL);
        INSERT INTO notes (order_id) VALUES (1)"
    );
    let rules = format!("{EMIT_ALL} {ORDERS} orders {{ {DEFERRABLE} }} notes {{ tenant-filter: via order_id }}");
    let app = App::start(engine, &schema, &rules).await;
    write(&app, "a", "orders(delete: {id: 1})").await.data();
    assert_eq!(app.events().await.len(), 4);
    assert_eq!(total(&app, "a", "notes").await, 0);
    let undo = "undo(changeSetId: 1) { undoneRows }";
    write(&app, "b", undo).await.error("NOT_FOUND");
    assert_eq!(write(&app, "a", undo).await.data()["it"]["undoneRows"], 4);
    assert_eq!(Vec::from_iter(app.events().await.iter().map(|event| event["tenant"].clone())), ["a"; 4]);
    assert_eq!([total(&app, "a", "serials").await, total(&app, "a", "notes").await], [1, 1]);
}

async fn a_composite_key_to_a_hidden_soft_deleting_parent_decides(engine: Engine) {
    let schema = "
        CREATE TABLE orders (shop integer, num integer, org text, gone timestamptz, PRIMARY KEY (shop, num));
        CREATE TABLE items (id {key}, shop integer NOT NULL, num integer NOT NULL,
            FOREIGN KEY (shop, num) REFERENCES orders (shop, num));
        INSERT INTO orders VALUES (1, 1, 'a', NULL), (1, 2, 'b', NULL), (2, 1, 'b', '2020-01-01T00:00:00Z');
        INSERT INTO items (shop, num) VALUES (1, 1), (1, 2), (2, 1)";
    for via in ["", "items { tenant-filter: via shop, num }", "items { tenant-filter: via num }"] {
        let rules = format!("orders {{ tenant-filter: org; visibility: hidden; soft-delete: gone }} {via}");
        let app = App::start(engine, schema, &rules).await;
        assert_eq!([total(&app, "a", "items").await, total(&app, "b", "items").await], [1, 2]);
        write(&app, "a", "items(update: {id: 1, num: 2})").await.error("ACCESS_DENIED");
        write(&app, "b", "items(insert: {shop: 2, num: 1})").await.error("CONSTRAINT");
        write(&app, "b", "items(insert: {shop: 1, num: 2})").await.data();
    }
}

async fn a_choice_between_keys_is_left_to_the_rules(engine: Engine) {
    let schema = format!(
        "{SCHEMA}
        CREATE TABLE swaps (id {{key}}, given integer NOT NULL REFERENCES orders, taken integer NOT NULL REFERENCES orders);
        CREATE TABLE notes (id {{key}}, order_id integer REFERENCES orders);
        CREATE TABLE steps (id integer PRIMARY KEY, order_id integer NOT NULL REFERENCES orders,
            item_id integer REFERENCES items, root integer NOT NULL REFERENCES steps);
        INSERT INTO swaps (given, taken) VALUES (1, 2);
        INSERT INTO notes (order_id) VALUES (1), (NULL);
        INSERT INTO steps (id, order_id, root) VALUES (1, 1, 1)"
    );
    let mut app = App::start(engine, &schema, ORDERS).await;
    let hints = ["`tenant-filter: via given`", "`tenant-filter: via taken`", "`tenant-filter: via order_id`"];
    assert_contains(&app.run(&["check"]).stderr, &hints);
    assert!(!is_served(&app, "swaps").await && !is_served(&app, "notes").await);
    assert_eq!([total(&app, "a", "steps").await, total(&app, "b", "steps").await], [1, 0]);
    write(&app, "a", "steps(update: {id: 1, item_id: 2})").await.error("ACCESS_DENIED");

    app.set_rules(&format!("{ORDERS} swaps {{ tenant-filter: via taken }} notes {{ tenant-filter: via order_id }}"));
    assert!(app.reload().await);
    assert_eq!([total(&app, "a", "swaps").await, total(&app, "b", "swaps").await], [0, 1]);
    assert_eq!([total(&app, "a", "notes").await, total(&app, "b", "notes").await], [1, 0]);
    for field in ["notes(insert: {})", "notes(update: {id: 1, order_id: null})", "swaps(insert: {given: 2, taken: 1})"]
    {
        write(&app, "a", field).await.error("ACCESS_DENIED");
    }
}

async fn a_cascade_from_a_shared_table_stops_at_other_tenants(engine: Engine) {
    for required in ["NOT NULL", ""] {
        let schema = format!(
            "{SCHEMA} CREATE TABLE tags (id {{key}}); INSERT INTO tags (id) VALUES (1), (2);
            CREATE TABLE labels (id {{key}}, order_id integer {required} REFERENCES orders,
                tag integer NOT NULL REFERENCES tags ON DELETE CASCADE);
            INSERT INTO labels (order_id, tag) VALUES (1, 1), (1, 2), (2, 2)"
        );
        let app = App::start(engine, &schema, &format!("{ORDERS} tags {{ tenant-filter: none }}")).await;
        write(&app, "a", "tags(delete: {id: 2})").await.error("ACCESS_DENIED");
        app.mutate("tags(delete: {id: 1})").await.error("ACCESS_DENIED");
        assert_eq!(write(&app, "a", "tags(delete: {id: 1})").await.data()["it"], 1);
        assert_eq!(app.db.count("labels").await, 2);
    }
}

async fn a_cascade_from_a_shared_table_stops_at_rows_of_no_known_tenant(engine: Engine) {
    let schema = format!(
        "{SCHEMA} CREATE TABLE plans (id {{key}}); INSERT INTO plans (id) VALUES (1), (2);
        CREATE TABLE invoices (id {{key}}, org text, plan_id integer NOT NULL REFERENCES plans ON DELETE CASCADE);
        CREATE TABLE notes (id {{key}}, order_id integer REFERENCES orders ON DELETE CASCADE);
        CREATE TABLE marks (id {{key}}, note integer REFERENCES notes ON DELETE CASCADE);
        INSERT INTO invoices (org, plan_id) VALUES ('b', 1);
        INSERT INTO notes (order_id) VALUES (1); INSERT INTO marks (note) VALUES (1)"
    );
    for hidden in ["", "invoices, notes, marks { visibility: hidden }"] {
        let rules = format!("{ORDERS} plans {{ tenant-filter: none }} {hidden}");
        let mut app = App::start(engine, &schema, &rules).await;
        assert_contains(&write(&app, "a", "plans(delete: {id: 1})").await.error("ACCESS_DENIED"), &["tenant-filter"]);
        write(&app, "a", "plans(delete: {id: 2}) orders(delete: {id: 1})").await.data();
        assert_eq!([app.db.count("invoices").await, app.db.count("marks").await], [1, 0]);

        app.set_rules(&format!("{rules} invoices {{ tenant-filter: none }}"));
        assert!(app.reload().await);
        assert_eq!(write(&app, "a", "plans(delete: {id: 1})").await.data()["it"], 1);
    }
}

async fn duplicate_keys_count_as_one(engine: Engine) {
    let key = "FOREIGN KEY (order_id) REFERENCES orders (id)";
    let schema = format!(
        "{SCHEMA} CREATE TABLE notes (id {{key}}, order_id integer NOT NULL, {key}, {key} ON DELETE CASCADE, {key});
        INSERT INTO notes (order_id) VALUES (1)"
    );
    for via in ["", "notes { tenant-filter: via order_id }"] {
        let app = App::start(engine, &schema, &format!("{ORDERS} {via}")).await;
        assert_eq!([total(&app, "a", "notes").await, total(&app, "b", "notes").await], [1, 0]);
        write(&app, "b", "notes(insert: {order_id: 1})").await.error("ACCESS_DENIED");
    }
}

async fn a_new_table_is_left_out_until_a_rule_decides(engine: Engine) {
    let mut app = App::start(engine, SCHEMA, ORDERS).await;
    let migration = "CREATE TABLE invoices (id {key});
        CREATE TABLE parcels (id {key}, order_id integer NOT NULL REFERENCES orders)";
    app.db.run(migration).await;
    eventually("the new child table", async || is_served(&app, "parcels").await.then_some(())).await;
    assert!(!is_served(&app, "invoices").await);
    let warning = app.db.expand_schema("`{schema}.invoices` has no `tenant-filter`, so it is left out");
    assert_contains(&app.run(&["check"]).stderr, &[&warning]);

    app.set_rules(&format!("{ORDERS} invoices {{ tenant-filter: none }}"));
    assert!(app.reload().await && is_served(&app, "invoices").await);
}

async fn a_via_that_leads_to_no_tenant_is_refused(engine: Engine) {
    let schema = format!("{SCHEMA} CREATE TABLE trees (id {{key}}, root integer NOT NULL REFERENCES trees)");
    let project = Project::new(engine, &schema, "").await.migrated();
    for (rules, problem) in [
        ("items { tenant-filter: via order_id }", "orders`, which has none"),
        ("orders { tenant-filter: none } serials { tenant-filter: via item_id }", "items`, which has none"),
        ("trees { tenant-filter: via root }", "trees`, which has none"),
        ("items { tenant-filter: via sku }", "has no foreign key on `sku`"),
        ("items { tenant-filter: via order }", "has no column `order`"),
        ("items { tenant-filter: via }", "has no column `via`"),
    ] {
        project.set_rules(rules);
        assert_contains(&project.fail(&["check"]), &[problem]);
    }
}

async fn an_undo_leaves_a_child_whose_parent_has_changed_tenant(engine: Engine) {
    let schema = format!("{SCHEMA} ALTER TABLE items ADD version integer DEFAULT 1; UPDATE items SET version = 1");
    let app = App::start(engine, &schema, &format!("{ORDERS} items {{ {DEFERRABLE} }}")).await;
    for field in [r#"items(update: {id: 1, sku: "x", version: 1})"#, "items(insert: {id: 9, order_id: 1})"] {
        write(&app, "a", field).await.data();
    }
    app.db.run("UPDATE orders SET org = 'b' WHERE id = 1").await;
    let stored = app.db.rows("SELECT * FROM items ORDER BY id").await;
    for set in [1, 2] {
        let result = write(&app, "a", &format!("undo(changeSetId: {set}) {{ conflicts {{ reason current }} }}")).await;
        assert_eq!(result.data()["it"]["conflicts"], json!([{"reason": "CHANGED", "current": null}]));
    }
    assert_eq!(app.db.rows("SELECT * FROM items ORDER BY id").await, stored);
}

async fn a_table_that_loses_its_filter_takes_no_new_pointers_and_shows_no_children(engine: Engine) {
    let schema = format!("{SCHEMA} CREATE TABLE notes (id {{key}}, org text, order_id integer REFERENCES orders)");
    let app = App::start(engine, &schema, "*|has(org) { tenant-filter: org }").await;
    app.db.run("ALTER TABLE orders RENAME COLUMN org TO firm").await;
    eventually("the new schema", async || (!is_served(&app, "serials").await).then_some(())).await;
    assert!(!is_served(&app, "items").await);
    write(&app, "a", "notes(insert: {order_id: 2})").await.error("ACCESS_DENIED");
    write(&app, "a", "notes(insert: {})").await.data();
}

async fn logged_children_reach_no_tenants_sink(engine: Engine) {
    let rules = format!("{ORDERS} items {{ capture: log; emit-events: insert }}");
    let project = if engine == Engine::Mysql {
        Project::binlogged(SCHEMA, &rules).await
    } else {
        Project::logged(SCHEMA, &rules).await
    };
    let mut project = project.migrated().with("sinks.hook.tenant = 'a'");
    assert_contains(&project.fail(&["check"]), &["items` have no tenant", "`capture: api`"]);

    project.configure("sinks.hook.tenant = {}");
    project.set_rules_without_outbox(&format!("{rules} items {{ tenant-filter: via order_id }}"));
    assert_contains(&project.fail(&["check"]), &["cannot take a parent's tenant"]);

    project.set_rules_without_outbox(&rules);
    assert_contains(&project.run(&["check"]).stderr, &["items` have no tenant"]);
    let app = project.serve().await;
    write(&app, "a", "items(insert: {id: 9, order_id: 1})").await.data();
    let event = eventually("the insert", async || {
        app.receiver.take_accepted().into_iter().find(|event| event["subject"] == "9")
    });
    assert!(event.await.get("tenant").is_none());
}

/// InnoDB lets a foreign key reference a non-unique index, so one row can have parents in two tenants.
#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_row_with_parents_of_two_tenants_is_nobodys() {
    let schema = "SET @unused = 0 /*!80400 , restrict_fk_on_non_standard_key = 0 */;
        CREATE TABLE orders (id {key}, num integer, org text, INDEX (num));
        CREATE TABLE items (id {key}, num integer NOT NULL, FOREIGN KEY (num) REFERENCES orders (num));
        INSERT INTO orders (num, org) VALUES (1, 'a'), (1, 'b'), (2, 'a'); INSERT INTO items (num) VALUES (1), (2)";
    let app = App::start(Engine::Mysql, schema, ORDERS).await;
    assert_eq!([total(&app, "a", "items").await, total(&app, "b", "items").await], [1, 0]);
}
