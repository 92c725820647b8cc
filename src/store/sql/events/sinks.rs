//! The sinks that are registered for an outbox, and the events that they have all finished with.

use super::{SqlOutbox, commit_after};
use crate::db::sql::{Clauses, Driver, MOST_LOCKS, Query, Session};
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
            format!("SELECT sink_id, deployment, name, {is_active}, dead_blocks FROM {own} ORDER BY deployment, name")
        };
        let query = self.over_sinks(text, vec![Kind::BigInt, Kind::Text, Kind::Text, Kind::Bool, Kind::Bool]);
        let sink = |row: Row| RegisteredSink {
            id: integer(&row[0]),
            deployment: row[1].clone().into_text().unwrap_or_default(),
            name: row[2].clone().into_text().unwrap_or_default(),
            is_active: row[3] == Value::Bool(true),
            dead_blocks: row[4] == Value::Bool(true),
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

    /// What finishes those of the events that no active sink needs any more. With no such sink, events wait.
    pub(super) fn settlement(&self, sinks: &[RegisteredSink], events: &[i64]) -> Vec<Query<D>> {
        let active: Vec<_> = sinks.iter().filter(|sink| sink.is_active).map(|sink| sink.id).collect();
        match active.is_empty() || events.is_empty() {
            true => Vec::new(),
            false => self.sql.settlement(&active, events).into(),
        }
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
        let events = integers(session.query(Query::of_integers(D::first(MOST_LOCKS, &query), params, 1)).await?);
        session.query(self.sql.lock(&events)).await?;
        commit_after(session, self.settlement(&sinks, &events)).await.map(|()| events.last().copied())
    }
}
