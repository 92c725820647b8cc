//! The contents of log events.

use serde_json::json;

use super::{ITEMS, LOG_ALL, after, items, summaries};
use crate::support::{Engine, Process, Project, assert_contains, eventually};

#[tokio::test]
async fn a_change_has_the_envelope_of_any_event_and_its_position() {
    let app = items("name = 'shop'").await;
    let txid = app.db.rows("BEGIN; INSERT INTO items VALUES (1, 5); SELECT txid_current(); COMMIT").await.remove(0);
    app.db.run("BEGIN; INSERT INTO items VALUES (2, 5); ROLLBACK").await;
    let [event] = &app.logged_events().await[..] else { panic!("{}", app.log()) };
    let expected = json!({"specversion": "1.0", "id": event["id"], "source": "shop/public.items", "subject": "1",
        "type": "afterword.public.items.insert", "time": event["time"], "datacontenttype": "application/json",
        "lsn": event["lsn"], "txid": txid, "sequence": event["sequence"], "data": {"id": 1, "n": 5}});
    assert_eq!(*event, expected);
    let (time, lsn) = (event["time"].as_str().unwrap(), event["lsn"].as_str().unwrap());
    let is_recent = format!("SELECT now() - '{time}' BETWEEN '0s' AND '5min' AND '{lsn}' < pg_current_wal_lsn()");
    assert_eq!(app.db.rows(&is_recent).await, ["t"]);
    assert_eq!(app.receiver.requests()[0].header("webhook-id"), format!("shop:{}", event["id"].as_str().unwrap()));
    assert_eq!(after(&app, "UPDATE items SET id = 3", 2).await, ["delete 1 {id:1,n:5}", "insert 3 {id:3,n:5}"]);
}

#[tokio::test]
async fn the_log_gives_the_events_that_the_api_does() {
    let key = "AQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQE=";
    for mode in ["full", "changed", "keys"] {
        let schema = "CREATE TABLE a (k text, id integer, org text, n numeric, note text, pin text, gone_at timestamptz, PRIMARY KEY (id, k));
            CREATE TABLE b (LIKE a INCLUDING ALL); ALTER TABLE b REPLICA IDENTITY FULL";
        let rules = format!(
            "a, b {{ emit-events: insert, update, delete; event-payload: {mode}; tenant-filter: org; soft-delete: gone_at
               event-type: update = Changed; event-fields: k, number = id, n, note }} b {{ capture: log }} *.*.pin {{ visibility: hidden }}"
        );
        let project = Project::new(Engine::Postgres, schema, &rules).await.with_own_slot();
        let app = project.with(&format!("encryption.keys.main = '{key}'")).serve().await;
        let mut seen = Vec::new();
        for table in ["a", "b"] {
            for write in [
                r#"insert: {id: 1, k: "x:y", n: 1.50}"#,
                r#"update: {id: 1, k: "x:y", note: "n"}"#,
                r#"delete: {id: 1, k: "x:y"}"#,
            ] {
                app.as_tenant("acme", &format!("mutation {{ {table}({write}) }}")).await.data();
            }
            let events = app.receiver.await_accepted(3).await.into_iter();
            let kind = |event: &serde_json::Value| event["type"].as_str().unwrap().replace(&format!(".{table}."), ".");
            seen.push(Vec::from_iter(events.map(|it| json!([kind(&it), it["subject"], it["tenant"], it["data"]]))));
        }
        assert_eq!(seen[0], seen[1], "{mode}");
        assert_eq!(app.db.count("__outbox").await, 3);
    }
}

#[tokio::test]
async fn a_large_value_that_an_update_leaves_alone_is_never_null() {
    let schema = "CREATE TABLE docs (id integer PRIMARY KEY, n integer, body text); ALTER TABLE docs ALTER body SET STORAGE EXTERNAL;
        INSERT INTO docs VALUES (1, 1, repeat('x', 100000))";
    let app = Project::logged(schema, LOG_ALL).await.with("log.snapshot = 'never'").serve().await;
    app.db.run("UPDATE docs SET n = 3").await;
    assert_eq!(app.receiver.await_accepted(1).await[0]["data"], json!({"id": 1, "n": 3, "body": "x".repeat(100_000)}));
}

