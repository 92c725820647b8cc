//! Loads the deployment as each command needs it, and prints the problems that were found.

use std::path::Path;

use anyhow::{Result, bail};

use crate::config::Config;
use crate::deployment::{self, Deployment, LoadReason};
use crate::model::system_tables::MissingTables;
use crate::problem::Problems;
use crate::rules::Rules;

/// Fails on any error. Changes nothing.
pub async fn load(path: &Path, missing: MissingTables) -> Result<Deployment> {
    Ok(load_and_count_warnings(path, LoadReason::Command(missing)).await?.0)
}

pub async fn load_and_count_warnings(path: &Path, reason: LoadReason) -> Result<(Deployment, usize)> {
    let (loaded, problems) = Deployment::load(path, reason).await?;
    let loaded = unless_errors(loaded, &problems)?;
    let mut warnings = problems.warning_count();
    for denial in loaded.denials() {
        eprintln!("warning: {denial}");
        warnings += 1;
    }
    Ok((loaded, warnings))
}

/// A table that no longer fits its rules is denied, and the others are served.
pub async fn load_to_serve(path: &Path) -> Result<Deployment> {
    let (loaded, problems) = Deployment::load(path, LoadReason::Startup).await?;
    if_usable(loaded, &problems, |deployment| deployment.is_usable)
}

pub async fn load_for_change_sets(path: &Path) -> Result<Deployment> {
    let (loaded, mut problems) = Deployment::load(path, LoadReason::ChangeSetCommand).await?;
    problems.clear_warnings();
    if_usable(loaded, &problems, |deployment| deployment.is_usable)
}

/// Prints no warnings, which would bury the answer of a command that is not about the files.
pub async fn load_quietly(path: &Path) -> Result<Deployment> {
    let (loaded, mut problems) = Deployment::load(path, LoadReason::Command(MissingTables::Refuse)).await?;
    problems.clear_warnings();
    unless_errors(loaded, &problems)
}

/// For a command about delivery that shows no payload, which must work while the rules do not fit the schema.
pub async fn load_despite_problems(path: &Path) -> Result<Deployment> {
    let (loaded, mut problems) = Deployment::load(path, LoadReason::Command(MissingTables::Refuse)).await?;
    problems.clear_warnings();
    if_usable(loaded, &problems, |deployment| {
        deployment.file_problems.error_count() == 0
            && deployment.all_system_tables().all(|(tables, _)| tables.is_complete())
    })
}

/// For a command that needs no database.
pub fn load_files(path: &Path) -> Result<(Config, Rules)> {
    let mut problems = Problems::default();
    let (config, rules, _) = unless_errors(deployment::parse_files(path, &mut problems)?, &problems)?;
    Ok((config, rules))
}

fn if_usable(
    loaded: Option<Deployment>,
    problems: &Problems,
    is_usable: fn(&Deployment) -> bool,
) -> Result<Deployment> {
    let Some(usable) = loaded.filter(is_usable) else { return unless_errors(None, problems) };
    eprint!("{}", problems.render());
    Ok(usable)
}

fn unless_errors<T>(loaded: Option<T>, problems: &Problems) -> Result<T> {
    eprint!("{}", problems.render());
    match (loaded, problems.error_count()) {
        (Some(loaded), 0) => Ok(loaded),
        (_, 1) => bail!("there is 1 problem to fix"),
        (_, count) => bail!("there are {count} problems to fix"),
    }
}
