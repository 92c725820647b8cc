//! Carries out a router's commands against a polled table and the sinks.

use std::collections::HashMap;
use std::sync::Arc;

use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::InstrumentedSink;
use super::clock::{Clock, millis};
use super::router::{Command, Report, Router, Settings};
use super::scheduler::READ_LIMIT;
use crate::config::DispatchConfig;
use crate::error::Result;
use crate::runtime::stall;
use crate::source::{PolledSink, PolledSource};

/// How many reports that are ready are taken before the timers and signals get a turn, which costs more than a report.
const REPORTS_AT_ONCE: usize = 64;

/// A sink as one polled table delivers to it.
pub struct Destination {
    pub source: PolledSink,
    pub sink: InstrumentedSink,
}

impl AsRef<PolledSink> for Destination {
    fn as_ref(&self) -> &PolledSink {
        &self.source
    }
}

/// The sinks by id. One that is replaced by another `Arc` is restarted, and the others go on undisturbed.
pub type Registry = HashMap<i64, Arc<Destination>>;

pub struct Dispatcher<F> {
    pub open_source: F,
    pub instance: i64,
    pub config: DispatchConfig,
    pub registry: watch::Receiver<Registry>,
    /// Changes when this process has written events.
    pub commits: watch::Receiver<()>,
}

/// The result of a command. `report` is `None` if the leases or the epoch are gone.
struct Completion {
    report: Option<Report>,
    /// The sink, if the command was a request that failed.
    failed: Option<Arc<Destination>>,
}

impl<F: Fn() -> PolledSource> Dispatcher<F> {
    /// Runs until `stop`, and then finishes the requests in flight.
    pub async fn run(mut self, stop: CancellationToken) -> anyhow::Result<()> {
        while !stop.is_cancelled() {
            let source = Arc::new((self.open_source)());
            let mut router = Router::new(Settings {
                instance: self.instance,
                term: millis(self.config.lease),
                poll: millis(self.config.poll),
                read_limit: READ_LIMIT,
                reuses_ids: source.reuses_ids(),
            });
            if self.drive(&mut router, &source, &stop).await? {
                break;
            }
            // The next router then need not wait for the remaining leases to lapse.
            let ending = router.abandon();
            for (destination, _) in &ending {
                let sink = &destination.source.scope().name;
                tracing::warn!(
                    sink,
                    "the lease lapsed, or the database was replaced or restarted; unrecorded events will be sent again"
                );
            }
            stop.run_until_cancelled(carry_out(Command::RequestLeases(ending), source)).await;
        }
        Ok(())
    }

    /// Returns `true` once the router has stopped, and `false` if it has lost its leases or its epoch.
    async fn drive(
        &mut self,
        router: &mut Router<Arc<Destination>>,
        source: &Arc<PolledSource>,
        stop: &CancellationToken,
    ) -> anyhow::Result<bool> {
        let clock = Clock::start();
        let mut running = Registry::new();
        let mut tasks = JoinSet::new();
        let mut commands = Vec::new();
        let mut is_stopping = false;
        self.follow_registry(router, &mut running)?;
        loop {
            let now = clock.now();
            router.poll(now, &mut commands);
            for command in commands.drain(..) {
                tasks.spawn(carry_out(command, source.clone()));
            }
            if router.has_stopped(now) {
                return Ok(true);
            }
            let mut ready = None;
            tokio::select! {
                Some(outcome) = tasks.join_next() => ready = Some(outcome),
                Ok(()) = self.commits.changed(), if router.awaits_commit() => router.on_commit(),
                () = clock.sleep_until(router.wake_at(now)) => {}
                Ok(()) = self.registry.changed(), if !is_stopping => self.follow_registry(router, &mut running)?,
                () = stop.cancelled(), if !is_stopping => {
                    is_stopping = true;
                    router.stop();
                }
            }
            let now = clock.now();
            for outcome in ready.into_iter().chain(std::iter::from_fn(|| tasks.try_join_next())).take(REPORTS_AT_ONCE) {
                let Completion { report: Some(report), failed } = outcome? else { return Ok(false) };
                let failures = router.on(now, report);
                if let Some(destination) = failed {
                    destination.sink.log_failures(&failures);
                }
            }
        }
    }

