//! Implements `IndexLease`.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;

use super::statements::index_leases::IndexLeaseSql;
use crate::db::sql::{Driver, Query, Session, SqlDatabase, Workload};
use crate::db::{Access, Deadline};
use crate::error::{Error, Result};
use crate::runtime::instance::LeaseOwner;
use crate::store::{Acquisition, IndexLease};

pub struct SqlIndexLease<D> {
    pub database: Arc<SqlDatabase<D>>,
    pub sql: IndexLeaseSql<D>,
}

fn row_is_gone() -> Error {
    Error::unavailable("the row of the index's lease is gone")
}

impl<D: Driver> SqlIndexLease<D> {
    async fn session(&self) -> Result<D::Session> {
        self.database.0.session(Access::Write, Workload::Requests, Deadline::distant()).await
    }

    async fn update(&self, statement: Query<D>) -> Result<bool> {
        let mut session = self.session().await?;
        let has_lease = session.affects_rows(statement).await?;
        session.commit().await.map(|()| has_lease)
    }
}

#[async_trait]
impl<D: Driver> IndexLease for SqlIndexLease<D> {
    async fn generation(&self) -> Result<i64> {
        let read =
            self.database.fetch(Access::SingleRead, Workload::Requests, Deadline::distant(), self.sql.generation());
        if let Some(generation) = read.await?.pop() {
            return Ok(generation);
        }
        let mut session = self.session().await?;
        session.query(self.sql.insert_if_missing()).await?;
        session.query(self.sql.set_definition()).await?;
        let generation = self.sql.generation().fetch_optional(&mut session).await?;
        session.commit().await?;
        generation.ok_or_else(row_is_gone)
    }

    async fn acquire(&self, owner: &LeaseOwner, ttl: Duration) -> Result<Acquisition> {
        let mut session = self.session().await?;
        session.query(self.sql.insert_if_missing()).await?;
        let is_granted = session.affects_rows(self.sql.acquire(owner, ttl)).await?;
        let lease = self.sql.current().fetch_optional(&mut session).await?;
        session.commit().await?;
        let (version, instance) = lease.ok_or_else(row_is_gone)?;
        Ok(if is_granted { Acquisition::Granted { version } } else { Acquisition::Taken { instance } })
    }

    async fn renew(&self, version: i64, ttl: Duration) -> Result<bool> {
        self.update(self.sql.renew(version, ttl)).await
    }

    async fn release(&self, version: i64) -> Result<bool> {
        self.update(self.sql.release(version)).await
    }
}
