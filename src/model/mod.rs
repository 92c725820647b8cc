//! Builds the `Model`: the database's catalog with the rules applied and validated. It is immutable once loaded.

mod applicability;
pub mod catalog;
mod copies;
mod deferral;
mod denial;
mod events;
mod foreign_keys;
mod generated;
mod guards;
mod history;
mod holding;
mod inaccessible;
mod inheritance;
mod key_fields;
mod names;
pub mod privileges;
pub mod relay;
pub mod schema_history;
mod settings;
mod single_statement;
pub mod subscription;
pub mod system_tables;
mod tenants;
mod terms;
mod views;

use std::collections::{BTreeSet, HashMap};
use std::ops::Deref;
use std::sync::Arc;

use crate::event::Op;
use crate::problem::{ErrorScope, Problems, Span};
use crate::rules::{AuditValue, Rules};
use crate::value::Equality;
use crate::value::cipher::Keyring;
use catalog::{Catalog, Enforcement, KeyAction};
use relay::Relay;
use schema_history::{SchemaHistory, TableIdentity};
use settings::Settings;
use system_tables::change_sets::ChangeSetTables;
use system_tables::{HistoryColumn, SystemTables};

pub use deferral::{Deferral, UnrecordedCascade};
pub use events::{EventRule, Field};
pub use guards::{Encrypted, Guards, Policy};
pub use history::HistoryRule;
pub use inaccessible::{log_wildcards, unapplied_capture};
pub use inheritance::Strictness;
pub use key_fields::KeyFields;
pub use settings::takes_rules;
pub use tenants::{TenantKey, TenantSource};
pub use terms::{CombinedRules, TableChanges};

pub type TableId = usize;
pub type ForeignKeyId = usize;

pub struct Model {
    /// The kind of database, such as `postgresql`.
    pub engine: &'static str,
    pub database: String,
    pub default_schema: String,
    /// The user's tables, then a history view for each one that keeps history. System tables are not included.
    pub tables: Vec<Table>,
    pub foreign_keys: Vec<ForeignKey>,
    /// The outbox table, with its columns in the order of `system_tables::OUTBOX`.
    pub outbox: Option<catalog::Table>,
    pub change_sets: Option<ChangeSetTables>,
    /// The system table of the outbox's backfills.
    pub backfills: Option<catalog::Table>,
    /// Some table `is_recorded_from_log`.
    pub records_from_log: bool,
    /// On MySQL, the table through which a transaction puts its context into the binlog, if it exists.
    pub context_table: Option<catalog::Table>,
    pub schema_history: Arc<SchemaHistory>,
    /// How tenant values are compared where several tables are involved, as in a change set.
    pub tenant_equality: Equality,
    /// The first declaration that makes writes follow their cascades.
    tracking_rule: Option<Span>,
    by_name: HashMap<String, TableId>,
}

