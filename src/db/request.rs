//! What can be asked of a user's table. Columns are positions in the table.

use std::sync::Arc;

use crate::event::Op;
use crate::model::catalog::Table;
use crate::model::{ForeignKey, Model, TenantKey};
use crate::value::{Row, Value};

#[derive(Clone)]
pub enum Filter {
    All(Vec<Filter>),
    Any(Vec<Filter>),
    Not(Box<Filter>),
    Compare(usize, Comparison, Value),
    In(usize, Vec<Value>),
    IsNull(usize),
    /// `%` and `_` are wildcards, and a backslash escapes. Letter case counts.
    Like(usize, String),
    /// The column holds a JSON object whose member of this name is the value.
    Member(usize, String, Value),
    /// The column's text, or that of a member of its JSON object, equals `text` but for what `fold` ignores.
    Folded {
        column: usize,
        member: Option<String>,
        fold: Fold,
        text: String,
    },
    /// The columns, which hold the foreign key `key`, point at a parent row that passes the filter.
    PointsAt {
        columns: Vec<usize>,
        key: Arc<TenantKey>,
        filter: Box<Filter>,
    },
    /// The column has the value of its `initial_sql`.
    HoldsInitial(usize),
    /// The row is stored in the table with this object id, and in none that inherits from it.
    StoredIn(i64),
    /// A row of another table, which passes its own filter, holds the column's value in column `by`.
    PointedAt {
        column: usize,
        from: Box<Table>,
        by: usize,
        filter: Box<Filter>,
    },
}

#[derive(Clone, Copy)]
pub enum Fold {
    TrailingSpaces,
    Case,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Comparison {
    Equal,
    /// Equal, and not merely by a collation that ignores case or accents.
    Identical,
    Less,
    AtMost,
    Greater,
    AtLeast,
}

impl Filter {
    pub const EVERYTHING: &Self = &Self::All(Vec::new());

    /// Calls `visit` with each column that it tests.
    pub fn try_for_each_column<E>(&self, visit: &impl Fn(usize) -> Result<(), E>) -> Result<(), E> {
        match self {
            Self::All(parts) | Self::Any(parts) => parts.iter().try_for_each(|part| part.try_for_each_column(visit)),
            Self::Not(inner) => inner.try_for_each_column(visit),
            Self::StoredIn(_) => Ok(()),
            Self::PointsAt { columns, .. } => columns.iter().copied().try_for_each(visit),
            Self::Compare(column, ..)
            | Self::In(column, _)
            | Self::IsNull(column)
            | Self::HoldsInitial(column)
            | Self::Like(column, _)
            | Self::Member(column, ..)
            | Self::Folded { column, .. }
            | Self::PointedAt { column, .. } => visit(*column),
        }
    }

    /// Whether only rows with one given value in the column can pass.
    fn pins(&self, column: usize) -> bool {
        match self {
            Self::All(parts) => parts.iter().any(|part| part.pins(column)),
            Self::Compare(compared, Comparison::Equal, _) => *compared == column,
            _ => false,
        }
    }

    /// Whether it finds at most one row of the table, and that by its primary key.
    pub fn is_lookup_in(&self, table: &Table) -> bool {
        !table.is_view && !table.key.is_empty() && table.key.iter().all(|&column| self.pins(column))
    }

    pub fn negated(self) -> Self {
        Self::Not(Box::new(self))
    }
}

/// NULL sorts as the highest value.
#[derive(Clone, Copy)]
pub struct Sort {
    pub column: usize,
    pub is_descending: bool,
}

/// Pairs rows with inputs, by the database's own idea of equality.
#[derive(Clone, Copy)]
pub struct Matching<'a> {
    pub columns: &'a [usize],
    pub values: &'a [Row],
    /// Set when `columns` are a foreign key, and the values are those that these parent columns hold.
    pub parent: Option<(&'a Table, &'a [usize])>,
}

impl<'a> Matching<'a> {
    pub fn on(columns: &'a [usize], values: &'a [Row]) -> Self {
        Self { columns, values, parent: None }
    }

    /// The children of the parents whose referenced columns hold `values`.
    pub fn children(model: &'a Model, link: &'a ForeignKey, values: &'a [Row]) -> Self {
        Self { columns: &link.columns, values, parent: Some((&model.tables[link.parent], &link.referenced)) }
    }
}

#[derive(Clone, Copy)]
pub struct Source<'a> {
    pub table: &'a Table,
    pub matching: Option<Matching<'a>>,
    pub filter: &'a Filter,
}

pub struct Select<'a> {
    pub source: Source<'a>,
    pub columns: &'a [usize],
    pub sort: &'a [Sort],
    /// Applies to each match on its own.
    pub page: Option<Page>,
    /// A bound on the whole result.
    pub max_rows: Option<usize>,
    /// The result ends with the row that reaches this size.
    pub max_bytes: usize,
    pub lock: Option<Lock>,
}

#[derive(Clone, Copy)]
pub struct Page {
    pub limit: usize,
    pub offset: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Lock {
    /// Waits for a `RowAndKey`, and keeps one off.
    Key,
    /// Keeps other writers off the row.
    Row,
    /// Also keeps new children from pointing at it.
    RowAndKey,
}

impl<'a> Select<'a> {
    pub fn matching(table: &'a Table, matching: Matching<'a>, filter: &'a Filter, columns: &'a [usize]) -> Self {
        let source = Source { table, matching: Some(matching), filter };
        Self { source, columns, sort: &[], page: None, max_rows: None, max_bytes: usize::MAX, lock: None }
    }
}

/// One kind of change to many rows, no two of which have the same key.
pub struct Write<'a> {
    pub table: &'a Table,
    pub op: Op,
    /// The columns that get values.
    pub columns: &'a [usize],
    /// For an update or a delete, the key's values come before those of `columns`.
    pub rows: &'a [Row],
    /// An update or a delete passes over rows outside it.
    pub scope: &'a Filter,
    pub returning: &'a [usize],
}

impl Write<'_> {
    /// The key columns with which each of `rows` begins.
    pub fn key(&self) -> &[usize] {
        if self.op == Op::Insert { &[] } else { &self.table.key }
    }
}

/// New rows for one of the product's own stores. The first of several is their head.
pub struct Addition<'a> {
    pub table: &'a Table,
    pub columns: &'a [usize],
    pub rows: Vec<Row>,
    /// Each last cell that is `HEAD_ID` stands for the generated id of the head's one row.
    pub ends_in_head_id: bool,
}

impl Addition<'_> {
    pub const HEAD_ID: Value = Value::Int(0);

    pub(super) fn name_head(&mut self, id: Value) {
        let last_cells = self.rows.iter_mut().filter_map(|row| row.last_mut());
        last_cells.filter(|cell| self.ends_in_head_id && !cell.is_null()).for_each(|cell| *cell = id.clone());
    }
}

/// The event that each written row gets.
pub struct Emission<'a> {
    pub outbox: &'a Table,
    pub aggregate: &'a str,
    pub fields: Vec<(&'a str, usize)>,
    pub tenant: EventTenant<'a>,
}

pub enum EventTenant<'a> {
    Column(usize),
    Caller(Option<&'a str>),
}
