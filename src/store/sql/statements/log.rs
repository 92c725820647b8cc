//! The statements of the log capture: on its slot's row, the journal, the retry store and the cascade indexes.

use std::ops::{Range, RangeInclusive};
use std::sync::Arc;
use std::time::Duration;

use super::{TableSql, bigint_column, expiry, text_column, time_column};
use crate::db::Lock;
use crate::db::sql::typed::{TimeText, Typed, from_row};
use crate::db::sql::{Clauses, Dialect, NewRows, Query, Upsert, join};
use crate::event::{EventOp, Lsn, OrderKey, Position};
use crate::model::catalog::Column;
use crate::model::system_tables::{CASCADES, IS_BARRIER, LOG_PREFIX};
use crate::runtime::instance::LeaseOwner;
use crate::store::{
    CheckpointWrite, HELD, IdCursor, IndexWrite, LeaderRow, Millis, SinkScope, SnapshotRequests, UNTRIED,
};
use crate::value::{Row, Value};

/// More events than a reader can have beyond its checkpoint, or a sink beyond its cursor.
const MAX_PARKED_AHEAD: i64 = 100_000;
/// The condition that the sink itself parked the delivery `d`. A replay also writes rows for sinks that never had it.
const IS_PARKED_BY_SINK: &str = "d.state <> 'accepted' AND d.replayed_ms IS NULL";

pub struct BlockHeader {
    pub ids: RangeInclusive<i64>,
    /// The time of the block's first event.
    pub time: Option<Arc<str>>,
    /// When the block was stored, if it is kept after delivery.
    pub kept_at: Option<Millis>,
}

from_row!(LeaderRow { instance, is_live, deployment, label, checkpoint, error, requests => parse_requests });
from_row!(Position { lsn => Lsn, ordinal });

pub fn parse_requests(json: Option<String>) -> SnapshotRequests {
    json.and_then(|json| serde_json::from_str(&json).ok()).unwrap_or_default()
}

/// Inserts those of the rows whose `key` is not in the table yet.
pub(super) fn insert_missing<D: Dialect>(
    table: &str,
    key: &str,
    columns: &str,
    types: &[&Column],
    rows: &[Row],
) -> Query<D> {
    let mut params = Vec::new();
    let outputs = join((0..types.len()).map(|at| format!("c{at}")), ", ");
    let rows = format!("{outputs} FROM {} m", D::many_rows(&mut params, types, rows));
    Query::command(D::upsert(&Upsert { table, key, columns, rows: NewRows::Selected(&rows), changes: None }), params)
}

// The slot's row, with the leader's lease and the checkpoint.
impl<D: Dialect> TableSql<D> {
    fn slot_literal(&self) -> String {
        D::literal(self.name.trim_start_matches(LOG_PREFIX))
    }

    /// An UPDATE of the slot's row. `and` is empty, or further conditions that start with AND.
    fn update_slot(&self, changes: &str, and: &str, params: Vec<D::Param>) -> Query<D> {
        Query::command(format!("UPDATE {} SET {changes} WHERE slot = {}{and}", self.logs, self.slot_literal()), params)
    }

    /// Updates one row, or none if another instance has taken the lease.
    fn update_slot_as_leader(&self, lease: i64, changes: &str, mut params: Vec<D::Param>) -> Query<D> {
        self.update_slot(changes, &format!(" AND lease_id = {}", D::integer(&mut params, lease)), params)
    }

    pub fn insert_slot_if_missing(&self, deployment: &str) -> Query<D> {
        let text = D::upsert(&Upsert {
            table: &self.logs,
            key: "slot",
            columns: "slot, deployment, lease_id, instance_id, instance, expires_ms",
            rows: NewRows::One(&format!("{}, {}, 0, 0, '', 0", self.slot_literal(), D::literal(deployment))),
            changes: None,
        });
        Query::command(text, Vec::new())
    }

    pub fn slot_column(&self, column: &str) -> Typed<D, Option<String>> {
        Typed::new(format!("SELECT {column} FROM {} WHERE slot = {}", self.logs, self.slot_literal()), Vec::new())
    }

    pub fn leader(&self) -> Typed<D, LeaderRow> {
        let is_live = D::flag(&format!("expires_ms > {}", D::NOW_MILLIS));
        let outputs = format!("instance_id, {is_live}, deployment, instance, bookmark, trouble, requests");
        Typed::new(format!("SELECT {outputs} FROM {} WHERE slot = {}", self.logs, self.slot_literal()), Vec::new())
    }

