//! Applies the rules in order, later ones overriding earlier ones, to compute each table's effective settings.

use std::mem::discriminant;

use super::applicability::Declaration;
use super::catalog::{Catalog, Table};
use super::guards::DeclaredGuard;
use super::{copies, generated, inaccessible, inheritance, names};
use crate::event::Op;
use crate::problem::{ErrorScope, Problems, Span, Spanned, suggest};
use crate::rules::{
    Capture, Name, PayloadMode, RelaySetting, Rules, Selector, Setting, TableName, TableSelector, TenantFilter,
    UndoSetting,
};

#[derive(Clone)]
pub struct Settings<'a> {
    /// Every declaration that selects the table, in rule order, whether or not it can apply.
    pub declarations: Vec<Declaration<'a>>,
    pub emit: Option<Spanned<&'a [Op]>>,
    pub payload: PayloadMode,
    pub previous: Option<Span>,
    pub event_types: &'a [(Op, String)],
    pub event_fields: Option<Spanned<&'a [(Name, Name)]>>,
    pub event_key: Option<Spanned<&'a [Name]>>,
    /// The `capture: log` declaration.
    pub logged: Option<Span>,
    /// The table has `capture: none`.
    pub is_uncaptured: bool,
    pub relaying: Vec<Spanned<&'a RelaySetting>>,
    pub tenant: Option<Spanned<&'a TenantFilter>>,
    pub guards: Vec<DeclaredGuard<'a>>,
    pub deferring: Vec<Spanned<&'a UndoSetting>>,
    pub history: Option<Spanned<&'a [Op]>>,
    pub history_columns: Option<&'a [Name]>,
    pub history_table: Option<&'a TableName>,
    pub history_retention: Option<std::time::Duration>,
    pub is_hidden: bool,
    /// The table's own `visibility` declarations in order, then that of an ancestor which hides it.
    pub visibility: Vec<Span>,
    /// A rule selects the table without a wildcard.
    pub is_named: bool,
    /// The last `visibility` declaration makes the table visible, and is in a rule that selects it without a wildcard.
    pub is_shown_by_name: bool,
    /// The table is a working table of an online schema tool, so it is hidden and no rules apply to it.
    pub is_schema_tool_table: bool,
    /// For each column, the declaration that hides it.
    pub hidden_columns: Vec<Option<Span>>,
    /// The columns that a rule makes visible by name.
    pub shown_columns: Vec<usize>,
    pub batch_max_size: usize,
    pub default_limit: usize,
}

/// Returns whether rules can select the table. Of those that the role cannot use, they can select only the ones that a
/// rule hides by name, so that hiding a table does not oblige anyone to grant access to it.
pub fn takes_rules(catalog: &Catalog, rules: &Rules, table: &Table) -> bool {
    !table.is_inaccessible
        || !table.columns.is_empty()
            && catalog.schemas.contains(&table.schema)
            && rules.hides_by_name(&catalog.default_schema, &table.schema, &table.name)
}

