//! Brings the rows of a snapshot up to date with the changes that the stream has sent since they were read. No I/O.
//!
//! A chunk is read while the stream goes on, so a row can be older than an event that its key has already had. The
//! overlay has the latest state of each row whose change a chunk may not see, and that state is sent in its place.

use std::sync::Arc;

use foldhash::HashMap;

use crate::event::Event;
use crate::source::log::protocol::{CommitId, Visibility};
use crate::value::json::{self, ObjectWriter};

/// About what an entry takes beside its texts.
const ENTRY_OVERHEAD: usize = 512;

pub struct Overlay {
    /// By subject.
    rows: HashMap<String, LatestRow>,
    bytes: usize,
    max_bytes: usize,
    /// What every chunk that is still to be sent is known to see.
    visibility: Option<Arc<Visibility>>,
}

struct LatestRow {
    commit: CommitId,
    /// The row as a `read` event, unless it is gone.
    read: Option<Event>,
    /// It took the place of whatever row had its key, whose values are therefore not its own.
    is_new: bool,
}

fn size(subject: &str, row: &LatestRow) -> usize {
    ENTRY_OVERHEAD + subject.len() + row.read.as_ref().map_or(0, Event::size)
}

impl Overlay {
    pub fn new(max_bytes: usize) -> Self {
        Self { rows: HashMap::default(), bytes: 0, max_bytes, visibility: None }
    }

    pub fn is_full(&self) -> bool {
        self.bytes >= self.max_bytes
    }

    /// Whether the changes of this commit have to be recorded.
    pub fn needs(&self, commit: CommitId) -> bool {
        self.visibility.as_ref().is_none_or(|visibility| !visibility.sees(commit))
    }

    /// Forgets the changes that all further chunks see.
    pub fn set_visibility(&mut self, visibility: &Arc<Visibility>) {
        if self.visibility.as_ref().is_none_or(|known| !Arc::ptr_eq(known, visibility)) {
            let seen = self.rows.extract_if(|_, row| visibility.sees(row.commit));
            self.bytes -= seen.map(|(subject, row)| size(&subject, &row)).sum::<usize>();
            self.visibility = Some(visibility.clone());
        }
    }

    /// `read` is the row after the change, unless it is gone. `is_new` is false for an update that kept its key.
    pub fn record(&mut self, subject: String, commit: CommitId, read: Option<Event>, is_new: bool) {
        let mut latest = LatestRow { commit, read, is_new };
        if let Some(earlier) = self.rows.remove(&subject) {
            self.bytes -= size(&subject, &earlier);
            if let Some((read, older)) = latest.read.as_mut().zip(earlier.read).filter(|_| !is_new) {
                fill_in(read, &older);
            }
            latest.is_new |= earlier.is_new;
        }
        self.bytes += size(&subject, &latest);
        self.rows.insert(subject, latest);
    }

    /// The stream must have sent every change that the reads show.
    pub fn apply(&self, reads: &mut Vec<Event>) {
        if self.rows.is_empty() {
            return;
        }
        reads.retain_mut(|read| {
            let Some(latest) = read.subject.as_ref().and_then(|subject| self.rows.get(subject)) else { return true };
            let Some(mut newer) = latest.read.clone() else { return false };
            if !latest.is_new {
                fill_in(&mut newer, read);
            }
            *read = newer;
            true
        });
    }
}

/// The log leaves out some values that an update did not change. An older state of the row has them.
fn fill_in(newer: &mut Event, older: &Event) {
    let Some(extras) = newer.logged.as_mut().and_then(|logged| logged.extras.as_mut()) else { return };
    if extras.is_tenant_unknown {
        newer.tenant.clone_from(&older.tenant);
        extras.is_tenant_unknown = older.extras().is_some_and(|it| it.is_tenant_unknown);
    }
    let (Ok(own), Ok(others)) = (json::members(&newer.payload), json::members(&older.payload)) else { return };
    let found = Vec::from_iter(others.iter().filter(|(name, _)| extras.missing.iter().any(|it| it == name)));
    let mut payload = String::new();
    let mut object = ObjectWriter::open(&mut payload);
    for (name, value) in own.iter().chain(found.iter().copied()) {
        object.member(name).push_str(value.get());
    }
    object.close();
    let is_found = |field: &String| found.iter().any(|(name, _)| name == field);
    extras.missing.retain(|field| !is_found(field));
    extras.json_nulls[0]
        .extend(older.extras().iter().flat_map(|it| &it.json_nulls[0]).filter(|it| is_found(it)).cloned());
    newer.payload = payload;
}
