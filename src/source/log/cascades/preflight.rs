//! The preflight check that the catalog and the binlog include each parent table that cascades to a captured table.

use std::collections::BTreeSet;

use super::graph::{relevant_keys, tracks_rows};
use crate::error::Result;
use crate::model::{Model, Table, TableId};
use crate::problem::{ErrorScope, Problems, Span};
use crate::source::log::LogCapture;
use crate::source::log::protocol::Log;

impl LogCapture {
    /// Returns the tables between which the capture works out the cascades itself, because the log omits them.
    pub async fn cascade_tables(&self, model: &Model) -> Result<Vec<TableId>> {
        let is_needed = model.tables.iter().any(tracks_rows) && self.source.omits_cascades().await?;
        Ok(if is_needed { cascade_tables(model).map(|table| table.id).collect() } else { Vec::new() })
    }
}

/// Returns the captured tables whose rows are tracked, and the tables whose changes can cascade to those.
fn cascade_tables(model: &Model) -> impl Iterator<Item = &Table> {
    let parents = BTreeSet::from_iter(relevant_keys(model).into_iter().map(|fk| fk.parent));
    model.tables.iter().filter(move |table| tracks_rows(table) || parents.contains(&table.id))
}

/// `span` is that of a rule that uses the log capture.
pub async fn check(source: &dyn Log, model: &Model, span: Span, problems: &mut Problems) -> Result<()> {
    if !source.omits_cascades().await? {
        return Ok(());
    }
    let mut errors = Vec::new();
    for table in cascade_tables(model) {
        if let Some(parent) = &table.unlisted_parent {
            let child = &table.aggregate;
            let message = format!("a foreign key from `{child}` to `{parent}` has an action, which cannot be followed");
            let hint = format!("grant the user SELECT on `{parent}`; if it is in another database, name it in a rule");
            errors.push((table.logged().unwrap_or(span), message, hint));
        }
    }
    let uncaptured = Vec::from_iter(cascade_tables(model).filter(|it| it.logged().is_none()));
    if !uncaptured.is_empty() {
        let inspection = source.inspect(&Vec::from_iter(uncaptured.iter().map(|table| &***table))).await?;
        for error in inspection.tables.into_iter().filter_map(|table| table.error) {
            errors.push((span, format!("{}, and its changes cascade to a captured table", error.message), error.hint));
        }
    }
    for (span, message, hint) in errors {
        // The empty scope keeps this error from disabling any table in the API.
        problems.scoped(|| ErrorScope::Tables(Vec::new()), |problems| problems.error(span, message, hint));
    }
    Ok(())
}
