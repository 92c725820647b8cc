//! The database-independent interface to a transaction log: PostgreSQL's WAL, or the binlog of MySQL and MariaDB.
//!
//! The `postgres` and `mysql` modules implement [`Log`]. The capture (the rest of `source::log`, which turns logged
//! changes into events) uses them only through it. A `Log` checks the server's setup, streams committed transactions as
//! [`Message`]s, lists partitions, and reads a table's existing rows for a snapshot.
//!
//! Positions in either log are `Lsn`s (log sequence numbers). The checkpoint, which contains some of these types, is
//! the stored state from which the capture resumes after a restart.

mod image;
mod partitions;
mod snapshot;

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::db::sql::Credentials;
use crate::error::Result;
use crate::event::{BinlogCoordinates, LogDetails, Lsn, Op};
use crate::model::catalog::Table;

pub use image::{Image, Verbatim};
pub use partitions::*;
pub use snapshot::*;

/// A collation's sort weight for each character up to U+FFFF. Two strings compare equal if their weights are equal.
pub type CollationWeights = foldhash::HashMap<char, Box<str>>;

#[async_trait]
pub trait Log: Send + Sync {
    fn position_tracking(&self) -> PositionTracking<'_>;
    fn credentials(&self) -> &Credentials;
    /// Returns whether the log omits the row changes made by foreign key actions, such as ON DELETE CASCADE.
    async fn omits_cascades(&self) -> Result<bool> {
        Ok(false)
    }
    /// Returns the weights by which the server compares strings. Only called if `omits_cascades` is true.
    async fn collation_weights(&self, _collation: &str) -> Result<CollationWeights> {
        Ok(CollationWeights::default())
    }
    /// Returns the schemas and names of the uncaptured tables whose rows a stream has passed over since the last call. A
    /// binlog has those of every table, even of one that the catalog hides from the user.
    fn take_skipped_tables(&self) -> Vec<(String, String)> {
        Vec::new()
    }
    /// Checks whether the server, the role and the tables are set up for capture. Changes nothing.
    async fn inspect(&self, tables: &[&Table]) -> Result<Inspection>;
    /// Returns the statements that give a role the privileges on the server for which `inspect` tests.
    async fn grant_statements(&self, grantee: &str) -> Result<Vec<String>>;

    /// Waits until a new read sees these transactions, each given by one of its events. The log has a commit before
    /// other sessions see it. Ignores one that this server does not know of, as after a failover.
    async fn await_visible(&self, commits: &[&LogDetails]) -> Result<()>;

