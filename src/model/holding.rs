//! Decides which tables' events can be held. A change set has the strictest hold of its tables, so those are more than
//! the tables with `hold-events` or `hold-over`.

use std::collections::HashSet;

use super::{Deferral, Model, Table};

impl Model {
    /// Returns whether a change of the table can be held under the present rules.
    pub fn may_hold(&self, table: &Table) -> bool {
        if table.logged().is_some() {
            return table.log_deferral.is_some() && self.log_deferrals().any(|(_, rule)| rule.may_hold());
        }
        self.tables.iter().filter_map(|it| it.deferral.as_ref()).any(Deferral::may_hold) && self.may_join_set(table)
    }

    /// A row joins the API's change set through a cascade, a trigger or a `sync` from a deferrable table above it, or
    /// through a table that shares its rows by inheritance.
    fn may_join_set(&self, table: &Table) -> bool {
        let mut pending = vec![table.id];
        let mut seen = HashSet::new();
        while let Some(id) = pending.pop() {
            let table = &self.tables[id];
            if table.deferral.is_some() {
                return true;
            }
            if seen.insert(id) {
                pending.extend(table.parents.iter().map(|&fk| self.foreign_keys[fk].parent));
                pending.extend(table.ancestors.iter().chain(&table.descendants));
            }
        }
        false
    }
}
