//! Keeps rows that take their tenant from a parent from passing to another tenant by way of its key.
//!
//! An orphan is such a row whose parent is gone. It would belong to whoever next stored a parent with that key, so that
//! write is refused. Where the database does not keep a write from leaving orphans, that one is refused too.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use super::cascade::Reach;
use super::guard::Block;
use super::inheritance::stored_in;
use super::writer::Writer;
use crate::db::{Comparison, Filter, Matching, Select, Sort, Source};
use crate::error::{Error, Result};
use crate::event::Op;
use crate::model::catalog::{Enforcement, GeneratedIds};
use crate::model::{ForeignKey, Table, TenantKey};
use crate::value::{Row, Value, pick};

/// What is left to check of a key once the new rows are known.
pub enum AfterInsert<'a> {
    /// No row may point at them.
    Childless(&'a ForeignKey),
    /// A trigger may give them children, so these values of orphans were read beforehand.
    NoneOf(&'a ForeignKey, HashSet<Row>),
}

/// Whether a write that gives values to these columns could adopt orphans or leave some.
pub fn needs_check(table: &Table, op: Op, written: &[usize]) -> bool {
    match op {
        Op::Insert => keys_at_risk(table, written).next().is_some(),
        Op::Update => table.orphan_keys.iter().any(|(key, _)| is_written(&key.link, written)),
        Op::Delete => table.may_leave_orphans(),
    }
}

fn is_written(link: &ForeignKey, written: &[usize]) -> bool {
    link.referenced.iter().any(|column| written.contains(column))
}

/// The keys whose orphans an insert could adopt. A series that only rises gives no value that a parent has had.
fn keys_at_risk<'a>(table: &'a Table, written: &[usize]) -> impl Iterator<Item = &'a Arc<TenantKey>> {
    let is_new = move |column: &usize| {
        table.columns[*column].is_serial && table.generated_ids != GeneratedIds::Reused && !written.contains(column)
    };
    let is_at_risk = move |(key, enforcement): &&(Arc<TenantKey>, Enforcement)| {
        *enforcement == Enforcement::Partial || !key.link.referenced.iter().any(is_new)
    };
    table.orphan_keys.iter().filter(is_at_risk).map(|(key, _)| key)
}

