//! The statements of a relay's `RowCheck`s. Each selects the id of one row that fails, and is valid before `migrate`.

use super::{is_unsent, order, select_id};
use crate::db::sql::{Dialect, Query, qualified};
use crate::model::relay::{DoneMarker, Relay, RowCheck};
use crate::model::system_tables::PolledTable;
use crate::store::sql::statements::table_name;

/// Returns `None` if no row can fail the check.
pub fn failing_row<D: Dialect>(polled: &PolledTable, check: &RowCheck) -> Option<Query<D>> {
    let condition = match check {
        RowCheck::Order => return order::unordered_row(polled),
        RowCheck::MarkerValues => has_unexplained_marker::<D>(polled)?,
        RowCheck::UnnamedMarker(other) | RowCheck::FormerMarker(other) => {
            let other = PolledTable { relay: Relay { done: other.clone(), ..polled.relay.clone() }, ..polled.clone() };
            format!("{} AND NOT ({})", is_unsent::<D>(polled), is_unsent::<D>(&other))
        }
    };
    Some(row_where(polled, &condition, Vec::new()))
}

/// `RowCheck::MarkerValues` for the pending rows with these numbers.
pub fn unexplained_marker_among<D: Dialect>(polled: &PolledTable, numbers: &[i64]) -> Option<Query<D>> {
    // A time that is not NULL is never pending.
    let condition =
        has_unexplained_marker::<D>(polled).filter(|_| !matches!(polled.relay.done, DoneMarker::Time(_)))?;
    let number = qualified(polled.table.column_named(polled.number_column())?);
    let mut params = Vec::new();
    let is_listed = D::in_list(&mut params, &number, numbers);
    Some(row_where(polled, &format!("{is_listed} AND {condition}"), params))
}

fn has_unexplained_marker<D: Dialect>(polled: &PolledTable) -> Option<String> {
    let marker = qualified(polled.table.column_named(polled.relay.done.column()?)?);
    let is_word = D::is_word(&marker)?;
    let is_unsent = is_unsent::<D>(polled);
    match polled.relay.done {
        DoneMarker::Time(_) => Some(format!("{marker} IS NOT NULL AND {marker} IS NOT TRUE")),
        DoneMarker::UndeclaredTime(_) => Some(format!("{is_unsent} AND {is_word}")),
        DoneMarker::Flag(_) => Some(format!("{is_unsent} AND {is_word} AND lower({marker}) NOT IN ('f', 'false')")),
        DoneMarker::Number(_) | DoneMarker::Status(_) | DoneMarker::Delete | DoneMarker::Absent => None,
    }
}

fn row_where<D: Dialect>(polled: &PolledTable, condition: &str, params: Vec<D::Param>) -> Query<D> {
    let id = &polled.table.columns[polled.relay.id];
    let rows = format!("{} AS t WHERE {condition}", table_name::<D>(&polled.table));
    Query { params, ..select_id(id, &qualified(id), &rows) }
}
