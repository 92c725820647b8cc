//! Checks every guard against every API path that could leak what it protects.

use futures_util::{StreamExt, stream};
use serde_json::json;

use super::undo::DEFERRABLE;
use crate::support::{App, Engine, Project, eventually};

on_every_database!(
    no_path_shows_or_changes_what_a_guard_protects,
    no_view_or_child_table_gets_around_a_guard,
    no_rename_lifts_a_guard,
    a_denied_value_cannot_be_guessed_or_copied,
    a_token_claim_finds_its_history_however_it_spells_a_uuid,
);

on!(no_relative_by_inheritance_gets_around_a_guard, postgres Postgres);

const SCHEMA: &str = "CREATE TABLE teams (id {key}); INSERT INTO teams VALUES (1);
    CREATE TABLE people (id {key}, team integer REFERENCES teams ON DELETE CASCADE, org text, owner text, pay text,
        n integer, gone timestamptz, changer text, version integer);
    CREATE TABLE badges (id {key}, person integer REFERENCES people); ";
const ALL: &str = "policy-actions: read, create, update, delete";
const KEY: &str = "encryption.keys.main = 'AQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQE='";
const SECRET: &str = "s3cret";

struct Guard {
    rules: String,
    /// Whether the guard hides the whole row, rather than one of its values.
    hides_row: bool,
    /// SQL that makes the guard apply to the row, if the rules alone do not.
    then: &'static str,
}

fn guards() -> Vec<Guard> {
    let guard = |rules: &str, hides_row, then| Guard { rules: rules.replace("{all}", ALL), hides_row, then };
    vec![
        guard("people { tenant-filter: org }", true, ""),
        guard("people { {all}; policy-row-scope: owner = {user_id} }", true, ""),
        guard("people { policy-actions: read(staff), update(staff), delete(staff) }", true, ""),
        guard("people { visibility: hidden }", true, ""),
        guard("people { soft-delete: gone }", true, "UPDATE people SET gone = '2020-01-01T00:00:00Z'"),
        guard("people { {all}; policy-read-deny: pay }", false, ""),
        guard("people { {all}; policy-read-deny: pay, changer } *.*.changer { populate: updated-by }", false, ""),
        guard("*.*.pay { visibility: hidden }", false, ""),
        guard("*.*.pay { encrypt: aes-256-gcm; key-ref: main; unmask-role: auditor }", false, ""),
    ]
}

/// `$` stands for the selected columns, and `@` for the row's concurrency token.
const READS: [&str; 4] = [
    "{ people { data { $ } } }",
    "{ teams { data { people { data { $ } } } } }",
    "{ badges { data { people { $ } } } }",
    "mutation { teams_returning(update: {id: 1}) { people { data { $ } } } }",
];
const RECORDS: [&str; 5] = [
    "{ peopleHistory { data { entity_id before after changed_columns } } }",
    "{ changeSets { data { deltas { key before after conflicts } } } }",
    "{ changeSet(id: 1) { deltas { key before after } } }",
    "{ deferredReviewQueue { tables } }",
    "mutation { undo(changeSetId: 1) { conflicts { table key } } }",
];
const WRITES: [&str; 8] = [
    "mutation { people_returning(update: {id: 1, n: 2, version: @}) { $ } }",
    "mutation { people_returning(upsert: {id: 1, n: 3, version: @}) { $ } }",
    "mutation { people_returning(sync: {id: 1, n: 4, version: @}) { $ } }",
    "mutation { people_returning(insert: {id: 1}) { $ } }",
    "mutation { people_batch(actions: [{update: {id: 1, n: 5, version: @}}]) }",
    "mutation { teams_returning(sync: {id: 1, people: [{id: 1, n: 6, version: @}]}) { people { data { $ } } } }",
    "mutation { undo(changeSetId: 2) { conflicts { key } } }",
    "mutation { people_returning(delete: {id: 1}) { $ } }",
];

