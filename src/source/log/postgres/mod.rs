//! Implements [`Log`] for PostgreSQL, using logical replication with the built-in `pgoutput` plugin.
//!
//! This file manages the replication slot and opens streams and table readers. The submodules do the rest:
//! - Setup checks: `setup` (server, role and publication), `hosting` (its hints) and `identity` (replica identities).
//! - Streaming: `wire` (connection), `pgoutput` (message parser), `text` (values to JSON) and `stream`, which adds what
//!   the log omits with the help of `describe`, `toast` and `partition_identity`.
//! - Reading tables: `snapshot`, `scan_plan` and `watermarks` (existing rows), and `partition_catalog` (partitions).

mod describe;
mod hosting;
mod identity;
mod partition_catalog;
mod partition_identity;
mod pgoutput;
mod scan_plan;
mod setup;
mod snapshot;
mod stream;
mod text;
mod toast;
mod watermarks;
mod wire;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;

use super::protocol::{
    BinlogPosition, ChangeStream, Inspection, Log, PartitionPoll, PartitionQuery, PositionTracking, ReplicaIdentity,
    Slot, SlotReader, Slots, StreamOptions, TableReader,
};
use crate::db::postgres::Postgres;
use crate::db::postgres::dialect::literal;
use crate::db::sql::{Credentials, Driver, Query, Session, Workload, quote};
use crate::db::url::ServerUrl;
use crate::db::{Access, Deadline};
use crate::error::{Error, Result};
use crate::event::{LogDetails, Lsn, Op};
use crate::model::catalog::Table;
use stream::Stream;
use wire::{APPLICATION_NAME, Purpose, Wire};

const POOL_SIZE: usize = 2;
/// Limits each statement. Altering the publication waits for table locks, and other sessions may queue behind it.
const TIMEOUT: Duration = Duration::from_secs(30);

const SLOT: &str = "
    SELECT coalesce(plugin = 'pgoutput' AND database = current_database(), false),
      coalesce(wal_status = 'lost', false) OR restart_lsn IS NULL AND confirmed_flush_lsn IS NOT NULL, confirmed_flush_lsn::text,
      coalesce(greatest(pg_wal_lsn_diff(head, restart_lsn), 0), 0)::int8, head::text,
      CASE WHEN active THEN coalesce((SELECT application_name FROM pg_stat_activity WHERE pid = active_pid), '') END,
      coalesce(to_jsonb(s) ->> 'two_phase' = 'true', false)
    FROM pg_replication_slots s,
      coalesce(CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() ELSE pg_current_wal_flush_lsn() END) AS head
    WHERE slot_name = ";

const LACKS_FAILOVER: &str = "
    SELECT 1 FROM pg_replication_slots s WHERE to_jsonb(s) ->> 'failover' = 'false' AND NOT pg_is_in_recovery() AND slot_name = ";

const OTHER_SLOTS: &str = "
    SELECT slot_name::text, active FROM pg_replication_slots
    WHERE plugin = 'pgoutput' AND database = current_database() AND NOT temporary AND slot_name <> ";

pub struct PostgresLog {
    database: Arc<Postgres>,
    slot: String,
    publication: String,
}

impl PostgresLog {
    pub fn open(url: ServerUrl, slot: &str, publication: &str) -> anyhow::Result<Self> {
        let database = Arc::new(Postgres::open(url, POOL_SIZE)?);
        Ok(Self { database, slot: slot.to_owned(), publication: publication.to_owned() })
    }

    async fn rows(&self, query: &str) -> Result<Vec<tokio_postgres::Row>> {
        self.database.autocommit(Deadline::after(TIMEOUT)).await?.raw_rows(query).await
    }

    async fn connect(&self) -> Result<Wire> {
        Wire::connect(&self.database.0, Purpose::Replication).await
    }

    /// Turns on the slot's `failover` option (PostgreSQL 17 and later), so that a standby can keep a copy of the slot.
    /// This also applies to a slot that Afterword did not create.
    async fn allow_failover(&self, wire: &mut Wire) -> Result<()> {
        if !wire.query(&format!("{LACKS_FAILOVER}{}", literal(&self.slot))).await?.is_empty() {
            wire.query(&format!("ALTER_REPLICATION_SLOT {} (FAILOVER)", quote(&self.slot))).await?;
        }
        Ok(())
    }
}

/// Creates a slot and returns its start position. `kind` is the part of the command after the slot's name.
async fn create_slot(wire: &mut Wire, slot: &str, kind: &str) -> Result<Lsn> {
    let response = wire.query(&format!("CREATE_REPLICATION_SLOT {} {kind}", quote(slot))).await?.concat();
    let start = response.get(1).and_then(|start| Lsn::parse(start.as_deref()?));
    start.ok_or_else(|| Error::internal("the server did not say where the slot starts"))
}

fn temporary_slot_name() -> String {
    format!("afterword_temporary_{:016x}", fastrand::u64(..))
}

#[async_trait]
impl Slots for PostgresLog {
    async fn replica_identities(&self, tables: &[&Table]) -> Result<Vec<ReplicaIdentity>> {
        self.read_identities(tables).await
    }

    async fn inspect_as_if_full(&self, tables: &[&Table], full: &[&str]) -> Result<Inspection> {
        self.inspection(tables, full).await
    }

