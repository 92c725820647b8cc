//! The columns and indexes of each store. Changing the bookkeeping here takes a new format version.

/// The layout of the bookkeeping that this build reads and writes.
pub const FORMAT_VERSION: i64 = 2;
/// How the bookkeeping's names of captures begin. The console's pages know them too.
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
    pub holds: Holds,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Holds {
    RisingId,
    BigInt,
    OptionalBigInt,
    Counter,
    Flag,
    Text,
    OptionalText,
    Json,
    OptionalJson,
    /// Given by the writer, where a `CreationTime` is the column's default.
    Time,
    CreationTime,
    OptionalTime,
}

/// Named after its table, and partial unless the predicate is empty.
pub struct SystemIndex {
    pub suffix: &'static str,
    pub columns: &'static str,
    pub predicate: &'static str,
}

pub(super) const fn column(name: &'static str, holds: Holds) -> SystemColumn {
    SystemColumn { name, holds }
}

pub const PENDING: SystemIndex =
    SystemIndex { suffix: "pending", columns: "id", predicate: "dispatched_at IS NULL AND NOT dead" };

pub const OUTBOX: TableDefinition = TableDefinition {
    name: "__outbox",
    columns: &[
        column("id", Holds::RisingId),
        column("aggregate", Holds::Text),
        column("op", Holds::Text),
        column("payload", Holds::Json),
        column("tenant", Holds::OptionalText),
        column("created_at", Holds::CreationTime),
        column("dispatched_at", Holds::OptionalTime),
        column("attempts", Holds::Counter),
        column("dead", Holds::Flag),
    ],
    key: "id",
    indexes: &[PENDING],
};

/// The positions in `OUTBOX` of aggregate, op, payload and tenant: what a writer gives.
pub const OUTBOX_WRITTEN: [usize; 4] = [1, 2, 3, 4];

