//! The outbox's part in a backfill.
//!
//! A chunk locks its rows, and inserts their `read` events in the transaction that stores its progress. As for a write,
//! the ids then order each event against the other events of its key.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tokio::sync::watch;

use super::keyset::KeyScan;
use crate::api::write::{addressed, held};
use crate::db::{Access, Comparison, Deadline, Filter, Page, Select, Sort, Transaction};
use crate::error::{Error, Result};
use crate::event::{EventOp, Recipient};
use crate::model::system_tables::change_sets::outbox;
use crate::model::{Table, catalog};
use crate::source::backfill::{BackfillSource, Job, Outcome, Undelivered, WAITS_FOR_SINK};
use crate::source::{CaptureSettings, EventTable, SourceKind, Sources};
use crate::store::{BackfillPhase as Phase, Backfills, BatchLimit, DeadLetters, DeliveryStatus, IdRanges};
use crate::value::{Row, Value, json};

/// Small, because writers wait for a chunk's locks, and other sinks read past its events.
const CHUNK: BatchLimit = BatchLimit { events: 1000, bytes: 2 << 20 };
/// The next chunk waits while the sink has more events than this to finish.
const MAX_UNFINISHED: usize = CHUNK.events;
/// How long a chunk may keep its locks. After a failure, the chunk is halved and this time doubled, a few times over.
const LOCK_TIME: Duration = Duration::from_secs(2);
const MAX_HALVINGS: u32 = 6;

pub struct OutboxBackfills<'a> {
    /// Returns the current deployment's settings, and its outbox if it has one.
    pub current: &'a (dyn Fn() -> (Arc<CaptureSettings>, Option<Arc<EventTable>>) + Sync),
    /// Tells the dispatchers of new events.
    pub commits: &'a watch::Sender<()>,
}

impl OutboxBackfills<'_> {
    pub fn parts_of(sources: &Sources) -> (Arc<CaptureSettings>, Option<Arc<EventTable>>) {
        (sources.settings.clone(), sources.polled.iter().find(|table| table.kind == SourceKind::Outbox).cloned())
    }

    /// Commits the new events with the backfill's progress.
    async fn commit(&self, job: &mut Job<'_>, transaction: Box<dyn Transaction>, ids: Vec<i64>) -> Result<Outcome> {
        let backfill = &mut job.backfill;
        backfill.unfinished = backfill.unfinished.ranges().flatten().chain(ids).collect();
        job.commit(transaction).await?;
        self.commits.send_replace(());
        Ok(Outcome::Advanced)
    }

    /// Forgets the events that the sink has finished, or that are dead or held. Returns how many are left.
    async fn count_unfinished(&self, job: &mut Job<'_>) -> Result<usize> {
        let mut ids = Vec::from_iter(job.backfill.unfinished.ranges().flatten());
        if !ids.is_empty() {
            let progress = job.events.stores.admin.progress(&ids).await?;
            let is_waiting = |status| matches!(status, DeliveryStatus::Pending | DeliveryStatus::Retrying);
            ids = progress.iter().filter(|(_, it)| is_waiting(it.status(job.sink.id))).map(|(id, _)| *id).collect();
            job.backfill.unfinished = IdRanges::from_iter(ids.iter().copied());
        }
        Ok(ids.len())
    }

    /// A transaction that was open at `resync-begin` could commit a row behind the cursor, with an event whose `sequence`
    /// is below the marker's. A consumer that compares sequences would delete that row.
    async fn has_earlier_writers(&self, job: &mut Job<'_>) -> Result<bool> {
        let backfill = &mut job.backfill;
        if backfill.writers.as_ref().is_none_or(|writers| !writers.is_empty()) {
            let open = job.events.stores.pending.high_water_mark().await?.map(|mark| mark.writers).unwrap_or_default();
            backfill.writers.get_or_insert_with(|| open.clone()).retain(|writer| open.contains(writer));
        }
        Ok(backfill.writers.as_ref().is_some_and(|writers| !writers.is_empty()))
    }
}

fn outbox_of<'a>(job: &Job<'a>) -> Result<&'a catalog::Table> {
    job.settings.model.outbox.as_ref().ok_or_else(|| Error::internal("there is no outbox"))
}