/// Returns the settings of each table, indexed by catalog position.
pub fn apply<'a>(
    catalog: &Catalog,
    rules: &'a Rules,
    is_system_table: &dyn Fn(&Table) -> bool,
    problems: &mut Problems,
) -> Vec<Settings<'a>> {
    let defaults = defaults(rules);
    let initial = |table: &Table| Settings { hidden_columns: vec![None; table.columns.len()], ..defaults.clone() };
    let mut all: Vec<_> = catalog.tables.iter().map(initial).collect();
    let is_selectable = Vec::from_iter(catalog.tables.iter().map(|table| takes_rules(catalog, rules, table)));
    for rule in &rules.0 {
        for selector in &rule.selectors {
            let Selector::Tables(selector) = selector else { continue };
            for (position, column) in select(catalog, &is_selectable, selector, is_system_table, problems) {
                let table = &catalog.tables[position];
                all[position].is_named |= selector.names_one_table();
                for setting in &rule.settings {
                    let is_by_wildcard = selector.is_wildcard();
                    all[position].declarations.push(Declaration { setting, column, is_by_wildcard });
                    if is_system_table(table) && !matches!(setting.value, Setting::Hidden(true)) {
                        let message = format!("`{}` is one of Afterword's system tables", table.full_name());
                        problems.error(selector.span, message, "rules do not apply to it: remove it from this one");
                    } else if applies(setting, selector, table, problems) {
                        all[position].set(setting, column);
                        if let (Setting::Hidden(is_hidden), None) = (&setting.value, column) {
                            all[position].is_shown_by_name = !is_hidden && selector.names_one_table();
                        }
                        if let (Setting::Hidden(false), Some(name)) = (&setting.value, &selector.column) {
                            all[position].shown_columns.extend(column.filter(|_| !name.is_wildcard()));
                        }
                    }
                }
            }
        }
    }
    // PostgreSQL lets a role read a table's rows through its ancestors, so its guards count without any privilege on it.
    for position in inheritance::relatives(catalog, &is_selectable) {
        let is_guard = |it: &Setting| matches!(it, Setting::Guard(_) | Setting::TenantFilter(_) | Setting::Hidden(_));
        all[position] = as_if_accessible(catalog, rules, &catalog.tables[position], is_guard);
    }
    for (settings, table) in all.iter_mut().zip(&catalog.tables) {
        settings.heed_capture_none();
        // Reset a relayed table's other settings: wildcard rules are meant for the user's data, not for an outbox.
        if settings.relaying.iter().any(|it| matches!(it.value, RelaySetting::Mode(_))) {
            *settings = Settings {
                declarations: std::mem::take(&mut settings.declarations),
                relaying: std::mem::take(&mut settings.relaying),
                is_hidden: true,
                ..initial(table)
            };
        }
        if copies::is_schema_tool_table(table, rules, &catalog.default_schema) {
            if let Some(span) = settings.recording() {
                let message =
                    format!("`{}` is taken for an online schema tool's table, and left out", table.full_name());
                problems.warn(span, message, "if it is your own, name it in a rule without a wildcard");
            }
            *settings = Settings { is_schema_tool_table: true, ..initial(table) };
        }
    }
    inheritance::share_settings(catalog, &mut all);
    for (table, settings) in catalog.tables.iter().zip(&mut all) {
        generated::hide(table, settings);
    }
    all
}

/// Returns the settings that a table would have if the role could use it, of those that `is_wanted`. Reports nothing.
pub fn as_if_accessible<'a>(
    catalog: &Catalog,
    rules: &'a Rules,
    table: &Table,
    is_wanted: impl Fn(&Setting) -> bool,
) -> Settings<'a> {
    let mut settings = Settings { hidden_columns: vec![None; table.columns.len()], ..defaults(rules) };
    for (selector, setting) in rules.table_settings() {
        if !is_wanted(&setting.value) || !inaccessible::may_select(&catalog.default_schema, selector, table) {
            continue;
        }
        let Some(name) = &selector.column else {
            settings.set(setting, None);
            continue;
        };
        for (column, _) in table.column_names().enumerate().filter(|(_, it)| name.matches(it)) {
            settings.set(setting, Some(column));
        }
    }
    settings.heed_capture_none();
    settings
}

fn defaults(rules: &Rules) -> Settings<'_> {
    let mut settings = Settings {
        declarations: Vec::new(),
        emit: None,
        payload: PayloadMode::Full,
        previous: None,
        event_types: &[],
        event_fields: None,
        event_key: None,
        logged: None,
        is_uncaptured: false,
        relaying: Vec::new(),
        tenant: None,
        guards: Vec::new(),
        deferring: Vec::new(),
        history: None,
        history_columns: None,
        history_table: None,
        history_retention: None,
        is_hidden: false,
        visibility: Vec::new(),
        is_named: false,
        is_shown_by_name: false,
        is_schema_tool_table: false,
        hidden_columns: Vec::new(),
        shown_columns: Vec::new(),
        batch_max_size: 10_000,
        default_limit: 100,
    };
    for setting in rules.root_settings() {
        settings.set(setting, None);
    }
    settings
}

/// Returns whether the setting applies to the table. Reports an unknown column even if a later rule overrides the
/// setting, except under a wildcard, since a later rule is how a table opts out of a wildcard rule.
fn applies(setting: &Spanned<Setting>, selector: &TableSelector, table: &Table, problems: &mut Problems) -> bool {
    match &setting.value {
        Setting::EmitEvents(_) | Setting::History(_) | Setting::Deferring(_) | Setting::Relaying(_)
            if selector.is_wildcard() =>
        {
            return !table.is_view;
        }
        _ if selector.is_wildcard() => {}
        Setting::TenantFilter(TenantFilter::Column(column)) => _ = names::column(table, column, problems),
        Setting::EventFields(fields) => {
            for (_, column) in fields {
                names::column(table, column, problems);
            }
        }
        _ => {}
    }
    true
}

