//! Deletes old events and settled change sets.
//!
//! A store that the user made has no index by time, so it is walked by id, from the oldest row to
//! the first stretch that is young and has nothing to delete.

use jiff::Timestamp;

use super::events::TableSql;
use super::{SqlStore, integer, integers};
use crate::db::sql::{Clauses, Dialect, Driver, MAX_ROW_LOCKS, Query, Session, Workload};
use crate::db::{Access, Deadline, Lock};
use crate::error::Result;
use crate::model::catalog::{GeneratedIds, Table};
use crate::model::system_tables::change_sets::{ChangeSetTables, outbox, sets};
use crate::model::system_tables::{DELIVERIES, SystemTables};
use crate::store::{Prunable, Pruned};
use crate::value::{Kind, Value};

/// All that an idle pass reads.
const FIRST_STEP: usize = 100;
const EVENTS_PER_STEP: usize = MAX_ROW_LOCKS;
/// Each may have thousands of deltas.
const SETS_PER_STEP: usize = 200;

pub async fn prune<D: Driver>(
    database: &SqlStore<D>,
    system_tables: &SystemTables,
    store: Prunable,
    cutoff: Timestamp,
    from: i64,
) -> Result<Pruned> {
    let (table, step) = match (store, &system_tables.outbox, &system_tables.change_sets) {
        (Prunable::Events, Some(outbox), _) => (outbox, EVENTS_PER_STEP),
        (Prunable::ChangeSets, _, Some(changes)) => (&changes.sets, SETS_PER_STEP),
        _ => return Ok(Pruned::default()),
    };
    let step = if from == i64::MIN { FIRST_STEP } else { step };
    let name = name::<D>(table);
    let deadline = Deadline::distant();
    let is_expired = |params: &mut Vec<D::Param>| {
        let is_done = match (store, &system_tables.change_sets) {
            (Prunable::ChangeSets, Some(changes)) => {
                is_set_expired::<D>(params, changes, system_tables.outbox.as_ref(), cutoff)
            }
            (_, changes) => is_event_expired::<D>(params, changes.as_ref(), cutoff),
        };
        // The newest row is all that keeps such a table from giving its id out again.
        match table.generated_ids {
            GeneratedIds::Reused => format!("{is_done} AND t.id < (SELECT max(id) FROM {name})"),
            _ => is_done,
        }
    };

    // A look first, so that an idle pass takes no write lock.
    let mut params = Vec::new();
    let query = format!(
        "t.id, {}, {} FROM {name} t WHERE t.id >= {} ORDER BY t.id",
        D::flag(&is_expired(&mut params)),
        D::flag(&D::is_before(&mut params, "t.created_at", cutoff)),
        D::integer(&mut params, from),
    );
    let look = Query::new(D::select_first(step, &query), params, vec![Kind::BigInt, Kind::Bool, Kind::Bool]);
    let rows = database.run(Access::ConsistentRead, Workload::Delivery, deadline, vec![look]).await?;
    let mut ids: Vec<_> = rows.iter().filter(|row| row[1] == Value::Bool(true)).map(|row| integer(&row[0])).collect();
    let last = rows.get(step - 1).filter(|last| !ids.is_empty() || last[2] != Value::Bool(false));
    let next = last.and_then(|last| integer(&last[0]).checked_add(1));
    if ids.is_empty() {
        return Ok(Pruned { deleted: 0, next });
    }

    let mut session = database.driver().session(Access::Write, Workload::Delivery, deadline).await?;
    // Asked again under their locks, since a replay may have come between.
    let mut params = Vec::new();
    let condition = &format!("{} AND {}", D::in_list(&mut params, "t.id", &ids), is_expired(&mut params));
    let from = &format!("{name} t{}", D::index_hint_for(None));
    let clauses = Clauses { outputs: "t.id", from, condition, order: "t.id", ..Clauses::default() };
    let text = D::locking(&mut params, clauses, Lock::RowAndKey, table.lock_column.as_deref());
    ids = integers(session.query(Query::of_integers(text, params, 1)).await?);
    for query in deletions::<D>(system_tables, store, table, &ids) {
        session.query(query).await?;
    }
    session.commit().await.map(|()| Pruned { deleted: ids.len(), next })
}

fn name<D: Dialect>(table: &Table) -> String {
    D::table(&table.schema, &table.name)
}

/// The condition that the set called `set` can still be undone, or awaits a reviewer.
fn is_open<D: Dialect>(changes: &ChangeSetTables, set: &str) -> String {
    let decision = format!("SELECT decision FROM {} WHERE change_set_id = {set}.id", name::<D>(&changes.terms));
    let [held, partial, undoing, forced] = [sets::HELD, sets::PARTIAL, sets::UNDOING, sets::FORCED];
    format!("{set}.state IN ('{held}', '{partial}', '{undoing}') AND coalesce(({decision}), '') <> '{forced}'")
}

