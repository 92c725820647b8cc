//! The transactions on one event table and its system tables. `SqlEvents` implements `PendingEvents` and
//! `ParkedEvents` here, and each of its other traits in a submodule.
//!
//! Locks are always taken in this order: sinks, leases, events, deliveries.

mod admin_actions;
mod admin_queries;
mod arrivals;
mod cascade_index;
mod checkpoints;
mod controls;
mod dispositions;
mod journal;
mod leadership;
mod leases;
mod log_sets;
mod marks;
mod numbering;
mod retained;
mod retry_store;
mod rewrites;
mod settlement;
mod sinks;
mod supersessions;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;

use super::epochs::SqlEpochs;
use super::statements::TableSql;
use super::statements::delivery::SinkSlot;
use super::to_json;
use crate::db::sql::typed::{FromRow, Typed};
use crate::db::sql::{Driver, Query, SerialTable, Session, SqlDatabase, Workload};
use crate::db::{Access, Deadline, HighWaterMark};
use crate::error::{Error, Result};
use crate::event::OrderKey;
use crate::store::{
    Acknowledgements, AdminQueries, BatchLimit, Delivery, DeliveryState, DueEvents, DueQuery, Finished, HELD,
    OutboxRow, ParkedEvents, PendingEvents, RegisteredSink, RowBatch, SinkCheck, SinkScope, SinkSet, UNTRIED,
    UnreadIds, UnreadRows, WaitingEvent,
};
use crate::value::{Row, row_size};

/// The most events that are fetched from one key's queue at a time, so that keys take turns.
const EVENTS_PER_KEY: usize = 512;
/// Even when escaped, this is well within the smallest default `max_allowed_packet` of MySQL and MariaDB.
const BYTES_PER_STATEMENT: usize = 1 << 20;
/// How many deleted events' rows one transaction deletes.
const MAX_ORPHANS: usize = 4096;

pub struct SqlEvents<D> {
    database: Arc<SqlDatabase<D>>,
    sql: TableSql<D>,
    lease_ttl: Duration,
    /// `None` for the retry store.
    epochs: Option<SqlEpochs<D>>,
    /// The slot of each sink, as of the last registration. A slot stays the same while its sink has a lease.
    slots: Mutex<HashMap<i64, usize>>,
    /// For a relay: the rows from before `migrate` have passed `RowCheck::Order`.
    is_backlog_checked: AtomicBool,
}

impl<D: Driver> SqlEvents<D> {
    pub fn new(
        database: Arc<SqlDatabase<D>>,
        sql: TableSql<D>,
        ttl: Duration,
        epochs: Option<SqlEpochs<D>>,
    ) -> Arc<Self> {
        Arc::new(Self {
            database,
            sql,
            lease_ttl: ttl,
            epochs,
            slots: Mutex::default(),
            is_backlog_checked: false.into(),
        })
    }

    async fn session(&self, access: Access) -> Result<D::Session> {
        self.session_until(access, Deadline::distant()).await
    }

    /// A session for lease traffic, which gives up a hung connection in time to try another.
    async fn lease_session(&self, access: Access) -> Result<D::Session> {
        self.session_until(access, Deadline::after(self.lease_ttl.max(Duration::from_secs(5)))).await
    }

    /// The idle timeout frees a frozen process's locks well before the leases of those that wait for them expire.
    async fn session_until(&self, access: Access, deadline: Deadline) -> Result<D::Session> {
        let idle = if access == Access::Write { self.lease_ttl / 2 } else { deadline.idle };
        self.database.0.session(access, Workload::Delivery, Deadline { idle, ..deadline }).await
    }

    async fn sinks_locked_session(&self) -> Result<D::Session> {
        let mut session = self.session(Access::Write).await?;
        session.query(self.sql.lock_sinks()).await?;
        Ok(session)
    }

    /// Begins a transaction that waits for every `record` in progress, and blocks later ones.
    async fn exclusive_session(&self) -> Result<D::Session> {
        let mut session = self.sinks_locked_session().await?;
        session.query(self.sql.lock_all_leases()).await?;
        Ok(session)
    }

    async fn read<R: FromRow>(&self, query: Typed<D, R>) -> Result<Vec<R>> {
        self.database.fetch(Access::ConsistentRead, Workload::Delivery, Deadline::distant(), query).await
    }

