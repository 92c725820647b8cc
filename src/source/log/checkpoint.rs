//! The checkpoint: how far the log has been read and the state of each table, as stored in the system tables. A new
//! leader resumes from it. Its JSON may change only with the format version.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::cascades::IndexRecord;
use super::column_changes::KnownColumns;
use super::open_sets::OpenSet;
use super::partitions::KnownPartitions;
use super::protocol::{BinlogPosition, Slot};
use super::release::Release;
use super::rename_history::RenameHistory;
use super::snapshot::{SnapshotKind, SnapshotQueue};
use crate::error::{Error, Result};
use crate::event::{Lsn, Position};
use crate::source::{CaptureSettings, GuardedColumn};

pub const DATABASE_REWOUND: &str = "the database has gone back to an earlier time";
/// Bounds `Checkpoint::former_tables`, since a wildcard rule can match a new table every day.
const MAX_FORMER_TABLES: usize = 1000;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Checkpoint {
    /// Identifies the capture until it is dropped. Random, and 0 in format 1.
    pub id: u64,
    /// Every change before this position has been sent or skipped, except for tables with `TableRecord::behind`.
    pub position: Position,
    pub sent: SentProgress,
    /// Where Afterword created the slot. A slot with an earlier confirmed position was restored from a backup.
    pub slot_start: Lsn,
    /// The log no longer contains a commit that was sent, as after a restore or a failover.
    pub has_diverged: bool,
    /// The capture has just begun, so changes are skipped that a table's first snapshot will include.
    #[serde(rename = "is_fresh")]
    pub is_starting: bool,
    /// The end of the log when a new capture first connected. Every later change is sent, even after a crash.
    #[serde(rename = "fresh_until", skip_serializing_if = "Option::is_none")]
    pub skip_until: Option<Lsn>,
    /// The last number assigned to a snapshot row, a marker or a cascade index. At least the time in microseconds.
    pub last_number: u64,
    /// Keyed by `schema.table`. Each cascade index has an entry too, under its `index_name`.
    pub tables: Arc<BTreeMap<String, Arc<TableRecord>>>,
    /// Stored in a column of its own, because it is large and seldom changes.
    #[serde(skip)]
    pub partitions: Arc<KnownPartitions>,
    /// How many of the leader's cascade index writes precede this checkpoint.
    #[serde(skip)]
    pub index_writes: u64,
    /// How many of the leader's `SetWrites` precede this checkpoint.
    #[serde(skip)]
    pub set_writes: u64,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub open_sets: Arc<Vec<OpenSet>>,
    pub last_set_id: i64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub release: Option<Release>,
    /// Tables that are no longer captured. Consumers may still have their rows, so one that returns is resynced.
    pub former_tables: Arc<BTreeSet<String>>,
    /// The last model's secret and tenant columns, so that a rename is detected even across a restart.
    pub guarded: Arc<Vec<GuardedColumn>>,
    #[serde(rename = "reading")]
    pub running_snapshot: Option<SnapshotStatus>,
    /// The last binlog position at or before `min_needed_lsn`. `None` on PostgreSQL.
    #[serde(rename = "anchor", skip_serializing_if = "Option::is_none")]
    pub binlog_position: Option<BinlogPosition>,
    /// The furthest binlog position that was read, if that differs from `binlog_position`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub latest: Option<BinlogPosition>,
}

/// An upper bound on what consumers have received.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SentProgress {
    /// The first part of each event's `sequence`. Each reset raises it, since log positions may then be lower.
    pub epoch: u64,
    /// The latest commit that changed a streamed table. The capture continues only while the log contains it.
    pub commit: LastCommit,
    /// The number of the latest `resync-begin`.
    pub resync: u64,
    /// Consumers may have rows of this epoch, because the stream has passed `Checkpoint::skip_until`.
    pub may_have_rows: bool,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct LastCommit {
    pub lsn: Lsn,
    /// Distinguishes commits at the same position. If `None`, `lsn` is only a position that the log had reached.
    pub micros: Option<i64>,
    /// The binlog position just after the commit.
    #[serde(rename = "anchor", skip_serializing_if = "Option::is_none")]
    pub binlog_position: Option<Arc<BinlogPosition>>,
}

