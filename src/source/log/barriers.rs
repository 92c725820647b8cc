//! Orders barriers for one sink. A barrier is an event about a whole table, such as a truncate, so it must stay in
//! order with the events of all of that table's keys.
//!
//! A barrier is handed to the sink alone, once the table's earlier events are accepted or parked, and is parked at
//! once. In the retry store it waits for those earlier events, and it blocks the table's later events until it is done.
//! A `resync-end` also waits for the dead letters of its resync, but blocks no later event while it does.

use std::collections::HashSet;
use std::sync::Arc;

use super::buffer::Buffer;
use crate::error::Result;
use crate::event::{Event, EventOp};
use crate::source::Parked;
use crate::store::{Delivery, DeliveryState, HELD, Millis, RetryStore, SinkScope};

/// How soon a barrier checks again whether earlier events of its table are still parked.
const RECHECK_DELAY: Millis = 100;
const DEAD_LETTER_RECHECK_DELAY: Millis = 1000;
const BROKEN_RESYNC: &str = "the sink missed part of this resync: `afterword log snapshot` starts another";

enum Decision {
    Send,
    AwaitBarrier,
    RecheckAfter(Millis),
    DeadLetter(&'static str),
}

/// Returns whether the sink may be handed its next event: `wanted`, or `None` if it is filtered out. `follows_others`
/// says that the batch already has events. A barrier waits until a later checkpoint is stored: if a crash made the log
/// repeat it, it could come after later events that were parked.
pub fn may_hand_out<C: Clone>(buffer: &Buffer<C>, sink: usize, wanted: Option<&Event>, follows_others: bool) -> bool {
    let progress = buffer.progress(sink);
    if progress.last_handed_out().is_some_and(|event| event.is_barrier()) {
        return false;
    }
    wanted.filter(|event| event.is_barrier()).is_none_or(|barrier| {
        !follows_others
            && barrier.id < buffer.first_id()
            && progress.handed_out().all(|earlier| earlier.aggregate != barrier.aggregate)
    })
}

#[derive(Default)]
pub struct Barriers {
    /// The table and id of each barrier that is still parked. `None` until the retry store has been queried.
    pending: Option<Vec<(String, i64)>>,
    /// Some events may still be marked as blocked although their barrier is done.
    may_unblock: bool,
    /// The ids of events that a barrier blocks, until the retry store has recorded that.
    unrecorded_blocked: HashSet<i64>,
}

impl Barriers {
    pub fn new() -> Self {
        Self { may_unblock: true, ..Self::default() }
    }

    async fn refresh(&mut self, retry_store: &dyn RetryStore, sink: &SinkScope) -> Result<()> {
        let pending = retry_store.barriers(sink).await?;
        self.may_unblock |= self.pending.as_ref().is_none_or(|earlier| earlier.iter().any(|it| !pending.contains(it)));
        self.pending = Some(pending);
        Ok(())
    }

    fn is_behind_barrier(&self, event: &Event) -> bool {
        self.pending.iter().flatten().any(|(table, id)| *id < event.id && **table == *event.aggregate)
    }

    /// Returns the new events that must be parked: barriers, and the events behind one.
    pub async fn blocked<'e>(
        &mut self,
        retry_store: &dyn RetryStore,
        sink: &SinkScope,
        events: &'e [Arc<Event>],
    ) -> Result<Vec<&'e Event>> {
        if self.pending.is_none() {
            self.refresh(retry_store, sink).await?;
        }
        Ok(events.iter().map(|event| &**event).filter(|it| it.is_barrier() || self.is_behind_barrier(it)).collect())
    }

    pub fn mark_recorded(&mut self, events: &[Arc<Event>], deliveries: &[Delivery]) {
        for delivery in deliveries {
            self.unrecorded_blocked.remove(&delivery.event);
        }
        if events.iter().any(|event| event.is_barrier()) {
            self.pending = None;
        }
    }

    async fn decide(&self, retry_store: &dyn RetryStore, sink: &SinkScope, event: &Event) -> Result<Decision> {
        if self.is_behind_barrier(event) {
            return Ok(Decision::AwaitBarrier);
        }
        if !event.is_barrier() {
            return Ok(Decision::Send);
        }
        // A replayed `resync-begin` would follow the resync's rows, so `resync-end` would delete them all.
        if event.op == EventOp::ResyncBegin && event.replay.is_some() {
            return Ok(Decision::DeadLetter(BROKEN_RESYNC));
        }
        // An earlier event can become a dead letter, or be replayed, between two queries. So query the waiting events
        // both before and after the dead letters.
        let had_earlier = retry_store.has_earlier_blocker(sink, &event.aggregate, event.id).await?;
        if let Some(start) = event.logged.as_ref().and_then(|logged| logged.resync_start)
            && let Some(op) = retry_store.first_dead(sink, &event.aggregate, start..event.id).await?
        {
            // The table's next barrier has the same ordering key, so it cannot overtake this one.
            let blocks_next_barrier =
                self.pending.iter().flatten().any(|(table, id)| **table == *event.aggregate && *id > event.id);
            let is_broken = op == EventOp::ResyncBegin || blocks_next_barrier;
            return Ok(if is_broken {
                Decision::DeadLetter(BROKEN_RESYNC)
            } else {
                Decision::RecheckAfter(DEAD_LETTER_RECHECK_DELAY)
            });
        }
        let has_earlier = had_earlier || retry_store.has_earlier_blocker(sink, &event.aggregate, event.id).await?;
        Ok(if has_earlier { Decision::RecheckAfter(RECHECK_DELAY) } else { Decision::Send })
    }

    /// Removes from `parked.events` those that may not be sent yet, and reschedules them or makes them dead letters.
    pub async fn retain_sendable(
        &mut self,
        retry_store: &dyn RetryStore,
        sink: &SinkScope,
        now: Millis,
        parked: &mut Parked,
    ) -> Result<()> {
        if !parked.events.is_empty() || self.pending.as_ref().is_none_or(|pending| !pending.is_empty()) {
            self.refresh(retry_store, sink).await?;
        }
        if self.may_unblock {
            retry_store.release_unblocked(sink).await?;
            (self.may_unblock, parked.next_due) = (!self.unrecorded_blocked.is_empty(), Some(now));
        }
        let mut sending_keys = HashSet::new();
        let mut blocked_keys = HashSet::new();
        let mut newly_blocked = Vec::new();
        for (event, tries) in std::mem::take(&mut parked.events) {
            if blocked_keys.contains(&event.key) {
                continue;
            }
            let waiting =
                |due| Delivery { due: Some(due), tries, ..Delivery::new(event.id, event.key, DeliveryState::Waiting) };
            let delivery = match self.decide(retry_store, sink, &event).await? {
                Decision::Send => {
                    sending_keys.insert(event.key);
                    parked.events.push((event, tries));
                    continue;
                }
                Decision::AwaitBarrier => waiting(HELD),
                Decision::RecheckAfter(delay) => waiting(now + delay),
                Decision::DeadLetter(cause) => Delivery {
                    tries,
                    error: Some(cause.into()),
                    ..Delivery::new(event.id, event.key, DeliveryState::Dead)
                },
            };
            blocked_keys.insert(event.key);
            if !sending_keys.contains(&event.key) {
                newly_blocked.extend((delivery.due == Some(HELD)).then_some(event.id));
                parked.unsendable.push(delivery);
            }
        }
        self.unrecorded_blocked.extend(newly_blocked);
        Ok(())
    }
}