    /// Fails on a held row if this process does not know of change sets yet, because it would send the row.
    fn decode_rows(&self, rows: Vec<Row>, max_bytes: usize) -> Result<RowBatch> {
        let is_truncated = rows.iter().map(row_size).sum::<usize>() >= max_bytes;
        let rows = OutboxRow::from_rows(rows)?;
        if !self.sql.has_change_sets && rows.iter().any(|row| row.is_held) {
            return Err(Error::unavailable("the outbox has gained change sets, which takes a reload of the schema"));
        }
        Ok(RowBatch { rows, is_truncated })
    }

    /// Returns the statement that makes due the next event of each key in `deliveries`, once those are stored.
    fn advance_queues(&self, sink: &RegisteredSink, deliveries: &[Delivery]) -> Query<D> {
        let keys = Vec::from_iter(BTreeSet::from_iter(deliveries.iter().map(|delivery| delivery.key)));
        self.sql.make_queue_heads_due(sink.id, sink.dead_blocks, Some(&keys))
    }
}

#[async_trait]
impl<D: Driver> PendingEvents for SqlEvents<D> {
    async fn high_water_mark(&self) -> Result<Option<HighWaterMark>> {
        let TableSql { table: name, id_column, pending, is_pending, .. } = &self.sql;
        let table = SerialTable { name, id: id_column, pending_rows: [pending, is_pending] };
        self.database.0.high_water_mark(&table, self.newest_id().await?).await
    }

    async fn unread(&self, sinks: &[(usize, i64)], unread: &UnreadIds, limit: BatchLimit) -> Result<UnreadRows> {
        let slots: Option<Vec<_>> = {
            let known = self.slots.lock();
            sinks.iter().map(|&(_, id)| Some(SinkSlot { id, slot: *known.get(&id)? })).collect()
        };
        let slots = slots.ok_or_else(|| Error::unavailable("a sink is no longer registered"))?;
        self.number_new_rows().await?;
        let mut session = self.session(Access::ConsistentRead).await?;
        let mut rows = Vec::new();
        if !unread.gaps.is_empty() {
            rows = session.query(self.sql.unread_in_gaps(&slots, unread, limit)).await?;
        }
        let bytes = limit.bytes.saturating_sub(rows.iter().map(row_size).sum());
        if rows.len() < limit.events && bytes > 0 {
            let rest = BatchLimit { events: limit.events - rows.len(), bytes };
            rows.extend(session.query(self.sql.unread_from(&slots, unread.from, rest)).await?);
        }
        let batch = self.decode_rows(rows, limit.bytes)?;
        let ids = Vec::from_iter(batch.rows.iter().map(|row| row.id));
        self.check_markers(&mut session, &ids).await?;
        let mut recorded = HashMap::new();
        // With one sink, the query's own condition has already excluded every recorded event.
        if sinks.len() > 1 && !batch.rows.is_empty() {
            let indexes: HashMap<_, _> = sinks.iter().map(|&(index, id)| (id, index)).collect();
            for (event, rows) in self.delivery_rows(&mut session, &ids).await? {
                let in_summary = sinks.iter().zip(&slots).filter(|(_, sink)| rows.summary.contains(sink.slot));
                let with_rows = rows.own.iter().filter_map(|(sink, _)| indexes.get(sink).copied());
                recorded.insert(event, SinkSet::from_iter(in_summary.map(|((index, _), _)| *index).chain(with_rows)));
            }
        }
        session.commit().await.map(|()| UnreadRows { batch, recorded })
    }

    async fn claim(&self, sinks_by_event: &BTreeMap<i64, Vec<i64>>) -> Result<HashSet<i64>> {
        let mut session = self.session(Access::Write).await?;
        let pending = self.lock_events(&mut session, &Vec::from_iter(sinks_by_event.keys().copied())).await?;
        let mut earlier = parse_claims(self.sql.claims_by("event_id", &pending).fetch(&mut session).await?);
        let mut claims = Vec::new();
        for event in &pending {
            let mut sinks = BTreeSet::from_iter(earlier.remove(event).unwrap_or_default());
            sinks.extend(&sinks_by_event[event]);
            claims.push((*event, sinks.iter().fold(",".to_owned(), |list, sink| format!("{list}{sink},"))));
        }
        session.query(self.sql.store_claims(&claims)).await?;
        session.commit().await.map(|()| pending.into_iter().collect())
    }

    async fn claimants(&self, compensations: &[i64]) -> Result<HashMap<i64, Vec<i64>>> {
        self.read(self.sql.claims_by("compensated_by", compensations)).await.map(parse_claims)
    }

