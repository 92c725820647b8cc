//! The operator's view of the outbox, and replays, for any driver.

use std::collections::{BTreeMap, BTreeSet};

use async_trait::async_trait;

use super::settlement::{parse_bitmap, parse_state};
use super::table_sql::{Finish, TableSql, moment};
use super::{SqlOutbox, outbox_row};
use crate::db::Access;
use crate::db::sql::{Driver, Query, Session};
use crate::error::Result;
use crate::event::OrderKey;
use crate::model::system_tables::change_sets::outbox as columns;
use crate::store::sql::{integer, integers};
use crate::store::{
    AdminQueries, Among, Backlog, BatchLimit, DeadGroup, Delivery, DeliveryState, DeliveryStatus, Finished, LiveLease,
    OutboxRow, Progress, RegisteredSink, Remedy, Rows, Selection, Superseded, Tries, Unread, Walk,
};
use crate::value::{Kind, Row, Value};

impl<D: Driver> SqlOutbox<D> {
    async fn progress_in(&self, session: &mut D::Session, ids: &[i64]) -> Result<Vec<(i64, Progress)>> {
        let TableSql { id, by_id, claims, deliveries, attempts, is_dead, is_done, .. } = &self.sql;
        let is_compensated = match self.sql.has_sets {
            true => format!("(SELECT compensated_by FROM {claims} c WHERE c.event_id = t.id) IS NOT NULL"),
            false => "1 = 0".into(),
        };
        let mut params = Vec::new();
        let [is_held, is_suppressed] = [columns::HELD, columns::SUPPRESSED].map(|state| self.sql.has_state(state));
        let text = format!(
            "SELECT {id}, {}, {attempts}, {} FROM {by_id} WHERE {} ORDER BY {id}",
            moment::<D>(&self.sql.dispatched_at),
            [is_dead, &is_held, &is_suppressed, &is_compensated, is_done].map(|it| D::flag(it)).join(", "),
            D::in_list(&mut params, id, ids),
        );
        let kinds = [Kind::BigInt, Kind::TimestampTz, Kind::BigInt].into_iter().chain(vec![Kind::Bool; 5]).collect();
        let progress = |row: Row| {
            let [is_dead, is_held, is_suppressed, is_compensated, is_done] =
                [3, 4, 5, 6, 7].map(|at| row[at] == Value::Bool(true));
            let dispatched_at = row[1].clone().into_text();
            let attempts = integer(&row[2]) as u32;
            let lagging_sinks = Vec::new();
            let deliveries = Vec::new();
            (
                integer(&row[0]),
                Progress {
                    dispatched_at,
                    is_done,
                    lagging_sinks,
                    attempts,
                    is_dead,
                    is_held,
                    is_suppressed,
                    is_compensated,
                    deliveries,
                },
            )
        };
        let mut found: Vec<_> =
            session.query(Query::new(text, params, kinds)).await?.into_iter().map(progress).collect();

        let mut params = Vec::new();
        let text = format!(
            "SELECT event_id, sink_id, key_hash, attempts, failures, due_ms, state, error, finished FROM {deliveries} d WHERE {} AND {}",
            D::in_list(&mut params, "d.event_id", ids),
            self.sql.is_own(&mut params),
        );
        let kinds = [vec![Kind::BigInt; 6], vec![Kind::Text; 3]].concat();
        let mut summaries = Vec::new();
        for row in session.query(Query::new(text, params, kinds)).await? {
            if let Some(bitmap) = row[8].as_text() {
                summaries.push((integer(&row[0]), parse_bitmap(&bitmap)));
                continue;
            }
            let delivery = Delivery {
                event: integer(&row[0]),
                key: OrderKey(integer(&row[2])),
                tries: Tries { attempts: integer(&row[3]) as u32, failures: integer(&row[4]) as u32 },
                due: row[5].as_int(),
                state: parse_state(&row[6]),
                error: row[7].clone().into_text(),
            };
            if let Ok(at) = found.binary_search_by_key(&delivery.event, |(id, _)| *id) {
                found[at].1.attempts = found[at].1.attempts.max(delivery.tries.attempts);
                found[at].1.deliveries.push((integer(&row[1]), delivery));
            }
        }
        let sinks = if summaries.is_empty() { Vec::new() } else { self.registered(session).await? };
        for (event, summary) in summaries {
            let Ok(at) = found.binary_search_by_key(&event, |(id, _)| *id) else { continue };
            let progress = &mut found[at].1;
            let finished = sinks.iter().filter(|sink| sink.slot.is_some_and(|slot| summary.contains(slot)));
            let finished = Vec::from_iter(finished.filter(|sink| progress.delivery(sink.id).is_none()));
            let accepted = Delivery::new(event, OrderKey(0), DeliveryState::Accepted);
            progress.deliveries.extend(finished.into_iter().map(|sink| (sink.id, accepted.clone())));
        }
        if matches!(self.sql.finish, Finish::Unstore)
            && let Some(cursors) = self.cursors_in(session).await?
        {
            let sinks = self.registered(session).await?;
            for (id, progress) in &mut found {
                let active = sinks.iter().filter(|sink| sink.is_active).map(|sink| sink.id);
                progress.lagging_sinks = active.filter(|&sink| cursors.first_needed_by(sink) <= *id).collect();
            }
        }
        Ok(found)
    }

