//! Finds the changes of an XA (two-phase) transaction that was prepared before the stream started. The binlog has them
//! at XA PREPARE, not at XA COMMIT, so the earlier binlog files are searched, newest first.

use std::sync::Arc;

use super::commits::CommitFilter;
use super::dump::{Dump, FIRST_OFFSET, Until, file_number, lsn, shift_of};
use super::positions::{Files, bare_position};
use super::transaction_buffer::TransactionBuffer;
use crate::db::mysql::Mysql;
use crate::error::Result;
use crate::source::log::protocol::BinlogPosition;

pub struct EarlierPrepares {
    database: Arc<Mysql>,
    /// The position at which the stream started.
    start: BinlogPosition,
    /// For each file searched so far, newest first, the transactions that were still prepared at its end.
    searched: Vec<CommitFilter>,
}

impl EarlierPrepares {
    pub fn new(database: Arc<Mysql>, start: BinlogPosition) -> Self {
        Self { database, start, searched: Vec::new() }
    }

    /// Returns the transaction's changes to the tables that `stream` captures, or `None` if the server has purged them.
    pub async fn take(&mut self, name: &str, stream: &CommitFilter) -> Result<Option<TransactionBuffer>> {
        loop {
            if let Some(buffer) = self.searched.iter_mut().find_map(|file| file.take_prepared(name)) {
                return Ok(Some(buffer));
            }
            let files = Files::list(&mut self.database.autocommit().await?).await?;
            let earlier = files.names().rev().filter(|file| file_number(file) <= file_number(&self.start.file));
            let Some(file) = earlier.into_iter().nth(self.searched.len()) else { return Ok(None) };
            let mut commits = stream.for_same_tables();
            let shift = shift_of(&self.start);
            let end = self.start.lsn.min(lsn(file, u32::MAX, shift));
            let mut dump =
                Dump::at(self.database.pool.manager(), &bare_position(file, FIRST_OFFSET, shift), Until::EndOfLog)
                    .await?;
            while dump.lsn() < end
                && let Some(step) = dump.next().await?
            {
                commits.push(step)?;
            }
            self.searched.push(commits);
        }
    }
}
