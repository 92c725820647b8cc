//! Judges a `Status`: what is wrong, how badly, and what to do about it. The console, `status`, `sinks list` and the
//! metrics all show this one verdict.

use std::time::Duration;

use bytesize::ByteSize;
use serde::Serialize;

use super::divergence::DivergenceStatus;
use super::status::{CaptureStatus, age};
use super::{SinkStatus, Status, count_events};
use crate::config::Config;
use crate::runtime::stall::Stall;
use crate::source::SourceKind;
use crate::source::log::LogStatus;

/// A backlog whose events have no times also counts as late from this size on, since it may be older than it seems.
const LATE_EVENTS: u64 = 1000;
const SEE_MORE: &str = "Changes may arrive late. An operator without a tenant sees why.";

/// Ordered from best to worst.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Health {
    Removed,
    #[default]
    Healthy,
    /// There are dead letters, but all other events are delivered.
    Dead,
    /// A failover or a restore may have lost commits, but delivery continues.
    Diverged,
    /// An instance could not load the present files or schema, and goes on with what it had.
    Outdated,
    Behind,
    Paused,
    Failing,
    /// No running instance has the sink in its configuration.
    Unserved,
    Stalled,
    Stopped,
}

impl std::fmt::Display for Health {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Serialize)]
pub struct Finding {
    pub health: Health,
    pub what: String,
    /// The error that the sink or the database reported.
    pub error: Option<String>,
    pub advice: &'static str,
    pub sink: Option<String>,
    /// The cause is dead letters.
    pub has_dead_letters: bool,
}

impl Finding {
    fn new(health: Health, what: impl Into<String>, advice: &'static str) -> Self {
        Self { health, what: what.into(), error: None, advice, sink: None, has_dead_letters: false }
    }

    /// Errors concern all tenants, so a viewer with a tenant gets none.
    pub fn of_stall(stall: &Stall, sees_all: bool) -> Self {
        if !sees_all {
            return Self::new(Health::Stalled, stall.task.to_string(), SEE_MORE);
        }
        let advice = if stall.permanent {
            "Retrying will not help, so an operator has to remove the cause. Delivery then continues where it stopped."
        } else {
            "Check the database, and look for a transaction that holds a lock. Delivery goes on where it stopped."
        };
        Self { error: Some(stall.cause()), ..Self::new(Health::Stalled, stall.to_string(), advice) }
    }
}

fn duration(seconds: u64) -> humantime::FormattedDuration {
    humantime::format_duration(Duration::from_secs(seconds))
}

fn worst<'a>(findings: impl IntoIterator<Item = &'a Finding>) -> Health {
    findings.into_iter().map(|finding| finding.health).max().unwrap_or_default()
}

/// Returns a finding if the sink's own backlog is late.
fn backlog_finding(sink: &SinkStatus, config: &Config) -> Option<Finding> {
    let SinkStatus { name, backlog, blocked, .. } = sink;
    if *blocked > 0 {
        let advice = "The sink has `on-dead = \"block\"`. Replay or discard the dead letters, and their keys go on.";
        let what = format!("{name} has {} waiting behind dead letters", count_events(*blocked));
        return Some(Finding { has_dead_letters: true, ..Finding::new(Health::Behind, what, advice) });
    }
    let oldest = sink.oldest_queued_seconds.filter(|age| Duration::from_secs(*age) >= config.dispatch.behind_after);
    if oldest.is_none() && sink.untimed < LATE_EVENTS {
        return None;
    }
    let advice = if config.sinks.iter().any(|it| it.name == *name && it.request_interval.is_some()) {
        "The sink has a `rate`. Raise that, or its `batch`, if the receiver can take more."
    } else {
        "The sink takes events more slowly than they are written. Check the receiver, and raise the sink's \
         `concurrency` or `batch` if it can take more."
    };
    let size = if *backlog > 0 { format!(" by {}", count_events(*backlog)) } else { String::new() };
    let oldest = oldest.map(|age| format!(", and its oldest unsent change is {} old", duration(age)));
    Some(Finding::new(Health::Behind, format!("{name} is behind{size}{}", oldest.unwrap_or_default()), advice))
}

