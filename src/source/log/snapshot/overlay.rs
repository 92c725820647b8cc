//! Updates a snapshot's rows with the changes that the stream has sent since those rows were read. No I/O.
//!
//! The stream continues while a chunk is read, so a row can be older than an event already sent for its key. The
//! overlay keeps the latest state of each row whose change a chunk might not see, and that state is sent instead.

use std::sync::Arc;

use foldhash::HashMap;

use crate::event::Event;
use crate::source::log::protocol::{CommitId, Visibility};
use crate::value::json::{self, ObjectWriter};

/// The approximate memory of an entry, excluding its strings.
const ENTRY_OVERHEAD: usize = 512;

pub struct Overlay {
    /// Keyed by the event's subject, which is the row's key as text.
    rows: HashMap<String, LatestRow>,
    bytes: usize,
    max_bytes: usize,
    /// The commits that every unsent chunk is known to see.
    visibility: Option<Arc<Visibility>>,
}

struct LatestRow {
    commit: CommitId,
    /// The row as a `read` event, or `None` if it was deleted.
    read: Option<Event>,
    /// The row replaced any earlier row with its key, so missing values must not be copied from that one.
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

    /// Returns whether the commit's changes must be recorded, because a chunk might not see them.
    pub fn needs(&self, commit: CommitId) -> bool {
        self.visibility.as_ref().is_none_or(|visibility| !visibility.sees(commit))
    }

    /// Drops the changes that all remaining chunks see.
    pub fn set_visibility(&mut self, visibility: &Arc<Visibility>) {
        if self.visibility.as_ref().is_none_or(|known| !Arc::ptr_eq(known, visibility)) {
            let seen = self.rows.extract_if(|_, row| visibility.sees(row.commit));
            self.bytes -= seen.map(|(subject, row)| size(&subject, &row)).sum::<usize>();
            self.visibility = Some(visibility.clone());
        }
    }

    /// `read` is the row after the change, or `None` if it was deleted. `is_new` is false for an update in place.
    pub fn record(&mut self, subject: String, commit: CommitId, read: Option<Event>, is_new: bool) {
        let mut latest = LatestRow { commit, read, is_new };
        if let Some(earlier) = self.rows.remove(&subject) {
            self.bytes -= size(&subject, &earlier);
            if let Some((read, older)) = latest.read.as_mut().zip(earlier.read).filter(|_| !is_new) {
                fill_missing_values(read, &older);
            }
            latest.is_new |= earlier.is_new;
        }
        self.bytes += size(&subject, &latest);
        self.rows.insert(subject, latest);
    }

    /// Replaces or removes outdated rows. The stream must have sent every change that the `reads` reflect.
    pub fn apply(&self, reads: &mut Vec<Event>) {
        if self.rows.is_empty() {
            return;
        }
        reads.retain_mut(|read| {
            let Some(latest) = read.subject.as_ref().and_then(|subject| self.rows.get(subject)) else { return true };
            let Some(mut newer) = latest.read.clone() else { return false };
            if !latest.is_new {
                fill_missing_values(&mut newer, read);
            }
            *read = newer;
            true
        });
    }
}

/// Copies from an older state of the row the unchanged values that the log omitted from an update.
fn fill_missing_values(newer: &mut Event, older: &Event) {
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
