//! The in-memory queue of events between the log reader and the sinks. It decides when a checkpoint may be stored, and
//! when a slow sink's events are spilled to the journal, a table from which that sink later catches up. No I/O.
//!
//! Invariants: events have consecutive ids. An event leaves the buffer only when a later checkpoint is stored, and by
//! then every sink has finished with it (accepted, filtered out or parked it) or it is in the journal.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use slab::Slab;

use super::sink_progress::SinkProgress;
use crate::event::Event;
use crate::store::{BufferedEvents, Disposition, DispositionWrite, IdRanges, JournalCursor, JournalCursors};

/// How long a sink may make no progress before it counts as stuck.
const NO_PROGRESS_TIME: Duration = Duration::from_secs(1);
/// How long events wait for a slow sink before they are spilled, so that the journal's blocks are not tiny.
const SPILL_DELAY: Duration = Duration::from_millis(250);

/// How long an event that the journal keeps anyway waits for a slow sink, so that its change set can soon be found.
const KEEP_DELAY: Duration = Duration::from_millis(500);
/// How long events wait in the buffer before they count as a sink's backlog.
const BACKLOG_DELAY: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub struct Capacity {
    pub events: usize,
    pub bytes: usize,
    /// The limit for snapshot rows, which a crash repeats with new ids. They arrive in batches of an eighth of this.
    pub snapshot_rows: usize,
}

/// `C` is the type of the checkpoints.
pub struct Buffer<C> {
    capacity: Capacity,
    first_id: i64,
    events: VecDeque<Arc<Event>>,
    bytes: usize,
    snapshot_rows: usize,
    checkpoints: VecDeque<PendingCheckpoint<C>>,
    /// The last checkpoint is being stored, so `push` must not overwrite it.
    is_sealed: bool,
    /// The checkpoints up to this event id are flushed without waiting for any sink.
    urgent_end: i64,
    /// The id after the last event that the journal keeps.
    kept_end: i64,
    /// The id after the last event that any sink has parked.
    parked_end: i64,
    /// A sink keeps its position here until it is retired.
    sinks: Slab<Sink>,
}

struct PendingCheckpoint<C> {
    /// The checkpoint follows the events below this id.
    end: i64,
    checkpoint: C,
    pushed_at: Instant,
}

struct Sink {
    id: i64,
    /// This instance delivers to it. For any other sink, all events go to the journal.
    is_local: bool,
    progress: SinkProgress,
    advanced_at: Instant,
    /// The sink made no progress for `NO_PROGRESS_TIME`, and has accepted nothing since.
    makes_no_progress: bool,
    parked_since_accepting: usize,
    /// The events that it has filtered out, until a checkpoint has stored that.
    filtered: IdRanges,
}

/// What to store in one transaction, after which `release` drops the front of the buffer.
pub struct Flush<C> {
    pub checkpoint: C,
    /// The events to write to the journal, because some sink has not finished with them or they are kept.
    pub spilled: Vec<Arc<Event>>,
    /// The id of the first event after the checkpoint.
    pub end: i64,
    /// How many events and checkpoints leave the buffer.
    pub events: usize,
    checkpoints: usize,
}

impl Sink {
    fn new(id: i64, cursor: JournalCursor, now: Instant) -> Self {
        let progress = SinkProgress::starting_at(cursor);
        Self {
            id,
            is_local: false,
            progress,
            advanced_at: now,
            makes_no_progress: false,
            parked_since_accepting: 0,
            filtered: IdRanges::default(),
        }
    }
}

impl<C: Clone> Buffer<C> {
    /// `newest_id` is the highest id in the journal or the retry store. After a crash it may be beyond the
    /// checkpoint, and the ids in between are then skipped.
    pub fn new(capacity: Capacity, local: &[i64], mut stored: JournalCursors, newest_id: i64, now: Instant) -> Self {
        let first_id = stored.end.max(newest_id + 1);
        for cursor in stored.sinks.values_mut().filter(|_| stored.end < first_id) {
            cursor.finished.push(stored.end..first_id);
        }
        let mut sinks = Slab::new();
        for &id in local {
            sinks.insert(Sink {
                is_local: true,
                ..Sink::new(id, stored.sinks.remove(&id).unwrap_or(JournalCursor::at(first_id)), now)
            });
        }
        for (id, cursor) in stored.sinks {
            sinks.insert(Sink::new(id, cursor, now));
        }
        Self {
            capacity,
            first_id,
            events: VecDeque::new(),
            bytes: 0,
            snapshot_rows: 0,
            checkpoints: VecDeque::new(),
            is_sealed: false,
            urgent_end: 0,
            kept_end: 0,
            parked_end: 0,
            sinks,
        }
    }

