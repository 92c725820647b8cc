//! The pages of change sets and review, in a browser.

use serde_json::json;

use super::{operator, project, signed_in, visit, write};
use crate::support::Engine::{Postgres, Sqlite};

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
