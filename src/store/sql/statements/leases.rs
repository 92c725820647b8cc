//! The statements on the registered sinks of an event table, and on their leases.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::de::DeserializeOwned;

use super::{TableSql, bigint_column, expiry, overwrite, text_column};
use crate::db::Lock;
use crate::db::sql::typed::{Typed, from_row};
use crate::db::sql::{Clauses, Dialect, NewRows, Query, Upsert};
use crate::event::Shards;
use crate::model::subscription::EventSelector;
use crate::runtime::instance::LeaseOwner;
use crate::store::{EmittedTables, LiveLease, Millis, Pause, RegisteredSink, SinkPresence, SinkScope};
use crate::value::Value;

/// A sink's id and a lease's id.
pub type LeaseKey = (i64, i64);

pub struct LeaseWrite {
    pub key: LeaseKey,
    pub shards: Shards,
    pub is_leaving: bool,
    /// JSON, which is stored only if the lease is new.
    pub subscription: Option<String>,
}

/// A sink's announcement, joined with one of its leases. The lease's columns are NULL if the sink has no lease.
pub struct SubscriberRow {
    pub lease: Option<i64>,
    pub instance: Option<i64>,
    pub shards: Option<Shards>,
    pub remaining_millis: Option<i64>,
    pub announcement_age: Option<Duration>,
    pub sink: i64,
    pub is_leaving: Option<bool>,
    pub lease_subscription: Option<EventSelector>,
    pub subscription: Option<EventSelector>,
    pub emitting: Option<EmittedTables>,
    pub paused_at: Option<Millis>,
}

from_row!(SubscriberRow {
    lease, instance, shards, remaining_millis, announcement_age => age, sink, is_leaving,
    lease_subscription => parse_json, subscription => parse_json, emitting => parse_json, paused_at,
});
from_row!(RegisteredSink {
    id, deployment, name, is_active, dead_blocks, reads_rows, slot, added_at, first_id, pause => pause,
});
from_row!(SinkPresence { sink, deployment, is_served => |is_unserved: bool| !is_unserved, unserved_for => age });
from_row!(LiveLease { sink, instance, shards => Shards::count_ones, label });

fn pause((at, by, is_confirmed): (Option<Millis>, Option<String>, bool)) -> Option<Pause> {
    Some(Pause { at: at?, by: by?, is_confirmed })
}

/// JSON that cannot be parsed counts as absent.
fn parse_json<T: DeserializeOwned>(json: Option<String>) -> Option<T> {
    serde_json::from_str(&json?).ok()
}

/// The milliseconds are negative if the database's clock has been set back.
fn age(millis: Option<i64>) -> Option<Duration> {
    millis.map(|millis| Duration::from_millis(millis.max(0).cast_unsigned()))
}

/// What is announced, and for which sinks.
#[derive(Clone, Copy)]
pub enum Announced<'a> {
    Subscription { sink: i64 },
    Emitting { deployment: &'a str },
}

// Sinks.
impl<D: Dialect> TableSql<D> {
    /// The text after FROM for this table's sinks, as `t`. It ends in a condition.
    fn own_sinks(&self, params: &mut Vec<D::Param>) -> String {
        format!("{} AS t WHERE t.outbox = {}", self.sinks, D::text(params, &self.name))
    }

    /// The condition that the sink `t` is active and has no live lease.
    fn is_unserved(&self) -> String {
        let is_live = format!("l.sink_id = t.sink_id AND l.expires_ms > {}", D::NOW_MILLIS);
        format!("t.state = 'active' AND NOT EXISTS (SELECT 1 FROM {} l WHERE {is_live})", self.leases)
    }

    pub fn registered_sinks(&self) -> Typed<D, RegisteredSink> {
        let mut params = Vec::new();
        let sinks = self.own_sinks(&mut params);
        let outputs = format!(
            "sink_id, deployment, name, {}, dead_blocks, reads_rows, slot, added_ms, first_id, \
             paused_ms, paused_by, stopped",
            D::flag("state = 'active'")
        );
        Typed::new(format!("SELECT {outputs} FROM {sinks} ORDER BY deployment, name"), params)
    }

