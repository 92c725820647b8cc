//! The system table in which instances publish their stalls and failed reloads.

use super::definitions::column;
use super::{ColumnType, SINKS, SystemTables, TableDefinition};
use crate::model::catalog::Catalog;
use crate::problem::Problems;

/// One row for each instance that has stalls or a failed reload. `stalls` is its `InstanceFaults`, as JSON.
pub const STALLS: TableDefinition = TableDefinition {
    name: "__afterword_stalls",
    columns: &[
        column("instance_id", ColumnType::BigInt),
        column("deployment", ColumnType::Text),
        column("stalls", ColumnType::Text),
        column("expires_ms", ColumnType::BigInt),
    ],
    key: "instance_id",
    indexes: &[],
};

impl SystemTables {
    /// Call after the captures have required their tables: this one goes in the schema of the first `SINKS` table.
    pub fn require_stalls(&mut self, catalog: &Catalog, problems: &mut Problems) {
        if let Some((sinks, _)) = self.inspected.iter().find(|(location, _)| location.name == SINKS.name) {
            self.stalls = self.require(catalog, &sinks.beside(STALLS.name), &STALLS, problems);
        }
    }
}
