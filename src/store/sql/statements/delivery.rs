//! The statements that read events, claim them, record their deliveries, settle them and find the parked ones.

use std::fmt::Display;
use std::ops::RangeInclusive;

use super::{OnFinish, TableSql, bigint_column, overwrite, text_column};
use crate::db::Lock;
use crate::db::sql::typed::{FromCell, Lenient, Typed, from_row};
use crate::db::sql::{Clauses, Dialect, IndexRanges, MAX_ROW_LOCKS, NewRows, Query, Upsert, join};
use crate::event::{OrderKey, Shards};
use crate::model::system_tables::change_sets::outbox::HELD as HELD_STATE;
use crate::store::{
    BatchLimit, Delivery, DeliveryState, HELD, Millis, SinkCheck, SinkScope, SinkSet, Tries, UNTRIED, UnreadIds,
    WaitingEvent,
};
use crate::value::{Kind, Value};

/// Excludes the replays that have not been tried yet.
const IS_NO_UNTRIED_REPLAY: &str = "(t.replayed_ms IS NULL OR t.failures > 0)";

/// A sink and its position in the bitmaps of summary rows.
#[derive(Clone, Copy)]
pub struct SinkSlot {
    pub id: i64,
    pub slot: usize,
}

pub struct DeliveryRow {
    pub event: i64,
    pub sink: i64,
    pub state: DeliveryState,
    pub attempts: u32,
    /// Set only in a summary row.
    pub finished: Option<SinkSet>,
}

from_row!(DeliveryRow { event, sink, state, attempts, finished });
from_row!(WaitingEvent { event, key, tries, replayed_at, due });
from_row!(Tries { attempts, failures, backoff => Option::unwrap_or_default });
from_row!(SinkCheck { earliest_due, retried_at, paused_at });

fn state_name(state: DeliveryState) -> &'static str {
    match state {
        DeliveryState::Waiting => "waiting",
        DeliveryState::Accepted => "accepted",
        DeliveryState::Dead => "dead",
    }
}

impl FromCell for DeliveryState {
    const KIND: Kind = Kind::Text;
    fn from_cell(cell: Value) -> Option<Self> {
        let name = cell.as_text()?;
        [Self::Waiting, Self::Accepted, Self::Dead].into_iter().find(|state| state_name(*state) == name)
    }
}

/// The bitmap of a summary row.
impl FromCell for SinkSet {
    const KIND: Kind = Kind::Text;
    fn from_cell(cell: Value) -> Option<Self> {
        Some(cell.as_text()?.bytes().enumerate().filter(|(_, bit)| *bit == b'1').map(|(slot, _)| slot).collect())
    }
}

pub fn bitmap_text(slots: &SinkSet, unset: char) -> String {
    let length = slots.iter().last().map_or(0, |last| last + 1);
    (0..length).map(|slot| if slots.contains(slot) { '1' } else { unset }).collect()
}

// Reads and claims.
impl<D: Dialect> TableSql<D> {
    pub fn max_id(&self) -> Typed<D, Lenient<i64>> {
        let Self { id, table, .. } = self;
        Typed::first(1, format!("{id} FROM {table} t WHERE {id} IS NOT NULL ORDER BY {id} DESC"), Vec::new())
    }

    pub fn unread_in_gaps(&self, sinks: &[SinkSlot], unread: &UnreadIds, limit: BatchLimit) -> Query<D> {
        let mut params = Vec::new();
        let mut condition = self.is_unread(sinks);
        if !unread.except.is_empty() {
            condition += &format!(" AND {}", D::not_in_list(&mut params, &self.id, unread.except.iter().copied()));
        }
        let text =
            self.first_in_ranges(&mut params, [&self.row, &self.pending, &condition], &unread.gaps, limit.events);
        self.row_query(text, params, limit.bytes)
    }

    /// A SELECT of the first rows whose ids lie in the ranges.
    pub(super) fn first_in_ranges(
        &self,
        params: &mut Vec<D::Param>,
        [outputs, table, condition]: [&str; 3],
        ranges: &[RangeInclusive<i64>],
        limit: usize,
    ) -> String {
        let id = &self.id;
        let limit = D::integer(params, limit as i64);
        let bounds = ranges.iter().map(|range| [*range.start(), *range.end()]).collect();
        let contains = &|first: &str, last: &str| format!("{id} BETWEEN {first} AND {last}");
        let ranges = IndexRanges { bounds, contains, order_and_limit: Some([id, &limit]) };
        let rows = D::in_ranges(params, table, &ranges, condition);
        D::select_first(limit, &format!("{outputs} FROM {rows} ORDER BY {id}"))
    }

