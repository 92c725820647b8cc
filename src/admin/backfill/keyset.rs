//! Reads a table that the API captures in the order of its primary key, a chunk at a time.

use crate::api::write::addressed::guarded_descendants;
use crate::db::{Filter, KeyOrder, Lock, Matching, Page, Select, SqlCondition, Transaction};
use crate::error::Result;
use crate::model::{Model, Table};
use crate::value::{Row, row_size, widen};

pub struct KeyScan<'a> {
    table: &'a Table,
    order: KeyOrder,
    /// Leaves out the rows of descendant tables that have guards of their own.
    scope: Filter,
}

impl<'a> KeyScan<'a> {
    pub fn new(model: &Model, table: &'a Table) -> Result<Self> {
        let guarded = guarded_descendants(table).filter_map(|id| model.tables[id].object_id);
        let scope = Filter::All(guarded.map(|id| Filter::StoredIn(id).negated()).collect());
        Ok(Self { table, order: KeyOrder::new(model.engine, table, &table.key)?, scope })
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
        filters.extend(last.map(|last| self.order.after(last)).transpose()?);
        filters.extend(condition.map(Filter::Sql));
        let (filter, columns) = (Filter::All(filters), self.order.columns());
        let select = Select {
            sort: &self.order.sort(),
            page: Some(Page { limit, offset: 0 }),
            ..Select::filtered(&self.order.table, &filter, &columns)
        };
        let keys =
            Vec::from_iter(transaction.select(&select).await?.into_iter().map(|(_, key)| self.order.exact_key(key)));
        if keys.len() == limit && keys.last() == last { Err(self.order.unsortable()) } else { Ok(keys) }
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
        let matching = Matching::on(&self.order.key, keys);
        let select = Select {
            max_bytes,
            lock: Some(Lock::Row),
            ..Select::matching(&self.order.table, matching, &self.scope, &columns)
        };
        let found = transaction.select(&select).await?;
        // The limit also counts a number for each row, and a wrong guess only makes the chunk end at its last row.
        let is_cut = found.iter().map(|(_, row)| row_size(row)).sum::<usize>() >= max_bytes / 2;
        let covered = found.last().filter(|_| is_cut).map_or(keys.len(), |(at, _)| at + 1);
        let whole = |(_, values)| widen(values, &columns, table.columns.len());
        Ok((found.into_iter().map(whole).collect(), covered))
    }
}
