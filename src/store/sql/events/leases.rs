//! `Leases` for any driver: who holds which shards of a sink, and the end of a sink that nobody holds.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::time::Duration;

use async_trait::async_trait;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{SqlOutbox, TableSql, commit_after, statements};
use crate::db::sql::{Clauses, Driver, NewRows, Query, Session, Upsert};
use crate::db::{Access, Deadline, Lock};
use crate::error::{Error, Result};
use crate::event::Shards;
use crate::model::subscription::Coverage;
use crate::runtime::instance::LeaseOwner;
use crate::store::sql::{integer, integers};
use crate::store::{
    AdminQueries, Announcement, Emitting, LeaseRequest, Leases, ShardAssignment, SinkLeaseRequest, SinkPresence,
    SinkRegistry, SinkScope, Subscribers,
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
    /// Returns whether each lease, given after its sink, still stands. If so, it does until the transaction ends.
    pub(super) async fn fence(&self, session: &mut D::Session, leases: &[[i64; 2]]) -> Result<bool> {
        let standing = self.lock_leases(session, leases, Lock::Key).await?;
        Ok(leases.iter().all(|lease| standing.contains(lease)))
    }

    /// Returns those of the leases that exist.
    async fn lock_leases(
        &self,
        session: &mut D::Session,
        leases: &[[i64; 2]],
        lock: Lock,
    ) -> Result<HashSet<[i64; 2]>> {
        let mut params = Vec::new();
        let pairs = D::integer_rows(&mut params, BTreeSet::from_iter(leases).into_iter().copied());
        let from = format!("{pairs} k {} {} t{}", D::LOOP_JOIN, self.sql.leases, D::index_hint_for(None));
        let query = Self::locking_leases(params, &from, "t.sink_id = k.c0 AND t.lease_id = k.c1", lock);
        Ok(session.query(query).await?.iter().map(|row| [integer(&row[0]), integer(&row[1])]).collect())
    }

    /// Selects the sink and the id of each.
    fn locking_leases(mut params: Vec<D::Param>, from: &str, condition: &str, lock: Lock) -> Query<D> {
        let clauses =
            Clauses { outputs: "sink_id, lease_id", from, condition, order: "sink_id, lease_id", ..Clauses::default() };
        Query::of_integers(D::locking(&mut params, clauses, lock, Some("leaving")), params, 2)
    }

    /// A transaction that has waited for every dispatcher's record, and keeps further ones waiting.
    pub(super) async fn exclusive(&self) -> Result<D::Session> {
        let mut session = self.session(Access::Write).await?;
        self.lock_sinks(&mut session).await?;
        let mut params = Vec::new();
        let sinks = &self.sql.sinks;
        let own = format!("SELECT sink_id FROM {sinks} s WHERE s.outbox = {}", D::text(&mut params, &self.sql.name));
        let from = format!("{} t", self.sql.leases);
        session.query(Self::locking_leases(params, &from, &format!("sink_id IN ({own})"), Lock::RowAndKey)).await?;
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

    fn marking_unserved(&self, sinks: &[i64], is_unserved: bool) -> Query<D> {
        let mut params = Vec::new();
        let (since, is_due) = if is_unserved { (D::NOW_MILLIS, "IS NULL") } else { ("NULL", "IS NOT NULL") };
        let among = D::in_list(&mut params, "sink_id", sinks);
        let text =
            format!("UPDATE {} SET unserved_ms = {since} WHERE {among} AND unserved_ms {is_due}", self.sql.sinks);
        Query::command(text, params)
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

    /// Takes the leases of the contested sinks to itself, and evicts the lapsed ones where a request asks for that.
    /// Returns the sink, id and shards of each lease that remains, or `None` if one of the sinks is retired.
    async fn contest(
        &self,
        session: &mut D::Session,
        owner: &LeaseOwner,
        requests: &[SinkLeaseRequest<'_>],
    ) -> Result<Option<Vec<[i64; 3]>>> {
        let sinks_where = |is_chosen: fn(&LeaseRequest) -> bool| {
            let chosen = requests.iter().filter(|it| it.request.is_contested() && is_chosen(&it.request));
            Vec::from_iter(BTreeSet::from_iter(chosen.map(|it| it.sink.id)))
        };
        let contested = sinks_where(|_| true);
        if contested.is_empty() {
            return Ok(Some(Vec::new()));
        }
        let leases = &self.sql.leases;
        let mut params = Vec::new();
        let is_active = format!("{} AND state = 'active'", D::in_list(&mut params, "sink_id", &contested));
        if session.query(self.locking_sinks(params, &is_active)).await?.len() < contested.len() {
            return Ok(None);
        }
        let joined = sinks_where(|request| request.is_new);
        if !joined.is_empty() {
            session.query(self.marking_unserved(&joined, false)).await?;
        }
        let evicting = sinks_where(|request| request.evicts);
        if !evicting.is_empty() {
            let mut params = Vec::new();
            let text = format!(
                "DELETE FROM {leases} WHERE {} AND {} AND (expires_ms <= {} OR {})",
                D::in_list(&mut params, "sink_id", &evicting),
                D::not_in_list(&mut params, "lease_id", requests.iter().map(|it| it.request.lease)),
                D::NOW_MILLIS,
                D::in_list(&mut params, "instance_id", &owner.known_dead),
            );
            session.query(Query::command(text, params)).await?;
        }
        let mut params = Vec::new();
        let among = D::in_list(&mut params, "sink_id", &contested);
        let text = format!("SELECT sink_id, lease_id, shards FROM {leases} WHERE {among}");
        let rows = session.query(Query::of_integers(text, params, 3)).await?;
        Ok(Some(rows.iter().map(|row| [0, 1, 2].map(|at| integer(&row[at]))).collect()))
    }

    /// Creates or renews each lease with the shards beside it. Only a new lease stores its subscription.
    fn storing_leases(&self, owner: &LeaseOwner, leases: &[(&SinkLeaseRequest, Shards)]) -> Result<Query<D>> {
        let mut rows = Vec::new();
        for (SinkLeaseRequest { sink, subscription, request }, shards) in leases {
            let subscription = subscription.filter(|_| request.is_new).map(to_json).transpose()?;
            let numbers = [sink.id, request.lease, shards.cast_signed(), request.is_leaving.into()].map(Value::Int);
            rows.push(numbers.into_iter().chain([Value::optional_text(subscription.as_deref())]).collect());
        }
        let mut params = Vec::new();
        let integer = &statements::integer();
        let rows = D::many_rows(&mut params, &[integer, integer, integer, integer, &statements::text()], &rows);
        let selected = format!(
            "c0, c1, c2, {}, c4, {}, {}, {} + {} FROM {rows} m",
            D::flag("c3 = 1"),
            D::integer(&mut params, owner.instance),
            D::text(&mut params, &owner.label),
            D::NOW_MILLIS,
            self.lease.as_millis(),
        );
        let changes =
            ["shards", "leaving", "expires_ms"].map(|column| format!("{column} = {}", D::proposed_value(column)));
        let text = D::upsert(&Upsert {
            table: &self.sql.leases,
            key: "sink_id, lease_id",
            columns: "sink_id, lease_id, shards, leaving, subscription, instance_id, instance, expires_ms",
            rows: NewRows::Selected(&selected),
            changes: Some(&changes.join(", ")),
        });
        Ok(Query::command(text, params))
    }
}

#[async_trait]
impl<D: Driver> SinkRegistry for SqlOutbox<D> {
    async fn register(&self, sinks: &[SinkScope]) -> Result<()> {
        let mut known = self.sinks().await?;
        let is_news = |sink: &&SinkScope| {
            !known.iter().any(|it| it.id == sink.id && it.is_active && it.dead_blocks == sink.dead_blocks)
        };
        let mut news: Vec<_> = sinks.iter().filter(is_news).collect();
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
        let has_news = !queries.is_empty();
        if has_news {
            commit_after(self.exclusive().await?, queries).await?;
        }
        if has_news || known.iter().any(|sink| sink.slot.is_none()) {
            known = self.assign_slots().await?;
        }
        self.slots.lock().extend(known.iter().filter_map(|sink| Some((sink.id, sink.slot?))));
        Ok(())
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
        commit_after(self.lease_session(Access::Write).await?, vec![self.marking_unserved(&[sink], is_unserved)]).await
    }

    async fn retire(&self, sink: i64) -> Result<bool> {
        let sinks = &self.sql.sinks;
        let leases = &self.sql.leases;
        let is_unserved = self.is_unserved();
        let mut session = self.exclusive().await?;
        let update = D::update("t", &format!("{sinks} AS t"), "state = 'retiring'");
        let text = format!("{update} WHERE sink_id = {sink} AND {is_unserved}");
        let is_retired = session.affects_rows(Query::command(text, Vec::new())).await?;
        let evict = || Query::<D>::command(format!("DELETE FROM {leases} WHERE sink_id = {sink}"), Vec::new());
        commit_after(session, Vec::from_iter(is_retired.then(evict))).await.map(|()| is_retired)
    }

    async fn clear_retired(&self) -> Result<()> {
        let sinks = &self.sql.sinks;
        let deliveries = &self.sql.deliveries;
        // Only the dead letters have an index that makes the usual answer cheap.
        let in_summary =
            format!("d.sink_id + 0 = {} AND {}", self.sql.summary_id, TableSql::<D>::has_bit("d.finished", "t.slot"));
        let [dead, any] = ["AND d.state = 'dead'".to_owned(), format!("OR {in_summary}")]
            .map(|rest| D::select_first(1, &format!("1 FROM {deliveries} d WHERE d.sink_id + 0 = t.sink_id {rest}")));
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
            Query::<D>::command(format!("{text} AND {}", D::in_list(&mut params, "sink_id", &found)), params)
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

#[async_trait]
impl<D: Driver> Leases for SqlOutbox<D> {
    async fn subscribers(&self, ids: &[i64]) -> Result<HashMap<i64, Subscribers>> {
        let mut params = Vec::new();
        let TableSql { sinks, leases, .. } = &self.sql;
        let now = D::NOW_MILLIS;
        let text = format!(
            "SELECT l.lease_id, l.instance_id, l.shards, l.expires_ms - ({now}), ({now}) - s.announced_ms, s.sink_id, \
               l.leaving, l.subscription, s.subscription, s.emitting \
             FROM {sinks} s LEFT JOIN {leases} l ON l.sink_id = s.sink_id WHERE {}",
            D::in_list(&mut params, "s.sink_id", ids),
        );
        let kinds = [vec![Kind::BigInt; 6], vec![Kind::Bool], vec![Kind::Text; 3]].concat();
        let rows = self.lease_session(Access::SingleRead).await?.query(Query::new(text, params, kinds)).await?;
        let announcement = |row: &Row| {
            let emitting = from_json(&row[9]).unwrap_or_default();
            Some(Announcement { age: duration(&row[4])?, subscription: from_json(&row[8]), emitting })
        };
        let mut by_sink = HashMap::new();
        for row in &rows {
            let first = || Subscribers { leases: Vec::new(), announced: announcement(row) };
            let subscribers = by_sink.entry(integer(&row[5])).or_insert_with(first);
            let Some(lease) = row[0].as_int() else { continue };
            let assignment = ShardAssignment {
                lease,
                instance: integer(&row[1]),
                shards: integer(&row[2]).cast_unsigned(),
                is_live: integer(&row[3]) > 0,
                is_leaving: row[6] == Value::Bool(true),
            };
            subscribers.leases.push((assignment, from_json(&row[7])));
        }
        Ok(by_sink)
    }

    async fn request_leases(
        &self,
        owner: &LeaseOwner,
        requests: &[SinkLeaseRequest<'_>],
    ) -> Result<Option<Vec<Shards>>> {
        let contested =
            Vec::from_iter(requests.iter().filter(|it| it.request.is_contested()).map(|it| it.sink.clone()));
        if !contested.is_empty() {
            // So the last instance standing has the last word on `on-dead`.
            self.register(&contested).await?;
        }
        let pair = |it: &SinkLeaseRequest| [it.sink.id, it.request.lease];
        let mut session = self.lease_session(Access::Write).await?;
        let others = self.contest(&mut session, owner, requests).await?;
        let standing = self.lock_leases(&mut session, &Vec::from_iter(requests.iter().map(pair)), Lock::Row).await?;
        let is_lost =
            |it: &SinkLeaseRequest| !it.request.is_new && !it.request.ends_lease() && !standing.contains(&pair(it));
        let Some(others) = others.filter(|_| !requests.iter().any(is_lost)) else {
            session.rollback().await;
            return Ok(None);
        };
        let grant = |SinkLeaseRequest { sink, request, .. }: &SinkLeaseRequest| {
            let rivals = others.iter().filter(|[of_sink, lease, _]| *of_sink == sink.id && *lease != request.lease);
            request.keep | rivals.fold(request.take, |free, [.., shards]| free & !shards.cast_unsigned())
        };
        let granted = Vec::from_iter(requests.iter().map(grant));
        let (ending, staying): (Vec<_>, Vec<_>) =
            requests.iter().zip(granted.iter().copied()).partition(|(it, _)| it.request.ends_lease());
        if !staying.is_empty() {
            session.query(self.storing_leases(owner, &staying)?).await?;
        }
        if !ending.is_empty() {
            let mut params = Vec::new();
            let [sinks, leases] = [0, 1].map(|at| Vec::from_iter(ending.iter().map(|(it, _)| pair(it)[at])));
            // No sink has the id of another's lease, unless both are being ended.
            let text = format!(
                "DELETE FROM {} WHERE {} AND {}",
                self.sql.leases,
                D::in_list(&mut params, "sink_id", &sinks),
                D::in_list(&mut params, "lease_id", &leases)
            );
            session.query(Query::command(text, params)).await?;
        }
        session.commit().await.map(|()| Some(granted))
    }
}
