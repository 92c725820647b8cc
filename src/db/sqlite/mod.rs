//! The SQLite driver: a pool of read-only connections, and one writer thread.

mod catalog;
mod connection;
mod dialect;
mod epochs;
mod errors;
mod privileges;
mod readers;
mod session;
mod values;
mod write;
mod writer;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;

use super::sql::{Driver, Probe, SerialTable, Workload, read_integer};
use super::{Access, Deadline, HighWaterMark};
use crate::error::Result;
use crate::model::catalog::{Catalog, GeneratedIds, Table};
use epochs::FileIdentity;
use readers::Readers;
use session::Session;
use writer::Writer;

pub struct Sqlite {
    pub path: PathBuf,
    identity: FileIdentity,
    readers: Arc<Readers>,
    writer: Writer,
}

impl Sqlite {
    pub fn open(path: PathBuf, pool: usize) -> anyhow::Result<Self> {
        anyhow::ensure!(path.is_file(), "there is no file {}", path.display());
        let identity = FileIdentity::read(&path)?;
        let writer = Writer::start(path.clone())?;
        Ok(Self { readers: Readers::new(path.clone(), pool), writer, path, identity })
    }
}

/// Creates the file if it is missing, and runs `script` in it.
pub fn create(path: &Path, script: &str) -> anyhow::Result<()> {
    Ok(rusqlite::Connection::open(path)?.execute_batch(script)?)
}

#[async_trait]
impl Driver for Sqlite {
    type Session = Session;

    fn with_own_pool(&self, size: usize) -> anyhow::Result<Self> {
        let path = self.path.clone();
        let writer = self.writer.on_second_queue();
        Ok(Self { readers: Readers::new(path.clone(), size), writer, path, identity: self.identity.clone() })
    }

    async fn schema_version(&self, _: &[String]) -> Result<i64> {
        read_integer(self, "SELECT schema_version FROM pragma_schema_version").await
    }

    async fn catalog(&self, _: &[String]) -> Result<Catalog> {
        self.session(Access::ConsistentRead, Workload::Requests, Deadline::distant()).await?.run(catalog::read).await
    }

    fn probe(&self, _: &Session, table: &Table, serial_column: Option<&str>) -> Probe {
        self.identity.probe(table, serial_column.is_some())
    }

    async fn origin(&self) -> Result<String> {
        Ok(self.identity.origin())
    }

    async fn check_generator(_: &mut Session, table: &Table) -> Result<Option<String>> {
        Ok((table.generated_ids == GeneratedIds::Reused)
            .then(|| "declare `id INTEGER PRIMARY KEY AUTOINCREMENT`".into()))
    }

    async fn session(&self, access: Access, _: Workload, deadline: Deadline) -> Result<Session> {
        Ok(match access {
            Access::Write => Session::Write(self.writer.begin(deadline).await?),
            Access::SingleRead | Access::ConsistentRead => Session::Read(self.readers.acquire(deadline).await?),
        })
    }

    /// With one writer at a time, ids become visible in order.
    async fn high_water_mark(&self, _: &SerialTable<'_>, max_id: i64) -> Result<Option<HighWaterMark>> {
        Ok(Some(HighWaterMark { max_id, writers: Vec::new() }))
    }
}
