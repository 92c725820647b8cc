//! Decides when to stop waiting for the log capture to catch up.

use std::time::Duration;

use tokio::time::Instant;

use super::LeaderRow;
use crate::error::{Error, Result};

/// How long to wait for a capture that has no leader or reports an error. A takeover is usually quicker.
const FAILURE_TIME: Duration = Duration::from_secs(5);

pub struct CatchUpTimeout {
    healthy_at: Instant,
}

impl CatchUpTimeout {
    pub fn start() -> Self {
        Self { healthy_at: Instant::now() }
    }

    /// Returns whether the capture is healthy. Fails if it has not been for some time, or the caller is out of time.
    pub fn check(&mut self, leader: Option<&LeaderRow>, is_out_of_time: bool) -> Result<bool> {
        let failure = match leader.filter(|leader| leader.is_live) {
            None => Some("no instance reads the log: run `afterword serve`"),
            Some(leader) => leader.error.as_ref().map(|_| "it has an error: see `afterword status`"),
        };
        if failure.is_none() {
            self.healthy_at = Instant::now();
        }
        if is_out_of_time || self.healthy_at.elapsed() >= FAILURE_TIME {
            let cause = failure.unwrap_or("it is still behind");
            return Err(Error::unavailable(format!("the log capture has to catch up first, and {cause}")));
        }
        Ok(failure.is_none())
    }
}