    /// `text` is given the condition that `column` is among the ids.
    fn of_events(column: &str, ids: &[i64], text: impl FnOnce(String) -> String) -> Query<D> {
        let mut params = Vec::new();
        Query::command(text(D::in_list(&mut params, column, ids)), params)
    }

    /// What a remedy stores for one sink. A finished event becomes pending again, so a sink that is
    /// not to get it needs a record of where it stood. If it had finished the event, it is added to `finished`.
    fn remedy_for(
        &self,
        sink: &RegisteredSink,
        remedy: Option<Remedy>,
        events: &[(i64, OrderKey, Progress)],
        superseded: &Superseded,
        finished: &mut BTreeMap<i64, Vec<i64>>,
    ) -> Vec<Query<D>> {
        let mut deliveries = Vec::new();
        let mut keys = BTreeSet::new();
        // The replays that are sent whatever came later, and those that the dispatcher checks again.
        let mut whole = Vec::new();
        let mut checked = Vec::new();
        for (id, key, progress) in events {
            let known = progress.delivery(sink.id);
            // A dead event blocks the key under which it died, whatever the rules say now.
            let key = known.filter(|it| it.state == DeliveryState::Dead).map_or(*key, |dead| dead.key);
            let state =
                match remedy.filter(|remedy| remedy.applies(progress, sink.id) && !superseded.is_left(*id, sink.id)) {
                    Some(Remedy::Discard) => DeliveryState::Accepted,
                    Some(_) => DeliveryState::Waiting,
                    None if known.is_some() || !progress.is_finished() || !sink.is_active => continue,
                    None if progress.lagging_sinks.contains(&sink.id) => continue,
                    None if progress.standing(sink.id) == DeliveryStatus::Dead => DeliveryState::Dead,
                    None => {
                        finished.entry(*id).or_default().push(sink.id);
                        continue;
                    }
                };
            if state == DeliveryState::Waiting {
                let is_whole =
                    matches!(superseded, Superseded::Send) || progress.standing(sink.id) != DeliveryStatus::Dead;
                if is_whole { &mut whole } else { &mut checked }.push(*id);
            }
            keys.insert(key);
            deliveries.push(Delivery::new(*id, key, state));
        }
        if deliveries.is_empty() {
            return Vec::new();
        }
        let mark = |events: &[i64], is_whole| {
            let changes = format!("replayed_ms = {}, replays_whole = {}", D::NOW_MILLIS, D::boolean(is_whole));
            let update = D::update("d", &self.sql.deliveries_as("d", None), &changes);
            Self::of_events("event_id", events, |among| format!("{update} WHERE {among} AND sink_id = {}", sink.id))
        };
        vec![
            self.sql.store(sink.id, &deliveries),
            mark(&whole, true),
            mark(&checked, false),
            self.sql.promote(sink.id, sink.dead_blocks, Some(&Vec::from_iter(keys))),
        ]
    }
}

