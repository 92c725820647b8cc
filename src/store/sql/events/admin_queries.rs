//! Implements `AdminQueries`: the operator's view of an event table. Replays and discards are in `admin_actions`.

use async_trait::async_trait;

use super::SqlEvents;
use crate::db::Access;
use crate::db::sql::typed::{FromRow, Lenient};
use crate::db::sql::{Driver, Session};
use crate::error::Result;
use crate::event::OrderKey;
use crate::store::{
    AdminQueries, AdminRequest, Backlog, BatchLimit, DeadGroup, Delivery, DeliveryState, EventFilter, EventProgress,
    HeldTotals, IdCursor, IdSet, LiveLease, OutboxRow, RegisteredSink, RowBatch, UnreadIds,
};

impl<D: Driver> SqlEvents<D> {
    pub(super) async fn read_progress(
        &self,
        session: &mut D::Session,
        ids: &[i64],
    ) -> Result<Vec<(i64, EventProgress)>> {
        let mut found = self.sql.event_progress(ids).fetch(session).await?;
        let mut summaries = Vec::new();
        for row in self.sql.full_delivery_rows(ids).fetch(session).await? {
            let Ok(at) = found.binary_search_by_key(&row.event, |(id, _)| *id) else { continue };
            if let Some(bitmap) = row.finished {
                summaries.push((at, bitmap));
                continue;
            }
            let progress = &mut found[at].1;
            progress.attempts = progress.attempts.max(row.tries.attempts);
            progress.deliveries.push((row.sink, row.into()));
        }
        let sinks = if summaries.is_empty() { Vec::new() } else { self.sql.registered_sinks().fetch(session).await? };
        for (at, summary) in summaries {
            let (event, progress) = &mut found[at];
            let finished = sinks.iter().filter(|sink| sink.slot.is_some_and(|slot| summary.contains(slot)));
            let finished = Vec::from_iter(finished.filter(|sink| progress.delivery(sink.id).is_none()));
            let accepted = Delivery::new(*event, OrderKey(0), DeliveryState::Accepted);
            progress.deliveries.extend(finished.into_iter().map(|sink| (sink.id, accepted.clone())));
        }
        if self.sql.is_retry_store()
            && let Some(cursors) = self.read_cursors(session).await?
        {
            let sinks = self.sql.registered_sinks().fetch(session).await?;
            for (id, progress) in &mut found {
                let active = sinks.iter().filter(|sink| sink.is_active).map(|sink| sink.id);
                progress.lagging_sinks = active.filter(|&sink| cursors.needs(sink, *id)).collect();
            }
        }
        Ok(found)
    }
}

#[async_trait]
impl<D: Driver> AdminQueries for SqlEvents<D> {
    async fn sinks(&self) -> Result<Vec<RegisteredSink>> {
        self.sql.registered_sinks().fetch(&mut self.session(Access::SingleRead).await?).await
    }

    async fn live_leases(&self) -> Result<Vec<LiveLease>> {
        self.read(self.sql.live_leases()).await
    }

    async fn backlog(&self, sink: i64, tenant: Option<&str>) -> Result<Backlog> {
        let mut backlog = self.read(self.sql.backlog(sink, tenant)).await?.pop().unwrap_or_default();
        if self.sql.is_retry_store() {
            self.add_unparked_backlog(sink, tenant.is_none(), &mut backlog).await?;
        } else if let Some(row) = backlog.oldest_row {
            backlog.first_seen = self.first_seen(row).await?;
        }
        Ok(backlog)
    }

    async fn note_arrivals(&self) -> Result<()> {
        self.note_newest_row().await
    }

    async fn blocked_by_dead(&self, sink: i64, tenant: Option<&str>) -> Result<u64> {
        Ok(self.read(self.sql.blocked_by_dead(sink, tenant)).await?.pop().unwrap_or(0))
    }

    async fn held_totals(&self, tenant: Option<&str>) -> Result<HeldTotals> {
        let mut totals = HeldTotals::default();
        if self.sql.has_change_sets
            && let Some((events, awaiting_review, time)) = self.read(self.sql.held_totals(tenant)).await?.pop()
        {
            totals = HeldTotals { events, awaiting_review, oldest: time.0.and_then(|time| time.parse().ok()) };
        }
        if self.sql.has_log_sets
            && let Some((events, awaiting_review, micros)) = self.read(self.sql.held_log_totals(tenant)).await?.pop()
        {
            let oldest = micros.and_then(|micros| jiff::Timestamp::from_microsecond(micros).ok());
            totals = HeldTotals { events: events.unwrap_or(0), awaiting_review, oldest };
        }
        Ok(totals)
    }

