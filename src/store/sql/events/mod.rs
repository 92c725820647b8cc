//! `Outbox` for any driver: which statements share a transaction.
//!
//! Locks are taken in one order: sinks, leases, outbox rows, deliveries.

mod admin_queries;
mod admin_statements;
mod cascade_index;
mod journal;
mod leases;
mod log;
mod numbering;
mod retry_rows;
mod settlement;
mod sinks;
mod statements;
mod supersessions;
mod table_sql;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;

use super::epochs::{Series, SqlEpochs};
use super::{SqlStore, integer, integers};
use crate::db::sql::{Driver, Query, SerialTable, Session, Workload};
use crate::db::{Access, Deadline, HighWaterMark};
use crate::error::{Error, Result};
use crate::event::{Compensated, OrderKey};
use crate::model::system_tables::change_sets::claims;
use crate::store::{
    Acknowledgements, AdminQueries, BatchLimit, Delivery, DeliveryState, Due, DueQuery, Finished, HELD, Millis,
    OutboxRow, ParkedEvents, PendingEvents, Queued, Rows, SinkScope, SinkSet, Tries, UNTRIED, Unread, UnreadRows,
};
use crate::value::{Row, Value, row_size};

pub use settlement::SinkSlot;
pub use table_sql::TableSql;

/// The most that is fetched of one key's queue at a time, so that keys take turns.
const EVENTS_PER_KEY: usize = 512;

pub struct SqlOutbox<D> {
    database: Arc<SqlStore<D>>,
    sql: TableSql<D>,
    lease: Duration,
    /// `None` for the spool.
    series: Option<Series<D>>,
    /// The slot of each sink, as of the last registration. A slot stays the same while its sink has a lease.
    slots: Mutex<HashMap<i64, usize>>,
}

impl<D: Driver> SqlOutbox<D> {
    pub fn new(database: Arc<SqlStore<D>>, sql: TableSql<D>, lease: Duration) -> Self {
        Self { database, sql, lease, series: None, slots: Mutex::default() }
    }

    pub fn with_epochs(self, series: Series<D>) -> Self {
        Self { series: Some(series), ..self }
    }

    async fn session(&self, access: Access) -> Result<D::Session> {
        self.session_until(access, Deadline::distant()).await
    }

    /// The locks of a frozen process go well before the leases of those that wait for them.
    async fn session_until(&self, access: Access, deadline: Deadline) -> Result<D::Session> {
        let idle = if access == Access::Write { self.lease / 2 } else { deadline.idle };
        self.database.driver().session(access, Workload::Delivery, Deadline { idle, ..deadline }).await
    }

    /// A process that knows nothing of holds yet must not send what others write as held.
    fn understood(&self, found: Rows) -> Result<Rows> {
        match !self.sql.has_sets && found.rows.iter().any(|row| row.is_held) {
            true => Err(Error::unavailable("the outbox has gained change sets, which takes a reload of the schema")),
            false => Ok(found),
        }
    }

    async fn read(&self, query: Query<D>) -> Result<Vec<Row>> {
        self.database.run(Access::ConsistentRead, Workload::Delivery, Deadline::distant(), vec![query]).await
    }
}

#[async_trait]
impl<D: Driver> PendingEvents for SqlOutbox<D> {
    async fn high_water_mark(&self) -> Result<Option<HighWaterMark>> {
        let TableSql { outbox, id_column, pending, is_pending, .. } = &self.sql;
        let table = SerialTable { name: outbox, id: id_column, pending_rows: [pending, is_pending] };
        self.database.driver().high_water_mark(&table, self.newest_id().await?).await
    }

    async fn unread(&self, sinks: &[(usize, i64)], unread: &Unread, limit: BatchLimit) -> Result<UnreadRows> {
        let slots: Option<Vec<_>> = {
            let known = self.slots.lock();
            sinks.iter().map(|&(_, id)| Some(SinkSlot { id, slot: *known.get(&id)? })).collect()
        };
        let slots = slots.ok_or_else(|| Error::unavailable("a sink is no longer registered"))?;
        self.number_new_rows().await?;
        let mut session = self.session(Access::ConsistentRead).await?;
        let mut rows = Vec::new();
        if !unread.gaps.is_empty() {
            let query = self.sql.unread_in_gaps(&slots, &unread.gaps, &unread.except, limit.events);
            rows = session.query(Query { max_bytes: limit.bytes, ..query }).await?;
        }
        let bytes = limit.bytes.saturating_sub(rows.iter().map(row_size).sum());
        if rows.len() < limit.events && bytes > 0 {
            let query = self.sql.unread_from(&slots, unread.from, limit.events - rows.len());
            rows.extend(session.query(Query { max_bytes: bytes, ..query }).await?);
        }
        let found = outbox_rows(rows, limit.bytes);
        let mut recorded = HashMap::new();
        // For one sink, the condition of the read has already left out all that is recorded.
        if sinks.len() > 1 && !found.rows.is_empty() {
            let ids = Vec::from_iter(found.rows.iter().map(|row| row.id));
            let indexes: HashMap<_, _> = sinks.iter().map(|&(index, id)| (id, index)).collect();
            for (event, rows) in self.delivery_rows(&mut session, &ids).await? {
                let in_summary = sinks.iter().zip(&slots).filter(|(_, sink)| rows.summary.contains(sink.slot));
                let with_rows = rows.own.iter().filter_map(|(sink, _)| indexes.get(sink).copied());
                recorded.insert(event, SinkSet::from_iter(in_summary.map(|((index, _), _)| *index).chain(with_rows)));
            }
        }
        session.commit().await?;
        Ok(UnreadRows { found: self.understood(found)?, recorded })
    }

