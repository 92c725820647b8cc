//! Compares what `serve` needs with what the database's role may do, and tells a missing grant from a missing table.

use std::collections::{BTreeMap, BTreeSet};

use secrecy::ExposeSecret;

use super::{Deployment, Files};
use crate::config::Config;
use crate::db::privileges::{Existence, Grant, ObjectGrants, Privileges, explain_left_out, suggest_grants};
use crate::error::{Error, Result};
use crate::model::catalog::{Catalog, Table};
use crate::model::privileges::{Necessity, Needs, Reason, TableNeed, TablePrivilege};
use crate::model::subscription::Subscription;
use crate::model::system_tables::{MissingObject, RELAYS, RelayObject, SystemTables};
use crate::model::{self, Model};
use crate::problem::{Problems, Span, quoted, without_controls};
use crate::rules::Rules;
use crate::source::log::LogCapture;
use crate::store::{self, Store};

/// The role of one URL in the configuration, with what it can see.
pub(super) struct Role<'a> {
    pub store: &'a dyn Store,
    privileges: &'a dyn Privileges,
    catalog: &'a Catalog,
    /// The span of the URL.
    span: Span,
}

/// Returns what `serve` needs in the captured database.
pub(super) async fn needs(
    Files { config, rules, file_problems, .. }: &Files,
    catalog: &Catalog,
    model: &Model,
    system_tables: &SystemTables,
    log: Option<&LogCapture>,
) -> Result<Needs> {
    let cascade_tables = match log {
        Some(log) => log.cascade_tables(model).await?,
        None => Vec::new(),
    };
    let mut needs = Needs::of_user_tables(model, rules, config.server.graphql, &cascade_tables);
    // A search sink backfills itself. The problems of its subscription are reported elsewhere.
    for sink in config.sinks.iter().filter(|sink| sink.sink_filter.reads_rows) {
        let problems = &mut file_problems.clone();
        let subscription = Subscription::root(rules, model, problems).narrowed(&sink.sink_filter, model, problems);
        let in_outbox =
            model.tables.iter().filter(|it| it.events.is_some() && it.logged().is_none() && it.relay.is_none());
        for table in in_outbox.filter(|table| subscription.lists(&table.aggregate)) {
            needs.tables.extend(TableNeed::of_backfill(table));
        }
    }
    needs.add_schemas(catalog, model, rules);
    needs.tables.extend(Needs::of_system_tables(system_tables, catalog, model).tables);
    Ok(needs)
}

impl<'a> Role<'a> {
    pub fn new(store: &'a dyn Store, catalog: &'a Catalog, span: Span) -> Self {
        Self { store, privileges: store.database().privileges(), catalog, span }
    }

    /// Reports each need that is not met. Tables that are not in the catalog are reported elsewhere.
    pub async fn check(&self, needs: &Needs, problems: &mut Problems) -> Result<()> {
        let mut needs = needs.clone();
        needs.tables.retain(|need| self.is_listed(&need.schema, &need.name));
        let mut grants = self.privileges.grants(&needs).await?;
        grants.retain(|grant| !grant.is_held);
        let is_required = |grant: &&Grant| grant.reason.necessity == Necessity::Required;
        let required = Vec::from_iter(grants.iter().filter(is_required));
        let is_only_expected = |grant: &&Grant| {
            grant.reason.necessity == Necessity::Expected && !required.iter().any(|it| it.is_same(grant))
        };
        if let Some(grantee) = self.privileges.own_grantee().await? {
            for missing in ObjectGrants::group(required.iter().copied()) {
                problems.error(self.span, lack(&missing), run(&missing.statement(&grantee)));
            }
            for missing in ObjectGrants::group(grants.iter().filter(is_only_expected)) {
                problems.warn(self.span, lack(&missing), run(&missing.statement(&grantee)));
            }
        }
        let writing = needs.tables.iter().filter(|need| need.is_write()).map(|need| need.reason.necessity).max();
        if let Some(necessity) = writing
            && let Some(path) = self.privileges.unwritable_path().await?
        {
            let report = if necessity == Necessity::Required { Problems::error } else { Problems::warn };
            let hint = "let the user that runs Afterword write to the database's files and to their directory";
            report(problems, self.span, format!("this user cannot write to {}", path.display()), hint);
        }
        Ok(())
    }

