//! `relay-done`: each kind of column either marks rows, by polling and in the log alike, or is refused.

use serde_json::Value;

use crate::conformance::delivery::first_deliveries;
use crate::log::logged;
use crate::support::{Engine, Project, assert_contains};

on_every_database!(polling_heeds_and_sets_every_kind_of_marker, a_column_that_cannot_mark_rows_is_refused);
on_every_log!(a_snapshot_heeds_every_kind_of_marker);

/// The column's type, what follows its name in the rule, a pending value, and the value of a delivered row.
type Case = (&'static str, &'static str, &'static str, &'static str);

fn cases(engine: Engine) -> Vec<Case> {
    let time = engine.pick("text", "timestamp(0) DEFAULT NULL", "timestamp(0) DEFAULT NULL", "datetime2 DEFAULT NULL");
    let mut cases = vec![
        ("smallint DEFAULT 0", "", "0", "1"),
        ("bigint", "", "NULL", "1700000000"),
        ("boolean NOT NULL DEFAULT false", "", "false", "true"),
        (time, "", "NULL", "'2024-01-01'"),
        ("date", "", "NULL", "'2024-01-01'"),
        ("varchar(20) NOT NULL DEFAULT 'new'", "from new to sent", "'failed'", "'sent'"),
        ("char(12)", r#"from null to "it's sent", 'dropped'"#, "NULL", "'dropped'"),
        ("integer NOT NULL", "from 1 to 2, -3", "1", "-3"),
        ("boolean DEFAULT true", "from true to false", "true", "false"),
    ];
    match engine {
        Engine::Postgres => cases.push(("state DEFAULT 'new'", "from new to sent", "'new'", "'sent'")),
        Engine::Mysql => cases.extend([
            ("enum('new', 'sent') DEFAULT 'new'", "from new to sent", "'new'", "'sent'"),
            ("bit(1) NOT NULL DEFAULT b'0'", "", "0", "1"),
            ("int(3) unsigned zerofill DEFAULT 0", "", "0", "1"),
        ]),
        Engine::Sqlite => cases.extend([
            ("text DEFAULT ''", "", "''", "'2024-01-01'"),
            ("numeric DEFAULT 0", "", "0", "'2024-01-01'"),
            ("numeric DEFAULT false", "", "0.0", "'2024-01-01'"),
            ("boolean DEFAULT 'f'", "", "'f'", "'t'"),
            ("boolean", "from N to Y", "'N'", "'Y'"),
            ("string", "from new to sent", "'new'", "'sent'"),
            ("", "", "0", "'2024-01-01'"),
        ]),
        _ => {}
    }
    cases
}

fn table(at: usize, id: &str, definition: &str) -> String {
    format!("CREATE TABLE t{at} (id {id}, aggregate_id text, payload text, mark {definition});")
}

/// Returns a schema and rules with a table for each case. Its row 1 is pending, and its row 2 is delivered. In every
/// second table the application chooses the ids, so that polling must number the rows.
fn tables(engine: Engine, mode: &str) -> (String, String) {
    let mut schema = engine.pick("", "CREATE TYPE state AS ENUM ('new', 'sent');", "", "").to_owned();
    let mut rules = String::new();
    for (at, (definition, values, pending, done)) in cases(engine).into_iter().enumerate() {
        schema += &table(at, ["{key}", "bigint NOT NULL PRIMARY KEY"][at % 2], definition);
        let [id, first, second] = if at % 2 == 0 { [""; 3] } else { ["id, ", "1, ", "2, "] };
        schema +=
            &format!("INSERT INTO t{at} ({id}payload, mark) VALUES ({first}'1', {pending}), ({second}'2', {done});");
        rules += &format!("t{at} {{ relay: {mode}; relay-done: mark {values} }}\n");
    }
    (schema, rules)
}

#[track_caller]
fn assert_only_the_pending_rows(engine: Engine, events: &[Value]) {
    let describe =
        |event: &Value| format!("{} {}", event["source"].as_str().unwrap().rsplit('.').next().unwrap(), event["data"]);
    let mut sent = Vec::from_iter(events.iter().map(describe));
    let mut expected = Vec::from_iter((0..cases(engine).len()).map(|at| format!("t{at} 1")));
    sent.sort();
    expected.sort();
    assert_eq!(sent, expected);
}

async fn polling_heeds_and_sets_every_kind_of_marker(engine: Engine) {
    let (schema, rules) = tables(engine, "poll");
    let app = Project::new(engine, &schema, &rules).await.serve().await;
    for (at, (_, values, _, done)) in cases(engine).into_iter().enumerate() {
        let is_marked = match (values, done) {
            (_, "'2024-01-01'") => "mark > '2024-01-01'".to_owned(),
            (_, "1700000000" | "'t'") => "mark = 1".to_owned(),
            (_, "'dropped'") => "mark = 'it''s sent'".to_owned(),
            (_, "-3") => "mark = 2".to_owned(),
            _ => format!("mark = {done}"),
        };
        app.db.await_count(&format!("t{at} WHERE id = 1 AND {is_marked}"), 1).await;
    }
    assert_only_the_pending_rows(engine, &app.receiver.take_accepted());
    for table in ["t0", "t5", "t6"] {
        app.succeed(&["events", "replay", "--id", "1", "--table", table]);
        assert_contains(app.receiver.await_accepted(1).await[0]["source"].as_str().unwrap(), &[table]);
    }
}

async fn a_snapshot_heeds_every_kind_of_marker(engine: Engine) {
    let (schema, rules) = tables(engine, "log");
    let app = logged(engine, &schema, &rules).await.serve().await;
    let events = app.logged_events().await;
    assert_only_the_pending_rows(engine, &events);
    app.db.run("INSERT INTO t0 (payload) VALUES ('3')").await;
    assert_eq!(first_deliveries(app.logged_events().await)[0]["data"], 3);
}

async fn a_column_that_cannot_mark_rows_is_refused(engine: Engine) {
    let mut cases = vec![
        ("varchar(20) NOT NULL", "", "`mark from new to sent`"),
        ("varchar(20) DEFAULT 'new'", "", "`mark from new to sent`"),
        ("timestamp NOT NULL", "", "is NULL in them"),
        ("timestamp DEFAULT CURRENT_TIMESTAMP", "", "by its default"),
        ("boolean DEFAULT true", "", "by its default"),
        ("integer DEFAULT 1", "", "by its default"),
        ("varchar(20) DEFAULT 'sent'", "from new to sent", "by its default"),
        ("integer", "from new to 1", "`new` is not an integer"),
        ("integer NOT NULL", "from null to 1", "NOT NULL"),
        ("varchar(20)", "from sent to Sent", "must differ"),
        ("date", "from 1 to 2", "a status is"),
    ];
    if engine == Engine::Mysql {
        cases.extend([
            ("enum('new', 'sent')", "from new to done", "`new`, `sent`"),
            ("datetime NULL ON UPDATE current_timestamp", "", "the database sets it"),
            ("bit(1) DEFAULT b'1'", "", "by its default"),
        ]);
    }
    if engine == Engine::Sqlite {
        cases
            .extend([("numeric DEFAULT 1", "", "by its default"), ("text DEFAULT 'new'", "", "its default is a word")]);
    }
    let schema = String::from_iter(cases.iter().enumerate().map(|(at, case)| table(at, "{key}", case.0)));
    let project = Project::new(engine, &schema, "").await;
    let has_log = matches!(engine, Engine::Postgres | Engine::Mysql);
    for mode in ["poll"].into_iter().chain(has_log.then_some("log")) {
        let rule = |(at, (_, values, _))| format!("t{at} {{ relay: {mode}; relay-done: mark {values} }}\n");
        project.set_rules(&String::from_iter(cases.iter().copied().enumerate().map(rule)));
        let report = project.fail(&["migrate", "--print"]);
        for (at, (_, _, hint)) in cases.iter().enumerate() {
            let error = report.split("\n\n").find(|error| error.contains(&format!(".t{at}` cannot mark a row")));
            assert_contains(error.unwrap_or_else(|| panic!("t{at} by {mode}: {report}")), &[hint]);
        }
    }
}

#[tokio::test]
async fn the_log_does_not_take_a_creation_time_with_the_default_name_for_a_marker() {
    let schema = "CREATE TABLE outbox (id {key}, payload text, published_at timestamptz DEFAULT now());
        INSERT INTO outbox (payload) VALUES ('1')";
    let app = Project::logged(schema, "outbox { relay: log }").await.serve().await;
    assert_eq!(super::numbers(&app.logged_events().await), [1]);
}

#[tokio::test]
async fn a_malformed_status_rule_is_refused() {
    let project = Project::new(Engine::Sqlite, &table(0, "{key}", "text"), "").await;
    for value in ["mark = sent", "mark from new", "mark from new to", "mark from new to ,", "mark from a to b c"] {
        project.set_rules(&format!("t0 {{ relay: poll; relay-done: {value} }}"));
        assert_contains(&project.fail(&["check"]), &["wrong value for `relay-done`"]);
    }
}
