//! `LogStore` for any driver.
//!
//! Sinks share a stored event, so whatever adds or drops one first locks the sinks' rows. So does a
//! takeover, which makes a plain look at the lease a fence.

use std::collections::BTreeSet;
use std::ops::{Range, RangeInclusive};

use async_trait::async_trait;

use super::statements::text;
use super::table_sql::TableSql;
use super::{SqlOutbox, commit_after};
use crate::db::sql::{Clauses, Driver, NewRows, Query, Session, Upsert};
use crate::db::{Access, Lock};
use crate::error::{Error, Result};
use crate::event::{Event, EventOp, Lsn, OrderKey, Position};
use crate::model::system_tables::{IS_BARRIER, LOG_PREFIX};
use crate::runtime::instance::LeaseOwner;
use crate::store::sql::{integer, integers};
use crate::store::{
    AdminQueries, CascadeIndexes, CheckpointOutcome, CheckpointWrite, Checkpoints, Delivery, DeliveryState, HELD,
    Journal, JournalCursors, LeaderRow, Leadership, Parkable, RegisteredSink, Requests, RetryStore, SinkScope,
};
use crate::value::{Kind, Row, Value};

const EVENTS_PER_RELEASE: usize = 10_000;
/// More than a reader can have beyond its checkpoint, or a sink beyond its cursor.
const MOST_PARKED_SINCE: usize = 100_000;
/// The condition that the sink itself parked the delivery `d`. A replay also writes rows for sinks that never had it.
const IS_PARKED_BY_SINK: &str = "d.state <> 'accepted' AND d.replayed_ms IS NULL";

fn requests(cell: &Value) -> Requests {
    cell.as_text().and_then(|json| serde_json::from_str(&json).ok()).unwrap_or_default()
}

impl<D: Driver> SqlOutbox<D> {
    fn is_slot(&self) -> String {
        format!("slot = {}", D::literal(self.slot()))
    }

    fn slot(&self) -> &str {
        self.sql.name.trim_start_matches(LOG_PREFIX)
    }

    /// Meets a row unless the lease is gone. `changes` ends in a comma.
    fn renewal_of_lead(&self, lease: i64, changes: &str, mut params: Vec<D::Param>) -> Query<D> {
        let text = format!(
            "UPDATE {} SET {changes} expires_ms = {} + {} WHERE {} AND lease_id = {}",
            self.sql.logs,
            D::NOW_MILLIS,
            self.lease.as_millis(),
            self.is_slot(),
            D::integer(&mut params, lease),
        );
        Query::command(text, params)
    }

    /// Ends a checkpoint.
    async fn conclude(&self, mut session: D::Session, renewal: Query<D>) -> Result<CheckpointOutcome> {
        let has_lease = session.affects_rows(renewal).await?;
        let text = format!("SELECT requests FROM {} WHERE {}", self.sql.logs, self.is_slot());
        let row = session.query(Query::new(text, Vec::new(), vec![Kind::Text])).await?.pop();
        session.commit().await?;
        Ok(row
            .filter(|_| has_lease)
            .map_or(CheckpointOutcome::LeaseLost, |row| CheckpointOutcome::Stored(requests(&row[0]))))
    }

    /// Makes the slot's row if it is missing.
    fn enrolment(&self, deployment: &str) -> Query<D> {
        let text = D::upsert(&Upsert {
            table: &self.sql.logs,
            key: "slot",
            columns: "slot, deployment, lease_id, instance_id, instance, expires_ms",
            rows: NewRows::One(&format!("{}, {}, 0, 0, '', 0", D::literal(self.slot()), D::literal(deployment))),
            changes: None,
        });
        Query::command(text, Vec::new())
    }

    /// A transaction in which the lease stands, with the sinks.
    async fn as_lead(&self, lease: i64) -> Result<Option<(D::Session, Vec<RegisteredSink>)>> {
        let mut session = self.session(Access::Write).await?;
        let mut params = Vec::new();
        self.lock_sinks(&mut session).await?;
        let lease = D::integer(&mut params, lease);
        let text = format!("SELECT 1 FROM {} WHERE {} AND lease_id = {lease}", self.sql.logs, self.is_slot());
        if session.query(Query::of_integers(text, params, 1)).await?.is_empty() {
            session.rollback().await;
            return Ok(None);
        }
        let sinks = self.registered(&mut session).await?;
        Ok(Some((session, sinks)))
    }

