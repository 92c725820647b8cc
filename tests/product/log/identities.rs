//! REPLICA IDENTITY FULL: when `migrate` sets it, and what happens on tables without it.

use super::leaks::{sent_to, sink};
use super::setup::as_role;
use super::{LOG_ALL, after, is_at_least, summaries, summary};
use crate::support::{Project, assert_contains};

const DOCS: &str =
    "CREATE TABLE docs (id integer PRIMARY KEY, org text NOT NULL); INSERT INTO docs VALUES (1, 'a'), (2, 'b')";
const TENANTS: &str = "* { capture: log; emit-events: insert, update, delete; tenant-filter: org }";
const OF_A: &str = "log.snapshot = 'never'\nsinks.hook.tenant = 'a'";
const FULL: &str = "pg_class WHERE relreplident = 'f'";

async fn full_tables(project: &Project) -> Vec<String> {
    project.db.rows(&format!("SELECT relname FROM {FULL} ORDER BY 1")).await
}

#[tokio::test]
async fn the_index_that_is_the_identity_of_a_table_without_a_primary_key_is_its_key() {
    let schema = "CREATE TABLE lines (note text, place integer NOT NULL, code text NOT NULL);
        CREATE UNIQUE INDEX by_code ON lines (code, place); ALTER TABLE lines REPLICA IDENTITY USING INDEX by_code;
        INSERT INTO lines SELECT 'old', n, 'a' FROM generate_series(1, 300) n";
    let mut app = Project::logged(schema, LOG_ALL).await.serve().await;
    assert_eq!(app.logged_events().await.len(), 300);
    assert_eq!(full_tables(&app).await.len(), 0);
    let changes = "UPDATE lines SET note = 'new' WHERE place = 1; UPDATE lines SET code = 'b' WHERE place = 2";
    assert_eq!(
        after(&app, changes, 3).await,
        ["update a:1 {code:a,note:new,place:1}", "delete a:2 {code:a,place:2}", "insert b:2 {code:b,note:old,place:2}"]
    );

    // REPLICA IDENTITY FULL would leave the table without a key, so it is set only once the rules name one.
    assert_contains(&app.run(&["check"]).stderr, &["a delete has only the key", "`event-key: code, place`"]);
    app.set_rules_without_outbox(&format!("{LOG_ALL} lines {{ event-previous: enabled }}"));
    assert_contains(&app.fail(&["migrate"]), &["`event-key: code, place`"]);
    app.set_rules_without_outbox(&format!("{LOG_ALL} lines {{ event-key: code, place }}"));
    app.succeed(&["migrate"]);
    app.await_log_read().await;
    app.restart().await;
    assert_eq!(after(&app, "DELETE FROM lines WHERE place = 3", 1).await, ["delete a:3 {code:a,note:old,place:3}"]);
}

#[tokio::test]
async fn migrate_sets_it_where_the_rules_need_old_values_and_says_so() {
    let tables = ["changes", "inserts", "keyed", "soft", "tenants", "whole"];
    let schema =
        tables.map(|name| format!("CREATE TABLE {name} (id integer PRIMARY KEY, org text, gone boolean);")).concat();
    let rules = format!(
        "{LOG_ALL} changes {{ event-payload: changed }} inserts {{ emit-events: insert }}
         keyed, soft, tenants {{ event-payload: keys }} soft {{ soft-delete: gone }} tenants {{ tenant-filter: org }}"
    );
    let project = Project::logged(&schema, &rules).await;
    let printed = project.succeed(&["migrate", "--print"]);
    assert_contains(&printed, &["lock_timeout", "ALTER TABLE tenants REPLICA IDENTITY FULL;"]);
    assert_eq!(full_tables(&project).await.len(), 0);
    assert_contains(&project.succeed(&["migrate"]), &["REPLICA IDENTITY FULL to `public.changes`, ", "more WAL"]);
    assert_eq!(full_tables(&project).await, ["changes", "soft", "tenants", "whole"]);
    assert!(!project.run(&["check"]).stderr.contains("old rows"));
    assert_eq!(project.succeed(&["migrate"]), "nothing to add\n");
}