    /// Selects a row unless another instance has taken the lease.
    pub fn check_leadership(&self, lease: i64) -> Typed<D, i64> {
        let mut params = Vec::new();
        let lease = D::integer(&mut params, lease);
        let slot = self.slot_literal();
        Typed::new(format!("SELECT 1 FROM {} WHERE slot = {slot} AND lease_id = {lease}", self.logs), params)
    }

    /// Updates one row if the lease has expired, or belongs to the owner or to a dead instance, or if `is_forced`.
    pub fn acquire_leadership(
        &self,
        lease: i64,
        owner: &LeaseOwner,
        deployment: &str,
        is_forced: bool,
        ttl: Duration,
    ) -> Query<D> {
        let mut params = Vec::new();
        let deployment = D::literal(deployment);
        let [lease, instance] = [lease, owner.instance].map(|id| D::integer(&mut params, id));
        let text = format!(
            "UPDATE {logs} SET deployment = {deployment}, lease_id = {lease}, instance_id = {instance}, \
               instance = {label}, expires_ms = {expiry} \
             WHERE slot = {slot} \
             AND (1 = {is_forced} OR deployment = {deployment} AND (expires_ms <= {now} OR {is_dead_or_own}))",
            logs = self.logs,
            label = D::text(&mut params, &owner.label),
            expiry = expiry::<D>(ttl),
            slot = self.slot_literal(),
            is_forced = u8::from(is_forced),
            now = D::NOW_MILLIS,
            is_dead_or_own =
                D::in_list(&mut params, "instance_id", &[&owner.known_dead[..], &[owner.instance]].concat()),
        );
        Query::command(text, params)
    }

    pub fn renew_leadership(&self, lease: i64, ttl: Duration) -> Query<D> {
        self.update_slot_as_leader(lease, &format!("expires_ms = {}", expiry::<D>(ttl)), Vec::new())
    }

    pub fn resign_leadership(&self, lease: i64) -> Query<D> {
        self.update_slot_as_leader(lease, "lease_id = 0, expires_ms = 0", Vec::new())
    }

    /// Takes an expired lease away from its owner, which could otherwise renew it.
    pub fn end_expired_leadership(&self) -> Query<D> {
        self.update_slot("lease_id = 0", &format!(" AND expires_ms <= {}", D::NOW_MILLIS), Vec::new())
    }

    /// Selects no row unless a leader is live.
    pub fn buffered_events(&self) -> Typed<D, Option<String>> {
        let condition = format!("slot = {} AND expires_ms > {}", self.slot_literal(), D::NOW_MILLIS);
        Typed::new(format!("SELECT buffered FROM {} WHERE {condition}", self.logs), Vec::new())
    }

    /// Also renews the lease. `cursors` and `buffered` are those of `write`, as JSON.
    pub fn store_checkpoint(
        &self,
        lease: i64,
        write: &CheckpointWrite,
        [cursors, buffered]: [&str; 2],
        ttl: Duration,
    ) -> Query<D> {
        let mut params = Vec::new();
        let texts = [write.checkpoint.as_deref(), write.partitions.as_deref(), write.error.as_deref(), Some(cursors)];
        let [checkpoint, partitions, error, cursors] =
            texts.map(|text| D::value(&mut params, &text_column(), &Value::optional_text(text)));
        let changes = format!(
            "bookmark = coalesce({checkpoint}, bookmark), partitions = coalesce({partitions}, partitions), \
             trouble = {error}, cursors = {cursors}, buffered = {buffered}, expires_ms = {expiry}",
            buffered = D::text(&mut params, buffered),
            expiry = expiry::<D>(ttl),
        );
        self.update_slot_as_leader(lease, &changes, params)
    }

    pub fn store_first_checkpoint(&self, deployment: &str, checkpoint: &str) -> Query<D> {
        let mut params = Vec::new();
        let [checkpoint, deployment] = [checkpoint, deployment].map(|text| D::text(&mut params, text));
        self.update_slot(
            &format!("bookmark = {checkpoint}, deployment = {deployment}"),
            " AND bookmark IS NULL",
            params,
        )
    }

