//! Counts the events that this process has sent in the last ten minutes, for the console's charts.

use std::collections::HashMap;
use std::sync::Arc;

use jiff::Timestamp;
use parking_lot::Mutex;
use serde::Serialize;

const BUCKET_SECONDS: i64 = 10;
const BUCKETS: usize = 60;

/// The counts for each pair of capture and sink.
#[derive(Default)]
pub struct Activity(Mutex<HashMap<(String, String), Arc<ActivityRing>>>);

/// A ring buffer of event counts, with one bucket for each interval of `BUCKET_SECONDS`.
pub struct ActivityRing(Mutex<[Bucket; BUCKETS]>);

#[derive(Clone, Copy, Default)]
struct Bucket {
    number: i64,
    accepted: u64,
    failed: u64,
}

/// The number of events in each bucket, from the oldest to the current one.
#[derive(Serialize)]
pub struct Series {
    step_seconds: i64,
    accepted: Vec<u64>,
    failed: Vec<u64>,
}

fn current_bucket() -> i64 {
    Timestamp::now().as_second() / BUCKET_SECONDS
}

impl Activity {
    pub fn ring(&self, capture: &str, sink: &str) -> Arc<ActivityRing> {
        let mut rings = self.0.lock();
        let empty = || Arc::new(ActivityRing(Mutex::new([Bucket::default(); BUCKETS])));
        rings.entry((capture.to_owned(), sink.to_owned())).or_insert_with(empty).clone()
    }

    /// Returns the sum of the counts of each capture and sink that `is_wanted` accepts.
    pub fn series(&self, is_wanted: impl Fn(&str, &str) -> bool) -> Series {
        let mut series = Series { step_seconds: BUCKET_SECONDS, accepted: vec![0; BUCKETS], failed: vec![0; BUCKETS] };
        let first = current_bucket() + 1 - BUCKETS as i64;
        let rings = self.0.lock();
        for (_, tally) in rings.iter().filter(|((capture, sink), _)| is_wanted(capture, sink)) {
            for bucket in tally.0.lock().iter() {
                if let Ok(at @ ..BUCKETS) = usize::try_from(bucket.number - first) {
                    series.accepted[at] += bucket.accepted;
                    series.failed[at] += bucket.failed;
                }
            }
        }
        series
    }
}

impl ActivityRing {
    pub fn record(&self, events: u64, is_accepted: bool) {
        let number = current_bucket();
        let mut buckets = self.0.lock();
        let bucket = &mut buckets[number.rem_euclid(BUCKETS as i64) as usize];
        if bucket.number != number {
            *bucket = Bucket { number, ..Bucket::default() };
        }
        let counter = if is_accepted { &mut bucket.accepted } else { &mut bucket.failed };
        *counter += events;
    }
}
