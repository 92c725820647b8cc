//! Schema changes while the WAL is being captured.

use super::{ITEMS, LOG_ALL, after, items, restart_unready, summaries};
use crate::support::{Project, assert_contains};

const PEOPLE: &str = "CREATE TABLE people (id integer PRIMARY KEY, name text, pin text, org text); CREATE TABLE others (id integer PRIMARY KEY)";

#[tokio::test]
async fn each_change_has_the_columns_of_its_own_time() {
    let mut app = items("log.snapshot = 'never'").await;
    app.await_log_read().await;
    app.process.kill();
    app.db
        .run(
            "INSERT INTO items VALUES (1, 1); ALTER TABLE items ADD note text; INSERT INTO items VALUES (2, 2, 'a');
              ALTER TABLE items RENAME id TO number; ALTER TABLE items DROP n; INSERT INTO items VALUES (3, 'b')",
        )
        .await;
    app.restart().await;
    assert_eq!(
        after(
            &app,
            "ALTER TABLE items ALTER note TYPE bytea USING NULL; UPDATE items SET note = 'c' WHERE number = 1",
            4
        )
        .await,
        [
            "insert 1 {id:1,n:1}",
            "update 1 {note:Yw==,number:1}",
            "insert 2 {id:2,n:2,note:a}",
            "insert 3 {note:b,number:3}"
        ]
    );
}

#[tokio::test]
async fn a_table_that_is_swapped_in_or_created_is_followed() {
    for publication in ["", "CREATE PUBLICATION afterword FOR ALL TABLES"] {
        let (schema, rules) = (format!("{ITEMS}; {publication}"), "items, new_* { capture: log; emit-events: insert }");
        let app = Project::logged(&schema, rules).await.serve().await;
        app.await_log_read().await;
        let swap = "CREATE TABLE next (LIKE items INCLUDING ALL); INSERT INTO next VALUES (1, 1);
            ALTER TABLE items RENAME TO former; ALTER TABLE next RENAME TO items; INSERT INTO former VALUES (9, 9)";
        assert_eq!(after(&app, swap, 1).await, ["read 1 {id:1,n:1}"]);
        assert_eq!(after(&app, "INSERT INTO items VALUES (2, 2)", 1).await, ["insert 2 {id:2,n:2}"]);
        app.db.run("CREATE TABLE new_one (id integer PRIMARY KEY); INSERT INTO new_one VALUES (3)").await;
        app.receiver.await_requests(1, |request| request.events[0]["type"] == "afterword.public.new_one.read").await;
    }
}

#[tokio::test]
async fn a_guarded_column_that_vanishes_stops_its_table_and_loses_nothing() {
    for (column, guard) in [
        ("pin", "public.people.NAME { visibility: hidden }"),
        ("pin", ":root { subscription-tables: *.*; subscription-redact: NAME }"),
        ("org", "people { tenant-filter: NAME } others { tenant-filter: none }"),
    ] {
        let rules = |name| format!("{LOG_ALL} {}", guard.replace("NAME", name));
        let mut app = Project::logged(PEOPLE, &rules(column)).await.with("log.snapshot = 'never'").serve().await;
        app.await_log_read().await;
        let script = format!(
            "ALTER TABLE people RENAME {column} TO renamed; INSERT INTO people VALUES (1, 'a', 'b', 'c'); INSERT INTO others VALUES (2)"
        );
        assert_eq!(after(&app, &script, 1).await, ["insert 2 {id:2}"]);
        app.await_unready("has stopped").await;
        assert_contains(&app.log(), &["the capture of `public.people` has stopped", &format!("`{column}` is gone")]);

        app.set_rules_without_outbox(&rules("renamed"));
        assert!(app.reload().await);
        let [event] = &app.logged_events().await[..] else { panic!("{}", app.log()) };
        assert!(
            if column == "pin" { event["data"].get("renamed").is_none() } else { event["tenant"] == "c" },
            "{event}"
        );
        assert_eq!(app.get("/readyz").await.status, 200);
    }
}