    pub fn amend_checkpoint(&self, earlier: &str, checkpoint: &str) -> Query<D> {
        let mut params = Vec::new();
        let [new, old] = [checkpoint, earlier].map(|text| D::text(&mut params, text));
        self.update_slot(&format!("bookmark = {new}"), &format!(" AND lease_id = 0 AND bookmark = {old}"), params)
    }

    pub fn replace_checkpoint(&self, checkpoint: Option<&str>) -> Query<D> {
        let mut params = Vec::new();
        let new = D::value(&mut params, &text_column(), &Value::optional_text(checkpoint));
        self.update_slot(&format!("bookmark = {new}, partitions = NULL, trouble = NULL, requests = NULL"), "", params)
    }

    /// Selects no row before the first checkpoint.
    pub fn lock_snapshot_requests(&self) -> Typed<D, Option<String>> {
        let mut params = Vec::new();
        let from = &format!("{} t", self.logs);
        let condition = &format!("slot = {} AND bookmark IS NOT NULL", self.slot_literal());
        let clauses = Clauses { outputs: "requests", from, condition, ..Clauses::default() };
        Typed::new(D::locking(&mut params, clauses, Lock::Row, Some("expires_ms")), params)
    }

    pub fn store_snapshot_requests(&self, json: &str) -> Query<D> {
        let mut params = Vec::new();
        self.update_slot(&format!("requests = {}", D::text(&mut params, json)), "", params)
    }
}

// The journal and the event schemas.
impl<D: Dialect> TableSql<D> {
    /// Identifies the capture in the system tables that it shares with others, such as the journal.
    pub fn capture_id(&self) -> i64 {
        self.summary_id
    }

    /// `capture` is `capture_id` for events, and `undo_capture_id` for the rows that undos have restored.
    pub fn insert_block_part(&self, capture: i64, block: &BlockHeader, part: i64, base64: String) -> Query<D> {
        let numbers = [capture, *block.ids.end(), part, *block.ids.start()].map(Value::Int);
        let rest = [
            Value::optional_text(block.time.as_deref()),
            block.kept_at.map_or(Value::Null, Value::Int),
            Value::text(base64),
        ];
        let bigint = &bigint_column();
        let types = [bigint, bigint, bigint, bigint, &time_column(), bigint, &text_column()];
        let columns = "capture, last_id, part, first_id, created_at, kept_ms, events";
        insert_missing(
            &self.journal,
            "capture, last_id, part",
            columns,
            &types,
            &[numbers.into_iter().chain(rest).collect()],
        )
    }

    /// Selects `outputs` of the block that contains the id, or else of the next block.
    fn first_block_from(&self, params: &mut Vec<D::Param>, outputs: &str, id: i64) -> String {
        let blocks = format!("{} b WHERE capture = {}", self.journal, self.capture_id());
        let id = D::integer(params, id);
        D::select_first(1, &format!("{outputs} FROM {blocks} AND last_id >= {id} ORDER BY capture, last_id, part"))
    }

    /// Selects the first id, the last id and the text of each part of the block that contains the id, or of the next.
    pub fn block_parts(&self, capture: i64, id: i64, is_kept: bool) -> Typed<D, (i64, i64, String)> {
        let mut params = Vec::new();
        let journal = &self.journal;
        let first = format!(
            "last_id FROM {journal} b WHERE capture = {capture} AND last_id >= {id}{is_kept} \
             ORDER BY capture, last_id, part",
            id = D::integer(&mut params, id),
            is_kept = if is_kept { " AND kept_ms IS NOT NULL" } else { "" },
        );
        let text = format!(
            "SELECT first_id, last_id, events FROM {journal} t WHERE capture = {capture} AND last_id = ({}) \
             ORDER BY part",
            D::select_first(1, &first),
        );
        Typed::new(text, params)
    }