#[async_trait]
impl<D: Driver> AdminQueries for SqlOutbox<D> {
    async fn sinks(&self) -> Result<Vec<RegisteredSink>> {
        self.registered(&mut self.session(Access::SingleRead).await?).await
    }

    async fn live_leases(&self) -> Result<Vec<LiveLease>> {
        let text = |own: &str| {
            format!(
                "SELECT sink_id, instance_id, shards, instance FROM {} WHERE expires_ms > {} \
                 AND sink_id IN (SELECT sink_id FROM {own}) ORDER BY instance, instance_id",
                self.sql.leases,
                D::NOW_MILLIS,
            )
        };
        let lease = |row: Row| LiveLease {
            sink: integer(&row[0]),
            instance: integer(&row[1]),
            shards: integer(&row[2]).count_ones(),
            label: row[3].clone().into_text().unwrap_or_default(),
        };
        let query = self.over_sinks(text, vec![Kind::BigInt, Kind::BigInt, Kind::BigInt, Kind::Text]);
        Ok(self.read(query).await?.into_iter().map(lease).collect())
    }

    async fn backlog(&self, sink: i64, tenant: Option<&str>) -> Result<Backlog> {
        let row = self.read(self.sql.backlog(sink, tenant)).await?.pop().unwrap_or(vec![Value::Null; 5]);
        let [events, retrying, dead] = [0, 2, 3].map(|at| integer(&row[at]).cast_unsigned());
        let [oldest, error] = [1, 4].map(|at| row[at].clone().into_text());
        let mut backlog = Backlog { events, oldest, retrying, dead, error };
        // The journal's blocks do not say whose events they hold.
        if matches!(self.sql.finish, Finish::Unstore) && tenant.is_none() {
            self.add_journal_backlog(sink, &mut backlog).await?;
        }
        Ok(backlog)
    }

    async fn held_events(&self, tenant: Option<&str>) -> Result<u64> {
        if !self.sql.has_sets {
            return Ok(0);
        }
        Ok(integers(self.read(self.sql.held(tenant)).await?).pop().unwrap_or(0).cast_unsigned())
    }

    async fn dead_groups(&self, tenant: Option<&str>, through: i64, limit: usize) -> Result<Vec<DeadGroup>> {
        let group = |row: Row| DeadGroup {
            sink: integer(&row[0]),
            error: row[1].clone().into_text().unwrap_or_default(),
            events: integer(&row[2]).cast_unsigned(),
            newest: integer(&row[3]),
        };
        Ok(self.read(self.sql.dead_groups(tenant, through, limit)).await?.into_iter().map(group).collect())
    }

    async fn stretch(&self, among: &Among, walk: Walk, limit: usize) -> Result<Vec<i64>> {
        self.read(self.sql.stretch(among, walk, limit)).await.map(integers)
    }

    async fn newest_id(&self) -> Result<i64> {
        Ok(integers(self.read(self.sql.max_id()).await?).pop().unwrap_or(0))
    }

    async fn entries(&self, selection: &Selection, walk: Walk, room: BatchLimit) -> Result<Vec<(OutboxRow, Progress)>> {
        let mut session = self.session(Access::ConsistentRead).await?;
        let rows = session.query(self.sql.selected(selection, walk, room)).await?;
        let rows: Vec<_> = rows.into_iter().map(outbox_row).collect();
        let mut progress = self.progress_in(&mut session, &Vec::from_iter(rows.iter().map(|row| row.id))).await?;
        session.commit().await?;
        if matches!(walk, Walk::Below(_)) {
            progress.reverse();
        }
        let Rows { rows, .. } = self.with_stored_events(Rows { rows, is_cut: false }, room.bytes).await?;
        Ok(rows.into_iter().zip(progress).map(|(row, (_, progress))| (row, progress)).collect())
    }

