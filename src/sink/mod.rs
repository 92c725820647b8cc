//! The destinations of events. A sink sends requests and classifies their failures. Retrying is left to `delivery`.
//!
//! Each kind of sink has one entry in `KINDS`, and a file that also parses its own keys of `[sinks.NAME]`.

mod http;
#[cfg(feature = "kafka")]
mod kafka;
mod lines;
mod nats;
#[cfg(any(feature = "rabbitmq", feature = "redis"))]
mod pipeline;
#[cfg(feature = "rabbitmq")]
mod rabbitmq;
#[cfg(feature = "redis")]
mod redis;
pub mod search;
mod signature;
mod template;
mod webhook;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;

use crate::config::{SinkConfig, SinkKind};
use crate::event::Event;
use crate::problem::Problems;
use crate::rules::Rules;

pub const KINDS: &[SinkKind<Builder>] = &[
    ("webhook", webhook::read_keys),
    ("nats", nats::read_keys),
    #[cfg(feature = "kafka")]
    ("kafka", kafka::read_keys),
    #[cfg(not(feature = "kafka"))]
    ("kafka", |section, _| not_built(section, "Kafka")),
    #[cfg(feature = "rabbitmq")]
    ("rabbitmq", rabbitmq::read_keys),
    #[cfg(not(feature = "rabbitmq"))]
    ("rabbitmq", |section, _| not_built(section, "RabbitMQ")),
    #[cfg(feature = "redis")]
    ("redis", redis::read_keys),
    #[cfg(not(feature = "redis"))]
    ("redis", |section, _| not_built(section, "Redis")),
    ("meilisearch", search::read_meilisearch_keys),
    ("opensearch", search::read_opensearch_keys),
    ("file", lines::read_file_keys),
    ("stdout", lines::read_stdout_keys),
];

#[async_trait]
pub trait Sink: Send + Sync {
    fn capacity(&self) -> Capacity;
    /// Sends one request. A key's events are in order, and none may take effect unless the earlier ones have.
    async fn send(&self, events: Vec<Arc<Event>>) -> Outcome;
    /// Returns whether the sink uses files, such as credentials, that can change while its configuration stays the
    /// same. A reload always restarts such a sink.
    fn reads_files(&self) -> bool {
        false
    }
}

/// Creates the sink once the rules are known. It opens no connection, so that the `check` command can call it.
pub type Builder = Box<dyn FnOnce(BuildContext) -> Option<Target>>;

pub enum Target {
    Events(Arc<dyn Sink>),
    /// It needs the model and the database to become a `Sink`, which `documents` sees to.
    Search(Arc<search::SearchSink>),
}

impl Target {
    pub fn as_search(&self) -> Option<&Arc<search::SearchSink>> {
        if let Self::Search(sink) = self { Some(sink) } else { None }
    }

    pub fn reads_files(&self) -> bool {
        matches!(self, Self::Events(sink) if sink.reads_files())
    }
}

pub struct BuildContext<'a> {
    pub sink: &'a SinkConfig,
    pub type_prefix: &'a str,
    pub rules: &'a Rules,
    pub problems: &'a mut Problems,
}

fn builder<S: Sink + 'static>(build: impl FnOnce(BuildContext) -> Option<S> + 'static) -> Option<Builder> {
    Some(Box::new(|context| Some(Target::Events(Arc::new(build(context)?)))))
}

/// Stands in for a sink whose client is behind a feature that this build lacks. The feature has the product's name.
#[cfg(not(all(feature = "kafka", feature = "rabbitmq", feature = "redis")))]
fn not_built(section: &mut crate::config::Section, product: &'static str) -> Option<Builder> {
    section.skip_rest();
    builder(move |context| {
        let hint = format!("install it again with `--features {}`", product.to_lowercase());
        context.problems.error(context.sink.span, format!("this build has no {product} client"), hint);
        None::<lines::Lines>
    })
}

/// The result of one request.
pub enum Outcome {
    /// One result for all events of the request.
    All(Result<(), Failure>),
    /// One result for each event, in the order of the request.
    Each(Vec<Result<(), Failure>>),
}

impl Outcome {
    pub fn first_failure(&self) -> Option<&Failure> {
        match self {
            Self::All(result) => result.as_ref().err(),
            Self::Each(results) => results.iter().find_map(|result| result.as_ref().err()),
        }
    }

    pub fn accepted_count(&self, count: usize) -> usize {
        match self {
            Self::All(result) => result.as_ref().map_or(0, |()| count),
            Self::Each(results) => results.iter().flatten().count(),
        }
    }
}

#[derive(Clone, Copy)]
pub struct Capacity {
    /// The maximum number of requests in flight.
    pub concurrency: usize,
    /// The maximum number of events in one request.
    pub batch: usize,
    /// Whether a request may hold only one event of each key, because the receiver can refuse one and accept the next.
    pub is_one_per_key: bool,
}

#[derive(Clone, Debug)]
pub struct Failure {
    pub kind: FailureKind,
    /// Logged and stored, so it must not contain the payload, the response body or the URL.
    pub cause: String,
    pub retry_after: Option<Duration>,
    /// Whether any event would have failed. A missing topic, for example, affects only some events.
    pub is_sink_wide: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FailureKind {
    /// The receiver answered with an error that the event may have caused.
    Rejected,
    /// The sink is down or overloaded.
    Unavailable,
    /// The connection broke before a response arrived. Either the sink or the event may be the cause.
    Reset,
    /// No complete response arrived in time. Either the sink or the event may be the cause.
    Timeout,
    /// No attempt at this event can succeed.
    Permanent,
}

impl Failure {
    fn new(kind: FailureKind, cause: impl Into<String>) -> Self {
        Self { kind, cause: cause.into(), retry_after: None, is_sink_wide: false }
    }

    pub fn is_rejection(&self) -> bool {
        matches!(self.kind, FailureKind::Rejected | FailureKind::Permanent)
    }

    pub fn rejected(cause: impl Into<String>) -> Self {
        Self::new(FailureKind::Rejected, cause)
    }

    pub fn permanent(cause: impl Into<String>) -> Self {
        Self::new(FailureKind::Permanent, cause)
    }

    pub fn reset(cause: impl Into<String>) -> Self {
        Self::new(FailureKind::Reset, cause)
    }

    pub fn timeout() -> Self {
        Self::new(FailureKind::Timeout, "timed out")
    }

    /// The sink is unavailable for all events.
    pub fn down(cause: impl Into<String>) -> Self {
        Self { is_sink_wide: true, ..Self::unavailable(cause) }
    }

    pub fn unavailable(cause: impl Into<String>) -> Self {
        Self::new(FailureKind::Unavailable, cause)
    }
}
