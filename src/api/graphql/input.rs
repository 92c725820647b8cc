//! Parses the values of arguments. Variables are not validated anywhere else, so nothing here trusts its input.

use super::names::PRIMARY_KEY;
use crate::error::{Error, Result, excerpt};
use crate::model::Table;
use crate::value::lazy::{Items, Members};
use crate::value::{LazyJson, Value};

pub fn object<'a>(input: LazyJson<'a>, what: &str) -> Result<Members<'a>> {
    match input {
        LazyJson::Object(members) => Ok(members),
        other => Err(Error::bad_input(format!("`{what}` takes an object, not {}", excerpt(&other.to_json())))),
    }
}

/// Iterates over a list. As GraphQL specifies, a single value counts as a list of one.
pub fn list(input: LazyJson<'_>) -> impl Iterator<Item = LazyJson<'_>> + Clone {
    match input {
        LazyJson::List(items) => items.chain(None),
        other => Items::default().chain(Some(other)),
    }
}

pub fn unknown_field(name: &str, type_name: &str) -> Error {
    Error::bad_input(format!("`{type_name}` has no field `{}`", excerpt(name)))
}

pub fn value(table: &Table, column: usize, input: &LazyJson) -> Result<Value> {
    let column = &table.columns[column];
    Value::from_input(input, &column.kind)
        .map_err(|why| Error::bad_input(format!("`{}` of `{}` {why}", column.name, table.aggregate)))
}

/// Parses `_primaryKey` into each visible key column and its value.
pub fn primary_key(table: &Table, input: LazyJson) -> Result<Vec<(usize, Value)>> {
    let key = table.visible_key();
    let parts = Vec::from_iter(list(input).take(key.len() + 1));
    if parts.len() != key.len() || parts.contains(&LazyJson::Null) {
        let names = crate::problem::quoted(table.columns_at(&key).into_iter().map(|column| &column.name));
        let message = format!("`{PRIMARY_KEY}` of `{}` takes a value for each of {names}", table.aggregate);
        return Err(Error::bad_input(message));
    }
    key.into_iter().zip(&parts).map(|(column, part)| Ok((column, value(table, column, part)?))).collect()
}
