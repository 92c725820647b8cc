//! Follows foreign keys' actions. The database carries them out; this locks the rows that they can
//! reach beforehand and reads them again afterwards, so that events tell what really happened.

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

/// What happens to a row.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Effect<'a> {
    Delete,
    SoftDelete,
    Update(&'a [usize]),
}

/// Whether a foreign key acts when `effect` befalls a row that it points at.
fn acts(link: &ForeignKey, effect: Effect) -> bool {
    match effect {
        Effect::Delete => link.on_delete != KeyAction::Refuse,
        Effect::SoftDelete => false,
        Effect::Update(columns) => {
            link.on_update != KeyAction::Refuse && link.referenced.iter().any(|column| columns.contains(column))
        }
    }
}

/// Whether a trigger on `parent` may delete rows of `child`, softly or not, as a foreign key would.
fn may_cascade_by_trigger(parent: &Table, child: &Table, effect: Effect) -> bool {
    match effect {
        Effect::Delete => parent.has_trigger(Op::Delete) && !child.is_off_limits,
        Effect::SoftDelete => {
            let flag = parent.guards.soft_delete.map(|column| &parent.columns[column].name);
            child.has_whole_images()
                && (child.guards.soft_delete.is_some() || flag.is_some_and(|name| child.column_named(name).is_some()))
                && parent.update_triggers.contains(&child.name.to_lowercase())
        }
        Effect::Update(_) => false,
    }
}

/// The watched foreign keys that act when `effect` befalls a row of `table`.
pub fn links<'a>(model: &'a Model, table: &'a Table, effect: Effect) -> impl Iterator<Item = &'a ForeignKey> {
    table.children.iter().map(|&link| &model.links[link]).filter(move |link| link.is_watched && acts(link, effect))
}

