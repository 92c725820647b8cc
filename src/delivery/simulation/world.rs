//! Instances, a database and a sink, in made-up time.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use super::checker::Checker;
use super::database::Database;
use crate::config::{OnOutage, Retries};
use crate::delivery::lease::Ask;
use crate::delivery::member::{Member, Order, Report};
use crate::delivery::scheduler::{Command, Settings};
use crate::event::Event;
use crate::sink::{Capacity, Failure};
use crate::source::outbox::Cursor;
use crate::source::{BatchLimit, DeliveryState, Millis};

pub const START: Millis = 1_000_000;

/// What the sink does with a request.
pub struct Answer {
    pub accepts: bool,
    pub says: Result<(), Failure>,
    pub delay: Millis,
}

impl From<Result<(), Failure>> for Answer {
    fn from(says: Result<(), Failure>) -> Self {
        Self { accepts: says.is_ok(), says, delay: 0 }
    }
}

/// A defect, for the checker to find.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Defect {
    ReadsIgnoreParkedKeys,
    OpenWritersAreOverlooked,
    RefusalsCountAsAccepted,
    LeasesLapseEarly,
    LoadsForgetDeadKeys,
}

/// An order takes effect at one moment, and its instance hears of that at a later one.
enum Step {
    Act(Order),
    Hear(Report),
    Commit(i64),
    RollBack(i64),
}

struct Instance {
    member: Member,
    cursor: Cursor,
    frozen_until: Millis,
    is_leaving: bool,
}

type Sink = Box<dyn FnMut(Millis, &[Arc<Event>]) -> Answer>;

pub struct World {
    pub settings: Settings,
    pub term: Millis,
    pub defect: Option<Defect>,
    pub database: Database,
    pub database_down_until: Millis,
    pub checker: Checker,
    pub now: Millis,
    pub accepted_at: HashMap<i64, Millis>,
    pub requests: usize,
    /// By the id of the lease.
    instances: BTreeMap<i64, Instance>,
    sink: Sink,
    random: fastrand::Rng,
    agenda: BTreeMap<(Millis, u64), (i64, Step)>,
    next_id: i64,
}

impl World {
    /// With no instance yet.
    pub fn new<A: Into<Answer>>(
        seed: u64,
        capacity: Capacity,
        mut sink: impl FnMut(Millis, &[Arc<Event>]) -> A + 'static,
    ) -> Self {
        let settings = Settings {
            capacity,
            retries: Retries { max_attempts: 5, floor: Duration::from_secs(1), ceiling: Duration::from_mins(5) },
            on_outage: OnOutage::Wait,
            poll: 100,
            has_journal: false,
            chunk: BatchLimit { events: 8, bytes: 1000 },
        };
        Self {
            settings,
            term: 10_000,
            defect: None,
            database: Database::default(),
            database_down_until: 0,
            checker: Checker::default(),
            now: START,
            accepted_at: HashMap::new(),
            requests: 0,
            instances: BTreeMap::new(),
            sink: Box::new(move |now, events| sink(now, events).into()),
            random: fastrand::Rng::with_seed(seed),
            agenda: BTreeMap::new(),
            next_id: 1,
        }
    }

    pub fn instances(&self) -> Vec<i64> {
        self.instances.iter().filter(|(_, instance)| !instance.is_leaving).map(|(lease, _)| *lease).collect()
    }

    pub fn start(&mut self) -> i64 {
        let lease = self.random.i64(..);
        let member = Member::new(self.settings, lease, self.term);
        self.instances.insert(lease, Instance { member, cursor: Cursor::new(), frozen_until: 0, is_leaving: false });
        lease
    }

    /// What it had sent may still arrive.
    pub fn crash(&mut self, lease: i64) {
        self.instances.remove(&lease);
    }

    pub fn stop(&mut self, lease: i64) {
        let instance = self.instances.get_mut(&lease).unwrap();
        instance.is_leaving = true;
        instance.member.leave();
    }

    pub fn press(&mut self, lease: i64) {
        self.instances.get_mut(&lease).unwrap().member.on(self.now, Report::Pressed);
    }

    pub fn freeze(&mut self, lease: i64, duration: Millis) {
        self.instances.get_mut(&lease).unwrap().frozen_until = self.now + duration;
    }

    pub fn write(&mut self, key: i64) -> i64 {
        let id = self.begin(key).unwrap();
        self.commit(id);
        id
    }

    /// Does nothing while another transaction has the key locked.
    pub fn write_slowly(&mut self, key: i64, duration: Millis, commits: bool) {
        if let Some(id) = self.begin(key) {
            self.schedule(0, duration, if commits { Step::Commit(id) } else { Step::RollBack(id) });
        }
    }

    fn begin(&mut self, key: i64) -> Option<i64> {
        self.database.open.values().all(|open| *open != key).then(|| {
            self.database.open.insert(self.next_id, key);
            self.next_id += 1;
            self.next_id - 1
        })
    }

    fn commit(&mut self, id: i64) {
        let key = self.database.open.remove(&id).unwrap();
        self.database.pending.insert(id, key);
        self.database.newest_committed = self.database.newest_committed.max(id);
        self.checker.committed(id, key);
        self.instances.values_mut().take(1).for_each(|instance| instance.member.on_commit());
    }

    fn schedule(&mut self, lease: i64, delay: Millis, step: Step) {
        let longest = if self.random.u8(..10) == 0 { 40 } else { 4 };
        self.agenda.insert((self.now + delay + self.random.i64(0..longest), self.random.u64(..)), (lease, step));
    }

