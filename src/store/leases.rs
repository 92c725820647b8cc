//! How instances agree on which sinks there are, and on who delivers which keys to each.

use std::collections::HashMap;
use std::time::Duration;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use super::SinkScope;
use crate::error::Result;
use crate::event::Shards;
use crate::model::subscription::{EventSelector, RenamedFields};
use crate::runtime::instance::LeaseOwner;

/// One instance's lease on a sink, as the other instances see it.
#[derive(Clone, Debug)]
pub struct ShardAssignment {
    pub lease: i64,
    pub instance: i64,
    pub shards: Shards,
    /// The instance takes no more shards, and is giving up those that it has.
    pub is_leaving: bool,
    /// The lease has not expired, by the database's clock.
    pub is_live: bool,
}

/// The instances that deliver to a sink, or are about to.
#[derive(Default)]
pub struct Subscribers {
    pub leases: Vec<(ShardAssignment, Option<EventSelector>)>,
    pub announced: Option<Announcement>,
    pub is_paused: bool,
}

/// What was published about a sink by the instances that last started, or reloaded, with changed files.
pub struct Announcement {
    pub subscription: Option<EventSelector>,
    pub emitting: EmittedTables,
    pub age: Duration,
}

/// What an instance without sinks writes to the outbox. Such an instance cannot know the sinks' subscriptions.
#[derive(Default, Serialize, Deserialize)]
pub struct EmittedTables {
    pub tables: Vec<String>,
    pub renamed: RenamedFields,
}

/// Whether any instance serves a sink for which events wait.
pub struct SinkPresence {
    pub sink: i64,
    pub deployment: String,
    /// Some instance has a live lease on the sink.
    pub is_served: bool,
    /// How long ago the sink was marked as unserved.
    pub unserved_for: Option<Duration>,
}

/// Renews a lease and changes its shards. It is safe to repeat.
#[derive(Clone, Copy, Debug)]
pub struct LeaseRequest {
    pub lease: i64,
    /// The lease has yet to be created.
    pub is_new: bool,
    /// If `keep` is also empty, the lease ends.
    pub is_leaving: bool,
    pub keep: Shards,
    /// Shards to add, which are granted only if no other lease owns them and the sink is not paused.
    pub take: Shards,
    /// Whether to delete the sink's expired leases first.
    pub evicts: bool,
}

impl LeaseRequest {
    pub fn ending(lease: i64) -> Self {
        Self { lease, is_new: false, is_leaving: true, keep: 0, take: 0, evicts: false }
    }

    pub fn ends_lease(&self) -> bool {
        self.is_leaving && self.keep == 0
    }

    /// Returns whether the request must lock the sink against other instances' requests.
    pub fn is_contested(&self) -> bool {
        !self.ends_lease() && (self.is_new || self.take != 0 || self.evicts)
    }
}

pub struct SinkLeaseRequest<'a> {
    pub sink: &'a SinkScope,
    /// What a new lease shows to the other instances.
    pub subscription: Option<&'a EventSelector>,
    pub request: LeaseRequest,
}

/// The sinks for which the events of one table wait, in any deployment.
#[async_trait]
pub trait SinkRegistry: Send + Sync {
    /// Once this returns, no instance marks an event as dispatched before these sinks have finished it.
    async fn register(&self, sinks: &[SinkScope]) -> Result<()>;
    /// This and `announce_emitting` write only if the announcement has changed, and only for registered sinks.
    async fn announce_subscription(&self, sink: &SinkScope, subscription: &EventSelector) -> Result<()>;
    async fn announce_emitting(&self, deployment: &str, emitting: &EmittedTables) -> Result<()>;
    /// Returns the presence of each active sink, in any deployment.
    async fn sink_presence(&self) -> Result<Vec<SinkPresence>>;
    /// Starts or clears the timer that leads to the sink's retirement. A new lease clears it too.
    async fn mark_unserved(&self, sink: i64, is_unserved: bool) -> Result<()>;
    /// Stops events from waiting for the sink, unless it is served again. Returns whether it was retired.
    async fn retire(&self, sink: i64) -> Result<bool>;
    /// Finishes the events that waited only for retired sinks, and deletes the retired sinks that nothing refers to.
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
