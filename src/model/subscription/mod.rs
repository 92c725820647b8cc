//! A sink's subscription: which events it gets (by table, tenant and CEL filter), and which fields are redacted.

mod index;
mod names;
mod rereading;
mod selector;

use std::borrow::Cow;
use std::sync::Arc;

use foldhash::HashMap;
use jiff::Timestamp;

use super::schema_history::CopiedColumn;
use super::{Model, Table, catalog};
use crate::config::{CelFilter, SinkConfig, SinkFilter};
use crate::event::{Audience, Erasure, Event, EventOp, Op, Recipient, SchemaField, retain_members};
use crate::problem::{ErrorScope, Problems, quoted};
use crate::rules::{Name, Rules, Setting};
use crate::value::Equality;
use names::{ColumnPattern, TablePattern};

pub use index::SubscriptionIndex;
pub use selector::{EventSelector, RenamedFields};

/// The operation of an event that only tells the sinks which read rows to read its row again.
pub const REREAD: &str = "reread";

#[derive(Clone, Default)]
pub struct Subscription {
    /// An event's table must be in every list, and its tenant must equal every one of `tenants`.
    lists: Vec<Vec<TablePattern>>,
    tenants: Vec<String>,
    redactions: Vec<ColumnPattern>,
    filter: Option<Arc<CelFilter>>,
    omits_markers: bool,
    reads_rows: bool,
    /// The sink, for the events that are addressed to it. `None` in the subscription of `:root`.
    pub recipient: Option<Recipient>,
    /// Precomputed for the model's tables. Any other table is matched against the patterns for each event.
    known: HashMap<String, TableFilter>,
    default_schema: String,
    /// For a search sink, the tables that have an index.
    indexed: Option<Vec<String>>,
    /// How tenants are compared for a table that has no tenant column.
    tenant_equality: Equality,
}

#[derive(Clone)]
struct TableFilter {
    is_listed: bool,
    has_tenants: bool,
    tenant_equality: Equality,
    /// The fields to remove, except for the `key_fields`.
    redacted: Vec<Name>,
    key_fields: Vec<String>,
    /// Former names of redacted columns, each with the time until which it is redacted, in case the name was reused.
    former: Vec<(String, Timestamp)>,
}

impl Subscription {
    /// Builds the subscription of the rules' `:root`, which applies to every sink.
    pub fn root(rules: &Rules, model: &Model, problems: &mut Problems) -> Self {
        let mut root = SinkFilter::default();
        let mut place = None;
        for setting in rules.root_settings() {
            match &setting.value {
                Setting::SubscriptionTables(tables) => root.tables = Some(tables.clone()),
                Setting::SubscriptionTenant(tenant) => root.tenant = Some(tenant.clone()),
                Setting::SubscriptionRedact(columns) => root.redact = columns.clone(),
                _ => continue,
            }
            place = Some(setting.span);
        }
        if let Some(span) = place
            && root.tables.get_or_insert_default().is_empty()
        {
            let hint = "list the tables in `subscription-tables`, or write `*.*` for all";
            problems.warn(span, "the subscription has no tables, so every event is skipped", hint);
        }
        let default_schema = model.default_schema.clone();
        let tenant_equality = model.tenant_equality;
        Self { default_schema, tenant_equality, ..Self::default() }.narrowed(&root, model, problems)
    }

    pub fn narrowed(&self, by: &SinkFilter, model: &Model, problems: &mut Problems) -> Self {
        let SinkFilter { omits_markers, reads_rows, .. } = *by;
        let mut narrowed = Self { filter: by.filter.clone(), omits_markers, reads_rows, ..self.clone() };
        if let Some(tables) = &by.tables {
            let patterns = tables.iter().filter_map(|path| TablePattern::resolve(path, model, problems));
            narrowed.lists.push(patterns.collect());
        }
        narrowed.tenants.extend(by.tenant.clone());
        let redactions = by.redact.iter().filter_map(|path| ColumnPattern::resolve(path, model, problems));
        let redactions = redactions.flat_map(|pattern| pattern.across_inheritance(model));
        narrowed.redactions.extend(redactions.flat_map(|pattern| pattern.with_generated_columns(model)));
        let known = |table: &Table| (table.aggregate.clone(), narrowed.build_filter(table));
        narrowed.known = names::user_tables(model).map(known).collect();
        narrowed
    }

