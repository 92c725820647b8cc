//! Parses a rule's selectors, and the schema, table and column names that selectors and values contain.

use wildmatch::WildMatchPattern;

use super::syntax::Text;
use crate::problem::{Problems, Span, Spanned};
use crate::runtime::environment;

/// A schema, table or column name as the user wrote it.
#[derive(Clone, Debug)]
pub struct Name {
    pub text: String,
    pub span: Span,
    pub is_quoted: bool,
}

impl Name {
    pub(super) fn parse(text: Text, problems: &mut Problems) -> Option<Self> {
        let quoted = text.strip_quotes('"');
        let name = quoted.map_or(text.text.to_owned(), |inner| inner.text.replace("\"\"", "\""));
        let needs_quotes = |character: char| character.is_whitespace() || "\"`:#/|()[]".contains(character);
        if name.is_empty() || quoted.is_none() && name.contains(needs_quotes) {
            let hint = "separate names with commas, put double quotes around one with spaces or dots, \
                        and write comments as /* … */";
            problems.error(text.span, "expected a name here", hint);
            return None;
        }
        let name = environment::expand(&name, text.span, problems)?;
        if quoted.is_none() && name.contains('.') && text.text.contains("${") {
            let hint = "give each part a variable of its own, or put double quotes around a name with a dot";
            problems.warn(text.span, "the dot in this variable's value is taken as part of one name", hint);
        }
        Some(Self { text: name, span: text.span, is_quoted: quoted.is_some() })
    }

    /// Parses names that are separated by dots.
    pub(super) fn parse_path(text: Text, problems: &mut Problems) -> Option<Vec<Self>> {
        text.split('.').into_iter().map(|part| Self::parse(part, problems)).collect()
    }

    /// Parses names that are separated by dots from a string in the configuration file.
    pub fn parse_string(string: &Spanned<String>, problems: &mut Problems) -> Option<Vec<Self>> {
        let text = &*string.value;
        let start = string.span.start + 1;
        let names = Self::parse_path(Text { text, span: string.span.file.span(start..start + text.len()) }, problems)?;
        Some(names.into_iter().map(|name| Self { span: string.span, ..name }).collect())
    }

    pub fn is_wildcard(&self) -> bool {
        !self.is_quoted && self.text.contains('*')
    }

    pub fn matches(&self, name: &str) -> bool {
        if self.is_wildcard() {
            // No name contains a NUL, so using NUL as the single-character wildcard leaves only `*` special.
            WildMatchPattern::<'*', '\0'>::new_case_insensitive(&self.text).matches(name)
        } else {
            self.text.chars().flat_map(char::to_lowercase).eq(name.chars().flat_map(char::to_lowercase))
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Level {
    Root,
    Table,
    Column,
}

pub enum Selector {
    Root,
    Tables(Box<TableSelector>),
}

pub struct TableSelector {
    pub schema: Option<Name>,
    pub table: Name,
    pub column: Option<Name>,
    /// The `|has(column)` filters: only tables that have all of these columns are selected.
    pub has: Vec<Name>,
    pub span: Span,
}

impl TableSelector {
    /// Returns whether the schema and table names have no wildcard. The column name may still have one.
    pub fn names_one_table(&self) -> bool {
        !self.schema.iter().chain([&self.table]).any(Name::is_wildcard)
    }

    pub fn matches_schema(&self, default_schema: &str, schema: &str) -> bool {
        self.schema.as_ref().map_or(schema == default_schema, |name| name.matches(schema))
    }

    /// Returns whether the selector matches every table of the schemas that it matches.
    pub fn covers_schemas(&self) -> bool {
        self.table.text == "*" && self.has.is_empty()
    }

    pub fn is_wildcard(&self) -> bool {
        self.schema.iter().chain([&self.table]).chain(&self.column).any(Name::is_wildcard)
    }
}

impl Selector {
    pub fn of_tables(&self) -> Option<&TableSelector> {
        match self {
            Self::Tables(selector) => Some(selector),
            Self::Root => None,
        }
    }

    pub fn level(&self) -> Level {
        match self {
            Self::Root => Level::Root,
            Self::Tables(selector) if selector.column.is_none() => Level::Table,
            Self::Tables(_) => Level::Column,
        }
    }

    pub(super) fn parse(text: Text, problems: &mut Problems) -> Option<Self> {
        if text.text.eq_ignore_ascii_case(":root") {
            return Some(Self::Root);
        }
        let mut names = Vec::new();
        let mut has = Vec::new();
        for part in text.split('.') {
            let pieces = part.split('|');
            names.push(Name::parse(pieces[0], problems)?);
            for filter in &pieces[1..] {
                has.push(parse_has(*filter, problems)?);
            }
        }
        let mut names = names.into_iter();
        let (schema, table, column) = match (names.next()?, names.next(), names.next(), names.next()) {
            (table, None, ..) => (None, table, None),
            (schema, Some(table), column, None) => (Some(schema), table, column),
            _ => {
                let hint = "write `table`, `schema.table` or `schema.table.column`";
                problems.error(text.span, "this selector has too many parts", hint);
                return None;
            }
        };
        Some(Self::Tables(Box::new(TableSelector { schema, table, column, has, span: text.span })))
    }
}

fn parse_has(filter: Text, problems: &mut Problems) -> Option<Name> {
    match filter.split_once('(') {
        Some((word, rest)) if word.text.eq_ignore_ascii_case("has") && rest.text.ends_with(')') => {
            Name::parse(rest.slice(0, rest.text.len() - 1).trim(), problems)
        }
        _ => {
            problems.error(filter.span, "unknown filter in a selector", "the only one is `|has(column)`");
            None
        }
    }
}
