//! Finds the changes of an XA transaction that was prepared before its stream began.

use std::sync::Arc;

use super::commits::Commits;
use super::dump::{Dump, FIRST_OFFSET, Until, file_number, lsn, shift_of};
use super::positions::{Files, bare};
use super::transaction_buffer::Held;
use crate::db::mysql::Mysql;
use crate::error::Result;
use crate::source::log::protocol::BinlogPosition;

pub struct EarlierPrepares {
    database: Arc<Mysql>,
    /// Of the stream.
    start: BinlogPosition,
    /// For each file that has been searched, from the start's back, the transactions that are prepared at its end.
    searched: Vec<Commits>,
}

impl EarlierPrepares {
    pub fn new(database: Arc<Mysql>, start: BinlogPosition) -> Self {
        Self { database, start, searched: Vec::new() }
    }

    /// What it has of the tables that `stream` follows. `None` if the server has purged it.
    pub async fn take(&mut self, name: &str, stream: &Commits) -> Result<Option<Held>> {
        loop {
            if let Some(held) = self.searched.iter_mut().find_map(|file| file.take_prepared(name)) {
                return Ok(Some(held));
            }
            let files = Files::list(&mut self.database.autocommit().await?).await?;
            let earlier = files.names().rev().filter(|file| file_number(file) <= file_number(&self.start.file));
            let Some(file) = earlier.into_iter().nth(self.searched.len()) else { return Ok(None) };
            let mut commits = stream.for_same_tables();
            let shift = shift_of(&self.start);
            let end = self.start.lsn.min(lsn(file, u32::MAX, shift));
            let mut dump =
                Dump::at(self.database.pool.manager(), &bare(file, FIRST_OFFSET, shift), Until::TheEnd).await?;
            while dump.lsn() < end
                && let Some(step) = dump.next().await?
            {
                commits.take(step)?;
            }
            self.searched.push(commits);
        }
    }
}
