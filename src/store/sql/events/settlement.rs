//! Decides when every sink is done with an event, and until then stores which sinks are.
//!
//! An event that all sinks finish in one transaction is only marked as dispatched. A sink that parks an event has a
//! delivery row of its own. The sinks that have finished an event which is still pending share one *summary row*, a
//! delivery row under `TableSql::summary_id` whose bitmap has a `1` in each such sink's slot. So an event has at most
//! one row more than it has failing sinks, however many sinks there are.
//!
//! A sink's own row overrides its bit. The bitmap also has the bits of the sinks with rows of their own, so that one
//! LIKE tells a read whether any of its sinks still needs the event.

use std::collections::HashMap;

use super::SqlEvents;
use crate::db::sql::{Driver, Session};
use crate::error::{Error, Result};
use crate::store::sql::statements::OnFinish;
use crate::store::sql::statements::delivery::bitmap_text;
use crate::store::{DeliveryState, Finished, RegisteredSink, SinkSet};

/// The delivery rows of one event.
#[derive(Default)]
pub struct DeliveryRows {
    pub own: Vec<(i64, DeliveryState)>,
    /// The slots in the summary row, if there is one.
    pub summary: SinkSet,
    has_attempts: bool,
}

impl<D: Driver> SqlEvents<D> {
    pub(super) async fn delivery_rows(
        &self,
        session: &mut D::Session,
        events: &[i64],
    ) -> Result<HashMap<i64, DeliveryRows>> {
        let mut by_event = HashMap::<i64, DeliveryRows>::new();
        for row in self.sql.delivery_rows(events).fetch(session).await? {
            let rows = by_event.entry(row.event).or_default();
            rows.has_attempts |= row.attempts > 0;
            match row.finished {
                Some(bitmap) => rows.summary = bitmap,
                None => rows.own.push((row.sink, row.state)),
            }
        }
        Ok(by_event)
    }

    /// Locks the events in id order, and returns those that are still pending.
    pub(super) async fn lock_events(&self, session: &mut D::Session, events: &[i64]) -> Result<Vec<i64>> {
        let rows = self.sql.lock_events(events).fetch(session).await?;
        Ok(rows.into_iter().filter(|(_, is_pending)| *is_pending == Some(true)).map(|(id, _)| id).collect())
    }

    /// Adds `finished` to what is stored for `events`, marks those that no active sink needs any more, and deletes the
    /// delivery rows that are obsolete. With no active sink, events wait.
    ///
    /// The caller must have locked `events`, or two instances that finish one at once would each leave it to the other.
    /// `pending` are those of `events` that are still pending.
    pub(super) async fn settle(
        &self,
        session: &mut D::Session,
        sinks: &[RegisteredSink],
        [events, pending]: [&[i64]; 2],
        finished: &[&Finished],
    ) -> Result<()> {
        let active = Vec::from_iter(sinks.iter().filter(|sink| sink.is_active).map(|sink| sink.id));
        if active.is_empty() || events.is_empty() {
            return Ok(());
        }
        if self.sql.is_retry_store() {
            session.query(self.sql.delete_obsolete_deliveries(&active, events)).await?;
            return session.query(self.sql.delete_unparked(events)).await.map(drop);
        }
        let slots: HashMap<_, _> = sinks.iter().filter_map(|sink| Some((sink.id, sink.slot?))).collect();
        let slots_of = |sinks: &[i64]| SinkSet::from_iter(sinks.iter().filter_map(|id| slots.get(id).copied()));
        let new_bits = Vec::from_iter(finished.iter().map(|it| slots_of(&it.sinks)));
        let new_bits: HashMap<_, _> =
            finished.iter().zip(&new_bits).flat_map(|(it, bits)| it.events.iter().map(move |id| (*id, bits))).collect();
        let active_slots = slots_of(&active);
        let unslotted = Vec::from_iter(active.iter().filter(|id| !slots.contains_key(id)));

        let mut stored = self.delivery_rows(session, pending).await?;
        let [mut dispatched, mut dead, mut attempted] = [const { Vec::new() }; 3];
        let mut summaries = Vec::new();
        for &event in pending {
            let DeliveryRows { own, summary, has_attempts } = stored.remove(&event).unwrap_or_default();
            let mut bits = summary.clone();
            if let Some(new) = new_bits.get(&event) {
                bits.insert_all(new);
            }
            let needs_summary = !bits.is_empty();
            bits.insert_all(&own.iter().filter_map(|(sink, _)| slots.get(sink).copied()).collect());
            let is_finished = bits.is_superset(&active_slots)
                && unslotted.iter().all(|id| own.iter().any(|(sink, _)| sink == *id))
                && !own.iter().any(|(sink, state)| *state == DeliveryState::Waiting && active.contains(sink));
            // The dead letter of a retired sink still counts.
            let is_dead = own.iter().any(|(_, state)| *state == DeliveryState::Dead);
            attempted.extend(has_attempts.then_some(event));
            if is_finished && !is_dead {
                dispatched.push(event);
                continue;
            }
            dead.extend(is_finished.then_some(event));
            if needs_summary && !summary.is_superset(&bits) {
                summaries.push((event, bitmap_text(&bits, '0')));
            }
        }
        if !summaries.is_empty() {
            session.query(self.sql.store_summaries(&summaries)).await?;
        }
        // Only the outbox has the columns `attempts` and `dead`. A relayed row with a dead letter stays pending.
        if matches!(self.sql.on_finish, OnFinish::SetOutcome) && !attempted.is_empty() {
            session.query(self.sql.raise_attempts(&attempted)).await?;
        }
        if matches!(self.sql.on_finish, OnFinish::SetOutcome) && !dead.is_empty() {
            session.query(self.sql.mark_dead(&dead)).await?;
        }
        self.mark_dispatched(session, &dispatched).await?;
        if !dispatched.is_empty() || pending.len() < events.len() {
            session.query(self.sql.delete_obsolete_deliveries(&active, events)).await?;
        }
        Ok(())
    }

    pub(super) async fn mark_dispatched(&self, session: &mut D::Session, events: &[i64]) -> Result<()> {
        if events.is_empty() {
            return Ok(());
        }
        self.check_markers(session, events).await?;
        session.query(self.sql.mark_dispatched(events)).await?;
        if let Some(check) = self.sql.any_still_pending(events)
            && !check.fetch(session).await?.is_empty()
        {
            let table = &self.sql.table;
            return Err(Error::constraint(format!("a trigger or a rule of {table} keeps delivered rows pending")));
        }
        Ok(())
    }
}