    pub fn unread_from(&self, sinks: &[SinkSlot], from: i64, limit: BatchLimit) -> Query<D> {
        let mut params = Vec::new();
        let Self { row, id, pending, .. } = self;
        let [from, count] = [from, limit.events as i64].map(|number| D::integer(&mut params, number));
        let is_unread = self.is_unread(sinks);
        let query = format!("{row} FROM {pending} WHERE {id} >= {from} AND {is_unread} ORDER BY {id}");
        self.row_query(D::select_first(count, &query), params, limit.bytes)
    }

    /// The condition that a row is pending, and that at least one of the sinks has neither finished nor parked it.
    fn is_unread(&self, sinks: &[SinkSlot]) -> String {
        let Self { id, summary_id, is_pending, .. } = self;
        let deliveries = self.deliveries_as("d", None);
        let sink_ids = join(sinks.iter().map(|sink| sink.id.to_string()), ", ");
        let all_bits = bitmap_text(&sinks.iter().map(|sink| sink.slot).collect(), '_');
        let recorded = format!(
            "FROM {deliveries} WHERE d.event_id = {id} \
             AND (d.sink_id + 0 IN ({sink_ids}) OR d.sink_id + 0 = {summary_id} AND d.finished LIKE '{all_bits}%')"
        );
        // A scalar subquery stays one index lookup for each row, where NOT EXISTS could become a scan.
        match sinks.len() {
            1 => format!("{is_pending} AND ({}) IS NULL", D::select_first(1, &format!("1 {recorded}"))),
            count => format!(
                "{is_pending} AND (SELECT coalesce(sum(CASE WHEN d.sink_id = {summary_id} THEN {count} ELSE 1 END), 0) \
                 {recorded}) < {count}"
            ),
        }
    }

    pub fn pending_rows(&self, ids: &[i64], max_bytes: usize) -> Query<D> {
        let mut params = Vec::new();
        let Self { row, id, pending, is_pending, .. } = self;
        let is_listed = D::in_list(&mut params, id, ids);
        let text = format!("SELECT {row} FROM {pending} WHERE {is_listed} AND {is_pending} ORDER BY {id}");
        self.row_query(text, params, max_bytes)
    }

    pub fn delivery_rows(&self, events: &[i64]) -> Typed<D, DeliveryRow> {
        let mut params = Vec::new();
        let is_listed = match *events {
            // The ids of a backlog are consecutive, and one range costs far less than a lookup for each.
            [first, .., last] if events.iter().copied().eq(first..=last) => {
                let [first, last] = [first, last].map(|id| D::integer(&mut params, id));
                format!("d.event_id BETWEEN {first} AND {last}")
            }
            _ => D::in_list(&mut params, "d.event_id", events),
        };
        let text = format!(
            "SELECT d.event_id, d.sink_id, d.state, d.attempts, d.finished FROM {deliveries} \
             WHERE {is_listed} AND {is_own}",
            deliveries = self.deliveries_as("d", None),
            is_own = self.is_own_delivery(&mut params),
        );
        Typed::new(text, params)
    }

    /// Selects `column` and the comma-separated sink ids of the claims that have one of `ids` in that column.
    pub fn claims_by(&self, column: &str, ids: &[i64]) -> Typed<D, (i64, Option<String>)> {
        let mut params = Vec::new();
        let is_listed = D::in_list(&mut params, column, ids);
        let claims = &self.claims;
        Typed::new(format!("SELECT {column}, sinks FROM {claims} WHERE {is_listed} AND {column} IS NOT NULL"), params)
    }

    /// Stores each event's comma-separated sink ids. The events must be locked.
    pub fn store_claims(&self, claims: &[(i64, String)]) -> Query<D> {
        let mut params = Vec::new();
        let text = D::upsert(&Upsert {
            table: &self.claims,
            key: "event_id",
            columns: "event_id, sinks",
            rows: NewRows::Selected(&format!("c0, c1 FROM {} m", Self::id_text_rows(&mut params, claims))),
            changes: Some(&overwrite::<D>(&["sinks"])),
        });
        Query::command(text, params)
    }