/// What the checkpoint stores about one captured table or cascade index.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct TableRecord {
    /// The table's first unsent change, if the stream has moved on without this table.
    pub behind: Option<Position>,
    /// When the change at which the table fell behind was committed, in microseconds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub behind_since: Option<i64>,
    pub snapshots: SnapshotQueue,
    /// The operator's count of snapshot requests for this table when the last one was queued.
    pub requested: u64,
    /// An id that stays the same for as long as the table is published without a break. 0 while it is unpublished.
    #[serde(rename = "membership")]
    pub publication_id: Option<i64>,
    #[serde(rename = "lineage")]
    pub rename_history: RenameHistory,
    pub columns: KnownColumns,
    /// On PostgreSQL, the oldest running transaction at the last catalog poll that matched the known partitions.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub oldest_txid: Option<u64>,
    /// For a binlog, the table's last value in `CascadeGraph::closure_signatures`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub foreign_keys: Option<i64>,
    /// The table has no events, and so needs no snapshot.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub lacks_events: bool,
    /// The table is deferrable or keeps history, so a snapshot is no substitute for its changes.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_recorded: bool,
    /// For such a table, since when the log has had whole rows for each change. `None` if the last change lacked one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub undoable_since: Option<i64>,
    /// For such a table, the event id up to which a snapshot or a barrier may have told consumers of its rows.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_read: Option<i64>,
    /// For such a table, the id of its last `resync-end`; and the id below which those that still wait are dropped,
    /// since their resyncs lack rows that an undo has put back.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_resync: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub obsolete_resyncs: Option<i64>,
    /// Set if this record describes a cascade index rather than a table.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub index: Option<IndexRecord>,
}

/// The progress of the running snapshot, for `afterword status`.
#[derive(Clone, Serialize, Deserialize)]
pub struct SnapshotStatus {
    pub table: String,
    pub rows: u64,
    /// `None` if the table has no statistics, or they promise fewer rows than have been read.
    pub estimated_rows: Option<u64>,
    pub waits_for: Option<String>,
}

/// Format 1 of the checkpoint stores two counters for each table instead of a `SnapshotQueue`.
#[derive(Deserialize)]
struct Format1 {
    tables: BTreeMap<String, SnapshotCounts>,
}

#[derive(Deserialize)]
struct SnapshotCounts {
    wanted: u64,
    served: u64,
}

impl SentProgress {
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

    /// Returns the position that a log must reach if it contains the commit.
    pub fn end(&self) -> Lsn {
        Lsn(self.lsn.0 + u64::from(self.micros.is_some()))
    }
}

impl Checkpoint {
    /// `earlier` is the checkpoint that a reset replaces.
    pub fn new(
        lsn: Lsn,
        binlog_position: Option<BinlogPosition>,
        is_starting: bool,
        settings: &CaptureSettings,
        earlier: Option<&Self>,
    ) -> Self {
        let now = jiff::Timestamp::now().as_second().cast_unsigned();
        let epoch = earlier.map_or(now, |earlier| now.max(earlier.sent.epoch + 1));
        let mut checkpoint = Self {
            id: earlier.map_or_else(|| fastrand::u64(1..), |earlier| earlier.id),
            position: lsn.into(),
            sent: SentProgress {
                epoch,
                commit: LastCommit::unknown_before(lsn),
                resync: earlier.map_or(0, |it| it.sent.resync),
                may_have_rows: false,
            },
            slot_start: if is_starting { lsn } else { Lsn(0) },
            is_starting,
            last_number: earlier.map_or(0, |earlier| earlier.last_number),
            former_tables: Arc::new(earlier.map(Self::tables_with_events).unwrap_or_default()),
            binlog_position,
            open_sets: earlier.map(|it| it.open_sets.clone()).unwrap_or_default(),
            last_set_id: earlier.map_or(0, |it| it.last_set_id),
            release: earlier.and_then(|it| it.release.clone()),
            ..Self::default()
        };
        checkpoint.abandon_open_sets();
        checkpoint.register_tables(settings);
        checkpoint
    }

