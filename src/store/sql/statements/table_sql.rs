//! Describes each kind of event table (the outbox, a relay, the retry store) in SQL fragments, so that one set of
//! statements serves all three.

use std::fmt::Display;

use super::relay::{self, Numberer};
use super::{bigint_column, table_name, text_column};
use crate::db::sql::typed::{AnyText, FromRow, Lenient, TimeText, from_row};
use crate::db::sql::{Dialect, Query, join, qualified, quote};
use crate::event::{Compensated, stable_hash};
use crate::model::catalog::{Column, Table};
use crate::model::relay::{DoneMarker, RelayIndex};
use crate::model::system_tables::change_sets::{CLAIMS, OUTBOX_WITH_SETS, claims, outbox as columns};
use crate::model::system_tables::{
    BITMAPS, CASCADES, DELIVERIES, DISPOSITIONS, EVENT_SCHEMAS, HOLDS, JOURNAL, LEASES, LOG_PREFIX, LOG_SETS, LOGS,
    MARKS, OUTBOX, PENDING, PolledTable, RELAY_PREFIX, SINKS, retry_store_name,
};
use crate::store::OutboxRow;
use crate::value::{Kind, Value};

// Other programs write these rows, and an odd one must not stall the rest, so no cell can fail the read.
from_row!(OutboxRow {
    id => Lenient::or_default,
    aggregate => AnyText::or_empty,
    op => AnyText::or_empty,
    payload => |AnyText(text)| text,
    tenant => |AnyText(text)| text,
    created_at => |TimeText(time)| time,
    details => |AnyText(text)| text,
    is_held => Lenient::or_default,
    change_set => |Lenient(id)| id,
    compensates => compensated,
    cells,
    stored => |()| None,
});

fn compensated((Lenient(id), AnyText(op)): (Lenient<i64>, AnyText)) -> Option<Compensated> {
    let (id, op) = id.zip(op)?;
    Some(Compensated {
        id: id.to_string(),
        is_row_gone: op.ends_with(claims::GONE),
        op: op.trim_end_matches(claims::GONE).to_owned(),
    })
}

/// The select list for `is_held`, `change_set` and `compensates`, in a table without change sets.
const NO_CHANGE_SET: &str = "NULL, NULL, NULL, NULL";

pub struct TableSql<D> {
    /// The name under which the table's sinks are registered.
    pub name: String,
    /// The `sink_id` of the table's summary rows. See `events/settlement.rs`.
    pub summary_id: i64,
    /// The quoted name of the event table.
    pub table: String,
    /// The table as `t`, with the index hint for scanning its pending rows.
    pub pending: String,
    /// The table as `t`, with the index hints for looking up rows by id: pending rows, and any rows.
    pub pending_by_id: String,
    pub by_id: String,
    /// The condition that a row is still to be sent, now or after a hold.
    pub is_pending: String,
    /// The integer column by which the system tables identify a row: its bare name, and as an expression.
    pub id_column: String,
    pub id: String,
    /// A column that a no-op UPDATE can set to itself, in order to lock a row.
    pub lock_column: Option<String>,
    /// More expressions over a row. `public_id` is the id that consumers see, as text.
    pub public_id: String,
    pub aggregate: String,
    pub created_at: String,
    pub dispatched_at: String,
    pub is_done: String,
    pub is_dead: String,
    pub attempts: &'static str,
    tenant: TenantSource,
    /// The select list of an `OutboxRow`, and its kinds.
    pub row: String,
    row_kinds: Vec<Kind>,
    pub on_finish: OnFinish,
    pub numberer: Option<Numberer<D>>,
    pub relay: Option<PolledTable>,
    lock_timeout: Option<&'static str>,
    pub has_change_sets: bool,
    /// The quoted names of the system tables.
    pub claims: String,
    pub terms: String,
    pub sinks: String,
    pub leases: String,
    pub deliveries: String,
    pub dispositions: String,
    pub logs: String,
    pub journal: String,
    pub event_schemas: String,
    pub cascades: String,
    pub log_sets: String,
    pub bitmaps: String,
    pub holds: String,
    pub marks: String,
    /// The last four exist.
    pub has_log_sets: bool,
}