    fn id_text_rows(params: &mut Vec<D::Param>, rows: &[(i64, String)]) -> String {
        let rows = Vec::from_iter(rows.iter().map(|(id, text)| vec![Value::Int(*id), Value::text(&**text)]));
        D::many_rows(params, &[&bigint_column(), &text_column()], &rows)
    }
}

// Recording and settlement.
impl<D: Dialect> TableSql<D> {
    /// Locks the rows in id order. Selects each id, and whether the row is still pending once it is locked.
    pub fn lock_events(&self, ids: &[i64]) -> Typed<D, (i64, Option<bool>)> {
        let mut params = Vec::new();
        let outputs = &format!("{}, {}", self.id, D::flag(&self.is_pending));
        let condition = &D::in_list(&mut params, &self.id, ids);
        let clauses = Clauses { outputs, from: &self.by_id, condition, order: &self.id, ..Clauses::default() };
        Typed::new(D::locking(&mut params, clauses, Lock::Row, self.lock_column.as_deref()), params)
    }

    pub fn store_deliveries(&self, sink: i64, deliveries: &[Delivery]) -> Query<D> {
        let row = |Delivery { event, key, state, tries, due, error, .. }: &Delivery| {
            let numbers = [*event, key.0, tries.attempts.into(), tries.failures.into(), tries.backoff].map(Value::Int);
            let texts = [Some(state_name(*state)), error.as_deref()].map(Value::optional_text);
            numbers.into_iter().chain([due.map_or(Value::Null, Value::Int)]).chain(texts).collect()
        };
        let mut params = Vec::new();
        let [bigint, text] = [&bigint_column(), &text_column()];
        let rows = Vec::from_iter(deliveries.iter().map(row));
        let rows = D::many_rows(&mut params, &[bigint, bigint, bigint, bigint, bigint, bigint, text, text], &rows);
        let sink = D::integer(&mut params, sink);
        let text = D::upsert(&Upsert {
            table: &self.deliveries,
            key: "event_id, sink_id",
            columns: "sink_id, tracked, event_id, key_hash, attempts, failures, backoff_ms, due_ms, state, error",
            rows: NewRows::Selected(&format!(
                "{sink}, {}, c0, c1, c2, c3, c4, c5, c6, c7 FROM {rows} m",
                D::boolean(true)
            )),
            changes: Some(&overwrite::<D>(&[
                "key_hash",
                "attempts",
                "failures",
                "backoff_ms",
                "due_ms",
                "state",
                "error",
            ])),
        });
        Query::command(text, params)
    }

    /// Stores each event's bitmap in its summary row. The events must be locked.
    pub fn store_summaries(&self, bitmaps: &[(i64, String)]) -> Query<D> {
        let mut params = Vec::new();
        let rows = Self::id_text_rows(&mut params, bitmaps);
        let text = D::upsert(&Upsert {
            table: &self.deliveries,
            key: "event_id, sink_id",
            columns: "event_id, sink_id, key_hash, state, finished",
            rows: NewRows::Selected(&format!("c0, {}, 0, 'accepted', c1 FROM {rows} m", self.summary_id)),
            changes: Some(&overwrite::<D>(&["finished"])),
        });
        Query::command(text, params)
    }

    /// Completes `start`, an UPDATE or a DELETE, so that it applies to those of the events that are pending.
    fn where_pending(&self, start: &str, events: &[i64]) -> Query<D> {
        let mut params = Vec::new();
        let is_listed = D::in_list(&mut params, &self.id, events);
        Query::command(format!("{start} WHERE {is_listed} AND {}", self.is_pending), params)
    }

    pub fn mark_dispatched(&self, events: &[i64]) -> Query<D> {
        let start = match &self.on_finish {
            OnFinish::SetOutcome => D::update("t", &self.pending_by_id, &format!("dispatched_at = {}", D::NOW)),
            OnFinish::SetMarker([column, done, _]) => {
                D::update("t", &self.pending_by_id, &format!("{column} = {done}"))
            }
            OnFinish::Delete | OnFinish::DeleteUnparked => D::delete("t", &self.pending_by_id),
        };
        self.where_pending(&start, events)
    }

    pub fn mark_dead(&self, events: &[i64]) -> Query<D> {
        self.where_pending(&D::update("t", &self.pending_by_id, &format!("dead = {}", D::boolean(true))), events)
    }