    pub fn sink_presence(&self) -> Typed<D, SinkPresence> {
        let mut params = Vec::new();
        let text = format!(
            "SELECT sink_id, deployment, {is_unserved}, ({now}) - unserved_ms FROM {sinks} AND t.state = 'active'",
            is_unserved = D::flag(&self.is_unserved()),
            now = D::NOW_MILLIS,
            sinks = self.own_sinks(&mut params),
        );
        Typed::new(text, params)
    }

    pub fn lock_sinks(&self) -> Query<D> {
        let mut params = Vec::new();
        self.lock_sinks_where(&format!("outbox = {}", D::text(&mut params, &self.name)), params).query
    }

    /// Selects each sink that it locks, and when that was paused.
    pub fn lock_active_sinks(&self, sinks: &[i64]) -> Typed<D, (i64, Option<Millis>)> {
        let mut params = Vec::new();
        self.lock_sinks_where(&format!("{} AND state = 'active'", D::in_list(&mut params, "sink_id", sinks)), params)
    }

    fn lock_sinks_where(&self, condition: &str, mut params: Vec<D::Param>) -> Typed<D, (i64, Option<Millis>)> {
        let from = &format!("{} t", self.sinks);
        let clauses =
            Clauses { outputs: "sink_id, paused_ms", from, condition, order: "sink_id", ..Clauses::default() };
        Typed::new(D::locking(&mut params, clauses, Lock::Row, Some("dead_blocks")), params)
    }

    pub fn register_sink(&self, SinkScope { id, deployment, name, dead_blocks, reads_rows }: &SinkScope) -> Query<D> {
        let mut params = Vec::new();
        let [outbox, deployment, name] = [&self.name, deployment, name].map(|text| D::text(&mut params, text));
        let [dead_blocks, reads_rows] = [*dead_blocks, *reads_rows].map(D::boolean);
        let text = D::upsert(&Upsert {
            table: &self.sinks,
            key: "sink_id",
            columns: "sink_id, outbox, deployment, name, state, dead_blocks, reads_rows",
            rows: NewRows::One(&format!("{id}, {outbox}, {deployment}, {name}, 'active', {dead_blocks}, {reads_rows}")),
            changes: Some(&format!("state = 'active', dead_blocks = {dead_blocks}, reads_rows = {reads_rows}")),
        });
        Query::command(text, params)
    }

    pub fn mark_added(&self, sink: i64, first_id: Option<i64>) -> Query<D> {
        let first_id = first_id.map_or("NULL".into(), |id| id.to_string());
        let changes = format!("added_ms = {}, first_id = {first_id}", D::NOW_MILLIS);
        Query::command(format!("UPDATE {} SET {changes} WHERE sink_id = {sink}", self.sinks), Vec::new())
    }

    pub fn assign_slot(&self, sink: i64, slot: usize, first_id: i64) -> Query<D> {
        let changes = format!("slot = {slot}, first_id = {first_id}");
        Query::command(format!("UPDATE {} SET {changes} WHERE sink_id = {sink}", self.sinks), Vec::new())
    }

    /// Returns the column that stores the announcement, and the condition on the sinks that it is for.
    fn announcement_target(&self, params: &mut Vec<D::Param>, announced: Announced) -> (&str, String) {
        match announced {
            Announced::Subscription { sink } => ("subscription", format!("sink_id = {sink}")),
            Announced::Emitting { deployment } => {
                let [outbox, deployment] = [&self.name, deployment].map(|text| D::text(params, text));
                ("emitting", format!("outbox = {outbox} AND deployment = {deployment}"))
            }
        }
    }

    pub fn announcements(&self, announced: Announced) -> Typed<D, Option<String>> {
        let mut params = Vec::new();
        let (column, condition) = self.announcement_target(&mut params, announced);
        Typed::new(format!("SELECT {column} FROM {} WHERE {condition}", self.sinks), params)
    }

    pub fn store_announcement(&self, announced: Announced, json: &str) -> Query<D> {
        let mut params = Vec::new();
        let json = D::text(&mut params, json);
        let (column, condition) = self.announcement_target(&mut params, announced);
        let changes = format!("{column} = {json}, announced_ms = {}", D::NOW_MILLIS);
        Query::command(format!("UPDATE {} SET {changes} WHERE {condition}", self.sinks), params)
    }

