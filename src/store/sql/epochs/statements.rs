//! The statements on a table's epochs, and those that find and move its ids when an epoch begins.

use jiff::Timestamp;

use super::transition::{Boundary, NewEpoch, Restarted};
use super::{Identity, LatestEpoch, Observation, TrackedTable};
use crate::db::Lock;
use crate::db::sql::typed::{AnyText, Lenient, Typed, from_row};
use crate::db::sql::{Clauses, Dialect, MAX_ROW_LOCKS, NewRows, Probe, Query, Upsert, join, qualified, quote};
use crate::model::catalog::Column;
use crate::store::sql::statements::{TableSql, table_name};
use crate::store::{Divergence, Epoch, Millis};

from_row!(Identity { server => AnyText::or_empty, epochs_table => AnyText::or_empty, table => AnyText::or_empty });
from_row!(Observation {
    identity, started_at => |Lenient(time)| time, generated => |Lenient(id)| id, now, latest,
    has_reused_id => |()| false,
});
from_row!(LatestEpoch {
    number, server, origin, table, id_column, recorded, recorded_at, fingerprint,
    is_blocked => |error: Option<String>| error.is_some(),
});
from_row!(Epoch { number, began_at, after_id, max_id, divergence => divergence, error });

/// Selects an id that an application may have chosen, and that on SQLite need not be an integer.
type IdQuery<D> = Typed<D, Lenient<i64>>;

fn divergence((lost_id, has_diverged): (Option<i64>, bool)) -> Option<Divergence> {
    has_diverged.then(|| lost_id.map_or(Divergence::Possible, Divergence::LostThrough))
}

fn timestamp(time: Millis) -> Timestamp {
    Timestamp::from_millisecond(time).unwrap_or_default()
}

// The table of epochs. `probes` are those of the tracked table and of the table of epochs.
impl<D: Dialect> TrackedTable<D> {
    fn is_own_epoch(&self) -> String {
        format!("name = {}", D::literal(&self.name))
    }

    /// Selects the identity, the last generated id and the time.
    pub fn identify(&self, [probe, epochs]: &[Probe; 2]) -> Typed<D, (Identity, Lenient<i64>, Millis)> {
        let Probe { server, table, last_id, .. } = probe;
        Typed::new(format!("SELECT {server}, {}, {table}, {last_id}, {}", epochs.table, D::NOW_MILLIS), Vec::new())
    }

    /// Also selects 1 if a pending row has the recorded id, and the suggested fix if row security may hide rows.
    pub fn observe(&self, [probe, epochs]: &[Probe; 2]) -> Typed<D, (Observation, Option<i64>, Option<String>)> {
        let Probe { server, table, started_at, last_id, row_security_fix } = probe;
        // Nothing has been sent since the ids restarted, so only a pending row can be a new one.
        let is_pending = self.sql().filter(|_| self.fingerprint.is_some()).map_or("NULL".into(), |sql| {
            let TableSql { by_id, id, is_pending, .. } = sql;
            format!("({})", D::select_first(1, &format!("1 FROM {by_id} WHERE {id} = e.recorded_id AND {is_pending}")))
        });
        let text = format!(
            "SELECT {server}, {epochs_table}, {table}, {started_at}, {last_id}, {now}, \
               e.epoch, e.server, e.origin, e.table_id, e.id_column, e.recorded_id, e.recorded_ms, e.fingerprint, \
               e.error, {is_pending}, {row_security_fix} \
             FROM {epochs} e WHERE {is_own} AND e.epoch = (SELECT max(epoch) FROM {epochs} WHERE {is_own})",
            epochs_table = epochs.table,
            now = D::NOW_MILLIS,
            epochs = self.epochs,
            is_own = self.is_own_epoch(),
        );
        Typed::new(text, Vec::new())
    }

    pub fn list_epochs(&self) -> Typed<D, Epoch> {
        let outputs = "epoch, began_ms, after_id, max_id, lost_id, diverged, error";
        let is_own = self.is_own_epoch();
        Typed::new(format!("SELECT {outputs} FROM {} WHERE {is_own} ORDER BY epoch", self.epochs), Vec::new())
    }

