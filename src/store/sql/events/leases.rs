//! `Leases` for any driver: who holds which shards of a sink, and the end of a sink that nobody holds.

use std::time::Duration;

use async_trait::async_trait;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{SqlOutbox, commit_after, statements};
use crate::db::sql::{Clauses, Driver, NewRows, Query, Session, Upsert};
use crate::db::{Access, Deadline, Lock};
use crate::error::{Error, Result};
use crate::event::Shards;
use crate::model::subscription::Coverage;
use crate::runtime::instance::LeaseOwner;
use crate::store::sql::{integer, integers};
use crate::store::{
    AdminQueries, Announcement, Emitting, LeaseRequest, Leases, ShardAssignment, SinkPresence, SinkScope, Subscribers,
};
use crate::value::{Kind, Row, Value};

fn to_json(value: &impl Serialize) -> Result<String> {
    serde_json::to_string(value).map_err(Error::internal)
}

fn from_json<T: DeserializeOwned>(cell: &Value) -> Option<T> {
    serde_json::from_str(&cell.as_text()?).ok()
}

/// Of a number of milliseconds, which is negative if the database's clock has been set back.
fn duration(cell: &Value) -> Option<Duration> {
    cell.as_int().map(|millis| Duration::from_millis(millis.max(0).cast_unsigned()))
}

impl<D: Driver> SqlOutbox<D> {
    /// Whether the lease stands. If so, it does until the transaction ends.
    pub(super) async fn fence(&self, session: &mut D::Session, sink: i64, lease: i64) -> Result<bool> {
        let mut params = Vec::new();
        let condition = format!("sink_id = {sink} AND lease_id = {}", D::integer(&mut params, lease));
        Ok(!session.query(self.locking_leases(params, &condition, Lock::Key)).await?.is_empty())
    }

    /// Gives a row for each.
    fn locking_leases(&self, mut params: Vec<D::Param>, condition: &str, lock: Lock) -> Query<D> {
        let from = &format!("{} t", self.sql.leases);
        let clauses = Clauses { outputs: "1", from, condition, order: "sink_id, lease_id", ..Clauses::default() };
        Query::of_integers(D::locking(&mut params, clauses, lock, Some("leaving")), params, 1)
    }

    /// A transaction that has waited for every dispatcher's record, and keeps further ones waiting.
    pub(super) async fn exclusive(&self) -> Result<D::Session> {
        let mut session = self.session(Access::Write).await?;
        self.lock_sinks(&mut session).await?;
        let mut params = Vec::new();
        let sinks = &self.sql.sinks;
        let own = format!("SELECT sink_id FROM {sinks} s WHERE s.outbox = {}", D::text(&mut params, &self.sql.name));
        session.query(self.locking_leases(params, &format!("sink_id IN ({own})"), Lock::RowAndKey)).await?;
        Ok(session)
    }

    /// The condition that nobody has a live lease on the sink `t`.
    fn is_unserved(&self) -> String {
        let leases = &self.sql.leases;
        let now = D::NOW_MILLIS;
        format!(
            "t.state = 'active' AND NOT EXISTS (SELECT 1 FROM {leases} l WHERE l.sink_id = t.sink_id AND l.expires_ms > {now})"
        )
    }

    fn marking_unserved(&self, sink: i64, is_unserved: bool) -> Query<D> {
        let (since, is_due) = if is_unserved { (D::NOW_MILLIS, "IS NULL") } else { ("NULL", "IS NOT NULL") };
        let sinks = &self.sql.sinks;
        let text = format!("UPDATE {sinks} SET unserved_ms = {since} WHERE sink_id = {sink} AND unserved_ms {is_due}");
        Query::command(text, Vec::new())
    }

