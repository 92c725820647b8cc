//! The SQL Server driver. Its SQL is written for Microsoft's server, and is tested on Babelfish for PostgreSQL.

mod address;
mod babelfish;
mod catalog;
mod connection;
mod dialect;
mod epochs;
mod errors;
#[cfg(test)]
pub mod golden;
mod high_water_mark;
mod input;
mod listing;
mod output;
mod privileges;
mod rows;
mod session;
mod socket;
mod tunnel;
mod types;
mod write;

use async_trait::async_trait;

use super::sql::{Driver, Probe, SerialTable, Workload, connections};
use super::url::ServerUrl;
use super::{Access, Deadline, HighWaterMark};
use crate::error::{Error, Result};
use crate::model::catalog::{Catalog, Table};
use address::Address;
use connection::Pool;
use listing::Listing;
use session::Session;

pub struct SqlServer {
    pool: Pool,
}

impl SqlServer {
    pub fn open(url: ServerUrl, pool: usize) -> anyhow::Result<Self> {
        Ok(Self { pool: connections::pool(Address::parse(url)?, pool)? })
    }

    /// Returns a session for reading the system views, which snapshot isolation does not cover.
    async fn autocommit(&self) -> Result<Session> {
        Session::acquire(&self.pool, None, Workload::Requests, Deadline::distant()).await
    }
}

#[async_trait]
impl Driver for SqlServer {
    type Session = Session;

    fn with_own_pool(&self, size: usize) -> anyhow::Result<Self> {
        Ok(Self { pool: connections::pool(self.pool.manager().clone(), size)? })
    }

    async fn catalog(&self, _: &[String]) -> Result<Catalog> {
        let mut catalog = catalog::build(&Listing::read(&mut self.autocommit().await?).await?);
        if let Some(wanted) = &self.pool.manager().schema {
            let found = catalog.schemas.iter().find(|name| name.eq_ignore_ascii_case(wanted));
            catalog.default_schema =
                found.ok_or_else(|| Error::unavailable("the URL's `schema` does not exist"))?.clone();
        }
        Ok(catalog)
    }

    /// No counter covers both definitions and permissions, so this hashes the whole listing.
    async fn schema_version(&self, _: &[String]) -> Result<i64> {
        let mut session = self.autocommit().await?;
        if session.is_babelfish {
            Ok(session.list(babelfish::SCHEMA_VERSION).await?.first().map_or(0, |row| listing::number(row, 0)))
        } else {
            Ok(Listing::read(&mut session).await?.digest())
        }
    }

    fn probe(&self, session: &Session, table: &Table, serial_column: Option<&str>) -> Probe {
        epochs::probe(table, serial_column, session.is_babelfish)
    }

    async fn origin(&self) -> Result<String> {
        let mut session = self.autocommit().await?;
        let origin = if session.is_babelfish { "N''" } else { epochs::ORIGIN };
        let rows = session.list(&format!("SELECT {origin}")).await?;
        Ok(rows.first().map(|row| listing::text(row, 0)).unwrap_or_default())
    }

    async fn check_generator(_: &mut Session, table: &Table) -> Result<Option<String>> {
        Ok(epochs::check_identity(table))
    }

    async fn session(&self, access: Access, workload: Workload, deadline: Deadline) -> Result<Session> {
        Session::acquire(&self.pool, Some(access), workload, deadline).await
    }

    async fn high_water_mark(&self, table: &SerialTable<'_>, max_id: i64) -> Result<Option<HighWaterMark>> {
        let writers = high_water_mark::open_writers(&mut self.autocommit().await?, table.name).await?;
        Ok(writers.map(|writers| HighWaterMark { max_id, writers }))
    }
}
