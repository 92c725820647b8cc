//! The memory budget that concurrent requests share.
//!
//! A request does not know in advance how much memory it needs, so it reserves incrementally. If requests waited for
//! each other's memory, they could deadlock. Therefore one request at a time may hold the *overflow* permit, which lets
//! it grow outside the budget, up to its own limits. Other requests that find the budget exhausted queue for it.
//!
//! Rows are counted as a driver reads them, far below the code that knows the request. The reservation is therefore
//! task-local: `Reservation::count_rows` sets it for a future, and `Reservation::current` returns it.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, timeout_at};

use crate::error::{Code, Error, Result, Retry};
use crate::value::{Row, row_size};

/// The granularity of reservations, in bytes. The first unit is free, so that a small request never waits.
pub const UNIT: usize = 16 << 10;
/// The last quarter of a budget is kept for small reservations: those of at most the capacity divided by this.
const SMALL_DIVISOR: usize = 128;

pub struct MemoryBudget {
    used: AtomicUsize,
    overflow: Arc<Semaphore>,
    waiting: AtomicUsize,
}

/// One request's share of a budget. It is released when the last clone is dropped.
#[derive(Clone)]
pub struct Reservation(Arc<Mutex<State>>);

struct State {
    budget: Arc<MemoryBudget>,
    capacity: usize,
    /// The bytes that the request is using.
    size: usize,
    /// The bytes that this reservation has added to `budget.used`.
    charged: usize,
    overflow: Option<OwnedSemaphorePermit>,
    has_failed: bool,
}

tokio::task_local! {
    static CURRENT: Reservation;
}

/// What `add_row_size` returns if the reservation cannot grow. It exceeds any limit on a statement's bytes.
pub const OUT_OF_MEMORY: usize = usize::MAX;

/// Adds the size of a row that was just read to `memory`, and returns the running total `bytes` plus that size.
pub fn add_row_size(bytes: usize, row: &Row, memory: Option<&Reservation>) -> usize {
    let size = row_size(row);
    let has_failed = memory.is_some_and(|memory| memory.grow_by(size + size_of_val(&row[..])).is_err());
    if has_failed { OUT_OF_MEMORY } else { bytes + size }
}

fn too_busy() -> Error {
    Error::new(Code::Unavailable, "the server is too busy: other requests are using its memory")
        .with_retry(Retry::WithMemory)
}

impl MemoryBudget {
    pub fn new() -> Arc<Self> {
        Arc::new(Self { used: 0.into(), overflow: Arc::new(Semaphore::new(1)), waiting: 0.into() })
    }

    /// Each request passes the budget's `capacity`, because a reload can change it.
    pub fn reservation(self: &Arc<Self>, capacity: usize) -> Reservation {
        let state = State { budget: self.clone(), capacity, size: 0, charged: 0, overflow: None, has_failed: false };
        Reservation(Arc::new(Mutex::new(state)))
    }

    pub fn has_waiters(&self) -> bool {
        self.waiting.load(Ordering::Relaxed) > 0
    }
}

impl State {
    /// Charges the budget for `size` bytes in place of the current charge. Returns false if they do not fit.
    fn charge(&mut self, size: usize, may_exceed: bool) -> bool {
        let charge = size.saturating_sub(1) / UNIT * UNIT;
        let used = &self.budget.used;
        if charge < self.charged {
            used.fetch_sub(self.charged - charge, Ordering::Relaxed);
        } else if charge > self.charged {
            let ceiling = if charge <= self.capacity / SMALL_DIVISOR { self.capacity } else { self.capacity / 4 * 3 };
            let add = |used: usize| Some(used + (charge - self.charged)).filter(|sum| may_exceed || *sum <= ceiling);
            if used.try_update(Ordering::Relaxed, Ordering::Relaxed, add).is_err() {
                return false;
            }
        }
        self.charged = charge;
        true
    }

