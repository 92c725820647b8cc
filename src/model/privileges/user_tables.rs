//! The privileges that `serve` needs on the user's tables: for the API, the captures, undos and the guards.

use std::collections::BTreeSet;

use super::DatabasePrivilege::{SeeCascades, SeeTriggers, SeeWriters, WriteContext};
use super::TablePrivilege::{self, Delete, Insert, List, Lock, SeeDefinition, Select, SetIds, TakeIds, Update};
use super::{Needs, Reason, TableNeed, stored_columns};
use crate::event::Op;
use crate::model::catalog::KeyAction;
use crate::model::relay::{Assigner, DoneMarker, Relay};
use crate::model::{Model, Table, TableId};
use crate::rules::{Permission, Rules};

const LOG: Reason = Reason::required("the log capture");
const UNDO: Reason = Reason::required("undos");

struct Builder<'a> {
    model: &'a Model,
    rules: &'a Rules,
    needs: Needs,
    /// The tables that need `Select` so far.
    selected: BTreeSet<TableId>,
}

impl Needs {
    /// `cascade_tables` are the tables between which the log capture has to work out the cascades itself.
    pub fn of_user_tables(model: &Model, rules: &Rules, has_api: bool, cascade_tables: &[TableId]) -> Self {
        let mut builder = Builder { model, rules, needs: Self::default(), selected: BTreeSet::new() };
        let tables = || model.tables.iter().filter(|table| table.history_of.is_none());
        for table in tables() {
            builder.for_rules(table);
            if has_api {
                builder.for_api(table);
            }
            if table.is_reversible || table.log_deferral.is_some() {
                builder.for_undo(table, has_api);
            }
        }
        for fk in model.followed_cascades(has_api) {
            builder.select_for_update(&model.tables[fk.child], Reason::required("following cascades"));
        }
        for &id in cascade_tables {
            let table = &model.tables[id];
            builder.select(table, &table.all_columns, Reason::required("following cascades"));
        }
        for table in tables() {
            builder.for_related_tables(table, cascade_tables);
        }
        builder.for_database(has_api);
        builder.needs
    }

    /// The part of `of_user_tables` that the log's own connections need.
    pub fn of_snapshots(model: &Model) -> Self {
        Self::of_tables(model.logged_tables().map(|table| TableNeed::of_columns(table, Select, table.row_key(), LOG)))
    }
}

