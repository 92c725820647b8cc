//! Decides when a source is read next. No I/O.

use crate::store::Millis;

/// While reads find at least this many events each, commits that come within `READ_SPACING` share one read.
const BUSY_READ: usize = 3;
const READ_SPACING: Millis = 2;

#[derive(Clone, Default)]
pub struct PollTimer {
    /// `Millis::MAX` while only a commit can call for a read.
    pub read_at: Millis,
    pub last_read: Millis,
    spacing: Millis,
}

impl PollTimer {
    pub fn begin_read(&mut self, now: Millis) {
        self.read_at = Millis::MAX;
        self.last_read = now;
    }

    /// The next read is due at `next`, or earlier if a commit has come meanwhile.
    pub fn on_read(&mut self, events: usize, next: Millis) {
        self.read_at = self.read_at.min(next);
        self.spacing = if events >= BUSY_READ { READ_SPACING } else { 0 };
    }

    /// Returns whether `on_commit` would change anything.
    pub fn awaits_commit(&self) -> bool {
        self.read_at > self.last_read + self.spacing
    }

    pub fn on_commit(&mut self) {
        self.read_at = self.read_at.min(self.last_read + self.spacing);
    }
}
