//! Guards on PostgreSQL's indirect routes to a row: table inheritance, and foreign keys, which ignore row security.

use serde_json::{Value, json};

use super::child_tables::is_served;
use super::undo::DEFERRABLE;
use crate::postgres::as_role;
use crate::support::{App, EMIT_ALL, Engine::Postgres, Project, assert_contains, eventually};

/// `memos` has its columns in another order than `docs`, and inherits from two tables.
const SCHEMA: &str = "
    CREATE TABLE docs (id integer PRIMARY KEY, org text, body text, pay text);
    CREATE TABLE priced (pay text);
    CREATE TABLE memos (desk text) INHERITS (priced, docs);
    CREATE TABLE drafts () INHERITS (memos);
    INSERT INTO docs VALUES (1, 'acme', 'doc', 'p1');
    INSERT INTO memos (id, org, body, pay, desk) VALUES (2, 'acme', 'memo', 'p2', 'ann'), (3, 'other', 'memo', 'p3', 'bob');
    INSERT INTO drafts (id, org, body, pay, desk) VALUES (4, 'other', 'draft', 'p4', 'bob');";

async fn column(app: &App, roles: &[&str], table: &str, column: &str) -> Value {
    let data = app.as_user("ann", roles, &format!("{{ {table} {{ data {{ {column} }} }} }}")).await.data();
    data[table]["data"].as_array().unwrap().iter().map(|row| row[column].clone()).collect()
}

