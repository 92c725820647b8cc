//! The console's overview: the status, the health of each capture and sink, and advice on each problem.

use std::time::Duration;

use bytesize::ByteSize;
use serde::Serialize;

use super::divergence::DivergenceStatus;
use super::status::InstanceStatus;
use super::{Operator, SinkStatus, StatsOrStalls, published_stalls, stats_or_stalls};
use crate::api::caller::Context;
use crate::error::Result;
use crate::runtime::activity::Series;
use crate::runtime::metrics::Metrics;
use crate::runtime::stall::Stall;
use crate::source::log::LogStatus;
use crate::source::{SourceKind, Sources};

/// A backlog counts as late once its oldest event is this old.
const LATE_SECONDS: u64 = 60;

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
    health: Health,
    /// Recent deliveries by this process. `None` for a viewer with a tenant.
    activity: Option<Series>,
}

/// Ordered from best to worst.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
enum Health {
    Removed,
    Healthy,
    /// There are dead letters, but all other events are delivered.
    Dead,
    /// A failover or a restore may have lost commits, but delivery continues.
    Diverged,
    Behind,
    Failing,
    /// No running instance has the sink in its configuration.
    Unserved,
    Stalled,
    Stopped,
}

#[derive(Serialize)]
struct Finding {
    health: Health,
    what: String,
    /// The error that the sink or the database reported.
    error: Option<String>,
    advice: &'static str,
    /// The sink and the capture in which to find the affected events.
    sink: Option<String>,
    capture: Option<String>,
}

impl Finding {
    fn new(health: Health, what: impl Into<String>, advice: &'static str) -> Self {
        Self { health, what: what.into(), error: None, advice, sink: None, capture: None }
    }
}

fn count_events(count: u64) -> String {
    format!("{count} event{}", if count == 1 { "" } else { "s" })
}

fn sink_findings(sink: &SinkStatus) -> Vec<Finding> {
    let SinkStatus { name, removed, backlog, retrying, dead, .. } = sink;
    let finding =
        |health, what: String, advice| Finding { sink: Some(name.clone()), ..Finding::new(health, what, advice) };
    let delivery = if let Some(seconds) = sink.retires_in_seconds {
        let advice = "Put it back in the files before then, and it gets its events. If it is gone for good, \
                      run `afterword sinks retire` with its name.";
        let time = humantime::format_duration(Duration::from_mins(seconds.div_ceil(60)));
        Some(finding(Health::Unserved, format!("{name} is unserved, and will be retired within {time}"), advice))
    } else if sink.instances == 0 && !removed {
        let advice = "Start `afterword serve` with this sink. Its events wait until then.";
        Some(finding(Health::Stopped, format!("No instance delivers to {name}"), advice))
    } else if *retrying > 0 {
        let advice = "Check the receiver. These events are tried again by themselves, and keep their order.";
        let what = format!("{name} is failing on {}", count_events(*retrying));
        Some(Finding { error: sink.error.clone(), ..finding(Health::Failing, what, advice) })
    } else if sink.oldest_age_seconds.is_some_and(|age| age >= LATE_SECONDS) {
        let advice = "A key's timeline shows what it waits for. If the receiver is only slow, raise the sink's \
                      `concurrency` or `batch`, or add an instance.";
        Some(finding(Health::Behind, format!("{name} is behind by {}", count_events(*backlog)), advice))
    } else {
        None
    };
    let advice = if *removed {
        "The sink is no longer configured. Discard them, or bring it back and replay them."
    } else {
        "They are not sent again by themselves. Fix the cause and replay them, or discard them."
    };
    let dead_letters =
        (*dead > 0).then(|| finding(Health::Dead, format!("{} died at {name}", count_events(*dead)), advice));
    delivery.into_iter().chain(dead_letters).collect()
}

fn sink_health(sink: &SinkStatus) -> Health {
    let worst = sink_findings(sink).iter().map(|finding| finding.health).max();
    if sink.removed { Health::Removed } else { worst.unwrap_or(Health::Healthy) }
}

fn log_findings(log: &LogStatus) -> Vec<Finding> {
    let reading = if log.is_lost {
        let advice = "Run `afterword log reset`. It takes new snapshots, but rows deleted in the gap get no event.";
        Some(Finding::new(Health::Stopped, "The server has discarded log that the capture had not read", advice))
    } else if log.problem.is_some() {
        let advice = "Run `afterword check`, and fix what it names.";
        Some(Finding::new(Health::Failing, "The log capture has an error", advice))
    } else {
        let advice = "Start `afterword serve` with a sink. The server keeps its log until then.";
        log.reader.is_none().then(|| Finding::new(Health::Stopped, "No instance reads the log", advice))
    };
    let retained = format!("The server keeps {} of log for the capture", ByteSize(log.retained_bytes));
    let advice =
        "Check the server's free disk, and look for a long transaction or a snapshot that holds the capture back.";
    let lag = log.is_past_warn_lag.then(|| Finding::new(Health::Behind, retained, advice));
    reading.map(|it| Finding { error: log.problem.clone(), ..it }).into_iter().chain(lag).collect()
}

/// Event ids and errors concern all tenants, so a viewer with a tenant gets only a generic finding.
fn divergence_finding(divergence: &DivergenceStatus, sees_all: bool) -> Finding {
    let (health, advice) = if divergence.error.is_some() {
        (Health::Stopped, "The database may have gone back in time. Apply the fix, and delivery goes on.")
    } else {
        let advice = "Delivery goes on. Consumers may hold events of commits that no longer exist, \
                      so compare their copies with the tables.";
        (Health::Diverged, advice)
    };
    if !sees_all {
        let advice = "An operator without a tenant sees more.";
        return Finding::new(health, "The database may have gone back in time", advice);
    }
    Finding { error: divergence.error.clone(), ..Finding::new(health, divergence.summary(), advice) }
}

