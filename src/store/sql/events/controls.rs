//! Implements `SinkControls`: pauses, the end of a backoff, and the reservations of a `rate`.

use std::time::Duration;

use async_trait::async_trait;

use super::{SqlEvents, commit_after};
use crate::db::Access;
use crate::db::sql::{Driver, Session};
use crate::error::{Error, Result};
use crate::store::{Millis, RegisteredSink, SinkControls};

impl<D: Driver> SqlEvents<D> {
    /// Returns whether `SinkControls::stopped_for` would find a pause, in an `exclusive_session`.
    pub(super) async fn is_stopped(&self, session: &mut D::Session, sink: &RegisteredSink) -> Result<bool> {
        let Some(pause) = &sink.pause else { return Ok(false) };
        if !self.sql.is_retry_store() {
            session.query(self.sql.evict_leases(&[sink.id], &[], &[])).await?;
            return Ok(self.sql.leased_shards(&[sink.id]).fetch(session).await?.iter().all(|(_, shards)| *shards == 0));
        }
        if pause.is_confirmed {
            return Ok(true);
        }
        let leader = self.sql.leader().fetch_optional(session).await?;
        match leader {
            Some(leader) if leader.is_live => Ok(false),
            Some(_) => session.affects_rows(self.sql.end_expired_leadership()).await,
            None => Ok(true),
        }
    }
}

#[async_trait]
impl<D: Driver> SinkControls for SqlEvents<D> {
    async fn pause(&self, sink: i64, by: &str) -> Result<()> {
        commit_after(self.sinks_locked_session().await?, vec![self.sql.pause_sink(sink, by)]).await
    }

    async fn pause_if_running(&self, sink: i64, by: &str) -> Result<()> {
        commit_after(self.sinks_locked_session().await?, vec![self.sql.pause_running_sink(sink, by)]).await
    }

    async fn resume(&self, sink: i64, only_by: Option<&str>) -> Result<()> {
        commit_after(self.sinks_locked_session().await?, vec![self.sql.resume_sink(sink, only_by)]).await
    }

    async fn confirm_pause(&self, sink: i64, paused_at: Millis) -> Result<()> {
        commit_after(self.sinks_locked_session().await?, vec![self.sql.confirm_pause(sink, paused_at)]).await
    }

    async fn stopped_for(&self, sink: i64) -> Result<Option<Millis>> {
        let mut session = self.exclusive_session().await?;
        let sinks = self.sql.registered_sinks().fetch(&mut session).await?;
        let Some(sink) = sinks.iter().find(|it| it.id == sink) else { return Ok(None) };
        let is_stopped = self.is_stopped(&mut session, sink).await?;
        session.commit().await?;
        Ok(sink.pause.as_ref().filter(|_| is_stopped).map(|pause| pause.at))
    }

    async fn end_backoff(&self, sink: i64) -> Result<u64> {
        let now = jiff::Timestamp::now().as_millisecond();
        let mut count = 0;
        let mut after = i64::MIN;
        loop {
            let events = self.read(self.sql.backing_off(sink, after, now)).await?;
            let Some(&last) = events.last() else { break };
            commit_after(self.exclusive_session().await?, vec![self.sql.skip_backoff(sink, &events, now)]).await?;
            count += events.len() as u64;
            after = last;
        }
        commit_after(self.sinks_locked_session().await?, vec![self.sql.mark_retried(sink)]).await.map(|()| count)
    }

    async fn reserve(&self, sink: i64, span: Duration, horizon: Duration) -> Result<Millis> {
        let mut session = self.lease_session(Access::Write).await?;
        session.query(self.sql.extend_reservation(sink, span, horizon)).await?;
        let ends_in = self.sql.reserved_for(sink).fetch_optional(&mut session).await?;
        session.commit().await?;
        let ends_in = ends_in.ok_or_else(|| Error::unavailable("the sink is not registered yet"))?;
        Ok((ends_in - span.as_micros() as i64) / 1000)
    }
}
