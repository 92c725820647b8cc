//! The statements on marks, and on the blocks of rows that undos have restored.

use std::ops::RangeInclusive;

use super::TableSql;
use crate::db::sql::typed::{Typed, from_json_cell, from_row};
use crate::db::sql::{Dialect, Query};
use crate::event::Lsn;
use crate::store::{FIRST_UNDO_ID, Mark, MarkToken, Millis, Purpose};

const MARK: &str = "id, token_hash, purpose, commit_lsn, event_id, is_applied";

from_json_cell!(Purpose);
from_row!(Mark { id, token_hash, purpose, commit => |it: Option<u64>| it.map(Lsn), event, is_applied });

impl<D: Dialect> TableSql<D> {
    /// Identifies the blocks of restored rows in the journal's table.
    pub fn undo_capture_id(&self) -> i64 {
        !self.capture_id()
    }

    fn is_mark(&self, params: &mut Vec<D::Param>, id: i64) -> String {
        format!("capture = {} AND id = {}", self.capture_id(), D::integer(params, id))
    }

    pub fn insert_mark(&self, token: &MarkToken, purpose: &str) -> Query<D> {
        let mut params = Vec::new();
        let [id, hash] = [token.id, token.hash()].map(|it| D::integer(&mut params, it));
        let text = format!(
            "INSERT INTO {marks} (capture, id, token_hash, created_ms, purpose) \
             VALUES ({capture}, {id}, {hash}, {now}, {purpose})",
            marks = self.marks,
            capture = self.capture_id(),
            now = D::NOW_MILLIS,
            purpose = D::text(&mut params, purpose),
        );
        Query::command(text, params)
    }

    pub fn update_mark(&self, id: i64, purpose: &str) -> Query<D> {
        let mut params = Vec::new();
        let purpose = D::text(&mut params, purpose);
        Query::command(
            format!("UPDATE {} SET purpose = {purpose} WHERE {}", self.marks, self.is_mark(&mut params, id)),
            params,
        )
    }

    pub fn mark(&self, id: i64) -> Typed<D, Mark> {
        let mut params = Vec::new();
        Typed::new(format!("SELECT {MARK} FROM {} WHERE {}", self.marks, self.is_mark(&mut params, id)), params)
    }

    pub fn unsettled_undos(&self) -> Typed<D, Mark> {
        let condition =
            format!("capture = {} AND id >= {FIRST_UNDO_ID} AND NOT ({})", self.capture_id(), D::is_set("is_settled"));
        Typed::new(format!("SELECT {MARK} FROM {} WHERE {condition}", self.marks), Vec::new())
    }

    pub fn record_mark_read(&self, id: i64, commit: Lsn, event: i64) -> Query<D> {
        let mut params = Vec::new();
        let [commit, event] = [commit.0.cast_signed(), event].map(|it| D::integer(&mut params, it));
        let condition = format!("{} AND commit_lsn IS NULL", self.is_mark(&mut params, id));
        Query::command(
            format!("UPDATE {} SET commit_lsn = {commit}, event_id = {event} WHERE {condition}", self.marks),
            params,
        )
    }

    /// Updates one row, or none if the flag is set already.
    pub fn set_mark_flag(&self, id: i64, flag: &str) -> Query<D> {
        let mut params = Vec::new();
        let condition = format!("{} AND NOT ({})", self.is_mark(&mut params, id), D::is_set(flag));
        Query::command(format!("UPDATE {} SET {flag} = {} WHERE {condition}", self.marks, D::boolean(true)), params)
    }

    pub fn prunable_marks(&self, position: Lsn, time: Millis, first_needed: i64, limit: usize) -> Typed<D, i64> {
        let mut params = Vec::new();
        let [position, time, first_needed] =
            [position.0.cast_signed(), time, first_needed].map(|it| D::integer(&mut params, it));
        let query = format!(
            "id FROM {marks} WHERE capture = {capture} AND (commit_lsn < {position} OR created_ms < {time}) \
             AND (id < {FIRST_UNDO_ID} OR {is_settled} AND coalesce(event_id, 0) <= {first_needed}) \
             ORDER BY capture, id",
            marks = self.marks,
            capture = self.capture_id(),
            is_settled = D::is_set("is_settled"),
        );
        Typed::first(limit, query, params)
    }

    pub fn delete_restored_blocks(&self, blocks: &RangeInclusive<i64>) -> Query<D> {
        let mut params = Vec::new();
        let [first, last] = [blocks.start(), blocks.end()].map(|it| D::integer(&mut params, *it));
        let condition = format!("capture = {} AND last_id BETWEEN {first} AND {last}", self.undo_capture_id());
        Query::command(format!("DELETE FROM {} WHERE {condition}", self.journal), params)
    }
}
