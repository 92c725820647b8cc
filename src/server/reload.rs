//! Replaces the running deployment on SIGHUP, which rereads the files, or when the schema has changed.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;

use super::{Generation, ServerState};
use crate::deployment::Deployment;
use crate::error::{Code, Error, Result, Retry};
use crate::problem::{Problems, without_controls};

const SCHEMA_INTERVAL: Duration = Duration::from_secs(3);

/// One reload runs at a time, under the lock of this state.
pub struct ReloadState {
    /// The latest schema version that was checked, whether or not it could be loaded.
    seen_version: i64,
    files_failed: bool,
    /// The model is older than the schema, or has errors.
    schema_failed: bool,
    /// The last attempt to read the schema failed.
    read_failed: bool,
}

impl ReloadState {
    pub fn new(deployment: &Deployment) -> Self {
        let schema_failed = !deployment.table_errors.is_empty();
        Self {
            seen_version: deployment.sources.settings.schema_version(),
            files_failed: false,
            read_failed: false,
            schema_failed,
        }
    }

    fn publish(&self, running: &ServerState) {
        let denies_tables = running.deployment().model.tables.iter().any(|table| table.denial.is_some());
        let has_failed = self.files_failed || self.schema_failed || self.read_failed || denies_tables;
        running.metrics.reload_failed.set(has_failed.into());
    }
}

pub async fn run(running: &ServerState, reload_requested: &Notify) {
    log_denials(&running.deployment());
    running.reloads.lock().await.publish(running);
    loop {
        let is_requested = tokio::time::timeout(SCHEMA_INTERVAL, reload_requested.notified()).await.is_ok();
        let mut state = running.reloads.lock().await;
        if is_requested {
            reload_files(running, &mut state).await;
        } else {
            reload_schema(running, &mut state).await;
        }
    }
}

/// Reloads the schema if a deferrable write or an undo may have failed because the deployment `used` is out of date.
/// Returns whether there is now a newer deployment with which to retry.
pub async fn reload_if_stale(running: &ServerState, used: &Arc<Deployment>, error: &Error) -> bool {
    // A statement over a table or column that is gone fails before its transaction can check the schema.
    let may_be_stale = error.cause.is_some() && matches!(error.code, Code::Internal | Code::BadInput);
    if error.retry != Retry::AfterReload && !may_be_stale {
        return false;
    }
    let mut state = running.reloads.lock().await;
    if Arc::ptr_eq(&running.deployment(), used) {
        reload_schema(running, &mut state).await;
    }
    !Arc::ptr_eq(&running.deployment(), used)
}

async fn reload_files(running: &ServerState, state: &mut ReloadState) {
    const WHAT: &str = "the configuration and the rules";
    let mut problems = Problems::default();
    let loaded = Box::pin(running.deployment().with_new_files(&mut problems)).await;
    log_problems(&problems);
    let installed = loaded.and_then(|loaded| {
        let new = usable(loaded)?;
        install(running, new.clone(), new)
    });
    state.files_failed = installed.is_err();
    if installed.is_ok() {
        state.seen_version = running.deployment().sources.settings.schema_version();
        state.schema_failed = false;
        state.read_failed = false;
    }
    state.publish(running);
    match installed {
        Ok(()) => tracing::info!("reloaded {WHAT}"),
        Err(why) => report_failure(running, WHAT, &why),
    }
}

/// Returns `None` if the schema version is still `seen_version`.
async fn load_if_changed(old: &Deployment, seen_version: i64, problems: &mut Problems) -> Result<Option<Deployment>> {
    if old.sources.settings.current_schema_version().await? == seen_version {
        return Ok(None);
    }
    old.with_new_schema(problems).await.map(Some)
}

async fn reload_schema(running: &ServerState, state: &mut ReloadState) {
    let Generation { deployment: old, for_log, .. } = running.current.borrow().clone();
    let mut problems = Problems::default();
    // A load's future is large. Unboxed, each caller up to `main` would have copies of it on the stack.
    let loaded = Box::pin(load_if_changed(&old, state.seen_version, &mut problems)).await;
    state.read_failed = loaded.is_err();
    let new = match loaded {
        Ok(Some(new)) => new,
        Ok(None) => return state.publish(running),
        Err(error) => {
            running.metrics.reload_failures.inc();
            state.publish(running);
            let cause = without_controls(&error.to_string());
            return tracing::warn!(cause, "cannot read the schema, so the old model stays until the next attempt");
        }
    };
    state.seen_version = new.sources.settings.schema_version();
    // Errors can also come and go outside the catalog, such as in a publication.
    let has_recovered = state.schema_failed && problems.error_count() == 0;
    state.schema_failed = problems.error_count() > 0;
    if new.has_schema_of(&old) && !has_recovered {
        old.sources.settings.accept_schema_version(state.seen_version);
        if state.schema_failed {
            log_problems(&problems);
            report_partial_reload(running);
        }
        return state.publish(running);
    }
    log_problems(&problems);
    let installed = usable(Some(new)).and_then(|new| {
        // The log capture keeps the last model that matched the rules, and stops a table whose changes differ from it.
        let lost_secret =
            for_log.sources.settings.secret_lost_in(&new.sources.settings).filter(|_| for_log.sources.log().is_some());
        if let Some(column) = &lost_secret {
            tracing::error!("{}", without_controls(&column.stop_reason()));
        }
        state.schema_failed |= lost_secret.is_some();
        install(running, new.clone(), if state.schema_failed { for_log } else { new })
    });
    state.schema_failed |= installed.is_err();
    state.publish(running);
    match installed {
        Ok(()) if log_denials(&running.deployment()) || state.schema_failed => report_partial_reload(running),
        Ok(()) => tracing::info!("reloaded the schema"),
        Err(why) => report_failure(running, "the schema", &why),
    }
}

fn usable(loaded: Option<Deployment>) -> anyhow::Result<Arc<Deployment>> {
    loaded.filter(|it| it.is_usable).map(Arc::new).ok_or_else(|| anyhow::anyhow!("the problems above"))
}

fn log_problems(problems: &Problems) {
    for (is_error, problem) in problems.log_lines() {
        if is_error { tracing::error!("{problem}") } else { tracing::warn!("{problem}") }
    }
}

/// Logs each denied table, and returns whether there is any.
fn log_denials(deployment: &Deployment) -> bool {
    for denial in deployment.denials() {
        tracing::error!("{denial}");
    }
    deployment.denials().next().is_some()
}

fn report_failure(running: &ServerState, what: &str, why: &anyhow::Error) {
    running.metrics.reload_failures.inc();
    tracing::error!(cause = without_controls(&format!("{why:#}")), "could not reload {what}, so the old model stays");
}

fn report_partial_reload(running: &ServerState) {
    running.metrics.reload_failures.inc();
    tracing::error!("could not reload the schema whole: the rest is in use, and the problems above remain");
}

fn install(running: &ServerState, deployment: Arc<Deployment>, for_log: Arc<Deployment>) -> anyhow::Result<()> {
    let old = running.current.borrow().clone();
    running.current.send_replace(Generation { for_log, ..Generation::new(deployment, &running.commits, Some(&old))? });
    Ok(())
}
