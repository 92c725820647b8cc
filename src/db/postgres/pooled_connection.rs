//! A connection checked out of the pool, and the pipelines through which concurrent lookups share one.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

use deadpool_postgres::Object;
use parking_lot::Mutex;

use crate::model::catalog::Table;

/// After this many lookups a shared connection returns to the pool, so that other requests do not wait long for it.
const LOOKUPS_PER_LOAN: usize = 16;
const REMEMBERED_TABLES: usize = 1024;

pub struct PooledConnection {
    /// `None` only during drop.
    client: Option<Object>,
    is_spoiled: AtomicBool,
    awaited_answers: AtomicUsize,
}

/// Counts one session as waiting for a reply on the connection, until this is dropped.
pub struct Wait<'a>(Option<&'a AtomicUsize>);

impl Wait<'_> {
    /// Stops waiting, and returns whether this was the last waiter.
    pub fn give_up(&mut self) -> bool {
        self.0.take().is_some_and(|count| count.fetch_sub(1, Ordering::SeqCst) == 1)
    }
}

impl Drop for Wait<'_> {
    fn drop(&mut self) {
        self.give_up();
    }
}

impl PooledConnection {
    pub fn new(client: Object) -> Arc<Self> {
        Arc::new(Self { client: Some(client), is_spoiled: AtomicBool::new(false), waiters: AtomicUsize::new(0) })
    }

    pub fn client(&self) -> Option<&Object> {
        self.client.as_ref()
    }

    pub fn wait(&self) -> Wait<'_> {
        self.awaited_answers.fetch_add(1, Ordering::SeqCst);
        Wait(Some(&self.awaited_answers))
    }

    /// Keeps new lookups off the connection, and closes it once its last session ends.
    pub fn spoil(&self) {
        self.is_spoiled.store(true, Ordering::SeqCst);
    }

    fn is_spoiled(&self) -> bool {
        self.is_spoiled.load(Ordering::SeqCst)
    }
}

impl Drop for PooledConnection {
    fn drop(&mut self) {
        if let Some(client) = self.client.take().filter(|_| self.is_spoiled()) {
            drop(Object::take(client));
        }
    }
}

/// For each table, the connection that has a lookup in flight, and how many more lookups may join it.
///
/// Pipelining saves the server a wake-up per lookup. Lookups in one table wait for the same locks, so none is blocked
/// by a lock that it would not have met on its own.
#[derive(Default)]
pub struct Pipelines(Mutex<HashMap<i64, (Weak<PooledConnection>, usize)>>);

impl Pipelines {
    pub fn join(&self, table: &Table) -> Option<Arc<PooledConnection>> {
        let mut all = self.0.lock();
        let (loan, places) = all.get_mut(&table.object_id?)?;
        *places = places.checked_sub(1)?;
        loan.upgrade().filter(|loan| !loan.is_spoiled())
    }

    pub fn lead(&self, table: &Table, loan: &Arc<PooledConnection>) {
        let mut all = self.0.lock();
        if all.len() >= REMEMBERED_TABLES {
            all.clear();
        }
        all.extend(table.object_id.map(|id| (id, (Arc::downgrade(loan), LOOKUPS_PER_LOAN - 1))));
    }
}
