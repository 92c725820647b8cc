//! The preflight check that the catalog and the binlog include each parent table that cascades to a captured table.

use std::collections::BTreeSet;

use super::graph::{relevant_keys, tracks_rows};
use crate::error::Result;
use crate::model::Model;
use crate::problem::{ErrorScope, Problems, Span};
use crate::source::log::protocol::Log;

/// `span` is that of a rule that uses the log capture.
pub async fn check(source: &dyn Log, model: &Model, span: Span, problems: &mut Problems) -> Result<()> {
    if !source.omits_cascades().await? {
        return Ok(());
    }
    let parents = BTreeSet::from_iter(relevant_keys(model).into_iter().map(|fk| fk.parent));
    let mut errors = Vec::new();
    for table in model.tables.iter().filter(|table| tracks_rows(table) || parents.contains(&table.id)) {
        if let Some(parent) = &table.unlisted_parent {
            let child = &table.aggregate;
            let message = format!("a foreign key from `{child}` to `{parent}` has an action, which cannot be followed");
            let hint = format!("grant the user SELECT on `{parent}`; if it is in another database, name it in a rule");
            errors.push((table.logged().unwrap_or(span), message, hint));
        }
    }
    let uncaptured = Vec::from_iter(parents.iter().map(|&id| &model.tables[id]).filter(|it| it.logged().is_none()));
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
