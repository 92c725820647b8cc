//! Tenants and row scopes compare as their columns' types do, on every path.

use serde_json::{Value, json};

use super::undo::DEFERRABLE;
use crate::support::{App, EMIT_ALL, Engine, Project};

on_every_database!(
    every_spelling_of_a_tenant_and_an_owner_finds_its_records,
    a_collation_does_not_merge_tenants,
    a_key_may_carry_a_padded_tenant,
    an_update_of_denied_columns_alone_is_not_in_the_history,
);
// MySQL's catalog cannot distinguish a renamed column from a new one.
on!(a_row_scope_finds_entries_from_before_its_column_was_renamed, sqlite Sqlite, postgres Postgres; true);

/// Each case: a column type, two token claims that are equal in that type, and the value as an event shows it.
fn types(engine: Engine) -> Vec<[&'static str; 4]> {
    let (upper, lower) = ("6F9619FF-8B86-D011-B42D-00C04FC964FF", "6f9619ff-8b86-d011-b42d-00c04fc964ff");
    let mut types =
        vec![["char(8)", "acme", "acme", "acme"], ["bigint", "42", "42", "42"], ["decimal(9,2)", "40", "40", "40"]];
    types.extend(engine.pick(
        &[][..],
        &[["citext", "Acme", "ACME", "acme"], ["uuid", upper, "6f9619ff8b86d011b42d00c04fc964ff", lower]],
        &[],
        &[["uuid", upper, lower, lower]],
    ));
    types
}

async fn every_spelling_of_a_tenant_and_an_owner_finds_its_records(engine: Engine) {
    for [kind, first, second, canonical] in types(engine) {
        let schema = format!(
            "{} CREATE TABLE docs (id {{key}}, org {kind}, owner {kind}, n integer, version integer);
            CREATE TABLE pages (id {{key}}, doc integer NOT NULL REFERENCES docs ON DELETE CASCADE);
            CREATE TABLE notes (id {{key}}, org {kind})",
            engine.pick("", "CREATE EXTENSION citext;", "", ""),
        );
        let rules = format!(
            "{EMIT_ALL} docs, notes {{ tenant-filter: org }} pages {{ history: enabled }}
            docs {{ {DEFERRABLE}; policy-actions: read, create, update, delete; policy-row-scope: owner = {{user_id}} }}"
        );
        let app =
            Project::new(engine, &schema, &rules).await.with(&format!("sinks.hook.tenant = '{second}'")).serve().await;
        let claims = |id: &str| json!({"sub": id, "tenant_id": id, "roles": ["operator"]});
        let run = async |id: &str, query: &str| app.with_token(&App::sign(&claims(id)), query).await.data();

        let owner =
            if kind == "bigint" || kind.starts_with("decimal") { first.to_owned() } else { format!("{first:?}") };
        run(first, &format!("mutation {{ docs(sync: {{id: 1, owner: {owner}, pages: [{{}}]}}) }}")).await;
        run(first, "mutation { notes(insert: {}) }").await;
        // A form sends back what it read, including the padding.
        let row = run(second, "{ docs { data { org owner } } }").await["docs"]["data"][0].take();
        let (org, owner) = (&row["org"], &row["owner"]);
        run(second, &format!("mutation {{ docs(update: {{id: 1, org: {org}, owner: {owner}, n: 1, version: 1}}) }}"))
            .await;
        let tenants = |events: Vec<Value>| Vec::from_iter(events.iter().map(|event| event["tenant"].clone()));
        assert_eq!(tenants(app.events().await), [canonical; 4], "{kind}");

        let query = "{ docsHistory { total } pagesHistory { total } changeSets { total } }";
        let totals = json!({"docsHistory": {"total": 2}, "pagesHistory": {"total": 1}, "changeSets": {"total": 2}});
        for id in [first, second] {
            assert_eq!(run(id, query).await, totals, "{kind}");
            let found = app.console(&claims(id), "delivery.events", json!({})).await.ok_json();
            assert_eq!(found["events"].as_array().unwrap().len(), 4, "{kind}");
        }
        assert_eq!(run(first, "mutation { undo(changeSetId: 2) { undoneRows } }").await["undo"]["undoneRows"], 1);
        assert_eq!(tenants(app.events().await), [canonical], "{kind}");
    }
}

