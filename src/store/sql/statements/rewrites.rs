//! The statements with which an erasure reads and rewrites the journal, the retry store and the cascade indexes.

use super::TableSql;
use crate::db::Lock;
use crate::db::sql::typed::Typed;
use crate::db::sql::{Clauses, Dialect, Query};
use crate::store::{IndexKey, Millis};

impl<D: Dialect> TableSql<D> {
    fn is_block(params: &mut Vec<D::Param>, capture: i64, last_id: i64) -> String {
        format!("capture = {capture} AND last_id = {}", D::integer(params, last_id))
    }

    /// Locks the block's first part, and selects its `kept_ms`.
    pub fn lock_block(&self, capture: i64, last_id: i64) -> Typed<D, Option<Millis>> {
        let mut params = Vec::new();
        let from = &format!("{} t", self.journal);
        let condition = &format!("{} AND part = 0", Self::is_block(&mut params, capture, last_id));
        let clauses = Clauses { outputs: "kept_ms", from, condition, ..Clauses::default() };
        Typed::new(D::locking(&mut params, clauses, Lock::Row, Some("first_id")), params)
    }

    pub fn update_first_part(&self, capture: i64, last_id: i64, base64: &str) -> Query<D> {
        let mut params = Vec::new();
        let events = D::text(&mut params, base64);
        let is_block = Self::is_block(&mut params, capture, last_id);
        Query::command(format!("UPDATE {} SET events = {events} WHERE {is_block} AND part = 0", self.journal), params)
    }

    pub fn delete_later_parts(&self, capture: i64, last_id: i64) -> Query<D> {
        let mut params = Vec::new();
        let is_block = Self::is_block(&mut params, capture, last_id);
        Query::command(format!("DELETE FROM {} WHERE {is_block} AND part > 0", self.journal), params)
    }

    pub fn parked_events_after(&self, aggregate: &str, id: i64, limit: usize) -> Typed<D, (i64, String)> {
        let mut params = Vec::new();
        let query = format!(
            "id, event FROM {table} t WHERE aggregate = {aggregate} AND id > {id} ORDER BY aggregate, id",
            table = self.table,
            aggregate = D::text(&mut params, aggregate),
            id = D::integer(&mut params, id),
        );
        Typed::first(limit, query, params)
    }

    pub fn lock_parked_events(&self, ids: &[i64]) -> Typed<D, (i64, String)> {
        let mut params = Vec::new();
        let condition = &D::in_list(&mut params, &self.id, ids);
        let clauses =
            Clauses { outputs: "id, event", from: &self.by_id, condition, order: &self.id, ..Clauses::default() };
        Typed::new(D::locking(&mut params, clauses, Lock::Row, self.lock_column.as_deref()), params)
    }

    pub fn update_parked_event(&self, id: i64, json: &str) -> Query<D> {
        let mut params = Vec::new();
        let event = D::text(&mut params, json);
        let id = D::integer(&mut params, id);
        Query::command(format!("UPDATE {} SET event = {event} WHERE id = {id}", self.table), params)
    }

    pub fn index_entries_after(&self, key: &IndexKey, limit: usize) -> Typed<D, (String, String)> {
        let mut params = Vec::new();
        let query = format!(
            "row_id, cells FROM {cascades} t WHERE {is_in_index} AND row_id > {row} AND cells IS NOT NULL \
             ORDER BY capture, index_id, row_id",
            cascades = self.cascades,
            is_in_index = self.is_in_index(&mut params, key.index),
            row = D::text(&mut params, &key.row),
        );
        Typed::first(limit, query, params)
    }

    pub fn update_index_entry(&self, key: &IndexKey, old: &str, new: &str) -> Query<D> {
        let mut params = Vec::new();
        let text = format!(
            "UPDATE {cascades} SET cells = {new} WHERE {is_in_index} AND row_id = {row} AND cells = {old}",
            cascades = self.cascades,
            new = D::text(&mut params, new),
            is_in_index = self.is_in_index(&mut params, key.index),
            row = D::text(&mut params, &key.row),
            old = D::text(&mut params, old),
        );
        Query::command(text, params)
    }
}
