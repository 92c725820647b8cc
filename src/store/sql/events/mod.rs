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
mod sinks;
mod statements;
mod supersessions;
mod table_sql;

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;

use super::epochs::{Series, SqlEpochs};
use super::{SqlStore, integer, integers};
use crate::db::sql::{Driver, Growing, Query, Session, Workload};
use crate::db::{Access, Deadline, HighWaterMark};
use crate::error::{Error, Result};
use crate::event::{Compensated, OrderKey};
use crate::model::system_tables::change_sets::claims;
use crate::store::{
    AdminQueries, BatchLimit, Delivery, DeliveryState, Due, DueQuery, HELD, Outbox, OutboxRow, Queued, Record, Rows,
    SinkScope, Tries, UNTRIED, Unread,
};
use crate::value::{Row, Value, row_size};

pub use table_sql::TableSql;

/// The most that is fetched of one key's queue at a time, so that keys take turns.
const EVENTS_PER_KEY: usize = 512;

pub struct SqlOutbox<D> {
    database: Arc<SqlStore<D>>,
    sql: TableSql<D>,
    lease: Duration,
    /// `None` for the spool.
    series: Option<Series<D>>,
}

impl<D: Driver> SqlOutbox<D> {
    pub fn new(database: Arc<SqlStore<D>>, sql: TableSql<D>, lease: Duration) -> Self {
        Self { database, sql, lease, series: None }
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
impl<D: Driver> Outbox for SqlOutbox<D> {
    async fn high_water_mark(&self) -> Result<Option<HighWaterMark>> {
        let TableSql { outbox, id_column, pending, is_pending, .. } = &self.sql;
        let table = Growing { name: outbox, id: id_column, pending: [pending, is_pending] };
        self.database.driver().high_water_mark(&table, self.newest_id().await?).await
    }

    async fn unread(&self, sink: &SinkScope, unread: &Unread, room: BatchLimit) -> Result<Rows> {
        self.number_new_rows().await?;
        let mut session = self.session(Access::ConsistentRead).await?;
        let mut rows = Vec::new();
        if !unread.gaps.is_empty() {
            let query = self.sql.unread_in_gaps(sink.id, &unread.gaps, &unread.except, room.events);
            rows = session.query(Query { max_bytes: room.bytes, ..query }).await?;
        }
        let bytes = room.bytes.saturating_sub(rows.iter().map(row_size).sum());
        if rows.len() < room.events && bytes > 0 {
            let query = self.sql.unread_from(sink.id, unread.from, room.events - rows.len());
            rows.extend(session.query(Query { max_bytes: bytes, ..query }).await?);
        }
        session.commit().await?;
        self.understood(outbox_rows(rows, room.bytes))
    }

    async fn parked_keys(&self, sink: &SinkScope, keys: &[OrderKey]) -> Result<Vec<OrderKey>> {
        let rows = self.read(self.sql.parked_keys(sink, keys)).await?;
        Ok(rows.iter().map(|row| OrderKey(integer(&row[0]))).collect())
    }

    async fn has_parked_keys(&self, sink: &SinkScope) -> Result<bool> {
        Ok(!self.read(self.sql.any_parked(sink)).await?.is_empty())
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

    async fn claim(&self, sink: &SinkScope, ids: &[i64]) -> Result<Vec<i64>> {
        let mut session = self.session(Access::Write).await?;
        let mut rows = session.query(self.sql.lock(ids)).await?;
        rows.retain(|row| row[1] == Value::Bool(true));
        let ids = integers(rows);
        session.query(self.sql.claim(sink.id, &ids)).await?;
        session.commit().await.map(|()| ids)
    }

    async fn owed(&self, sink: &SinkScope, compensations: &[i64]) -> Result<Vec<i64>> {
        self.read(self.sql.owed(sink.id, compensations)).await.map(integers)
    }

    async fn record(&self, sink: &SinkScope, lease: i64, epoch: Option<i64>, record: &Record) -> Result<bool> {
        let mut session = self.session(Access::Write).await?;
        // The fence comes first: whoever changes the sinks waits for it, so they stay as they are read.
        let has_lease = self.fence(&mut session, sink.id, lease).await?;
        let sinks = self.registered(&mut session).await?;
        let Some(own) = sinks.iter().find(|it| it.id == sink.id && it.is_active && has_lease) else {
            session.rollback().await;
            return Ok(false);
        };
        let epochs = self.series.as_ref().map(|series| SqlEpochs { database: &self.database, series });
        let mut recording = None;
        if let Some((epochs, epoch)) = epochs.as_ref().zip(epoch) {
            recording = epochs.begin_recording(&mut session, epoch, record).await?;
            if recording.is_none() {
                session.rollback().await;
                return Ok(false);
            }
        }
        let is_shared = sinks.len() > 1;
        let mut queries = Vec::new();
        let mut check = None;
        let mut deliveries = record.deliveries.clone();
        if is_shared {
            // Only waiting and dead events are ever looked up by their key.
            let accepted = |&event| Delivery::new(event, OrderKey(0), DeliveryState::Accepted);
            deliveries.extend(record.passed.iter().map(accepted));
        } else if !record.passed.is_empty() {
            queries.push(self.sql.stamp(&record.passed));
            check = self.sql.any_unmarked(&record.passed);
        }
        if !deliveries.is_empty() {
            let shows_in_outbox = |it: &&Delivery| it.state != DeliveryState::Waiting || it.tries.attempts > 0;
            let changed: Vec<_> = deliveries.iter().filter(shows_in_outbox).map(|delivery| delivery.event).collect();
            let keys: BTreeSet<_> = record.deliveries.iter().map(|delivery| delivery.key).collect();
            let held: Vec<_> =
                deliveries.iter().filter(|it| it.due == Some(HELD)).map(|delivery| delivery.event).collect();
            // Otherwise two sinks that finish an event at once would each leave it to the other, as
            // would a sink that parks a held event and the release of that event.
            let passed = if is_shared { &[][..] } else { &record.passed };
            queries.insert(0, self.sql.lock(&[&changed[..], &held, passed].concat()));
            queries.push(self.sql.store(sink.id, &deliveries));
            queries.extend(self.settlement(&sinks, &changed));
            queries.push(self.sql.promote(sink.id, own.dead_blocks, Some(&Vec::from_iter(keys))));
            queries.extend((!held.is_empty()).then(|| self.sql.recheck_holds(&held)));
        }
        for query in self.sql.courtesy.map(statement).into_iter().chain(queries) {
            session.query(query).await?;
        }
        if let Some(check) = check
            && !session.query(check).await?.is_empty()
        {
            session.rollback().await;
            let table = &self.sql.outbox;
            return Err(Error::constraint(format!("a trigger or a rule of {table} keeps delivered rows pending")));
        }
        // All sinks share the epoch's row, so it is locked last.
        commit_after(session, Vec::from_iter(recording.as_mut().and_then(|recording| recording.mark.take()))).await?;
        if let Some((epochs, recording)) = epochs.zip(recording) {
            epochs.finish_recording(recording);
        }
        Ok(true)
    }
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
            is_gone: op.ends_with(claims::GONE),
            op: op.trim_end_matches(claims::GONE).to_owned(),
        }),
        cells: cells.collect(),
        stored: None,
    }
}
