//! Looks after the outbox that a deployment had before `outbox-table` was changed.

use std::sync::Arc;

use super::{Deployment, Occasion};
use crate::error::{Code, Result};
use crate::model::catalog::{Catalog, Table};
use crate::model::system_tables::{EPOCHS, LOG_PREFIX, Location, OUTBOX, RELAY_PREFIX, SINKS, looks_like};
use crate::problem::Problems;
use crate::store::{Millis, Queue, Store};

#[derive(Default)]
pub struct FormerOutboxes {
    /// Another outbox was in use after the present outbox last was, so consumers may know higher ids from it.
    pub is_succeeded: bool,
    /// A warning for each former outbox whose pending or dead events no instance delivers.
    pub stranded: Vec<String>,
}

const FIX: &str = "serve with that `outbox-table` until `afterword status` shows no backlog and no held or dead events; \
                   if it is another deployment's, give this one a `name`";

/// Two deployments without names can each have an outbox, so only the first use of the present one is refused.
pub(super) async fn inspect(
    store: &Arc<dyn Store>,
    catalog: &Catalog,
    (present, deployment): (&Location, &str),
    occasion: Occasion,
    problems: &mut Problems,
) -> Result<FormerOutboxes> {
    let mut others = Vec::new();
    let mut is_new = true;
    let mut is_in_use = false;
    for sinks in catalog.tables.iter().filter(|table| table.name == SINKS.name) {
        for (name, is_served) in if_allowed(store.registered_outboxes(&sinks.schema, deployment).await)? {
            if sinks.schema == present.schema && name == present.name {
                (is_new, is_in_use) = (false, is_served);
            } else if !name.starts_with(RELAY_PREFIX) && !name.starts_with(LOG_PREFIX) {
                others.push((catalog.table(&sinks.schema, &name), is_served));
            }
        }
    }
    let mut former = FormerOutboxes { is_succeeded: is_new && !others.is_empty(), stranded: Vec::new() };
    for (table, is_served) in others {
        let Some(table) = table.filter(|table| looks_like(catalog, table, &OUTBOX)) else { continue };
        if let Some(own) = catalog.table(&present.schema, &present.name).filter(|_| !is_new && !is_in_use) {
            former.is_succeeded |= last_begun(store, catalog, table).await? > last_begun(store, catalog, own).await?;
        }
        if is_served && !is_new || !if_allowed(store.has_undelivered_events(table).await)? {
            continue;
        }
        let message =
            format!("the outbox `{}` has pending or dead events, which these rules do not deliver", table.full_name());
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

/// When the outbox's latest epoch began. Each that takes another's place begins one.
async fn last_begun(store: &Arc<dyn Store>, catalog: &Catalog, outbox: &Table) -> Result<Option<Millis>> {
    if catalog.table(&outbox.schema, EPOCHS.name).is_none() || !looks_like(catalog, outbox, &OUTBOX) {
        return Ok(None);
    }
    let epochs = if_allowed(store.clone().epochs(Queue::Outbox(outbox)).list().await)?;
    Ok(epochs.last().map(|epoch| epoch.began_at))
}

/// What the role may not read is another deployment's.
fn if_allowed<T: Default>(answer: Result<T>) -> Result<T> {
    answer.or_else(|error| if error.code == Code::AccessDenied { Ok(T::default()) } else { Err(error) })
}

impl Deployment {
    /// It must come before anything else begins an epoch of the present outbox.
    pub(super) async fn follow_former_outboxes(&self) -> Result<()> {
        match self.model.outbox.as_ref().filter(|_| self.former_outboxes.is_succeeded) {
            Some(outbox) => self.store.clone().epochs(Queue::Outbox(outbox)).begin_as_successor().await,
            None => Ok(()),
        }
    }
}
