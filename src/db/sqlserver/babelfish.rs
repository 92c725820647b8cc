//! Workarounds for where Babelfish for PostgreSQL differs from Microsoft's server, so that the tests can run on it.

use std::collections::HashMap;

use super::listing::{Listing, number, text};
use super::session::Session;
use crate::error::Result;
use crate::value::{Row, Value};

/// Babelfish's `sys` views take seconds, so this sums the row versions of the PostgreSQL catalog behind them.
pub const SCHEMA_VERSION: &str = "
    SELECT CAST(count(*) + sum(CAST(CAST(c.xmin AS text) AS bigint) + CAST(CAST(a.xmin AS text) AS bigint)) AS bigint)
    FROM pg_catalog.pg_class c JOIN pg_catalog.pg_attribute a ON a.attrelid = c.oid
    JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace WHERE n.nspname LIKE DB_NAME() + '%'";
/// Replaces `listing::DEFINITIONS`. Referencing foreign keys are covered through their triggers on the parent table.
pub const DEFINITIONS: &str = "
    SELECT CAST(attrelid AS int) AS id, CAST(CAST(xmin AS text) AS bigint) AS part FROM pg_catalog.pg_attribute
    UNION ALL SELECT CAST(tgrelid AS int), CAST(CAST(xmin AS text) AS bigint) FROM pg_catalog.pg_trigger";
/// The caller appends a table's object id.
pub const OPEN_WRITERS: &str = "SELECT DISTINCT CAST(virtualtransaction AS nvarchar(40)) FROM pg_catalog.pg_locks \
    WHERE mode = 'RowExclusiveLock' AND CAST(relation AS int) =";
/// Run on connect, because a connection's first table variable breaks foreign key checks that are already planned.
pub const SETUP: &str = "DECLARE @first TABLE (n int)";
const ORIGINAL_NAMES: &str = "SELECT table_schema, table_name, column_name FROM information_schema.columns";
/// The length of the hash that Babelfish appends to an index's name.
const HASH_LENGTH: usize = 32;

/// Corrects the listing: the `sys` views lower-case names, add a suffix to index names, and omit index predicates.
pub async fn correct_listing(session: &mut Session, listing: &mut Listing) -> Result<()> {
    let originals = session.list(ORIGINAL_NAMES).await?;
    let lowered = |row: &Row| [0, 1, 2].map(|at| text(row, at).to_ascii_lowercase());
    let originals: HashMap<_, _> = originals.iter().map(|row| (lowered(row), row)).collect();
    let Listing { database, tables, columns, indexes, index_columns, .. } = listing;
    for table in tables {
        // Babelfish reports no permission on a name that contains a quote, even to the owner.
        if database.iter().any(|row| number(row, 2) == 1) {
            table[4..].fill(Value::Int(1));
        }
        let id = number(table, 0);
        let schema = text(table, 1);
        let name = text(table, 2);
        let mut names = HashMap::new();
        for column in columns.iter_mut().filter(|row| number(row, 0) == id) {
            if let Some(original) = originals.get(&[schema.clone(), name.clone(), text(column, 2)]) {
                (table[2], column[2]) = (original[1].clone(), original[2].clone());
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

/// Strips what Babelfish appends to an index's name: as much of the table's name as fits, and a hash.
fn index_name(stored: &str, table: &str) -> String {
    let both = stored.get(..stored.len().saturating_sub(HASH_LENGTH)).unwrap_or_default();
    let end = both.char_indices().skip(1).find(|(at, _)| table.starts_with(&both[*at..]));
    end.map_or(both, |(at, _)| &both[..at]).to_owned()
}
