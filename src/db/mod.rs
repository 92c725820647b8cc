//! The database, in the product's own terms. SQL text and driver types stay below this module.

mod admission;
mod epochs;
mod expression;
mod leases;
mod log;
mod mysql;
mod outbox;
mod oversight;
mod postgres;
mod preemption;
mod redaction;
mod request;
mod spool;
mod sql;
mod sqlite;
#[cfg(feature = "sqlserver")]
mod sqlserver;
mod stalls;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use async_trait::async_trait;
use jiff::Timestamp;
use tokio::time::Instant;

pub use admission::{Admission, Target};
pub use epochs::*;
pub use leases::*;
pub use log::*;
pub use outbox::*;
pub use oversight::*;
pub use request::*;
pub use spool::*;
pub use stalls::*;

use crate::error::{Error, Result, Retry};
use crate::event::Op;
use crate::model::catalog::{Catalog, Table};
use crate::model::stores::Stores;
use crate::value::Row;

/// A row with the position of the input that it answers.
pub type Numbered = (usize, Row);

#[async_trait]
pub trait Database: Send + Sync {
    /// The same database over a separate pool of `size` connections, so that neither's users can starve the other's.
    fn with_own_pool(&self, size: usize) -> anyhow::Result<Arc<dyn Database>>;

    /// Where the schemas of a server are unrelated databases, it has only the default one and those `named`.
    async fn catalog(&self, named: &[String]) -> Result<Catalog>;
    /// Cheap to ask for, and different after any change that `catalog` would show.
    async fn schema_stamp(&self, named: &[String]) -> Result<i64>;
    async fn ping(&self, deadline: Deadline) -> Result<()>;

    /// The format version of the bookkeeping in `schema`, if one is recorded.
    async fn format_version(&self, schema: &str) -> Result<Option<i64>>;
    /// The polled tables that `migrate` has prepared, by the bookkeeping in `schema`.
    async fn started_relays(&self, schema: &str) -> Result<Vec<String>>;
    /// The captures for which the bookkeeping in `schema` has sinks of the deployment, each with whether an instance
    /// delivers from it.
    async fn registered_outboxes(&self, schema: &str, deployment: &str) -> Result<Vec<(String, bool)>>;
    /// Whether the outbox has events that are pending, held or dead.
    async fn has_undelivered_events(&self, outbox: &Table) -> Result<bool>;
    /// The statements that close the stores' gaps, as a script has them.
    fn migration(&self, stores: &Stores) -> Vec<String>;
    async fn migrate(&self, stores: &Stores) -> Result<()>;

    async fn begin(&self, access: Access, deadline: Deadline) -> Result<Box<dyn Transaction>>;

    /// As for `Access::SingleRead`, where the statement finds one row of `table` by its key.
    async fn begin_lookup(&self, table: &Table, deadline: Deadline) -> Result<Box<dyn Transaction>>;

    /// Commits a write and its events as one statement. `None` if the database has no such
    /// statement, and the caller must use a transaction.
    async fn write_alone(
        &self,
        write: &Write,
        events: Option<&Emission>,
        deadline: Deadline,
    ) -> Option<Result<Vec<Numbered>>>;

    /// `lease` also bounds how long a process that freezes can keep the others from the outbox's rows.
    fn outbox(self: Arc<Self>, queue: Queue, lease: Duration) -> Arc<dyn Outbox>;
    fn spool(self: Arc<Self>, schema: &str, slot: &str, lease: Duration) -> Arc<dyn Spool>;
    fn epochs(self: Arc<Self>, queue: Queue) -> Arc<dyn Epochs>;
    fn epochs_of_sets(self: Arc<Self>, sets: &Table) -> Arc<dyn Epochs>;
    /// Call before a change set may be opened, so that it does not get the id of one that the database has lost.
    async fn prepare_set_id(&self, sets: &Table) -> Result<()>;
    /// Call once a change set has committed.
    fn note_set_id(&self, sets: &Table, id: i64);
    /// Without a `schema`, it is in the default one.
    fn stall_store(self: Arc<Self>, schema: Option<&str>, deployment: &str) -> Arc<dyn StallStore>;

    /// Deletes what was finished with before `cutoff`, among the next rows of one store from `from` on.
    async fn prune(&self, stores: &Stores, store: Prunable, cutoff: Timestamp, from: i64) -> Result<Pruned>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Prunable {
    Events,
    ChangeSets,
}

#[derive(Default)]
pub struct Pruned {
    pub deleted: usize,
    /// Where to go on, unless the rest is too young.
    pub next: Option<i64>,
}

/// Rolls back if it is dropped.
#[async_trait]
pub trait Transaction: Send {
    /// Rows in the order of their matches, then in the order asked for.
    async fn select(&mut self, select: &Select) -> Result<Vec<Numbered>>;
    /// One count for each match, or a single one if there is no matching.
    async fn count(&mut self, source: &Source) -> Result<Vec<i64>>;
    /// The rows written, in the order of their inputs.
    async fn write(&mut self, write: &Write) -> Result<Vec<Numbered>>;
    /// Gives the head's id if any row asks for it.
    async fn add_all(&mut self, additions: Vec<Addition<'_>>) -> Result<Option<i64>>;
    /// Runs what is deferred to the commit, and fails as that would. Deferrable constraints are deferred afterwards.
    async fn check_deferred(&mut self) -> Result<()>;
    /// Whether the tables are still defined as the catalog has them. Ask once they are locked, so that the answer
    /// holds until the commit.
    async fn is_current(&mut self, tables: &[&Table], check: SchemaCheck) -> Result<bool>;
    /// How many INSERT, UPDATE and DELETE statements the connection has run, those of triggers included. `None`
    /// unless the database fires no triggers in cascades, which is the only case that needs the count.
    async fn write_statement_count(&mut self) -> Result<Option<i64>>;
    async fn savepoint(&mut self, step: Savepoint) -> Result<()>;
    async fn commit(self: Box<Self>) -> Result<()>;
    async fn rollback(self: Box<Self>);
}

/// Which parts of a table's `Fingerprint` to compare.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SchemaCheck {
    Columns,
    ColumnsAndDependents,
}

/// They nest; the last two end the innermost.
#[derive(Clone, Copy)]
pub enum Savepoint {
    Set,
    Release,
    RollBack,
}

impl dyn Transaction + '_ {
    /// Inserts into one of the product's own stores.
    pub async fn add(
        &mut self,
        table: &Table,
        columns: &[usize],
        rows: &[Row],
        returning: &[usize],
    ) -> Result<Vec<Numbered>> {
        self.write(&Write { table, op: Op::Insert, columns, rows, scope: Filter::EVERYTHING, returning }).await
    }

