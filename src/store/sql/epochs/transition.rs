//! Begins an epoch: decides which rows belong to the last one, and whether any were lost.
//!
//! Other programs keep writing meanwhile, so each decision must hold for the rows that commit between two statements.

use jiff::Timestamp;

use super::{Identity, LocalState, Observation, Role, SqlEpochs};
use crate::db::sql::{Clauses, Driver, NewRows, Query, Session, Upsert};
use crate::db::{Access, Lock};
use crate::error::{Error, Result};
use crate::store::sql::events::TableSql;
use crate::store::sql::{integer, integers};
use crate::store::{Divergence, Millis, NO_ID};
use crate::value::Kind;

/// A row of the store of epochs.
struct NewEpoch<'a> {
    number: i64,
    now: Millis,
    server: &'a str,
    origin: &'a str,
    table: &'a str,
    after_id: i64,
    max_id: i64,
    recorded: i64,
    fingerprint: Option<String>,
    divergence: Option<Divergence>,
}

/// Which rows were written after the last epoch had ended.
pub(super) struct Boundary {
    /// All rows above this id.
    pub kept: i64,
    /// If the ids started again from a lower one, the pending rows below `kept` too that meet this condition.
    pub restarted: Option<Restarted>,
}

#[derive(Clone, Copy)]
pub(super) enum Restarted {
    StoredBetween(Millis, Millis),
    Through(i64),
}

fn moment(time: Millis) -> Timestamp {
    Timestamp::from_millisecond(time).unwrap_or_default()
}

