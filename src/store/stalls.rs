//! Where instances publish their stalls, so that other processes can show them.

use std::time::Duration;

use async_trait::async_trait;

use crate::error::Result;
use crate::runtime::stall::Stall;

#[async_trait]
pub trait StallStore: Send + Sync {
    /// Replaces the stalls that the instance has published. They expire after `ttl`, in case the instance dies.
    async fn publish(&self, instance: i64, stalls: &[Stall], ttl: Duration) -> Result<()>;
    /// Returns the stalls of all of the deployment's instances.
    async fn stalls(&self) -> Result<Vec<Stall>>;
}