    /// Returns the tables of which a consumer may have rows.
    fn tables_with_events(&self) -> BTreeSet<String> {
        let has_events = |record: &TableRecord| {
            !self.is_starting
                || self.skip_until.is_some()
                || record.snapshots.first().is_none_or(|first| first.kind != SnapshotKind::WHOLE_TABLE)
        };
        let present = self
            .tables
            .iter()
            .filter(|(_, it)| it.index.is_none() && !it.lacks_events && has_events(it))
            .map(|(table, _)| table);
        present.chain(&*self.former_tables).cloned().collect()
    }

    pub fn parse(json: &str) -> Result<Self> {
        let unreadable = |error| Error::internal(format!("the log's checkpoint cannot be read: {error}"));
        let mut checkpoint: Self = serde_json::from_str(json).map_err(unreadable)?;
        if checkpoint.id == 0 {
            checkpoint.id = fastrand::u64(1..);
            let commit = LastCommit::unknown_before(checkpoint.position.lsn);
            checkpoint.sent = SentProgress { epoch: 1, commit, ..SentProgress::default() };
            let Format1 { tables } = serde_json::from_str(json).map_err(unreadable)?;
            for (table, SnapshotCounts { wanted, served }) in tables {
                if let Some(record) = checkpoint.record_mut(&table).filter(|_| wanted != served) {
                    let kind = if served == 0 { SnapshotKind::WHOLE_TABLE } else { SnapshotKind::RESYNC };
                    record.snapshots.request(kind, false);
                }
            }
        }
        Ok(checkpoint)
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string(self).unwrap_or_default()
    }

    pub fn record_mut(&mut self, table: &str) -> Option<&mut TableRecord> {
        Arc::make_mut(&mut self.tables).get_mut(table).map(Arc::make_mut)
    }

    /// Adds the tables that the rules newly capture. Returns the old and new name of each table that was renamed.
    pub fn register_tables(&mut self, settings: &CaptureSettings) -> Vec<(String, String)> {
        let model = &settings.model;
        let mut renamed = Vec::new();
        for table in model.logged_tables() {
            let name = &table.aggregate;
            if !self.tables.contains_key(name) {
                let is_former = |name: &String, record: &mut Arc<TableRecord>| {
                    record.rename_history.is_same_object(table) && !model.is_logged(name)
                };
                let former = Arc::make_mut(&mut self.tables).extract_if(.., is_former).next();
                // A renamed relay table needs no snapshot: its rows were sent under its former name.
                let needs_snapshot = table.has_events()
                    && table.relay.as_ref().is_none_or(|relay| !relay.starts_now && former.is_none());
                let (former_name, former) = former.unzip();
                let mut record = TableRecord {
                    requested: 0,
                    lacks_events: !table.has_events(),
                    ..Arc::unwrap_or_clone(former.unwrap_or_default())
                };
                let was_captured = Arc::make_mut(&mut self.former_tables).remove(name);
                if needs_snapshot && settings.config.log.initial_snapshot {
                    record.snapshots.clear();
                    let kind = if was_captured { SnapshotKind::RESYNC } else { SnapshotKind::WHOLE_TABLE };
                    record.snapshots.request(kind, false);
                }
                Arc::make_mut(&mut self.tables).insert(name.clone(), Arc::new(record));
                if let Some(former_name) = former_name {
                    self.remember_former(former_name.clone());
                    renamed.push((former_name, name.clone()));
                }
            }
            if let Some(record) = self.record_mut(name) {
                record.rename_history.update_from_model(settings, table);
                if std::mem::replace(&mut record.lacks_events, !table.has_events())
                    && table.has_events()
                    && settings.config.log.initial_snapshot
                {
                    // Consumers may have rows from an earlier time when the table had events.
                    record.snapshots.request(SnapshotKind::RESYNC, false);
                }
                if !std::mem::replace(&mut record.is_recorded, table.is_recorded_from_log()) {
                    record.undoable_since = record.is_recorded.then(|| jiff::Timestamp::now().as_microsecond());
                }
            }
        }
        let guarded = Arc::make_mut(&mut self.guarded);
        guarded.retain(|earlier| !settings.is_reloaded && settings.table_exposing(earlier).is_some());
        guarded.extend(model.logged_tables().flat_map(|table| settings.guarded_identities(table)));
        renamed
    }

