//! A table and its guards as the schema history keeps them, and which of those guards a change of the schema has lifted.

use std::collections::BTreeSet;

use crate::model::schema_history::{ColumnSchema, GuardRecord, SchemaHistory, TableSchema};
use crate::model::{Model, Table};
use crate::rules::{Hold, Mask, PayloadMode};
use crate::subscription::Subscription;

/// That of `:root`, and each sink's.
pub type Subscriptions<'a> = [Subscriber<'a>];

pub struct Subscriber<'a> {
    /// Empty for `:root`.
    pub sink: &'a str,
    pub subscription: &'a Subscription,
    /// It names tables or columns itself. Any other sink can come and go without a change in what is guarded.
    pub has_own_names: bool,
}

pub const RELAY: &str = "relay";
const TENANT: &str = "tenant-filter";
const EMIT: &str = "emit-events";
const HISTORY: &str = "history";
const DEFERRABLE: &str = "deferrable";
const SUBSCRIBED: &str = "tables";
/// Losing one of these widens no access, but leaves writes unrecorded.
const RECORDING: [&str; 5] = [EMIT, HISTORY, DEFERRABLE, RELAY, SUBSCRIBED];
/// These keep values from sinks, so they end with the table's events.
const OF_EVENTS: [&str; 3] = ["event-payload", "event-fields", "hold-events"];
/// These concern a column's own values, so they end with the column.
const OF_VALUES: [&str; 7] =
    ["visibility", "encrypt", "redact", "policy-read-deny", "policy-write-deny", "populate", "update"];

/// The ids are left for the history to fill in.
pub fn schema(table: &Table, subscriptions: &Subscriptions) -> TableSchema {
    let policy = table.guards.policy.as_ref();
    let column = |at: usize| {
        let shape = &table.columns[at];
        let fields =
            table.events.iter().flat_map(|rule| &rule.fields).filter(|it| it.column == at && it.name != shape.name);
        let redacting = subscriptions.iter().filter(|it| it.subscription.redacts(table, &shape.name));
        ColumnSchema {
            id: 0,
            name: shape.name.clone(),
            number: shape.number,
            sql_type: shape.sql_type.clone(),
            initial_sql: shape.initial_sql.clone(),
            fields: fields.map(|field| field.name.clone()).collect(),
            redacted_for: redacting.map(|it| it.sink.to_owned()).collect(),
            is_secret: table.hidden_columns[at]
                || table.guards.encrypted.contains_key(&at)
                || policy.is_some_and(|policy| policy.read_deny.contains(&at)),
        }
    };
    TableSchema {
        name: table.aggregate.clone(),
        object_id: table.object_id,
        root_page: table.root_page,
        columns: (0..table.columns.len()).map(column).collect(),
        key: table.key.clone(),
        is_restricted: table.is_hidden || policy.is_some(),
        ..TableSchema::default()
    }
}

/// `schema` is the table's own, with its ids.
pub fn in_force(table: &Table, schema: &TableSchema, subscriptions: &Subscriptions) -> BTreeSet<GuardRecord> {
    let mut records = BTreeSet::new();
    let mut add = |rule: &str, column: Option<usize>, detail: String| {
        records.insert(GuardRecord { rule: rule.to_owned(), detail, column: column.map(|at| schema.columns[at].id) });
    };
    let guards = &table.guards;
    let of_table = [
        (DEFERRABLE, table.deferral.is_some()),
        (RELAY, table.relay.is_some()),
        ("visibility", table.is_hidden_by_rule),
        (TENANT, is_kept_from_other_tenants(table)),
    ];
    for (rule, is_in_force) in of_table {
        if is_in_force {
            add(rule, None, String::new());
        }
    }
    if let Some(rule) = &table.events {
        match rule.mode {
            PayloadMode::Full => {}
            PayloadMode::Changed => add("event-payload", None, "changed".into()),
            PayloadMode::Keys => add("event-payload", None, "keys".into()),
        }
        if rule.are_fields_named {
            add("event-fields", None, Vec::from_iter(rule.fields.iter().map(|field| &*field.name)).join(", "));
        }
        if table.deferral.as_ref().is_some_and(|deferral| deferral.hold != Hold::None) {
            add("hold-events", None, String::new());
        }
        for op in &rule.ops {
            let capture = if rule.logged.is_some() { "log" } else { "api" };
            add(EMIT, None, format!("{} {capture}", op.as_str()));
        }
    }
    for op in table.history.iter().flat_map(|rule| &rule.ops) {
        add(HISTORY, None, op.as_str().to_owned());
    }
    let subscribers = subscriptions.iter().filter(|it| it.has_own_names && table.gives_events());
    for subscriber in subscribers.clone().filter(|it| it.subscription.names_table(table)) {
        add(SUBSCRIBED, None, subscriber.sink.to_owned());
    }
    if let Some(rule) = &table.deferral
        && let Some(role) = &rule.approver_role
    {
        add("approver-role", None, format!("{role} {}", rule.self_approve));
    }
    for (rule, column) in
        [(TENANT, table.tenant), ("soft-delete", guards.soft_delete), ("concurrency-token", guards.token)]
    {
        if column.is_some() {
            add(rule, column, String::new());
        }
    }
    if let Some(policy) = &guards.policy {
        let action = |(permission, role): &(crate::rules::Permission, Option<String>)| {
            format!("{}({})", permission.as_str(), role.as_deref().unwrap_or_default())
        };
        add("policy-actions", None, Vec::from_iter(policy.actions.iter().map(action)).join(", "));
        if let Some((column, claim)) = &policy.row_scope {
            add("policy-row-scope", Some(*column), format!("{claim} {}", policy.row_scope_roles.join(", ")));
        }
        for &column in &policy.read_deny {
            add("policy-read-deny", Some(column), policy.read_deny_roles.join(", "));
        }
        for &column in &policy.write_deny {
            add("policy-write-deny", Some(column), String::new());
        }
    }
    for (at, column) in table.columns.iter().enumerate() {
        let of_column = [
            ("visibility", table.hidden_columns[at] && column.is_readable),
            ("populate", guards.stamps.contains_key(&at)),
            ("update", guards.frozen.contains(&at)),
        ];
        for (rule, _) in of_column.into_iter().filter(|(_, is_in_force)| *is_in_force) {
            add(rule, Some(at), String::new());
        }
        if let Some(encrypted) = guards.encrypted.get(&at) {
            let mask = match encrypted.mask {
                Mask::Redact => "redact",
                Mask::LastFour => "last4",
                Mask::Email => "email",
            };
            add("encrypt", Some(at), format!("{mask} {}", encrypted.unmask_role.as_deref().unwrap_or_default()));
        }
        for subscriber in subscribers.clone().filter(|it| it.subscription.redacts(table, &column.name)) {
            add("redact", Some(at), subscriber.sink.to_owned());
        }
    }
    records
}