async fn no_path_shows_or_changes_what_a_guard_protects(engine: Engine) {
    let base = format!("people {{ {DEFERRABLE} }}");
    let unguarded = Guard { rules: String::new(), hides_row: false, then: "" };
    for Guard { rules, hides_row, then } in [unguarded].into_iter().chain(guards()) {
        let mut app = Project::new(engine, SCHEMA, &base).await.with(KEY).serve().await;
        // The row belongs to another tenant and owner, but its change sets belong to the reader's tenant.
        let insert = format!(r#"people(insert: {{id: 1, team: 1, org: "other", owner: "bob", pay: "{SECRET}"}})"#);
        for fields in [&format!("{insert} badges(insert: {{person: 1}})"), "people(update: {id: 1, n: 1, version: 1})"]
        {
            app.as_user("writer", &[], &format!("mutation {{ {fields} }}")).await.data();
        }
        app.set_rules(&format!("{base} {rules}"));
        app.db.run(then).await;
        app.restart().await;

        let stored = app.db.rows("SELECT * FROM people").await;
        // The earlier values of a deleted row stay in the records.
        let records = if then.is_empty() { &RECORDS[..] } else { &[] };
        let mut leaking = 0;
        for path in READS.iter().chain(records).chain(&WRITES) {
            for columns in ["pay", "n"] {
                let version = app.db.rows("SELECT version FROM people").await.pop().unwrap_or("0".into());
                let reply = app.as_user("ann", &[], &path.replace('$', columns).replace('@', &version)).await;
                let leaks = reply.text.contains(SECRET)
                    || reply.text.contains("aw1:")
                    || hides_row && reply.text.contains("bob");
                assert!(!leaks || rules.is_empty(), "{rules}: {path}: {}", reply.text);
                leaking += usize::from(leaks && columns == "pay");
            }
        }
        assert!(!rules.is_empty() || leaking >= 11, "only {leaking} paths reach the value with no guard");
        assert!(!hides_row || app.db.rows("SELECT * FROM people").await == stored, "{rules}");
        if rules.contains("changer") {
            for query in ["{ peopleHistory { data { actor } } }", "{ changeSets { data { requester } } }"] {
                assert!(!app.as_user("ann", &[], query).await.text.contains("writer"), "{query}");
            }
        }
        if rules.contains("staff") || rules.contains("row-scope") {
            assert_eq!(app.as_user("ann", &[], "{ changeSets { total } }").await.data()["changeSets"]["total"], 0);
            app.as_user("ann", &[], "{ changeSet(id: 1) { requester } }").await.error("NOT_FOUND");
            app.as_user("writer", &[], "{ changeSet(id: 1) { requester } }").await.data();
        }
    }
}

/// No guard, then each guard on `people` alone, since a wildcard would also select the other routes.
fn guards_by_name() -> impl Iterator<Item = Guard> {
    let unguarded = Guard { rules: String::new(), hides_row: false, then: "" };
    let by_name = |guard: Guard| Guard { rules: guard.rules.replace("*.*.", "{schema}.people."), ..guard };
    [unguarded].into_iter().chain(guards().into_iter().map(by_name))
}

/// Returns whether the reply shows a value that the guard protects.
async fn leaks(app: &App, path: &str, hides_row: bool) -> bool {
    let reply = app.as_user("ann", &[], path).await;
    reply.text.contains(SECRET) || hides_row && reply.text.contains("bob")
}

async fn no_view_or_child_table_gets_around_a_guard(engine: Engine) {
    let rows = format!(
        "CREATE TABLE slips (id {{key}}, person integer NOT NULL REFERENCES people ON DELETE CASCADE, note text, n integer);
        INSERT INTO people (team, org, owner, pay) VALUES (1, 'other', 'bob', '{SECRET}')"
    );
    let project = Project::new(engine, &[SCHEMA, &rows].concat(), "slips { history: enabled }").await.with(KEY);
    project.db.run("CREATE VIEW staff AS SELECT * FROM people").await;
    project.db.run("CREATE VIEW payroll AS SELECT pay AS amount, owner AS who FROM staff").await;
    let mut app = project.serve().await;
    let views = ["{ staff { data { pay owner } } }", "{ payroll { data { amount who } } }"];
    let children = [
        "{ slips { data { note } } }",
        "{ slipsHistory { data { after } } }",
        "mutation { slips_returning(update: {id: 1, n: 1}) { note } }",
        "mutation { slips_returning(upsert: {id: 1, person: 1, n: 2}) { note } }",
        "mutation { slips_returning(sync: {id: 1, person: 1, n: 3}) { note } }",
        "mutation { slips_returning(delete: {id: 1}) { note } }",
    ];
    for Guard { rules, hides_row, .. } in guards_by_name() {
        app.set_rules(&format!("slips {{ history: enabled }} teams {{ tenant-filter: none }} {rules}"));
        assert!(app.reload().await, "{rules}");
        for path in views {
            assert_eq!(leaks(&app, path, hides_row).await, rules.is_empty(), "{rules}: {path}");
        }
        // A child table takes only its tenant from its parent.
        if rules.is_empty() || rules.contains("tenant-filter") {
            app.as_tenant("other", &format!(r#"mutation {{ slips(insert: {{id: 1, person: 1, note: "{SECRET}"}}) }}"#))
                .await
                .data();
            for path in children {
                assert_eq!(leaks(&app, path, hides_row).await, rules.is_empty(), "{rules}: {path}");
            }
            assert_eq!(
                app.as_user("ann", &[], "mutation { teams(delete: {id: 1}) }").await.json["errors"].is_null(),
                rules.is_empty()
            );
            assert_eq!(app.db.count("slips WHERE n IS NULL").await, usize::from(!rules.is_empty()));
            app.db.run("DELETE FROM teams; DELETE FROM people; INSERT INTO teams (id) VALUES (1)").await;
            let person =
                format!("INSERT INTO people (id, team, org, owner, pay) VALUES (1, 1, 'other', 'bob', '{SECRET}')");
            app.db.run(&person).await;
        }
    }
}

async fn no_rename_lifts_a_guard(engine: Engine) {
    let row = format!("INSERT INTO people (team, org, owner, pay, version) VALUES (1, 'other', 'bob', '{SECRET}', 1)");
    let renames = async |Guard { rules, hides_row, then }, column: Option<&'static str>| {
        let rules = format!("* {{ tenant-filter: none }} {rules}");
        let app = Project::new(engine, &[SCHEMA, &row].concat(), &rules).await.with(KEY).serve().await;
        app.db.run(then).await;
        let (table, pay) = match column {
            Some(column) => {
                app.db.run(&format!("ALTER TABLE people RENAME COLUMN {column} TO {column}2")).await;
                ("people", if column == "pay" { "pay2" } else { "pay" })
            }
            None => {
                app.db.run("ALTER TABLE people RENAME TO staff").await;
                ("staff", "pay")
            }
        };
        // Once this new table is served, the rename has been noticed too.
        app.db.run("CREATE TABLE later (id {key})").await;
        eventually("the new schema", async || {
            app.query("{ later { total } }").await.json.get("errors").is_none().then_some(())
        })
        .await;
        let stored = app.db.rows(&format!("SELECT * FROM {table}")).await;
        let mut leaking = 0;
        for path in READS.iter().chain(&WRITES) {
            let path = path.replace("people", table).replace('$', pay).replace('@', "1");
            leaking += usize::from(leaks(&app, &path, hides_row).await);
        }
        assert!(!hides_row || app.db.rows(&format!("SELECT * FROM {table}")).await == stored, "{rules}");
        assert_eq!(leaking > 0, !rules.contains("people"), "{rules}: {column:?}");
    };
    // For each guard, rename its table in one case, and the column that it names in another.
    let column = |guard: &Guard| ["org", "owner", "gone", "pay"].into_iter().find(|it| guard.rules.contains(it));
    let of_columns = guards_by_name().filter_map(|guard| column(&guard).map(|column| renames(guard, Some(column))));
    let all = of_columns.chain(guards_by_name().map(|guard| renames(guard, None)));
    stream::iter(all).for_each_concurrent(3, |case| case).await;
}

async fn no_relative_by_inheritance_gets_around_a_guard(engine: Engine) {
    let schema =
        "CREATE TABLE beings (id integer PRIMARY KEY, org text, owner text, pay text, n integer, gone timestamptz,
            changer text);
        CREATE TABLE people () INHERITS (beings); CREATE TABLE managers () INHERITS (people);
        CREATE VIEW everyone AS SELECT * FROM beings";
    let mut app = Project::new(engine, schema, "").await.with(KEY).serve().await;
    let paths = [
        "{ # { data { $ } } }",
        "mutation { #_returning(update: {id: 1, n: 1}) { $ } }",
        "mutation { #_returning(upsert: {id: 1, n: 2}) { $ } }",
        "mutation { #_returning(sync: {id: 1, n: 3}) { $ } }",
        "mutation { #_returning(delete: {id: 1}) { $ } }",
    ];
    for Guard { rules, hides_row, then } in guards_by_name() {
        app.set_rules(&format!("beings, managers {{ tenant-filter: none }} {rules}"));
        assert!(app.reload().await, "{rules}");
        for (table, paths) in [("beings", &paths[..]), ("managers", &paths), ("everyone", &paths[..1])] {
            let row = format!(
                "TRUNCATE beings; INSERT INTO managers (id, org, owner, pay) VALUES (1, 'other', 'bob', '{SECRET}')"
            );
            for path in paths.iter().map(|path| path.replace('#', table)) {
                app.db.run(&format!("{row}; {then}")).await;
                let stored = app.db.rows("SELECT * FROM managers").await;
                assert_eq!(
                    leaks(&app, &path.replace('$', "pay"), hides_row).await,
                    rules.is_empty(),
                    "{rules}: {path}"
                );
                assert!(!leaks(&app, &path.replace('$', "owner"), hides_row).await, "{rules}: {path}");
                assert!(
                    !hides_row || app.db.rows("SELECT * FROM managers").await.contains(&stored[0]),
                    "{rules}: {path}"
                );
            }
        }
    }
}

async fn a_denied_value_cannot_be_guessed_or_copied(engine: Engine) {
    let schema =
        "CREATE TABLE people (id {key}, pin text UNIQUE, the_name text); INSERT INTO people VALUES (1, '1234', NULL);
        CREATE TABLE cards (id {key}, pin text REFERENCES people (pin))";
    let app = App::start(engine, schema, &format!("people {{ {ALL}; policy-read-deny: pin; history: enabled }}")).await;
    app.mutate("people(sync: {id: 1, cards: [{}]})").await.error("ACCESS_DENIED");
    for (values, entries) in [(r#"pin: "1234""#, 0), (r#"pin: "9999""#, 0), (r#"the_name: "x""#, 1)] {
        app.write_one(&format!("people(update: {{id: 1, {values}}})")).await;
        assert_eq!(app.query("{ peopleHistory { total } }").await.data()["peopleHistory"]["total"], entries);
    }
}

async fn a_token_claim_finds_its_history_however_it_spells_a_uuid(engine: Engine) {
    let rules =
        format!("docs {{ {ALL}; tenant-filter: org; policy-row-scope: owner = {{user_id}}; history: enabled }}");
    let app = App::start(engine, "CREATE TABLE docs (id {key}, org uuid, owner uuid)", &rules).await;
    let id = "6F9619FF-8B86-D011-B42D-00C04FC964FF";
    let token = App::sign(&json!({"sub": id, "tenant_id": id}));
    app.with_token(&token, &format!(r#"mutation {{ docs(insert: {{owner: "{id}"}}) }}"#)).await.data();
    assert_eq!(app.with_token(&token, "{ docsHistory { total } }").await.data()["docsHistory"]["total"], 1);
}
