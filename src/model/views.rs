//! Hides from the API the views that would expose guarded rows or columns without their guards.

use super::catalog::{Catalog, RowOrigin};
use super::settings::Settings;
use super::{Model, Table, TableId, inaccessible};
use crate::problem::Problems;
use crate::rules::Rules;

/// Fills in each view's `base_tables`, following other views too. `ids` maps catalog positions to table ids.
pub(super) fn trace_base_tables(tables: &mut [Table], catalog: &Catalog, ids: &[Option<TableId>]) {
    for (position, id) in ids.iter().enumerate() {
        if let Some(id) = *id {
            tables[id].base_tables = base_tables(catalog, position, ids);
        }
    }
}

/// Returns `None` if a base table is unknown, or is a system table, which can contain rows of any table.
fn base_tables(catalog: &Catalog, start: usize, ids: &[Option<TableId>]) -> Option<Vec<TableId>> {
    let mut found = Vec::new();
    let mut pending = vec![start];
    while let Some(position) = pending.pop() {
        match &catalog.tables[position].row_origin {
            RowOrigin::Itself => {}
            RowOrigin::Unknown => return None,
            RowOrigin::Tables(positions) => {
                for &base in positions.iter().filter(|&&base| base != start) {
                    let id = ids[base]?;
                    if !found.contains(&id) {
                        found.push(id);
                        pending.push(base);
                    }
                }
            }
        }
    }
    Some(found)
}

/// `settings` is indexed by table id.
pub(super) fn leave_out_unguarded(
    tables: &mut [Table],
    settings: &[&Settings],
    catalog: &Catalog,
    rules: &Rules,
    problems: &mut Problems,
) {
    // The guarded table may be one that the catalog hides from the role, so the rules alone decide this.
    let Some(any_guard) = rules.first_read_guard() else { return };
    let tenant_filter = rules.first_tenant_filter();
    let guard_of = |table: &Table| {
        let may_have_tenants = table.has_tenants() || !table.is_view && !settings[table.id].is_shared();
        let own = settings[table.id].read_guard().or_else(|| inaccessible::unapplied_guard(catalog, rules, table));
        own.or(tenant_filter.filter(|_| may_have_tenants))
    };
    let guards = Vec::from_iter(tables.iter().map(guard_of));
    for id in 0..tables.len() {
        let view = &tables[id];
        if view.is_hidden {
            continue;
        }
        let read = view.base_tables.iter().flatten().flat_map(|it| [it].into_iter().chain(&tables[*it].descendants));
        let mut guarded = Vec::from_iter(read.filter_map(|&base| Some((guards[base]?, Some(base)))));
        if view.base_tables.is_none() {
            guarded.push((any_guard, None));
        }
        if view.is_named {
            tables[id].guarded_bases = guarded.into_iter().map(|(_, base)| base).collect();
            continue;
        }
        let Some(&(span, base)) = guarded.first() else { continue };
        let reason = match base {
            Some(base) => format!("reads `{}` without its guards", tables[base].aggregate),
            None => "may read guarded tables".to_owned(),
        };
        let message = format!("`{}` {reason}, so it is left out of the API", view.aggregate);
        problems.warn(span, message, "name it in a rule without a wildcard, with the guards that it needs, or hide it");
        tables[id].is_hidden = true;
    }
}

impl Model {
    /// Returns the views that are served only as long as the tables in `ids` are known to have no guards.
    pub(super) fn unnamed_views_over(&self, ids: &[TableId]) -> Vec<TableId> {
        let may_read =
            |view: &&Table| view.base_tables.as_ref().is_none_or(|all| all.iter().any(|it| ids.contains(it)));
        self.tables
            .iter()
            .filter(|view| !view.is_named && !view.is_hidden)
            .filter(may_read)
            .map(|view| view.id)
            .collect()
    }
}
