//! Where delivery stands, as the database knows it.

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
    pub instances: Vec<InstanceStatus>,
    /// `None` unless a rule reads the log.
    pub log: Option<LogStatus>,
    pub stalls: Vec<Stall>,
    pub divergences: Vec<DivergenceStatus>,
    /// The sinks of each capture by itself, in the order of the operator's desks.
    #[serde(skip)]
    pub(super) by_capture: Vec<Vec<SinkStatus>>,
}

/// Over all captures.
#[derive(Clone, Default, Serialize)]
pub struct SinkStatus {
    pub name: String,
    /// It is listed for its dead letters alone.
    pub removed: bool,
    /// Events wait for it, and no instance delivers to it.
    pub unserved: bool,
    /// Set while the instances that run do not have it in their files.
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
    /// How many of each sink's 64 shards it holds, in the first capture that it serves.
    pub shards: BTreeMap<String, u32>,
    #[serde(skip)]
    id: i64,
}

impl Operator<'_> {
    pub async fn status(&self) -> Result<Status> {
        let mut status = Status::default();
        for desk in &self.desks {
            desk.add_instances(&mut status.instances).await?;
            status.by_capture.push(desk.backlogs().await?);
            status.divergences.extend(desk.divergences().await?);
            status.held += desk.capture.outbox.held_events(desk.tenant().as_deref()).await?;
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
        if let Some(log) = self.sources.watched_log() {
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
        for own in self.capture.outbox.live_leases().await?.chunk_by(|a, b| a.instance == b.instance) {
            let id = own[0].instance;
            let name = own[0].label.clone();
            let place = instances.iter().position(|instance| instance.id == id).unwrap_or_else(|| {
                instances.push(InstanceStatus { name, shards: BTreeMap::new(), id });
                instances.len() - 1
            });
            for sink in self.sinks.iter().filter(|sink| own.iter().any(|lease| lease.sink == sink.id)) {
                let shards = own.iter().filter(|lease| lease.sink == sink.id).map(|lease| lease.shards).sum();
                instances[place].shards.entry(sink.name.clone()).or_insert(shards);
            }
        }
        Ok(())
    }

    async fn backlogs(&self) -> Result<Vec<SinkStatus>> {
        let mut backlogs = Vec::new();
        let sink_presence = self.capture.outbox.sink_presence().await?;
        for sink in &self.sinks {
            let backlog = self.capture.outbox.backlog(sink.id, self.tenant().as_deref()).await?;
            let name = sink.name.clone();
            let removed = sink.is_retired;
            let mut status = SinkStatus { name, removed, dead: backlog.dead, ..SinkStatus::default() };
            if !removed {
                let oldest = backlog.oldest.and_then(|time| time.parse::<Timestamp>().ok());
                let age = |time| Timestamp::now().duration_since(time).as_secs().max(0).cast_unsigned();
                (status.backlog, status.oldest_age_seconds) = (backlog.events, oldest.map(age));
                (status.retrying, status.error) = (backlog.retrying, backlog.error);
                let unserved = sink_presence.iter().find(|it| it.sink == sink.id && sink.is_own && !it.is_served);
                let left = |spent| self.sources.settings.config.dispatch.retire_after.saturating_sub(spent).as_secs();
                status.retires_in_seconds = unserved.and_then(|it| it.unserved_for).map(left);
            }
            backlogs.extend((!removed || status.dead > 0).then_some(status));
        }
        Ok(backlogs)
    }
}