    async fn record(&self, epoch: Option<i64>, acknowledgements: &Acknowledgements) -> Result<bool> {
        let Acknowledgements { sinks: records, finished } = acknowledgements;
        let mut session = self.session(Access::Write).await?;
        // The fence comes first: any change to the sinks waits for it, so they stay as they are read below.
        let leases = Vec::from_iter(records.iter().map(|record| (record.sink, record.lease)));
        let has_leases = self.fence(&mut session, &leases).await?;
        let sinks = self.sql.registered_sinks().fetch(&mut session).await?;
        let active: HashMap<_, _> = sinks.iter().filter(|it| it.is_active).map(|it| (it.id, it)).collect();
        if !has_leases || !records.iter().all(|record| active.contains_key(&record.sink)) {
            session.rollback().await;
            return Ok(false);
        }
        let deliveries = || records.iter().flat_map(|record| &record.deliveries);
        let mut recording = None;
        if let Some((epochs, epoch)) = self.epochs.as_ref().zip(epoch) {
            let highest = finished.iter().flat_map(|it| &it.events).chain(deliveries().map(|it| &it.event)).max();
            recording = epochs.begin_recording(&mut session, epoch, highest.copied()).await?;
            if recording.is_none() {
                session.rollback().await;
                return Ok(false);
            }
        }
        if let Some(lock_timeout) = self.sql.set_lock_timeout() {
            session.query(lock_timeout).await?;
        }

        // An event that all registered sinks finish at once needs no delivery row, and is only marked as dispatched.
        let is_by_all = |it: &&Finished| HashSet::<&i64>::from_iter(&it.sinks).len() == sinks.len();
        let (by_all, by_some): (Vec<_>, Vec<_>) = finished.iter().partition(is_by_all);
        let complete = Vec::from_iter(by_all.iter().flat_map(|it| &it.events).copied());
        // With one sink, an event that only waits changes nothing in its own row, and so need not be locked.
        let needs_settling = |it: &&Delivery| {
            sinks.len() > 1 || it.state != DeliveryState::Waiting || it.tries.attempts > 0 || it.due == Some(HELD)
        };
        let changed = deliveries().filter(needs_settling).map(|delivery| delivery.event);
        let changed = BTreeSet::from_iter(changed.chain(by_some.iter().flat_map(|it| &it.events).copied()));
        let unsettled = Vec::from_iter(changed.iter().copied());
        let mut pending = Vec::new();
        if !unsettled.is_empty() {
            pending = self.lock_events(&mut session, &[&unsettled[..], &complete].concat()).await?;
            pending.retain(|event| changed.contains(event));
        }
        self.mark_dispatched(&mut session, &complete).await?;

        let with_deliveries = || records.iter().filter(|record| !record.deliveries.is_empty());
        for record in with_deliveries() {
            session.query(self.sql.store_deliveries(record.sink, &record.deliveries)).await?;
        }
        self.settle(&mut session, &sinks, [&unsettled, &pending], &by_some).await?;
        let mut writes = Vec::from_iter(finished.iter().flat_map(|it| dispositions::of_finished(it, &active)));
        writes.extend(with_deliveries().flat_map(|it| dispositions::of_parked(it.sink, &it.deliveries)));
        self.store_dispositions(&mut session, &sinks, &writes, None).await?;
        for record in with_deliveries() {
            session.query(self.advance_queues(active[&record.sink], &record.deliveries)).await?;
        }
        // A hold may have ended since its event was read. The event's lock keeps it from ending before the commit.
        let held = Vec::from_iter(deliveries().filter(|it| it.due == Some(HELD)).map(|delivery| delivery.event));
        if !held.is_empty() {
            session.query(self.sql.recheck_holds(&held)).await?;
        }
        // All instances share the epoch's row, so it is locked last.
        commit_after(session, Vec::from_iter(recording.as_mut().and_then(|recording| recording.update.take()))).await?;
        if let Some((epochs, recording)) = self.epochs.as_ref().zip(recording) {
            epochs.finish_recording(recording);
        }
        Ok(true)
    }

    async fn number_new_rows(&self) -> Result<()> {
        self.assign_numbers().await
    }