    /// Selects a row if any of the events is still pending. Returns `None` unless the table is an application's, whose
    /// triggers and rules can cancel a write without an error.
    pub fn any_still_pending(&self, events: &[i64]) -> Option<Typed<D, i64>> {
        matches!(self.on_finish, OnFinish::SetMarker(_) | OnFinish::Delete).then(|| {
            let mut params = Vec::new();
            let is_listed = D::in_list(&mut params, &self.id, events);
            Typed::first(1, format!("1 FROM {} WHERE {is_listed} AND {}", self.pending_by_id, self.is_pending), params)
        })
    }

    /// Copies the highest number of attempts at any sink to the outbox's own column.
    pub fn raise_attempts(&self, events: &[i64]) -> Query<D> {
        let mut params = Vec::new();
        let Self { id, pending_by_id, is_pending, .. } = self;
        let is_listed = D::in_list(&mut params, id, events);
        let deliveries = self.deliveries_as("d", None);
        let is_own = self.is_own_delivery(&mut params);
        let highest = format!("(SELECT max(d.attempts) FROM {deliveries} WHERE d.event_id = t.id AND {is_own})");
        let update = D::update("t", pending_by_id, &format!("attempts = {highest}"));
        Query::command(format!("{update} WHERE {is_listed} AND {is_pending} AND t.attempts < {highest}"), params)
    }

    /// Deletes those events of the retry store for which no sink has a delivery row.
    pub fn delete_unparked(&self, events: &[i64]) -> Query<D> {
        let mut params = Vec::new();
        let is_listed = D::in_list(&mut params, &self.id, events);
        let deliveries = self.deliveries_as("d", None);
        let is_own = self.is_own_delivery(&mut params);
        let delivery = D::select_first(1, &format!("1 FROM {deliveries} WHERE d.event_id = t.id AND {is_own}"));
        let delete = D::delete("t", &self.pending_by_id);
        Query::command(format!("{delete} WHERE {is_listed} AND ({delivery}) IS NULL"), params)
    }

    /// Deletes the delivery rows of events that are dispatched, suppressed or deleted. A row that waits for an active
    /// sink is left to that sink's scheduler, which then makes the key's next event due.
    pub fn delete_obsolete_deliveries(&self, active_sinks: &[i64], events: &[i64]) -> Query<D> {
        let mut params = Vec::new();
        let Self { id, by_id, is_dead, is_pending, .. } = self;
        let is_obsolete = match self.on_finish {
            OnFinish::DeleteUnparked => "d.state <> 'dead'".into(),
            _ => format!("(SELECT 1 FROM {by_id} WHERE {id} = d.event_id AND ({is_dead} OR {is_pending})) IS NULL"),
        };
        let text = format!(
            "{delete} WHERE {is_listed} AND {is_own} \
             AND (d.state <> 'waiting' OR d.sink_id NOT IN ({active})) AND {is_obsolete}",
            delete = D::delete("d", &self.deliveries_as("d", None)),
            is_listed = D::in_list(&mut params, "d.event_id", events),
            is_own = self.is_own_delivery(&mut params),
            active = join(active_sinks.iter().map(i64::to_string), ", "),
        );
        Query::command(text, params)
    }

    /// Selects the event ids of the next delivery rows, with repeats.
    pub fn recorded_events_after(&self, after: i64) -> Typed<D, i64> {
        let mut params = Vec::new();
        let after = D::integer(&mut params, after);
        let is_own = self.is_own_delivery(&mut params);
        let deliveries = &self.deliveries;
        let query = format!("event_id FROM {deliveries} d WHERE event_id > {after} AND {is_own} ORDER BY event_id");
        Typed::first(MAX_ROW_LOCKS, query, params)
    }
}

// Parked events.
impl<D: Dialect> TableSql<D> {
    /// The id of the key's first waiting event, or NULL.
    fn first_waiting(&self, sink: impl Display, key: &str) -> String {
        self.nth_waiting(sink, key, None, "0")
    }

    /// The id of the key's waiting event at `offset`, or NULL. Only the events that meet `condition` count.
    fn nth_waiting(&self, sink: impl Display, key: &str, condition: Option<&str>, offset: &str) -> String {
        let waiting = self.key_rows("t", "waiting", sink, key);
        let condition = condition.map_or(String::new(), |condition| format!(" AND {condition}"));
        let queue = format!("t.event_id FROM {waiting}{condition} ORDER BY t.key_hash, t.sink_id, t.event_id");
        format!("({})", D::select_page("1", offset, &queue))
    }

