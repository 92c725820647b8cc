//! Reads the keys of a table, or the documents of an index, in pages of bounded size.

use serde_json::value::RawValue;

use super::{MAX_BATCH, ids};
use crate::db::{Database, Filter, Matching, RowSource, Select, Sort};
use crate::error::Result;
use crate::model::Table;
use crate::sink::Failure;
use crate::sink::search::{Engine, Listing};
use crate::value::Row;

/// A page of keys is larger than a batch, because the database may have to sort all matching rows for each.
const KEYS_PER_PAGE: usize = 4 * MAX_BATCH;

/// Reads each page in a statement of its own, so that no transaction stays open meanwhile.
pub struct KeyScan<'a> {
    table: &'a Table,
    matching: Option<Matching<'a>>,
    /// The key's columns, and then the others that are wanted.
    columns: Vec<usize>,
    /// The key after which the rows of the first input continue. Those of the other inputs are all still to come.
    after: Option<Row>,
    is_finished: bool,
}

impl<'a> KeyScan<'a> {
    pub fn new(table: &'a Table, matching: Option<Matching<'a>>, others: &[usize]) -> Self {
        let is_finished = matching.is_some_and(|matching| matching.values.is_empty());
        Self { table, matching, columns: [ids::key_columns(table), others].concat(), after: None, is_finished }
    }

    /// Returns each row's key, and its other columns.
    pub async fn next(&mut self, database: &dyn Database) -> Result<Option<Vec<(Row, Row)>>> {
        if self.is_finished {
            return Ok(None);
        }
        let key = ids::key_columns(self.table);
        let filter = &Filter::after(key, self.after.as_deref().unwrap_or_default());
        let inputs = |all: Matching<'a>| Matching {
            values: if self.after.is_some() { &all.values[..1] } else { all.values },
            ..all
        };
        let source = RowSource { table: self.table, matching: self.matching.map(inputs), filter };
        let sort = &Sort::ascending(key);
        let select = Select {
            source,
            sort,
            max_rows: Some(KEYS_PER_PAGE),
            ..Select::filtered(self.table, filter, &self.columns)
        };
        let found = database.read_numbered(&select).await?;

        let last = found.last().filter(|_| found.len() == KEYS_PER_PAGE);
        let finished_inputs = last.map_or(source.matching.map_or(0, |it| it.values.len()), |(input, _)| *input);
        self.after = last.map(|(_, row)| row[..key.len()].to_vec());
        if let Some(matching) = &mut self.matching {
            matching.values = &matching.values[finished_inputs..];
        }
        self.is_finished = last.is_none() && self.matching.is_none_or(|matching| matching.values.is_empty());
        let split = |(_, mut row): (usize, Row)| {
            let others = row.split_off(key.len());
            (row, others)
        };
        Ok(Some(found.into_iter().map(split).collect()))
    }
}

pub struct Pages<'a> {
    engine: &'a dyn Engine,
    index: &'a str,
    listing: Listing<'a>,
    cursor: Option<String>,
    is_finished: bool,
}

impl<'a> Pages<'a> {
    pub fn new(engine: &'a dyn Engine, index: &'a str, listing: Listing<'a>) -> Self {
        Self { engine, index, listing, cursor: None, is_finished: false }
    }

    pub async fn next(&mut self) -> Result<Option<Vec<(String, Option<Box<RawValue>>)>>, Failure> {
        if self.is_finished {
            return Ok(None);
        }
        let page = self.engine.list(self.index, self.listing, self.cursor.as_deref()).await?;
        self.is_finished = page.next.is_none();
        self.cursor = page.next;
        Ok(Some(page.documents))
    }
}
