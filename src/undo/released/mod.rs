//! Reads rows without their held changes, for a sink that reads rows.
//!
//! A change *waits* while its event is held, or is behind a held event of its row. The *released* row is the row as it
//! was before the first change that waits. `row` works that out from the before-images that `deltas` finds in the API's
//! change sets, or `log::waiting` in the log's holds.
//!
//! Invariant: whenever a released row changes, a sink that reads rows later gets an event about it or its table.

mod deltas;
pub(super) mod row;

use std::borrow::Cow;

use super::{LogUndo, Undo};
use crate::db::{Access, Database, Deadline, Filter, Matching, Numbered, Select, Transaction};
use crate::error::{Code, Error, Result, Retry};
use crate::event;
use crate::model::{Model, Table};
use crate::value::{Row, Value, row_size};

#[derive(Clone, Debug, PartialEq)]
pub enum Released {
    Row(Row),
    /// The row does not exist, its insert waits, or its earlier values have been erased.
    Absent,
    /// A change waits, and the row from before it is not stored in full, as after a truncate.
    Unknown,
}

#[derive(Clone, Copy)]
pub struct ReleasedRows<'a> {
    pub undo: &'a Undo,
    pub model: &'a Model,
    pub database: &'a dyn Database,
    pub deadline: Deadline,
    /// A read of several keys fails as too large if their rows, or their stored images, have this size.
    pub max_bytes: usize,
}

/// Some columns of some rows of one table.
#[derive(Clone, Copy)]
pub(super) struct Wanted<'a> {
    pub table: &'a Table,
    pub keys: &'a [Row],
    pub columns: &'a [usize],
    pub max_bytes: usize,
}

pub(super) fn subject_of(key: &[Value]) -> String {
    event::subject(&Vec::<Cow<str>>::from_iter(key.iter().filter_map(Value::as_text)))
}

impl<'a> ReleasedRows<'a> {
    /// Returns the released row of each primary key, with `columns`. Fails as unavailable if that cannot be known yet.
    pub async fn read(self, table: &Table, keys: &[Row], columns: &[usize]) -> Result<Vec<Released>> {
        if keys.is_empty() {
            return Ok(Vec::new());
        }
        let max_bytes = if keys.len() == 1 { usize::MAX } else { self.max_bytes };
        let wanted = Wanted { table, keys, columns, max_bytes };
        let read = match self.log_of(table) {
            Some(log) => log.released_rows(self, wanted).await,
            None if self.has_api_sets(table) => deltas::released_rows(self, wanted).await,
            None => self.plain(wanted).await,
        };
        read.map_err(unavailable_if_late)
    }

    /// Returns `false` if no change of the table waits. One may although its rules hold nothing, under earlier rules.
    pub async fn has_waiting(self, table: &Table) -> Result<bool> {
        match self.log_of(table) {
            Some(log) => log.has_holds_of(table).await,
            None if self.has_api_sets(table) => deltas::has_waiting(self, table).await.map_err(unavailable_if_late),
            None => Ok(false),
        }
    }

    fn log_of(self, table: &Table) -> Option<&'a LogUndo> {
        self.undo.log.as_ref().filter(|_| table.logged().is_some())
    }

    /// The rules cannot tell, since a change may have been held under earlier ones.
    fn has_api_sets(self, table: &Table) -> bool {
        self.model.change_sets.is_some() && self.model.outbox.is_some() && table.logged().is_none()
    }

    /// For a table of which no change waits.
    pub(super) async fn plain(self, wanted: Wanted<'_>) -> Result<Vec<Released>> {
        Ok(self.current(wanted).await?.into_iter().map(|row| row.map_or(Released::Absent, Released::Row)).collect())
    }

    pub(super) async fn current(self, wanted: Wanted<'_>) -> Result<Vec<Option<Row>>> {
        let mut reading = self.database.begin(Access::SingleRead, self.deadline).await?;
        let rows = wanted.current(&mut *reading).await;
        reading.finish(rows).await
    }
}

impl Wanted<'_> {
    pub fn check_size(self, bytes: usize) -> Result<()> {
        if bytes < self.max_bytes {
            Ok(())
        } else {
            Err(Error::new(Code::TooLarge, "the rows are too large to read at once"))
        }
    }

    /// Fails if the result does not fit.
    async fn select(self, transaction: &mut dyn Transaction, select: Select<'_>) -> Result<Vec<Numbered>> {
        let found = transaction.select(&Select { max_bytes: self.max_bytes, ..select }).await?;
        self.check_size(found.iter().map(|(_, row)| row_size(row)).sum()).map(|()| found)
    }

    async fn current(self, transaction: &mut dyn Transaction) -> Result<Vec<Option<Row>>> {
        let Self { table, keys, columns, .. } = self;
        let with_key = [columns, &table.key].concat();
        let select = Select::matching(table, Matching::on(&table.key, keys), Filter::EVERYTHING, &with_key);
        let mut rows = vec![None; keys.len()];
        for (index, mut row) in self.select(transaction, select).await? {
            // A collation can match another spelling of the key, whose holds would not be found.
            let stored = row.split_off(columns.len());
            let is_same = |((a, b), &column): ((&Value, &Value), &usize)| {
                a.as_text() == b.as_text() || a.same_as(b, &table.columns[column].kind)
            };
            if stored.iter().zip(&keys[index]).zip(&table.key).all(is_same) {
                rows[index] = Some(row);
            }
        }
        Ok(rows)
    }
}

/// The database reports a missed deadline as a request that is too large, which a sink would not retry.
fn unavailable_if_late(error: Error) -> Error {
    if error.retry == Retry::WithMoreTime { Error::unavailable("the rows could not be read in time") } else { error }
}