    fn follow_registry(&mut self, router: &mut Router<Arc<Destination>>, running: &mut Registry) -> anyhow::Result<()> {
        let wanted = self.registry.borrow_and_update().clone();
        let is_in = |registry: &Registry, destination: &Arc<Destination>| {
            registry.get(&destination.source.scope().id).is_some_and(|it| Arc::ptr_eq(it, destination))
        };
        router.remove(|destination| !is_in(&wanted, destination));
        let mut added = Vec::new();
        for (&id, destination) in wanted.iter().filter(|(_, destination)| !is_in(running, destination)) {
            added.push((destination.clone(), id, getrandom::u64()?.cast_signed(), destination.sink.settings));
        }
        router.add(added);
        *running = wanted;
        Ok(())
    }
}

/// Retries while the database fails, so that the router never sees an error. Meanwhile the sinks show as stalled.
async fn retry_forever<'a, T, W: Future<Output = Result<T>>>(
    sinks: impl IntoIterator<Item = &'a Arc<Destination>>,
    action: &'static str,
    work: impl Fn() -> W,
) -> T {
    stall::retry_forever(&Vec::from_iter(sinks.into_iter().map(|it| &*it.sink.metrics.task)), action, work).await
}

async fn carry_out(command: Command<Arc<Destination>>, source: Arc<PolledSource>) -> Completion {
    let Command::Send(index, destination, request_id, events) = command else {
        // Boxed, so that the task of each request stays small.
        return Completion { report: Box::pin(query(command, &source)).await, failed: None };
    };
    let outcome = destination.sink.send(events).await;
    Completion {
        failed: outcome.first_failure().is_some().then_some(destination),
        report: Some(Report::Sent(index, request_id, outcome)),
    }
}

async fn query(command: Command<Arc<Destination>>, source: &PolledSource) -> Option<Report> {
    match command {
        Command::Send(..) => unreachable!("a request is not a query"),
        Command::Load(index, destination, query) => {
            let parked =
                retry_forever([&destination], "load parked events", || source.load(&destination.source, &query));
            Some(Report::Loaded(index, parked.await?))
        }
        Command::Read(reader, read) => {
            let sinks = Vec::from_iter(read.sinks.iter().map(|it| &it.sink));
            let routed = retry_forever(sinks, "read events", || source.read(&read)).await?;
            for (reading, new_events) in read.sinks.iter().zip(&routed.new_events) {
                reading.sink.sink.metrics.filtered.inc_by(new_events.filtered as u64);
            }
            Some(Report::Read(reader, routed))
        }
        Command::Record(sinks, record) => {
            retry_forever(&sinks, "record deliveries", || source.record(&record)).await.map(|()| Report::Recorded)
        }
        Command::CheckParked(sinks) => {
            Some(Report::ParkedChecked(retry_forever(&sinks, "load parked events", || source.earliest_due()).await))
        }
        Command::CheckLeases(sinks) => {
            let ids = Vec::from_iter(sinks.iter().map(|it| it.source.scope().id));
            retry_forever(&sinks, "read the leases", || source.assignments(&ids)).await.map(Report::LeasesChecked)
        }
        Command::RequestLeases(requests) => {
            let sinks = Vec::from_iter(requests.iter().map(|(sink, _)| sink));
            let requests = Vec::from_iter(requests.iter().map(|(sink, request)| (&sink.source, *request)));
            retry_forever(sinks, "renew the lease", || source.request_leases(&requests))
                .await
                .map(Report::LeasesGranted)
        }
    }
}
