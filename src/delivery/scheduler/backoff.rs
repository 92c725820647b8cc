//! How long to wait after a failure.

use std::time::Duration;

use crate::config::Retries;
use crate::delivery::clock::millis;
use crate::store::Millis;

/// Probes stop spreading out at this many doublings, so that a sink is missed soon after it is back.
const PROBE_DOUBLINGS: u32 = 3;
pub const FIRST_TRIES_PER_FLOOR: u32 = 16;
const SHORTEST_GAP: Millis = 25;

pub struct Backoff {
    floor: Millis,
    ceiling: Millis,
    random: fastrand::Rng,
}

impl Backoff {
    pub fn new(retries: &Retries, seed: u64) -> Self {
        Self { floor: millis(retries.floor), ceiling: millis(retries.ceiling), random: fastrand::Rng::with_seed(seed) }
    }

    /// Half fixed and half random, and no shorter than the sink `asked`, up to the ceiling.
    pub fn after(&mut self, failures: u32, asked: Option<Duration>) -> Millis {
        let whole = self.floor.saturating_mul(2_i64.saturating_pow(failures.saturating_sub(1))).min(self.ceiling);
        let jittered = whole - self.random.i64(0..=whole / 2);
        jittered.max(asked.map_or(0, millis).min(self.ceiling))
    }

    pub fn before_probe(&mut self, failed_probes: u32, asked: Option<Duration>) -> Millis {
        self.after(1 + failed_probes.min(PROBE_DOUBLINGS), asked)
    }

    /// For events that have never been tried, at a sink that answers but refuses. Each may be the
    /// first good one after a run of bad ones, so they go at a steady trickle.
    pub fn before_first_try(&self) -> Millis {
        (self.floor / Millis::from(FIRST_TRIES_PER_FLOOR)).max(SHORTEST_GAP)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn range_of(failures: u32, asked: Option<Duration>) -> (Millis, Millis) {
        let retries =
            Retries { max_attempts: 5, floor: Duration::from_millis(10), ceiling: Duration::from_millis(100) };
        let mut backoff = Backoff::new(&retries, 1);
        let delays: Vec<_> = (0..2000).map(|_| backoff.after(failures, asked)).collect();
        (*delays.iter().min().unwrap(), *delays.iter().max().unwrap())
    }

    #[test]
    fn delays_double_up_to_the_ceiling_with_equal_jitter() {
        assert_eq!(
            [1, 2, 4, 5, u32::MAX].map(|failures| range_of(failures, None)),
            [(5, 10), (10, 20), (40, 80), (50, 100), (50, 100)]
        );
    }

    #[test]
    fn retry_after_is_a_minimum_up_to_the_ceiling() {
        assert_eq!(range_of(1, Some(Duration::from_millis(70))), (70, 70));
        assert_eq!(range_of(1, Some(Duration::MAX)), (100, 100));
    }
}
