//! The system table of idempotency keys, each with the answer that its mutation gave.

use super::definitions::column;
use super::{ColumnType, Location, SystemIndex, SystemTables, TableDefinition};
use crate::model::catalog::Catalog;
use crate::problem::{Problems, Span};

/// One row for each transaction that a request with an `Idempotency-Key` has committed.
pub const ANSWERS: TableDefinition = TableDefinition {
    name: "__afterword_answers",
    columns: &[
        // A hash of the caller and the key.
        column("key_hash", ColumnType::Text),
        // Counts the request's transactions from 0. Only a request with several decisions has more than one.
        column("part", ColumnType::BigInt),
        column("expires_ms", ColumnType::BigInt),
        // Everything that derives from rows' values. NULL erases it, and the key still prevents a second commit.
        column("answer", ColumnType::OptionalText),
        // The name of the keys with which `answer` is encrypted, if it is.
        column("keyring", ColumnType::OptionalText),
        // The rows that `answer` shows, as `api::idempotency::ShownRows`.
        column("shown_rows", ColumnType::OptionalText),
    ],
    key: "key_hash, part",
    indexes: &[SystemIndex { suffix: "expires", columns: "expires_ms", predicate: "expires_ms IS NOT NULL" }],
};

/// Positions in `ANSWERS`.
pub const KEY_HASH: usize = 0;
pub const PART: usize = 1;
pub const EXPIRES_MS: usize = 2;
pub const ANSWER: usize = 3;
pub const KEYRING: usize = 4;
pub const SHOWN_ROWS: usize = 5;

impl SystemTables {
    /// Call after the captures have required their tables: this one goes in their schema, if there are any. Only
    /// requests with a key need the table, so its absence is a warning.
    pub fn require_answers(&mut self, catalog: &Catalog, span: Span, problems: &mut Problems) {
        let by_default = || Location { schema: catalog.default_schema.clone(), name: String::new(), span };
        let location = self.format.clone().unwrap_or_else(by_default).beside(ANSWERS.name);
        self.answers = self.require(catalog, &location, &ANSWERS, problems);
    }

    pub fn is_empty(&self) -> bool {
        self.inspected.is_empty()
    }
}
