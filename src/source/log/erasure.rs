//! The log capture's part in an erasure: catching up first, and clearing the cascade indexes.

use std::collections::HashMap;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::cascades::{CascadeGraph, IndexedRow};
use super::protocol::PositionTracking;
use super::{Checkpoint, LogCapture};
use crate::db::Deadline;
use crate::error::{Error, Result};
use crate::event::Lsn;
use crate::source::CaptureSettings;
use crate::store::{CatchUpTimeout, IndexKey};

const POLL_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Default)]
pub struct IndexedValues {
    pub entries: usize,
    /// The tables whose indexes were built for other rules or another schema, and so cannot be read.
    pub outdated: Vec<String>,
}

impl LogCapture {
    /// Waits until the stored checkpoint is past every transaction that has committed by now. Their events are then in
    /// the journal or the retry store, or else gone.
    pub async fn catch_up(&self, deadline: Deadline) -> Result<()> {
        let mut end = None;
        let mut timeout = CatchUpTimeout::start();
        loop {
            let leader = self.stores.leadership.leader().await?;
            if let Some(json) = leader.as_ref().and_then(|leader| leader.checkpoint.as_deref()) {
                let checkpoint = Checkpoint::parse(json)?;
                if end.is_none() {
                    end = self.end_of_log(&checkpoint).await?;
                }
                if end.is_some_and(|end| checkpoint.min_needed_lsn() >= end) {
                    return Ok(());
                }
            }
            if timeout.check(leader.as_ref(), Instant::now() >= deadline.at)? {
                self.stores.checkpoints.request_checkpoint().await?;
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    async fn end_of_log(&self, checkpoint: &Checkpoint) -> Result<Option<Lsn>> {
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
    ) -> Result<IndexedValues> {
        let mut found = IndexedValues::default();
        let Some(checkpoint) = self.checkpoint().await? else { return Ok(found) };
        let graph = CascadeGraph::new(settings, &HashMap::new());
        let indexes = checkpoint.tables.values().filter_map(|record| record.index.as_ref());
        for index in indexes.filter(|index| tables.contains(&index.table)) {
            let Some(node) = graph.nodes.get(&index.table).filter(|node| node.signature == index.signature) else {
                found.outdated.push(index.table.clone());
                continue;
            };
            if !node.stores_payload {
                continue;
            }
            let mut after = IndexKey { index: index.id, row: String::new() };
            while let entries @ [_, ..] = &self.stores.rewrites.index_entries_after(&after).await?[..] {
                for (id, json) in entries {
                    after.row.clone_from(id);
                    let row = IndexedRow::parse(json, node)?;
                    let erased = row.without_payload(node);
                    if is_wanted(&index.table, &row.to_object(node)) && erased != row {
                        found.entries += 1;
                        if should_erase {
                            let erased = serde_json::to_string(&erased).map_err(Error::internal)?;
                            self.stores.rewrites.rewrite_index_entry(&after, json, &erased).await?;
                        }
                    }
                }
            }
        }
        Ok(found)
    }
}