impl<D: Driver> SqlEpochs<'_, D> {
    /// Rows that exist by now may have been sent by format 1, so they belong to no epoch. One that `is_over` names no
    /// server, and so is never current.
    pub(super) async fn insert_first(&self, is_over: bool) -> Result<()> {
        let origin = &self.database.driver().origin().await?;
        let mut session = self.session(Access::Write).await?;
        let text = format!("SELECT {}, {}, {}", self.identity(&session), self.probe(&session).last_id, D::NOW_MILLIS);
        let kinds = vec![Kind::Text, Kind::Text, Kind::Text, Kind::BigInt, Kind::BigInt];
        for row in session.query(Query::new(text, Vec::new(), kinds)).await? {
            let identity = Identity::of(&row);
            let max_id = self.highest_id_below(&mut session, i64::MAX).await?;
            let recorded = max_id.min(row[3].as_int().unwrap_or(max_id));
            let first = NewEpoch {
                number: 1,
                now: integer(&row[4]),
                server: &if is_over { String::new() } else { identity.run() },
                origin: &identity.on(origin),
                table: &identity.table,
                after_id: max_id,
                max_id,
                recorded,
                fingerprint: self.read_fingerprint(&mut session, recorded).await?,
                divergence: None,
            };
            session.query(self.insertion(&first)).await?;
        }
        session.commit().await
    }

    /// Ends the latest epoch of an outbox that another has stood in for. Nothing says which rows that one sent events
    /// of, so every dead letter counts as superseded.
    pub(super) async fn interrupt(&self) -> Result<()> {
        let mut session = self.session(Access::Write).await?;
        if let Some(sql) = self.series.sql() {
            session.query(sql.superseding_dead_letters()).await?;
        }
        session.query(self.locking_epochs()).await?;
        if let Some(now) = self.observe(&mut session).await? {
            session.query(self.changing_latest(&now, "server", "", now.latest.recorded_at)).await?;
        }
        session.commit().await
    }

    /// Does nothing if another instance has been quicker.
    pub(super) async fn begin_next(&self) -> Result<()> {
        let series = self.series;
        let origin = &self.database.driver().origin().await?;
        let mut session = self.session(Access::Write).await?;
        session.query(self.locking_epochs()).await?;
        let seen = series.checkpoint.get();
        let Some(now) = self.observe(&mut session).await?.filter(|now| !series.is_current(now, seen)) else {
            return session.commit().await;
        };
        self.refuse_partial_restore(&now, seen)?;
        let latest = &now.latest;
        let server = &now.identity.run();
        let origin = &now.identity.on(origin);
        let has_gone_back = series.has_gone_back(&now, seen);
        // A checkpoint that is behind the bookkeeping says nothing about what other machines have sent since.
        let seen = seen.filter(|seen| now.is_behind(seen) || seen.epoch == latest.number);
        // Nor does a file from before this process started.
        let is_vouched_for =
            series.checkpoint.identity().is_some() && seen.is_some_and(|seen| seen.highest >= latest.recorded);
        let has_new_id_column = latest.id_column != series.id_column;
        let is_replaced = latest.origin != *origin;
        // Once it is known that the database went back, the server may have started more than once since.
        let started_at = now.started_at.filter(|_| !has_gone_back && latest.server != *server);
        let ended_at = [Some(latest.recorded_at), seen.map(|seen| seen.at)].into_iter().flatten().map(|at| at + 1);
        let ended_at = ended_at.chain(started_at).max().unwrap_or_default();
        let mut boundary = self.boundary(&mut session, &now, ended_at).await?;
        let highest_seen = seen.map_or(NO_ID, |seen| seen.highest);
        if series.stored_at.is_none() && !has_gone_back && !is_replaced {
            // After a mere restart, the rows that were in flight are still the same ones.
            boundary.kept = boundary.kept.max(highest_seen);
        }
        let divergence = if has_new_id_column {
            None
        } else if highest_seen > boundary.kept && (has_gone_back || series.stored_at.is_some()) {
            Some(Divergence::LostThrough(highest_seen))
        } else {
            (is_replaced && !is_vouched_for && !has_gone_back).then_some(Divergence::Possible)
        };

        let has_kept_its_ids = !has_gone_back && !has_new_id_column && boundary.restarted.is_none();
        if latest.server == *server && has_kept_its_ids && divergence.is_none() {
            // A migration has rebuilt the table. The bookkeeping, which all machines share, has stayed.
            session.query(self.changing_latest(&now, "table_id", &now.identity.table, latest.recorded_at)).await?;
            return session.commit().await;
        }

        let mut after_id = boundary.kept;
        if let Role::Relay(sql) = &series.role {
            if has_new_id_column {
                self.refuse_waiting_rows(&mut session, sql, &latest.id_column).await?;
            }
            if has_new_id_column || boundary.restarted.is_some() {
                after_id = NO_ID;
            }
            if let Some(restarted) = boundary.restarted {
                let through = match restarted {
                    Restarted::Through(id) => id,
                    Restarted::StoredBetween(..) => self.last_restarted_id(&mut session).await?,
                };
                session.query(forgetting_deliveries(sql, through)).await?;
            }
        } else if let Some(fix) = D::check_generator(&mut session, &series.table).await? {
            let name = series.table.full_name();
            if has_gone_back || divergence.is_some() {
                let error = format!(
                    "the database may have gone back in time, and `{name}` would give out ids that were used: {fix}"
                );
                session.query(self.changing_latest(&now, "error", &error, ended_at)).await?;
                session.commit().await?;
                return Err(Error::unavailable(error));
            }
            tracing::warn!("the ids of `{name}` cannot be moved, as a failover or a restore will need: {fix}");
        } else {
            let used = [now.generated, seen.map(|seen| seen.generated), Some(latest.recorded)].into_iter().flatten();
            self.move_ids(&mut session, &boundary, used.fold(0, i64::max), now.now).await?;
        }

        let recorded = after_id.min(now.generated.unwrap_or(after_id));
        let next = NewEpoch {
            number: (now.now * 1000).max(latest.number.max(seen.map_or(0, |seen| seen.epoch)).saturating_add(1)),
            now: now.now,
            server,
            origin,
            table: &now.identity.table,
            after_id,
            max_id: match boundary.restarted {
                Some(Restarted::Through(_)) => after_id,
                _ => self.highest_id_below(&mut session, i64::MAX).await?,
            },
            recorded,
            fingerprint: self.read_fingerprint(&mut session, recorded).await?,
            divergence,
        };
        session.query(self.insertion(&next)).await?;
        session.commit().await?;
        let epoch = next.number;
        series.checkpoint.replace(LocalState { epoch, highest: recorded, generated: NO_ID, recorded, at: now.now });
        let table = series.table.full_name();
        match divergence {
            Some(Divergence::LostThrough(id)) => tracing::warn!(
                table,
                "the database went back in time, and lacks rows up to the id {id} that consumers may have got"
            ),
            Some(Divergence::Possible) => {
                tracing::warn!(table, "the server or the table is another one, and may lack rows that consumers got");
            }
            None => tracing::info!(table, "a new epoch begins, since the server or the table has changed or restarted"),
        }
        Ok(())
    }

    /// MySQL loads a dump table by table, and the stores come first. An epoch that began in between would count the
    /// rows of the old table as kept, and then take those of the restored one for new.
    fn refuse_partial_restore(&self, now: &Observation, seen: Option<LocalState>) -> Result<()> {
        let Identity { server, store, table } = &now.identity;
        let is_partial = |known: Identity| known.server == *server && known.store != *store && known.table == *table;
        if seen.is_some_and(|seen| now.is_behind(&seen)) && self.series.checkpoint.identity().is_some_and(is_partial) {
            return Err(Error::unavailable(format!(
                "the stores have been restored, and `{}` not yet: if it is not going to be, restart Afterword",
                self.series.table.full_name()
            )));
        }
        Ok(())
    }

    /// Whether a table whose generator cannot be read has been emptied, and may count from the start again.
    async fn is_emptied(&self, session: &mut D::Session, now: &Observation) -> Result<bool> {
        let Observation { identity, generated, latest, .. } = now;
        if !self.series.has_generator || generated.is_some() || latest.table == identity.table || latest.recorded < 1 {
            return Ok(false);
        }
        let highest = self.highest_id_below(session, latest.recorded.saturating_add(1)).await?;
        // Where rows have a time, that tells which are new. A restore brings the old rows back.
        let may_be_new = self.series.stored_at.is_none() && latest.server == identity.run();
        Ok(highest == NO_ID
            || may_be_new && highest < latest.recorded && !self.begins_with_finished_row(session).await?)
    }

    /// The last epoch ended at `ended_at`. Where rows have no time, only those that were recorded count as its own.
    async fn boundary(&self, session: &mut D::Session, now: &Observation, ended_at: Millis) -> Result<Boundary> {
        let recorded = now.latest.recorded;
        let is_restarted = now.has_restarted_ids() || self.is_emptied(session, now).await?;
        let restarted_through = if is_restarted { Some(self.last_restarted_id(session).await?) } else { None };
        let (Role::Outbox(sql) | Role::Relay(sql), Some(stored_at)) = (&self.series.role, &self.series.stored_at)
        else {
            return Ok(Boundary { kept: recorded, restarted: restarted_through.map(Restarted::Through) });
        };
        let TableSql { id, pending, is_pending, .. } = sql;
        let first_pending = |condition: String, params| {
            let query = format!("{id} FROM {pending} WHERE {is_pending} AND {condition} ORDER BY {id}");
            Query::<D>::of_integers(D::select_first(1, &query), params, 1)
        };
        let is_new = |params: &mut Vec<D::Param>| {
            let is_unrecorded = format!("{id} > {}", D::integer(params, recorded));
            let is_old = D::is_before(params, stored_at, moment(ended_at));
            format!("{is_unrecorded} AND ({stored_at} IS NULL OR NOT ({is_old}))")
        };

        let mut params = Vec::new();
        let first_new = integers(session.query(first_pending(is_new(&mut params), params)).await?).pop();
        // A new row with a lower id may have committed since.
        let mut params = Vec::new();
        let is_below = format!("{id} < {}", D::integer(&mut params, first_new.unwrap_or(i64::MAX)));
        let is_kept = format!("{is_below} AND NOT ({is_pending} AND {})", is_new(&mut params));
        let kept = self.highest_id(session, &is_kept, params).await?.max(recorded);

        // Ids that started again may have passed the recorded one by now.
        let since = Restarted::StoredBetween(ended_at, now.now + 1);
        let mut params = Vec::new();
        let is_low =
            format!("{id} <= {} AND {}", D::integer(&mut params, recorded), self.is_restarted(&mut params, since));
        let has_low_ids = self.series.has_generator && !session.query(first_pending(is_low, params)).await?.is_empty();
        Ok(Boundary { kept, restarted: restarted_through.map(Restarted::Through).or(has_low_ids.then_some(since)) })
    }

    pub(super) fn is_restarted(&self, params: &mut Vec<D::Param>, restarted: Restarted) -> String {
        match restarted {
            Restarted::Through(id) => format!("{} <= {}", self.series.id(), D::integer(params, id)),
            Restarted::StoredBetween(start, end) => {
                let stored_at = self.series.stored_at.as_deref().unwrap_or("NULL");
                let [start, end] = [start, end].map(|time| D::is_before(params, stored_at, moment(time)));
                format!("NOT ({start}) AND {end}")
            }
        }
    }

    /// The highest id that a generator which has started again can give out before it meets an old row. Its present
    /// value would leave out the rows that are written next.
    async fn last_restarted_id(&self, session: &mut D::Session) -> Result<i64> {
        let mut params = Vec::new();
        let id = self.series.id();
        let generated = self.probe(session).last_id;
        // MySQL reads the generator before the rows, so a new row could seem to be above it.
        let highest = D::integer(&mut params, self.highest_id_below(session, i64::MAX).await?);
        let table = self.series.quoted_table();
        let query = format!("{id} FROM {table} t WHERE {id} > {generated} AND {id} <= {highest} ORDER BY {id}");
        let first_old = integers(session.query(Query::of_integers(D::select_first(1, &query), params, 1)).await?).pop();
        Ok(first_old.map_or(i64::MAX, |id| id - 1))
    }

    async fn highest_id_below(&self, session: &mut D::Session, limit: i64) -> Result<i64> {
        let mut params = Vec::new();
        let is_below = format!("{} < {}", self.series.id(), D::integer(&mut params, limit));
        self.highest_id(session, &is_below, params).await
    }

    async fn highest_id(&self, session: &mut D::Session, condition: &str, params: Vec<D::Param>) -> Result<i64> {
        let id = self.series.id();
        let query = format!("{id} FROM {} t WHERE {condition} ORDER BY {id} DESC", self.series.quoted_table());
        Ok(integers(session.query(Query::of_integers(D::select_first(1, &query), params, 1)).await?)
            .pop()
            .unwrap_or(NO_ID))
    }

    /// Deliveries are stored by the old column's numbers, which would now stand for other rows. A column that is
    /// gone has been renamed, and its numbers hold.
    async fn refuse_waiting_rows(&self, session: &mut D::Session, sql: &TableSql<D>, old_column: &str) -> Result<()> {
        let mut params = Vec::new();
        let query = D::select_first(1, &format!("1 FROM {} d WHERE {}", sql.deliveries, sql.is_own(&mut params)));
        if self.series.table.column_named(old_column).is_none()
            || session.query(Query::of_integers(query, params, 1)).await?.is_empty()
        {
            return Ok(());
        }
        Err(Error::unavailable(format!(
            "the order of `{}` was changed while rows wait or are dead: go back to the rules that ordered it by \
             `{old_column}` until they are delivered or discarded",
            self.series.table.full_name()
        )))
    }

    fn locking_epochs(&self) -> Query<D> {
        let mut params = Vec::new();
        let from = &format!("{} t", self.series.epochs);
        let clauses =
            Clauses { outputs: "1", from, condition: &self.series.is_own(), order: "epoch", ..Clauses::default() };
        Query::of_integers(D::locking(&mut params, clauses, Lock::Row, Some("diverged")), params, 1)
    }

    fn changing_latest(&self, now: &Observation, column: &str, text: &str, recorded_at: Millis) -> Query<D> {
        let mut params = Vec::new();
        let text = format!(
            "UPDATE {} SET {column} = {}, recorded_ms = {} WHERE {} AND epoch = {}",
            self.series.epochs,
            D::text(&mut params, text),
            D::integer(&mut params, recorded_at),
            self.series.is_own(),
            D::integer(&mut params, now.latest.number),
        );
        Query::command(text, params)
    }

    fn insertion(&self, epoch: &NewEpoch) -> Query<D> {
        let mut params = Vec::new();
        let texts = [&self.series.name, epoch.server, epoch.origin, epoch.table, &self.series.id_column];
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
            table: &self.series.epochs,
            key: "name, epoch",
            columns: "name, server, origin, table_id, id_column, epoch, began_ms, after_id, max_id, recorded_id, \
                      recorded_ms, lost_id, fingerprint, diverged",
            rows: NewRows::One(&format!("{texts}, {numbers}, {lost}, {fingerprint}, {diverged}")),
            changes: None,
        });
        Query::command(text, params)
    }
}

/// Drops the deliveries that would be taken for those of new rows: of the ids that have been given out again, and of
/// rows that are gone.
fn forgetting_deliveries<D: Driver>(sql: &TableSql<D>, through: i64) -> Query<D> {
    let mut params = Vec::new();
    let text = format!(
        "{} WHERE {} AND (d.event_id <= {} OR (SELECT 1 FROM {} WHERE {} = d.event_id) IS NULL)",
        D::delete("d", &sql.deliveries_as("d", None)),
        sql.is_own(&mut params),
        D::integer(&mut params, through),
        sql.by_id,
        sql.id,
    );
    Query::command(text, params)
}
