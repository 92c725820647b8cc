//! Logs this instance's stalls, and publishes them and a failed reload for `status` and the other instances.

use std::time::Duration;

use tokio::time::sleep;

use super::ServerState;
use crate::runtime::instance::{self, Instance};
use crate::runtime::stall::Stall;
use crate::store::InstanceFaults;

const INTERVAL: Duration = Duration::from_secs(1);
/// How long a published fault stays visible after its instance has exited.
const LIFETIME: Duration = Duration::from_secs(5);

/// Runs forever. Does not touch the database while nothing is wrong.
pub async fn publish(running: &ServerState, instance: &Instance) {
    let mut previous = InstanceFaults::default();
    loop {
        let deployment = running.deployment();
        let faults = running.faults();
        let is_among = |stall: &Stall, others: &[Stall]| others.iter().any(|other| other.task == stall.task);
        for stall in faults.stalls.iter().filter(|stall| !is_among(stall, &previous.stalls)) {
            tracing::error!(cause = stall.cause(), "{} is stalled", stall.task);
        }
        for stall in previous.stalls.iter().filter(|stall| !is_among(stall, &faults.stalls)) {
            tracing::info!("{} is no longer stalled", stall.task);
        }
        if !(faults.is_empty() && previous.is_empty())
            && let Some(store) = deployment.sources.stalls.clone()
            && let Err(error) = store.publish(instance.id, &faults, LIFETIME).await
        {
            tracing::warn!(cause = error.to_string(), "cannot publish this instance's health");
        }
        previous = faults;
        sleep(INTERVAL).await;
    }
}

impl ServerState {
    pub(super) fn stalls(&self) -> Vec<Stall> {
        self.metrics.tasks.stalls(self.deployment().config.dispatch.stall_after)
    }

    pub(super) fn faults(&self) -> InstanceFaults {
        let failed_reload = (self.metrics.reload_failed.get() > 0).then(instance::label);
        InstanceFaults { stalls: self.stalls(), failed_reloads: Vec::from_iter(failed_reload) }
    }
}
