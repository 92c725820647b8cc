//! An event, as captures yield it and sinks receive it.

mod debezium;
mod details;
mod format;
mod identity;
mod purge;
mod schema;
mod stored;
mod supersession;

use std::borrow::Cow;
use std::fmt::Write;
use std::sync::Arc;

use aws_lc_rs::digest;

pub use debezium::Debezium;
pub use details::{
    Audience, Cascaded, Content, Coordinates, Extras, Logged, Lsn, Position, Relayed, attribute_name,
    is_reserved_header,
};
pub use format::Format;
pub use purge::PurgeBounds;
pub use schema::{Encoding, EventSchema, SchemaField};
pub use stored::{StoredEncoder, StoredEvent};
pub use supersession::{Scope, Supersession, Uncovered, keeping};

/// The operations beside those of `Op`, which only the log has.
pub const READ: &str = "read";
pub const TRUNCATE: &str = "truncate";
pub const PURGE: &str = "purge";
pub const RESYNC_BEGIN: &str = "resync-begin";
pub const RESYNC_END: &str = "resync-end";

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

#[derive(Clone, Debug, Default)]
pub struct Event {
    /// Unique within its capture, and rising for each key. Consumers see `public_id`.
    pub id: i64,
    pub key: OrderKey,
    /// The `name` of the deployment that sends it.
    pub origin: Option<Arc<str>>,
    /// `schema.table`.
    pub aggregate: Arc<str>,
    pub op: Arc<str>,
    pub event_type: Arc<str>,
    pub subject: Option<String>,
    /// RFC 3339, in UTC.
    pub time: Option<Arc<str>>,
    pub tenant: Option<String>,
    pub change_set: Option<i64>,
    pub compensates: Option<Compensated>,
    /// Valid JSON on one line.
    pub payload: String,
    /// `None` unless the rules say how its table emits events.
    pub shape: Option<Arc<EventSchema>>,
    pub logged: Option<Logged>,
    pub relayed: Option<Box<Relayed>>,
    /// Tells an operator's replay from the first sending, and from other replays.
    pub replay: Option<i64>,
    /// Why it cannot be sent to the sink for which it was read.
    pub fault: Option<String>,
}

impl Event {
    /// Those of `relay-headers` that any protocol can carry.
    pub fn headers(&self) -> impl Iterator<Item = (&str, &str)> {
        let all = self.relayed.iter().flat_map(|relayed| &relayed.headers);
        all.filter(|(_, value)| !value.contains(char::is_control)).map(|(name, value)| (&**name, &**value))
    }

    /// Whether it is about a whole table, and so is ordered against all of that table's keys.
    pub fn is_barrier(&self) -> bool {
        self.logged.is_some() && matches!(&*self.op, TRUNCATE | PURGE | RESYNC_BEGIN | RESYNC_END)
    }

    /// Whether it is a row or a marker of a snapshot.
    pub fn is_of_snapshot(&self) -> bool {
        self.logged.as_ref().is_some_and(|logged| logged.is_snapshot)
    }

    /// `None` unless the log would give this event again when it is read again.
    pub fn position_in_log(&self) -> Option<Position> {
        self.logged.as_ref().filter(|logged| !logged.is_snapshot).map(|logged| logged.position)
    }

    pub fn extras(&self) -> Option<&Extras> {
        self.logged.as_ref()?.extras.as_deref()
    }

    /// Roughly the memory that the event holds.
    pub fn size(&self) -> usize {
        let before = self.extras().and_then(|extras| extras.before.as_ref());
        let headers = self.relayed.iter().flat_map(|relayed| &relayed.headers).map(|(_, value)| value);
        self.payload.len() + self.subject.iter().chain(before).chain(headers).map(String::len).sum::<usize>()
    }
}

/// The event that a compensation takes back.
#[derive(Clone, Debug)]
pub struct Compensated {
    pub id: i64,
    pub op: String,
    /// The undo left no row, though this event was not its insert.
    pub is_gone: bool,
}

/// Events with equal keys are delivered in order. Two rows whose keys collide only share an order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct OrderKey(pub i64);

/// A set of the 64 shards into which instances divide the keys, one bit for each.
pub type Shards = u64;

impl OrderKey {
    pub fn of(aggregate: &str, subject: Option<&str>) -> Self {
        Self(stable_hash([aggregate].into_iter().chain(subject)))
    }

    pub fn shard(self) -> Shards {
        1 << (self.0 & 63)
    }

    pub fn is_in(self, shards: Shards) -> bool {
        self.shard() & shards != 0
    }
}

/// Stored in the bookkeeping, so it may change only with the format version.
pub fn stable_hash<'a>(parts: impl IntoIterator<Item = &'a str>) -> i64 {
    let mut hash = digest::Context::new(&digest::SHA256);
    for part in parts {
        hash.update(part.as_bytes());
        hash.update(&[0xff]);
    }
    hash.finish().as_ref()[..8].iter().fold(0, |number, &byte| number << 8 | i64::from(byte))
}

/// The key's values as one text, from which they can be told apart again.
pub fn subject(key: &[Cow<str>]) -> String {
    let is_composite = key.len() > 1;
    let mut subject = String::with_capacity(key.iter().map(|value| value.len() + 1).sum());
    for (index, value) in key.iter().enumerate() {
        if index > 0 {
            subject.push(':');
        }
        for (at, character) in value.char_indices() {
            let is_ambiguous = match character {
                ':' => is_composite,
                '%' => is_composite || spells_control(&value[at + 1..]),
                _ => character.is_control(),
            };
            if is_ambiguous {
                for byte in character.encode_utf8(&mut [0; 4]).bytes() {
                    _ = write!(subject, "%{byte:02X}");
                }
            } else {
                subject.push(character);
            }
        }
    }
    subject
}

/// Whether a `%` before this text would read as an encoded control character, or as the encoding of such a `%`.
fn spells_control(text: &str) -> bool {
    matches!(
        text.trim_start_matches("25").as_bytes(),
        [b'0' | b'1', b'0'..=b'9' | b'A'..=b'F', ..] | [b'7', b'F', ..] | [b'C', b'2', b'%', b'8' | b'9', ..]
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn subjects_escape_only_what_would_be_ambiguous() {
        assert_eq!(subject(&["a:b%é\n".into()]), "a:b%é%0A");
        assert_eq!(subject(&["%0A %250A %20 %25".into()]), "%250A %25250A %20 %25");
        assert_eq!(subject(&["a:b".into(), "5%\u{85}".into()]), "a%3Ab:5%25%C2%85");
    }

    #[test]
    fn the_stored_hash_is_the_start_of_a_sha256() {
        assert_eq!(format!("{:016x}", OrderKey::of("public.orders", Some("7")).0), "a2937301db1d2c95");
    }
}
