//! Finds Afterword's system tables in the catalog, validates them, and lists what `migrate` has yet to create.

pub mod answers;
pub mod backfills;
mod captures;
pub mod change_sets;
mod definitions;
mod epochs;
pub mod erasures;
mod index_leases;
mod log_sets;
mod stalls;
mod validation;

use super::catalog::{Catalog, Column, Table};
use super::{names, settings};
use crate::problem::{Problems, Span, quoted, suggest};
use crate::rules::{Rules, Setting, TableName, UndoSetting};
use crate::value::Kind;
use answers::ANSWERS;
use backfills::BACKFILLS;
use change_sets::{BY_SET, CLAIMS, ChangeSetTables, DELTAS, OUTBOX_WITH_SETS, REVERSALS, SETS, TERMS};

pub use captures::{PolledTable, RelayObject, retry_store_name};
pub use definitions::*;
pub use epochs::EPOCHS;
pub use index_leases::INDEX_LEASES;
pub use log_sets::{BITMAPS, CONTEXT, HOLDS, LOG_SETS, MARKS};
pub use stalls::STALLS;

/// Only idempotency keys and erasures need these, so their absence is a warning.
const OPTIONAL_TABLES: [&str; 2] = [ANSWERS.name, erasures::ERASURES.name];

/// Where a system table is or will be created, and the span of the rule that requires it.
#[derive(Clone)]
pub struct Location {
    pub schema: String,
    pub name: String,
    pub span: Span,
}

