//! The queue of one table's pending snapshots, with the progress of the first. Stored in the checkpoint. No I/O.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use crate::event::Audience;
use crate::source::log::protocol::{KeyPosition, RowScope};

/// Once this many snapshots are pending, one read of the whole table replaces the partial reads.
const MAX_PARTIAL_READS: usize = 64;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum SnapshotKind {
    /// Sends these rows as `read` events.
    Read(RowScope),
    /// Sends all rows between `resync-begin` and `resync-end`, so that a consumer can drop those that are gone.
    Resync(Audience),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Snapshot {
    pub kind: SnapshotKind,
    /// `None` until the snapshot has sent an event.
    pub progress: Option<SnapshotProgress>,
    /// In microseconds.
    pub requested_at: Option<i64>,
    /// An operator has asked for it with `log snapshot`, so it sends a relay's rows whatever they show.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_by_operator: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct SnapshotProgress {
    /// The snapshot resumes after this key, or from the first row if `None`.
    pub after: Option<KeyPosition>,
    pub rows: u64,
    /// For a resync, the `Event::id` of its `resync-begin`.
    pub first_id: i64,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct SnapshotQueue(VecDeque<Snapshot>);

impl SnapshotKind {
    pub const WHOLE_TABLE: Self = Self::Read(RowScope::Table);
    pub const RESYNC: Self = Self::Resync(Audience::All);

    /// Returns whether this snapshot sends everything that `other` would.
    fn covers(&self, other: &Self) -> bool {
        self == other || *self == Self::RESYNC || *self == Self::WHOLE_TABLE && matches!(other, Self::Read(_))
    }

    pub fn scope(&self) -> &RowScope {
        match self {
            Self::Read(scope) => scope,
            Self::Resync(_) => &RowScope::Table,
        }
    }

    pub fn audience(&self) -> Audience {
        match self {
            Self::Read(_) => Audience::All,
            Self::Resync(audience) => *audience,
        }
    }
}

impl SnapshotQueue {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn first(&self) -> Option<&Snapshot> {
        self.0.front()
    }

    pub fn record_progress(&mut self, progress: SnapshotProgress) {
        self.0.front_mut().expect("only a pending snapshot makes progress").progress = Some(progress);
    }

    pub fn restart_resync(&mut self) {
        if let Some(Snapshot { kind: SnapshotKind::Resync(_), progress, .. }) = self.0.front_mut() {
            *progress = None;
        }
    }

    pub fn complete_first(&mut self) {
        self.0.pop_front();
    }

    pub fn attribute_last_to_operator(&mut self) {
        if let Some(last) = self.0.back_mut() {
            last.is_by_operator = true;
        }
    }

    pub fn keep_only_operators(&mut self) {
        self.0.retain(|snapshot| snapshot.is_by_operator);
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }

    /// Returns whether a pending snapshot makes `kind` unnecessary. A started one does not, since it may have passed
    /// the rows in question. `is_running` says that the first has started, even if it has sent nothing.
    pub fn covers(&self, kind: &SnapshotKind, is_running: bool) -> bool {
        self.0.iter().skip(self.started_count(is_running)).any(|pending| pending.kind.covers(kind))
    }

    pub fn request(&mut self, mut kind: SnapshotKind, is_running: bool) {
        if self.0.len() >= MAX_PARTIAL_READS && matches!(kind, SnapshotKind::Read(_)) {
            kind = SnapshotKind::WHOLE_TABLE;
        }
        if !self.covers(&kind, is_running) {
            let unstarted = self.0.split_off(self.started_count(is_running));
            let (replaced, others): (Vec<_>, Vec<_>) = unstarted.into_iter().partition(|it| kind.covers(&it.kind));
            let now = jiff::Timestamp::now().as_microsecond();
            let requested_at = Some(replaced.iter().filter_map(|it| it.requested_at).fold(now, i64::min));
            self.0.extend(others);
            self.0.push_back(Snapshot { kind, progress: None, requested_at, is_by_operator: false });
        }
    }

    fn started_count(&self, is_running: bool) -> usize {
        usize::from(self.first().is_some_and(|first| is_running || first.progress.is_some()))
    }
}
