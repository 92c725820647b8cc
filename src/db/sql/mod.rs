//! The database interface in standard SQL, over what each database supplies: a dialect and a driver.

mod clauses;
pub mod connections;
mod database;
mod dialect;
mod id_generator;
pub mod select;
mod view_sources;

use async_trait::async_trait;

use super::{Access, Addition, Deadline, Emission, Filter, HighWaterMark, Numbered, SchemaCheck, Write};
use crate::error::Result;
use crate::event::Op;
use crate::model::catalog::{Catalog, Column, Table};
use crate::value::{Kind, Row, Value};

pub use clauses::{Clauses, Index, NewRows, Stretches, Upsert};
pub use database::SqlDatabase;
pub use dialect::Dialect;
pub use view_sources::SourceFinder;

/// The rows for one statement. From 5,000 locks on, SQL Server takes the whole table's in their place.
pub const MOST_LOCKS: usize = 4096;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Workload {
    /// Over the user's tables, where the planner knows best.
    Requests,
    /// Over the stores, whose sizes change faster than their statistics. Only index plans will do.
    Delivery,
}

/// A table whose new rows take rising ids.
pub struct Growing<'a> {
    /// Quoted, where `id` is not.
    pub name: &'a str,
    pub id: &'a str,
    /// A FROM clause that calls it `t`, and a condition that each new row meets.
    pub pending: [&'a str; 2],
}

/// SQL expressions for what tells one run of one server, and one table, from another.
pub struct Probe {
    /// A text that differs for another server, and after a restart.
    pub server: String,
    /// Milliseconds since 1970, or NULL. Rows that are older came with the server's files.
    pub started: String,
    /// A text that differs once the table or its generator has been made anew.
    pub table: String,
    /// The last id that the table's generator has given out, or NULL.
    pub generated: String,
    /// The fix if row security may hide rows from the role, or else NULL.
    pub row_security: String,
}

#[async_trait]
pub trait Driver: Dialect + Sized {
    type Session: Session<Self>;

    fn with_own_pool(&self, size: usize) -> anyhow::Result<Self>;
    async fn catalog(&self, named: &[String]) -> Result<Catalog>;
    async fn schema_version(&self, named: &[String]) -> Result<i64>;
    async fn session(&self, access: Access, workload: Workload, deadline: Deadline) -> Result<Self::Session>;
    /// `max_id` has just been seen in the table. `None` if it cannot be told which ids may still commit.
    async fn high_water_mark(&self, table: &Growing<'_>, max_id: i64) -> Result<Option<HighWaterMark>>;

    /// `serial_column` is set if the database gives out the table's ids.
    fn probe(&self, session: &Self::Session, table: &Table, serial_column: Option<&str>) -> Probe;
    /// A text that a restart keeps and a failover changes. It need not be cheap.
    async fn origin(&self) -> Result<String>;
    /// The fix, if the generator of a store's ids cannot be moved as far as 2^53.
    async fn check_generator(session: &mut Self::Session, store: &Table) -> Result<Option<String>>;

    /// Has the store's next id come after `id`. A locking read then misses no row that took a lower one.
    async fn advance_generator(session: &mut Self::Session, store: &Table, id: i64) -> Result<()> {
        id_generator::insert_and_delete::<Self>(session, store, id).await
    }

    async fn lookup_session(&self, _: &Table, deadline: Deadline) -> Result<Self::Session> {
        self.session(Access::SingleRead, Workload::Requests, deadline).await
    }

    async fn write_single_statement(
        &self,
        _: &Write,
        _: Option<&Emission>,
        _: Deadline,
    ) -> Option<Result<Vec<Numbered>>> {
        None
    }
}

/// Rolls back if it is dropped.
#[async_trait]
pub trait Session<D: Dialect>: Send + 'static {
    async fn query(&mut self, query: Query<D>) -> Result<Vec<Row>>;
    async fn write(&mut self, write: &Write) -> Result<Vec<Numbered>>;
    async fn check_deferred(&mut self) -> Result<()>;
    async fn is_current(&mut self, tables: &[&Table], check: SchemaCheck) -> Result<bool>;
    async fn commit(self) -> Result<()>;
    async fn rollback(self);

    async fn write_statement_count(&mut self) -> Result<Option<i64>> {
        Ok(None)
    }

    /// Whether the INSERT, UPDATE or DELETE met any row.
    async fn changes_any(&mut self, statement: Query<D>) -> Result<bool> {
        let returning = Query::of_integers(statement.text + " RETURNING 1", statement.params, 1);
        Ok(!self.query(returning).await?.is_empty())
    }

    /// One after another, unless the database can do better.
    async fn add_all(&mut self, additions: Vec<Addition<'_>>) -> Result<Option<i64>> {
        let needs_head = additions.iter().any(|it| it.ends_in_head_id);
        let mut head = None;
        for mut addition in additions {
            addition.name_head(head.map_or(Value::Null, Value::Int));
            let Addition { table, columns, rows, .. } = addition;
            let returning = if needs_head && head.is_none() { &table.key[..] } else { &[] };
            let write = Write { table, op: Op::Insert, columns, rows: &rows, scope: Filter::EVERYTHING, returning };
            let written = self.write(&write).await?;
            head = head.or_else(|| written.first()?.1.first()?.as_int());
        }
        Ok(head)
    }
}

pub struct Query<D: Dialect> {
    pub text: String,
    pub params: Vec<D::Param>,
    /// One for each selected column.
    pub kinds: Vec<Kind>,
    /// Reading stops after the row that reaches this size.
    pub max_bytes: usize,
}

impl<D: Dialect> Query<D> {
    pub fn new(text: String, params: Vec<D::Param>, kinds: Vec<Kind>) -> Self {
        Self { text, params, kinds, max_bytes: usize::MAX }
    }

    /// A statement that gives no rows.
    pub fn command(text: String, params: Vec<D::Param>) -> Self {
        Self::new(text, params, Vec::new())
    }

    pub fn of_integers(text: String, params: Vec<D::Param>, columns: usize) -> Self {
        Self::new(text, params, vec![Kind::BigInt; columns])
    }
}

/// The one integer that a query gives.
pub async fn read_integer<D: Driver>(driver: &D, text: &str) -> Result<i64> {
    let mut session = driver.session(Access::SingleRead, Workload::Requests, Deadline::distant()).await?;
    let rows = session.query(Query::of_integers(text.into(), Vec::new(), 1)).await?;
    Ok(rows.first().and_then(|row| row[0].as_int()).unwrap_or(0))
}

/// Prepared statements are kept for each connection, within these bounds.
pub const CACHED_STATEMENTS: usize = 128;
pub const CACHED_STATEMENT_BYTES: usize = 16 << 10;

pub fn quote(name: &str) -> String {
    quote_after("", name)
}

fn quote_after(qualifier: &str, name: &str) -> String {
    let escaped = if name.contains('"') { &name.replace('"', "\"\"") } else { name };
    [qualifier, "\"", escaped, "\""].concat()
}

/// A column of the table that is called `t`.
pub fn stored(column: &Column) -> String {
    quote_after("t.", &column.name)
}

pub fn join(parts: impl IntoIterator<Item = String>, separator: &str) -> String {
    parts.into_iter().collect::<Vec<_>>().join(separator)
}

/// Splits off the first cell of each row, which counts inputs from 1.
pub fn numbered(rows: Vec<Row>) -> Vec<Numbered> {
    let split = |mut row: Row| (row.remove(0).as_int().map_or(0, |number| number as usize - 1), row);
    rows.into_iter().map(split).collect()
}
