//! Notices work that makes no progress, because it keeps failing or because it hangs.
//!
//! A `Task` is a capture, or one sink of a capture. It wraps each operation that it cannot go on without in
//! `retry_forever`, or holds an `Operation` while one is under way. The task is stalled while an operation
//! has gone too long without progress. Waiting for work, or for a receiver, is no operation.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use crate::error::{Error, Result, Retry};

const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// A permanent error shows after this fraction of the time, which leaves room for an automatic reload to end it.
const PERMANENT_DIVISOR: u32 = 3;
const NO_ANSWER: &str = "no answer from the database, which may be waiting for a lock";

/// The tasks of this process. A reload keeps them.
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
    /// One slot for each `Operation` that exists. Free ones are used again.
    slots: Mutex<Vec<Option<Pending>>>,
}

struct Pending {
    action: &'static str,
    since: Instant,
    error: Option<Error>,
}

/// Work that is under way, until it is dropped.
pub struct Operation<'a> {
    task: &'a Task,
    slot: usize,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Stall {
    #[serde(flatten)]
    pub task: TaskName,
    /// As `host:pid`.
    pub instance: String,
    /// Words that can follow "cannot".
    pub action: String,
    pub seconds: u64,
    /// The last one. `None` if the operation hangs, as on a lock.
    pub error: Option<String>,
    /// The error will not pass by itself.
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

    /// For each task that has made no progress within `limit`, its oldest such operation.
    pub fn stalls(&self, limit: Duration) -> Vec<Stall> {
        self.0.lock().values().filter_map(|task| task.stall(limit)).collect()
    }
}

impl Task {
    /// `action` is words that can follow "cannot", such as "record deliveries".
    pub fn begin(&self, action: &'static str) -> Operation<'_> {
        let mut slots = self.slots.lock();
        let slot = slots.iter().position(Option::is_none).unwrap_or(slots.len());
        if slot == slots.len() {
            slots.push(None);
        }
        slots[slot] = Some(Pending { action, since: Instant::now(), error: None });
        Operation { task: self, slot }
    }

    /// Repeats `work` until it succeeds. A permanent error is retried too, since an operator can remove its cause.
    pub async fn retry_forever<T, F: Future<Output = Result<T>>>(
        &self,
        action: &'static str,
        work: impl Fn() -> F,
    ) -> T {
        let operation = self.begin(action);
        let mut pause = FIRST_PAUSE;
        let TaskName { capture, sink } = &self.name;
        loop {
            let error = match work().await {
                Ok(value) => return value,
                Err(error) => error,
            };
            let cause = cause_of(&error);
            if error.is_transient() {
                tracing::warn!(capture, sink, cause, "cannot {action}; retrying");
            } else {
                tracing::error!(capture, sink, cause, "cannot {action}; retrying, but this will not pass by itself");
            }
            operation.failed(error);
            sleep(pause).await;
            pause = LONGEST_PAUSE.min(2 * pause);
        }
    }

    fn stall(&self, limit: Duration) -> Option<Stall> {
        let is_permanent = |pending: &Pending| pending.error.as_ref().is_some_and(|error| !error.is_transient());
        let is_overdue = |pending: &&Pending| {
            pending.since.elapsed() >= if is_permanent(pending) { limit / PERMANENT_DIVISOR } else { limit }
        };
        let slots = self.slots.lock();
        let oldest = slots.iter().flatten().filter(is_overdue).min_by_key(|pending| pending.since)?;
        Some(Stall {
            task: self.name.clone(),
            instance: super::instance::label(),
            action: oldest.action.to_owned(),
            seconds: oldest.since.elapsed().as_secs(),
            error: oldest.error.as_ref().map(cause_of),
            permanent: is_permanent(oldest),
        })
    }
}

/// The message of a timeout is meant for the API's callers.
fn cause_of(error: &Error) -> String {
    if error.retry == Retry::WithMoreTime { NO_ANSWER.to_owned() } else { error.to_string() }
}

impl Operation<'_> {
    /// Notes why an attempt failed. The time without progress runs on.
    pub fn failed(&self, error: Error) {
        if let Some(pending) = &mut self.task.slots.lock()[self.slot] {
            pending.error = Some(error);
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
    /// What cannot be done, and why.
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
