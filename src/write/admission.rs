//! Keeps the mutations that wait for one locked row, or for one table, from taking all of the API's connections.
//!
//! Whether a mutation will meet a lock is not known beforehand, so each queues by its first row and its first table.

use std::hash::BuildHasher;
use std::sync::Arc;

use foldhash::HashMap;
use foldhash::fast::RandomState;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout_at;

use super::plan::{Mutation, Verb, Work};
use crate::db::Deadline;
use crate::error::{Error, Result};
use crate::value::Value;

pub struct Admission {
    rows: Queues,
    tables: Queues,
    hasher: RandomState,
}

/// A semaphore for each hash that some mutation holds or waits for.
struct Queues {
    permits: usize,
    by_hash: Mutex<HashMap<u64, Arc<Semaphore>>>,
}

/// A place in one queue, which is given up on drop.
pub struct Place<'a> {
    queues: &'a Queues,
    hash: u64,
    semaphore: Option<Arc<Semaphore>>,
    permit: Option<OwnedSemaphorePermit>,
}

impl Admission {
    /// `pool` is the number of the API's connections.
    pub fn new(pool: usize) -> Self {
        let queues =
            |permits: usize| Queues { permits: permits.clamp(1, Semaphore::MAX_PERMITS), by_hash: Mutex::default() };
        Self { rows: queues(pool.div_ceil(4)), tables: queues(pool - pool / 8), hasher: RandomState::default() }
    }

    pub async fn enter(&self, mutations: &[Mutation<'_>], deadline: Deadline) -> Result<[Option<Place<'_>>; 2]> {
        let row = mutations.iter().find_map(|it| Some(self.hasher.hash_one((&it.table.aggregate, first_key(it)?))));
        let table = mutations.first().map(|first| self.hasher.hash_one(&first.table.aggregate));
        let places = async { Ok([self.rows.enter(row).await?, self.tables.enter(table).await?]) };
        timeout_at(deadline.at, places).await.map_err(|_| deadline.passed())?
    }
}

/// That of the first row which the mutation names and which may exist.
fn first_key<'a>(mutation: &'a Mutation) -> Option<Vec<&'a Value>> {
    let key = &mutation.table.key;
    match &mutation.work {
        Work::Sync(root) => key.iter().map(|column| root.values.get(column)).collect(),
        Work::Steps(steps) => {
            let row = steps.iter().find(|step| step.verb != Verb::Insert)?.rows.first()?;
            Some(row.iter().take(key.len()).collect())
        }
    }
}

impl Queues {
    async fn enter(&self, hash: Option<u64>) -> Result<Option<Place<'_>>> {
        let Some(hash) = hash else { return Ok(None) };
        let semaphore = self.by_hash.lock().entry(hash).or_insert_with(|| Semaphore::new(self.permits).into()).clone();
        let mut place = Place { queues: self, hash, semaphore: Some(semaphore.clone()), permit: None };
        place.permit = Some(semaphore.acquire_owned().await.map_err(Error::internal)?);
        Ok(Some(place))
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.permit = None;
        let mut by_hash = self.queues.by_hash.lock();
        self.semaphore = None;
        if by_hash.get(&self.hash).is_some_and(|semaphore| Arc::strong_count(semaphore) == 1) {
            by_hash.remove(&self.hash);
        }
    }
}
