//! Limits what is parked while a whole sink is down. No I/O.
//!
//! Parking lets a sink get past a run of events that fail. A parked event takes far more disk than one that is left in
//! the log's journal, so the allowance grows only by one step each time that the outage has lasted twice as long.

use crate::store::Millis;

pub struct Outage {
    since: Millis,
    parked: usize,
}

impl Outage {
    pub fn starting(now: Millis) -> Self {
        Self { since: now, parked: 0 }
    }

    pub fn note_parked(&mut self, events: usize) {
        self.parked += events;
    }

    /// `floor` is the shortest delay before a retry.
    pub fn allows_parking(&self, now: Millis, floor: Millis, step: usize) -> bool {
        let doublings = (1 + (now - self.since).max(0) / floor.max(1)).ilog2();
        self.parked < step * (1 + doublings as usize)
    }
}
