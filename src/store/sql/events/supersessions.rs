//! `Supersessions` for any driver.
//!
//! A record's `uncovered` is NULL until a later event is accepted, and then a JSON array of field names.

use std::collections::{BTreeMap, HashMap};

use async_trait::async_trait;

use super::{SqlOutbox, TableSql, commit_after};
use crate::db::Access;
use crate::db::sql::{Dialect, Driver, IndexRanges, MAX_ROW_LOCKS, Query, Session};
use crate::error::{Error, Result};
use crate::event::{Event, OrderKey, PurgeBounds, SupersededScope, Supersession, UncoveredFields};
use crate::store::sql::{integer, integers};
use crate::store::{LaterEvents, ParkedEvents, Supersessions};
use crate::value::{Kind, Row, Value};

/// The states that have an index by key, each with the condition that a record `t` in it can be superseded further.
const CANDIDATES: [(&str, &str); 2] = [
    ("dead", "t.state = 'dead' AND coalesce(t.uncovered, '') <> '[]'"),
    ("waiting", "t.state = 'waiting' AND t.replayed_ms IS NOT NULL AND coalesce(t.uncovered, '') <> '[]'"),
];

/// How much of the dead letters is in memory while they are compared with the bounds of a `purge`.
const BYTES_PER_READ: usize = 4 << 20;

/// A list that cannot be read counts as empty, so that no older state is sent.
fn uncovered(cell: &Value) -> Option<UncoveredFields> {
    cell.as_text().map(|json| serde_json::from_str(&json).unwrap_or_default())
}

impl<D: Dialect> TableSql<D> {
    /// Gives the event, the key and `uncovered` of the records that come before an id of their key.
    pub fn supersedable_by_key(&self, sink: i64, bounds: &[[i64; 2]]) -> [Query<D>; 2] {
        CANDIDATES.map(|(state, condition)| {
            let mut params = Vec::new();
            let holds =
                &|key: &str, id: &str| format!("t.key_hash = {key} AND t.sink_id = {sink} AND t.event_id < {id}");
            let stretches = IndexRanges { bounds: bounds.to_vec(), contains: holds, order_and_limit: None };
            let found = D::in_ranges(&mut params, &self.deliveries_as("t", Some(state)), &stretches, condition);
            let kinds = vec![Kind::BigInt, Kind::BigInt, Kind::Text];
            Query::new(format!("SELECT t.event_id, t.key_hash, t.uncovered FROM {found}"), params, kinds)
        })
    }

    /// Gives the events of a table that come before an id. Only the spool has an index for this.
    fn supersedable_by_table(&self, sink: i64, table: &str, before: i64) -> Query<D> {
        let mut params = Vec::new();
        let [(_, is_dead), (_, is_replayed)] = CANDIDATES;
        let text = format!(
            "SELECT e.id FROM {} e WHERE e.aggregate = {} AND e.id < {} AND (SELECT 1 FROM {} \
               WHERE t.event_id = e.id AND t.sink_id = {sink} AND ({is_dead} OR {is_replayed})) IS NOT NULL",
            self.outbox,
            D::text(&mut params, table),
            D::integer(&mut params, before),
            self.deliveries_as("t", None),
        );
        Query::of_integers(text, params, 1)
    }

    /// Leaves nothing of the dead letters, and of their replays that wait, to be sent by default.
    pub fn superseding_dead_letters(&self) -> Query<D> {
        let mut params = Vec::new();
        let [(_, is_dead), (_, is_replayed)] = CANDIDATES;
        let update = D::update("d", &self.deliveries_as("d", None), "uncovered = '[]'");
        let is_candidate = format!("{is_dead} OR {is_replayed}").replace("t.", "d.");
        Query::command(format!("{update} WHERE ({is_candidate}) AND {}", self.is_own(&mut params)), params)
    }

    pub fn noting_uncovered(&self, sink: i64, events: &[i64], json: &str) -> Query<D> {
        let mut params = Vec::new();
        let change = format!("uncovered = {}", D::text(&mut params, json));
        let update = D::update("d", &self.deliveries_as("d", None), &change);
        let text =
            format!("{update} WHERE {} AND d.sink_id + 0 = {sink}", D::in_list(&mut params, "d.event_id", events));
        Query::command(text, params)
    }
}

impl<D: Driver> SqlOutbox<D> {
    /// Those of the events whose rows may lie within the bounds.
    async fn purged(&self, mut events: Vec<i64>, bounds: &PurgeBounds) -> Result<Vec<i64>> {
        events.sort_unstable();
        let mut rest = &events[..];
        let mut purged = Vec::new();
        let is_spared = |event: &Event| event.is_barrier() || bounds.excludes(&event.payload);
        while !rest.is_empty() {
            let asked = &rest[..rest.len().min(MAX_ROW_LOCKS)];
            let found = self.rows(asked, BYTES_PER_READ).await?;
            let last = found.rows.last().filter(|_| found.is_cut);
            rest = &rest[last.map_or(asked.len(), |last| asked.partition_point(|id| *id <= last.id))..];
            purged.extend(
                found.rows.iter().filter(|row| !row.stored.as_deref().is_some_and(is_spared)).map(|row| row.id),
            );
        }
        Ok(purged)
    }

