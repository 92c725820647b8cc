//! Implements the store's traits for any `Driver`. `statements` builds the SQL, and the other modules decide which
//! statements share a transaction.

mod epochs;
mod events;
#[cfg(test)]
mod golden;
mod index_leases;
mod retention;
mod stalls;
mod statements;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use jiff::Timestamp;

use super::{Epochs, EventStores, IndexLease, LogStores, Prunable, Pruned, SourceTable, StallStore, Store};
use crate::db::sql::typed::{FromRow, Typed};
use crate::db::sql::{Driver, Query, SqlDatabase, Workload, quote};
use crate::db::{Access, Database, Deadline};
use crate::error::{Error, Result};
use crate::model::catalog::Table;
use crate::model::relay::{Refusal, RowCheck};
use crate::model::system_tables::{PolledTable, STALLS, SystemTables};
use crate::value::{Row, Value};
use epochs::{SqlEpochs, TrackedTable};
use events::SqlEvents;
use index_leases::SqlIndexLease;
use stalls::SqlStallStore;
use statements::index_leases::IndexLeaseSql;
use statements::{TableSql, migration};

pub use epochs::LocalStates;

pub struct SqlStore<D> {
    database: Arc<SqlDatabase<D>>,
    local: Arc<LocalStates>,
}

impl<D: Driver> SqlStore<D> {
    pub fn open(driver: D, local: Arc<LocalStates>) -> Arc<dyn Store> {
        Arc::new(Self { database: Arc::new(SqlDatabase(driver)), local })
    }

    async fn read<R: FromRow>(&self, query: Typed<D, R>) -> Result<Vec<R>> {
        self.database.fetch(Access::SingleRead, Workload::Requests, Deadline::distant(), query).await
    }

    fn epochs_for(&self, tracked: TrackedTable<D>) -> SqlEpochs<D> {
        SqlEpochs { database: self.database.clone(), tracked }
    }
}

#[async_trait]
impl<D: Driver> Store for SqlStore<D> {
    fn database(&self) -> &dyn Database {
        &*self.database
    }

    fn with_own_pool(&self, size: usize) -> anyhow::Result<Arc<dyn Store>> {
        Ok(Self::open(self.database.0.with_own_pool(size)?, self.local.clone()))
    }

    async fn format_version(&self, schema: &str) -> Result<Option<i64>> {
        Ok(self.read(statements::format_version(schema)).await?.pop().flatten())
    }

    async fn started_relays(&self, schema: &str) -> Result<Vec<String>> {
        self.read(statements::started_relays(schema)).await
    }

    async fn relay_markers(&self, schema: &str) -> Result<Vec<(String, Option<String>)>> {
        self.read(statements::relay_markers(schema)).await
    }

    async fn check_relay_rows(&self, relay: &PolledTable, check: &RowCheck) -> Result<Option<Refusal>> {
        let Some(query) = statements::relay::failing_row(relay, check) else { return Ok(None) };
        let rows = self.database.run(Access::ConsistentRead, Workload::Requests, Deadline::distant(), vec![query]);
        Ok(refusal(relay, check, rows.await?))
    }

    async fn registered_sources(&self, schema: &str, deployment: &str) -> Result<Vec<(String, bool)>> {
        let sources = self.read(statements::count_live_leases_by_source(schema, deployment)).await?;
        Ok(sources.into_iter().map(|(name, leases)| (name, leases > 0)).collect())
    }

    async fn has_undelivered_events(&self, outbox: &Table) -> Result<bool> {
        Ok(!self.read(statements::any_undelivered_event(outbox)).await?.is_empty())
    }

    fn migration(&self, system_tables: &SystemTables) -> Vec<String> {
        migration::statements::<D>(system_tables).into_iter().map(|statement| statement + D::STATEMENT_END).collect()
    }