/// By a column of its own, by a parent, or by being left out of the API for want of a filter.
fn is_kept_from_other_tenants(table: &Table) -> bool {
    table.tenant_column().is_some() || table.lacks_tenant_filter
}

/// Whether it matters that the table no longer has this guard.
pub fn is_missed(
    guard: &GuardRecord,
    model: &Model,
    table: &Table,
    now: &TableSchema,
    history: &SchemaHistory,
) -> bool {
    let rule = &*guard.rule;
    if let Some(id) = guard.column.filter(|_| OF_VALUES.contains(&rule)) {
        let position = now.columns.iter().position(|column| column.id == id);
        let is_dropped = position.is_none() && !now.maybe_renamed.contains(&id);
        if is_dropped || position.is_some_and(|at| !table.columns[at].is_readable) {
            return false;
        }
    }
    if RECORDING.contains(&rule) {
        // After a swap by rename, the table that took over the name is the one that is recorded.
        let earlier_name = history.table(now.id).map(|earlier| &earlier.name).filter(|name| **name != now.name);
        return earlier_name.is_none_or(|name| model.table_named(name).is_none());
    }
    if OF_EVENTS.contains(&rule) {
        return table.events.is_some();
    }
    // Only cascades reach a hidden table.
    !table.is_hidden || table.gives_events() || rule == TENANT
}

/// Whether the guard limits who can read, so that a copy of its table needs it too. A new table is checked for its
/// tenants wherever it comes from.
pub fn keeps_secret(guard: &GuardRecord) -> bool {
    ["visibility", "encrypt", "policy-actions", "policy-read-deny", "policy-row-scope"].contains(&&*guard.rule)
}

/// A guard that no rule can give. It stands for those of a table that a new one resembles.
pub fn of_lookalike(original: &TableSchema, is_dropped: bool) -> GuardRecord {
    GuardRecord {
        rule: if is_dropped { LOOKALIKE } else { COPY }.to_owned(),
        detail: original.name.clone(),
        column: None,
    }
}

/// Whether a table that has become a partition had a guard on reading that its new parent lacks.
pub fn is_stricter_than_parent(
    (partition, guards): (&TableSchema, &BTreeSet<GuardRecord>),
    (parent, present): (&TableSchema, &BTreeSet<GuardRecord>),
) -> bool {
    let by_name = |table: &TableSchema, guard: &GuardRecord| {
        let column = table.columns.iter().find(|column| Some(column.id) == guard.column);
        (guard.rule.clone(), guard.detail.clone(), column.map(|column| column.name.clone()))
    };
    let limits_reading = |guard: &&GuardRecord| keeps_secret(guard) || [TENANT, "redact"].contains(&&*guard.rule);
    // A table is often hidden only until it is attached.
    let mut limits = guards.iter().filter(limits_reading).filter(|it| it.rule != "visibility" || it.column.is_some());
    limits.any(|guard| present.iter().all(|own| by_name(parent, own) != by_name(partition, guard)))
}

const LOOKALIKE: &str = "lookalike";
/// It has all of the original's columns, so `Model::guard_copies` finds the ones that its events must not show.
pub const COPY: &str = "copy";

/// The cause and the fix, for the log.
pub fn explain(guard: &GuardRecord, table: &TableSchema, history: &SchemaHistory) -> String {
    let then =
        history.last_guards(table.id).and_then(|(_, then)| then.columns.iter().find(|it| Some(it.id) == guard.column));
    let column = then.map(|it| &*it.name).or_else(|| history.column_name(table.id, guard.column?));
    let cause = match column {
        _ if [LOOKALIKE, COPY].contains(&&*guard.rule) => {
            format!("it may hold the rows of `{}`, without its guards", guard.detail)
        }
        _ if guard.rule == SUBSCRIBED => "a subscription's list of tables no longer covers it".to_owned(),
        Some(column) => format!("its rule `{}` no longer reaches the column that was `{column}`", guard.rule),
        None => format!("its rule `{}` no longer reaches it", guard.rule),
    };
    format!("{cause} (cover any new name in the rules, then send SIGHUP)")
}
