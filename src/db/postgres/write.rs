//! Builds the single statement that writes any number of rows and, optionally, their outbox events.

use super::Postgres;
use super::dialect::{bind, literal};
use super::values::{self, Param};
use crate::db::sql::{Dialect, Query, join, numbered, qualified, quote, select};
use crate::db::{EventTemplate, EventTenant, Numbered, SystemInsert, Write};
use crate::event::Op;
use crate::model::system_tables::{OUTBOX_DETAILS, outbox_written};
use crate::value::{Row, Value};

pub fn statement(write: &Write, events: Option<&EventTemplate>) -> Query<Postgres> {
    let mut params = Vec::new();
    let change = change(&mut params, write);
    let returned = write.table.columns_at(write.returning);
    let outputs = select::outputs::<Postgres>(&returned);
    let kinds = select::numbered_kinds(&returned);
    let number = if write.op == Op::Insert { "1" } else { "m.n" };
    let Some(events) = events else {
        if write.op == Op::Insert && write.table.intercepts_inserts && returned.is_empty() {
            return Query::command(change, params);
        }
        return Query::new(format!("{change} RETURNING {number}{outputs}"), params, kinds);
    };
    let names: String = (0..returned.len()).map(|index| format!(", c{index}")).collect();
    let outbox = events.outbox.columns_at(outbox_written(events.outbox));
    let payload = payload(write, events);
    let tenant = tenant(&mut params, write, events);
    let details = outbox
        .last()
        .filter(|it| it.name.eq_ignore_ascii_case(OUTBOX_DETAILS))
        .map(|it| [OUTBOX_DETAILS.to_owned(), Postgres::value(&mut params, it, &events.details)]);
    let [details_column, details] = details.map(|parts| parts.map(|it| format!(", {it}"))).unwrap_or_default();
    // The outbox insert reads the written row, so it takes its id only after that row is locked.
    let text = format!(
        "WITH written(payload, tenant, n{names}) AS ({change} RETURNING {payload}, {tenant}, {number}{outputs}), \
         emitted AS (INSERT INTO {} (aggregate, op, payload, tenant{details_column}) \
         SELECT {}, {}, payload::{}, tenant::{}{details} FROM written) \
         SELECT n{names} FROM written",
        Postgres::table(&events.outbox.schema, &events.outbox.name),
        Postgres::value(&mut params, outbox[0], &Value::text(events.aggregate)),
        Postgres::value(&mut params, outbox[1], &Value::text(write.op.as_str())),
        outbox[2].sql_type,
        outbox[3].sql_type,
    );
    Query::new(text, params, kinds)
}

/// Builds one statement for all the inserts. It returns the parent row's id if any of them has `ends_in_parent_id`.
pub fn insert_all(inserts: &[SystemInsert]) -> Query<Postgres> {
    let mut params = Vec::new();
    let needs_parent_id = inserts.iter().any(|it| it.ends_in_parent_id);
    let insert = |(position, SystemInsert { table, columns, rows, ends_in_parent_id }): (usize, &SystemInsert)| {
        let written = table.columns_at(columns);
        let value = |index: usize| {
            if *ends_in_parent_id && index + 1 == written.len() {
                format!("CASE WHEN m.c{index} IS NOT NULL THEN (SELECT * FROM added0) END")
            } else {
                format!("m.c{index}")
            }
        };
        format!(
            "added{position} AS (INSERT INTO {} ({}) SELECT {} FROM {} m ORDER BY m.n{})",
            Postgres::table(&table.schema, &table.name),
            join(written.iter().map(|column| quote(&column.name)), ", "),
            join((0..written.len()).map(value), ", "),
            Postgres::rows(&mut params, &written, rows),
            if needs_parent_id && position == 0 { " RETURNING id" } else { "" },
        )
    };
    let queries = join(inserts.iter().enumerate().map(insert), ", ");
    let parent_id = if needs_parent_id { "* FROM added0" } else { "NULL::int8" };
    Query::of_integers(format!("WITH {queries} SELECT {parent_id}"), params, 1)
}

/// Numbers and sorts the returned rows. An INSERT cannot return input numbers, but returns its rows in input order.
pub fn in_input_order(write: &Write, rows: Vec<Row>) -> Vec<Numbered> {
    let mut rows = numbered(rows);
    if write.op == Op::Insert {
        for (position, row) in rows.iter_mut().enumerate() {
            row.0 = position;
        }
    }
    rows.sort_by_key(|(position, _)| *position);
    rows
}

fn change(params: &mut Vec<Param>, write: &Write) -> String {
    let table = Postgres::table(&write.table.schema, &write.table.name);
    let key = write.table.columns_at(write.key());
    let written = write.table.columns_at(write.columns);
    let inputs = Postgres::rows(params, &[&key[..], &written].concat(), write.rows);
    let names = || written.iter().map(|column| quote(&column.name));
    let values = || (key.len()..key.len() + written.len()).map(|index| format!("m.c{index}"));
    let mut condition = || {
        let scope = select::condition::<Postgres>(params, write.table, write.scope);
        format!("{} AND {scope}", select::matches::<Postgres>(&key))
    };
    match write.op {
        Op::Insert if written.is_empty() => format!("INSERT INTO {table} AS t SELECT FROM {inputs} m"),
        Op::Insert => format!(
            "INSERT INTO {table} AS t ({}){} SELECT {} FROM {inputs} m ORDER BY m.n",
            join(names(), ", "),
            if written.iter().all(|column| column.is_writable) { "" } else { " OVERRIDING SYSTEM VALUE" },
            join(values(), ", ")
        ),
        Op::Update => {
            let assignments = join(names().zip(values()).map(|(name, value)| format!("{name} = {value}")), ", ");
            format!("UPDATE {table} t SET {assignments} FROM {inputs} m WHERE {}", condition())
        }
        Op::Delete => format!("DELETE FROM {table} t USING {inputs} m WHERE {}", condition()),
    }
}

fn payload(write: &Write, events: &EventTemplate) -> String {
    // A function takes at most 100 arguments.
    const PAIRS: usize = 50;
    let pair = |&(name, position): &(&str, usize)| {
        let column = &write.table.columns[position];
        [&*literal(name), ", ", &values::jsonb_member(column, &qualified(column))].concat()
    };
    let object = |fields: &[(&str, usize)]| format!("jsonb_build_object({})", join(fields.iter().map(pair), ", "));
    join(events.fields.chunks(PAIRS).map(object), " || ")
}

fn tenant(params: &mut Vec<Param>, write: &Write, events: &EventTemplate) -> String {
    match events.tenant {
        EventTenant::Caller(tenant) => bind(params, Param::Text(tenant.map(str::to_owned))),
        EventTenant::Column(position) => {
            let column = &write.table.columns[position];
            format!("{} #>> '{{}}'", values::jsonb(column, &qualified(column)))
        }
    }
}