    /// The condition that a dead letter ahead of `event` blocks the key.
    pub(super) fn is_blocked(&self, sink: impl Display, dead_blocks: bool, key: &str, event: &str) -> String {
        if !dead_blocks {
            return "1 = 0".into();
        }
        let dead = self.key_rows("b", "dead", sink, key);
        let ahead = format!("1 FROM {dead} AND b.event_id + 0 < {event} ORDER BY b.key_hash, b.sink_id");
        format!("({}) IS NOT NULL", D::select_first(1, &ahead))
    }

    /// Selects the sink and key of each pair that has a waiting event, or a dead letter that blocks it.
    pub fn parked_keys(&self, keys: &[(&SinkScope, OrderKey)]) -> Typed<D, (i64, OrderKey)> {
        let mut params = Vec::new();
        let pairs = keys.iter().map(|(sink, key)| [sink.id, key.0, sink.dead_blocks.into()]);
        let pairs = D::integer_rows(&mut params, pairs);
        let first = self.first_waiting("k.c0", "k.c1");
        let any_blocks = keys.iter().any(|(sink, _)| sink.dead_blocks);
        let is_blocked = self.is_blocked("k.c0", any_blocks, "k.c1", &i64::MAX.to_string());
        let text = format!("SELECT k.c0, k.c1 FROM {pairs} k WHERE {first} IS NOT NULL OR k.c2 = 1 AND {is_blocked}");
        Typed::new(text, params)
    }

    pub fn check_sinks(&self) -> Typed<D, (i64, SinkCheck)> {
        let mut params = Vec::new();
        let Self { sinks, deliveries, .. } = self;
        let own = format!("FROM {deliveries} d WHERE d.sink_id = s.sink_id");
        let text = format!(
            "SELECT s.sink_id, coalesce(({due}), \
               CASE WHEN {dead_blocks} THEN CASE WHEN ({dead}) IS NOT NULL THEN {HELD} END END), \
               s.retried_ms, s.paused_ms \
             FROM {sinks} s WHERE s.outbox = {name}",
            due = D::select_first(1, &format!("d.due_ms {own} AND d.due_ms IS NOT NULL ORDER BY d.due_ms")),
            dead_blocks = D::is_set("s.dead_blocks"),
            dead = D::select_first(1, &format!("1 {own} AND d.state = 'dead'")),
            name = D::text(&mut params, &self.name),
        );
        Typed::new(text, params)
    }

    /// Selects the events that are due `within` a time and first in their key's queue. Both are checked, because a
    /// replay can put an event ahead of one that is due.
    pub fn due_queue_heads(
        &self,
        &SinkScope { id: sink, dead_blocks, .. }: &SinkScope,
        within: RangeInclusive<Millis>,
        (shards, except): (Shards, &[OrderKey]),
        limit: usize,
    ) -> Typed<D, WaitingEvent> {
        let mut params = Vec::new();
        let [from, until] = [within.start(), within.end()].map(|time| D::integer(&mut params, *time));
        let shards = D::text(&mut params, &format!("{:064b}", shards.reverse_bits()));
        let query = format!(
            "k.event_id, k.key_hash, k.attempts, k.failures, k.backoff_ms, k.replayed_ms, k.due_ms FROM {deliveries} \
             WHERE sink_id = {sink} AND due_ms BETWEEN {from} AND {until} AND {is_in_shards} AND {is_not_excepted} \
             AND event_id + 0 = {first} AND NOT ({is_blocked}) ORDER BY due_ms, event_id",
            deliveries = self.deliveries_as("k", Some("due")),
            is_in_shards = Self::has_bit(&shards, "key_hash & 63"),
            is_not_excepted = D::not_in_list(&mut params, "key_hash", except.iter().map(|key| key.0)),
            first = self.first_waiting(sink, "k.key_hash"),
            is_blocked = self.is_blocked(sink, dead_blocks, "k.key_hash", "k.event_id"),
        );
        Typed::first(D::integer(&mut params, limit as i64), query, params)
    }

    /// Selects each key with the id up to which it has at most `each` waiting events.
    pub fn queue_ends(&self, sink: i64, keys: &[OrderKey], each: usize) -> Typed<D, (i64, i64)> {
        self.queue_ends_where(sink, keys, each, None)
    }

    /// Like `queue_ends`, but does not count untried replays.
    pub fn queue_ends_behind_replays(&self, sink: i64, keys: &[OrderKey], each: usize) -> Typed<D, (i64, i64)> {
        self.queue_ends_where(sink, keys, each, Some(IS_NO_UNTRIED_REPLAY))
    }

