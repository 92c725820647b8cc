//! What the log capture requires of the server, the role and the tables.

use super::{ITEMS, LOG_ALL, after, summaries};
use crate::support::{Cluster, Engine, Project, assert_contains, pooler};

/// Makes the project connect as a new role that is not a superuser. Returns the role's name.
pub async fn as_role(project: &mut Project, attributes: &str, options: &str) -> String {
    let (role, address) = (project.slot(), project.db.url.split_once("@127.0.0.1").unwrap().1.to_owned());
    project.db.run(&format!("CREATE ROLE {role} LOGIN {attributes} PASSWORD 'p:w'")).await;
    project.configure(&format!(
        "database.url = 'postgres://{role}:p%3Aw@localhost{address}?hostaddr=127.0.0.1&{options}'"
    ));
    role
}

#[tokio::test]
async fn a_role_that_owns_its_tables_needs_only_replication_and_can_use_tls() {
    let mut project = Project::logged(&format!("{ITEMS}; INSERT INTO items VALUES (1, 1)"), LOG_ALL).await;
    let certificates = std::env::var("AFTERWORD_TEST_CERTIFICATES").unwrap();
    let role = as_role(
        &mut project,
        "",
        &format!("sslmode=verify-full&sslrootcert={certificates}/ca.crt&channel_binding=require"),
    )
    .await;
    let grants = format!(
        "GRANT CREATE ON DATABASE {role} TO {role}; GRANT CREATE ON SCHEMA public TO {role};
         ALTER TABLE items OWNER TO {role}; ALTER TABLE others OWNER TO {role}"
    );
    project.db.run(&grants).await;
    let fix = format!("ALTER ROLE {role} REPLICATION;");
    assert_contains(&project.fail(&["check"]), &[&fix, "`max_slot_wal_keep_size` is unlimited"]);
    project.db.run(&fix).await;
    let app = project.serve().await;
    assert_eq!(after(&app, "DELETE FROM items", 2).await, ["read 1 {id:1,n:1}", "delete 1 {id:1,n:1}"]);
    let encrypted = format!("pg_stat_ssl WHERE ssl AND pid = (SELECT active_pid FROM {})", app.slot_row());
    assert_eq!(app.db.count(&encrypted).await, 1);
}

#[tokio::test]
async fn with_a_state_url_the_database_is_only_read() {
    let project = Project::logged(&format!("{ITEMS}; INSERT INTO items VALUES (1, 1)"), LOG_ALL).await;
    let mut project =
        project.with("log.state-url = 'sqlite:state.db'\nserver.graphql = false\nsinks.hook.max-attempts = 1");
    let role = as_role(&mut project, "REPLICATION", "sslmode=disable").await;
    project
        .db
        .run(&format!(
            "GRANT SELECT ON items, others TO {role}; ALTER ROLE {role} SET default_transaction_read_only = on"
        ))
        .await;
    let printed = project.run(&["migrate", "--print"]);
    assert_contains(&printed.stderr, &["have an owner run `BEGIN;", "FULL; CREATE PUBLICATION"]);
    project.db.run(&printed.stdout).await;

    project.receiver.refuse(500, |request| request.has_subject("2"));
    let mut app = project.serve().await;
    app.db.run("INSERT INTO items VALUES (2, 2); TRUNCATE items; INSERT INTO items VALUES (3, 3)").await;
    assert_eq!(app.logged_events().await.len(), 3);
    app.restart().await;
    app.receiver.accept_all();
    assert_contains(&app.fail(&["events", "replay", "--dead"]), &["nothing was replayed", "1 superseded"]);
    app.succeed(&["events", "replay", "--dead", "--superseded"]);
    assert_eq!(summaries(app.logged_events().await), ["insert 2 {id:2,n:2}"]);
    assert_eq!(app.db.count("pg_tables WHERE schemaname = 'public'").await, 2);

    app.db.run("ALTER TABLE items REPLICA IDENTITY DEFAULT; ALTER TABLE others REPLICA IDENTITY DEFAULT").await;
    assert_contains(&app.run(&["check"]).stderr, &["old rows of `public.items`, `public.others`", "FULL; ALTER TABLE"]);
    assert_eq!(app.run(&["status"]).stderr, "");
    app.process.stop("TERM");
    assert_contains(&app.run(&["log", "drop"]).stderr, &["have the owner of the publication"]);
    app.set_rules(LOG_ALL);
    assert_contains(&app.fail(&["check"]), &["remove `outbox-table` if the database is only to be read"]);
}

#[tokio::test]
async fn the_log_has_its_own_url_behind_a_pooler() {
    let project = Project::logged(ITEMS, LOG_ALL).await;
    project.db.run(&format!("ALTER DATABASE {} SET extra_float_digits = 1", project.slot())).await;
    let (_pooler, url) = pooler(&project.db).await;
    let settings = format!("database.url = '{url}'\nlog.url = '{}'", project.db.url);
    let app = project.with(&settings).serve().await;
    app.write_one("items(insert: {id: 1, n: 1})").await;
    assert_eq!(summaries(app.logged_events().await), ["insert 1 {id:1,n:1}"]);
}