    pub fn mark_unserved(&self, ids: &[i64], is_unserved: bool) -> Query<D> {
        let mut params = Vec::new();
        let (since, differs) = if is_unserved { (D::NOW_MILLIS, "IS NULL") } else { ("NULL", "IS NOT NULL") };
        let is_listed = D::in_list(&mut params, "sink_id", ids);
        let text =
            format!("UPDATE {} SET unserved_ms = {since} WHERE {is_listed} AND unserved_ms {differs}", self.sinks);
        Query::command(text, params)
    }

    /// Updates one row, or none if the sink is served again.
    pub fn mark_retiring(&self, sink: i64) -> Query<D> {
        let update =
            D::update("t", &format!("{} AS t", self.sinks), &format!("state = 'retiring', {}", Self::no_pause()));
        Query::command(format!("{update} WHERE sink_id = {sink} AND {}", self.is_unserved()), Vec::new())
    }

    pub fn mark_retired(&self, ids: &[i64]) -> Query<D> {
        let mut params = Vec::new();
        let is_listed = D::in_list(&mut params, "sink_id", ids);
        let sinks = &self.sinks;
        Query::command(format!("UPDATE {sinks} SET state = 'retired' WHERE state = 'retiring' AND {is_listed}"), params)
    }

    /// The condition that the sink `t` is retired, and has neither a delivery row nor a bit in a summary row.
    fn is_removable(&self) -> String {
        let own = format!("1 FROM {} d WHERE d.sink_id + 0 = t.sink_id", self.deliveries);
        let is_in_summary =
            format!("d.sink_id + 0 = {} AND {}", self.summary_id, Self::has_bit("d.finished", "t.slot"));
        // Dead letters are checked first, because only they have an index that makes the usual answer cheap.
        let dead = D::select_first(1, &format!("{own} AND d.state = 'dead'"));
        let any = D::select_first(1, &format!("{own} OR {is_in_summary}"));
        format!("CASE WHEN t.state = 'retired' AND ({dead}) IS NULL THEN ({any}) ELSE 1 END IS NULL")
    }

    pub fn retiring_or_removable_sinks(&self) -> Typed<D, i64> {
        let mut params = Vec::new();
        let sinks = self.own_sinks(&mut params);
        Typed::new(format!("SELECT sink_id FROM {sinks} AND (t.state = 'retiring' OR {})", self.is_removable()), params)
    }

    pub fn delete_removable_sinks(&self, ids: &[i64]) -> Query<D> {
        let mut params = Vec::new();
        let delete = D::delete("t", &format!("{} AS t", self.sinks));
        let is_listed = D::in_list(&mut params, "sink_id", ids);
        Query::command(format!("{delete} WHERE {} AND {is_listed}", self.is_removable()), params)
    }
}

// Leases.
impl<D: Dialect> TableSql<D> {
    pub fn subscribers(&self, ids: &[i64]) -> Typed<D, SubscriberRow> {
        let mut params = Vec::new();
        let Self { sinks, leases, .. } = self;
        let text = format!(
            "SELECT l.lease_id, l.instance_id, l.shards, l.expires_ms - ({now}), ({now}) - s.announced_ms, s.sink_id, \
               l.leaving, l.subscription, s.subscription, s.emitting, s.paused_ms \
             FROM {sinks} s LEFT JOIN {leases} l ON l.sink_id = s.sink_id WHERE {is_listed}",
            now = D::NOW_MILLIS,
            is_listed = D::in_list(&mut params, "s.sink_id", ids),
        );
        Typed::new(text, params)
    }

    pub fn live_leases(&self) -> Typed<D, LiveLease> {
        let mut params = Vec::new();
        let text = format!(
            "SELECT sink_id, instance_id, shards, instance FROM {leases} WHERE expires_ms > {now} \
             AND sink_id IN (SELECT sink_id FROM {sinks}) ORDER BY instance, instance_id",
            leases = self.leases,
            now = D::NOW_MILLIS,
            sinks = self.own_sinks(&mut params),
        );
        Typed::new(text, params)
    }

    pub fn leased_shards(&self, sinks: &[i64]) -> Typed<D, (LeaseKey, Shards)> {
        let mut params = Vec::new();
        let is_listed = D::in_list(&mut params, "sink_id", sinks);
        Typed::new(format!("SELECT sink_id, lease_id, shards FROM {} WHERE {is_listed}", self.leases), params)
    }

