//! Connection handling shared by the server drivers: pooling, pings, and the error for a lost connection.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use deadpool::managed::{Manager, Object, Pool, PoolError, QueueMode};
use parking_lot::Mutex;
use tokio::time::timeout_at;

use crate::db::{Access, Deadline};
use crate::error::{Error, Result};

/// A connection that has been idle for longer is pinged before use, because the server may have closed it.
const MAX_UNCHECKED_IDLE_TIME: Duration = Duration::from_secs(1);

/// Decides which idle connections are pinged before use, for drivers that cannot see that the server has closed one.
/// All pools of one server share it.
#[derive(Clone, Default)]
pub struct PingPolicy {
    last_discard: Arc<Mutex<Option<Instant>>>,
}

impl PingPolicy {
    /// Whatever broke one connection, such as a restart of the server, may have broken the idle ones too.
    pub fn record_discard(&self) {
        *self.last_discard.lock() = Some(Instant::now());
    }

    pub fn needs_ping(&self, used_at: Instant) -> bool {
        used_at.elapsed() > MAX_UNCHECKED_IDLE_TIME || self.last_discard.lock().is_some_and(|at| at >= used_at)
    }
}

pub fn pool<M: Manager>(manager: M, size: usize) -> anyhow::Result<Pool<M>> {
    Pool::builder(manager).max_size(size).queue_mode(QueueMode::Lifo).build().context("the pool cannot be built")
}

pub async fn check_out<M: Manager<Error = Error>>(pool: &Pool<M>, deadline: Deadline) -> Result<Object<M>> {
    match timeout_at(deadline.at, pool.get()).await {
        Ok(Ok(connection)) => Ok(connection),
        Ok(Err(PoolError::Backend(error))) => Err(error),
        Ok(Err(error)) => Err(Error::unavailable(error)),
        Err(_) => Err(Error::unavailable("timed out waiting for a pooled connection")),
    }
}

/// Whether a round trip to the server can commit a write. If so, losing the reply leaves the commit in doubt.
#[derive(Clone, Copy, PartialEq)]
pub enum RoundTrip {
    Plain,
    Commit,
}

impl RoundTrip {
    pub fn for_commit(access: Access) -> Self {
        if access == Access::Write { Self::Commit } else { Self::Plain }
    }

    pub fn no_reply(self, cause: String) -> Error {
        if self == Self::Commit { Error::commit_in_doubt(cause) } else { Error::unavailable(cause) }
    }
}
