//! Behaviour specific to SQLite.

use serde_json::json;

use crate::support::Engine::Sqlite;
use crate::support::{App, COUNTERS, EMIT_ALL, Project};

#[tokio::test]
async fn a_cell_that_defies_its_declared_type_is_shown_as_stored() {
    let schema = "CREATE TABLE loose (id {key}, n INTEGER, at DATETIME, doc JSON, packed JSONB, any, flag BOOLEAN);
        INSERT INTO loose VALUES (1, 'many', 'last week', '{broken', jsonb('[1]'), 1.5, 2);
        CREATE VIEW stale AS SELECT * FROM gone";
    let app = App::start(Sqlite, schema, EMIT_ALL).await;
    let row =
        json!({"id": 1, "n": "many", "at": "last week", "doc": "{broken", "packed": [1], "any": "text", "flag": true});
    assert_eq!(
        app.write_one(r#"loose_returning(update: {id: 1, any: "text"}) { id n at doc packed any flag }"#).await,
        row
    );
    assert_eq!(app.payloads().await, json!([row]));
}

#[tokio::test]
async fn a_conflict_clause_never_removes_a_row_without_an_event() {
    let app =
        App::start(Sqlite, "CREATE TABLE seats (id {key}, place INTEGER UNIQUE ON CONFLICT REPLACE)", EMIT_ALL).await;
    app.write_one("seats_batch(actions: [{insert: {place: 1}}, {insert: {place: 2}}])").await;
    app.mutate("seats(insert: {place: 1})").await.error("CONSTRAINT");
    app.mutate("seats(update: {id: 2, place: 1})").await.error("CONSTRAINT");
    assert_eq!(app.db.count("seats").await, 2);
}

#[tokio::test]
async fn a_rollback_by_one_operation_costs_those_in_its_commit_nothing() {
    let trigger = "; CREATE TRIGGER veto BEFORE INSERT ON counters WHEN NEW.n % 5 = 0 BEGIN SELECT RAISE(ROLLBACK, 'vetoed'); END";
    let app = App::start(Sqlite, &[COUNTERS, trigger].concat(), EMIT_ALL).await;
    let replies = futures_util::future::join_all(
        (0..50).map(async |n| app.mutate(&format!("counters(insert: {{n: {n}}})")).await),
    )
    .await;
    for (n, reply) in replies.into_iter().enumerate() {
        if n % 5 == 0 { assert!(reply.error("CONSTRAINT").contains("vetoed")) } else { drop(reply.data()) }
    }
    assert_eq!((app.db.count("counters").await, app.events().await.len()), (40, 40));
}

#[tokio::test]
async fn check_leaves_the_file_as_it_is_and_a_write_turns_on_wal() {
    let project = Project::new(Sqlite, COUNTERS, "").await;
    let before = std::fs::read(project.path("test.db")).unwrap();
    project.fail(&["check"]);
    assert_eq!(std::fs::read(project.path("test.db")).unwrap(), before);
    assert_eq!(project.migrated().db.second_connection().await.rows("PRAGMA journal_mode").await, ["wal"]);
}

#[tokio::test]
async fn children_are_found_as_the_foreign_key_finds_them() {
    let schema = "CREATE TABLE parents (id {key}, code TEXT COLLATE NOCASE UNIQUE);
        CREATE TABLE by_code (id {key}, code TEXT REFERENCES parents (code) ON DELETE CASCADE);
        CREATE TABLE by_id (id {key}, parent REFERENCES parents ON DELETE CASCADE);
        INSERT INTO parents VALUES (1, 'ABC'); INSERT INTO by_code VALUES (1, 'abc'); INSERT INTO by_id VALUES (1, '1')";
    let app = App::start(Sqlite, schema, EMIT_ALL).await;
    let totals = app.query("{ parents { data { by_code { total } by_id { total } } } }").await.data();
    assert_eq!(totals["parents"]["data"], json!([{"by_code": {"total": 1}, "by_id": {"total": 1}}]));
    app.write_one("parents(delete: {id: 1})").await;
    assert_eq!(app.changes().await, ["by_id.delete 1", "by_code.delete 1", "parents.delete 1"]);
}

#[tokio::test]
async fn a_timestamp_that_javascript_wrote_names_its_row() {
    let schema = "CREATE TABLE readings (at DATETIME PRIMARY KEY, n INTEGER); INSERT INTO readings VALUES ('2024-01-01T10:00:00.000Z', 0)";
    let app = App::start(Sqlite, schema, EMIT_ALL).await;
    for at in ["2024-01-01T10:00:00", "2024-01-01T10:00:00.000"] {
        assert_eq!(
            app.write_one(&format!(r#"readings(upsert: {{at: "{at}", n: 1}})"#)).await,
            "2024-01-01T10:00:00.000"
        );
    }
    assert_eq!(app.db.count("readings").await, 1);
}
