//! Reads a polled table once for a group of sinks, and works out which of them gets each event.
//!
//! The table has no column for the key's hash, so each instance reads every pending row and keeps those of its shards.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::Instant;

use super::{PolledSink, PolledSource, ReadPosition, apply_epoch};
use crate::error::Result;
use crate::event::{Event, OrderKey, Shards};
use crate::model::subscription::SubscriptionIndex;
use crate::source::NewEvents;
use crate::store::{BatchLimit, Millis, SinkSet, UnreadIds, UnreadRows};

/// A request for one read. `S` is the caller's handle on a sink.
pub struct Read<S> {
    pub position: ReadPosition,
    pub now: Millis,
    pub limit: BatchLimit,
    pub sinks: Vec<ReadingSink<S>>,
    /// For each event that the read may meet, the sinks that have had it although the database may not say so yet.
    pub in_memory: BTreeMap<i64, SinkSet>,
}

pub struct ReadingSink<S> {
    /// What stands for the sink in a `SinkSet`.
    pub index: usize,
    pub sink: S,
    pub shards: Shards,
    /// `false` spares the read a lookup of the sink's keys among its parked events.
    pub may_have_parked: bool,
}

/// The outcome of a read.
pub struct Routed {
    pub position: ReadPosition,
    pub has_more: bool,
    /// The events that are new to any of the sinks, in id order.
    pub events: Vec<RoutedEvent>,
    /// One for each of `Read::sinks`.
    pub new_events: Vec<NewEvents>,
    /// The sinks for which this instance's rules do not know an event's fields (see `rollout`). If there are any, the
    /// read is discarded, and they get a reader of their own.
    pub blocked_by_rollout: SinkSet,
}

pub struct RoutedEvent {
    pub id: i64,
    pub key: OrderKey,
    /// The sinks to which the event is new.
    pub offered: SinkSet,
    /// Those of them that have it in their `NewEvents`. The others have filtered it out.
    pub wanted: SinkSet,
}

impl<S> Read<S> {
    /// The cursor's unread ids, without those that every sink has in memory.
    pub fn unread(&self, position: &ReadPosition) -> UnreadIds {
        let all = SinkSet::from_iter(self.sinks.iter().map(|sink| sink.index));
        let had_by_all = self.in_memory.iter().filter(|(_, sinks)| sinks.is_superset(&all));
        position.cursor.unread(had_by_all.map(|(id, _)| *id))
    }

    /// Offers each event to the sinks that own its shard and have not had it. None wants it yet.
    pub fn offer(&self, events: &[Arc<Event>], recorded: &HashMap<i64, SinkSet>) -> Vec<RoutedEvent> {
        let owning =
            |shard: u32| self.sinks.iter().filter(|it| it.shards >> shard & 1 == 1).map(|it| it.index).collect();
        let mut owners = [const { None::<SinkSet> }; Shards::BITS as usize];
        let offer = |event: &Arc<Event>| {
            let shard = event.key.shard().trailing_zeros();
            let mut offered = owners[shard as usize].get_or_insert_with(|| owning(shard)).clone();
            for had in self.in_memory.get(&event.id).into_iter().chain(recorded.get(&event.id)) {
                offered.remove_all(had);
            }
            RoutedEvent { id: event.id, key: event.key, wanted: SinkSet::default(), offered }
        };
        events.iter().map(offer).collect()
    }
}

