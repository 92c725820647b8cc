//! Carries out a router's commands against a polled table and the sinks.

use std::collections::HashMap;
use std::sync::Arc;

use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::clock::{Clock, millis};
use super::router::{Command, Query, Report, Router, Settings};
use super::scheduler::READ_LIMIT;
use super::{InstrumentedSink, ready_reports};
use crate::config::DispatchConfig;
use crate::error::Result;
use crate::runtime::stall;
use crate::source::outbox::Rollout;
use crate::source::{EventTable, PolledSink, PolledSource};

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

pub struct Dispatcher {
    pub table: Arc<EventTable>,
    pub rollout: Arc<Rollout>,
    pub config: DispatchConfig,
    pub registry: watch::Receiver<Registry>,
    /// Changes when this process has written events.
    pub commits: watch::Receiver<()>,
}

impl Dispatcher {
    /// Runs until `stop`, and then finishes the requests in flight.
    pub async fn run(mut self, stop: CancellationToken) -> anyhow::Result<()> {
        while !stop.is_cancelled() {
            let source = Arc::new(PolledSource::new(self.table.clone(), self.rollout.clone()));
            let mut router = Router::new(Settings {
                instance: self.rollout.instance.id,
                term: millis(self.config.lease),
                poll: millis(self.config.poll),
                read_limit: READ_LIMIT,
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
            stop.run_until_cancelled(run_query(Query::RequestLeases(ending), &source)).await;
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
                Some(report) = tasks.join_next() => ready = Some(report),
                Ok(()) = self.commits.changed(), if router.awaits_commit() => router.on_commit(),
                () = clock.sleep_until(router.wake_at(now)) => {}
                Ok(()) = self.registry.changed(), if !is_stopping => self.follow_registry(router, &mut running)?,
                () = stop.cancelled(), if !is_stopping => {
                    is_stopping = true;
                    router.stop();
                }
            }
            let now = clock.now();
            for report in ready_reports(ready, &mut tasks) {
                let Some(report) = report? else { return Ok(false) };
                if let Some((destination, failures)) = router.on(now, report) {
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

/// Returns `None` if the leases or the epoch are gone.
async fn carry_out(command: Command<Arc<Destination>>, source: Arc<PolledSource>) -> Option<Report> {
    match command {
        Command::Send(index, destination, request_id, events) => {
            Some(Report::Sent(index, request_id, destination.sink.send(events).await))
        }
        // Boxed, so that the task of each request stays small.
        Command::Query(query) => Box::pin(run_query(query, &source)).await,
    }
}

async fn run_query(query: Query<Arc<Destination>>, source: &PolledSource) -> Option<Report> {
    match query {
        Query::Load(index, destination, query) => {
            let parked =
                retry_forever([&destination], "load parked events", || source.load(&destination.source, &query));
            Some(Report::Loaded(index, parked.await?))
        }
        Query::Reserve(index, lease, destination, reservation) => {
            let wait = retry_forever([&destination], "reserve requests", || destination.sink.reserve(reservation));
            Some(Report::Reserved(index, lease, wait.await))
        }
        Query::Read(reader, read) => {
            let sinks = Vec::from_iter(read.sinks.iter().map(|it| &it.sink));
            let routed = retry_forever(sinks, "read events", || source.read(&read)).await?;
            for (reading, new_events) in read.sinks.iter().zip(&routed.new_events) {
                reading.sink.sink.metrics.filtered.inc_by(new_events.filtered as u64);
            }
            Some(Report::Read(reader, routed))
        }
        Query::Record(sinks, record) => {
            retry_forever(&sinks, "record deliveries", || source.record(&record)).await.map(|()| Report::Recorded)
        }
        Query::CheckParked(sinks) => {
            Some(Report::ParkedChecked(retry_forever(&sinks, "load parked events", || source.check_sinks()).await))
        }
        Query::CheckLeases(sinks) => {
            let ids = Vec::from_iter(sinks.iter().map(|it| it.source.scope().id));
            retry_forever(&sinks, "read the leases", || source.assignments(&ids)).await.map(Report::LeasesChecked)
        }
        Query::RequestLeases(requests) => {
            let sinks = Vec::from_iter(requests.iter().map(|(sink, _)| sink));
            let requests = Vec::from_iter(requests.iter().map(|(sink, request)| (&sink.source, *request)));
            retry_forever(sinks, "renew the lease", || source.request_leases(&requests))
                .await
                .map(Report::LeasesGranted)
        }
    }
}
