//! Prepares PostgreSQL tables for capture: sets their replica identity, and then adds them to the publication.

use super::protocol::{Inspection, Slots};
use super::replica_identity::{self, LOCK_TIMEOUT, MissingOldRows};
use crate::error::Result;
use crate::model::{Model, catalog};

#[derive(Default)]
pub struct PublishOutcome {
    /// The tables that were given REPLICA IDENTITY FULL.
    pub altered: Vec<String>,
    /// For each table that needs REPLICA IDENTITY FULL and did not get it, the consequence and the fix.
    pub suggested_fixes: Vec<String>,
    /// One of those tables cannot be captured without REPLICA IDENTITY FULL.
    pub is_incomplete: bool,
    pub has_added_tables: bool,
}

/// Used by `afterword migrate` and `afterword log reset`.
pub async fn publish(slots: &dyn Slots, model: &Model) -> Result<PublishOutcome> {
    let mut published = PublishOutcome::default();
    let mut unready = Vec::new();
    for missing in replica_identity::find_missing(slots, model).await? {
        let cause = match &missing.identity.blocker {
            Some(_) => String::new(),
            None => match missing.set_full(slots, LOCK_TIMEOUT).await {
                Ok(()) => {
                    published.altered.push(missing.table.aggregate.clone());
                    continue;
                }
                Err(error) => format!(" ({error})"),
            },
        };
        published.suggested_fixes.push(format!("{}{cause}: {}", missing.describe(), missing.suggested_fix()));
        unready.extend(missing.is_required.then_some(missing));
    }
    let Inspection { statements, .. } = slots.inspect_as_if_full(&ready_tables(model, &unready), &[]).await?;
    if !statements.is_empty() {
        slots.run_ddl(&statements).await?;
    }
    Ok(PublishOutcome { is_incomplete: !unready.is_empty(), has_added_tables: !statements.is_empty(), ..published })
}

/// Returns the captured tables except the `unready`, whose changes would be unusable if they were published now.
pub fn ready_tables<'a>(model: &'a Model, unready: &[MissingOldRows]) -> Vec<&'a catalog::Table> {
    let ready = model.logged_tables().filter(|table| unready.iter().all(|it| it.table.id != table.id));
    ready.map(|table| &**table).collect()
}