    fn resize(&mut self, size: usize) -> Result<()> {
        self.size = size;
        if self.overflow.is_none() && !self.charge(size, false) {
            match self.budget.overflow.clone().try_acquire_owned() {
                Ok(permit) => self.use_overflow(permit),
                Err(_) => self.has_failed = true,
            }
        }
        if self.has_failed { Err(too_busy()) } else { Ok(()) }
    }

    fn use_overflow(&mut self, permit: OwnedSemaphorePermit) {
        self.charge(0, false);
        self.overflow = Some(permit);
        self.has_failed = false;
    }
}

impl Drop for State {
    fn drop(&mut self) {
        self.charge(0, false);
    }
}

struct WaiterGuard<'a>(&'a AtomicUsize);

impl Drop for WaiterGuard<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Reservation {
    /// Counts the rows that `work` reads, and their JSON, against this reservation. Any statement except a commit may
    /// then fail with `Retry::WithMemory`, so `work` must not commit before its last statement.
    pub fn count_rows<F: Future>(&self, work: F) -> impl Future<Output = F::Output> {
        CURRENT.scope(self.clone(), work)
    }

    /// Returns the reservation of the enclosing `count_rows`, if any.
    pub fn current() -> Option<Self> {
        CURRENT.try_with(Self::clone).ok()
    }

    pub fn size(&self) -> usize {
        self.0.lock().size
    }

    pub fn has_overflow(&self) -> bool {
        self.0.lock().overflow.is_some()
    }

    /// After one failure, this keeps failing until the reservation has the overflow permit.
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

    /// Fails if an earlier attempt to grow the reservation failed.
    pub fn check(&self) -> Result<()> {
        if self.0.lock().has_failed { Err(too_busy()) } else { Ok(()) }
    }

    /// Waits for the overflow permit, after which growing the reservation cannot fail.
    pub async fn await_overflow(&self, deadline: Instant) -> Result<()> {
        let budget = self.0.lock().budget.clone();
        budget.waiting.fetch_add(1, Ordering::Relaxed);
        let _waiting = WaiterGuard(&budget.waiting);
        let permit = timeout_at(deadline, budget.overflow.clone().acquire_owned()).await.map_err(|_| too_busy())?;
        self.0.lock().use_overflow(permit.map_err(Error::internal)?);
        Ok(())
    }

    /// Sets the size of a request that has stopped growing, and releases the overflow permit if `size` fits the budget.
    /// Without the permit, the bytes are charged even if they do not fit, because they are already allocated.
    pub fn reset_to(&self, size: usize) {
        let mut state = self.0.lock();
        let may_exceed = state.overflow.is_none();
        state.size = size;
        if state.charge(size, may_exceed) {
            state.overflow = None;
        }
    }

    /// Runs `work`, and retries it with the overflow permit if it runs out of memory. The wait for the permit comes
    /// between attempts, when the request has neither memory nor a database connection.
    pub async fn run<T, F: Future<Output = Result<T>>>(&self, deadline: Instant, work: impl Fn() -> F) -> Result<T> {
        loop {
            match work().await {
                Err(error) if error.retry == Retry::WithMemory => self.reset_to(0),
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
        let [first, second, third, small] = [(); 4].map(|()| budget.reservation(128 * MIB));
        first.grow_by(90 * MIB).unwrap();
        second.grow_by(500 * MIB).unwrap();
        assert!(third.grow_by(10 * MIB).is_err() && third.check().is_err());
        small.grow_by(MIB).unwrap();

        second.reset_to(50 * MIB);
        assert!(third.await_overflow(Instant::now()).await.is_err() && !budget.has_waiters());
        drop(first);
        second.reset_to(50 * MIB);
        third.await_overflow(Instant::now() + Duration::from_secs(60)).await.unwrap();
        third.grow_by(500 * MIB).unwrap();
        drop((second, third, small));
        assert_eq!((budget.used.load(Ordering::Relaxed), budget.overflow.available_permits()), (0, 1));
    }
}
