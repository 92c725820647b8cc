//! Emits events for partition DDL, for which the log has no row changes: a `purge` with the partition's bounds when it
//! is dropped, detached or truncated, and a snapshot of its rows when it is attached. No I/O.
//!
//! The binlog contains the statement but not the bounds, so those are read from the catalog beforehand. PostgreSQL's
//! WAL contains neither, so the watcher polls the catalog for differences. The `purge` is then somewhat late, so the
//! rows that lie within the bounds by then are read again after it.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::markers::marker;
use super::protocol::{
    Bound, BoundValue, BoundValues, Partition, PartitionChange, PartitionPoll, PartitionStatement, Partitions, RowScope,
};
use super::snapshot::{SnapshotKind, now_micros};
use super::stream_position::StreamPosition;
use crate::event::{Audience, Event, EventOp, Lsn};
use crate::model::{EventRule, Table};
use crate::source::CaptureSettings;
use crate::value::json::ObjectWriter;

const REMEMBERED_TRUNCATES: usize = 16;
/// A table is resynced once `TablePartitions::unlisted` has this many entries.
const MAX_UNLISTED: usize = 10_000;

/// Keyed by `schema.table`.
pub type KnownPartitions = BTreeMap<String, Arc<TablePartitions>>;

/// Stored with the checkpoint, so its JSON may change only with the format version.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct TablePartitions {
    /// The partitions as of the table's stream position.
    pub known: Arc<Partitions>,
    /// The ids of partitions that are not in `known` but had changes sent, each with the first such commit.
    unlisted: BTreeMap<i64, Lsn>,
    /// The last transactions that truncated the whole table. Those send a `truncate`, and need no `purge`.
    truncates: Vec<u32>,
    /// The position of the last binlog statement that changed the partitions. A later catalog poll clears it.
    altered_at: Option<Lsn>,
}

/// The result of polling the catalog for one table, with the partitions that it was compared with.
pub struct PartitionReport {
    pub table: String,
    pub compared_with: Option<Arc<Partitions>>,
    pub result: PartitionPoll,
}

/// By table, the polled change that waits for the stream to reach it, with the poll's oldest running transaction.
#[derive(Default)]
pub struct PendingPartitionChanges(HashMap<String, (PartitionChange, Option<u64>)>);

impl TablePartitions {
    /// Returns whether the stream has shown that `known` may be out of date.
    pub fn may_be_stale(&self) -> bool {
        !self.unlisted.is_empty() || self.altered_at.is_some()
    }
}

fn partitions_mut<'a>(position: &'a mut StreamPosition, table: &str) -> &'a mut TablePartitions {
    Arc::make_mut(Arc::make_mut(&mut position.checkpoint.partitions).entry(table.to_owned()).or_default())
}

fn set_oldest_txid(position: &mut StreamPosition, table: &str, txid: Option<u64>) {
    if let Some(record) = position.checkpoint.record_mut(table) {
        record.oldest_txid = txid;
    }
}

impl PendingPartitionChanges {
    pub fn add(&mut self, report: PartitionReport, position: &mut StreamPosition) {
        let PartitionReport { table, compared_with, result } = report;
        if compared_with.as_ref() != position.checkpoint.partitions.get(&table).map(|it| &it.known) {
            return;
        }
        match result.change {
            Some(change) => _ = self.0.entry(table).or_insert((change, result.oldest_txid)),
            None if self.0.contains_key(&table) => {}
            None => set_oldest_txid(position, &table, result.oldest_txid),
        }
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }

    /// Applies the changes that the stream has reached, and returns their events.
    pub fn apply(&mut self, position: &mut StreamPosition, settings: &CaptureSettings) -> Vec<Event> {
        let is_reached = |table: &String, (change, _): &mut (PartitionChange, _)| {
            position.state(table).sends_changes() && position.table_position(table).lsn >= change.between.1
        };
        let mut events = Vec::new();
        for (table, (change, oldest_txid)) in Vec::from_iter(self.0.extract_if(is_reached)) {
            set_oldest_txid(position, &table, oldest_txid);
            let earlier = position.checkpoint.partitions.get(&table).cloned();
            if earlier.as_ref().is_some_and(|earlier| earlier.altered_at >= Some(change.between.0)) {
                continue;
            }
            let table_id = change.current.table_id;
            if let Some(earlier) = earlier.filter(|it| it.known.table_id == table_id && table_id != 0) {
                emit_differences(&table, &earlier, &change, position, settings, &mut events);
            }
            let partitions = partitions_mut(position, &table);
            let is_listed = |id: &i64| change.current.leaves.iter().any(|leaf| leaf.id == *id);
            partitions.unlisted.retain(|id, first| *first >= change.between.0 && !is_listed(id));
            (partitions.known, partitions.altered_at) = (Arc::new(change.current), None);
        }
        events
    }
}

