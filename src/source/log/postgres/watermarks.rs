//! Relates what a snapshot's queries see to positions in the WAL, without writing to the database or creating a slot.
//!
//! A snapshot reads a table in chunks of rows. A chunk's high watermark is a WAL position after every commit that its
//! rows reflect. The replication stream only reaches WAL that has been flushed, but an asynchronous commit is visible
//! before it is flushed, so finding a watermark may involve a wait.

use std::time::{Duration, Instant};

use super::pgoutput::Malformed;
use super::scan_plan::cell;
use super::wire::Wire;
use crate::db::Deadline;
use crate::db::postgres::Postgres;
use crate::db::sql::join;
use crate::error::Result;
use crate::event::Lsn;
use crate::source::log::protocol::{RunningTransactions, Visibility};

/// A standby's MVCC snapshot does not list running transactions, but the standby sees all that it has replayed.
const VISIBILITY: &str =
    "SELECT pg_current_snapshot(), CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() END";

/// Selects the WAL insert and flush positions, an MVCC snapshot taken before both, and the time in milliseconds within
/// which an asynchronous commit is flushed (three times `wal_writer_delay`).
const WAL_POSITIONS: &str = "
    SELECT CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() ELSE pg_current_wal_insert_lsn() END::text,
      CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() ELSE pg_current_wal_flush_lsn() END::text,
      CASE WHEN NOT pg_is_in_recovery() THEN pg_current_snapshot()::text END,
      (3000 * extract(epoch FROM current_setting('wal_writer_delay')::interval))::int8";
const POLL_INTERVAL: Duration = Duration::from_millis(2);
/// An `xmin` that seems further ahead than this is really an old one, from before a transaction id wraparound.
const MAX_XID_AHEAD: i32 = 1 << 26;

pub async fn visibility(wire: &mut Wire) -> Result<Visibility> {
    let row = wire.query(VISIBILITY).await?.pop().ok_or(Malformed)?;
    let running = || RunningTransactions::parse(cell(&row, 0)).map(Visibility::Except);
    Ok(Lsn::parse(cell(&row, 1)).map(Visibility::Before).or_else(running).ok_or(Malformed)?)
}

/// Returns a position that follows every commit that is visible now, and that the stream can reach.
pub async fn end_of_log(database: &Postgres) -> Result<Lsn> {
    Ok(WalSample::take(database).await?.await_flush(database).await?.lsn)
}

/// Waits until the transactions have ended. An id from another server can seem to be still to come, so one that a
/// snapshot does not see counts only while it has its own lock, which a commit releases once it is visible.
pub async fn await_visible(database: &Postgres, mut txids: Vec<u32>) -> Result<()> {
    let query = async |text: &str| database.autocommit(Deadline::distant()).await?.raw_rows(text).await;
    let snapshot = query("SELECT pg_current_snapshot()::text").await?.pop().ok_or(Malformed)?;
    let running = RunningTransactions::parse(snapshot.get(0)).ok_or(Malformed)?;
    txids.retain(|&txid| running.contains(txid));
    if txids.is_empty() {
        return Ok(());
    }
    let ids = join(txids.iter().map(u32::to_string), ",");
    let locks = format!("SELECT 1 FROM pg_locks WHERE mode = 'ExclusiveLock' AND transactionid = ANY('{{{ids}}}')");
    let started = Instant::now();
    while !query(&locks).await?.is_empty() {
        tokio::time::sleep(POLL_INTERVAL + started.elapsed() / 8).await;
    }
    Ok(())
}

/// A WAL position that follows the commit of every transaction that is not in `running`.
struct Boundary {
    running: Option<RunningTransactions>,
    lsn: Lsn,
}

struct WalSample {
    running: Option<RunningTransactions>,
    inserted: Lsn,
    flushed: Lsn,
    flush_delay: Duration,
}

