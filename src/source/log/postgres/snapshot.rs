//! Reads a table in chunks, each in a short transaction of its own.

use std::sync::Arc;

use async_trait::async_trait;

use super::pgoutput::{Cell, Fields, Malformed};
use super::scan_plan::{ScanPlan, cell, filled};
use super::text;
use super::watermarks::{Watermarks, visibility};
use super::wire::{Purpose, Wire};
use crate::db::postgres::Postgres;
use crate::db::sql::Dialect;
use crate::error::Result;
use crate::event::Lsn;
use crate::source::log::protocol::{Chunk, Image, KeyPosition, Opened, RowOrder, Scan, TableReader, Visibility};

/// A chunk must come from the key's index, however stale the table's statistics are.
const SETTINGS: &str = "SET lock_timeout = '1s'; SET jit = off; SET default_transaction_isolation = 'read committed'";
const BY_INDEX: &str = "SET LOCAL enable_seqscan = off; SET LOCAL enable_sort = off";

/// The open transactions that have written to the table. One may have done so before the table was published, and one
/// whose commit the stream has shown stays invisible while it waits for a standby.
const WRITERS: &str = "
    SELECT virtualtransaction, coalesce('the transaction of process ' || pid, 'a prepared transaction') || ', which writes to the table'
    FROM pg_locks
    WHERE locktype = 'relation' AND mode = 'RowExclusiveLock' AND granted
      AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
      AND relation IN (WITH RECURSIVE tree(id) AS (SELECT to_regclass($1)::oid UNION
        SELECT inhrelid FROM pg_inherits JOIN tree ON inhparent = id JOIN pg_class c ON c.oid = inhrelid AND relispartition) TABLE tree)";
const OLDEST_AND_NEXT: &str = "SELECT pg_snapshot_xmin(s), pg_snapshot_xmax(s) FROM pg_current_snapshot() s";
const LOCK_TIMEOUT: &str = "(SQLSTATE 55P03)";

pub struct Reader {
    database: Arc<Postgres>,
    publication: String,
    wire: Wire,
    scan: Scan,
    /// Those of the first look that are still open.
    writers: Option<Vec<String>>,
    /// On a standby, the next transaction id at the first look.
    next_id: Option<u64>,
    plan: Option<ScanPlan>,
    /// What the rows of the open cursor see, for a table that is not read by its key.
    cursor: Option<Arc<Visibility>>,
    watermarks: Watermarks,
    /// The message of the last row.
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
            next_id: None,
            plan: None,
            cursor: None,
            watermarks: Watermarks::default(),
            last_row: None,
            image: Image::default(),
        })
    }

    fn chunk(&self, visibility: Arc<Visibility>) -> Opened {
        self.plan.as_ref().map_or(Opened::Unreadable, |plan| {
            Opened::Chunk(Chunk {
                relation: plan.relation.clone(),
                estimated_rows: plan.estimated_rows,
                visibility,
                coordinates: None,
            })
        })
    }

    /// Begins a transaction in which the table is locked and the plan fits it. Gives what its next statement will see.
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

    async fn open(&mut self, rows: usize) -> Result<Opened> {
        let fetch = format!("FETCH {rows} FROM afterword_rows");
        if let Some(visibility) = self.cursor.clone() {
            self.wire.ask(&fetch).await?;
            return Ok(self.chunk(visibility));
        }
        self.scan.after = self.key_position();
        self.last_row = None;
        let Some((visibility, plan)) = self.begin().await?.map(Arc::new).zip(self.plan.as_ref()) else {
            return Ok(Opened::Unreadable);
        };
        self.watermarks.begin_read(&visibility);
        let select = plan.select(self.scan.after.as_ref());
        if plan.is_by_index {
            self.wire.ask(&format!("{BY_INDEX}; {select} LIMIT {rows}; COMMIT")).await?;
        } else {
            // Each chunk would scan the whole table. The server keeps this cursor's rows, with no transaction open.
            self.wire.query(&format!("DECLARE afterword_rows NO SCROLL CURSOR WITH HOLD FOR {select}; COMMIT")).await?;
            self.cursor = Some(visibility.clone());
            self.wire.ask(&fetch).await?;
        }
        Ok(self.chunk(visibility))
    }
}

#[async_trait]
impl TableReader for Reader {
    fn start(&mut self, scan: Scan) {
        (self.scan, self.writers, self.next_id) = (scan, None, None);
        (self.plan, self.cursor, self.last_row) = (None, None, None);
    }

    async fn earlier_writers(&mut self) -> Result<Option<(String, Visibility)>> {
        let visibility = visibility(&mut self.wire).await?;
        if matches!(visibility, Visibility::Before(_)) {
            // A standby does not know which tables a transaction of its primary has written to.
            let row = self.wire.query(OLDEST_AND_NEXT).await?.pop().ok_or(Malformed)?;
            let (oldest, next): (u64, u64) =
                cell(&row, 0).parse().ok().zip(cell(&row, 1).parse().ok()).ok_or(Malformed)?;
            let is_open = oldest < *self.next_id.get_or_insert(next);
            return Ok(is_open.then(|| (format!("the transaction {oldest} of the primary"), visibility)));
        }
        let name = Postgres::table(&self.scan.schema, &self.scan.name);
        let mut open = self.wire.query(&filled(WRITERS, &[&name])).await?;
        let awaited = self.writers.get_or_insert_with(|| open.iter().map(|row| cell(row, 0).to_owned()).collect());
        open.retain(|row| awaited.iter().any(|writer| writer == cell(row, 0)));
        Ok(open.first().map(|row| (cell(row, 1).to_owned(), visibility)))
    }

    async fn open_chunk(&mut self, rows: usize) -> Result<Opened> {
        match self.open(rows).await {
            Err(error) if error.to_string().ends_with(LOCK_TIMEOUT) => {
                while self.wire.incoming.next().await?.0 != b'Z' {}
                self.wire.query("ROLLBACK").await.map(|_| Opened::Locked)
            }
            opened => opened,
        }
    }

    async fn row(&mut self) -> Result<Option<&Image>> {
        let columns = &self.plan.as_ref().ok_or(Malformed)?.relation.table.columns;
        loop {
            match self.wire.incoming.next().await? {
                (b'D', body) => {
                    let mut cells = Fields(&body).row();
                    let Some(Ok(Cell::Text(xmin))) = cells.next() else { return Err(Malformed.into()) };
                    self.watermarks.note_row(xmin);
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
            RowOrder::Age(_) => Ok(Lsn(0)),
            RowOrder::Key(_) => self.watermarks.high(&self.database, is_end_of_resync).await,
        }
    }
}