    /// Extends each redaction to the copies of its table. Must be called before `follow_renames`.
    pub fn follow_copies(&mut self, all: &[CopiedColumn]) {
        let mut added = Vec::new();
        for CopiedColumn { copy, original, original_column, names } in all {
            let (schema, table) = original.name.split_once('.').unwrap_or_default();
            let is_match =
                |it: &&ColumnPattern| it.applies_to(schema, table) && it.column.matches(&original_column.name);
            if let Some((by, copy)) = self.redactions.iter().find(is_match).zip(copy.name.split_once('.')) {
                added.extend(names.iter().map(|name| by.moved_to(copy, name)));
            }
        }
        self.redactions.extend(added);
    }

    /// Extends the subscription to stored events that use former names. `sink` is empty for the `:root` subscription.
    pub fn follow_renames(&mut self, model: &Model, sink: &str) {
        for table in names::user_tables(model) {
            let mut table_filter = self.build_filter(table);
            for former in &table.identity.former_columns {
                let was_redacted = [sink, ""].iter().any(|it| former.column.redacted_for.contains(*it));
                let mut fields = table.events.iter().flat_map(|rule| &rule.fields);
                let is_reused = table.column_named(&former.name).is_some() || fields.any(|it| it.name == former.name);
                let is_withheld =
                    |at: usize| table.hidden_columns[at] && !is_reused || self.redacts(table, &table.columns[at].name);
                if former.position.is_some_and(|at| table.key.contains(&at)) && !is_reused {
                    table_filter.key_fields.push(former.name.clone());
                } else if was_redacted || former.possible_positions().any(is_withheld) {
                    let until = if is_reused { former.last_use() } else { Timestamp::MAX };
                    table_filter.former.push((former.name.clone(), until));
                }
            }
            for name in &table.identity.former_names {
                let mut under_old_name = table_filter.clone();
                let by_old_name = self.filter_for(name).into_owned();
                under_old_name.is_listed |= by_old_name.is_listed;
                under_old_name.redacted.extend(by_old_name.redacted);
                self.known.insert(name.clone(), under_old_name);
            }
            self.known.insert(table.aggregate.clone(), table_filter);
        }
    }

    fn filter_by_name(&self, schema: &str, table: &str) -> TableFilter {
        let redactions = self.redactions.iter().filter(|pattern| pattern.applies_to(schema, table));
        TableFilter {
            is_listed: self.lists.iter().all(|list| list.iter().any(|pattern| pattern.matches(schema, table))),
            redacted: redactions.map(|pattern| pattern.column.clone()).collect(),
            has_tenants: false,
            tenant_equality: self.tenant_equality,
            key_fields: Vec::new(),
            former: Vec::new(),
        }
    }

    /// Builds a table's filter. A column is redacted under its own name, and under any that `event-fields` gives it.
    fn build_filter(&self, table: &Table) -> TableFilter {
        let mut table_filter = self.filter_by_name(&table.schema, &table.name);
        let fields = table.events.iter().flat_map(|rule| &rule.fields);
        table_filter.tenant_equality = table.tenant_equality().unwrap_or(self.tenant_equality);
        table_filter.has_tenants = table.tenant_column().is_some();
        let mut renamed = Vec::new();
        for field in fields.clone() {
            let by = table_filter.redacted.iter().find(|name| name.matches(&table.columns[field.column].name));
            let by = by.filter(|name| !name.matches(&field.name));
            renamed.extend(by.map(|name| Name { text: field.name.clone(), span: name.span, is_quoted: true }));
        }
        table_filter.redacted.extend(renamed);
        let is_taken = |name: &String| fields.clone().any(|field| field.name == *name);
        let own_names = table.key.iter().map(|&column| table.columns[column].name.clone());
        // A relayed payload's fields have nothing to do with the table's key.
        let own_names = own_names.filter(|name| table.relay.is_none() && !is_taken(name));
        table_filter.key_fields =
            fields.clone().filter(|field| field.is_key).map(|field| field.name.clone()).chain(own_names).collect();
        table_filter
    }

