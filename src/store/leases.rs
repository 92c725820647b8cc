//! How instances agree on which sinks there are, and on who delivers which keys to each.

use std::collections::HashMap;
use std::time::Duration;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use super::SinkScope;
use crate::error::Result;
use crate::event::Shards;
use crate::model::subscription::{Coverage, RenamedFields};
use crate::runtime::instance::LeaseOwner;

/// One dispatcher's lease, as the others see it.
#[derive(Clone, Debug)]
pub struct ShardAssignment {
    pub lease: i64,
    pub instance: i64,
    pub shards: Shards,
    /// It takes no shards, and gives up those that it has.
    pub is_leaving: bool,
    /// By the database's clock.
    pub is_live: bool,
}

/// The instances that deliver to a sink, or are about to.
#[derive(Default)]
pub struct Subscribers {
    pub leases: Vec<(ShardAssignment, Option<Coverage>)>,
    pub announced: Option<Announcement>,
}

/// What the instances that last started, or reloaded, with changed files have said of a sink.
pub struct Announcement {
    pub subscription: Option<Coverage>,
    pub emitting: Emitting,
    pub age: Duration,
}

/// What an instance without sinks writes to the outbox. It cannot know their subscriptions.
#[derive(Default, Serialize, Deserialize)]
pub struct Emitting {
    pub tables: Vec<String>,
    pub renamed: RenamedFields,
}

/// Whether any instance serves a sink for which events wait.
pub struct SinkPresence {
    pub sink: i64,
    pub deployment: String,
    /// Somebody has a live lease on it.
    pub is_served: bool,
    /// How long ago it was marked as unserved.
    pub unserved_for: Option<Duration>,
}

/// Renews a lease and changes its shards. It is safe to repeat.
#[derive(Clone, Copy, Debug)]
pub struct LeaseRequest {
    pub lease: i64,
    /// The lease is still to be made.
    pub is_new: bool,
    /// With no shard to keep, the lease ends.
    pub is_leaving: bool,
    pub keep: Shards,
    /// Granted as far as nobody else holds them.
    pub take: Shards,
    /// First ends the leases that have lapsed.
    pub evicts: bool,
}

impl LeaseRequest {
    pub fn ending(lease: i64) -> Self {
        Self { lease, is_new: false, is_leaving: true, keep: 0, take: 0, evicts: false }
    }

    pub fn ends_lease(&self) -> bool {
        self.is_leaving && self.keep == 0
    }

    /// Whether it must have the sink's leases to itself.
    pub fn is_contested(&self) -> bool {
        !self.ends_lease() && (self.is_new || self.take != 0 || self.evicts)
    }
}

pub struct SinkLeaseRequest<'a> {
    pub sink: &'a SinkScope,
    /// What a new lease shows to the other instances.
    pub subscription: Option<&'a Coverage>,
    pub request: LeaseRequest,
}

/// The sinks for which the events of one table wait, in any deployment.
#[async_trait]
pub trait SinkRegistry: Send + Sync {
    /// From when it returns, no instance finishes an event without these sinks.
    async fn register(&self, sinks: &[SinkScope]) -> Result<()>;
    /// These two write only what differs from the last announcement, and only for sinks that are registered.
    async fn announce_subscription(&self, sink: &SinkScope, subscription: &Coverage) -> Result<()>;
    async fn announce_emitting(&self, deployment: &str, emitting: &Emitting) -> Result<()>;
    /// Of each sink that is not retired, in any deployment.
    async fn sink_presence(&self) -> Result<Vec<SinkPresence>>;
    /// Starts or ends the time that counts towards the sink's retirement. A new lease ends it too.
    async fn mark_unserved(&self, sink: i64, is_unserved: bool) -> Result<()>;
    /// Stops waiting for a sink, unless it is served again. Says whether it did.
    async fn retire(&self, sink: i64) -> Result<bool>;
    /// Finishes the events that waited only for retired sinks, and forgets those of which nothing is left.
    async fn clear_retired(&self) -> Result<()>;
}

/// Which instance delivers which shards to each sink.
#[async_trait]
pub trait Leases: Send + Sync {
    /// Reads the leases and announcements of these sinks in one statement.
    async fn subscribers(&self, sinks: &[i64]) -> Result<HashMap<i64, Subscribers>>;
    /// Carries out the requests in one transaction, and returns the shards that each lease now owns. Returns `None` and
    /// changes nothing if any of the leases has been taken away.
    async fn request_leases(
        &self,
        owner: &LeaseOwner,
        requests: &[SinkLeaseRequest<'_>],
    ) -> Result<Option<Vec<Shards>>>;
}
