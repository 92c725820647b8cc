//! Runs statements on one pooled PostgreSQL connection, and cancels them at the deadline or on preemption.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use deadpool::managed::Manager;
use futures_util::TryStreamExt;
use futures_util::future::try_join;
use tokio::time::{Instant, timeout, timeout_at};
use tokio_postgres::error::SqlState;

use super::connection::{Connections, Object, Server};
use super::encoding::Encoding;
use super::pooled_connection::PooledConnection;
use super::{Postgres, catalog, errors, routed_inserts, values, write};
use crate::db::preemption::{await_commit, await_reply};
use crate::db::sql::connections::{RoundTrip, check_out};
use crate::db::sql::{self, CACHED_STATEMENT_BYTES, CACHED_STATEMENTS, Query, Workload};
use crate::db::{Access, Deadline, Numbered, SchemaCheck, SystemInsert, Write};
use crate::error::{Error, Result, Retry};
use crate::event::Op;
use crate::model::catalog::Table;
use crate::runtime::memory::{Reservation, add_row_size};
use crate::value::{Row, Value};

/// How long to wait for a cancelled statement, or a rollback, to end.
const GRACE: Duration = Duration::from_secs(2);
const CANCEL_INTERVAL: Duration = Duration::from_millis(50);

/// Forces index plans. LOCAL keeps the settings off a connection that a pooler later gives to another client.
const INDEX_PLANS: &str = "; SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off; \
    SET LOCAL enable_hashjoin = off; SET LOCAL enable_mergejoin = off; SET LOCAL enable_material = off; \
    SET LOCAL jit = off; SET LOCAL plan_cache_mode = force_generic_plan";

/// Queries two things: whether commits wait for a synchronous standby, and whether some statement of Afterword's is now
/// waiting for a lock while none is waiting for a standby.
const WAITS: &str = "SELECT current_setting('synchronous_standby_names') <> '',
      coalesce(bool_or(wait_event_type = 'Lock') AND NOT bool_or(wait_event = 'SyncRep'), false)
    FROM pg_stat_activity WHERE datname = current_database() AND application_name = current_setting('application_name')";

pub struct Session {
    connection: Arc<PooledConnection>,
    server: Arc<Server>,
    may_prepare: bool,
    encoding: Arc<Encoding>,
    workload: Workload,
    deadline: Deadline,
    /// The access mode of the open transaction, if there is one.
    open: Option<Access>,
    /// The transaction's BEGIN, until it is sent along with the first statement.
    pending_begin: Option<String>,
    /// The connection must not be reused: a statement is in flight, or a late cancel request could hit the next one.
    must_discard: bool,
    /// Why a statement was cancelled. Later ones fail with it, since the server would silently roll back on COMMIT.
    ended_by: Option<Error>,
}

impl Session {
    pub async fn acquire(connections: &Connections, deadline: Deadline) -> Result<Self> {
        let client = check_out(&connections.pool, deadline).await?;
        Ok(Self::new(PooledConnection::new(client), connections, deadline))
    }

    /// Returns a session that may share its connection with other lookups, so it must run one read and nothing else.
    pub async fn for_lookup(connections: &Connections, table: &Table, deadline: Deadline) -> Result<Self> {
        if let Some(connection) = connections.pipelines.join(table) {
            return Ok(Self::new(connection, connections, deadline));
        }
        let session = Self::acquire(connections, deadline).await?;
        // No pipelining behind a pooler, which may give the server connection to another client after any reply.
        if session.may_prepare {
            connections.pipelines.start(table, &session.connection);
        }
        Ok(session)
    }

    fn new(connection: Arc<PooledConnection>, connections: &Connections, deadline: Deadline) -> Self {
        Self {
            connection,
            server: connections.server.clone(),
            may_prepare: !connections.server.is_behind_pooler(),
            encoding: connections.server.encoding.get().cloned().unwrap_or_else(|| Arc::new(Encoding::Utf8)),
            workload: Workload::Requests,
            deadline,
            open: None,
            pending_begin: None,
            must_discard: false,
            ended_by: None,
        }
    }

    pub fn begin(&mut self, access: Access, workload: Workload) {
        self.workload = workload;
        let begin = match access {
            Access::SingleRead => return,
            Access::ConsistentRead => "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY",
            Access::Write => "BEGIN ISOLATION LEVEL READ COMMITTED",
        };
        self.open = Some(access);
        let idle = self.deadline.idle.as_millis();
        let plans = if workload == Workload::Delivery { INDEX_PLANS } else { "" };
        let mut statements = format!("{begin}; SET LOCAL idle_in_transaction_session_timeout = {idle}{plans}");
        // A pooler keeps no search path for the session, and triggers may rely on the application's.
        if access == Access::Write
            && self.server.is_behind_pooler()
            && let Some(search_path) = self.server.search_path_statement(true)
        {
            statements += &format!("; {search_path}");
        }
        self.pending_begin = Some(statements);
    }

