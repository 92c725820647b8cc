//! Computes the delays before retries and circuit breaker probes: exponential backoff with jitter.

use std::time::Duration;

use crate::config::Retries;
use crate::delivery::clock::millis;
use crate::store::Millis;

/// The delay between probes doubles at most this many times, so that a sink's recovery is noticed soon.
const PROBE_DOUBLINGS: u32 = 3;
/// How many fast probes are sent within the shortest retry delay (`floor`).
pub const FAST_PROBES_PER_FLOOR: u32 = 16;
const MIN_PROBE_DELAY: Millis = 25;

pub struct Backoff {
    floor: Millis,
    ceiling: Millis,
    random: fastrand::Rng,
}

impl Backoff {
    pub fn new(retries: &Retries, seed: u64) -> Self {
        Self { floor: millis(retries.floor), ceiling: millis(retries.ceiling), random: fastrand::Rng::with_seed(seed) }
    }

    /// Returns a delay that is half fixed and half random. The sink's `retry_after` is a minimum, up to the ceiling.
    pub fn after(&mut self, failures: u32, retry_after: Option<Duration>) -> Millis {
        let full = self.floor.saturating_mul(2_i64.saturating_pow(failures.saturating_sub(1))).min(self.ceiling);
        let jittered = full - self.random.i64(0..=full / 2);
        jittered.max(retry_after.map_or(0, millis).min(self.ceiling))
    }

    pub fn before_probe(&mut self, failed_probes: u32, retry_after: Option<Duration>) -> Millis {
        self.after(1 + failed_probes.min(PROBE_DOUBLINGS), retry_after)
    }

    /// Returns a short, constant delay for probing with untried events when the sink is up but rejects them. Any of
    /// them may be the first good event after a run of bad ones.
    pub fn before_fast_probe(&self) -> Millis {
        (self.floor / Millis::from(FAST_PROBES_PER_FLOOR)).max(MIN_PROBE_DELAY)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn range_of(failures: u32, retry_after: Option<Duration>) -> (Millis, Millis) {
        let limit = crate::config::RetryLimit::Attempts(5);
        let retries = Retries { limit, floor: Duration::from_millis(10), ceiling: Duration::from_millis(100) };
        let mut backoff = Backoff::new(&retries, 1);
        let delays: Vec<_> = (0..2000).map(|_| backoff.after(failures, retry_after)).collect();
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
