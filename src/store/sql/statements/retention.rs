//! The statements that find and delete expired events and change sets.

use jiff::Timestamp;

use super::{TableSql, table_name};
use crate::db::Lock;
use crate::db::sql::typed::{Typed, from_row};
use crate::db::sql::{Clauses, Dialect, Query};
use crate::model::catalog::{GeneratedIds, Table};
use crate::model::system_tables::change_sets::ChangeSetTables;
use crate::model::system_tables::change_sets::outbox::SUPPRESSED;
use crate::model::system_tables::change_sets::sets::{FORCED, HELD, PARTIAL, UNDOING, UNDONE};
use crate::model::system_tables::{DELIVERIES, SystemTables};
use crate::store::Prunable;

pub struct Retention<'a> {
    pub system_tables: &'a SystemTables,
    pub kind: Prunable,
    /// The outbox or the table of change sets, according to `kind`.
    pub table: &'a Table,
    pub cutoff: Timestamp,
}

/// The flags are NULL if a timestamp that they compare is.
pub struct ScannedRow {
    pub id: i64,
    pub is_expired: Option<bool>,
    pub is_old: Option<bool>,
}

from_row!(ScannedRow { id, is_expired, is_old });

/// The condition that the change set with the alias `set` can still be undone, or awaits a reviewer.
fn is_open<D: Dialect>(changes: &ChangeSetTables, set: &str) -> String {
    let decision = format!("SELECT decision FROM {} WHERE change_set_id = {set}.id", table_name::<D>(&changes.terms));
    format!("{set}.state IN ('{HELD}', '{PARTIAL}', '{UNDOING}') AND coalesce(({decision}), '') <> '{FORCED}'")
}

