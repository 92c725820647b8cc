//! The time as the state machines see it: milliseconds since 1970, which never jump.

use std::time::Duration;

use tokio::time::Instant;

use crate::store::Millis;

/// Starts from the time of day, so that stored due times mean something after a restart, and is monotonic from then on.
pub struct Clock {
    started: Instant,
    started_at: Millis,
}

pub fn millis(duration: Duration) -> Millis {
    duration.as_millis().try_into().unwrap_or(Millis::MAX)
}

impl Clock {
    pub fn start() -> Self {
        Self { started: Instant::now(), started_at: jiff::Timestamp::now().as_millisecond() }
    }

    pub fn now(&self) -> Millis {
        self.time_of(Instant::now())
    }

    /// An instant from before the clock was started counts as its start.
    pub fn time_of(&self, instant: Instant) -> Millis {
        self.started_at + millis(instant.saturating_duration_since(self.started))
    }

    /// Never returns without a `time`.
    pub async fn sleep_until(&self, time: Option<Millis>) {
        let Some(time) = time else { return std::future::pending().await };
        tokio::time::sleep_until(self.started + Duration::from_millis((time - self.started_at).unsigned_abs())).await;
    }
}