pub const HISTORY: TableDefinition = TableDefinition {
    name: "__history",
    columns: &[
        column("id", Holds::RisingId),
        column("entity", Holds::Text),
        column("entity_id", Holds::Json),
        column("op", Holds::Text),
        column("actor", Holds::OptionalText),
        column("changed_at", Holds::Time),
        column("before", Holds::OptionalJson),
        column("after", Holds::OptionalJson),
        column("changed_columns", Holds::OptionalJson),
        column("tenant", Holds::OptionalText),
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
    pub const JSON: [Self; 4] = [Self::EntityId, Self::Before, Self::After, Self::ChangedColumns];
}

pub const FORMAT: TableDefinition = TableDefinition {
    name: "__afterword_format",
    columns: &[column("version", Holds::BigInt)],
    key: "version",
    indexes: &[],
};

/// The schema history: each revision as JSON, by its number.
pub const SCHEMAS: TableDefinition = TableDefinition {
    name: "__afterword_schemas",
    columns: &[column("revision", Holds::BigInt), column("changes", Holds::Text)],
    key: "revision",
    indexes: &[],
};

pub const SINKS: TableDefinition = TableDefinition {
    name: "__afterword_sinks",
    columns: &[
        column("sink_id", Holds::BigInt),
        column("outbox", Holds::Text),
        column("deployment", Holds::Text),
        column("name", Holds::Text),
        column("state", Holds::Text),
        column("dead_blocks", Holds::Flag),
        // Since when the instances that run have not had it.
        column("unserved_ms", Holds::OptionalBigInt),
        // These three are an `Announcement`.
        column("subscription", Holds::OptionalText),
        column("emitting", Holds::OptionalText),
        column("announced_ms", Holds::OptionalBigInt),
        // The sink's position in the `finished` bitmaps of the deliveries.
        column("slot", Holds::OptionalBigInt),
    ],
    key: "sink_id",
    indexes: &[],
};

/// The shards of a sink that each of its dispatchers holds. An id is never used again, so it fences too.
pub const LEASES: TableDefinition = TableDefinition {
    name: "__afterword_leases",
    columns: &[
        column("sink_id", Holds::BigInt),
        column("lease_id", Holds::BigInt),
        column("instance_id", Holds::BigInt),
        column("instance", Holds::Text),
        column("shards", Holds::BigInt),
        column("leaving", Holds::Flag),
        column("expires_ms", Holds::BigInt),
        column("subscription", Holds::OptionalText),
    ],
    key: "sink_id, lease_id",
    indexes: &[],
};

/// Where each sink stands with the events that did not pass straight through.
pub const DELIVERIES: TableDefinition = TableDefinition {
    name: "__afterword_deliveries",
    columns: &[
        column("event_id", Holds::BigInt),
        column("sink_id", Holds::BigInt),
        column("key_hash", Holds::BigInt),
        column("state", Holds::Text),
        column("attempts", Holds::Counter),
        column("failures", Holds::Counter),
        column("due_ms", Holds::OptionalBigInt),
        column("error", Holds::OptionalText),
        column("replayed_ms", Holds::OptionalBigInt),
        // These three are `LaterEvents`.
        column("uncovered", Holds::OptionalText),
        column("tracked", Holds::Flag),
        column("replays_whole", Holds::Flag),
        // Set only in an event's summary row: a `0` or `1` for each sink's slot.
        column("finished", Holds::OptionalText),
    ],
    key: "event_id, sink_id",
    indexes: &[
        SystemIndex { suffix: "waiting", columns: "key_hash, sink_id, event_id", predicate: "state = 'waiting'" },
        SystemIndex { suffix: "dead", columns: "key_hash, sink_id", predicate: "state = 'dead'" },
        SystemIndex { suffix: "due", columns: "sink_id, due_ms, event_id", predicate: "due_ms IS NOT NULL" },
    ],
};

/// The polled tables that `migrate` has prepared.
pub const RELAYS: TableDefinition = TableDefinition {
    name: "__afterword_relays",
    columns: &[
        column("name", Holds::Text),
        // Rows up to this number are left alone.
        column("skipped", Holds::OptionalBigInt),
        // The last number that Afterword gave a row.
        column("numbered", Holds::BigInt),
    ],
    key: "name",
    indexes: &[],
};

/// For each slot, who reads it and how far.
pub const LOGS: TableDefinition = TableDefinition {
    name: "__afterword_logs",
    columns: &[
        column("slot", Holds::Text),
        column("deployment", Holds::Text),
        column("lease_id", Holds::BigInt),
        column("instance_id", Holds::BigInt),
        column("instance", Holds::Text),
        column("expires_ms", Holds::BigInt),
        column("bookmark", Holds::OptionalText),
        column("trouble", Holds::OptionalText),
        column("requests", Holds::OptionalText),
        column("cursors", Holds::OptionalText),
        column("partitions", Holds::OptionalText),
    ],
    key: "slot",
    indexes: &[],
};

/// The events of one slot that some sink has parked.
pub const RETRY_STORE: TableDefinition = TableDefinition {
    name: "__afterword_spool",
    columns: &[
        column("id", Holds::BigInt),
        column("lsn", Holds::BigInt),
        column("place", Holds::BigInt),
        column("name", Holds::Text),
        column("aggregate", Holds::Text),
        column("op", Holds::Text),
        column("created_at", Holds::OptionalTime),
        column("event", Holds::Text),
    ],
    key: "id",
    indexes: &[
        SystemIndex { suffix: "lsn", columns: "lsn", predicate: "lsn > 0" },
        SystemIndex { suffix: "table", columns: "aggregate, id", predicate: "aggregate IS NOT NULL" },
        SystemIndex { suffix: "barrier", columns: "id", predicate: IS_BARRIER },
    ],
};

/// The condition that a row of the spool is an event for which `Event::is_barrier` holds.
pub const IS_BARRIER: &str = "op IN ('truncate', 'purge', 'resync-begin', 'resync-end')";

/// Compressed blocks of the log's events, for the sinks that lag.
pub const JOURNAL: TableDefinition = TableDefinition {
    name: "__afterword_journal",
    columns: &[
        column("capture", Holds::BigInt),
        column("last_id", Holds::BigInt),
        column("part", Holds::BigInt),
        column("first_id", Holds::BigInt),
        column("created_at", Holds::OptionalTime),
        column("events", Holds::Text),
    ],
    key: "capture, last_id, part",
    indexes: &[],
};

/// The schemas that the events in the spool and the journal refer to, each as JSON under its hash.
pub const EVENT_SCHEMAS: TableDefinition = TableDefinition {
    name: "__afterword_event_schemas",
    columns: &[column("id", Holds::BigInt), column("definition", Holds::Text)],
    key: "id",
    indexes: &[],
};

/// For a binlog that leaves out what foreign keys do: each child row under a hash of each key by which it has a parent.
pub const CASCADES: TableDefinition = TableDefinition {
    name: "__afterword_cascades",
    columns: &[
        column("capture", Holds::BigInt),
        column("index_id", Holds::BigInt),
        column("row_id", Holds::Text),
        column("parent", Holds::BigInt),
        column("cells", Holds::OptionalText),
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

/// The columns of an index of all rows that stands for a partial one. First come those that its predicate fixes.
pub fn whole_columns<'a>(columns: &'a str, predicate: &'a str) -> Vec<&'a str> {
    let fixing =
        predicate.split(" AND ").filter(|it| !it.is_empty() && !it.ends_with("IS NOT NULL") && !it.contains('>'));
    let column = |test: &'a str| test.trim_start_matches("NOT ").split(' ').next();
    fixing.filter_map(column).chain(columns.split(", ")).collect()
}

/// A predicate for a database without booleans.
pub fn with_numeric_flags(predicate: &str) -> String {
    let test = |test: &str| test.strip_prefix("NOT ").map_or(test.to_owned(), |flag| format!("{flag} = 0"));
    Vec::from_iter(predicate.split(" AND ").map(test)).join(" AND ")
}

impl Holds {
    /// Whether rows that exist could not be given this column later.
    pub(super) fn is_given_by_writer(self) -> bool {
        matches!(self, Self::RisingId | Self::BigInt | Self::Text | Self::Json | Self::Time | Self::CreationTime)
    }
}
