//! Advances a system table's id generator by inserting and deleting a dummy row.

use super::{Driver, Query, Session};
use crate::db::{Filter, Write};
use crate::error::Result;
use crate::event::Op;
use crate::model::catalog::Table;
use crate::model::system_tables::change_sets::sets;
use crate::value::{Kind, Value};

/// Advances the generator to `id`, on a database whose generator follows the highest id ever inserted. This needs
/// neither the privilege to alter the table nor a table lock.
pub async fn insert_and_delete<D: Driver>(session: &mut D::Session, table: &Table, id: i64) -> Result<()> {
    let is_needed = |&at: &usize| at == 0 || !table.columns[at].is_nullable && !table.columns[at].has_default;
    let columns = &Vec::from_iter((0..table.columns.len()).filter(is_needed));
    // These values should pass the CHECK constraints that a user may have put on a hand-made system table.
    let cell = |&at: &usize| match (&*table.columns[at].name, &table.columns[at].kind) {
        _ if at == 0 => Value::Int(id),
        ("op", _) => Value::text(Op::Insert.as_str()),
        ("state", _) => Value::text(sets::RELEASED),
        (_, Kind::TimestampTz) => Value::text("2000-01-01T00:00:00Z"),
        (_, Kind::Timestamp) => Value::text("2000-01-01T00:00:00"),
        (_, Kind::Json) => Value::Json("{}".into()),
        _ => Value::text("{}"),
    };
    let rows = &[columns.iter().map(cell).collect()];
    let write = Write { table, op: Op::Insert, columns, rows, scope: Filter::EVERYTHING, returning: &[] };
    session.write(&write).await?;
    let mut params = Vec::new();
    let text =
        format!("DELETE FROM {} WHERE id = {}", D::table(&table.schema, &table.name), D::integer(&mut params, id));
    session.query(Query::command(text, params)).await.map(drop)
}
