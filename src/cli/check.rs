//! `afterword check`: reports every problem with the configuration, the rules and the role's privileges, and
//! changes nothing.

use std::path::Path;

use super::{loading, say};
use crate::deployment::LoadReason;
use crate::source::log::LogStatus;

pub async fn run(path: &Path, is_strict: bool) -> anyhow::Result<()> {
    let (deployment, warnings) = loading::load_and_count_warnings(path, LoadReason::Check).await?;
    // A lost log position fails `check`. It is not a configuration problem, so `serve` and its API still start.
    if let Some(log) = deployment.sources.log()
        && let LogStatus { is_lost: true, problem: Some(problem), .. } =
            log.status(&deployment.sources.settings).await?
    {
        anyhow::bail!(problem);
    }
    match warnings {
        1 if is_strict => anyhow::bail!("there is 1 warning, and `--strict` allows none"),
        2.. if is_strict => anyhow::bail!("there are {warnings} warnings, and `--strict` allows none"),
        _ => {}
    }
    let tables: Vec<_> = deployment.model.tables.iter().filter(|table| table.history_of.is_none()).collect();
    let visible = tables.iter().filter(|table| !table.is_hidden).count();
    let emitting = tables.iter().filter(|table| table.has_events()).count();
    let sinks = deployment.sinks.len();
    say(format!("ok: tables {}, visible {visible}, emitting events {emitting}, sinks {sinks}", tables.len()))
}
