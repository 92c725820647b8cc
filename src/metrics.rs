//! What `/metrics` shows. The only labels that users choose are the names of sinks and captures.

use std::sync::Arc;

use prometheus_client::encoding::prometheus_text;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use crate::activity::{Activity, Tally};
use crate::operator::{SinkStatus, Status};
use crate::stall::{Stall, Task, Tasks};

pub use prometheus_text::CONTENT_TYPE;

type Labels = Vec<(&'static str, String)>;

/// In the order of `SinkMetrics`.
const COUNTERS: [(&str, &str); 5] = [
    ("delivered_events", "Events that the sink accepted"),
    ("filtered_events", "Events passed over unsent"),
    ("refused_requests", "Requests that the sink refused"),
    ("outage_requests", "Requests that found the sink down or overloaded"),
    ("died_events", "Events that became dead letters"),
];

/// What this process has done since it started. It outlasts a reload.
pub struct Metrics {
    counters: [Family<Labels, Counter>; COUNTERS.len()],
    request_seconds: Family<Labels, Histogram>,
    pub reload_failed: Gauge,
    pub reload_failures: Counter,
    pub pruned_events: Counter,
    pub pruned_sets: Counter,
    pub activity: Activity,
    pub tasks: Tasks,
}

pub struct SinkMetrics {
    pub delivered: Counter,
    pub filtered: Counter,
    pub refusals: Counter,
    pub outages: Counter,
    pub deaths: Counter,
    pub request_seconds: Histogram,
    pub tally: Arc<Tally>,
    pub task: Arc<Task>,
}

impl Metrics {
    pub fn new() -> Self {
        Self {
            counters: Default::default(),
            request_seconds: Family::new_with_constructor(|| Histogram::new(exponential_buckets(0.001, 4.0, 8))),
            reload_failed: Gauge::default(),
            reload_failures: Counter::default(),
            pruned_events: Counter::default(),
            pruned_sets: Counter::default(),
            activity: Activity::default(),
            tasks: Tasks::default(),
        }
    }

    pub fn sink(&self, capture: &str, name: &str) -> SinkMetrics {
        let labels = vec![("sink", name.to_owned())];
        let [delivered, filtered, refusals, outages, deaths] =
            self.counters.each_ref().map(|it| it.get_or_create_owned(&labels));
        let request_seconds = self.request_seconds.get_or_create_owned(&labels);
        SinkMetrics {
            delivered,
            filtered,
            refusals,
            outages,
            deaths,
            request_seconds,
            tally: self.activity.tally(capture, name),
            task: self.tasks.task(capture, Some(name)),
        }
    }

    pub fn render(
        &self,
        is_database_up: bool,
        status: Option<&Status>,
        stalls: &[Stall],
    ) -> Result<String, std::fmt::Error> {
        let mut registry = Registry::with_prefix("afterword");
        registry.register("database_up", "Whether the database answered", ConstGauge::new(i64::from(is_database_up)));
        registry.register(
            "reload_failed",
            "Whether the files or the schema cannot be loaded",
            self.reload_failed.clone(),
        );
        registry.register("reload_failures", "Reloads that failed, wholly or in part", self.reload_failures.clone());
        registry.register("pruned_events", "Outbox rows deleted by retention", self.pruned_events.clone());
        registry.register("pruned_change_sets", "Change sets deleted by retention", self.pruned_sets.clone());
        registry.register("request_seconds", "How long requests to the sink took", self.request_seconds.clone());
        for ((name, help), family) in COUNTERS.into_iter().zip(&self.counters) {
            registry.register(name, help, family.clone());
        }
        let stalled = Family::<Labels, Gauge>::default();
        for task in self.tasks.names() {
            let is_stalled = stalls.iter().any(|stall| stall.task == task);
            let labels = vec![("capture", task.capture), ("sink", task.sink.unwrap_or_default())];
            stalled.get_or_create(&labels).set(is_stalled.into());
        }
        registry.register("stalled", "Whether the capture or its sink makes no progress", stalled);
        status.into_iter().for_each(|status| register_status(&mut registry, status));
        let mut text = String::new();
        prometheus_text::encode(&mut text, &registry).map(|()| text)
    }
}

/// Every instance reports the same for these.
fn register_status(registry: &mut Registry, status: &Status) {
    registry.register("held_events", "Events held by change sets", ConstGauge::new(status.held.cast_signed()));
    registry.register("instances", "Instances that deliver", ConstGauge::new(status.instances.len() as i64));
    if let Some(log) = &status.log {
        for (name, help, value) in [
            ("log_retained_bytes", "Log that the server keeps for the slot", log.retained_bytes),
            ("log_lag_bytes", "Log written since the capture's position", log.lag_bytes),
            ("log_past_warn_lag", "Whether more is retained than warn-lag", log.is_past_warn_lag.into()),
            (
                "log_up",
                "Whether an instance reads the log without trouble",
                (log.reader.is_some() && log.problem.is_none()).into(),
            ),
            ("log_snapshots_owed", "Tables that are still to be read", log.snapshots_owed.len() as u64),
        ] {
            registry.register(name, help, ConstGauge::new(value.cast_signed()));
        }
    }
    let mut gauge = |name, help, value: fn(&SinkStatus) -> u64| {
        let family = Family::<Labels, Gauge>::default();
        for sink in &status.sinks {
            family.get_or_create(&vec![("sink", sink.name.clone())]).set(value(sink).cast_signed());
        }
        registry.register(name, help, family);
    };
    gauge("backlog_events", "Events that the sink is still to get, holds aside", |it| it.backlog);
    gauge("oldest_event_seconds", "The age of the first of them", |it| it.oldest_age_seconds.unwrap_or(0));
    gauge("retrying_events", "Events that have failed and will be tried again", |it| it.retrying);
    gauge("dead_events", "Dead letters", |it| it.dead);
    gauge("sink_instances", "Instances that deliver to the sink", |it| it.instances);
}