    /// The condition that the stored event called `event` holds the sink up.
    fn holds_up(&self, sink: &SinkScope, event: &str) -> String {
        let states = if sink.dead_blocks { "'waiting', 'dead'" } else { "'waiting'" };
        let record = format!("SELECT w.state FROM {} w WHERE w.event_id = {event}.id", self.sql.deliveries);
        format!("({record} AND w.sink_id = {}) IN ({states})", sink.id)
    }

    /// What follows FROM for the table's events `e` from the first id and before the second that are dead for the sink.
    fn dead_letters(&self, sink: &SinkScope, table: &str, [start, end]: [&str; 2]) -> String {
        let TableSql { outbox, deliveries, .. } = &self.sql;
        let state = format!("SELECT x.state FROM {deliveries} x WHERE x.event_id = e.id AND x.sink_id = {}", sink.id);
        format!("{outbox} e WHERE e.aggregate = {table} AND e.id >= {start} AND e.id < {end} AND ({state}) = 'dead'")
    }

    /// A query for the table and id of each barrier that holds up the sink's later events.
    fn pending_barriers(&self, sink: &SinkScope) -> String {
        let outbox = &self.sql.outbox;
        let holds_up = self.holds_up(sink, "b");
        let dead = self.dead_letters(sink, "b.aggregate", ["b.place", "b.id"]);
        format!(
            "SELECT aggregate, id FROM {outbox} b WHERE {IS_BARRIER} AND {holds_up} \
             AND NOT (op = '{}' AND EXISTS (SELECT 1 FROM {dead}))",
            EventOp::ResyncEnd.as_str()
        )
    }

    async fn text_of_slot(&self, session: &mut D::Session, column: &str) -> Result<Option<String>> {
        let text = format!("SELECT {column} FROM {} WHERE {}", self.sql.logs, self.is_slot());
        let row = session.query(Query::new(text, Vec::new(), vec![Kind::Text])).await?.pop();
        Ok(row.and_then(|mut row| row.pop()?.into_text()))
    }

    /// `None` before the first checkpoint.
    pub(super) async fn cursors_in(&self, session: &mut D::Session) -> Result<Option<JournalCursors>> {
        let cursors = self.text_of_slot(session, "cursors").await?.map(|json| serde_json::from_str(&json));
        cursors.transpose().map_err(|_| Error::internal("the sinks' places in the journal cannot be read"))
    }

    async fn write(&self, queries: Vec<Query<D>>) -> Result<()> {
        commit_after(self.lease_session(Access::Write).await?, queries).await
    }
}

#[async_trait]
impl<D: Driver> Leadership for SqlOutbox<D> {
    async fn lead(&self) -> Result<Option<LeaderRow>> {
        let text = format!(
            "SELECT instance_id, {}, deployment, instance, bookmark, trouble, requests FROM {} WHERE {}",
            D::flag(&format!("expires_ms > {}", D::NOW_MILLIS)),
            self.sql.logs,
            self.is_slot(),
        );
        let query = Query::new(text, Vec::new(), [vec![Kind::BigInt, Kind::Bool], vec![Kind::Text; 5]].concat());
        Ok(self.lease_session(Access::SingleRead).await?.query(query).await?.pop().map(|row| LeaderRow {
            instance: integer(&row[0]),
            is_live: row[1] == Value::Bool(true),
            deployment: row[2].clone().into_text().unwrap_or_default(),
            label: row[3].clone().into_text().unwrap_or_default(),
            checkpoint: row[4].clone().into_text(),
            trouble: row[5].clone().into_text(),
            requests: requests(&row[6]),
        }))
    }

    async fn acquire_leadership(
        &self,
        lease: i64,
        owner: &LeaseOwner,
        deployment: &str,
        is_forced: bool,
    ) -> Result<bool> {
        let mut session = self.lease_session(Access::Write).await?;
        let mut params = Vec::new();
        self.lock_sinks(&mut session).await?;
        session.query(self.enrolment(deployment)).await?;
        let now = D::NOW_MILLIS;
        let deployment = D::literal(deployment);
        let text = format!(
            "UPDATE {} SET deployment = {deployment}, lease_id = {}, instance_id = {}, instance = {}, expires_ms = {now} + {} \
             WHERE {} AND (1 = {} OR deployment = {deployment} AND (expires_ms <= {now} OR {}))",
            self.sql.logs,
            D::integer(&mut params, lease),
            D::integer(&mut params, owner.instance),
            D::text(&mut params, &owner.label),
            self.lease.as_millis(),
            self.is_slot(),
            u8::from(is_forced),
            D::in_list(&mut params, "instance_id", &[&owner.known_dead[..], &[owner.instance]].concat()),
        );
        let is_taken = session.affects_rows(Query::command(text, params)).await?;
        session.commit().await.map(|()| is_taken)
    }

