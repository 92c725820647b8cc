//! The pages of change sets and review, in a browser.

use serde_json::{Value, json};

use super::shop::{RULES, reviewer, shop};
use super::{await_element, operator, project, signed_in, visit, write};
use crate::support::Engine::{Postgres, Sqlite};
use crate::support::{App, Browser, EMIT_ALL, eventually};

async fn tick(browser: &Browser, set: u32) {
    browser.type_into(&format!("//input[@aria-label = 'Select change set {set}']"), " ").await;
}

async fn press_on_card(browser: &Browser, set: u32, label: &str) {
    browser.type_into(&format!("//article[.//a = 'Set {set}']//button[. = '{label}']"), " ").await;
}

async fn confirm(browser: &Browser, parts: &[&str], verb: &str) {
    browser.await_text(parts).await;
    browser.press(verb).await;
}

/// Replaces the page's next approval. `body` is JavaScript, in which `send()` sends the request.
async fn intercept_approval(browser: &Browser, body: &str) {
    let script = format!(
        "((real) => void (window.fetch = async (url, options) => {{
            const send = () => real(url, options);
            if (!url.endsWith('sets.approve')) return send();
            window.fetch = real;
            {body}
        }}))(window.fetch)"
    );
    browser.evaluate(&script).await;
}

async fn reject_as_sam(app: &App, set: u32) {
    let mutation = format!("mutation {{ rejectDeferredChangeSet(changeSetId: {set}) {{ undoneRows }} }}");
    app.as_user("sam", &["finance"], &mutation).await.data();
}

async fn count(browser: &Browser, selector: &str) -> Value {
    browser.evaluate(&format!("document.querySelectorAll('{selector}').length")).await
}

#[tokio::test]
async fn a_reviewer_is_offered_what_can_work_and_told_what_happened() {
    let app = shop(Postgres).await.with("limits.page-rows = 12").serve().await;
    for _ in 1..=12 {
        write(&app, "acme", "payouts(insert: {cents: 1})").await;
    }
    app.as_user("rita", &[], "mutation { refunds(insert: {cents: 13}) }").await.data();
    let orders = "orders_batch(actions: [{insert: {id: 1}}, {insert: {id: 2}}, {insert: {id: 3}}])";
    app.as_user("ann", &["clerk"], &format!("mutation {{ {orders} refunds(insert: {{cents: 1414}}) }}")).await.data();
    write(&app, "acme", "refunds_batch(actions: [{insert: {cents: 15}}, {insert: {cents: 15}}])").await;
    write(&app, "acme", "refunds(update: {id: 4, cents: 16, version: 1})").await;
    for set in 17..=29 {
        write(&app, "acme", &format!("refunds(insert: {{cents: {set}}})")).await;
    }
    app.db.await_count("__afterword_deliveries WHERE due_ms IS NULL AND state = 'waiting'", 1).await;
    let browser = signed_in(&app, &reviewer()).await;
    let shown = browser.await_text(&["Inserted refund 2 and 3 orders", "1414", "1 more change", "Next page"]).await;
    assert!(!shown.contains("payout") && !shown.contains("Set 13") && !shown.contains("Dead letters"), "{shown}");
    browser.press("All waiting").await;
    browser.await_text(&["Inserted payout 12", "For another reviewer"]).await;
    assert_eq!(count(&browser, "article :is(input, .bar:first-child button)").await, 0);
    browser.press("Next page").await;
    browser.await_text(&["Set 13 by rita", "First page"]).await;
    visit(&browser, &app, "set?id=13", &["Change set 13", "Undo"]).await;
    assert_eq!(count(&browser, ".heading button").await, 1);

    visit(&browser, &app, "review", &["Set 14"]).await;
    press_on_card(&browser, 16, "Approve").await;
    confirm(&browser, &["Approve change set 16?", "wait behind those of set 15"], "Approve").await;
    assert!(!browser.await_text(&["Results", "Approved"]).await.contains("Its events are released"));

    tick(&browser, 15).await;
    browser.press("Reject selected").await;
    browser.type_into("//dialog//textarea", "paid twice").await;
    confirm(&browser, &["1 row would conflict", "cents is 16"], "Reject").await;
    browser.await_text(&["The queue keeps change set 15", "Select all"]).await;
    assert_eq!(count(&browser, ":checked").await, 0);
    press_on_card(&browser, 15, "Approve").await;
    confirm(&browser, &["It was partly rejected by rita"], "Cancel").await;

    app.db.run("DELETE FROM refunds WHERE cents = 17").await;
    for set in (17..=23).chain([14]) {
        tick(&browser, set).await;
    }
    // One set is decided before the dialog opens, and another while the first approval is being sent.
    app.as_user("sam", &["finance"], "mutation { approveDeferredChangeSet(changeSetId: 14) }").await.data();
    intercept_approval(&browser, "await new Promise((resolve) => (window.proceed = resolve)); return send();").await;
    browser.press("Approve selected").await;
    confirm(
        &browser,
        &["Approve 7 change sets?", "Inserted refund 6 by tester", "has been deleted since", "no longer waits"],
        "Approve",
    )
    .await;
    browser.await_text(&["Approving…", "0 of 7"]).await;
    reject_as_sam(&app, 23).await;
    browser.evaluate("window.proceed()").await;
    let shown = browser.await_text(&["Failed: 1. Left out: 1. Approved: 6.", "6 went through", "Set 24"]).await;
    assert!(!shown.contains("Set 18"), "{shown}");

    intercept_approval(&browser, "await send(); throw new TypeError('the network failed');").await;
    press_on_card(&browser, 24, "Approve").await;
    confirm(&browser, &["Approve change set 24?"], "Approve").await;
    browser.await_text(&["The answer was lost, but it went through"]).await;
    intercept_approval(&browser, "throw new TypeError('the network failed');").await;
    press_on_card(&browser, 25, "Approve").await;
    confirm(&browser, &["Approve change set 25?"], "Approve").await;
    assert!(!browser.await_text(&["Outcome unknown", "no effect so far"]).await.contains("Failed"));
    for (set, verb) in [(26, "Approve"), (27, "Reject")] {
        browser.await_text(&[&format!("Set {set}")]).await;
        reject_as_sam(&app, set).await;
        press_on_card(&browser, set, verb).await;
        await_element(&browser, "dialog", &["Nothing is left to decide", "no longer waits"]).await;
        assert_eq!(count(&browser, "dialog button").await, 1);
        browser.press("Close").await;
        await_element(&browser, ".results", &[&format!("Set {set}"), "Left out"]).await;
        assert!(!browser.await_text(&["Set 28"]).await.contains(&format!("Set {set} by")));
    }
    let released = app.db.rows("SELECT id FROM change_sets WHERE state = 'released' ORDER BY id").await;
    assert_eq!(released, ["14", "16", "17", "18", "19", "20", "21", "22", "24"]);

    visit(&browser, &app, "set?id=15", &["Partly rejected", "paid twice", "Went back", "Stayed", "cents is 16"]).await;
    app.as_user("sam", &["finance"], "mutation { approveDeferredChangeSet(changeSetId: 15) }").await.data();
    browser.await_text(&["by sam", "by rita", "paid twice"]).await;
    assert_eq!(count(&browser, ".heading button").await, 0);
    visit(&browser, &app, "dead", &["takes the role operator"]).await;
    assert_eq!(browser.page_errors().await, [""; 0]);
}