    async fn claim(&self, sinks_by_event: &BTreeMap<i64, Vec<i64>>) -> Result<HashSet<i64>> {
        let mut session = self.session(Access::Write).await?;
        let pending = self.lock_events(&mut session, &Vec::from_iter(sinks_by_event.keys().copied())).await?;
        let mut earlier = parse_claims(session.query(self.sql.claims_by("event_id", &pending)).await?);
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
        // The fence comes first: whoever changes the sinks waits for it, so they stay as they are read.
        let leases = Vec::from_iter(records.iter().map(|record| [record.sink, record.lease]));
        let has_leases = self.fence(&mut session, &leases).await?;
        let sinks = self.registered(&mut session).await?;
        let active: HashMap<_, _> = sinks.iter().filter(|it| it.is_active).map(|it| (it.id, it)).collect();
        if !has_leases || !records.iter().all(|record| active.contains_key(&record.sink)) {
            session.rollback().await;
            return Ok(false);
        }
        let deliveries = || records.iter().flat_map(|record| &record.deliveries);
        let epochs = self.series.as_ref().map(|series| SqlEpochs { database: &self.database, series });
        let mut recording = None;
        if let Some((epochs, epoch)) = epochs.as_ref().zip(epoch) {
            let highest = finished.iter().flat_map(|it| &it.events).chain(deliveries().map(|it| &it.event)).max();
            recording = epochs.begin_recording(&mut session, epoch, highest.copied()).await?;
            if recording.is_none() {
                session.rollback().await;
                return Ok(false);
            }
        }
        if let Some(lock_timeout) = self.sql.courtesy {
            session.query(statement(lock_timeout)).await?;
        }

        // An event that every registered sink has finished at once has no delivery row, and only needs its mark.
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
            session.query(self.sql.store(record.sink, &record.deliveries)).await?;
        }
        self.settle(&mut session, &sinks, [&unsettled, &pending], &by_some).await?;
        for record in with_deliveries() {
            let keys = Vec::from_iter(BTreeSet::from_iter(record.deliveries.iter().map(|delivery| delivery.key)));
            session.query(self.sql.promote(record.sink, active[&record.sink].dead_blocks, Some(&keys))).await?;
        }
        // An event's hold may have ended after it was read. Its lock keeps that from happening between here and the commit.
        let held = Vec::from_iter(deliveries().filter(|it| it.due == Some(HELD)).map(|delivery| delivery.event));
        if !held.is_empty() {
            session.query(self.sql.recheck_holds(&held)).await?;
        }
        // All instances share the epoch's row, so it is locked last.
        commit_after(session, Vec::from_iter(recording.as_mut().and_then(|recording| recording.mark.take()))).await?;
        if let Some((epochs, recording)) = epochs.zip(recording) {
            epochs.finish_recording(recording);
        }
        Ok(true)
    }
}

#[async_trait]
impl<D: Driver> ParkedEvents for SqlOutbox<D> {
    async fn parked_keys(&self, keys: &[(&SinkScope, OrderKey)]) -> Result<Vec<(i64, OrderKey)>> {
        if keys.is_empty() {
            return Ok(Vec::new());
        }
        let rows = self.read(self.sql.parked_keys(keys)).await?;
        Ok(rows.iter().map(|row| (integer(&row[0]), OrderKey(integer(&row[1])))).collect())
    }

    async fn earliest_due(&self) -> Result<HashMap<i64, Millis>> {
        let rows = self.read(self.sql.earliest_due()).await?;
        Ok(rows.iter().filter_map(|row| Some((integer(&row[0]), row[1].as_int()?))).collect())
    }