    async fn progress(&self, ids: &[i64]) -> Result<Vec<(i64, Progress)>> {
        let mut session = self.session(Access::ConsistentRead).await?;
        let found = self.progress_in(&mut session, ids).await?;
        session.commit().await.map(|()| found)
    }

    async fn ids(&self, unread: &Unread, limit: usize) -> Result<Vec<i64>> {
        let mut params = Vec::new();
        let TableSql { id, by_id, .. } = &self.sql;
        let ranges = Vec::from_iter(unread.gaps.iter().cloned().chain([unread.from..=i64::MAX]));
        let condition = D::not_in_list(&mut params, id, unread.except.iter().copied());
        let text = self.sql.first_in_ranges(&mut params, [id, by_id, &condition], &ranges, limit);
        self.read(Query::of_integers(text, params, 1)).await.map(integers)
    }

    async fn discard_orphans(&self, targets: &[i64], error: Option<&str>) -> Result<usize> {
        let mut session = self.exclusive().await?;
        let mut count = 0;
        for sink in self.registered(&mut session).await?.iter().filter(|sink| targets.contains(&sink.id)) {
            let orphans = session.query(self.sql.orphans(sink.id, error)).await?;
            let keys = Vec::from_iter(orphans.iter().map(|row| OrderKey(integer(&row[1]))));
            session.query(self.sql.drop_records(sink.id, &integers(orphans))).await?;
            session.query(self.sql.promote(sink.id, sink.dead_blocks, Some(&keys))).await?;
            count += keys.len();
        }
        session.commit().await.map(|()| count)
    }

    async fn apply(
        &self,
        remedy: Remedy,
        targets: &[i64],
        events: &[(i64, OrderKey)],
        superseded: &Superseded,
    ) -> Result<usize> {
        let mut session = self.exclusive().await?;
        let sinks = self.registered(&mut session).await?;
        let is_target =
            |sink: &RegisteredSink| targets.contains(&sink.id) && (sink.is_active || remedy == Remedy::Discard);
        // Under these locks an undo cannot compensate them, nor retention delete them.
        let ids: Vec<_> = events.iter().map(|(id, _)| *id).collect();
        session.query(self.sql.lock(&ids)).await?;

        let mut chosen = Vec::new();
        for (id, progress) in self.progress_in(&mut session, &ids).await? {
            let applies = |sink| remedy.applies(&progress, sink) && !superseded.is_left(id, sink);
            let is_chosen = sinks.iter().any(|sink| is_target(sink) && applies(sink.id));
            let key = events.iter().find(|(given, _)| is_chosen && *given == id);
            chosen.extend(key.map(|(_, key)| (id, *key, progress)));
        }
        let ids: Vec<_> = chosen.iter().map(|(id, ..)| *id).collect();
        let mut queries = Vec::from_iter(self.sql.reopen(&ids));
        let mut finished = BTreeMap::new();
        for sink in &sinks {
            queries.extend(self.remedy_for(
                sink,
                is_target(sink).then_some(remedy),
                &chosen,
                superseded,
                &mut finished,
            ));
        }
        for query in queries {
            session.query(query).await?;
        }
        let finished =
            Vec::from_iter(finished.into_iter().map(|(event, sinks)| Finished { sinks, events: vec![event] }));
        let pending = self.lock_events(&mut session, &ids).await?;
        self.settle(&mut session, &sinks, [&ids, &pending], &Vec::from_iter(&finished)).await?;
        session.commit().await.map(|()| ids.len())
    }
}
