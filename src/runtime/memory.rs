//! Memory that requests share.
//!
//! A request does not know beforehand how much it will need, so it reserves as it goes. If requests waited for each
//! other's memory, none might finish. Therefore one request at a time may hold the *overflow*, which lets it grow up
//! to its own limits outside the budget. The others that find the budget spent queue for that.
//!
//! Rows are counted as a driver reads them, far below the code that knows the request. So the reservation travels
//! with the task: `Reservation::count_rows` sets it for a piece of work, and `Reservation::current` gives it.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, timeout_at};

use crate::error::{Code, Error, Result, Retry};
use crate::value::{Row, row_size};

/// Reservations are counted in these units. The first is free, so that a small request never waits.
pub const UNIT: usize = 16 << 10;
/// The last quarter of a budget is kept for reservations of up to one part in this many of it.
const MODEST_SHARE: usize = 128;

pub struct MemoryBudget {
    used: AtomicUsize,
    overflow: Arc<Semaphore>,
    waiting: AtomicUsize,
}

/// What one request holds of a budget. It is given back when the last clone is dropped.
#[derive(Clone)]
pub struct Reservation(Arc<Mutex<State>>);

struct State {
    budget: Arc<MemoryBudget>,
    capacity: usize,
    /// The bytes that the request holds.
    size: usize,
    /// What `budget.used` counts for them.
    counted: usize,
    overflow: Option<OwnedSemaphorePermit>,
    was_refused: bool,
}

tokio::task_local! {
    static CURRENT: Reservation;
}

/// What `add_row_size` gives once a reservation has refused a row. It is past any limit on a statement's bytes.
pub const OUT_OF_MEMORY: usize = usize::MAX;

/// Adds a row that has just been read to the `bytes` of those before it, and to `memory`.
pub fn add_row_size(bytes: usize, row: &Row, memory: Option<&Reservation>) -> usize {
    let size = row_size(row);
    let is_refused = memory.is_some_and(|memory| memory.grow_by(size + size_of_val(&row[..])).is_err());
    if is_refused { OUT_OF_MEMORY } else { bytes + size }
}

fn too_busy() -> Error {
    Error::new(Code::Unavailable, "the server is too busy: other requests hold its memory").retried(Retry::WithMemory)
}

impl MemoryBudget {
    pub fn new() -> Arc<Self> {
        Arc::new(Self { used: 0.into(), overflow: Arc::new(Semaphore::new(1)), waiting: 0.into() })
    }

    /// The budget's `capacity` comes with each request, since a reload can change it.
    pub fn reservation(self: &Arc<Self>, capacity: usize) -> Reservation {
        let state = State { budget: self.clone(), capacity, size: 0, counted: 0, overflow: None, was_refused: false };
        Reservation(Arc::new(Mutex::new(state)))
    }

    pub fn has_waiters(&self) -> bool {
        self.waiting.load(Ordering::Relaxed) > 0
    }
}

impl State {
    /// Counts `size` bytes in place of what is counted now, and says whether they fit.
    fn count(&mut self, size: usize, may_exceed: bool) -> bool {
        let wanted = size.saturating_sub(1) / UNIT * UNIT;
        let used = &self.budget.used;
        if wanted < self.counted {
            used.fetch_sub(self.counted - wanted, Ordering::Relaxed);
        } else if wanted > self.counted {
            let ceiling = if wanted <= self.capacity / MODEST_SHARE { self.capacity } else { self.capacity / 4 * 3 };
            let add = |used: usize| Some(used + (wanted - self.counted)).filter(|sum| may_exceed || *sum <= ceiling);
            if used.try_update(Ordering::Relaxed, Ordering::Relaxed, add).is_err() {
                return false;
            }
        }
        self.counted = wanted;
        true
    }

    fn resize(&mut self, size: usize) -> Result<()> {
        self.size = size;
        if self.overflow.is_none() && !self.count(size, false) {
            match self.budget.overflow.clone().try_acquire_owned() {
                Ok(permit) => self.use_overflow(permit),
                Err(_) => self.was_refused = true,
            }
        }
        if self.was_refused { Err(too_busy()) } else { Ok(()) }
    }

