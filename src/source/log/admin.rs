//! The operator's commands for the log capture: show its status, set it up, reset it and remove it.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Serialize;

use super::LogCapture;
use super::checkpoint::{Checkpoint, SnapshotStatus, TableRecord};
use super::health::CaptureError;
use super::protocol::{BinlogPosition, BinlogPositions, PositionTracking, Slot, SlotReader};
use crate::error::{Error, Result};
use crate::model::Table;
use crate::runtime::instance::LeaseOwner;
use crate::source::CaptureSettings;
use crate::store::LeaderRow;

#[derive(Serialize)]
pub struct LogStatus {
    pub slot: String,
    /// Every sink has accepted or parked every event before this log position. `None` until the capture has begun.
    pub position: Option<String>,
    /// How much log has been written after `position`. `None` once the position is lost.
    pub lag_bytes: Option<u64>,
    /// How much WAL the server retains for the slot, or how much binlog it must not purge. `None` once the position
    /// is lost, unless a slot still retains WAL.
    pub retained_bytes: Option<u64>,
    pub is_past_warn_lag: bool,
    /// The label of the leader, which is the instance that reads the log.
    pub reader: Option<String>,
    pub snapshots_owed: Vec<String>,
    pub snapshot: Option<SnapshotStatus>,
    /// The tables whose rows or changes wait in the database, although the stream may be up to date.
    #[serde(skip)]
    pub waiting_tables: Vec<WaitingTable>,
    /// For each deferrable table, the time since which the log has had all of its changes with whole rows.
    pub undoable_since: BTreeMap<String, Option<String>>,
    pub is_lost: bool,
    pub problem: Option<String>,
}

pub struct WaitingTable {
    pub table: String,
    pub since: jiff::Timestamp,
    pub awaits_snapshot: bool,
}

/// The checkpoint's position, how far that lags behind the log, and why the log has a gap after it, if it does.
#[derive(Default)]
struct LogLag {
    position: Option<String>,
    lag_bytes: u64,
    retained_bytes: u64,
    gap: Option<&'static str>,
}

impl LogLag {
    /// Takes the slot as it was before and after the checkpoint was read. Both advance, so a gap must show in both.
    fn of_slot(checkpoint: Option<&Checkpoint>, earlier: Option<Slot>, slot: Option<Slot>) -> Self {
        let gap_in = |slot: &Option<Slot>| checkpoint?.gap_reason(slot.as_ref());
        let gap = gap_in(&slot).filter(|why| gap_in(&earlier) == Some(why));
        let position = checkpoint.map(Checkpoint::min_needed_lsn).or_else(|| slot.as_ref()?.confirmed);
        Self {
            position: position.map(|lsn| lsn.to_string()),
            retained_bytes: slot.as_ref().map_or(0, |slot| slot.retained_bytes),
            lag_bytes: slot.zip(position).map_or(0, |(slot, at)| slot.end_of_log.0.saturating_sub(at.0)),
            gap,
        }
    }

    async fn of_binlog(capture: &LogCapture, checkpoint: &Checkpoint, binlog: &dyn BinlogPositions) -> Result<Self> {
        Ok(match capture.find_position(checkpoint, binlog).await? {
            Ok(found) => {
                let bytes = binlog.bytes_after(&found).await?;
                Self { position: Some(found.to_string()), lag_bytes: bytes, retained_bytes: bytes, gap: None }
            }
            Err(why) => Self {
                position: checkpoint.binlog_position.as_ref().map(ToString::to_string),
                gap: Some(why),
                ..Self::default()
            },
        })
    }
}

/// Where `LogCapture::begin` has started the capture.
pub enum StartOutcome {
    AlreadyStarted,
    StartedAtSlot,
    StartedAtBinlog(BinlogPosition),
}

