//! The console's pages, in a browser.

use serde_json::{Value, json};

use super::{add_note, operator, project, write};
use crate::support::Engine::{Postgres, Sqlite};
use crate::support::{App, Browser, EMIT_ALL, Process, Project, eventually};

const MARKUP: &str = "<img src=x onerror=alert(1)><b>bold</b>";

async fn signed_in(app: &App, claims: &Value) -> Browser {
    let browser = Browser::start().await;
    browser.open(&format!("{}/console#token={}", app.url, App::sign(claims))).await;
    browser.await_text(&["Sign out"]).await;
    browser
}

async fn visit(browser: &Browser, app: &App, page: &str, parts: &[&str]) -> String {
    browser.open(&format!("{}/console#/{page}", app.url)).await;
    browser.await_text(parts).await
}

#[tokio::test]
async fn an_operator_signs_in_finds_what_is_stuck_and_replays_it() {
    let app = project(Postgres).await.with("sinks.hook.on-dead = 'block'").serve().await;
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
    browser.press("Sign out").await;
    browser.await_text(&["Paste the token"]).await;
    assert_eq!(browser.page_errors().await, [""; 0]);
}

#[tokio::test]
async fn a_reviewer_rejects_two_sets_and_approves_a_third() {
    let app = project(Postgres).await.serve().await;
    for cents in [111, 222, 333, 444] {
        write(&app, "acme", &format!("refunds(insert: {{cents: {cents}}})")).await;
    }
    let browser = signed_in(&app, &json!({"sub": "rita", "tenant_id": "acme", "roles": "finance"})).await;
    assert!(!browser.await_text(&["Review queue", "111", "222", "333"]).await.contains("Dead letters"));
    app.as_user("other", &["finance"], "mutation { approveDeferredChangeSet(changeSetId: 4) }").await.data();
    for set in [1, 2, 4] {
        browser.type_into(&format!("//input[@aria-label = 'Select change set {set}']"), " ").await;
    }
    browser.press("Reject selected").await;
    browser.await_text(&["Results", "Failed", "no longer waits for a decision", "2 selected"]).await;
    assert_eq!(app.db.count("refunds").await, 4, "the sets are rejected as one, or not at all");
    browser.press("Reject selected").await;
    browser.type_into("//dialog//textarea", "paid twice").await;
    browser.press("Reject").await;
    browser.await_text(&["Results", "Rejected", "2 rows went back"]).await;

    browser.click("//main[count(.//article) = 1]//button[. = 'Approve']").await;
    browser.await_text(&["Approve change set 3?"]).await;
    browser.press("Approve").await;
    browser.await_text(&["Its events are released", "Nothing waits for review"]).await;
    assert_eq!(super::pluck(&json!(app.receiver.await_accepted(2).await), "subject"), json!(["4", "3"]));
    assert_eq!(app.db.rows("SELECT cents FROM refunds ORDER BY id").await, ["333", "444"]);
    visit(&browser, &app, "set?id=2", &["rejected by rita", "paid twice"]).await;
    visit(&browser, &app, "dead", &["takes the role operator"]).await;
    assert_eq!(browser.page_errors().await, [""; 0]);
}

#[tokio::test]
async fn an_undo_names_its_conflicts_first_and_a_diff_keeps_every_digit() {
    let app = project(Sqlite).await.serve().await;
    app.db.run("INSERT INTO prices VALUES (1, 'acme', 9007199254740993, 'tea', 1), (2, 'acme', 20, 'mug', 1)").await;
    let update = |id| format!("{{update: {{id: {id}, cents: 5, version: 1}}}}");
    write(&app, "acme", &format!("prices_batch(actions: [{}, {}])", update(1), update(2))).await;
    let browser = signed_in(&app, &operator(Some("acme"))).await;
    visit(&browser, &app, "sets", &["tester", "in 23 h"]).await;
    browser.press("Set 1").await;
    let shown = browser.await_text(&["9007199254740993", "3 unchanged fields"]).await;
    assert!(!shown.contains("tea") && !shown.contains("conflict"), "{shown}");

    app.db.run("UPDATE prices SET cents = 6 WHERE id = 2").await;
    browser.press("Undo").await;
    browser.await_text(&["Undo change set 1?", "1 row would conflict", "main.prices 2", "cents is 6"]).await;
    browser.press("Undo").await;
    browser.await_text(&["1 row went back. 1 row conflicted and stayed", "Partly undone"]).await;
    assert_eq!(app.db.rows("SELECT cents FROM prices ORDER BY id").await, ["9007199254740993", "6"]);

    write(&app, "acme", "prices(insert: {id: 3, cents: 1})").await;
    write(&app, "acme", "prices(update: {id: 3, cents: 2, version: 1})").await;
    visit(&browser, &app, "sets", &["Set 3"]).await;
    for set in [2, 3] {
        browser.type_into(&format!("//input[@aria-label = 'Select change set {set}']"), " ").await;
    }
    browser.press("Undo selected").await;
    browser.await_text(&["Undo 2 change sets?"]).await;
    browser.press("Undo").await;
    app.db.await_count("change_sets WHERE state = 'undone'", 2).await;
    assert_eq!(app.db.count("prices").await, 2);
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
        sinks.hook.redact = ['mail']";
    let app = Project::new(Sqlite, schema, &[EMIT_ALL, rules].concat()).await.with(settings).serve().await;
    write(&app, "acme", r#"people(insert: {name: "Ann", card: "secret-1234", mail: "redacted@", pay: "secret"})"#)
        .await;
    write(&app, "acme", r#"diaries(insert: {entry: "secret"})"#).await;
    write(&app, "other", r#"people(insert: {name: "secret"})"#).await;
    let renamed = r#"('main.persons', 'insert', '{"pay": "secret"}', 'acme')"#;
    app.db.run(&format!("INSERT INTO __outbox (aggregate, op, payload, tenant) VALUES {renamed}")).await;
    let browser = signed_in(&app, &operator(Some("acme"))).await;
    for (page, parts) in [
        ("event?row=4", ["Event 4", "The payload is withheld"]),
        ("event?row=1", ["\"Ann\"", "••••1234"]),
        ("set?id=1", ["Change set 1", "••••1234"]),
        ("event?row=2", ["Event 2", "The payload is withheld"]),
        ("event?row=3", ["Not found", "no such event"]),
        ("set?id=2", ["Not found", "no change set 2"]),
    ] {
        let shown = visit(&browser, &app, page, &parts).await;
        assert!(!shown.contains("secret") && !shown.contains("aw1:"), "{shown}");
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
    let demo = Process::spawn(&mut project.command(&["demo", "--listen", "127.0.0.1:0"]), project.path("demo.log"));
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
}
