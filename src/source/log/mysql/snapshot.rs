//! Reads a MySQL or MariaDB table's existing rows for a snapshot, in chunks and without row locks. With a usable
//! primary key, each chunk is a consistent read in its own short transaction. Otherwise one query returns all of them.
//!
//! MariaDB reports the exact binlog position of a consistent read. MySQL does not, so the binlog's end is queried
//! before and after the transaction starts, and the read lies somewhere between the two.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use mysql_async::prelude::Queryable;
use mysql_async::{QueryResult, TextProtocol};

use super::Binlog;
use super::dump::{lsn, shift_of};
use super::positions::end_of_log;
use super::scan_plan::ScanPlan;
use crate::db::mysql::connection::{Connection, Flavour};
use crate::db::mysql::session::{RowFormat, Session};
use crate::db::mysql::values::{self, quoted};
use crate::db::mysql::{Mysql, catalog, errors};
use crate::db::sql::Dialect;
use crate::error::{Error, Result};
use crate::event::{BinlogCoordinates, Lsn};
use crate::source::log::protocol::{
    BinlogPosition, Chunk, Image, KeyPosition, OpenOutcome, Relation, RowOrder, Scan, TableReader, Visibility,
};
use crate::value::{Row, Value};

/// Long timeouts, because reading pauses while the sinks are slow. UTC keeps a TIMESTAMP key's text unambiguous.
const SETTINGS: &str = "SET net_write_timeout = 86400, wait_timeout = 86400, lock_wait_timeout = 1, time_zone = '+00:00' \
    /*M! , max_statement_time = 0 */ /*!80000 , max_execution_time = 0 */";
const BEGIN: &str =
    "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; START TRANSACTION WITH CONSISTENT SNAPSHOT, READ ONLY";
const SNAPSHOT_POSITION: &str =
    "SHOW STATUS WHERE lower(Variable_name) IN ('binlog_snapshot_file', 'binlog_snapshot_position')";
const LOCK_TIMEOUT: u16 = 1205;
const NO_SUCH_TABLE: u16 = 1146;
const TABLE_REBUILT: u16 = 1412;
const COMMIT_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Reader {
    database: Arc<Mysql>,
    connection: Connection,
    shift: i64,
    scan: Scan,
    estimated_rows: Option<u64>,
    /// The plan and chunk of the current or most recent query.
    query: Option<(ScanPlan, Chunk)>,
    high_watermark: Lsn,
    is_reading: bool,
    rows_left_in_chunk: usize,
    /// The key values of the last row returned.
    last_key: Vec<Value>,
    image: Image,
}

impl Reader {
    pub async fn connect(binlog: &Binlog, binlog_position: &BinlogPosition) -> Result<Self> {
        let mut connection = Connection::open(binlog.address()).await?;
        connection.conn.query_drop(SETTINGS).await.map_err(errors::unavailable)?;
        if binlog.file_id(&binlog_position.file).await? != Some(binlog_position.file_id) {
            return Err(Error::unavailable("the server is not the one whose binlog is read"));
        }
        Ok(Self {
            database: binlog.database.clone(),
            connection,
            shift: shift_of(binlog_position),
            scan: Scan::default(),
            estimated_rows: None,
            query: None,
            high_watermark: Lsn(0),
            is_reading: false,
            rows_left_in_chunk: 0,
            last_key: Vec::new(),
            image: Image::default(),
        })
    }

    async fn run(&mut self, statement: &str) -> Result<()> {
        self.connection.conn.query_drop(statement).await.map_err(errors::unavailable)
    }

    /// Begins a transaction that sees every commit before the returned `Lsn`, and none from the `Coordinates` on.
    async fn begin(&mut self) -> Result<(Lsn, BinlogCoordinates)> {
        let (low, (file, offset)) = if self.connection.flavour == Flavour::Mariadb {
            self.run(BEGIN).await?;
            let rows: Vec<(String, String)> =
                self.connection.conn.query(SNAPSHOT_POSITION).await.map_err(errors::unavailable)?;
            let [(_, file), (_, offset)] = &rows[..] else {
                return Err(Error::unavailable("the server has no binlog"));
            };
            let position = (file.clone(), offset.parse::<u64>().map_err(Error::internal)? as u32);
            (position.clone(), position)
        } else {
            let mut session = self.database.autocommit().await?;
            let low = end_of_log(&mut session).await?;
            await_commits(&mut session).await?;
            self.run(BEGIN).await?;
            (low, end_of_log(&mut session).await?)
        };
        Ok((lsn(&low.0, low.1, self.shift), BinlogCoordinates { file: file.into(), offset, server_id: 0, gtid: None }))
    }

