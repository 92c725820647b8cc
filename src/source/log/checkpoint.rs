//! How far the log has been read, as the system tables have it. Its JSON may change only with the format version.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::cascades::IndexRecord;
use super::column_changes::KnownColumns;
use super::partitions::KnownPartitions;
use super::protocol::{BinlogPosition, Slot};
use super::rename_history::RenameHistory;
use super::snapshot::queue::{SnapshotKind, SnapshotQueue};
use crate::error::{Error, Result};
use crate::event::{Lsn, Position};
use crate::source::{CaptureSettings, Guarded};

pub const WENT_BACK: &str = "the database has gone back to an earlier time";
/// Rules with a wildcard can match a new table every day.
const MOST_FORMER_TABLES: usize = 1000;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Checkpoint {
    /// Random, and the same until the capture is dropped. It is 0 in format 1.
    pub id: u64,
    /// Every change before it has been dealt with, but for the tables that are behind.
    pub position: Position,
    pub sent: Sent,
    /// Where Afterword made the slot. A slot that is confirmed only up to an earlier position is one from a backup.
    pub slot_start: Lsn,
    /// The log was found to lack what was sent.
    pub has_diverged: bool,
    /// The capture has just begun, so each table's first snapshot can stand for the changes before it.
    pub is_fresh: bool,
    /// Where the log ended when a fresh capture first read it. Every later change is sent, also after a crash.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fresh_until: Option<Lsn>,
    /// The last number that was given to an event which is not a change. It is at least the time in microseconds.
    pub last_number: u64,
    /// By `schema.table`, with the cascade indexes under names of their own.
    pub tables: Arc<BTreeMap<String, Arc<TableRecord>>>,
    /// It is large and seldom changes, so it is stored in a column of its own.
    #[serde(skip)]
    pub partitions: Arc<KnownPartitions>,
    /// How many of the leader's writes to the cascade indexes come before it.
    #[serde(skip)]
    pub index_writes: u64,
    /// Tables that are captured no more. Consumers may still have their rows, so one that comes back gets a resync.
    pub former_tables: Arc<BTreeSet<String>>,
    /// As the last model had them, so that a restart does not lose sight of one that was renamed.
    pub guarded: Arc<Vec<Guarded>>,
    pub reading: Option<SnapshotStatus>,
    /// For a log that has anchors, the last one at or before the floor.
    #[serde(rename = "anchor", skip_serializing_if = "Option::is_none")]
    pub binlog_position: Option<BinlogPosition>,
    /// The last one of all, while that is another.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub latest: Option<BinlogPosition>,
}

