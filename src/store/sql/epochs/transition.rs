//! Begins an epoch: decides which rows belong to the last one, and whether any were lost.
//!
//! Other programs keep writing meanwhile, so each decision must stay true for rows that commit between two statements.

use super::{Identity, LocalState, Observation, Role, SqlEpochs};
use crate::db::Access;
use crate::db::sql::typed::Lenient;
use crate::db::sql::{Driver, Session};
use crate::error::{Error, Result};
use crate::store::sql::statements::TableSql;
use crate::store::{Divergence, Millis, NO_ID};

/// A row for the table of epochs.
#[derive(Default)]
pub struct NewEpoch<'a> {
    pub number: i64,
    pub now: Millis,
    pub server: &'a str,
    pub origin: &'a str,
    pub table: &'a str,
    pub after_id: i64,
    pub max_id: i64,
    pub recorded: i64,
    pub fingerprint: Option<String>,
    pub divergence: Option<Divergence>,
}

/// Says which rows are new, meaning that they were written after the last epoch had ended.
pub struct Boundary {
    /// All rows above this id are new.
    pub last_old_id: i64,
    /// Set if the ids restarted from a lower one. The pending rows that meet this condition are new too.
    pub restarted: Option<Restarted>,
}

#[derive(Clone, Copy)]
pub enum Restarted {
    StoredBetween(Millis, Millis),
    Through(i64),
}

impl<D: Driver> SqlEpochs<D> {
    /// Inserts the table's first epoch. Existing rows may have been sent by format 1, so they belong to no epoch. If
    /// `is_over`, the epoch names no server, and so is never current.
    pub(super) async fn insert_first(&self, is_over: bool) -> Result<()> {
        let origin = &self.database.0.origin().await?;
        let mut session = self.session(Access::Write).await?;
        for (identity, generated, now) in self.tracked.identify(&self.probes(&session)).fetch(&mut session).await? {
            let max_id = self.highest_id_below(&mut session, i64::MAX).await?;
            let recorded = max_id.min(generated.0.unwrap_or(max_id));
            let first = NewEpoch {
                number: 1,
                now,
                server: &if is_over { String::new() } else { identity.server_run() },
                origin: &identity.on_server(origin),
                table: &identity.table,
                after_id: max_id,
                max_id,
                recorded,
                fingerprint: self.read_fingerprint(&mut session, recorded).await?,
                divergence: None,
            };
            session.query(self.tracked.insert_epoch(&first)).await?;
        }
        session.commit().await
    }

    /// Ends the latest epoch of an outbox that was replaced by another for a while. It is unknown for which rows the
    /// other outbox sent events, so every dead letter counts as superseded.
    pub(super) async fn interrupt(&self) -> Result<()> {
        let mut session = self.session(Access::Write).await?;
        if let Some(sql) = self.tracked.sql() {
            session.query(sql.supersede_all_dead_letters()).await?;
        }
        session.query(self.tracked.lock_epochs()).await?;
        if let Some(now) = self.observe(&mut session).await? {
            session.query(self.tracked.update_epoch(now.latest.number, "server", "", now.latest.recorded_at)).await?;
        }
        session.commit().await
    }

