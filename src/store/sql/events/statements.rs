//! The statements over a table of events and its bookkeeping. Each visits only the rows that it names.

use std::fmt::Display;
use std::ops::RangeInclusive;

use super::settlement::{self, SinkSlot};
use super::table_sql::{Finish, TableSql};
use crate::db::Lock;
use crate::db::sql::{Clauses, Dialect, IndexRanges, NewRows, Query, Upsert, join};
use crate::event::{OrderKey, Shards};
use crate::model::catalog::Column;
use crate::model::system_tables::change_sets::outbox as columns;
use crate::store::{Delivery, DeliveryState, HELD, Millis, SinkScope, UNTRIED};
use crate::value::{Kind, Row, Value};

const QUEUE_ORDER: &str = "ORDER BY t.key_hash, t.sink_id, t.event_id";
const QUEUED: &str = "t.event_id, t.key_hash, t.attempts, t.failures, t.replayed_ms, t.due_ms";
const IS_NO_UNTRIED_REPLAY: &str = "(t.replayed_ms IS NULL OR t.failures > 0)";

pub fn integer() -> Column {
    Column::new("", Kind::BigInt, "bigint")
}

pub fn text() -> Column {
    Column::new("", Kind::Text, "text")
}

fn ids(sinks: &[i64]) -> String {
    join(sinks.iter().map(i64::to_string), ", ")
}

impl<D: Dialect> TableSql<D> {
    fn keys(params: &mut Vec<D::Param>, keys: &[OrderKey]) -> String {
        D::integer_rows(params, keys.iter().map(|key| [key.0]))
    }

    pub fn max_id(&self) -> Query<D> {
        Query::of_integers(
            D::select_first(
                1,
                &format!("{0} FROM {1} t WHERE {0} IS NOT NULL ORDER BY {0} DESC", self.id, self.outbox),
            ),
            Vec::new(),
            1,
        )
    }

    pub fn unread_in_gaps(
        &self,
        sinks: &[SinkSlot],
        gaps: &[RangeInclusive<i64>],
        except: &[i64],
        limit: usize,
    ) -> Query<D> {
        let mut params = Vec::new();
        let (row, kinds) = &self.row;
        let id = &self.id;
        let mut condition = self.is_unread(sinks);
        if !except.is_empty() {
            condition += &format!(" AND {}", D::not_in_list(&mut params, id, except.iter().copied()));
        }
        let text = self.first_in_ranges(&mut params, [row, &self.pending, &condition], gaps, limit);
        Query::new(text, params, kinds.clone())
    }

    /// A SELECT of the first rows whose ids lie in the ranges.
    pub fn first_in_ranges(
        &self,
        params: &mut Vec<D::Param>,
        [outputs, table, condition]: [&str; 3],
        ranges: &[RangeInclusive<i64>],
        limit: usize,
    ) -> String {
        let id = &self.id;
        let limit = D::integer(params, limit as i64);
        let bounds = ranges.iter().map(|range| [*range.start(), *range.end()]).collect();
        let holds = &|first: &str, last: &str| format!("{id} BETWEEN {first} AND {last}");
        let found = D::in_ranges(
            params,
            table,
            &IndexRanges { bounds, contains: holds, order_and_limit: Some([id, &limit]) },
            condition,
        );
        D::select_first(limit, &format!("{outputs} FROM {found} ORDER BY {id}"))
    }

    pub fn unread_from(&self, sinks: &[SinkSlot], from: i64, limit: usize) -> Query<D> {
        let mut params = Vec::new();
        let (row, kinds) = &self.row;
        let from = D::integer(&mut params, from);
        let limit = D::integer(&mut params, limit as i64);
        let id = &self.id;
        let pending = &self.pending;
        let is_unread = self.is_unread(sinks);
        let text =
            D::select_first(limit, &format!("{row} FROM {pending} WHERE {id} >= {from} AND {is_unread} ORDER BY {id}"));
        Query::new(text, params, kinds.clone())
    }

