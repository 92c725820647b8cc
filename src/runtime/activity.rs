//! What this process has sent in the last few minutes, for the console's charts.

use std::collections::HashMap;
use std::sync::Arc;

use jiff::Timestamp;
use parking_lot::Mutex;
use serde::Serialize;

const STEP_SECONDS: i64 = 10;
const STEPS: usize = 60;

/// By capture and sink.
#[derive(Default)]
pub struct Activity(Mutex<HashMap<(String, String), Arc<Tally>>>);

/// A ring of steps.
pub struct Tally(Mutex<[Step; STEPS]>);

#[derive(Clone, Copy, Default)]
struct Step {
    number: i64,
    accepted: u64,
    failed: u64,
}

/// Events in each step, up to the one under way.
#[derive(Serialize)]
pub struct Series {
    step_seconds: i64,
    accepted: Vec<u64>,
    failed: Vec<u64>,
}

fn step_now() -> i64 {
    Timestamp::now().as_second() / STEP_SECONDS
}

impl Activity {
    pub fn tally(&self, capture: &str, sink: &str) -> Arc<Tally> {
        let mut tallies = self.0.lock();
        let empty = || Arc::new(Tally(Mutex::new([Step::default(); STEPS])));
        tallies.entry((capture.to_owned(), sink.to_owned())).or_insert_with(empty).clone()
    }

    /// The sum over those pairs of a capture and a sink that are wanted.
    pub fn series(&self, is_wanted: impl Fn(&str, &str) -> bool) -> Series {
        let mut series = Series { step_seconds: STEP_SECONDS, accepted: vec![0; STEPS], failed: vec![0; STEPS] };
        let first = step_now() + 1 - STEPS as i64;
        let tallies = self.0.lock();
        for (_, tally) in tallies.iter().filter(|((capture, sink), _)| is_wanted(capture, sink)) {
            for step in tally.0.lock().iter() {
                if let Ok(at @ ..STEPS) = usize::try_from(step.number - first) {
                    series.accepted[at] += step.accepted;
                    series.failed[at] += step.failed;
                }
            }
        }
        series
    }
}

impl Tally {
    pub fn note(&self, events: u64, is_accepted: bool) {
        let number = step_now();
        let mut steps = self.0.lock();
        let step = &mut steps[number.rem_euclid(STEPS as i64) as usize];
        if step.number != number {
            *step = Step { number, ..Step::default() };
        }
        *if is_accepted { &mut step.accepted } else { &mut step.failed } += events;
    }
}
