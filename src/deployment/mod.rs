//! Loads both files and checks them against the database, gathering every problem on the way.

mod connections;
mod epochs;
mod files;
mod former_outboxes;
mod guard_records;
mod lost_guards;
mod revision;
mod stalls;

use std::collections::BTreeMap;
use std::ops::Deref;
use std::path::Path;
use std::sync::Arc;

use anyhow::bail;

use crate::api::caller::{Caller, Context};
use crate::db::Deadline;
use crate::error::{Error, Result};
use crate::model::catalog::Catalog;
use crate::model::subscription::Subscription;
use crate::model::system_tables::{MissingTables, RELAYS, SystemTables};
use crate::model::{Model, Table};
use crate::problem::{ErrorScope, Problems, without_controls};
use crate::source::log::LogCapture;
use crate::source::{CaptureSettings, EventTable, Sources};
use crate::store::Store;
use crate::undo::Undo;
use connections::Connections;
use former_outboxes::FormerOutboxes;
use guard_records::Subscriber;
use revision::{SchemaComparison, SchemaHistoryTable};

pub use files::{Files, parse_files};

pub struct Deployment {
    pub files: Arc<Files>,
    pub store: Arc<dyn Store>,
    connections: Connections,
    /// What `Database::schema_version` gave before the catalog was read.
    pub schema_version: i64,
    catalog: Catalog,
    pub model: Arc<Model>,
    pub system_tables: SystemTables,
    /// Those in the database of `state-url`, with that database.
    pub state: Option<(SystemTables, Arc<dyn Store>)>,
    pub sources: Sources,
    pub former_outboxes: FormerOutboxes,
    /// The statements that publish the tables which are read from the log.
    pub publishing: Vec<String>,
    /// The tables that errors in the rules concern, as `schema.table`, each with the first of its errors.
    pub misfits: BTreeMap<String, String>,
    /// It has no errors, or only such as deny single tables on this occasion.
    pub is_usable: bool,
}

impl Deref for Deployment {
    type Target = Files;

    fn deref(&self) -> &Files {
        &self.files
    }
}

/// Why a deployment is being loaded. That decides which errors it tolerates, and whether it adds to the schema history.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Occasion {
    /// Any error is fatal.
    Command(MissingTables),
    /// A command about change sets, which must work whenever a running server would.
    Changes,
    /// Rules that have been served before may no longer fit a table. That table is denied.
    Start,
    /// SIGHUP. Any error is fatal, and the operator confirms what the rules now allow.
    Signal,
    /// The tables that no longer fit their rules are denied.
    SchemaChange,
}

impl Occasion {
    fn missing_tables(self) -> MissingTables {
        if let Self::Command(missing) = self { missing } else { MissingTables::Refuse }
    }

    fn is_serving(self) -> bool {
        matches!(self, Self::Start | Self::Signal | Self::SchemaChange)
    }

    /// `are_rules_known` is `None` without a stored history to tell by.
    fn tolerates(self, error: &ErrorScope, are_rules_known: Option<bool>) -> bool {
        match (self, error) {
            (Self::Command(_) | Self::Signal, _) | (_, ErrorScope::Everything) => false,
            (Self::SchemaChange, _) => true,
            (Self::Start, ErrorScope::MissingColumn(_)) => are_rules_known != Some(false),
            (Self::Changes | Self::Start, _) => are_rules_known == Some(true),
        }
    }
}

/// How often loading starts over because the schema or its history changed meanwhile.
const ATTEMPTS: u32 = 8;

impl Deployment {
    /// Returns the deployment, unless the files cannot be parsed or the database cannot be read, with every problem found.
    pub async fn load(path: &Path, occasion: Occasion) -> anyhow::Result<(Option<Self>, Problems)> {
        let mut problems = Problems::default();
        let loaded = match Files::read(path, &mut problems)? {
            Some(files) => Self::connect(files, occasion, &mut problems).await,
            None => None,
        };
        Ok((loaded, problems))
    }

