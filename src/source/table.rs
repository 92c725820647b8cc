//! A table that holds events, with the sinks that they go to.

use std::sync::Arc;

use super::relay::RelayDescriber;
use super::{FeedOpener, outbox};
use crate::config::{Config, OnDead, SinkConfig};
use crate::event::{Event, stable_hash};
use crate::model::Model;
use crate::model::relay::Assigner;
use crate::model::subscription::Subscription;
use crate::model::system_tables::{Polled, RELAY_PREFIX};
use crate::store::{Epochs, Outbox, OutboxRow, Queue, SinkScope, Store};

pub trait Describe: Send + Sync {
    fn event(&self, row: OutboxRow) -> Event;
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SourceKind {
    Outbox,
    Relay(Assigner),
    /// Only the events from the log that are parked.
    Log,
}

pub struct EventTable {
    /// The outbox's own, `relay:` and a table's, or `log:` and a slot's.
    pub name: String,
    pub holding: SourceKind,
    pub outbox: Arc<dyn Outbox>,
    /// `None` for the spool.
    pub epochs: Option<Arc<dyn Epochs>>,
    pub describer: Box<dyn Describe>,
    /// One for each configured sink, in their order.
    pub sinks: Vec<SinkScope>,
}

impl EventTable {
    /// `name` goes into the ids of its sinks.
    pub(super) fn new(
        config: &Config,
        (holding, name): (SourceKind, &str),
        outbox: Arc<dyn Outbox>,
        describer: impl Describe + 'static,
    ) -> Arc<Self> {
        Arc::new(Self::without_epochs(config, (holding, name), outbox, describer))
    }

    fn without_epochs(
        config: &Config,
        (holding, name): (SourceKind, &str),
        outbox: Arc<dyn Outbox>,
        describer: impl Describe + 'static,
    ) -> Self {
        let scope = |sink: &SinkConfig| SinkScope {
            id: stable_hash([name, &sink.name].into_iter().chain(config.name.as_deref())),
            deployment: config.name.clone().unwrap_or_default(),
            name: sink.name.clone(),
            dead_blocks: sink.on_dead == OnDead::Block,
        };
        Self {
            name: name.to_owned(),
            holding,
            outbox,
            epochs: None,
            describer: Box::new(describer),
            sinks: config.sinks.iter().map(scope).collect(),
        }
    }

    /// The outbox, and the tables with `relay: poll`.
    pub fn polled(config: &Config, model: &Model, store: &Arc<dyn Store>) -> Vec<Arc<Self>> {
        let open = |queue: Queue| store.clone().outbox(queue, config.dispatch.lease);
        let with_epochs =
            |table: Self, queue: Queue| Arc::new(Self { epochs: Some(store.clone().epochs(queue)), ..table });
        let outbox = model.outbox.iter().map(|table| {
            let queue = Queue::Outbox(table);
            let describer = outbox::Describer::new(model, config);
            with_epochs(Self::without_epochs(config, (SourceKind::Outbox, &table.name), open(queue), describer), queue)
        });
        let relays = Polled::all(model).filter_map(|polled| {
            let holding = SourceKind::Relay(polled.relay.numbering.as_ref()?.assigner);
            let name = polled.table.full_name();
            let describer = RelayDescriber::new(config, &polled.table, &polled.relay);
            let queue = Queue::Relay(&polled);
            let name = format!("{RELAY_PREFIX}{name}");
            Some(with_epochs(Self::without_epochs(config, (holding, &name), open(queue), describer), queue))
        });
        outbox.chain(relays).collect()
    }

    pub fn source(
        self: &Arc<Self>,
        sink: usize,
        subscription: Arc<Subscription>,
        rollout: Arc<outbox::Rollout>,
    ) -> FeedOpener {
        let table = self.clone();
        Box::new(move |lease| {
            let feed = outbox::OutboxFeed::new(&table, sink, subscription.clone(), rollout.clone(), lease);
            match &table.epochs {
                Some(epochs) => Arc::new(outbox::EpochFeed::new(feed, lease, epochs.clone())),
                None => Arc::new(feed),
            }
        })
    }
}
