//! `afterword sinks backfill`, from the outbox and from the log.

/// Defines a test for the outbox on every database, and for every log. Its second argument says which.
macro_rules! on_outbox_and_log {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            use crate::support::Engine;

            async fn outbox(engine: Engine) {
                super::$test(engine, false).await;
            }

            async fn log(engine: Engine) {
                super::$test(engine, true).await;
            }

            on_every_database!(outbox);
            on_every_log!(log);
        }
    )*};
}

mod changes;
mod guards;
mod holds;

use std::collections::HashMap;
use std::ops::RangeInclusive;

use serde_json::Value;

use crate::log::consumer::Consumer;
use crate::log::{logged, op};
use crate::support::{Answer, App, Engine, Instance, Process, Project, Receiver, assert_contains, eventually};

on_outbox_and_log!(
    a_backfill_under_writes_and_a_kill_leaves_one_sink_with_the_table,
    a_condition_selects_rows_and_a_bad_one_does_no_harm,
);

const ITEMS: &str = "CREATE TABLE items (id integer PRIMARY KEY, n integer)";
const EMIT: &str = "emit-events: insert, update, delete";

/// The project's own receiver is that of `hook`, and the one returned is that of the sink `copy`.
async fn project(engine: Engine, is_logged: bool, schema: &str, rules: &str) -> (Project, Receiver) {
    let project = if is_logged {
        logged(engine, schema, &format!("* {{ capture: log }} {rules}")).await.with("log.snapshot = 'never'")
    } else {
        Project::new(engine, schema, rules).await
    };
    let copy = Receiver::start();
    let sink = format!("sinks.copy = {{ type = 'webhook', url = '{}', batch = 500, timeout = '2m' }}", copy.url);
    (project.with(&sink), copy)
}

/// Inserts rows that have no event in the outbox. `values` returns those of one row.
async fn fill(project: &Project, table: &str, numbers: RangeInclusive<usize>, values: impl Fn(usize) -> String) {
    for chunk in Vec::from_iter(numbers).chunks(1000) {
        let rows = Vec::from_iter(chunk.iter().map(|&number| format!("({})", values(number))));
        project.db.run(&format!("INSERT INTO {table} VALUES {}", rows.join(","))).await;
    }
}

fn start_backfill(project: &Project, arguments: &[&str]) -> Process {
    Process::spawn(&mut project.command(&[&["sinks", "backfill"], arguments].concat()), project.path("backfill.log"))
}

/// Unlike `Project::run`, this does not block the receivers.
async fn backfill(project: &Project, arguments: &[&str]) -> Result<String, String> {
    finish(start_backfill(project, arguments)).await
}

async fn finish(mut command: Process) -> Result<String, String> {
    if command.exit_status().await == Some(0) { Ok(command.output()) } else { Err(command.log()) }
}

/// Waits until `status` shows a backfill that waits for something with these words.
async fn await_waiting(project: &Project, words: &str) -> Value {
    eventually(words, async || {
        let backfill = project.json("status")["backfills"][0].clone();
        backfill["waits_for"].as_str().is_some_and(|it| it.contains(words)).then_some(backfill)
    })
    .await
}

async fn sorted_rows(project: &Project, query: &str) -> Vec<String> {
    let mut rows = project.db.rows(query).await;
    rows.sort();
    rows
}

fn is_of_backfill(event: &Value) -> bool {
    matches!(op(event), "read" | "resync-begin" | "resync-end")
}