    async fn connect(files: Files, occasion: Occasion, problems: &mut Problems) -> Option<Self> {
        let url = files.config.database.as_ref()?.url.span;
        let connections = Connections::open(&files.config, occasion.missing_tables(), problems)?;
        let hint = "check that it is running, and that `url` is right";
        let loaded = Self::assemble(Arc::new(files), connections, occasion, None, problems).await;
        loaded.map_err(|error| problems.error(url, format!("cannot read the database: {error}"), hint)).ok()
    }

    /// `earlier` supplies the schema history where no store holds it.
    async fn assemble(
        files: Arc<Files>,
        connections: Connections,
        occasion: Occasion,
        earlier: Option<&Self>,
        problems: &mut Problems,
    ) -> Result<Self> {
        let of_files = problems.clone();
        for attempt in 1..=ATTEMPTS {
            *problems = of_files.clone();
            let (new, unstored) =
                Self::inspect(files.clone(), connections.clone(), occasion, earlier, problems).await?;
            if new.is_usable && matches!(occasion, Occasion::Start | Occasion::Signal) {
                new.follow_former_outboxes().await?;
                new.sources.announce().await?;
            }
            let unstored = unstored.filter(|_| new.is_usable && occasion.is_serving());
            let Some((revision, store)) =
                unstored.zip(history_store(&new.system_tables, &new.store, new.state.as_ref()))
            else {
                return Ok(new);
            };
            // The history was read after the catalog, and may hold a newer schema that another instance has seen.
            let is_current = attempt > ATTEMPTS / 2
                || new.store.database().schema_version(&new.rules.schemas()).await? == new.schema_version;
            if is_current && store.insert(new.model.schema_history.revision(), &revision).await? {
                return Ok(new);
            }
        }
        Err(Error::unavailable("other instances keep adding to the schema history"))
    }

