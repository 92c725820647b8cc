//! Epochs keep ids unique when the database goes back in time, through a failover or a restore.
//!
//! An epoch is a period in which a table's ids are known to have only increased. A new one begins whenever the server
//! is replaced or restarts, since a copy of its disk cannot be told from the original. One also begins when the ids or
//! the system tables are seen to have gone back. An event is sent and recorded only in the epoch in which it was read.

use async_trait::async_trait;

use super::Millis;
use crate::error::Result;

/// Lower than every id. It is not `i64::MIN`, because not every database accepts that as a literal.
pub const NO_ID: i64 = -i64::MAX;

#[derive(Clone, Debug)]
pub struct Epoch {
    /// 1 for a table's first epoch. Later ones come from the clock, so that a lost epoch's is not used again.
    pub number: i64,
    pub began_at: Millis,
    /// Rows up to this id belong to earlier epochs.
    pub after_id: i64,
    /// The highest id when the epoch began. Rows up to it may be older than the epoch, and rows above it are not.
    pub max_id: i64,
    pub divergence: Option<Divergence>,
    /// Why the next epoch cannot begin, with the suggested fix. Delivery is stopped meanwhile.
    pub error: Option<String>,
}

/// Consumers may have received events of commits that the database no longer has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Divergence {
    /// Events up to this id were read, and are gone.
    LostThrough(i64),
    /// The server or the table was replaced, and it is unknown how far the old one had got.
    Possible,
}

#[async_trait]
pub trait Epochs: Send + Sync {
    /// Begins the table's first epoch, unless it has one.
    async fn begin_first(&self) -> Result<()>;
    /// For an outbox that replaces another, whether it is new or was used before. Its epoch ends at once, so that its
    /// ids are moved before any event is sent.
    async fn begin_as_successor(&self) -> Result<()>;
    /// Begins a new epoch if one is needed, and returns the number of the current one.
    async fn enter(&self) -> Result<i64>;
    /// Returns whether the epoch is still current, and therefore was when the ids up to `read_through` were read.
    /// Without `read_through`, the answer may be a recent one from the cache.
    async fn confirm(&self, epoch: i64, read_through: Option<i64>) -> Result<bool>;
    /// Returns the table's epochs, oldest first.
    async fn list(&self) -> Result<Vec<Epoch>>;
}
