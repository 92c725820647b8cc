//! Creating, checking and migrating the system tables.

use super::delivery::ids;
use crate::support::{App, COUNTERS, EMIT_ALL, Engine, Project, assert_contains};

on_every_database!(
    migrate_adds_what_check_misses_and_can_be_repeated,
    the_printed_migration_works_in_another_tool,
    a_hand_made_outbox_works_and_is_left_alone,
    missing_columns_are_named_and_added,
    a_users_table_is_never_turned_into_an_outbox,
    a_later_format_is_refused,
    a_new_outbox_waits_for_the_old_ones_events_and_repeats_none_of_its_ids,
    an_outbox_that_is_used_again_puts_no_older_state_over_the_other_ones,
    an_outbox_that_the_rules_do_not_name_is_not_served,
);

pub fn hand_made_outbox(engine: Engine) -> &'static str {
    engine.pick(
        "CREATE TABLE __outbox (id INTEGER PRIMARY KEY AUTOINCREMENT, aggregate TEXT NOT NULL, op TEXT NOT NULL,
            payload TEXT NOT NULL, tenant TEXT, created_at TEXT NOT NULL DEFAULT CURRENT_TIMESTAMP, dispatched_at TEXT,
            attempts INTEGER NOT NULL DEFAULT 0, dead INTEGER NOT NULL DEFAULT 0);",
        "CREATE TABLE __outbox (id bigserial PRIMARY KEY, aggregate text NOT NULL, op text NOT NULL, payload jsonb NOT NULL,
            tenant text, created_at timestamptz NOT NULL DEFAULT now(), dispatched_at timestamptz,
            attempts int NOT NULL DEFAULT 0, dead boolean NOT NULL DEFAULT false);", "CREATE TABLE __outbox (id bigint AUTO_INCREMENT PRIMARY KEY, aggregate text NOT NULL, op text NOT NULL,
            payload text NOT NULL, tenant text, created_at timestamptz NOT NULL DEFAULT now(), dispatched_at timestamptz,
            attempts int NOT NULL DEFAULT 0, dead boolean NOT NULL DEFAULT false);",
        "CREATE TABLE __outbox (id bigint IDENTITY PRIMARY KEY, aggregate nvarchar(256) NOT NULL, op nvarchar(16) NOT NULL,
            payload nvarchar(max) NOT NULL, tenant nvarchar(128), created_at datetime2 NOT NULL DEFAULT SYSUTCDATETIME(),
            dispatched_at datetime2, attempts int NOT NULL DEFAULT 0, dead bit NOT NULL CONSTRAINT __outbox_alive DEFAULT 0);",
    )
}

async fn definitions(project: &Project, table: &str) -> Vec<String> {
    let query = project.db.engine.pick(
        format!("SELECT sql FROM sqlite_schema WHERE tbl_name LIKE '{table}'"),
        format!(
            "SELECT column_name::text FROM information_schema.columns WHERE table_name LIKE '{table}'
             UNION ALL SELECT indexdef FROM pg_indexes WHERE tablename LIKE '{table}' ORDER BY 1"
        ), format!(
            "SELECT column_name FROM information_schema.columns WHERE table_name LIKE '{table}' AND table_schema = database()
             UNION ALL SELECT index_name || column_name FROM information_schema.statistics
               WHERE table_name LIKE '{table}' AND table_schema = database() ORDER BY 1"
        ),
        format!(
            "SELECT concat(t.name, '.', c.name) FROM sys.tables t JOIN sys.columns c ON c.object_id = t.object_id WHERE t.name LIKE '{table}'
             UNION ALL SELECT i.name FROM sys.tables t JOIN sys.indexes i ON i.object_id = t.object_id WHERE t.name LIKE '{table}' ORDER BY 1"
        ),
    );
    project.db.rows(&query).await
}

