//! Notices a change of a table's columns that gives its existing rows other values, for which the log has no rows.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::event::{Op, stable_hash};
use crate::model::Table;
use crate::model::catalog::Column;

/// A hash of each column's definition, by its name. It is part of the checkpoint.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct ColumnDefinitions(BTreeMap<String, i64>);

impl ColumnDefinitions {
    pub fn of(table: &Table) -> Self {
        Self(table.columns.iter().map(|column| (column.name.clone(), definition(column))).collect())
    }

    /// A column in the table's events whose values may differ from those that were sent under these definitions.
    pub fn changed_column<'a>(&self, table: &'a Table) -> Option<&'a Column> {
        // MySQL does not say which column was renamed, so any new one may be the one that has gone.
        let has_lost_one = self.0.keys().any(|name| table.column_named(name).is_none());
        let has_changed = |column: &&Column| match self.0.get(&column.name) {
            Some(earlier) => *earlier != definition(column),
            None => has_lost_one || !column.is_nullable || column.has_default || column.initial_sql.is_some(),
        };
        let fields = table.events.as_ref().filter(|_| !self.0.is_empty())?.fixed_fields(Op::Insert)?;
        fields.map(|field| &table.columns[field.column]).find(has_changed)
    }
}

fn definition(column: &Column) -> i64 {
    let Column { number, sql_type, size, fraction_digits, .. } = column;
    let numbers = [i64::from(number.unwrap_or(0)), i64::from(size.unwrap_or(0)), i64::from(*fraction_digits)];
    stable_hash([sql_type.as_str()].into_iter().chain(numbers.map(|it| it.to_string()).iter().map(String::as_str)))
}
