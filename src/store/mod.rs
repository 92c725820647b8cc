//! Afterword's system tables, behind one small trait for each concern. `sql` implements the traits for every database.

mod admin_queries;
mod backfills;
mod bitmaps;
mod catch_up;
mod controls;
mod deliveries;
mod dispositions;
mod epochs;
mod index_leases;
mod leases;
mod log;
mod log_sets;
mod marks;
mod rewrites;
mod sink_set;
mod sql;
mod stalls;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use jiff::Timestamp;

use crate::db::{self, AnyDriver, Database};
use crate::error::Result;
use crate::model::catalog::Table;
use crate::model::relay::{Refusal, RowCheck};
use crate::model::system_tables::{PolledTable, SystemTables};
use crate::model::{self, Model};
use sql::{LocalStates, SqlStore};

pub use admin_queries::*;
pub use backfills::*;
pub use bitmaps::*;
pub use catch_up::CatchUpTimeout;
pub use controls::*;
pub use deliveries::*;
pub use dispositions::*;
pub use epochs::*;
pub use index_leases::*;
pub use leases::*;
pub use log::*;
pub use log_sets::*;
pub use marks::*;
pub use rewrites::*;
pub use sink_set::SinkSet;
pub use stalls::*;

/// The system tables of one event table. Each caller takes only the parts that it needs.
pub struct EventStores {
    pub pending: Arc<dyn PendingEvents>,
    pub parked: Arc<dyn ParkedEvents>,
    pub supersessions: Arc<dyn Supersessions>,
    pub registry: Arc<dyn SinkRegistry>,
    pub leases: Arc<dyn Leases>,
    pub controls: Arc<dyn SinkControls>,
    pub admin: Arc<dyn AdminQueries>,
}

/// The additional system tables of a log capture.
#[derive(Clone)]
pub struct LogStores {
    pub leadership: Arc<dyn Leadership>,
    pub checkpoints: Arc<dyn Checkpoints>,
    pub journal: Arc<dyn Journal>,
    pub cascade_indexes: Arc<dyn CascadeIndexes>,
    pub retry_store: Arc<dyn RetryStore>,
    pub rewrites: Arc<dyn LogRewrites>,
    /// These two need the tables of `SystemTables::require_log_sets`.
    pub sets: Arc<dyn LogSets>,
    pub marks: Arc<dyn Marks>,
}

/// The system tables of one database, over one pool of connections.
#[async_trait]
pub trait Store: Send + Sync {
    /// The user's tables in the same database, over the same pool.
    fn database(&self) -> &dyn Database;
    /// The same database over a separate pool of `size` connections, so that neither's users can starve the other's.
    fn with_own_pool(&self, size: usize) -> anyhow::Result<Arc<dyn Store>>;

    /// Returns the format version of the system tables in `schema`, if one is recorded.
    async fn format_version(&self, schema: &str) -> Result<Option<i64>>;
    /// Returns the polled tables that `migrate` has prepared, according to the system tables in `schema`.
    async fn started_relays(&self, schema: &str) -> Result<Vec<String>>;
    /// Returns the same tables, each with its stored marker. Format 1 has no column for that.
    async fn relay_markers(&self, schema: &str) -> Result<Vec<(String, Option<String>)>>;
    /// Returns the refusal for a row that fails the check, if there is one. The relay may also read the log.
    async fn check_relay_rows(&self, relay: &PolledTable, check: &RowCheck) -> Result<Option<Refusal>>;
    /// Returns the sources for which the deployment has sinks registered in `schema`, each with whether an instance is
    /// delivering from it.
    async fn registered_sources(&self, schema: &str, deployment: &str) -> Result<Vec<(String, bool)>>;
    /// Returns whether the outbox has events that are pending, held or dead.
    async fn has_undelivered_events(&self, outbox: &Table) -> Result<bool>;
    /// Returns the statements that add what the system tables lack, with terminators for a script.
    fn migration(&self, system_tables: &SystemTables) -> Vec<String>;
    async fn migrate(&self, system_tables: &SystemTables) -> Result<()>;

    /// `lease_ttl` also bounds how long a frozen process can keep the event table's rows locked.
    fn event_stores(self: Arc<Self>, source: SourceTable, lease_ttl: Duration) -> EventStores;
    /// `has_sets` says whether the tables of the log's change sets exist.
    fn log_stores(
        self: Arc<Self>,
        schema: &str,
        slot: &str,
        has_sets: bool,
        lease_ttl: Duration,
    ) -> (EventStores, LogStores);
    fn epochs(self: Arc<Self>, source: SourceTable) -> Arc<dyn Epochs>;
    fn change_set_epochs(self: Arc<Self>, sets: &Table) -> Arc<dyn Epochs>;
    /// Call before a change set may be opened, so that it does not reuse the id of one that the database has lost.
    async fn prepare_change_set_id(&self, sets: &Table) -> Result<()>;
    /// Call once a change set has committed.
    fn record_change_set_id(&self, sets: &Table, id: i64);
    /// Without a `schema`, the table of stalls is in the default schema.
    fn stall_store(self: Arc<Self>, schema: Option<&str>, deployment: &str) -> Arc<dyn StallStore>;

    fn index_lease(self: Arc<Self>, leases: &Table, index: i64, definition: i64) -> Arc<dyn IndexLease>;

    /// Deletes the rows that were finished before `cutoff`, among the next batch of rows from the id `from` on.
    async fn prune(&self, tables: &SystemTables, kind: Prunable, cutoff: Timestamp, from: i64) -> Result<Pruned>;
}

impl dyn Store + '_ {
    /// Returns the refusal of the first of the checks that a row fails.
    pub async fn first_refusal(&self, relay: &PolledTable, checks: &[RowCheck]) -> Result<Option<Refusal>> {
        for check in checks {
            if let Some(refusal) = self.check_relay_rows(relay, check).await? {
                return Ok(Some(refusal));
            }
        }
        Ok(None)
    }

    /// Checks the rows that a snapshot of the table would send, if it is a relay.
    pub async fn check_logged_relay(&self, model: &Model, table: &model::Table) -> Result<Option<Refusal>> {
        let Some(relay) = table.relay.clone() else { return Ok(None) };
        let rows = PolledTable { table: Table::clone(table), relay, system_schema: model.default_schema.clone() };
        self.first_refusal(&rows, &rows.relay.row_checks()).await
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Prunable {
    Events,
    ChangeSets,
}

#[derive(Default)]
pub struct Pruned {
    pub deleted: usize,
    /// The id to continue from, or `None` if the remaining rows are too recent.
    pub next: Option<i64>,
}

/// Checks the URL, and connects only on first use. Relative paths start from `directory`.
pub fn open(url: &str, pool: usize, directory: &Path) -> anyhow::Result<Arc<dyn Store>> {
    let driver = db::open(url, pool, directory)?;
    let local = match &driver {
        AnyDriver::Sqlite(sqlite) => LocalStates::beside(&sqlite.path),
        _ => LocalStates::in_temporary_directory(directory),
    };
    Ok(match driver {
        AnyDriver::Sqlite(driver) => SqlStore::open(driver, local),
        AnyDriver::Postgres(driver) => SqlStore::open(driver, local),
        AnyDriver::Mysql(driver) => SqlStore::open(driver, local),
        #[cfg(feature = "sqlserver")]
        AnyDriver::SqlServer(driver) => SqlStore::open(driver, local),
    })
}
