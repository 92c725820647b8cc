//! Inserts that a trigger or a rule passes on to a child table.

use serde_json::json;

use crate::support::Engine::Postgres;
use crate::support::{App, assert_contains};

/// `{key}` is an identity. A row goes to the table that its `kind` names, and that of `fresh` does not exist at first.
const TICKETS: &str = "
    CREATE TABLE tickets (id {key}, kind text, note text DEFAULT 'new');
    CREATE TABLE open (PRIMARY KEY (id)) INHERITS (tickets);
    CREATE TABLE private (secret text) INHERITS (tickets);
    CREATE FUNCTION route() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        IF NEW.kind = 'kept' THEN RETURN NEW; END IF;
        IF NEW.kind = 'dropped' THEN RETURN NULL; END IF;
        IF NEW.kind = 'late' THEN PERFORM pg_advisory_xact_lock(1); RETURN NULL; END IF;
        IF NEW.kind = 'fresh' THEN CREATE TABLE IF NOT EXISTS fresh () INHERITS (tickets); END IF;
        NEW.note = upper(NEW.note);
        BEGIN
            EXECUTE format('INSERT INTO %I SELECT $1.* ON CONFLICT DO NOTHING', NEW.kind) USING NEW;
        EXCEPTION WHEN deadlock_detected THEN NULL;
        END;
        RETURN NULL;
    END $$;
    CREATE TRIGGER route BEFORE INSERT ON tickets FOR EACH ROW EXECUTE FUNCTION route();

    CREATE TABLE visits (id uuid PRIMARY KEY DEFAULT gen_random_uuid(), n integer);
    CREATE TABLE late_visits () INHERITS (visits);
    CREATE RULE late AS ON INSERT TO visits WHERE NEW.n > 1 DO INSTEAD INSERT INTO late_visits VALUES (NEW.*)";

#[tokio::test]
async fn a_routed_insert_has_its_event_and_one_that_stored_nothing_fails() {
    let rules = "tickets, visits { emit-events: insert } public.private.note { update: none }";
    let app = App::start(Postgres, TICKETS, rules).await;
    let kinds = ["open", "kept", "fresh", "open"].map(|kind| format!(r#"{{insert: {{kind: "{kind}"}}}}"#)).concat();
    assert_eq!(app.write_one(&format!("tickets_batch(actions: [{kinds}])")).await, 4);
    assert_eq!(
        app.payloads().await,
        json!([
            {"id": 1, "kind": "open", "note": "NEW"},
            {"id": 2, "kind": "kept", "note": "new"},
            {"id": 3, "kind": "fresh", "note": "NEW"},
            {"id": 4, "kind": "open", "note": "NEW"},
        ])
    );
    assert_eq!(app.write_one(r#"tickets(upsert: {id: 50, kind: "open"})"#).await, 50);
    assert_eq!(app.changes().await, ["tickets.insert 50"]);
    let id = app.write_one("visits(insert: {n: 2})").await;
    assert_eq!(app.payloads().await, json!([{"id": id, "n": 2}]));
    assert_eq!(app.db.rows("SELECT to_json(id)::text FROM late_visits").await, [id.to_string()]);

    let twice = r#"tickets_batch(actions: [{insert: {id: 9, kind: "open"}}, {insert: {id: 9, kind: "open"}}])"#;
    for (fields, code, words) in [
        (r#"tickets(insert: {kind: "dropped"})"#, "CONSTRAINT", "kept a row from being inserted"),
        (r#"tickets(insert: {id: 1, kind: "open"})"#, "CONSTRAINT", "has that key"),
        (twice, "CONSTRAINT", "has that key"),
        (r#"tickets(insert: {kind: "private"})"#, "ACCESS_DENIED", "guards of its own"),
    ] {
        assert_contains(&app.mutate(fields).await.error(code), &[words]);
    }

    // Another transaction's row with the same key appears while the trigger runs.
    let other = app.db.second_connection().await;
    other.run("BEGIN; SELECT pg_advisory_xact_lock(1); INSERT INTO open VALUES (70, 'theirs')").await;
    let commit = async {
        app.db.await_count("pg_stat_activity WHERE datname = current_database() AND wait_event = 'advisory'", 1).await;
        other.run("COMMIT").await;
    };
    tokio::join!(app.mutate(r#"tickets(insert: {id: 70, kind: "late"})"#), commit).0.error("CONSTRAINT");
    assert_eq!((app.db.count("tickets").await, app.db.count("__outbox").await), (6, 6));
}
