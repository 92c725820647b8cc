//! The change event that sources produce and sinks receive, with its ordering key and its output formats.

mod context;
mod correction;
mod debezium;
mod details;
mod erasure;
mod format;
mod identity;
mod op;
mod previous;
mod purge;
mod recipient;
mod schema;
mod stored;
mod subjects;
mod supersession;

use std::sync::Arc;

use aws_lc_rs::digest;
use serde::{Deserialize, Serialize};

pub use context::{OutboxDetails, WriteContext};
pub use correction::replace_members;
pub use debezium::Debezium;
pub use details::{
    Audience, BinlogCoordinates, CascadeId, LogDelta, LogDetails, LogExtras, Lsn, OriginalEvent, PayloadKind, Position,
    RelayDetails, attribute_name, is_default, is_reserved_header,
};
pub use erasure::{ERASED, Erasure};
pub use format::{Additions, Format};
pub use op::{COMPENSATE, EventOp, Op};
pub use purge::PurgeBounds;
pub use recipient::{RECIPIENT, Recipient};
pub use schema::{Encoding, EventSchema, SchemaField};
pub use stored::{StoredEncoder, StoredEvent, ZSTD_LEVEL};
pub use subjects::{split_subject, subject};
pub use supersession::{SupersededScope, Supersession, UncoveredFields, retain_members};

#[derive(Clone, Debug, Default)]
pub struct Event {
    /// Unique within the event's capture, and increasing for each key. Consumers see `public_id` instead.
    pub id: i64,
    pub key: OrderKey,
    /// The configured `name` of the deployment that sends the event.
    pub origin: Option<Arc<str>>,
    /// The event's table, as `schema.table`.
    pub aggregate: Arc<str>,
    pub op: EventOp,
    pub event_type: Arc<str>,
    pub subject: Option<String>,
    /// RFC 3339, in UTC.
    pub time: Option<Arc<str>>,
    pub tenant: Option<String>,
    pub change_set: Option<i64>,
    pub compensates: Option<Compensated>,
    /// What the writer has declared about the change.
    pub context: Option<Arc<WriteContext>>,
    /// Valid JSON on one line.
    pub payload: String,
    /// With `event-previous`, the row before an update or a delete, as a JSON object on one line.
    pub previous: Option<String>,
    /// `None` unless the rules configure events for the event's table.
    pub schema: Option<Arc<EventSchema>>,
    /// Set if the event comes from the log.
    pub logged: Option<LogDetails>,
    /// Set if the event is a row of a relay, whether that is polled or read from the log.
    pub relayed: Option<Box<RelayDetails>>,
    /// Set if only this sink gets the event.
    pub recipient: Option<Recipient>,
    /// Set if the row's values have been erased. The payload then has only the key.
    pub erasure: Option<Box<Erasure>>,
    /// Identifies an operator's replay, to distinguish it from the original delivery and from other replays.
    pub replay: Option<i64>,
    /// Set to the reason if the event cannot be sent to the sink that it was read for.
    pub send_error: Option<String>,
}

impl Event {
    /// Returns the trace context, and those `relay-headers` that any protocol can carry: with no control characters.
    pub fn headers(&self) -> impl Iterator<Item = (&str, &str)> {
        let all = self.relayed.iter().flat_map(|relayed| &relayed.headers);
        let relayed =
            all.filter(|(_, value)| !value.contains(char::is_control)).map(|(name, value)| (&**name, &**value));
        relayed.chain(self.declared("traceparent", |it| &it.traceparent))
    }

    /// Returns a part of the writer's context under its name, unless a relayed header has that name.
    fn declared(&self, name: &'static str, part: fn(&WriteContext) -> &Option<String>) -> Option<(&'static str, &str)> {
        let value = part(self.context.as_ref()?).as_deref()?;
        let mut relayed = self.relayed.iter().flat_map(|relayed| &relayed.headers);
        relayed.all(|(header, _)| attribute_name(header) != name).then_some((name, value))
    }

    /// Returns whether the event concerns a whole table, and so is ordered against all of that table's keys.
    pub fn is_barrier(&self) -> bool {
        self.logged.is_some()
            && matches!(&self.op, EventOp::Truncate | EventOp::Purge | EventOp::ResyncBegin | EventOp::ResyncEnd)
    }

    /// Returns whether the event is a barrier, or a marker of a backfill in the outbox. The backfill itself keeps such a
    /// marker in order with its rows.
    pub fn is_table_wide(&self) -> bool {
        self.is_barrier() || self.recipient.is_some() && matches!(self.op, EventOp::ResyncBegin | EventOp::ResyncEnd)
    }

    /// Returns whether the event is a row or a marker of a snapshot.
    pub fn is_snapshot(&self) -> bool {
        self.logged.as_ref().is_some_and(|logged| logged.is_snapshot)
    }

