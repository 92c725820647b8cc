//! When an event that a sink has accepted makes an earlier one, a dead letter, out of date.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::{Event, OrderKey, PURGE, PurgeBounds, READ, SchemaField};
use crate::value::json::{self, ObjectWriter};

/// The fields of a row that later events have left out. It is empty if those gave the row's whole state.
pub type Uncovered = BTreeSet<String>;

/// What an accepted event says about the dead letters that come before it.
#[derive(Clone, Debug)]
pub struct Supersession {
    pub event: i64,
    pub scope: Scope,
}

#[derive(Clone, Debug)]
pub enum Scope {
    Key(OrderKey, Uncovered),
    /// All earlier events of this `schema.table`. For a `resync-begin` that holds before its reads have come, too:
    /// a row that was replayed within a resync would outlast the `resync-end`, though the table lacks it.
    Table(Arc<str>),
    /// Those of its rows within the bounds.
    Partition(Arc<str>, PurgeBounds),
}

enum Change {
    /// The event says all there is to say of its row, or that the row is gone.
    Insert,
    Update,
    Delete,
}

impl Event {
    /// The key of the table-wide events of its table, if the table can have any. Any later event of one of the
    /// table's rows supersedes those.
    pub fn table_key(&self) -> Option<OrderKey> {
        (self.logged.is_some() && self.relayed.is_none()).then(|| OrderKey::of(&self.aggregate, None))
    }

    /// `None` for an event that is no state of a row, as a relayed one is not.
    fn change(&self) -> Option<Change> {
        if self.relayed.is_some() || self.subject.is_none() {
            return None;
        }
        let undone = self.compensates.as_ref().map(|it| if it.is_gone { "insert" } else { &*it.op });
        match (&*self.op, undone) {
            ("insert" | READ, _) | (_, Some("delete")) => Some(Change::Insert),
            ("delete", _) | (_, Some("insert")) => Some(Change::Delete),
            ("update", _) | (_, Some(_)) => Some(Change::Update),
            _ => None,
        }
    }

    /// What it means for earlier events once a sink has accepted it.
    pub fn supersession(&self) -> Option<Supersession> {
        let scope = if self.is_barrier() && *self.op == *PURGE {
            Scope::Partition(self.aggregate.clone(), PurgeBounds::of(&self.payload))
        } else if self.is_barrier() {
            Scope::Table(self.aggregate.clone())
        } else if let Change::Update = self.change()? {
            let members = json::members(&self.payload).unwrap_or_default();
            let fields = self.shape.iter().flat_map(|shape| &shape.fields).map(|SchemaField(name, _)| name);
            let left_out = fields.filter(|name| !members.iter().any(|(member, _)| member == *name));
            Scope::Key(self.key, left_out.cloned().collect())
        } else {
            Scope::Key(self.key, Uncovered::new())
        };
        Some(Supersession { event: self.id, scope })
    }

    /// Removes what later events have covered. Says whether anything is left to send.
    pub fn keep_uncovered(&mut self, uncovered: &Uncovered) -> bool {
        match self.change() {
            None => return !self.is_barrier(),
            Some(Change::Delete) => return false,
            Some(Change::Insert | Change::Update) => {}
        }
        let Some(shape) = self.shape.clone() else { return false };
        let key = Vec::from_iter(shape.key.iter().filter_map(|&at| shape.fields.get(at)).map(|field| &*field.0));
        let members = json::members(&self.payload).unwrap_or_default();
        let has = |name: &str| members.iter().any(|(member, _)| member == name);
        if !key.iter().all(|name| has(name)) || !uncovered.iter().any(|name| has(name) && !key.contains(&&**name)) {
            return false;
        }
        let stays = |name: &str| key.contains(&name) || uncovered.contains(name);
        self.payload = keeping(&self.payload, stays).unwrap_or_default();
        if let Some(extras) = self.logged.as_mut().and_then(|logged| logged.extras.as_mut()) {
            extras.before = extras.before.as_ref().and_then(|row| keeping(row, stays));
        }
        true
    }
}

/// The members of a JSON object that are to stay. `None` if the text is no object.
pub fn keeping(row: &str, stays: impl Fn(&str) -> bool) -> Option<String> {
    let members = json::members(row).ok()?;
    let mut kept = String::with_capacity(row.len());
    let mut object = ObjectWriter::open(&mut kept);
    for (field, raw) in members.iter().filter(|(field, _)| stays(field)) {
        object.member(field).push_str(raw.get());
    }
    object.close();
    Some(kept)
}
