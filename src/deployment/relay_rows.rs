//! Refuses a relay whose existing rows it would send again, skip or reorder.

use super::LoadReason;
use super::system_tables::or_assumed;
use crate::config::Config;
use crate::error::Result;
use crate::model::Model;
use crate::model::relay::{RowCheck, was_relayed};
use crate::model::system_tables::{MissingObject, PolledTable, RELAY_PREFIX, RelayObject, SystemTables};
use crate::problem::Problems;
use crate::source::log::LogCapture;
use crate::store::Store;

pub(super) async fn check_polled(
    system_tables: &SystemTables,
    store: &dyn Store,
    model: &Model,
    reason: LoadReason,
    problems: &mut Problems,
) -> Result<()> {
    for polled in PolledTable::all(model) {
        let gap = |is_wanted: fn(&RelayObject) -> bool| {
            system_tables.missing.iter().find_map(|(_, gap)| match gap {
                MissingObject::Relay(it, gap) if is_wanted(gap) && it.table == polled.table => Some(&**it),
                _ => None,
            })
        };
        let is_first_time = gap(|it| matches!(it, RelayObject::Start)).is_some() && !was_relayed(&polled.table);
        let polled = gap(|it| matches!(it, RelayObject::Marker)).unwrap_or(&polled);
        let mut checks = polled.relay.row_checks();
        checks.retain(|check| !(is_first_time && polled.relay.starts_now && matches!(check, RowCheck::Order)));
        if let Some(refusal) = or_assumed(store.first_refusal(polled, &checks).await, reason, None)? {
            problems.error(polled.relay.span, refusal.message, refusal.hint);
        }
    }
    Ok(())
}

/// A running instance would go on using the previous `relay-done`, and the rows that it marks would be sent again.
pub(super) async fn check_marker_changes(
    system_tables: &SystemTables,
    store: &dyn Store,
    config: &Config,
    problems: &mut Problems,
) -> Result<()> {
    for (_, gap) in &system_tables.missing {
        let MissingObject::Relay(polled, RelayObject::Marker) = gap else { continue };
        if polled.relay.former_marker.is_none() {
            continue;
        }
        let name = polled.table.full_name();
        let sources =
            store.registered_sources(&polled.system_schema, config.name.as_deref().unwrap_or_default()).await?;
        if sources.contains(&(format!("{RELAY_PREFIX}{name}"), true)) {
            let message =
                format!("`relay-done` has changed, and an instance still relays `{name}` with the previous one");
            problems.error(polled.relay.span, message, "stop every instance, run `afterword migrate`, and start them");
        }
    }
    Ok(())
}

/// Checks the rows that the log capture's first snapshot of a relay would send.
pub(super) async fn check_logged(
    log: &LogCapture,
    store: &dyn Store,
    model: &Model,
    reason: LoadReason,
    problems: &mut Problems,
) -> Result<()> {
    let with_snapshot = model.logged_tables().filter(|table| table.relay.as_ref().is_some_and(|it| !it.starts_now));
    // The snapshot repeats the checks and stops only its own table, so a server need not refuse to load for those.
    let tables = log.new_tables(with_snapshot.collect(), reason == LoadReason::Check).await;
    for table in or_assumed(tables, reason, Vec::new())? {
        let refusal = or_assumed(store.check_logged_relay(model, table).await, reason, None)?;
        if let Some((relay, refusal)) = table.relay.as_ref().zip(refusal) {
            problems.error(relay.span, refusal.message, refusal.hint);
        }
    }
    Ok(())
}
