//! Gets PostgreSQL's tables ready to be read: sets their replica identity, and then publishes them.

use super::protocol::{Inspection, Slots};
use super::replica_identity::{self, LOCK_TIMEOUT, MissingOldRows};
use crate::error::Result;
use crate::model::{Model, catalog};

#[derive(Default)]
pub struct Published {
    /// The tables that were given REPLICA IDENTITY FULL.
    pub altered: Vec<String>,
    /// For each table that needs it and did not get it, what follows from that and how to fix it.
    pub unaltered: Vec<String>,
    /// One of those cannot be captured without.
    pub is_incomplete: bool,
    pub has_added_tables: bool,
}

/// For `migrate` and `log reset`.
pub async fn publish(slots: &dyn Slots, model: &Model) -> Result<Published> {
    let mut published = Published::default();
    let mut unready = Vec::new();
    for missing in replica_identity::find(slots, model).await? {
        let cause = match &missing.identity.refusal {
            Some(_) => String::new(),
            None => match missing.set(slots, LOCK_TIMEOUT).await {
                Ok(()) => {
                    published.altered.push(missing.table.aggregate.clone());
                    continue;
                }
                Err(error) => format!(" ({error})"),
            },
        };
        published.unaltered.push(format!("{}{cause}: {}", missing.describe(), missing.fix()));
        unready.extend(missing.is_required.then_some(missing));
    }
    let Inspection { statements, .. } = slots.inspect_as_if_full(&ready_tables(model, &unready), &[]).await?;
    if !statements.is_empty() {
        slots.publish(&statements).await?;
    }
    Ok(Published { is_incomplete: !unready.is_empty(), has_added_tables: !statements.is_empty(), ..published })
}

/// The captured tables but for the `unready`, whose changes would be of no use if they were published now.
pub fn ready_tables<'a>(model: &'a Model, unready: &[MissingOldRows]) -> Vec<&'a catalog::Table> {
    let ready = model.logged_tables().filter(|table| unready.iter().all(|it| it.table.id != table.id));
    ready.map(|table| &**table).collect()
}
