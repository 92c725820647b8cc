//! Records in a change set what triggers do to its rows, as when an item's trigger adds to its order's total.
//!
//! A row's first image must show it before the mutation, and its last image after it. So the rows that a mutation can
//! affect are read before its first write, and any change to them between its own writes becomes a delta with the cause
//! `Trigger`. Triggers fired by writes outside the change set are not recorded, since an undo must not revert them.

use std::collections::{BTreeMap, HashSet, VecDeque};

use super::cascade::Effect;
use super::image::Cause;
use super::inheritance::stored_in;
use super::plan::{self, Mutation, SyncNode, Verb, Work};
use super::writer::Writer;
use crate::db::{Filter, Lock, Matching, Page, RowSource, Select, Sort};
use crate::error::Result;
use crate::event::Op;
use crate::model::{ForeignKey, Table, TableId};
use crate::value::{Row, Value, pick};

#[derive(Default)]
pub struct TriggerWatch {
    is_enabled: bool,
    /// The watched rows, by table and then by key.
    rows: BTreeMap<TableId, foldhash::HashMap<Row, Watched>>,
    /// Whether the latest statement was outside the change set and fired triggers.
    is_outside_set: bool,
}

#[derive(Clone)]
struct Watched {
    /// The last known state of the row, or `None` once it is deleted.
    row: Option<Row>,
    is_in_set: bool,
}

impl TriggerWatch {
    pub fn last_known(&self, table: &Table, row: &Row) -> Option<&Row> {
        self.rows.get(&table.id)?.get(&pick(row, &table.key))?.row.as_ref()
    }

    /// Tracks a write. Returns the row's last known state if a trigger within the change set has changed it since.
    pub fn track(&mut self, table: &Table, before: Option<&Row>, after: Option<&Row>, joins_set: bool) -> Option<Row> {
        let key = pick(after.or(before).filter(|_| self.is_enabled)?, &table.key);
        let rows = self.rows.entry(table.id).or_default();
        let known = rows.remove(&key);
        let is_in_set = joins_set || known.as_ref().is_some_and(|known| known.is_in_set);
        if is_in_set || known.is_some() {
            rows.insert(key, Watched { row: after.cloned(), is_in_set });
        }
        known?.row.filter(|known| joins_set && !self.is_outside_set && Some(known) != before)
    }
}

/// The foreign keys under which a trigger's new rows can be told from older ones, parents first. Each has the child
/// table's highest key before the insert, or `None` if the child's primary key contains the foreign key.
pub type ChildKeyBounds<'a> = Vec<(&'a ForeignKey, Option<i64>)>;

