//! Emits events for rows that foreign key actions (`CASCADE`, `SET NULL`) change, when the binlog omits those changes.
//!
//! Each affected child table has a cascade index in the system tables, which lists its rows under the parent keys that
//! they reference. When the stream deletes a parent row or changes its key, the children are looked up in that index.
//!
//! Invariant: a ready index contains each row of its table as of the stream position. When no index can tell what an
//! action did, every table in its cascade closure (all that it can affect) is resynced, that is, sent again in full.

mod actions;
mod graph;
mod indexes;
mod pending;
mod preflight;
mod row;

use std::collections::HashMap;
use std::sync::Arc;

use super::decode::{ChangeDecoder, TableDecoder};
use super::protocol::{CollationWeights, Image, Log, Message};
use super::session::Session;
use super::stream_position::StreamPosition;
use crate::error::Result;
use crate::event::Event;
use crate::model::catalog::Table;
use crate::source::CaptureSettings;
use crate::store::IndexKey;
use actions::ActionRunner;
use row::column_positions;

pub use graph::{CascadeGraph, Node};
pub use indexes::IndexRecord;
pub use pending::PendingWrites;
pub use preflight::check;
pub use row::IndexedRow;

#[derive(Default)]
pub struct Cascades {
    pub graph: CascadeGraph,
    /// The collations of the graph's key columns, by name.
    collations: HashMap<String, Arc<CollationWeights>>,
    /// The graph's tables that the stream has described, by relation id.
    relations: HashMap<u32, RowReader>,
    decoders: HashMap<String, Option<TableDecoder>>,
}

/// Extracts a node's indexed columns from the rows of its table, as the log or a snapshot describes that table.
pub struct RowReader {
    node: Arc<Node>,
    positions: Vec<Option<usize>>,
}

impl RowReader {
    pub fn new(node: &Arc<Node>, table: &Table) -> Self {
        Self { positions: column_positions(node, table), node: node.clone() }
    }

    /// Wraps a row's index entry in an event, so that it is merged into the stream like any snapshot row. Returns
    /// `None` if the table no longer matches the node.
    pub fn snapshot_row(&self, image: &Image) -> Option<Event> {
        let row =
            Some(IndexedRow::read(&self.positions, image, None)).filter(|it| it.has_required_columns(&self.node))?;
        let payload = serde_json::to_string(&row.entry(&self.node)).ok()?;
        Some(Event { subject: Some(row.id(&self.node)?), payload, ..Event::default() })
    }
}

/// Writes the results of `RowReader::snapshot_row` to the index.
pub fn write_snapshot_rows(index: i64, rows: Vec<Event>, writes: &mut PendingWrites) {
    for Event { subject, payload, .. } in rows {
        let entry = serde_json::from_str(&payload).expect("the snapshot has just written it");
        writes.write(IndexKey { index, row: subject.unwrap_or_default() }, entry);
    }
}

impl Cascades {
    /// Loads any missing collations and rebuilds the graph, before a new stream opens.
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

    /// Rebuilds the graph. Returns whether the stream must restart, to pick up other tables or collations.
    pub fn set_graph(&mut self, settings: &CaptureSettings, position: &mut StreamPosition) -> bool {
        if graph::key_collations(&settings.model).any(|name| !self.collations.contains_key(name)) {
            return true;
        }
        let graph = CascadeGraph::new(settings, &self.collations);
        position.sync_indexes(&graph);
        self.decoders.clear();
        !std::mem::replace(&mut self.graph, graph).is_same(&self.graph)
    }

    /// Rebuilds all indexes, for a stream that restarts before changes that they already contain.
    pub fn clear_indexes(&self, position: &mut StreamPosition) {
        for table in self.graph.nodes.keys() {
            position.clear_index(table, true);
        }
    }

    /// Updates the indexes and emits cascaded events. Call this for each message before the decoder gets it.
    pub async fn process(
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
        // A stream that restarted for a lagging table repeats changes whose actions were already applied.
        let is_new = position.is_new(decoder.context.logged.position);
        let mut actions = ActionRunner {
            graph: &self.graph,
            session,
            settings,
            position,
            decoders: &mut self.decoders,
            has_deferred_rows: decoder.has_deferred_rows(),
            context: &decoder.context,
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
                    actions.cascade(node, old, new.as_ref()).await?;
                }
                actions.update_index(node, old.as_ref(), new.as_ref());
            }
            _ if !is_new => {}
            Message::Truncate { relations, .. } => {
                for RowReader { node, .. } in relations.iter().filter_map(|id| self.relations.get(id)) {
                    actions.position.clear_index(&node.table, false);
                }
            }
            // A foreign key follows its parent through a rename, so the children may now reference another table.
            Message::RowsReplaced(table) => {
                actions.position.clear_index(table, true);
                for key in children(table) {
                    actions.position.clear_index(&key.child, true);
                }
            }
            Message::ForeignKeysAltered { table, adds_action } => {
                actions.position.clear_index(table, true);
                if *adds_action {
                    actions.resync_closure(table, "it has gained a foreign key with an action");
                }
            }
            Message::Unreadable { table, .. } => {
                actions.position.refresh_index(table);
                for key in children(table) {
                    actions.resync_closure(&key.child, "the binlog lacks a change of a parent table");
                }
            }
            _ => {}
        }
        Ok(())
    }
}