    async fn migrate(&self, system_tables: &SystemTables) -> Result<()> {
        let statements = migration::statements::<D>(system_tables);
        let queries = statements.into_iter().map(|text| Query::command(text, Vec::new())).collect();
        self.database.run(Access::Write, Workload::Requests, Deadline::distant(), queries).await.map(drop)
    }

    fn event_stores(self: Arc<Self>, source: SourceTable, lease_ttl: Duration) -> EventStores {
        let sql = match source {
            SourceTable::Outbox(table) => TableSql::for_outbox(table),
            SourceTable::Relay(polled) => TableSql::for_relay(polled),
        };
        let epochs = self.epochs_for(TrackedTable::for_events(source, &self.local));
        event_stores(SqlEvents::new(self.database.clone(), sql, lease_ttl, Some(epochs)))
    }

    fn log_stores(
        self: Arc<Self>,
        schema: &str,
        slot: &str,
        has_sets: bool,
        lease_ttl: Duration,
    ) -> (EventStores, LogStores) {
        let table =
            SqlEvents::new(self.database.clone(), TableSql::for_retry_store(schema, slot, has_sets), lease_ttl, None);
        let log = LogStores {
            leadership: table.clone(),
            checkpoints: table.clone(),
            journal: table.clone(),
            cascade_indexes: table.clone(),
            retry_store: table.clone(),
            rewrites: table.clone(),
            sets: table.clone(),
            marks: table.clone(),
        };
        (event_stores(table), log)
    }

    fn epochs(self: Arc<Self>, source: SourceTable) -> Arc<dyn Epochs> {
        Arc::new(self.epochs_for(TrackedTable::for_events(source, &self.local)))
    }

    fn change_set_epochs(self: Arc<Self>, sets: &Table) -> Arc<dyn Epochs> {
        Arc::new(self.epochs_for(TrackedTable::for_change_sets(sets, &self.local)))
    }

    async fn prepare_change_set_id(&self, sets: &Table) -> Result<()> {
        if !self.local.for_table(&sets.full_name()).is_fresh() {
            self.epochs_for(TrackedTable::for_change_sets(sets, &self.local)).enter().await?;
        }
        Ok(())
    }

    fn record_change_set_id(&self, sets: &Table, id: i64) {
        self.local.for_table(&sets.full_name()).record_generated(id);
    }

    fn stall_store(self: Arc<Self>, schema: Option<&str>, deployment: &str) -> Arc<dyn StallStore> {
        let table = schema.map_or_else(|| quote(STALLS.name), |schema| D::table(schema, STALLS.name));
        Arc::new(SqlStallStore { database: self.database.clone(), table, deployment: deployment.to_owned() })
    }

    fn index_lease(self: Arc<Self>, leases: &Table, index: i64, definition: i64) -> Arc<dyn IndexLease> {
        let sql = IndexLeaseSql::new(D::table(&leases.schema, &leases.name), index, definition);
        Arc::new(SqlIndexLease { database: self.database.clone(), sql })
    }

    async fn prune(&self, tables: &SystemTables, kind: Prunable, cutoff: Timestamp, from: i64) -> Result<Pruned> {
        retention::prune(&self.database, tables, kind, cutoff, from).await
    }
}

fn event_stores<D: Driver>(table: Arc<SqlEvents<D>>) -> EventStores {
    EventStores {
        pending: table.clone(),
        parked: table.clone(),
        supersessions: table.clone(),
        registry: table.clone(),
        leases: table.clone(),
        controls: table.clone(),
        admin: table,
    }
}

/// `found` is the result of the check's statement.
fn refusal(polled: &PolledTable, check: &RowCheck, found: Vec<Row>) -> Option<Refusal> {
    let id = found.into_iter().next()?.pop().and_then(Value::into_text).unwrap_or_default();
    Some(check.refusal(&polled.table, &polled.relay, &id))
}

fn to_json(value: &impl serde::Serialize) -> Result<String> {
    serde_json::to_string(value).map_err(Error::internal)
}
