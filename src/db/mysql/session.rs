//! Runs statements on one pooled MySQL connection, and interrupts them at the deadline or on preemption.
//!
//! Statements are sent as text with their values inlined, several per round trip.

use std::pin::pin;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use deadpool::managed::Object;
use mysql_async::Conn;
use mysql_async::prelude::Queryable;
use tokio::time::timeout;

use super::address::Address;
use super::connection::{Flavour, Pool};
use super::dialect::{self, Param};
use super::{Mysql, errors, fingerprint, values, write};
use crate::db::preemption::{await_commit, await_reply};
use crate::db::sql::connections::{RoundTrip, check_out};
use crate::db::sql::{self, Query};
use crate::db::{Access, Deadline, Numbered, SchemaCheck, SystemInsert, Write};
use crate::error::{Code, Error, Result, Retry};
use crate::model::catalog::Table;
use crate::runtime::memory::{OUT_OF_MEMORY, Reservation, add_row_size};
use crate::value::{Kind, Row, Value};

/// How long to wait for an interrupted statement, or a rollback, to end.
const GRACE: Duration = Duration::from_secs(2);
/// Well below any server's `max_allowed_packet`.
pub const ROUND_TRIP_BYTES: usize = 1 << 20;
const IDS_PER_STATEMENT: usize = 10_000;

/// Sets the session's time zone to the server's current UTC offset. With a fixed offset, no local time is ambiguous.
const LOCAL_TIME: [&str; 2] = [
    "SET time_zone = DEFAULT",
    "SET time_zone = CONCAT(IF(NOW() < UTC_TIMESTAMP(), '', '+'), TIME_FORMAT(TIMEDIFF(NOW(), UTC_TIMESTAMP()), '%H:%i'))",
];
const WRITE_COUNTERS: &str = "SHOW SESSION STATUS WHERE Variable_name IN ('Com_insert', 'Com_insert_select', \
    'Com_replace', 'Com_replace_select', 'Com_update', 'Com_update_multi', 'Com_delete', 'Com_delete_multi')";
const OFFSET_TTL: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq)]
pub enum Zone {
    Utc,
    /// The server's zone, so that views, defaults and triggers see the same clock as they do for the application.
    Server,
}

pub struct Session {
    /// `None` only during drop.
    connection: Option<Object<Address>>,
    pool: Pool,
    pub flavour: Flavour,
    pub version: [u32; 2],
    deadline: Deadline,
    /// The access mode of the open transaction, if there is one.
    open: Option<Access>,
    /// The time zone to set along with the first statement. `None` after that.
    zone: Option<Zone>,
    /// Statements to send ahead of the next one, in the same round trip.
    unsent: Vec<String>,
    /// The connection must not be reused: a statement is in flight, or the transaction may have been rolled back.
    must_discard: bool,
}

/// How to decode result rows, and how many bytes of them to keep.
#[derive(Clone, Copy)]
pub struct RowFormat<'a> {
    /// The kinds of the first columns. Any further columns are text.
    pub kinds: &'a [Kind],
    pub max_bytes: usize,
}

impl<'a> RowFormat<'a> {
    pub const TEXTS: Self = Self::new(&[]);

    pub const fn new(kinds: &'a [Kind]) -> Self {
        Self { kinds, max_bytes: usize::MAX }
    }
}

/// The result of one statement.
#[derive(Default)]
pub struct Reply {
    pub rows: Vec<Row>,
    /// The number of rows that the statement matched, whether or not it changed them.
    pub matched: u64,
    /// The first AUTO_INCREMENT id that the statement generated.
    pub id: Option<u64>,
}

impl Session {
    pub async fn acquire(pool: &Pool, zone: Zone, deadline: Deadline) -> Result<Self> {
        let connection = check_out(pool, deadline).await?;
        Ok(Self {
            flavour: connection.flavour,
            version: connection.version,
            connection: Some(connection),
            pool: pool.clone(),
            deadline,
            open: None,
            zone: Some(zone),
            unsent: Vec::new(),
            must_discard: false,
        })
    }

    pub fn begin(&mut self, access: Access) {
        let begin: &[&str] = match access {
            Access::SingleRead => return,
            Access::ConsistentRead => {
                &["SET TRANSACTION ISOLATION LEVEL REPEATABLE READ", "START TRANSACTION READ ONLY"]
            }
            Access::Write => &["BEGIN"],
        };
        self.open = Some(access);
        self.unsent.push(format!("SET wait_timeout = {}", self.deadline.idle.as_secs_f64().ceil().max(1.0)));
        self.unsent.extend(begin.iter().map(|&statement| statement.to_owned()));
    }

