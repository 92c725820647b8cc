//! The query editor, in a real browser.

use serde_json::{Value, json};

use crate::support::Engine::Sqlite;
use crate::support::{App, Browser, SHOP, client};

const QUERY: &str = "//textarea[@id='query']";
const ARROW_DOWN: char = '\u{E015}';
const CONTROL: char = '\u{E009}';

async fn value_of(browser: &Browser, id: &str) -> Value {
    browser.evaluate(&format!("document.getElementById('{id}').value")).await
}

async fn replace(browser: &Browser, id: &str, keys: &str) {
    browser.evaluate(&format!("document.getElementById('{id}').value = ''")).await;
    browser.type_into(&format!("//*[@id='{id}']"), keys).await;
}

/// Returns the names that Ctrl+Space offers at the `|`.
async fn suggestions(browser: &Browser, text: &str) -> String {
    let script = format!(
        "(query.value = {}, query.setSelectionRange({1}, {1}),
          query.dispatchEvent(new KeyboardEvent('keydown', {{key: ' ', ctrlKey: true}})),
          [...document.querySelectorAll('#suggestions:not([hidden]) li')].map(it => it.firstChild.data).join(' '))",
        json!(text.replace('|', "")),
        text.find('|').unwrap(),
    );
    browser.evaluate(&script).await.as_str().unwrap().to_owned()
}

#[tokio::test]
async fn the_editor_completes_searches_and_runs_once() {
    let app = App::start(Sqlite, SHOP, "").await;
    let url = format!("{}/graphql", app.url);
    let page = client().get(&url).header("accept", "text/html").send().await.unwrap();
    assert!(page.headers()["content-security-policy"].to_str().unwrap().starts_with("default-src 'none'"));
    let browser = Browser::start().await;
    browser.open(&url).await;
    browser.await_text(&["Paste a token"]).await;
    replace(&browser, "token", &format!("Bearer {}\t", App::sign(&json!({"sub": "ann"})))).await;
    browser.await_text(&["orders_returning"]).await;
    browser.press("Run").await;
    browser.await_text(&["HTTP 200", "\"total\": 0"]).await;

    replace(&browser, "search", "SKU").await;
    let found = browser.await_text(&["order_items.sku", "order_items_returning.sku"]).await;
    assert!(!found.contains("orders_batch"), "{found}");

    for (text, expected) in [
        ("mu|", "mutation"),
        ("{ ord| }", "order_items orders"),
        ("{ orders { | } }", "data total offset limit __typename @include @skip"),
        ("{ a: orders(limit: 1) { data { status customers { em|", "email"),
        ("{ orders(filter: {and: [{id: {_in: [1, 2]}}, {note: {sta|", "_starts_with _nstarts_with"),
        (r#"{ orders(filter: {note: {_eq: "})"}}, sort: [id_asc, not|"#, "note_asc note_desc"),
        ("{ orders(filter: {note: {_null: |", "true false"),
        ("query Q($rows: Int) { orders(limit: $|) }", "$rows"),
        ("mutation($v: [Insert_c|", "Insert_customers"),
        ("query A { __typename } mutation B { orders(insert: {sta|", "status"),
        ("mutation A { changeSetId } { orders_|", ""),
        ("{ orders { data { ...| } } } fragment Row on orders { id }", "on Row"),
        ("fragment Row on orders { ... @skip(if: true) { no|", "note"),
        ("{ orders { data { ... on orders { no|", "note"),
        ("{ # ord|", ""),
        ("{ orders(filter: {note: {_eq: \"tr|", ""),
    ] {
        assert_eq!(suggestions(&browser, text).await, expected, "{text}");
    }
    replace(&browser, "query", &format!("{{ ord{ARROW_DOWN}\n {{ tot\t }} }}")).await;
    assert_eq!(value_of(&browser, "query").await, "{ orders { total } }");

    let two = "query Count { orders { total } } mutation Add($v: Insert_orders) { added: orders(insert: $v) }";
    replace(&browser, "query", two).await;
    replace(&browser, "variables", r#"{"v": {"note": "kept"}}"#).await;
    assert_eq!(value_of(&browser, "operation").await, "Add");
    browser.open(&url).await;
    browser.await_text(&["orders_returning"]).await;
    assert_eq!(value_of(&browser, "operation").await, "Count");
    browser.click("//option[. = 'Add']").await;
    browser.press("Run").await;
    browser.await_text(&["\"added\": 1"]).await;
    // The second click of a double click, and a held Ctrl+Enter, after the answer has arrived.
    let repeats = "(run.dispatchEvent(new MouseEvent('click', {detail: 2})),
        document.dispatchEvent(new KeyboardEvent('keydown', {key: 'Enter', ctrlKey: true, repeat: true})), run.disabled)";
    assert_eq!(browser.evaluate(repeats).await, false);
    browser.click("//option[. = 'Count']").await;
    browser.evaluate("query.focus()").await;
    browser.type_into(QUERY, &format!("{CONTROL}\n")).await;
    browser.await_text(&["\"total\": 1"]).await;
    assert_eq!(app.db.rows("SELECT note FROM orders").await, ["kept"]);
    assert_eq!(browser.page_errors().await, [""; 0]);
}
