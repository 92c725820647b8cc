//! Reads the log while this instance has the slot, and stands by while another has.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::{Running, delivery};
use crate::deployment::Deployment;
use crate::error::Result;
use crate::event::Shards;
use crate::problem::without_controls;
use crate::runtime::instance::Instance;
use crate::source::CaptureSettings;
use crate::source::log::{CaptureError, CaptureErrorKind, Checkpointer, CommitMemory, Health, LogCapture, Session};
use crate::store::LeaseRequest;

const LOOK_INTERVAL: Duration = Duration::from_millis(250);
const FAREWELL: Duration = Duration::from_secs(2);

/// New files take a new candidate. A new schema does not, so that it breaks off no snapshot.
pub async fn run(running: &Running, instance: &Instance, stop: &CancellationToken) -> anyhow::Result<()> {
    let mut generations = running.current.subscribe();
    let commits = &Arc::default();
    while !stop.is_cancelled() {
        let first = generations.borrow_and_update().for_log.clone();
        let deployments = watch::Sender::new(first.sources.settings.clone());
        let leave = stop.child_token();
        let follow = async {
            while leave.run_until_cancelled(generations.changed()).await.is_some() {
                let new = generations.borrow().for_log.clone();
                if Arc::ptr_eq(&new.sources.settings, &deployments.borrow()) {
                    continue;
                }
                match Arc::ptr_eq(&new.files, &first.files)
                    && new.sources.log().is_some() == first.sources.log().is_some()
                {
                    true => _ = deployments.send_replace(new.sources.settings.clone()),
                    false => leave.cancel(),
                }
            }
            Ok(())
        };
        // Without a sink, events wait in the log.
        let Some(capture) = first.sources.log().filter(|_| !first.sinks.is_empty()) else {
            Health::Well.publish(&running.log);
            follow.await?;
            continue;
        };
        let is_leading = AtomicBool::new(false);
        let candidate = Candidate {
            running,
            instance,
            capture,
            commits,
            deployments: deployments.subscribe(),
            leave: &leave,
            is_leading,
            deployment: &first,
        };
        tokio::try_join!(candidate.run(), follow)?;
    }
    Ok(())
}

/// For after the process's last write. Without it, the next start only needs more of the binlog.
pub async fn skip_own_writes(running: &Running) {
    let deployment = running.current.borrow().for_log.clone();
    if let Some(capture) = deployment.sources.log() {
        _ = timeout(FAREWELL, capture.skip_own_writes(&deployment.sources.settings)).await;
    }
}

struct Candidate<'a> {
    running: &'a Running,
    instance: &'a Instance,
    capture: &'a Arc<LogCapture>,
    commits: &'a Arc<CommitMemory>,
    deployments: watch::Receiver<Arc<CaptureSettings>>,
    deployment: &'a Deployment,
    leave: &'a CancellationToken,
    is_leading: AtomicBool,
}

