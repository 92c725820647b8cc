//! Keeps the stored binlog position usable if the server purges its binlog while the capture is stopped, provided that
//! only Afterword has written since that position.
//!
//! Unless `state-url` puts the checkpoint in another database, the write that stores a position is itself in the
//! binlog, after that position. A shutdown thus leaves exactly that one transaction unread, and a restart continues if
//! it can prove that no other was purged.

use std::collections::HashMap;

use tokio::sync::watch;

use super::LogCapture;
use super::cascades::CascadeGraph;
use super::checkpoint::{Checkpoint, DATABASE_REWOUND};
use super::protocol::{BinlogPosition, BinlogPositions, ChangeStream, Image, Message, PositionTracking, StreamOptions};
use crate::error::Result;
use crate::event::Lsn;
use crate::source::CaptureSettings;
use crate::value::json;

impl LogCapture {
    async fn stream_of(&self, tables: Vec<String>, from: &BinlogPosition) -> Result<Box<dyn ChangeStream>> {
        let following = StreamOptions { tables, confirmed: watch::Sender::default().subscribe() };
        self.source.stream(from.lsn, Some(from), following).await
    }

    /// Moves the stored position to the end of the binlog, if that skips no captured change and there is no leader.
    /// This must be the last write of a process that shuts down.
    pub async fn skip_own_writes(&self, settings: &CaptureSettings) -> Result<()> {
        let PositionTracking::BinlogPositions(binlog) = self.source.position_tracking() else {
            return Ok(());
        };
        let leader =
            self.stores.leadership.leader().await?.filter(|it| !it.is_live && it.deployment == self.deployment);
        let Some(stored) = leader.and_then(|leader| leader.checkpoint) else { return Ok(()) };
        let mut checkpoint = Checkpoint::parse(&stored)?;
        let is_current = |start: &BinlogPosition| {
            checkpoint.position == start.lsn.into()
                && checkpoint.min_needed_lsn() == start.lsn
                && !checkpoint.has_diverged
        };
        let Some(mut reached) = checkpoint.binlog_position.clone().filter(is_current) else { return Ok(()) };
        let end = binlog.end_of_log(&reached).await?;
        if reached.lsn >= end {
            return Ok(());
        }
        let tables =
            checkpoint.tables.keys().cloned().chain(CascadeGraph::new(settings, &HashMap::new()).nodes.into_keys());
        let mut stream = self.stream_of(tables.collect(), &reached).await?;
        while reached.lsn < end {
            stream.fill().await?;
            while let Some(message) = stream.next()? {
                match message {
                    Message::ReachedBinlog { binlog_position: next, has_pending_xa: false } => reached = next,
                    _ => return Ok(()),
                }
            }
        }
        checkpoint.position = reached.lsn.into();
        checkpoint.binlog_position = Some(reached);
        checkpoint.latest = None;
        self.stores.checkpoints.amend(&stored, &checkpoint.to_json()).await
    }

    /// Returns where the checkpoint's binlog position is on this server, or why the changes after it are lost.
    pub(super) async fn find_position(
        &self,
        checkpoint: &Checkpoint,
        binlog: &dyn BinlogPositions,
    ) -> Result<Result<BinlogPosition, &'static str>> {
        let Checkpoint { binlog_position: Some(stored), latest, sent, position, has_diverged, .. } = checkpoint else {
            return Ok(Err("the system tables are those of another kind of database"));
        };
        if *has_diverged {
            return Ok(Err(DATABASE_REWOUND));
        }
        let later = latest.iter().chain(sent.commit.binlog_position.as_deref()).filter(|it| it.lsn > stored.lsn);
        let found = binlog
            .find_resume_position(stored, later.max_by_key(|it| it.lsn), position.lsn.max(sent.commit.lsn))
            .await?;
        if found.is_err()
            && let Some(table) = &self.checkpoint_table
            && let Some(oldest) = binlog.after_one_purged(stored).await?
            && self.was_stored_before(table, stored, &oldest, binlog.end_of_log(&oldest).await?).await?
        {
            return Ok(Ok(oldest));
        }
        Ok(found)
    }

    /// Returns whether the stored checkpoint had `expected` by `from`, judging by its row's next change in `table`.
    async fn was_stored_before(
        &self,
        table: &str,
        expected: &BinlogPosition,
        from: &BinlogPosition,
        end: Lsn,
    ) -> Result<bool> {
        let mut reached = from.lsn;
        let mut columns = [None; 2];
        let mut stream = self.stream_of(vec![table.to_owned()], from).await?;
        while reached < end {
            stream.fill().await?;
            while let Some(message) = stream.next()? {
                let text = |row: Option<&Image>, column: Option<usize>| {
                    Some(json::scalar_text(row?.json(column?)?)?.into_owned())
                };
                match message {
                    Message::Relation(relation) => {
                        columns = ["slot", "bookmark"].map(|it| relation.table.column_position(it))
                    }
                    Message::ReachedBinlog { binlog_position, .. } => reached = binlog_position.lsn,
                    Message::Reached(lsn) => reached = lsn,
                    Message::Change { old, new, .. }
                        if text(old.or(new), columns[0]).is_none_or(|slot| slot == self.slot) =>
                    {
                        let earlier = text(old, columns[1]).and_then(|json| Checkpoint::parse(&json).ok());
                        return Ok(earlier.is_some_and(|earlier| earlier.binlog_position.as_ref() == Some(expected)));
                    }
                    Message::Begin { .. } | Message::Ordinal(_) | Message::Change { .. } => {}
                    _ => return Ok(false),
                }
            }
        }
        Ok(true)
    }
}
