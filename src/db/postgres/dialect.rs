//! The `Dialect` for PostgreSQL.

use super::values::{self, Param};
use super::{CONTEXT_PREFIX, Postgres};
use crate::db::Lock;
use crate::db::sql::{Clauses, Dialect, IndexRanges, Query, join};
use crate::event::stable_hash;
use crate::model::catalog::{Column, Table};
use crate::model::system_tables::{ColumnType, LOG_SETS, SystemColumn};
use crate::value::{Kind, Row, Value};

pub fn bind(params: &mut Vec<Param>, param: Param) -> String {
    params.push(param);
    ["$", itoa::Buffer::new().format(params.len())].concat()
}

pub fn literal(text: &str) -> String {
    let escaped = if text.contains(['\\', '\'']) { &text.replace('\\', "\\\\").replace('\'', "''") } else { text };
    ["E'", escaped, "'"].concat()
}

/// Integers are cast to `int8`, so that a value too large for the column fails only when stored, not when compared.
fn cast(column: &Column, text: &str) -> String {
    [text, "::", if column.kind.is_integer() { "int8" } else { &column.sql_type }].concat()
}

impl Dialect for Postgres {
    type Param = Param;

    const NOW: &'static str = "now()";
    const NOW_MILLIS: &'static str = "(extract(epoch FROM clock_timestamp()) * 1000)::int8";