    async fn renew(&self, lease: i64) -> Result<bool> {
        let mut session = self.lease_session(Access::Write).await?;
        let has_lease = session.affects_rows(self.renewal_of_lead(lease, "", Vec::new())).await?;
        session.commit().await.map(|()| has_lease)
    }

    async fn resign(&self, lease: i64) -> Result<()> {
        let mut params = Vec::new();
        let logs = &self.sql.logs;
        let lease = D::integer(&mut params, lease);
        let text =
            format!("UPDATE {logs} SET lease_id = 0, expires_ms = 0 WHERE {} AND lease_id = {lease}", self.is_slot());
        self.write(vec![Query::command(text, params)]).await
    }
}

#[async_trait]
impl<D: Driver> Checkpoints for SqlOutbox<D> {
    async fn checkpoint(&self, lease: i64, write: &CheckpointWrite<'_>) -> Result<CheckpointOutcome> {
        let mut params = Vec::new();
        let cursors = serde_json::to_string(write.cursors).map_err(Error::internal)?;
        let texts =
            [write.checkpoint.as_deref(), write.partitions.as_deref(), write.trouble.as_deref(), Some(&cursors)];
        let [checkpoint, partitions, trouble, cursors] =
            texts.map(|it| D::value(&mut params, &text(), &Value::optional_text(it)));
        let changes = format!(
            "bookmark = coalesce({checkpoint}, bookmark), partitions = coalesce({partitions}, partitions), \
             trouble = {trouble}, cursors = {cursors},"
        );
        let renewal = self.renewal_of_lead(lease, &changes, params);
        let Some(expected) = write.sinks else {
            return self.conclude(self.lease_session(Access::Write).await?, renewal).await;
        };
        let blocks = self.journal_insertions(write.spilled).await?;
        let Some((mut session, sinks)) = self.as_lead(lease).await? else { return Ok(CheckpointOutcome::LeaseLost) };
        let active = sinks.iter().filter(|sink| sink.is_active && sink.deployment == write.deployment);
        let active = Vec::from_iter(active.map(|sink| sink.id));
        if BTreeSet::from_iter(&active) != BTreeSet::from_iter(expected) {
            session.rollback().await;
            return Ok(CheckpointOutcome::OtherSinks(active));
        }
        for query in blocks.into_iter().chain(self.index_statements(write.index_writes)) {
            session.query(query).await?;
        }
        self.conclude(session, renewal).await
    }

    async fn partitions(&self) -> Result<Option<String>> {
        self.text_of_slot(&mut self.session(Access::SingleRead).await?, "partitions").await
    }

    async fn cursors(&self) -> Result<JournalCursors> {
        Ok(self.cursors_in(&mut self.session(Access::SingleRead).await?).await?.unwrap_or_default())
    }

    async fn begin(&self, deployment: &str, checkpoint: &str) -> Result<()> {
        let mut params = Vec::new();
        let text = format!(
            "UPDATE {} SET bookmark = {}, deployment = {} WHERE {} AND bookmark IS NULL",
            self.sql.logs,
            D::text(&mut params, checkpoint),
            D::text(&mut params, deployment),
            self.is_slot(),
        );
        self.write(vec![self.enrolment(deployment), Query::command(text, params)]).await
    }

    async fn amend(&self, earlier: &str, checkpoint: &str) -> Result<()> {
        let mut params = Vec::new();
        let text = format!(
            "UPDATE {} SET bookmark = {} WHERE {} AND lease_id = 0 AND bookmark = {}",
            self.sql.logs,
            D::text(&mut params, checkpoint),
            self.is_slot(),
            D::text(&mut params, earlier),
        );
        self.write(vec![Query::command(text, params)]).await
    }

