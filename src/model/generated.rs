//! Hides or denies a generated column along with the columns it is computed from, unless a rule shows it by name.

use super::settings::Settings;
use super::{Table, catalog};

/// Returns the columns that are computed from `input`, directly or indirectly, except those in `shown`.
fn computed_from(table: &catalog::Table, input: usize, shown: &[usize]) -> Vec<usize> {
    let mut found = vec![input];
    let mut next = 0;
    while let Some(&input) = found.get(next) {
        for (at, column) in table.columns.iter().enumerate() {
            if column.computed_from.contains(&input) && !shown.contains(&at) && !found.contains(&at) {
                found.push(at);
            }
        }
        next += 1;
    }
    found.split_off(1)
}

impl Table {
    /// Returns the generated columns that would reveal the value of `input`.
    pub fn columns_revealing(&self, input: usize) -> Vec<usize> {
        computed_from(self, input, &self.shown_columns)
    }
}

/// Hides the columns computed from hidden ones. The tenant column is exempt, since callers know their own tenant.
pub(super) fn hide(table: &catalog::Table, settings: &mut Settings) {
    for (input, column) in table.columns.iter().enumerate() {
        let is_tenant = || settings.tenant_column().is_some_and(|name| name.matches(&column.name));
        if let Some(span) = settings.hidden_columns[input].filter(|_| !is_tenant()) {
            for generated in computed_from(table, input, &settings.shown_columns) {
                settings.hidden_columns[generated].get_or_insert(span);
            }
        }
    }
}

/// Extends `policy-read-deny` to the columns that are computed from the denied ones.
pub(super) fn deny_reads(table: &mut Table) {
    let denied = table.guards.policy.iter().flat_map(|policy| &policy.read_deny);
    let revealing = Vec::from_iter(denied.flat_map(|&input| table.columns_revealing(input)));
    if let Some(policy) = &mut table.guards.policy {
        policy.read_deny.extend(revealing);
    }
}
