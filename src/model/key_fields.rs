//! Extracts a row's primary key from the payload of its event.

use std::borrow::Cow;

use serde_json::value::RawValue;

use super::Table;
use crate::event;
use crate::value::json;

/// For each key column, the payload fields that may contain it, in order of preference. The column's own name and its
/// former names come last, for events that were written before a rename or by another program.
pub struct KeyFields(Vec<Vec<String>>);

impl KeyFields {
    pub fn new(table: &Table) -> Self {
        let fields = table.events.as_ref().map_or(&[][..], |rule| &rule.fields);
        let names = |&column: &usize| {
            let renamed = fields.iter().filter(|field| field.column == column).map(|field| field.name.clone());
            let former =
                table.identity.former_columns.iter().filter(|it| it.position == Some(column)).map(|it| it.name.clone());
            renamed.chain([table.columns[column].name.clone()]).chain(former).collect()
        };
        Self(table.key.iter().map(names).collect())
    }

    pub fn contains(&self, field: &str) -> bool {
        self.0.iter().flatten().any(|name| name == field)
    }

    pub fn subject(&self, members: &[(Cow<str>, &RawValue)]) -> Option<String> {
        let value = |names: &Vec<String>| {
            let (_, raw) = names.iter().find_map(|name| members.iter().find(|(member, _)| member == name))?;
            json::scalar_text(raw.get())
        };
        let values = self.0.iter().map(value).collect::<Option<Vec<_>>>()?;
        (!values.is_empty()).then(|| event::subject(&values))
    }
}