    pub fn lock_epochs(&self) -> Query<D> {
        let mut params = Vec::new();
        let from = &format!("{} t", self.epochs);
        let clauses =
            Clauses { outputs: "1", from, condition: &self.is_own_epoch(), order: "epoch", ..Clauses::default() };
        Query::of_integers(D::locking(&mut params, clauses, Lock::Row, Some("diverged")), params, 1)
    }

    pub fn insert_epoch(&self, epoch: &NewEpoch) -> Query<D> {
        let mut params = Vec::new();
        let texts = [&self.name, epoch.server, epoch.origin, epoch.table, &self.id_column];
        let texts = texts.map(|text| D::text(&mut params, text)).join(", ");
        let numbers = [epoch.number, epoch.now, epoch.after_id, epoch.max_id, epoch.recorded, epoch.now];
        let numbers = numbers.map(|number| D::integer(&mut params, number)).join(", ");
        let lost = match epoch.divergence {
            Some(Divergence::LostThrough(id)) => D::integer(&mut params, id),
            _ => "NULL".into(),
        };
        let fingerprint = epoch.fingerprint.as_ref().map_or("NULL".into(), |text| D::text(&mut params, text));
        let diverged = D::boolean(epoch.divergence.is_some());
        let text = D::upsert(&Upsert {
            table: &self.epochs,
            key: "name, epoch",
            columns: "name, server, origin, table_id, id_column, epoch, began_ms, after_id, max_id, recorded_id, \
                      recorded_ms, lost_id, fingerprint, diverged",
            rows: NewRows::One(&format!("{texts}, {numbers}, {lost}, {fingerprint}, {diverged}")),
            changes: None,
        });
        Query::command(text, params)
    }

    pub fn update_epoch(&self, epoch: i64, column: &str, value: &str, recorded_at: Millis) -> Query<D> {
        let mut params = Vec::new();
        let value = D::text(&mut params, value);
        let [recorded_at, epoch] = [recorded_at, epoch].map(|number| D::integer(&mut params, number));
        let condition = format!("{} AND epoch = {epoch}", self.is_own_epoch());
        let text =
            format!("UPDATE {} SET {column} = {value}, recorded_ms = {recorded_at} WHERE {condition}", self.epochs);
        Query::command(text, params)
    }

    pub fn raise_recorded_id(&self, epoch: i64, id: i64, fingerprint: Option<&str>) -> Query<D> {
        let mut params = Vec::new();
        let [epoch, id] = [epoch, id].map(|number| D::integer(&mut params, number));
        let text = format!(
            "UPDATE {epochs} SET recorded_id = {id}, recorded_ms = {now}, fingerprint = {fingerprint} \
             WHERE {is_own} AND epoch = {epoch} AND recorded_id < {id}",
            epochs = self.epochs,
            now = D::NOW_MILLIS,
            fingerprint = fingerprint.map_or("NULL".into(), |text| D::text(&mut params, text)),
            is_own = self.is_own_epoch(),
        );
        Query::command(text, params)
    }
}

// The tracked table. `ended_at` is when the last epoch ended, and `recorded` is its highest recorded id.
impl<D: Dialect> TrackedTable<D> {
    fn id(&self) -> String {
        format!("t.{}", quote(&self.id_column))
    }

    fn is_stored_before(&self, params: &mut Vec<D::Param>, time: Millis) -> String {
        D::is_before(params, self.stored_at.as_deref().unwrap_or("NULL"), timestamp(time))
    }

    fn highest_id_where(&self, condition: &str, params: Vec<D::Param>) -> IdQuery<D> {
        let id = self.id();
        let table = table_name::<D>(&self.table);
        Typed::first(1, format!("{id} FROM {table} t WHERE {condition} ORDER BY {id} DESC"), params)
    }

    pub fn highest_id_below(&self, limit: i64) -> IdQuery<D> {
        let mut params = Vec::new();
        self.highest_id_where(&format!("{} < {}", self.id(), D::integer(&mut params, limit)), params)
    }

