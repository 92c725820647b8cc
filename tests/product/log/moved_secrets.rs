//! Guards under schema changes that move a secret to another name: copies, renames and inheritance.

use serde_json::{Value, json};

use super::{LOG_ALL, logged, restart_unready, summaries};
use crate::support::{App, Cluster, Engine, Project, assert_contains, eventually};

on!(a_copy_keeps_the_secrets_of_its_original, postgres Postgres, mysql Mysql);
on!(a_copy_sends_no_more_than_its_original, postgres Postgres, mysql Mysql);
on!(a_rule_that_names_a_copy_gives_it_its_own_guards, postgres Postgres, mysql Mysql);
on!(the_tables_of_an_online_schema_tool_are_left_out, postgres Postgres, mysql Mysql);
on!(a_rename_sends_no_secret_even_after_a_restart, postgres Postgres, mysql Mysql);

const SECRET: &str = "s3cret";
const COLUMNS: &str = "(id integer PRIMARY KEY, name text, pay text)";
const KEYS: &str = "encryption.keys.main = 'AQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQE='";
const HIDDEN: &str = "{schema}.people.pay { visibility: hidden }";
const ENCRYPTED: &str = "{schema}.people.pay { encrypt: aes-256-gcm; key-ref: main }";
const REDACTED: &str = ":root { subscription-tables: *.*; subscription-redact: {schema}.people.pay }";

/// On PostgreSQL every table is published, so a new one is in the log before it is in the model.
async fn project(engine: Engine, more: &str, rules: &str) -> Project {
    let publication = if engine == Engine::Postgres { "CREATE PUBLICATION afterword FOR ALL TABLES;" } else { "" };
    let schema = format!("{publication} CREATE TABLE marks (id integer PRIMARY KEY); {more}");
    logged(engine, &schema, &format!("{LOG_ALL} {rules}")).await.with(KEYS)
}

async fn serve(project: Project) -> App {
    let app = project.serve().await;
    app.await_log_read().await;
    app
}

fn people() -> String {
    format!("CREATE TABLE people {COLUMNS}; INSERT INTO people VALUES (1, 'a', '{SECRET}')")
}

fn sent(app: &App, table: &str) -> Vec<Value> {
    let events = app.receiver.requests().into_iter().flat_map(|request| request.events);
    events.filter(|event| event["source"].as_str().unwrap().ends_with(&format!(".{table}"))).collect()
}

/// Waits for an event whose type ends with `table_and_op`, and whose row has this id.
async fn await_event(app: &App, table_and_op: &str, id: u32) {
    let is_it = |it: &Value| it["type"].as_str().unwrap().ends_with(table_and_op) && it["data"]["id"] == id;
    app.receiver.await_requests(1, |request| request.events.iter().any(is_it)).await;
}

fn assert_no_secret(app: &App, case: &str) {
    let all = json!(Vec::from_iter(app.receiver.requests().into_iter().flat_map(|it| it.events))).to_string();
    assert!(!all.contains(SECRET), "{case}: {all}");
}

async fn a_copy_keeps_the_secrets_of_its_original(engine: Engine) {
    for guard in ["", HIDDEN, ENCRYPTED, REDACTED] {
        let backup = "CREATE TABLE people_2024 (id integer PRIMARY KEY, pay text); INSERT INTO people_2024 SELECT id, pay FROM people";
        let app = serve(project(engine, &format!("{}; {backup}", people()), guard).await).await;
        let copy = |name| format!("CREATE TABLE {name} {COLUMNS}; INSERT INTO {name} SELECT * FROM people");
        app.db.run(&copy("scratch")).await;
        await_event(&app, "scratch.read", 1).await;
        app.db
            .run(&format!("{}; DROP TABLE fleeting; INSERT INTO scratch VALUES (2, 'b', '{SECRET}')", copy("fleeting")))
            .await;
        await_event(&app, "scratch.insert", 2).await;
        app.db.run(&copy("people_backup")).await;
        await_event(&app, "people_backup.read", 1).await;
        let mut copies = vec!["people_2024", "scratch", "people_backup"];
        if engine == Engine::Mysql {
            app.db.run("RENAME TABLE people TO former, scratch TO people").await;
            await_event(&app, "former.read", 1).await;
            copies.push("former");
        } else {
            copies.push("fleeting");
        }
        app.logged_events().await;
        for table in copies {
            let events = sent(&app, table);
            let shown = events.iter().filter(|event| event["data"]["pay"] == SECRET).count();
            assert!(
                !events.is_empty() && shown == if guard.is_empty() { events.len() } else { 0 },
                "{guard}: {events:?}"
            );
        }
        assert_eq!(app.get("/readyz").await.status, 200, "{guard}");
    }
}

