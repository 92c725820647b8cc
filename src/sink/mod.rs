//! Where events go. A sink sends them and classifies what failed. It never retries, since `delivery` does.
//!
//! Each kind of sink is one file, which also reads its own keys of `[sinks.NAME]`, and one line of `KINDS`.

#[cfg(feature = "kafka")]
mod kafka;
mod lines;
mod nats;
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
    ("kafka", |section, _| {
        section.skip_rest();
        builder(|context| {
            let hint = "install it again with `--features kafka`";
            context.problems.error(context.sink.span, "this build has no Kafka client", hint);
            None::<lines::Lines>
        })
    }),
    ("file", lines::read_file_keys),
    ("stdout", lines::read_stdout_keys),
];

#[async_trait]
pub trait Sink: Send + Sync {
    fn capacity(&self) -> Capacity;
    /// Sends one request. A key's events come in their order, and none may take effect unless those before it have.
    async fn send(&self, events: Vec<Arc<Event>>) -> Outcome;
    /// Returns whether it has read files, such as credentials, that may change while its keys do not. A reload then
    /// restarts it.
    fn reads_files(&self) -> bool {
        false
    }
}

/// Makes the sink once the rules are known. It opens nothing yet, so that `check` can call it.
pub type Builder = Box<dyn FnOnce(BuildContext) -> Option<Arc<dyn Sink>>>;

pub struct BuildContext<'a> {
    pub sink: &'a SinkConfig,
    pub type_prefix: &'a str,
    pub rules: &'a Rules,
    pub problems: &'a mut Problems,
}

fn builder<S: Sink + 'static>(build: impl FnOnce(BuildContext) -> Option<S> + 'static) -> Option<Builder> {
    Some(Box::new(|context| Some(Arc::new(build(context)?))))
}

/// What became of the events of one request.
pub enum Outcome {
    /// The receiver has accepted all of them, or none.
    All(Result<(), Failure>),
    /// The receiver has answered for each event, in the order of the request.
    Each(Vec<Result<(), Failure>>),
}

impl Outcome {
    pub fn first_failure(&self) -> Option<&Failure> {
        match self {
            Self::All(result) => result.as_ref().err(),
            Self::Each(results) => results.iter().find_map(|result| result.as_ref().err()),
        }
    }

    /// How many of the request's `count` events were accepted.
    pub fn accepted(&self, count: usize) -> usize {
        match self {
            Self::All(result) => result.as_ref().map_or(0, |()| count),
            Self::Each(results) => results.iter().flatten().count(),
        }
    }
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
