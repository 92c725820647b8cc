//! The `sync` mutation: makes a tree of rows match its input, level by level, through the same steps as other writes.

use std::collections::{BTreeMap, HashMap, VecDeque};

use super::guard;
use super::image::Cause;
use super::plan::{self, Action, Step, SyncNode, Values, Verb};
use super::writer::Writer;
use crate::db::Lock;
use crate::error::{Error, Result};
use crate::model::{ForeignKey, ForeignKeyId, Table};
use crate::value::{Row, Value, pick};

/// A parent's referenced values, and the children that the caller listed for it under one foreign key.
type ChildList<'n> = (Row, &'n [SyncNode]);

impl<'a> Writer<'a> {
    /// Returns the root row as stored.
    pub async fn sync(&mut self, table: &'a Table, root: &SyncNode) -> Result<Row> {
        let inputs = vec![self.prepare_values(table, root.values.clone())?];
        let stored = self.lock_existing(table, &inputs).await?;
        let rows = self.write_differences(table, inputs, stored, None).await?;
        // Each queued level carries the topmost deferrable table above it, whose change set it joins.
        let deferrable = |table: &'a Table| table.deferral.is_some().then_some(table);
        let mut queue =
            VecDeque::from_iter(self.child_lists(&[root], &rows).into_iter().map(|it| (it, deferrable(table))));
        let mut levels = vec![(table, rows, None)];
        let mut has_triggers = false;
        while let Some(((fk, lists), tree_root)) = queue.pop_front() {
            let child = &self.context.model.tables[fk.child];
            self.tree_root = tree_root;
            let rows = self.sync_children(fk, &lists).await?;
            let nodes: Vec<_> = lists.iter().flat_map(|(_, nodes)| *nodes).collect();
            queue.extend(self.child_lists(&nodes, &rows).into_iter().map(|it| (it, tree_root.or(deferrable(child)))));
            levels.push((child, rows, tree_root));
            has_triggers |= !child.triggered_by.is_empty();
        }
        self.tree_root = None;
        // Reread every level if triggers fired, since a child's trigger often maintains a total in its parent.
        for (table, rows, tree_root) in levels.iter_mut().filter(|_| has_triggers) {
            let keys: Vec<_> = rows.iter().map(|row| pick(row, &table.key)).collect();
            let found = self.read_by_key(table, &keys, &self.own_rows(table), None).await?;
            let joins_set = (tree_root.is_some() || table.deferral.is_some()) && table.descendants.is_empty();
            for (row, now) in rows.iter_mut().zip(found) {
                if let Some(now) = now.filter(|now| now != row) {
                    let known = self.watch.last_known(table, row).unwrap_or(row).clone();
                    if known != now {
                        self.record_as(table, Some(&known), Some(&now), joins_set.then_some(Cause::Trigger))?;
                    }
                    *row = now;
                }
            }
        }
        levels.swap_remove(0).1.pop().ok_or_else(|| Error::internal("a sync lost its root"))
    }

