//! A table that stores events (the outbox, a polled relay or the log's retry store), and the sinks that they go to.

use std::collections::HashSet;
use std::sync::Arc;

use super::outbox::OutboxMapper;
use super::relay::RelayMapper;
use crate::config::{Config, OnDead, SinkConfig};
use crate::event::{Event, stable_hash};
use crate::model::Model;
use crate::model::system_tables::{PolledTable, RELAY_PREFIX};
use crate::store::{Epochs, EventStores, OutboxRow, RowBatch, SinkScope, SourceTable, Store};

/// Converts a row of an event table to its event.
pub trait RowMapper: Send + Sync {
    fn to_event(&self, row: OutboxRow) -> Event;
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SourceKind {
    Outbox,
    Relay,
    /// The retry store, which contains only the log's parked events.
    Log,
}

pub struct EventTable {
    /// The outbox table's name, `relay:<schema.table>` or `log:<slot>`.
    pub name: String,
    pub kind: SourceKind,
    pub stores: EventStores,
    /// `None` for the retry store.
    pub epochs: Option<Arc<dyn Epochs>>,
    pub mapper: Box<dyn RowMapper>,
    /// One for each configured sink, in the order of the configuration.
    pub sinks: Vec<SinkScope>,
}

impl EventTable {
    pub(super) fn new(
        config: &Config,
        kind: SourceKind,
        name: &str,
        stores: EventStores,
        mapper: Box<dyn RowMapper>,
    ) -> Self {
        let mut table = Self { name: name.to_owned(), kind, stores, epochs: None, mapper, sinks: Vec::new() };
        table.sinks = config.sinks.iter().map(|sink| table.scope(config, sink)).collect();
        table
    }

    /// Returns the sink's identity in the system tables. A sink has a different id for each event table.
    pub fn scope(&self, config: &Config, sink: &SinkConfig) -> SinkScope {
        SinkScope {
            id: stable_hash([&*self.name, &sink.name].into_iter().chain(config.name.as_deref())),
            deployment: config.name.clone().unwrap_or_default(),
            name: sink.name.clone(),
            dead_blocks: sink.on_dead == OnDead::Block,
            reads_rows: sink.sink_filter.reads_rows,
        }
    }

    /// Returns the rows' events, and the ids of those that are held.
    pub(super) fn to_events(&self, found: RowBatch) -> (Vec<Arc<Event>>, HashSet<i64>) {
        let held = found.rows.iter().filter(|row| row.is_held).map(|row| row.id).collect();
        (found.rows.into_iter().map(|row| Arc::new(self.mapper.to_event(row))).collect(), held)
    }

    /// Opens the outbox and the tables with `relay: poll`.
    pub fn polled(config: &Config, model: &Model, store: &Arc<dyn Store>) -> Vec<Arc<Self>> {
        let open = |kind, name: &str, queue: SourceTable, mapper| {
            let table = Self::new(config, kind, name, store.clone().event_stores(queue, config.dispatch.lease), mapper);
            Arc::new(Self { epochs: Some(store.clone().epochs(queue)), ..table })
        };
        let outbox = model.outbox.iter().map(|table| {
            open(
                SourceKind::Outbox,
                &table.name,
                SourceTable::Outbox(table),
                Box::new(OutboxMapper::new(model, config)),
            )
        });
        let relays = PolledTable::all(model).map(|polled| {
            let name = format!("{RELAY_PREFIX}{}", polled.table.full_name());
            let mapper = RelayMapper::new(config, &polled.table, &polled.relay);
            open(SourceKind::Relay, &name, SourceTable::Relay(&polled), Box::new(mapper))
        });
        outbox.chain(relays).collect()
    }
}