#[derive(Default)]
pub struct Table {
    pub id: TableId,
    /// The table as the catalog describes it, before any rule is applied.
    raw: catalog::Table,
    /// The full name, `schema.table`.
    pub aggregate: String,
    pub all_columns: Vec<usize>,
    pub is_hidden: bool,
    /// A `visibility` rule hides the table. `is_hidden` can also be true for other reasons.
    pub is_hidden_by_rule: bool,
    /// The table is hidden only because its tenant is undecided.
    pub lacks_tenant_filter: bool,
    /// Other tables have tenants, but no rule says who owns this table's rows. A rule may hide the table as well.
    pub is_tenant_undecided: bool,
    /// The cause and the fix, if a schema change has broken the table's rules. No caller can use a denied table.
    pub denial: Option<String>,
    /// The denial also stops the log capture of the table.
    pub is_capture_denied: bool,
    /// The table's id in the schema history, and the former names of the table and its columns.
    pub identity: TableIdentity,
    pub hidden_columns: Vec<bool>,
    /// The columns that a rule makes visible by name.
    shown_columns: Vec<usize>,
    /// If the table is a copy of another, the columns that its events omit because the original guards them.
    pub unsent_columns: Vec<usize>,
    pub tenant: Option<usize>,
    /// The foreign key to the parent row that decides a row's tenant, if the table takes its tenant from a parent.
    pub tenant_via: Option<Arc<TenantKey>>,
    /// If the table's tenant is undecided, its foreign keys to tables that have tenants.
    pub possible_tenant_keys: Vec<Arc<TenantKey>>,
    /// The foreign keys by which other tables take their tenant from this one, if they allow orphans (parentless rows).
    pub orphan_keys: Vec<(Arc<TenantKey>, Enforcement)>,
    /// A rule selects the table without a wildcard.
    pub is_named: bool,
    /// For a view, the tables and views that it reads, directly or indirectly. `None` if they are unknown.
    base_tables: Option<Vec<TableId>>,
    /// For a view that a rule names, the guarded tables that it reads. A `None` entry means that it may read any table.
    pub guarded_bases: Vec<Option<TableId>>,
    pub guards: Guards,
    pub events: Option<EventRule>,
    pub relay: Option<Relay>,
    pub history: Option<HistoryRule>,
    /// For a history view, the table whose history it shows.
    pub history_of: Option<TableId>,
    /// The `capture: log` declaration, if the table has events, history or change sets to take from the log.
    log_capture: Option<Span>,
    /// The `deferrable` rule, if the API's writes create the table's change sets.
    pub deferral: Option<Deferral>,
    /// The `deferrable` rule, if the log capture creates them.
    pub log_deferral: Option<Arc<Deferral>>,
    /// Writes can be undone: the table is deferrable, or a deferrable table's writes can cascade to it.
    pub is_reversible: bool,
    pub batch_max_size: usize,
    pub default_limit: usize,
    /// The foreign keys from this table to its parents.
    pub parents: Vec<ForeignKeyId>,
    /// The foreign keys that reference this table.
    pub children: Vec<ForeignKeyId>,
    /// The tables that this one inherits from, nearest first.
    pub ancestors: Vec<TableId>,
    /// The tables that inherit from this one, directly or indirectly.
    pub descendants: Vec<TableId>,
    /// The descendants that have guards which this table lacks.
    pub stricter_descendants: Vec<(TableId, Strictness)>,
    /// Foreign keys lead from this table back to it, so its rows can depend on each other.
    pub is_in_cycle: bool,
}

#[derive(Clone)]
pub struct ForeignKey {
    pub child: TableId,
    pub columns: Vec<usize>,
    pub parent: TableId,
    pub referenced: Vec<usize>,
    pub on_delete: KeyAction,
    pub on_update: KeyAction,
    pub enforcement: Enforcement,
    /// Writes must follow this key's cascades, which can reach rows that are recorded or belong to a tenant.
    pub is_tracked: bool,
}

impl Deref for Table {
    type Target = catalog::Table;

    fn deref(&self) -> &catalog::Table {
        &self.raw
    }
}

impl Table {
    /// Returns a visible table with no foreign keys, and no rules except the given ones.
    fn plain(id: TableId, raw: &catalog::Table, hidden_columns: Vec<bool>, guards: Guards) -> Self {
        Self {
            id,
            aggregate: raw.full_name(),
            all_columns: (0..raw.columns.len()).collect(),
            hidden_columns,
            base_tables: Some(Vec::new()),
            guards,
            raw: raw.clone(),
            ..Self::default()
        }
    }

    /// Returns the history rule, if an `op` through the API adds the entry itself.
    pub fn keeps_history(&self, op: Op) -> Option<&HistoryRule> {
        self.history.as_ref().filter(|rule| rule.ops.contains(&op) && self.log_capture.is_none())
    }

    /// Returns whether changes to the table's rows can produce an outbox event, a history entry or an undo delta.
    pub fn is_recorded(&self) -> bool {
        self.outbox_events().is_some() || self.history.is_some() || self.is_reversible || self.log_deferral.is_some()
    }

