//! The console's pages, in a browser.

use serde_json::json;

use super::{add_note, await_element, operator, project, signed_in, visit, write};
use crate::conformance::captures::await_sink;
use crate::support::Engine::{Postgres, Sqlite};
use crate::support::{Answer, App, Browser, EMIT_ALL, Process, Project, eventually};

const MARKUP: &str = "<img src=x onerror=alert(1)><b>bold</b>";

#[tokio::test]
async fn an_operator_signs_in_finds_what_is_stuck_and_replays_it() {
    let mut app = project(Postgres).await.with("sinks.hook.on-dead = 'block'").serve().await;
    let browser = Browser::start().await;
    browser.open(&format!("{}/console", app.url)).await;
    browser.type_into("//input", "not a token\n").await;
    browser.await_text(&["not a valid JWT"]).await;
    browser.type_into("//input", &format!("Bearer {}\n", App::sign(&operator(None)))).await;
    browser.await_text(&["All is well"]).await;

    app.receiver.refuse(422, |_| true);
    add_note(&app, "acme", "first").await;
    write(&app, "acme", r#"notes(update: {id: "first", body: "later"})"#).await;
    add_note(&app, "acme", "second").await;
    browser.await_text(&["2 events died at hook", "2 failed"]).await;
    let shown =
        browser.await_text(&["1 event waiting behind dead letters", "Replay or discard the dead letters"]).await;
    assert!(!shown.contains("concurrency"), "{shown}");
    browser.press("Events").await;
    browser.type_into("//input[@name = 'key']", "first\n").await;
    browser.await_text(&["Clear"]).await;
    browser.press("first").await;
    browser.await_text(&["Timeline", "Behind event 1, which is dead", "HTTP 422"]).await;

    app.receiver.accept_all();
    browser.press("Dead letters").await;
    browser.press("Discard all").await;
    browser.await_text(&["Discard 2 events?"]).await;
    browser.press("Cancel").await;
    browser.click("//input[@aria-label = 'Select event 1']").await;
    browser.press("Replay selected").await;
    browser.await_text(&["Replay 1 event?"]).await;
    browser.press("Replay").await;
    browser.await_text(&["Replayed 1 event", "1 event at hook"]).await;
    assert_eq!(app.changes().await, ["notes.insert first", "notes.update first"]);

    browser.press("Discard all").await;
    browser.press("Discard").await;
    browser.await_text(&["No dead letters"]).await;
    assert!(app.changes().await.is_empty());

    let url = app.receiver.url.clone();
    app.configure(&format!("sinks.picky = {{ type = 'webhook', url = '{url}', filter = 'op == \"delete\"' }}"));
    assert!(app.reload().await);
    await_sink(&app, "picky", |sink| sink["health"] == "healthy").await;
    add_note(&app, "acme", "third").await;
    app.await_delivery().await;
    visit(&browser, &app, "event?row=4", &["Event 4", "Filtered out", "outside this sink's subscription"]).await;
    visit(&browser, &app, "event?row=1", &["Event 1", "Before the sink", "before this sink was added"]).await;
    let has_rows = async |rows: u64| {
        (browser.evaluate("document.querySelectorAll('tbody tr').length").await == rows).then_some(())
    };
    for (state, key, rows) in [("Filtered out", "third", 1), ("Before the sink", "first", 3)] {
        visit(&browser, &app, "events?sink=picky", &["Newest first"]).await;
        eventually("every event", async || has_rows(4).await).await;
        browser.click(&format!("//select[@name = 'state']/option[. = '{state}']")).await;
        browser.press("Search").await;
        eventually(state, async || has_rows(rows).await).await;
        await_element(&browser, "tbody tr", &[key, state]).await;
    }
    browser.press("Sign out").await;
    browser.await_text(&["Paste the token"]).await;
    assert_eq!(browser.page_errors().await, [""; 0]);
}

#[tokio::test]
async fn markup_stays_text_and_another_origin_gets_nothing() {
    let app = project(Sqlite).await.serve().await;
    app.receiver.refuse(400, |request| request.has_subject(MARKUP));
    add_note(&app, "acme", MARKUP).await;
    write(&app, "acme", &format!(r#"prices(insert: {{label: "{MARKUP}"}})"#)).await;
    app.await_dead(1).await;
    // A broker chooses its own error text, so that may contain markup.
    app.db.run(&format!("UPDATE __afterword_deliveries SET error = 'said {MARKUP}'")).await;
    let browser = signed_in(&app, &json!({"sub": "<i>", "tenant_id": "acme", "roles": "operator"})).await;
    let said = format!("said {MARKUP}");
    for (page, parts) in [
        ("events", ["Newest first", MARKUP]),
        ("dead", ["ran out of attempts", &said]),
        ("set?id=1", ["Change set 1", MARKUP]),
        ("event?row=1", ["Payload", &said]),
    ] {
        visit(&browser, &app, page, &parts).await;
        assert_eq!(browser.evaluate("document.querySelectorAll('img, b, i').length").await, 0, "{page}");
    }
    browser.press(MARKUP).await;
    browser.await_text(&["Timeline", &said]).await;
    assert_eq!(browser.page_errors().await, [""; 0]);
    let parsing = "Promise.resolve().then(() => { document.body.innerHTML = '<b>' }).catch((error) => error.message)";
    assert!(browser.evaluate(parsing).await.to_string().contains("TrustedHTML"));

    let open = project(Sqlite).await.with("auth = { jwt-secret = {}, disabled = true }").serve().await;
    open.receiver.refuse(400, |_| true);
    open.db.run("INSERT INTO __outbox (aggregate, op, payload) VALUES ('main.notes', 'insert', '{}')").await;
    open.await_dead(1).await;
    let discard = format!(
        "fetch('{}/console/api/delivery.discard', {{method: 'POST', mode: 'no-cors', \
           body: JSON.stringify({{capture: '__outbox', sink: 'hook', rows: [1]}})}}).then((it) => it.type)",
        open.url
    );
    for (origin, answer, left) in [(&app.url, "opaque", 1), (&open.url, "basic", 0)] {
        browser.open(&format!("{origin}/healthz")).await;
        assert_eq!(browser.evaluate(&discard).await, answer);
        assert_eq!(open.db.count("__outbox WHERE dead").await, left);
    }
}

#[tokio::test]
async fn masks_redactions_and_tenants_hold_on_the_pages() {
    let schema = "CREATE TABLE people (id {key}, org text, name text, card text, mail text, pay text, version integer);
        CREATE TABLE diaries (id {key}, entry text)";
    let rules = "people { tenant-filter: org; deferrable: enabled; undo-window: 1d; concurrency-token: version;
            history: enabled; policy-actions: read, create; policy-read-deny: pay }
        *.*.card { encrypt: aes-256-gcm; key-ref: main; mask: last4; unmask-role: auditor }
        diaries { policy-actions: create; tenant-filter: none }";
    let settings = "encryption.keys.main = 'AQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQE='
        sinks.hook.redact = ['mail']
        sinks.globex = { type = 'file', path = 'other.jsonl', tenant = 'other' }";
    let app = Project::new(Sqlite, schema, &[EMIT_ALL, rules].concat()).await.with(settings).serve().await;
    write(&app, "acme", r#"people(insert: {name: "Ann", card: "secret-1234", mail: "redacted@", pay: "secret"})"#)
        .await;
    write(&app, "acme", r#"diaries(insert: {entry: "secret"})"#).await;
    write(&app, "other", r#"people(insert: {name: "secret"})"#).await;
    let renamed = r#"('main.persons', 'insert', '{"pay": "secret"}', 'acme')"#;
    app.db.run(&format!("INSERT INTO __outbox (aggregate, op, payload, tenant) VALUES {renamed}")).await;
    assert_eq!(app.succeed(&["sinks", "pause", "globex"]), "paused globex\n");
    let browser = signed_in(&app, &operator(Some("acme"))).await;
    for (page, parts) in [
        ("overview", ["All is well", "hook"]),
        ("events", ["main.people", "hook"]),
        ("event?row=4", ["Event 4", "The payload is withheld"]),
        ("event?row=1", ["\"Ann\"", "••••1234"]),
        ("set?id=1", ["Change set 1", "••••1234"]),
        ("event?row=2", ["Event 2", "The payload is withheld"]),
        ("event?row=3", ["Not found", "no such event"]),
        ("set?id=2", ["Not found", "no change set 2"]),
    ] {
        let shown = visit(&browser, &app, page, &parts).await;
        assert!(["secret", "aw1:", "globex"].iter().all(|text| !shown.contains(text)), "{shown}");
        assert!(page.starts_with("set") || !shown.contains("redacted@"), "{shown}");
    }
    let roles = ["operator", "auditor"];
    assert!(
        !app.console(&json!({ "roles": roles }), "delivery.event", json!({"rows": [1]})).await.text.contains("secret")
    );
    let auditor = json!({"tenant_id": "acme", "roles": roles});
    let event = app.console(&auditor, "delivery.event", json!({"rows": [1]})).await.ok_json();
    assert_eq!(
        event["events"][0]["payload"],
        json!({"id": 1, "org": "acme", "name": "Ann", "card": "secret-1234", "version": 1})
    );
}

#[tokio::test]
async fn the_demo_links_to_a_console_with_something_on_each_page_that_fits_a_phone() {
    let project = Project::without_files(Sqlite, "").await;
    let mut demo = Process::spawn(
        &mut project.command(&["demo", "--listen", "127.0.0.1:0", "--dir", "shop"]),
        project.path("demo.log"),
    );
    let link = eventually("the link", async || {
        Some(demo.output().split_once("The console:\n")?.1.split_once('\n')?.0.trim().to_owned())
    });
    let browser = Browser::start().await;
    browser.emulate_a_phone().await;
    browser.open(&link.await).await;
    for (page, shown) in [
        ("Overview", "3 events died at warehouse"),
        ("Events", "main.shipments"),
        ("Dead letters", "HTTP 422"),
        ("Change sets", "Awaits review"),
        ("Review queue", "1200"),
    ] {
        browser.press(page).await;
        browser.await_text(&[shown]).await;
        assert_eq!(browser.evaluate("document.documentElement.scrollWidth").await, 360, "{page}");
    }
    assert_eq!(browser.page_errors().await, [""; 0]);

    // A reload needs more of the main thread's stack than anything else, and more in the demo than in `serve`.
    std::fs::write(project.path("shop/afterword.rules"), "missing { emit-events: insert }").unwrap();
    demo.signal("HUP");
    demo.await_log("could not reload").await;
}

#[tokio::test]
async fn the_pages_follow_delivery_and_an_operator_pauses_resumes_and_retries() {
    let slow = "sinks.hook = { backoff-floor = '1h', backoff-ceiling = '1h' }";
    let app = project(Sqlite).await.with(slow).serve().await;
    let browser = signed_in(&app, &operator(None)).await;
    browser.press("Pause").await;
    browser.await_text(&["Pause: hook?"]).await;
    browser.press("Pause").await;
    browser.await_text(&["Paused hook", "hook was paused by olga"]).await;
    app.receiver.refuse(503, |_| true);
    add_note(&app, "acme", "a").await;
    let update = r#"('main.notes', 'update', '{"id": "a"}')"#;
    app.db.run(&format!("INSERT INTO __outbox (aggregate, op, payload) VALUES {}", [update; 129].join(", "))).await;
    visit(&browser, &app, "event?row=1", &["The sink is paused"]).await;
    browser.press("Overview").await;
    for _button_and_dialog in 0..2 {
        browser.press("Resume").await;
    }
    browser.await_text(&["hook is failing on 1 event"]).await;

    visit(
        &browser,
        &app,
        "timeline?table=notes&key=a",
        &["Event 50 ", "More events of this key may be missing here", "Event 81 "],
    )
    .await;
    browser.press("Look further back").await;
    browser.await_text(&["Event 51 ", "Event 80 "]).await;
    visit(&browser, &app, "events?table=noets", &["did you mean main.notes"]).await;

    visit(&browser, &app, "event?row=1", &["Retrying", "Backing off"]).await;
    app.receiver.refuse(400, |request| request.has_id("2"));
    app.succeed(&["sinks", "retry", "hook"]);
    browser.await_text(&["Delivered"]).await;

    visit(&browser, &app, "dead", &["1 event at hook", "HTTP 400"]).await;
    app.await_delivery().await;
    browser.press("Replay all").await;
    browser.press("Replay").await;
    browser.await_text(&["Replayed 0 events. Left out: 1 superseded by later events"]).await;
    app.receiver.answer(|_| Answer::Hang);
    app.succeed(&["events", "replay", "--dead", "--superseded"]);
    browser.await_text(&["No dead letters"]).await;
    app.receiver.refuse(422, |request| request.has_id("2"));
    browser.await_text(&["1 event at hook", "HTTP 422"]).await;
    browser.press("Discard all").await;
    browser.press("Discard").await;
    browser.await_text(&["No dead letters"]).await;
    visit(&browser, &app, "event?row=2", &["Discarded", "Given up by olga"]).await;

    app.receiver.refuse(503, |_| true);
    add_note(&app, "acme", "b").await;
    visit(&browser, &app, "events?key=b%20", &["Retrying"]).await;
    // Between two of the page's polls, more events follow this one than a search's first step covers.
    app.db
        .run(
            r#"WITH RECURSIVE n(i) AS (SELECT 0 UNION ALL SELECT i + 1 FROM n WHERE i < 1500)
            INSERT INTO __outbox (aggregate, op, payload, dispatched_at)
            SELECT 'main.notes', 'delete', iif(i = 0, '{"id": "b"}', '{"id": "c"}'), CURRENT_TIMESTAMP FROM n"#,
        )
        .await;
    browser.await_text(&["delete", "Retrying"]).await;
    app.receiver.accept_all();
    browser.press("Overview").await;
    for _button_and_dialog in 0..2 {
        browser.press("Retry now").await;
    }
    browser.await_text(&["All is well"]).await;

    app.succeed(&["erase", "--table", "notes", "--key", "a", "--force"]);
    visit(&browser, &app, "event?row=1", &["Its values were erased"]).await;
    assert_eq!(browser.page_errors().await, [""; 0]);
}