fn is_event_expired<D: Dialect>(
    params: &mut Vec<D::Param>,
    changes: Option<&ChangeSetTables>,
    cutoff: Timestamp,
) -> String {
    let is_live = format!("NOT {}", D::is_set("t.dead"));
    let is_delivered = format!("{is_live} AND {}", D::is_before(params, "t.dispatched_at", cutoff));
    let Some(changes) = changes else { return is_delivered };
    let is_old = D::is_before(params, "t.created_at", cutoff);
    let suppressed = outbox::SUPPRESSED;
    format!(
        "({is_delivered} OR {is_live} AND t.state = '{suppressed}' AND {is_old}) \
         AND (SELECT 1 FROM {} s WHERE s.id = t.change_set_id AND {}) IS NULL",
        name::<D>(&changes.sets),
        is_open::<D>(changes, "s"),
    )
}

fn is_set_expired<D: Dialect>(
    params: &mut Vec<D::Param>,
    changes: &ChangeSetTables,
    outbox: Option<&Table>,
    cutoff: Timestamp,
) -> String {
    let settled_at = format!(
        "coalesce(CASE WHEN t.state = '{}' THEN t.reversed_at END, (SELECT decided_at FROM {} WHERE change_set_id = t.id), \
         t.undo_window_expires_at)",
        sets::UNDONE,
        name::<D>(&changes.terms),
    );
    // With `undo-stack`, an older set is undone past the tokens that this one's reversal left.
    let older =
        format!("1 FROM {} s WHERE s.id + 0 < t.id AND {}", name::<D>(&changes.sets), is_open::<D>(changes, "s"));
    let older = D::select_first(1, &older);
    let mut condition = format!(
        "NOT ({}) AND {} AND (t.reversed_at IS NULL OR ({older}) IS NULL)",
        is_open::<D>(changes, "t"),
        D::is_before(params, &settled_at, cutoff),
    );
    if let Some(outbox) = outbox {
        let event = D::select_first(1, &format!("1 FROM {} e WHERE e.change_set_id = t.id", name::<D>(outbox)));
        condition += &format!(" AND ({event}) IS NULL");
    }
    condition
}

/// The rows, and what the bookkeeping has on them.
fn deletions<D: Dialect>(system_tables: &SystemTables, store: Prunable, table: &Table, ids: &[i64]) -> Vec<Query<D>> {
    let delete = |from: String, column: &str, rest: &dyn Fn(&mut Vec<D::Param>) -> String| {
        let mut params = Vec::new();
        let is_key = matches!(column, "id" | "event_id");
        let delete =
            D::delete("d", &format!("{from} AS d{}", if is_key { D::index_hint_for(None) } else { String::new() }));
        let text = format!("{delete} WHERE {}{}", D::in_list(&mut params, column, ids), rest(&mut params));
        Query::command(text, params)
    };
    let all = |table: &Table, column| delete(name::<D>(table), column, &|_| String::new());
    if let (Prunable::ChangeSets, Some(ChangeSetTables { deltas, terms, reversals, .. })) =
        (store, &system_tables.change_sets)
    {
        let mut params = Vec::new();
        let own =
            format!("SELECT id FROM {} WHERE {}", name::<D>(deltas), D::in_list(&mut params, "change_set_id", ids));
        let text =
            format!("DELETE FROM {} WHERE {}", name::<D>(reversals), D::in_subquery(&mut params, "delta_id", &own));
        let reversals = Query::command(text, params);
        return vec![reversals, all(deltas, "change_set_id"), all(terms, "change_set_id"), all(table, "id")];
    }
    // A waiting one goes when its dispatcher finds the row gone, and passes the turn on to its key's next.
    let finished = delete(D::table(&table.schema, DELIVERIES.name), "event_id", &|params| {
        format!(" AND state = 'accepted' AND {}", TableSql::<D>::of_outbox(table).is_own(params))
    });
    let mut queries = vec![all(table, "id"), finished];
    if let Some((claims, _)) = system_tables.change_sets.as_ref().and_then(|changes| changes.delivery.as_ref()) {
        // A claim links an event with its compensation, and lasts as long as either.
        let [event, compensation] = ["event_id", "compensated_by"].map(|id| {
            format!(
                " AND (SELECT 1 FROM {} t{} WHERE t.id = d.{id}) IS NULL",
                name::<D>(table),
                D::index_hint_for(None)
            )
        });
        let spent = |column| delete(name::<D>(claims), column, &|_| [&*event, &compensation].concat());
        queries.extend(["event_id", "compensated_by"].map(spent));
    }
    queries
}
