//! The console's overview: the status as its viewer may see it, with this instance's recent activity.

use serde::Serialize;

use super::status::{InstanceStatus, visible_faults};
use super::{Finding, Operator, SinkStatus, StatsOrStalls, stats_or_stalls};
use crate::api::caller::Context;
use crate::error::Result;
use crate::runtime::activity::Series;
use crate::runtime::metrics::Metrics;
use crate::source::Sources;
use crate::source::log::LogStatus;
use crate::store::InstanceFaults;

#[derive(Default, Serialize)]
pub struct Overview {
    findings: Vec<Finding>,
    captures: Vec<Component>,
    sinks: Vec<Component>,
    held: u64,
    awaiting_review: u64,
    /// `instances` and `log` concern all tenants, so they are `None` for a viewer with a tenant.
    instances: Option<Vec<InstanceStatus>>,
    log: Option<LogStatus>,
}

/// The totals of one sink over all captures, or of one capture over all sinks.
#[derive(Serialize)]
struct Component {
    #[serde(flatten)]
    stats: SinkStatus,
    /// The viewer may pause, resume and retry this sink.
    may_control: bool,
    /// Recent deliveries by this process. `None` for a viewer with a tenant.
    activity: Option<Series>,
}

impl Overview {
    /// `own` are the faults of this instance.
    pub async fn gather(
        sources: &Sources,
        viewer: Context<'_>,
        metrics: &Metrics,
        own: &InstanceFaults,
    ) -> Result<Self> {
        let tenant = viewer.tenant();
        let stats = async { Operator::as_viewer(sources, Some(viewer)).await?.overview(metrics, own).await };
        let stalls = || async { visible_faults(sources, own, tenant.as_deref()).await.stalls };
        Ok(match stats_or_stalls(stats, stalls).await? {
            StatsOrStalls::Stats(overview) => overview,
            StatsOrStalls::Stalls(stalls, _) => {
                let findings = stalls.iter().map(|stall| Finding::of_stall(stall, tenant.is_none())).collect();
                Self { findings, ..Self::default() }
            }
        })
    }
}

impl Operator<'_> {
    async fn overview(&self, metrics: &Metrics, own: &InstanceFaults) -> Result<Overview> {
        let sees_all = self.tenant().is_none();
        let status = self.status_with(own).await?;
        let capture = |stats: SinkStatus| Component {
            activity: sees_all.then(|| metrics.activity.series(|capture, _| capture == stats.name)),
            may_control: false,
            stats,
        };
        let sink = |stats: SinkStatus| Component {
            activity: sees_all.then(|| metrics.activity.series(|_, sink| sink == stats.name)),
            may_control: !stats.removed && self.may_control(&stats.name),
            stats,
        };
        Ok(Overview {
            findings: status.findings,
            captures: status.captures.into_iter().map(|it| capture(it.totals)).collect(),
            sinks: status.sinks.into_iter().map(sink).collect(),
            held: status.held,
            awaiting_review: status.awaiting_review,
            instances: sees_all.then_some(status.instances),
            log: status.log.filter(|_| sees_all),
        })
    }
}
