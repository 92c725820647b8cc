//! Which events a sink gets, and what is taken out of them first.

mod coverage;
mod index;
mod names;

use std::borrow::Cow;
use std::sync::Arc;

use foldhash::HashMap;
use jiff::Timestamp;

use super::schema_history::CopiedColumn;
use super::{Model, Table, catalog};
use crate::config::{CelFilter, SinkFilter};
use crate::event::{Audience, Event, EventOp, SchemaField, retain_members};
use crate::problem::Problems;
use crate::rules::{Name, Rules, Setting};
use crate::value::Equality;
use names::{ColumnPattern, TablePattern};

pub use coverage::{Coverage, RenamedFields};
pub use index::SubscriptionIndex;

#[derive(Clone, Default)]
pub struct Subscription {
    /// An event's table must be in each list, and its tenant must be each of `tenants`.
    lists: Vec<Vec<TablePattern>>,
    tenants: Vec<String>,
    redactions: Vec<ColumnPattern>,
    filter: Option<Arc<CelFilter>>,
    omits_markers: bool,
    /// Worked out ahead for the model's tables. Any other aggregate is matched by its name.
    known: HashMap<String, TableFilter>,
    default_schema: String,
    /// For the events of a table that has no tenant column.
    tenant_equality: Equality,
}

#[derive(Clone)]
struct TableFilter {
    is_listed: bool,
    has_tenants: bool,
    tenant_equality: Equality,
    /// The fields to remove, but for those that are `kept`.
    redacted: Vec<Name>,
    kept: Vec<String>,
    /// Names that redacted columns used to have. Where a name is in use again, with the time until which it counts.
    former: Vec<(String, Timestamp)>,
}