    /// Begins the next epoch, unless another instance already has.
    pub(super) async fn begin_next(&self) -> Result<()> {
        let tracked = &self.tracked;
        let origin = &self.database.0.origin().await?;
        let mut session = self.session(Access::Write).await?;
        session.query(self.tracked.lock_epochs()).await?;
        let seen = tracked.local.get();
        let Some(now) = self.observe(&mut session).await?.filter(|now| !tracked.is_current(now, seen)) else {
            return session.commit().await;
        };
        self.refuse_partial_restore(&now, seen)?;
        let latest = &now.latest;
        let server = &now.identity.server_run();
        let origin = &now.identity.on_server(origin);
        let has_gone_back = tracked.has_gone_back(&now, seen);
        // Local state that is behind the system tables says nothing about what other machines have sent since.
        let seen = seen.filter(|seen| now.is_behind(seen) || seen.epoch == latest.number);
        // Neither does state that was loaded from the file of an earlier process.
        let has_seen_all =
            tracked.local.identity().is_some() && seen.is_some_and(|seen| seen.highest >= latest.recorded);
        let has_new_id_column = latest.id_column != tracked.id_column;
        let is_replaced = latest.origin != *origin;
        // Once it is known that the database went back, the server may have started more than once since.
        let started_at = now.started_at.filter(|_| !has_gone_back && latest.server != *server);
        let ended_at = [Some(latest.recorded_at), seen.map(|seen| seen.at)].into_iter().flatten().map(|at| at + 1);
        let ended_at = ended_at.chain(started_at).max().unwrap_or_default();
        let mut boundary = self.boundary(&mut session, &now, ended_at).await?;
        let highest_seen = seen.map_or(NO_ID, |seen| seen.highest);
        if tracked.stored_at.is_none() && !has_gone_back && !is_replaced {
            // After a mere restart, the rows that were in flight are still the same ones.
            boundary.last_old_id = boundary.last_old_id.max(highest_seen);
        }
        let divergence = if has_new_id_column {
            None
        } else if highest_seen > boundary.last_old_id && (has_gone_back || tracked.stored_at.is_some()) {
            Some(Divergence::LostThrough(highest_seen))
        } else {
            (is_replaced && !has_seen_all && !has_gone_back).then_some(Divergence::Possible)
        };

        let has_kept_its_ids = !has_gone_back && !has_new_id_column && boundary.restarted.is_none();
        if latest.server == *server && has_kept_its_ids && divergence.is_none() {
            // A migration has rebuilt the table. The system tables, which all machines share, are unchanged.
            session
                .query(tracked.update_epoch(latest.number, "table_id", &now.identity.table, latest.recorded_at))
                .await?;
            return session.commit().await;
        }

        let mut after_id = boundary.last_old_id;
        if let Role::Relay(sql) = &tracked.role {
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
                session.query(sql.delete_stale_deliveries(through)).await?;
            }
        } else if let Some(fix) = D::check_generator(&mut session, &tracked.table).await? {
            let name = tracked.table.full_name();
            if has_gone_back || divergence.is_some() {
                let error = format!(
                    "the database may have gone back in time, and `{name}` would give out ids that were used: {fix}"
                );
                session.query(tracked.update_epoch(latest.number, "error", &error, ended_at)).await?;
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
        session.query(self.tracked.insert_epoch(&next)).await?;
        session.commit().await?;
        let epoch = next.number;
        tracked.local.replace(LocalState { epoch, highest: recorded, generated: NO_ID, recorded, at: now.now });
        let table = tracked.table.full_name();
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

    /// MySQL loads a dump table by table, and the system tables come first. An epoch that began in between would count
    /// the rows of the old table as old, and then mistake those of the restored table for new ones.
    fn refuse_partial_restore(&self, now: &Observation, seen: Option<LocalState>) -> Result<()> {
        let Identity { server, epochs_table, table } = &now.identity;
        let is_partial =
            |known: Identity| known.server == *server && known.epochs_table != *epochs_table && known.table == *table;
        if seen.is_some_and(|seen| now.is_behind(&seen)) && self.tracked.local.identity().is_some_and(is_partial) {
            return Err(Error::unavailable(format!(
                "the system tables have been restored, and `{}` not yet: if it is not going to be, restart Afterword",
                self.tracked.table.full_name()
            )));
        }
        Ok(())
    }

    /// Returns whether a table whose generator cannot be read has been emptied, so that its ids may restart.
    async fn is_emptied(&self, session: &mut D::Session, now: &Observation) -> Result<bool> {
        let Observation { identity, generated, latest, .. } = now;
        if !self.tracked.has_generator || generated.is_some() || latest.table == identity.table || latest.recorded < 1 {
            return Ok(false);
        }
        let highest = self.highest_id_below(session, latest.recorded.saturating_add(1)).await?;
        // Where rows have a time, that tells which are new. A restore brings the old rows back.
        let may_be_new = self.tracked.stored_at.is_none() && latest.server == identity.server_run();
        Ok(highest == NO_ID || may_be_new && highest < latest.recorded && !self.is_first_row_finished(session).await?)
    }

    /// The last epoch ended at `ended_at`. If rows have no time, only the recorded ones count as belonging to it.
    async fn boundary(&self, session: &mut D::Session, now: &Observation, ended_at: Millis) -> Result<Boundary> {
        let recorded = now.latest.recorded;
        let is_restarted = now.has_restarted_ids() || self.is_emptied(session, now).await?;
        let restarted_through = if is_restarted { Some(self.last_restarted_id(session).await?) } else { None };
        let restarted = restarted_through.map(Restarted::Through);
        let tracked = &self.tracked;
        let Some(sql) = tracked.sql().filter(|_| tracked.stored_at.is_some()) else {
            return Ok(Boundary { last_old_id: recorded, restarted });
        };
        let first_new = tracked.first_new_id(sql, recorded, ended_at).fetch_optional(session).await?;
        // A new row with a lower id may have committed since, so this query excludes new rows too.
        let highest_old =
            tracked.highest_old_id(sql, first_new.map_or(i64::MAX, Lenient::or_default), recorded, ended_at);
        let last_old_id = highest_old.fetch_optional(session).await?.map_or(NO_ID, Lenient::or_default).max(recorded);

        // Ids that restarted may have passed the recorded one by now.
        let since = Restarted::StoredBetween(ended_at, now.now + 1);
        let has_low_ids =
            tracked.has_generator && !tracked.first_restarted_id(sql, recorded, since).fetch(session).await?.is_empty();
        Ok(Boundary { last_old_id, restarted: restarted.or(has_low_ids.then_some(since)) })
    }

    /// Returns the highest id that a restarted generator can issue before it reaches an old row. The generator's
    /// present value would leave out the rows that are written next.
    async fn last_restarted_id(&self, session: &mut D::Session) -> Result<i64> {
        let [probe, _] = self.probes(session);
        // MySQL reads the generator before the rows, so without this bound a new row could seem to be above it.
        let highest = self.highest_id_below(session, i64::MAX).await?;
        let first_old = self.tracked.first_id_above_generator(&probe, highest).fetch_optional(session).await?;
        Ok(first_old.map_or(i64::MAX, |id| id - 1))
    }

    async fn highest_id_below(&self, session: &mut D::Session, limit: i64) -> Result<i64> {
        Ok(self.tracked.highest_id_below(limit).fetch_optional(session).await?.map_or(NO_ID, Lenient::or_default))
    }

    /// Fails if there are delivery rows, because they are keyed by the old column's numbers, which would now refer to
    /// other rows. If the old column is gone then it has been renamed, and its numbers are still valid.
    async fn refuse_waiting_rows(&self, session: &mut D::Session, sql: &TableSql<D>, old_column: &str) -> Result<()> {
        if self.tracked.table.column_named(old_column).is_none() || sql.any_delivery().fetch(session).await?.is_empty()
        {
            return Ok(());
        }
        Err(Error::unavailable(format!(
            "the order of `{}` was changed while rows wait or are dead: go back to the rules that ordered it by \
             `{old_column}` until they are delivered or discarded",
            self.tracked.table.full_name()
        )))
    }
}