async fn a_key_may_carry_a_padded_tenant(engine: Engine) {
    let schema = "CREATE TABLE docs (org char(8), id integer, PRIMARY KEY (org, id));
        CREATE TABLE pages (id {key}, org char(8), doc integer, FOREIGN KEY (org, doc) REFERENCES docs (org, id))";
    let app = App::start(engine, schema, "* { tenant-filter: org }").await;
    app.as_tenant("acme", "mutation { docs_returning(sync: {id: 1, pages: [{}]}) { id } }").await.data();
    assert_eq!(app.as_tenant("acme", "{ pages { total } }").await.data()["pages"]["total"], 1);
}

async fn a_row_scope_finds_entries_from_before_its_column_was_renamed(engine: Engine) {
    let rules = |column: &str| {
        format!("docs {{ history: enabled; policy-actions: read, create; policy-row-scope: {column} = {{user_id}} }}")
    };
    let mut app = App::start(engine, "CREATE TABLE docs (id {key}, owner text, n integer)", &rules("owner")).await;
    app.as_user("ann", &[], r#"mutation { docs(insert: {owner: "ann"}) }"#).await.data();
    app.db.run("ALTER TABLE docs RENAME COLUMN owner TO author").await;
    app.set_rules(&rules("author"));
    assert!(app.reload().await);
    for (user, entries) in [("ann", 1), ("bob", 0)] {
        assert_eq!(app.as_user(user, &[], "{ docsHistory { total } }").await.data()["docsHistory"]["total"], entries);
    }
}

async fn a_collation_does_not_merge_tenants(engine: Engine) {
    let collation = "CREATE COLLATION loose (provider = icu, locale = 'und-u-ks-level2', deterministic = false);";
    let schema = format!(
        "{} CREATE TABLE notes (id {{key}}, org varchar(20) {}); INSERT INTO notes (org) VALUES ('acme'), ('ACME')",
        engine.pick("", collation, "", ""),
        engine.pick("COLLATE NOCASE", "COLLATE loose", "", ""),
    );
    let app = App::start(engine, &schema, "notes { tenant-filter: org }").await;
    assert_eq!(app.as_tenant("ACME", "{ notes { data { id } } }").await.data()["notes"]["data"], json!([{"id": 2}]));
}

async fn an_update_of_denied_columns_alone_is_not_in_the_history(engine: Engine) {
    let schema = format!(
        "CREATE TABLE people (id {{key}}, pin text, name text, version integer, changed timestamptz, changer text {});
        INSERT INTO people (pin, version) VALUES ('1', 1)",
        engine.pick("", "", ", touched timestamp ON UPDATE CURRENT_TIMESTAMP", ", touched rowversion"),
    );
    let base = "people { history: enabled; concurrency-token: version }
        {schema}.people.changed { populate: updated-on } {schema}.people.changer { populate: updated-by }";
    let mut app = App::start(engine, &schema, base).await;
    for values in [r#"pin: "2", version: 1"#, r#"pin: "2", version: 2"#, r#"pin: "3", name: "x", version: 3"#] {
        app.write_one(&format!("people(update: {{id: 1, {values}}})")).await;
    }
    let denied = "people { policy-actions: read; policy-read-deny: pin; policy-read-deny-roles: intern }";
    for (rules, role, entries) in [(denied, "intern", 1), (denied, "staff", 3)] {
        app.set_rules(&[base, rules].concat());
        assert!(app.reload().await);
        let history = app.as_user("ann", &[role], "{ peopleHistory { total } }").await.data();
        assert_eq!(history["peopleHistory"]["total"], entries, "{rules} for {role}");
    }
}
