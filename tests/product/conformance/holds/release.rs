//! Releasing change sets when the database refuses to.

use crate::support::triggers::trigger;
use crate::support::{App, EMIT_ALL, Engine, Project, assert_contains, eventually};

on_every_database!(a_failed_release_shows_as_a_stall_and_is_made_up_for);

async fn a_failed_release_shows_as_a_stall_and_is_made_up_for(engine: Engine) {
    let schema = "CREATE TABLE notes (id {key}, version integer); CREATE TABLE traps (id integer PRIMARY KEY);
        INSERT INTO traps VALUES (1)";
    let rules = "notes { deferrable: enabled; undo-window: 1s; hold-events: enabled; concurrency-token: version;
        history: enabled }";
    let project = Project::new(engine, schema, &[EMIT_ALL, rules].concat()).await;
    let project = project.with("dispatch.stall-after = '1s'").migrated();
    // A release changes the set's state last, so this fails it after it has changed the events.
    project.db.run(&trigger(engine, "AFTER UPDATE ON change_sets", "INSERT INTO traps VALUES (1)")).await;
    let app = App::launch(project).await;
    app.write_one("notes(insert: {version: 1})").await;

    app.await_unready("__outbox is stalled").await;
    let stall = eventually("a stall", async || app.json("status")["stalls"].as_array()?.first().cloned()).await;
    assert!(stall["action"] == "release change sets" && stall["permanent"] == true, "{stall}");
    assert_contains(&app.log(), &["cannot release change sets"]);
    assert_eq!(app.db.rows("SELECT state FROM __outbox").await, ["pending_hold"]);
    assert!(app.receiver.requests().is_empty());

    app.db.run("DELETE FROM traps").await;
    assert_eq!(app.changes().await, ["notes.insert 1"]);
    assert_eq!(app.db.rows("SELECT state FROM change_sets").await, ["released"]);
    eventually("a 200", async || (app.get("/readyz").await.status == 200).then_some(())).await;
}
