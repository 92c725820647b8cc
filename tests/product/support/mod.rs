//! Shared test support. A test creates a `Project` (files, database, webhook `Receiver`) and serves it to get an `App`.

mod app;
mod backups;
mod brokers;
mod browser;
mod cluster;
mod database;
mod engine;
mod gateway;
mod instance;
mod log;
mod process;
mod project;
mod proxy;
mod queues;
mod rabbitmq_node;
mod receiver;
mod search_engines;
mod server;
pub mod triggers;
pub mod tsql;

use std::io::Write;
use std::sync::Once;
use std::time::{Duration, Instant};

pub use app::{App, Reply, client};
pub use backups::Recovery;
pub use brokers::{Nats, Tansu};
pub use browser::Browser;
pub use cluster::{Cluster, pooler};
pub use database::Database;
pub use engine::Engine;
pub use gateway::{Gateway, certificate};
pub use instance::{Instance, try_mutation};
pub use process::Process;
pub use project::{JWT_SECRET, Project, WEBHOOK_SECRET};
pub use proxy::Proxy;
pub use queues::{PASSWORD, RabbitMq, Redis, url_with_login};
pub use receiver::{Answer, Receiver, Request};
pub use search_engines::{SEARCH_KEY, SearchEngine};
pub use server::Server;

/// The timeout of every wait. It is long enough for a loaded machine, and only a failing test reaches it.
pub const PATIENCE: Duration = Duration::from_secs(300);

/// Polls until `poll` returns `Some`. A slow poll is repeated less often, so that it does not delay what it waits for.
/// Set `AFTERWORD_TEST_PATIENCE` to a number of seconds to make a failing test give up sooner.
pub async fn eventually<T>(what: &str, mut poll: impl AsyncFnMut() -> Option<T>) -> T {
    let started = Instant::now();
    let patience =
        std::env::var("AFTERWORD_TEST_PATIENCE").map_or(PATIENCE, |it| Duration::from_secs(it.parse().unwrap()));
    loop {
        let poll_started = Instant::now();
        if let Some(value) = poll().await {
            return value;
        }
        assert!(started.elapsed() < patience, "gave up waiting for {what}");
        let pause = (2 * poll_started.elapsed()).min(Duration::from_secs(1));
        tokio::time::sleep(Duration::from_millis(5) + started.elapsed() / 20 + pause).await;
    }
}

/// Prints the start of a panic's message immediately. The test harness would buffer it until the suite ends.
fn report_panics_at_once() {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let default_hook = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            // The harness captures `println!`, but not direct writes to standard output.
            _ = writeln!(std::io::stdout(), "{:.1500}", panic.to_string());
            default_hook(panic);
        }));
    });
}

#[track_caller]
pub fn assert_contains(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in:\n{text}");
    }
}

/// Customers, their orders, and those orders' items.
pub const SHOP: &str = "
    CREATE TABLE customers (id {key}, name text NOT NULL, email text CONSTRAINT unique_email UNIQUE);
    CREATE TABLE orders (id {key}, customer_id integer REFERENCES customers ON DELETE CASCADE,
        status text NOT NULL DEFAULT 'placed', note text);
    CREATE TABLE order_items (id {key}, order_id integer NOT NULL REFERENCES orders ON DELETE CASCADE,
        sku text, qty integer NOT NULL DEFAULT 1 CONSTRAINT positive_qty CHECK (qty > 0));";

pub const EMIT_ALL: &str = "* { emit-events: insert, update, delete }";

/// One table, with a key and a number.
pub const COUNTERS: &str = "CREATE TABLE counters (id {key}, n integer)";