async fn write(app: &App, is_logged: bool, round: usize, rows: usize) {
    let (updated, deleted, inserted) =
        (1 + round * 7919 % (rows / 2) * 2, 2 + round * 6007 % (rows / 2) * 2, rows + round);
    if is_logged {
        let update = format!("UPDATE items SET n = {round} WHERE id IN (1, {updated}, {rows} - 1)");
        app.db.run(&format!("{update}; DELETE FROM items WHERE id = {deleted}")).await;
        app.db.run(&format!("INSERT INTO items VALUES (-{inserted}, {round})")).await;
    } else {
        let update = |id| format!("u{id}: items(update: {{id: {id}, n: {round}}})");
        let updates = Vec::from_iter(std::collections::BTreeSet::from([1, updated, rows - 1]).into_iter().map(update));
        let others = format!("d: items(delete: {{id: {deleted}}}) i: items(insert: {{id: -{inserted}, n: {round}}})");
        app.mutate(&format!("{} {others}", updates.join(" "))).await.data();
    }
}

async fn a_backfill_under_writes_and_a_kill_leaves_one_sink_with_the_table(engine: Engine, is_logged: bool) {
    let rows = if is_logged { 26_000 } else { 6000 };
    let (project, copy) = project(engine, is_logged, ITEMS, &format!("items {{ {EMIT} }}")).await;
    fill(&project, "items", 1..=rows, |id| format!("{id}, 0")).await;
    let project = project.migrated();
    assert_contains(&project.fail(&["sinks", "backfill", "copy"]), &["no running instance", "is stored"]);

    // While the sink hangs, the backfill stops well before the end, and the other sink goes on.
    copy.answer(|request| if request.body.contains(".read") { Answer::Hang } else { Answer::Status(200) });
    let mut app = App::launch(project).await;
    let mut command = start_backfill(&app, &["copy", "items"]);
    let read = eventually("the backfill to wait", async || {
        await_waiting(&app, "the sink").await["rows"].as_u64().filter(|read| *read > 0)
    })
    .await;
    assert!(read < rows as u64, "{read} rows wait for the sink");
    assert_contains(&app.succeed(&["status"]), &["backfill of", "items to copy", "waits for the sink"]);
    write(&app, is_logged, 1, rows).await;
    app.receiver.await_requests(1, |request| request.body.contains(".insert")).await;

    app.restart().await;
    let _second = Instance::start(&app, "second").await;
    copy.accept_all();
    for round in 2..rows / 2 {
        write(&app, is_logged, round, rows).await;
        if !command.is_running() {
            break;
        }
        // The sink has to keep up with the writes, or the backfill would wait for it.
        let inserted = format!("-{}", rows + round);
        app.receiver.await_requests(1, |request| request.has_subject(&inserted)).await;
    }
    assert_contains(&finish(command).await.unwrap(), &["items to copy", "rows read"]);
    let mut consumer = Consumer::default();
    consumer.tables.entry("items".into()).or_default().insert("0".into(), serde_json::Map::new());
    let mut events = consumer.apply(copy.take_accepted());
    let markers = events.iter().map(op).filter(|op| op.starts_with("resync"));
    assert_eq!(Vec::from_iter(markers), ["resync-begin", "resync-end"]);
    let reads = events.iter().filter(|event| op(event) == "read").count();
    assert!(reads <= rows + if is_logged { 16_000 } else { 1 }, "the backfill started over, with {reads} reads");
    let expected = sorted_rows(&app, "SELECT id, n FROM items").await;
    eventually("the last writes", async || {
        events.extend(consumer.apply(copy.take_accepted()));
        (consumer.rows("items", &["id", "n"]) == expected).then_some(())
    })
    .await;
    let mut latest = HashMap::new();
    for event in events.iter().filter(|event| event["subject"].is_string()) {
        let state = if op(event) == "delete" { u64::MAX } else { event["data"]["n"].as_u64().unwrap() };
        assert!(latest.insert(&event["subject"], state) <= Some(state), "{event} is older than an earlier event");
    }
    assert_eq!(app.receiver.count(|request| request.events.iter().any(is_of_backfill)), 0);
    assert_eq!(app.json("status")["backfills"], serde_json::json!([]));
}

