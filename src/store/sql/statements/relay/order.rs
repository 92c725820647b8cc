//! The statements that order the rows of a relay which Afterword has not seen arrive.
//!
//! MySQL and SQL Server keep rows in key order, so `migrate` adds `ARRIVAL_COLUMN`. A row has no arrival number if it
//! is older than that column, or if MySQL inserted it without a column list, and so skipped the default. Such rows are
//! ordered by `Relay::creation_order`, and are refused where that leaves two rows of one key undecided.

use super::{is_unmarked, is_unsent, select_id};
use crate::db::sql::{Dialect, Query, join, qualified, quote};
use crate::model::catalog::Column;
use crate::model::relay::ARRIVAL_COLUMN;
use crate::model::system_tables::PolledTable;
use crate::store::sql::statements::table_name;

/// Exists only during `migrate`.
const BACKLOG_TABLE: &str = "__afterword_backlog";

/// The condition that a row has no number yet and is to be sent. It is valid before `migrate` too.
fn awaits_number<D: Dialect>(polled: &PolledTable) -> String {
    let number = polled.table.column_named(polled.number_column());
    let is_unnumbered = number.map_or("1 = 1".into(), |number| format!("{} IS NULL", qualified(number)));
    format!("{is_unnumbered} AND {}", is_unsent::<D>(polled))
}

/// The rows that await a number, as `u`, with `columns` as `c0` and so on, and with:
///
/// - `arrival`, which is 0 in the rows from before `migrate`. These have `is_new` 0, and precede all others.
/// - `created`, the value that orders the rows which have no arrival number.
/// - `key_hash`, which is the same for the rows of one key.
fn unnumbered_rows<D: Dialect>(polled: &PolledTable, columns: &[&Column]) -> String {
    let PolledTable { table, relay, .. } = polled;
    let arrival = match table.column_named(ARRIVAL_COLUMN).filter(|_| relay.numbering.is_some()) {
        Some(column) if D::MAY_SKIP_ARRIVAL => qualified(column),
        Some(column) => format!("coalesce({}, 0)", qualified(column)),
        None => "0".into(),
    };
    let created = relay.order.or(relay.creation_order).map(|column| qualified(&table.columns[column]));
    let key = relay.key.as_ref().map(|key| {
        let column = &table.columns[key.column];
        D::grouping_key(column, &qualified(column), &key.members)
    });
    format!(
        "(SELECT {columns}, {arrival} AS arrival, CASE WHEN {arrival} = 0 THEN 0 ELSE 1 END AS is_new, \
         {created} AS created, {key} AS key_hash FROM {table} AS t WHERE {awaits_number}) u",
        columns = join(columns.iter().enumerate().map(|(at, it)| format!("{} AS c{at}", qualified(it))), ", "),
        created = created.unwrap_or_else(|| format!("CAST(NULL AS {})", D::INTEGER)),
        key = key.as_deref().unwrap_or("0"),
        table = table_name::<D>(table),
        awaits_number = awaits_number::<D>(polled),
    )
}

const SAME_KEY: &str = "PARTITION BY key_hash, is_new";
const LACKS_ARRIVAL: &str = "CASE WHEN arrival > 0 THEN 0 ELSE 1 END";

/// Selects the id of a row that cannot be placed among the others of its key. Returns `None` if there can be none.
pub fn unordered_row<D: Dialect>(polled: &PolledTable) -> Option<Query<D>> {
    let PolledTable { table, relay, .. } = polled;
    let is_serial = |column: usize| table.columns[column].is_serial;
    let id = &table.columns[relay.id];
    if !table.is_clustered || id.kind.is_integer() || relay.order.or(relay.creation_order).is_some_and(is_serial) {
        return None;
    }
    let is_undecided = match relay.order {
        // `relay-order` is the user's word on the order of the existing rows, ties included.
        Some(_) if D::MAY_SKIP_ARRIVAL && relay.numbering.is_some() => "arrival IS NULL AND ties > 1",
        Some(_) => return None,
        // The last case is a time that contradicts the arrival numbers, and so cannot stand in for a missing one.
        None => {
            "lacks_arrival = 1 AND ties > 1 \
             OR needs_time = 1 AND (created IS NULL AND row_count > 1 OR arrival < highest_arrival)"
        }
    };
    let windows = format!(
        "c0, arrival, created, {LACKS_ARRIVAL} AS lacks_arrival, \
         max({LACKS_ARRIVAL}) OVER ({SAME_KEY}) AS needs_time, \
         count(*) OVER ({SAME_KEY}) AS row_count, \
         count(*) OVER ({SAME_KEY}, created) AS ties, \
         max(arrival) OVER ({SAME_KEY} ORDER BY created, arrival ROWS UNBOUNDED PRECEDING) AS highest_arrival"
    );
    let rows = unnumbered_rows::<D>(polled, &[id]);
    Some(select_id(id, "w.c0", &format!("(SELECT {windows} FROM {rows}) w WHERE {is_undecided}")))
}