    /// Locks and selects those of the leases that exist.
    pub fn lock_leases(&self, leases: &[LeaseKey], lock: Lock) -> Typed<D, LeaseKey> {
        let mut params = Vec::new();
        let keys = D::integer_rows(&mut params, BTreeSet::from_iter(leases).into_iter().map(|key| [key.0, key.1]));
        let from = format!("{keys} k {} {} t{}", D::LOOP_JOIN, self.leases, D::index_hint_for(None));
        Self::lock_leases_where(&from, "t.sink_id = k.c0 AND t.lease_id = k.c1", lock, params)
    }

    pub fn lock_all_leases(&self) -> Query<D> {
        let mut params = Vec::new();
        let name = D::text(&mut params, &self.name);
        let is_own = format!("sink_id IN (SELECT sink_id FROM {} s WHERE s.outbox = {name})", self.sinks);
        Self::lock_leases_where(&format!("{} t", self.leases), &is_own, Lock::RowAndKey, params).query
    }

    fn lock_leases_where(from: &str, condition: &str, lock: Lock, mut params: Vec<D::Param>) -> Typed<D, LeaseKey> {
        let key = "sink_id, lease_id";
        let clauses = Clauses { outputs: key, from, condition, order: key, ..Clauses::default() };
        Typed::new(D::locking(&mut params, clauses, lock, Some("leaving")), params)
    }

    /// Creates or renews the leases, to expire after `ttl`.
    pub fn store_leases(&self, owner: &LeaseOwner, leases: &[LeaseWrite], ttl: Duration) -> Query<D> {
        let row = |LeaseWrite { key: (sink, lease), shards, is_leaving, subscription }: &LeaseWrite| {
            let numbers = [*sink, *lease, shards.cast_signed(), (*is_leaving).into()].map(Value::Int);
            numbers.into_iter().chain([Value::optional_text(subscription.as_deref())]).collect()
        };
        let mut params = Vec::new();
        let bigint = &bigint_column();
        let rows = Vec::from_iter(leases.iter().map(row));
        let rows = D::many_rows(&mut params, &[bigint, bigint, bigint, bigint, &text_column()], &rows);
        let selected = format!(
            "c0, c1, c2, {is_leaving}, c4, {instance}, {label}, {expiry} FROM {rows} m",
            is_leaving = D::flag("c3 = 1"),
            instance = D::integer(&mut params, owner.instance),
            label = D::text(&mut params, &owner.label),
            expiry = expiry::<D>(ttl),
        );
        let text = D::upsert(&Upsert {
            table: &self.leases,
            key: "sink_id, lease_id",
            columns: "sink_id, lease_id, shards, leaving, subscription, instance_id, instance, expires_ms",
            rows: NewRows::Selected(&selected),
            changes: Some(&overwrite::<D>(&["shards", "leaving", "expires_ms"])),
        });
        Query::command(text, params)
    }

    /// Deletes the sinks' leases that have expired or belong to a dead instance, other than the leases in `except`.
    pub fn evict_leases(&self, sinks: &[i64], except: &[i64], dead_instances: &[i64]) -> Query<D> {
        let mut params = Vec::new();
        let text = format!(
            "DELETE FROM {leases} WHERE {is_listed} AND {is_not_excepted} AND (expires_ms <= {now} OR {is_dead})",
            leases = self.leases,
            is_listed = D::in_list(&mut params, "sink_id", sinks),
            is_not_excepted = D::not_in_list(&mut params, "lease_id", except.iter().copied()),
            now = D::NOW_MILLIS,
            is_dead = D::in_list(&mut params, "instance_id", dead_instances),
        );
        Query::command(text, params)
    }

    pub fn delete_leases(&self, leases: &[LeaseKey]) -> Query<D> {
        let mut params = Vec::new();
        let (sinks, leases): (Vec<_>, Vec<_>) = leases.iter().copied().unzip();
        // Matching the two ids separately is safe: no sink has the id of another's lease, unless both are being ended.
        let has_sink = D::in_list(&mut params, "sink_id", &sinks);
        let has_lease = D::in_list(&mut params, "lease_id", &leases);
        Query::command(format!("DELETE FROM {} WHERE {has_sink} AND {has_lease}", self.leases), params)
    }

    pub fn delete_leases_of_sink(&self, sink: i64) -> Query<D> {
        Query::command(format!("DELETE FROM {} WHERE sink_id = {sink}", self.leases), Vec::new())
    }
}