impl<'a> Writer<'a> {
    /// Locks and reads the rows that the mutations name, and those that they would cascade to.
    pub(super) async fn watch_for_triggers(&mut self, mutations: &[Mutation<'a>]) -> Result<()> {
        self.watch.is_enabled = true;
        let cascade_rows = self.cascade_rows;
        for Mutation { table, work, .. } in mutations {
            match work {
                Work::Sync(root) => self.watch_tree(table, root).await?,
                Work::Steps(steps) => {
                    for step in steps.iter().filter(|step| step.verb != Verb::Insert) {
                        let keys = Vec::from_iter(step.rows.iter().map(|row| row[..table.key.len()].to_vec()));
                        let is_delete = step.verb == Verb::Delete && table.guards.soft_delete.is_none();
                        let effect = if is_delete { Effect::Delete } else { Effect::Update(&step.columns) };
                        self.watch_rows(table, &keys, effect).await?;
                    }
                }
            }
        }
        self.cascade_rows = cascade_rows;
        Ok(())
    }

    async fn watch_tree(&mut self, table: &'a Table, root: &SyncNode) -> Result<()> {
        let model = self.context.model;
        let mut keys: BTreeMap<TableId, Vec<Row>> = BTreeMap::new();
        let mut queue = vec![(table, root)];
        while let Some((table, node)) = queue.pop() {
            keys.entry(table.id).or_default().extend(plan::key_of(table, &node.values));
            for (fk, children) in &node.children {
                queue.extend(children.iter().map(|child| (&model.tables[model.foreign_keys[*fk].child], child)));
            }
        }
        for (table, keys) in keys {
            self.watch_rows(&model.tables[table], &keys, Effect::Update(&[])).await?;
        }
        Ok(())
    }

    async fn watch_rows(&mut self, table: &'a Table, keys: &[Row], effect: Effect<'_>) -> Result<()> {
        let model = self.context.model;
        let mut keys_by_table: BTreeMap<TableId, Vec<Row>> = BTreeMap::new();
        if table.descendants.is_empty() {
            keys_by_table.insert(table.id, keys.to_vec());
        } else {
            for (key, object_id) in keys.iter().zip(self.storing_tables(table, keys).await?) {
                let storing = model.table_by_object_id(object_id).filter(|it| it.key.len() == key.len());
                if let Some(storing) = storing.filter(|it| it.has_full_images()) {
                    keys_by_table.entry(storing.id).or_default().push(key.clone());
                }
            }
        }
        for (table, keys) in keys_by_table {
            let table = &model.tables[table];
            let filter = Filter::All(vec![self.context.scope(table)?, stored_in(table)]);
            let found = self.read_by_key(table, &keys, &filter, Some(Lock::Row)).await?;
            let named = Vec::from_iter(found.iter().flatten());
            let cascaded = self.lock_cascaded_rows(table, &named, effect).await?;
            for (table, row) in named.into_iter().map(|row| (table, row.clone())).chain(cascaded) {
                let watched = self.watch.rows.entry(table.id).or_default();
                watched.insert(pick(&row, &table.key), Watched { row: Some(row), is_in_set: false });
            }
        }
        Ok(())
    }

    /// Runs before each statement. When the triggers about to fire are on the other side of the change set's boundary
    /// than the previous ones, rereads the watched rows first, so that each change is attributed to the right side.
    pub(super) async fn attribute_next_triggers(&mut self, table: &Table, op: Op) -> Result<()> {
        let is_outside_set = !self.joins_set(table) && table.has_trigger(op);
        if self.watch.is_enabled && is_outside_set != self.watch.is_outside_set {
            self.read_watched_rows(|_| true).await?;
            self.watch.is_outside_set = is_outside_set;
        }
        Ok(())
    }

    pub(super) async fn record_last_trigger_effects(&mut self) -> Result<()> {
        if self.watch.is_outside_set { Ok(()) } else { self.read_watched_rows(|watched| watched.is_in_set).await }
    }

    async fn read_watched_rows(&mut self, is_wanted: fn(&Watched) -> bool) -> Result<()> {
        let model = self.context.model;
        for id in Vec::from_iter(self.watch.rows.keys().copied()) {
            let table = &model.tables[id];
            let wanted = self.watch.rows[&id].iter().filter(|(_, watched)| is_wanted(watched));
            let (keys, watched): (Vec<_>, Vec<_>) = wanted.map(|(key, it)| (key.clone(), it.clone())).unzip();
            for (Watched { row: known, is_in_set }, now) in
                watched.into_iter().zip(self.read_stored(table, &keys, None).await?)
            {
                if known == now {
                    continue;
                }
                if !self.watch.is_outside_set && (is_in_set || table.is_reversible) {
                    self.record_as(table, known.as_ref(), now.as_ref(), Some(Cause::Trigger))?;
                } else {
                    self.watch.track(table, known.as_ref(), now.as_ref(), false);
                }
            }
        }
        Ok(())
    }

    /// Runs before an insert that joins the change set and fires triggers.
    ///
    /// A trigger can also point an older row at the new one, and an undo must never delete that row. So a child counts
    /// as generated only if its primary key contains the foreign key, or is a serial that exceeds all earlier values.
    pub(super) async fn child_key_bounds(&mut self, table: &'a Table) -> Result<ChildKeyBounds<'a>> {
        let model = self.context.model;
        let mut bounds = ChildKeyBounds::new();
        let mut queue = VecDeque::from([table]);
        let mut seen = HashSet::from([table.id]);
        while let Some(parent) = queue.pop_front() {
            for fk in parent.children.iter().map(|&id| &model.foreign_keys[id]) {
                let child = &model.tables[fk.child];
                if child.id == table.id || !child.has_full_images() || child.denial.is_some() {
                    continue;
                }
                let is_required = fk.columns.iter().all(|&column| !child.columns[column].is_nullable);
                let highest = match child.key[..] {
                    _ if fk.columns.iter().all(|column| child.key.contains(column)) => None,
                    [id] if is_required && child.columns[id].is_serial => Some(self.highest_key(child).await?),
                    _ => continue,
                };
                bounds.push((fk, highest));
                if seen.insert(child.id) {
                    queue.push_back(child);
                }
            }
        }
        Ok(bounds)
    }

    async fn highest_key(&mut self, table: &Table) -> Result<i64> {
        let select = Select {
            source: RowSource { table, matching: None, filter: Filter::EVERYTHING },
            columns: &table.key,
            sort: &[Sort { column: table.key[0], is_descending: true }],
            page: Some(Page { limit: 1, offset: 0 }),
            max_rows: None,
            max_bytes: usize::MAX,
            lock: None,
        };
        let highest = self.transaction.select(&select).await?.pop();
        Ok(highest.map_or(i64::MIN, |(_, row)| row[0].as_int().unwrap_or(i64::MAX)))
    }

    /// Adds the children that triggers created for the inserted rows to the change set, so that an undo deletes them.
    pub(super) async fn record_generated_children(
        &mut self,
        bounds: ChildKeyBounds<'a>,
        table: &Table,
        inserted: Vec<Row>,
    ) -> Result<()> {
        let mut new_rows = BTreeMap::from([(table.id, inserted)]);
        let mut seen = HashSet::new();
        for (fk, highest) in bounds {
            let child = &self.context.model.tables[fk.child];
            let parents = Vec::from_iter(new_rows.get(&fk.parent).into_iter().flatten());
            let found = self.children_of(fk, &parents).await?;
            let keys = Vec::from_iter(found.iter().map(|row| pick(row, &child.key)));
            // Skip these rows if any is another tenant's, which the change set would reveal to the caller.
            if self.matches_other_tenant(child, Matching::on(&child.key, &keys)).await? {
                continue;
            }
            for row in found {
                let is_new = highest.is_none_or(|highest| row[child.key[0]].as_int() > Some(highest));
                if is_new && seen.insert((child.id, pick(&row, &child.key))) {
                    self.watch.track(child, None, Some(&row), true);
                    self.add_delta(child, None, Some(&row), Cause::Trigger)?;
                    new_rows.entry(child.id).or_default().push(row);
                }
            }
        }
        Ok(())
    }

    /// Returns the children of `parents`, up to one more than the remaining `cascade-rows` allowance.
    pub(super) async fn children_of(&mut self, fk: &ForeignKey, parents: &[&Row]) -> Result<Vec<Row>> {
        let model = self.context.model;
        let child = &model.tables[fk.child];
        let values = parents.iter().map(|row| pick(row, &fk.referenced));
        let values = Vec::from_iter(values.filter(|it| !it.iter().any(Value::is_null)));
        let filter = stored_in(child);
        let select = Select {
            max_rows: Some(self.cascade_rows + 1),
            ..Select::matching(child, Matching::children(model, fk, &values), &filter, &child.all_columns)
        };
        Ok(self.transaction.select(&select).await?.into_iter().map(|(_, row)| row).collect())
    }
}