/// On PostgreSQL, emits the purges and requests the snapshots for what has changed between two polls.
fn emit_differences(
    table: &str,
    earlier: &TablePartitions,
    PartitionChange { current, between, histories }: &PartitionChange,
    position: &mut StreamPosition,
    settings: &CaptureSettings,
    events: &mut Vec<Event>,
) {
    let before = HashMap::<i64, &Partition>::from_iter(earlier.known.leaves.iter().map(|leaf| (leaf.id, leaf)));
    let after = HashMap::<i64, &Partition>::from_iter(current.leaves.iter().map(|leaf| (leaf.id, leaf)));
    let is_gone = |leaf: &&Partition| after.get(&leaf.id).is_none_or(|it| it.attachment != leaf.attachment);
    let mut emptied = Vec::from_iter(earlier.known.leaves.iter().filter(is_gone));
    let mut attached = Vec::new();
    // A partition had rows sent, and was gone again before any poll saw its bounds.
    let mut needs_resync = earlier.unlisted.iter().any(|(id, first)| *first < between.0 && !after.contains_key(id));
    for (leaf, history) in current.leaves.iter().zip(histories) {
        let known = before.get(&leaf.id).filter(|it| it.attachment == leaf.attachment);
        let has_sent_rows = known.is_some() || earlier.unlisted.contains_key(&leaf.id);
        let has_new_file = leaf.file != known.map_or(leaf.id, |known| known.file);
        if has_sent_rows && has_new_file && !history.was_rewritten && !earlier.truncates.contains(&history.txid) {
            // A change of column types may have rewritten the file, which looks like a truncate.
            needs_resync |= current.column_types != earlier.known.column_types;
            emptied.push(leaf);
        }
        if known.is_none() && (history.was_attached || before.contains_key(&leaf.id)) {
            attached.push(leaf.id);
        }
    }
    let emptied = Some(&emptied[..]).filter(|_| !needs_resync);
    if purge(table, emptied, position, settings, events) {
        for bounds in emptied.into_iter().flatten().filter_map(|leaf| leaf.bounds.clone()) {
            position.request_snapshot(table, SnapshotKind::Read(RowScope::Within(bounds)));
        }
    }
    for id in attached {
        position.request_snapshot(table, SnapshotKind::Read(RowScope::Partition(id)));
    }
}

/// Records that a change of this partition is being sent, in case no poll has seen the partition yet.
pub fn track_partition(table: &str, partition: i64, at: Lsn, position: &mut StreamPosition) {
    let Some(TablePartitions { known, unlisted, .. }) = position.checkpoint.partitions.get(table).map(|it| &**it)
    else {
        return;
    };
    if unlisted.len() >= MAX_UNLISTED {
        position.request_snapshot(table, SnapshotKind::RESYNC);
    } else if !unlisted.contains_key(&partition) && known.leaves.iter().all(|leaf| leaf.id != partition) {
        partitions_mut(position, table).unlisted.insert(partition, at);
    }
}

/// Records that a truncate of the whole table is being sent.
pub fn track_truncate(table: &str, txid: u64, position: &mut StreamPosition) {
    if position.checkpoint.partitions.get(table).is_some_and(|it| it.known.table_id != 0) {
        let truncates = &mut partitions_mut(position, table).truncates;
        truncates.insert(0, txid as u32);
        truncates.truncate(REMEMBERED_TRUNCATES);
    }
}