async fn a_copy_sends_no_more_than_its_original(engine: Engine) {
    for guard in ["people { event-payload: keys }", "people { event-fields: id, name }"] {
        let app = serve(project(engine, &people(), guard).await).await;
        app.db.run(&format!("CREATE TABLE people_old {COLUMNS}; INSERT INTO people_old SELECT * FROM people")).await;
        await_event(&app, "people_old.read", 1).await;
        app.db.run("UPDATE people_old SET id = 2").await;
        await_event(&app, "people_old.insert", 2).await;
        assert_no_secret(&app, guard);
        assert_eq!(sent(&app, "people_old").iter().any(|it| it["data"]["name"] == "a"), guard.contains("name"));
    }
}

async fn a_rule_that_names_a_copy_gives_it_its_own_guards(engine: Engine) {
    let schema = format!("{}; CREATE TABLE people2 {COLUMNS}; CREATE TABLE pets {COLUMNS}", people());
    let mut app = serve(project(engine, &schema, HIDDEN).await.with("log.snapshot = 'never'")).await;
    let warnings = app.run(&["check"]).stderr;
    assert_contains(&warnings, &["people2` looks like a copy of `", "so its `pay` is hidden"]);
    assert_contains(&app.query("{ people2 { data { pay } } }").await.text, &["errors", "pay"]);
    app.db.run("INSERT INTO people2 VALUES (1, 'a', 'x'); INSERT INTO pets VALUES (2, 'b', 'y')").await;
    assert_eq!(summaries(app.logged_events().await), ["insert 1 {id:1,name:a}", "insert 2 {id:2,name:b,pay:y}"]);

    app.set_rules_without_outbox(&format!("{LOG_ALL} {HIDDEN} people2 {{ visibility: visible }}"));
    assert!(app.reload().await);
    eventually("the new reader", async || (app.log().matches("reads the log").count() == 2).then_some(())).await;
    app.db.run("UPDATE people2 SET name = 'c'").await;
    assert_eq!(summaries(app.logged_events().await), ["update 1 {id:1,name:c,pay:x}"]);
}

async fn the_tables_of_an_online_schema_tool_are_left_out(engine: Engine) {
    // Each is a copy in which the secret column has a new name.
    let copy = |name: &str| {
        format!("CREATE TABLE {name} {}; INSERT INTO {name} SELECT * FROM people;", COLUMNS.replace("pay", "wage"))
    };
    let hidden = |column| format!("*.*.{column} {{ visibility: hidden }}");
    let schema = format!("{}; {} CREATE TABLE _people_ghc (hint text)", people(), copy("_people_gho"));
    let mut app = serve(project(engine, &schema, &hidden("pay")).await).await;
    assert_contains(&app.run(&["check"]).stderr, &["_people_gho` is taken for an online schema tool's table"]);
    let copies = ["_people_new", "__people_new", "lhmn_people", "__osc_new_people", "_vt_vrp_6ace8bce_20240101_"];
    app.db.run(&format!("CREATE TABLE _people_old {COLUMNS}")).await;
    app.db
        .run(&(copies.map(copy).concat() + "CREATE TABLE last (id integer PRIMARY KEY); INSERT INTO last VALUES (1)"))
        .await;
    await_event(&app, "last.read", 1).await;
    assert!(!app.log().contains("is denied"));
    let api = app.query("{ __schema { types { fields { name } } } }").await.text;
    assert!(api.contains("people") && !api.contains("wage"), "{api}");

    let swap = match engine {
        Engine::Mysql => "RENAME TABLE people TO _people_del, _people_gho TO people",
        _ => "ALTER TABLE people RENAME TO _people_del; ALTER TABLE _people_gho RENAME TO people",
    };
    app.db.run(&format!("{swap}; INSERT INTO people VALUES (2, 'b', '{SECRET}')")).await;
    app.await_unready("has stopped").await;
    restart_unready(&mut app).await;
    app.await_unready("has stopped").await;
    app.set_rules_without_outbox(&format!("{LOG_ALL} {}", hidden("wage")));
    assert!(app.reload().await);
    await_event(&app, "people.insert", 2).await;
    app.logged_events().await;
    assert_no_secret(&app, "");
    let sources = app.receiver.requests().into_iter().flat_map(|it| it.events).map(|it| it["source"].to_string());
    assert_eq!(Vec::from_iter(sources.filter(|it| !it.ends_with(".people\"") && !it.ends_with(".last\""))), [""; 0]);
}