    /// Selects the first id, the last id and `kept_ms` of the next blocks that may have events beyond the cursor: the kept
    /// ones that were stored at `since` or later, and any that end at the id `first_needed` or later.
    pub fn listed_blocks(
        &self,
        cursor: IdCursor,
        since: Option<Millis>,
        first_needed: i64,
        limit: usize,
    ) -> Typed<D, (i64, i64, Option<Millis>)> {
        let mut params = Vec::new();
        let (is_beyond, direction) = match cursor {
            IdCursor::Above(id) => (format!("last_id > {}", D::integer(&mut params, id)), "ASC"),
            IdCursor::Below(id) => {
                let containing = self.first_block_from(&mut params, "last_id", id);
                let id = D::integer(&mut params, id);
                (format!("last_id <= coalesce(({containing}), {id}) AND first_id < {id}"), "DESC")
            }
        };
        let query = format!(
            "first_id, last_id, kept_ms FROM {journal} t WHERE capture = {capture} AND {is_beyond} AND part = 0 \
             AND (kept_ms >= {since} OR last_id + 0 >= {first_needed}) \
             ORDER BY capture {direction}, last_id {direction}",
            journal = self.journal,
            capture = self.capture_id(),
            since = D::integer(&mut params, since.unwrap_or(0)),
            first_needed = D::integer(&mut params, first_needed),
        );
        Typed::first(limit, query, params)
    }

    pub fn block_time(&self, id: i64) -> Typed<D, TimeText> {
        let mut params = Vec::new();
        Typed::new(self.first_block_from(&mut params, &D::output(&time_column(), "b.created_at"), id), params)
    }

    pub fn max_journal_id(&self) -> Typed<D, i64> {
        let blocks = format!("{} b WHERE capture = {}", self.journal, self.capture_id());
        Typed::first(1, format!("last_id FROM {blocks} ORDER BY capture DESC, last_id DESC"), Vec::new())
    }

    /// Selects the last id and `kept_ms` of the first blocks that end among `ids`, except the single-event blocks that
    /// the retry store refers to.
    pub fn prunable_blocks(&self, ids: Range<i64>, is_kept: bool, limit: usize) -> Typed<D, (i64, Option<Millis>)> {
        let mut params = Vec::new();
        let Self { journal, table, .. } = self;
        let [from, below] = [ids.start, ids.end].map(|id| D::integer(&mut params, id));
        let query = format!(
            "last_id, kept_ms FROM {journal} b WHERE capture = {capture} AND last_id >= {from} AND last_id < {below} \
             AND kept_ms IS {not}NULL \
             AND (first_id < last_id OR (SELECT 1 FROM {table} t WHERE t.id = b.last_id) IS NULL) \
             ORDER BY capture, last_id",
            capture = self.capture_id(),
            not = if is_kept { "NOT " } else { "" },
        );
        Typed::first(limit, query, params)
    }

    pub fn delete_blocks(&self, last_ids: &[i64]) -> Query<D> {
        let mut params = Vec::new();
        let is_listed = D::in_list(&mut params, "last_id", last_ids);
        let capture = self.capture_id();
        Query::command(format!("DELETE FROM {} WHERE capture = {capture} AND {is_listed}", self.journal), params)
    }

    pub fn insert_event_schema(&self, id: i64, json: &str) -> Query<D> {
        let row = vec![Value::Int(id), Value::text(json)];
        insert_missing(&self.event_schemas, "id", "id, definition", &[&bigint_column(), &text_column()], &[row])
    }

    pub fn event_schemas(&self, ids: &[i64]) -> Typed<D, (i64, String)> {
        let mut params = Vec::new();
        let is_listed = D::in_list(&mut params, "id", ids);
        Typed::new(format!("SELECT id, definition FROM {} WHERE {is_listed}", self.event_schemas), params)
    }
}

// The retry store.
impl<D: Dialect> TableSql<D> {
    /// The rows have the columns of `RETRY_STORE`, in order.
    pub fn insert_parked_events(&self, rows: &[Row]) -> Query<D> {
        let [bigint, text, time] = [&bigint_column(), &text_column(), &time_column()];
        let columns = "id, lsn, place, name, aggregate, op, created_at, event";
        insert_missing(&self.table, "id", columns, &[bigint, bigint, bigint, text, text, text, time, text], rows)
    }

    pub fn forget_log_positions(&self) -> Query<D> {
        Query::command(format!("UPDATE {} SET lsn = 0 WHERE lsn > 0", self.table), Vec::new())
    }

    /// Selects the stored events that commit at `from` or later. The key is NULL if the sink has not parked the event.
    pub fn parked_since(&self, sink: i64, from: Lsn) -> Typed<D, (Option<OrderKey>, Position)> {
        let mut params = Vec::new();
        let Self { table, deliveries, .. } = self;
        let from = D::integer(&mut params, from.0.cast_signed());
        let query = format!(
            "(SELECT key_hash FROM {deliveries} d WHERE d.event_id = t.id AND d.sink_id = {sink} \
               AND {IS_PARKED_BY_SINK}), \
             lsn, place FROM {table} t WHERE lsn > 0 AND lsn >= {from} ORDER BY lsn DESC, place DESC"
        );
        Typed::first(MAX_PARKED_AHEAD, query, params)
    }

