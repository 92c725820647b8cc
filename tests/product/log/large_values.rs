//! Large (TOAST) values that an update leaves unchanged, in a table without REPLICA IDENTITY FULL.

use serde_json::Value;

use super::{LOG_ALL, op};
use crate::support::{App, Project};

const SCHEMA: &str = "CREATE TABLE docs (id integer PRIMARY KEY, n integer, gone boolean, body text);
    ALTER TABLE docs ALTER body SET STORAGE EXTERNAL;
    INSERT INTO docs SELECT id, 0, false, repeat('x', 100000) FROM generate_series(1, 5) id";

async fn start(rules: &str) -> App {
    let project =
        Project::logged(SCHEMA, &format!("{LOG_ALL} {rules}")).await.with("log.snapshot = 'never'").migrated();
    project.db.run("ALTER TABLE docs REPLICA IDENTITY DEFAULT").await;
    App::launch(project).await
}

/// Formats each event as `op subject letter`, where `letter` is the one that its body repeats.
fn bodies(mut events: Vec<Value>) -> Vec<String> {
    events.sort_by_key(|event| event["subject"].to_string());
    let body = |event: &Value| {
        let letter = event["data"].get("body").map_or("-", |body| {
            assert_eq!(body.as_str().unwrap().len(), 100_000);
            &body.as_str().unwrap()[..1]
        });
        format!("{} {} {letter}", op(event), event["subject"].as_str().unwrap())
    };
    events.iter().map(body).collect()
}

#[tokio::test]
async fn it_is_read_from_the_table() {
    let app = start("").await;
    app.db.run("UPDATE docs SET n = 1 WHERE id = 1").await;
    assert_eq!(bodies(app.receiver.await_accepted(1).await), ["update 1 x"]);
    app.db.run("BEGIN; SAVEPOINT s; UPDATE docs SET n = 1 WHERE id = 2; RELEASE s; COMMIT").await;
    app.db.run("SET synchronous_commit = off; UPDATE docs SET id = 6 WHERE id = 3").await;
    assert_eq!(bodies(app.receiver.await_accepted(3).await), ["update 2 x", "delete 3 -", "insert 6 x"]);
    assert_eq!(app.db.count("pg_class WHERE relreplident = 'f'").await, 0);
}

#[tokio::test]
async fn a_value_that_a_later_change_wrote_is_never_sent_early() {
    let mut app = start("").await;
    app.process.kill();
    for statement in [
        "UPDATE docs SET n = 1 WHERE id < 5",
        "UPDATE docs SET body = repeat('y', 100000) WHERE id = 1",
        "UPDATE docs SET n = 2 WHERE id = 2",
        "DELETE FROM docs WHERE id = 3; INSERT INTO docs VALUES (3, 1, false, repeat('y', 100000))",
        "DELETE FROM docs WHERE id = 4",
        "UPDATE docs SET n = 1 WHERE id = 5; UPDATE docs SET body = repeat('y', 100000) WHERE id = 5",
    ] {
        app.db.run(statement).await;
    }
    app.restart().await;
    let expected = [
        &["update 1 -", "update 1 y"][..],
        &["update 2 x", "update 2 x"],
        &["update 3 -", "delete 3 -", "insert 3 y"],
        &["update 4 -", "delete 4 -"],
        &["update 5 -", "update 5 y"],
    ];
    assert_eq!(bodies(app.logged_events().await), expected.concat());
}

#[tokio::test]
async fn many_rows_get_theirs_whatever_their_size() {
    let app = start("").await;
    app.db.run("INSERT INTO docs SELECT id, 0, false, repeat('x', 100000) FROM generate_series(6, 450) id").await;
    app.logged_events().await;
    app.db.run("UPDATE docs SET n = 1").await;
    let updates = bodies(app.logged_events().await);
    assert!(
        updates.len() == 450 && updates.iter().all(|it| it.starts_with("update") && it.ends_with('x')),
        "{updates:?}"
    );
}

#[tokio::test]
async fn a_row_that_enters_a_copy_has_it_in_any_payload_but_keys() {
    let app = start("docs { event-payload: changed }").await;
    app.db.run("UPDATE docs SET n = 1 WHERE id = 1; UPDATE docs SET id = 6 WHERE id = 2").await;
    assert_eq!(bodies(app.logged_events().await), ["update 1 -", "delete 2 -", "insert 6 x"]);

    let app = start("docs { event-payload: changed; soft-delete: gone }").await;
    app.db.run("UPDATE docs SET gone = true WHERE id = 1; UPDATE docs SET gone = false WHERE id = 1").await;
    assert_eq!(bodies(app.logged_events().await), ["delete 1 -", "update 1 x"]);
}

#[tokio::test]
async fn the_table_is_read_again_where_the_value_cannot_be_had() {
    let mut app = start("").await;
    app.process.kill();
    app.db.run("DELETE FROM docs WHERE id > 1; UPDATE docs SET n = 1; ALTER TABLE docs RENAME n TO m").await;
    app.restart().await;
    app.receiver.await_requests(1, |request| op(&request.events[0]) == "read").await;
    assert_eq!(bodies(app.logged_events().await)[..2], ["update 1 -", "read 1 x"]);
}

#[tokio::test]
async fn a_value_is_not_taken_from_the_unread_end_of_its_own_transaction() {
    let app = start("").await;
    let script = "DELETE FROM docs WHERE id > 1; UPDATE docs SET n = 1;
        INSERT INTO docs SELECT id, 0, false, repeat('x', 100000) FROM generate_series(11, 200) id;
        UPDATE docs SET body = repeat('y', 100000) WHERE id = 1; DELETE FROM docs WHERE id > 1";
    app.db.run(script).await;
    app.receiver.await_requests(1, |request| op(&request.events[0]) == "read").await;
    assert_eq!(bodies(app.logged_events().await)[..3], ["update 1 -", "update 1 y", "read 1 y"]);
}
