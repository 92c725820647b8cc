//! Wraps a sink to update its metrics and log its failures, and carries the settings for its scheduler.

use std::sync::Arc;
use std::time::Instant;

use super::scheduler::{FailedAttempt, READ_LIMIT, Reservation, Settings};
use crate::config::SinkConfig;
use crate::error::Result;
use crate::event::Event;
use crate::problem::without_controls;
use crate::runtime::metrics::SinkMetrics;
use crate::sink::{Failure, Outcome, Sink};
use crate::store::{Millis, SinkControls};

pub struct InstrumentedSink {
    name: String,
    sink: Arc<dyn Sink>,
    /// The store, and the sink's id there, from which all sources reserve the requests of its `rate`.
    rate_store: (Arc<dyn SinkControls>, i64),
    pub(super) metrics: SinkMetrics,
    pub(super) settings: Settings,
}

impl InstrumentedSink {
    pub fn new(
        config: &SinkConfig,
        sink: Arc<dyn Sink>,
        rate_store: (Arc<dyn SinkControls>, i64),
        metrics: SinkMetrics,
    ) -> Self {
        let SinkConfig { retries, on_outage, request_interval, .. } = *config;
        let settings = Settings {
            capacity: sink.capacity(),
            retries,
            on_outage,
            request_interval,
            read_limit: READ_LIMIT,
            has_journal: false,
        };
        Self { name: config.name.clone(), sink, rate_store, metrics, settings }
    }

    /// Returns in how many milliseconds the reserved span begins.
    pub(super) async fn reserve(&self, Reservation { span, horizon }: Reservation) -> Result<Millis> {
        let (controls, sink) = &self.rate_store;
        controls.reserve(*sink, span, horizon).await
    }

    pub(super) async fn send(&self, events: Vec<Arc<Event>>) -> Outcome {
        if let Some(error) = events.iter().find_map(|event| event.send_error.as_ref()) {
            return Outcome::All(Err(Failure::permanent(error)));
        }
        let count = events.len();
        let started = Instant::now();
        let outcome = self.sink.send(events).await;
        self.metrics.request_seconds.observe(started.elapsed().as_secs_f64());
        let accepted = outcome.accepted_count(count) as u64;
        if accepted > 0 {
            self.metrics.activity.record(accepted, true);
            self.metrics.delivered.inc_by(accepted);
        }
        if let Some(failure) = outcome.first_failure() {
            self.metrics.activity.record(count as u64 - accepted, false);
            let counter = if failure.is_rejection() { &self.metrics.rejected } else { &self.metrics.unavailable };
            counter.inc();
        }
        outcome
    }

    /// Logs one line for a request, however many of its events failed.
    pub(super) fn log_failures(&self, failures: &[FailedAttempt]) {
        let Some(FailedAttempt { event, attempts, is_dead, cause }) = failures.first() else { return };
        let sink = &*self.name;
        let table = &*event.aggregate;
        let op = event.op.as_str();
        let id = without_controls(&event.public_id().to_string());
        self.metrics.dead_letters.inc_by(failures.iter().filter(|failure| failure.is_dead).count() as u64);
        if *is_dead {
            tracing::error!(sink, table, op, id, attempts, cause, "the event is dead");
        } else {
            tracing::warn!(sink, table, op, id, attempts, cause, "delivery failed and will be retried");
        }
    }
}
