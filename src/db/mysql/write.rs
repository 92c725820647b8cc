//! Runs a write as statements per row, each with a SELECT of that row, because MySQL has no RETURNING. MariaDB has it
//! for inserts. The ids that a multi-row INSERT generates need not be consecutive, so they are never computed.

use super::connection::Flavour;
use super::dialect::{Param, collated};
use super::session::{ROUND_TRIP_BYTES, Reply, RowFormat, Session};
use super::{Mysql, values};
use crate::db::sql::{Dialect, join, qualified, quote, select};
use crate::db::{Numbered, Write};
use crate::error::{Error, Result};
use crate::event::Op;
use crate::model::catalog::{Column, Table};
use crate::value::{Kind, Row, Value};

pub async fn run(session: &mut Session, write: &Write<'_>) -> Result<Vec<Numbered>> {
    let returned = write.table.columns_at(write.returning);
    let outputs = select::outputs::<Mysql>(&returned);
    let kinds = select::numbered_kinds(&returned);
    let mut params = Vec::new();
    let scope = select::condition::<Mysql>(&mut params, write.table, write.scope);
    if let Some(Param::Invalid(why)) = params.pop() {
        return Err(Error::bad_input(why));
    }
    let writer = Writer { write, name: Mysql::table(&write.table.schema, &write.table.name), outputs, scope };
    let gains_by_returning = write.rows.len() > 1 || !writer.has_known_keys();
    let statements = match write.op {
        Op::Insert if returned.is_empty() => insert_statements(write.table, write.columns, write.rows)?,
        Op::Insert if session.flavour == Flavour::Mariadb && gains_by_returning => writer.insert_returning()?,
        Op::Insert => writer.insert_and_find()?,
        Op::Update => writer.update()?,
        Op::Delete => writer.delete()?,
    };
    writer.written(session.run(&statements, RowFormat::new(&kinds)).await?)
}

fn literals(columns: &[&Column], row: &[Value]) -> Result<Vec<String>> {
    columns.iter().zip(row).map(|(column, value)| values::literal(column, value).map_err(Error::bad_input)).collect()
}

fn insert_prefix(table: &Table, columns: &[&Column]) -> String {
    let names = join(columns.iter().map(|column| quote(&column.name)), ", ");
    format!("INSERT INTO {} ({names}) VALUES ", Mysql::table(&table.schema, &table.name))
}

/// Returns as few INSERT statements as possible for the rows, in their order.
pub fn insert_statements(table: &Table, columns: &[usize], rows: &[Row]) -> Result<Vec<String>> {
    let columns = table.columns_at(columns);
    let mut statements = Vec::<String>::new();
    for row in rows {
        let tuple = format!("({})", literals(&columns, row)?.join(", "));
        match statements.last_mut().filter(|last| last.len() + tuple.len() < ROUND_TRIP_BYTES) {
            Some(last) => last.extend([",", &tuple]),
            None => statements.push(insert_prefix(table, &columns) + &tuple),
        }
    }
    Ok(statements)
}

/// Returns the condition that the column of `t` equals `cell` as the column would have stored it.
fn equals_inserted(column: &Column, cell: &str, is_exact: bool) -> String {
    let cell = match (&column.kind, cell) {
        (_, "NULL") if column.is_serial => "NULLIF(LAST_INSERT_ID(), 0)".into(),
        (_, "NULL") => return format!("{} IS NULL", qualified(column)),
        (Kind::Text, _) if is_exact => return Mysql::identical(column, &qualified(column), cell),
        (Kind::Decimal, _) => format!("CAST({cell} AS decimal(65, {}))", column.size.unwrap_or(0)),
        (Kind::Timestamp | Kind::TimestampTz, _) => format!("CAST({cell} AS datetime({}))", column.fraction_digits),
        _ => cell.to_owned(),
    };
    format!("{} = {}", Mysql::comparable(column, &qualified(column)), Mysql::comparable(column, &cell))
}

struct Writer<'a> {
    write: &'a Write<'a>,
    name: String,
    /// The returned columns of `t`, each preceded by a comma.
    outputs: String,
    scope: String,
}