/// The rows that a write names, followed by those that it can reach, as they were before it.
#[derive(Default)]
pub struct Reach<'a> {
    rows: Vec<(&'a Table, Row, Cause)>,
    named: usize,
    positions: HashMap<(TableId, Row), usize>,
    /// Child and parent, where the child takes on the parent's new values. Parents come first.
    followers: Vec<(usize, usize, &'a ForeignKey)>,
    /// Every row matters, since the write joins a set or undoes one.
    is_complete: bool,
}

impl<'a> Reach<'a> {
    /// The rows that the write does not name.
    pub fn reached(&self) -> impl Iterator<Item = (&'a Table, &Row)> {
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
    /// With `is_complete`, also the keys that nothing else watches, and those whose rows a trigger may delete
    /// in place of a cascade.
    pub(super) fn links_to_follow(&self, table: &'a Table, effect: Effect, is_complete: bool) -> Vec<&'a ForeignKey> {
        let model = self.context.model;
        if !is_complete {
            return links(model, table, effect).collect();
        }
        let matters =
            |link: &&ForeignKey| acts(link, effect) || may_cascade_by_trigger(table, &model.tables[link.child], effect);
        table.children.iter().map(|&link| &model.links[link]).filter(matters).collect()
    }

    /// Locks the rows that a write of `rows` can reach, and prepares for recording all of them.
    pub async fn reach(&mut self, table: &'a Table, rows: &[&Row], effect: Effect<'_>) -> Result<Reach<'a>> {
        if self.joins_set(table) {
            self.keep_native_cells(table, rows).await?;
        }
        self.walk(table, rows, effect, true).await
    }

    /// As `reach`, but well before the write, which makes its own checks.
    pub(super) async fn rows_reached(
        &mut self,
        table: &'a Table,
        rows: &[&Row],
        effect: Effect<'_>,
    ) -> Result<Vec<(&'a Table, Row)>> {
        let reach = self.walk(table, rows, effect, false).await?;
        let reached = reach.rows.into_iter().skip(reach.named).filter(|(table, ..)| table.has_whole_images());
        Ok(reached.map(|(table, row, _)| (table, row)).collect())
    }

    async fn walk(&mut self, table: &'a Table, rows: &[&Row], effect: Effect<'_>, writes: bool) -> Result<Reach<'a>> {
        let model = self.context.model;
        let mut reach = Reach { is_complete: self.joins_set(table) || self.undoing.is_some(), ..Reach::default() };
        if self.links_to_follow(table, effect, reach.is_complete).is_empty() {
            return Ok(reach);
        }
        let named: Vec<_> = rows.iter().map(|&row| reach.add(table, row.clone(), Cause::Write)).collect();
        reach.named = named.len();
        let mut is_under_deferrable = false;
        let mut followed: HashSet<_> = named.iter().map(|&position| (position, effect)).collect();
        let mut open = VecDeque::from([(table, named, effect)]);
        while let Some((table, parents, effect)) = open.pop_front() {
            for link in self.links_to_follow(table, effect, reach.is_complete) {
                let child = &model.tables[link.child];
                let child_effect = match (effect, link.on_delete) {
                    (Effect::Delete, KeyAction::Cascade | KeyAction::Refuse) => Effect::Delete,
                    (Effect::SoftDelete, _) => Effect::SoftDelete,
                    _ => Effect::Update(&link.columns),
                };
                let values: Vec<_> =
                    parents.iter().map(|&parent| pick(&reach.rows[parent].1, &link.referenced)).collect();
                let found = self.lock_children(link, &values, &stored_in(child), 0).await?;
                is_under_deferrable |= child.deferral.is_some();
                if writes && !found.is_empty() {
                    self.check_may_cascade(link, &values).await?;
                    if reach.is_complete || is_under_deferrable && child.is_reversible {
                        check_restorable(child, child_effect == Effect::Delete)?;
                        self.keep_native_cells(child, &Vec::from_iter(found.iter().map(|(_, row)| row))).await?;
                    }
                }
                let cause = if acts(link, effect) { Cause::Cascade } else { Cause::Write };
                let mut children = Vec::new();
                for (parent, row) in found {
                    let position = reach.add(child, row, cause);
                    if effect != Effect::Delete && link.on_update == KeyAction::Cascade {
                        reach.followers.push((position, parents[parent], link));
                    }
                    if followed.insert((position, child_effect)) {
                        children.push(position);
                    }
                }
                if !children.is_empty() {
                    open.push_back((child, children, child_effect));
                }
            }
        }
        Ok(reach)
    }

    async fn check_may_cascade(&mut self, link: &ForeignKey, values: &[Row]) -> Result<()> {
        let model = self.context.model;
        let child = &model.tables[link.child];
        child.check_not_denied()?;
        self.check_tenant_is_decided(link, values).await?;
        if self.finds_foreign(child, Matching::children(model, link, values)).await? {
            let message = format!("this would change rows of `{}` that are not the caller's", child.aggregate);
            return Err(Error::denied(message));
        }
        Ok(())
    }

    /// The children of the parents that hold `values`. All but `named` of them count as cascaded.
    pub async fn lock_children(
        &mut self,
        link: &ForeignKey,
        values: &[Row],
        filter: &Filter,
        named: usize,
    ) -> Result<Vec<Numbered>> {
        let table = &self.context.model.tables[link.child];
        let select = Select {
            max_rows: Some(self.cascade_rows + named + 1),
            lock: Some(Lock::RowAndKey),
            ..Select::matching(table, Matching::children(self.context.model, link, values), filter, &table.all_columns)
        };
        let found = self.transaction.select(&select).await?;
        let exceeded = || {
            Error::too_large("cascade-rows", self.context.limits.cascade_rows, "change the children in batches first")
        };
        self.cascade_rows = self.cascade_rows.checked_sub(found.len().saturating_sub(named)).ok_or_else(exceeded)?;
        Ok(found)
    }

    /// `updated` holds what an update made of each named row; after a delete it is empty.
    pub async fn record_cascades(&mut self, reach: Reach<'a>, updated: &[Option<Row>]) -> Result<()> {
        // An update can move a child's key, so where to look for it is worked out from its parent.
        let mut moved: HashMap<usize, Row> =
            updated.iter().enumerate().filter_map(|(at, row)| Some((at, row.clone()?))).take(reach.named).collect();
        for &(child, parent, link) in reach.followers.iter().filter(|(child, ..)| *child >= reach.named) {
            let Some(values) = moved.get(&parent).map(|row| pick(row, &link.referenced)) else { continue };
            let row = moved.entry(child).or_insert_with(|| reach.rows[child].1.clone());
            link.columns.iter().zip(values).for_each(|(&column, value)| row[column] = value);
        }
        let mut by_table: BTreeMap<TableId, Vec<usize>> = BTreeMap::new();
        for (position, (table, ..)) in reach.rows.iter().enumerate().skip(reach.named) {
            if reach.is_complete || table.is_recorded() {
                by_table.entry(table.id).or_default().push(position);
            }
        }
        let mut after = HashMap::new();
        for (table, positions) in by_table {
            let table = &self.context.model.tables[table];
            let keys: Vec<_> =
                positions.iter().map(|at| pick(moved.get(at).unwrap_or(&reach.rows[*at].1), &table.key)).collect();
            after.extend(positions.into_iter().zip(self.by_key(table, &keys, &stored_in(table), None).await?));
        }
        // In an order that a consumer with the same foreign keys can apply.
        let mut positions: Vec<_> = (reach.named..reach.rows.len()).collect();
        if updated.is_empty() {
            positions.reverse();
        }
        let is_under_deferrable = reach.rows.iter().any(|(table, ..)| table.deferral.is_some());
        for position in positions {
            let (table, before, cause) = &reach.rows[position];
            let joins_set = reach.is_complete || is_under_deferrable && table.is_reversible;
            if let Some(after) = after.get(&position).filter(|after| after.as_ref() != Some(before)) {
                self.record_as(table, Some(before), after.as_ref(), joins_set.then_some(*cause))?;
            }
        }
        Ok(())
    }
}
