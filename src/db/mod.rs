//! Connects to the user's database, reads its catalog, and runs reads and writes on its tables.
//!
//! `Database` and `Transaction` are implemented once, in `sql`, over the `Dialect` and `Driver` of each database.

mod admission;
mod certificates;
mod condition;
mod expression;
mod key_order;
pub mod mysql;
pub mod postgres;
mod preemption;
pub mod privileges;
pub mod redaction;
mod request;
pub mod sql;
pub mod sqlite;
#[cfg(feature = "sqlserver")]
pub mod sqlserver;
pub mod url;

use std::path::Path;
use std::time::Duration;

use async_trait::async_trait;
use tokio::time::Instant;

use self::privileges::Privileges;
use self::url::DatabaseUrl;
use crate::error::{Error, Result, Retry};
use crate::event::Op;
use crate::model::catalog::{Catalog, Table};
use crate::value::Row;

pub use admission::{Admission, Target};
pub use condition::SqlCondition;
pub use key_order::KeyOrder;
pub use request::*;
pub use sqlite::create as create_sqlite;

/// A result row, with the zero-based index of the input row that produced it.
pub type Numbered = (usize, Row);

#[async_trait]
pub trait Database: Send + Sync {
    /// Reads the catalog. On MySQL, where schemas are separate databases, reads only the default one and those `named`.
    async fn catalog(&self, named: &[String]) -> Result<Catalog>;
    /// Returns a number that is cheap to query and changes whenever the result of `catalog` would.
    async fn schema_version(&self, named: &[String]) -> Result<i64>;
    fn privileges(&self) -> &dyn Privileges;
    async fn ping(&self, deadline: Deadline) -> Result<()>;

    async fn begin(&self, access: Access, deadline: Deadline) -> Result<Box<dyn Transaction>>;

    /// Like `begin` with `Access::SingleRead`, for a statement that reads one row of `table` by primary key.
    async fn begin_lookup(&self, table: &Table, deadline: Deadline) -> Result<Box<dyn Transaction>>;

    /// Commits a write and its events in one statement. Returns `None` if the database cannot do that, in which case
    /// the caller must use a transaction.
    async fn write_single_statement(
        &self,
        write: &Write,
        events: Option<&EventTemplate>,
        deadline: Deadline,
    ) -> Option<Result<Vec<Numbered>>>;
}

/// Once all the transactions in `writers` have ended, no new row can appear with an id up to `max_id`.
#[derive(Clone, Debug)]
pub struct HighWaterMark {
    pub max_id: i64,
    pub writers: Vec<String>,
}

/// An open transaction, which rolls back if it is dropped.
#[async_trait]
pub trait Transaction: Send {
    /// Returns rows ordered by the input that they match, and then by `select.sort`.
    async fn select(&mut self, select: &Select) -> Result<Vec<Numbered>>;
    /// Returns one count per input of `source.matching`, or a single count if that is `None`.
    async fn count(&mut self, source: &RowSource) -> Result<Vec<i64>>;
    /// Returns the written rows, in the order of their inputs.
    async fn write(&mut self, write: &Write) -> Result<Vec<Numbered>>;
    /// Runs the inserts in order. Returns the parent row's generated id if any of them has `ends_in_parent_id`.
    async fn insert_all(&mut self, inserts: Vec<SystemInsert<'_>>) -> Result<Option<i64>>;
    /// Runs the deferred checks now, and fails as the commit would. Leaves all deferrable constraints deferred.
    async fn check_deferred(&mut self) -> Result<()>;
    /// Returns whether the tables' definitions still match the catalog. Call this after locking the tables, so that the
    /// result stays true until the commit.
    async fn is_schema_current(&mut self, tables: &[&Table], check: SchemaCheck) -> Result<bool>;
    /// Returns how many INSERT, UPDATE and DELETE statements the connection has run, including those in triggers. Only
    /// a database whose cascades fire no triggers (MySQL) needs the count; the others return `None`.
    async fn write_statement_count(&mut self) -> Result<Option<i64>>;
    /// Puts a context message into the log, where it applies to the transaction's later changes. On MySQL it goes
    /// through `table`, the context table, and is dropped if there is none.
    async fn write_context(&mut self, table: Option<&Table>, json: &str) -> Result<()>;

    /// Waits until no other transaction is undoing or deciding change sets from the log, and keeps others waiting.
    async fn lock_log_sets(&mut self, context_table: Option<&Table>) -> Result<()>;

    /// Makes the transaction give up a wait for a lock before a deadlock could abort another, if the database can.
    async fn limit_lock_waits(&mut self) -> Result<()>;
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

/// Savepoints nest. `Release` and `RollBack` end the innermost one.
#[derive(Clone, Copy)]
pub enum Savepoint {
    Set,
    Release,
    RollBack,
}

impl dyn Database + '_ {
    /// Runs a query of a background job or a command, outside any transaction.
    pub async fn read(&self, select: &Select<'_>) -> Result<Vec<Row>> {
        Ok(self.read_numbered(select).await?.into_iter().map(|(_, row)| row).collect())
    }

    /// Like `read`, and also says which input each row matches.
    pub async fn read_numbered(&self, select: &Select<'_>) -> Result<Vec<Numbered>> {
        let mut reading = self.begin(Access::SingleRead, Deadline::distant()).await?;
        let found = reading.select(select).await;
        reading.finish(found).await
    }

    /// Updates rows of a system table in a transaction of their own. Each of `rows` begins with its primary key.
    pub async fn update(&self, table: &Table, columns: &[usize], rows: &[Row]) -> Result<()> {
        let mut writing = self.begin(Access::Write, Deadline::distant()).await?;
        let updated = writing.update(table, columns, rows).await;
        writing.finish(updated).await
    }
}

impl dyn Transaction + '_ {
    /// Inserts rows into a system table.
    pub async fn insert(
        &mut self,
        table: &Table,
        columns: &[usize],
        rows: &[Row],
        returning: &[usize],
    ) -> Result<Vec<Numbered>> {
        self.write(&Write { table, op: Op::Insert, columns, rows, scope: Filter::EVERYTHING, returning }).await
    }