    async fn run_ddl(&self, statements: &[String]) -> Result<()> {
        let mut session = self.database.session(Access::Write, Workload::Requests, Deadline::after(TIMEOUT)).await?;
        for statement in statements {
            session.query(Query::command(statement.clone(), Vec::new())).await?;
        }
        session.commit().await
    }

    async fn publication_entry_ids(&self, tables: &[&Table]) -> Result<Vec<Option<i64>>> {
        let entries = self.entries(tables).await?.into_iter();
        Ok(entries.map(|entry| entry.id.or(entry.fallback_id).filter(|_| entry.is_published)).collect())
    }

    async fn published_ops(&self) -> Result<Option<Vec<Op>>> {
        Ok(self.publication().await?.as_ref().map(setup::ops))
    }

    async fn drop_publication(&self) -> Result<()> {
        self.run_ddl(&[format!("DROP PUBLICATION IF EXISTS {}", quote(&self.publication))]).await
    }

    async fn other_slots(&self) -> Result<Vec<(String, bool)>> {
        let rows = self.rows(&format!("{OTHER_SLOTS}{}", literal(&self.slot))).await?;
        Ok(rows.iter().map(|row| (row.get(0), row.get(1))).collect())
    }

    async fn end_of_log(&self) -> Result<Lsn> {
        watermarks::end_of_log(&self.database).await
    }

    async fn slot(&self) -> Result<Option<Slot>> {
        let reader = |name| if name == APPLICATION_NAME { SlotReader::Afterword } else { SlotReader::Other };
        Ok(self.rows(&format!("{SLOT}{}", literal(&self.slot))).await?.first().map(|row| Slot {
            is_compatible: row.get(0),
            is_lost: row.get(1),
            is_two_phase: row.get(6),
            confirmed: row.get::<_, Option<&str>>(2).and_then(Lsn::parse),
            retained_bytes: row.get::<_, i64>(3).cast_unsigned(),
            end_of_log: Lsn::parse(row.get(4)).unwrap_or_default(),
            reader: row.get::<_, Option<&str>>(5).map(reader),
        }))
    }

    async fn create_slot(&self) -> Result<Lsn> {
        let mut wire = self.connect().await?;
        let start = create_slot(&mut wire, &self.slot, "LOGICAL pgoutput NOEXPORT_SNAPSHOT").await?;
        self.allow_failover(&mut wire).await.map(|()| start)
    }

    async fn evict_reader(&self) -> Result<()> {
        let statement = format!(
            "SELECT pg_terminate_backend(pid) FROM pg_replication_slots JOIN pg_stat_activity ON pid = active_pid \
             WHERE slot_name = {} AND application_name = '{APPLICATION_NAME}'",
            literal(&self.slot),
        );
        self.rows(&statement).await.map(drop)
    }

    async fn drop_slot(&self) -> Result<()> {
        let statement = format!("DROP_REPLICATION_SLOT {} WAIT", quote(&self.slot));
        let dropped = tokio::time::timeout(TIMEOUT, self.connect().await?.query(&statement)).await;
        dropped.map_err(|_| Error::unavailable("the slot is in use"))?.map(drop)
    }
}

#[async_trait]
impl Log for PostgresLog {
    fn credentials(&self) -> &Credentials {
        &self.database.0.server.address.credentials
    }

    fn position_tracking(&self) -> PositionTracking<'_> {
        PositionTracking::Slots(self)
    }

    async fn await_visible(&self, commits: &[&LogDetails]) -> Result<()> {
        watermarks::await_visible(&self.database, commits.iter().filter_map(|it| Some(it.txid? as u32)).collect()).await
    }

    async fn inspect(&self, tables: &[&Table]) -> Result<Inspection> {
        self.inspection(tables, &[]).await
    }

    async fn grant_statements(&self, grantee: &str) -> Result<Vec<String>> {
        Ok(vec![self.hosting().await?.grant_replication(grantee)])
    }

    async fn stream(
        &self,
        from: Lsn,
        _: Option<&BinlogPosition>,
        options: StreamOptions,
    ) -> Result<Box<dyn ChangeStream>> {
        let mut wire = self.connect().await?;
        let names = (&*self.slot, &*self.publication);
        self.allow_failover(&mut wire).await?;
        Ok(Box::new(Stream::start(self.database.clone(), wire, names, from, options.confirmed).await?))
    }

    async fn preview(&self, StreamOptions { confirmed, .. }: StreamOptions) -> Result<Box<dyn ChangeStream>> {
        let mut wire = self.connect().await?;
        let slot = temporary_slot_name();
        let from = create_slot(&mut wire, &slot, "TEMPORARY LOGICAL pgoutput NOEXPORT_SNAPSHOT").await?;
        Ok(Box::new(Stream::start(self.database.clone(), wire, (&slot, &self.publication), from, confirmed).await?))
    }

    async fn partitions(
        &self,
        queries: &[PartitionQuery<'_>],
        _: Option<&BinlogPosition>,
    ) -> Result<Vec<Option<PartitionPoll>>> {
        self.poll_partitions(queries).await
    }

    async fn table_reader(&self, _: Option<&BinlogPosition>) -> Result<Box<dyn TableReader>> {
        Ok(Box::new(snapshot::Reader::connect(self.database.clone(), &self.publication).await?))
    }
}
