//! Reads a PostgreSQL table's existing rows for a snapshot, in chunks.
//!
//! With a usable primary key, each chunk is a keyset query in its own short transaction. Otherwise the table is sorted
//! once into a `WITH HOLD` cursor, and the chunks are fetched from that.

use std::sync::Arc;

use async_trait::async_trait;

use super::pgoutput::{Cell, Fields, Malformed};
use super::scan_plan::{ScanPlan, cell, with_literals};
use super::text;
use super::watermarks::{Watermarks, visibility};
use super::wire::{Purpose, Wire};
use crate::db::postgres::Postgres;
use crate::db::sql::Dialect;
use crate::error::{Error, Result};
use crate::event::Lsn;
use crate::source::log::protocol::{
    Chunk, Image, KeyPosition, OpenOutcome, RowOrder, RowScope, Scan, TableReader, Visibility,
};

const SETTINGS: &str = "SET lock_timeout = '1s'; SET jit = off; SET default_transaction_isolation = 'read committed'";
/// Forces a chunk to be read through the key's index, however stale the table's statistics are.
const BY_INDEX: &str = "SET LOCAL enable_seqscan = off; SET LOCAL enable_sort = off";

/// Selects the open transactions that have written to the table. A snapshot waits for them: one may have written before
/// the table was published, or be in the stream already but invisible while it waits for a synchronous standby.
const WRITERS: &str = "
    SELECT virtualtransaction, coalesce('the transaction of process ' || pid, 'a prepared transaction') || ', which writes to the table'
    FROM pg_locks
    WHERE locktype = 'relation' AND mode = 'RowExclusiveLock' AND granted
      AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
      AND relation IN (WITH RECURSIVE tree(id) AS (SELECT to_regclass($1)::oid UNION
        SELECT inhrelid FROM pg_inherits JOIN tree ON inhparent = id JOIN pg_class c ON c.oid = inhrelid AND relispartition) TABLE tree)";
const OLDEST_AND_NEXT: &str = "SELECT pg_snapshot_xmin(s), pg_snapshot_xmax(s) FROM pg_current_snapshot() s";
const HAS_WRITTEN: &str = "(pg_current_xact_id_if_assigned() IS NOT NULL)";
const LOCK_TIMEOUT: &str = "(SQLSTATE 55P03)";

pub struct Reader {
    database: Arc<Postgres>,
    publication: String,
    wire: Wire,
    scan: Scan,
    /// The writers that the first call of `blocking_writer` found.
    writers: Option<Vec<String>>,
    /// On a standby, the next transaction id at the first call of `blocking_writer`.
    next_txid: Option<u64>,
    plan: Option<ScanPlan>,
    /// The visibility of the open cursor, if the table is read through a cursor rather than by index.
    cursor: Option<Arc<Visibility>>,
    watermarks: Watermarks,
    /// The DataRow message of the last row returned.
    last_row: Option<bytes::Bytes>,
    image: Image,
}

impl Reader {
    pub async fn connect(database: Arc<Postgres>, publication: &str) -> Result<Self> {
        let mut wire = Wire::connect(&database.0, Purpose::Queries).await?;
        wire.query(SETTINGS).await?;
        Ok(Self {
            database,
            publication: publication.to_owned(),
            wire,
            scan: Scan::default(),
            writers: None,
            next_txid: None,
            plan: None,
            cursor: None,
            watermarks: Watermarks::default(),
            last_row: None,
            image: Image::default(),
        })
    }

    fn chunk(&self, visibility: Arc<Visibility>) -> OpenOutcome {
        let Some(plan) = &self.plan else { return OpenOutcome::Unreadable };
        let relation = plan.relation.clone();
        OpenOutcome::Chunk(Chunk { relation, estimated_rows: plan.estimated_rows, visibility, coordinates: None })
    }

    /// Begins a transaction, locks the table against DDL, and rebuilds the plan if the table has changed. Returns what
    /// the next statement will see, or `None` if the table is missing or not published.
    async fn begin(&mut self) -> Result<Option<Visibility>> {
        let name = Postgres::table(&self.scan.schema, &self.scan.name);
        let fingerprint = ScanPlan::fingerprint_query(&name, &self.publication);
        if self.plan.is_none() && self.wire.query(&fingerprint).await?.is_empty() {
            return Ok(None);
        }
        let lock = format!("BEGIN READ ONLY; CLOSE ALL; SELECT FROM {name} LIMIT 0; {fingerprint}");
        let Some(found) = self.wire.query(&lock).await?.pop() else { return Ok(None) };
        if self.plan.as_ref().is_none_or(|plan| plan.fingerprint != cell(&found, 0)) {
            let fingerprint = cell(&found, 0).to_owned();
            self.plan =
                ScanPlan::new(&self.database, &mut self.wire, &self.publication, &self.scan, fingerprint).await?;
        }
        Ok(Some(visibility(&mut self.wire).await?).filter(|_| self.plan.is_some()))
    }

