//! Helpers for projects that capture PostgreSQL's WAL or MySQL's binlog.

use serde_json::Value;

use super::{App, Engine, Project, WEBHOOK_SECRET, eventually};

impl Project {
    /// Creates a PostgreSQL project with its own slot and no outbox. `binlogged` is the counterpart for MySQL.
    pub async fn logged(schema: &str, rules: &str) -> Self {
        let project = Self::new(Engine::Postgres, schema, "").await.with_own_slot();
        project.set_rules_without_outbox(rules);
        project
    }

    pub async fn binlogged(schema: &str, rules: &str) -> Self {
        let project = Self::new(Engine::Mysql, schema, "").await;
        project.set_rules_without_outbox(rules);
        project
    }

    /// Names the slot after the database, because slot names are server-wide and the tests share a server.
    pub fn with_own_slot(self) -> Self {
        let slot = self.slot();
        self.with(&format!("log.slot = '{slot}'"))
    }

    pub fn slot(&self) -> String {
        self.db.name().to_owned()
    }

    pub fn set_rules_without_outbox(&self, rules: &str) {
        let rules = format!(":root {{ webhook-secret: {WEBHOOK_SECRET} }}\n{}\n", self.db.expand_schema(rules));
        self.write("afterword.rules", &rules);
    }

    /// Returns a FROM clause that selects the slot's row of `pg_replication_slots`.
    pub fn slot_row(&self) -> String {
        format!("pg_replication_slots WHERE slot_name = '{}'", self.slot())
    }

    /// Waits until every committed change is accepted or parked, and no snapshot is pending. Returns the status.
    pub async fn await_log_read(&self) -> Value {
        if self.db.engine == Engine::Mysql {
            let parts = |position: &str| {
                position.split_once(':').map(|(file, offset)| (file.to_owned(), offset.parse::<u64>().unwrap()))
            };
            let now = parts(&self.db.binlog_position().await);
            let has_reached = |status: Value| status["log"]["position"].as_str().and_then(parts) >= now;
            eventually("the binlog", async || has_reached(self.json("status")).then_some(())).await;
        } else {
            let now = self.db.rows("SELECT pg_current_wal_lsn()").await.remove(0);
            self.db.await_count(&format!("{} AND confirmed_flush_lsn >= '{now}'", self.slot_row()), 1).await;
        }
        eventually("the snapshots", async || {
            Some(self.json("status")).filter(|status| status["log"]["snapshots_owed"].as_array().unwrap().is_empty())
        })
        .await
    }

    /// Waits until no sink has a backlog. Returns the events accepted since the last call, in order of arrival.
    pub async fn logged_events(&self) -> Vec<Value> {
        self.await_log_read().await;
        let is_idle = |status: Value| status["sinks"].as_array().unwrap().iter().all(|sink| sink["backlog"] == 0);
        eventually("the parked events", async || is_idle(self.json("status")).then_some(())).await;
        self.receiver.take_accepted()
    }
}

impl App {
    /// Waits until `/readyz` returns 503 with a body that contains `words`.
    pub async fn await_unready(&self, words: &str) {
        eventually(words, async || {
            let reply = self.get("/readyz").await;
            (reply.status == 503 && reply.text.contains(words)).then_some(())
        })
        .await;
    }
}
