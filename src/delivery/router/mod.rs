//! Delivers one polled table to all of an instance's sinks. No I/O: it is told the time and the results of its
//! commands, and answers with further commands.
//!
//! Each sink has a `Member`, with its own scheduler and lease. The members share everything else, so that the
//! database's work does not grow with their number: `reading` shares the reads, `recording` and `acks` the
//! acknowledgements, and `leases` the statements that check and renew the leases.

mod acks;
mod leases;
mod reading;
mod recording;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use slab::Slab;

use super::clock::millis;
use super::scheduler::{self, FailedAttempt, RequestId, Reservation, Scheduler};
use crate::event::{Event, Shards};
use crate::sink::Outcome;
use crate::source::{PARKED_CHECK_INTERVAL, Parked, Read, Routed};
use crate::store::{Acknowledgements, BatchLimit, DueQuery, LeaseRequest, Millis, ShardAssignment, SinkCheck};
use acks::Acks;
use leases::{Lease, LeaseStep, LeaseTimer};
use reading::{Reader, ReaderId};

/// How long a router that is stopping, and has nothing left to record, waits to hand its leases back.
const HAND_BACK_TIMEOUT: Millis = 2000;

#[derive(Clone, Copy)]
pub struct Settings {
    pub instance: i64,
    /// How long a lease lasts.
    pub term: Millis,
    pub poll: Millis,
    pub read_limit: BatchLimit,
}

/// `S` is the caller's handle on a sink, and a `usize` is the index of a member.
pub enum Command<S> {
    Send(usize, S, RequestId, Vec<Arc<Event>>),
    Query(Query<S>),
}

/// A command that needs the database.
pub enum Query<S> {
    Load(usize, S, DueQuery),
    /// The id is that of the member's lease, since its index may be another's by the time of the report.
    Reserve(usize, i64, S, Reservation),
    Read(ReaderId, Read<S>),
    Record(Vec<S>, Acknowledgements),
    /// Finds out which sinks have parked events.
    CheckParked(Vec<S>),
    CheckLeases(Vec<S>),
    RequestLeases(Vec<(S, LeaseRequest)>),
}

/// The result of a request, and of each `Query` in the same order. The maps are by sink id.
pub enum Report {
    Sent(usize, RequestId, Outcome),
    Loaded(usize, Parked),
    Reserved(usize, i64, Millis),
    Read(ReaderId, Routed),
    Recorded,
    ParkedChecked(HashMap<i64, SinkCheck>),
    LeasesChecked(HashMap<i64, Vec<ShardAssignment>>),
    LeasesGranted(Vec<Shards>),
}

/// This instance's part in delivery to one sink. During a reload, a sink that has changed has two: the old one leaves,
/// and the new one takes each shard as it comes free.
struct Member<S> {
    sink: S,
    sink_id: i64,
    scheduler: Scheduler,
    lease: Lease,
    has_gained_shards: bool,
    /// The shards for which `Acks` may have acknowledgements of this member: unstored ones, and those being stored.
    unstored_shards: Shards,
    storing_shards: Shards,
    wake_at: Option<Millis>,
}

pub struct Router<S> {
    settings: Settings,
    members: Slab<Member<S>>,
    /// The members that may have commands. Only these are asked, so a report costs the same however many there are.
    changed: Vec<usize>,
    /// No later than the earliest `Member::wake_at`.
    members_wake_at: Option<Millis>,
    readers: BTreeMap<ReaderId, Reader>,
    last_reader: ReaderId,
    acks: Acks,
    /// No later than the earliest `Scheduler::record_at`.
    record_at: Option<Millis>,
    /// A shard is waiting to be released, so the next record leaves nothing for later.
    records_all: bool,
    /// The members whose schedulers have a record in the one that is being stored.
    recording: Option<Vec<usize>>,
    lease_timer: LeaseTimer,
    /// The members in the check or the request of leases that is under way.
    leasing: Vec<usize>,
    parked_check: ParkedCheck,
    is_stopping: bool,
    gives_up_at: Option<Millis>,
}

