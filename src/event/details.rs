//! The metadata that events from the log or from a relay have in addition to the outbox's columns.
//!
//! These types are serialized in stored events, so their JSON may change only with the format version.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// A log sequence number: a byte position in the database's log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Lsn(pub u64);

impl Lsn {
    pub fn parse(text: &str) -> Option<Self> {
        let (high, low) = text.split_once('/')?;
        let parse_half = |digits| u32::from_str_radix(digits, 16).ok().map(u64::from);
        Some(Self(parse_half(high)? << 32 | parse_half(low)?))
    }
}

impl fmt::Display for Lsn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:X}/{:X}", self.0 >> 32, self.0 as u32)
    }
}

/// A change's position in commit order: the LSN of its transaction's commit, and its ordinal in that transaction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Position {
    pub lsn: Lsn,
    #[serde(rename = "place")]
    pub ordinal: u64,
}

impl Position {
    pub fn previous(self) -> Self {
        match (self.ordinal.checked_sub(1), self.lsn.0.checked_sub(1)) {
            (Some(ordinal), _) => Self { ordinal, ..self },
            (None, Some(lsn)) => Self { lsn: Lsn(lsn), ordinal: u64::MAX },
            (None, None) => self,
        }
    }
}

impl From<Lsn> for Position {
    fn from(lsn: Lsn) -> Self {
        Self { lsn, ordinal: 0 }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct LogDetails {
    /// For a snapshot event, the stream's LSN when it was created, and an ordinal that is unique among such events.
    pub position: Position,
    /// Whether this is a snapshot event: a row of a snapshot, or a marker that is not in the log.
    pub is_snapshot: bool,
    /// For a snapshot event, where its `sequence` sorts: at or after its table's last change, and before the next.
    #[serde(skip_serializing_if = "Option::is_none", rename = "follows")]
    pub sorts_after: Option<Position>,
    /// The commit time. It distinguishes two changes at the same position after the log was rewound. Not in format 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub commit_micros: Option<i64>,
    /// The checkpoint's epoch when the event was created.
    #[serde(skip_serializing_if = "is_default")]
    pub epoch: u64,
    #[serde(skip_serializing_if = "is_default")]
    pub audience: Audience,
    /// For a `resync-end`, the `Event::id` of the matching `resync-begin`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resync_start: Option<i64>,
    /// Set if a foreign key action caused the event. `position` is then that of the change that triggered the action.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cascaded: Option<CascadeId>,
    /// The LSN of the change's own log record, which precedes that of its commit.
    pub written_at: Lsn,
    pub txid: Option<u64>,
    /// Boxed because few events have extras, and thousands of events wait in memory.
    pub extras: Option<Box<LogExtras>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub coordinates: Option<Arc<BinlogCoordinates>>,
    /// The event was held, or behind a held one, when it was read. Sinks get a copy of it once it is released.
    #[serde(skip_serializing_if = "is_default")]
    pub is_held: bool,
    /// For such a copy, the `Event::id` of the held event.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub copy_of: Option<i64>,
    /// The row's images, if its table is deferrable. Only the journal stores them, and no sink sends them.
    #[serde(skip)]
    pub delta: Option<Box<LogDelta>>,
    /// The event stays in the journal after it has been delivered.
    #[serde(skip)]
    pub is_kept: bool,
    /// The id of the undo whose transaction made the change.
    #[serde(skip)]
    pub undo: Option<i64>,
}

impl LogDetails {
    /// Returns the transaction's id: its GTID, where the binlog has one.
    pub fn transaction_id(&self) -> Option<String> {
        self.coordinates.as_ref().and_then(|it| it.gtid.clone()).or(self.txid.map(|txid| txid.to_string()))
    }
}

/// One row change of a change set. An image is a JSON object on one line, or empty if the row does not exist.
#[derive(Clone, Debug)]
pub struct LogDelta {
    /// The revision of the schema history whose names the images use.
    pub revision: i64,
    pub before: String,
    /// After an update, only the columns that changed.
    pub after: String,
}

/// What a sink's filter needs of a compensated event, to decide whether the sink got that event.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OriginalEvent {
    pub payload: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub previous: Option<String>,
}

/// Distinguishes the cascaded events that share a position.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct CascadeId {
    /// A hash of the table and the row.
    pub row: i64,
    /// Increases with each event of the same row at this position.
    pub number: u32,
}

/// For `skip_serializing_if`.
pub fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// Which sinks receive an event. A sink that is bound to a tenant must not act on another tenant's rows, so it receives
/// a resync where other sinks receive a `truncate` or a `purge`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Audience {
    #[default]
    All,
    BoundToTenant,
    Unbound,
    /// The entry is no event, and only carries a delta.
    Nobody,
}

/// Where a transaction begins in the MySQL binlog, in the server's own terms.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BinlogCoordinates {
    pub file: Arc<str>,
    pub offset: u32,
    /// The id of the server on which the transaction was originally committed.
    pub server_id: u32,
    pub gtid: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct LogExtras {
    /// The row before an update, in the same form as the payload, if the log contains it.
    pub before: Option<String>,
    /// The fields that are absent from the payload because the log did not contain their values.
    pub missing: Vec<String>,
    /// The fields whose `null` is a JSON null rather than SQL NULL: first those of the payload, then those of `before`.
    pub json_nulls: [Vec<String>; 2],
    /// A key change within one tenant becomes a delete and an insert. Each has the other's key here, in payload form.
    pub other_key: Option<String>,
    /// For the insert that a change of key becomes, the old key's subject. The insert waits behind its held events.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub former_subject: Option<String>,
    /// The table is divided by tenant, but the log does not say which tenant this row belonged to.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_tenant_unknown: bool,
    /// Set on a compensation. It is never redacted, and never sent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub original: Option<OriginalEvent>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct RelayDetails {
    pub id: String,
    /// The value of the `relay-key` column, as JSON.
    pub key: String,
    pub aggregate_type: Option<String>,
    pub headers: Vec<(String, String)>,
    pub content: PayloadKind,
    /// An input of the hash in the message id. `None` if format 1, whose ids had no hash, may have sent the event.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub salt: Option<i64>,
    /// For a polled row, the database epoch in which the row was written.
    #[serde(skip)]
    pub epoch: i64,
}

/// What a relay's payload column contained. `Event::payload` has text and base64 as a JSON string.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum PayloadKind {
    #[default]
    Json,
    Null,
    Text,
    Base64,
}

/// Converts a header name to a CloudEvents attribute name, which may contain only lower-case letters and digits.
pub fn attribute_name(header: &str) -> String {
    header.chars().filter(char::is_ascii_alphanumeric).map(|character| character.to_ascii_lowercase()).collect()
}

/// Returns whether the name would clash with an envelope attribute, or with a header that a protocol interprets.
pub fn is_reserved_header(header: &str) -> bool {
    const RESERVED: &str = "specversion id source type subject time datacontenttype dataschema data database64 tenant \
        sequence lsn txid changeset compensates compensatedop authorization connection contentencoding contentlength \
        contenttype host idempotencykey transferencoding webhookid webhooksignature webhooktimestamp xbifrostsignature";
    let name = attribute_name(header);
    name.is_empty() || name.starts_with("nats") || RESERVED.split(' ').any(|reserved| reserved == name)
}
