//! The status of delivery as recorded in the database: backlogs, instances, stalls and the log capture.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::Serialize;

use super::divergence::DivergenceStatus;
use super::{Operator, TableAdmin};
use crate::error::{Error, Result};
use crate::runtime::stall::Stall;
use crate::source::log::LogStatus;

#[derive(Default, Serialize)]
pub struct Status {
    pub sinks: Vec<SinkStatus>,
    pub held: u64,
    /// How many change sets await review, and for how long the oldest has.
    pub awaiting_review: u64,
    pub oldest_review_seconds: Option<u64>,
    pub instances: Vec<InstanceStatus>,
    /// `None` unless a rule reads the log.
    pub log: Option<LogStatus>,
    pub stalls: Vec<Stall>,
    pub divergences: Vec<DivergenceStatus>,
    /// Each capture's own sink statuses, in the order of `Operator::admins`.
    #[serde(skip)]
    pub(super) by_capture: Vec<Vec<SinkStatus>>,
}

/// One sink's status, in one capture or summed over all of them.
#[derive(Clone, Default, Serialize)]
pub struct SinkStatus {
    pub name: String,
    /// The sink is retired, and listed only because it has dead letters.
    pub removed: bool,
    /// Events are kept for the sink, but no instance delivers to it.
    pub unserved: bool,
    /// Set while no running instance has the sink in its configuration.
    pub retires_in_seconds: Option<u64>,
    pub backlog: u64,
    pub oldest_age_seconds: Option<u64>,
    pub retrying: u64,
    pub dead: u64,
    pub instances: u64,
    /// Why a retrying event failed.
    #[serde(skip)]
    pub(super) error: Option<String>,
}

impl SinkStatus {
    pub(super) fn add(&mut self, other: &Self) {
        self.removed &= other.removed;
        self.retires_in_seconds = self.retires_in_seconds.into_iter().chain(other.retires_in_seconds).min();
        self.backlog += other.backlog;
        self.oldest_age_seconds = self.oldest_age_seconds.max(other.oldest_age_seconds);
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

fn age(time: Timestamp) -> u64 {
    Timestamp::now().duration_since(time).as_secs().max(0).cast_unsigned()
}

impl Operator<'_> {
    pub async fn status(&self) -> Result<Status> {
        let mut status = Status::default();
        for admin in &self.admins {
            admin.add_instances(&mut status.instances).await?;
            status.by_capture.push(admin.backlogs().await?);
            status.divergences.extend(admin.divergences().await?);
            let held = admin.capture.stores.admin.held_totals(admin.tenant().as_deref()).await?;
            status.held += held.events;
            status.awaiting_review += held.awaiting_review;
            status.oldest_review_seconds = status.oldest_review_seconds.max(held.oldest.map(age));
        }
        for sink in status.by_capture.iter_mut().flatten() {
            sink.instances = status.instances.iter().filter(|it| it.shards.contains_key(&sink.name)).count() as u64;
            match status.sinks.iter_mut().find(|total| total.name == sink.name) {
                Some(total) => total.add(sink),
                None => status.sinks.push(sink.clone()),
            }
        }
        for sink in &mut status.sinks {
            sink.unserved = sink.instances == 0 && !sink.removed;
        }
        if let Some(log) = self.sources.monitored_log() {
            status.log = Some(log.status(&self.sources.settings).await?);
        }
        if let Some(store) = self.sources.stalls.clone() {
            let warn = |error: &Error| tracing::warn!(cause = error.to_string(), "cannot read the stalls");
            status.stalls = store.stalls().await.inspect_err(warn).unwrap_or_default();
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

    async fn backlogs(&self) -> Result<Vec<SinkStatus>> {
        let mut backlogs = Vec::new();
        let sink_presence = self.capture.stores.registry.sink_presence().await?;
        for sink in &self.sinks {
            let backlog = self.capture.stores.admin.backlog(sink.id, self.tenant().as_deref()).await?;
            let name = sink.name.clone();
            let removed = sink.is_retired;
            let mut status = SinkStatus { name, removed, dead: backlog.dead, ..SinkStatus::default() };
            if !removed {
                let oldest = backlog.oldest.and_then(|time| time.parse::<Timestamp>().ok());
                status.backlog = backlog.events;
                status.oldest_age_seconds = oldest.map(age);
                status.retrying = backlog.retrying;
                status.error = backlog.error;
                let unserved = sink_presence.iter().find(|it| it.sink == sink.id && sink.is_own && !it.is_served);
                let seconds_left =
                    |elapsed| self.sources.settings.config.dispatch.retire_after.saturating_sub(elapsed).as_secs();
                status.retires_in_seconds = unserved.and_then(|it| it.unserved_for).map(seconds_left);
            }
            backlogs.extend((!removed || status.dead > 0).then_some(status));
        }
        Ok(backlogs)
    }
}
