//! Releases change sets: marks them final and lets their held events be delivered.

use std::time::Duration;

use super::events;
use super::sets::{self, ChangeSet};
use crate::db::{Access, Comparison, Database, Deadline, Filter, Lock, Transaction};
use crate::error::Result;
use crate::model::Model;
use crate::model::system_tables::change_sets::sets::{EXPIRES_AT, ID};
use crate::value::Value;

const TRANSACTION_TIMEOUT: Duration = Duration::from_mins(5);

/// Releases the sets whose undo window has closed, and returns how many. Takes a write lock only if there are any.
pub async fn release_expired(model: &Model, database: &dyn Database) -> Result<usize> {
    let is_expired = Filter::Compare(EXPIRES_AT, Comparison::AtMost, Value::timestamp(jiff::Timestamp::now()));
    let ids_due = |sets: &[ChangeSet]| {
        Vec::from_iter(sets.iter().filter(|set| set.is_open() && set.terms.approver_roles.is_none()).map(|set| set.id))
    };
    let mut released = 0;
    for state in [sets::HELD, sets::PARTIAL] {
        let mut last = None;
        loop {
            let mut reading = database.begin(Access::ConsistentRead, Deadline::after(TRANSACTION_TIMEOUT)).await?;
            let found = sets::next_page(model, &mut *reading, state, &is_expired, last.as_ref()).await?;
            reading.rollback().await;
            let Some(set) = found.last() else { break };
            last = Some(set.clone());
            let ids: Vec<_> = ids_due(&found).into_iter().map(Value::Int).collect();
            if !ids.is_empty() {
                // An undo may have won the race since the read, so check the sets again under their locks.
                let mut writing = database.begin(Access::Write, Deadline::after(TRANSACTION_TIMEOUT)).await?;
                let filter = Filter::In(ID, ids);
                let lock = Some(Lock::Row);
                let ids = ids_due(&sets::select(model, &mut *writing, &filter, sets::OLDEST_FIRST, None, lock).await?);
                release_locked(model, &mut *writing, &ids).await?;
                writing.commit().await?;
                released += ids.len();
            }
        }
    }
    Ok(released)
}

/// Releases sets that the transaction has already locked.
pub(super) async fn release_locked(model: &Model, transaction: &mut dyn Transaction, ids: &[i64]) -> Result<()> {
    events::release_held(model, transaction, ids).await?;
    sets::set_state(model, transaction, ids, sets::RELEASED).await
}