    pub fn is_full(&self) -> bool {
        // A kept event also takes memory for its change set, and for the block in which it is stored.
        let weight = if self.kept_end > self.first_id { 3 } else { 1 };
        weight * self.events.len() >= self.capacity.events || self.bytes >= self.capacity.bytes
    }

    pub fn has_room_for_snapshot(&self) -> bool {
        8 * self.snapshot_rows <= 7 * self.capacity.snapshot_rows
    }

    /// Returns whether every checkpoint is stored.
    pub fn is_flushed(&self) -> bool {
        self.checkpoints.is_empty()
    }

    /// Returns the first buffered id. Earlier events precede the stored checkpoint, so the log cannot repeat them.
    pub fn first_id(&self) -> i64 {
        self.first_id
    }

    pub fn end_id(&self) -> i64 {
        self.first_id + self.events.len() as i64
    }

    /// Appends the events and assigns their ids. The checkpoint must follow all of them.
    pub fn push(&mut self, events: Vec<Event>, checkpoint: C, now: Instant) {
        let next = self.end_id();
        for (_, sink) in self.sinks.iter_mut().filter(|(_, sink)| sink.progress.first_unhandled() == next) {
            sink.advanced_at = now;
        }
        if events.is_empty()
            && let Some(last) = self.checkpoints.back_mut().filter(|_| !self.is_sealed)
        {
            last.checkpoint = checkpoint;
            return;
        }
        let mut has_barrier = false;
        for (event, id) in events.into_iter().zip(next..) {
            has_barrier |= event.is_barrier();
            if event.is_kept() {
                self.kept_end = id + 1;
            }
            self.bytes += event.size();
            self.snapshot_rows += usize::from(event.is_snapshot());
            self.events.push_back(Arc::new(Event { id, ..event }));
        }
        self.checkpoints.push_back(PendingCheckpoint { end: self.end_id(), checkpoint, pushed_at: now });
        self.is_sealed = false;
        if has_barrier {
            self.expedite_flush();
        }
    }

    /// Makes the next flush include everything pushed so far, without waiting for any sink.
    pub fn expedite_flush(&mut self) {
        self.urgent_end = self.end_id();
    }

    pub fn progress(&self, sink: usize) -> &SinkProgress {
        &self.sinks[sink].progress
    }

    /// Returns the events that the sink has yet to be handed, or `None` if it has to read the journal first.
    pub fn unread(&self, sink: usize) -> Option<impl Iterator<Item = &Arc<Event>>> {
        let progress = self.progress(sink);
        let later = self.events.range(usize::try_from(progress.next_id() - self.first_id).ok()?..);
        // A sink that was attached again may have handled some of these out of order.
        Some(later.filter(|event| progress.is_unread(event.id)))
    }

    pub fn hand_out(&mut self, sink: usize, events: Vec<Arc<Event>>, last: i64, now: Instant) {
        self.advance(sink, now, |progress| progress.hand_out(events, last));
    }

    /// Records that the sink has accepted the events, or else has parked them.
    pub fn mark_handled(&mut self, sink: usize, ids: impl Iterator<Item = i64>, are_accepted: bool, now: Instant) {
        let mut end = 0;
        let ids = ids.inspect(|id| end = end.max(id + 1));
        let count = self.advance(sink, now, |progress| ids.filter(|&id| progress.mark_handled(id)).count());
        if !are_accepted {
            self.parked_end = self.parked_end.max(end);
            self.sinks[sink].parked_since_accepting += count;
        } else if count > 0 {
            self.mark_progressing(sink);
        }
    }

    pub fn mark_filtered(&mut self, sink: usize, ids: &IdRanges) {
        if !ids.is_empty() {
            let filtered = &mut self.sinks[sink].filtered;
            *filtered = IdRanges::from_ranges(filtered.ranges().chain(ids.ranges()));
        }
    }

    /// Takes what the sinks have filtered out before a checkpoint, as far as those events are stored and so can be
    /// looked up. Later ids may change in a crash.
    pub fn take_filtered(&mut self, flush: Option<&Flush<C>>) -> Vec<DispositionWrite> {
        let end = flush.map_or(self.first_id, |flush| flush.end);
        let is_spilled = flush.is_some_and(|flush| !flush.spilled.is_empty());
        let stored_end = if is_spilled { end } else { self.parked_end.clamp(self.first_id, end) };
        let mut by_events = HashMap::<IdRanges, Vec<i64>>::new();
        for (_, sink) in self.sinks.iter_mut().filter(|(_, sink)| !sink.filtered.is_empty()) {
            by_events.entry(sink.filtered.within(0..stored_end)).or_default().push(sink.id);
            sink.filtered = sink.filtered.within(end..i64::MAX);
        }
        let stored = by_events.into_iter().filter(|(events, _)| !events.is_empty());
        stored.map(|(events, sinks)| DispositionWrite { disposition: Disposition::Filtered, sinks, events }).collect()
    }

