//! The table and column names in a subscription, checked against the model. They are kept as patterns, so that they
//! also apply to tables that are created later.

use std::collections::BTreeSet;
use std::fmt;

use crate::model::{Model, Table};
use crate::problem::{ErrorScope, Problems, Span, suggest};
use crate::rules::Name;

#[derive(Clone)]
pub struct TablePattern {
    schema: Name,
    table: Name,
    /// A table has exactly this name, so tables whose names differ only by letter case do not match.
    is_exact: bool,
}

#[derive(Clone)]
pub struct ColumnPattern {
    /// `None` for a column of any table.
    table: Option<TablePattern>,
    pub column: Name,
}

pub fn user_tables(model: &Model) -> impl Iterator<Item = &Table> + Clone {
    model.tables.iter().filter(|table| table.history_of.is_none())
}

fn report(name: &Name, is_wildcard: bool, message: String, hint: String, problems: &mut Problems) {
    let report = if is_wildcard { Problems::warn } else { Problems::error };
    // This error denies no table. After a rename, the schema history denies the one that left the subscription.
    problems.scoped(|| ErrorScope::Tables(Vec::new()), |problems| report(problems, name.span, message, hint));
}

impl TablePattern {
    pub fn resolve(path: &[Name], model: &Model, problems: &mut Problems) -> Option<Self> {
        let (schema, table) = match path {
            [table] => (Name { text: model.default_schema.clone(), span: table.span, is_quoted: true }, table.clone()),
            [schema, table] => (schema.clone(), table.clone()),
            _ => {
                problems.error(path.last()?.span, "this is not a table's name", "write `table` or `schema.table`");
                return None;
            }
        };
        let is_exact = user_tables(model).any(|it| it.schema == schema.text && it.name == table.text);
        let pattern = Self { schema, table, is_exact };
        if !user_tables(model).any(|table| pattern.matches(&table.schema, &table.name)) {
            let typed = format!("{}.{}", pattern.schema.text, pattern.table.text);
            let hint = suggest(&typed, user_tables(model).map(|table| &*table.aggregate));
            report(&pattern.table, pattern.is_wildcard(), format!("there is no table `{typed}`"), hint, problems);
        }
        Some(pattern)
    }

    pub fn exactly((schema, table): (&str, &str), span: Span) -> Self {
        let name = |text: &str| Name { text: text.to_owned(), span, is_quoted: true };
        Self { schema: name(schema), table: name(table), is_exact: true }
    }

    fn is_wildcard(&self) -> bool {
        self.schema.is_wildcard() || self.table.is_wildcard()
    }

    pub fn matches(&self, schema: &str, table: &str) -> bool {
        if self.is_exact {
            self.schema.text == schema && self.table.text == table
        } else {
            self.schema.matches(schema) && self.table.matches(table)
        }
    }
}

impl fmt::Display for TablePattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.schema.text, self.table.text)
    }
}

impl ColumnPattern {
    pub fn resolve(path: &[Name], model: &Model, problems: &mut Problems) -> Option<Self> {
        let (column, table) = path.split_last()?;
        let table = match table {
            [] => None,
            [_, _] => Some(TablePattern::resolve(table, model, problems)?),
            _ => {
                problems.error(column.span, "this is not a column's name", "write `column` or `schema.table.column`");
                return None;
            }
        };
        let pattern = Self { table, column: column.clone() };
        let tables = user_tables(model).filter(|table| pattern.applies_to(&table.schema, &table.name));
        let mut columns: Vec<_> = tables.clone().flat_map(|table| table.column_names()).collect();
        let has_tables = pattern.table.is_none() || !columns.is_empty();
        // The fields of a relayed payload are not known in advance.
        if has_tables
            && !tables.clone().any(|table| pattern.table.is_some() && table.relay.is_some())
            && !columns.iter().any(|name| column.matches(name))
        {
            columns.sort_unstable();
            columns.dedup();
            let message = format!("there is no column `{}` to redact", column.text);
            let hint = match tables.clone().find(|table| table.relay.is_some()) {
                Some(table) => format!("name a payload's field in full: `{}.{}`", table.aggregate, column.text),
                None => suggest(&column.text, columns),
            };
            report(column, column.is_wildcard(), message, hint, problems);
        }
        let is_in_key = |table: &&Table| table.key.iter().any(|&at| column.matches(&table.columns[at].name));
        let is_relayed_whole = |table: &&Table| {
            let Some(relay) = &table.relay else { return false };
            let mut whole = [relay.key.as_ref().map(|key| key.column), Some(relay.payload), relay.tenant].into_iter();
            // A payload's field can also be the event's subject or type.
            let attributes = [&relay.key, &relay.event_type, &relay.aggregate].into_iter().flatten();
            let mut fields = attributes.filter(|it| it.column == relay.payload).filter_map(|it| it.members.first());
            whole.any(|at| at.is_some_and(|at| column.matches(&table.columns[at].name)))
                || fields.any(|field| column.matches(field))
        };
        if let Some(table) = tables.clone().filter(|_| !column.is_wildcard()).find(is_relayed_whole) {
            let message = format!("`{}` of `{}` stays in its events", column.text, table.aggregate);
            problems.warn(
                column.span,
                message,
                "only the headers and payload fields of a relayed event can be redacted",
            );
        }
        if let Some(table) = tables.filter(|table| table.events.is_some() && !column.is_wildcard()).find(is_in_key) {
            let message = format!("`{}` is in the key of `{}`, and stays in its events", column.text, table.aggregate);
            problems.warn(column.span, message, "a key is never redacted: leave the table out if it is secret");
        }
        Some(pattern)
    }

    /// Returns this pattern, and the same column in each ancestor and descendant table, since those can share rows.
    pub fn across_inheritance(self, model: &Model) -> Vec<Self> {
        let named = user_tables(model).filter(|table| self.applies_to(&table.schema, &table.name));
        let relatives = named.flat_map(|table| table.ancestors.iter().chain(&table.descendants));
        let relatives = BTreeSet::from_iter(relatives).into_iter().map(|&id| &model.tables[id]);
        let in_table = |it: &Table| Self { column: self.column.clone(), ..self.moved_to((&it.schema, &it.name), "") };
        let uncovered = relatives.filter(|table| !self.applies_to(&table.schema, &table.name));
        uncovered.map(in_table).chain([self.clone()]).collect()
    }

    /// Returns this pattern, and the generated columns that would reveal its values.
    pub fn with_generated_columns(self, model: &Model) -> Vec<Self> {
        let mut all = Vec::new();
        for table in user_tables(model).filter(|table| self.applies_to(&table.schema, &table.name)) {
            let is_redacted = |at: &usize| !table.key.contains(at) && self.column.matches(&table.columns[*at].name);
            let sources = (0..table.columns.len()).filter(is_redacted);
            for column in sources.flat_map(|source| table.columns_revealing(source)) {
                all.push(self.moved_to((&table.schema, &table.name), &table.columns[column].name));
            }
        }
        all.push(self);
        all
    }

    /// Returns a pattern for exactly the given table and column, with this pattern's place in the file.
    pub fn moved_to(&self, table: (&str, &str), column: &str) -> Self {
        let span = self.column.span;
        Self {
            table: Some(TablePattern::exactly(table, span)),
            column: Name { text: column.to_owned(), span, is_quoted: true },
        }
    }

    /// Returns whether the pattern covers the table in any letter case, as another program may spell it differently.
    pub fn applies_to(&self, schema: &str, table: &str) -> bool {
        self.table.as_ref().is_none_or(|pattern| pattern.schema.matches(schema) && pattern.table.matches(table))
    }
}