    pub fn encoding(&self) -> Arc<Encoding> {
        self.encoding.clone()
    }

    /// Sends the pending BEGIN and waits for its reply. Only a read may be pipelined behind a BEGIN, because a write
    /// would autocommit if the BEGIN failed.
    async fn await_begin(&mut self) -> Result<()> {
        if self.pending_begin.is_none() { Ok(()) } else { self.exchange(RoundTrip::Plain, async |_| Ok(())).await }
    }

    /// Runs a statement outside a transaction, so that it autocommits.
    pub async fn commit_statement(mut self, query: Query<Postgres>) -> Result<Vec<Row>> {
        self.fetch(RoundTrip::Commit, query).await
    }

    async fn fetch(&mut self, round_trip: RoundTrip, query: Query<Postgres>) -> Result<Vec<Row>> {
        let is_prepared = self.may_prepare && query.text.len() <= CACHED_STATEMENT_BYTES;
        let encoding = self.encoding.clone();
        let memory = Reservation::current().filter(|_| round_trip != RoundTrip::Commit);
        let fetch = async |client: &Object| fetch(client, &query, &encoding, memory.as_ref(), is_prepared).await;
        let rows = self.exchange(round_trip, fetch).await?;
        // If memory ran out, the server is still sending rows, which would block the connection's next user.
        memory.as_ref().map_or(Ok(()), Reservation::check).inspect_err(|_| self.must_discard = true)?;
        Ok(rows)
    }

    /// Runs a catalog query, and returns the driver's rows undecoded.
    pub async fn raw_rows(&mut self, text: &str) -> Result<Vec<tokio_postgres::Row>> {
        self.exchange(RoundTrip::Plain, async |client| client.query_typed(text, &[]).await).await
    }

    /// Runs `work` until the deadline or a preemption. After that, cancels it on the server and waits for the outcome.
    async fn exchange<T>(
        &mut self,
        round_trip: RoundTrip,
        work: impl AsyncFnOnce(&Object) -> Result<T, tokio_postgres::Error>,
    ) -> Result<T> {
        let failure = |error: tokio_postgres::Error| {
            errors::server_error(&error).unwrap_or_else(|| round_trip.no_reply(errors::describe(&error)))
        };
        self.ended_by.clone().map_or(Ok(()), Err)?;
        let client = self.connection.client().ok_or_else(|| Error::internal("the session has no connection"))?;
        self.must_discard = true;
        let pending_begin = self.pending_begin.take();
        let begin = async { if let Some(text) = &pending_begin { client.batch_execute(text).await } else { Ok(()) } };
        let mut work = pin!(async { try_join(begin, work(client)).await.map(|((), result)| result) });
        let mut waiter = self.connection.wait();
        let mut has_standby = false;
        let reason = loop {
            let waited = if round_trip == RoundTrip::Commit && self.open.is_some() {
                await_commit(self.deadline, work.as_mut()).await
            } else {
                await_reply(self.deadline, work.as_mut()).await
            };
            let result = match waited {
                Ok(result) => result,
                // An autocommit write may be waiting for a synchronous standby, and a cancel would cut that wait short.
                Err(reason) if round_trip == RoundTrip::Commit && reason.retry == Retry::WithSlot => tokio::select! {
                    result = &mut work => result,
                    waits = Box::pin(timeout(GRACE, read_waits(client))) => {
                        let Ok(Some((is_synchronous, is_locked))) = waits else { continue };
                        if is_synchronous && !is_locked {
                            continue;
                        }
                        has_standby = is_synchronous;
                        break reason;
                    }
                },
                Err(reason) => break reason,
            };
            // A read-only error suggests a failover, and a new connection may find the new primary.
            self.must_discard =
                result.as_ref().is_err_and(|it| it.code() == Some(&SqlState::READ_ONLY_SQL_TRANSACTION));
            return result.map_err(failure);
        };
        self.connection.retire();
        self.ended_by = Some(reason.clone());
        // A cancel hits whichever statement is running, so only the last waiter on a connection cancels, for all.
        if !waiter.stop() {
            return Err(reason);
        }
        let cancelled = async {
            loop {
                _ = client.cancel_token().cancel_query(self.server.tls.clone()).await;
                if let Ok(result) = timeout(CANCEL_INTERVAL, &mut work).await {
                    return result;
                }
            }
        };
        match Box::pin(timeout_at(self.deadline.at.max(Instant::now()) + GRACE, cancelled)).await {
            Ok(Ok(_)) if has_standby => {
                Err(round_trip.no_reply("its wait for a standby may have been cancelled".into()))
            }
            Ok(Ok(value)) if round_trip == RoundTrip::Commit => Ok(value),
            Ok(Err(error)) if error.code() != Some(&SqlState::QUERY_CANCELED) => Err(failure(error)),
            Ok(_) => Err(reason),
            Err(_) => Err(round_trip.no_reply("the server did not answer in time".into())),
        }
    }
}