    fn filter_for(&self, aggregate: &str) -> Cow<'_, TableFilter> {
        let by_name = || {
            let (schema, table) = aggregate.split_once('.').unwrap_or((&self.default_schema, aggregate));
            Cow::Owned(self.filter_by_name(schema, table))
        };
        self.known.get(aggregate).map_or_else(by_name, Cow::Borrowed)
    }

    /// Returns whether the sink gets the event. If so, redacts it, and sets its `send_error` if it cannot be sent. A
    /// shared event is copied only if it has to change.
    pub fn admit(&self, event: &mut Arc<Event>) -> bool {
        self.admit_candidate(event, false)
    }

    /// As `admit`. If the event `has_passed_filter`, the CEL filter is not evaluated again.
    pub fn admit_candidate(&self, event: &mut Arc<Event>, has_passed_filter: bool) -> bool {
        if event.recipient.is_some() && event.recipient != self.recipient {
            return false;
        }
        let table_filter = self.filter_for(&event.aggregate);
        let is_bound = self.selects_by_tenant() && !self.omits_markers;
        match event.logged.as_ref().map(|logged| logged.audience) {
            Some(Audience::BoundToTenant) if !is_bound => return false,
            Some(Audience::Unbound) if is_bound => return false,
            Some(Audience::Nobody) if !self.reads_rows => return false,
            None if !self.reads_rows && event.relayed.is_none() && event.op.as_str() == REREAD => return false,
            _ if event.lacks_erased_values() && !self.reads_rows => return false,
            _ if event.is_table_wide() => return table_filter.is_listed && self.admit_barrier(event, &table_filter),
            _ => {}
        }
        if table_filter.is_listed && self.lacks_tenant_of(event) {
            // Sending it could leak another tenant's key, and skipping it could leave a deleted row at the consumer.
            let event = Arc::make_mut(event);
            table_filter.redact(event);
            event.send_error =
                Some("the log does not say whose row this was, since the table lacked REPLICA IDENTITY FULL".into());
            return true;
        }
        let equality = table_filter.tenant_equality;
        let is_tenant = |tenant: &String| event.tenant.as_ref().is_some_and(|it| equality.same_text(it, tenant));
        if !table_filter.is_listed || !self.tenants.iter().all(is_tenant) {
            return false;
        }
        match self.filter.as_ref().filter(|_| !has_passed_filter).map(|filter| passes(filter, event)) {
            Some(Ok(false)) => return false,
            Some(Err(error)) => Arc::make_mut(event).send_error = Some(error),
            Some(Ok(true)) | None => {}
        }
        if table_filter.redacts() {
            table_filter.redact(Arc::make_mut(event));
        }
        true
    }

    /// A barrier (table-wide event) has no row, so it passes unless the CEL filter would reject every row.
    fn admit_barrier(&self, event: &mut Arc<Event>, table_filter: &TableFilter) -> bool {
        let tenant = self.tenants.first();
        // A sink that filters out `read` events would delete all of its rows at the end of a resync.
        let (ops, is_resync) = match &event.op {
            EventOp::Truncate => (&[EventOp::Truncate][..], false),
            _ if self.omits_markers => return false,
            EventOp::Purge => (&[EventOp::Delete][..], false),
            _ => (&[EventOp::Delete, EventOp::Read][..], true),
        };
        let passes = |filter: &Arc<CelFilter>| {
            ops.iter().all(|op| filter.may_pass(op.as_str(), &event.aggregate, tenant.map(String::as_str)))
        };
        if !self.filter.iter().all(passes) {
            return false;
        }
        let Some(tenant) = tenant else { return true };
        let equality = table_filter.tenant_equality;
        Arc::make_mut(event).tenant = Some(equality.canonical(tenant).into_owned());
        is_resync && table_filter.has_tenants && self.tenants.iter().all(|it| equality.same_text(it, tenant))
    }

    /// Records in `erasure` whether the event passes the filter, for when the values that decide it are gone.
    pub fn record_filter_result(&self, event: &Event, erasure: &mut Erasure) {
        if let Some(filter) = self.filter.as_ref().filter(|filter| filter.reads_row())
            && let Ok(has_passed) = passes(filter, event)
        {
            erasure.record(&filter.source, has_passed);
        }
    }

    /// Returns whether the subscription selects among the table's events by their tenant.
    pub fn needs_tenant_of(&self, table: &Table) -> bool {
        self.filter_for(&table.aggregate).is_listed && self.selects_by_tenant()
    }

    /// Returns whether the subscription selects by tenant, and the log omitted this event's tenant.
    pub fn lacks_tenant_of(&self, event: &Event) -> bool {
        event.extras().is_some_and(|extras| extras.is_tenant_unknown) && self.selects_by_tenant()
    }

    /// Returns whether the payload decides which of the table's events pass the CEL filter.
    pub fn filters_data_of(&self, table: &Table) -> bool {
        self.filter.as_ref().is_some_and(|filter| filter.reads_row()) && self.build_filter(table).is_listed
    }

    /// Reports the sink's tables that lack `event-previous` although the sink uses old values.
    pub fn check_previous(&self, sink: &SinkConfig, model: &Model, problems: &mut Problems) {
        let lacks_previous = |table: &&Table| {
            let Some(rule) = table.events.as_ref().filter(|it| !it.keeps_previous) else { return false };
            let uses_previous = |op: &Op| match &self.filter {
                Some(filter) if sink.format.additions().previous => {
                    filter.may_pass(op.as_str(), &table.aggregate, None)
                }
                Some(filter) => filter.needs_previous(op.as_str(), &table.aggregate),
                None => sink.format.additions().previous,
            };
            rule.ops.iter().any(uses_previous) && self.filter_for(&table.aggregate).is_listed
        };
        let tables = Vec::from_iter(names::user_tables(model).filter(lacks_previous).map(|it| &*it.aggregate));
        if !tables.is_empty() {
            let message =
                format!("the sink `{}` uses old values, which are not kept for {}", sink.name, quoted(tables));
            let hint = "add the rule `event-previous: enabled`, or leave those tables out of the sink's `tables`";
            problems.scoped(|| ErrorScope::Tables(Vec::new()), |problems| problems.error(sink.span, message, hint));
        }
    }

    /// Returns whether the sink's tables include this one, given as `schema.table`.
    pub fn lists(&self, table: &str) -> bool {
        self.filter_for(table).is_listed
    }

    /// Returns whether the sink can get the table's existing rows. Without a writer, only a column gives them a tenant.
    pub fn may_select_rows_of(&self, table: &Table) -> bool {
        self.lists(&table.aggregate) && (self.tenants.is_empty() || table.tenant_column().is_some())
    }

    /// Returns whether the sink's `tenant` is this one.
    pub fn is_only_for(&self, tenant: &str) -> bool {
        !self.tenants.is_empty() && self.may_select_tenant(tenant)
    }

    /// Returns `false` if the sink can get no event of the tenant.
    pub fn may_select_tenant(&self, tenant: &str) -> bool {
        let is_same = |equality: Equality| self.tenants.iter().all(|own| equality.same_text(own, tenant));
        let mut tables = self.known.values().filter(|it| it.is_listed && it.has_tenants);
        (is_same(self.tenant_equality) || tables.any(|it| is_same(it.tenant_equality)))
            && self.filter.as_ref().is_none_or(|filter| !filter.reads_tenant || filter.may_pass_tenant(tenant))
    }

    fn selects_by_tenant(&self) -> bool {
        !self.tenants.is_empty() || self.filter.as_ref().is_some_and(|filter| filter.reads_tenant)
    }

    pub fn redacts(&self, table: &catalog::Table, column: &str) -> bool {
        self.redactions.iter().any(|it| it.applies_to(&table.schema, &table.name) && it.column.matches(column))
    }

    pub fn redacts_anything(&self) -> bool {
        !self.redactions.is_empty()
    }

    /// Returns whether the subscription has lists of tables, and this table is in all of them.
    pub fn lists_table(&self, table: &catalog::Table) -> bool {
        !self.lists.is_empty() && self.filter_by_name(&table.schema, &table.name).is_listed
    }

    pub fn redact(&self, event: &mut Event) {
        self.filter_for(&event.aggregate).redact(event);
    }
}

