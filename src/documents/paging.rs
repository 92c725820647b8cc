//! Reads the rows of a table, or the documents of an index, in pages of bounded size.

use serde_json::value::RawValue;

use super::{MAX_BATCH, ids};
use crate::db::{Database, Filter, KeyOrder, Matching, RowSource, Select};
use crate::error::Result;
use crate::model::{Model, Table};
use crate::sink::Failure;
use crate::sink::search::{Engine, Listing};
use crate::value::Row;

/// A page of rows is larger than a batch, because the database may have to sort all matching rows for each.
const ROWS_PER_PAGE: usize = 4 * MAX_BATCH;

/// Reads each page in a statement of its own, so that no transaction stays open meanwhile.
pub struct RowPages<'a> {
    order: KeyOrder,
    matching: Option<Matching<'a>>,
    columns: &'a [usize],
    /// The key after which the rows of the first input continue. Those of the other inputs are all still to come.
    after: Option<Row>,
    is_finished: bool,
}

impl<'a> RowPages<'a> {
    pub fn new(model: &Model, table: &Table, matching: Option<Matching<'a>>, columns: &'a [usize]) -> Result<Self> {
        let order = KeyOrder::new(model.engine, table, ids::key_columns(table))?;
        let is_finished = matching.is_some_and(|matching| matching.values.is_empty());
        Ok(Self { order, matching, columns, after: None, is_finished })
    }

    pub async fn next(&mut self, database: &dyn Database) -> Result<Option<Vec<Row>>> {
        if self.is_finished {
            return Ok(None);
        }
        let Self { order, after, .. } = &*self;
        let filter = &after.as_ref().map_or(Ok(Filter::EVERYTHING.clone()), |last| order.after(last))?;
        let inputs = self.matching.map_or(0, |all| if after.is_some() { 1 } else { all.values.len() });
        let matching = self.matching.map(|all| Matching { values: &all.values[..inputs], ..all });
        let columns = &[self.columns, &order.columns()].concat();
        let select = Select {
            source: RowSource { table: &order.table, matching, filter },
            sort: &order.sort(),
            max_rows: Some(ROWS_PER_PAGE),
            ..Select::filtered(&order.table, filter, columns)
        };
        let found = database.read_numbered(&select).await?;

        let last = found.last().filter(|_| found.len() == ROWS_PER_PAGE);
        let last_key = last.map(|(_, row)| order.exact_key(row[self.columns.len()..].to_vec()));
        if last_key.is_some() && last_key == *after {
            return Err(order.unsortable());
        }
        if let Some(matching) = &mut self.matching {
            matching.values = &matching.values[last.map_or(inputs, |(input, _)| *input)..];
        }
        self.after = last_key;
        self.is_finished = last.is_none() && self.matching.is_none_or(|matching| matching.values.is_empty());
        let wanted = |(_, mut row): (usize, Row)| {
            row.truncate(self.columns.len());
            row
        };
        Ok(Some(found.into_iter().map(wanted).collect()))
    }
}

pub struct DocumentPages<'a> {
    engine: &'a dyn Engine,
    index: &'a str,
    listing: Listing<'a>,
    cursor: Option<String>,
    is_finished: bool,
}

impl<'a> DocumentPages<'a> {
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