    /// Returns whether callers may filter and sort by the column. Ciphertext has no order, and the row images in a
    /// history view contain values that the caller may not be allowed to see.
    pub fn is_comparable(&self, column: usize) -> bool {
        let images = [HistoryColumn::Before, HistoryColumn::After, HistoryColumn::ChangedColumns];
        let is_image = self.history_of.is_some() && images.iter().any(|image| *image as usize == column);
        !is_image && !self.guards.encrypted.contains_key(&column)
    }

    fn outbox_events(&self) -> Option<&EventRule> {
        self.events.as_ref().filter(|rule| rule.logged.is_none())
    }

    /// Returns the event rule, if an `op` through the API adds an event to the outbox.
    pub fn emits(&self, op: Op) -> Option<&EventRule> {
        self.outbox_events().filter(|rule| rule.ops.contains(&op))
    }

    pub fn has_events(&self) -> bool {
        self.events.is_some() || self.relay.is_some()
    }

    /// Returns the declaration (`capture: log` or `relay: log`) that has the table read from the database's log.
    pub fn logged(&self) -> Option<Span> {
        let relayed = self.relay.as_ref().filter(|relay| relay.numbering.is_none()).map(|relay| relay.span);
        relayed.or(self.log_capture)
    }

    /// Returns whether joining or matching on the column could reveal a hidden value. The tenant column cannot, because
    /// callers know their own tenant.
    pub fn would_reveal(&self, column: usize) -> bool {
        self.hidden_columns[column] && self.tenant != Some(column)
    }

    /// Returns whether a column that records who wrote a row is hidden.
    pub fn hides_writers(&self) -> bool {
        self.guards
            .stamps
            .iter()
            .any(|(&column, stamp)| matches!(stamp, AuditValue::User(_)) && self.hidden_columns[column])
    }

    /// Returns whether callers can address a single row by its primary key.
    pub fn has_usable_key(&self) -> bool {
        !self.key.is_empty() && !self.key.iter().any(|&column| self.would_reveal(column))
    }

    /// Returns the primary key columns that callers can see and supply.
    pub fn visible_key(&self) -> Vec<usize> {
        self.key.iter().copied().filter(|&column| !self.hidden_columns[column]).collect()
    }
}

impl Model {
    /// Returns the table with this exact `schema.table`.
    pub fn table_named(&self, aggregate: &str) -> Option<&Table> {
        self.by_name.get(aggregate).map(|&id| &self.tables[id])
    }

    pub fn table_by_object_id(&self, id: Option<i64>) -> Option<&Table> {
        self.tables.iter().find(|table| id.is_some() && table.object_id == id && table.history_of.is_none())
    }

    /// Returns the table for a name that a user typed: `table` or `schema.table`, in any letter case.
    pub fn find_table(&self, name: &str) -> Option<&Table> {
        let spellings = [name.to_owned(), format!("{}.{name}", self.default_schema)];
        let has_name = |table: &&Table| spellings.iter().any(|it| it.to_lowercase() == table.aggregate.to_lowercase());
        spellings.iter().find_map(|it| self.table_named(it)).or_else(|| self.tables.iter().find(has_name))
    }

    pub fn logged_tables(&self) -> impl Iterator<Item = &Table> {
        self.tables.iter().filter(|table| table.logged().is_some())
    }

    /// Returns the tables whose change sets come from the log, each with its rule.
    pub fn log_deferrals(&self) -> impl Iterator<Item = (&Table, &Deferral)> {
        self.tables.iter().filter_map(|table| Some((table, table.log_deferral.as_deref()?)))
    }

    pub fn is_logged(&self, aggregate: &str) -> bool {
        self.table_named(aggregate).is_some_and(|table| table.logged().is_some())
    }

    pub fn polled_tables(&self) -> impl Iterator<Item = (&Table, &Relay)> {
        self.tables.iter().filter_map(|table| Some((table, table.relay.as_ref().filter(|it| it.numbering.is_some())?)))
    }

