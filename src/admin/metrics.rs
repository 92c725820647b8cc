//! Registers the gauges that are read from the database, and so are the same on every instance.

use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;

use super::{SinkStatus, Status};
use crate::runtime::metrics::Labels;

pub fn register_status(registry: &mut Registry, status: &Status) {
    registry.register("held_events", "Events held by change sets", ConstGauge::new(status.held.cast_signed()));
    for (name, help, value) in [
        ("sets_awaiting_review", "Change sets that wait for a reviewer", status.awaiting_review),
        ("oldest_review_seconds", "The age of the first of them", status.oldest_review_seconds.unwrap_or(0)),
    ] {
        registry.register(name, help, ConstGauge::new(value.cast_signed()));
    }
    registry.register("instances", "Instances that deliver", ConstGauge::new(status.instances.len() as i64));
    if let Some(log) = &status.log {
        let is_up = log.reader.is_some() && log.problem.is_none();
        for (name, help, value) in [
            ("log_lag_bytes", "Log written since the capture's position", log.lag_bytes),
            ("log_retained_bytes", "Log that the server keeps for the slot", log.retained_bytes),
            ("log_past_warn_lag", "Whether more is retained than warn-lag", Some(log.is_past_warn_lag.into())),
            ("log_up", "Whether an instance reads the log without errors", Some(is_up.into())),
            ("log_snapshots_owed", "Tables that are still to be read", Some(log.snapshots_owed.len() as u64)),
        ] {
            if let Some(value) = value {
                registry.register(name, help, ConstGauge::new(value.cast_signed()));
            }
        }
    }
    let [health, sink_health] = [(); 2].map(|()| Family::<Labels, Gauge>::default());
    health.get_or_create(&vec![("state", status.health.to_string())]).set(1);
    for sink in &status.sinks {
        sink_health.get_or_create(&vec![("sink", sink.name.clone()), ("state", sink.health.to_string())]).set(1);
    }
    registry.register("health", "1 for the state that the status command reports", health);
    registry.register("sink_health", "1 for the state that the sink is in", sink_health);
    let mut gauge = |name, help, value: fn(&SinkStatus) -> u64| {
        let family = Family::<Labels, Gauge>::default();
        for sink in &status.sinks {
            family.get_or_create(&vec![("sink", sink.name.clone())]).set(value(sink).cast_signed());
        }
        registry.register(name, help, family);
    };
    gauge("backlog_events", "Events that the sink is still to get, without held events", |it| it.backlog);
    gauge("oldest_event_seconds", "The age of the first of them", |it| it.oldest_age_seconds.unwrap_or(0));
    gauge("retrying_events", "Events that have failed and will be tried again", |it| it.retrying);
    gauge("sink_paused", "Whether the sink is paused", |it| it.paused.is_some().into());
    gauge("dead_events", "Dead letters", |it| it.dead);
    gauge("sink_instances", "Instances that deliver to the sink", |it| it.instances);
}
