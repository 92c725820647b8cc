//! Elects the leader, the one instance that reads the log. The others stand by, and take over when its lease expires.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::{CaptureError, CaptureErrorKind, Checkpointer, Health, LogCapture, SentTracker, Session};
use crate::error::Result;
use crate::event::Shards;
use crate::problem::without_controls;
use crate::runtime::instance::Instance;
use crate::runtime::stall::Task;
use crate::source::CaptureSettings;
use crate::store::{LeaseRequest, SinkLeaseRequest, SinkScope};

const STANDBY_INTERVAL: Duration = Duration::from_millis(250);
/// How long a stopping instance waits for the database while releasing its leases.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(2);

/// One instance's participation in the election, which lasts until `leave` is cancelled.
pub struct Candidate<'a> {
    pub capture: &'a Arc<LogCapture>,
    pub instance: &'a Instance,
    pub sent_tracker: &'a Arc<SentTracker>,
    pub settings: watch::Receiver<Arc<CaptureSettings>>,
    pub health: &'a watch::Sender<Health>,
    pub task: Arc<Task>,
    pub leave: &'a CancellationToken,
}

impl Candidate<'_> {
    fn lease_duration(&self) -> Duration {
        self.settings.borrow().config.dispatch.lease
    }

    /// Runs `deliver` with a new session each time this instance becomes the leader. `deliver` must end on `leave`.
    pub async fn run<F: Future<Output = anyhow::Result<()>>>(
        &self,
        deliver: impl Fn(Arc<Session>) -> F,
    ) -> anyhow::Result<()> {
        let table = &self.capture.table;
        let register = self.task.retry_forever("register the sinks", || table.stores.registry.register(&table.sinks));
        if self.leave.run_until_cancelled(register).await.is_none() {
            return Ok(());
        }
        let sink_lease = fastrand::i64(..);
        let is_leader = watch::Sender::new(false);
        let campaign = async {
            while let Some(lease) = self.leave.run_until_cancelled(self.stand_by()).await {
                is_leader.send_replace(true);
                if let Err(error) = self.lead(lease, &deliver).await? {
                    Health::Unhealthy(error.into()).publish(self.health);
                    sleep(STANDBY_INTERVAL).await;
                }
                is_leader.send_replace(false);
            }
            anyhow::Ok(())
        };
        tokio::select! {
            ended = campaign => ended?,
            () = self.renew_sink_leases(sink_lease, is_leader.subscribe()) => {}
        }
        _ = timeout(RELEASE_TIMEOUT, self.request_leases(&self.sinks(), LeaseRequest::ending(sink_lease))).await;
        Ok(())
    }

    fn sinks(&self) -> Vec<SinkScope> {
        let config = self.settings.borrow().config.clone();
        config.sinks.iter().map(|sink| self.capture.table.scope(&config, sink)).collect()
    }

    /// Returns whether the lease is still valid for all of the sinks.
    async fn request_leases(&self, sinks: &[SinkScope], request: LeaseRequest) -> Result<bool> {
        let requests = Vec::from_iter(sinks.iter().map(|sink| SinkLeaseRequest { sink, subscription: None, request }));
        Ok(self.capture.table.stores.leases.request_leases(&self.instance.owner(), &requests).await?.is_some())
    }

    /// Keeps renewing a lease on each sink, so that the sink is not retired and any leader stores its events.
    async fn renew_sink_leases(&self, lease: i64, mut is_leader: watch::Receiver<bool>) {
        let mut reloads = self.settings.clone();
        let mut leased = Vec::<SinkScope>::new();
        loop {
            let sinks = self.sinks();
            let is_new = leased != sinks;
            leased.retain(|earlier| sinks.iter().all(|sink| sink.id != earlier.id));
            if !leased.is_empty() {
                _ = self.request_leases(&leased, LeaseRequest::ending(lease)).await;
            }
            let keep = if *is_leader.borrow_and_update() { Shards::MAX } else { 0 };
            let request = LeaseRequest { lease, is_new, is_leaving: false, keep, take: 0, evicts: is_new };
            let is_valid = self.request_leases(&sinks, request).await.unwrap_or(false);
            leased = if is_valid { sinks } else { Vec::new() };
            tokio::select! {
                _ = is_leader.changed() => {}
                Ok(()) = reloads.changed() => {}
                () = sleep(self.lease_duration() / 4) => {}
            }
        }
    }

    /// Waits until this instance is the leader, and returns its lease.
    async fn stand_by(&self) -> i64 {
        loop {
            let lease = fastrand::i64(1..);
            match self.try_to_lead(lease).await {
                Ok(None) => return lease,
                Ok(Some(health)) => health.publish(self.health),
                Err(error) => Health::Unhealthy(error.into()).publish(self.health),
            }
            sleep(STANDBY_INTERVAL.min(self.lease_duration() / 4)).await;
        }
    }

    /// Returns `None` if this instance has become the leader, and otherwise the health to report while it stands by.
    async fn try_to_lead(&self, lease: i64) -> Result<Option<Health>> {
        let LogCapture { stores, deployment, .. } = &**self.capture;
        match stores.leadership.leader().await? {
            Some(lead) if lead.deployment != *deployment => {
                let owner = without_controls(&lead.deployment);
                let detail =
                    format!("the slot is that of the deployment `{owner}`: give this one its own `slot`, under [log]");
                Ok(Some(Health::Unhealthy(CaptureError::failing(detail))))
            }
            Some(lead)
                if lead.is_live && lead.instance != self.instance.id && !self.instance.has_died(lead.instance) =>
            {
                if let Some(checkpoint) = &lead.checkpoint {
                    self.sent_tracker.merge_stored(checkpoint);
                }
                // An error that the leader is retrying may affect only that instance, so it is not reported here.
                let error = lead.error.and_then(|json| serde_json::from_str::<CaptureError>(&json).ok());
                let error = error.filter(|it| it.kind != CaptureErrorKind::Failing);
                Ok(Some(error.map_or(Health::Healthy, Health::Unhealthy)))
            }
            _ if self.should_yield().await? => Ok(Some(Health::Healthy)),
            _ => {
                let has_won =
                    stores.leadership.acquire_leadership(lease, &self.instance.owner(), deployment, false).await?;
                Ok((!has_won).then_some(Health::Healthy))
            }
        }
    }

    /// An instance without sinks reads the log, for change sets and history, only while no instance with sinks runs.
    async fn should_yield(&self) -> Result<bool> {
        if !self.settings.borrow().config.sinks.is_empty() {
            return Ok(false);
        }
        let presence = self.capture.table.stores.registry.sink_presence().await?;
        Ok(presence.iter().any(|sink| sink.is_served && sink.deployment == self.capture.deployment))
    }

    /// The inner error ends this leadership, and the outer one ends the process.
    async fn lead<F: Future<Output = anyhow::Result<()>>>(
        &self,
        lease: i64,
        deliver: impl Fn(Arc<Session>) -> F,
    ) -> anyhow::Result<Result<()>> {
        tracing::info!("this instance reads the log");
        let (session, mut readers) = match Session::start(self, lease).await {
            Ok(started) => started,
            Err(error) => return Ok(Err(error)),
        };
        let read = async {
            if let Some(Some(ended)) = self.leave.run_until_cancelled(readers.join_next()).await {
                ended?;
            }
            readers.shutdown().await;
            Ok(())
        };
        let has_finished = CancellationToken::new();
        let work = async {
            tokio::try_join!(read, deliver(session.clone()))?;
            has_finished.cancel();
            std::future::pending().await
        };
        let mut checkpointer = Checkpointer::new(session.clone());
        let is_replaced = async {
            while !self.should_yield().await.unwrap_or(false) {
                sleep(self.lease_duration() / 4).await;
            }
        };
        tokio::select! {
            failed = work => failed,
            () = is_replaced => Ok(self.capture.stores.leadership.resign(lease).await),
            stored = checkpointer.run(&has_finished) => Ok(if stored.is_ok() { checkpointer.hand_over().await } else { stored }),
        }
    }
}
