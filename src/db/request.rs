//! Database-independent descriptions of reads and writes. A column is identified by its position in its table.

use std::sync::Arc;

use super::SqlCondition;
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
    /// `%` and `_` are wildcards, and a backslash escapes. The match is case-sensitive.
    Like(usize, String),
    /// The column contains a JSON object whose member of this name equals the value.
    JsonMember(usize, String, Value),
    /// The column's text, or that of a member of its JSON object, equals `text` apart from what `fold` ignores.
    Folded {
        column: usize,
        member: Option<String>,
        fold: Fold,
        text: String,
    },
    /// The `columns`, which form the foreign key `key`, reference a parent row that passes `filter`.
    References {
        columns: Vec<usize>,
        key: Arc<TenantKey>,
        filter: Box<Filter>,
    },
    /// The column equals its `initial_sql`, the value that existing rows got when the column was added.
    HasInitialValue(usize),
    /// The row is stored in the table with this object id itself, not in a table that inherits from it.
    StoredIn(i64),
    /// An operator's condition, in which the table has the alias `t`.
    Sql(SqlCondition),
    /// Some row of the table `from` passes `filter`, and its column `by` equals this row's `column`.
    ReferencedBy {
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

    /// Calls `visit` with each column that the filter tests.
    pub fn try_for_each_column<E>(&self, visit: &impl Fn(usize) -> Result<(), E>) -> Result<(), E> {
        match self {
            Self::All(parts) | Self::Any(parts) => parts.iter().try_for_each(|part| part.try_for_each_column(visit)),
            Self::Not(inner) => inner.try_for_each_column(visit),
            Self::StoredIn(_) | Self::Sql(_) => Ok(()),
            Self::References { columns, .. } => columns.iter().copied().try_for_each(visit),
            Self::Compare(column, ..)
            | Self::In(column, _)
            | Self::IsNull(column)
            | Self::HasInitialValue(column)
            | Self::Like(column, _)
            | Self::JsonMember(column, ..)
            | Self::Folded { column, .. }
            | Self::ReferencedBy { column, .. } => visit(*column),
        }
    }

    /// Returns whether the filter requires the column to equal one given value.
    fn requires_equal(&self, column: usize) -> bool {
        match self {
            Self::All(parts) => parts.iter().any(|part| part.requires_equal(column)),
            Self::Compare(compared, Comparison::Equal, _) => *compared == column,
            _ => false,
        }
    }

    /// Returns whether the filter selects at most one row of the table, by primary key.
    pub fn is_lookup_in(&self, table: &Table) -> bool {
        !table.is_view && !table.key.is_empty() && table.key.iter().all(|&column| self.requires_equal(column))
    }

    /// Selects the rows that sort after the one with the values `last` in these columns, or all if `last` is empty.
    pub fn after(columns: &[usize], last: &[Value]) -> Self {
        let greater =
            columns.iter().zip(last).map(|(&at, value)| Self::Compare(at, Comparison::Greater, value.clone()));
        let after = Self::after_by(columns, last, greater.collect());
        // The bound on the first column lets the database start within an index.
        match (columns, last) {
            ([first, _, ..], [value, ..]) => {
                Self::All(vec![Self::Compare(*first, Comparison::AtLeast, value.clone()), after])
            }
            _ => after,
        }
    }

    /// Like `after`, where `greater` has the condition for each column that it sorts after its value.
    pub fn after_by(columns: &[usize], last: &[Value], greater: Vec<Self>) -> Self {
        let mut filter = None;
        for ((&column, value), greater) in columns.iter().zip(last).zip(greater).rev() {
            let ties =
                filter.map(|rest| Self::All(vec![Self::Compare(column, Comparison::Equal, value.clone()), rest]));
            filter = Some(Self::Any([greater].into_iter().chain(ties).collect()));
        }
        filter.unwrap_or_else(|| Self::EVERYTHING.clone())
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

impl Sort {
    pub fn ascending(columns: &[usize]) -> Vec<Self> {
        columns.iter().map(|&column| Self { column, is_descending: false }).collect()
    }
}

/// Joins a table's rows to the input rows `values` on `columns`, using the database's own equality.
#[derive(Clone, Copy)]
pub struct Matching<'a> {
    pub columns: &'a [usize],
    pub values: &'a [Row],
    /// The parent table and its referenced columns, if `columns` are a foreign key and `values` are parent keys.
    pub parent: Option<(&'a Table, &'a [usize])>,
}

impl<'a> Matching<'a> {
    pub fn on(columns: &'a [usize], values: &'a [Row]) -> Self {
        Self { columns, values, parent: None }
    }

    /// Matches the child rows of the parents whose referenced columns equal `values`.
    pub fn children(model: &'a Model, foreign_key: &'a ForeignKey, values: &'a [Row]) -> Self {
        Self {
            columns: &foreign_key.columns,
            values,
            parent: Some((&model.tables[foreign_key.parent], &foreign_key.referenced)),
        }
    }
}

#[derive(Clone, Copy)]
pub struct RowSource<'a> {
    pub table: &'a Table,
    pub matching: Option<Matching<'a>>,
    pub filter: &'a Filter,
}