impl Retention<'_> {
    pub fn scan<D: Dialect>(&self, from: i64, limit: usize) -> Typed<D, ScannedRow> {
        let mut params = Vec::new();
        let query = format!(
            "t.id, {is_expired}, {is_old} FROM {table} t WHERE t.id >= {from} ORDER BY t.id",
            is_expired = D::flag(&self.is_expired::<D>(&mut params)),
            is_old = D::flag(&D::is_before(&mut params, "t.created_at", self.cutoff)),
            table = table_name::<D>(self.table),
            from = D::integer(&mut params, from),
        );
        Typed::first(limit, query, params)
    }

    /// Locks and selects those of the rows that are still expired.
    pub fn lock_expired<D: Dialect>(&self, ids: &[i64]) -> Typed<D, i64> {
        let mut params = Vec::new();
        let condition = &format!("{} AND {}", D::in_list(&mut params, "t.id", ids), self.is_expired::<D>(&mut params));
        let from = &format!("{} t{}", table_name::<D>(self.table), D::index_hint_for(None));
        let clauses = Clauses { outputs: "t.id", from, condition, order: "t.id", ..Clauses::default() };
        Typed::new(D::locking(&mut params, clauses, Lock::RowAndKey, self.table.lock_column.as_deref()), params)
    }

    fn is_expired<D: Dialect>(&self, params: &mut Vec<D::Param>) -> String {
        let condition = match (self.kind, &self.system_tables.change_sets) {
            (Prunable::ChangeSets, Some(changes)) => self.is_set_expired::<D>(params, changes),
            _ => self.is_event_expired::<D>(params),
        };
        if self.table.generated_ids != GeneratedIds::Reused {
            return condition;
        }
        // Keep the newest row, or the table would issue its id again.
        format!("{condition} AND t.id < (SELECT max(id) FROM {})", table_name::<D>(self.table))
    }

    fn is_event_expired<D: Dialect>(&self, params: &mut Vec<D::Param>) -> String {
        let is_live = format!("NOT {}", D::is_set("t.dead"));
        let is_delivered = format!("{is_live} AND {}", D::is_before(params, "t.dispatched_at", self.cutoff));
        let Some(changes) = &self.system_tables.change_sets else { return is_delivered };
        format!(
            "({is_delivered} OR {is_live} AND t.state = '{SUPPRESSED}' AND {is_old}) \
             AND (SELECT 1 FROM {sets} s WHERE s.id = t.change_set_id AND {is_open}) IS NULL",
            is_old = D::is_before(params, "t.created_at", self.cutoff),
            sets = table_name::<D>(&changes.sets),
            is_open = is_open::<D>(changes, "s"),
        )
    }

    fn is_set_expired<D: Dialect>(&self, params: &mut Vec<D::Param>, changes: &ChangeSetTables) -> String {
        let [sets, terms] = [&changes.sets, &changes.terms].map(table_name::<D>);
        let settled_at = format!(
            "coalesce(CASE WHEN t.state = '{UNDONE}' THEN t.reversed_at END, \
             (SELECT decided_at FROM {terms} WHERE change_set_id = t.id), t.undo_window_expires_at)"
        );
        // With `undo-stack`, undoing an older set has to get past the version tokens that this set's undo left.
        let older_open_set = format!("1 FROM {sets} s WHERE s.id + 0 < t.id AND {}", is_open::<D>(changes, "s"));
        let mut condition = format!(
            "NOT ({is_open}) AND {is_old} AND (t.reversed_at IS NULL OR ({older_open_set}) IS NULL)",
            is_open = is_open::<D>(changes, "t"),
            is_old = D::is_before(params, &settled_at, self.cutoff),
            older_open_set = D::select_first(1, &older_open_set),
        );
        if let Some(outbox) = self.system_tables.outbox.as_ref().map(table_name::<D>) {
            let event = D::select_first(1, &format!("1 FROM {outbox} e WHERE e.change_set_id = t.id"));
            condition += &format!(" AND ({event}) IS NULL");
        }
        condition
    }

    /// Deletes the rows, and the rows of other system tables that refer to them.
    pub fn delete_expired<D: Dialect>(&self, ids: &[i64]) -> Vec<Query<D>> {
        let delete = |table: String, column: &str, and: &dyn Fn(&mut Vec<D::Param>) -> String| {
            let mut params = Vec::new();
            let hint = if matches!(column, "id" | "event_id") { D::index_hint_for(None) } else { String::new() };
            let delete = D::delete("d", &format!("{table} AS d{hint}"));
            let is_listed = D::in_list(&mut params, column, ids);
            Query::command(format!("{delete} WHERE {is_listed}{}", and(&mut params)), params)
        };
        let delete_all = |table: &Table, column| delete(table_name::<D>(table), column, &|_| String::new());
        let change_sets = self.system_tables.change_sets.as_ref();
        if let (Prunable::ChangeSets, Some(ChangeSetTables { deltas, terms, reversals, .. })) = (self.kind, change_sets)
        {
            let mut params = Vec::new();
            let is_listed = D::in_list(&mut params, "change_set_id", ids);
            let own_deltas = format!("SELECT id FROM {} WHERE {is_listed}", table_name::<D>(deltas));
            let is_own = D::in_subquery(&mut params, "delta_id", &own_deltas);
            let reversals =
                Query::command(format!("DELETE FROM {} WHERE {is_own}", table_name::<D>(reversals)), params);
            let [deltas, terms] = [deltas, terms].map(|table| delete_all(table, "change_set_id"));
            return vec![reversals, deltas, terms, delete_all(self.table, "id")];
        }
        // A waiting delivery is left to its scheduler, which finds the event gone and makes the key's next one due.
        let accepted = delete(D::table(&self.table.schema, DELIVERIES.name), "event_id", &|params| {
            format!(" AND state = 'accepted' AND {}", TableSql::<D>::for_outbox(self.table).is_own_delivery(params))
        });
        let mut queries = vec![delete_all(self.table, "id"), accepted];
        if let Some((claims, _)) = change_sets.and_then(|changes| changes.delivery.as_ref()) {
            // A claim ties an event to its compensation, and is kept until both are deleted.
            let outbox = format!("{} t{}", table_name::<D>(self.table), D::index_hint_for(None));
            let columns = ["event_id", "compensated_by"];
            let are_gone = columns.map(|id| format!(" AND (SELECT 1 FROM {outbox} WHERE t.id = d.{id}) IS NULL"));
            queries.extend(columns.map(|column| delete(table_name::<D>(claims), column, &|_| are_gone.concat())));
        }
        queries
    }
}
