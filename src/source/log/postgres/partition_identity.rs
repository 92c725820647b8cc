//! Decides whether the NULLs in a partitioned table's old row are real values, or columns that were not logged.
//!
//! A partition's changes arrive under its parent's id. If the parent has REPLICA IDENTITY FULL but the partition does
//! not, the partition's old rows look complete, with NULL in every column outside its own replica identity.

use std::collections::HashMap;

use super::pgoutput::{Cell, Fields};
use crate::model::catalog::Column;
use crate::source::log::protocol::Relation;

#[derive(Default)]
pub struct PartitionIdentities {
    /// The names of the logged columns, by parent id and then partition id, for partitions that log only some columns.
    logged: HashMap<u32, HashMap<u32, Vec<String>>>,
}

impl PartitionIdentities {
    /// Records a Relation message. The server sends a partition's right after its parent's, whose id is then
    /// `previous`. Once the partition has been dropped from the catalog, that is the only way to find the parent.
    pub fn record(&mut self, relation: &Relation, previous: Option<u32>) {
        let parent = match &relation.current {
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

    /// Returns whether `old` may come from such a partition: all columns that the partition does not log are NULL.
    pub fn may_be_partial(&self, parent: u32, columns: &[Column], old: Fields) -> bool {
        self.logged.get(&parent).into_iter().flat_map(HashMap::values).any(|names| {
            old.tuple()
                .zip(columns)
                .all(|(cell, column)| matches!(cell, Ok(Cell::Null)) || names.contains(&column.name))
        })
    }
}