async fn migrate_adds_what_check_misses_and_can_be_repeated(engine: Engine) {
    let project = Project::new(engine, COUNTERS, EMIT_ALL).await;
    let before = definitions(&project, "%").await;
    for command in ["check", "serve"] {
        assert_contains(
            &project.fail(&[command]),
            &["afterword.rules:1:", "__outbox", "__afterword_deliveries", "afterword migrate"],
        );
    }
    assert_eq!(definitions(&project, "%").await, before);

    assert_contains(&project.succeed(&["migrate"]), &["added the table"]);
    assert_contains(
        &definitions(&project, "__outbox").await.concat(),
        &engine.pick(
            ["dispatched_at IS NULL", "AUTOINCREMENT"],
            ["dispatched_at IS NULL", "(id)"],
            ["pendingdispatched_at", "PRIMARYid"],
            ["__outbox_pending", "__outbox.dead"],
        ),
    );
    assert_eq!(project.db.rows("SELECT version FROM __afterword_format").await, ["2"]);
    assert_eq!(project.succeed(&["migrate"]), "nothing to add\n");
    let checked = project.run(&["check"]);
    assert_eq!((checked.status, &*checked.stderr), (Some(0), ""));

    let table = engine.pick("", "", "ON __afterword_deliveries", "ON __afterword_deliveries");
    project.db.run(&format!("DROP INDEX __afterword_deliveries_due {table}; DELETE FROM __afterword_format")).await;
    assert_contains(&project.fail(&["check"]), &["__afterword_deliveries_due", "format version"]);
    project.migrated().succeed(&["check"]);
}

async fn the_printed_migration_works_in_another_tool(engine: Engine) {
    let project = Project::new(engine, COUNTERS, EMIT_ALL).await;
    let sql = project.succeed(&["migrate", "--print"]);
    project.fail(&["check"]);
    project.db.run(&sql).await;
    project.succeed(&["check"]);
}

async fn a_hand_made_outbox_works_and_is_left_alone(engine: Engine) {
    let project = Project::new(engine, &[hand_made_outbox(engine), COUNTERS].concat(), EMIT_ALL).await;
    let before = definitions(&project, "__outbox").await;
    let app: App = project.with("dispatch.max-attempts = 2").serve().await;
    assert_eq!(definitions(&app, "__outbox").await, before);
    assert_contains(&app.log(), &["warning", "CREATE INDEX"]);
    app.receiver.refuse(500, |request| request.has_id("1"));
    app.write_one("counters_batch(actions: [{insert: {}}, {update: {id: 1, n: 1}}])").await;
    assert!(app.events().await[0]["time"].as_str().unwrap().ends_with('Z'));
    assert_eq!(app.db.rows("SELECT id, attempts FROM __outbox WHERE dead").await, ["1|2"]);
}

#[tokio::test]
async fn a_hand_made_outbox_gets_the_details_column_once_a_rule_needs_it() {
    let schema = [hand_made_outbox(Engine::Sqlite), COUNTERS].concat();
    let project = Project::new(Engine::Sqlite, &schema, EMIT_ALL).await.migrated();
    project.set_rules(&format!("{EMIT_ALL} counters {{ event-previous: enabled }}"));
    assert_contains(&project.fail(&["check"]), &["`afterword_details`", "afterword migrate"]);
    let app = project.with("sinks.hook.previous = true").serve().await;
    app.write_one("counters_batch(actions: [{insert: {n: 1}}, {update: {id: 1, n: 2}}])").await;
    assert_eq!(app.payloads().await[1]["before"]["n"], 1);
}

async fn missing_columns_are_named_and_added(engine: Engine) {
    let shrink = "ALTER TABLE __outbox DROP COLUMN dead; ALTER TABLE __outbox DROP COLUMN tenant;
        INSERT INTO __outbox (aggregate, op, payload) VALUES ('old', 'insert', '{}');";
    // SQL Server cannot drop a column that has a default.
    let outbox = hand_made_outbox(engine).replace(" CONSTRAINT __outbox_alive DEFAULT 0", "");
    let project = Project::new(engine, &[&outbox, shrink].concat(), "").await;
    assert_contains(&project.fail(&["check"]), &["`tenant`, `dead`", "afterword migrate"]);
    assert_eq!(project.serve().await.changes().await, ["afterword.old.insert -"]);
}

