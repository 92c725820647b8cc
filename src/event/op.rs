//! What a write does to a row, and what an event reports.

use std::sync::Arc;

/// The operation of an event that reverses an earlier one.
pub const COMPENSATE: &str = "compensate";

/// A write to a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    Insert,
    Update,
    Delete,
}

impl Op {
    pub const ALL: [Self; 3] = [Self::Insert, Self::Update, Self::Delete];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Insert => "insert",
            Self::Update => "update",
            Self::Delete => "delete",
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum EventOp {
    #[default]
    Insert,
    Update,
    Delete,
    /// A row of a snapshot or a backfill.
    Read,
    Truncate,
    Purge,
    ResyncBegin,
    ResyncEnd,
    /// A compensation, or any text that another program has written to the outbox.
    Other(Arc<str>),
}

impl EventOp {
    const NAMED: [Self; 8] = [
        Self::Insert,
        Self::Update,
        Self::Delete,
        Self::Read,
        Self::Truncate,
        Self::Purge,
        Self::ResyncBegin,
        Self::ResyncEnd,
    ];

    pub fn as_str(&self) -> &str {
        match self {
            Self::Insert => "insert",
            Self::Update => "update",
            Self::Delete => "delete",
            Self::Read => "read",
            Self::Truncate => "truncate",
            Self::Purge => "purge",
            Self::ResyncBegin => "resync-begin",
            Self::ResyncEnd => "resync-end",
            Self::Other(name) => name,
        }
    }
}

impl From<&str> for EventOp {
    fn from(name: &str) -> Self {
        Self::NAMED.into_iter().find(|op| op.as_str() == name).unwrap_or_else(|| Self::Other(name.into()))
    }
}

impl From<Op> for EventOp {
    fn from(op: Op) -> Self {
        match op {
            Op::Insert => Self::Insert,
            Op::Update => Self::Update,
            Op::Delete => Self::Delete,
        }
    }
}
