//! Applies a reloaded configuration's database credentials to the running pools, once they have been seen to work.

use std::sync::Arc;
use std::time::Duration;

use anyhow::ensure;
use secrecy::{ExposeSecret, SecretString};

use super::connections::{Connections, open_or_report};
use super::{Deployment, Files, LoadReason};
use crate::config::Config;
use crate::db::Deadline;
use crate::db::sql::Credentials;
use crate::db::url::DatabaseUrl;
use crate::model::system_tables::MissingTables;
use crate::problem::{Problems, Spanned};
use crate::store::{self, Store};

const LOGIN_TIMEOUT: Duration = Duration::from_secs(30);
const URL_NAMES: [&str; 3] = ["the database's `url`", "the log's `url`", "`state-url`"];

/// Returns the URLs in the order of `URL_NAMES`.
fn urls(config: &Config) -> [Option<&Spanned<SecretString>>; 3] {
    let database = config.database.as_ref().map(|it| &it.url);
    [database, config.log.url.as_ref().or(database), config.log.state_url.as_ref()]
}

fn credentials_of(store: &Arc<dyn Store>) -> Option<&Credentials> {
    store.database().privileges().credentials()
}

impl Deployment {
    /// Makes new connections log in as `files` say. It changes nothing if it reports an error, and fails if a URL has
    /// changed in any other way. The credentials stay even if the rest of the reload fails, since the old ones may be void.
    pub(super) async fn switch_credentials(&self, files: &Arc<Files>, problems: &mut Problems) -> anyhow::Result<()> {
        let Connections { database, log, state, .. } = &self.connections;
        let in_use = [
            credentials_of(database),
            log.as_ref().map(|log| log.credentials()),
            state.as_ref().and_then(credentials_of),
        ];
        let directory = &files.config.directory;
        let mut changes = Vec::new();
        for (index, name) in URL_NAMES.into_iter().enumerate() {
            let (Some(old), Some(new)) = (urls(&self.config)[index], urls(&files.config)[index]) else { continue };
            let Some(parsed) = open_or_report(name, new, problems, |url| DatabaseUrl::parse(url, directory)) else {
                return Ok(());
            };
            ensure!(
                DatabaseUrl::parse(old.value.expose_secret(), directory)?.has_same_target(parsed),
                "a change of {name}, other than of its user or its password, takes a restart"
            );
            let Some(credentials) = in_use[index] else { continue };
            let Some(trial) = open_or_report(name, new, problems, |url| store::open(url, 1, directory)) else {
                return Ok(());
            };
            let login = credentials_of(&trial).map(Credentials::login).filter(|it| *it != credentials.login());
            let Some(login) = login else { continue };
            if let Err(error) = trial.database().ping(Deadline::after(LOGIN_TIMEOUT)).await {
                let message = format!("cannot log in with the new credentials of {name}: {error}");
                problems.error(new.span, message, "the old ones stay in use: correct them, and send SIGHUP again");
                return Ok(());
            }
            changes.push((name, credentials, login));
        }
        let has_other_user = changes.iter().any(|(_, credentials, login)| credentials.login().user != login.user);
        if has_other_user && !self.passes_check(files, problems).await? {
            return Ok(());
        }
        for (name, credentials, login) in changes {
            credentials.replace(login);
            tracing::info!("connections for {name} now use its new credentials");
        }
        Ok(())
    }

    /// Tests over separate connections what `afterword check` would, and reports the problems if there is an error.
    async fn passes_check(&self, files: &Arc<Files>, problems: &mut Problems) -> anyhow::Result<bool> {
        let Some(trial) = Connections::open(&files.config, MissingTables::Refuse, problems) else { return Ok(false) };
        let mut found = problems.clone();
        let outcome = Box::pin(Self::inspect(files.clone(), trial, LoadReason::Check, Some(self), &mut found)).await;
        if found.error_count() > 0 {
            *problems = found;
            return Ok(false);
        }
        outcome?;
        Ok(true)
    }
}
