//! One sink's parked events, as every feed finds and loads them.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use super::outbox::Rollout;
use super::{Delivery, DeliveryState, DueQuery, EventTable, Millis, Parked, Record};
use crate::error::Result;
use crate::event::{Event, OrderKey};
use crate::model::subscription::Subscription;
use crate::store::{HELD, LaterEvents, Queued, Rows, SinkScope, UNTRIED};

/// Reads start small and grow, since the size of rows is known only once they are fetched.
const FIRST_READ_ROWS: usize = 64;

pub struct Parking {
    pub table: Arc<EventTable>,
    pub sink: SinkScope,
    rows_per_read: AtomicUsize,
    /// Spares the usual read a lookup of its keys.
    may_have_keys: AtomicBool,
    /// `None` for the log, which one instance reads and sends by its own files.
    rollout: Option<Arc<Rollout>>,
}

/// The ids of the events that a subscription does not select.
pub struct Admission {
    pub unwanted: foldhash::HashSet<i64>,
    /// Another instance may want these. Each has the time for which it is to wait.
    pub postponed: HashMap<i64, Millis>,
}

impl Parking {
    pub fn new(table: &Arc<EventTable>, sink: usize) -> Self {
        let rows_per_read = FIRST_READ_ROWS.into();
        let may_have_keys = true.into();
        Self { table: table.clone(), sink: table.sinks[sink].clone(), rows_per_read, may_have_keys, rollout: None }
    }

    pub fn during(self, rollout: Arc<Rollout>) -> Self {
        Self { rollout: Some(rollout), ..self }
    }

    /// Makes the events that the subscription selects fit to send, and names the others.
    pub async fn admit(&self, events: &mut [Arc<Event>], subscription: &Subscription) -> Result<Admission> {
        let mut others = Vec::new();
        for event in events {
            if !subscription.admit(event) {
                others.push(&**event);
            }
        }
        let postponed = match &self.rollout {
            Some(rollout) => rollout.postponed(&others).await?,
            None => HashMap::new(),
        };
        let unwanted = others.iter().map(|event| event.id).filter(|id| !postponed.contains_key(id)).collect();
        Ok(Admission { unwanted, postponed })
    }

    pub fn rows_per_read(&self) -> usize {
        self.rows_per_read.load(Ordering::Relaxed)
    }

    pub fn may_have_keys(&self) -> bool {
        self.may_have_keys.load(Ordering::SeqCst)
    }

    pub fn expect_keys(&self) {
        self.may_have_keys.store(true, Ordering::SeqCst);
    }

    /// The events, and the ids of those that are held. Fits the next read to the rows that this one met.
    pub fn describe(&self, found: Rows) -> (Vec<Arc<Event>>, HashSet<i64>) {
        let count = found.rows.len();
        let fitting = if found.is_cut { count.max(1) } else { self.rows_per_read().max(4 * count) };
        self.rows_per_read.store(fitting, Ordering::Relaxed);
        let held = found.rows.iter().filter(|row| row.is_held).map(|row| row.id).collect();
        (found.rows.into_iter().map(|row| Arc::new(self.table.describer.event(row))).collect(), held)
    }

    /// The keys of those events that have to wait behind parked ones.
    pub async fn keys_among(&self, events: &[Arc<Event>]) -> Result<Vec<OrderKey>> {
        // A compensation must not pass a replay of its original, of which the flag may not know yet.
        let may_be_parked = self.may_have_keys();
        let keys: HashSet<_> =
            events.iter().filter(|it| may_be_parked || it.compensates.is_some()).map(|it| it.key).collect();
        if keys.is_empty() {
            Ok(Vec::new())
        } else {
            self.table.outbox.parked_keys(&self.sink, &Vec::from_iter(keys)).await
        }
    }

    /// It must come before the record itself, after which the accepted events are not sent again.
    pub async fn supersede(&self, record: &Record) -> Result<()> {
        self.table.outbox.supersede(self.sink.id, &record.supersessions).await
    }

    pub async fn load(&self, query: &DueQuery, subscription: &Subscription) -> Result<Parked> {
        let mut parked = self.load_due(query, subscription).await?;
        let known = self.drop_superseded(&mut parked).await?;
        let ahead = self.hold_back_replays(&mut parked, &known, query).await?;
        let mut instead = self.fetch(ahead, query, subscription).await?;
        self.drop_superseded(&mut instead).await?;
        parked.events.extend(instead.events);
        parked.unsendable.extend(instead.unsendable);
        if let Some(limit) = query.dead_keys {
            parked.dead_keys = Some(self.table.outbox.keys_with_dead_letters(self.sink.id, limit).await?);
        }
        Ok(parked)
    }

