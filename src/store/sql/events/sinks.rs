//! The sinks that are registered for an outbox, and the events that they have all finished with.

use std::collections::BTreeSet;

use super::SqlOutbox;
use crate::db::sql::{Clauses, Driver, MAX_ROW_LOCKS, Query, Session};
use crate::db::{Access, Lock};
use crate::error::Result;
use crate::store::RegisteredSink;
use crate::store::sql::{integer, integers};
use crate::value::{Kind, Row, Value};

impl<D: Driver> SqlOutbox<D> {
    /// A statement over the rows `t` of this outbox's sinks. `text` is given the FROM clause and its condition.
    pub(super) fn over_sinks(&self, text: impl FnOnce(&str) -> String, kinds: Vec<Kind>) -> Query<D> {
        let mut params = Vec::new();
        let own = format!("{} AS t WHERE t.outbox = {}", self.sql.sinks, D::text(&mut params, &self.sql.name));
        Query::new(text(&own), params, kinds)
    }

    pub(super) async fn registered(&self, session: &mut D::Session) -> Result<Vec<RegisteredSink>> {
        let text = |own: &str| {
            let is_active = D::flag("state = 'active'");
            format!(
                "SELECT sink_id, deployment, name, {is_active}, dead_blocks, slot FROM {own} ORDER BY deployment, name"
            )
        };
        let query =
            self.over_sinks(text, vec![Kind::BigInt, Kind::Text, Kind::Text, Kind::Bool, Kind::Bool, Kind::BigInt]);
        let sink = |row: Row| RegisteredSink {
            id: integer(&row[0]),
            deployment: row[1].clone().into_text().unwrap_or_default(),
            name: row[2].clone().into_text().unwrap_or_default(),
            is_active: row[3] == Value::Bool(true),
            dead_blocks: row[4] == Value::Bool(true),
            slot: row[5].as_int().and_then(|slot| slot.try_into().ok()),
        };
        Ok(session.query(query).await?.into_iter().map(sink).collect())
    }

    /// Gives a row for each.
    pub(super) fn locking_sinks(&self, mut params: Vec<D::Param>, condition: &str) -> Query<D> {
        let from = &format!("{} t", self.sql.sinks);
        let clauses = Clauses { outputs: "1", from, condition, order: "sink_id", ..Clauses::default() };
        Query::of_integers(D::locking(&mut params, clauses, Lock::Row, Some("dead_blocks")), params, 1)
    }

    pub(super) async fn lock_sinks(&self, session: &mut D::Session) -> Result<()> {
        let mut params = Vec::new();
        let condition = format!("outbox = {}", D::text(&mut params, &self.sql.name));
        session.query(self.locking_sinks(params, &condition)).await.map(drop)
    }

    /// Gives each sink that has no slot the lowest free one. A sink's row is deleted only once no bitmap has its bit.
    ///
    /// The sinks' rows must have been committed before, since their locks are what keeps two callers apart.
    pub(super) async fn assign_slots(&self) -> Result<Vec<RegisteredSink>> {
        let mut session = self.exclusive().await?;
        let mut sinks = self.registered(&mut session).await?;
        let taken = BTreeSet::from_iter(sinks.iter().filter_map(|sink| sink.slot));
        let free = (0..).filter(|slot| !taken.contains(slot));
        for (sink, slot) in sinks.iter_mut().filter(|sink| sink.slot.is_none()).zip(free) {
            sink.slot = Some(slot);
            let text = format!("UPDATE {} SET slot = {slot} WHERE sink_id = {}", self.sql.sinks, sink.id);
            session.query(Query::command(text, Vec::new())).await?;
        }
        session.commit().await.map(|()| sinks)
    }

    /// Settles the next events of which any sink has a record, and gives the last of them.
    pub(super) async fn settle_recorded(&self, after: i64) -> Result<Option<i64>> {
        let mut session = self.session(Access::Write).await?;
        self.lock_sinks(&mut session).await?;
        let sinks = self.registered(&mut session).await?;
        let mut params = Vec::new();
        let query = format!(
            "event_id FROM {} d WHERE event_id > {} AND {} ORDER BY event_id",
            self.sql.deliveries,
            D::integer(&mut params, after),
            self.sql.is_own(&mut params),
        );
        let events =
            integers(session.query(Query::of_integers(D::select_first(MAX_ROW_LOCKS, &query), params, 1)).await?);
        let events = Vec::from_iter(BTreeSet::from_iter(events));
        let pending = self.lock_events(&mut session, &events).await?;
        self.settle(&mut session, &sinks, [&events, &pending], &[]).await?;
        session.commit().await.map(|()| events.last().copied())
    }
}