    /// Returns, by sink id, the events from the id `from` on that the sink has not handled. It leaves out the sinks that
    /// keep up, since the result is stored with every checkpoint.
    pub fn unhandled(&self, from: i64, now: Instant) -> BTreeMap<i64, BufferedEvents> {
        let overdue_end = self.end_of_older(BACKLOG_DELAY, now);
        let of_sink = |(_, Sink { id, progress, .. }): (usize, &Sink)| {
            let first = Some(progress.first_unhandled().max(from)).filter(|first| *first < overdue_end)?;
            let first = &self.events[(first - self.first_id) as usize];
            let unread = (self.end_id() - progress.next_id().max(from)) as usize;
            let handed_out = progress.handed_out_count() - progress.handed_out().take_while(|it| it.id < from).count();
            Some((*id, BufferedEvents { events: (unread + handed_out) as u64, oldest: first.time.clone() }))
        };
        self.sinks.iter().filter_map(of_sink).collect()
    }

    /// Ends the sink's stall, because it has accepted an event.
    pub fn mark_progressing(&mut self, sink: usize) {
        self.sinks[sink].makes_no_progress = false;
        self.sinks[sink].parked_since_accepting = 0;
    }

    fn advance<T>(&mut self, sink: usize, now: Instant, change: impl FnOnce(&mut SinkProgress) -> T) -> T {
        let sink = &mut self.sinks[sink];
        let before = sink.progress.first_unhandled();
        let outcome = change(&mut sink.progress);
        if sink.progress.first_unhandled() > before {
            sink.advanced_at = now;
        }
        outcome
    }

    /// Makes the sink one that this instance delivers to, and returns its position. Events that it had handed out are
    /// unread again. No flush may be under way, since that would not keep its events for a new sink.
    pub fn attach(&mut self, id: i64, now: Instant) -> usize {
        let known = self.sinks.iter().find(|(_, sink)| sink.id == id).map(|(position, _)| position);
        let position = known.unwrap_or_else(|| self.sinks.insert(Sink::new(id, JournalCursor::at(self.first_id), now)));
        let progress = self.progress(position);
        let cursor = progress.cursor(i64::MAX).unwrap_or(JournalCursor::at(self.first_id));
        let filtered = std::mem::take(&mut self.sinks[position].filtered);
        self.sinks[position] = Sink { is_local: true, filtered, ..Sink::new(id, cursor, now) };
        position
    }

    /// The sink's events go to the journal from now on, until it is retired or attached again.
    pub fn detach(&mut self, id: i64) {
        for (_, sink) in self.sinks.iter_mut().filter(|(_, sink)| sink.id == id) {
            sink.is_local = false;
        }
    }

    pub fn sink_ids(&self) -> Vec<i64> {
        self.sinks.iter().map(|(_, sink)| sink.id).collect()
    }

    /// Updates the sinks that only other instances have: adds the `active` ones, and removes the rest.
    pub fn set_active_sinks(&mut self, active: &[i64], now: Instant) {
        self.sinks.retain(|_, sink| sink.is_local || active.contains(&sink.id));
        for &id in active {
            if self.sinks.iter().all(|(_, sink)| sink.id != id) {
                self.sinks.insert(Sink::new(id, JournalCursor::at(self.first_id), now));
            }
        }
    }

    /// Returns each sink's cursor in a journal that ends before the id `end`.
    pub fn cursors(&self, end: i64) -> JournalCursors {
        let sinks = self.sinks.iter().filter_map(|(_, sink)| Some((sink.id, sink.progress.cursor(end)?)));
        JournalCursors { end, sinks: sinks.collect() }
    }

    /// Returns whether a flush or a spill could become due just because time passes.
    pub fn needs_polling(&self) -> bool {
        !self.is_flushed() || self.sinks.iter().any(|(_, sink)| sink.progress.handed_out_count() > 0)
    }

    pub fn detect_lack_of_progress(&mut self, now: Instant) {
        let end = self.end_id();
        for (_, sink) in self.sinks.iter_mut().filter(|(_, sink)| sink.progress.first_unhandled() < end) {
            sink.makes_no_progress |= now - sink.advanced_at >= NO_PROGRESS_TIME;
        }
    }

    pub fn makes_no_progress(&self, sink: usize) -> bool {
        self.sinks[sink].makes_no_progress
    }

    /// Returns whether the sink should park its handed-out events. That lets it get past a key that hangs, and shows the
    /// operator what is waiting. A parked event takes far more disk than one in the journal, so a sink that accepts
    /// nothing parks only its first few this way.
    pub fn should_park(&self, sink: usize) -> bool {
        let Sink { progress, makes_no_progress, parked_since_accepting, .. } = &self.sinks[sink];
        let is_within_limit = parked_since_accepting + progress.handed_out_count() <= self.capacity.events / 4;
        let span = (progress.next_id() - progress.first_unhandled()) as usize;
        progress.handed_out_count() > 0 && (*makes_no_progress && is_within_limit || span > 4 * self.capacity.events)
    }

