//! Releases the sets whose window has closed.

use std::time::Duration;

use super::events;
use super::sets::{self, ChangeSet};
use crate::db::{Access, Comparison, Database, Deadline, Filter, Lock, Transaction};
use crate::error::Result;
use crate::model::Model;
use crate::model::system_tables::change_sets::{outbox, sets::EXPIRES_AT, sets::ID};
use crate::value::Value;

const STEP_TIME: Duration = Duration::from_mins(5);

/// Gives how many sets it released. It takes a write lock only when there are some.
pub async fn pass(model: &Model, database: &dyn Database) -> Result<usize> {
    let is_overdue = Filter::Compare(EXPIRES_AT, Comparison::AtMost, Value::moment(jiff::Timestamp::now()));
    let ids_due = |sets: &[ChangeSet]| {
        Vec::from_iter(sets.iter().filter(|set| set.is_open() && set.terms.approver_roles.is_none()).map(|set| set.id))
    };
    let mut released = 0;
    for state in [sets::HELD, sets::PARTIAL] {
        let mut last = None;
        loop {
            let mut reading = database.begin(Access::ConsistentRead, Deadline::after(STEP_TIME)).await?;
            let found = sets::after(model, &mut *reading, state, &is_overdue, last.as_ref()).await?;
            reading.rollback().await;
            let Some(set) = found.last() else { break };
            last = Some(set.clone());
            let ids: Vec<_> = ids_due(&found).into_iter().map(Value::Int).collect();
            if !ids.is_empty() {
                // An undo may have won since, so they are looked at again under their locks.
                let mut writing = database.begin(Access::Write, Deadline::after(STEP_TIME)).await?;
                let ids = ids_due(
                    &sets::select(
                        model,
                        &mut *writing,
                        &Filter::In(ID, ids),
                        sets::OLDEST_FIRST,
                        None,
                        Some(Lock::Row),
                    )
                    .await?,
                );
                locked(model, &mut *writing, &ids).await?;
                writing.commit().await?;
                released += ids.len();
            }
        }
    }
    Ok(released)
}

/// Releases sets whose locks the transaction has.
pub(super) async fn locked(model: &Model, transaction: &mut dyn Transaction, ids: &[i64]) -> Result<()> {
    events::end_hold(model, transaction, ids, outbox::PENDING).await?;
    sets::set_state(model, transaction, ids, sets::RELEASED).await
}
