//! Runs statements on one pooled SQL Server connection, within a deadline.
//!
//! An abandoned statement leaves its reply half read, so its connection is closed. The server then stops the statement
//! and rolls back.

use std::time::{Duration, Instant};

use async_trait::async_trait;
use deadpool::managed::Object;
use futures_util::TryStreamExt;
use tiberius::{QueryItem, ToSql};
use tokio::time::timeout_at;

use super::address::{Address, Client};
use super::connection::Pool;
use super::input::Param;
use super::{SqlServer, errors, listing, output, write};
use crate::db::preemption::await_reply;
use crate::db::sql::connections::{RoundTrip, check_out};
use crate::db::sql::{self, Query, Workload};
use crate::db::{Access, Deadline, Numbered, SchemaCheck, Write};
use crate::error::{Error, Result};
use crate::model::catalog::{Table, digest};
use crate::runtime::memory::{Reservation, add_row_size};
use crate::value::{Kind, Row, Value};

/// How long to wait for a commit beyond the deadline, or for a rollback.
const GRACE: Duration = Duration::from_secs(2);
const MAX_LIST_COLUMNS: usize = 16;
const TRANSACTION_STATE: &str = "SELECT CASE WHEN @@TRANCOUNT > 0 THEN XACT_STATE() ELSE 0 END";

pub struct Session {
    /// `None` only during drop.
    connection: Option<Object<Address>>,
    pub is_babelfish: bool,
    deadline: Deadline,
    /// The access mode of the open transaction, if there is one.
    open: Option<Access>,
    /// Statements to send ahead of the first one.
    unsent: Vec<&'static str>,
    /// The error that ended the transaction. Further statements fail with it, because they would autocommit.
    ended_by: Option<Error>,
    is_in_flight: bool,
}

fn batch(text: &str, integers: usize) -> Query<SqlServer> {
    Query::of_integers(text.to_owned(), Vec::new(), integers)
}

impl Session {
    /// Without `access`, each statement autocommits at READ COMMITTED.
    pub async fn acquire(pool: &Pool, access: Option<Access>, workload: Workload, deadline: Deadline) -> Result<Self> {
        let mut connection = check_out(pool, deadline).await?;
        let isolation = match access {
            Some(Access::SingleRead | Access::ConsistentRead) => "SET TRANSACTION ISOLATION LEVEL SNAPSHOT",
            Some(Access::Write) | None => "SET TRANSACTION ISOLATION LEVEL READ COMMITTED",
        };
        // Delivery volunteers as the deadlock victim, because it retries and the application might not.
        let priority = match workload {
            Workload::Delivery => "SET DEADLOCK_PRIORITY LOW",
            Workload::Requests => "SET DEADLOCK_PRIORITY NORMAL",
        };
        let before = std::mem::replace(&mut connection.mode, [isolation, priority]);
        let open = access.filter(|access| *access != Access::SingleRead);
        let changes = [isolation, priority].into_iter().filter(|setting| !before.contains(setting));
        Ok(Self {
            is_babelfish: connection.is_babelfish,
            connection: Some(connection),
            deadline,
            open,
            unsent: changes.chain(open.map(|_| "BEGIN TRANSACTION")).collect(),
            ended_by: None,
            is_in_flight: false,
        })
    }

    /// Returns only the rows of the last result set, since a trigger may produce result sets of its own.
    pub async fn run(&mut self, mut query: Query<SqlServer>) -> Result<Vec<Row>> {
        for param in &query.params {
            match param {
                Param::Invalid(why) => return Err(Error::bad_input(why)),
                Param::LockByWriting(update) if self.is_babelfish => query.text.insert_str(0, update),
                _ => {}
            }
        }
        // Sent separately: a statement with parameters runs as a procedure, which no setting or BEGIN may outlast.
        if !self.unsent.is_empty() {
            let opening = std::mem::take(&mut self.unsent).join("; ");
            let outcome = self.exchange(RoundTrip::Plain, &batch(&opening, 0)).await;
            self.ended_by = outcome.err();
        }
        let outcome = self.exchange(RoundTrip::Plain, &query).await;
        if let Err(error) = &outcome
            && self.open.is_some()
            && self.exchange(RoundTrip::Plain, &batch(TRANSACTION_STATE, 1)).await.ok()
                != Some(vec![vec![Value::Int(1)]])
        {
            self.ended_by = Some(error.clone());
        }
        outcome
    }

    /// Runs a statement without parameters whose result, if any, contains only numbers and text.
    pub async fn list(&mut self, text: &str) -> Result<Vec<Row>> {
        self.run(Query::new(text.to_owned(), Vec::new(), vec![Kind::Text; MAX_LIST_COLUMNS])).await
    }

