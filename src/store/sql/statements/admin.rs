//! The statements by which an operator counts, finds, replays and discards events.

use super::relay::{relay_row, update_relay_row};
use super::{OnFinish, TableSql, text_column, time_column};
use crate::db::sql::typed::{Lenient, TimeText, Typed, from_row};
use crate::db::sql::{Dialect, Query};
use crate::event::OrderKey;
use crate::model::system_tables::change_sets::outbox as states;
use crate::store::{
    Backlog, BatchLimit, DeadGroup, Delivery, DeliveryState, EventFilter, EventProgress, HELD, IdCursor, IdSet,
    SinkSet, Tries, UnreadIds,
};
use crate::value::Value;

pub struct FullDeliveryRow {
    pub event: i64,
    pub sink: i64,
    key: OrderKey,
    pub tries: Tries,
    due: Option<i64>,
    state: DeliveryState,
    error: Option<String>,
    /// Set only in a summary row.
    pub finished: Option<SinkSet>,
}

impl From<FullDeliveryRow> for Delivery {
    fn from(FullDeliveryRow { event, key, state, tries, due, error, .. }: FullDeliveryRow) -> Self {
        Self { event, key, state, tries, due, error, was_sent: false }
    }
}

from_row!(FullDeliveryRow { event, sink, key, tries, due, state, error, finished });
from_row!(Backlog {
    events, oldest => |TimeText(time)| time, oldest_row => |Lenient(row)| row, first_seen => |()| None, retrying, dead,
    error,
});
from_row!(DeadGroup { sink, error, events, newest });
from_row!(EventProgress {
    dispatched_at => |TimeText(time)| time, attempts => Lenient::or_default, is_dead => Lenient::or_default,
    is_held, is_suppressed, is_compensated, is_done => |is_done: Option<bool>| is_done == Some(true),
    lagging_sinks => |()| Vec::new(), deliveries => |()| Vec::new(), dispositions => |()| Default::default(),
});

impl<D: Dialect> TableSql<D> {
    fn has_state(&self, state: &str) -> String {
        if self.has_change_sets { format!("coalesce(t.state, '') = '{state}'") } else { "1 = 0".into() }
    }

    /// Returns what to append to a WHERE to restrict it to the tenant: over the events `t`, and the delivery rows `r`.
    fn tenant_filters(&self, params: &mut Vec<D::Param>, tenant: Option<&str>) -> [String; 2] {
        let Some(tenant) = tenant else { return Default::default() };
        let Self { table, id, .. } = self;
        let for_events = format!(" AND {}", self.has_tenant(params, tenant));
        let for_deliveries = format!(" AND (SELECT 1 FROM {table} t WHERE {id} = r.event_id{for_events}) IS NOT NULL");
        [for_events, for_deliveries]
    }

    pub fn backlog(&self, sink: i64, tenant: Option<&str>) -> Typed<D, Backlog> {
        let mut params = Vec::new();
        let Self { id, table, pending, is_pending, deliveries, sinks, summary_id, .. } = self;
        let [event_filter, delivery_filter] = self.tenant_filters(&mut params, tenant);
        let own = format!("FROM {deliveries} r WHERE sink_id = {sink}");
        let retrying = format!("{own} AND due_ms < {HELD} AND failures > 0{delivery_filter}");
        let delivery = format!("SELECT 1 FROM {deliveries} d WHERE d.event_id = {id} AND d.sink_id = {sink}");
        let is_outstanding = match self.on_finish {
            OnFinish::DeleteUnparked => format!("({delivery} AND d.state = 'waiting') IS NOT NULL"),
            _ => format!(
                "CASE WHEN ({delivery}) IS NULL THEN \
                   CASE WHEN (SELECT 1 FROM {deliveries} f WHERE f.event_id = {id} AND f.sink_id = {summary_id} \
                     AND {has_bit}) IS NOT NULL THEN 0 ELSE 1 END \
                 ELSE ({delivery} AND d.state = 'waiting' AND d.key_hash NOT IN (SELECT c0 FROM held)) END = 1",
                has_bit = Self::has_bit("f.finished", &format!("(SELECT slot FROM {sinks} WHERE sink_id = {sink})")),
            ),
        };
        let text = format!(
            "WITH held AS {materialized} (SELECT key_hash AS c0 {own} AND due_ms = {HELD}) \
             SELECT b.events, (SELECT {created_at} FROM {table} t WHERE {id} = b.oldest), b.oldest, \
               (SELECT count(*) {retrying}), (SELECT count(*) {own} AND state = 'dead'{delivery_filter}), ({error}) \
             FROM (SELECT count(*) AS events, min({id}) AS oldest FROM {pending} \
               WHERE {is_pending} AND NOT ({is_held}) AND {is_outstanding}{event_filter}) b",
            materialized = D::MATERIALIZED,
            created_at = D::output(&time_column(), &self.created_at),
            error = D::select_first(1, &format!("error {retrying} ORDER BY failures DESC")),
            is_held = self.has_state(states::HELD),
        );
        Typed::new(text, params)
    }