enum TenantSource {
    None,
    Column(Box<Column>),
    StoredEvent,
}

/// What happens to a row once every sink has finished it.
pub enum OnFinish {
    /// The outbox: `dispatched_at` or `dead` is set.
    SetOutcome,
    /// A relay: unless the row is dead for some sink, `[column, done, undone]` sets `column` to `done`. A replay sets
    /// it to `undone`.
    SetMarker([String; 3]),
    /// A relay without a marker column.
    Delete,
    /// The retry store: the row is deleted along with the last delivery row that refers to it.
    DeleteUnparked,
}

impl<D: Dialect> TableSql<D> {
    /// The defaults are for a table with the outbox's first columns, whose rows are all pending.
    fn new(name: String, system_schema: &str, table: String) -> Self {
        let by_id = format!("{table} AS t{}", D::index_hint_for(None));
        Self {
            summary_id: stable_hash([&*name]),
            name,
            pending: format!("{table} AS t"),
            pending_by_id: by_id.clone(),
            by_id,
            table,
            is_pending: "1 = 1".into(),
            id_column: "id".into(),
            id: "t.id".into(),
            lock_column: None,
            public_id: D::as_text(&bigint_column(), "t.id"),
            aggregate: "t.aggregate".into(),
            created_at: "t.created_at".into(),
            dispatched_at: "NULL".into(),
            is_done: "1 = 1".into(),
            is_dead: "1 = 0".into(),
            attempts: "0",
            tenant: TenantSource::None,
            row: String::new(),
            row_kinds: OutboxRow::kinds(),
            on_finish: OnFinish::DeleteUnparked,
            numberer: None,
            relay: None,
            lock_timeout: None,
            has_change_sets: false,
            claims: D::table(system_schema, CLAIMS.name),
            terms: D::table(system_schema, crate::model::system_tables::change_sets::TERMS.name),
            sinks: D::table(system_schema, SINKS.name),
            leases: D::table(system_schema, LEASES.name),
            deliveries: D::table(system_schema, DELIVERIES.name),
            dispositions: D::table(system_schema, DISPOSITIONS.name),
            logs: D::table(system_schema, LOGS.name),
            journal: D::table(system_schema, JOURNAL.name),
            event_schemas: D::table(system_schema, EVENT_SCHEMAS.name),
            cascades: D::table(system_schema, CASCADES.name),
            log_sets: D::table(system_schema, LOG_SETS.name),
            bitmaps: D::table(system_schema, BITMAPS.name),
            holds: D::table(system_schema, HOLDS.name),
            marks: D::table(system_schema, MARKS.name),
            has_log_sets: false,
        }
    }

