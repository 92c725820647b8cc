//! The `Dialect` for T-SQL. It assumes the options that each connection sets.

use std::fmt::Display;

use super::connection::OPTIONS;
use super::input::{self, Param, bind, literal};
use super::types::{is_incomparable, is_non_unicode, is_uuid};
use super::{SqlServer, output, rows};
use crate::db::sql::{Clauses, Dialect, Index, IndexRanges, NewRows, Upsert, join, quote};
use crate::db::{Lock, Savepoint};
use crate::model::catalog::{Column, Table};
use crate::model::system_tables::{ColumnType, SYSTEM_TABLE_PREFIX, SystemColumn};
use crate::value::{Kind, Row, Value};

/// Inserts a binary collation, which compares by code point, between two optional literals.
macro_rules! binary {
    ($($text:literal)? ; $($rest:literal)?) => {
        concat!($($text,)? " COLLATE Latin1_General_BIN2", $($rest)?)
    };
}
pub const BINARY_COLLATION: &str = binary!(;);
/// Forces an index seek. Outside snapshot isolation, a scan waits for every uncommitted row that it passes.
const SEEK: &str = " WITH (FORCESEEK)";

/// Returns text as bytes for an exact comparison, which ignores neither case nor trailing spaces.
pub fn bytes_of(text: &str) -> String {
    format!("CAST(CAST({text} AS nvarchar(max)) + N'|' AS varbinary(max))")
}

/// Converts a LIKE pattern from backslash escapes to T-SQL's bracket escapes.
fn bracket_escaped(like: &str) -> String {
    let mut pattern = String::new();
    let mut characters = like.chars();
    while let Some(character) = characters.next() {
        match (character, if character == '\\' { characters.next().unwrap_or('\\') } else { character }) {
            ('\\', special @ ('%' | '_')) | (_, special @ '[') => pattern.extend(['[', special, ']']),
            (_, plain) => pattern.push(plain),
        }
    }
    pattern
}

impl Dialect for SqlServer {
    type Param = Param;

    const NOW: &'static str = "SYSUTCDATETIME()";
    const NOW_MILLIS: &'static str = "DATEDIFF_BIG(millisecond, CAST('1970-01-01' AS datetime2), SYSUTCDATETIME())";

    const NEEDS_ARRIVAL_COLUMN: bool = true;
    const HAS_BOOLEANS: bool = false;
    const ANY_ORDER: &'static str = "(SELECT NULL)";
    /// SQL Server limits the nesting of parentheses, not the length of a flat list.
    const MAX_OPERANDS: usize = usize::MAX;
    const MATERIALIZED: &'static str = "";

    const BEFORE_MIGRATION: Option<&'static str> = Some(OPTIONS);
    /// Each statement gets its own batch, because a batch cannot refer to a column that it adds.
    const STATEMENT_END: &'static str = ";\nGO";
    const ADD_COLUMN: &'static str = "ADD";
    const BOUNDS_INDEXED_JSON: bool = true;

    fn literal(text: &str) -> String {
        literal(text)
    }

    fn has_column(table: &Table, name: &str) -> String {
        format!("COL_LENGTH({}, {}) IS NOT NULL", literal(&Self::table(&table.schema, &table.name)), literal(name))
    }