    /// The condition that a row is pending, and that one of the sinks has neither finished nor parked it.
    fn is_unread(&self, sinks: &[SinkSlot]) -> String {
        let Self { id, summary_id, is_pending, .. } = self;
        let deliveries = self.deliveries_as("d", None);
        let sink_ids = join(sinks.iter().map(|sink| sink.id.to_string()), ", ");
        let all_finished = settlement::like_pattern(sinks.iter().map(|sink| sink.slot));
        let records = format!(
            "FROM {deliveries} WHERE d.event_id = {id} \
             AND (d.sink_id + 0 IN ({sink_ids}) OR d.sink_id + 0 = {summary_id} AND d.finished LIKE '{all_finished}')"
        );
        // A scalar subquery stays one index lookup for each row, where NOT EXISTS could become a scan.
        match sinks.len() {
            1 => format!("{is_pending} AND ({}) IS NULL", D::select_first(1, &format!("1 {records}"))),
            count => format!(
                "{is_pending} AND (SELECT coalesce(sum(CASE WHEN d.sink_id = {summary_id} THEN {count} ELSE 1 END), 0) \
                 {records}) < {count}"
            ),
        }
    }

    /// Selects the event, sink, state, attempts and bitmap of every delivery row of these events.
    pub fn delivery_rows(&self, events: &[i64]) -> Query<D> {
        let mut params = Vec::new();
        let text = format!(
            "SELECT d.event_id, d.sink_id, d.state, d.attempts, d.finished FROM {} WHERE {} AND {}",
            self.deliveries_as("d", None),
            D::in_list(&mut params, "d.event_id", events),
            self.is_own(&mut params),
        );
        Query::new(text, params, vec![Kind::BigInt, Kind::BigInt, Kind::Text, Kind::BigInt, Kind::Text])
    }

    pub fn rows(&self, ids: &[i64]) -> Query<D> {
        let mut params = Vec::new();
        let (row, kinds) = &self.row;
        let among = D::in_list(&mut params, &self.id, ids);
        let text =
            format!("SELECT {row} FROM {} WHERE {among} AND {} ORDER BY {}", self.pending, self.is_pending, self.id);
        Query::new(text, params, kinds.clone())
    }

    /// What follows FROM for the records of one key that are in a state, which has an index of its name.
    pub fn of_key(&self, alias: &str, state: &str, sink: impl Display, key: &str) -> String {
        let [key, sink] = [("key_hash", key), ("sink_id", &sink.to_string())]
            .map(|(column, value)| D::sorted_equals(&format!("{alias}.{column}"), value));
        format!("{} WHERE {key} AND {sink} AND {alias}.state = '{state}'", self.deliveries_as(alias, Some(state)))
    }

    /// The first waiting event of the `key`, or NULL.
    fn first_waiting(&self, sink: impl Display, key: &str) -> String {
        self.nth_waiting(sink, key, None, "0")
    }

    /// The waiting event of the `key` that has `offset` others ahead of it, or NULL. Only those count that meet the
    /// `condition`.
    fn nth_waiting(&self, sink: impl Display, key: &str, condition: Option<&str>, offset: &str) -> String {
        let condition = condition.map_or(String::new(), |condition| format!(" AND {condition}"));
        let queue = format!("t.event_id FROM {}{condition} {QUEUE_ORDER}", self.of_key("t", "waiting", sink, key));
        format!("({})", D::select_page("1", offset, &queue))
    }

    /// The condition that a dead event ahead of `event` holds up the `key`.
    fn is_blocked(&self, sink: impl Display, dead_blocks: bool, key: &str, event: &str) -> String {
        if !dead_blocks {
            return "1 = 0".into();
        }
        let dead = self.of_key("b", "dead", sink, key);
        let ahead = format!("1 FROM {dead} AND b.event_id + 0 < {event} ORDER BY b.key_hash, b.sink_id");
        format!("({}) IS NOT NULL", D::select_first(1, &ahead))
    }

    /// Selects the sink and key of each pair that has a waiting event, or a dead letter that blocks it.
    pub fn parked_keys(&self, keys: &[(&SinkScope, OrderKey)]) -> Query<D> {
        let mut params = Vec::new();
        let pairs =
            D::integer_rows(&mut params, keys.iter().map(|(sink, key)| [sink.id, key.0, sink.dead_blocks.into()]));
        let first = self.first_waiting("k.c0", "k.c1");
        let any_blocks = keys.iter().any(|(sink, _)| sink.dead_blocks);
        let is_blocked = self.is_blocked("k.c0", any_blocks, "k.c1", &i64::MAX.to_string());
        let text = format!("SELECT k.c0, k.c1 FROM {pairs} k WHERE {first} IS NOT NULL OR k.c2 = 1 AND {is_blocked}");
        Query::of_integers(text, params, 2)
    }