    /// Stores `json` in a column of the sinks that meet the condition, unless all have it already.
    async fn announce(&self, column: &str, json: &str, condition: impl Fn(&mut Vec<D::Param>) -> String) -> Result<()> {
        let mut params = Vec::new();
        let sinks = &self.sql.sinks;
        let text = format!("SELECT {column} FROM {sinks} WHERE {}", condition(&mut params));
        let stored = self.read(Query::new(text, params, vec![Kind::Text])).await?;
        if stored.iter().all(|row| row[0].as_text().as_deref() == Some(json)) {
            return Ok(());
        }
        let mut params = Vec::new();
        let json = D::text(&mut params, json);
        let now = D::NOW_MILLIS;
        let text =
            format!("UPDATE {sinks} SET {column} = {json}, announced_ms = {now} WHERE {}", condition(&mut params));
        let mut session = self.session(Access::Write).await?;
        self.lock_sinks(&mut session).await?;
        commit_after(session, vec![Query::<D>::command(text, params)]).await
    }

    /// A connection that hangs is given up in time to try another.
    pub(super) async fn lease_session(&self, access: Access) -> Result<D::Session> {
        self.session_until(access, Deadline::after(self.lease.max(Duration::from_secs(5)))).await
    }

    /// The shards that nobody else holds once the lapsed leases are gone; `None` if the sink is retired.
    async fn contest(
        &self,
        session: &mut D::Session,
        sink: i64,
        owner: &LeaseOwner,
        request_lease: LeaseRequest,
    ) -> Result<Option<Shards>> {
        let leases = &self.sql.leases;
        let is_active = format!("sink_id = {sink} AND state = 'active'");
        if session.query(self.locking_sinks(Vec::new(), &is_active)).await?.is_empty() {
            return Ok(None);
        }
        if request_lease.is_new {
            session.query(self.marking_unserved(sink, false)).await?;
        }
        let others = |params: &mut _| {
            format!("{leases} WHERE sink_id = {sink} AND lease_id <> {}", D::integer(params, request_lease.lease))
        };
        if request_lease.evicts {
            let mut params = Vec::new();
            let others = others(&mut params);
            let has_died = D::among(&mut params, "instance_id", &owner.departed);
            let text = format!("DELETE FROM {others} AND (expires_ms <= {} OR {has_died})", D::NOW_MILLIS);
            session.query(Query::command(text, params)).await?;
        }
        let mut params = Vec::new();
        let text = format!("SELECT shards FROM {}", others(&mut params));
        let held = integers(session.query(Query::of_integers(text, params, 1)).await?);
        Ok(Some(held.into_iter().fold(Shards::MAX, |free, shards| free & !shards.cast_unsigned())))
    }

    /// Meets a row unless the lease is gone.
    fn renewal(
        &self,
        sink: i64,
        owner: &LeaseOwner,
        subscription: Option<&Coverage>,
        request_lease: LeaseRequest,
        shards: Shards,
    ) -> Result<Query<D>> {
        let mut params = Vec::new();
        let leases = &self.sql.leases;
        let lease = D::integer(&mut params, request_lease.lease);
        let own = format!("sink_id = {sink} AND lease_id = {lease}");
        if request_lease.ends_lease() {
            return Ok(Query::command(format!("DELETE FROM {leases} WHERE {own} "), params));
        }
        let changes = format!(
            "shards = {}, leaving = {}, expires_ms = {} + {}",
            D::integer(&mut params, shards.cast_signed()),
            D::boolean(request_lease.is_leaving),
            D::NOW_MILLIS,
            self.lease.as_millis(),
        );
        if !request_lease.is_new {
            return Ok(Query::command(format!("UPDATE {leases} SET {changes} WHERE {own} "), params));
        }
        let subscription = subscription.map(to_json).transpose()?;
        let cells = format!(
            "{sink}, {lease}, {}, {}, {}, {}, {} + {}",
            D::integer(&mut params, shards.cast_signed()),
            D::integer(&mut params, owner.instance),
            D::text(&mut params, &owner.label),
            D::value(&mut params, &statements::text(), &Value::optional_text(subscription.as_deref())),
            D::NOW_MILLIS,
            self.lease.as_millis(),
        );
        let text = D::upsert(&Upsert {
            table: leases,
            key: "sink_id, lease_id",
            columns: "sink_id, lease_id, shards, instance_id, instance, subscription, expires_ms",
            rows: NewRows::One(&cells),
            changes: Some(&changes),
        });
        Ok(Query::command(text, params))
    }
}