#[tokio::test]
async fn a_mistaken_delete_is_found_and_back_keeps_the_place() {
    let mut app = shop(Sqlite).await.serve().await;
    let items = "INSERT INTO items VALUES (1, 'acme', 27), (2, 'acme', 27), (3, 'acme', 27)";
    app.db.run(&format!("INSERT INTO orders VALUES (27, 'acme', 'placed', NULL, 1); {items}")).await;
    let change = async |app: &App, change: &str| {
        app.as_user("ann", &["clerk"], &format!("mutation {{ orders({change}) }}")).await.data()
    };
    change(&app, "delete: {id: 27}").await;
    for id in 102..=200 {
        change(&app, &format!(r#"insert: {{id: {id}, card: "1111-2222"}}"#)).await;
    }
    change(&app, r#"update: {id: 200, card: "3333-2222", version: 1}"#).await;
    let browser = signed_in(&app, &reviewer()).await;
    visit(&browser, &app, "set?id=101", &["Updated order 200 (card)", "card Changed", "3 unchanged fields"]).await;

    browser.press("Change sets").await;
    browser.press("Older").await;
    browser.await_text(&["Inserted order 102"]).await;
    let place = browser.evaluate("(scrollTo(0, 1e5), scrollY)").await;
    browser.press("Set 3").await;
    browser.await_text(&["Change set 3"]).await;
    browser.evaluate("history.back()").await;
    browser.await_text(&["Inserted order 102", "Newest"]).await;
    assert!(place.as_f64() > Some(0.0) && browser.evaluate("scrollY").await == place, "{place}");

    browser.type_into("//select[@name = 'op']", "delete").await;
    browser.press("Search").await;
    assert!(!browser.await_text(&["Deleted order 27 and 3 items"]).await.contains("Inserted"));
    browser.press("Set 1").await;
    browser.await_text(&["Change set 1"]).await;
    browser.press("Undo").await;
    confirm(&browser, &["Undo change set 1?"], "Undo").await;
    browser.await_text(&["4 rows went back", "Undone", "by rita", "Went back"]).await;
    app.db.run("DELETE FROM orders WHERE id = 102").await;
    visit(&browser, &app, "set?id=2", &["Change set 2"]).await;
    browser.press("Undo").await;
    confirm(&browser, &["Nothing can go back"], "Close").await;

    app.set_rules(&[EMIT_ALL, &RULES.replace("1d", "2s")].concat());
    assert!(app.reload().await);
    change(&app, "insert: {id: 300}").await;
    visit(&browser, &app, "sets?table=orders&key=%20300", &["No change set matches"]).await;
    browser.press("Try the key without its white space.").await;
    browser.await_text(&["Inserted order 300"]).await;
    eventually("the window to close", async || (count(&browser, "td input").await == 0).then_some(())).await;
    visit(&browser, &app, "set?id=102", &["Change set 102", "Final"]).await;
    assert_eq!(count(&browser, ".heading button").await, 0);
    assert_eq!(browser.page_errors().await, [""; 0]);

    let reader = App::sign(&json!({"sub": "rob", "tenant_id": "acme"}));
    browser.open(&format!("{}/console#token={reader}", app.url)).await;
    browser.await_text(&["rob", "Nothing waits for your review"]).await;
    visit(&browser, &app, "sets", &["Inserted order 199"]).await;
    assert_eq!(count(&browser, "td input").await, 0);
    visit(&browser, &app, "set?id=3", &["Change set 3"]).await;
    assert_eq!(count(&browser, ".heading button").await, 0);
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
        tick(&browser, set).await;
    }
    browser.press("Undo selected").await;
    browser.await_text(&["Undo 2 change sets?"]).await;
    browser.press("Undo").await;
    app.db.await_count("change_sets WHERE state = 'undone'", 2).await;
    assert_eq!(app.db.count("prices").await, 2);
}