impl PolledSource {
    pub async fn read<S: AsRef<PolledSink> + Sync>(&self, read: &Read<Arc<S>>) -> Result<Option<Routed>> {
        let epoch = self.enter_epoch().await?;
        let (position, has_more, UnreadRows { batch, recorded }) = self.fetch_rows(read).await?;
        let (mut events, held) = self.table.to_events(batch);
        for event in events.iter_mut().filter(|event| event.relayed.is_some()) {
            apply_epoch(Arc::make_mut(event), &epoch.all);
        }
        let sinks = Vec::from_iter(read.sinks.iter().map(|it| (it.index, (*it.sink).as_ref())));
        let mut routed = Routed {
            position,
            has_more,
            events: read.offer(&events, &recorded),
            new_events: sinks.iter().map(|_| NewEvents::default()).collect(),
            blocked_by_rollout: SinkSet::default(),
        };
        routed.apply_subscriptions(&sinks, &events);
        self.apply_rollouts(&mut routed, &sinks, &events).await?;
        if !routed.blocked_by_rollout.is_empty() {
            let new_events = sinks.iter().map(|_| NewEvents::default()).collect();
            return Ok(Some(Routed {
                position: read.position.clone(),
                has_more: false,
                events: Vec::new(),
                new_events,
                blocked_by_rollout: routed.blocked_by_rollout,
            }));
        }
        self.find_parked_keys(&mut routed, read, &held).await?;
        self.claim_wanted(&mut routed, &sinks).await?;
        routed.events.retain(|event| !event.offered.is_empty());
        routed.count_filtered(&sinks);
        let highest = routed.events.last().map(|event| event.id);
        Ok((highest.is_none() || self.confirm_epoch(highest).await?).then_some(routed))
    }

    /// Returns the position after the rows, whether more may follow, and the rows.
    async fn fetch_rows<S: AsRef<PolledSink>>(&self, read: &Read<Arc<S>>) -> Result<(ReadPosition, bool, UnreadRows)> {
        let stores = &self.table.stores;
        let mut position = read.position.clone();
        if position.needs_high_water_mark(read.now)
            && let Some(mark) = stores.pending.high_water_mark().await?
        {
            position.cursor.observe(mark);
        }
        position.start_sweep_if_due(read.now);
        let sinks = Vec::from_iter(read.sinks.iter().map(|it| (it.index, (*it.sink).as_ref().scope().id)));
        let limit = BatchLimit { events: read.limit.events.min(position.batch_size.rows()), ..read.limit };
        let started = Instant::now();
        let unread = stores.pending.unread(&sinks, &read.unread(&position), limit).await?;
        let ids = Vec::from_iter(unread.batch.rows.iter().map(|row| row.id));
        let has_more = unread.batch.is_truncated || ids.len() == limit.events;
        position.advance(read.now, &ids, has_more, started.elapsed().as_micros() as i64);
        position.batch_size.adjust(&unread.batch);
        Ok((position, has_more, unread))
    }

    /// Applies the rules of `rollout.rs`. A postponed event goes to its sink to be parked.
    async fn apply_rollouts(
        &self,
        routed: &mut Routed,
        sinks: &[(usize, &PolledSink)],
        events: &[Arc<Event>],
    ) -> Result<()> {
        let any_redacts = sinks.iter().any(|(_, sink)| sink.subscription.redacts_anything());
        let any_filtered = routed.events.iter().any(|event| !event.wanted.is_superset(&event.offered));
        if !any_filtered && !events.iter().any(|event| super::rollout::depends_on_field_names(event, any_redacts)) {
            return Ok(());
        }
        let subscribers = self.rollout.subscribers(&Vec::from_iter(sinks.iter().map(|(_, it)| it.scope().id))).await?;
        let mut failure = None;
        for (&(index, sink), new_events) in sinks.iter().zip(&mut routed.new_events) {
            let Some(subscribers) = subscribers.get(&sink.scope().id) else { continue };
            let rollout = self.rollout.for_sink(&sink.selector, subscribers);
            let understands = rollout.knows_fields_of(events, &sink.subscription);
            if !matches!(understands, Ok(true)) {
                routed.blocked_by_rollout.insert(index);
                failure = failure.or(understands.err());
            }
            let Some(postponement) = rollout.postponement() else { continue };
            for (event, route) in events.iter().zip(&mut routed.events) {
                if route.offered.contains(index) && !route.wanted.contains(index) && postponement(event).is_some() {
                    route.wanted.insert(index);
                    new_events.events.push(event.clone());
                    new_events.parked_keys.insert(event.key);
                }
            }
            new_events.events.sort_by_key(|event| event.id);
        }
        failure.filter(|_| routed.blocked_by_rollout.iter().count() == sinks.len()).map_or(Ok(()), Err)
    }

