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
    Bound, BoundValue, BoundValues, Partition, PartitionChange, PartitionLook, PartitionStatement, Partitions, RowScope,
};
use super::snapshot::merge::now_micros;
use super::snapshot::queue::SnapshotKind;
use super::stream_position::StreamPosition;
use crate::event::{Audience, Event, Lsn, PURGE};
use crate::model::{EventRule, Table};
use crate::source::CaptureSettings;
use crate::value::json::ObjectWriter;

const REMEMBERED_TRUNCATES: usize = 16;
/// A table is resynced once `TablePartitions::unlisted` has this many entries.
const MOST_UNLISTED: usize = 10_000;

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
    pub look: PartitionLook,
}

/// By table, the polled change that waits for the stream to reach it, with the poll's oldest running transaction.
#[derive(Default)]
pub struct PendingLooks(HashMap<String, (PartitionChange, Option<u64>)>);

impl TablePartitions {
    pub fn is_in_doubt(&self) -> bool {
        !self.unlisted.is_empty() || self.altered_at.is_some()
    }
}

fn partitions_mut<'a>(position: &'a mut StreamPosition, table: &str) -> &'a mut TablePartitions {
    Arc::make_mut(Arc::make_mut(&mut position.checkpoint.partitions).entry(table.to_owned()).or_default())
}

impl PendingLooks {
    pub fn add(
        &mut self,
        PartitionReport { table, compared_with, look }: PartitionReport,
        position: &mut StreamPosition,
    ) {
        if compared_with.as_ref() != position.checkpoint.partitions.get(&table).map(|it| &it.known) {
            return;
        }
        match look.change {
            Some(change) => _ = self.0.entry(table).or_insert((change, look.oldest_txid)),
            None if self.0.contains_key(&table) => {}
            None => position.checkpoint.record(&table).into_iter().for_each(|it| it.oldest_txid = look.oldest_txid),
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
            position.checkpoint.record(&table).into_iter().for_each(|record| record.oldest_txid = oldest_txid);
            let earlier = position.checkpoint.partitions.get(&table).cloned();
            if earlier.as_ref().is_some_and(|earlier| earlier.altered_at >= Some(change.between.0)) {
                continue;
            }
            if let Some(earlier) =
                earlier.filter(|it| it.known.table_id == change.now.table_id && it.known.table_id != 0)
            {
                send_differences(&table, &earlier, &change, position, settings, &mut events);
            }
            let partitions = partitions_mut(position, &table);
            let is_listed = |id: &i64| change.now.leaves.iter().any(|leaf| leaf.id == *id);
            partitions.unlisted.retain(|id, first| *first >= change.between.0 && !is_listed(id));
            (partitions.known, partitions.altered_at) = (Arc::new(change.now), None);
        }
        events
    }
}