impl<'a> Settings<'a> {
    pub fn hides(&self, table: &Table, column: usize) -> bool {
        self.hidden_columns[column].is_some() || !table.columns[column].is_readable && !table.is_inaccessible
    }

    pub fn tenant_column(&self) -> Option<&'a Name> {
        match self.tenant.as_ref()?.value {
            TenantFilter::Column(name) => Some(name),
            TenantFilter::Shared | TenantFilter::Via(_) => None,
        }
    }

    /// Returns whether the table has `tenant-filter: none`.
    pub fn is_shared(&self) -> bool {
        self.tenant.as_ref().is_some_and(|filter| matches!(filter.value, TenantFilter::Shared))
    }

    /// Returns the declaration that divides the table's rows by tenant.
    pub fn tenant_filter(&self) -> Option<Span> {
        self.tenant.as_ref().filter(|_| !self.is_shared()).map(|filter| filter.span)
    }

    /// Returns the declaration that hides the whole table.
    pub fn hidden_by(&self) -> Option<Span> {
        let relayed = self.relaying.first().map(|it| it.span);
        self.visibility.last().copied().or(relayed).filter(|_| self.is_hidden)
    }

    /// Returns a declaration that withholds rows or values from some reader.
    pub fn read_guard(&self) -> Option<Span> {
        let mut guards = self.guards.iter().map(|(_, guard)| guard);
        let guard = guards.find(|guard| guard.value.restricts_reads()).map(|guard| guard.span);
        self.tenant_filter().or(guard).or(self.hidden_columns.iter().find_map(|span| *span)).or(self.hidden_by())
    }

    /// Returns the declaration that makes writes through the API add events to the outbox.
    pub fn emits_to_outbox(&self) -> Option<Span> {
        self.emit.as_ref().filter(|_| self.logged.is_none()).map(|emit| emit.span)
    }

    /// Returns a declaration that causes the table's changes to be recorded or relayed.
    pub fn recording(&self) -> Option<Span> {
        let listed = self.emit.iter().chain(&self.history).filter(|ops| !ops.value.is_empty()).map(|ops| ops.span);
        let deferred = self.deferring.iter().filter(|it| matches!(it.value, UndoSetting::Enabled)).map(|it| it.span);
        listed.chain(deferred).chain(self.relaying.iter().map(|it| it.span)).next()
    }

    /// Call once every rule is applied, since a later `capture` overrides `none`.
    fn heed_capture_none(&mut self) {
        if self.is_uncaptured {
            (self.emit, self.history, self.previous) = (None, None, None);
            self.deferring.clear();
        }
    }

    fn set(&mut self, setting: &'a Spanned<Setting>, column: Option<usize>) {
        let span = setting.span;
        match &setting.value {
            Setting::EmitEvents(ops) => self.emit = Some(Spanned { value: ops, span }),
            Setting::EventPayload(mode) => self.payload = *mode,
            Setting::EventPrevious => self.previous = Some(span),
            Setting::EventType(types) => self.event_types = types,
            Setting::EventFields(fields) => self.event_fields = Some(Spanned { value: fields, span }),
            Setting::EventKey(names) => self.event_key = Some(Spanned { value: names, span }),
            Setting::Capture(capture) => {
                self.logged = (*capture == Capture::Log).then_some(span);
                self.is_uncaptured = *capture == Capture::None;
            }
            Setting::Relaying(value) => self.relaying.push(Spanned { value, span }),
            Setting::TenantFilter(value) => self.tenant = Some(Spanned { value, span }),
            Setting::Hidden(is_hidden) => match column {
                Some(column) => self.hidden_columns[column] = is_hidden.then_some(span),
                None => {
                    self.is_hidden = *is_hidden;
                    self.visibility.push(span);
                }
            },
            Setting::Guard(guard) => {
                self.guards.retain(|(on, earlier)| *on != column || discriminant(earlier.value) != discriminant(guard));
                self.guards.push((column, Spanned { value: guard, span }));
            }
            Setting::Deferring(value) => self.deferring.push(Spanned { value, span }),
            Setting::History(ops) => self.history = Some(Spanned { value: ops, span }),
            Setting::HistoryColumns(names) => self.history_columns = Some(names),
            Setting::HistoryRetention(retention) => self.history_retention = *retention,
            Setting::HistoryTable(name) => self.history_table = Some(name),
            Setting::BatchMaxSize(rows) => self.batch_max_size = *rows,
            Setting::DefaultLimit(rows) => self.default_limit = *rows,
            Setting::OutboxTable(_)
            | Setting::SubscriptionTables(_)
            | Setting::SubscriptionTenant(_)
            | Setting::SubscriptionRedact(_)
            | Setting::UserAuditKey(_)
            | Setting::WebhookSecret(_)
            | Setting::TenantContextKey(_)
            | Setting::NoOp => {}
        }
    }
}

