//! A row that is marked as sent in a way that the rules do not name is neither sent again nor overwritten.

use super::numbers;
use crate::log::logged;
use crate::support::{Answer, Engine, Project, assert_contains};

on_every_database!(the_applications_own_marker_must_be_named, a_change_of_marker_sends_no_row_again_unasked);
on_every_log!(a_snapshot_of_rows_that_the_application_has_sent_is_refused, starting_now_cancels_a_pending_snapshot);

/// A table whose rows 1 and 2 have these values in the column.
fn table(name: &str, column: &str, definition: &str, [first, second]: [&str; 2]) -> String {
    format!(
        "CREATE TABLE {name} (id {{key}}, aggregate_id text, payload text, {column} {definition});
         INSERT INTO {name} (payload, {column}) VALUES ('1', {first}), ('2', {second});"
    )
}

#[tokio::test]
async fn sqlite_refuses_a_marker_whose_values_its_type_does_not_explain() {
    let cases = [
        ("text", "'sent'", "`relay-done: mark from new to sent`"),
        ("", "'pending'", "contains a word"),
        ("boolean", "'Y'", "contains a word"),
        ("integer", "'sent'", "contains a word"),
        ("timestamp", "0", "neither NULL nor a time"),
    ];
    let schema =
        String::from_iter(cases.iter().zip(0..).map(|(it, at)| table(&format!("t{at}"), "mark", it.0, [it.1, "NULL"])));
    let project = Project::new(Engine::Sqlite, &schema, "t* { relay: poll; relay-done: mark }").await;
    let report = project.fail(&["migrate"]);
    for (at, (_, _, words)) in cases.iter().enumerate() {
        let error = report.split("\n\n").find(|error| error.contains(&format!("the row `1` of `main.t{at}`")));
        assert_contains(error.unwrap_or_else(|| panic!("t{at}: {report}")), &[words]);
    }
}

#[tokio::test]
async fn a_word_that_appears_in_a_sqlite_marker_is_neither_sent_nor_overwritten() {
    let schema = "CREATE TABLE outbox (id {key}, aggregate_id text, payload text, status text)";
    let project = Project::new(Engine::Sqlite, schema, "outbox { relay: poll; relay-done: status }").await;
    project.receiver.answer(|_| Answer::Status(503));
    let mut app = project.serve().await;
    app.db.run("INSERT INTO outbox (payload) VALUES ('1')").await;
    app.db.await_count("__afterword_deliveries", 1).await;
    app.db.run("UPDATE outbox SET status = 'failed'").await;
    app.receiver.accept_all();
    app.process.await_log("contains a word in the row `1`").await;
    app.process.kill();
    assert_eq!(app.db.rows("SELECT status FROM outbox").await, ["failed"]);

    app.db.run("DELETE FROM outbox; DELETE FROM __afterword_deliveries; DELETE FROM __afterword_leases").await;
    app.db.run("INSERT INTO outbox (payload, status) VALUES ('2', 'sent'), ('3', 'new')").await;
    app.receiver.take_accepted();
    let mut stalled = app.spawn();
    stalled.await_log("contains a word in the row `2`").await;
    stalled.kill();
    app.db.run("DELETE FROM __afterword_leases").await;
    app.set_rules("outbox { relay: poll; relay-done: status from new to sent }");
    app.succeed(&["migrate"]);
    app.restart().await;
    app.db.await_count("outbox WHERE status = 'sent'", 2).await;
    assert_eq!(numbers(&app.receiver.take_accepted()), [3]);
}

async fn the_applications_own_marker_must_be_named(engine: Engine) {
    let cases = [
        ("processed", "boolean NOT NULL", ["true", "false"], true),
        ("sent_at", "timestamp", ["'2024-01-01'", "NULL"], true),
        ("status", "varchar(20)", ["'PUBLISHED'", "'NEW'"], true),
        ("dispatched_on", "timestamp", ["NULL", "NULL"], false),
        ("sender", "integer", ["1", "1"], false),
    ];
    let schema = String::from_iter(cases.map(|(column, it, rows, _)| table(&format!("t_{column}"), column, it, rows)));
    let project = Project::new(engine, &schema, "t_* { relay: poll }").await;
    let report = project.fail(&["migrate"]);
    for (column, _, _, is_refused) in cases {
        assert_eq!(report.contains(&format!("`{column}` shows that the row `1`")), is_refused, "{column}: {report}");
    }
    project.set_rules("t_processed { relay: poll; relay-done: published_at }");
    assert_eq!(numbers(&project.serve().await.receiver.await_accepted(2).await), [1, 2]);
}

async fn a_snapshot_of_rows_that_the_application_has_sent_is_refused(engine: Engine) {
    let schema = table("outbox", "sent", "boolean", ["true", "false"]);
    let project = logged(engine, &schema, "outbox { relay: log }").await;
    assert_contains(&project.fail(&["migrate"]), &["`sent` shows that the row `1`"]);
    project.set_rules("outbox { relay: log; relay-done: sent }");
    assert_eq!(numbers(&project.serve().await.receiver.await_accepted(1).await), [2]);
}

async fn starting_now_cancels_a_pending_snapshot(engine: Engine) {
    let schema = table("outbox", "sent", "boolean", ["true", "false"]);
    let project = logged(engine, &schema, "outbox { relay: log; relay-done: sent }").await.migrated();
    project.db.run("INSERT INTO outbox (payload, sent) VALUES ('3', false)").await;
    project.set_rules_without_outbox("outbox { relay: log; relay-start: now }");
    assert_eq!(numbers(&project.serve().await.logged_events().await), [3]);
}

async fn a_change_of_marker_sends_no_row_again_unasked(engine: Engine) {
    let schema = table("outbox", "mark", "varchar(9) NOT NULL", ["'sent'", "'failed'"]);
    let rules = |done: &str| format!("outbox {{ relay: poll; relay-done: {done} }}");
    let project = Project::new(engine, &schema, &rules("mark from new to sent, failed")).await.migrated();
    for done in ["delete", "published_at", "mark from new to sent"] {
        project.set_rules(&rules(done));
        assert_contains(&project.fail(&["migrate"]), &["`relay-done` has changed"]);
    }
    let mut refused = project.spawn();
    assert_eq!(refused.exit_status().await, Some(1));
    assert_contains(&refused.log(), &["the record of the `relay-done`", "afterword migrate"]);

    let report = project.fail(&["check"]);
    project.db.run(report.split('`').find(|part| part.starts_with("UPDATE")).unwrap()).await;
    let mut app = project.serve().await;
    app.db.await_count("outbox WHERE mark = 'sent'", 2).await;
    assert_eq!(numbers(&app.receiver.take_accepted()), [2]);

    app.set_rules(&rules("mark from new to sent, dropped"));
    assert_contains(&app.fail(&["migrate"]), &["an instance still relays"]);
    app.process.stop("TERM");
    app.succeed(&["migrate"]);
    app.succeed(&["check"]);
}
