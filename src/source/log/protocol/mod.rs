//! What a capture asks of the database's log.

mod image;
mod partitions;
mod snapshot;

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::error::Result;
use crate::event::{Coordinates, Lsn, Op};
use crate::model::catalog::Table;

pub use image::Image;
pub use partitions::*;
pub use snapshot::*;

/// The weight of each character of the Basic Multilingual Plane. Texts are equal if their weights are.
pub type CollationWeights = foldhash::HashMap<char, Box<str>>;

#[async_trait]
pub trait Log: Send + Sync {
    fn position_tracking(&self) -> PositionTracking<'_>;
    /// Whether the log leaves out what the actions of foreign keys do.
    async fn omits_cascades(&self) -> Result<bool> {
        Ok(false)
    }
    /// The weights by which the server compares texts. Only a log that omits cascades is asked for them.
    async fn collation_weights(&self, _collation: &str) -> Result<CollationWeights> {
        Ok(CollationWeights::default())
    }
    /// Changes nothing.
    async fn inspect(&self, tables: &[&Table]) -> Result<Inspection>;

    /// The transactions that commit at `from` or later. A log that has anchors needs one that is no later.
    async fn stream(
        &self,
        from: Lsn,
        binlog_position: Option<&BinlogPosition>,
        following: Following,
    ) -> Result<Box<dyn Changes>>;
    /// Those that commit from now on, for a reader that has no place of its own.
    async fn preview(&self, following: Following) -> Result<Box<dyn Changes>>;
    /// One for each query. It is `None` for a table that is not partitioned, or that needs no look.
    async fn partitions(
        &self,
        queries: &[PartitionQuery<'_>],
        binlog_position: Option<&BinlogPosition>,
    ) -> Result<Vec<Option<PartitionLook>>>;
    async fn table_reader(&self, binlog_position: Option<&BinlogPosition>) -> Result<Box<dyn TableReader>>;
}

pub struct Following {
    /// Each as `schema.table`. A log that has a publication goes by that instead.
    pub tables: Vec<String>,
    /// The log may forget what lies before it.
    pub confirmed: watch::Receiver<Lsn>,
}

/// How a reader keeps its place.
#[derive(Clone, Copy)]
pub enum PositionTracking<'a> {
    /// The server keeps the log for it, of the tables that are published.
    Slots(&'a dyn Slots),
    /// The server logs all tables, and purges its log without regard to readers.
    BinlogPositions(&'a dyn BinlogPositions),
}

#[async_trait]
pub trait Slots: Send + Sync {
    async fn identities(&self, tables: &[&Table]) -> Result<Vec<ReplicaIdentity>>;
    /// As `Log::inspect` would find them once those named in `full` have REPLICA IDENTITY FULL.
    async fn inspect_as_if_full(&self, tables: &[&Table], full: &[&str]) -> Result<Inspection>;
    /// Runs the statements of an inspection or of an identity, in one transaction.
    async fn publish(&self, statements: &[String]) -> Result<()>;
    /// For each table that is published, a number that stays the same for as long as it has been so without a break.
    async fn memberships(&self, tables: &[&Table]) -> Result<Vec<Option<i64>>>;
    /// What the publication carries. `None` if there is none.
    async fn published_ops(&self) -> Result<Option<Vec<Op>>>;
    async fn drop_publication(&self) -> Result<()>;
    /// The database's other slots that may be read with the publication, each with whether it has a reader.
    async fn other_slots(&self) -> Result<Vec<(String, bool)>>;

    async fn slot(&self) -> Result<Option<Slot>>;
    /// Waits for the transactions that are open. Gives the position from which it has every change.
    async fn create_slot(&self) -> Result<Lsn>;
    /// Ends the connection of an instance that reads the slot, if there is one.
    async fn evict_reader(&self) -> Result<()>;
    async fn drop_slot(&self) -> Result<()>;
}

#[async_trait]
pub trait BinlogPositions: Send + Sync {
    /// At a position that the operator has typed, or else at the end.
    async fn binlog_position(&self, at: Option<&str>) -> Result<BinlogPosition>;
    /// The same anchor if this server has it, and all up to `reached`. Or else another, which is followed by the
    /// same transactions and lies beyond `reached`; or why there is none.
    /// `latest` is the furthest that was read, if that is another.
    async fn find(
        &self,
        binlog_position: &BinlogPosition,
        latest: Option<&BinlogPosition>,
        reached: Lsn,
    ) -> Result<Result<BinlogPosition, &'static str>>;
    /// The start of the oldest file, if this server has purged exactly one transaction that followed the anchor, and
    /// logs all of its databases.
    async fn after_one_purged(&self, binlog_position: &BinlogPosition) -> Result<Option<BinlogPosition>>;
    /// Where the log ends, in the positions of the anchor.
    async fn end(&self, binlog_position: &BinlogPosition) -> Result<Lsn>;
    async fn bytes_after(&self, binlog_position: &BinlogPosition) -> Result<u64>;
}

/// A place between two transactions, from which the log can be read. It is part of the checkpoint.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct BinlogPosition {
    pub lsn: Lsn,
    pub file: Arc<str>,
    /// The server that began the file and the second in which it did, which tell it from another of its name.
    pub origin: [u32; 2],
    /// Of all transactions before it, if each has one.
    pub gtids: Option<String>,
}

impl BinlogPosition {
    pub fn offset(&self) -> u32 {
        self.lsn.0 as u32
    }
}

impl fmt::Display for BinlogPosition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.file, self.offset())
    }
}

