//! Moves a table's ids past any that a lost history can have used.
//!
//! The new ids are microseconds since 1970, which stay below 2^53 and so fit a JavaScript number. The generator moves
//! first, and leaves a range free below itself. The outbox rows that were written since the last epoch ended then
//! move into that range, in their order, so they stay ahead of newer rows and no writer has to wait.

use super::transition::Boundary;
use super::{Role, SqlEpochs};
use crate::db::sql::{Driver, Session};
use crate::error::{Error, Result};
use crate::store::{Millis, NO_ID};

/// Room for the rows that commit between the count and the move.
const SPARE_IDS: i64 = 100_000;

impl<D: Driver> SqlEpochs<D> {
    /// `used` is the highest id that is known to have been issued.
    pub(super) async fn move_ids(
        &self,
        session: &mut D::Session,
        boundary: &Boundary,
        used: i64,
        now: Millis,
    ) -> Result<()> {
        let table = &self.tracked.table;
        let start_after = |reserved: i64| (now * 1000).max(used.saturating_add(reserved));
        let Role::Outbox(sql) = &self.tracked.role else {
            return D::advance_generator(session, table, start_after(SPARE_IDS)).await;
        };
        let count = self.tracked.count_rows_to_move(sql, boundary).fetch_optional(session).await?.unwrap_or(0);
        let end = start_after(count + SPARE_IDS);
        let start = end - count - SPARE_IDS + 1;
        D::advance_generator(session, table, end).await?;

        let mut after = if boundary.restarted.is_some() { NO_ID } else { boundary.last_old_id };
        let mut free = start..end;
        loop {
            let ids = self.tracked.lock_rows_to_move(sql, boundary, [after, start]).fetch(session).await?;
            let Some(&last) = ids.last() else { return Ok(()) };
            let moves = Vec::from_iter(ids.iter().zip(&mut free).map(|(&old, new)| [old, new]));
            if moves.len() < ids.len() {
                return Err(Error::unavailable("the outbox grew too fast for its new rows to be given new ids"));
            }
            for query in self.tracked.move_rows(sql, &moves) {
                session.query(query).await?;
            }
            after = last;
        }
    }
}