impl Writer<'_> {
    fn read(&self, position: usize, condition: &str) -> String {
        format!("SELECT {position}{} FROM {} t WHERE {condition} LIMIT 1", self.outputs, self.name)
    }

    /// Returns whether each new row is sure to be found by the key that it was given or that the server reports.
    fn has_known_keys(&self) -> bool {
        let Write { table, columns, .. } = self.write;
        let is_known = |at: &usize| {
            let Column { kind, is_serial, .. } = &table.columns[*at];
            *is_serial || columns.contains(at) && kind.is_integer()
        };
        !table.key.is_empty() && table.key.iter().all(is_known) && !table.has_trigger(Op::Insert)
    }

    fn insert_returning(&self) -> Result<Vec<String>> {
        let Write { table, columns, rows, returning, .. } = self.write;
        let outputs = table.columns_at(returning).into_iter().map(|it| Mysql::output(it, &quote(&it.name)));
        let returning = format!(" RETURNING 0, {}", join(outputs, ", "));
        Ok(insert_statements(table, columns, rows)?.into_iter().map(|statement| statement + &returning).collect())
    }

    /// Inserts each row and reads it back: by its key, or else by its serial column, or else by all of its values. The
    /// defaults of those columns are evaluated first, so that the values to search for are known.
    fn insert_and_find(&self) -> Result<Vec<String>> {
        let Write { table, columns: given, rows, .. } = self.write;
        let identity = match (&table.key[..], table.columns.iter().position(|column| column.is_serial)) {
            ([], Some(serial)) => vec![serial],
            ([], None) => (0..table.columns.len()).filter(|at| table.columns[*at].is_writable).collect(),
            (key, _) => key.to_vec(),
        };
        let is_defaulted = |at: &usize| !given.contains(at) && table.columns[*at].default_sql.is_some();
        let defaulted = Vec::from_iter(identity.iter().copied().filter(is_defaulted));
        let written = [given, &defaulted[..]].concat();
        let mut statements = Vec::new();
        let prefix = insert_prefix(table, &table.columns_at(&written));
        let columns = table.columns_at(given);
        for (position, row) in rows.iter().enumerate() {
            let mut cells = literals(&columns, row)?;
            for &at in &defaulted {
                let column = &table.columns[at];
                statements.push(format!("SET @afterword{at} = {}", column.default_sql.as_deref().unwrap_or("NULL")));
                cells.push(collated(column, &format!("@afterword{at}")));
            }
            let cell = |at: usize| written.iter().position(|it| *it == at).map_or("NULL", |it| &*cells[it]);
            let mut condition = join(
                identity.iter().map(|&at| equals_inserted(&table.columns[at], cell(at), table.key.is_empty())),
                " AND ",
            );
            // A trigger may change the key, so a row that already had this key must not be mistaken for the new one.
            if table.has_trigger(Op::Insert) && !table.key.is_empty() {
                statements.push("DO LAST_INSERT_ID(0)".into());
                statements
                    .push(format!("SELECT count(*) INTO @afterword_taken FROM {} t WHERE {condition}", self.name));
                condition += " AND @afterword_taken = 0";
            }
            statements.extend([format!("{prefix}({})", cells.join(", ")), self.read(position, &condition)]);
        }
        Ok(statements)
    }

    /// Returns, for each row, the condition on its key and the literals for its columns.
    fn targets(&self) -> Result<Vec<(String, Vec<String>)>> {
        let Write { table, columns, rows, .. } = self.write;
        let inputs = table.columns_at(&[&table.key, *columns].concat());
        let target = |row: &Row| {
            let mut key = literals(&inputs, row)?;
            let cells = key.split_off(table.key.len());
            let equal = |(column, cell): (&&Column, &String)| Mysql::equals(column, &qualified(column), cell);
            Ok((join(inputs.iter().zip(&key).map(equal), " AND "), cells))
        };
        rows.iter().map(target).collect()
    }

    fn update(&self) -> Result<Vec<String>> {
        let columns = self.write.table.columns_at(self.write.columns);
        let mut statements = Vec::new();
        for (position, (key, cells)) in self.targets()?.into_iter().enumerate() {
            let changes =
                join(columns.iter().zip(cells).map(|(it, cell)| format!("{} = {cell}", quote(&it.name))), ", ");
            statements.push(format!("UPDATE {} t SET {changes} WHERE {key} AND {}", self.name, self.scope));
            statements.push(self.read(position, &key));
        }
        Ok(statements)
    }

    /// Reads all rows first, because deleting one may cascade to another.
    fn delete(&self) -> Result<Vec<String>> {
        let conditions =
            Vec::from_iter(self.targets()?.into_iter().map(|(key, _)| format!("{key} AND {}", self.scope)));
        let reads = conditions.iter().enumerate().map(|(position, it)| self.read(position, it) + " FOR UPDATE");
        Ok(reads.chain(conditions.iter().map(|it| format!("DELETE t FROM {} t WHERE {it}", self.name))).collect())
    }

    fn written(&self, mut replies: Vec<Reply>) -> Result<Vec<Numbered>> {
        let Write { table, op, rows: inputs, returning, .. } = self.write;
        if *op == Op::Update {
            for reply in replies.chunks_mut(2).filter(|pair| pair[0].matched == 0).flatten() {
                reply.rows.clear();
            }
        }
        let rows = replies.into_iter().flat_map(|reply| reply.rows);
        let mut rows = Vec::from_iter(rows.map(|mut row| (row.remove(0).as_int().unwrap_or(0) as usize, row)));
        if *op == Op::Insert {
            rows.resize(if returning.is_empty() { inputs.len() } else { rows.len() }, Default::default());
            if rows.len() < inputs.len() {
                return Err(Error::bad_input(format!(
                    "MySQL does not say which row of `{}` it stored, since a trigger or the server changed its key",
                    table.full_name()
                )));
            }
            for (position, row) in rows.iter_mut().enumerate() {
                row.0 = position;
            }
        }
        Ok(rows)
    }
}