    fn queue_ends_where(&self, sink: i64, keys: &[OrderKey], each: usize, only: Option<&str>) -> Typed<D, (i64, i64)> {
        let mut params = Vec::new();
        let last = self.nth_waiting(sink, "k.c0", only, &D::integer(&mut params, each as i64 - 1));
        let keys = D::integer_rows(&mut params, keys.iter().map(|key| [key.0]));
        Typed::new(format!("SELECT k.c0, coalesce({last}, {}) FROM {keys} k", i64::MAX), params)
    }

    /// Selects the waiting events of each key up to its end from `queue_ends`, except those that a dead letter blocks.
    pub fn queues(&self, sink: &SinkScope, ends: &[(i64, i64)]) -> Typed<D, WaitingEvent> {
        let is_blocked = self.is_blocked(sink.id, sink.dead_blocks, "t.key_hash", "t.event_id");
        self.queues_where(sink.id, ends, &format!("NOT ({is_blocked})"))
    }

    /// Selects the waiting events of each key up to its end, except untried replays.
    pub fn queues_behind_replays(&self, sink: i64, ends: &[(i64, i64)]) -> Typed<D, WaitingEvent> {
        self.queues_where(sink, ends, IS_NO_UNTRIED_REPLAY)
    }

    fn queues_where(&self, sink: i64, ends: &[(i64, i64)], condition: &str) -> Typed<D, WaitingEvent> {
        let mut params = Vec::new();
        let table = self.deliveries_as("t", Some("waiting"));
        let bounds = ends.iter().map(|&end| end.into()).collect();
        let contains =
            &|key: &str, end: &str| format!("t.key_hash = {key} AND t.sink_id = {sink} AND t.event_id <= {end}");
        let ranges = IndexRanges { bounds, contains, order_and_limit: None };
        let rows = D::in_ranges(&mut params, &table, &ranges, &format!("t.state = 'waiting' AND {condition}"));
        let text = format!(
            "SELECT t.event_id, t.key_hash, t.attempts, t.failures, t.backoff_ms, t.replayed_ms, t.due_ms FROM {rows}"
        );
        Typed::new(text, params)
    }

    pub fn next_due_time(&self, sink: i64, after: Millis) -> Typed<D, Millis> {
        let mut params = Vec::new();
        let after = D::integer(&mut params, after);
        let deliveries = &self.deliveries;
        let query = format!("due_ms FROM {deliveries} WHERE sink_id = {sink} AND due_ms > {after} ORDER BY due_ms");
        Typed::first(1, query, params)
    }

    /// Makes due the first waiting event of each of `keys`, or else of every key, unless it already has a due time.
    pub fn make_queue_heads_due(&self, sink: i64, dead_blocks: bool, keys: Option<&[OrderKey]>) -> Query<D> {
        let mut params = Vec::new();
        let table = &self.deliveries;
        let keys = match keys {
            Some(keys) => D::integer_rows(&mut params, keys.iter().map(|key| [key.0])),
            None => {
                format!("(SELECT DISTINCT key_hash AS c0 FROM {table} WHERE sink_id = {sink} AND state = 'waiting')")
            }
        };
        let first = self.first_waiting(sink, "k.c0");
        let is_blocked = self.is_blocked(sink, dead_blocks, "k.c0", &first);
        let heads = format!("SELECT {first} FROM {keys} k WHERE NOT ({is_blocked})");
        let is_head = D::in_subquery(&mut params, "event_id", &heads);
        let update = self.update_deliveries(&format!("due_ms = {UNTRIED}"));
        Query::command(format!("{update} WHERE {is_head} AND sink_id = {sink} AND due_ms IS NULL"), params)
    }

    /// Makes due those of the events whose hold ended before they were parked as held.
    pub fn recheck_holds(&self, events: &[i64]) -> Query<D> {
        let mut params = Vec::new();
        let text = format!(
            "{update} WHERE {is_listed} AND d.due_ms + 0 = {HELD} \
             AND (SELECT 1 FROM {by_id} WHERE t.id = d.event_id AND t.state = '{HELD_STATE}') IS NULL",
            update = self.update_deliveries(&format!("due_ms = {UNTRIED}")),
            is_listed = D::in_list(&mut params, "d.event_id", events),
            by_id = self.by_id,
        );
        Query::command(text, params)
    }
}
