//! The system table of backfills.

use super::definitions::column;
use super::{ColumnType, TableDefinition};

/// The latest backfill of each table to each sink. The outbox has this table beside it, and so has a log capture.
pub const BACKFILLS: TableDefinition = TableDefinition {
    name: "__afterword_backfills",
    columns: &[
        // A hash of the deployment, the sink and the table.
        column("id", ColumnType::BigInt),
        // A random number that each write replaces, so that an instance notices the write of another.
        column("version", ColumnType::BigInt),
        column("table_name", ColumnType::Text),
        column("is_running", ColumnType::Flag),
        // The JSON of `store::Backfill`.
        column("backfill", ColumnType::Text),
    ],
    key: "id",
    indexes: &[],
};

/// Positions in `BACKFILLS`.
pub const ID: usize = 0;
pub const VERSION: usize = 1;
pub const TABLE: usize = 2;
pub const IS_RUNNING: usize = 3;
pub const BACKFILL: usize = 4;
