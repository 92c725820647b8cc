//! The history of changes, and who may read it.

use serde_json::{Value, json};

use crate::support::{App, Engine, Project, SHOP, assert_contains};

on_every_database!(
    each_change_leaves_an_entry_in_its_transaction,
    only_chosen_operations_and_columns_are_tracked,
    entries_answer_to_their_tables_guards,
    a_hand_made_history_table_gains_only_the_tenant,
    entries_are_deleted_after_their_own_tables_retention,
);

async fn entries(app: &App, page: &str, fields: &str) -> Value {
    app.query(&format!("{{ page: {page} {{ data {{ {fields} }} }} }}")).await.data()["page"]["data"].take()
}

async fn each_change_leaves_an_entry_in_its_transaction(engine: Engine) {
    let app = App::start(engine, SHOP, "orders, order_items { history: enabled }").await;
    app.write_one("orders(sync: {order_items: [{}]})").await;
    app.write_one(r#"orders_batch(actions: [{update: {id: 1, note: "n"}}, {update: {id: 1, note: "n"}}])"#).await;
    app.mutate(r#"orders(update: {id: 1, note: "lost"}) order_items(insert: {order_id: 9})"#).await.error("CONSTRAINT");
    app.write_one("orders(delete: {id: 1})").await;

    let row = |note: Value| json!({"id": 1, "customer_id": null, "status": "placed", "note": note});
    let all = json!(["id", "customer_id", "status", "note"]);
    let expected = json!([
        {"op": "insert", "before": null, "after": row(json!(null)), "changed_columns": all},
        {"op": "update", "before": row(json!(null)), "after": row(json!("n")), "changed_columns": ["note"]},
        {"op": "delete", "before": row(json!("n")), "after": null, "changed_columns": all},
    ]);
    assert_eq!(entries(&app, "ordersHistory", "op before after changed_columns").await, expected);
    let last = r#"order_itemsHistory(filter: {entity_id: {_eq: {id: 1}}, changed_at: {_gt: "2020-01-01T00:00:00Z"}}, sort: [id_desc], limit: 1)"#;
    let cascaded = json!([{"entity": app.db.expand_schema("{schema}.order_items"), "entity_id": {"id": 1}, "op": "delete", "actor": "tester"}]);
    assert_eq!(entries(&app, last, "entity entity_id op actor").await, cascaded);
    for query in
        ["{ customersHistory { total } }", "{ _history { total } }", "mutation { ordersHistory(delete: {id: 1}) }"]
    {
        app.query(query).await.error("BAD_INPUT");
    }
}

async fn only_chosen_operations_and_columns_are_tracked(engine: Engine) {
    let rules =
        "orders { history: update, delete; history-columns: status; history-table: order_log; soft-delete: note }";
    let app = App::start(engine, SHOP, rules).await;
    let fields = r#"a: orders(insert: {}) b: orders(update: {id: 1, customer_id: null}) c: orders(update: {id: 1, status: "paid"}) d: orders(delete: {id: 1})"#;
    app.mutate(fields).await.data();
    let paid = json!({"id": 1, "status": "paid"});
    assert_eq!(
        entries(&app, "ordersHistory", "op after").await,
        json!([{"op": "update", "after": paid}, {"op": "delete", "after": null}])
    );
    assert_eq!(app.db.count("order_log").await, 2);
}

async fn entries_answer_to_their_tables_guards(engine: Engine) {
    let schema = "CREATE TABLE cases (id {key}, org text, owner text, title text, salary integer, internal text DEFAULT 'hidden value')";
    let rules = "cases { history: enabled; tenant-filter: org; policy-actions: read(staff); policy-read-deny: salary; policy-row-scope: owner = {user_id} }
        {schema}.cases.internal { visibility: hidden }";
    let app = App::start(engine, schema, rules).await;
    let writes = r#"mutation { a: cases(insert: {owner: "ann", title: "of ann", salary: 4242}) b: cases(insert: {owner: "bob", title: "of bob"})
        c: cases(update: {id: 1, owner: "bob", title: "now of bob"}) }"#;
    app.as_user("root", &["admin"], writes).await.data();
    let other_tenant = App::sign(&json!({"roles": ["admin"], "tenant_id": "other"}));
    app.with_token(&other_tenant, r#"mutation { cases(insert: {owner: "ann", title: "of other"}) }"#).await.data();

    let history = "{ casesHistory { total data { tenant before after changed_columns } } }";
    let own = json!({"tenant": "acme", "before": null, "after": {"id": 1, "org": "acme", "owner": "ann", "title": "of ann"},
        "changed_columns": ["id", "org", "owner", "title"]});
    assert_eq!(
        app.as_user("ann", &["staff"], history).await.data()["casesHistory"],
        json!({"total": 1, "data": [own]})
    );
    let as_admin = app.as_user("root", &["admin"], history).await.text;
    assert!(
        as_admin.contains("4242") && !as_admin.contains("internal") && !as_admin.contains("of other"),
        "{as_admin}"
    );
    app.as_user("ann", &[], history).await.error("ACCESS_DENIED");
    app.with_token(&App::sign(&json!({"roles": ["admin"]})), history).await.error("ACCESS_DENIED");
    let by_image = "query($v: TableFiltercasesHistoryInput = {}) { casesHistory(filter: $v) { total } }";
    let body = json!({"query": by_image, "variables": {"v": {"after": {"_gt": {"salary": 1}}}}}).to_string();
    crate::support::Reply::fetch(app.post(body).bearer_auth(other_tenant)).await.error("BAD_INPUT");
}

async fn a_hand_made_history_table_gains_only_the_tenant(engine: Engine) {
    let store =
        "CREATE TABLE trail (id {key}, entity text NOT NULL, entity_id text NOT NULL, op text NOT NULL, actor text,
        changed_at timestamptz NOT NULL, before text, after text, changed_columns text);";
    let project = Project::new(engine, &[store, SHOP].concat(), "").await.with("sinks = {}");
    project.write("afterword.rules", ":root { history-table: trail } customers { history: enabled }");
    assert_contains(&project.fail(&["check"]), &["`tenant`", "afterword migrate"]);
    let app: App = project.serve().await;
    app.write_one(r#"customers(insert: {name: "a"})"#).await;
    let found = entries(&app, "customersHistory(filter: {entity_id: {_eq: {id: 1}}})", "after").await;
    assert_eq!(found, json!([{"after": {"id": 1, "name": "a", "email": null}}]));
    app.query("{ trail { total } }").await.error("BAD_INPUT");
}

async fn entries_are_deleted_after_their_own_tables_retention(engine: Engine) {
    let mut app = App::start(engine, SHOP, "* { history: enabled }").await;
    for (table, row, count) in
        [("customers", r#"name: "n""#, 1100), ("orders", "", 1100), ("order_items", "order_id: 1", 3)]
    {
        app.write_one(&format!("{table}_batch(actions: [{}])", format!("{{insert: {{{row}}}}}").repeat(count))).await;
    }
    app.db.run("UPDATE __history SET changed_at = '2020-01-01T00:00:00Z'").await;
    app.mutate("orders(insert: {}) order_items(insert: {order_id: 1})").await.data();
    let of = |table: &str| format!("__history WHERE entity = '{{schema}}.{table}'");

    app.set_rules(
        ":root { history-retention: 1h } * { history: enabled } customers { history-retention: forever }
         order_items { history-retention: 3s }",
    );
    assert!(app.reload().await);
    app.db.await_count(&of("orders"), 1).await;
    app.db.await_count(&of("order_items"), 0).await;
    // A later pass goes on where the last one stopped.
    app.write_one("order_items(insert: {order_id: 1})").await;
    app.db.await_count(&of("order_items"), 0).await;
    assert_eq!((app.db.count(&of("customers")).await, app.db.count(&of("orders")).await), (1100, 1));
    assert_eq!(entries(&app, "ordersHistory", "entity_id").await, json!([{"entity_id": {"id": 1101}}]));
}
