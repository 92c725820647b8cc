//! Tracks which outbox ids may still belong to an unread event. No I/O.
//!
//! Ids commit out of order, so the ids that a read skips remain as gaps, and are queried again with the new ids. A gap
//! closes only once no transaction that could fill it is open.

use std::ops::RangeInclusive;

use crate::db::HighWaterMark;
use crate::store::UnreadIds;

/// Beyond this many gaps, the closest ones are joined. That rereads a few ids, and loses nothing.
const MAX_GAPS: usize = 64;

#[derive(Clone)]
pub struct Cursor {
    gaps: Vec<RangeInclusive<i64>>,
    from: i64,
    /// No row up to this id is still uncommitted.
    settled: Option<i64>,
    pending_mark: Option<HighWaterMark>,
    /// During a sweep that began while `settled` was `None`: its last id, and the gaps to restore when it ends.
    sweep: Option<(i64, Vec<RangeInclusive<i64>>)>,
}

impl Cursor {
    pub fn new() -> Self {
        Self::starting_at(i64::MIN)
    }

    pub fn starting_at(from: i64) -> Self {
        Self { gaps: Vec::new(), from, settled: None, pending_mark: None, sweep: None }
    }

    pub fn has_gaps(&self) -> bool {
        !self.gaps.is_empty()
    }

    /// Applies a high-water mark, which lets the reads that begin after this call close gaps.
    pub fn observe(&mut self, now: HighWaterMark) {
        if let Some(earlier) = &mut self.pending_mark {
            earlier.writers.retain(|writer| now.writers.contains(writer));
        }
        if let Some(earlier) = self.pending_mark.take_if(|earlier| earlier.writers.is_empty()) {
            self.settled = Some(earlier.max_id);
        }
        if now.writers.is_empty() {
            self.settled = Some(now.max_id);
        } else {
            self.pending_mark.get_or_insert(now);
        }
    }

    /// Starts a sweep, by marking the ids behind the cursor as unread. Returns the last id of the sweep.
    pub fn start_sweep(&mut self) -> Option<i64> {
        let last = self.from.checked_sub(1)?;
        let Some(settled) = self.settled else {
            let gaps = std::mem::replace(&mut self.gaps, vec![i64::MIN..=last]);
            return Some(self.sweep.get_or_insert((last, gaps)).0);
        };
        let end = settled.min(last);
        let end = self.gaps.iter().filter(|gap| *gap.start() <= end).map(|gap| *gap.end()).fold(end, i64::max);
        self.gaps.retain(|gap| *gap.start() > end);
        self.gaps.insert(0, i64::MIN..=end);
        Some(end)
    }

    /// Marks every id as unread.
    pub fn rewind(&mut self) {
        self.sweep = None;
        self.gaps = Vec::from_iter(self.from.checked_sub(1).map(|last| i64::MIN..=last));
    }

    /// Also marks as unread the ids that are unread in `other`.
    pub fn merge(&mut self, other: &Self) {
        let mut ranges = Vec::from_iter(self.ranges().chain(other.ranges()));
        ranges.sort_unstable_by_key(|range| *range.start());
        ranges.dedup_by(|later, earlier| {
            let overlaps = later.start() <= earlier.end();
            if overlaps {
                *earlier = *earlier.start()..=*earlier.end().max(later.end());
            }
            overlaps
        });
        self.from = ranges.pop().map_or(i64::MAX, |tail| *tail.start());
        self.gaps = join_closest(ranges);
        // The end of a sweep would restore the gaps from before it, without those of `other`.
        self.sweep = None;
    }

    pub fn first_unread(&self) -> i64 {
        self.gaps.first().map_or(self.from, |gap| *gap.start())
    }

    /// The unread ids, in ascending ranges.
    pub fn ranges(&self) -> impl Iterator<Item = RangeInclusive<i64>> {
        self.gaps.iter().cloned().chain([self.from..=i64::MAX])
    }

    /// Returns the ids to query, except the `known` ones that the caller already has. A joined gap may contain those.
    pub fn unread(&self, known: impl Iterator<Item = i64>) -> UnreadIds {
        let except = known.filter(|id| self.gaps.iter().any(|gap| gap.contains(id))).collect();
        UnreadIds { gaps: self.gaps.clone(), from: self.from, except }
    }

