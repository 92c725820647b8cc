//! `afterword migrate`.

use anyhow::{Context, ensure};

use super::log::making_a_slot;
use super::say;
use crate::deployment::Deployment;
use crate::problem::{quoted, without_controls};
use crate::source::log::{Published, publish};

pub async fn run(deployment: &Deployment) -> anyhow::Result<()> {
    let mut has_added = false;
    let mut added = |what: &str| {
        has_added = true;
        say(format!("added {}", without_controls(what)))
    };
    for (system_tables, database) in
        deployment.all_system_tables().filter(|(system_tables, _)| !system_tables.gaps.is_empty())
    {
        database.migrate(system_tables).await.context("the migration failed")?;
        system_tables.gaps.iter().try_for_each(|(place, gap)| added(&gap.describe(place)))?;
    }
    if !deployment.system_tables.gaps.is_empty() {
        deployment.begin_first_epochs().await.context("the first epochs could not be stored")?;
    }
    let mut published = Published::default();
    if let Some(log) = deployment.sources.log() {
        let names = &deployment.config.log;
        if let Some(slots) = log.slots() {
            published = publish(slots, &deployment.model).await.context("the tables could not be published")?;
        }
        if !published.altered.is_empty() {
            added(&format!(
                "REPLICA IDENTITY FULL to {}: the rules need old rows, so updates and deletes now write more WAL",
                quoted(&published.altered)
            ))?;
        }
        if published.has_added_tables {
            added(&format!("the captured tables to the publication `{}`", names.publication))?;
        }
        match making_a_slot(log, log.begin(&deployment.sources.settings))
            .await
            .context("the capture could not be begun")?
        {
            Some(Some(binlog_position)) => {
                added(&format!("the position {binlog_position}, from which `afterword serve` reads the binlog"))?
            }
            Some(None) => added(&format!(
                "the slot `{}`, which keeps the log from now until `afterword serve` reads it",
                names.slot
            ))?,
            None => {}
        }
    }
    for fix in &published.unaltered {
        say(without_controls(fix))?;
    }
    ensure!(!published.is_incomplete, "a table cannot be captured until it has its replica identity");
    if has_added || !published.unaltered.is_empty() { Ok(()) } else { say("nothing to add") }
}

/// `serve` makes a slot that is missing, so none is among the statements.
pub fn print(deployment: &Deployment) -> anyhow::Result<()> {
    let mut own = deployment.store.migration(&deployment.system_tables);
    own.extend(deployment.publishing.iter().map(|statement| format!("{statement};")));
    let of_state =
        deployment.state.as_ref().map(|(system_tables, home)| home.migration(system_tables)).unwrap_or_default();
    if own.is_empty() && of_state.is_empty() {
        return say("-- nothing to add");
    }
    own.iter().try_for_each(say)?;
    if !of_state.is_empty() {
        say("-- In the database of `state-url`:")?;
    }
    of_state.iter().try_for_each(|statement| say(format!("-- {}", statement.replace('\n', "\n-- "))))
}