    /// These two return `None` for a table that is no relay.
    pub fn arrivals(&self) -> Option<Typed<D, Option<String>>> {
        Some(Typed::new(format!("SELECT arrivals FROM {}", relay_row::<D>(self.relay.as_ref()?)), Vec::new()))
    }

    pub fn set_arrivals(&self, json: &str) -> Option<Query<D>> {
        let mut params = Vec::new();
        let change = format!("arrivals = {}", D::text(&mut params, json));
        Some(Query::command(update_relay_row::<D>(self.relay.as_ref()?, &change), params))
    }

    pub fn blocked_by_dead(&self, sink: i64, tenant: Option<&str>) -> Typed<D, u64> {
        let mut params = Vec::new();
        let [_, delivery_filter] = self.tenant_filters(&mut params, tenant);
        let text = format!(
            "SELECT count(*) FROM {deliveries} r WHERE r.sink_id + 0 = {sink} AND r.state = 'waiting' \
             AND {is_blocked}{delivery_filter}",
            deliveries = self.deliveries,
            is_blocked = self.is_blocked(sink, true, "r.key_hash", "r.event_id"),
        );
        Typed::new(text, params)
    }

    /// Selects the number of held events, that of their sets which await review, and the time of the oldest such event.
    pub fn held_totals(&self, tenant: Option<&str>) -> Typed<D, (u64, u64, TimeText)> {
        let mut params = Vec::new();
        let Self { table, pending, is_pending, terms, .. } = self;
        let [event_filter, _] = self.tenant_filters(&mut params, tenant);
        let text = format!(
            "SELECT b.events, b.sets, (SELECT {created_at} FROM {table} t WHERE t.id = b.oldest) \
             FROM (SELECT count(*) AS events, count(DISTINCT m.change_set_id) AS sets, \
             min(CASE WHEN m.change_set_id IS NOT NULL THEN t.id END) AS oldest FROM {pending} \
             LEFT JOIN {terms} m ON m.change_set_id = t.change_set_id AND m.approver_roles IS NOT NULL \
             WHERE {is_pending} AND {is_held}{event_filter}) b",
            created_at = D::output(&time_column(), &self.created_at),
            is_held = self.has_state(states::HELD),
        );
        Typed::new(text, params)
    }

    pub fn dead_groups(&self, tenant: Option<&str>, through: i64, limit: usize) -> Typed<D, DeadGroup> {
        let mut params = Vec::new();
        let [_, delivery_filter] = self.tenant_filters(&mut params, tenant);
        let query = format!(
            "sink_id, coalesce(error, ''), count(*), max(event_id) FROM {deliveries} \
             WHERE r.state = 'dead' AND sink_id + 0 IN (SELECT sink_id FROM {sinks} WHERE outbox = {name}) \
             AND event_id + 0 <= {through}{delivery_filter} \
             GROUP BY sink_id, coalesce(error, '') ORDER BY 3 DESC, 4 DESC",
            deliveries = self.deliveries_as("r", Some("dead")),
            sinks = self.sinks,
            name = D::text(&mut params, &self.name),
            through = D::integer(&mut params, through),
        );
        Typed::first(limit, query, params)
    }

    /// Returns the condition that `id` is beyond the cursor, and the cursor's sort direction.
    fn beyond(params: &mut Vec<D::Param>, id: &str, cursor: IdCursor) -> (String, &'static str) {
        let (operator, direction) = if matches!(cursor, IdCursor::Above(_)) { (">", "ASC") } else { ("<", "DESC") };
        (format!("{id} {operator} {}", D::integer(params, cursor.position())), direction)
    }