    /// Queues a statement to be sent ahead of the next one.
    pub fn prepend(&mut self, statement: &str) {
        self.unsent.push(statement.to_owned());
    }

    /// Returns one reply per statement. If a statement fails, the rest do not run.
    pub async fn run(&mut self, mut statements: &[String], format: RowFormat<'_>) -> Result<Vec<Reply>> {
        let mut replies = Vec::with_capacity(statements.len());
        loop {
            let mut bytes = 0;
            let fits = |statement: &&String| {
                bytes += statement.len();
                bytes <= ROUND_TRIP_BYTES
            };
            let count = statements.iter().take_while(fits).count().max(1);
            let Some(batch) = statements.split_off(..count) else { return Ok(replies) };
            replies.extend(self.exchange(RoundTrip::Plain, batch, format).await?);
        }
    }

    pub async fn rows(&mut self, statement: String, format: RowFormat<'_>) -> Result<Vec<Row>> {
        Ok(self.run(&[statement], format).await?.pop().unwrap_or_default().rows)
    }

    pub async fn integers(&mut self, statement: String) -> Result<Vec<i64>> {
        let rows = self.rows(statement, RowFormat::new(&[Kind::BigInt])).await?;
        Ok(rows.iter().filter_map(|row| row[0].as_int()).collect())
    }

    /// Resolves the query's `Param`s and runs it, once per chunk of the ids that its subqueries return.
    async fn execute(&mut self, query: Query<Mysql>) -> Result<Reply> {
        let mut statements = vec![query.text];
        for (index, param) in query.params.into_iter().enumerate() {
            let ids = match param {
                Param::Invalid(why) => return Err(Error::bad_input(why)),
                Param::Subquery(subquery) => self.integers(subquery).await?,
            };
            let parts = ids.chunks(IDS_PER_STATEMENT).chain(ids.is_empty().then_some(&[][..]));
            let lists = Vec::from_iter(parts.map(dialect::integer_list));
            let placeholder = &dialect::placeholder(index);
            statements =
                statements.iter().flat_map(|it| lists.iter().map(|list| it.replace(placeholder, list))).collect();
        }
        let mut all = Reply::default();
        for reply in self.run(&statements, RowFormat { kinds: &query.kinds, max_bytes: query.max_bytes }).await? {
            all.rows.extend(reply.rows);
            all.matched += reply.matched;
        }
        Ok(all)
    }

    /// Makes one round trip. At the deadline or on preemption, kills the statement and waits for the outcome.
    async fn exchange(
        &mut self,
        round_trip: RoundTrip,
        statements: &[String],
        format: RowFormat<'_>,
    ) -> Result<Vec<Reply>> {
        let Some(connection) = self.connection.as_mut().filter(|_| !self.must_discard) else {
            return Err(Error::unavailable("the transaction has been rolled back"));
        };
        let mut unsent = std::mem::take(&mut self.unsent);
        let id = connection.conn.id();
        match (self.zone.take(), connection.local_since) {
            (Some(Zone::Utc), Some(_)) => {
                unsent.insert(0, "SET time_zone = '+00:00'".into());
                connection.local_since = None;
            }
            (Some(Zone::Server), since) if since.is_none_or(|since| since.elapsed() > OFFSET_TTL) => {
                unsent.splice(..0, LOCAL_TIME.map(str::to_owned));
                connection.local_since = Some(Instant::now());
            }
            _ => {}
        }
        let text = Vec::from_iter(unsent.iter().chain(statements).map(String::as_str)).join(";");
        (self.must_discard, connection.used_at) = (true, Instant::now());
        let memory = Reservation::current().filter(|_| round_trip != RoundTrip::Commit);
        let mut work =
            pin!(fetch(&mut connection.conn, text, unsent.len() + statements.len(), format, memory.as_ref()));
        let waited = match round_trip {
            RoundTrip::Plain => await_reply(self.deadline, work.as_mut()).await,
            RoundTrip::Commit => await_commit(self.deadline, work.as_mut()).await,
        };
        let is_late = waited.is_err();
        let outcome = match waited {
            Ok(outcome) => outcome,
            Err(reason) => {
                let interrupted = async {
                    if let Ok(mut other) = self.pool.manager().connect().await {
                        _ = other.query_drop(format!("KILL QUERY {id}")).await;
                    }
                    work.await
                };
                match timeout(GRACE, interrupted).await {
                    Ok(outcome) if round_trip == RoundTrip::Commit => outcome,
                    Err(_) if reason.retry != Retry::WithSlot => {
                        return Err(round_trip.no_reply("the server did not answer in time".into()));
                    }
                    _ => return Err(reason),
                }
            }
        };
        match outcome {
            Ok(mut replies) => {
                // If memory ran out, unread rows are still arriving, so the connection must not be reused.
                memory.as_ref().map_or(Ok(()), Reservation::check)?;
                self.must_discard = is_late;
                Ok(replies.split_off(unsent.len()))
            }
            Err(error) => {
                let code = errors::code(&error).unwrap_or_default();
                let server_error = errors::server_error(&error);
                // Other errors may have ended the transaction, after which further statements would autocommit.
                let keeps_transaction =
                    |it: &Error| matches!(it.code, Code::BadInput | Code::Constraint | Code::AccessDenied);
                self.must_discard = is_late || !server_error.as_ref().is_some_and(keeps_transaction);
                let is_in_doubt = code == errors::INTERRUPTED && round_trip == RoundTrip::Commit;
                Err(server_error
                    .filter(|_| !is_in_doubt)
                    .unwrap_or_else(|| round_trip.no_reply(errors::describe(&error))))
            }
        }
    }