#[tokio::test]
async fn a_secret_stays_hidden_under_the_names_that_it_had() {
    let mut app =
        Project::logged(PEOPLE, &format!("{LOG_ALL} *.*.pin, *.*.org {{ visibility: hidden }}")).await.serve().await;
    app.await_log_read().await;
    app.process.kill();
    app.db
        .run("INSERT INTO people VALUES (1, 'a', 'secret', 'secret'); ALTER TABLE people RENAME pin TO interim; ALTER TABLE people DROP org;
              INSERT INTO people VALUES (2, 'b', 'secret'); ALTER TABLE people RENAME interim TO code")
        .await;
    app.set_rules_without_outbox(&format!("{LOG_ALL} public.people.code {{ visibility: hidden }}"));
    app.restart().await;
    assert_eq!(summaries(app.logged_events().await), ["insert 1 {id:1,name:a}", "insert 2 {id:2,name:b}"]);
}

#[tokio::test]
async fn a_secret_whose_name_is_given_to_a_new_column_stops_its_table_across_restarts() {
    let rules = |names| format!("{LOG_ALL} {names} {{ visibility: hidden }}");
    let mut app = Project::logged(PEOPLE, &rules("*.*.pin")).await.serve().await;
    app.await_log_read().await;
    let script = "INSERT INTO people VALUES (1, 'a', 'secret'); ALTER TABLE people RENAME pin TO former;
        ALTER TABLE people ADD pin text; UPDATE people SET name = 'b'; INSERT INTO others VALUES (2)";
    assert_eq!(after(&app, script, 1).await, ["insert 2 {id:2}"]);
    app.await_unready("has stopped").await;
    restart_unready(&mut app).await;
    app.await_unready("has stopped").await;

    app.set_rules_without_outbox(&rules("*.*.former"));
    assert!(app.reload().await);
    let people = app.logged_events().await.into_iter().filter(|event| event["subject"] == "1").collect();
    assert_eq!(summaries(people), ["insert 1 {id:1,name:a,org:null}", "update 1 {id:1,name:b,org:null,pin:null}"]);
}

#[tokio::test]
async fn the_rules_for_a_renamed_column_reach_its_earlier_changes() {
    let schema = "CREATE TABLE notes (code integer, size integer, gone boolean, pin text, org text);
        ALTER TABLE notes REPLICA IDENTITY FULL";
    let rules = |new| {
        format!(
            "{LOG_ALL} notes {{ event-key: code{new}; soft-delete: gone{new}; tenant-filter: org{new};
               event-fields: code{new}, length = size{new}, pin{new} }}
             :root {{ subscription-tables: *.*; subscription-redact: pin{new} }}"
        )
    };
    let mut app = Project::logged(schema, &rules("")).await.with("log.snapshot = 'never'").serve().await;
    app.await_log_read().await;
    app.process.kill();
    app.db.run("INSERT INTO notes VALUES (1, 5, false, 'secret', 'acme'); UPDATE notes SET gone = true").await;
    for column in ["code", "size", "gone", "pin", "org"] {
        app.db.run(&format!("ALTER TABLE notes RENAME {column} TO {column}_2")).await;
    }
    app.set_rules_without_outbox(&rules("_2"));
    app.restart().await;
    let events = app.logged_events().await;
    assert!(events.iter().all(|event| event["tenant"] == "acme"));
    assert_eq!(summaries(events), ["insert 1 {code:1,length:5}", "delete 1 {code:1,length:5}"]);
}

#[tokio::test]
async fn a_renamed_table_waits_for_the_rules_and_keeps_its_changes_and_secrets() {
    let rules = |name| format!("{LOG_ALL} public.{name}.pin {{ visibility: hidden }}");
    let mut app = Project::logged(PEOPLE, &rules("people")).await.with("log.snapshot = 'never'").serve().await;
    app.await_log_read().await;
    let there_and_back = "ALTER TABLE people RENAME TO away; INSERT INTO away VALUES (1, 'a', 'secret');
        ALTER TABLE away RENAME TO people";
    assert_eq!(after(&app, there_and_back, 1).await, ["insert 1 {id:1,name:a,org:null}"]);

    app.db.run("ALTER TABLE people RENAME TO persons; UPDATE persons SET name = 'b'; DELETE FROM persons").await;
    app.await_unready("has stopped").await;
    assert_contains(&app.log(), &["renamed to `public.persons`"]);
    app.set_rules_without_outbox(&rules("persons"));
    assert!(app.reload().await);
    let events = app.logged_events().await;
    assert!(events.iter().all(|event| event["source"] == "public.persons"));
    assert_eq!(summaries(events), ["update 1 {id:1,name:b,org:null}", "delete 1 {id:1,name:b,org:null}"]);

    app.process.kill();
    app.db.run("INSERT INTO persons VALUES (2, 'c', 'secret'); ALTER TABLE persons RENAME TO folk").await;
    assert!(app.json("status")["log"]["position"].is_string());
    app.set_rules_without_outbox(&rules("folk"));
    app.restart().await;
    assert_eq!(summaries(app.logged_events().await), ["insert 2 {id:2,name:c,org:null}"]);
}

#[tokio::test]
async fn a_renamed_table_that_the_rules_still_match_goes_on_by_itself() {
    let app = items("log.snapshot = 'never'").await;
    let script = "ALTER TABLE items RENAME TO things; INSERT INTO things VALUES (1, 1); DELETE FROM things";
    assert_eq!(after(&app, script, 2).await, ["insert 1 {id:1,n:1}", "delete 1 {id:1,n:1}"]);
    assert_eq!(app.logged_events().await.len(), 0);
    assert_eq!(app.get("/readyz").await.status, 200);
}