    /// Selects the lowest id, up to `highest`, that is above the last one which the generator has issued.
    pub fn first_id_above_generator(&self, Probe { last_id, .. }: &Probe, highest: i64) -> Typed<D, i64> {
        let mut params = Vec::new();
        let id = self.id();
        let table = table_name::<D>(&self.table);
        let highest = D::integer(&mut params, highest);
        Typed::first(
            1,
            format!("{id} FROM {table} t WHERE {id} > {last_id} AND {id} <= {highest} ORDER BY {id}"),
            params,
        )
    }

    /// The condition that a row is unrecorded, and was not stored before the last epoch ended.
    fn is_new(&self, params: &mut Vec<D::Param>, sql: &TableSql<D>, recorded: i64, ended_at: Millis) -> String {
        let stored_at = self.stored_at.as_deref().unwrap_or("NULL");
        let recorded = D::integer(params, recorded);
        format!(
            "{} > {recorded} AND ({stored_at} IS NULL OR NOT ({}))",
            sql.id,
            self.is_stored_before(params, ended_at)
        )
    }

    pub fn first_new_id(&self, sql: &TableSql<D>, recorded: i64, ended_at: Millis) -> IdQuery<D> {
        let mut params = Vec::new();
        sql.first_pending_id_where(&self.is_new(&mut params, sql, recorded, ended_at), params)
    }

    pub fn highest_old_id(&self, sql: &TableSql<D>, below: i64, recorded: i64, ended_at: Millis) -> IdQuery<D> {
        let mut params = Vec::new();
        let below = D::integer(&mut params, below);
        let is_new = self.is_new(&mut params, sql, recorded, ended_at);
        self.highest_id_where(&format!("{} < {below} AND NOT ({} AND {is_new})", sql.id, sql.is_pending), params)
    }

    fn is_restarted(&self, params: &mut Vec<D::Param>, restarted: Restarted) -> String {
        match restarted {
            Restarted::Through(id) => format!("{} <= {}", self.id(), D::integer(params, id)),
            Restarted::StoredBetween(start, end) => {
                format!("NOT ({}) AND {}", self.is_stored_before(params, start), self.is_stored_before(params, end))
            }
        }
    }

    pub fn first_restarted_id(&self, sql: &TableSql<D>, recorded: i64, restarted: Restarted) -> IdQuery<D> {
        let mut params = Vec::new();
        let recorded = D::integer(&mut params, recorded);
        let is_restarted = self.is_restarted(&mut params, restarted);
        sql.first_pending_id_where(&format!("{} <= {recorded} AND {is_restarted}", sql.id), params)
    }

    fn needs_new_id(&self, params: &mut Vec<D::Param>, sql: &TableSql<D>, boundary: &Boundary) -> String {
        let is_above = format!("t.id > {}", D::integer(params, boundary.last_old_id));
        match boundary.restarted {
            Some(restarted) => {
                format!("{} AND ({is_above} OR {})", sql.is_pending, self.is_restarted(params, restarted))
            }
            None => format!("{} AND {is_above}", sql.is_pending),
        }
    }

    pub fn count_rows_to_move(&self, sql: &TableSql<D>, boundary: &Boundary) -> Typed<D, i64> {
        let mut params = Vec::new();
        let needs_new_id = self.needs_new_id(&mut params, sql, boundary);
        Typed::new(format!("SELECT count(*) FROM {} WHERE {needs_new_id}", sql.pending), params)
    }

    /// On MySQL and SQL Server, this statement is what waits for uncommitted rows.
    pub fn lock_rows_to_move(&self, sql: &TableSql<D>, boundary: &Boundary, between: [i64; 2]) -> Typed<D, i64> {
        let mut params = Vec::new();
        let [after, before] = between.map(|id| D::integer(&mut params, id));
        let needs_new_id = self.needs_new_id(&mut params, sql, boundary);
        let condition = &format!("t.id > {after} AND t.id < {before} AND {needs_new_id}");
        let limit = MAX_ROW_LOCKS.to_string();
        let from = &sql.by_id;
        let clauses = Clauses { outputs: "t.id", from, condition, order: "t.id", limit: Some(&limit), offset: None };
        Typed::new(D::locking(&mut params, clauses, Lock::RowAndKey, sql.lock_column.as_deref()), params)
    }

