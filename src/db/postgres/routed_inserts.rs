//! Inserts into a table whose trigger or rule may store the rows in its child tables instead.
//!
//! The server does not return such a row, so it is found by its key afterwards. A key that a default would generate is
//! therefore generated first. A row counts as inserted only if its key was free and this transaction wrote it.

use std::collections::HashSet;

use super::dialect::bind;
use super::session::Session;
use super::values::Param;
use super::{Postgres, write};
use crate::db::sql::{Dialect, Query, Session as _, join, numbered, quote, select};
use crate::db::{Numbered, Write};
use crate::error::{Error, Result};
use crate::value::{Kind, Row, Value, pick};

/// Selects each column's name, its default if the role can evaluate and insert that, and whether the table has an
/// INSTEAD rule. The caller appends the table's oid.
const DEFAULTS: &str = "
    SELECT attname::text,
      CASE WHEN attgenerated <> '' OR NOT has_column_privilege(attrelid, attnum, 'INSERT') THEN NULL
        WHEN attidentity = '' THEN pg_get_expr(adbin, adrelid)
        WHEN has_sequence_privilege(sequence, 'USAGE, UPDATE') THEN format('nextval(%L)', sequence) END,
      EXISTS (SELECT 1 FROM pg_rewrite WHERE ev_class = attrelid AND ev_type = '3' AND is_instead)
    FROM pg_attribute LEFT JOIN pg_attrdef ON adrelid = attrelid AND adnum = attnum,
      coalesce(CASE WHEN attidentity <> '' THEN pg_get_serial_sequence(attrelid::regclass::text, attname) END) AS sequence
    WHERE attnum > 0 AND NOT attisdropped AND attrelid = ";

/// A visible row whose writer is still running is this transaction's. `xmin` has only the low 32 bits of the id.
const IS_OWN: &str =
    "(txid_status(txid_current() + (t.xmin::text::int8 - txid_current())::bit(32)::int4) = 'in progress')";

pub async fn insert(session: &mut Session, original: &Write<'_>) -> Result<Vec<Numbered>> {
    let table = original.table;
    let listed = session.raw_rows(&format!("{DEFAULTS}{}::oid", table.object_id.unwrap_or(0))).await?;
    let has_rule = listed.iter().any(|row| row.get(2));
    let default = |column: &usize| {
        let row = listed.iter().find(|row| row.get::<_, &str>(0) == table.columns[*column].name)?;
        Some((*column, row.get::<_, Option<&str>>(1)?))
    };
    let missing = table.key.iter().filter(|column| !original.columns.contains(column));
    let Some(defaults) = missing.map(default).collect::<Option<Vec<_>>>().filter(|_| !table.key.is_empty()) else {
        return run(session, original).await;
    };
    let columns = Vec::from_iter(original.columns.iter().copied().chain(defaults.iter().map(|(column, _)| *column)));
    let mut rows = original.rows.to_vec();
    for (row, (_, generated)) in rows.iter_mut().zip(generate(session, original, &defaults).await?) {
        row.extend(generated);
    }
    let key_positions = Vec::from_iter(table.key.iter().filter_map(|key| columns.iter().position(|it| it == key)));
    let keys = Vec::from_iter(rows.iter().map(|row| pick(row, &key_positions)));
    let was_taken = !look_up(session, &Write { returning: &[], ..*original }, &keys, "true").await?.is_empty();

    let returning = if has_rule { &[] } else { original.returning };
    let returned = run(session, &Write { columns: &columns, rows: &rows, returning, ..*original }).await?;
    if returned.len() == rows.len() {
        return Ok(returned);
    }
    let stored = look_up(session, original, &keys, IS_OWN).await?;
    let found = HashSet::<_>::from_iter(stored.iter().map(|(position, _)| position));
    let distinct = HashSet::<_>::from_iter(stored.iter().map(|(_, row)| row));
    if was_taken || found.len() < stored.len() || distinct.len() < stored.len() {
        return Err(Error::constraint(format!("another row of `{}` has that key", table.full_name())));
    }
    Ok(stored)
}

async fn run(session: &mut Session, insert: &Write<'_>) -> Result<Vec<Numbered>> {
    session.query(write::statement(insert, None)).await.map(|rows| write::in_input_order(insert, rows))
}

/// Evaluates the default of each of these columns, once for each row of the insert.
async fn generate(session: &mut Session, insert: &Write<'_>, defaults: &[(usize, &str)]) -> Result<Vec<Numbered>> {
    if defaults.is_empty() {
        return Ok(Vec::new());
    }
    let columns = Vec::from_iter(defaults.iter().map(|(column, _)| &insert.table.columns[*column]));
    let values = columns.iter().zip(defaults);
    let values =
        values.map(|(column, (_, default))| format!("({default})::{} AS {}", column.sql_type, quote(&column.name)));
    let mut params = Vec::new();
    let count = bind(&mut params, Param::Text(Some(insert.rows.len().to_string())));
    let text = format!(
        "SELECT 1{} FROM (SELECT {} FROM generate_series(1, {count}::int4) OFFSET 0) t",
        select::outputs::<Postgres>(&columns),
        join(values, ", ")
    );
    session.query(Query::new(text, params, select::numbered_kinds(&columns))).await.map(numbered)
}

/// Returns the rows with these keys that meet the condition, in the table or its descendants.
async fn look_up(session: &mut Session, insert: &Write<'_>, keys: &[Row], condition: &str) -> Result<Vec<Numbered>> {
    let table = insert.table;
    let key = table.columns_at(&table.key);
    let returned = table.columns_at(insert.returning);
    let mut params = Vec::new();
    // The condition is an output, so that the server evaluates it only for rows that match.
    let text = format!(
        "SELECT m.n{}, {condition} FROM {} t JOIN {} m ON {} ORDER BY m.n",
        select::outputs::<Postgres>(&returned),
        Postgres::table(&table.schema, &table.name),
        Postgres::rows(&mut params, &key, keys),
        select::matches::<Postgres>(&key),
    );
    let mut kinds = select::numbered_kinds(&returned);
    kinds.push(Kind::Bool);
    let mut rows = numbered(session.query(Query::new(text, params, kinds)).await?);
    rows.retain_mut(|(_, row)| row.pop() == Some(Value::Bool(true)));
    Ok(rows)
}
