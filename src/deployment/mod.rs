//! Loads a deployment: the configuration and rules files, checked against the database. Collects all problems found.

mod connections;
mod credentials;
mod epochs;
mod files;
mod former_outboxes;
mod guard_records;
mod inspection;
mod lost_guards;
mod privileges;
mod reason;
mod relay_rows;
mod revision;
mod search;
mod stalls;
mod system_tables;

use std::collections::{BTreeMap, HashMap};
use std::ops::Deref;
use std::path::Path;
use std::sync::Arc;

use anyhow::bail;

use crate::admin::{Eraser, ErasureRecords};
use crate::api::caller::{Caller, Context};
use crate::db::Deadline;
use crate::documents::Indexer;
use crate::error::{Code, Error, Result};
use crate::model::catalog::Catalog;
use crate::model::system_tables::SystemTables;
use crate::model::{Model, Table};
use crate::problem::{Problems, without_controls};
use crate::source::Sources;
use crate::store::Store;
use crate::undo::Undo;
use connections::Connections;
use former_outboxes::FormerOutboxes;
use revision::SchemaHistoryTable;

pub use files::{Files, parse_files};
pub use reason::LoadReason;

/// One instance's loaded configuration, model and connections. A reload makes a new one.
pub struct Deployment {
    pub files: Arc<Files>,
    pub store: Arc<dyn Store>,
    connections: Connections,
    catalog: Catalog,
    pub model: Arc<Model>,
    pub system_tables: SystemTables,
    /// The system tables in the state database (`state-url`), and that database.
    pub state: Option<(SystemTables, Arc<dyn Store>)>,
    pub sources: Sources,
    pub undo: Arc<Undo>,
    /// The search sinks, by name.
    pub indexers: HashMap<String, Indexer>,
    pub former_outboxes: FormerOutboxes,
    /// The SQL statements that add the captured tables to the PostgreSQL publication.
    pub publication_sql: Vec<String>,
    /// The first error in the rules for each table that has one, by `schema.table`.
    pub table_errors: BTreeMap<String, String>,
    /// There are no errors, or only ones that the `LoadReason` tolerates by denying access to single tables.
    pub is_usable: bool,
}

impl Deref for Deployment {
    type Target = Files;

    fn deref(&self) -> &Files {
        &self.files
    }
}

/// How many times to try loading while the schema or its history keeps changing.
const MAX_ATTEMPTS: u32 = 8;

impl Deployment {
    /// Returns the deployment and all problems found. It is `None` if the files or the database cannot be read.
    pub async fn load(path: &Path, reason: LoadReason) -> anyhow::Result<(Option<Self>, Problems)> {
        let mut problems = Problems::default();
        let loaded = match Files::read(path, &mut problems)? {
            Some(files) => Self::connect(files, reason, &mut problems).await,
            None => None,
        };
        Ok((loaded, problems))
    }

    async fn connect(files: Files, reason: LoadReason, problems: &mut Problems) -> Option<Self> {
        let url = files.config.database.as_ref()?.url.span;
        let connections = Connections::open(&files.config, reason.missing_tables(), problems)?;
        let error = match Self::assemble(Arc::new(files), connections, reason, None, problems).await {
            Ok(loaded) => return Some(loaded),
            Err(error) => error,
        };
        let hint = match (error.code, reason) {
            // The missing grant has been reported.
            (Code::AccessDenied, LoadReason::Check) if problems.error_count() > 0 => return None,
            (Code::AccessDenied, LoadReason::Check) => "grant the role that privilege",
            (Code::AccessDenied, _) => "run `afterword check`, which prints the missing grants",
            _ => "check that it is running, and that `url` is right",
        };
        problems.error(url, format!("cannot read the database: {error}"), hint);
        None
    }

    /// Loads, and stores any new revision of the schema history. `earlier` supplies the history if no table stores it.
    async fn assemble(
        files: Arc<Files>,
        connections: Connections,
        reason: LoadReason,
        earlier: Option<&Self>,
        problems: &mut Problems,
    ) -> Result<Self> {
        let file_problems = problems.clone();
        for attempt in 1..=MAX_ATTEMPTS {
            *problems = file_problems.clone();
            let (new, unstored) = Self::inspect(files.clone(), connections.clone(), reason, earlier, problems).await?;
            if new.is_usable && matches!(reason, LoadReason::Startup | LoadReason::Sighup) {
                new.succeed_former_outboxes().await?;
                new.sources.announce().await?;
            }
            let unstored = unstored.filter(|_| new.is_usable && reason.is_serving());
            let store = history_table(&new.system_tables, &new.store, new.state.as_ref());
            let Some((revision, store)) = unstored.zip(store) else { return Ok(new) };
            // The history was read after the catalog, and may contain a newer schema that another instance has seen.
            let is_current = attempt > MAX_ATTEMPTS / 2 || !new.sources.settings.has_schema_changed().await?;
            if is_current && store.insert(new.model.schema_history.revision(), &revision).await? {
                return Ok(new);
            }
        }
        Err(Error::unavailable("other instances keep adding to the schema history"))
    }