async fn a_condition_selects_rows_and_a_bad_one_does_no_harm(engine: Engine, is_logged: bool) {
    let schema = format!("{ITEMS}; CREATE TABLE silent (id integer PRIMARY KEY)");
    let (project, copy) = project(engine, is_logged, &schema, &format!("items {{ {EMIT} }}")).await;
    fill(&project, "items", 1..=9, |id| format!("{id}, {}", id % 3)).await;
    let project = project.with("dispatch.max-attempts = 1");
    let app = project.serve().await;
    let subjects = || {
        let mut events = copy.take_accepted();
        events.sort_by_key(|event| event["subject"].to_string());
        Vec::from_iter(events.iter().map(|event| format!("{} {}", op(event), event["data"]["id"])))
    };
    let output = backfill(&app, &["COPY", "--where", "n = 1 OR t.id = 9;"]).await.unwrap();
    assert_contains(&output, &["4 rows read"]);
    assert_eq!(subjects(), ["read 1", "read 4", "read 7", "read 9"]);

    for (arguments, words) in [
        (&["cpy"][..], "`copy`"),
        (&["copy", "item"], "items`"),
        (&["copy", "silent"], "emit-events"),
        (&["copy", "--where", ""], "empty"),
        (&["copy", "--where", "nope = 1"], "nope"),
        (&["copy", "--where", "n = = 1"], "is no condition"),
        (&["copy", "--where", "1 = 1; DELETE FROM items"], "one condition"),
        (&["copy", "--where", "1 = 1) OR (1 = 1"], "parenthesis"),
        (&["copy", "--cancel"], "no such backfill"),
    ] {
        assert_contains(&app.fail(&[&["sinks", "backfill"], arguments].concat()), &[words]);
    }
    if engine == Engine::Postgres {
        app.db
            .run("CREATE FUNCTION wipe(integer) RETURNS boolean LANGUAGE sql AS 'DELETE FROM items RETURNING true'")
            .await;
        assert_contains(&backfill(&app, &["copy", "--where", "wipe(id)"]).await.unwrap_err(), &["read-only"]);
        assert_eq!((app.db.count("items").await, app.get("/readyz").await.status), (9, 200));
        assert_contains(&app.succeed(&["status"]), &["failed: "]);
        app.db.run("CREATE SEQUENCE numbers; SELECT lo_create(4242)").await;
        let error = backfill(&app, &["copy", "--where", "nextval('numbers') > 0"]).await.unwrap_err();
        assert_contains(&error, &["read-only"]);
        // Some versions allow this in a read-only transaction.
        _ = backfill(&app, &["copy", "--where", "CASE WHEN id = 1 THEN lo_unlink(4242) END = 0"]).await;
        assert_eq!(app.db.count("pg_largeobject_metadata").await, 1);
    }

    // `resync-end` would delete a row that the sink has refused.
    copy.refuse(413, |request| request.has_subject("5"));
    let error = backfill(&app, &["copy"]).await.unwrap_err();
    let dead = app.json("events list --dead");
    assert_contains(&error, &["1 dead letter", dead[0]["id"].to_string().trim_matches('"')]);
    assert_eq!(subjects().len(), 9);
    assert_contains(&app.fail(&["sinks", "backfill", "copy", "--where", "n = 1"]), &["--cancel"]);
    copy.accept_all();
    app.succeed(&["events", "replay", "--dead"]);
    assert_eq!(Vec::from_iter(copy.await_accepted(2).await.iter().map(op)), ["read", "resync-end"]);

    eventually("the end", async || app.json("status")["backfills"][0].is_null().then_some(())).await;
    app.succeed(&["sinks", "pause", "copy"]);
    let command = start_backfill(&app, &["copy"]);
    assert_eq!(await_waiting(&app, "the sink").await["rows"], 0);
    assert_contains(&app.succeed(&["sinks", "backfill", "copy", "--cancel"]), &["cancelled"]);
    assert_contains(&finish(command).await.unwrap_err(), &["was cancelled"]);
    assert_eq!(app.receiver.requests().len(), 0);
}
