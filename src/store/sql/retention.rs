//! Deletes old events and settled change sets.
//!
//! A table that the user created has no index by time, so it is scanned by id, from the oldest row to the first batch
//! that is recent and has nothing to delete.

use jiff::Timestamp;

use super::statements::retention::Retention;
use crate::db::sql::{Driver, MAX_ROW_LOCKS, Session, SqlDatabase, Workload};
use crate::db::{Access, Deadline};
use crate::error::Result;
use crate::model::system_tables::SystemTables;
use crate::store::{Prunable, Pruned};

/// Small, because it is all that an idle pass reads.
const FIRST_BATCH: usize = 100;
/// Each change set may have thousands of deltas.
const SETS_PER_BATCH: usize = 200;

pub async fn prune<D: Driver>(
    database: &SqlDatabase<D>,
    system_tables: &SystemTables,
    kind: Prunable,
    cutoff: Timestamp,
    from: i64,
) -> Result<Pruned> {
    let (table, limit) = match (kind, &system_tables.outbox, &system_tables.change_sets) {
        (Prunable::Events, Some(outbox), _) => (outbox, MAX_ROW_LOCKS),
        (Prunable::ChangeSets, _, Some(changes)) => (&changes.sets, SETS_PER_BATCH),
        _ => return Ok(Pruned::default()),
    };
    let limit = if from == i64::MIN { FIRST_BATCH } else { limit };
    let sql = Retention { system_tables, kind, table, cutoff };
    let deadline = Deadline::distant();

    // Read first, so that an idle pass takes no write lock.
    let rows = database.fetch(Access::ConsistentRead, Workload::Delivery, deadline, sql.scan(from, limit)).await?;
    let ids = Vec::from_iter(rows.iter().filter(|row| row.is_expired == Some(true)).map(|row| row.id));
    let last = rows.get(limit - 1).filter(|last| !ids.is_empty() || last.is_old != Some(false));
    let next = last.and_then(|last| last.id.checked_add(1));
    if ids.is_empty() {
        return Ok(Pruned { deleted: 0, next });
    }

    let mut session = database.0.session(Access::Write, Workload::Delivery, deadline).await?;
    // Check again under the rows' locks, because an event may have been replayed since.
    let ids = sql.lock_expired::<D>(&ids).fetch(&mut session).await?;
    for query in sql.delete_expired::<D>(&ids) {
        session.query(query).await?;
    }
    session.commit().await.map(|()| Pruned { deleted: ids.len(), next })
}