fn send_differences(
    table: &str,
    earlier: &TablePartitions,
    PartitionChange { now, between, histories }: &PartitionChange,
    position: &mut StreamPosition,
    settings: &CaptureSettings,
    events: &mut Vec<Event>,
) {
    let before = HashMap::<i64, &Partition>::from_iter(earlier.known.leaves.iter().map(|leaf| (leaf.id, leaf)));
    let after = HashMap::<i64, &Partition>::from_iter(now.leaves.iter().map(|leaf| (leaf.id, leaf)));
    let is_gone = |leaf: &&Partition| after.get(&leaf.id).is_none_or(|it| it.attachment != leaf.attachment);
    let mut emptied = Vec::from_iter(earlier.known.leaves.iter().filter(is_gone));
    let mut attached = Vec::new();
    // A partition had rows sent, and was gone again before any poll saw its bounds.
    let mut is_unclear = earlier.unlisted.iter().any(|(id, first)| *first < between.0 && !after.contains_key(id));
    for (leaf, history) in now.leaves.iter().zip(histories) {
        let known = before.get(&leaf.id).filter(|it| it.attachment == leaf.attachment);
        let has_sent_rows = known.is_some() || earlier.unlisted.contains_key(&leaf.id);
        let has_new_file = leaf.file != known.map_or(leaf.id, |known| known.file);
        if has_sent_rows && has_new_file && !history.has_kept_rows && !earlier.truncates.contains(&history.txid) {
            // A change of column types may have rewritten the file, which looks like a truncate.
            is_unclear |= now.column_types != earlier.known.column_types;
            emptied.push(leaf);
        }
        attached
            .extend((known.is_none() && (history.was_attached || before.contains_key(&leaf.id))).then_some(leaf.id));
    }
    let emptied = Some(&emptied[..]).filter(|_| !is_unclear);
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
pub fn note_change(table: &str, partition: i64, at: Lsn, position: &mut StreamPosition) {
    let Some(TablePartitions { known, unlisted, .. }) = position.checkpoint.partitions.get(table).map(|it| &**it)
    else {
        return;
    };
    if unlisted.len() >= MOST_UNLISTED {
        position.request_snapshot(table, SnapshotKind::RESYNC);
    } else if !unlisted.contains_key(&partition) && known.leaves.iter().all(|leaf| leaf.id != partition) {
        partitions_mut(position, table).unlisted.insert(partition, at);
    }
}

/// Records that a truncate of the whole table is being sent.
pub fn note_truncate(table: &str, txid: u64, position: &mut StreamPosition) {
    if position.checkpoint.partitions.get(table).is_some_and(|it| it.known.table_id != 0) {
        let truncates = &mut partitions_mut(position, table).truncates;
        truncates.insert(0, txid as u32);
        truncates.truncate(REMEMBERED_TRUNCATES);
    }
}

/// Applies a binlog statement to the known partitions, and emits a `purge` for each that it emptied.
pub fn alter(
    table: &str,
    statement: PartitionStatement,
    at: Lsn,
    position: &mut StreamPosition,
    settings: &CaptureSettings,
    events: &mut Vec<Event>,
) {
    let is_complete = position.checkpoint.partitions.get(table).is_some_and(|it| !it.is_in_doubt());
    let partitions = partitions_mut(position, table);
    let leaves = &mut Arc::make_mut(&mut partitions.known).leaves;
    let is_among =
        |names: &[String], leaf: &Partition| names.iter().any(|it| it.to_lowercase() == leaf.name.to_lowercase());
    let (emptied, is_clear) = match &statement {
        PartitionStatement::Truncate(names) => {
            let emptied = Vec::from_iter(leaves.iter().filter(|leaf| is_among(names, leaf)).cloned());
            let is_clear = emptied.len() == names.len();
            (emptied, is_clear)
        }
        PartitionStatement::Drop(names) => {
            let dropped = Vec::from_iter(leaves.extract_if(.., |leaf| is_among(names, leaf)));
            dropped.iter().rev().for_each(|dropped| hand_range_on(dropped, leaves));
            let is_clear = is_complete || dropped.len() == names.len();
            (dropped, is_clear)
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
    if !is_complete || !matches!(statement, PartitionStatement::Truncate(_)) {
        partitions.altered_at = Some(at);
    }
    purge(table, Some(&Vec::from_iter(&emptied)[..]).filter(|_| is_clear), position, settings, events);
}

/// On MySQL, the next partition takes over the range of a dropped one.
fn hand_range_on(dropped: &Partition, leaves: &mut [Partition]) {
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
    let Some((rule, marker)) = table.events.as_ref().zip(marker(settings, name, PURGE)) else { return false };
    let event = |partition: &&Partition| Some(Event { payload: payload(table, rule, partition)?, ..marker.clone() });
    let Some(mut purges) = emptied.and_then(|emptied| emptied.iter().map(event).collect::<Option<Vec<_>>>()) else {
        position.request_snapshot(name, SnapshotKind::RESYNC);
        return false;
    };
    let has_tenants = table.tenant.is_some();
    position.place(name, &mut purges, if has_tenants { Audience::Unbound } else { Audience::All }, now_micros());
    events.extend(purges);
    if has_tenants && settings.subscriptions.iter().any(|sink| sink.needs_tenant_of(table)) {
        position.request_snapshot(name, SnapshotKind::Resync(Audience::BoundToTenant));
    }
    true
}

/// Returns the `purge` payload, or `None` unless the bounds use only key fields, which no sink omits or redacts.
fn payload(table: &Table, rule: &EventRule, partition: &Partition) -> Option<String> {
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