    /// Takes out of replayed dead letters what later events have covered. One with nothing left is dead again,
    /// which happens if the later event was in flight during the replay.
    async fn drop_superseded(&self, parked: &mut Parked) -> Result<HashMap<i64, LaterEvents>> {
        let replays = parked.events.iter().filter(|(event, _)| event.replay.is_some());
        let ids = Vec::from_iter(replays.map(|(event, _)| event.id));
        let known = self.table.outbox.later_events(self.sink.id, &ids).await?;
        let superseded = parked.events.extract_if(.., |(event, _)| {
            let uncovered = known.get(&event.id).filter(|it| !it.replays_whole).and_then(|it| it.uncovered.as_ref());
            uncovered.is_some_and(|uncovered| !Arc::make_mut(event).keep_uncovered(uncovered))
        });
        for (event, tries) in superseded {
            let error = Some("superseded by a later event".to_owned());
            parked.unsendable.push(Delivery {
                tries,
                error,
                ..Delivery::new(event.id, event.key, DeliveryState::Dead)
            });
        }
        Ok(known)
    }

    /// Takes out the replayed dead letters whose keys have a later event that has been tried. The sink may have applied
    /// that one, and would drop it as a duplicate if it came again behind the replay. Gives the events to send instead.
    async fn hold_back_replays(
        &self,
        parked: &mut Parked,
        known: &HashMap<i64, LaterEvents>,
        query: &DueQuery,
    ) -> Result<Vec<Queued>> {
        let mut replays = BTreeMap::new();
        let mut firsts = HashMap::new();
        for (event, tries) in &parked.events {
            firsts.entry(event.key).or_insert(event.id);
            if let Some(later) = known.get(&event.id).filter(|it| !it.replays_whole && !self.sink.dead_blocks)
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
        // A replay that has failed is among them itself.
        let each = (query.untried.min(self.rows_per_read()) / keys.len()).max(2);
        let mut queues = HashMap::<_, Vec<_>>::new();
        for queued in self.table.outbox.queued_behind_replays(&self.sink, &keys, each).await? {
            queues.entry(queued.key).or_default().push(queued);
        }
        let mut ahead = Vec::new();
        let mut held_from = HashMap::new();
        for (key, (id, tries, is_partly_superseded)) in replays {
            let mut later = queues.remove(&key).unwrap_or_default().into_iter().filter(|it| it.event > id);
            // Of a batch, only the first event shows the failure. Once that is accepted, the replay is partly superseded.
            let may_be_applied = |it: &Queued| (it.tries.failures > 0 || is_partly_superseded) && it.due != Some(HELD);
            let Some(next) = later.next().filter(may_be_applied) else { continue };
            held_from.insert(key, id);
            if firsts[&key] != id {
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
        parked.events.retain(|(event, _)| held_from.get(&event.key).is_none_or(|first| event.id < *first));
        ahead.sort_unstable_by_key(|queued| queued.event);
        Ok(ahead)
    }

    async fn load_due(&self, query: &DueQuery, subscription: &Subscription) -> Result<Parked> {
        let outbox = &self.table.outbox;
        // Cleared first, so that a record which parks a key meanwhile has the last word.
        self.may_have_keys.store(false, Ordering::SeqCst);
        let found = outbox.has_parked_keys(&self.sink).await;
        self.may_have_keys.fetch_or(!matches!(found, Ok(false)), Ordering::SeqCst);
        if !found? && !self.may_have_keys() {
            return Ok(Parked::default());
        }
        let most = self.rows_per_read();
        let query = DueQuery { untried: query.untried.min(most), retries: query.retries.min(most), ..query.clone() };
        let due = outbox.due(&self.sink, &query).await?;
        if due.events.is_empty() {
            return Ok(Parked { next_due: due.next, ..Parked::default() });
        }
        self.fetch(due.events, &query, subscription).await
    }

    /// `queued` is in the order of its ids.
    async fn fetch(&self, queued: Vec<Queued>, query: &DueQuery, subscription: &Subscription) -> Result<Parked> {
        if queued.is_empty() {
            return Ok(Parked::default());
        }
        // There may be more where these came from.
        let mut parked = Parked { next_due: Some(query.now), ..Parked::default() };
        let found = self.table.outbox.rows(&Vec::from_iter(queued.iter().map(|it| it.event)), query.bytes).await?;
        let is_cut = found.is_cut;
        let (mut events, held) = self.describe(found);
        if let Some(rollout) = &self.rollout
            && !rollout.understands(&events, subscription).await?
        {
            return Ok(Parked::default());
        }
        let Admission { unwanted, postponed } = self.admit(&mut events, subscription).await?;
        let mut events = events.into_iter().peekable();
        let mut begun = HashSet::new();
        let mut stopped = HashSet::new();
        for Queued { event: id, key, tries, replayed_at, .. } in queued {
            let event = events.next_if(|event| event.id == id);
            if event.is_none() && is_cut && events.peek().is_none() {
                break;
            }
            match event.filter(|_| !unwanted.contains(&id)) {
                _ if stopped.contains(&key) => {}
                Some(_) if held.contains(&id) || postponed.contains_key(&id) => {
                    stopped.insert(key);
                    let due = if held.contains(&id) { HELD } else { query.now + postponed[&id] };
                    let waiting = Delivery { due: Some(due), tries, ..Delivery::new(id, key, DeliveryState::Waiting) };
                    parked.unsendable.extend((!begun.contains(&key)).then_some(waiting));
                }
                Some(mut event) => {
                    begun.insert(key);
                    // It keeps the key under which it was parked, even if the rules have changed since.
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
