//! Dispositions: whether a sink that has finished an event got it, filtered it out, or had it discarded.
//!
//! Only exceptions are stored, so that ordinary delivery writes nothing for them. By default, a finished event was
//! delivered if its id is at least the sink's `first_id`, and otherwise was finished before the sink was added.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Millis, RegisteredSink};

/// A set of numbers, as ascending and disjoint ranges.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct IdRanges(Vec<(i64, i64)>);

impl IdRanges {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The range must not start before the last one.
    pub fn push(&mut self, range: Range<i64>) {
        match self.0.last_mut() {
            _ if range.is_empty() => {}
            Some((_, end)) if range.start <= *end => *end = range.end.max(*end),
            _ => self.0.push((range.start, range.end)),
        }
    }

    pub fn contains(&self, id: i64) -> bool {
        self.0.get(self.0.partition_point(|(_, end)| *end <= id)).is_some_and(|(start, _)| *start <= id)
    }

    pub fn ranges(&self) -> impl Iterator<Item = Range<i64>> {
        self.0.iter().map(|&(start, end)| start..end)
    }

    pub fn within(&self, bounds: Range<i64>) -> Self {
        Self::from_ranges(self.ranges().map(|it| it.start.max(bounds.start)..it.end.min(bounds.end)))
    }

    /// The ranges may come in any order, and may overlap.
    pub fn from_ranges(ranges: impl IntoIterator<Item = Range<i64>>) -> Self {
        let mut sorted = Vec::from_iter(ranges);
        sorted.sort_unstable_by_key(|range| range.start);
        let mut set = Self::default();
        for range in sorted {
            set.push(range);
        }
        set
    }
}

impl FromIterator<i64> for IdRanges {
    fn from_iter<I: IntoIterator<Item = i64>>(ids: I) -> Self {
        Self::from_ranges(ids.into_iter().map(|id| id..id.saturating_add(1)))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Disposition {
    Filtered,
    Delivered,
    Discarded,
}

/// Each of `sinks` has finished each of `events` in this way. In a list, a later write overrides an earlier one.
pub struct DispositionWrite {
    pub disposition: Disposition,
    pub sinks: Vec<i64>,
    pub events: IdRanges,
}

/// A stored disposition, without its events.
pub struct DispositionRecord {
    pub disposition: Disposition,
    pub slots: IdRanges,
    pub at: Millis,
    pub discarded_by: Option<String>,
}

impl DispositionRecord {
    /// A slot may have been an earlier sink's.
    pub fn concerns(&self, sink: &RegisteredSink) -> bool {
        sink.slot.is_some_and(|slot| self.slots.contains(slot as i64)) && Some(self.at) >= sink.added_at
    }
}

/// What is stored about how the sinks finished one event.
#[derive(Default)]
pub struct EventDispositions {
    pub event: i64,
    /// Oldest first.
    pub records: Vec<Arc<DispositionRecord>>,
    pub sinks: Arc<HashMap<i64, RegisteredSink>>,
}

impl EventDispositions {
    pub fn latest(&self, sink: i64) -> Option<&DispositionRecord> {
        let sink = self.sinks.get(&sink)?;
        self.records.iter().rfind(|record| record.concerns(sink)).map(|record| &**record)
    }

    /// Returns whether the event was written before the sink was added.
    pub fn predates(&self, sink: i64) -> bool {
        self.sinks.get(&sink).is_none_or(|sink| sink.added_at.is_some() && sink.is_before_first(self.event))
    }

    /// Returns whether the sink may have finished the event under format 1, which stored no dispositions.
    pub fn is_unrecorded(&self, sink: i64) -> bool {
        self.latest(sink).is_none()
            && self.sinks.get(&sink).is_some_and(|sink| sink.added_at.is_none() && sink.is_before_first(self.event))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn ranges_agree_with_a_tree_set() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let ids = Vec::from_iter((0..random.u8(..20)).map(|_| random.i64(-10..20)));
            let (ranges, set) = (IdRanges::from_iter(ids.iter().copied()), BTreeSet::from_iter(ids));
            assert!((-12..22).all(|id| ranges.contains(id) == set.contains(&id)));
            assert!(ranges.within(-3..9).ranges().flatten().eq(set.range(-3..9).copied()));
            assert!(ranges.0.windows(2).all(|pair| pair[0].1 < pair[1].0));
        }
    }
}