    /// Removes the tables that the rules no longer capture, and the snapshots that no event needs. Returns the tables
    /// that still had unsent changes.
    pub fn drop_uncaptured(&mut self, settings: &CaptureSettings) -> Vec<String> {
        for record in Arc::make_mut(&mut self.tables).values_mut().filter(|record| record.lacks_events) {
            Arc::make_mut(record).snapshots.clear();
        }
        // `relay-start: now` may have been added since the snapshot was queued.
        for table in settings.model.logged_tables().filter(|it| it.relay.as_ref().is_some_and(|relay| relay.starts_now))
        {
            if let Some(record) = self.record_mut(&table.aggregate) {
                record.snapshots.keep_only_operators();
            }
        }
        let dropped = Arc::make_mut(&mut self.tables)
            .extract_if(.., |name, it| it.index.is_none() && !settings.model.is_logged(name));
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
        if former.len() >= MAX_FORMER_TABLES {
            former.pop_first();
        }
        former.insert(table);
    }

    /// Applies what `SentTracker` remembers, which is ahead of a stored checkpoint after a crash or a restore.
    pub fn restore_sent(&mut self, remembered: SentProgress) {
        self.has_diverged |= remembered.epoch > self.sent.epoch;
        if remembered.resync > self.sent.resync {
            // Consumers count rows from the last `resync-begin` that they got, which may be another resync's.
            for record in Arc::make_mut(&mut self.tables).values_mut() {
                Arc::make_mut(record).snapshots.restart_resync();
            }
        }
        self.sent = remembered;
    }

    /// Returns the id ranges that deleted cascade indexes may have used.
    pub fn former_index_ids(&self) -> Vec<RangeInclusive<i64>> {
        let present = BTreeSet::from_iter(self.index_ids());
        let starts = [0].into_iter().chain(present.iter().map(|id| id + 1));
        let ends = present.iter().map(|id| id - 1).chain([self.last_number.cast_signed()]);
        starts.zip(ends).map(|(start, end)| start..=end).filter(|ids| !ids.is_empty()).collect()
    }

    pub fn index_ids(&self) -> Vec<i64> {
        self.tables.values().filter_map(|record| Some(record.index.as_ref()?.id)).collect()
    }

    /// Returns the position before which no table needs the log.
    pub fn min_needed_lsn(&self) -> Lsn {
        self.tables.values().filter_map(|record| record.behind).fold(self.position, Position::min).lsn
    }

    /// Returns why the slot cannot supply the changes after the checkpoint, or `None` if it can.
    pub fn gap_reason(&self, slot: Option<&Slot>) -> Option<&'static str> {
        match slot {
            None => Some("the slot is gone"),
            Some(slot) if slot.is_lost => Some("the server has removed log that the slot needed"),
            Some(slot)
                if !slot.is_compatible || slot.confirmed.is_none_or(|confirmed| confirmed > self.min_needed_lsn()) =>
            {
                Some("the slot has been dropped and created again, or read by another program")
            }
            Some(slot) if slot.end_of_log < self.sent.commit.end() || slot.confirmed < Some(self.slot_start) => {
                Some(DATABASE_REWOUND)
            }
            Some(_) if self.has_diverged => Some(DATABASE_REWOUND),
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