#[derive(Clone, Copy)]
enum ParkedCheck {
    DueAt(Millis),
    BeganAt(Millis),
}

impl<S> Member<S> {
    /// The shards that it cannot release yet. A router that is stopping does not wait for what it is fetching.
    fn busy_shards(&self, is_stopping: bool) -> Shards {
        let fetched = if is_stopping { 0 } else { self.scheduler.fetching_shards() };
        self.scheduler.busy_shards() | self.unstored_shards | self.storing_shards | fetched
    }
}

impl<S: Clone> Router<S> {
    pub fn new(settings: Settings) -> Self {
        Self {
            settings,
            members: Slab::new(),
            changed: Vec::new(),
            members_wake_at: None,
            readers: BTreeMap::new(),
            last_reader: 0,
            acks: Acks::default(),
            record_at: None,
            records_all: false,
            recording: None,
            lease_timer: LeaseTimer::new(settings.term),
            leasing: Vec::new(),
            parked_check: ParkedCheck::DueAt(0),
            is_stopping: false,
            gives_up_at: None,
        }
    }

    /// Starts delivery to sinks, each given with its id, the id of a new lease, and the settings of its scheduler.
    pub fn add(&mut self, sinks: impl IntoIterator<Item = (S, i64, i64, scheduler::Settings)>) {
        let member = |(sink, sink_id, lease, settings): (S, i64, i64, _)| Member {
            sink,
            sink_id,
            scheduler: Scheduler::new(settings, lease.cast_unsigned()),
            lease: Lease::new(lease),
            has_gained_shards: false,
            unstored_shards: 0,
            storing_shards: 0,
            wake_at: None,
        };
        let members = Vec::from_iter(sinks.into_iter().map(|sink| self.members.insert(member(sink))));
        if !members.is_empty() {
            self.add_reader(Reader::new(members));
            self.lease_timer.check_now();
        }
    }

    /// The chosen sinks finish their requests in flight, record them, and hand each shard back as it comes free.
    pub fn remove(&mut self, is_chosen: impl Fn(&S) -> bool) {
        for (index, member) in self.members.iter_mut().filter(|(_, member)| is_chosen(&member.sink)) {
            member.lease.leave();
            self.changed.push(index);
            self.lease_timer.request_now();
        }
    }

    /// Removes every sink, for good.
    pub fn stop(&mut self) {
        self.is_stopping = true;
        self.lease_timer.stop_checking();
        self.remove(|_| true);
    }

    pub fn has_stopped(&self, now: Millis) -> bool {
        self.is_stopping && self.members.is_empty() || self.gives_up_at.is_some_and(|time| time <= now)
    }

    /// The requests that end all of its leases at once, for a router that cannot go on.
    pub fn abandon(self) -> Vec<(S, LeaseRequest)> {
        self.members.into_iter().map(|(_, member)| (member.sink, LeaseRequest::ending(member.lease.id))).collect()
    }

    fn sinks(&self) -> Vec<S> {
        self.members.iter().map(|(_, member)| member.sink.clone()).collect()
    }