    pub fn run_for(&mut self, duration: Millis) {
        let end = self.now + duration;
        while self.now < end {
            let wake_at =
                Vec::from_iter(self.instances.keys().copied()).into_iter().filter_map(|lease| self.poll(lease)).min();
            let next_step = self.agenda.keys().next().map(|(time, _)| *time);
            self.now = [next_step, wake_at].into_iter().flatten().fold(end, Millis::min);
            if let Some(first) = self.agenda.first_entry().filter(|first| first.key().0 <= self.now) {
                let (lease, step) = first.remove();
                self.take(lease, step);
            }
        }
    }

    /// Takes an instance's orders, and says when to ask again.
    fn poll(&mut self, lease: i64) -> Option<Millis> {
        let now = self.now;
        let instance = self.instances.get_mut(&lease)?;
        if instance.frozen_until > now {
            return Some(instance.frozen_until);
        }
        let orders = Vec::from_iter(std::iter::from_fn(|| instance.member.next(now)));
        let mut wake_at = instance.member.wake_at(now);
        let is_finished = instance.member.is_finished(now);
        if is_finished && self.instances.remove(&lease).is_some_and(|evicted| !evicted.is_leaving) {
            self.start();
            wake_at = Some(now);
        }
        for order in orders {
            if let Order::Work(Command::Send(_, events)) = &order {
                self.checker.began(&ids(events));
            }
            self.schedule(lease, 0, Step::Act(order));
        }
        wake_at
    }

    fn take(&mut self, lease: i64, step: Step) {
        let needs_database = !matches!(step, Step::Hear(_) | Step::Act(Order::Work(Command::Send(..))));
        let frozen_until = self.instances.get(&lease).map_or(0, |instance| instance.frozen_until);
        let waits_until = frozen_until.max(if needs_database { self.database_down_until } else { 0 });
        match step {
            _ if waits_until > self.now => self.schedule(lease, waits_until - self.now, step),
            Step::Act(order) => self.act(lease, order),
            Step::Hear(report) => _ = self.instances.get_mut(&lease).map(|it| it.member.on(self.now, report)),
            Step::Commit(id) => self.commit(id),
            Step::RollBack(id) => _ = self.database.open.remove(&id),
        }
    }

    fn act(&mut self, lease: i64, order: Order) {
        let now = self.now;
        let mut delay = 0;
        let mut orphan = Cursor::new();
        let cursor = self.instances.get_mut(&lease).map_or(&mut orphan, |instance| &mut instance.cursor);
        let has = |defect| self.defect == Some(defect);
        // A write whose answer is lost is made again.
        let times = if self.random.u8(..20) == 0 { 2 } else { 1 };
        let report = match order {
            Order::Work(Command::Read(reading)) => {
                let overlooked = has(Defect::OpenWritersAreOverlooked).then(|| std::mem::take(&mut self.database.open));
                let mut fresh = self.database.read(cursor, &reading);
                self.database.open.extend(overlooked.into_iter().flatten());
                fresh.parked_keys.retain(|_| !has(Defect::ReadsIgnoreParkedKeys));
                Report::Read(fresh)
            }
            Order::Work(Command::Load(query)) => {
                let mut parked = self.database.load(&query);
                if let Some(keys) = parked.dead_keys.as_mut().filter(|_| has(Defect::LoadsForgetDeadKeys)) {
                    keys.clear();
                }
                Report::Loaded(parked)
            }
            Order::Work(Command::Record(_)) if !self.database.leases.contains_key(&lease) => Report::Evicted,
            Order::Work(Command::Record(record)) => {
                (0..times).for_each(|_| self.database.record(&record, &mut self.checker));
                cursor.release(record.passed.into_iter().chain(record.deliveries.iter().map(|it| it.event)));
                Report::Recorded
            }
            Order::Work(Command::Send(ticket, events)) => {
                self.requests += 1;
                let answer = (self.sink)(now, &events);
                if answer.accepts {
                    self.checker.accepted(&ids(&events));
                    events.iter().for_each(|event| _ = self.accepted_at.entry(event.id).or_insert(now));
                }
                delay = answer.delay;
                Report::Sent(ticket, if has(Defect::RefusalsCountAsAccepted) { Ok(()) } else { answer.says })
            }
            Order::Lease(Ask::Look) => Report::Shares(self.database.shares(now)),
            Order::Lease(Ask::LeaseRequest(request_lease)) => {
                let term = if has(Defect::LeasesLapseEarly) { self.term / 10 } else { self.term };
                let granted = (0..times).fold(None, |_, _| self.database.request_lease(now, term, request_lease));
                granted.map_or(Report::Evicted, Report::Granted)
            }
        };
        self.schedule(lease, delay, Step::Hear(report));
    }

    pub fn dead(&self) -> Vec<i64> {
        self.database.parked.values().filter(|it| it.state == DeliveryState::Dead).map(|it| it.event).collect()
    }

    pub fn is_settled(&self) -> bool {
        self.database.open.is_empty() && self.database.pending.len() == self.dead().len()
    }

    #[track_caller]
    pub fn assert_sound(&mut self) {
        self.checker.conclude();
        assert_eq!(self.checker.violations, []);
    }
}

fn ids(events: &[Arc<Event>]) -> Vec<i64> {
    events.iter().map(|event| event.id).collect()
}
