//! What an event carries beyond the outbox's columns when it comes from the log or from an application's own table.
//!
//! These types are part of a stored event, so their JSON may change only with the format version.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// A byte's place in the database's log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Lsn(pub u64);

impl Lsn {
    pub fn parse(text: &str) -> Option<Self> {
        let (high, low) = text.split_once('/')?;
        let half = |digits| u32::from_str_radix(digits, 16).ok().map(u64::from);
        Some(Self(half(high)? << 32 | half(low)?))
    }
}

impl fmt::Display for Lsn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:X}/{:X}", self.0 >> 32, self.0 as u32)
    }
}

/// Where a change stands in commit order: its transaction's commit, and its place in that transaction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Position {
    pub lsn: Lsn,
    pub place: u64,
}

impl Position {
    pub fn previous(self) -> Self {
        match (self.place.checked_sub(1), self.lsn.0.checked_sub(1)) {
            (Some(place), _) => Self { place, ..self },
            (None, Some(lsn)) => Self { lsn: Lsn(lsn), place: u64::MAX },
            (None, None) => self,
        }
    }
}

impl From<Lsn> for Position {
    fn from(lsn: Lsn) -> Self {
        Self { lsn, place: 0 }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Logged {
    /// For an event that is not a change, where the stream was and a number that no other such event has.
    pub position: Position,
    /// It is a row of a snapshot, or a marker that the log does not have.
    pub is_snapshot: bool,
    /// For such an event, a position from that of its table's last change to just before its next.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub follows: Option<Position>,
    /// The time of its commit, which tells it from a change at the same position of a log that went back in time.
    /// Format 1 lacks it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub commit_micros: Option<i64>,
    /// The checkpoint's.
    #[serde(skip_serializing_if = "is_default")]
    pub epoch: u64,
    #[serde(skip_serializing_if = "is_default")]
    pub audience: Audience,
    /// For a `resync-end`, the id within the capture that its `resync-begin` had.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resync_start: Option<i64>,
    /// It comes from a foreign key's action, and has the position of the change that set that off.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cascaded: Option<Cascaded>,
    /// Of the change itself, which was written before its commit.
    pub written_at: Lsn,
    pub txid: Option<u64>,
    /// Few events have any, and thousands wait in memory.
    pub extras: Option<Box<Extras>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub coordinates: Option<Arc<Coordinates>>,
}

/// Tells apart the events that share a position.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Cascaded {
    /// A hash of the table and the row.
    pub row: i64,
    /// It rises with each event of the row at this position.
    pub number: u32,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// Which sinks an event is for. A sink that is bound to a tenant must not act on another's rows, so it gets a resync
/// where the others get a `truncate` or a `purge`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Audience {
    #[default]
    All,
    BoundToTenant,
    Unbound,
}

/// Where a transaction begins in a binlog, as its server names it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Coordinates {
    pub file: Arc<str>,
    pub offset: u32,
    /// Of the server on which it first committed.
    pub server_id: u32,
    pub gtid: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Extras {
    /// The row before an update, in the payload's form, if the log has it.
    pub before: Option<String>,
    /// The fields that the payload would have, had the log carried them.
    pub missing: Vec<String>,
    /// The fields of the payload, and of `before`, whose `null` is JSON's and not SQL's.
    pub json_nulls: [Vec<String>; 2],
    /// On both halves of a change of key within one tenant, the other half's key, in the payload's form.
    pub other_key: Option<String>,
    /// The table has tenants, and the log does not say whose row this was.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_tenant_unknown: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Relayed {
    pub id: String,
    /// As JSON.
    pub key: String,
    pub aggregate_type: Option<String>,
    pub headers: Vec<(String, String)>,
    pub content: Content,
    /// Goes into the hash in the message id. `None` for an event that format 1 may have sent, without a hash.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub salt: Option<i64>,
    /// Of a polled row: the epoch of the database in which it was written.
    #[serde(skip)]
    pub epoch: i64,
}

/// What the payload's column held. The event has anything but JSON as a JSON string.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Content {
    #[default]
    Json,
    Null,
    Text,
    Base64,
}

/// CloudEvents allows only these characters.
pub fn attribute_name(header: &str) -> String {
    header.chars().filter(char::is_ascii_alphanumeric).map(|character| character.to_ascii_lowercase()).collect()
}

/// Whether the name would clash with one of the envelope's, or steer a protocol.
pub fn is_reserved_header(header: &str) -> bool {
    const RESERVED: &str = "specversion id source type subject time datacontenttype dataschema data database64 tenant \
        sequence lsn txid changeset compensates compensatedop authorization connection contentencoding contentlength \
        contenttype host idempotencykey transferencoding webhookid webhooksignature webhooktimestamp xbifrostsignature";
    let name = attribute_name(header);
    name.is_empty() || name.starts_with("nats") || RESERVED.split(' ').any(|reserved| reserved == name)
}
