//! Tables and columns that wildcards would select, and that the role may not use.

use serde_json::json;

use super::{Login, granted, migrate_and_grant};
use crate::conformance::child_tables::is_served;
use crate::log::logged;
use crate::support::{App, Engine, Project, assert_contains, eventually};

on_every_log!(
    a_view_does_not_escape_the_guards_of_a_table_that_the_role_cannot_read,
    the_printed_grants_cover_a_table_that_is_created_later,
    a_table_that_is_left_out_is_named_with_its_grant,
);

const OWNED: &str = "*|has(owner_id) { policy-actions: read; policy-row-scope: owner_id = {sub} }";
const LOG_ALL: &str = "* { capture: log; emit-events: insert }";

/// Returns a project that has no system tables, and connects as a login that may read only the `granted` objects.
async fn reading(engine: Engine, schema: &str, granted: &[&str]) -> (Project, Login) {
    let mut project = Project::new(engine, schema, "").await.with("sinks = {}");
    let login = Login::create(&project).await;
    let grantee = &login.grantee;
    if engine == Engine::Postgres {
        let name = project.db.name();
        project.db.run(&format!("GRANT CONNECT ON DATABASE {name} TO {grantee}")).await;
        project.db.run(&format!("GRANT USAGE ON SCHEMA public TO {grantee}")).await;
    }
    for object in granted {
        project.db.run(&format!("GRANT SELECT {object} TO {grantee}")).await;
    }
    login.connect(&mut project);
    (project, login)
}

async fn a_view_does_not_escape_the_guards_of_a_table_that_the_role_cannot_read(engine: Engine) {
    let schema = "CREATE TABLE notes (id {key}, owner_id text, body text); CREATE VIEW bodies AS SELECT id, body FROM notes;
        CREATE TABLE memos (id {key}, owner_id text, body text); CREATE VIEW owners AS SELECT id, owner_id AS who FROM memos;
        CREATE TABLE plans (id {key}); CREATE VIEW offers AS SELECT id FROM plans;
        INSERT INTO notes VALUES (1, 'bob', 'of bob'); INSERT INTO memos VALUES (1, 'bob', 'of bob')";
    let (project, login) = reading(engine, schema, &["ON bodies", "ON offers", "ON owners"]).await;
    project.set_rules_without_outbox(OWNED);
    let mut app = App::launch(project).await;
    assert!(!is_served(&app, "bodies").await);
    assert_contains(&app.run(&["check"]).stderr, &["bodies`", "left out of the API"]);
    // Only PostgreSQL shows that `plans` lacks the column.
    assert_eq!(is_served(&app, "offers").await, engine == Engine::Postgres);

    for (rules, is_shown) in [
        ("", true),
        ("{schema}.not*.body { visibility: hidden }", false),
        (&format!("{OWNED} bodies {{ policy-actions: read }}"), true),
    ] {
        app.set_rules_without_outbox(rules);
        assert!(app.reload().await, "{}", app.log());
        assert_eq!(is_served(&app, "bodies").await, is_shown, "{rules}");
    }

    // MySQL does not list a column without a grant, so `|has` cannot tell whether the table has it.
    if engine == Engine::Mysql {
        let grantee = &login.grantee;
        app.db
            .run(&format!("GRANT SELECT (id, body) ON memos TO {grantee}; GRANT SHOW VIEW ON owners TO {grantee}"))
            .await;
        for (rules, expected) in [
            (OWNED, [false, false]),
            ("{schema}.mem*.owner_id { visibility: hidden }", [true, false]),
            (&format!("{OWNED} memos {{ visibility: visible }}"), [true, false]),
        ] {
            app.set_rules_without_outbox(rules);
            assert!(app.reload().await);
            assert_eq!([is_served(&app, "memos").await, is_served(&app, "owners").await], expected, "{rules}");
        }
        assert_contains(&app.log(), &["memos` may have a column `owner_id` that the role cannot see"]);
    }
}

#[tokio::test]
async fn inheritance_does_not_escape_the_guards_of_a_table_that_the_role_cannot_read() {
    let schema = "CREATE TABLE notes (id integer PRIMARY KEY); CREATE TABLE own_notes (owner_id text) INHERITS (notes);
        CREATE TABLE staff (id integer PRIMARY KEY, pay text); CREATE TABLE temps () INHERITS (staff);
        INSERT INTO notes VALUES (1); INSERT INTO own_notes VALUES (2, 'bob'); INSERT INTO temps VALUES (1, 'secret')";
    let (project, _) = reading(Engine::Postgres, schema, &["ON notes", "ON temps"]).await;
    project.set_rules_without_outbox(&format!("{OWNED} public.sta*.pay {{ visibility: hidden }}"));
    let app = App::launch(project).await;
    assert_eq!(app.query("{ notes { data { id } } }").await.data()["notes"]["data"], json!([{"id": 1}]));
    assert_eq!(app.query("{ temps { total } }").await.data()["temps"]["total"], 1);
    assert!(!app.query("{ temps { data { pay } } }").await.text.contains("secret"));
}

