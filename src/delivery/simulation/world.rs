//! Instances, a database and sinks, in simulated time.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use super::checker::{Checker, Violation};
use super::database::Database;
use crate::config::{OnOutage, Retries};
use crate::delivery::router::{self, Command, Report, Router};
use crate::delivery::scheduler::Settings;
use crate::event::Event;
use crate::sink::{Capacity, Failure, Outcome};
use crate::store::{BatchLimit, Millis};

pub const START: Millis = 1_000_000;

/// What a sink does with a request.
pub struct Answer {
    /// Whether it applies all of the events. With `Outcome::Each`, it applies those that it says it has accepted.
    pub accepts: bool,
    pub says: Outcome,
    pub delay: Millis,
}

impl From<Result<(), Failure>> for Answer {
    fn from(says: Result<(), Failure>) -> Self {
        Self { accepts: says.is_ok(), says: Outcome::All(says), delay: 0 }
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

/// A command takes effect at one moment, and its instance hears of that at a later one.
enum Step {
    Act(Command<i64>),
    /// `None` tells the instance that it has been evicted.
    Hear(Option<Report>),
    Commit(i64),
    RollBack(i64),
}

struct Instance {
    router: Router<i64>,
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
    pub reuses_ids: bool,
    /// One for each sink.
    checkers: Vec<Checker>,
    pub now: Millis,
    /// For the first sink.
    pub accepted_at: HashMap<i64, Millis>,
    pub requests: usize,
    /// How many commands have needed the database.
    pub queries: usize,
    /// By id, which is also that of the instance's first lease on the first sink.
    instances: BTreeMap<i64, Instance>,
    sinks: Vec<Sink>,
    random: fastrand::Rng,
    agenda: BTreeMap<(Millis, u64), (i64, Step)>,
    next_id: i64,
}

impl World {
    /// With no instance yet.
    pub fn new<A: Into<Answer>>(
        seed: u64,
        capacity: Capacity,
        sink: impl FnMut(Millis, &[Arc<Event>]) -> A + 'static,
    ) -> Self {
        let settings = Settings {
            capacity,
            retries: Retries { max_attempts: 5, floor: Duration::from_secs(1), ceiling: Duration::from_mins(5) },
            on_outage: OnOutage::Wait,
            has_journal: false,
            chunk: BatchLimit { events: 8, bytes: 1000 },
        };
        let mut world = Self {
            settings,
            term: 10_000,
            defect: None,
            database: Database::default(),
            database_down_until: 0,
            checkers: Vec::new(),
            reuses_ids: false,
            queries: 0,
            now: START,
            accepted_at: HashMap::new(),
            requests: 0,
            instances: BTreeMap::new(),
            sinks: Vec::new(),
            random: fastrand::Rng::with_seed(seed),
            agenda: BTreeMap::new(),
            next_id: 1,
        };
        world.add_sink(|_| true, sink);
        world
    }

    /// Call it before any instance starts. `wants` is given an event's id.
    pub fn add_sink<A: Into<Answer>>(
        &mut self,
        wants: impl Fn(i64) -> bool + 'static,
        mut sink: impl FnMut(Millis, &[Arc<Event>]) -> A + 'static,
    ) {
        self.database.wants.push(Box::new(wants));
        self.sinks.push(Box::new(move |now, events| sink(now, events).into()));
        self.checkers.push(Checker::default());
    }

    pub fn instances(&self) -> Vec<i64> {
        self.instances.iter().filter(|(_, instance)| !instance.is_leaving).map(|(lease, _)| *lease).collect()
    }

    pub fn start(&mut self) -> i64 {
        let id = self.random.i64(..i64::MAX / 2);
        let Self { term, reuses_ids, settings, .. } = *self;
        let mut router =
            Router::new(router::Settings { instance: id, term, poll: 100, chunk: settings.chunk, reuses_ids });
        router.add((0..self.sinks.len() as i64).map(|sink| (sink, sink, id + sink, settings)));
        self.instances.insert(id, Instance { router, frozen_until: 0, is_leaving: false });
        id
    }

    /// What it had sent may still arrive.
    pub fn crash(&mut self, lease: i64) {
        self.instances.remove(&lease);
    }

    pub fn stop(&mut self, lease: i64) {
        let instance = self.instances.get_mut(&lease).unwrap();
        instance.is_leaving = true;
        instance.router.stop();
    }

    pub fn force_spill(&mut self, lease: i64) {
        self.instances.get_mut(&lease).unwrap().router.spill_all(self.now);
    }

    /// Restarts one sink of an instance, as a reload that changes it does.
    pub fn restart_sink(&mut self, instance: i64, sink: i64) {
        let router = &mut self.instances.get_mut(&instance).unwrap().router;
        router.remove(|it| *it == sink);
        router.add([(sink, sink, self.random.i64(..), self.settings)]);
    }

    pub fn readers(&self, instance: i64) -> usize {
        self.instances[&instance].router.reader_count()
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
        for (checker, _) in self.checkers.iter_mut().zip(&self.database.wants).filter(|(_, wants)| wants(id)) {
            checker.committed(id, key);
        }
        if let Some(instance) = self.instances.values_mut().next() {
            instance.router.on_commit();
        }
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

    /// Takes an instance's commands, and says when to ask again.
    fn poll(&mut self, lease: i64) -> Option<Millis> {
        let now = self.now;
        let instance = self.instances.get_mut(&lease)?;
        if instance.frozen_until > now {
            return Some(instance.frozen_until);
        }
        let mut commands = Vec::new();
        instance.router.poll(now, &mut commands);
        let wake_at = instance.router.wake_at(now);
        if instance.router.has_stopped(now) {
            self.instances.remove(&lease);
        }
        for command in commands {
            if let Command::Send(_, sink, _, events) = &command {
                self.checkers[*sink as usize].began(&ids(events));
            }
            self.schedule(lease, 0, Step::Act(command));
        }
        wake_at
    }

    fn take(&mut self, lease: i64, step: Step) {
        let needs_database = !matches!(step, Step::Hear(_) | Step::Act(Command::Send(..)));
        let frozen_until = self.instances.get(&lease).map_or(0, |instance| instance.frozen_until);
        let waits_until = frozen_until.max(if needs_database { self.database_down_until } else { 0 });
        match step {
            _ if waits_until > self.now => self.schedule(lease, waits_until - self.now, step),
            Step::Act(command) => self.act(lease, command),
            Step::Hear(Some(report)) => _ = self.instances.get_mut(&lease).map(|it| it.router.on(self.now, report)),
            Step::Hear(None) => {
                let Some(evicted) = self.instances.remove(&lease) else { return };
                self.schedule(lease, 0, Step::Act(Command::RequestLeases(evicted.router.abandon())));
                if !evicted.is_leaving {
                    self.start();
                }
            }
            Step::Commit(id) => self.commit(id),
            Step::RollBack(id) => _ = self.database.open.remove(&id),
        }
    }

    fn act(&mut self, instance: i64, command: Command<i64>) {
        let now = self.now;
        let mut delay = 0;
        let has = |defect| self.defect == Some(defect);
        // A write whose answer is lost is made again.
        let times = if self.random.u8(..20) == 0 { 2 } else { 1 };
        self.queries += usize::from(!matches!(command, Command::Send(..)));
        let report = match command {
            Command::Read(reader, read) => {
                let overlooked = has(Defect::OpenWritersAreOverlooked).then(|| std::mem::take(&mut self.database.open));
                let mut routed = self.database.read(&read);
                self.database.open.extend(overlooked.into_iter().flatten());
                for fresh in routed.fresh.iter_mut().filter(|_| has(Defect::ReadsIgnoreParkedKeys)) {
                    fresh.parked_keys.clear();
                }
                Some(Report::Read(reader, routed))
            }
            Command::Load(member, sink, query) => {
                let mut parked = self.database.load(sink, &query);
                if let Some(keys) = parked.dead_keys.as_mut().filter(|_| has(Defect::LoadsForgetDeadKeys)) {
                    keys.clear();
                }
                Some(Report::Loaded(member, parked))
            }
            Command::Record(_, record) => {
                (0..times).all(|_| self.database.record(&record, &mut self.checkers)).then_some(Report::Recorded)
            }
            Command::Send(member, sink, ticket, events) => {
                self.requests += 1;
                let answer = self.sinks[sink as usize](now, &events);
                let is_applied =
                    |at: &usize| answer.accepts || matches!(&answer.says, Outcome::Each(it) if it[*at].is_ok());
                let applied = Vec::from_iter((0..events.len()).filter(is_applied).map(|at| events[at].id));
                self.checkers[sink as usize].accepted(&applied);
                for &id in applied.iter().filter(|_| sink == 0) {
                    self.accepted_at.entry(id).or_insert(now);
                }
                delay = answer.delay;
                let says = if has(Defect::RefusalsCountAsAccepted) { Outcome::All(Ok(())) } else { answer.says };
                Some(Report::Sent(member, ticket, says))
            }
            Command::CheckParked(_) => Some(Report::ParkedChecked(self.database.earliest_due())),
            Command::CheckLeases(_) => Some(Report::LeasesChecked(self.database.assignments(now))),
            Command::RequestLeases(requests) => {
                let expiry = now + if has(Defect::LeasesLapseEarly) { self.term / 10 } else { self.term };
                let granted =
                    (0..times).fold(None, |_, _| self.database.request_leases(instance, [now, expiry], &requests));
                granted.map(Report::LeasesGranted)
            }
        };
        self.schedule(instance, delay, Step::Hear(report));
    }

    /// The dead letters of the first sink.
    pub fn dead(&self) -> Vec<i64> {
        self.database.dead(0).map(|it| it.event).collect()
    }

    /// Call it once faults have stopped, and there has been time to recover.
    pub fn violations(&mut self) -> Vec<Violation> {
        let mut violations = Vec::new();
        for checker in &mut self.checkers {
            checker.conclude();
            violations.append(&mut checker.violations);
        }
        violations
    }

    #[track_caller]
    pub fn assert_sound(&mut self) {
        assert_eq!(self.violations(), []);
    }
}

fn ids(events: &[Arc<Event>]) -> Vec<i64> {
    events.iter().map(|event| event.id).collect()
}