impl LogCapture {
    pub async fn status(&self, settings: &CaptureSettings) -> Result<LogStatus> {
        let earlier = self.slot().await?;
        let leader = self.stores.leadership.leader().await?;
        let slot = self.slot().await?;
        let checkpoint =
            leader.as_ref().and_then(|leader| leader.checkpoint.as_deref()).map(Checkpoint::parse).transpose()?;
        let LogLag { position, lag_bytes, retained_bytes, gap } = match (self.source.position_tracking(), &checkpoint) {
            (PositionTracking::BinlogPositions(binlog), Some(checkpoint)) => {
                LogLag::of_binlog(self, checkpoint, binlog).await?
            }
            _ => LogLag::of_slot(checkpoint.as_ref(), earlier, slot),
        };
        let requests = leader.as_ref().map(|leader| leader.requests.clone()).unwrap_or_default();
        let pending = checkpoint.iter().flat_map(|checkpoint| checkpoint.tables.iter()).filter(|(table, record)| {
            let is_requested = requests.get(*table).is_some_and(|count| *count != record.requested);
            (is_requested || !record.snapshots.is_empty())
                && (record.index.is_some() || settings.model.is_logged(table))
        });
        let undoable_since = |(table, _): (&Table, _)| {
            let micros = checkpoint.as_ref()?.tables.get(&table.aggregate)?.undoable_since;
            let time = micros.and_then(|micros| jiff::Timestamp::from_microsecond(micros).ok());
            Some((table.aggregate.clone(), time.map(|time| format!("{time:.0}"))))
        };
        let waiting = |(table, record): (&String, &Arc<TableRecord>)| {
            let snapshot = record.snapshots.first().filter(|_| settings.model.is_logged(table));
            let micros = snapshot.and_then(|it| it.requested_at).into_iter().chain(record.behind_since).min()?;
            let since = jiff::Timestamp::from_microsecond(micros).ok()?;
            Some(WaitingTable { table: table.clone(), since, awaits_snapshot: snapshot.is_some() })
        };
        let leader = leader.filter(|leader| leader.is_live);
        let error = leader.as_ref().and_then(|it| serde_json::from_str::<CaptureError>(it.error.as_ref()?).ok());
        Ok(LogStatus {
            slot: self.slot.clone(),
            position,
            lag_bytes: gap.is_none().then_some(lag_bytes),
            waiting_tables: checkpoint.iter().flat_map(|it| it.tables.iter()).filter_map(waiting).collect(),
            retained_bytes: (gap.is_none() || retained_bytes > 0).then_some(retained_bytes),
            is_past_warn_lag: retained_bytes > settings.config.log.warn_lag,
            snapshots_owed: pending.map(|(table, _)| table.clone()).collect(),
            undoable_since: settings.model.log_deferrals().filter_map(undoable_since).collect(),
            snapshot: checkpoint.and_then(|checkpoint| checkpoint.running_snapshot).filter(|_| leader.is_some()),
            reader: leader.map(|leader| leader.label),
            is_lost: gap.is_some(),
            problem: gap.map(CaptureError::lost).or(error).map(|error| error.detail),
        })
    }

    /// Starts the capture from now, unless it has a checkpoint or a slot.
    pub async fn begin(&self, settings: &CaptureSettings) -> Result<StartOutcome> {
        if self.checkpoint().await?.is_some() || self.slot().await?.is_some() {
            return Ok(StartOutcome::AlreadyStarted);
        }
        let checkpoint = self.start_from_now(settings, None).await?;
        self.stores.checkpoints.store_first(&self.deployment, &checkpoint.to_json()).await?;
        Ok(checkpoint.binlog_position.map_or(StartOutcome::StartedAtSlot, StartOutcome::StartedAtBinlog))
    }

    async fn start_from_now(&self, settings: &CaptureSettings, earlier: Option<&Checkpoint>) -> Result<Checkpoint> {
        let (lsn, binlog_position) = match self.source.position_tracking() {
            PositionTracking::Slots(slots) => (slots.create_slot().await?, None),
            PositionTracking::BinlogPositions(binlog) => binlog.resolve(None).await.map(|end| (end.lsn, Some(end)))?,
        };
        Ok(Checkpoint::new(lsn, binlog_position, true, settings, earlier))
    }

    /// Returns the first checkpoint, for a leader that finds none. An existing slot is adopted at its position.
    pub(super) async fn begin_or_adopt(&self, settings: &CaptureSettings) -> Result<Checkpoint> {
        if self.slots().is_some() && !self.source.inspect(&[]).await?.has_publication {
            return Err(Error::unavailable("the database lacks the publication: run `afterword migrate`"));
        }
        match self.slot().await? {
            None => self.start_from_now(settings, None).await,
            Some(slot) => match slot.confirmed.filter(|_| slot.reader.is_none()) {
                Some(confirmed) => Ok(Checkpoint::new(confirmed, None, false, settings, None)),
                None => Err(Error::unavailable("another program reads the slot, and it is taken over once that stops")),
            },
        }
    }