    /// Moves past a read's `ids`, which ascend. Unless the read `is_complete`, it saw nothing beyond the last of them.
    pub fn advance(&mut self, ids: &[i64], is_complete: bool) {
        let seen_through = if is_complete { Some(i64::MAX) } else { ids.last().copied() };
        let first_open = seen_through.min(self.settled).map_or(i64::MIN, |closed| closed.saturating_add(1));
        let mut ranges = Vec::new();
        let mut found = ids.iter().copied().peekable();
        for range in self.gaps.drain(..).chain([self.from..=i64::MAX]) {
            let mut start = first_open.max(*range.start());
            while let Some(id) = found.next_if(|id| id <= range.end()) {
                ranges.extend((start < id).then(|| start..=id - 1));
                start = start.max(id.saturating_add(1));
            }
            ranges.extend(Some(start..=*range.end()).filter(|rest| !rest.is_empty()));
        }
        self.from = ranges.pop().map_or(i64::MAX, |tail| *tail.start());
        if let Some((end, gaps)) = self.sweep.take_if(|(end, _)| seen_through >= Some(*end)) {
            let later =
                ranges.iter().filter(|gap| *gap.end() > end).map(|gap| *gap.start().max(&(end + 1))..=*gap.end());
            ranges = gaps.into_iter().chain(later).collect();
        }
        self.gaps = join_closest(ranges);
    }
}

fn join_closest(gaps: Vec<RangeInclusive<i64>>) -> Vec<RangeInclusive<i64>> {
    if gaps.len() <= MAX_GAPS {
        return gaps;
    }
    let mut starts: Vec<_> = (1..gaps.len()).collect();
    starts.sort_unstable_by_key(|&at| std::cmp::Reverse(gaps[at].start().abs_diff(*gaps[at - 1].end())));
    starts.truncate(MAX_GAPS - 1);
    starts.extend([0, gaps.len()]);
    starts.sort_unstable();
    starts.windows(2).map(|pair| *gaps[pair[0]].start()..=*gaps[pair[1] - 1].end()).collect()
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, BTreeSet};

    use super::*;

    fn read(cursor: &mut Cursor, pending: &BTreeSet<i64>, known: &[i64], limit: usize) -> Vec<i64> {
        let UnreadIds { gaps, from, except } = cursor.unread(known.iter().copied());
        let is_unread = |id: &i64| (*id >= from || gaps.iter().any(|gap| gap.contains(id))) && !except.contains(id);
        let ids: Vec<_> = pending.iter().copied().filter(is_unread).take(limit).collect();
        cursor.advance(&ids, ids.len() < limit);
        ids
    }

    /// Runs no sweep, which would hide a gap that closed too soon.
    #[test]
    fn every_committed_id_is_read_once_and_all_gaps_close() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut cursor = Cursor::new();
            let mut open = BTreeMap::new();
            let mut pending = BTreeSet::new();
            let mut committed = BTreeSet::new();
            let mut delivered = Vec::new();
            let mut next_id = 1;
            for step in 0..700 {
                let is_winding_down = step > 600;
                match random.u8(..10) {
                    0..=3 if !is_winding_down => {
                        open.insert(next_id, format!("writer {next_id}"));
                        next_id += 1;
                    }
                    0..=6 => {
                        let ending: Vec<_> =
                            open.keys().copied().filter(|_| is_winding_down || random.u8(..40) == 0).collect();
                        for id in ending {
                            open.remove(&id);
                            if random.bool() {
                                pending.insert(id);
                                committed.insert(id);
                            }
                        }
                    }
                    7 => cursor.observe(HighWaterMark {
                        max_id: committed.last().copied().unwrap_or(0),
                        writers: open.values().cloned().collect(),
                    }),
                    8 => delivered.extend(read(&mut cursor, &pending, &delivered, random.usize(1..30))),
                    _ => pending.retain(|id| !delivered.contains(id) || random.bool()),
                }
                assert!(cursor.gaps.len() <= MAX_GAPS);
            }
            cursor.observe(HighWaterMark { max_id: committed.last().copied().unwrap_or(0), writers: Vec::new() });
            delivered.extend(read(&mut cursor, &pending, &delivered, usize::MAX));
            delivered.sort_unstable();
            assert_eq!(delivered, Vec::from_iter(committed), "seed {seed}");
            assert!(!cursor.has_gaps(), "seed {seed}");
        }
    }

    #[test]
    fn reopening_finds_an_id_given_by_hand_and_skips_those_handed_out() {
        let mut cursor = Cursor::new();
        cursor.observe(HighWaterMark { max_id: 20, writers: Vec::new() });
        assert_eq!(read(&mut cursor, &BTreeSet::from([20]), &[], 9), [20]);
        let pending = BTreeSet::from([10, 20]);
        assert!(read(&mut cursor, &pending, &[20], 9).is_empty());
        cursor.start_sweep();
        assert_eq!(read(&mut cursor, &pending, &[20], 9), [10]);
        assert!(!cursor.has_gaps());
    }

    #[test]
    fn without_a_high_water_mark_a_gap_stays_open_through_a_sweep() {
        let mut cursor = Cursor::new();
        assert_eq!(read(&mut cursor, &BTreeSet::from([1, 2, 4]), &[], 9), [1, 2, 4]);
        cursor.start_sweep();
        assert_eq!(read(&mut cursor, &BTreeSet::from([1, 6]), &[], 9), [1, 6]);
        assert_eq!(cursor.gaps, [i64::MIN..=0, 3..=3, 5..=5]);
    }
}