/// Returns the catalog positions of the tables that a selector matches, each with a column if it selects columns.
fn select(
    catalog: &Catalog,
    is_selectable: &[bool],
    selector: &TableSelector,
    is_system_table: &dyn Fn(&Table) -> bool,
    problems: &mut Problems,
) -> Vec<(usize, Option<usize>)> {
    let schemas = match &selector.schema {
        Some(name) => {
            let found = names::matching(name, catalog.schemas.iter().map(String::as_str), problems);
            found.into_iter().map(|position| &catalog.schemas[position]).collect()
        }
        None => vec![&catalog.default_schema],
    };
    let mut named = Vec::new();
    for schema in schemas {
        let within: Vec<_> =
            (0..catalog.tables.len()).filter(|&at| catalog.tables[at].schema == *schema && is_selectable[at]).collect();
        let names = within.iter().map(|&at| catalog.tables[at].name.as_str());
        named.extend(names::matching(&selector.table, names, problems).into_iter().map(|found| within[found]));
    }
    named.retain(|&at| !(selector.is_wildcard() && is_system_table(&catalog.tables[at])));

    let mut selected = Vec::new();
    for &at in &named {
        let columns = catalog.tables[at].column_names();
        if selector.has.iter().all(|name| columns.clone().any(|column| name.matches(column))) {
            match &selector.column {
                Some(name) => selected
                    .extend(names::matching(name, columns, problems).into_iter().map(|column| (at, Some(column)))),
                None => selected.push((at, None)),
            }
        }
    }
    // New projects start with a `*` rule, so do not warn about it in a database that has no tables yet.
    let is_catch_all = selector.covers_schemas() && selector.schema.iter().all(Name::is_wildcard);
    let matches_inaccessible = || {
        let mut tables = catalog.tables.iter().filter(|table| table.is_inaccessible && !is_system_table(table));
        !selector.names_one_table() && tables.any(|it| inaccessible::may_select(&catalog.default_schema, selector, it))
    };
    if selected.is_empty() && !(is_catch_all && named.is_empty()) && !matches_inaccessible() {
        let report = if selector.is_wildcard() { Problems::warn } else { Problems::error };
        let hint = no_match_hint(catalog, selector, &named, is_system_table);
        let tables = || Vec::from_iter(named.iter().map(|&at| catalog.tables[at].full_name()));
        let scope =
            || if named.is_empty() { ErrorScope::Tables(Vec::new()) } else { ErrorScope::MissingColumn(tables()) };
        problems.scoped(scope, |problems| report(problems, selector.span, "this selector matches nothing", hint));
    }
    selected
}

fn no_match_hint(
    catalog: &Catalog,
    selector: &TableSelector,
    named: &[usize],
    is_system_table: &dyn Fn(&Table) -> bool,
) -> String {
    if let (Some(column), [_, ..]) = (selector.column.as_ref().or(selector.has.first()), named) {
        let mut columns: Vec<_> = named.iter().flat_map(|&at| catalog.tables[at].column_names()).collect();
        columns.sort_unstable();
        columns.dedup();
        return suggest(&column.text, columns);
    }
    let tables = || catalog.tables.iter().filter(|table| !is_system_table(table) && !table.is_inaccessible);
    if let Some(schema) = &selector.schema
        && let Some(table) = tables().find(|table| schema.matches(&table.name))
        && table.column_names().any(|column| selector.table.matches(column))
    {
        return format!("a column's selector has three parts: `{}.{}`", table.full_name(), selector.table.text);
    }
    let schema = selector.schema.as_ref().map_or(&catalog.default_schema, |name| &name.text);
    let names: Vec<_> = tables().map(Table::full_name).collect();
    match tables().find(|table| selector.table.matches(&table.name)) {
        Some(elsewhere) => format!("did you mean `{}`?", elsewhere.full_name()),
        None => suggest(&format!("{schema}.{}", selector.table.text), names.iter().map(String::as_str)),
    }
}