    /// Selects each sink with the earliest due time of its parked keys, which is NULL if it has none.
    pub fn earliest_due(&self) -> Query<D> {
        let mut params = Vec::new();
        let Self { sinks, deliveries, .. } = self;
        let outbox = D::text(&mut params, &self.name);
        let due = format!(
            "d.due_ms FROM {deliveries} d WHERE d.sink_id = s.sink_id AND d.due_ms IS NOT NULL ORDER BY d.due_ms"
        );
        let dead = format!("1 FROM {deliveries} d WHERE d.sink_id = s.sink_id AND d.state = 'dead'");
        let text = format!(
            "SELECT s.sink_id, coalesce(({due}), \
               CASE WHEN {dead_blocks} THEN CASE WHEN ({dead}) IS NOT NULL THEN {HELD} END END) \
             FROM {sinks} s WHERE s.outbox = {outbox}",
            due = D::select_first(1, &due),
            dead = D::select_first(1, &dead),
            dead_blocks = D::is_set("s.dead_blocks"),
        );
        Query::of_integers(text, params, 2)
    }

    /// `QUEUED` of first events that fall due `within` a time. A replay can put another ahead of one that is due.
    pub fn due(
        &self,
        &SinkScope { id: sink, dead_blocks, .. }: &SinkScope,
        within: RangeInclusive<Millis>,
        (shards, except): (Shards, &[OrderKey]),
        limit: usize,
    ) -> Query<D> {
        let mut params = Vec::new();
        let query = format!(
            "{columns} FROM {} WHERE sink_id = {sink} AND due_ms BETWEEN {} AND {} \
             AND substring({}, CAST(key_hash & 63 AS {}) + 1, 1) = '1' AND {} \
             AND event_id + 0 = {first} AND NOT ({is_blocked}) ORDER BY due_ms, event_id",
            self.deliveries_as("k", Some("due")),
            D::integer(&mut params, *within.start()),
            D::integer(&mut params, *within.end()),
            D::text(&mut params, &format!("{:064b}", shards.reverse_bits())),
            D::INTEGER,
            D::not_in_list(&mut params, "key_hash", except.iter().map(|key| key.0)),
            columns = QUEUED.replace("t.", "k."),
            first = self.first_waiting(sink, "k.key_hash"),
            is_blocked = self.is_blocked(sink, dead_blocks, "k.key_hash", "k.event_id"),
        );
        Query::of_integers(D::select_first(D::integer(&mut params, limit as i64), &query), params, 6)
    }

    /// Each key, with the id up to which it has no more than `each` waiting events.
    pub fn queue_ends(&self, sink: i64, keys: &[OrderKey], each: usize) -> Query<D> {
        self.ends(sink, keys, each, None)
    }

    fn ends(&self, sink: i64, keys: &[OrderKey], each: usize, condition: Option<&str>) -> Query<D> {
        let mut params = Vec::new();
        let last = self.nth_waiting(sink, "k.c0", condition, &D::integer(&mut params, each as i64 - 1));
        let text = format!("SELECT k.c0, coalesce({last}, {}) FROM {} k", i64::MAX, Self::keys(&mut params, keys));
        Query::of_integers(text, params, 2)
    }

    /// `QUEUED` of the waiting events of those keys, up to their `ends`.
    pub fn queues(&self, &SinkScope { id: sink, dead_blocks, .. }: &SinkScope, ends: Vec<[i64; 2]>) -> Query<D> {
        let is_blocked = self.is_blocked(sink, dead_blocks, "t.key_hash", "t.event_id");
        self.waiting_up_to(sink, ends, &format!("NOT ({is_blocked})"))
    }

    /// As `queue_ends`, without the replays that have not been tried.
    pub fn ends_behind_replays(&self, sink: i64, keys: &[OrderKey], each: usize) -> Query<D> {
        self.ends(sink, keys, each, Some(IS_NO_UNTRIED_REPLAY))
    }

    /// `QUEUED` of the waiting events of those keys up to their `ends`, without the replays that have not been tried.
    pub fn queues_behind_replays(&self, sink: i64, ends: Vec<[i64; 2]>) -> Query<D> {
        self.waiting_up_to(sink, ends, IS_NO_UNTRIED_REPLAY)
    }

    fn waiting_up_to(&self, sink: i64, ends: Vec<[i64; 2]>, condition: &str) -> Query<D> {
        let mut params = Vec::new();
        let table = self.deliveries_as("t", Some("waiting"));
        let holds =
            &|key: &str, last: &str| format!("t.key_hash = {key} AND t.sink_id = {sink} AND t.event_id <= {last}");
        let condition = format!("t.state = 'waiting' AND {condition}");
        let queues = D::in_ranges(
            &mut params,
            &table,
            &IndexRanges { bounds: ends, contains: holds, order_and_limit: None },
            &condition,
        );
        Query::of_integers(format!("SELECT {QUEUED} FROM {queues}"), params, 6)
    }