    pub fn parked_from_id(&self, sink: i64, first: i64) -> Typed<D, (OrderKey, i64)> {
        let mut params = Vec::new();
        let [first, last] = [first, first + MAX_PARKED_AHEAD].map(|id| D::integer(&mut params, id));
        let condition = format!("event_id BETWEEN {first} AND {last} AND sink_id + 0 = {sink} AND {IS_PARKED_BY_SINK}");
        Typed::new(format!("SELECT key_hash, event_id FROM {} d WHERE {condition}", self.deliveries), params)
    }

    /// The condition that the stored event with the alias `event` blocks the sink.
    fn blocks_sink(&self, sink: &SinkScope, event: &str) -> String {
        let states = if sink.dead_blocks { "'waiting', 'dead'" } else { "'waiting'" };
        let is_own = format!("w.event_id = {event}.id AND w.sink_id = {}", sink.id);
        format!("(SELECT w.state FROM {} w WHERE {is_own}) IN ({states})", self.deliveries)
    }

    /// The text after FROM for a table's events `e`, with ids in `start..end`, that are dead for the sink.
    fn dead_letters(&self, sink: i64, aggregate: &str, [start, end]: [&str; 2]) -> String {
        let Self { table, deliveries, .. } = self;
        format!(
            "{table} e WHERE e.aggregate = {aggregate} AND e.id >= {start} AND e.id < {end} \
             AND (SELECT x.state FROM {deliveries} x WHERE x.event_id = e.id AND x.sink_id = {sink}) = 'dead'"
        )
    }

    /// A SELECT of the table and id of each barrier that blocks the sink's later events.
    fn blocking_barriers(&self, sink: &SinkScope) -> String {
        format!(
            "SELECT aggregate, id FROM {table} b WHERE {IS_BARRIER} AND {blocks_sink} \
             AND NOT (op = '{resync_end}' AND EXISTS (SELECT 1 FROM {dead_in_resync}))",
            table = self.table,
            blocks_sink = self.blocks_sink(sink, "b"),
            resync_end = EventOp::ResyncEnd.as_str(),
            dead_in_resync = self.dead_letters(sink.id, "b.aggregate", ["b.place", "b.id"]),
        )
    }

    pub fn barriers(&self, sink: &SinkScope) -> Typed<D, (String, i64)> {
        Typed::new(self.blocking_barriers(sink) + " ORDER BY id", Vec::new())
    }

    pub fn any_blocking_event_before(&self, sink: &SinkScope, aggregate: &str, id: i64) -> Typed<D, i64> {
        let mut params = Vec::new();
        let query = format!(
            "1 FROM {table} t WHERE aggregate = {aggregate} AND id < {id} AND {blocks_sink} ORDER BY aggregate, id",
            table = self.table,
            aggregate = D::text(&mut params, aggregate),
            id = D::integer(&mut params, id),
            blocks_sink = self.blocks_sink(sink, "t"),
        );
        Typed::first(1, query, params)
    }

    pub fn first_dead_op(&self, sink: i64, aggregate: &str, ids: Range<i64>) -> Typed<D, String> {
        let mut params = Vec::new();
        let [start, end] = [ids.start, ids.end].map(|id| D::integer(&mut params, id));
        let dead = self.dead_letters(sink, &D::text(&mut params, aggregate), [&start, &end]);
        Typed::first(1, format!("e.op FROM {dead} ORDER BY e.aggregate, e.id"), params)
    }

    /// Selects the events that were parked behind a barrier, and have none ahead of them any more.
    pub fn unblocked_events(&self, sink: &SinkScope, limit: usize) -> Typed<D, i64> {
        let Self { table, deliveries, .. } = self;
        let query = format!(
            "event_id FROM {deliveries} d WHERE sink_id = {sink} AND due_ms = {HELD} \
             AND NOT EXISTS (SELECT 1 FROM barriers g WHERE g.id < d.event_id \
               AND g.aggregate = (SELECT aggregate FROM {table} WHERE id = d.event_id))",
            sink = sink.id,
        );
        let with = format!("WITH barriers AS {} ({})", D::MATERIALIZED, self.blocking_barriers(sink));
        Typed::new(format!("{with} {}", D::select_first(limit, &query)), Vec::new())
    }

