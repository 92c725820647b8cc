//! Records the rows that foreign key actions change. The database performs the cascade. This module locks the rows that
//! it can affect (the cascade closure) before the write and rereads them afterwards, so that events are exact.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};

use super::deltas::check_restorable;
use super::image::Cause;
use super::inheritance::stored_in;
use super::writer::Writer;
use crate::db::{Filter, Lock, Matching, Numbered, Select};
use crate::error::{Error, Result};
use crate::event::Op;
use crate::model::catalog::KeyAction;
use crate::model::{ForeignKey, Model, Table, TableId};
use crate::value::{Row, pick};

/// What a write or a cascade does to a row.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Effect<'a> {
    Delete,
    SoftDelete,
    Update(&'a [usize]),
}

/// Returns whether the foreign key's ON DELETE or ON UPDATE action fires when `effect` happens to a parent row.
pub(super) fn has_action(fk: &ForeignKey, effect: Effect) -> bool {
    match effect {
        Effect::Delete => fk.on_delete != KeyAction::Restrict,
        Effect::SoftDelete => false,
        Effect::Update(columns) => {
            fk.on_update != KeyAction::Restrict && fk.referenced.iter().any(|column| columns.contains(column))
        }
    }
}

/// Returns whether a trigger on `parent` may emulate a cascade, by deleting or soft-deleting rows of `child`.
fn may_cascade_by_trigger(parent: &Table, child: &Table, effect: Effect) -> bool {
    match effect {
        Effect::Delete => parent.has_trigger(Op::Delete) && !child.is_inaccessible,
        Effect::SoftDelete => {
            let flag = parent.guards.soft_delete.map(|column| &parent.columns[column].name);
            child.has_full_images()
                && (child.guards.soft_delete.is_some() || flag.is_some_and(|name| child.column_named(name).is_some()))
                && parent.update_triggers.contains(&child.name.to_lowercase())
        }
        Effect::Update(_) => false,
    }
}

/// Returns the watched foreign keys whose action fires when `effect` happens to a row of `table`.
pub fn watched_fks<'a>(model: &'a Model, table: &'a Table, effect: Effect) -> impl Iterator<Item = &'a ForeignKey> {
    table.children.iter().map(|&id| &model.foreign_keys[id]).filter(move |fk| fk.is_tracked && has_action(fk, effect))
}

