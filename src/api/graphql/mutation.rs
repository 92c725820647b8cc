//! Converts mutation fields to write plans.

use super::names::{Form, Input, Member, PLACEHOLDER, PRIMARY_KEY};
use super::operation::{Operation, Selected};
use super::{input, schema};
use crate::api::write::{self, Action, Mutation, Output, SyncNode, Values};
use crate::error::{Error, Result};
use crate::model::Table;
use crate::problem::quoted;
use crate::value::LazyJson;

impl<'a> Operation<'a> {
    pub fn mutation(&self, table: &'a Table, form: Form, selected: &Selected<'a>) -> Result<Mutation<'a>> {
        if form == Form::Batch {
            return self.batch(table, selected);
        }
        let mut given = Vec::new();
        for input in Input::ALL {
            given.extend(self.argument(selected.field, input.name())?.map(|row| (input, row)));
        }
        let (input, row) = only_one(given, &selected.field.name, table, &Input::ALL)?;
        let mut rows = 0;
        let mut count_child = || {
            rows += 1;
            write::check_size(table, 1 + rows).and_then(|()| self.count_sync_row(table.batch_max_size))
        };
        let mut node = self.parse_row(table, input, row.json(), &mut count_child)?;
        if let Some(key) = self.argument(selected.field, PRIMARY_KEY)? {
            add_key(table, key.json(), &mut node.values)?;
        }
        let output = match (form, schema::returned_key(table)) {
            (Form::Returning, _) => Output::Row(self.row_plan(table, selected)?),
            (_, Some(column)) if input != Input::Delete => Output::Key(column),
            _ => Output::Count,
        };
        match input.verb() {
            Some(verb) => Mutation::actions(self.context, table, vec![Action { verb, values: node.values }], output),
            None => Mutation::sync(self.context, table, node, output),
        }
    }

    fn batch(&self, table: &'a Table, selected: &Selected<'a>) -> Result<Mutation<'a>> {
        let actions =
            self.argument(selected.field, "actions")?.ok_or_else(|| Error::bad_input("`actions` takes a list"))?;
        let actions = input::list(actions.json());
        write::check_size(table, actions.clone().count())?;
        let action = |(index, action)| self.action(table, action).map_err(|error| error.in_action(index));
        Mutation::actions(self.context, table, actions.enumerate().map(action).collect::<Result<_>>()?, Output::Count)
    }

    fn action(&self, table: &Table, action: LazyJson) -> Result<Action> {
        let type_name = &self.names.tables[&table.id].batch;
        let mut given = Vec::new();
        for (name, row) in input::object(action, type_name)? {
            let input = Input::ALL.into_iter().find(|input| input.name() == name && input.is_offered(table));
            let (input, verb) =
                input.zip(input.and_then(Input::verb)).ok_or_else(|| input::unknown_field(&name, type_name))?;
            // Keep at most two inputs, which is enough for `only_one` to reject the action.
            if row != LazyJson::Null && given.len() < 2 {
                given.push((input, verb, row));
            }
        }
        let (input, verb, row) = only_one(given, type_name, table, &Input::ALL[..Input::Sync as usize])?;
        Ok(Action { verb, values: self.parse_row(table, input, row, &mut || Ok(()))?.values })
    }

    /// Parses a row and its children. Calls `count_child` before each child, so that an oversized tree is never built.
    fn parse_row(
        &self,
        table: &Table,
        input: Input,
        row: LazyJson,
        count_child: &mut dyn FnMut() -> Result<()>,
    ) -> Result<SyncNode> {
        let model = self.context.model;
        let names = &self.names.tables[&table.id];
        let mut node = SyncNode { values: Values::new(), children: Vec::new() };
        let mut key = None;
        let twice = |name: &str| Error::bad_input(format!("`{name}` is given twice"));
        for (name, given) in input::object(row, input.name())? {
            match names.members.get(&*name).filter(|member| input.takes(model, table, **member)) {
                Some(&Member::Column(column)) => {
                    if node.values.insert(column, input::value(table, column, &given)?).is_some() {
                        return Err(twice(&name));
                    }
                }
                Some(&Member::Children(fk)) if node.children.iter().any(|(earlier, _)| *earlier == fk) => {
                    return Err(twice(&name));
                }
                Some(&Member::Children(fk)) if given != LazyJson::Null => {
                    let child = &model.tables[model.foreign_keys[fk].child];
                    let nodes = input::list(given)
                        .map(|row| count_child().and_then(|()| self.parse_row(child, input, row, count_child)));
                    node.children.push((fk, nodes.collect::<Result<_>>()?));
                }
                // A null list of children counts as omitted.
                Some(_) => {}
                None if name == PRIMARY_KEY && input.takes_primary_key() => {
                    key = Some(given).filter(|key| *key != LazyJson::Null)
                }
                None if name == PLACEHOLDER => {}
                None => return Err(input::unknown_field(&name, names.input(input))),
            }
        }
        if let Some(key) = key {
            add_key(table, key, &mut node.values)?;
        }
        Ok(node)
    }
}

fn only_one<T>(mut given: Vec<T>, what: &str, table: &Table, choices: &[Input]) -> Result<T> {
    given.pop().filter(|_| given.is_empty()).ok_or_else(|| {
        let choices = quoted(choices.iter().filter(|input| input.is_offered(table)).map(|input| input.name()));
        Error::bad_input(format!("`{what}` takes exactly one of {choices}"))
    })
}

fn add_key(table: &Table, key: LazyJson, values: &mut Values) -> Result<()> {
    for (position, value) in input::primary_key(table, key)? {
        let column = &table.columns[position];
        if values.insert(position, value.clone()).is_some_and(|named| !named.same_as(&value, &column.kind)) {
            return Err(Error::bad_input(format!(
                "`{}` differs from `{PRIMARY_KEY}`, and a row's key cannot be changed: delete the row and insert another",
                column.name
            )));
        }
    }
    Ok(())
}
