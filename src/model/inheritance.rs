//! Enforces guards across PostgreSQL's table inheritance, where one row can be read through several tables.
//!
//! A table has the guards of its ancestors as well as its own. In the other direction, a column that a descendant hides
//! is hidden in the ancestor, and `Context::scope` applies the descendant's other guards to its rows there.

use std::mem::discriminant;

use super::catalog::{self, Catalog};
use super::settings::Settings;
use super::{Guards, Policy, Table, TableId};
use crate::problem::{ErrorScope, Problems};
use crate::rules::{Guard, Permission};

/// How a descendant's extra guards limit reading its rows through an ancestor. Writing them there is never allowed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Strictness {
    /// The guards concern only writes.
    ReadOnly,
    /// Whether a row is shown depends on the caller.
    Filtered,
    Hidden,
}

impl Table {
    /// Returns whether keys can repeat: PostgreSQL enforces a primary key neither across nor in inheriting tables.
    pub fn may_repeat_keys(&self) -> bool {
        !self.descendants.is_empty() || !self.ancestors.is_empty()
    }
}

/// Returns the catalog positions of the other tables that inheritance connects, at any distance, to those in `is_given`.
pub(super) fn relatives(catalog: &Catalog, is_given: &[bool]) -> Vec<usize> {
    let mut is_connected = is_given.to_vec();
    let mut found = Vec::new();
    loop {
        let count = found.len();
        for (child, table) in catalog.tables.iter().enumerate() {
            for &parent in &table.inherits {
                if is_connected[child] != is_connected[parent] {
                    let new = if is_connected[child] { parent } else { child };
                    is_connected[new] = true;
                    found.push(new);
                }
            }
        }
        if found.len() == count {
            return found;
        }
    }
}

/// Copies declarations between parent and child tables, so that each table validates them like its own.
pub(super) fn share_settings(catalog: &Catalog, settings: &mut [Settings]) {
    let mut pairs = Vec::new();
    let mut is_listed = vec![false; catalog.tables.len()];
    for child in 0..catalog.tables.len() {
        list_top_down(catalog, child, &mut is_listed, &mut pairs);
    }
    // A relayed table is never in the API and has no guards.
    pairs.retain(|pair: &[usize; 2]| pair.iter().all(|&table| settings[table].relaying.is_empty()));
    for &[parent, child] in &pairs {
        let inherited = settings[parent].clone();
        inherit(&mut settings[child], &catalog.tables[child], &inherited, &catalog.tables[parent]);
    }
    for &[parent, child] in pairs.iter().rev() {
        for (column, name) in catalog.tables[parent].column_names().enumerate() {
            let hidden = catalog.tables[child].column_position(name).and_then(|at| settings[child].hidden_columns[at]);
            settings[parent].hidden_columns[column] = settings[parent].hidden_columns[column].or(hidden);
        }
    }
}

/// Appends the `[parent, child]` pairs top down: each pair comes after those in which its parent is the child.
fn list_top_down(catalog: &Catalog, child: usize, is_listed: &mut [bool], pairs: &mut Vec<[usize; 2]>) {
    if !std::mem::replace(&mut is_listed[child], true) {
        for &parent in &catalog.tables[child].inherits {
            list_top_down(catalog, parent, is_listed, pairs);
            pairs.push([parent, child]);
        }
    }
}

fn inherit<'a>(own: &mut Settings<'a>, child: &catalog::Table, inherited: &Settings<'a>, parent: &catalog::Table) {
    let in_child = |column: usize| child.column_position(&parent.columns[column].name);
    if inherited.is_hidden && !own.is_hidden && !own.is_shown_by_name {
        own.is_hidden = true;
        own.visibility.extend(inherited.hidden_by());
    }
    for (column, hidden) in inherited.hidden_columns.iter().enumerate() {
        if let Some(column) = in_child(column) {
            own.hidden_columns[column] = own.hidden_columns[column].or(*hidden);
        }
    }
    own.shown_columns.extend(inherited.shown_columns.iter().filter_map(|&column| in_child(column)));
    if inherited.tenant_column().is_some() && own.tenant_column().is_none() {
        own.tenant.clone_from(&inherited.tenant);
    }
    let declared = own.guards.clone();
    for (column, guard) in &inherited.guards {
        let column = column.and_then(in_child);
        let mut of_column = declared.iter().filter(|(on, _)| *on == column);
        if !of_column.any(|(_, declared)| overrides(declared.value, guard.value)) {
            own.guards.push((column, guard.clone()));
        }
    }
}

/// Returns whether `own` overrides `inherited`. A parent's role list must not narrow a guard that the child declares.
fn overrides(own: &Guard, inherited: &Guard) -> bool {
    discriminant(own) == discriminant(inherited)
        || matches!(
            (own, inherited),
            (Guard::ReadDeny(_), Guard::ReadDenyRoles(_)) | (Guard::RowScope(..), Guard::RowScopeRoles(_))
        )
}