fn stall_finding(stall: &Stall, sees_all: bool) -> Finding {
    if !sees_all {
        let advice = "Changes may arrive late. An operator without a tenant sees why.";
        return Finding::new(Health::Stalled, format!("Stalled: {}", stall.task), advice);
    }
    let advice = if stall.permanent {
        "Retrying will not fix this error. Remove its cause, and delivery continues where it stopped."
    } else {
        "Check the database, and look for a transaction that holds a lock. Delivery goes on where it stopped."
    };
    Finding { error: Some(stall.cause()), ..Finding::new(Health::Stalled, format!("Stalled: {stall}"), advice) }
}

/// Replaces this instance's published stalls with its current ones, which it may be unable to publish.
fn with_own_stalls(mut published: Vec<Stall>, sources: &Sources, metrics: &Metrics) -> Vec<Stall> {
    let own = metrics.tasks.stalls(sources.settings.config.dispatch.stall_after);
    published.retain(|stall| !own.iter().any(|it| it.instance == stall.instance));
    published.extend(own);
    published
}

impl Overview {
    pub async fn gather(sources: &Sources, viewer: Context<'_>, metrics: &Metrics) -> Result<Self> {
        let stats = async { Operator::as_viewer(sources, Some(viewer)).await?.overview(metrics).await };
        let stores = Vec::from_iter(sources.stalls.clone());
        let stalls = || async { with_own_stalls(published_stalls(&stores).await, sources, metrics) };
        Ok(match stats_or_stalls(stats, stalls).await? {
            StatsOrStalls::Stats(overview) => overview,
            StatsOrStalls::Stalls(stalls, _) => {
                let findings = stalls.iter().map(|stall| stall_finding(stall, viewer.tenant().is_none())).collect();
                Self { findings, ..Self::default() }
            }
        })
    }
}

impl Operator<'_> {
    async fn overview(&self, metrics: &Metrics) -> Result<Overview> {
        let status = self.status().await?;
        let sees_all = self.admins.iter().all(|admin| admin.tenant().is_none());
        let stalls = with_own_stalls(status.stalls, self.sources, metrics);
        let mut findings = status.log.as_ref().map(log_findings).unwrap_or_default();
        let log_health = findings.iter().map(|finding| finding.health).max();
        if !sees_all {
            let advice = "Changes may arrive late. An operator without a tenant sees why.";
            let generic = log_health.map(|health| Finding::new(health, "The log capture needs attention", advice));
            findings = Vec::from_iter(generic);
        }
        findings.extend(status.divergences.iter().map(|it| divergence_finding(it, sees_all)));
        findings.extend(stalls.iter().map(|stall| stall_finding(stall, sees_all)));
        for sink in &status.sinks {
            let severity = |sinks: &Vec<SinkStatus>| {
                sinks.iter().find(|it| it.name == sink.name).map(|it| (it.retrying, it.oldest_age_seconds))
            };
            let worst = self.admins.iter().zip(&status.by_capture).max_by_key(|(_, sinks)| severity(sinks));
            let capture = worst.map(|(admin, _)| &admin.capture.name);
            findings.extend(sink_findings(sink).into_iter().map(|it| Finding { capture: capture.cloned(), ..it }));
        }
        if !self.admins.is_empty() && status.sinks.iter().all(|sink| sink.removed) {
            let advice = "Events wait until you add one under `[sinks]` and reload.";
            findings.push(Finding::new(Health::Stopped, "There is no sink", advice));
        }
        if sees_all && metrics.reload_failed.get() > 0 {
            let advice = "This instance runs with the old ones. `afterword check` shows what is wrong.";
            findings.push(Finding::new(Health::Stopped, "The files or the schema could not be loaded", advice));
        }
        findings.sort_by_key(|finding| std::cmp::Reverse(finding.health));

        let mut captures = Vec::new();
        for (admin, sinks) in self.admins.iter().zip(&status.by_capture) {
            let name = &admin.capture.name;
            let mut stats = SinkStatus { name: name.clone(), ..SinkStatus::default() };
            for sink in sinks {
                stats.add(sink);
            }
            let own = log_health.filter(|_| admin.capture.kind == SourceKind::Log);
            let health = sinks.iter().filter(|sink| !sink.removed).map(sink_health).chain(own).max();
            let health = health.max(stalls.iter().any(|stall| stall.task.capture == *name).then_some(Health::Stalled));
            let activity = sees_all.then(|| metrics.activity.series(|capture, _| capture == name));
            captures.push(Component { stats, health: health.unwrap_or(Health::Stopped), activity });
        }
        let is_stalled = |sink: &String| stalls.iter().any(|stall| stall.task.sink.as_ref() == Some(sink));
        let component = |stats: SinkStatus| Component {
            health: if is_stalled(&stats.name) { Health::Stalled } else { sink_health(&stats) },
            activity: sees_all.then(|| metrics.activity.series(|_, sink| sink == stats.name)),
            stats,
        };
        Ok(Overview {
            findings,
            captures,
            sinks: status.sinks.into_iter().map(component).collect(),
            held: status.held,
            awaiting_review: status.awaiting_review,
            instances: sees_all.then_some(status.instances),
            log: status.log.filter(|_| sees_all),
        })
    }
}
