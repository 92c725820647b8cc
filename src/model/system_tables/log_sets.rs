//! The system tables of the change sets that come from the log. Their rows' images are in the journal.

use super::definitions::column;
use super::{ColumnType, Location, SystemIndex, SystemTables, TableDefinition};
use crate::model::catalog::Catalog;
use crate::problem::{Problems, Span};

/// One row for each transaction. The fields of `store::LogSet` explain the columns.
pub const LOG_SETS: TableDefinition = TableDefinition {
    name: "__afterword_log_sets",
    columns: &[
        column("capture", ColumnType::BigInt),
        column("id", ColumnType::BigInt),
        column("commit_lsn", ColumnType::BigInt),
        column("first_event", ColumnType::BigInt),
        column("last_event", ColumnType::BigInt),
        column("row_count", ColumnType::BigInt),
        column("created_us", ColumnType::BigInt),
        column("expires_us", ColumnType::BigInt),
        column("release_us", ColumnType::OptionalBigInt),
        // A set of one row has its word of `Bitmap::SetKeys` here, which saves a row in `BITMAPS`.
        column("key_word", ColumnType::OptionalBigInt),
        column("key_bits", ColumnType::OptionalBigInt),
        column("state", ColumnType::Text),
        column("requester", ColumnType::OptionalText),
        column("tenant", ColumnType::OptionalText),
        column("txid", ColumnType::OptionalText),
        // Hashes of the set's tables and operations, for searches.
        column("tags", ColumnType::Text),
        // Hashes of the roles that may see the set. NULL if it belongs to a caller of the API.
        column("roles", ColumnType::OptionalText),
        column("details", ColumnType::Text),
        column("decisions", ColumnType::OptionalText),
        column("settled_us", ColumnType::OptionalBigInt),
    ],
    key: "capture, id",
    indexes: &[
        SystemIndex { suffix: "commit", columns: "commit_lsn", predicate: "commit_lsn IS NOT NULL" },
        SystemIndex { suffix: "key", columns: "key_word", predicate: "key_word IS NOT NULL" },
        SystemIndex { suffix: "size", columns: "row_count", predicate: "row_count > 1" },
        SystemIndex { suffix: "release", columns: "release_us", predicate: "release_us IS NOT NULL" },
    ],
};

/// Sets of keys and of event ids, each split into words of 63 bits. See `store::Bitmap`.
pub const BITMAPS: TableDefinition = TableDefinition {
    name: "__afterword_bitmaps",
    columns: &[
        column("kind", ColumnType::BigInt),
        column("word", ColumnType::BigInt),
        column("owner", ColumnType::BigInt),
        column("bits", ColumnType::BigInt),
    ],
    key: "kind, word, owner",
    indexes: &[SystemIndex { suffix: "owner", columns: "owner, kind, word", predicate: "owner IS NOT NULL" }],
};

/// The queues of events that wait for a change set. See `store::Hold`.
pub const HOLDS: TableDefinition = TableDefinition {
    name: "__afterword_holds",
    columns: &[
        column("capture", ColumnType::BigInt),
        column("id", ColumnType::BigInt),
        column("set_id", ColumnType::BigInt),
        column("events", ColumnType::BigInt),
        column("outcome", ColumnType::OptionalBigInt),
    ],
    key: "capture, id",
    indexes: &[
        SystemIndex { suffix: "set", columns: "set_id", predicate: "set_id IS NOT NULL" },
        SystemIndex { suffix: "ended", columns: "outcome", predicate: "outcome IS NOT NULL" },
    ],
};

/// What Afterword has stored before marking one of its own transactions in the log. See `store::Mark`.
pub const MARKS: TableDefinition = TableDefinition {
    name: "__afterword_marks",
    columns: &[
        column("capture", ColumnType::BigInt),
        column("id", ColumnType::BigInt),
        column("token_hash", ColumnType::BigInt),
        column("created_ms", ColumnType::BigInt),
        column("purpose", ColumnType::Text),
        column("commit_lsn", ColumnType::OptionalBigInt),
        column("event_id", ColumnType::OptionalBigInt),
        // For an undo: its sets have their new states; and the capture has dealt with their events.
        column("is_applied", ColumnType::Flag),
        column("is_settled", ColumnType::Flag),
    ],
    key: "capture, id",
    indexes: &[],
};

/// MySQL has no logical messages, so a transaction puts its context into the binlog by inserting a row here.
pub const CONTEXT: TableDefinition = TableDefinition {
    name: "__afterword_context",
    columns: &[column("id", ColumnType::Serial), column("context", ColumnType::OptionalText)],
    key: "id",
    indexes: &[],
};

impl SystemTables {
    pub fn require_log_sets(&mut self, catalog: &Catalog, span: Span, problems: &mut Problems) {
        let home = self.require_common(catalog, span, problems);
        for definition in [&LOG_SETS, &BITMAPS, &HOLDS, &MARKS] {
            self.require(catalog, &home.beside(definition.name), definition, problems);
        }
    }

    /// `catalog` is that of the captured database, even with `state-url`.
    pub fn require_context(&mut self, catalog: &Catalog, span: Span, problems: &mut Problems) {
        let location = Location { schema: catalog.default_schema.clone(), name: CONTEXT.name.to_owned(), span };
        self.require(catalog, &location, &CONTEXT, problems);
    }
}
