//! Implements `StallStore`. It touches only its own table, so that the cause of a stall does not block it too.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;

use super::{statements, to_json};
use crate::db::sql::{Driver, SqlDatabase, Workload};
use crate::db::{Access, Deadline};
use crate::error::{Error, Result};
use crate::store::{InstanceFaults, StallStore};

/// Short, because health checks wait for the same connection.
const PUBLISH_TIMEOUT: Duration = Duration::from_secs(1);
const READ_TIMEOUT: Duration = Duration::from_secs(10);

pub struct SqlStallStore<D> {
    pub database: Arc<SqlDatabase<D>>,
    pub table: String,
    pub deployment: String,
}

#[async_trait]
impl<D: Driver> StallStore for SqlStallStore<D> {
    async fn publish(&self, instance: i64, faults: &InstanceFaults, ttl: Duration) -> Result<()> {
        let mut queries = vec![statements::delete_stalls(&self.table, instance)];
        if !faults.is_empty() {
            queries.push(statements::insert_stalls(&self.table, instance, &self.deployment, &to_json(faults)?, ttl));
        }
        self.database.run(Access::Write, Workload::Requests, Deadline::after(PUBLISH_TIMEOUT), queries).await.map(drop)
    }

    async fn faults(&self) -> Result<InstanceFaults> {
        let query = statements::live_stalls(&self.table, &self.deployment);
        let deadline = Deadline::after(READ_TIMEOUT);
        let mut faults = InstanceFaults::default();
        for json in self.database.fetch(Access::SingleRead, Workload::Requests, deadline, query).await? {
            faults.update(&serde_json::from_str(&json).map_err(Error::internal)?);
        }
        Ok(faults)
    }
}
