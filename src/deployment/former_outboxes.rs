//! Looks after the outbox that a deployment had before `outbox-table` was changed.

use super::{Deployment, Occasion};
use crate::db::{Database, Queue};
use crate::error::{Code, Result};
use crate::model::catalog::Catalog;
use crate::model::stores::{LOG_PREFIX, OUTBOX, Place, RELAY_PREFIX, SINKS, looks_like};
use crate::problem::Problems;

#[derive(Default)]
pub struct FormerOutboxes {
    /// Consumers may know the first ids of the present outbox from another.
    pub exist: bool,
    /// A warning for each whose pending events no instance delivers.
    pub stranded: Vec<String>,
}

const FIX: &str = "serve with that `outbox-table` until `afterword status` shows no backlog and no held events; \
                   if it is another deployment's, give this one a `name`";

/// Two deployments without names can each have an outbox, so only the first use of the present one is refused.
pub(super) async fn inspect(
    database: &dyn Database,
    catalog: &Catalog,
    (present, deployment): (&Place, &str),
    occasion: Occasion,
    problems: &mut Problems,
) -> Result<FormerOutboxes> {
    let (mut others, mut is_new) = (Vec::new(), true);
    for store in catalog.tables.iter().filter(|table| table.name == SINKS.name) {
        for (name, is_served) in if_allowed(database.registered_outboxes(&store.schema, deployment).await)? {
            if store.schema == present.schema && name == present.name {
                is_new = false;
            } else if !name.starts_with(RELAY_PREFIX) && !name.starts_with(LOG_PREFIX) {
                others.push((catalog.table(&store.schema, &name), is_served));
            }
        }
    }
    let mut former = FormerOutboxes { exist: is_new && !others.is_empty(), stranded: Vec::new() };
    for (table, is_served) in others {
        let Some(table) = table.filter(|table| looks_like(catalog, table, &OUTBOX)) else { continue };
        if is_served && !is_new || !if_allowed(database.has_pending_events(table).await)? {
            continue;
        }
        let message =
            format!("the outbox `{}` has pending events, which these rules do not deliver", table.full_name());
        if is_served {
            problems.warn(present.span, message, FIX);
        } else if is_new && matches!(occasion, Occasion::Command(_) | Occasion::Start) {
            problems.error(present.span, message, FIX);
        } else {
            former.stranded.push(format!("{message}: {FIX}"));
            problems.warn(present.span, message, FIX);
        }
    }
    Ok(former)
}

/// What the role may not read is another deployment's.
fn if_allowed<T: Default>(answer: Result<T>) -> Result<T> {
    answer.or_else(|error| if error.code == Code::AccessDenied { Ok(T::default()) } else { Err(error) })
}

impl Deployment {
    /// It must come before anything else begins the first epoch of the present outbox.
    pub(super) async fn follow_former_outboxes(&self) -> Result<()> {
        match self.model.outbox.as_ref().filter(|_| self.former_outboxes.exist) {
            Some(outbox) => self.database.clone().epochs(Queue::Outbox(outbox)).begin_as_successor().await,
            None => Ok(()),
        }
    }
}
