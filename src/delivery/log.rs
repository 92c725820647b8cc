//! Carries out one scheduler's commands against the log's buffer and one sink.
//!
//! The leader of the log delivers every shard, so no sink needs a lease of its own to send.

use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::clock::{Clock, millis};
use super::poll_timer::PollTimer;
use super::scheduler::{Command, RequestId, Scheduler, Settings};
use super::{InstrumentedSink, ready_reports};
use crate::error::Result;
use crate::event::Shards;
use crate::sink::Outcome;
use crate::source::{Feed, NewEvents, Parked, Remainder};
use crate::store::{Millis, SinkCheck};

enum Report {
    Sent(RequestId, Outcome),
    Read(NewEvents, Remainder),
    Loaded(Parked),
    Recorded,
    Reserved(Millis),
}

struct Dispatcher {
    feed: Arc<dyn Feed>,
    sink: Arc<InstrumentedSink>,
    /// How soon a feed that is blocked is read again.
    poll: Millis,
    scheduler: Scheduler,
    timer: PollTimer,
    tasks: JoinSet<Report>,
    is_reading: bool,
    is_recording: bool,
}

/// Delivers to one sink until `stop`, and then finishes the requests in flight and records them.
pub async fn run<F: Future<Output = Result<Arc<dyn Feed>>>>(
    open_feed: impl Fn() -> F,
    sink: InstrumentedSink,
    poll: Duration,
    stop: CancellationToken,
) -> anyhow::Result<()> {
    match stop.run_until_cancelled(sink.metrics.task.retry_forever("read events", open_feed)).await {
        Some(feed) => Dispatcher::new(feed, sink, poll).run(stop).await,
        None => Ok(()),
    }
}

impl Dispatcher {
    fn new(feed: Arc<dyn Feed>, sink: InstrumentedSink, poll: Duration) -> Self {
        Self {
            feed,
            poll: millis(poll),
            scheduler: Scheduler::new(Settings { has_journal: true, ..sink.settings }, fastrand::u64(..)),
            sink: Arc::new(sink),
            timer: PollTimer::default(),
            tasks: JoinSet::new(),
            is_reading: false,
            is_recording: false,
        }
    }

    async fn run(mut self, stop: CancellationToken) -> anyhow::Result<()> {
        let clock = Clock::start();
        let feed = self.feed.clone();
        let mut news = feed.events_available();
        let mut checks = feed.checks();
        let mut leader_until = feed.leader_until();
        let mut is_stopping = false;
        self.scheduler.set_shards(clock.now(), Shards::MAX);
        loop {
            let now = clock.now();
            let is_leader = now < clock.time_of(*leader_until.borrow_and_update());
            if is_leader {
                self.start_requests(now);
            }
            self.start_record(now);
            if is_stopping && self.scheduler.busy_shards() == 0 {
                // A read that went on could take events from the feed that replaces this one.
                self.tasks.shutdown().await;
                return Ok(());
            }
            let timers = [self.scheduler.wake_at(now), self.scheduler.record_at(), Some(self.timer.read_at)];
            let wake_at = timers.into_iter().flatten().filter(|&time| now < time && time < Millis::MAX).min();
            let mut ready = None;
            tokio::select! {
                Some(report) = self.tasks.join_next() => ready = Some(report),
                () = feed.spill_requested() => self.scheduler.spill_all(clock.now()),
                Ok(()) = news.changed(), if self.timer.awaits_commit() => self.timer.on_commit(),
                Ok(()) = leader_until.changed(), if !is_leader => {}
                () = clock.sleep_until(wake_at) => {}
                Ok(()) = checks.changed() => {
                    if let Some(checks) = &*checks.borrow_and_update() {
                        let check = checks.sinks.get(&feed.sink_id()).copied().unwrap_or_default();
                        // Only a load notices that a barrier is gone, so events that are never due call for one too.
                        let check = SinkCheck { earliest_due: check.earliest_due.map(|_| 0), ..check };
                        self.scheduler.on_check(clock.now(), clock.time_of(checks.checked_at), check);
                    }
                }
                () = stop.cancelled(), if !is_stopping => {
                    is_stopping = true;
                    self.scheduler.set_shards(clock.now(), 0);
                }
            }
            let now = clock.now();
            for report in ready_reports(ready, &mut self.tasks) {
                self.on(now, report?);
            }
        }
    }

    fn spawn<F: Future<Output = Report> + Send + 'static>(
        &mut self,
        work: impl FnOnce(Arc<dyn Feed>, Arc<InstrumentedSink>) -> F,
    ) {
        self.tasks.spawn(work(self.feed.clone(), self.sink.clone()));
    }

    fn start_requests(&mut self, now: Millis) {
        while let Some(command) = self.scheduler.next_command(now) {
            match command {
                Command::Send(request_id, events) => {
                    self.spawn(async move |_, sink| Report::Sent(request_id, sink.send(events).await));
                }
                Command::Reserve(reservation) => self.spawn(async move |_, sink| {
                    Report::Reserved(
                        sink.metrics.task.retry_forever("reserve requests", || sink.reserve(reservation)).await,
                    )
                }),
                Command::Load(query) => self.spawn(async move |feed, sink| {
                    Report::Loaded(sink.metrics.task.retry_forever("load parked events", || feed.load(&query)).await)
                }),
            }
        }
        if !self.is_reading && self.timer.read_at <= now && self.scheduler.prepare_read(now) {
            self.is_reading = true;
            self.timer.begin_read(now);
            let may_have_parked = self.scheduler.begin_read();
            self.spawn(async move |feed, sink| {
                let read = || feed.read(sink.settings.read_limit, may_have_parked);
                let (new_events, remainder) = sink.metrics.task.retry_forever("read events", read).await;
                Report::Read(new_events, remainder)
            });
        }
    }

    fn start_record(&mut self, now: Millis) {
        if !self.is_recording && self.scheduler.record_at().is_some_and(|time| time <= now) {
            self.is_recording = true;
            let record = self.scheduler.take_record();
            self.spawn(async move |feed, sink| {
                sink.metrics.task.retry_forever("record deliveries", || feed.record(&record)).await;
                Report::Recorded
            });
        }
    }

    fn on(&mut self, now: Millis, report: Report) {
        match report {
            Report::Sent(request_id, outcome) => {
                self.sink.log_failures(&self.scheduler.on_sent(now, request_id, &outcome));
            }
            Report::Read(new_events, remainder) => {
                let next_read = match remainder {
                    Remainder::Ready => now,
                    Remainder::Blocked => now + self.poll,
                    Remainder::Nothing => Millis::MAX,
                };
                self.is_reading = false;
                self.timer.on_read(new_events.events.len() + new_events.filtered, next_read);
                self.sink.metrics.filtered.inc_by(new_events.filtered as u64);
                self.scheduler.on_read(now, new_events);
            }
            Report::Loaded(parked) => self.scheduler.on_loaded(now, parked),
            Report::Reserved(wait) => self.scheduler.on_reserved(now, wait),
            Report::Recorded => {
                self.is_recording = false;
                self.scheduler.on_recorded(now);
            }
        }
    }
}