impl Candidate<'_> {
    fn term(&self) -> Duration {
        self.deployments.borrow().config.dispatch.lease
    }

    async fn run(&self) -> anyhow::Result<()> {
        let table = &self.capture.table;
        if self.leave.run_until_cancelled(delivery::register_sinks(self.running, table)).await.is_none() {
            return Ok(());
        }
        let presence = fastrand::i64(..);
        let campaign = async {
            while let Some(lease) = self.leave.run_until_cancelled(self.stand_by()).await {
                self.is_leading.store(true, Ordering::Relaxed);
                if let Err(error) = self.lead(lease).await? {
                    Health::Troubled(error.into()).publish(&self.running.log);
                    sleep(LOOK_INTERVAL).await;
                }
                self.is_leading.store(false, Ordering::Relaxed);
            }
            anyhow::Ok(())
        };
        tokio::select! {
            ended = campaign => ended?,
            () = self.stay_present(presence) => {}
        }
        let farewell =
            LeaseRequest { lease: presence, is_new: false, is_leaving: true, keep: 0, take: 0, evicts: false };
        _ = timeout(FAREWELL, self.request_lease(farewell)).await;
        Ok(())
    }

    /// Says whether the lease stands at every sink.
    async fn request_lease(&self, request_lease: LeaseRequest) -> Result<bool> {
        let mut stands = true;
        for sink in &self.capture.table.sinks {
            stands &=
                self.capture.log_store.request_lease(sink, &self.instance.owner(), request_lease).await?.is_some();
        }
        Ok(stands)
    }

    /// A lease on each sink keeps it from being retired, so that whoever reads stores its events.
    async fn stay_present(&self, lease: i64) {
        let mut is_new = true;
        loop {
            let is_leading = self.is_leading.load(Ordering::Relaxed);
            let keep = if is_leading { Shards::MAX } else { 0 };
            let request_lease = LeaseRequest { lease, is_new, is_leaving: false, keep, take: 0, evicts: is_new };
            is_new = !self.request_lease(request_lease).await.unwrap_or(false);
            let role_changes = async {
                while self.is_leading.load(Ordering::Relaxed) == is_leading {
                    sleep(LOOK_INTERVAL).await;
                }
            };
            _ = timeout(self.term() / 4, role_changes).await;
        }
    }

    /// Gives the lease once it has taken it.
    async fn stand_by(&self) -> i64 {
        loop {
            let lease = fastrand::i64(1..);
            match self.try_to_lead(lease).await {
                Ok(None) => return lease,
                Ok(Some(condition)) => condition,
                Err(error) => Health::Troubled(error.into()),
            }
            .publish(&self.running.log);
            sleep(LOOK_INTERVAL.min(self.term() / 4)).await;
        }
    }

    /// `None` if it has taken the lease.
    async fn try_to_lead(&self, lease: i64) -> Result<Option<Health>> {
        let LogCapture { log_store, deployment, .. } = &**self.capture;
        match log_store.lead().await? {
            Some(lead) if lead.deployment != *deployment => {
                let owner = without_controls(&lead.deployment);
                let detail =
                    format!("the slot is that of the deployment `{owner}`: give this one its own `slot`, under [log]");
                Ok(Some(Health::Troubled(CaptureError::failing(detail))))
            }
            Some(lead)
                if lead.is_live && lead.instance != self.instance.id && !self.instance.has_died(lead.instance) =>
            {
                lead.checkpoint.iter().for_each(|checkpoint| self.commits.note_stored(checkpoint));
                // What another instance tries again may be its own trouble alone.
                let trouble = lead.trouble.and_then(|json| serde_json::from_str::<CaptureError>(&json).ok());
                Ok(Some(
                    trouble.filter(|it| it.kind != CaptureErrorKind::Failing).map_or(Health::Well, Health::Troubled),
                ))
            }
            _ => Ok((!log_store.acquire_leadership(lease, &self.instance.owner(), deployment, false).await?)
                .then_some(Health::Well)),
        }
    }

    /// The inner failure ends this turn, and the outer one the process.
    async fn lead(&self, lease: i64) -> anyhow::Result<Result<()>> {
        tracing::info!("this instance reads the log");
        let task = self.running.metrics.tasks.task(&self.capture.table.name, None);
        let started = Session::start(
            self.capture.clone(),
            lease,
            self.commits.clone(),
            task,
            self.deployments.clone(),
            self.running.log.clone(),
        )
        .await;
        let (session, mut readers) = match started {
            Ok(started) => started,
            Err(error) => return Ok(Err(error)),
        };
        let deployment = self.deployment;
        let mut dispatchers = JoinSet::new();
        let name = &self.capture.table.name;
        for dispatcher in delivery::for_each_sink(deployment, self.running, name, |sink| session.source(sink)) {
            dispatchers.spawn(dispatcher.run(session.news(), self.leave.clone()));
        }
        let have_left = CancellationToken::new();
        let work = async {
            tokio::select! {
                Some(ended) = readers.join_next() => ended?,
                Some(ended) = dispatchers.join_next() => ended??,
                () = self.leave.cancelled() => {}
            }
            readers.shutdown().await;
            while let Some(ended) = dispatchers.join_next().await {
                ended??;
            }
            have_left.cancel();
            std::future::pending().await
        };
        let mut checkpointer = Checkpointer::new(session.clone());
        tokio::select! {
            failed = work => failed,
            stored = checkpointer.run(&have_left) => Ok(if stored.is_ok() { checkpointer.hand_over().await } else { stored }),
        }
    }
}
