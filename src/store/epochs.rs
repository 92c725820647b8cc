//! What keeps ids unique when the database goes back in time, through a failover or a restore.
//!
//! An epoch is a span in which a table's ids are known to have only risen. A new one begins whenever the server is
//! another one or has restarted, since a copy of its disk cannot be told from the original. One also begins when the
//! ids or the bookkeeping are seen to have gone back. An event is sent and recorded only in the epoch in which it
//! was read.

use async_trait::async_trait;

use super::Millis;
use crate::error::Result;

/// Below every id. The negation of `i64::MAX` is a literal that every database takes.
pub const NO_ID: i64 = -i64::MAX;

#[derive(Clone, Debug)]
pub struct Epoch {
    /// 1 for a table's first epoch. Later ones come from the clock, so that a lost epoch's is not used again.
    pub number: i64,
    pub began_at: Millis,
    /// Rows up to this id belong to earlier epochs.
    pub after_id: i64,
    /// The highest id when it began. Rows up to it may be older than the epoch, and rows above it are not.
    pub max_id: i64,
    pub divergence: Option<Divergence>,
    /// Why the next epoch cannot begin, with the fix. Delivery has stopped meanwhile.
    pub error: Option<String>,
}

/// Consumers may hold events of commits that the database no longer has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Divergence {
    /// Events up to this id were read, and are gone.
    LostThrough(i64),
    /// The server or the table is another one, and nothing says how far the old one had come.
    Possible,
}

#[async_trait]
pub trait Epochs: Send + Sync {
    /// Begins the table's first epoch, unless it has one.
    async fn begin_first(&self) -> Result<()>;
    /// For an outbox that takes another's place, whether it is new or was used before. Its epoch is over at once, so the
    /// ids move before any is sent.
    async fn begin_as_successor(&self) -> Result<()>;
    /// Begins a new epoch if one is due, and gives the number of the current one.
    async fn enter(&self) -> Result<i64>;
    /// Whether the epoch is still current, and so was when ids up to `read_through` were read. Without ids, a recent
    /// answer will do.
    async fn confirm(&self, epoch: i64, read_through: Option<i64>) -> Result<bool>;
    /// Oldest first.
    async fn list(&self) -> Result<Vec<Epoch>>;
}
