//! Defines the system tables of change sets. Each submodule has the column positions and stored values of one table.

use super::definitions::{ColumnType, OUTBOX, PENDING, SystemColumn, SystemIndex, TableDefinition, column};
use crate::model::catalog::Table;

/// Each table has its columns in the order defined in this file.
#[derive(Clone)]
pub struct ChangeSetTables {
    pub sets: Table,
    pub deltas: Table,
    pub terms: Table,
    pub reversals: Table,
    /// The `CLAIMS` and `DELIVERIES` tables, if there is an outbox.
    pub delivery: Option<(Table, Table)>,
}

pub const SETS: TableDefinition = TableDefinition {
    name: "change_sets",
    columns: &[
        column("id", ColumnType::Serial),
        column("state", ColumnType::Text),
        column("undo_window_expires_at", ColumnType::Time),
        column("requester", ColumnType::OptionalText),
        column("tenant", ColumnType::OptionalText),
        column("tables", ColumnType::Json),
        column("created_at", ColumnType::Time),
        column("applied_at", ColumnType::Time),
        column("reversed_at", ColumnType::OptionalTime),
        // The set is known to need no review, so the queue need not read it. Other programs leave this false.
        column("afterword_skips_review", ColumnType::Flag),
    ],
    key: "id",
    indexes: &[
        SystemIndex { suffix: "by_state", columns: "state, undo_window_expires_at", predicate: "state IS NOT NULL" },
        SystemIndex { suffix: "in_state", columns: "state, id", predicate: "state IS NOT NULL" },
        SystemIndex { suffix: "review", columns: "afterword_skips_review, state, id", predicate: "state IS NOT NULL" },
    ],
};

pub mod sets {
    pub const ID: usize = 0;
    pub const STATE: usize = 1;
    pub const EXPIRES_AT: usize = 2;
    pub const REQUESTER: usize = 3;
    pub const TENANT: usize = 4;
    pub const TABLES: usize = 5;
    pub const CREATED_AT: usize = 6;
    pub const APPLIED_AT: usize = 7;
    pub const REVERSED_AT: usize = 8;
    pub const SKIPS_REVIEW: usize = 9;
    pub const WRITTEN: [usize; 8] =
        [STATE, EXPIRES_AT, REQUESTER, TENANT, TABLES, CREATED_AT, APPLIED_AT, SKIPS_REVIEW];

    pub const HELD: &str = "held";
    pub const UNDOING: &str = "undoing";
    pub const UNDONE: &str = "undone";
    pub const PARTIAL: &str = "partial";
    pub const RELEASED: &str = "released";
    /// A reviewer's decisions, which are not states.
    pub const APPROVED: &str = "approved";
    pub const REJECTED: &str = "rejected";
    /// This decision removes a partly undone set from the review queue.
    pub const FORCED: &str = "force-rejected";
}

pub const DELTAS: TableDefinition = TableDefinition {
    name: "change_set_deltas",
    columns: &[
        column("id", ColumnType::Serial),
        column("change_set_id", ColumnType::BigInt),
        column("table", ColumnType::Text),
        column("pk", ColumnType::Json),
        column("op", ColumnType::Text),
        column("inverse_op", ColumnType::Text),
        column("before_image", ColumnType::OptionalJson),
        column("after_image", ColumnType::OptionalJson),
        column("created_at", ColumnType::Time),
        // The row's `OrderKey`, if the set's events were held. Format 1 and other programs leave this NULL.
        column("afterword_held_key", ColumnType::OptionalBigInt),
    ],
    key: "id",
    indexes: &[
        SystemIndex { suffix: "by_set", columns: "change_set_id, id", predicate: "change_set_id IS NOT NULL" },
        SystemIndex { suffix: "held", columns: "afterword_held_key", predicate: "afterword_held_key IS NOT NULL" },
    ],
};

pub mod deltas {
    pub const ID: usize = 0;
    pub const SET: usize = 1;
    pub const TABLE: usize = 2;
    pub const KEY: usize = 3;
    pub const OP: usize = 4;
    pub const INVERSE_OP: usize = 5;
    pub const BEFORE: usize = 6;
    pub const AFTER: usize = 7;
    pub const CREATED_AT: usize = 8;
    pub const HELD_KEY: usize = 9;
    pub const WRITTEN: [usize; 8] = [TABLE, KEY, OP, INVERSE_OP, BEFORE, AFTER, CREATED_AT, SET];
    pub const WRITTEN_IF_HELD: [usize; 9] = [HELD_KEY, TABLE, KEY, OP, INVERSE_OP, BEFORE, AFTER, CREATED_AT, SET];

    /// The member of an image that repeats JSON columns as text where embedding them would be lossy: JSON null looks
    /// like SQL NULL, and storing the image as `jsonb` reorders members.
    pub const EXACT: &str = "__afterword_exact";
    /// The member of an image that repeats other values in the database's own format, where their JSON is lossy.
    pub const NATIVE: &str = "__afterword_native";
}

