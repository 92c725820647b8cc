//! Numbers the new rows of a relay whose table does not, and refuses the rows that a relay cannot send safely.

use std::sync::atomic::Ordering::Relaxed;

use super::{SqlEvents, commit_after};
use crate::db::Access;
use crate::db::sql::{Driver, MAX_ROW_LOCKS, Query, Session};
use crate::error::Result;
use crate::model::relay::RowCheck;
use crate::store::sql::refusal;
use crate::store::sql::statements::relay::{self, Numberer};
use crate::value::Row;

impl<D: Driver> SqlEvents<D> {
    /// The rows are chosen in a consistent read, because a read inside a write transaction may
    /// wait for uncommitted rows, or see a later commit but not an earlier one. The choice is made again if another
    /// instance has numbered rows in the meantime.
    pub(super) async fn assign_numbers(&self) -> Result<()> {
        let Some(numberer) = &self.sql.numberer else { return Ok(()) };
        loop {
            let mut session = self.session(Access::ConsistentRead).await?;
            let keys = self.next_to_number(&mut session, numberer).await?;
            if keys.is_empty() {
                return session.commit().await;
            }
            let last = numberer.last_number().fetch_optional(&mut session).await?;
            session.commit().await?;
            let Some(last) = last else { return Ok(()) };

            let mut session = self.session(Access::Write).await?;
            if session.affects_rows(numberer.lock_last_number(last)).await? {
                let mut queries = Vec::from_iter(self.sql.set_lock_timeout());
                for keys in keys.chunks(MAX_ROW_LOCKS) {
                    queries.extend([numberer.assign_numbers(keys), numberer.advance_last_number()]);
                }
                return commit_after(session, queries).await;
            }
            session.rollback().await;
        }
    }

    /// Returns the keys of the next rows to number, in order. Fails while that order is unknown.
    async fn next_to_number(&self, session: &mut D::Session, numberer: &Numberer<D>) -> Result<Vec<Row>> {
        let keys = session.query(numberer.unnumbered_keys()).await?;
        if keys.len() < 2 {
            return Ok(keys);
        }
        let lacks_arrivals = match numberer.any_without_arrival() {
            Some(query) => query.fetch_optional(session).await?.is_some(),
            None => false,
        };
        // The check sorts all unnumbered rows. Those from before `migrate` only get fewer, so they need it once.
        if lacks_arrivals || !self.is_backlog_checked.load(Relaxed) {
            let query = self.sql.relay.as_ref().and_then(|polled| relay::failing_row(polled, &RowCheck::Order));
            self.refuse_if_found(session, &RowCheck::Order, query).await?;
            self.is_backlog_checked.store(true, Relaxed);
        }
        match lacks_arrivals.then(|| numberer.unnumbered_keys_by_creation()).flatten() {
            Some(query) => session.query(query).await,
            None => Ok(keys),
        }
    }

    /// Fails if the application has put a word in the marker of one of these rows, which may mean that it is sent.
    pub(super) async fn check_markers(&self, session: &mut D::Session, events: &[i64]) -> Result<()> {
        let polled = self.sql.relay.as_ref().filter(|_| !events.is_empty());
        let query = polled.and_then(|polled| relay::unexplained_marker_among(polled, events));
        self.refuse_if_found(session, &RowCheck::MarkerValues, query).await
    }

    async fn refuse_if_found(&self, session: &mut D::Session, check: &RowCheck, query: Option<Query<D>>) -> Result<()> {
        let Some((polled, query)) = self.sql.relay.as_ref().zip(query) else { return Ok(()) };
        refusal(polled, check, session.query(query).await?).map_or(Ok(()), |refusal| Err(refusal.into()))
    }
}
