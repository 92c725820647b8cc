//! Implements `Supersessions`: works out what accepted events leave of the dead letters before them.

use std::collections::{BTreeMap, HashMap};

use async_trait::async_trait;

use super::{SqlEvents, commit_after, to_json};
use crate::db::Access;
use crate::db::sql::{Driver, MAX_ROW_LOCKS, Session};
use crate::error::Result;
use crate::event::{Event, OrderKey, PurgeBounds, SupersededScope, Supersession, UncoveredFields};
use crate::store::sql::statements::supersessions::Supersedable;
use crate::store::{LaterEvents, ParkedEvents, Supersessions};

/// The most bytes of dead letters that are in memory while they are compared with the bounds of a `purge`.
const BYTES_PER_READ: usize = 4 << 20;

impl<D: Driver> SqlEvents<D> {
    /// Returns those of the events whose rows may lie within the bounds.
    async fn purged(&self, mut events: Vec<i64>, bounds: &PurgeBounds) -> Result<Vec<i64>> {
        events.sort_unstable();
        let mut rest = &events[..];
        let mut purged = Vec::new();
        let is_spared = |event: &Event| event.is_barrier() || bounds.excludes(&event.payload);
        while !rest.is_empty() {
            let ids = &rest[..rest.len().min(MAX_ROW_LOCKS)];
            let batch = self.rows(ids, BYTES_PER_READ).await?;
            let last = batch.rows.last().filter(|_| batch.is_truncated);
            rest = &rest[last.map_or(ids.len(), |last| ids.partition_point(|id| *id <= last.id))..];
            purged.extend(
                batch.rows.iter().filter(|row| !row.stored.as_deref().is_some_and(is_spared)).map(|row| row.id),
            );
        }
        Ok(purged)
    }

    /// Returns the new `uncovered` of each delivery row that the supersessions change.
    async fn new_uncovered(&self, sink: i64, supersessions: &[Supersession]) -> Result<BTreeMap<i64, UncoveredFields>> {
        let mut by_key = BTreeMap::<i64, Vec<(i64, &UncoveredFields)>>::new();
        let mut changes = BTreeMap::new();
        for Supersession { event, scope } in supersessions {
            let earlier = async |table: &str| self.read(self.sql.supersedable_by_table(sink, table, *event)).await;
            let superseded = match scope {
                SupersededScope::Key(key, uncovered) => {
                    by_key.entry(key.0).or_default().push((*event, uncovered));
                    continue;
                }
                SupersededScope::Table(table) => earlier(table).await?,
                SupersededScope::Partition(table, bounds) => self.purged(earlier(table).await?, bounds).await?,
            };
            changes.extend(superseded.into_iter().map(|id| (id, UncoveredFields::new())));
        }
        // One consistent read, because a replay moves a delivery row from one index to the other.
        let mut session = self.session(Access::ConsistentRead).await?;
        let bound = |(key, later): (&i64, &Vec<(i64, _)>)| Some([*key, later.iter().map(|(id, _)| *id).max()?]);
        let bounds = Vec::from_iter(by_key.iter().filter_map(bound));
        for query in bounds.chunks(MAX_ROW_LOCKS).flat_map(|bounds| self.sql.supersedable_by_key(sink, bounds)) {
            for Supersedable { event: id, key, uncovered: stored } in query.fetch(&mut session).await? {
                let later = by_key.get(&key).into_iter().flatten().filter(|(later, _)| *later > id);
                let all = later.map(|(_, uncovered)| (*uncovered).clone()).chain(stored.clone());
                if let Some(uncovered) = all.reduce(|one, other| &one & &other).filter(|it| Some(it) != stored.as_ref())
                {
                    changes.entry(id).or_insert(uncovered);
                }
            }
        }
        session.commit().await.map(|()| changes)
    }
}

#[async_trait]
impl<D: Driver> Supersessions for SqlEvents<D> {
    async fn keys_with_dead_letters(&self, sink: i64, limit: usize) -> Result<Vec<OrderKey>> {
        let mut session = self.session(Access::ConsistentRead).await?;
        let mut keys = Vec::new();
        for query in self.sql.keys_with_dead_letters(sink, limit) {
            keys.extend(query.fetch(&mut session).await?);
        }
        keys.truncate(limit);
        session.commit().await.map(|()| keys)
    }

    async fn supersede(&self, sink: i64, supersessions: &[Supersession]) -> Result<()> {
        if supersessions.is_empty() {
            return Ok(());
        }
        let mut by_value = BTreeMap::<UncoveredFields, Vec<i64>>::new();
        for (id, uncovered) in self.new_uncovered(sink, supersessions).await? {
            by_value.entry(uncovered).or_default().push(id);
        }
        if by_value.is_empty() {
            return Ok(());
        }
        let mut queries = Vec::new();
        for (uncovered, events) in by_value {
            let json = to_json(&uncovered)?;
            queries.extend(events.chunks(MAX_ROW_LOCKS).map(|events| self.sql.store_uncovered(sink, events, &json)));
        }
        // A replay locks the sinks too, so the two cannot deadlock over these rows.
        commit_after(self.sinks_locked_session().await?, queries).await
    }

    async fn later_events(&self, sink: i64, events: &[i64]) -> Result<HashMap<i64, LaterEvents>> {
        if events.is_empty() {
            return Ok(HashMap::new());
        }
        Ok(self.read(self.sql.later_events(sink, events)).await?.into_iter().collect())
    }
}
