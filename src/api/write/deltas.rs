//! Builds the change set that a transaction opens by writing to a deferrable table: one delta for each row change.

use std::collections::BTreeMap;
use std::collections::{BTreeSet, HashMap};

use super::image::{self, Cause, NativeCells};
use super::inheritance::stored_in;
use super::records::row_json;
use super::writer::Writer;
use crate::db::{Matching, SchemaCheck, Select, SystemInsert};
use crate::error::{Error, Result};
use crate::event::{self, Op, OrderKey};
use crate::model::system_tables::change_sets::{deltas, outbox, sets, terms};
use crate::model::{CombinedRules, Model, Table, TableChanges, TableId, catalog};
use crate::rules::{HoldRule, OnConflict};
use crate::value::{Kind, Row, Value, pick};

#[derive(Default)]
pub struct OpenSet {
    /// The tables that the caller wrote to, or through (an ancestor or a `sync` root), and those of their cascades.
    tables: BTreeSet<TableId>,
    /// The tables that have deltas.
    changes: BTreeMap<TableId, TableChanges>,
    /// Whether a delta deletes a row or changes a unique value, either of which can fire a foreign key action.
    may_cascade: bool,
    /// Each delta with its row's key.
    deltas: Vec<(Row, OrderKey)>,
    /// The native cells of the rows that are about to change, by table and key.
    native: HashMap<(TableId, Row), NativeCells>,
}

impl OpenSet {
    pub fn is_empty(&self) -> bool {
        self.deltas.is_empty()
    }

    /// Returns the tables whose definitions the deltas rely on, and which parts of those definitions to verify.
    pub fn schema_check<'m>(&self, model: &'m Model) -> (Vec<&'m catalog::Table>, SchemaCheck) {
        // With several deltas, a trigger that the model does not know of could have changed a row between them.
        let check = if self.may_cascade || self.deltas.len() > 1 {
            SchemaCheck::ColumnsAndDependents
        } else {
            SchemaCheck::Columns
        };
        (self.changes.keys().map(|&table| &*model.tables[table]).collect(), check)
    }
}

/// Rejects a write that could not be undone. Building the model catches most cases, but not the tables that a `sync` or
/// a trigger writes to, nor those that a later schema change added.
pub(super) fn check_restorable(table: &Table, is_deleted: bool) -> Result<()> {
    if !table.has_full_images() {
        let fix = "that table needs a primary key, and Afterword's role must be able to read all of its columns";
        return Err(unrestorable(table, fix));
    }
    table.refuses_inserts.filter(|_| is_deleted).map_or(Ok(()), |fix| Err(unrestorable(table, fix)))
}

fn unrestorable(table: &Table, fix: &str) -> Error {
    Error::constraint(format!("an undo could not restore rows of `{}`: {fix}", table.aggregate))
}

impl<'a> Writer<'a> {
    /// Reads and keeps the rows' `NativeCells`, which their before-images need in order to be restored exactly.
    pub(super) async fn read_native_cells(&mut self, table: &Table, rows: &[&Row]) -> Result<()> {
        let is_kept = |column: &usize| {
            table.columns[*column].decodes_lossily
                && !table.columns[*column].is_computed
                && !table.guards.encrypted.contains_key(column)
        };
        let kept: Vec<_> = table.all_columns.iter().copied().filter(is_kept).collect();
        if kept.is_empty() || self.undoing.is_some() {
            return Ok(());
        }
        let native = |column: &catalog::Column| catalog::Column {
            kind: Kind::Native(Box::new(column.kind.clone())),
            ..column.clone()
        };
        let columns =
            table.columns_at(&kept).into_iter().map(native).chain(table.columns_at(&table.key).into_iter().cloned());
        let view = catalog::Table {
            schema: table.schema.clone(),
            name: table.name.clone(),
            columns: columns.collect(),
            key: (kept.len()..kept.len() + table.key.len()).collect(),
            ..catalog::Table::default()
        };
        let keys = Vec::from_iter(rows.iter().map(|row| pick(row, &table.key)));
        let wanted = Vec::from_iter(0..kept.len());
        let filter = stored_in(table);
        let select = Select::matching(&view, Matching::on(&view.key, &keys), &filter, &wanted);
        for (at, cells) in self.transaction.select(&select).await? {
            let cells = kept.iter().copied().zip(cells).filter(|(_, cell)| !cell.is_null());
            self.set.native.insert((table.id, keys[at].clone()), cells.collect());
        }
        Ok(())
    }

    /// Returns whether a write to the table becomes part of the change set.
    pub(super) fn joins_set(&self, table: &Table) -> bool {
        let is_deferrable =
            table.deferral.is_some() || self.named_ancestor(table).is_some_and(|it| it.deferral.is_some());
        self.undoing.is_none() && (is_deferrable || self.tree_root.is_some())
    }

