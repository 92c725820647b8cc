//! The lease that makes one process the writer of a search index.

use std::time::Duration;

use async_trait::async_trait;

use crate::error::Result;
use crate::runtime::instance::LeaseOwner;

pub enum Acquisition {
    /// The version identifies this lease. It is higher than any before it, even after the database was restored.
    Granted {
        version: i64,
    },
    Taken {
        instance: i64,
    },
}

#[async_trait]
pub trait IndexLease: Send + Sync {
    /// Returns a number that rises whenever a process with another definition of the documents acquires the lease or
    /// calls this. During a rolling update, the last such change follows the last write of an outdated document.
    async fn generation(&self) -> Result<i64>;
    async fn acquire(&self, owner: &LeaseOwner, ttl: Duration) -> Result<Acquisition>;
    /// This and `release` return `false` if another process has taken the lease.
    async fn renew(&self, version: i64, ttl: Duration) -> Result<bool>;
    async fn release(&self, version: i64) -> Result<bool>;
}
