//! The `Dialect` for SQLite.

use super::Sqlite;
use super::values::{self, INSTANT, Param};
use crate::db::Lock;
use crate::db::sql::{Clauses, Dialect, IndexRanges, quote};
use crate::model::catalog::{Column, Table};
use crate::model::system_tables::{ColumnType, PENDING, SystemColumn};
use crate::value::{Kind, Row, Value, json};

fn bind(params: &mut Vec<Param>, param: Param) -> String {
    params.push(param);
    format!("?{}", params.len())
}

fn write_param(out: &mut String, param: Param) {
    match param {
        Param::Null => Value::Null,
        Param::Integer(number) => Value::Int(number),
        // Written as a bare `inf` or `-inf`, which SQLite's JSON parser accepts.
        Param::Real(number) if number.is_infinite() => Value::Number(number.to_string().into()),
        Param::Real(number) => Value::float(number),
        Param::Text(text) => Value::text(text),
        Param::RawText(bytes) => Value::text(String::from_utf8_lossy(&bytes)),
        Param::Blob(bytes) => Value::text(hex::encode(bytes)),
    }
    .write_json(out);
}

/// Converts a LIKE pattern to GLOB, because SQLite's LIKE ignores the case of ASCII letters.
fn glob(like: &str) -> String {
    let mut glob = String::new();
    let mut characters = like.chars();
    while let Some(character) = characters.next() {
        match character {
            '%' => glob.push('*'),
            '_' => glob.push('?'),
            _ => match if character == '\\' { characters.next().unwrap_or('\\') } else { character } {
                special @ ('*' | '?' | '[') => glob.extend(['[', special, ']']),
                plain => glob.push(plain),
            },
        }
    }
    glob
}

impl Dialect for Sqlite {
    type Param = Param;

    const NOW: &'static str = "strftime('%Y-%m-%dT%H:%M:%fZ', 'now')";
    const NOW_MILLIS: &'static str = "CAST(unixepoch('subsec') * 1000 AS INTEGER)";

    const PARENT_DECIDES_EQUALITY: bool = true;

    /// Some libraries store a boolean as a word, which SQLite takes for false.
    fn is_unset(_: &Column, expression: &str) -> String {
        format!("{expression} IS NOT TRUE AND lower(coalesce({expression}, '')) NOT IN ('t', 'true')")
    }

    fn is_word(expression: &str) -> Option<String> {
        Some(format!("{expression} IS NOT TRUE AND trim({expression}, '0.:- ') <> ''"))
    }

    fn table(_: &str, name: &str) -> String {
        quote(name)
    }

    fn literal(text: &str) -> String {
        format!("'{}'", text.replace('\'', "''"))
    }

    fn has_column(table: &Table, name: &str) -> String {
        let [table, name] = [&table.name, name].map(Self::literal);
        format!("EXISTS (SELECT 1 FROM pragma_table_info({table}) WHERE lower(name) = {name})")
    }

