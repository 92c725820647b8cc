//! The system table that records erasures.

use super::definitions::column;
use super::{ColumnType, SystemIndex, SystemTables, TableDefinition};
use crate::model::catalog::Catalog;
use crate::problem::Problems;

/// One row for each row that an erasure covers. It has keys and hashes, and no other values.
pub const ERASURES: TableDefinition = TableDefinition {
    name: "__afterword_erasures",
    columns: &[
        // When the erasure began, which identifies it.
        column("started_us", ColumnType::BigInt),
        // 0 for the row that the operator named. Those that `--cascade` added count up from there.
        column("number", ColumnType::BigInt),
        column("table_name", ColumnType::Text),
        column("row_key", ColumnType::Text),
        // The rest is set only for the named row. `finished_us` and `counts` stay NULL after an interruption.
        column("erased_by", ColumnType::OptionalText),
        column("finished_us", ColumnType::OptionalBigInt),
        column("counts", ColumnType::OptionalText),
        // Without `--cascade`, a JSON array with a hash of each reference to a parent.
        column("parent_hashes", ColumnType::OptionalText),
    ],
    key: "started_us, number",
    indexes: &[SystemIndex { suffix: "named", columns: "number, started_us", predicate: "number IS NOT NULL" }],
};

/// Positions in `ERASURES`.
pub const STARTED: usize = 0;
pub const NUMBER: usize = 1;
pub const TABLE: usize = 2;
pub const KEY: usize = 3;
pub const ERASED_BY: usize = 4;
pub const FINISHED: usize = 5;
pub const COUNTS: usize = 6;
pub const PARENT_HASHES: usize = 7;

impl SystemTables {
    /// Call after the captures have required their tables: this one goes in their schema, if there are any.
    pub fn require_erasures(&mut self, catalog: &Catalog, problems: &mut Problems) {
        if let Some(location) = self.format.clone().or_else(|| Some(self.inspected.first()?.0.clone())) {
            self.erasures = self.require(catalog, &location.beside(ERASURES.name), &ERASURES, problems);
        }
    }
}