    /// Each of `moves` is an old id and its new one.
    pub fn move_rows(&self, sql: &TableSql<D>, moves: &[[i64; 2]]) -> Vec<Query<D>> {
        let source = |params: &mut _| format!("{} m", D::integer_rows(params, moves.iter().copied()));
        let update = |table: &str, column: &str| {
            let mut params = Vec::new();
            let update = D::update_from(table, &format!("{column} = m.c1"), &source(&mut params));
            Query::command(format!("{update} WHERE t.{column} = m.c0"), params)
        };
        let columns = &self.table.columns;
        let mut queries = Vec::new();
        if columns[0].is_writable {
            queries.push(update(&sql.by_id, "id"));
        } else {
            // An identity column cannot be updated, so the rows are copied and then deleted.
            let mut params = Vec::new();
            let names = join(columns.iter().map(|column| quote(&column.name)), ", ");
            let cells = join(columns[1..].iter().map(qualified), ", ");
            let rows = format!("SELECT m.c1, {cells} FROM {} JOIN {} ON t.id = m.c0", source(&mut params), sql.by_id);
            queries.push(Query::command(D::insert_with_identity(&sql.table, &names, &rows), params));
            let mut params = Vec::new();
            let is_old = D::in_list(&mut params, "t.id", &Vec::from_iter(moves.iter().map(|[old, _]| *old)));
            queries.push(Query::command(format!("{} WHERE {is_old}", D::delete("t", &sql.by_id)), params));
        }
        if sql.has_change_sets {
            queries.push(update(&format!("{} AS t", sql.claims), "compensated_by"));
        }
        queries
    }
}

impl<D: Dialect> TableSql<D> {
    fn first_pending_id_where(&self, condition: &str, params: Vec<D::Param>) -> IdQuery<D> {
        let Self { id, pending, is_pending, .. } = self;
        Typed::first(1, format!("{id} FROM {pending} WHERE {is_pending} AND {condition} ORDER BY {id}"), params)
    }

    /// The columns' types are the application's, so the row stays raw.
    pub fn fingerprint_cells(&self, columns: &[Column], id: i64) -> Query<D> {
        let mut params = Vec::new();
        let outputs = join(columns.iter().map(|column| D::output(column, &qualified(column))), ", ");
        let text = format!("SELECT {outputs} FROM {} WHERE {} = {}", self.by_id, self.id, D::integer(&mut params, id));
        Query::new(text, params, columns.iter().map(|column| column.kind.clone()).collect())
    }

    pub fn is_first_row_pending(&self) -> Typed<D, Option<bool>> {
        let Self { id, by_id, .. } = self;
        let is_pending = D::flag(&self.is_pending);
        Typed::first(1, format!("{is_pending} FROM {by_id} WHERE {id} IS NOT NULL ORDER BY {id}"), Vec::new())
    }

    pub fn any_delivery(&self) -> Typed<D, i64> {
        let mut params = Vec::new();
        Typed::first(1, format!("1 FROM {} d WHERE {}", self.deliveries, self.is_own_delivery(&mut params)), params)
    }

    /// Deletes the delivery rows that would be mistaken for those of new rows: of reused ids, and of deleted rows.
    pub fn delete_stale_deliveries(&self, reused_through: i64) -> Query<D> {
        let mut params = Vec::new();
        let Self { id, by_id, .. } = self;
        let text = format!(
            "{delete} WHERE {is_own} \
             AND (d.event_id <= {through} OR (SELECT 1 FROM {by_id} WHERE {id} = d.event_id) IS NULL)",
            delete = D::delete("d", &self.deliveries_as("d", None)),
            is_own = self.is_own_delivery(&mut params),
            through = D::integer(&mut params, reused_through),
        );
        Query::command(text, params)
    }
}