pub struct Select<'a> {
    pub source: RowSource<'a>,
    pub columns: &'a [usize],
    pub sort: &'a [Sort],
    /// Applies separately to the rows that match each input.
    pub page: Option<Page>,
    /// A limit on the whole result.
    pub max_rows: Option<usize>,
    /// Reading stops after the row that brings the result to this size.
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
    /// A shared lock on the row's key, which conflicts with `RowAndKey`.
    Key,
    /// Blocks other writers of the row.
    Row,
    /// Like `Row`, and also blocks new child rows from referencing the row.
    RowAndKey,
}

impl<'a> Select<'a> {
    pub fn matching(table: &'a Table, matching: Matching<'a>, filter: &'a Filter, columns: &'a [usize]) -> Self {
        Self { source: RowSource { table, matching: Some(matching), filter }, ..Self::filtered(table, filter, columns) }
    }

    /// Selects every row that passes the filter, in any order and without a lock.
    pub fn filtered(table: &'a Table, filter: &'a Filter, columns: &'a [usize]) -> Self {
        let source = RowSource { table, matching: None, filter };
        Self { source, columns, sort: &[], page: None, max_rows: None, max_bytes: usize::MAX, lock: None }
    }
}

/// An insert, update or delete of several rows, which must have distinct keys.
pub struct Write<'a> {
    pub table: &'a Table,
    pub op: Op,
    /// The columns to set.
    pub columns: &'a [usize],
    /// For an update or a delete, the key's values come before those of `columns`.
    pub rows: &'a [Row],
    /// An update or a delete skips rows that do not pass this filter.
    pub scope: &'a Filter,
    pub returning: &'a [usize],
}

impl Write<'_> {
    /// Returns the key columns whose values begin each of `rows`. An insert has none.
    pub fn key(&self) -> &[usize] {
        if self.op == Op::Insert { &[] } else { &self.table.key }
    }
}

/// New rows for a system table. In a list of these, the first inserts the one parent row that the others may reference.
pub struct SystemInsert<'a> {
    pub table: &'a Table,
    pub columns: &'a [usize],
    pub rows: Vec<Row>,
    /// If set, a last cell of `PARENT_ID` is a placeholder for the parent row's generated id.
    pub ends_in_parent_id: bool,
}

impl SystemInsert<'_> {
    pub const PARENT_ID: Value = Value::Int(0);

    pub(super) fn fill_parent_id(&mut self, id: Value) {
        for cell in self.rows.iter_mut().filter_map(|row| row.last_mut()) {
            if self.ends_in_parent_id && !cell.is_null() {
                *cell = id.clone();
            }
        }
    }
}

/// Describes the outbox event to insert for each written row.
pub struct EventTemplate<'a> {
    pub outbox: &'a Table,
    pub aggregate: &'a str,
    pub fields: Vec<(&'a str, usize)>,
    pub tenant: EventTenant<'a>,
    pub details: Value,
}

pub enum EventTenant<'a> {
    Column(usize),
    Caller(Option<&'a str>),
}
