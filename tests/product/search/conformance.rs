//! A search index as a destination of the suite that all sinks share.

use reqwest::Method;
use serde_json::json;

use super::{Index, await_backfills};
use crate::sinks::conformance::{Contents, Destination, Login, run};
use crate::support::{App, Gateway, SEARCH_KEY, SearchEngine};

struct Counters<'a> {
    engine: &'a mut SearchEngine,
    index: Index,
    tls: Gateway,
}

#[tokio::test]
async fn meilisearch_conforms() {
    conforms(&mut SearchEngine::meilisearch("--http-payload-size-limit 1MB").await).await;
}

/// The engine must refuse requests of more than a megabyte.
pub async fn conforms(engine: &mut SearchEngine) {
    let index = Index::new(engine, "counters");
    let tls = Gateway::tls(&engine.server.address()).await;
    run(&mut Counters { engine, index, tls }).await;
}

impl Counters<'_> {
    async fn block_writes(&self, is_blocked: bool) {
        self.index.call(Method::PUT, "/_settings", json!({ "index.blocks.write": is_blocked })).await.ok_json();
    }
}

impl Destination for Counters<'_> {
    const TOO_LARGE: Option<&'static str> = Some("larger than the engine takes");

    fn settings(&self) -> String {
        format!("type = '{}'\nurl = '{}'\napi-key = '{SEARCH_KEY}'", self.engine.kind, self.engine.url())
    }

    async fn contents(&mut self) -> Contents {
        Contents::Rows(self.index.documents().await.into_values().collect())
    }

    async fn await_start(&self, app: &App) {
        await_backfills(app, 1).await;
    }

    async fn crash(&mut self) -> Option<&'static str> {
        self.engine.kill();
        Some("refused")
    }

    async fn start(&mut self) {
        self.engine.start().await;
    }

    fn hang(&mut self) {
        self.engine.server.signal("STOP");
    }

    /// OpenSearch blocks an index when its disk is nearly full. Meilisearch has no such switch.
    async fn fill(&mut self) -> Option<&'static str> {
        (self.engine.kind == "opensearch").then_some(())?;
        self.block_writes(true).await;
        Some("cluster_block_exception")
    }

    async fn make_room(&mut self) {
        self.block_writes(false).await;
    }

    async fn add_undeliverable(&mut self, app: &App) -> Option<&'static str> {
        app.db.run("INSERT INTO __outbox (aggregate, op, payload) VALUES ('main.counters', 'insert', '{}')").await;
        Some("does not name a row")
    }

    /// This OpenSearch has no logins, so `failures` has the test of a wrong key, with Meilisearch.
    fn secure_settings(&self, Login { host, .. }: &Login) -> String {
        format!("url = 'https://{host}:{}'", self.tls.port)
    }
}
