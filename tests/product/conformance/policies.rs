//! Access policies: actions by role, denied columns and row scopes.

use serde_json::json;

use crate::support::{App, Engine};

on_every_database!(
    actions_are_allowed_by_role_on_every_path,
    denied_columns_cannot_be_read_compared_or_written,
    a_row_scope_limits_reads_and_writes,
    admin_passes_policies_and_no_tenant_filter,
);

const SCHEMA: &str = "
    CREATE TABLE teams (id {key}, org text DEFAULT 'acme');
    CREATE TABLE people (id {key}, team integer REFERENCES teams, owner text, name text, salary integer, org text DEFAULT 'acme');
    INSERT INTO teams (org) VALUES ('acme');
    INSERT INTO people (team, owner, name, salary) VALUES (1, 'ann', 'of ann', 4242), (1, 'bob', 'of bob', 4242);";
const ALL: &str = "policy-actions: read, create, update, delete";

async fn assert_denied(app: &App, user: &str, roles: &[&str], queries: &[&str]) {
    for query in queries {
        let message = app.as_user(user, roles, query).await.error("ACCESS_DENIED");
        assert!(!message.contains("4242") && !message.contains("of bob"), "{message}");
    }
}

async fn actions_are_allowed_by_role_on_every_path(engine: Engine) {
    let rules =
        "people { policy-actions: read(reader), create(maker), update(editor), delete(finance), delete(support) }";
    let app = App::start(engine, SCHEMA, rules).await;
    let paths: [(&str, &[&str]); 4] = [
        (
            "reader",
            &[
                "{ people { total } }",
                "{ teams { data { people { total } } } }",
                "mutation { teams_returning(update: {id: 1}) { people { total } } }",
            ],
        ),
        (
            "maker",
            &[
                "mutation { people(insert: {}) }",
                "mutation { people(upsert: {id: 50}) }",
                "mutation { people_batch(actions: [{insert: {}}, {insert: {}}]) }",
                "mutation { teams(sync: {people: [{}]}) }",
            ],
        ),
        (
            "editor",
            &[
                r#"mutation { people(update: {id: 99, name: "x"}) }"#,
                r#"mutation { people(upsert: {id: 1, name: "x"}) }"#,
                r#"mutation { teams(sync: {id: 1, people: [{id: 1, name: "y"}, {id: 2}]}) }"#,
            ],
        ),
        ("finance", &["mutation { people(delete: {id: 99}) }", "mutation { teams(sync: {id: 1, people: []}) }"]),
    ];
    for (role, queries) in paths {
        let others: Vec<_> = paths.iter().map(|(other, _)| *other).filter(|other| *other != role).collect();
        assert_denied(&app, "ann", &others, queries).await;
        for query in queries {
            app.as_user("ann", &[role], query).await.data();
        }
    }
    assert_denied(&app, "ann", &["maker"], &["mutation { people_returning(insert: {}) { id } }"]).await;
    let one_role_as_a_string = App::sign(&json!({"roles": "Support"}));
    assert_eq!(
        app.with_token(&one_role_as_a_string, "mutation { people(delete: {id: 50}) }").await.data()["people"],
        1
    );
}

async fn denied_columns_cannot_be_read_compared_or_written(engine: Engine) {
    let rules = format!(
        "people {{ {ALL}; policy-read-deny: salary, team; policy-read-deny-roles: intern; policy-write-deny: owner }}"
    );
    let app = App::start(engine, SCHEMA, &rules).await;
    let reads = [
        "{ people { data { salary } } }",
        "{ people(filter: {or: [{and: [{salary: {_neq: 1}}]}]}) { total } }",
        "{ people(sort: [salary_asc]) { data { id } } }",
        "{ people { data { teams { id } } } }",
        "{ teams { data { people { total } } } }",
        "mutation { people_returning(update: {id: 1}) { salary } }",
    ];
    assert_denied(&app, "ann", &["intern", "other"], &reads).await;
    for query in reads {
        app.as_user("ann", &["other"], query).await.data();
    }
    app.as_user("ann", &["intern"], "{ people { data { name } } }").await.data();
    let writes = [
        r#"mutation { people(insert: {owner: "x"}) }"#,
        r#"mutation { people(update: {id: 1, owner: "x"}) }"#,
        r#"mutation { people_batch(actions: [{upsert: {id: 1, owner: null}}]) }"#,
        r#"mutation { people(sync: {id: 1, owner: "ann"}) }"#,
        r#"mutation { teams(sync: {people: [{owner: "x"}]}) }"#,
    ];
    assert_denied(&app, "ann", &[], &writes).await;
    assert_eq!(app.db.rows("SELECT owner FROM people ORDER BY id").await, ["ann", "bob"]);
}

async fn a_row_scope_limits_reads_and_writes(engine: Engine) {
    let rules = format!("people {{ {ALL}; policy-row-scope: owner = {{user_id}}; policy-row-scope-roles: member }}");
    let app = App::start(engine, SCHEMA, &rules).await;
    let as_ann = async |query: &str| app.as_user("ann", &["member"], query).await.data();
    let everyone = "{ people { data { name } } teams { data { people { total } } } }";
    assert_eq!(
        as_ann(everyone).await,
        json!({"people": {"data": [{"name": "of ann"}]}, "teams": {"data": [{"people": {"total": 1}}]}})
    );
    assert_eq!(app.as_user("ann", &[], "{ people { total } }").await.data()["people"]["total"], 2);
    assert_eq!(
        as_ann(r#"mutation { a: people(update: {id: 2, name: "x"}) b: people(delete: {id: 2}) }"#).await,
        json!({"a": null, "b": 0})
    );
    let outside = [
        "mutation { people(insert: {}) }",
        r#"mutation { people(insert: {owner: "bob"}) }"#,
        r#"mutation { people(update: {id: 1, owner: "bob"}) }"#,
        r#"mutation { people(upsert: {id: 2, owner: "ann"}) }"#,
        r#"mutation { teams(sync: {id: 1, people: [{id: 1, owner: null}]}) }"#,
    ];
    assert_denied(&app, "ann", &["member"], &outside).await;
    assert_denied(&app, "", &["member"], &[everyone]).await;
    as_ann(r#"mutation { teams(sync: {id: 1, people: [{id: 9, owner: "ann"}]}) }"#).await;
    assert_eq!(app.db.rows("SELECT id, owner FROM people ORDER BY id").await, ["2|bob", "9|ann"]);
}

async fn admin_passes_policies_and_no_tenant_filter(engine: Engine) {
    let rules = "* { tenant-filter: org } people { policy-read-deny: salary; policy-write-deny: salary; policy-row-scope: team = {/desk/team} }";
    let app = App::start(engine, SCHEMA, rules).await;
    assert!(app.log().contains("only `admin` can use it"));
    assert_denied(&app, "ann", &[], &["{ people { total } }"]).await;
    app.as_user("ann", &["admin"], "mutation { people_returning(update: {id: 2, salary: 1}) { salary } }").await.data();
    let elsewhere = App::sign(&json!({"roles": ["admin"], "tenant_id": "other"}));
    assert_eq!(app.with_token(&elsewhere, "{ people { total } }").await.data()["people"]["total"], 0);
}