    async fn open(&mut self, rows: usize) -> Result<OpenOutcome> {
        let fetch = format!("FETCH {rows} FROM afterword_rows");
        if let Some(visibility) = self.cursor.clone() {
            self.wire.send_query(&fetch).await?;
            return Ok(self.chunk(visibility));
        }
        self.scan.after = self.key_position();
        self.last_row = None;
        let Some((visibility, plan)) = self.begin().await?.map(Arc::new).zip(self.plan.as_ref()) else {
            return Ok(OpenOutcome::Unreadable);
        };
        self.watermarks.begin_read(&visibility);
        let select = plan.select(self.scan.after.as_ref());
        if plan.uses_index {
            // A read-only transaction still lets a backfill's condition write, such as to large objects.
            self.wire.send_query(&format!("{BY_INDEX}; {select} LIMIT {rows}; ROLLBACK")).await?;
        } else {
            // The cursor needs a commit, so a condition is first tried for whether it writes.
            if matches!(self.scan.scope, RowScope::Where(_)) {
                let trial = format!("SELECT count(*) FROM ({select}) r; SELECT {HAS_WRITTEN}::text");
                if self.wire.query(&trial).await?.pop().is_none_or(|row| cell(&row, 0) != "false") {
                    self.wire.query("ROLLBACK").await?;
                    return Err(Error::bad_input("the condition writes to the database, and must be read-only"));
                }
            }
            // A query per chunk would scan the whole table each time. This cursor outlives its transaction.
            self.wire.query(&format!("DECLARE afterword_rows NO SCROLL CURSOR WITH HOLD FOR {select}; COMMIT")).await?;
            self.cursor = Some(visibility.clone());
            self.wire.send_query(&fetch).await?;
        }
        Ok(self.chunk(visibility))
    }
}

#[async_trait]
impl TableReader for Reader {
    fn start(&mut self, scan: Scan) {
        (self.scan, self.writers, self.next_txid) = (scan, None, None);
        (self.plan, self.cursor, self.last_row) = (None, None, None);
    }

    async fn blocking_writer(&mut self) -> Result<Option<(String, Visibility)>> {
        let visibility = visibility(&mut self.wire).await?;
        if matches!(visibility, Visibility::Before(_)) {
            // A standby does not know which tables a transaction of its primary has written to.
            let row = self.wire.query(OLDEST_AND_NEXT).await?.pop().ok_or(Malformed)?;
            let oldest: u64 = cell(&row, 0).parse().map_err(|_| Malformed)?;
            let next: u64 = cell(&row, 1).parse().map_err(|_| Malformed)?;
            let is_open = oldest < *self.next_txid.get_or_insert(next);
            return Ok(is_open.then(|| (format!("the transaction {oldest} of the primary"), visibility)));
        }
        let name = Postgres::table(&self.scan.schema, &self.scan.name);
        let mut open = self.wire.query(&with_literals(WRITERS, &[&name])).await?;
        let awaited = self.writers.get_or_insert_with(|| open.iter().map(|row| cell(row, 0).to_owned()).collect());
        open.retain(|row| awaited.iter().any(|writer| writer == cell(row, 0)));
        Ok(open.first().map(|row| (cell(row, 1).to_owned(), visibility)))
    }

    async fn open_chunk(&mut self, rows: usize) -> Result<OpenOutcome> {
        match self.open(rows).await {
            Err(error) if error.to_string().ends_with(LOCK_TIMEOUT) => {
                while self.wire.incoming.next().await?.0 != b'Z' {}
                self.wire.query("ROLLBACK").await.map(|_| OpenOutcome::Locked)
            }
            opened => opened,
        }
    }

    async fn next_row(&mut self) -> Result<Option<&Image>> {
        let columns = &self.plan.as_ref().ok_or(Malformed)?.relation.table.columns;
        loop {
            match self.wire.incoming.next().await? {
                (b'D', body) => {
                    let mut cells = Fields(&body).row();
                    let Some(Ok(Cell::Text(xmin))) = cells.next() else { return Err(Malformed.into()) };
                    self.watermarks.record_row(xmin);
                    text::read_row(cells.take(columns.len()), columns, |_| true, &mut self.image)?;
                    self.last_row = Some(body);
                    return Ok(Some(&self.image));
                }
                (b'Z', _) => return Ok(None),
                _ => {}
            }
        }
    }

    fn key_position(&self) -> Option<KeyPosition> {
        match self.plan.as_ref().zip(self.last_row.as_ref()) {
            Some((plan, row)) => plan.key_position(Fields(row)),
            None => self.scan.after.clone(),
        }
    }

    async fn high_watermark(&mut self, is_end_of_resync: bool) -> Result<Lsn> {
        match self.scan.order {
            RowOrder::WriteTime(_) => Ok(Lsn(0)),
            RowOrder::Key(_) => self.watermarks.high(&self.database, is_end_of_resync).await,
        }
    }
}
