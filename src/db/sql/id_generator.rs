//! Moves a table's id generator on databases that have no statement for it.

use super::{Driver, Query, Session};
use crate::db::{Filter, Write};
use crate::error::Result;
use crate::event::Op;
use crate::model::catalog::Table;
use crate::model::system_tables::change_sets::sets;
use crate::value::{Kind, Value};

/// Moves a store's generator, on a database where that follows the highest id that was ever stored. This needs no
/// right to alter the table, and no lock on it.
pub async fn insert_and_delete<D: Driver>(session: &mut D::Session, store: &Table, id: i64) -> Result<()> {
    let is_needed = |&at: &usize| at == 0 || !store.columns[at].is_nullable && !store.columns[at].has_default;
    let columns = &Vec::from_iter((0..store.columns.len()).filter(is_needed));
    // Values that pass the checks which a store that the user made is likely to have.
    let cell = |&at: &usize| match (&*store.columns[at].name, &store.columns[at].kind) {
        _ if at == 0 => Value::Int(id),
        ("op", _) => Value::text(Op::Insert.as_str()),
        ("state", _) => Value::text(sets::RELEASED),
        (_, Kind::TimestampTz) => Value::text("2000-01-01T00:00:00Z"),
        (_, Kind::Timestamp) => Value::text("2000-01-01T00:00:00"),
        (_, Kind::Json) => Value::Json("{}".into()),
        _ => Value::text("{}"),
    };
    let rows = &[columns.iter().map(cell).collect()];
    session
        .write(&Write { table: store, op: Op::Insert, columns, rows, scope: Filter::EVERYTHING, returning: &[] })
        .await?;
    let mut params = Vec::new();
    let text =
        format!("DELETE FROM {} WHERE id = {}", D::table(&store.schema, &store.name), D::integer(&mut params, id));
    session.query(Query::command(text, params)).await.map(drop)
}