/// Runs `WAITS` on a new connection, since all of the pool's may be in use.
async fn read_waits(client: &Object) -> Option<(bool, bool)> {
    let other = Object::pool(client)?.manager().create().await.ok()?;
    let row = other.query_typed_one(WAITS, &[]).await.ok()?;
    Some((row.try_get(0).ok()?, row.try_get(1).ok()?))
}

async fn fetch(
    client: &Object,
    query: &Query<Postgres>,
    encoding: &Encoding,
    memory: Option<&Reservation>,
    is_prepared: bool,
) -> Result<Vec<Row>, tokio_postgres::Error> {
    let params = query.params.iter().map(values::Param::typed);
    let stream = if !is_prepared {
        client.query_typed_raw(&query.text, params).await?
    } else {
        if client.statement_cache.size() >= CACHED_STATEMENTS {
            client.statement_cache.clear();
        }
        let (params, types): (Vec<_>, Vec<_>) = params.unzip();
        client.query_raw(&client.prepare_typed_cached(&query.text, &types).await?, params).await?
    };
    let mut stream = pin!(stream);
    let mut rows = Vec::new();
    let mut bytes = 0;
    while bytes < query.max_bytes
        && let Some(row) = stream.try_next().await?
    {
        let row = values::decode(&row, &query.kinds, encoding)?;
        bytes = add_row_size(bytes, &row, memory);
        rows.push(row);
    }
    Ok(rows)
}

#[async_trait]
impl sql::Session<Postgres> for Session {
    async fn query(&mut self, mut query: Query<Postgres>) -> Result<Vec<Row>> {
        if self.workload == Workload::Delivery {
            self.encoding.escape_missing_characters(&mut query.params);
        }
        // An API write transaction could store what it has read, so it must fail rather than read a U+FFFD.
        if self.workload == Workload::Delivery || self.open != Some(Access::Write) {
            self.encoding.select_stored_bytes(&mut query);
        }
        if !query.text.starts_with("SELECT") {
            Box::pin(self.await_begin()).await?;
        }
        self.fetch(RoundTrip::Plain, query).await
    }

    async fn write(&mut self, write: &Write) -> Result<Vec<Numbered>> {
        if write.op == Op::Insert && write.table.intercepts_inserts && !write.returning.is_empty() {
            return Box::pin(routed_inserts::insert(self, write)).await;
        }
        self.query(write::statement(write, None)).await.map(|rows| write::in_input_order(write, rows))
    }

    async fn insert_all(&mut self, inserts: Vec<SystemInsert<'_>>) -> Result<Option<i64>> {
        Ok(self.query(write::insert_all(&inserts)).await?.first().and_then(|row| row[0].as_int()))
    }

    async fn check_deferred(&mut self) -> Result<()> {
        let statements = "SET CONSTRAINTS ALL IMMEDIATE; SET CONSTRAINTS ALL DEFERRED";
        self.exchange(RoundTrip::Plain, async |client| client.batch_execute(statements).await).await
    }

    /// The ids are inlined in the statement, so that the server plans it only once.
    async fn is_schema_current(&mut self, tables: &[&Table], _: SchemaCheck) -> Result<bool> {
        let ids = sql::join(tables.iter().filter_map(|table| table.object_id).map(|id| format!("{id}::oid")), ", ");
        let text = format!("{}c.oid IN ({ids})", catalog::FINGERPRINTS.trim_start());
        let found = self.query(Query::of_integers(text, Vec::new(), 2)).await?;
        let listed = |table: &Table| [table.object_id.unwrap_or(0), table.fingerprint.columns].map(Value::Int);
        Ok(tables.iter().all(|table| found.iter().any(|row| *row == listed(table))))
    }

    async fn commit(mut self) -> Result<()> {
        let Some(access) = self.open else { return Ok(()) };
        let round_trip = RoundTrip::for_commit(access);
        let result = self.exchange(round_trip, async |client| client.batch_execute("COMMIT").await).await;
        // A commit that fails ends the transaction too.
        self.open = None;
        result
    }

    async fn rollback(mut self) {
        self.deadline = Deadline::after(GRACE);
        if self.open.is_some()
            && !self.must_discard
            && self.exchange(RoundTrip::Plain, async |client| client.batch_execute("ROLLBACK").await).await.is_ok()
        {
            self.open = None;
        }
    }
}

impl Drop for Session {
    /// Closing the connection is the only way to end its transaction or statement without waiting.
    fn drop(&mut self) {
        if self.open.is_some() || self.must_discard {
            self.connection.retire();
        }
    }
}
