//! Sends what foreign keys do to captured tables, on a server whose binlog leaves that out.
//!
//! A table that such an action can reach has a cascade index in the system tables, with each of its rows under the
//! parent rows that it references. When the stream deletes a parent or changes its key, the children are looked up there.
//!
//! Invariant: a ready index has each row of its table as it is at the stream's position. Wherever no index can say
//! what a foreign key did, the tables that it can reach get a resync.

mod actions;
mod graph;
mod indexes;
mod pending;
mod preflight;
mod row;

use std::collections::HashMap;
use std::sync::Arc;

use super::decode::ChangeDecoder;
use super::decode::table_decoder::TableDecoder;
use super::protocol::{CollationWeights, Image, Log, Message};
use super::session::Session;
use super::stream_position::StreamPosition;
use crate::error::Result;
use crate::event::Event;
use crate::model::catalog::Table;
use crate::source::CaptureSettings;
use crate::store::IndexKey;
use actions::Actions;
use row::{IndexedRow, column_positions};

pub use graph::{CascadeGraph, Node};
pub use indexes::IndexRecord;
pub use pending::PendingWrites;
pub use preflight::check;

#[derive(Default)]
pub struct Cascades {
    pub graph: CascadeGraph,
    /// By name, the collations of the graph's keys.
    collations: HashMap<String, Arc<CollationWeights>>,
    /// By the stream's ids, the tables of the graph that it has declared.
    relations: HashMap<u32, RowReader>,
    table_decoders: HashMap<String, Option<TableDecoder>>,
}

/// Takes what a node keeps from the rows of its table, as the log or a snapshot describes that.
pub struct RowReader {
    node: Arc<Node>,
    positions: Vec<Option<usize>>,
}

impl RowReader {
    pub fn new(node: &Arc<Node>, table: &Table) -> Self {
        Self { positions: column_positions(node, table), node: node.clone() }
    }

    /// A row of an index's snapshot. It has the form of an event, so that it is merged into the stream as a `read` is.
    /// `None` if the table is no longer as the node has it.
    pub fn snapshot_row(&self, image: &Image) -> Option<Event> {
        let row = Some(IndexedRow::read(&self.positions, image, None)).filter(|row| row.is_identifiable(&self.node))?;
        let payload = serde_json::to_string(&row.entry(&self.node)).ok()?;
        Some(Event { subject: Some(row.id(&self.node)?), payload, ..Event::default() })
    }
}

/// Adds what `RowReader::snapshot_row` gave to the index.
pub fn write_snapshot_rows(index: i64, rows: Vec<Event>, writes: &mut PendingWrites) {
    for Event { subject, payload, .. } in rows {
        let entry = serde_json::from_str(&payload).expect("the snapshot has just written it");
        writes.write(IndexKey { index, row: subject.unwrap_or_default() }, entry);
    }
}

impl Cascades {
    /// Prepares for a new stream.
    pub async fn start_stream(
        &mut self,
        source: &dyn Log,
        settings: &CaptureSettings,
        position: &mut StreamPosition,
    ) -> Result<()> {
        for name in graph::key_collations(&settings.model) {
            if !self.collations.contains_key(name) {
                self.collations.insert(name.to_owned(), Arc::new(source.collation_weights(name).await?));
            }
        }
        self.relations.clear();
        self.set_graph(settings, position);
        Ok(())
    }

    /// Says whether the stream must start again, to have the graph's tables or collations.
    pub fn set_graph(&mut self, settings: &CaptureSettings, position: &mut StreamPosition) -> bool {
        if graph::key_collations(&settings.model).any(|name| !self.collations.contains_key(name)) {
            return true;
        }
        let graph = CascadeGraph::of(settings, &self.collations);
        position.follow_graph(&graph);
        self.table_decoders.clear();
        !std::mem::replace(&mut self.graph, graph).is_same(&self.graph)
    }

    /// For a stream that goes back to before changes which the indexes have.
    pub fn clear_indexes(&self, position: &mut StreamPosition) {
        for table in self.graph.nodes.keys() {
            position.clear_index(table, true);
        }
    }

    /// To be called for each message before the transcriber takes it.
    pub async fn follow(
        &mut self,
        message: &Message<'_>,
        decoder: &mut ChangeDecoder,
        position: &mut StreamPosition,
        session: &Session,
        settings: &CaptureSettings,
    ) -> Result<()> {
        if let Message::Relation(relation) = message {
            match self.graph.nodes.get(&relation.table.full_name()) {
                Some(node) => self.relations.insert(relation.id, RowReader::new(node, &relation.table)),
                None => self.relations.remove(&relation.id),
            };
        }
        // A stream that has gone back for a table that is behind repeats what was followed before.
        let is_new = position.is_new(decoder.origin.logged.position);
        let mut actions = Actions {
            graph: &self.graph,
            session,
            settings,
            position,
            table_decoders: &mut self.table_decoders,
            has_deferred_rows: decoder.has_deferred_rows(),
            origin: &decoder.origin,
            events: &mut decoder.events,
            path: Vec::new(),
            flushes: 0,
        };
        let children = |table: &str| self.graph.nodes.get(table).into_iter().flat_map(|node| &node.children);
        match message {
            Message::Change { relation, old, new, checks_foreign_keys, .. } => {
                let Some(RowReader { node, positions }) = self.relations.get(relation) else { return Ok(()) };
                let new = new.map(|new| IndexedRow::read(positions, new, *old));
                let old = old.map(|old| IndexedRow::read(positions, old, None));
                if let Some(old) = old.as_ref().filter(|_| is_new && *checks_foreign_keys) {
                    actions.follow(node, old, new.as_ref()).await?;
                }
                actions.write(node, old.as_ref(), new.as_ref());
            }
            _ if !is_new => {}
            Message::Truncate { relations, .. } => {
                for RowReader { node, .. } in relations.iter().filter_map(|id| self.relations.get(id)) {
                    actions.position.clear_index(&node.table, false);
                }
            }
            // A foreign key follows its parent to a new name, so the children may no longer reference this one.
            Message::Replaced(table) => {
                actions.position.clear_index(table, true);
                for key in children(table) {
                    actions.position.clear_index(&key.child, true);
                }
            }
            Message::ForeignKeysAltered { table, adds_action } => {
                actions.position.clear_index(table, true);
                if *adds_action {
                    actions.give_up(table, "it has gained a foreign key with an action");
                }
            }
            Message::Unreadable { table, .. } => {
                actions.position.refresh_index(table);
                for key in children(table) {
                    actions.give_up(&key.child, "the binlog lacks a change of a parent table");
                }
            }
            _ => {}
        }
        Ok(())
    }
}
