//! Implements `SinkRegistry`: registers an event table's sinks, and retires those that no instance serves.

use std::collections::BTreeSet;

use async_trait::async_trait;

use super::{SqlEvents, commit_after, to_json};
use crate::db::Access;
use crate::db::sql::{Driver, Session};
use crate::error::Result;
use crate::model::subscription::EventSelector;
use crate::store::sql::statements::leases::Announced;
use crate::store::{AdminQueries, EmittedTables, RegisteredSink, SinkPresence, SinkRegistry, SinkScope};

fn is_incomplete(sink: &RegisteredSink) -> bool {
    sink.slot.is_none() || sink.first_id.is_none()
}

impl<D: Driver> SqlEvents<D> {
    /// Assigns the lowest free slot to each sink without one, and its `first_id`. A sink's row is deleted only once no
    /// bitmap has its bit. The sinks' rows must already be committed, because their locks are what serializes two
    /// callers, and because no event after the newest may then be dispatched without them.
    async fn assign_slots(&self) -> Result<Vec<RegisteredSink>> {
        let after_newest = self.newest_id().await?.saturating_add(1);
        let mut session = self.exclusive_session().await?;
        let first_id = self.first_unread_of_log(&mut session).await?.unwrap_or(after_newest);
        let mut sinks = self.sql.registered_sinks().fetch(&mut session).await?;
        let taken = BTreeSet::from_iter(sinks.iter().filter_map(|sink| sink.slot));
        let mut free = (0..).filter(|slot| !taken.contains(slot));
        for sink in sinks.iter_mut().filter(|sink| is_incomplete(sink)) {
            let Some(slot) = sink.slot.or_else(|| free.next()) else { break };
            sink.slot = Some(slot);
            session.query(self.sql.assign_slot(sink.id, slot, *sink.first_id.get_or_insert(first_id))).await?;
        }
        session.commit().await.map(|()| sinks)
    }

    /// For the log, returns the id with which a sink begins that is added while the sinks are locked.
    async fn first_unread_of_log(&self, session: &mut D::Session) -> Result<Option<i64>> {
        if !self.sql.is_retry_store() {
            return Ok(None);
        }
        Ok(Some(self.read_cursors(session).await?.map_or(0, |cursors| cursors.end)))
    }

    /// Stores the announcement, unless all of its sinks already have it.
    async fn announce(&self, announced: Announced<'_>, json: &str) -> Result<()> {
        if self.read(self.sql.announcements(announced)).await?.iter().all(|it| it.as_deref() == Some(json)) {
            return Ok(());
        }
        commit_after(self.sinks_locked_session().await?, vec![self.sql.store_announcement(announced, json)]).await
    }

    /// Settles the next batch of events that have delivery rows. Returns the last of them, or `None` at the end.
    async fn settle_batch(&self, after: i64) -> Result<Option<i64>> {
        let mut session = self.sinks_locked_session().await?;
        let sinks = self.sql.registered_sinks().fetch(&mut session).await?;
        let mut events = self.sql.recorded_events_after(after).fetch(&mut session).await?;
        events.dedup();
        let pending = self.lock_events(&mut session, &events).await?;
        self.settle(&mut session, &sinks, [&events, &pending], &[]).await?;
        session.commit().await.map(|()| events.last().copied())
    }
}

#[async_trait]
impl<D: Driver> SinkRegistry for SqlEvents<D> {
    async fn register(&self, sinks: &[SinkScope]) -> Result<()> {
        let mut known = self.sinks().await?;
        let is_changed = |sink: &&SinkScope| {
            let is_alike = |it: &RegisteredSink| it.dead_blocks == sink.dead_blocks && it.reads_rows == sink.reads_rows;
            !known.iter().any(|it| it.id == sink.id && it.is_active && is_alike(it))
        };
        let mut changed = Vec::from_iter(sinks.iter().filter(is_changed));
        changed.sort_unstable_by_key(|sink| sink.id);
        if !changed.is_empty() {
            let mut session = self.exclusive_session().await?;
            let earlier = self.sql.registered_sinks().fetch(&mut session).await?;
            let first_id = self.first_unread_of_log(&mut session).await?;
            for sink in &changed {
                session.query(self.sql.register_sink(sink)).await?;
                if !earlier.iter().any(|it| it.id == sink.id && it.is_active) {
                    session.query(self.sql.mark_added(sink.id, first_id)).await?;
                }
                // A key can be left without a due event when `on-dead` changes, or a retired sink comes back.
                session.query(self.sql.make_queue_heads_due(sink.id, sink.dead_blocks, None)).await?;
            }
            session.commit().await?;
        }
        if !changed.is_empty() || known.iter().any(is_incomplete) {
            known = self.assign_slots().await?;
        }
        self.slots.lock().extend(known.iter().filter_map(|sink| Some((sink.id, sink.slot?))));
        Ok(())
    }

    async fn announce_subscription(&self, sink: &SinkScope, subscription: &EventSelector) -> Result<()> {
        self.announce(Announced::Subscription { sink: sink.id }, &to_json(subscription)?).await
    }

    async fn announce_emitting(&self, deployment: &str, emitting: &EmittedTables) -> Result<()> {
        self.announce(Announced::Emitting { deployment }, &to_json(emitting)?).await
    }

    async fn sink_presence(&self) -> Result<Vec<SinkPresence>> {
        self.sql.sink_presence().fetch(&mut self.lease_session(Access::SingleRead).await?).await
    }

    async fn mark_unserved(&self, sink: i64, is_unserved: bool) -> Result<()> {
        commit_after(self.lease_session(Access::Write).await?, vec![self.sql.mark_unserved(&[sink], is_unserved)]).await
    }

    async fn retire(&self, sink: i64) -> Result<bool> {
        let mut session = self.exclusive_session().await?;
        let is_retired = session.affects_rows(self.sql.mark_retiring(sink)).await?;
        if is_retired {
            session.query(self.sql.delete_leases_of_sink(sink)).await?;
        }
        session.commit().await.map(|()| is_retired)
    }

    async fn clear_retired(&self) -> Result<()> {
        let sinks = self.read(self.sql.retiring_or_removable_sinks()).await?;
        if sinks.is_empty() {
            return Ok(());
        }
        let mut after = i64::MIN;
        while let Some(last) = self.settle_batch(after).await? {
            after = last;
        }
        let queries = vec![self.sql.mark_retired(&sinks), self.sql.delete_removable_sinks(&sinks)];
        commit_after(self.sinks_locked_session().await?, queries).await
    }
}
