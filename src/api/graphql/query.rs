//! Converts query fields to read plans.

use super::names::{Member, PRIMARY_KEY};
use super::operation::{Operation, Selected};
use super::{filter, input};
use crate::api::read::{Page, PageField, PageRequest, RowPlan};
use crate::db::{Filter, Sort};
use crate::error::{Error, Result, excerpt};
use crate::model::Table;
use crate::value::{Kind, LazyJson, Value};

impl<'a> Operation<'a> {
    pub fn page(&self, table: &'a Table, selected: &Selected<'a>) -> Result<Page<'a>> {
        let argument = |name| self.argument(selected.field, name);
        let filters = [
            argument("filter")?.map(|given| self.filter(table, given.json())),
            argument(PRIMARY_KEY)?.map(|key| filter::by_primary_key(table, key.json())),
        ];
        let request = PageRequest {
            filter: Filter::All(filters.into_iter().flatten().collect::<Result<_>>()?),
            sort: argument("sort")?.map_or(Ok(Vec::new()), |given| self.sorts(table, given.json()))?,
            limit: argument("limit")?.map(|given| parse_count("limit", &given.json())).transpose()?,
            offset: argument("offset")?.map_or(Ok(0), |given| parse_count("offset", &given.json()))?,
        };
        let mut parts = Vec::new();
        for part in self.select(&selected.selections)? {
            let planned = match part.field.name.as_str() {
                "data" => PageField::Data(self.row_plan(table, &part)?),
                "total" => PageField::Total,
                "offset" => PageField::Offset,
                "limit" => PageField::Limit,
                _ => PageField::Constant(&self.names.tables[&table.id].page),
            };
            parts.push((part.name, planned));
        }
        Page::new(self.context, table, request, parts)
    }

    pub fn row_plan(&self, table: &'a Table, selected: &Selected<'a>) -> Result<RowPlan<'a>> {
        let model = self.context.model;
        let names = &self.names.tables[&table.id];
        let mut plan = RowPlan::new(self.context, table)?;
        for member in self.select(&selected.selections)? {
            match names.members.get(member.field.name.as_str()) {
                Some(&Member::Column(column)) => plan.add_column(self.context, member.name, column)?,
                Some(&Member::Parent(fk)) => {
                    let fk = &model.foreign_keys[fk];
                    let parent = self.row_plan(&model.tables[fk.parent], &member)?;
                    plan.add_parent(self.context, member.name, fk, parent)?;
                }
                Some(&Member::Children(fk)) => {
                    let fk = &model.foreign_keys[fk];
                    let children = self.page(&model.tables[fk.child], &member)?;
                    plan.add_children(self.context, member.name, fk, children)?;
                }
                // After validation, the only other possible field is `__typename`.
                None => plan.add_constant(member.name, &names.row),
            }
        }
        Ok(plan)
    }

    /// Parses the `sort` argument. Only the first mention of a column counts.
    fn sorts(&self, table: &Table, given: LazyJson) -> Result<Vec<Sort>> {
        let mut sorts: Vec<Sort> = Vec::new();
        for by in input::list(given) {
            let sort = self.sort(table, &by)?;
            if sorts.iter().all(|earlier| earlier.column != sort.column) {
                sorts.push(sort);
            }
        }
        Ok(sorts)
    }

    fn sort(&self, table: &Table, by: &LazyJson) -> Result<Sort> {
        let names = &self.names.tables[&table.id];
        if let LazyJson::String(by) = by
            && let Some((name, direction @ ("asc" | "desc"))) = by.rsplit_once('_')
            && let Some(&Member::Column(column)) = names.members.get(name)
        {
            return Ok(Sort { column, is_descending: direction == "desc" });
        }
        Err(Error::bad_input(format!("{} is not a value of `{}`", excerpt(&by.to_json()), names.sort)))
    }
}

pub fn parse_count(name: &str, given: &LazyJson) -> Result<usize> {
    let number = Value::from_input(given, &Kind::Int).ok().and_then(|value| i32::try_from(value.as_int()?).ok());
    let count = number.and_then(|number| number.try_into().ok());
    count.ok_or_else(|| Error::bad_input(format!("`{name}` takes an Int of 0 or more")))
}
