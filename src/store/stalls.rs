//! Where instances publish their stalls and failed reloads, so that other processes can show them.

use std::time::Duration;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::runtime::stall::Stall;

/// What is wrong within one or more instances, which no figure in the database shows.
#[derive(Default, Serialize, Deserialize)]
pub struct InstanceFaults {
    pub stalls: Vec<Stall>,
    /// The instances, as `host:pid`, that could not load the present files or schema.
    pub failed_reloads: Vec<String>,
}

impl InstanceFaults {
    pub fn is_empty(&self) -> bool {
        self.stalls.is_empty() && self.failed_reloads.is_empty()
    }

    /// Adds `newer`, in place of what was known of the same instances.
    pub fn update(&mut self, newer: &Self) {
        self.stalls.retain(|stall| !newer.stalls.iter().any(|it| it.instance == stall.instance));
        self.stalls.extend_from_slice(&newer.stalls);
        self.failed_reloads.retain(|instance| !newer.failed_reloads.contains(instance));
        self.failed_reloads.extend_from_slice(&newer.failed_reloads);
    }
}

#[async_trait]
pub trait StallStore: Send + Sync {
    /// Replaces the faults that the instance has published. They expire after `ttl`, in case the instance dies.
    async fn publish(&self, instance: i64, faults: &InstanceFaults, ttl: Duration) -> Result<()>;
    /// Returns the faults of all of the deployment's instances.
    async fn faults(&self) -> Result<InstanceFaults>;
}