    async fn forget_deleted_events(&self) -> Result<()> {
        self.delete_unneeded_dispositions().await?;
        loop {
            let events = self.read(self.sql.accepted_orphans(MAX_ORPHANS)).await?;
            if !events.is_empty() {
                commit_after(self.session(Access::Write).await?, vec![self.sql.delete_accepted_orphans(&events)])
                    .await?;
            }
            if events.len() < MAX_ORPHANS {
                return Ok(());
            }
        }
    }
}

#[async_trait]
impl<D: Driver> ParkedEvents for SqlEvents<D> {
    async fn parked_keys(&self, keys: &[(&SinkScope, OrderKey)]) -> Result<Vec<(i64, OrderKey)>> {
        if keys.is_empty() {
            return Ok(Vec::new());
        }
        self.read(self.sql.parked_keys(keys)).await
    }

    async fn check_sinks(&self) -> Result<HashMap<i64, SinkCheck>> {
        Ok(self.read(self.sql.check_sinks()).await?.into_iter().collect())
    }

    async fn due(&self, sink: &SinkScope, query: &DueQuery) -> Result<DueEvents> {
        let DueQuery { now, untried, retries, shards, except, .. } = query;
        let mut session = self.session(Access::ConsistentRead).await?;
        let heads = |within, limit| self.sql.due_queue_heads(sink, within, (*shards, except), limit);
        let mut events = heads(UNTRIED..=UNTRIED, *untried).fetch(&mut session).await?;
        let each = untried.checked_div(events.len()).unwrap_or(0).min(EVENTS_PER_KEY);
        if each > 1 {
            let keys = Vec::from_iter(events.iter().map(|event| event.key));
            let ends = self.sql.queue_ends(sink.id, &keys, each).fetch(&mut session).await?;
            events = self.sql.queues(sink, &ends).fetch(&mut session).await?;
        }
        events.extend(heads(UNTRIED + 1..=*now, *retries).fetch(&mut session).await?);
        let next = self.sql.next_due_time(sink.id, *now).fetch_optional(&mut session).await?;
        session.commit().await?;

        events.sort_unstable_by_key(|queued| queued.event);
        // An event behind a replay may have a due time of its own. It must wait for that, and so must those behind it.
        let mut begun = HashSet::new();
        let mut ended = HashSet::new();
        events.retain(|&WaitingEvent { key, due, .. }| {
            if !begun.insert(key) && due.is_some_and(|due| due != UNTRIED) {
                ended.insert(key);
            }
            !ended.contains(&key)
        });
        Ok(DueEvents { events, next })
    }

    async fn queued_behind_replays(
        &self,
        sink: &SinkScope,
        keys: &[OrderKey],
        each: usize,
    ) -> Result<Vec<WaitingEvent>> {
        let mut session = self.session(Access::ConsistentRead).await?;
        let ends =
            self.sql.queue_ends_behind_replays(sink.id, keys, each.min(EVENTS_PER_KEY)).fetch(&mut session).await?;
        let mut events = self.sql.queues_behind_replays(sink.id, &ends).fetch(&mut session).await?;
        events.sort_unstable_by_key(|queued| queued.event);
        session.commit().await.map(|()| events)
    }

    async fn rows(&self, ids: &[i64], bytes: usize) -> Result<RowBatch> {
        let queries = vec![self.sql.pending_rows(ids, bytes)];
        let rows = self.database.run(Access::ConsistentRead, Workload::Delivery, Deadline::distant(), queries).await?;
        self.with_stored_events(self.decode_rows(rows, bytes)?, bytes).await
    }
}

/// Each row has an event and its sinks' ids between commas.
fn parse_claims(rows: Vec<(i64, Option<String>)>) -> HashMap<i64, Vec<i64>> {
    let parse = |sinks: String| sinks.split(',').filter_map(|id| id.parse().ok()).collect();
    rows.into_iter().map(|(event, sinks)| (event, sinks.map(parse).unwrap_or_default())).collect()
}

async fn commit_after<D: Driver>(mut session: D::Session, queries: Vec<Query<D>>) -> Result<()> {
    for query in queries {
        session.query(query).await?;
    }
    session.commit().await
}

/// Splits `items` into batches within both limits. An item that exceeds `bytes` by itself is a batch of its own.
fn batches<T>(mut items: &[T], count: usize, bytes: usize, size: fn(&T) -> usize) -> impl Iterator<Item = &[T]> {
    std::iter::from_fn(move || {
        let mut total = 0;
        let fits = |item: &&T| {
            total += size(item);
            total <= bytes
        };
        items.split_off(..items.iter().take(count).take_while(fits).count().max(1))
    })
}
