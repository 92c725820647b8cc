//! Tells which NULLs of an old row are real.
//!
//! A partition's changes come under its parent's id. Where the parent has REPLICA IDENTITY FULL and the partition does
//! not, its old rows pass for whole ones, with NULL for all that was not logged.

use std::collections::HashMap;

use super::pgoutput::{Cell, Fields};
use crate::model::catalog::Column;
use crate::source::log::protocol::Relation;

#[derive(Default)]
pub struct PartialPartitions {
    /// By the ids of a parent and of each of its partitions that logs only some columns, the names of those.
    logged: HashMap<u32, HashMap<u32, Vec<String>>>,
}

impl PartialPartitions {
    /// The server declares a partition right after its parent, which is then `previous`. That is all there is to go
    /// by once the partition has been dropped.
    pub fn note(&mut self, relation: &Relation, previous: Option<u32>) {
        let parent = match &relation.present {
            Some(parent) => parent.object_id.and_then(|id| u32::try_from(id).ok()).filter(|_| relation.is_partition),
            None => previous,
        };
        let Some(parent) = parent else { return };
        let partitions = self.logged.entry(parent).or_default();
        if relation.in_old_rows.contains(&false) {
            let logged = relation.table.column_names().zip(&relation.in_old_rows).filter(|(_, is_logged)| **is_logged);
            partitions.insert(relation.id, logged.map(|(name, _)| name.to_owned()).collect());
        } else {
            partitions.remove(&relation.id);
        }
    }

    /// Whether the old row has no value but those that such a partition logs.
    pub fn may_have_logged(&self, parent: u32, columns: &[Column], old: Fields) -> bool {
        self.logged.get(&parent).into_iter().flat_map(HashMap::values).any(|names| {
            old.tuple()
                .zip(columns)
                .all(|(cell, column)| matches!(cell, Ok(Cell::Null)) || names.contains(&column.name))
        })
    }
}
