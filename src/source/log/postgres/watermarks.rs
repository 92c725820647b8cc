//! Relates what a query sees to positions in the log, with no write and no slot.

use std::time::{Duration, Instant};

use super::pgoutput::Malformed;
use super::scan_plan::cell;
use super::wire::Wire;
use crate::db::Deadline;
use crate::db::postgres::Postgres;
use crate::error::Result;
use crate::event::Lsn;
use crate::source::log::protocol::{RunningTransactions, Visibility};

/// A standby's snapshot does not list the running transactions, but it sees all that it has replayed.
const VISIBILITY: &str =
    "SELECT pg_current_snapshot(), CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() END";

/// The statement's snapshot is older than its positions. An asynchronous commit is flushed within three delays.
const LOG_ENDS: &str = "
    SELECT CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() ELSE pg_current_wal_insert_lsn() END::text,
      CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() ELSE pg_current_wal_flush_lsn() END::text,
      CASE WHEN NOT pg_is_in_recovery() THEN pg_current_snapshot()::text END,
      (3000 * extract(epoch FROM current_setting('wal_writer_delay')::interval))::int8";
const POLL_INTERVAL: Duration = Duration::from_millis(2);
/// A row's `xmin` that lies further ahead is from before a wraparound.
const MOST_TRANSACTIONS_AHEAD: i32 = 1 << 26;

pub async fn visibility(wire: &mut Wire) -> Result<Visibility> {
    let row = wire.query(VISIBILITY).await?.pop().ok_or(Malformed)?;
    let running = || RunningTransactions::parse(cell(&row, 0)).map(Visibility::Except);
    Ok(Lsn::parse(cell(&row, 1)).map(Visibility::Before).or_else(running).ok_or(Malformed)?)
}

/// A position that follows every commit that is visible now, and that the stream can reach.
pub async fn end_of_log(database: &Postgres) -> Result<Lsn> {
    Ok(Sample::take(database).await?.into_mark(database).await?.lsn)
}

/// Each transaction that had ended by then commits before the position.
struct Mark {
    running: Option<RunningTransactions>,
    lsn: Lsn,
}

struct Sample {
    running: Option<RunningTransactions>,
    inserted: Lsn,
    flushed: Lsn,
    flush_delay: Duration,
}

impl Sample {
    async fn take(database: &Postgres) -> Result<Self> {
        let row = database.autocommit(Deadline::distant()).await?.raw_rows(LOG_ENDS).await?.pop().ok_or(Malformed)?;
        let (inserted, flushed) = Lsn::parse(row.get(0)).zip(Lsn::parse(row.get(1))).ok_or(Malformed)?;
        let running = row.get::<_, Option<&str>>(2).and_then(RunningTransactions::parse);
        Ok(Self {
            running,
            inserted,
            flushed,
            flush_delay: Duration::from_millis(row.get::<_, i64>(3).cast_unsigned()),
        })
    }

    /// What is still not flushed after the delay is no commit, and the stream may not get to it for long.
    async fn into_mark(mut self, database: &Postgres) -> Result<Mark> {
        let started = Instant::now();
        while self.flushed < self.inserted && started.elapsed() <= self.flush_delay {
            tokio::time::sleep(POLL_INTERVAL + started.elapsed() / 8).await;
            self.flushed = Self::take(database).await?.flushed;
        }
        Ok(Mark { running: self.running, lsn: self.flushed.min(self.inserted) })
    }
}

/// Finds how far the stream must be for the rows of a read. Most rows are older than a position that was found
/// before, and then no asynchronous commit has to be waited for.
#[derive(Default)]
pub struct Watermarks {
    mark: Option<Mark>,
    /// From just before the read. `None` on a standby.
    before_read: Option<RunningTransactions>,
    /// Of the rows since the last watermark, the newest `xmin`, counted from the read's `xmax`.
    newest: Option<i32>,
}

impl Watermarks {
    pub fn begin_read(&mut self, visibility: &Visibility) {
        self.before_read = match visibility {
            Visibility::Except(running) => Some(running.clone()),
            Visibility::Before(_) => None,
        };
    }

    pub fn note_row(&mut self, xmin: &[u8]) {
        let xmin = xmin.iter().fold(0_u32, |number, digit| number.wrapping_mul(10).wrapping_add(u32::from(digit & 15)));
        let ahead = self.before_read.as_ref().map_or(0, |it| xmin.wrapping_sub(it.xmax).cast_signed());
        self.newest = self.newest.max(Some(if ahead < MOST_TRANSACTIONS_AHEAD { ahead } else { i32::MIN }));
    }

    /// Whether the transactions that wrote the rows had all ended at the mark. A snapshot lists no subtransaction, but
    /// the id of one is higher than its parent's. So the rows must be older than each transaction that ran at the mark,
    /// unless that one is `still_running`.
    fn is_covered(&self, newest: i32, still_running: &[u32]) -> bool {
        let at_mark = self.mark.as_ref().and_then(|mark| mark.running.as_ref());
        at_mark.zip(self.before_read.as_ref()).is_some_and(|(at_mark, before_read)| {
            let mut bounds = at_mark.ids.iter().filter(|id| !still_running.contains(id)).chain([&at_mark.xmax]);
            bounds.all(|id| newest < id.wrapping_sub(before_read.xmax).cast_signed())
        })
    }

    /// The high watermark follows every flushed commit, since a row may be absent by a delete that a failover will lose.
    /// The capture notices that loss only if the stream has shown the delete.
    pub async fn high(&mut self, database: &Postgres, is_end_of_resync: bool) -> Result<Lsn> {
        let newest = self.newest.take();
        let sample = Sample::take(database).await?;
        let flushed = sample.flushed.min(sample.inserted);
        let running = sample.running.as_ref();
        let running = running.map_or(&[][..], |running| &running.ids);
        if is_end_of_resync || newest.is_some_and(|newest| !self.is_covered(newest, running)) {
            self.mark = Some(sample.into_mark(database).await?);
        }
        Ok(self.mark.as_ref().map_or(flushed, |mark| mark.lsn.max(flushed)))
    }
}