async fn a_users_table_is_never_turned_into_an_outbox(engine: Engine) {
    let project = Project::new(engine, COUNTERS, ":root { outbox-table: counters }").await;
    let before = definitions(&project, "%").await;
    assert_contains(&project.fail(&["migrate"]), &["`aggregate`, `op`, `payload`"]);
    assert_eq!(definitions(&project, "%").await, before);
}

async fn a_later_format_is_refused(engine: Engine) {
    let project = Project::new(engine, COUNTERS, EMIT_ALL).await.migrated();
    project.db.run("UPDATE __afterword_format SET version = 99").await;
    for command in ["serve", "migrate"] {
        assert_contains(&project.fail(&[command]), &["format 99"]);
    }
}

async fn an_outbox_that_is_used_again_puts_no_older_state_over_the_other_ones(engine: Engine) {
    let mut app = App::start(engine, COUNTERS, EMIT_ALL).await;
    app.receiver.refuse(400, |request| request.has_id("1"));
    app.write_one("counters(insert: {})").await;
    app.db.await_count("__afterword_deliveries WHERE state = 'dead'", 1).await;
    app.receiver.accept_all();
    // While the old outbox is served, its dead letters cause only a warning.
    app.set_rules(&format!("{EMIT_ALL} :root {{ outbox-table: other }}"));
    app.succeed(&["migrate"]);
    app.process.stop("TERM");
    assert_contains(&app.fail(&["check"]), &["__outbox` has pending or dead events"]);
    let set_time = |time: &str| format!("UPDATE __outbox SET dispatched_at = {time}");
    app.db.run(&set_time("created_at")).await;
    app.restart().await;
    app.db.run(&set_time("NULL")).await;
    app.write_one("counters(update: {id: 1, n: 1})").await;
    let earlier = ids(&app.receiver.await_accepted(1).await)[0];
    app.process.stop("TERM");

    app.set_rules(EMIT_ALL);
    app.restart().await;
    assert_contains(&app.fail(&["events", "replay", "--dead"]), &["superseded"]);
    app.write_one("counters(update: {id: 1, n: 2})").await;
    assert!(ids(&app.receiver.await_accepted(1).await)[0] > earlier);
}

async fn an_outbox_that_the_rules_do_not_name_is_not_served(engine: Engine) {
    let another = hand_made_outbox(engine).replace("__outbox", "another");
    let app = App::start(engine, &[&another, COUNTERS].concat(), "").await;
    let fields = app.query("{ __schema { queryType { fields { name } } } }").await.data();
    assert_eq!(fields["__schema"]["queryType"]["fields"], serde_json::json!([{"name": "counters"}]));
}

async fn a_new_outbox_waits_for_the_old_ones_events_and_repeats_none_of_its_ids(engine: Engine) {
    let mut app = App::start(engine, COUNTERS, EMIT_ALL).await;
    app.write_one("counters(insert: {})").await;
    assert_eq!(ids(&app.events().await), [1]);
    app.process.stop("TERM");
    app.db.add_events(1, "1", 0).await;
    app.set_rules(&format!("{EMIT_ALL} :root {{ outbox-table: other }}"));
    assert_contains(&app.fail(&["migrate"]), &["__outbox` has pending or dead events"]);

    app.db.run("UPDATE __outbox SET dispatched_at = created_at").await;
    app.succeed(&["migrate"]);
    app.restart().await;
    app.write_one("counters(insert: {})").await;
    assert!(ids(&app.receiver.await_accepted(1).await)[0] > 1 << 50);
    // Another program still writes to the old outbox.
    app.db.add_events(1, "1", 0).await;
    assert_contains(&app.run(&["status"]).stderr, &["warning", "__outbox` has pending or dead events"]);
}
