//! A connection checked out of the pool, and the pipelines through which concurrent lookups share one.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::connection::Object;
use crate::model::catalog::Table;

/// After this many lookups a shared connection returns to the pool, so that other requests do not wait long for it.
const LOOKUPS_PER_PIPELINE: usize = 16;
const MAX_TABLES: usize = 1024;

pub struct PooledConnection {
    /// `None` only during drop.
    client: Option<Object>,
    is_retired: AtomicBool,
    waiters: AtomicUsize,
}

/// Counts one session as waiting for a reply on the connection, until this is dropped.
pub struct Waiter<'a>(Option<&'a AtomicUsize>);

impl Waiter<'_> {
    /// Stops waiting, and returns whether this was the last waiter.
    pub fn stop(&mut self) -> bool {
        self.0.take().is_some_and(|count| count.fetch_sub(1, Ordering::SeqCst) == 1)
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        self.stop();
    }
}

impl PooledConnection {
    pub fn new(client: Object) -> Arc<Self> {
        Arc::new(Self { client: Some(client), is_retired: AtomicBool::new(false), waiters: AtomicUsize::new(0) })
    }

    pub fn client(&self) -> Option<&Object> {
        self.client.as_ref()
    }

    pub fn wait(&self) -> Waiter<'_> {
        self.waiters.fetch_add(1, Ordering::SeqCst);
        Waiter(Some(&self.waiters))
    }

    /// Keeps new lookups off the connection, and closes it once its last session ends.
    pub fn retire(&self) {
        self.is_retired.store(true, Ordering::SeqCst);
    }

    fn is_retired(&self) -> bool {
        self.is_retired.load(Ordering::SeqCst)
    }
}

impl Drop for PooledConnection {
    fn drop(&mut self) {
        if let Some(client) = self.client.take().filter(|_| self.is_retired()) {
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
        let (connection, remaining) = all.get_mut(&table.object_id?)?;
        *remaining = remaining.checked_sub(1)?;
        connection.upgrade().filter(|connection| !connection.is_retired())
    }

    pub fn start(&self, table: &Table, connection: &Arc<PooledConnection>) {
        let mut all = self.0.lock();
        if all.len() >= MAX_TABLES {
            all.clear();
        }
        all.extend(table.object_id.map(|id| (id, (Arc::downgrade(connection), LOOKUPS_PER_PIPELINE - 1))));
    }
}
