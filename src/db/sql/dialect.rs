//! The SQL syntax that differs between databases. The trait's defaults are the most common forms.

use std::fmt::Display;

use super::{Clauses, Index, IndexRanges, Query, Upsert, quote};
use crate::db::{Lock, Savepoint};
use crate::model::catalog::{Column, Table};
use crate::model::system_tables::{SystemColumn, with_numeric_flags};
use crate::value::{Kind, Row, Value};

/// Builds SQL fragments. A function that takes `params` appends the parameters that its fragment refers to.
pub trait Dialect: Send + Sync + 'static {
    type Param: Send + Sync;

    /// The current time, as a value for a timestamp column.
    const NOW: &'static str;
    /// The current time in milliseconds since 1970. It keeps advancing during a transaction.
    const NOW_MILLIS: &'static str;

    /// Whether a foreign key compares by the parent column's collation and type, which may differ from the child's.
    const PARENT_DECIDES_EQUALITY: bool = false;

    /// A sort key that approximates the order of insertion, for a table that has no `insertion_order`.
    const ROUGH_INSERT_ORDER: Option<&'static str> = None;
    /// Whether the database keeps no trace of the order of insertion, so that `add_arrival_column` is needed.
    const NEEDS_ARRIVAL_COLUMN: bool = false;
    /// Whether an insert can leave that column NULL. The rows from before the column then have 0 in it, and else NULL.
    const MAY_SKIP_ARRIVAL: bool = false;
    /// Sets a lock timeout that ends our wait before deadlock detection could abort another program's transaction.
    const SET_LOCK_TIMEOUT: Option<&'static str> = None;

    /// Whether conditions and boolean values are interchangeable. If not, a flag is 1 or 0.
    const HAS_BOOLEANS: bool = true;
    /// A no-op sort key, for a database that requires an ORDER BY with an offset or a row number.
    const ANY_ORDER: &'static str = "";
    /// The maximum number of conditions in one flat AND or OR. Longer lists are nested in parentheses.
    const MAX_OPERANDS: usize = 2;
    /// The integer type to use in a CAST.
    const INTEGER: &'static str = "integer";
    /// The keyword that makes a WITH query run only once.
    const MATERIALIZED: &'static str = "MATERIALIZED";
    /// The join operator to use when the left side should drive a nested loop.
    const LOOP_JOIN: &'static str = "CROSS JOIN";

    /// Session settings at the top of a migration script, which another tool may run on its own connection.
    const BEFORE_MIGRATION: Option<&'static str> = None;
    /// The terminator of each statement in a migration script.
    const STATEMENT_END: &'static str = ";";
    const ADD_COLUMN: &'static str = "ADD COLUMN";
    /// Whether an indexed JSON column of a new system table gets a maximum length.
    const BOUNDS_INDEXED_JSON: bool = false;
    /// A column attribute that keeps a column added to an application's table from breaking its statements.
    const INVISIBLE: &'static str = "";

    fn literal(text: &str) -> String;
    /// A condition that is true if the table has the column when the statement runs.
    fn has_column(table: &Table, name: &str) -> String;
    fn system_column(column: SystemColumn, is_indexed: bool) -> &'static str;

    fn integer(params: &mut Vec<Self::Param>, number: i64) -> String;
    fn value(params: &mut Vec<Self::Param>, column: &Column, value: &Value) -> String;
    /// `rows` as a subquery, with a column `c0`, `c1`, … for each of `columns`, and the row number `n` from 1.
    fn many_rows(params: &mut Vec<Self::Param>, columns: &[&Column], rows: &[Row]) -> String;
    /// The condition `expression IN (numbers)`, in a form that can use an index on `expression`.
    fn in_list(params: &mut Vec<Self::Param>, expression: &str, numbers: &[i64]) -> String;
    /// The text after FROM that selects the rows of `table`, aliased `t`, that lie in `ranges` and meet `condition`.
    fn in_ranges(params: &mut Vec<Self::Param>, table: &str, ranges: &IndexRanges, condition: &str) -> String;
    fn has_member(params: &mut Vec<Self::Param>, object: &str, name: &str, value: &Value) -> String;
    fn like(params: &mut Vec<Self::Param>, column: &Column, expression: &str, pattern: &str) -> String;

    /// The select-list expression whose result the session decodes into the column's `Value`.
    fn output(column: &Column, expression: &str) -> String;
    /// The form of `expression` to use in comparisons and sorts.
    fn comparable(column: &Column, expression: &str) -> String;
    /// A SELECT that locks the rows that it reads from `t`. `spare` is a column that a no-op UPDATE can set to itself.
    fn locking(params: &mut Vec<Self::Param>, clauses: Clauses, lock: Lock, spare: Option<&str>) -> String;

    fn table(schema: &str, name: &str) -> String {
        [&*quote(schema), ".", &quote(name)].concat()
    }

    /// Like `in_list`, for the integers of an uncorrelated subquery. The condition must not be negated.
    fn in_subquery(_params: &mut Vec<Self::Param>, expression: &str, subquery: &str) -> String {
        format!("{expression} IN ({subquery})")
    }

    /// An equality test that can use an index on `stored`.
    fn equals(_column: &Column, stored: &str, given: &str) -> String {
        format!("{stored} = {given}")
    }

    /// The index hint to put after the outbox in a FROM clause, so that only its pending rows are scanned.
    fn pending_hint(_outbox: &Table) -> String {
        String::new()
    }

    /// An index hint for an index that is known to be usable.
    fn index_hint(_index: &str) -> String {
        String::new()
    }

    /// An index hint for a planner that would scan, and so wait for locks on unrelated rows. `None` is the primary key.
    fn index_hint_for(_index: Option<&str>) -> String {
        String::new()
    }

    /// An index hint for a user's table whose rows are looked up by primary key.
    fn primary_key_hint(_table: &Table) -> String {
        Self::index_hint_for(None)
    }

    fn create_table(table: &str, body: &str) -> String {
        format!("CREATE TABLE IF NOT EXISTS {table} {body}")
    }

    /// The statements that add a `column` whose value rises with each inserted row. See `NEEDS_ARRIVAL_COLUMN`.
    fn add_arrival_column(_table: &Table, _column: &str) -> Vec<String> {
        Vec::new()
    }

    /// A SELECT of at most `limit` rows. `query` is the text after the SELECT keyword.
    fn select_first(limit: impl Display, query: &str) -> String {
        format!("SELECT {query} LIMIT {limit}")
    }

    /// Like `select_first`, with an offset. `query` must have an ORDER BY.
    fn select_page(limit: &str, offset: &str, query: &str) -> String {
        format!("SELECT {query} LIMIT {limit} OFFSET {offset}")
    }

    fn savepoint(step: Savepoint, name: &str) -> Vec<String> {
        let commands: &[&str] = match step {
            Savepoint::Set => &[""],
            Savepoint::Release => &["RELEASE "],
            Savepoint::RollBack => &["ROLLBACK TO ", "RELEASE "],
        };
        commands.iter().map(|command| format!("{command}SAVEPOINT {name}")).collect()
    }

    /// The statements of `Transaction::write_context`. A database without a log has none.
    fn write_context(_table: Option<&Table>, _json: &str) -> Vec<Query<Self>>
    where
        Self: Sized,
    {
        Vec::new()
    }

    /// The statements of `Transaction::lock_log_sets`.
    fn lock_log_sets(_context_table: Option<&Table>) -> Option<Vec<String>> {
        None
    }

    fn boolean(value: bool) -> &'static str {
        (if Self::HAS_BOOLEANS { ["FALSE", "TRUE"] } else { ["0", "1"] })[usize::from(value)]
    }

    /// Turns a condition into a value.
    fn flag(condition: &str) -> String {
        if Self::HAS_BOOLEANS { condition.to_owned() } else { format!("CASE WHEN {condition} THEN 1 ELSE 0 END") }
    }

    /// Turns a flag's value into a condition.
    fn is_set(flag: &str) -> String {
        if Self::HAS_BOOLEANS { flag.to_owned() } else { format!("{flag} = 1") }
    }

    /// A system table's index predicate, in the one form that the planner is sure to match with the partial index.
    fn predicate(standard: &str) -> String {
        if Self::HAS_BOOLEANS { standard.to_owned() } else { with_numeric_flags(standard) }
    }

    /// The text of the member `name` of a JSON object.
    fn member_text(object: &str, name: &str) -> String {
        format!("JSON_VALUE({object}, {})", Self::literal(&format!("$.{}", Value::text(name).to_json())))
    }

    /// Converts a value to the text that events show for it.
    fn as_text(_column: &Column, expression: &str) -> String {
        format!("CAST({expression} AS text)")
    }

    fn create_index(table: &str, Index { name, columns, predicate, .. }: &Index) -> String {
        let partial = if predicate.is_empty() { "" } else { " WHERE " };
        format!("CREATE INDEX IF NOT EXISTS {} ON {table} ({columns}){partial}{predicate}", quote(name))
    }

    /// A sort key that treats NULL as the highest value.
    fn sort_key(expression: &str, is_descending: bool) -> String {
        format!("{expression} {}", if is_descending { "DESC NULLS FIRST" } else { "NULLS LAST" })
    }

    /// An exact equality test, even on a column whose collation ignores case or accents.
    fn identical(_column: &Column, stored: &str, given: &str) -> String {
        format!("{stored} = {given}")
    }

    /// The condition that a column exactly equals a literal from the catalog.
    fn equals_literal(column: &Column, stored: &str, literal: &str) -> String {
        Self::identical(column, &Self::comparable(column, stored), &Self::comparable(column, &format!("({literal})")))
    }

    /// An equality test on a column that also leads the ORDER BY. With BETWEEN instead of `=`, only the index that
    /// begins with such columns provides the order, so the planner picks it however skewed the statistics are.
    fn sorted_equals(column: &str, value: &str) -> String {
        format!("{column} BETWEEN {value} AND {value}")
    }

    /// The condition that a boolean column is false or NULL, in a form that can use an index.
    fn is_unset(_column: &Column, expression: &str) -> String {
        format!("{expression} IS NOT TRUE")
    }

    /// The condition that a value is neither a number, a date nor blank. `None` where a column's type rules that out.
    fn is_word(_expression: &str) -> Option<String> {
        None
    }

    /// A value to group rows by, for a column or for the member of its JSON at the path `members`. Equal values are in
    /// one group, which may have others too.
    fn grouping_key(column: &Column, expression: &str, members: &[String]) -> String {
        if members.is_empty() { Self::as_text(column, expression) } else { "0".into() }
    }

    fn not_in_list(params: &mut Vec<Self::Param>, expression: &str, numbers: impl Iterator<Item = i64>) -> String {
        format!("{expression} NOT IN (SELECT c0 FROM {} x)", Self::integer_rows(params, numbers.map(|it| [it])))
    }

    fn upsert(upsert: &Upsert) -> String {
        match upsert.changes {
            Some(changes) => format!("{} ON CONFLICT ({}) DO UPDATE SET {changes}", upsert.insert_sql(), upsert.key),
            None => upsert.insert_sql() + " ON CONFLICT DO NOTHING",
        }
    }

    /// An INSERT of the rows of `query` that gives explicit values to an identity among `columns`.
    fn insert_with_identity(table: &str, columns: &str, query: &str) -> String {
        format!("INSERT INTO {table} ({columns}) OVERRIDING SYSTEM VALUE {query}")
    }

    /// In an upsert's `changes`, the value that the INSERT would have stored.
    fn proposed_value(column: &str) -> String {
        format!("excluded.{column}")
    }

    /// A DELETE up to its WHERE. `from` is a table with the alias `alias`.
    fn delete(_alias: &str, from: &str) -> String {
        format!("DELETE FROM {from}")
    }

    /// An UPDATE up to its WHERE, with `alias` and `from` as in `delete`.
    fn update(_alias: &str, from: &str, changes: &str) -> String {
        format!("UPDATE {from} SET {changes}")
    }

    /// An UPDATE, up to its WHERE, of `table` (aliased `t`) joined with `source`.
    fn update_from(table: &str, changes: &str, source: &str) -> String {
        format!("UPDATE {table} SET {changes} FROM {source}")
    }

    fn integer_rows<const N: usize>(params: &mut Vec<Self::Param>, rows: impl Iterator<Item = [i64; N]>) -> String {
        let column = Column::new("", Kind::BigInt, "bigint");
        let rows = rows.map(|row| row.map(Value::Int).into());
        Self::many_rows(params, &[&column; N], &Vec::from_iter(rows))
    }

    fn text(params: &mut Vec<Self::Param>, text: &str) -> String {
        Self::value(params, &Column::new("", Kind::Text, "text"), &Value::text(text))
    }

    /// The condition that a system table's timestamp is earlier than `time`.
    fn is_before(params: &mut Vec<Self::Param>, expression: &str, time: jiff::Timestamp) -> String {
        let column = Column::new("", Kind::TimestampTz, "timestamptz");
        let time = Self::value(params, &column, &Value::text(format!("{time:.6}")));
        format!("{} < {}", Self::comparable(&column, expression), Self::comparable(&column, &time))
    }

    /// Like `many_rows`, but writes a single row as a plain SELECT, so that the planner sees its values.
    fn rows(params: &mut Vec<Self::Param>, columns: &[&Column], rows: &[Row]) -> String {
        let [row] = rows else { return Self::many_rows(params, columns, rows) };
        let mut text = String::from("(SELECT ");
        for (index, (column, value)) in columns.iter().zip(row).enumerate() {
            text += &format!("{} AS c{index}, ", Self::value(params, column, value));
        }
        text + "1 AS n)"
    }
}
