//! Implements `Database` and `Transaction` for any `Driver`.

use async_trait::async_trait;

use super::{Driver, Query, Session, Workload, numbered, select};
use crate::db::privileges::Privileges;
use crate::db::{
    Access, Database, Deadline, EventTemplate, Numbered, RowSource, Savepoint, SchemaCheck, Select, SystemInsert,
    Transaction, Write,
};
use crate::error::{Error, Result};
use crate::model::catalog::{Catalog, Table};
use crate::value::Row;

pub struct SqlDatabase<D>(pub D);

impl<D: Driver> SqlDatabase<D> {
    /// Runs the statements in one session, commits, and returns the rows of the last statement.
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
    async fn catalog(&self, named: &[String]) -> Result<Catalog> {
        self.0.catalog(named).await
    }

    async fn schema_version(&self, named: &[String]) -> Result<i64> {
        self.0.schema_version(named).await
    }

    fn privileges(&self) -> &dyn Privileges {
        &self.0
    }

    async fn ping(&self, deadline: Deadline) -> Result<()> {
        let query = Query::of_integers("SELECT 1".into(), Vec::new(), 1);
        self.run(Access::SingleRead, Workload::Requests, deadline, vec![query]).await.map(drop)
    }

    async fn begin(&self, access: Access, deadline: Deadline) -> Result<Box<dyn Transaction>> {
        let session = self.0.session(access, Workload::Requests, deadline).await?;
        Ok(Box::new(SqlTransaction::<D> { session, savepoints: 0 }))
    }

    async fn begin_lookup(&self, table: &Table, deadline: Deadline) -> Result<Box<dyn Transaction>> {
        Ok(Box::new(SqlTransaction::<D> { session: self.0.lookup_session(table, deadline).await?, savepoints: 0 }))
    }

    async fn write_single_statement(
        &self,
        write: &Write,
        events: Option<&EventTemplate>,
        deadline: Deadline,
    ) -> Option<Result<Vec<Numbered>>> {
        self.0.write_single_statement(write, events, deadline).await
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

    async fn count(&mut self, source: &RowSource) -> Result<Vec<i64>> {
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

    async fn insert_all(&mut self, inserts: Vec<SystemInsert<'_>>) -> Result<Option<i64>> {
        if inserts.is_empty() { Ok(None) } else { self.session.insert_all(inserts).await }
    }

    async fn check_deferred(&mut self) -> Result<()> {
        self.session.check_deferred().await
    }

    async fn is_schema_current(&mut self, tables: &[&Table], check: SchemaCheck) -> Result<bool> {
        if tables.is_empty() { Ok(true) } else { self.session.is_schema_current(tables, check).await }
    }

    async fn write_statement_count(&mut self) -> Result<Option<i64>> {
        self.session.write_statement_count().await
    }

    async fn write_context(&mut self, table: Option<&Table>, json: &str) -> Result<()> {
        for query in D::write_context(table, json) {
            self.session.query(query).await?;
        }
        Ok(())
    }

    async fn lock_log_sets(&mut self, context_table: Option<&Table>) -> Result<()> {
        let missing = || Error::unavailable("the database lacks the context table: run `afterword migrate`");
        for text in D::lock_log_sets(context_table).ok_or_else(missing)? {
            self.session.query(Query::command(text, Vec::new())).await?;
        }
        Ok(())
    }

    async fn limit_lock_waits(&mut self) -> Result<()> {
        let Some(text) = D::SET_LOCK_TIMEOUT else { return Ok(()) };
        self.session.query(Query::command(text.to_owned(), Vec::new())).await.map(drop)
    }

    async fn savepoint(&mut self, step: Savepoint) -> Result<()> {
        // Each depth has its own name, because some databases drop a savepoint when its name is reused.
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