    pub fn make_due(&self, sink: i64, events: &[i64]) -> Query<D> {
        let mut params = Vec::new();
        let update = D::update("u", &self.deliveries_as("u", None), &format!("due_ms = {UNTRIED}"));
        let is_listed = D::in_list(&mut params, "event_id", events);
        Query::command(format!("{update} WHERE {is_listed} AND sink_id + 0 = {sink}"), params)
    }
}

// The cascade indexes. An entry has one row for each of its parents, and only the first row has its values.
impl<D: Dialect> TableSql<D> {
    pub(super) fn is_in_index(&self, params: &mut Vec<D::Param>, index: i64) -> String {
        format!("capture = {} AND index_id = {}", self.capture_id(), D::integer(params, index))
    }

    /// The writes must all be for one index.
    pub fn delete_index_entries(&self, writes: &[Arc<IndexWrite>]) -> Query<D> {
        let mut params = Vec::new();
        let is_in_index = self.is_in_index(&mut params, writes[0].key.index);
        let ids = join(writes.iter().map(|write| D::text(&mut params, &write.key.row)), ", ");
        Query::command(format!("DELETE FROM {} WHERE {is_in_index} AND row_id IN ({ids})", self.cascades), params)
    }

    /// Returns `None` if there is nothing to insert.
    pub fn insert_index_entries(&self, writes: &[Arc<IndexWrite>]) -> Option<Query<D>> {
        let mut rows = Vec::new();
        for (key, entry) in writes.iter().filter_map(|write| Some((&write.key, write.entry.as_ref()?))) {
            for (at, &parent) in entry.parents.iter().enumerate() {
                let [capture, index, parent] = [self.capture_id(), key.index, parent].map(Value::Int);
                let cells = Value::optional_text((at == 0).then_some(&*entry.row));
                rows.push(vec![capture, index, Value::text(&*key.row), parent, cells]);
            }
        }
        let [bigint, text] = [&bigint_column(), &text_column()];
        let types = [bigint, bigint, text, bigint, text];
        let columns = "capture, index_id, row_id, parent, cells";
        (!rows.is_empty()).then(|| insert_missing(&self.cascades, CASCADES.key, columns, &types, &rows))
    }

    /// Selects the row id and the values of each entry that has this parent.
    pub fn indexed_children(&self, index: i64, parent: i64, limit: usize) -> Typed<D, (String, Option<String>)> {
        let mut params = Vec::new();
        let query = format!(
            "t.row_id, coalesce(t.cells, (SELECT e.cells FROM {cascades} e WHERE e.capture = t.capture \
               AND e.index_id = t.index_id AND e.row_id = t.row_id AND e.cells IS NOT NULL)) \
             FROM {cascades} AS t{hint} WHERE {is_in_index} AND parent = {parent} ORDER BY t.row_id",
            cascades = self.cascades,
            hint = D::index_hint_for(Some(&CASCADES.indexes[0].name(CASCADES.name))),
            is_in_index = self.is_in_index(&mut params, index),
            parent = D::integer(&mut params, parent),
        );
        Typed::first(limit, query, params)
    }

    /// Selects the index and the row id of the first rows of these indexes.
    pub fn first_index_entries(&self, indexes: RangeInclusive<i64>, limit: usize) -> Typed<D, (i64, String)> {
        let mut params = Vec::new();
        let [first, last] = [indexes.start(), indexes.end()].map(|id| D::integer(&mut params, *id));
        let condition = format!("capture = {} AND index_id BETWEEN {first} AND {last}", self.capture_id());
        let cascades = &self.cascades;
        let query = format!("index_id, row_id FROM {cascades} t WHERE {condition} ORDER BY capture, index_id, row_id");
        Typed::first(limit, query, params)
    }

    pub fn delete_index_entries_through(&self, index: i64, last_row: &str) -> Query<D> {
        let mut params = Vec::new();
        let is_in_index = self.is_in_index(&mut params, index);
        let last = D::text(&mut params, last_row);
        Query::command(format!("DELETE FROM {} WHERE {is_in_index} AND row_id <= {last}", self.cascades), params)
    }
}
