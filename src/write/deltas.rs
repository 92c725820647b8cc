//! The change set that a transaction opens by writing to a deferrable table.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::image::{self, NativeCells};
use super::records::object;
use super::writer::Writer;
use crate::db::{Addition, Filter, Matching, Select};
use crate::error::{Error, Result};
use crate::event::Op;
use crate::model::stores::change_sets::{deltas, outbox, sets, terms};
use crate::model::{Table, TableId, catalog};
use crate::rules::{Hold, OnConflict};
use crate::value::{Kind, Row, Value, pick};

#[derive(Default)]
pub struct OpenSet {
    tables: BTreeSet<TableId>,
    deltas: Vec<Row>,
    /// Of the rows that are about to change, by key.
    native: HashMap<(TableId, Row), NativeCells>,
    /// What the set has made of each row, kept only where a later write's trigger could change it.
    latest: HashMap<(TableId, Row), Row>,
}

impl OpenSet {
    pub fn is_empty(&self) -> bool {
        self.deltas.is_empty()
    }
}

impl<'a> Writer<'a> {
    /// Reads what the before-images of these rows would lose.
    pub(super) async fn keep_native_cells(&mut self, table: &Table, rows: &[&Row]) -> Result<()> {
        let is_kept = |column: &usize| {
            table.columns[*column].has_native_forms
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
        let (keys, wanted) =
            (Vec::from_iter(rows.iter().map(|row| pick(row, &table.key))), Vec::from_iter(0..kept.len()));
        let select = Select::matching(&view, Matching::on(&view.key, &keys), Filter::EVERYTHING, &wanted);
        for (place, cells) in self.transaction.select(&select).await? {
            let cells = kept.iter().copied().zip(cells).filter(|(_, cell)| !cell.is_null());
            self.set.native.insert((table.id, keys[place].clone()), cells.collect());
        }
        Ok(())
    }

    /// A trigger of one of the set's rows may have changed another, as an item does its order's total.
    pub(super) async fn record_what_triggers_did_to_the_set(&mut self) -> Result<()> {
        let tables = &self.context.model.tables;
        // The change of an outside write's trigger is not the set's to take back.
        if self.has_fired_outside_the_set || self.set.tables.iter().all(|&table| tables[table].triggered_by.is_empty())
        {
            return Ok(());
        }
        let mut by_table: BTreeMap<TableId, (Vec<Row>, Vec<Row>)> = BTreeMap::new();
        for ((table, key), row) in std::mem::take(&mut self.set.latest) {
            by_table.entry(table).or_default().extend([(key, row)]);
        }
        self.is_under_deferrable = true;
        for (table, (keys, rows)) in by_table {
            for (row, now) in rows.iter().zip(self.by_key(&tables[table], &keys, Filter::EVERYTHING, None).await?) {
                if now.as_ref() != Some(row) {
                    self.record(&tables[table], Some(row), now.as_ref())?;
                }
            }
        }
        self.is_under_deferrable = false;
        Ok(())
    }

    pub(super) fn add_delta(&mut self, table: &Table, before: Option<&Row>, after: Option<&Row>) -> Result<()> {
        let Some(row) = after.or(before) else { return Ok(()) };
        let op = match (before, after) {
            (None, _) => Op::Insert,
            (Some(old), Some(new)) if table.guards.is_soft_deleted(old) || !table.guards.is_soft_deleted(new) => {
                Op::Update
            }
            _ => Op::Delete,
        };
        let encoded = |row: Option<&Row>, native| row.map_or(Ok(Value::Null), |row| image::encode(table, row, &native));
        let name = (table.id, pick(row, &table.key));
        let native = self.set.native.remove(&name).unwrap_or_default();
        match after.filter(|_| self.context.model.has_triggers_in_sets) {
            Some(after) => self.set.latest.insert(name, after.clone()),
            None => self.set.latest.remove(&name),
        };
        self.set.tables.insert(table.id);
        self.set.deltas.push(vec![
            Value::text(&*table.aggregate),
            object(table, row, table.key.iter().map(|&column| (&*table.columns[column].name, column)))?,
            Value::text(op.as_str()),
            Value::text(if op == Op::Insert { "delete" } else { "restore" }),
            encoded(before, native)?,
            encoded(after, NativeCells::new())?,
            Value::moment(self.context.now),
            Addition::HEAD_ID,
        ]);
        Ok(())
    }

    /// The rows that store the set if there is one, its own first, and the state of its events.
    pub(super) fn close_set(&mut self) -> Result<Option<([Addition<'a>; 3], &'static str)>> {
        let OpenSet { tables, deltas: rows, .. } = std::mem::take(&mut self.set);
        let (model, caller, now) = (self.context.model, self.context.caller, self.context.now);
        let rules: Vec<_> = tables.iter().filter_map(|&table| model.tables[table].deferral.as_ref()).collect();
        let (Some(stores), Some(window)) = (&model.changes, rules.iter().map(|rule| rule.window).min()) else {
            return Ok(None);
        };
        let hold = rules.iter().map(|rule| rule.hold).max().unwrap_or(Hold::None);
        let json = |names: BTreeSet<&str>| serde_json::Value::from_iter(names).to_string();

        let set = vec![
            Value::text("held"),
            Value::moment(now.checked_add(window).map_err(Error::internal)?),
            Value::optional_text(caller.user.as_deref()),
            Value::optional_text(self.context.tenant()),
            Value::Json(json(tables.iter().map(|&table| &*model.tables[table].aggregate).collect()).into()),
            Value::moment(now),
            Value::moment(now),
        ];
        let roles = (hold == Hold::UntilApproved)
            .then(|| json(rules.iter().filter_map(|rule| rule.approver_role.as_deref()).collect()));
        let agreed = vec![
            Value::optional_text(roles),
            Value::Bool(rules.iter().any(|rule| !rule.self_approve)),
            Value::optional_text(rules.iter().any(|rule| rule.on_conflict == OnConflict::Refuse).then_some("refuse")),
            Value::Int(model.schema_history.revision()),
            Addition::HEAD_ID,
        ];
        let additions = [
            Addition { table: &stores.sets, columns: &sets::WRITTEN, rows: vec![set], ends_in_head_id: false },
            Addition { table: &stores.terms, columns: &terms::AGREED, rows: vec![agreed], ends_in_head_id: true },
            Addition { table: &stores.deltas, columns: &deltas::WRITTEN, rows, ends_in_head_id: true },
        ];
        Ok(Some((additions, if hold == Hold::None { outbox::PENDING } else { outbox::HELD })))
    }
}
