//! Implements `Leases`: which instance owns which shards of a sink.

use std::collections::{BTreeSet, HashMap, HashSet};

use async_trait::async_trait;

use super::{SqlEvents, to_json};
use crate::db::sql::{Driver, Session};
use crate::db::{Access, Lock};
use crate::error::Result;
use crate::event::Shards;
use crate::runtime::instance::LeaseOwner;
use crate::store::sql::statements::leases::{LeaseKey, LeaseWrite};
use crate::store::{Announcement, LeaseRequest, Leases, ShardAssignment, SinkLeaseRequest, SinkRegistry, Subscribers};

impl<D: Driver> SqlEvents<D> {
    /// Returns whether all of the leases still exist. If so, none can be taken away until the transaction ends.
    pub(super) async fn fence(&self, session: &mut D::Session, leases: &[LeaseKey]) -> Result<bool> {
        let existing = HashSet::<_>::from_iter(self.sql.lock_leases(leases, Lock::Key).fetch(session).await?);
        Ok(leases.iter().all(|lease| existing.contains(lease)))
    }

    /// Locks the sinks of the contested requests, and evicts their expired leases where a request asks for that.
    /// Returns the shards that are taken, by each lease that remains, or `None` if one of the sinks is retired. Those of
    /// a paused sink all count as taken, by no lease.
    async fn lock_contested(
        &self,
        session: &mut D::Session,
        owner: &LeaseOwner,
        requests: &[SinkLeaseRequest<'_>],
    ) -> Result<Option<Vec<(i64, Option<i64>, Shards)>>> {
        let sinks_where = |is_chosen: fn(&LeaseRequest) -> bool| {
            let chosen = requests.iter().filter(|it| it.request.is_contested() && is_chosen(&it.request));
            Vec::from_iter(BTreeSet::from_iter(chosen.map(|it| it.sink.id)))
        };
        let contested = sinks_where(|_| true);
        if contested.is_empty() {
            return Ok(Some(Vec::new()));
        }
        let active = self.sql.lock_active_sinks(&contested).fetch(session).await?;
        if active.len() < contested.len() {
            return Ok(None);
        }
        let joined = sinks_where(|request| request.is_new);
        if !joined.is_empty() {
            session.query(self.sql.mark_unserved(&joined, false)).await?;
        }
        let evicting = sinks_where(|request| request.evicts);
        if !evicting.is_empty() {
            let own = Vec::from_iter(requests.iter().map(|it| it.request.lease));
            session.query(self.sql.evict_leases(&evicting, &own, &owner.known_dead)).await?;
        }
        let leased = self.sql.leased_shards(&contested).fetch(session).await?;
        let leased = leased.into_iter().map(|((sink, lease), shards)| (sink, Some(lease), shards));
        let paused = active.into_iter().filter_map(|(sink, paused_at)| paused_at.map(|_| (sink, None, Shards::MAX)));
        Ok(Some(leased.chain(paused).collect()))
    }
}

#[async_trait]
impl<D: Driver> Leases for SqlEvents<D> {
    async fn subscribers(&self, ids: &[i64]) -> Result<HashMap<i64, Subscribers>> {
        let mut by_sink = HashMap::<_, Subscribers>::new();
        for row in self.sql.subscribers(ids).fetch(&mut self.lease_session(Access::SingleRead).await?).await? {
            let subscribers = by_sink.entry(row.sink).or_default();
            subscribers.is_paused = row.paused_at.is_some();
            let emitting = row.emitting.unwrap_or_default();
            subscribers.announced =
                row.announcement_age.map(|age| Announcement { age, subscription: row.subscription, emitting });
            if let (Some(lease), Some(instance), Some(shards), Some(is_leaving), Some(remaining)) =
                (row.lease, row.instance, row.shards, row.is_leaving, row.remaining_millis)
            {
                let assignment = ShardAssignment { lease, instance, shards, is_leaving, is_live: remaining > 0 };
                subscribers.leases.push((assignment, row.lease_subscription));
            }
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
            // Registering again makes the `on-dead` setting of the last remaining instance the one that applies.
            self.register(&contested).await?;
        }
        let key = |it: &SinkLeaseRequest| (it.sink.id, it.request.lease);
        let mut session = self.lease_session(Access::Write).await?;
        let leased = self.lock_contested(&mut session, owner, requests).await?;
        let locking = self.sql.lock_leases(&Vec::from_iter(requests.iter().map(key)), Lock::Row);
        let existing = HashSet::<_>::from_iter(locking.fetch(&mut session).await?);
        let is_lost =
            |it: &SinkLeaseRequest| !it.request.is_new && !it.request.ends_lease() && !existing.contains(&key(it));
        let Some(leased) = leased.filter(|_| !requests.iter().any(is_lost)) else {
            session.rollback().await;
            return Ok(None);
        };
        let mut granted = Vec::new();
        let mut staying = Vec::new();
        let mut ending = Vec::new();
        for it @ SinkLeaseRequest { sink, subscription, request } in requests {
            let rivals = leased.iter().filter(|(id, lease, _)| *id == sink.id && *lease != Some(request.lease));
            let shards = request.keep | rivals.fold(request.take, |free, (.., taken)| free & !taken);
            granted.push(shards);
            if request.ends_lease() {
                ending.push(key(it));
            } else {
                let subscription = subscription.filter(|_| request.is_new).map(to_json).transpose()?;
                staying.push(LeaseWrite { key: key(it), shards, is_leaving: request.is_leaving, subscription });
            }
        }
        if !staying.is_empty() {
            session.query(self.sql.store_leases(owner, &staying, self.lease_ttl)).await?;
        }
        if !ending.is_empty() {
            session.query(self.sql.delete_leases(&ending)).await?;
        }
        session.commit().await.map(|()| Some(granted))
    }
}
