//! `StallStore` for any driver. It touches no table but its own, so the cause of a stall does not hold it up.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;

use super::SqlStore;
use crate::db::sql::{Driver, Query, Workload, quote};
use crate::db::{Access, Deadline};
use crate::error::{Error, Result};
use crate::model::system_tables::STALLS;
use crate::runtime::stall::Stall;
use crate::store::StallStore;
use crate::value::{Kind, Value};

/// Health checks share the connection that publishes, and must get their turn.
const PUBLISH_TIME: Duration = Duration::from_secs(1);
const READ_TIME: Duration = Duration::from_secs(10);

pub struct SqlStallStore<D> {
    database: Arc<SqlStore<D>>,
    table: String,
    deployment: String,
}

impl<D: Driver> SqlStallStore<D> {
    pub fn new(database: Arc<SqlStore<D>>, schema: Option<&str>, deployment: &str) -> Self {
        let table = schema.map_or_else(|| quote(STALLS.name), |schema| D::table(schema, STALLS.name));
        Self { database, table, deployment: deployment.to_owned() }
    }
}

#[async_trait]
impl<D: Driver> StallStore for SqlStallStore<D> {
    async fn publish(&self, instance: i64, stalls: &[Stall], lifetime: Duration) -> Result<()> {
        let table = &self.table;
        let now = D::NOW_MILLIS;
        let mut params = Vec::new();
        let own = D::integer(&mut params, instance);
        let text = format!("DELETE FROM {table} WHERE instance_id = {own} OR expires_ms <= {now}");
        let mut queries = vec![Query::<D>::command(text, params)];
        if !stalls.is_empty() {
            let mut params = Vec::new();
            let text = format!(
                "INSERT INTO {table} (instance_id, deployment, stalls, expires_ms) VALUES ({}, {}, {}, {now} + {})",
                D::integer(&mut params, instance),
                D::text(&mut params, &self.deployment),
                D::text(&mut params, &serde_json::to_string(stalls).map_err(Error::internal)?),
                lifetime.as_millis(),
            );
            queries.push(Query::command(text, params));
        }
        self.database.run(Access::Write, Workload::Requests, Deadline::after(PUBLISH_TIME), queries).await.map(drop)
    }

    async fn stalls(&self) -> Result<Vec<Stall>> {
        let mut params = Vec::new();
        let text = format!(
            "SELECT stalls FROM {} WHERE deployment = {} AND expires_ms > {} ORDER BY instance_id",
            self.table,
            D::text(&mut params, &self.deployment),
            D::NOW_MILLIS,
        );
        let queries = vec![Query::new(text, params, vec![Kind::Text])];
        let rows =
            self.database.run(Access::SingleRead, Workload::Requests, Deadline::after(READ_TIME), queries).await?;
        let mut stalls = Vec::new();
        for json in rows.into_iter().flatten().filter_map(Value::into_text) {
            stalls.extend(serde_json::from_str::<Vec<Stall>>(&json).map_err(Error::internal)?);
        }
        Ok(stalls)
    }
}
