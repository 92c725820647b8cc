//! The statements that record on a dead letter what later events have superseded.
//!
//! A delivery row's `uncovered` is NULL until a later event is accepted, and then a JSON array of field names.

use super::TableSql;
use crate::db::sql::typed::{Typed, from_row};
use crate::db::sql::{Dialect, IndexRanges, Query};
use crate::event::{OrderKey, UncoveredFields};
use crate::store::LaterEvents;

/// The conditions that the delivery row `t` is a dead letter, or a waiting replay, and not yet fully superseded.
const IS_DEAD: &str = "t.state = 'dead' AND coalesce(t.uncovered, '') <> '[]'";
const IS_REPLAY: &str = "t.state = 'waiting' AND t.replayed_ms IS NOT NULL AND coalesce(t.uncovered, '') <> '[]'";

pub struct Supersedable {
    pub event: i64,
    pub key: i64,
    pub uncovered: Option<UncoveredFields>,
}

from_row!(Supersedable { event, key, uncovered => parse_uncovered });
from_row!(LaterEvents { uncovered => parse_uncovered, is_tracked, replays_whole });

/// A list that cannot be parsed counts as empty, so that no older state is sent.
fn parse_uncovered(json: Option<String>) -> Option<UncoveredFields> {
    json.map(|json| serde_json::from_str(&json).unwrap_or_default())
}

impl<D: Dialect> TableSql<D> {
    /// Selects the keys of dead letters, and then those of replays.
    pub fn keys_with_dead_letters(&self, sink: i64, limit: usize) -> [Typed<D, OrderKey>; 2] {
        let [dead, due] = ["dead", "due"].map(|index| self.deliveries_as("t", Some(index)));
        // A replay comes before the other waiting events of its key, so it has a due time or a dead letter ahead of it.
        let is_replay = "t.due_ms IS NOT NULL AND t.replayed_ms IS NOT NULL";
        [
            format!("t.key_hash FROM {dead} WHERE t.state = 'dead' AND t.sink_id + 0 = {sink}"),
            format!("t.key_hash FROM {due} WHERE t.sink_id = {sink} AND {is_replay}"),
        ]
        .map(|query| Typed::first(limit, query, Vec::new()))
    }

    /// Selects, for each `[key, id]` of `bounds`, the key's dead letters before that id, and then its replays.
    pub fn supersedable_by_key(&self, sink: i64, bounds: &[[i64; 2]]) -> [Typed<D, Supersedable>; 2] {
        let contains =
            &|key: &str, id: &str| format!("t.key_hash = {key} AND t.sink_id = {sink} AND t.event_id < {id}");
        let ranges = IndexRanges { bounds: bounds.to_vec(), contains, order_and_limit: None };
        [("dead", IS_DEAD), ("waiting", IS_REPLAY)].map(|(index, condition)| {
            let mut params = Vec::new();
            let rows = D::in_ranges(&mut params, &self.deliveries_as("t", Some(index)), &ranges, condition);
            Typed::new(format!("SELECT t.event_id, t.key_hash, t.uncovered FROM {rows}"), params)
        })
    }

    /// Selects the ids of a table's dead letters and replays before an id. Only the retry store has an index for this.
    pub fn supersedable_by_table(&self, sink: i64, aggregate: &str, before: i64) -> Typed<D, i64> {
        let mut params = Vec::new();
        let text = format!(
            "SELECT e.id FROM {table} e WHERE e.aggregate = {aggregate} AND e.id < {before} \
             AND (SELECT 1 FROM {deliveries} \
               WHERE t.event_id = e.id AND t.sink_id = {sink} AND ({IS_DEAD} OR {IS_REPLAY})) IS NOT NULL",
            table = self.table,
            aggregate = D::text(&mut params, aggregate),
            before = D::integer(&mut params, before),
            deliveries = self.deliveries_as("t", None),
        );
        Typed::new(text, params)
    }

    /// Marks every dead letter and waiting replay as fully superseded, so that by default none of them is sent.
    pub fn supersede_all_dead_letters(&self) -> Query<D> {
        let mut params = Vec::new();
        let update = self.update_deliveries("uncovered = '[]'");
        let is_candidate = format!("{IS_DEAD} OR {IS_REPLAY}").replace("t.", "d.");
        Query::command(format!("{update} WHERE ({is_candidate}) AND {}", self.is_own_delivery(&mut params)), params)
    }

    pub fn store_uncovered(&self, sink: i64, events: &[i64], json: &str) -> Query<D> {
        let mut params = Vec::new();
        let update = self.update_deliveries(&format!("uncovered = {}", D::text(&mut params, json)));
        let is_listed = D::in_list(&mut params, "d.event_id", events);
        Query::command(format!("{update} WHERE {is_listed} AND d.sink_id + 0 = {sink}"), params)
    }

    pub fn later_events(&self, sink: i64, events: &[i64]) -> Typed<D, (i64, LaterEvents)> {
        let mut params = Vec::new();
        let text = format!(
            "SELECT event_id, uncovered, tracked, replays_whole FROM {deliveries} \
             WHERE {is_listed} AND d.sink_id + 0 = {sink}",
            deliveries = self.deliveries_as("d", None),
            is_listed = D::in_list(&mut params, "d.event_id", events),
        );
        Typed::new(text, params)
    }
}