async fn a_rename_sends_no_secret_even_after_a_restart(engine: Engine) {
    let guards = [
        "*.*.pay { visibility: hidden }",
        "*.peo*.pay { visibility: hidden }",
        "*.peo*.pay { encrypt: aes-256-gcm; key-ref: main }",
        ":root { subscription-tables: *.*; subscription-redact: *.peo*.pa* }",
    ];
    let renames = [("RENAME COLUMN pay TO wage", "people", &guards[..]), ("RENAME TO folk", "folk", &guards[1..])];
    let cases =
        renames.into_iter().flat_map(|(rename, table, guards)| guards.iter().map(move |it| (rename, table, it)));
    let run = async |(rename, table, guard): (&str, &str, &&str)| {
        let mut app = serve(project(engine, &people(), guard).await).await;
        app.db.run(&format!("ALTER TABLE people {rename}; INSERT INTO {table} VALUES (2, 'b', '{SECRET}')")).await;
        eventually("the denial", async || app.log().contains("is denied").then_some(())).await;
        app.await_unready("has stopped").await;
        restart_unready(&mut app).await;
        app.await_unready("has stopped").await;
        app.db.run(&format!("UPDATE {table} SET name = 'c'; INSERT INTO marks VALUES (1)")).await;
        await_event(&app, "marks.insert", 1).await;

        app.set_rules_without_outbox(&format!("{LOG_ALL} *.*.pay, *.*.wage {{ visibility: hidden }}"));
        assert!(app.reload().await);
        let is_current = |it: &Value| it["data"]["id"] == 2 && it["data"]["name"] == "c";
        eventually("the changes", async || sent(&app, table).iter().any(is_current).then_some(())).await;
        assert_no_secret(&app, &format!("{rename} under {guard}"));
    };
    for case in cases {
        run(case).await;
    }
}

#[tokio::test]
async fn a_partition_keeps_its_parents_secrets_also_once_it_is_detached() {
    for guard in [HIDDEN, ENCRYPTED, REDACTED] {
        let schema = format!(
            "CREATE TABLE people {COLUMNS} PARTITION BY RANGE (id);
             CREATE TABLE low (pay text, name text, id integer NOT NULL);
             ALTER TABLE people ATTACH PARTITION low FOR VALUES FROM (0) TO (10); INSERT INTO people VALUES (1, 'a', '{SECRET}')"
        );
        let app = serve(project(Engine::Postgres, &schema, guard).await).await;
        app.db.run("UPDATE low SET name = 'b'").await;
        await_event(&app, "people.update", 1).await;
        app.db.run("ALTER TABLE people DETACH PARTITION low; UPDATE low SET name = 'c'").await;
        await_event(&app, "low.update", 1).await;
        await_event(&app, "low.read", 1).await;
        assert_no_secret(&app, guard);
    }
}

