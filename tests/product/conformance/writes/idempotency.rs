//! Mutations with an `Idempotency-Key`.

mod decisions;

use futures_util::future::join_all;
use reqwest::RequestBuilder;
use serde_json::{Value, json};

use crate::conformance::undo::DEFERRABLE;
use crate::support::{App, COUNTERS, EMIT_ALL, Engine, Instance, Project, Reply, assert_contains, client, eventually};

on_every_database!(
    a_repeat_gets_the_first_answer,
    repeats_at_the_same_moment_all_get_the_first_answer,
    a_stored_answer_is_encrypted_and_can_be_erased,
    a_key_sent_to_three_instances_commits_once_despite_kills,
);

/// MySQL 8 ignores a `REFERENCES` in a column's definition.
const SCHEMA: &str = "CREATE TABLE owners (id {key}, name text);
    CREATE TABLE notes (id {key}, owner integer, body text, version integer, FOREIGN KEY(owner) REFERENCES owners)";
const ANSWERS: &str = "__afterword_answers";

fn user(name: &str, roles: &[&str]) -> Value {
    json!({ "sub": name, "roles": roles })
}

fn keyed(url: &str, claims: &Value, key: &str, body: String) -> RequestBuilder {
    let request = client().post(format!("{url}/graphql")).header("content-type", "application/json");
    request.header("idempotency-key", key).bearer_auth(App::sign(claims)).body(body)
}

fn mutation(fields: &str) -> String {
    json!({ "query": format!("mutation {{ {fields} }}") }).to_string()
}

async fn send_as(app: &App, claims: &Value, key: &str, fields: &str) -> Reply {
    Reply::fetch(keyed(&app.url, claims, key, mutation(fields))).await
}

async fn send(app: &App, key: &str, fields: &str) -> Reply {
    send_as(app, &user("ann", &[]), key, fields).await
}

/// Sends the mutation twice, and returns the answer, which must be the same both times.
async fn twice_as(app: &App, claims: &Value, key: &str, fields: &str) -> Reply {
    let first = send_as(app, claims, key, fields).await;
    assert_eq!(send_as(app, claims, key, fields).await.text, first.text);
    first
}

async fn twice(app: &App, key: &str, fields: &str) -> Reply {
    twice_as(app, &user("ann", &[]), key, fields).await
}