impl WalSample {
    async fn take(database: &Postgres) -> Result<Self> {
        let row =
            database.autocommit(Deadline::distant()).await?.raw_rows(WAL_POSITIONS).await?.pop().ok_or(Malformed)?;
        let (inserted, flushed) = Lsn::parse(row.get(0)).zip(Lsn::parse(row.get(1))).ok_or(Malformed)?;
        let running = row.get::<_, Option<&str>>(2).and_then(RunningTransactions::parse);
        let flush_delay = Duration::from_millis(row.get::<_, i64>(3).cast_unsigned());
        Ok(Self { running, inserted, flushed, flush_delay })
    }

    /// Waits for the WAL to be flushed up to `inserted`, for at most `flush_delay`. WAL that is still unflushed by then
    /// contains no commit, and the stream might not reach it for a long time.
    async fn await_flush(mut self, database: &Postgres) -> Result<Boundary> {
        let started = Instant::now();
        while self.flushed < self.inserted && started.elapsed() <= self.flush_delay {
            tokio::time::sleep(POLL_INTERVAL + started.elapsed() / 8).await;
            self.flushed = Self::take(database).await?.flushed;
        }
        Ok(Boundary { running: self.running, lsn: self.flushed.min(self.inserted) })
    }
}

/// Computes high watermarks. Most rows are older than the last `Boundary` found, and then need no wait for a flush.
#[derive(Default)]
pub struct Watermarks {
    boundary: Option<Boundary>,
    /// The transactions that were running just before the read. `None` on a standby.
    before_read: Option<RunningTransactions>,
    /// The newest `xmin` among the rows read since the last watermark, relative to `before_read.xmax`.
    newest: Option<i32>,
}

impl Watermarks {
    pub fn begin_read(&mut self, visibility: &Visibility) {
        self.before_read = match visibility {
            Visibility::Except(running) => Some(running.clone()),
            Visibility::Before(_) => None,
        };
    }

    pub fn record_row(&mut self, xmin: &[u8]) {
        let xmin = xmin.iter().fold(0_u32, |number, digit| number.wrapping_mul(10).wrapping_add(u32::from(digit & 15)));
        let ahead = self.before_read.as_ref().map_or(0, |it| xmin.wrapping_sub(it.xmax).cast_signed());
        self.newest = self.newest.max(Some(if ahead < MAX_XID_AHEAD { ahead } else { i32::MIN }));
    }

    /// Returns whether all transactions that wrote the rows had ended at the boundary. An MVCC snapshot does not list
    /// subtransactions, but their ids are higher than their parent's. So the rows must be older than every transaction
    /// that was running at the boundary, except those `still_running`, whose rows cannot have been read.
    fn is_covered(&self, newest: i32, still_running: &[u32]) -> bool {
        let at_boundary = self.boundary.as_ref().and_then(|boundary| boundary.running.as_ref());
        at_boundary.zip(self.before_read.as_ref()).is_some_and(|(at_boundary, before_read)| {
            let mut bounds = at_boundary.ids.iter().filter(|id| !still_running.contains(id)).chain([&at_boundary.xmax]);
            bounds.all(|id| newest < id.wrapping_sub(before_read.xmax).cast_signed())
        })
    }

    /// Returns the high watermark. It also follows every flushed commit, because a row may be absent due to a delete
    /// that a failover later loses. The capture notices such a loss only if the stream has shown the delete.
    pub async fn high(&mut self, database: &Postgres, is_end_of_resync: bool) -> Result<Lsn> {
        let newest = self.newest.take();
        let sample = WalSample::take(database).await?;
        let flushed = sample.flushed.min(sample.inserted);
        let running = sample.running.as_ref();
        let running = running.map_or(&[][..], |running| &running.ids);
        if is_end_of_resync || newest.is_some_and(|newest| !self.is_covered(newest, running)) {
            self.boundary = Some(sample.await_flush(database).await?);
        }
        Ok(self.boundary.as_ref().map_or(flushed, |boundary| boundary.lsn.max(flushed)))
    }
}
