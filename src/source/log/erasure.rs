//! The log capture's part in an erasure: catching up first, and clearing the cascade indexes.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::LogCapture;
use super::cascades::{CascadeGraph, IndexedRow};
use super::protocol::PositionTracking;
use crate::db::Deadline;
use crate::error::{Error, Result};
use crate::event::Lsn;
use crate::source::CaptureSettings;
use crate::store::{CHECKPOINT_REQUEST, IndexKey, LeaderRow};

const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// How long to wait for a capture that has no leader or reports an error. A takeover is usually quicker.
const FAILURE_TIME: Duration = Duration::from_secs(5);

impl LogCapture {
    /// Waits until the stored checkpoint is past every transaction that has committed by now. Their events are then in
    /// the journal or the retry store, or else gone.
    pub async fn catch_up(&self, deadline: Deadline) -> Result<()> {
        let mut end = None;
        let mut healthy_at = Instant::now();
        loop {
            if let Some(checkpoint) = self.checkpoint().await? {
                if end.is_none() {
                    end = self.end_of_log(&checkpoint).await?;
                }
                if end.is_some_and(|end| checkpoint.min_needed_lsn() >= end) {
                    return Ok(());
                }
            }
            let failure = LeaderRow::failure(self.stores.leadership.leader().await?.as_ref());
            if failure.is_none() {
                healthy_at = Instant::now();
                // Otherwise the checkpoint would wait for the slowest sink.
                self.stores.checkpoints.request_snapshot(CHECKPOINT_REQUEST).await?;
            }
            if healthy_at.elapsed() >= FAILURE_TIME || tokio::time::Instant::now() >= deadline.at {
                let cause = failure.unwrap_or("it is still behind");
                return Err(Error::unavailable(format!("the log capture has to catch up first, and {cause}")));
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }

    async fn end_of_log(&self, checkpoint: &super::Checkpoint) -> Result<Option<Lsn>> {
        match (self.source.position_tracking(), &checkpoint.binlog_position) {
            (PositionTracking::Slots(slots), _) => slots.end_of_log().await.map(Some),
            (PositionTracking::BinlogPositions(binlog), Some(stored)) => binlog.end_of_log(stored).await.map(Some),
            (PositionTracking::BinlogPositions(_), None) => Ok(None),
        }
    }

    /// Counts the entries of the tables' cascade indexes that have payload values, and that `is_wanted` accepts when it
    /// is given their table and their row as a JSON object. With `should_erase`, also removes those values.
    pub async fn find_indexed_values(
        &self,
        settings: &CaptureSettings,
        tables: &[String],
        should_erase: bool,
        mut is_wanted: impl FnMut(&str, &str) -> bool,
    ) -> Result<u64> {
        let Some(checkpoint) = self.checkpoint().await? else { return Ok(0) };
        let graph = CascadeGraph::new(settings, &HashMap::new());
        let indexes = checkpoint.tables.values().filter_map(|record| record.index.as_ref());
        let mut count = 0;
        for index in indexes.filter(|index| tables.contains(&index.table)) {
            let Some(node) = graph.nodes.get(&index.table).filter(|node| node.stores_payload) else { continue };
            let mut after = IndexKey { index: index.id, row: String::new() };
            while let entries @ [_, ..] = &self.stores.rewrites.index_entries_after(&after).await?[..] {
                for (id, json) in entries {
                    after.row.clone_from(id);
                    let Ok(row) = serde_json::from_str::<IndexedRow>(json) else { continue };
                    let erased = row.without_payload(node);
                    if is_wanted(&index.table, &row.to_object(node)) && erased != row {
                        count += 1;
                        if should_erase {
                            let erased = serde_json::to_string(&erased).map_err(Error::internal)?;
                            self.stores.rewrites.rewrite_index_entry(&after, json, &erased).await?;
                        }
                    }
                }
            }
        }
        Ok(count)
    }
}