    async fn end(&mut self, round_trip: RoundTrip, statement: &str) -> Result<()> {
        let statements = ["SET wait_timeout = DEFAULT".to_owned(), statement.to_owned()];
        self.exchange(round_trip, &statements, RowFormat::TEXTS).await?;
        self.open = None;
        Ok(())
    }
}

async fn fetch(
    conn: &mut Conn,
    text: String,
    count: usize,
    format: RowFormat<'_>,
    memory: Option<&Reservation>,
) -> mysql_async::Result<Vec<Reply>> {
    let mut results = conn.query_iter(text).await?;
    let mut replies = Vec::with_capacity(count);
    let mut bytes = 0;
    for _ in 0..count {
        let mut reply = Reply { rows: Vec::new(), matched: results.affected_rows(), id: results.last_insert_id() };
        while let Some(row) = results.next().await? {
            if bytes < format.max_bytes {
                let row = values::decode_row(row, format.kinds);
                bytes = add_row_size(bytes, &row, memory);
                reply.rows.push(row);
            }
            if bytes == OUT_OF_MEMORY {
                return Ok(replies);
            }
        }
        replies.push(reply);
    }
    // The driver reports a later statement's error only when asked for more results.
    results.drop_result().await.map(|()| replies)
}

#[async_trait]
impl sql::Session<Mysql> for Session {
    async fn query(&mut self, query: Query<Mysql>) -> Result<Vec<Row>> {
        Ok(self.execute(query).await?.rows)
    }

    async fn affects_rows(&mut self, statement: Query<Mysql>) -> Result<bool> {
        Ok(self.execute(statement).await?.matched > 0)
    }

    async fn write(&mut self, write: &Write) -> Result<Vec<Numbered>> {
        write::run(self, write).await
    }

    async fn insert_all(&mut self, inserts: Vec<SystemInsert<'_>>) -> Result<Option<i64>> {
        let needs_parent_id = inserts.iter().any(|it| it.ends_in_parent_id);
        let mut parent_id = None;
        let mut statements = Vec::new();
        for mut insert in inserts {
            insert.fill_parent_id(parent_id.map_or(Value::Null, Value::Int));
            statements.extend(write::insert_statements(insert.table, insert.columns, &insert.rows)?);
            if needs_parent_id && parent_id.is_none() {
                let replies = self.run(&std::mem::take(&mut statements), RowFormat::TEXTS).await?;
                parent_id = replies.first().and_then(|reply| reply.id).map(u64::cast_signed);
            }
        }
        self.run(&statements, RowFormat::TEXTS).await.map(|_| parent_id)
    }

    async fn is_schema_current(&mut self, tables: &[&Table], check: SchemaCheck) -> Result<bool> {
        fingerprint::is_current(self, tables, check).await
    }

    async fn write_statement_count(&mut self) -> Result<Option<i64>> {
        let counters = self.rows(WRITE_COUNTERS.into(), RowFormat::TEXTS).await?;
        Ok(Some(counters.iter().filter_map(|row| row[1].as_text()?.parse::<i64>().ok()).sum()))
    }

    async fn commit(mut self) -> Result<()> {
        match self.open {
            None => Ok(()),
            Some(access) => self.end(RoundTrip::for_commit(access), "COMMIT").await,
        }
    }

    async fn rollback(mut self) {
        self.deadline = Deadline::after(GRACE);
        if self.open.is_some() {
            _ = self.end(RoundTrip::Plain, "ROLLBACK").await;
        }
    }
}

impl Drop for Session {
    /// Closing the connection is the only way to end its transaction or statement without waiting.
    fn drop(&mut self) {
        if let Some(connection) = self.connection.take().filter(|_| self.open.is_some() || self.must_discard) {
            drop(Object::take(connection));
        }
    }
}