    pub fn for_outbox(outbox: &Table) -> Self {
        let mut sql = Self {
            is_pending: D::predicate(PENDING.predicate),
            lock_column: outbox.lock_column.clone(),
            dispatched_at: "t.dispatched_at".into(),
            is_done: "t.dispatched_at IS NOT NULL".into(),
            tenant: TenantSource::Column(outbox.columns[columns::TENANT].clone().into()),
            is_dead: D::is_set("t.dead"),
            attempts: "t.attempts",
            on_finish: OnFinish::SetOutcome,
            has_change_sets: outbox.columns.len() > columns::SET,
            ..Self::new(outbox.name.clone(), &outbox.schema, table_name::<D>(outbox))
        };
        sql.add_pending_hint(&D::pending_hint(outbox));
        // Whatever types the user chose, the columns are read as the kinds of an `OutboxRow`.
        let output = |(column, kind): (&Column, &Kind)| {
            D::output(&Column { kind: kind.clone(), ..column.clone() }, &qualified(column))
        };
        let details = outbox.columns.get(columns::DETAILS).map_or("NULL".into(), |it| output((it, &Kind::Text)));
        let own = join(outbox.columns.iter().zip(&sql.row_kinds[..6]).map(output).chain([details]), ", ");
        sql.row = if sql.has_change_sets {
            sql.is_pending += &format!(" AND coalesce(t.state, '') <> '{}'", columns::SUPPRESSED);
            let [id, op] = ["event_id", "op"].map(|column| {
                let original = format!("SELECT c.{column} FROM {} c WHERE c.compensated_by = t.id", sql.claims);
                format!("CASE WHEN t.op = 'compensate' THEN ({original}) END")
            });
            format!("{own}, {}, t.change_set_id, {id}, {op}", D::flag(&format!("t.state = '{}'", columns::HELD)))
        } else {
            // Once `migrate` has added the change set columns any row may be held, so every row is reported as held.
            let added = OUTBOX_WITH_SETS.columns[OUTBOX.columns.len()..].iter().map(|column| column.name);
            let has_added = join(added.map(|name| D::has_column(outbox, name)), " AND ");
            format!("{own}, {}, NULL, NULL, NULL", D::flag(&has_added))
        };
        sql
    }

    pub fn for_relay(polled: &PolledTable) -> Self {
        let PolledTable { table, relay, system_schema } = polled;
        let id = format!("t.{}", quote(polled.number_column()));
        let is_pending = relay::is_pending::<D>(polled);
        let cells = table.columns_at(&relay.columns());
        let outputs = join(cells.iter().map(|column| D::output(column, &qualified(column))), ", ");
        let mut sql = Self {
            row: format!("{id}, NULL, NULL, NULL, NULL, NULL, NULL, {NO_CHANGE_SET}, {outputs}"),
            id,
            id_column: polled.number_column().to_owned(),
            lock_column: table.lock_column.clone(),
            public_id: D::as_text(&table.columns[relay.id], &qualified(&table.columns[relay.id])),
            aggregate: D::literal(&table.full_name()),
            created_at: relay.time.map_or("NULL".into(), |column| qualified(&table.columns[column])),
            is_done: format!("NOT ({is_pending})"),
            is_pending,
            tenant: relay
                .tenant
                .map_or(TenantSource::None, |at| TenantSource::Column(table.columns[at].clone().into())),
            on_finish: relay::marker::<D>(&relay.done).map_or(OnFinish::Delete, OnFinish::SetMarker),
            numberer: Numberer::new(polled),
            relay: Some(polled.clone()),
            lock_timeout: D::SET_LOCK_TIMEOUT,
            ..Self::new(format!("{RELAY_PREFIX}{}", table.full_name()), system_schema, table_name::<D>(table))
        };
        for column in relay.columns() {
            let is_bytes = relay.is_payload_untyped && column == relay.payload;
            sql.row_kinds.push(if is_bytes { Kind::Bytes } else { table.columns[column].kind.clone() });
        }
        match &relay.done {
            DoneMarker::Time(column) => sql.dispatched_at = format!("t.{}", quote(column)),
            DoneMarker::UndeclaredTime(column) => {
                sql.dispatched_at = format!("CASE WHEN {} THEN t.{} END", sql.is_done, quote(column));
            }
            _ => {}
        }
        if relay.indexes(table).contains(&RelayIndex::Numbered) {
            let hint = relay.existing_index(table, RelayIndex::Numbered).map(|name| D::index_hint_for(Some(&name)));
            sql.by_id = sql.pending.clone() + &hint.unwrap_or_default();
            sql.pending_by_id.clone_from(&sql.by_id);
        }
        if let Some(name) = relay.existing_index(table, RelayIndex::Pending) {
            sql.add_pending_hint(&D::index_hint(&name));
        }
        sql
    }