/// The review and conflict rules that applied when a change set was made, and the decisions on it.
pub const TERMS: TableDefinition = TableDefinition {
    name: "__afterword_terms",
    columns: &[
        column("change_set_id", ColumnType::BigInt),
        column("approver_roles", ColumnType::OptionalText),
        column("bars_requester", ColumnType::Flag),
        column("decision", ColumnType::OptionalText),
        column("decided_by", ColumnType::OptionalText),
        column("reason", ColumnType::OptionalText),
        column("decided_at", ColumnType::OptionalTime),
        column("on_conflict", ColumnType::OptionalText),
        // The revision of the schema history whose names the set uses.
        column("schema_revision", ColumnType::OptionalBigInt),
        column("row_count", ColumnType::OptionalBigInt),
        // A JSON list of `TableChanges`.
        column("changes", ColumnType::OptionalText),
        // The set awaits review because of `hold-over`.
        column("is_over_limit", ColumnType::Flag),
        // Every `store::Decision`. The four columns from `decision` on repeat the latest review, for use in SQL.
        column("decisions", ColumnType::OptionalText),
    ],
    key: "change_set_id",
    indexes: &[SystemIndex { suffix: "size", columns: "row_count", predicate: "row_count > 1" }],
};

pub mod terms {
    pub const SET: usize = 0;
    pub const APPROVER_ROLES: usize = 1;
    pub const BARS_REQUESTER: usize = 2;
    pub const DECISION: usize = 3;
    pub const DECIDED_BY: usize = 4;
    pub const REASON: usize = 5;
    pub const DECIDED_AT: usize = 6;
    pub const ON_CONFLICT: usize = 7;
    pub const SCHEMA_REVISION: usize = 8;
    pub const ROW_COUNT: usize = 9;
    pub const CHANGES: usize = 10;
    pub const IS_OVER_LIMIT: usize = 11;
    pub const DECISIONS: usize = 12;
    pub const AGREED: [usize; 8] =
        [APPROVER_ROLES, BARS_REQUESTER, ON_CONFLICT, SCHEMA_REVISION, ROW_COUNT, CHANGES, IS_OVER_LIMIT, SET];
}

/// Each row that an undo has reversed, with its concurrency token from before the change set and from after the undo.
pub const REVERSALS: TableDefinition = TableDefinition {
    name: "__afterword_reversals",
    columns: &[
        column("row_hash", ColumnType::BigInt),
        column("delta_id", ColumnType::BigInt),
        column("first_token", ColumnType::OptionalText),
        column("left_token", ColumnType::OptionalText),
        // A JSON list of the timestamps with which the database overwrote restored values.
        column("left_times", ColumnType::OptionalText),
    ],
    key: "row_hash, delta_id",
    indexes: &[SystemIndex { suffix: "by_delta", columns: "delta_id", predicate: "delta_id IS NOT NULL" }],
};

pub mod reversals {
    pub const ROW_HASH: usize = 0;
    pub const DELTA: usize = 1;
    pub const FIRST_TOKEN: usize = 2;
    pub const LEFT_TOKEN: usize = 3;
    pub const LEFT_TIMES: usize = 4;
    pub const ALL: [usize; 5] = [ROW_HASH, DELTA, FIRST_TOKEN, LEFT_TOKEN, LEFT_TIMES];
}

/// The events of change sets that may have been sent, and so can no longer be suppressed.
pub const CLAIMS: TableDefinition = TableDefinition {
    name: "__afterword_claims",
    columns: &[
        column("event_id", ColumnType::BigInt),
        column("compensated_by", ColumnType::OptionalBigInt),
        column("op", ColumnType::OptionalText),
        column("sinks", ColumnType::OptionalText),
    ],
    key: "event_id",
    indexes: &[SystemIndex {
        suffix: "compensated",
        columns: "compensated_by",
        predicate: "compensated_by IS NOT NULL",
    }],
};

pub mod claims {
    pub const EVENT: usize = 0;
    pub const COMPENSATED_BY: usize = 1;
    pub const OP: usize = 2;
    /// Appended to an `op` other than an insert if the undo left no live row.
    pub const GONE: &str = " gone";
}

pub const BY_SET: SystemIndex =
    SystemIndex { suffix: "by_set", columns: "change_set_id", predicate: "change_set_id IS NOT NULL" };

const WITH_SETS: [SystemColumn; 12] = {
    let mut columns = [column("state", ColumnType::OptionalText); 12];
    columns.split_at_mut(outbox::STATE).0.copy_from_slice(OUTBOX.columns);
    columns[outbox::SET] = column("change_set_id", ColumnType::OptionalBigInt);
    columns
};

pub const OUTBOX_WITH_SETS: TableDefinition =
    TableDefinition { columns: &WITH_SETS, indexes: &[PENDING, BY_SET], ..OUTBOX };

pub mod outbox {
    pub const ID: usize = 0;
    pub const AGGREGATE: usize = 1;
    pub const OP: usize = 2;
    pub const PAYLOAD: usize = 3;
    pub const TENANT: usize = 4;
    pub const DISPATCHED_AT: usize = 6;
    pub const DETAILS: usize = 9;
    pub const STATE: usize = 10;
    pub const SET: usize = 11;
    pub const WRITTEN: [usize; 7] = [AGGREGATE, OP, PAYLOAD, TENANT, DETAILS, STATE, SET];

    pub const PENDING: &str = "pending";
    pub const HELD: &str = "pending_hold";
    pub const SUPPRESSED: &str = "suppressed";
}

pub mod deliveries {
    pub const EVENT: usize = 0;
    pub const SINK: usize = 1;
    pub const KEY: usize = 2;
    pub const STATE: usize = 3;
    pub const DUE: usize = 6;

    pub const WAITING: &str = "waiting";
}
