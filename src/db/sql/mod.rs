//! The SQL layer that all databases share. Each database supplies a `Dialect`, a `Driver` and a `Session`.

mod clauses;
pub mod connections;
mod credentials;
mod database;
mod dialect;
mod id_generator;
pub mod select;
pub mod typed;
mod view_sources;

use async_trait::async_trait;

use super::privileges::Privileges;
use super::{Access, Deadline, EventTemplate, Filter, HighWaterMark, Numbered, SchemaCheck, SystemInsert, Write};
use crate::error::Result;
use crate::event::Op;
use crate::model::catalog::{Catalog, Column, Table};
use crate::value::{Kind, Row, Value};

pub use clauses::{Clauses, Index, IndexRanges, NewRows, Upsert};
pub use credentials::{Credentials, Login};
pub use database::SqlDatabase;
pub use dialect::Dialect;
pub use view_sources::SourceFinder;

/// The most rows that one statement should lock. At 5,000 row locks, SQL Server escalates to a table lock.
pub const MAX_ROW_LOCKS: usize = 4096;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Workload {
    /// Statements on the user's tables, whose plans are left to the planner.
    Requests,
    /// Statements on the system tables, which must use indexes because their sizes change faster than their statistics.
    Delivery,
}

/// A table whose new rows get increasing ids.
pub struct SerialTable<'a> {
    /// The table's name, already quoted. The column name `id` is not quoted.
    pub name: &'a str,
    pub id: &'a str,
    /// A FROM clause that aliases the table as `t`, and a condition that every new row meets.
    pub pending_rows: [&'a str; 2],
}

/// SQL expressions that detect a restarted or replaced server, and a recreated table.
pub struct Probe {
    /// A text that differs for another server, and after a restart.
    pub server: String,
    /// The server's start in milliseconds since 1970, or NULL. Older rows were already in its data files by then.
    pub started_at: String,
    /// A text that changes when the table or its id generator is recreated.
    pub table: String,
    /// The last id that the table's generator has issued, or NULL.
    pub last_id: String,
    /// The suggested fix if row security may hide rows from the role, or else NULL.
    pub row_security_fix: String,
}

#[async_trait]
pub trait Driver: Dialect + Privileges + Sized {
    type Session: Session<Self>;

    fn with_own_pool(&self, size: usize) -> anyhow::Result<Self>;
    async fn catalog(&self, named: &[String]) -> Result<Catalog>;
    async fn schema_version(&self, named: &[String]) -> Result<i64>;
    async fn session(&self, access: Access, workload: Workload, deadline: Deadline) -> Result<Self::Session>;
    /// `max_id` is an id just read from the table. Returns `None` if it is unknown which lower ids may still commit.
    async fn high_water_mark(&self, table: &SerialTable<'_>, max_id: i64) -> Result<Option<HighWaterMark>>;

    /// `serial_column` is set if the database generates the table's ids.
    fn probe(&self, session: &Self::Session, table: &Table, serial_column: Option<&str>) -> Probe;
    /// Returns an identity of the server that survives a restart and changes on failover. It may be slow to query.
    async fn origin(&self) -> Result<String>;
    /// Returns a suggested fix if a system table's id generator cannot be advanced as far as 2^53.
    async fn check_generator(session: &mut Self::Session, table: &Table) -> Result<Option<String>>;

    /// Makes the system table's next id greater than `id`. Afterwards, a locking read misses no row with a lower id.
    async fn advance_generator(session: &mut Self::Session, table: &Table, id: i64) -> Result<()> {
        id_generator::insert_and_delete::<Self>(session, table, id).await
    }

    async fn lookup_session(&self, _: &Table, deadline: Deadline) -> Result<Self::Session> {
        self.session(Access::SingleRead, Workload::Requests, deadline).await
    }

    async fn write_single_statement(
        &self,
        _: &Write,
        _: Option<&EventTemplate>,
        _: Deadline,
    ) -> Option<Result<Vec<Numbered>>> {
        None
    }
}

/// A connection, usually in a transaction, which rolls back if the session is dropped.
#[async_trait]
pub trait Session<D: Dialect>: Send + 'static {
    async fn query(&mut self, query: Query<D>) -> Result<Vec<Row>>;
    async fn write(&mut self, write: &Write) -> Result<Vec<Numbered>>;
    async fn is_schema_current(&mut self, tables: &[&Table], check: SchemaCheck) -> Result<bool>;
    async fn commit(self) -> Result<()>;
    async fn rollback(self);

