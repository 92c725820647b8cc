//! Checks every guard against every path by which the log capture could leak what it protects.

use serde_json::{Value, json};

use super::{LOG_ALL, logged, summary};
use crate::support::{App, Engine, Process, eventually};

on!(no_path_of_the_log_shows_what_a_guard_protects, postgres Postgres, mysql Mysql);
on!(a_row_that_changes_tenant_leaves_one_copy_and_enters_the_other, postgres Postgres, mysql Mysql);
on!(a_change_of_tenant_is_an_update_where_inserts_are_not_emitted, postgres Postgres, mysql Mysql);

const SECRET: &str = "s3cret";
const FORMATS: [&str; 3] = ["cloudevents", "plain", "debezium"];

/// Each row is another tenant's and soft-deleted, and has a secret that is named for its path.
const SCHEMA: &str =
    "CREATE TABLE people (id integer PRIMARY KEY, pay text, org text DEFAULT 'other', gone integer DEFAULT 1);
    INSERT INTO people (id, pay) VALUES (1, 's3cret snapshot'), (3, ''), (4, 's3cret old row'), (5, 's3cret delete'),
        (6, 's3cret key change'), (7, 's3cret tenant change')";

/// Each path's name, its statement, and whether only Debezium's `before` contains its secret.
const PATHS: [(&str, &str, bool); 6] = [
    ("insert", "INSERT INTO people (id, pay) VALUES (2, 's3cret insert')", false),
    ("update", "UPDATE people SET pay = 's3cret update' WHERE id = 3", false),
    ("old row", "UPDATE people SET pay = '' WHERE id = 4", true),
    ("delete", "DELETE FROM people WHERE id = 5", false),
    ("key change", "UPDATE people SET id = 60 WHERE id = 6", false),
    ("tenant change", "UPDATE people SET pay = '', org = 'mine', gone = 0 WHERE id = 7", true),
];

/// Each guard, and whether it also keeps the secret out of the retry store.
const GUARDS: [(&str, bool); 6] = [
    ("", false),
    ("*.people.pay { visibility: hidden }", true),
    ("*.people.pay { encrypt: aes-256-gcm; key-ref: main }", true),
    (":root { subscription-tables: *.*; subscription-redact: pay }", false),
    (":root { subscription-tables: *.*; subscription-tenant: mine } people { tenant-filter: org }", true),
    ("people { soft-delete: gone }", true),
];

/// Returns the configuration of a webhook sink that posts to `url/name`.
pub fn sink(url: &str, name: &str, settings: &str) -> String {
    format!("sinks.{name} = {{ type = 'webhook', url = '{url}/{name}', {settings} }}\n")
}

/// Returns the events that were sent to the sink `name`, in order of arrival.
pub fn sent_to(app: &App, name: &str) -> Vec<Value> {
    let requests = app.receiver.requests().into_iter().filter(|it| it.path.ends_with(&format!("/{name}")));
    requests.flat_map(|request| request.events).collect()
}

