//! Moves a table's ids past all that a lost history can have used.
//!
//! The new ids are microseconds since 1970, which stay below 2^53 and so fit a JavaScript number. The generator moves
//! first, and leaves a range free below itself. The outbox rows that were written since the last epoch ended then
//! move into that range, in their order, so they stay ahead of newer rows and no writer has to wait.

use super::transition::Boundary;
use super::{Role, SqlEpochs};
use crate::db::Lock;
use crate::db::sql::{Clauses, Driver, MAX_ROW_LOCKS, Query, Session, join, qualified, quote};
use crate::error::{Error, Result};
use crate::model::catalog::Table;
use crate::store::sql::events::TableSql;
use crate::store::sql::integers;
use crate::store::{Millis, NO_ID};

/// For the rows that commit between the count and the move.
const SPARE_IDS: i64 = 100_000;

impl<D: Driver> SqlEpochs<'_, D> {
    /// `used` is the highest id that is known to have been given out.
    pub(super) async fn move_ids(
        &self,
        session: &mut D::Session,
        boundary: &Boundary,
        used: i64,
        now: Millis,
    ) -> Result<()> {
        let table = &self.series.table;
        let start_after = |reserved: i64| (now * 1000).max(used.saturating_add(reserved));
        let Role::Outbox(sql) = &self.series.role else {
            return D::advance_generator(session, table, start_after(SPARE_IDS)).await;
        };
        let mut params = Vec::new();
        let text = format!("SELECT count(*) FROM {} WHERE {}", sql.pending, self.is_new(&mut params, sql, boundary));
        let count = integers(session.query(Query::of_integers(text, params, 1)).await?).pop().unwrap_or(0);
        let end = start_after(count + SPARE_IDS);
        let start = end - count - SPARE_IDS + 1;
        D::advance_generator(session, table, end).await?;

        let mut after = if boundary.restarted.is_some() { NO_ID } else { boundary.kept };
        let mut free = start..end;
        loop {
            let ids = integers(session.query(self.locking_new_rows(sql, boundary, [after, start])).await?);
            let Some(&last) = ids.last() else { return Ok(()) };
            let moves = Vec::from_iter(ids.iter().zip(&mut free).map(|(&old, new)| [old, new]));
            if moves.len() < ids.len() {
                return Err(Error::unavailable("the outbox grew too fast for its new rows to be given new ids"));
            }
            for query in moving(sql, table, &moves) {
                session.query(query).await?;
            }
            after = last;
        }
    }

    fn is_new(&self, params: &mut Vec<D::Param>, sql: &TableSql<D>, boundary: &Boundary) -> String {
        let is_above = format!("t.id > {}", D::integer(params, boundary.kept));
        match boundary.restarted {
            Some(restarted) => {
                format!("{} AND ({is_above} OR {})", sql.is_pending, self.is_restarted(params, restarted))
            }
            None => format!("{} AND {is_above}", sql.is_pending),
        }
    }

    /// On MySQL and SQL Server, this is what waits for the rows that are not committed yet.
    fn locking_new_rows(&self, sql: &TableSql<D>, boundary: &Boundary, bounds: [i64; 2]) -> Query<D> {
        let mut params = Vec::new();
        let [after, before] = bounds.map(|id| D::integer(&mut params, id));
        let condition = &format!("t.id > {after} AND t.id < {before} AND {}", self.is_new(&mut params, sql, boundary));
        let from = &sql.by_id;
        let limit = MAX_ROW_LOCKS.to_string();
        let clauses = Clauses { outputs: "t.id", from, condition, order: "t.id", limit: Some(&limit), offset: None };
        Query::of_integers(D::locking(&mut params, clauses, Lock::RowAndKey, sql.spare.as_deref()), params, 1)
    }
}

/// Each of `moves` is an old id and its new one.
fn moving<D: Driver>(sql: &TableSql<D>, outbox: &Table, moves: &[[i64; 2]]) -> Vec<Query<D>> {
    let over_moves = |text: &dyn Fn(&str) -> String| {
        let mut params = Vec::new();
        let source = format!("{} m", D::integer_rows(&mut params, moves.iter().copied()));
        Query::command(text(&source), params)
    };
    let update = |table: &str, column: &str| {
        over_moves(&|source| {
            format!("{} WHERE t.{column} = m.c0", D::update_from(table, &format!("{column} = m.c1"), source))
        })
    };
    let mut queries = Vec::new();
    if outbox.columns[0].is_writable {
        queries.push(update(&sql.by_id, "id"));
    } else {
        // An identity cannot be updated.
        let columns = join(outbox.columns.iter().map(|column| quote(&column.name)), ", ");
        let cells = join(outbox.columns[1..].iter().map(qualified), ", ");
        queries.push(over_moves(&|source| {
            let rows = format!("SELECT m.c1, {cells} FROM {source} JOIN {} ON t.id = m.c0", sql.by_id);
            D::insert_with_identity(&sql.outbox, &columns, &rows)
        }));
        let mut params = Vec::new();
        let old = Vec::from_iter(moves.iter().map(|[old, _]| *old));
        let text = format!("{} WHERE {}", D::delete("t", &sql.by_id), D::in_list(&mut params, "t.id", &old));
        queries.push(Query::command(text, params));
    }
    if sql.has_sets {
        queries.push(update(&format!("{} AS t", sql.claims), "compensated_by"));
    }
    queries
}
