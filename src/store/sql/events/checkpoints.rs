//! Implements `Checkpoints`: how far the log has been read, and which snapshots have been requested.

use std::collections::BTreeSet;
use std::ops::ControlFlow::{self, Break, Continue};
use std::sync::Arc;

use async_trait::async_trait;

use super::journal::LARGE_EVENT;
use super::{SqlEvents, commit_after, to_json};
use crate::db::Access;
use crate::db::sql::{Driver, Query, Session};
use crate::error::{Error, Result};
use crate::event::Event;
use crate::store::sql::statements::log::parse_requests;
use crate::store::{CheckpointOutcome, CheckpointWrite, Checkpoints, JournalCursors};

impl<D: Driver> SqlEvents<D> {
    /// Begins the checkpoint's transaction with its change sets, unless the lease is lost or the sinks have changed.
    async fn begin_checkpoint(
        &self,
        lease: i64,
        write: &CheckpointWrite<'_>,
        expected_sinks: &[i64],
    ) -> Result<ControlFlow<CheckpointOutcome, D::Session>> {
        let Some((mut session, sinks)) = self.leader_session(lease).await? else {
            return Ok(Break(CheckpointOutcome::LeaseLost));
        };
        let active = sinks.iter().filter(|sink| sink.is_active && sink.deployment == write.deployment);
        let active = Vec::from_iter(active.map(|sink| sink.id));
        if BTreeSet::from_iter(&active) != BTreeSet::from_iter(expected_sinks) {
            session.rollback().await;
            return Ok(Break(CheckpointOutcome::OtherSinks(active)));
        }
        self.store_set_writes(&mut session, write.set_writes).await?;
        self.store_dispositions(&mut session, &sinks, write.dispositions, None).await?;
        Ok(Continue(session))
    }

    async fn commit_checkpoint(&self, mut session: D::Session, update: Query<D>) -> Result<CheckpointOutcome> {
        let has_lease = session.affects_rows(update).await?;
        let requests = self.sql.slot_column("requests").fetch_optional(&mut session).await?;
        session.commit().await?;
        Ok(requests
            .filter(|_| has_lease)
            .map(parse_requests)
            .map_or(CheckpointOutcome::LeaseLost, CheckpointOutcome::Stored))
    }

    /// Returns `None` before the first checkpoint.
    pub(super) async fn read_cursors(&self, session: &mut D::Session) -> Result<Option<JournalCursors>> {
        let json = self.sql.slot_column("cursors").fetch_optional(session).await?.flatten();
        let cursors = json.map(|json| serde_json::from_str(&json));
        cursors.transpose().map_err(|_| Error::internal("the sinks' places in the journal cannot be read"))
    }
}

#[async_trait]
impl<D: Driver> Checkpoints for SqlEvents<D> {
    async fn checkpoint(&self, lease: i64, write: &CheckpointWrite<'_>) -> Result<CheckpointOutcome> {
        let (cursors, buffered) = (to_json(write.cursors)?, to_json(write.buffered)?);
        let update = self.sql.store_checkpoint(lease, write, [&cursors, &buffered], self.lease_ttl);
        let Some(expected) = write.sinks else {
            return self.commit_checkpoint(self.lease_session(Access::Write).await?, update).await;
        };
        // The blocks are compressed while the change sets are stored.
        let (blocks, begun) =
            tokio::join!(self.journal_inserts(write.spilled), self.begin_checkpoint(lease, write, expected));
        let mut session = match begun? {
            Continue(session) => session,
            Break(outcome) => return Ok(outcome),
        };
        // A sink that has parked a large event has stored its block too, but not as one that is kept.
        let is_replaced = |event: &&Arc<Event>| event.size() > LARGE_EVENT && event.is_kept();
        let replaced = Vec::from_iter(write.spilled.iter().filter(is_replaced).map(|event| event.id));
        let delete = (!replaced.is_empty()).then(|| self.sql.delete_blocks(&replaced));
        for query in delete.into_iter().chain(blocks?).chain(self.cascade_index_writes(write.index_writes)) {
            session.query(query).await?;
        }
        self.commit_checkpoint(session, update).await
    }

    async fn partitions(&self) -> Result<Option<String>> {
        let mut session = self.session(Access::SingleRead).await?;
        Ok(self.sql.slot_column("partitions").fetch_optional(&mut session).await?.flatten())
    }

    async fn cursors(&self) -> Result<JournalCursors> {
        Ok(self.read_cursors(&mut self.session(Access::SingleRead).await?).await?.unwrap_or_default())
    }

    async fn store_first(&self, deployment: &str, checkpoint: &str) -> Result<()> {
        let mut session = self.lease_session(Access::Write).await?;
        session.query(self.sql.insert_slot_if_missing(deployment)).await?;
        commit_after(session, vec![self.sql.store_first_checkpoint(deployment, checkpoint)]).await
    }

    async fn amend(&self, earlier: &str, new: &str) -> Result<()> {
        commit_after(self.lease_session(Access::Write).await?, vec![self.sql.amend_checkpoint(earlier, new)]).await
    }

    async fn replace(&self, checkpoint: Option<&str>) -> Result<()> {
        // A log that starts again may reuse positions, as after a restore.
        let queries = vec![self.sql.forget_log_positions(), self.sql.replace_checkpoint(checkpoint)];
        commit_after(self.session(Access::Write).await?, queries).await
    }

    async fn request_snapshot(&self, table: &str) -> Result<bool> {
        let mut session = self.session(Access::Write).await?;
        let Some(json) = self.sql.lock_snapshot_requests().fetch_optional(&mut session).await? else {
            return Ok(false);
        };
        let mut requests = parse_requests(json);
        *requests.entry(table.to_owned()).or_default() += 1;
        commit_after(session, vec![self.sql.store_snapshot_requests(&to_json(&requests)?)]).await.map(|()| true)
    }

    async fn request_checkpoint(&self) -> Result<()> {
        // The leader stores its checkpoint after any change of the requests, and no table has the empty name.
        self.request_snapshot("").await.map(drop)
    }
}
