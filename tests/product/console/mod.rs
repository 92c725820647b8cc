//! The console: its pages in a browser, its access control, and its API calls on every database.

mod access;
mod brokers;
mod calls;
mod frame;
mod pages;
mod set_calls;
mod set_pages;
mod shop;

use serde_json::{Value, json};

use crate::support::{App, Browser, EMIT_ALL, Engine, Project, eventually};

const SCHEMA: &str = "CREATE TABLE notes (id varchar(100) PRIMARY KEY, org text, body text);
    CREATE TABLE prices (id {key}, org text, cents bigint, label text, version integer);
    CREATE TABLE refunds (id {key}, org text, cents integer, version integer)";
const RULES: &str = "* { tenant-filter: org }
    prices, refunds { deferrable: enabled; undo-window: 1d; concurrency-token: version; history: enabled }
    refunds { hold-events: until-approved; approver-role: finance }";

/// Returns a project in which an event becomes a dead letter at its first rejection.
async fn project(engine: Engine) -> Project {
    Project::new(engine, SCHEMA, &[EMIT_ALL, RULES].concat()).await.with("dispatch.max-attempts = 1")
}

pub fn operator(tenant: Option<&str>) -> Value {
    json!({"sub": "olga", "tenant_id": tenant, "roles": ["operator", "finance"]})
}

async fn write(app: &App, tenant: &str, field: &str) {
    app.as_tenant(tenant, &format!("mutation {{ {field} }}")).await.data();
}

async fn add_note(app: &App, tenant: &str, id: &str) {
    write(app, tenant, &format!("notes(insert: {{id: {}}})", json!(id))).await;
}

/// Repeats a console call until `is_wanted` accepts the response.
async fn await_answer(app: &App, call: &str, input: Value, is_wanted: impl Fn(&Value) -> bool) -> Value {
    let ask = async || Some(app.console(&operator(None), call, input.clone()).await.ok_json()).filter(&is_wanted);
    eventually(&format!("an answer to {call}"), ask).await
}

/// Returns the given member of each object in a list.
fn pluck(list: &Value, member: &str) -> Value {
    list.as_array().unwrap().iter().map(|item| item[member].clone()).collect()
}

pub async fn signed_in(app: &App, claims: &Value) -> Browser {
    let browser = Browser::start().await;
    sign_in(&browser, app, claims).await;
    browser
}

pub async fn sign_in(browser: &Browser, app: &App, claims: &Value) {
    browser.open(&format!("{}/console#token={}", app.url, App::sign(claims))).await;
    browser.await_text(&["Sign out"]).await;
}

/// Waits until an element that matches the CSS selector has all of `parts` in its text, and returns that text.
pub async fn await_element(browser: &Browser, selector: &str, parts: &[&str]) -> String {
    let script = format!("Array.from(document.querySelectorAll({}), (it) => it.innerText)", json!(selector));
    eventually(&format!("{parts:?} in {selector}"), async || {
        let texts: Vec<String> = serde_json::from_value(browser.evaluate(&script).await).unwrap();
        texts.into_iter().find(|text| parts.iter().all(|part| text.contains(part)))
    })
    .await
}

async fn visit(browser: &Browser, app: &App, page: &str, parts: &[&str]) -> String {
    browser.open(&format!("{}/console#/{page}", app.url)).await;
    browser.await_text(parts).await
}
