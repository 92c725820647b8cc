//! What a snapshot asks of the database: a table's rows in chunks, and how each chunk relates to the log.

use std::sync::Arc;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use super::{Bound, Image, Relation};
use crate::error::Result;
use crate::event::{Coordinates, Lsn};

/// One connection that reads one table after another. After an error it is of no more use.
#[async_trait]
pub trait TableReader: Send {
    fn start(&mut self, scan: Scan);
    /// Describes a transaction that was writing to the table at the first call, and that a read would not yet see. It
    /// comes with what a read would see. No chunk may be opened until this gives `None`.
    async fn earlier_writers(&mut self) -> Result<Option<(String, Visibility)>>;
    /// Asks for the next rows. A chunk that has fewer is the last.
    async fn open_chunk(&mut self, rows: usize) -> Result<Opened>;
    /// `None` at the chunk's end.
    async fn row(&mut self) -> Result<Option<&Image>>;
    /// From where another reader would give the rows after the last one. `None` is from the first.
    fn key_position(&self) -> Option<KeyPosition>;
    /// Each change that the rows given so far show commits before it. So does each change that kept a row out, if it is
    /// durable or this `is_end_of_resync`.
    async fn high_watermark(&mut self, is_end_of_resync: bool) -> Result<Lsn>;
}

#[derive(Default)]
pub struct Scan {
    pub schema: String,
    pub name: String,
    pub order: RowOrder,
    pub scope: RowScope,
    pub after: Option<KeyPosition>,
    /// Each chunk must see the commits before it.
    pub sent_before: Lsn,
}

pub enum RowOrder {
    /// In an order that can be resumed: that of the primary key, or else one over these columns.
    Key(Vec<String>),
    /// In one consistent read: by these columns, and then by when they were written, as far as the database can tell.
    Age(Vec<String>),
}

impl Default for RowOrder {
    fn default() -> Self {
        Self::Key(Vec::new())
    }
}

/// Which rows of a table are read. It is part of the checkpoint, as is `KeyPosition`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum RowScope {
    #[default]
    Table,
    /// These two are PostgreSQL's alone. The first has a partition's id.
    Partition(i64),
    Within(Vec<Bound>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KeyPosition {
    /// Identifies the order, which a change of the table's key ends.
    pub order: String,
    pub values: Vec<String>,
}

pub enum Opened {
    Chunk(Chunk),
    /// Another session has the table locked. It can be asked for again.
    Locked,
    /// The table is gone, or is not published.
    Unreadable,
}

#[derive(Clone)]
pub struct Chunk {
    pub relation: Arc<Relation>,
    /// Of the whole table.
    pub estimated_rows: u64,
    pub visibility: Arc<Visibility>,
    pub coordinates: Option<Arc<Coordinates>>,
}

#[derive(Clone, Copy)]
pub struct CommitId {
    pub lsn: Lsn,
    pub txid: u64,
}

/// The commits that a read, and any later one, is certain to see.
pub enum Visibility {
    Before(Lsn),
    /// PostgreSQL's commits become visible in another order than the log has them.
    Except(RunningTransactions),
}

/// By the low 32 bits of their ids, which are those of the log.
#[derive(Clone)]
pub struct RunningTransactions {
    /// This one and all later ones count as running.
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
    /// From a `pg_snapshot`, which is `xmin:xmax:running,running`.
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
