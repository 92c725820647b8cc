//! Makes a tree of rows match its input, a level at a time, by the same steps as any other write.

use std::collections::{BTreeMap, HashMap, VecDeque};

use super::guard;
use super::image::Cause;
use super::plan::{self, Action, Node, Step, Values, Verb};
use super::writer::Writer;
use crate::db::Lock;
use crate::error::{Error, Result};
use crate::model::{ForeignKey, ForeignKeyId, Table};
use crate::value::{Row, Value, pick};

/// A stored parent, and the list that was given for one of its links.
type Family<'n> = (Row, &'n [Node]);

impl<'a> Writer<'a> {
    /// Gives the root as stored.
    pub async fn sync(&mut self, table: &'a Table, root: &Node) -> Result<Row> {
        let inputs = vec![self.guarded(table, root.values.clone())?];
        let stored = self.lock_given(table, &inputs).await?;
        let rows = self.make_match(table, inputs, stored, None).await?;
        // Each level comes with the highest deferrable table above it, whose set it joins.
        let deferrable = |table: &'a Table| table.deferral.is_some().then_some(table);
        let mut open = VecDeque::from_iter(self.families(&[root], &rows).into_iter().map(|it| (it, deferrable(table))));
        let mut levels = vec![(table, rows, None)];
        let mut has_met_triggers = false;
        while let Some(((link, families), tree_root)) = open.pop_front() {
            let child = &self.context.model.tables[link.child];
            self.tree_root = tree_root;
            let rows = self.sync_children(link, &families).await?;
            let nodes: Vec<_> = families.iter().flat_map(|(_, nodes)| *nodes).collect();
            open.extend(self.families(&nodes, &rows).into_iter().map(|it| (it, tree_root.or(deferrable(child)))));
            levels.push((child, rows, tree_root));
            has_met_triggers |= !child.triggered_by.is_empty();
        }
        self.tree_root = None;
        // A child's trigger often keeps a total in its parent.
        for (table, rows, tree_root) in levels.iter_mut().filter(|_| has_met_triggers) {
            let keys: Vec<_> = rows.iter().map(|row| pick(row, &table.key)).collect();
            let found = self.by_key(table, &keys, &self.own_rows(table), None).await?;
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

    /// The given lists of `nodes`, by link, each with what its parent's row is pointed at by.
    fn families<'n>(&self, nodes: &[&'n Node], rows: &[Row]) -> Vec<(&'a ForeignKey, Vec<Family<'n>>)> {
        let links = &self.context.model.links;
        let mut by_link: BTreeMap<ForeignKeyId, Vec<Family>> = BTreeMap::new();
        for (node, row) in nodes.iter().zip(rows) {
            for (link, children) in &node.children {
                by_link.entry(*link).or_default().push((pick(row, &links[*link].referenced), children));
            }
        }
        by_link.into_iter().map(|(link, families)| (&links[link], families)).collect()
    }

    /// Gives the stored row of each listed child.
    async fn sync_children(&mut self, link: &'a ForeignKey, families: &[Family<'_>]) -> Result<Vec<Row>> {
        let table = &self.context.model.tables[link.child];
        // The children get these values, and show them.
        let parent = &self.context.model.tables[link.parent];
        link.referenced.iter().try_for_each(|&column| self.context.caller.may_read_column(parent, column))?;
        // The outcome tells which rows point at the parent.
        link.columns.iter().try_for_each(|&column| self.context.caller.may_read_column(table, column))?;
        let mut inputs = Vec::new();
        let mut parents = Vec::new();
        for (parent, (pointer, nodes)) in families.iter().enumerate() {
            for node in *nodes {
                inputs.push(inherit(table, link, pointer, self.guarded(table, node.values.clone())?)?);
                parents.push(parent);
            }
        }
        let pointers: Vec<_> = families.iter().map(|(pointer, _)| pointer.clone()).collect();
        let existing = self.lock_children(link, &pointers, &self.context.scope(table)?, inputs.len()).await?;
        let mut unlisted: HashMap<_, _> =
            existing.iter().map(|(parent, row)| (pick(row, &table.key), *parent)).collect();

        let mut stored = self.lock_given(table, &inputs).await?;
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
        if self.finds_others_key(table, &unknown).await? {
            return Err(misplaced());
        }

        // Deletes go first, since they may free unique values for the rest.
        let keys = existing.iter().map(|(_, row)| pick(row, &table.key)).filter(|key| unlisted.contains_key(key));
        let delete = |key: Row| Action { verb: Verb::Delete, values: table.key.iter().copied().zip(key).collect() };
        self.apply_actions(table, keys.map(delete).collect()).await?;
        if table.is_in_cycle && !unlisted.is_empty() {
            stored = self.lock_given(table, &inputs).await?;
        }
        self.make_match(table, inputs, stored, Some(link)).await
    }

    fn guarded(&self, table: &Table, mut values: Values) -> Result<Values> {
        plan::admit(self.context, table, self.context.caller.tenant_in(table)?.as_ref(), &mut values)?;
        Ok(values)
    }

    /// The caller's row for each input that has a key.
    async fn lock_given(&mut self, table: &Table, inputs: &[Values]) -> Result<Vec<Option<Row>>> {
        let keyed =
            inputs.iter().enumerate().filter_map(|(position, values)| Some((position, plan::key_of(table, values)?)));
        let (positions, keys): (Vec<_>, Vec<_>) = keyed.unzip();
        let found = self.by_key(table, &keys, &self.write_scope(table)?, Some(Lock::RowAndKey)).await?;
        let mut stored = vec![None; inputs.len()];
        positions.into_iter().zip(found).for_each(|(position, row)| stored[position] = row);
        Ok(stored)
    }

    /// Writes the inputs that are new or that differ, and gives the stored row of each.
    async fn make_match(
        &mut self,
        table: &'a Table,
        inputs: Vec<Values>,
        mut rows: Vec<Option<Row>>,
        link: Option<&ForeignKey>,
    ) -> Result<Vec<Row>> {
        // A child that another transaction inserts meanwhile may have another parent, and must not be taken over.
        let (if_new, inherited) = link.map_or((Verb::Upsert, &[][..]), |link| (Verb::Insert, &link.columns));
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
                None => if_new,
                Some(row) if values.iter().all(|(&column, value)| is_stored(row, column, value)) => continue,
                Some(_) => {
                    // What points at the parent is there already, and need not be the caller's to write.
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

/// A child's values, with those that point at its parent.
fn inherit(table: &Table, link: &ForeignKey, pointer: &Row, mut values: Values) -> Result<Values> {
    for (&position, value) in link.columns.iter().zip(pointer) {
        let column = &table.columns[position];
        let named = values.insert(position, value.clone()).filter(|named| !named.is_null());
        if value.is_null() || named.is_some_and(|named| !column.equates(&named, value)) {
            return Err(Error::bad_input(format!(
                "`{}` of `{}` comes from the parent that it is listed under, which must have a value for it",
                column.name, table.aggregate
            )));
        }
    }
    Ok(values)
}