    /// Finds the keys whose new events have to be parked, because they are held or come behind parked ones.
    async fn find_parked_keys<S: AsRef<PolledSink>>(
        &self,
        routed: &mut Routed,
        read: &Read<Arc<S>>,
        held: &HashSet<i64>,
    ) -> Result<()> {
        let mut asked = Vec::new();
        let mut by_sink = HashMap::new();
        for (sink, new_events) in
            read.sinks.iter().zip(&mut routed.new_events).filter(|(_, new_events)| !new_events.events.is_empty())
        {
            let scope = (*sink.sink).as_ref().scope();
            new_events.parked_keys.extend(new_events.events.iter().filter(|it| held.contains(&it.id)).map(|it| it.key));
            // A compensation must not pass a replay of its original, which the sink may not have noticed yet.
            let unsure = new_events.events.iter().filter(|it| sink.may_have_parked || it.compensates.is_some());
            asked.extend(HashSet::<OrderKey>::from_iter(unsure.map(|it| it.key)).into_iter().map(|key| (scope, key)));
            by_sink.insert(scope.id, new_events);
        }
        for (sink, key) in self.table.stores.parked.parked_keys(&asked).await? {
            by_sink.entry(sink).and_modify(|new_events| _ = new_events.parked_keys.insert(key));
        }
        Ok(())
    }

    /// Claims the events that are about to be sent. A parked event is claimed when it is loaded.
    async fn claim_wanted(&self, routed: &mut Routed, sinks: &[(usize, &PolledSink)]) -> Result<()> {
        let mut sendable = Vec::new();
        for ((_, sink), new_events) in sinks.iter().zip(&routed.new_events) {
            let events = new_events
                .events
                .iter()
                .filter(|it| it.change_set.is_some() && !new_events.parked_keys.contains(&it.key));
            sendable.extend(events.map(|event| (sink.scope(), &**event)));
        }
        let forbidden = self.claim(sendable.into_iter()).await?;
        for (&(index, sink), new_events) in sinks.iter().zip(&mut routed.new_events).filter(|_| !forbidden.is_empty()) {
            for event in new_events.events.extract_if(.., |event| forbidden.contains(&(sink.scope().id, event.id))) {
                let at = routed.events.partition_point(|route| route.id < event.id);
                routed.events[at].wanted.remove(index);
            }
        }
        Ok(())
    }
}

impl Routed {
    /// `events` are those of `self.events`.
    fn apply_subscriptions(&mut self, sinks: &[(usize, &PolledSink)], events: &[Arc<Event>]) {
        let mut subscriptions = SubscriptionIndex::new(sinks.iter().map(|(_, sink)| &*sink.subscription).collect());
        let mut candidates = Vec::new();
        for (event, route) in events.iter().zip(&mut self.events).filter(|(_, route)| !route.offered.is_empty()) {
            subscriptions.find(event, &mut candidates);
            for candidate in &candidates {
                let (index, sink) = sinks[candidate.position];
                let mut event = event.clone();
                if route.offered.contains(index)
                    && sink.subscription.admit_candidate(&mut event, candidate.has_passed_filter)
                {
                    route.wanted.insert(index);
                    self.new_events[candidate.position].events.push(event);
                }
            }
        }
    }

    fn count_filtered(&mut self, sinks: &[(usize, &PolledSink)]) {
        // Most events are offered to the same sinks as the one before, which spares a count for each sink and event.
        for run in self.events.chunk_by(|a, b| a.offered == b.offered) {
            for ((index, _), new_events) in sinks.iter().zip(&mut self.new_events) {
                new_events.filtered += if run[0].offered.contains(*index) { run.len() } else { 0 };
            }
        }
        for new_events in &mut self.new_events {
            new_events.filtered -= new_events.events.len();
        }
    }
}