#[tokio::test]
async fn hidden_redacted_and_encrypted_columns_stay_so() {
    let schema = "CREATE TABLE people (id integer PRIMARY KEY, pin text, mail text, card text); ALTER TABLE people REPLICA IDENTITY FULL;
        INSERT INTO people VALUES (1, 'secret', 'secret', 'secret')";
    let rules =
        format!("{LOG_ALL} *.*.pin {{ visibility: hidden }} *.*.card {{ encrypt: aes-256-gcm; key-ref: main }}");
    let settings = "encryption.keys.main = 'AQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQE='
        sinks.hook = { redact = ['mail'], format = 'debezium' }";
    let app = Project::logged(schema, &rules).await.with(settings).serve().await;
    app.receiver.refuse(500, |request| request.events[0]["op"] == "d");
    app.db.run("UPDATE people SET mail = 'secret too'; DELETE FROM people").await;
    let events = app.logged_events().await;
    assert_eq!(events[1]["before"].as_object().unwrap().keys().collect::<Vec<_>>(), ["card", "id"]);
    let mut texts = app.receiver.requests().into_iter().map(|request| request.body).chain([app.log()]);
    assert!(texts.all(|text| !text.contains("secret")));
}

#[tokio::test]
async fn a_table_without_a_key_is_known_by_its_event_key() {
    let schema = "CREATE TABLE tags (name text, n integer); ALTER TABLE tags REPLICA IDENTITY FULL; INSERT INTO tags VALUES ('a', 1)";
    let app = Project::logged(schema, &format!("{LOG_ALL} tags {{ event-key: name; event-payload: changed }}"))
        .await
        .serve()
        .await;
    assert_eq!(
        after(&app, "UPDATE tags SET n = 2; UPDATE tags SET name = 'b'", 4).await,
        ["read a {n:1,name:a}", "update a {n:2,name:a}", "delete a {name:a}", "insert b {n:2,name:b}"]
    );
}

#[tokio::test]
async fn partitions_report_as_their_parent() {
    let schema = "CREATE TABLE parts (id integer PRIMARY KEY, n integer) PARTITION BY RANGE (id);
        CREATE TABLE low PARTITION OF parts FOR VALUES FROM (0) TO (10); INSERT INTO parts VALUES (1, 1);
        ALTER TABLE parts REPLICA IDENTITY FULL";
    let app = Project::logged(schema, LOG_ALL).await.serve().await;
    app.db
        .run("CREATE TABLE high (n integer, id integer NOT NULL); ALTER TABLE parts ATTACH PARTITION high FOR VALUES FROM (10) TO (20);
              UPDATE parts SET id = 11; INSERT INTO high VALUES (2, 12)")
        .await;
    let events = app.receiver.await_accepted(4).await;
    assert!(events.iter().all(|event| event["source"] == "public.parts"));
    assert_eq!(
        summaries(events),
        ["read 1 {id:1,n:1}", "delete 1 {id:1,n:1}", "insert 11 {id:11,n:1}", "insert 12 {id:12,n:2}"]
    );
    assert_eq!(after(&app, "TRUNCATE parts", 1).await, ["truncate - null"]);
}

#[tokio::test]
async fn only_the_operations_that_a_table_emits_are_sent() {
    let app = Project::logged(ITEMS, "items { capture: log; emit-events: update }").await.serve().await;
    app.db
        .run(
            "INSERT INTO items VALUES (1, 1); INSERT INTO others VALUES (1, 1); UPDATE items SET n = 2; TRUNCATE items",
        )
        .await;
    assert_eq!(summaries(app.logged_events().await), ["update 1 {id:1,n:2}"]);
}

#[tokio::test]
async fn tail_shows_the_log_and_consumes_nothing() {
    let project = Project::logged(ITEMS, LOG_ALL).await.with("log.snapshot = 'never'").migrated();
    let mut tail = Process::spawn(&mut project.command(&["tail"]), project.path("tail.log"));
    tail.await_log("Waiting for new events").await;
    project.db.run("INSERT INTO items VALUES (1, 1)").await;
    let line = eventually("the line", async || Some(tail.output()).filter(|text| text.ends_with('\n'))).await;
    let app = project.serve().await;
    app.receiver.await_accepted(1).await;
    assert_contains(&line, &[&app.receiver.requests()[0].body]);
}
