//! The health of the log capture, as `/readyz`, `afterword status` and the process's log report it.

use serde::{Deserialize, Serialize};

use crate::problem::without_controls;

#[derive(Clone, PartialEq, Default)]
pub enum Health {
    #[default]
    Starting,
    /// The instance is reading the log, is on standby for the leader, or has nothing to capture.
    Healthy,
    Unhealthy(CaptureError),
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct CaptureError {
    pub kind: CaptureErrorKind,
    /// For the operator only. `/readyz` does not show it.
    pub detail: String,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum CaptureErrorKind {
    /// An error that is retried.
    Failing,
    /// Changes were missed, and only `afterword log reset` resumes the capture.
    Lost,
    TableStopped,
    MissingOldRows,
}

impl CaptureError {
    pub fn failing(cause: impl ToString) -> Self {
        Self { kind: CaptureErrorKind::Failing, detail: cause.to_string() }
    }

    pub fn lost(why: &str) -> Self {
        let detail = format!("changes were missed, since {why}: `afterword log reset` starts again from now");
        Self { kind: CaptureErrorKind::Lost, detail }
    }

    pub fn missing_old_rows(detail: String) -> Self {
        Self { kind: CaptureErrorKind::MissingOldRows, detail }
    }

    pub fn stopped(table: &str, why: &str) -> Self {
        Self { kind: CaptureErrorKind::TableStopped, detail: format!("the capture of `{table}` has stopped: {why}") }
    }
}

impl From<crate::error::Error> for CaptureError {
    fn from(error: crate::error::Error) -> Self {
        Self::failing(error)
    }
}

impl Health {
    pub fn error(&self) -> Option<&CaptureError> {
        match self {
            Self::Unhealthy(error) => Some(error),
            _ => None,
        }
    }

    /// Returns why the process is not ready, in words that are safe to show to anyone.
    pub fn not_ready_reason(&self) -> Option<&'static str> {
        Some(match self {
            Self::Healthy => return None,
            Self::Starting => "the log capture has not started",
            Self::Unhealthy(error) => match error.kind {
                CaptureErrorKind::Failing => "the log cannot be read",
                CaptureErrorKind::Lost => "the log's slot is lost and changes were missed: run `afterword log reset`",
                CaptureErrorKind::TableStopped => "the log capture of a table has stopped: see `afterword status`",
                CaptureErrorKind::MissingOldRows => {
                    "a captured table lacks its replica identity: see `afterword status`"
                }
            },
        })
    }

    /// Sends this health to the channel, and logs a new error or a recovery.
    pub fn publish(self, to: &tokio::sync::watch::Sender<Self>) {
        to.send_if_modified(|earlier| {
            match (&self, &*earlier) {
                _ if self == *earlier => return false,
                (Self::Unhealthy(error), _) => {
                    tracing::error!(cause = without_controls(&error.detail), "the log capture has an error");
                }
                (Self::Healthy, Self::Unhealthy(_)) => tracing::info!("the log capture has recovered"),
                _ => {}
            }
            *earlier = self;
            true
        });
    }
}