    pub fn next_due(&self, sink: i64, after: Millis) -> Query<D> {
        let mut params = Vec::new();
        let after = D::integer(&mut params, after);
        let query =
            format!("due_ms FROM {} WHERE sink_id = {sink} AND due_ms > {after} ORDER BY due_ms", self.deliveries);
        Query::of_integers(D::select_first(1, &query), params, 1)
    }

    pub fn mark_dispatched(&self, ids: &[i64]) -> Query<D> {
        let mut params = Vec::new();
        let among = D::in_list(&mut params, &self.id, ids);
        Query::command(format!("{} WHERE {among} AND {}", self.finishing(), self.is_pending), params)
    }

    /// Gives a row if any of these is still pending. `None` unless the table is an application's, whose triggers and
    /// rules can cancel a write without an error.
    pub fn any_unmarked(&self, ids: &[i64]) -> Option<Query<D>> {
        matches!(self.finish, Finish::Mark(_) | Finish::Delete).then(|| {
            let mut params = Vec::new();
            let among = D::in_list(&mut params, &self.id, ids);
            let query = format!("1 FROM {} WHERE {among} AND {}", self.pending_by_id, self.is_pending);
            Query::of_integers(D::select_first(1, &query), params, 1)
        })
    }

    /// Up to its WHERE, the statement that marks pending rows as delivered.
    fn finishing(&self) -> String {
        match &self.finish {
            Finish::Settle => D::update("t", &self.pending_by_id, &format!("dispatched_at = {}", D::NOW)),
            Finish::Mark([column, done, _]) => D::update("t", &self.pending_by_id, &format!("{column} = {done}")),
            Finish::Delete | Finish::Unstore => D::delete("t", &self.pending_by_id),
        }
    }

    /// Makes finished rows pending again, where they are not so anyway.
    pub fn reopen(&self, ids: &[i64]) -> Option<Query<D>> {
        let changes = match &self.finish {
            Finish::Settle => format!("dispatched_at = NULL, dead = {}", D::boolean(false)),
            Finish::Mark([column, _, undone]) => format!("{column} = {undone}"),
            Finish::Delete | Finish::Unstore => return None,
        };
        let mut params = Vec::new();
        let text =
            format!("{} WHERE {}", D::update("t", &self.by_id, &changes), D::in_list(&mut params, &self.id, ids));
        Some(Query::command(text, params))
    }

    /// Gives each id, and whether it is still pending once it is locked.
    pub fn lock(&self, ids: &[i64]) -> Query<D> {
        let mut params = Vec::new();
        let outputs = &format!("{}, {}", self.id, D::flag(&self.is_pending));
        let condition = &D::in_list(&mut params, &self.id, ids);
        let clauses = Clauses { outputs, from: &self.by_id, condition, order: &self.id, ..Clauses::default() };
        let text = D::locking(&mut params, clauses, Lock::Row, self.spare.as_deref());
        Query::new(text, params, vec![Kind::BigInt, Kind::Bool])
    }

    /// Selects `column` and the list of sinks of the claims that have one of `ids` in that column.
    pub fn claims_by(&self, column: &str, ids: &[i64]) -> Query<D> {
        let mut params = Vec::new();
        let among = D::in_list(&mut params, column, ids);
        let text = format!("SELECT {column}, sinks FROM {} WHERE {among} AND {column} IS NOT NULL", self.claims);
        Query::new(text, params, vec![Kind::BigInt, Kind::Text])
    }

    /// Stores each event's list of sinks. The events must be locked.
    pub fn store_claims(&self, claims: &[(i64, String)]) -> Query<D> {
        let mut params = Vec::new();
        let rows = Self::ids_with_texts(&mut params, claims);
        let text = D::upsert(&Upsert {
            table: &self.claims,
            key: "event_id",
            columns: "event_id, sinks",
            rows: NewRows::Selected(&format!("c0, c1 FROM {rows} m")),
            changes: Some(&format!("sinks = {}", D::proposed_value("sinks"))),
        });
        Query::command(text, params)
    }