    /// Applies the rules to a relation from the log, which may be older or newer than this model. Rules that do not fit
    /// the relation are skipped.
    pub fn apply_rules(&self, raw: &catalog::Table, rules: &Rules, keyrings: &[Arc<Keyring>]) -> Table {
        // Include the ancestors, so that the table inherits their guards.
        let ancestors = self.table_named(&raw.full_name()).map_or(&[][..], |known| &known.ancestors);
        let standalone = |id: &TableId| catalog::Table {
            inherits: Vec::new(),
            foreign_keys: Vec::new(),
            ..self.tables[*id].raw.clone()
        };
        let mut tables = vec![catalog::Table { inherits: (1..=ancestors.len()).collect(), ..raw.clone() }];
        tables.extend(ancestors.iter().map(standalone));
        let catalog = self.catalog_of(tables);
        let is_system_table = |it: &_| system_tables::looks_like_system_table(&catalog, it);
        let ignored = &mut Problems::default();
        let settings = settings::apply(&catalog, rules, &is_system_table, ignored);
        let mut table = build_table(0, &catalog, raw, &settings[0], keyrings, ignored);
        table.set_undo_rule(deferral::rule(&table, &settings[0], ignored));
        table
    }

    /// Returns a catalog of this database that has only the given tables.
    fn catalog_of(&self, tables: Vec<catalog::Table>) -> Catalog {
        Catalog {
            engine: self.engine,
            name: self.database.clone(),
            default_schema: self.default_schema.clone(),
            schemas: BTreeSet::from_iter(tables.iter().map(|table| table.schema.clone())).into_iter().collect(),
            ignores_case: false,
            is_loosely_typed: false,
            has_partial_indexes: false,
            has_booleans: true,
            tables,
        }
    }

    /// Returns the table whose history `table` shows, if `table` is a history view.
    pub fn history_subject(&self, table: &Table) -> Option<&Table> {
        table.history_of.map(|id| &self.tables[id])
    }