/// Enforces both values where a table and its ancestor set the same rule key. `settings` is indexed by table id.
pub(super) fn reconcile(tables: &mut [Table], settings: &[&Settings], problems: &mut Problems) {
    for id in 0..tables.len() {
        for ancestor_id in tables[id].ancestors.clone() {
            let Ok([table, ancestor]) = tables.get_disjoint_mut([id, ancestor_id]) else { continue };
            if table.relay.is_some() || ancestor.relay.is_some() {
                continue;
            }
            let declared = settings[id].tenant_filter().or(settings[id].guards.first().map(|(_, guard)| guard.span));
            if let Some((key, span)) = conflicting_key(table, ancestor).zip(declared) {
                let name = &table.aggregate;
                let from = &ancestor.aggregate;
                let message = format!("`{name}` inherits from `{from}`, and they disagree on `{key}`");
                let report = |it: &mut Problems| it.error(span, message, "set it on the parent alone");
                problems.scoped(|| ErrorScope::Tables(vec![name.clone()]), report);
            }
            if let (Some(own), Some(inherited)) = (&mut table.guards.policy, &ancestor.guards.policy) {
                intersect_policies(own, inherited, |column| table.raw.column_position(&ancestor.columns[column].name));
            }
        }
    }
}

/// Returns a rule key for which the two tables have incompatible values.
fn conflicting_key(table: &Table, ancestor: &Table) -> Option<&'static str> {
    let in_table = |column: usize| table.column_position(&ancestor.columns[column].name);
    let differs = |own: Option<usize>, inherited: Option<usize>| inherited.is_some_and(|it| in_table(it) != own);
    let own = &table.guards;
    let inherited = &ancestor.guards;
    let row_scope = |guards: &Guards| guards.policy.as_ref()?.row_scope.clone();
    let has_other_scope =
        row_scope(inherited).is_some_and(|(at, claim)| row_scope(own) != in_table(at).zip(Some(claim)));
    let has_other_mask = inherited.encrypted.iter().any(|(&column, theirs)| {
        let ours = in_table(column).and_then(|column| own.encrypted.get(&column));
        ours.is_some_and(|ours| {
            ours.keys.name() != theirs.keys.name() || ours.mask != theirs.mask || ours.unmask_role != theirs.unmask_role
        })
    });
    let has_other_stamp = inherited.stamps.iter().any(|(&column, theirs)| {
        in_table(column).and_then(|column| own.stamps.get(&column)).is_some_and(|ours| ours != theirs)
    });
    let keys = [
        ("tenant-filter", differs(table.tenant, ancestor.tenant)),
        ("soft-delete", differs(own.soft_delete, inherited.soft_delete)),
        ("concurrency-token", differs(own.token, inherited.token)),
        ("policy-row-scope", has_other_scope),
        ("encrypt", has_other_mask),
        ("populate", has_other_stamp),
    ];
    keys.into_iter().find(|(_, differs)| *differs).map(|(key, _)| key)
}

/// Restricts `own` to what both policies allow.
fn intersect_policies(own: &mut Policy, inherited: &Policy, in_table: impl Fn(usize) -> Option<usize>) {
    let common = |(action, role): &(Permission, Option<String>)| {
        let same = inherited.actions.iter().filter(|(allowed, _)| allowed == action);
        let roles = same.filter(|(_, theirs)| role.is_none() || theirs.is_none() || role == theirs);
        Vec::from_iter(roles.map(|(_, theirs)| (*action, role.clone().or(theirs.clone()))))
    };
    own.actions = own.actions.iter().flat_map(common).collect();
    own.write_deny.extend(inherited.write_deny.iter().filter_map(|&column| in_table(column)));
    if !inherited.read_deny.is_empty() {
        own.read_deny.extend(inherited.read_deny.iter().filter_map(|&column| in_table(column)));
        union_roles(&mut own.read_deny_roles, &inherited.read_deny_roles);
    }
    if inherited.row_scope.is_some() {
        union_roles(&mut own.row_scope_roles, &inherited.row_scope_roles);
    }
}

/// Makes `own` the union of two role lists, where an empty list means everyone.
fn union_roles(own: &mut Vec<String>, inherited: &[String]) {
    if inherited.is_empty() {
        own.clear();
    } else if !own.is_empty() {
        own.extend_from_slice(inherited);
    }
}

/// Fills in `stricter_descendants`: the descendants whose rows an ancestor's own guards do not cover.
pub(super) fn find_stricter_descendants(tables: &mut [Table], settings: &[&Settings], problems: &mut Problems) {
    for id in 0..tables.len() {
        let table = &tables[id];
        let own = settings[id];
        let mut stricter = Vec::<(TableId, _)>::new();
        for &descendant in &table.descendants {
            let child = &tables[descendant];
            let theirs = settings[descendant];
            // Ignore a rule that covers both tables, such as `*.*`: it does not single out the descendant's rows.
            let hiding_rule = theirs.hidden_by().filter(|span| !own.visibility.contains(span));
            let guards = theirs.guards.iter().map(|(_, guard)| guard);
            let added = Vec::from_iter(guards.filter(|guard| own.guards.iter().all(|(_, it)| it.span != guard.span)));
            let has_other_tenants = child.tenant.is_some() && table.tenant.is_none()
                || child.tenant_via.is_some() && table.tenant_via.is_none()
                || !child.possible_tenant_keys.is_empty() && table.tenant_column().is_none();
            if let Some(span) = hiding_rule.filter(|_| !table.is_hidden) {
                let message =
                    format!("`{}` is hidden, so `{}` does not show its rows", child.aggregate, table.aggregate);
                problems.warn(span, message, "if it should, hide both in one rule, then make the parent visible");
                stricter.push((descendant, Strictness::Hidden));
            } else if has_other_tenants || added.iter().any(|guard| guard.value.restricts_reads()) {
                stricter.push((descendant, Strictness::Filtered));
            } else if !added.is_empty() {
                stricter.push((descendant, Strictness::ReadOnly));
            }
        }
        tables[id].stricter_descendants = stricter;
    }
}