    async fn replace(&self, checkpoint: Option<&str>) -> Result<()> {
        let mut params = Vec::new();
        let TableSql { logs, outbox, .. } = &self.sql;
        let checkpoint = D::value(&mut params, &text(), &Value::optional_text(checkpoint));
        let replacement = format!(
            "UPDATE {logs} SET bookmark = {checkpoint}, partitions = NULL, trouble = NULL, requests = NULL WHERE {}",
            self.is_slot()
        );
        // A log that starts again may reuse positions, as after a restore.
        let forget_positions = Query::<D>::command(format!("UPDATE {outbox} SET lsn = 0 WHERE lsn > 0"), Vec::new());
        commit_after(self.session(Access::Write).await?, vec![forget_positions, Query::command(replacement, params)])
            .await
    }

    async fn request_snapshot(&self, table: &str) -> Result<bool> {
        let mut session = self.session(Access::Write).await?;
        let logs = &self.sql.logs;
        let is_slot = self.is_slot();
        let mut params = Vec::new();
        let from = &format!("{logs} t");
        let condition = &format!("{is_slot} AND bookmark IS NOT NULL");
        let clauses = Clauses { outputs: "requests", from, condition, ..Clauses::default() };
        let text = D::locking(&mut params, clauses, Lock::Row, Some("expires_ms"));
        let Some(row) = session.query(Query::new(text, params, vec![Kind::Text])).await?.pop() else {
            return Ok(false);
        };
        let mut requests = requests(&row[0]);
        let mut params = Vec::new();
        *requests.entry(table.to_owned()).or_default() += 1;
        let json = D::text(&mut params, &serde_json::to_string(&requests).map_err(Error::internal)?);
        let update = Query::<D>::command(format!("UPDATE {logs} SET requests = {json} WHERE {is_slot}"), params);
        commit_after(session, vec![update]).await.map(|()| true)
    }
}

#[async_trait]
impl<D: Driver> Journal for SqlOutbox<D> {
    async fn newest_stored_id(&self) -> Result<i64> {
        Ok(self.newest_id().await?.max(self.newest_journal_id().await?))
    }

    async fn read_journal(&self, id: i64) -> Result<Vec<Event>> {
        let missing = || Error::internal(format!("the journal lacks the event {id}, which a sink has yet to get"));
        self.with_schemas(self.read_block(id).await?.ok_or_else(missing)?).await
    }

    async fn prune_journal(&self, below: i64) -> Result<bool> {
        self.delete_blocks(below).await
    }
}

#[async_trait]
impl<D: Driver> CascadeIndexes for SqlOutbox<D> {
    async fn indexed_children(&self, index: i64, parent: i64, limit: usize) -> Result<Vec<(String, String)>> {
        self.read_children(index, parent, limit).await
    }

    async fn prune_indexes(&self, ids: RangeInclusive<i64>) -> Result<bool> {
        self.delete_entries(ids).await
    }
}

#[async_trait]
impl<D: Driver> RetryStore for SqlOutbox<D> {
    async fn park(&self, sink: &SinkScope, lease: i64, events: Parkable<'_>, deliveries: &[Delivery]) -> Result<bool> {
        let insertions = self.retry_store_insertions(events).await?;
        let Some((mut session, sinks)) = self.as_lead(lease).await? else { return Ok(false) };
        let Some(own) = sinks.iter().find(|it| it.id == sink.id && it.is_active) else { return Ok(false) };
        for query in insertions.into_iter().chain([self.sql.store(own.id, deliveries)]) {
            session.query(query).await?;
        }
        let accepted = deliveries.iter().filter(|it| it.state == DeliveryState::Accepted);
        let accepted = Vec::from_iter(accepted.map(|delivery| delivery.event));
        self.settle(&mut session, &sinks, [&accepted, &accepted], &[]).await?;
        let keys = Vec::from_iter(BTreeSet::from_iter(deliveries.iter().map(|delivery| delivery.key)));
        commit_after(session, vec![self.sql.promote(own.id, own.dead_blocks, Some(&keys))]).await.map(|()| true)
    }