    /// Changes nothing. Also gives the revision that the schema history lacks, as JSON.
    async fn inspect(
        files: Arc<Files>,
        connections: Connections,
        occasion: Occasion,
        earlier: Option<&Self>,
        problems: &mut Problems,
    ) -> Result<(Self, Option<String>)> {
        let missing = occasion.missing_tables();
        let Files { config, rules, .. } = &*files;
        let database = connections.database.clone();
        let named = rules.schemas();
        let schema_version = database.database().schema_version(&named).await?;
        let catalog = database.database().catalog(&named).await?;
        let mut system_tables = SystemTables::inspect(&catalog, rules, problems);
        let mut model = Model::build(&catalog, rules, &config.keyrings, &mut system_tables, problems);
        let has_relays =
            model.polled_tables().next().is_some() && catalog.table(&catalog.default_schema, RELAYS.name).is_some();
        let started = if has_relays { database.started_relays(&catalog.default_schema).await? } else { Vec::new() };
        system_tables.require_relays(&catalog, &model, &started, problems);

        let mut state = match &connections.state {
            Some(home) => Some((SystemTables::default(), home.clone(), home.database().catalog(&[]).await?)),
            None => None,
        };
        let (log_stores, home, home_catalog) =
            state.as_mut().map_or((&mut system_tables, &database, &catalog), |it| (&mut it.0, &it.1, &it.2));
        let any_log =
            connections.log.clone().map(|source| Arc::new(LogCapture::new(config, source, home, home_catalog)));
        match (model.tables.iter().find_map(Table::logged), &any_log) {
            (Some(span), Some(log)) => {
                log_stores.require_log(home_catalog, &config.log.slot, span, problems);
                if log.slots().is_none() {
                    log_stores.require_binlog(home_catalog, span, problems);
                }
            }
            (Some(span), None) => {
                let message = match catalog.engine {
                    "sqlserver" => "SQL Server gives its log to no client, and Afterword does not read its CDC tables",
                    _ => "this database has no log to read",
                };
                problems.error(span, message, "use `capture: api` or `relay: poll`")
            }
            (None, _) => {}
        }
        let publishing = match &any_log {
            Some(log) => log.check(&model, config.log.span, missing, problems).await?,
            None => Vec::new(),
        };
        system_tables.require_epochs(&catalog, problems);
        system_tables.require_stalls(&catalog, problems);
        if let Some((state_stores, _, catalog)) = &mut state {
            state_stores.require_stalls(catalog, problems);
        }
        let mut state = state.map(|(system_tables, home, _)| (system_tables, home));
        review(&mut system_tables, &*database, missing, problems).await?;
        if let Some((system_tables, home)) = &mut state {
            review(system_tables, &**home, missing, problems).await?;
        }

        let former_outboxes = match system_tables.outbox_place() {
            Some(place) => {
                let present = (place, config.name.as_deref().unwrap_or_default());
                former_outboxes::inspect(&database, &catalog, present, occasion, problems).await?
            }
            None => FormerOutboxes::default(),
        };

        let mut subscription = Subscription::root(rules, &model, problems);
        let mut subscriptions =
            Vec::from_iter(config.sinks.iter().map(|sink| subscription.narrowed(&sink.sink_filter, &model, problems)));
        model.check_logged_tenants(|table| subscriptions.iter().any(|it| it.needs_tenant_of(table)), problems);
        let misfits = misfits(problems);
        for (name, error) in &misfits {
            if let Some(id) = model.table_named(name).map(|table| table.id) {
                model.deny(id, &format!("a rule no longer fits it: {error}; update the rules, then send SIGHUP"));
            }
        }

        let store = history_store(&system_tables, &database, state.as_ref());
        let history = match store {
            Some(store) => store.load().await?,
            None => earlier.map(|it| (*it.model.schema_history).clone()).unwrap_or_default(),
        };
        let are_rules_known = store.map(|_| history.knows_rules(files.digest));
        let sink_names = config.sinks.iter().map(|sink| &*sink.name);
        let subscribers = config.sinks.iter().zip(&subscriptions).map(|(sink, subscription)| Subscriber {
            sink: &sink.name,
            subscription,
            has_own_names: sink.sink_filter.names().next().is_some(),
        });
        let root = Subscriber { sink: "", subscription: &subscription, has_own_names: true };
        let comparing = SchemaComparison {
            history,
            history_oid: store.and_then(|store| store.table.object_id),
            rules,
            digest: files.digest,
            subscriptions: &Vec::from_iter(subscribers.chain([root])),
            is_confirmed: occasion == Occasion::Signal,
        };
        let compared = comparing.apply_to(&mut model)?;
        let history = model.schema_history.clone();
        let copied = model.guard_copies(&history, rules, problems);
        for (sink, subscription) in sink_names.zip(&mut subscriptions).chain([("", &mut subscription)]) {
            subscription.follow_copies(&copied);
            subscription.follow_renames(&model, sink);
        }

        // Without its table in the model, a relay would stop unnoticed.
        let breaks_a_relay =
            compared.has_lost_a_relay || model.tables.iter().any(|it| it.relay.is_some() && it.denial.is_some());
        let is_usable =
            problems.errors().all(|(error, _)| !breaks_a_relay && occasion.tolerates(error, are_rules_known));
        let model = Arc::new(model);
        let sources = Sources {
            polled: EventTable::polled(config, &model, &database),
            any_log,
            stalls: stalls::store(config, &system_tables, state.as_ref(), &connections),
            settings: Arc::new(CaptureSettings {
                config: config.clone(),
                rules: rules.clone(),
                model: model.clone(),
                subscription,
                subscriptions: config
                    .sinks
                    .iter()
                    .map(|it| it.name.clone())
                    .zip(subscriptions.into_iter().map(Arc::new))
                    .collect(),
                is_reread: files.is_reread,
                store: database.clone(),
                schema_version,
            }),
        };
        let deployment = Self {
            files,
            store: database,
            connections,
            schema_version,
            catalog,
            model,
            system_tables,
            state,
            sources,
            former_outboxes,
            publishing,
            misfits,
            is_usable,
        };
        Ok((deployment, compared.new_revision))
    }

    pub fn context<'a>(&'a self, caller: &'a Caller, deadline: Deadline) -> Context<'a> {
        let store = &*self.connections.for_requests;
        Context {
            model: &self.model,
            database: store.database(),
            store,
            change_sets: &Undo,
            admission: self.connections.admission.as_deref(),
            limits: &self.config.limits,
            caller,
            deadline,
            now: jiff::Timestamp::now(),
        }
    }