    /// Adds what is to be done now to `commands`. Call it after anything has happened, and at `wake_at`.
    pub fn poll(&mut self, now: Millis, commands: &mut Vec<Command<S>>) {
        if self.members_wake_at.take_if(|time| *time <= now).is_some() {
            let timers = self.members.iter().filter_map(|(index, member)| Some((index, member.wake_at?)));
            self.changed.extend(timers.clone().filter(|(_, time)| *time <= now).map(|(index, _)| index));
            self.members_wake_at = timers.map(|(_, time)| time).filter(|&time| now < time).min();
        }
        loop {
            while let Some(index) = self.changed.pop() {
                self.poll_member(now, index, commands);
            }
            commands.extend(self.start_record(now).map(Command::Query));
            self.start_reads(now, commands);
            if self.changed.is_empty() {
                break;
            }
        }
        if self.members.is_empty() {
            return;
        }
        commands.extend(self.start_lease_step(now).map(Command::Query));
        if !self.is_stopping && matches!(self.parked_check, ParkedCheck::DueAt(time) if time <= now) {
            self.parked_check = ParkedCheck::BeganAt(now);
            commands.push(Command::Query(Query::CheckParked(self.sinks())));
        }
        if self.is_stopping && !self.members.iter().any(|(_, member)| member.scheduler.is_sending()) {
            // After a whole term without the database, the leases have lapsed and a record may be void.
            let is_busy = self.members.iter().any(|(_, member)| member.busy_shards(true) != 0);
            let timeout = if is_busy { self.settings.term.max(HAND_BACK_TIMEOUT) } else { HAND_BACK_TIMEOUT };
            self.gives_up_at = self.gives_up_at.into_iter().chain([now + timeout]).min();
        }
    }

    fn poll_member(&mut self, now: Millis, index: usize, commands: &mut Vec<Command<S>>) {
        let Some(member) = self.members.get_mut(index) else { return };
        let served = member.lease.served();
        if served & !member.scheduler.shards() != 0 {
            member.has_gained_shards = true;
            for reader in self.readers.values_mut().filter(|reader| reader.members.contains(&index)) {
                reader.timer.read_at = 0;
            }
        }
        member.scheduler.set_shards(now, served);
        for event in member.scheduler.take_dropped() {
            self.acks.on_dropped(now, index, event);
        }
        while self.lease_timer.is_valid(now)
            && let Some(command) = member.scheduler.next_command(now)
        {
            commands.push(match command {
                scheduler::Command::Send(request_id, events) => {
                    Command::Send(index, member.sink.clone(), request_id, events)
                }
                scheduler::Command::Reserve(reservation) => {
                    Command::Query(Query::Reserve(index, member.lease.id, member.sink.clone(), reservation))
                }
                scheduler::Command::Load(query) => Command::Query(Query::Load(index, member.sink.clone(), query)),
            });
        }
        member.wake_at = member.scheduler.wake_at(now);
        self.members_wake_at = self.members_wake_at.into_iter().chain(member.wake_at).min();
        self.record_at = self.record_at.into_iter().chain(member.scheduler.record_at()).min();
        let releasing = member.lease.releasing();
        self.records_all |= releasing & member.unstored_shards != 0;
        if releasing != 0 && releasing & !member.busy_shards(self.is_stopping) != 0 {
            self.lease_timer.request_now();
        }
    }

    /// The next time at which `poll` may have a command, without any report.
    pub fn wake_at(&self, now: Millis) -> Option<Millis> {
        let reads = self.readers.values().map(Reader::wake_at);
        let parked_check = if let ParkedCheck::DueAt(time) = self.parked_check { Some(time) } else { None };
        let others = [
            self.members_wake_at,
            self.record_at,
            self.acks.due(),
            self.lease_timer.wake_at(),
            parked_check,
            self.gives_up_at,
        ];
        reads.chain(others.into_iter().flatten()).filter(|&time| now < time && time < Millis::MAX).min()
    }

