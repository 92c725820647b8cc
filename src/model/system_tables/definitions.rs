//! The columns and indexes of the system tables. A change to their layout requires a new format version.

/// The layout of the system tables that this build reads and writes.
pub const FORMAT_VERSION: i64 = 2;
/// The prefixes of the names under which sources are stored. The console's pages rely on them too.
pub const RELAY_PREFIX: &str = "relay:";
pub const LOG_PREFIX: &str = "log:";
pub const SYSTEM_TABLE_PREFIX: &str = "__afterword_";

pub struct TableDefinition {
    pub name: &'static str,
    pub columns: &'static [SystemColumn],
    pub key: &'static str,
    pub indexes: &'static [SystemIndex],
}

#[derive(Clone, Copy)]
pub struct SystemColumn {
    pub name: &'static str,
    pub column_type: ColumnType,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ColumnType {
    Serial,
    BigInt,
    OptionalBigInt,
    Counter,
    Flag,
    Text,
    OptionalText,
    Json,
    OptionalJson,
    /// Set by the writer, whereas a `CreationTime` comes from the column's default.
    Time,
    CreationTime,
    OptionalTime,
}

/// An index whose name is its table's name and `suffix`. It is partial unless the predicate is empty.
pub struct SystemIndex {
    pub suffix: &'static str,
    pub columns: &'static str,
    pub predicate: &'static str,
}

pub(super) const fn column(name: &'static str, column_type: ColumnType) -> SystemColumn {
    SystemColumn { name, column_type }
}

pub const PENDING: SystemIndex =
    SystemIndex { suffix: "pending", columns: "id", predicate: "dispatched_at IS NULL AND NOT dead" };

/// The column for `event::OutboxDetails`.
pub const OUTBOX_DETAILS: &str = "afterword_details";

pub const OUTBOX: TableDefinition = TableDefinition {
    name: "__outbox",
    columns: &[
        column("id", ColumnType::Serial),
        column("aggregate", ColumnType::Text),
        column("op", ColumnType::Text),
        column("payload", ColumnType::Json),
        column("tenant", ColumnType::OptionalText),
        column("created_at", ColumnType::CreationTime),
        column("dispatched_at", ColumnType::OptionalTime),
        column("attempts", ColumnType::Counter),
        column("dead", ColumnType::Flag),
        column(OUTBOX_DETAILS, ColumnType::OptionalText),
    ],
    key: "id",
    indexes: &[PENDING],
};

/// An existing outbox is left without its last column until a rule or a sink needs that.
pub const OUTBOX_WITHOUT_DETAILS: TableDefinition =
    TableDefinition { columns: OUTBOX.columns.split_at(super::change_sets::outbox::DETAILS).0, ..OUTBOX };

/// Returns the positions of the columns that a writer sets: aggregate, op, payload, tenant, and any details.
pub fn outbox_written(outbox: &super::Table) -> &'static [usize] {
    use super::change_sets::outbox::{AGGREGATE, DETAILS, OP, PAYLOAD, TENANT};
    if outbox.columns.len() > DETAILS {
        &[AGGREGATE, OP, PAYLOAD, TENANT, DETAILS]
    } else {
        &[AGGREGATE, OP, PAYLOAD, TENANT]
    }
}

pub const HISTORY: TableDefinition = TableDefinition {
    name: "__history",
    columns: &[
        column("id", ColumnType::Serial),
        column("entity", ColumnType::Text),
        column("entity_id", ColumnType::Json),
        column("op", ColumnType::Text),
        column("actor", ColumnType::OptionalText),
        column("changed_at", ColumnType::Time),
        column("before", ColumnType::OptionalJson),
        column("after", ColumnType::OptionalJson),
        column("changed_columns", ColumnType::OptionalJson),
        column("tenant", ColumnType::OptionalText),
        column("change_set_id", ColumnType::OptionalBigInt),
    ],
    key: "id",
    indexes: &[SystemIndex { suffix: "entity", columns: "entity, entity_id, id", predicate: "" }],
};

/// Positions in `HISTORY`.
#[derive(Clone, Copy)]
pub enum HistoryColumn {
    Entity = 1,
    EntityId = 2,
    Op = 3,
    Actor = 4,
    ChangedAt = 5,
    Before = 6,
    After = 7,
    ChangedColumns = 8,
    Tenant = 9,
}

impl HistoryColumn {
    pub const WRITTEN: [usize; 9] = [1, 2, 3, 4, 5, 6, 7, 8, 9];
    /// `WRITTEN`, and then the id of the entry's change set.
    pub const WRITTEN_WITH_SET: [usize; 10] = [1, 2, 3, 4, 5, 6, 7, 8, 9, 10];
    pub const JSON: [Self; 4] = [Self::EntityId, Self::Before, Self::After, Self::ChangedColumns];
}

pub const FORMAT: TableDefinition = TableDefinition {
    name: "__afterword_format",
    columns: &[column("version", ColumnType::BigInt)],
    key: "version",
    indexes: &[],
};

