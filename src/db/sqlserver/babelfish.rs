//! What Babelfish for PostgreSQL tells otherwise than Microsoft's server, so that the tests can run against it.

use std::collections::HashMap;

use super::listing::{Listing, number, text};
use super::session::Session;
use crate::error::Result;
use crate::value::{Row, Value};

/// Its catalog views take seconds. This sums the versions of the rows behind them.
pub const STAMP: &str = "
    SELECT CAST(count(*) + sum(CAST(CAST(c.xmin AS text) AS bigint) + CAST(CAST(a.xmin AS text) AS bigint)) AS bigint)
    FROM pg_catalog.pg_class c JOIN pg_catalog.pg_attribute a ON a.attrelid = c.oid
    JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace WHERE n.nspname LIKE DB_NAME() + '%'";
/// As the listing's own, from the rows behind its views. A foreign key has triggers on the table that it points at.
pub const DEFINITIONS: &str = "
    SELECT CAST(attrelid AS int) AS id, CAST(CAST(xmin AS text) AS bigint) AS part FROM pg_catalog.pg_attribute
    UNION ALL SELECT CAST(tgrelid AS int), CAST(CAST(xmin AS text) AS bigint) FROM pg_catalog.pg_trigger";
/// Up to a table's id.
pub const OPEN_WRITERS: &str = "SELECT DISTINCT CAST(virtualtransaction AS nvarchar(40)) FROM pg_catalog.pg_locks \
    WHERE mode = 'RowExclusiveLock' AND CAST(relation AS int) =";
/// A connection's first table variable breaks the checks of foreign keys that it has already planned.
pub const OPENING: &str = "DECLARE @first TABLE (n int)";
const SPELLINGS: &str = "SELECT table_schema, table_name, column_name FROM information_schema.columns";
/// The digits of the digest with which an index's name ends.
const DIGEST: usize = 32;

/// Its `sys` views give names in lower case, an index's with more after it, and no index's predicate.
pub async fn mend(session: &mut Session, listing: &mut Listing) -> Result<()> {
    let spellings = session.list(SPELLINGS).await?;
    let lowered = |row: &Row| [0, 1, 2].map(|at| text(row, at).to_ascii_lowercase());
    let spellings: HashMap<_, _> = spellings.iter().map(|row| (lowered(row), row)).collect();
    let Listing { database, tables, columns, indexes, index_columns, .. } = listing;
    for table in tables {
        // It finds no permission on a name that has a quote, even the owner's.
        if database.iter().any(|row| number(row, 2) == 1) {
            table[4..].fill(Value::Int(1));
        }
        let id = number(table, 0);
        let schema = text(table, 1);
        let name = text(table, 2);
        let mut names = HashMap::new();
        for column in columns.iter_mut().filter(|row| number(row, 0) == id) {
            if let Some(spelled) = spellings.get(&[schema.clone(), name.clone(), text(column, 2)]) {
                (table[2], column[2]) = (spelled[1].clone(), spelled[2].clone());
            }
            names.insert(number(column, 1), text(column, 2));
        }
        for index in indexes.iter_mut().filter(|row| number(row, 0) == id) {
            let parts = index_columns.iter().filter(|row| row[..2] == index[..2]);
            let included =
                parts.filter(|row| number(row, 3) == 0).filter_map(|row| names.get(&number(row, 2)).cloned());
            let included = included.reduce(|a, b| format!("{a}, {b}"));
            (index[2], index[5]) = (Value::text(index_name(&text(index, 2), &name)), Value::optional_text(included));
        }
    }
    Ok(())
}

/// It is followed by as much of its table's name as fits.
fn index_name(stored: &str, table: &str) -> String {
    let both = stored.get(..stored.len().saturating_sub(DIGEST)).unwrap_or_default();
    let end = both.char_indices().skip(1).find(|(at, _)| table.starts_with(&both[*at..]));
    end.map_or(both, |(at, _)| &both[..at]).to_owned()
}
