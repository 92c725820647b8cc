//! The statements on the table of dispositions. Each row is about the events of one *bucket* of consecutive ids, so that
//! an event's rows are found by their key.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{TableSql, bigint_column, text_column};
use crate::db::sql::typed::{Typed, from_json_cell, from_row};
use crate::db::sql::{Dialect, Query};
use crate::store::{Disposition, IdRanges, Millis};
use crate::value::{Row, Value};

/// The ids in a bucket. Stored rows depend on it.
pub const BUCKET: i64 = 1024;
/// A newer row is not pruned, since its event may have been written after its bucket was found empty.
const MIN_AGE: Millis = 10_000;

/// Each entry has a disposition, the slots of its sinks, and its events as offsets in the bucket.
#[derive(Default, Serialize, Deserialize)]
pub struct Entries(pub Vec<(Disposition, IdRanges, IdRanges)>);

pub struct DispositionRow {
    pub bucket: i64,
    pub at: Millis,
    pub discarded_by: Option<String>,
    pub entries: Entries,
}

from_json_cell!(Entries);
from_row!(DispositionRow { bucket, at, discarded_by, entries });

pub fn bucket_of(id: i64) -> i64 {
    id.div_euclid(BUCKET)
}

impl<D: Dialect> TableSql<D> {
    /// Each row has a bucket and the JSON of its `Entries`.
    pub fn insert_dispositions(&self, rows: &[Row], discarded_by: Option<&str>, nonce: i64) -> Query<D> {
        let mut params = Vec::new();
        let text = format!(
            "INSERT INTO {table} (capture, bucket, recorded_ms, nonce, discarded_by, entries) \
             SELECT {capture}, c0, {now}, {nonce}, {by}, c1 FROM {rows} m",
            table = self.dispositions,
            capture = self.capture_id(),
            now = D::NOW_MILLIS,
            nonce = D::integer(&mut params, nonce),
            by = D::value(&mut params, &text_column(), &Value::optional_text(discarded_by)),
            rows = D::many_rows(&mut params, &[&bigint_column(), &text_column()], rows),
        );
        Query::command(text, params)
    }

    /// The text after FROM for this event table's dispositions, as `p`. It ends in a condition.
    fn own_dispositions(&self) -> String {
        format!("{} p WHERE p.capture = {}", self.dispositions, self.capture_id())
    }

    pub fn dispositions_in(&self, buckets: &[i64], only_discards: bool) -> Typed<D, DispositionRow> {
        let mut params = Vec::new();
        let text = format!(
            "SELECT bucket, recorded_ms, discarded_by, entries FROM {own} AND {is_listed}{is_discard} \
             ORDER BY bucket, recorded_ms",
            own = self.own_dispositions(),
            is_listed = D::in_list(&mut params, "bucket", buckets),
            is_discard = if only_discards { " AND discarded_by IS NOT NULL" } else { "" },
        );
        Typed::new(text, params)
    }

    pub fn last_discarded_bucket(&self, from: i64) -> Typed<D, i64> {
        let mut params = Vec::new();
        let query = format!(
            "bucket FROM {own} AND bucket >= {from} AND discarded_by IS NOT NULL ORDER BY capture DESC, bucket DESC",
            own = self.own_dispositions(),
            from = D::integer(&mut params, from),
        );
        Typed::first(1, query, params)
    }

    pub fn first_bucket(&self, from: i64) -> Typed<D, i64> {
        let mut params = Vec::new();
        let from = D::integer(&mut params, from);
        Typed::first(
            1,
            format!("bucket FROM {} AND bucket >= {from} ORDER BY capture, bucket", self.own_dispositions()),
            params,
        )
    }

    /// Selects those of the buckets that have dispositions, but no stored event.
    pub fn empty_buckets(&self, buckets: Range<i64>) -> Typed<D, i64> {
        let mut params = Vec::new();
        let Self { by_id, id, journal, .. } = self;
        let ranges =
            buckets.map(|bucket| [bucket, bucket.saturating_mul(BUCKET), bucket.saturating_mul(BUCKET) | (BUCKET - 1)]);
        let mut text = format!(
            "SELECT k.c0 FROM {ranges} k WHERE ({disposition}) IS NOT NULL AND ({event}) IS NULL",
            ranges = D::integer_rows(&mut params, ranges),
            disposition = D::select_first(1, &format!("1 FROM {} AND p.bucket = k.c0", self.own_dispositions())),
            event = D::select_first(1, &format!("1 FROM {by_id} WHERE {id} BETWEEN k.c1 AND k.c2 ORDER BY {id}")),
        );
        if self.is_retry_store() {
            let blocks = format!("{journal} b WHERE b.capture = {} AND b.last_id >= k.c1", self.capture_id());
            let first = D::select_first(1, &format!("b.first_id FROM {blocks} ORDER BY b.capture, b.last_id"));
            text += &format!(" AND coalesce(({first}), {}) > k.c2", i64::MAX);
        }
        Typed::new(text, params)
    }

    pub fn delete_dispositions(&self, buckets: &[i64]) -> Query<D> {
        let mut params = Vec::new();
        let text = format!(
            "DELETE FROM {table} WHERE capture = {capture} AND {is_listed} AND recorded_ms < ({now}) - {MIN_AGE}",
            table = self.dispositions,
            capture = self.capture_id(),
            is_listed = D::in_list(&mut params, "bucket", buckets),
            now = D::NOW_MILLIS,
        );
        Query::command(text, params)
    }
}