impl<'a> Writer<'a> {
    pub(super) async fn check_before_insert(
        &mut self,
        table: &'a Table,
        block: &Block<'_>,
    ) -> Result<Vec<AfterInsert<'a>>> {
        let mut checks = Vec::new();
        for key in Vec::from_iter(keys_at_risk(table, &block.columns)) {
            let link = &key.link;
            let has_trigger = table.has_trigger(Op::Insert);
            let given_in = |row| link.referenced.iter().map(|&column| block.value(row, column).cloned()).collect();
            let given: Option<Vec<Row>> = (0..block.rows.len()).map(given_in).collect();
            match (given, &link.referenced[..]) {
                // Afterwards, rows that point at the new one may be a trigger's, or have another parent.
                (Some(given), _) if has_trigger || !key.is_unambiguous => {
                    self.check_adopts_none(key, &given).await?;
                }
                _ if !has_trigger => checks.push(AfterInsert::Childless(link)),
                (_, &[column]) if table.columns[column].is_serial => {
                    checks.push(AfterInsert::NoneOf(link, self.values_ahead_of_series(link).await?));
                }
                _ => {}
            }
        }
        Ok(checks)
    }

    pub(super) async fn check_after_insert(
        &mut self,
        checks: Vec<AfterInsert<'a>>,
        rows: &[Option<Row>],
    ) -> Result<()> {
        let model = self.context.model;
        for check in checks {
            let (AfterInsert::Childless(link) | AfterInsert::NoneOf(link, _)) = check;
            let values = Vec::from_iter(rows.iter().flatten().map(|row| pick(row, &link.referenced)));
            let adopts = match check {
                AfterInsert::Childless(_) => {
                    let matching = Matching::children(model, link, &values);
                    self.finds(&model.tables[link.child], matching, Some(Filter::EVERYTHING.clone())).await?
                }
                AfterInsert::NoneOf(_, taken) => values.iter().any(|value| taken.contains(value)),
            };
            if adopts {
                return Err(self.adoption(link));
            }
        }
        Ok(())
    }

    /// Runs before the update, which changes the `moving` columns and may take the row's own children along.
    pub(super) async fn check_update_adopts_none(
        &mut self,
        table: &Table,
        block: &Block<'_>,
        before: &[&Row],
        moving: &[usize],
    ) -> Result<()> {
        for (key, _) in table.orphan_keys.iter().filter(|(key, _)| is_written(&key.link, moving)) {
            let updated = |(at, row): (usize, &&Row)| {
                let cell = |&column: &usize| block.value(at, column).unwrap_or(&row[column]).clone();
                key.link.referenced.iter().map(cell).collect()
            };
            self.check_adopts_none(key, &Vec::from_iter(before.iter().enumerate().map(updated))).await?;
        }
        Ok(())
    }

    /// Runs after a write of the rows that were `before`, and its cascades.
    pub(super) async fn check_leaves_no_orphans(
        &mut self,
        table: &'a Table,
        before: &[&Row],
        reach: &Reach<'a>,
    ) -> Result<()> {
        let mut by_table: BTreeMap<_, Vec<&Row>> = BTreeMap::new();
        for (table, row) in before.iter().map(|&row| (table, row)).chain(reach.reached()) {
            if table.may_leave_orphans() {
                by_table.entry(table.id).or_default().push(row);
            }
        }
        let tables = &self.context.model.tables;
        for (id, rows) in by_table {
            for (key, _) in &tables[id].orphan_keys {
                let values = Vec::from_iter(rows.iter().map(|row| pick(row, &key.link.referenced)));
                if self.finds_orphans(key, &values).await? {
                    let child = &tables[key.link.child].aggregate;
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
        if self.finds_orphans(key, values).await? { Err(self.adoption(&key.link)) } else { Ok(()) }
    }

    async fn finds_orphans(&mut self, key: &Arc<TenantKey>, values: &[Row]) -> Result<bool> {
        let child = &self.context.model.tables[key.link.child];
        let columns = &key.link.columns;
        let filter = Box::new(Filter::EVERYTHING.clone());
        let has_parent = Filter::PointsAt { columns: columns.clone(), key: key.clone(), filter };
        self.finds(child, Matching::on(columns, values), Some(has_parent.negated())).await
    }

    /// The lowest values that children hold above the parent's highest, for a key of one column.
    async fn values_ahead_of_series(&mut self, link: &ForeignKey) -> Result<HashSet<Row>> {
        let tables = &self.context.model.tables;
        let child = &tables[link.child];
        let parent = &tables[link.parent];
        let highest = self.sorted(parent, &stored_in(parent), link.referenced[0], true, 1).await?.pop();
        let highest = highest.and_then(|mut row| row.pop()).unwrap_or(Value::Int(0));
        let is_ahead = Filter::Compare(link.columns[0], Comparison::Greater, highest);
        let values = self.sorted(child, &is_ahead, link.columns[0], false, self.context.limits.cascade_rows).await?;
        Ok(values.into_iter().collect())
    }

    /// The first `count` values of a column.
    async fn sorted(
        &mut self,
        table: &Table,
        filter: &Filter,
        column: usize,
        is_descending: bool,
        count: usize,
    ) -> Result<Vec<Row>> {
        let select = Select {
            source: Source { table, matching: None, filter },
            columns: &[column],
            sort: &[Sort { column, is_descending }],
            page: None,
            max_rows: Some(count),
            max_bytes: usize::MAX,
            lock: None,
        };
        Ok(self.transaction.select(&select).await?.into_iter().map(|(_, row)| row).collect())
    }

    fn adoption(&self, link: &ForeignKey) -> Error {
        let [child, parent] = [link.child, link.parent].map(|id| &self.context.model.tables[id].aggregate);
        Error::constraint(format!(
            "rows of `{child}` still point at a former `{parent}` with this key, and may be another tenant's: \
             use another key, or have them removed"
        ))
    }
}