/// Returns a project that captures every table from the log, with the printed grants, and those grants.
async fn capturing(engine: Engine, rules: &str) -> (Project, Login, String) {
    let schema = "CREATE TABLE items (id integer PRIMARY KEY); CREATE TABLE secrets (id integer PRIMARY KEY)";
    let mut project = logged(engine, schema, rules).await.with("server.graphql = false");
    let login = Login::create(&project).await;
    let script = migrate_and_grant(&project, &login.typed).await;
    login.connect(&mut project);
    (project, login, script)
}

const LATER: &str = "CREATE TABLE later (id integer PRIMARY KEY); INSERT INTO later VALUES (7)";

/// Waits for the new table's row. On PostgreSQL, first has the owner publish the table as the server's log says.
async fn await_later_row(app: &mut App, restarts: bool) {
    if app.db.engine == Engine::Postgres {
        let advice = app.process.await_log("have an owner run `").await;
        assert_contains(&app.fail(&["check"]), &["a table is not published"]);
        if restarts {
            app.process.kill();
            app.process = app.spawn();
        }
        // Meanwhile the other tables are captured.
        app.db.run("INSERT INTO items VALUES (1)").await;
        app.receiver.await_requests(1, |request| request.body.contains("items.insert")).await;
        app.db.run(advice.split_once('`').unwrap().0).await;
    }
    app.receiver.await_requests(1, |request| request.body.contains("later.") && request.body.contains(":7")).await;
}

async fn the_printed_grants_cover_a_table_that_is_created_later(engine: Engine) {
    let (project, ..) = capturing(engine, LOG_ALL).await;
    let mut app = App::launch(project).await;
    app.db.run(LATER).await;
    await_later_row(&mut app, false).await;
    assert!(!app.log().contains("may not use it"), "{}", app.log());
}

async fn a_table_that_is_left_out_is_named_with_its_grant(engine: Engine) {
    let rules = format!("{LOG_ALL} secrets {{ capture: none; visibility: hidden }}");
    let (project, Login { grantee, .. }, script) = capturing(engine, &rules).await;
    let opens_secrets = |&(privilege, object): &(&str, &str)| {
        privilege == "SELECT" && (object.contains("secrets") || object.ends_with(".*"))
    };
    assert!(!granted(&script).iter().any(opens_secrets), "{script}");
    if engine == Engine::Postgres {
        project
            .db
            .run(&format!("ALTER DEFAULT PRIVILEGES IN SCHEMA public REVOKE SELECT ON TABLES FROM {grantee}"))
            .await;
    }
    let report = || project.run(&["check"]).stderr;
    assert!(!report().contains("the role"), "{}", report());
    if engine == Engine::Mysql {
        project.db.run(&format!("REVOKE PROCESS ON *.* FROM {grantee}")).await;
        let fix = format!("GRANT PROCESS ON *.* TO {grantee};");
        assert_contains(&report(), &["naming the tables that a wildcard would capture", &fix]);
        project.db.run(&fix).await;
    }

    let mut app = App::launch(project).await;
    app.db.run(&format!("INSERT INTO secrets VALUES (1); {LATER}")).await;
    let message = app.db.expand_schema("no change of `{schema}.later` is captured");
    let logged =
        eventually("the warning", async || app.log().lines().find(|it| it.contains(&message)).map(str::to_owned));
    assert_contains(&logged.await, &["WARN", "GRANT SELECT ON"]);
    app.succeed(&["check"]);
    let report = app.fail(&["check", "--strict"]);
    let fix = report.split_once(&message).unwrap().1.split_once("run `").unwrap().1.split_once("`; or").unwrap().0;
    app.db.run(fix).await;
    await_later_row(&mut app, true).await;
    assert!(app.receiver.take_accepted().iter().all(|event| !event.to_string().contains("secrets")));

    app.set_rules_without_outbox(&format!("{rules} items {{ capture: none; emit-events: insert }}"));
    assert_contains(&app.fail(&["check"]), &["`emit-events` cannot apply to", "has `capture: none`"]);
}
