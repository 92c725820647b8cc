//! Builds a write as one statement that runs once per row, which is cheap because SQLite needs no round trips.

use super::Sqlite;
use super::values::{self, Param};
use crate::db::Write;
use crate::db::sql::{Dialect, Query, join, qualified, quote, select};
use crate::event::Op;
use crate::model::catalog::Column;
use crate::value::Row;

/// Returns the statement, and for each row the parameters that go before the statement's own.
pub fn statement(write: &Write) -> (Query<Sqlite>, Vec<Vec<Param>>) {
    let table = Sqlite::table(&write.table.schema, &write.table.name);
    let key = write.table.columns_at(write.key());
    let written = write.table.columns_at(write.columns);
    let inputs = [&key[..], &written].concat();
    let names = || written.iter().map(|column| quote(&column.name));
    let values = || (key.len()..inputs.len()).map(|index| format!("?{}", index + 1));

    let mut params = vec![Param::Null; inputs.len()];
    let mut condition = || {
        let equal =
            |(index, column): (usize, &&Column)| Sqlite::equals(column, &qualified(column), &format!("?{}", index + 1));
        let scope = select::condition::<Sqlite>(&mut params, write.table, write.scope);
        join(key.iter().enumerate().map(equal).chain([scope]), " AND ")
    };
    // OR ABORT is added only if the table has an ON CONFLICT clause, since it also overrides those in triggers.
    let abort = if write.table.resolves_conflicts { " OR ABORT" } else { "" };
    let change = match write.op {
        Op::Insert if written.is_empty() => format!("INSERT{abort} INTO {table} DEFAULT VALUES"),
        Op::Insert => format!("INSERT{abort} INTO {table} ({}) VALUES ({})", join(names(), ", "), join(values(), ", ")),
        Op::Update => {
            let assignments = join(names().zip(values()).map(|(name, value)| format!("{name} = {value}")), ", ");
            format!("UPDATE{abort} {table} AS t SET {assignments} WHERE {}", condition())
        }
        Op::Delete => format!("DELETE FROM {table} AS t WHERE {}", condition()),
    };

    let returned = write.table.columns_at(write.returning);
    let outputs = returned.iter().map(|column| Sqlite::output(column, &quote(&column.name)));
    let text = format!("{change} RETURNING {}", join(outputs.chain(["1".to_owned()]), ", "));
    let kinds = returned.iter().map(|column| column.kind.clone()).collect();
    let bind = |row: &Row| inputs.iter().zip(row).map(|(column, value)| values::input(&column.kind, value)).collect();
    (Query::new(text, params.split_off(inputs.len()), kinds), write.rows.iter().map(bind).collect())
}
