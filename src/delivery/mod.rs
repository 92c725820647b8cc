//! Delivery to one sink: carries out what its `Member` decides.

mod backoff;
mod dead_keys;
mod lease;
mod member;
mod outage;
mod pending_acks;
mod queue;
mod reserve;
mod resets;
mod scheduler;
#[cfg(test)]
mod simulation;
mod window;

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

use crate::config::{DispatchConfig, SinkConfig};
use crate::event::Event;
use crate::problem::without_controls;
use crate::runtime::metrics::SinkMetrics;
use crate::sink::{Failure, FailureKind, Sink};
use crate::source::{BatchLimit, Feed, FeedOpener, Millis};
use lease::Ask;
use member::{Member, Order, Report};
use scheduler::{Command, FailedAttempt, Settings};

const CHUNK: BatchLimit = BatchLimit { events: 4096, bytes: 4 << 20 };
/// So many that are ready are taken without a look at the timers and signals, which costs more than a report.
const REPORTS_AT_ONCE: usize = 64;

pub struct Dispatcher {
    source: FeedOpener,
    settings: Settings,
    term: Millis,
    outlet: Arc<InstrumentedSink>,
}

/// The sink, with what is told of it.
struct InstrumentedSink {
    name: String,
    sink: Arc<dyn Sink>,
    metrics: SinkMetrics,
}

impl Dispatcher {
    pub fn new(
        config: &SinkConfig,
        dispatch: &DispatchConfig,
        source: FeedOpener,
        sink: Arc<dyn Sink>,
        metrics: SinkMetrics,
    ) -> Self {
        let retries = config.retries;
        let on_outage = config.on_outage;
        let poll = backoff::millis(dispatch.poll);
        Self {
            source,
            settings: Settings {
                capacity: sink.capacity(),
                retries,
                on_outage,
                poll,
                chunk: CHUNK,
                has_journal: false,
            },
            term: backoff::millis(dispatch.lease),
            outlet: Arc::new(InstrumentedSink { name: config.name.clone(), sink, metrics }),
        }
    }

    /// Runs until `stop`, then finishes what is in flight. `commits` tells of new events in this process.
    pub async fn run(self, mut commits: watch::Receiver<()>, stop: CancellationToken) -> anyhow::Result<()> {
        while !stop.is_cancelled() {
            self.run_under_one_lease(&mut commits, &stop).await?;
            if !stop.is_cancelled() {
                tracing::warn!(sink = self.outlet.name, "the lease lapsed; unrecorded events will be sent again");
            }
        }
        Ok(())
    }

    async fn run_under_one_lease(
        &self,
        commits: &mut watch::Receiver<()>,
        stop: &CancellationToken,
    ) -> anyhow::Result<()> {
        let lease = getrandom::u64()?.cast_signed();
        let feed = (self.source)(lease);
        let mut member = Member::new(Settings { has_journal: feed.has_journal(), ..self.settings }, lease, self.term);
        let clock = Clock::start();
        let mut tasks = JoinSet::new();
        let mut is_stopping = false;
        let mut taken_at_once = 0;
        loop {
            let now = clock.now();
            while let Some(order) = member.next(now) {
                tasks.spawn(carry_out(order, self.outlet.clone(), feed.clone()));
            }
            if member.is_finished(now) {
                return Ok(());
            }
            if taken_at_once < REPORTS_AT_ONCE
                && let Some(report) = tasks.try_join_next()
            {
                self.outlet.tell_of(&member.on(now, report?));
                taken_at_once += 1;
                continue;
            }
            taken_at_once = 0;
            let wake_at = member.wake_at(now);
            tokio::select! {
                Some(report) = tasks.join_next() => self.outlet.tell_of(&member.on(clock.now(), report?)),
                () = feed.pressed() => drop(member.on(clock.now(), Report::Pressed)),
                Ok(()) = commits.changed(), if member.awaits_commit() => member.on_commit(),
                () = sleep_until(clock.instant(wake_at.unwrap_or(now))), if wake_at.is_some() => {}
                () = stop.cancelled(), if !is_stopping => {
                    is_stopping = true;
                    member.leave();
                }
            }
        }
    }
}

impl InstrumentedSink {
    async fn send(&self, events: Vec<Arc<Event>>) -> Result<(), Failure> {
        if let Some(fault) = events.iter().find_map(|event| event.fault.as_ref()) {
            return Err(Failure::permanent(fault));
        }
        let count = events.len();
        let started = Instant::now();
        let outcome = self.sink.send(events).await;
        self.metrics.request_seconds.observe(started.elapsed().as_secs_f64());
        self.metrics.tally.note(count as u64, outcome.is_ok());
        match &outcome {
            Ok(()) => self.metrics.delivered.inc_by(count as u64),
            Err(Failure { kind: FailureKind::Outage | FailureKind::Reset | FailureKind::Timeout, .. }) => {
                self.metrics.outages.inc()
            }
            Err(_) => self.metrics.refusals.inc(),
        };
        outcome
    }

    /// One line for a request: the events of a batch share their fate.
    fn tell_of(&self, setbacks: &[FailedAttempt]) {
        let Some(FailedAttempt { event, attempts, is_dead, cause }) = setbacks.first() else { return };
        let sink = &*self.name;
        let table = &*event.aggregate;
        let op = &*event.op;
        let id = without_controls(&event.public_id().to_string());
        if *is_dead {
            self.metrics.deaths.inc();
            tracing::error!(sink, table, op, id, attempts, cause, "the event is dead");
        } else {
            tracing::warn!(sink, table, op, id, attempts, cause, "delivery failed and will be retried");
        }
    }
}

/// Waits out any failure of the database, so that the scheduler never sees one.
async fn carry_out(order: Order, outlet: Arc<InstrumentedSink>, feed: Arc<dyn Feed>) -> Report {
    let task = &outlet.metrics.task;
    match order {
        Order::Work(Command::Send(ticket, events)) => Report::Sent(ticket, outlet.send(events).await),
        Order::Work(Command::Read(reading)) => {
            let fresh = task.retry_forever("read events", || feed.read(&reading)).await;
            outlet.metrics.filtered.inc_by(fresh.unwanted.len() as u64);
            Report::Read(fresh)
        }
        Order::Work(Command::Load(query)) => {
            Report::Loaded(task.retry_forever("load parked events", || feed.load(&query)).await)
        }
        Order::Work(Command::Record(record)) => {
            let is_stored = task.retry_forever("record deliveries", || feed.record(&record)).await;
            if is_stored { Report::Recorded } else { Report::Evicted }
        }
        Order::Lease(Ask::Look) => Report::Shares(task.retry_forever("read the leases", || feed.shares()).await),
        Order::Lease(Ask::LeaseRequest(request_lease)) => task
            .retry_forever("renew the lease", || feed.request_lease(request_lease))
            .await
            .map_or(Report::Evicted, Report::Granted),
    }
}

/// The time of day as it was at the start, so that stored times mean something after a restart,
/// running on from there without jumps.
struct Clock {
    started: Instant,
    started_at: Millis,
}

impl Clock {
    fn start() -> Self {
        Self { started: Instant::now(), started_at: jiff::Timestamp::now().as_millisecond() }
    }

    fn now(&self) -> Millis {
        self.started_at + backoff::millis(self.started.elapsed())
    }

    fn instant(&self, time: Millis) -> Instant {
        self.started + Duration::from_millis((time - self.started_at).unsigned_abs())
    }
}
