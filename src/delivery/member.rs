//! One instance's part in delivery to one sink: a scheduler, confined to the shards of a lease. It
//! does no I/O and reads no clock: it is told of results and of the time, and answers with commands.

use super::lease::{Ask, Lease};
use super::scheduler::{Command, FailedAttempt, Scheduler, Settings, Ticket};
use crate::event::Shards;
use crate::sink::Failure;
use crate::source::{Fresh, Millis, Parked, ShardAssignment};

/// How long one that has nothing left to record waits to hand its lease back.
const FAREWELL: Millis = 2000;

pub enum Order {
    Work(Command),
    Lease(Ask),
}

pub enum Report {
    Sent(Ticket, Result<(), Failure>),
    Read(Fresh),
    Loaded(Parked),
    Recorded,
    /// The capture cannot keep the events that it has handed out any longer.
    Pressed,
    Shares(Vec<ShardAssignment>),
    Granted(Shards),
    /// Others have taken the lease for lapsed. What this member knows is void.
    Evicted,
}

pub struct Member {
    lease: Lease,
    scheduler: Scheduler,
    is_leaving: bool,
    is_evicted: bool,
    gives_up_at: Option<Millis>,
}

impl Member {
    pub fn new(settings: Settings, lease: i64, term: Millis) -> Self {
        let scheduler = Scheduler::new(settings, lease.cast_unsigned());
        Self { lease: Lease::new(lease, term), scheduler, is_leaving: false, is_evicted: false, gives_up_at: None }
    }

    /// Call until it gives `None`, after anything has happened and at `wake_at`.
    pub fn next(&mut self, now: Millis) -> Option<Order> {
        if self.is_evicted {
            return None;
        }
        self.scheduler.serve(self.lease.served());
        if self.is_leaving && !self.scheduler.is_sending() {
            // After a whole term without the database, the lease has lapsed and a record may be void.
            let patience = if self.scheduler.busy_shards() == 0 { FAREWELL } else { self.lease.term.max(FAREWELL) };
            self.gives_up_at = Some(self.gives_up_at.unwrap_or(Millis::MAX).min(now + patience));
        }
        match self.lease.next(now, || self.scheduler.busy_shards()) {
            Some(ask) => Some(Order::Lease(ask)),
            None if self.lease.is_valid(now) => self.scheduler.next(now).map(Order::Work),
            None => self.scheduler.record(now).map(Order::Work),
        }
    }

    pub fn wake_at(&self, now: Millis) -> Option<Millis> {
        let times = self.scheduler.times().chain(self.lease.wake_at()).chain(self.gives_up_at);
        times.filter(|&time| now < time && time < Millis::MAX).min()
    }

    /// Gives the events that a failed request has set back.
    pub fn on(&mut self, now: Millis, report: Report) -> Vec<FailedAttempt> {
        match report {
            Report::Sent(ticket, outcome) => return self.scheduler.on_sent(now, ticket, outcome.as_ref().copied()),
            Report::Read(fresh) => self.scheduler.on_read(now, fresh),
            Report::Loaded(parked) => self.scheduler.on_loaded(now, parked),
            Report::Recorded => self.scheduler.on_recorded(now),
            Report::Pressed => self.scheduler.spill_all(now),
            Report::Shares(shares) => self.lease.on_shares(now, &shares),
            Report::Granted(shards) => self.lease.on_granted(shards),
            Report::Evicted => self.is_evicted = true,
        }
        Vec::new()
    }

    /// Finishes the requests in flight, records them, and hands each shard back as it comes free.
    pub fn leave(&mut self) {
        self.is_leaving = true;
        self.lease.leave();
        self.scheduler.drain();
    }

    pub fn is_finished(&self, now: Millis) -> bool {
        self.is_evicted || self.lease.has_ended() || self.gives_up_at.is_some_and(|time| time <= now)
    }

    /// Whether `on_commit` would change anything.
    pub fn awaits_commit(&self) -> bool {
        self.scheduler.awaits_commit()
    }

    pub fn on_commit(&mut self) {
        self.scheduler.on_commit();
    }
}
