//! SQL Server. The SQL is written for Microsoft's server, and also runs on Babelfish, against which it is tested.

mod address;
mod babelfish;
mod catalog;
mod connection;
mod dialect;
mod epochs;
mod errors;
mod high_water_mark;
mod input;
mod listing;
mod output;
mod rows;
mod session;
#[cfg(test)]
pub mod snapshots;
mod types;
mod write;

use std::path::Path;

use async_trait::async_trait;

use super::sql::{Driver, Growing, Probe, Workload, connections};
use super::{Access, Deadline, HighWaterMark};
use crate::error::Result;
use crate::model::catalog::{Catalog, Table};
use address::Address;
use connection::Pool;
use listing::Listing;
use session::Session;

pub struct SqlServer {
    pool: Pool,
}

impl SqlServer {
    /// `address` is the URL after its `://`.
    pub fn open(address: &str, pool: usize, directory: &Path) -> anyhow::Result<Self> {
        Ok(Self { pool: connections::pool(Address::parse(address, directory)?, pool)? })
    }

    /// For the server's own views, which no snapshot covers.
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
        Ok(catalog::of(&Listing::read(&mut self.autocommit().await?).await?))
    }

    /// No counter covers both definitions and permissions, so this is a digest of what the server lists.
    async fn schema_version(&self, _: &[String]) -> Result<i64> {
        let mut session = self.autocommit().await?;
        match session.is_babelfish {
            false => Ok(Listing::read(&mut session).await?.digest()),
            true => Ok(session.list(babelfish::STAMP).await?.first().map_or(0, |row| listing::number(row, 0))),
        }
    }

    fn probe(&self, session: &Session, table: &Table, serial_column: Option<&str>) -> Probe {
        epochs::probe(table, serial_column, session.is_babelfish)
    }

    async fn origin(&self) -> Result<String> {
        let mut session = self.autocommit().await?;
        let origin = if session.is_babelfish { "N''" } else { epochs::ORIGIN };
        Ok(session
            .list(&format!("SELECT {origin}"))
            .await?
            .first()
            .map(|row| listing::text(row, 0))
            .unwrap_or_default())
    }

    async fn check_generator(_: &mut Session, store: &Table) -> Result<Option<String>> {
        Ok(epochs::check_identity(store))
    }

    async fn session(&self, access: Access, workload: Workload, deadline: Deadline) -> Result<Session> {
        Session::acquire(&self.pool, Some(access), workload, deadline).await
    }

    async fn high_water_mark(&self, table: &Growing<'_>, max_id: i64) -> Result<Option<HighWaterMark>> {
        let writers = high_water_mark::open_writers(&mut self.autocommit().await?, table.name).await?;
        Ok(writers.map(|writers| HighWaterMark { max_id, writers }))
    }
}
