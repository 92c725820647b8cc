//! Connects to the user's database, reads its catalog, and runs reads and writes on its tables.
//!
//! `Database` and `Transaction` are implemented once, in `sql`, over the `Dialect` and `Driver` of each database.

mod admission;
mod expression;
pub mod mysql;
pub mod postgres;
mod preemption;
pub mod redaction;
mod request;
pub mod sql;
pub mod sqlite;
#[cfg(feature = "sqlserver")]
pub mod sqlserver;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use async_trait::async_trait;
use tokio::time::Instant;

use crate::error::{Error, Result, Retry};
use crate::event::Op;
use crate::model::catalog::{Catalog, Table};
use crate::value::Row;

pub use admission::{Admission, Target};
pub use request::*;
pub use sqlite::create as create_sqlite;

/// A row with the position of the input that it answers.
pub type Numbered = (usize, Row);

#[async_trait]
pub trait Database: Send + Sync {
    /// Where the schemas of a server are unrelated databases, it has only the default one and those `named`.
    async fn catalog(&self, named: &[String]) -> Result<Catalog>;
    /// Cheap to ask for, and different after any change that `catalog` would show.
    async fn schema_version(&self, named: &[String]) -> Result<i64>;
    async fn ping(&self, deadline: Deadline) -> Result<()>;

    async fn begin(&self, access: Access, deadline: Deadline) -> Result<Box<dyn Transaction>>;

    /// As for `Access::SingleRead`, where the statement finds one row of `table` by its key.
    async fn begin_lookup(&self, table: &Table, deadline: Deadline) -> Result<Box<dyn Transaction>>;

    /// Commits a write and its events as one statement. `None` if the database has no such
    /// statement, and the caller must use a transaction.
    async fn write_single_statement(
        &self,
        write: &Write,
        events: Option<&Emission>,
        deadline: Deadline,
    ) -> Option<Result<Vec<Numbered>>>;
}

/// No id up to `max_id` can still appear once all of `writers` have ended.
#[derive(Clone, Debug)]
pub struct HighWaterMark {
    pub max_id: i64,
    pub writers: Vec<String>,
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
    ConsistentRead,
    Write,
}

#[derive(Clone, Copy)]
pub struct Deadline {
    pub at: Instant,
    pub allowed: Duration,
    /// The longest pause within a transaction, after which the server may take the process for frozen.
    pub idle: Duration,
}

impl Deadline {
    pub fn after(allowed: Duration) -> Self {
        Self { at: Instant::now() + allowed, allowed, idle: Duration::from_secs(30) }
    }

    /// For work that no caller waits on, where only a hung connection should be given up.
    pub fn distant() -> Self {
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

/// The driver for one kind of database, with its pool of connections.
pub enum AnyDriver {
    Sqlite(sqlite::Sqlite),
    Postgres(postgres::Postgres),
    Mysql(mysql::Mysql),
    #[cfg(feature = "sqlserver")]
    SqlServer(sqlserver::SqlServer),
}

/// Checks the URL, and connects only on first use. Relative paths start from `directory`.
pub fn open(url: &str, pool: usize, directory: &Path) -> anyhow::Result<AnyDriver> {
    if let Some(path) = sqlite_path(url) {
        return Ok(AnyDriver::Sqlite(sqlite::Sqlite::open(directory.join(path), pool)?));
    }
    if let Some(address) = address_for(url, MYSQL) {
        return Ok(AnyDriver::Mysql(mysql::Mysql::open(address, pool, directory)?));
    }
    #[cfg(feature = "sqlserver")]
    if let Some(address) = address_for(url, SQL_SERVER) {
        return Ok(AnyDriver::SqlServer(sqlserver::SqlServer::open(address, pool, directory)?));
    }
    anyhow::ensure!(
        address_for(url, SQL_SERVER).is_none(),
        "this build has no SQL Server client: install it again with `--features sqlserver`"
    );
    let address = address_for(url, POSTGRES)
        .context("it begins with none of `postgres://`, `mysql://`, `sqlserver://` and `sqlite:`")?;
    Ok(AnyDriver::Postgres(postgres::Postgres::open(address, pool, directory)?))
}

pub const POSTGRES: [&str; 2] = ["postgres", "postgresql"];
pub const MYSQL: [&str; 2] = ["mysql", "mariadb"];
const SQL_SERVER: [&str; 2] = ["sqlserver", "mssql"];

/// What follows the `://` of a URL that has one of the schemes.
pub fn address_for<'a>(url: &'a str, schemes: [&str; 2]) -> Option<&'a str> {
    let (scheme, rest) = url.split_once("://")?;
    schemes.iter().any(|known| known.eq_ignore_ascii_case(scheme)).then_some(rest)
}