#[derive(Default)]
pub struct Inspection {
    pub findings: Vec<Finding>,
    pub has_publication: bool,
    /// What the publication carries, or will.
    pub ops: Vec<Op>,
    /// One for each table asked about.
    pub tables: Vec<TableLog>,
    /// They publish the tables that have no obstacle.
    pub statements: Vec<String>,
    /// Why the role cannot run them.
    pub refusal: Option<&'static str>,
}

pub struct Finding {
    pub is_error: bool,
    pub message: String,
    pub hint: String,
}

impl Finding {
    pub fn error(message: impl Into<String>, hint: impl Into<String>) -> Self {
        Self { is_error: true, message: message.into(), hint: hint.into() }
    }

    pub fn warning(message: impl Into<String>, hint: impl Into<String>) -> Self {
        Self { is_error: false, ..Self::error(message, hint) }
    }
}

#[derive(Default)]
pub struct TableLog {
    pub is_gone: bool,
    /// Why it cannot be published, or only so that the application's writes would fail.
    pub obstacle: Option<Finding>,
    pub warnings: Vec<Finding>,
    /// Generated columns that are never in the log.
    pub unlogged: Vec<String>,
    /// Columns that the publication's column list leaves out.
    pub unlisted: Vec<String>,
}

/// What an update or a delete leaves in the log of the old row, for a table and all of its partitions.
#[derive(Default)]
pub struct ReplicaIdentity {
    /// `None` is all.
    pub old_columns: Option<Vec<String>>,
    /// It has none, so its updates and deletes fail while it is published.
    pub is_absent: bool,
    /// The table itself has REPLICA IDENTITY FULL, whatever its partitions have.
    pub is_full_on_parent: bool,
    /// They set REPLICA IDENTITY FULL wherever it is lacking.
    pub statements: Vec<String>,
    /// Why Afterword must not run them.
    pub refusal: Option<IdentityRefusal>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub enum IdentityRefusal {
    /// The role does not own the table, or may only read.
    NotAllowed,
    /// The application's updates would fail, unless this is done first.
    BreaksWrites(String),
}

pub struct Slot {
    /// It is this database's, and has the format that Afterword reads.
    pub is_fit: bool,
    /// The server has removed log that it needed.
    pub is_lost: bool,
    /// It sends transactions when they are prepared, in messages that Afterword does not read.
    pub is_two_phase: bool,
    /// `None` while it is being made.
    pub confirmed: Option<Lsn>,
    pub retained_bytes: u64,
    pub reader: Option<SlotReader>,
    pub end_of_log: Lsn,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SlotReader {
    Afterword,
    Other,
}

/// `fill` may be cancelled. `next` gives `None` when it has to be called.
#[async_trait]
pub trait Changes: Send {
    async fn fill(&mut self) -> Result<()>;
    fn next(&mut self) -> Result<Option<Message<'_>>>;
    /// Whether `fill` soon ends also while nothing is written, so that a long wait means that the stream hangs.
    fn has_keepalives(&self) -> bool {
        false
    }

