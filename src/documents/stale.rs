//! A set of stale documents of any size, in a temporary SQLite database.
//!
//! SQLite keeps it in memory while it is small, and deletes the file when the connection closes or the process dies.

use parking_lot::Mutex;
use rusqlite::Connection;

use super::{MAX_BATCH, ids};
use crate::model::Table;
use crate::sink::Failure;
use crate::value::Row;

const SCHEMA: &str = "
    PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA cache_size = -4096; PRAGMA temp_store = FILE; BEGIN;
    CREATE TABLE documents (position INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, subject TEXT)";

/// A document that may differ from its row.
#[derive(Clone)]
pub struct Stale {
    pub id: String,
    /// `None` if no row can have the id.
    pub subject: Option<String>,
}

impl Stale {
    pub fn of_row(table: &Table, subject: &str) -> Self {
        Self { id: ids::document_id(table, subject), subject: Some(subject.to_owned()) }
    }

    pub fn of_keys(table: &Table, keys: &[Row]) -> impl Iterator<Item = Self> {
        keys.iter().filter_map(|key| Some(Self::of_row(table, &ids::subject(key)?)))
    }
}

pub struct StaleSet(Mutex<Connection>);

fn failure(error: rusqlite::Error) -> Failure {
    Failure::down(format!("cannot use a temporary file: {error}"))
}

impl StaleSet {
    pub fn new() -> Result<Self, Failure> {
        let connection = Connection::open("").map_err(failure)?;
        connection.execute_batch(SCHEMA).map_err(failure)?;
        Ok(Self(Mutex::new(connection)))
    }

    /// Adds the documents, and returns those that were not in the set.
    pub fn add(&self, documents: impl IntoIterator<Item = Stale>) -> Result<Vec<Stale>, Failure> {
        let connection = self.0.lock();
        let insert = connection.prepare_cached("INSERT OR IGNORE INTO documents (id, subject) VALUES (?, ?)");
        let mut insert = insert.map_err(failure)?;
        let mut added = Vec::new();
        for document in documents {
            if insert.execute((&document.id, &document.subject)).map_err(failure)? > 0 {
                added.push(document);
            }
        }
        Ok(added)
    }

    /// Returns the documents in batches, in the order in which they were added.
    pub fn batches(&self) -> impl Iterator<Item = Result<Vec<Stale>, Failure>> {
        let batch = |skipped: usize| {
            let connection = self.0.lock();
            let mut select =
                connection.prepare_cached("SELECT id, subject FROM documents WHERE position > ? LIMIT ?")?;
            let rows = select.query_map([skipped as i64, MAX_BATCH as i64], |row| {
                Ok(Stale { id: row.get(0)?, subject: row.get(1)? })
            })?;
            rows.collect::<rusqlite::Result<Vec<_>>>()
        };
        let batches = (0..).step_by(MAX_BATCH).map(move |skipped| batch(skipped).map_err(failure));
        batches.take_while(|batch| !batch.as_ref().is_ok_and(Vec::is_empty))
    }
}
