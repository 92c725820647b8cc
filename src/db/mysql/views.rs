//! Finds the tables that each MySQL view reads.
//!
//! The server normalizes a view's definition: names are quoted, and each table follows `from` or `join`, qualified with
//! its database. A view runs with its definer's privileges, so it may use tables and functions that are not listed.

use super::listing::{Listing, text};
use crate::db::sql::SourceFinder;
use crate::model::catalog::Table;

/// The sources of a view that reads anything unlisted stay unknown.
pub fn add_sources(listing: &Listing, tables: &mut [Table]) {
    let finder = SourceFinder::new(tables, []);
    for (schema, row) in listing.schemas.iter().flat_map(|schema| schema.views.iter().map(move |row| (schema, row))) {
        // MySQL quotes as the session's `sql_mode` says.
        let definition = text(&row[1]).replace('"', "`");
        let is_listed = |(schema, name): (&str, &str)| tables.iter().any(|it| it.schema == schema && it.name == name);
        let calls_stored_function = definition.contains("`(");
        if !calls_stored_function
            && named_tables(&definition).all(is_listed)
            && let Some(view) = tables.iter_mut().find(|it| it.schema == schema.name && it.name == text(&row[0]))
        {
            view.row_origin = finder.sources(&definition);
        }
    }
}

/// Returns each table's database and name. Skips a column after `from`, as in `extract(year from o.placed)`.
fn named_tables(definition: &str) -> impl Iterator<Item = (&str, &str)> {
    let starts = definition.match_indices("from ").chain(definition.match_indices("join "));
    starts.filter_map(|(at, keyword)| {
        let (qualifier, rest) = name(definition[at + keyword.len()..].trim_start_matches('('))?;
        let (table, rest) = name(rest.strip_prefix('.')?)?;
        let is_alias = definition.split(&format!(" `{qualifier}`")).skip(1).any(|after| !after.starts_with('.'));
        let is_column = rest.starts_with('.') || is_alias && rest.starts_with(')');
        (!is_column).then_some((qualifier, table))
    })
}

/// Returns the quoted name at the start of `text`, and the rest of the text.
fn name(text: &str) -> Option<(&str, &str)> {
    text.strip_prefix('`')?.split_once('`')
}
