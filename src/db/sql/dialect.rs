//! How a database spells what SQL leaves open. The defaults are the usual spellings.

use std::fmt::Display;

use super::{Clauses, Index, Stretches, Upsert, join, quote};
use crate::db::{Lock, Savepoint};
use crate::model::catalog::{Column, Table};
use crate::model::system_tables::{SystemColumn, with_numeric_flags};
use crate::value::{Kind, Row, Value};

/// A function that takes `params` adds what its text refers to.
pub trait Dialect: Send + Sync + 'static {
    type Param: Send + Sync;

    /// The present moment, for a timestamp column.
    const NOW: &'static str;
    /// The same in milliseconds since 1970, and not fixed at the start of a transaction.
    const NOW_MILLIS: &'static str;

    /// Whether a foreign key compares by the parent column's collation and type, which the child
    /// column need not share.
    const PARENT_DECIDES_EQUALITY: bool = false;

    /// What sorts a table's rows roughly as they were inserted, where it has no `insertion_order`.
    const ROUGH_ORDER: Option<&'static str> = None;
    /// Whether nothing does, so that `add_arrival` is called for.
    const NEEDS_ARRIVAL: bool = false;
    /// Has a transaction give up on a lock, sooner than a deadlock could cost another program its own.
    const YIELD_TO_OTHERS: Option<&'static str> = None;

    /// Whether a condition is a value, and the reverse. Otherwise a flag is 1 or 0.
    const HAS_BOOLEANS: bool = true;
    /// Whether an UPDATE can set several columns from one subquery.
    const ASSIGNS_ROWS: bool = true;
    /// A sort key that sorts nothing, where a page must have one.
    const ANY_ORDER: &'static str = "";
    /// The most conditions that one AND or OR joins.
    const LONGEST_CHAIN: usize = 2;
    /// The type to cast to.
    const INTEGER: &'static str = "integer";
    /// Has a WITH query run once.
    const MATERIALIZED: &'static str = "MATERIALIZED";
    /// A join that is best run by looping over its left side.
    const LOOP_JOIN: &'static str = "CROSS JOIN";

    /// What a migration starts with, since another tool may run it.
    const BEFORE_MIGRATION: Option<&'static str> = None;
    /// What follows each of its statements in a script.
    const STATEMENT_END: &'static str = ";";
    const ADD_COLUMN: &'static str = "ADD COLUMN";
    /// Whether a new store's JSON is given a bound where an index has it.
    const BOUNDS_INDEXED_JSON: bool = false;
    /// Keeps a column that is added to an application's table from breaking its statements.
    const UNOBTRUSIVE: &'static str = "";

    fn literal(text: &str) -> String;
    /// The condition that the table has such a column now.
    fn has_column(table: &Table, name: &str) -> String;
    fn system_column(column: SystemColumn, is_indexed: bool) -> &'static str;

    fn integer(params: &mut Vec<Self::Param>, number: i64) -> String;
    fn value(params: &mut Vec<Self::Param>, column: &Column, value: &Value) -> String;
    /// A subquery with a column `c0`, `c1`, … for each of `columns`, and `n` counting from 1.
    fn many_rows(params: &mut Vec<Self::Param>, columns: &[&Column], rows: &[Row]) -> String;
    /// A condition that an index on `expression` serves.
    fn among(params: &mut Vec<Self::Param>, expression: &str, numbers: &[i64]) -> String;
    /// What follows FROM to give the rows of `table`, called `t`, that lie in the stretches and meet `condition`.
    fn within(params: &mut Vec<Self::Param>, table: &str, stretches: &Stretches, condition: &str) -> String;
    fn has_member(params: &mut Vec<Self::Param>, object: &str, name: &str, value: &Value) -> String;
    fn like(params: &mut Vec<Self::Param>, column: &Column, expression: &str, pattern: &str) -> String;

    /// What to select, for the session to turn into the column's `Value`.
    fn output(column: &Column, expression: &str) -> String;
    /// What to compare and sort.
    fn comparable(column: &Column, expression: &str) -> String;
    /// A SELECT that locks its rows of the table `t`, whose `spare` column could be set to itself to no effect.
    fn locking(params: &mut Vec<Self::Param>, clauses: Clauses, lock: Lock, spare: Option<&str>) -> String;

    fn table(schema: &str, name: &str) -> String {
        [&*quote(schema), ".", &quote(name)].concat()
    }

    /// As `among`, for the integers of a subquery that stands on its own. It must not be negated.
    fn among_selected(_params: &mut Vec<Self::Param>, expression: &str, subquery: &str) -> String {
        format!("{expression} IN ({subquery})")
    }

    /// Equality that an index on `stored` serves.
    fn equals(_column: &Column, stored: &str, given: &str) -> String {
        format!("{stored} = {given}")
    }

    /// What follows the outbox in a FROM clause so that only its pending rows are visited.
    fn pending_hint(_outbox: &Table) -> String {
        String::new()
    }

    /// Likewise, for an index that is known to fit.
    fn index_hint(_index: &str) -> String {
        String::new()
    }

    /// Likewise, for a planner that would scan, and so wait for locks on rows that are not meant. `None` is the key.
    fn index_hint_for(_index: Option<&str>) -> String {
        String::new()
    }

    /// Likewise, for one of the user's tables whose rows are found by their key.
    fn primary_key_hint(_table: &Table) -> String {
        Self::index_hint_for(None)
    }

    fn create_table(table: &str, body: &str) -> String {
        format!("CREATE TABLE IF NOT EXISTS {table} {body}")
    }

    /// Where a table keeps no order of its rows, the statements that give it a `column` which rises with each new one.
    fn add_arrival(_table: &Table, _column: &str) -> Vec<String> {
        Vec::new()
    }

    /// `query` is what follows SELECT.
    fn first(limit: impl Display, query: &str) -> String {
        format!("SELECT {query} LIMIT {limit}")
    }

    /// Likewise, and it has an order.
    fn page(limit: &str, offset: &str, query: &str) -> String {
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

    fn boolean(value: bool) -> &'static str {
        (if Self::HAS_BOOLEANS { ["FALSE", "TRUE"] } else { ["0", "1"] })[usize::from(value)]
    }

    /// A condition as a value.
    fn flag(condition: &str) -> String {
        if Self::HAS_BOOLEANS { condition.to_owned() } else { format!("CASE WHEN {condition} THEN 1 ELSE 0 END") }
    }

    /// A value as a condition.
    fn is_set(flag: &str) -> String {
        if Self::HAS_BOOLEANS { flag.to_owned() } else { format!("{flag} = 1") }
    }

    /// The predicate of a store's index, in the one spelling by which a query is sure to be matched with it.
    fn predicate(standard: &str) -> String {
        if Self::HAS_BOOLEANS { standard.to_owned() } else { with_numeric_flags(standard) }
    }

    /// The text that a JSON object has under this name.
    fn member_text(object: &str, name: &str) -> String {
        format!("JSON_VALUE({object}, {})", Self::literal(&format!("$.{}", Value::text(name).to_json())))
    }

    /// A value as the text that events show of it.
    fn as_text(_column: &Column, expression: &str) -> String {
        format!("CAST({expression} AS text)")
    }

    fn create_index(table: &str, Index { name, columns, predicate, .. }: &Index) -> String {
        let partial = if predicate.is_empty() { "" } else { " WHERE " };
        format!("CREATE INDEX IF NOT EXISTS {} ON {table} ({columns}){partial}{predicate}", quote(name))
    }

    /// A sort key by which NULL is the highest value.
    fn sort_key(expression: &str, is_descending: bool) -> String {
        format!("{expression} {}", if is_descending { "DESC NULLS FIRST" } else { "NULLS LAST" })
    }

    /// Equality for which no other spelling of a text will do, where columns commonly ignore case.
    fn identical(_column: &Column, stored: &str, given: &str) -> String {
        format!("{stored} = {given}")
    }

    /// The condition that a column holds exactly the value of a literal from the catalog.
    fn holds_literal(column: &Column, stored: &str, literal: &str) -> String {
        Self::identical(column, &Self::comparable(column, stored), &Self::comparable(column, &format!("({literal})")))
    }

    /// Equality on a column by which the rows are also sorted. With BETWEEN, only the index that begins with such
    /// columns gives their order, however skewed the statistics.
    fn pinned(column: &str, value: &str) -> String {
        format!("{column} BETWEEN {value} AND {value}")
    }

    /// The condition that a boolean column is not true, in a form that an index can serve.
    fn is_unset(_column: &Column, expression: &str) -> String {
        format!("{expression} IS NOT TRUE")
    }

    fn not_among(params: &mut Vec<Self::Param>, expression: &str, numbers: impl Iterator<Item = i64>) -> String {
        format!("{expression} NOT IN (SELECT c0 FROM {} x)", Self::integer_rows(params, numbers.map(|it| [it])))
    }

    fn upsert(upsert: &Upsert) -> String {
        match upsert.changes {
            Some(changes) => format!("{} ON CONFLICT ({}) DO UPDATE SET {changes}", upsert.insertion(), upsert.key),
            None => upsert.insertion() + " ON CONFLICT DO NOTHING",
        }
    }

    /// An INSERT of what `query` gives, one of whose `columns` is an identity.
    fn insert_with_identity(table: &str, columns: &str, query: &str) -> String {
        format!("INSERT INTO {table} ({columns}) OVERRIDING SYSTEM VALUE {query}")
    }

    /// Among its changes, what the row has.
    fn kept(table: &str, column: &str) -> String {
        format!("{table}.{column}")
    }

    /// Among its changes, what the INSERT would have stored.
    fn proposed(column: &str) -> String {
        format!("excluded.{column}")
    }

    /// Up to its WHERE. `from` is a table that it calls `alias`.
    fn delete(_alias: &str, from: &str) -> String {
        format!("DELETE FROM {from}")
    }

    /// Likewise.
    fn update(_alias: &str, from: &str, changes: &str) -> String {
        format!("UPDATE {from} SET {changes}")
    }

    /// Up to its WHERE, an update of `table`, which it calls `t`, from the rows of `source`.
    fn update_from(table: &str, changes: &str, source: &str) -> String {
        format!("UPDATE {table} SET {changes} FROM {source}")
    }

    /// Sets each column to its aggregate over `rows`, which begins with FROM.
    fn set_to_aggregates(changes: &[(&str, String)], rows: &str) -> String {
        if !Self::ASSIGNS_ROWS {
            return join(changes.iter().map(|(column, value)| format!("{column} = (SELECT {value} {rows})")), ", ");
        }
        let (columns, values): (Vec<_>, Vec<_>) = changes.iter().cloned().unzip();
        format!("({}) = (SELECT {} {rows})", columns.join(", "), join(values, ", "))
    }

    fn integer_rows<const N: usize>(params: &mut Vec<Self::Param>, rows: impl Iterator<Item = [i64; N]>) -> String {
        let column = Column::new("", Kind::BigInt, "bigint");
        let rows = rows.map(|row| row.map(Value::Int).into());
        Self::many_rows(params, &[&column; N], &Vec::from_iter(rows))
    }

    fn text(params: &mut Vec<Self::Param>, text: &str) -> String {
        Self::value(params, &Column::new("", Kind::Text, "text"), &Value::text(text))
    }

    /// The condition that a store's timestamp is earlier than `time`.
    fn is_before(params: &mut Vec<Self::Param>, expression: &str, time: jiff::Timestamp) -> String {
        let column = Column::new("", Kind::TimestampTz, "timestamptz");
        let time = Self::value(params, &column, &Value::text(format!("{time:.6}")));
        format!("{} < {}", Self::comparable(&column, expression), Self::comparable(&column, &time))
    }

    /// As `many_rows`; a single row is spelled so that the planner sees its values.
    fn rows(params: &mut Vec<Self::Param>, columns: &[&Column], rows: &[Row]) -> String {
        let [row] = rows else { return Self::many_rows(params, columns, rows) };
        let mut text = String::from("(SELECT ");
        for (index, (column, value)) in columns.iter().zip(row).enumerate() {
            text += &format!("{} AS c{index}, ", Self::value(params, column, value));
        }
        text + "1 AS n)"
    }
}
