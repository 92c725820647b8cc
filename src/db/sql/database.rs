//! `Database` and `Transaction` for any driver.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use jiff::Timestamp;

use super::epochs::{Checkpoints, Series, SqlEpochs, TableEpochs};
use super::outbox::{Ledger, SqlOutbox};
use super::stalls::SqlStallStore;
use super::{Driver, Query, Session, Workload, migration, numbered, retention, select};
use crate::db::{
    Access, Addition, Database, Deadline, Emission, Epochs, Numbered, Outbox, Prunable, Pruned, Queue, Savepoint,
    SchemaCheck, Select, Source, Spool, StallStore, Transaction, Write,
};
use crate::error::Result;
use crate::model::catalog::{Catalog, Table};
use crate::model::stores::change_sets::outbox::SUPPRESSED;
use crate::model::stores::{FORMAT, LEASES, RELAYS, SINKS, Stores};
use crate::value::{Kind, Row, Value};

pub struct SqlDatabase<D>(pub D, pub Arc<Checkpoints>);

impl<D: Driver> SqlDatabase<D> {
    /// Runs the statements in one session, and gives the rows of the last.
    pub async fn run(
        &self,
        access: Access,
        workload: Workload,
        deadline: Deadline,
        queries: Vec<Query<D>>,
    ) -> Result<Vec<Row>> {
        let mut session = self.0.session(access, workload, deadline).await?;
        let mut rows = Vec::new();
        for query in queries {
            rows = session.query(query).await?;
        }
        session.commit().await.map(|()| rows)
    }
}

#[async_trait]
impl<D: Driver> Database for SqlDatabase<D> {
    fn with_own_pool(&self, size: usize) -> anyhow::Result<Arc<dyn Database>> {
        Ok(Arc::new(Self(self.0.with_own_pool(size)?, self.1.clone())))
    }

    async fn catalog(&self, named: &[String]) -> Result<Catalog> {
        self.0.catalog(named).await
    }

    async fn schema_stamp(&self, named: &[String]) -> Result<i64> {
        self.0.schema_stamp(named).await
    }

    async fn ping(&self, deadline: Deadline) -> Result<()> {
        let query = Query::of_integers("SELECT 1".into(), Vec::new(), 1);
        self.run(Access::SingleRead, Workload::Requests, deadline, vec![query]).await.map(drop)
    }

    async fn format_version(&self, schema: &str) -> Result<Option<i64>> {
        let query =
            Query::of_integers(format!("SELECT max(version) FROM {}", D::table(schema, FORMAT.name)), Vec::new(), 1);
        let rows = self.run(Access::SingleRead, Workload::Requests, Deadline::distant(), vec![query]).await?;
        Ok(rows.first().and_then(|row| row[0].as_int()))
    }

    async fn started_relays(&self, schema: &str) -> Result<Vec<String>> {
        let query =
            Query::new(format!("SELECT name FROM {}", D::table(schema, RELAYS.name)), Vec::new(), vec![Kind::Text]);
        let rows = self.run(Access::SingleRead, Workload::Requests, Deadline::distant(), vec![query]).await?;
        Ok(rows.into_iter().flatten().filter_map(Value::into_text).collect())
    }

    async fn registered_outboxes(&self, schema: &str, deployment: &str) -> Result<Vec<(String, bool)>> {
        let (mut params, [sinks, leases]) = (Vec::new(), [SINKS.name, LEASES.name].map(|name| D::table(schema, name)));
        let text = format!(
            "SELECT s.outbox, count(l.lease_id) FROM {sinks} s \
             LEFT JOIN {leases} l ON l.sink_id = s.sink_id AND l.expires_ms > {} \
             WHERE s.deployment = {} GROUP BY s.outbox",
            D::NOW_MILLIS,
            D::text(&mut params, deployment),
        );
        let query = Query::new(text, params, vec![Kind::Text, Kind::BigInt]);
        let rows = self.run(Access::SingleRead, Workload::Requests, Deadline::distant(), vec![query]).await?;
        Ok(rows.iter().filter_map(|row| Some((row[0].as_text()?.into_owned(), row[1].as_int()? > 0))).collect())
    }

    async fn has_undelivered_events(&self, outbox: &Table) -> Result<bool> {
        let table = D::table(&outbox.schema, &outbox.name);
        let mut rows = format!("1 FROM {table} t WHERE t.dispatched_at IS NULL");
        if outbox.column_named("state").is_some() {
            rows += &format!(" AND coalesce(t.state, '') <> '{SUPPRESSED}'");
        }
        let query = Query::of_integers(D::first(1, &rows), Vec::new(), 1);
        Ok(!self.run(Access::SingleRead, Workload::Requests, Deadline::distant(), vec![query]).await?.is_empty())
    }

    fn migration(&self, stores: &Stores) -> Vec<String> {
        migration::statements::<D>(stores).into_iter().map(|statement| statement + D::STATEMENT_END).collect()
    }

    async fn migrate(&self, stores: &Stores) -> Result<()> {
        let statements = migration::statements::<D>(stores);
        let queries = statements.into_iter().map(|text| Query::command(text, Vec::new())).collect();
        self.run(Access::Write, Workload::Requests, Deadline::distant(), queries).await.map(drop)
    }

