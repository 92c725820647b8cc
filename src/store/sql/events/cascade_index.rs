//! Implements `CascadeIndexes`: the child rows of each parent, for a binlog that omits cascades.

use std::ops::RangeInclusive;
use std::sync::Arc;

use async_trait::async_trait;

use super::{BYTES_PER_STATEMENT, SqlEvents, batches, commit_after};
use crate::db::Access;
use crate::db::sql::{Driver, Query};
use crate::error::Result;
use crate::store::{CascadeIndexes, IndexWrite};

const ENTRIES_PER_STATEMENT: usize = 1000;
const ROWS_PER_DELETE: usize = 5000;

impl<D: Driver> SqlEvents<D> {
    /// The writes must be sorted by key, without duplicates.
    pub(super) fn cascade_index_writes(&self, writes: &[Arc<IndexWrite>]) -> Vec<Query<D>> {
        let size = |write: &Arc<IndexWrite>| write.entry.as_ref().map_or(0, |entry| entry.row.len());
        let mut queries = Vec::new();
        for writes in writes.chunk_by(|a, b| a.key.index == b.key.index) {
            for batch in batches(writes, ENTRIES_PER_STATEMENT, BYTES_PER_STATEMENT / 2, size) {
                queries.push(self.sql.delete_index_entries(batch));
                queries.extend(self.sql.insert_index_entries(batch));
            }
        }
        queries
    }
}

#[async_trait]
impl<D: Driver> CascadeIndexes for SqlEvents<D> {
    async fn indexed_children(&self, index: i64, parent: i64, limit: usize) -> Result<Vec<(String, String)>> {
        let children = self.read(self.sql.indexed_children(index, parent, limit)).await?;
        Ok(children.into_iter().map(|(id, cells)| (id, cells.unwrap_or_default())).collect())
    }

    async fn prune_indexes(&self, ids: RangeInclusive<i64>) -> Result<bool> {
        let entries = self.read(self.sql.first_index_entries(ids, ROWS_PER_DELETE)).await?;
        if entries.is_empty() {
            return Ok(false);
        }
        let last_of_each = entries.chunk_by(|a, b| a.0 == b.0).filter_map(<[_]>::last);
        let deletes = last_of_each.map(|(index, row)| self.sql.delete_index_entries_through(*index, row)).collect();
        commit_after(self.session(Access::Write).await?, deletes).await.map(|()| true)
    }
}
