//! Prevents a row that takes its tenant from a parent from passing to another tenant when the parent's key is reused.
//!
//! An orphan is such a row whose parent is gone. Whoever next stored a parent with that key would adopt it, so that
//! write is rejected. A write that would leave orphans is rejected too, where the database does not prevent it.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use super::cascade::Closure;
use super::guard::Batch;
use super::inheritance::stored_in;
use super::writer::Writer;
use crate::db::{Comparison, Filter, Matching, RowSource, Select, Sort};
use crate::error::{Error, Result};
use crate::event::Op;
use crate::model::catalog::{Enforcement, GeneratedIds};
use crate::model::{ForeignKey, Table, TenantKey};
use crate::value::{Row, Value, pick};

/// An orphan check that has to wait until the inserted rows, and so their keys, are known.
pub enum PostInsertCheck<'a> {
    /// No row may reference the new rows.
    Childless(&'a ForeignKey),
    /// No new row may have one of these orphans' values, read beforehand because a trigger may add real children.
    NoneOf(&'a ForeignKey, HashSet<Row>),
}

/// Returns whether a write to these columns could adopt orphans or leave some behind.
pub fn needs_check(table: &Table, op: Op, written: &[usize]) -> bool {
    match op {
        Op::Insert => keys_at_risk(table, written).next().is_some(),
        Op::Update => table.orphan_keys.iter().any(|(key, _)| is_written(&key.fk, written)),
        Op::Delete => table.may_leave_orphans(),
    }
}

fn is_written(fk: &ForeignKey, written: &[usize]) -> bool {
    fk.referenced.iter().any(|column| written.contains(column))
}

/// Returns the foreign keys whose orphans an insert could adopt. A rising sequence never repeats a former parent's key.
fn keys_at_risk<'a>(table: &'a Table, written: &[usize]) -> impl Iterator<Item = &'a Arc<TenantKey>> {
    let is_new = move |column: &usize| {
        table.columns[*column].is_serial && table.generated_ids != GeneratedIds::Reused && !written.contains(column)
    };
    let is_at_risk = move |(key, enforcement): &&(Arc<TenantKey>, Enforcement)| {
        *enforcement == Enforcement::Partial || !key.fk.referenced.iter().any(is_new)
    };
    table.orphan_keys.iter().filter(is_at_risk).map(|(key, _)| key)
}

