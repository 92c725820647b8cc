//! What to read and how to show it. The constructors apply the guards, so no plan lacks them.

use crate::api::caller::{Context, Reveal};
use crate::db::{self, Filter, Sort};
use crate::error::{Error, Result};
use crate::model::system_tables::HistoryColumn;
use crate::model::{ForeignKey, Table};

/// A page of a table's rows, shown as one object.
pub struct Page<'a> {
    pub(super) table: &'a Table,
    pub(super) filter: Filter,
    pub(super) sort: Vec<Sort>,
    pub(super) window: db::Page,
    pub(super) parts: Vec<(&'a str, Part<'a>)>,
}

pub struct PageRequest {
    pub filter: Filter,
    pub sort: Vec<Sort>,
    pub limit: Option<usize>,
    pub offset: usize,
}

pub enum Part<'a> {
    Total,
    Offset,
    Limit,
    Data(Shape<'a>),
    Constant(&'a str),
}

/// A row, shown as one object.
pub struct Shape<'a> {
    table: &'a Table,
    /// The columns to fetch; the members refer to places in this list.
    pub(super) columns: Vec<usize>,
    pub(super) members: Vec<(&'a str, Member<'a>)>,
}

pub(super) enum Member<'a> {
    Column(usize, Reveal<'a>),
    /// A column of a history entry that is shown by the entry's time, which is at the second place.
    Dated(usize, usize, Reveal<'a>),
    Constant(&'a str),
    /// The values at the places `from` lead along the link.
    ForeignKey {
        from: Vec<usize>,
        link: &'a ForeignKey,
        target: Target<'a>,
    },
}

pub(super) enum Target<'a> {
    Parent { table: &'a Table, scope: Filter, shape: Shape<'a> },
    Children(Page<'a>),
}

impl<'a> Page<'a> {
    pub fn new(
        context: Context,
        table: &'a Table,
        request: PageRequest,
        parts: Vec<(&'a str, Part<'a>)>,
    ) -> Result<Self> {
        context.may_read(table)?;
        request.filter.try_for_each_column(&|column| context.may_compare(table, column))?;
        request.sort.iter().try_for_each(|sort| context.may_compare(table, sort.column))?;
        let page_rows = context.limits.page_rows;
        let limit = request.limit.unwrap_or(table.default_limit.min(page_rows));
        if limit > page_rows {
            return Err(Error::too_large("page-rows", page_rows, "ask for several pages"));
        }
        // Ending on the key makes the order total, so that pages neither overlap nor skip.
        let mut sort: Vec<Sort> = Vec::new();
        for next in
            request.sort.into_iter().chain(table.key.iter().map(|&column| Sort { column, is_descending: false }))
        {
            if sort.iter().all(|earlier| earlier.column != next.column) {
                sort.push(next);
            }
        }
        let filter = Filter::All(vec![context.scope(table)?, request.filter]);
        Ok(Self { table, filter, sort, window: db::Page { limit, offset: request.offset }, parts })
    }

    pub(super) fn statements(&self) -> usize {
        let of_part = |(_, part): &(_, Part)| match part {
            Part::Total => 1,
            Part::Data(shape) => 1 + shape.statements(),
            Part::Offset | Part::Limit | Part::Constant(_) => 0,
        };
        self.parts.iter().map(of_part).sum()
    }
}

impl<'a> Shape<'a> {
    pub fn new(context: Context, table: &'a Table) -> Result<Self> {
        context.may_read(table).map(|()| Self { table, columns: Vec::new(), members: Vec::new() })
    }

    pub fn add_column(&mut self, context: Context<'a>, name: &'a str, column: usize) -> Result<()> {
        let place = self.place_of(column);
        let reveal = context.reveal(self.table, column)?;
        let member = if reveal.needs_time() {
            Member::Dated(place, self.place_of(HistoryColumn::ChangedAt as usize), reveal)
        } else {
            Member::Column(place, reveal)
        };
        self.members.push((name, member));
        Ok(())
    }

    pub fn add_constant(&mut self, name: &'a str, text: &'a str) {
        self.members.push((name, Member::Constant(text)));
    }

    pub fn add_parent(&mut self, context: Context<'a>, name: &'a str, link: &'a ForeignKey, shape: Self) -> Result<()> {
        let table = &context.model.tables[link.parent];
        let target = Target::Parent { table, scope: context.scope(table)?, shape };
        self.add_link(context, name, &link.columns, link, target)
    }

    pub fn add_children(
        &mut self,
        context: Context,
        name: &'a str,
        link: &'a ForeignKey,
        page: Page<'a>,
    ) -> Result<()> {
        self.add_link(context, name, &link.referenced, link, Target::Children(page))
    }

    /// A link shows the values on both of its ends to be equal, so the caller must be allowed both.
    fn add_link(
        &mut self,
        context: Context,
        name: &'a str,
        from: &[usize],
        link: &'a ForeignKey,
        target: Target<'a>,
    ) -> Result<()> {
        for (table, columns) in [(link.child, &link.columns), (link.parent, &link.referenced)] {
            columns
                .iter()
                .try_for_each(|&column| context.caller.may_read_column(&context.model.tables[table], column))?;
        }
        let from = from.iter().map(|&column| self.place_of(column)).collect();
        self.members.push((name, Member::ForeignKey { from, link, target }));
        Ok(())
    }

    fn place_of(&mut self, column: usize) -> usize {
        self.columns.iter().position(|&fetched| fetched == column).unwrap_or_else(|| {
            self.columns.push(column);
            self.columns.len() - 1
        })
    }

    pub fn columns(&self) -> &[usize] {
        &self.columns
    }

    /// How many statements its links take, however many rows there are.
    pub fn statements(&self) -> usize {
        let of_member = |(_, member): &(_, Member)| match member {
            Member::ForeignKey { target: Target::Parent { shape, .. }, .. } => 1 + shape.statements(),
            Member::ForeignKey { target: Target::Children(page), .. } => page.statements(),
            Member::Column(..) | Member::Dated(..) | Member::Constant(_) => 0,
        };
        self.members.iter().map(of_member).sum()
    }
}
