//! Builds the graphs of foreign keys and of table inheritance, and finds the cascades that writes must follow.

use super::catalog::KeyAction;
use super::{ForeignKey, Table, TableId};
use crate::problem::{Problems, Span};

/// Returns all foreign keys, and records them in their tables. `ids` maps catalog positions to table ids.
pub fn connect(tables: &mut [Table], ids: &[Option<TableId>]) -> Vec<ForeignKey> {
    let mut links = Vec::new();
    for table in tables.iter() {
        links.extend(table.foreign_keys.iter().filter_map(|key| {
            Some(ForeignKey {
                child: table.id,
                columns: key.columns.clone(),
                parent: ids[key.parent]?,
                referenced: key.referenced.clone(),
                on_delete: key.on_delete,
                on_update: key.on_update,
                enforcement: key.enforcement,
                is_watched: false,
            })
        }));
    }
    for (id, link) in links.iter().enumerate() {
        tables[link.child].parents.push(id);
        tables[link.parent].children.push(id);
    }
    for id in 0..tables.len() {
        tables[id].is_in_cycle = descends_to_itself(tables, &links, id);
    }
    links
}

/// Fills in each table's ancestors and descendants by inheritance.
pub fn connect_inheritance(tables: &mut [Table], ids: &[Option<TableId>]) {
    for id in 0..tables.len() {
        let mut lineage = vec![id];
        let mut next = 0;
        while let Some(&table) = lineage.get(next) {
            let parents = Vec::from_iter(tables[table].inherits.iter().filter_map(|&parent| ids[parent]));
            for parent in parents {
                if !lineage.contains(&parent) {
                    lineage.push(parent);
                    tables[parent].descendants.push(id);
                }
            }
            next += 1;
        }
        tables[id].ancestors = lineage.split_off(1);
    }
}

fn descends_to_itself(tables: &[Table], links: &[ForeignKey], start: TableId) -> bool {
    let mut seen = vec![false; tables.len()];
    let mut open = vec![start];
    while let Some(table) = open.pop() {
        let children = tables[table].children.iter().map(|&link| links[link].child);
        open.extend(children.filter(|&child| !std::mem::replace(&mut seen[child], true)));
    }
    seen[start]
}

/// Sets `is_tracked` on each foreign key whose cascades can reach, directly or indirectly, rows that need tracking.
pub fn watch(tables: &[Table], links: &mut [ForeignKey]) {
    let acts = |link: &ForeignKey| [link.on_delete, link.on_update] != [KeyAction::Refuse; 2];
    let matters = |table: &&Table| {
        table.is_recorded() || table.tenant.is_some() || table.denial.is_some() || table.may_leave_orphans()
    };
    let mut open: Vec<_> = tables.iter().filter(matters).map(|table| table.id).collect();
    let may_cross =
        |link: &ForeignKey| tables[link.child].may_cross_tenants(link) || link.reaches_undecided_rows(tables);
    for link in links.iter_mut().filter(|link| acts(link) && may_cross(link)) {
        link.is_watched = true;
        open.push(link.parent);
    }
    while let Some(table) = open.pop() {
        for &id in &tables[table].parents {
            let link = &mut links[id];
            if !link.is_watched && acts(link) {
                link.is_watched = true;
                open.push(link.parent);
            }
        }
    }
}

/// Reports tracked cascades to rows that the role cannot see. They would lose events and bypass the tenant filter.
pub fn check_blind_spots(tables: &[Table], links: &[ForeignKey], span: Span, problems: &mut Problems) {
    let mut open: Vec<_> = tables.iter().filter(|table| !table.is_hidden).collect();
    let mut seen = vec![false; tables.len()];
    while let Some(parent) = open.pop() {
        for link in parent.children.iter().map(|&link| &links[link]).filter(|link| link.is_watched) {
            let child = &tables[link.child];
            if !std::mem::replace(&mut seen[child.id], true) {
                open.push(child);
                if let Some(hint) = child.blind_spot {
                    let message = format!(
                        "writes to `{}` cascade to `{}`, where they cannot be followed",
                        parent.aggregate, child.aggregate
                    );
                    problems.error(span, message, hint);
                }
            }
        }
    }
}
