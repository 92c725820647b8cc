//! Converts the `filter` argument to a `Filter`.

use apollo_compiler::collections::IndexSet;

use super::input;
use super::names::{Member, PRIMARY_KEY};
use super::operation::Operation;
use super::scalars::{OPERATORS, Test};
use crate::db::{Comparison, Filter};
use crate::error::{Error, Result};
use crate::model::Table;
use crate::value::{Kind, LazyJson};

pub fn by_primary_key(table: &Table, key: LazyJson) -> Result<Filter> {
    let equal = |(column, value)| Filter::Compare(column, Comparison::Equal, value);
    Ok(Filter::All(input::primary_key(table, key)?.into_iter().map(equal).collect()))
}

impl Operation<'_> {
    pub fn filter(&self, table: &Table, filter: LazyJson) -> Result<Filter> {
        let names = &self.names.tables[&table.id];
        let mut all = Vec::new();
        for (name, operand) in input::object(filter, "filter")?.filter(|(_, operand)| *operand != LazyJson::Null) {
            let each = |operand| {
                let counted = |part| self.count_condition().and_then(|()| self.filter(table, part));
                input::list(operand).map(counted).collect::<Result<Vec<_>>>()
            };
            match (&*name, names.members.get(&*name)) {
                ("and", _) => all.extend(each(operand)?),
                ("or", _) => all.push(Filter::Any(each(operand)?)),
                (PRIMARY_KEY, _) if table.has_usable_key() => all.push(by_primary_key(table, operand)?),
                (_, Some(&Member::Column(column))) => {
                    for (operator, operand) in input::object(operand, &name)? {
                        self.count_condition()?;
                        all.extend(condition(self, table, column, &operator, operand)?);
                    }
                }
                _ => return Err(input::unknown_field(&name, &names.filter)),
            }
        }
        Ok(Filter::All(all))
    }
}

fn condition(
    operation: &Operation,
    table: &Table,
    column: usize,
    operator: &str,
    operand: LazyJson,
) -> Result<Option<Filter>> {
    let name = &table.columns[column].name;
    let Some(&(_, test, is_negated)) = OPERATORS.iter().find(|(known, ..)| *known == operator) else {
        return Err(input::unknown_field(operator, &format!("filter on {name}")));
    };
    let takes = |what: &str| Error::bad_input(format!("`{operator}` on `{name}` takes {what}"));
    let value = |operand: &LazyJson| match operand {
        LazyJson::Null => Err(takes("no null: use `_null`")),
        _ => input::value(table, column, operand),
    };
    let is_textual = matches!(table.columns[column].kind, Kind::Text | Kind::Other | Kind::Date | Kind::Time);
    let filter = match (test, operand) {
        (Test::Compare(Comparison::Equal), LazyJson::Null) | (Test::Null, LazyJson::Bool(true)) => {
            Filter::IsNull(column)
        }
        (Test::Null, LazyJson::Bool(false)) => Filter::IsNull(column).negated(),
        (Test::Null, LazyJson::Null) => return Ok(None),
        (Test::Null, _) => return Err(takes("true or false")),
        (Test::Compare(comparison), operand) => Filter::Compare(column, comparison, value(&operand)?),
        (Test::In, operand) => {
            let mut values = IndexSet::default();
            for item in input::list(operand) {
                if values.insert(value(&item)?) {
                    operation.count_listed_value()?;
                }
            }
            Filter::In(column, values.into_iter().collect())
        }
        (Test::Between, operand) => match &Vec::from_iter(input::list(operand).take(3))[..] {
            [low, high] => Filter::All(vec![
                Filter::Compare(column, Comparison::AtLeast, value(low)?),
                Filter::Compare(column, Comparison::AtMost, value(high)?),
            ]),
            _ => return Err(takes("a list of two values")),
        },
        (Test::Text(before, after), LazyJson::String(text)) if is_textual => {
            let escaped = text.replace('\\', "\\\\").replace('%', "\\%").replace('_', "\\_");
            Filter::Like(column, format!("{before}{escaped}{after}"))
        }
        (Test::Like, LazyJson::String(pattern))
            if pattern.chars().rev().take_while(|last| *last == '\\').count() % 2 == 1 =>
        {
            return Err(takes("a pattern that does not end in a lone backslash"));
        }
        (Test::Like, LazyJson::String(pattern)) if is_textual => Filter::Like(column, pattern.into()),
        (Test::Text(..) | Test::Like, _) => {
            return Err(takes("a string, and only on a column that holds text"));
        }
    };
    Ok(Some(if is_negated { filter.negated() } else { filter }))
}