async fn no_path_of_the_log_shows_what_a_guard_protects(engine: Engine) {
    for (guard, guards_retry_store) in GUARDS {
        let mut project = logged(engine, SCHEMA, &format!("{LOG_ALL} {guard}")).await;
        let url = project.receiver.url.clone();
        project.configure(&FORMATS.map(|format| sink(&url, format, &format!("format = '{format}'"))).concat());
        project.configure(
            "encryption.keys.main = 'AQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQE='\nsinks.hook.max-attempts = 1",
        );
        // Reject every event, so that each is stored as a dead letter.
        project.receiver.refuse(400, |request| request.path == "/events");
        let app = project.serve().await;
        app.logged_events().await;
        let in_snapshot = FORMATS.map(|format| sent_to(&app, format).len());

        let mut tail = Process::spawn(&mut app.command(&["tail"]), app.path("tail.log"));
        tail.await_log("Waiting for new events").await;
        app.db.run(&PATHS.map(|(_, statement, _)| statement).join("; ")).await;
        app.db.run("INSERT INTO people VALUES (777, '', 'mine', 0)").await;
        app.logged_events().await;
        let tailed =
            eventually("tail", async || Some(tail.output()).filter(|it| it.contains(r#""subject":"777""#))).await;

        let assert_shown = |place: &str, text: &str, path: &str, is_on_path: bool| {
            let is_shown = text.contains(&format!("{SECRET} {path}"));
            assert_eq!(is_shown, is_on_path && guard.is_empty(), "{guard}: {path} in {place}: {text}");
        };
        for (format, count) in FORMATS.into_iter().zip(in_snapshot) {
            let events = sent_to(&app, format);
            assert_shown(format, &json!(events[..count]).to_string(), "snapshot", true);
            for (path, _, is_old) in PATHS {
                assert_shown(format, &json!(events[count..]).to_string(), path, !is_old || format == "debezium");
            }
        }
        for (path, _, is_old) in PATHS {
            assert_shown("tail", &tailed, path, !is_old);
        }
        let shown = app.succeed(&["events", "show", "--dead"]) + &app.json("events show --dead").to_string();
        assert!(shown.contains("777") && shown.contains(SECRET) == guard.is_empty(), "{guard}: {shown}");
        let retry_store = "SELECT table_name FROM information_schema.tables WHERE table_schema = '{schema}' AND table_name LIKE '%spool%'";
        let retry_store = app.db.rows(retry_store).await.remove(0);
        let stored = app.db.rows(&format!("SELECT event FROM {retry_store}")).await.concat();
        assert_eq!(stored.contains(SECRET), !guards_retry_store, "{guard}: {stored}");
        assert!(!app.log().contains(SECRET), "{guard}");
    }
}

const DOCS: &str = "CREATE TABLE docs (id integer PRIMARY KEY, org text, note text, n integer)";

async fn a_row_that_changes_tenant_leaves_one_copy_and_enters_the_other(engine: Engine) {
    let schema = format!("{DOCS}; INSERT INTO docs VALUES (1, 'a', 'of a', 5)");
    let mut project = logged(engine, &schema, &format!("{LOG_ALL} docs {{ tenant-filter: org }}")).await;
    let url = project.receiver.url.clone();
    project.configure(&[("a", "tenant = 'a'"), ("b", "tenant = 'b'")].map(|(name, it)| sink(&url, name, it)).concat());
    project.configure(&sink(&url, "debezium", "tenant = 'b', format = 'debezium'"));
    let app = project.with("log.snapshot = 'never'").serve().await;
    let script = "UPDATE docs SET org = 'b', note = 'of b'; UPDATE docs SET org = NULL, note = 'of none';
        UPDATE docs SET org = 'a', note = 'of a'";
    app.db.run(script).await;
    app.logged_events().await;

    let row = |org: &str| format!("1 {{id:1,n:5,note:of {},org:{org}}}", org.replace("null", "none"));
    let expected =
        |events: &[(&str, &str)]| Vec::from_iter(events.iter().map(|(op, org)| format!("{op} {}", row(org))));
    let summaries = |name| Vec::from_iter(sent_to(&app, name).iter().map(summary));
    assert_eq!(summaries("a"), expected(&[("delete", "a"), ("insert", "a")]));
    assert_eq!(summaries("b"), expected(&[("insert", "b"), ("delete", "b")]));
    let all =
        [("delete", "a"), ("insert", "b"), ("delete", "b"), ("insert", "null"), ("delete", "null"), ("insert", "a")];
    assert_eq!(summaries("events"), expected(&all));
    let ids = Vec::from_iter(sent_to(&app, "events").iter().map(|event| event["id"].to_string()));
    assert!(ids.is_sorted_by(|a, b| a < b), "{ids:?}");
    let of_b = json!({"id": 1, "org": "b", "note": "of b", "n": 5});
    let changes = sent_to(&app, "debezium").into_iter().map(|it| json!([it["op"], it["before"], it["after"]]));
    assert_eq!(Vec::from_iter(changes), [json!(["c", null, of_b]), json!(["d", of_b, null])]);
}

async fn a_change_of_tenant_is_an_update_where_inserts_are_not_emitted(engine: Engine) {
    let schema = format!("{DOCS}; INSERT INTO docs VALUES (1, 'a', 'of a', 5)");
    let rules = "docs { capture: log; emit-events: update; event-payload: changed; tenant-filter: org }";
    let settings = "log.snapshot = 'never'\nsinks.hook = { tenant = 'b', format = 'debezium' }";
    let app = logged(engine, &schema, rules).await.with(settings).serve().await;
    app.db.run("UPDATE docs SET org = 'b', note = 'of b'").await;
    let changes = app.logged_events().await.into_iter().map(|it| json!([it["op"], it["before"], it["after"]]));
    assert_eq!(Vec::from_iter(changes), [json!(["u", null, {"id": 1, "org": "b", "note": "of b", "n": 5}])]);
}

#[test_with::no_env(AFTERWORD_TEST_POSTGRES_BEFORE_15)]
#[tokio::test]
async fn a_publications_row_filter_and_column_list_bind_the_snapshot() {
    let schema = format!("{DOCS}; INSERT INTO docs VALUES (1, 'a', '{SECRET}', 1), (11, 'a', '{SECRET}', 2)");
    let project = logged(Engine::Postgres, &schema, LOG_ALL).await;
    project.db.run("CREATE PUBLICATION afterword FOR TABLE docs (id, n) WHERE (id > 10 AND '$1' <> '')").await;
    let mut app = project.serve().await;
    app.await_log_read().await;
    app.db.run("UPDATE docs SET n = 3").await;
    assert_eq!(super::summaries(app.logged_events().await), ["read 11 {id:11,n:2}", "update 11 {id:11,n:3}"]);
    app.process.kill();
    app.set_rules_without_outbox(&format!("{LOG_ALL} docs {{ tenant-filter: org }}"));
    crate::support::assert_contains(&app.fail(&["check"]), &["leaves out `org` of `public.docs`"]);
}

#[tokio::test]
async fn another_spelling_of_a_tenant_is_no_change_of_tenant() {
    let schema = "CREATE TABLE docs (id integer PRIMARY KEY, org numeric); INSERT INTO docs VALUES (1, 7)";
    let project = logged(Engine::Postgres, schema, &format!("{LOG_ALL} docs {{ tenant-filter: org }}")).await;
    let app = project.with("log.snapshot = 'never'\nsinks.hook.tenant = '7'").serve().await;
    app.db.run("UPDATE docs SET org = 7.0; UPDATE docs SET org = 70").await;
    assert_eq!(Vec::from_iter(app.logged_events().await.iter().map(super::op)), ["update", "delete"]);
}