    async fn exchange(&mut self, round_trip: RoundTrip, query: &Query<SqlServer>) -> Result<Vec<Row>> {
        let Some(connection) = self.connection.as_mut().filter(|_| !self.is_in_flight && self.ended_by.is_none())
        else {
            return Err(self.ended_by.clone().unwrap_or(Error::unavailable("the transaction has been rolled back")));
        };
        (self.is_in_flight, connection.used_at) = (true, Instant::now());
        let memory = Reservation::current().filter(|_| round_trip != RoundTrip::Commit);
        let mut work = Box::pin(fetch(&mut connection.client, query, memory.as_ref()));
        let outcome = match round_trip {
            RoundTrip::Plain => await_reply(self.deadline, work.as_mut()).await?,
            RoundTrip::Commit => timeout_at(self.deadline.at + GRACE, work)
                .await
                .map_err(|_| round_trip.no_reply("the server did not answer in time".into()))?,
        };
        let server_error = outcome.as_ref().err().map(errors::server_error);
        self.is_in_flight = matches!(server_error, Some(None));
        let rows = outcome
            .map_err(|error| server_error.flatten().unwrap_or_else(|| round_trip.no_reply(errors::describe(&error))))?;
        memory.as_ref().map_or(Ok(()), Reservation::check).map(|()| rows)
    }

    async fn end(&mut self, round_trip: RoundTrip, statement: &str) -> Result<()> {
        if self.open.is_some() && self.unsent.is_empty() {
            self.exchange(round_trip, &batch(statement, 0)).await?;
        }
        self.open = None;
        Ok(())
    }
}

async fn fetch(
    client: &mut Client,
    query: &Query<SqlServer>,
    memory: Option<&Reservation>,
) -> tiberius::Result<Vec<Row>> {
    let mut stream = match &query.params[..] {
        [] => client.simple_query(&query.text).await?,
        params => client.query(&query.text, &Vec::from_iter(params.iter().map(|it| it as &dyn ToSql))).await?,
    };
    let mut rows = Vec::new();
    let mut bytes = 0;
    while let Some(item) = stream.try_next().await? {
        match item {
            QueryItem::Metadata(_) => (rows, bytes) = (Vec::new(), 0),
            QueryItem::Row(row) if bytes < query.max_bytes => {
                let row: Row =
                    row.into_iter().zip(&query.kinds).map(|(cell, kind)| output::decode(cell, kind)).collect();
                bytes = add_row_size(bytes, &row, memory);
                rows.push(row);
            }
            QueryItem::Row(_) => {}
        }
    }
    Ok(rows)
}

#[async_trait]
impl sql::Session<SqlServer> for Session {
    async fn query(&mut self, query: Query<SqlServer>) -> Result<Vec<Row>> {
        self.run(query).await
    }

    async fn affects_rows(&mut self, statement: Query<SqlServer>) -> Result<bool> {
        let counted = self.run(Query::of_integers(statement.text + "; SELECT @@ROWCOUNT", statement.params, 1)).await?;
        Ok(counted.iter().flatten().any(|count| count.as_int() > Some(0)))
    }

    async fn write(&mut self, write: &Write) -> Result<Vec<Numbered>> {
        write::run(self, write).await
    }

    async fn is_schema_current(&mut self, tables: &[&Table], _: SchemaCheck) -> Result<bool> {
        let id = |table: &Table| table.object_id.unwrap_or(0);
        let ids = sql::join(tables.iter().map(|table| id(table).to_string()), ", ");
        let rows = listing::definitions(self, &format!("id IN ({ids})")).await?;
        Ok(tables.iter().all(|table| table.fingerprint.columns == digest(listing::starting_with(&rows, &[id(table)]))))
    }

    async fn commit(mut self) -> Result<()> {
        self.end(self.open.map_or(RoundTrip::Plain, RoundTrip::for_commit), "COMMIT").await
    }

    async fn rollback(mut self) {
        self.deadline = Deadline::after(GRACE);
        _ = self.end(RoundTrip::Plain, "ROLLBACK").await;
    }
}

impl Drop for Session {
    /// Closing the connection is the only way to end its transaction or statement without waiting.
    fn drop(&mut self) {
        let Some(mut connection) = self.connection.take() else { return };
        if !self.unsent.is_empty() {
            connection.mode = [""; 2];
        } else if self.open.is_some() || self.is_in_flight || self.ended_by.is_some() {
            drop(Object::take(connection));
        }
    }
}