    fn use_overflow(&mut self, permit: OwnedSemaphorePermit) {
        self.count(0, false);
        (self.overflow, self.was_refused) = (Some(permit), false);
    }
}

impl Drop for State {
    fn drop(&mut self) {
        self.count(0, false);
    }
}

struct Waiting<'a>(&'a AtomicUsize);

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Reservation {
    /// Counts the rows that `work` reads, and their JSON. Any of its statements but a commit may then fail with
    /// `Retry::WithMemory`, so `work` must commit nothing before its last.
    pub fn count_rows<F: Future>(&self, work: F) -> impl Future<Output = F::Output> {
        CURRENT.scope(self.clone(), work)
    }

    /// That of the enclosing `count_rows`.
    pub fn current() -> Option<Self> {
        CURRENT.try_with(Self::clone).ok()
    }

    pub fn size(&self) -> usize {
        self.0.lock().size
    }

    pub fn has_overflow(&self) -> bool {
        self.0.lock().overflow.is_some()
    }

    /// Once this has failed, it keeps failing until the reservation has the overflow.
    pub fn grow_by(&self, bytes: usize) -> Result<()> {
        let mut state = self.0.lock();
        let size = state.size.saturating_add(bytes);
        state.resize(size)
    }

    pub fn grow_to(&self, bytes: usize) -> Result<()> {
        let mut state = self.0.lock();
        let size = state.size.max(bytes);
        state.resize(size)
    }

    /// Fails if the reservation could not grow.
    pub fn check(&self) -> Result<()> {
        if self.0.lock().was_refused { Err(too_busy()) } else { Ok(()) }
    }

    /// Afterwards the reservation can grow without fail.
    pub async fn await_overflow(&self, deadline: Instant) -> Result<()> {
        let budget = self.0.lock().budget.clone();
        budget.waiting.fetch_add(1, Ordering::Relaxed);
        let _waiting = Waiting(&budget.waiting);
        let permit = timeout_at(deadline, budget.overflow.clone().acquire_owned()).await.map_err(|_| too_busy())?;
        self.0.lock().use_overflow(permit.map_err(Error::internal)?);
        Ok(())
    }

    /// For a request that holds `size` bytes and will need no more. It gives up the overflow if they fit the budget.
    /// Without the overflow they are counted even if they do not fit, since they exist.
    pub fn settle(&self, size: usize) {
        let mut state = self.0.lock();
        let may_exceed = state.overflow.is_none();
        state.size = size;
        if state.count(size, may_exceed) {
            state.overflow = None;
        }
    }

    /// Runs `work`, and again with the overflow if it ran out of memory. It waits in between, where it holds neither
    /// memory nor a connection to the database.
    pub async fn run<T, F: Future<Output = Result<T>>>(&self, deadline: Instant, work: impl Fn() -> F) -> Result<T> {
        loop {
            match work().await {
                Err(error) if error.retry == Retry::WithMemory => self.settle(0),
                outcome => return outcome,
            }
            self.await_overflow(deadline).await?;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const MIB: usize = 1 << 20;

    #[tokio::test]
    async fn a_spent_budget_refuses_large_requests_until_they_have_the_overflow() {
        let budget = MemoryBudget::new();
        let [first, second, third, modest] = [(); 4].map(|()| budget.reservation(128 * MIB));
        first.grow_by(90 * MIB).unwrap();
        second.grow_by(500 * MIB).unwrap();
        assert!(third.grow_by(10 * MIB).is_err() && third.check().is_err());
        modest.grow_by(MIB).unwrap();

        second.settle(50 * MIB);
        assert!(third.await_overflow(Instant::now()).await.is_err() && !budget.has_waiters());
        drop(first);
        second.settle(50 * MIB);
        third.await_overflow(Instant::now() + Duration::from_secs(60)).await.unwrap();
        third.grow_by(500 * MIB).unwrap();
        drop((second, third, modest));
        assert_eq!((budget.used.load(Ordering::Relaxed), budget.overflow.available_permits()), (0, 1));
    }
}
