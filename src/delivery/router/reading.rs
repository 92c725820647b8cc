//! Decides which sinks share a read of the table. No I/O.
//!
//! A `Reader` is a position in the table and the sinks that are at it. Healthy sinks share one. A sink that has no room
//! for more events leaves with a copy of the position as soon as another would have to wait for it. It catches up with
//! reads of its own, and rejoins once both readers are at the end of the table.

use super::{Command, Member, Query, Router};
use crate::delivery::poll_timer::PollTimer;
use crate::source::{Read, ReadPosition, ReadingSink, Routed};
use crate::store::{Millis, SinkSet};

/// Reads wait while this many full reads of events have unstored acknowledgements. That is more than one scheduler
/// keeps in memory, so a single stalled sink cannot reach it.
const MAX_UNSTORED_READS: usize = 8;

/// How long a reader waits for another's read in order to merge with it. That read may be failing for its own sinks.
const REJOIN_WAIT: Millis = 250;

pub type ReaderId = u64;

#[derive(Clone)]
pub struct Reader {
    /// The indexes of its members.
    pub members: Vec<usize>,
    position: ReadPosition,
    pub timer: PollTimer,
    /// The members in the read that is under way.
    reading: Option<Vec<usize>>,
    /// Its last read reached the end of the table, and it has not been held up since.
    is_at_end: bool,
}

impl Reader {
    pub fn new(members: Vec<usize>) -> Self {
        Self { members, position: ReadPosition::new(), timer: PollTimer::default(), reading: None, is_at_end: false }
    }

    /// When its next read is due, or when others stop waiting for the one that is under way.
    pub fn wake_at(&self) -> Millis {
        if self.is_reading() { self.timer.last_read + REJOIN_WAIT } else { self.timer.read_at }
    }

    fn is_reading(&self) -> bool {
        self.reading.is_some()
    }
}

impl<S: Clone> Router<S> {
    pub(super) fn add_reader(&mut self, reader: Reader) {
        self.last_reader += 1;
        self.readers.insert(self.last_reader, reader);
    }

    fn reader(&mut self, id: ReaderId) -> &mut Reader {
        self.readers.get_mut(&id).expect("a reader is removed only while it is idle")
    }

    /// Moves the `leaving` members to a reader of their own, at the same position.
    fn split(&mut self, id: ReaderId, leaving: Vec<usize>) {
        let reader = self.reader(id);
        if !leaving.is_empty() && leaving.len() < reader.members.len() {
            reader.members.retain(|member| !leaving.contains(member));
            let copy = Reader { members: leaving, is_at_end: false, ..reader.clone() };
            self.add_reader(copy);
        }
    }

    fn members_where(&mut self, id: ReaderId, mut is_chosen: impl FnMut(&mut Member<S>) -> bool) -> Vec<usize> {
        let members = self.readers[&id].members.iter().copied();
        members.filter(|&index| is_chosen(&mut self.members[index])).collect()
    }

    pub(super) fn start_reads(&mut self, now: Millis, commands: &mut Vec<Command<S>>) {
        let is_behind_on_acks = self.acks.len() >= MAX_UNSTORED_READS * self.settings.read_limit.events;
        if is_behind_on_acks || !self.lease_timer.is_valid(now) {
            return;
        }
        // A reader that splits off gets a higher id, and so its turn in the same pass.
        let is_due = |reader: &Reader| !reader.is_reading() && reader.timer.read_at <= now;
        let mut next = 0;
        while let Some((&id, _)) = self.readers.range(next..).find(|(_, reader)| is_due(reader)) {
            next = id + 1;
            if self.rejoin(now, id) {
                commands.extend(self.start_read(now, id).map(Command::Query));
            }
        }
    }

