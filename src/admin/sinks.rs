//! Pauses, resumes, retries and retires a sink, in all of its captures.

use std::collections::BTreeSet;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::{KnownSink, Operator, TableAdmin};
use crate::error::{Code, Error, Result, excerpt};
use crate::problem::suggest;
use crate::store::Pause;

const STOP_POLL_INTERVAL: Duration = Duration::from_millis(150);
/// Added to the time in which an instance finishes its requests or loses its lease.
const STOP_GRACE: Duration = Duration::from_secs(10);

/// A sink as one capture knows it.
pub(super) type CaptureSink<'a> = (&'a TableAdmin<'a>, &'a KnownSink);

impl Operator<'_> {
    /// Returns the sink in each capture in which it passes the test. Fails if there is none.
    fn find_sink(&self, name: &str, test: fn(&KnownSink) -> bool) -> Result<Vec<CaptureSink<'_>>> {
        let sinks = self.admins.iter().flat_map(|admin| admin.sinks.iter().map(move |sink| (admin, sink)));
        let candidates = sinks.filter(|(_, sink)| test(sink));
        let named = Vec::from_iter(candidates.clone().filter(|(_, sink)| name.trim().eq_ignore_ascii_case(&sink.name)));
        if named.is_empty() {
            let hint = suggest(name, BTreeSet::from_iter(candidates.map(|(_, sink)| &*sink.name)));
            return Err(Error::new(Code::NotFound, format!("events wait for no sink `{}`: {hint}", excerpt(name))));
        }
        Ok(named)
    }

    /// A viewer with a tenant may control only a sink that gets no other tenant's events.
    pub(super) fn may_control(&self, sink: &str) -> bool {
        let subscription = self.sources.settings.subscriptions.get(sink);
        self.tenant().is_none_or(|tenant| subscription.is_some_and(|it| it.is_only_for(&tenant)))
    }

    fn controlled_sink(&self, name: &str) -> Result<Vec<CaptureSink<'_>>> {
        let sinks = self.find_sink(name, |sink| !sink.is_retired)?;
        if !sinks.iter().all(|(_, sink)| self.may_control(&sink.name)) {
            return Err(Error::denied("other tenants' events go to this sink too"));
        }
        Ok(sinks)
    }

    /// Returns once no instance sends to the sink any more.
    pub async fn pause(&self, name: &str, user: &str) -> Result<()> {
        let sinks = self.controlled_sink(name)?;
        for (admin, sink) in &sinks {
            let stores = &admin.capture.stores;
            // A sink may be paused before it has ever been served.
            if let Some(scope) = admin.capture.sinks.iter().find(|scope| scope.id == sink.id && !sink.is_registered) {
                stores.registry.register(std::slice::from_ref(scope)).await?;
            }
            stores.controls.pause(sink.id, user).await?;
        }
        self.await_stop(&sinks, None).await
    }

    /// Runs `work` while no instance sends to the sinks or has their events in memory. A sink that an operator has
    /// paused, before or during the work, stays paused.
    pub(super) async fn while_paused<T>(
        &self,
        sinks: &[CaptureSink<'_>],
        user: &str,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let by = &Pause::temporarily_by(user);
        let pause_and_work = async {
            // `sink.pause` may be long out of date, so the database decides whether the sink is running.
            for (admin, sink) in sinks {
                admin.capture.stores.controls.pause_if_running(sink.id, by).await?;
            }
            self.await_stop(sinks, Some(by)).await?;
            work.await
        };
        let result = pause_and_work.await;
        for (admin, sink) in sinks {
            admin.capture.stores.controls.resume(sink.id, Some(by)).await?;
        }
        result
    }

    /// Ends the pauses that `while_paused` has left behind, because it was interrupted.
    pub async fn resume_after_interruption(&self, user: &str) -> Result<()> {
        let by = Pause::temporarily_by(user);
        for admin in &self.admins {
            for sink in admin.sinks.iter().filter(|sink| sink.pause.as_ref().is_some_and(|pause| pause.by == by)) {
                admin.capture.stores.controls.resume(sink.id, Some(&by)).await?;
            }
        }
        Ok(())
    }

    /// With `pauser`, a sink is paused again if another command has resumed it meanwhile.
    async fn await_stop(&self, sinks: &[CaptureSink<'_>], pauser: Option<&str>) -> Result<()> {
        let config = &self.sources.settings.config;
        let longest_request = config.sinks.iter().map(|sink| sink.timeout).max().unwrap_or_default();
        let deadline = Instant::now() + longest_request + config.dispatch.lease + STOP_GRACE;
        for (admin, sink) in sinks {
            while admin.capture.stores.controls.stopped_for(sink.id).await?.is_none() {
                if Instant::now() >= deadline {
                    let advice =
                        "see `afterword status`, since it may have been resumed, or an instance may be stalled";
                    let name = &sink.name;
                    return Err(Error::unavailable(format!("`{name}` was paused, but has not stopped yet: {advice}")));
                }
                if let Some(by) = pauser {
                    admin.capture.stores.controls.pause_if_running(sink.id, by).await?;
                }
                sleep(STOP_POLL_INTERVAL).await;
            }
        }
        Ok(())
    }

    /// Returns whether the sink was paused.
    pub async fn resume(&self, name: &str) -> Result<bool> {
        let sinks = self.controlled_sink(name)?;
        for (admin, sink) in &sinks {
            admin.capture.stores.controls.resume(sink.id, None).await?;
        }
        Ok(sinks.iter().any(|(_, sink)| sink.pause.is_some()))
    }

    /// Ends all of the sink's backoff. Returns how many events were waiting for a retry.
    pub async fn retry(&self, name: &str) -> Result<u64> {
        let sinks = self.controlled_sink(name)?;
        if sinks.iter().any(|(_, sink)| sink.pause.is_some()) {
            return Err(Error::new(Code::Conflict, format!("`{}` is paused: resume it first", excerpt(name))));
        }
        let mut events = 0;
        for (admin, sink) in sinks {
            events += admin.capture.stores.controls.end_backoff(sink.id).await?;
        }
        Ok(events)
    }

    /// Retires the sink without waiting for `retire-after`. Returns how many events were waiting for it.
    pub async fn retire(&self, name: &str) -> Result<u64> {
        let named = self.find_sink(name, |sink| sink.is_registered && !sink.is_retired)?;
        let still_served = || {
            let advice = "remove it from every instance's files, or stop those instances, and wait for their leases";
            Error::new(Code::Conflict, format!("an instance still serves `{}`: {advice}", excerpt(name)))
        };
        for (admin, sink) in &named {
            if admin.capture.stores.admin.live_leases().await?.iter().any(|lease| lease.sink == sink.id) {
                return Err(still_served());
            }
        }
        let mut events = 0;
        for (admin, sink) in named {
            let stores = &admin.capture.stores;
            events += stores.admin.backlog(sink.id, None).await?.events;
            if !stores.registry.retire(sink.id).await? {
                return Err(still_served());
            }
            stores.registry.clear_retired().await?;
        }
        Ok(events)
    }
}