    fn system_column(column: SystemColumn, _: bool) -> &'static str {
        match column.column_type {
            ColumnType::Serial => "INTEGER PRIMARY KEY AUTOINCREMENT",
            ColumnType::BigInt => "INTEGER NOT NULL",
            ColumnType::OptionalBigInt => "INTEGER",
            ColumnType::Counter => "INTEGER NOT NULL DEFAULT 0",
            ColumnType::Flag => "BOOLEAN NOT NULL DEFAULT 0",
            ColumnType::Text | ColumnType::Json => "TEXT NOT NULL",
            ColumnType::OptionalText | ColumnType::OptionalJson => "TEXT",
            ColumnType::Time => "TIMESTAMPTZ NOT NULL",
            ColumnType::CreationTime => "TIMESTAMPTZ NOT NULL DEFAULT (strftime('%Y-%m-%dT%H:%M:%fZ', 'now'))",
            ColumnType::OptionalTime => "TIMESTAMPTZ",
        }
    }

    fn integer(params: &mut Vec<Param>, number: i64) -> String {
        bind(params, Param::Integer(number))
    }

    fn value(params: &mut Vec<Param>, column: &Column, value: &Value) -> String {
        bind(params, values::input(&column.kind, value))
    }

    fn many_rows(params: &mut Vec<Param>, columns: &[&Column], rows: &[Row]) -> String {
        let mut list = String::new();
        json::write_list(&mut list, rows, |out, row| {
            json::write_list(out, columns.iter().zip(row), |out, (column, value)| {
                write_param(out, values::input(&column.kind, value))
            });
        });
        let cell = |(index, column): (usize, &&Column)| match column.kind {
            Kind::Bytes => format!("unhex(value ->> {index}) AS c{index}, "),
            _ => format!("value ->> {index} AS c{index}, "),
        };
        let cells: String = columns.iter().enumerate().map(cell).collect();
        // The LIMIT stops SQLite from flattening the subquery, so each cell is parsed once, not once per comparison.
        format!("(SELECT {cells}key + 1 AS n FROM json_each({}) LIMIT -1 OFFSET 0)", bind(params, Param::Text(list)))
    }

    fn in_list(params: &mut Vec<Param>, expression: &str, numbers: &[i64]) -> String {
        let list = bind(params, Param::Text(serde_json::Value::from(numbers).to_string()));
        format!("{expression} IN (SELECT value FROM json_each({list}))")
    }

    fn in_ranges(params: &mut Vec<Param>, table: &str, ranges: &IndexRanges, condition: &str) -> String {
        let bounds = Self::integer_rows(params, ranges.bounds.iter().copied());
        let in_range = (ranges.contains)("g.c0", "g.c1");
        format!("{bounds} g CROSS JOIN {table} WHERE {in_range} AND {condition}")
    }

    fn has_member(params: &mut Vec<Param>, object: &str, name: &str, value: &Value) -> String {
        let [name, json] = [name.to_owned(), value.to_json()].map(|text| bind(params, Param::Text(text)));
        format!("EXISTS (SELECT 1 FROM json_each({object}) j WHERE j.key = {name} AND j.value = {json} ->> '$')")
    }

    fn member_text(object: &str, name: &str) -> String {
        format!("CAST({object} ->> {} AS text)", Self::literal(&format!("$.{}", Value::text(name).to_json())))
    }

    fn like(params: &mut Vec<Param>, _: &Column, expression: &str, pattern: &str) -> String {
        format!("{expression} GLOB {}", bind(params, Param::Text(glob(pattern))))
    }

    fn output(column: &Column, expression: &str) -> String {
        match column.kind {
            Kind::Json => {
                format!("CASE WHEN json_valid({expression}, 8) THEN json({expression}) ELSE {expression} END")
            }
            _ => expression.to_owned(),
        }
    }

    fn comparable(column: &Column, expression: &str) -> String {
        match column.kind {
            Kind::Timestamp | Kind::TimestampTz => format!("{INSTANT}({expression})"),
            Kind::Json => {
                format!("CASE WHEN json_valid({expression}, 9) THEN json({expression}) ELSE {expression} END")
            }
            _ => expression.to_owned(),
        }
    }

    fn identical(column: &Column, stored: &str, given: &str) -> String {
        match column.kind {
            Kind::Text | Kind::Other | Kind::Untyped => {
                format!("({stored} = {given} AND {stored} = {given} COLLATE BINARY)")
            }
            _ => format!("{stored} = {given}"),
        }
    }

    fn equals(column: &Column, stored: &str, given: &str) -> String {
        match column.kind {
            // The formats in which SQLite and common drivers store the same timestamp.
            Kind::Timestamp => {
                let with_t = format!("replace({given}, ' ', 'T')");
                format!(
                    "{stored} IN ({given}, {given} || '.000', {given} || '.000000', {given} || 'Z', \
                     {with_t}, {with_t} || '.000', {with_t} || 'Z', {with_t} || '.000Z')"
                )
            }
            // Whatever its UTC offset, the stored text of this instant has a date at most one day away.
            Kind::TimestampTz => format!(
                "{stored} BETWEEN date({given}, '-1 day') AND date({given}, '+2 days') AND {INSTANT}({stored}) = {INSTANT}({given})"
            ),
            _ => format!("{stored} = {given}"),
        }
    }

    /// Needs no lock clause, because the single writer has the whole database locked.
    fn locking(_: &mut Vec<Param>, clauses: Clauses, _: Lock, _: Option<&str>) -> String {
        clauses.select::<Self>()
    }

    /// Without a hint the planner tends to scan the table, especially if ANALYZE ran while it was tiny. The predicate
    /// must match exactly, because naming an index that turns out to be unusable is an error.
    fn pending_hint(outbox: &Table) -> String {
        let index = outbox.indexes.iter().find(|index| index.predicate.eq_ignore_ascii_case(PENDING.predicate));
        index.map_or(String::new(), |index| Self::index_hint(&index.name))
    }

    fn index_hint(index: &str) -> String {
        format!(" INDEXED BY {}", quote(index))
    }
}