/// How far consumers may have got.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Sent {
    /// Leads each event's `sequence`. It rises with each reset, after which the log's positions may be lower.
    pub epoch: u64,
    /// The latest commit that changed a table in the stream. The log must still have it for the capture to go on.
    pub commit: LastCommit,
    /// The number of the latest `resync-begin`.
    pub resync: u64,
    /// Consumers may have rows of this epoch, since the stream has passed `Checkpoint::fresh_until`.
    pub may_have_rows: bool,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct LastCommit {
    pub lsn: Lsn,
    /// The commit's time, which tells it from another at the same position. Without one, `lsn` is only a position that
    /// the log had reached.
    pub micros: Option<i64>,
    /// In a binlog, the place that follows it.
    #[serde(rename = "anchor", skip_serializing_if = "Option::is_none")]
    pub binlog_position: Option<Arc<BinlogPosition>>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct TableRecord {
    /// Its first change that is still to be sent, if the others have gone on without it.
    pub behind: Option<Position>,
    pub snapshots: SnapshotQueue,
    /// How many snapshots the operator had asked for when the last one was queued.
    pub requested: u64,
    /// What `Slots::memberships` last gave.
    pub membership: Option<i64>,
    #[serde(rename = "lineage")]
    pub rename_history: RenameHistory,
    pub columns: KnownColumns,
    /// On PostgreSQL, the oldest transaction that was running when its partitions were last found as they are known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub oldest_txid: Option<u64>,
    /// In a binlog, what `CascadeGraph::reaching_keys` last gave.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub foreign_keys: Option<i64>,
    /// Set if the record is that of a cascade index.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub index: Option<IndexRecord>,
}

/// What `status` shows of the snapshot that is under way.
#[derive(Clone, Serialize, Deserialize)]
pub struct SnapshotStatus {
    pub table: String,
    pub rows: u64,
    pub estimated_rows: u64,
    pub waits_for: Option<String>,
}

/// What format 1 has in place of the queues of snapshots.
#[derive(Deserialize)]
struct Format1 {
    tables: BTreeMap<String, SnapshotCounts>,
}

#[derive(Deserialize)]
struct SnapshotCounts {
    wanted: u64,
    served: u64,
}

impl Sent {
    pub fn merged_with(&self, other: &Self) -> Self {
        let later = if (self.epoch, self.commit.lsn) > (other.epoch, other.commit.lsn) { self } else { other };
        let may_have_rows = [self, other].iter().any(|it| it.epoch == later.epoch && it.may_have_rows);
        Self { resync: self.resync.max(other.resync), may_have_rows, ..later.clone() }
    }
}

impl LastCommit {
    pub fn unknown_before(lsn: Lsn) -> Self {
        Self { lsn, ..Self::default() }
    }

    /// A log that has the commit reaches at least this far.
    pub fn end(&self) -> Lsn {
        Lsn(self.lsn.0 + u64::from(self.micros.is_some()))
    }
}

impl Checkpoint {
    /// `earlier` is the one that a reset gives up.
    pub fn new(
        lsn: Lsn,
        binlog_position: Option<BinlogPosition>,
        is_fresh: bool,
        settings: &CaptureSettings,
        earlier: Option<&Self>,
    ) -> Self {
        let now = jiff::Timestamp::now().as_second().cast_unsigned();
        let epoch = earlier.map_or(now, |earlier| now.max(earlier.sent.epoch + 1));
        let mut checkpoint = Self {
            id: earlier.map_or_else(|| fastrand::u64(1..), |earlier| earlier.id),
            position: lsn.into(),
            sent: Sent {
                epoch,
                commit: LastCommit::unknown_before(lsn),
                resync: earlier.map_or(0, |it| it.sent.resync),
                may_have_rows: false,
            },
            slot_start: if is_fresh { lsn } else { Lsn(0) },
            is_fresh,
            last_number: earlier.map_or(0, |earlier| earlier.last_number),
            former_tables: Arc::new(earlier.map(Self::tables_with_events).unwrap_or_default()),
            binlog_position,
            ..Self::default()
        };
        checkpoint.enrol(settings);
        checkpoint
    }

    /// The tables of which a consumer may have rows.
    fn tables_with_events(&self) -> BTreeSet<String> {
        let has_events = |record: &TableRecord| {
            !self.is_fresh
                || self.fresh_until.is_some()
                || record.snapshots.first().is_none_or(|first| first.kind != SnapshotKind::WHOLE_TABLE)
        };
        let present = self.tables.iter().filter(|(_, it)| it.index.is_none() && has_events(it)).map(|(table, _)| table);
        present.chain(&*self.former_tables).cloned().collect()
    }

    pub fn parse(json: &str) -> Result<Self> {
        let unreadable = |error| Error::internal(format!("the log's checkpoint cannot be read: {error}"));
        let mut checkpoint: Self = serde_json::from_str(json).map_err(unreadable)?;
        if checkpoint.id == 0 {
            checkpoint.id = fastrand::u64(1..);
            checkpoint.sent =
                Sent { epoch: 1, commit: LastCommit::unknown_before(checkpoint.position.lsn), ..Sent::default() };
            for (table, SnapshotCounts { wanted, served }) in
                serde_json::from_str::<Format1>(json).map_err(unreadable)?.tables
            {
                if let Some(record) = checkpoint.record(&table).filter(|_| wanted != served) {
                    record
                        .snapshots
                        .request(if served == 0 { SnapshotKind::WHOLE_TABLE } else { SnapshotKind::RESYNC }, false);
                }
            }
        }
        Ok(checkpoint)
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string(self).unwrap_or_default()
    }

    pub fn record(&mut self, table: &str) -> Option<&mut TableRecord> {
        Arc::make_mut(&mut self.tables).get_mut(table).map(Arc::make_mut)
    }

    /// Adds the tables that have joined the rules. Gives the old and the new name of each that was renamed.
    pub fn enrol(&mut self, settings: &CaptureSettings) -> Vec<(String, String)> {
        let model = &settings.model;
        let mut renamed = Vec::new();
        for table in model.logged_tables() {
            let name = &table.aggregate;
            if !self.tables.contains_key(name) {
                let is_former = |name: &String, record: &mut Arc<TableRecord>| {
                    record.rename_history.is_of(table) && !model.logs(name)
                };
                let former = Arc::make_mut(&mut self.tables).extract_if(.., is_former).next();
                // An outbox's rows were sent under its former name already.
                let is_read = table.relay.as_ref().is_none_or(|relay| !relay.starts_now && former.is_none());
                let (former_name, former) = former.unzip();
                let mut record = TableRecord { requested: 0, ..Arc::unwrap_or_clone(former.unwrap_or_default()) };
                let was_captured = Arc::make_mut(&mut self.former_tables).remove(name);
                if is_read && settings.config.log.snapshots {
                    record.snapshots.clear();
                    record
                        .snapshots
                        .request(if was_captured { SnapshotKind::RESYNC } else { SnapshotKind::WHOLE_TABLE }, false);
                }
                Arc::make_mut(&mut self.tables).insert(name.clone(), Arc::new(record));
                if let Some(former_name) = former_name {
                    self.remember_former(former_name.clone());
                    renamed.push((former_name, name.clone()));
                }
            }
            self.record(name).into_iter().for_each(|record| record.rename_history.note_model(settings, table));
        }
        let guarded = Arc::make_mut(&mut self.guarded);
        guarded.retain(|earlier| !settings.is_reread && settings.table_exposing(earlier).is_some());
        guarded.extend(model.logged_tables().flat_map(|table| settings.guards(table)));
        renamed
    }

    /// Removes the tables that have left the rules. Gives those of them that have changes unsent.
    pub fn drop_uncaptured(&mut self, settings: &CaptureSettings) -> Vec<String> {
        let dropped =
            Arc::make_mut(&mut self.tables).extract_if(.., |name, it| it.index.is_none() && !settings.model.logs(name));
        let mut unsent = Vec::new();
        for (table, record) in Vec::from_iter(dropped) {
            unsent.extend(record.behind.map(|_| table.clone()));
            self.remember_former(table);
        }
        unsent
    }

    fn remember_former(&mut self, table: String) {
        Arc::make_mut(&mut self.partitions).remove(&table);
        let former = Arc::make_mut(&mut self.former_tables);
        if former.len() >= MOST_FORMER_TABLES {
            former.pop_first();
        }
        former.insert(table);
    }

    /// For a stored checkpoint, with what is remembered to have been sent. That is more after a crash, and after the
    /// system tables have gone back in time.
    pub fn recall(&mut self, remembered: Sent) {
        self.has_diverged |= remembered.epoch > self.sent.epoch;
        if remembered.resync > self.sent.resync {
            // A consumer counts a table's rows from the last begin that it got, which may be that of another resync.
            for table in self.tables.clone().keys() {
                self.record(table).into_iter().for_each(|record| record.snapshots.start_resync_again());
            }
        }
        self.sent = remembered;
    }

    /// The ids that cascade indexes have had, and have no more.
    pub fn former_index_ids(&self) -> Vec<RangeInclusive<i64>> {
        let present = BTreeSet::from_iter(self.index_ids());
        let starts = [0].into_iter().chain(present.iter().map(|id| id + 1));
        let ends = present.iter().map(|id| id - 1).chain([self.last_number.cast_signed()]);
        starts.zip(ends).map(|(start, end)| start..=end).filter(|ids| !ids.is_empty()).collect()
    }

    pub fn index_ids(&self) -> Vec<i64> {
        self.tables.values().filter_map(|record| Some(record.index.as_ref()?.id)).collect()
    }

    /// The log before it is needed no more.
    pub fn floor(&self) -> Lsn {
        self.tables.values().filter_map(|record| record.behind).fold(self.position, Position::min).lsn
    }

    /// Why the slot cannot give what follows the checkpoint, if so.
    pub fn gap(&self, slot: Option<&Slot>) -> Option<&'static str> {
        match slot {
            None => Some("the slot is gone"),
            Some(slot) if slot.is_lost => Some("the server has removed log that the slot needed"),
            Some(slot) if !slot.is_fit || slot.confirmed.is_none_or(|confirmed| confirmed > self.floor()) => {
                Some("the slot has been made anew, or read by another program")
            }
            Some(slot) if slot.end_of_log < self.sent.commit.end() || slot.confirmed < Some(self.slot_start) => {
                Some(WENT_BACK)
            }
            Some(_) if self.has_diverged => Some(WENT_BACK),
            Some(_) => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn a_checkpoint_of_format_1_opens_whole() {
        let mut stored = json!({
            "position": {"lsn": 9, "place": 2},
            "is_fresh": false,
            "tables": {"public.items": {
                "behind": {"lsn": 7, "place": 0}, "wanted": 2, "served": 1, "requested": 1, "membership": 5,
                "lineage": {"object_id": 4, "since": 3, "numbers": {"id": 1}, "key": ["id"], "secrets": ["pin"]},
            }},
            "guarded": [{"table": "public.items", "column": "pin", "object_id": 4, "number": 2}],
            "anchor": {"lsn": 4, "file": "binlog.000001", "origin": [1, 2], "gtids": "0-1-3"},
        });
        let opened = Checkpoint::parse(&Checkpoint::parse(&stored.to_string()).unwrap().to_json()).unwrap();
        assert_eq!(opened.tables["public.items"].snapshots.first().unwrap().kind, SnapshotKind::RESYNC);
        assert_eq!(opened.sent.commit.lsn, Lsn(9));

        let written: Value = serde_json::from_str(&opened.to_json()).unwrap();
        let table = stored.as_object_mut().unwrap().remove("tables").unwrap()["public.items"].take();
        for (name, value) in stored.as_object().unwrap() {
            assert_eq!(written[name], *value, "{name}");
        }
        for name in ["behind", "requested", "membership", "lineage"] {
            assert_eq!(written["tables"]["public.items"][name], table[name], "{name}");
        }
    }
}