/// A cascade closure: the rows that a write names, followed by those that it can cascade to, as they were before it.
#[derive(Default)]
pub struct Closure<'a> {
    rows: Vec<(&'a Table, Row, Cause)>,
    named: usize,
    positions: HashMap<(TableId, Row), usize>,
    /// The child's position, the parent's position and the foreign key of each ON UPDATE CASCADE. Parents come first.
    update_cascades: Vec<(usize, usize, &'a ForeignKey)>,
    /// Whether to follow unwatched foreign keys too, because the write joins a change set or undoes one.
    is_complete: bool,
}

impl<'a> Closure<'a> {
    /// Returns the rows that the write does not name itself.
    pub fn cascaded_rows(&self) -> impl Iterator<Item = (&'a Table, &Row)> {
        self.rows.iter().skip(self.named).map(|(table, row, _)| (*table, row))
    }

    fn add(&mut self, table: &'a Table, row: Row, cause: Cause) -> usize {
        let identity = if table.key.is_empty() { row.clone() } else { pick(&row, &table.key) };
        *self.positions.entry((table.id, identity)).or_insert_with(|| {
            self.rows.push((table, row, cause));
            self.rows.len() - 1
        })
    }
}

impl<'a> Writer<'a> {
    /// With `is_complete`, includes unwatched foreign keys, and those for which a trigger may emulate a cascade.
    pub(super) fn fks_to_follow(&self, table: &'a Table, effect: Effect, is_complete: bool) -> Vec<&'a ForeignKey> {
        let model = self.context.model;
        if !is_complete {
            return watched_fks(model, table, effect).collect();
        }
        let may_cascade =
            |fk: &&ForeignKey| has_action(fk, effect) || may_cascade_by_trigger(table, &model.tables[fk.child], effect);
        table.children.iter().map(|&id| &model.foreign_keys[id]).filter(may_cascade).collect()
    }

    /// Locks and checks the cascade closure of a write to `rows`. Pass the result to `record_cascades` after the write.
    pub async fn lock_closure(&mut self, table: &'a Table, rows: &[&Row], effect: Effect<'_>) -> Result<Closure<'a>> {
        if self.joins_set(table) {
            self.read_native_cells(table, rows).await?;
        }
        self.walk(table, rows, effect, true).await
    }

    /// Locks and returns the rows that a later write can cascade to. Skips the checks, which that write makes itself.
    pub(super) async fn lock_cascaded_rows(
        &mut self,
        table: &'a Table,
        rows: &[&Row],
        effect: Effect<'_>,
    ) -> Result<Vec<(&'a Table, Row)>> {
        let closure = self.walk(table, rows, effect, false).await?;
        let cascaded = closure.rows.into_iter().skip(closure.named).filter(|(table, ..)| table.has_full_images());
        Ok(cascaded.map(|(table, row, _)| (table, row)).collect())
    }

    async fn walk(&mut self, table: &'a Table, rows: &[&Row], effect: Effect<'_>, checks: bool) -> Result<Closure<'a>> {
        let model = self.context.model;
        let mut closure =
            Closure { is_complete: self.joins_set(table) || self.undoing.is_some(), ..Closure::default() };
        if self.fks_to_follow(table, effect, closure.is_complete).is_empty() {
            return Ok(closure);
        }
        let named: Vec<_> = rows.iter().map(|&row| closure.add(table, row.clone(), Cause::Write)).collect();
        closure.named = named.len();
        let mut is_under_deferrable = false;
        let mut followed: HashSet<_> = named.iter().map(|&position| (position, effect)).collect();
        let mut queue = VecDeque::from([(table, named, effect)]);
        while let Some((table, parents, effect)) = queue.pop_front() {
            for fk in self.fks_to_follow(table, effect, closure.is_complete) {
                let child = &model.tables[fk.child];
                let child_effect = match (effect, fk.on_delete) {
                    (Effect::Delete, KeyAction::Cascade | KeyAction::Restrict) => Effect::Delete,
                    (Effect::SoftDelete, _) => Effect::SoftDelete,
                    _ => Effect::Update(&fk.columns),
                };
                let values: Vec<_> =
                    parents.iter().map(|&parent| pick(&closure.rows[parent].1, &fk.referenced)).collect();
                let found = self.lock_children(fk, &values, &stored_in(child), 0).await?;
                is_under_deferrable |= child.deferral.is_some();
                if checks && !found.is_empty() {
                    self.check_may_cascade(fk, &values).await?;
                    if closure.is_complete || is_under_deferrable && child.is_reversible {
                        check_restorable(child, child_effect == Effect::Delete)?;
                        self.read_native_cells(child, &Vec::from_iter(found.iter().map(|(_, row)| row))).await?;
                    }
                }
                let cause = if has_action(fk, effect) { Cause::Cascade } else { Cause::Write };
                let mut children = Vec::new();
                for (parent, row) in found {
                    let position = closure.add(child, row, cause);
                    if effect != Effect::Delete && fk.on_update == KeyAction::Cascade {
                        closure.update_cascades.push((position, parents[parent], fk));
                    }
                    if followed.insert((position, child_effect)) {
                        children.push(position);
                    }
                }
                if !children.is_empty() {
                    queue.push_back((child, children, child_effect));
                }
            }
        }
        Ok(closure)
    }

    async fn check_may_cascade(&mut self, fk: &ForeignKey, values: &[Row]) -> Result<()> {
        let model = self.context.model;
        let child = &model.tables[fk.child];
        child.check_not_denied()?;
        if self.context.caller.is_unguarded {
            return Ok(());
        }
        self.check_tenant_is_decided(fk, values).await?;
        if self.matches_other_tenant(child, Matching::children(model, fk, values)).await? {
            let message = format!("this would change rows of `{}` that are not the caller's", child.aggregate);
            return Err(Error::denied(message));
        }
        Ok(())
    }

    /// Locks and returns the children of the parents with `values`. All but `named` rows count against `cascade-rows`.
    pub async fn lock_children(
        &mut self,
        fk: &ForeignKey,
        values: &[Row],
        filter: &Filter,
        named: usize,
    ) -> Result<Vec<Numbered>> {
        let table = &self.context.model.tables[fk.child];
        let select = Select {
            max_rows: Some(self.cascade_rows + named + 1),
            lock: Some(Lock::RowAndKey),
            ..Select::matching(table, Matching::children(self.context.model, fk, values), filter, &table.all_columns)
        };
        let found = self.transaction.select(&select).await?;
        let exceeded = || {
            Error::too_large("cascade-rows", self.context.limits.cascade_rows, "change the children in batches first")
        };
        self.cascade_rows = self.cascade_rows.checked_sub(found.len().saturating_sub(named)).ok_or_else(exceeded)?;
        Ok(found)
    }

    /// Rereads the closure and records changes. `updated` has each named row's new state, or is empty for a delete.
    pub async fn record_cascades(&mut self, closure: Closure<'a>, updated: &[Option<Row>]) -> Result<()> {
        // A cascading update can change a child's primary key, so derive the new key from the updated parent.
        let mut moved: HashMap<usize, Row> =
            updated.iter().enumerate().filter_map(|(at, row)| Some((at, row.clone()?))).take(closure.named).collect();
        for &(child, parent, fk) in closure.update_cascades.iter().filter(|(child, ..)| *child >= closure.named) {
            let Some(values) = moved.get(&parent).map(|row| pick(row, &fk.referenced)) else { continue };
            let row = moved.entry(child).or_insert_with(|| closure.rows[child].1.clone());
            for (&column, value) in fk.columns.iter().zip(values) {
                row[column] = value;
            }
        }
        let mut by_table: BTreeMap<TableId, Vec<usize>> = BTreeMap::new();
        for (position, (table, ..)) in closure.rows.iter().enumerate().skip(closure.named) {
            if closure.is_complete || table.is_recorded() {
                by_table.entry(table.id).or_default().push(position);
            }
        }
        let mut after = HashMap::new();
        for (table, positions) in by_table {
            let table = &self.context.model.tables[table];
            let keys: Vec<_> =
                positions.iter().map(|at| pick(moved.get(at).unwrap_or(&closure.rows[*at].1), &table.key)).collect();
            after.extend(positions.into_iter().zip(self.read_by_key(table, &keys, &stored_in(table), None).await?));
        }
        // Use an order that a consumer with the same foreign keys can apply: for a delete, children come first.
        let mut positions: Vec<_> = (closure.named..closure.rows.len()).collect();
        if updated.is_empty() {
            positions.reverse();
        }
        let is_under_deferrable = closure.rows.iter().any(|(table, ..)| table.deferral.is_some());
        for position in positions {
            let (table, before, cause) = &closure.rows[position];
            let joins_set = closure.is_complete || is_under_deferrable && table.is_reversible;
            if let Some(after) = after.get(&position).filter(|after| after.as_ref() != Some(before)) {
                self.record_as(table, Some(before), after.as_ref(), joins_set.then_some(*cause))?;
            }
        }
        Ok(())
    }
}
