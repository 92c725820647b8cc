//! Implements [`Log`] for the row-based binlog of MySQL and MariaDB. There is no replication slot: the server keeps no
//! state for its reader, so the position is stored only in Afterword's checkpoint.
//!
//! Binlog events pass through `dump` (connects as a replica and finds transaction boundaries), `commits` (keeps
//! committed changes of captured tables) and `decoder` (produces messages), in a task that `stream` runs. `setup`
//! checks the server, `positions` finds where to resume, and `snapshot` reads a table's existing rows.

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
mod hosting;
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

use std::sync::Arc;

use async_trait::async_trait;

use super::protocol::{
    BinlogPosition, ChangeStream, CollationWeights, Inspection, Log, PartitionPoll, PartitionQuery, PositionTracking,
    StreamOptions, TableReader,
};
use crate::db::mysql::Mysql;
use crate::db::mysql::address::Address;
use crate::db::sql::Credentials;
use crate::db::url::ServerUrl;
use crate::error::{Error, Result};
use crate::event::{LogDetails, Lsn};
use crate::model::catalog::Table;
use commits::{CommitFilter, SkippedTables};
use decoder::Decoder;
use dump::{Dump, Until};
use earlier_prepares::EarlierPrepares;
use stream::Stream;

const POOL_SIZE: usize = 4;

pub struct Binlog {
    database: Arc<Mysql>,
    server_id: Option<u32>,
    skipped: SkippedTables,
}

fn required(binlog_position: Option<&BinlogPosition>) -> Result<&BinlogPosition> {
    binlog_position.ok_or_else(|| Error::internal("the checkpoint is not that of a binlog: run `afterword log reset`"))
}

impl Binlog {
    pub fn open(url: ServerUrl, server_id: Option<u32>) -> anyhow::Result<Self> {
        Ok(Self { database: Arc::new(Mysql::open(url, POOL_SIZE)?), server_id, skipped: SkippedTables::default() })
    }

    fn address(&self) -> &Address {
        self.database.pool.manager()
    }

    async fn start_stream(&self, dump: Dump, tables: Vec<String>, from: Lsn) -> Result<Box<dyn ChangeStream>> {
        let lower_case = self.database.autocommit().await?.integers("SELECT @@lower_case_table_names".into()).await?;
        let commits = CommitFilter::new(tables.into_iter().collect(), lower_case != [0], self.skipped.clone());
        let decoder = Decoder::new(self.database.clone(), &dump);
        let earlier = EarlierPrepares::new(self.database.clone(), dump.binlog_position().ok_or_else(dump::corrupt)?);
        Ok(Box::new(Stream::start(dump, commits, earlier, decoder, from)))
    }
}

#[async_trait]
impl Log for Binlog {
    fn credentials(&self) -> &Credentials {
        &self.address().credentials
    }

    fn take_skipped_tables(&self) -> Vec<(String, String)> {
        self.skipped.take()
    }

    fn position_tracking(&self) -> PositionTracking<'_> {
        PositionTracking::BinlogPositions(self)
    }

    async fn await_visible(&self, commits: &[&LogDetails]) -> Result<()> {
        let begins =
            commits.iter().filter_map(|it| it.coordinates.as_ref()).map(|it| dump::lsn(&it.file, it.offset, 0));
        snapshot::await_visible(&mut self.database.autocommit().await?, begins.collect()).await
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

    async fn grant_statements(&self, grantee: &str) -> Result<Vec<String>> {
        let privileges = setup::privileges(self.database.autocommit().await?.flavour);
        Ok(privileges.map(|(privilege, _)| format!("GRANT {privilege} ON *.* TO {grantee};")).collect())
    }

    async fn stream(
        &self,
        from: Lsn,
        start: Option<&BinlogPosition>,
        options: StreamOptions,
    ) -> Result<Box<dyn ChangeStream>> {
        let start = required(start)?;
        let dump = Dump::at(self.address(), start, Until::Dropped(self.server_id)).await?;
        if dump.binlog_position().is_none_or(|found| found.file_id != start.file_id) {
            return Err(Error::unavailable("the binlog has been replaced"));
        }
        self.start_stream(dump, options.tables, from).await
    }

    async fn preview(&self, options: StreamOptions) -> Result<Box<dyn ChangeStream>> {
        let (file, offset) = positions::end_of_log(&mut self.database.autocommit().await?).await?;
        let end = positions::bare_position(&file, offset, 0);
        self.start_stream(Dump::at(self.address(), &end, Until::Dropped(None)).await?, options.tables, end.lsn).await
    }

    async fn partitions(
        &self,
        queries: &[PartitionQuery<'_>],
        binlog_position: Option<&BinlogPosition>,
    ) -> Result<Vec<Option<PartitionPoll>>> {
        self.poll_partitions(queries, required(binlog_position)?).await
    }

    async fn table_reader(&self, binlog_position: Option<&BinlogPosition>) -> Result<Box<dyn TableReader>> {
        Ok(Box::new(snapshot::Reader::connect(self, required(binlog_position)?).await?))
    }
}