    /// Applies the rules to the catalog. Also adds the history tables that the rules use to `system_tables`.
    pub fn build(
        catalog: &Catalog,
        rules: &Rules,
        keyrings: &[Arc<Keyring>],
        system_tables: &mut SystemTables,
        problems: &mut Problems,
    ) -> Self {
        let named: Vec<_> = catalog.tables.iter().filter(|table| system_tables.contains(table)).collect();
        let is_system_table = |table: &catalog::Table| {
            system_tables::looks_like_system_table(catalog, table) || named.iter().any(|it| std::ptr::eq(*it, table))
        };
        let settings = settings::apply(catalog, rules, &is_system_table, problems);
        let mut ids = vec![None; catalog.tables.len()];
        let mut tables = Vec::new();
        for (position, raw) in catalog.tables.iter().enumerate().filter(|(_, table)| !is_system_table(table)) {
            ids[position] = Some(tables.len());
            let build = |problems: &mut Problems| {
                let mut table = build_table(tables.len(), catalog, raw, &settings[position], keyrings, problems);
                table.history = history::rule(catalog, &table, &settings[position], system_tables, problems);
                table.set_undo_rule(deferral::rule(&table, &settings[position], problems));
                if let Some(span) = settings[position].recording() {
                    raw.require_transactions(span, problems);
                }
                table
            };
            let table = problems.scoped(|| ErrorScope::Tables(vec![raw.full_name()]), build);
            tables.push(table);
        }
        applicability::check(&tables, &ids, &settings, problems);
        foreign_keys::connect_inheritance(&mut tables, &ids);
        if let (None, Some(emit)) =
            (system_tables::named_outbox(rules), settings.iter().find_map(Settings::emits_to_outbox))
        {
            let hint = format!(
                "add `:root {{ outbox-table: {}.__outbox }}`, then run `afterword migrate`",
                catalog.default_schema
            );
            problems.error(emit, "`emit-events` needs an `outbox-table`", hint);
        }
        let mut fks = foreign_keys::connect(&mut tables, &ids);
        let by_table = Vec::from_iter(settings.iter().zip(&ids).filter(|(_, id)| id.is_some()).map(|(it, _)| it));
        inheritance::reconcile(&mut tables, &by_table, problems);
        for table in &mut tables {
            generated::deny_reads(table);
            inaccessible::leave_out_undecided(table, by_table[table.id], catalog, rules, problems);
        }
        tenants::follow_keys(&mut tables, &fks, &by_table, problems);
        views::trace_base_tables(&mut tables, catalog, &ids);
        views::leave_out_unguarded(&mut tables, &by_table, catalog, rules, problems);
        if let Some(span) = rules.first_tenant_filter() {
            tenants::leave_out_undecided(&mut tables, &by_table, span, problems);
        }
        inheritance::find_stricter_descendants(&mut tables, &by_table, problems);
        deferral::mark_reversible(&mut tables, &fks, problems);
        foreign_keys::mark_tracked(&tables, &mut fks);
        let by_name = tables.iter().map(|table| (table.aggregate.clone(), table.id)).collect();
        let tracking_rule = |it: &Settings| {
            let recorded = it.emits_to_outbox().or(it.history.as_ref().map(|ops| ops.span));
            recorded.or(it.tenant.as_ref().map(|tenant| tenant.span))
        };
        for subject in 0..tables.len() {
            tables.extend(history::view(tables.len(), &tables[subject]));
        }
        Self {
            engine: catalog.engine,
            database: catalog.name.clone(),
            default_schema: catalog.default_schema.clone(),
            schema_history: Arc::default(),
            records_from_log: tables.iter().any(Table::is_recorded_from_log),
            tenant_equality: tenants::common_equality(&tables),
            tables,
            foreign_keys: fks,
            outbox: system_tables.outbox.clone(),
            change_sets: system_tables.change_sets.clone(),
            backfills: system_tables.outbox_backfills.clone(),
            context_table: catalog.table(&catalog.default_schema, system_tables::CONTEXT.name).cloned(),
            tracking_rule: settings.iter().find_map(tracking_rule),
            by_name,
        }
    }
}

fn build_table(
    id: TableId,
    catalog: &Catalog,
    raw: &catalog::Table,
    settings: &Settings,
    keyrings: &[Arc<Keyring>],
    problems: &mut Problems,
) -> Table {
    let hidden_columns: Vec<_> = (0..raw.columns.len()).map(|column| settings.hides(raw, column)).collect();
    let tenant_name = settings.tenant_column();
    let tenant = tenant_name.and_then(|name| names::column(raw, name, problems));
    if let (Some(name), Some(column)) = (tenant_name, tenant)
        && !raw.is_view
        && !raw.columns[column].is_writable
    {
        let message = format!("the tenant column `{}` of `{}` is generated", name.text, raw.full_name());
        problems.error(name.span, message, "inserts must be able to set it: name another column");
    }
    let builder = guards::Builder { catalog, table: raw, tenant, hidden_columns: &hidden_columns, keyrings, problems };
    let guards = builder.build(&settings.guards);
    Table {
        is_hidden: settings.is_hidden
            || settings.is_schema_tool_table
            || raw.is_inaccessible
            || hidden_columns.iter().all(|is_hidden| *is_hidden),
        is_hidden_by_rule: settings.is_hidden,
        is_named: settings.is_named,
        shown_columns: settings.shown_columns.clone(),
        tenant,
        log_capture: settings.logged.filter(|_| settings.emit.is_some() || settings.recording().is_some()),
        events: events::rule(raw, settings, problems),
        relay: relay::rule(catalog, raw, settings, problems),
        batch_max_size: settings.batch_max_size,
        default_limit: settings.default_limit,
        ..Table::plain(id, raw, hidden_columns, guards)
    }
}
