//! A hidden value does not leak through an error message, or through the record of who wrote a row.

use serde_json::json;

use super::undo::DEFERRABLE;
use crate::support::{App, Engine, Project, assert_contains};

on_every_database!(a_hidden_audit_column_hides_the_actor_and_the_requester, no_error_carries_a_stored_value);

async fn a_hidden_audit_column_hides_the_actor_and_the_requester(engine: Engine) {
    let schema = "CREATE TABLE notes (id {key}, who text, gone timestamptz, version integer)";
    for rule in
        ["*.*.who { populate: created-by }", "*.*.who { populate: updated-by }", "notes { soft-delete-by: who }"]
    {
        let rules = format!("notes {{ {DEFERRABLE}; soft-delete: gone }} {rule}");
        let mut app = App::start(engine, schema, &rules).await;
        app.as_user("wanda", &[], "mutation { a: notes(insert: {id: 1}) b: notes(delete: {id: 1}) }").await.data();
        let reader = json!({"sub": "ann", "tenant_id": "acme", "roles": ["admin", "operator"]});
        let queries = [
            "{ notesHistory { data { actor } } }",
            "{ changeSets { data { requester } } }",
            "{ changeSet(id: 1) { requester } }",
        ];
        let comparisons = [
            r#"{ notesHistory(filter: {actor: {_eq: "wanda"}}) { total } }"#,
            "{ notesHistory(sort: [actor_asc]) { total } }",
        ];
        for is_hidden in [false, true] {
            if is_hidden {
                app.set_rules(&format!("{rules} *.*.who {{ visibility: hidden }}"));
                app.restart().await;
            }
            for query in queries {
                let reply = app.with_token(&App::sign(&reader), query).await;
                assert_eq!(reply.text.contains("wanda"), !is_hidden, "{rule}: {}", reply.text);
            }
            for query in comparisons {
                let reply = app.with_token(&App::sign(&reader), query).await;
                assert_eq!(reply.json["data"].is_null(), is_hidden, "{rule}: {}", reply.text);
            }
            let in_console = app.console(&reader, "sets.show", json!({"id": "1"})).await.ok_json();
            assert_eq!(in_console.to_string().contains("wanda"), !is_hidden, "{rule}: {in_console}");
        }
        assert_contains(&app.as_user("wanda", &[], queries[2]).await.text, &["wanda"]);
    }
}

/// Each expression fails on the hidden `word` or `number` when a row's `fault` equals its index in the list.
async fn no_error_carries_a_stored_value(engine: Engine) {
    let expressions: &[&str] = engine.pick(
        &["json_extract('{}', word)", "json(word)"],
        &[
            "word::integer",
            "word::uuid",
            "make_date(number, 13, 1)",
            "make_time(number, 0, 0)",
            "chr(number * 100)",
            "number::smallint",
            "date_part(word, date '2020-01-01')",
            "current_setting(word)",
            "word::regclass",
            "word::regtype",
            "word::tsquery",
            "now() AT TIME ZONE word",
        ],
        &[
            "concat(word, '') + 1",
            "CAST(word AS date)",
            "number * 9223372036854775807",
            "str_to_date(word, '%Y')",
            "'a' REGEXP word",
        ],
        &["CAST(word AS integer)", "CAST(number AS tinyint)"],
    );
    let text = engine.pick("text", "text", "char(99)", "varchar(99)");
    let arms = expressions.iter().enumerate().map(|(at, sql)| format!("WHEN {at} THEN CAST(({sql}) AS {text})"));
    let choice = format!("CASE fault {} END", Vec::from_iter(arms).join(" "));
    // PostgreSQL and MySQL do not allow all of these expressions in a generated column.
    let failing = match engine {
        Engine::Postgres => format!("ALTER TABLE t ADD CHECK (({choice}) <> '')"),
        Engine::Mysql => {
            let choice =
                ["word", "number", "fault"].iter().fold(choice, |sql, it| sql.replace(it, &format!("NEW.{it}")));
            format!("CREATE TRIGGER fails BEFORE UPDATE ON t FOR EACH ROW SET NEW.word = {choice}")
        }
        Engine::Sqlite | Engine::SqlServer => format!("ALTER TABLE t ADD g AS ({choice})"),
    };
    let schema = "CREATE TABLE t (id {key}, word text, number integer, fault integer);
        INSERT INTO t (word, number) VALUES ('hunter2 for column hunter2 (', 7654321)";
    let project = Project::new(engine, schema, "*.t.word, *.t.number { visibility: hidden }").await;
    project.db.run(&failing).await;
    let app = project.serve().await;
    for (at, sql) in expressions.iter().enumerate() {
        let reply = app.mutate(&format!("t_returning(update: {{id: 1, fault: {at}}}) {{ id }}")).await;
        assert!(reply.json["errors"].is_array(), "{sql} did not fail");
        for text in [reply.text, app.log()] {
            assert!(!text.contains("hunter") && !text.contains("7654321"), "{sql}: {text}");
        }
    }
}