    /// Updates rows of a system table. Each of `rows` begins with its primary key.
    pub async fn update(&mut self, table: &Table, columns: &[usize], rows: &[Row]) -> Result<()> {
        let write = Write { table, op: Op::Update, columns, rows, scope: Filter::EVERYTHING, returning: &[] };
        self.write(&write).await.map(drop)
    }

    /// Commits if `work` is `Ok`, and rolls back otherwise.
    pub async fn finish<T>(self: Box<Self>, work: Result<T>) -> Result<T> {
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
    /// Several reads that share one MVCC snapshot.
    ConsistentRead,
    Write,
}

#[derive(Clone, Copy)]
pub struct Deadline {
    pub at: Instant,
    pub allowed: Duration,
    /// How long a transaction may sit idle before the server may assume that this process has frozen, and end it.
    pub idle: Duration,
}

impl Deadline {
    pub fn after(allowed: Duration) -> Self {
        Self { at: Instant::now() + allowed, allowed, idle: Duration::from_secs(30) }
    }

    /// A long deadline for background work, meant only to detect a hung connection.
    pub fn distant() -> Self {
        Self::after(Duration::from_mins(10))
    }

    pub fn timeout_error(self) -> Error {
        let advice = "nothing was written; ask for less at once, or look for a lock that another transaction holds";
        Error::too_large("request-time", humantime::format_duration(self.allowed), advice)
            .with_retry(Retry::WithMoreTime)
    }
}

/// The driver for one kind of database, with its pool of connections.
pub enum AnyDriver {
    Sqlite(sqlite::Sqlite),
    Postgres(postgres::Postgres),
    Mysql(mysql::Mysql),
    #[cfg(feature = "sqlserver")]
    SqlServer(sqlserver::SqlServer),
}

/// Validates the URL and creates its driver, which connects on first use. Relative paths start from `directory`.
pub fn open(url: &str, pool: usize, directory: &Path) -> anyhow::Result<AnyDriver> {
    Ok(match DatabaseUrl::parse(url, directory)? {
        DatabaseUrl::Sqlite(path) => AnyDriver::Sqlite(sqlite::Sqlite::open(path, pool)?),
        DatabaseUrl::Postgres(url) => AnyDriver::Postgres(postgres::Postgres::open(url, pool)?),
        DatabaseUrl::Mysql(url) => AnyDriver::Mysql(mysql::Mysql::open(url, pool)?),
        #[cfg(feature = "sqlserver")]
        DatabaseUrl::SqlServer(url) => AnyDriver::SqlServer(sqlserver::SqlServer::open(url, pool)?),
        #[cfg(not(feature = "sqlserver"))]
        DatabaseUrl::SqlServer(_) => {
            anyhow::bail!("this build has no SQL Server client: install it again with `--features sqlserver`")
        }
    })
}
