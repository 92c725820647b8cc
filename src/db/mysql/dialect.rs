//! The `Dialect` for MySQL and MariaDB. It assumes the `sql_mode` that each connection sets.

use super::Mysql;
use super::connection::MODES;
use super::types::is_utc;
use super::values::{self, OFFSET, quoted};
use crate::db::Lock;
use crate::db::sql::{Clauses, Dialect, Index, IndexRanges, Query, Upsert, join, quote};
use crate::model::catalog::{Column, Table};
use crate::model::system_tables::{ColumnType, SystemColumn};
use crate::value::json::{self, ObjectWriter};
use crate::value::{Kind, Row, Value};

/// The longest prefix, in utf8mb4 characters, that fits in an index under any row format.
const INDEX_PREFIX_LENGTH: usize = 191;
const MAX_DIGITS: usize = 65;

/// Values are inlined in MySQL statements, so these are not bound. The session resolves them before running the SQL.
pub enum Param {
    /// A value that its column cannot represent, with the error message.
    Invalid(String),
    /// A subquery to run first, whose integers replace its `placeholder`. Left inside an UPDATE or a DELETE, it would
    /// make the server scan the table and lock every row that it reads.
    Subquery(String),
}

/// Returns the placeholder for a `Param::Subquery`. It is unambiguous, because no name or literal contains a NUL.
pub fn placeholder(index: usize) -> String {
    format!("\0{index}\0")
}

pub fn integer_list(numbers: &[i64]) -> String {
    if numbers.is_empty() { "NULL".into() } else { join(numbers.iter().map(i64::to_string), ",") }
}

fn or_invalid<T: Default>(params: &mut Vec<Param>, outcome: Result<T, String>) -> T {
    outcome.map_err(|why| params.push(Param::Invalid(why))).unwrap_or_default()
}

/// Converts text to the column's collation. Otherwise the connection's collation would decide comparisons with it.
pub fn collated(column: &Column, text: &str) -> String {
    match column.collation.as_deref().zip(charset(column)) {
        Some((collation, charset)) => format!("CONVERT({text} USING {charset}) COLLATE {}", quote(collation)),
        None => text.to_owned(),
    }
}

pub fn charset(column: &Column) -> Option<&str> {
    column.collation.as_deref()?.split('_').next()
}

fn utf8(expression: &str) -> String {
    format!("CONVERT({expression} USING utf8mb4) COLLATE utf8mb4_bin")
}

/// Returns a subquery that converts the cells of `source` to their columns' collations. It drops any row with a
/// character that the column's character set lacks, which the conversion would turn into a question mark.
fn converted(columns: &[&Column], source: &str) -> String {
    let cells = || columns.iter().enumerate().map(|(at, column)| (column, format!("j.c{at}"), at));
    let outputs: String = cells().map(|(column, cell, at)| format!("{} AS c{at}, ", collated(column, &cell))).collect();
    let narrow = cells().filter(|(column, ..)| charset(column).is_some_and(|charset| charset != "utf8mb4"));
    let fits = narrow.map(|(column, cell, _)| format!(" AND {} <=> {cell}", utf8(&collated(column, &cell))));
    format!("(SELECT {outputs}j.n FROM {source} j WHERE 1 = 1{})", String::from_iter(fits))
}

/// Returns `false` for a decimal with too many digits for the column. Rounded, it could match a row, so it is dropped.
fn fits(column: &Column, text: &str) -> bool {
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let scale = column.size.unwrap_or(0) as usize;
    column.kind != Kind::Decimal
        || fraction.trim_end_matches('0').len() <= scale
            && whole.trim_start_matches(['-', '0']).len() + scale <= MAX_DIGITS
}

/// Returns the type to declare in JSON_TABLE for the column's values.
fn cell_type(column: &Column) -> String {
    match (&column.kind, &*column.sql_type) {
        (Kind::Decimal, _) => format!("decimal(65, {})", column.size.unwrap_or(0)),
        (Kind::Unsigned, _) | (_, "bit") => "decimal(20, 0)".into(),
        (Kind::Float, _) => "double".into(),
        _ if values::is_numeric(column) => "bigint".into(),
        _ => "longtext CHARACTER SET utf8mb4 COLLATE utf8mb4_bin".into(),
    }
}

impl Dialect for Mysql {
    type Param = Param;

