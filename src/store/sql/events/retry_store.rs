//! Implements `RetryStore`: writes the log's parked events as rows, reads them back, and finds the barriers among them.

use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;

use super::journal::LARGE_EVENT;
use super::{BYTES_PER_STATEMENT, SqlEvents, batches, commit_after, dispositions};
use crate::db::sql::{Driver, Query, Session};
use crate::error::{Error, Result};
use crate::event::{Event, EventOp, LogDetails, Lsn, OrderKey, Position, StoredEncoder, StoredEvent};
use crate::store::{Delivery, DeliveryState, EventsToPark, RetryStore, RowBatch, SinkScope};
use crate::value::{Row, Value, row_size};

const EVENTS_PER_RELEASE: usize = 10_000;
const EVENTS_PER_STATEMENT: usize = 4096;

/// Only a checkpoint may store a delta. After a crash the log repeats the change, and its set would have it twice.
fn without_delta(event: &Event) -> Arc<Event> {
    let logged = event.logged.clone().map(|logged| LogDetails { delta: None, is_kept: false, ..logged });
    Arc::new(Event { logged, ..event.clone() })
}

impl<D: Driver> SqlEvents<D> {
    pub(super) async fn retry_store_inserts(
        &self,
        EventsToPark { events, journal_end }: EventsToPark<'_>,
    ) -> Result<Vec<Query<D>>> {
        let mut encoder = StoredEncoder::default();
        let mut rows = Vec::<Row>::new();
        let mut for_journal = Vec::new();
        for event in events {
            let is_large = event.size() > LARGE_EVENT;
            let is_in_journal = event.id < journal_end;
            let json = if is_large { StoredEncoder::placeholder_row(event) } else { encoder.encode_row(event) };
            for_journal.extend((is_large && !is_in_journal).then(|| without_delta(event)));
            // The position is stored only to recognise the event if the log sends it again.
            let at = event.position_in_log().filter(|_| !is_in_journal).unwrap_or_default();
            // A `resync-end` has no position, so `place` stores the id of its `resync-begin` instead.
            let place =
                event.logged.as_ref().and_then(|logged| logged.resync_start).unwrap_or(at.ordinal.cast_signed());
            let numbers = [event.id, at.lsn.0.cast_signed(), place].map(Value::Int);
            let texts = [&*event.public_id().to_string(), &event.aggregate, event.op.as_str()].map(Value::text);
            let rest = [Value::optional_text(event.time.as_deref()), Value::text(json.map_err(Error::internal)?)];
            rows.push(numbers.into_iter().chain(texts).chain(rest).collect());
        }
        let mut queries = self.journal_inserts(&for_journal).await?;
        queries.extend(self.schema_inserts(encoder));
        let batches = batches(&rows, EVENTS_PER_STATEMENT, BYTES_PER_STATEMENT, row_size);
        queries.extend(batches.map(|batch| self.sql.insert_parked_events(batch)));
        Ok(queries)
    }

    /// Decodes the retry store's rows, and returns any other table's unchanged. Large events count towards `max_bytes`.
    pub(super) async fn with_stored_events(&self, mut batch: RowBatch, max_bytes: usize) -> Result<RowBatch> {
        if !self.sql.is_retry_store() {
            return Ok(batch);
        }
        let mut positions = Vec::new();
        let mut decoded = Vec::new();
        let mut bytes = 0;
        for at in 0..batch.rows.len() {
            if at > 0 && bytes >= max_bytes {
                batch.rows.truncate(at);
                batch.is_truncated = true;
                break;
            }
            let row = &mut batch.rows[at];
            let mut stored = row.payload.take().and_then(|json| StoredEvent::from_row(&json).ok());
            if stored.as_ref().is_some_and(|it| it.is_in_journal) {
                stored = self.read_block(row.id).await?.and_then(|mut block| block.pop());
            }
            if let Some(mut stored) = stored {
                stored.event.id = row.id;
                bytes += stored.event.size();
                positions.push(at);
                decoded.push(stored);
            }
        }
        for (at, event) in positions.into_iter().zip(self.with_schemas(decoded).await?) {
            batch.rows[at].stored = Some(Box::new(event));
        }
        Ok(batch)
    }
}

#[async_trait]
impl<D: Driver> RetryStore for SqlEvents<D> {
    async fn park(
        &self,
        sink: &SinkScope,
        lease: i64,
        events: EventsToPark<'_>,
        deliveries: &[Delivery],
    ) -> Result<bool> {
        let inserts = self.retry_store_inserts(events).await?;
        let Some((mut session, sinks)) = self.leader_session(lease).await? else { return Ok(false) };
        let Some(sink) = sinks.iter().find(|it| it.id == sink.id && it.is_active) else { return Ok(false) };
        self.store_dispositions(&mut session, &sinks, &dispositions::of_parked(sink.id, deliveries), None).await?;
        for query in inserts.into_iter().chain([self.sql.store_deliveries(sink.id, deliveries)]) {
            session.query(query).await?;
        }
        let accepted = deliveries.iter().filter(|it| it.state == DeliveryState::Accepted);
        let accepted = Vec::from_iter(accepted.map(|delivery| delivery.event));
        self.settle(&mut session, &sinks, [&accepted, &accepted], &[]).await?;
        commit_after(session, vec![self.advance_queues(sink, deliveries)]).await.map(|()| true)
    }

    async fn parked_since(&self, sink: &SinkScope, from: Lsn) -> Result<Vec<(OrderKey, Position)>> {
        let stored = self.read(self.sql.parked_since(sink.id, from)).await?;
        Ok(stored.into_iter().filter_map(|(key, position)| Some((key?, position))).collect())
    }

    async fn parked_from_id(&self, sink: &SinkScope, first: i64) -> Result<Vec<(OrderKey, i64)>> {
        self.read(self.sql.parked_from_id(sink.id, first)).await
    }

    async fn barriers(&self, sink: &SinkScope) -> Result<Vec<(String, i64)>> {
        self.read(self.sql.barriers(sink)).await
    }

    async fn has_earlier_blocker(&self, sink: &SinkScope, table: &str, id: i64) -> Result<bool> {
        Ok(!self.read(self.sql.any_blocking_event_before(sink, table, id)).await?.is_empty())
    }

    async fn first_dead(&self, sink: &SinkScope, table: &str, ids: Range<i64>) -> Result<Option<EventOp>> {
        Ok(self.read(self.sql.first_dead_op(sink.id, table, ids)).await?.pop().map(|op| op.as_str().into()))
    }

    async fn release_unblocked(&self, sink: &SinkScope) -> Result<()> {
        let mut session = self.sinks_locked_session().await?;
        loop {
            let events = self.sql.unblocked_events(sink, EVENTS_PER_RELEASE).fetch(&mut session).await?;
            session.query(self.sql.make_due(sink.id, &events)).await?;
            if events.len() < EVENTS_PER_RELEASE {
                return session.commit().await;
            }
        }
    }
}
