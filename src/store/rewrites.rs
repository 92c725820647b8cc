//! Reads all that a log capture has stored of rows, and rewrites it in place, for an erasure.

use async_trait::async_trait;

use super::{IndexKey, RestoredRow};
use crate::error::Result;
use crate::event::Event;

/// Changes a stored item. It runs while the item is locked, so that two rewrites never undo each other.
pub type Edit<'a, T> = &'a (dyn Fn(&mut T) + Sync);

/// Each read returns one bounded page. A rewrite of something that has been deleted does nothing.
#[async_trait]
pub trait LogRewrites: Send + Sync {
    /// Returns the events of the journal's first block that ends after the id, or none at the end.
    async fn block_after(&self, id: i64) -> Result<Vec<Event>>;
    async fn rewrite_block(&self, last_id: i64, edit: Edit<'_, Event>) -> Result<()>;

    /// Returns the table's next events in the retry store, or none at the end. An event that is stored in the journal
    /// instead has only its id.
    async fn parked_after(&self, table: &str, id: i64) -> Result<Vec<Event>>;
    async fn rewrite_parked(&self, ids: &[i64], edit: Edit<'_, Event>) -> Result<()>;

    /// Returns the next block of the rows that undos have restored, with its id.
    async fn restored_rows_after(&self, block: i64) -> Result<Option<(i64, Vec<RestoredRow>)>>;
    async fn rewrite_restored_rows(&self, block: i64, edit: Edit<'_, RestoredRow>) -> Result<()>;

    /// Returns the row ids and values of the next entries of one cascade index, or none at the end.
    async fn index_entries_after(&self, key: &IndexKey) -> Result<Vec<(String, String)>>;
    /// Does nothing unless the entry's values are still `old`.
    async fn rewrite_index_entry(&self, key: &IndexKey, old: &str, new: &str) -> Result<()>;
}