/// The text after SELECT for the `key` columns of the unnumbered rows in order, when some have no arrival number.
pub(super) fn keys_by_creation<D: Dialect>(polled: &PolledTable, key: &[&Column]) -> String {
    format!(
        "{outputs} FROM (SELECT u.*, max({LACKS_ARRIVAL}) OVER ({SAME_KEY}) AS needs_time FROM {rows}) w \
         ORDER BY is_new, CASE WHEN needs_time = 0 THEN arrival END, created, arrival",
        outputs = join(key.iter().enumerate().map(|(at, column)| D::output(column, &format!("w.c{at}"))), ", "),
        rows = unnumbered_rows::<D>(polled, key),
    )
}

/// PostgreSQL fills a new identity column in storage order, and stores rows wherever deleted ones have left room. The
/// pending rows then exchange their numbers to restore their order. Returns `add_identity` with the statements for that.
pub(super) fn renumber_backlog<D: Dialect>(polled: &PolledTable, add_identity: Vec<String>) -> Vec<String> {
    let PolledTable { table, relay, system_schema } = polled;
    let Some(transaction_order) = D::ROUGH_INSERT_ORDER.filter(|_| !relay.starts_now) else { return add_identity };
    let name = table_name::<D>(table);
    let number = quote(polled.number_column());
    let backlog = D::table(system_schema, BACKLOG_TABLE);
    let has_marker = relay.done.column().is_some_and(|marker| table.column_named(marker).is_some());
    let is_pending = is_unmarked::<D>(polled, "t.").filter(|_| has_marker).unwrap_or("1 = 1".into());
    let created = relay.creation_order.map(|column| qualified(&table.columns[column]));
    // Adding the column rewrites the table, which erases the ages of the rows' transactions, so they are noted first.
    let key = if table.row_key().is_empty() { &[relay.id] } else { table.row_key() };
    let row_key = format!("ROW({})::text", join(table.columns_at(key).into_iter().map(qualified), ", "));
    let note_order = format!(
        "CREATE UNLOGGED TABLE {backlog} AS SELECT row_key, min(n) AS n FROM (SELECT {row_key} AS row_key, \
         row_number() OVER (ORDER BY {order}) AS n FROM {name} AS t WHERE {is_pending}) r GROUP BY row_key",
        order = join(created.into_iter().chain([transaction_order.to_owned()]), ", "),
    );
    let exchange_numbers = format!(
        "WITH ranked AS (SELECT t.{number} AS number, row_number() OVER (ORDER BY t.{number}) AS stored, \
         row_number() OVER (ORDER BY b.n, t.{number}) AS wanted \
         FROM {name} AS t LEFT JOIN {backlog} b ON b.row_key = {row_key} WHERE {is_pending}) \
         UPDATE {name} AS t SET {number} = place.number FROM ranked r JOIN ranked place ON place.stored = r.wanted \
         WHERE t.{number} = r.number AND r.stored <> r.wanted"
    );
    // A deferred constraint that is yet to be checked would make the later changes to the table fail.
    let after = [exchange_numbers, "SET CONSTRAINTS ALL IMMEDIATE".into(), format!("DROP TABLE {backlog}")];
    [note_order].into_iter().chain(add_identity).chain(after).collect()
}
