//! Loads one sink's parked events when they are due, for any source.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use parking_lot::Mutex;

use super::outbox::Rollout;
use super::{EventTable, Parked};
use crate::error::Result;
use crate::model::subscription::{EventSelector, Subscription};
use crate::store::{Delivery, DeliveryState, DueQuery, HELD, LaterEvents, RowBatch, SinkScope, UNTRIED, WaitingEvent};

/// How many rows to request. It starts small and grows, because row sizes are known only after a fetch.
#[derive(Clone, Copy)]
pub struct BatchSize(usize);

impl Default for BatchSize {
    fn default() -> Self {
        Self(64)
    }
}

impl BatchSize {
    pub fn rows(self) -> usize {
        self.0
    }

    pub fn adjust(&mut self, found: &RowBatch) {
        let count = found.rows.len();
        self.0 = if found.is_truncated { count.max(1) } else { self.0.max(4 * count) };
    }
}

/// What is needed to apply the rules of a rolling update. `None` for the log, whose leader sends all of its events.
type RolloutContext<'a> = Option<(&'a Rollout, &'a EventSelector)>;

pub struct ParkedLoader {
    table: Arc<EventTable>,
    pub sink: SinkScope,
    batch_size: Mutex<BatchSize>,
}

impl ParkedLoader {
    pub fn new(table: Arc<EventTable>, sink: SinkScope) -> Self {
        Self { table, sink, batch_size: Mutex::default() }
    }

    pub async fn load(
        &self,
        query: &DueQuery,
        subscription: &Subscription,
        rollout: RolloutContext<'_>,
    ) -> Result<Parked> {
        let max_rows = self.batch_size.lock().rows();
        let query =
            &DueQuery { untried: query.untried.min(max_rows), retries: query.retries.min(max_rows), ..query.clone() };
        let due = self.table.stores.parked.due(&self.sink, query).await?;
        let mut parked = Parked { next_due: due.next, ..Parked::default() };
        if !due.events.is_empty() {
            parked = self.fetch(due.events, query, subscription, rollout).await?;
        }
        let later_events = self.drop_superseded(&mut parked).await?;
        let ahead = self.defer_replays(&mut parked, &later_events, query).await?;
        let mut loaded_ahead = self.fetch(ahead, query, subscription, rollout).await?;
        self.drop_superseded(&mut loaded_ahead).await?;
        parked.events.extend(loaded_ahead.events);
        parked.unsendable.extend(loaded_ahead.unsendable);
        if let Some(limit) = query.dead_keys {
            parked.dead_keys = Some(self.table.stores.supersessions.keys_with_dead_letters(self.sink.id, limit).await?);
        }
        Ok(parked)
    }

    /// Removes from replayed dead letters the fields that later events have delivered. A replay with no field left
    /// becomes a dead letter again, which happens if the later event was in flight when the replay was requested.
    async fn drop_superseded(&self, parked: &mut Parked) -> Result<HashMap<i64, LaterEvents>> {
        let replays = parked.events.iter().filter(|(event, _)| event.replay.is_some());
        let ids = Vec::from_iter(replays.map(|(event, _)| event.id));
        let later_events = self.table.stores.supersessions.later_events(self.sink.id, &ids).await?;
        let superseded = parked.events.extract_if(.., |(event, _)| {
            let uncovered =
                later_events.get(&event.id).filter(|it| !it.replays_whole).and_then(|it| it.uncovered.as_ref());
            uncovered.is_some_and(|uncovered| !Arc::make_mut(event).keep_uncovered(uncovered))
        });
        for (event, tries) in superseded {
            let dead = Delivery::new(event.id, event.key, DeliveryState::Dead);
            parked.unsendable.push(Delivery { tries, error: Some("superseded by a later event".to_owned()), ..dead });
        }
        Ok(later_events)
    }