impl<'a> Writer<'a> {
    pub(super) async fn check_before_insert(
        &mut self,
        table: &'a Table,
        batch: &Batch<'_>,
    ) -> Result<Vec<PostInsertCheck<'a>>> {
        if self.context.caller.is_unguarded {
            return Ok(Default::default());
        }
        let mut checks = Vec::new();
        for key in Vec::from_iter(keys_at_risk(table, &batch.columns)) {
            let fk = &key.fk;
            let has_trigger = table.has_trigger(Op::Insert);
            let given_in = |row| fk.referenced.iter().map(|&column| batch.value(row, column).cloned()).collect();
            let given: Option<Vec<Row>> = (0..batch.rows.len()).map(given_in).collect();
            match (given, &fk.referenced[..]) {
                // Check now: after the insert, a referencing row could be a trigger's work, or have another parent.
                (Some(given), _) if has_trigger || !key.is_unambiguous => {
                    self.check_adopts_none(key, &given).await?;
                }
                _ if !has_trigger => checks.push(PostInsertCheck::Childless(fk)),
                (_, &[column]) if table.columns[column].is_serial => {
                    checks.push(PostInsertCheck::NoneOf(fk, self.values_ahead_of_sequence(fk).await?));
                }
                _ => {}
            }
        }
        Ok(checks)
    }

    pub(super) async fn check_after_insert(
        &mut self,
        checks: Vec<PostInsertCheck<'a>>,
        rows: &[Option<Row>],
    ) -> Result<()> {
        let model = self.context.model;
        for check in checks {
            let (PostInsertCheck::Childless(fk) | PostInsertCheck::NoneOf(fk, _)) = check;
            let values = Vec::from_iter(rows.iter().flatten().map(|row| pick(row, &fk.referenced)));
            let adopts = match check {
                PostInsertCheck::Childless(_) => {
                    let matching = Matching::children(model, fk, &values);
                    self.row_exists(&model.tables[fk.child], matching, Some(Filter::EVERYTHING.clone())).await?
                }
                PostInsertCheck::NoneOf(_, taken) => values.iter().any(|value| taken.contains(value)),
            };
            if adopts {
                return Err(self.adoption_error(fk));
            }
        }
        Ok(())
    }

    /// Must run before the update, which changes the `changed` columns and may cascade to the row's own children.
    pub(super) async fn check_update_adopts_none(
        &mut self,
        table: &Table,
        batch: &Batch<'_>,
        before: &[&Row],
        changed: &[usize],
    ) -> Result<()> {
        if self.context.caller.is_unguarded {
            return Ok(());
        }
        for (key, _) in table.orphan_keys.iter().filter(|(key, _)| is_written(&key.fk, changed)) {
            let updated = |(at, row): (usize, &&Row)| {
                let cell = |&column: &usize| batch.value(at, column).unwrap_or(&row[column]).clone();
                key.fk.referenced.iter().map(cell).collect()
            };
            self.check_adopts_none(key, &Vec::from_iter(before.iter().enumerate().map(updated))).await?;
        }
        Ok(())
    }

    /// Must run after the write and its cascades. `before` contains the written rows as they were.
    pub(super) async fn check_leaves_no_orphans(
        &mut self,
        table: &'a Table,
        before: &[&Row],
        closure: &Closure<'a>,
    ) -> Result<()> {
        if self.context.caller.is_unguarded {
            return Ok(());
        }
        let mut by_table: BTreeMap<_, Vec<&Row>> = BTreeMap::new();
        for (table, row) in before.iter().map(|&row| (table, row)).chain(closure.cascaded_rows()) {
            if table.may_leave_orphans() {
                by_table.entry(table.id).or_default().push(row);
            }
        }
        let tables = &self.context.model.tables;
        for (id, rows) in by_table {
            for (key, _) in &tables[id].orphan_keys {
                let values = Vec::from_iter(rows.iter().map(|row| pick(row, &key.fk.referenced)));
                if self.has_orphans(key, &values).await? {
                    let child = &tables[key.fk.child].aggregate;
                    let parent = &tables[id].aggregate;
                    return Err(Error::constraint(format!(
                        "rows of `{child}` would lose the `{parent}` that decides their tenant: delete or move them first"
                    )));
                }
            }
        }
        Ok(())
    }

    async fn check_adopts_none(&mut self, key: &Arc<TenantKey>, values: &[Row]) -> Result<()> {
        if self.has_orphans(key, values).await? { Err(self.adoption_error(&key.fk)) } else { Ok(()) }
    }

    async fn has_orphans(&mut self, key: &Arc<TenantKey>, values: &[Row]) -> Result<bool> {
        let child = &self.context.model.tables[key.fk.child];
        let columns = &key.fk.columns;
        let filter = Box::new(Filter::EVERYTHING.clone());
        let has_parent = Filter::References { columns: columns.clone(), key: key.clone(), filter };
        self.row_exists(child, Matching::on(columns, values), Some(has_parent.negated())).await
    }

    /// For a single-column foreign key, returns the children's lowest values that exceed the parent's highest.
    async fn values_ahead_of_sequence(&mut self, fk: &ForeignKey) -> Result<HashSet<Row>> {
        let tables = &self.context.model.tables;
        let child = &tables[fk.child];
        let parent = &tables[fk.parent];
        let highest = self.first_values(parent, &stored_in(parent), fk.referenced[0], true, 1).await?.pop();
        let highest = highest.and_then(|mut row| row.pop()).unwrap_or(Value::Int(0));
        let is_ahead = Filter::Compare(fk.columns[0], Comparison::Greater, highest);
        let values =
            self.first_values(child, &is_ahead, fk.columns[0], false, self.context.limits.cascade_rows).await?;
        Ok(values.into_iter().collect())
    }

    /// Returns the first `count` values of a column, in sorted order.
    async fn first_values(
        &mut self,
        table: &Table,
        filter: &Filter,
        column: usize,
        is_descending: bool,
        count: usize,
    ) -> Result<Vec<Row>> {
        let select = Select {
            source: RowSource { table, matching: None, filter },
            columns: &[column],
            sort: &[Sort { column, is_descending }],
            page: None,
            max_rows: Some(count),
            max_bytes: usize::MAX,
            lock: None,
        };
        Ok(self.transaction.select(&select).await?.into_iter().map(|(_, row)| row).collect())
    }

    fn adoption_error(&self, fk: &ForeignKey) -> Error {
        let [child, parent] = [fk.child, fk.parent].map(|id| &self.context.model.tables[id].aggregate);
        Error::constraint(format!(
            "rows of `{child}` still point at a former `{parent}` with this key, and may be another tenant's: \
             use another key, or have them removed"
        ))
    }
}
