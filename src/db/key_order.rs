//! Reads a table in the order of a key, a page at a time, such that no row is skipped between two pages.

use super::{Comparison, Filter, Sort};
use crate::error::{Error, Result};
use crate::model::catalog::{Column, Table};
use crate::value::{Kind, Row, Value};

pub struct KeyOrder {
    /// The table, with further columns through which its key is read and compared.
    pub table: Table,
    /// Positions in `table`. Each of `native` has the stored form of a key value that lacks an exact `Value`.
    pub key: Vec<usize>,
    native: Vec<usize>,
    /// The database sorts an enum by the position of its labels, but compares it by their text.
    compares_labels: bool,
}

impl KeyOrder {
    /// `engine` is `Model::engine`.
    pub fn new(engine: &str, table: &Table, key: &[usize]) -> Result<Self> {
        let compares_labels = engine == "mysql";
        let mut order = Self { table: table.clone(), key: key.to_vec(), native: Vec::new(), compares_labels };
        // SQLite's index is in the order of the stored values, whatever their column's type says.
        for position in order.key.iter_mut().filter(|_| engine == "sqlite") {
            let column = &table.columns[*position];
            let stored = if column.kind == Kind::Bytes { Kind::Bytes } else { Kind::Text };
            *position = order.table.columns.len();
            order.native.push(*position + 1);
            for kind in [stored.clone(), Kind::Native(Box::new(stored))] {
                order.table.columns.push(Column { kind, ..column.clone() });
            }
        }
        let has_set = compares_labels && table.columns_at(key).iter().any(|column| column.sql_type == "set");
        if has_set { Err(order.unsortable()) } else { Ok(order) }
    }

    pub fn sort(&self) -> Vec<Sort> {
        Sort::ascending(&self.key)
    }

    /// Returns the columns to read for `exact_key`.
    pub fn columns(&self) -> Vec<usize> {
        [&self.key[..], &self.native].concat()
    }

    /// Turns the values of `columns` into a key that compares as the stored one does.
    pub fn exact_key(&self, mut values: Row) -> Row {
        for (at, native) in values.split_off(self.key.len()).into_iter().enumerate().filter(|(_, it)| !it.is_null()) {
            values[at] = native;
        }
        values
    }

    /// Selects the rows after the one with this `exact_key`.
    pub fn after(&self, last: &Row) -> Result<Filter> {
        let labels = |column: usize| self.table.columns[column].labels.as_deref().filter(|_| self.compares_labels);
        if self.key.iter().all(|&column| labels(column).is_none()) {
            return Ok(Filter::after(&self.key, last));
        }
        let greater = |(&column, value): (&usize, &Value)| {
            let Some(labels) = labels(column) else {
                return Ok(Filter::Compare(column, Comparison::Greater, value.clone()));
            };
            let at = labels.iter().position(|label| value.as_text().is_some_and(|text| text == *label));
            let earlier = &labels[..=at.ok_or_else(|| self.unsortable())?];
            Ok(Filter::In(column, earlier.iter().map(|label| Value::text(&**label)).collect()).negated())
        };
        Ok(Filter::after_by(&self.key, last, self.key.iter().zip(last).map(greater).collect::<Result<_>>()?))
    }

    /// The error for a page that ends where the one before it did.
    pub fn unsortable(&self) -> Error {
        let name = self.table.full_name();
        Error::bad_input(format!("`{name}` cannot be read in the order of its key, which has an unusual type"))
    }
}
