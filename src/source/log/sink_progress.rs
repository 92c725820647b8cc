//! Tracks one sink's progress through the log's events. No I/O.
//!
//! An event is *unread* at first, and then *handed out*: in the scheduler's memory. It is *handled* once the sink has
//! accepted it, filtered it out, or parked it in the retry store. The stored cursors call handled events `finished`.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use crate::event::Event;
use crate::store::JournalCursor;

pub struct SinkProgress {
    /// The first id that the sink has not finished with.
    first: i64,
    /// The events handed to the sink, from `first` on. `None` marks a finished one.
    handed: VecDeque<Option<Arc<Event>>>,
    handed_out: usize,
    /// Ascending ids after `handed` that the sink finished under an earlier leader, or that no event has.
    finished_ahead: VecDeque<Range<i64>>,
}

impl SinkProgress {
    pub fn starting_at(JournalCursor { next, finished }: JournalCursor) -> Self {
        let mut progress =
            Self { first: next, handed: VecDeque::new(), handed_out: 0, finished_ahead: finished.into() };
        progress.skip_handled();
        progress
    }

    pub fn first_unhandled(&self) -> i64 {
        self.first
    }

    /// Returns the first id that the sink has not been handed.
    pub fn next_id(&self) -> i64 {
        self.first + self.handed.len() as i64
    }

    pub fn handed_out(&self) -> impl Iterator<Item = &Arc<Event>> {
        self.handed.iter().flatten()
    }

    pub fn last_handed_out(&self) -> Option<&Arc<Event>> {
        self.handed.iter().flatten().next_back()
    }

    pub fn handed_out_count(&self) -> usize {
        self.handed_out
    }

    pub fn handed_out_event(&self, id: i64) -> Option<&Arc<Event>> {
        self.handed.get(usize::try_from(id - self.first).ok()?)?.as_ref()
    }

    /// Returns whether the event is still to be handed to the sink.
    pub fn is_unread(&self, id: i64) -> bool {
        let at = self.finished_ahead.partition_point(|range| range.end <= id);
        id >= self.next_id() && self.finished_ahead.get(at).is_none_or(|range| id < range.start)
    }

    /// Marks the `events`, in ascending order, as handed out, and every other unread id up to `last` as finished.
    pub fn hand_out(&mut self, events: Vec<Arc<Event>>, last: i64) {
        self.handed_out += events.len();
        for event in events {
            assert!(event.id >= self.next_id(), "an event is handed to a sink only once");
            self.mark_handled_until(event.id);
            self.handed.push_back(Some(event));
        }
        self.mark_handled_until(last + 1);
        self.skip_handled();
    }

    /// Marks the event as finished. Returns whether it was handed out.
    pub fn mark_handled(&mut self, id: i64) -> bool {
        let event = usize::try_from(id - self.first).ok().and_then(|at| self.handed.get_mut(at)?.take());
        self.handed_out -= usize::from(event.is_some());
        self.drop_handled();
        event.is_some()
    }

    fn mark_handled_until(&mut self, end: i64) {
        self.handed.resize((end.max(self.next_id()) - self.first) as usize, None);
    }

    fn skip_handled(&mut self) {
        while let Some(range) = self.finished_ahead.front().filter(|range| range.start <= self.next_id()).cloned() {
            self.finished_ahead.pop_front();
            self.mark_handled_until(range.end);
        }
        self.drop_handled();
    }

    fn drop_handled(&mut self) {
        while self.handed.pop_front_if(|event| event.is_none()).is_some() {
            self.first += 1;
        }
    }

    /// Returns the sink's cursor in a journal that ends before `end`, or `None` if it needs nothing from there.
    pub fn cursor(&self, end: i64) -> Option<JournalCursor> {
        let next = Some(self.first).filter(|first| *first < end)?;
        let in_handed = (next..end).zip(&self.handed).filter(|(_, event)| event.is_none()).map(|(id, _)| id..id + 1);
        let mut finished = Vec::<Range<i64>>::new();
        for range in in_handed.chain(self.finished_ahead.iter().cloned()) {
            match finished.last_mut() {
                Some(last) if last.end == range.start => last.end = range.end,
                _ => finished.push(range),
            }
        }
        Some(JournalCursor { next, finished })
    }
}