    /// Indexed text has a maximum length, because an index key is limited to 1,700 bytes and a primary key to 900.
    fn system_column(SystemColumn { name, column_type }: SystemColumn, is_indexed: bool) -> &'static str {
        match (column_type, name) {
            (ColumnType::Serial, _) => "bigint IDENTITY NOT NULL PRIMARY KEY",
            (ColumnType::BigInt, _) => "bigint NOT NULL",
            (ColumnType::OptionalBigInt, _) => "bigint NULL",
            (ColumnType::Counter, _) => "int NOT NULL DEFAULT 0",
            (ColumnType::Flag, _) => "bit NOT NULL DEFAULT 0",
            (ColumnType::Text, "op" | "state") => binary!("nvarchar(16)"; " NOT NULL"),
            (ColumnType::OptionalText, "op" | "state") => binary!("nvarchar(16)"; " NULL"),
            (ColumnType::OptionalText, "tenant") => binary!("nvarchar(128)"; " NULL"),
            (ColumnType::Text, "aggregate" | "entity") => binary!("nvarchar(256)"; " NOT NULL"),
            (ColumnType::Text, _) if is_indexed => binary!("nvarchar(450)"; " NOT NULL"),
            (ColumnType::Json, _) if is_indexed => binary!("nvarchar(590)"; " NOT NULL"),
            (ColumnType::Text | ColumnType::Json, _) => binary!("nvarchar(max)"; " NOT NULL"),
            (ColumnType::OptionalText | ColumnType::OptionalJson, _) => binary!("nvarchar(max)"; " NULL"),
            (ColumnType::Time, _) => "datetime2(6) NOT NULL",
            (ColumnType::CreationTime, _) => "datetime2(6) NOT NULL DEFAULT SYSUTCDATETIME()",
            (ColumnType::OptionalTime, _) => "datetime2(6) NULL",
        }
    }

    fn create_table(table: &str, body: &str) -> String {
        format!("IF OBJECT_ID({}, N'U') IS NULL CREATE TABLE {table} {body}", literal(table))
    }

    /// A user's table gets no filtered index, which would fail any writer with different SET options. Elsewhere, a
    /// filtered index must include the columns of its predicate for queries to use it.
    fn create_index(table: &str, index: &Index) -> String {
        let Index { name, columns, predicate, full_columns, unbounded, is_user_table } = index;
        let indexable = |columns: &mut dyn Iterator<Item = &str>| {
            join(columns.filter(|column| !unbounded.contains(column)).map(quote), ", ")
        };
        if *is_user_table || predicate.is_empty() || unbounded.iter().any(|column| predicate.starts_with(column)) {
            return format!(
                "CREATE INDEX {} ON {table} ({})",
                quote(name),
                indexable(&mut full_columns.iter().copied())
            );
        }
        let tested =
            indexable(&mut full_columns.iter().copied().filter(|column| columns.split(", ").all(|it| it != *column)));
        let include = if tested.is_empty() { tested } else { format!(" INCLUDE ({tested})") };
        let keys = indexable(&mut columns.split(", "));
        format!("CREATE INDEX {} ON {table} ({keys}){include} WHERE {predicate}", quote(name))
    }

    /// Uses a sequence. A table can have only one IDENTITY, and it would change the application's `SCOPE_IDENTITY()`.
    fn add_arrival_column(table: &Table, column: &str) -> Vec<String> {
        if table.column_named(column).is_some() {
            return Vec::new();
        }
        let series = Self::table(&table.schema, column);
        let table = Self::table(&table.schema, &table.name);
        vec![
            format!("IF OBJECT_ID({}) IS NULL CREATE SEQUENCE {series} AS bigint START WITH 1", literal(&series)),
            format!("ALTER TABLE {table} ADD {} bigint NULL DEFAULT (NEXT VALUE FOR {series})", quote(column)),
        ]
    }

    fn integer(params: &mut Vec<Param>, number: i64) -> String {
        bind(params, Param::Integer(number))
    }

    fn value(params: &mut Vec<Param>, column: &Column, value: &Value) -> String {
        input::value(params, column, value)
    }

    fn many_rows(params: &mut Vec<Param>, columns: &[&Column], rows: &[Row]) -> String {
        rows::many(params, columns, rows)
    }

    fn in_list(params: &mut Vec<Param>, expression: &str, numbers: &[i64]) -> String {
        match numbers {
            [only] => format!("{expression} = {}", Self::integer(params, *only)),
            _ => {
                let list = bind(params, Param::Text(serde_json::Value::from(numbers).to_string()));
                format!("{expression} IN (SELECT CAST(j.value AS bigint) FROM OPENJSON({list}) j)")
            }
        }
    }

    fn not_in_list(params: &mut Vec<Param>, expression: &str, numbers: impl Iterator<Item = i64>) -> String {
        match &Vec::from_iter(numbers)[..] {
            [] => "1 = 1".into(),
            numbers => format!("NOT ({})", Self::in_list(params, expression, numbers)),
        }
    }

    fn in_ranges(params: &mut Vec<Param>, table: &str, ranges: &IndexRanges, condition: &str) -> String {
        let bounds = Self::integer_rows(params, ranges.bounds.iter().copied());
        let condition = &format!("{} AND {condition}", (ranges.contains)("g.c0", "g.c1"));
        let (order, limit) = ranges.order_and_limit.map_or(("", None), |[order, limit]| (order, Some(limit)));
        let rows = Clauses { outputs: "t.*", from: table, condition, order, limit, offset: None };
        format!("{bounds} g CROSS APPLY ({}) t", rows.select::<Self>())
    }

    fn has_member(params: &mut Vec<Param>, object: &str, name: &str, value: &Value) -> String {
        let [name, text] = [name, &value.as_text().unwrap_or_default()].map(|it| bind(params, Param::Text(it.into())));
        let mut is_same = format!("{} = {}", bytes_of("j.value"), bytes_of(&text));
        if matches!(value, Value::Number(_)) {
            is_same += &format!(" OR TRY_CAST(j.value AS decimal(38, 18)) = TRY_CAST({text} AS decimal(38, 18))");
        }
        format!("EXISTS (SELECT 1 FROM OPENJSON({object}) j WHERE j.\"key\" = {name} AND ({is_same}))")
    }

    fn like(params: &mut Vec<Param>, column: &Column, expression: &str, pattern: &str) -> String {
        format!("{} LIKE {}", Self::as_text(column, expression), bind(params, Param::Text(bracket_escaped(pattern))))
    }

    fn as_text(column: &Column, expression: &str) -> String {
        let text = format!("CAST({expression} AS nvarchar(max))");
        if is_uuid(column) { format!("lower({text}){BINARY_COLLATION}") } else { text + BINARY_COLLATION }
    }

    fn output(column: &Column, expression: &str) -> String {
        output::expression(column, expression)
    }

    fn comparable(column: &Column, expression: &str) -> String {
        // A `Column` that stands for a text parameter has the type "text" but no collation, and needs no cast.
        let needs_cast = is_incomparable(&column.sql_type) && (column.kind != Kind::Text || column.collation.is_some());
        if needs_cast { format!("CAST({expression} AS {})", output::long_type(column)) } else { expression.to_owned() }
    }

    /// Against Unicode text, a `varchar` compares by other rules than its index (`ß` can equal `ss`), so test both.
    fn equals(column: &Column, stored: &str, given: &str) -> String {
        if is_non_unicode(column) && !column.is_unbounded {
            format!("({stored} = {given} AND {stored} = CAST({given} AS varchar(8000)))")
        } else {
            format!("{stored} = {given}")
        }
    }

    fn identical(column: &Column, stored: &str, given: &str) -> String {
        let unpadded = if matches!(&*column.sql_type, "char" | "nchar") { &format!("rtrim({stored})") } else { stored };
        match column.kind {
            Kind::Text => format!("({stored} = {given} AND {} = {})", bytes_of(unpadded), bytes_of(given)),
            _ => format!("{stored} = {given}"),
        }
    }

    fn sort_key(expression: &str, is_descending: bool) -> String {
        let direction = if is_descending { " DESC" } else { "" };
        format!("{}{direction}, {expression}{direction}", Self::flag(&format!("{expression} IS NULL")))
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

    fn select_first(limit: impl Display, query: &str) -> String {
        format!("SELECT TOP ({limit}) {query}")
    }

    fn select_page(limit: &str, offset: &str, query: &str) -> String {
        format!("SELECT {query} OFFSET {offset} ROWS FETCH NEXT {limit} ROWS ONLY")
    }

    fn locking(params: &mut Vec<Param>, clauses: Clauses, lock: Lock, spare: Option<&str>) -> String {
        let Clauses { from, condition, limit, .. } = clauses;
        if let Some(spare) = spare.map(quote) {
            let top = limit.map(|limit| format!("TOP ({limit}) ")).unwrap_or_default();
            params.push(Param::LockByWriting(format!(
                "UPDATE {top}t SET {spare} = t.{spare} FROM {from} WHERE {condition}; "
            )));
        }
        // A foreign key check may read only an index of the parent, so HOLDLOCK also locks the range of its children.
        let hints = match lock {
            Lock::Key => "REPEATABLEREAD, ROWLOCK",
            Lock::Row => "UPDLOCK, ROWLOCK",
            Lock::RowAndKey => "XLOCK, HOLDLOCK, ROWLOCK",
        };
        let from = &match from.strip_suffix(SEEK) {
            Some(from) => format!("{from} WITH (FORCESEEK, {hints})"),
            None => format!("{from} WITH ({hints})"),
        };
        Clauses { from, ..clauses }.select::<Self>()
    }

    /// T-SQL cannot release a savepoint. A name refers to the latest savepoint that has it.
    fn savepoint(step: Savepoint, name: &str) -> Vec<String> {
        match step {
            Savepoint::Set => vec![format!("SAVE TRANSACTION {name}")],
            Savepoint::Release => Vec::new(),
            Savepoint::RollBack => vec![format!("ROLLBACK TRANSACTION {name}")],
        }
    }

    /// FORCESEEK is an error if no index is usable, so it is omitted for Afterword's indexes, which may be filtered.
    fn index_hint_for(index: Option<&str>) -> String {
        if index.is_some_and(|name| name.starts_with(SYSTEM_TABLE_PREFIX)) { String::new() } else { SEEK.into() }
    }

    /// Omits FORCESEEK if the key might need a type conversion, which could leave no usable index.
    fn primary_key_hint(table: &Table) -> String {
        let is_plain = |column: &Column| column.kind.is_integer() || is_uuid(column);
        if table.columns_at(&table.key).into_iter().all(is_plain) { SEEK.into() } else { String::new() }
    }

    /// For `NewRows::One` the UPDATE comes last, so that with `changes` the last statement always matches the row.
    fn upsert(Upsert { table, key, columns, rows, changes }: &Upsert) -> String {
        let (query, hint) = match rows {
            NewRows::One(cells) => (cells, " WITH (FORCESEEK, UPDLOCK, HOLDLOCK)"),
            NewRows::Selected(query) => (query, SEEK),
        };
        // A derived table's text has the database's collation, which would conflict with that of the key's column.
        let collation = |column| if ["name", "slot", "row_id"].contains(&column) { BINARY_COLLATION } else { "" };
        let is_same =
            join(key.split(", ").map(|column| format!("t.{column} = excluded.{column}{}", collation(column))), " AND ");
        let new = format!("(SELECT {query}) AS excluded ({columns})");
        let insert = format!(
            "INSERT INTO {table} ({columns}) SELECT {columns} FROM {new} \
             WHERE NOT EXISTS (SELECT 1 FROM {table} AS t{hint} WHERE {is_same})"
        );
        let Some(changes) = changes else { return insert };
        let update = format!("{} WHERE {is_same}", Self::update_from(&format!("{table} AS t{SEEK}"), changes, &new));
        if matches!(rows, NewRows::One(_)) { format!("{insert}; {update}") } else { format!("{update}; {insert}") }
    }

    fn insert_with_identity(table: &str, columns: &str, query: &str) -> String {
        format!(
            "SET IDENTITY_INSERT {table} ON; INSERT INTO {table} ({columns}) {query}; SET IDENTITY_INSERT {table} OFF"
        )
    }

    fn delete(alias: &str, from: &str) -> String {
        format!("DELETE {alias} FROM {from}")
    }

    fn update(alias: &str, from: &str, changes: &str) -> String {
        format!("UPDATE {alias} SET {changes} FROM {from}")
    }

    fn update_from(table: &str, changes: &str, source: &str) -> String {
        format!("UPDATE t SET {changes} FROM {table}, {source}")
    }
}