    /// Snapshots read the captured tables through the log's own `url`, which may name another role.
    pub async fn check_log_url(
        config: &Config,
        catalog: &Catalog,
        model: &Model,
        problems: &mut Problems,
    ) -> Result<()> {
        let Some(url) = &config.log.url else { return Ok(()) };
        let store = store::open(url.value.expose_secret(), 1, &config.directory).map_err(Error::internal)?;
        Role::new(&*store, catalog, url.span).check(&Needs::of_snapshots(model), problems).await
    }

    /// Restates the problem of each rule that names a table which exists, or may exist, but which the role cannot use.
    pub async fn explain_named_tables(&self, rules: &Rules, problems: &mut Problems) -> Result<()> {
        let catalog = self.catalog;
        for (schema, table, span) in Vec::from_iter(rules.named_tables().filter(|it| problems.has_any_at(it.2))) {
            let is_in_schema = |name: &str| schema.map_or(name == catalog.default_schema, |it| it.matches(name));
            let listed = catalog.tables.iter().find(|it| is_in_schema(&it.schema) && table.matches(&it.name));
            if listed.is_some_and(|it| model::takes_rules(catalog, rules, it)) {
                continue;
            }
            let schema = schema.map_or(&catalog.default_schema, |name| &name.text);
            let existence = match listed {
                Some(table) => Existence::Present(table.schema.clone(), table.name.clone()),
                None => self.privileges.find_unlisted(schema, &table.text).await?,
            };
            let (schema, name) = match &existence {
                Existence::Present(schema, name) => (schema, name),
                Existence::Unknown => (schema, &table.text),
                Existence::Absent => continue,
            };
            let is_hidden = rules.hides_by_name(&catalog.default_schema, schema, name);
            let privilege = if is_hidden { TablePrivilege::List } else { TablePrivilege::Select };
            let fix = suggest_grants(
                self.privileges,
                [TableNeed::new(schema, name, privilege, Reason::required("this rule"))],
            )
            .await?;
            problems.restate(span, |message, hint| match existence {
                Existence::Unknown => (
                    format!("{message}: `{schema}.{name}` {MISSING_OR_DENIED}"),
                    format!("if it exists, {fix}; otherwise, {hint}"),
                ),
                _ => (format!("`{schema}.{name}` exists, but the role may not use it"), fix.clone()),
            });
        }
        Ok(())
    }

    /// Warns of the tables that a wildcard would capture if the role could use them. That may be the role's purpose, so
    /// it is no error.
    pub async fn report_left_out_tables(&self, rules: &Rules, problems: &mut Problems) -> Result<()> {
        let catalog = self.catalog;
        let mut unlisted = Vec::new();
        for schema in catalog.schemas.iter().filter(|schema| !model::log_wildcards(catalog, rules, schema).is_empty()) {
            let names = self.privileges.unlisted_tables(schema).await?;
            let names = names.iter().filter(|name| catalog.table(schema, name).is_none());
            unlisted.extend(names.map(|name| Table::unlisted(schema, name)));
        }
        let mut by_rule = BTreeMap::<_, Vec<_>>::new();
        for table in catalog.tables.iter().chain(&unlisted) {
            if let Some(span) = model::unapplied_capture(catalog, rules, table) {
                by_rule.entry(span).or_default().push(table);
            }
        }
        for (span, tables) in by_rule {
            let (message, hint) = explain_left_out(self.privileges, &tables).await?;
            problems.warn(span, message, hint);
        }
        Ok(())
    }

