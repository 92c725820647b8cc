//! The driver for MySQL and MariaDB.

pub mod address;
pub mod catalog;
pub mod connection;
pub mod dialect;
mod epochs;
pub mod errors;
mod fingerprint;
mod high_water_mark;
pub mod listing;
pub mod privileges;
pub mod session;
mod tls;
pub mod types;
pub mod values;
mod views;
mod write;

use async_trait::async_trait;

use super::sql::{Driver, Probe, SerialTable, Workload, connections};
use super::url::ServerUrl;
use super::{Access, Deadline, HighWaterMark};
use crate::error::Result;
use crate::model::catalog::{Catalog, Table};
use address::Address;
use connection::Pool;
use listing::Listing;
use session::{Session, Zone};

pub struct Mysql {
    pub pool: Pool,
    high_water_marks: high_water_mark::HighWaterMarks,
}

impl Mysql {
    pub fn open(url: ServerUrl, pool: usize) -> anyhow::Result<Self> {
        let pool = connections::pool(Address::parse(url)?, pool)?;
        Ok(Self { pool, high_water_marks: Default::default() })
    }

    pub async fn autocommit(&self) -> Result<Session> {
        Session::acquire(&self.pool, Zone::Utc, Deadline::distant()).await
    }
}

#[async_trait]
impl Driver for Mysql {
    type Session = Session;

    fn with_own_pool(&self, size: usize) -> anyhow::Result<Self> {
        Ok(Self { pool: connections::pool(self.pool.manager().clone(), size)?, high_water_marks: Default::default() })
    }

    async fn catalog(&self, named: &[String]) -> Result<Catalog> {
        Ok(catalog::build(&Listing::read(&mut self.autocommit().await?, named).await?))
    }

    /// The server has no counter of schema changes, so this hashes the whole listing.
    async fn schema_version(&self, named: &[String]) -> Result<i64> {
        Ok(Listing::read(&mut self.autocommit().await?, named).await?.digest())
    }

    fn probe(&self, _: &Session, table: &Table, serial_column: Option<&str>) -> Probe {
        epochs::probe(table, serial_column.is_some())
    }

    async fn origin(&self) -> Result<String> {
        epochs::origin(&mut self.autocommit().await?).await
    }

    async fn check_generator(_: &mut Session, table: &Table) -> Result<Option<String>> {
        Ok(epochs::check_auto_increment(table))
    }

    async fn session(&self, access: Access, workload: Workload, deadline: Deadline) -> Result<Session> {
        let zone = if workload == Workload::Requests { Zone::Server } else { Zone::Utc };
        let mut session = Session::acquire(&self.pool, zone, deadline).await?;
        session.begin(access);
        Ok(session)
    }

    async fn high_water_mark(&self, table: &SerialTable<'_>, max_id: i64) -> Result<Option<HighWaterMark>> {
        let safe_id = self.high_water_marks.safe_id(self, table, max_id).await?;
        Ok(safe_id.map(|max_id| HighWaterMark { max_id, writers: Vec::new() }))
    }
}
