//! Admission control: keeps requests that wait for a lock from taking all of the API's connections.
//!
//! Preemption frees connections whatever the lock, but takes a moment per request. So each request first queues by its
//! `Target`, which keeps a flood of requests for one row or table from getting ahead of all others in the meantime.

use std::hash::{BuildHasher, Hash};
use std::sync::Arc;

use foldhash::HashMap;
use foldhash::fast::FixedState;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout_at;

use super::Deadline;
use super::preemption::Slots;
use crate::error::{Error, Result};

pub struct Admission {
    rows: Queues,
    tables: Queues,
    slots: Arc<Slots>,
}

/// Hashes of the first table and row that a transaction touches, as far as they are known in advance.
#[derive(Clone, Copy, Default)]
pub struct Target {
    table: Option<u64>,
    row: Option<u64>,
    is_lookup: bool,
}

impl Target {
    pub fn table(name: &str) -> Self {
        Self { table: Some(FixedState::default().hash_one(name)), ..Self::default() }
    }

    pub fn with_row(self, row: Option<impl Hash>) -> Self {
        Self { row: row.map(|row| FixedState::default().hash_one(row)), ..self }
    }

    /// A read by primary key. Lookups may share a connection, so they queue only while slow requests own every slot.
    pub fn lookup(name: &str) -> Self {
        Self { is_lookup: true, ..Self::table(name) }
    }
}

/// One semaphore per row or table hash. An entry exists only while some request has or awaits a permit.
struct Queues {
    permits: usize,
    by_hash: Mutex<HashMap<u64, Arc<Semaphore>>>,
}

/// A request's entry in one queue. Dropping it releases the permit, and removes the semaphore if it is now unused.
struct Ticket<'a> {
    queues: &'a Queues,
    hash: u64,
    semaphore: Option<Arc<Semaphore>>,
    permit: Option<OwnedSemaphorePermit>,
}

impl Admission {
    /// `pool` is the size of the API's connection pool.
    pub fn new(pool: usize) -> Self {
        let bounded = |permits: usize| permits.clamp(1, Semaphore::MAX_PERMITS);
        let queues = |permits| Queues { permits: bounded(permits), by_hash: Mutex::default() };
        let quarter = pool.div_ceil(4);
        Self { rows: queues(quarter), tables: queues(pool - pool / 8), slots: Slots::new(bounded(pool - quarter)) }
    }

    /// Runs the transaction `work` once its queues admit it. `work` runs a second time if it is preempted.
    pub async fn run<T, F>(&self, target: Target, deadline: Deadline, work: impl Fn() -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let admitted = || async {
            let table = target.table.filter(|_| !target.is_lookup || self.slots.all_taken());
            let tickets =
                async { Ok::<_, Error>([self.rows.enter(target.row).await?, self.tables.enter(table).await?]) };
            let _tickets = timeout_at(deadline.at, tickets).await.map_err(|_| deadline.timeout_error())??;
            work().await
        };
        self.slots.run(deadline, admitted).await
    }
}

impl Queues {
    async fn enter(&self, hash: Option<u64>) -> Result<Option<Ticket<'_>>> {
        let Some(hash) = hash else { return Ok(None) };
        let semaphore = self.by_hash.lock().entry(hash).or_insert_with(|| Semaphore::new(self.permits).into()).clone();
        let mut ticket = Ticket { queues: self, hash, semaphore: Some(semaphore.clone()), permit: None };
        ticket.permit = Some(semaphore.acquire_owned().await.map_err(Error::internal)?);
        Ok(Some(ticket))
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        self.permit = None;
        let mut by_hash = self.queues.by_hash.lock();
        self.semaphore = None;
        if by_hash.get(&self.hash).is_some_and(|semaphore| Arc::strong_count(semaphore) == 1) {
            by_hash.remove(&self.hash);
        }
    }
}
