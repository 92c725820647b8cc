//! Elects the one instance that reads the log. The others stand by, and take over when its lease lapses.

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
/// How long an instance that is stopping waits for the database to take its leases back.
const HAND_BACK_TIMEOUT: Duration = Duration::from_secs(2);

/// One instance's part in the election, until `leave`.
pub struct Candidate<'a> {
    pub capture: &'a Arc<LogCapture>,
    pub instance: &'a Instance,
    pub commits: &'a Arc<SentTracker>,
    pub settings: watch::Receiver<Arc<CaptureSettings>>,
    pub health: &'a watch::Sender<Health>,
    pub task: Arc<Task>,
    pub leave: &'a CancellationToken,
}

impl Candidate<'_> {
    fn term(&self) -> Duration {
        self.settings.borrow().config.dispatch.lease
    }

    /// Whenever this instance is the leader, `deliver` runs with its session. That must end once `leave` is cancelled.
    pub async fn run<F: Future<Output = anyhow::Result<()>>>(
        &self,
        deliver: impl Fn(Arc<Session>) -> F,
    ) -> anyhow::Result<()> {
        let table = &self.capture.table;
        let register = self.task.retry_forever("register the sinks", || table.stores.registry.register(&table.sinks));
        if self.leave.run_until_cancelled(register).await.is_none() {
            return Ok(());
        }
        let presence = fastrand::i64(..);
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
            () = self.stay_present(presence, is_leader.subscribe()) => {}
        }
        _ = timeout(HAND_BACK_TIMEOUT, self.request_leases(&self.sinks(), LeaseRequest::ending(presence))).await;
        Ok(())
    }

    fn sinks(&self) -> Vec<SinkScope> {
        let config = self.settings.borrow().config.clone();
        config.sinks.iter().map(|sink| self.capture.table.scope(&config, sink)).collect()
    }

    /// Returns whether the lease stands at every one of the sinks.
    async fn request_leases(&self, sinks: &[SinkScope], request: LeaseRequest) -> Result<bool> {
        let requests = Vec::from_iter(sinks.iter().map(|sink| SinkLeaseRequest { sink, subscription: None, request }));
        Ok(self.capture.table.stores.leases.request_leases(&self.instance.owner(), &requests).await?.is_some())
    }

    /// Keeps a lease on each sink. That keeps the sink from being retired, so that any leader stores its events.
    async fn stay_present(&self, lease: i64, mut is_leader: watch::Receiver<bool>) {
        let mut reloads = self.settings.clone();
        let mut present = Vec::<SinkScope>::new();
        loop {
            let sinks = self.sinks();
            let is_new = present != sinks;
            present.retain(|earlier| sinks.iter().all(|sink| sink.id != earlier.id));
            if !present.is_empty() {
                _ = self.request_leases(&present, LeaseRequest::ending(lease)).await;
            }
            let keep = if *is_leader.borrow_and_update() { Shards::MAX } else { 0 };
            let request = LeaseRequest { lease, is_new, is_leaving: false, keep, take: 0, evicts: is_new };
            let stands = self.request_leases(&sinks, request).await.unwrap_or(false);
            present = if stands { sinks } else { Vec::new() };
            tokio::select! {
                _ = is_leader.changed() => {}
                Ok(()) = reloads.changed() => {}
                () = sleep(self.term() / 4) => {}
            }
        }
    }

    /// Waits until this instance is the leader, and returns its lease.
    async fn stand_by(&self) -> i64 {
        loop {
            let lease = fastrand::i64(1..);
            match self.try_to_lead(lease).await {
                Ok(None) => return lease,
                Ok(Some(condition)) => condition,
                Err(error) => Health::Unhealthy(error.into()),
            }
            .publish(self.health);
            sleep(STANDBY_INTERVAL.min(self.term() / 4)).await;
        }
    }

    /// Returns `None` if it has become the leader, and otherwise the health to report meanwhile.
    async fn try_to_lead(&self, lease: i64) -> Result<Option<Health>> {
        let LogCapture { stores, deployment, .. } = &**self.capture;
        match stores.leadership.lead().await? {
            Some(lead) if lead.deployment != *deployment => {
                let owner = without_controls(&lead.deployment);
                let detail =
                    format!("the slot is that of the deployment `{owner}`: give this one its own `slot`, under [log]");
                Ok(Some(Health::Unhealthy(CaptureError::failing(detail))))
            }
            Some(lead)
                if lead.is_live && lead.instance != self.instance.id && !self.instance.has_died(lead.instance) =>
            {
                lead.checkpoint.iter().for_each(|checkpoint| self.commits.merge_stored(checkpoint));
                // What another instance tries again may be its own trouble alone.
                let trouble = lead.trouble.and_then(|json| serde_json::from_str::<CaptureError>(&json).ok());
                Ok(Some(
                    trouble
                        .filter(|it| it.kind != CaptureErrorKind::Failing)
                        .map_or(Health::Healthy, Health::Unhealthy),
                ))
            }
            _ => Ok((!stores.leadership.acquire_leadership(lease, &self.instance.owner(), deployment, false).await?)
                .then_some(Health::Healthy)),
        }
    }

    /// The inner error ends this leadership, and the outer one ends the process.
    async fn lead<F: Future<Output = anyhow::Result<()>>>(
        &self,
        lease: i64,
        deliver: impl Fn(Arc<Session>) -> F,
    ) -> anyhow::Result<Result<()>> {
        tracing::info!("this instance reads the log");
        let started = Session::start(
            self.capture.clone(),
            lease,
            self.commits.clone(),
            self.task.clone(),
            self.settings.clone(),
            self.health.clone(),
        );
        let (session, mut readers) = match started.await {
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
        tokio::select! {
            failed = work => failed,
            stored = checkpointer.run(&has_finished) => Ok(if stored.is_ok() { checkpointer.hand_over().await } else { stored }),
        }
    }
}
