//! The console's overview: the status as its viewer may see it, with this instance's recent activity.

use serde::Serialize;

use super::status::InstanceStatus;
use super::{Finding, Health, Operator, SinkStatus, StatsOrStalls, is_visible, published_stalls, stats_or_stalls};
use crate::api::caller::Context;
use crate::error::Result;
use crate::runtime::activity::Series;
use crate::runtime::metrics::Metrics;
use crate::runtime::stall::Stall;
use crate::source::Sources;
use crate::source::log::LogStatus;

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
    pub async fn gather(sources: &Sources, viewer: Context<'_>, metrics: &Metrics) -> Result<Self> {
        let tenant = viewer.tenant();
        // This instance may be unable to publish its own stalls, so its current ones replace the published ones.
        let with_own = |mut stalls: Vec<Stall>| {
            let own = metrics.tasks.stalls(sources.settings.config.dispatch.stall_after);
            stalls.retain(|stall| !own.iter().any(|it| it.instance == stall.instance));
            stalls.extend(own);
            stalls.retain(|it| it.task.sink.as_ref().is_none_or(|sink| is_visible(sources, sink, tenant.as_deref())));
            stalls
        };
        let stats = async { Operator::as_viewer(sources, Some(viewer)).await?.overview(metrics, with_own).await };
        let stores = Vec::from_iter(sources.stalls.clone());
        Ok(match stats_or_stalls(stats, || async { with_own(published_stalls(&stores).await) }).await? {
            StatsOrStalls::Stats(overview) => overview,
            StatsOrStalls::Stalls(stalls, _) => {
                let findings = stalls.iter().map(|stall| Finding::of_stall(stall, tenant.is_none())).collect();
                Self { findings, ..Self::default() }
            }
        })
    }
}

impl Operator<'_> {
    async fn overview(&self, metrics: &Metrics, with_own: impl Fn(Vec<Stall>) -> Vec<Stall>) -> Result<Overview> {
        let sees_all = self.tenant().is_none();
        let mut status = self.figures().await?;
        status.stalls = with_own(status.stalls);
        let advice = "This instance runs with the old ones. `afterword check` shows what is wrong.";
        let failed_reload = (sees_all && metrics.reload_failed.get() > 0)
            .then(|| Finding::new(Health::Stopped, "The files or the schema could not be loaded", advice));
        status.assess(&self.sources.settings.config, sees_all, Vec::from_iter(failed_reload));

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
