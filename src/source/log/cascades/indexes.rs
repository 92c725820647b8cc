//! Decides which cascade indexes exist, and when one is built or rebuilt. No I/O.
//!
//! The checkpoint has a record for each index, next to those of the tables. An index is built by a snapshot of its
//! table and maintained by the stream, so it has a `TableState` like a table. It is ready while it is `Streaming`.

use serde::{Deserialize, Serialize};

use super::graph::CascadeGraph;
use crate::problem::without_controls;
use crate::source::log::checkpoint::TableRecord;
use crate::source::log::snapshot::{SnapshotKind, now_micros};
use crate::source::log::stream_position::StreamPosition;
use crate::source::log::table_state::TableState;

/// Describes a cascade index in the checkpoint.
#[derive(Clone, Serialize, Deserialize)]
pub struct IndexRecord {
    pub table: String,
    /// The id under which the entries are stored. A new id discards them. Never above `Checkpoint::last_number`.
    pub id: i64,
    /// The `Node::signature` that the index was built for.
    pub signature: i64,
}

/// Returns the key of the table's index in `Checkpoint::tables`.
pub fn index_name(table: &str) -> String {
    format!("the cascade index of {table}")
}

impl StreamPosition {
    /// Adds and removes indexes to match the graph, and resyncs the tables whose foreign keys have changed.
    pub fn sync_indexes(&mut self, graph: &CascadeGraph) {
        let closure_signatures = graph.closure_signatures();
        for (name, record) in self.checkpoint.tables.clone().iter() {
            if let Some(index) = &record.index {
                if graph.nodes.get(&index.table).is_none_or(|node| node.signature != index.signature) {
                    self.remove_table(name);
                }
                continue;
            }
            let now = closure_signatures.get(&**name).copied().unwrap_or(0);
            if record.foreign_keys != Some(now)
                && let Some(record) = self.checkpoint.record_mut(name)
                && record.foreign_keys.replace(now).is_some()
            {
                // The stream may have passed an action of a foreign key that it did not know yet.
                self.resync_after_cascade(name, "the foreign keys that act on it have changed");
            }
        }
        for node in graph.nodes.values().filter(|node| node.has_index()) {
            let name = index_name(&node.table);
            if !self.checkpoint.tables.contains_key(&name) {
                let index =
                    IndexRecord { table: node.table.clone(), id: self.new_index_id(), signature: node.signature };
                let mut record = TableRecord { index: Some(index), ..TableRecord::default() };
                record.snapshots.request(SnapshotKind::WHOLE_TABLE, false);
                self.add_table(name, record);
            }
        }
    }

    /// Removes all indexes, for a server that logs the changes of foreign key actions itself.
    pub fn remove_indexes(&mut self) {
        for (name, _) in self.checkpoint.tables.clone().iter().filter(|(_, record)| record.index.is_some()) {
            self.remove_table(name);
        }
    }

    fn new_index_id(&mut self) -> i64 {
        self.checkpoint.last_number = now_micros().max(self.checkpoint.last_number + 1);
        self.checkpoint.last_number.cast_signed()
    }

    pub fn index_id(&self, name: &str) -> Option<i64> {
        Some(self.checkpoint.tables.get(name)?.index.as_ref()?.id)
    }

    /// Returns the id of the index, if it is complete and up to date with the stream.
    pub fn ready_index_id(&self, name: &str) -> Option<i64> {
        self.index_id(name).filter(|_| *self.state(name) == TableState::Streaming)
    }

    /// Empties the index of a table whose rows are all gone or replaced. `has_rows` says that it must be rebuilt.
    pub fn clear_index(&mut self, table: &str, has_rows: bool) {
        let name = index_name(table);
        if self.index_id(&name).is_none() {
            return;
        }
        let needs_snapshot = has_rows || self.ready_index_id(&name).is_none();
        self.interrupt_snapshot(&name);
        let id = self.new_index_id();
        if let Some(TableRecord { index: Some(index), snapshots, .. }) = self.checkpoint.record_mut(&name) {
            index.id = id;
            snapshots.clear();
        }
        if needs_snapshot {
            self.request_snapshot(&name, SnapshotKind::WHOLE_TABLE);
        }
    }

    /// Reads the table into its index again, because a row may be missing or under the wrong parent.
    pub fn refresh_index(&mut self, table: &str) {
        self.request_snapshot(&index_name(table), SnapshotKind::WHOLE_TABLE);
    }

    /// Resyncs a table whose rows a foreign key action may have changed without events.
    pub fn resync_after_cascade(&mut self, table: &str, cause: &str) {
        if !self.is_covered_by_snapshot(table) && self.request_snapshot(table, SnapshotKind::RESYNC) {
            tracing::warn!(table = without_controls(table), cause, "the table is read again");
        }
    }
}
