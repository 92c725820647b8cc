//! The statements by which an operator counts and finds events.

use super::statements;
use super::table_sql::{Finish, TableSql, moment};
use crate::db::sql::{Dialect, Query};
use crate::model::system_tables::change_sets::outbox as columns;
use crate::store::{Among, BatchLimit, HELD, Selection, Walk};
use crate::value::{Kind, Value};

impl<D: Dialect> TableSql<D> {
    pub fn has_state(&self, state: &str) -> String {
        if self.has_sets { format!("coalesce(t.state, '') = '{state}'") } else { "1 = 0".into() }
    }

    /// What to add to a WHERE over the rows `t`, and to one over the records `r`.
    fn of_tenant(&self, params: &mut Vec<D::Param>, tenant: Option<&str>) -> [String; 2] {
        let Some(tenant) = tenant else { return Default::default() };
        let Self { outbox, id, .. } = self;
        let row = format!(" AND {}", self.is_of(params, tenant));
        let record = format!(" AND (SELECT 1 FROM {outbox} t WHERE {id} = r.event_id{row}) IS NOT NULL");
        [row, record]
    }

    /// The number of events, the time of the oldest, how many are retrying and dead, and an error.
    pub fn backlog(&self, sink: i64, tenant: Option<&str>) -> Query<D> {
        let mut params = Vec::new();
        let Self { id, outbox, pending, is_pending, deliveries, .. } = self;
        let [of_row, of_record] = self.of_tenant(&mut params, tenant);
        let own = format!("FROM {deliveries} r WHERE sink_id = {sink}");
        let retrying = format!("{own} AND due_ms < {HELD} AND failures > 0{of_record}");
        let record = format!("SELECT 1 FROM {deliveries} d WHERE d.event_id = {id} AND d.sink_id = {sink}");
        let is_in_summary =
            self.is_in_summary(id, &format!("(SELECT slot FROM {} WHERE sink_id = {sink})", self.sinks));
        let is_owed = match self.finish {
            Finish::Unstore => format!("({record} AND d.state = 'waiting') IS NOT NULL"),
            _ => format!(
                "CASE WHEN ({record}) IS NULL THEN CASE WHEN {is_in_summary} THEN 0 ELSE 1 END \
                 ELSE ({record} AND d.state = 'waiting' AND d.key_hash NOT IN (SELECT c0 FROM held)) END = 1"
            ),
        };
        let text = format!(
            "WITH held AS {} (SELECT key_hash AS c0 {own} AND due_ms = {HELD}) \
             SELECT b.events, (SELECT {} FROM {outbox} t WHERE {id} = b.oldest), (SELECT count(*) {retrying}), \
               (SELECT count(*) {own} AND state = 'dead'{of_record}), ({}) \
             FROM (SELECT count(*) AS events, min({id}) AS oldest FROM {pending} \
               WHERE {is_pending} AND NOT ({}) AND {is_owed}{of_row}) b",
            D::MATERIALIZED,
            moment::<D>(&self.created_at),
            D::select_first(1, &format!("error {retrying} ORDER BY failures DESC")),
            self.has_state(columns::HELD),
        );
        Query::new(text, params, vec![Kind::BigInt, Kind::TimestampTz, Kind::BigInt, Kind::BigInt, Kind::Text])
    }

    pub fn held(&self, tenant: Option<&str>) -> Query<D> {
        let mut params = Vec::new();
        let Self { pending, is_pending, .. } = self;
        let [of_row, _] = self.of_tenant(&mut params, tenant);
        let is_held = self.has_state(columns::HELD);
        Query::of_integers(
            format!("SELECT count(*) FROM {pending} WHERE {is_pending} AND {is_held}{of_row}"),
            params,
            1,
        )
    }

