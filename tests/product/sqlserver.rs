//! Behaviour specific to SQL Server.

mod connecting;

use serde_json::json;

use crate::conformance::undo::{DEFERRABLE, undo, write};
use crate::conformance::values::assert_round_trips;
use crate::support::Engine::Sqlite;
use crate::support::{App, COUNTERS, Cluster, EMIT_ALL, Engine, Project, assert_contains, tsql};

macro_rules! on_sql_server {
    ($($test:ident),* $(,)?) => {
        $(on!($test,; true);)*
    };
}

on_sql_server!(
    its_own_types_keep_their_values,
    values_that_do_not_fit_are_refused,
    a_rounded_datetime_is_a_key_and_a_token,
    keys_ignore_case_and_tenants_do_not,
    batches_of_every_kind_of_key_answer_in_their_order,
    a_row_version_moves_on_with_an_undo,
    a_trigger_s_own_results_are_not_taken_for_rows,
    an_insert_that_a_trigger_replaces_is_refused,
    an_undo_that_a_trigger_skips_is_a_conflict,
    an_open_transaction_holds_up_no_read_and_no_other_event,
    the_log_is_refused_with_the_reason,
    it_keeps_the_state_of_another_database_s_log,
);

#[tokio::test]
async fn a_wrong_url_is_refused_without_its_password() {
    let mut project = Project::new(Sqlite, "", "").await;
    for (rest, words) in [
        ("127.0.0.1:1", "names no database"),
        (r"127.0.0.1\SQLEXPRESS/shop", "an instance's name"),
        ("127.0.0.1;databaseName=shop", "bad host"),
        ("127.0.0.1:1/shop?encrypt=maybe", "`encrypt` is none of"),
        ("127.0.0.1:1/shop?sslmode=require", "no option `sslmode`"),
        ("127.0.0.1:1/shop?ca=missing.pem", "cannot read missing.pem"),
        ("127.0.0.1:1/shop?ca=a.pem&TrustServerCertificate=True", "drop one of them"),
    ] {
        project.configure(&format!("database.url = 'sqlserver://app:hunter2@{rest}'"));
        let stderr = project.fail(&["check"]);
        assert!(stderr.contains(words) && !stderr.contains("hunter2"), "{stderr}");
    }
}

