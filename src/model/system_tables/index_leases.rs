//! The system table that makes one process at a time the writer of a search index.

use super::definitions::column;
use super::{ColumnType, SINKS, SystemTables, TableDefinition};
use crate::model::catalog::Catalog;
use crate::problem::Problems;

/// One row for each index of each search sink.
pub const INDEX_LEASES: TableDefinition = TableDefinition {
    name: "__afterword_index_leases",
    columns: &[
        column("index_id", ColumnType::BigInt),
        column("version", ColumnType::BigInt),
        column("instance_id", ColumnType::BigInt),
        column("expires_ms", ColumnType::BigInt),
        // A hash of what the last writer's documents consist of, and how often that has changed.
        column("definition", ColumnType::BigInt),
        column("generation", ColumnType::BigInt),
    ],
    key: "index_id",
    indexes: &[],
};

impl SystemTables {
    /// Call after the captures have required their tables: this one goes in the schema of the first `SINKS` table.
    /// Returns `false` if there is none.
    pub fn require_index_leases(&mut self, catalog: &Catalog, problems: &mut Problems) -> bool {
        let Some((sinks, _)) = self.inspected.iter().find(|(location, _)| location.name == SINKS.name) else {
            return false;
        };
        self.index_leases = self.require(catalog, &sinks.beside(INDEX_LEASES.name), &INDEX_LEASES, problems);
        true
    }
}
