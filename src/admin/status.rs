//! The status of delivery as recorded in the database: backlogs, instances, stalls and the log capture.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::Serialize;

use super::backfill::{self, BackfillStatus};
use super::divergence::DivergenceStatus;
use super::{Finding, Health, KnownSink, Operator, TableAdmin, is_visible};
use crate::error::{Error, Result};
use crate::source::log::LogStatus;
use crate::source::{SourceKind, Sources};
use crate::store::{InstanceFaults, Pause};

#[derive(Default, Serialize)]
pub struct Status {
    /// The worst health among the `findings`, which are sorted from worst to best.
    pub health: Health,
    pub findings: Vec<Finding>,
    pub sinks: Vec<SinkStatus>,
    pub held: u64,
    /// How many change sets await review, and for how long the oldest has.
    pub awaiting_review: u64,
    pub oldest_review_seconds: Option<u64>,
    pub instances: Vec<InstanceStatus>,
    /// `None` unless a rule reads the log.
    pub log: Option<LogStatus>,
    /// Those that are running or have failed. Empty for a viewer with a tenant.
    pub backfills: Vec<BackfillStatus>,
    #[serde(flatten)]
    pub faults: InstanceFaults,
    pub divergences: Vec<DivergenceStatus>,
    #[serde(skip)]
    pub(super) captures: Vec<CaptureStatus>,
}

pub(super) struct CaptureStatus {
    pub kind: SourceKind,
    /// The sum of `sinks`, under the capture's name.
    pub totals: SinkStatus,
    pub sinks: Vec<SinkStatus>,
}

#[derive(Clone, Serialize)]
pub struct PauseStatus {
    pub at: String,
    /// `None` for a viewer with a tenant, since the user may be another tenant's or the host's.
    pub by: Option<String>,
}

/// One sink's status, in one capture or summed over all of them.
#[derive(Clone, Default, Serialize)]
pub struct SinkStatus {
    pub name: String,
    pub health: Health,
    pub paused: Option<PauseStatus>,
    /// The sink is retired, and listed only because it has dead letters.
    pub removed: bool,
    /// Events are kept for the sink, but no instance delivers to it.
    pub unserved: bool,
    /// Set while no running instance has the sink in its configuration.
    pub retires_in_seconds: Option<u64>,
    pub backlog: u64,
    /// The age of the oldest unsent change, which may still be in the database's log.
    pub oldest_age_seconds: Option<u64>,
    pub retrying: u64,
    pub dead: u64,
    pub instances: u64,
    /// Why a retrying event failed.
    #[serde(skip)]
    pub(super) error: Option<String>,
    /// Like `oldest_age_seconds`, without the tables that the log capture itself is behind on.
    #[serde(skip)]
    pub(super) oldest_queued_seconds: Option<u64>,
    /// How many events of the backlog have no time, and how many wait behind dead letters.
    #[serde(skip)]
    pub(super) untimed: u64,
    #[serde(skip)]
    pub(super) blocked: u64,
}

impl SinkStatus {
    pub(super) fn add(&mut self, other: &Self) {
        self.removed &= other.removed;
        self.retires_in_seconds = self.retires_in_seconds.into_iter().chain(other.retires_in_seconds).min();
        self.backlog += other.backlog;
        self.oldest_age_seconds = self.oldest_age_seconds.max(other.oldest_age_seconds);
        self.oldest_queued_seconds = self.oldest_queued_seconds.max(other.oldest_queued_seconds);
        self.untimed += other.untimed;
        self.blocked += other.blocked;
        self.paused = self.paused.take().or_else(|| other.paused.clone());
        self.retrying += other.retrying;
        self.dead += other.dead;
        self.error = self.error.take().or_else(|| other.error.clone());
    }
}

#[derive(Serialize)]
pub struct InstanceStatus {
    /// `host:pid`
    pub name: String,
    /// How many of each sink's 64 shards the instance leases, in the first capture that it serves.
    pub shards: BTreeMap<String, u32>,
    #[serde(skip)]
    id: i64,
}

pub(super) fn age(time: Timestamp) -> u64 {
    Timestamp::now().duration_since(time).as_secs().max(0).cast_unsigned()
}

/// Returns the published faults and `own`, without those that a viewer with this tenant may not know of.
pub(super) async fn visible_faults(sources: &Sources, own: &InstanceFaults, tenant: Option<&str>) -> InstanceFaults {
    let mut faults = InstanceFaults::default();
    if let Some(store) = &sources.stalls {
        let warn = |error: &Error| tracing::warn!(cause = error.to_string(), "cannot read the stalls");
        faults = store.faults().await.inspect_err(warn).unwrap_or_default();
    }
    faults.update(own);
    faults.stalls.retain(|stall| stall.task.sink.as_ref().is_none_or(|sink| is_visible(sources, sink, tenant)));
    if tenant.is_some() {
        faults.failed_reloads.clear();
    }
    faults
}

