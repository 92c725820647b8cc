//! The search sinks, against real engines.

mod conformance;
mod documents;
mod failures;
mod holds;
mod index;
mod loading;
mod properties;

use serde_json::json;

use crate::support::{Engine, Project, SearchEngine, eventually};
use index::Index;

/// Orders with their customers, their items, and the items' products.
const SHOP: &str = "
    CREATE TABLE customers (id integer PRIMARY KEY, name text, email text);
    CREATE TABLE products (id integer PRIMARY KEY, name text);
    CREATE TABLE orders (id integer PRIMARY KEY, customer_id integer, status text,
        FOREIGN KEY (customer_id) REFERENCES customers ON DELETE SET NULL);
    CREATE TABLE items (id integer PRIMARY KEY, order_id integer NOT NULL, product_id integer, qty integer,
        FOREIGN KEY (order_id) REFERENCES orders ON DELETE CASCADE, FOREIGN KEY (product_id) REFERENCES products);
    INSERT INTO customers VALUES (1, 'Ann', 'ann@example.com'), (2, 'Bob', 'bob@example.com');
    INSERT INTO products VALUES (1, 'pen'), (2, 'ink');
    INSERT INTO orders VALUES (1, 1, 'placed'), (2, 1, 'placed');
    INSERT INTO items VALUES (1, 1, 1, 5), (2, 1, 2, 6)";
const WITH_INCLUDES: &str = "tables = ['orders'], include = { orders = ['customers', 'items.products'] }";
const FROM_THE_LOG: &str = "* { capture: log; emit-events: insert, update, delete }";

/// Gives the project a sink called `search`, whose `keys` are those of an inline table. Returns its index of `table`.
/// The name of each index begins with one of the project's own, so that projects can share an engine.
fn add_sink(project: &mut Project, engine: &SearchEngine, keys: &str, table: &str) -> Index {
    let prefix = format!("p{:x}", fastrand::u64(..));
    let (kind, url) = (engine.kind, engine.url());
    let key = crate::support::SEARCH_KEY;
    project.configure(&format!(
        "sinks.search = {{ type = '{kind}', url = '{url}', api-key = '{key}', index = '{prefix}-{{table}}', {keys} }}"
    ));
    Index::new(engine, &format!("{prefix}-{table}"))
}

/// Waits until the sink has requested a backfill for each of its `indexes`, and none is running.
async fn await_backfills(project: &Project, indexes: usize) {
    project.db.await_count("__afterword_backfills", indexes).await;
    eventually("the backfills", async || (project.json("status")["backfills"] == json!([])).then_some(())).await;
}

/// OpenSearch is slow to start, so one server runs all of its cases.
#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn every_case_holds_for_opensearch() {
    let mut engine = SearchEngine::opensearch("http.max_content_length: 1mb").await;
    documents::follow_api_writes(&engine, Engine::Sqlite).await;
    documents::follow_keys_and_barriers(&engine, Engine::Postgres).await;
    failures::refused_documents_die_alone(&engine).await;
    failures::a_deleted_index_is_filled_again(&engine).await;
    conformance::conforms(&mut engine).await;
    properties::the_index_ends_equal_to_the_join(&mut engine, Engine::Postgres).await;
}
