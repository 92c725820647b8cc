//! The simulation harness: a discrete-event loop that runs Afterword instances (one router each) against a database and
//! sinks. Tests use it to write events, and to start, stop, freeze and crash instances.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use super::checker::{Checker, Violation};
use super::database::Database;
use crate::config::{OnOutage, Retries, RetryLimit};
use crate::delivery::router::{self, Command, Query, Report, Router};
use crate::delivery::scheduler::Settings;
use crate::event::Event;
use crate::sink::{Capacity, Failure, Outcome};
use crate::store::{BatchLimit, Millis};

pub const START: Millis = 1_000_000;

/// How a simulated sink responds to a request.
pub struct Answer {
    /// Whether the sink applies all events, whatever it reports. If not, it applies those that `Outcome::Each` accepts.
    pub applies_all: bool,
    pub outcome: Outcome,
    pub delay: Millis,
}

impl From<Result<(), Failure>> for Answer {
    fn from(outcome: Result<(), Failure>) -> Self {
        Self { applies_all: outcome.is_ok(), outcome: Outcome::All(outcome), delay: 0 }
    }
}

/// A bug that is planted on purpose, to prove that the checker detects it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Defect {
    ReadsIgnoreParkedKeys,
    ReadsIgnoreOpenTransactions,
    FailuresCountAsAccepted,
    LeasesLapseEarly,
    LoadsForgetDeadKeys,
}

/// Something scheduled. A command takes effect in one step, and its instance receives the result in a later one.
enum Step {
    Execute(Command<i64>),
    /// `None` tells the instance that it has lost its leases.
    Receive(Option<Report>),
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
    /// One for each sink.
    checkers: Vec<Checker>,
    pub now: Millis,
    /// When the first sink first accepted each event.
    pub accepted_at: HashMap<i64, Millis>,
    pub requests: usize,
    /// How many commands have needed the database.
    pub queries: usize,
    /// By id, which is also that of the instance's first lease on the first sink.
    instances: BTreeMap<i64, Instance>,
    sinks: Vec<Sink>,
    random: fastrand::Rng,
    steps: BTreeMap<(Millis, u64), (i64, Step)>,
    next_id: i64,
}

impl World {
    /// Creates a world with one sink and no running instance.
    pub fn new<A: Into<Answer>>(
        seed: u64,
        capacity: Capacity,
        sink: impl FnMut(Millis, &[Arc<Event>]) -> A + 'static,
    ) -> Self {
        let settings = Settings {
            capacity,
            retries: Retries {
                limit: RetryLimit::Attempts(5),
                floor: Duration::from_secs(1),
                ceiling: Duration::from_mins(5),
            },
            on_outage: OnOutage::Wait,
            request_interval: None,
            has_journal: false,
            read_limit: BatchLimit { events: 8, bytes: 1000 },
        };
        let mut world = Self {
            settings,
            term: 10_000,
            defect: None,
            database: Database::default(),
            database_down_until: 0,
            checkers: Vec::new(),
            queries: 0,
            now: START,
            accepted_at: HashMap::new(),
            requests: 0,
            instances: BTreeMap::new(),
            sinks: Vec::new(),
            random: fastrand::Rng::with_seed(seed),
            steps: BTreeMap::new(),
            next_id: 1,
        };
        world.add_sink(|_| true, sink);
        world
    }

