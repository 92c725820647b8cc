//! The sources that are polled: the outbox, and an application's table with `relay: poll`.
//!
//! One `PolledSource` serves all of an instance's sinks, so the number of statements does not grow with theirs.
//! `delivery::router` decides what it reads and records.

mod cursor;
mod describe;
mod epoch;
mod position;
mod read;
mod rollout;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use tokio::sync::OnceCell;

use super::parking::Parking;
use super::{EventTable, Parked, SourceKind};
use crate::error::Result;
use crate::event::{Event, Shards};
use crate::model::relay::Assigner;
use crate::model::subscription::{Coverage, Subscription};
use crate::store::{
    Acknowledgements, Delivery, DeliveryState, DueQuery, LeaseRequest, Millis, ShardAssignment, SinkLeaseRequest,
    SinkScope,
};
use epoch::EnteredEpoch;

pub use cursor::Cursor;
pub use describe::Describer;
pub use epoch::place_in_epoch;
pub use position::ReadPosition;
pub use read::{Read, ReadingSink, Routed, RoutedEvent};
pub use rollout::Rollout;

/// What a polled source knows of one sink.
pub struct PolledSink {
    subscription: Arc<Subscription>,
    coverage: Coverage,
    parking: Parking,
}

impl PolledSink {
    pub fn new(table: &Arc<EventTable>, scope: SinkScope, subscription: Arc<Subscription>, coverage: Coverage) -> Self {
        Self { subscription, coverage, parking: Parking::new(table.clone(), scope) }
    }

    pub fn scope(&self) -> &SinkScope {
        &self.parking.sink
    }
}

/// One table, within one epoch. A method that returns `None` has found the epoch over or a lease taken away. All that
/// the caller knows of ids is then void, and it has to start again with a new `PolledSource`.
pub struct PolledSource {
    table: Arc<EventTable>,
    rollout: Arc<Rollout>,
    epoch: OnceCell<EnteredEpoch>,
}

impl PolledSource {
    pub fn new(table: Arc<EventTable>, rollout: Arc<Rollout>) -> Self {
        Self { table, rollout, epoch: OnceCell::new() }
    }

    /// Returns whether a new row can get any id, even one that was just deleted.
    pub fn reuses_ids(&self) -> bool {
        self.table.holding == SourceKind::Relay(Assigner::Application)
    }

    pub async fn load(&self, sink: &PolledSink, query: &DueQuery) -> Result<Option<Parked>> {
        let epoch = self.enter_epoch().await?;
        let mut parked = sink.parking.load(query, &sink.subscription, Some((&self.rollout, &sink.coverage))).await?;
        let id = sink.scope().id;
        let barred = self.claim(parked.events.iter().map(|(event, _)| (id, &**event))).await?;
        let dropped = parked.events.extract_if(.., |(event, _)| barred.contains(&(id, event.id)));
        parked.unsendable.extend(dropped.map(|(event, _)| Delivery::new(event.id, event.key, DeliveryState::Accepted)));
        for (event, _) in parked.events.iter_mut().filter(|(event, _)| event.relayed.is_some()) {
            place_in_epoch(Arc::make_mut(event), &epoch.all);
        }
        let highest = parked.events.iter().map(|(event, _)| event.id).max();
        Ok((highest.is_none() || self.confirm_epoch(highest).await?).then_some(parked))
    }

    /// Claims, for each sink, its events that belong to change sets. Returns the pairs of sink and event that must not be
    /// sent after all: events that an undo suppressed first, and compensations of what that sink never got.
    async fn claim(&self, events: impl Iterator<Item = (i64, &Event)>) -> Result<HashSet<(i64, i64)>> {
        let mut originals = BTreeMap::<i64, Vec<i64>>::new();
        let mut compensations = BTreeMap::<i64, Vec<i64>>::new();
        for (sink, event) in events.filter(|(_, event)| event.change_set.is_some()) {
            let group = if event.compensates.is_some() { &mut compensations } else { &mut originals };
            group.entry(event.id).or_default().push(sink);
        }
        let mut barred = HashSet::new();
        if !originals.is_empty() {
            let claimed = self.table.stores.pending.claim(&originals).await?;
            for (event, sinks) in originals.into_iter().filter(|(event, _)| !claimed.contains(event)) {
                barred.extend(sinks.into_iter().map(|sink| (sink, event)));
            }
        }
        if !compensations.is_empty() {
            let mut claimants =
                self.table.stores.pending.claimants(&Vec::from_iter(compensations.keys().copied())).await?;
            for (event, sinks) in compensations {
                let owed = claimants.remove(&event).unwrap_or_default();
                barred.extend(sinks.into_iter().filter(|sink| !owed.contains(sink)).map(|sink| (sink, event)));
            }
        }
        Ok(barred)
    }

    pub async fn record(&self, acknowledgements: &Acknowledgements) -> Result<Option<()>> {
        // These come first, since an accepted event is not sent again once it is recorded.
        for record in &acknowledgements.sinks {
            self.table.stores.supersessions.supersede(record.sink, &record.supersessions).await?;
        }
        let epoch = self.epoch.get().map(|epoch| epoch.number);
        Ok(self.table.stores.pending.record(epoch, acknowledgements).await?.then_some(()))
    }

    pub async fn earliest_due(&self) -> Result<HashMap<i64, Millis>> {
        self.table.stores.parked.earliest_due().await
    }

    /// Reads the leases of these sinks. This runs several times a second, so it is also what notices a new epoch whose
    /// rows a stale cursor would not find.
    pub async fn assignments(&self, sinks: &[i64]) -> Result<Option<HashMap<i64, Vec<ShardAssignment>>>> {
        if !self.confirm_epoch(None).await? {
            return Ok(None);
        }
        let subscribers = self.rollout.subscribers(sinks).await?;
        Ok(Some(subscribers.iter().map(|(sink, subscribers)| (*sink, rollout::assignments(subscribers))).collect()))
    }

    pub async fn request_leases(&self, requests: &[(&PolledSink, LeaseRequest)]) -> Result<Option<Vec<Shards>>> {
        let requests = Vec::from_iter(requests.iter().map(|&(sink, request)| SinkLeaseRequest {
            sink: sink.scope(),
            subscription: Some(&sink.coverage),
            request,
        }));
        self.table.stores.leases.request_leases(&self.rollout.instance.owner(), &requests).await
    }
}