    /// For a log that omits the large values which an update left alone. It holds until the relation is declared again.
    fn read_large_values(&mut self, _relation: u32, _wanted: LargeValues) {}
}

/// Which large values are to be read from the table where the log omits them.
pub struct LargeValues {
    pub key: Vec<usize>,
    /// All that the events depend on.
    pub columns: Vec<usize>,
    /// Otherwise only for an update that may give an insert.
    pub is_for_every_update: bool,
}

pub enum Message<'a> {
    /// `micros` count from 1970.
    Begin {
        commit: Lsn,
        txid: u64,
        micros: i64,
        coordinates: Option<Arc<Coordinates>>,
        /// In a binlog, the place that follows the transaction.
        end: Option<Arc<BinlogPosition>>,
    },
    /// The place of the next change in its transaction, from a log that leaves out those of other tables.
    Place(u64),
    /// Every commit before this has been given.
    Reached(Lsn),
    /// Likewise. A later stream can start here, unless it `is_passing`.
    Anchored {
        binlog_position: BinlogPosition,
        is_passing: bool,
    },
    /// A column of this `schema.table` has a new name, which it `has_still`.
    Renamed {
        table: String,
        former: String,
        name: String,
        has_still: bool,
    },
    /// A statement may have given this column of a `schema.table` other values, without a change for each row.
    ColumnAltered {
        table: String,
        column: String,
    },
    /// Other rows have come under this `schema.table`, without a change for each.
    Replaced(String),
    ForeignKeysAltered {
        table: String,
        adds_action: bool,
    },
    Repartitioned {
        table: String,
        statement: PartitionStatement,
    },
    /// The next change of this relation lacks a large value, and no later one is known to carry it.
    Incomplete(u32),
    /// The log cannot be read past this point, for this reason.
    Lost(&'static str),
    /// The log does not say how the table changed here.
    Unreadable {
        table: String,
        why: String,
    },
    /// It comes before a table's first change, and after the table has been altered.
    Relation(Box<Relation>),
    Change {
        relation: u32,
        written_at: Lsn,
        op: Op,
        old: Option<&'a Image>,
        new: Option<&'a Image>,
        /// Otherwise the writer had turned foreign keys off, and they took no action.
        checks_foreign_keys: bool,
    },
    Truncate {
        relations: Vec<u32>,
        written_at: Lsn,
    },
}

/// A table as it was when the changes that follow were made.
pub struct Relation {
    pub id: u32,
    /// Under the name of its parent, if it is a partition. Its key is empty if that cannot be told.
    pub table: Table,
    pub is_partition: bool,
    /// The object ids of the tables that it inherits from now, directly or not.
    pub ancestors: Vec<i64>,
    /// No constraint keeps two rows from sharing a key within a transaction.
    pub defers_key: bool,
    /// For each column, whether an old row has it.
    pub in_old_rows: Vec<bool>,
    /// The names that it and its columns have now, with their numbers. `None` if it is gone.
    pub present: Option<Table>,
}

impl Relation {
    /// As a binlog has it, with every column in its old rows.
    pub fn of_whole_rows(id: u32, table: Table, present: Option<Table>) -> Self {
        Self {
            id,
            in_old_rows: vec![true; table.columns.len()],
            defers_key: table.key.is_empty(),
            table,
            is_partition: false,
            ancestors: Vec::new(),
            present,
        }
    }
}
