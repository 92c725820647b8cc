//! Keeps a stopped capture's place in a binlog that is purged while nothing but Afterword has written to it.
//!
//! Without `state-url`, the write that stores a position is itself in the binlog, after that position. A stop therefore
//! leaves exactly that one transaction unread, and a start goes on if it can prove that no other has been purged.

use std::collections::HashMap;

use tokio::sync::watch;

use super::LogCapture;
use super::cascades::CascadeGraph;
use super::checkpoint::{Checkpoint, WENT_BACK};
use super::protocol::{Anchor, Anchors, Changes, Following, Image, Message, PlaceKeeping};
use crate::error::Result;
use crate::event::Lsn;
use crate::source::CaptureSettings;
use crate::value::json;

impl LogCapture {
    async fn stream_of(&self, tables: Vec<String>, from: &Anchor) -> Result<Box<dyn Changes>> {
        let following = Following { tables, confirmed: watch::Sender::default().subscribe() };
        self.source.stream(from.lsn, Some(from), following).await
    }

    /// Moves the stored position to the binlog's end, if nothing for the capture lies before that and no instance reads.
    /// It must be the last write of a process that stops.
    pub async fn skip_own_writes(&self, settings: &CaptureSettings) -> Result<()> {
        let PlaceKeeping::Anchors(anchors) = self.source.place_keeping() else { return Ok(()) };
        let lead = self.spool.lead().await?.filter(|lead| !lead.is_live && lead.deployment == self.deployment);
        let Some(stored) = lead.and_then(|lead| lead.checkpoint) else { return Ok(()) };
        let mut checkpoint = Checkpoint::parse(&stored)?;
        let is_at_anchor = |anchor: &Anchor| {
            checkpoint.position == anchor.lsn.into() && checkpoint.floor() == anchor.lsn && !checkpoint.has_diverged
        };
        let Some(start) = checkpoint.anchor.clone().filter(is_at_anchor) else { return Ok(()) };
        let (end, mut anchor) = (anchors.end(&start).await?, start);
        if anchor.lsn >= end {
            return Ok(());
        }
        let tables =
            checkpoint.tables.keys().cloned().chain(CascadeGraph::of(settings, &HashMap::new()).nodes.into_keys());
        let mut stream = self.stream_of(tables.collect(), &anchor).await?;
        while anchor.lsn < end {
            stream.fill().await?;
            while let Some(message) = stream.next()? {
                match message {
                    Message::Anchored { anchor: next, is_passing: false } => anchor = next,
                    _ => return Ok(()),
                }
            }
        }
        (checkpoint.position, checkpoint.anchor, checkpoint.latest) = (anchor.lsn.into(), Some(anchor), None);
        self.spool.amend(&stored, &checkpoint.to_json()).await
    }

    /// The checkpoint's anchor on this server, or why it cannot give what follows that.
    pub(super) async fn find_anchor(
        &self,
        checkpoint: &Checkpoint,
        anchors: &dyn Anchors,
    ) -> Result<Result<Anchor, &'static str>> {
        let Checkpoint { anchor: Some(anchor), latest, sent, position, has_diverged, .. } = checkpoint else {
            return Ok(Err("the system tables are those of another kind of database"));
        };
        if *has_diverged {
            return Ok(Err(WENT_BACK));
        }
        let later = latest.iter().chain(sent.commit.anchor.as_deref()).filter(|it| it.lsn > anchor.lsn);
        let found = anchors.find(anchor, later.max_by_key(|it| it.lsn), position.lsn.max(sent.commit.lsn)).await?;
        if found.is_err()
            && let Some(table) = &self.logged_bookkeeping
            && let Some(oldest) = anchors.after_one_purged(anchor).await?
            && self.was_stored_before(table, anchor, &oldest, anchors.end(&oldest).await?).await?
        {
            return Ok(Ok(oldest));
        }
        Ok(found)
    }

    /// Whether the slot's row in `table` had the anchor already at `from`, as its first change from there on shows.
    async fn was_stored_before(&self, table: &str, anchor: &Anchor, from: &Anchor, end: Lsn) -> Result<bool> {
        let (mut reached, mut columns) = (from.lsn, [None; 2]);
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
                    Message::Anchored { anchor, .. } => reached = anchor.lsn,
                    Message::Reached(lsn) => reached = lsn,
                    Message::Change { old, new, .. }
                        if text(old.or(new), columns[0]).is_none_or(|slot| slot == self.slot) =>
                    {
                        let earlier = text(old, columns[1]).and_then(|json| Checkpoint::parse(&json).ok());
                        return Ok(earlier.is_some_and(|earlier| earlier.anchor.as_ref() == Some(anchor)));
                    }
                    Message::Begin { .. } | Message::Place(_) | Message::Change { .. } => {}
                    _ => return Ok(false),
                }
            }
        }
        Ok(true)
    }
}
