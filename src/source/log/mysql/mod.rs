//! The row binlog of MySQL and MariaDB. The server keeps nothing for its reader, whose place is in the checkpoint.

mod binary_json;
mod bytes;
mod cells;
mod charsets;
mod collations;
mod commits;
mod decoder;
mod dump;
mod earlier_prepares;
mod gtids;
mod integrity;
mod partitions;
mod positions;
mod rows;
mod scan_plan;
mod setup;
mod snapshot;
mod statement;
mod stream;
mod table_map;
mod transaction_buffer;

use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;

use super::protocol::{
    Anchor, Changes, CollationWeights, Following, Inspection, Log, PartitionLook, PartitionQuery, PlaceKeeping,
    TableReader,
};
use crate::db::mysql::Mysql;
use crate::db::mysql::address::Address;
use crate::error::{Error, Result};
use crate::event::Lsn;
use crate::model::catalog::Table;
use commits::Commits;
use decoder::Decoder;
use dump::{Dump, Until};
use earlier_prepares::EarlierPrepares;
use stream::Stream;

const POOL: usize = 4;

pub struct Binlog {
    database: Arc<Mysql>,
    server_id: Option<u32>,
}

fn required(anchor: Option<&Anchor>) -> Result<&Anchor> {
    anchor.ok_or_else(|| Error::internal("the checkpoint is not that of a binlog: run `afterword log reset`"))
}

impl Binlog {
    pub fn open(address: &str, server_id: Option<u32>, directory: &Path) -> anyhow::Result<Self> {
        Ok(Self { database: Arc::new(Mysql::open(address, POOL, directory)?), server_id })
    }

    fn address(&self) -> &Address {
        self.database.pool.manager()
    }

    async fn follow(&self, dump: Dump, tables: Vec<String>, from: Lsn) -> Result<Box<dyn Changes>> {
        let folding = self.database.autocommit().await?.integers("SELECT @@lower_case_table_names".into()).await?;
        let (commits, decoder) =
            (Commits::new(tables.into_iter().collect(), folding != [0]), Decoder::new(self.database.clone(), &dump));
        let earlier = EarlierPrepares::new(self.database.clone(), dump.anchor().ok_or_else(dump::corrupt)?);
        Ok(Box::new(Stream::start(dump, commits, earlier, decoder, from)))
    }
}

#[async_trait]
impl Log for Binlog {
    fn place_keeping(&self) -> PlaceKeeping<'_> {
        PlaceKeeping::Anchors(self)
    }

    async fn omits_cascades(&self) -> Result<bool> {
        setup::omits_cascades(&mut self.database.autocommit().await?).await
    }

    async fn collation_weights(&self, collation: &str) -> Result<CollationWeights> {
        collations::weights(&mut self.database.autocommit().await?, collation).await
    }

    async fn inspect(&self, tables: &[&Table]) -> Result<Inspection> {
        setup::inspect(&mut self.database.autocommit().await?, tables).await
    }

    async fn stream(&self, from: Lsn, anchor: Option<&Anchor>, following: Following) -> Result<Box<dyn Changes>> {
        let anchor = required(anchor)?;
        let dump = Dump::at(self.address(), anchor, Until::Dropped(self.server_id)).await?;
        if dump.anchor().is_none_or(|found| found.origin != anchor.origin) {
            return Err(Error::unavailable("the binlog has been replaced"));
        }
        self.follow(dump, following.tables, from).await
    }

    async fn preview(&self, following: Following) -> Result<Box<dyn Changes>> {
        let (file, offset) = positions::end_of_log(&mut self.database.autocommit().await?).await?;
        let end = positions::bare(&file, offset, 0);
        self.follow(Dump::at(self.address(), &end, Until::Dropped(None)).await?, following.tables, end.lsn).await
    }

    async fn partitions(
        &self,
        queries: &[PartitionQuery<'_>],
        anchor: Option<&Anchor>,
    ) -> Result<Vec<Option<PartitionLook>>> {
        self.partition_looks(queries, required(anchor)?).await
    }

    async fn table_reader(&self, anchor: Option<&Anchor>) -> Result<Box<dyn TableReader>> {
        Ok(Box::new(snapshot::Reader::connect(self, required(anchor)?).await?))
    }
}