    /// Stores each event's bitmap in its summary row. The events must be locked.
    pub fn store_summaries(&self, bitmaps: &[(i64, String)]) -> Query<D> {
        let mut params = Vec::new();
        let rows = Self::ids_with_texts(&mut params, bitmaps);
        let text = D::upsert(&Upsert {
            table: &self.deliveries,
            key: "event_id, sink_id",
            columns: "event_id, sink_id, key_hash, state, finished",
            rows: NewRows::Selected(&format!("c0, {}, 0, 'accepted', c1 FROM {rows} m", self.summary_id)),
            changes: Some(&format!("finished = {}", D::proposed_value("finished"))),
        });
        Query::command(text, params)
    }

    fn ids_with_texts(params: &mut Vec<D::Param>, rows: &[(i64, String)]) -> String {
        let rows = Vec::from_iter(rows.iter().map(|(id, text)| vec![Value::Int(*id), Value::text(&**text)]));
        D::many_rows(params, &[&integer(), &text()], &rows)
    }

    /// Up to its WHERE, the statement that makes records due.
    pub fn making_due(&self, alias: &str) -> String {
        D::update(alias, &self.deliveries_as(alias, None), &format!("due_ms = {UNTRIED}"))
    }

    /// Makes due those of the events whose hold ended before they were parked as held.
    pub fn recheck_holds(&self, ids: &[i64]) -> Query<D> {
        let mut params = Vec::new();
        let text = format!(
            "{} WHERE {} AND d.due_ms + 0 = {HELD} \
             AND (SELECT 1 FROM {} WHERE t.id = d.event_id AND t.state = '{}') IS NULL",
            self.making_due("d"),
            D::in_list(&mut params, "d.event_id", ids),
            self.by_id,
            columns::HELD,
        );
        Query::command(text, params)
    }

    pub fn store(&self, sink: i64, deliveries: &[Delivery]) -> Query<D> {
        let row = |delivery: &Delivery| {
            let state = match delivery.state {
                DeliveryState::Waiting => "waiting",
                DeliveryState::Accepted => "accepted",
                DeliveryState::Dead => "dead",
            };
            vec![
                Value::Int(delivery.event),
                Value::Int(delivery.key.0),
                Value::Int(delivery.tries.attempts.into()),
                Value::Int(delivery.tries.failures.into()),
                delivery.due.map_or(Value::Null, Value::Int),
                Value::text(state),
                Value::optional_text(delivery.error.as_deref()),
            ]
        };
        let mut params = Vec::new();
        let integer = &integer();
        let text = &text();
        let rows: Vec<Row> = deliveries.iter().map(row).collect();
        let rows = D::many_rows(&mut params, &[integer, integer, integer, integer, integer, text, text], &rows);
        let columns = ["key_hash", "attempts", "failures", "due_ms", "state", "error"];
        let changes = join(columns.map(|column| format!("{column} = {}", D::proposed_value(column))), ", ");
        let text = D::upsert(&Upsert {
            table: &self.deliveries,
            key: "event_id, sink_id",
            columns: &format!("sink_id, tracked, event_id, {}", columns.join(", ")),
            rows: NewRows::Selected(&format!(
                "{}, {}, c0, c1, c2, c3, c4, c5, c6 FROM {rows} m",
                D::integer(&mut params, sink),
                D::boolean(true),
            )),
            changes: Some(&changes),
        });
        Query::command(text, params)
    }

    /// Copies the highest number of attempts at any sink to the outbox's own column.
    pub fn raise_attempts(&self, events: &[i64]) -> Query<D> {
        let mut params = Vec::new();
        let among = D::in_list(&mut params, &self.id, events);
        let deliveries = self.deliveries_as("d", None);
        let is_own = self.is_own(&mut params);
        let highest = format!("(SELECT max(d.attempts) FROM {deliveries} WHERE d.event_id = t.id AND {is_own})");
        let update = D::update("t", &self.pending_by_id, &format!("attempts = {highest}"));
        Query::command(format!("{update} WHERE {among} AND {} AND t.attempts < {highest}", self.is_pending), params)
    }

    pub fn mark_dead(&self, events: &[i64]) -> Query<D> {
        let mut params = Vec::new();
        let among = D::in_list(&mut params, &self.id, events);
        let update = D::update("t", &self.pending_by_id, &format!("dead = {}", D::boolean(true)));
        Query::command(format!("{update} WHERE {among} AND {}", self.is_pending), params)
    }