    /// Uses a connection of its own, so that a busy pool is not taken for a database that is down.
    pub async fn ping(&self, deadline: Deadline) -> Result<()> {
        self.connections.for_health_checks.database().ping(deadline).await
    }

    /// Each with its database.
    pub fn all_system_tables(&self) -> impl Iterator<Item = (&SystemTables, &Arc<dyn Store>)> {
        [(&self.system_tables, &self.store)]
            .into_iter()
            .chain(self.state.iter().map(|(system_tables, home)| (system_tables, home)))
    }

    /// What the files say now, over the same connections. It may not be usable.
    pub async fn with_new_files(&self, problems: &mut Problems) -> anyhow::Result<Option<Self>> {
        let Some(files) = Files::read(&self.path, problems)? else { return Ok(None) };
        if let Some(part) =
            self.config.differs_in_what_needs_a_restart(&files.config).filter(|_| problems.error_count() == 0)
        {
            bail!("a change of {part} takes a restart");
        }
        let files = Arc::new(Files { is_reread: true, ..files });
        let new = Self::assemble(files, self.connections.clone(), Occasion::Signal, Some(self), problems).await?;
        let outbox = |it: &Self| it.model.outbox.as_ref().map(|table| table.full_name());
        if outbox(self).is_some() && outbox(self) != outbox(&new) && problems.error_count() == 0 {
            bail!("a change of `outbox-table` takes a restart, once the old one has no pending events");
        }
        Ok(Some(new))
    }

    /// Likewise, the same files over the schema as it is now.
    pub async fn with_new_schema(&self, problems: &mut Problems) -> Result<Self> {
        *problems = self.texts.clone();
        Self::assemble(self.files.clone(), self.connections.clone(), Occasion::SchemaChange, Some(self), problems).await
    }

    /// A line for each table that is denied, with the cause and the fix.
    pub fn denials(&self) -> impl Iterator<Item = String> {
        let line = |table: &Table| Some(format!("`{}` is denied: {}", table.aggregate, table.denial.as_ref()?));
        self.model.tables.iter().filter_map(line).map(|line| without_controls(&line))
    }

    /// Returns whether all that `other` may have changed is sinks, so that delivery to the other sinks can go on as it is.
    pub fn differs_only_in_sinks(&self, other: &Self) -> bool {
        let denies_tables = self.denials().chain(other.denials()).next().is_some();
        self.config.digest == other.config.digest && self.has_schema_of(other) && !denies_tables
    }

    pub fn has_schema_of(&self, other: &Self) -> bool {
        self.catalog == other.catalog
    }
}

/// The one beside the outbox, or else the one in the database of `state-url`.
fn history_store<'a>(
    system_tables: &'a SystemTables,
    database: &'a Arc<dyn Store>,
    state: Option<&'a (SystemTables, Arc<dyn Store>)>,
) -> Option<SchemaHistoryTable<'a>> {
    let mut homes =
        [(system_tables, database)].into_iter().chain(state.map(|(system_tables, home)| (system_tables, home)));
    homes.find_map(|(system_tables, database)| {
        Some(SchemaHistoryTable { database: database.database(), table: system_tables.schemas.as_ref()? })
    })
}

fn misfits(problems: &Problems) -> BTreeMap<String, String> {
    let mut misfits = BTreeMap::new();
    for (scope, error) in problems.errors() {
        if let ErrorScope::MissingColumn(tables) | ErrorScope::Tables(tables) = scope {
            for table in tables {
                misfits.entry(table.clone()).or_insert_with(|| error.clone());
            }
        }
    }
    misfits
}

/// Looks at the format of the bookkeeping, and at what is missing of the stores.
async fn review(
    system_tables: &mut SystemTables,
    database: &dyn Store,
    missing: MissingTables,
    problems: &mut Problems,
) -> Result<()> {
    let version = match system_tables.format_schema() {
        Some(schema) => database.format_version(schema).await?,
        None => None,
    };
    system_tables.check_format(version, problems);
    if missing == MissingTables::Refuse {
        system_tables.report_missing(problems);
    }
    Ok(())
}