#[tokio::test]
async fn a_table_without_a_usable_identity_gets_one_before_it_is_published() {
    let schema = "CREATE TABLE keyless (id integer); CREATE TABLE deferred (id integer PRIMARY KEY DEFERRABLE);
        CREATE TABLE bare (id integer PRIMARY KEY); ALTER TABLE bare REPLICA IDENTITY NOTHING;
        CREATE TABLE indexed (id integer PRIMARY KEY, u serial CONSTRAINT u UNIQUE); ALTER TABLE indexed REPLICA IDENTITY USING INDEX u";
    for is_printed in [false, true] {
        let project =
            Project::logged(schema, &format!("{LOG_ALL} * {{ event-payload: keys }} keyless {{ event-key: id }}"))
                .await;
        if is_printed {
            project.db.run(&project.succeed(&["migrate", "--print"])).await;
        } else {
            project.succeed(&["migrate"]);
        }
        assert_eq!(full_tables(&project).await, ["bare", "deferred", "indexed", "keyless"]);
        assert_eq!(project.db.count("pg_publication_tables").await, 4);
    }
}

#[tokio::test]
async fn migrate_gives_up_on_a_lock_and_leaves_that_table_unpublished() {
    let project = Project::logged(DOCS, TENANTS).await.with(OF_A).migrated();
    project.db.run("ALTER PUBLICATION afterword DROP TABLE docs; ALTER TABLE docs REPLICA IDENTITY DEFAULT").await;
    let reader = project.db.second_connection().await;
    reader.run("BEGIN; SELECT FROM docs").await;
    let outcome = project.run(&["migrate"]);
    assert_eq!(outcome.status, Some(1));
    assert_contains(&outcome.stdout, &["lock timeout", "ALTER TABLE docs REPLICA IDENTITY FULL;"]);
    assert_eq!(project.db.count("pg_publication_tables").await, 0);
    reader.run("COMMIT").await;
    let app = project.serve().await;
    assert_eq!(after(&app, "DELETE FROM docs", 1).await, ["delete 1 {id:1,org:a}"]);
}

#[tokio::test]
async fn tables_and_partitions_that_come_later_get_it_too() {
    let schema = "CREATE TABLE parts (id integer PRIMARY KEY, org text) PARTITION BY RANGE (id);
        CREATE TABLE low PARTITION OF parts FOR VALUES FROM (0) TO (10); INSERT INTO parts VALUES (1, 'a'), (2, 'b')";
    let app = Project::logged(schema, TENANTS).await.with(OF_A).serve().await;
    assert_eq!(full_tables(&app).await, ["low", "parts"]);
    // In one transaction, so that the new partition is written before it can have its identity.
    let script = "CREATE TABLE high PARTITION OF parts FOR VALUES FROM (10) TO (20);
        INSERT INTO parts VALUES (11, 'a'), (12, 'b'), (13, 'a'); DELETE FROM parts WHERE id < 13;
        INSERT INTO parts VALUES (14, 'a'); UPDATE parts SET org = 'b' WHERE id = 14";
    let expected =
        ["delete 1 {id:1,org:a}", "insert 11 {id:11,org:a}", "delete 11 {id:11,org:a}", "insert 13 {id:13,org:a}"];
    let moved = ["insert 14 {id:14,org:a}", "delete 14 {id:14,org:a}"];
    assert_eq!(after(&app, script, 6).await, [&expected[..], &moved].concat());
    app.db.run(DOCS).await;
    app.db.await_count("pg_publication_tables WHERE tablename = 'docs'", 1).await;
    assert_eq!(full_tables(&app).await, ["docs", "high", "low", "parts"]);
    app.db.run("DELETE FROM parts; DELETE FROM docs").await;
    assert_eq!(summaries(app.logged_events().await), ["delete 1 {id:1,org:a}", "delete 13 {id:13,org:a}"]);
    assert_eq!(app.json("events list --dead").to_string().matches("\"op\"").count(), 0);
}