/// Something that the database lacks and that `migrate` adds.
pub enum MissingObject {
    Table(&'static TableDefinition),
    Columns(Vec<&'static SystemColumn>),
    /// An index, and the existing table that lacks it.
    Index(&'static SystemIndex, Box<Table>),
    FormatVersion,
    Relay(Box<PolledTable>, RelayObject),
}

#[derive(Default)]
pub struct SystemTables {
    /// Set once the outbox has all of its columns, which are then in the order of `OUTBOX`.
    pub outbox: Option<Table>,
    outbox_place: Option<Location>,
    pub change_sets: Option<ChangeSetTables>,
    /// The table that stores the schema history.
    pub schemas: Option<Table>,
    pub stalls: Option<Table>,
    pub index_leases: Option<Table>,
    pub answers: Option<Table>,
    pub erasures: Option<Table>,
    /// These two are the same table, unless the outbox is in another schema than the log's tables.
    pub outbox_backfills: Option<Table>,
    pub log_backfills: Option<Table>,
    /// The location of the format version table, which is in the outbox's schema along with the other system tables.
    format: Option<Location>,
    /// Each system table that the rules require, with the result of `find`.
    inspected: Vec<(Location, Option<Table>)>,
    pub missing: Vec<(Location, MissingObject)>,
    has_newer_format: bool,
}

pub fn named_outbox(rules: &Rules) -> Option<&TableName> {
    rules.root_setting(|setting| match setting {
        Setting::OutboxTable(name) => Some(name),
        _ => None,
    })
}

/// Returns the first such declaration, unless all of them select only tables that have `capture: log`.
fn first_for_api(catalog: &Catalog, rules: &Rules, is_wanted: fn(&Setting) -> bool) -> Option<Span> {
    let first = rules.0.iter().flat_map(|rule| &rule.settings).find(|it| is_wanted(&it.value))?;
    if !rules.uses_log() {
        return Some(first.span);
    }
    let all = settings::apply(catalog, rules, &|it| looks_like_system_table(catalog, it), &mut Problems::default());
    let of_api = all.iter().filter(|it| it.logged.is_none()).flat_map(|it| &it.declarations);
    of_api.map(|it| it.setting).find(|it| is_wanted(&it.value)).map(|it| it.span)
}

pub fn looks_like(catalog: &Catalog, table: &Table, definition: &TableDefinition) -> bool {
    let has = |wanted: &SystemColumn| table.column_names().any(|name| catalog.same_name(name, wanted.name));
    // `migrate` adds these columns to a table that lacks them.
    let is_optional = |name: &str| {
        name == "tenant" || name.starts_with("afterword_") || name == "change_set_id" && definition.name == HISTORY.name
    };
    !table.is_view && definition.columns.iter().filter(|column| !is_optional(column.name)).all(has)
}

/// Returns whether this may be a system table. Those mix all tenants' rows, so even unused ones stay out of the API.
pub fn looks_like_system_table(catalog: &Catalog, table: &Table) -> bool {
    table.name.starts_with(SYSTEM_TABLE_PREFIX)
        || [&OUTBOX, &HISTORY, &SETS, &DELTAS].iter().any(|definition| looks_like(catalog, table, definition))
}

impl Location {
    /// Returns `None` if the schema does not exist.
    fn resolve(catalog: &Catalog, name: &TableName, problems: &mut Problems) -> Option<Self> {
        let schemas = || catalog.schemas.iter().map(String::as_str);
        let schema = match &name.schema {
            None => &catalog.default_schema,
            Some(schema) => {
                let Some(&found) = names::matching(schema, schemas(), problems).first() else {
                    let hint = suggest(&schema.text, schemas());
                    problems.error(schema.span, format!("there is no schema `{}`", schema.text), hint);
                    return None;
                };
                &catalog.schemas[found]
            }
        };
        let within: Vec<_> = catalog.tables.iter().filter(|table| table.schema == *schema).collect();
        let existing = names::matching(&name.table, within.iter().map(|table| table.name.as_str()), problems);
        let spelled = existing.first().map_or(&name.table.text, |&found| &within[found].name);
        Some(Self { schema: schema.clone(), name: spelled.clone(), span: name.table.span })
    }

    fn beside(&self, name: &str) -> Self {
        Self { name: name.to_owned(), ..self.clone() }
    }

    fn is_at(&self, schema: &str, name: &str) -> bool {
        self.schema == schema && self.name == name
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum MissingTables {
    Refuse,
    /// For `migrate`, which is about to create the missing tables.
    Allow,
}

impl SystemTables {
    /// Inspects the outbox and the system tables for delivery and change sets. `require_history` adds history tables.
    /// `sends_actor` says whether a sink has `actor = true`.
    pub fn inspect(catalog: &Catalog, rules: &Rules, sends_actor: bool, problems: &mut Problems) -> Self {
        let mut system_tables = Self::default();
        let outbox = named_outbox(rules).and_then(|name| Location::resolve(catalog, name, problems));
        let deferrable = first_for_api(catalog, rules, |it| matches!(it, Setting::Deferring(UndoSetting::Enabled)));
        // Held events must stay held, and later be released, even if no table is deferrable any more.
        let existing = outbox.as_ref().and_then(|location| catalog.table(&location.schema, &location.name));
        let has_sets =
            deferrable.is_some() || existing.is_some_and(|table| looks_like(catalog, table, &OUTBOX_WITH_SETS));
        // History entries need the schema history, so that they stay guarded after a rename.
        let recorded = deferrable.or_else(|| first_for_api(catalog, rules, |it| matches!(it, Setting::History(_))));
        let by_default =
            recorded.map(|span| Location { schema: catalog.default_schema.clone(), name: String::new(), span });
        let Some(home) = outbox.clone().or(by_default) else { return system_tables };

        if let Some(location) = &outbox {
            let has_details = sends_actor
                || existing
                    .is_none_or(|table| table.column_names().any(|name| catalog.same_name(name, OUTBOX_DETAILS)))
                || first_for_api(catalog, rules, |it| matches!(it, Setting::EventPrevious)).is_some();
            let definition = match (has_sets, has_details) {
                (true, _) => &OUTBOX_WITH_SETS,
                (false, true) => &OUTBOX,
                (false, false) => &OUTBOX_WITHOUT_DETAILS,
            };
            system_tables.outbox = system_tables.find(catalog, location, definition, problems);
            system_tables.require_indexes(catalog, location, if has_sets { &[BY_SET] } else { &[] });
            if let Some(outbox) = &system_tables.outbox {
                validation::check(catalog, outbox, definition, location.span, problems);
                validation::check_outbox(catalog, outbox, location.span, problems);
                if has_sets {
                    validation::check_sole_outbox_of_sets(catalog, outbox, location.span, problems);
                }
            }
        }
        let mut require = |definition: &'static TableDefinition| {
            system_tables.require(catalog, &home.beside(definition.name), definition, problems)
        };
        require(&FORMAT);
        let schemas = require(&SCHEMAS);
        let deliveries = outbox
            .as_ref()
            .and_then(|_| [&SINKS, &LEASES, &DISPOSITIONS, &DELIVERIES].map(&mut require).into_iter().last()?);
        let backfills = outbox.as_ref().and_then(|_| require(&BACKFILLS));
        if has_sets {
            let delivery = outbox.as_ref().and_then(|_| require(&CLAIMS)).zip(deliveries);
            if let [Some(sets), Some(deltas), Some(terms), Some(reversals)] =
                [&SETS, &DELTAS, &TERMS, &REVERSALS].map(require)
            {
                system_tables.change_sets = Some(ChangeSetTables { sets, deltas, terms, reversals, delivery });
            }
        }
        system_tables.schemas = schemas;
        system_tables.outbox_backfills = backfills;
        system_tables.outbox_place = outbox;
        system_tables.format = Some(home.beside(FORMAT.name));
        system_tables
    }

    fn require(
        &mut self,
        catalog: &Catalog,
        location: &Location,
        definition: &'static TableDefinition,
        problems: &mut Problems,
    ) -> Option<Table> {
        if let Some((_, table)) = self.inspected.iter().find(|(seen, _)| seen.is_at(&location.schema, &location.name)) {
            return table.clone();
        }
        // An index may be on a column that is missing too.
        let table = self.find(catalog, location, definition, problems);
        self.require_indexes(catalog, location, definition.indexes);
        table.inspect(|table| validation::check(catalog, table, definition, location.span, problems))
    }

    /// Records the indexes that an existing table lacks. A missing table is created together with its indexes.
    fn require_indexes(&mut self, catalog: &Catalog, location: &Location, indexes: &'static [SystemIndex]) {
        let Some(table) = catalog.table(&location.schema, &location.name) else { return };
        let is_missing = |index: &&SystemIndex| !table.indexes.iter().any(|it| it.name == index.name(&location.name));
        for index in indexes.iter().filter(is_missing) {
            self.missing.push((location.clone(), MissingObject::Index(index, Box::new(table.clone()))));
        }
    }

    /// Returns the history table, or a stand-in for one that `migrate` has yet to create or to complete. `migrate` must
    /// already know which tables keep history, to choose their replica identity and their grants.
    pub fn require_history(
        &mut self,
        catalog: &Catalog,
        named: Option<&TableName>,
        span: Span,
        problems: &mut Problems,
    ) -> Option<Table> {
        let location = match named {
            Some(name) => Location::resolve(catalog, name, problems)?,
            None => Location { schema: catalog.default_schema.clone(), name: HISTORY.name.to_owned(), span },
        };
        let seen = self.inspected.iter().find(|(seen, _)| seen.is_at(&location.schema, &location.name));
        let existing = match seen.map(|(_, table)| table.clone()) {
            None => self
                .find(catalog, &location, &HISTORY, problems)
                .inspect(|it| validation::check(catalog, it, &HISTORY, location.span, problems)),
            Some(Some(other)) if !looks_like(catalog, &other, &HISTORY) => {
                problems.error(location.span, "this table is already another system table", "name another table");
                return None;
            }
            Some(table) => table,
        };
        let is_missing = self.missing.iter().any(|(it, _)| it.is_at(&location.schema, &location.name));
        let stand_in = || Table {
            schema: location.schema,
            name: location.name,
            columns: HISTORY.columns.iter().map(|column| Column::new(column.name, Kind::Text, "text")).collect(),
            key: vec![0],
            ..Table::default()
        };
        existing.or(is_missing.then(stand_in))
    }

    pub fn outbox_place(&self) -> Option<&Location> {
        self.outbox_place.as_ref()
    }

    /// Returns where each system table that the rules require is, or will be created.
    pub fn locations(&self) -> impl Iterator<Item = &Location> {
        self.inspected.iter().map(|(location, _)| location)
    }

    pub fn contains(&self, table: &Table) -> bool {
        self.inspected.iter().any(|(location, _)| location.is_at(&table.schema, &table.name))
    }

    /// Returns the table with its columns in the defined order, or else records what is missing.
    fn find(
        &mut self,
        catalog: &Catalog,
        location: &Location,
        definition: &'static TableDefinition,
        problems: &mut Problems,
    ) -> Option<Table> {
        // MySQL lists a table without its columns to a user who may not use it.
        let existing = catalog.table(&location.schema, &location.name).filter(|table| !table.columns.is_empty());
        let table = match existing.map(|table| order_columns(catalog, table, definition, location.span, problems)) {
            Some(Ok(table)) => Some(table),
            Some(Err(gap)) => {
                self.missing.extend(gap.map(|gap| (location.clone(), gap)));
                None
            }
            None => {
                self.missing.push((location.clone(), MissingObject::Table(definition)));
                None
            }
        };
        self.inspected.push((location.clone(), table.clone()));
        table
    }

    /// Returns the schema to read the format version from, if the format version table exists.
    pub fn format_schema(&self) -> Option<&str> {
        let exists = |(location, table): &(Location, Option<Table>)| location.name == FORMAT.name && table.is_some();
        self.format.as_ref().filter(|_| self.inspected.iter().any(exists)).map(|location| location.schema.as_str())
    }

    pub fn check_format(&mut self, version: Option<i64>, problems: &mut Problems) {
        self.has_newer_format |= version.is_some_and(|version| version > FORMAT_VERSION);
        match (self.format.clone(), version) {
            (None, _) | (_, Some(FORMAT_VERSION)) => {}
            (Some(location), None | Some(..FORMAT_VERSION)) => {
                self.missing.push((location, MissingObject::FormatVersion))
            }
            (Some(location), Some(other)) => problems.error(
                location.span,
                format!("the system tables are in format {other}, and this build reads format {FORMAT_VERSION}"),
                "run the version of Afterword that wrote it, or a later one",
            ),
        }
    }

    pub fn is_complete(&self) -> bool {
        self.missing.iter().all(|(_, gap)| gap.is_optional())
            && !self.has_newer_format
            && self
                .inspected
                .iter()
                .all(|(location, table)| table.is_some() || OPTIONAL_TABLES.contains(&&*location.name))
    }

    /// Reports one problem for each rule that requires something that is missing.
    pub fn report_missing(&self, problems: &mut Problems) {
        for (Location { span, .. }, _) in &self.missing {
            let mut of_rule = self.missing.iter().filter(|(location, _)| location.span == *span);
            let gaps: Vec<_> = of_rule.clone().map(|(location, gap)| gap.describe(location)).collect();
            let hint = "run `afterword migrate`, or `afterword migrate --print` for the SQL";
            let message = format!("the database lacks {}", gaps.join(", "));
            if of_rule.all(|(_, gap)| gap.is_optional()) {
                problems.warn(*span, message, hint);
            } else {
                problems.error(*span, message, hint);
            }
        }
    }
}

/// Returns the table with its columns in the defined order. Fails with the missing columns, or with `None` after
/// reporting a problem that `migrate` cannot fix.
fn order_columns(
    catalog: &Catalog,
    table: &Table,
    definition: &'static TableDefinition,
    span: Span,
    problems: &mut Problems,
) -> Result<Table, Option<MissingObject>> {
    let found = |wanted: &SystemColumn| table.columns.iter().find(|it| catalog.same_name(&it.name, wanted.name));
    let missing: Vec<_> = definition.columns.iter().filter(|wanted| found(wanted).is_none()).collect();
    // A mistyped name must not make `migrate` add columns to one of the user's own tables.
    if table.is_view || missing.iter().any(|column| column.column_type.needs_value()) {
        let message = if table.is_view {
            format!("`{}` is a view, and cannot be a system table", table.full_name())
        } else {
            format!("`{}` lacks the columns {}", table.full_name(), quoted(missing.iter().map(|it| it.name)))
        };
        let hint = "`afterword migrate` cannot fill these in: add them, or name a new table for it to create";
        problems.error(span, message, hint);
        return Err(None);
    }
    let is_own = |name: &str| definition.columns.iter().any(|wanted| catalog.same_name(name, wanted.name));
    for extra in table.columns.iter().filter(|it| !is_own(&it.name) && !it.is_nullable && !it.has_default) {
        let message = format!("`{}` has a further column `{}` that needs a value", table.full_name(), extra.name);
        problems.error(span, message, "give it a default, or allow NULL in it");
    }
    if !missing.is_empty() {
        return Err(Some(MissingObject::Columns(missing)));
    }
    let mut columns: Vec<_> = definition.columns.iter().filter_map(found).cloned().collect();
    for (column, wanted) in columns.iter_mut().zip(definition.columns) {
        if catalog.is_loosely_typed && wanted.column_type == ColumnType::Time {
            column.kind = Kind::TimestampTz;
        }
    }
    let position = |&at: &usize| columns.iter().position(|column| column.name == table.columns[at].name);
    let key = table.key.iter().map(position).collect::<Option<_>>().unwrap_or_default();
    Ok(Table { columns, key, ..table.clone() })
}

impl MissingObject {
    /// Returns whether Afterword works without this, though more slowly or without one feature. Rebuilding a table may
    /// drop such an index.
    pub fn is_optional(&self) -> bool {
        match self {
            Self::Table(definition) => OPTIONAL_TABLES.contains(&definition.name),
            Self::Index(index, table) => index.suffix == BY_SET.suffix || OPTIONAL_TABLES.contains(&&*table.name),
            Self::Relay(_, gap) => matches!(gap, RelayObject::Index(_)),
            _ => false,
        }
    }

    pub fn describe(&self, Location { schema, name, .. }: &Location) -> String {
        match self {
            Self::Table(_) if name == ANSWERS.name => format!("the table `{schema}.{name}` for idempotency keys"),
            Self::Table(_) => format!("the table `{schema}.{name}`"),
            Self::Columns(columns) => {
                format!("the columns {} of `{schema}.{name}`", quoted(columns.iter().map(|it| it.name)))
            }
            Self::Index(index, _) => format!("the index `{}`", index.name(name)),
            Self::Relay(polled, gap) => polled.describe(*gap),
            Self::FormatVersion => format!("the format version {FORMAT_VERSION} of the system tables"),
        }
    }
}