#[tokio::test]
async fn a_tenant_filter_holds_in_every_table_that_shows_the_row() {
    let shared = "* { tenant-filter: none }";
    let mut app = App::start(Postgres, SCHEMA, &format!("{shared} docs {{ tenant-filter: org }}")).await;
    assert_eq!(column(&app, &[], "memos", "id").await, json!([2]));
    assert_eq!(column(&app, &[], "drafts", "id").await, json!([]));
    // `priced` has no tenant column by which to filter its children's rows.
    assert_eq!(column(&app, &[], "priced", "pay").await, json!([]));
    app.as_tenant("acme", r#"mutation { drafts(insert: {id: 5, org: "other"}) }"#).await.error("ACCESS_DENIED");

    app.set_rules(&format!("{shared} memos {{ tenant-filter: org }}"));
    assert!(app.reload().await);
    assert_eq!(column(&app, &[], "docs", "id").await, json!([1, 2]));
    assert_eq!(app.query("{ docs { total } }").await.data()["docs"]["total"], 1);
}

#[tokio::test]
async fn the_policies_of_parent_and_child_both_hold() {
    let rules = "docs { policy-actions: read, update(staff); policy-read-deny: pay }
        memos { policy-actions: read(staff), update, delete; policy-read-deny: desk; policy-read-deny-roles: intern }";
    let mut app = App::start(Postgres, SCHEMA, rules).await;
    assert_eq!(column(&app, &[], "docs", "id").await, json!([1]));
    assert_eq!(column(&app, &["staff"], "docs", "id").await, json!([1, 2, 3, 4]));
    assert_eq!(column(&app, &["staff"], "priced", "pay").await, json!([]));
    app.as_user("ann", &["staff"], "{ drafts { data { pay } } }").await.error("ACCESS_DENIED");
    app.as_user("ann", &["staff"], "mutation { memos(delete: {id: 2}) }").await.error("ACCESS_DENIED");
    let update = r#"mutation { memos(update: {id: 2, body: "x"}) }"#;
    app.as_user("ann", &[], update).await.error("ACCESS_DENIED");
    app.as_user("ann", &["staff"], update).await.data();

    let scope = |column| format!("policy-actions: read; policy-row-scope: {column} = {{user_id}}");
    app.set_rules(&format!("docs {{ {} }} memos {{ {} }}", scope("body"), scope("desk")));
    assert_contains(&app.fail(&["check"]), &["inherits from `public.docs`, and they disagree on `policy-row-scope`"]);
    app.set_rules("memos { visibility: hidden }");
    assert!(app.reload().await && !is_served(&app, "drafts").await);
    assert_eq!(column(&app, &[], "docs", "id").await, json!([1]));
    app.set_rules("*.* { visibility: hidden } docs { visibility: visible }");
    assert!(app.reload().await);
    assert_eq!(column(&app, &[], "docs", "id").await, json!([1, 2, 3, 4]));
}

#[tokio::test]
async fn a_childs_events_keep_the_secrets_of_its_parent() {
    let rules = "memos { emit-events: insert } public.priced.pay { visibility: hidden }";
    let app =
        Project::new(Postgres, SCHEMA, rules).await.with("sinks.hook.redact = ['public.docs.body']").serve().await;
    app.write_one(r#"memos(insert: {id: 5, body: "b"})"#).await;
    assert_eq!(app.payloads().await, json!([{"id": 5, "org": null, "desk": null}]));
}

#[tokio::test]
async fn a_logged_child_has_its_parents_tenant_and_hidden_columns() {
    let schema = format!("{SCHEMA} ALTER TABLE drafts ADD PRIMARY KEY (id)");
    let rules = "docs { tenant-filter: org } public.docs.pay { visibility: hidden } drafts { capture: log; emit-events: insert }";
    let app = Project::logged(&schema, rules).await.serve().await;
    app.db.run("INSERT INTO drafts (id, org, pay) VALUES (5, 'acme', 'p5')").await;
    let insert = async || app.receiver.take_accepted().into_iter().find(|event| event["subject"] == "5");
    let event = eventually("the insert", insert).await;
    assert_eq!((&event["tenant"], event["data"].get("pay")), (&json!("acme"), None));
}

#[tokio::test]
async fn a_childs_rows_cannot_be_written_past_its_guards() {
    let mut app = App::start(Postgres, SCHEMA, "").await;
    let stored = app.db.rows("SELECT * FROM memos").await;
    for rules in ["memos { policy-actions: read }", "public.memos.body { update: none }"] {
        app.set_rules(rules);
        assert!(app.reload().await);
        assert_eq!(column(&app, &[], "docs", "id").await, json!([1, 2, 3, 4]));
        assert_eq!(app.write_one(r#"docs(update: {id: 2, body: "x"})"#).await, Value::Null);
        assert_eq!(app.write_one("docs(delete: {id: 4})").await, 0);
        app.mutate(r#"docs(upsert: {id: 2, body: "x"})"#).await.error("ACCESS_DENIED");
        app.mutate(r#"docs(sync: {id: 2, body: "x"})"#).await.error("ACCESS_DENIED");
        assert_eq!(app.write_one(r#"docs(update: {id: 1, body: "x"})"#).await, 1);
        assert_eq!(app.db.rows("SELECT * FROM memos").await, stored);
    }
}

#[tokio::test]
async fn equal_keys_in_parent_and_child_stay_with_their_tenants() {
    let schema = "CREATE TABLE docs (id integer PRIMARY KEY, org text, body text); CREATE TABLE memos () INHERITS (docs);
        INSERT INTO docs VALUES (1, 'a', 'of a'), (2, 'b', 'of b'); INSERT INTO memos VALUES (1, 'b', 'of b'), (2, 'a', 'of a')";
    let app = App::start(Postgres, schema, &format!("{EMIT_ALL} docs {{ tenant-filter: org }}")).await;
    for id in [1, 2] {
        for (verb, body) in [("update", "x"), ("upsert", "y"), ("sync", "z"), ("delete", "z")] {
            let values = if verb == "delete" { String::new() } else { format!("body: {body:?}") };
            let query = format!("mutation {{ it: docs_returning({verb}: {{id: {id}, {values}}}) {{ org body }} }}");
            assert_eq!(app.as_tenant("a", &query).await.data()["it"], json!({"org": "a", "body": body}), "{query}");
        }
    }
    assert_eq!(app.db.rows("SELECT * FROM docs ORDER BY id").await, ["1|b|of b", "2|b|of b"]);
    assert_eq!(Vec::from_iter(app.events().await.iter().map(|event| event["data"]["org"].clone())), ["a"; 8]);

    // The child table has no constraint that makes its keys unique.
    let fields = r#"a: memos(insert: {id: 1}) b: memos(update: {id: 1, body: "x"}) c: memos(delete: {id: 1})"#;
    assert_eq!(app.as_tenant("a", &format!("mutation {{ {fields} }}")).await.data(), json!({"a": 1, "b": 1, "c": 1}));
    assert_eq!(app.db.rows("SELECT * FROM memos").await, ["1|b|of b"]);
}

#[tokio::test]
async fn a_partition_is_served_only_through_its_parent() {
    let schema = "CREATE TABLE docs (id integer PRIMARY KEY, org text) PARTITION BY RANGE (id);
        CREATE TABLE early PARTITION OF docs DEFAULT; CREATE VIEW shortcut AS SELECT id FROM early;
        CREATE TABLE pages (id integer PRIMARY KEY, doc integer NOT NULL REFERENCES docs);
        INSERT INTO docs VALUES (1, 'acme'), (2, 'other'); INSERT INTO pages VALUES (1, 1), (2, 2)";
    let app = App::start(Postgres, schema, "docs { tenant-filter: org } short* { tenant-filter: none }").await;
    assert!(!is_served(&app, "early").await && !is_served(&app, "shortcut").await);
    assert_eq!(column(&app, &[], "pages", "id").await, json!([1]));

    app.db.run("DELETE FROM pages; ALTER TABLE docs DETACH PARTITION early; CREATE TABLE shorthand (id int)").await;
    eventually("the new schema", async || is_served(&app, "shorthand").await.then_some(())).await;
    assert!(!is_served(&app, "early").await && !is_served(&app, "shortcut").await);
}

#[tokio::test]
async fn a_key_to_the_tenant_is_inherited_and_points_at_the_parent_alone() {
    let schema = format!(
        "{SCHEMA} INSERT INTO memos (id, org) VALUES (1, 'other');
        CREATE TABLE pages (id integer PRIMARY KEY, doc integer NOT NULL REFERENCES docs);
        CREATE TABLE old_pages () INHERITS (pages); INSERT INTO pages VALUES (1, 1); INSERT INTO old_pages VALUES (2, 1)"
    );
    let app = App::start(Postgres, &schema, "docs { tenant-filter: org }").await;
    let totals = "{ pages { total } old_pages { total } }";
    assert_eq!(app.as_tenant("acme", totals).await.data(), json!({"pages": {"total": 2}, "old_pages": {"total": 1}}));
    assert_eq!(app.as_tenant("other", totals).await.data(), json!({"pages": {"total": 0}, "old_pages": {"total": 0}}));
    let insert = |doc| format!("mutation {{ old_pages(insert: {{id: 3, doc: {doc}}}) }}");
    app.as_tenant("other", &insert(1)).await.error("ACCESS_DENIED");
    app.as_tenant("other", &insert(9)).await.error("CONSTRAINT");
    app.as_tenant("acme", &insert(1)).await.data();
}

#[tokio::test]
async fn a_key_cannot_point_at_a_row_that_row_security_hides() {
    let schema = "CREATE TABLE projects (id integer PRIMARY KEY, org text);
        CREATE TABLE tasks (id integer PRIMARY KEY, org text, project integer REFERENCES projects);
        INSERT INTO projects VALUES (1, 'acme'), (2, 'other');
        ALTER TABLE projects ENABLE ROW LEVEL SECURITY; CREATE POLICY own ON projects USING (org = 'acme')";
    for rules in
        ["* { tenant-filter: org }", "projects { tenant-filter: org } tasks { tenant-filter: via project }", ""]
    {
        let project = Project::new(Postgres, schema, &[EMIT_ALL, rules].concat()).await.migrated();
        let app = App::launch(as_role(project, "GRANT ALL ON ALL TABLES IN SCHEMA public TO {role}").await.0).await;
        let write = async |field: &str| app.as_tenant("acme", &format!("mutation {{ {field} }}")).await;
        write("tasks(insert: {id: 1, project: 1})").await.data();
        for field in ["tasks(insert: {id: 2, project: 2})", "tasks(update: {id: 1, project: 2})"] {
            write(field).await.error("ACCESS_DENIED");
        }
        assert_eq!(app.db.rows("SELECT id, project FROM tasks").await, ["1|1"]);
    }
}

#[tokio::test]
async fn a_foreign_key_ignores_other_tenants_rows_in_descendants() {
    let schema =
        "CREATE TABLE docs (id integer PRIMARY KEY, org text, gone boolean); CREATE TABLE memos () INHERITS (docs);
        CREATE TABLE pages (id integer PRIMARY KEY, org text, doc integer REFERENCES docs);
        CREATE TABLE marks (id integer PRIMARY KEY, org text, page integer REFERENCES pages ON DELETE CASCADE);
        CREATE TABLE old_marks () INHERITS (marks);
        INSERT INTO docs VALUES (1, 'a', false); INSERT INTO memos VALUES (1, 'b', true);
        INSERT INTO old_marks VALUES (1, 'b', 1)";
    let app =
        App::start(Postgres, schema, &format!("{EMIT_ALL} * {{ tenant-filter: org }} docs {{ soft-delete: gone }}"))
            .await;
    let fields = "a: pages(insert: {id: 1, doc: 1}) b: marks(insert: {id: 1, page: 1}) c: pages(delete: {id: 1})";
    app.as_tenant("a", &format!("mutation {{ {fields} }}")).await.data();
    assert_eq!(app.changes().await, ["pages.insert 1", "marks.insert 1", "marks.delete 1", "pages.delete 1"]);
    assert_eq!(app.db.rows("SELECT * FROM marks").await, ["1|b|1"]);
}

#[tokio::test]
async fn an_undo_keeps_to_its_tenants_row_where_keys_repeat() {
    let schema = "CREATE TABLE docs (id integer PRIMARY KEY, org text, body text, version integer DEFAULT 1);
        CREATE TABLE memos () INHERITS (docs); INSERT INTO docs VALUES (1, 'a', 'of a'), (2, 'b', 'of b');
        INSERT INTO memos VALUES (1, 'b', 'of b'), (2, 'a', 'of a'), (3, 'a', 'of a'), (3, 'b', 'of b')";
    let app = App::start(Postgres, schema, &format!("docs {{ tenant-filter: org; {DEFERRABLE} }}")).await;
    let rows = "SELECT tableoid::regclass::text, id, org, body FROM docs ORDER BY id, org";
    let stored = app.db.rows(rows).await;
    let fields = (1..=2)
        .flat_map(|id| [format!(r#"update: {{id: {id}, body: "x", version: 1}}"#), format!("delete: {{id: {id}}}")]);
    for (field, set) in fields.zip(1..) {
        app.as_tenant("a", &format!("mutation {{ docs({field}) }}")).await.data();
        let deltas =
            app.as_tenant("a", &format!("{{ changeSet(id: {set}) {{ deltas {{ before after conflicts }} }} }}")).await;
        assert!(deltas.text.contains("of a") && !deltas.text.contains("of b"), "{field}: {}", deltas.text);
        let undo = format!("mutation {{ undo(changeSetId: {set}) {{ undoneRows }} }}");
        assert_eq!(app.as_tenant("a", &undo).await.data()["undo"]["undoneRows"], 1, "{field}");
        assert_eq!(app.db.rows(rows).await, stored, "{field}");
    }
    // A key that two tenants share in one table is a conflict for the undo.
    app.as_tenant("a", "mutation { docs(delete: {id: 3}) }").await.data();
    let undone = app.as_tenant("a", "mutation { undo(changeSetId: 5) { undoneRows } }").await.data();
    assert_eq!(undone["undo"]["undoneRows"], 0);
    assert_eq!(app.db.rows("SELECT org, body FROM docs WHERE id = 3").await, ["b|of b"]);
}