impl Subscription {
    /// The one that binds every sink.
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
            problems.warn(span, "the subscription has no tables, so every event is passed over unsent", hint);
        }
        let default_schema = model.default_schema.clone();
        let tenant_equality = model.tenant_equality;
        Self { default_schema, tenant_equality, ..Self::default() }.narrowed(&root, model, problems)
    }

    pub fn narrowed(&self, by: &SinkFilter, model: &Model, problems: &mut Problems) -> Self {
        let mut narrowed = Self { filter: by.filter.clone(), omits_markers: by.omits_markers, ..self.clone() };
        if let Some(tables) = &by.tables {
            narrowed
                .lists
                .push(tables.iter().filter_map(|path| TablePattern::checked(path, model, problems)).collect());
        }
        narrowed.tenants.extend(by.tenant.clone());
        let redactions = by.redact.iter().filter_map(|path| ColumnPattern::checked(path, model, problems));
        let redactions = redactions.flat_map(|pattern| pattern.across_inheritance(model));
        narrowed.redactions.extend(redactions.flat_map(|pattern| pattern.with_generated_columns(model)));
        let known = |table: &Table| (table.aggregate.clone(), narrowed.treatment_of(table));
        narrowed.known = names::user_tables(model).map(known).collect();
        narrowed
    }

    /// Redacts in a table's copies what it redacts in the table. `follow_renames` must come after it.
    pub fn follow_copies(&mut self, all: &[CopiedColumn]) {
        let mut added = Vec::new();
        for CopiedColumn { copy, original, original_column, names } in all {
            let (schema, table) = original.name.split_once('.').unwrap_or_default();
            let is_by = |it: &&ColumnPattern| it.applies_to(schema, table) && it.column.matches(&original_column.name);
            if let Some((by, copy)) = self.redactions.iter().find(is_by).zip(copy.name.split_once('.')) {
                added.extend(names.iter().map(|name| by.moved_to(copy, name)));
            }
        }
        self.redactions.extend(added);
    }

    /// Extends the subscription to stored events that use former names. `sink` is empty for that of `:root`.
    pub fn follow_renames(&mut self, model: &Model, sink: &str) {
        for table in names::user_tables(model) {
            let mut treatment = self.treatment_of(table);
            for former in &table.identity.former_columns {
                let was_redacted = [sink, ""].iter().any(|it| former.column.redacted_for.contains(*it));
                let mut fields = table.events.iter().flat_map(|rule| &rule.fields);
                let is_reused = table.column_named(&former.name).is_some() || fields.any(|it| it.name == former.name);
                let is_withheld =
                    |at: usize| table.hidden_columns[at] && !is_reused || self.redacts(table, &table.columns[at].name);
                if former.position.is_some_and(|at| table.key.contains(&at)) && !is_reused {
                    treatment.kept.push(former.name.clone());
                } else if was_redacted || former.possible_positions().any(is_withheld) {
                    let until = if is_reused { former.last_use() } else { Timestamp::MAX };
                    treatment.former.push((former.name.clone(), until));
                }
            }
            for name in &table.identity.former_names {
                let mut under_old_name = treatment.clone();
                let by_old_name = self.treatment_for(name).into_owned();
                under_old_name.is_listed |= by_old_name.is_listed;
                under_old_name.redacted.extend(by_old_name.redacted);
                self.known.insert(name.clone(), under_old_name);
            }
            self.known.insert(table.aggregate.clone(), treatment);
        }
    }

    fn treatment(&self, schema: &str, table: &str) -> TableFilter {
        let redactions = self.redactions.iter().filter(|pattern| pattern.applies_to(schema, table));
        TableFilter {
            is_listed: self.lists.iter().all(|list| list.iter().any(|pattern| pattern.matches(schema, table))),
            redacted: redactions.map(|pattern| pattern.column.clone()).collect(),
            has_tenants: false,
            tenant_equality: self.tenant_equality,
            kept: Vec::new(),
            former: Vec::new(),
        }
    }

    /// A column goes under its own name, and under any that `event-fields` gives it.
    fn treatment_of(&self, table: &Table) -> TableFilter {
        let mut treatment = self.treatment(&table.schema, &table.name);
        let fields = table.events.iter().flat_map(|rule| &rule.fields);
        treatment.tenant_equality = table.tenant_equality().unwrap_or(self.tenant_equality);
        treatment.has_tenants = table.tenant.is_some();
        let mut renamed = Vec::new();
        for field in fields.clone() {
            let by = treatment.redacted.iter().find(|name| name.matches(&table.columns[field.column].name));
            let by = by.filter(|name| !name.matches(&field.name));
            renamed.extend(by.map(|name| Name { text: field.name.clone(), span: name.span, is_quoted: true }));
        }
        treatment.redacted.extend(renamed);
        let is_taken = |name: &String| fields.clone().any(|field| field.name == *name);
        let own_names = table.key.iter().map(|&column| table.columns[column].name.clone());
        // A relayed payload's fields have nothing to do with the table's key.
        let own_names = own_names.filter(|name| table.relay.is_none() && !is_taken(name));
        treatment.kept =
            fields.clone().filter(|field| field.is_key).map(|field| field.name.clone()).chain(own_names).collect();
        treatment
    }

    fn treatment_for(&self, aggregate: &str) -> Cow<'_, TableFilter> {
        self.known.get(aggregate).map_or_else(
            || {
                let (schema, table) = aggregate.split_once('.').unwrap_or((&self.default_schema, aggregate));
                Cow::Owned(self.treatment(schema, table))
            },
            Cow::Borrowed,
        )
    }

    /// Says whether the event is for the sink, and if so makes it fit to send, or gives it a fault.
    /// An event that is shared is copied only if it has to change.
    pub fn admit(&self, event: &mut Arc<Event>) -> bool {
        let treatment = self.treatment_for(&event.aggregate);
        let is_bound = self.selects_by_tenant() && !self.omits_markers;
        match event.logged.as_ref().map(|logged| logged.audience) {
            Some(Audience::BoundToTenant) if !is_bound => return false,
            Some(Audience::Unbound) if is_bound => return false,
            _ if event.is_barrier() => return treatment.is_listed && self.admit_barrier(event, &treatment),
            _ => {}
        }
        if treatment.is_listed && self.lacks_tenant_of(event) {
            // To send it could leak another tenant's key, and to pass over it could leave a deleted row in a copy.
            let event = Arc::make_mut(event);
            treatment.redact(event);
            event.send_error =
                Some("the log does not say whose row this was, for want of REPLICA IDENTITY FULL".into());
            return true;
        }
        let is_of =
            |tenant: &String| event.tenant.as_ref().is_some_and(|it| treatment.tenant_equality.same_text(it, tenant));
        if !treatment.is_listed || !self.tenants.iter().all(is_of) {
            return false;
        }
        // A compensation follows its original, whatever the filter would say of it.
        match self.filter.as_ref().filter(|_| event.compensates.is_none()).map(|filter| filter.passes(event)) {
            Some(Ok(false)) => return false,
            Some(Err(fault)) => Arc::make_mut(event).send_error = Some(fault),
            Some(Ok(true)) | None => {}
        }
        if treatment.redacts() {
            treatment.redact(Arc::make_mut(event));
        }
        true
    }

    /// A barrier has no row for a filter to read, so it goes unless the filter would refuse it whatever the row.
    fn admit_barrier(&self, event: &mut Arc<Event>, treatment: &TableFilter) -> bool {
        let tenant = self.tenants.first();
        // A sink that gets no reads would take all of its rows for gone at the end of a resync.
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
        Arc::make_mut(event).tenant = Some(treatment.tenant_equality.canonical(tenant).into_owned());
        is_resync
            && treatment.has_tenants
            && self.tenants.iter().all(|it| treatment.tenant_equality.same_text(it, tenant))
    }

    /// Whether it chooses among the table's events by their tenant.
    pub fn needs_tenant_of(&self, table: &Table) -> bool {
        self.treatment_for(&table.aggregate).is_listed && self.selects_by_tenant()
    }

    /// Whether it goes by the tenant, which the event should have and does not.
    pub fn lacks_tenant_of(&self, event: &Event) -> bool {
        event.extras().is_some_and(|extras| extras.is_tenant_unknown) && self.selects_by_tenant()
    }

    /// Whether the payload decides which of the table's events it passes.
    pub fn filters_data_of(&self, table: &Table) -> bool {
        self.filter.as_ref().is_some_and(|filter| filter.reads_data) && self.treatment_of(table).is_listed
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

    /// Whether it has lists of tables, and this one is in them.
    pub fn names_table(&self, table: &catalog::Table) -> bool {
        !self.lists.is_empty() && self.treatment(&table.schema, &table.name).is_listed
    }

    pub fn redact(&self, event: &mut Event) {
        self.treatment_for(&event.aggregate).redact(event);
    }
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
        let shape = event.schema.iter().filter(|_| event.logged.is_some());
        let key = Vec::from_iter(shape.flat_map(|shape| shape.key.iter().filter_map(|&at| shape.fields.get(at))));
        let stays = |field: &str| {
            let mut kept = self.kept.iter().chain(key.iter().map(|SchemaField(name, _)| name));
            kept.any(|key| key == field) || !self.redacted.iter().any(|it| it.matches(field)) && !was_redacted(field)
        };
        if let Some(extras) = event.logged.as_mut().and_then(|logged| logged.extras.as_mut()) {
            extras.before = extras.before.as_ref().and_then(|row| retain_members(row, stays));
            extras.missing.retain(|field| stays(field));
        }
        event.relayed.iter_mut().for_each(|relayed| relayed.headers.retain(|(name, _)| stays(name)));
        if event.payload.trim() != "null" {
            event.payload = retain_members(&event.payload, stays).unwrap_or_else(|| {
                event.send_error = Some("the payload is not a JSON object, so it cannot be redacted".into());
                "null".into()
            });
        }
    }
}