    /// A sink, an error, the number of events and the newest of them.
    pub fn dead_groups(&self, tenant: Option<&str>, through: i64, limit: usize) -> Query<D> {
        let mut params = Vec::new();
        let [_, of_record] = self.of_tenant(&mut params, tenant);
        let own = format!("SELECT sink_id FROM {} WHERE outbox = {}", self.sinks, D::text(&mut params, &self.name));
        let query = format!(
            "sink_id, coalesce(error, ''), count(*), max(event_id) FROM {} \
             WHERE r.state = 'dead' AND sink_id + 0 IN ({own}) AND event_id + 0 <= {}{of_record} \
             GROUP BY sink_id, coalesce(error, '') ORDER BY 3 DESC, 4 DESC",
            self.deliveries_as("r", Some("dead")),
            D::integer(&mut params, through),
        );
        Query::new(D::select_first(limit, &query), params, vec![Kind::BigInt, Kind::Text, Kind::BigInt, Kind::BigInt])
    }

    /// The condition that `id` is still to come, and the order in which it does.
    fn beyond(params: &mut Vec<D::Param>, id: &str, walk: Walk) -> (String, &'static str) {
        let (beyond, order) = if matches!(walk, Walk::Above(_)) { (">", "ASC") } else { ("<", "DESC") };
        (format!("{id} {beyond} {}", D::integer(params, walk.at())), order)
    }

    pub fn stretch(&self, among: &Among, walk: Walk, limit: usize) -> Query<D> {
        let mut params = Vec::new();
        let id = if matches!(among, Among::All | Among::Pending) { &*self.id } else { "r.event_id" };
        let (beyond, order) = Self::beyond(&mut params, id, walk);
        let mut sort = format!("{id} {order}");
        let source = match among {
            Among::All => format!("{} WHERE 1 = 1", self.by_id),
            Among::Pending => format!("{} WHERE {}", self.pending, self.is_pending),
            Among::Queue { sink, key, is_dead } => {
                sort = format!("r.key_hash {order}, r.sink_id {order}, {sort}");
                self.of_key("r", if *is_dead { "dead" } else { "waiting" }, *sink, &D::integer(&mut params, key.0))
            }
            // By the key, so that a whole walk is one pass.
            Among::DeadOf { sink, error } => format!(
                "{} WHERE r.state = 'dead' AND r.sink_id + 0 = {sink} AND coalesce(r.error, '') = {}",
                self.deliveries_as("r", None),
                D::text(&mut params, error),
            ),
        };
        Query::of_integers(
            D::select_first(limit, &format!("{id} FROM {source} AND {beyond} ORDER BY {sort}")),
            params,
            1,
        )
    }

    pub fn selected(&self, selection: &Selection, walk: Walk, room: BatchLimit) -> Query<D> {
        let Self { id, outbox, deliveries, aggregate, created_at, is_dead, row: (row, kinds), .. } = self;
        let mut params = Vec::new();
        let (beyond, order) = Self::beyond(&mut params, id, walk);
        let mut conditions = vec![beyond];
        conditions.extend(selection.ids.as_ref().map(|ids| D::in_list(&mut params, id, ids)));
        if let Some(names) = &selection.names {
            let names = Vec::from_iter(names.iter().map(|name| vec![Value::text(&**name)]));
            let names = D::many_rows(&mut params, &[&statements::text()], &names);
            conditions.push(format!("{} IN (SELECT c0 FROM {names} x)", self.public_id));
        }
        conditions.extend(selection.aggregate.as_ref().map(|it| format!("{aggregate} = {}", D::text(&mut params, it))));
        conditions.extend(selection.since.map(|it| format!("NOT ({})", D::is_before(&mut params, created_at, it))));
        conditions.extend(selection.until.map(|it| D::is_before(&mut params, created_at, it)));
        conditions.extend(selection.tenant.as_ref().map(|tenant| self.is_of(&mut params, tenant)));
        if selection.is_dead {
            let dead =
                D::select_first(1, &format!("1 FROM {deliveries} d WHERE d.event_id = {id} AND d.state = 'dead'"));
            conditions.push(format!("{} IS NULL AND ({is_dead} OR ({dead}) IS NOT NULL)", self.dispatched_at));
        }
        let conditions = conditions.join(" AND ");
        let limit = D::integer(&mut params, room.events as i64);
        let text = D::select_first(limit, &format!("{row} FROM {outbox} t WHERE {conditions} ORDER BY {id} {order}"));
        Query { max_bytes: room.bytes, ..Query::new(text, params, kinds.clone()) }
    }
}