/// The schema history: each revision as JSON, by its number.
pub const SCHEMAS: TableDefinition = TableDefinition {
    name: "__afterword_schemas",
    columns: &[column("revision", ColumnType::BigInt), column("changes", ColumnType::Text)],
    key: "revision",
    indexes: &[],
};

pub const SINKS: TableDefinition = TableDefinition {
    name: "__afterword_sinks",
    columns: &[
        column("sink_id", ColumnType::BigInt),
        column("outbox", ColumnType::Text),
        column("deployment", ColumnType::Text),
        column("name", ColumnType::Text),
        column("state", ColumnType::Text),
        column("dead_blocks", ColumnType::Flag),
        // Since when no running instance has served the sink.
        column("unserved_ms", ColumnType::OptionalBigInt),
        // These three are an `Announcement`.
        column("subscription", ColumnType::OptionalText),
        column("emitting", ColumnType::OptionalText),
        column("announced_ms", ColumnType::OptionalBigInt),
        // The sink's position in the `finished` bitmaps of the deliveries.
        column("slot", ColumnType::OptionalBigInt),
        // When the sink was added, which format 1 did not record.
        column("added_ms", ColumnType::OptionalBigInt),
        // An event from this id on counts as delivered once it is finished, unless a disposition says otherwise.
        column("first_id", ColumnType::OptionalBigInt),
        // These three are a `Pause`.
        column("paused_ms", ColumnType::OptionalBigInt),
        column("paused_by", ColumnType::OptionalText),
        column("stopped", ColumnType::Flag),
        // When an operator last ended the sink's backoff.
        column("retried_ms", ColumnType::OptionalBigInt),
        // With a `rate`, the time in microseconds until which instances have reserved requests.
        column("reserved_us", ColumnType::OptionalBigInt),
        // The sink reads the rows that its events name, so it must hear of every undo.
        column("reads_rows", ColumnType::Flag),
    ],
    key: "sink_id",
    indexes: &[],
};

/// The shards of a sink that each instance owns. A lease's id is never reused, so it also serves as a fence.
pub const LEASES: TableDefinition = TableDefinition {
    name: "__afterword_leases",
    columns: &[
        column("sink_id", ColumnType::BigInt),
        column("lease_id", ColumnType::BigInt),
        column("instance_id", ColumnType::BigInt),
        column("instance", ColumnType::Text),
        column("shards", ColumnType::BigInt),
        column("leaving", ColumnType::Flag),
        column("expires_ms", ColumnType::BigInt),
        column("subscription", ColumnType::OptionalText),
    ],
    key: "sink_id, lease_id",
    indexes: &[],
};

/// Each sink's state for the events that not every sink finished at once.
pub const DELIVERIES: TableDefinition = TableDefinition {
    name: "__afterword_deliveries",
    columns: &[
        column("event_id", ColumnType::BigInt),
        column("sink_id", ColumnType::BigInt),
        column("key_hash", ColumnType::BigInt),
        column("state", ColumnType::Text),
        column("attempts", ColumnType::Counter),
        column("failures", ColumnType::Counter),
        column("due_ms", ColumnType::OptionalBigInt),
        column("error", ColumnType::OptionalText),
        column("replayed_ms", ColumnType::OptionalBigInt),
        // These three are `LaterEvents`.
        column("uncovered", ColumnType::OptionalText),
        column("tracked", ColumnType::Flag),
        column("replays_whole", ColumnType::Flag),
        // Set only in an event's summary row: a `0` or `1` for each sink's slot.
        column("finished", ColumnType::OptionalText),
        // `Tries::backoff`.
        column("backoff_ms", ColumnType::OptionalBigInt),
    ],
    key: "event_id, sink_id",
    indexes: &[
        SystemIndex { suffix: "waiting", columns: "key_hash, sink_id, event_id", predicate: "state = 'waiting'" },
        SystemIndex { suffix: "dead", columns: "key_hash, sink_id", predicate: "state = 'dead'" },
        SystemIndex { suffix: "due", columns: "sink_id, due_ms, event_id", predicate: "due_ms IS NOT NULL" },
    ],
};

/// How sinks finished events, where that differs from the default. Each row is about one range of consecutive ids.
pub const DISPOSITIONS: TableDefinition = TableDefinition {
    name: "__afterword_dispositions",
    columns: &[
        column("capture", ColumnType::BigInt),
        column("bucket", ColumnType::BigInt),
        column("recorded_ms", ColumnType::BigInt),
        column("nonce", ColumnType::BigInt),
        column("discarded_by", ColumnType::OptionalText),
        column("entries", ColumnType::Text),
    ],
    key: "capture, bucket, recorded_ms, nonce",
    indexes: &[],
};

/// The polled tables that `migrate` has prepared.
pub const RELAYS: TableDefinition = TableDefinition {
    name: "__afterword_relays",
    columns: &[
        column("name", ColumnType::Text),
        // Rows up to this number are not relayed.
        column("skipped", ColumnType::OptionalBigInt),
        // The last number that Afterword gave a row.
        column("numbered", ColumnType::BigInt),
        // When the rows were first seen, as JSON. See `store/sql/events/arrivals.rs`.
        column("arrivals", ColumnType::OptionalText),
        // The `relay-done` that the table was last migrated with. See `DoneMarker::to_stored`.
        column("marker", ColumnType::OptionalText),
    ],
    key: "name",
    indexes: &[],
};