impl Builder<'_> {
    fn add(&mut self, table: &Table, privilege: TablePrivilege, columns: &[usize], reason: Reason) {
        self.needs.tables.push(TableNeed::of_columns(table, privilege, columns, reason));
    }

    /// Also adds the tables that the guards of `table` depend on.
    fn select(&mut self, table: &Table, columns: &[usize], reason: Reason) {
        let guarding = [table.tenant, table.guards.soft_delete, table.guards.token].into_iter().flatten();
        self.add(table, Select, &Vec::from_iter(guarding.chain(columns.iter().copied())), reason);
        if !self.selected.insert(table.id) {
            return;
        }
        let model = self.model;
        for key in table.tenant_via.iter().chain(&table.possible_tenant_keys) {
            self.select(&model.tables[key.fk.parent], &key.fk.referenced, Reason::required("finding a row's tenant"));
        }
    }

    fn select_for_update(&mut self, table: &Table, reason: Reason) {
        self.select(table, &[], reason);
        self.add(table, Update, &[], reason);
    }

    /// Rules match only the tables that the role can use, and those that a rule hides by name.
    fn for_matching(&mut self, table: &Table) {
        let reason = Reason::required("the rules that select it");
        if table.is_hidden_by_rule && self.rules.hides_by_name(&self.model.default_schema, &table.schema, &table.name) {
            self.add(table, List, &[], reason);
        } else {
            self.select(table, &[], reason);
        }
    }

    fn for_rules(&mut self, table: &Table) {
        if let Some(relay) = &table.relay {
            self.for_relay(table, relay);
        } else if table.logged().is_some() {
            self.select(table, table.row_key(), LOG);
        } else if table.is_named || !table.is_hidden_by_rule && (table.has_events() || table.history.is_some()) {
            self.for_matching(table);
        }
    }

    fn for_relay(&mut self, table: &Table, relay: &Relay) {
        let reason = Reason::required("the relay");
        let done = relay.done.column().and_then(|name| table.column_position(name));
        let number = relay.numbering.as_ref().and_then(|numbering| table.column_position(&numbering.column));
        let read =
            relay.columns().into_iter().chain([done, number, relay.order, relay.creation_order].into_iter().flatten());
        self.select(table, &Vec::from_iter(read), reason);
        let Some(numbering) = &relay.numbering else { return };
        let number = number.filter(|_| numbering.assigner == Assigner::Afterword);
        self.add(table, Update, &Vec::from_iter(done.into_iter().chain(number)), reason);
        if matches!(relay.done, DoneMarker::Delete) {
            self.add(table, Delete, &[], reason);
        }
    }

    fn for_api(&mut self, table: &Table) {
        let reading = Reason::expected("the API, unless a rule hides the table");
        if table.is_hidden {
            // On MySQL and SQL Server, a table that the role may write but not read is hidden for that very reason.
            let is_unreadable = !table.columns.iter().any(|column| column.is_readable);
            if is_unreadable && !table.is_inaccessible && !table.is_hidden_by_rule {
                self.select(table, &[], reading);
            }
            return;
        }
        self.select(table, &[], reading);
        if table.is_view && self.rules.has_read_guard() {
            self.add(table, SeeDefinition, &[], Reason::expected("seeing whether the view reads guarded tables"));
        }
        for op in Op::ALL {
            if let Some(reason) = mutation_reason(table, op) {
                self.for_mutation(table, op, reason);
            }
        }
    }

    fn for_mutation(&mut self, table: &Table, op: Op, reason: Reason) {
        match op {
            Op::Insert => {
                let lacks_value = |&at: &usize| !table.columns[at].is_nullable && !table.columns[at].has_default;
                let given = table.all_columns.iter().copied().filter(|at| lacks_value(at) && !table.has_trigger(op));
                let filled = filled_columns(table, Permission::Create).chain(table.tenant);
                self.add(table, Insert, &Vec::from_iter(given.chain(filled)), reason);
                if table.intercepts_inserts {
                    self.add(table, TakeIds, &[], reason);
                }
            }
            Op::Update => self.add(table, Update, &Vec::from_iter(filled_columns(table, Permission::Update)), reason),
            Op::Delete if table.guards.soft_delete.is_some() => {
                self.add(table, Update, &Vec::from_iter(filled_columns(table, Permission::Delete)), reason);
            }
            Op::Delete => {
                self.add(table, Lock, &[], reason);
                self.add(table, Delete, &[], reason);
            }
        }
        if op != Op::Delete {
            self.for_references(table, reason);
        }
    }

    /// A write checks that the parents which it references are the caller's own, and are not soft-deleted.
    fn for_references(&mut self, table: &Table, reason: Reason) {
        let model = self.model;
        let reason = Reason { purpose: "checking the rows that a write references", ..reason };
        for fk in table.parents.iter().map(|&id| &model.foreign_keys[id]) {
            let parent = &model.tables[fk.parent];
            if parent.guards.soft_delete.is_some() {
                self.select(parent, &fk.referenced, reason);
                self.add(parent, Lock, &[], reason);
            } else if parent.has_tenants() && !fk.carries_tenant(&model.tables) {
                self.select(parent, &fk.referenced, reason);
            }
        }
    }

    fn for_undo(&mut self, table: &Table, has_api: bool) {
        let model = self.model;
        let stored = stored_columns(table);
        // A change set has other tables only through cascades and inheritance.
        let is_written_itself =
            table.undo_rule().is_some() || !table.ancestors.is_empty() || has_api && !table.is_hidden;
        let mut parent_keys = table.parents.iter().map(|&id| &model.foreign_keys[id]);
        let loses_rows = is_written_itself
            || parent_keys.any(|fk| fk.on_delete == KeyAction::Cascade && model.tables[fk.parent].is_reversible);

        self.select(table, &table.all_columns, UNDO);
        let updatable = Vec::from_iter(stored.iter().copied().filter(|&at| table.columns[at].is_writable));
        self.add(table, Update, &updatable, UNDO);
        if loses_rows {
            self.add(table, Insert, &stored, UNDO);
            if updatable.len() < stored.len() {
                self.add(table, SetIds, &[], UNDO);
            }
        }
        self.for_references(table, UNDO);
        if !is_written_itself {
            return;
        }
        self.add(table, Delete, &[], UNDO);
        // The undo of an insert looks for children, unless the database would refuse the delete by itself.
        for fk in table.children.iter().map(|&id| &model.foreign_keys[id]) {
            let child = &model.tables[fk.child];
            if fk.on_delete != KeyAction::Restrict {
                self.select_for_update(child, Reason::expected(UNDO.purpose));
            } else if table.guards.soft_delete.is_some() {
                self.select(child, &fk.columns, Reason::expected(UNDO.purpose));
            }
        }
    }

    /// Call once every table that needs `Select` for another reason has it.
    fn for_related_tables(&mut self, table: &Table, cascade_tables: &[TableId]) {
        let model = self.model;
        // A change set locks the children that a trigger could delete, if the role can use their table. MySQL hides
        // triggers from most users, so there every table may have one.
        if table.is_reversible && (model.engine == "mysql" || table.has_trigger(Op::Delete)) {
            for child in table.children.iter().map(|&id| &model.tables[model.foreign_keys[id].child]) {
                if self.selected.contains(&child.id) {
                    self.add(child, Update, &[], Reason::expected("locking the rows that a trigger may delete"));
                }
            }
        }
        // The binlog's capture refuses a foreign key whose parent it cannot find.
        if cascade_tables.contains(&table.id) {
            let keys = table.parents.iter().map(|&id| &model.foreign_keys[id]);
            for fk in keys.filter(|fk| [fk.on_delete, fk.on_update] != [KeyAction::Restrict; 2]) {
                self.add(&model.tables[fk.parent], List, &[], Reason::required("following cascades"));
            }
        }
    }

    fn for_database(&mut self, has_api: bool) {
        let model = self.model;
        let has_log_sets = model.log_deferrals().next().is_some();
        let has_api_sets = model.tables.iter().any(|table| table.is_reversible);
        let is_polled = model.polled_tables().next().is_some()
            || model.tables.iter().any(|table| Op::ALL.into_iter().any(|op| table.emits(op).is_some()));
        let writes_to_log = has_log_sets || has_api && model.logged_tables().any(|table| !table.is_hidden);
        let needs = [
            (writes_to_log, WriteContext, Reason::required("naming a write's author in the log")),
            (has_api_sets, SeeCascades, Reason::expected("seeing every cascade that an undo could start")),
            (is_polled, SeeWriters, Reason::optional("knowing sooner that a gap in the ids will stay empty")),
            (has_api || has_log_sets, SeeTriggers, Reason::optional("writing a batch at once where no trigger fires")),
        ];
        for (is_needed, privilege, reason) in needs {
            self.needs.database.extend(is_needed.then_some((privilege, reason)));
        }
    }
}

