//! Replays a foreign key action: finds the child rows in the cascade indexes, updates those, and emits the events.

use std::collections::{BTreeMap, HashMap};

use super::graph::{CascadeGraph, CascadeKey, Node};
use super::indexes::index_name;
use super::row::{Cell, IndexedRow, parent_hash};
use crate::error::Result;
use crate::event::{CascadeId, Event, Op, stable_hash};
use crate::model::Field;
use crate::model::catalog::KeyAction;
use crate::rules::PayloadMode;
use crate::source::CaptureSettings;
use crate::source::log::decode::{ChangeContext, TableDecoder};
use crate::source::log::protocol::{CommitId, Relation};
use crate::source::log::session::Session;
use crate::source::log::snapshot::task::BATCH;
use crate::source::log::stream_position::StreamPosition;
use crate::store::IndexKey;

/// How many child rows are read from an index at once, without and with their payloads.
const PAGE_ROWS: usize = 4000;
const PAGE_ROWS_WITH_PAYLOAD: usize = 200;
/// InnoDB fails a statement whose cascades go deeper.
const MAX_DEPTH: usize = 16;

/// Replays the foreign key actions that one change in the stream has triggered.
pub struct ActionRunner<'a> {
    pub graph: &'a CascadeGraph,
    pub session: &'a Session,
    pub settings: &'a CaptureSettings,
    pub position: &'a mut StreamPosition,
    /// Decoders for the tables that actions have changed, which the binlog may never have described.
    pub decoders: &'a mut HashMap<String, Option<TableDecoder>>,
    pub context: &'a ChangeContext,
    pub events: &'a mut Vec<Event>,
    /// The change decoder is buffering rows of tables without a primary key until the commit.
    pub has_deferred_rows: bool,
    /// The table and id of each ancestor row in the current cascade, to detect cycles.
    pub path: Vec<(String, Option<String>)>,
    /// How many times the pending index writes have been stored and released.
    pub flushes: usize,
}

/// What a foreign key does to the rows that reference a parent.
struct Action<'a> {
    key: &'a CascadeKey,
    referenced: Vec<&'a Cell>,
    /// The new values of the referencing columns, or `None` if the rows are deleted.
    assigned: Option<Vec<Cell>>,
}