/// Applies a binlog statement to the known partitions, and emits a `purge` for each that it emptied.
pub fn apply_statement(
    table: &str,
    statement: PartitionStatement,
    at: Lsn,
    position: &mut StreamPosition,
    settings: &CaptureSettings,
    events: &mut Vec<Event>,
) {
    let is_up_to_date = position.checkpoint.partitions.get(table).is_some_and(|it| !it.may_be_stale());
    let partitions = partitions_mut(position, table);
    let leaves = &mut Arc::make_mut(&mut partitions.known).leaves;
    let is_among =
        |names: &[String], leaf: &Partition| names.iter().any(|it| it.to_lowercase() == leaf.name.to_lowercase());
    let (emptied, are_all_known) = match &statement {
        PartitionStatement::Truncate(names) => {
            let emptied = Vec::from_iter(leaves.iter().filter(|leaf| is_among(names, leaf)).cloned());
            let are_all_known = emptied.len() == names.len();
            (emptied, are_all_known)
        }
        PartitionStatement::Drop(names) => {
            let dropped = Vec::from_iter(leaves.extract_if(.., |leaf| is_among(names, leaf)));
            for partition in dropped.iter().rev() {
                extend_next_range(partition, leaves);
            }
            let are_all_known = is_up_to_date || dropped.len() == names.len();
            (dropped, are_all_known)
        }
        PartitionStatement::Reorganize(names) => {
            leaves.retain(|leaf| !is_among(names, leaf));
            (Vec::new(), true)
        }
        PartitionStatement::Redefine => {
            leaves.clear();
            (Vec::new(), true)
        }
    };
    if !is_up_to_date || !matches!(statement, PartitionStatement::Truncate(_)) {
        partitions.altered_at = Some(at);
    }
    purge(table, Some(&Vec::from_iter(&emptied)[..]).filter(|_| are_all_known), position, settings, events);
}

/// On MySQL, the next partition takes over the range of a dropped one.
fn extend_next_range(dropped: &Partition, leaves: &mut [Partition]) {
    let Some([Bound { values: BoundValues::Range(from, to), .. }]) = dropped.bounds.as_deref() else { return };
    for bound in leaves.iter_mut().flat_map(|leaf| leaf.bounds.iter_mut().flatten()) {
        if let BoundValues::Range(start, _) = &mut bound.values
            && !to.is_empty()
            && start == to
        {
            start.clone_from(from);
        }
    }
}

/// Tells consumers that the `emptied` partitions' rows are gone, by `purge` events or else by a resync. `None` means
/// that the partitions are unknown. Returns whether it emitted `purge` events.
fn purge(
    name: &str,
    emptied: Option<&[&Partition]>,
    position: &mut StreamPosition,
    settings: &CaptureSettings,
    events: &mut Vec<Event>,
) -> bool {
    let Some(table) = settings.model.table_named(name).filter(|_| emptied.is_none_or(|it| !it.is_empty())) else {
        return false;
    };
    // A snapshot chunk that is read but unsent may contain the purged rows.
    position.interrupt_snapshot(name);
    let Some((rule, marker)) = table.events.as_ref().zip(marker(settings, name, EventOp::Purge)) else { return false };
    let event = |leaf: &&Partition| Some(Event { payload: purge_payload(table, rule, leaf)?, ..marker.clone() });
    let Some(mut purges) = emptied.and_then(|emptied| emptied.iter().map(event).collect::<Option<Vec<_>>>()) else {
        position.request_snapshot(name, SnapshotKind::RESYNC);
        return false;
    };
    let has_tenants = table.tenant.is_some();
    let audience = if has_tenants { Audience::Unbound } else { Audience::All };
    position.assign_positions(name, &mut purges, audience, now_micros());
    position.record_purges(table, &mut purges);
    events.extend(purges);
    if has_tenants && settings.subscriptions.values().any(|sink| sink.needs_tenant_of(table)) {
        position.request_snapshot(name, SnapshotKind::Resync(Audience::BoundToTenant));
    }
    true
}

/// Returns the `purge` payload, or `None` unless the bounds use only key fields, which no sink omits or redacts.
fn purge_payload(table: &Table, rule: &EventRule, partition: &Partition) -> Option<String> {
    let field = |name: &String| {
        let column = table.column_position(name)?;
        rule.fields.iter().find(|field| field.is_key && field.column == column).map(|field| &field.name)
    };
    let list = |items: Vec<String>| format!("[{}]", items.join(","));
    let row = |values: &Vec<BoundValue>| list(values.iter().map(|value| value.json.clone()).collect());
    let mut bounds = Vec::new();
    for Bound { columns, values } in partition.bounds.as_ref()? {
        let columns = serde_json::to_string(&columns.iter().map(field).collect::<Option<Vec<_>>>()?).ok()?;
        let end = |values: &Vec<BoundValue>| if values.is_empty() { "null".to_owned() } else { row(values) };
        bounds.push(match values {
            BoundValues::Range(from, to) => format!(r#"{{"columns":{columns},"from":{},"to":{}}}"#, end(from), end(to)),
            BoundValues::List(rows) => {
                format!(r#"{{"columns":{columns},"in":{}}}"#, list(rows.iter().map(row).collect()))
            }
        });
    }
    let mut payload = String::new();
    let mut object = ObjectWriter::open(&mut payload);
    object.string("partition", &partition.name);
    object.member("bounds").push_str(&list(bounds));
    object.close();
    Some(payload)
}
