//! Reads from the system tables how far `migrate` has prepared them, and reports what is missing.

use super::LoadReason;
use super::privileges::Role;
use crate::error::{Code, Result};
use crate::model::Model;
use crate::model::catalog::Catalog;
use crate::model::system_tables::{FORMAT_VERSION, MissingTables, RELAYS, SystemTables};
use crate::problem::Problems;
use crate::store::Store;

/// Returns the polled tables that `migrate` has prepared.
pub(super) async fn started_relays(
    store: &dyn Store,
    catalog: &Catalog,
    model: &Model,
    reason: LoadReason,
) -> Result<Vec<String>> {
    let polled = Vec::from_iter(model.polled_tables().map(|(table, _)| table.full_name()));
    if polled.is_empty() || catalog.table(&catalog.default_schema, RELAYS.name).is_none() {
        return Ok(Vec::new());
    }
    or_assumed(store.started_relays(&catalog.default_schema).await, reason, polled)
}

/// Lets `check` go on past a read that is denied. It names the missing grant anyway, and may find other problems.
fn or_assumed<T>(read: Result<T>, reason: LoadReason, assumed: T) -> Result<T> {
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
    if reason.missing_tables() == MissingTables::Refuse {
        role.explain_system_tables(system_tables, model, problems).await?;
        system_tables.report_missing(problems);
    }
    Ok(())
}