    async fn dead_groups(&self, tenant: Option<&str>, through: i64, limit: usize) -> Result<Vec<DeadGroup>> {
        self.read(self.sql.dead_groups(tenant, through, limit)).await
    }

    async fn next_ids(&self, set: &IdSet, cursor: IdCursor, limit: usize) -> Result<Vec<i64>> {
        let ids =
            self.read(self.sql.next_ids(set, cursor, limit)).await?.into_iter().map(Lenient::or_default).collect();
        if self.sql.is_retry_store() && matches!(set, IdSet::All | IdSet::Pending) {
            return self.add_kept_ids(ids, cursor, limit).await;
        }
        Ok(ids)
    }

    async fn newest_id(&self) -> Result<i64> {
        let newest = self.read(self.sql.max_id()).await?.pop().map_or(0, Lenient::or_default);
        if self.sql.is_retry_store() {
            return Ok(newest.max(self.read(self.sql.max_journal_id()).await?.pop().unwrap_or(0)));
        }
        Ok(newest)
    }

    async fn next_rows(
        &self,
        filter: &EventFilter,
        cursor: IdCursor,
        limit: BatchLimit,
    ) -> Result<Vec<(OutboxRow, EventProgress)>> {
        let mut session = self.session(Access::ConsistentRead).await?;
        let rows = OutboxRow::from_rows(session.query(self.sql.filtered_rows(filter, cursor, limit)).await?)?;
        let mut progress = self.read_progress(&mut session, &Vec::from_iter(rows.iter().map(|row| row.id))).await?;
        session.commit().await?;
        if matches!(cursor, IdCursor::Below(_)) {
            progress.reverse();
        }
        let RowBatch { rows, .. } =
            self.with_stored_events(RowBatch { rows, is_truncated: false }, limit.bytes).await?;
        let mut rows = Vec::from_iter(rows.into_iter().zip(progress).map(|(row, (_, progress))| (row, progress)));
        if self.sql.is_retry_store() && !filter.is_dead {
            rows = self.add_kept_rows(rows, filter, cursor, limit).await?;
        }
        let mut by_id = Vec::from_iter(rows.iter_mut().map(|(row, progress)| (row.id, progress)));
        by_id.sort_unstable_by_key(|(id, _)| *id);
        let mut session = self.session(Access::ConsistentRead).await?;
        self.add_dispositions(&mut session, &mut by_id).await?;
        session.commit().await.map(|()| rows)
    }

    async fn progress(&self, ids: &[i64]) -> Result<Vec<(i64, EventProgress)>> {
        let mut session = self.session(Access::ConsistentRead).await?;
        let found = self.read_progress(&mut session, ids).await?;
        session.commit().await.map(|()| found)
    }

    async fn ids(&self, unread: &UnreadIds, limit: usize) -> Result<Vec<i64>> {
        self.read(self.sql.unread_ids(unread, limit)).await
    }

    async fn discard_orphans(&self, targets: &[i64], error: Option<&str>) -> Result<usize> {
        let mut session = self.exclusive_session().await?;
        let mut count = 0;
        let sinks = self.sql.registered_sinks().fetch(&mut session).await?;
        for sink in sinks.iter().filter(|sink| targets.contains(&sink.id)) {
            let orphans = self.sql.orphans(sink.id, error).fetch(&mut session).await?;
            let (events, keys): (Vec<_>, Vec<_>) = orphans.into_iter().unzip();
            session.query(self.sql.delete_deliveries(sink.id, &events)).await?;
            session.query(self.sql.delete_accepted_orphans(&events)).await?;
            session.query(self.sql.make_queue_heads_due(sink.id, sink.dead_blocks, Some(&keys))).await?;
            count += keys.len();
        }
        session.commit().await.map(|()| count)
    }

    async fn apply(&self, request: &AdminRequest<'_>) -> Result<usize> {
        self.apply_request(request).await
    }
}