impl ActionRunner<'_> {
    /// Applies the actions of the foreign keys that reference a deleted or updated row.
    pub async fn cascade(&mut self, node: &Node, old: &IndexedRow, new: Option<&IndexedRow>) -> Result<()> {
        for key in &node.children {
            let action = if new.is_some() { key.on_update } else { key.on_delete };
            if action == KeyAction::Restrict || new.is_some_and(|new| !new.differs_from(old, &key.referenced)) {
                continue;
            }
            let assigned = if action == KeyAction::Cascade {
                new.and_then(|new| new.values(&key.referenced)).map(|cells| cells.into_iter().cloned().collect())
            } else {
                Some(vec![Cell::null(); key.columns.len()])
            };
            let lacks_new_values = new.is_some() && assigned.is_none();
            let Some(referenced) = old.values(&key.referenced).filter(|_| !lacks_new_values) else {
                self.handle_unknown_rows(&key.child, "the binlog lacks part of a parent row");
                continue;
            };
            self.path.push((node.table.clone(), old.id(node)));
            Box::pin(self.apply(&Action { key, referenced, assigned })).await?;
            self.path.pop();
        }
        Ok(())
    }

    /// Resyncs each table in the cascade closure and refreshes its index, when the affected rows are unknown.
    pub fn resync_closure(&mut self, table: &str, cause: &str) {
        for table in self.graph.closure(table) {
            self.position.refresh_index(table);
            self.position.resync_after_cascade(table, cause);
        }
    }

    fn handle_unknown_rows(&mut self, table: &str, cause: &str) {
        self.refuse_undo_of_closure(table);
        self.resync_closure(table, cause);
    }

    fn refuse_undo_of_closure(&mut self, table: &str) {
        for table in self.graph.closure(table) {
            self.refuse_undo(table, None);
        }
    }

    /// If the table is deferrable, records that the transaction's change set lacks the rows that an action changed in
    /// it, and counts one row if `op` is given. Returns the set's id.
    fn refuse_undo(&mut self, table: &str, op: Option<Op>) -> Option<i64> {
        let rule = self
            .settings
            .model
            .table_named(table)?
            .log_deferral
            .as_ref()
            .filter(|_| self.context.logged.undo.is_none())?;
        let open = self.position.open_set(self.context);
        open.refuse(|| format!("the binlog leaves out what a foreign key's action did to `{table}`"));
        let changes = open.changes_of(table, rule);
        if let Some(op) = op {
            changes.add(op, [], || None);
        }
        Some(open.set.id)
    }

    async fn apply(&mut self, action: &Action<'_>) -> Result<()> {
        let graph = self.graph;
        let table = &action.key.child;
        let child = &graph.nodes[table];
        let Some(parent) = parent_hash(action.key, child, &action.referenced) else { return Ok(()) };
        if !action.key.is_indexed() || self.path.len() > MAX_DEPTH {
            self.handle_unknown_rows(table, "a key that it references has changed");
            return Ok(());
        }
        let limit = if child.stores_payload { PAGE_ROWS_WITH_PAYLOAD } else { PAGE_ROWS };
        // A processed row no longer references this parent, so each query asks for the first page.
        loop {
            let Some(index) = self.position.ready_index_id(&index_name(table)) else {
                self.handle_unready_index(action);
                return Ok(());
            };
            let stored = self.session.capture.stores.cascade_indexes.indexed_children(index, parent, limit).await?;
            let is_last = stored.len() < limit;
            let flushes = self.flushes;
            let mut page = BTreeMap::from_iter(stored);
            let pending_ids = self.session.index_writes.lock().children(index, parent);
            page.extend(pending_ids.into_iter().map(|id| (id, String::new())));
            for (id, stored) in page {
                if self.flushes != flushes {
                    break;
                }
                let key = IndexKey { index, row: id };
                let pending = self.session.index_writes.lock().get(&key);
                let json = match pending.as_ref().map(|write| write.entry.as_ref()) {
                    None => &stored,
                    Some(Some(entry)) if entry.parents.contains(&parent) => &entry.row,
                    Some(_) => continue,
                };
                let row = IndexedRow::parse(json, child)?;
                let own = row.values(&action.key.columns).unwrap_or_default();
                if own.is_empty() || own.iter().zip(&action.referenced).any(|(own, theirs)| !own.is_same(theirs)) {
                    let cause = "only the server can tell whether its collation takes two keys for equal";
                    self.handle_unknown_rows(table, cause);
                    return Ok(());
                }
                self.apply_to_row(action, child, key, row).await?;
            }
            if self.flushes == flushes {
                if is_last {
                    return Ok(());
                }
                self.flush().await;
            }
        }
    }

    /// Resyncs the affected tables. Deleted and orphaned rows may stay in the unready index: that costs at most a
    /// duplicate event, whereas restarting its build at each delete might never finish.
    fn handle_unready_index(&mut self, action: &Action) {
        let cause = "a parent row changed while the cascade index was being built";
        self.refuse_undo_of_closure(&action.key.child);
        if action.assigned.as_ref().is_some_and(|values| !values.iter().all(Cell::is_null)) {
            return self.resync_closure(&action.key.child, cause);
        }
        for table in self.graph.closure(&action.key.child) {
            self.position.resync_after_cascade(table, cause);
        }
    }

    /// Updates the row's index entry only after its children's, so that a crash in between loses none of them.
    async fn apply_to_row(&mut self, action: &Action<'_>, node: &Node, key: IndexKey, old: IndexedRow) -> Result<()> {
        if self.path.iter().any(|(table, id)| *table == node.table && id.as_ref() == Some(&key.row)) {
            return Ok(());
        }
        let new = action.assigned.as_ref().map(|values| {
            let mut new = IndexedRow { cells: old.cells.clone(), updates: old.updates + 1 };
            for (&column, value) in action.key.columns.iter().zip(values) {
                if new.cells[column].as_ref().is_none_or(|own| !own.is_same(value)) {
                    new.cells[column] = Some(value.assigned_to(&node.columns[column]));
                }
            }
            new
        });
        self.cascade(node, &old, new.as_ref()).await?;
        let first = self.events.len();
        self.emit_events(node, &key.row, &old, new.as_ref());
        let set = self.refuse_undo(&node.table, Some(if new.is_some() { Op::Update } else { Op::Delete }));
        for event in &mut self.events[first..] {
            event.change_set = set;
        }
        self.update_index(node, Some(&old), new.as_ref());
        if self.session.index_writes.lock().is_full() {
            self.flush().await;
        } else if self.events.len() >= BATCH.events {
            self.session.push_position(std::mem::take(self.events), self.position).await;
        }
        Ok(())
    }

    async fn flush(&mut self) {
        self.session.store_position(std::mem::take(self.events), self.position).await;
        self.flushes += 1;
    }

    /// Applies the change of one row to its table's cascade index.
    pub fn update_index(&mut self, node: &Node, old: Option<&IndexedRow>, new: Option<&IndexedRow>) {
        let name = index_name(&node.table);
        let at = self.context.logged.position;
        let Some(index) = self.position.index_id(&name).filter(|_| old != new) else { return };
        if !self.position.admits(&name, at) {
            return;
        }
        let old_id = old.and_then(|old| old.id(node));
        let new_id = new.and_then(|new| new.id(node));
        if old.is_some() && old_id.is_none() || new.is_some_and(|new| !new.has_required_columns(node)) {
            return self.position.refresh_index(&node.table);
        }
        let vacated = old_id.filter(|old| Some(old) != new_id.as_ref()).map(|id| (id, None));
        let commit = CommitId { lsn: at.lsn, txid: 0 };
        for (row, entry) in vacated.into_iter().chain(new_id.zip(new.map(|new| new.entry(node)))) {
            // A snapshot chunk that was read before this change must not overwrite it.
            self.position.update_overlay(&name, |overlay| {
                if overlay.needs(commit) {
                    overlay.record(row.clone(), commit, None, true);
                }
            });
            self.session.index_writes.lock().write(IndexKey { index, row }, entry);
        }
    }

    fn emit_events(&mut self, node: &Node, id: &str, old: &IndexedRow, new: Option<&IndexedRow>) {
        let table = self.settings.model.table_named(&node.table).filter(|table| table.logged().is_some());
        let Some((table, rule)) = table.and_then(|table| Some((table, table.events.as_ref()?))) else { return };
        let lacks_values = new.is_some_and(|new| {
            let needs_payload = if new.differs_from(old, &node.key_and_tenant) {
                rule.mode != PayloadMode::Keys
            } else {
                rule.mode == PayloadMode::Full && rule.ops.contains(&Op::Update)
            };
            let is_assigned = |source: &usize| {
                let kept = node.columns.iter().position(|it| it.name == table.columns[*source].name);
                kept.is_some_and(|at| new.differs_from(old, &[at]))
            };
            let is_recomputed = |field: &Field| table.columns[field.column].computed_from.iter().any(is_assigned);
            needs_payload && !new.has_payload(node)
                || rule.mode != PayloadMode::Keys && rule.fields.iter().any(is_recomputed)
        });
        if lacks_values || self.has_deferred_rows && table.key.is_empty() {
            let cause = "a foreign key's action needs more than its index has";
            return self.position.resync_after_cascade(&node.table, cause);
        }
        if !self.position.admits(&node.table, self.context.logged.position) {
            return self.position.resync_after_cascade(&node.table, "a foreign key acted on it while it was behind");
        }
        let decoder = self.decoders.entry(node.table.clone()).or_insert_with(|| {
            let mut rename_history = self.position.checkpoint.tables.get(&node.table)?.rename_history.clone();
            TableDecoder::new(self.settings, &Relation::with_full_rows(0, (**table).clone(), None), &mut rename_history)
        });
        let mut context = self.context.clone();
        context.logged.cascaded = Some(CascadeId { row: stable_hash([&node.table, id]), number: old.updates });
        let old = old.image(node, table);
        let new = new.map(|new| new.image(node, table));
        let op = if new.is_some() { Op::Update } else { Op::Delete };
        let images = (Some(&old), new.as_ref());
        match decoder.as_ref().and_then(TableDecoder::rows) {
            Some(rows) if rows.change(op, images, &context, self.events).is_ok() => {
                self.position.update_overlay(&node.table, |overlay| rows.update_overlay(op, images, &context, overlay));
            }
            _ => self.position.resync_after_cascade(&node.table, "the rules do not match the table"),
        }
    }
}
