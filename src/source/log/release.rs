//! Empties the queues of holds that have ended. See `holds` for how events come to be in them.
//!
//! Each event is dropped if it was suppressed, moved to an earlier hold that still blocks it, or else copied to the end
//! of the stream, where the sinks get it. The reader reads nothing else meanwhile, also after a crash. A suppressed
//! event is copied too if any sink reads rows, and only such sinks get the copy.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};

use super::holds::EventKey;
use super::session::Session;
use super::stream_position::StreamPosition;
use crate::error::Error;
use crate::event::{Audience, Event, EventOp, LogDetails};
use crate::store::{Bitmap, Hold, HoldOutcome, Member};

/// The progress of a release, which the checkpoint stores.
#[derive(Clone, Serialize, Deserialize)]
pub struct Release {
    /// Ascending.
    holds: Arc<Vec<Hold>>,
    /// The first event that is still to be taken from their queues.
    next: i64,
}

impl Session {
    /// Every event that has been decoded must have been pushed.
    pub(super) async fn release_ended_holds(&self, position: &mut StreamPosition) {
        let sets = &self.capture.stores.sets;
        if self.has_ended_holds.swap(false, Relaxed) {
            self.flush().await;
        }
        loop {
            if position.checkpoint.release.is_none() {
                let holds = self.task.retry_forever("read the holds", || sets.ended_holds()).await;
                position.checkpoint.release = (!holds.is_empty()).then(|| Release { holds: holds.into(), next: 0 });
                if position.checkpoint.release.is_some() {
                    // The queues are read from the database, so they must be whole there.
                    self.flush().await;
                }
            }
            let Some(Release { holds, next }) = position.checkpoint.release.clone() else { return };
            self.empty_queues(&holds, next, position).await;
            position.sets.writes.emptied.extend(holds.iter().map(|hold| hold.id));
            position.checkpoint.release = None;
            self.push_admitted(Vec::new(), position).await;
            self.flush().await;
            self.has_holds.store(self.task.retry_forever("read the holds", || sets.has_holds()).await, Relaxed);
        }
    }

    async fn empty_queues(&self, holds: &Arc<Vec<Hold>>, mut next: i64, position: &mut StreamPosition) {
        let hold_ids = Vec::from_iter(holds.iter().map(|hold| hold.id));
        let has_row_readers = self.has_row_readers().await;
        loop {
            let query = || self.capture.stores.sets.queued_events(&hold_ids, next);
            let queued = self.task.retry_forever("read the holds", query).await;
            let mut ids = Vec::from_iter(queued.events().map(|(id, _)| id).filter(|id| *id >= next));
            ids.sort_unstable();
            let Some(&last) = ids.last() else { return };
            let members = Vec::from_iter(ids.iter().map(|&id| Member::event(id)));
            let suppressed = self.bitmap_words(Bitmap::Suppressed, &members, i64::MIN..=i64::MAX).await;
            let is_suppressed = |id: i64| suppressed.contains(Bitmap::Suppressed, Member::event(id));
            ids.retain(|&id| has_row_readers || !is_suppressed(id));

            let mut rest = &ids[..];
            while let Some(&first) = rest.first() {
                let mut events = self.task.retry_forever("read held events", || self.read_held(first)).await;
                let end = events.last().map_or(first, |event| event.id) + 1;
                events.retain(|event| rest.binary_search(&event.id).is_ok());
                rest = &rest[rest.partition_point(|id| *id < end)..];
                let mut dropped = Vec::from_iter(events.extract_if(.., |event| is_suppressed(event.id)));
                let mut copies = self.release(events, holds, &mut dropped, position).await;
                if has_row_readers {
                    copies.extend(dropped.into_iter().filter_map(copy_for_row_readers));
                    copies.sort_by_key(Event::entry_id);
                }
                position.checkpoint.release = Some(Release { holds: holds.clone(), next: end.min(last + 1) });
                self.push_admitted(copies, position).await;
                self.expedite_flush();
            }
            next = last + 1;
        }
    }

    async fn read_held(&self, id: i64) -> Result<Vec<Event>, Error> {
        let origin = self.settings().config.name.as_deref().map(Arc::from);
        let block = self.capture.stores.journal.read_journal(id).await?;
        Ok(block.into_iter().map(|event| super::complete_stored(event, &origin)).collect())
    }

    /// Returns the copies that are to be sent now, and adds the events that it suppresses to `suppressed`.
    async fn release(
        &self,
        mut events: Vec<Event>,
        ended: &[Hold],
        suppressed: &mut Vec<Event>,
        position: &mut StreamPosition,
    ) -> Vec<Event> {
        let keys = EventKey::of_each(&self.settings().model, &events);
        let mut dropped = self.correct_held_events(&mut events, &keys, &mut position.sets.writes).await;
        let rejected =
            Vec::from_iter(ended.iter().filter(|it| it.outcome == Some(HoldOutcome::Suppressed)).map(|it| it.set));
        let members = Vec::from_iter(keys.iter().flat_map(|key| key.blockers()));
        let last = events.last().map_or(0, |event| event.id);
        let held_keys = self.bitmap_words(Bitmap::HeldKeys, &members, i64::MIN..=last).await;

        let StreamPosition { checkpoint, sets: pending, .. } = position;
        let writes = &mut pending.writes;
        let is_obsolete = |event: &Event| {
            let record = checkpoint.tables.get(&*event.aggregate);
            event.op == EventOp::ResyncEnd && record.is_some_and(|it| Some(event.id) < it.obsolete_resyncs)
        };
        let mut copies = Vec::new();
        for (event, key) in events.into_iter().zip(keys).filter(|(event, _)| !is_obsolete(event)) {
            let is_rejected = |set: &i64| rejected.contains(set) && event.compensates.is_none();
            if let Some(set) = event.change_set.filter(is_rejected).or(dropped.remove(&event.id)) {
                writes.bitmaps.insert(Bitmap::Suppressed, set, Member::event(event.id));
                suppressed.push(event);
            } else if let Some(hold) = key.blocking_hold(event.id, [&held_keys, &writes.bitmaps], ended) {
                key.enqueue(event.id, hold, writes);
            } else {
                copies.push(copy(event));
            }
        }
        copies
    }
}

fn copy(event: Event) -> Event {
    let details = |held| LogDetails { is_held: false, copy_of: Some(event.id), delta: None, is_kept: true, ..held };
    Event { logged: event.logged.map(details), ..event }
}

/// Such a sink is not bound to a tenant. It uses no payload, so the copy need not wait behind an earlier hold.
fn copy_for_row_readers(event: Event) -> Option<Event> {
    let mut copy = copy(event);
    let logged = copy.logged.as_mut().filter(|logged| logged.audience != Audience::BoundToTenant)?;
    logged.audience = Audience::Nobody;
    Some(copy)
}