    async fn due(&self, sink: &SinkScope, query: &DueQuery) -> Result<Due> {
        let DueQuery { now, untried, retries, shards, except, .. } = query;
        let mut session = self.session(Access::ConsistentRead).await?;
        let mut rows = session.query(self.sql.due(sink, UNTRIED..=UNTRIED, (*shards, except), *untried)).await?;
        let each = untried.checked_div(rows.len()).unwrap_or(0).min(EVENTS_PER_KEY);
        if each > 1 {
            let keys: Vec<_> = rows.iter().map(|row| OrderKey(integer(&row[1]))).collect();
            let ends = session.query(self.sql.queue_ends(sink.id, &keys, each)).await?;
            let ends = ends.iter().map(|row| [integer(&row[0]), integer(&row[1])]).collect();
            rows = session.query(self.sql.queues(sink, ends)).await?;
        }
        rows.extend(session.query(self.sql.due(sink, UNTRIED + 1..=*now, (*shards, except), *retries)).await?);
        let next = session.query(self.sql.next_due(sink.id, *now)).await?;
        session.commit().await?;

        rows.sort_unstable_by_key(|row| integer(&row[0]));
        // Behind a replay may stand an event with a time of its own, which must not be sent before that.
        let mut begun = HashSet::new();
        let mut ended = HashSet::new();
        rows.retain(|row| {
            let key = integer(&row[1]);
            if !begun.insert(key) && integer(&row[5]) != UNTRIED {
                ended.insert(key);
            }
            !ended.contains(&key)
        });
        Ok(Due { events: rows.iter().map(queued).collect(), next: integers(next).pop() })
    }

    async fn queued_behind_replays(&self, sink: &SinkScope, keys: &[OrderKey], each: usize) -> Result<Vec<Queued>> {
        let mut session = self.session(Access::ConsistentRead).await?;
        let ends = session.query(self.sql.ends_behind_replays(sink.id, keys, each.min(EVENTS_PER_KEY))).await?;
        let ends = ends.iter().map(|row| [integer(&row[0]), integer(&row[1])]).collect();
        let mut rows = session.query(self.sql.queues_behind_replays(sink.id, ends)).await?;
        rows.sort_unstable_by_key(|row| integer(&row[0]));
        session.commit().await.map(|()| rows.iter().map(queued).collect())
    }

    async fn rows(&self, ids: &[i64], bytes: usize) -> Result<Rows> {
        let rows = self.read(Query { max_bytes: bytes, ..self.sql.rows(ids) }).await?;
        self.with_stored_events(self.understood(outbox_rows(rows, bytes))?, bytes).await
    }
}

/// Each row has an event and its sinks' ids between commas.
fn parse_claims(rows: Vec<Row>) -> HashMap<i64, Vec<i64>> {
    let sinks = |cell: &Value| cell.as_text().unwrap_or_default().split(',').filter_map(|id| id.parse().ok()).collect();
    rows.iter().map(|row| (integer(&row[0]), sinks(&row[1]))).collect()
}

fn statement<D: Driver>(text: &str) -> Query<D> {
    Query::command(text.to_owned(), Vec::new())
}

async fn commit_after<D: Driver>(mut session: D::Session, queries: Vec<Query<D>>) -> Result<()> {
    for query in queries {
        session.query(query).await?;
    }
    session.commit().await
}

fn queued(row: &Row) -> Queued {
    Queued {
        event: integer(&row[0]),
        key: OrderKey(integer(&row[1])),
        tries: Tries { attempts: integer(&row[2]) as u32, failures: integer(&row[3]) as u32 },
        replayed_at: row[4].as_int(),
        due: row[5].as_int(),
    }
}

fn outbox_rows(rows: Vec<Row>, max_bytes: usize) -> Rows {
    let is_cut = rows.iter().map(row_size).sum::<usize>() >= max_bytes;
    Rows { rows: rows.into_iter().map(outbox_row).collect(), is_cut }
}

fn outbox_row(row: Row) -> OutboxRow {
    let mut cells = row.into_iter();
    let mut next = || cells.next().unwrap_or(Value::Null);
    OutboxRow {
        id: integer(&next()),
        aggregate: next().into_text().unwrap_or_default(),
        op: next().into_text().unwrap_or_default(),
        payload: next().into_text(),
        tenant: next().into_text(),
        created_at: next().into_text(),
        is_held: next() == Value::Bool(true),
        change_set: next().as_int(),
        compensates: next().as_int().zip(next().into_text()).map(|(id, op)| Compensated {
            id,
            is_row_gone: op.ends_with(claims::GONE),
            op: op.trim_end_matches(claims::GONE).to_owned(),
        }),
        cells: cells.collect(),
        stored: None,
    }
}
