//! Read plans: what to fetch and how to render it. The constructors apply the guards, so no plan can skip them.

use crate::api::caller::{Context, Reveal};
use crate::db::{self, Filter, Sort};
use crate::error::{Error, Result};
use crate::model::system_tables::HistoryColumn;
use crate::model::{ForeignKey, Table};

/// The plan for a page of a table's rows, which is rendered as one JSON object.
pub struct Page<'a> {
    pub(super) table: &'a Table,
    pub(super) filter: Filter,
    pub(super) sort: Vec<Sort>,
    pub(super) window: db::Page,
    pub(super) parts: Vec<(&'a str, PageField<'a>)>,
}

pub struct PageRequest {
    pub filter: Filter,
    pub sort: Vec<Sort>,
    pub limit: Option<usize>,
    pub offset: usize,
}

pub enum PageField<'a> {
    Total,
    Offset,
    Limit,
    Data(RowPlan<'a>),
    Constant(&'a str),
}

/// The plan for rendering a row as one JSON object.
pub struct RowPlan<'a> {
    pub(super) table: &'a Table,
    /// The columns to fetch. `members` refers to them by their index in this list.
    pub(super) columns: Vec<usize>,
    pub(super) members: Vec<(&'a str, RowField<'a>)>,
}

pub(super) enum RowField<'a> {
    Column(usize, Reveal<'a>),
    /// A history column whose rendering depends on the entry's time. The second index is that of the time column.
    TimedColumn(usize, usize, Reveal<'a>),
    Constant(&'a str),
    /// A relationship. `from` has the indexes of this row's side of the foreign key.
    Relationship {
        from: Vec<usize>,
        fk: &'a ForeignKey,
        target: Related<'a>,
    },
}

pub(super) enum Related<'a> {
    Parent { table: &'a Table, scope: Filter, plan: RowPlan<'a> },
    Children(Page<'a>),
}

impl<'a> Page<'a> {
    pub fn new(
        context: Context,
        table: &'a Table,
        request: PageRequest,
        parts: Vec<(&'a str, PageField<'a>)>,
    ) -> Result<Self> {
        context.may_read(table)?;
        request.filter.try_for_each_column(&|column| context.may_compare(table, column))?;
        request.sort.iter().try_for_each(|sort| context.may_compare(table, sort.column))?;
        let page_rows = context.limits.page_rows;
        let limit = request.limit.unwrap_or(table.default_limit.min(page_rows));
        if limit > page_rows {
            return Err(Error::too_large("page-rows", page_rows, "ask for several pages"));
        }
        // Sorting by the primary key last makes the order total, so that pages neither overlap nor skip rows.
        let mut sort: Vec<Sort> = Vec::new();
        let key_order = table.key.iter().map(|&column| Sort { column, is_descending: false });
        for next in request.sort.into_iter().chain(key_order) {
            if sort.iter().all(|earlier| earlier.column != next.column) {
                sort.push(next);
            }
        }
        let filter = Filter::All(vec![context.scope(table)?, request.filter]);
        Ok(Self { table, filter, sort, window: db::Page { limit, offset: request.offset }, parts })
    }

    pub(super) fn statement_count(&self) -> usize {
        let count_in = |(_, part): &(_, PageField)| match part {
            PageField::Total => 1,
            PageField::Data(plan) => 1 + plan.statement_count(),
            PageField::Offset | PageField::Limit | PageField::Constant(_) => 0,
        };
        self.parts.iter().map(count_in).sum()
    }
}

impl<'a> RowPlan<'a> {
    pub fn new(context: Context, table: &'a Table) -> Result<Self> {
        context.may_read(table).map(|()| Self { table, columns: Vec::new(), members: Vec::new() })
    }

    pub fn add_column(&mut self, context: Context<'a>, name: &'a str, column: usize) -> Result<()> {
        let slot = self.index_of(column);
        let reveal = context.reveal(self.table, column)?;
        let member = if reveal.needs_time() {
            RowField::TimedColumn(slot, self.index_of(HistoryColumn::ChangedAt as usize), reveal)
        } else {
            RowField::Column(slot, reveal)
        };
        self.members.push((name, member));
        Ok(())
    }

    pub fn add_constant(&mut self, name: &'a str, text: &'a str) {
        self.members.push((name, RowField::Constant(text)));
    }

    pub fn add_parent(&mut self, context: Context<'a>, name: &'a str, fk: &'a ForeignKey, plan: Self) -> Result<()> {
        let table = &context.model.tables[fk.parent];
        let target = Related::Parent { table, scope: context.scope(table)?, plan };
        self.add_relationship(context, name, &fk.columns, fk, target)
    }

    pub fn add_children(&mut self, context: Context, name: &'a str, fk: &'a ForeignKey, page: Page<'a>) -> Result<()> {
        self.add_relationship(context, name, &fk.referenced, fk, Related::Children(page))
    }

    /// A relationship reveals that the columns on its two sides are equal, so the caller must be able to read both.
    fn add_relationship(
        &mut self,
        context: Context,
        name: &'a str,
        from: &[usize],
        fk: &'a ForeignKey,
        target: Related<'a>,
    ) -> Result<()> {
        for (table, columns) in [(fk.child, &fk.columns), (fk.parent, &fk.referenced)] {
            let table = &context.model.tables[table];
            columns.iter().try_for_each(|&column| context.caller.may_read_column(table, column))?;
        }
        let from = from.iter().map(|&column| self.index_of(column)).collect();
        self.members.push((name, RowField::Relationship { from, fk, target }));
        Ok(())
    }

    fn index_of(&mut self, column: usize) -> usize {
        self.columns.iter().position(|&fetched| fetched == column).unwrap_or_else(|| {
            self.columns.push(column);
            self.columns.len() - 1
        })
    }

    pub fn columns(&self) -> &[usize] {
        &self.columns
    }

    /// Returns how many statements the relationships need, which does not depend on the number of rows.
    pub fn statement_count(&self) -> usize {
        let count_in = |(_, member): &(_, RowField)| match member {
            RowField::Relationship { target: Related::Parent { plan, .. }, .. } => 1 + plan.statement_count(),
            RowField::Relationship { target: Related::Children(page), .. } => page.statement_count(),
            RowField::Column(..) | RowField::TimedColumn(..) | RowField::Constant(_) => 0,
        };
        self.members.iter().map(count_in).sum()
    }
}