    const NOW: &'static str = "UTC_TIMESTAMP(6)";
    const NOW_MILLIS: &'static str = "CAST(UNIX_TIMESTAMP(NOW(3)) * 1000 AS signed)";

    const INTEGER: &'static str = "signed";
    const MATERIALIZED: &'static str = "";
    const LOOP_JOIN: &'static str = "STRAIGHT_JOIN";

    const BEFORE_MIGRATION: Option<&'static str> = Some(MODES);
    const NEEDS_ARRIVAL_COLUMN: bool = true;
    /// MySQL, unlike MariaDB, evaluates no default expression for an insert without a column list.
    const MAY_SKIP_ARRIVAL: bool = true;
    const INVISIBLE: &'static str = " INVISIBLE";

    fn literal(text: &str) -> String {
        quoted(text)
    }

    fn write_context(table: Option<&Table>, json: &str) -> Vec<Query<Self>> {
        let Some(table) = table.map(|it| Self::table(&it.schema, &it.name)) else { return Vec::new() };
        let insert = format!("INSERT INTO {table} (context) VALUES ({})", Self::literal(json));
        let delete = format!("DELETE FROM {table} WHERE id = LAST_INSERT_ID()");
        [insert, delete].map(|text| Query::command(text, Vec::new())).into()
    }

    /// Locks a row of the context table, since a lock from `GET_LOCK` would outlast the transaction.
    fn lock_log_sets(context_table: Option<&Table>) -> Option<Vec<String>> {
        let table = context_table.map(|it| Self::table(&it.schema, &it.name))?;
        let insert = format!("INSERT INTO {table} (id) VALUES (-1) ON DUPLICATE KEY UPDATE id = id");
        Some(vec![insert, format!("DELETE FROM {table} WHERE id = -1")])
    }

    fn has_column(table: &Table, name: &str) -> String {
        let [schema, table, name] = [&*table.schema, &table.name, name].map(quoted);
        format!(
            "(SELECT count(*) FROM information_schema.COLUMNS \
             WHERE TABLE_SCHEMA = {schema} AND TABLE_NAME = {table} AND COLUMN_NAME = {name}) > 0"
        )
    }