    pub fn next_ids(&self, set: &IdSet, cursor: IdCursor, limit: usize) -> Typed<D, Lenient<i64>> {
        let mut params = Vec::new();
        let id = if matches!(set, IdSet::All | IdSet::Pending) { &*self.id } else { "r.event_id" };
        let (is_beyond, direction) = Self::beyond(&mut params, id, cursor);
        let mut order = format!("{id} {direction}");
        let rows = match set {
            IdSet::All => format!("{} WHERE 1 = 1", self.by_id),
            IdSet::Pending => format!("{} WHERE {}", self.pending, self.is_pending),
            IdSet::Queue { sink, key, is_dead } => {
                order = format!("r.key_hash {direction}, r.sink_id {direction}, {order}");
                self.key_rows("r", if *is_dead { "dead" } else { "waiting" }, *sink, &D::integer(&mut params, key.0))
            }
            // Uses the primary key, so that paging through the whole set is one pass.
            IdSet::DeadWithError { sink, error } => format!(
                "{deliveries} WHERE r.state = 'dead' AND r.sink_id + 0 = {sink} AND coalesce(r.error, '') = {error}",
                deliveries = self.deliveries_as("r", None),
                error = D::text(&mut params, error),
            ),
        };
        Typed::first(limit, format!("{id} FROM {rows} AND {is_beyond} ORDER BY {order}"), params)
    }

    /// Selects ids whatever the state of their rows.
    pub fn unread_ids(&self, unread: &UnreadIds, limit: usize) -> Typed<D, i64> {
        let mut params = Vec::new();
        let ranges = Vec::from_iter(unread.gaps.iter().cloned().chain([unread.from..=i64::MAX]));
        let condition = D::not_in_list(&mut params, &self.id, unread.except.iter().copied());
        Typed::new(self.first_in_ranges(&mut params, [&self.id, &self.by_id, &condition], &ranges, limit), params)
    }

    pub fn filtered_rows(&self, filter: &EventFilter, cursor: IdCursor, limit: BatchLimit) -> Query<D> {
        let Self { id, table, deliveries, aggregate, created_at, is_dead, row, .. } = self;
        let mut params = Vec::new();
        let (is_beyond, direction) = Self::beyond(&mut params, id, cursor);
        let mut conditions = vec![is_beyond];
        conditions.extend(filter.ids.as_ref().map(|ids| D::in_list(&mut params, id, ids)));
        if let Some(names) = &filter.names {
            let names = Vec::from_iter(names.iter().map(|name| vec![Value::text(&**name)]));
            let names = D::many_rows(&mut params, &[&text_column()], &names);
            conditions.push(format!("{} IN (SELECT c0 FROM {names} x)", self.public_id));
        }
        conditions.extend(filter.aggregate.as_ref().map(|it| format!("{aggregate} = {}", D::text(&mut params, it))));
        conditions.extend(filter.since.map(|it| format!("NOT ({})", D::is_before(&mut params, created_at, it))));
        conditions.extend(filter.until.map(|it| D::is_before(&mut params, created_at, it)));
        conditions.extend(filter.tenant.as_ref().map(|tenant| self.has_tenant(&mut params, tenant)));
        if filter.is_dead {
            let dead =
                D::select_first(1, &format!("1 FROM {deliveries} d WHERE d.event_id = {id} AND d.state = 'dead'"));
            conditions.push(format!("{} IS NULL AND ({is_dead} OR ({dead}) IS NOT NULL)", self.dispatched_at));
        }
        let query = format!("{row} FROM {table} t WHERE {} ORDER BY {id} {direction}", conditions.join(" AND "));
        self.row_query(D::select_first(D::integer(&mut params, limit.events as i64), &query), params, limit.bytes)
    }

    /// Selects the part of each event's progress that its own row shows.
    pub fn event_progress(&self, ids: &[i64]) -> Typed<D, (i64, EventProgress)> {
        let mut params = Vec::new();
        let Self { id, by_id, claims, attempts, is_dead, is_done, .. } = self;
        let compensation = format!("(SELECT compensated_by FROM {claims} c WHERE c.event_id = t.id) IS NOT NULL");
        let is_compensated = if self.has_change_sets { &compensation } else { "1 = 0" };
        let [is_held, is_suppressed] = [states::HELD, states::SUPPRESSED].map(|state| self.has_state(state));
        let text = format!(
            "SELECT {id}, {dispatched_at}, {attempts}, {flags} FROM {by_id} WHERE {is_listed} ORDER BY {id}",
            dispatched_at = D::output(&time_column(), &self.dispatched_at),
            flags = [is_dead, &is_held, &is_suppressed, is_compensated, is_done].map(D::flag).join(", "),
            is_listed = D::in_list(&mut params, id, ids),
        );
        Typed::new(text, params)
    }

