//! A connection out of the pool, and how lookups share one.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

use deadpool_postgres::Object;
use parking_lot::Mutex;

use crate::model::catalog::Table;

/// Then the connection goes back to the pool, so that no other request waits long for it.
const LOOKUPS_PER_LOAN: usize = 16;
const REMEMBERED_TABLES: usize = 1024;

pub struct PooledConnection {
    /// Taken only on drop.
    client: Option<Object>,
    is_spoiled: AtomicBool,
    awaited_answers: AtomicUsize,
}

/// One user's wait for an answer, which ends when this is dropped.
pub struct Wait<'a>(Option<&'a AtomicUsize>);

impl Wait<'_> {
    /// Says whether nobody else is waiting.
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
        Arc::new(Self {
            client: Some(client),
            is_spoiled: AtomicBool::new(false),
            awaited_answers: AtomicUsize::new(0),
        })
    }

    pub fn client(&self) -> Option<&Object> {
        self.client.as_ref()
    }

    pub fn wait(&self) -> Wait<'_> {
        self.awaited_answers.fetch_add(1, Ordering::SeqCst);
        Wait(Some(&self.awaited_answers))
    }

    /// It takes no new user, and is closed after its last.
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

/// For each table, the connection on which a lookup is under way, and how many more may follow it there.
///
/// Sent one behind another, they spare the server a wake-up each. Lookups in one table wait for the same locks, so
/// none is held up by one that it would not have met.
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
