//! Runs statements on a reader or on the writer.

use async_trait::async_trait;
use rusqlite::{Connection, Statement};

use super::readers::Reader;
use super::values::{self, Param};
use super::writer::WriteTransaction;
use super::{Sqlite, connection, errors, write};
use crate::db::sql::{self, CACHED_STATEMENT_BYTES, Query};
use crate::db::{Numbered, SchemaCheck, Write};
use crate::error::Result;
use crate::model::catalog::Table;
use crate::runtime::memory::{Reservation, add_row_size};
use crate::value::{Kind, Row};

pub enum Session {
    Read(Reader),
    Write(WriteTransaction),
}

impl Session {
    pub async fn run<T: Send + 'static>(
        &mut self,
        work: impl FnOnce(&Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T> {
        match self {
            Self::Read(reader) => reader.run(work).await,
            Self::Write(transaction) => transaction.run(work).await,
        }
    }
}

fn fetch(
    statement: &mut Statement,
    params: &[Param],
    kinds: &[Kind],
    max_bytes: usize,
    memory: Option<&Reservation>,
) -> rusqlite::Result<Vec<Row>> {
    let mut found = statement.query(rusqlite::params_from_iter(params))?;
    let mut rows = Vec::new();
    let mut bytes = 0;
    while bytes < max_bytes
        && let Some(row) = found.next()?
    {
        let cells = kinds.iter().enumerate().map(|(index, kind)| Ok(values::decode(row.get_ref(index)?, kind)));
        let row = cells.collect::<rusqlite::Result<Row>>()?;
        bytes = add_row_size(bytes, &row, memory);
        rows.push(row);
    }
    Ok(rows)
}

#[async_trait]
impl sql::Session<Sqlite> for Session {
    async fn query(&mut self, query: Query<Sqlite>) -> Result<Vec<Row>> {
        let Query { text, params, kinds, max_bytes } = query;
        let memory = Reservation::current();
        let rows = self.run(move |connection| {
            let fetch = |statement: &mut Statement| fetch(statement, &params, &kinds, max_bytes, memory.as_ref());
            if text.len() > CACHED_STATEMENT_BYTES {
                fetch(&mut connection.prepare(&text)?)
            } else {
                fetch(&mut *connection.prepare_cached(&text)?)
            }
        });
        let rows = rows.await?;
        Reservation::current().as_ref().map_or(Ok(()), Reservation::check).map(|()| rows)
    }

    async fn write(&mut self, write: &Write) -> Result<Vec<Numbered>> {
        let (Query { text, params: shared, kinds, .. }, inputs) = write::statement(write);
        self.run(move |connection| {
            let mut statement = connection.prepare_cached(&text)?;
            let mut written = Vec::with_capacity(inputs.len());
            for (position, mut params) in inputs.into_iter().enumerate() {
                params.extend_from_slice(&shared);
                let rows = fetch(&mut statement, &params, &kinds, usize::MAX, None)?;
                written.extend(rows.into_iter().map(|row| (position, row)));
            }
            Ok(written)
        })
        .await
    }

    async fn check_deferred(&mut self) -> Result<()> {
        let is_broken = self.run(|connection| Ok(connection::violates_deferred_key(connection))).await?;
        if is_broken { Err(errors::foreign_key()) } else { Ok(()) }
    }

    /// Every table's fingerprint is the version of the whole schema.
    async fn is_schema_current(&mut self, tables: &[&Table], _: SchemaCheck) -> Result<bool> {
        let read = |connection: &Connection| connection.query_row("PRAGMA schema_version", [], |row| row.get(0));
        let version: i64 = self.run(read).await?;
        Ok(tables.iter().all(|table| table.fingerprint.columns == version))
    }

    async fn commit(self) -> Result<()> {
        match self {
            Self::Read(_) => Ok(()),
            Self::Write(transaction) => transaction.commit().await,
        }
    }

    async fn rollback(self) {}
}