    pub fn full_delivery_rows(&self, events: &[i64]) -> Typed<D, FullDeliveryRow> {
        let mut params = Vec::new();
        let text = format!(
            "SELECT event_id, sink_id, key_hash, attempts, failures, backoff_ms, due_ms, state, error, finished \
             FROM {deliveries} d WHERE {is_listed} AND {is_own}",
            deliveries = self.deliveries,
            is_listed = D::in_list(&mut params, "d.event_id", events),
            is_own = self.is_own_delivery(&mut params),
        );
        Typed::new(text, params)
    }

    /// Makes finished rows pending again. Returns `None` for a table whose rows are all pending.
    pub fn reopen_events(&self, ids: &[i64]) -> Option<Query<D>> {
        let changes = match &self.on_finish {
            OnFinish::SetOutcome => format!("dispatched_at = NULL, dead = {}", D::boolean(false)),
            OnFinish::SetMarker([column, _, undone]) => format!("{column} = {undone}"),
            OnFinish::Delete | OnFinish::DeleteUnparked => return None,
        };
        let mut params = Vec::new();
        let is_listed = D::in_list(&mut params, &self.id, ids);
        Some(Query::command(format!("{} WHERE {is_listed}", D::update("t", &self.by_id, &changes)), params))
    }

    pub fn mark_replayed(&self, sink: i64, events: &[i64], is_whole: bool) -> Query<D> {
        let mut params = Vec::new();
        let changes = format!("replayed_ms = {}, replays_whole = {}", D::NOW_MILLIS, D::boolean(is_whole));
        let is_listed = D::in_list(&mut params, "event_id", events);
        Query::command(format!("{} WHERE {is_listed} AND sink_id = {sink}", self.update_deliveries(&changes)), params)
    }

    /// Selects the event and key of each dead letter whose row has been deleted from the event table.
    pub fn orphans(&self, sink: i64, error: Option<&str>) -> Typed<D, (i64, OrderKey)> {
        let mut params = Vec::new();
        let Self { deliveries, by_id, id, .. } = self;
        let filter = error.map(|error| format!(" AND coalesce(d.error, '') = {}", D::text(&mut params, error)));
        let text = format!(
            "SELECT event_id, key_hash FROM {deliveries} AS d \
             WHERE d.state = 'dead' AND d.sink_id + 0 = {sink}{filter} \
             AND (SELECT 1 FROM {by_id} WHERE {id} = d.event_id) IS NULL",
            filter = filter.unwrap_or_default(),
        );
        Typed::new(text, params)
    }

    /// Selects some of the deleted events that still have a summary row, or the row of a sink that accepted them.
    pub fn accepted_orphans(&self, limit: usize) -> Typed<D, i64> {
        let mut params = Vec::new();
        let condition = self.is_accepted_orphan(&mut params);
        Typed::new(D::select_first(limit, &format!("d.event_id FROM {} d WHERE {condition}", self.deliveries)), params)
    }

    pub fn delete_accepted_orphans(&self, events: &[i64]) -> Query<D> {
        let mut params = Vec::new();
        let delete = D::delete("d", &self.deliveries_as("d", None));
        let is_listed = D::in_list(&mut params, "d.event_id", events);
        Query::command(format!("{delete} WHERE {is_listed} AND {}", self.is_accepted_orphan(&mut params)), params)
    }

    fn is_accepted_orphan(&self, params: &mut Vec<D::Param>) -> String {
        let Self { by_id, id, .. } = self;
        format!(
            "d.state = 'accepted' AND {} AND (SELECT 1 FROM {by_id} WHERE {id} = d.event_id) IS NULL",
            self.is_own_delivery(params)
        )
    }

    pub fn delete_deliveries(&self, sink: i64, events: &[i64]) -> Query<D> {
        let mut params = Vec::new();
        let delete = D::delete("d", &self.deliveries_as("d", None));
        let is_listed = D::in_list(&mut params, "d.event_id", events);
        Query::command(format!("{delete} WHERE {is_listed} AND d.sink_id + 0 = {sink}"), params)
    }
}