    /// If the report is of a request, returns its sink and the attempts that failed.
    pub fn on(&mut self, now: Millis, report: Report) -> Option<(&S, Vec<FailedAttempt>)> {
        match report {
            Report::Sent(index, request_id, outcome) => {
                self.changed.push(index);
                let member = &mut self.members[index];
                return Some((&member.sink, member.scheduler.on_sent(now, request_id, &outcome)));
            }
            // Their members may be gone, and the next owners of their shards will fetch the events again.
            Report::Loaded(..) | Report::Read(..) if self.is_stopping => {}
            Report::Loaded(index, parked) => {
                self.changed.push(index);
                self.members[index].scheduler.on_loaded(now, parked);
            }
            Report::Reserved(index, lease, wait) => {
                if let Some(member) = self.members.get_mut(index).filter(|member| member.lease.id == lease) {
                    self.changed.push(index);
                    member.scheduler.on_reserved(now, wait);
                }
            }
            Report::Read(reader, routed) => self.on_read(now, reader, routed),
            Report::Recorded => self.on_recorded(now),
            Report::ParkedChecked(checks) => self.on_parked_checked(now, &checks),
            Report::LeasesChecked(assignments) => self.on_leases_checked(now, &assignments),
            Report::LeasesGranted(shards) => self.on_leases_granted(shards),
        }
        None
    }

    /// Returns whether `on_commit` would change anything.
    pub fn awaits_commit(&self) -> bool {
        self.readers.values().any(|reader| reader.timer.awaits_commit())
    }

    /// This process has written events, so they need not wait for the next poll.
    pub fn on_commit(&mut self) {
        for reader in self.readers.values_mut() {
            reader.timer.on_commit();
        }
    }

    #[cfg(test)]
    pub fn spill_all(&mut self, now: Millis) {
        for (index, member) in &mut self.members {
            member.scheduler.spill_all(now);
            self.changed.push(index);
        }
    }

    #[cfg(test)]
    pub fn reader_count(&self) -> usize {
        self.readers.len()
    }

    fn on_parked_checked(&mut self, now: Millis, checks: &HashMap<i64, SinkCheck>) {
        let (ParkedCheck::BeganAt(began_at) | ParkedCheck::DueAt(began_at)) = self.parked_check;
        self.parked_check = ParkedCheck::DueAt(now + millis(PARKED_CHECK_INTERVAL));
        for (index, member) in &mut self.members {
            member.scheduler.on_check(now, began_at, checks.get(&member.sink_id).copied().unwrap_or_default());
            self.changed.push(index);
        }
    }

    fn start_lease_step(&mut self, now: Millis) -> Option<Query<S>> {
        let step = self.lease_timer.next(now)?;
        self.leasing = self.members.iter().map(|(index, _)| index).collect();
        if step == LeaseStep::Check {
            return Some(Query::CheckLeases(self.sinks()));
        }
        let request = |(_, member): (usize, &mut Member<S>)| {
            let busy = if member.lease.releasing() == 0 { 0 } else { member.busy_shards(self.is_stopping) };
            (member.sink.clone(), member.lease.request(busy))
        };
        Some(Query::RequestLeases(self.members.iter_mut().map(request).collect()))
    }

    fn on_leases_checked(&mut self, now: Millis, assignments: &HashMap<i64, Vec<ShardAssignment>>) {
        let mut awaits_shards = false;
        for index in std::mem::take(&mut self.leasing) {
            let Member { lease, sink_id, .. } = &mut self.members[index];
            awaits_shards |=
                lease.on_assignments(self.settings.instance, assignments.get(sink_id).map_or(&[], |it| it));
            if lease.has_request() {
                self.lease_timer.request_now();
            }
            self.changed.extend((lease.releasing() != 0).then_some(index));
        }
        self.lease_timer.on_checked(now, awaits_shards);
        if self.is_stopping {
            self.lease_timer.stop_checking();
        }
    }

    fn on_leases_granted(&mut self, granted: Vec<Shards>) {
        self.lease_timer.on_granted();
        for (index, shards) in std::mem::take(&mut self.leasing).into_iter().zip(granted) {
            let lease = &mut self.members[index].lease;
            if lease.is_ending() {
                self.members.remove(index);
                for reader in self.readers.values_mut() {
                    reader.members.retain(|member| *member != index);
                }
            } else {
                lease.on_granted(shards);
                self.changed.push(index);
            }
        }
        self.readers.retain(|_, reader| !reader.members.is_empty());
    }
}
