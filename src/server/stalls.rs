//! Logs this instance's stalls, and publishes them for `status` and the other instances' consoles.

use std::time::Duration;

use tokio::time::sleep;

use super::ServerState;
use crate::runtime::instance::Instance;
use crate::runtime::stall::Stall;

const INTERVAL: Duration = Duration::from_secs(1);
/// How long a published stall stays visible after its instance has exited.
const LIFETIME: Duration = Duration::from_secs(5);

/// Runs forever. Does not touch the database while nothing is stalled.
pub async fn publish(running: &ServerState, instance: &Instance) {
    let mut previous = Vec::<Stall>::new();
    loop {
        let deployment = running.deployment();
        let stalls = running.stalls();
        let is_among = |stall: &Stall, others: &[Stall]| others.iter().any(|other| other.task == stall.task);
        for stall in stalls.iter().filter(|stall| !is_among(stall, &previous)) {
            tracing::error!(cause = stall.cause(), "{} is stalled", stall.task);
        }
        for stall in previous.iter().filter(|stall| !is_among(stall, &stalls)) {
            tracing::info!("{} is no longer stalled", stall.task);
        }
        if !(stalls.is_empty() && previous.is_empty())
            && let Some(store) = deployment.sources.stalls.clone()
            && let Err(error) = store.publish(instance.id, &stalls, LIFETIME).await
        {
            tracing::warn!(cause = error.to_string(), "cannot publish this instance's stalls");
        }
        previous = stalls;
        sleep(INTERVAL).await;
    }
}

impl ServerState {
    pub(super) fn stalls(&self) -> Vec<Stall> {
        self.metrics.tasks.stalls(self.deployment().config.dispatch.stall_after)
    }
}
