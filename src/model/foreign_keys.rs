//! Builds the graphs of foreign keys and of table inheritance, and finds the cascades that writes must follow.

use super::catalog::KeyAction;
use super::{ForeignKey, Model, Table, TableId};
use crate::problem::Problems;

/// Returns all foreign keys, and records them in their tables. `ids` maps catalog positions to table ids.
pub fn connect(tables: &mut [Table], ids: &[Option<TableId>]) -> Vec<ForeignKey> {
    let mut fks = Vec::new();
    for table in tables.iter() {
        fks.extend(table.foreign_keys.iter().filter_map(|key| {
            Some(ForeignKey {
                child: table.id,
                columns: key.columns.clone(),
                parent: ids[key.parent]?,
                referenced: key.referenced.clone(),
                on_delete: key.on_delete,
                on_update: key.on_update,
                enforcement: key.enforcement,
                is_tracked: false,
            })
        }));
    }
    for (id, fk) in fks.iter().enumerate() {
        tables[fk.child].parents.push(id);
        tables[fk.parent].children.push(id);
    }
    for id in 0..tables.len() {
        tables[id].is_in_cycle = is_in_cycle(tables, &fks, id);
    }
    fks
}

/// Fills in each table's ancestors and descendants by inheritance.
pub fn connect_inheritance(tables: &mut [Table], ids: &[Option<TableId>]) {
    for id in 0..tables.len() {
        let mut visited = vec![id];
        let mut next = 0;
        while let Some(&table) = visited.get(next) {
            let parents = Vec::from_iter(tables[table].inherits.iter().filter_map(|&parent| ids[parent]));
            for parent in parents {
                if !visited.contains(&parent) {
                    visited.push(parent);
                    tables[parent].descendants.push(id);
                }
            }
            next += 1;
        }
        tables[id].ancestors = visited.split_off(1);
    }
}

fn is_in_cycle(tables: &[Table], fks: &[ForeignKey], start: TableId) -> bool {
    let mut seen = vec![false; tables.len()];
    let mut pending = vec![start];
    while let Some(table) = pending.pop() {
        let children = tables[table].children.iter().map(|&fk| fks[fk].child);
        pending.extend(children.filter(|&child| !std::mem::replace(&mut seen[child], true)));
    }
    seen[start]
}

/// Sets `is_tracked` on each foreign key whose cascades can reach, directly or indirectly, rows that need tracking.
pub fn mark_tracked(tables: &[Table], fks: &mut [ForeignKey]) {
    let cascades = |fk: &ForeignKey| [fk.on_delete, fk.on_update] != [KeyAction::Restrict; 2];
    let needs_tracking = |table: &&Table| {
        table.is_recorded() || table.tenant.is_some() || table.denial.is_some() || table.may_leave_orphans()
    };
    let mut pending: Vec<_> = tables.iter().filter(needs_tracking).map(|table| table.id).collect();
    let may_cross = |fk: &ForeignKey| tables[fk.child].may_cross_tenants(fk) || fk.has_undecided_child(tables);
    for fk in fks.iter_mut().filter(|fk| cascades(fk) && may_cross(fk)) {
        fk.is_tracked = true;
        pending.push(fk.parent);
    }
    while let Some(table) = pending.pop() {
        for &id in &tables[table].parents {
            let fk = &mut fks[id];
            if !fk.is_tracked && cascades(fk) {
                fk.is_tracked = true;
                pending.push(fk.parent);
            }
        }
    }
}

impl Model {
    /// Returns one tracked foreign key for each table that Afterword's own writes can cascade to.
    pub fn followed_cascades(&self, has_api: bool) -> Vec<&ForeignKey> {
        // A change set that the API once made can be undone without the API, and may have rows of any table.
        let writes_any = has_api || self.change_sets.is_some() || self.tables.iter().any(|table| table.is_reversible);
        let is_written = |table: &&Table| !table.is_hidden && (writes_any || table.log_deferral.is_some());
        let mut pending = Vec::from_iter(self.tables.iter().filter(is_written));
        let mut seen = vec![false; self.tables.len()];
        let mut followed = Vec::new();
        while let Some(parent) = pending.pop() {
            for fk in parent.children.iter().map(|&fk| &self.foreign_keys[fk]).filter(|fk| fk.is_tracked) {
                if !std::mem::replace(&mut seen[fk.child], true) {
                    pending.push(&self.tables[fk.child]);
                    followed.push(fk);
                }
            }
        }
        followed
    }

    /// Reports followed cascades to rows that the role cannot see. They would lose events and bypass the tenant filter.
    pub fn check_row_access(&self, has_api: bool, problems: &mut Problems) {
        let Some(span) = self.tracking_rule else { return };
        for fk in self.followed_cascades(has_api) {
            let (parent, child) = (&self.tables[fk.parent], &self.tables[fk.child]);
            if let Some(hint) = child.lacks_row_access {
                let message = format!(
                    "writes to `{}` cascade to `{}`, where they cannot be followed",
                    parent.aggregate, child.aggregate
                );
                problems.error(span, message, hint);
            }
        }
    }
}