    async fn parked_since(&self, sink: &SinkScope, from: Lsn) -> Result<Vec<(OrderKey, Position)>> {
        let mut params = Vec::new();
        let TableSql { outbox, deliveries, .. } = &self.sql;
        let query = format!(
            "(SELECT key_hash FROM {deliveries} d WHERE d.event_id = t.id AND d.sink_id = {} AND {IS_PARKED_BY_SINK}), \
             lsn, place FROM {outbox} t WHERE lsn > 0 AND lsn >= {} ORDER BY lsn DESC, place DESC",
            sink.id,
            D::integer(&mut params, from.0.cast_signed()),
        );
        let parked = |row: &Row| {
            let [lsn, ordinal] = [1, 2].map(|at| integer(&row[at]).cast_unsigned());
            Some((OrderKey(row[0].as_int()?), Position { lsn: Lsn(lsn), ordinal }))
        };
        Ok(self
            .read(Query::of_integers(D::select_first(MOST_PARKED_SINCE, &query), params, 3))
            .await?
            .iter()
            .filter_map(parked)
            .collect())
    }

    async fn parked_from_id(&self, sink: &SinkScope, first: i64) -> Result<Vec<(OrderKey, i64)>> {
        let mut params = Vec::new();
        let [first, last] = [first, first + MOST_PARKED_SINCE as i64].map(|id| D::integer(&mut params, id));
        let text = format!(
            "SELECT key_hash, event_id FROM {} d WHERE event_id BETWEEN {first} AND {last} AND sink_id + 0 = {} \
             AND {IS_PARKED_BY_SINK}",
            self.sql.deliveries, sink.id,
        );
        let rows = self.read(Query::of_integers(text, params, 2)).await?;
        Ok(rows.iter().map(|row| (OrderKey(integer(&row[0])), integer(&row[1]))).collect())
    }

    async fn barriers(&self, sink: &SinkScope) -> Result<Vec<(String, i64)>> {
        let text = self.pending_barriers(sink) + " ORDER BY id";
        let rows = self.read(Query::new(text, Vec::new(), vec![Kind::Text, Kind::BigInt])).await?;
        Ok(rows.iter().map(|row| (row[0].clone().into_text().unwrap_or_default(), integer(&row[1]))).collect())
    }

    async fn has_earlier(&self, sink: &SinkScope, table: &str, id: i64) -> Result<bool> {
        let mut params = Vec::new();
        let query = format!(
            "1 FROM {} t WHERE aggregate = {} AND id < {} AND {} ORDER BY aggregate, id",
            self.sql.outbox,
            D::text(&mut params, table),
            D::integer(&mut params, id),
            self.holds_up(sink, "t"),
        );
        Ok(!self.read(Query::of_integers(D::select_first(1, &query), params, 1)).await?.is_empty())
    }

    async fn first_dead(&self, sink: &SinkScope, table: &str, ids: Range<i64>) -> Result<Option<EventOp>> {
        let mut params = Vec::new();
        let [start, end] = [ids.start, ids.end].map(|id| D::integer(&mut params, id));
        let table = D::text(&mut params, table);
        let query = format!("e.op FROM {} ORDER BY e.aggregate, e.id", self.dead_letters(sink, &table, [&start, &end]));
        let row = self.read(Query::new(D::select_first(1, &query), params, vec![Kind::Text])).await?.pop();
        Ok(row.and_then(|mut row| Some((*row.pop()?.as_text()?).into())))
    }

    async fn release_held(&self, sink: &SinkScope) -> Result<()> {
        let TableSql { outbox, deliveries, .. } = &self.sql;
        let own = sink.id;
        let barriers = self.pending_barriers(sink);
        let free = format!(
            "event_id FROM {deliveries} d WHERE sink_id = {own} AND due_ms = {HELD} AND NOT EXISTS \
               (SELECT 1 FROM barriers g WHERE g.id < d.event_id AND g.aggregate = (SELECT aggregate FROM {outbox} WHERE id = d.event_id))",
        );
        let free =
            format!("WITH barriers AS {} ({barriers}) {}", D::MATERIALIZED, D::select_first(EVENTS_PER_RELEASE, &free));
        let mut session = self.session(Access::Write).await?;
        self.lock_sinks(&mut session).await?;
        loop {
            let mut params = Vec::new();
            let ids = integers(session.query(Query::of_integers(free.clone(), Vec::new(), 1)).await?);
            let is_free = D::in_list(&mut params, "event_id", &ids);
            let text = format!("{} WHERE {is_free} AND sink_id + 0 = {own}", self.sql.making_due("u"));
            session.query(Query::command(text, params)).await?;
            if ids.len() < EVENTS_PER_RELEASE {
                return session.commit().await;
            }
        }
    }
}
