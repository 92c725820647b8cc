//! Works out what the rules would say of the tables and columns that the role cannot use or cannot even list.
//!
//! Rules do not select those. So that a missing privilege neither lifts a guard nor loses changes unnoticed, this module
//! finds the guards that may be meant for them, and the tables that are left out of a capture.

use super::Model;
use super::catalog::{Catalog, Table};
use super::copies::is_schema_tool_table;
use super::settings::{self, Settings, takes_rules};
use super::system_tables::change_sets::{DELTAS, SETS};
use super::system_tables::{HISTORY, OUTBOX, looks_like_system_table};
use crate::problem::{Problems, Span};
use crate::rules::{Capture, Name, Rules, Setting, TableSelector};

/// MySQL lists only the columns on which the user has a privilege.
fn may_have_other_columns(table: &Table) -> bool {
    table.has_unlisted_columns || table.columns.is_empty()
}

fn lists(table: &Table, column: &Name) -> bool {
    table.column_names().any(|name| column.matches(name))
}

/// Returns whether the selector matches the table, or would if its unlisted columns had the right names.
pub(super) fn may_select(default_schema: &str, selector: &TableSelector, table: &Table) -> bool {
    let mut columns = selector.has.iter().chain(&selector.column);
    selector.matches_schema(default_schema, &table.schema)
        && selector.table.matches(&table.name)
        && (may_have_other_columns(table) || columns.all(|column| lists(table, column)))
}

/// Returns a guard that the table may lack only for want of a privilege. A view can show what that guard withholds.
pub(super) fn unapplied_guard(catalog: &Catalog, rules: &Rules, table: &Table) -> Option<Span> {
    if takes_rules(catalog, rules, table) && !may_have_other_columns(table) {
        return None;
    }
    let mut guards = rules.table_settings().filter(|(_, setting)| setting.value.restricts_reads());
    guards.find(|(selector, _)| may_select(&catalog.default_schema, selector, table)).map(|(_, setting)| setting.span)
}

/// Leaves a table out of the API if a guard's `|has` names a column that may be among its unlisted ones.
pub(super) fn leave_out_undecided(
    table: &mut super::Table,
    settings: &Settings,
    catalog: &Catalog,
    rules: &Rules,
    problems: &mut Problems,
) {
    if !table.has_unlisted_columns || table.is_hidden || settings.is_shown_by_name {
        return;
    }
    for (selector, setting) in rules.table_settings().filter(|(_, setting)| setting.value.restricts_reads()) {
        // Unless an earlier rule has shared it, such a table has a tenant of its own, or is left out for lacking one.
        let is_settled = matches!(setting.value, Setting::TenantFilter(_))
            && !(settings.is_shared() && settings.tenant.as_ref().is_some_and(|it| it.span < setting.span));
        let Some(column) = selector.has.iter().find(|column| !lists(table, column)) else { continue };
        if !is_settled
            && may_select(&catalog.default_schema, selector, table)
            && selector.column.iter().all(|guarded| lists(table, guarded))
        {
            let (name, column) = (&table.aggregate, &column.text);
            let message =
                format!("`{name}` may have a column `{column}` that the role cannot see, so it is left out of the API");
            let hint =
                "grant the role SELECT on that column; if there is none, name the table with `visibility: visible`";
            problems.warn(setting.span, message, hint);
            table.is_hidden = true;
            return;
        }
    }
}

/// Returns the declaration that would have the table's changes recorded, if only wildcards select it and the role cannot
/// use it. A table that the catalog does not list can be given as `Table::unlisted`.
pub fn unapplied_capture(catalog: &Catalog, rules: &Rules, table: &Table) -> Option<Span> {
    let default_schema = &catalog.default_schema;
    let has_system_name = [&OUTBOX, &HISTORY, &SETS, &DELTAS].iter().any(|it| it.name == table.name);
    // A rule that names the table has reported an error.
    let is_named = || rules.table_selectors().any(|it| it.names_one_table() && may_select(default_schema, it, table));
    if takes_rules(catalog, rules, table)
        || table.is_view
        || looks_like_system_table(catalog, table)
        || has_system_name && may_have_other_columns(table)
        || is_schema_tool_table(table, rules, default_schema)
        || is_named()
    {
        return None;
    }
    let settings = settings::as_if_accessible(catalog, rules, table, |_| true);
    // The API does not write to a hidden table, so only the log would have changes of it.
    settings.recording().filter(|_| settings.logged.is_some() || !settings.is_hidden || !settings.relaying.is_empty())
}

/// Returns the wildcard selectors that have `capture: log` and match the schema. They can match tables of the future.
pub fn log_wildcards<'a>(catalog: &Catalog, rules: &'a Rules, schema: &str) -> Vec<&'a TableSelector> {
    let is_read = schema == catalog.default_schema
        || catalog.engine != "mysql"
        || rules.schemas().iter().any(|named| named.eq_ignore_ascii_case(schema));
    let logged = rules.table_settings().filter(|(_, setting)| matches!(setting.value, Setting::Capture(Capture::Log)));
    let selectors = logged.map(|(selector, _)| selector).filter(|selector| selector.table.is_wildcard());
    selectors.filter(|selector| is_read && selector.matches_schema(&catalog.default_schema, schema)).collect()
}

impl Model {
    /// Returns whether a wildcard would have the table read from the log, if the catalog listed it.
    pub fn would_log_unlisted(&self, rules: &Rules, table: &Table) -> bool {
        let catalog = &self.catalog_of(Vec::new());
        self.table_named(&table.full_name()).is_none()
            && !log_wildcards(catalog, rules, &table.schema).is_empty()
            && unapplied_capture(catalog, rules, table).is_some()
            && settings::as_if_accessible(catalog, rules, table, |_| true).logged.is_some()
    }
}

impl Table {
    /// Returns a stand-in for a table that exists, and that the catalog hides from the role.
    pub fn unlisted(schema: &str, name: &str) -> Self {
        Self { schema: schema.to_owned(), name: name.to_owned(), is_inaccessible: true, ..Self::default() }
    }
}
