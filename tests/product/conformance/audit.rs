//! Audit columns, frozen columns and concurrency tokens.

use futures_util::future::join_all;
use serde_json::{Value, json};

use super::undo::{DEFERRABLE, undo, write};
use crate::support::{App, EMIT_ALL, Engine, assert_contains};

on_every_database!(
    audit_columns_are_never_the_callers,
    a_soft_deleted_row_is_gone_for_the_api,
    a_frozen_column_keeps_its_first_value,
    an_undo_restores_a_frozen_column_and_clears_the_audit_columns_of_a_delete,
    a_stale_token_conflicts_on_every_path,
    of_racing_updates_one_wins,
    a_timestamp_token_always_moves_on,
);

fn is_recent(time: &Value) -> bool {
    let text = time.as_str().unwrap();
    let time: jiff::Timestamp = format!("{}Z", text.trim_end_matches('Z')).parse().unwrap();
    (time.as_second() - jiff::Timestamp::now().as_second()).abs() < 600
}

async fn audit_columns_are_never_the_callers(engine: Engine) {
    let schema =
        "CREATE TABLE notes (id {key}, body text, made timestamptz, maker text, changed timestamp, changer text)";
    let audit_rules =
        [("made", "created-on"), ("maker", "created-by"), ("changed", "updated-on"), ("changer", "updated-by")];
    let audit_rules = audit_rules.map(|(column, kind)| format!("*.*.{column} {{ populate: {kind} }}")).concat();
    let app =
        App::start(engine, schema, &format!("{EMIT_ALL} {audit_rules} :root {{ user-audit-key: /profile/name }}"))
            .await;
    let forged = r#"made: "2000-01-01T00:00:00Z", maker: "forged", changed: "2000-01-01T00:00:00", changer: "forged""#;
    for (user, verb) in [("ann", "insert"), ("bob", "update"), ("cy", "upsert"), ("di", "sync")] {
        let token = app.succeed(&["token", "--sub", user]);
        app.with_token(&token, &format!(r#"mutation {{ notes({verb}: {{id: 1, body: "{verb}", {forged}}}) }}"#))
            .await
            .data();
        let row = &app.payloads().await[0];
        assert_eq!(json!([row["maker"], row["changer"]]), json!(["ann", user]));
        assert!(is_recent(&row["made"]) && is_recent(&row["changed"]), "{row}");
    }
    app.write_one(&format!(r#"notes(sync: {{id: 1, body: "sync", {forged}}})"#)).await;
    assert!(app.changes().await.is_empty());
}

async fn a_soft_deleted_row_is_gone_for_the_api(engine: Engine) {
    let schema = "CREATE TABLE lists (id {key});
        CREATE TABLE tasks (id {key}, list integer REFERENCES lists ON DELETE CASCADE, gone_at timestamptz, gone_by text);
        CREATE TABLE steps (id {key}, task integer REFERENCES tasks ON DELETE CASCADE, gone boolean NOT NULL DEFAULT false);
        INSERT INTO lists (id) VALUES (1); INSERT INTO tasks (list) VALUES (1), (1), (1); INSERT INTO steps (task) VALUES (1), (3);";
    let rules = "tasks { soft-delete: gone_at; soft-delete-by: gone_by } steps { soft-delete: gone }";
    let app = App::start(engine, schema, &[EMIT_ALL, rules].concat()).await;
    assert_eq!(app.write_one("tasks(delete: {id: 1})").await, 1);
    let event = &app.events().await[0];
    assert!(
        event["type"].as_str().unwrap().ends_with("tasks.delete") && is_recent(&event["data"]["gone_at"]),
        "{event}"
    );
    app.write_one("lists(sync: {id: 1, tasks: [{id: 3, steps: []}]})").await;
    assert_eq!(app.changes().await, ["tasks.delete 2", "steps.delete 2"]);
    assert_eq!(app.db.rows("SELECT gone_by FROM tasks ORDER BY id").await, ["tester", "tester", "null"]);

    let seen = app
        .query("{ tasks { total } lists { data { tasks { total } } } steps { data { id tasks { id } } } }")
        .await
        .data();
    assert_eq!(
        seen,
        json!({"tasks": {"total": 1}, "lists": {"data": [{"tasks": {"total": 1}}]}, "steps": {"data": [{"id": 1, "tasks": null}]}})
    );
    let again = "a: tasks(delete: {id: 1}) b: tasks(update: {id: 1, list: 1, gone_at: null}) c: steps(update: {id: 1, gone: true})";
    assert_eq!(app.mutate(again).await.data(), json!({"a": 0, "b": null, "c": 1}));
    app.mutate("tasks(upsert: {id: 1, list: 1})").await.error("CONSTRAINT");

    app.write_one("lists(delete: {id: 1})").await;
    assert_eq!(app.changes().await, ["steps.delete 1", "tasks.delete 3", "lists.delete 1"]);
}

async fn a_frozen_column_keeps_its_first_value(engine: Engine) {
    let app = App::start(
        engine,
        "CREATE TABLE notes (id {key}, code text, body text)",
        "{schema}.notes.code { update: none }",
    )
    .await;
    app.write_one(r#"notes(insert: {code: "first"})"#).await;
    app.mutate(r#"notes(update: {id: 1, code: "second"})"#).await.error("BAD_INPUT");
    for verb in ["upsert", "sync"] {
        app.mutate(&format!(r#"notes({verb}: {{id: 1, code: "second"}})"#)).await.error("ACCESS_DENIED");
        app.write_one(&format!(r#"notes({verb}: {{id: 1, code: "first", body: "{verb}"}})"#)).await;
    }
    assert_eq!(app.db.rows("SELECT code, body FROM notes").await, ["first|sync"]);
}

async fn an_undo_restores_a_frozen_column_and_clears_the_audit_columns_of_a_delete(engine: Engine) {
    let columns = "id {key}, code text, version integer";
    let schema = format!(
        "CREATE TABLE hard ({columns}); CREATE TABLE soft ({columns}, gone boolean, ended timestamptz, ender text)"
    );
    let audit_rules = "*.*.code { update: none } *.*.ended { populate: deleted-on } *.*.ender { populate: deleted-by }";
    let app =
        App::start(engine, &schema, &format!("* {{ {DEFERRABLE} }} soft {{ soft-delete: gone }} {audit_rules}")).await;
    write(&app, r#"hard(insert: {code: "first"}) soft(insert: {code: "first"})"#).await;
    let set = write(&app, "hard(delete: {id: 1}) soft(delete: {id: 1})").await;
    assert_eq!(app.db.rows("SELECT ender FROM soft WHERE ended IS NOT NULL").await, ["tester"]);
    assert_eq!(undo(&app, &set).await, [2, 0]);
    assert_eq!(app.db.rows("SELECT hard.code, ended, ender FROM hard, soft").await, ["first|null|null"]);
}

async fn accounts(engine: Engine) -> App {
    let schema = "CREATE TABLE accounts (id {key}, n integer, version integer)";
    let app = App::start(engine, schema, "accounts { concurrency-token: version }").await;
    assert_eq!(app.write_one("accounts_returning(insert: {n: 0}) { version }").await, json!({"version": 1}));
    app
}

async fn a_stale_token_conflicts_on_every_path(engine: Engine) {
    let app = accounts(engine).await;
    for (verb, version) in ["update", "upsert", "sync"].into_iter().zip(1..) {
        let write =
            async |token: &str| app.mutate(&format!("accounts({verb}: {{id: 1, n: {version}, {token}}})")).await;
        assert_contains(&write("").await.error("BAD_INPUT"), &["`version`"]);
        write(&format!("version: {}", version - 1)).await.error("CONFLICT");
        write(&format!("version: {version}")).await.data();
    }
    let twice = |second: i32| {
        format!(
            "accounts_batch(actions: [{{update: {{id: 1, n: 8, version: 4}}}}, {{update: {{id: 1, n: 9, version: {second}}}}}])"
        )
    };
    app.mutate(&twice(4)).await.error("CONFLICT");
    app.write_one(&twice(5)).await;
    assert_eq!(app.db.rows("SELECT n, version FROM accounts").await, ["9|6"]);
    assert_eq!(app.write_one("accounts(update: {id: 7, n: 1, version: 1})").await, json!(null));
    app.mutate("accounts(delete: {id: 1, version: 5})").await.error("CONFLICT");
    app.write_one("accounts(upsert: {id: 2})").await;
    assert_eq!(app.write_one("accounts_batch(actions: [{delete: {id: 1, version: 6}}, {delete: {id: 2}}])").await, 2);
}

async fn of_racing_updates_one_wins(engine: Engine) {
    let app = accounts(engine).await;
    let replies =
        join_all((0..12).map(async |n| app.mutate(&format!("accounts(update: {{id: 1, n: {n}, version: 1}})")).await))
            .await;
    let (won, lost): (Vec<_>, Vec<_>) =
        replies.into_iter().enumerate().partition(|(_, reply)| reply.json["errors"].is_null());
    lost.into_iter().for_each(|(_, reply)| drop(reply.error("CONFLICT")));
    assert_eq!(
        app.db.rows("SELECT n, version FROM accounts").await,
        Vec::from_iter(won.iter().map(|(n, _)| format!("{n}|2")))
    );
}

async fn a_timestamp_token_always_moves_on(engine: Engine) {
    let schema = "CREATE TABLE notes (id {key}, n integer, seen timestamp(0)); INSERT INTO notes (seen) VALUES (NULL), ('2100-01-01 00:00:00')";
    let app =
        App::start(engine, schema, "notes { concurrency-token: seen } {schema}.notes.seen { populate: updated-on }")
            .await;
    for (id, mut token) in [(1, json!(null)), (2, json!("2100-01-01T00:00:00"))] {
        for n in 0..4 {
            let update = format!("notes_returning(update: {{id: {id}, n: {n}, seen: {token}}}) {{ seen }}");
            let next = app.write_one(&update).await["seen"].take();
            assert!(next.as_str() > token.as_str(), "{next} after {token}");
            app.mutate(&update).await.error("CONFLICT");
            token = next;
        }
    }
}
