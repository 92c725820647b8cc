//! A table that holds events, with the sinks that they go to.

use std::collections::HashSet;
use std::sync::Arc;

use super::outbox;
use super::relay::RelayDescriber;
use crate::config::{Config, OnDead, SinkConfig};
use crate::event::{Event, stable_hash};
use crate::model::Model;
use crate::model::relay::Assigner;
use crate::model::system_tables::{PolledTable, RELAY_PREFIX};
use crate::store::{Epochs, EventStores, OutboxRow, Queue, Rows, SinkScope, Store};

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
    pub stores: EventStores,
    /// `None` for the spool.
    pub epochs: Option<Arc<dyn Epochs>>,
    pub describer: Box<dyn Describe>,
    /// One for each configured sink, in their order.
    pub sinks: Vec<SinkScope>,
}

impl EventTable {
    pub(super) fn new(
        config: &Config,
        kind: SourceKind,
        name: &str,
        stores: EventStores,
        describer: impl Describe + 'static,
    ) -> Self {
        let describer = Box::new(describer);
        let mut table =
            Self { name: name.to_owned(), holding: kind, stores, epochs: None, describer, sinks: Vec::new() };
        table.sinks = config.sinks.iter().map(|sink| table.scope(config, sink)).collect();
        table
    }

    /// A sink has another id for each table.
    pub fn scope(&self, config: &Config, sink: &SinkConfig) -> SinkScope {
        SinkScope {
            id: stable_hash([&*self.name, &sink.name].into_iter().chain(config.name.as_deref())),
            deployment: config.name.clone().unwrap_or_default(),
            name: sink.name.clone(),
            dead_blocks: sink.on_dead == OnDead::Block,
        }
    }

    /// Returns the rows' events, and the ids of those that are held.
    pub(super) fn describe(&self, found: Rows) -> (Vec<Arc<Event>>, HashSet<i64>) {
        let held = found.rows.iter().filter(|row| row.is_held).map(|row| row.id).collect();
        (found.rows.into_iter().map(|row| Arc::new(self.describer.event(row))).collect(), held)
    }

    /// The outbox, and the tables with `relay: poll`.
    pub fn polled(config: &Config, model: &Model, store: &Arc<dyn Store>) -> Vec<Arc<Self>> {
        let open = |queue: Queue| store.clone().outbox(queue, config.dispatch.lease);
        let with_epochs =
            |table: Self, queue: Queue| Arc::new(Self { epochs: Some(store.clone().epochs(queue)), ..table });
        let outbox = model.outbox.iter().map(|table| {
            let queue = Queue::Outbox(table);
            let describer = outbox::Describer::new(model, config);
            with_epochs(Self::new(config, SourceKind::Outbox, &table.name, open(queue), describer), queue)
        });
        let relays = PolledTable::all(model).filter_map(|polled| {
            let holding = SourceKind::Relay(polled.relay.numbering.as_ref()?.assigner);
            let name = polled.table.full_name();
            let describer = RelayDescriber::new(config, &polled.table, &polled.relay);
            let queue = Queue::Relay(&polled);
            let name = format!("{RELAY_PREFIX}{name}");
            Some(with_epochs(Self::new(config, holding, &name, open(queue), describer), queue))
        });
        outbox.chain(relays).collect()
    }
}