    /// The new `uncovered` of each record that the supersessions change.
    async fn changes_by(&self, sink: i64, supersessions: &[Supersession]) -> Result<BTreeMap<i64, UncoveredFields>> {
        let (mut by_key, mut changes) = (BTreeMap::<i64, Vec<(i64, &UncoveredFields)>>::new(), BTreeMap::new());
        for Supersession { event, scope } in supersessions {
            let earlier = async |table: &str| self.read(self.sql.supersedable_by_table(sink, table, *event)).await;
            let superseded = match scope {
                SupersededScope::Key(key, left_out) => {
                    by_key.entry(key.0).or_default().push((*event, left_out));
                    continue;
                }
                SupersededScope::Table(table) => integers(earlier(table).await?),
                SupersededScope::Partition(table, bounds) => {
                    self.purged(integers(earlier(table).await?), bounds).await?
                }
            };
            changes.extend(superseded.into_iter().map(|id| (id, UncoveredFields::new())));
        }
        // One snapshot, since a replay moves a record from one index to the other.
        let mut session = self.session(Access::ConsistentRead).await?;
        let bound = |(key, later): (&i64, &Vec<(i64, _)>)| Some([*key, later.iter().map(|(id, _)| *id).max()?]);
        let bounds = Vec::from_iter(by_key.iter().filter_map(bound));
        for query in bounds.chunks(MAX_ROW_LOCKS).flat_map(|bounds| self.sql.supersedable_by_key(sink, bounds)) {
            for row in session.query(query).await? {
                let id = integer(&row[0]);
                let stored = uncovered(&row[2]);
                let later = by_key.get(&integer(&row[1])).into_iter().flatten().filter(|(later, _)| *later > id);
                let all = later.map(|(_, left_out)| (*left_out).clone()).chain(stored.clone());
                if let Some(left) = all.reduce(|one, other| &one & &other).filter(|it| Some(it) != stored.as_ref()) {
                    changes.entry(id).or_insert(left);
                }
            }
        }
        session.commit().await.map(|()| changes)
    }
}

#[async_trait]
impl<D: Driver> Supersessions for SqlOutbox<D> {
    async fn keys_with_dead_letters(&self, sink: i64, limit: usize) -> Result<Vec<OrderKey>> {
        let [dead, due] = ["dead", "due"].map(|index| self.sql.deliveries_as("t", Some(index)));
        // A replay comes before the other waiting events of its key, so it has a due time or a dead letter ahead.
        let sources = [
            format!("t.key_hash FROM {dead} WHERE t.state = 'dead' AND t.sink_id + 0 = {sink}"),
            format!(
                "t.key_hash FROM {due} WHERE t.sink_id = {sink} AND t.due_ms IS NOT NULL AND t.replayed_ms IS NOT NULL"
            ),
        ];
        let mut session = self.session(Access::ConsistentRead).await?;
        let mut keys = Vec::new();
        for source in sources {
            keys.extend(integers(
                session.query(Query::of_integers(D::select_first(limit, &source), Vec::new(), 1)).await?,
            ));
        }
        session.commit().await.map(|()| keys.into_iter().take(limit).map(OrderKey).collect())
    }

    async fn supersede(&self, sink: i64, supersessions: &[Supersession]) -> Result<()> {
        if supersessions.is_empty() {
            return Ok(());
        }
        let mut by_value = BTreeMap::<UncoveredFields, Vec<i64>>::new();
        for (id, left) in self.changes_by(sink, supersessions).await? {
            by_value.entry(left).or_default().push(id);
        }
        if by_value.is_empty() {
            return Ok(());
        }
        let mut queries = Vec::new();
        for (left, events) in by_value {
            let json = serde_json::to_string(&left).map_err(Error::internal)?;
            queries.extend(events.chunks(MAX_ROW_LOCKS).map(|events| self.sql.noting_uncovered(sink, events, &json)));
        }
        // A replay locks the sinks too, so the two cannot deadlock over these records.
        let mut session = self.session(Access::Write).await?;
        self.lock_sinks(&mut session).await?;
        commit_after(session, queries).await
    }

    async fn later_events(&self, sink: i64, events: &[i64]) -> Result<HashMap<i64, LaterEvents>> {
        if events.is_empty() {
            return Ok(HashMap::new());
        }
        let mut params = Vec::new();
        let text = format!(
            "SELECT event_id, uncovered, tracked, replays_whole FROM {} WHERE {} AND d.sink_id + 0 = {sink}",
            self.sql.deliveries_as("d", None),
            D::in_list(&mut params, "d.event_id", events),
        );
        let later_events = |row: &Row| LaterEvents {
            uncovered: uncovered(&row[1]),
            is_tracked: row[2] == Value::Bool(true),
            replays_whole: row[3] == Value::Bool(true),
        };
        let rows = self.read(Query::new(text, params, vec![Kind::BigInt, Kind::Text, Kind::Bool, Kind::Bool])).await?;
        Ok(rows.iter().map(|row| (integer(&row[0]), later_events(row))).collect())
    }
}
