//! How each kind of table that holds events looks to the statements over it, which call it `t`.

use std::marker::PhantomData;

use super::numbering::Numberer;
use super::statements;
use crate::db::sql::{Dialect, join, qualified, quote};
use crate::event::stable_hash;
use crate::model::catalog::{Column, Table};
use crate::model::relay::{DoneMarker, RelayIndex};
use crate::model::system_tables::change_sets::{CLAIMS, OUTBOX_WITH_SETS, outbox as columns};
use crate::model::system_tables::{
    CASCADES, DELIVERIES, EVENT_SCHEMAS, JOURNAL, LEASES, LOG_PREFIX, LOGS, OUTBOX, PENDING, PolledTable, RELAY_PREFIX,
    SINKS, retry_store_name,
};
use crate::store::sql::relay;
use crate::value::{Kind, Value};

/// Those of an `OutboxRow`, up to its cells.
const ROW_KINDS: [Kind; 10] = [
    Kind::BigInt,
    Kind::Text,
    Kind::Text,
    Kind::Text,
    Kind::Text,
    Kind::TimestampTz,
    Kind::Bool,
    Kind::BigInt,
    Kind::BigInt,
    Kind::Text,
];
const NO_CHANGE_SET: &str = "NULL, NULL, NULL, NULL";

pub struct TableSql<D> {
    /// What its sinks are registered under.
    pub name: String,
    /// The `sink_id` of its summary rows. See `settlement.rs`.
    pub summary_id: i64,
    pub outbox: String,
    /// The table as `t`, for statements over its pending rows.
    pub pending: String,
    /// Likewise for those that lock rows by their ids: pending ones, and any.
    pub pending_by_id: String,
    pub by_id: String,
    /// The condition that a row of it is still to be sent, now or after a hold.
    pub is_pending: String,
    /// The integer column by which the bookkeeping knows a row, bare and as an expression.
    pub id_column: String,
    pub id: String,
    /// A column of it that a lock may set to itself.
    pub spare: Option<String>,
    /// Further expressions over a row, the first as a text.
    pub public_id: String,
    pub aggregate: String,
    pub created_at: String,
    pub dispatched_at: String,
    pub is_done: String,
    tenant: Tenant,
    pub is_dead: String,
    pub attempts: &'static str,
    /// The select list of an `OutboxRow`, and its kinds.
    pub row: (String, Vec<Kind>),
    pub finish: Finish,
    pub numberer: Option<Numberer>,
    /// For a transaction to run before it locks rows, if they are an application's.
    pub courtesy: Option<&'static str>,
    pub has_sets: bool,
    pub claims: String,
    pub sinks: String,
    pub leases: String,
    pub deliveries: String,
    pub logs: String,
    pub journal: String,
    pub event_schemas: String,
    pub cascades: String,
    dialect: PhantomData<D>,
}

/// Where a row has its tenant.
enum Tenant {
    Nowhere,
    Column(Box<Column>),
    InEvent,
}

/// What becomes of a row with which every sink has finished.
pub enum Finish {
    /// Its own columns say how it ended.
    Settle,
    /// Unless it is dead for some sink, a column gets the second value. A replay gives it the third.
    Mark([String; 3]),
    Delete,
    /// It is there only for the sinks that have a record of it, and goes with the last.
    Unstore,
}

pub fn moment<D: Dialect>(expression: &str) -> String {
    D::output(&Column::new("", Kind::TimestampTz, "timestamptz"), expression)
}

impl<D: Dialect> TableSql<D> {
    /// As for a table with the outbox's first columns, whose rows are all pending. `home` has the bookkeeping.
    fn new(name: String, home: &str, table: String) -> Self {
        Self {
            summary_id: stable_hash([&*name]),
            name,
            pending: format!("{table} AS t"),
            pending_by_id: format!("{table} AS t{}", D::index_hint_for(None)),
            by_id: format!("{table} AS t{}", D::index_hint_for(None)),
            outbox: table,
            is_pending: "1 = 1".into(),
            id_column: "id".into(),
            id: "t.id".into(),
            spare: None,
            public_id: D::as_text(&statements::integer(), "t.id"),
            aggregate: "t.aggregate".into(),
            created_at: "t.created_at".into(),
            dispatched_at: "NULL".into(),
            is_done: "1 = 1".into(),
            tenant: Tenant::Nowhere,
            is_dead: "1 = 0".into(),
            attempts: "0",
            row: (String::new(), ROW_KINDS.into()),
            finish: Finish::Unstore,
            numberer: None,
            courtesy: None,
            has_sets: false,
            claims: D::table(home, CLAIMS.name),
            sinks: D::table(home, SINKS.name),
            leases: D::table(home, LEASES.name),
            deliveries: D::table(home, DELIVERIES.name),
            logs: D::table(home, LOGS.name),
            journal: D::table(home, JOURNAL.name),
            event_schemas: D::table(home, EVENT_SCHEMAS.name),
            cascades: D::table(home, CASCADES.name),
            dialect: PhantomData,
        }
    }

    fn hint_at_pending(&mut self, hint: &str) {
        // One that is steered to the key takes no second hint.
        if self.pending_by_id == self.pending {
            self.pending_by_id += hint;
        }
        self.pending += hint;
    }

    /// The deliveries under an alias, to be read by the index with this suffix, or else by the key.
    pub fn deliveries_as(&self, alias: &str, index: Option<&str>) -> String {
        let index = index.map(|suffix| format!("{}_{suffix}", DELIVERIES.name));
        format!("{} AS {alias}{}", self.deliveries, D::index_hint_for(index.as_deref()))
    }

