//! What the order of restoring rows depends on: the foreign keys between their tables, and within one table.

use std::collections::{BTreeMap, HashMap};

use crate::event::{LogDelta, stable_hash};
use crate::model::{Model, Table, TableId};
use crate::value::json;

/// Returns, for each table, a number that is greater than its parents', unless their foreign keys form a cycle.
pub fn depths(model: &Model, tables: &BTreeMap<TableId, &Table>) -> HashMap<TableId, usize> {
    fn visit(model: &Model, id: TableId, depths: &mut HashMap<TableId, Option<usize>>, next: &mut usize) {
        if depths.insert(id, depths.get(&id).copied().flatten()).is_none() {
            for &fk in &model.tables[id].parents {
                visit(model, model.foreign_keys[fk].parent, depths, next);
            }
            depths.insert(id, Some(*next));
            *next += 1;
        }
    }
    let (mut depths, mut next) = (HashMap::new(), 0);
    for &id in tables.keys() {
        visit(model, id, &mut depths, &mut next);
    }
    depths.into_iter().filter_map(|(id, depth)| Some((id, depth?))).collect()
}

/// Returns a row's `NewEntry::link`, by the first foreign key from its table to itself.
pub fn self_link(model: &Model, table: &Table, delta: &LogDelta) -> Option<[i64; 2]> {
    let fk = table.parents.iter().map(|&id| &model.foreign_keys[id]).find(|fk| fk.parent == table.id)?;
    let members = json::members(if delta.before.is_empty() { &delta.after } else { &delta.before }).ok()?;
    let value = |&column: &usize| {
        members.iter().find(|(name, _)| *name == table.columns[column].name).map(|(_, raw)| raw.get())
    };
    let hash =
        |columns: &Vec<usize>| stable_hash([&*table.aggregate].into_iter().chain(columns.iter().filter_map(value)));
    Some([&fk.referenced, &fk.columns].map(hash))
}