    const ROUGH_INSERT_ORDER: Option<&'static str> = Some("age(xmin) DESC, cmin::text::int8, ctid");
    /// Half of `deadlock_timeout`, after which the server would abort one of the two transactions.
    const SET_LOCK_TIMEOUT: Option<&'static str> = Some(
        "SELECT FROM set_config('lock_timeout', \
         greatest(extract(epoch FROM current_setting('deadlock_timeout')::interval) * 500, 1)::int::text, true)",
    );

    fn literal(text: &str) -> String {
        literal(text)
    }

    fn write_context(_: Option<&Table>, json: &str) -> Vec<Query<Self>> {
        let text = format!("SELECT FROM pg_logical_emit_message(true, '{CONTEXT_PREFIX}', $1::text)");
        vec![Query::command(text, vec![Param::Text(Some(json.to_owned()))])]
    }

    fn lock_log_sets(_: Option<&Table>) -> Option<Vec<String>> {
        Some(vec![format!("SELECT FROM pg_advisory_xact_lock({})", stable_hash([LOG_SETS.name]))])
    }

    fn has_column(table: &Table, name: &str) -> String {
        let table = literal(&Self::table(&table.schema, &table.name));
        let name = literal(name);
        format!("EXISTS (SELECT 1 FROM pg_attribute WHERE attrelid = {table}::regclass AND attname = {name})")
    }

    fn system_column(column: SystemColumn, _: bool) -> &'static str {
        match column.column_type {
            ColumnType::Serial => "bigserial PRIMARY KEY",
            ColumnType::BigInt => "bigint NOT NULL",
            ColumnType::OptionalBigInt => "bigint",
            ColumnType::Counter => "int NOT NULL DEFAULT 0",
            ColumnType::Flag => "boolean NOT NULL DEFAULT false",
            ColumnType::Text => "text NOT NULL",
            ColumnType::OptionalText => "text",
            ColumnType::Json => "jsonb NOT NULL",
            ColumnType::OptionalJson => "jsonb",
            ColumnType::Time => "timestamptz NOT NULL",
            ColumnType::CreationTime => "timestamptz NOT NULL DEFAULT now()",
            ColumnType::OptionalTime => "timestamptz",
        }
    }

    fn integer(params: &mut Vec<Param>, number: i64) -> String {
        bind(params, Param::Integer(number))
    }

    fn value(params: &mut Vec<Param>, column: &Column, value: &Value) -> String {
        cast(column, &bind(params, Param::Text(values::input(column, value))))
    }

    fn many_rows(params: &mut Vec<Param>, columns: &[&Column], rows: &[Row]) -> String {
        if columns.is_empty() {
            return format!("(SELECT generate_series(1, {}) AS n)", Self::integer(params, rows.len() as i64));
        }
        let indexed = || columns.iter().enumerate();
        let array = |(index, column): (usize, &&Column)| {
            bind(params, Param::Texts(rows.iter().map(|row| values::input(column, &row[index])).collect()))
        };
        let arrays = join(indexed().map(array), ", ");
        let names = join(indexed().map(|(index, _)| format!("c{index}")), ", ");
        let casts =
            join(indexed().map(|(index, column)| format!("{} AS c{index}", cast(column, &format!("c{index}")))), ", ");
        format!("(SELECT {casts}, n FROM unnest({arrays}) WITH ORDINALITY AS u({names}, n))")
    }

    fn in_list(params: &mut Vec<Param>, expression: &str, numbers: &[i64]) -> String {
        format!("{expression} = ANY({})", bind(params, Param::Integers(numbers.to_vec())))
    }

    fn in_subquery(_: &mut Vec<Param>, expression: &str, subquery: &str) -> String {
        format!("{expression} = ANY(ARRAY({subquery}))")
    }

    fn in_ranges(params: &mut Vec<Param>, table: &str, ranges: &IndexRanges, condition: &str) -> String {
        // Either clause stops the planner from flattening the subquery, so that each range gets its own scan.
        let barrier = ranges
            .order_and_limit
            .map_or("OFFSET 0".into(), |[order, limit]| format!("ORDER BY {order} LIMIT {limit}"));
        let bounds = Self::integer_rows(params, ranges.bounds.iter().copied());
        let in_range = (ranges.contains)("g.c0", "g.c1");
        format!("{bounds} g CROSS JOIN LATERAL (SELECT * FROM {table} WHERE {in_range} AND {condition} {barrier}) t")
    }

    fn has_member(params: &mut Vec<Param>, object: &str, name: &str, value: &Value) -> String {
        let [name, json] = [name.to_owned(), value.to_json()].map(|text| bind(params, Param::Text(Some(text))));
        format!("({object})::jsonb -> {name} = {json}::jsonb")
    }

    fn member_text(object: &str, name: &str) -> String {
        format!("({object})::jsonb ->> {}", literal(name))
    }

    fn identical(column: &Column, stored: &str, given: &str) -> String {
        match column.collation {
            Some(_) => format!("({stored} = {given} AND {stored} = {given} COLLATE \"C\")"),
            None => format!("{stored} = {given}"),
        }
    }

    fn like(params: &mut Vec<Param>, column: &Column, expression: &str, pattern: &str) -> String {
        let pattern = bind(params, Param::Text(Some(pattern.to_owned())));
        match column.kind {
            Kind::Text => format!("{expression} LIKE {pattern}"),
            _ => format!("({} #>> '{{}}') LIKE {pattern}", values::jsonb(column, expression)),
        }
    }

    fn output(column: &Column, expression: &str) -> String {
        values::output(column, expression)
    }

    fn comparable(column: &Column, expression: &str) -> String {
        match &*column.sql_type {
            "json" => format!("({expression})::jsonb"),
            "json[]" => format!("({expression})::jsonb[]"),
            _ => expression.to_owned(),
        }
    }

    /// Compares as text, because not every type has an equality operator.
    fn equals_literal(_: &Column, stored: &str, literal: &str) -> String {
        format!("{stored}::text = ({literal})::text")
    }

    fn locking(_: &mut Vec<Param>, clauses: Clauses, lock: Lock, _: Option<&str>) -> String {
        clauses.select::<Self>()
            + match lock {
                Lock::Key => " FOR KEY SHARE OF t",
                Lock::Row => " FOR NO KEY UPDATE OF t",
                Lock::RowAndKey => " FOR UPDATE OF t",
            }
    }
}
