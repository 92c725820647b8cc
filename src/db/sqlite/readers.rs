//! A bounded pool of read-only SQLite connections.

use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use rusqlite::Connection;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout_at;

use super::{connection, errors};
use crate::db::Deadline;
use crate::error::{Error, Result};

pub struct Readers {
    path: PathBuf,
    idle: Mutex<Vec<Connection>>,
    permits: Arc<Semaphore>,
}

/// A read transaction, whose statements all see one MVCC snapshot.
pub struct Reader {
    pool: Arc<Readers>,
    connection: Option<Connection>,
    deadline: Deadline,
    _permit: OwnedSemaphorePermit,
}

impl Readers {
    pub fn new(path: PathBuf, size: usize) -> Arc<Self> {
        Arc::new(Self { path, idle: Mutex::default(), permits: Arc::new(Semaphore::new(size)) })
    }

    pub async fn acquire(self: &Arc<Self>, deadline: Deadline) -> Result<Reader> {
        let Ok(Ok(permit)) = timeout_at(deadline.at, self.permits.clone().acquire_owned()).await else {
            return Err(Error::unavailable("timed out waiting for a pooled connection"));
        };
        let connection = self.idle.lock().pop();
        Ok(Reader { pool: self.clone(), connection, deadline, _permit: permit })
    }
}

impl Reader {
    pub async fn run<T: Send + 'static>(
        &mut self,
        work: impl FnOnce(&Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T> {
        let pool = self.pool.clone();
        let idle = self.connection.take();
        let deadline = self.deadline;
        let blocking = move || {
            let mut connection =
                idle.map_or_else(|| connection::open(&pool.path, "PRAGMA query_only = ON", deadline), Ok)?;
            if connection.is_autocommit() {
                connection::set_deadline(&mut connection, Some(deadline))?;
                connection.prepare_cached("BEGIN")?.execute([])?;
            }
            work(&connection).map(|value| (connection, value))
        };
        let outcome = tokio::task::spawn_blocking(blocking).await.map_err(Error::internal)?;
        let (connection, value) = outcome.map_err(|error| errors::translate(&error, deadline))?;
        self.connection = Some(connection);
        Ok(value)
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        let end_transaction =
            |connection: &Connection| connection.is_autocommit() || connection.execute_batch("ROLLBACK").is_ok();
        if let Some(connection) = self.connection.take().filter(end_transaction) {
            self.pool.idle.lock().push(connection);
        }
    }
}
