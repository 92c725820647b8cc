//! Reads a system table in pages of bounded size, each in a statement of its own, so that it locks nothing.

use crate::db::{Database, Filter, Page, Select, Sort};
use crate::error::Result;
use crate::model::catalog::Table;
use crate::value::{Row, pick, row_size};

const ROWS_PER_PAGE: usize = 2000;
pub const BYTES_PER_PAGE: usize = 4 << 20;

/// Visits the rows that pass the filter, in the order of the table's key. Each has the table's first `width` columns,
/// which must include the key.
pub async fn scan(
    database: &dyn Database,
    table: &Table,
    width: usize,
    filter: Filter,
    mut visit: impl FnMut(Row) -> Result<()>,
) -> Result<()> {
    let columns = &Vec::from_iter(0..width);
    let sort = &Sort::ascending(&table.key);
    let page = Some(Page { limit: ROWS_PER_PAGE, offset: 0 });
    let mut remaining = filter.clone();
    loop {
        let select = Select { sort, page, max_bytes: BYTES_PER_PAGE, ..Select::filtered(table, &remaining, columns) };
        let rows = database.read(&select).await?;
        let Some(last) = rows.last() else { return Ok(()) };
        remaining = Filter::All(vec![Filter::after(&table.key, &pick(last, &table.key)), filter.clone()]);
        // Steady writes could keep a page from ever being empty.
        let bytes: usize = rows.iter().map(row_size).sum();
        let is_last = rows.len() < ROWS_PER_PAGE && bytes < BYTES_PER_PAGE / 2;
        for row in rows {
            visit(row)?;
        }
        if is_last {
            return Ok(());
        }
    }
}
