//! Prevents events from being skipped during a rolling update, while instances have different subscriptions for a sink.
//!
//! Each lease stores its instance's subscription, and an instance announces its own before it accepts any write.
//!
//! - When two instances have different subscriptions for a sink, the one with the wider subscription takes the shards,
//!   and the other *yields*. That also holds if the update is rolled back. If neither is wider, the one announced last
//!   takes them.
//! - An instance postpones an event that it does not want, if another instance may want it.
//! - An instance does not read past an event that has a field which only another instance's rules know, if that field
//!   could be the key or need redaction.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use crate::error::{Error, Result};
use crate::event::Event;
use crate::model::subscription::{EventSelector, Subscription};
use crate::runtime::instance::Instance;
use crate::store::{Announcement, Leases, Millis, ShardAssignment, Subscribers};
use crate::value::json;

/// How long an event is postponed, depending on whether the instance that may want it is running.
const DELAY_IF_RUNNING: Millis = 500;
const DELAY_IF_ABSENT: Millis = 5000;

/// One instance's view of a rolling update, for one polled table.
pub struct Rollout {
    pub leases: Arc<dyn Leases>,
    pub instance: Arc<Instance>,
    /// The tables that emit events under this instance's rules, each with the names that it knows for their fields.
    pub known_fields: Arc<HashMap<String, HashSet<String>>>,
    pub default_schema: String,
    /// How long after its announcement an instance counts as running without a lease.
    pub lease: Duration,
    /// How long after its announcement the events of its tables still wait for an instance that is not running.
    pub retire_after: Duration,
}

/// This instance's subscription for one sink, together with those of the other instances.
#[derive(Clone, Copy)]
pub struct SinkRollout<'a> {
    rollout: &'a Rollout,
    own: &'a EventSelector,
    subscribers: &'a Subscribers,
}

fn must_yield(own: &EventSelector, other: &EventSelector, announced: Option<&Announcement>) -> bool {
    let is_latest = announced.is_some_and(|it| it.subscription.as_ref() == Some(other));
    own != other && !own.includes(other) && (other.includes(own) || is_latest)
}

/// Returns a sink's leases. A lease is marked as leaving if it must give up its shards, to another subscription or for
/// a pause.
pub fn assignments(Subscribers { leases, announced, is_paused }: &Subscribers) -> Vec<ShardAssignment> {
    let staying = || leases.iter().filter(|(lease, _)| lease.is_live && !lease.is_leaving).flat_map(|(_, it)| it);
    let has_to_yield = |own: &EventSelector| staying().any(|other| must_yield(own, other, announced.as_ref()));
    let assignment = |(lease, selector): &(ShardAssignment, Option<EventSelector>)| ShardAssignment {
        is_leaving: lease.is_leaving || *is_paused || selector.as_ref().is_some_and(has_to_yield),
        ..lease.clone()
    };
    leases.iter().map(assignment).collect()
}

/// Returns whether a field under an unknown name could be the event's key, or one that should be redacted.
pub fn depends_on_field_names(event: &Event, redacts: bool) -> bool {
    event.relayed.is_none() && (redacts || event.subject.is_none())
}

impl Rollout {
    /// Call this after reading events, so that the result includes the announcement of the instance that wrote them.
    pub async fn subscribers(&self, sinks: &[i64]) -> Result<HashMap<i64, Subscribers>> {
        let mut by_sink = self.leases.subscribers(sinks).await?;
        let mut has_died = HashMap::new();
        for (lease, _) in by_sink.values_mut().flat_map(|subscribers| &mut subscribers.leases) {
            lease.is_live &= !*has_died.entry(lease.instance).or_insert_with(|| self.instance.has_died(lease.instance));
        }
        Ok(by_sink)
    }

    pub fn for_sink<'a>(&'a self, own: &'a EventSelector, subscribers: &'a Subscribers) -> SinkRollout<'a> {
        SinkRollout { rollout: self, own, subscribers }
    }
}

impl<'a> SinkRollout<'a> {
    fn live(self) -> impl Iterator<Item = &'a EventSelector> {
        self.subscribers.leases.iter().filter(|(lease, _)| lease.is_live).flat_map(|(_, selector)| selector)
    }

    fn announced_within(self, time: Duration) -> Option<&'a Announcement> {
        self.subscribers.announced.as_ref().filter(|announcement| announcement.age < time)
    }

    fn yields_to(self, other: &EventSelector) -> bool {
        must_yield(self.own, other, self.subscribers.announced.as_ref())
    }

    /// Returns whether this instance's rules know the events' fields well enough to send them. `false` leaves the
    /// events to an instance that is taking over. Fails if a field is unknown and no instance is taking over.
    pub fn knows_fields_of(self, events: &[Arc<Event>], subscription: &Subscription) -> Result<bool> {
        let announced = self.announced_within(self.rollout.retire_after);
        let others = self.live().chain(announced.and_then(|it| it.subscription.as_ref()));
        let renamed = others.map(|other| &other.renamed).chain(announced.map(|it| &it.emitting.renamed)).flatten();
        let is_known = |table, name| self.rollout.known_fields.get(table).is_some_and(|known| known.contains(name));
        let has_field = |event: &Event, table: &str, name: &str| {
            *event.aggregate == *table
                && depends_on_field_names(event, subscription.redacts_anything())
                && json::members(&event.payload).is_ok_and(|members| members.iter().any(|(member, _)| member == name))
        };
        let mut unknown = renamed.filter(|(table, name)| !is_known(table, name));
        match unknown.find(|(table, name)| events.iter().any(|event| has_field(event, table, name))) {
            None => Ok(true),
            Some(_) if self.live().any(|other| self.yields_to(other)) => Ok(false),
            Some((table, name)) => Err(Error::unavailable(format!(
                "another instance's rules give `{table}` the field `{name}`, which this one does not know: send it SIGHUP"
            ))),
        }
    }

    /// Returns a function that tells how long an event which this instance does not want must wait for another
    /// instance, if at all. Returns `None` if no event has to wait.
    pub fn postponement(self) -> Option<impl Fn(&Event) -> Option<Millis>> {
        let Rollout { known_fields, default_schema, lease, retire_after, .. } = self.rollout;
        let selects_more = |other: &&EventSelector| self.own != *other && !self.own.includes(other);
        let starting = self.announced_within(*lease).and_then(|it| it.subscription.as_ref());
        let running = Vec::from_iter(self.live().chain(starting).filter(selects_more));
        let announced = self.announced_within(*retire_after);
        let absent = announced.and_then(|it| it.subscription.as_ref()).filter(selects_more);
        let emitted = announced.iter().flat_map(|it| &it.emitting.tables);
        let emitted = Vec::from_iter(emitted.filter(|table| !known_fields.contains_key(*table)));
        if running.is_empty() && absent.is_none() && emitted.is_empty() {
            return None;
        }
        Some(move |event: &Event| {
            let name = &*event.aggregate;
            let table = if name.contains('.') { name.to_owned() } else { format!("{default_schema}.{name}") };
            let is_own = self.own.has_table(&table);
            // If both select the table, wait only for one that is taking over, or its events would block their keys.
            if running.iter().any(|other| other.has_table(&table) && (!is_own || self.yields_to(other))) {
                return Some(DELAY_IF_RUNNING);
            }
            let is_awaited = absent.is_some_and(|other| other.has_table(&table)) || emitted.contains(&&table);
            (is_awaited && !is_own).then_some(DELAY_IF_ABSENT)
        })
    }
}
