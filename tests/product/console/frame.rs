//! What every page shares: noticing a silent server, a database that is down or an expired token, and signing out.

use serde_json::json;

use super::{RULES, SCHEMA, operator, signed_in, visit, write};
use crate::support::{App, Cluster, EMIT_ALL, Project, eventually};

#[tokio::test]
async fn a_page_notices_a_frozen_server_and_an_expired_token_and_signing_out_clears_it() {
    let mut cluster = Cluster::create().await;
    let mut app = Project::on(&cluster, SCHEMA, &[EMIT_ALL, RULES].concat()).await.serve().await;
    let browser = signed_in(&app, &operator(Some("acme"))).await;
    browser.await_text(&["All is well"]).await;
    app.process.signal("STOP");
    let shown = browser.await_text(&["Afterword does not answer. This page may be out of date.", "Out of date"]).await;
    app.process.signal("CONT");
    assert!(!shown.contains("All is well"), "{shown}");
    browser.await_text(&["All is well", "Live"]).await;

    // Only this page's own call fails, while the server answers the others.
    visit(&browser, &app, "dead", &["No dead letters"]).await;
    app.db.run("ALTER TABLE __afterword_deliveries RENAME TO hidden").await;
    browser.await_text(&["This page may be out of date"]).await;
    app.db.run("ALTER TABLE hidden RENAME TO __afterword_deliveries").await;
    let is_current = async || browser.evaluate("document.querySelector('.banner').innerText").await == "";
    eventually("the page to be current", async || is_current().await.then_some(())).await;

    write(&app, "acme", "prices_batch(actions: [{insert: {cents: 1}}, {insert: {cents: 1}}])").await;
    app.db.run("UPDATE prices SET cents = 2 WHERE id = 1").await;
    visit(&browser, &app, "set?id=1", &["Change set 1"]).await;
    browser.press("Undo").await;
    browser.await_text(&["Undo change set 1?"]).await;
    browser.press("Undo").await;
    browser.await_text(&["conflicted and stayed"]).await;
    browser.press("Sign out").await;
    browser.type_into("//input[@name = 'token']", &format!("{}\n", App::sign(&operator(Some("other"))))).await;
    let shown = browser.await_text(&["stands for other"]).await;
    assert!(!shown.contains("prices"), "{shown}");

    browser.await_text(&["All is well", "Healthy"]).await;
    cluster.server.stop("INT");
    let shown = browser.await_text(&["This page may be out of date.", "Out of date"]).await;
    assert!(["All is well", "Healthy", "Live"].iter().all(|words| !shown.contains(words)), "{shown}");
    cluster.start().await;
    browser.await_text(&["All is well", "Live"]).await;

    let expired = App::sign(&json!({"sub": "olga", "exp": 1}));
    browser.evaluate(&format!("sessionStorage.setItem('afterword-console-token', '{expired}')")).await;
    let shown = browser.await_text(&["Paste the token", "expired"]).await;
    assert!(!shown.contains("Overview"), "{shown}");
    assert_eq!(browser.page_errors().await, [""; 0]);
}
