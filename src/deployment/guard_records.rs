//! Converts a table and its guards to the records that the schema history stores, and explains a lost guard.

use crate::model::Table;
use crate::model::schema_history::{ColumnSchema, GuardRecord, GuardRecords, SchemaHistory, TableSchema};
use crate::model::subscription::Subscription;
use crate::rules::{HoldRule, Mask, PayloadMode};

/// The subscription of `:root` and that of each sink.
pub type Subscriptions<'a> = [Subscriber<'a>];

pub struct Subscriber<'a> {
    /// The sink's name, or empty for `:root`.
    pub sink: &'a str,
    pub subscription: &'a Subscription,
    /// The sink's own filter names tables or columns. Adding or removing any other sink does not change any guard.
    pub has_own_names: bool,
}

pub const RELAY: &str = "relay";
pub const TENANT: &str = "tenant-filter";
pub const REDACT: &str = "redact";
const EMIT: &str = "emit-events";
const HISTORY: &str = "history";
const DEFERRABLE: &str = "deferrable";
const SUBSCRIBED: &str = "tables";
/// `READS` and `SHOWS` are not guards. They record the guarded tables that a view reads, and the columns it shows.
pub const READS: &str = "reads";
pub const SHOWS: &str = "shows";
/// The pseudo-guards that a view loses when it reads another guarded table or shows another column.
pub const NOT_READ: &str = "does-not-read";
pub const NOT_SHOWN: &str = "does-not-show";
/// Losing one of these rules widens no access, but leaves writes unrecorded.
pub const RECORDING_RULES: [&str; 5] = [EMIT, HISTORY, DEFERRABLE, RELAY, SUBSCRIBED];
/// These rules withhold values from sinks, so they stop mattering when the table has no events.
pub const EVENT_RULES: [&str; 4] = ["event-payload", "event-fields", "hold-events", "hold-over"];
/// These rules protect a column's own values, so they stop mattering when the column is dropped.
pub const VALUE_RULES: [&str; 7] =
    ["visibility", "encrypt", REDACT, "policy-read-deny", "policy-write-deny", "populate", "update"];

/// Returns the table's current version. The ids are left for `SchemaHistory::assign_ids` to fill in.
pub fn table_schema(table: &Table, subscriptions: &Subscriptions) -> TableSchema {
    let column = |at: usize| {
        let column = &table.columns[at];
        let fields =
            table.events.iter().flat_map(|rule| &rule.fields).filter(|it| it.column == at && it.name != column.name);
        let redacting = subscriptions.iter().filter(|it| it.subscription.redacts(table, &column.name));
        ColumnSchema {
            id: 0,
            name: column.name.clone(),
            number: column.number,
            sql_type: column.sql_type.clone(),
            initial_sql: column.initial_sql.clone(),
            fields: fields.map(|field| field.name.clone()).collect(),
            redacted_for: redacting.map(|it| it.sink.to_owned()).collect(),
            is_secret: table.is_secret(at),
            is_unsent: table.is_unsent(at),
        }
    };
    TableSchema {
        name: table.aggregate.clone(),
        object_id: table.object_id,
        root_page: table.root_page,
        columns: (0..table.columns.len()).map(column).collect(),
        key: table.key.clone(),
        is_restricted: table.is_hidden || table.guards.policy.is_some(),
        has_partitions: !table.partitions.is_empty(),
        ancestor_count: table.ancestors.len(),
        ..TableSchema::default()
    }
}

