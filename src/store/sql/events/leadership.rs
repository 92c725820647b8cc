//! Implements `Leadership`: the lease of the one instance that reads the log.
//!
//! Sinks share the retry store's events, so a transaction that adds or deletes one first locks the sinks' rows. A
//! takeover locks them too, so with those locks a plain read of the lease is a fence.

use async_trait::async_trait;

use super::{SqlEvents, commit_after};
use crate::db::Access;
use crate::db::sql::{Driver, Session};
use crate::error::Result;
use crate::runtime::instance::LeaseOwner;
use crate::store::{LeaderRow, Leadership, RegisteredSink};

impl<D: Driver> SqlEvents<D> {
    /// Begins a transaction that the lease fences, and reads the sinks. Returns `None` if the lease is lost.
    pub(super) async fn leader_session(&self, lease: i64) -> Result<Option<(D::Session, Vec<RegisteredSink>)>> {
        let mut session = self.sinks_locked_session().await?;
        if self.sql.check_leadership(lease).fetch(&mut session).await?.is_empty() {
            session.rollback().await;
            return Ok(None);
        }
        let sinks = self.sql.registered_sinks().fetch(&mut session).await?;
        Ok(Some((session, sinks)))
    }
}

#[async_trait]
impl<D: Driver> Leadership for SqlEvents<D> {
    async fn leader(&self) -> Result<Option<LeaderRow>> {
        self.sql.leader().fetch_optional(&mut self.lease_session(Access::SingleRead).await?).await
    }

    async fn acquire_leadership(&self, lease: i64, owner: &LeaseOwner, deployment: &str, force: bool) -> Result<bool> {
        let mut session = self.lease_session(Access::Write).await?;
        session.query(self.sql.lock_sinks()).await?;
        session.query(self.sql.insert_slot_if_missing(deployment)).await?;
        let update = self.sql.acquire_leadership(lease, owner, deployment, force, self.lease_ttl);
        let is_acquired = session.affects_rows(update).await?;
        session.commit().await.map(|()| is_acquired)
    }

    async fn renew_leadership(&self, lease: i64) -> Result<bool> {
        let mut session = self.lease_session(Access::Write).await?;
        let has_lease = session.affects_rows(self.sql.renew_leadership(lease, self.lease_ttl)).await?;
        session.commit().await.map(|()| has_lease)
    }

    async fn resign(&self, lease: i64) -> Result<()> {
        commit_after(self.lease_session(Access::Write).await?, vec![self.sql.resign_leadership(lease)]).await
    }
}