/// Returns why the API needs to be able to do `op`, or `None` if it does not offer that or the policy forbids it.
fn mutation_reason(table: &Table, op: Op) -> Option<Reason> {
    let permission = match op {
        Op::Insert => Permission::Create,
        Op::Update => Permission::Update,
        Op::Delete => Permission::Delete,
    };
    // A policy that lists no actions leaves the table to `admin`, who may do anything.
    let actions = table.guards.policy.as_ref().map_or(&[][..], |policy| &policy.actions);
    let is_listed = actions.iter().any(|(action, _)| *action == permission);
    let is_offered = !table.is_read_only() && (op == Op::Insert || table.has_usable_key());
    if !is_offered || !is_listed && !actions.is_empty() {
        return None;
    }
    let purpose = "the API's mutations, unless `policy-actions` rules them out";
    let is_asked_for = is_listed || table.emits(op).is_some() || table.keeps_history(op).is_some();
    Some(if is_asked_for { Reason::required(purpose) } else { Reason::expected(purpose) })
}

/// Returns the columns that Afterword sets in every such write. Each of them also counts as an update.
fn filled_columns(table: &Table, write: Permission) -> impl Iterator<Item = usize> {
    let stamps = table.guards.stamps.iter();
    let stamps = stamps.filter(move |(_, stamp)| [write, Permission::Update].contains(&stamp.operation()));
    stamps.map(|(&column, _)| column).chain(table.guards.token)
}