    async fn estimate(&mut self, session: &mut Session) -> Result<u64> {
        if self.estimated_rows.is_none() {
            let [schema, name] = [&self.scan.schema, &self.scan.name].map(|it| quoted(it));
            let query = format!(
                "SELECT TABLE_ROWS FROM information_schema.TABLES WHERE TABLE_SCHEMA = {schema} AND TABLE_NAME = {name}"
            );
            self.estimated_rows = session.integers(query).await?.pop().map(i64::cast_unsigned);
        }
        Ok(self.estimated_rows.unwrap_or(0))
    }

    /// Starts a chunk's query. Returns `None`, for a retry, if the table was rebuilt after the transaction began.
    async fn open(&mut self, rows: usize) -> Result<Option<OpenOutcome>> {
        let (low, coordinates) = self.begin().await?;
        // Takes a metadata lock, so that the table's definition cannot change until the commit.
        let lock = format!("SELECT 1 FROM {} LIMIT 0", Mysql::table(&self.scan.schema, &self.scan.name));
        if let Err(error) = self.connection.conn.query_drop(lock).await {
            return classify_error(error);
        }
        let mut session = self.database.autocommit().await?;
        let Some(table) = catalog::read_table(&mut session, &self.scan.schema, &self.scan.name).await? else {
            return Ok(Some(OpenOutcome::Unreadable));
        };
        let plan = ScanPlan::new(&table, &self.scan);
        let estimated_rows = self.estimate(&mut session).await?;
        drop(session);
        if let Err(error) = self.connection.conn.query_iter(plan.select(self.scan.after.as_ref(), rows)).await {
            return classify_error(error);
        }
        (self.is_reading, self.high_watermark) = (true, lsn(&coordinates.file, coordinates.offset, self.shift));
        let chunk = Chunk {
            relation: Arc::new(Relation::with_full_rows(0, table.clone(), Some(table))),
            estimated_rows,
            visibility: Arc::new(Visibility::Before(low)),
            coordinates: Some(Arc::new(coordinates)),
        };
        self.query = Some((plan, chunk.clone()));
        Ok(Some(OpenOutcome::Chunk(chunk)))
    }
}

fn classify_error(error: mysql_async::Error) -> Result<Option<OpenOutcome>> {
    match errors::code(&error) {
        Some(LOCK_TIMEOUT) => Ok(Some(OpenOutcome::Locked)),
        Some(NO_SUCH_TABLE) => Ok(Some(OpenOutcome::Unreadable)),
        Some(TABLE_REBUILT) => Ok(None),
        _ => Err(errors::unavailable(error)),
    }
}

/// Waits until a new read sees the transactions that begin at these unshifted positions of the binlog.
pub async fn await_visible(session: &mut Session, mut begins: Vec<Lsn>) -> Result<()> {
    if session.flavour == Flavour::Mysql {
        return await_commits(session).await;
    }
    let started = Instant::now();
    loop {
        // Outside a transaction, this is the end of the last commit that is visible.
        let rows = session.rows(SNAPSHOT_POSITION.into(), RowFormat::TEXTS).await?;
        let [file, offset] = &Vec::from_iter(rows.iter().filter_map(|row| row[1].as_text()))[..] else {
            return Err(Error::unavailable("the server has no binlog"));
        };
        let visible_end = lsn(file, offset.parse::<u64>().map_err(Error::internal)? as u32, 0);
        begins.retain(|begin| *begin >= visible_end);
        if !begins.is_empty() {
            // A position beyond the binlog's end is another server's.
            let (file, offset) = end_of_log(session).await?;
            begins.retain(|begin| *begin < lsn(&file, offset, 0));
        }
        if begins.is_empty() {
            return Ok(());
        }
        tokio::time::sleep(Duration::from_millis(2) + started.elapsed() / 8).await;
    }
}

