//! Grants through roles, on columns, on what tables depend on, and in a second database; and tables that are missing.

use serde_json::json;

use super::{Login, granted, granted_on, migrate_and_grant};
use crate::log::logged;
use crate::support::{App, COUNTERS, Database, EMIT_ALL, Engine, Project, assert_contains};

on_every_log!(
    grants_count_through_a_role_and_on_columns,
    a_missing_table_is_told_from_a_missing_grant,
    with_a_state_database_the_captured_one_is_only_read,
    the_grants_cover_what_defaults_checks_and_views_use,
);

async fn grants_count_through_a_role_and_on_columns(engine: Engine) {
    let schema = "CREATE TABLE notes (id {key}, body text, version integer); CREATE TABLE other (id {key})";
    let rules =
        "notes { emit-events: insert, update; concurrency-token: version; policy-actions: read, create, update }";
    let mut project = Project::new(engine, schema, rules).await;
    let login = Login::create(&project).await;
    let member = &login.grantee;
    let name = format!("{:x} o'B\"r`; --", fastrand::u32(..));
    let group = format!("\"{}\"", name.replace('"', "\"\""));
    project.db.run(&format!("CREATE ROLE {group}; GRANT {group} TO {member}")).await;
    if engine == Engine::Mysql {
        let preposition = if project.db.is_mariadb().await { "FOR" } else { "TO" };
        project.db.run(&format!("SET DEFAULT ROLE {group} {preposition} {member}")).await;
    }
    let script = migrate_and_grant(&project, &name).await;
    let grants_only = project.succeed(&["migrate", "--print", "--grant-to", &group]);
    assert_eq!(granted(&grants_only), granted(&script));
    for refused in ["", "public", "a\nb"] {
        assert_contains(
            &project.fail(&["migrate", "--print", "--grant-to", refused]),
            &["`--grant-to` cannot be used"],
        );
    }
    assert_eq!(project.run(&["migrate", "--grant-to", &name]).status, Some(2));
    // MariaDB must not create the user of a mistyped name.
    if engine == Engine::Mysql {
        let mistyped = project.succeed(&["migrate", "--print", "--grant-to", &format!("{}@nowhere", login.name)]);
        let statements = Vec::from_iter(mistyped.lines().filter(|line| !line.starts_with("--"))).concat();
        assert!(!project.db.second_connection().await.try_transaction(statements.trim_end_matches(';')).await);
    }
    login.connect(&mut project);
    project.succeed(&["check", "--strict"]);

    // No rule asks for writes to `other`, so the role may be meant only to read it.
    project.db.run(&format!("REVOKE INSERT, UPDATE, DELETE ON other FROM {group}")).await;
    assert_contains(&project.fail(&["check", "--strict"]), &["warning: the role lacks INSERT, UPDATE, DELETE on"]);
    project.succeed(&["check"]);
    project.set_rules(&format!("{rules} other {{ policy-actions: read }}"));

    project.db.run(&format!("REVOKE UPDATE ON notes FROM {group}; GRANT UPDATE (body) ON notes TO {member}")).await;
    assert_contains(&project.fail(&["check"]), &["lacks UPDATE on", "notes` (`version`)"]);
    project.db.run(&format!("GRANT UPDATE (version) ON notes TO {member}")).await;
    project.succeed(&["check", "--strict"]);
    let app = App::launch(project).await;
    app.write_one(r#"notes(insert: {body: "a"})"#).await;
    app.write_one(r#"notes(update: {id: 1, body: "b", version: 1})"#).await;
    assert_eq!(app.changes().await, ["notes.insert 1", "notes.update 1"]);
}

async fn a_missing_table_is_told_from_a_missing_grant(engine: Engine) {
    let mut project = Project::new(engine, COUNTERS, "counters { emit-events: insert }").await;
    let login = Login::create(&project).await;
    let grantee = &login.grantee;
    migrate_and_grant(&project, &login.typed).await;
    login.connect(&mut project);
    project.set_rules("counters { emit-events: insert } countres { policy-actions: read }");
    project.db.run("DROP TABLE __afterword_stalls").await;
    for table in ["counters", "__afterword_leases"] {
        project.db.run(&format!("REVOKE SELECT, INSERT, UPDATE, DELETE ON {table} FROM {grantee}")).await;
    }
    if engine == Engine::Mysql {
        project.db.run(&format!("REVOKE SELECT, INSERT, DELETE ON __afterword_stalls FROM {grantee}")).await;
        let unknown = ["counters", "countres", "__afterword_leases", "__afterword_stalls"];
        let unknown = unknown.map(|table| format!("{table}` is missing, or the role may not use it"));
        assert_contains(&project.fail(&["check"]), &unknown.each_ref().map(String::as_str));
        project.db.run(&format!("GRANT PROCESS ON *.* TO {grantee}")).await;
    }
    let assert_told_apart = || {
        let report = project.fail(&["check"]);
        let errors = Vec::from_iter(report.lines().filter(|line| line.starts_with("error")));
        let about = |words: &str| Vec::from_iter(errors.iter().copied().filter(|line| line.contains(words))).concat();
        assert_contains(&about("counters`"), &["exists, but the role may not use it"]);
        assert_contains(&about("__afterword_leases"), &[engine.pick("", "the role lacks", "exists, but", "")]);
        assert_contains(&about("__afterword_stalls"), &["the database lacks"]);
        assert_eq!(about("selector"), "error: this selector matches nothing");
        assert_contains(&report, &["GRANT SELECT ON", "GRANT SELECT, INSERT, UPDATE, DELETE ON", "4 problems"]);
    };
    assert_told_apart();
    // A privilege on the whole database makes MySQL list the tables, but not their columns.
    if engine == Engine::Mysql {
        project.db.run(&format!("GRANT TRIGGER ON {{schema}}.* TO {grantee}")).await;
        assert_told_apart();
    }
    assert_contains(&project.fail(&["serve"]), &["counters` exists, but the role may not use it"]);
}

async fn with_a_state_database_the_captured_one_is_only_read(engine: Engine) {
    let schema = "CREATE TABLE shops (id integer PRIMARY KEY, org text); CREATE TABLE unused (id integer PRIMARY KEY);
        CREATE TABLE items (id integer PRIMARY KEY, org text, shop_id integer,
            FOREIGN KEY (shop_id) REFERENCES shops (id) ON DELETE CASCADE);
        INSERT INTO shops VALUES (1, 'acme'); INSERT INTO items VALUES (1, 'acme', 1)";
    let rules = "*|has(org) { tenant-filter: org } items { capture: log; emit-events: insert, delete }";
    let project = logged(engine, schema, rules).await;
    let state = Database::create(engine, project.directory.path()).await;
    let mut project = project.with(&format!("server.graphql = false\nlog.state-url = '{}'", state.url));
    let login = Login::create(&project).await;
    let script = migrate_and_grant(&project, &login.typed).await;
    let (_, for_state) = script.split_once("-- In the database of `state-url`:").unwrap();
    state.run(&for_state.replace("\n-- ", "\n")).await;
    assert_eq!(
        ["items", "shops", "unused"].map(|table| granted_on(&script, table)),
        ["SELECT", engine.pick("", "", "SELECT", ""), ""]
    );
    login.connect(&mut project);
    project.configure(&format!("log.state-url = '{}'", login.at(&state.url)));
    project.succeed(&["check"]);

    state.run(&format!("REVOKE UPDATE ON __afterword_logs FROM {}", login.grantee)).await;
    assert_contains(&project.fail(&["check"]), &["lacks UPDATE on", "__afterword_logs", "state-url"]);
    state.run(&format!("GRANT UPDATE ON __afterword_logs TO {}", login.grantee)).await;
    // The log's own URL may name another role.
    let reader = Login::create(&project).await;
    let reading = script.lines().filter(|line| !line.starts_with("--") && line.contains(&login.grantee));
    let reading = reading.filter(|line| !line.contains("items")).map(|it| it.replace(&login.grantee, &reader.grantee));
    project.db.run(&String::from_iter(reading)).await;
    project.configure(&format!("log.url = '{}'", reader.at(&project.db.url)));
    assert_contains(&project.fail(&["check"]), &["lacks SELECT on", &format!("TO {};", reader.grantee)]);
    project.configure("log.url = {}");

    let app = App::launch(project).await;
    app.receiver.await_accepted(1).await;
    app.await_log_read().await;
    app.db.run("DELETE FROM shops").await;
    app.receiver.await_requests(1, |request| request.body.contains("items.delete")).await;
}

#[tokio::test]
async fn postgres_grants_the_schemas_sequences_and_functions_that_a_table_uses() {
    let schema = "CREATE SCHEMA kinds; CREATE SCHEMA \"Sales\"; CREATE SCHEMA system; CREATE SCHEMA unused;
        CREATE TYPE kinds.mood AS ENUM ('calm'); CREATE SEQUENCE unused.numbers; CREATE SEQUENCE system.events_id_seq;
        CREATE FUNCTION code() RETURNS text LANGUAGE sql AS 'SELECT ''x''';
        CREATE FUNCTION is_fine(kinds.mood) RETURNS boolean LANGUAGE sql IMMUTABLE AS 'SELECT true';
        REVOKE ALL ON ALL FUNCTIONS IN SCHEMA public FROM PUBLIC;
        CREATE TABLE \"Sales\".notes (id serial PRIMARY KEY, mood kinds.mood CHECK (is_fine(mood)),
          code text DEFAULT code(), number bigint DEFAULT nextval('unused.numbers'))";
    let rules = ":root { outbox-table: system.events } Sales.notes { emit-events: insert, delete }";
    let mut project = Project::new(Engine::Postgres, schema, rules).await;
    let login = Login::create(&project).await;
    let script = migrate_and_grant(&project, &login.typed).await;
    login.connect(&mut project);
    project.succeed(&["check", "--strict"]);
    let others = granted(&script).into_iter().filter(|(_, it)| !it.starts_with("TABLE") && !it.starts_with("DATABASE"));
    let others = Vec::from_iter(others.map(|(privilege, object)| format!("{privilege} ON {object}")));
    let expected = [
        r#"EXECUTE ON FUNCTION "public"."code"()"#,
        r#"EXECUTE ON FUNCTION "public"."is_fine"(kinds.mood)"#,
        r#"USAGE ON SCHEMA "Sales""#,
        r#"USAGE ON SCHEMA "kinds""#,
        r#"USAGE ON SCHEMA "system""#,
        r#"USAGE ON SEQUENCE "Sales"."notes_id_seq""#,
        r#"USAGE ON SEQUENCE "system"."events_id_seq1""#,
        r#"UPDATE ON SEQUENCE "system"."events_id_seq1""#,
        r#"USAGE ON SEQUENCE "unused"."numbers""#,
    ];
    assert_eq!(std::collections::BTreeSet::from_iter(others.iter().map(String::as_str)), expected.into());
    for grant in expected {
        project.db.run(&format!("REVOKE {grant} FROM {}", login.grantee)).await;
        let fix = format!("GRANT {grant} TO {};", login.grantee);
        assert_contains(&project.fail(&["check"]), &[&fix]);
        project.db.run(&fix).await;
    }
    let app = App::launch(project).await;
    app.write_one(r#"Sales_notes(insert: {mood: "calm"})"#).await;
    app.write_one("Sales_notes(delete: {id: 1})").await;
    let events = app.receiver.await_accepted(2).await;
    assert_eq!(events[0]["data"], json!({"id": 1, "mood": "calm", "code": "x", "number": 1}));
}

#[tokio::test]
async fn postgres_grants_what_a_view_reads_as_its_invoker_and_what_a_lock_takes() {
    let schema = "CREATE TABLE base (id {key}); CREATE VIEW shown AS TABLE base; CREATE TABLE jobs (id {key});
        CREATE TABLE lists (id {key}, deleted_at timestamptz); CREATE TABLE tasks (id {key}, list_id integer REFERENCES lists);
        INSERT INTO base DEFAULT VALUES; INSERT INTO jobs DEFAULT VALUES; INSERT INTO lists DEFAULT VALUES";
    let rules = format!(
        "{EMIT_ALL} base {{ visibility: hidden }} shown {{ policy-actions: read }} jobs {{ policy-actions: read, delete }}
        lists {{ soft-delete: deleted_at; policy-actions: read }} tasks {{ policy-actions: read, create }}"
    );
    let mut project = Project::new(Engine::Postgres, schema, &rules).await;
    let has_invokers = project.db.try_transaction("ALTER VIEW shown SET (security_invoker)").await;
    let login = Login::create(&project).await;
    let script = migrate_and_grant(&project, &login.typed).await;
    assert_eq!(
        ["base", "jobs", "lists"].map(|table| granted_on(&script, table)),
        [if has_invokers { "SELECT" } else { "" }, "SELECT UPDATE DELETE", "SELECT UPDATE"]
    );
    login.connect(&mut project);
    project.succeed(&["check", "--strict"]);
    let app = App::launch(project).await;
    assert_eq!(app.query("{ shown { total } }").await.data()["shown"]["total"], 1);
    app.mutate("jobs(delete: {id: 1}) tasks(insert: {list_id: 1})").await.data();
}

async fn the_grants_cover_what_defaults_checks_and_views_use(engine: Engine) {
    let mut project = Project::new(engine, "", "things { emit-events: insert }").await;
    let mut query = r#"{ things(filter: {name: {_eq: "a"}}) { total } }"#.to_owned();
    if engine == Engine::Postgres {
        let function = |name| format!("CREATE FUNCTION {name}(text) RETURNS bool LANGUAGE sql AS 'SELECT true';");
        let schema = "CREATE EXTENSION citext; CREATE SEQUENCE of_domain; CREATE SEQUENCE named_late;
            CREATE DOMAIN counted AS bigint DEFAULT nextval('of_domain');
            CREATE DOMAIN checked AS text CHECK (in_domain(VALUE));
            CREATE TABLE things (id integer PRIMARY KEY, name citext, a counted, b checked DEFAULT '',
                c bigint DEFAULT nextval('named_late'::text)) PARTITION BY RANGE (id);
            CREATE TABLE all_things PARTITION OF things DEFAULT; ALTER TABLE all_things ADD CHECK (in_partition(b))";
        let closed = "ALTER DEFAULT PRIVILEGES REVOKE EXECUTE ON FUNCTIONS FROM PUBLIC;";
        let revoked = "REVOKE EXECUTE ON ALL FUNCTIONS IN SCHEMA public FROM PUBLIC";
        project
            .db
            .run(&format!("{closed} {} {} {schema}; {revoked}", function("in_domain"), function("in_partition")))
            .await;
        if project.db.count("pg_settings WHERE name = 'server_version_num' AND setting >= '150000'").await == 1 {
            let views = "CREATE TABLE base (id integer PRIMARY KEY);
                CREATE VIEW invoked WITH (security_invoker) AS TABLE base; CREATE VIEW shown AS TABLE invoked";
            project.db.run(views).await;
            project.set_rules(
                "things { emit-events: insert } base, invoked { visibility: hidden } shown { visibility: visible }",
            );
            query = query.replacen('{', "{ shown { total }", 1);
        }
    } else {
        let has_sequences = project.db.is_mariadb().await;
        let [sequence, default] = if has_sequences { ["CREATE SEQUENCE s;", "nextval(s)"] } else { ["", "1"] };
        let columns = format!("id integer PRIMARY KEY, name varchar(9), a bigint DEFAULT {default}");
        project.db.run(&format!("{sequence} CREATE TABLE things ({columns})")).await;
    }
    let login = Login::create(&project).await;
    migrate_and_grant(&project, &login.typed).await;
    login.connect(&mut project);
    project.succeed(&["check"]);
    let app = App::launch(project).await;
    app.write_one(r#"things(insert: {id: 1, name: "a"})"#).await;
    assert_eq!(app.query(&query).await.data()["things"]["total"], 1);
}
