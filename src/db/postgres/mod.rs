//! The PostgreSQL driver.

pub mod address;
pub mod catalog;
pub mod connection;
pub mod dialect;
pub mod encoding;
mod environment;
mod epochs;
pub mod errors;
pub mod hosts;
mod password_file;
mod pooled_connection;
mod privileges;
mod routed_inserts;
pub mod session;
pub mod tls;
pub mod values;
mod write;

use async_trait::async_trait;

use super::sql::{Driver, Probe, Query, SerialTable, Session as _, Workload, read_integer};
use super::url::ServerUrl;
use super::{Access, Deadline, EventTemplate, HighWaterMark, Numbered, Write};
use crate::error::{Error, Result};
use crate::model::catalog::{Catalog, Table};
use crate::value::{Kind, Value};
use address::Address;
use connection::Connections;
use session::Session;
use values::Param;

/// The prefix of the logical messages that carry a transaction's context.
pub const CONTEXT_PREFIX: &str = "afterword";

pub struct Postgres(pub Connections);

impl Postgres {
    pub fn open(url: ServerUrl, pool: usize) -> anyhow::Result<Self> {
        Connections::open(Address::parse(url)?, pool).map(Self)
    }

    pub async fn autocommit(&self, deadline: Deadline) -> Result<Session> {
        Session::acquire(&self.0, deadline).await
    }
}

/// Changes the search path until the session's transaction ends.
async fn first_usable_schema(session: &mut Session, search_path: &str) -> Result<String> {
    session.raw_rows(&format!("SELECT set_config('search_path', {}, true)", dialect::literal(search_path))).await?;
    let rows = session.raw_rows("SELECT current_schema()::text").await?;
    let schema = rows.first().and_then(|row| row.get::<_, Option<String>>(0));
    schema.ok_or_else(|| Error::unavailable("the URL's schema does not exist, or the role lacks USAGE on it"))
}

/// Lists the transactions that may own an uncommitted id. An insert locks the table before it takes an id, `nextval`
/// locks the sequence, and both locks last until the transaction is visible. A prepared transaction is listed as NULL,
/// because it has no process and may not keep the virtual transaction id under which it was seen.
const OPEN_WRITERS: &str = "
    SELECT DISTINCT CASE WHEN pid IS NOT NULL THEN virtualtransaction END FROM pg_locks
    WHERE locktype = 'relation' AND mode = 'RowExclusiveLock'
      AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
      AND relation IN ($1::regclass, pg_get_serial_sequence($1, $2)::regclass)";

#[async_trait]
impl Driver for Postgres {
    type Session = Session;

    fn with_own_pool(&self, size: usize) -> anyhow::Result<Self> {
        Connections::to(self.0.server.clone(), size).map(Self)
    }

    async fn schema_version(&self, _: &[String]) -> Result<i64> {
        read_integer(self, catalog::SCHEMA_VERSION).await
    }

    async fn catalog(&self, _: &[String]) -> Result<Catalog> {
        let mut session = self.session(Access::ConsistentRead, Workload::Requests, Deadline::distant()).await?;
        let mut catalog = catalog::read(&mut session).await?;
        if let Some(schemas) = &self.0.server.address.schemas {
            catalog.default_schema = first_usable_schema(&mut session, schemas).await?;
        }
        // A statement that was prepared before a schema change may now return different types.
        self.0.server.clear_statement_caches();
        session.commit().await.map(|()| catalog)
    }

    fn probe(&self, _: &Session, table: &Table, serial_column: Option<&str>) -> Probe {
        epochs::probe(table, serial_column)
    }

    async fn origin(&self) -> Result<String> {
        epochs::origin(&mut self.autocommit(Deadline::distant()).await?).await
    }

    async fn check_generator(session: &mut Session, table: &Table) -> Result<Option<String>> {
        epochs::check_sequence(session, table).await
    }

    async fn advance_generator(session: &mut Session, table: &Table, id: i64) -> Result<()> {
        epochs::advance_sequence(session, table, id).await
    }

    async fn session(&self, access: Access, workload: Workload, deadline: Deadline) -> Result<Session> {
        let mut session = self.autocommit(deadline).await?;
        session.begin(access, workload);
        Ok(session)
    }

    async fn lookup_session(&self, table: &Table, deadline: Deadline) -> Result<Session> {
        Session::for_lookup(&self.0, table, deadline).await
    }

    /// Any transaction with an uncommitted id below `max_id` already held its lock when `max_id` was read.
    async fn high_water_mark(&self, table: &SerialTable<'_>, max_id: i64) -> Result<Option<HighWaterMark>> {
        let names = [table.name, table.id].map(|name| Param::Text(Some(name.to_owned())));
        let query = Query::new(OPEN_WRITERS.into(), names.into(), vec![Kind::Text]);
        let rows = self.autocommit(Deadline::distant()).await?.query(query).await?;
        let writers: Option<_> = rows.into_iter().flatten().map(Value::into_text).collect();
        Ok(writers.map(|writers| HighWaterMark { max_id, writers }))
    }

    async fn write_single_statement(
        &self,
        write: &Write,
        events: Option<&EventTemplate>,
        deadline: Deadline,
    ) -> Option<Result<Vec<Numbered>>> {
        let run = async { self.autocommit(deadline).await?.commit_statement(write::statement(write, events)).await };
        Some(run.await.map(|rows| write::in_input_order(write, rows)))
    }
}
