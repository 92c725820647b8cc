//! The Prometheus metrics that `/metrics` serves. The only user-chosen label values are sink and capture names.

use std::sync::Arc;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use super::activity::{Activity, ActivityRing};
use super::stall::{Stall, Task, Tasks};

pub type Labels = Vec<(&'static str, String)>;

/// The name and help text of each sink counter, in the order of the fields of `SinkMetrics`.
const COUNTERS: [(&str, &str); 5] = [
    ("delivered_events", "Events that the sink accepted"),
    ("filtered_events", "Events skipped without being sent"),
    ("refused_requests", "Requests that the sink refused"),
    ("outage_requests", "Requests that found the sink down or overloaded"),
    ("died_events", "Events that became dead letters"),
];

/// The metrics of this process since it started. They survive a reload.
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
    pub rejected: Counter,
    pub unavailable: Counter,
    pub dead_letters: Counter,
    pub request_seconds: Histogram,
    pub activity: Arc<ActivityRing>,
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
        let [delivered, filtered, rejected, unavailable, dead_letters] =
            self.counters.each_ref().map(|it| it.get_or_create_owned(&labels));
        let request_seconds = self.request_seconds.get_or_create_owned(&labels);
        let activity = self.activity.ring(capture, name);
        let task = self.tasks.task(capture, Some(name));
        SinkMetrics { delivered, filtered, rejected, unavailable, dead_letters, request_seconds, activity, task }
    }

    pub fn registry(&self, is_database_up: bool, stalls: &[Stall]) -> Registry {
        let mut registry = Registry::with_prefix("afterword");
        registry.register("database_up", "Whether the database answered", ConstGauge::new(i64::from(is_database_up)));
        let help = "Whether the files or the schema cannot be loaded";
        registry.register("reload_failed", help, self.reload_failed.clone());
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
        registry
    }
}