impl Operator<'_> {
    pub async fn status(&self) -> Result<Status> {
        self.status_with(&InstanceFaults::default()).await
    }

    /// An instance passes its `own` faults, since it may be unable to publish them.
    pub async fn status_with(&self, own: &InstanceFaults) -> Result<Status> {
        let tenant = self.tenant();
        let mut status = self.figures().await?;
        status.faults = visible_faults(self.sources, own, tenant.as_deref()).await;
        status.assess(&self.sources.settings.config, tenant.is_none());
        Ok(status)
    }

    /// Returns the status without the instances' faults or any verdict.
    async fn figures(&self) -> Result<Status> {
        let mut status = Status::default();
        if let Some(log) = self.sources.monitored_log() {
            status.log = Some(log.status(&self.sources.settings).await?);
        }
        if self.tenant().is_none() {
            status.backfills = backfill::statuses(self.sources).await?;
        }
        for admin in &self.admins {
            admin.add_instances(&mut status.instances).await?;
            status.captures.push(admin.backlogs(status.log.as_ref()).await?);
            status.divergences.extend(admin.divergences().await?);
            let held = admin.capture.stores.admin.held_totals(admin.tenant().as_deref()).await?;
            status.held += held.events;
            status.awaiting_review += held.awaiting_review;
            status.oldest_review_seconds = status.oldest_review_seconds.max(held.oldest.map(age));
        }
        for sink in status.captures.iter_mut().flat_map(|capture| &mut capture.sinks) {
            sink.instances = status.instances.iter().filter(|it| it.shards.contains_key(&sink.name)).count() as u64;
            sink.unserved = sink.instances == 0 && !sink.removed;
            match status.sinks.iter_mut().find(|total| total.name == sink.name) {
                Some(total) => total.add(sink),
                None => status.sinks.push(sink.clone()),
            }
        }
        for sink in &mut status.sinks {
            sink.unserved = sink.instances == 0 && !sink.removed;
        }
        Ok(status)
    }
}

impl TableAdmin<'_> {
    async fn add_instances(&self, instances: &mut Vec<InstanceStatus>) -> Result<()> {
        for leases in self.capture.stores.admin.live_leases().await?.chunk_by(|a, b| a.instance == b.instance) {
            let id = leases[0].instance;
            let name = leases[0].label.clone();
            let index = instances.iter().position(|instance| instance.id == id).unwrap_or_else(|| {
                instances.push(InstanceStatus { name, shards: BTreeMap::new(), id });
                instances.len() - 1
            });
            for sink in self.sinks.iter().filter(|sink| leases.iter().any(|lease| lease.sink == sink.id)) {
                let shards = leases.iter().filter(|lease| lease.sink == sink.id).map(|lease| lease.shards).sum();
                instances[index].shards.entry(sink.name.clone()).or_insert(shards);
            }
        }
        Ok(())
    }

    async fn backlogs(&self, log: Option<&LogStatus>) -> Result<CaptureStatus> {
        let totals = SinkStatus { name: self.capture.name.clone(), ..SinkStatus::default() };
        let mut capture = CaptureStatus { kind: self.capture.kind, totals, sinks: Vec::new() };
        let sink_presence = self.capture.stores.registry.sink_presence().await?;
        let retire_after = self.sources.settings.config.dispatch.retire_after;
        for sink in &self.sinks {
            let mut status = self.backlog(sink, log.filter(|_| capture.kind == SourceKind::Log)).await?;
            let unserved = sink_presence.iter().find(|it| it.sink == sink.id && sink.is_own && !it.is_served);
            status.retires_in_seconds =
                unserved.and_then(|it| it.unserved_for).map(|elapsed| retire_after.saturating_sub(elapsed).as_secs());
            if !status.removed || status.dead > 0 {
                capture.totals.add(&status);
                capture.sinks.push(status);
            }
        }
        capture.totals.paused = None;
        Ok(capture)
    }

    async fn backlog(&self, sink: &KnownSink, log: Option<&LogStatus>) -> Result<SinkStatus> {
        let queries = &self.capture.stores.admin;
        let tenant = self.tenant();
        let backlog = queries.backlog(sink.id, tenant.as_deref()).await?;
        let status = SinkStatus { name: sink.name.clone(), dead: backlog.dead, ..SinkStatus::default() };
        if sink.is_retired {
            return Ok(SinkStatus { removed: true, ..status });
        }
        let may_be_blocked = sink.dead_blocks && backlog.dead > 0;
        let written = backlog.oldest.and_then(|time| time.parse().ok());
        // An application's own time may be in the future, such as one of a wrong zone.
        let queued = written.into_iter().chain(backlog.first_seen).min().map(age);
        let wants = |table: &str| self.subscription(sink).is_none_or(|it| it.lists(table));
        let tables = log.iter().flat_map(|log| &log.waiting_tables).filter(|it| wants(&it.table));
        let pause = |Pause { at, by, .. }: &Pause| PauseStatus {
            at: format!("{:.0}", Timestamp::from_millisecond(*at).unwrap_or_default()),
            by: tenant.is_none().then(|| by.clone()),
        };
        Ok(SinkStatus {
            paused: sink.pause.as_ref().map(pause),
            backlog: backlog.events,
            oldest_age_seconds: tables.map(|it| age(it.since)).max().max(queued),
            oldest_queued_seconds: queued,
            untimed: if written.is_none() { backlog.events } else { 0 },
            blocked: if may_be_blocked { queries.blocked_by_dead(sink.id, tenant.as_deref()).await? } else { 0 },
            retrying: backlog.retrying,
            error: backlog.error,
            ..status
        })
    }
}
