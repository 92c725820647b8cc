//! The parts of SELECT, upsert and CREATE INDEX statements, which each `Dialect` assembles in its own syntax.

use super::Dialect;

/// The clauses of a SELECT, each without its keyword.
#[derive(Clone, Copy, Default)]
pub struct Clauses<'a> {
    pub outputs: &'a str,
    /// Must end with the table aliased `t`, or with its hint, because SQL Server appends lock hints.
    pub from: &'a str,
    pub condition: &'a str,
    pub order: &'a str,
    pub limit: Option<&'a str>,
    /// Allowed only with a limit above 0.
    pub offset: Option<&'a str>,
}

impl Clauses<'_> {
    pub fn select<D: Dialect>(self) -> String {
        let order = if self.order.is_empty() && self.offset.is_some() { D::ANY_ORDER } else { self.order };
        let order_by = if order.is_empty() { "" } else { " ORDER BY " };
        let query = [self.outputs, " FROM ", self.from, " WHERE ", self.condition, order_by, order].concat();
        match (self.limit, self.offset) {
            (Some(limit), Some(offset)) => D::select_page(limit, offset, &query),
            (Some(limit), None) => D::select_first(limit, &query),
            (None, _) => ["SELECT ", &query].concat(),
        }
    }
}

/// An INSERT that applies `changes` to the existing row, or does nothing, if the key is already taken.
pub struct Upsert<'a> {
    pub table: &'a str,
    /// Comma-separated column names, like `columns`.
    pub key: &'a str,
    pub columns: &'a str,
    pub rows: NewRows<'a>,
    /// A SET list. It must be harmless to a new row, because SQL Server also applies it to one just inserted.
    pub changes: Option<&'a str>,
}

#[derive(Clone, Copy)]
pub enum NewRows<'a> {
    /// The comma-separated values of one row. Another transaction may be inserting the same key.
    One(&'a str),
    /// A select list and its FROM clause. The caller's locks must keep other transactions from inserting these keys.
    Selected(&'a str),
}

impl Upsert<'_> {
    /// Returns the INSERT without its conflict clause.
    pub fn insert_sql(&self) -> String {
        let Self { table, columns, .. } = self;
        match self.rows {
            NewRows::One(cells) => format!("INSERT INTO {table} ({columns}) VALUES ({cells})"),
            // Without a WHERE, the ON of the conflict clause could be parsed as a join condition.
            NewRows::Selected(query) => format!("INSERT INTO {table} ({columns}) SELECT {query} WHERE 1 = 1"),
        }
    }
}

/// Ranges of an index to scan, each defined by two numbers.
pub struct IndexRanges<'a> {
    pub bounds: Vec<[i64; 2]>,
    /// Builds the condition that a row lies in a range, from SQL expressions for the range's two numbers.
    pub contains: &'a dyn Fn(&str, &str) -> String,
    /// An ORDER BY list and a limit, if only the first rows of each range are needed.
    pub order_and_limit: Option<[&'a str; 2]>,
}

pub struct Index<'a> {
    pub name: &'a str,
    pub columns: &'a str,
    /// Empty unless the index is partial.
    pub predicate: &'a str,
    /// The columns of an equivalent full index, for when a partial one cannot be used.
    pub full_columns: Vec<&'a str>,
    /// The table's columns whose values can be of any length.
    pub unbounded: Vec<&'a str>,
    /// Set if the table is the application's own, in which case the index must not make any statement on it fail.
    pub is_user_table: bool,
}
