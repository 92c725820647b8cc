//! Keeps a sink's events from being passed over while its instances have different subscriptions.
//!
//! Each lease carries its instance's subscription, and an instance announces its subscription before it takes
//! any write. Three rules follow from those:
//!
//! - An instance gives up its shards to a live one whose subscription includes its own. Where neither
//!   includes the other, the one that was announced last takes them. So the wider one delivers for as long
//!   as it runs, whether the update goes forward or is rolled back.
//! - An instance postpones an event that it does not want, and that another instance may want.
//! - An instance does not go past an event with a field that only another's rules name, if that may be its key
//!   or be redacted.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use crate::error::{Error, Result};
use crate::event::Event;
use crate::model::subscription::{Coverage, Subscription};
use crate::runtime::instance::Instance;
use crate::source::{Millis, ShardAssignment};
use crate::store::{Announcement, Outbox, SinkScope, Subscribers};
use crate::value::json;

/// How soon a postponed event is looked at again.
const WHILE_OTHER_RUNS: Millis = 500;
const WHILE_OTHER_IS_AWAY: Millis = 5000;

/// What one instance's files say about one sink.
pub struct Rollout {
    pub outbox: Arc<dyn Outbox>,
    pub sink: SinkScope,
    pub instance: Arc<Instance>,
    pub own: Coverage,
    /// The tables that emit events under this instance's rules, each with the names that it knows for their fields.
    pub known_fields: Arc<HashMap<String, HashSet<String>>>,
    pub default_schema: String,
    /// How long after its announcement an instance counts as running without a lease.
    pub lease: Duration,
    /// How long after that the events of its tables still wait for it.
    pub retire_after: Duration,
}

fn yields(own: &Coverage, other: &Coverage, announced: Option<&Announcement>) -> bool {
    let is_latest = announced.is_some_and(|it| it.subscription.as_ref() == Some(other));
    !own.includes(other) && (other.includes(own) || is_latest)
}

impl Rollout {
    async fn subscribers(&self) -> Result<Subscribers> {
        let mut subscribers = self.outbox.subscribers(&self.sink).await?;
        for (share, _) in &mut subscribers.leases {
            share.is_live &= !self.instance.has_died(share.instance);
        }
        Ok(subscribers)
    }

    /// The sink's leases. One that has to give up its shards counts as leaving.
    pub async fn shares(&self) -> Result<Vec<ShardAssignment>> {
        let Subscribers { leases, announced } = self.subscribers().await?;
        let staying = || leases.iter().filter(|(share, _)| share.is_live && !share.is_leaving).flat_map(|(_, it)| it);
        let has_to_yield = |own: &Coverage| staying().any(|other| yields(own, other, announced.as_ref()));
        let share = |(share, coverage): &(ShardAssignment, Option<Coverage>)| ShardAssignment {
            is_leaving: share.is_leaving || coverage.as_ref().is_some_and(has_to_yield),
            ..share.clone()
        };
        Ok(leases.iter().map(share).collect())
    }

    /// `false` if the events are to be left for an instance that is taking over. Fails if none is.
    pub async fn understands(&self, events: &[Arc<Event>], subscription: &Subscription) -> Result<bool> {
        let redacts = subscription.redacts_anything();
        let is_at_risk = |event: &Event| event.relayed.is_none() && (redacts || event.subject.is_none());
        if !events.iter().any(|event| is_at_risk(event)) {
            return Ok(true);
        }
        let Subscribers { leases, announced } = self.subscribers().await?;
        let live = Vec::from_iter(leases.iter().filter(|(share, _)| share.is_live).flat_map(|(_, coverage)| coverage));
        let away = announced.as_ref().filter(|it| it.age < self.retire_after);
        let others = live.iter().copied().chain(away.and_then(|it| it.subscription.as_ref()));
        let renamed = others.map(|other| &other.renamed).chain(away.map(|it| &it.emitting.renamed)).flatten();
        let is_known = |table, name| self.known_fields.get(table).is_some_and(|known| known.contains(name));
        let unknown = Vec::from_iter(renamed.filter(|(table, name)| !is_known(table, name)));
        let has = |event: &Event, name: &str| {
            json::members(&event.payload).is_ok_and(|members| members.iter().any(|(member, _)| member == name))
        };
        let unknown_in =
            |event: &Event| unknown.iter().find(|(table, name)| **table == *event.aggregate && has(event, name));
        let mut at_risk = events.iter().filter(|event| is_at_risk(event));
        let Some((table, name)) = at_risk.find_map(|event| unknown_in(event)) else { return Ok(true) };
        if live.iter().any(|other| yields(&self.own, other, announced.as_ref())) {
            return Ok(false);
        }
        Err(Error::unavailable(format!(
            "another instance's rules give `{table}` the field `{name}`, which this one does not know: send it SIGHUP"
        )))
    }

    /// Which of the events that this instance does not want must wait, each with how long.
    /// Ask after reading them, so that the announcement of whoever wrote them is seen.
    pub async fn postponed(&self, unwanted: &[&Event]) -> Result<HashMap<i64, Millis>> {
        if unwanted.is_empty() {
            return Ok(HashMap::new());
        }
        let Subscribers { leases, announced } = self.subscribers().await?;
        let announced_within = |time| announced.as_ref().filter(|it| it.age < time);
        let live = leases.iter().filter(|(share, _)| share.is_live).flat_map(|(_, coverage)| coverage);
        let starting = announced_within(self.lease).and_then(|it| it.subscription.as_ref());
        let running = Vec::from_iter(live.chain(starting).filter(|other| !self.own.includes(other)));
        let away = announced_within(self.retire_after);
        let absent = away.and_then(|it| it.subscription.as_ref()).filter(|other| !self.own.includes(other));
        let emitted = away.iter().flat_map(|it| &it.emitting.tables);
        let emitted = Vec::from_iter(emitted.filter(|table| !self.known_fields.contains_key(*table)));
        if running.is_empty() && absent.is_none() && emitted.is_empty() {
            return Ok(HashMap::new());
        }
        let wait = |event: &Event| {
            let name = &*event.aggregate;
            let table = if name.contains('.') { name.to_owned() } else { format!("{}.{name}", self.default_schema) };
            let is_own = self.own.has_table(&table);
            // Of two filters, only the one that is taking over counts, or the other's events would hold up their keys.
            let may_want = |other: &&Coverage| {
                other.has_table(&table) && (!is_own || yields(&self.own, other, announced.as_ref()))
            };
            if running.iter().any(may_want) {
                return Some(WHILE_OTHER_RUNS);
            }
            let is_awaited = absent.is_some_and(|other| other.has_table(&table)) || emitted.contains(&&table);
            (is_awaited && !is_own).then_some(WHILE_OTHER_IS_AWAY)
        };
        Ok(unwanted.iter().filter_map(|event| Some((event.id, wait(event)?))).collect())
    }
}
