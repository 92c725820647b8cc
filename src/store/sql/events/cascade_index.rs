//! The cascade indexes' table. An entry has a row there for each of its parents, and its values are in the first.

use std::ops::RangeInclusive;
use std::sync::Arc;

use super::journal::BYTES_PER_STATEMENT;
use super::statements::{integer as integer_column, text};
use super::{SqlOutbox, commit_after};
use crate::db::Access;
use crate::db::sql::{Driver, Query, join};
use crate::error::Result;
use crate::model::system_tables::CASCADES;
use crate::store::IndexWrite;
use crate::store::sql::integer;
use crate::value::{Kind, Row, Value};

const ENTRIES_PER_STATEMENT: usize = 1000;
const ROWS_PER_DELETE: usize = 5000;

impl<D: Driver> SqlOutbox<D> {
    fn is_index(&self, params: &mut Vec<D::Param>, index: i64) -> String {
        format!("capture = {} AND index_id = {}", self.capture_id(), D::integer(params, index))
    }

    /// The writes are in the order of their keys, with none twice.
    pub(super) fn index_statements(&self, writes: &[Arc<IndexWrite>]) -> Vec<Query<D>> {
        let mut queries = Vec::new();
        for mut writes in writes.chunk_by(|a, b| a.key.index == b.key.index) {
            while !writes.is_empty() {
                let mut bytes = 0;
                let fits = |write: &&Arc<IndexWrite>| {
                    bytes += write.entry.as_ref().map_or(0, |entry| entry.row.len());
                    bytes <= BYTES_PER_STATEMENT / 2
                };
                let (batch, rest) =
                    writes.split_at(writes.iter().take(ENTRIES_PER_STATEMENT).take_while(fits).count().max(1));
                queries.push(self.entry_deletion(batch));
                queries.extend(self.entry_insertion(batch));
                writes = rest;
            }
        }
        queries
    }

    fn entry_deletion(&self, writes: &[Arc<IndexWrite>]) -> Query<D> {
        let mut params = Vec::new();
        let is_index = self.is_index(&mut params, writes[0].key.index);
        let ids = join(writes.iter().map(|write| D::text(&mut params, &write.key.row)), ", ");
        Query::command(format!("DELETE FROM {} WHERE {is_index} AND row_id IN ({ids})", self.sql.cascades), params)
    }

    fn entry_insertion(&self, writes: &[Arc<IndexWrite>]) -> Option<Query<D>> {
        let capture = self.capture_id();
        let mut rows = Vec::<Row>::new();
        for (key, entry) in writes.iter().filter_map(|write| Some((&write.key, write.entry.as_ref()?))) {
            for (at, &parent) in entry.parents.iter().enumerate() {
                let values = Value::optional_text((at == 0).then_some(&*entry.row));
                rows.push(vec![
                    Value::Int(capture),
                    Value::Int(key.index),
                    Value::text(&*key.row),
                    Value::Int(parent),
                    values,
                ]);
            }
        }
        let integer = &integer_column();
        let text = &text();
        let names = [CASCADES.key, "capture, index_id, row_id, parent, cells"];
        (!rows.is_empty())
            .then(|| Self::insertion(&self.sql.cascades, names, &[integer, integer, text, integer, text], &rows))
    }

    pub(super) async fn read_children(&self, index: i64, parent: i64, limit: usize) -> Result<Vec<(String, String)>> {
        let mut params = Vec::new();
        let table = &self.sql.cascades;
        let query = format!(
            "t.row_id, coalesce(t.cells, (SELECT e.cells FROM {table} e WHERE e.capture = t.capture \
               AND e.index_id = t.index_id AND e.row_id = t.row_id AND e.cells IS NOT NULL)) \
             FROM {table} AS t{} WHERE {} AND parent = {} ORDER BY t.row_id",
            D::index_hint_for(Some(&CASCADES.indexes[0].name(CASCADES.name))),
            self.is_index(&mut params, index),
            D::integer(&mut params, parent),
        );
        let rows = self.read(Query::new(D::select_first(limit, &query), params, vec![Kind::Text; 2])).await?;
        let text = |cell: &Value| cell.clone().into_text().unwrap_or_default();
        Ok(rows.iter().map(|row| (text(&row[0]), text(&row[1]))).collect())
    }

    /// Deletes some entries of the indexes with these ids. Says whether there were any.
    pub(super) async fn delete_entries(&self, indexes: RangeInclusive<i64>) -> Result<bool> {
        let mut params = Vec::new();
        let table = &self.sql.cascades;
        let [first, last] = [indexes.start(), indexes.end()].map(|id| D::integer(&mut params, *id));
        let query = format!(
            "index_id, row_id FROM {table} t WHERE capture = {} AND index_id BETWEEN {first} AND {last} \
             ORDER BY capture, index_id, row_id",
            self.capture_id(),
        );
        let rows = self
            .read(Query::new(D::select_first(ROWS_PER_DELETE, &query), params, vec![Kind::BigInt, Kind::Text]))
            .await?;
        let mut deletions = Vec::new();
        for last in rows.chunk_by(|a, b| a[0] == b[0]).filter_map(<[Row]>::last) {
            let mut params = Vec::new();
            let is_index = self.is_index(&mut params, integer(&last[0]));
            let last = D::text(&mut params, &last[1].as_text().unwrap_or_default());
            deletions.push(Query::<D>::command(
                format!("DELETE FROM {table} WHERE {is_index} AND row_id <= {last}"),
                params,
            ));
        }
        if !rows.is_empty() {
            commit_after(self.session(Access::Write).await?, deletions).await?;
        }
        Ok(!rows.is_empty())
    }
}