    /// Reports the system tables that seem to be missing, or to lack columns, only because the role may not use them.
    /// Removes them from `missing`, since `migrate` would not help.
    pub async fn explain_system_tables(
        &self,
        system_tables: &mut SystemTables,
        model: &Model,
        problems: &mut Problems,
    ) -> Result<()> {
        let mut explained = Vec::new();
        for (location, gap) in &system_tables.missing {
            let (schema, name) = (&location.schema, &location.name);
            let existence = match (gap, self.catalog.table(schema, name)) {
                (MissingObject::Table(_), None) => self.privileges.find_unlisted(schema, name).await?,
                (MissingObject::Table(_), Some(_)) => Existence::Present(schema.clone(), name.clone()),
                (MissingObject::Columns(_), Some(table)) if table.has_unlisted_columns => {
                    Existence::Present(schema.clone(), name.clone())
                }
                _ => continue,
            };
            if matches!(existence, Existence::Absent) {
                continue;
            }
            let needs = Needs::of_system_tables(system_tables, self.catalog, model).tables;
            let needs = needs.into_iter().filter(|need| need.schema == *schema && need.name == *name);
            let fix = suggest_grants(self.privileges, needs).await?;
            let report = if gap.is_optional() { Problems::warn } else { Problems::error };
            let (message, hint) = match existence {
                Existence::Unknown => (
                    format!("`{schema}.{name}` {MISSING_OR_DENIED}"),
                    format!("if it exists, {fix}; otherwise, have an owner run `afterword migrate` first"),
                ),
                _ => (format!("`{schema}.{name}` exists, but the role may not use it"), fix),
            };
            report(problems, self.span, message, hint);
            explained.push((schema.clone(), name.clone()));
        }
        let hides_relays = explained.iter().any(|(_, name)| name == RELAYS.name);
        system_tables.missing.retain(|(location, gap)| match gap {
            MissingObject::Relay(_, RelayObject::Start) => !hides_relays,
            _ => !explained.iter().any(|(schema, name)| *schema == location.schema && *name == location.name),
        });
        Ok(())
    }

    fn is_listed(&self, schema: &str, name: &str) -> bool {
        self.catalog.table(schema, name).is_some_and(|table| !table.columns.is_empty())
    }
}

const MISSING_OR_DENIED: &str = "is missing, or the role may not use it; the server does not tell this role which";

fn run(sql: &str) -> String {
    format!("run `{sql}`")
}

fn lack(missing: &ObjectGrants) -> String {
    let columns = BTreeSet::from_iter(missing.grants.iter().flat_map(|grant| &grant.lacking_columns));
    let columns = if columns.is_empty() { String::new() } else { format!(" ({})", quoted(columns)) };
    let (privileges, purposes) = (missing.privileges(), missing.purposes());
    format!("the role lacks {privileges} on {}{columns}, which it needs for {purposes}", missing.object.description)
}

/// The statements that give a role what `serve` needs.
pub struct GrantScript {
    pub main: Vec<String>,
    /// Those for the state database.
    pub state: Vec<String>,
}

impl Deployment {
    /// `role` is as the user typed it. Fails if the database has no roles.
    pub async fn grant_script(&self, role: &str) -> Result<GrantScript> {
        let privileges = self.store.database().privileges();
        let Some(grantee) = privileges.grantee(role)? else {
            return Err(Error::bad_input(
                "SQLite has no roles: let the user that runs Afterword write to the file and to its directory",
            ));
        };
        let log = self.sources.log().map(|log| &**log);
        let needs = needs(&self.files, &self.catalog, &self.model, &self.system_tables, log).await?;
        let mut main = statements(privileges, &needs, &grantee).await?;
        if let Some(log) = log {
            let for_log = log.source.grant_statements(&grantee).await?;
            main.retain(|line| !for_log.iter().any(|statement| line.ends_with(statement)));
            main.extend(for_log);
        }
        let mut state = Vec::new();
        if let Some((tables, store)) = &self.state
            && let privileges = store.database().privileges()
            && let Some(grantee) = privileges.grantee(role)?
        {
            let needs = Needs::of_system_tables(tables, &store.database().catalog(&[]).await?, &self.model);
            state = statements(privileges, &needs, &grantee).await?;
        }
        Ok(GrantScript { main, state })
    }
}

/// Returns a statement for each object, and then a comment with each optional grant.
async fn statements(privileges: &dyn Privileges, needs: &Needs, grantee: &str) -> Result<Vec<String>> {
    let grants = privileges.grants(needs).await?;
    let (optional, needed): (Vec<_>, Vec<_>) = grants.iter().partition(|it| it.reason.necessity == Necessity::Optional);
    let optional = optional.into_iter().filter(|grant| !needed.iter().any(|it| it.is_same(grant)));
    let comment = |it: &ObjectGrants| format!("-- Optional, for {}: {}", it.purposes(), it.statement(grantee));
    let mut statements = Vec::from_iter(privileges.before_grants().await?.map(str::to_owned));
    statements.extend(ObjectGrants::group(needed.iter().copied()).iter().map(|it| it.statement(grantee)));
    for need in needs.schemas.iter().filter(|need| need.is_covered) {
        statements.extend(privileges.default_privileges(&need.schema, grantee).await?);
    }
    statements.extend(ObjectGrants::group(optional).iter().map(|it| without_controls(&comment(it))));
    Ok(statements)
}
