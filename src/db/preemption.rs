//! Preemption: takes connections back from slow requests when there are too many of them.
//!
//! There is no telling in advance whether a statement will wait for a lock. So a request whose statement runs long must
//! take a slot, and there are fewer slots than connections. If none is free, its statement is cancelled and its
//! transaction rolled back. The request then waits for a slot without using a connection, and runs again.
//!
//! The drivers know nothing of requests, so a request's `SlotOwner` is passed to them in a task-local variable.

use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, timeout_at};

use super::Deadline;
use crate::error::{Error, Result, Retry};
use crate::runtime::memory::Reservation;

/// A request counts as slow once one of its statements has run this long.
const SLOW_AFTER: Duration = Duration::from_millis(250);

pub struct Slots {
    free: Arc<Semaphore>,
    /// When a request that owned a slot last succeeded.
    succeeded_at: Mutex<Option<Instant>>,
}

struct SlotOwner {
    slots: Arc<Slots>,
    slot: OnceLock<OwnedSemaphorePermit>,
}

tokio::task_local! {
    static SLOT_OWNER: Arc<SlotOwner>;
}

impl Slots {
    pub fn new(count: usize) -> Arc<Self> {
        Arc::new(Self { free: Arc::new(Semaphore::new(count)), succeeded_at: Mutex::default() })
    }

    pub fn all_taken(&self) -> bool {
        self.free.available_permits() == 0
    }

    /// Runs the transaction `work`. If it is preempted, waits for a slot and runs it again.
    pub async fn run<T, F>(self: &Arc<Self>, deadline: Deadline, work: impl Fn() -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let owner = Arc::new(SlotOwner { slots: self.clone(), slot: OnceLock::new() });
        let memory = Reservation::current().map(|memory| (memory.size(), memory));
        loop {
            match SLOT_OWNER.scope(owner.clone(), work()).await {
                Err(error) if error.retry == Retry::WithSlot => {}
                outcome => {
                    if outcome.is_ok() && owner.slot.get().is_some() {
                        *self.succeeded_at.lock() = Some(Instant::now());
                    }
                    return outcome;
                }
            }
            if let Some((size_before, memory)) = &memory {
                memory.reset_to(*size_before);
            }
            let slot = timeout_at(deadline.at, self.free.clone().acquire_owned()).await;
            _ = owner.slot.set(slot.map_err(|_| deadline.timeout_error())?.map_err(Error::internal)?);
        }
    }
}

impl SlotOwner {
    /// Returns whether a slow request may keep its connection. Takes a slot if one is free.
    fn may_continue(&self) -> bool {
        self.slot.get().is_some()
            || self.slots.free.clone().try_acquire_owned().is_ok_and(|slot| self.slot.set(slot).is_ok())
            // If slow requests keep finishing, they are large rather than blocked, and will free their connections.
            || self.slots.succeeded_at.lock().is_some_and(|at| at.elapsed() < SLOW_AFTER)
            // The owners of the slots may be waiting for this request's memory.
            || Reservation::current().is_some_and(|memory| memory.has_overflow())
    }
}

/// Waits for a statement's reply until the deadline passes or the request is preempted. After an error the driver must
/// stop the statement, and may return the error only if the transaction can no longer commit.
pub async fn await_reply<F: Future>(deadline: Deadline, mut reply: Pin<&mut F>) -> Result<F::Output> {
    loop {
        let until = deadline.at.min(Instant::now() + SLOW_AFTER);
        match timeout_at(until, &mut reply).await {
            Ok(reply) => return Ok(reply),
            Err(_) if until == deadline.at => return Err(deadline.timeout_error()),
            Err(_) if SLOT_OWNER.try_with(|owner| owner.may_continue()).unwrap_or(true) => {}
            Err(_) => return Err(Error::unavailable("too many requests are slow").with_retry(Retry::WithSlot)),
        }
    }
}

/// Like `await_reply`, but for a commit, which is never preempted.
pub async fn await_commit<F: Future>(deadline: Deadline, reply: Pin<&mut F>) -> Result<F::Output> {
    timeout_at(deadline.at, reply).await.map_err(|_| deadline.timeout_error())
}
