//! Keeps held changes out of documents.

use std::time::Duration;

use super::Indexer;
use super::plan::Node;
use crate::db::Deadline;
use crate::error::{Error, Result};
use crate::undo::{Released, ReleasedRows};
use crate::value::Row;

/// How long to wait for the log's capture to say which changes are held.
const CAPTURE_TIMEOUT: Duration = Duration::from_secs(30);

impl Indexer {
    /// Returns the rows of the `keys` as they were before any held change, or `None` if no change of the documents'
    /// tables can be held, so that their current rows will do.
    pub(super) async fn released_rows(
        &self,
        root: &Node,
        keys: &[Row],
        columns: &[usize],
        max_bytes: usize,
    ) -> Result<Option<Vec<Released>>> {
        let database = self.store.database();
        let deadline = Deadline::after(CAPTURE_TIMEOUT);
        let rows = ReleasedRows { undo: &self.undo, model: &self.model, database, deadline, max_bytes };
        for table in root.descendants().iter().map(|node| &self.model.tables[node.table]) {
            // Earlier rules may have held a change, or during a rolling update newer ones.
            if !self.model.may_hold(table) && !rows.has_waiting(table).await? {
                continue;
            }
            if root.links.is_empty() {
                return rows.read(table, keys, columns).await.map(Some);
            }
            return Err(Error::unavailable(format!("`{}` has changes that other rules have held", table.aggregate)));
        }
        Ok(None)
    }
}