#[tokio::test]
async fn a_delete_that_was_logged_without_its_tenant_is_a_dead_letter_for_each_tenants_sink() {
    let mut project = Project::logged(DOCS, TENANTS).await.with("log.snapshot = 'never'");
    let url = project.receiver.url.clone();
    project.configure(&(sink(&url, "a", "tenant = 'a'") + &sink(&url, "b", r#"filter = "tenant == 'b'""#)));
    let app = project.serve().await;
    app.db.run("ALTER TABLE docs REPLICA IDENTITY DEFAULT; DELETE FROM docs WHERE id = 2").await;
    app.db.await_count(FULL, 1).await;
    app.db.run("DELETE FROM docs").await;
    app.logged_events().await;
    assert_eq!(summaries(sent_to(&app, "events")), ["delete 1 {id:1,org:a}", "delete 2 {id:2}"]);
    assert_eq!(Vec::from_iter(sent_to(&app, "a").iter().map(summary)), ["delete 1 {id:1,org:a}"]);
    assert_eq!(sent_to(&app, "b").len(), 0);
    for name in ["a", "b"] {
        assert_contains(&app.succeed(&["events", "list", "--dead", "--sink", name]), &["delete", "whose row"]);
    }
}

#[tokio::test]
async fn a_role_that_only_reads_is_refused_until_an_owner_has_set_it() {
    let mut project = Project::logged(DOCS, TENANTS).await.with(OF_A).with("log.state-url = 'sqlite:state.db'");
    let role = as_role(&mut project, "REPLICATION", "sslmode=disable").await;
    project.db.run(&format!("GRANT SELECT ON docs TO {role}; CREATE PUBLICATION afterword FOR TABLE docs")).await;
    let fix = "ALTER TABLE docs REPLICA IDENTITY FULL;";
    let outcome = project.run(&["migrate"]);
    assert_eq!(outcome.status, Some(1));
    assert_contains(&outcome.stdout, &[fix]);
    assert_contains(&project.fail(&["serve"]), &["a delete has no tenant", fix]);

    project.db.run(&project.succeed(&["migrate", "--print"])).await;
    let app = project.serve().await;
    assert_eq!(after(&app, "DELETE FROM docs", 1).await, ["delete 1 {id:1,org:a}"]);
    app.db.run("ALTER TABLE docs REPLICA IDENTITY DEFAULT").await;
    app.await_unready("lacks its replica identity").await;
    assert_contains(&app.log(), &[fix]);
}

#[tokio::test]
async fn it_is_never_set_where_updates_would_then_fail() {
    let mut cases = vec![(15, "CREATE PUBLICATION theirs FOR TABLE docs (id, org)", "the publication `theirs`")];
    cases.push((18, "ALTER TABLE docs ADD g integer GENERATED ALWAYS AS (id) VIRTUAL", "the generated `g`"));
    let stored =
        "ALTER TABLE docs ADD g integer GENERATED ALWAYS AS (id) STORED; CREATE PUBLICATION theirs FOR ALL TABLES";
    cases.push((18, stored, "the generated `g`"));
    for (version, statement, words) in cases {
        let project = Project::logged(DOCS, LOG_ALL).await.with(OF_A);
        if !is_at_least(&project, version).await {
            continue;
        }
        project.db.run(statement).await;
        assert_contains(&project.succeed(&["migrate"]), &[words, "ALTER TABLE docs REPLICA IDENTITY FULL;"]);
        assert!(!project.succeed(&["migrate", "--print"]).contains("IDENTITY FULL"));
        project.set_rules_without_outbox(TENANTS);
        assert_contains(&project.fail(&["migrate"]), &["a delete has no tenant", words]);
        project.db.run("UPDATE docs SET org = org").await;

        project
            .db
            .run("CREATE UNIQUE INDEX pair ON docs (id, org); ALTER TABLE docs REPLICA IDENTITY USING INDEX pair")
            .await;
        let app = project.serve().await;
        app.db.run("UPDATE docs SET org = 'c' WHERE id = 1").await;
        assert_eq!(summaries(app.logged_events().await).last().unwrap(), "delete 1 {id:1,org:a}");
    }
}

#[tokio::test]
async fn a_stored_generated_column_is_allowed_where_it_is_published() {
    let schema = format!("{DOCS}; ALTER TABLE docs ADD g integer GENERATED ALWAYS AS (id) STORED");
    let app = Project::logged(&schema, TENANTS).await.with("sinks.hook.tenant = 'a'").serve().await;
    let row = if is_at_least(&app, 18).await { "{g:1,id:1,org:a}" } else { "{id:1,org:a}" };
    app.await_log_read().await;
    assert_eq!(after(&app, "DELETE FROM docs", 2).await, [format!("read 1 {row}"), format!("delete 1 {row}")]);
}
