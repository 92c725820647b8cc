//! Reads from the system tables how far `migrate` has prepared them, and reports what is missing.

use std::collections::HashMap;

use super::privileges::Role;
use super::{LoadReason, relay_rows};
use crate::error::{Code, Result};
use crate::model::Model;
use crate::model::catalog::Catalog;
use crate::model::system_tables::{FORMAT_VERSION, MissingTables, RELAYS, SystemTables};
use crate::problem::Problems;
use crate::store::Store;

/// Returns the polled tables that `migrate` has prepared, each with its stored marker.
pub(super) async fn started_relays(
    store: &dyn Store,
    catalog: &Catalog,
    model: &Model,
    reason: LoadReason,
) -> Result<HashMap<String, Option<String>>> {
    let schema = &catalog.default_schema;
    let polled = model.polled_tables().map(|(table, relay)| (table.full_name(), Some(relay.done.to_stored())));
    let polled = Vec::from_iter(polled);
    let Some(relays) = catalog.table(schema, RELAYS.name).filter(|_| !polled.is_empty()) else {
        return Ok(HashMap::new());
    };
    // Format 1 has no markers.
    let started = if relays.column_named("marker").is_some() {
        store.relay_markers(schema).await
    } else {
        store.started_relays(schema).await.map(|names| names.into_iter().map(|name| (name, None)).collect())
    };
    or_assumed(started, reason, polled).map(HashMap::from_iter)
}

/// Lets `check` go on past a read that is denied. It names the missing grant anyway, and may find other problems.
pub(super) fn or_assumed<T>(read: Result<T>, reason: LoadReason, assumed: T) -> Result<T> {
    match read {
        Err(error) if error.code == Code::AccessDenied && reason == LoadReason::Check => Ok(assumed),
        read => read,
    }
}

/// Checks the format version of the system tables, and reports missing ones unless those are allowed.
pub(super) async fn check_system_tables(
    system_tables: &mut SystemTables,
    role: &Role<'_>,
    model: &Model,
    reason: LoadReason,
    problems: &mut Problems,
) -> Result<()> {
    let version = match system_tables.format_schema() {
        Some(schema) => or_assumed(role.store.format_version(schema).await, reason, Some(FORMAT_VERSION))?,
        None => None,
    };
    system_tables.check_format(version, problems);
    // The checks may read whole tables. A server leaves them to delivery, which then stalls without stopping the rest.
    let checks_rows = matches!(reason, LoadReason::Check | LoadReason::Command(MissingTables::Allow));
    if checks_rows && problems.error_count() == 0 && system_tables.locations().any(|it| it.name == RELAYS.name) {
        relay_rows::check_polled(system_tables, role.store, model, reason, problems).await?;
    }
    if reason.missing_tables() == MissingTables::Refuse {
        role.explain_system_tables(system_tables, model, problems).await?;
        system_tables.report_missing(problems);
    }
    Ok(())
}
