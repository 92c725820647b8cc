//! Reads a table that the API captures in the order of its primary key, a chunk at a time.

use crate::api::write::addressed::guarded_descendants;
use crate::db::{Comparison, Filter, Lock, Matching, Page, Select, Sort, SqlCondition, Transaction};
use crate::error::{Error, Result};
use crate::model::catalog::{self, Column};
use crate::model::{Model, Table};
use crate::value::{Kind, Row, Value, row_size};

pub struct KeyScan<'a> {
    table: &'a Table,
    /// The table, with further columns through which its key is read and compared.
    definition: catalog::Table,
    /// Positions in `definition`. Each of `native` has the stored form of a key value that lacks an exact `Value`.
    key: Vec<usize>,
    native: Vec<usize>,
    /// Leaves out the rows of descendant tables that have guards of their own.
    scope: Filter,
    /// The database sorts an enum by the position of its labels, but compares it by their text.
    compares_labels: bool,
}

impl<'a> KeyScan<'a> {
    pub fn new(model: &Model, table: &'a Table) -> Result<Self> {
        let mut definition = catalog::Table::clone(table);
        let (mut key, mut native) = (table.key.clone(), Vec::new());
        // SQLite's index is in the order of the stored values, whatever their column's type says.
        for position in key.iter_mut().filter(|_| model.engine == "sqlite") {
            let column = &table.columns[*position];
            let stored = if column.kind == Kind::Bytes { Kind::Bytes } else { Kind::Text };
            *position = definition.columns.len();
            native.push(*position + 1);
            for kind in [stored.clone(), Kind::Native(Box::new(stored))] {
                definition.columns.push(Column { kind, ..column.clone() });
            }
        }
        let compares_labels = model.engine == "mysql";
        if compares_labels && table.columns_at(&table.key).iter().any(|column| column.sql_type == "set") {
            return Err(unsortable(table));
        }
        let guarded = guarded_descendants(table).filter_map(|id| model.tables[id].object_id);
        let scope = Filter::All(guarded.map(|id| Filter::StoredIn(id).negated()).collect());
        Ok(Self { table, definition, key, native, scope, compares_labels })
    }

    fn labels(&self, column: usize) -> Option<&[String]> {
        self.definition.columns[column].labels.as_deref().filter(|_| self.compares_labels)
    }

    fn after(&self, last: &Row) -> Result<Filter> {
        if self.key.iter().all(|&column| self.labels(column).is_none()) {
            return Ok(Filter::after(&self.key, last));
        }
        let greater = |(&column, value): (&usize, &Value)| {
            let Some(labels) = self.labels(column) else {
                return Ok(Filter::Compare(column, Comparison::Greater, value.clone()));
            };
            let at = labels.iter().position(|label| value.as_text().is_some_and(|text| text == *label));
            let earlier = &labels[..=at.ok_or_else(|| unsortable(self.table))?];
            Ok(Filter::In(column, earlier.iter().map(|label| Value::text(&**label)).collect()).negated())
        };
        Ok(Filter::after_by(&self.key, last, self.key.iter().zip(last).map(greater).collect::<Result<_>>()?))
    }

    /// Returns the next keys whose rows meet the condition. The transaction must be read-only.
    pub async fn next_keys(
        &self,
        transaction: &mut dyn Transaction,
        condition: Option<SqlCondition>,
        last: Option<&Row>,
        limit: usize,
    ) -> Result<Vec<Row>> {
        let mut filters = vec![self.scope.clone()];
        filters.extend(last.map(|last| self.after(last)).transpose()?);
        filters.extend(condition.map(Filter::Sql));
        let (filter, columns) = (Filter::All(filters), [&self.key[..], &self.native].concat());
        let select = Select {
            sort: &Sort::ascending(&self.key),
            page: Some(Page { limit, offset: 0 }),
            ..Select::filtered(&self.definition, &filter, &columns)
        };
        let exact = |(_, mut key): (usize, Row)| {
            for (at, native) in key.split_off(self.key.len()).into_iter().enumerate().filter(|(_, it)| !it.is_null()) {
                key[at] = native;
            }
            key
        };
        let keys = Vec::from_iter(transaction.select(&select).await?.into_iter().map(exact));
        if keys.len() == limit && keys.last() == last { Err(unsortable(self.table)) } else { Ok(keys) }
    }

    /// Locks and reads the rows that still exist, with NULL in the columns that their events do not need. Also returns
    /// how many of the keys that covers, since it stops at `max_bytes`.
    pub async fn lock_rows(
        &self,
        transaction: &mut dyn Transaction,
        keys: &[Row],
        max_bytes: usize,
    ) -> Result<(Vec<Row>, usize)> {
        let table = self.table;
        let fields = table.events.iter().flat_map(|rule| &rule.fields).map(|field| field.column);
        let parent = table.tenant_via.iter().flat_map(|key| key.fk.columns.iter().copied());
        let mut columns = Vec::from_iter(fields.chain(parent).chain(table.tenant).chain(table.guards.soft_delete));
        columns.sort_unstable();
        columns.dedup();
        let matching = Matching::on(&self.key, keys);
        let select = Select {
            max_bytes,
            lock: Some(Lock::Row),
            ..Select::matching(&self.definition, matching, &self.scope, &columns)
        };
        let found = transaction.select(&select).await?;
        // The limit also counts a number for each row, and a wrong guess only makes the chunk end at its last row.
        let is_cut = found.iter().map(|(_, row)| row_size(row)).sum::<usize>() >= max_bytes / 2;
        let covered = found.last().filter(|_| is_cut).map_or(keys.len(), |(at, _)| at + 1);
        let whole = |(_, values): (usize, Row)| {
            let mut row = vec![Value::Null; table.columns.len()];
            for (&column, value) in columns.iter().zip(values) {
                row[column] = value;
            }
            row
        };
        Ok((found.into_iter().map(whole).collect(), covered))
    }
}

fn unsortable(table: &Table) -> Error {
    Error::bad_input(format!("`{}` cannot be read in the order of its key, which has an unusual type", table.aggregate))
}