    /// Groups the nodes' lists of children by foreign key. `rows` contains the stored row of each node.
    fn child_lists<'n>(&self, nodes: &[&'n SyncNode], rows: &[Row]) -> Vec<(&'a ForeignKey, Vec<ChildList<'n>>)> {
        let links = &self.context.model.foreign_keys;
        let mut by_fk: BTreeMap<ForeignKeyId, Vec<ChildList>> = BTreeMap::new();
        for (node, row) in nodes.iter().zip(rows) {
            for (fk, children) in &node.children {
                by_fk.entry(*fk).or_default().push((pick(row, &links[*fk].referenced), children));
            }
        }
        by_fk.into_iter().map(|(fk, lists)| (&links[fk], lists)).collect()
    }

    /// Syncs the children under one foreign key, and deletes the unlisted ones. Returns each listed child as stored.
    async fn sync_children(&mut self, fk: &'a ForeignKey, lists: &[ChildList<'_>]) -> Result<Vec<Row>> {
        let table = &self.context.model.tables[fk.child];
        // The parent's referenced values are copied to the children, where the caller could read them.
        let parent = &self.context.model.tables[fk.parent];
        fk.referenced.iter().try_for_each(|&column| self.context.caller.may_read_column(parent, column))?;
        // The outcome reveals which rows reference the parent.
        fk.columns.iter().try_for_each(|&column| self.context.caller.may_read_column(table, column))?;
        let mut inputs = Vec::new();
        let mut parents = Vec::new();
        for (parent, (reference, nodes)) in lists.iter().enumerate() {
            for node in *nodes {
                inputs.push(with_parent_key(table, fk, reference, self.prepare_values(table, node.values.clone())?)?);
                parents.push(parent);
            }
        }
        let references: Vec<_> = lists.iter().map(|(reference, _)| reference.clone()).collect();
        let existing = self.lock_children(fk, &references, &self.context.scope(table)?, inputs.len()).await?;
        let mut unlisted: HashMap<_, _> =
            existing.iter().map(|(parent, row)| (pick(row, &table.key), *parent)).collect();

        let mut stored = self.lock_existing(table, &inputs).await?;
        let misplaced = || {
            Error::bad_input(format!("a key of `{}` is listed twice, or belongs to another parent", table.aggregate))
        };
        for (row, parent) in stored.iter().zip(parents) {
            if row.as_ref().is_some_and(|row| unlisted.remove(&pick(row, &table.key)) != Some(parent)) {
                return Err(misplaced());
            }
        }
        let unknown = inputs.iter().zip(&stored).filter(|(_, row)| row.is_none());
        let unknown: Vec<_> = unknown.filter_map(|(values, _)| plan::key_of(table, values)).collect();
        if self.has_others_key(table, &unknown).await? {
            return Err(misplaced());
        }

        // Deletes go first, since they may free unique values for the rest.
        let keys = existing.iter().map(|(_, row)| pick(row, &table.key)).filter(|key| unlisted.contains_key(key));
        let delete = |key: Row| Action { verb: Verb::Delete, values: table.key.iter().copied().zip(key).collect() };
        self.apply_actions(table, keys.map(delete).collect()).await?;
        if table.is_in_cycle && !unlisted.is_empty() {
            stored = self.lock_existing(table, &inputs).await?;
        }
        self.write_differences(table, inputs, stored, Some(fk)).await
    }

    fn prepare_values(&self, table: &Table, mut values: Values) -> Result<Values> {
        plan::prepare_values(self.context, table, self.context.caller.tenant_in(table)?.as_ref(), &mut values)?;
        Ok(values)
    }

    /// Locks and returns the caller's existing row for each input. The entry is `None` if there is no key or no row.
    async fn lock_existing(&mut self, table: &Table, inputs: &[Values]) -> Result<Vec<Option<Row>>> {
        let keyed =
            inputs.iter().enumerate().filter_map(|(position, values)| Some((position, plan::key_of(table, values)?)));
        let (positions, keys): (Vec<_>, Vec<_>) = keyed.unzip();
        let found = self.read_by_key(table, &keys, &self.write_scope(table)?, Some(Lock::RowAndKey)).await?;
        let mut stored = vec![None; inputs.len()];
        for (position, row) in positions.into_iter().zip(found) {
            stored[position] = row;
        }
        Ok(stored)
    }

    /// Writes the inputs that are new or differ from `rows`, and returns the stored row of each input.
    async fn write_differences(
        &mut self,
        table: &'a Table,
        inputs: Vec<Values>,
        mut rows: Vec<Option<Row>>,
        fk: Option<&ForeignKey>,
    ) -> Result<Vec<Row>> {
        // Never upsert a child: one that is inserted concurrently may have another parent, and must not be taken over.
        let (verb_if_new, inherited) = fk.map_or((Verb::Upsert, &[][..]), |fk| (Verb::Insert, &fk.columns));
        let mut actions = Vec::new();
        let mut positions = Vec::new();
        for (position, (mut values, stored)) in inputs.into_iter().zip(&rows).enumerate() {
            let is_stored = |row: &Row, column: usize, value: &Value| {
                table.key.contains(&column)
                    || inherited.contains(&column)
                    || Some(column) == table.tenant
                    || guard::is_stored(self.context, table, column, value, row)
            };
            let verb = match stored {
                None => verb_if_new,
                Some(row) if values.iter().all(|(&column, value)| is_stored(row, column, value)) => continue,
                Some(_) => {
                    // Drop the foreign key's columns: they are already correct, and may be denied to the caller.
                    values.retain(|column, _| !inherited.contains(column) || table.key.contains(column));
                    Verb::Update
                }
            };
            actions.push(Action { verb, values });
            positions.push(position);
        }
        for (position, written) in positions.into_iter().zip(self.apply_actions(table, actions).await?) {
            rows[position] = written.or(rows[position].take());
        }
        rows.into_iter().collect::<Option<_>>().ok_or_else(|| Error::internal("a sync left a new row unwritten"))
    }

    async fn apply_actions(&mut self, table: &'a Table, actions: Vec<Action>) -> Result<Vec<Option<Row>>> {
        let mut written = Vec::new();
        for step in plan::steps(self.context, table, actions)? {
            written.extend(self.apply(table, &Step { emits_if_unchanged: false, ..step }).await?);
        }
        Ok(written)
    }
}

/// Adds the parent's referenced values to a child's values, as its foreign key.
fn with_parent_key(table: &Table, fk: &ForeignKey, reference: &Row, mut values: Values) -> Result<Values> {
    for (&position, value) in fk.columns.iter().zip(reference) {
        let column = &table.columns[position];
        let named = values.insert(position, value.clone()).filter(|named| !named.is_null());
        if value.is_null() || named.is_some_and(|named| !column.values_equal(&named, value)) {
            return Err(Error::bad_input(format!(
                "`{}` of `{}` comes from the parent that it is listed under, which must have a value for it",
                column.name, table.aggregate
            )));
        }
    }
    Ok(values)
}
