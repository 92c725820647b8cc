//! Keeps a sink within its `rate`. Each request takes a permit, which is valid from a certain time on.
//!
//! All schedulers of a sink, for any source and on any instance, reserve their permits from one timeline in the
//! database, a short span at a time. A request never waits once it is built, since its lease might end meanwhile.

use std::collections::VecDeque;
use std::time::Duration;

use super::key_queues::Origin;
use super::{Command, Scheduler};
use crate::store::Millis;

/// One reservation covers at most this long, or one request.
const LONGEST_SPAN: Duration = Duration::from_millis(100);
/// How many schedulers can wait for their turn. A later reservation must be from a lower rate, or a clock that was ahead.
const MAX_WAITING: u32 = 256;
/// A permit that is used later than this would crowd the requests after it.
const SLACK: Millis = 25;
/// The last permit lasts longer, so that a scheduler which always wakes late can still send.
const LAST_SLACK: Millis = 500;

#[derive(Clone, Copy)]
pub struct Reservation {
    pub span: Duration,
    pub horizon: Duration,
}

pub struct Permits {
    interval: Duration,
    /// When each permit becomes valid, in order.
    times: VecDeque<Millis>,
    /// How many permits the last reservation was for.
    reserved: u32,
    is_reserving: bool,
}

impl Permits {
    pub fn new(interval: Duration) -> Self {
        Self { interval, times: VecDeque::new(), reserved: 0, is_reserving: false }
    }

    pub fn has_valid(&mut self, now: Millis) -> bool {
        while let Some(time) = self.times.front()
            && now - time > if self.times.len() > 1 { SLACK } else { LAST_SLACK }
        {
            self.times.pop_front();
        }
        self.next_at().is_some_and(|time| time <= now)
    }

    pub fn take(&mut self) {
        self.times.pop_front();
    }

    pub fn next_at(&self) -> Option<Millis> {
        self.times.front().copied()
    }
}

impl Scheduler {
    /// Reserves permits for the events in memory, early enough that the last reservation does not run out first.
    pub(super) fn reserve(&mut self, now: Millis) -> Option<Command> {
        let permits =
            self.permits.as_mut().filter(|it| !it.is_reserving && it.times.len() <= it.reserved as usize / 2)?;
        let is_ready = self.ready.iter().any(|ready| !ready.keys.is_empty() && ready.may_send(now));
        if !is_ready || self.requests.len() >= self.settings.capacity.concurrency {
            return None;
        }
        let in_memory: usize =
            [Origin::Fresh, Origin::Untried, Origin::Retry].map(|it| self.queues.len(it)).iter().sum();
        let in_flight: usize = self.requests.values().map(|request| request.event_count).sum();
        let requests = in_memory.saturating_sub(in_flight).div_ceil(self.settings.capacity.batch);
        let wanted = requests.checked_sub(permits.times.len()).filter(|wanted| *wanted > 0)?;
        let longest = LONGEST_SPAN.max(permits.interval);
        permits.reserved = (longest.as_micros() / permits.interval.as_micros()).min(wanted as u128) as u32;
        permits.is_reserving = true;
        Some(Command::Reserve(Reservation {
            span: permits.interval * permits.reserved,
            horizon: longest * MAX_WAITING,
        }))
    }

    /// The reserved span begins `wait` from now.
    pub fn on_reserved(&mut self, now: Millis, wait: Millis) {
        let Some(permits) = &mut self.permits else { return };
        permits.is_reserving = false;
        // After a very slow answer, at least the last permit has to be valid.
        let start = (now + wait.max(SLACK - LAST_SLACK)).max(permits.times.back().copied().unwrap_or(0));
        let offsets = (0..permits.reserved).map(|count| (permits.interval * count).as_millis() as Millis);
        permits.times.extend(offsets.map(|offset| start + offset));
    }
}
