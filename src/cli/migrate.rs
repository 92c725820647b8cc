//! `afterword migrate`: creates the missing system tables, and prepares the database for the log capture.

use anyhow::{Context, ensure};

use super::log::with_slot_notice;
use super::say;
use crate::deployment::Deployment;
use crate::problem::{quoted, without_controls};
use crate::source::log::{PublishOutcome, StartOutcome, publish};

pub async fn run(deployment: &Deployment) -> anyhow::Result<()> {
    let mut has_added = false;
    let mut report_added = |what: &str| {
        has_added = true;
        say(format!("added {}", without_controls(what)))
    };
    for (system_tables, database) in deployment.all_system_tables().filter(|(tables, _)| !tables.missing.is_empty()) {
        database.migrate(system_tables).await.context("the migration failed")?;
        for (place, gap) in &system_tables.missing {
            report_added(&gap.describe(place))?;
        }
    }
    if !deployment.system_tables.missing.is_empty() {
        deployment.begin_first_epochs().await.context("the first epochs could not be stored")?;
    }
    let mut published = PublishOutcome::default();
    if let Some(log) = deployment.sources.log() {
        let names = &deployment.config.log;
        if let Some(slots) = log.slots() {
            published = publish(slots, &deployment.model).await.context("the tables could not be published")?;
        }
        if !published.altered.is_empty() {
            report_added(&format!(
                "REPLICA IDENTITY FULL to {}: the rules need old rows, so updates and deletes now write more WAL",
                quoted(&published.altered)
            ))?;
        }
        if published.has_added_tables {
            report_added(&format!("the captured tables to the publication `{}`", names.publication))?;
        }
        let begun = with_slot_notice(log, log.begin(&deployment.sources.settings)).await;
        match begun.context("the capture could not be begun")? {
            StartOutcome::StartedAtBinlog(binlog_position) => {
                report_added(&format!("the position {binlog_position}, from which `afterword serve` reads the binlog"))?
            }
            StartOutcome::StartedAtSlot => report_added(&format!(
                "the slot `{}`, which keeps the log from now until `afterword serve` reads it",
                names.slot
            ))?,
            StartOutcome::AlreadyStarted => {}
        }
    }
    for fix in &published.suggested_fixes {
        say(without_controls(fix))?;
    }
    ensure!(!published.is_incomplete, "a table cannot be captured until it has its replica identity");
    if has_added || !published.suggested_fixes.is_empty() { Ok(()) } else { say("nothing to add") }
}

/// Prints the migration's SQL, and the grants for `role`. No statement creates the slot, because `serve` creates a
/// missing one.
pub async fn print(deployment: &Deployment, role: Option<&str>) -> anyhow::Result<()> {
    let mut statements = deployment.store.migration(&deployment.system_tables);
    statements.extend(deployment.publication_sql.iter().map(|statement| format!("{statement};")));
    let mut state_sql = deployment.state.as_ref().map(|(tables, store)| store.migration(tables)).unwrap_or_default();
    if let Some(role) = role {
        let grants = deployment.grant_script(role).await.context("`--grant-to` cannot be used")?;
        statements.extend(grants.main);
        state_sql.extend(grants.state);
    }
    if statements.is_empty() && state_sql.is_empty() {
        return say("-- nothing to add");
    }
    statements.iter().try_for_each(say)?;
    if !state_sql.is_empty() {
        say("-- In the database of `state-url`:")?;
    }
    state_sql.iter().try_for_each(|statement| say(format!("-- {}", statement.replace(['\n', '\r'], "\n-- "))))
}