    /// Must be called before any instance starts. `wants` is the sink filter, and is given an event's id.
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
        self.instances.iter().filter(|(_, instance)| !instance.is_leaving).map(|(id, _)| *id).collect()
    }

    pub fn start(&mut self) -> i64 {
        let id = self.random.i64(..i64::MAX / 2);
        let Self { term, settings, .. } = *self;
        let mut router =
            Router::new(router::Settings { instance: id, term, poll: 100, read_limit: settings.read_limit });
        router.add((0..self.sinks.len() as i64).map(|sink| (sink, sink, id + sink, settings)));
        self.instances.insert(id, Instance { router, frozen_until: 0, is_leaving: false });
        id
    }

    /// The commands that the instance had already issued may still take effect.
    pub fn crash(&mut self, id: i64) {
        self.instances.remove(&id);
    }

    pub fn stop(&mut self, id: i64) {
        let instance = self.instances.get_mut(&id).unwrap();
        instance.is_leaving = true;
        instance.router.stop();
    }

    pub fn force_spill(&mut self, id: i64) {
        self.instances.get_mut(&id).unwrap().router.spill_all(self.now);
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

    pub fn freeze(&mut self, id: i64, duration: Millis) {
        self.instances.get_mut(&id).unwrap().frozen_until = self.now + duration;
    }

    pub fn write(&mut self, key: i64) -> i64 {
        let id = self.begin(key).unwrap();
        self.commit(id);
        id
    }

    pub fn write_all(&mut self, keys: impl IntoIterator<Item = i64>) -> Vec<i64> {
        keys.into_iter().map(|key| self.write(key)).collect()
    }

    /// Writes an event for each key, and runs for `pause` after each. Returns each event's id and time of writing.
    pub fn write_paced(&mut self, keys: impl IntoIterator<Item = i64>, pause: Millis) -> Vec<(i64, Millis)> {
        let mut written = Vec::new();
        for key in keys {
            written.push((self.write(key), self.now));
            self.run_for(pause);
        }
        written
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

    fn schedule(&mut self, id: i64, delay: Millis, step: Step) {
        let longest = if self.random.u8(..10) == 0 { 40 } else { 4 };
        self.steps.insert((self.now + delay + self.random.i64(0..longest), self.random.u64(..)), (id, step));
    }

    pub fn run_for(&mut self, duration: Millis) {
        let end = self.now + duration;
        while self.now < end {
            let wake_at =
                Vec::from_iter(self.instances.keys().copied()).into_iter().filter_map(|id| self.poll(id)).min();
            let next_step = self.steps.keys().next().map(|(time, _)| *time);
            self.now = [next_step, wake_at].into_iter().flatten().fold(end, Millis::min);
            if let Some(first) = self.steps.first_entry().filter(|first| first.key().0 <= self.now) {
                let (id, step) = first.remove();
                self.run_step(id, step);
            }
        }
    }

    /// Schedules an instance's commands, and returns when to poll it again.
    fn poll(&mut self, id: i64) -> Option<Millis> {
        let now = self.now;
        let instance = self.instances.get_mut(&id)?;
        if instance.frozen_until > now {
            return Some(instance.frozen_until);
        }
        let mut commands = Vec::new();
        instance.router.poll(now, &mut commands);
        let wake_at = instance.router.wake_at(now);
        if instance.router.has_stopped(now) {
            self.instances.remove(&id);
        }
        for command in commands {
            if let Command::Send(_, sink, _, events) = &command {
                self.checkers[*sink as usize].began(&Vec::from_iter(events.iter().map(|event| event.id)));
            }
            self.schedule(id, 0, Step::Execute(command));
        }
        wake_at
    }

    fn run_step(&mut self, id: i64, step: Step) {
        let needs_database = !matches!(step, Step::Receive(_) | Step::Execute(Command::Send(..)));
        let frozen_until = self.instances.get(&id).map_or(0, |instance| instance.frozen_until);
        let waits_until = frozen_until.max(if needs_database { self.database_down_until } else { 0 });
        match step {
            _ if waits_until > self.now => self.schedule(id, waits_until - self.now, step),
            Step::Execute(command) => self.execute(id, command),
            Step::Receive(Some(report)) => _ = self.instances.get_mut(&id).map(|it| it.router.on(self.now, report)),
            Step::Receive(None) => {
                let Some(evicted) = self.instances.remove(&id) else { return };
                self.schedule(id, 0, Step::Execute(Command::Query(Query::RequestLeases(evicted.router.abandon()))));
                if !evicted.is_leaving {
                    self.start();
                }
            }
            Step::Commit(event) => self.commit(event),
            Step::RollBack(event) => _ = self.database.open.remove(&event),
        }
    }

    fn execute(&mut self, instance: i64, command: Command<i64>) {
        let now = self.now;
        let mut delay = 0;
        let has = |defect| self.defect == Some(defect);
        // Simulates a write that is repeated because its response was lost.
        let times = if self.random.u8(..20) == 0 { 2 } else { 1 };
        self.queries += usize::from(!matches!(command, Command::Send(..)));
        let report = match command {
            Command::Query(Query::Read(reader, read)) => {
                let overlooked =
                    has(Defect::ReadsIgnoreOpenTransactions).then(|| std::mem::take(&mut self.database.open));
                let mut routed = self.database.read(&read);
                self.database.open.extend(overlooked.into_iter().flatten());
                for new_events in routed.new_events.iter_mut().filter(|_| has(Defect::ReadsIgnoreParkedKeys)) {
                    new_events.parked_keys.clear();
                }
                Some(Report::Read(reader, routed))
            }
            Command::Query(Query::Load(member, sink, query)) => {
                let mut parked = self.database.load(sink, &query);
                if let Some(keys) = parked.dead_keys.as_mut().filter(|_| has(Defect::LoadsForgetDeadKeys)) {
                    keys.clear();
                }
                Some(Report::Loaded(member, parked))
            }
            Command::Query(Query::Record(_, record)) => {
                (0..times).all(|_| self.database.record(&record, &mut self.checkers)).then_some(Report::Recorded)
            }
            Command::Send(member, sink, request_id, events) => {
                self.requests += 1;
                let answer = self.sinks[sink as usize](now, &events);
                let is_applied =
                    |at: &usize| answer.applies_all || matches!(&answer.outcome, Outcome::Each(it) if it[*at].is_ok());
                let applied = Vec::from_iter((0..events.len()).filter(is_applied).map(|at| events[at].id));
                self.checkers[sink as usize].accepted(&applied);
                for &id in applied.iter().filter(|_| sink == 0) {
                    self.accepted_at.entry(id).or_insert(now);
                }
                delay = answer.delay;
                let outcome = if has(Defect::FailuresCountAsAccepted) { Outcome::All(Ok(())) } else { answer.outcome };
                Some(Report::Sent(member, request_id, outcome))
            }
            Command::Query(Query::Reserve(member, lease, sink, reservation)) => {
                Some(Report::Reserved(member, lease, self.database.reserve(now, sink, reservation.span)))
            }
            Command::Query(Query::CheckParked(_)) => Some(Report::ParkedChecked(self.database.check_sinks())),
            Command::Query(Query::CheckLeases(_)) => Some(Report::LeasesChecked(self.database.assignments(now))),
            Command::Query(Query::RequestLeases(requests)) => {
                let expiry = now + if has(Defect::LeasesLapseEarly) { self.term / 10 } else { self.term };
                let granted =
                    (0..times).fold(None, |_, _| self.database.request_leases(instance, [now, expiry], &requests));
                granted.map(Report::LeasesGranted)
            }
        };
        self.schedule(instance, delay, Step::Receive(report));
    }

    /// Returns the dead letters of the first sink.
    pub fn dead(&self) -> Vec<i64> {
        self.database.dead(0).map(|it| it.event).collect()
    }

    /// Call this only after the faults have stopped and delivery has had time to recover.
    pub fn violations(&mut self) -> Vec<Violation> {
        let mut violations = Vec::new();
        for checker in &mut self.checkers {
            checker.conclude();
            violations.append(&mut checker.violations);
        }
        violations
    }

    #[track_caller]
    pub fn assert_no_violations(&mut self) {
        assert_eq!(self.violations(), []);
    }
}