    /// Returns the event's position if reading the log again would reproduce the event, and `None` otherwise.
    pub fn position_in_log(&self) -> Option<Position> {
        self.logged.as_ref().filter(|logged| !logged.is_snapshot).map(|logged| logged.position)
    }

    /// For a compensation, returns the operation that it reverses. An undo that left no row reverses an insert.
    fn undone_op(&self) -> Option<&str> {
        self.compensates.as_ref().map(|original| if original.is_row_gone { "insert" } else { &*original.op })
    }

    /// Returns whether sinks are handed the event where it is in the log's stream. A held event is copied to the end of
    /// the stream once it is released, and some entries only carry a delta.
    pub fn is_for_sinks(&self) -> bool {
        self.is_sendable() && self.logged.as_ref().is_none_or(|logged| !logged.is_held)
    }

    /// Returns `false` for a journal entry that only carries a delta.
    pub fn is_sendable(&self) -> bool {
        self.logged.as_ref().is_none_or(|logged| logged.audience != Audience::Nobody)
    }

    /// Returns the id by which a change set knows the event. For the copy of a held event, that is the original's.
    pub fn entry_id(&self) -> i64 {
        self.logged.as_ref().and_then(|logged| logged.copy_of).unwrap_or(self.id)
    }

    /// For a compensation from the log, rebuilds as much of the compensated event as a filter can read.
    pub fn original(&self) -> Option<Self> {
        let OriginalEvent { payload, previous } = self.extras()?.original.clone()?;
        Some(Self {
            aggregate: self.aggregate.clone(),
            op: self.compensates.as_ref()?.op.as_str().into(),
            tenant: self.tenant.clone(),
            payload,
            previous,
            subject: self.subject.clone(),
            ..Self::default()
        })
    }

    pub fn txid(&self) -> Option<String> {
        self.logged.as_ref()?.transaction_id()
    }

    pub fn is_kept(&self) -> bool {
        self.logged.as_ref().is_some_and(|logged| logged.is_kept)
    }

    pub fn delta(&self) -> Option<&LogDelta> {
        self.logged.as_ref()?.delta.as_deref()
    }

    /// For an event of a foreign key action, returns the fields that its cascade index lacked.
    pub fn unindexed_fields(&self) -> &[String] {
        let cascaded = self.logged.as_ref().filter(|logged| logged.cascaded.is_some());
        cascaded.and_then(|logged| logged.extras.as_ref()).map_or(&[], |extras| &extras.missing)
    }

    pub fn extras(&self) -> Option<&LogExtras> {
        self.logged.as_ref()?.extras.as_deref()
    }

    /// Returns the approximate number of bytes that the event owns on the heap.
    pub fn size(&self) -> usize {
        let before = self.extras().and_then(|extras| extras.before.as_ref());
        let headers = self.relayed.iter().flat_map(|relayed| &relayed.headers).map(|(_, value)| value);
        let images = self.delta().into_iter().flat_map(|delta| [&delta.before, &delta.after]);
        let original = self.extras().and_then(|extras| extras.original.as_ref()).map(|original| &original.payload);
        let texts =
            self.subject.iter().chain(&self.previous).chain(before).chain(headers).chain(images).chain(original);
        self.payload.len() + texts.map(String::len).sum::<usize>()
    }
}

/// The original event that a compensation reverses.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Compensated {
    /// The id that consumers see.
    pub id: String,
    pub op: String,
    /// The row no longer exists after the undo, although the original event was not an insert.
    pub is_row_gone: bool,
}

/// A hash of an event's table and subject. Events with equal keys are delivered in order. A collision is harmless: it
/// only orders the events of two rows against each other.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct OrderKey(pub i64);

/// A bit set of the 64 shards by which instances divide the keys among themselves.
pub type Shards = u64;

impl OrderKey {
    pub fn new(aggregate: &str, subject: Option<&str>) -> Self {
        Self(stable_hash([aggregate].into_iter().chain(subject)))
    }

    pub fn shard(self) -> Shards {
        1 << (self.0 & 63)
    }

    pub fn is_in(self, shards: Shards) -> bool {
        self.shard() & shards != 0
    }
}

/// The first 64 bits of a SHA-256. System tables store the result, so it may change only with the format version.
pub fn stable_hash<'a>(parts: impl IntoIterator<Item = &'a str>) -> i64 {
    let mut hash = digest::Context::new(&digest::SHA256);
    for part in parts {
        hash.update(part.as_bytes());
        hash.update(&[0xff]);
    }
    hash.finish().as_ref()[..8].iter().fold(0, |number, &byte| number << 8 | i64::from(byte))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_hash_is_the_start_of_a_sha256() {
        assert_eq!(format!("{:016x}", OrderKey::new("public.orders", Some("7")).0), "a2937301db1d2c95");
    }
}
