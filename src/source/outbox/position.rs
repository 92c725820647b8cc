//! The position of one reader of a polled table: its cursor, and the timers for high-water marks and sweeps. No I/O.
//!
//! A sweep rereads the ids behind the cursor, to find rows inserted with an explicit id or set back to pending.

use std::ops::RangeInclusive;

use super::Cursor;
use crate::source::parking::BatchSize;
use crate::store::Millis;

/// How often to query which writing transactions are open, while the cursor has gaps to close.
const HIGH_WATER_MARK_INTERVAL: Millis = 250;
const SWEEP_INTERVALS: RangeInclusive<Millis> = 2000..=600_000;

#[derive(Clone)]
pub struct ReadPosition {
    pub cursor: Cursor,
    pub(super) batch_size: BatchSize,
    high_water_mark_at: Millis,
    sweep: Sweep,
}

#[derive(Clone, Copy)]
enum Sweep {
    DueAt(Millis),
    Running { through: i64, micros_spent: i64 },
}

impl ReadPosition {
    pub fn new() -> Self {
        Self { cursor: Cursor::new(), batch_size: BatchSize::default(), high_water_mark_at: 0, sweep: Sweep::DueAt(0) }
    }

    fn is_sweep_due(&self, now: Millis) -> bool {
        matches!(self.sweep, Sweep::DueAt(due) if due <= now)
    }

    /// Returns the ids that a read which begins at `now` may return.
    pub fn readable_ids(&self, now: Millis) -> Vec<RangeInclusive<i64>> {
        if self.is_sweep_due(now) { vec![i64::MIN..=i64::MAX] } else { self.cursor.ranges().collect() }
    }

    /// Returns whether the read that begins now should fetch a high-water mark first.
    pub(super) fn needs_high_water_mark(&mut self, now: Millis) -> bool {
        let is_due = self.is_sweep_due(now) || self.cursor.has_gaps() && now >= self.high_water_mark_at;
        if is_due {
            self.high_water_mark_at = now + HIGH_WATER_MARK_INTERVAL;
        }
        is_due
    }

    pub fn start_sweep_if_due(&mut self, now: Millis) {
        if self.is_sweep_due(now) {
            self.sweep = Sweep::Running { through: self.cursor.start_sweep().unwrap_or(i64::MIN), micros_spent: 0 };
        }
    }

    /// Moves past the `ids` of a read that began at `now` and took `micros`.
    pub fn advance(&mut self, now: Millis, ids: &[i64], has_more: bool, micros: i64) {
        self.cursor.advance(ids, !has_more);
        let reached = ids.last().copied().filter(|_| has_more).unwrap_or(i64::MAX);
        let Sweep::Running { through, micros_spent } = self.sweep else { return };
        let micros_spent = micros_spent + micros;
        self.sweep = if reached < through {
            Sweep::Running { through, micros_spent }
        } else {
            // Wait a millisecond for each microsecond spent, so that sweeps take a thousandth of the time.
            Sweep::DueAt(now + micros_spent.clamp(*SWEEP_INTERVALS.start(), *SWEEP_INTERVALS.end()))
        };
    }
}