#[tokio::test]
async fn a_table_is_never_published_so_that_its_writes_fail() {
    for (table, rule, words) in [
        ("CREATE TABLE bare (id integer)", "", "`public.bare` emits events and has no primary key"),
        (
            "CREATE TABLE bare (id integer PRIMARY KEY DEFERRABLE) PARTITION BY RANGE (id);
             CREATE TABLE rest PARTITION OF bare DEFAULT",
            "",
            "would make its updates and deletes fail",
        ),
        (
            "CREATE TABLE bare (id integer)",
            "bare { event-key: id; capture: api }",
            "`event-key` without `capture: log`",
        ),
        (
            "CREATE TABLE bare (id integer PRIMARY KEY)",
            "bare { hold-events: enabled }",
            "holds events and is not deferrable",
        ),
        ("CREATE UNLOGGED TABLE bare (id integer PRIMARY KEY)", "", "is not written to the log"),
    ] {
        let project = Project::logged(
            &format!("{ITEMS}; {table}; INSERT INTO bare VALUES (1)"),
            &format!("public.{LOG_ALL} {rule}"),
        )
        .await;
        assert_contains(&project.fail(&["migrate"]), &[words]);
        project.db.run("UPDATE bare SET id = 2; DELETE FROM bare").await;
        assert_eq!(project.db.count("pg_publication").await, 0);
    }
}

#[tokio::test]
async fn a_keyless_table_that_turns_up_later_is_left_alone() {
    let mut app = Project::logged(ITEMS, LOG_ALL).await.serve().await;
    app.db.run("CREATE TABLE bare (id integer); INSERT INTO bare VALUES (1)").await;
    app.process.await_log("`public.bare` emits events and has no primary key").await;
    assert_eq!(
        after(&app, "UPDATE bare SET id = 2; INSERT INTO items VALUES (1, 1)", 1).await,
        ["insert 1 {id:1,n:1}"]
    );
}

#[tokio::test]
async fn check_says_what_a_table_does_not_log() {
    let schema = "CREATE TABLE items (id integer PRIMARY KEY, org text, n integer)";
    let project = Project::logged(schema, &format!("{LOG_ALL} items {{ event-payload: changed }}")).await.migrated();
    project.db.run("ALTER TABLE items REPLICA IDENTITY DEFAULT").await;
    let fix = "ALTER TABLE items REPLICA IDENTITY FULL;";
    assert_contains(&project.run(&["check"]).stderr, &["its unchanged columns too", fix]);
    project.db.run(fix).await;
    assert!(!project.run(&["check"]).stderr.contains("old rows"));
}

#[tokio::test]
async fn a_database_without_a_readable_log_refuses_the_rule() {
    assert_contains(&Project::new(Engine::Sqlite, ITEMS, LOG_ALL).await.fail(&["migrate"]), &["has no log to read"]);
    let mut cluster = Cluster::create().await;
    cluster.server.crash();
    cluster.start_with("-c wal_level=replica").await;
    let mut project = Project::on(&cluster, ITEMS, LOG_ALL).await;
    assert_contains(&project.fail(&["migrate"]), &["ALTER SYSTEM SET wal_level = logical;"]);

    // A hosted service is recognised by the role that it has in place of a superuser.
    project.db.run("CREATE ROLE app LOGIN; GRANT ALL ON items, others TO app").await;
    project.configure(&format!("database.url = 'postgres://app@{}/postgres'", cluster.server.address()));
    for (role, hints) in [
        (
            "rds_superuser",
            ["`rds.logical_replication` to 1 in the RDS parameter group", "GRANT rds_replication TO app;"],
        ),
        ("cloudsqlsuperuser", ["`cloudsql.logical_decoding` to on", "ALTER ROLE app REPLICATION;"]),
        ("azure_pg_admin", ["`wal_level` to logical in Azure's", "`max_slot_wal_keep_size` to 51200"]),
    ] {
        project.db.run(&format!("CREATE ROLE {role}")).await;
        let report = project.fail(&["migrate"]);
        assert_contains(&report, &hints);
        assert!(!report.contains("ALTER SYSTEM"), "{report}");
        project.db.run(&format!("DROP ROLE {role}")).await;
    }
}

#[tokio::test]
async fn a_publication_that_ceases_to_carry_deletes_is_loud_and_its_tables_are_read_again() {
    let app = Project::logged(&format!("{ITEMS}; INSERT INTO items VALUES (1, 1)"), LOG_ALL).await.serve().await;
    app.logged_events().await;
    app.db.run("ALTER PUBLICATION afterword SET (publish = 'insert, update')").await;
    app.await_unready("has stopped").await;
    let fix = "ALTER PUBLICATION afterword SET (publish = 'insert, update, delete, truncate')";
    assert_eq!(after(&app, fix, 5).await, super::resynced(&["read 1 {id:1,n:1}"], true));
}

#[tokio::test]
async fn a_polled_table_must_be_open_to_the_role() {
    let schema = "CREATE TABLE outbox (id {key}, aggregate_id text, type text, payload text)";
    let mut project = Project::new(Engine::Postgres, schema, "outbox { relay: poll }").await.migrated();
    let role = as_role(&mut project, "", "").await;
    project.db.run(&format!("GRANT ALL ON ALL TABLES IN SCHEMA public TO {role}")).await;
    project.db.run(&format!("GRANT ALL ON __outbox_id_seq TO {role}")).await;
    project.succeed(&["check"]);
    project.db.run("ALTER TABLE outbox ENABLE ROW LEVEL SECURITY").await;
    assert_contains(&project.fail(&["check"]), &["cannot see and mark every row", "BYPASSRLS"]);
}

#[tokio::test]
async fn a_stray_byte_in_a_database_that_checks_no_text_stops_nothing() {
    let project = Project::logged("CREATE TABLE items (id integer PRIMARY KEY, name text)", LOG_ALL).await;
    project.db.run("UPDATE pg_database SET encoding = 0 WHERE datname = current_database()").await;
    let app = project.serve().await;
    app.db.second_connection().await.run(r"INSERT INTO items VALUES (1, E'caf\xe9'), (2, 'é')").await;
    assert_eq!(summaries(app.logged_events().await), ["insert 1 {id:1,name:caf\u{fffd}}", "insert 2 {id:2,name:é}"]);
}
