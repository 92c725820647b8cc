//! `afterword erase`, for what the API stores. `any_writer::erasure` covers the log.

mod matching;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use serde_json::{Value, json};

use super::captures::await_sink;
use super::delivery::second_sink;
use crate::support::{Answer, App, Database, Engine, Process, Project, Receiver, Reply, assert_contains};

on_every_database!(
    no_store_keeps_an_erased_value_and_nothing_brings_it_back,
    unsent_events_of_an_existing_row_need_force,
    a_cascade_follows_rows_that_are_gone_and_survives_an_interruption,
    a_cascade_finds_the_children_of_a_row_that_was_erased_without_them,
    under_a_row_scope_only_its_requester_undoes_a_set_with_erased_rows,
    a_delete_keeps_its_sinks_in_an_outbox_without_details,
);
on_sqlite_and_postgres!(another_deployment_loses_no_event_unnoticed, erasures_at_once_share_a_pause,);

pub const PEOPLE: &str = "
    CREATE TABLE customers (id integer PRIMARY KEY, name text, region text, version integer DEFAULT 1);
    CREATE TABLE orders (id integer PRIMARY KEY, customer_id integer, address text, version integer DEFAULT 1,
        FOREIGN KEY(customer_id) REFERENCES customers ON DELETE CASCADE);
    CREATE TABLE notes (id integer PRIMARY KEY, order_id integer, body text, version integer DEFAULT 1,
        FOREIGN KEY(order_id) REFERENCES orders ON DELETE CASCADE)";
const RECORDED: &str = "* { emit-events: insert, update, delete; event-previous: enabled; history: enabled;
    deferrable: enabled; undo-window: 1h; concurrency-token: version }";

/// Returns the names of the system tables that contain the text, also inside a compressed block.
pub async fn tables_containing(db: &Database, text: &str) -> Vec<String> {
    let listed = "SELECT table_name FROM information_schema.tables WHERE table_schema = '{schema}'";
    let sqlite = "SELECT name FROM sqlite_master WHERE type = 'table'";
    let mut tables = db.rows(if db.engine == Engine::Sqlite { sqlite } else { listed }).await;
    tables.retain(|name| name.starts_with("__") || name.starts_with("change_set"));
    tables.sort();
    let mut found = Vec::new();
    for table in tables {
        let mut content = db.rows(&format!("SELECT * FROM {table}")).await.concat();
        if table == "__afterword_journal" {
            let parts = db.rows(&format!("SELECT events FROM {table} ORDER BY capture, last_id, part")).await;
            let frames = Vec::from_iter(parts.iter().flat_map(|part| BASE64_STANDARD.decode(part).unwrap()));
            if !frames.is_empty() {
                content += &String::from_utf8(zstd::decode_all(&frames[..]).unwrap()).unwrap();
            }
        }
        found.extend(content.contains(text).then_some(table));
    }
    found
}

pub fn erase(project: &Project, arguments: &str) -> Value {
    project.json(&format!("erase --user dpo {arguments}"))
}

fn words(command: &str) -> Vec<&str> {
    command.split(' ').collect()
}

async fn keyed(app: &App, key: &str, fields: &str) -> Reply {
    let request = app.post(json!({ "query": format!("mutation {{ {fields} }}") }).to_string());
    Reply::fetch(request.header("idempotency-key", key).bearer_auth(App::sign(&json!({ "sub": "tester" })))).await
}

async fn last_set(app: &App) -> String {
    app.db.rows("SELECT max(id) FROM change_sets").await.remove(0)
}

async fn undo(app: &App, set: &str) -> Value {
    app.write_one(&format!("undo(changeSetId: {set}) {{ undoneRows conflicts {{ reason key }} }}")).await
}