    /// Streams the transactions that commit at `from` or later. A binlog also needs a `start` at or before `from`.
    async fn stream(
        &self,
        from: Lsn,
        start: Option<&BinlogPosition>,
        options: StreamOptions,
    ) -> Result<Box<dyn ChangeStream>>;
    /// Streams the transactions that commit from now on, without using or moving the capture's position.
    async fn preview(&self, options: StreamOptions) -> Result<Box<dyn ChangeStream>>;
    /// Returns one result per query: `None` if the table is not partitioned, or did not need to be polled.
    async fn partitions(
        &self,
        queries: &[PartitionQuery<'_>],
        binlog_position: Option<&BinlogPosition>,
    ) -> Result<Vec<Option<PartitionPoll>>>;
    async fn table_reader(&self, binlog_position: Option<&BinlogPosition>) -> Result<Box<dyn TableReader>>;
}

pub struct StreamOptions {
    /// The tables to stream, as `schema.table`. PostgreSQL ignores this list and streams the publication's tables.
    pub tables: Vec<String>,
    /// The position before which the server may discard its log.
    pub confirmed: watch::Receiver<Lsn>,
}

/// How the capture keeps its position in the log.
#[derive(Clone, Copy)]
pub enum PositionTracking<'a> {
    /// PostgreSQL: a replication slot retains the unread log, and a publication selects the tables.
    Slots(&'a dyn Slots),
    /// MySQL: the server logs all tables and purges old files, read or not. Only the checkpoint has the position.
    BinlogPositions(&'a dyn BinlogPositions),
}

/// Manages PostgreSQL's replication slot, publication and replica identities.
#[async_trait]
pub trait Slots: Send + Sync {
    async fn replica_identities(&self, tables: &[&Table]) -> Result<Vec<ReplicaIdentity>>;
    /// Returns what `Log::inspect` would return if the tables named in `full` had REPLICA IDENTITY FULL.
    async fn inspect_as_if_full(&self, tables: &[&Table], full: &[&str]) -> Result<Inspection>;
    /// Runs the `statements` of an `Inspection` or a `ReplicaIdentity` in one transaction.
    async fn run_ddl(&self, statements: &[String]) -> Result<()>;
    /// Returns, for each published table, an id that stays the same while the table is published without interruption.
    async fn publication_entry_ids(&self, tables: &[&Table]) -> Result<Vec<Option<i64>>>;
    /// Returns the operations that are published, or `None` if the publication does not exist.
    async fn published_ops(&self) -> Result<Option<Vec<Op>>>;
    async fn drop_publication(&self) -> Result<()>;
    /// Returns the database's other slots that could be using the publication, each with whether it is active.
    async fn other_slots(&self) -> Result<Vec<(String, bool)>>;

    /// Returns a position that follows every commit that is visible now, and that the stream can reach.
    async fn end_of_log(&self) -> Result<Lsn>;
    async fn slot(&self) -> Result<Option<Slot>>;
    /// Waits for open transactions to end. Returns the position from which the new slot has every change.
    async fn create_slot(&self) -> Result<Lsn>;
    /// Terminates the connection of the Afterword instance that is reading the slot, if there is one.
    async fn evict_reader(&self) -> Result<()>;
    async fn drop_slot(&self) -> Result<()>;
}

/// Resolves and validates positions in a MySQL or MariaDB binlog.
#[async_trait]
pub trait BinlogPositions: Send + Sync {
    /// Resolves a `file:offset` or GTID set that the operator typed. With `None`, returns the end of the binlog.
    async fn resolve(&self, at: Option<&str>) -> Result<BinlogPosition>;
    /// Returns where to resume on this server, or the reason why that is impossible. The result is `stored` itself if
    /// the server has that file and everything up to `reached`. Otherwise it is a position found by GTID, after which
    /// the same transactions follow, and which lies beyond `reached`. `latest` is the furthest position that was read,
    /// if that differs from `stored`.
    async fn find_resume_position(
        &self,
        stored: &BinlogPosition,
        latest: Option<&BinlogPosition>,
        reached: Lsn,
    ) -> Result<Result<BinlogPosition, &'static str>>;
    /// Returns the start of the oldest file, provided that this server has purged exactly one transaction after the
    /// given position and logs all of its databases.
    async fn after_one_purged(&self, binlog_position: &BinlogPosition) -> Result<Option<BinlogPosition>>;
    /// Returns the end of the binlog, as an `Lsn` that is comparable with that of the given position.
    async fn end_of_log(&self, binlog_position: &BinlogPosition) -> Result<Lsn>;
    async fn bytes_after(&self, binlog_position: &BinlogPosition) -> Result<u64>;
}

/// A position between two transactions, from which the binlog can be read. It is stored in the checkpoint.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct BinlogPosition {
    pub lsn: Lsn,
    pub file: Arc<str>,
    /// The `server_id` and creation time (in seconds) in the file's header, which tell apart files of the same name.
    #[serde(rename = "origin")]
    pub file_id: [u32; 2],
    /// The GTIDs of all earlier transactions. `None` unless each of them has a GTID.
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

/// The result of checking whether the database is set up for capture.
#[derive(Default)]
pub struct Inspection {
    /// Problems with the server or the role, as opposed to a single table.
    pub findings: Vec<Finding>,
    pub has_publication: bool,
    /// The server cannot stream context messages, as before PostgreSQL 14.
    pub lacks_messages: bool,
    /// The operations that are published, or will be once the publication is created.
    pub ops: Vec<Op>,
    /// One entry per inspected table, in the same order.
    pub tables: Vec<TableInspection>,
    /// The SQL that publishes the tables that have no error.
    pub statements: Vec<String>,
    /// The reason why the role cannot run `statements`.
    pub missing_privilege: Option<&'static str>,
}

/// An error or a warning for the operator. `hint` is the suggested fix.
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
pub struct TableInspection {
    pub is_missing: bool,
    /// Why the table cannot be captured, or why publishing it would make the application's writes fail.
    pub error: Option<Finding>,
    pub warnings: Vec<Finding>,
    /// Generated columns that are never in the log.
    pub unlogged_columns: Vec<String>,
    /// Columns that the publication's column list leaves out.
    pub unlisted_columns: Vec<String>,
    /// The publication has a `WHERE` clause for the table.
    pub has_row_filter: bool,
    /// The role may not delete rows, as the undo of an insert has to.
    pub refuses_deletes: bool,
}

/// Which columns of the old row PostgreSQL logs on an update or delete, for a table and all of its partitions.
#[derive(Default)]
pub struct ReplicaIdentity {
    /// `None` means all columns.
    pub old_columns: Option<Vec<String>>,
    /// The table or a partition has no replica identity, so its updates and deletes fail while it is published.
    pub is_absent: bool,
    /// The table itself has REPLICA IDENTITY FULL, though its partitions may not.
    pub is_full_on_parent: bool,
    /// The SQL that sets REPLICA IDENTITY FULL on the table and on each partition that lacks it.
    pub statements: Vec<String>,
    /// The reason why Afterword must not run `statements`.
    pub blocker: Option<IdentityBlocker>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub enum IdentityBlocker {
    /// The role does not own the table, or may only read.
    NotAllowed,
    /// The application's updates would fail. The string is the suggested fix, which must be applied first.
    BreaksWrites(String),
    /// The present identity is what gives the table's events their key. The string lists its columns.
    IsKey(String),
}

/// The state of a replication slot, from `pg_replication_slots`.
pub struct Slot {
    /// The slot belongs to this database and uses the `pgoutput` plugin.
    pub is_compatible: bool,
    /// The server has removed WAL that the slot still needed.
    pub is_lost: bool,
    /// The slot sends transactions at PREPARE, in messages that Afterword does not decode.
    pub is_two_phase: bool,
    /// The slot's `confirmed_flush_lsn`. `None` while the slot is being created.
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

/// A stream of log messages. Call `next` until it returns `None`, then await `fill`, which is cancel safe.
#[async_trait]
pub trait ChangeStream: Send {
    async fn fill(&mut self) -> Result<()>;
    fn next(&mut self) -> Result<Option<Message<'_>>>;
    /// Returns whether `fill` completes regularly even on an idle database, so that a long wait means a hung stream.
    fn has_keepalives(&self) -> bool {
        false
    }

    /// Asks the stream to read omitted large values from the table, until the relation's next `Message::Relation`.
    fn read_large_values(&mut self, _relation: u32, _wanted: LargeValues) {}
}

/// The large (TOAST) values to read from a table. PostgreSQL does not log one that an update left unchanged.
pub struct LargeValues {
    pub key: Vec<usize>,
    /// The positions of all columns that the events depend on.
    pub columns: Vec<usize>,
    /// If false, values are read only for a change that may become an insert event.
    pub is_for_every_update: bool,
}

pub enum Message<'a> {
    /// Starts a committed transaction. `micros` is the commit time, in microseconds since 1970.
    Begin {
        commit: Lsn,
        txid: u64,
        micros: i64,
        coordinates: Option<Arc<BinlogCoordinates>>,
        /// The position just after the transaction. Binlog only.
        end: Option<Arc<BinlogPosition>>,
    },
    /// The ordinal of the next change in its transaction, from a stream that skips the changes of other tables.
    Ordinal(u64),
    /// Every transaction that commits before this position has been returned.
    Reached(Lsn),
    /// Like `Reached`, for a binlog. A new stream can start here unless `has_pending_xa`: it would then miss the
    /// changes of an XA transaction that is prepared but not yet committed.
    ReachedBinlog { binlog_position: BinlogPosition, has_pending_xa: bool },
    /// A column of `table` (always `schema.table`) was renamed. `still_exists` is true if the catalog has the new name.
    ColumnRenamed { table: String, old_name: String, new_name: String, still_exists: bool },
    /// DDL may have changed this column's values without logging row changes.
    ColumnAltered { table: String, column: String },
    /// DDL replaced this table's rows without logging row changes, for example by renaming another table to its name.
    RowsReplaced(String),
    /// The table may have gained or lost a foreign key. `adds_action` is true if one cascades or sets values.
    ForeignKeysAltered { table: String, adds_action: bool },
    /// DDL changed the table's partitions.
    Repartitioned { table: String, statement: PartitionStatement },
    /// The next change of this relation lacks a large value, and no later change is known to contain it.
    MissingLargeValue(u32),
    /// The log cannot be read past this point, for this reason.
    Lost(&'static str),
    /// The table changed here, but the log does not say how.
    Unreadable { table: String, why: String },
    /// What the writer has declared about its transaction's later changes. It should be JSON, but can be anything.
    Context(Vec<u8>),
    /// Describes a table. Sent before the table's first change, and again after the table has been altered.
    Relation(Box<Relation>),
    /// One inserted, updated or deleted row. `relation` is the id from an earlier `Relation` message.
    Change {
        relation: u32,
        written_at: Lsn,
        op: Op,
        old: Option<&'a Image>,
        new: Option<&'a Image>,
        /// False if the writing session had turned foreign key checks off, so that no foreign key action ran.
        checks_foreign_keys: bool,
    },
    /// The tables with these relation ids were truncated.
    Truncate { relations: Vec<u32>, written_at: Lsn },
}

/// A table as the log describes it: its definition at the time of the changes that follow.
pub struct Relation {
    pub id: u32,
    /// A partition has its root table's name. The key is empty if it cannot be determined.
    pub table: Table,
    pub is_partition: bool,
    /// The object ids of the tables that this table currently inherits from, directly or indirectly.
    pub ancestors: Vec<i64>,
    /// The key is deferrable or has no constraint, so two rows may share a key within a transaction.
    pub defers_key: bool,
    /// For each column, whether the log includes it in old rows.
    pub in_old_rows: Vec<bool>,
    /// The table's current name, with its columns' current names and numbers. `None` if it has been dropped.
    pub current: Option<Table>,
}

impl Relation {
    /// Returns a relation whose old rows include every column, as in a binlog.
    pub fn with_full_rows(id: u32, table: Table, current: Option<Table>) -> Self {
        Self {
            id,
            in_old_rows: vec![true; table.columns.len()],
            defers_key: table.key.is_empty(),
            table,
            is_partition: false,
            ancestors: Vec::new(),
            current,
        }
    }
}