async fn a_repeat_gets_the_first_answer(engine: Engine) {
    let project = Project::new(engine, SCHEMA, &format!("{EMIT_ALL} notes {{ {DEFERRABLE} }}")).await.migrated();
    project.db.run(&format!("DROP TABLE {ANSWERS}")).await;
    let mut app = App::launch(project).await;
    assert_contains(&app.succeed(&["migrate", "--print"]), &[ANSWERS]);
    assert_contains(&send(&app, "a", "owners(insert: {})").await.error("UNAVAILABLE"), &["afterword migrate"]);
    assert_eq!(app.write_one("owners(insert: {})").await, 1);
    app.succeed(&["status"]);
    app.succeed(&["migrate"]);

    // Without a key, PostgreSQL would write this in a single statement.
    assert_eq!(twice(&app, "a", "owners(insert: {})").await.data(), json!({"owners": 2}));
    assert_eq!(send(&app, "\"a\"", "owners(insert: {})").await.data(), json!({"owners": 2}));
    assert_contains(&send(&app, "a", "owners(delete: {id: 1})").await.error("CONFLICT"), &["different request"]);
    let others = [user("bob", &[]), json!({"sub": "ann", "tenant_id": "t"}), json!({"app": 1}), json!({"app": 2})];
    for (claims, id) in others.iter().zip(3..) {
        assert_eq!(twice_as(&app, claims, "a", "owners(insert: {})").await.data(), json!({ "owners": id }));
    }
    let renewed = json!({"app": 2, "exp": 9_999_999_999_u64});
    assert_eq!(send_as(&app, &renewed, "a", "owners(insert: {})").await.data(), json!({"owners": 6}));

    let several = r#"changeSetId a: notes(insert: {}) __typename b: notes_returning(insert: {body: "é\n🚀"}) { body }"#;
    let expected = json!({"changeSetId": "1", "a": 1, "__typename": "Mutation", "b": {"body": "é\n🚀"}});
    assert_eq!(twice(&app, "several", several).await.data(), expected);
    assert_eq!((app.db.count("notes").await, app.db.count("change_sets").await), (2, 1));

    let with_variables = async |variables: &str| {
        let body =
            format!(r#"{{"query": "mutation($v: Insert_notes) {{ notes(insert: $v) }}", "variables": {variables}}}"#);
        Reply::fetch(keyed(&app.url, &user("ann", &[]), "variables", body)).await
    };
    assert_eq!(with_variables(r#"{"v": {"owner": 1, "body": "b"}}"#).await.data()["notes"], 3);
    assert_eq!(with_variables(r#"{"v":{"body":"b","owner":1}}"#).await.data()["notes"], 3);
    with_variables(r#"{"v": {"owner": 2, "body": "b"}}"#).await.error("CONFLICT");

    // A failure leaves the key free.
    let orphan = "owners(update: {id: 1, name: \"n\"}) notes(insert: {id: 9, owner: 9})";
    send(&app, "failed", orphan).await.error("CONSTRAINT");
    send(&app, "failed", "nothing").await.error("BAD_INPUT");
    app.db.run("INSERT INTO owners (id) VALUES (9)").await;
    assert_eq!(twice(&app, "failed", orphan).await.data(), json!({"owners": 1, "notes": 9}));

    let copies = String::from_iter((0..50).map(|n| format!("b{n}: body ")));
    let large = format!("notes_returning(insert: {{body: \"{}\"}}) {{ {copies} }}", "x".repeat(100_000));
    assert_contains(&send(&app, "large", &large).await.error("TOO_LARGE"), &["stored answer"]);
    for key in ["", "\"\"", &"k".repeat(256)] {
        assert_eq!(send(&app, key, "owners(insert: {})").await.status, 400);
    }
    let query = json!({"query": "{ notes { total } __schema { types { name } } }"}).to_string();
    let read = Reply::fetch(keyed(&app.url, &user("ann", &[]), "a", query)).await;
    assert!(!read.text.contains("answers"));
    assert_eq!(read.data()["notes"]["total"], 4);
    assert_eq!((app.db.count(ANSWERS).await, app.events().await.len()), (8, 11));

    // The answer outlasts the field that gave it.
    app.set_rules(&format!("{EMIT_ALL} notes {{ visibility: hidden }}"));
    assert!(app.reload().await);
    assert_eq!(send(&app, "several", several).await.data(), expected);

    let day_ms = 24 * 3600 * 1000;
    let soon = jiff::Timestamp::now().as_millisecond() + day_ms;
    assert_eq!(app.db.count(&format!("{ANSWERS} WHERE expires_ms BETWEEN {} AND {soon}", soon - day_ms / 24)).await, 8);
    let more_than_a_batch = Vec::from_iter((0..900).map(|part| format!("('#', {part}, 1)"))).join(", ");
    for key in ["v", "w", "x", "y", "z"] {
        let rows = more_than_a_batch.replace('#', key);
        app.db.run(&format!("INSERT INTO {ANSWERS} (key_hash, part, expires_ms) VALUES {rows}")).await;
    }
    app.db
        .run(&format!("UPDATE {ANSWERS} SET expires_ms = expires_ms - {day_ms} WHERE answer LIKE '%\"owners\":2'"))
        .await;
    app.restart().await;
    app.db.await_count(ANSWERS, 7).await;
    assert_eq!(send(&app, "a", "owners(delete: {id: 2})").await.data(), json!({"owners": 1}));
}

async fn repeats_at_the_same_moment_all_get_the_first_answer(engine: Engine) {
    let app = Project::new(engine, SCHEMA, EMIT_ALL).await.serve().await;
    for round in 1..=10 {
        let key = round.to_string();
        let replies = join_all((0..12).map(|_| send(&app, &key, "owners(insert: {})"))).await;
        for reply in replies {
            assert_eq!(reply.data(), json!({ "owners": round }));
        }
    }
}

async fn a_stored_answer_is_encrypted_and_can_be_erased(engine: Engine) {
    let rules = "*.owners.name { encrypt: aes-256-gcm; key-ref: main; unmask-role: auditor }";
    let project = Project::new(engine, SCHEMA, rules).await;
    let app = project.with("encryption.keys.main = 'AQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQE='").serve().await;
    app.mutate(r#"a: owners(insert: {}) owners(insert: {name: "a secret"}) notes(insert: {owner: 2})"#).await.data();
    let auditor = user("ann", &["auditor"]);
    let fields = "notes_returning(insert: {owner: 2}) { owners { name notes { data { body } } } }";
    assert_contains(&twice_as(&app, &auditor, "k", fields).await.text, &["a secret"]);
    let stored = app.db.rows(&format!("SELECT answer FROM {ANSWERS}")).await.concat();
    assert!(stored.starts_with("aw1:") && !stored.contains("a secret"), "{stored}");
    assert_contains(&send(&app, "k", fields).await.error("ACCESS_DENIED"), &["has committed"]);

    let shown = app.db.expand_schema(r#"{"{schema}.notes":["1","2"],"{schema}.owners":["2"]}"#);
    assert_eq!(app.db.rows(&format!("SELECT shown_rows FROM {ANSWERS}")).await, [shown]);
    app.db.run(&format!("UPDATE {ANSWERS} SET answer = NULL")).await;
    assert_contains(&send_as(&app, &auditor, "k", fields).await.error("EXPIRED"), &["has committed", "erased"]);
    assert_eq!(app.db.count("notes").await, 2);
}

/// Sends the insert of `n` until one of the instances, starting with the first, answers it.
async fn insert_until_answered(urls: &[String], n: usize) -> String {
    let mut urls = urls.iter().cycle();
    eventually("an answer", async || {
        let body = mutation(&format!("counters(insert: {{n: {n}}})"));
        let sent = keyed(urls.next()?, &user("ann", &[]), &format!("key {n}"), body).send().await;
        let text = sent.ok()?.text().await.ok()?;
        assert!(text.starts_with("{\"data\"") || text.contains("UNAVAILABLE"), "{text}");
        text.starts_with("{\"data\"").then_some(text)
    })
    .await
}

async fn a_key_sent_to_three_instances_commits_once_despite_kills(engine: Engine) {
    const KEYS_PER_KILL: usize = 12;
    let project = Project::new(engine, COUNTERS, EMIT_ALL).await.migrated();
    let mut instances = join_all(["a", "b", "c"].map(|name| Instance::start(&project, name))).await;
    let mut answers = Vec::new();
    for round in 0..3 {
        let urls = Vec::from_iter(instances.iter().cycle().take(5).map(|it| it.url.clone()));
        let keys = round * KEYS_PER_KILL..(round + 1) * KEYS_PER_KILL;
        let senders = keys.map(|n| join_all(urls.windows(3).map(move |urls| insert_until_answered(urls, n))));
        let kill = async {
            let has_begun = async || (project.db.count("counters").await > round * KEYS_PER_KILL).then_some(());
            eventually("the round's first commit", has_begun).await;
            instances[round].process.kill();
        };
        answers.extend(tokio::join!(join_all(senders), kill).0);
        if round < 2 {
            instances[round] = Instance::start(&project, &format!("after {round}")).await;
        }
    }
    let ids = project.db.rows("SELECT id FROM counters ORDER BY n").await;
    assert_eq!(answers, Vec::from_iter(ids.iter().map(|id| vec![format!(r#"{{"data":{{"counters":{id}}}}}"#); 3])));
    assert_eq!(project.db.count("__outbox").await, 3 * KEYS_PER_KILL);
}

#[tokio::test]
async fn a_repeat_settles_a_commit_in_doubt() {
    let schema = format!(
        "{COUNTERS};
         CREATE FUNCTION wait() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_advisory_xact_lock(1); RETURN NULL; END';
         CREATE CONSTRAINT TRIGGER wait AFTER INSERT ON counters INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION wait()"
    );
    let mut app = App::start(Engine::Postgres, &schema, EMIT_ALL).await;
    let other = Instance::start(&app, "other").await;
    let waiting = "pg_stat_activity WHERE datname = current_database() AND wait_event = ";
    let insert = |url: &str| tokio::spawn(keyed(url, &user("ann", &[]), "k", mutation("counters(insert: {})")).send());
    app.db.run("SELECT pg_advisory_lock(1)").await;

    // The connection is lost during a commit that does not go through.
    let lost = insert(&app.url);
    app.db.await_count(&format!("{waiting} 'advisory'"), 1).await;
    app.db.run(&format!("SELECT pg_terminate_backend(pid, 60000) FROM {waiting} 'advisory'")).await;
    assert_contains(&lost.await.unwrap().unwrap().text().await.unwrap(), &["unknown", "same `Idempotency-Key`"]);

    // The instance dies during a commit that does.
    let first = insert(&app.url);
    app.db.await_count(&format!("{waiting} 'advisory'"), 1).await;
    app.process.kill();
    assert!(first.await.unwrap().is_err());
    let repeat = insert(&other.url);
    app.db.await_count(&format!("{waiting} 'transactionid' AND query LIKE '%{ANSWERS}%'"), 1).await;
    app.db.run("SELECT pg_advisory_unlock(1)").await;
    assert_eq!(repeat.await.unwrap().unwrap().text().await.unwrap(), r#"{"data":{"counters":2}}"#);
    assert_eq!(app.db.rows("SELECT id FROM counters").await, ["2"]);
}