fn sink_findings(sink: &SinkStatus, config: &Config) -> Vec<Finding> {
    let SinkStatus { name, removed, retrying, dead, .. } = sink;
    let delivery = if let Some(seconds) = sink.retires_in_seconds {
        let advice = "Put it back in the files before then, and it gets its events. If it is gone for good, \
                      run `afterword sinks retire` with its name.";
        let time = duration(if seconds > 60 { seconds - seconds % 60 } else { seconds });
        Some(Finding::new(Health::Unserved, format!("{name} is unserved, and will be retired in {time}"), advice))
    } else if let Some(pause) = &sink.paused {
        let advice = "Its events wait in order, and spend no attempts, until it is resumed.";
        let by = pause.by.as_ref().map(|by| format!(" by {by}")).unwrap_or_default();
        Some(Finding::new(Health::Paused, format!("{name} was paused{by} at {}", pause.at), advice))
    } else if sink.unserved {
        let advice = "Start `afterword serve` with this sink. Its events wait until then.";
        Some(Finding::new(Health::Stopped, format!("No instance delivers to {name}"), advice))
    } else if *retrying > 0 {
        let advice = "Check the receiver. These events are tried again by themselves, and keep their order.";
        let what = format!("{name} is failing on {}", count_events(*retrying));
        Some(Finding { error: sink.error.clone(), ..Finding::new(Health::Failing, what, advice) })
    } else {
        backlog_finding(sink, config)
    };
    let advice = if *removed {
        "The sink is no longer configured. Discard them, or bring it back and replay them."
    } else {
        "They are not sent again by themselves. Fix the cause and replay them, or discard them."
    };
    let dead_letters = (*dead > 0).then(|| Finding {
        has_dead_letters: true,
        ..Finding::new(Health::Dead, format!("{} died at {name}", count_events(*dead)), advice)
    });
    delivery.into_iter().chain(dead_letters).map(|it| Finding { sink: Some(name.clone()), ..it }).collect()
}

/// Returns a finding if the log's changes do not reach the sinks, or only late.
fn reading_finding(log: &LogStatus, config: &Config) -> Option<Finding> {
    let finding =
        |health, what: &str, advice| Some(Finding { error: log.problem.clone(), ..Finding::new(health, what, advice) });
    if log.is_lost {
        let advice = "Run `afterword log reset`. It takes new snapshots, but rows deleted in the gap get no event.";
        return finding(Health::Stopped, "The log's slot or position is lost, and changes were missed", advice);
    }
    if log.problem.is_some() {
        return finding(
            Health::Failing,
            "The log capture has an error",
            "Run `afterword check`, and fix what it names.",
        );
    }
    if log.reader.is_none() {
        let advice = "Start `afterword serve` with a sink. The server keeps its log until then.";
        return finding(Health::Stopped, "No instance reads the log", advice);
    }
    let oldest = log.waiting_tables.iter().min_by_key(|it| it.since)?;
    let seconds = Some(age(oldest.since)).filter(|age| Duration::from_secs(*age) >= config.dispatch.behind_after)?;
    let (cause, advice) = if oldest.awaits_snapshot {
        ("for its snapshot", "Tables are read one at a time, as fast as the sinks take their rows.")
    } else {
        ("to catch up", "Its changes are being read from the log again.")
    };
    let what = format!("{} is behind: it has waited {} {cause}", oldest.table, duration(seconds));
    let waits_for = log.snapshot.as_ref().and_then(|it| it.waits_for.as_ref());
    Some(Finding {
        error: waits_for.map(|it| format!("the snapshot waits for {it}")),
        ..Finding::new(Health::Behind, what, advice)
    })
}

