//! PostgreSQL databases that are not in UTF-8, and that hold a character with no Unicode form.

use serde_json::{Value, json};

use crate::support::Engine::Postgres;
use crate::support::{Database, Project, eventually};

/// An encoding, a word in it, and the code of a character that Unicode lacks.
const CASES: [(&str, &str, &str); 3] =
    [("WIN1252", "größe€", r"\x81"), ("EUC_JP", "日本ｱ丂", r"\xa9\xa1"), ("SQL_ASCII", "größe", r"\xe9")];

async fn project_in(encoding: &str) -> Project {
    let mut project = Project::new(Postgres, "", "").await;
    let url = format!("{}_2", project.db.url);
    let name = format!("{}_2", project.db.name());
    project.db.run(&format!("CREATE DATABASE {name} ENCODING '{encoding}' LOCALE 'C' TEMPLATE template0")).await;
    project.configure(&format!("database.url = '{url}'"));
    project.db = Database::connect(Postgres, url).await;
    project
}

#[tokio::test]
async fn a_character_that_unicode_lacks_stops_neither_a_snapshot_nor_the_stream() {
    for (encoding, word, odd) in CASES {
        let project = project_in(encoding).await.with_own_slot();
        let insert = |id| format!(r#"INSERT INTO "t{word}" VALUES ({id}, E'{word}{odd}!', ARRAY[E'{odd}', NULL])"#);
        let table = format!(r#"CREATE TABLE "t{word}" (id integer PRIMARY KEY, "{word}" text, list text[])"#);
        project.db.run(&format!("{table}; {}", insert(1))).await;
        project.set_rules_without_outbox("* { capture: log; emit-events: insert, update, delete }");
        let app = project.serve().await;
        let row = |id| json!({"id": id, word: format!("{word}\u{fffd}!"), "list": ["\u{fffd}", null]});
        let data = |events: Vec<Value>| Vec::from_iter(events.into_iter().map(|mut event| event["data"].take()));
        assert_eq!(data(app.logged_events().await), [row(1)], "{encoding}");

        // A rejected event is stored in the same database, and sent again from there.
        app.receiver.refuse(400, |_| true);
        app.db.run(&insert(2)).await;
        eventually("a dead letter", async || (app.json("status")["sinks"][0]["dead"] == 1).then_some(())).await;
        app.receiver.accept_all();
        app.succeed(&["events", "replay", "--dead"]);
        assert_eq!(data(app.receiver.await_accepted(1).await), [row(2)], "{encoding}");
    }
}

#[tokio::test]
async fn a_character_that_unicode_lacks_stops_neither_the_outbox_nor_a_read() {
    for (encoding, word, odd) in CASES {
        let project = project_in(encoding).await;
        let table = "CREATE TABLE items (id {key}, name text, n integer)";
        project.db.run(&format!("{table}; INSERT INTO items (name) VALUES (E'{word}{odd}!')")).await;
        project.set_rules("items { emit-events: insert, update }");
        let app = project.serve().await;
        app.write_one("items(update: {id: 1, n: 1})").await;
        app.write_one(&format!(r#"items(insert: {{name: "{word}"}})"#)).await;
        let rows = json!([{"id": 1, "name": format!("{word}\u{fffd}!"), "n": 1}, {"id": 2, "name": word, "n": null}]);
        assert_eq!(app.payloads().await, rows, "{encoding}");
        assert_eq!(app.query("{ items { data { id name n } } }").await.data()["items"]["data"], rows, "{encoding}");
    }
}