#[async_trait]
impl BackfillSource for OutboxBackfills<'_> {
    fn settings(&self) -> Arc<CaptureSettings> {
        (self.current)().0
    }

    fn stores(&self, settings: &CaptureSettings) -> Option<(Arc<EventTable>, Backfills)> {
        (self.current)().1.zip(settings.backfills.outbox.clone())
    }

    fn captures(&self, table: &Table) -> bool {
        table.logged().is_none()
    }

    async fn next_id(&self, job: &Job<'_>) -> Result<i64> {
        Ok(job.events.stores.admin.newest_id().await? + 1)
    }

    async fn send_marker(&self, job: &mut Job<'_>, op: EventOp, next: Phase) -> Result<Outcome> {
        // Only the marker matters from here on.
        job.backfill.first_id = self.next_id(job).await?;
        job.backfill.phase = next;
        let event = addressed::marker(job.table, op, job.backfill.recipient());
        let mut transaction = job.begin(Deadline::distant()).await?;
        let ids = addressed::insert(&job.settings.model, &mut *transaction, &[event]).await?;
        self.commit(job, transaction, ids).await
    }

    async fn send_rows(&self, job: &mut Job<'_>) -> Result<Outcome> {
        if self.has_earlier_writers(job).await? {
            return Ok(Outcome::waits_for("the transactions that were writing when it began"));
        }
        if self.count_unfinished(job).await? > MAX_UNFINISHED {
            return Ok(Outcome::waits_for(WAITS_FOR_SINK));
        }
        let halvings = job.failures.min(MAX_HALVINGS);
        let limit = CHUNK.events >> halvings;
        let scan = KeyScan::new(&job.settings.model, job.table)?;
        let last = job.backfill.cursor.clone().and_then(|cursor| serde_json::from_value::<Row>(cursor).ok());
        let last = last.filter(|last| last.len() == job.table.key.len());

        let mut reading = job.settings.store.database().begin(Access::ConsistentRead, Deadline::distant()).await?;
        let keys = scan.next_keys(&mut *reading, job.condition()?, last.as_ref(), limit).await;
        reading.rollback().await;
        let has_condition = job.backfill.condition.is_some();
        let keys = keys.map_err(|error| if has_condition { Error::bad_input(error.to_string()) } else { error })?;

        let mut transaction = job.begin(Deadline::after(LOCK_TIME * (1 << halvings))).await?;
        transaction.limit_lock_waits().await?;
        let (mut rows, covered) = scan.lock_rows(&mut *transaction, &keys, CHUNK.bytes).await?;
        rows.retain(|row| !job.table.guards.is_soft_deleted(row));
        let recipient = job.backfill.recipient();
        let ids = addressed::insert_reads(&job.settings.model, &mut *transaction, job.table, &rows, recipient).await?;
        job.backfill.rows += rows.len() as u64;
        if let Some(last) = keys[..covered].last() {
            job.backfill.cursor = Some(serde_json::to_value(last).map_err(Error::internal)?);
        }
        if covered == keys.len() && keys.len() < limit {
            (job.backfill.phase, job.backfill.end_id) = (Phase::AwaitingHolds, 0);
        }
        self.commit(job, transaction, ids).await
    }

    /// The held events of the rows that were read keep those rows' own events back, so only deletes matter.
    async fn has_holds(&self, job: &mut Job<'_>) -> Result<bool> {
        if !job.backfill.is_enclosed {
            return Ok(false);
        }
        if job.backfill.end_id == 0 {
            job.backfill.end_id = self.next_id(job).await?;
        }
        let mut reading = job.settings.store.database().begin(Access::ConsistentRead, Deadline::distant()).await?;
        let found = held::has_delete(&job.settings.model, &mut *reading, job.table, job.backfill.end_id).await;
        reading.finish(found).await
    }

    /// Searches the outbox, since holds, replays, undos and failovers make events wait that are not listed as unfinished.
    async fn undelivered(&self, job: &mut Job<'_>) -> Result<Undelivered> {
        if self.count_unfinished(job).await? > 0 {
            return Ok(Undelivered::Waiting);
        }
        let ops = [EventOp::Read, EventOp::ResyncBegin, EventOp::ResyncEnd];
        let has_op = |op: &EventOp| Filter::Compare(outbox::OP, Comparison::Equal, Value::text(op.as_str()));
        let mut dead = DeadLetters::default();
        let mut next = job.backfill.first_id;
        loop {
            let filter = Filter::All(vec![
                Filter::Compare(outbox::ID, Comparison::AtLeast, Value::Int(next)),
                Filter::IsNull(outbox::DISPATCHED_AT),
                held::is_of_table(job.table),
                Filter::Any(ops.iter().map(has_op).collect()),
            ]);
            let select = Select {
                sort: &Sort::ascending(&[outbox::ID]),
                page: Some(Page { limit: CHUNK.events, offset: 0 }),
                max_bytes: CHUNK.bytes,
                ..Select::filtered(outbox_of(job)?, &filter, &[outbox::ID, outbox::PAYLOAD])
            };
            let page = job.settings.store.database().read(&select).await?;
            let Some(last) = page.last().and_then(|row| row[0].as_int()) else { return Ok(Undelivered::Dead(dead)) };
            next = last + 1;
            let recipient = |row: &Row| Recipient::among(&json::members(&row[1].as_text()?).ok()?);
            let own = page.iter().filter(|row| recipient(row) == Some(job.backfill.recipient()));
            let ids = Vec::from_iter(own.filter_map(|row| row[0].as_int()));
            for (id, progress) in job.events.stores.admin.progress(&ids).await? {
                match progress.status(job.sink.id) {
                    DeliveryStatus::Dead => dead.add(id, job.backfill.phase != Phase::Delivering),
                    DeliveryStatus::Suppressed => {}
                    status if status.is_finished() => {}
                    _ => return Ok(Undelivered::Waiting),
                }
            }
        }
    }
}