    pub fn context<'a>(&'a self, caller: &'a Caller, deadline: Deadline) -> Context<'a> {
        let store = &*self.connections.for_requests;
        Context {
            model: &self.model,
            database: store.database(),
            store,
            change_sets: &*self.undo,
            admission: self.connections.admission.as_deref(),
            limits: &self.config.limits,
            caller,
            deadline,
            now: jiff::Timestamp::now(),
            traceparent: None,
            sends_actor: self.config.sends_actor(),
            keyed_decision: None,
        }
    }

    pub fn eraser(&self) -> Result<Eraser<'_>> {
        let mut all = self.all_system_tables();
        let records = all.find_map(|(tables, store)| Some((tables.erasures.as_ref()?, store.database())));
        let missing = || Error::unavailable("the database has no table for erasures: run `afterword migrate`");
        let (table, database) = records.ok_or_else(missing)?;
        Ok(Eraser {
            sources: &self.sources,
            catalog: &self.catalog,
            log_undo: self.undo.log.as_ref(),
            records: ErasureRecords { table, database },
        })
    }

    /// Uses a dedicated connection, so that a busy pool is not mistaken for a database that is down.
    pub async fn ping(&self, deadline: Deadline) -> Result<()> {
        self.connections.for_health_checks.database().ping(deadline).await
    }

    /// Returns the system tables of the main database and of the state database, each with its store.
    pub fn all_system_tables(&self) -> impl Iterator<Item = (&SystemTables, &Arc<dyn Store>)> {
        [(&self.system_tables, &self.store)].into_iter().chain(self.state.iter().map(|(tables, store)| (tables, store)))
    }

    /// Reloads the files over the same connections. The caller must check `is_usable`.
    pub async fn with_new_files(&self, problems: &mut Problems) -> anyhow::Result<Option<Self>> {
        let Some(files) = Files::read(&self.path, problems)? else { return Ok(None) };
        let changed = self.config.change_needing_restart(&files.config);
        if let Some(part) = changed.filter(|_| problems.error_count() == 0) {
            bail!("a change of {part} takes a restart");
        }
        let files = Arc::new(Files { is_reloaded: true, ..files });
        if problems.error_count() == 0 {
            self.switch_credentials(&files, problems).await?;
        }
        let new = Self::assemble(files, self.connections.clone(), LoadReason::Sighup, Some(self), problems).await?;
        let outbox = |it: &Self| it.model.outbox.as_ref().map(|table| table.full_name());
        if outbox(self).is_some() && outbox(self) != outbox(&new) && problems.error_count() == 0 {
            bail!("a change of `outbox-table` takes a restart, once the old one has no pending events");
        }
        Ok(Some(new))
    }

    /// Loads the same files against the current schema. The caller must check `is_usable`.
    pub async fn with_new_schema(&self, problems: &mut Problems) -> Result<Self> {
        *problems = self.file_problems.clone();
        Self::assemble(self.files.clone(), self.connections.clone(), LoadReason::SchemaChange, Some(self), problems)
            .await
    }

    /// Returns a line for each denied table, with the cause and the fix.
    pub fn denials(&self) -> impl Iterator<Item = String> {
        let line = |table: &Table| Some(format!("`{}` is denied: {}", table.aggregate, table.denial.as_ref()?));
        self.model.tables.iter().filter_map(line).map(|line| without_controls(&line))
    }

    /// Returns whether `other` differs at most in its sinks, so that delivery to unchanged sinks can continue.
    pub fn differs_only_in_sinks(&self, other: &Self) -> bool {
        let denies_tables = self.denials().chain(other.denials()).next().is_some();
        // The rest of the catalog can change with databases that have nothing to do with this one.
        let has_same_tables = self.catalog.tables == other.catalog.tables;
        self.config.digest == other.config.digest && has_same_tables && !denies_tables
    }

    pub fn has_schema_of(&self, other: &Self) -> bool {
        self.catalog == other.catalog
    }
}

/// Returns the schema history's table: the one next to the outbox, or else the one in the state database.
fn history_table<'a>(
    system_tables: &'a SystemTables,
    database: &'a Arc<dyn Store>,
    state: Option<&'a (SystemTables, Arc<dyn Store>)>,
) -> Option<SchemaHistoryTable<'a>> {
    let mut candidates = [(system_tables, database)].into_iter().chain(state.map(|(tables, store)| (tables, store)));
    candidates.find_map(|(tables, store)| {
        Some(SchemaHistoryTable { database: store.database(), table: tables.schemas.as_ref()? })
    })
}