    async fn leader_row(&self) -> Result<Option<LeaderRow>> {
        if self.has_system_tables { self.stores.leadership.leader().await } else { Ok(None) }
    }

    pub(super) async fn require_ownership(&self) -> Result<()> {
        match self.leader_row().await?.filter(|leader| leader.deployment != self.deployment) {
            Some(LeaderRow { deployment, .. }) => {
                Err(Error::bad_input(format!("the slot `{}` is that of the deployment `{deployment}`", self.slot)))
            }
            None => Ok(()),
        }
    }

    async fn take_over(&self, lease: i64) -> Result<()> {
        let owner = LeaseOwner { instance: lease, label: "afterword log".into(), known_dead: Vec::new() };
        self.stores.leadership.acquire_leadership(lease, &owner, &self.deployment, true).await.map(drop)
    }

    /// Takes the lease by force, and drops the slot. Returns whether there was a slot.
    async fn take_over_and_drop_slot(&self, lease: i64) -> Result<bool> {
        self.require_ownership().await?;
        let slot = self.slot().await?;
        if slot.as_ref().is_some_and(|slot| !slot.is_compatible || slot.reader == Some(SlotReader::Other)) {
            return Err(Error::bad_input(format!("the slot `{}` is in use by another program", self.slot)));
        }
        if self.has_system_tables {
            self.take_over(lease).await?;
        }
        if let Some(slots) = self.slots().filter(|_| slot.is_some()) {
            slots.evict_reader().await?;
            slots.drop_slot().await?;
        }
        Ok(slot.is_some())
    }

    /// Restarts the capture at the binlog position `at`, or else from now. On PostgreSQL it creates a new slot.
    pub async fn reset(&self, settings: &CaptureSettings, at: Option<&str>) -> Result<()> {
        let lease = fastrand::i64(1..);
        let mut chosen = None;
        match (self.source.position_tracking(), at) {
            (PositionTracking::Slots(slots), None) => _ = super::publish(slots, &settings.model).await?,
            (PositionTracking::Slots(_), Some(_)) => {
                return Err(Error::bad_input(
                    "PostgreSQL's log cannot be read from a chosen position: name an existing slot instead",
                ));
            }
            (PositionTracking::BinlogPositions(binlog), _) => chosen = Some(binlog.resolve(at).await?),
        }
        self.take_over_and_drop_slot(lease).await?;
        // Keep the old checkpoint until it is replaced, so that a failed reset still knows what consumers have.
        let earlier = self.checkpoint().await.ok().flatten();
        let checkpoint = match chosen {
            Some(start) => Checkpoint::new(start.lsn, Some(start), at.is_none(), settings, earlier.as_ref()),
            None => self.start_from_now(settings, earlier.as_ref()).await?,
        };
        // Creating a slot waits for open transactions, so the lease may have expired.
        self.take_over(lease).await?;
        self.stores.checkpoints.replace(Some(&checkpoint.to_json())).await?;
        self.stores.leadership.resign(lease).await
    }

    /// Drops the slot, the checkpoint and the cascade indexes. Returns whether there was a slot.
    pub async fn remove(&self) -> Result<bool> {
        if let Some(leader) = self.leader_row().await?.filter(|leader| leader.is_live) {
            return Err(Error::bad_input(format!("the instance {} reads the slot: stop it first", leader.label)));
        }
        let lease = fastrand::i64(1..);
        let had_slot = self.take_over_and_drop_slot(lease).await?;
        if self.has_system_tables {
            let has_indexes = self.checkpoint().await.is_ok_and(|it| it.is_some_and(|it| !it.index_ids().is_empty()));
            self.stores.checkpoints.replace(None).await?;
            while has_indexes && self.stores.cascade_indexes.prune_indexes(0..=i64::MAX).await? {
                self.stores.leadership.renew_leadership(lease).await?;
            }
            self.stores.leadership.resign(lease).await?;
        }
        Ok(had_slot)
    }
}
