//! Handles a change of `outbox-table`: reports events left in the former outbox, and starts an epoch in the new one.

use std::sync::Arc;

use super::{Deployment, LoadReason};
use crate::error::{Code, Result};
use crate::model::catalog::{Catalog, Table};
use crate::model::system_tables::{EPOCHS, LOG_PREFIX, Location, OUTBOX, RELAY_PREFIX, SINKS, looks_like};
use crate::problem::Problems;
use crate::store::{Millis, SourceTable, Store};

#[derive(Default)]
pub struct FormerOutboxes {
    /// Another outbox was in use more recently than the current one, so consumers may have seen higher ids.
    pub needs_new_epoch: bool,
    /// A warning for each former outbox whose pending or dead events no instance delivers.
    pub warnings: Vec<String>,
}

const FIX: &str = "serve with that `outbox-table` until `afterword status` shows no backlog and no held or dead events; \
                   if it is another deployment's, give this one a `name`";

/// Only the first use of the current outbox is an error, since two unnamed deployments can each have an outbox.
pub(super) async fn inspect(
    store: &Arc<dyn Store>,
    catalog: &Catalog,
    (current, deployment): (&Location, &str),
    reason: LoadReason,
    problems: &mut Problems,
) -> Result<FormerOutboxes> {
    let mut others = Vec::new();
    let mut is_new = true;
    let mut is_in_use = false;
    for sinks in catalog.tables.iter().filter(|table| table.name == SINKS.name) {
        for (name, is_served) in empty_if_denied(store.registered_sources(&sinks.schema, deployment).await)? {
            if sinks.schema == current.schema && name == current.name {
                (is_new, is_in_use) = (false, is_served);
            } else if !name.starts_with(RELAY_PREFIX) && !name.starts_with(LOG_PREFIX) {
                others.push((catalog.table(&sinks.schema, &name), is_served));
            }
        }
    }
    let mut former = FormerOutboxes { needs_new_epoch: is_new && !others.is_empty(), warnings: Vec::new() };
    for (table, is_served) in others {
        let Some(table) = table.filter(|table| looks_like(catalog, table, &OUTBOX)) else { continue };
        if let Some(own) = catalog.table(&current.schema, &current.name).filter(|_| !is_new && !is_in_use) {
            former.needs_new_epoch |=
                last_epoch_start(store, catalog, table).await? > last_epoch_start(store, catalog, own).await?;
        }
        if is_served && !is_new || !empty_if_denied(store.has_undelivered_events(table).await)? {
            continue;
        }
        let message =
            format!("the outbox `{}` has pending or dead events, which these rules do not deliver", table.full_name());
        if is_served {
            problems.warn(current.span, message, FIX);
        } else if is_new && matches!(reason, LoadReason::Command(_) | LoadReason::Check | LoadReason::Startup) {
            problems.error(current.span, message, FIX);
        } else {
            former.warnings.push(format!("{message}: {FIX}"));
            problems.warn(current.span, message, FIX);
        }
    }
    Ok(former)
}

/// Returns when the outbox's latest epoch began. An outbox begins one whenever it replaces another.
async fn last_epoch_start(store: &Arc<dyn Store>, catalog: &Catalog, outbox: &Table) -> Result<Option<Millis>> {
    if catalog.table(&outbox.schema, EPOCHS.name).is_none() || !looks_like(catalog, outbox, &OUTBOX) {
        return Ok(None);
    }
    let epochs = empty_if_denied(store.clone().epochs(SourceTable::Outbox(outbox)).list().await)?;
    Ok(epochs.last().map(|epoch| epoch.began_at))
}

/// Treats "access denied" as an empty result: a table that the role cannot read belongs to another deployment.
fn empty_if_denied<T: Default>(answer: Result<T>) -> Result<T> {
    answer.or_else(|error| if error.code == Code::AccessDenied { Ok(T::default()) } else { Err(error) })
}

impl Deployment {
    /// Must be called before anything else begins an epoch of the current outbox.
    pub(super) async fn succeed_former_outboxes(&self) -> Result<()> {
        match self.model.outbox.as_ref().filter(|_| self.former_outboxes.needs_new_epoch) {
            Some(outbox) => self.store.clone().epochs(SourceTable::Outbox(outbox)).begin_as_successor().await,
            None => Ok(()),
        }
    }
}