    /// Updates rows of a store. Each of `rows` begins with its key.
    pub async fn change(&mut self, table: &Table, columns: &[usize], rows: &[Row]) -> Result<()> {
        self.write(&Write { table, op: Op::Update, columns, rows, scope: Filter::EVERYTHING, returning: &[] })
            .await
            .map(drop)
    }

    /// Commits if the work went well, and otherwise rolls back.
    pub async fn conclude<T>(self: Box<Self>, work: Result<T>) -> Result<T> {
        match work {
            Ok(_) => self.commit().await?,
            Err(_) => self.rollback().await,
        }
        work
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    /// One statement, which needs no transaction around it.
    SingleRead,
    /// Several reads that see the same moment.
    Snapshot,
    Write,
}

#[derive(Clone, Copy)]
pub struct Deadline {
    pub at: Instant,
    allowed: Duration,
    /// The longest pause within a transaction, after which the server may take the process for frozen.
    idle: Duration,
}

impl Deadline {
    pub fn after(allowed: Duration) -> Self {
        Self { at: Instant::now() + allowed, allowed, idle: Duration::from_secs(30) }
    }

    /// For work that no caller waits on, where only a hung connection should be given up.
    fn distant() -> Self {
        Self::after(Duration::from_mins(10))
    }

    pub fn passed(self) -> Error {
        let advice = "nothing was written; ask for less at once, or look for a lock that another transaction holds";
        Error::too_large("request-time", humantime::format_duration(self.allowed), advice).retried(Retry::WithMoreTime)
    }
}

/// The file that a `sqlite:` URL names.
pub fn sqlite_path(url: &str) -> Option<PathBuf> {
    let (_, path) = url.split_once(':').filter(|(scheme, _)| scheme.eq_ignore_ascii_case("sqlite"))?;
    Some(path.strip_prefix("//").unwrap_or(path).into())
}

pub use sqlite::create as create_sqlite;

/// Checks the URL and connects only on first use. Relative paths start from `directory`.
pub fn open(url: &str, pool: usize, directory: &Path) -> anyhow::Result<Arc<dyn Database>> {
    if let Some(path) = sqlite_path(url) {
        let path = directory.join(path);
        return Ok(Arc::new(sql::SqlDatabase(
            sqlite::Sqlite::open(path.clone(), pool)?,
            sql::Checkpoints::beside(&path),
        )));
    }
    let checkpoints = sql::Checkpoints::in_temporary_directory(directory);
    if let Some(address) = address_for(url, MYSQL) {
        return Ok(Arc::new(sql::SqlDatabase(mysql::Mysql::open(address, pool, directory)?, checkpoints)));
    }
    #[cfg(feature = "sqlserver")]
    if let Some(address) = address_for(url, SQL_SERVER) {
        return Ok(Arc::new(sql::SqlDatabase(sqlserver::SqlServer::open(address, pool, directory)?, checkpoints)));
    }
    anyhow::ensure!(
        address_for(url, SQL_SERVER).is_none(),
        "this build has no SQL Server client: install it again with `--features sqlserver`"
    );
    let address = address_for(url, POSTGRES)
        .context("it begins with none of `postgres://`, `mysql://`, `sqlserver://` and `sqlite:`")?;
    Ok(Arc::new(sql::SqlDatabase(postgres::Postgres::open(address, pool, directory)?, checkpoints)))
}

/// What a reader of the log is known by on the server.
pub struct LogNames<'a> {
    pub slot: &'a str,
    pub publication: &'a str,
    pub server_id: Option<u32>,
}

/// Likewise, the log of the database at `url`. `None` if it has none to read.
pub fn open_log(
    url: &str,
    LogNames { slot, publication, server_id }: LogNames,
    directory: &Path,
) -> anyhow::Result<Option<Arc<dyn Log>>> {
    if let Some(address) = address_for(url, MYSQL) {
        return Ok(Some(Arc::new(mysql::Binlog::open(address, server_id, directory)?)));
    }
    let Some(address) = address_for(url, POSTGRES) else { return Ok(None) };
    Ok(Some(Arc::new(postgres::PostgresLog::open(address, slot, publication, directory)?)))
}

const POSTGRES: [&str; 2] = ["postgres", "postgresql"];
const MYSQL: [&str; 2] = ["mysql", "mariadb"];
const SQL_SERVER: [&str; 2] = ["sqlserver", "mssql"];

/// What follows the `://` of a URL that has one of the schemes.
fn address_for<'a>(url: &'a str, schemes: [&str; 2]) -> Option<&'a str> {
    let (scheme, rest) = url.split_once("://")?;
    schemes.iter().any(|known| known.eq_ignore_ascii_case(scheme)).then_some(rest)
}