    /// Returns the id after the events that have been in the buffer for at least `age`, or 0.
    fn end_of_older(&self, age: Duration, now: Instant) -> i64 {
        let older = self.checkpoints.partition_point(|pending| now - pending.pushed_at >= age);
        older.checked_sub(1).map_or(0, |last| self.checkpoints[last].end)
    }

    pub fn next_flush(&mut self, now: Instant) -> Option<Flush<C>> {
        let finished = self.sinks.iter().map(|(_, sink)| sink.progress.first_unhandled()).min().unwrap_or(i64::MAX);
        let kept_end = if self.kept_end > self.first_id { self.end_of_older(KEEP_DELAY, now) } else { 0 };
        let end = finished.max(self.first_id).max(self.urgent_end).max(kept_end).max(self.spill_end(now).unwrap_or(0));
        let checkpoints = self.checkpoints.partition_point(|pending| pending.end <= end);
        let PendingCheckpoint { end, checkpoint, .. } = self.checkpoints.get(checkpoints.checked_sub(1)?)?;
        self.is_sealed |= checkpoints == self.checkpoints.len();
        let [from, events] = [finished.clamp(self.first_id, *end), *end].map(|id| (id - self.first_id) as usize);
        let first_kept = (self.kept_end > self.first_id).then(|| self.events.range(..from).position(|it| it.is_kept()));
        let spilled = self.events.range(first_kept.flatten().unwrap_or(from)..events).cloned().collect();
        Some(Flush { checkpoint: checkpoint.clone(), spilled, end: *end, events, checkpoints })
    }

    /// Returns the id up to which to spill for slow sinks, if that is due. All other sinks have read that far.
    fn spill_end(&self, now: Instant) -> Option<i64> {
        let length = self.events.len() as i64;
        let end = self.end_id();
        // A sink is starved if it has nearly run out of events while the full buffer blocks the reader.
        let has_little_left =
            |sink: &Sink| end - sink.progress.next_id() + sink.progress.handed_out_count() as i64 <= length / 8;
        let blocks_reader = self.is_full() || !self.has_room_for_snapshot();
        let is_any_starved = blocks_reader && self.sinks.iter().any(|(_, sink)| sink.is_local && has_little_left(sink));
        let is_inactive = |at: usize| !self.sinks[at].is_local || self.makes_no_progress(at) && !self.should_park(at);
        let is_slow = |at: &usize| {
            let progress = self.progress(*at);
            let blocks_others = is_any_starved && progress.first_unhandled() - self.first_id <= length / 4;
            progress.first_unhandled() < end
                && (is_inactive(*at) || progress.next_id() < self.first_id || blocks_others)
        };
        let (slow, others): (Vec<_>, Vec<_>) = self.sinks.iter().map(|(at, _)| at).partition(is_slow);
        let fills_a_block = 4 * self.events.len() >= self.capacity.events || 4 * self.bytes >= self.capacity.bytes;
        let is_due = is_any_starved
            || now - self.checkpoints.front()?.pushed_at >= SPILL_DELAY
            || fills_a_block && slow.iter().all(|&at| is_inactive(at));
        (is_due && !slow.is_empty())
            .then(|| others.into_iter().map(|at| self.progress(at).next_id()).fold(end, i64::min))
    }

    /// Drops the events and checkpoints of a flush that has been stored.
    pub fn release(&mut self, flush: &Flush<C>) {
        debug_assert_eq!(self.first_id + flush.events as i64, flush.end);
        self.checkpoints.drain(..flush.checkpoints);
        for event in self.events.drain(..flush.events) {
            self.bytes -= event.size();
            self.snapshot_rows -= usize::from(event.is_snapshot());
        }
        self.first_id = flush.end;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sink_that_is_attached_again_gets_only_what_it_has_not_handled() {
        let now = Instant::now();
        let capacity = Capacity { events: 100, bytes: 100, snapshot_rows: 100 };
        let mut buffer = Buffer::new(capacity, &[7], JournalCursors::default(), 0, now);
        buffer.push(vec![Event::default(); 6], (), now);
        let first_five = Vec::from_iter(buffer.unread(0).unwrap().take(5).cloned());
        buffer.hand_out(0, first_five, 5, now);
        buffer.mark_handled(0, [1, 3, 5].into_iter(), true, now);
        let sink = buffer.attach(7, now);
        assert_eq!(Vec::from_iter(buffer.unread(sink).unwrap().map(|event| event.id)), [2, 4, 6]);
    }
}