    async fn begin(&self, access: Access, deadline: Deadline) -> Result<Box<dyn Transaction>> {
        let session = self.0.session(access, Workload::Requests, deadline).await?;
        Ok(Box::new(SqlTransaction::<D> { session, savepoints: 0 }))
    }

    async fn begin_lookup(&self, table: &Table, deadline: Deadline) -> Result<Box<dyn Transaction>> {
        Ok(Box::new(SqlTransaction::<D> { session: self.0.lookup_session(table, deadline).await?, savepoints: 0 }))
    }

    async fn write_alone(
        &self,
        write: &Write,
        events: Option<&Emission>,
        deadline: Deadline,
    ) -> Option<Result<Vec<Numbered>>> {
        self.0.write_alone(write, events, deadline).await
    }

    fn outbox(self: Arc<Self>, queue: Queue, lease: Duration) -> Arc<dyn Outbox> {
        let ledger = match queue {
            Queue::Outbox(table) => Ledger::of_outbox(table),
            Queue::Relay(polled) => Ledger::of_relay(polled),
        };
        let series = Series::of_queue(queue, &self.1);
        Arc::new(SqlOutbox::new(self, ledger, lease).with_epochs(series))
    }

    fn spool(self: Arc<Self>, schema: &str, slot: &str, lease: Duration) -> Arc<dyn Spool> {
        Arc::new(SqlOutbox::new(self, Ledger::of_spool(schema, slot), lease))
    }

    fn epochs(self: Arc<Self>, queue: Queue) -> Arc<dyn Epochs> {
        Arc::new(TableEpochs { series: Series::of_queue(queue, &self.1), database: self })
    }

    fn epochs_of_sets(self: Arc<Self>, sets: &Table) -> Arc<dyn Epochs> {
        Arc::new(TableEpochs { series: Series::of_change_sets(sets, &self.1), database: self })
    }

    async fn prepare_set_id(&self, sets: &Table) -> Result<()> {
        if !self.1.of(&sets.full_name()).is_fresh() {
            SqlEpochs { database: self, series: &Series::of_change_sets(sets, &self.1) }.enter().await?;
        }
        Ok(())
    }

    fn note_set_id(&self, sets: &Table, id: i64) {
        self.1.of(&sets.full_name()).note_generated(id);
    }

    fn stall_store(self: Arc<Self>, schema: Option<&str>, deployment: &str) -> Arc<dyn StallStore> {
        Arc::new(SqlStallStore::new(self, schema, deployment))
    }

    async fn prune(&self, stores: &Stores, store: Prunable, cutoff: Timestamp, from: i64) -> Result<Pruned> {
        retention::prune(self, stores, store, cutoff, from).await
    }
}

struct SqlTransaction<D: Driver> {
    session: D::Session,
    savepoints: usize,
}

#[async_trait]
impl<D: Driver> Transaction for SqlTransaction<D> {
    async fn select(&mut self, select: &Select) -> Result<Vec<Numbered>> {
        if select.source.matching.is_some_and(|matching| matching.values.is_empty()) {
            return Ok(Vec::new());
        }
        self.session.query(select::rows(select)).await.map(numbered)
    }

    async fn count(&mut self, source: &Source) -> Result<Vec<i64>> {
        let mut counts = vec![0; source.matching.map_or(1, |matching| matching.values.len())];
        if !counts.is_empty() {
            for (position, row) in numbered(self.session.query(select::count(source)).await?) {
                counts[position] = row[0].as_int().unwrap_or(0);
            }
        }
        Ok(counts)
    }

    async fn write(&mut self, write: &Write) -> Result<Vec<Numbered>> {
        if write.rows.is_empty() { Ok(Vec::new()) } else { self.session.write(write).await }
    }

    async fn add_all(&mut self, additions: Vec<Addition<'_>>) -> Result<Option<i64>> {
        if additions.is_empty() { Ok(None) } else { self.session.add_all(additions).await }
    }

    async fn check_deferred(&mut self) -> Result<()> {
        self.session.check_deferred().await
    }

    async fn is_current(&mut self, tables: &[&Table], check: SchemaCheck) -> Result<bool> {
        if tables.is_empty() { Ok(true) } else { self.session.is_current(tables, check).await }
    }

    async fn write_statement_count(&mut self) -> Result<Option<i64>> {
        self.session.write_statement_count().await
    }

    async fn savepoint(&mut self, step: Savepoint) -> Result<()> {
        // Some databases forget a savepoint when another takes its name.
        let (depth, open) = match step {
            Savepoint::Set => (self.savepoints, self.savepoints + 1),
            Savepoint::Release | Savepoint::RollBack => (self.savepoints - 1, self.savepoints - 1),
        };
        self.savepoints = open;
        for text in D::savepoint(step, &format!("attempt{depth}")) {
            self.session.query(Query::command(text, Vec::new())).await?;
        }
        Ok(())
    }

    async fn commit(self: Box<Self>) -> Result<()> {
        self.session.commit().await
    }

    async fn rollback(self: Box<Self>) {
        self.session.rollback().await;
    }
}
