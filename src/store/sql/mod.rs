//! The store's traits in standard SQL, over each database's dialect and driver.

mod epochs;
mod events;
#[cfg(all(test, feature = "sqlserver"))]
mod golden;
mod migration;
mod relay;
mod retention;
mod stalls;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use jiff::Timestamp;

use super::{Epochs, EventStores, LogStores, Prunable, Pruned, Queue, StallStore, Store};
use crate::db::sql::{Driver, Query, SqlDatabase, Workload};
use crate::db::{Access, Database, Deadline};
use crate::error::Result;
use crate::model::catalog::Table;
use crate::model::system_tables::change_sets::outbox::SUPPRESSED;
use crate::model::system_tables::{FORMAT, LEASES, RELAYS, SINKS, SystemTables};
use crate::value::{Kind, Row, Value};
use epochs::{Series, SqlEpochs, TableEpochs};
use events::{SqlOutbox, TableSql};
use stalls::SqlStallStore;

pub use epochs::LocalStates;

pub struct SqlStore<D> {
    database: SqlDatabase<D>,
    local: Arc<LocalStates>,
}

impl<D: Driver> SqlStore<D> {
    pub fn open(driver: D, local: Arc<LocalStates>) -> Arc<dyn Store> {
        Arc::new(Self { database: SqlDatabase(driver), local })
    }

    fn driver(&self) -> &D {
        &self.database.0
    }

    async fn run(
        &self,
        access: Access,
        workload: Workload,
        deadline: Deadline,
        queries: Vec<Query<D>>,
    ) -> Result<Vec<Row>> {
        self.database.run(access, workload, deadline, queries).await
    }
}

#[async_trait]
impl<D: Driver> Store for SqlStore<D> {
    fn database(&self) -> &dyn Database {
        &self.database
    }

    fn with_own_pool(&self, size: usize) -> anyhow::Result<Arc<dyn Store>> {
        Ok(Self::open(self.driver().with_own_pool(size)?, self.local.clone()))
    }

    async fn format_version(&self, schema: &str) -> Result<Option<i64>> {
        let query =
            Query::of_integers(format!("SELECT max(version) FROM {}", D::table(schema, FORMAT.name)), Vec::new(), 1);
        let rows = self.run(Access::SingleRead, Workload::Requests, Deadline::distant(), vec![query]).await?;
        Ok(rows.first().and_then(|row| row[0].as_int()))
    }

    async fn started_relays(&self, schema: &str) -> Result<Vec<String>> {
        let query =
            Query::new(format!("SELECT name FROM {}", D::table(schema, RELAYS.name)), Vec::new(), vec![Kind::Text]);
        let rows = self.run(Access::SingleRead, Workload::Requests, Deadline::distant(), vec![query]).await?;
        Ok(rows.into_iter().flatten().filter_map(Value::into_text).collect())
    }

    async fn registered_outboxes(&self, schema: &str, deployment: &str) -> Result<Vec<(String, bool)>> {
        let mut params = Vec::new();
        let [sinks, leases] = [SINKS.name, LEASES.name].map(|name| D::table(schema, name));
        let text = format!(
            "SELECT s.outbox, count(l.lease_id) FROM {sinks} s \
             LEFT JOIN {leases} l ON l.sink_id = s.sink_id AND l.expires_ms > {} \
             WHERE s.deployment = {} GROUP BY s.outbox",
            D::NOW_MILLIS,
            D::text(&mut params, deployment),
        );
        let query = Query::new(text, params, vec![Kind::Text, Kind::BigInt]);
        let rows = self.run(Access::SingleRead, Workload::Requests, Deadline::distant(), vec![query]).await?;
        Ok(rows.iter().filter_map(|row| Some((row[0].as_text()?.into_owned(), row[1].as_int()? > 0))).collect())
    }

    async fn has_undelivered_events(&self, outbox: &Table) -> Result<bool> {
        let table = D::table(&outbox.schema, &outbox.name);
        let mut rows = format!("1 FROM {table} t WHERE t.dispatched_at IS NULL");
        if outbox.column_named("state").is_some() {
            rows += &format!(" AND coalesce(t.state, '') <> '{SUPPRESSED}'");
        }
        let query = Query::of_integers(D::select_first(1, &rows), Vec::new(), 1);
        Ok(!self.run(Access::SingleRead, Workload::Requests, Deadline::distant(), vec![query]).await?.is_empty())
    }

    fn migration(&self, system_tables: &SystemTables) -> Vec<String> {
        migration::statements::<D>(system_tables).into_iter().map(|statement| statement + D::STATEMENT_END).collect()
    }

    async fn migrate(&self, system_tables: &SystemTables) -> Result<()> {
        let statements = migration::statements::<D>(system_tables);
        let queries = statements.into_iter().map(|text| Query::command(text, Vec::new())).collect();
        self.run(Access::Write, Workload::Requests, Deadline::distant(), queries).await.map(drop)
    }

    fn outbox(self: Arc<Self>, queue: Queue, lease: Duration) -> EventStores {
        let sql = match queue {
            Queue::Outbox(table) => TableSql::of_outbox(table),
            Queue::Relay(polled) => TableSql::of_relay(polled),
        };
        let series = Series::of_queue(queue, &self.local);
        event_stores(Arc::new(SqlOutbox::new(self, sql, lease).with_epochs(series)))
    }

    fn log_store(self: Arc<Self>, schema: &str, slot: &str, lease: Duration) -> (EventStores, LogStores) {
        let table = Arc::new(SqlOutbox::new(self, TableSql::of_retry_store(schema, slot), lease));
        let log = LogStores {
            leadership: table.clone(),
            checkpoints: table.clone(),
            journal: table.clone(),
            cascade_indexes: table.clone(),
            retry_store: table.clone(),
        };
        (event_stores(table), log)
    }

    fn epochs(self: Arc<Self>, queue: Queue) -> Arc<dyn Epochs> {
        Arc::new(TableEpochs { series: Series::of_queue(queue, &self.local), database: self })
    }

    fn epochs_of_sets(self: Arc<Self>, sets: &Table) -> Arc<dyn Epochs> {
        Arc::new(TableEpochs { series: Series::of_change_sets(sets, &self.local), database: self })
    }

    async fn prepare_set_id(&self, sets: &Table) -> Result<()> {
        if !self.local.of(&sets.full_name()).is_fresh() {
            SqlEpochs { database: self, series: &Series::of_change_sets(sets, &self.local) }.enter().await?;
        }
        Ok(())
    }

    fn note_set_id(&self, sets: &Table, id: i64) {
        self.local.of(&sets.full_name()).note_generated(id);
    }

    fn stall_store(self: Arc<Self>, schema: Option<&str>, deployment: &str) -> Arc<dyn StallStore> {
        Arc::new(SqlStallStore::new(self, schema, deployment))
    }

    async fn prune(
        &self,
        system_tables: &SystemTables,
        store: Prunable,
        cutoff: Timestamp,
        from: i64,
    ) -> Result<Pruned> {
        retention::prune(self, system_tables, store, cutoff, from).await
    }
}

fn event_stores<D: Driver>(table: Arc<SqlOutbox<D>>) -> EventStores {
    EventStores {
        pending: table.clone(),
        parked: table.clone(),
        supersessions: table.clone(),
        registry: table.clone(),
        leases: table.clone(),
        admin: table,
    }
}

/// A cell that is known to hold an integer.
fn integer(value: &Value) -> i64 {
    value.as_int().unwrap_or(0)
}

/// The first cell of each row.
fn integers(rows: Vec<Row>) -> Vec<i64> {
    rows.iter().map(|row| integer(&row[0])).collect()
}