    /// Defers a replayed dead letter if a later event of its key was already attempted. The sink may have applied that
    /// one, and would drop it as a duplicate if it came again after the replay. Returns the events to send first.
    async fn defer_replays(
        &self,
        parked: &mut Parked,
        later_events: &HashMap<i64, LaterEvents>,
        query: &DueQuery,
    ) -> Result<Vec<WaitingEvent>> {
        let mut replays = BTreeMap::new();
        let mut first_ids = HashMap::new();
        for (event, tries) in &parked.events {
            first_ids.entry(event.key).or_insert(event.id);
            if let Some(later) = later_events.get(&event.id).filter(|it| !it.replays_whole && !self.sink.dead_blocks)
                && !event.is_barrier()
                && event.supersession().is_some()
            {
                replays.entry(event.key).or_insert((event.id, *tries, later.uncovered.is_some()));
            }
        }
        if replays.is_empty() {
            return Ok(Vec::new());
        }
        let keys = Vec::from_iter(replays.keys().copied());
        // At least two, because a replay that has failed is itself in the result.
        let per_key = (query.untried / keys.len()).max(2);
        let mut queues = HashMap::<_, Vec<_>>::new();
        for queued in self.table.stores.parked.queued_behind_replays(&self.sink, &keys, per_key).await? {
            queues.entry(queued.key).or_default().push(queued);
        }
        let mut ahead = Vec::new();
        let mut deferred_from = HashMap::new();
        for (key, (id, tries, is_partly_superseded)) in replays {
            let mut later = queues.remove(&key).unwrap_or_default().into_iter().filter(|it| it.event > id);
            // Only a batch's first event records its failure. Once that is accepted, the replay is partly superseded.
            let may_be_applied =
                |it: &WaitingEvent| (it.tries.failures > 0 || is_partly_superseded) && it.due != Some(HELD);
            let Some(next) = later.next().filter(may_be_applied) else { continue };
            deferred_from.insert(key, id);
            if first_ids[&key] != id {
                continue;
            }
            if next.due > Some(query.now) {
                let waiting = Delivery::new(id, key, DeliveryState::Waiting);
                parked.unsendable.push(Delivery { due: next.due, tries, ..waiting });
            } else {
                let has_failed = next.tries.failures > 0;
                ahead.push(next);
                ahead.extend(later.take_while(|it| !has_failed && it.due.is_none_or(|due| due == UNTRIED)));
            }
        }
        parked.events.retain(|(event, _)| deferred_from.get(&event.key).is_none_or(|first| event.id < *first));
        ahead.sort_unstable_by_key(|queued| queued.event);
        Ok(ahead)
    }

    /// Loads the events of `queued`, which is sorted by id, and applies the subscription to them.
    async fn fetch(
        &self,
        queued: Vec<WaitingEvent>,
        query: &DueQuery,
        subscription: &Subscription,
        rollout: RolloutContext<'_>,
    ) -> Result<Parked> {
        if queued.is_empty() {
            return Ok(Parked::default());
        }
        // More events may be due, so load again at once.
        let mut parked = Parked { next_due: Some(query.now), ..Parked::default() };
        let found =
            self.table.stores.parked.rows(&Vec::from_iter(queued.iter().map(|it| it.event)), query.bytes).await?;
        let is_cut = found.is_truncated;
        self.batch_size.lock().adjust(&found);
        let (mut events, held) = self.table.to_events(found);
        let originals = events.clone();
        let unwanted = events.iter_mut().filter_map(|event| (!subscription.admit(event)).then_some(event.id));
        let mut unwanted = HashSet::<i64>::from_iter(unwanted);
        let mut postponed = HashMap::new();
        if let Some((rollout, selector)) = rollout {
            let subscribers = rollout.subscribers(&[self.sink.id]).await?.remove(&self.sink.id).unwrap_or_default();
            let rollout = rollout.for_sink(selector, &subscribers);
            if !rollout.knows_fields_of(&originals, subscription)? {
                return Ok(Parked::default());
            }
            if let Some(postponement) = rollout.postponement() {
                let candidates = originals.iter().filter(|event| unwanted.contains(&event.id));
                postponed.extend(candidates.filter_map(|event| Some((event.id, postponement(event)?))));
            }
            unwanted.retain(|id| !postponed.contains_key(id));
        }
        drop(originals);
        let mut events = events.into_iter().peekable();
        let mut keys_with_events = HashSet::new();
        let mut blocked_keys = HashSet::new();
        for WaitingEvent { event: id, key, tries, replayed_at, .. } in queued {
            let event = events.next_if(|event| event.id == id);
            if event.is_none() && is_cut && events.peek().is_none() {
                break;
            }
            match event.filter(|_| !unwanted.contains(&id)) {
                _ if blocked_keys.contains(&key) => {}
                Some(_) if held.contains(&id) || postponed.contains_key(&id) => {
                    blocked_keys.insert(key);
                    let due = if held.contains(&id) { HELD } else { query.now + postponed[&id] };
                    let waiting = Delivery { due: Some(due), tries, ..Delivery::new(id, key, DeliveryState::Waiting) };
                    parked.unsendable.extend((!keys_with_events.contains(&key)).then_some(waiting));
                }
                Some(mut event) => {
                    keys_with_events.insert(key);
                    // The event keeps the key under which it was parked, even if the rules have changed since.
                    let own = Arc::make_mut(&mut event);
                    (own.key, own.replay) = (key, replayed_at);
                    parked.events.push((event, tries));
                }
                None => parked.unsendable.push(Delivery::new(id, key, DeliveryState::Accepted)),
            }
        }
        Ok(parked)
    }
}