fn retention_finding(log: &LogStatus) -> Option<Finding> {
    let retained = format!("The capture retains more than `warn-lag`: {} of log", ByteSize(log.retained_bytes?));
    let advice =
        "Check the server's free disk, and look for a long transaction or a snapshot that holds the capture back.";
    log.is_past_warn_lag.then(|| Finding::new(Health::Behind, retained, advice))
}

fn reload_finding(instance: &str) -> Finding {
    let advice = "It goes on with what it could load, and may deny a table. Its log and `afterword check` show what is \
                  wrong. Fix that, and send it SIGHUP.";
    Finding::new(Health::Outdated, format!("{instance} could not load the files or the schema"), advice)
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

impl Status {
    /// Sets the findings, and the health of the whole, of each sink and of each capture.
    pub(super) fn assess(&mut self, config: &Config, sees_all: bool) {
        let reading = self.log.as_ref().and_then(|log| reading_finding(log, config));
        let mut findings =
            Vec::from_iter(reading.clone().into_iter().chain(self.log.as_ref().and_then(retention_finding)));
        let log_health = worst(&findings);
        if !sees_all && !findings.is_empty() {
            findings = vec![Finding::new(log_health, "The log capture needs attention", SEE_MORE)];
        }
        findings.extend(self.divergences.iter().map(|it| divergence_finding(it, sees_all)));
        findings.extend(self.faults.stalls.iter().map(|stall| Finding::of_stall(stall, sees_all)));
        findings.extend(self.faults.failed_reloads.iter().map(|instance| reload_finding(instance)));
        if sees_all && !self.captures.is_empty() && self.sinks.iter().all(|sink| sink.removed) {
            let advice = "Events wait until you add one under `[sinks]` and reload.";
            findings.push(Finding::new(Health::Stopped, "There is no sink", advice));
        }

        // What keeps a capture from yielding events keeps each of its sinks from getting them.
        let source_health = |capture: &CaptureStatus, sink: &str| {
            let stalls =
                self.faults.stalls.iter().map(|stall| &stall.task).filter(|task| task.capture == capture.totals.name);
            let is_stalled = stalls.clone().any(|task| task.sink.as_ref().is_none_or(|name| name == sink));
            let is_stopped = self.divergences.iter().any(|it| it.capture == capture.totals.name && it.error.is_some());
            let causes = [(is_stalled, Health::Stalled), (is_stopped, Health::Stopped)];
            let causes = causes.into_iter().filter_map(|(applies, health)| applies.then_some(health));
            causes.chain(reading.as_ref().filter(|_| capture.kind == SourceKind::Log).map(|it| it.health)).max()
        };
        let mut capture_healths = Vec::new();
        for capture in &self.captures {
            let sinks = capture.sinks.iter().filter(|sink| !sink.removed);
            let of_sinks =
                sinks.flat_map(|sink| [Some(worst(&sink_findings(sink, config))), source_health(capture, &sink.name)]);
            let health = of_sinks.flatten().max().unwrap_or(if sees_all { Health::Stopped } else { Health::Healthy });
            capture_healths.push(if capture.kind == SourceKind::Log { health.max(log_health) } else { health });
        }
        for sink in &mut self.sinks {
            let own = sink_findings(sink, config);
            let captures = self.captures.iter().filter(|it| it.sinks.iter().any(|other| other.name == sink.name));
            let health = captures.filter_map(|it| source_health(it, &sink.name)).fold(worst(&own), Health::max);
            sink.health = if sink.removed { Health::Removed } else { health };
            findings.extend(own);
        }
        for (capture, health) in self.captures.iter_mut().zip(capture_healths) {
            capture.totals.health = health;
        }
        findings.sort_by_key(|finding| std::cmp::Reverse(finding.health));
        self.health = worst(&findings);
        self.findings = findings;
    }
}