    fn system_column(column: SystemColumn, is_indexed: bool) -> &'static str {
        match column.column_type {
            ColumnType::Serial => "bigint NOT NULL AUTO_INCREMENT PRIMARY KEY",
            ColumnType::BigInt => "bigint NOT NULL",
            ColumnType::OptionalBigInt => "bigint",
            ColumnType::Counter => "int NOT NULL DEFAULT 0",
            ColumnType::Flag => "boolean NOT NULL DEFAULT false",
            ColumnType::Text if is_indexed => "varchar(255) NOT NULL",
            // The JSON type rounds decimals.
            ColumnType::Text | ColumnType::Json => "longtext CHARACTER SET utf8mb4 COLLATE utf8mb4_bin NOT NULL",
            ColumnType::OptionalText | ColumnType::OptionalJson => "longtext CHARACTER SET utf8mb4 COLLATE utf8mb4_bin",
            ColumnType::Time => "datetime(6) NOT NULL COMMENT 'afterword: UTC'",
            ColumnType::CreationTime => "datetime(6) NOT NULL DEFAULT (UTC_TIMESTAMP(6)) COMMENT 'afterword: UTC'",
            ColumnType::OptionalTime => "datetime(6) COMMENT 'afterword: UTC'",
        }
    }

    fn create_table(table: &str, body: &str) -> String {
        format!(
            "CREATE TABLE IF NOT EXISTS {table} {body} ENGINE = InnoDB DEFAULT CHARACTER SET utf8mb4 COLLATE utf8mb4_bin"
        )
    }

    /// Uses `uuid_short()`, since AUTO_INCREMENT would change the application's `LAST_INSERT_ID()`. The default is set
    /// in a second step, because existing rows cannot be filled with values that would differ on a replica.
    fn add_arrival_column(table: &Table, name: &str) -> Vec<String> {
        let alter = format!("ALTER TABLE {}", Self::table(&table.schema, &table.name));
        let column = quote(name);
        let add = format!("{alter} ADD COLUMN {column} bigint unsigned DEFAULT 0 INVISIBLE");
        let set_default = format!("{alter} MODIFY {column} bigint unsigned DEFAULT (uuid_short()) INVISIBLE");
        if table.column_named(name).is_none() { vec![add, set_default] } else { vec![set_default] }
    }

    fn create_index(table: &str, Index { name, full_columns, unbounded, .. }: &Index) -> String {
        let part = |column: &&str| {
            if unbounded.contains(column) { format!("{}({INDEX_PREFIX_LENGTH})", quote(column)) } else { quote(column) }
        };
        format!("CREATE INDEX {} ON {table} ({})", quote(name), join(full_columns.iter().map(part), ", "))
    }

    fn integer(_: &mut Vec<Param>, number: i64) -> String {
        number.to_string()
    }

    fn value(params: &mut Vec<Param>, column: &Column, value: &Value) -> String {
        or_invalid(params, values::literal(column, value))
    }

    fn rows(params: &mut Vec<Param>, columns: &[&Column], rows: &[Row]) -> String {
        let [row] = rows else { return Self::many_rows(params, columns, rows) };
        let cell = |(at, (column, value)): (usize, (&&Column, _))| {
            format!("{} AS c{at}, ", Self::value(params, column, value))
        };
        let source = format!("(SELECT {}1 AS n)", String::from_iter(columns.iter().zip(row).enumerate().map(cell)));
        if columns.iter().any(|column| column.collation.is_some()) { converted(columns, &source) } else { source }
    }

    /// Passes the rows as one JSON document. Each cell is a JSON string, so that no number is rounded.
    fn many_rows(params: &mut Vec<Param>, columns: &[&Column], rows: &[Row]) -> String {
        let mut cells_of = |(at, column): (usize, &&Column)| {
            let texts = rows.iter().map(|row| or_invalid(params, values::input_text(column, &row[at])));
            Vec::from_iter(texts.map(|text| text.filter(|text| fits(column, text))))
        };
        let cells = Vec::from_iter(columns.iter().enumerate().map(&mut cells_of));
        let names = Vec::from_iter((0..columns.len()).map(|at| format!("c{at}")));
        let mut document = String::new();
        json::write_list(&mut document, 0..rows.len(), |out, row| {
            let mut object = ObjectWriter::open(out);
            for (name, cells) in names.iter().zip(&cells) {
                if let Some(text) = &cells[row] {
                    object.string(name, text);
                }
            }
            object.close();
        });
        let mut declared = String::new();
        let mut outputs = String::new();
        let mut conditions = String::new();
        for (name, column) in names.iter().zip(columns) {
            conditions.extend((column.kind == Kind::Decimal).then(|| format!(" AND {name} IS NOT NULL")));
            declared += &format!(", {name} {} PATH '$.{name}'", cell_type(column));
            outputs += &match column.kind {
                Kind::Bytes => format!("FROM_BASE64({name}) AS {name}, "),
                Kind::TimestampTz if !is_utc(column) => format!("coalesce({name} + {OFFSET}, {name}) AS {name}, "),
                _ => format!("{name}, "),
            };
        }
        let table = format!("JSON_TABLE({}, '$[*]' COLUMNS (n FOR ORDINALITY{declared}))", quoted(&document));
        converted(columns, &format!("(SELECT {outputs}n FROM {table} u WHERE 1 = 1{conditions})"))
    }

    fn in_list(_: &mut Vec<Param>, expression: &str, numbers: &[i64]) -> String {
        if numbers.is_empty() { "1 = 0".into() } else { format!("{expression} IN ({})", integer_list(numbers)) }
    }

    fn not_in_list(params: &mut Vec<Param>, expression: &str, numbers: impl Iterator<Item = i64>) -> String {
        format!("NOT ({})", Self::in_list(params, &format!("{expression} + 0"), &Vec::from_iter(numbers)))
    }

    fn in_subquery(params: &mut Vec<Param>, expression: &str, subquery: &str) -> String {
        params.push(Param::Subquery(subquery.to_owned()));
        format!("{expression} IN ({})", placeholder(params.len() - 1))
    }

    fn in_ranges(_: &mut Vec<Param>, table: &str, ranges: &IndexRanges, condition: &str) -> String {
        let in_range = |[a, b]: &[i64; 2]| format!(" OR {}", (ranges.contains)(&a.to_string(), &b.to_string()));
        format!("{table} WHERE (1 = 0{}) AND {condition}", String::from_iter(ranges.bounds.iter().map(in_range)))
    }

    fn has_member(_: &mut Vec<Param>, object: &str, name: &str, value: &Value) -> String {
        let path = quoted(&format!("$.{}", Value::text(name).to_json()));
        let member = format!("JSON_UNQUOTE(JSON_EXTRACT({object}, {path}))");
        let text = value.as_text().unwrap_or_default();
        match value {
            Value::Number(_) => {
                format!("CAST({member} AS decimal(65, 30)) = CAST({} AS decimal(65, 30))", quoted(&text))
            }
            _ => format!("CAST({member} AS binary) = CAST({} AS binary)", quoted(&text)),
        }
    }

    fn like(_: &mut Vec<Param>, column: &Column, expression: &str, pattern: &str) -> String {
        let text = if column.kind == Kind::Other { Self::output(column, expression) } else { expression.to_owned() };
        format!("{} LIKE {}", utf8(&text), quoted(pattern))
    }

    fn output(column: &Column, expression: &str) -> String {
        values::output(column, expression)
    }

    fn comparable(column: &Column, expression: &str) -> String {
        match &*column.sql_type {
            "json" => format!("JSON_EXTRACT({expression}, '$')"),
            "float" => format!("CAST({expression} AS float)"),
            _ => expression.to_owned(),
        }
    }

    fn equals(column: &Column, stored: &str, given: &str) -> String {
        format!("{stored} = {}", Self::comparable(column, given))
    }

    fn identical(column: &Column, stored: &str, given: &str) -> String {
        match column.collation {
            Some(_) => format!("({stored} = {given} AND CAST({} AS binary) = CAST({given} AS binary))", utf8(stored)),
            None => format!("{stored} = {given}"),
        }
    }

    fn sort_key(expression: &str, is_descending: bool) -> String {
        let direction = if is_descending { " DESC" } else { "" };
        format!("{expression} IS NULL{direction}, {expression}{direction}")
    }

    fn sorted_equals(column: &str, value: &str) -> String {
        format!("{column} = {value}")
    }

    fn is_unset(column: &Column, expression: &str) -> String {
        if column.is_nullable {
            format!("({expression} = 0 OR {expression} IS NULL)")
        } else {
            format!("{expression} = 0")
        }
    }

    /// A hash ignores the collation, and keeps a long value from exceeding the sort buffer.
    fn grouping_key(_: &Column, expression: &str, members: &[String]) -> String {
        if members.is_empty() {
            return format!("SHA2({expression}, 256)");
        }
        let path = String::from_iter(members.iter().map(|name| format!(".{}", Value::text(&**name).to_json())));
        let document = utf8(expression);
        let member = format!("JSON_UNQUOTE(JSON_EXTRACT({document}, {}))", quoted(&format!("${path}")));
        format!("CASE WHEN JSON_VALID({document}) THEN SHA2(NULLIF(CAST({member} AS binary), 'null'), 256) END")
    }

    fn as_text(_: &Column, expression: &str) -> String {
        format!("CAST({expression} AS char)")
    }

    fn locking(_: &mut Vec<Param>, clauses: Clauses, lock: Lock, _: Option<&str>) -> String {
        clauses.select::<Self>() + if lock == Lock::Key { " LOCK IN SHARE MODE" } else { " FOR UPDATE" }
    }

    fn pending_hint(outbox: &Table) -> String {
        let index = outbox.indexes.iter().find(|index| index.predicate.eq_ignore_ascii_case("dispatched_at"));
        Self::index_hint_for(index.map(|index| &*index.name))
    }

    fn index_hint(index: &str) -> String {
        Self::index_hint_for(Some(index))
    }

    fn index_hint_for(index: Option<&str>) -> String {
        format!(" FORCE INDEX ({})", index.map_or("PRIMARY".into(), quote))
    }

    fn upsert(upsert @ Upsert { key, changes, .. }: &Upsert) -> String {
        let column = key.split(", ").next().unwrap_or(key);
        format!(
            "{} ON DUPLICATE KEY UPDATE {}",
            upsert.insert_sql(),
            changes.unwrap_or(&format!("{column} = {column}"))
        )
    }

    fn proposed_value(column: &str) -> String {
        format!("VALUES({column})")
    }

    fn delete(alias: &str, from: &str) -> String {
        format!("DELETE {alias} FROM {from}")
    }

    fn update_from(table: &str, changes: &str, source: &str) -> String {
        format!("UPDATE {source} STRAIGHT_JOIN {table} SET {changes}")
    }
}