async fn its_own_types_keep_their_values(engine: Engine) {
    let (nines, fraction) = ("9".repeat(38), format!("-0.{}", "9".repeat(38)));
    let long = format!("\"{}\"", r#"~q~z\"\\\n\u0001é"#.repeat(1000));
    let cases = [
        ("tinyint", "255", ""),
        ("decimal(38, 0)", &nines, ""),
        ("decimal(38, 38)", &fraction, ""),
        ("money", "-922337203685477.5807", ""),
        ("smallmoney", "1.5", "1.5000"),
        ("real", "0.1", ""),
        ("datetime", r#""2024-02-29T23:59:58.998""#, r#""2024-02-29T23:59:58.997""#),
        ("smalldatetime", r#""2024-02-29T10:00:31""#, r#""2024-02-29T10:01:00""#),
        ("datetime2", r#""0001-01-01T00:00:00.000001""#, ""),
        ("date", r#""9999-12-31""#, ""),
        ("uniqueidentifier", r#""00112233-4455-6677-8899-AABBCCDDEEFF""#, r#""00112233-4455-6677-8899-aabbccddeeff""#),
        ("varchar(5)", r#""café""#, ""),
        ("nchar(3)", r#""a""#, r#""a  ""#),
        ("nvarchar(max)", &long, ""),
        ("ntext", r#""名前""#, ""),
        ("xml", r#""<a>b</a>""#, ""),
    ];
    assert_round_trips(engine, "", &cases).await;
}

async fn values_that_do_not_fit_are_refused(engine: Engine) {
    let schema = "CREATE TABLE odd (id {key}, a varchar(3), b tinyint, c uniqueidentifier, d float, e datetime, f decimal(38, 0))";
    let app = App::start(engine, schema, EMIT_ALL).await;
    let digits = format!(r#"f: "{}""#, "9".repeat(39));
    let unfit = [
        r#"a: "four""#,
        "b: 256",
        r#"c: "00112233-4455-6677-8899-aabbccddeeff0""#,
        r#"d: "NaN""#,
        r#"e: "1700-01-01""#,
    ];
    // On Babelfish, a `varchar` accepts every character.
    let foreign = (!tsql::is_babelfish().await).then_some(r#"a: "名""#);
    for value in unfit.into_iter().chain([&*digits]).chain(foreign) {
        app.mutate(&format!("odd(insert: {{{value}}})")).await.error("BAD_INPUT");
        app.mutate(&format!("odd_batch(actions: [{{insert: {{{value}}}}}, {{insert: {{{value}}}}}])"))
            .await
            .error("BAD_INPUT");
    }
    assert_eq!((app.db.count("odd").await, app.db.count("__outbox").await), (0, 0));
}

async fn a_rounded_datetime_is_a_key_and_a_token(engine: Engine) {
    let schema = "CREATE TABLE ticks (moment datetime PRIMARY KEY, n int, seen datetime, coarse smalldatetime)";
    let app = App::start(engine, schema, "ticks { concurrency-token: seen }").await;
    let mut row =
        app.write_one(r#"ticks_returning(insert: {moment: "2024-01-01T00:00:00.004"}) { moment seen }"#).await;
    assert_eq!(row["moment"], "2024-01-01T00:00:00.003");
    for n in 0..5 {
        let update = format!(
            "ticks_returning(update: {{moment: {}, n: {n}, seen: {}}}) {{ moment seen }}",
            row["moment"], row["seen"]
        );
        row = app.write_one(&update).await;
        app.mutate(&update).await.error("CONFLICT");
    }
    app.set_rules("ticks { concurrency-token: coarse }");
    assert_contains(&app.fail(&["check"]), &["keeps only minutes"]);
}

async fn keys_ignore_case_and_tenants_do_not(engine: Engine) {
    let schema = "CREATE TABLE tags (name varchar(9) COLLATE Latin1_General_CI_AS PRIMARY KEY, org varchar(9) COLLATE Latin1_General_CI_AS, n int)";
    let app = App::start(engine, schema, &format!("{EMIT_ALL} tags {{ tenant-filter: org }}")).await;
    app.db.run("INSERT INTO tags VALUES ('?', 'other', 1)").await;
    assert_eq!(app.as_tenant("other", r#"mutation { tags(delete: {name: "名"}) }"#).await.data()["tags"], 0);
    let batch = r#"mutation { tags_batch(actions: [{upsert: {name: "Red", n: 1}}, {upsert: {name: "RED", n: 2}}, {update: {name: "red", n: 3}}]) }"#;
    app.as_tenant("acme", batch).await.data();
    assert_eq!(app.changes().await, ["tags.insert Red", "tags.update Red", "tags.update Red"]);
    for (tenant, total) in [("acme", 1), ("ACME", 0)] {
        assert_eq!(app.as_tenant(tenant, "{ tags { total } }").await.data()["tags"]["total"], total, "{tenant:?}");
    }
}

async fn batches_of_every_kind_of_key_answer_in_their_order(engine: Engine) {
    let keys = [("counted", "int IDENTITY"), ("given", "int"), ("random", "uuid DEFAULT newid()")];
    let schema =
        keys.map(|(table, key)| format!("CREATE TABLE {table} (id {key} PRIMARY KEY, n int, raw varbinary(9));"));
    let app = App::start(engine, &schema.concat(), EMIT_ALL).await;
    // With bytes, each value is a parameter.
    for (table, count, more) in [("given", 1100, r#"id: $, raw: "AA==""#), ("counted", 9, ""), ("random", 120, "")] {
        let actions = String::from_iter(
            (0..count).map(|n| format!("{{insert: {{n: {n} {}}}}}", more.replace('$', &(-n).to_string()))),
        );
        app.write_one(&format!("{table}_batch(actions: [{actions}])")).await;
        let numbers = Vec::from_iter(app.events().await.iter().map(|event| event["data"]["n"].clone()));
        assert_eq!(numbers, Vec::from_iter(0..count), "{table}");
    }
}

async fn a_row_version_moves_on_with_an_undo(engine: Engine) {
    let allow = if tsql::is_babelfish().await {
        "EXEC sp_babelfish_configure 'escape_hatch_rowversion', 'ignore';"
    } else {
        ""
    };
    let schema =
        format!("{allow} CREATE TABLE notes (id int IDENTITY PRIMARY KEY, n int, version int, stamp rowversion)");
    let app = App::start(engine, &schema, &format!("notes {{ {DEFERRABLE}; undo-stack: enabled }}")).await;
    let mut sets = Vec::new();
    for fields in ["notes(insert: {n: 1})", "notes(update: {id: 1, n: 2, version: 1})", "notes(delete: {id: 1})"] {
        sets.push(write(&app, fields).await);
    }
    assert_eq!([undo(&app, &sets[2]).await, undo(&app, &sets[1]).await], [[1, 0]; 2]);
    assert_eq!(app.db.rows("SELECT id, n FROM notes").await, ["1|1"]);
    app.mutate(r#"notes(insert: {stamp: "AA=="})"#).await.error("BAD_INPUT");
}

async fn a_trigger_s_own_results_are_not_taken_for_rows(engine: Engine) {
    let trigger = "; CREATE TRIGGER chatty ON counters AFTER INSERT, UPDATE, DELETE AS SELECT 1, 99, 99";
    let app = App::start(engine, &[COUNTERS, trigger].concat(), EMIT_ALL).await;
    app.write_one("counters_batch(actions: [{insert: {n: 1}}, {update: {id: 1, n: 2}}, {delete: {id: 1}}])").await;
    assert_eq!(app.payloads().await, json!([{"id": 1, "n": 1}, {"id": 1, "n": 2}, {"id": 1, "n": 2}]));
}

async fn an_insert_that_a_trigger_replaces_is_refused(engine: Engine) {
    let trigger = "; CREATE TRIGGER swallow ON counters INSTEAD OF INSERT AS DELETE FROM counters";
    let app = App::start(engine, &[COUNTERS, trigger].concat(), EMIT_ALL).await;
    assert_contains(&app.mutate("counters(insert: {n: 1})").await.error("BAD_INPUT"), &["INSTEAD OF"]);
    assert_eq!(app.db.count("__outbox").await, 0);
}

async fn an_undo_that_a_trigger_skips_is_a_conflict(engine: Engine) {
    let schema = "CREATE TABLE notes (id {key}, n int, version int); INSERT INTO notes (n, version) VALUES (1, 1)";
    let app = App::start(engine, schema, &format!("{EMIT_ALL} notes {{ {DEFERRABLE} }}")).await;
    let set = write(&app, "notes(update: {id: 1, n: 2, version: 1})").await;
    app.db.run("CREATE TRIGGER frozen ON notes INSTEAD OF UPDATE AS DELETE FROM notes WHERE id = 0").await;
    assert_eq!(undo(&app, &set).await, [0, 1]);
    assert_eq!(app.changes().await, ["notes.update 1"]);
}

async fn an_open_transaction_holds_up_no_read_and_no_other_event(engine: Engine) {
    let schema = format!(
        "{COUNTERS}; CREATE TABLE outbox (id uuid DEFAULT newid() PRIMARY KEY, aggregate_id text, type text, payload text)"
    );
    let app = App::start(engine, &schema, "counters { emit-events: insert } outbox { relay: poll }").await;
    let other = app.db.second_connection().await;
    let relayed = |key: &str| format!("INSERT INTO outbox (aggregate_id, payload) VALUES ('{key}', '1')");
    other.run(&format!("BEGIN; INSERT INTO counters (n) VALUES (1); {}", relayed("late"))).await;
    other.add_events(1, "1", 0).await;
    app.write_one("counters(insert: {})").await;
    app.db.run(&relayed("early")).await;
    assert_eq!(app.query("{ counters { total } }").await.data()["counters"]["total"], 1);
    app.db.await_count("__outbox WHERE dispatched_at IS NOT NULL", 1).await;
    app.db.await_count("outbox WHERE published_at IS NOT NULL", 1).await;
    other.run("COMMIT").await;
    let mut subjects = Vec::from_iter(app.receiver.await_accepted(4).await.iter().map(|it| it["subject"].to_string()));
    subjects.sort();
    assert_eq!(subjects.concat(), r#""1""2""early""late""#);
}

async fn the_log_is_refused_with_the_reason(engine: Engine) {
    let project =
        Project::new(engine, "CREATE TABLE outbox (id {key}, aggregate_id text, type text, payload text)", "").await;
    for rule in ["capture: log; emit-events: insert", "relay: log"] {
        project.set_rules(&format!("outbox {{ {rule} }}"));
        assert_contains(&project.fail(&["migrate"]), &["SQL Server gives its log to no client", "relay: poll"]);
    }
}

async fn it_keeps_the_state_of_another_database_s_log(engine: Engine) {
    let home = Project::without_files(engine, "").await;
    let rules = "items { capture: log; emit-events: insert, delete }";
    // On its own server the slot can have the default name. With any other, Babelfish truncates the index names.
    let cluster = Cluster::create().await;
    let project = Project::on(&cluster, "CREATE TABLE items (id integer PRIMARY KEY)", "").await;
    project.set_rules_without_outbox(rules);
    let mut app = project.with(&format!("log.state-url = '{}'", home.db.url)).serve().await;
    app.receiver.refuse(503, |_| true);
    app.db.run("INSERT INTO items VALUES (1), (2); TRUNCATE items; INSERT INTO items VALUES (3)").await;
    home.db.await_count("__afterword_deliveries", 4).await;
    app.restart().await;
    app.receiver.accept_all();
    let events = app.receiver.await_accepted(4).await;
    assert_eq!([&events[2]["type"], &events[3]["subject"]], ["afterword.public.items.truncate", "3"]);
    home.db.await_count("__afterword_deliveries", 0).await;
}
