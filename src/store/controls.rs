//! What operators and rate limits decide for a sink on all instances: pauses, retries and request slots.

use std::time::Duration;

use async_trait::async_trait;

use super::Millis;
use crate::error::Result;

/// Follows the user's name in the `by` of a temporary pause.
const TEMPORARY: &str = " (for a discard or an erasure)";

/// An operator's pause lasts until an operator resumes the sink. A temporary pause is ended by the command that made it,
/// and never replaces or ends an operator's.
#[derive(Clone, PartialEq)]
pub struct Pause {
    /// When the pause began, which also identifies it.
    pub at: Millis,
    pub by: String,
    /// The log's leader has confirmed that it stopped delivering. Polled tables show that by their leases instead.
    pub is_confirmed: bool,
}

impl Pause {
    /// Returns the `by` of this user's temporary pauses.
    pub fn temporarily_by(user: &str) -> String {
        format!("{user}{TEMPORARY}")
    }

    pub fn is_temporary(&self) -> bool {
        self.by.ends_with(TEMPORARY)
    }
}

#[async_trait]
pub trait SinkControls: Send + Sync {
    /// Pauses a registered sink. Of a sink that is already paused, only `by` changes.
    async fn pause(&self, sink: i64, by: &str) -> Result<()>;
    /// Like `pause`, but leaves a sink that is already paused as it is.
    async fn pause_if_running(&self, sink: i64, by: &str) -> Result<()>;
    /// With `only_by`, a pause that somebody else has made or taken over stays.
    async fn resume(&self, sink: i64, only_by: Option<&str>) -> Result<()>;
    /// The log's leader calls this once it has stopped delivering to the sink, and has stored the sink's progress.
    async fn confirm_pause(&self, sink: i64, paused_at: Millis) -> Result<()>;
    /// Returns when the sink was paused, if it is and no instance can still send to it. It takes expired leases away, so
    /// that an instance which is only frozen cannot go on when it wakes.
    async fn stopped_for(&self, sink: i64) -> Result<Option<Millis>>;
    /// Makes the sink's retries due now, and tells the instances to end their own delays. Returns how many were waiting.
    async fn end_backoff(&self, sink: i64) -> Result<u64>;
    /// Reserves the next span of time in which no other caller may send to the sink. Returns in how many milliseconds
    /// it begins, which may be negative. Reservations further away than `horizon` are void.
    async fn reserve(&self, sink: i64, span: Duration, horizon: Duration) -> Result<Millis>;
}