    /// The condition that a row is this tenant's.
    pub fn is_of(&self, params: &mut Vec<D::Param>, tenant: &str) -> String {
        match &self.tenant {
            Tenant::Nowhere => "1 = 0".into(),
            Tenant::Column(column) => {
                D::identical(column, &D::as_text(column, &qualified(column)), &D::text(params, tenant))
            }
            Tenant::InEvent => D::has_member(params, "t.event", "tenant", &Value::text(tenant)),
        }
    }

    pub fn of_outbox(outbox: &Table) -> Self {
        let mut sql = Self {
            is_pending: D::predicate(PENDING.predicate),
            spare: outbox.lock_column.clone(),
            dispatched_at: "t.dispatched_at".into(),
            is_done: "t.dispatched_at IS NOT NULL".into(),
            tenant: Tenant::Column(outbox.columns[columns::TENANT].clone().into()),
            is_dead: D::is_set("t.dead"),
            attempts: "t.attempts",
            finish: Finish::Settle,
            has_sets: outbox.columns.len() > columns::SET,
            ..Self::new(outbox.name.clone(), &outbox.schema, D::table(&outbox.schema, &outbox.name))
        };
        sql.hint_at_pending(&D::pending_hint(outbox));
        // Whatever types the user chose, these are read as an id, four texts and a moment.
        let output = |(column, kind): (&Column, &Kind)| {
            D::output(&Column { kind: kind.clone(), ..column.clone() }, &qualified(column))
        };
        let own = join(outbox.columns.iter().zip(&ROW_KINDS[..6]).map(output), ", ");
        sql.row.0 = if sql.has_sets {
            sql.is_pending += &format!(" AND coalesce(t.state, '') <> '{}'", columns::SUPPRESSED);
            let [id, op] = ["event_id", "op"].map(|column| {
                let original = format!("SELECT c.{column} FROM {} c WHERE c.compensated_by = t.id", sql.claims);
                format!("CASE WHEN t.op = 'compensate' THEN ({original}) END")
            });
            format!("{own}, {}, t.change_set_id, {id}, {op}", D::flag(&format!("t.state = '{}'", columns::HELD)))
        } else {
            // Once `migrate` has added these, any row may be held.
            let added = OUTBOX_WITH_SETS.columns[OUTBOX.columns.len()..].iter().map(|column| column.name);
            let has_them = join(added.map(|name| D::has_column(outbox, name)), " AND ");
            format!("{own}, {}, NULL, NULL, NULL", D::flag(&has_them))
        };
        sql
    }

    pub fn of_relay(polled: &PolledTable) -> Self {
        let PolledTable { table, relay, system_schema: home } = polled;
        let id = format!("t.{}", quote(polled.number_column()));
        let is_pending = relay::is_pending::<D>(polled);
        let cells = table.columns_at(&relay.columns());
        let outputs = join(cells.iter().map(|column| D::output(column, &qualified(column))), ", ");
        let kind = |column: usize| match relay.is_payload_untyped && column == relay.payload {
            true => Kind::Bytes,
            false => table.columns[column].kind.clone(),
        };
        let mut sql = Self {
            row: (
                format!("{id}, NULL, NULL, NULL, NULL, NULL, {NO_CHANGE_SET}, {outputs}"),
                ROW_KINDS.into_iter().chain(relay.columns().into_iter().map(kind)).collect(),
            ),
            id,
            id_column: polled.number_column().to_owned(),
            spare: table.lock_column.clone(),
            public_id: D::as_text(&table.columns[relay.id], &qualified(&table.columns[relay.id])),
            aggregate: D::literal(&table.full_name()),
            created_at: relay.time.map_or("NULL".into(), |column| qualified(&table.columns[column])),
            is_done: format!("NOT ({is_pending})"),
            is_pending,
            tenant: relay.tenant.map_or(Tenant::Nowhere, |column| Tenant::Column(table.columns[column].clone().into())),
            finish: relay::mark::<D>(&relay.done).map_or(Finish::Delete, Finish::Mark),
            numberer: Numberer::of::<D>(polled),
            courtesy: D::SET_LOCK_TIMEOUT,
            ..Self::new(format!("{RELAY_PREFIX}{}", table.full_name()), home, D::table(&table.schema, &table.name))
        };
        if let DoneMarker::Time(column) = &relay.done {
            sql.dispatched_at = format!("t.{}", quote(column));
        }
        if relay.indexes(table).contains(&RelayIndex::Numbered) {
            let hint = relay.existing_index(table, RelayIndex::Numbered).map(|name| D::index_hint_for(Some(&name)));
            sql.by_id = sql.pending.clone() + &hint.unwrap_or_default();
            sql.pending_by_id.clone_from(&sql.by_id);
        }
        if let Some(name) = relay.existing_index(table, RelayIndex::Pending) {
            sql.hint_at_pending(&D::index_hint(&name));
        }
        sql
    }

    pub fn of_retry_store(home: &str, slot: &str) -> Self {
        let mut sql = Self::new(format!("{LOG_PREFIX}{slot}"), home, D::table(home, &retry_store_name(slot)));
        (sql.public_id, sql.tenant) = (D::as_text(&statements::text(), "t.name"), Tenant::InEvent);
        sql.row.0 = format!("t.id, t.aggregate, t.op, t.event, NULL, NULL, {NO_CHANGE_SET}");
        sql
    }
}