#[async_trait]
impl<D: Driver> Leases for SqlOutbox<D> {
    async fn register(&self, sinks: &[SinkScope]) -> Result<()> {
        let known = self.sinks().await?;
        let is_news = |sink: &&SinkScope| {
            !known.iter().any(|it| it.id == sink.id && it.is_active && it.dead_blocks == sink.dead_blocks)
        };
        let mut news: Vec<_> = sinks.iter().filter(is_news).collect();
        if news.is_empty() {
            return Ok(());
        }
        news.sort_unstable_by_key(|sink| sink.id);
        let mut queries = Vec::new();
        for SinkScope { id, deployment, name, dead_blocks } in news {
            let mut params = Vec::new();
            let [outbox, deployment, name] = [&self.sql.name, deployment, name].map(|it| D::text(&mut params, it));
            let blocks = D::boolean(*dead_blocks);
            let text = D::upsert(&Upsert {
                table: &self.sql.sinks,
                key: "sink_id",
                columns: "sink_id, outbox, deployment, name, state, dead_blocks",
                rows: NewRows::One(&format!("{id}, {outbox}, {deployment}, {name}, 'active', {blocks}")),
                changes: Some(&format!("state = 'active', dead_blocks = {blocks}")),
            });
            // A key is left without a due event when `on-dead` changes, or a retired sink comes back.
            queries.extend([Query::command(text, params), self.sql.promote(*id, *dead_blocks, None)]);
        }
        commit_after(self.exclusive().await?, queries).await
    }

    async fn announce_subscription(&self, sink: &SinkScope, subscription: &Coverage) -> Result<()> {
        self.announce("subscription", &to_json(subscription)?, |_| format!("sink_id = {}", sink.id)).await
    }

    async fn announce_emitting(&self, deployment: &str, emitting: &Emitting) -> Result<()> {
        let of_deployment = |params: &mut _| {
            format!("outbox = {} AND deployment = {}", D::text(params, &self.sql.name), D::text(params, deployment))
        };
        self.announce("emitting", &to_json(emitting)?, of_deployment).await
    }

    async fn subscribers(&self, sink: &SinkScope) -> Result<Subscribers> {
        let sinks = &self.sql.sinks;
        let leases = &self.sql.leases;
        let now = D::NOW_MILLIS;
        let text = format!(
            "SELECT l.lease_id, l.instance_id, l.shards, l.expires_ms - ({now}), ({now}) - s.announced_ms, \
               l.leaving, l.subscription, s.subscription, s.emitting \
             FROM {sinks} s LEFT JOIN {leases} l ON l.sink_id = s.sink_id WHERE s.sink_id = {}",
            sink.id
        );
        let kinds = [vec![Kind::BigInt; 5], vec![Kind::Bool], vec![Kind::Text; 3]].concat();
        let rows = self.lease_session(Access::SingleRead).await?.query(Query::new(text, Vec::new(), kinds)).await?;
        let lease = |row: &Row| {
            let share = ShardAssignment {
                lease: row[0].as_int()?,
                instance: integer(&row[1]),
                shards: integer(&row[2]).cast_unsigned(),
                is_live: integer(&row[3]) > 0,
                is_leaving: row[5] == Value::Bool(true),
            };
            Some((share, from_json(&row[6])))
        };
        let announcement = |row: &Row| {
            let emitting = from_json(&row[8]).unwrap_or_default();
            Some(Announcement { age: duration(&row[4])?, subscription: from_json(&row[7]), emitting })
        };
        Ok(Subscribers {
            leases: rows.iter().filter_map(lease).collect(),
            announced: rows.first().and_then(announcement),
        })
    }

