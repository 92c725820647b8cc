//! Detects work that makes no progress, because it keeps failing or because it hangs.
//!
//! A `Task` is a capture, or one sink of a capture. It wraps each operation that it needs in order to make progress in
//! `retry_forever`, or keeps an `Operation` guard while one runs. The task is stalled while any operation has run for
//! too long without succeeding. Waiting for work, or for a sink's receiver, does not count as an operation.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use crate::error::{Error, Result, Retry};

const MIN_BACKOFF: Duration = Duration::from_millis(50);
const MAX_BACKOFF: Duration = Duration::from_secs(2);
/// A permanent error is a stall after the limit divided by this, which leaves time for an automatic reload to fix it.
const PERMANENT_DIVISOR: u32 = 3;
const NO_ANSWER: &str = "no answer from the database, which may be waiting for a lock";

/// The tasks of this process. They survive a reload.
#[derive(Default)]
pub struct Tasks(Mutex<BTreeMap<TaskName, Arc<Task>>>);

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct TaskName {
    pub capture: String,
    /// `None` for the work of the capture itself.
    pub sink: Option<String>,
}

pub struct Task {
    name: TaskName,
    /// One slot for each live `Operation`. Free slots are reused.
    slots: Mutex<Vec<Option<OperationState>>>,
}

struct OperationState {
    action: &'static str,
    since: Instant,
    error: Option<Error>,
}

/// A guard that marks an operation as in progress until it is dropped.
pub struct Operation<'a> {
    task: &'a Task,
    slot: usize,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Stall {
    #[serde(flatten)]
    pub task: TaskName,
    /// The stalled instance, as `host:pid`.
    pub instance: String,
    /// What the task is trying to do, worded to follow "cannot".
    pub action: String,
    pub seconds: u64,
    /// The most recent error. `None` if the operation hangs, for example on a lock.
    pub error: Option<String>,
    /// Whether the error will persist until someone fixes its cause.
    pub permanent: bool,
}

impl Tasks {
    pub fn task(&self, capture: &str, sink: Option<&str>) -> Arc<Task> {
        let name = TaskName { capture: capture.to_owned(), sink: sink.map(str::to_owned) };
        self.0.lock().entry(name.clone()).or_insert_with(|| Arc::new(Task { name, slots: Mutex::default() })).clone()
    }

    pub fn names(&self) -> Vec<TaskName> {
        self.0.lock().keys().cloned().collect()
    }

    /// Returns a stall for each task that has made no progress within `limit`, for its oldest overdue operation.
    pub fn stalls(&self, limit: Duration) -> Vec<Stall> {
        self.0.lock().values().filter_map(|task| task.stall(limit)).collect()
    }
}

/// Repeats `work` until it succeeds, as an operation of each of `tasks`. A permanent error is retried too, since an
/// operator can remove its cause.
pub async fn retry_forever<T, F: Future<Output = Result<T>>>(
    tasks: &[&Task],
    action: &'static str,
    work: impl Fn() -> F,
) -> T {
    let operations = Vec::from_iter(tasks.iter().map(|task| task.begin(action)));
    let capture = tasks.first().map(|task| &task.name.capture);
    let sink = if let [only] = tasks { only.name.sink.as_ref() } else { None };
    let mut backoff = MIN_BACKOFF;
    loop {
        let error = match work().await {
            Ok(value) => return value,
            Err(error) => error,
        };
        let cause = describe_error(&error);
        if error.is_transient() {
            tracing::warn!(capture, sink, cause, "cannot {action}; retrying");
        } else {
            tracing::error!(capture, sink, cause, "cannot {action}; retrying, but an operator has to remove the cause");
        }
        for operation in &operations {
            operation.record_failure(error.clone());
        }
        sleep(backoff).await;
        backoff = MAX_BACKOFF.min(2 * backoff);
    }
}

impl Task {
    /// Starts an operation. `action` is worded to follow "cannot", such as "record deliveries".
    pub fn begin(&self, action: &'static str) -> Operation<'_> {
        let mut slots = self.slots.lock();
        let slot = slots.iter().position(Option::is_none).unwrap_or(slots.len());
        if slot == slots.len() {
            slots.push(None);
        }
        slots[slot] = Some(OperationState { action, since: Instant::now(), error: None });
        Operation { task: self, slot }
    }

    pub async fn retry_forever<T, F: Future<Output = Result<T>>>(
        &self,
        action: &'static str,
        work: impl Fn() -> F,
    ) -> T {
        retry_forever(&[self], action, work).await
    }

    fn stall(&self, limit: Duration) -> Option<Stall> {
        let is_permanent = |state: &OperationState| state.error.as_ref().is_some_and(|error| !error.is_transient());
        let is_overdue = |state: &&OperationState| {
            state.since.elapsed() >= if is_permanent(state) { limit / PERMANENT_DIVISOR } else { limit }
        };
        let slots = self.slots.lock();
        let oldest = slots.iter().flatten().filter(is_overdue).min_by_key(|state| state.since)?;
        Some(Stall {
            task: self.name.clone(),
            instance: super::instance::label(),
            action: oldest.action.to_owned(),
            seconds: oldest.since.elapsed().as_secs(),
            error: oldest.error.as_ref().map(describe_error),
            permanent: is_permanent(oldest),
        })
    }
}

/// Describes an error for the operator. A timeout's own message is replaced, because it is worded for API callers.
fn describe_error(error: &Error) -> String {
    if error.retry == Retry::WithMoreTime { NO_ANSWER.to_owned() } else { error.to_string() }
}

impl Operation<'_> {
    /// Records why an attempt failed. This does not reset the time without progress.
    pub fn record_failure(&self, error: Error) {
        if let Some(state) = &mut self.task.slots.lock()[self.slot] {
            state.error = Some(error);
        }
    }
}

impl Drop for Operation<'_> {
    fn drop(&mut self) {
        self.task.slots.lock()[self.slot] = None;
    }
}

impl fmt::Display for TaskName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.sink {
            Some(sink) => write!(f, "delivery from {} to {sink}", self.capture),
            None => write!(f, "the capture {}", self.capture),
        }
    }
}

impl Stall {
    /// Returns a message that says which action is failing, and why.
    pub fn cause(&self) -> String {
        format!("cannot {}: {}", self.action, self.error.as_deref().unwrap_or(NO_ANSWER))
    }
}

impl fmt::Display for Stall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let time = humantime::format_duration(Duration::from_secs(self.seconds));
        write!(f, "{}, for {time} on {}", self.task, self.instance)
    }
}