/// Returns the guards that the table has now. `schemas` is indexed by the model's table id, and has its ids assigned.
pub fn in_force(table: &Table, schemas: &[TableSchema], subscriptions: &Subscriptions) -> GuardRecords {
    let schema = &schemas[table.id];
    let mut records = GuardRecords::new();
    let mut add = |rule: &str, column: Option<usize>, detail: String| {
        let column = column.map(|at| schema.columns[at].id);
        records.insert(GuardRecord { rule: rule.to_owned(), detail, column, origin: None });
    };
    let guards = &table.guards;
    let table_rules = [
        (DEFERRABLE, table.undo_rule().is_some()),
        (RELAY, table.relay.is_some()),
        ("visibility", table.is_hidden_by_rule),
        (TENANT, isolates_tenants(table)),
    ];
    for (rule, is_in_force) in table_rules {
        if is_in_force {
            add(rule, None, String::new());
        }
    }
    // Without these records, renaming a relay's default column would strip its events of their subjects or types.
    for key in ["relay-key", "relay-type"] {
        if table.relay.as_ref().is_some_and(|relay| !relay.unmatched_keys.contains(&key)) {
            add(RELAY, None, key.to_owned());
        }
    }
    // Refer to other tables by their hash names, which survive a rename or a swap.
    if let Some(key) = &table.tenant_via {
        for &column in &key.fk.columns {
            add(TENANT, Some(column), schemas[key.fk.parent].hash_name.clone());
        }
    }
    for source in &table.guarded_bases {
        add(READS, None, source.map(|id| schemas[id].hash_name.clone()).unwrap_or_default());
    }
    if !table.guarded_bases.is_empty() {
        for (name, _) in table.column_names().zip(&table.hidden_columns).filter(|(_, is_hidden)| !**is_hidden) {
            add(SHOWS, None, name.to_owned());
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
        if table.undo_rule().is_some_and(|deferral| deferral.hold != HoldRule::None) {
            add("hold-events", None, String::new());
        }
        if let Some(rows) = table.undo_rule().and_then(|deferral| deferral.hold_over) {
            add("hold-over", None, rows.to_string());
        }
        for op in &rule.ops {
            let capture = if rule.logged.is_some() { "log" } else { "api" };
            add(EMIT, None, format!("{} {capture}", op.as_str()));
        }
    }
    for op in table.history.iter().flat_map(|rule| &rule.ops) {
        add(HISTORY, None, op.as_str().to_owned());
    }
    let subscribers = subscriptions.iter().filter(|it| it.has_own_names && table.has_events());
    for subscriber in subscribers.clone().filter(|it| it.subscription.lists_table(table)) {
        add(SUBSCRIBED, None, subscriber.sink.to_owned());
    }
    if let Some(rule) = table.undo_rule()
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
        let column_rules = [
            ("visibility", table.hidden_columns[at] && column.is_readable),
            ("populate", guards.stamps.contains_key(&at)),
            ("update", guards.frozen.contains(&at)),
        ];
        for (rule, _) in column_rules.into_iter().filter(|(_, is_in_force)| *is_in_force) {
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
            add(REDACT, Some(at), subscriber.sink.to_owned());
        }
    }
    records
}

/// Returns whether tenants are isolated: by a tenant column here or in a parent, or by hiding the undecided table.
fn isolates_tenants(table: &Table) -> bool {
    table.tenant_column().is_some() || table.lacks_tenant_filter
}

/// Returns whether the record is for a column of the tenant's foreign key. Its `detail` is then the parent table.
pub fn is_tenant_key(guard: &GuardRecord) -> bool {
    guard.rule == TENANT && !guard.detail.is_empty()
}

/// Returns whether the guard limits who can read, so that a copy of its table needs it too. `tenant-filter` is not
/// listed, because every new table is checked for a tenant anyway.
pub fn restricts_reads(guard: &GuardRecord) -> bool {
    ["visibility", "encrypt", "policy-actions", "policy-read-deny", "policy-row-scope"].contains(&&*guard.rule)
}

/// Returns the cause of a lost guard and the suggested fix, for the server's log.
pub fn explain(guard: &GuardRecord, table: &TableSchema, history: &SchemaHistory) -> String {
    let GuardRecord { rule, detail, .. } = guard;
    if [NOT_READ, NOT_SHOWN].contains(&&**rule) {
        let gain = match &**rule {
            NOT_SHOWN => format!("reads guarded tables, and now shows `{detail}`"),
            _ if detail.is_empty() => "may now read guarded tables".to_owned(),
            _ => format!("now reads `{detail}` without its guards"),
        };
        return format!("it is a view that {gain} (give it the guards that it needs, then send SIGHUP)");
    }
    let now = table.columns.iter().find(|it| Some(it.id) == guard.column).map(|it| &*it.name);
    let former = guard.column.and_then(|id| history.column_names(table.id, id).find(|name| Some(*name) != now));
    let cause = match (guard.origin.and_then(|origin| history.table(origin.table)), former.or(now)) {
        (Some(original), _) => format!("it may hold the rows of `{}`, without its rule `{rule}`", original.name),
        _ if rule == RELAY && !detail.is_empty() => format!("it no longer has a column for `{detail}`"),
        _ if rule == SUBSCRIBED => "a subscription's list of tables no longer covers it".to_owned(),
        (_, Some(column)) if is_tenant_key(guard) => {
            return format!(
                "its rows no longer take their tenant from `{detail}` through `{column}` \
                 (check its `tenant-filter`, then send SIGHUP)"
            );
        }
        (_, Some(column)) if now.is_none() && table.position(column).is_some() => format!(
            "the database does not tell whether `{column}`, which has the rule `{rule}`, is still the same column, \
             or was renamed and its name used again"
        ),
        (_, Some(column)) => format!("its rule `{rule}` no longer reaches the column that was `{column}`"),
        (_, None) => format!("its rule `{rule}` no longer reaches it"),
    };
    format!("{cause} (cover any new name in the rules, then send SIGHUP)")
}
