//! Checks the files against the database, and builds a deployment from both.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::connections::Connections;
use super::former_outboxes::{self, FormerOutboxes};
use super::guard_records::Subscriber;
use super::privileges::{self, Role};
use super::revision::SchemaComparison;
use super::system_tables::{check_system_tables, started_relays};
use super::{Deployment, Files, LoadReason, history_table, relay_rows, search, stalls};
use crate::documents::RowSources;
use crate::error::Result;
use crate::event::Recipient;
use crate::model::privileges::Needs;
use crate::model::subscription::Subscription;
use crate::model::system_tables::{MissingTables, SystemTables};
use crate::model::{Model, Table};
use crate::problem::{ErrorScope, Problems};
use crate::source::backfill::BackfillStores;
use crate::source::log::LogCapture;
use crate::source::{CaptureSettings, EventTable, Sources};
use crate::store::{Backfills, Store};
use crate::undo::{LogUndo, Undo};

impl Deployment {
    /// Builds the deployment without writing anything. Also returns the schema history's new revision, if any, as JSON.
    pub(super) async fn inspect(
        files: Arc<Files>,
        connections: Connections,
        reason: LoadReason,
        earlier: Option<&Self>,
        problems: &mut Problems,
    ) -> Result<(Self, Option<String>)> {
        let missing = reason.missing_tables();
        let Files { config, rules, .. } = &*files;
        let database = connections.database.clone();
        let schemas = rules.schemas();
        let read_at = jiff::Timestamp::now().as_microsecond();
        let schema_version = database.database().schema_version(&schemas).await?;
        let catalog = database.database().catalog(&schemas).await?;
        let mut system_tables = SystemTables::inspect(&catalog, rules, config.sends_actor(), problems);
        let mut model = Model::build(&catalog, rules, &config.keyrings, &mut system_tables, problems);
        model.check_row_access(config.server.graphql, problems);
        let started = started_relays(&*database, &catalog, &model, reason).await?;
        system_tables.require_relays(&catalog, &model, &started, problems);

        let mut state = match &connections.state {
            Some(store) => Some((SystemTables::default(), store.clone(), store.database().catalog(&[]).await?)),
            None => None,
        };
        let (log_tables, log_store, log_catalog) =
            state.as_mut().map_or((&mut system_tables, &database, &catalog), |it| (&mut it.0, &it.1, &it.2));
        let any_log =
            connections.log.clone().map(|source| Arc::new(LogCapture::new(config, source, log_store, log_catalog)));
        match (model.tables.iter().find_map(Table::logged), &any_log) {
            (Some(span), Some(log)) => {
                log_tables.require_log(log_catalog, &config.log.slot, span, problems);
                if log.slots().is_none() {
                    log_tables.require_binlog(log_catalog, span, problems);
                }
                let deferrable = model.log_deferrals().find_map(|(_, rule)| rule.span());
                if let Some(span) = deferrable {
                    log_tables.require_log_sets(log_catalog, span, problems);
                }
                // With `state-url`, nothing is created in the captured database unless an undo needs it.
                if let Some(span) =
                    deferrable.or(config.log.state_url.is_none().then_some(span)).filter(|_| log.slots().is_none())
                {
                    system_tables.require_context(&catalog, span, problems);
                }
                let mut with_history =
                    model.logged_tables().filter(|it| it.is_recorded_from_log() && it.history.is_some());
                if let Some(span) = with_history.find_map(Table::logged).filter(|_| config.log.state_url.is_some()) {
                    let hint = "entries are stored together with the log's checkpoint: drop `history`, or `state-url`";
                    problems.error(span, "a table keeps history from the log, and `state-url` is set", hint);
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
        system_tables.require_epochs(&catalog, problems);
        system_tables.require_stalls(&catalog, problems);
        if files.sinks.values().any(|sink| sink.as_search().is_some())
            && !system_tables.require_index_leases(&catalog, problems)
            && let Some((tables, _, catalog)) = &mut state
        {
            tables.require_index_leases(catalog, problems);
        }
        // With `state-url`, Afterword may have no right to create a first table in the captured database.
        if config.server.graphql && (state.is_none() || !system_tables.is_empty()) {
            system_tables.require_answers(&catalog, config.rules.span, problems);
        }
        if let Some((tables, _, catalog)) = &mut state {
            tables.require_stalls(catalog, problems);
            tables.require_erasures(catalog, problems);
        }
        if state.as_ref().is_none_or(|(tables, ..)| tables.is_empty()) {
            system_tables.require_erasures(&catalog, problems);
        }

        // The privileges come first, since reading the system tables fails without them.
        let role = Role::new(&*database, &catalog, config.database.as_ref().map_or(config.log.span, |it| it.url.span));
        let state_span = config.log.state_url.as_ref().map_or(config.log.span, |url| url.span);
        role.explain_named_tables(rules, problems).await?;
        if reason == LoadReason::Check || reason.is_serving() {
            role.report_left_out_tables(rules, problems).await?;
        }
        if reason == LoadReason::Check {
            let needs = privileges::needs(&files, &catalog, &model, &system_tables, any_log.as_deref()).await?;
            role.check(&needs, problems).await?;
            Role::check_log_url(config, &catalog, &model, problems).await?;
            if let Some((tables, store, catalog)) = &state {
                let needs = Needs::of_system_tables(tables, catalog, &model);
                Role::new(&**store, catalog, state_span).check(&needs, problems).await?;
            }
        }
        check_system_tables(&mut system_tables, &role, &model, reason, problems).await?;
        if let Some((tables, store, catalog)) = &mut state {
            check_system_tables(tables, &Role::new(&**store, catalog, state_span), &model, reason, problems).await?;
        }
        let state = state.map(|(tables, store, _)| (tables, store));
        let publication_sql = match &any_log {
            Some(log) => log.check(&model, config.log.span, missing, problems).await?,
            None => Vec::new(),
        };
        let is_migrating = reason == LoadReason::Command(MissingTables::Allow);
        if is_migrating {
            relay_rows::check_marker_changes(&system_tables, &*database, config, problems).await?;
        }
        let may_begin = is_migrating || matches!(reason, LoadReason::Check | LoadReason::Startup | LoadReason::Sighup);
        if let Some(log) = any_log.as_ref().filter(|_| may_begin && config.log.initial_snapshot)
            && problems.error_count() == 0
        {
            relay_rows::check_logged(log, &*database, &model, reason, problems).await?;
        }

        let former_outboxes = match system_tables.outbox_place() {
            Some(place) => {
                let present = (place, config.name.as_deref().unwrap_or_default());
                former_outboxes::inspect(&database, &catalog, present, reason, problems).await?
            }
            None => FormerOutboxes::default(),
        };

        let mut subscription = Subscription::root(rules, &model, problems);
        let mut subscriptions =
            Vec::from_iter(config.sinks.iter().map(|sink| subscription.narrowed(&sink.sink_filter, &model, problems)));
        for (sink, subscription) in config.sinks.iter().zip(&mut subscriptions) {
            subscription.recipient = Some(Recipient::new(config.name.as_deref().unwrap_or_default(), &sink.name));
            subscription.check_previous(sink, &model, problems);
        }
        model.check_logged_tenants(|table| subscriptions.iter().any(|it| it.needs_tenant_of(table)), problems);
        let table_errors = table_errors(problems);
        for (name, error) in &table_errors {
            if let Some(id) = model.table_named(name).map(|table| table.id) {
                model.deny(id, &format!("a rule no longer fits it: {error}; update the rules, then send SIGHUP"));
            }
        }

        let store = history_table(&system_tables, &database, state.as_ref());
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
        let comparison = SchemaComparison {
            history,
            history_oid: store.and_then(|store| store.table.object_id),
            rules,
            digest: files.digest,
            subscriptions: &Vec::from_iter(subscribers.chain([root])),
            is_confirmed: reason == LoadReason::Sighup,
            unchanged_at: earlier.map(|it| it.sources.settings.unchanged_at.load(Ordering::Relaxed)),
        };
        let compared = comparison.apply_to(&mut model)?;
        let history = model.schema_history.clone();
        let copied = model.guard_copies(&history, rules, problems);
        for (sink, subscription) in sink_names.clone().zip(&mut subscriptions).chain([("", &mut subscription)]) {
            subscription.follow_copies(&copied);
            subscription.follow_renames(&model, sink);
        }

        let search_plans = search::plan(&files, &model, &subscription, &mut subscriptions, problems);

        // Polling does not heed a denial, so a relay that has lost its key or type column must not load.
        for (table, relay) in model.polled_tables().filter(|_| compared.has_lost_a_relay) {
            if let Some(cause) = &table.denial {
                problems.error(relay.span, format!("`{}` cannot be relayed", table.aggregate), cause);
            }
        }
        // A relay whose table is missing or denied would stop unnoticed, so no error is tolerated then.
        let breaks_a_relay =
            compared.has_lost_a_relay || model.tables.iter().any(|it| it.relay.is_some() && it.denial.is_some());
        let is_usable = problems.errors().all(|(error, _)| !breaks_a_relay && reason.tolerates(error, are_rules_known));
        let model = Arc::new(model);
        let with_sets = any_log.as_ref().filter(|log| log.has_sets);
        let undo = Arc::new(Undo { log: with_sets.map(|log| LogUndo::new(log.stores.clone(), database.clone())) });
        let rows =
            RowSources { model: model.clone(), store: database.clone(), log: any_log.clone(), undo: undo.clone() };
        let all_tables =
            [(&system_tables, &database)].into_iter().chain(state.iter().map(|(tables, store)| (tables, store)));
        let indexers = search::connect(&files, search_plans, &rows, all_tables);
        let sources = Sources {
            polled: EventTable::polled(config, &model, &database),
            any_log,
            stalls: stalls::store(config, &system_tables, state.as_ref(), &connections),
            settings: Arc::new(CaptureSettings {
                config: config.clone(),
                rules: rules.clone(),
                model: model.clone(),
                subscription,
                subscriptions: sink_names.map(str::to_owned).zip(subscriptions.into_iter().map(Arc::new)).collect(),
                is_reloaded: files.is_reloaded,
                store: database.clone(),
                backfills: backfill_stores(&system_tables, &database, state.as_ref()),
                schema_version: schema_version.into(),
                unchanged_at: read_at.into(),
            }),
        };
        let deployment = Self {
            files,
            store: database,
            connections,
            catalog,
            model,
            system_tables,
            state,
            sources,
            undo,
            indexers,
            former_outboxes,
            publication_sql,
            table_errors,
            is_usable,
        };
        Ok((deployment, compared.new_revision))
    }
}

fn backfill_stores(
    system_tables: &SystemTables,
    database: &Arc<dyn Store>,
    state: Option<&(SystemTables, Arc<dyn Store>)>,
) -> BackfillStores {
    let sets = system_tables.change_sets.as_ref().map(|tables| tables.sets.clone());
    let (log_tables, log_store) = state.map_or((system_tables, database), |(tables, store)| (tables, store));
    BackfillStores {
        outbox: system_tables.outbox_backfills.clone().map(|table| Backfills { store: database.clone(), table, sets }),
        log: log_tables.log_backfills.clone().map(|table| Backfills { store: log_store.clone(), table, sets: None }),
    }
}

fn table_errors(problems: &Problems) -> BTreeMap<String, String> {
    let mut table_errors = BTreeMap::new();
    for (scope, error) in problems.errors() {
        if let ErrorScope::MissingColumn(tables) | ErrorScope::Tables(tables) = scope {
            for table in tables {
                table_errors.entry(table.clone()).or_insert_with(|| error.clone());
            }
        }
    }
    table_errors
}
