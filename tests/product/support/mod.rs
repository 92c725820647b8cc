mod app;
mod backups;
mod brokers;
mod browser;
mod cluster;
mod database;
mod engine;
mod instance;
mod log;
mod process;
mod project;
mod proxy;
mod receiver;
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
pub use instance::{Instance, try_mutation};
pub use process::Process;
pub use project::{JWT_SECRET, Project, WEBHOOK_SECRET};
pub use proxy::Proxy;
pub use receiver::{Answer, Receiver, Request};
pub use server::Server;

/// Long enough for a loaded machine; only a failing test waits it out.
pub const PATIENCE: Duration = Duration::from_secs(300);

/// Asks until there is an answer. A costly question is asked less often, or it would slow what it waits for.
/// `AFTERWORD_TEST_PATIENCE`, in seconds, makes a failing test give up sooner.
pub async fn eventually<T>(what: &str, mut ask: impl AsyncFnMut() -> Option<T>) -> T {
    let started = Instant::now();
    let patience =
        std::env::var("AFTERWORD_TEST_PATIENCE").map_or(PATIENCE, |it| Duration::from_secs(it.parse().unwrap()));
    loop {
        let asked = Instant::now();
        if let Some(answer) = ask().await {
            return answer;
        }
        assert!(started.elapsed() < patience, "gave up waiting for {what}");
        let rest = (2 * asked.elapsed()).min(Duration::from_secs(1));
        tokio::time::sleep(Duration::from_millis(5) + started.elapsed() / 20 + rest).await;
    }
}

/// Prints the start of a failure's message beside the test's name. The harness alone would keep it until the suite ends.
fn report_panics_at_once() {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let default_hook = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            // The harness captures `println!`, but not the stream itself.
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

/// One table of a key and a number.
pub const COUNTERS: &str = "CREATE TABLE counters (id {key}, n integer)";
