//! Tenant isolation in reads and writes.

use serde_json::json;

use crate::support::{App, Engine};

on_every_database!(
    reads_and_relationships_see_one_tenant,
    writes_cannot_touch_or_name_another_tenant,
    a_caller_without_a_tenant_is_denied,
    a_hidden_numeric_tenant_column_still_guards,
    a_key_with_the_tenant_stays_within_it_under_any_collation,
);

/// Task 3 is broken data: it belongs to `b`, and points at a project of `a`.
const SCHEMA: &str = "
    CREATE TABLE plans (id {key});
    CREATE TABLE projects (id {key}, tenant_id text, name text, plan integer REFERENCES plans);
    CREATE TABLE tasks (id {key}, tenant_id text, project integer REFERENCES projects ON DELETE CASCADE);
    CREATE TABLE pins (id {key}, project integer REFERENCES projects);
    INSERT INTO plans (id) VALUES (1);
    INSERT INTO projects (tenant_id, name, plan) VALUES ('a', 'of a', 1), ('b', 'of b', 1), (NULL, 'of none', 1);
    INSERT INTO tasks (tenant_id, project) VALUES ('a', 1), ('b', 2), ('b', 1);";
const RULES: &str =
    "* { emit-events: insert, update, delete; tenant-filter: none } *|has(tenant_id) { tenant-filter: tenant_id }";

async fn reads_and_relationships_see_one_tenant(engine: Engine) {
    let app = App::start(engine, SCHEMA, RULES).await;
    let query = r#"{ tasks { total data { projects { name } } }
        plans { data { projects { total data { tasks { data { id } } } } } }
        either: projects(filter: {or: [{id: {_gt: 0}}, {tenant_id: {_eq: "a"}}]}) { data { name } }
        keyed: projects(_primaryKey: ["1"]) { total } }"#;
    let expected = json!({
        "tasks": {"total": 2, "data": [{"projects": {"name": "of b"}}, {"projects": null}]},
        "plans": {"data": [{"projects": {"total": 1, "data": [{"tasks": {"data": [{"id": 2}]}}]}}]},
        "either": {"data": [{"name": "of b"}]},
        "keyed": {"total": 0},
    });
    assert_eq!(app.as_tenant("b", query).await.data(), expected);
}

