//! The interface for taking a snapshot, which is a read of a table's existing rows while the log keeps streaming.
//!
//! Rows are read in chunks. To merge them with the stream, the capture needs two facts about each chunk: which commits
//! it is certain to include ([`Visibility`]), and a log position after all that it may include (the high watermark).

use std::sync::Arc;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use super::{Bound, Image, Relation};
use crate::db::SqlCondition;
use crate::error::Result;
use crate::event::{BinlogCoordinates, Lsn};

/// A connection that reads one table after another. It must be discarded after an error.
#[async_trait]
pub trait TableReader: Send {
    fn start(&mut self, scan: Scan);
    /// Returns a description of a transaction that was writing to the table at the first call and is still invisible,
    /// together with what a read would see now. No chunk may be opened until this returns `None`.
    async fn blocking_writer(&mut self) -> Result<Option<(String, Visibility)>>;
    /// Requests the next `rows` rows. A chunk with fewer rows is the table's last.
    async fn open_chunk(&mut self, rows: usize) -> Result<OpenOutcome>;
    /// Returns the next row, or `None` at the end of the chunk.
    async fn next_row(&mut self) -> Result<Option<&Image>>;
    /// Returns the position from which a new reader could resume after the last row. `None` means the table's start.
    fn key_position(&self) -> Option<KeyPosition>;
    /// Returns a position after the commit of every change that the rows so far reflect. A change that removed a row
    /// counts if it is durable, or in any case if `is_end_of_resync` (the last chunk of a resync snapshot).
    async fn high_watermark(&mut self, is_end_of_resync: bool) -> Result<Lsn>;
}

#[derive(Default)]
pub struct Scan {
    pub schema: String,
    pub name: String,
    pub order: RowOrder,
    pub scope: RowScope,
    pub after: Option<KeyPosition>,
    /// The stream has sent the table's changes before this position, so every chunk must see them.
    pub sent_before: Lsn,
}

pub enum RowOrder {
    /// A resumable order: by the primary key, or if that cannot be used, by an expression over these columns.
    Key(Vec<String>),
    /// One consistent read, sorted by these columns and then by write time, as far as the database can tell it.
    WriteTime(Vec<String>),
}

impl Default for RowOrder {
    fn default() -> Self {
        Self::Key(Vec::new())
    }
}

/// Which rows of a table a snapshot reads. Like `KeyPosition`, it is stored in the checkpoint.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum RowScope {
    #[default]
    Table,
    /// The partition with this OID. This variant and `Within` are for PostgreSQL only.
    Partition(i64),
    Within(Vec<Bound>),
    /// For a backfill, which the checkpoint does not store.
    Where(SqlCondition),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KeyPosition {
    /// Identifies the sort order, so that the position is ignored once the table's key has changed.
    pub order: String,
    pub values: Vec<String>,
}

pub enum OpenOutcome {
    Chunk(Chunk),
    /// Another session has locked the table. The caller may retry.
    Locked,
    /// The table is gone, or is not published.
    Unreadable,
}

#[derive(Clone)]
pub struct Chunk {
    pub relation: Arc<Relation>,
    /// An estimate for the whole table, not for this chunk.
    pub estimated_rows: u64,
    pub visibility: Arc<Visibility>,
    pub coordinates: Option<Arc<BinlogCoordinates>>,
}

#[derive(Clone, Copy)]
pub struct CommitId {
    pub lsn: Lsn,
    pub txid: u64,
}

/// The commits that a read, and any later one, is certain to see.
pub enum Visibility {
    Before(Lsn),
    /// All commits but those of these transactions. PostgreSQL's commits do not become visible in log order.
    Except(RunningTransactions),
}

/// The transactions that an MVCC snapshot does not see, by the low 32 bits of their ids, as in the log.
#[derive(Clone)]
pub struct RunningTransactions {
    /// This transaction and all later ones count as running.
    pub xmax: u32,
    pub ids: Vec<u32>,
}

impl Visibility {
    pub fn sees(&self, commit: CommitId) -> bool {
        match self {
            Self::Before(lsn) => commit.lsn < *lsn,
            Self::Except(running) => !running.contains(commit.txid as u32),
        }
    }
}

impl RunningTransactions {
    /// Parses a `pg_snapshot`, whose text is `xmin:xmax:running,running`.
    pub fn parse(snapshot: &str) -> Option<Self> {
        let mut ids = snapshot.split([':', ',']).skip(1).filter_map(|id| id.parse::<u64>().ok()).map(|id| id as u32);
        Some(Self { xmax: ids.next()?, ids: ids.collect() })
    }

    pub fn contains(&self, txid: u32) -> bool {
        txid.wrapping_sub(self.xmax).cast_signed() >= 0 || self.ids.contains(&txid)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_transaction_runs_until_it_has_ended_also_across_a_wraparound() {
        let runs = |txid, snapshot| RunningTransactions::parse(snapshot).unwrap().contains(txid);
        assert!(!runs(11, "10:14:10,12") && runs(12, "10:14:10,12") && runs(14, "14:14:"));
        assert!(!runs(u32::MAX, "4294967300:4294967300:") && runs(4, "4294967290:4294967290:"));
    }
}