    async fn bid_with(
        &self,
        sink: &SinkScope,
        owner: &LeaseOwner,
        subscription: Option<&Coverage>,
        request_lease: LeaseRequest,
    ) -> Result<Option<Shards>> {
        if request_lease.is_contested() {
            // So the last instance standing has the last word on `on-dead`.
            self.register(std::slice::from_ref(sink)).await?;
        }
        let mut session = self.lease_session(Access::Write).await?;
        let free = if request_lease.is_contested() {
            self.contest(&mut session, sink.id, owner, request_lease).await?
        } else {
            Some(0)
        };
        let mut granted = free.map(|free| request_lease.keep | request_lease.take & free);
        if let Some(shards) = granted
            && !session.changes_any(self.renewal(sink.id, owner, subscription, request_lease, shards)?).await?
        {
            granted = None;
        }
        match granted {
            Some(_) => session.commit().await?,
            None => session.rollback().await,
        }
        Ok(granted)
    }

    async fn sink_presence(&self) -> Result<Vec<SinkPresence>> {
        let is_unserved = D::flag(&self.is_unserved());
        let now = D::NOW_MILLIS;
        let text = |own: &str| {
            format!(
                "SELECT sink_id, deployment, {is_unserved}, ({now}) - unserved_ms FROM {own} AND t.state = 'active'"
            )
        };
        let query = self.over_sinks(text, vec![Kind::BigInt, Kind::Text, Kind::Bool, Kind::BigInt]);
        let sink_presence = |row: Row| SinkPresence {
            sink: integer(&row[0]),
            deployment: row[1].clone().into_text().unwrap_or_default(),
            is_served: row[2] != Value::Bool(true),
            unserved_for: duration(&row[3]),
        };
        Ok(self.lease_session(Access::SingleRead).await?.query(query).await?.into_iter().map(sink_presence).collect())
    }

    async fn mark_unserved(&self, sink: i64, is_unserved: bool) -> Result<()> {
        commit_after(self.lease_session(Access::Write).await?, vec![self.marking_unserved(sink, is_unserved)]).await
    }

    async fn retire(&self, sink: i64) -> Result<bool> {
        let sinks = &self.sql.sinks;
        let leases = &self.sql.leases;
        let is_unserved = self.is_unserved();
        let mut session = self.exclusive().await?;
        let update = D::update("t", &format!("{sinks} AS t"), "state = 'retiring'");
        let text = format!("{update} WHERE sink_id = {sink} AND {is_unserved}");
        let is_retired = session.changes_any(Query::command(text, Vec::new())).await?;
        let evict = || Query::<D>::command(format!("DELETE FROM {leases} WHERE sink_id = {sink}"), Vec::new());
        commit_after(session, Vec::from_iter(is_retired.then(evict))).await.map(|()| is_retired)
    }

    async fn clear_retired(&self) -> Result<()> {
        let sinks = &self.sql.sinks;
        let deliveries = &self.sql.deliveries;
        // Only the dead letters have an index that makes the usual answer cheap.
        let [dead, any] = [" AND d.state = 'dead'", ""]
            .map(|state| D::first(1, &format!("1 FROM {deliveries} d WHERE d.sink_id + 0 = t.sink_id{state}")));
        let is_spent = format!("CASE WHEN t.state = 'retired' AND ({dead}) IS NULL THEN ({any}) ELSE 1 END IS NULL");
        let text = |own: &str| format!("SELECT sink_id FROM {own} AND (t.state = 'retiring' OR {is_spent})");
        let found = integers(self.read(self.over_sinks(text, vec![Kind::BigInt])).await?);
        if found.is_empty() {
            return Ok(());
        }
        let mut after = i64::MIN;
        while let Some(last) = self.settle_recorded(after).await? {
            after = last;
        }
        let of_found = |text: &str| {
            let mut params = Vec::new();
            Query::<D>::command(format!("{text} AND {}", D::among(&mut params, "sink_id", &found)), params)
        };
        let queries = vec![
            of_found(&format!("UPDATE {sinks} SET state = 'retired' WHERE state = 'retiring'")),
            of_found(&format!("{} WHERE {is_spent}", D::delete("t", &format!("{sinks} AS t")))),
        ];
        let mut session = self.session(Access::Write).await?;
        self.lock_sinks(&mut session).await?;
        commit_after(session, queries).await
    }
}
