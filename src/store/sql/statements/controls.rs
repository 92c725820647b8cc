//! The statements that pause a sink, end its backoff, and reserve its requests.

use std::time::Duration;

use super::TableSql;
use crate::db::sql::typed::Typed;
use crate::db::sql::{Dialect, MAX_ROW_LOCKS, Query};
use crate::store::{HELD, Millis, UNTRIED};

impl<D: Dialect> TableSql<D> {
    /// An UPDATE of the sink's row. `and` is empty, or further conditions that start with AND.
    fn update_sink(&self, sink: i64, changes: &str, and: &str, params: Vec<D::Param>) -> Query<D> {
        Query::command(format!("UPDATE {} SET {changes} WHERE sink_id = {sink}{and}", self.sinks), params)
    }

    /// The SET list that ends a pause.
    pub(super) fn no_pause() -> String {
        format!("paused_ms = NULL, paused_by = NULL, stopped = {}", D::boolean(false))
    }

    pub fn pause_sink(&self, sink: i64, by: &str) -> Query<D> {
        let mut params = Vec::new();
        let by = D::text(&mut params, by);
        self.update_sink(
            sink,
            &format!("paused_ms = coalesce(paused_ms, {}), paused_by = {by}", D::NOW_MILLIS),
            "",
            params,
        )
    }

    pub fn pause_running_sink(&self, sink: i64, by: &str) -> Query<D> {
        let mut params = Vec::new();
        let changes = format!("paused_ms = {}, paused_by = {}", D::NOW_MILLIS, D::text(&mut params, by));
        self.update_sink(sink, &changes, " AND paused_ms IS NULL", params)
    }

    pub fn resume_sink(&self, sink: i64, only_by: Option<&str>) -> Query<D> {
        let mut params = Vec::new();
        let and = only_by.map(|by| format!(" AND paused_by = {}", D::text(&mut params, by))).unwrap_or_default();
        self.update_sink(sink, &Self::no_pause(), &and, params)
    }

    pub fn confirm_pause(&self, sink: i64, paused_at: Millis) -> Query<D> {
        let mut params = Vec::new();
        let and = format!(" AND paused_ms = {}", D::integer(&mut params, paused_at));
        self.update_sink(sink, &format!("stopped = {}", D::boolean(true)), &and, params)
    }

    pub fn mark_retried(&self, sink: i64) -> Query<D> {
        self.update_sink(sink, &format!("retried_ms = {}", D::NOW_MILLIS), "", Vec::new())
    }

    /// Selects the next events after the id whose retry is due later than `now`.
    pub fn backing_off(&self, sink: i64, after: i64, now: Millis) -> Typed<D, i64> {
        let mut params = Vec::new();
        let [after, now] = [after, now].map(|number| D::integer(&mut params, number));
        let query = format!(
            "event_id FROM {deliveries} WHERE event_id > {after} AND sink_id + 0 = {sink} \
             AND due_ms + 0 > {now} AND due_ms + 0 < {HELD} AND failures > 0 ORDER BY event_id",
            deliveries = self.deliveries_as("d", None),
        );
        Typed::first(MAX_ROW_LOCKS, query, params)
    }

    /// Makes the retries due at once. The part of the delay that they skip no longer counts towards `retry-for`.
    pub fn skip_backoff(&self, sink: i64, events: &[i64], now: Millis) -> Query<D> {
        let mut params = Vec::new();
        let now = D::integer(&mut params, now);
        // MySQL assigns from left to right, so `due_ms` comes last.
        let changes = format!(
            "backoff_ms = CASE WHEN backoff_ms > due_ms - {now} THEN backoff_ms - (due_ms - {now}) ELSE 0 END, \
             due_ms = {due}",
            due = UNTRIED + 1,
        );
        let text = format!(
            "{update} WHERE {is_listed} AND sink_id + 0 = {sink} AND due_ms + 0 > {now} AND due_ms + 0 < {HELD}",
            update = self.update_deliveries(&changes),
            is_listed = D::in_list(&mut params, "event_id", events),
        );
        Query::command(text, params)
    }

    pub fn extend_reservation(&self, sink: i64, span: Duration, horizon: Duration) -> Query<D> {
        let mut params = Vec::new();
        let [span, horizon] = [span, horizon].map(|time| D::integer(&mut params, time.as_micros() as i64));
        let changes = format!(
            "reserved_us = CASE WHEN reserved_us - ({now}) * 1000 BETWEEN 0 AND {horizon} THEN reserved_us \
             ELSE ({now}) * 1000 END + {span}",
            now = D::NOW_MILLIS,
        );
        self.update_sink(sink, &changes, "", params)
    }

    /// Selects in how many microseconds the last reservation ends.
    pub fn reserved_for(&self, sink: i64) -> Typed<D, i64> {
        let text =
            format!("SELECT reserved_us - ({}) * 1000 FROM {} WHERE sink_id = {sink}", D::NOW_MILLIS, self.sinks);
        Typed::new(text, Vec::new())
    }
}