    /// Deletes those events of the retry store for which no sink has a delivery row.
    pub fn delete_unparked(&self, events: &[i64]) -> Query<D> {
        let mut params = Vec::new();
        let among = D::in_list(&mut params, &self.id, events);
        let deliveries = self.deliveries_as("d", None);
        let record = format!("1 FROM {deliveries} WHERE d.event_id = t.id AND {}", self.is_own(&mut params));
        Query::command(
            format!("{} WHERE {among} AND ({}) IS NULL", self.finishing(), D::select_first(1, &record)),
            params,
        )
    }

    /// The condition that the delivery row `d` belongs to this table, written so that no index by sink is used for it.
    pub fn is_own(&self, params: &mut Vec<D::Param>) -> String {
        let Self { sinks, summary_id, .. } = self;
        let name = D::text(params, &self.name);
        let own = format!("SELECT sink_id FROM {sinks} WHERE outbox = {name} UNION ALL SELECT {summary_id} AS sink_id");
        D::in_subquery(params, "d.sink_id + 0", &own)
    }

    /// The condition that the summary row of the event `event` has the bit of the sink whose slot is `slot`.
    pub fn is_in_summary(&self, event: &str, slot: &str) -> String {
        format!(
            "(SELECT 1 FROM {} f WHERE f.event_id = {event} AND f.sink_id = {} AND {}) IS NOT NULL",
            self.deliveries,
            self.summary_id,
            Self::has_bit("f.finished", slot),
        )
    }

    pub fn has_bit(bitmap: &str, slot: &str) -> String {
        format!("substring({bitmap}, CAST({slot} AS {}) + 1, 1) = '1'", D::INTEGER)
    }

    /// Drops the records of events that are dispatched, suppressed or gone. One that waits for an active
    /// sink is left to its dispatcher, which passes the turn on to the key's next event.
    pub fn drop_spent(&self, sinks: &[i64], events: &[i64]) -> Query<D> {
        let mut params = Vec::new();
        let Self { id, by_id, is_dead, is_pending, .. } = self;
        let is_spent = match self.finish {
            Finish::Unstore => "d.state <> 'dead'".into(),
            _ => format!("(SELECT 1 FROM {by_id} WHERE {id} = d.event_id AND ({is_dead} OR {is_pending})) IS NULL"),
        };
        let text = format!(
            "{} WHERE {} AND {} AND (d.state <> 'waiting' OR d.sink_id NOT IN ({})) AND {is_spent}",
            D::delete("d", &self.deliveries_as("d", None)),
            D::in_list(&mut params, "d.event_id", events),
            self.is_own(&mut params),
            ids(sinks),
        );
        Query::command(text, params)
    }

    /// The events and keys of the dead letters whose rows somebody has deleted.
    pub fn orphans(&self, sink: i64, error: Option<&str>) -> Query<D> {
        let mut params = Vec::new();
        let of_cause =
            error.map(|it| format!(" AND coalesce(d.error, '') = {}", D::text(&mut params, it))).unwrap_or_default();
        let text = format!(
            "SELECT event_id, key_hash FROM {} AS d WHERE d.state = 'dead' AND d.sink_id + 0 = {sink}{of_cause} \
             AND (SELECT 1 FROM {} WHERE {} = d.event_id) IS NULL",
            self.deliveries, self.by_id, self.id,
        );
        Query::of_integers(text, params, 2)
    }

    pub fn drop_records(&self, sink: i64, events: &[i64]) -> Query<D> {
        let mut params = Vec::new();
        let delete = D::delete("d", &self.deliveries_as("d", None));
        let text =
            format!("{delete} WHERE {} AND d.sink_id + 0 = {sink}", D::in_list(&mut params, "d.event_id", events));
        Query::command(text, params)
    }

    /// Makes the first waiting event of some or all keys due, unless it has a time already.
    pub fn promote(&self, sink: i64, dead_blocks: bool, keys: Option<&[OrderKey]>) -> Query<D> {
        let mut params = Vec::new();
        let deliveries = &self.deliveries;
        let keys = match keys {
            Some(keys) => Self::keys(&mut params, keys),
            None => format!(
                "(SELECT DISTINCT key_hash AS c0 FROM {deliveries} WHERE sink_id = {sink} AND state = 'waiting')"
            ),
        };
        let first = self.first_waiting(sink, "k.c0");
        let firsts =
            format!("SELECT {first} FROM {keys} k WHERE NOT ({})", self.is_blocked(sink, dead_blocks, "k.c0", &first));
        let text = format!(
            "{} WHERE {} AND sink_id = {sink} AND due_ms IS NULL",
            self.making_due("d"),
            D::in_subquery(&mut params, "event_id", &firsts),
        );
        Query::command(text, params)
    }
}