    pub fn for_retry_store(schema: &str, slot: &str, has_log_sets: bool) -> Self {
        Self {
            has_log_sets,
            public_id: D::as_text(&text_column(), "t.name"),
            tenant: TenantSource::StoredEvent,
            row: format!("t.id, t.aggregate, t.op, t.event, NULL, NULL, NULL, {NO_CHANGE_SET}"),
            ..Self::new(format!("{LOG_PREFIX}{slot}"), schema, D::table(schema, &retry_store_name(slot)))
        }
    }

    fn add_pending_hint(&mut self, hint: &str) {
        // A table that already has a hint for its key cannot take a second one.
        if self.pending_by_id == self.pending {
            self.pending_by_id += hint;
        }
        self.pending += hint;
    }

    pub fn is_retry_store(&self) -> bool {
        matches!(self.on_finish, OnFinish::DeleteUnparked)
    }

    /// Returns the statement that a transaction runs before it locks rows, if they are an application's.
    pub fn set_lock_timeout(&self) -> Option<Query<D>> {
        self.lock_timeout.map(|text| Query::command(text.to_owned(), Vec::new()))
    }

    /// A query for `OutboxRow`s. It is not `Typed`, because a relay adds kinds and callers need the raw rows' sizes.
    pub(super) fn row_query(&self, text: String, params: Vec<D::Param>, max_bytes: usize) -> Query<D> {
        Query { max_bytes, ..Query::new(text, params, self.row_kinds.clone()) }
    }

    /// The deliveries table under an alias, with a hint for the index with this suffix, or else for the primary key.
    pub fn deliveries_as(&self, alias: &str, index: Option<&str>) -> String {
        let index = index.map(|suffix| format!("{}_{suffix}", DELIVERIES.name));
        format!("{} AS {alias}{}", self.deliveries, D::index_hint_for(index.as_deref()))
    }

    /// The start of an UPDATE, up to its WHERE, of the deliveries as `d`.
    pub(super) fn update_deliveries(&self, changes: &str) -> String {
        D::update("d", &self.deliveries_as("d", None), changes)
    }

    /// The text after FROM for one key's delivery rows in `state`, which is also the suffix of the index to use.
    pub(super) fn key_rows(&self, alias: &str, state: &str, sink: impl Display, key: &str) -> String {
        let [key, sink] = [("key_hash", key), ("sink_id", &sink.to_string())]
            .map(|(column, value)| D::sorted_equals(&format!("{alias}.{column}"), value));
        format!("{} WHERE {key} AND {sink} AND {alias}.state = '{state}'", self.deliveries_as(alias, Some(state)))
    }

    /// The condition that the delivery row `d` belongs to this event table.
    pub fn is_own_delivery(&self, params: &mut Vec<D::Param>) -> String {
        let Self { sinks, summary_id, .. } = self;
        let name = D::text(params, &self.name);
        let own = format!("SELECT sink_id FROM {sinks} WHERE outbox = {name} UNION ALL SELECT {summary_id} AS sink_id");
        D::in_subquery(params, "d.sink_id + 0", &own)
    }

    /// The condition that a summary row's `bitmap` has the bit for `slot`.
    pub(super) fn has_bit(bitmap: &str, slot: &str) -> String {
        format!("substring({bitmap}, CAST({slot} AS {}) + 1, 1) = '1'", D::INTEGER)
    }

    /// The condition that the row `t` belongs to the tenant.
    pub(super) fn has_tenant(&self, params: &mut Vec<D::Param>, tenant: &str) -> String {
        match &self.tenant {
            TenantSource::None => "1 = 0".into(),
            TenantSource::Column(column) => {
                D::identical(column, &D::as_text(column, &qualified(column)), &D::text(params, tenant))
            }
            TenantSource::StoredEvent => D::has_member(params, "t.event", "tenant", &Value::text(tenant)),
        }
    }
}
