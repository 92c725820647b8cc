//! Tells apart the rows of a relayed SQLite table that get the same id, one after the other.
//!
//! Without `AUTOINCREMENT`, a new row's id follows the highest that is left. So whenever the highest row is deleted,
//! an epoch begins for the ids above those that remain. The rows that remain keep theirs.

use crate::db::NO_ID;
use crate::db::sql::{Dialect, Query, quote, relay};
use crate::model::stores::{Polled, REUSED_IDS};

pub struct ReusedIds {
    store: String,
    /// The relayed table's, as a literal.
    name: String,
    /// An expression for the table's highest id.
    highest: String,
    id: String,
}

impl ReusedIds {
    /// `None` unless the table gives ids out again.
    pub fn of<D: Dialect>(polled: &Polled) -> Option<Self> {
        let id = quote(polled.number());
        polled.relay.reuses_ids(&polled.table).then(|| Self {
            store: D::table(&polled.home, REUSED_IDS.name),
            name: D::literal(&polled.table.full_name()),
            highest: format!("coalesce((SELECT max({id}) FROM {}), {NO_ID})", relay::table::<D>(polled)),
            id,
        })
    }

    /// An expression for the epoch of the row `t`. It is NULL if no row had its id before.
    pub fn epoch(&self) -> String {
        let Self { store, name, id, .. } = self;
        format!("(SELECT max(e.epoch) FROM {store} e WHERE e.name = {name} AND e.after_id < t.{id})")
    }

    /// To follow a statement that may have deleted these rows.
    pub fn after_deleting<D: Dialect>(&self, ids: &[i64]) -> [Query<D>; 2] {
        let Self { store, name, highest, .. } = self;
        let latest = format!("(SELECT coalesce(max(epoch), 0) FROM {store} WHERE name = {name})");
        let mut params = Vec::new();
        let last = D::integer(&mut params, ids.iter().copied().max().unwrap_or(NO_ID));
        let insertion = format!(
            "INSERT INTO {store} (name, epoch, after_id) \
             SELECT {name}, max({latest} + 1, {} * 1000), {highest} WHERE {highest} < {last}",
            D::NOW_MILLIS,
        );
        let pruning = format!("DELETE FROM {store} WHERE name = {name} AND after_id >= {highest} AND epoch < {latest}");
        [Query::command(insertion, params), Query::command(pruning, Vec::new())]
    }
}