    /// Merges the readers that are at the end of the table. Returns `false` if this one has to wait for another's read.
    fn rejoin(&mut self, now: Millis, id: ReaderId) -> bool {
        let is_partner = |other: &ReaderId, reader: &Reader| *other != id && reader.is_at_end;
        if !self.readers[&id].is_at_end {
            return true;
        }
        let is_about_to_return = |reader: &Reader| reader.is_reading() && now - reader.timer.last_read < REJOIN_WAIT;
        if self.readers.iter().any(|(other, reader)| is_partner(other, reader) && is_about_to_return(reader)) {
            return false;
        }
        let idle = self.readers.extract_if(.., |other, reader| is_partner(other, reader) && !reader.is_reading());
        for (_, other) in Vec::from_iter(idle) {
            let reader = self.reader(id);
            reader.members.extend(other.members);
            reader.position.cursor.merge(&other.position.cursor);
        }
        true
    }

    fn start_read(&mut self, now: Millis, id: ReaderId) -> Option<Query<S>> {
        // A member that has gained shards needs the events that were passed over for it, from the start of the table.
        let gained = self.members_where(id, |member| std::mem::take(&mut member.has_gained_shards));
        if !gained.is_empty() {
            let others = self.readers[&id].members.iter().copied().filter(|member| !gained.contains(member));
            self.split(id, others.collect());
            self.reader(id).position.cursor.rewind();
            self.reader(id).is_at_end = false;
        }
        let serving = self.members_where(id, |member| member.scheduler.shards() != 0);
        let (ready, full): (Vec<_>, Vec<_>) = serving.into_iter().partition(|&index| {
            let scheduler = &mut self.members[index].scheduler;
            let has_room = scheduler.prepare_read(now);
            // Making room may have parked events.
            self.record_at = self.record_at.into_iter().chain(scheduler.record_at()).min();
            has_room
        });
        if ready.is_empty() || !full.is_empty() {
            self.reader(id).is_at_end = false;
            if !ready.iter().any(|&index| self.members[index].scheduler.is_starved()) {
                return None;
            }
            self.split(id, full);
        }

        let mut sinks = Vec::new();
        for &index in &ready {
            let Member { sink, scheduler, .. } = &mut self.members[index];
            let may_have_parked = scheduler.begin_read();
            sinks.push(ReadingSink { index, sink: sink.clone(), shards: scheduler.shards(), may_have_parked });
        }
        let position = self.readers[&id].position.clone();
        let in_memory = self.acks.had_by(&SinkSet::from_iter(ready.iter().copied()), position.readable_ids(now));
        let reader = self.reader(id);
        reader.timer.begin_read(now);
        reader.reading = Some(ready);
        Some(Query::Read(id, Read { position, now, limit: self.settings.read_limit, sinks, in_memory }))
    }

    pub(super) fn on_read(&mut self, now: Millis, id: ReaderId, routed: Routed) {
        let Routed { position, has_more, events, new_events, blocked_by_rollout } = routed;
        let next_read = if has_more { now } else { now + self.settings.poll };
        let reader = self.reader(id);
        let members = reader.reading.take().unwrap_or_default();
        reader.position = position;
        reader.is_at_end = !has_more && blocked_by_rollout.is_empty();
        reader.timer.on_read(events.len(), next_read);
        let has_events = !events.is_empty();
        self.acks.on_routed(now, events);
        let mut ahead = Vec::new();
        for (index, new_events) in members.into_iter().zip(new_events) {
            let member = &mut self.members[index];
            if new_events.filtered > 0 {
                member.unstored_shards |= member.scheduler.fetching_shards();
            } else if new_events.events.is_empty() && has_more && has_events {
                ahead.push(index);
            }
            let was_lingering = member.scheduler.linger_while(now, has_more && new_events.filtered > 0);
            if !new_events.events.is_empty() || was_lingering || member.lease.releasing() != 0 {
                self.changed.push(index);
            }
            member.scheduler.on_read(now, new_events);
        }
        // Members that had all of these events already would otherwise wait while the others read their backlog.
        self.split(id, ahead);
        self.split(id, blocked_by_rollout.iter().collect());
    }
}
