//! Where events go. A sink sends, and says what kind of failure it met; it never retries.

#[cfg(feature = "kafka")]
mod kafka;
mod lines;
mod nats;
mod signature;
mod webhook;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;

use crate::config::{SinkConfig, SinkTarget};
use crate::event::Event;
use crate::problem::Problems;
use crate::rules::Rules;

#[async_trait]
pub trait Sink: Send + Sync {
    fn capacity(&self) -> Capacity;
    /// Succeeds only once all of the events are accepted, in their order.
    async fn send(&self, events: Vec<Arc<Event>>) -> Result<(), Failure>;
}

#[derive(Clone, Copy)]
pub struct Capacity {
    /// Requests in flight.
    pub concurrency: usize,
    /// Events in one request.
    pub batch: usize,
}

#[derive(Debug)]
pub struct Failure {
    pub kind: FailureKind,
    /// Logged and stored, so it holds nothing of the payload, the answer's body or the URL.
    pub cause: String,
    pub retry_after: Option<Duration>,
    /// It would have met any event, where a missing topic, say, meets only some.
    pub is_of_whole_sink: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FailureKind {
    /// The event may be at fault.
    Refused,
    /// The sink is down or overloaded.
    Outage,
    /// The connection broke before an answer, which the sink or the event may have caused.
    Reset,
    /// No complete answer came in time, which likewise either may have caused.
    Timeout,
    /// No attempt at this event can succeed.
    Permanent,
}

impl Failure {
    pub fn refused(cause: impl Into<String>) -> Self {
        Self { kind: FailureKind::Refused, cause: cause.into(), retry_after: None, is_of_whole_sink: false }
    }

    pub fn permanent(cause: impl Into<String>) -> Self {
        Self { kind: FailureKind::Permanent, cause: cause.into(), retry_after: None, is_of_whole_sink: false }
    }

    pub fn reset(cause: impl Into<String>) -> Self {
        Self { kind: FailureKind::Reset, cause: cause.into(), retry_after: None, is_of_whole_sink: false }
    }

    pub fn timeout() -> Self {
        Self { kind: FailureKind::Timeout, cause: "timed out".into(), retry_after: None, is_of_whole_sink: false }
    }

    /// An outage of the whole sink.
    pub fn down(cause: impl Into<String>) -> Self {
        Self { is_of_whole_sink: true, ..Self::outage(cause) }
    }

    pub fn outage(cause: impl Into<String>) -> Self {
        Self { kind: FailureKind::Outage, cause: cause.into(), retry_after: None, is_of_whole_sink: false }
    }
}

/// Opens nothing yet, so `check` can call it.
pub fn build(config: &SinkConfig, type_prefix: &str, rules: &Rules, problems: &mut Problems) -> Option<Arc<dyn Sink>> {
    Some(match &config.target {
        SinkTarget::Webhook(webhook) => Arc::new(webhook::Webhook::new(config, webhook, rules, problems)?),
        SinkTarget::Nats(nats) => Arc::new(nats::Nats::new(config, nats, type_prefix, rules, problems)?),
        #[cfg(feature = "kafka")]
        SinkTarget::Kafka(kafka) => Arc::new(kafka::Kafka::new(config, kafka, type_prefix, problems)?),
        #[cfg(not(feature = "kafka"))]
        SinkTarget::Kafka(_) => {
            problems.error(config.span, "this build has no Kafka client", "install it again with `--features kafka`");
            return None;
        }
        SinkTarget::File(path) => Arc::new(lines::Lines::file(config, path, problems)?),
        SinkTarget::Stdout => Arc::new(lines::Lines::stdout(config)),
    })
}
