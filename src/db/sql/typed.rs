//! Typed rows. A row type determines the `kinds` of its query, and reading fails if a cell does not fit it.

use std::fmt::Display;
use std::marker::PhantomData;

use super::{Dialect, Driver, Query, Session, SqlDatabase, Workload};
use crate::db::{Access, Deadline};
use crate::error::{Error, Result};
use crate::event::OrderKey;
use crate::value::{Kind, Row, Value};

/// A type that is read from one column. A column that can be NULL needs an `Option`.
pub trait FromCell: Sized {
    const KIND: Kind;
    /// Returns `None` if the cell does not fit the type.
    fn from_cell(cell: Value) -> Option<Self>;
}

macro_rules! from_cell {
    ($type:ty, $kind:ident, |$cell:ident| $read:expr) => {
        impl FromCell for $type {
            const KIND: Kind = Kind::$kind;
            fn from_cell($cell: Value) -> Option<Self> {
                $read
            }
        }
    };
}

from_cell!(i64, BigInt, |cell| cell.as_int());
// Bit sets and log positions are stored in signed columns.
from_cell!(u64, BigInt, |cell| cell.as_int().map(i64::cast_unsigned));
from_cell!(u32, BigInt, |cell| cell.as_int()?.try_into().ok());
from_cell!(usize, BigInt, |cell| cell.as_int()?.try_into().ok());
from_cell!(OrderKey, BigInt, |cell| cell.as_int().map(OrderKey));
from_cell!(bool, Bool, |cell| if let Value::Bool(flag) = cell { Some(flag) } else { None });
from_cell!(String, Text, |cell| if let Value::Text(text) = cell { Some(text.into()) } else { None });
from_cell!(AnyText, Text, |cell| Some(Self(cell.into_text())));
from_cell!(TimeText, TimestampTz, |cell| Some(Self(cell.into_text())));

impl<T: FromCell> FromCell for Option<T> {
    const KIND: Kind = T::KIND;
    fn from_cell(cell: Value) -> Option<Self> {
        if matches!(cell, Value::Null) { Some(None) } else { T::from_cell(cell).map(Some) }
    }
}

/// A cell that other programs write, so that on SQLite it may contain anything. `None` is NULL or any other type.
pub struct Lenient<T>(pub Option<T>);
/// Like `Lenient`, but converts a value of any type to text.
pub struct AnyText(pub Option<String>);
/// Like `AnyText`, for a timestamp.
pub struct TimeText(pub Option<String>);

impl<T: FromCell> FromCell for Lenient<T> {
    const KIND: Kind = T::KIND;
    fn from_cell(cell: Value) -> Option<Self> {
        Some(Self(T::from_cell(cell)))
    }
}

impl<T: Default> Lenient<T> {
    pub fn or_default(self) -> T {
        self.0.unwrap_or_default()
    }
}

impl AnyText {
    pub fn or_empty(self) -> String {
        self.0.unwrap_or_default()
    }
}

pub type Cells = std::vec::IntoIter<Value>;

/// A type that is read from consecutive columns: a cell, a tuple, or a struct that `from_row!` describes.
pub trait FromRow: Sized {
    fn push_kinds(kinds: &mut Vec<Kind>);
    /// Consumes the type's cells. Returns `None` at the first that is missing or does not fit.
    fn read(cells: &mut Cells) -> Option<Self>;

    fn kinds() -> Vec<Kind> {
        let mut kinds = Vec::new();
        Self::push_kinds(&mut kinds);
        kinds
    }

    fn from_rows(rows: Vec<Row>) -> Result<Vec<Self>> {
        let mut typed = Vec::with_capacity(rows.len());
        for row in rows {
            let width = row.len();
            let mut cells = row.into_iter();
            typed.push(Self::read(&mut cells).ok_or_else(|| {
                let name = std::any::type_name::<Self>();
                Error::internal(format!("column {} of a row does not fit `{name}`", width - cells.len()))
            })?);
        }
        Ok(typed)
    }
}

impl<T: FromCell> FromRow for T {
    fn push_kinds(kinds: &mut Vec<Kind>) {
        kinds.push(T::KIND);
    }

    fn read(cells: &mut Cells) -> Option<Self> {
        T::from_cell(cells.next()?)
    }
}

/// All the remaining cells, whose kinds the query has to add itself.
impl FromRow for Row {
    fn push_kinds(_: &mut Vec<Kind>) {}