    pub(super) fn add_delta(
        &mut self,
        table: &Table,
        before: Option<&Row>,
        after: Option<&Row>,
        cause: Cause,
    ) -> Result<()> {
        check_restorable(table, after.is_none())?;
        let Some(row) = after.or(before) else { return Ok(()) };
        let op = match (before, after) {
            (None, _) => Op::Insert,
            (Some(old), Some(new)) if table.guards.is_soft_deleted(old) || !table.guards.is_soft_deleted(new) => {
                Op::Update
            }
            _ => Op::Delete,
        };
        let encoded =
            |row: Option<&Row>, native| row.map_or(Ok(Value::Null), |row| image::encode(table, row, &native, cause));
        let row_id = (table.id, pick(row, &table.key));
        let mut native = NativeCells::new();
        if let Some(before) = before
            && let Some(kept) = self.set.native.remove(&row_id)
        {
            // The native cells were read after the trigger ran, so they are wrong for the columns that it changed.
            let is_unchanged = |column: usize| after.is_some_and(|after| after[column] == before[column]);
            native.clone_from(&kept);
            if cause == Cause::Trigger {
                native.retain(|&column, _| is_unchanged(column));
                self.set.native.insert(row_id.clone(), kept);
            }
        }
        let changes_unique_value = |old: &Row, new: &Row| {
            table
                .columns
                .iter()
                .zip(old.iter().zip(new))
                .any(|(column, (old, new))| column.is_in_unique_key && old != new)
        };
        if before.is_some_and(|old| after.is_none_or(|new| changes_unique_value(old, new))) {
            self.set.may_cascade = true;
            if let Some(catalog::UnseenCascade::To(_)) = table.unseen_cascade {
                return Err(unrestorable(table, "it cascades to a table that Afterword's role cannot see"));
            }
        }
        let changed = table.column_names().zip(0..).filter(|&(_, at)| {
            op == Op::Update
                && before.zip(after).is_some_and(|(old, new)| old[at] != new[at])
                && !image::changes_on_write(table, at)
        });
        let subject = event::subject(&Vec::from_iter(row_id.1.iter().filter_map(Value::as_text)));
        let order_key = OrderKey::new(table.hash_name(), Some(&subject));
        // A cascade or a trigger can reach rows that the caller may not see, so a summary does not name those.
        let key = || (cause == Cause::Write).then_some(subject);
        self.set.changes.entry(table.id).or_insert_with(|| TableChanges::new(&table.aggregate)).add(
            op,
            changed.map(|(name, _)| name),
            key,
        );
        if cause != Cause::Trigger {
            let through = [self.named_ancestor(table), self.tree_root].into_iter().flatten();
            self.set.tables.extend(through.chain([table]).map(|table| table.id));
        }
        let delta = vec![
            Value::text(&*table.aggregate),
            row_json(table, row, table.key.iter().map(|&column| (&*table.columns[column].name, column)))?,
            Value::text(op.as_str()),
            Value::text(if op == Op::Insert { "delete" } else { "restore" }),
            encoded(before, native)?,
            encoded(after, NativeCells::new())?,
            Value::timestamp(self.context.now),
            SystemInsert::PARENT_ID,
        ];
        self.set.deltas.push((delta, order_key));
        Ok(())
    }

    /// Ends the change set, if one is open. Returns the rows to insert, the set's own first, and its events' state.
    pub(super) fn close_set(&mut self) -> Result<Option<([SystemInsert<'a>; 3], &'static str)>> {
        let OpenSet { tables, changes, deltas: rows, .. } = std::mem::take(&mut self.set);
        let model = self.context.model;
        let caller = self.context.caller;
        let now = self.context.now;
        let mut rules = CombinedRules::default();
        for table in tables.iter().map(|&table| &model.tables[table]) {
            if let Some(rule) = &table.deferral {
                let mut own = TableChanges::default();
                // A write through an inheritance parent changes rows that its descendants store.
                for stored in [&table.id].into_iter().chain(&table.descendants).filter_map(|id| changes.get(id)) {
                    own.counts = std::array::from_fn(|op| own.counts[op] + stored.counts[op]);
                }
                rules.add(rule, &own, OnConflict::Skip);
            }
        }
        let (Some(system_tables), Some(window)) = (&model.change_sets, rules.window) else { return Ok(None) };
        let hold = rules.hold;
        let json = |names: BTreeSet<&str>| serde_json::Value::from_iter(names).to_string();

        let set = vec![
            Value::text("held"),
            Value::timestamp(now.checked_add(window).map_err(Error::internal)?),
            Value::optional_text(caller.user.as_deref()),
            Value::optional_text(self.context.tenant()),
            Value::Json(json(tables.iter().map(|&table| &*model.tables[table].aggregate).collect()).into()),
            Value::timestamp(now),
            Value::timestamp(now),
            Value::Bool(hold != HoldRule::UntilApproved),
        ];
        let roles =
            (hold == HoldRule::UntilApproved).then(|| json(rules.approver_roles.iter().map(String::as_str).collect()));
        let terms_row = vec![
            Value::optional_text(roles),
            Value::Bool(rules.bars_requester),
            Value::optional_text(rules.refuses_conflicts.then_some("refuse")),
            Value::Int(model.schema_history.revision()),
            Value::Int(rows.len() as i64),
            Value::text(serde_json::to_string(&Vec::from_iter(changes.into_values())).map_err(Error::internal)?),
            Value::Bool(rules.is_over_limit),
            SystemInsert::PARENT_ID,
        ];
        let is_held = hold != HoldRule::None;
        let columns: &[usize] = if is_held { &deltas::WRITTEN_IF_HELD } else { &deltas::WRITTEN };
        let with_key = |(mut delta, key): (Row, OrderKey)| {
            if is_held {
                delta.insert(0, Value::Int(key.0));
            }
            delta
        };
        let rows = rows.into_iter().map(with_key).collect();
        let additions = [
            SystemInsert {
                table: &system_tables.sets,
                columns: &sets::WRITTEN,
                rows: vec![set],
                ends_in_parent_id: false,
            },
            SystemInsert {
                table: &system_tables.terms,
                columns: &terms::AGREED,
                rows: vec![terms_row],
                ends_in_parent_id: true,
            },
            SystemInsert { table: &system_tables.deltas, columns, rows, ends_in_parent_id: true },
        ];
        Ok(Some((additions, if is_held { outbox::HELD } else { outbox::PENDING })))
    }
}
