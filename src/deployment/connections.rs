//! A deployment's connection pools and its log, which are kept across reloads.

use std::sync::Arc;

use secrecy::{ExposeSecret, SecretString};

use crate::config::Config;
use crate::db::url::DatabaseUrl;
use crate::db::{self, Admission};
use crate::model::system_tables::MissingTables;
use crate::problem::{Problems, Spanned};
use crate::source::log::{self, protocol::Log};
use crate::store::{self, Store};

const URL_HINT: &str = "write \"postgres://user:password@host/database\", likewise \"mysql://…\" or \"sqlserver://…\", or \"sqlite:file.db\" relative to this file";
/// The state database's pool size. It serves only a few short transactions for each sink.
const STATE_POOL: usize = 8;

#[derive(Clone)]
pub struct Connections {
    /// For delivery, reloads and maintenance. The next two fields are separate pools for the same database.
    pub database: Arc<dyn Store>,
    /// For API requests, which may wait for locks for as long as `request-time`.
    pub for_requests: Arc<dyn Store>,
    pub for_health_checks: Arc<dyn Store>,
    /// Limits access to the `for_requests` pool. `None` for SQLite, whose writes use no pooled connection.
    pub admission: Option<Arc<Admission>>,
    /// `None` if the database has no log to read.
    pub log: Option<Arc<dyn Log>>,
    /// The state database, if `state-url` is set.
    pub state: Option<Arc<dyn Store>>,
}

pub fn open_or_report<T>(
    name: &str,
    url: &Spanned<SecretString>,
    problems: &mut Problems,
    open: impl FnOnce(&str) -> anyhow::Result<T>,
) -> Option<T> {
    let report = |why| problems.error(url.span, format!("{name} is wrong: {why:#}"), URL_HINT);
    open(url.value.expose_secret()).map_err(report).ok()
}

impl Connections {
    pub fn open(config: &Config, missing: MissingTables, problems: &mut Problems) -> Option<Self> {
        let settings = config.database.as_ref()?;
        let Config { log, directory, .. } = config;
        let (for_requests, for_health_checks, database) =
            open_or_report("the database's `url`", &settings.url, problems, |url| {
                let database = store::open(url, settings.delivery_pool(), directory)?;
                Ok((database.with_own_pool(settings.pool)?, database.with_own_pool(1)?, database))
            })?;
        let source = open_or_report("the log's `url`", log.url.as_ref().unwrap_or(&settings.url), problems, |url| {
            log::open(url, log, directory)
        })?;
        let open_state = |url: &str| {
            if let DatabaseUrl::Sqlite(path) = DatabaseUrl::parse(url, directory)?
                && !path.exists()
            {
                let may_create = missing == MissingTables::Allow;
                anyhow::ensure!(may_create, "`afterword migrate` has not made {} yet", path.display());
                db::create_sqlite(&path, "")?;
            }
            store::open(url, STATE_POOL, directory)
        };
        let state = match &log.state_url {
            Some(url) => Some(open_or_report("`state-url`", url, problems, open_state)?),
            None => None,
        };
        let is_sqlite =
            matches!(DatabaseUrl::parse(settings.url.value.expose_secret(), directory), Ok(DatabaseUrl::Sqlite(_)));
        let admission = (!is_sqlite).then(|| Arc::new(Admission::new(settings.pool)));
        Some(Self { database, for_requests, for_health_checks, admission, log: source, state })
    }
}