/// For each slot, the leader's lease and the checkpoint.
pub const LOGS: TableDefinition = TableDefinition {
    name: "__afterword_logs",
    columns: &[
        column("slot", ColumnType::Text),
        column("deployment", ColumnType::Text),
        column("lease_id", ColumnType::BigInt),
        column("instance_id", ColumnType::BigInt),
        column("instance", ColumnType::Text),
        column("expires_ms", ColumnType::BigInt),
        column("bookmark", ColumnType::OptionalText),
        column("trouble", ColumnType::OptionalText),
        column("requests", ColumnType::OptionalText),
        column("cursors", ColumnType::OptionalText),
        column("partitions", ColumnType::OptionalText),
        // For each sink, the `BufferedEvents` in the leader's memory.
        column("buffered", ColumnType::OptionalText),
    ],
    key: "slot",
    indexes: &[],
};

/// The events of one slot that some sink has parked.
pub const RETRY_STORE: TableDefinition = TableDefinition {
    name: "__afterword_spool",
    columns: &[
        column("id", ColumnType::BigInt),
        column("lsn", ColumnType::BigInt),
        column("place", ColumnType::BigInt),
        column("name", ColumnType::Text),
        column("aggregate", ColumnType::Text),
        column("op", ColumnType::Text),
        column("created_at", ColumnType::OptionalTime),
        column("event", ColumnType::Text),
    ],
    key: "id",
    indexes: &[
        SystemIndex { suffix: "lsn", columns: "lsn", predicate: "lsn > 0" },
        SystemIndex { suffix: "table", columns: "aggregate, id", predicate: "aggregate IS NOT NULL" },
        SystemIndex { suffix: "barrier", columns: "id", predicate: IS_BARRIER },
    ],
};

/// The condition that a row of the retry store is an event for which `Event::is_barrier` is true.
pub const IS_BARRIER: &str = "op IN ('truncate', 'purge', 'resync-begin', 'resync-end')";

/// Compressed blocks of the log's events and row images, for the sinks that lag, for replays and for undos.
pub const JOURNAL: TableDefinition = TableDefinition {
    name: "__afterword_journal",
    columns: &[
        column("capture", ColumnType::BigInt),
        column("last_id", ColumnType::BigInt),
        column("part", ColumnType::BigInt),
        column("first_id", ColumnType::BigInt),
        column("created_at", ColumnType::OptionalTime),
        column("events", ColumnType::Text),
        // When the block was stored, if it is kept after delivery: for `retain`, an undo or a hold.
        column("kept_ms", ColumnType::OptionalBigInt),
    ],
    key: "capture, last_id, part",
    indexes: &[],
};

/// The schemas that the events in the retry store and the journal refer to, each as JSON under its hash.
pub const EVENT_SCHEMAS: TableDefinition = TableDefinition {
    name: "__afterword_event_schemas",
    columns: &[column("id", ColumnType::BigInt), column("definition", ColumnType::Text)],
    key: "id",
    indexes: &[],
};

/// For a binlog that omits cascades: each child row, under a hash of each foreign key by which it has a parent.
pub const CASCADES: TableDefinition = TableDefinition {
    name: "__afterword_cascades",
    columns: &[
        column("capture", ColumnType::BigInt),
        column("index_id", ColumnType::BigInt),
        column("row_id", ColumnType::Text),
        column("parent", ColumnType::BigInt),
        column("cells", ColumnType::OptionalText),
    ],
    key: "capture, index_id, row_id, parent",
    indexes: &[SystemIndex {
        suffix: "parent",
        columns: "parent, capture, index_id, row_id",
        predicate: "parent IS NOT NULL",
    }],
};

impl SystemIndex {
    pub fn name(&self, table: &str) -> String {
        format!("{table}_{}", self.suffix)
    }
}

/// Returns the columns of a full index that replaces a partial one. Those whose values the predicate fixes come first.
pub fn full_index_columns<'a>(columns: &'a str, predicate: &'a str) -> Vec<&'a str> {
    let fixed =
        predicate.split(" AND ").filter(|it| !it.is_empty() && !it.ends_with("IS NOT NULL") && !it.contains('>'));
    let column = |test: &'a str| test.trim_start_matches("NOT ").split(' ').next();
    fixed.filter_map(column).chain(columns.split(", ")).collect()
}

/// Rewrites a predicate for a database without booleans.
pub fn with_numeric_flags(predicate: &str) -> String {
    let test = |test: &str| test.strip_prefix("NOT ").map_or(test.to_owned(), |flag| format!("{flag} = 0"));
    Vec::from_iter(predicate.split(" AND ").map(test)).join(" AND ")
}

impl ColumnType {
    /// Returns whether the type needs a value in each row, so that such a column cannot be added to a table with rows.
    pub(super) fn needs_value(self) -> bool {
        matches!(self, Self::Serial | Self::BigInt | Self::Text | Self::Json | Self::Time | Self::CreationTime)
    }
}