async fn no_store_keeps_an_erased_value_and_nothing_brings_it_back(engine: Engine) {
    let [european, american] = [Receiver::start(), Receiver::start()];
    let filtered = |name, receiver: &Receiver, region| {
        format!(
            "sinks.{name} = {{ type = 'webhook', url = '{}', filter = 'data.region == \"{region}\"' }}",
            receiver.url
        )
    };
    let project =
        Project::new(engine, PEOPLE, RECORDED).await.with("dispatch.max-attempts = 1\nsinks.hook.on-dead = 'block'");
    let project = project.with("sinks.archive = { type = 'file', path = 'events.jsonl' }");
    let app = project.with(&filtered("eu", &european, "eu")).with(&filtered("us", &american, "us")).serve().await;

    let insert = r#"customers_returning(insert: {id: 7, name: "Secret One", region: "eu", version: 987650}) { name }"#;
    keyed(&app, "seven", insert).await.data();
    let other = r#"customers_returning(insert: {id: 8, name: "Public", region: "eu", version: 1}) { name }"#;
    keyed(&app, "eight", other).await.data();
    let version = async || app.db.rows("SELECT version FROM customers WHERE id = 7").await.remove(0);
    let rename = async |name| {
        app.write_one(&format!(r#"customers(update: {{id: 7, name: "{name}", version: {}}})"#, version().await)).await
    };
    rename("Secret Two").await;
    app.await_delivery().await;
    assert_eq!(undo(&app, &last_set(&app).await).await["undoneRows"], 1);
    app.await_delivery().await;

    // At `hook` a dead letter blocks the delete, and `eu` has yet to get both.
    app.succeed(&["sinks", "pause", "eu"]);
    app.succeed(&["sinks", "pause", "us"]);
    app.receiver.refuse(400, |request| request.body.contains("Three"));
    rename("Secret Three").await;
    app.await_dead(1).await;
    app.write_one(&format!("customers(delete: {{id: 7, version: {}}})", version().await)).await;
    let deletion = last_set(&app).await;
    await_sink(&app, "archive", |sink| sink["backlog"] == 0).await;
    app.receiver.take_accepted();
    european.take_accepted();

    let holders = tables_containing(&app.db, "Secret").await;
    assert_eq!(holders, ["__afterword_answers", "__history", "__outbox", "change_set_deltas"]);
    let planned = erase(&app, "--table customers --key 7 --dry-run");
    assert_eq!(planned["stores"], json!({ "outbox": 5, "history": 5, "change-sets": 5, "stored-answers": 1 }));
    assert_eq!((tables_containing(&app.db, "Secret").await, erase(&app, "--list")), (holders, json!([])));

    assert_eq!(erase(&app, "--table customers --key 7"), planned);
    for value in ["Secret", "98765"] {
        assert_eq!(tables_containing(&app.db, value).await, [""; 0], "{value}");
    }
    assert_eq!(tables_containing(&app.db, "Public").await.len(), 4);
    assert_contains(&planned["unreachable"].to_string(), &["`archive`", "`eu`", "`hook`", "backups"]);
    let record = &erase(&app, "--list")[0];
    assert_eq!((&record["key"], &record["by"], &record["stores"]), (&json!("7"), &json!("dpo"), &planned["stores"]));

    // Only the delete is sent, and only to the sinks whose filters it passed.
    assert_eq!(await_sink(&app, "eu", |_| true).await["health"], "paused");
    app.succeed(&["sinks", "resume", "eu"]);
    app.succeed(&["sinks", "resume", "us"]);
    app.await_delivery().await;
    for receiver in [&app.receiver, &european] {
        let events = receiver.take_accepted();
        assert_eq!((events.len(), crate::log::op(&events[0]), &events[0]["data"]), (1, "delete", &json!({ "id": 7 })));
    }
    assert!(american.requests().is_empty());
    assert_eq!(app.json("events list --state discarded --sink hook")[0]["erased"], true);

    let conflict = json!({ "undoneRows": 0, "conflicts": [{ "reason": "ERASED", "key": { "id": 7 } }] });
    assert_eq!((undo(&app, &deletion).await, app.db.count("customers").await), (conflict, 1));
    assert_contains(&app.succeed(&words("events replay --table customers --key 7")), &["replayed 1 event", "4 erased"]);
    assert_eq!(app.payloads().await, json!([{ "id": 7 }]));
    assert_contains(&keyed(&app, "seven", insert).await.error("EXPIRED"), &["erased"]);
    assert_eq!(keyed(&app, "eight", other).await.data()["customers_returning"]["name"], "Public");
    let history =
        app.query("{ customersHistory(filter: {op: {_eq: \"delete\"}}) { data { before after } } }").await.data();
    assert_eq!(history["customersHistory"]["data"], json!([{ "before": { "id": 7 }, "after": null }]));
    assert_contains(&app.succeed(&words("erase --table customers --key 7")), &["no values are stored for 1 row of"]);
}

async fn unsent_events_of_an_existing_row_need_force(engine: Engine) {
    let second = Receiver::start();
    let app = Project::new(engine, PEOPLE, RECORDED).await.with(&second_sink(&second)).serve().await;
    // The second event waits in memory behind the first, which is in flight.
    app.receiver.answer(|_| Answer::Hang);
    app.write_one(r#"customers(insert: {id: 7, name: "Secret One"})"#).await;
    app.write_one(r#"customers(update: {id: 7, name: "Secret Two", version: 1})"#).await;
    app.receiver.await_requests(1, |_| true).await;
    await_sink(&app, "second", |sink| sink["backlog"] == 0).await;

    let refusal = app.fail(&words("erase --table customers --key 7"));
    assert_contains(&refusal, &["nothing was erased", "2 events", "--force"]);
    assert_contains(
        &app.succeed(&words("erase --table customers --key 7 --dry-run")),
        &["needs `--force`", "your own tables"],
    );
    assert_eq!(tables_containing(&app.db, "Secret").await.len(), 3);

    // An interrupted erasure resumes the sink that it has paused.
    let start =
        || Process::spawn(&mut app.command(&words("erase --table customers --key 7 --force")), app.path("erase.log"));
    let mut erasing = start();
    await_sink(&app, "hook", |sink| sink["health"] == "paused").await;
    erasing.signal("INT");
    assert_eq!(erasing.exit_status().await, Some(1));
    assert!(app.json("sinks list")[0]["paused"].is_null() && erase(&app, "--list")[0]["finished_at"].is_null());

    // A sink that waits for none of the row's events keeps delivering.
    let mut erasing = start();
    await_sink(&app, "hook", |sink| sink["health"] == "paused").await;
    // Another erasure that ends meanwhile resumes the sink too.
    app.succeed(&words("sinks resume hook"));
    await_sink(&app, "hook", |sink| sink["health"] == "paused").await;
    app.write_one(r#"customers(insert: {id: 8, name: "Public"})"#).await;
    second.await_requests(1, |request| request.has_subject("8")).await;
    app.receiver.refuse(503, |request| request.has_subject("7"));
    assert_eq!(erasing.exit_status().await, Some(0), "{}", erasing.log());
    assert_contains(&erasing.output(), &["erased the values of 1 row", "discarded 2 events"]);
    app.receiver.accept_all();
    assert_eq!(app.changes().await, ["customers.insert 8"]);
    assert_eq!(tables_containing(&app.db, "Secret").await, [""; 0]);
    assert!(erase(&app, "--list").as_array().unwrap().iter().all(|record| record["finished_at"].is_string()));

    // The row is itself untouched, and its later changes are captured as ever.
    app.write_one(r#"customers(update: {id: 7, region: "eu", version: 2})"#).await;
    assert_eq!(app.payloads().await[0]["name"], "Secret Two");
}

async fn a_cascade_follows_rows_that_are_gone_and_survives_an_interruption(engine: Engine) {
    let app = App::start(engine, PEOPLE, RECORDED).await;
    for fields in [
        r#"a: customers(insert: {id: 7, name: "Secret"}) b: customers(insert: {id: 8, name: "Public"})"#,
        // The note is older than any record in which its order references the customer.
        r#"orders(insert: {id: 1, address: "Secret Street"})"#,
        r#"notes(insert: {id: 1, order_id: 1, body: "Secret gate code"})"#,
        "orders(update: {id: 1, customer_id: 7, version: 1})",
        r#"orders(insert: {id: 2, customer_id: 8, address: "Public Square"})"#,
        "orders(delete: {id: 1, version: 2})",
    ] {
        app.mutate(fields).await.data();
    }
    // Only the table itself says whose this order is.
    app.write_one(r#"orders(insert: {id: 3, address: "Secret Lane"})"#).await;
    app.db.run("UPDATE orders SET customer_id = 7 WHERE id = 3").await;
    app.await_delivery().await;

    let tables =
        |report: Value| Vec::from_iter(report["rows"].as_object().unwrap().values().map(|it| it.as_u64().unwrap()));
    assert_eq!(tables(erase(&app, "--table customers --key 7 --dry-run")), [1]);
    let records = async || app.db.rows("SELECT * FROM __outbox ORDER BY id").await;
    let of_others = |records: Vec<String>| Vec::from_iter(records.into_iter().filter(|it| it.contains("Public")));
    let before = of_others(records().await);
    assert_eq!(tables(erase(&app, "--table customers --key 7 --cascade")), [1, 1, 2]);
    assert_eq!((tables_containing(&app.db, "Secret").await, of_others(records().await)), (vec![], before));

    // This is what an erasure leaves if it is killed once every foreign key is gone, but not every value.
    app.db.run("UPDATE __afterword_erasures SET finished_us = NULL").await;
    let entry = r#"'{"id": 1, "body": "Secret"}' WHERE entity = '{schema}.notes' AND op = 'insert'"#;
    app.db.run(&format!("UPDATE __history SET after = {entry}")).await;
    assert_eq!(erase(&app, "--table customers --key 7 --cascade")["stores"], json!({ "history": 1 }));
    assert_eq!(tables_containing(&app.db, "Secret").await, [""; 0]);
}

async fn a_cascade_finds_the_children_of_a_row_that_was_erased_without_them(engine: Engine) {
    let mut app = App::start(engine, PEOPLE, RECORDED).await;
    for (id, text) in [(7, "Secret"), (8, "Public")] {
        for fields in [
            format!("customers(insert: {{id: {id}}})"),
            format!(r#"orders(insert: {{id: 1{id}, customer_id: {id}, address: "Street"}})"#),
            format!(r#"notes(insert: {{id: 2{id}, order_id: 1{id}, body: "{text}"}})"#),
            format!("orders(delete: {{id: 1{id}, version: 1}})"),
        ] {
            app.write_one(&fields).await;
        }
        app.await_delivery().await;
        erase(&app, &format!("--table orders --key 1{id}"));
    }
    assert_eq!(tables_containing(&app.db, "Street").await, [""; 0]);
    app.db.rename_column("customers", "id", "number").await;
    app.restart().await;

    let report = erase(&app, "--table customers --key 7 --cascade");
    assert_eq!(Vec::from_iter(report["rows"].as_object().unwrap().values()), [1, 1, 1]);
    assert_eq!(tables_containing(&app.db, "Secret").await, [""; 0]);
    assert_eq!(tables_containing(&app.db, "Public").await.len(), 3);
    assert_eq!(app.db.rows("SELECT row_key FROM __afterword_erasures WHERE parent_hashes IS NOT NULL").await, ["18"]);
}

async fn under_a_row_scope_only_its_requester_undoes_a_set_with_erased_rows(engine: Engine) {
    let scope = "customers { policy-actions: read, create, update, delete; policy-row-scope: region = {user_id} }";
    let app = App::start(engine, PEOPLE, &format!("{RECORDED} {scope}")).await;
    app.as_user("ann", &[], r#"mutation { customers(insert: {id: 7, name: "Secret", region: "ann"}) }"#).await.data();
    app.await_delivery().await;
    erase(&app, "--table customers --key 7");

    let undo = format!("mutation {{ undo(changeSetId: {}) {{ undoneRows conflictRows }} }}", last_set(&app).await);
    app.as_user("bob", &[], &undo).await.error("ACCESS_DENIED");
    assert_eq!(app.db.rows("SELECT state FROM change_sets").await, ["held"]);
    assert_eq!(app.as_user("ann", &[], &undo).await.data()["undo"], json!({ "undoneRows": 0, "conflictRows": 1 }));
}

const SENT: &str = "customers { emit-events: insert, update, delete }";

async fn insert_and_delete(app: &App, id: u32) {
    app.write_one(&format!(r#"customers(insert: {{id: {id}, name: "Secret", region: "eu"}})"#)).await;
    app.write_one(&format!("customers(delete: {{id: {id}}})")).await;
}

async fn a_delete_keeps_its_sinks_in_an_outbox_without_details(engine: Engine) {
    let project = Project::new(engine, PEOPLE, SENT).await;
    let project = project.with(r#"sinks.hook.filter = 'tenant == "acme" && data.region == "eu"'"#).migrated();
    project.db.run("ALTER TABLE __outbox DROP COLUMN afterword_details").await;
    let app = App::launch(project).await;
    app.succeed(&words("sinks pause hook"));
    for fields in [r#"customers(insert: {id: 7, name: "Secret", region: "eu"})"#, "customers(delete: {id: 7})"] {
        app.as_tenant("acme", &format!("mutation {{ {fields} }}")).await.data();
    }
    erase(&app, "--table customers --key 7");
    app.succeed(&words("sinks resume hook"));
    assert_eq!(app.payloads().await, json!([{ "id": 7 }]));
}

async fn another_deployment_loses_no_event_unnoticed(engine: Engine) {
    let own = "name = 'shop'\nsinks.hook.filter = 'has(data.region)'";
    let mut app = Project::new(engine, PEOPLE, SENT).await.with(own).serve().await;
    app.succeed(&words("sinks pause hook"));
    insert_and_delete(&app, 7).await;

    app.configure("name = 'other'\nsinks.hook.filter = {}");
    app.write("afterword.rules", &app.read("afterword.rules").replace("__outbox", "__outbox2"));
    app.succeed(&["migrate"]);
    assert_contains(&erase(&app, "--table customers --key 7")["unreachable"].to_string(), &["the unsent events in"]);
    assert_eq!(app.db.count("__outbox WHERE CAST(payload AS text) LIKE '%Secret%'").await, 2);

    // In a shared outbox, the other deployment's filter has no recorded result.
    app.set_rules(SENT);
    assert_contains(&app.fail(&words("erase --table customers --key 7")), &["outside this configuration", "--force"]);
    erase(&app, "--table customers --key 7 --force");
    assert_eq!(tables_containing(&app.db, "Secret").await, [""; 0]);
    app.configure(own);
    app.succeed(&words("sinks resume hook"));
    await_sink(&app, "hook", |sink| sink["dead"] == 1).await;
    assert_contains(&app.json("events show --dead").to_string(), &["the filter cannot decide"]);
    assert!(app.receiver.requests().is_empty());
}

async fn erasures_at_once_share_a_pause(engine: Engine) {
    let app = Project::new(engine, PEOPLE, SENT).await.with("sinks.hook.timeout = '20s'").serve().await;
    app.receiver.refuse(503, |_| true);
    for id in 0..4 {
        insert_and_delete(&app, id).await;
    }
    let start = |id: u32| {
        let command = format!("erase --table customers --key {id} --user u{}", id % 2);
        Process::spawn(&mut app.command(&words(&command)), app.path(&format!("erase{id}.log")))
    };
    for mut erasing in [0, 1, 2, 3].map(start) {
        assert_eq!(erasing.exit_status().await, Some(0), "{}", erasing.log());
    }
    app.receiver.accept_all();
    let mut payloads: Vec<Value> = serde_json::from_value(app.payloads().await).unwrap();
    payloads.sort_by_key(|it| it["id"].as_u64());
    assert_eq!(payloads, [0, 1, 2, 3].map(|id| json!({ "id": id })));
}
