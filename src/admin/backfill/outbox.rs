//! The outbox's part in a backfill.
//!
//! A chunk locks its rows, and inserts their `read` events in the transaction that stores its progress. As for a write,
//! the ids then order each event against the other events of its key.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tokio::sync::watch;

use super::access;
use super::keyset::KeyScan;
use crate::api::write::{addressed, held};
use crate::db::{Access, Comparison, Deadline, Filter, Page, SchemaCheck, Select, Sort, Transaction};
use crate::error::{Code, Error, Result, Retry};
use crate::event::{EventOp, Recipient};
use crate::model::system_tables::change_sets::outbox;
use crate::model::{Table, TenantSource, catalog};
use crate::source::backfill::{BackfillSource, Job, Outcome, Undelivered, WAITS_FOR_SINK};
use crate::source::log::LogCapture;
use crate::source::{CaptureSettings, EventTable, SourceKind, Sources};
use crate::store::{BackfillPhase as Phase, Backfills, BatchLimit, DeadLetters, DeliveryStatus, IdRanges};
use crate::value::{Row, Value, json};

/// Small, because writers wait for a chunk's locks, and other sinks read past its events.
const CHUNK: BatchLimit = BatchLimit { events: 1000, bytes: 2 << 20 };
/// The next chunk waits while the sink has more events than this to finish.
const MAX_UNFINISHED: usize = CHUNK.events;
/// How long a chunk may keep its locks. After each failure, the next chunk has a quarter of the rows.
const LOCK_TIME: Duration = Duration::from_secs(1);
/// A chunk of one row keeps no other row locked while it waits.
const SINGLE_ROW_TIME: Duration = Duration::from_secs(10);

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

    /// Locks the rows of the keys, and commits their events. `are_last` says that no further key follows them.
    async fn send_chunk(&self, job: &mut Job<'_>, scan: &KeyScan<'_>, keys: &[Row], are_last: bool) -> Result<Outcome> {
        let allowed = if keys.len() > 1 { LOCK_TIME } else { SINGLE_ROW_TIME };
        let mut transaction = job.begin(Deadline::after(allowed)).await?;
        transaction.limit_lock_waits().await?;
        let (mut rows, covered) = scan.lock_rows(&mut *transaction, keys, CHUNK.bytes).await?;
        // With a stale model, an event could show a secret column that has taken another's name.
        if !transaction.is_schema_current(&tables_read(job), SchemaCheck::Columns).await? {
            transaction.rollback().await;
            return Ok(Outcome::waits_for("the changed schema to be loaded"));
        }
        rows.retain(|row| !job.table.guards.is_soft_deleted(row));
        let recipient = job.backfill.recipient();
        let ids = addressed::insert_reads(&job.settings.model, &mut *transaction, job.table, &rows, recipient).await?;
        // The parents that give the rows their tenants have only now been locked against a change.
        if !transaction.is_schema_current(&tables_read(job)[1..], SchemaCheck::Columns).await? {
            return Err(Error::stale_model());
        }
        job.backfill.rows += rows.len() as u64;
        if let Some(last) = keys[..covered].last() {
            job.backfill.cursor = Some(serde_json::to_value(last).map_err(Error::internal)?);
        }
        if covered == keys.len() && are_last {
            (job.backfill.phase, job.backfill.end_id) = (Phase::AwaitingHolds, 0);
        }
        self.commit(job, transaction, ids).await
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

/// Returns the table, and then the parents from which it gets its tenant.
fn tables_read<'a>(job: &Job<'a>) -> Vec<&'a catalog::Table> {
    let mut tables: Vec<&catalog::Table> = vec![job.table];
    let mut next = job.table.tenant_via.as_deref().filter(|_| job.table.tenant.is_none());
    while let Some(key) = next {
        tables.push(&job.settings.model.tables[key.fk.parent]);
        next = if let TenantSource::Key(key) = &key.parent_tenant { Some(&**key) } else { None };
    }
    tables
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

    fn log(&self) -> Option<&LogCapture> {
        None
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
        let limit = (CHUNK.events >> (2 * job.failures.min(8))).max(1);
        let scan = KeyScan::new(&job.settings.model, job.table)?;
        let last = job.backfill.cursor.clone().and_then(|cursor| serde_json::from_value::<Row>(cursor).ok());
        let last = last.filter(|last| last.len() == job.table.key.len());

        let mut reading = job.settings.store.database().begin(Access::ConsistentRead, Deadline::distant()).await?;
        let keys = scan.next_keys(&mut *reading, job.condition()?, last.as_ref(), limit).await;
        reading.rollback().await;
        let has_condition = job.backfill.condition.is_some();
        let keys = keys.map_err(|error| if has_condition { Error::bad_input(error.to_string()) } else { error })?;

        let (database, engine) = (job.settings.store.database(), job.settings.model.engine);
        let are_last = keys.len() < limit;
        if are_last || access::check_row_security(engine, job.table).is_err() {
            access::check_present_row_security(database, engine, job.table).await?;
        }
        match self.send_chunk(job, &scan, &keys, are_last).await {
            Err(error) if error.retry == Retry::WithMoreTime => {
                Err(Error::unavailable("another transaction has locked some of the rows, or the database is slow"))
            }
            Err(error) if error.code == Code::AccessDenied => {
                access::check(database, engine, job.table).await.and(Err(error))
            }
            outcome => outcome,
        }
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