/// A compensation goes wherever its original went. The outbox records where that was, and one from the log carries its
/// original for the filter to decide on again.
fn passes(filter: &CelFilter, event: &Event) -> Result<bool, String> {
    // Without its values, sending a delete could leak a key, and skipping it could leave the row at the consumer.
    let without_row = |cause: &str| {
        let op = event.compensates.as_ref().map_or(event.op.as_str(), |original| &original.op);
        let decision = filter.decision_without_row(op, &event.aggregate, event.tenant.as_deref());
        decision.ok_or_else(|| format!("the filter cannot decide, since {cause}"))
    };
    if let Some(erasure) = event.erasure.as_ref().filter(|_| filter.reads_row()) {
        return erasure.has_passed(&filter.source).map_or_else(|| without_row("the row's values have been erased"), Ok);
    }
    if event.removes_row() && event.unindexed_fields().iter().any(|field| filter.may_read(field)) {
        return without_row("the cascade index lacks the row's values");
    }
    if event.compensates.is_none() {
        return filter.passes(event);
    }
    Ok(event.original().is_none_or(|original| filter.passes(&original) != Ok(false)))
}

impl TableFilter {
    fn redacts(&self) -> bool {
        !self.redacted.is_empty() || !self.former.is_empty()
    }

    fn redact(&self, event: &mut Event) {
        if !self.redacts() || event.is_barrier() {
            return;
        }
        let time = event.time.as_ref().filter(|_| !self.former.is_empty()).and_then(|it| it.parse::<Timestamp>().ok());
        let was_redacted =
            |field: &str| self.former.iter().any(|(name, until)| name == field && time.is_none_or(|it| it <= *until));
        // A row from the log may be of a table, or have a key, that the model has not seen.
        let schema = event.schema.iter().filter(|_| event.logged.is_some());
        let key = Vec::from_iter(schema.flat_map(|schema| schema.key.iter().filter_map(|&at| schema.fields.get(at))));
        let stays = |field: &str| {
            let mut keys = self.key_fields.iter().chain(key.iter().map(|SchemaField(name, _)| name));
            keys.any(|key| key == field) || !self.redacted.iter().any(|it| it.matches(field)) && !was_redacted(field)
        };
        if let Some(extras) = event.logged.as_mut().and_then(|logged| logged.extras.as_mut()) {
            extras.before = extras.before.as_ref().and_then(|row| retain_members(row, stays));
            extras.missing.retain(|field| stays(field));
        }
        event.previous = event.previous.as_ref().and_then(|row| retain_members(row, stays));
        if let Some(relayed) = &mut event.relayed {
            relayed.headers.retain(|(name, _)| stays(name));
        }
        if event.payload.trim() != "null" {
            event.payload = retain_members(&event.payload, stays).unwrap_or_else(|| {
                event.send_error = Some("the payload is not a JSON object, so it cannot be redacted".into());
                "null".into()
            });
        }
    }
}