/// Waits for the commits in progress, because a transaction is written to the binlog before it becomes visible.
async fn await_commits(session: &mut Session) -> Result<()> {
    const STATE: usize = 6;
    let is_committing = |thread: &&Row| {
        let state = thread[STATE].as_text().unwrap_or_default().to_lowercase();
        ["handler commit", "semi-sync ack"].iter().any(|words| state.contains(words))
    };
    let started = Instant::now();
    let mut awaited = None::<HashSet<_>>;
    while started.elapsed() < COMMIT_TIMEOUT {
        let threads = session.rows("SHOW PROCESSLIST".into(), RowFormat::TEXTS).await?;
        let committing = HashSet::from_iter(threads.iter().filter(is_committing).map(|thread| thread[0].clone()));
        let left = awaited.get_or_insert_with(|| committing.clone());
        left.retain(|thread| committing.contains(thread));
        if left.is_empty() {
            return Ok(());
        }
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
    Err(Error::unavailable("timed out waiting for a commit to become visible"))
}

#[async_trait]
impl TableReader for Reader {
    fn start(&mut self, scan: Scan) {
        (self.scan, self.estimated_rows, self.query, self.last_key) = (scan, None, None, Vec::new());
    }

    async fn blocking_writer(&mut self) -> Result<Option<(String, Visibility)>> {
        let (low, _) = self.begin().await?;
        self.run("COMMIT").await?;
        Ok((low < self.scan.sent_before)
            .then(|| ("a commit that is in the binlog to end".into(), Visibility::Before(low))))
    }

    async fn open_chunk(&mut self, rows: usize) -> Result<OpenOutcome> {
        self.rows_left_in_chunk = rows;
        if let Some((_, chunk)) = self.query.as_ref().filter(|_| self.is_reading) {
            return Ok(OpenOutcome::Chunk(chunk.clone()));
        }
        self.scan.after = self.key_position();
        self.last_key.clear();
        loop {
            let opened = self.open(rows).await?;
            if !self.is_reading {
                self.run("ROLLBACK").await?;
            }
            if let Some(opened) = opened {
                return Ok(opened);
            }
        }
    }

    async fn next_row(&mut self) -> Result<Option<&Image>> {
        let Some((plan, _)) = self.query.as_ref().filter(|(plan, _)| plan.uses_index || self.rows_left_in_chunk > 0)
        else {
            return Ok(None);
        };
        let row =
            QueryResult::<TextProtocol>::new(&mut self.connection.conn).next().await.map_err(errors::unavailable)?;
        let Some(row) = row else {
            self.is_reading = false;
            return self.run("COMMIT").await.map(|()| None);
        };
        self.rows_left_in_chunk -= 1;
        let mut values = values::decode_row(row, &plan.kinds);
        self.last_key = values.split_off(plan.kinds.len());
        self.image.clear();
        for value in values {
            self.image.push(|out| {
                if !value.is_null() {
                    value.write_json(out)
                }
            });
        }
        Ok(Some(&self.image))
    }

    fn key_position(&self) -> Option<KeyPosition> {
        match self.query.as_ref().filter(|_| !self.last_key.is_empty()) {
            Some((plan, _)) => plan.key_position(&self.last_key),
            None => self.scan.after.clone(),
        }
    }

    async fn high_watermark(&mut self, _: bool) -> Result<Lsn> {
        Ok(if matches!(self.scan.order, RowOrder::WriteTime(_)) { Lsn(0) } else { self.high_watermark })
    }
}

impl Drop for Reader {
    /// Kills a running query, since the driver would otherwise read the rest of the table before it disconnects.
    fn drop(&mut self) {
        if let Some(runtime) = tokio::runtime::Handle::try_current().ok().filter(|_| self.is_reading) {
            let database = self.database.clone();
            let kill = format!("KILL {}", self.connection.conn.id());
            runtime.spawn(async move { database.autocommit().await?.rows(kill, RowFormat::TEXTS).await });
        }
    }
}