#[tokio::test]
async fn a_table_that_inherits_has_its_ancestors_guards_from_its_first_change() {
    let tenants = ":root { subscription-tables: *.*; subscription-tenant: a } people { tenant-filter: name }";
    for guard in [HIDDEN, ENCRYPTED, REDACTED, tenants, "people { soft-delete: gone }"] {
        // Only the row with the secret is another tenant's, and soft-deleted.
        let child = |name: &str, parent: &str| {
            format!(
                "CREATE TABLE {name} (PRIMARY KEY (id)) INHERITS ({parent});
                 INSERT INTO {name} VALUES (1, 'b', '{SECRET}', true), (2, 'a', '', false)"
            )
        };
        let schema =
            format!("CREATE TABLE people {COLUMNS}; ALTER TABLE people ADD gone boolean; {}", child("staff", "people"));
        let app = serve(project(Engine::Postgres, &schema, guard).await).await;
        await_event(&app, "staff.read", 2).await;
        app.db.run(&child("chiefs", "staff")).await;
        await_event(&app, "chiefs.insert", 2).await;
        await_event(&app, "chiefs.read", 2).await;
        app.db.run("UPDATE people SET id = id + 10").await;
        await_event(&app, "staff.insert", 12).await;
        await_event(&app, "chiefs.insert", 12).await;
        app.logged_events().await;
        assert_no_secret(&app, guard);
    }
}

/// Serves `people`, with soft deletes, from a server on which a commit can wait for the `standbys`.
async fn serve_with_standbys(standbys: &str) -> (App, Cluster) {
    let cluster = Cluster::with_synchronous_standbys(standbys).await;
    let schema = "CREATE PUBLICATION afterword FOR ALL TABLES;
        CREATE TABLE people (id integer PRIMARY KEY, pay text, gone boolean)";
    let project = Project::on(&cluster, schema, "").await.with_own_slot();
    project.set_rules_without_outbox(&format!("{LOG_ALL} people {{ soft-delete: gone }}"));
    (serve(project).await, cluster)
}

const CREATE_STAFF: &str = "SET synchronous_commit = on; CREATE TABLE staff (PRIMARY KEY (id)) INHERITS (people)";

/// A commit that waits for a standby is in the log, but the catalog does not show its table yet.
#[tokio::test]
async fn a_table_that_inherits_has_its_ancestors_guards_while_its_commit_waits_for_a_standby() {
    let (app, _cluster) = serve_with_standbys("absent").await;
    let writer = app.db.second_connection().await;
    let create = format!("{CREATE_STAFF}; INSERT INTO staff VALUES (1, '{SECRET}', true), (2, '', false)");
    let release = async {
        tokio::select! {
            () = app.await_unready("the log cannot be read") => {}
            () = await_event(&app, "staff.insert", 2) => {}
        }
        app.db.run("SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep'").await;
    };
    tokio::join!(writer.run(&create), release);
    await_event(&app, "staff.insert", 2).await;
    assert_no_secret(&app, "");
}

#[tokio::test]
async fn a_new_table_whose_commit_waits_for_afterword_itself_is_not_locked_for_ever() {
    let (app, _cluster) = serve_with_standbys("*").await;
    app.db.run(&format!("{CREATE_STAFF}; INSERT INTO staff VALUES (2, '', false)")).await;
    await_event(&app, "staff.insert", 2).await;
}

#[tokio::test]
async fn a_table_that_gains_a_guard_through_another_keeps_the_secret_from_then_on() {
    let schema = format!("{}; CREATE TABLE staff {COLUMNS}; CREATE TABLE pets {COLUMNS}", people());
    let app = serve(project(Engine::Postgres, &schema, HIDDEN).await).await;
    app.db.run("INSERT INTO staff VALUES (1, 'a', 'plain'); INSERT INTO pets VALUES (1, 'a', 'plain')").await;
    app.logged_events().await;
    app.db.run(&format!("ALTER TABLE staff INHERIT people; INSERT INTO staff VALUES (2, 'b', '{SECRET}')")).await;
    await_event(&app, "staff.insert", 2).await;
    // A column that a descendant hides is hidden in its ancestors.
    app.db
        .run("ALTER TABLE people INHERIT pets; CREATE TABLE last (id integer PRIMARY KEY); INSERT INTO last VALUES (1)")
        .await;
    await_event(&app, "last.read", 1).await;
    app.db.run(&format!("INSERT INTO pets VALUES (2, 'b', '{SECRET}')")).await;
    await_event(&app, "pets.insert", 2).await;
    assert_no_secret(&app, "");
}