    fn read(cells: &mut Cells) -> Option<Self> {
        Some(std::mem::take(cells).collect())
    }
}

macro_rules! tuples {
    ($(($($part:ident),*)),*) => {$(
        impl<$($part: FromRow),*> FromRow for ($($part,)*) {
            fn push_kinds(_kinds: &mut Vec<Kind>) {
                $($part::push_kinds(_kinds);)*
            }

            fn read(_cells: &mut Cells) -> Option<Self> {
                Some(($($part::read(_cells)?,)*))
            }
        }
    )*};
}

tuples!((), (A, B), (A, B, C));

/// Implements `FromRow` for a struct, whose fields are listed in the order of the select list. `field => convert` reads
/// the parameter type of the function `convert`, so `field => |()| value` reads no column.
macro_rules! from_row {
    ($type:ty { $($field:ident $(=> $convert:expr)?),+ $(,)? }) => {
        impl $crate::db::sql::typed::FromRow for $type {
            fn push_kinds(kinds: &mut Vec<$crate::value::Kind>) {
                $($crate::db::sql::typed::push_field_kinds(|it: &Self| &it.$field, from_row!(@ $($convert)?), kinds);)+
            }

            #[allow(clippy::redundant_closure_call)]
            fn read(cells: &mut $crate::db::sql::typed::Cells) -> Option<Self> {
                Some(Self { $($field: from_row!(@ $($convert)?)($crate::db::sql::typed::FromRow::read(cells)?)),+ })
            }
        }
    };
    (@) => { std::convert::identity };
    (@ $convert:expr) => { $convert };
}
pub(crate) use from_row;

/// Implements `FromCell` for types that are stored as JSON text.
macro_rules! from_json_cell {
    ($($type:ty),+) => {$(
        impl $crate::db::sql::typed::FromCell for $type {
            const KIND: $crate::value::Kind = $crate::value::Kind::Text;

            fn from_cell(cell: $crate::value::Value) -> Option<Self> {
                serde_json::from_str(&cell.as_text()?).ok()
            }
        }
    )+};
}
pub(crate) use from_json_cell;

/// Lets `from_row!` infer the type `R` that a field is read as.
pub fn push_field_kinds<S, R: FromRow, F>(_field: fn(&S) -> &F, _convert: fn(R) -> F, kinds: &mut Vec<Kind>) {
    R::push_kinds(kinds);
}

/// A query whose rows are read as `R`.
pub struct Typed<D: Dialect, R> {
    pub query: Query<D>,
    row: PhantomData<fn() -> R>,
}

impl<D: Dialect, R: FromRow> Typed<D, R> {
    pub fn new(text: String, params: Vec<D::Param>) -> Self {
        Self { query: Query::new(text, params, R::kinds()), row: PhantomData }
    }

    /// A SELECT of at most `limit` rows. `query` is the text after the SELECT keyword.
    pub fn first(limit: impl Display, query: String, params: Vec<D::Param>) -> Self {
        Self::new(D::select_first(limit, &query), params)
    }

    pub async fn fetch(self, session: &mut impl Session<D>) -> Result<Vec<R>> {
        R::from_rows(session.query(self.query).await?)
    }

    /// Runs a query that returns at most one row.
    pub async fn fetch_optional(self, session: &mut impl Session<D>) -> Result<Option<R>> {
        Ok(self.fetch(session).await?.pop())
    }
}

impl<D: Driver> SqlDatabase<D> {
    /// Runs the query in a session of its own.
    pub async fn fetch<R: FromRow>(
        &self,
        access: Access,
        workload: Workload,
        deadline: Deadline,
        typed: Typed<D, R>,
    ) -> Result<Vec<R>> {
        R::from_rows(self.run(access, workload, deadline, vec![typed.query]).await?)
    }
}

#[test]
fn a_cell_that_does_not_fit_fails_the_read() {
    type Sample = (i64, Option<bool>, Lenient<i64>);
    let read = |first, second| Sample::from_rows(vec![vec![first, second, Value::text("odd")]]);
    assert_eq!(Sample::kinds(), [Kind::BigInt, Kind::Bool, Kind::BigInt]);
    assert!(matches!(read(Value::Int(1), Value::Null).as_deref(), Ok([(1, None, Lenient(None))])));
    assert!(read(Value::Null, Value::Null).is_err() && read(Value::Int(1), Value::Int(2)).is_err());
}