    /// The default is for databases that have no deferred constraints.
    async fn check_deferred(&mut self) -> Result<()> {
        Ok(())
    }

    async fn write_statement_count(&mut self) -> Result<Option<i64>> {
        Ok(None)
    }

    /// Runs an INSERT, UPDATE or DELETE, and returns whether it matched any row.
    async fn affects_rows(&mut self, statement: Query<D>) -> Result<bool> {
        let returning = Query::of_integers(statement.text + " RETURNING 1", statement.params, 1);
        Ok(!self.query(returning).await?.is_empty())
    }

    /// By default, runs the inserts one after another.
    async fn insert_all(&mut self, inserts: Vec<SystemInsert<'_>>) -> Result<Option<i64>> {
        let needs_parent_id = inserts.iter().any(|it| it.ends_in_parent_id);
        let mut parent_id = None;
        for mut insert in inserts {
            insert.fill_parent_id(parent_id.map_or(Value::Null, Value::Int));
            let SystemInsert { table, columns, rows, .. } = insert;
            let returning = if needs_parent_id && parent_id.is_none() { &table.key[..] } else { &[] };
            let write = Write { table, op: Op::Insert, columns, rows: &rows, scope: Filter::EVERYTHING, returning };
            let written = self.write(&write).await?;
            parent_id = parent_id.or_else(|| written.first()?.1.first()?.as_int());
        }
        Ok(parent_id)
    }
}

pub struct Query<D: Dialect> {
    pub text: String,
    pub params: Vec<D::Param>,
    /// The kind of each selected column.
    pub kinds: Vec<Kind>,
    /// Reading stops after the row that brings the result to this size.
    pub max_bytes: usize,
}

impl<D: Dialect> Query<D> {
    pub fn new(text: String, params: Vec<D::Param>, kinds: Vec<Kind>) -> Self {
        Self { text, params, kinds, max_bytes: usize::MAX }
    }

    /// A statement that returns no rows.
    pub fn command(text: String, params: Vec<D::Param>) -> Self {
        Self::new(text, params, Vec::new())
    }

    pub fn of_integers(text: String, params: Vec<D::Param>, columns: usize) -> Self {
        Self::new(text, params, vec![Kind::BigInt; columns])
    }
}

/// Runs a query that returns one integer. No row, or NULL, counts as 0.
pub async fn read_integer<D: Driver>(driver: &D, text: &str) -> Result<i64> {
    let mut session = driver.session(Access::SingleRead, Workload::Requests, Deadline::distant()).await?;
    let rows = session.query(Query::of_integers(text.into(), Vec::new(), 1)).await?;
    Ok(rows.first().and_then(|row| row[0].as_int()).unwrap_or(0))
}

/// Limits on each connection's cache of prepared statements: their number, and the length of each.
pub const CACHED_STATEMENTS: usize = 128;
pub const CACHED_STATEMENT_BYTES: usize = 16 << 10;

pub fn quote(name: &str) -> String {
    quote_after("", name)
}

fn quote_after(qualifier: &str, name: &str) -> String {
    let escaped = if name.contains('"') { &name.replace('"', "\"\"") } else { name };
    [qualifier, "\"", escaped, "\""].concat()
}

/// Returns the quoted column name, qualified with the table alias `t`.
pub fn qualified(column: &Column) -> String {
    quote_after("t.", &column.name)
}

pub fn join(parts: impl IntoIterator<Item = String>, separator: &str) -> String {
    parts.into_iter().collect::<Vec<_>>().join(separator)
}

/// Turns the first cell of each row, an input number that counts from 1, into the index of a `Numbered`.
pub fn numbered(rows: Vec<Row>) -> Vec<Numbered> {
    let split = |mut row: Row| (row.remove(0).as_int().map_or(0, |number| number as usize - 1), row);
    rows.into_iter().map(split).collect()
}
