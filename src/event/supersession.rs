//! Supersession: an event that a sink has accepted makes earlier dead letters obsolete, wholly or in part.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::{Event, EventOp, OrderKey, PurgeBounds, SchemaField};
use crate::value::json::{self, ObjectWriter};

/// The fields of a row that no later event has included. Empty if later events contained the row's whole state.
pub type UncoveredFields = BTreeSet<String>;

/// Records that a sink accepted `event`, which supersedes the earlier dead letters in `scope`.
#[derive(Clone, Debug)]
pub struct Supersession {
    pub event: i64,
    pub scope: SupersededScope,
}

#[derive(Clone, Debug)]
pub enum SupersededScope {
    Key(OrderKey, UncoveredFields),
    /// All earlier events of this `schema.table`. A `resync-begin` supersedes them even before its reads are delivered,
    /// because a row replayed during a resync would survive the `resync-end` although the table no longer contains it.
    Table(Arc<str>),
    /// The earlier events of this table's rows that lie within the bounds of a `purge`.
    Partition(Arc<str>, PurgeBounds),
}

/// An event's effect on its row. `Insert` and `Delete` determine the row's whole state, while `Update` may omit fields.
pub(super) enum RowChange {
    Insert,
    Update,
    Delete,
}

impl Event {
    /// Returns the key of the table-wide events (barriers) of this event's table, or `None` if the table cannot have
    /// any. Any later event of one of the table's rows supersedes those barriers.
    pub fn table_key(&self) -> Option<OrderKey> {
        (self.logged.is_some() && self.relayed.is_none()).then(|| OrderKey::new(&self.aggregate, None))
    }

    /// Returns `None` for an event that does not describe the state of a row, such as a relayed event.
    pub(super) fn row_change(&self) -> Option<RowChange> {
        if self.relayed.is_some() || self.subject.is_none() {
            return None;
        }
        match (&self.op, self.undone_op()) {
            (EventOp::Insert | EventOp::Read, _) | (_, Some("delete")) => Some(RowChange::Insert),
            (EventOp::Delete, _) | (_, Some("insert")) => Some(RowChange::Delete),
            (EventOp::Update, _) | (_, Some(_)) => Some(RowChange::Update),
            _ => None,
        }
    }

    /// Returns what this event supersedes once a sink has accepted it, if anything.
    pub fn supersession(&self) -> Option<Supersession> {
        let scope = if self.is_barrier() && self.op == EventOp::Purge {
            SupersededScope::Partition(self.aggregate.clone(), PurgeBounds::from_payload(&self.payload))
        } else if self.is_barrier() {
            SupersededScope::Table(self.aggregate.clone())
        } else if let RowChange::Update = self.row_change()? {
            let members = json::members(&self.payload).unwrap_or_default();
            let fields = self.schema.iter().flat_map(|schema| &schema.fields).map(|SchemaField(name, _)| name);
            let omitted = fields.filter(|name| !members.iter().any(|(member, _)| member == *name));
            SupersededScope::Key(self.key, omitted.cloned().collect())
        } else {
            SupersededScope::Key(self.key, UncoveredFields::new())
        };
        Some(Supersession { event: self.id, scope })
    }

    /// Removes the fields that later events have already delivered. Returns whether anything is left to send.
    pub fn keep_uncovered(&mut self, uncovered: &UncoveredFields) -> bool {
        match self.row_change() {
            None => return !self.is_barrier(),
            Some(RowChange::Delete) => return false,
            Some(RowChange::Insert | RowChange::Update) => {}
        }
        let Some(schema) = self.schema.clone() else { return false };
        let key = Vec::from_iter(schema.key.iter().filter_map(|&at| schema.fields.get(at)).map(|field| &*field.0));
        let members = json::members(&self.payload).unwrap_or_default();
        let in_payload = |name: &str| members.iter().any(|(member, _)| member == name);
        if !key.iter().all(|name| in_payload(name))
            || !uncovered.iter().any(|name| in_payload(name) && !key.contains(&&**name))
        {
            return false;
        }
        let keep = |name: &str| key.contains(&name) || uncovered.contains(name);
        self.payload = retain_members(&self.payload, keep).unwrap_or_default();
        self.previous = self.previous.as_ref().and_then(|row| retain_members(row, keep));
        if let Some(extras) = self.logged.as_mut().and_then(|logged| logged.extras.as_mut()) {
            extras.before = extras.before.as_ref().and_then(|row| retain_members(row, keep));
        }
        true
    }
}

/// Returns the JSON object `row` with only the members that `keep` accepts, or `None` if `row` is not an object.
pub fn retain_members(row: &str, keep: impl Fn(&str) -> bool) -> Option<String> {
    let members = json::members(row).ok()?;
    let mut kept = String::with_capacity(row.len());
    let mut object = ObjectWriter::open(&mut kept);
    for (field, raw) in members.iter().filter(|(field, _)| keep(field)) {
        object.member(field).push_str(raw.get());
    }
    object.close();
    Some(kept)
}
