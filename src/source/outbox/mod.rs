//! The sources that are polled: the outbox, and an application's table with `relay: poll`.
//!
//! One `PolledSource` serves all of an instance's sinks, so the number of statements does not grow with theirs.
//! `delivery::router` decides what it reads and records.

mod cursor;
mod epoch;
mod mapper;
mod position;
mod read;
mod rollout;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use tokio::sync::OnceCell;

use super::parking::ParkedLoader;
use super::{EventTable, Parked};
use crate::error::Result;
use crate::event::{Event, Shards};
use crate::model::subscription::{EventSelector, RenamedFields, Subscription};
use crate::store::{
    Acknowledgements, Delivery, DeliveryState, DueQuery, LeaseRequest, ShardAssignment, SinkCheck, SinkLeaseRequest,
    SinkScope,
};
use epoch::EnteredEpoch;

pub use cursor::Cursor;
pub use epoch::apply_epoch;
pub use mapper::OutboxMapper;
pub use position::ReadPosition;
pub use read::{Read, ReadingSink, Routed, RoutedEvent};
pub use rollout::Rollout;

pub struct PolledSink {
    subscription: Arc<Subscription>,
    selector: EventSelector,
    loader: ParkedLoader,
}

impl PolledSink {
    pub fn new(
        table: &Arc<EventTable>,
        scope: SinkScope,
        subscription: Arc<Subscription>,
        renamed: RenamedFields,
    ) -> Self {
        Self { selector: subscription.selector(renamed), subscription, loader: ParkedLoader::new(table.clone(), scope) }
    }

    pub fn scope(&self) -> &SinkScope {
        &self.loader.sink
    }
}

/// Reads and updates one polled table within one epoch. A method returns `None` if the epoch has ended or a lease was
/// lost. The ids that the caller knows are then invalid, and it must start again with a new `PolledSource`.
pub struct PolledSource {
    table: Arc<EventTable>,
    rollout: Arc<Rollout>,
    epoch: OnceCell<EnteredEpoch>,
}

impl PolledSource {
    pub fn new(table: Arc<EventTable>, rollout: Arc<Rollout>) -> Self {
        Self { table, rollout, epoch: OnceCell::new() }
    }

    pub async fn load(&self, sink: &PolledSink, query: &DueQuery) -> Result<Option<Parked>> {
        let epoch = self.enter_epoch().await?;
        let mut parked = sink.loader.load(query, &sink.subscription, Some((&self.rollout, &sink.selector))).await?;
        let id = sink.scope().id;
        let forbidden = self.claim(parked.events.iter().map(|(event, _)| (sink.scope(), &**event))).await?;
        let dropped = parked.events.extract_if(.., |(event, _)| forbidden.contains(&(id, event.id)));
        parked.unsendable.extend(dropped.map(|(event, _)| Delivery::new(event.id, event.key, DeliveryState::Accepted)));
        for (event, _) in parked.events.iter_mut().filter(|(event, _)| event.relayed.is_some()) {
            apply_epoch(Arc::make_mut(event), &epoch.all);
        }
        let highest = parked.events.iter().map(|(event, _)| event.id).max();
        Ok((highest.is_none() || self.confirm_epoch(highest).await?).then_some(parked))
    }

    /// Claims each sink's events that belong to change sets. Returns the (sink, event) pairs that must not be sent:
    /// events that an undo suppressed first, and compensations of events that the sink never claimed. A sink that
    /// reads rows may have seen any change, so it gets every compensation.
    async fn claim(&self, events: impl Iterator<Item = (&SinkScope, &Event)>) -> Result<HashSet<(i64, i64)>> {
        let mut originals = BTreeMap::<i64, Vec<i64>>::new();
        let mut compensations = BTreeMap::<i64, Vec<i64>>::new();
        for (sink, event) in events.filter(|(_, event)| event.change_set.is_some()) {
            if event.compensates.is_none() {
                originals.entry(event.id).or_default().push(sink.id);
            } else if !sink.reads_rows {
                compensations.entry(event.id).or_default().push(sink.id);
            }
        }
        let pending = &self.table.stores.pending;
        let mut forbidden = HashSet::new();
        if !originals.is_empty() {
            let claimed = pending.claim(&originals).await?;
            for (event, sinks) in originals.into_iter().filter(|(event, _)| !claimed.contains(event)) {
                forbidden.extend(sinks.into_iter().map(|sink| (sink, event)));
            }
        }
        if !compensations.is_empty() {
            let mut claimants = pending.claimants(&Vec::from_iter(compensations.keys().copied())).await?;
            for (event, sinks) in compensations {
                let claimed_by = claimants.remove(&event).unwrap_or_default();
                forbidden.extend(sinks.into_iter().filter(|sink| !claimed_by.contains(sink)).map(|sink| (sink, event)));
            }
        }
        Ok(forbidden)
    }

    pub async fn record(&self, acknowledgements: &Acknowledgements) -> Result<Option<()>> {
        // Store supersessions first: a recorded event is not sent again, so a crash in between would lose them.
        for record in &acknowledgements.sinks {
            self.table.stores.supersessions.supersede(record.sink, &record.supersessions).await?;
        }
        let epoch = self.epoch.get().map(|epoch| epoch.number);
        Ok(self.table.stores.pending.record(epoch, acknowledgements).await?.then_some(()))
    }

    pub async fn check_sinks(&self) -> Result<HashMap<i64, SinkCheck>> {
        self.table.stores.parked.check_sinks().await
    }

    /// Reads the leases of these sinks. Since this runs several times a second, it also checks for a new epoch, whose
    /// rows a stale cursor would never find.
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
            subscription: Some(&sink.selector),
            request,
        }));
        self.table.stores.leases.request_leases(&self.rollout.instance.owner(), &requests).await
    }
}