async fn writes_cannot_touch_or_name_another_tenant(engine: Engine) {
    let app = App::start(engine, SCHEMA, RULES).await;
    let as_a = async |field: &str| app.as_tenant("a", &format!("mutation {{ it: {field} }}")).await;
    for (field, nothing) in [
        (r#"projects(update: {id: 2, name: "x"})"#, json!(null)),
        (r#"projects_returning(update: {id: 2}) { name }"#, json!(null)),
        ("projects(delete: {id: 2})", json!(0)),
        ("tasks(delete: {id: 2})", json!(0)),
        (
            r#"projects_batch(actions: [{update: {id: 2, name: "x"}}, {update: {id: 3, name: "x"}}, {delete: {id: 3}}])"#,
            json!(0),
        ),
    ] {
        assert_eq!(as_a(field).await.data()["it"], nothing, "{field}");
    }
    for field in [
        r#"projects(insert: {tenant_id: "b"})"#,
        "projects(insert: {tenant_id: null})",
        r#"projects(update: {id: 1, tenant_id: "b"})"#,
        r#"projects(upsert: {id: 2, name: "x"})"#,
        r#"projects(sync: {id: 2, tasks: []})"#,
        r#"projects(sync: {tasks: [{tenant_id: "b"}]})"#,
        "tasks(insert: {project: 2})",
        "tasks(insert: {project: 3})",
        "tasks(update: {id: 1, project: 2})",
        "tasks(upsert: {id: 9, project: 2})",
        "tasks_batch(actions: [{insert: {project: 1}}, {insert: {project: 2}}])",
        "pins(insert: {project: 2})",
        "projects(delete: {id: 1})",
    ] {
        assert!(!as_a(field).await.error("ACCESS_DENIED").contains("of b"));
    }
    as_a("projects(sync: {id: 1, tasks: [{id: 1}, {id: 3}]})").await.error("BAD_INPUT");
    assert_eq!(app.db.count("__outbox").await, 0);

    as_a(r#"projects(insert: {tenant_id: "a"})"#).await.data();
    as_a("projects(sync: {id: 1, tasks: [{id: 20}]})").await.data();
    assert_eq!(app.db.rows("SELECT id, tenant_id FROM tasks ORDER BY id").await, ["2|b", "3|b", "20|a"]);
    assert_eq!(Vec::from_iter(app.events().await.iter().map(|event| event["tenant"].clone())), ["a"; 3]);
}

async fn a_caller_without_a_tenant_is_denied(engine: Engine) {
    let app = App::start(engine, SCHEMA, RULES).await;
    for query in [
        "{ projects { total } }",
        "{ plans { data { projects { total } } } }",
        "{ pins { data { projects { id } } } }",
        "mutation { projects(insert: {}) }",
        "mutation { projects(delete: {id: 3}) }",
        "mutation { plans(sync: {id: 1, projects: []}) }",
        "mutation { pins(insert: {project: 3}) }",
    ] {
        app.query(query).await.error("ACCESS_DENIED");
        app.as_tenant("", query).await.error("ACCESS_DENIED");
    }
    assert_eq!(app.query("{ plans { total } }").await.data()["plans"]["total"], 1);
}

async fn a_hidden_numeric_tenant_column_still_guards(engine: Engine) {
    let rules = ":root { tenant-context-key: /org/id } notes { emit-events: insert; tenant-filter: org } {schema}.notes.org { visibility: hidden }";
    let app = App::start(engine, "CREATE TABLE notes (id {key}, org integer NOT NULL)", rules).await;
    let token = app.succeed(&["token", "--sub", "u", "--tenant", "42"]);
    app.with_token(&token, "mutation { notes(insert: {}) }").await.data();
    let event = &app.events().await[0];
    assert_eq!((&event["tenant"], &event["data"]), (&json!("42"), &json!({"id": 1})));
    let as_org = async |org| app.with_token(&App::sign(&json!({"org": {"id": org}})), "{ notes { total } }").await;
    assert_eq!(as_org(json!(42)).await.data()["notes"]["total"], 1);
    assert_eq!(as_org(json!(43)).await.data()["notes"]["total"], 0);
    as_org(json!("42 OR true")).await.error("ACCESS_DENIED");
    as_org(json!("042")).await.error("ACCESS_DENIED");
    as_org(json!([42])).await.error("ACCESS_DENIED");
}

async fn a_key_with_the_tenant_stays_within_it_under_any_collation(engine: Engine) {
    let collation = "CREATE COLLATION caseless (provider = icu, locale = 'und-u-ks-level2', deterministic = false);";
    let (setup, text) = (
        engine.pick("", collation, "", ""),
        engine.pick("text COLLATE NOCASE", "text COLLATE caseless", "varchar(20)", "varchar(20)"),
    );
    let schema = format!(
        "{setup} CREATE TABLE orders (org {text} NOT NULL, num integer NOT NULL, PRIMARY KEY (org, num));
        CREATE TABLE items (id {{key}}, org {text}, num integer, FOREIGN KEY (org, num) REFERENCES orders (org, num));
        INSERT INTO orders VALUES ('acme', 1)"
    );
    let app = App::start(engine, &schema, "* { tenant-filter: org }").await;
    let insert = "mutation { items(insert: {num: 1}) }";
    app.as_tenant("ACME", insert).await.error("ACCESS_DENIED");
    app.as_tenant("acme", insert).await.data();
    assert_eq!(app.db.rows("SELECT org FROM items").await, ["acme"]);
}
