//! Change sets, holds, history and replay for writes that other programs make, from the log.

mod access;
mod context;
mod erasure;
mod finding;
mod holds;
mod kills;
mod pages;
mod previous;
mod properties;
mod replay;
mod undoing;
mod unsent;

use serde_json::{Value, json};

use crate::log::{logged, summaries};
use crate::support::{App, Engine, Project, Reply, eventually};

const ORDERS: &str = "CREATE TABLE orders (id integer PRIMARY KEY, status text, note text);
    INSERT INTO orders VALUES (1, 'placed', 'a'), (2, 'placed', 'b'), (3, 'placed', 'c')";
const UNDOABLE: &str = "* { capture: log; emit-events: insert, update, delete; deferrable: enabled; undo-window: 1h }";

async fn project(engine: Engine, schema: &str, rules: &str) -> Project {
    logged(engine, schema, rules).await.with("log.snapshot = 'never'")
}

async fn orders(engine: Engine, more_rules: &str) -> App {
    project(engine, ORDERS, &format!("{UNDOABLE} {more_rules}")).await.serve().await
}

/// Returns the statement by which a transaction declares its context.
fn declare(engine: Engine, context: &str) -> String {
    match engine {
        Engine::Mysql => format!("INSERT INTO __afterword_context (context) VALUES ('{context}')"),
        _ => format!("SELECT pg_logical_emit_message(true, 'afterword', '{context}')"),
    }
}

fn operator() -> Value {
    json!({ "sub": "olga", "roles": ["operator"] })
}

async fn call(app: &App, name: &str, input: Value) -> Reply {
    app.console(&operator(), &format!("sets.{name}"), input).await
}

async fn sets(app: &App, selector: Value) -> Vec<Value> {
    serde_json::from_value(call(app, "list", selector).await.ok_json()["sets"].take()).unwrap()
}

/// Commits the statements as one transaction, and returns the id of its change set, or `None` if a statement fails.
async fn try_commit(app: &App, statements: &str) -> Option<String> {
    let actor = format!("writer-{}", fastrand::u64(..));
    let context = declare(app.db.engine, &json!({ "actor": actor }).to_string());
    app.db.try_transaction(&format!("{context}; {statements}")).await.then_some(())?;
    let set = eventually("the change set", async || sets(app, json!({ "actor": actor })).await.pop()).await;
    Some(set["id"].as_str().unwrap().to_owned())
}

async fn commit(app: &App, statements: &str) -> String {
    try_commit(app, statements).await.unwrap_or_else(|| panic!("{statements} failed"))
}

async fn undo(app: &App, id: &str) -> Value {
    call(app, "undo", json!({ "id": id })).await.ok_json()
}

async fn show(app: &App, id: &str) -> Value {
    call(app, "show", json!({ "id": id })).await.ok_json()
}

/// Runs `afterword changes` as an operator. `command` is split at spaces.
fn changes(project: &Project, command: &str) -> String {
    project.succeed(&as_operator(command))
}

fn as_operator(command: &str) -> Vec<&str> {
    ["changes"].into_iter().chain(command.split(' ')).chain(["--role", "operator"]).collect()
}

/// Returns the summaries of all events that are not held, once they have been sent.
async fn sent(app: &App) -> Vec<String> {
    summaries(app.logged_events().await)
}

async fn all_orders(app: &App) -> Vec<String> {
    app.db.rows("SELECT * FROM orders ORDER BY id").await
}

const PLACED: [&str; 3] = ["1|placed|a", "2|placed|b", "3|placed|c"];
